//! `driftscope diff`

use std::path::PathBuf;

use driftscope_analysis::report::Report;
use driftscope_analysis::{Job, Progress, SampleSource};
use driftscope_formats::Artifact;

use crate::Error;
use crate::setup::{Setup, failure};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DiffOptions {
    pub baseline: PathBuf,
    /// Each `BACKEND:SCHEME`.
    pub targets: Vec<String>,
    pub setup: Setup,
    /// Whether to run experiments that weigh the findings and try their fixes.
    pub diagnose: bool,
}

impl DiffOptions {
    pub fn new(baseline: impl Into<PathBuf>) -> Self {
        Self { baseline: baseline.into(), targets: Vec::new(), setup: Setup::default(), diagnose: true }
    }
}

/// Compares an artifact in float with each stage of each target.
pub fn diff(options: &DiffOptions, progress: &dyn Progress) -> Result<Report, Error> {
    let DiffOptions { baseline: path, setup, .. } = options;
    let targets = options.targets.iter().map(|name| setup.target(name)).collect::<Result<Vec<_>, _>>()?;
    let artifact = Artifact::open(path).map_err(Error::of)?;
    if targets.is_empty() {
        return Err(Error::of(
            "there is nothing to compare with: give a target, such as --target tosa:8a8w or --target htp:fp16",
        ));
    }
    let (recipe, (inputs, calibration)) = (setup.recipe(&artifact.graph)?, setup.samples(&artifact)?);
    let job = Job {
        name: &path.file_name().unwrap_or_default().to_string_lossy(),
        graph: &artifact.graph,
        targets: &targets,
        recipe: &recipe,
        inputs: &inputs,
        calibration: calibration.as_ref().map(|samples| samples as &dyn SampleSource),
        diagnose: options.diagnose,
        progress,
    };
    let mut report = driftscope_analysis::diff(&job).map_err(|error| failure(path, error))?;
    report.notes.extend(inputs.notes());
    Ok(report)
}
