//! Stacking, flipping and diagonals under NumPy's names.

use driftscope_graph::op::{Binary, PadMode, Reduce};
use driftscope_graph::{Builder, Op, Size, ValueId};

use super::call::Call;
use super::layout::{diagonal, rolled};
use super::{Formula, One};
use crate::compose::{axis, padded, rank, unsqueeze, write_through};
use crate::error::Result;
use crate::term::{Term, Terms};

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        "hstack" => |b, c| stack(b, c, usize::from(c.result_dims().len() > 1), &[0]),
        "vstack" | "row_stack" => |b, c| stack(b, c, 0, &[0, 0]),
        "column_stack" => |b, c| stack(b, c, 1, &[0, 1]),
        "dstack" => |b, c| stack(b, c, 2, &[0, 0, 2]),
        "flipud" | "fliplr" => |b, c| Ok(b.add(Op::Flip(vec![usize::from(c.name() == "fliplr")]), &[c.input()?])),
        "fft_fftshift" | "fft_ifftshift" => |b, c| {
            let (mut x, count) = (c.input()?, rank(b, c.input()?)?);
            for along in if c.has("dim") { c.ints("dim")? } else { (0..count as i64).collect() } {
                let axis = axis(along, count)?;
                let size = b.size(x, axis);
                let half = b.size_op(Binary::FloorDiv, size, Size::Known(2));
                let shift = if c.name() == "fft_fftshift" { half } else { b.size_op(Binary::Sub, size, half) };
                x = rolled(b, x, axis, shift);
            }
            Ok(x)
        },
        "atleast_1d" | "atleast_2d" | "atleast_3d" => {
            |b, c| with_axes(b, c.input()?, &[0, 0, 2][..c.result_dims().len().min(3)])
        }
        "rot90" => |b, c| {
            let (mut x, rank) = (c.input()?, rank(b, c.input()?)?);
            let plane = if c.has("dims") { c.per_axis("dims", 2, 0)? } else { vec![0, 1] };
            let (from, to) = (axis(plane[0], rank)?, axis(plane[1], rank)?);
            for _ in 0..c.int("k", 1)?.rem_euclid(4) {
                x = b.add(Op::Flip(vec![to]), &[x]);
                x = b.transpose(x, rank, from, to);
            }
            Ok(x)
        },
        "linalg_diagonal" => {
            |b, c| diagonal(b, c.input()?, c.int("offset", 0)?, [c.int("dim1", -2)?, c.int("dim2", -1)?])
        }
        "trace" => |b, c| {
            let x = b.cast(c.input()?, c.dtype());
            diagonal(b, x, 0, [0, 1]).map(|entries| b.reduce(Reduce::Sum, entries, &[0], false))
        },
        _ => return None,
    })
}

