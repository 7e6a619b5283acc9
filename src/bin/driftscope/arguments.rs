//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use driftscope::{DecodeOptions, DiffOptions, GateOptions, Setup};

const TARGETS: &str = "\
Targets:
  float:      fp32 fp16 bf16
  fakequant:  8a8w 16a8w 16a16w 8a4w 16a4w 16a4w-block
  tosa:       8a8w 16a8w fp32 fp16
  htp:        fp16 8a8w 16a8w 16a16w 16a4w 16a4w-block
  qnn-sim:    as htp, for an ONNX file, with onnxruntime-qnn installed
Leave the scheme out for a model that is already quantized.";

/// Finds the node where a model goes wrong after export, quantization or lowering, and what to change.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 nothing wrong, 1 an error was found or the gate fails, 2 could not do the job."
)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// How many threads to use [default: one for each core]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
}

impl Arguments {
    /// `gate --decode ...` is `decode --baseline ...`.
    pub fn from_command_line() -> Self {
        let mut words: Vec<_> = std::env::args_os().collect();
        let has = |flag: &str| words.iter().any(|word| word.to_string_lossy().split('=').next() == Some(flag));
        if words.get(1).is_some_and(|command| command == "gate") && has("--decode") && has("--baseline") {
            words[1] = "decode".into();
        }
        Self::parse_from(words)
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Compare a model with each stage of each target, a second artifact or a dump, layer by layer
    #[command(after_help = format!("{TARGETS}\n\nExample:\n  driftscope diff model.pt2 --inputs photos/ --target tosa:8a8w --target htp:fp16"))]
    Diff(Diff),
    /// Run a model, and write its outputs as .npy files
    #[command(after_help = format!("{TARGETS}\n\nExample:\n  driftscope run model.pt2 --inputs photo.npy --target tosa:8a8w --out results/"))]
    Run(Run),
    /// Show a model's signature, state, operators, encodings and delegates, and what cannot be run
    #[command(
        after_help = "Example:\n  driftscope inspect model.pt2 --target htp:16a8w --soc SA8295\n  driftscope inspect model.pte --instruction 0:16"
    )]
    Inspect(Inspect),
    /// Find the fewest nodes that explain a failure, and cut them out for a bug report
    #[command(after_help = "Example:\n  driftscope bisect model.pt2 model.onnx --inputs samples/ --repro bug/")]
    Bisect(Bisect),
    /// Fail if an output or a layer has got worse than a stored baseline; takes diff's or decode's arguments
    #[command(
        after_help = "Example:\n  driftscope gate model.pt2 --target tosa:8a8w --baseline accuracy.json --update\n  driftscope gate model.pt2 --target tosa:8a8w --baseline accuracy.json --junit gate.xml"
    )]
    Gate(Gate),
    /// Find out why a language model's prefill is right and its decode is not
    #[command(
        after_help = "Example:\n  driftscope decode --prefill prefill.pt2 --decode decode.pt2 --prompt \"Once upon a time\" --tokenizer tokenizer.json"
    )]
    Decode(Box<Decode>),
    /// List the back ends, schemes and chips, and each chip's rules
    #[command(after_help = "Example:\n  driftscope targets --json -")]
    Targets {
        /// Write the list as JSON; with `-`, print the JSON alone
        #[arg(long, value_name = "FILE")]
        json: Option<PathBuf>,
    },
}

#[derive(Args)]
pub struct Inspect {
    /// The model: a .pt2, ONNX, .pte, ETRecord or .tosa file
    pub artifact: PathBuf,
    /// BACKEND:SCHEME, to list the nodes that its chip refuses; may be repeated
    #[arg(long = "target", value_name = "T")]
    pub targets: Vec<String>,
    /// Show one instruction of a .pte, as the runtime's errors name it
    #[arg(long, value_name = "CHAIN:INDEX")]
    pub instruction: Option<String>,
    #[command(flatten)]
    pub lowering: Lowering,
    /// Write it as JSON; with `-`, print the JSON alone
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
}

#[derive(Args)]
pub struct Diff {
    #[command(flatten)]
    pub compared: Compared,
    #[command(flatten)]
    pub outputs: Outputs,
}

