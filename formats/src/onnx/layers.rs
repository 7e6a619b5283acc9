//! Products, norms and softmax.

use driftscope_graph::op::{Binary, Norm, SoftmaxKind};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::call::Call;
use super::{Many, One};
use crate::compose::{is_stored, matmul, rank, scaled, shape, statistics};
use crate::einsum::einsum;
use crate::error::Result;

pub fn one(op: &str) -> Option<One> {
    Some(match op {
        "MatMul" => |b, c| product(b, c.input(0)?, c.input(1)?),
        "Gemm" => gemm,
        "Einsum" => |b, c| einsum(b, c.text("equation", ""), &c.given(1)?),
        "Softmax" | "LogSoftmax" => softmax,
        "BatchNormalization" => |b, c| {
            c.ignore(&["momentum"]);
            require!(
                !c.flag("training_mode", false) && c.flag("spatial", true),
                "it is in training mode; export the model in eval mode"
            );
            let operands = [0, 3, 4, 1, 2].map(|position| c.input(position)).into_iter().collect::<Result<Vec<_>>>()?;
            Ok(b.add(Op::BatchNorm { epsilon: c.float("epsilon", 1e-5) }, &operands))
        },
        "InstanceNormalization" | "GroupNormalization" => group_norm,
        _ => return None,
    })
}

pub fn many(op: &str) -> Option<Many> {
    Some(match op {
        "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization" => |b, c| {
            c.ignore(&["stash_type"]);
            let ((x, axis, rank), centred, epsilon) =
                (c.input_along(b, -1)?, c.op == "LayerNormalization", c.float("epsilon", 1e-5));
            let (result, wide) = (
                b.add(Op::Norm(Norm { axes: rank - axis.min(rank), centred, epsilon }), &c.given(2)?),
                b.cast(x, DType::F32),
            );
            Ok([
                &[result],
                &statistics(b, wide, &Vec::from_iter(axis..rank), centred, epsilon)[usize::from(!centred)..],
            ]
            .concat())
        },
        "Dropout" => |b, c| {
            c.ignore(&["ratio", "seed"]);
            require!(
                c.fixed(b, 2, "")?.is_none_or(|training| training == [0]),
                "it drops values at random; export the model in eval mode"
            );
            let (shape, kept) = (shape(b, c.input(0)?)?, b.scalar(DType::Bool, 1.0));
            Ok(vec![c.input(0)?, b.expand(kept, &shape)])
        },
        _ => return None,
    })
}

/// A stored matrix makes this a linear layer, whose weights the targets quantize as such.
pub fn product(b: &mut Builder, left: ValueId, right: ValueId) -> Result<ValueId> {
    let is_layer = b[right].rank() == Some(2) && b[left].dtype.is_float() && is_stored(b, right);
    if !is_layer {
        return matmul(b, left, right);
    }
    let weight = b.permute(right, vec![1, 0]);
    Ok(b.add(Op::Linear, &[left, weight]))
}

fn gemm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (alpha, beta, bias) = (c.float("alpha", 1.0), c.float("beta", 1.0), c.optional(2));
    let left = if c.flag("transA", false) { b.permute(c.input(0)?, vec![1, 0]) } else { c.input(0)? };
    let weight = if c.flag("transB", false) { c.input(1)? } else { b.permute(c.input(1)?, vec![1, 0]) };
    require!(b[left].rank() == Some(2) && b[left].dtype.is_float(), "it needs float matrices");
    let inner_bias = bias.filter(|&bias| b[bias].rank() == Some(1) && alpha == 1.0 && beta == 1.0);
    let result = b.add(Op::Linear, &[left, weight].into_iter().chain(inner_bias).collect::<Vec<_>>());
    let result = scaled(b, result, alpha);
    Ok(bias.filter(|_| inner_bias.is_none()).map_or(result, |bias| {
        let bias = scaled(b, bias, beta);
        b.binary(Binary::Add, result, bias)
    }))
}

/// Before opset 13 it covers the axis and all after it.
fn softmax(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let is_old = c.int("opset", c.context.opset) < 13;
    let ((x, axis, rank), kind) = (
        c.input_along(b, if is_old { 1 } else { -1 })?,
        if c.op == "Softmax" { SoftmaxKind::Plain } else { SoftmaxKind::Log },
    );
    if !is_old || axis + 1 >= rank {
        return Ok(b.add(Op::Softmax { axis, kind }, &[x]));
    }
    let shape = shape(b, x)?;
    let merged = b.reshape(x, &[&shape[..axis], &[Size::REST]].concat());
    let result = b.add(Op::Softmax { axis, kind }, &[merged]);
    Ok(b.reshape(result, &shape))
}

fn group_norm(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.ignore(&["stash_type"]);
    let (x, shape) = (c.input(0)?, shape(b, c.input(0)?)?);
    require!(shape.len() >= 2, "it needs an axis of channels");
    let groups = if c.op == "GroupNormalization" { c.count("num_groups", 0)?.into() } else { shape[1] };
    let grouped = b.reshape(x, &[shape[0], groups, Size::REST]);
    let mut result = b.add(Op::Norm(Norm { axes: 1, centred: true, epsilon: c.float("epsilon", 1e-5) }), &[grouped]);
    // Before opset 21 the weight and bias go by group.
    if c.op != "GroupNormalization" || c.context.opset >= 21 {
        result = b.reshape(result, &shape);
    }
    for (position, op) in [(1, Binary::Mul), (2, Binary::Add)] {
        let spread = b.along_axis(c.input(position)?, 1, rank(b, result)?);
        result = b.binary(op, result, spread);
    }
    Ok(if rank(b, result)? == shape.len() && b[result].dims == b[x].dims { result } else { b.reshape(result, &shape) })
}
