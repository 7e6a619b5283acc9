//! Constants that the candidate holds in codes or in a narrow float, and that are right but for that.

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::op::Binary;
use driftscope_graph::{DType, Encoding, Op, Origin, Tensor};
use driftscope_reference::dequantize;

use super::region::{Region, is_narrow, like_weights};
use super::sides::Sides;
use crate::align::{Layout, Likeness};

/// Codes within so many steps of the baseline's reals are only rounded, with a tie's doubt.
const ROUNDED_STEPS: f64 = 1.5;
/// The same for a narrow float, which may have been computed in its own type.
const NARROW_DB: f64 = 36.0;

pub struct Rounded<'a> {
    pub origin: &'a Arc<Origin>,
    /// The node that reads it.
    pub reader: &'a Arc<Origin>,
    pub is_weight: bool,
    pub exact: Tensor,
    pub held: Tensor,
    pub encoding: Option<Arc<Encoding>>,
}

fn narrow_type(region: &Region, at: usize) -> Option<DType> {
    let own = |at: usize| {
        let node = &region.graph[region.steps[at].source];
        if let Op::RoundTo(dtype) = node.op { dtype } else { node.dtype }
    };
    let types: Vec<DType> = region.behind(at).map(own).collect();
    types.iter().copied().find(|&dtype| is_narrow(dtype)).filter(|_| stored_encoding(region, at).is_none())
}

/// The encoding that a constant is read with, whether by one node or by a cast and a product.
pub fn stored_encoding(region: &Region, at: usize) -> Option<Arc<Encoding>> {
    let steps = || region.behind(at).map(|at| &region.steps[at]);
    let mut moves = steps().take_while(|step| step.passes_on() || step.op.only_moves_data() || step.inputs.is_empty());
    moves.find_map(|step| step.encoding.clone()).or_else(|| {
        let (product, codes) =
            (steps().find(|step| matches!(step.op, Op::Binary(Binary::Mul)))?, &steps().last()?.value);
        let (min, max) = codes.dtype().integer_range().filter(|_| codes.dtype().size() <= 2)?;
        let scales = region.steps[product.inputs[1]].value.values::<f64>().iter().map(|scale| scale.abs()).collect();
        Some(Arc::new(Encoding { scales, ..Encoding::per_tensor(codes.dtype(), (min as i32, max as i32), 1.0, 0) }))
    })
}

/// The candidate's constant as reals in the baseline's order, if it is `exact` rounded.
fn as_rounded(exact: &Tensor, candidate: &Region, at: usize) -> Option<(Tensor, Option<Arc<Encoding>>)> {
    let theirs = &candidate.steps[at].value;
    (theirs.len() == exact.len() && exact.dtype().is_float()).then_some(())?;
    let Likeness { layout, encoding: fitted, .. } = Likeness::of(exact, theirs, None);
    let laid = layout.apply(theirs, exact.shape())?;
    if let Some(dtype) = narrow_type(candidate, at) {
        let rounded = exact.cast(dtype).cast(DType::F32);
        let is_near = || Likeness::among(&rounded, &laid, None, vec![Layout::Same]).db > NARROW_DB;
        return (rounded.bytes() == laid.bytes() || is_near()).then_some((laid, None));
    }
    let encodings = match laid.dtype().is_float() {
        true => vec![stored_encoding(candidate, at)?],
        false => fitted.map(|(own, _)| own).into_iter().chain(like_weights(&laid, exact)).collect(),
    };
    encodings.into_iter().find_map(|encoding| {
        let reals = if laid.dtype().is_float() { laid.clone() } else { dequantize(&laid, &encoding).ok()? };
        let limit = ROUNDED_STEPS * encoding.scales.iter().copied().fold(0.0, f64::max);
        let is_near = |(a, b): (&f32, &f32)| f64::from((a - b).abs()) <= limit.max(1e-6 * f64::from(a.abs()));
        exact.values().iter().zip(&*reals.values()).all(is_near).then(|| (reals.clone(), Some(encoding)))
    })
}

/// With the baseline's constants rounded as the candidate's are, so that what still differs is no rounding.
pub fn alike_rounded<'a>(sides: &Sides<'a>) -> (Sides<'a>, Vec<Rounded<'a>>) {
    let (baseline, mut values, mut all) = (&sides.baseline, HashMap::new(), Vec::new());
    for own in baseline.constants() {
        let (exact, theirs) = (baseline.steps[own].value.clone(), sides.candidate.constants());
        // Where both sides hold codes, theirs must be the same.
        let is_float = baseline.steps[own].encoding.is_none() || !sides.is_lowered();
        let found = theirs.into_iter().filter(|_| is_float).find_map(|at| as_rounded(&exact, &sides.candidate, at));
        let Some((held, encoding)) = found else { continue };
        let reader = baseline.steps.iter().position(|step| step.inputs.contains(&own)).unwrap_or(own);
        let is_weight = exact.rank() > 1;
        values.insert(own, held.clone());
        all.push(Rounded {
            origin: baseline.origin(own),
            reader: baseline.origin(reader),
            is_weight,
            exact,
            held,
            encoding,
        });
    }
    let rounded = baseline.holding(values).and_then(|baseline| sides.with_baseline(baseline));
    (rounded.unwrap_or(sides.clone()), all)
}
