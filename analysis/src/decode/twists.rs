//! A device's fault that its saved tensors do not show. Each fault is put into the graphs in turn, until they give the
//! device's logits.

use driftscope_graph::{Op, Tensor};
use driftscope_measures::judgement::{FLOAT32_PAIR_DB, compare_output};
use driftscope_reference::{Run, compute};

use super::Session;
use super::classify::{Advice, Fault, ORDERS, copies, layout_words};
use super::driver::{Call, Memory};
use super::io::Role;
use super::ports::Style;
use super::sites::{View, joined, picked};
use super::truth::{Logits, stacked};
use crate::lab::{Attempt, Failure, Lab, Probe, Probes, Runner, Subject};
use crate::report::Kind;
use crate::{Result, figure};

/// How many steps are looked at.
const STEPS: usize = 6;
/// How many guesses that fit one step are followed over all of those.
const FINALISTS: usize = 8;
/// A guess holds if the graphs then agree with the device to this, and by this much more than without it.
const AGREES_DB: f64 = 22.0;
const GAIN_DB: f64 = 12.0;
/// A fitted factor explains a part of any fault.
const FITTED_GAIN_DB: f64 = 16.0;
/// A factor is fitted to within the 128th root of 2.
const REFINEMENTS: usize = 8;
const ABOUT_AS_BAD_DB: f64 = 20.0;
/// Keeps a sum of agreements finite.
const EXACT_DB: f64 = 200.0;

/// The keys (1), the values (2), or both.
type Operands = &'static [usize];

#[derive(Clone, Copy, PartialEq)]
enum Change {
    /// The entries of earlier steps are blank.
    Frozen(Operands),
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
}

#[derive(Clone, PartialEq)]
pub struct Twist {
    pub layers: Vec<usize>,
    change: Change,
}

/// A twist, the first position at which it shows, and how well the graphs give the dump's logits without and with it.
pub struct Explanation {
    pub twist: Twist,
    pub position: usize,
    pub sqnr_db: [f64; 2],
}

fn changes(prompt_len: usize) -> Vec<Change> {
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
    let given = &mut inputs[call.phase.ports.roles.iter().position(|&role| role == Role::Position)?];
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
    /// What an attention gives for a step's token with this fault.
    fn result(self, call: &Call, view: View, prompt_len: usize) -> Option<Tensor> {
        let (now, slots, mut visible) = (call.positions.start, &call.slots, view.visible.first()?.clone());
        let mut tensors = [picked(&view.query, 1, [0])?, view.keys, view.values];
        let mut scale = |operands: Operands, chosen: &[usize], factor: f64| {
            operands.iter().for_each(|&at| {
                tensors[at] = weighted(&tensors[at], |slot| if chosen.contains(&slot) { factor } else { 1.0 })
            });
        };
        match self {
            Self::Frozen(operands) => scale(operands, &slots[prompt_len..now], 0.0),
            // Attention ignores the order of its entries, so all that shows is the one that is lost.
            Self::Misplaced { is_late } => scale(&[1, 2], &[slots[if is_late { now } else { prompt_len - 1 }]], 0.0),
            Self::Scaled { operands, factor, only_prompt } => {
                scale(operands, &slots[..if only_prompt { prompt_len } else { now }], factor)
            }
            Self::Crossed => {
                let (both, length) = (joined(&tensors[1..], 1)?, visible.len());
                let half = |own: usize| {
                    picked(
                        &both,
                        1,
                        (0..length).map(|slot| slot + length * (own ^ usize::from(slots[..now].contains(&slot)))),
                    )
                };
                (tensors[1], tensors[2]) = (half(0)?, half(1)?);
            }
            Self::Reordered { operands, written, read } => {
                let is_whole = call.phase.ports.caches.first()?.style != Style::Slices;
                let length = visible.len().checked_sub(if is_whole { 0 } else { call.rows })?;
                operands.iter().try_for_each(|&at| {
                    misread(&tensors[at], length, written, read).map(|other| tensors[at] = other)
                })?;
            }
            Self::Hidden { count, from_start } => {
                *visible.get_mut(*slots.get(if from_start { count } else { now.checked_sub(count)? })?)? = false
            }
            Self::Shown(count) => {
                visible.iter_mut().filter(|shown| !**shown).take(count).for_each(|shown| *shown = true)
            }
            Self::Rotated { .. } | Self::Positions { .. } => {}
        }
        let mask = Tensor::new(
            [1, visible.len()],
            visible.iter().map(|&shown| if shown { 0.0 } else { f32::NEG_INFINITY }).collect(),
        );
        compute(&Op::Attention { scale: Some(view.scale) }, &[&tensors[..], &[mask]].concat())
            .ok()
            .map(|(result, _)| result)
    }
}

