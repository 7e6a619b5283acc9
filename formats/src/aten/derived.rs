//! Operators that are short formulas of plainer ones.

use std::f64::consts::{LN_2, PI};

use driftscope_graph::op::Compare::{Equal, Greater, Less, LessEqual};
use driftscope_graph::op::{Binary, Reduce, Unary};
use driftscope_graph::{DType, Size};

use super::Formula;
use super::call::Call;
use super::reduce::axes;
use crate::compose::{axis, norm};
use crate::error::Result;
use crate::term::{Term, Terms};

pub fn formula(name: &str) -> Option<Formula> {
    Some(match name {
        "deg2rad" => |t, c| Ok(c.term(t, "self")? * (PI / 180.0)),
        "rad2deg" => |t, c| Ok(c.term(t, "self")? * (180.0 / PI)),
        "isposinf" => |t, c| c.terms(t, DType::F64).map(|[x]| x.is(Equal, f64::INFINITY)),
        "isneginf" => |t, c| c.terms(t, DType::F64).map(|[x]| x.is(Equal, f64::NEG_INFINITY)),
        "signbit" => |t, c| c.terms(t, DType::F64).map(|[x]| sign_bit(x)),
        "copysign" => |t, c| c.terms(t, c.dtype()).map(|[x, other]| x.abs().unless(sign_bit(other), -x.abs())),
        "heaviside" => |t, c| {
            c.terms(t, c.dtype()).map(|[x, at_zero]| {
                at_zero.unless(x.is(Greater, 0.0), 1.0).unless(x.is(Less, 0.0), 0.0).unless(x.is_nan(), 0.0)
            })
        },
        "hypot" => |t, c| c.terms(t, DType::F64).map(|[x, y]| (x * x + y * y).map(Unary::Sqrt)),
        "float_power" => |t, c| c.terms(t, c.dtype()).map(|[x, power]| x.zip(Binary::Pow, power)),
        "ldexp" => |t, c| c.terms(t, DType::F64).map(|[x, power]| x * x.number(2.0).zip(Binary::Pow, power)),
        "fmax" => |t, c| c.terms(t, c.dtype()).map(|[x, y]| y.unless(x.is(Greater, y).zip(Binary::Or, y.is_nan()), x)),
        "fmin" => |t, c| c.terms(t, c.dtype()).map(|[x, y]| y.unless(x.is(Less, y).zip(Binary::Or, y.is_nan()), x)),
        "xlogy" | "special_xlogy" | "special_xlog1py" => |t, c| {
            let [x, y] = c.terms(t, c.dtype())?;
            let log = y.map(if c.name().ends_with("1py") { Unary::Log1p } else { Unary::Log });
            Ok((x * log).unless(x.is(Equal, 0.0), 0.0).unless(y.is_nan(), y))
        },
        "logaddexp" => |t, c| c.terms(t, c.dtype()).map(|[x, y]| log_add_exp(x, y)),
        "logaddexp2" => |t, c| c.terms(t, DType::F64).map(|[x, y]| log_add_exp(x * LN_2, y * LN_2) / LN_2),
        "logcumsumexp" => log_cumulative_sum_exp,
        "isclose" => |t, c| {
            let [x, y] = c.terms(t, DType::F64)?;
            let allowed = y.abs() * c.float("rtol", 1e-5)? + c.float("atol", 1e-8)?;
            let gap = (x - y).abs();
            let is_near = gap.is(LessEqual, allowed.min(f64::MAX)).zip(Binary::Or, x.is(Equal, y));
            let are_nan = x.is_nan().zip(Binary::And, y.is_nan());
            Ok(if c.flag("equal_nan", false)? { is_near.zip(Binary::Or, are_nan) } else { is_near })
        },
        "count_nonzero" => |t, c| {
            let [is_set] = c.terms(t, DType::Bool)?;
            Ok(is_set.cast(DType::I64).over(Reduce::Sum, &t.with(|b| axes(b, c))?))
        },
        "nansum" | "nanmean" => |t, c| {
            let (x, axes, keep) = (c.term(t, "self")?, t.with(|b| axes(b, c))?, c.flag("keepdim", false)?);
            let [sum, count] = [x.unless(x.is_nan(), 0.0), x.is(Equal, x).cast(c.dtype())]
                .map(|own| own.then(|b, own| b.reduce(Reduce::Sum, own, &axes, keep)));
            Ok(if c.name() == "nansum" { sum } else { sum / count })
        },
        "sum_to_size" => |t, c| {
            let (x, sizes) = (c.term(t, "self")?, c.sizes("size")?);
            let leading = x.rank()?.saturating_sub(sizes.len());
            let summed = (0..x.rank()?).filter(|&axis| axis < leading || sizes[axis - leading] == Size::ONE);
            Ok(x.over(Reduce::Sum, &Vec::from_iter(summed)).reshape(&sizes))
        },
        "linalg_vecdot" => |t, c| {
            let products = c.terms(t, c.dtype()).map(|[x, y]| x * y)?;
            Ok(products.over(Reduce::Sum, &[axis(c.int("dim", -1)?, products.rank()?)?]))
        },
        "dist" => |t, c| {
            let (gap, power) = (c.terms(t, c.dtype()).map(|[x, y]| x - y)?, c.float("p", 2.0)?);
            Ok(gap.flat().then(|b, gap| norm(b, gap, power, &[0], false)))
        },
        "pairwise_distance" => |t, c| {
            let [x, y] = c.terms(t, c.dtype())?;
            distance(c, x, y)
        },
        "renorm" => |t, c| {
            let ((x, kept), power, most) = (c.term_along(t, 0)?, c.float("p", 2.0)?, c.float("maxnorm", 1.0)?);
            let others = Vec::from_iter((0..x.rank()?).filter(|&axis| axis != kept));
            let length = x.then(|b, x| norm(b, x, power, &others, true));
            Ok(x.unless(length.is(Greater, most), x * most / (length + 1e-7)))
        },
        "_softmax_backward_data" => |t, c| {
            c.ignore(&["input_dtype"]);
            let ((gradient, axis), shares) = (c.term_along(t, 0)?, c.term(t, "output")?);
            Ok(shares * (gradient - (gradient * shares).along(Reduce::Sum, axis)))
        },
        "native_dropout_backward" => {
            |t, c| Ok(c.term(t, "grad_output")? * c.term(t, "mask")? * c.float("scale", 1.0)?)
        }
        _ => return None,
    })
}

