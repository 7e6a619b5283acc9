//! Products, pools and resizes. LiteRT's images are channels-last.

use driftscope_graph::op::{Binary, Conv, Coordinates, Pool, PoolKind, Resize, RowFit, Slide, Window};
use driftscope_graph::{Builder, Granularity, Op, Size, Tensor, ValueId};

use super::Emit;
use super::call::Call;
use crate::compose::{channels_first, fixed_size, on_images, rank, shape};
use crate::error::Result;

pub fn find(name: &str) -> Option<Emit> {
    Some(match name {
        "CONV_2D" | "DEPTHWISE_CONV_2D" => |b, c| Ok(vec![convolution(b, c)?]),
        "TRANSPOSE_CONV" => |b, c| Ok(vec![transposed_convolution(b, c)?]),
        "FULLY_CONNECTED" => |b, c| Ok(vec![fully_connected(b, c)?]),
        "BATCH_MATMUL" => |b, c| {
            let mut operands = [c.input(0)?, c.input(1)?];
            for (field, operand) in operands.iter_mut().enumerate() {
                let rank = rank(b, *operand)?;
                require!(rank >= 2, "it needs matrices");
                if c.flag(field)? {
                    *operand = b.transpose(*operand, rank, rank - 2, rank - 1);
                }
            }
            operands[0] = dynamic(b, c, operands[0], 1, |_| c.flag(2).unwrap_or(false))?;
            Ok(vec![b.add(Op::MatMul, &operands)])
        },
        "AVERAGE_POOL_2D" | "MAX_POOL_2D" => |b, c| {
            let (x, kernel) = (c.input(0)?, [c.count(4, 0)?, c.count(3, 0)?]);
            let slides = slides(b, c, x, kernel, [1, 1])?;
            let windows =
                kernel.into_iter().zip(slides).map(|(size, slide)| Window::Sliding { size, slide, ceil: false });
            let mean = PoolKind::Average { count_padding: false, divisor: None };
            let pool =
                Pool { kind: if c.name == "MAX_POOL_2D" { PoolKind::Max } else { mean }, windows: windows.collect() };
            let result = on_images(b, Op::Pool(pool), x, &[])?;
            Ok(vec![c.activated(b, result, 5)?])
        },
        "RESIZE_BILINEAR" => |b, c| {
            let coordinates = match (c.flag(2)?, c.flag(3)?) {
                (true, _) => Coordinates::Aligned,
                (_, true) => Coordinates::Centre,
                _ => Coordinates::Corner,
            };
            let sizes = c.sizes(b, 1)?;
            let sizes = b.size_vector(&sizes);
            Ok(vec![on_images(b, Op::Resize(Resize::bilinear(coordinates)), c.input(0)?, &[sizes])?])
        },
        "RESIZE_NEAREST_NEIGHBOR" => |b, c| Ok(vec![nearest(b, c)?]),
        _ => return None,
    })
}

/// A float layer with quantized weights quantizes its input too, by the range of each row.
fn dynamic(
    b: &mut Builder,
    c: &Call,
    x: ValueId,
    axes: usize,
    is_asymmetric: impl Fn(&Granularity) -> bool,
) -> Result<ValueId> {
    let weight = &b[c.input(1)?];
    let (Op::Dequantize(encoding), None, false) = (&weight.op, &weight.name, c.is_coded) else { return Ok(x) };
    let fit = if is_asymmetric(&encoding.granularity) { RowFit::Asymmetric } else { RowFit::Symmetric };
    Ok(b.add(Op::RoundRows { axes, fit }, &[x]))
}

/// With the padding that keeps `size / stride` places of `x`, unless the options ask for none.
fn slides(b: &Builder, c: &Call, x: ValueId, kernel: [usize; 2], dilations: [usize; 2]) -> Result<Vec<Slide>> {
    let slide = |axis: usize| {
        let (stride, dilation) = (c.count(2 - axis, 0)?, dilations[axis]);
        let reach = kernel[axis].saturating_sub(1) * dilation;
        let total = match stride {
            _ if c.flag(0)? => 0,
            1 => reach,
            _ => reach.saturating_sub(fixed_size(b, x, 1 + axis)?.saturating_sub(1) % stride),
        } as i64;
        Ok(Slide { stride, dilation, before: total / 2, after: total - total / 2 })
    };
    (0..2).map(slide).collect()
}

fn kernel(b: &Builder, weight: ValueId) -> Result<[usize; 2]> {
    Ok([fixed_size(b, weight, 1)?, fixed_size(b, weight, 2)?])
}

