//! The options that every command shares, turned into what the analysis takes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use driftscope_analysis::AnalysisError;
use driftscope_analysis::report::OutputKind;
use driftscope_formats::{Artifact, Reading, Reserved, read_encodings, read_tensors};
use driftscope_graph::{ErrorKind, Graph, did_you_mean};
use driftscope_targets::{Chip, Recipe, Scales, Sdk, Target, has_own_encodings};

use crate::Error;

const LISTED_OUTPUTS: usize = 12;

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Setup {
    /// Files, folders or `NAME=FILE`. With none, the artifact's own example inputs are used.
    pub inputs: Vec<PathBuf>,
    /// With none, the inputs calibrate.
    pub calibration: Vec<PathBuf>,
    /// A `tokenizer.json`, with which text files serve as samples.
    pub tokenizer: Option<PathBuf>,
    /// A `preprocessor_config.json`, timm's `config.json` or a TOML file, with which images and sound serve as samples.
    pub preprocess: Option<PathBuf>,
    /// The most inputs to take, as a seeded subset.
    pub limit: Option<usize>,
    /// A CSV file of files and their classes, or a folder with a subfolder for each class.
    pub labels: Option<PathBuf>,
    /// The classes' names: one a line, or a `config.json`.
    pub classes: Option<PathBuf>,
    pub recipe: Option<PathBuf>,
    /// AIMET's JSON, whose encodings overrule calibration.
    pub encodings: Option<PathBuf>,
    /// A chip, such as `SM8650`.
    pub soc: Option<String>,
    /// An architecture, such as `v73`, in place of a chip.
    pub arch: Option<String>,
    /// The version of Qualcomm's SDK whose rules apply, such as `2.35`. Without one, the newest.
    pub sdk: Option<String>,
    /// Whose quantizer a target follows: `executorch` or `onnxruntime`. Without one, the model's format decides.
    pub flow: Option<String>,
    /// Each model stops before the first node that it has of these, and gives what that reads as its outputs.
    pub until: Vec<String>,
    /// Which method of a `.pte` to read.
    pub method: Option<String>,
    /// An ETRecord that gives a `.pte` its names.
    pub etrecord: Option<PathBuf>,
    /// What outputs are, by name, where that overrules what is inferred.
    pub output_kinds: BTreeMap<String, OutputKind>,
    /// Whether fixes and tuned recipes must keep every node on the target.
    pub no_float: bool,
    /// Whether they may change the model in ways that keep its float function.
    pub transforms: bool,
    /// The files that the command line's reports go to.
    #[doc(hidden)]
    pub reserved: Reserved,
}

