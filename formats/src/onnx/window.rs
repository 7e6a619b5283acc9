//! Convolutions, pooling and resampling.

use driftscope_graph::op::{
    Binary, Conv, Coordinates, Filter, GridSample, Interpolation, PadMode, Pool, PoolKind, Resize, Slide, Unary, Window,
};
use driftscope_graph::{Builder, Op, Size, ValueId};

use super::call::Call;
use super::{Many, One};
use crate::compose::{axis, fixed_size, padded, rank, scaled_size, shape};
use crate::error::Result;

pub fn one(op: &str) -> Option<One> {
    Some(match op {
        "Conv" | "ConvTranspose" => |b, c| {
            let (conv, mut operands) = (convolution(b, c)?, c.given(2)?);
            let kernel =
                (2..rank(b, operands[1])?).map(|axis| fixed_size(b, operands[1], axis)).collect::<Result<Vec<_>>>()?;
            operands[0] = padded_in_the_run(b, c, &kernel, &conv.slides, 0.0)?;
            Ok(b.add(Op::Conv(conv), &operands))
        },
        "LpPool" => |b, c| {
            let (power, magnitudes) = (c.count("p", 2)? as f64, b.unary(Unary::Abs, c.input(0)?));
            let powers = b.unary(Unary::Pow(power), magnitudes);
            let sums =
                pool(b, &c.as_op(c.op, &[Some(powers)]), PoolKind::Average { count_padding: true, divisor: Some(1) })?;
            Ok(b.unary(Unary::Pow(1.0 / power), sums))
        },
        "AveragePool" => {
            |b, c| pool(b, c, PoolKind::Average { count_padding: c.flag("count_include_pad", false), divisor: None })
        }
        "GlobalAveragePool" | "GlobalMaxPool" => |b, c| {
            let kind = if c.op == "GlobalMaxPool" {
                PoolKind::Max
            } else {
                PoolKind::Average { count_padding: false, divisor: None }
            };
            let windows = vec![Window::Adaptive(1); rank(b, c.input(0)?)?.saturating_sub(2)];
            Ok(b.add(Op::Pool(Pool { kind, windows }), &[c.input(0)?]))
        },
        "Resize" | "Upsample" => resize,
        "GridSample" => |b, c| {
            let outside = match c.text("padding_mode", "zeros") {
                "zeros" => PadMode::Constant,
                "border" => PadMode::Replicate,
                _ => PadMode::Reflect,
            };
            require!(rank(b, c.input(0)?)? == 4, "only two-dimensional grids are supported");
            let sample = GridSample {
                interpolation: interpolation(c, "linear")?,
                outside,
                align_corners: c.flag("align_corners", false),
            };
            Ok(b.add(Op::GridSample(sample), &c.given(2)?))
        },
        _ => return None,
    })
}

pub fn many(op: &str) -> Option<Many> {
    (op == "MaxPool").then_some(|b, c| {
        let (maxima, by_column) = (pool(b, c, PoolKind::Max)?, c.flag("storage_order", false));
        if !c.wants(1) {
            return Ok(vec![maxima]);
        }
        supported!(!by_column, "indices in column-major order are not supported");
        // These indices count through the whole tensor, and ours through one channel.
        let (within, shape) = (pool(b, c, PoolKind::ArgMax)?, shape(b, c.input(0)?)?);
        let (planes, plane) = (b.size_product(&shape[..2]), b.size_product(&shape[2..]));
        let (planes, plane) = (b.indices(planes, 0), b.size_value(plane));
        let starts = b.binary(Binary::Mul, planes, plane);
        let starts = b.reshape(starts, &[&shape[..2], &vec![Size::ONE; shape.len() - 2]].concat());
        Ok(vec![maxima, b.binary(Binary::Add, within, starts)])
    })
}

/// Whether an axis's padding depends on a size that only the run knows.
fn pads_in_the_run(b: &Builder, c: &Call, at: usize, stride: i64) -> bool {
    let is_free = c.optional(0).is_some_and(|x| b[x].size(2 + at).is_none());
    c.text("auto_pad", "NOTSET").starts_with("SAME")
        && stride > 1
        && is_free
        && ["Conv", "MaxPool"].contains(&c.op)
        && !c.wants(1)
}

