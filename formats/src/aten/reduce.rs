//! Reductions, scans, orderings and distances.

use driftscope_graph::op::{Binary, Compare, Reduce, Unary};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::call::Call;
use super::elementwise::binary;
use super::{Many, One};
use crate::compose::{axis, band, gather_along, log_sum_exp, norm, rank, squeeze, unsqueeze};
use crate::error::Result;

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        "sum" => |b, c| reduce(b, c, Reduce::Sum),
        "mean" => |b, c| reduce(b, c, Reduce::Mean),
        "prod" => |b, c| reduce(b, c, Reduce::Product),
        "max" | "amax" | "any" => {
            |b, c| if c.has("other") { binary(b, c, Binary::Max) } else { reduce(b, c, Reduce::Max) }
        }
        "min" | "amin" | "all" => {
            |b, c| if c.has("other") { binary(b, c, Binary::Min) } else { reduce(b, c, Reduce::Min) }
        }
        "argmax" | "argmin" => |b, c| Ok(extreme(b, c, c.name() == "argmax")?[1]),
        "argsort" => |b, c| Ok(sort(b, c)?[1]),
        "cumsum" | "cumprod" => |b, c| {
            let (x, axis, _) = c.input_along(b, 0)?;
            let x = b.cast(x, c.dtype());
            Ok(b.add(Op::Scan { kind: if c.name() == "cumsum" { Reduce::Sum } else { Reduce::Product }, axis }, &[x]))
        },
        "var" | "std" | "prims.var" => |b, c| Ok(moments(b, c)?[0]),
        "logsumexp" => |b, c| {
            let x = b.cast(c.input()?, c.dtype());
            log_sum_exp(b, x, &axes(b, c)?, c.flag("keepdim", false)?)
        },
        "linalg_vector_norm" | "norm" | "linalg_norm" | "frobenius_norm" => |b, c| {
            let (axes, power) = (axes(b, c)?, c.float(if c.name() == "norm" { "p" } else { "ord" }, 2.0)?);
            supported!(c.name() != "linalg_norm" || axes.len() == 1 || !c.has("ord"), "matrix norms are not supported");
            let x = b.cast(c.input()?, c.dtype());
            Ok(norm(b, x, power, &axes, c.flag("keepdim", false)?))
        },
        "cosine_similarity" => cosine_similarity,
        "cdist" | "_cdist_forward" => |b, c| {
            c.ignore(&["compute_mode"]);
            distances(b, c.input()?, c.tensor("x2")?, c.float("p", 2.0)?)
        },
        "pdist" | "_pdist_forward" => |b, c| {
            let (x, rows) = (c.input()?, b.size(c.input()?, 0));
            let (all, above) =
                (distances(b, x, x, c.float("p", 2.0)?)?, band(b, rows, rows, Compare::Greater, Size::ZERO));
            let (all, above) = (b.reshape(all, &[Size::REST]), b.reshape(above, &[Size::REST]));
            let places = b.add(Op::NonZero, &[above]);
            let places = b.reshape(places, &[Size::REST]);
            Ok(b.add(Op::Gather { axis: 0 }, &[all, places]))
        },
        "diff" => difference,
        _ => return None,
    })
}

pub fn many(name: &str, overload: &str) -> Option<Many> {
    Some(match name {
        "max" | "min" if overload.starts_with("dim") => |b, c| extreme(b, c, c.name() == "max"),
        "aminmax" => |b, c| Ok(vec![reduce(b, c, Reduce::Min)?, reduce(b, c, Reduce::Max)?]),
        "sort" | "topk" => sort,
        "var_mean" | "std_mean" => moments,
        _ => return None,
    })
}

/// The axes that `dim` names, or all if it names none.
pub fn axes(b: &Builder, c: &Call) -> Result<Vec<usize>> {
    let (rank, named) = (rank(b, c.input()?)?, c.ints(if c.has("dims") { "dims" } else { "dim" })?);
    let named = named.into_iter().map(|each| axis(each, rank)).collect::<Result<Vec<_>>>()?;
    Ok((0..rank).filter(|axis| named.is_empty() || named.contains(axis)).collect())
}

fn reduce(b: &mut Builder, c: &Call, kind: Reduce) -> Result<ValueId> {
    let x = b.cast(c.input()?, if ["any", "all"].contains(&c.name()) { DType::Bool } else { c.dtype() });
    Ok(b.reduce(kind, x, &axes(b, c)?, c.flag("keepdim", false)?))
}

