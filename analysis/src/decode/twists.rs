//! Faults that can be put into the graphs, to see whether they then give a device's logits.

use driftscope_graph::Tensor;
use driftscope_reference::Run;

use super::Session;
use super::classify::{Advice, Fault, ORDERS, copies, layout_words};
use super::driver::Call;
use super::faults::Place;
use super::io::Role;
use super::rotary::Rotary;
use super::sites::{View, joined, picked};
use super::slots::Placement;
use crate::figure;
use crate::report::Kind;

/// The keys (1), the values (2), or both.
type Operands = &'static [usize];

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    /// The entries of earlier steps are blank.
    Frozen(Operands),
    /// Those of the prompt too.
    Unwritten,
    /// Each entry is written a slot further on, or a slot back.
    Misplaced {
        is_late: bool,
    },
    Crossed,
    Reordered {
        operands: Operands,
        written: [usize; 3],
        read: [usize; 3],
    },
    /// The prompt's entries, or all that are cached.
    Scaled {
        operands: Operands,
        factor: f64,
        only_prompt: bool,
    },
    /// The token at this position, or this far back.
    Hidden {
        count: usize,
        from_start: bool,
    },
    /// So many of the empty slots.
    Shown(usize),
    /// The rotary angles are those of the position times `factor`, plus `offset`.
    Rotated {
        factor: i64,
        offset: i64,
    },
    /// The runner adds `offset` to each position after the prompt, and `drift` for each earlier step.
    Positions {
        offset: i64,
        drift: i64,
    },
    /// The rotary angles have this base, in the prompt too or only after it.
    Rebased {
        base: f64,
        in_prompt: bool,
    },
    /// The mask shows so many of the latest tokens.
    Window(usize),
    /// A full ring is written at its last slot again and again.
    Unwrapped,
    /// A cross-attention has the keys and values of that one.
    Borrowed(usize),
    /// A mixer's state is blank in every step.
    Forgotten {
        in_prompt: bool,
    },
}

#[derive(Clone, PartialEq)]
pub struct Twist {
    pub places: Vec<Place>,
    pub change: Change,
}

/// Those that any self-attention may have.
pub fn changes(prompt_len: usize) -> Vec<Change> {
    let each_operand = |operands: Operands| {
        let orders = ORDERS[..3].iter().flat_map(|&written| ORDERS[..3].iter().map(move |&read| (written, read)));
        let reordered =
            orders.filter(|(a, b)| a != b).map(move |(written, read)| Change::Reordered { operands, written, read });
        let scaled = [0.6, 1.7].map(|factor| Change::Scaled { operands, factor, only_prompt: true });
        reordered.chain(scaled).chain([Change::Frozen(operands)])
    };
    let hidden =
        [(0, true), (1, true), (0, false), (1, false)].map(|(count, from_start)| Change::Hidden { count, from_start });
    let positions = [(1, 0), (-1, 0), (0, 1), (1, 1), (0, -1), (-(prompt_len as i64), 0)];
    let others = [
        Change::Misplaced { is_late: true },
        Change::Misplaced { is_late: false },
        Change::Unwritten,
        Change::Crossed,
        Change::Shown(1),
        Change::Shown(usize::MAX),
    ];
    let of_caches = [&[1, 2][..], &[1], &[2]].into_iter().flat_map(each_operand);
    let rotated = [(1, 1), (1, -1), (0, 0), (2, 0), (1, -(prompt_len as i64))]
        .map(|(factor, offset)| Change::Rotated { factor, offset });
    of_caches
        .chain(rotated)
        .chain(others)
        .chain(hidden)
        .chain(positions.map(|(offset, drift)| Change::Positions { offset, drift }))
        .collect()
}

/// Those of a cross-attention, among these.
pub fn cross_changes(all: &[usize]) -> Vec<Change> {
    let blank = [&[1, 2][..], &[1], &[2]].map(Change::Frozen);
    blank.into_iter().chain([Change::Crossed]).chain(all.iter().map(|&layer| Change::Borrowed(layer))).collect()
}

/// Each slot's entries times a factor.
fn weighted(tensor: &Tensor, factor: impl Fn(usize) -> f64) -> Tensor {
    let ([_, slots, width], values) = ([0, 1, 2].map(|axis| tensor.shape()[axis]), tensor.values::<f32>());
    let factors: Vec<f32> = (0..slots).map(|slot| factor(slot) as f32).collect();
    Tensor::new(
        tensor.shape(),
        values.iter().enumerate().map(|(at, value)| value * factors[at / width % slots]).collect(),
    )
}

