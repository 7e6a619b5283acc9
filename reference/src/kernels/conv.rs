//! Convolutions of any rank as matrix products over patches of a padded input.

use std::ops::{Add, Mul};

use bytemuck::Pod;
use driftscope_graph::op::Conv;
use driftscope_graph::{CHUNK, Tensor, element_count};
use rayon::prelude::*;

use super::axes::fill_rows;
use super::layout::flip;
use super::padding::{Axis, Plane, copy_line, sums_of};
use super::product::Sums;
use crate::error::Result;
use crate::gemm::{Arithmetic, FILTERED_LANES, Finish, Geometry, Order, Patches, Reals, RowMajor, filtered, gemm};
use crate::scratch::Scratch;
use crate::simd;
use crate::simd::Isa;

/// A plain convolution. A transposed one is that of a spread-out input with the mirrored kernel.
pub struct Convolution {
    /// `[out, c / groups, ..]`
    pub weight: Tensor,
    /// Whether each filter's elements lie with the channels last, whatever its shape says.
    channels_last: bool,
    batch: usize,
    groups: usize,
    axes: Vec<Axis>,
}

impl Convolution {
    pub fn new(conv: &Conv, input: &[usize], weight: &Tensor) -> Result<Self> {
        let (rank, groups) = (conv.slides.len() + 2, conv.groups);
        require!(rank > 2 && input.len() == rank && weight.rank() == rank, "the input and the weight need {rank} axes");
        require!(
            groups > 0 && weight.shape()[0].is_multiple_of(groups),
            "the weight does not divide into {groups} groups"
        );
        require!(!weight.is_empty(), "the weight is empty");
        let weight = if conv.transposed { mirrored(weight, groups)? } else { weight.clone() };
        let channels = weight.shape()[1] * groups;
        require!(input[1] == channels, "the weight is for {channels} input channels");
        let mut axes = Vec::new();
        for ((slide, &size), &kernel) in conv.slides.iter().zip(&input[2..]).zip(&weight.shape()[2..]) {
            let limit = 1..1 << 24;
            let sane = limit.contains(&slide.stride) && limit.contains(&slide.dilation) && size > 0;
            require!(
                sane && slide.before.unsigned_abs().max(slide.after.unsigned_abs()) < 1 << 24,
                "{slide:?} is not possible"
            );
            let reach = ((kernel - 1) * slide.dilation) as i64;
            let (spacing, stride, before, after) = match conv.transposed {
                true => (slide.stride, 1, reach - slide.before, reach - slide.after),
                false => (1, slide.stride, slide.before, slide.after),
            };
            let padded = ((size - 1) * spacing + 1) as i64 + before + after;
            require!(padded > reach, "the kernel is larger than the padded input");
            let output = (padded - reach - 1) as usize / stride + 1;
            axes.push(Axis {
                input: size,
                before,
                spacing,
                padded: padded as usize,
                kernel,
                dilation: slide.dilation,
                stride,
                output,
            });
        }
        Ok(Self { weight, channels_last: false, batch: input[0], groups, axes })
    }

    /// For a weight of `[out, .., c / groups]`, in a convolution that is not transposed.
    pub fn channels_last(conv: &Conv, input: &[usize], weight: &Tensor) -> Result<Self> {
        let mut shape = weight.shape().to_vec();
        require!(shape.len() > 2, "the weight has no spatial axis");
        shape[1..].rotate_right(1);
        Ok(Self { channels_last: true, ..Self::new(conv, input, &weight.reshaped(shape)?)? })
    }