impl Setup {
    /// The same, with these results to come as well.
    pub(crate) fn writing(&self, results: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self, Error> {
        let mut own = self.clone();
        results.into_iter().try_for_each(|path| own.reserved.add(path.as_ref())).map_err(Error::of)?;
        Ok(own)
    }

    /// Fails if a result would be written over one of these inputs.
    pub(crate) fn spare(&self, inputs: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<(), Error> {
        self.reserved.spare(inputs).map_err(Error::of)
    }

    /// Fails if one is for an output that the graph does not have.
    pub(crate) fn output_kinds(&self, graph: &Graph) -> Result<&BTreeMap<String, OutputKind>, Error> {
        let names: Vec<&str> = graph.named_results().map(|(name, _)| name).collect();
        match self.output_kinds.keys().find(|name| !names.contains(&name.as_str())) {
            Some(name) => Err(Error::of(format!(
                "--output names `{name}`, and the model's outputs are `{}`{}",
                names[..names.len().min(LISTED_OUTPUTS)].join("`, `"),
                did_you_mean(name, names.iter().copied())
            ))),
            None => Ok(&self.output_kinds),
        }
    }

    pub(crate) fn chip(&self) -> Result<Option<Chip>, Error> {
        let chip = self.soc.as_deref().map(Chip::named).or(self.arch.as_deref().map(Chip::with_architecture));
        chip.transpose().map_err(Error::of)
    }

    pub(crate) fn targets(&self, names: &[String]) -> Result<Vec<Target>, Error> {
        let (named_chip, sdk) =
            (self.chip()?, self.sdk.as_deref().map_or(Ok(Sdk::NEWEST), str::parse).map_err(Error::of)?);
        let flow = self.flow.as_deref().map(str::parse).transpose().map_err(Error::of)?;
        let target = |name: &String| {
            let target = Target { named_chip, sdk, flow, ..name.parse().map_err(Error::of)? };
            target.check_flow().map(|()| target).map_err(Error::of)
        };
        let targets = names.iter().map(target).collect::<Result<Vec<_>, Error>>()?;
        let mut on_chips = targets.iter().filter(|target| target.is_accelerator()).peekable();
        match named_chip.zip(on_chips.peek().copied()) {
            Some((chip, first))
                if on_chips.all(|target| target.chip().is_none_or(|own| own.backend() != chip.backend())) =>
            {
                Err(Error::of(format!("{chip} is a chip of the {} target, not of {first}", chip.backend().name)))
            }
            _ => Ok(targets),
        }
    }

    pub(crate) fn recipe(&self, artifact: &Artifact, targets: &[Target]) -> Result<Recipe, Error> {
        self.spare(&self.encodings)?;
        let read = |path: &PathBuf| {
            self.reserved.spare_recipe(path).map_err(Error::of)?;
            let mut recipe = Recipe::parse(&read_text(path)?).map_err(|error| Error::in_file(path, error))?;
            if let Some(name) = recipe.scales_file.clone() {
                if Path::new(&name).file_name() != Some(name.as_ref()) {
                    return Err(Error::in_file(path, "`scales` must be the name of a file beside the recipe"));
                }
                self.reserved.spare_recipe(&path.with_file_name(&name)).map_err(Error::of)?;
                recipe = recipe.with_scales(read_scales(&path.with_file_name(name))?);
            }
            let transforms = || targets.iter().try_for_each(|&own| recipe.check_transforms(&artifact.graph, own));
            recipe
                .check(&artifact.graph)
                .and_then(|()| transforms())
                .map(|()| recipe)
                .map_err(|error| Error::in_file(path, error))
        };
        let recipe = self.recipe.as_ref().map(read).transpose()?.unwrap_or_default();
        match &self.encodings {
            Some(path) if has_own_encodings(&artifact.graph) => {
                Err(Error::in_file(path, "the model has encodings of its own; give the float model")
                    .with_kind(ErrorKind::InvalidOptions))
            }
            Some(path) => Ok(recipe.with_encodings(read_encodings(path, artifact).map_err(Error::of)?)),
            None => Ok(recipe),
        }
    }

    pub(crate) fn reading(&self) -> Reading {
        Reading { until: self.until.clone(), method: self.method.clone(), etrecord: self.etrecord.clone() }
    }

    pub(crate) fn open(&self, path: &Path) -> Result<Artifact, Error> {
        let artifact = Artifact::open(path, &self.reading()).map_err(Error::of)?;
        let specialised = |artifact: &Artifact| {
            let first = self.find(self.input_paths(), artifact)?.load(0, artifact).map_err(Error::of)?;
            artifact.specialised(&first.inputs).map_err(Error::of)
        };
        let artifact = if artifact.wants_sample { specialised(&artifact)? } else { artifact };
        self.spare(&artifact.files)?;
        Ok(artifact)
    }
}

/// Names the artifact, unless the error names a file of its own.
pub(crate) fn failure(artifact: &Path, error: impl Into<AnalysisError>) -> Error {
    match error.into() {
        own @ AnalysisError::File(..) => Error::of(own),
        other => Error::in_file(artifact, other),
    }
}

pub(crate) fn read_scales(path: &Path) -> Result<Scales, Error> {
    let tensors = read_tensors(path).map_err(Error::of)?.into_iter();
    Ok(tensors.map(|(key, scales)| (key.unwrap_or_default(), scales)).collect())
}

pub(crate) fn read_text(path: &Path) -> Result<String, Error> {
    let bytes = std::fs::read(path).map_err(|error| Error::in_file(path, error))?;
    String::from_utf8(bytes)
        .map_err(|_| Error::in_file(path, "expected text saved as UTF-8; this is UTF-16, or no text"))
}

pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
}

/// A folder's entries in order, or else the path itself.
pub(crate) fn files_in(path: &Path) -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> = path
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path())
        .filter(|file| !file_name(file).starts_with('.'))
        .collect();
    files.sort();
    if path.is_dir() { files } else { vec![path.to_owned()] }
}
