//! Fixed-point arithmetic on codes.

use driftscope_graph::op::{NORM_FRACTION_BITS, Norm, Rescale, Table};
use driftscope_graph::{CHUNK, DType, Element, Tensor, fill_chunks, with_element, with_width};

use super::axes::{Around, fill_rows};
use super::normalize::norm_length;
use crate::error::Result;
use crate::scratch::Scratch;
use crate::simd;

/// What a row of codes is multiplied by: one factor, or one for each code.
#[derive(Clone, Copy)]
enum Factors<'a> {
    Same(i32, i64),
    Each(&'a [i32], &'a [i64]),
}

impl Factors<'_> {
    #[inline(always)]
    fn apply<T: Copy>(self, codes: &[T], out: &mut [i32], scale: impl Fn(T, i32, i64) -> i32) {
        let pairs = out.iter_mut().zip(codes);
        match self {
            Self::Same(multiplier, shift) => pairs.for_each(|(out, &code)| *out = scale(code, multiplier, shift)),
            Self::Each(multipliers, shifts) => pairs
                .zip(multipliers.iter().zip(shifts))
                .for_each(|((out, &code), (&multiplier, &shift))| *out = scale(code, multiplier, shift)),
        }
    }
}

fn rescale_as<T: Element + Into<i64>>(rescale: &Rescale, codes: &Tensor, inner: usize) -> Tensor {
    let Rescale { input_zero_point, output_zero_point, range: (min, max), .. } = *rescale;
    let (multipliers, shifts): (Vec<i32>, Vec<i64>) =
        rescale.factors.iter().map(|&(multiplier, shift)| (multiplier, i64::from(shift))).unzip();
    let kept_bits = (-1i64).unbounded_shl(rescale.truncated_bits);
    let centred = move |code: T| (code.into() & kept_bits).wrapping_sub(input_zero_point.into());
    let finish = move |scaled: i64| scaled.wrapping_add(output_zero_point.into()).max(min).min(max) as i32;
    let nudge = if rescale.rounds_twice { 1 << 30 } else { 0 };
    let half = move |is_negative: bool, shift: i64| {
        let nudge = if shift > 31 { nudge } else { 0 };
        (1i64 << shift >> 1) + if is_negative { -nudge } else { nudge }
    };

    // The narrower the arithmetic, the faster. Each is exact for magnitudes up to its limit.
    let (low, high) = (min.max(i32::MIN.into()) as i32, max.min(i32::MAX.into()) as i32);
    let short = move |code: T, multiplier: i32, shift: i64| {
        let centred = (code.into() as i32 & kept_bits as i32).wrapping_sub(input_zero_point);
        let scaled = (i64::from(centred) * i64::from(multiplier) + half(centred < 0, shift)) >> shift;
        (scaled as i32 + output_zero_point).max(low).min(high)
    };
    // With a shift of 32 or more, all that counts is the product's upper half, which is shifted in 32-bit lanes.
    let upper = move |code: T, multiplier: i32, shift: i64| {
        let centred = (code.into() as i32 & kept_bits as i32).wrapping_sub(input_zero_point);
        let scaled = (i64::from(centred) * i64::from(multiplier) + half(centred < 0, shift)) >> 32;
        ((scaled as i32 >> (shift - 32)) + output_zero_point).max(low).min(high)
    };
    let long = move |code: T, multiplier: i32, shift: i64| {
        finish((centred(code) * i64::from(multiplier) + half(centred(code) < 0, shift)) >> shift)
    };
    let longest = move |code: T, multiplier: i32, shift: i64| {
        let product = i128::from(centred(code)) * i128::from(multiplier);
        finish(((product + i128::from(half(centred(code) < 0, shift))) >> shift).clamp(-(1 << 62), 1 << 62) as i64)
    };
    let limit = |largest: &dyn Fn(u8) -> u64| {
        let each = |&(multiplier, shift): &(i32, u8)| largest(shift) / u64::from(multiplier.unsigned_abs().max(1));
        rescale.factors.iter().map(each).min().unwrap_or(0)
    };
    let has_room = output_zero_point.unsigned_abs() < 1 << 29 && min <= i32::MAX.into() && max >= i32::MIN.into();
    let short_limit = has_room.then(|| limit(&|shift| 1 << (30 + shift).min(62)).min(i32::MAX as u64));
    let takes_upper = has_room && T::DTYPE == DType::I32 && input_zero_point == 0;
    let takes_upper = takes_upper && rescale.factors.iter().all(|&(multiplier, shift)| multiplier >= 0 && shift >= 32);
    let long_limit = limit(&|_| 1 << 62);

    // With channels on the last axis a row has every factor once; otherwise it has one.
    let across = inner == 1 && multipliers.len() > 1;
    let row = if across { multipliers.len() } else { inner };
    let fill = |start: usize, chunk: &mut [i32]| {
        let codes = codes.part::<T>(start..start + chunk.len());
        simd!({
            let magnitude =
                if takes_upper { 0 } else { codes.iter().fold(0, |bits, &code| bits | centred(code).unsigned_abs()) };
            for (index, (out, codes)) in (start / row..).zip(chunk.chunks_mut(row).zip(codes.chunks(row))) {
                let factors = match across {
                    true => Factors::Each(&multipliers, &shifts),
                    false => Factors::Same(multipliers[index % shifts.len()], shifts[index % shifts.len()]),
                };
                match magnitude {
                    _ if takes_upper => factors.apply(codes, out, upper),
                    _ if Some(magnitude) <= short_limit => factors.apply(codes, out, short),
                    _ if magnitude <= long_limit => factors.apply(codes, out, long),
                    _ => factors.apply(codes, out, longest),
                }
            }
        });
    };
    filled_as(rescale.dtype, codes.shape(), row, &fill)
}

