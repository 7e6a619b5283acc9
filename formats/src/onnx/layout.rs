//! Operators that make tensors or rearrange their elements.

use driftscope_graph::op::{Binary, Compare, ConstantKind, PadMode};
use driftscope_graph::{Builder, DType, Op, Size, Tensor, ValueId, broadcast_dims};

use super::call::Call;
use super::{Many, One};
use crate::compose::{axis, band, rank, repeated, shape, squeeze};
use crate::error::Result;

pub fn one(op: &str) -> Option<One> {
    Some(match op {
        "Constant" => constant,
        "ConstantOfShape" => |b, c| {
            let filler = c
                .attribute("value")
                .and_then(|value| value.tensor.as_ref())
                .map_or(Ok(Tensor::scalar(0f32)), |value| c.context.store.tensor(value))?;
            let (filler, shape) = (b.literal(filler.reshaped([])?), c.sizes(b, 0, "")?);
            Ok(b.expand(filler, &shape))
        },
        "Range" => |b, c| {
            let range = b.add(Op::Range, &c.given(3)?);
            Ok(c.constant(b, range).map_or(range, |known| b.literal(known)))
        },
        "EyeLike" => |b, c| {
            let (x, dtype) = (c.input(0)?, c.element("dtype")?.map_or(b[c.input(0)?].dtype, |(dtype, _)| dtype));
            let (rows, columns) = (b.size(x, 0), b.size(x, 1));
            let ones = band(b, rows, columns, Compare::Equal, Size::Known(c.int("k", 0)));
            Ok(b.cast(ones, dtype))
        },
        "Shape" => |b, c| {
            let sizes = shape(b, c.input(0)?)?;
            let place =
                |at: i64| (if at < 0 { at + sizes.len() as i64 } else { at }).clamp(0, sizes.len() as i64) as usize;
            Ok(b.size_vector(sizes.get(place(c.int("start", 0))..place(c.int("end", i64::MAX))).unwrap_or_default()))
        },
        "Size" => |b, c| {
            let sizes = shape(b, c.input(0)?)?;
            let count = b.size_product(&sizes);
            Ok(b.size_value(count))
        },
        "Reshape" => reshape,
        "Flatten" => |b, c| {
            let (sizes, cut) = (shape(b, c.input(0)?)?, c.int("axis", 1));
            let (outer, inner) =
                sizes.split_at(if cut == sizes.len() as i64 { sizes.len() } else { axis(cut, sizes.len())? });
            let shape = [b.size_product(outer), b.size_product(inner)];
            Ok(b.reshape(c.input(0)?, &shape))
        },
        "Squeeze" => |b, c| {
            let (x, rank) = (c.input(0)?, rank(b, c.input(0)?)?);
            let ones = || b[x].shape().map(|shape| (0..rank).filter(|&axis| shape[axis] == 1).collect());
            let axes = c
                .axes(b, 1, rank)?
                .or_else(ones)
                .ok_or_else(|| problem!("it needs its axes, because its input's sizes vary"))?;
            squeeze(b, x, &axes)
        },
        "Unsqueeze" => |b, c| {
            let mut shape = shape(b, c.input(0)?)?;
            let mut axes =
                c.axes(b, 1, shape.len() + c.fixed(b, 1, "axes")?.map_or(0, |axes| axes.len()))?.unwrap_or_default();
            axes.sort_unstable();
            for axis in axes {
                shape.insert(axis.min(shape.len()), Size::ONE);
            }
            Ok(b.reshape(c.input(0)?, &shape))
        },
        "Transpose" => |b, c| {
            let rank = rank(b, c.input(0)?)?;
            let order = c.ints("perm").unwrap_or_else(|| (0..rank as i64).rev().collect());
            Ok(b.permute(c.input(0)?, order.into_iter().map(|each| axis(each, rank)).collect::<Result<_>>()?))
        },
        "Expand" => |b, c| {
            let (x, sizes) = (c.input(0)?, c.sizes(b, 1, "")?);
            let (wanted, sizes): (Vec<_>, _) =
                (sizes.iter().map(|size| size.known()?.try_into().ok()).collect(), b.size_vector(&sizes));
            let grown = b.add(Op::Expand, &[x, sizes]);
            b.node_mut(grown).dims = b[x].dims.as_ref().map(|dims| broadcast_dims(&[dims, &wanted]));
            Ok(grown)
        },
        "Tile" => |b, c| {
            let repeats = c.sizes(b, 1, "")?;
            repeated(b, c.input(0)?, repeats)
        },
        "Concat" => |b, c| Ok(b.add(Op::Concat { axis: c.input_along(b, 0)?.1 }, &c.given(1)?)),
        "Slice" => slice,
        "Pad" => pad,
        "Trilu" => |b, c| {
            let (x, diagonal) = (c.input(0)?, c.size(b, 1, Size::ZERO)?);
            crate::compose::triangle(
                b,
                x,
                if c.flag("upper", true) { Compare::GreaterEqual } else { Compare::LessEqual },
                diagonal,
            )
        },
        "DepthToSpace" | "SpaceToDepth" => move_blocks,
        _ => return None,
    })
}

pub fn many(op: &str) -> Option<Many> {
    (op == "Split").then_some(|b, c| {
        let ((x, axis, _), count) =
            (c.input_along(b, 0)?, c.count("num_outputs", c.outputs.len() as i64)?.min(c.outputs.len()));
        let mut lengths = c.sizes(b, 1, "split")?;
        if lengths.is_empty() {
            let size = b.size(x, axis);
            let rounded_up = b.size_op(Binary::Add, size, count.saturating_sub(1).into());
            lengths = vec![b.size_op(Binary::FloorDiv, rounded_up, count.into()); count];
        }
        Ok(parts(b, x, axis, &lengths))
    })
}

