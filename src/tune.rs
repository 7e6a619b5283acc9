//! `driftscope tune`

use std::path::PathBuf;

use driftscope_analysis::report::Report;
use driftscope_analysis::{Draft, Goal, Job, Progress, Purpose, Thresholds};
use driftscope_formats::write_atomically;
use driftscope_graph::ErrorKind;
use driftscope_targets::{Edit, Scales, has_own_encodings};

use crate::Error;
use crate::error::passed_on;
use crate::fixes::{Composed, scales_beside};
use crate::samples::Source;
use crate::setup::{Setup, failure, file_name};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TuneOptions {
    pub artifact: PathBuf,
    /// `BACKEND:SCHEME`
    pub target: String,
    /// Its recipe is where the search starts. Its inputs are only reported on.
    pub setup: Setup,
    pub goal: Goal,
    /// The recipe to write. Searched scales go beside it, in a `.scales.safetensors` file.
    pub out: PathBuf,
}

impl TuneOptions {
    pub fn new(artifact: impl Into<PathBuf>, target: impl Into<String>, out: impl Into<PathBuf>) -> Self {
        Self {
            artifact: artifact.into(),
            target: target.into(),
            setup: Setup::default(),
            goal: Goal::default(),
            out: out.into(),
        }
    }
}

/// Searches for a recipe. `out` is replaced by each that is measured to be the best so far.
pub fn tune(options: &TuneOptions, progress: &dyn Progress) -> Result<Report, Error> {
    let TuneOptions { artifact: path, out, .. } = options;
    let (mut setup, scales_file) = (options.setup.clone(), scales_beside(out));
    [out, &scales_file].into_iter().try_for_each(|file| setup.reserved.add_recipe(file)).map_err(Error::of)?;
    let setup = &setup;
    let target = setup.targets(std::slice::from_ref(&options.target))?[0];
    let artifact = setup.open(path)?;
    if has_own_encodings(&artifact.graph) || setup.encodings.is_some() {
        return Err(Error::in_file(path, "its encodings are set already; tune the float model, without --encodings")
            .with_kind(ErrorKind::InvalidOptions));
    }
    let samples =
        setup.calibration(&artifact, progress)?.ok_or_else(|| Error::of("tuning needs samples: give --calibrate"))?;
    let inputs = (!setup.input_paths().is_empty()).then(|| setup.inputs(&artifact, progress)).transpose()?;
    let samples = if inputs.is_none() { setup.labelled(samples)? } else { samples };
    if options.goal.max_drop.is_some() && setup.labels.is_none() {
        return Err(Error::of("--max-drop needs --labels"));
    }
    let (own, given) = (Composed::new(setup)?, setup.recipe(&artifact, &[target])?);
    let store = |draft: &Draft| {
        let mut recipe = own.clone();
        for entry in &draft.entries {
            recipe.add(&entry.reason, entry.edit.to_toml().as_deref(), None)?;
        }
        let mut tensors = given.vectors();
        tensors.extend(draft.edits().iter().filter_map(Edit::tensors).flat_map(Scales::clone));
        recipe.store_scales(&scales_file, tensors)?;
        write_atomically(out, |file| file.write_all(recipe.text().as_bytes())).map_err(Error::of)
    };
    let job = Job {
        name: &file_name(path),
        graph: &artifact.graph,
        targets: &[target],
        recipe: &given,
        inputs: inputs.as_ref().unwrap_or(&samples),
        calibration: None,
        thresholds: Thresholds::default(),
        output_kinds: setup.output_kinds(&artifact.graph)?,
        diagnose: true,
        no_float: setup.no_float,
        transforms: setup.transforms,
        purpose: Purpose::Diff,
        progress,
    };
    let keep = |draft: &Draft| store(draft).map_err(passed_on);
    let mut report = driftscope_analysis::tune(&job, target, &samples, inputs.is_some(), options.goal, &keep)
        .map_err(|error| failure(path, error))?;
    if let Some(tuning) = &mut report.tune {
        tuning.recipe = std::fs::read_to_string(out).ok();
    }
    report.notes.extend(inputs.iter().chain([&samples]).flat_map(Source::notes));
    report.notes.dedup();
    Ok(report)
}
