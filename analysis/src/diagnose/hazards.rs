//! What has done no damage yet, and easily could.

use driftscope_graph::op::{Binary, ConstantKind, Unary};
use driftscope_graph::{DType, Graph, Op, Origin, Tensor, ValueId};
use driftscope_reference::Program;

use super::encodings::{keep_in_float, masked, one_scale, saturation};
use super::map::Map;
use super::suspect::{Remedy, Suspect, Verdict, describe, grouped, role};
use crate::lockstep::Row;
use crate::report::Kind;
use crate::{Result, figure};

/// A value within this factor of its type's limit is near it.
const HEADROOM: f64 = 4.0;
/// A score that is off by half of this changes its probability by 13%.
const COARSE_SCORE: f64 = 0.25;

/// A constant below this that guards a divisor is an epsilon.
const LARGEST_EPSILON: f64 = 1e-2;
/// A bias this near its limit is an overflow, or has a scale of its own.
const FULL_BIAS: f64 = 0.999;
/// No trained value lies beyond these. Of a large tensor only the first so many are looked at.
const MEANT_VALUES: (f32, f32) = (1e-12, 1e20);
const MOST_INSPECTED: usize = 1 << 20;
/// An input is unlike the calibration if it leaves its range by this share of it.
const STRAY_SHARE: f64 = 0.1;

/// `candidate` is `None` for a dump.
pub fn all(map: &Map, candidate: Option<&Program>, float_type: Option<DType>) -> Result<Vec<Suspect>> {
    let mut hazards = lost_epsilons(map, float_type);
    hazards.extend(
        float_type.filter(|&dtype| dtype == DType::F16).map(|dtype| little_headroom(map, dtype)).unwrap_or_default(),
    );
    hazards.extend(coarse_scores(map));
    hazards.extend(candidate.map(large_biases).transpose()?.flatten());
    hazards.extend(uninitialised(map.graph));
    Ok(hazards.into_iter().map(|hazard| hazard.judged(Verdict::Harmless)).collect())
}

fn little_headroom(map: &Map, dtype: DType) -> Vec<Suspect> {
    let (limit, largest) = (dtype.max_value(), |row: &Row| row.accumulated.baseline.magnitude());
    let is_near = |row: &Row| largest(row) > limit / HEADROOM && map.graph[row.pair.baseline].dtype.is_float();
    let is_source = |row: &&Row| {
        is_near(row)
            && largest(row) <= limit
            && !map.holds_mask(row.pair.baseline)
            && !map.sources(row.pair.baseline).into_iter().any(is_near)
    };
    let suspect = |mut rows: Vec<&Row>| {
        rows.sort_by(|a, b| largest(b).total_cmp(&largest(a)));
        let (nodes, peak) = (map.origins(&rows), largest(rows[0]));
        let summary = format!(
            "{} reaches {}, and {dtype} ends at {}. Inputs that make it {} times larger would overflow.",
            describe(&nodes[0]),
            figure(peak),
            figure(limit),
            figure(limit / peak)
        );
        let suspect =
            Suspect::new(Kind::Overflow, nodes, summary).with_figure("largest", peak).with_figure("limit", limit);
        let lift = keep_in_float(map, &suspect.tensors);
        suspect.remedy(lift)
    };
    grouped(map.rows().filter(is_source), |row| role(map.origin(row))).into_iter().map(suspect).collect()
}

/// The small positive number that a node adds, or keeps its result above.
pub fn epsilon(graph: &Graph, value: ValueId) -> Option<f64> {
    let number = match graph[value].op {
        Op::Binary(Binary::Add | Binary::Max) => {
            graph[value].inputs.iter().find_map(|&operand| graph[graph.skip_identities(operand)].scalar())
        }
        Op::Unary(Unary::Clamp { min, .. }) => Some(min),
        _ => None,
    };
    number.filter(|&number| number > 0.0 && number < LARGEST_EPSILON)
}

/// Epsilons in front of a divisor or a root that round to zero, all as one suspect.
pub fn lost_epsilons(map: &Map, float_type: Option<DType>) -> Vec<Suspect> {
    let loss = |row: &Row| {
        let epsilon = epsilon(map.graph, row.pair.baseline).filter(|_| map.must_not_be_zero(row.pair.baseline))?;
        match (&row.pair.encoding, float_type) {
            (Some(encoding), _) if epsilon < encoding.scale() / 2.0 => {
                Some((epsilon, format!("its encoding's step of {}", figure(encoding.scale()))))
            }
            (None, Some(dtype)) if Tensor::scalar(epsilon).cast(dtype).values::<f64>()[0] == 0.0 => {
                Some((epsilon, dtype.to_string()))
            }
            _ => None,
        }
    };
    let rows: Vec<&Row> = map.rows().filter(|row| loss(row).is_some()).collect();
    let Some((epsilon, cause)) = rows.first().and_then(|row| loss(row)) else { return Vec::new() };
    let (nodes, least) = (map.origins(&rows), f64::from(rows[0].accumulated.baseline.min));
    let summary = format!(
        "{} guards against zero with an epsilon of {}, which is lost to {cause}. Its least value here is {}; an input that brings it near zero would divide by zero.",
        describe(&nodes[0]),
        figure(epsilon),
        figure(least)
    );
    let advice = Remedy::advice("Use a larger epsilon, or keep this node and what reads it in float32.");
    vec![
        Suspect::new(Kind::Underflow, nodes, summary)
            .with_figure("epsilon", epsilon)
            .remedy(advice)
            .judged(Verdict::Harmless),
    ]
}

