//! What the user asks for.

use std::collections::BTreeMap;

use driftscope_graph::Graph;
use driftscope_measures::judgement::Thresholds;
use driftscope_targets::{Flow, Recipe, Target};

use crate::report::OutputKind;
use crate::{Progress, Result, SampleSource};

/// Many kernels are too short to share between cores, and each sample takes its own memory.
const CALIBRATED_TOGETHER: usize = 2;

#[derive(Clone, Copy)]
pub struct Job<'a> {
    /// What to call the artifact.
    pub name: &'a str,
    pub graph: &'a Graph,
    pub targets: &'a [Target],
    pub recipe: &'a Recipe,
    pub inputs: &'a dyn SampleSource,
    /// Without these, the inputs calibrate.
    pub calibration: Option<&'a dyn SampleSource>,
    pub thresholds: Thresholds,
    /// By name, where they overrule what is inferred.
    pub output_kinds: &'a BTreeMap<String, OutputKind>,
    /// Whether to run experiments that weigh the findings and try their fixes.
    pub diagnose: bool,
    /// Whether fixes must keep every node on the target.
    pub no_float: bool,
    /// Whether fixes may change the model in ways that keep its float function.
    pub transforms: bool,
    pub purpose: Purpose,
    pub progress: &'a dyn Progress,
}

impl<'a> Job<'a> {
    pub(crate) fn calibration_samples(&self) -> &'a dyn SampleSource {
        self.calibration.unwrap_or(self.inputs)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Diff,
    /// Also finds the fewest nodes that explain each failure.
    Bisect,
    /// Also takes each layer's fingerprint.
    Gate,
}

/// The flow to a target, calibrated if it needs to be.
pub fn calibrated(
    graph: &Graph,
    target: Target,
    recipe: &Recipe,
    samples: &dyn SampleSource,
    progress: &dyn Progress,
) -> Result<Flow> {
    calibrate(Flow::new(graph, target, recipe)?, samples, progress)
}

pub fn calibrate(mut flow: Flow, samples: &dyn SampleSource, progress: &dyn Progress) -> Result<Flow> {
    if flow.needs_calibration() {
        progress.start(&format!("calibrating {}", flow.target), Some(samples.count()));
        for batch in Vec::from_iter(0..samples.count()).chunks(CALIBRATED_TOGETHER) {
            flow.observe(&batch.iter().map(|&sample| samples.load(sample)).collect::<Result<Vec<_>>>()?)?;
            for _ in batch.iter() {
                progress.advance();
            }
        }
    }
    Ok(flow)
}
