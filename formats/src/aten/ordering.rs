//! Medians, quantiles, running extremes and distinct values.

use driftscope_graph::op::Compare::{Equal, GreaterEqual, LessEqual};
use driftscope_graph::op::{Binary, Reduce, Unary};
use driftscope_graph::{DType, Op, Size};

use super::call::Call;
use super::{Formula, Formulas};
use crate::error::Result;
use crate::statistics::Runs;
use crate::term::{Term, Terms};

pub fn formula(name: &str) -> Option<Formula> {
    Some(match name {
        "msort" => |t, c| Ok(Sorted::new(t.of(c.input()?), 0)?.values),
        "quantile" | "nanquantile" => quantile,
        _ => return None,
    })
}

pub fn formulas(name: &str) -> Option<Formulas> {
    Some(match name {
        "median" | "nanmedian" => |t, c| {
            let sorted = Sorted::along_or_flat(t, c)?;
            let numbers = sorted.numbers();
            let middle = (numbers - 1.0).max(0.0) / 2.0;
            // The first NaN follows the numbers.
            let place = if c.name() == "median" { middle.unless(sorted.has_nan(), numbers) } else { middle };
            sorted.picked(c, place)
        },
        "kthvalue" => |t, c| {
            let (x, axis) = c.term_along(t, -1)?;
            let sorted = Sorted::new(x, axis)?;
            sorted.picked(c, sorted.numbers() * 0.0 + t.size(c.size("k", Size::ONE)?) - 1.0)
        },
        "mode" => |t, c| {
            let (x, axis) = c.term_along(t, -1)?;
            let (sorted, places) = (Sorted::new(x, axis)?, places(t, x, axis)?);
            let before = sorted.values.apply(Op::Gather { axis }, &[places.flat() - 1.0]);
            let starts = places.unless(sorted.values.is(Equal, before), 0.0);
            let lengths = places - starts.apply(Op::Scan { kind: Reduce::Max, axis }, &[]);
            sorted.picked(c, lengths.apply(Op::ArgExtreme { greatest: true, axis }, &[]))
        },
        "cummax" | "cummin" => |t, c| {
            let (x, axis) = c.term_along(t, 0)?;
            let running =
                x.apply(Op::Scan { kind: if c.name() == "cummax" { Reduce::Max } else { Reduce::Min }, axis }, &[]);
            let leads = x.is(Equal, running).zip(Binary::Or, x.is_nan());
            Ok(vec![running, (places(t, x, axis)? * leads).apply(Op::Scan { kind: Reduce::Max, axis }, &[])])
        },
        "_unique2" | "unique_consecutive" => |t, c| {
            c.ignore(&["sorted"]);
            let (x, flat) = (t.of(c.input()?), t.of(c.input()?).flat());
            let order = if c.name() == "_unique2" { Sorted::new(flat, 0)?.order } else { t.indices(flat.size(0), 0) };
            let runs = Runs::new(t, flat, order);
            let asked =
                |name: &str, result| c.flag(name, false).map(|is| if is { result } else { order.slice(0, 0, 0) });
            let values = flat.apply(Op::Gather { axis: 0 }, &[runs.starts]);
            Ok(vec![
                values,
                asked("return_inverse", runs.inverse.reshape(&x.shape()?))?,
                asked("return_counts", runs.counts)?,
            ])
        },
        "histogram" => histogram,
        _ => return None,
    })
}

fn places<'t>(t: &'t Terms, x: Term<'t>, axis: usize) -> Result<Term<'t>> {
    Ok(t.indices(x.size(axis), x.rank()? - 1 - axis))
}

/// NaN comes last.
struct Sorted<'t> {
    values: Term<'t>,
    order: Term<'t>,
    axis: usize,
}

impl<'t> Sorted<'t> {
    fn new(x: Term<'t>, axis: usize) -> Result<Self> {
        let order = x.apply(Op::ArgSort { descending: false, axis }, &[]);
        Ok(Self { values: x.gather_along(axis, order)?, order, axis })
    }

