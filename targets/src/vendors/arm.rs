//! ExecuTorch's Arm back end, and TOSA.

use driftscope_graph::op::{Binary, ConstantKind, Reduce, Unary};
use driftscope_graph::{Builder, Node, Op, ValueId};

use super::{Arithmetic, Backend, Chips, Quantizer, Rewrites, Runner, Vendor};
use crate::change::{Grouping, ObserverKind};
use crate::prepare::decompose;

pub static TOSA: Backend = Backend {
    name: "tosa",
    schemes: &["8a8w", "16a8w", "fp32", "fp16"],
    summary: "TOSA 1.0, as ExecuTorch's Arm back end lowers to it",
    runner: Runner::Accelerator(&ARM),
};

static ARM: Vendor = Vendor {
    rewrites: Rewrites {
        replaces: |kind, _| (if kind == ConstantKind::Literal { f32::MAX } else { f32::INFINITY }, 255.0),
        spells_out,
        recomposes_norms: false,
        has_masked_softmax: false,
        is_float_stage: true,
    },
    quantizer: Quantizer {
        defaults: |_| (ObserverKind::Histogram, Some(Grouping::Channel)),
        has_signed_codes: true,
        is_symmetric: |bits| bits == 16,
        least_scale,
        least_weight_scale: |_, _| least_scale(8),
        uses_least_code: |_, _| false,
        fixed_encoding: |_, _| None,
        shares_encoding,
        fuses_relu: true,
        skips_copies: false,
        scales_bias_apart: false,
        has_narrow_cache: false,
    },
    arithmetic: Arithmetic {
        runs_whole: |_| false,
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

fn shares_encoding(node: &Node) -> bool {
    match &node.op {
        Op::Pool(_) | Op::Resize(_) => true,
        Op::Unary(Unary::Clamp { .. } | Unary::Neg) | Op::Reduce { kind: Reduce::Max | Reduce::Min, .. } => true,
        op => op.only_moves_data(),
    }
}
