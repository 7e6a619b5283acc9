//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use driftscope::{DecodeOptions, DiffOptions, ExportOptions, TuneOptions};

use crate::groups::{Holding, Kinds, Labelled, Lowering, Outputs, Shared, Thresholds, finite, positive};

const TARGETS: &str = "\
Targets:
  float:      fp32 fp16 fp16-sums bf16
  fakequant:  8a8w 16a8w 16a16w 8a4w 16a4w 16a4w-block 8da4w
  tosa:       8a8w 16a8w fp32 fp16
  htp:        fp16 8a8w 16a8w 16a16w 16a4w 16a4w-block
  qnn-sim:    as htp, for an ONNX file, with onnxruntime-qnn installed
  litert:     8a8w 16a8w
  xnnpack:    8a8w 8da4w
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
    /// How much to keep of computed weights and activations between runs, such as 2G [default: 320M]
    #[arg(long, global = true, value_name = "SIZE", value_parser = byte_count)]
    pub memory: Option<usize>,
}

/// A bare number is megabytes.
fn byte_count(text: &str) -> Result<usize, &'static str> {
    let text = text.to_uppercase();
    let (number, unit) = text.split_at(text.find(|letter: char| letter.is_alphabetic()).unwrap_or(text.len()));
    let power = ["K", "M", "G"]
        .iter()
        .position(|&own| own == unit.trim_end_matches(['I', 'B']))
        .or(unit.is_empty().then_some(1));
    let count = finite(number.trim()).ok().filter(|&number| number >= 0.0).zip(power);
    count
        .map(|(number, power)| (number * 1024f64.powi(power as i32 + 1)) as usize)
        .ok_or("expected a size such as 512M or 2G")
}

/// The command line, without the options that change no result.
pub fn reproducing_command() -> Vec<String> {
    const IDLE: [&str; 8] =
        ["--threads", "--memory", "--json", "--html", "--table", "--fix-out", "--junit", "--markdown"];
    let (mut words, mut kept) =
        (std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()), vec!["driftscope".to_owned()]);
    while let Some(word) = words.next() {
        match word.split_once('=') {
            Some((flag, _)) if IDLE.contains(&flag) => {}
            None if IDLE.contains(&&*word) => _ = words.next(),
            _ => kept.push(word),
        }
    }
    kept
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
    #[command(after_help = format!("{TARGETS}\n\nExample:\n  driftscope diff model.pt2 --inputs photos/ --preprocess preprocessor_config.json --target tosa:8a8w"))]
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
    /// Search for the recipe that reaches a goal, or does best within a budget of weight bits
    #[command(
        after_help = "Example:\n  driftscope tune model.pt2 --target htp:16a4w-block --calibrate samples/ --max-weight-bits 5.5 --out recipe.toml"
    )]
    Tune(Tune),
    /// Write a calibrated model as QDQ ONNX, or its encodings for AIMET and QNN
    #[command(
        after_help = "Example:\n  driftscope export model.onnx --target htp:16a8w --calibrate samples/ --out qdq.onnx --overrides model.encodings"
    )]
    Export(Export),
    /// Print a script that completes commands and options
    #[command(
        after_help = "Example:\n  driftscope completions bash > ~/.local/share/bash-completion/completions/driftscope"
    )]
    Completions { shell: clap_complete::Shell },
    /// Show a stored JSON report again, or turn it into a page or a table
    #[command(after_help = "Example:\n  driftscope report report.json --html report.html")]
    Report {
        /// What --json wrote
        file: PathBuf,
        #[command(flatten)]
        outputs: Outputs,
    },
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
    /// The model: a .pt2, ONNX, .pte, .tflite, ETRecord or .tosa file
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
struct Fixes {
    /// Propose no fix that takes a node off the target
    #[arg(long)]
    no_float: bool,
    /// Also try fixes that change the model and keep its float function
    #[arg(long)]
    transforms: bool,
}

#[derive(Args)]
pub struct Compared {
    /// The model: a .pt2, ONNX, .pte, .tflite, ETRecord or .tosa file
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
    #[command(flatten)]
    fixes: Fixes,
    /// Measure without the experiments that weigh findings and try fixes
    #[arg(long)]
    no_diagnose: bool,
    #[command(flatten)]
    kinds: Kinds,
    #[command(flatten)]
    thresholds: Thresholds,
    #[command(flatten)]
    labelled: Labelled,
}

