//! Dynamic quantization: each row gets an encoding of its own in each run.

use driftscope_graph::Tensor;
use driftscope_graph::op::RowFit;

use super::axes::fill_rows;
use crate::error::Result;

const LEAST: f32 = -128.0;
const GREATEST: f32 = 127.0;
const STEPS: f32 = GREATEST - LEAST;

/// A tie decides a code, so each runtime's order of operations is kept.
fn round_row(fit: RowFit, row: &mut [f32]) {
    let (low, high) = row.iter().fold((0f32, 0f32), |(low, high), &value| (low.min(value), high.max(value)));
    let mut each = |scale: f32, zero: f32, code: &dyn Fn(f32) -> f32| {
        row.iter_mut().for_each(|value| *value = (code(*value).clamp(LEAST, GREATEST) - zero) * scale);
    };
    match fit {
        _ if low == high => {}
        RowFit::Symmetric => {
            let reach = high.max(-low);
            each(reach / GREATEST, 0.0, &|x| (x * (GREATEST / reach)).round());
        }
        RowFit::Asymmetric => {
            let scale = (f64::from(high) - f64::from(low)) / f64::from(STEPS);
            let zero = (f64::from(LEAST) - f64::from(low) / scale).round() as f32;
            each(scale as f32, zero, &|x| (zero + x * (1.0 / scale as f32)).round());
        }
        RowFit::Xnnpack => {
            let factor = STEPS / (high - low);
            let is_nearer_low = (LEAST + low * factor) + (GREATEST + high * factor) > 0.0;
            let zero = if is_nearer_low { LEAST - low * factor } else { GREATEST - high * factor };
            let (zero, scale) = (zero.clamp(LEAST, GREATEST).round_ties_even(), 1.0 / factor);
            each(scale, zero, &|x| (x * factor).round_ties_even() + zero);
        }
    }
}

pub fn round_rows(axes: usize, fit: RowFit, x: &Tensor) -> Result<Tensor> {
    require!(axes <= x.rank(), "it has fewer than {axes} axes");
    let (length, mut out) = (x.shape()[x.rank() - axes..].iter().product(), x.values::<f32>().into_owned());
    fill_rows(&mut out, length, |_, chunk| chunk.chunks_mut(length).for_each(|row| round_row(fit, row)));
    Ok(Tensor::new(x.shape(), out).cast(x.dtype()))
}
