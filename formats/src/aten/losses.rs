//! Losses, which an exported model may return beside its answer.

use std::f64::consts::TAU;

use driftscope_graph::op::Compare::{Equal, Greater, GreaterEqual, Less};
use driftscope_graph::op::{Reduce, SoftmaxKind, Unary};
use driftscope_graph::{DType, Op, Size};

use super::Formula;
use super::call::Call;
use super::derived::distance;
use crate::error::Result;
use crate::statistics::class_loss;
use crate::term::{Term, Terms};

pub fn formula(name: &str) -> Option<Formula> {
    Some(match name {
        "mse_loss" => |t, c| reduced(c, gap(t, c)?.map(Unary::Pow(2.0))),
        "l1_loss" => |t, c| reduced(c, gap(t, c)?.abs()),
        "huber_loss" => |t, c| {
            let delta = c.float("delta", 1.0)?;
            reduced(c, smooth(gap(t, c)?, delta) * delta)
        },
        "smooth_l1_loss" => |t, c| reduced(c, smooth(gap(t, c)?, c.float("beta", 1.0)?)),
        "binary_cross_entropy" => |t, c| {
            let [share, target] = c.terms(t, c.dtype())?;
            let [yes, no] = [share, 1.0 - share].map(|own| own.ln().max(-100.0));
            reduced(c, weighted(t, c, "weight", (target - 1.0) * no - target * yes)?)
        },
        "binary_cross_entropy_with_logits" => |t, c| {
            let [logit, target] = c.terms(t, c.dtype())?;
            let [yes, no] = [logit, -logit].map(|own| own.map(Unary::LogSigmoid));
            let each = (target - 1.0) * no - weighted(t, c, "pos_weight", target * yes)?;
            reduced(c, weighted(t, c, "weight", each)?)
        },
        "soft_margin_loss" => {
            |t, c| reduced(c, c.terms(t, c.dtype()).map(|[x, sign]| -(x * sign).map(Unary::LogSigmoid))?)
        }
        "kl_div" => |t, c| {
            let [logs, target] = c.terms(t, c.dtype())?;
            if c.flag("log_target", false)? {
                return reduced(c, target.exp() * (target - logs));
            }
            reduced(c, (target * target.ln()).unless(target.is(Equal, 0.0), 0.0) - target * logs)
        },
        "poisson_nll_loss" => |t, c| {
            let ([x, count], epsilon) = (c.terms(t, c.dtype())?, c.float("eps", 1e-8)?);
            let each = if c.flag("log_input", true)? { x.exp() - count * x } else { x - count * (x + epsilon).ln() };
            let stirling = count * count.ln() - count + (count * TAU).ln() / 2.0;
            reduced(c, if c.flag("full", false)? { each.unless(count.is(Greater, 1.0), each + stirling) } else { each })
        },
        "margin_ranking_loss" => |t, c| {
            let [x, y, sign] = c.terms(t, c.dtype())?;
            reduced(c, (c.float("margin", 0.0)? - sign * (x - y)).max(0.0))
        },
        "hinge_embedding_loss" => |t, c| {
            let [x, sign] = c.terms(t, c.dtype())?;
            let apart = (c.float("margin", 1.0)? - x).max(0.0);
            reduced(c, apart.unless(sign.is(Equal, 1.0), 0.0) + x.unless(sign.is(Equal, -1.0), 0.0))
        },
        "cosine_embedding_loss" => |t, c| {
            let [x, y, sign] = c.terms(t, c.dtype())?;
            let last = x.rank()?.saturating_sub(1);
            let [both, first, second] = [x * y, x * x, y * y].map(|own| own.over(Reduce::Sum, &[last]));
            let cosine = both / ((first + 1e-12) * (second + 1e-12)).map(Unary::Sqrt);
            let apart = (cosine - c.float("margin", 0.0)?).max(0.0);
            reduced(c, x.number(0.0).unless(sign.is(Equal, 1.0), 1.0 - cosine).unless(sign.is(Equal, -1.0), apart))
        },
        "triplet_margin_loss" => |t, c| {
            let [anchor, like, unlike] = c.terms(t, c.dtype())?;
            let mut far = distance(c, anchor, unlike)?;
            if c.flag("swap", false)? {
                far = far.min(distance(c, like, unlike)?);
            }
            reduced(c, (distance(c, anchor, like)? - far + c.float("margin", 1.0)?).max(0.0))
        },
        "multi_margin_loss" => multi_margin,
        "multilabel_margin_loss" => multilabel_margin,
        "nll_loss" | "nll_loss2d" | "nll_loss_nd" => |t, c| by_class(t, c, c.term(t, "self")?, 0.0),
        "cross_entropy_loss" => |t, c| {
            let scores = c.term(t, "self")?;
            let logs = scores.apply(Op::Softmax { axis: usize::from(scores.rank()? > 1), kind: SoftmaxKind::Log }, &[]);
            by_class(t, c, logs, c.float("label_smoothing", 0.0)?)
        },
        _ => return None,
    })
}

