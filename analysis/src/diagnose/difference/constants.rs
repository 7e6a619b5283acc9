//! Differences in what the two sides have stored, or compute from stored values alone.

use std::sync::Arc;

use driftscope_graph::{Encoding, Granularity, Graph, Op, Origin, Tensor, ValueId};
use driftscope_reference::{dequantize, quantize};

use super::cause::{Cause, of_trial};
use super::patterns::Shape;
use super::region::Region;
use super::rounding::stored_encoding;
use super::sides::{EXACT_DB, EXPLAINED_DB, Sides};
use super::trials::{Idea, best_trial};
use super::words::encoding_difference;
use crate::diagnose::suspect::describe;
use crate::figure;
use crate::lab::{Alteration, Operand};
use crate::report::{Difference, Kind, What};

/// The step that holds or computes a constant, before it is only moved or decoded.
fn source(region: &Region, at: usize) -> usize {
    let is_moved =
        |at: usize| region.steps[at].passes_on() || matches!(region.steps[at].op, Op::Permute(_) | Op::Reshape);
    region.behind(at).find(|&at| !is_moved(at)).unwrap_or(at)
}

/// A stored tensor that one node reads is that node's. Any other constant answers for itself.
fn owner(graph: &Graph, constant: ValueId) -> &Arc<Origin> {
    let (consumers, fixed) = (graph.consumers(), graph.fixed_values());
    let (mut pending, mut readers) = (vec![constant], Vec::new());
    while let Some(value) = pending.pop() {
        for &reader in &consumers[value.index()] {
            if fixed[reader.index()] { pending.push(reader) } else { readers.push(&graph[reader].origin) }
        }
    }
    readers.dedup_by_key(|origin| origin.id);
    match readers[..] {
        [reader] if !graph[constant].origin.class.is_operator() => reader,
        _ => &graph[constant].origin,
    }
}

/// Gives the candidate the baseline's values for its last step.
fn as_baseline(sides: &Sides) -> Option<Alteration> {
    let end = sides.candidate.end();
    let coded =
        |reals: Tensor, encoding: Option<&Arc<Encoding>>| match encoding.filter(|_| !end.value.dtype().is_float()) {
            Some(encoding) if reals.dtype().is_float() => quantize(&reals, encoding).ok(),
            _ => Some(reals),
        };
    let right = coded(sides.expected.clone(), sides.encoding.as_ref())?;
    let held = coded(sides.layout.inverse().apply(&right, end.value.shape())?, end.encoding.as_ref())?;
    Some(Alteration::new(end.source, Op::Identity, vec![Operand::Constant(held)]))
}

/// A few of a constant's values, from the first that differs.
fn excerpts(sides: &Sides) -> [String; 2] {
    const SHOWN: usize = 3;
    let [own, other] = [&sides.expected, &sides.got].map(|tensor| tensor.values::<f64>());
    let largest = own.iter().zip(&*other).fold(0.0, |most, (a, b)| (a - b).abs().max(most));
    let first = (0..own.len()).find(|&at| (own[at] - other[at]).abs() >= largest / 10.0).unwrap_or(0);
    [own, other].map(|values| {
        let shown: Vec<String> = values.iter().skip(first).take(SHOWN).map(|&value| figure(value)).collect();
        if values.len() == 1 { shown.concat() } else { format!("{} from element {first} on", shown.join(", ")) }
    })
}

/// The baseline's constant at `at`, which the candidate has in this pattern or else with other values.
pub fn following(sides: &Sides, at: usize, pattern: Option<(Shape, &str)>) -> Cause {
    let baseline = &sides.baseline;
    let own = baseline.steps[source(baseline, at)].source;
    let (origin, name) = (owner(baseline.graph, own), baseline.graph[own].label());
    let subject = match origin.id == baseline.graph[own].origin.id {
        true => format!("The constant {}", describe(origin)),
        false => format!("{} reads `{name}`, which", describe(origin)),
    };
    let is_found = sides.candidate.end().is_fixed;
    let encoding = stored_encoding(&sides.candidate, sides.candidate.last()).filter(|_| is_found);
    let what = match (pattern.map(|(shape, _)| shape), encoding) {
        (Some(Shape::Reordered), _) => What::Order,
        (Some(Shape::Affine | Shape::ShiftedChannels), Some(_)) if sides.expected.rank() > 1 => What::Encoding,
        (Some(Shape::ScaledChannels), Some(encoding)) if encoding.is_per_tensor() => What::Encoding,
        _ => What::Constant,
    };
    let (values, mut summary) = match pattern {
        Some((_, words)) => {
            (["as stored".to_owned(), words.to_owned()], format!("{subject} has its values {words} in the candidate."))
        }
        None => (
            excerpts(sides),
            format!("{subject} has other values in the candidate: the two agree to only {:.1} dB.", sides.db),
        ),
    };
    let (kind, advice) = match what {
        What::Encoding => {
            summary += " Its codes were made with another scale or zero point than they are read with.";
            (Kind::EncodingMismatch, "Read these codes with the encoding that they are written with.")
        }
        _ => (Kind::WeightMismatch, "Store this constant as the baseline does."),
    };
    let cause = Cause::new(sides, kind, Difference::new(what, name, values), [summary, advice.to_owned()]);
    let theirs = sides.candidate.origin(source(&sides.candidate, sides.candidate.last()));
    Cause {
        origin: origin.clone(),
        candidate_node: if is_found { Some(theirs.name.clone()) } else { cause.candidate_node.clone() },
        alterations: Vec::from_iter(is_found.then(|| as_baseline(sides)).flatten()),
        ..cause
    }
}

