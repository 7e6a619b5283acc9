//! From ranges to encodings, with each vendor's codes and least scales.

use std::sync::Arc;

use driftscope_graph::{CHUNK, DType, Encoding, Granularity, Node, Op, Tensor};
use driftscope_reference::{Groups, simd};
use rayon::prelude::*;

use crate::calibrate::Extent;
use crate::change::{FixedEncoding, Format, Grouping, Settings};
use crate::recipe::{Scales, scales_key};
use crate::vendors::Tools;

/// The codes of a format, with a placeholder for the scale.
fn codes(format: Format, signed: bool) -> Encoding {
    let half = 1 << (format.bits - 1);
    let (dtype, range) = match (format.symmetric || signed, format.bits > 8) {
        (true, wide) => (if wide { DType::I16 } else { DType::I8 }, (i32::from(format.symmetric) - half, half - 1)),
        (false, wide) => (if wide { DType::U16 } else { DType::U8 }, (0, 2 * half - 1)),
    };
    Encoding::per_tensor(dtype, range, 1.0, 0)
}

/// The scale and zero point of a range, widened to hold zero. Scales are float32, as PyTorch stores them.
fn fit(
    extent: Extent,
    codes: &Encoding,
    symmetric: bool,
    (least_range, least_scale): (f64, f64),
    rounds_last: bool,
) -> (f64, i32) {
    let (low, steps) = (extent.min.min(0.0), f64::from(codes.max - codes.min));
    let high = extent.max.max(0.0).max(low + least_range);
    let span = if symmetric { 2.0 * high.max(-low) } else { high - low };
    let scale = f64::from((span / steps).max(least_scale) as f32);
    let steps_below = if rounds_last { low * steps / span } else { f64::from(low as f32 / scale as f32) };
    let zero_point = (f64::from(codes.min) - steps_below.round_ties_even()).clamp(codes.min.into(), codes.max.into());
    (scale, if symmetric { 0 } else { zero_point as i32 })
}

fn per_tensor(extent: Extent, format: Format, tools: &Tools, least: (f64, f64)) -> Encoding {
    let codes = codes(format, tools.quantizer.has_signed_codes);
    let (scale, zero_point) = fit(extent, &codes, format.symmetric, least, tools.quantizer.rounds_scales_last);
    Encoding { scales: vec![scale], zero_points: vec![zero_point], ..codes }
}

pub fn activation_encoding(extent: Extent, format: Format, tools: &Tools) -> Encoding {
    per_tensor(extent, format, tools, (tools.quantizer.least_range, (tools.quantizer.least_scale)(format.bits)))
}

fn with_parameters(format: Format, (scale, zero_point): (f64, i32), tools: &Tools) -> Encoding {
    let codes = codes(format, tools.quantizer.has_signed_codes);
    Encoding { scales: vec![scale], zero_points: vec![zero_point.clamp(codes.min, codes.max)], ..codes }
}

/// The encoding that the recipe prescribes for a node's result.
pub fn ruled_encoding(node: &Node, settings: &Settings, format: Format, tools: &Tools) -> Option<Encoding> {
    // A literal shares its node's name, but the encoding is meant for the result.
    match settings.encoding.filter(|_| node.name.is_some())? {
        FixedEncoding::Range { min, max } => Some(per_tensor(Extent { min, max }, format, tools, (0.0, 1e-30))),
        FixedEncoding::Exact { scale, zero_point } => {
            (format == settings.activation(tools)).then(|| with_parameters(format, (scale, zero_point), tools))
        }
    }
}

/// The encoding that the flow prescribes for an operator's result.
pub fn fixed_encoding(op: &Op, format: Format, tools: &Tools) -> Option<Encoding> {
    Some(with_parameters(format, (tools.quantizer.fixed_encoding)(op, format)?, tools))
}

/// All that a weight's encoding depends on, apart from its values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct WeightStyle {
    pub format: Format,
    pub grouping: Grouping,
    pub block_size: usize,
    pub activation_bits: u32,
    /// As torchao has it, with every code and no least scale.
    pub is_dynamic: bool,
}

fn weight_granularity(shape: &[usize], op: &Op, style: WeightStyle) -> Granularity {
    let channel_axis = match op {
        Op::Conv(conv) if conv.transposed && conv.groups > 1 => return Granularity::Tensor,
        Op::Conv(conv) => usize::from(conv.transposed),
        _ => 0,
    };
    match style.grouping {
        Grouping::Tensor => Granularity::Tensor,
        Grouping::Block
            if channel_axis == 0 && shape.get(1).is_some_and(|inputs| inputs.is_multiple_of(style.block_size)) =>
        {
            Granularity::Blocks((0..shape.len()).map(|axis| if axis == 1 { style.block_size } else { 1 }).collect())
        }
        _ => Granularity::Axis(channel_axis),
    }
}

