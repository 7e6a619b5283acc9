//! One artifact against another, or against a dump.

use std::collections::{BTreeMap, HashMap, HashSet};

use driftscope_graph::{Class, DType, Graph, Tensor, ValueId};
use driftscope_measures::judgement::Limits;
use driftscope_measures::metrics::Stats;
use driftscope_reference::Program;
use driftscope_targets::{Flow, Recipe, Target, has_own_encodings, kernel_fault, named_by_producer};

use crate::align::{Alignment, Feed, Scale, by_value};
use crate::baseline::{Baseline, float_type};
use crate::diagnose::{Rival, diagnose, refusals};
use crate::dump::{DumpMeasurement, DumpSource, measure_dump};
use crate::job::{Job, calibrated};
use crate::lab::{Candidate, Hybrid, Measured, OnTarget, Ruled};
use crate::lockstep::{Stage, measure};
use crate::report::{Comparison, Role};
use crate::results::Results;
use crate::{Result, SampleSource};

/// The baseline's samples as the candidate takes them.
struct Fed<'a>(&'a dyn SampleSource, &'a Feed);

impl SampleSource for Fed<'_> {
    fn count(&self) -> usize {
        self.0.count()
    }

    fn load(&self, index: usize) -> Result<Vec<Tensor>> {
        Ok(self.1.apply(&self.0.load(index)?))
    }
}

/// Where the candidate is a TOSA lowering of a quantized baseline: the local errors that our own lowering has at the
/// same tensors. They are what TOSA's arithmetic costs, and anything beyond them is a fault.
fn inherent_errors(job: &Job, baseline: &Baseline, stage: &Stage, limits: Limits) -> Result<HashMap<ValueId, Stats>> {
    if !has_own_encodings(job.graph) || !stage.program.graph().nodes().any(|(_, node)| node.origin.class == Class::Tosa)
    {
        return Ok(HashMap::new());
    }
    let program = Program::new(Flow::new(job.graph, "tosa".parse()?, &Recipe::default())?.lower()?.graph());
    let mut alignment = Alignment::by_name(baseline.graph(), program.graph(), &HashMap::new());
    let paired: HashSet<ValueId> = stage.alignment.pairs.iter().map(|pair| pair.baseline).collect();
    alignment.outputs.clear();
    alignment.pairs.retain(|pair| paired.contains(&pair.baseline) && !program.is_fixed(pair.candidate));
    let measurements = measure(baseline, None, &[Stage { program: &program, alignment }], limits, job.inputs, &())?;
    Ok(measurements.into_iter().flat_map(|own| own.rows).map(|row| (row.pair.baseline, row.local)).collect())
}