/// The first `length` slots, laid down in one order of axes and taken up in another.
fn misread(tensor: &Tensor, length: usize, written: [usize; 3], read: [usize; 3]) -> Option<Tensor> {
    let (heads, copies) = (tensor.shape()[0], copies(tensor));
    let own = picked(&picked(tensor, 0, (0..heads).step_by(copies))?, 1, 0..length)?;
    let back = [0, 1, 2].map(|axis| read.iter().position(|&from| from == axis).unwrap_or(0));
    let taken = own.permuted(&written).ok()?.reshaped(read.map(|axis| own.shape()[axis])).ok()?.permuted(&back).ok()?;
    joined(
        &[picked(&taken, 0, (0..heads).map(|head| head / copies))?, picked(tensor, 1, length..tensor.shape()[1])?],
        1,
    )
}

/// A step's inputs with other positions.
fn moved(call: &Call, change: impl Fn(i64) -> i64) -> Option<Vec<Tensor>> {
    let mut inputs = call.inputs.clone();
    let given = &mut inputs[call.phase.having(Role::Position).next()?];
    *given = Tensor::new(given.shape(), given.values::<i64>().iter().map(|&position| change(position)).collect())
        .cast(given.dtype());
    Some(inputs)
}

/// The view with its query turned like `turned`. The token's own key turns with it, so its score stays.
fn with_query(view: View, turned: &Tensor, own_slot: usize) -> Option<View> {
    let (&[_, slots, width], mut keys) = (view.keys.shape().first_chunk()?, view.keys.values::<f32>().into_owned());
    let (mut query, turned) = (view.query.values::<f32>().into_owned(), turned.values::<f32>());
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    for (head, (query, turned)) in query.chunks_mut(width).zip(turned.chunks(width)).enumerate() {
        let key = &mut keys.get_mut((head * slots + own_slot) * width..)?[..width];
        let (share, length) = (dot(query, key) / dot(query, query), (dot(query, query) / dot(turned, turned)).sqrt());
        query
            .iter_mut()
            .zip(key)
            .zip(turned)
            .for_each(|((query, key), turned)| (*query, *key) = (turned * length, turned * length * share));
    }
    Some(View { query: Tensor::new(view.query.shape(), query), keys: Tensor::new(view.keys.shape(), keys), ..view })
}

