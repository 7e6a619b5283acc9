//! Operators that rearrange elements.

use driftscope_graph::op::{Binary, PadMode};
use driftscope_graph::{Builder, Op, Size, ValueId};

use super::call::{Arg, Call};
use super::{Many, One};
use crate::compose::{
    axis, fixed_size, interleave, padded, rank, repeated, select, shape, split_axis, squeeze, strides, unsqueeze,
    windows, write_through,
};
use crate::error::Result;

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        "view" | "_unsafe_view" | "reshape" | "resize" => |b, c| {
            let name = if c.has("shape") { "shape" } else { "size" };
            supported!(c.has(name), "viewing the bits as another type is not supported");
            Ok(b.reshape(c.input()?, &c.sizes(name)?))
        },
        "view_as" | "reshape_as" | "resize_as" => |b, c| {
            let shape = shape(b, c.tensor(if c.has("other") { "other" } else { "the_template" })?)?;
            Ok(b.reshape(c.input()?, &shape))
        },
        "flatten" | "ravel" => |b, c| {
            let mut shape = shape(b, c.input()?)?;
            let (first, last) = (axis(c.int("start_dim", 0)?, shape.len())?, axis(c.int("end_dim", -1)?, shape.len())?);
            let merged = first..(last + 1).clamp(first, shape.len());
            let size = b.size_product(&shape[merged.clone()]);
            shape.splice(merged, [size]);
            Ok(b.reshape(c.input()?, &shape))
        },
        "unflatten" => |b, c| {
            let (x, axis, _) = c.input_along(b, 0)?;
            split_axis(b, x, axis, &c.sizes("sizes")?)
        },
        "unsqueeze" => |b, c| {
            let x = c.input()?;
            unsqueeze(b, x, axis(c.int("dim", 0)?, rank(b, x)? + 1)?)
        },
        "squeeze" => |b, c| {
            let x = c.input()?;
            let (rank, named) = (rank(b, x)?, c.has("dim"));
            let axes = c.ints("dim")?.into_iter().map(|each| axis(each, rank)).collect::<Result<Vec<_>>>()?;
            let dropped: Vec<usize> =
                (0..rank).filter(|at| (!named || axes.contains(at)) && b[x].size(*at) == Some(1)).collect();
            squeeze(b, x, &dropped)
        },
        "expand" | "broadcast_to" | "expand_as" => |b, c| {
            let own = shape(b, c.input()?)?;
            let mut sizes = if c.has("other") { shape(b, c.tensor("other")?)? } else { c.sizes("size")? };
            sizes
                .iter_mut()
                .rev()
                .zip(own.iter().rev())
                .filter(|(size, _)| **size == Size::REST)
                .for_each(|(size, own)| *size = *own);
            Ok(b.expand(c.input()?, &sizes))
        },
        "permute" => |b, c| {
            let order = c.ints("dims")?;
            Ok(b.permute(c.input()?, order.iter().map(|&each| axis(each, order.len())).collect::<Result<_>>()?))
        },
        "transpose" | "swapaxes" | "swapdims" | "t" | "mT" | "mH" | "matrix_H" | "adjoint" => |b, c| {
            let x = c.input()?;
            let rank = rank(b, x)?;
            let swapped = match (c.at(1), c.at(2)) {
                (&Arg::Int(first), &Arg::Int(second)) => (axis(first, rank)?, axis(second, rank)?),
                _ => (rank.saturating_sub(2), rank.saturating_sub(1)),
            };
            Ok(b.transpose(x, rank, swapped.0, swapped.1))
        },
        "numpy_T" => |b, c| Ok(b.permute(c.input()?, (0..rank(b, c.input()?)?).rev().collect())),
        "movedim" | "moveaxis" => move_axes,
        "slice" => |b, c| {
            let (x, axis, _) = c.input_along(b, 0)?;
            slice(b, c, x, axis)
        },
        "narrow" => |b, c| {
            let (x, axis, _) = c.input_along(b, 0)?;
            let tail = b.slice(x, axis, c.size("start", Size::ZERO)?, Size::END, 1);
            Ok(b.slice(tail, axis, Size::ZERO, c.size("length", Size::ZERO)?, 1))
        },
        "select" => |b, c| {
            let (x, axis, _) = c.input_along(b, 0)?;
            Ok(select(b, x, axis, c.size("index", Size::ZERO)?))
        },
        "as_strided" => |b, c| strided(b, c, c.input()?),
        "diagonal" => |b, c| named_diagonal(b, c, c.input()?),
        "diagonal_scatter" => {
            |b, c| write_through(b, c.input()?, c.tensor("src")?, |b, positions| named_diagonal(b, c, positions))
        }
        "as_strided_scatter" => {
            |b, c| write_through(b, c.input()?, c.tensor("src")?, |b, positions| strided(b, c, positions))
        }
        "unfold" => |b, c| {
            let x = c.input()?;
            windows(
                b,
                x,
                axis(c.int("dimension", 0)?, rank(b, x)?)?,
                c.size("size", Size::ONE)?,
                c.size("step", Size::ONE)?,
            )
        },
        "flip" => |b, c| {
            let (x, rank) = (c.input()?, rank(b, c.input()?)?);
            Ok(b.add(Op::Flip(c.ints("dims")?.into_iter().map(|each| axis(each, rank)).collect::<Result<_>>()?), &[x]))
        },
        "roll" => roll,
        "cat" | "concat" | "concatenate" | "stack" => concat,
        "repeat" | "tile" => {
            |b, c| repeated(b, c.input()?, c.sizes(if c.name() == "tile" { "dims" } else { "repeats" })?)
        }
        "repeat_interleave" => |b, c| {
            let x = if c.has("dim") { c.input()? } else { b.reshape(c.input()?, &[Size::REST]) };
            require!(c.get("repeats").tensor().is_none(), "its repeats must be one number");
            c.ignore(&["output_size"]);
            interleave(b, x, axis(c.int("dim", 0)?, rank(b, x)?)?, c.size("repeats", Size::ONE)?)
        },
        "pad" | "constant_pad_nd" | "reflection_pad1d" | "reflection_pad2d" | "reflection_pad3d"
        | "replication_pad1d" | "replication_pad2d" | "replication_pad3d" => pad,
        "pixel_shuffle" | "pixel_unshuffle" => shuffle_pixels,
        "channel_shuffle" => |b, c| {
            let shape = shape(b, c.input()?)?;
            let grouped = split_axis(b, c.input()?, 1, &[c.size("groups", Size::ONE)?, Size::REST])?;
            let shuffled = b.transpose(grouped, shape.len() + 1, 1, 2);
            Ok(b.reshape(shuffled, &shape))
        },
        _ => return None,
    })
}

