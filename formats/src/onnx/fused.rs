//! ONNX Runtime's fused norms, activations and products.

use driftscope_graph::op::{Binary, Norm, Reduce, Unary};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::call::Call;
use super::layers::product;
use super::{Many, One};
use crate::compose::{rank, scaled, statistics};
use crate::error::Result;

pub fn one(op: &str) -> Option<One> {
    Some(match op.strip_prefix("com.microsoft.")? {
        "BiasGelu" | "FastGelu" => |b, c| {
            let x = plus(b, c.input(0)?, c.optional(1));
            Ok(b.unary(if c.op.ends_with("FastGelu") { Unary::GeluTanh } else { Unary::Gelu }, x))
        },
        "QuickGelu" => |b, c| {
            let steep = scaled(b, c.input(0)?, c.float("alpha", 1.702));
            let gate = b.unary(Unary::Sigmoid, steep);
            Ok(b.binary(Binary::Mul, c.input(0)?, gate))
        },
        "FusedMatMul" => |b, c| {
            supported!(
                !c.flag("transBatchA", false) && !c.flag("transBatchB", false),
                "transposed batches are not supported"
            );
            let mut operands = [c.input(0)?, c.input(1)?];
            for (operand, key) in operands.iter_mut().zip(["transA", "transB"]) {
                if let (true, rank @ 2..) = (c.flag(key, false), rank(b, *operand)?) {
                    *operand = b.transpose(*operand, rank, rank - 2, rank - 1);
                }
            }
            let result = product(b, operands[0], operands[1])?;
            Ok(scaled(b, result, c.float("alpha", 1.0)))
        },
        "FusedGemm" | "FusedConv" => |b, c| {
            let op = if c.op.ends_with("Gemm") { "Gemm" } else { "Conv" };
            let result = super::emit(b, &c.as_op(op, &c.inputs[..c.inputs.len().min(3)]))?[0];
            let sum = plus(b, result, c.optional(3));
            activation(b, c, sum)
        },
        _ => return None,
    })
}

pub fn many(op: &str) -> Option<Many> {
    Some(match op.strip_prefix("com.microsoft.")? {
        "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => |b, c| {
            let centred = !c.op.contains("Simplified");
            let sum = b.binary(Binary::Add, c.input(0)?, c.input(1)?);
            let (sum, epsilon) = (plus(b, sum, c.optional(3 + usize::from(centred))), c.float("epsilon", 1e-12));
            let operands = Vec::from_iter([sum, c.input(2)?].into_iter().chain(c.optional(3).filter(|_| centred)));
            let (result, wide) =
                (b.add(Op::Norm(Norm { axes: 1, centred, epsilon }), &operands), b.cast(sum, DType::F32));
            let [mean, inverse] = statistics(b, wide, &[rank(b, sum)?.saturating_sub(1)], centred, epsilon);
            Ok(vec![result, mean, inverse, sum])
        },
        "EmbedLayerNormalization" => embedding_norm,
        _ => return None,
    })
}

pub fn plus(b: &mut Builder, x: ValueId, term: Option<ValueId>) -> ValueId {
    term.map_or(x, |term| b.binary(Binary::Add, x, term))
}

fn activation(b: &mut Builder, c: &Call, x: ValueId) -> Result<ValueId> {
    let listed = c.attribute("activation_params").map_or(&[][..], |own| &own.floats);
    let parameter =
        |at: usize, key: &str, default: f64| listed.get(at).map_or(c.float(key, default), |&own| own.into());
    let function = match c.text("activation", "") {
        "" => return Ok(x),
        "Relu" => Unary::RELU,
        "Tanh" => Unary::Tanh,
        "Sigmoid" => Unary::Sigmoid,
        "LeakyRelu" => Unary::LeakyRelu(parameter(0, "activation_alpha", 0.01)),
        "Clip" if listed.len() == 2 && listed[0] <= listed[1] => {
            Unary::Clamp { min: listed[0].into(), max: listed[1].into() }
        }
        "HardSigmoid" => {
            let steep = scaled(b, x, parameter(0, "activation_alpha", 0.2));
            let shifted = b.with_scalar(Binary::Add, steep, parameter(1, "activation_beta", 0.5));
            return Ok(b.unary(Unary::Clamp { min: 0.0, max: 1.0 }, shifted));
        }
        other => unsupported!("its activation `{other}` is not supported"),
    };
    Ok(b.unary(function, x))
}

fn embedding_norm(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["mask_index_type"]);
    let (tokens, rows) =
        (c.input(0)?, |b: &mut Builder, table, indices| b.add(Op::Gather { axis: 0 }, &[table, indices]));
    let (batch, length) = (b.size(tokens, 0), b.size(tokens, 1));
    let positions = c.optional(8).unwrap_or_else(|| b.indices(length, 0));
    let (words, places) = (rows(b, c.input(2)?, tokens), rows(b, c.input(3)?, positions));
    let segments = c.optional(4).zip(c.optional(1)).map(|(table, types)| rows(b, table, types));
    let sum = b.binary(Binary::Add, words, places);
    let (sum, norm) = (plus(b, sum, segments), Norm { axes: 1, centred: true, epsilon: c.float("epsilon", 1e-12) });
    let result = b.add(Op::Norm(norm), &[sum, c.input(5)?, c.input(6)?]);
    let lengths = c.optional(7).map(|mask| b.reduce(Reduce::Sum, mask, &[1], false)).unwrap_or_else(|| {
        let zero = b.size_value(Size::ZERO);
        b.expand(zero, &[batch])
    });
    Ok(vec![result, b.cast(lengths, DType::I32), sum])
}
