//! Operators that are short formulas of plainer ones.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use driftscope_graph::op::{Binary, Compare, Reduce, Unary};
use driftscope_graph::{Builder, DType, ValueId};

use super::One;
use super::call::{Call, value};
use super::reduce::axes;
use crate::compose::{axis, norm, rank, scaled};
use crate::error::Result;

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        "deg2rad" | "rad2deg" => |b, c| {
            let x = b.cast(c.input()?, c.dtype());
            Ok(scaled(b, x, if c.name() == "deg2rad" { PI / 180.0 } else { 180.0 / PI }))
        },
        "isposinf" | "isneginf" => |b, c| {
            let x = b.cast(c.input()?, DType::F64);
            Ok(b.compare_scalar(
                Compare::Equal,
                x,
                if c.name() == "isposinf" { f64::INFINITY } else { f64::NEG_INFINITY },
            ))
        },
        "signbit" => |b, c| Ok(sign_bit(b, c.input()?)),
        "copysign" => |b, c| {
            let [x, other] = pair(b, c, c.dtype())?;
            let (magnitude, is_negative) = (b.unary(Unary::Abs, x), sign_bit(b, other));
            let negated = b.unary(Unary::Neg, magnitude);
            Ok(b.select(is_negative, negated, magnitude))
        },
        "sinc" | "special_sinc" => |b, c| {
            let x = b.cast(c.input()?, c.dtype());
            let angle = scaled(b, x, PI);
            let sine = b.unary(Unary::Sin, angle);
            let ratio = b.binary(Binary::Div, sine, angle);
            Ok(unless_zero(b, x, ratio, 1.0))
        },
        "special_ndtr" => |b, c| {
            let x = b.cast(c.input()?, c.dtype());
            let mirrored = scaled(b, x, -FRAC_1_SQRT_2);
            let tail = b.unary(Unary::Erfc, mirrored);
            Ok(scaled(b, tail, 0.5))
        },
        "hypot" => |b, c| {
            let [first, second] = pair(b, c, DType::F64)?.map(|own| b.unary(Unary::Pow(2.0), own));
            let sum = b.binary(Binary::Add, first, second);
            Ok(b.unary(Unary::Sqrt, sum))
        },
        "float_power" => |b, c| pair(b, c, c.dtype()).map(|[x, power]| b.binary(Binary::Pow, x, power)),
        "fmax" | "fmin" => |b, c| {
            let [x, other] = pair(b, c, c.dtype())?;
            let (beats, is_alone) = (
                b.compare(if c.name() == "fmax" { Compare::Greater } else { Compare::Less }, x, other),
                is_nan(b, other),
            );
            let wins = b.binary(Binary::Or, beats, is_alone);
            Ok(b.select(wins, x, other))
        },
        "xlogy" | "special_xlogy" | "special_xlog1py" => |b, c| {
            let [x, other] = pair(b, c, c.dtype())?;
            let log = b.unary(if c.name().ends_with("1py") { Unary::Log1p } else { Unary::Log }, other);
            let product = b.binary(Binary::Mul, x, log);
            let (result, is_undefined) = (unless_zero(b, x, product, 0.0), is_nan(b, other));
            Ok(b.select(is_undefined, other, result))
        },
        "logaddexp" => |b, c| {
            let [x, other] = pair(b, c, c.dtype())?;
            let (high, low) = (b.binary(Binary::Max, x, other), b.binary(Binary::Min, x, other));
            // Equal infinities have no difference.
            let (gap, is_equal, zero) =
                (b.binary(Binary::Sub, low, high), b.compare(Compare::Equal, x, other), b.scalar(c.dtype(), 0.0));
            let gap = b.select(is_equal, zero, gap);
            let ratio = b.unary(Unary::Exp, gap);
            let rest = b.unary(Unary::Log1p, ratio);
            Ok(b.binary(Binary::Add, high, rest))
        },
        "count_nonzero" => |b, c| {
            let is_set = b.cast(c.input()?, DType::Bool);
            let ones = b.cast(is_set, DType::I64);
            Ok(b.reduce(Reduce::Sum, ones, &axes(b, c)?, false))
        },
        "nansum" | "nanmean" => |b, c| {
            let (x, axes, keep) = (b.cast(c.input()?, c.dtype()), axes(b, c)?, c.flag("keepdim", false)?);
            let (is_number, zero) = (b.compare(Compare::Equal, x, x), b.scalar(c.dtype(), 0.0));
            let [sum, count] = [b.select(is_number, x, zero), b.cast(is_number, c.dtype())]
                .map(|own| b.reduce(Reduce::Sum, own, &axes, keep));
            Ok(if c.name() == "nansum" { sum } else { b.binary(Binary::Div, sum, count) })
        },
        "linalg_vecdot" => |b, c| {
            let [x, other] = pair(b, c, c.dtype())?;
            let terms = b.binary(Binary::Mul, x, other);
            Ok(b.reduce(Reduce::Sum, terms, &[axis(c.int("dim", -1)?, rank(b, terms)?)?], false))
        },
        "dist" => |b, c| {
            let (gap, axes) = difference(b, c)?;
            Ok(norm(b, gap, c.float("p", 2.0)?, &axes, false))
        },
        "pairwise_distance" => |b, c| {
            let (gap, axes) = difference(b, c)?;
            let gap = b.with_scalar(Binary::Add, gap, c.float("eps", 1e-6)?);
            Ok(norm(b, gap, c.float("p", 2.0)?, &axes[axes.len().saturating_sub(1)..], c.flag("keepdim", false)?))
        },
        "mse_loss" | "l1_loss" => |b, c| {
            let (gap, axes) = difference(b, c)?;
            let each = b.unary(if c.name() == "mse_loss" { Unary::Pow(2.0) } else { Unary::Abs }, gap);
            Ok(match c.int("reduction", 1)? {
                0 => each,
                1 => b.reduce(Reduce::Mean, each, &axes, false),
                _ => b.reduce(Reduce::Sum, each, &axes, false),
            })
        },
        _ => return None,
    })
}

fn pair(b: &mut Builder, c: &Call, dtype: DType) -> Result<[ValueId; 2]> {
    Ok([value(b, c.at(0), dtype)?, value(b, c.at(1), dtype)?])
}

/// With all of its axes.
fn difference(b: &mut Builder, c: &Call) -> Result<(ValueId, Vec<usize>)> {
    let [x, other] = pair(b, c, c.dtype())?;
    let gap = b.binary(Binary::Sub, x, other);
    Ok((gap, (0..rank(b, gap)?).collect()))
}

fn is_nan(b: &mut Builder, x: ValueId) -> ValueId {
    b.compare(Compare::NotEqual, x, x)
}

fn unless_zero(b: &mut Builder, x: ValueId, result: ValueId, at_zero: f64) -> ValueId {
    let (is_zero, at_zero) = (b.compare_scalar(Compare::Equal, x, 0.0), b.scalar(b[result].dtype, at_zero));
    b.select(is_zero, at_zero, result)
}

/// The reciprocal shows the sign of a zero.
fn sign_bit(b: &mut Builder, x: ValueId) -> ValueId {
    let x = b.cast(x, DType::F64);
    let [own, inverse] = [x, b.unary(Unary::Reciprocal, x)].map(|own| b.compare_scalar(Compare::Less, own, 0.0));
    b.binary(Binary::Or, own, inverse)
}
