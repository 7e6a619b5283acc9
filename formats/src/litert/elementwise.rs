//! Operators that work element by element, and reductions.

use driftscope_graph::op::{Binary, Compare, Reduce, SoftmaxKind, Unary};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::Emit;
use super::call::Call;
use crate::compose::{gather_along, norm, prelu, rank, scaled, squeeze};
use crate::error::Result;

fn function(name: &str) -> Option<Unary> {
    Some(match name {
        "ABS" => Unary::Abs,
        "CEIL" => Unary::Ceil,
        "COS" => Unary::Cos,
        "ELU" => Unary::Elu { alpha: 1.0, scale: 1.0, input_scale: 1.0 },
        "EXP" => Unary::Exp,
        "FLOOR" => Unary::Floor,
        "HARD_SWISH" => Unary::HardSwish,
        "LOG" => Unary::Log,
        "LOGICAL_NOT" => Unary::Not,
        "LOGISTIC" => Unary::Sigmoid,
        "NEG" => Unary::Neg,
        "RELU" => Unary::RELU,
        "RELU6" => Unary::Clamp { min: 0.0, max: 6.0 },
        "RELU_0_TO_1" => Unary::Clamp { min: 0.0, max: 1.0 },
        "RELU_N1_TO_1" => Unary::Clamp { min: -1.0, max: 1.0 },
        "ROUND" => Unary::Round,
        "RSQRT" => Unary::Rsqrt,
        "SIGN" => Unary::Sign,
        "SIN" => Unary::Sin,
        "SQRT" => Unary::Sqrt,
        "SQUARE" => Unary::Pow(2.0),
        "TANH" => Unary::Tanh,
        _ => return None,
    })
}

fn operator(name: &str) -> Option<Binary> {
    Some(match name {
        "ADD" | "ADD_N" => Binary::Add,
        "SUB" => Binary::Sub,
        "MUL" => Binary::Mul,
        "DIV" => Binary::Div,
        "FLOOR_DIV" => Binary::FloorDiv,
        "FLOOR_MOD" => Binary::Mod,
        "POW" => Binary::Pow,
        "ATAN2" => Binary::Atan2,
        "MAXIMUM" => Binary::Max,
        "MINIMUM" => Binary::Min,
        "LOGICAL_AND" => Binary::And,
        "LOGICAL_OR" => Binary::Or,
        "BITWISE_XOR" => Binary::Xor,
        "RIGHT_SHIFT" => Binary::ShiftRight,
        _ => return None,
    })
}

fn comparison(name: &str) -> Option<Compare> {
    Some(match name {
        "EQUAL" => Compare::Equal,
        "NOT_EQUAL" => Compare::NotEqual,
        "LESS" => Compare::Less,
        "LESS_EQUAL" => Compare::LessEqual,
        "GREATER" => Compare::Greater,
        "GREATER_EQUAL" => Compare::GreaterEqual,
        _ => return None,
    })
}

fn reduction(name: &str) -> Option<Reduce> {
    Some(match name {
        "SUM" => Reduce::Sum,
        "MEAN" => Reduce::Mean,
        "REDUCE_PROD" => Reduce::Product,
        "REDUCE_MAX" | "REDUCE_ANY" => Reduce::Max,
        "REDUCE_MIN" | "REDUCE_ALL" => Reduce::Min,
        _ => return None,
    })
}

