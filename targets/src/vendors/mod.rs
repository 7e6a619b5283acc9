//! What differs from vendor to vendor. The rest of the crate asks these descriptions, and never whose they are.

pub(crate) mod arm;
pub(crate) mod litert;
mod onnxruntime;
pub(crate) mod qualcomm;
pub(crate) mod quantizer;
mod xnnpack;

use std::str::FromStr;

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Builder, Class, Op, Origin, ValueId};

use self::quantizer::Quantizer;
use crate::TargetError;
use crate::change::Change;
use crate::chips::Chip;
use crate::target::unknown;

/// The first half of a target's name.
pub struct Backend {
    pub name: &'static str,
    pub schemes: &'static [&'static str],
    pub summary: &'static str,
    pub runner: Runner,
}

/// What computes a back end's results.
#[derive(Clone, Copy)]
pub enum Runner {
    Float,
    /// With the flow of the first accelerator that has the scheme.
    FakeQuant,
    /// Our emulation of a vendor's accelerator.
    Accelerator(&'static Vendor),
    /// The vendor's own simulator of that back end, which is no lowering of ours.
    Simulator(&'static Backend),
}

pub(crate) static FLOAT: Backend = Backend {
    name: "float",
    schemes: &["fp32", "fp16", "fp16-sums", "bf16"],
    summary: "every tensor rounded to the type",
    runner: Runner::Float,
};

pub(crate) static FAKE_QUANT: Backend = Backend {
    name: "fakequant",
    schemes: &["8a8w", "16a8w", "16a16w", "8a4w", "16a4w", "16a4w-block", "8da4w"],
    summary: "float operators between quantize and dequantize pairs",
    runner: Runner::FakeQuant,
};

pub static BACKENDS: [&Backend; 7] =
    [&FLOAT, &FAKE_QUANT, &arm::TOSA, &qualcomm::HTP, &qualcomm::SIMULATOR, &litert::LITERT, &xnnpack::XNNPACK];

impl Backend {
    /// The vendor whose accelerator it emulates.
    pub(crate) fn vendor(&self) -> Option<&'static Vendor> {
        if let Runner::Accelerator(vendor) = self.runner { Some(vendor) } else { None }
    }
}

impl PartialEq for Backend {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl std::fmt::Debug for Backend {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

/// An accelerator, and the flows that lead to it.
pub struct Vendor {
    /// The first serves the models that are in no flow's own format.
    pub(crate) flows: &'static [&'static Tools],
    pub(crate) arithmetic: Arithmetic,
    pub(crate) chips: Chips,
}

/// What `--flow` chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowName {
    pub name: &'static str,
    /// Whose operators it reads.
    pub(crate) reads: Class,
}

pub(crate) const EXECUTORCH: FlowName = FlowName { name: "executorch", reads: Class::Torch };
pub(crate) const ONNX_RUNTIME: FlowName = FlowName { name: "onnxruntime", reads: Class::Onnx };
pub(crate) const AI_EDGE: FlowName = FlowName { name: "aiedge", reads: Class::LiteRt };

impl FromStr for FlowName {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        let (flows, name) = ([EXECUTORCH, ONNX_RUNTIME, AI_EDGE], text.to_lowercase().replace(['-', '_', ' '], ""));
        let found = flows.into_iter().find(|flow| flow.name == name);
        found.ok_or_else(|| unknown("a flow", text, flows.iter().map(|flow| flow.name)))
    }
}

/// One flow's tools for one vendor.
pub(crate) struct Tools {
    pub flow: FlowName,
    /// For a report.
    pub title: &'static str,
    pub takes_searched_scales: bool,
    pub rewrites: Rewrites,
    pub quantizer: Quantizer,
}

/// From which magnitude on a constant is replaced, and by which.
pub(crate) type MaskRule = Option<(f32, f32)>;

/// What the flow does to the float graph.
pub(crate) struct Rewrites {
    /// Given the activations' bits.
    pub replaces: fn(ConstantKind, u32) -> MaskRule,
    /// Whether it first works out what comes from stored tensors alone, and gives each reader a copy of its own.
    pub folds_constants: bool,
    /// Whether it folds this batch norm into the layer before it.
    pub folds_batch_norm: fn(&Origin) -> bool,
    /// Whether a batch norm that is not folded becomes a product and a sum before it is quantized.
    pub spells_out_batch_norms: bool,
    /// Whether it folds a product by a constant into the convolution before it.
    pub folds_scales: bool,
    /// The steps of an operator that the flow does not run whole.
    pub spells_out: fn(&mut Builder, &Op, &[ValueId]) -> Option<ValueId>,
    /// Whether an RMS norm that is spelled out can be made one operator.
    pub recomposes_norms: bool,
    pub has_masked_softmax: bool,
    /// Whether the rewritten graph is a stage of its own on a float scheme too.
    pub is_float_stage: bool,
}

/// How the accelerator computes on codes.
pub(crate) struct Arithmetic {
    /// Whether it has an integer form of an operator that not every accelerator has: a division, a softmax, a norm.
    pub runs_whole: fn(&Op) -> bool,
    /// Whether LiteRT's reference kernels come before the forms that the other fields describe.
    pub has_litert_kernels: bool,
    /// Whether it has int64 and float operators too.
    pub is_cpu: bool,
    /// Whether rescales have TOSA's multipliers and limits, and clip to the type whatever the encoding says.
    pub has_tosa_rescale: bool,
    /// Whether a rescale to codes that the next one undoes is dropped, and its rounding with it.
    pub merges_rescales: bool,
    /// Whether a maximum or minimum compares at the finer operand's scale, and not at the result's.
    pub compares_finely: bool,
    /// Whether an average pool rounds around the zero point, quantized as if it were a real.
    pub pools_around_zero_point: bool,
    /// Whether products of 16-bit codes are taken in 64 bits.
    pub widens_products: bool,
    /// Whether a table over 16-bit codes is interpolated, and has no entry for each.
    pub interpolates_tables: bool,
    pub has_block_weights: bool,
    /// Whether a 16-bit product's accumulator loses its low bits.
    pub truncates_accumulators: bool,
    /// Whether ONNX Runtime hands it the second operand of a 16-bit matmul in 8 bits.
    pub narrows_matmuls: bool,
    /// Whether it has the operators for nodes with these settings.
    pub can_express: fn(&Change) -> bool,
}

impl Arithmetic {
    /// With no limit that an accelerator has.
    const CPU: Self = Self {
        runs_whole: |_| false,
        has_litert_kernels: false,
        is_cpu: true,
        has_tosa_rescale: false,
        merges_rescales: false,
        compares_finely: false,
        pools_around_zero_point: false,
        widens_products: false,
        interpolates_tables: false,
        has_block_weights: false,
        truncates_accumulators: false,
        narrows_matmuls: false,
        can_express: |_| true,
    };
}

pub(crate) struct Chips {
    /// The chip whose rules apply if none is named.
    pub default: Option<Chip>,
    /// Whether this may follow a chip's name, as people write it.
    pub is_suffix: fn(&str) -> bool,
    /// Whether a chip's name tells its architecture.
    pub are_named_by_architecture: bool,
}

impl Chips {
    const NONE: Self = Self { default: None, is_suffix: |_| false, are_named_by_architecture: false };
}
