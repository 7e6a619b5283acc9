//! Operators that make, move or pick elements.

use driftscope_graph::op::{Binary, Compare, PadMode};
use driftscope_graph::{Builder, DType, Op, Size, Tensor, ValueId};

use super::Emit;
use super::call::Call;
use crate::compose::{axis, fixed_size, rank, repeated, select, shape, squeeze, unsqueeze, write_through};
use crate::error::Result;

pub fn find(name: &str) -> Option<Emit> {
    Some(match name {
        "RESHAPE" => |b, c| {
            let sizes = match c.optional(1).filter(|&own| b[own].rank() == Some(1)) {
                Some(_) => c.sizes(b, 1)?,
                None => c.list(0)?.into_iter().map(Size::Known).collect(),
            };
            Ok(vec![b.reshape(c.input(0)?, &sizes)])
        },
        "SQUEEZE" => |b, c| {
            let (x, rank) = (c.input(0)?, rank(b, c.input(0)?)?);
            let named = c.list(0)?.into_iter().map(|own| axis(own, rank)).collect::<Result<Vec<_>>>()?;
            let ones = Vec::from_iter((0..rank).filter(|&axis| b[x].size(axis) == Some(1)));
            Ok(vec![squeeze(b, x, if named.is_empty() { &ones } else { &named })?])
        },
        "EXPAND_DIMS" => |b, c| {
            let at = axis(c.fixed(b, 1)?.pop().unwrap_or(0), rank(b, c.input(0)?)? + 1)?;
            Ok(vec![unsqueeze(b, c.input(0)?, at)?])
        },
        "TRANSPOSE" => |b, c| {
            let order = c.fixed(b, 1)?;
            Ok(vec![b.permute(c.input(0)?, order.iter().map(|&own| axis(own, order.len())).collect::<Result<_>>()?)])
        },
        "REVERSE_V2" => |b, c| Ok(vec![b.add(Op::Flip(c.axes(b, 1, c.input(0)?)?), &[c.input(0)?])]),
        "TILE" => |b, c| c.sizes(b, 1).and_then(|repeats| Ok(vec![repeated(b, c.input(0)?, repeats)?])),
        "BROADCAST_TO" => |b, c| c.sizes(b, 1).and_then(|sizes| Ok(vec![b.expand(c.input(0)?, &sizes)])),
        "FILL" => |b, c| c.sizes(b, 0).and_then(|sizes| Ok(vec![b.expand(c.input(1)?, &sizes)])),
        "ZEROS_LIKE" => |b, c| {
            let (zero, sizes) = (b.scalar(c.dtype, 0.0), shape(b, c.input(0)?)?);
            Ok(vec![b.expand(zero, &sizes)])
        },
        "SHAPE" => |b, c| shape(b, c.input(0)?).map(|sizes| vec![b.size_vector(&sizes)]),
        "RANK" => |b, c| Ok(vec![b.size_value(rank(b, c.input(0)?)?.into())]),
        "RANGE" => |b, c| Ok(vec![b.add(Op::Range, &[c.input(0)?, c.input(1)?, c.input(2)?])]),
        "WHERE" => |b, c| Ok(vec![b.add(Op::NonZero, &[c.input(0)?])]),
        "CONCATENATION" => |b, c| {
            let whole = b.add(Op::Concat { axis: axis(c.int(0)?, rank(b, c.input(0)?)?)? }, &c.all()?);
            Ok(vec![c.activated(b, whole, 1)?])
        },
        "PACK" => |b, c| {
            let axis = axis(c.int(1)?, rank(b, c.input(0)?)? + 1)?;
            let parts = c.all()?.into_iter().map(|own| unsqueeze(b, own, axis)).collect::<Result<Vec<_>>>()?;
            Ok(vec![b.add(Op::Concat { axis }, &parts)])
        },
        "UNPACK" => |b, c| {
            let (x, axis) = (c.input(0)?, axis(c.int(1)?, rank(b, c.input(0)?)?)?);
            Ok((0..c.results).map(|index| select(b, x, axis, index.into())).collect())
        },
        "SPLIT" | "SPLIT_V" => split,
        "PAD" | "PADV2" | "MIRROR_PAD" => |b, c| {
            if c.name == "MIRROR_PAD" && c.flag(0)? {
                return Ok(vec![mirrored_with_edges(b, c)?]);
            }
            let amounts = c.sizes(b, 1)?;
            let operands =
                [c.input(0)?, b.size_vector(&amounts), c.optional(2).unwrap_or_else(|| b.scalar(c.dtype, 0.0))];
            Ok(vec![
                b.add(Op::Pad(if c.name == "MIRROR_PAD" { PadMode::Reflect } else { PadMode::Constant }), &operands),
            ])
        },
        "SLICE" => |b, c| {
            let mut x = c.input(0)?;
            for (axis, (start, length)) in c.sizes(b, 1)?.into_iter().zip(c.sizes(b, 2)?).enumerate() {
                x = match length {
                    _ if start == Size::ZERO && (length == Size::REST || length == b.size(x, axis)) => x,
                    Size::REST => b.slice(x, axis, start, Size::END, 1),
                    _ => b.narrow(x, axis, start, length),
                };
            }
            Ok(vec![x])
        },
        "STRIDED_SLICE" => |b, c| Ok(vec![strided_slice(b, c)?]),
        "DYNAMIC_UPDATE_SLICE" => |b, c| Ok(vec![update_slice(b, c)?]),
        "EMBEDDING_LOOKUP" => |b, c| Ok(vec![b.add(Op::Gather { axis: 0 }, &[c.input(1)?, c.input(0)?])]),
        "GATHER" => |b, c| {
            supported!(c.int(1)? == 0, "batch dimensions are not supported");
            Ok(vec![b.add(Op::Gather { axis: axis(c.int(0)?, rank(b, c.input(0)?)?)? }, &[c.input(0)?, c.input(1)?])])
        },
        "GATHER_ND" => |b, c| {
            let (places, last) = (c.input(1)?, axis(-1, rank(b, c.input(1)?)?)?);
            let count = fixed_size(b, places, last)?.clamp(1, rank(b, c.input(0)?)?.max(1));
            let indices = Vec::from_iter((0..count).map(|index| select(b, places, last, index.into())));
            Ok(vec![b.add(Op::Gather { axis: 0 }, &[vec![c.input(0)?], indices].concat())])
        },
        "ONE_HOT" => |b, c| {
            let (places, rank) = (b.cast(c.input(0)?, DType::I64), rank(b, c.input(0)?)? + 1);
            let (axis, depth) = (axis(c.int(0)?, rank)?, c.sizes(b, 1)?.pop().unwrap_or(Size::ZERO));
            let (places, classes) = (unsqueeze(b, places, axis)?, b.indices(depth, rank - 1 - axis));
            let is_hit = b.compare(Compare::Equal, places, classes);
            Ok(vec![b.select(is_hit, c.input(2)?, c.input(3)?)])
        },
        "DEPTH_TO_SPACE" | "SPACE_TO_DEPTH" => |b, c| {
            let ([batch, height, width, _], block) = (image(b, c)?, Size::from(c.count(0, 0)?));
            let op = if c.name == "DEPTH_TO_SPACE" { Binary::Mul } else { Binary::FloorDiv };
            let [rows, columns] = [height, width].map(|size| b.size_op(op, size, block));
            let parts = if op == Binary::Mul {
                [batch, height, width, block, block, Size::REST]
            } else {
                [batch, rows, block, columns, block, Size::REST]
            };
            let parts = b.reshape(c.input(0)?, &parts);
            let moved = b.transpose(parts, 6, 2, 3);
            Ok(vec![b.reshape(moved, &[batch, rows, columns, Size::REST])])
        },
        _ => return None,
    })
}

