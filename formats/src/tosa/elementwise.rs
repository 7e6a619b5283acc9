//! TOSA's element-wise operators and reductions.

use std::sync::Arc;

use driftscope_graph::op::{Binary, Compare, Reduce, Rescale, RescaleLimit, Table, Unary};
use driftscope_graph::{Builder, DType, Op, Size, Tensor, ValueId};

use super::{Call, Emit};
use crate::bytes::Bytes;
use crate::compose::{rank, squeeze, unsqueeze};
use crate::error::Result;

fn function(name: &str) -> Option<Unary> {
    Some(match name {
        "ABS" => Unary::Abs,
        "BITWISE_NOT" | "LOGICAL_NOT" => Unary::Not,
        "CEIL" => Unary::Ceil,
        "COS" => Unary::Cos,
        "ERF" => Unary::Erf,
        "EXP" => Unary::Exp,
        "FLOOR" => Unary::Floor,
        "LOG" => Unary::Log,
        "RECIPROCAL" => Unary::Reciprocal,
        "RSQRT" => Unary::Rsqrt,
        "SIGMOID" => Unary::Sigmoid,
        "SIN" => Unary::Sin,
        "TANH" => Unary::Tanh,
        _ => return None,
    })
}

fn operator(name: &str) -> Option<Op> {
    Some(match name {
        "ADD" => Op::Binary(Binary::Add),
        "SUB" => Op::Binary(Binary::Sub),
        "INTDIV" => Op::Binary(Binary::Div),
        "POW" => Op::Binary(Binary::Pow),
        "BITWISE_AND" | "LOGICAL_AND" => Op::Binary(Binary::And),
        "BITWISE_OR" | "LOGICAL_OR" => Op::Binary(Binary::Or),
        "BITWISE_XOR" | "LOGICAL_XOR" => Op::Binary(Binary::Xor),
        "LOGICAL_LEFT_SHIFT" => Op::Binary(Binary::ShiftLeft),
        "EQUAL" => Op::Compare(Compare::Equal),
        "GREATER" => Op::Compare(Compare::Greater),
        "GREATER_EQUAL" => Op::Compare(Compare::GreaterEqual),
        _ => return None,
    })
}

pub fn find(name: &str) -> Option<Emit> {
    Some(match name {
        _ if function(name).is_some() => |b, c| Ok(b.unary(function(c.name).unwrap_or(Unary::Abs), c.input(0)?)),
        _ if operator(name).is_some() => {
            |b, c| Ok(b.add(operator(c.name).unwrap_or(Op::Identity), &[c.input(0)?, c.input(1)?]))
        }
        "IDENTITY" | "VARIABLE_READ" | "VARIABLE_WRITE" => |_, c| c.input(0),
        "SELECT" => |b, c| Ok(b.select(c.input(0)?, c.input(1)?, c.input(2)?)),
        "MAXIMUM" | "MINIMUM" => |b, c| {
            let mut sides = [c.input(0)?, c.input(1)?];
            if c.ignores_nan(b, 0)? {
                sides = [sides, [sides[1], sides[0]]].map(|[own, other]| {
                    let is_number = b.compare(Compare::Equal, own, own);
                    b.select(is_number, own, other)
                });
            }
            Ok(b.binary(if c.name == "MAXIMUM" { Binary::Max } else { Binary::Min }, sides[0], sides[1]))
        },
        "CLAMP" => |b, c| {
            let bound = |field: usize| {
                Bytes::from(c.list::<u8>(field)?)
                    .vector(c.dtype)?
                    .values::<f64>()
                    .first()
                    .copied()
                    .ok_or_else(|| problem!("a bound is missing"))
            };
            let x = c.ignoring_nan(b, 2, f64::NEG_INFINITY)?;
            Ok(b.unary(Unary::Clamp { min: bound(0)?, max: bound(1)? }, x))
        },
        "MUL" => |b, c| {
            let shift = if c.dtype.is_float() { 0 } else { c.number(b, 2)? };
            let dtype = if shift > 0 { DType::I64 } else { c.dtype };
            let (left, right) = (b.cast(c.input(0)?, dtype), b.cast(c.input(1)?, dtype));
            let product = b.binary(Binary::Mul, left, right);
            let shift = (shift > 0).then(|| b.scalar(dtype, shift.into()));
            Ok(shift.map_or(product, |shift| rounded_shift(b, product, shift)))
        },
        "ARITHMETIC_RIGHT_SHIFT" => |b, c| {
            let (x, shift) = (b.cast(c.input(0)?, DType::I64), b.cast(c.input(1)?, DType::I64));
            Ok(if c.attribute::<u8>(0)? != 0 {
                rounded_shift(b, x, shift)
            } else {
                b.binary(Binary::ShiftRight, x, shift)
            })
        },
        "LOGICAL_RIGHT_SHIFT" => |b, c| {
            let (bits, shift) = (unsigned(b, c.input(0)?), b.cast(c.input(1)?, DType::I64));
            let shifted = b.binary(Binary::ShiftRight, bits, shift);
            // Unshifted, a negative number keeps its sign bit, which is no overflow.
            let (is_unshifted, signed) =
                (b.compare_scalar(Compare::Equal, shift, 0.0), b.cast(c.input(0)?, DType::I64));
            Ok(b.select(is_unshifted, signed, shifted))
        },
        "CLZ" => |b, c| {
            let (bits, last) = (unsigned(b, c.input(0)?), rank(b, c.input(0)?)?);
            let (column, powers) =
                (unsqueeze(b, bits, last)?, b.literal(Tensor::vector((0..32).map(|bit| 1i64 << bit).collect())));
            let above = b.compare(Compare::Less, column, powers);
            let above = b.cast(above, DType::I32);
            Ok(b.reduce(Reduce::Sum, above, &[last], false))
        },
        "NEGATE" => |b, c| {
            let Some((min, max)) = c.dtype.integer_range() else { return Ok(b.unary(Unary::Neg, c.input(0)?)) };
            let zero_points = f64::from(c.number(b, 1)?) + f64::from(c.number(b, 2)?);
            let (zero_points, x) = (b.scalar(DType::I64, zero_points), b.cast(c.input(0)?, DType::I64));
            let negated = b.binary(Binary::Sub, zero_points, x);
            Ok(b.unary(Unary::Clamp { min: min as f64, max: max as f64 }, negated))
        },
        "CAST" => |b, c| {
            let x = c.input(0)?;
            let Some((min, max)) = c.dtype.integer_range().filter(|_| b[x].dtype.is_float() && c.dtype != DType::Bool)
            else {
                return Ok(x);
            };
            let wide = b.cast(x, DType::F64);
            let whole = b.unary(Unary::Round, wide);
            Ok(b.unary(Unary::Clamp { min: min as f64, max: max as f64 }, whole))
        },
        "TABLE" => |b, c| {
            let kind =
                if b[c.input(0)?].dtype == DType::I8 { Table::Direct { first: -128 } } else { Table::Interpolated };
            Ok(b.add(Op::Table(kind), &[c.input(0)?, c.input(1)?]))
        },
        "RESCALE" => rescale,
        "ARGMAX" => |b, c| {
            let x = c.ignoring_nan(b, 1, f64::NEG_INFINITY)?;
            let index = b.add(Op::ArgExtreme { greatest: true, axis: c.axis()? }, &[x]);
            squeeze(b, index, &[c.axis()?])
        },
        "REDUCE_SUM" => |b, c| Ok(b.reduce(Reduce::Sum, c.input(0)?, &[c.axis()?], true)),
        "REDUCE_PRODUCT" => |b, c| Ok(b.reduce(Reduce::Product, c.input(0)?, &[c.axis()?], true)),
        "REDUCE_MAX" | "REDUCE_ANY" | "REDUCE_MIN" | "REDUCE_ALL" => |b, c| {
            let (kind, neutral) = if ["REDUCE_MAX", "REDUCE_ANY"].contains(&c.name) {
                (Reduce::Max, f64::NEG_INFINITY)
            } else {
                (Reduce::Min, f64::INFINITY)
            };
            let (x, axis) = (c.ignoring_nan(b, 1, neutral)?, c.axis()?);
            let result = b.reduce(kind, x, &[axis], true);
            if !c.ignores_nan(b, 1)? {
                return Ok(result);
            }
            // Where there is nothing but NaN, that is the result.
            let (is_number, first) =
                (b.compare(Compare::Equal, x, c.input(0)?), b.narrow(c.input(0)?, axis, Size::ZERO, Size::ONE));
            let has_number = b.reduce(Reduce::Max, is_number, &[axis], true);
            Ok(b.select(has_number, result, first))
        },
        _ => return None,
    })
}

