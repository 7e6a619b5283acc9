//! ExecuTorch's Arm back end, and TOSA.

use driftscope_graph::op::{Binary, ConstantKind, Reduce, Unary};
use driftscope_graph::{Builder, Class, Node, Op, ValueId, is_among};

use super::quantizer::{Annotation, Edge, Operand, Quantizer, is_product_of_attention, name_in};
use super::{Arithmetic, Backend, Chips, EXECUTORCH, Rewrites, Runner, Tools, Vendor};
use crate::change::{Grouping, ObserverKind};
use crate::prepare::decompose;

pub static TOSA: Backend = Backend {
    name: "tosa",
    schemes: &["8a8w", "16a8w", "fp32", "fp16"],
    summary: "TOSA 1.0, as ExecuTorch's Arm back end lowers to it",
    runner: Runner::Accelerator(&ARM),
};

static TOSA_QUANTIZER: Tools = Tools {
    flow: EXECUTORCH,
    title: "ExecuTorch's Arm quantizer",
    takes_searched_scales: true,
    rewrites: Rewrites {
        replaces: |kind, _| Some((if kind == ConstantKind::Literal { f32::MAX } else { f32::INFINITY }, 255.0)),
        folds_constants: true,
        folds_batch_norm: |_| true,
        spells_out_batch_norms: true,
        folds_scales: true,
        spells_out,
        recomposes_norms: false,
        has_masked_softmax: false,
        is_float_stage: true,
    },
    quantizer: Quantizer {
        defaults: |_| (ObserverKind::Histogram, Some(Grouping::Channel)),
        averaging: Quantizer::TORCH_AVERAGING,
        annotation,
        operand,
        is_whole: |_| false,
        is_between_views: is_product_of_attention,
        fuses,
        fixed_encoding: |_, _| None,
        has_signed_codes: true,
        is_symmetric: |bits| bits == 16,
        least_range: 0.0,
        rounds_scales_last: false,
        least_scale,
        least_weight_scale: |_, _| least_scale(8),
        uses_least_code: |_, _| false,
        fits_biases: false,
        quantizes_for_all_readers: false,
        has_narrow_cache: false,
        parts_by_width: true,
        passes_over: None,
        has_one_observer: false,
        only_8_bits: "",
    },
};

static ARM: Vendor = Vendor {
    flows: &[&TOSA_QUANTIZER],
    arithmetic: Arithmetic {
        runs_whole: |_| false,
        has_litert_kernels: false,
        is_cpu: false,
        has_tosa_rescale: true,
        merges_rescales: true,
        compares_finely: true,
        pools_around_zero_point: true,
        widens_products: false,
        interpolates_tables: true,
        has_block_weights: false,
        truncates_accumulators: false,
        narrows_matmuls: false,
        // TOSA has no product with 16-bit weights.
        can_express: |change| change.weight_bits != Some(16),
    },
    chips: Chips {
        default: None,
        // Vela adds the number of multipliers, as in `ethos-u55-128`.
        is_suffix: |suffix| suffix.parse().is_ok_and(u32::is_power_of_two),
        are_named_by_architecture: true,
    },
};

fn least_scale(activation_bits: u32) -> f64 {
    2f64.powi(if activation_bits == 8 { -16 } else { -12 })
}

fn spells_out(b: &mut Builder, op: &Op, operands: &[ValueId]) -> Option<ValueId> {
    let &x = operands.first()?;
    match op {
        &Op::Softmax { axis, kind } => Some(decompose::softmax(b, x, axis, kind)),
        &Op::Norm(norm) => decompose::norm(b, norm, x, &operands[1..]),
        Op::Reduce { kind: Reduce::Mean, axes, keep } => decompose::mean(b, x, axes, *keep),
        Op::Binary(Binary::Div) => {
            let inverse = b.unary(Unary::Reciprocal, operands[1]);
            Some(b.binary(Binary::Mul, x, inverse))
        }
        _ => None,
    }
}

/// PyTorch's operators that move data, clamp or pool, and that are in none of the quantizer's lists.
const UNLISTED: &str = "narrow swapaxes swapdims numpy_T mT expand_as reshape_as broadcast_to unfold as_strided diagonal \
    channel_shuffle tensor_split sort topk triu relu6 clip clamp_min clamp_max avg_pool1d avg_pool3d max_pool3d \
    adaptive_avg_pool1d adaptive_avg_pool3d adaptive_max_pool2d upsample_bicubic2d upsample_linear1d upsample_nearest1d \
    scatter scatter_add scatter_reduce diagonal_scatter im2col col2im";

/// Those that have weights or several steps, and that it leaves in float.
const UNKNOWN: &str = "conv_transpose1d conv_transpose3d rms_norm instance_norm lerp addcmul addcdiv baddbmm outer tensordot \
    bilinear logsumexp std var_mean std_mean cdist pdist nan_to_num";

fn annotation(node: &Node, _: &[&Node]) -> Annotation {
    match (&node.op, name_in(Class::Torch, &node.origin)) {
        (_, Some(name)) if is_among(name, UNKNOWN) => Annotation::Skipped,
        // Between two quantized nodes, one that is passed over has their observers on both sides.
        (_, Some(name)) if is_among(name, UNLISTED) || is_among(name, "movedim moveaxis prelu") => Annotation::Observed,
        (Op::Pool(_) | Op::Resize(_) | Op::Compare(_) | Op::Unary(Unary::Clamp { .. }), _) => Annotation::Shared,
        (Op::Reduce { kind: Reduce::Max | Reduce::Min, .. }, _) => Annotation::Shared,
        (op, _) if op.only_moves_data() => Annotation::Shared,
        _ => Annotation::Observed,
    }
}

fn operand(edge: &Edge) -> Operand {
    let is_matmul = name_in(Class::Torch, &edge.node.origin) == Some("matmul");
    match edge.at {
        _ if !edge.is_stored || !edge.node.op.has_weights() || is_matmul => Operand::Activation,
        1 => Operand::Weight(Grouping::Channel),
        2 => Operand::Bias,
        _ => Operand::Activation,
    }
}

fn fuses(layer: &Node, clamp: &Node) -> bool {
    let is_relu = name_in(Class::Torch, &clamp.origin).is_none_or(|name| is_among(name, "relu hardtanh"));
    layer.op.has_weights() && is_relu && matches!(clamp.op, Op::Unary(Unary::Clamp { min: 0.0, .. }))
}