/// Along the last axis, by the arguments `p`, `eps` and `keepdim`.
pub fn distance<'t>(c: &Call, x: Term<'t>, y: Term<'t>) -> Result<Term<'t>> {
    let (gap, power, keep) = (x - y + c.float("eps", 1e-6)?, c.float("p", 2.0)?, c.flag("keepdim", false)?);
    let last = Vec::from_iter(gap.rank()?.checked_sub(1));
    Ok(gap.then(|b, gap| norm(b, gap, power, &last, keep)))
}

fn log_add_exp<'t>(x: Term<'t>, y: Term<'t>) -> Term<'t> {
    // Equal infinities have no difference.
    let gap = (x.min(y) - x.max(y)).unless(x.is(Equal, y), 0.0);
    x.max(y) + gap.exp().map(Unary::Log1p)
}

/// Each place sums its own prefix, since one shift for a whole line would lose its early values.
fn log_cumulative_sum_exp<'t>(t: &'t Terms, c: &Call) -> Result<Term<'t>> {
    let (x, axis) = c.term_along(t, 0)?;
    let (length, trailing) = (x.size(axis), x.rank()? - 1 - axis);
    let is_later = t.indices(length, trailing).is(Greater, t.indices(length, trailing + 1));
    let prefixes = x.unsqueeze(axis)?.unless(is_later, f64::NEG_INFINITY);
    prefixes.try_then(|b, all| crate::compose::log_sum_exp(b, all, &[axis + 1], false))
}

/// The reciprocal shows the sign of a zero.
fn sign_bit(x: Term) -> Term {
    x.is(Less, 0.0).zip(Binary::Or, (1.0 / x.cast(DType::F64)).is(Less, 0.0))
}