fn image(b: &mut Builder, c: &Call) -> Result<[Size; 4]> {
    shape(b, c.input(0)?)?.try_into().map_err(|_| problem!("it needs images"))
}

fn split(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let x = c.input(usize::from(c.name == "SPLIT"))?;
    let axis = c.axis(b, if c.name == "SPLIT" { 0 } else { 2 }, x)?;
    let (whole, mut start) = (b.size(x, axis), Size::ZERO);
    let lengths = match c.name {
        "SPLIT" => vec![b.size_op(Binary::FloorDiv, whole, c.results.max(1).into()); c.results],
        _ => c.sizes(b, 1)?,
    };
    let rest =
        lengths.iter().filter(|&&own| own != Size::REST).fold(whole, |rest, &own| b.size_op(Binary::Sub, rest, own));
    let mut part = |length: Size| {
        let next = b.size_op(Binary::Add, start, length);
        b.narrow(x, axis, std::mem::replace(&mut start, next), length)
    };
    Ok(lengths.into_iter().map(|length| part(if length == Size::REST { rest } else { length })).collect())
}

fn strided_slice(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mut x, starts, ends, steps) = (c.input(0)?, c.sizes(b, 1)?, c.sizes(b, 2)?, c.fixed(b, 3)?);
    require!(
        starts.len() == steps.len() && ends.len() == steps.len() && steps.len() < 32 && !steps.contains(&0),
        "its bounds do not agree"
    );
    let masks = [c.int(0)?, c.int(1)?, c.int(2)?, c.int(3)?, c.int(4)?];
    let mut axis = 0;
    for (at, step) in steps.iter().copied().enumerate() {
        let [from_start, to_end, is_ellipsis, is_new, is_dropped] = masks.map(|mask| mask >> at & 1 == 1);
        if is_ellipsis {
            let later = (at + 1..steps.len()).filter(|later| masks[3] >> later & 1 == 0).count();
            axis = rank(b, x)?.saturating_sub(later);
            continue;
        }
        if is_dropped && !is_new {
            x = select(b, x, axis, if from_start { Size::ZERO } else { starts[at] });
            continue;
        }
        let mut bounds = [starts[at], if c.flag(5)? { b.size_op(Binary::Add, starts[at], ends[at]) } else { ends[at] }];
        if step < 0 && !is_new {
            x = b.add(Op::Flip(vec![axis]), &[x]);
            bounds = bounds.map(|own| b.size_op(Binary::Sub, Size::REST, own));
        }
        x = match (if from_start { Size::ZERO } else { bounds[0] }, if to_end { Size::END } else { bounds[1] }) {
            _ if is_new => unsqueeze(b, x, axis)?,
            (Size::ZERO, end) if step.abs() == 1 && (end == Size::END || end == b.size(x, axis)) => x,
            (start, end) => b.slice(x, axis, start, end, step.unsigned_abs() as usize),
        };
        axis += 1;
    }
    Ok(x)
}

