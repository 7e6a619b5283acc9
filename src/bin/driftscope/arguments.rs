//! The command line.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use driftscope::Setup;

const TARGETS: &str = "\
Targets:
  float:      fp32 fp16 bf16
  fakequant:  8a8w 16a8w 16a16w 8a4w 16a4w 16a4w-block
  tosa:       8a8w 16a8w fp32 fp16
  htp:        fp16 8a8w 16a8w 16a16w 16a4w 16a4w-block
Leave the scheme out for a model that is already quantized.";

/// Finds the node where a model goes wrong after export, quantization or lowering, and what to change.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 nothing wrong, 1 a finding of severity error, 2 could not do the job.")]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
    /// How many threads to use [default: one for each core]
    #[arg(long, global = true, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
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
    #[command(after_help = "Example:\n  driftscope inspect model.pte --instruction 0:16")]
    Inspect(Inspect),
}

#[derive(Args)]
pub struct Inspect {
    /// The model: a .pt2, ONNX, .pte, ETRecord or .tosa file
    pub artifact: PathBuf,
    /// Show one instruction of a .pte, as the runtime's errors name it
    #[arg(long, value_name = "CHAIN:INDEX")]
    pub instruction: Option<String>,
    #[command(flatten)]
    pub program: Program,
    /// Write it as JSON; with `-`, print the JSON alone
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
}

#[derive(Args)]
pub struct Program {
    /// The method of a .pte [default: forward, or the only one]
    #[arg(long, value_name = "NAME")]
    method: Option<String>,
    /// An ETRecord that gives a .pte its node names and source lines
    #[arg(long, value_name = "FILE")]
    etrecord: Option<PathBuf>,
}

impl From<Program> for Setup {
    fn from(program: Program) -> Self {
        let mut setup = Self::default();
        Program { method: setup.method, etrecord: setup.etrecord } = program;
        setup
    }
}

#[derive(Args)]
pub struct Diff {
    /// The model: a .pt2, ONNX, .pte, ETRecord or .tosa file
    pub baseline: PathBuf,
    /// A second artifact, or a dump of another runtime's tensors
    pub candidate: Option<PathBuf>,
    /// A TOML file of node pairs that overrule the alignment
    #[arg(long, value_name = "FILE", requires = "candidate")]
    pub mapping: Option<PathBuf>,
    /// BACKEND:SCHEME; may be repeated
    #[arg(long = "target", value_name = "T")]
    pub targets: Vec<String>,
    #[command(flatten)]
    pub shared: Shared,
    /// Measure without the experiments that weigh findings and try fixes
    #[arg(long)]
    pub no_diagnose: bool,
    /// Print every finding and every tensor
    #[arg(long)]
    pub all: bool,
    /// Write the report as JSON; with `-`, print the JSON alone
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Write every tensor's figures as a table
    #[arg(long, value_name = "FILE.csv")]
    pub table: Option<PathBuf>,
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
    /// A TOML file of rules that set precision, observers and masks by node
    #[arg(long, value_name = "FILE")]
    recipe: Option<PathBuf>,
    /// The chip for htp targets [default: SM8650]
    #[arg(long, value_name = "NAME", conflicts_with = "arch")]
    soc: Option<String>,
    /// The architecture for htp targets, in place of a chip
    #[arg(long, value_name = "vNN")]
    arch: Option<String>,
    #[command(flatten)]
    program: Program,
}

impl From<Shared> for Setup {
    fn from(shared: Shared) -> Self {
        let Shared { inputs, calibrate, recipe, soc, arch, program } = shared;
        let mut setup = Self::from(program);
        (setup.inputs, setup.calibration, setup.recipe, setup.soc, setup.arch) = (inputs, calibrate, recipe, soc, arch);
        setup
    }
}
