//! Batch, layer and RMS norms, and softmax.

use driftscope_graph::op::{Binary, Norm, SoftmaxKind, Unary};
use driftscope_graph::{DType, Tensor};

use super::axes::{Around, fill_rows, moved_last};
use super::binary::binary;
use super::reduce::fold;
use super::unary::apply_in_place;
use crate::error::Result;
use crate::scratch::Scratch;
use crate::simd;

/// A batch norm's mean, factor and bias for each channel.
pub struct ChannelNorm(Vec<[f32; 3]>);

impl ChannelNorm {
    /// Takes the mean, variance, weight and bias.
    pub fn new(epsilon: f64, channels: usize, parameters: [&Tensor; 4]) -> Result<Self> {
        require!(
            parameters.iter().all(|each| [1, channels].contains(&each.len())),
            "its statistics are not for {channels} channels"
        );
        let parameters = parameters.map(Tensor::values::<f32>);
        let of_channel = |channel: usize| {
            let [mean, variance, weight, bias] = parameters.each_ref().map(|each| each[channel.min(each.len() - 1)]);
            [mean, weight / (variance + epsilon as f32).sqrt(), bias]
        };
        Ok(Self((0..channels).map(of_channel).collect()))
    }

    /// For values of one plane, counted over all images.
    pub fn apply(&self, plane: usize, values: &mut [f32], then: impl Fn(f32) -> f32) {
        let [mean, factor, bias] = self.0[plane % self.0.len()];
        simd!(values.iter_mut().for_each(|value| *value = then((*value - mean) * factor + bias)));
    }
}

pub fn batch_norm(epsilon: f64, x: &Tensor, parameters: [&Tensor; 4]) -> Result<Tensor> {
    let Around { size: channels, inner, .. } = Around::new(x.shape(), 1)?;
    let (norm, mut out) = (ChannelNorm::new(epsilon, channels, parameters)?, Scratch::<f32>::new(x.len()));
    fill_rows(&mut out, inner, |start, chunk| {
        x.convert_into(start, chunk);
        (start / inner..)
            .zip(chunk.chunks_exact_mut(inner))
            .for_each(|(plane, out)| norm.apply(plane, out, |value| value));
    });
    Ok(out.into_tensor(x.shape()).cast(x.dtype()))
}

/// The number of elements that are normalised together.
pub fn norm_length(norm: Norm, x: &Tensor) -> Result<usize> {
    require!(norm.axes <= x.rank(), "it normalises {} axes", norm.axes);
    Ok(x.shape()[x.rank() - norm.axes..].iter().product())
}

/// `affine` is the weight and then the bias, or fewer.
pub fn norm(norm: Norm, x: &Tensor, affine: &[Tensor]) -> Result<Tensor> {
    let (length, values) = (norm_length(norm, x)?, x.values::<f32>());
    let mut out = Scratch::<f32>::new(x.len());
    fill_rows(&mut out, length, |start, chunk| {
        simd!(for (out, row) in chunk.chunks_exact_mut(length).zip(values[start..].chunks_exact(length)) {
            let mean = if norm.centred { fold(row, Binary::Add, 0.0, f64::from) / length as f64 } else { 0.0 };
            let variance = fold(row, Binary::Add, 0.0, |value| (f64::from(value) - mean).powi(2)) / length as f64;
            let factor = 1.0 / (variance + norm.epsilon).sqrt();
            out.iter_mut().zip(row).for_each(|(out, &value)| *out = ((f64::from(value) - mean) * factor) as f32);
        });
    });
    let mut result = out.into_tensor(x.shape());
    for (op, operand) in [Binary::Mul, Binary::Add].into_iter().zip(affine) {
        result = binary(op, &result, &operand.cast(DType::F32))?;
    }
    Ok(result.cast(x.dtype()))
}

pub fn softmax(kind: SoftmaxKind, x: &Tensor, axis: usize) -> Result<Tensor> {
    let (moved, back) = moved_last(x, &[axis])?;
    let (length, values) = (x.shape()[axis], moved.values::<f32>());
    let mut out = Scratch::<f32>::new(x.len());
    fill_rows(&mut out, length, |start, chunk| {
        let rows = values[start..].chunks_exact(length);
        let mut peaks = Vec::with_capacity(chunk.len() / length);
        simd!(for (out, row) in chunk.chunks_exact_mut(length).zip(rows.clone()) {
            let peak = fold(row, Binary::Max, f32::NEG_INFINITY, |value| value);
            out.iter_mut().zip(row).for_each(|(out, value)| *out = value - peak);
            peaks.push(peak);
        });
        apply_in_place(Unary::Exp, chunk);
        simd!(for ((out, row), &peak) in chunk.chunks_exact_mut(length).zip(rows).zip(&peaks) {
            let total: f64 = fold(out, Binary::Add, 0.0, f64::from);
            match kind {
                SoftmaxKind::Guarded if peak == f32::NEG_INFINITY => out.fill(0.0),
                SoftmaxKind::Log => {
                    let log = libm::log(total) as f32;
                    out.iter_mut().zip(row).for_each(|(out, value)| *out = value - peak - log);
                }
                _ => out.iter_mut().for_each(|out| *out *= (1.0 / total) as f32),
            }
        });
    });
    Ok(out.into_tensor(moved.shape()).permuted(&back)?.cast(x.dtype()))
}