/// Consecutive stretches of an axis. The last may be shorter than asked.
pub fn parts(b: &mut Builder, x: ValueId, axis: usize, lengths: &[Size]) -> Vec<ValueId> {
    let mut start = Size::ZERO;
    let part = |&length: &Size| {
        let end = b.size_op(Binary::Add, start, length);
        b.slice(x, axis, std::mem::replace(&mut start, end), end, 1)
    };
    lengths.iter().map(part).collect()
}

fn constant(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let Some((name, value)) = c.attributes.first().and_then(|(name, ..)| Some((*name, c.attribute(name)?))) else {
        refuse!("it has no value")
    };
    let tensor = match (name, &value.tensor) {
        ("value", Some(stored)) => c.context.store.tensor(stored)?,
        ("value_float", _) => Tensor::scalar(value.float),
        ("value_floats", _) => Tensor::vector(value.floats.clone()),
        ("value_int", _) => Tensor::scalar(value.int),
        ("value_ints", _) => Tensor::vector(value.ints.clone()),
        _ => unsupported!("its attribute `{name}` is not supported"),
    };
    let kind = if tensor.len() == 1 { ConstantKind::Literal } else { ConstantKind::Stored };
    let result = b.add(Op::Constant(tensor, kind), &[]);
    let bits = value.tensor.as_ref().and_then(|stored| super::stored::element_type(stored.element.into()).ok()?.1);
    c.context.narrow.borrow_mut().extend(bits.map(|bits| (result, bits)));
    Ok(result)
}

/// A size of zero stands for the input's, unless `allowzero` is set.
fn reshape(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, mut sizes) = (c.input(0)?, c.sizes(b, 1, "")?);
    let copied = if c.flag("allowzero", false) { 0 } else { rank(b, x)? };
    for (axis, size) in sizes.iter_mut().enumerate().take(copied) {
        match *size {
            Size::Known(0) => *size = b.size(x, axis),
            Size::Known(_) => {}
            Size::Computed(given) => {
                let (is_zero, own) = (b.compare_scalar(Compare::Equal, given, 0.0), b.size(x, axis));
                let own = b.size_value(own);
                *size = Size::Computed(b.select(is_zero, own, given));
            }
        }
    }
    Ok(b.reshape(x, &sizes))
}

fn slice(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mut x, starts, ends) = (c.input(0)?, c.sizes(b, 1, "starts")?, c.sizes(b, 2, "ends")?);
    let axes = c.axes(b, 3, rank(b, x)?)?.unwrap_or_else(|| (0..starts.len()).collect());
    let steps = c.fixed(b, 4, "")?.unwrap_or_else(|| vec![1; starts.len()]);
    require!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3] && !steps.contains(&0),
        "its starts, ends, axes and steps do not agree"
    );
    for ((mut bounds, axis), step) in starts.into_iter().zip(ends).map(<[Size; 2]>::from).zip(axes).zip(steps) {
        if step < 0 {
            // Position p from the start is position -1 - p of the reversed axis.
            x = b.add(Op::Flip(vec![axis]), &[x]);
            bounds = bounds.map(|bound| b.size_op(Binary::Sub, Size::Known(-1), bound));
        }
        x = b.slice(x, axis, bounds[0], bounds[1], step.unsigned_abs() as usize);
    }
    Ok(x)
}

fn pad(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, given) = (c.input(0)?, c.sizes(b, 1, "pads")?);
    let rank = rank(b, x)?;
    let (axes, mut amounts) = (c.axes(b, 3, rank)?.unwrap_or_else(|| (0..rank).collect()), vec![[Size::ZERO; 2]; rank]);
    require!(given.len() == 2 * axes.len() && rank > 0, "it needs two amounts for each axis");
    for (at, &axis) in axes.iter().enumerate() {
        amounts[axis] = [given[at], given[axes.len() + at]];
    }
    let mode = match c.text("mode", "constant") {
        "constant" => PadMode::Constant,
        "reflect" => PadMode::Reflect,
        "edge" => PadMode::Replicate,
        "wrap" => PadMode::Circular,
        other => unsupported!("mode `{other}` is not supported"),
    };
    let dtype: DType = b[x].dtype;
    let operands = [
        x,
        b.size_vector(amounts.as_flattened()),
        c.optional(2).unwrap_or_else(|| b.scalar(dtype, c.float("value", 0.0))),
    ];
    Ok(b.add(Op::Pad(mode), &operands))
}

fn move_blocks(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (&[batch, _, height, width], block) = (&shape(b, c.input(0)?)?[..], c.count("blocksize", 0)?.into()) else {
        refuse!("it needs four axes")
    };
    let [rows, columns] = [height, width]
        .map(|size| b.size_op(if c.op == "DepthToSpace" { Binary::Mul } else { Binary::FloorDiv }, size, block));
    let (split, order) = match (c.op, c.text("mode", "DCR")) {
        ("DepthToSpace", "DCR") => ([batch, block, block, Size::REST, height, width], vec![0, 3, 4, 1, 5, 2]),
        ("DepthToSpace", _) => ([batch, Size::REST, block, block, height, width], vec![0, 1, 4, 2, 5, 3]),
        _ => ([batch, Size::REST, rows, block, columns, block], vec![0, 3, 5, 1, 2, 4]),
    };
    let split = b.reshape(c.input(0)?, &split);
    let moved = b.permute(split, order);
    Ok(b.reshape(moved, &[batch, Size::REST, rows, columns]))
}
