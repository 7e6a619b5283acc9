//! The groups of options that several commands share.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use driftscope::report::OutputKind;
use driftscope::{GateOptions, Setup};
use driftscope_formats::FormatError;

pub fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a number")
}

pub fn positive(text: &str) -> Result<f64, &'static str> {
    finite(text).ok().filter(|&number| number > 0.0).ok_or("expected a number above 0")
}

fn share(text: &str) -> Result<f64, &'static str> {
    finite(text).ok().filter(|number| (0.0..=1.0).contains(number)).ok_or("expected a share from 0 to 1")
}

fn named_kind(text: &str) -> Result<(String, OutputKind), String> {
    let (name, kind) = text.rsplit_once('=').ok_or("expected NAME=KIND")?;
    Ok((name.trim().to_owned(), kind.parse().map_err(|error| format!("{error}"))?))
}

#[derive(Args)]
#[command(next_help_heading = "When an output is damaged")]
pub struct Kinds {
    /// What an output is: values, logits, probabilities, embeddings, ids, mask or boxes; may be repeated [default: inferred]
    #[arg(long = "output", value_name = "NAME=KIND", value_parser = named_kind)]
    kinds: Vec<(String, OutputKind)>,
}

impl Kinds {
    pub fn added_to(self, setup: impl Into<Setup>) -> Setup {
        let mut setup = setup.into();
        setup.output_kinds.extend(self.kinds);
        setup
    }
}

#[derive(Args)]
#[command(next_help_heading = "When an output is damaged")]
pub struct Thresholds {
    /// Below this SQNR [default: 15 in integers, 20 in bf16, 30 in other floats, 60 between two float32 files]
    #[arg(long, value_name = "DB", value_parser = finite, allow_negative_numbers = true)]
    min_sqnr: Option<f64>,
    /// With a sample, position, channel or slice below this SQNR [default: 6, and 40 between two float32 files]
    #[arg(long, value_name = "DB", value_parser = finite, allow_negative_numbers = true)]
    min_slice_sqnr: Option<f64>,
    /// Logits above this KL divergence [default: 0.05]
    #[arg(long, value_name = "NATS", value_parser = positive)]
    max_kl: Option<f64>,
    /// Logits with this top-1 agreement may have four times that KL [default: 0.9]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    min_top1: Option<f64>,
}

impl From<Thresholds> for driftscope::Thresholds {
    fn from(given: Thresholds) -> Self {
        let mut own = Self::default();
        Thresholds {
            min_sqnr: own.min_sqnr_db,
            min_slice_sqnr: own.min_slice_sqnr_db,
            max_kl: own.max_kl,
            min_top1: own.min_top1,
        } = given;
        own
    }
}

fn points(text: &str) -> Result<f64, &'static str> {
    let number = finite(text.trim_end_matches('%')).ok();
    number.filter(|number| (0.0..=100.0).contains(number)).ok_or("expected percentage points, from 0 to 100")
}

#[derive(Args)]
#[command(next_help_heading = "Accuracy")]
pub struct Labelled {
    /// A CSV file with the columns `file` and `label`, or a folder with a subfolder for each class
    #[arg(long, value_name = "PATH")]
    labels: Option<PathBuf>,
    /// The classes' names: one a line, or a config.json [default: the config.json beside --preprocess or --tokenizer]
    #[arg(long, value_name = "FILE")]
    classes: Option<PathBuf>,
    /// How far the accuracy may fall, in percentage points
    #[arg(long, value_name = "POINTS", value_parser = points, requires = "labels")]
    max_drop: Option<f64>,
}

impl Labelled {
    /// Gives the drop that is allowed.
    pub fn add_to(self, setup: &mut Setup) -> Option<f64> {
        (setup.labels, setup.classes) = (self.labels, self.classes);
        self.max_drop
    }
}

#[derive(Args)]
#[command(next_help_heading = "Reports")]
pub struct Outputs {
    /// Print every finding and every tensor
    #[arg(long)]
    pub all: bool,
    /// Write the report as JSON; with `-`, print the JSON alone
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write the report as one page that works offline
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Write every tensor's figures as a table: a .csv or .parquet file
    #[arg(long, value_name = "FILE")]
    pub table: Option<PathBuf>,
    /// Write the recipe, followed by the verified fixes, as a new recipe
    #[arg(long, value_name = "FILE")]
    pub fix_out: Option<PathBuf>,
}

