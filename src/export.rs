//! `driftscope export`

use std::path::{Path, PathBuf};

use driftscope_analysis::{
    AnalysisError, Progress, SAME_FUNCTION_DB, SampleSource, WithoutVnni, calibrate, compare_output,
};
use driftscope_formats::{
    Artifact, Assigned, Reading, Rewiring, write_amended, write_atomically, write_encodings, write_qdq,
};
use driftscope_graph::Tensor;
use driftscope_reference::Program;
use driftscope_targets::{
    Flow, OBSERVER_KEY, Recipe, Target, has_own_encodings, json_recipe, settings_by_node, with_rounded_matmul_inputs,
};

use crate::Error;
use crate::setup::{Setup, failure, file_name};

const OWN_CALIBRATION: &str = "The recipe calibrates by min-max, and `Quantizer.calibrate` always takes a moving average. Call `driftscope.litert.calibrate(model, recipe, data)` in its place.";
const CHECKED_SAMPLES: usize = 8;
/// A smaller loss is within what the order of a runtime's sums changes.
const NOTICEABLE_DB: f64 = 0.5;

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
    /// The float ONNX file to write with the recipe's transforms.
    pub float_out: Option<PathBuf>,
    /// The JSON file to write with what the recipe sets for each node.
    pub settings: Option<PathBuf>,
    /// The JSON recipe to write for ai-edge-quantizer.
    pub litert_recipe: Option<PathBuf>,
}

impl ExportOptions {
    pub fn new(artifact: impl Into<PathBuf>, target: impl Into<String>) -> Self {
        Self {
            artifact: artifact.into(),
            target: target.into(),
            setup: Setup::default(),
            out: None,
            overrides: None,
            float_out: None,
            settings: None,
            litert_recipe: None,
        }
    }
}

type Outputs<'a> = &'a dyn Fn(&[Tensor]) -> Result<Vec<Tensor>, Error>;

/// The worst output of `candidate`, over the first few samples.
fn sqnr_db(baseline: &Program, candidate: Outputs, samples: &dyn SampleSource) -> Result<f64, Error> {
    let nothing = compare_output(&Tensor::scalar(0f32), &Tensor::scalar(0f32));
    let mut totals = vec![nothing; baseline.graph().outputs.len()];
    for index in 0..samples.count().min(CHECKED_SAMPLES) {
        let inputs = samples.load(index).map_err(Error::of)?;
        let (expected, got) = (baseline.run(&inputs).map_err(Error::of)?, candidate(&inputs)?);
        for (total, (expected, got)) in totals.iter_mut().zip(expected.iter().zip(&got)) {
            total.merge(&compare_output(expected, got));
        }
    }
    Ok(totals.iter().map(|total| total.sqnr_db()).fold(f64::INFINITY, f64::min))
}

/// What to expect of the file where ONNX Runtime's 8-bit products saturate, if that is less than `written_db`.
fn saturation_note(
    float: &Program,
    written: &Program,
    written_db: f64,
    samples: &dyn SampleSource,
) -> Result<Option<String>, Error> {
    let Some(saturating) = WithoutVnni::new(written) else { return Ok(None) };
    let outputs =
        |inputs: &[Tensor]| saturating.run(inputs, &mut |_, _| {}).map_err(Error::of)?.outputs().map_err(Error::of);
    let saturated_db = sqnr_db(float, &outputs, samples)?;
    Ok((saturated_db < written_db - NOTICEABLE_DB).then(|| format!(
        "On x86 without VNNI, ONNX Runtime's products of uint8 by int8 saturate, and leave {saturated_db:.1} dB. Its session option `session.x64quantprecision` prevents that."
    )))
}

/// Writes the float model with the recipe's transforms, if it is asked for or the other files need it, and opens that.
fn transformed_file(
    options: &ExportOptions,
    artifact: &Artifact,
    recipe: &Recipe,
    target: Target,
    samples: &dyn SampleSource,
    scratch: &Path,
    notes: &mut Vec<String>,
) -> Result<Option<Artifact>, Error> {
    let path = &artifact.path;
    let refusal = |problem: &str| Err(Error::in_file(path, problem).with_kind(crate::ErrorKind::InvalidOptions));
    if options.overrides.is_some() && recipe.asks_for("correct_bias") {
        return refusal("--overrides has no biases, so `correct_bias` would be lost; use --out, or drop that rule");
    }
    let own = recipe.transformed(&artifact.graph, target).map_err(|error| failure(path, error))?;
    if own.amendments.is_empty() && options.float_out.is_none() {
        return Ok(None);
    }
    if options.overrides.is_some() && options.float_out.is_none() {
        return refusal(
            "the recipe transforms the model, so its overrides fit only the file of --float-out; give both",
        );
    }
    let rewirings = Vec::from_iter(own.amendments.iter().map(|each| Rewiring {
        name: &each.name,
        operand: &each.operand,
        readers: &each.readers,
        is_product: each.owner.is_some(),
        tensor: &each.tensor,
    }));
    let file = scratch.join(file_name(path));
    write_amended(&file, artifact, &rewirings, &own.epsilons).map_err(Error::of)?;
    let written = Artifact::open(&file, &Reading::default()).map_err(Error::of)?;
    let program = Program::new(written.graph.clone());
    let db = sqnr_db(&Program::new(artifact.graph.clone()), &|inputs| program.run(inputs).map_err(Error::of), samples)?;
    if db < SAME_FUNCTION_DB {
        let problem =
            format!("with the recipe's transforms it agrees to {db:.1} dB, and not {SAME_FUNCTION_DB}; drop them");
        return refusal(&problem);
    }
    notes.push(format!("The transformed float model agrees with the original to {db:.1} dB."));
    if let Some(out) = &options.float_out {
        write_atomically(out, |to| std::io::copy(&mut std::fs::File::open(&file)?, to).map(drop)).map_err(Error::of)?;
    }
    Ok(Some(written))
}