/// A start that would put the update past the end is moved back.
fn update_slice(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, update, starts) = (c.input(0)?, c.input(1)?, c.sizes(b, 2)?);
    let (sizes, lengths, mut cuts) = (shape(b, x)?, shape(b, update)?, Vec::new());
    for (axis, ((size, length), start)) in
        sizes.into_iter().zip(lengths).zip(starts).enumerate().filter(|(_, (own, _))| own.0 != own.1)
    {
        let room = b.size_op(Binary::Sub, size, length);
        let start = b.size_op(Binary::Min, start, room);
        cuts.push((axis, b.size_op(Binary::Max, start, Size::ZERO), length));
    }
    if let [(axis, start, length)] = cuts[..] {
        let (steps, start) = (b.indices(length, 0), b.size_value(start));
        let places = b.binary(Binary::Add, steps, start);
        return Ok(b.add(Op::Scatter { axis, combine: None }, &[x, update, places]));
    }
    write_through(b, x, update, |b, all| {
        Ok(cuts.iter().fold(all, |part, &(axis, start, length)| b.narrow(part, axis, start, length)))
    })
}

fn mirrored_with_edges(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (mut x, amounts) = (c.input(0)?, c.fixed(b, 1)?);
    for (axis, &[before, after]) in amounts.as_chunks().0.iter().enumerate().filter(|(_, pair)| **pair != [0, 0]) {
        let size = fixed_size(b, x, axis)? as i64;
        require!(
            size < 1 << 24 && [before, after].iter().all(|own| (0..=size).contains(own)),
            "its padding is not possible"
        );
        let sources =
            b.literal(Tensor::vector((0..before).rev().chain(0..size).chain((size - after..size).rev()).collect()));
        x = b.add(Op::Gather { axis }, &[x, sources]);
    }
    Ok(x)
}