impl Change {
    /// What an attention sees in a call with this fault.
    fn view(self, session: &Session, call: &Call, layer: usize, view: View) -> Option<View> {
        let (right, prompt_len, now) = (session.truth.layers.get(layer), session.prompt_len, call.positions.start);
        let slots = right.map_or_else(|| call.slots(&view, None), |right| right.slots(call, &view));
        let is_cross = right.is_some_and(|right| right.is_cross);
        let at = |range: std::ops::Range<usize>| {
            Vec::from_iter(
                slots
                    .iter()
                    .enumerate()
                    .filter(|(entry, _)| is_cross || range.contains(entry))
                    .filter_map(|own| *own.1),
            )
        };
        let View { query, keys, values, mut visible, .. } = view;
        let (mut tensors, shown) = ([query, keys, values], visible.first_mut()?);
        let mut scale = |operands: Operands, chosen: Vec<usize>, factor: f64| {
            for &operand in operands {
                tensors[operand] =
                    weighted(&tensors[operand], |slot| if chosen.contains(&slot) { factor } else { 1.0 });
            }
        };
        match self {
            Self::Frozen(operands) => scale(operands, at(prompt_len..now), 0.0),
            Self::Unwritten => scale(&[1, 2], at(0..now), 0.0),
            // Attention ignores the order of its entries, so all that shows is the one that is lost.
            Self::Misplaced { is_late } => {
                scale(&[1, 2], if is_late { at(now..now + 1) } else { at(prompt_len - 1..prompt_len) }, 0.0)
            }
            Self::Scaled { operands, factor, only_prompt } => {
                scale(operands, at(0..if only_prompt { prompt_len } else { now }), factor)
            }
            Self::Crossed => {
                let (both, length, cached) = (joined(&tensors[1..], 1)?, shown.len(), at(0..now));
                let half = |own: usize| {
                    picked(
                        &both,
                        1,
                        (0..length).map(|slot| slot + length * (own ^ usize::from(cached.contains(&slot)))),
                    )
                };
                (tensors[1], tensors[2]) = (half(0)?, half(1)?);
            }
            Self::Reordered { operands, written, read } => {
                let length = shown.len().checked_sub(if call.placement == Placement::Ring { 0 } else { call.rows })?;
                for &operand in operands {
                    tensors[operand] = misread(&tensors[operand], length, written, read)?;
                }
            }
            Self::Hidden { count, from_start } => {
                *shown.get_mut((*slots.get(if from_start { count } else { now.checked_sub(count)? })?)?)? = false
            }
            Self::Shown(count) => shown.iter_mut().filter(|own| !**own).take(count).for_each(|own| *own = true),
            Self::Window(count) => {
                for (row, position) in visible.iter_mut().zip(call.positions.clone()) {
                    row.fill(false);
                    at((position + 1).saturating_sub(count)..position + 1)
                        .into_iter()
                        .for_each(|slot| row[slot] = true);
                }
            }
            Self::Unwrapped if now >= shown.len() => {
                let (right, last) = (right?, shown.len() - 1);
                let held = || (0..last).chain([now]);
                (tensors[1], tensors[2]) = (picked(&right.keys, 1, held())?, picked(&right.values, 1, held())?);
            }
            Self::Borrowed(other) => {
                let other = session.truth.layers.get(other)?;
                (tensors[1], tensors[2]) = (other.keys.clone(), other.values.clone());
            }
            Self::Rebased { base, in_prompt } => {
                let rotary: &Rotary = session.rotaries().get(layer)?.as_ref()?;
                let is_turned = |position: &usize| in_prompt || *position >= prompt_len;
                let position_at = |slot: usize| slots.iter().position(|&own| own == Some(slot)).filter(is_turned);
                tensors[0] = rotary.rebased(&tensors[0], base, |row| now + row);
                tensors[1] = rotary.rebased(&tensors[1], base, |slot| position_at(slot).unwrap_or(0));
            }
            Self::Rotated { .. } | Self::Positions { .. } | Self::Unwrapped | Self::Forgotten { .. } => {}
        }
        let [query, keys, values] = tensors;
        Some(View { query, keys, values, visible, ..view })
    }

    /// Whether the prompt has it too.
    pub fn is_in_prompt(self) -> bool {
        matches!(
            self,
            Self::Rebased { in_prompt: true, .. }
                | Self::Window(_)
                | Self::Unwritten
                | Self::Forgotten { in_prompt: true }
        )
    }
}

impl Twist {
    /// A call's outputs with this fault.
    pub fn outputs(&self, session: &Session, call: &Call) -> Option<Vec<Tensor>> {
        let phase = call.phase;
        let mut turned = match self.change {
            Change::Positions { offset, drift } => {
                let shift = offset + drift * (call.positions.start - session.prompt_len) as i64;
                return phase.program.run(&moved(call, |position| position + shift)?).ok();
            }
            Change::Forgotten { .. } => return self.without_state(call).run().ok(),
            Change::Rotated { factor, offset } => {
                Some(Run::new(&phase.program, &moved(call, |position| position * factor + offset)?))
            }
            _ => None,
        };
        let is_twisted = |layer: usize| self.places.contains(&Place::Attention(layer));
        let sites = &phase.sites[..=(0..phase.sites.len()).rfind(|&layer| is_twisted(layer))?];
        let fresh = Run::new(&phase.program, &call.inputs);
        let mut run = fresh.clone();
        for (layer, site) in sites.iter().enumerate() {
            run.watch(site.output);
            if is_twisted(layer) {
                site.watch(&mut run);
                for turned in turned.iter_mut() {
                    turned.watch(site.operands[0]);
                }
            }
        }
        for (layer, site) in sites.iter().enumerate() {
            let mut own = run.take(site.output).ok()?;
            if is_twisted(layer) {
                let mut view = site.view(&mut run, &fresh)?;
                if let Some(turned) = &mut turned {
                    let own_slot =
                        call.slots(&view, session.truth.layers.get(layer).map(|own| &own.keys))[call.positions.start]?;
                    view = with_query(view, &turned.take(site.operands[0]).ok()?, own_slot)?;
                }
                own = self
                    .change
                    .view(session, call, layer, view)?
                    .result()?
                    .cast(own.dtype())
                    .reshaped(own.shape())
                    .ok()?;
                run.replace(site.output, own.clone());
            }
            for turned in turned.iter_mut() {
                turned.replace(site.output, own.clone());
            }
        }
        run.outputs().ok()
    }