    /// Whether each filter has a group to itself.
    pub fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.weight.shape()[0] == self.groups
    }

    /// The number of terms in each sum.
    pub fn depth(&self) -> usize {
        self.weight.shape()[1..].iter().product()
    }

    pub fn shape(&self) -> Vec<usize> {
        [self.batch, self.weight.shape()[0]].into_iter().chain(self.axes.iter().map(|axis| axis.output)).collect()
    }

    /// The float sums by Winograd's method, where that is faster and gives the same.
    pub fn winograd(&self, x: &Tensor, weight: &dyn Reals, finish: Finish<f32>) -> Option<Sums<f32>> {
        let is_plain = |axis: &&Axis| {
            let after = axis.padded as i64 - axis.input as i64 - axis.before;
            (axis.kernel, axis.stride, axis.dilation, axis.spacing) == (3, 1, 1, 1) && axis.before >= 0 && after >= 0
        };
        let [rows, columns] = &self.axes[..] else { return None };
        let axes = [Some(rows).filter(is_plain)?, Some(columns).filter(is_plain)?];
        let geometry = Geometry {
            channels: self.weight.shape()[1],
            filters: self.weight.shape()[0],
            input: axes.map(|axis| axis.input),
            padding_before: axes.map(|axis| axis.before as usize),
            output: axes.map(|axis| axis.output),
        };
        let shape = self.shape();
        element_count(&[geometry.channels, rows.padded, columns.padded])
            .ok()
            .filter(|_| self.groups == 1 && geometry.is_worth_it())?;
        let mut out = Scratch::new(element_count(&shape).ok()?);
        geometry.convolve(Isa::current(), &x.values(), weight, &mut out, finish).then_some((out, shape))
    }

    /// `left` multiplies by [`Self::weight`], and `zero` is what the padding holds. `finish` counts the planes of all
    /// images as its rows.
    pub fn sums<A: Arithmetic>(
        &self,
        left: &A,
        (x, zero): (&[A::Element], A::Element),
        finish: Finish<A::Sum>,
    ) -> Result<Sums<A::Sum>> {
        let (shape, filters, channels) = (self.shape(), self.weight.shape()[0], self.weight.shape()[1]);
        let (mut out, plane) = (Scratch::new(element_count(&shape)?), Plane::new(&self.axes)?);
        if channels == 1
            && self.groups == filters
            && let Some(weights) = left.plain_rows(0..filters)
        {
            self.by_channel(&plane, &weights, (x, zero), &mut out, finish);
            return Ok((out, shape));
        }
        let (count, rows) = (shape[2..].iter().product::<usize>(), filters / self.groups);
        let is_pointwise = |axis: &Axis| {
            (axis.kernel, axis.stride, axis.spacing, axis.before, axis.padded) == (1, 1, 1, 0, axis.input)
        };
        let padded = match self.axes.iter().all(is_pointwise) {
            true => None,
            false => Some((self.padded(&plane, x, zero)?, self.taps(&plane), self.positions(&plane))),
        };
        out.par_chunks_mut(rows * count).enumerate().for_each(|(index, out)| {
            let (first, image) = (index % self.groups * rows, index / self.groups);
            let finish = |row: usize, column: usize, sums: &mut [A::Sum]| finish(image * filters + row, column, sums);
            let (rows, order) = (first..first + rows, Order::ByRow(&finish));
            match &padded {
                Some((padded, taps, positions)) => {
                    let elements = &padded[index * channels * plane.length..];
                    gemm(left, rows, &Patches { elements, taps, positions }, out, order)
                }
                None => {
                    let elements = &x[index * channels * count..][..channels * count];
                    gemm(left, rows, &RowMajor { elements, count }, out, order)
                }
            }
        });
        Ok((out, shape))
    }

    fn input_length(&self) -> usize {
        self.axes.iter().map(|axis| axis.input).product()
    }

    fn line_length(&self) -> usize {
        self.axes[self.axes.len() - 1].output
    }

    fn taps(&self, plane: &Plane) -> Vec<usize> {
        let channels = Vec::from_iter((0..self.weight.shape()[1]).map(|channel| channel * plane.length));
        if self.channels_last { sums_of(&plane.taps, &channels) } else { sums_of(&channels, &plane.taps) }
    }

    fn positions(&self, plane: &Plane) -> Vec<usize> {
        sums_of(&plane.lines, &Vec::from_iter(0..self.line_length()))
    }

    fn padded<T: Pod + Send + Sync>(&self, plane: &Plane, x: &[T], zero: T) -> Result<Scratch<T>> {
        let (input, length) = (self.input_length(), element_count(&[x.len() / self.input_length(), plane.length])?);
        let mut padded = Scratch::new(length + Patches::<T>::SLACK);
        fill_rows(&mut padded[..length], plane.length, |start, chunk| {
            chunk.fill(zero);
            let channels = x[start / plane.length * input..].chunks_exact(input);
            channels.zip(chunk.chunks_exact_mut(plane.length)).for_each(|(channel, out)| plane.place(channel, out));
        });
        Ok(padded)
    }

    /// Where each filter has one channel to itself, that is padded, filtered and finished while it is in the cache.
    fn by_channel<T, S>(&self, plane: &Plane, weights: &[S], (x, zero): (&[T], T), out: &mut [S], finish: Finish<S>)
    where
        T: Pod + Send + Sync,
        S: Pod + Default + Send + Sync + From<T> + Add<Output = S> + Mul<Output = S>,
    {
        let (input, line, depth) = (self.input_length(), self.line_length(), self.depth());
        let count = plane.lines.len() * line;
        let together = (CHUNK / 4).div_ceil(count).max(4);
        out.par_chunks_mut(together * count).enumerate().for_each(|(part, out)| {
            let mut padded = Scratch::new(plane.length + FILTERED_LANES);
            let mut sums = Scratch::new((plane.lines[plane.lines.len() - 1] + line).next_multiple_of(FILTERED_LANES));
            let (padded, sums): (&mut [T], &mut [S]) = (&mut padded, &mut sums);
            padded.fill(zero);
            for (index, out) in (part * together..).zip(out.chunks_exact_mut(count)) {
                plane.place(&x[index * input..][..input], padded);
                filtered(&weights[index % self.groups * depth..][..depth], padded, &plane.taps, sums);
                simd!(for (out, &first) in out.chunks_exact_mut(line).zip(&plane.lines) {
                    copy_line(&sums[first..][..line], out);
                });
                finish(index, 0, out);
            }
        });
    }
}

