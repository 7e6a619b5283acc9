//! Between real numbers and codes.

use std::borrow::Cow;
use std::ops::Range;

use driftscope_graph::{CHUNK, DType, Element, Encoding, Granularity, Tensor, fill_chunks};

use super::Overflow;
use crate::error::Result;
use crate::gemm::Reals;
use crate::scratch::Scratch;
use crate::simd;

/// Which group of a granularity each element of a tensor belongs to.
pub struct Groups {
    /// Size and block size of the axes before the last one that is divided.
    outer: Vec<(usize, usize)>,
    /// Elements in one index of those axes, and in one block of them.
    line: usize,
    run: usize,
}

impl Groups {
    pub fn new(granularity: &Granularity, shape: &[usize]) -> Result<Self> {
        let Some(block) = granularity.block(shape) else { refuse!("{granularity:?} does not fit shape {shape:?}") };
        let Some(axis) = (0..shape.len()).rfind(|&axis| block[axis] < shape[axis]) else {
            let all = shape.iter().product::<usize>().max(1);
            return Ok(Self { outer: Vec::new(), line: all, run: all });
        };
        let inner = shape[axis + 1..].iter().product::<usize>().max(1);
        let outer = shape.iter().copied().zip(block.iter().copied()).take(axis).collect();
        Ok(Self { outer, line: shape[axis] * inner, run: block[axis] * inner })
    }

    fn of(encoding: &Encoding, shape: &[usize]) -> Result<Self> {
        let groups =
            Self::new(if encoding.is_per_tensor() { &Granularity::Tensor } else { &encoding.granularity }, shape)?;
        require!(
            groups.count() == encoding.scales.len(),
            "it has {} scales for {} groups",
            encoding.scales.len(),
            groups.count()
        );
        Ok(groups)
    }

    pub fn count(&self) -> usize {
        self.outer.iter().map(|(size, block)| size.div_ceil(*block)).product::<usize>() * self.line.div_ceil(self.run)
    }

    /// Calls `visit(group, positions)` for each stretch of `positions` that lies in one group.
    #[inline(always)]
    pub fn runs(&self, positions: Range<usize>, mut visit: impl FnMut(usize, Range<usize>)) {
        let mut at = positions.start;
        while at < positions.end {
            let (line, mut block) = (at / self.line, at % self.line / self.run);
            let (mut base, mut rest, mut stride) = (0, line, self.line.div_ceil(self.run));
            for (size, block) in self.outer.iter().rev() {
                (base, rest, stride) =
                    (base + rest % size / block * stride, rest / size, stride * size.div_ceil(*block));
            }
            let line_end = positions.end.min((line + 1) * self.line);
            while at < line_end {
                let end = line_end.min(line * self.line + (block + 1) * self.run);
                visit(base + block, at..end);
                (at, block) = (end, block + 1);
            }
        }
    }
}

/// Maps each element by its group's `parameters`.
#[inline(always)]
fn by_group<T: Element, P: Copy, U: Element>(
    x: &Tensor,
    groups: &Groups,
    parameters: impl Fn(usize) -> P + Sync,
    map: impl Fn(T, P) -> U + Sync,
) -> Tensor {
    let mut out = Scratch::new(x.len());
    fill_chunks(&mut out, CHUNK, |start, chunk| {
        let values = x.part::<T>(start..start + chunk.len());
        simd!(groups.runs(
            start..start + chunk.len(),
            #[inline(always)]
            |group, run| {
                let (run, parameters) = (run.start - start..run.end - start, parameters(group));
                chunk[run.clone()].iter_mut().zip(&values[run]).for_each(|(out, &value)| *out = map(value, parameters));
            }
        ));
    });
    out.into_tensor(x.shape())
}