pub fn find(name: &str) -> Option<Emit> {
    Some(match name {
        _ if function(name).is_some() => |b, c| unary(b, c, function(c.name).unwrap_or(Unary::Abs)),
        _ if operator(name).is_some() => |b, c| {
            let (operands, op) = (c.all()?, operator(c.name).unwrap_or(Binary::Add));
            let result = operands[1..].iter().fold(operands[0], |result, &next| b.binary(op, result, next));
            Ok(vec![if ["ADD", "SUB", "MUL", "DIV"].contains(&c.name) { c.activated(b, result, 0)? } else { result }])
        },
        _ if comparison(name).is_some() => {
            |b, c| Ok(vec![b.compare(comparison(c.name).unwrap_or(Compare::Equal), c.input(0)?, c.input(1)?)])
        }
        _ if reduction(name).is_some() => |b, c| {
            let axes = c.axes(b, 1, c.input(0)?)?;
            Ok(vec![b.reduce(reduction(c.name).unwrap_or(Reduce::Sum), c.input(0)?, &axes, c.flag(0)?)])
        },
        "CAST" | "DENSIFY" | "DEQUANTIZE" | "QUANTIZE" => |_, c| Ok(vec![c.input(0)?]),
        "GELU" => |b, c| unary(b, c, if c.flag(0)? { Unary::GeluTanh } else { Unary::Gelu }),
        "LEAKY_RELU" => |b, c| unary(b, c, Unary::LeakyRelu(c.option(0, 0f32)?.into())),
        "PRELU" => |b, c| Ok(vec![prelu(b, c.input(0)?, c.input(1)?)]),
        "SQUARED_DIFFERENCE" => |b, c| {
            let gap = b.binary(Binary::Sub, c.input(0)?, c.input(1)?);
            Ok(vec![b.unary(Unary::Pow(2.0), gap)])
        },
        "SELECT" | "SELECT_V2" => |b, c| {
            let (mut condition, rank) = (c.input(0)?, rank(b, c.input(1)?)?);
            if c.name == "SELECT" && b[condition].rank() == Some(1) {
                condition = b.along_axis(condition, 0, rank.max(1));
            }
            Ok(vec![b.select(condition, c.input(1)?, c.input(2)?)])
        },
        "SOFTMAX" => |b, c| {
            let x = scaled(b, c.input(0)?, c.option(0, 0f32)?.into());
            Ok(vec![b.add(Op::Softmax { axis: last_axis(b, x)?, kind: SoftmaxKind::Plain }, &[x])])
        },
        "LOG_SOFTMAX" => |b, c| {
            Ok(vec![b.add(Op::Softmax { axis: last_axis(b, c.input(0)?)?, kind: SoftmaxKind::Log }, &[c.input(0)?])])
        },
        "L2_NORMALIZATION" => |b, c| {
            let length = norm(b, c.input(0)?, 2.0, &[last_axis(b, c.input(0)?)?], true);
            let length = b.unary(Unary::Clamp { min: 1e-6, max: f64::INFINITY }, length);
            Ok(vec![b.binary(Binary::Div, c.input(0)?, length)])
        },
        "ARG_MAX" | "ARG_MIN" => |b, c| {
            let axis = c.axis(b, 1, c.input(0)?)?;
            let index = b.add(Op::ArgExtreme { greatest: c.name == "ARG_MAX", axis }, &[c.input(0)?]);
            Ok(vec![squeeze(b, index, &[axis])?])
        },
        "TOPK_V2" => |b, c| {
            let (x, axis, count) =
                (c.input(0)?, last_axis(b, c.input(0)?)?, c.sizes(b, 1)?.pop().unwrap_or(Size::ZERO));
            let order = b.add(Op::ArgSort { descending: true, axis }, &[x]);
            let order = b.narrow(order, axis, Size::ZERO, count);
            Ok(vec![gather_along(b, x, axis, order)?, b.cast(order, DType::I32)])
        },
        "CUMSUM" => |b, c| {
            let (axis, is_reversed) = (c.axis(b, 1, c.input(0)?)?, c.flag(1)?);
            let directed =
                |b: &mut Builder, x: ValueId| if is_reversed { b.add(Op::Flip(vec![axis]), &[x]) } else { x };
            let x = directed(b, c.input(0)?);
            let sums = b.add(Op::Scan { kind: Reduce::Sum, axis }, &[x]);
            let sums = if c.flag(0)? { b.binary(Binary::Sub, sums, x) } else { sums };
            Ok(vec![directed(b, sums)])
        },
        _ => return None,
    })
}

fn unary(b: &mut Builder, c: &Call, op: Unary) -> Result<Vec<ValueId>> {
    Ok(vec![b.unary(op, c.input(0)?)])
}

fn last_axis(b: &Builder, x: ValueId) -> Result<usize> {
    rank(b, x)?.checked_sub(1).ok_or_else(|| problem!("it needs an axis"))
}