fn convolution(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, weight, is_depthwise) = (c.input(0)?, c.input(1)?, c.name == "DEPTHWISE_CONV_2D");
    let activation = 3 + usize::from(is_depthwise);
    let slides = slides(b, c, x, kernel(b, weight)?, [c.count(activation + 2, 1)?, c.count(activation + 1, 1)?])?;
    let each = if is_depthwise { 1 } else { fixed_size(b, weight, 3)?.max(1) };
    let conv = Conv { slides, groups: (fixed_size(b, x, 3)? / each).max(1), transposed: false };
    let x = dynamic(b, c, x, 3, |own| *own != Granularity::Tensor)?;
    let weight = if is_depthwise { b.permute(weight, vec![3, 0, 1, 2]) } else { channels_first(b, weight)? };
    let result = on_images(b, Op::Conv(conv), x, &Vec::from_iter([weight].into_iter().chain(c.optional(2))))?;
    c.activated(b, result, activation)
}

fn transposed_convolution(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (weight, x, wanted) = (c.input(1)?, c.input(2)?, c.fixed(b, 0)?);
    require!(
        wanted.len() == 4 && wanted.iter().all(|size| (0..1 << 24).contains(size)),
        "its result's shape is not possible"
    );
    let slide = |axis: usize| {
        let (stride, size) = (c.count(2 - axis, 0)? as i64, kernel(b, weight)?[axis] as i64);
        let (full, wanted) = ((fixed_size(b, x, 1 + axis)? as i64 - 1) * stride + size, wanted[1 + axis]);
        let before = if c.flag(0)? { 0 } else { (size - 1 - (wanted - 1) % stride).max(0) / 2 };
        Ok(Slide { stride: stride as usize, dilation: 1, before, after: full - wanted - before })
    };
    let conv = Conv { slides: (0..2).map(slide).collect::<Result<_>>()?, groups: 1, transposed: true };
    let (x, weight) = (dynamic(b, c, x, 3, |_| true)?, b.permute(weight, vec![3, 0, 1, 2]));
    let x = channels_first(b, x)?;
    let result = b.add(Op::Conv(conv), &Vec::from_iter([x, weight].into_iter().chain(c.optional(3))));
    b.node_mut(result).dims =
        Some(vec![b[x].size(0), b[weight].size(1), Some(wanted[1] as usize), Some(wanted[2] as usize)]);
    let result = b.permute(result, vec![0, 2, 3, 1]);
    c.activated(b, result, 3)
}

fn fully_connected(b: &mut Builder, c: &Call) -> Result<ValueId> {
    supported!(!c.flag(1)?, "shuffled weights are not supported");
    let (mut x, weight) = (c.input(0)?, c.input(1)?);
    let depth = Size::from(fixed_size(b, weight, 1)?);
    if !c.flag(2)? && !matches!(shape(b, x)?[..], [_, own] if own == depth) {
        x = b.reshape(x, &[Size::REST, depth]);
    }
    let is_asymmetric = c.flag(3)?;
    let x = dynamic(b, c, x, 1, |own| is_asymmetric || matches!(own, Granularity::Blocks(_)))?;
    let bias = c.optional(2);
    let vector = bias.filter(|&own| b[own].rank() == Some(1));
    let mut result = b.add(Op::Linear, &Vec::from_iter([x, weight].into_iter().chain(vector)));
    if let Some(other) = bias.filter(|_| vector.is_none()) {
        let flat = b.reshape(other, &[Size::REST]);
        result = b.binary(Binary::Add, result, flat);
    }
    c.activated(b, result, 0)
}

fn nearest(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mut x, is_aligned, offset) = (c.input(0)?, c.flag(0)?, if c.flag(1)? { 0.5 } else { 0.0 });
    for (axis, count) in (1..3).zip(c.fixed(b, 1)?) {
        require!((1..1 << 24).contains(&count), "a size of {count} is not possible");
        let (size, ends) = (fixed_size(b, x, axis)? as i64, i64::from(is_aligned && count > 1));
        let source = |index: i64| {
            let place = (index as f32 + offset) * ((size - ends) as f32 / (count - ends) as f32);
            (if is_aligned { place.round() } else { place.floor() } as i64).min(size - 1)
        };
        let sources = b.literal(Tensor::vector((0..count).map(source).collect()));
        x = b.add(Op::Gather { axis }, &[x, sources]);
    }
    Ok(x)
}