    fn without_state<'a>(&self, call: &Call<'a>) -> Call<'a> {
        let (mut call, phase) = (call.clone(), call.phase);
        let mixers = phase.mixers.iter().enumerate().filter(|(at, _)| self.places.contains(&Place::Mixer(*at)));
        let states = Vec::from_iter(mixers.flat_map(|(_, mixer)| &mixer.states));
        for (tensor, _) in
            call.inputs.iter_mut().zip(&phase.graph().inputs).filter(|(_, own)| states.contains(&&own.value))
        {
            *tensor = Tensor::new(tensor.shape(), vec![0f32; tensor.len()]).cast(tensor.dtype());
        }
        call
    }

    pub fn fault(&self, is_cross: bool) -> Fault {
        let parts = |operands: Operands| ["keys", "values", "keys and values"][operands.iter().sum::<usize>() - 1];
        let (kind, operands, what, advice): (_, Operands, _, _) = match self.change {
            Change::Frozen(operands) if is_cross => (
                Kind::KvStale,
                operands,
                format!("the cached {} of its cross-attention are blank.", parts(operands)),
                Advice::Renew,
            ),
            Change::Unwritten => (Kind::KvStale, &[1], "its cache keeps no keys and values.".to_owned(), Advice::Stale),
            Change::Borrowed(_) => (
                Kind::KvLayout,
                &[1],
                "its cross-attention reads another layer's keys and values.".to_owned(),
                Advice::Crossed,
            ),
            Change::Rebased { base, .. } => (
                Kind::KvPosition,
                &[1],
                format!("its rotary angles have a base of about {}.", figure(base)),
                Advice::Base,
            ),
            Change::Window(usize::MAX) => (Kind::KvMask, &[1], "its mask has no window.".to_owned(), Advice::Window),
            Change::Window(count) => {
                (Kind::KvMask, &[1], format!("its mask shows the last {count} tokens."), Advice::Window)
            }
            Change::Unwrapped => (
                Kind::KvPosition,
                &[1],
                "its ring does not wrap: new entries all go to its last slot.".to_owned(),
                Advice::Wrap,
            ),
            Change::Forgotten { .. } => {
                (Kind::KvStale, &[1], "its state is not carried from step to step.".to_owned(), Advice::Carry)
            }
            Change::Frozen(operands) => (
                Kind::KvStale,
                operands,
                format!("its cache keeps no {} from after the prompt.", parts(operands)),
                Advice::Stale,
            ),
            Change::Misplaced { is_late } => {
                let what =
                    format!("its new entries are written one slot too {}.", if is_late { "late" } else { "early" });
                (Kind::KvPosition, &[1], what, Advice::Slot)
            }
            Change::Crossed => (
                Kind::KvLayout,
                &[1],
                "it reads its cached keys as values, and its values as keys.".to_owned(),
                Advice::Crossed,
            ),
            Change::Reordered { operands, written, read } => {
                (Kind::KvLayout, operands, layout_words(parts(operands), written, read), Advice::Order)
            }
            Change::Scaled { operands, factor, .. } => {
                let what = format!(
                    "it reads its {} about {} times as large as they were written.",
                    parts(operands),
                    figure(factor)
                );
                (Kind::KvEncoding, operands, what, Advice::Encoding)
            }
            Change::Hidden { count, from_start } => {
                let token = if from_start {
                    format!("the token at position {count}")
                } else {
                    ["the current token", "the token before"][count.min(1)].to_owned()
                };
                (Kind::KvMask, &[1], format!("its mask hides {token}."), Advice::Mask)
            }
            Change::Shown(count) => (
                Kind::KvMask,
                &[1],
                format!("its mask shows {}.", if count == 1 { "an empty slot" } else { "the empty slots" }),
                Advice::Mask,
            ),
            Change::Rotated { .. } => (
                Kind::KvPosition,
                &[1],
                "its rotary angles are looked up at another position than the token's.".to_owned(),
                Advice::Position,
            ),
            Change::Positions { offset, drift } => {
                let what =
                    format!("the position is off by {offset} at the first step, and advances by {} a step.", drift + 1);
                (Kind::KvPosition, &[1], what, Advice::Position)
            }
        };
        Fault::new(kind, operands[0], what, advice)
    }
}