    fn along_or_flat(t: &'t Terms, c: &Call) -> Result<Self> {
        let x = t.of(c.input()?);
        let (x, axis) = if c.has("dim") && x.rank()? > 0 { c.term_along(t, 0)? } else { (x.flat(), 0) };
        Self::new(x, axis)
    }

    fn numbers(&self) -> Term<'t> {
        self.values.is(Equal, self.values).cast(DType::I64).along(Reduce::Sum, self.axis)
    }

    fn has_nan(&self) -> Term<'t> {
        self.values.is_nan().along(Reduce::Max, self.axis)
    }

    /// The values at these places, and where they came from.
    fn picked(&self, c: &Call, place: Term<'t>) -> Result<Vec<Term<'t>>> {
        let keep = c.flag("keepdim", false)?;
        let pick = |all: Term<'t>| {
            let one = all.gather_along(self.axis, place)?;
            if keep { Ok(one) } else { one.squeeze(self.axis) }
        };
        Ok(vec![pick(self.values)?, pick(self.order)?])
    }
}

fn quantile<'t>(t: &'t Terms, c: &Call) -> Result<Term<'t>> {
    let (sorted, shares) = (Sorted::along_or_flat(t, c)?, c.term(t, "q")?);
    let (rank, axis) = (sorted.values.rank()?, sorted.axis);
    let place = shares.flat().then(|b, own| b.along_axis(own, axis, rank)) * (sorted.numbers() - 1.0).max(0.0);
    let at = |rounding| sorted.values.gather_along(axis, place.map(rounding).cast(DType::I64));
    let (below, above) = (at(Unary::Floor)?, at(Unary::Ceil)?);
    let mut result = match c.text("interpolation", "linear")? {
        "lower" => below,
        "higher" => above,
        "nearest" => at(Unary::Round)?,
        "midpoint" => below + (above - below) / 2.0,
        _ => below + (above - below) * (place - place.map(Unary::Floor)),
    };
    if c.name() == "quantile" {
        result = result.unless(sorted.has_nan(), f64::NAN);
    }
    let shares_first =
        result.then(|b, x| b.permute(x, [axis].into_iter().chain((0..rank).filter(|&at| at != axis)).collect()));
    let mut sizes = shares_first.shape()?;
    if c.flag("keepdim", false)? {
        let kept = if c.has("dim") { 1 } else { usize::MAX }.min(t.of(c.input()?).rank()?);
        sizes.splice(axis + 1..axis + 1, vec![Size::ONE; kept]);
    }
    Ok(shares_first.reshape(&sizes[usize::from(shares.rank()? == 0)..]))
}

fn histogram<'t>(t: &'t Terms, c: &Call) -> Result<Vec<Term<'t>>> {
    let x = c.term(t, "self")?.flat();
    let edges = if let Some(edges) = c.get("bins").tensor() {
        t.of(edges)
    } else {
        let (low, high) = match c.floats("range")?[..] {
            [low, high] => (x.number(low), x.number(high)),
            _ => (x.over_all(Reduce::Min)?, x.over_all(Reduce::Max)?),
        };
        let (count, margin) = (c.count("bins", 100)?, x.number(0.5) * low.is(Equal, high));
        let shares = t.indices((count + 1).into(), 0).cast(x.dtype()) / count as f64;
        (low - margin) * (1.0 - shares) + (high + margin) * shares
    };
    let (lows, highs, column) = (edges.slice(0, 0, -1), edges.slice(0, 1, i64::MAX), x.unsqueeze(1)?);
    // Only the last bin holds its upper edge.
    let is_beyond =
        column.is(Equal, highs).zip(Binary::And, column.is(GreaterEqual, edges.slice(0, -1, i64::MAX)).map(Unary::Not));
    let is_inside = column.is(GreaterEqual, lows).zip(Binary::And, column.is(LessEqual, highs)).unless(is_beyond, 0.0);
    let weights = c.optional_term(t, "weight")?.map_or(Ok(x.number(1.0)), |own| own.flat().unsqueeze(1))?;
    let counts = (weights * is_inside).over(Reduce::Sum, &[0]);
    Ok(vec![
        if c.flag("density", false)? { counts / counts.over_all(Reduce::Sum)? / (highs - lows) } else { counts },
        edges,
    ])
}
