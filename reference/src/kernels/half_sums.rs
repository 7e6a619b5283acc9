//! Sums that are kept in fp16, as on some GPUs and NPUs.
//!
//! Each starts from zero and takes its terms in the order of their indices. A product and the sum so far are added in
//! f32 and then rounded, as by a fused multiply-add. A bias comes last.

use driftscope_graph::op::{Binary, Conv, Reduce, SoftmaxKind};
use driftscope_graph::{DType, Op, Tensor, broadcast_shape, element_count, f16, fill_chunks};

use super::axes::moved_last;
use super::binary::binary;
use super::normalize::softmax;
use super::product;
use super::unary::round_to;
use crate::error::Result;
use crate::simd;

/// Adding a number whose last bit is fp16's makes f32 round there. Unlike a conversion, this vectorizes everywhere.
#[inline(always)]
fn rounded(x: f32) -> f32 {
    const EXPONENT: u32 = 0x7f80_0000;
    const FEWER_BITS: f32 = (1 << (f32::MANTISSA_DIGITS - f16::MANTISSA_DIGITS)) as f32;
    let (least, greatest) = (f16::MIN_POSITIVE.to_f32_const(), f16::MAX.to_f32_const());
    let carrier = f32::from_bits(x.to_bits() & EXPONENT).clamp(least, 2.0 * greatest) * FEWER_BITS;
    let magnitude = (x.abs() + carrier) - carrier;
    (if magnitude > greatest { f32::INFINITY } else { magnitude }).copysign(x)
}

fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (Some((left, &[rows, depth])), Some((right, &[other_depth, columns]))) =
        (a.shape().split_last_chunk(), b.shape().split_last_chunk())
    else {
        refuse!("it needs matrices")
    };
    require!(depth == other_depth, "its inner sizes differ");
    let stack = broadcast_shape(&[left, right])?;
    let (a, b) =
        (a.expanded(&[&stack[..], &[rows, depth]].concat())?, b.expanded(&[&stack[..], &[depth, columns]].concat())?);
    let (a, b, shape) = (a.values::<f32>(), b.values::<f32>(), [&stack[..], &[rows, columns]].concat());
    let mut out = vec![0f32; element_count(&shape)?];
    fill_chunks(&mut out, columns.max(1), |start, sums| {
        let row = start / columns;
        let lines = b[row / rows * depth * columns..].chunks_exact(columns);
        simd!(for (&factor, line) in a[row * depth..][..depth].iter().zip(lines) {
            sums.iter_mut().zip(line).for_each(|(sum, &term)| *sum = rounded(*sum + factor * term));
        });
    });
    Ok(Tensor::new(shape, out))
}

fn transposed(x: &Tensor) -> Result<Tensor> {
    require!(x.rank() >= 2, "it needs matrices");
    Ok(moved_last(x, &[x.rank() - 2])?.0)
}

/// The terms of each sum are laid out by a convolution that only copies.
fn convolution(conv: &Conv, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
    let ([_, channels, ..], [first, second, kernel @ ..]) = (x.shape(), weight.shape()) else {
        refuse!("it needs channels")
    };
    let (taps, groups): (usize, _) = (kernel.iter().product(), conv.groups);
    let ones = (0..element_count(&[*channels, taps, taps])?).map(|at| f32::from(at / taps % taps == at % taps));
    let leading = if conv.transposed { [*channels, taps] } else { [channels * taps, 1] };
    let copying = Tensor::new([&leading, kernel].concat(), ones.collect());
    let terms =
        product::conv(&Conv { groups: *channels, ..conv.clone() }, &x.cast(DType::F32), (&copying, None), None, &[])?;
    let factors = match conv.transposed {
        true => weight.reshaped([groups, first / groups, *second, taps])?.permuted(&[0, 2, 1, 3])?,
        false => weight.clone(),
    };
    let (depth, places) = (channels / groups * taps, &terms.shape()[2..]);
    let each = factors.len() / (groups * depth).max(1);
    let columns = terms.reshaped([x.shape()[0], groups, depth, places.iter().product()])?;
    Ok(matmul(&factors.reshaped([groups, each, depth])?, &columns)?
        .reshaped([&[x.shape()[0], groups * each], places].concat())?)
}