/// By the least and greatest finite value of each group.
pub fn weight_encoding(weight: &Tensor, op: &Op, style: WeightStyle, tools: &Tools) -> Encoding {
    let (granularity, mut codes) = (weight_granularity(weight.shape(), op, style), codes(style.format, true));
    let (is_per_tensor, activation_bits) = (granularity == Granularity::Tensor, style.activation_bits);
    if style.is_dynamic || (is_per_tensor && (tools.quantizer.uses_least_code)(activation_bits, style.format.bits)) {
        codes.min = -codes.max - 1;
    }
    let Ok(groups) = Groups::new(&granularity, weight.shape()) else { return codes };
    let measure = |start: usize| {
        let range = start..weight.len().min(start + 4 * CHUNK);
        let (values, mut found) = (weight.part::<f32>(range.clone()), Vec::new());
        simd!(groups.runs(
            range,
            #[inline(always)]
            |group, run| found.push((group, Extent::of(&values[run.start - start..run.end - start]).0))
        ));
        found
    };
    let mut extents = vec![Extent::EMPTY; groups.count()];
    for (group, extent) in
        (0..weight.len()).into_par_iter().step_by(4 * CHUNK).map(measure).collect::<Vec<_>>().into_iter().flatten()
    {
        extents[group] = extents[group].union(extent);
    }
    let least_scale = (tools.quantizer.least_weight_scale)(is_per_tensor, activation_bits);
    let least = (tools.quantizer.least_range, if style.is_dynamic { f32::EPSILON.into() } else { least_scale });
    let (scales, mut zero_points): (Vec<f64>, Vec<i32>) = extents
        .into_iter()
        .map(|extent| fit(extent, &codes, style.format.symmetric, least, tools.quantizer.rounds_scales_last))
        .unzip();
    zero_points.truncate(if style.format.symmetric { 1 } else { scales.len() });
    Encoding { granularity, scales, zero_points, ..codes }
}

/// With the scales that were searched for this layer, if there are any.
pub fn rescaled(encoding: Arc<Encoding>, layer: &str, searched: &Scales) -> Arc<Encoding> {
    match searched.get(&scales_key(layer, &encoding)).filter(|_| encoding.common_zero_point() == Some(0)) {
        Some(scales) => Arc::new(Encoding { scales: scales.values().into_owned(), ..(*encoding).clone() }),
        None => encoding,
    }
}

/// With no scale below this. A zero point that stays still covers the range.
pub fn at_least(weight: Arc<Encoding>, least: f64) -> Arc<Encoding> {
    let scales = weight.scales.iter().map(|scale| scale.max(f64::from(least as f32))).collect();
    Arc::new(Encoding { scales, ..(*weight).clone() })
}

/// With each scale raised, where need be, until its part of the bias fits an int32.
pub fn fitting_bias(weight: Arc<Encoding>, input_scale: f64, bias: &Tensor) -> Arc<Encoding> {
    /// ONNX Runtime's allowance for the rounding of the scales.
    const SPARE: f64 = 1.0001;
    let (bias, groups) = (bias.values::<f32>(), weight.scales.len());
    if matches!(weight.granularity, Granularity::Blocks(_)) || (groups > 1 && groups != bias.len()) {
        return weight;
    }
    let least = |part: &[f32]| {
        let (Extent { min, max }, _) = Extent::of(part);
        f64::from((SPARE * max.max(-min) / f64::from(i32::MAX) / input_scale) as f32)
    };
    let parts = bias.chunks((bias.len() / groups).max(1));
    let scales: Vec<f64> = weight.scales.iter().zip(parts).map(|(scale, part)| scale.max(least(part))).collect();
    if scales.len() < groups || scales == weight.scales {
        weight
    } else {
        Arc::new(Encoding { scales, ..(*weight).clone() })
    }
}

/// A given encoding in the vendor's codes.
pub fn as_activation(given: &Encoding, tools: &Tools) -> Encoding {
    if tools.quantizer.has_signed_codes || given.zero_point(0) == 0 {
        return given.clone();
    }
    let codes = codes(Format { bits: given.bits(), symmetric: false }, false);
    Encoding {
        scales: given.scales.clone(),
        zero_points: vec![given.zero_point(0) - given.min],
        divides: given.divides,
        ..codes
    }
}

/// An int32 at the accumulator's scale. A weight in blocks has no such scale until it is lowered.
pub fn bias_encoding(input_scale: f64, weight: &Encoding) -> Option<Encoding> {
    let granularity = match weight.granularity {
        Granularity::Tensor => Granularity::Tensor,
        Granularity::Axis(_) => Granularity::Axis(0),
        Granularity::Blocks(_) => return None,
    };
    let scales = weight.scales.iter().map(|scale| f64::from((input_scale * scale) as f32)).collect();
    Some(Encoding {
        dtype: DType::I32,
        min: i32::MIN,
        max: i32::MAX,
        granularity,
        scales,
        zero_points: vec![0],
        divides: false,
    })
}

/// An int32 that spans the bias's own range, for a quantizer that scales it apart.
pub fn own_bias_encoding(bias: &Tensor, least_scale: f64) -> Encoding {
    let (extent, _) = Extent::of(&bias.values());
    let scale = (extent.max.max(-extent.min) / f64::from(i32::MAX)).max(least_scale);
    Encoding::per_tensor(DType::I32, (i32::MIN, i32::MAX), f64::from(scale as f32), 0)
}
