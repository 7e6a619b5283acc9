//! What the logits, each attention and each mixer should be at every position.

use std::collections::BTreeMap;

use driftscope_graph::{DType, Tensor, ValueId};
use driftscope_reference::Run;

use super::driver::{Call, Driver, Memory};
use super::io::Io;
use super::phase::Phase;
use super::sites::{View, following, joined, picked};
use super::slots::Slots;
use crate::Result;

/// What one position attends to. An entry is an earlier position, or for a cross-attention one of the encoder's.
#[derive(Clone, Default)]
pub struct Row {
    pub visible: Vec<bool>,
    /// By head and entry. Empty if the scores get none.
    pub bias: Vec<f32>,
}

impl Row {
    pub fn of(view: &View, row: usize, slots: &[Option<usize>]) -> Self {
        let is_shown = |slot: &Option<usize>| slot.is_some_and(|slot| view.visible[row].get(slot) == Some(&true));
        let (visible, mut bias) = (Vec::from_iter(slots.iter().map(is_shown)), Vec::new());
        for all in view.bias.iter().map(Tensor::bits::<f32>) {
            for line in all.chunks(view.keys.shape()[1]).skip(row).step_by(view.visible.len()) {
                bias.extend(slots.iter().map(|slot| slot.filter(|_| is_shown(slot)).map_or(0.0, |slot| line[slot])));
            }
        }
        Self { visible, bias }
    }

    pub fn entries(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.visible.len()).filter(|&entry| self.visible[entry])
    }
}

/// The tensors are `[heads, positions or entries, width]`.
pub struct Layer {
    pub query: Tensor,
    pub keys: Tensor,
    pub values: Tensor,
    pub output: Tensor,
    /// By position.
    pub rows: Vec<Row>,
    pub is_cross: bool,
}

impl Layer {
    /// Where a call's attention should have each entry.
    pub fn slots(&self, call: &Call, view: &View) -> Slots {
        match self.is_cross {
            true => (0..self.keys.shape()[1]).map(|entry| (entry < view.keys.shape()[1]).then_some(entry)).collect(),
            false => call.slots(view, Some(&self.keys)),
        }
    }

    /// How many of the latest tokens it sees, if by the last position it has lost sight of the first.
    pub fn window(&self) -> Option<usize> {
        self.rows.last().filter(|last| !self.is_cross && !last.visible[0]).map(|last| last.entries().count())
    }

    /// With the positions of one more call.
    fn extended(known: Option<Self>, call: &Call, view: &View, output: &Tensor, is_cross: bool) -> Option<Self> {
        let (rows, count) = (0..call.positions.len(), view.keys.shape()[1]);
        let slots = if is_cross {
            (0..count).map(Some).collect()
        } else {
            call.slots(view, known.as_ref().map(|own| &own.keys))
        };
        let new: Vec<usize> =
            slots[if is_cross { 0 } else { call.positions.start }..].iter().copied().collect::<Option<_>>()?;
        let row =
            |row: usize| Row::of(view, row, &slots[..if is_cross { count } else { call.positions.start + row + 1 }]);
        let own = Self {
            query: picked(&view.query, 1, rows.clone())?,
            keys: picked(&view.keys, 1, new.clone())?,
            values: picked(&view.values, 1, new)?,
            output: picked(&by_head(output, view.query.shape()[0])?, 1, rows.clone())?,
            rows: rows.map(row).collect(),
            is_cross,
        };
        let Some(mut known) = known else { return Some(own) };
        if !is_cross {
            (known.keys, known.values) = (joined(&[known.keys, own.keys], 1)?, joined(&[known.values, own.values], 1)?);
        }
        (known.query, known.output) = (joined(&[known.query, own.query], 1)?, joined(&[known.output, own.output], 1)?);
        known.rows.extend(own.rows);
        Some(known)
    }
}

/// By position.
pub type Logits = BTreeMap<usize, Tensor>;

