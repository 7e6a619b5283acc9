//! What differs from vendor to vendor. The rest of the crate asks these descriptions, and never whose they are.

pub(crate) mod arm;
pub(crate) mod qualcomm;

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Builder, Graph, Node, Op, ValueId};

use crate::change::{Change, Format, Grouping, ObserverKind};
use crate::chips::Chip;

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
    schemes: &["fp32", "fp16", "bf16"],
    summary: "every tensor rounded to the type",
    runner: Runner::Float,
};

pub(crate) static FAKE_QUANT: Backend = Backend {
    name: "fakequant",
    schemes: &["8a8w", "16a8w", "16a16w", "8a4w", "16a4w", "16a4w-block"],
    summary: "float operators between quantize and dequantize pairs",
    runner: Runner::FakeQuant,
};

pub static BACKENDS: [&Backend; 5] = [&FLOAT, &FAKE_QUANT, &arm::TOSA, &qualcomm::HTP, &qualcomm::SIMULATOR];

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

/// An export flow, and the accelerator that it leads to.
pub struct Vendor {
    pub(crate) rewrites: Rewrites,
    pub(crate) quantizer: Quantizer,
    pub(crate) arithmetic: Arithmetic,
    pub(crate) chips: Chips,
}

/// What the flow does to the float graph.
pub(crate) struct Rewrites {
    /// From which magnitude on the quantizer replaces a constant, and by which, given the activations' bits.
    pub replaces: fn(ConstantKind, u32) -> (f32, f32),
    /// The steps of an operator that the flow does not run whole.
    pub spells_out: fn(&mut Builder, &Op, &[ValueId]) -> Option<ValueId>,
    /// Whether it makes one operator of an RMS norm that a PyTorch program spells out.
    pub recomposes_norms: bool,
    pub has_masked_softmax: bool,
    /// Whether the rewritten graph is a stage of its own on a float scheme too.
    pub is_float_stage: bool,
}

pub(crate) struct Quantizer {
    /// The observer, and the grouping of weights if it is the same for all layers.
    pub defaults: fn(&Graph) -> (ObserverKind, Option<Grouping>),
    pub has_signed_codes: bool,
    /// Whether activations of so many bits are symmetric by default.
    pub is_symmetric: fn(u32) -> bool,
    /// For activations of so many bits.
    pub least_scale: fn(u32) -> f64,
    /// Given whether the weight has one scale, and the activations' bits.
    pub least_weight_scale: fn(bool, u32) -> f64,
    /// Whether a symmetric weight with one scale has the least code too, given the activations' bits and its own.
    pub uses_least_code: fn(u32, u32) -> bool,
    /// The scale and zero point that an operator's result always has.
    pub fixed_encoding: fn(&Op, Format) -> Option<(f64, i32)>,
    /// Whether a node's result has its operands' encoding.
    pub shares_encoding: fn(&Node) -> bool,
    /// Whether a layer's result goes unquantized into its ReLU, where activations are asymmetric.
    pub fuses_relu: bool,
    /// Whether it passes over a dropout or a clone, whose operand then keeps its width.
    pub skips_copies: bool,
    /// Whether the bias of a layer with one weight scale has a scale of its own, and not the accumulator's.
    pub scales_bias_apart: bool,
    pub has_narrow_cache: bool,
}

/// How the accelerator computes on codes.
pub(crate) struct Arithmetic {
    /// Whether it has an integer form of an operator that not every accelerator has: a division, a softmax, a norm.
    pub runs_whole: fn(&Op) -> bool,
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
    /// Whether a quantized ONNX file's 16-bit matmuls get their second operand in 8 bits.
    pub narrows_matmuls: bool,
    /// Whether it has the operators for nodes with these settings.
    pub can_express: fn(&Change) -> bool,
}

pub(crate) struct Chips {
    /// The chip whose rules apply if none is named.
    pub default: Option<Chip>,
    /// Whether this may follow a chip's name, as people write it.
    pub is_suffix: fn(&str) -> bool,
    /// Whether a chip's name tells its architecture.
    pub are_named_by_architecture: bool,
}
