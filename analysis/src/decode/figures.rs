//! The figures of one candidate: its logits by step, and its caches by layer, head and position.

use driftscope_graph::{Tensor, ValueId};
use driftscope_measures::judgement::{Judgement, compare_output};
use driftscope_measures::logits::Agreement;
use driftscope_measures::{Meaning, OutputRow};
use driftscope_reference::Run;

use super::Session;
use super::classify::copies;
use super::driver::{Call, Memory};
use super::faults::Place;
use super::sites::{joined, picked};
use super::truth::{Logits, stacked};
use crate::Number;
use crate::align::Pair;
use crate::comparison::tensor_row;
use crate::lockstep::Row;
use crate::report::{CacheError, Comparison, DecodeRun, Found, OutputKind, Role, Scale, Step};

/// A cache, with what it should hold and what it does, both as `[heads, positions, width]`.
pub struct CachePair {
    value: ValueId,
    layer: usize,
    holds_keys: bool,
    tensors: [Tensor; 2],
}

impl Session<'_> {
    /// An output of logits, with no position yet.
    pub(super) fn logits_row(&self, name: &str) -> OutputRow {
        let value = self.driver.decode.graph().outputs[self.driver.logits()].value;
        OutputRow::new(name, value, Meaning::of_kind(OutputKind::Logits), self.limits)
    }

    /// The outputs that are judged, each with its positions: the decoded ones, and those of the prompt.
    pub(super) fn parts(&self, logits: &Logits) -> Vec<(OutputRow, Vec<usize>)> {
        let known = logits.keys().copied().filter(|position| self.truth.logits.contains_key(position));
        let (prompt, decoded): (Vec<_>, Vec<_>) = known.partition(|&position| position < self.prompt_len);
        let parts = [("logits", decoded), ("prompt logits", prompt)].into_iter().filter(|(_, own)| !own.is_empty());
        parts.map(|(name, positions)| (self.logits_row(name), positions)).collect()
    }

    fn outputs(&self, logits: &Logits) -> Vec<OutputRow> {
        let filled = |(mut row, positions): (OutputRow, Vec<usize>)| {
            row.add(&stacked(&self.truth.logits, &positions).into(), &stacked(logits, &positions));
            row
        };
        self.parts(logits).into_iter().map(filled).collect()
    }

    pub(super) fn judgement(&self, logits: &Logits) -> Judgement {
        Judgement::of(&self.outputs(logits), self.limits)
    }

    /// Over the positions that `among` has too, so that two perplexities can be compared.
    pub(super) fn perplexity(&self, logits: &Logits, among: &Logits) -> Number {
        let surprise = |(position, logits): (&usize, &Tensor)| {
            let scores = logits.values::<f64>();
            let (own, peak) = (
                scores.get(usize::try_from(*self.tokens.get(position + 1)?).ok()?)?,
                scores.iter().copied().fold(f64::NEG_INFINITY, f64::max),
            );
            Some(peak + scores.iter().map(|score| (score - peak).exp()).sum::<f64>().ln() - own)
        };
        let all: Vec<f64> =
            logits.iter().filter(|(position, _)| among.contains_key(position)).filter_map(surprise).collect();
        Number((all.iter().sum::<f64>() / all.len() as f64).exp())
    }

    /// The caches as the attentions read them in the last call.
    pub(super) fn caches_as_read(&self, call: &Call) -> Vec<CachePair> {
        let (sites, fresh) = (&call.phase.sites, Run::new(&call.phase.program, &call.inputs));
        let mut run = fresh.clone();
        for site in sites.iter() {
            site.watch(&mut run);
        }
        let mut pairs = Vec::new();
        for (layer, (site, right)) in
            sites.iter().zip(&self.truth.layers).enumerate().filter(|_| sites.len() == self.truth.layers.len())
        {
            let Some(view) = site.view(&mut run, &fresh) else { continue };
            let slots = right.slots(call, &view);
            // What a ring has dropped is not read, so it counts as right.
            let kept = |entry: usize| slots[entry].unwrap_or(view.keys.shape()[1] + entry);
            for (operand, right, seen) in [(1, &right.keys, &view.keys), (2, &right.values, &view.values)] {
                let heads = || (0..right.shape()[0]).step_by(copies(right));
                let both = picked(right, 0, heads()).zip(
                    joined(&[seen.clone(), right.clone()], 1)
                        .and_then(|both| picked(&picked(&both, 0, heads())?, 1, (0..slots.len()).map(kept))),
                );
                let value = site.cache(call.phase.graph(), operand).unwrap_or(site.operands[operand]);
                pairs.extend(both.filter(|(right, seen)| right.shape() == seen.shape()).map(|both| CachePair {
                    value,
                    layer,
                    holds_keys: operand == 1,
                    tensors: both.into(),
                }));
            }
        }
        pairs
    }

    /// A target's caches against those of the float run.
    pub(super) fn caches_as_held(&self, float: &Memory, own: &Memory) -> Vec<CachePair> {
        let (decode, layers) = (self.driver.decode, self.caches_by_layer());
        let pair = |(layer, part, index): (usize, usize, usize)| {
            let (cache, axis) = (&decode.ports.caches[index], decode.ports.caches[index].axis?);
            let arranged = |memory: &Memory| {
                let tensor = memory.caches.get(index)?.as_ref()?;
                // Of the other axes, the shortest that is not 1 has the heads.
                let mut order: Vec<usize> = (0..tensor.rank()).filter(|&at| at != axis).collect();
                order.sort_by_key(|&at| tensor.shape()[at]);
                order.insert(order.len().checked_sub(1)?, axis);
                let (moved, length) = (tensor.permuted(&order).ok()?, tensor.shape()[axis]);
                let width = moved.shape()[order.len() - 1];
                picked(
                    &moved.reshaped([moved.len().checked_div(length * width)?, length, width]).ok()?,
                    1,
                    0..length.min(self.tokens.len()),
                )
            };
            Some(CachePair {
                value: decode.graph().inputs[cache.input?].value,
                layer,
                holds_keys: part == 0,
                tensors: [arranged(float)?, arranged(own)?],
            })
        };
        layers.iter().flat_map(|&(layer, both)| [0, 1].map(|part| (layer, part, both[part]))).filter_map(pair).collect()
    }

    pub(super) fn figures(
        &self,
        label: &str,
        role: Role,
        logits: &Logits,
        caches: &[CachePair],
    ) -> (Comparison, DecodeRun) {
        let step = |(&position, got): (&usize, &Tensor)| {
            let (right, mut agreement) =
                (self.truth.logits.get(&position).filter(|right| right.shape() == got.shape())?, Agreement::default());
            agreement.add(right, got, 0);
            Some(Step {
                position,
                sqnr_db: Number(compare_output(right, got).sqnr_db()),
                kl: Number(agreement.kl()?),
                same_top1: agreement.top1()? > 0.5,
            })
        };
        let error = |cache: &CachePair| {
            let [right, seen] = &cache.tensors;
            let along = |axis: usize| {
                (0..right.shape()[axis])
                    .filter_map(|at| {
                        Some(Number(compare_output(&picked(right, axis, [at])?, &picked(seen, axis, [at])?).sqnr_db()))
                    })
                    .collect()
            };
            let name = self.names.graph()[cache.value].label().to_owned();
            CacheError {
                name,
                layer: self.layer_number(Place::Attention(cache.layer)),
                holds_keys: cache.holds_keys,
                sqnr_db_by_head: along(0),
                sqnr_db_by_position: along(1),
            }
        };
        let row = |cache: &CachePair| {
            let pair = Pair {
                baseline: cache.value,
                candidate: cache.value,
                encoding: None,
                scale: Scale::Stored,
                layout: crate::align::Layout::Same,
                found: Found::Topology,
            };
            let mut row = Row::new(&pair, self.names.graph()[cache.value].label());
            row.local = row.add(self.names, &cache.tensors[0], &cache.tensors[1]);
            let module = self.names.graph()[self.driver.decode.sites[cache.layer].output].origin.module.clone();
            crate::report::TensorRow {
                module,
                stored: false,
                fingerprint: Some(Default::default()),
                ..tensor_row(self.names, &row)
            }
        };
        let comparison = Comparison {
            baseline: self.names.label.clone(),
            candidate: label.to_owned(),
            target: None,
            role,
            flow: None,
            previous: None,
            glimpses: Vec::new(),
            outputs: self.outputs(logits).iter().map(|output| output.report(&|_| "the steps".to_owned())).collect(),
            task: None,
            worst_samples: Vec::new(),
            tensors: caches.iter().map(row).collect(),
            unaligned: Vec::new(),
        };
        let run = DecodeRun {
            candidate: label.to_owned(),
            steps: logits.iter().filter_map(step).collect(),
            caches: caches.iter().map(error).collect(),
            perplexity: self.perplexity(logits, &self.truth.logits),
            truth_perplexity: Some(self.perplexity(&self.truth.logits, logits)),
            generated: None,
        };
        (comparison, run)
    }
}