#[derive(Args)]
pub struct Compared {
    /// The model: a .pt2, ONNX, .pte, ETRecord or .tosa file
    #[arg(value_name = "BASELINE")]
    model: PathBuf,
    /// A second artifact, or a dump of another runtime's tensors
    candidate: Option<PathBuf>,
    /// A TOML file of node pairs that overrule the alignment
    #[arg(long, value_name = "FILE", requires = "candidate")]
    mapping: Option<PathBuf>,
    /// BACKEND:SCHEME; may be repeated
    #[arg(long = "target", value_name = "T")]
    targets: Vec<String>,
    #[command(flatten)]
    shared: Shared,
    /// Measure without the experiments that weigh findings and try fixes
    #[arg(long)]
    no_diagnose: bool,
    #[command(flatten)]
    thresholds: Thresholds,
}

impl From<Compared> for DiffOptions {
    fn from(given: Compared) -> Self {
        let mut options = Self::new(given.model);
        (options.candidate, options.mapping, options.targets) = (given.candidate, given.mapping, given.targets);
        (options.setup, options.thresholds, options.diagnose) =
            (given.shared.into(), given.thresholds.into(), !given.no_diagnose);
        options
    }
}

fn finite(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|number: &f64| number.is_finite()).ok_or("expected a number")
}

fn positive(text: &str) -> Result<f64, &'static str> {
    finite(text).ok().filter(|&number| number > 0.0).ok_or("expected a number above 0")
}

fn share(text: &str) -> Result<f64, &'static str> {
    finite(text).ok().filter(|number| (0.0..=1.0).contains(number)).ok_or("expected a share from 0 to 1")
}

