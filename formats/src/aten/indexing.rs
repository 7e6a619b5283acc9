//! Operators that read or write by index.

use driftscope_graph::op::{Binary, Compare, Reduce};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::call::{Arg, Call};
use super::elementwise::compare;
use super::layout::slice;
use super::{Many, One};
use crate::compose::{gather_along, indices_along, rank, scaled, select, shape, unsqueeze};
use crate::error::Result;

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        "embedding" => |b, c| {
            c.ignore(&["padding_idx", "scale_grad_by_freq", "sparse"]);
            Ok(b.add(Op::Gather { axis: 0 }, &[c.input()?, c.tensor("indices")?]))
        },
        "index_select" => |b, c| {
            let ((x, axis, _), index) = (c.input_along(b, 0)?, index_vector(b, c)?);
            Ok(b.add(Op::Gather { axis }, &[x, index]))
        },
        "gather" => |b, c| {
            let (x, axis, _) = c.input_along(b, 0)?;
            gather_along(b, x, axis, c.tensor("index")?)
        },
        "take" => |b, c| {
            let flat = b.reshape(c.input()?, &[Size::REST]);
            Ok(b.add(Op::Gather { axis: 0 }, &[flat, c.tensor("index")?]))
        },
        "index" | "_unsafe_index" => |b, c| {
            let Advanced { x, axis, indices, .. } = Advanced::new(b, c)?;
            Ok(b.add(Op::Gather { axis }, &[vec![x], indices].concat()))
        },
        "index_put" | "_unsafe_index_put" => |b, c| {
            let (Advanced { x, axis, indices, back }, updates) =
                (Advanced::new(b, c)?, c.operand(b, "values", c.dtype())?);
            let combine = c.flag("accumulate", false)?.then_some(Binary::Add);
            let written = b.add(Op::Scatter { axis, combine }, &[vec![x, updates], indices].concat());
            Ok(b.permute(written, back))
        },
        "index_copy" | "index_add" | "index_fill" => |b, c| {
            let ((x, axis, _), index) = (c.input_along(b, 0)?, index_vector(b, c)?);
            let updates = c.operand(b, if c.has("value") { "value" } else { "source" }, c.dtype())?;
            let updates = scaled(b, updates, c.float("alpha", 1.0)?);
            Ok(b.add(
                Op::Scatter { axis, combine: (c.name() == "index_add").then_some(Binary::Add) },
                &[x, updates, index],
            ))
        },
        "select_scatter" | "slice_scatter" => |b, c| {
            let ((x, axis, _), updates) = (c.input_along(b, 0)?, c.operand(b, "src", c.dtype())?);
            let size = b.size(x, axis);
            let all = b.indices(size, 0);
            let index = if c.name() == "slice_scatter" {
                slice(b, c, all, 0)?
            } else {
                select(b, all, 0, c.size("index", Size::ZERO)?)
            };
            Ok(b.add(Op::Scatter { axis, combine: None }, &[x, updates, index]))
        },
        "scatter" | "scatter_add" | "scatter_reduce" => scatter,
        "masked_select" | "masked_scatter" => masked,
        "index_reduce" => |b, c| {
            let ((x, axis, _), index) = (c.input_along(b, 0)?, index_vector(b, c)?);
            combine_into(b, c, x, c.tensor("source")?, axis, &[index])
        },
        "put" => |b, c| {
            let (sizes, combine) = (shape(b, c.input()?)?, c.flag("accumulate", false)?.then_some(Binary::Add));
            let operands =
                [c.input()?, c.tensor("source")?, c.tensor("index")?].map(|own| b.reshape(own, &[Size::REST]));
            let written = b.add(Op::Scatter { axis: 0, combine }, &operands);
            Ok(b.reshape(written, &sizes))
        },
        "take_along_dim" => |b, c| {
            let (x, index) = (c.input()?, c.tensor("indices")?);
            if !c.has("dim") {
                let operands = [x, index].map(|own| b.reshape(own, &[Size::REST]));
                return Ok(b.add(Op::Gather { axis: 0 }, &operands));
            }
            let mut indices = indices_along(b, usize::MAX, x)?;
            *indices.get_mut(c.input_along(b, 0)?.1).ok_or_else(|| problem!("it needs an axis"))? = index;
            Ok(b.add(Op::Gather { axis: 0 }, &[vec![x], indices].concat()))
        },
        "max_unpool2d" | "max_unpool3d" => |b, c| {
            c.ignore(&["stride", "padding"]);
            unpooled(b, c.input()?, c.tensor("indices")?, &c.sizes("output_size")?)
        },
        "nonzero" | "argwhere" => |b, c| Ok(b.add(Op::NonZero, &[c.input()?])),
        "isin" => |b, c| {
            c.ignore(&["assume_unique"]);
            let found = count_matches(b, Compare::Equal, c.input()?, c.at(1))?;
            Ok(b.compare_scalar(if c.flag("invert", false)? { Compare::Equal } else { Compare::NotEqual }, found, 0.0))
        },
        "bucketize" | "searchsorted" => |b, c| {
            let (values, bounds) = if c.name() == "bucketize" {
                (c.input()?, c.tensor("boundaries")?)
            } else {
                (c.tensor("self")?, c.input()?)
            };
            require!(rank(b, bounds)? == 1, "its boundaries must be one vector");
            let right = c.flag("right", false)? | (c.text("side", "left")? == "right");
            count_matches(b, if right { Compare::GreaterEqual } else { Compare::Greater }, values, &Arg::Tensor(bounds))
        },
        _ => return None,
    })
}

