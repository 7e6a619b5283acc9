//! Reductions, scans and orderings.

use driftscope_graph::op::{Binary, Reduce, Unary};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::call::Call;
use super::{Many, One};
use crate::compose::{axis, gather_along, log_sum_exp, norm, padded, rank, squeeze};
use crate::error::Result;

const REDUCTIONS: [&str; 10] = ["Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"];

pub fn one(op: &str) -> Option<One> {
    Some(match op {
        _ if op.strip_prefix("Reduce").is_some_and(|kind| REDUCTIONS.contains(&kind)) => reduce,
        "ArgMax" | "ArgMin" => |b, c| {
            let ((mut x, axis, _), from_end) = (c.input_along(b, 0)?, c.flag("select_last_index", false));
            if from_end {
                x = b.add(Op::Flip(vec![axis]), &[x]);
            }
            let mut index = b.add(Op::ArgExtreme { greatest: c.op == "ArgMax", axis }, &[x]);
            if from_end {
                let size = b.size(x, axis);
                let last = b.size_op(Binary::Sub, size, Size::ONE);
                let last = b.size_value(last);
                index = b.binary(Binary::Sub, last, index);
            }
            if c.flag("keepdims", true) { Ok(index) } else { squeeze(b, index, &[axis]) }
        },
        "CumSum" | "CumProd" => scan,
        "LpNormalization" => |b, c| {
            let (x, axis, _) = c.input_along(b, -1)?;
            let length = norm(b, x, c.int("p", 2) as f64, &[axis], true);
            let length = b.unary(Unary::Clamp { min: f32::MIN_POSITIVE.into(), max: f64::INFINITY }, length);
            Ok(b.binary(Binary::Div, x, length))
        },
        _ => return None,
    })
}

pub fn many(op: &str) -> Option<Many> {
    (op == "TopK").then_some(|b, c| {
        c.ignore(&["sorted"]);
        let ((x, axis, _), count) = (c.input_along(b, -1)?, c.size(b, 1, Size::Known(c.int("k", 0)))?);
        let order = b.add(Op::ArgSort { descending: c.flag("largest", true), axis }, &[x]);
        let order = b.narrow(order, axis, Size::ZERO, count);
        Ok(vec![gather_along(b, x, axis, order)?, order])
    })
}

fn reduce(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, rank, keep, kind) = (c.input(0)?, rank(b, c.input(0)?)?, c.flag("keepdims", true), &c.op["Reduce".len()..]);
    let (named, all_by_default) = (c.axes(b, 1, rank)?.unwrap_or_default(), !c.flag("noop_with_empty_axes", false));
    let axes: Vec<usize> =
        (0..rank).filter(|axis| named.contains(axis) || (named.is_empty() && all_by_default)).collect();
    let dtype = b[x].dtype;
    let x = if dtype.is_float() || !kind.starts_with('L') { x } else { b.cast(x, DType::F64) };
    let result = match kind {
        "Sum" => b.reduce(Reduce::Sum, x, &axes, keep),
        "Mean" => b.reduce(Reduce::Mean, x, &axes, keep),
        "Prod" => b.reduce(Reduce::Product, x, &axes, keep),
        "Max" => b.reduce(Reduce::Max, x, &axes, keep),
        "Min" => b.reduce(Reduce::Min, x, &axes, keep),
        "L1" | "L2" => norm(b, x, if kind == "L1" { 1.0 } else { 2.0 }, &axes, keep),
        "LogSumExp" => log_sum_exp(b, x, &axes, keep)?,
        "LogSum" => {
            let total = b.reduce(Reduce::Sum, x, &axes, keep);
            b.unary(Unary::Log, total)
        }
        _ => {
            let squares = b.unary(Unary::Pow(2.0), x);
            b.reduce(Reduce::Sum, squares, &axes, keep)
        }
    };
    Ok(b.cast(result, dtype))
}

fn scan(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (rank, is_sum) = (rank(b, c.input(0)?)?, c.op == "CumSum");
    let axis = axis(c.fixed(b, 1, "")?.and_then(|axes| axes.first().copied()).unwrap_or(0), rank)?;
    let directed = |b: &mut Builder, x| if c.flag("reverse", false) { b.add(Op::Flip(vec![axis]), &[x]) } else { x };
    let mut x = directed(b, c.input(0)?);
    if c.flag("exclusive", false) {
        let shifted = [vec![Size::ZERO; 2 * rank.saturating_sub(axis + 1)], vec![Size::ONE, Size::Known(-1)]].concat();
        x = padded(b, x, driftscope_graph::op::PadMode::Constant, &shifted, if is_sum { 0.0 } else { 1.0 })?;
    }
    let totals = b.add(Op::Scan { kind: if is_sum { Reduce::Sum } else { Reduce::Product }, axis }, &[x]);
    Ok(directed(b, totals))
}
