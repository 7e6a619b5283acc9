//! One artifact through its targets, stage by stage.

use driftscope_graph::Graph;
use driftscope_reference::Program;
use driftscope_targets::{Backend, Flow, Recipe, Target, float_baseline};

use crate::align::Alignment;
use crate::diagnose::{self, Case};
use crate::lockstep::{Baseline, measure};
use crate::report::{Comparison, Finding, Report, SCHEMA};
use crate::{Progress, Result, SampleSource};

pub struct Job<'a> {
    /// What to call the artifact.
    pub name: &'a str,
    pub graph: &'a Graph,
    pub targets: &'a [Target],
    pub recipe: &'a Recipe,
    pub inputs: &'a dyn SampleSource,
    /// Without these, the inputs calibrate.
    pub calibration: Option<&'a dyn SampleSource>,
    /// Whether to run experiments that weigh the findings and try their fixes.
    pub diagnose: bool,
    pub progress: &'a dyn Progress,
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

pub fn diff(job: &Job) -> Result<Report> {
    let baseline = Baseline::new("float:fp32", float_baseline(job.graph));
    let (mut comparisons, mut ranked, mut notes) = (Vec::new(), Vec::new(), Vec::new());
    for &target in job.targets {
        let flow = calibrated(job.graph, target, job.recipe, job.calibration.unwrap_or(job.inputs), job.progress)?;
        if flow.needs_calibration() && job.calibration.is_none() {
            notes.push(
                "The inputs also calibrate, which flatters the result; --calibrate gives other samples.".to_owned(),
            );
        }
        if flow.keeps_own_encodings() {
            notes.push(
                "The model keeps its own encodings. The baseline is its graph with the activations left in float."
                    .to_owned(),
            );
        }
        let lowered = flow.lower()?;
        let stage = |label: &str, graph: Graph| {
            job.progress.start(&format!("comparing {label}"), Some(job.inputs.count()));
            let (alignment, program) =
                (Alignment::by_name(baseline.graph(), &graph, &flow.dropped), Program::new(graph));
            let measurement = measure(&baseline, &program, alignment, job.inputs, job.progress)?;
            Result::Ok((
                measurement.comparison(&baseline, label),
                measurement,
                program.overflows(),
                program.into_graph(),
            ))
        };
        if lowered.has_integer_stage() {
            let (mut comparison, ..) =
                stage(&Target { backend: Backend::FakeQuant, ..target }.to_string(), lowered.fake_quant())?;
            comparison.target = Some(target.to_string());
            comparisons.push(comparison);
        }
        let (comparison, measurement, overflows, graph) = stage(&target.to_string(), lowered.graph())?;
        comparisons.push(comparison);
        let case = Case {
            job,
            target,
            baseline: &baseline,
            flow: &flow,
            lowered: &lowered,
            graph: &graph,
            measurement: &measurement,
            overflows: &overflows,
        };
        ranked.extend(diagnose::findings(&case)?);
    }
    Ok(report(job, comparisons, ranked, notes))
}

/// `ranked` has each finding with the SQNR that its cause alone would leave.
pub(crate) fn report(
    job: &Job,
    comparisons: Vec<Comparison>,
    mut ranked: Vec<(Finding, f64)>,
    mut notes: Vec<String>,
) -> Report {
    ranked.sort_by(|(a, a_db), (b, b_db)| a.severity.cmp(&b.severity).then(a_db.total_cmp(b_db)));
    notes.dedup();
    let findings = ranked.into_iter().map(|(finding, _)| finding).collect();
    Report { schema: SCHEMA, artifact: job.name.to_owned(), samples: job.inputs.count(), notes, comparisons, findings }
}
