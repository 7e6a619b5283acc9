//! Differences that the two graphs show by themselves, once all that goes into them is known to be the same.

use std::collections::{BTreeSet, HashMap};

use driftscope_graph::{Class, Op, Tensor};

use super::cause::{Cause, of_trial};
use super::region::Region;
use super::sides::Sides;
use super::trials::{Idea, Trial};
use super::words::{call, operator, stated_difference};
use crate::align::{Layout, Likeness};
use crate::diagnose::suspect::describe;
use crate::lab::Operand;
use crate::report::{Difference, Kind, Side, What};

/// Tensors that agree to this are the same, even if one is in 8 bits.
const SAME_DB: f64 = 25.0;
/// A longer list of nodes names no cause.
const MOST_NODES: usize = 12;

/// The real tensors that the last of the artifact's nodes is handed.
fn operands<'r>(region: &'r Region) -> Vec<&'r Tensor> {
    let is_inside = |at: usize| region.origin(at).id == region.last_node().id && !region.steps[at].inputs.is_empty();
    let read = (0..region.steps.len()).filter(|&at| is_inside(at)).flat_map(|at| region.steps[at].inputs.clone());
    let values = BTreeSet::from_iter(read.filter(|&at| !is_inside(at))).into_iter().map(|at| &region.steps[at].value);
    values.filter(|value| value.len() > 1 && value.dtype().is_float()).collect()
}

fn are_same(both: [Vec<&Tensor>; 2], likeness: impl Fn(&Tensor, &Tensor) -> Likeness) -> bool {
    let has =
        |all: &[&Tensor], one: &Tensor| all.iter().any(|own| own.len() == one.len() && likeness(one, own).db > SAME_DB);
    both[0].iter().all(|one| has(&both[1], one)) && both[1].iter().all(|one| has(&both[0], one))
}

/// The same operator on the same operands, with a setting that the files state differently.
pub fn stated_attribute(sides: &Sides) -> Option<Cause> {
    let regions = [&sides.baseline, &sides.candidate];
    regions.iter().all(|region| region.steps[region.maker(region.last())].is_operator()).then_some(())?;
    let nodes = regions.map(Region::last_node);
    let (name, values) = stated_difference(nodes[0], nodes[1])?;
    are_same(regions.map(operands), |a, b| Likeness::among(a, b, None, vec![Layout::Same])).then_some(())?;
    Some(Cause::of_attribute(sides, nodes, Difference::new(What::Attribute, name, values)))
}

/// Nodes of one side that the other has nothing like. They are left out together, and the rest given the other's settings.
pub fn unmatched(sides: &Sides, side: Side) -> Option<Cause> {
    let (region, other) = (sides.region(side), sides.region(side.other()));
    let computing = |region: &Region| {
        let computes =
            |&at: &usize| !region.steps[at].is_fixed && !matches!(region.steps[at].op, Op::Reshape | Op::Permute(_));
        Vec::from_iter(region.operators().filter(computes))
    };
    let (mut free, mut ops, mut lacking) = (computing(other), HashMap::new(), Vec::new());
    for at in computing(region) {
        let same = free.iter().position(|&own| operator(&other.steps[own].op) == operator(&region.steps[at].op));
        if same.is_none() {
            lacking.push(at);
        }
        ops.insert(at, same.map(|same| other.steps[free.remove(same)].op.clone()));
    }
    (free.is_empty() && !lacking.is_empty() && !sides.is_opaque).then_some(())?;
    let result = sides.reals(side, &region.with_operators(&ops)?.end().value)?;
    let db = Some(sides.agreement(&result, sides.goal(side))).filter(|&db| db >= sides.bar())?;
    let operands = vec![Operand::Value(region.steps[lacking[0]].inputs[0])];
    let mut cause =
        of_trial(sides, &Trial { side, at: lacking[0], op: Op::Identity, operands, idea: Idea::Skipped }, db);
    let mut others: Vec<_> = lacking.iter().map(|&at| region.origin(at).clone()).collect();
    others.dedup_by_key(|origin| origin.id);
    others.remove(0);
    match others.is_empty() {
        true => {
            cause.summary +=
                &format!(" The other side has {} in its place, which is not the same.", call(other.last_node()))
        }
        false => {
            cause.summary +=
                &format!(" So it is with {}.", others.iter().map(|own| describe(own)).collect::<Vec<_>>().join(", "))
        }
    }
    cause.repeats.extend(others.into_iter().filter(|_| side == Side::Baseline));
    Some(Cause { alterations: Vec::new(), ..cause })
}

/// A few nodes on each side that have the same constants, and other operators.
pub fn other_operators(sides: &Sides) -> Option<Cause> {
    let regions = [&sides.baseline, &sides.candidate];
    let nodes = regions.map(Region::nodes);
    // A lowering spells out nearly everything, so that other operators show no fault.
    let is_lowered = sides.is_lowered() || sides.candidate.last_node().class == Class::Tosa;
    (!is_lowered && nodes.iter().all(|own| (1..=MOST_NODES).contains(&own.len()))).then_some(())?;
    let [own, theirs] = regions.map(|region| {
        let ops = region.operators().map(|at| &region.steps[at].op);
        let mut names: Vec<String> =
            ops.filter(|op| !matches!(op, Op::Reshape | Op::Permute(_))).map(operator).collect();
        names.sort_unstable();
        names
    });
    let stored = regions.map(|region| {
        let is_stored = |&at: &usize| !region.origin(region.maker(at)).class.is_operator();
        let values = region.constants().into_iter().filter(is_stored).map(|at| &region.steps[at].value);
        values.filter(|value| value.len() > 1 && value.dtype().is_float()).collect()
    });
    (own != theirs && are_same(stored, |a, b| Likeness::of(a, b, None))).then_some(())?;
    let values = nodes.map(|nodes| nodes.into_iter().map(|origin| origin.short_op()).collect::<Vec<_>>().join(", "));
    let origin = sides.baseline.last_node();
    let summary = format!(
        "The baseline comes to {} by {}. The candidate takes the same inputs and constants through {}, which is not the same.",
        describe(origin),
        values[0],
        values[1]
    );
    let advice = format!("Compute this by {}, as the baseline does.", values[0]);
    Some(Cause::new(
        sides,
        Kind::OpMismatch,
        Difference::new(What::Operator, origin.short_op(), values),
        [summary, advice],
    ))
}