/// The input with that padding, for which `slides` have none.
fn padded_in_the_run(b: &mut Builder, c: &Call, kernel: &[usize], slides: &[Slide], filler: f64) -> Result<ValueId> {
    let (x, mut amounts) = (c.input(0)?, Vec::new());
    for (at, (&kernel, slide)) in kernel.iter().zip(slides).enumerate().rev() {
        let mut total = Size::ZERO;
        if pads_in_the_run(b, c, at, slide.stride as i64) {
            let (size, reach) = (b.size(x, 2 + at), kernel.saturating_sub(1).saturating_mul(slide.dilation));
            let last = b.size_op(Binary::Sub, size, Size::ONE);
            let spare = b.size_op(Binary::Mod, last, slide.stride.into());
            total = b.size_op(Binary::Sub, reach.into(), spare);
            total = b.size_op(Binary::Max, total, Size::ZERO);
        }
        let less = b.size_op(Binary::FloorDiv, total, Size::Known(2));
        let more = b.size_op(Binary::Sub, total, less);
        amounts.extend(if c.text("auto_pad", "") == "SAME_UPPER" { [less, more] } else { [more, less] });
    }
    if amounts.iter().all(|&amount| amount == Size::ZERO) {
        return Ok(x);
    }
    let result = padded(b, x, PadMode::Constant, &amounts, filler)?;
    let dims = b[x].dims.iter().flatten().enumerate().map(|(axis, size)| size.filter(|_| axis < 2)).collect();
    b.node_mut(result).dims = Some(dims);
    Ok(result)
}

fn slides(b: &Builder, c: &Call, kernel: &[usize], transposed: bool) -> Result<Vec<Slide>> {
    let count = kernel.len();
    let listed = |name: &str, length: usize, default: i64| {
        let values = c.ints(name).filter(|values| !values.is_empty()).unwrap_or_else(|| vec![default; length]);
        require!(
            values.len() == length && values.iter().all(|value| (default..1 << 24).contains(value)),
            "its attribute `{name}` does not fit {count} axes"
        );
        Ok(values)
    };
    let (strides, dilations, pads, extra) = (
        listed("strides", count, 1)?,
        listed("dilations", count, 1)?,
        listed("pads", 2 * count, 0)?,
        listed("output_padding", count, 0)?,
    );
    let (mode, wanted) = (c.text("auto_pad", "NOTSET"), c.ints("output_shape").unwrap_or_default());
    let slide = |at: usize| {
        let (stride, span) = (strides[at], (kernel[at] as i64 - 1) * dilations[at] + 1);
        let input = || {
            if stride == 1 && wanted.is_empty() {
                Ok(1)
            } else {
                fixed_size(b, c.input(0)?, 2 + at).map(|size| size as i64)
            }
        };
        let total = match (wanted.get((wanted.len() + at).wrapping_sub(count)), mode.starts_with("SAME"), transposed) {
            (Some(&output), ..) => Some((stride * (input()? - 1) + extra[at] + span).saturating_sub(output)),
            _ if pads_in_the_run(b, c, at, stride) => Some(0),
            (_, true, true) => Some(extra[at] + span - stride),
            (_, true, false) => Some(((input()? - 1) / stride * stride + span - input()?).max(0)),
            _ => None,
        };
        let (before, after) = match total {
            // A larger output than the full one is extended at its end.
            Some(total) if total < 0 => (0, total),
            Some(total) if mode == "SAME_UPPER" => (total / 2, total - total / 2),
            Some(total) => (total - total / 2, total / 2),
            None => (pads[at], pads[count + at]),
        };
        Ok(Slide {
            stride: stride as usize,
            dilation: dilations[at] as usize,
            before,
            after: after.saturating_sub(extra[at]),
        })
    };
    (0..count).map(slide).collect()
}

pub fn convolution(b: &Builder, c: &Call) -> Result<Conv> {
    c.ignore(&["kernel_shape"]);
    let (weight, transposed) = (c.input(1)?, c.op == "ConvTranspose");
    let kernel = (2..rank(b, weight)?).map(|axis| fixed_size(b, weight, axis)).collect::<Result<Vec<_>>>()?;
    Ok(Conv { slides: slides(b, c, &kernel, transposed)?, groups: c.count("group", 1)?, transposed })
}

