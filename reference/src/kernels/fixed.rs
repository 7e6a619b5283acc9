//! Fixed-point functions that round as LiteRT's do. `Qn` is an i32 with `n` bits before the point.

use driftscope_graph::Tensor;

use super::axes::fill_rows;
use crate::error::Result;

/// The bits before the point of a softmax's exponents, and of its sum.
pub const EXPONENT_BITS: i32 = 5;
const SUM_BITS: i32 = 12;

fn number(value: f64, whole_bits: i32) -> i32 {
    (value * 2f64.powi(31 - whole_bits)).round() as i32
}

/// A Qm times a Qn as a Q(m+n), ties up.
pub fn product(a: i32, b: i32) -> i32 {
    ((i64::from(a) * i64::from(b) + (1 << 30)) >> 31).min(i32::MAX.into()) as i32
}

/// Times a power of two. It saturates, and ties go away from zero.
pub fn shifted(x: i32, power: i32) -> i32 {
    (f64::from(x) * 2f64.powi(power)).round() as i32
}

/// `factor ≈ multiplier * 2^power`, with a Q0 from a half up to one.
pub fn split(factor: f64) -> (i32, i32) {
    let (fraction, power) = libm::frexp(factor);
    match (fraction * 2f64.powi(31)).round() {
        _ if power < -31 => (0, 0),
        full if full.abs() >= 2f64.powi(31) => ((full / 2.0) as i32, power + 1),
        multiplier => (multiplier as i32, power),
    }
}

/// Times a [`split`] factor, with a rounding after each of its parts.
pub fn scaled(x: i32, (multiplier, power): (i32, i32)) -> i32 {
    shifted(product(shifted(x, power.max(0)), multiplier), power.min(0))
}

/// A Q0, for a Q5 that is not positive: a series around -1/8, times a power for each higher bit.
pub fn exp(x: i32) -> i32 {
    const QUARTER: i32 = 1 << (31 - EXPONENT_BITS - 2);
    if x == 0 {
        return i32::MAX;
    }
    let rest = (x & (QUARTER - 1)) - QUARTER;
    let near = shifted(rest, EXPONENT_BITS) + (1 << 28);
    let square = product(near, near);
    let higher = shifted(product(square, square), -2) + product(square, near);
    let series = near + shifted(product(higher, number(1.0 / 3.0, 0)) + square, -1);
    let centre = number(libm::exp(-0.125), 0);
    let quarters = rest.wrapping_sub(x) / QUARTER;
    let factors =
        (0..7).filter(|bit| quarters >> bit & 1 == 1).map(|bit| number(libm::exp(-f64::from(1 << bit) / 4.0), 0));
    factors.fold(centre + product(centre, series), product)
}

/// `1 / (1 + x)` for a Q0 that is not negative, by three of Newton's steps in Q2.
fn reciprocal_after_one(x: i32) -> i32 {
    let half = ((i64::from(x) + i64::from(i32::MAX) + 1) / 2) as i32;
    let first = number(48.0 / 17.0, 2) + product(half, number(-32.0 / 17.0, 2));
    let better = |guess: i32, _| guess + shifted(product(guess, (1 << 29) - product(half, guess)), 2);
    shifted((0..3).fold(first, better), 1)
}

/// `1 / x` as a [`split`] factor.
pub fn reciprocal(x: i32) -> (i32, i32) {
    let zeros = x.max(1).leading_zeros();
    (reciprocal_after_one((x.max(1) << zeros) & i32::MAX), zeros as i32 - 31)
}

/// `1 / sqrt(x)` as a [`split`] factor, by five of Newton's steps in Q3. `x` is under 2^29.
pub fn inverse_root(x: i32) -> (i32, i32) {
    if x <= 1 {
        return (i32::MAX, 0);
    }
    let pairs = (x.leading_zeros() as i32 - 1) / 2 - 1;
    let half = shifted((x << (2 * pairs)) >> 1, -1);
    let better = |guess: i32, _| {
        let cube = shifted(product(product(guess, guess), guess), 6);
        shifted(product(3 << 27, guess) - product(half, cube), 3)
    };
    let root = product((0..5).fold(1 << 28, better), number(0.5f64.sqrt(), 0));
    (root << (pairs - 11).max(0), (pairs - 11).min(0))
}

/// Between the 513 entries of a table over int16.
pub fn interpolated(table: &[i32], code: i32) -> i32 {
    let (at, fraction) = ((code.clamp(-32768, 32767) + 32768) as usize >> 7, code.clamp(-32768, 32767) & 127);
    table[at] + ((i32::from((table[at + 1] - table[at]) as i16) * fraction + 64) >> 7)
}

/// Each Q0 over the sum of its row, in units of `2^-bits`.
fn narrow_shares(bits: u32, row: &mut [i32]) {
    let sum = row.iter().fold(0i32, |sum, &power| sum.wrapping_add(shifted(power, -SUM_BITS))).max(1);
    let (inverse, shift) = reciprocal(sum);
    row.iter_mut().for_each(|power| *power = shifted(product(inverse, *power), bits as i32 - SUM_BITS + shift));
}

fn wide_shares(table: &[i32], row: &mut [i32]) {
    let sum = row.iter().fold(0i32, |sum, &power| sum.wrapping_add(power)).max(1);
    let from_one = ((i64::from(sum) << (sum.leading_zeros() - 1)) + (1 << 13)) >> 14;
    let (inverse, shift) = (interpolated(table, from_one as i32 - 3 * 32768), 31 - sum.leading_zeros());
    row.iter_mut()
        .for_each(|power| *power = ((i64::from(*power) * i64::from(inverse) + (1 << shift >> 1)) >> shift) as i32);
}

pub(super) fn shares(bits: u32, powers: &Tensor, table: Option<&Tensor>) -> Result<Tensor> {
    let table = table.map(|own| own.cast(driftscope_graph::DType::I16).values::<i32>().into_owned());
    require!(bits <= 16 && table.as_ref().is_none_or(|own| own.len() == 513), "its width or its table is not possible");
    let (length, mut out) = (powers.shape().last().copied().unwrap_or(1), powers.values::<i32>().into_owned());
    fill_rows(&mut out, length, |_, chunk| {
        for row in chunk.chunks_mut(length) {
            match &table {
                Some(table) => wide_shares(table, row),
                None => narrow_shares(bits, row),
            }
        }
    });
    Ok(Tensor::new(powers.shape(), out).cast(powers.dtype()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_functions_are_near_their_definitions() {
        let real = |x: i32, whole_bits: i32| f64::from(x) / 2f64.powi(31 - whole_bits);
        for x in (0..i32::MAX).step_by(1_000_003) {
            assert!((real(exp(-x), 0) - real(-x, EXPONENT_BITS).exp()).abs() < 3e-7);
            assert!((real(reciprocal_after_one(x), 0) - 1.0 / (1.0 + real(x, 0))).abs() < 1e-8);
        }
        for x in 2..300 {
            let (multiplier, power) = inverse_root(x);
            assert!((real(multiplier, 0) * 2f64.powi(power) * f64::from(x).sqrt() - 1.0).abs() < 1e-5);
        }
    }
}
