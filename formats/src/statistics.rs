//! Class losses, determinants and distinct values, which PyTorch and ONNX define alike.

use driftscope_graph::op::{Binary, Compare, MatrixFunction, Reduce};
use driftscope_graph::{DType, Op, Size};

use crate::error::Result;
use crate::term::{Term, Terms};

/// The negated and weighted `logs [n, classes, ..]` of each target's class, and the weights.
pub fn class_loss<'t>(
    logs: Term<'t>,
    targets: Term<'t>,
    weights: Option<Term<'t>>,
    ignored: f64,
) -> Result<[Term<'t>; 2]> {
    let (targets, axis) = (targets.cast(DType::I64), usize::from(logs.rank()? > 1));
    let is_ignored = targets.is(Compare::Equal, ignored);
    let targets = targets.unless(is_ignored, 0.0);
    let weights = weights.map_or(logs.number(1.0), |by_class| by_class.apply(Op::Gather { axis: 0 }, &[targets]));
    let weights = weights.unless(is_ignored, 0.0);
    let picked = logs.gather_along(axis, targets.unsqueeze(axis)?)?.squeeze(axis)?;
    Ok([(-picked * weights).unless(is_ignored, 0.0), weights])
}

/// Its sign, and the logarithm of its magnitude.
pub fn log_determinant(a: Term) -> Result<[Term; 2]> {
    let (both, last) = (a.apply(Op::Matrix(MatrixFunction::LogDeterminant), &[]), a.rank()?.saturating_sub(2));
    Ok([both.slice(last, 0, 1).squeeze(last)?, both.slice(last, 1, 2).squeeze(last)?])
}

/// The runs of equal elements of a vector.
pub struct Runs<'t> {
    /// Where each begins.
    pub starts: Term<'t>,
    /// For each element, the run that it is in.
    pub inverse: Term<'t>,
    pub counts: Term<'t>,
}

impl<'t> Runs<'t> {
    /// With the elements taken in this order.
    pub fn new(t: &'t Terms, x: Term<'t>, order: Term<'t>) -> Self {
        let (ordered, places) = (x.apply(Op::Gather { axis: 0 }, &[order]), t.indices(x.size(0), 0));
        let before = ordered.apply(Op::Gather { axis: 0 }, &[places - 1.0]);
        let begins = ordered.is(Compare::NotEqual, before).zip(Binary::Or, places.is(Compare::Equal, 0.0));
        let starts = begins.apply(Op::NonZero, &[]).flat();
        let runs = begins.cast(DType::I64).apply(Op::Scan { kind: Reduce::Sum, axis: 0 }, &[]) - 1.0;
        let end = t.size(x.size(0)).reshape(&[Size::ONE]);
        let ends = starts.apply(Op::Concat { axis: 0 }, &[end]).slice(0, 1, i64::MAX);
        Self {
            starts: order.apply(Op::Gather { axis: 0 }, &[starts]),
            inverse: places.apply(Op::Scatter { axis: 0, combine: None }, &[runs, order]),
            counts: ends - starts,
        }
    }
}