fn coarse_scores(map: &Map) -> Option<Suspect> {
    let is_coarse = |row: &&Row| {
        let node = &map.graph[row.pair.baseline];
        matches!(node.op, Op::Binary(_) | Op::Where)
            && map.holds_mask(row.pair.baseline)
            && row.accumulated.baseline.max != 0.0
            && row.pair.encoding.as_ref().is_some_and(|encoding| encoding.scale() > COARSE_SCORE)
    };
    let rows: Vec<&Row> = map.rows().filter(is_coarse).collect();
    masked(map, &map.origins(&rows), rows.first()?.pair.encoding.as_ref()?)
}

fn large_biases(candidate: &Program) -> Result<Option<Suspect>> {
    let (graph, mut large) = (candidate.graph(), Vec::new());
    for (_, node) in graph.nodes().filter(|(_, node)| node.op.has_weights() || matches!(node.op, Op::IntProduct(_))) {
        let mut steps = node.inputs.get(2).into_iter().flat_map(|&bias| graph.behind(bias));
        let Some(codes) = steps
            .find(|&step| !graph[step].dtype.is_float())
            .filter(|&codes| graph[codes].dtype == DType::I32 && candidate.is_fixed(codes))
        else {
            continue;
        };
        let largest = candidate.fixed_value(codes)?.values::<f64>().iter().fold(0.0, |most, code| code.abs().max(most));
        large.extend(
            (1.0 / HEADROOM..FULL_BIAS)
                .contains(&(largest / f64::from(i32::MAX)))
                .then_some((node.origin.clone(), largest)),
        );
    }
    let Some((first, largest)) = large.first().cloned() else { return Ok(None) };
    let summary = format!(
        "The bias of {} takes {} steps, {:.0}% of what an int32 holds. A smaller input or weight scale after the next calibration would cut it off.",
        describe(&first),
        figure(largest),
        100.0 * largest / f64::from(i32::MAX)
    );
    let nodes: Vec<_> = large.into_iter().map(|(origin, _)| origin).collect();
    let coarser = one_scale(&nodes);
    Ok(Some(Suspect::new(Kind::Overflow, nodes, summary).with_figure("largest", largest).remedy(coarser)))
}

/// Memory that was never written holds NaNs, or the halves of pointers, which read as tiny and huge floats.
pub fn uninitialised(graph: &Graph) -> Option<Suspect> {
    uninitialised_among(graph, &|_| true)
}

/// A sentence for a NaN that first shows at `node`, if it follows from such a buffer.
pub fn likely_source(graph: &Graph, node: &Origin) -> Option<String> {
    let mut is_source = Vec::from_iter(graph.nodes().map(|(_, own)| own.origin.name == node.name));
    for (value, own) in graph.nodes().collect::<Vec<_>>().into_iter().rev() {
        if is_source[value.index()] {
            for input in own.inputs.iter() {
                is_source[input.index()] = true;
            }
        }
    }
    let buffer = uninitialised_among(graph, &|value| is_source[value.index()])?;
    Some(format!(
        " The likely source is {}, which looks uninitialised: create it with torch.zeros.",
        describe(&buffer.nodes[0])
    ))
}

fn uninitialised_among(graph: &Graph, is_wanted: &dyn Fn(ValueId) -> bool) -> Option<Suspect> {
    let strange = |(_, node): (ValueId, &driftscope_graph::Node)| {
        let (Op::State(tensor) | Op::Constant(tensor, ConstantKind::Stored)) = &node.op else { return None };
        let values = tensor.dtype().is_float().then(|| tensor.part::<f32>(0..tensor.len().min(MOST_INSPECTED)))?;
        let count = |test: fn(f32) -> bool| values.iter().filter(|&&value| test(value)).count();
        let (nan, tiny, huge) =
            (count(f32::is_nan), count(f32::is_subnormal), count(|value| value > MEANT_VALUES.1 && value < f32::MAX));
        // A decaying table passes through the tiny values too, but is not otherwise empty.
        (nan + huge > 0 || (tiny > 1 && 2 * count(|value| value.abs() > MEANT_VALUES.0) < tiny))
            .then(|| (node.origin.clone(), nan + tiny + huge))
    };
    let (nodes, counts): (Vec<_>, Vec<_>) =
        graph.nodes().filter(|(value, _)| is_wanted(*value)).filter_map(strange).unzip();
    let summary = format!(
        "{} looks uninitialised: {} of its values are NaN, or far too small or large to be meant. Even where a mask hides them they reach an observer, and NaN times zero is NaN.",
        describe(nodes.first()?),
        counts[0]
    );
    let advice = Remedy::advice("Create this buffer with torch.zeros, not torch.empty.");
    Some(Suspect::new(Kind::Nonfinite, nodes, summary).with("count", counts[0]).remedy(advice))
}

/// It means something only where the encodings come from other data than the inputs.
pub fn uncalibrated_inputs(map: &Map) -> Option<Suspect> {
    let is_outside = |row: &&Row| {
        let Some((low, high)) = row.pair.encoding.as_ref().map(|encoding| encoding.range(0)) else { return false };
        let (own, margin) = (&row.accumulated.baseline, STRAY_SHARE * (high - low));
        row.accumulated.clipped > 0 && (f64::from(own.min) < low - margin || f64::from(own.max) > high + margin)
    };
    let rows: Vec<&Row> = map.graph.inputs.iter().filter_map(|input| map.row(input.value)).filter(is_outside).collect();
    let mut suspect = saturation(
        map,
        Some(map.origins(&rows)).filter(|nodes| !nodes.is_empty())?,
        &rows[0].accumulated,
        rows[0].pair.encoding.as_ref()?,
    );
    suspect.remedies = vec![Remedy::recalibrate()];
    Some(suspect.judged(Verdict::Harmless))
}