impl Twist {
    /// A step's outputs with this fault.
    fn outputs(&self, call: &Call, prompt_len: usize) -> Option<Vec<Tensor>> {
        let phase = call.phase;
        let mut turned = match self.change {
            Change::Positions { offset, drift } => {
                let shift = offset + drift * (call.positions.start - prompt_len) as i64;
                return phase.program.run(&moved(call, |position| position + shift)?).ok();
            }
            Change::Rotated { factor, offset } => {
                Some(Run::new(&phase.program, &moved(call, |position| position * factor + offset)?))
            }
            _ => None,
        };
        let (fresh, sites) = (Run::new(&phase.program, &call.inputs), &phase.sites[..=*self.layers.last()?]);
        let mut run = fresh.clone();
        sites.iter().for_each(|site| run.watch(site.output));
        for site in self.layers.iter().map(|&layer| &sites[layer]) {
            site.watch(&mut run);
            turned.iter_mut().for_each(|turned| turned.watch(site.operands[0]));
        }
        for (layer, site) in sites.iter().enumerate() {
            let mut own = run.take(site.output).ok()?;
            if self.layers.contains(&layer) {
                let mut view = site.view(&mut run, &fresh)?;
                if let Some(turned) = &mut turned {
                    view = with_query(view, &turned.take(site.operands[0]).ok()?, call.slots[call.positions.start])?;
                }
                own = self.change.result(call, view, prompt_len)?.cast(own.dtype()).reshaped(own.shape()).ok()?;
                run.replace(site.output, own.clone());
            }
            turned.iter_mut().for_each(|turned| turned.replace(site.output, own.clone()));
        }
        run.outputs().ok()
    }

    pub fn fault(&self) -> Fault {
        let parts = |operands: Operands| ["keys", "values", "keys and values"][operands.iter().sum::<usize>() - 1];
        let (kind, operands, what, advice): (_, Operands, _, _) = match self.change {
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

/// The graphs with a fault put in: at one step of the right run, or over its first steps.
struct Twisting<'a> {
    session: &'a Session<'a>,
    after_prompt: &'a Memory,
    /// Those that are judged.
    positions: Vec<usize>,
    step: Option<&'a Call<'a>>,
}

impl Subject<Option<Twist>> for Twisting<'_> {
    fn set_up<'a>(&'a self, twist: &'a Option<Twist>, _: Option<usize>) -> Attempt<Runner<'a>> {
        let Session { driver, tokens, prompt_len, .. } = *self.session;
        Ok(Box::new(move |_| {
            let (mut logits, mut has_applied) = (Logits::new(), false);
            let mut execute = |call: &Call| {
                let twisted = twist.as_ref().and_then(|twist| twist.outputs(call, prompt_len));
                has_applied |= twisted.is_some();
                let outputs = twisted.map_or_else(|| call.phase.program.run(&call.inputs), Ok)?;
                logits.extend(call.logits(&outputs[call.phase.ports.logits]));
                Ok(outputs)
            };
            let end = self.positions.last().map_or(0, |last| last + 1);
            match self.step {
                Some(call) => drop(execute(call)?),
                None => driver
                    .feed(tokens, prompt_len..end, false, &mut self.after_prompt.clone(), &mut |call| execute(call))?,
            }
            if twist.is_some() && !has_applied {
                Err(Failure::Inexpressible)
            } else {
                Ok(vec![stacked(&logits, &self.positions)])
            }
        }))
    }
}

impl Twisting<'_> {
    /// Judges against the device's logits.
    fn lab(&self, dumped: &Logits) -> Lab<'_, Option<Twist>> {
        let probe = Probe { inputs: Vec::new(), expected: vec![stacked(dumped, &self.positions).into()] };
        Lab::new(
            self,
            Probes::given(probe, vec![self.session.logits_row("logits")]),
            self.session.limits,
            self.session.job.progress,
        )
    }
}

