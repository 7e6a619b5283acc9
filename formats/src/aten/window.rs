//! Convolutions, pooling and resampling.

use driftscope_graph::op::{
    Binary, Conv, Coordinates, GridSample, Interpolation, PadMode, Pool, PoolKind, Resize, Slide, Window,
};
use driftscope_graph::{Builder, Op, Size, ValueId};

use super::call::Call;
use super::{Many, One};
use crate::compose::{fixed_size, padded, rank, scaled_size, shape, squeeze, unsqueeze};
use crate::error::Result;

/// Splits `max_pool2d_with_indices` into `max_pool` and 2.
fn family(name: &str) -> Option<(&str, usize)> {
    let (kind, rest) =
        name.trim_start_matches('_').split_at_checked(name.trim_start_matches('_').find(['1', '2', '3'])?)?;
    ["d", "d_with_indices", "d_aa"].contains(&&rest[1..]).then(|| (kind, usize::from(rest.as_bytes()[0] - b'0')))
}

fn spatial_axes(c: &Call) -> usize {
    family(c.name()).map_or(0, |(_, axes)| axes)
}

pub fn one(name: &str) -> Option<One> {
    Some(match family(name).map_or(name, |(kind, _)| kind) {
        "conv" | "conv_transpose" | "convolution" => convolution,
        "avg_pool" | "adaptive_avg_pool" => |b, c| {
            let divisor = c.has("divisor_override").then(|| c.count("divisor_override", 1)).transpose()?;
            let kind = PoolKind::Average { count_padding: c.flag("count_include_pad", true)?, divisor };
            Ok(b.add(Op::Pool(Pool { kind, windows: windows(c)? }), &[c.input()?]))
        },
        "upsample_nearest"
        | "upsample_nearest_exact"
        | "upsample_linear"
        | "upsample_bilinear"
        | "upsample_trilinear"
        | "upsample_bicubic" => resize,
        "grid_sampler" | "grid_sampler_" => |b, c| {
            let choice = |name: &str| {
                c.int(name, 0).and_then(|code| {
                    if (0..3).contains(&code) { Ok(code as usize) } else { refuse!("its `{name}` is unknown") }
                })
            };
            let interpolation =
                [Interpolation::Linear, Interpolation::Nearest, Interpolation::Cubic][choice("interpolation_mode")?];
            let outside = [PadMode::Constant, PadMode::Replicate, PadMode::Reflect][choice("padding_mode")?];
            let sample = GridSample { interpolation, outside, align_corners: c.flag("align_corners", false)? };
            Ok(b.add(Op::GridSample(sample), &[c.input()?, c.tensor("grid")?]))
        },
        "im2col" | "col2im" => patches,
        _ => return None,
    })
}

pub fn many(name: &str) -> Option<Many> {
    matches!(family(name), Some(("max_pool" | "adaptive_max_pool", _))).then_some(|b, c| {
        let (x, windows) = (c.input()?, windows(c)?);
        Ok([PoolKind::Max, PoolKind::ArgMax]
            .map(|kind| b.add(Op::Pool(Pool { kind, windows: windows.clone() }), &[x]))
            .to_vec())
    })
}

/// `strides` stands in where the argument `stride` is not given.
fn slides(c: &Call, strides: &[i64], padding: &[i64]) -> Result<Vec<Slide>> {
    let strides = if c.ints("stride")?.is_empty() { strides.to_vec() } else { c.per_axis("stride", strides.len(), 1)? };
    let dilations = c.per_axis("dilation", strides.len(), 1)?;
    let slide = |((stride, dilation), &pad): ((i64, i64), &i64)| {
        require!(
            [stride, dilation, pad + 1].iter().all(|each| (1..1 << 24).contains(each)),
            "its stride, dilation or padding is not possible"
        );
        Ok(Slide { stride: stride as usize, dilation: dilation as usize, before: pad, after: pad })
    };
    strides.into_iter().zip(dilations).zip(padding).map(slide).collect()
}

fn windows(c: &Call) -> Result<Vec<Window>> {
    let axes = spatial_axes(c);
    if c.has("output_size") {
        return c
            .per_axis("output_size", axes, 1)?
            .into_iter()
            .map(|count| Ok(Window::Adaptive(count.try_into()?)))
            .collect();
    }
    let (sizes, ceil) = (c.per_axis("kernel_size", axes, 1)?, c.flag("ceil_mode", false)?);
    let slides = slides(c, &sizes, &c.per_axis("padding", axes, 0)?)?;
    sizes
        .into_iter()
        .zip(slides)
        .map(|(size, slide)| Ok(Window::Sliding { size: size.try_into()?, slide, ceil }))
        .collect()
}