#[derive(Args)]
#[command(next_help_heading = "The gate")]
pub struct Holding {
    /// The file of stored figures
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Store this run's figures, and check nothing
    #[arg(long, requires = "baseline")]
    update: bool,
    /// A TOML file of tolerances and accepted findings
    #[arg(long, value_name = "FILE", requires = "baseline")]
    tolerances: Option<PathBuf>,
    /// Write the checks as JUnit XML
    #[arg(long, value_name = "FILE", requires = "baseline")]
    pub junit: Option<PathBuf>,
    /// Write the result as Markdown, for a pull request
    #[arg(long, value_name = "FILE", requires = "baseline")]
    pub markdown: Option<PathBuf>,
}

impl Holding {
    pub fn reserve(&self, setup: &mut Setup) -> Result<(), FormatError> {
        self.junit.iter().chain(&self.markdown).try_for_each(|path| setup.reserved.add(path))
    }

    pub fn options(&self) -> Option<GateOptions> {
        let mut options = GateOptions::new(self.baseline.as_ref()?);
        (options.update, options.tolerances) = (self.update, self.tolerances.clone());
        Some(options)
    }
}

#[derive(Args)]
pub struct Shared {
    /// A .npy, .npz or .safetensors file, an image, a WAV file, a folder of them, or NAME=FILE; may be repeated [default: the model's example inputs]
    #[arg(long, value_name = "PATH")]
    inputs: Vec<PathBuf>,
    /// Samples to calibrate on, given like the inputs [default: the inputs]
    #[arg(long, value_name = "PATH")]
    calibrate: Vec<PathBuf>,
    /// A tokenizer.json, with which .txt and .jsonl files serve as samples
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// How images and sound become tensors: a preprocessor_config.json, timm's config.json, or a TOML file
    #[arg(long, value_name = "FILE")]
    preprocess: Option<PathBuf>,
    /// Take a seeded subset of so many of the inputs
    #[arg(long, value_name = "N")]
    limit: Option<NonZeroUsize>,
    #[command(flatten)]
    lowering: Lowering,
}

impl From<Shared> for Setup {
    fn from(shared: Shared) -> Self {
        let mut setup = Self::from(shared.lowering);
        (setup.inputs, setup.calibration, setup.tokenizer) = (shared.inputs, shared.calibrate, shared.tokenizer);
        (setup.preprocess, setup.limit) = (shared.preprocess, shared.limit.map(usize::from));
        setup
    }
}

#[derive(Args)]
pub struct Lowering {
    /// A TOML file of rules that set precision, observers and masks by node
    #[arg(long, value_name = "FILE")]
    recipe: Option<PathBuf>,
    /// AIMET's encodings file, of version 0.6.1, 1.0 or 2, which overrules calibration
    #[arg(long, value_name = "FILE")]
    encodings: Option<PathBuf>,
    /// The chip, such as SA8295 or Ethos-U55 [default: SM8650 for htp, none for tosa]
    #[arg(long, value_name = "NAME", conflicts_with = "arch")]
    soc: Option<String>,
    /// The architecture, in place of a chip
    #[arg(long, value_name = "vNN")]
    arch: Option<String>,
    /// The version of Qualcomm's SDK whose rules apply [default: the newest]
    #[arg(long, value_name = "VERSION")]
    sdk: Option<String>,
    /// Whose quantizer the target follows: executorch, onnxruntime or aiedge [default: by the model's format]
    #[arg(long, value_name = "NAME")]
    flow: Option<String>,
    /// Stop before this node, and take what it reads as the outputs; give it once for each model
    #[arg(long, value_name = "NODE")]
    until: Vec<String>,
    /// The method of a .pte [default: forward, or the only one]
    #[arg(long, value_name = "NAME")]
    method: Option<String>,
    /// An ETRecord that gives a .pte its node names and source lines
    #[arg(long, value_name = "FILE")]
    etrecord: Option<PathBuf>,
}

impl From<Lowering> for Setup {
    fn from(given: Lowering) -> Self {
        let mut own = Self::default();
        Lowering {
            recipe: own.recipe,
            encodings: own.encodings,
            soc: own.soc,
            arch: own.arch,
            sdk: own.sdk,
            flow: own.flow,
            until: own.until,
            method: own.method,
            etrecord: own.etrecord,
        } = given;
        own
    }
}