pub fn formula(name: &str) -> Option<Formula> {
    Some(match name {
        "diag" => |t, c| {
            let (x, offset) = (t.of(c.input()?), c.int("diagonal", 0)?);
            if x.rank()? == 1 {
                on_diagonal(t, x, offset, [0, 1])
            } else {
                x.try_then(|b, x| diagonal(b, x, offset, [0, 1]))
            }
        },
        "diagflat" => |t, c| on_diagonal(t, t.of(c.input()?).flat(), c.int("offset", 0)?, [0, 1]),
        "diag_embed" => {
            |t, c| on_diagonal(t, t.of(c.input()?), c.int("offset", 0)?, [c.int("dim1", -2)?, c.int("dim2", -1)?])
        }
        "block_diag" => |t, c| {
            let mut whole = t.size(Size::ZERO).cast(c.dtype()).expand(&[Size::ZERO; 2]);
            for block in c.tensors("tensors")? {
                let block = t.make(|b| with_axes(b, block, &[0, 0]))?.cast(c.dtype());
                let (before, after) = ([whole.size(1), Size::ZERO], [Size::ZERO, block.size(1)]);
                let below = block.try_then(|b, x| padded(b, x, PadMode::Constant, &before, 0.0))?;
                whole = whole
                    .try_then(|b, x| padded(b, x, PadMode::Constant, &after, 0.0))?
                    .apply(Op::Concat { axis: 0 }, &[below]);
            }
            Ok(whole)
        },
        "cartesian_prod" => |t, c| {
            let vectors = Vec::from_iter(c.tensors("tensors")?.into_iter().map(|own| t.of(own)));
            let (sizes, count) = (Vec::from_iter(vectors.iter().map(|own| own.size(0))), vectors.len());
            let spread = |axis: usize| vectors[axis].then(|b, x| b.along_axis(x, axis, count)).expand(&sizes);
            let columns = Vec::from_iter((0..count).map(|axis| spread(axis).reshape(&[Size::REST, Size::ONE])));
            Ok(if count == 1 { vectors[0] } else { columns[0].apply(Op::Concat { axis: 1 }, &columns[1..]) })
        },
        "kron" => |t, c| {
            let ([x, y], rank) = (c.terms(t, c.dtype())?, c.result_dims().len());
            let full = |own: Term| {
                own.shape().map(|sizes| [vec![Size::ONE; rank.saturating_sub(sizes.len())], sizes].concat())
            };
            let (outer, inner) = (full(x)?, full(y)?);
            let x = x.reshape(&Vec::from_iter(outer.iter().flat_map(|&size| [size, Size::ONE])));
            let y = y.reshape(&Vec::from_iter(inner.iter().flat_map(|&size| [Size::ONE, size])));
            let sizes = outer.into_iter().zip(inner).map(|(one, other)| t.with(|b| b.size_op(Binary::Mul, one, other)));
            Ok((x * y).reshape(&Vec::from_iter(sizes)))
        },
        "cross" | "linalg_cross" => |t, c| {
            let first_of_three =
                c.result_dims().iter().position(|&size| size == Some(3)).filter(|_| c.name() == "cross");
            let (x, axis) = c.term_along(t, first_of_three.map_or(-1, |axis| axis as i64))?;
            let [[x_next, x_last], [y_next, y_last]] = [x, c.term(t, "other")?]
                .map(|own| [2, 1].map(|shift| own.then(|b, own| rolled(b, own, axis, Size::Known(shift)))));
            Ok(x_next * y_last - x_last * y_next)
        },
        _ => return None,
    })
}

/// Zeros, with the last axis of `x` along a diagonal of the two `axes`.
fn on_diagonal<'t>(t: &'t Terms, x: Term<'t>, offset: i64, axes: [i64; 2]) -> Result<Term<'t>> {
    let mut sizes = x.shape()?;
    let (rank, length) = (sizes.len() + 1, sizes.pop().ok_or_else(|| problem!("it needs an axis"))?);
    let side = t.with(|b| b.size_op(Binary::Add, length, Size::Known(offset.saturating_abs())));
    let (one, other) = (axis(axes[0], rank)?, axis(axes[1], rank)?);
    require!(one != other, "it needs two different axes");
    sizes.insert(one.min(other), side);
    sizes.insert(one.max(other), side);
    let zeros = x.number(0.0).expand(&sizes);
    zeros.try_then(|b, zeros| write_through(b, zeros, x.value, |b, all| diagonal(b, all, offset, axes)))
}

/// A tensor of rank `r` gets the new axes `new_axes[r..]`.
fn with_axes(b: &mut Builder, x: ValueId, new_axes: &[usize]) -> Result<ValueId> {
    new_axes.iter().skip(rank(b, x)?).try_fold(x, |x, &new| unsqueeze(b, x, new))
}

fn stack(b: &mut Builder, c: &Call, axis: usize, new_axes: &[usize]) -> Result<ValueId> {
    let mut parts = c.tensors("tensors")?;
    for part in &mut parts {
        let converted = b.cast(*part, c.dtype());
        *part = with_axes(b, converted, new_axes)?;
    }
    Ok(b.add(Op::Concat { axis }, &parts))
}
