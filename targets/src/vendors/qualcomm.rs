//! ExecuTorch's Qualcomm back end, and the HTP as it is publicly documented.

use driftscope_graph::op::{Binary, SoftmaxKind, Unary};
use driftscope_graph::{Builder, Class, Graph, Node, Op, ValueId, is_among};

use super::onnxruntime::QNN_QDQ;
use super::quantizer::{Annotation, Edge, Operand, Quantizer, is_product_of_attention, name_in};
use super::{Arithmetic, Backend, Chips, EXECUTORCH, Rewrites, Runner, Tools, Vendor};
use crate::change::{Format, Grouping, ObserverKind};
use crate::chips::Chip;

const SCHEMES: &[&str] = &["fp16", "8a8w", "16a8w", "16a16w", "16a4w", "16a4w-block"];

pub static HTP: Backend = Backend {
    name: "htp",
    schemes: SCHEMES,
    summary: "Qualcomm's HTP, as it is publicly documented",
    runner: Runner::Accelerator(&QUALCOMM),
};

pub static SIMULATOR: Backend = Backend {
    name: "qnn-sim",
    schemes: SCHEMES,
    summary: "Qualcomm's simulator on an ONNX file; needs onnxruntime-qnn",
    runner: Runner::Simulator(&HTP),
};

static QNN_QUANTIZER: Tools = Tools {
    flow: EXECUTORCH,
    title: "ExecuTorch's Qualcomm quantizer",
    takes_searched_scales: true,
    rewrites: Rewrites {
        replaces: |_, activation_bits| Some((65504.0, ((1 << activation_bits) - 1) as f32)),
        folds_constants: false,
        folds_batch_norm: |_| true,
        spells_out_batch_norms: false,
        folds_scales: false,
        spells_out,
        recomposes_norms: true,
        has_masked_softmax: true,
        is_float_stage: false,
    },
    quantizer: Quantizer {
        defaults,
        averaging: Quantizer::TORCH_AVERAGING,
        annotation,
        operand,
        is_whole: |origin| name_in(Class::Torch, origin).is_some_and(|name| name == "prelu" || is_among(name, NORMS)),
        is_between_views: is_product_of_attention,
        fuses: |_, _| false,
        fixed_encoding,
        has_signed_codes: false,
        is_symmetric: |_| false,
        least_range: 0.0,
        rounds_scales_last: false,
        least_scale,
        least_weight_scale: |is_per_tensor, bits| least_scale(if is_per_tensor { bits } else { 16 }),
        uses_least_code: |activation_bits, weight_bits| (activation_bits, weight_bits) == (16, 8),
        fits_biases: false,
        quantizes_for_all_readers: false,
        has_narrow_cache: true,
        parts_by_width: false,
        passes_over: None,
        has_one_observer: false,
        only_8_bits: "",
    },
};

static QUALCOMM: Vendor = Vendor {
    flows: &[&QNN_QUANTIZER, &QNN_QDQ],
    arithmetic: Arithmetic {
        runs_whole: |op| !matches!(op, Op::Softmax { kind: SoftmaxKind::Log, .. }),
        has_litert_kernels: false,
        is_cpu: false,
        has_tosa_rescale: false,
        merges_rescales: false,
        compares_finely: false,
        pools_around_zero_point: false,
        // Two unsigned 16-bit codes overflow an int32 product.
        widens_products: true,
        interpolates_tables: false,
        has_block_weights: true,
        truncates_accumulators: true,
        narrows_matmuls: true,
        can_express: |_| true,
    },
    chips: Chips {
        default: Some(Chip::new("SM8650", "v75")),
        // As in the part number `SA8295P`.
        is_suffix: |suffix| suffix == "P",
        are_named_by_architecture: false,
    },
};

/// Language models go through a flow of their own.
fn defaults(graph: &Graph) -> (ObserverKind, Option<Grouping>) {
    if graph.token_lookups().is_empty() {
        (ObserverKind::MovingAverage, None)
    } else {
        (ObserverKind::MinMax, Some(Grouping::Channel))
    }
}

fn least_scale(activation_bits: u32) -> f64 {
    1e-4 / if activation_bits == 8 { 255.0 } else { 65535.0 }
}

pub(super) fn spells_out(b: &mut Builder, op: &Op, operands: &[ValueId]) -> Option<ValueId> {
    let &x = operands.first()?;
    match *op {
        Op::Unary(Unary::Silu) => {
            let gate = b.unary(Unary::Sigmoid, x);
            Some(b.binary(Binary::Mul, x, gate))
        }
        Op::Softmax { axis, kind: SoftmaxKind::Guarded } => {
            Some(b.add(Op::Softmax { axis, kind: SoftmaxKind::Plain }, &[x]))
        }
        _ => None,
    }
}

fn fixed_encoding(op: &Op, format: Format) -> Option<(f64, i32)> {
    let levels = 2f64.powi(format.bits as i32);
    match op {
        _ if format.symmetric => None,
        Op::Unary(Unary::Sigmoid | Unary::HardSigmoid) => Some((1.0 / levels, 0)),
        Op::Unary(Unary::Tanh) if format.bits == 16 => Some((2.0 / levels, 1 << 15)),
        _ => None,
    }
}

