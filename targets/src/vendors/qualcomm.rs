//! ExecuTorch's Qualcomm back end, and the HTP as it is publicly documented.

use driftscope_graph::op::{Binary, PoolKind, SoftmaxKind, Unary};
use driftscope_graph::{Builder, Class, Graph, Node, Op, ValueId};

use super::{Arithmetic, Backend, Chips, Quantizer, Rewrites, Runner, Vendor};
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

static QUALCOMM: Vendor = Vendor {
    rewrites: Rewrites {
        replaces: |_, activation_bits| (65504.0, ((1 << activation_bits) - 1) as f32),
        spells_out,
        recomposes_norms: true,
        has_masked_softmax: true,
        is_float_stage: false,
    },
    quantizer: Quantizer {
        defaults,
        has_signed_codes: false,
        is_symmetric: |_| false,
        least_scale,
        least_weight_scale: |is_per_tensor, bits| least_scale(if is_per_tensor { bits } else { 16 }),
        uses_least_code: |activation_bits, weight_bits| (activation_bits, weight_bits) == (16, 8),
        fixed_encoding,
        shares_encoding,
        fuses_relu: false,
        skips_copies: true,
        scales_bias_apart: true,
        has_narrow_cache: true,
    },
    arithmetic: Arithmetic {
        runs_whole: |op| !matches!(op, Op::Softmax { kind: SoftmaxKind::Log, .. }),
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

fn spells_out(b: &mut Builder, op: &Op, operands: &[ValueId]) -> Option<ValueId> {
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
        Op::Unary(Unary::Sigmoid) => Some((1.0 / levels, 0)),
        Op::Unary(Unary::Tanh) if format.bits == 16 => Some((2.0 / levels, 1 << 15)),
        _ => None,
    }
}

/// PyTorch's operators whose result is observed anew, although they only move data.
const OBSERVED_ANEW: [&str; 3] = ["select", "slice", "narrow"];

fn shares_encoding(node: &Node) -> bool {
    match &node.op {
        Op::Identity | Op::Reshape => true,
        _ if node.origin.class == Class::Torch && OBSERVED_ANEW.contains(&node.origin.short_op()) => false,
        Op::Pool(pool) => pool.kind == PoolKind::Max,
        op => op.only_moves_data(),
    }
}
