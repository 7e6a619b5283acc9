//! Convolutions of any rank as matrix products over patches of a padded input.

use driftscope_graph::op::Conv;
use driftscope_graph::{Tensor, contiguous_strides, element_count};
use rayon::prelude::*;

use super::axes::fill_rows;
use super::layout::flip;
use super::product::Sums;
use crate::error::Result;
use crate::gemm::{Arithmetic, Geometry, Patches, filtered, gemm};
use crate::simd::Isa;

/// One spatial axis.
struct Axis {
    input: usize,
    /// Where the first input element lies in the padded axis, and how far apart they lie.
    before: i64,
    spacing: usize,
    padded: usize,
    kernel: usize,
    dilation: usize,
    stride: usize,
    output: usize,
}

impl Axis {
    /// The last axis is stored one remainder of its stride after another, so that a tap's positions are contiguous.
    fn phase_length(&self) -> usize {
        self.padded.div_ceil(self.stride)
    }

    /// Where an index of the padded last axis is stored.
    fn stored(&self, index: usize) -> usize {
        index % self.stride * self.phase_length() + index / self.stride
    }
}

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

/// Each outer offset plus each inner one.
fn sums_of(outer: &[usize], inner: &[usize]) -> Vec<usize> {
    outer.iter().flat_map(|base| inner.iter().map(move |offset| base + offset)).collect()
}

/// `Σ index[axis] * step[axis]` for every index within the counts, in row-major order.
fn offsets(counts_and_steps: impl Iterator<Item = (usize, usize)>) -> Vec<usize> {
    counts_and_steps
        .fold(vec![0], |outer, (count, step)| sums_of(&outer, &Vec::from_iter((0..count).map(|at| at * step))))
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

    /// The float sums by Winograd's method, where that is faster and gives the same.
    pub fn winograd(&self, x: &Tensor) -> Option<Sums<f32>> {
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
        let shape = vec![self.batch, geometry.filters, rows.output, columns.output];
        element_count(&[geometry.channels, rows.padded, columns.padded])
            .ok()
            .filter(|_| self.groups == 1 && geometry.is_worth_it())?;
        let mut out = vec![0.0; element_count(&shape).ok()?];
        geometry.convolve(Isa::current(), &x.values(), &self.weight.values(), &mut out).then_some((out, shape))
    }

    /// `left` multiplies by [`Self::weight`], and `zero` is what the padding holds.
    pub fn sums<A: Arithmetic>(&self, left: &A, x: &[A::Element], zero: A::Element) -> Result<Sums<A::Sum>> {
        let (filters, group_channels) = (self.weight.shape()[0], self.weight.shape()[1]);
        let shape: Vec<usize> =
            [self.batch, filters].into_iter().chain(self.axes.iter().map(|axis| axis.output)).collect();
        let mut out = vec![A::Sum::default(); element_count(&shape)?];
        let planes = self.batch * self.groups * group_channels;
        let (outer, last) = (&self.axes[..self.axes.len() - 1], &self.axes[self.axes.len() - 1]);
        let line = last.phase_length() * last.stride.min(last.padded);
        let padded_shape: Vec<usize> =
            [planes].into_iter().chain(outer.iter().map(|axis| axis.padded)).chain([line]).collect();
        let mut padded = vec![zero; element_count(&padded_shape)? + Patches::<A::Element>::SLACK];
        let strides: Vec<usize> = contiguous_strides(&padded_shape).iter().map(|&stride| stride as usize).collect();
        self.place(x, &mut padded[..planes * strides[0]], &strides);

        let spatial = || outer.iter().zip(&strides[1..]);
        let lines = offsets(spatial().map(|(axis, stride)| (axis.kernel, axis.dilation * stride)));
        let kernel = sums_of(&lines, &Vec::from_iter((0..last.kernel).map(|tap| last.stored(tap * last.dilation))));
        let channels = offsets([(group_channels, strides[0])].into_iter());
        let taps = if self.channels_last { sums_of(&kernel, &channels) } else { sums_of(&channels, &kernel) };
        let positions =
            offsets(spatial().map(|(axis, stride)| (axis.output, axis.stride * stride)).chain([(last.output, 1)]));
        let rows = filters / self.groups;
        out.par_chunks_mut(rows * positions.len()).enumerate().for_each(|(index, out)| {
            let patches = Patches {
                elements: &padded[index * group_channels * strides[0]..],
                taps: &taps,
                positions: &positions,
            };
            let first = index % self.groups * rows;
            match self.is_depthwise().then(|| left.row(first)).flatten() {
                Some(filter) => filtered(&filter, &patches, last.output, out),
                None => gemm(left, first..first + rows, &patches, out, false),
            }
        });
        Ok((out, shape))
    }

    /// Copies the input into its padded planes.
    fn place<T: Copy + Send + Sync>(&self, x: &[T], padded: &mut [T], strides: &[usize]) {
        let places = |axis: &Axis| -> Vec<(usize, usize)> {
            let all = (0..axis.input).map(|index| (index, (index * axis.spacing) as i64 + axis.before));
            all.filter(|(_, to)| (0..axis.padded as i64).contains(to)).map(|(from, to)| (from, to as usize)).collect()
        };
        let Some((last, outer)) = self.axes.split_last() else { return };
        let lines = outer.iter().zip(&strides[1..]).fold(vec![(0, 0)], |lines, (axis, stride)| {
            let places = places(axis);
            lines
                .iter()
                .flat_map(|&(line, base)| {
                    places.iter().map(move |(from, to)| (line * axis.input + from, base + to * stride))
                })
                .collect()
        });
        let within: Vec<_> = places(last).into_iter().map(|(from, to)| (from, last.stored(to))).collect();
        let plane: usize = self.axes.iter().map(|axis| axis.input).product();
        let Some(&(first_from, first_to)) = within.first() else { return };
        fill_rows(padded, strides[0], |start, chunk| {
            for (index, out) in (start / strides[0]..).zip(chunk.chunks_exact_mut(strides[0])) {
                for &(line, base) in &lines {
                    let (source, out) = (&x[index * plane + line * last.input..], &mut out[base..]);
                    if last.spacing == 1 && last.stride == 1 {
                        out[first_to..][..within.len()].copy_from_slice(&source[first_from..][..within.len()]);
                    } else {
                        within.iter().for_each(|&(from, to)| out[to] = source[from]);
                    }
                }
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
