//! Fixed-point arithmetic on codes.

use driftscope_graph::op::{NORM_FRACTION_BITS, Norm, Rescale, Table};
use driftscope_graph::{CHUNK, DType, Element, Tensor, fill_chunks, with_width};

use super::axes::{Around, fill_rows};
use super::normalize::norm_length;
use crate::error::Result;
use crate::simd;

fn rescale_as<T: Element + Into<i64>>(rescale: &Rescale, codes: &Tensor, inner: usize) -> Tensor {
    let Rescale { input_zero_point, output_zero_point, range: (min, max), .. } = *rescale;
    let multipliers: Vec<i64> = rescale.factors.iter().map(|&(multiplier, _)| multiplier.into()).collect();
    let shifts: Vec<i64> = rescale.factors.iter().map(|&(_, shift)| shift.into()).collect();
    let largest = multipliers.iter().map(|multiplier| multiplier.abs()).max().unwrap_or(0).max(1);
    let kept_bits = (-1i64).unbounded_shl(rescale.truncated_bits);
    let centred = move |code: T| (code.into() & kept_bits).wrapping_sub(input_zero_point.into());
    let finish = move |scaled: i64| scaled.wrapping_add(output_zero_point.into()).max(min).min(max) as i32;
    let nudge = if rescale.rounds_twice { 1 << 30 } else { 0 };
    let half = move |code: T, shift: i64| {
        (1i64 << shift >> 1)
            + if shift <= 31 {
                0
            } else if centred(code) >= 0 {
                nudge
            } else {
                -nudge
            }
    };
    let narrow =
        move |code: T, multiplier: i64, shift: i64| finish((centred(code) * multiplier + half(code, shift)) >> shift);
    let wide = |code: T, multiplier: i64, shift: i64| {
        let scaled = (i128::from(centred(code)) * i128::from(multiplier) + i128::from(half(code, shift))) >> shift;
        finish(scaled.clamp(-(1 << 62), 1 << 62) as i64)
    };
    // With channels on the last axis a row has every factor once; otherwise it has one.
    let across = inner == 1 && multipliers.len() > 1;
    let row = if across { multipliers.len() } else { inner };
    let mut out = vec![0i32; codes.len()];
    fill_rows(&mut out, row, |start, chunk| {
        let codes = codes.part::<T>(start..start + chunk.len());
        simd!({
            let magnitude = codes.iter().fold(0, |bits, &code| bits | centred(code).unsigned_abs());
            let fits = magnitude <= (1 << 62) / largest as u64;
            for (index, (out, codes)) in (start / row..).zip(chunk.chunks_mut(row).zip(codes.chunks(row))) {
                let (pairs, channel) = (out.iter_mut().zip(codes), index % multipliers.len());
                let (multiplier, shift, factors) =
                    (multipliers[channel], shifts[channel], multipliers.iter().zip(&shifts));
                match (fits, across) {
                    (true, false) => pairs.for_each(|(out, &code)| *out = narrow(code, multiplier, shift)),
                    (false, false) => pairs.for_each(|(out, &code)| *out = wide(code, multiplier, shift)),
                    (true, true) => {
                        pairs.zip(factors).for_each(|((out, &code), (&by, &shift))| *out = narrow(code, by, shift))
                    }
                    (false, true) => {
                        pairs.zip(factors).for_each(|((out, &code), (&by, &shift))| *out = wide(code, by, shift))
                    }
                }
            }
        });
    });
    Tensor::new(codes.shape(), out).cast(rescale.dtype)
}

pub fn rescale(rescale: &Rescale, codes: &Tensor) -> Result<Tensor> {
    require!(rescale.factors.iter().all(|&(_, shift)| shift <= 62), "a shift is above 62");
    let mut inner = CHUNK;
    if rescale.factors.len() != 1 {
        let around = Around::new(codes.shape(), codes.rank().wrapping_sub(1 + rescale.axis_from_end))?;
        require!(
            around.size == rescale.factors.len(),
            "it has {} multipliers for {} channels",
            rescale.factors.len(),
            around.size
        );
        inner = around.inner;
    }
    Ok(if codes.dtype() == DType::I64 {
        rescale_as::<i64>(rescale, codes, inner)
    } else {
        rescale_as::<i32>(rescale, codes, inner)
    })
}

pub fn table(kind: Table, codes: &Tensor, table: &Tensor) -> Result<Tensor> {
    fn look_up<T: Copy + Default + Send>(codes: &Tensor, entry: impl Fn(i32) -> T + Sync) -> Vec<T> {
        let mut out = vec![T::default(); codes.len()];
        fill_chunks(&mut out, CHUNK, |start, chunk| {
            let codes = codes.part::<i32>(start..start + chunk.len());
            chunk.iter_mut().zip(&*codes).for_each(|(out, &code)| *out = entry(code));
        });
        out
    }
    require!(!table.is_empty(), "its table is empty");
    Ok(match kind {
        Table::Direct { first } => with_width!(table.dtype(), T => {
            let entries = table.bits::<T>();
            let out = look_up(codes, |code| entries[(code.saturating_sub(first).max(0) as usize).min(entries.len() - 1)]);
            Tensor::from_bits(table.dtype(), codes.shape(), out)
        }),
        Table::Interpolated => {
            require!(table.len() == 513 && table.dtype() == DType::I16, "it needs a table of 513 int16 entries");
            let entries = table.values::<i32>();
            let interpolate = |code: i32| {
                let code = code.clamp(-32768, 32767);
                let (index, fraction) = ((code + 32768) as usize >> 7, code & 127);
                (entries[index] << 7) + (entries[index + 1] - entries[index]) * fraction
            };
            Tensor::new(codes.shape(), look_up(codes, interpolate))
        }
    })
}

/// With `n` codes of sum `s`, each becomes `(n * code - s) / sqrt(n * Σ code² - s² + n² * epsilon)`.
pub fn norm(norm: Norm, codes: &Tensor) -> Result<Tensor> {
    const ROOT_BITS: u32 = 16;
    const INVERSE_BITS: u32 = 44;
    let (length, values) = (norm_length(norm, codes)?, codes.values::<i32>());
    require!(length < 1 << 24 && values.iter().all(|code| code.unsigned_abs() < 1 << 17), "its sums would not fit");
    let n = length as i128;
    let epsilon = ((norm.epsilon * (n * n) as f64 * 4f64.powi(ROOT_BITS as i32)) as u128).min(1 << 126);
    let mut out = vec![0i64; codes.len()];
    fill_rows(&mut out, length, |start, chunk| {
        for (out, row) in chunk.chunks_exact_mut(length).zip(values[start..].chunks_exact(length)) {
            let sum: i64 = if norm.centred { row.iter().map(|&code| i64::from(code)).sum() } else { 0 };
            let squares: i64 = row.iter().map(|&code| i64::from(code) * i64::from(code)).sum();
            let spread = (n * i128::from(squares) - i128::from(sum).pow(2)) as u128;
            let root = ((spread << (2 * ROOT_BITS)) + epsilon).isqrt().max(1);
            let inverse = ((1u128 << (ROOT_BITS + NORM_FRACTION_BITS + INVERSE_BITS)) / root) as i128;
            for (out, &code) in out.iter_mut().zip(row) {
                *out = (((n * i128::from(code) - i128::from(sum)) * inverse + (1 << (INVERSE_BITS - 1)))
                    >> INVERSE_BITS) as i64;
            }
        }
    });
    Ok(Tensor::new(codes.shape(), out))
}
