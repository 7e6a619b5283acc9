//! Says how a candidate's nodes differ from the baseline's, given the same inputs.
//!
//! An explanation is a change to one side that makes it give the other side's result. The two regions are first cut
//! back to where they part, and then changes are tried there, the plainest first.

mod cause;
mod constants;
mod fits;
mod patterns;
mod region;
mod rounding;
mod sides;
mod structure;
mod trials;
mod variants;
mod words;

use driftscope_graph::Op;

pub use self::cause::Cause;
pub use self::region::{Region, Step, is_narrow};
pub use self::rounding::{Rounded, alike_rounded};
pub use self::sides::Sides;
use self::trials::{Idea, best_trial};
pub use self::words::encoding_difference;
use crate::report::{Kind, Side, What};

/// The baseline's region in the form that the candidate has: with its batch norms folded, if the candidate's are.
pub fn as_converted<'a>(sides: &Sides<'a>) -> Sides<'a> {
    let is_folded = !sides.is_opaque && !sides.candidate.has(|op| matches!(op, Op::BatchNorm { .. }));
    let folded = is_folded.then(|| sides.with_baseline(sides.baseline.folded()?));
    folded.flatten().unwrap_or(sides.clone())
}

fn narrowed_cause(sides: &Sides) -> Option<Cause> {
    let levels = sides.narrowings();
    let narrowest = levels.last()?;
    let stated = levels.iter().rev().find_map(structure::stated_attribute);
    let tried = |sides: &Sides| {
        best_trial(sides, &|_| true).map(|(trial, db)| (cause::of_trial(sides, &trial, db), trial.idea))
    };
    let by_structure = || {
        let unmatched =
            [Side::Baseline, Side::Candidate].into_iter().find_map(|side| structure::unmatched(narrowest, side));
        unmatched.or_else(|| structure::other_operators(narrowest))
    };
    let found = match narrowest.candidate.end().is_fixed {
        true => Some(constants::cause(narrowest)),
        false => constants::together(narrowest).or_else(|| match levels.iter().rev().find_map(tried) {
            // Where both graphs are there to be read, they say more than a line through the values does.
            Some((cause, Idea::Follows(..))) if cause.difference.what != What::Order => by_structure().or(Some(cause)),
            other => other.map(|(cause, _)| cause),
        }),
    };
    let found = found.map(|cause| cause.at_original(&sides.baseline));
    match (found, stated) {
        (Some(found), Some(stated)) if found.difference.what != What::Attribute => {
            let kind = if found.kind == Kind::Layout { found.kind } else { stated.kind };
            Some(Cause { alterations: found.alterations, kind, ..stated })
        }
        (found, stated) => found.or(stated).or_else(by_structure),
    }
}

/// `converted` is `written` in the candidate's form and with its constants' rounding.
pub fn find(written: &Sides, converted: &Sides) -> Option<Cause> {
    let cause = narrowed_cause(converted);
    let is_norm = |op: &Op| matches!(op, Op::BatchNorm { .. });
    let is_folded = written.baseline.has(is_norm) && !converted.baseline.has(is_norm);
    if !is_folded || cause.as_ref().is_some_and(|own| ![What::Constant, What::Encoding].contains(&own.difference.what))
    {
        return cause;
    }
    // Whatever is wrong with a folded batch norm shows as other weights.
    let of_norm = best_trial(written, &|idea| !matches!(idea, Idea::Follows(..)))
        .filter(|(trial, _)| trial.side == Side::Baseline && is_norm(&written.baseline.steps[trial.at].op));
    of_norm.map(|(trial, db)| cause::of_trial(written, &trial, db)).or(cause)
}