impl From<Compared> for DiffOptions {
    fn from(given: Compared) -> Self {
        let mut options = Self::new(given.model);
        (options.candidate, options.mapping, options.targets) = (given.candidate, given.mapping, given.targets);
        (options.setup, options.thresholds, options.diagnose) =
            (given.kinds.added_to(given.shared), given.thresholds.into(), !given.no_diagnose);
        (options.setup.no_float, options.setup.transforms) = (given.fixes.no_float, given.fixes.transforms);
        options.thresholds.max_drop = given.labelled.add_to(&mut options.setup);
        options
    }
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
    /// The encoder, which runs once on --inputs [default: a .pte's encoder method]
    #[arg(long, value_name = "ARTIFACT")]
    encoder: Option<PathBuf>,
    /// The encoder's input; without one, tensors that every call gets, by name
    #[arg(long, value_name = "PATH")]
    inputs: Vec<PathBuf>,
    /// How a recording or an image becomes the encoder's input
    #[arg(long, value_name = "FILE", requires = "inputs")]
    preprocess: Option<PathBuf>,
    /// The graph from tokens to embeddings, for graphs that take those [default: a .pte's embedding method]
    #[arg(long, value_name = "ARTIFACT")]
    embedding: Option<PathBuf>,
    /// Repeat the tokens until the context is full
    #[arg(long)]
    to_end: bool,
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
    kinds: Kinds,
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
            (self.targets, self.kinds.added_to(self.lowering), self.thresholds.into(), !self.no_diagnose);
        (own.encoder, own.embedding, own.to_end) = (self.encoder, self.embedding, self.to_end);
        (own.setup.inputs, own.setup.preprocess) = (self.inputs, self.preprocess);
        (own.setup.calibration, own.setup.tokenizer, own.gate) =
            (self.calibrate, self.tokenizer, self.holding.options());
        (own, self.outputs, self.holding)
    }
}

#[derive(Args)]
pub struct Tune {
    /// The float model
    artifact: PathBuf,
    /// BACKEND:SCHEME
    #[arg(long, value_name = "T")]
    target: String,
    #[command(flatten)]
    shared: Shared,
    /// The budget: the mean over the weights of linear layers and convolutions, scales not counted
    #[arg(long, value_name = "MEAN", value_parser = positive)]
    max_weight_bits: Option<f64>,
    /// The budget: the mean width of those layers' inputs, each weighted by its multiplications
    #[arg(long, value_name = "MEAN", value_parser = positive)]
    max_activation_bits: Option<f64>,
    #[command(flatten)]
    fixes: Fixes,
    /// The goal: this SQNR in every output
    #[arg(long, value_name = "DB", value_parser = finite, allow_negative_numbers = true)]
    min_sqnr: Option<f64>,
    /// The goal: this KL divergence of the logits
    #[arg(long, value_name = "NATS", value_parser = positive)]
    max_kl: Option<f64>,
    /// The smallest block of weights that may share a scale
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..))]
    min_block_size: u16,
    /// The recipe to write; searched scales go in a file beside it
    #[arg(long, value_name = "RECIPE")]
    out: PathBuf,
    #[command(flatten)]
    kinds: Kinds,
    #[command(flatten)]
    labelled: Labelled,
    #[command(flatten)]
    outputs: Outputs,
}

impl Tune {
    pub fn split(self) -> (TuneOptions, Outputs) {
        let mut own = TuneOptions::new(self.artifact, self.target, self.out);
        (own.setup, own.goal.min_block_size) = (self.kinds.added_to(self.shared), self.min_block_size.into());
        (own.goal.max_weight_bits, own.goal.min_sqnr_db, own.goal.max_kl) =
            (self.max_weight_bits, self.min_sqnr, self.max_kl);
        own.goal.max_activation_bits = self.max_activation_bits;
        (own.setup.no_float, own.setup.transforms) = (self.fixes.no_float, self.fixes.transforms);
        own.goal.max_drop = self.labelled.add_to(&mut own.setup);
        (own, self.outputs)
    }
}

#[derive(Args)]
pub struct Export {
    /// The float model; --out needs it as ONNX
    artifact: PathBuf,
    /// BACKEND:SCHEME
    #[arg(long, value_name = "T")]
    target: String,
    #[command(flatten)]
    shared: Shared,
    /// Write the model as QDQ ONNX
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Write the encodings as AIMET's JSON, for QNN's --quantization_overrides
    #[arg(long, value_name = "FILE")]
    overrides: Option<PathBuf>,
    /// Write the float ONNX model with the recipe's transforms
    #[arg(long, value_name = "FILE")]
    float_out: Option<PathBuf>,
    /// Write what the recipe sets for each node as JSON, which needs no samples
    #[arg(long, value_name = "FILE")]
    settings: Option<PathBuf>,
    /// Write the recipe as ai-edge-quantizer's JSON, for a float .tflite; it needs no samples
    #[arg(long, value_name = "FILE")]
    litert_recipe: Option<PathBuf>,
}

impl From<Export> for ExportOptions {
    fn from(given: Export) -> Self {
        let mut own = Self::new(given.artifact, given.target);
        (own.setup, own.out, own.overrides) = (given.shared.into(), given.out, given.overrides);
        (own.float_out, own.settings, own.litert_recipe) = (given.float_out, given.settings, given.litert_recipe);
        own
    }
}

#[derive(Args)]
pub struct Run {
    /// The model: a .pt2, ONNX, .pte, .tflite, ETRecord or .tosa file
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
