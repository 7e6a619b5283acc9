//! TOSA's products, pools and data movement. Its images are channels-last, and ours channels-first.

use driftscope_graph::op::{Binary, Conv, IntProduct, PadMode, Pool, PoolKind, Product, Slide, Unary, Window};
use driftscope_graph::{Builder, DType, Op, Size, Tensor, ValueId};

use super::{Call, Emit};
use crate::compose::{channels_first, channels_last, fixed_size, repeated, shape};
use crate::error::Result;

pub fn find(name: &str) -> Option<Emit> {
    Some(match name {
        "CONV2D" | "CONV3D" | "DEPTHWISE_CONV2D" | "TRANSPOSE_CONV2D" => convolution,
        "MATMUL" => |b, c| product(b, c, Product::MatMul, vec![c.input(0)?, c.input(1)?], 2),
        "AVG_POOL2D" | "MAX_POOL2D" => pool,
        "RESIZE" => resize,
        "CONCAT" => |b, c| c.input(0).and_then(|_| Ok(b.add(Op::Concat { axis: c.axis()? }, &c.inputs))),
        "PAD" => |b, c| Ok(b.add(Op::Pad(PadMode::Constant), &[c.input(0)?, c.input(1)?, c.input(2)?])),
        "RESHAPE" => |b, c| Ok(b.reshape(c.input(0)?, &c.shape.iter().map(|&size| size.into()).collect::<Vec<_>>())),
        "REVERSE" => |b, c| Ok(b.add(Op::Flip(vec![c.axis()?]), &[c.input(0)?])),
        "TILE" => |b, c| repeated(b, c.input(0)?, c.fixed(b, 1)?.into_iter().map(Size::Known).collect()),
        "TRANSPOSE" => {
            |b, c| Ok(b.permute(c.input(0)?, c.list::<i32>(0)?.into_iter().map(|axis| axis as usize).collect()))
        }
        "SLICE" => |b, c| {
            let cuts = c.fixed(b, 1)?.into_iter().zip(c.shape).enumerate();
            Ok(cuts.fold(c.input(0)?, |x, (axis, (start, &size))| {
                if b[x].size(axis) == Some(size) { x } else { b.narrow(x, axis, Size::Known(start), size.into()) }
            }))
        },
        "GATHER" | "SCATTER" => |b, c| {
            let batch = b.size(c.input(0)?, 0);
            let rows = b.indices(batch, 1);
            Ok(match c.name {
                "GATHER" => b.add(Op::Gather { axis: 0 }, &[c.input(0)?, rows, c.input(1)?]),
                _ => b.add(Op::Scatter { axis: 0, combine: None }, &[c.input(0)?, c.input(2)?, rows, c.input(1)?]),
            })
        },
        _ => return None,
    })
}

/// The two zero points are the inputs from `zero_points` on.
fn product(
    b: &mut Builder,
    c: &Call,
    product: Product,
    mut operands: Vec<ValueId>,
    zero_points: usize,
) -> Result<ValueId> {
    if c.dtype.is_float() {
        operands[0] = b.cast(operands[0], DType::F32);
        return Ok(b.add(if let Product::Conv(conv) = product { Op::Conv(conv) } else { Op::MatMul }, &operands));
    }
    let (zero_points, accumulator_bits) =
        ([c.number(b, zero_points)?, c.number(b, zero_points + 1)?], if c.dtype == DType::I64 { 48 } else { 32 });
    Ok(b.add(Op::IntProduct(IntProduct { product, zero_points, accumulator_bits }), &operands))
}

fn slides(pads: &[i32], strides: &[i32], dilations: &[i32]) -> Result<Vec<Slide>> {
    require!(
        pads.len() == 2 * strides.len() && strides.iter().chain(dilations).all(|&each| each > 0),
        "its padding, stride or dilation is not possible"
    );
    let slide = |at: usize| Slide {
        stride: strides[at] as usize,
        dilation: dilations.get(at).map_or(1, |&each| each as usize),
        before: pads[2 * at].into(),
        after: pads[2 * at + 1].into(),
    };
    Ok((0..strides.len()).map(slide).collect())
}

fn convolution(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, weight, transposed) = (channels_first(b, c.input(0)?)?, c.input(1)?, c.name == "TRANSPOSE_CONV2D");
    let mut slides = slides(&c.list(0)?, &c.list(1)?, &if transposed { Vec::new() } else { c.list(2)? })?;
    let (weight, groups) = match (c.name, &shape(b, weight)?[..]) {
        ("DEPTHWISE_CONV2D", &[height, width, ..]) => {
            let by_channel = b.permute(weight, vec![2, 3, 0, 1]);
            (b.reshape(by_channel, &[Size::REST, Size::ONE, height, width]), fixed_size(b, weight, 2)?)
        }
        ("TRANSPOSE_CONV2D", _) => {
            // Its padding extends the result, where ours crops it.
            for slide in slides.iter_mut() {
                (slide.before, slide.after) = (-slide.before, -slide.after);
            }
            (b.permute(weight, vec![3, 0, 1, 2]), 1)
        }
        _ => (channels_first(b, weight)?, 1),
    };
    let sums = product(b, c, Product::Conv(Conv { slides, groups, transposed }), vec![x, weight, c.input(2)?], 3)?;
    channels_last(b, sums)
}