/// The candidate's codes are right, and would read so with the baseline's encoding or along another axis.
fn misread(sides: &Sides) -> Option<Cause> {
    let candidate = &sides.candidate;
    let at = candidate.behind(candidate.last()).find(|&at| matches!(candidate.steps[at].op, Op::Dequantize(_)))?;
    let (step, own) = (&candidate.steps[at], stored_encoding(&sides.baseline, sides.baseline.last()));
    let (codes, read) = (&candidate.steps[step.inputs[0]].value, step.encoding.as_ref()?);
    let turned =
        (0..codes.rank()).map(|axis| Arc::new(Encoding { granularity: Granularity::Axis(axis), ..(**read).clone() }));
    let is_right = |encoding: &Arc<Encoding>| {
        let result = dequantize(codes, encoding)
            .ok()
            .and_then(|reals| sides.result_with(crate::report::Side::Candidate, [(at, reals)].into()));
        result.is_some_and(|result| sides.agreement(&result, &sides.expected) >= sides.bar())
    };
    let right = own.into_iter().chain(turned).find(is_right)?;
    let (part, values) = encoding_difference([&right, read])?;
    let cause = following(sides, sides.baseline.last(), None);
    let summary = format!(
        "The codes of `{}` are right, but the candidate reads them with {part} {}, and they were made with {}.",
        cause.difference.name, values[1], values[0]
    );
    let advice = format!("Read these codes with {part} {}.", values[0]);
    let alterations = vec![Alteration::of_operator(candidate.graph, step.source, Op::Dequantize(right))];
    let difference = Difference::new(What::Encoding, part, values);
    Some(Cause { difference, kind: Kind::EncodingMismatch, summary, advice, alterations, ..cause })
}

/// The candidate has a constant where the baseline computes from its input.
fn frozen(sides: &Sides) -> Cause {
    let (node, values) = (describe(sides.baseline.last_node()), excerpts(sides));
    let (name, from) =
        if sides.baseline.is_of_sizes() { ("size", "the size of its input") } else { ("value", "its input") };
    let summary =
        format!("{node} follows from {from}, and the candidate has a constant in its place, as baked in at export.");
    let advice = format!("Export so that this {name} is computed in each run.");
    Cause::new(sides, Kind::OpMismatch, Difference::new(What::Constant, name, values), [summary, advice])
}

/// For two regions of which the candidate's ends in a constant.
pub fn cause(sides: &Sides) -> Cause {
    if !sides.baseline.end().is_fixed {
        return frozen(sides);
    }
    let is_stored = |region: &Region| region.steps[source(region, region.last())].inputs.is_empty();
    let tried = || {
        // To store a weight in another order and turn it is no step of the model.
        let is_telling = |idea: &Idea| {
            matches!(idea, Idea::Follows(..)) || !is_stored(&sides.baseline) || !is_stored(&sides.candidate)
        };
        best_trial(sides, &is_telling).map(|(trial, db)| of_trial(sides, &trial, db))
    };
    misread(sides).or_else(tried).unwrap_or_else(|| following(sides, sides.baseline.last(), None))
}

/// Several constants that differ and only together account for the results, as a layer's weights and bias may.
pub fn together(sides: &Sides) -> Option<Cause> {
    let (mut differing, mut free) = (Vec::<(usize, Sides)>::new(), sides.candidate.constants());
    let position = |region: &Region, at: usize| {
        region.steps.iter().find_map(|step| step.inputs.iter().position(|&input| input == at))
    };
    for own in sides.baseline.constants().into_iter().filter(|&own| sides.baseline.steps[own].value.len() > 1) {
        let cuts = free.iter().flat_map(|&other| sides.cuts(own, other).into_iter().map(move |cut| (other, cut)));
        let merit = |(other, cut): &(usize, Sides)| {
            let is_in_place = position(&sides.baseline, own) == position(&sides.candidate, *other);
            cut.db + if is_in_place { EXPLAINED_DB } else { 0.0 }
        };
        let best = cuts
            .filter(|(_, cut)| cut.expected.dtype().is_float())
            .reduce(|best, next| if merit(&next) > merit(&best) { next } else { best });
        if let Some((other, cut)) = best {
            free.retain(|&at| at != other);
            if cut.db < EXACT_DB {
                differing.push((own, cut));
            }
        }
    }
    sides.reproduces(differing.iter().map(|(own, cut)| (*own, cut.got_as_held())).collect()).then_some(())?;
    let (_, largest) =
        differing.iter().filter(|(_, cut)| cut.db < sides.bar()).max_by_key(|(_, cut)| cut.expected.len())?;
    let alterations = differing.iter().filter_map(|(_, cut)| as_baseline(cut)).collect();
    let mut cause = Cause { alterations, ..cause(&largest.narrowings().pop()?) };
    cause.summary += " Its other constants differ too.";
    Some(cause)
}