/// A tensor of `dtype` whose rows `fill` gives as i32. They are converted while they are in the cache.
fn filled_as(dtype: DType, shape: &[usize], row: usize, fill: &(dyn Fn(usize, &mut [i32]) + Sync)) -> Tensor {
    let count = shape.iter().product();
    if dtype == DType::I32 {
        let mut out = Scratch::new(count);
        fill_rows(&mut out, row, fill);
        return out.into_tensor(shape);
    }
    with_element!(dtype, T => {
        let mut out = Scratch::<T>::new(count);
        fill_rows(&mut out, row, |start, chunk| {
            let mut wide = Scratch::new(chunk.len());
            fill(start, &mut wide);
            simd!(chunk.iter_mut().zip(wide.iter()).for_each(|(out, code)| *out = code.convert()));
        });
        out.into_tensor(shape)
    })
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

#[cfg(test)]
mod tests {
    use driftscope_graph::op::RescaleLimit;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::with_cases(2000) })]

        #[test]
        fn a_rescale_equals_its_definition_at_every_magnitude(
            (codes, bits) in (any::<[i64; 9]>(), 1u32..50),
            factors in prop::collection::vec((0..i32::MAX, 0u32..31, 0u8..63), 3),
            (channels, axis_from_end) in (prop::sample::select(vec![1, 3]), 0usize..2),
            (input_zero_point, output_zero_point) in (prop_oneof![Just(0), -40_000..40_000], -100..100),
            dtype in prop::sample::select(vec![DType::I8, DType::U16, DType::I32]),
            (rounds_twice, truncated_bits) in (any::<bool>(), prop::sample::select(vec![0, 8])),
        ) {
            let (codes, range) = (codes.map(|code| code >> (64 - bits)), dtype.integer_range().unwrap());
            let factors: Vec<_> = factors[..channels].iter().map(|&(by, less, shift)| (by >> less, shift)).collect();
            let defined = |(at, &code): (usize, &i64)| {
                let (multiplier, shift) = factors[[at, at / 3][axis_from_end] % channels];
                let centred = i128::from(code >> truncated_bits << truncated_bits) - i128::from(input_zero_point);
                let nudge = if rounds_twice && shift > 31 { (centred >> 127 | 1) << 30 } else { 0 };
                let scaled = (centred * i128::from(multiplier) + (1 << shift >> 1) + nudge) >> shift;
                (scaled + i128::from(output_zero_point)).clamp(range.0.into(), range.1.into()) as i64
            };
            let expected: Vec<i64> = codes.iter().enumerate().map(defined).collect();
            let op = Rescale {
                input_zero_point, factors, axis_from_end, output_zero_point, dtype, range, rounds_twice, truncated_bits,
                limit: RescaleLimit::None,
            };
            let codes = Tensor::new([3, 3], codes.to_vec()).cast(if bits > 32 { DType::I64 } else { DType::I32 });
            prop_assert_eq!(rescale(&op, &codes).unwrap().values::<i64>().into_owned(), expected);
        }
    }
}