/// `[c, out / groups, ..]` as `[out, c / groups, ..]`, with each spatial axis reversed.
fn mirrored(weight: &Tensor, groups: usize) -> Result<Tensor> {
    let (channels, filters, kernel) = (weight.shape()[0] / groups, weight.shape()[1], &weight.shape()[2..]);
    let grouped = weight.reshaped([groups, channels, filters, kernel.iter().product()])?.permuted(&[0, 2, 1, 3])?;
    Ok(flip(&grouped, &[3])?.reshaped([&[groups * filters, channels], kernel].concat())?)
}

#[cfg(test)]
mod tests {
    use driftscope_graph::op::{IntProduct, Product, Slide};
    use driftscope_graph::{DType, Op};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::compute;

    /// The input's size, the kernel's, and how that slides.
    fn axis() -> impl Strategy<Value = (usize, usize, Slide)> {
        let slide = |(stride, dilation, before, after)| Slide { stride, dilation, before, after };
        (12usize..40, 1usize..5, (1usize..5, 1usize..3, -2i64..4, -2i64..4).prop_map(slide))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), ..ProptestConfig::with_cases(200) })]

        #[test]
        fn floats_and_codes_give_the_direct_sums(axes in [axis(), axis()], [groups, channels, filters] in [1usize..4, 1..3, 1..3]) {
            let [(height, tall, down), (width, wide, across)] = axes;
            let codes = |shape: [usize; 4]| Tensor::new(shape, (0..shape.iter().product::<usize>()).map(|at| (at * at % 251) as i8).collect());
            let (x, weight) = (codes([2, groups * channels, height, width]), codes([groups * filters, channels, tall, wide]));
            let [rows, columns] = axes.map(|(size, kernel, slide)| {
                (size as i64 + slide.before + slide.after - ((kernel - 1) * slide.dilation) as i64 - 1) as usize / slide.stride + 1
            });
            let place = |index: usize, tap: usize, slide: Slide, size: usize| {
                usize::try_from((index * slide.stride + tap * slide.dilation) as i64 - slide.before).ok().filter(|&at| at < size)
            };
            let direct = |at: usize| {
                let (plane, depth) = (at / (rows * columns), channels * tall * wide);
                let term = |tap: usize| {
                    let (row, column) = (place(at / columns % rows, tap / wide % tall, down, height)?, place(at % columns, tap % wide, across, width)?);
                    let source = x.bits::<i8>()[((plane / filters * channels + tap / (tall * wide)) * height + row) * width + column];
                    Some(i32::from(source) * i32::from(weight.bits::<i8>()[plane % (groups * filters) * depth + tap]))
                };
                (0..depth).filter_map(term).sum::<i32>()
            };
            let expected = Vec::from_iter((0..2 * groups * filters * rows * columns).map(direct));
            let conv = Conv { slides: vec![down, across], groups, transposed: false };
            let in_codes = Op::IntProduct(IntProduct { product: Product::Conv(conv.clone()), zero_points: [0, 0], accumulator_bits: 32 });
            for (op, dtype) in [(Op::Conv(conv), DType::F32), (in_codes, DType::I8)] {
                let (sums, _) = compute(&op, &[x.cast(dtype), weight.cast(dtype)]).unwrap();
                prop_assert!(*sums.values::<i32>() == expected[..], "{dtype}");
            }
        }
    }

    #[test]
    fn only_sums_that_their_bias_makes_wrap_are_reported() {
        let conv =
            Conv { slides: vec![Slide { stride: 1, dilation: 1, before: 0, after: 0 }], groups: 1, transposed: false };
        let op = Op::IntProduct(IntProduct { product: Product::Conv(conv), zero_points: [0, 0], accumulator_bits: 32 });
        let (x, weight) = (Tensor::new([1, 1, 3], vec![-5i8, 0, 5]), Tensor::new([2, 1, 1], vec![1i8, 1]));
        let (sums, overflow) = compute(&op, &[x, weight, Tensor::vector(vec![7, i32::MAX])]).unwrap();
        assert_eq!(sums.bits::<i32>(), [2, 7, 12, i32::MAX - 5, i32::MAX, i32::MIN + 4]);
        assert_eq!(overflow.map(|own| (own.count, own.magnitude)), Some((1, f64::from(i32::MAX) + 5.0)));
    }
}