/// Those that could be tried, each with how well it gives the device's logits, the best first.
fn ranked(lab: &Lab<Option<Twist>>, twists: impl Iterator<Item = Twist>) -> Vec<(f64, Twist)> {
    let twists: Vec<Option<Twist>> = twists.map(Some).collect();
    let each = lab.measure_all(&twists).into_iter().zip(twists);
    let mut ranked: Vec<(f64, Twist)> =
        each.filter_map(|(judgement, twist)| Some((judgement?.sqnr_db, twist?))).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    ranked
}

/// A scaling with the factor that fits best, for the prompt's entries and for all. Any other twist as it is.
fn refined(lab: &Lab<Option<Twist>>, twist: Twist) -> Vec<Twist> {
    let Change::Scaled { operands, mut factor, .. } = twist.change else { return vec![twist] };
    let with =
        |factor: f64, only_prompt| Twist { change: Change::Scaled { operands, factor, only_prompt }, ..twist.clone() };
    let mut ratio = 2f64;
    for _ in 0..REFINEMENTS {
        let tried = ranked(lab, [factor, factor * ratio, factor / ratio].into_iter().map(|factor| with(factor, true)));
        if let Some((_, Twist { change: Change::Scaled { factor: best, .. }, .. })) = tried.first() {
            factor = *best;
        }
        ratio = ratio.sqrt();
    }
    vec![with(factor, true), with(factor, false)]
}

impl Session<'_> {
    /// `dumped` has the logits that the device saved.
    pub(super) fn explaining_twist(&self, dumped: &Logits) -> Result<Option<Explanation>> {
        let positions: Vec<usize> =
            dumped.range(self.prompt_len..).take(STEPS).map(|(position, _)| *position).collect();
        let (mut memory, mut steps) = (Memory::default(), Vec::new());
        let run = |call: &mut Call| Ok(call.phase.program.run(&call.inputs)?);
        self.driver.feed(self.tokens, 0..self.prompt_len, true, &mut memory, &mut |call| run(call))?;
        let (after_prompt, end) = (&memory.clone(), positions.last().map_or(0, |last| last + 1));
        self.driver.feed(self.tokens, self.prompt_len..end, false, &mut memory, &mut |call| {
            let outputs = run(call)?;
            for (position, own) in call.logits(&outputs[call.phase.ports.logits]) {
                steps.extend(dumped.get(&position).map(|got| (call.clone(), compare_output(got, &own).sqnr_db())));
            }
            Ok(outputs)
        })?;
        // The earliest step that is about as bad as the worst has the fewest echoes of the steps before it.
        let bar = steps.iter().map(|(_, db)| db + ABOUT_AS_BAD_DB).fold(FLOAT32_PAIR_DB, f64::min);
        let Some((call, _)) = steps.iter().find(|(_, db)| *db < bar) else { return Ok(None) };
        self.job.progress.start("trying faults", None);
        let at_step = Twisting { session: self, after_prompt, positions: vec![call.positions.start], step: Some(call) };
        let over_steps = Twisting { positions, step: None, ..at_step };
        let (labs, all) =
            ([over_steps.lab(dumped), at_step.lab(dumped)], Vec::from_iter(0..self.driver.decode.sites.len()));
        let twists = changes(self.prompt_len).into_iter().filter(|_| !all.is_empty()).flat_map(|change| {
            let alone =
                all.iter().filter(move |_| !matches!(change, Change::Positions { .. })).map(|&layer| vec![layer]);
            alone.chain([all.clone()]).map(move |layers| Twist { layers, change })
        });
        let finalists =
            ranked(&labs[1], twists).into_iter().take(FINALISTS).flat_map(|(_, twist)| refined(&labs[1], twist));
        let judge = |twist: Twist| {
            let both = |lab: &Lab<_>| Some([lab.measure(&None)?.sqnr_db, lab.measure(&Some(twist.clone()))?.sqnr_db]);
            let figures = [both(&labs[0])?, both(&labs[1])?];
            let gain = if matches!(twist.change, Change::Scaled { .. }) { FITTED_GAIN_DB } else { GAIN_DB };
            let sqnr_db = figures.into_iter().find(|&[before, after]| after > AGREES_DB.max(before + gain))?;
            let merit: f64 = figures.iter().map(|[_, after]| after.min(EXACT_DB)).sum();
            Some((merit, Explanation { twist, position: call.positions.start, sqnr_db }))
        };
        let best = finalists.filter_map(judge).reduce(|best, next| if next.0 > best.0 { next } else { best });
        Ok(best.map(|(_, explanation)| explanation))
    }
}