pub fn many(name: &str) -> Option<Many> {
    (name == "nonzero_numpy").then_some(|b, c| mask_indices(b, c.input()?))
}

/// Zeros with the last axes `sizes`, and each value at its flat place within those.
fn unpooled(b: &mut Builder, x: ValueId, places: ValueId, sizes: &[Size]) -> Result<ValueId> {
    let mut planes = shape(b, x)?;
    planes.truncate(planes.len().saturating_sub(sizes.len()));
    let (count, area, zero) = (b.size_product(&planes), b.size_product(sizes), b.scalar(b[x].dtype, 0.0));
    let [x, places] = [x, places].map(|own| b.reshape(own, &[count, Size::REST]));
    let operands = [b.expand(zero, &[count, area]), x, b.indices(count, 1), places];
    let written = b.add(Op::Scatter { axis: 0, combine: None }, &operands);
    Ok(b.reshape(written, &[&planes, sizes].concat()))
}

fn index_vector(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let index = c.tensor("index")?;
    Ok(if rank(b, index)? == 1 { index } else { b.reshape(index, &[Size::REST]) })
}

/// For each element of `x`, with how many of `others` it stands in the relation `op`.
fn count_matches(b: &mut Builder, op: Compare, x: ValueId, others: &Arg) -> Result<ValueId> {
    let last = rank(b, x)?;
    let others = others.tensor().map_or_else(|| others.clone(), |others| Arg::Tensor(b.reshape(others, &[Size::REST])));
    let column = Arg::Tensor(unsqueeze(b, x, last)?);
    let matches = compare(b, op, &column, &others)?;
    let ones = b.cast(matches, DType::I64);
    Ok(b.reduce(Reduce::Sum, ones, &[last], false))
}

/// The index vectors of a mask's true elements.
fn mask_indices(b: &mut Builder, mask: ValueId) -> Result<Vec<ValueId>> {
    let places = b.add(Op::NonZero, &[mask]);
    Ok((0..rank(b, mask)?).map(|axis| select(b, places, 1, axis.into())).collect())
}

/// NumPy's advanced indexing, with the indexed axes made neighbours.
struct Advanced {
    x: ValueId,
    axis: usize,
    indices: Vec<ValueId>,
    /// The order that undoes that.
    back: Vec<usize>,
}

