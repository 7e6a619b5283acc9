//! One artifact against another, or against a dump.

use std::collections::{BTreeMap, HashMap};

use driftscope_graph::{Graph, Tensor};
use driftscope_reference::Program;
use driftscope_targets::{Backend, Target, named_by_producer};

use crate::align::{Feed, Scale, by_value};
use crate::diagnose::artifacts::{Rival, is_quantized};
use crate::diff::{Job, calibrated, report};
use crate::dump::{DumpSource, measure_dump};
use crate::lockstep::{Baseline, measure};
use crate::report::Report;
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

/// Runs each artifact as it is written, and the candidate on the job's targets too.
pub fn diff_artifacts(
    job: &Job,
    name: &str,
    candidate: &Graph,
    mapping: &BTreeMap<String, Option<String>>,
) -> Result<Report> {
    let (baseline, sample) = (Baseline::new(job.name, named_by_producer(job.graph)), job.inputs.load(0)?);
    let (mut comparisons, mut ranked, mut notes) = (Vec::new(), Vec::new(), Vec::new());
    let mut stage = |label: &str, graph: Graph, stage_of: Option<Target>| {
        let program = Program::new(graph);
        job.progress.start(&format!("aligning {label}"), None);
        let alignment = by_value(&baseline.program, &program, &sample, mapping)?;
        let feed = alignment.feed.clone();
        if feed.0.iter().any(|fed| matches!(fed.encoding, Some((_, Scale::Fitted)))) {
            notes.push(format!("{label} holds no scale for its input, so one was fitted to the first sample. The quantized .pt2 or the .pte has the real one."));
        }
        job.progress.start(&format!("comparing {label}"), Some(job.inputs.count()));
        let measurement = measure(&baseline, &program, alignment, job.inputs, job.progress)?;
        let mut comparison = measurement.comparison(&baseline, label);
        comparison.target = stage_of.map(|target| target.to_string());
        comparisons.push(comparison);
        let worst = (0..job.inputs.count())
            .min_by(|&a, &b| measurement.sample_sqnr_db[a].total_cmp(&measurement.sample_sqnr_db[b]));
        let (inputs, is_quantized) =
            (job.inputs.load(worst.unwrap_or(0))?, is_quantized(baseline.graph()) || is_quantized(program.graph()));
        let rival = Rival {
            label,
            baseline: &baseline,
            measurement: &measurement,
            lab: job.diagnose.then_some((&program, &feed, &inputs)),
            is_quantized,
        };
        ranked.extend(stage_of.is_none().then(|| rival.findings()).transpose()?.into_iter().flatten());
        Result::Ok(feed)
    };
    let (feed, mut refusals) = (stage(name, named_by_producer(candidate), None)?, Vec::new());
    for &target in job.targets {
        let lowered = calibrated(
            candidate,
            target,
            job.recipe,
            &Fed(job.calibration.unwrap_or(job.inputs), &feed),
            job.progress,
        )?
        .lower()?;
        if lowered.has_integer_stage() {
            stage(&Target { backend: Backend::FakeQuant, ..target }.to_string(), lowered.fake_quant(), Some(target))?;
        }
        stage(&target.to_string(), lowered.graph(), None)?;
        refusals.extend(crate::diagnose::refusals(&lowered, target));
    }
    ranked.extend(refusals);
    Ok(report(job, comparisons, ranked, notes))
}

/// `aliases` maps the dump's names to the graph's, where they differ.
pub fn diff_dump(job: &Job, name: &str, dump: &dyn DumpSource, aliases: &HashMap<String, String>) -> Result<Report> {
    let baseline = Baseline::new(job.name, job.graph.clone());
    job.progress.start(&format!("comparing {name}"), Some(job.inputs.count()));
    let measurement = measure_dump(&baseline, aliases, dump, job.inputs, job.progress)?;
    let is_quantized = is_quantized(job.graph) || measurement.rows.iter().any(|row| row.pair.encoding.is_some());
    let ranked =
        Rival { label: name, baseline: &baseline, measurement: &measurement, lab: None, is_quantized }.findings()?;
    Ok(report(job, vec![measurement.comparison(&baseline, name)], ranked, Vec::new()))
}