/// Calibrates a model, and writes it or its encodings for other tools. Gives what the user should know of the files.
pub fn export(options: &ExportOptions, progress: &dyn Progress) -> Result<Vec<String>, Error> {
    let results = [&options.out, &options.overrides, &options.float_out, &options.settings, &options.litert_recipe]
        .into_iter()
        .flatten();
    let (path, setup) = (&options.artifact, &options.setup.writing(results)?);
    let target = setup.targets(std::slice::from_ref(&options.target))?[0];
    if !setup.until.is_empty() && options.out.as_ref().or(options.float_out.as_ref()).is_some() {
        return Err(Error::of(
            "a model that --until cuts short cannot be written; cut it with onnx.utils.extract_model",
        ));
    }
    let artifact = setup.open(path)?;
    let (recipe, mut notes) = (setup.recipe(&artifact, &[target])?, Vec::new());
    let inputs = (!setup.inputs.is_empty()).then(|| setup.inputs(&artifact, progress)).transpose()?;
    let calibration = setup.calibration(&artifact, progress)?;
    if let Some(file) = &options.litert_recipe {
        let entries = json_recipe(&artifact.graph, target, &recipe).map_err(|error| failure(path, error))?;
        write_atomically(file, |out| Ok(serde_json::to_writer_pretty(out, &entries)?)).map_err(Error::of)?;
        if entries[0].get(OBSERVER_KEY).is_some() {
            notes.push(OWN_CALIBRATION.to_owned());
        }
    }
    if let Some(file) = &options.settings {
        let settings = settings_by_node(&artifact.graph, target, &recipe).map_err(|error| failure(path, error))?;
        write_atomically(file, |out| Ok(serde_json::to_writer(out, &settings)?)).map_err(Error::of)?;
    }
    let has_encodings = options.out.is_some() || options.overrides.is_some();
    if !has_encodings && options.float_out.is_none() {
        let problem = "there is nothing to write: give --out, --overrides, --float-out, --litert-recipe or --settings";
        return options
            .settings
            .as_ref()
            .or(options.litert_recipe.as_ref())
            .map(|_| notes)
            .ok_or_else(|| Error::of(problem));
    }
    if has_encodings && (target.float_type().is_some() || has_own_encodings(&artifact.graph)) {
        return Err(Error::in_file(path, "only a float model on an integer target has encodings to export"));
    }
    let samples = calibration.map_or_else(|| setup.inputs(&artifact, progress), Ok)?;
    let scratch = tempfile::tempdir().map_err(|error| Error::in_file(&std::env::temp_dir(), error))?;
    let transformed = transformed_file(options, &artifact, &recipe, target, &samples, scratch.path(), &mut notes)?;
    if !has_encodings {
        return Ok(notes);
    }
    let (source, flow) =
        (transformed.as_ref().unwrap_or(&artifact), Flow::for_export(&artifact.graph, target, &recipe));
    let lowered = flow
        .map_err(AnalysisError::from)
        .and_then(|flow| Ok(calibrate(flow, &samples, progress)?.lower()?))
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
        write_qdq(file, source, &assigned).map_err(Error::of)?;
        let plain = Program::new(Artifact::open(file, &Reading::default()).map_err(Error::of)?.graph);
        let written = Program::new(with_rounded_matmul_inputs(plain.graph()));
        let float = Program::new(artifact.graph.clone());
        let samples = inputs.as_ref().unwrap_or(&samples);
        let measure = |program: &Program| sqnr_db(&float, &|inputs| program.run(inputs).map_err(Error::of), samples);
        let (written_db, planned_db) = (measure(&written)?, measure(&Program::new(lowered.graph()))?);
        let file = file.display();
        notes.push(format!(
            "{file} gives {written_db:.1} dB as it is written, and the recipe {planned_db:.1} dB on {target}."
        ));
        let plain_db = if written.graph().len() > plain.graph().len() { measure(&plain)? } else { written_db };
        notes.extend((written_db < plain_db - NOTICEABLE_DB).then(|| format!(
            "On the CPU, ONNX Runtime rounds the inputs of its MatMuls to 8 bits. With the session option `session.qdq_matmulnbits_accuracy_level` at 1 it does not, and the file gives {plain_db:.1} dB."
        )));
        notes.extend(saturation_note(&float, &written, written_db, samples)?);
    }
    if let Some(file) = &options.overrides {
        write_encodings(file, source, &assigned).map_err(Error::of)?;
        notes.extend(assigned.folded.first().map(|first| format!("Weights with a batch norm folded in, such as those of `{first}`, have no tensor in the model and are left out.")));
    }
    Ok(notes)
}