impl Advanced {
    fn new(b: &mut Builder, c: &Call) -> Result<Self> {
        let (x, mut by_axis) = (c.input()?, Vec::new());
        for item in c.get("indices").items() {
            match item.tensor() {
                Some(mask) if matches!(b[mask].dtype, DType::Bool | DType::U8) => {
                    by_axis.extend(mask_indices(b, mask)?.into_iter().map(Some))
                }
                index => by_axis.push(index),
            }
        }
        let (rank, indexed): (usize, Vec<usize>) =
            (rank(b, x)?, (0..by_axis.len()).filter(|&axis| by_axis[axis].is_some()).collect());
        require!(!indexed.is_empty() && by_axis.len() <= rank, "its indices do not fit {rank} axes");
        let indices = by_axis.into_iter().flatten().collect();
        if indexed[indexed.len() - 1] - indexed[0] < indexed.len() {
            return Ok(Self { x, axis: indexed[0], indices, back: (0..rank).collect() });
        }
        let order: Vec<usize> =
            indexed.iter().copied().chain((0..rank).filter(|axis| !indexed.contains(axis))).collect();
        let mut back = vec![0; rank];
        for (to, &from) in order.iter().enumerate() {
            back[from] = to;
        }
        Ok(Self { x: b.permute(x, order), axis: 0, indices, back })
    }
}

fn scatter(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let ((x, axis, _), index) = (c.input_along(b, 0)?, c.tensor("index")?);
    let mut updates = c.operand(b, if c.has("value") { "value" } else { "src" }, c.dtype())?;
    if rank(b, updates)? > 0 && (b[updates].shape().is_none() || b[updates].dims != b[index].dims) {
        for (at, size) in shape(b, index)?.into_iter().enumerate() {
            updates = b.slice(updates, at, Size::ZERO, size, 1);
        }
    }
    let indices = indices_along(b, axis, index)?;
    combine_into(b, c, x, updates, 0, &indices)
}

/// By the arguments `reduce` and `include_self`.
fn combine_into(
    b: &mut Builder,
    c: &Call,
    mut x: ValueId,
    updates: ValueId,
    axis: usize,
    indices: &[ValueId],
) -> Result<ValueId> {
    let write =
        |b: &mut Builder, x, combine, updates| b.add(Op::Scatter { axis, combine }, &[&[x, updates], indices].concat());
    let reduction = c.text("reduce", if c.name() == "scatter_add" { "add" } else { "" })?;
    let (combine, neutral) = match reduction {
        "" => return Ok(write(b, x, None, updates)),
        "add" | "sum" | "mean" => (Binary::Add, b.scalar(c.dtype(), 0.0)),
        "multiply" | "prod" => (Binary::Mul, b.scalar(c.dtype(), 1.0)),
        "amax" => (Binary::Max, updates),
        "amin" => (Binary::Min, updates),
        other => unsupported!("reduction `{other}` is not supported"),
    };
    let include_self = c.flag("include_self", true)?;
    if !include_self {
        x = write(b, x, None, neutral);
    }
    let combined = write(b, x, Some(combine), updates);
    if reduction != "mean" {
        return Ok(combined);
    }
    let (shape, own, one) =
        (shape(b, x)?, b.scalar(c.dtype(), u8::from(include_self).into()), b.scalar(c.dtype(), 1.0));
    let counts = b.expand(own, &shape);
    let counts = write(b, counts, Some(Binary::Add), one);
    let counts = b.binary(Binary::Max, counts, one);
    Ok(b.binary(if c.dtype().is_float() { Binary::Div } else { Binary::FloorDiv }, combined, counts))
}

fn masked(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, shape) = (c.input()?, shape(b, c.input()?)?);
    let mask = b.expand(c.tensor("mask")?, &shape);
    let indices = mask_indices(b, mask)?;
    require!(!indices.is_empty(), "it needs an axis");
    let Some(source) = c.optional_tensor("source")? else {
        return Ok(b.add(Op::Gather { axis: 0 }, &[vec![x], indices].concat()));
    };
    let (flat, count) = (b.reshape(source, &[Size::REST]), b.size(indices[0], 0));
    let updates = b.slice(flat, 0, Size::ZERO, count, 1);
    Ok(b.add(Op::Scatter { axis: 0, combine: None }, &[vec![x, updates], indices].concat()))
}
