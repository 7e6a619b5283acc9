//! Fourier transforms and their windows.

use std::f64::consts::TAU;

use driftscope_graph::op::{Binary, PadMode, Unary};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::One;
use super::call::Call;
use super::fused::plus;
use crate::compose::{axis, fixed_size, padded, rank, scaled, windows};
use crate::error::Result;

pub fn one(op: &str) -> Option<One> {
    Some(match op {
        "DFT" => discrete,
        "STFT" => short_time,
        "HannWindow" => |b, c| cosines(b, c, [0.5, -0.5, 0.0]),
        "HammingWindow" => |b, c| cosines(b, c, [25.0 / 46.0, -21.0 / 46.0, 0.0]),
        "BlackmanWindow" => |b, c| cosines(b, c, [0.42, -0.5, 0.08]),
        _ => return None,
    })
}

fn cosines(b: &mut Builder, c: &Call, weights: [f64; 3]) -> Result<ValueId> {
    let count = c.size(b, 0, Size::ZERO)?;
    let period = b.size_op(Binary::Sub, count, Size::Known((!c.flag("periodic", true)).into()));
    let [steps, period] = [b.indices(count, 0), b.size_value(period)].map(|own| b.cast(own, DType::F64));
    let (turns, mut sum) = (b.binary(Binary::Div, steps, period), None);
    for (harmonic, weight) in weights.into_iter().enumerate() {
        let angles = b.with_scalar(Binary::Mul, turns, TAU * harmonic as f64);
        let wave = b.unary(Unary::Cos, angles);
        let term = scaled(b, wave, weight);
        sum = Some(plus(b, term, sum));
    }
    Ok(b.cast(sum.unwrap_or(turns), c.element("output_datatype")?.map_or(DType::F32, |(dtype, _)| dtype)))
}

/// Of `x [.., points, 1 or 2]`, cut or padded to `points`.
fn transformed(b: &mut Builder, x: ValueId, points: Size, inverse: bool, is_one_sided: bool) -> Result<ValueId> {
    let along =
        rank(b, x)?.checked_sub(2).ok_or_else(|| problem!("it needs a last axis of real and imaginary parts"))?;
    let (given, parts) = (b.size(x, along), fixed_size(b, x, along + 1)?);
    let missing = b.size_op(Binary::Sub, points, given);
    let complex =
        padded(b, x, PadMode::Constant, &[Size::ZERO, Size::Known(2 - parts as i64), Size::ZERO, missing], 0.0)?;
    let mut result = b.add(Op::Fourier { inverse }, &[complex]);
    if inverse {
        let count = b.size_value(points);
        let count = b.cast(count, b[x].dtype);
        result = b.binary(Binary::Div, result, count);
    }
    let half = b.size_op(Binary::FloorDiv, points, Size::Known(2));
    let kept = if is_one_sided { b.size_op(Binary::Add, half, Size::ONE) } else { points };
    let result = b.narrow(result, along, Size::ZERO, kept);
    Ok(b.narrow(result, along + 1, Size::ZERO, Size::Known(2)))
}

fn discrete(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, rank, inverse, is_one_sided) =
        (c.input(0)?, rank(b, c.input(0)?)?, c.flag("inverse", false), c.flag("onesided", false));
    let stated = c.optional(2).map(|_| c.fixed(b, 2, "")).transpose()?.flatten().and_then(|own| own.first().copied());
    let along = axis(stated.unwrap_or_else(|| c.int("axis", if c.context.opset >= 20 { -2 } else { 1 })), rank)?;
    require!(along + 1 < rank, "its last axis is that of real and imaginary parts");
    let moved = b.transpose(x, rank, along, rank - 2);
    let given = b.size(moved, rank - 2);
    let result = if inverse && is_one_sided {
        let steps = b.size_op(Binary::Sub, given, Size::ONE);
        let whole = b.size_op(Binary::Mul, steps, Size::Known(2));
        let points = c.size(b, 1, whole)?;
        real_inverse(b, moved, points)?
    } else {
        let points = c.size(b, 1, given)?;
        transformed(b, moved, points, inverse, is_one_sided)?
    };
    Ok(b.transpose(result, rank, along, rank - 2))
}

/// The other half of the spectrum mirrors this one, so each frequency that has a mirror image counts twice.
fn real_inverse(b: &mut Builder, x: ValueId, points: Size) -> Result<ValueId> {
    let (along, half) = (rank(b, x)? - 2, b.size_op(Binary::FloorDiv, points, Size::Known(2)));
    let end = b.size_op(Binary::Add, half, Size::ONE);
    let (kept, mirrored_end) = (b.slice(x, along, Size::ZERO, end, 1), b.size_op(Binary::Sub, points, half));
    let mirrored = b.slice(x, along, Size::ONE, mirrored_end, 1);
    let mirrored = padded(b, mirrored, PadMode::Constant, &[Size::ZERO, Size::ZERO, Size::ONE, Size::ZERO], 0.0)?;
    let [first, second] = [transformed(b, kept, points, true, false)?, transformed(b, mirrored, points, true, false)?];
    let sum = b.binary(Binary::Add, first, second);
    Ok(b.narrow(sum, along + 1, Size::ZERO, Size::ONE))
}

fn short_time(b: &mut Builder, c: &Call) -> Result<ValueId> {
    // PyTorch's exporter leaves the axis of parts out.
    let signal = if rank(b, c.input(0)?)? == 2 { crate::compose::unsqueeze(b, c.input(0)?, 2)? } else { c.input(0)? };
    require!(c.optional(2).or(c.optional(3)).is_some(), "it needs a window or a frame's length");
    let window_length = c.optional(2).map_or(Size::ZERO, |window| b.size(window, 0));
    let (step, length) = (c.size(b, 1, Size::ONE)?, c.size(b, 3, window_length)?);
    let frames = windows(b, signal, 1, length, step)?;
    let weighted = c.optional(2).map_or(frames, |window| b.binary(Binary::Mul, frames, window));
    let weighted = b.transpose(weighted, 4, 2, 3);
    transformed(b, weighted, length, false, c.flag("onesided", true))
}