/// The greatest or least values, and their indices.
fn extreme(b: &mut Builder, c: &Call, greatest: bool) -> Result<Vec<ValueId>> {
    let (mut x, axis, rank) = c.input_along(b, 0)?;
    let (keep, whole) = (c.flag("keepdim", false)?, !c.has("dim") || rank == 0);
    if whole {
        x = b.reshape(x, &[Size::REST]);
    }
    let index = b.add(Op::ArgExtreme { greatest, axis }, &[x]);
    let index = match (whole, keep) {
        (true, _) => b.reshape(index, &vec![Size::ONE; c.result_dims().len()]),
        (false, true) => index,
        (false, false) => squeeze(b, index, &[axis])?,
    };
    Ok(vec![b.reduce(if greatest { Reduce::Max } else { Reduce::Min }, x, &[axis], keep && !whole), index])
}

/// The sorted values, or the first `k` of them, and their indices.
fn sort(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["stable", "sorted"]);
    let (x, axis, _) = c.input_along(b, -1)?;
    let descending = if c.name() == "topk" { c.flag("largest", true)? } else { c.flag("descending", false)? };
    let mut order = b.add(Op::ArgSort { descending, axis }, &[x]);
    if c.has("k") {
        order = b.narrow(order, axis, Size::ZERO, c.size("k", Size::ZERO)?);
    }
    Ok(vec![gather_along(b, x, axis, order)?, order])
}

/// The variance or standard deviation, and the mean.
fn moments(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (x, axes, keep) = (c.input()?, axes(b, c)?, c.flag("keepdim", false)?);
    let correction = c.float("correction", u8::from(c.flag("unbiased", true)?).into())?;
    let mean = b.reduce(Reduce::Mean, x, &axes, true);
    let deviation = b.binary(Binary::Sub, x, mean);
    let square = b.binary(Binary::Mul, deviation, deviation);
    let mut spread = b.reduce(if correction == 0.0 { Reduce::Mean } else { Reduce::Sum }, square, &axes, keep);
    if correction != 0.0 {
        let sizes: Vec<Size> = axes.iter().map(|&axis| b.size(x, axis)).collect();
        let count = b.size_product(&sizes);
        let count = b.size_value(count);
        let count = b.cast(count, DType::F64);
        let freedom = b.with_scalar(Binary::Sub, count, correction);
        let freedom = b.cast(freedom, b[x].dtype);
        spread = b.binary(Binary::Div, spread, freedom);
    }
    let spread = if c.name().starts_with("std") { b.unary(Unary::Sqrt, spread) } else { spread };
    Ok(vec![spread, if keep { mean } else { squeeze(b, mean, &axes)? }])
}

fn cosine_similarity(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (sides, epsilon) = ([c.input()?, c.tensor("x2")?], c.float("eps", 1e-8)?);
    let product = b.binary(Binary::Mul, sides[0], sides[1]);
    let (full, axis) = (rank(b, product)?, axis(c.int("dim", 1)?, rank(b, product)?)?);
    let mut result = b.reduce(Reduce::Sum, product, &[axis], true);
    for side in sides {
        let Some(own) = axis.checked_sub(full - rank(b, side)?) else { refuse!("both operands need axis {axis}") };
        supported!(b[side].size(own) == b[product].size(axis), "broadcasting along axis {axis} is not supported");
        let length = norm(b, side, 2.0, &[own], true);
        let length = b.unary(Unary::Clamp { min: epsilon, max: f64::INFINITY }, length);
        result = b.binary(Binary::Div, result, length);
    }
    squeeze(b, result, &[axis])
}

/// Between each row of `left` and each row of `right`.
fn distances(b: &mut Builder, left: ValueId, right: ValueId, power: f64) -> Result<ValueId> {
    let (left, right) = (
        unsqueeze(b, left, rank(b, left)?.saturating_sub(1))?,
        unsqueeze(b, right, rank(b, right)?.saturating_sub(2))?,
    );
    let difference = b.binary(Binary::Sub, left, right);
    Ok(norm(b, difference, power, &[rank(b, difference)? - 1], false))
}

fn difference(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, axis, _) = c.input_along(b, -1)?;
    let parts = [c.optional_tensor("prepend")?, Some(x), c.optional_tensor("append")?];
    let parts: Vec<ValueId> = parts.into_iter().flatten().map(|part| b.cast(part, c.dtype())).collect();
    let (mut x, order) = (b.add(Op::Concat { axis }, &parts), c.int("n", 1)?);
    supported!(order < 1024, "differences of order {order} are not supported");
    for _ in 0..order {
        let (later, earlier) =
            (b.slice(x, axis, Size::ONE, Size::END, 1), b.slice(x, axis, Size::ZERO, Size::Known(-1), 1));
        x = b.binary(Binary::Sub, later, earlier);
    }
    Ok(x)
}