/// `clamp(round(x / scale) + zero_point)` in f32. NaN becomes the least code.
pub fn quantize(x: &Tensor, encoding: &Encoding) -> Result<Tensor> {
    let groups = &Groups::of(encoding, x.shape())?;
    let divides = encoding.divides;
    let parameters = |group: usize| {
        (
            (if divides { encoding.scales[group] } else { 1.0 / encoding.scales[group] }) as f32,
            encoding.zero_point(group) as f32,
        )
    };
    let (min, max) = (encoding.min as f32, encoding.max as f32);
    let real = move |x: f32, (factor, zero): (f32, f32)| {
        let code = (if divides { x / factor } else { x * factor }).round_ties_even() + zero;
        let raised = if code > min { code } else { min };
        if raised < max { raised } else { max }
    };
    // Adding this leaves a small integer in the low bits. Rust's own saturating cast does not vectorize.
    const SHIFT: f32 = 12_582_912.0;
    let small =
        move |x, parameters| ((real(x, parameters) + SHIFT).to_bits() as i32).wrapping_sub(SHIFT.to_bits() as i32);
    Ok(match encoding.dtype {
        _ if min.abs().max(max.abs()) > SHIFT / 4.0 => {
            // In float32 the greatest int32 is 2^31, which PyTorch's conversion on x86 turns into the least.
            let whole = move |code: f32| if code >= 2f32.powi(31) && !divides { i32::MIN } else { code as i32 };
            by_group(x, groups, parameters, |x, p| whole(real(x, p))).cast(encoding.dtype)
        }
        DType::I8 | DType::U8 => {
            by_group(x, groups, parameters, |x, p| small(x, p) as u8).reinterpreted(encoding.dtype)
        }
        DType::I16 | DType::U16 => {
            by_group(x, groups, parameters, |x, p| small(x, p) as u16).reinterpreted(encoding.dtype)
        }
        _ => by_group(x, groups, parameters, small).cast(encoding.dtype),
    })
}

/// Values that an int32 encoding, such as a bias's, cannot hold. Narrower encodings clip by design.
pub(super) fn overflow(x: &Tensor, encoding: &Encoding) -> Result<Option<Overflow>> {
    if encoding.bits() < 32 {
        return Ok(None);
    }
    let groups = Groups::of(encoding, x.shape())?;
    let steps = by_group(x, &groups, |group| encoding.scales[group], |x: f64, scale| x / scale);
    let (codes, limit) = (quantize(x, encoding)?, 2f64.powi(31));
    let is_wrapped = |steps: f64, code: i32| steps > 0.0 && code == i32::MIN;
    // A value that fills its own range may round just past it, which does no harm unless it wraps.
    let lost = |(&steps, &code): (&f64, &i32)| match is_wrapped(steps, code) {
        true => Some(steps.max(limit)),
        false => (steps.abs() > 1.001 * limit).then_some(steps),
    };
    Ok(Overflow::among(steps.bits().iter().zip(codes.values::<i32>().iter()).filter_map(lost), 32))
}

pub fn dequantize(codes: &Tensor, encoding: &Encoding) -> Result<Tensor> {
    let groups = &Groups::of(encoding, codes.shape())?;
    let parameters = |group: usize| (encoding.scales[group] as f32, encoding.zero_point(group));
    let real = |code: i32, (scale, zero): (f32, i32)| code.wrapping_sub(zero) as f32 * scale;
    Ok(match codes.dtype() {
        DType::I8 => by_group(codes, groups, parameters, |code: i8, p| real(code.into(), p)),
        DType::U8 => by_group(codes, groups, parameters, |code: u8, p| real(code.into(), p)),
        DType::I16 => by_group(codes, groups, parameters, |code: i16, p| real(code.into(), p)),
        DType::U16 => by_group(codes, groups, parameters, |code: u16, p| real(code.into(), p)),
        DType::I64 => {
            by_group(codes, groups, parameters, |code: i64, (scale, zero)| (code as f32 - zero as f32) * scale)
        }
        _ => by_group(codes, groups, parameters, real),
    })
}

/// 8-bit signed codes that are dequantized as a product reads them, which spares it four bytes a weight in memory.
pub struct Coded<'a> {
    codes: &'a [i8],
    encoding: &'a Encoding,
    groups: Groups,
}

impl<'a> Coded<'a> {
    pub fn new(codes: &'a Tensor, encoding: &'a Encoding) -> Result<Self> {
        Ok(Self { codes: codes.bits(), encoding, groups: Groups::of(encoding, codes.shape())? })
    }
}

