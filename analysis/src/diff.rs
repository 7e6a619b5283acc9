//! One artifact through its targets, stage by stage.

use driftscope_measures::judgement::Limits;
use driftscope_reference::Program;
use driftscope_targets::{Flow, ObserverKind, Scheme};

use crate::align::Alignment;
use crate::baseline::Baseline;
use crate::diagnose::{Lowering, diagnose};
use crate::job::{Job, calibrate};
use crate::lab::{Candidate, Measured, OnTarget};
use crate::lockstep::{Stage, measure};
use crate::report::{Comparison, Role};
use crate::results::Results;
use crate::{Result, first_token};

const FLATTERED: &str = "The inputs also calibrate, which flatters the result; --calibrate gives other samples.";
const OWN_ENCODINGS: &str =
    "The model keeps its own encodings. The baseline is its graph with the activations left in float.";

/// Compares the artifact in float with each stage of each of the job's targets.
pub fn diff(job: &Job, results: &mut Results) -> Result<()> {
    let baseline = Baseline::in_float(job);
    for &target in job.targets {
        // At 8 bits a diagnosis is likely to try clipping.
        let may_clip = job.diagnose && matches!(target.scheme, Some(Scheme::Integer { activation_bits: 8, .. }));
        let flow = Flow::new(job.graph, target, job.recipe)?
            .prepared_for(may_clip.then_some(ObserverKind::Percentile).as_slice());
        diff_flow(job, &baseline, calibrate(flow, job.calibration_samples(), job.progress)?, results)?;
    }
    Ok(())
}

/// For a flow that is calibrated for the job's recipe.
pub fn diff_flow(job: &Job, baseline: &Baseline, flow: Flow, results: &mut Results) -> Result<()> {
    let (target, subject) = (flow.target, &OnTarget::new(job, flow)?);
    let OnTarget { flow, lowered, .. } = subject;
    if flow.needs_calibration() && job.calibration.is_none() {
        results.notes.push(FLATTERED.to_owned());
    }
    if flow.keeps_own_encodings() {
        results.notes.push(OWN_ENCODINGS.to_owned());
    }
    results.notes.extend(flow.note(job.graph).into_iter().chain(lowered.note()));
    let decomposed = flow.decomposed().map(|graph| Baseline::new("decomposed", graph.clone()));
    let fake_quant = lowered.has_integer_stage().then(|| Program::new(lowered.fake_quant()));
    let program = &Program::new(lowered.graph());
    let earlier = [
        decomposed.as_ref().map(|stage| (stage.label.clone(), Role::Decomposed, &stage.program)),
        fake_quant.as_ref().map(|stage| (target.fake_quant().to_string(), Role::Fakequant, stage)),
    ];
    let labelled: Vec<_> = earlier.into_iter().flatten().chain([(target.to_string(), Role::Target, program)]).collect();
    let aligned = |program| Stage {
        program,
        alignment: Alignment::by_name(baseline.graph(), Program::graph(program), &flow.dropped),
    };
    let mut stages: Vec<Stage> = labelled.iter().map(|&(.., program)| aligned(program)).collect();
    job.progress.start(&format!("comparing {target}"), Some(job.inputs.count()));
    let limits = Limits::new(job.thresholds, target.float_type());
    let measurements = measure(baseline, decomposed.as_ref(), &stages, limits, job.inputs, job.progress)?;

    if job.transforms {
        results.notes.extend(first_token::note(job, baseline, subject, limits)?);
    }

    let last = stages.len() - 1;
    let comparison = |at: usize| Comparison {
        target: (at < last).then(|| target.to_string()),
        flow: flow.name().map(str::to_owned),
        previous: at.checked_sub(1).map(|before| labelled[before].0.clone()),
        ..measurements[at].comparison(baseline, decomposed.as_ref(), &labelled[at].0, labelled[at].1, job.inputs)
    };
    results.comparisons.extend((0..last).map(comparison));
    let (mut comparison, alignment) = (comparison(last), stages.swap_remove(last).alignment);
    for (row, measured) in comparison.tensors.iter_mut().zip(&measurements[last].rows) {
        row.rules = job.recipe.rules_of(&baseline.graph()[measured.pair.baseline].origin, target);
    }
    drop(fake_quant);
    let candidate = Candidate::Graph(program, &alignment);
    let measured = Measured { baseline, candidate, measurement: &measurements[last], limits };
    let examiner =
        Lowering { job, subject, measured, program, decomposed: decomposed.as_ref().zip(measurements.first()) };
    let diagnosis = diagnose(job, &comparison.candidate, measured, &examiner)?;
    results.conclude(job, comparison, measured, diagnosis)
}