fn gap<'t>(t: &'t Terms, c: &Call) -> Result<Term<'t>> {
    c.terms(t, c.dtype()).map(|[x, target]| x - target)
}

fn smooth(gap: Term, width: f64) -> Term {
    (gap.abs() - width / 2.0).unless(gap.abs().is(Less, width), gap * gap / (2.0 * width))
}

fn weighted<'t>(t: &'t Terms, c: &Call, name: &str, each: Term<'t>) -> Result<Term<'t>> {
    Ok(c.optional_term(t, name)?.map_or(each, |weight| each * weight))
}

fn reduced<'t>(c: &Call, each: Term<'t>) -> Result<Term<'t>> {
    match c.int("reduction", 1)? {
        0 => Ok(each),
        1 => each.over_all(Reduce::Mean),
        _ => each.over_all(Reduce::Sum),
    }
}

fn by_class<'t>(t: &'t Terms, c: &Call, logs: Term<'t>, smoothing: f64) -> Result<Term<'t>> {
    let (target, weights, ignored) =
        (t.of(c.tensor("target")?), c.optional_term(t, "weight")?, c.float("ignore_index", -100.0)?);
    let (rank, axis) = (logs.rank()?, usize::from(logs.rank()? > 1));
    let all = weights.map_or(-logs, |weights| -logs * weights.then(|b, own| b.along_axis(own, axis, rank)));
    let spread = all.over(Reduce::Mean, &[axis]) * smoothing;
    if target.dtype().is_float() {
        return reduced(c, (all * target).over(Reduce::Sum, &[axis]) * (1.0 - smoothing) + spread);
    }
    let [mut each, weights] = class_loss(logs, target, weights, ignored)?;
    if smoothing > 0.0 {
        each = each * (1.0 - smoothing) + spread.unless(target.is(Equal, ignored), 0.0);
    }
    if c.int("reduction", 1)? == 1 {
        return Ok(each.over_all(Reduce::Sum)? / weights.over_all(Reduce::Sum)?);
    }
    reduced(c, each)
}

fn multi_margin<'t>(t: &'t Terms, c: &Call) -> Result<Term<'t>> {
    let x = c.term(t, "self")?;
    let (mut sizes, last) = (x.shape()?, x.rank()? - 1);
    sizes[last] = Size::ONE;
    let target = t.of(c.tensor("target")?).reshape(&sizes);
    let shortfall = (x - x.gather_along(last, target)? + c.float("margin", 1.0)?).max(0.0);
    let mut each =
        shortfall.map(Unary::Pow(c.float("p", 1.0)?)).unless(t.indices(x.size(last), 0).is(Equal, target), 0.0);
    if let Some(weights) = c.optional_term(t, "weight")? {
        each = each * weights.apply(Op::Gather { axis: 0 }, &[target]);
    }
    reduced(c, each.over(Reduce::Mean, &[last]))
}

/// A row of targets ends at its first negative entry.
fn multilabel_margin<'t>(t: &'t Terms, c: &Call) -> Result<Term<'t>> {
    let x = c.term(t, "self")?;
    let (last, targets) = (x.rank()? - 1, t.of(c.tensor("target")?).reshape(&x.shape()?));
    let counts = targets.is(GreaterEqual, 0.0).cast(DType::I64).apply(Op::Scan { kind: Reduce::Min, axis: last }, &[]);
    let (listed, counts) = (targets.unsqueeze(last + 1)?, counts.unsqueeze(last + 1)?);
    let is_target = (counts * listed.is(Equal, t.indices(x.size(last), 0))).along(Reduce::Max, last);
    let shortfall = (1.0 - x.gather_along(last, targets.max(0.0))?.unsqueeze(last + 1)? + x.unsqueeze(last)?).max(0.0);
    reduced(c, (shortfall * counts * (1.0 - is_target)).over(Reduce::Sum, &[last]).over(Reduce::Mean, &[last]))
}