impl Reals for Coded<'_> {
    fn reals(&self, positions: Range<usize>) -> Cow<'_, [f32]> {
        let (start, mut reals) = (positions.start, vec![0.0; positions.len()]);
        simd!(self.groups.runs(
            positions,
            #[inline(always)]
            |group, run| {
                let (scale, zero) = (self.encoding.scales[group] as f32, self.encoding.zero_point(group));
                for (real, &code) in reals[run.start - start..].iter_mut().zip(&self.codes[run]) {
                    *real = i32::from(code).wrapping_sub(zero) as f32 * scale;
                }
            }
        ));
        reals.into()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::with_cases(128) })]

        #[test]
        fn a_layer_gives_the_same_from_codes_as_from_their_reals(rows in 1usize..9, shape in [1usize..70, 1..70], block in 1usize..40) {
            let scales = (0..shape[0] * shape[1].div_ceil(block)).map(|group| 0.01 * (1 + group % 7) as f64).collect();
            let encoding = Encoding { granularity: Granularity::Blocks(vec![1, block]), scales, ..Encoding::per_tensor(DType::I8, (-128, 127), 1.0, 3) };
            let waves = |shape: [usize; 2]| Tensor::new(shape, (0..shape[0] * shape[1]).map(|at| (at as f32).sin()).collect());
            let (x, codes) = (waves([rows, shape[1]]), quantize(&waves(shape), &encoding).unwrap());
            let layer = |reals: &dyn Reals| crate::kernels::product::linear(&x, &codes, reals, None).unwrap().bits::<f32>().to_vec();
            prop_assert_eq!(layer(&Coded::new(&codes, &encoding).unwrap()), layer(&dequantize(&codes, &encoding).unwrap()));
        }

        #[test]
        fn a_convolution_gives_the_same_from_codes_as_from_their_reals(
            (kernel, stride) in (1usize..4, 1usize..3),
            groups in prop::sample::select(vec![1, 2, 32]),
        ) {
            use driftscope_graph::op::{Conv, Slide};

            let scales = (0..32).map(|filter| 0.01 * f64::from(1 + filter % 7)).collect();
            let encoding = Encoding { granularity: Granularity::Axis(0), scales, ..Encoding::per_tensor(DType::I8, (-128, 127), 1.0, 3) };
            let waves = |shape: [usize; 4]| Tensor::new(shape, (0..shape.iter().product()).map(|at: usize| (at as f32).sin()).collect());
            let (x, codes) = (waves([1, 32, 12, 12]), quantize(&waves([32, 32 / groups, kernel, kernel]), &encoding).unwrap());
            let conv = Conv { slides: vec![Slide { stride, dilation: 1, before: 1, after: 1 }; 2], groups, transposed: false };
            let layer = |weight| crate::kernels::product::conv(&conv, &x, weight, None, &[]).unwrap().bits::<f32>().to_vec();
            let reals = dequantize(&codes, &encoding).unwrap();
            prop_assert_eq!(layer((&codes, Some(&encoding))), layer((&reals, None)));
        }

        #[test]
        fn each_element_comes_back_within_half_its_own_blocks_step(shape in [1usize..9, 1..9, 1..9], block in [1usize..9, 1..9, 1..9]) {
            let counts: Vec<usize> = shape.iter().zip(block).map(|(size, block)| size.div_ceil(block)).collect();
            let scales: Vec<f64> = (0..counts.iter().product()).map(|group: usize| 0.01 * (1 + group % 7) as f64).collect();
            let granularity = Granularity::Blocks(block.to_vec());
            let encoding = Encoding { dtype: DType::U16, min: 0, max: 65535, granularity, scales, zero_points: vec![40000], divides: false };
            let x = Tensor::new(shape, (0..shape.iter().product()).map(|at: usize| (at as f32).sin() * 9.0).collect());
            let codes = quantize(&x, &encoding).unwrap();
            let back = dequantize(&codes, &encoding).unwrap();
            for (at, (&value, &code)) in x.bits::<f32>().iter().zip(codes.bits::<u16>()).enumerate() {
                let index = [at / (shape[1] * shape[2]), at / shape[2] % shape[1], at % shape[2]];
                let scale = encoding.scales[(0..3).fold(0, |group, axis| group * counts[axis] + index[axis] / block[axis])] as f32;
                prop_assert!(((f32::from(code) - 40000.0) * scale - value).abs() <= 0.501 * scale);
                prop_assert!((back.bits::<f32>()[at] - value).abs() <= 0.501 * scale);
            }
        }
    }
}