pub fn many(name: &str) -> Option<Many> {
    Some(match name {
        "split" | "split_with_sizes" | "unsafe_split" | "chunk" | "unsafe_chunk" | "tensor_split" | "hsplit"
        | "vsplit" | "dsplit" => split,
        "unbind" => |b, c| {
            let (x, axis, _) = c.input_along(b, 0)?;
            Ok((0..c.results.len()).map(|index| select(b, x, axis, index.into())).collect())
        },
        "meshgrid" => |b, c| {
            let vectors = c.tensors("tensors")?;
            let mut axes: Vec<usize> = (0..vectors.len()).collect();
            if c.text("indexing", "ij")? == "xy" && axes.len() > 1 {
                axes.swap(0, 1);
            }
            let vectors: Vec<ValueId> =
                vectors.iter().zip(axes).map(|(&vector, axis)| b.along_axis(vector, axis, vectors.len())).collect();
            Ok(broadcast(b, &vectors))
        },
        "broadcast_tensors" => |b, c| Ok(broadcast(b, &c.tensors("tensors")?)),
        _ => return None,
    })
}

pub fn broadcast(b: &mut Builder, tensors: &[ValueId]) -> Vec<ValueId> {
    let shapes: Vec<ValueId> = tensors
        .iter()
        .map(|&tensor| {
            let sizes = b.sizes(tensor, b[tensor].rank().unwrap_or(0));
            b.size_vector(&sizes)
        })
        .collect();
    tensors
        .iter()
        .map(|&tensor| shapes.iter().fold(tensor, |grown, &shape| b.add(Op::Expand, &[grown, shape])))
        .collect()
}