/// The bits of an integer as a positive int64.
fn unsigned(b: &mut Builder, x: ValueId) -> ValueId {
    let (mask, wide) = (2f64.powi(8 * b[x].dtype.size() as i32) - 1.0, b.cast(x, DType::I64));
    b.with_scalar(Binary::And, wide, mask)
}

/// `(x + half) >> shift` on int64.
fn rounded_shift(b: &mut Builder, x: ValueId, shift: ValueId) -> ValueId {
    let one = b.scalar(DType::I64, 1.0);
    let unit = b.binary(Binary::ShiftLeft, one, shift);
    let half = b.binary(Binary::ShiftRight, unit, one);
    let raised = b.binary(Binary::Add, x, half);
    b.binary(Binary::ShiftRight, raised, shift)
}

fn rescale(b: &mut Builder, c: &Call) -> Result<ValueId> {
    const DOUBLE_ROUND: u32 = 3;
    let as_read = |dtype: DType, field: usize| {
        Result::Ok(match (dtype, c.attribute::<u8>(field)? != 0) {
            (DType::I8, true) => DType::U8,
            (DType::I16, true) => DType::U16,
            _ => dtype,
        })
    };
    let (from, to) = (as_read(b[c.input(0)?].dtype, 3)?, as_read(c.dtype, 4)?);
    let zero_point = |position: usize, dtype: DType| {
        c.number(b, position).map(|zero| Tensor::scalar(zero).cast(dtype).values::<i32>()[0])
    };
    let (multipliers, shifts) = (c.fixed(b, 1)?, c.fixed(b, 2)?);
    require!(!multipliers.is_empty() && multipliers.len() == shifts.len(), "it needs a shift for each multiplier");
    let rescale = Rescale {
        input_zero_point: zero_point(3, from)?,
        factors: multipliers
            .into_iter()
            .zip(shifts)
            .map(|(multiplier, shift)| (multiplier as i32, shift as u8))
            .collect(),
        axis_from_end: 0,
        output_zero_point: zero_point(4, to)?,
        dtype: to,
        range: to.integer_range().ok_or_else(|| problem!("its result must be an integer"))?,
        rounds_twice: c.attribute::<u32>(1)? == DOUBLE_ROUND,
        truncated_bits: 0,
        limit: if c.attribute::<u8>(0)? != 0 { RescaleLimit::Input } else { RescaleLimit::Result },
    };
    let x = b.cast(c.input(0)?, from);
    Ok(b.add(Op::Rescale(Arc::new(rescale)), &[x]))
}
