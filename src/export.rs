//! `driftscope export`

use std::path::PathBuf;

use driftscope_analysis::{Progress, SampleSource, calibrated, compare_output};
use driftscope_formats::{Artifact, Assigned, write_atomically, write_encodings, write_qdq};
use driftscope_reference::Program;
use driftscope_targets::{has_own_encodings, settings_by_node};

use crate::Error;
use crate::setup::{Setup, failure};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExportOptions {
    pub artifact: PathBuf,
    /// `BACKEND:SCHEME`
    pub target: String,
    pub setup: Setup,
    /// The QDQ ONNX file to write.
    pub out: Option<PathBuf>,
    /// The file to write for QNN's `--quantization_overrides`.
    pub overrides: Option<PathBuf>,
    /// The JSON file to write with what the recipe sets for each node.
    pub settings: Option<PathBuf>,
}

impl ExportOptions {
    pub fn new(artifact: impl Into<PathBuf>, target: impl Into<String>) -> Self {
        Self {
            artifact: artifact.into(),
            target: target.into(),
            setup: Setup::default(),
            out: None,
            overrides: None,
            settings: None,
        }
    }
}

/// The worst output of `candidate`, over the first few samples.
fn sqnr_db(baseline: &Program, candidate: &Program, samples: &dyn SampleSource) -> Result<f64, Error> {
    let mut totals =
        vec![
            compare_output(&driftscope_graph::Tensor::scalar(0f32), &driftscope_graph::Tensor::scalar(0f32));
            baseline.graph().outputs.len()
        ];
    for index in 0..samples.count().min(8) {
        let inputs = samples.load(index).map_err(Error::of)?;
        let [expected, got] = [baseline, candidate].map(|program| program.run(&inputs).map_err(Error::of));
        totals
            .iter_mut()
            .zip(expected?.iter().zip(&got?))
            .for_each(|(total, (expected, got))| total.merge(&compare_output(expected, got)));
    }
    Ok(totals.iter().map(|total| total.sqnr_db()).fold(f64::INFINITY, f64::min))
}

/// Calibrates a model, and writes it or its encodings for other tools. Gives what the user should know of the files.
pub fn export(options: &ExportOptions, progress: &dyn Progress) -> Result<Vec<String>, Error> {
    let results = [&options.out, &options.overrides, &options.settings].into_iter().flatten();
    let (path, setup) = (&options.artifact, &options.setup.writing(results)?);
    let target = setup.targets(std::slice::from_ref(&options.target))?[0];
    let artifact = setup.open(path)?;
    let (recipe, mut notes) = (setup.recipe(&artifact)?, Vec::new());
    let inputs = (!setup.inputs.is_empty()).then(|| setup.samples(&setup.inputs, &artifact)).transpose()?;
    let calibration = setup.calibration(&artifact)?;
    if let Some(file) = &options.settings {
        let settings = settings_by_node(&artifact.graph, target, &recipe);
        write_atomically(file, |out| Ok(serde_json::to_writer(out, &settings)?)).map_err(Error::of)?;
    }
    if options.out.is_none() && options.overrides.is_none() {
        return options
            .settings
            .as_ref()
            .map(|_| notes)
            .ok_or_else(|| Error::of("there is nothing to write: give --out, --overrides or --settings"));
    }
    if target.float_type().is_some() || has_own_encodings(&artifact.graph) {
        return Err(Error::in_file(path, "only a float model on an integer target has encodings to export"));
    }
    let samples = calibration.map_or_else(|| setup.samples(&setup.inputs, &artifact), Ok)?;
    let lowered = calibrated(&artifact.graph, target, &recipe, &samples, progress)
        .and_then(|flow| Ok(flow.lower()?))
        .map_err(|error| failure(path, error))?;
    if let Some(refusal) = lowered.refused.iter().find(|refusal| refusal.is_fatal()) {
        return Err(Error::in_file(
            path,
            format!("node `{}`: {}. {}", refusal.nodes[0].name, refusal.reason(), refusal.rule.remedy),
        )
        .with_kind(crate::ErrorKind::Unsupported));
    }
    let assigned = Assigned::of(lowered.fake_quant());
    notes.extend(assigned.decomposed.first().map(|first| {
        format!(
            "{target} spells out `{first}` and {} more nodes. The files keep them whole, without the encodings inside.",
            assigned.decomposed.len() - 1
        )
    }));
    if let Some(file) = &options.out {
        write_qdq(file, &artifact, &assigned).map_err(Error::of)?;
        let written = Program::new(Artifact::open(file, &setup.reading()).map_err(Error::of)?.graph);
        let float = Program::new(artifact.graph.clone());
        let [written, planned] = [written, Program::new(lowered.graph())]
            .map(|program| sqnr_db(&float, &program, inputs.as_ref().unwrap_or(&samples)));
        notes.push(format!(
            "{} gives {:.1} dB as it is written, and the recipe {:.1} dB on {target}.",
            file.display(),
            written?,
            planned?
        ));
    }
    if let Some(file) = &options.overrides {
        write_encodings(file, &artifact, &assigned).map_err(Error::of)?;
        notes.extend(assigned.folded.first().map(|first| format!("Weights with a batch norm folded in, such as those of `{first}`, have no tensor in the model and are left out.")));
    }
    Ok(notes)
}