/// `[positions, classes]`, or nothing if one is missing or has other classes.
pub fn stacked(logits: &Logits, positions: &[usize]) -> Tensor {
    let row = |position| logits.get(position).and_then(|row| row.reshaped([1, row.len()]).ok());
    let rows: Option<Vec<Tensor>> = positions.iter().map(row).collect();
    rows.and_then(|rows| joined(&rows, 0)).unwrap_or(Tensor::vector(Vec::<f32>::new()))
}

pub struct Truth {
    pub logits: Logits,
    /// Empty if an attention could not be read.
    pub layers: Vec<Layer>,
    /// The result of each of the decode graph's mixers, as `[1, positions, features]`, where it could be found.
    pub mixed: Vec<Option<Tensor>>,
}

/// An attention's result as `[heads, rows, width]`.
pub fn by_head(output: &Tensor, heads: usize) -> Option<Tensor> {
    let width = *output.shape().last()?;
    output.reshaped([heads, output.len().checked_div(heads * width)?, width]).ok()
}

/// The logits of the graph over all the tokens, in as few calls as it allows.
pub fn logits(
    phase: &Phase,
    tokens: &[i64],
    io: &Io,
    run: &mut dyn FnMut(&Call) -> Result<Vec<Tensor>>,
) -> Result<Logits> {
    let (driver, mut logits) = (Driver { prefill: phase, decode: phase, io }, Logits::new());
    driver.feed(tokens, 0..tokens.len(), true, &mut Memory::default(), &mut |call| {
        let outputs = run(call)?;
        logits.extend(call.logits(&outputs));
        Ok(outputs)
    })?;
    Ok(logits)
}

impl Truth {
    /// `mixers` are the results to keep. A graph that gives only the last logits runs each prefix from `prompt_len` on.
    pub fn new(phase: &Phase, tokens: &[i64], prompt_len: usize, mixers: &[Option<ValueId>], io: &Io) -> Result<Self> {
        let follows = following(phase.graph(), phase.graph().inputs[phase.ports.tokens].value);
        let mut layers = Vec::from_iter(phase.sites.iter().map(|_| None));
        let mut mixed = vec![Vec::new(); mixers.len()];
        let mut all = logits(phase, tokens, io, &mut |call| {
            let fresh = Run::new(&phase.program, &call.inputs);
            let mut run = fresh.clone();
            for &result in mixers.iter().flatten() {
                run.watch(result);
            }
            for site in &phase.sites {
                site.watch(&mut run);
                run.watch(site.output);
            }
            for (site, layer) in phase.sites.iter().zip(&mut layers) {
                let (output, view, known) = (run.take(site.output)?, site.view(&mut run, &fresh), layer.take());
                let view = view.filter(|_| known.is_some() || call.positions.start == 0);
                let is_cross = !follows[site.operands[1].index()];
                *layer = view.and_then(|view| Layer::extended(known, call, &view, &output, is_cross));
            }
            for (result, parts) in mixers.iter().zip(&mut mixed) {
                let rows =
                    result.map(|own| run.take(own)).transpose()?.and_then(|own| by_head(&own.cast(DType::F32), 1));
                parts.extend(
                    rows.filter(|own| own.shape()[1] == call.rows)
                        .and_then(|own| picked(&own, 1, 0..call.positions.len())),
                );
            }
            Ok(run.outputs()?)
        })?;
        for end in prompt_len..tokens.len() {
            if !all.contains_key(&(end - 1)) && phase.capacity().0 == 1 {
                all.extend(logits(phase, &tokens[..end], io, &mut |call| call.run())?);
            }
        }
        let whole = |parts: &Vec<Tensor>| {
            (!parts.is_empty()).then(|| joined(parts, 1))?.filter(|own| own.shape()[1] == tokens.len())
        };
        let layers = layers.into_iter().collect::<Option<_>>().unwrap_or_default();
        Ok(Self { logits: all, layers, mixed: mixed.iter().map(whole).collect() })
    }
}
