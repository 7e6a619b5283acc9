//! Operators that read or write by index.

use driftscope_graph::op::{Binary, Compare};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::One;
use crate::compose::{axis, fixed_size, gather_along, indices_along, rank, select, unsqueeze};
use crate::error::Result;

pub fn one(op: &str) -> Option<One> {
    Some(match op {
        "Gather" => |b, c| {
            let (x, axis, rank) = c.input_along(b, 0)?;
            // One size out of a shape is often known where the whole shape is not.
            if let (1, DType::I64, Op::Concat { .. }, Some(index)) =
                (rank, b[x].dtype, &b[b.graph().skip_identities(x)].op, c.constant(b, c.input(1)?))
                && let (Ok(sizes), &[at], 0) = (c.sizes(b, 0, ""), &*index.values::<i64>(), index.rank())
                && let Some(&size) = sizes.get(crate::compose::axis(at, sizes.len())?)
            {
                return Ok(b.size_value(size));
            }
            Ok(b.add(Op::Gather { axis }, &c.given(2)?[..2]))
        },
        "GatherElements" => |b, c| gather_along(b, c.input(0)?, c.input_along(b, 0)?.1, c.input(1)?),
        "GatherND" => |b, c| {
            let (places, shared) = (c.input(1)?, c.int("batch_dims", 0).max(0) as usize);
            let (mut operands, outer) = (vec![c.input(0)?], rank(b, places)?.saturating_sub(1));
            for axis in 0..shared.min(outer) {
                let size = b.size(places, axis);
                operands.push(b.indices(size, outer - 1 - axis));
            }
            operands.extend(coordinates(b, places)?);
            Ok(b.add(Op::Gather { axis: 0 }, &operands))
        },
        "ScatterElements" | "Scatter" | "ScatterND" => |b, c| {
            let combine = match c.text("reduction", "none") {
                "none" => None,
                "add" => Some(Binary::Add),
                "mul" => Some(Binary::Mul),
                "max" => Some(Binary::Max),
                "min" => Some(Binary::Min),
                other => unsupported!("reduction `{other}` is not supported"),
            };
            let indices = if c.op == "ScatterND" {
                coordinates(b, c.input(1)?)?
            } else {
                indices_along(b, c.input_along(b, 0)?.1, c.input(1)?)?
            };
            Ok(b.add(Op::Scatter { axis: 0, combine }, &[vec![c.input(0)?, c.input(2)?], indices].concat()))
        },
        "NonZero" => |b, c| {
            let places = b.add(Op::NonZero, &[c.input(0)?]);
            Ok(b.permute(places, vec![1, 0]))
        },
        "Compress" => |b, c| {
            let (mut x, axis, _) = c.input_along(b, 0)?;
            if c.attribute("axis").is_none() {
                x = b.reshape(x, &[Size::REST]);
            }
            let places = b.add(Op::NonZero, &[c.input(1)?]);
            let places = b.reshape(places, &[Size::REST]);
            Ok(b.add(Op::Gather { axis }, &[x, places]))
        },
        "OneHot" => |b, c| {
            let (places, values) = (b.cast(c.input(0)?, DType::I64), c.input(2)?);
            let (rank, depth) = (rank(b, places)? + 1, c.size(b, 1, Size::ZERO)?);
            let axis = axis(c.int("axis", -1), rank)?;
            let (places, classes, depth) =
                (unsqueeze(b, places, axis)?, b.indices(depth, rank - 1 - axis), b.size_value(depth));
            let from_end = b.binary(Binary::Sub, classes, depth);
            let [counted_on, counted_back] =
                [classes, from_end].map(|classes| b.compare(Compare::Equal, places, classes));
            let (hit, [off, on]) = (
                b.binary(Binary::Or, counted_on, counted_back),
                [Size::ZERO, Size::ONE].map(|at| select(b, values, 0, at)),
            );
            Ok(b.select(hit, on, off))
        },
        _ => return None,
    })
}

/// An index for each entry of the last axis.
fn coordinates(b: &mut Builder, places: ValueId) -> Result<Vec<ValueId>> {
    let last = axis(-1, rank(b, places)?)?;
    let count = fixed_size(b, places, last)?;
    require!((1..64).contains(&count), "it has {count} indices for each element");
    Ok((0..count).map(|index| select(b, places, last, index.into())).collect())
}