pub fn half_sums(op: &Op, x: &Tensor, rest: &[Tensor]) -> Result<Tensor> {
    let biased = |sums: Tensor, bias: &[Tensor], trailing: usize| match bias.first() {
        Some(bias) => {
            binary(Binary::Add, &sums, &bias.cast(DType::F32).reshaped([vec![bias.len()], vec![1; trailing]].concat())?)
        }
        None => Ok(sums),
    };
    match (op, rest) {
        (Op::MatMul, [other]) => matmul(x, other),
        (Op::Linear, [weight, bias @ ..]) => {
            let Some((&depth, leading)) = x.shape().split_last() else { refuse!("it needs an axis") };
            let sums = matmul(&x.reshaped([leading.iter().product(), depth])?, &transposed(weight)?)?;
            biased(sums.reshaped([leading, &sums.shape()[sums.rank() - 1..]].concat())?, bias, 0)
        }
        (Op::Conv(conv), [weight, bias @ ..]) => biased(convolution(conv, x, weight)?, bias, conv.slides.len()),
        (Op::Attention { scale }, [key, value, mask @ ..]) => {
            let scale = scale.unwrap_or_else(|| (x.shape().last().copied().unwrap_or(1) as f64).powf(-0.5));
            let mut scores = binary(Binary::Mul, &matmul(x, &transposed(key)?)?, &Tensor::scalar(scale as f32))?;
            if let Some(mask) = mask.first() {
                scores = binary(Binary::Add, &scores, &mask.cast(DType::F32))?;
            }
            matmul(&round_to(DType::F16, &softmax(SoftmaxKind::Guarded, &scores, scores.rank() - 1)?), value)
        }
        (Op::Reduce { kind: kind @ (Reduce::Sum | Reduce::Mean), axes, keep }, []) => {
            let (moved, _) = moved_last(x, axes)?;
            let length: usize = axes.iter().map(|&axis| x.shape()[axis]).product();
            let divisor = if *kind == Reduce::Mean { length as f32 } else { 1.0 };
            let total = |line: &[f32]| line.iter().fold(0.0, |sum, term| rounded(sum + term)) / divisor;
            let sums = Tensor::vector(moved.values::<f32>().chunks(length.max(1)).map(total).collect());
            let size =
                |(axis, &size): (usize, &usize)| if axes.contains(&axis) { keep.then_some(1) } else { Some(size) };
            Ok(sums.reshaped(Vec::from_iter(x.shape().iter().enumerate().filter_map(size)))?)
        }
        _ => refuse!("it has no sums to keep in fp16"),
    }
}

#[cfg(test)]
mod tests {
    use driftscope_graph::op::Slide;

    use super::*;

    #[test]
    fn the_rounding_is_that_of_a_conversion() {
        for x in
            (0..=u32::MAX).step_by(4093).map(f32::from_bits).chain([65519.9, 65520.0, 2049.0, 2051.0, f32::INFINITY])
        {
            let expected = f16::from_f32(x).to_f32();
            assert!(rounded(x).to_bits() == expected.to_bits() || (x.is_nan() && rounded(x).is_nan()), "{x}");
        }
    }

    #[test]
    fn a_long_sum_stops_growing() {
        let ones = Tensor::new([1, 3000], vec![1f32; 3000]);
        assert_eq!(half_sums(&Op::Linear, &ones, std::slice::from_ref(&ones)).unwrap().bits::<f32>(), [2048.0]);
    }

    #[test]
    fn small_whole_numbers_convolve_as_in_f32() {
        let whole = |shape: [usize; 4]| {
            Tensor::new(shape, (0..shape.iter().product()).map(|at: usize| (at * 7 % 5) as f32 - 2.0).collect())
        };
        for transposed in [false, true] {
            let conv =
                Conv { slides: vec![Slide { stride: 2, dilation: 1, before: 1, after: 0 }; 2], groups: 2, transposed };
            let (x, weight) = (whole([2, 4, 5, 6]), whole(if transposed { [4, 3, 3, 2] } else { [6, 2, 3, 2] }));
            let (expected, got) = (
                product::conv(&conv, &x, (&weight, None), None, &[]).unwrap(),
                convolution(&conv, &x, &weight).unwrap(),
            );
            assert_eq!((got.shape(), got.bits::<f32>()), (expected.shape(), expected.bits::<f32>()));
        }
    }
}
