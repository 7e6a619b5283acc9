//! LiteRT, and ai-edge-quantizer's static recipes.

use driftscope_graph::op::{Binary, PoolKind, Reduce, SoftmaxKind, Unary, Window};
use driftscope_graph::{Builder, Class, Node, Op, ValueId, is_among};

use super::quantizer::{Annotation, Edge, Operand, Quantizer, name_in};
use super::{AI_EDGE, Arithmetic, Backend, Chips, Rewrites, Runner, Tools, Vendor, qualcomm};
use crate::change::{Change, Format, Grouping, ObserverKind};
use crate::prepare::decompose;

pub static LITERT: Backend = Backend {
    name: "litert",
    schemes: &["8a8w", "16a8w"],
    summary: "LiteRT's reference kernels",
    runner: Runner::Accelerator(&Vendor {
        flows: &[&AI_EDGE_QUANTIZER],
        arithmetic: Arithmetic {
            runs_whole: |op| matches!(op, Op::Softmax { kind: SoftmaxKind::Plain, .. }),
            has_litert_kernels: true,
            can_express: is_in_json_recipe,
            ..Arithmetic::CPU
        },
        chips: Chips::NONE,
    }),
};

static AI_EDGE_QUANTIZER: Tools = Tools {
    flow: AI_EDGE,
    title: "ai-edge-quantizer",
    takes_searched_scales: false,
    rewrites: Rewrites {
        replaces: |_, _| None,
        folds_constants: true,
        folds_batch_norm: |_| true,
        spells_out_batch_norms: true,
        folds_scales: false,
        spells_out,
        recomposes_norms: false,
        has_masked_softmax: false,
        is_float_stage: false,
    },
    quantizer: Quantizer {
        defaults: |_| (ObserverKind::MovingAverage, Some(Grouping::Channel)),
        averaging: 0.05,
        annotation,
        operand,
        is_whole: |origin| origin.class == Class::LiteRt,
        is_between_views: |_| false,
        // The converter has done this for a `.tflite`.
        fuses: |layer, clamp| {
            let has_activation =
                layer.op.has_weights() || matches!(layer.op, Op::Binary(Binary::Add | Binary::Sub | Binary::Mul));
            has_activation
                && clamp.origin.class != Class::LiteRt
                && matches!(clamp.op, Op::Unary(Unary::Clamp { min: 0.0, .. }))
        },
        fixed_encoding,
        has_signed_codes: true,
        is_symmetric: |bits| bits == 16,
        least_range: 1e-9,
        rounds_scales_last: false,
        least_scale: |_| 0.0,
        least_weight_scale: |_, _| 0.0,
        uses_least_code: |_, _| false,
        fits_biases: false,
        quantizes_for_all_readers: false,
        has_narrow_cache: false,
        parts_by_width: true,
        passes_over: Some(3e38),
        has_one_observer: true,
        only_8_bits: "HARD_SWISH SPACE_TO_DEPTH SQUARED_DIFFERENCE HardSwish SpaceToDepth hardswish hardswish_",
    },
};

/// Whether ai-edge-quantizer's recipe has a setting for all of it.
pub(crate) fn is_in_json_recipe(change: &Change) -> bool {
    let Change { scheme, float, activation_bits, weight_bits, granularity, observer, .. } = *change;
    *change == Change { scheme, float, activation_bits, weight_bits, granularity, observer, ..Change::NONE }
        && observer.is_none_or(|kind| matches!(kind, ObserverKind::MinMax | ObserverKind::MovingAverage))
        && weight_bits.is_none_or(|bits| bits == 4 || bits == 8)
        && granularity != Some(Grouping::Block)
}

fn spells_out(b: &mut Builder, op: &Op, operands: &[ValueId]) -> Option<ValueId> {
    match *op {
        Op::Norm(norm) => decompose::norm(b, norm, operands[0], &operands[1..]),
        _ => qualcomm::spells_out(b, op, operands),
    }
}

const INHERITING: &str = "AVERAGE_POOL_2D BROADCAST_TO GATHER GATHER_ND MAX_POOL_2D MIRROR_PAD PAD REDUCE_MIN RESHAPE \
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE SPACE_TO_DEPTH SPLIT STRIDED_SLICE TRANSPOSE UNPACK";
const OBSERVED: &str = "ADD BATCH_MATMUL CONCATENATION CONV_2D DEPTHWISE_CONV_2D DIV DYNAMIC_UPDATE_SLICE FULLY_CONNECTED \
    GELU HARD_SWISH LOGISTIC MAXIMUM MEAN MUL PACK PADV2 RELU RSQRT SELECT SELECT_V2 SOFTMAX SQRT SQUARED_DIFFERENCE SUB \
    SUM TANH TRANSPOSE_CONV";

fn annotation(node: &Node, _: &[&Node]) -> Annotation {
    use Unary::{Clamp, Gelu, GeluTanh, HardSwish, Pow, Rsqrt, Sigmoid, Sqrt, Tanh};
    match (name_in(Class::LiteRt, &node.origin), &node.op) {
        (Some(name), _) if is_among(name, INHERITING) => Annotation::Inherited,
        (Some(name), _) if is_among(name, OBSERVED) => Annotation::Observed,
        (Some(_), _) => Annotation::Skipped,
        // Another format's operators, as they would be converted.
        (_, Op::Pool(pool)) if pool.kind != PoolKind::Max && pool.windows.contains(&Window::Adaptive(1)) => {
            Annotation::Observed
        }
        (_, Op::Concat { .. } | Op::Where | Op::Linear | Op::Conv(_) | Op::MatMul | Op::Softmax { .. }) => {
            Annotation::Observed
        }
        (_, op) if op.only_moves_data() || matches!(op, Op::Pool(_) | Op::Resize(_)) => Annotation::Inherited,
        (_, Op::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Div | Binary::Max))
        | (_, Op::Unary(Clamp { .. } | Gelu | GeluTanh | HardSwish | Pow(2.0) | Rsqrt | Sigmoid | Sqrt | Tanh))
        | (_, Op::Reduce { kind: Reduce::Mean | Reduce::Sum, .. }) => Annotation::Observed,
        _ => Annotation::Skipped,
    }
}

fn operand(edge: &Edge) -> Operand {
    match (&edge.node.op, edge.at) {
        (Op::Linear | Op::Conv(_), 1) if edge.is_stored => Operand::Weight(Grouping::Channel),
        (Op::Linear | Op::Conv(_), 2) if edge.is_stored => Operand::Bias,
        (Op::MatMul, 1) if edge.is_stored => Operand::Gain,
        _ => Operand::Activation,
    }
}

fn fixed_encoding(op: &Op, format: Format) -> Option<(f64, i32)> {
    match op {
        Op::Softmax { .. } | Op::Unary(Unary::Sigmoid) if format.bits == 8 => Some((1.0 / 256.0, -128)),
        Op::Softmax { .. } | Op::Unary(Unary::Sigmoid | Unary::Tanh) => Some((2f64.powi(1 - format.bits as i32), 0)),
        _ => None,
    }
}
