//! Integrals and derivatives of samples, and numbers spaced by powers.

use driftscope_graph::op::Compare::{Equal, Less};
use driftscope_graph::op::{Binary, Reduce, Unary};
use driftscope_graph::{DType, Op};

use super::call::Call;
use super::create::linspace;
use super::{Formula, Formulas};
use crate::compose::axis;
use crate::error::Result;
use crate::term::{Term, Terms};

pub fn formula(name: &str) -> Option<Formula> {
    Some(match name {
        "trapezoid" | "trapz" => |t, c| areas(t, c).map(|(areas, axis)| areas.over(Reduce::Sum, &[axis])),
        "cumulative_trapezoid" => {
            |t, c| areas(t, c).map(|(areas, axis)| areas.apply(Op::Scan { kind: Reduce::Sum, axis }, &[]))
        }
        "logspace" => |t, c| {
            let powers = t.make(|b| linspace(b, c))?;
            Ok(powers.number(c.float("base", 10.0)?).zip(Binary::Pow, powers))
        },
        "linalg_vander" => |t, c| {
            let (x, last) = c.term_along(t, -1)?;
            let powers = t.indices(c.size("N", x.size(last))?, 0);
            Ok(x.cast(c.dtype()).unsqueeze(last + 1)?.zip(Binary::Pow, powers))
        },
        _ => return None,
    })
}

pub fn formulas(name: &str) -> Option<Formulas> {
    Some(match name {
        "gradient" => |t, c| {
            supported!(c.int("edge_order", 1)? == 1, "edges of the second order are not supported");
            let (x, spacings) = (c.term(t, "self")?, c.floats("spacing")?);
            let axes = if c.has("dim") { c.ints("dim")? } else { Vec::from_iter(0..x.rank()? as i64) };
            let mut slopes = Vec::new();
            for (index, along) in axes.into_iter().enumerate() {
                let (axis, spacing) = (axis(along, x.rank()?)?, spacings.get(index).or(spacings.first()));
                let steps = differences(x, axis) / spacing.copied().unwrap_or(1.0);
                let extended =
                    steps.slice(axis, 0, 1).apply(Op::Concat { axis }, &[steps, steps.slice(axis, -1, i64::MAX)]);
                slopes.push(midpoints(extended, axis));
            }
            Ok(slopes)
        },
        "frexp" => |t, c| {
            let [x] = c.terms(t, DType::F64)?;
            let exponent = x.abs().map(Unary::Log2).map(Unary::Floor) + 1.0;
            let exponent = exponent.unless(exponent.abs().is(Less, f64::INFINITY).is(Equal, 0.0), 0.0);
            Ok(vec![x / x.number(2.0).zip(Binary::Pow, exponent), exponent])
        },
        _ => return None,
    })
}

fn differences(x: Term, axis: usize) -> Term {
    x.slice(axis, 1, i64::MAX) - x.slice(axis, 0, -1)
}

fn midpoints(x: Term, axis: usize) -> Term {
    (x.slice(axis, 1, i64::MAX) + x.slice(axis, 0, -1)) / 2.0
}

fn areas<'t>(t: &'t Terms, c: &Call) -> Result<(Term<'t>, usize)> {
    let (heights, axis) = c.term_along(t, -1)?;
    let rank = heights.rank()?;
    let widths = match c.optional_term(t, "x")? {
        None => t.of(t.with(|b| b.scalar(c.dtype(), 1.0))) * c.float("dx", 1.0)?,
        Some(x) if x.rank()? == 1 => differences(x, 0).then(|b, own| b.along_axis(own, axis, rank)),
        Some(x) => {
            differences(x, (axis + x.rank()?).checked_sub(rank).ok_or_else(|| problem!("`x` lacks axis {axis}"))?)
        }
    };
    Ok((midpoints(heights.cast(c.dtype()), axis) * widths, axis))
}