fn convolution(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.ignore(&["benchmark", "deterministic", "allow_tf32"]);
    let (x, weight) = (c.input()?, c.tensor("weight")?);
    let (axes, named_padding) = (rank(b, weight)?.saturating_sub(2), c.text("padding", "").unwrap_or_default());
    let padding = if named_padding.is_empty() { c.per_axis("padding", axes, 0)? } else { vec![0; axes] };
    let (mut slides, transposed) =
        (slides(c, &vec![1; axes], &padding)?, c.flag("transposed", c.name().contains("transpose"))?);
    for ((axis, slide), extra) in (2..).zip(&mut slides).zip(c.per_axis("output_padding", axes, 0)?) {
        if named_padding == "same" {
            let reach = (fixed_size(b, weight, axis)?.saturating_sub(1) * slide.dilation) as i64;
            (slide.before, slide.after) = (reach / 2, reach - reach / 2);
        }
        slide.after = slide.after.saturating_sub(if transposed { extra } else { 0 });
    }
    let batched = rank(b, x)? == axes + 2;
    let x = if batched { x } else { unsqueeze(b, x, 0)? };
    let operands: Vec<ValueId> = [x, weight].into_iter().chain(c.optional_tensor("bias")?).collect();
    let result = b.add(Op::Conv(Conv { slides, groups: c.count("groups", 1)?, transposed }), &operands);
    if batched { Ok(result) } else { squeeze(b, result, &[0]) }
}

fn resize(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, axes, name) = (c.input()?, spatial_axes(c), c.name());
    let mut factors: Vec<Option<f64>> = c.floats("scale_factors")?.into_iter().map(Some).collect();
    if factors.is_empty() {
        let names: &[&str] = if axes == 1 { &["scales"] } else { &["scales_d", "scales_h", "scales_w"][3 - axes..] };
        factors = names.iter().map(|name| c.optional_float(name)).collect::<Result<_>>()?;
    }
    let mut sizes = c.sizes("output_size")?;
    if sizes.is_empty() {
        for (axis, factor) in (2..).zip(factors.iter().flatten()) {
            let size = b.size(x, axis);
            sizes.push(scaled_size(b, size, *factor));
        }
    }
    let (interpolation, coordinates) = match c.flag("align_corners", false)? {
        _ if name.contains("nearest") => {
            (Interpolation::Nearest, if name.contains("exact") { Coordinates::Centre } else { Coordinates::Corner })
        }
        aligned => (
            if name.contains("cubic") { Interpolation::Cubic } else { Interpolation::Linear },
            if aligned { Coordinates::Aligned } else { Coordinates::Centre },
        ),
    };
    let sizes = b.size_vector(&sizes);
    Ok(b.add(
        Op::Resize(Resize { interpolation, coordinates, antialias: name.ends_with("_aa"), factors, filter: None }),
        &[x, sizes],
    ))
}

/// `im2col` gathers each patch's pixels from the padded image, and `col2im` adds them back.
fn patches(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, shape) = (c.input()?, shape(b, c.input()?)?);
    let (kernel, slides) = (c.per_axis("kernel_size", 2, 1)?, slides(c, &[1, 1], &c.per_axis("padding", 2, 0)?)?);
    let folding = c.name() == "col2im";
    let Some(batch) = shape.len().checked_sub(if folding { 2 } else { 3 }).map(|count| &shape[..count]) else {
        refuse!("it needs more axes")
    };
    let image = if folding { c.sizes("output_size")? } else { shape[batch.len() + 1..].to_vec() };
    require!(image.len() == 2, "it needs two spatial axes");
    let (mut sizes, mut counts, mut indices) = (Vec::new(), Vec::new(), Vec::new());
    for (axis, slide) in slides.iter().enumerate() {
        sizes.push(b.size_op(Binary::Add, image[axis], Size::Known(2 * slide.before)));
        let reach = kernel[axis].saturating_sub(1).saturating_mul(slide.dilation as i64) + 1;
        let room = b.size_op(Binary::Sub, sizes[axis], Size::Known(reach - slide.stride as i64));
        counts.push(b.size_op(Binary::FloorDiv, room, slide.stride.into()));
        let (taps, starts) = (b.indices(Size::Known(kernel[axis]), 3 - axis), b.indices(counts[axis], 1 - axis));
        let (taps, starts) = (
            b.with_scalar(Binary::Mul, taps, slide.dilation as f64),
            b.with_scalar(Binary::Mul, starts, slide.stride as f64),
        );
        indices.push(b.binary(Binary::Add, taps, starts));
    }
    let (axis, sign) = (batch.len() + 1, if folding { -1 } else { 1 });
    let margins = [1, 1, 0, 0].map(|at| Size::Known(sign * slides[at].before));
    if !folding {
        let image = padded(b, x, PadMode::Constant, &margins, 0.0)?;
        let (patches, count) = (b.add(Op::Gather { axis }, &[image, indices[0], indices[1]]), b.size_product(&counts));
        return Ok(b.reshape(patches, &[batch, &[Size::REST, count]].concat()));
    }
    let channels = b.size_op(Binary::FloorDiv, shape[batch.len()], Size::Known(kernel[0].saturating_mul(kernel[1])));
    let patches = b.reshape(x, &[batch, &[channels, Size::Known(kernel[0]), Size::Known(kernel[1])], &counts].concat());
    let zero = b.scalar(c.dtype(), 0.0);
    let blank = b.expand(zero, &[batch, &[channels], &sizes].concat());
    let image = b.add(Op::Scatter { axis, combine: Some(Binary::Add) }, &[blank, patches, indices[0], indices[1]]);
    padded(b, image, PadMode::Constant, &margins, 0.0)
}