/// By the arguments `start`, `end` and `step`.
pub fn slice(b: &mut Builder, c: &Call, x: ValueId, axis: usize) -> Result<ValueId> {
    Ok(b.slice(x, axis, c.size("start", Size::ZERO)?, c.size("end", Size::END)?, c.count("step", 1)?))
}

fn strided(b: &mut Builder, c: &Call, x: ValueId) -> Result<ValueId> {
    Ok(b.strided(x, &c.sizes("size")?, &c.sizes("stride")?, c.size("storage_offset", Size::ZERO)?))
}

fn named_diagonal(b: &mut Builder, c: &Call, x: ValueId) -> Result<ValueId> {
    diagonal(b, x, c.int("offset", 0)?, [c.int("dim1", 0)?, c.int("dim2", 1)?])
}

pub fn diagonal(b: &mut Builder, x: ValueId, offset: i64, axes: [i64; 2]) -> Result<ValueId> {
    let shape = shape(b, x)?;
    require!(shape.len() >= 2, "it needs a matrix");
    let (strides, rows, columns) = (strides(b, &shape), axis(axes[0], shape.len())?, axis(axes[1], shape.len())?);
    let (shifted, other, skip) =
        if offset >= 0 { (columns, rows, offset) } else { (rows, columns, offset.saturating_neg()) };
    let left = b.size_op(Binary::Sub, shape[shifted], Size::Known(skip));
    let length = b.size_op(Binary::Min, left, shape[other]);
    let diagonal =
        (b.size_op(Binary::Max, length, Size::ZERO), b.size_op(Binary::Add, strides[rows], strides[columns]));
    let kept = (0..shape.len()).filter(|&at| at != rows && at != columns).map(|at| (shape[at], strides[at]));
    let (sizes, steps): (Vec<Size>, Vec<Size>) = kept.chain([diagonal]).unzip();
    let first = b.size_op(Binary::Mul, strides[shifted], Size::Known(skip));
    Ok(b.strided(x, &sizes, &steps, first))
}

fn move_axes(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, rank) = (c.input()?, rank(b, c.input()?)?);
    let pairs = c.ints("destination")?.into_iter().zip(c.ints("source")?);
    let mut moves = pairs.map(|(to, from)| Ok((axis(to, rank)?, axis(from, rank)?))).collect::<Result<Vec<_>>>()?;
    moves.sort_unstable();
    let mut order: Vec<usize> = (0..rank).filter(|at| moves.iter().all(|(_, from)| from != at)).collect();
    for (to, from) in moves {
        order.insert(to.min(order.len()), from);
    }
    Ok(b.permute(x, order))
}

fn roll(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (shape, axes) = (shape(b, c.input()?)?, c.ints("dims")?);
    let mut x = if axes.is_empty() { b.reshape(c.input()?, &[Size::REST]) } else { c.input()? };
    for (index, shift) in c.sizes("shifts")?.into_iter().enumerate() {
        let axis = axis(axes.get(index).copied().unwrap_or(0), shape.len())?;
        x = rolled(b, x, axis, shift);
    }
    Ok(if axes.is_empty() { b.reshape(x, &shape) } else { x })
}

pub fn rolled(b: &mut Builder, x: ValueId, axis: usize, shift: Size) -> ValueId {
    let size = b.size(x, axis);
    let shift = b.size_op(Binary::Mod, shift, size);
    let cut = b.size_op(Binary::Sub, size, shift);
    let parts = [b.slice(x, axis, cut, Size::END, 1), b.slice(x, axis, Size::ZERO, cut, 1)];
    b.add(Op::Concat { axis }, &parts)
}