#[derive(Args)]
#[command(next_help_heading = "When an output is damaged")]
pub struct Thresholds {
    /// Below this SQNR [default: 15 in integers, 20 in bf16, 30 in other floats]
    #[arg(long, value_name = "DB", value_parser = finite, allow_negative_numbers = true)]
    min_sqnr: Option<f64>,
    /// With a slice below this SQNR [default: 6]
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

#[derive(Args)]
#[command(next_help_heading = "Reports")]
pub struct Outputs {
    /// Print every finding and every tensor
    #[arg(long)]
    pub all: bool,
    /// Write the report as JSON; with `-`, print the JSON alone
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write every tensor's figures as a table
    #[arg(long, value_name = "FILE.csv")]
    pub table: Option<PathBuf>,
    /// Write the recipe, followed by the verified fixes, as a new recipe
    #[arg(long, value_name = "FILE")]
    pub fix_out: Option<PathBuf>,
}

#[derive(Args)]
pub struct Bisect {
    /// Write both sides of the smallest failing subgraph, with its inputs and its command
    #[arg(long, value_name = "DIR")]
    pub repro: Option<PathBuf>,
    #[command(flatten)]
    pub diff: Diff,
}

#[derive(Args)]
#[command(mut_arg("baseline", |baseline| baseline.required(true)))]
pub struct Gate {
    #[command(flatten)]
    pub diff: Diff,
    #[command(flatten)]
    pub holding: Holding,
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
    pub fn options(&self) -> Option<GateOptions> {
        let mut options = GateOptions::new(self.baseline.as_ref()?);
        (options.update, options.tolerances) = (self.update, self.tolerances.clone());
        Some(options)
    }
}

#[derive(Args)]
pub struct Decode {
    /// The graph that takes a token and the caches
    #[arg(long, value_name = "ARTIFACT")]
    decode: PathBuf,
    /// The graph that takes the prompt [default: the decode graph, or a .pte's prefill method]
    #[arg(long, value_name = "ARTIFACT")]
    prefill: Option<PathBuf>,
    /// The truth: a graph over all the tokens at once [default: the prefill graph]
    #[arg(long, value_name = "ARTIFACT")]
    reference: Option<PathBuf>,
    /// The prefill method of a .pte; --method names the decode method
    #[arg(long, value_name = "NAME")]
    prefill_method: Option<String>,
    /// The ids to feed, as a .npy file, or a text with --tokenizer
    #[arg(long, value_name = "FILE", required_unless_present = "prompt", conflicts_with = "prompt")]
    tokens: Option<PathBuf>,
    /// How many of the tokens go through the prefill [default: half]
    #[arg(long, value_name = "N", conflicts_with = "prompt")]
    prompt_len: Option<usize>,
    /// A text to continue greedily on each side
    #[arg(long, value_name = "TEXT", requires = "tokenizer")]
    prompt: Option<String>,
    /// The model's tokenizer.json
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    /// Put the prompt into the model's chat template
    #[arg(long, conflicts_with = "tokens")]
    chat: bool,
    /// How many tokens to generate at most [default: 32]
    #[arg(long, value_name = "N", conflicts_with = "tokens")]
    steps: Option<usize>,
    /// A TOML file with the inputs' roles and the habits of your runner
    #[arg(long, value_name = "FILE")]
    io: Option<PathBuf>,
    /// A folder of step_N folders with what your runner saved
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,
    /// BACKEND:SCHEME; may be repeated
    #[arg(long = "target", value_name = "T")]
    targets: Vec<String>,
    /// Files of tokens or text whose steps calibrate the targets [default: the fed tokens]
    #[arg(long, value_name = "PATH")]
    calibrate: Vec<PathBuf>,
    #[command(flatten)]
    lowering: Lowering,
    /// Name the faults without proving them by a repair
    #[arg(long)]
    no_diagnose: bool,
    #[command(flatten)]
    thresholds: Thresholds,
    #[command(flatten)]
    outputs: Outputs,
    #[command(flatten)]
    holding: Holding,
}

impl Decode {
    pub fn split(self) -> (DecodeOptions, Outputs, Holding) {
        let mut own = DecodeOptions::new(self.decode);
        (own.prefill, own.reference, own.prefill_method, own.io, own.dump) =
            (self.prefill, self.reference, self.prefill_method, self.io, self.dump);
        (own.tokens, own.prompt_len, own.prompt, own.chat, own.steps) =
            (self.tokens, self.prompt_len, self.prompt, self.chat, self.steps.unwrap_or(own.steps));
        (own.targets, own.setup, own.thresholds, own.diagnose) =
            (self.targets, self.lowering.into(), self.thresholds.into(), !self.no_diagnose);
        (own.setup.calibration, own.setup.tokenizer, own.gate) =
            (self.calibrate, self.tokenizer, self.holding.options());
        (own, self.outputs, self.holding)
    }
}

#[derive(Args)]
pub struct Run {
    /// The model: a .pt2, ONNX, .pte, ETRecord or .tosa file
    pub artifact: PathBuf,
    /// BACKEND:SCHEME [default: run the model as it is written]
    #[arg(long, value_name = "T")]
    pub target: Option<String>,
    #[command(flatten)]
    pub shared: Shared,
    /// The folder for output_0.npy, output_1.npy and so on
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Write every intermediate tensor too
    #[arg(long)]
    pub all: bool,
}

#[derive(Args)]
pub struct Shared {
    /// A .npy, .npz or .safetensors file, a folder of them, or NAME=FILE; may be repeated [default: the model's example inputs]
    #[arg(long, value_name = "PATH")]
    inputs: Vec<PathBuf>,
    /// Samples to calibrate on, given like the inputs [default: the inputs]
    #[arg(long, value_name = "PATH")]
    calibrate: Vec<PathBuf>,
    /// A tokenizer.json, with which .txt files serve as samples
    #[arg(long, value_name = "FILE")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    lowering: Lowering,
}

impl From<Shared> for Setup {
    fn from(shared: Shared) -> Self {
        let mut setup = Self::from(shared.lowering);
        (setup.inputs, setup.calibration, setup.tokenizer) = (shared.inputs, shared.calibrate, shared.tokenizer);
        setup
    }
}

#[derive(Args)]
pub struct Lowering {
    /// A TOML file of rules that set precision, observers and masks by node
    #[arg(long, value_name = "FILE")]
    recipe: Option<PathBuf>,
    /// The chip, such as SA8295 or Ethos-U55 [default: SM8650 for htp, none for tosa]
    #[arg(long, value_name = "NAME", conflicts_with = "arch")]
    soc: Option<String>,
    /// The architecture, in place of a chip
    #[arg(long, value_name = "vNN")]
    arch: Option<String>,
    /// The version of Qualcomm's SDK whose rules apply [default: the newest]
    #[arg(long, value_name = "VERSION")]
    sdk: Option<String>,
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
            soc: own.soc,
            arch: own.arch,
            sdk: own.sdk,
            method: own.method,
            etrecord: own.etrecord,
        } = given;
        own
    }
}
