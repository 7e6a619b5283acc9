//! Tries a draft of a recipe on samples.

use std::cell::RefCell;

use driftscope_graph::{Graph, Op, Tensor};
use driftscope_reference::Program;
use driftscope_targets::{Flow, Lowered, Recipe, Scales, Target};

use crate::diff::{Job, calibrated};
use crate::lockstep::Baseline;
use crate::quality::{OutputRow, Quality};
use crate::{Result, SampleSource};

/// Lines of a recipe, and why they are there.
#[derive(Clone, Debug)]
pub struct Entry {
    pub reason: String,
    pub lines: String,
}

/// What is added to the user's own recipe.
#[derive(Clone, Default)]
pub struct Draft {
    pub entries: Vec<Entry>,
    pub scales: Scales,
}

impl Draft {
    pub(super) fn with(&self, reason: impl Into<String>, lines: impl Into<String>) -> Self {
        let mut draft = self.clone();
        draft.entries.push(Entry { reason: reason.into(), lines: lines.into() });
        draft
    }

    pub(super) fn after(&self, own: &Recipe) -> Result<Recipe> {
        let add = |recipe: Recipe, entry: &Entry| {
            Ok(recipe.followed_by(&Recipe::parse(&format!("version = 1\n{}", entry.lines))?))
        };
        let recipe: Result<Recipe> = self.entries.iter().try_fold(own.clone(), add);
        Ok(recipe?.with_scales(self.scales.clone()))
    }
}

/// Some of the samples of a source.
pub struct Subset<'a>(pub &'a dyn SampleSource, pub Vec<usize>);

impl SampleSource for Subset<'_> {
    fn count(&self) -> usize {
        self.1.len()
    }

    fn load(&self, index: usize) -> Result<Vec<Tensor>> {
        self.0.load(self.1[index])
    }
}

/// Inputs, with the right outputs for them.
pub type Probes = Vec<(Vec<Tensor>, Vec<Tensor>)>;

#[derive(Clone, Copy)]
pub struct Score {
    pub quality: Quality,
    /// The KL divergence or the share of noise, whichever the goal is about. Errors add up in it.
    pub loss: f64,
    pub bits: f64,
    pub refused: usize,
}

pub fn refused(lowered: &Lowered) -> usize {
    lowered.refused.iter().filter(|refusal| refusal.is_fatal()).map(|refusal| refusal.nodes.len()).sum()
}

/// The number of weights, and their mean bits.
pub fn weight_bits(fake_quant: &Graph, float_bits: u32) -> (f64, f64) {
    let fixed = fake_quant.fixed_values();
    let layers = fake_quant.nodes().filter(|(_, node)| node.op.has_weights() && fixed[node.inputs[1].index()]);
    let (count, bits) = layers.fold((0.0, 0.0), |(count, total), (_, node)| {
        let size = fake_quant[node.inputs[1]].shape().unwrap_or_default().iter().product::<usize>() as f64;
        let mut sources =
            std::iter::successors(Some(&fake_quant[node.inputs[1]]), |own| Some(&fake_quant[*own.inputs.first()?]));
        let bits = sources.find_map(|own| match &own.op {
            Op::Dequantize(encoding) => Some(encoding.bits()),
            Op::RoundTo(_) => Some(16),
            _ => None,
        });
        (count + size, total + size * f64::from(bits.unwrap_or(float_bits)))
    });
    (count, if count > 0.0 { bits / count } else { 0.0 })
}

pub struct Bench<'a> {
    pub job: &'a Job<'a>,
    pub target: Target,
    pub baseline: Baseline,
    pub calibration: Subset<'a>,
    pub judges_kl: bool,
    /// Each calibration serves every recipe with the same masks and observers.
    pub flows: RefCell<Vec<Flow>>,
}

impl Bench<'_> {
    pub fn probes(&self, samples: &dyn SampleSource, most: usize) -> Result<Probes> {
        let probe =
            |index| samples.load(index).and_then(|inputs| Ok((inputs.clone(), self.baseline.program.run(&inputs)?)));
        (0..samples.count().min(most)).map(probe).collect()
    }

    /// Leaves the flow that it used last in `flows`.
    pub fn lower(&self, draft: &Draft) -> Result<Lowered> {
        const KEPT: usize = 3;
        let (recipe, mut flows) = (draft.after(self.job.recipe)?, self.flows.borrow_mut());
        if let Some((at, lowered)) =
            (0..flows.len()).find_map(|at| Some((at, flows[at].lower_again(self.job.graph, &recipe)?)))
        {
            flows[at..].rotate_left(1);
            return Ok(lowered?);
        }
        let flow = calibrated(self.job.graph, self.target, &recipe, &self.calibration, &())?;
        let (lowered, stale) = (flow.lower()?, flows.len().saturating_sub(KEPT - 1));
        flows.drain(..stale);
        flows.push(flow);
        Ok(lowered)
    }

    /// Takes each probe's right outputs and a candidate's.
    pub fn judge<'t>(&self, results: impl IntoIterator<Item = (&'t [Tensor], Vec<Tensor>)>) -> (Quality, f64) {
        let outputs = self.baseline.graph().outputs.iter();
        let mut rows: Vec<OutputRow> =
            outputs.map(|output| OutputRow::new(&output.name, &self.baseline, output.value)).collect();
        for (expected, got) in results {
            rows.iter_mut().zip(expected).zip(got).for_each(|((row, expected), got)| _ = row.add(expected, &got));
        }
        let limits = self.job.thresholds.limits(self.target.float_type());
        let each: Vec<Quality> = rows.chunks(1).map(|row| Quality::of(row, limits)).collect();
        let sqnr_db = each.iter().map(|own| own.sqnr_db).fold(f64::INFINITY, f64::min);
        let kl = each
            .iter()
            .filter_map(|own| own.kl)
            .map(|kl| if kl.is_nan() { f64::INFINITY } else { kl })
            .reduce(f64::max);
        self.job.progress.advance();
        (
            Quality { sqnr_db, kl, ..Quality::of(&rows, limits) },
            kl.filter(|_| self.judges_kl).unwrap_or(10f64.powf(-sqnr_db / 10.0)),
        )
    }

    /// A graph that cannot run, as after an index that is out of range, is as bad as can be.
    pub fn run(&self, graph: Graph, probes: &Probes) -> (Quality, f64) {
        let program = Program::new(graph);
        let results: Option<Vec<_>> =
            probes.iter().map(|(inputs, expected)| Some((&expected[..], program.run(inputs).ok()?))).collect();
        results.map_or((Quality::RUINED, f64::INFINITY), |results| self.judge(results))
    }

    pub fn score(&self, draft: &Draft, probes: &Probes) -> Result<Score> {
        let lowered = self.lower(draft)?;
        let (quality, loss) = self.run(lowered.graph(), probes);
        Ok(Score { quality, loss, bits: weight_bits(&lowered.fake_quant(), 32).1, refused: refused(&lowered) })
    }
}
