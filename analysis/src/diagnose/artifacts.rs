//! Findings on a second artifact or a dump, from the local errors of the aligned tensors.

use driftscope_graph::{Graph, Op, Tensor, ValueId};
use driftscope_reference::{Program, Run, quantize};

use super::explain::describe;
use super::suspect::{Remedy, Suspect, Verdict};
use crate::align::{Feed, real};
use crate::lockstep::{Baseline, Measurement, Row, compare_output};
use crate::report::{Finding, Kind};
use crate::{Result, figure};

/// The most rows that are tried.
const TRIED: usize = 12;

pub struct Rival<'a> {
    pub label: &'a str,
    pub baseline: &'a Baseline,
    pub measurement: &'a Measurement,
    /// The candidate and a sample, where experiments can be run.
    pub lab: Option<(&'a Program, &'a Feed, &'a [Tensor])>,
    pub is_quantized: bool,
}

pub fn is_quantized(graph: &Graph) -> bool {
    graph
        .nodes()
        .any(|(_, node)| matches!(node.op, Op::Quantize(_) | Op::Dequantize(_) | Op::IntProduct(_) | Op::Rescale(_)))
}

impl Rival<'_> {
    /// The baseline's worst output when it takes this one tensor from the candidate, computed there from right inputs.
    fn alone(&self, row: &Row) -> Result<Option<f64>> {
        let Some((candidate, feed, inputs)) = self.lab else { return Ok(None) };
        let (program, graph) = (&self.baseline.program, self.baseline.graph());
        let (mut truth, mut steered) = (Run::new(program, inputs), Run::new(candidate, &feed.apply(inputs)));
        let earlier: Vec<&Row> = self
            .measurement
            .rows
            .iter()
            .filter(|other| other.pair.candidate < row.pair.candidate && !candidate.is_fixed(other.pair.candidate))
            .collect();
        earlier.iter().for_each(|other| (truth.watch(other.pair.baseline), steered.watch(other.pair.candidate)).0);
        truth.watch(row.pair.baseline);
        for Row { pair, .. } in earlier {
            let (expected, own) =
                (real(graph, pair.baseline, truth.take(pair.baseline)?), steered.take(pair.candidate)?);
            pair.substitute(&expected, own.shape(), own.dtype())
                .into_iter()
                .for_each(|tensor| steered.replace(pair.candidate, tensor));
        }
        let (right, node) = (truth.take(row.pair.baseline)?, &graph[row.pair.baseline]);
        let wrong = row.pair.comparable(steered.evaluate(row.pair.candidate)?, right.shape());
        let mut altered = Run::new(program, inputs);
        altered.replace(
            row.pair.baseline,
            node.encoding
                .as_ref()
                .and_then(|encoding| quantize(&wrong, encoding).ok())
                .unwrap_or(wrong)
                .cast(node.dtype),
        );
        let Ok(outputs) = altered.outputs() else { return Ok(Some(f64::NEG_INFINITY)) };
        Ok(truth
            .outputs()?
            .iter()
            .zip(&outputs)
            .map(|(expected, got)| compare_output(expected, got).sqnr_db())
            .reduce(f64::min))
    }

    /// The nearest aligned tensors that a value is computed from.
    fn sources(&self, value: ValueId) -> Vec<&Row> {
        let (graph, mut found, mut seen) = (self.baseline.graph(), Vec::new(), vec![value]);
        let mut pending = graph[value].inputs.clone();
        while let Some(next) = pending.pop().filter(|_| seen.len() < 256) {
            match self.measurement.rows.iter().find(|row| row.pair.baseline == next) {
                _ if seen.contains(&next) => continue,
                Some(row) => found.push(row),
                None => pending.extend(&graph[next].inputs),
            }
            seen.push(next);
        }
        found
    }

    fn explain(&self, row: &Row) -> Suspect {
        let origin = &self.baseline.graph()[row.pair.baseline].origin;
        let (what, local, stats) = (describe(origin), row.local.sqnr_db(), &row.accumulated);
        let stored = self
            .sources(row.pair.baseline)
            .into_iter()
            .filter(|source| self.baseline.program.is_fixed(source.pair.baseline));
        let weight = stored
            .min_by(|a, b| a.local.sqnr_db().total_cmp(&b.local.sqnr_db()))
            .filter(|weight| weight.local.sqnr_db() < 20.0);
        let encoding =
            row.pair.encoding.as_deref().filter(|encoding| {
                encoding.is_per_tensor() && self.baseline.graph()[row.pair.baseline].encoding.is_none()
            });
        let (kind, summary, advice) = match (&row.misread, weight, encoding) {
            (Some(order), ..) => (
                Kind::Layout,
                format!(
                    "{what} has the right values in another order: its axes are taken as {order:?}. What reads it gets them scrambled."
                ),
                "Make both sides agree on the order of this tensor's axes.",
            ),
            _ if row.local.candidate.nonfinite() > row.local.baseline.nonfinite() => (
                Kind::Nonfinite,
                format!(
                    "{what} gives NaN or infinity in the candidate, from inputs for which the baseline's result is finite."
                ),
                "Look for a guard or a wider type that the conversion dropped here.",
            ),
            (_, Some(weight), _) => {
                let (name, sqnr_db) = (self.baseline.graph()[weight.pair.baseline].label(), weight.local.sqnr_db());
                let order = weight.misread.as_ref().map_or(String::new(), |order| {
                    format!(" It is the baseline's with its axes in the order {order:?}.")
                });
                let is_coded = self.lab.is_some_and(|(candidate, ..)| {
                    matches!(candidate.graph()[weight.pair.candidate].op, Op::Dequantize(_) | Op::Quantize(_))
                }) && order.is_empty();
                let (kind, advice) = if is_coded {
                    (Kind::WeightPrecision, "Quantize this constant with more bits, more scales or a smaller range.")
                } else {
                    (Kind::WeightMismatch, "Convert the model again, and check this constant.")
                };
                (
                    kind,
                    format!("{what} reads `{name}`, which agrees with the baseline's to only {sqnr_db:.1} dB.{order}"),
                    advice,
                )
            }
            (_, _, Some(encoding)) if stats.clipping_db() < local + 3.0 => {
                let [min, max, low, high] =
                    [stats.baseline.min.into(), stats.baseline.max.into(), encoding.range(0).0, encoding.range(0).1]
                        .map(figure);
                (
                    Kind::Saturation,
                    format!("{what} runs from {min} to {max}, but its encoding covers only {low} to {high}."),
                    "Calibrate on data like the inputs.",
                )
            }
            (_, _, Some(encoding)) if row.local.max_abs <= 2.0 * encoding.scale() => (
                Kind::RangeCollapse,
                format!(
                    "{what} is encoded in steps of {}, which is too coarse for most of its values.",
                    figure(encoding.scale())
                ),
                "Narrow this tensor's range, or give it more bits.",
            ),
            _ => {
                let hedge = if self.is_quantized {
                    " The cause may be the operator, or the encoding of one of its inputs."
                } else {
                    ""
                };
                (
                    Kind::OpMismatch,
                    format!(
                        "Given the same inputs, {what} and the candidate's `{}` agree to only {local:.1} dB.{hedge}",
                        row.candidate_name
                    ),
                    "Compare this operator's arguments on both sides.",
                )
            }
        };
        Suspect::new(kind, vec![origin.clone()], summary)
            .with_figure("local_sqnr_db", local)
            .remedy(Remedy::Advice(advice.to_owned()))
    }

    /// Each finding, with the SQNR that its cause alone would leave.
    pub fn findings(&self) -> Result<Vec<(Finding, f64)>> {
        let (threshold, sqnr_db) = (if self.is_quantized { 15.0 } else { 30.0 }, self.measurement.sqnr_db());
        let is_damaged = sqnr_db < threshold || self.measurement.outputs.is_empty();
        let is_suspect = |row: &&Row| {
            let limit = if is_damaged && self.lab.is_some() { 60.0 } else { threshold };
            row.local.sqnr_db() < limit
                && !self.baseline.program.is_fixed(row.pair.baseline)
                && (is_damaged || !self.is_quantized)
        };
        let mut rows: Vec<&Row> = self.measurement.rows.iter().filter(is_suspect).collect();
        rows.sort_by(|a, b| a.local.sqnr_db().total_cmp(&b.local.sqnr_db()));
        rows.truncate(TRIED);
        rows.sort_by_key(|row| row.pair.baseline);
        let (mut findings, mut blamed) = (Vec::new(), Vec::new());
        for row in rows {
            let alone = if is_damaged { self.alone(row)? } else { None };
            // A tensor's encoding also spoils the nodes that read it, which is no second cause.
            let follows = self.is_quantized
                && self.sources(row.pair.baseline).iter().any(|source| blamed.contains(&source.pair.baseline));
            if follows || alone.is_some_and(|alone| alone >= threshold) {
                blamed.extend(follows.then_some(row.pair.baseline));
                continue;
            }
            blamed.push(row.pair.baseline);
            let mut suspect = self.explain(row).judged(if is_damaged { Verdict::Guilty } else { Verdict::Open });
            alone.into_iter().for_each(|alone| suspect.record_alone(alone));
            let (finding, _) = suspect.into_finding(self.label);
            findings.push((
                Finding { candidate_node: row.candidate_name.clone(), ..finding },
                alone.unwrap_or(row.local.sqnr_db()),
            ));
        }
        if sqnr_db < threshold && findings.is_empty() {
            let graph = self.baseline.graph();
            let summary = format!(
                "The output has only {sqnr_db:.1} dB, and no aligned node does that damage alone. Many small errors add up, or the cause is in a node that is not aligned."
            );
            let suspect = Suspect::new(Kind::Noise, vec![graph[graph.outputs[0].value].origin.clone()], summary)
                .judged(Verdict::Guilty);
            findings.push(
                suspect
                    .remedy(Remedy::Advice("Look at the worst layers, and at what is not aligned.".to_owned()))
                    .into_finding(self.label),
            );
        }
        Ok(findings)
    }
}