fn concat(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (rank, stack) = (c.result_dims().len(), c.name() == "stack");
    let (axis, mut parts) = (axis(c.int("dim", 0)?, rank)?, Vec::new());
    for part in c.tensors("tensors")? {
        // PyTorch skips an empty vector, whatever the rank of the other parts.
        if stack || rank == 1 || b[part].shape() != Some(vec![0]) {
            let part = b.cast(part, c.dtype());
            parts.push(if stack { unsqueeze(b, part, axis)? } else { part });
        }
    }
    require!(!parts.is_empty(), "it has nothing to join");
    Ok(b.add(Op::Concat { axis }, &parts))
}

pub fn pad_mode(name: &str) -> Result<PadMode> {
    Ok(match name {
        _ if name.starts_with("reflect") => PadMode::Reflect,
        _ if name.starts_with("replicat") => PadMode::Replicate,
        "circular" => PadMode::Circular,
        "constant" | "constant_pad_nd" | "pad" => PadMode::Constant,
        other => unsupported!("padding mode `{other}` is not supported"),
    })
}

fn pad(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let amounts = c.sizes(if c.has("padding") { "padding" } else { "pad" })?;
    padded(b, c.input()?, pad_mode(c.text("mode", c.name())?)?, &amounts, c.float("value", 0.0)?)
}

fn shuffle_pixels(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let shape = shape(b, c.input()?)?;
    let Some((batch, &[_, height, width])) = shape.split_last_chunk() else { refuse!("it needs three axes or more") };
    let (split, order, sizes) = if c.name() == "pixel_shuffle" {
        let factor = c.count("upscale_factor", 1)?.into();
        (
            [Size::REST, factor, factor, height, width],
            vec![0, 3, 1, 4, 2],
            [height, width].map(|size| b.size_op(Binary::Mul, size, factor)),
        )
    } else {
        let factor = c.count("downscale_factor", 1)?.into();
        let sizes = [height, width].map(|size| b.size_op(Binary::FloorDiv, size, factor));
        ([Size::REST, sizes[0], factor, sizes[1], factor], vec![0, 2, 4, 1, 3], sizes)
    };
    let split = b.reshape(c.input()?, &split);
    let moved = b.permute(split, order);
    Ok(b.reshape(moved, &[batch, &[Size::REST], &sizes].concat()))
}

fn split(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let implied = match c.name() {
        "hsplit" => i64::from(c.result_dims().len() > 1),
        "dsplit" => 2,
        _ => 0,
    };
    let ((x, axis, _), count) = (c.input_along(b, implied)?, c.results.len());
    let lengths = if c.has("indices") {
        let cuts = [vec![Size::ZERO], c.sizes("indices")?, vec![Size::END]].concat();
        return Ok(cuts.windows(2).map(|cut| b.slice(x, axis, cut[0], cut[1], 1)).collect());
    } else if c.has("sections") {
        let (size, sections) = (fixed_size(b, x, axis)?, c.count("sections", 1)?);
        (0..count).map(|index| (size / sections + usize::from(index < size % sections)).into()).collect()
    } else if c.has("chunks") {
        let (size, chunks) = (b.size(x, axis), c.count("chunks", 1)?);
        let rounded_up = b.size_op(Binary::Add, size, (chunks - 1).into());
        vec![b.size_op(Binary::FloorDiv, rounded_up, chunks.into())]
    } else {
        c.sizes(if c.has("split_sizes") { "split_sizes" } else { "split_size" })?
    };
    let mut start = Size::ZERO;
    let mut part = |length: &Size| {
        let end = b.size_op(Binary::Add, start, *length);
        b.slice(x, axis, std::mem::replace(&mut start, end), end, 1)
    };
    Ok(lengths.iter().cycle().take(count).map(&mut part).collect())
}
