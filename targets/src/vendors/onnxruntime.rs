//! ONNX Runtime's QDQ quantizer, as `get_qnn_qdq_config` sets it up for unsigned activations and `per_channel` weights.

use driftscope_graph::op::{Binary, PadMode, PoolKind, SoftmaxKind, Unary, Window};
use driftscope_graph::{Class, Node, Op, is_among};

use super::quantizer::{Annotation, Edge, Operand, Quantizer, name_in};
use super::{ONNX_RUNTIME, Rewrites, Tools, qualcomm};
use crate::change::{Format, Grouping, ObserverKind};

pub(super) static QNN_QDQ: Tools = Tools {
    flow: ONNX_RUNTIME,
    title: "ONNX Runtime's quantizer for QNN",
    takes_searched_scales: true,
    rewrites: Rewrites {
        replaces: |_, _| None,
        folds_constants: false,
        // It is PyTorch's exporter that folds them.
        folds_batch_norm: |origin| origin.class != Class::Onnx,
        spells_out_batch_norms: false,
        folds_scales: false,
        spells_out: qualcomm::spells_out,
        recomposes_norms: true,
        has_masked_softmax: true,
        is_float_stage: false,
    },
    quantizer: Quantizer {
        defaults: |_| (ObserverKind::MinMax, None),
        averaging: Quantizer::TORCH_AVERAGING,
        annotation,
        operand,
        // A softmax has steps only where a recipe asks for the masked one.
        is_whole: |origin| name_in(Class::Onnx, origin).is_some_and(|name| name != "Softmax"),
        is_between_views: |_| false,
        fuses: |_, clamp| is_removable(clamp),
        fixed_encoding,
        has_signed_codes: false,
        is_symmetric: |_| false,
        least_range: 1e-4,
        rounds_scales_last: true,
        least_scale: |_| 0.0,
        least_weight_scale: |_, _| 0.0,
        uses_least_code: |_, _| false,
        fits_biases: true,
        quantizes_for_all_readers: true,
        has_narrow_cache: false,
        parts_by_width: false,
        passes_over: None,
        has_one_observer: false,
        only_8_bits: "",
    },
};

const INHERITING: &str = "Reshape Transpose Squeeze Unsqueeze Flatten Resize MaxPool AveragePool Slice TopK";

fn is_removable(node: &Node) -> bool {
    matches!(node.op, Op::Unary(Unary::Clamp { .. }))
        && name_in(Class::Onnx, &node.origin).is_none_or(|name| is_among(name, "Relu Clip"))
}

fn annotation(node: &Node, operands: &[&Node]) -> Annotation {
    let is_table = || operands.first().is_some_and(|table| table.constant().is_some());
    let pads_with_zero = |mode: PadMode| mode != PadMode::Constant || operands[2].scalar() == Some(0.0);
    match (&node.op, name_in(Class::Onnx, &node.origin)) {
        _ if is_removable(node) => Annotation::ObservedIfCoded,
        (_, Some("Cast")) | (Op::Identity, None) => Annotation::Skipped,
        (&Op::Pad(mode), _) if pads_with_zero(mode) => Annotation::Inherited,
        (_, Some("Split")) => Annotation::Inherited,
        (Op::Gather { .. }, Some("Gather" | "GatherElements") | None) if is_table() => Annotation::Inherited,
        (_, Some("Gather" | "GatherElements")) => Annotation::InheritedIfCoded,
        (Op::Where, Some("Where") | None) => Annotation::ObservedIfCoded,
        (_, Some(name)) if is_among(name, INHERITING) => Annotation::InheritedIfCoded,
        (op, None) if is_exported_as_inheriting(op) => Annotation::InheritedIfCoded,
        _ => Annotation::Observed,
    }
}

/// For a PyTorch program's operator: whether its ONNX form is one of [`INHERITING`].
fn is_exported_as_inheriting(op: &Op) -> bool {
    match op {
        Op::Pool(pool) => pool.kind == PoolKind::Max || !pool.windows.contains(&Window::Adaptive(1)),
        op => matches!(op, Op::Reshape | Op::Permute(_) | Op::Slice { .. } | Op::Gather { .. } | Op::Resize(_)),
    }
}

fn operand(&Edge { graph, node, at, is_stored, .. }: &Edge) -> Operand {
    let (name, operand) = (name_in(Class::Onnx, &node.origin), &graph[node.inputs[at]]);
    // The reader drops a `Transpose` between a stored matrix and a `MatMul`, whose operand is then no initializer.
    let is_initializer = operand.name.is_none() || !matches!(node.op, Op::Linear);
    let is_gemm = name.map_or(node.rank() == Some(2), |name| name == "Gemm");
    match (&node.op, at, name) {
        _ if !is_stored => Operand::Activation,
        (Op::Linear, 1, Some("MatMul")) if !is_initializer => Operand::Activation,
        (Op::Linear, 1, _) if !is_gemm => Operand::Weight(Grouping::Tensor),
        (Op::Linear | Op::Conv(_), 1, _) => Operand::Weight(Grouping::Channel),
        (Op::MatMul, _, Some("MatMul") | None) if operand.constant().is_some() => Operand::Gain,
        (Op::Norm(norm), 1, _) if norm.centred => Operand::Gain,
        (Op::BatchNorm { .. }, 3, _) | (Op::Binary(Binary::Mul), 1, Some("InstanceNormalization")) => Operand::Gain,
        (Op::Linear | Op::Conv(_) | Op::Norm(_), 2, _) | (Op::BatchNorm { .. }, 4, _) => Operand::Bias,
        (Op::Binary(Binary::Add), 1, Some("InstanceNormalization")) => Operand::Bias,
        (Op::BatchNorm { .. }, 1 | 2, _) | (Op::Binary(_), _, Some("Gemm")) => Operand::Float,
        _ => Operand::Activation,
    }
}

fn fixed_encoding(op: &Op, format: Format) -> Option<(f64, i32)> {
    let levels = 2f64.powi(format.bits as i32);
    match op {
        _ if format.symmetric => None,
        Op::Softmax { kind: SoftmaxKind::Plain, .. } => Some((f64::from((1.0 / (levels - 1.0)) as f32), 0)),
        Op::Unary(Unary::Sigmoid) if format.bits == 16 => Some((1.0 / levels, 0)),
        Op::Unary(Unary::Tanh) if format.bits == 16 => Some((2.0 / levels, 1 << 15)),
        _ => None,
    }
}