fn pool(b: &mut Builder, c: &Call, kind: PoolKind) -> Result<ValueId> {
    let kernel = c
        .ints("kernel_shape")
        .unwrap_or_default()
        .into_iter()
        .map(|size| Ok(u16::try_from(size)?.into()))
        .collect::<Result<Vec<usize>>>()?;
    require!(rank(b, c.input(0)?)? == kernel.len() + 2, "its kernel does not fit its input");
    let window = |(&size, slide)| Window::Sliding { size, slide, ceil: c.flag("ceil_mode", false) };
    let slides = slides(b, c, &kernel, false)?;
    let x = padded_in_the_run(b, c, &kernel, &slides, f64::NEG_INFINITY)?;
    Ok(b.add(Op::Pool(Pool { kind, windows: kernel.iter().zip(slides).map(window).collect() }), &[x]))
}

fn interpolation<'c>(c: &Call<'c, '_, '_>, default: &'c str) -> Result<Interpolation> {
    Ok(match c.text("mode", default).trim_start_matches("bi") {
        "nearest" => Interpolation::Nearest,
        "linear" => Interpolation::Linear,
        "cubic" => Interpolation::Cubic,
        other => unsupported!("mode `{other}` is not supported"),
    })
}

fn resize(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.ignore(&["extrapolation_value"]);
    let (x, is_old) = (c.input(0)?, c.context.opset < 11);
    let mut sizes = shape(b, x)?;
    let axes = c
        .ints("axes")
        .unwrap_or_else(|| (0..sizes.len() as i64).collect())
        .into_iter()
        .map(|each| axis(each, sizes.len()))
        .collect::<Result<Vec<_>>>()?;
    let scales = c.optional(if is_old { 1 } else { 2 }).filter(|&scales| b[scales].size(0) != Some(0));
    let mut scales =
        scales.map(|scales| c.required(b, scales)).transpose()?.map(|scales| scales.values::<f64>().into_owned());
    let (wanted, policy, mut factors) =
        (c.sizes(b, 3, "")?, c.text("keep_aspect_ratio_policy", "stretch"), vec![None; sizes.len()]);
    require!(
        scales.as_ref().map_or(wanted.len(), Vec::len) == axes.len() && !sizes.is_empty(),
        "it needs a scale or a size for each axis"
    );
    let keeps_aspect = policy != "stretch" && scales.is_none();
    if keeps_aspect {
        let ratios = axes
            .iter()
            .zip(&wanted)
            .map(|(&axis, size)| Some(size.known()? as f64 / sizes[axis].known()? as f64))
            .collect::<Option<Vec<_>>>();
        let ratio = ratios
            .and_then(|ratios| ratios.into_iter().reduce(if policy == "not_larger" { f64::min } else { f64::max }));
        scales =
            Some(vec![ratio.ok_or_else(|| problem!("it needs fixed sizes to keep the aspect ratio"))?; axes.len()]);
    }
    for (at, &axis) in axes.iter().enumerate() {
        factors[axis] = scales.as_ref().map(|scales| scales[at]).filter(|&scale| scale != 1.0);
        sizes[axis] = match (&scales, sizes[axis].known()) {
            (Some(scales), Some(size)) if keeps_aspect => Size::Known((size as f64 * scales[at]).round() as i64),
            (Some(scales), _) => scaled_size(b, sizes[axis], scales[at]),
            (None, _) => wanted[at],
        };
    }
    let coordinates = match c.text("coordinate_transformation_mode", if is_old { "asymmetric" } else { "half_pixel" }) {
        "half_pixel" => Coordinates::Centre,
        "pytorch_half_pixel" => Coordinates::CentreUnlessSingle,
        "half_pixel_symmetric" => Coordinates::Symmetric,
        "align_corners" => Coordinates::Aligned,
        "asymmetric" => Coordinates::Corner,
        other => unsupported!("coordinates `{other}` are not supported"),
    };
    let (nearest_from, ties_down) = match c.text("nearest_mode", if is_old { "floor" } else { "round_prefer_floor" }) {
        "floor" => (1.0, true),
        "ceil" => (0.0, true),
        mode => (0.5, mode == "round_prefer_floor"),
    };
    let filter = Filter {
        nearest_from,
        ties_down,
        cubic_coefficient: c.float("cubic_coeff_a", -0.75) as f32,
        excludes_outside: c.flag("exclude_outside", false),
    };
    let resize = Resize {
        interpolation: interpolation(c, "nearest")?,
        coordinates,
        antialias: c.flag("antialias", false),
        factors,
        filter: Some(filter),
    };
    let sizes = b.size_vector(&sizes);
    Ok(b.add(Op::Resize(resize), &[x, sizes]))
}