fn pool(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let windows = c.list::<i32>(0)?.into_iter().zip(slides(&c.list(2)?, &c.list(1)?, &[])?);
    let windows: Vec<Window> =
        windows.map(|(size, slide)| Window::Sliding { size: size.max(0) as usize, slide, ceil: false }).collect();
    let pooled = |b: &mut Builder, x: ValueId, kind: PoolKind| {
        let x = channels_first(b, x)?;
        let result = b.add(Op::Pool(Pool { kind, windows: windows.clone() }), &[x]);
        channels_last(b, result)
    };
    let mean = PoolKind::Average { count_padding: false, divisor: None };
    match (c.name, c.dtype.integer_range()) {
        ("MAX_POOL2D", _) if c.ignores_nan(b, 3)? => {
            let x = c.ignoring_nan(b, 3, f64::NEG_INFINITY)?;
            let (is_number, nan) =
                (b.compare(driftscope_graph::op::Compare::Equal, x, c.input(0)?), b.scalar(c.dtype, f64::NAN));
            let (has_number, maxima) = (pooled(b, is_number, PoolKind::Max)?, pooled(b, x, PoolKind::Max)?);
            Ok(b.select(has_number, maxima, nan))
        }
        ("MAX_POOL2D", _) => pooled(b, c.input(0)?, PoolKind::Max),
        (_, None) => pooled(b, c.input(0)?, mean),
        (_, Some((min, max))) => {
            let (codes, zero_points) = (b.cast(c.input(0)?, DType::I32), [c.number(b, 1)?, c.number(b, 2)?]);
            let steps = b.with_scalar(Binary::Sub, codes, zero_points[0].into());
            let means = pooled(b, steps, mean)?;
            let codes = b.with_scalar(Binary::Add, means, zero_points[1].into());
            Ok(b.unary(Unary::Clamp { min: min as f64, max: max as f64 }, codes))
        }
    }
}

/// One axis at a time. Integers are weighted by whole numbers that sum to the scale's numerator.
fn resize(b: &mut Builder, c: &Call) -> Result<ValueId> {
    const NEAREST: u32 = 1;
    let (scale, offset) = (c.fixed(b, 1)?, c.fixed(b, 2)?);
    let is_sane =
        scale.iter().all(|each| (1..1 << 16).contains(each)) && offset.iter().all(|each| each.unsigned_abs() < 1 << 24);
    require!(
        is_sane
            && (scale.len(), offset.len(), c.shape.len()) == (4, 2, 4)
            && c.shape.iter().all(|&size| size < 1 << 24),
        "its scale or offset is not possible"
    );
    let wide = if c.dtype.is_float() { DType::F32 } else { c.dtype };
    let mut x = b.cast(c.input(0)?, wide);
    for axis in [2, 1] {
        let (numerator, last) = (scale[2 * axis - 2], fixed_size(b, c.input(0)?, axis)? as i64 - 1);
        let places: Vec<i64> =
            (0..c.shape[axis] as i64).map(|index| index * scale[2 * axis - 1] + offset[axis - 1]).collect();
        let pixels = |b: &mut Builder, is_later: &dyn Fn(i64) -> bool| {
            let index = |place: &i64| {
                (place.div_euclid(numerator) + i64::from(is_later(place.rem_euclid(numerator)))).min(last).max(0)
            };
            let indices = b.literal(Tensor::vector(places.iter().map(index).collect()));
            b.add(Op::Gather { axis }, &[x, indices])
        };
        if c.attribute::<u32>(0)? == NEAREST {
            x = pixels(b, &|rest| 2 * rest >= numerator);
            continue;
        }
        let [earlier, later] = [false, true].map(|is_later| {
            let share = |place: &i64| {
                (if is_later { place.rem_euclid(numerator) } else { numerator - place.rem_euclid(numerator) }) as f64
            };
            let weights = places
                .iter()
                .map(|place| share(place) / if wide.is_float() { numerator as f64 } else { 1.0 })
                .collect();
            let (pixels, weights) = (pixels(b, &|_| is_later), b.literal(Tensor::vector(weights).cast(wide)));
            let weights = b.along_axis(weights, axis, 4);
            b.binary(Binary::Mul, pixels, weights)
        });
        x = b.binary(Binary::Add, earlier, later);
    }
    Ok(x)
}