/// Runs each artifact as it is written, and the candidate on the job's targets too.
pub fn diff_artifacts(
    job: &Job,
    name: &str,
    candidate: &Graph,
    mapping: &BTreeMap<String, Option<String>>,
    results: &mut Results,
) -> Result<()> {
    let (baseline, sample) = (Baseline::as_written(job, named_by_producer(job.graph)), job.inputs.load(0)?);
    let compare = |results: &mut Results, label: &str, graph: Graph, role: Role, on: Option<&OnTarget>| {
        let program = Program::new(graph);
        job.progress.start(&format!("aligning {label}"), None);
        let stage = [Stage { program: &program, alignment: by_value(&baseline.program, &program, &sample, mapping)? }];
        let [Stage { alignment, .. }] = &stage;
        if alignment.feed.0.iter().any(|fed| matches!(fed.encoding, Some((_, Scale::Fitted)))) {
            results.notes.push(format!("{label} holds no scale for its input, so one was fitted to the first sample. The quantized .pt2 or the .pte has the real one."));
        }
        job.progress.start(&format!("comparing {label}"), Some(job.inputs.count()));
        let float_type = float_type(&[baseline.graph(), program.graph()]);
        let limits = match role {
            Role::Artifact => Limits::between_graphs(job.thresholds, float_type),
            _ => Limits::new(job.thresholds, float_type),
        };
        let measurement = &measure(&baseline, None, &stage, limits, job.inputs, job.progress)?[0];
        let comparison = measurement.comparison(&baseline, None, label, role, job.inputs);
        if role == Role::Fakequant {
            results.comparisons.push(Comparison { target: on.map(|on| on.flow.target.to_string()), ..comparison });
            return Ok(alignment.feed.clone());
        }
        let (file, candidate) = (candidate, Candidate::Graph(&program, alignment));
        let measured = Measured { baseline: &baseline, candidate, measurement, limits };
        let inherent = inherent_errors(job, &baseline, &stage[0], limits)?;
        let known = Vec::from_iter(results.ranked.iter().filter_map(|own| own.finding.difference.clone()));
        let (hybrid, lowering) = (&Hybrid::new(measured), on.map(|_| (file, &known[..])));
        let rival =
            Rival { job, measured, hybrid, subject: Ruled { hybrid, lowering: on }, float_type, lowering, inherent };
        results.conclude(job, comparison, measured, diagnose(job, label, measured, &rival)?)?;
        Result::Ok(alignment.feed.clone())
    };
    results.notes.extend(kernel_fault(candidate));
    let feed = compare(results, name, named_by_producer(candidate), Role::Artifact, None)?;
    for &target in job.targets {
        let (inputs, calibration) = (Fed(job.inputs, &feed), job.calibration.map(|samples| Fed(samples, &feed)));
        let calibration = calibration.as_ref().map(|samples| samples as &dyn SampleSource);
        let own = Job { graph: candidate, inputs: &inputs, calibration, ..*job };
        let on =
            OnTarget::new(&own, calibrated(candidate, target, job.recipe, own.calibration_samples(), job.progress)?)?;
        let lowered = &on.lowered;
        results.notes.extend(lowered.note());
        if lowered.has_integer_stage() {
            compare(results, &target.fake_quant().to_string(), lowered.fake_quant(), Role::Fakequant, Some(&on))?;
        }
        compare(results, &target.to_string(), lowered.graph(), Role::Target, Some(&on))?;
        results.ranked.extend(refusals(lowered, target));
    }
    Ok(())
}

/// `aliases` maps the dump's names to the graph's, where they differ. The dump of a `target` is compared with the
/// graph in float, as our own targets are, and any other with the graph as it is written.
pub fn diff_dump(
    job: &Job,
    name: &str,
    target: Option<Target>,
    dump: &dyn DumpSource,
    aliases: &HashMap<String, String>,
    results: &mut Results,
) -> Result<()> {
    let (baseline, role) = match target {
        Some(_) => (Baseline::in_float(job), Role::Target),
        None => (Baseline::as_written(job, job.graph.clone()), Role::Artifact),
    };
    job.progress.start(&format!("comparing {name}"), Some(job.inputs.count()));
    // A device may well compute in fp16 what the graph has in float32.
    let in_float = float_type(&[job.graph]).map(|dtype| if dtype == DType::F32 { DType::F16 } else { dtype });
    let DumpMeasurement { measurement, replay, float_type, limits } =
        &measure_dump(job, &baseline, aliases, dump, in_float)?;
    let (candidate, float_type) = (Candidate::Dump(replay), *float_type);
    let measured = Measured { baseline: &baseline, candidate, measurement, limits: *limits };
    let (hybrid, inherent) = (&Hybrid::new(measured), HashMap::new());
    let rival = Rival {
        job,
        measured,
        hybrid,
        subject: Ruled { hybrid, lowering: None },
        float_type,
        lowering: None,
        inherent,
    };
    let comparison = measurement.comparison(&baseline, None, name, role, job.inputs);
    results.conclude(job, comparison, measured, diagnose(job, name, measured, &rival)?)
}