/// Norms whose weights and biases we apply in steps of their own.
const NORMS: &str = "group_norm native_group_norm instance_norm batch_norm";

/// PyTorch's operators whose operand and result have one observer.
const SHARING: &str = "view unsafe_view reshape flatten unflatten squeeze unsqueeze permute transpose swapaxes expand \
    expand_as repeat split split_with_sizes chunk unbind stack gather index index_select index_put index_copy embedding \
    scatter scatter_add scatter_reduce slice_scatter select_scatter sort topk channel_shuffle pixel_shuffle pixel_unshuffle";

/// Those that only move data, and whose result is observed all the same.
const OBSERVED_ANEW: &str = "select slice narrow flip pad constant_pad_nd reflection_pad1d reflection_pad2d where \
    masked_fill threshold triu im2col col2im as_strided diagonal full full_like fill zeros zeros_like ones ones_like";

/// Those that compute, and that the quantizer has no rule for.
const UNKNOWN: &str = "erf erfc special_erf reciprocal mish softplus log_sigmoid selu celu relu6 clip lerp addcmul addcdiv \
    baddbmm outer tensordot bilinear logsumexp logit nan_to_num std var_mean std_mean cosine_similarity lstm gru rnn_tanh \
    rnn_relu lstm_cell gru_cell weight_norm embedding_bag";

/// Those that copy or move data, and that it has no rule for.
const UNKNOWN_MOVES: &str = "dropout feature_dropout clone contiguous alias detach lift_fresh_copy copy to to_copy type_as \
    t mT numpy_T movedim moveaxis swapdims view_as reshape_as broadcast_to tile repeat_interleave unfold tril \
    tensor_split concatenate meshgrid new_zeros new_ones new_full";

fn annotation(node: &Node, _: &[&Node]) -> Annotation {
    let Some(name) = name_in(Class::Torch, &node.origin) else { return by_kind(&node.op) };
    match name {
        "cat" | "concat" => Annotation::Joined,
        _ if is_among(name, SHARING) => Annotation::Shared,
        _ if is_among(name, OBSERVED_ANEW) || node.origin.op.ends_with("to.dtype") => Annotation::Observed,
        _ if is_among(name, UNKNOWN) => Annotation::Skipped,
        // The steps of an operator that the flow spells out.
        _ if is_among(name, "scaled_dot_product_attention softmax safe_softmax einsum glu matmul roll") => {
            by_kind(&node.op)
        }
        _ if node.op.only_moves_data() && is_among(name, UNKNOWN_MOVES) => Annotation::Skipped,
        _ => Annotation::Observed,
    }
}

/// For another format's operator: as for the one of PyTorch's that does the same.
fn by_kind(op: &Op) -> Annotation {
    match op {
        Op::Identity => Annotation::Skipped,
        Op::Concat { .. } => Annotation::Joined,
        Op::Reshape | Op::Permute(_) | Op::Expand | Op::Gather { .. } | Op::Scatter { .. } => Annotation::Shared,
        _ => Annotation::Observed,
    }
}

fn operand(&Edge { node, at, is_stored, activation_bits, .. }: &Edge) -> Operand {
    let (name, is_wide) = (name_in(Class::Torch, &node.origin).unwrap_or_default(), activation_bits == 16);
    let second = if is_wide { Operand::SymmetricApart } else { Operand::Activation };
    let is_step_of_norm = is_among(name, NORMS);
    // These two are missing from its list of operators with weights by channel.
    let is_unlisted = name == "conv_transpose1d" || node.origin.op.ends_with("conv2d.padding");
    match (&node.op, at) {
        (Op::MatMul, 1) => second,
        (Op::Norm(norm), 1) if norm.centred => second,
        (Op::Linear | Op::Conv(_), 1) if !is_stored || name == "matmul" => second,
        _ if !is_stored => Operand::Activation,
        (Op::Conv(_), 1) if !is_unlisted => Operand::Weight(Grouping::Channel),
        (Op::Linear | Op::Conv(_), 1) => Operand::Weight(Grouping::Tensor),
        // An ONNX file's bias means nothing to a runtime at any other scale.
        (Op::Linear | Op::Conv(_), 2) if node.origin.class == Class::Onnx => Operand::Bias,
        (Op::Linear | Op::Conv(_) | Op::Norm(_), 2) | (Op::BatchNorm { .. }, 4) => Operand::BiasApart,
        (Op::BatchNorm { .. }, 1 | 2) => Operand::Float,
        (Op::BatchNorm { .. }, 3) if is_wide => Operand::Gain,
        (Op::Binary(Binary::Mul), 1) if is_step_of_norm && (is_wide || name.ends_with("group_norm")) => Operand::Gain,
        (Op::Binary(Binary::Add), 1) if is_step_of_norm => Operand::BiasApart,
        _ => Operand::Activation,
    }
}
