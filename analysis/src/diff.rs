//! One artifact through its targets, stage by stage.

use driftscope_graph::Graph;
use driftscope_reference::Program;
use driftscope_targets::{Backend, Flow, Recipe, Target, float_baseline};

use crate::align::Alignment;
use crate::bisect::{Repro, bisect};
use crate::diagnose::{self, Case, Ranked};
use crate::hybrid::{Candidate, Hybrid};
use crate::lockstep::{Baseline, Measurement, Stage, measure};
use crate::quality::{Limits, Thresholds};
use crate::report::{Bisection, Comparison, JointFix, Report, Role, SCHEMA};
use crate::{Progress, Result, SampleSource, gate};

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
    /// Whether to run experiments that weigh the findings and try their fixes.
    pub diagnose: bool,
    pub purpose: Purpose,
    pub progress: &'a dyn Progress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Diff,
    /// Also finds the fewest nodes that explain each failure.
    Bisect,
    /// Also takes each layer's fingerprint.
    Gate,
}

/// A report as it grows, and what goes with it.
#[derive(Default)]
pub struct Outcome {
    pub(crate) comparisons: Vec<Comparison>,
    pub(crate) ranked: Vec<Ranked>,
    pub(crate) fixes: Vec<JointFix>,
    bisections: Vec<Bisection>,
    pub notes: Vec<String>,
    /// One for each bisection that found nodes.
    pub repros: Vec<Repro>,
}

impl Outcome {
    pub fn report(&self, job: &Job) -> Report {
        let (mut ranked, mut notes) = (self.ranked.clone(), Vec::new());
        ranked.sort_by(|(a, a_db), (b, b_db)| a.severity.cmp(&b.severity).then(a_db.total_cmp(b_db)));
        self.notes
            .iter()
            .chain(&job.recipe.note())
            .for_each(|note| notes.extend((!notes.contains(note)).then(|| note.clone())));
        Report {
            schema: SCHEMA,
            artifact: job.name.to_owned(),
            samples: job.inputs.count(),
            notes,
            comparisons: self.comparisons.clone(),
            findings: ranked.into_iter().map(|(finding, _)| finding).collect(),
            fixes: self.fixes.clone(),
            bisections: self.bisections.clone(),
            gate: None,
            decode: None,
            tune: None,
            mean_weight_bits: None,
            provenance: None,
        }
    }

    /// Adds a candidate's last comparison, and does for it what the job's purpose asks.
    pub(crate) fn conclude(&mut self, job: &Job, mut comparison: Comparison, subject: Subject) -> Result<()> {
        let Subject { baseline, candidate, measurement, limits } = subject;
        match job.purpose {
            Purpose::Diff => {}
            Purpose::Gate => gate::take_fingerprints(&mut comparison, baseline, &candidate, measurement),
            Purpose::Bisect => {
                job.progress.start(&format!("bisecting {}", comparison.candidate), None);
                let hybrid = Hybrid::new(baseline, candidate, measurement, job.inputs, limits, job.progress)?;
                let (bisection, repro) = bisect(&hybrid, &comparison.candidate, measurement)?;
                self.bisections.push(bisection);
                self.repros.extend(repro);
            }
        }
        self.comparisons.push(comparison);
        Ok(())
    }
}

/// A candidate that has been measured.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'a> {
    pub baseline: &'a Baseline,
    pub candidate: Candidate<'a>,
    pub measurement: &'a Measurement,
    pub limits: Limits,
}

/// The flow to a target, calibrated if it needs to be.
pub fn calibrated(
    graph: &Graph,
    target: Target,
    recipe: &Recipe,
    samples: &dyn SampleSource,
    progress: &dyn Progress,
) -> Result<Flow> {
    let mut flow = Flow::new(graph, target, recipe)?;
    if flow.needs_calibration() {
        progress.start(&format!("calibrating {target}"), Some(samples.count()));
        for sample in 0..samples.count() {
            flow.observe(&samples.load(sample)?)?;
            progress.advance();
        }
    }
    Ok(flow)
}

pub(crate) fn fake_quant_label(target: Target) -> String {
    Target { backend: Backend::FakeQuant, ..target }.to_string()
}

/// Compares the artifact in float with each stage of each of the job's targets.
pub fn diff(job: &Job, outcome: &mut Outcome) -> Result<()> {
    let baseline = Baseline::new("float:fp32", float_baseline(job.graph));
    job.targets.iter().try_for_each(|&target| diff_target(job, &baseline, target, outcome))
}

fn diff_target(job: &Job, baseline: &Baseline, target: Target, outcome: &mut Outcome) -> Result<()> {
    let flow = calibrated(job.graph, target, job.recipe, job.calibration.unwrap_or(job.inputs), job.progress)?;
    let notes = [
        (
            flow.needs_calibration() && job.calibration.is_none(),
            "The inputs also calibrate, which flatters the result; --calibrate gives other samples.",
        ),
        (
            flow.keeps_own_encodings(),
            "The model keeps its own encodings. The baseline is its graph with the activations left in float.",
        ),
    ];
    outcome.notes.extend(notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned()));
    let lowered = flow.lower()?;
    outcome.notes.extend(lowered.note().map(str::to_owned));
    let decomposed = flow.decomposed().map(|graph| Baseline::new("decomposed", graph.clone()));
    let (fake_quant, program) =
        (lowered.has_integer_stage().then(|| Program::new(lowered.fake_quant())), Program::new(lowered.graph()));
    let earlier = [
        decomposed.as_ref().map(|stage| (stage.label.clone(), Role::Decomposed, &stage.program)),
        fake_quant.as_ref().map(|stage| (fake_quant_label(target), Role::Fakequant, stage)),
    ];
    let labelled: Vec<_> =
        earlier.into_iter().flatten().chain([(target.to_string(), Role::Target, &program)]).collect();
    let aligned = |program| Stage {
        program,
        alignment: Alignment::by_name(baseline.graph(), Program::graph(program), &flow.dropped),
    };
    let mut stages: Vec<Stage> = labelled.iter().map(|&(.., program)| aligned(program)).collect();
    job.progress.start(&format!("comparing {target}"), Some(job.inputs.count()));
    let measurements = measure(baseline, decomposed.as_ref(), &stages, job.inputs, job.progress)?;

    let last = stages.len() - 1;
    let comparison = |at: usize| Comparison {
        target: (at < last).then(|| target.to_string()),
        previous: at.checked_sub(1).map(|before| labelled[before].0.clone()),
        ..measurements[at].comparison(baseline, decomposed.as_ref(), &labelled[at].0, labelled[at].1)
    };
    outcome.comparisons.extend((0..last).map(comparison));
    let (mut comparison, alignment) = (comparison(last), stages.swap_remove(last).alignment);
    for (row, measured) in comparison.tensors.iter_mut().zip(&measurements[last].rows) {
        row.rules = job.recipe.rules_of(&baseline.graph()[measured.pair.baseline].origin, target);
    }
    drop(fake_quant);
    let limits = job.thresholds.limits(target.float_type());
    let subject = Subject {
        baseline,
        candidate: Candidate::Graph(&program, &alignment),
        measurement: &measurements[last],
        limits,
    };
    outcome.conclude(job, comparison, subject)?;
    let case = Case {
        job,
        target,
        baseline,
        decomposed: decomposed.as_ref().zip(measurements.first()),
        flow: &flow,
        lowered: &lowered,
        program: &program,
        measurement: &measurements[last],
        limits,
    };
    let (findings, fix) = diagnose::findings(&case)?;
    outcome.ranked.extend(findings);
    outcome.fixes.extend(fix);
    Ok(())
}
