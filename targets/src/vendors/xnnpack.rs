//! ExecuTorch's XNNPACK back end, with `XNNPACKQuantizer` by channel. `8da4w` is torchao's.

use driftscope_graph::op::{Binary, PoolKind, Reduce, Unary, Window};
use driftscope_graph::{Class, Node, Op, is_among};

use super::quantizer::{Annotation, Edge, Operand, Quantizer, name_in};
use super::{Arithmetic, Backend, Chips, EXECUTORCH, Rewrites, Runner, Tools, Vendor};
use crate::change::{Change, Grouping, ObserverKind};

const LEAST_SCALE: f64 = 1.0 / 4096.0;

pub static XNNPACK: Backend = Backend {
    name: "xnnpack",
    schemes: &["8a8w", "8da4w"],
    summary: "XNNPACK, as ExecuTorch lowers to it",
    runner: Runner::Accelerator(&Vendor {
        flows: &[&XNNPACK_QUANTIZER],
        arithmetic: Arithmetic { can_express, ..Arithmetic::CPU },
        chips: Chips::NONE,
    }),
};

static XNNPACK_QUANTIZER: Tools = Tools {
    flow: EXECUTORCH,
    title: "ExecuTorch's XNNPACK quantizer, or torchao for dynamic layers",
    takes_searched_scales: true,
    rewrites: Rewrites {
        replaces: |_, _| None,
        folds_constants: false,
        folds_batch_norm: |_| true,
        spells_out_batch_norms: false,
        folds_scales: false,
        spells_out: |_, _, _| None,
        recomposes_norms: false,
        has_masked_softmax: false,
        is_float_stage: false,
    },
    quantizer: Quantizer {
        defaults: |_| (ObserverKind::Histogram, Some(Grouping::Channel)),
        averaging: Quantizer::TORCH_AVERAGING,
        annotation,
        operand,
        is_whole: |_| true,
        is_between_views: |_| false,
        fuses: |layer, clamp| {
            let is_relu = matches!(clamp.op, Op::Unary(Unary::Clamp { min: 0.0, max: f64::INFINITY }));
            is_relu && (layer.op.has_weights() || matches!(layer.op, Op::Binary(Binary::Add | Binary::Mul)))
        },
        fixed_encoding: |_, _| None,
        has_signed_codes: true,
        is_symmetric: |_| false,
        least_range: 0.0,
        rounds_scales_last: false,
        least_scale: |_| LEAST_SCALE,
        least_weight_scale: |_, _| LEAST_SCALE,
        uses_least_code: |_, _| false,
        fits_biases: false,
        quantizes_for_all_readers: false,
        has_narrow_cache: false,
        parts_by_width: false,
        passes_over: None,
        has_one_observer: false,
        only_8_bits: "",
    },
};

fn can_express(change: &Change) -> bool {
    change.activation_bits.or(change.second_operand_bits) != Some(16)
        && change.weight_bits.is_none_or(|bits| bits == 4 || bits == 8)
        && change.weight_symmetric != Some(false)
        && change.activation_symmetric != Some(true)
}

const OBSERVED: &str = "linear conv1d conv2d conv_transpose1d conv_transpose2d add add_ mul mul_";
/// These share the observer of an operand that has one.
const FOLLOWING: &str =
    "relu hardtanh hardtanh_ max_pool2d mean permute transpose squeeze view reshape slice flatten dropout dropout_";

fn annotation(node: &Node, _: &[&Node]) -> Annotation {
    let is_adaptive = matches!(&node.op, Op::Pool(pool) if pool.kind != PoolKind::Max && matches!(pool.windows[..], [Window::Adaptive(_), _]));
    match (name_in(Class::Torch, &node.origin), &node.op) {
        (_, Op::Concat { .. }) | (Some("adaptive_avg_pool2d"), _) => Annotation::Shared,
        (Some(name), _) if is_among(name, OBSERVED) => Annotation::Observed,
        (Some(name), _) if is_among(name, FOLLOWING) => Annotation::SharedIfCoded,
        // A batch norm that is folded.
        (_, Op::Conv(_)) => Annotation::Observed,
        (Some(_), _) => Annotation::Skipped,
        _ if is_adaptive => Annotation::Shared,
        (_, Op::Linear | Op::Binary(Binary::Add | Binary::Mul)) => Annotation::Observed,
        (_, Op::Unary(Unary::Clamp { .. }) | Op::Pool(_) | Op::Reduce { kind: Reduce::Mean, .. })
        | (_, Op::Permute(_) | Op::Reshape | Op::Slice { .. }) => Annotation::SharedIfCoded,
        _ => Annotation::Skipped,
    }
}

fn operand(edge: &Edge) -> Operand {
    match edge.at {
        _ if !edge.is_stored || !edge.node.op.has_weights() => Operand::Activation,
        1 => Operand::Weight(Grouping::Channel),
        // The lowering quantizes a bias.
        2 => Operand::Float,
        _ => Operand::Activation,
    }
}
