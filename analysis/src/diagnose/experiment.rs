//! The same run with one thing changed.

use std::collections::HashSet;

use driftscope_graph::{Graph, Origin, Tensor};
use driftscope_reference::Program;
use driftscope_targets::Recipe;

use super::Case;
use super::suspect::Remedy;
use crate::Result;
use crate::diff::calibrated;
use crate::lockstep::compare_output;
use crate::metrics::Stats;

/// Experiments use only the samples with the worst outputs.
const PROBES: usize = 2;

pub struct Lab<'a> {
    pub case: &'a Case<'a>,
    /// Inputs, with the baseline's outputs for them.
    probes: Vec<(Vec<Tensor>, Vec<Tensor>)>,
    /// The unchanged target's SQNR on them.
    pub sqnr_db: f64,
}

impl<'a> Lab<'a> {
    pub fn new(case: &'a Case) -> Result<Self> {
        let by_sample = &case.measurement.sample_sqnr_db;
        let mut order: Vec<usize> = (0..by_sample.len()).collect();
        order.sort_by(|&a, &b| by_sample[a].total_cmp(&by_sample[b]));
        let probe = |&sample: &usize| {
            let inputs = case.job.inputs.load(sample)?;
            Ok((inputs.clone(), case.baseline.program.run(&inputs)?))
        };
        let mut lab = Self { case, probes: order.iter().take(PROBES).map(probe).collect::<Result<_>>()?, sqnr_db: 0.0 };
        lab.sqnr_db = if let [only] = by_sample[..] { only } else { lab.quality(case.graph.clone())? };
        Ok(lab)
    }

    pub fn worst_inputs(&self) -> &[Tensor] {
        &self.probes[0].0
    }

    /// The SQNR of the worst output.
    pub fn quality(&self, graph: Graph) -> Result<f64> {
        let (mut totals, program) = (vec![Stats::default(); graph.outputs.len()], Program::new(graph));
        for (inputs, expected) in &self.probes {
            for ((total, expected), got) in totals.iter_mut().zip(expected).zip(program.run(inputs)?) {
                total.merge(&compare_output(expected, &got));
            }
        }
        self.case.job.progress.advance();
        Ok(totals.iter().map(Stats::sqnr_db).fold(f64::INFINITY, f64::min))
    }

    /// With these nodes' tensors exact.
    pub fn without(&self, exact: &HashSet<String>) -> Result<f64> {
        if exact.is_empty() { Ok(self.sqnr_db) } else { self.quality(self.case.lowered.variant(exact, &|_| true)) }
    }

    /// The fake-quant or rounded graph with all tensors exact but these nodes'.
    pub fn isolated(&self, inexact: &HashSet<String>) -> Graph {
        let names = self.case.job.graph.nodes().map(|(_, node)| &node.origin.name);
        self.case.lowered.variant(&names.filter(|name| !inexact.contains(*name)).cloned().collect(), &|_| false)
    }

    pub fn only(&self, inexact: &HashSet<String>) -> Result<f64> {
        self.quality(self.isolated(inexact))
    }

    /// With the `exact` tensors exact, and integer arithmetic in the `chosen` nodes alone.
    pub fn in_integers(&self, exact: &HashSet<String>, chosen: &HashSet<String>) -> Result<f64> {
        self.quality(self.case.lowered.variant(exact, &|origin: &Origin| chosen.contains(&origin.name)))
    }

    /// With the remedy applied and the `exact` tensors exact. `None` if it cannot be tried, or the chip refuses it.
    pub fn remedied(&self, remedy: &Remedy, exact: &HashSet<String>) -> Result<Option<f64>> {
        let Case { job, target, flow, lowered, .. } = *self.case;
        let changed = match remedy {
            Remedy::Advice(_) => return Ok(None),
            Remedy::Recalibrate if job.calibration.is_none() || !flow.needs_calibration() => return Ok(None),
            Remedy::Recalibrate => calibrated(job.graph, target, job.recipe, job.inputs, &())?.lower()?,
            Remedy::Rule { lines, .. } => {
                let recipe = job.recipe.followed_by(&Recipe::parse(&format!("version = 1\n{lines}"))?);
                match flow.lower_again(job.graph, &recipe) {
                    Some(lowered) => lowered?,
                    None => {
                        calibrated(job.graph, target, &recipe, job.calibration.unwrap_or(job.inputs), &())?.lower()?
                    }
                }
            }
        };
        let refused = |lowered: &driftscope_targets::Lowered| {
            lowered.refused.iter().map(|refusal| refusal.nodes.len()).sum::<usize>()
        };
        if refused(&changed) > refused(lowered) {
            return Ok(None);
        }
        self.quality(changed.variant(exact, &|_| true)).map(Some)
    }
}
