//! Values that leave a float type or an integer one, and what might make room for them.

use std::collections::HashMap;

use driftscope_graph::{DType, Node, NodeSet, Op, ValueId};
use driftscope_reference::Program;
use driftscope_targets::{Change, Grouping, rescalable_norms};

use super::Lowering;
use super::encodings::{keep_in_float, mask_remedy, one_scale};
use super::map::Map;
use super::suspect::{Nodes, Remedy, Suspect, describe, grouped, ids, role};
use crate::figure;
use crate::lockstep::Row;
use crate::report::Kind;

/// Rounding alone leaves far more, so values beyond the type's range were lost.
pub const OVERFLOWED_DB: f64 = 30.0;
/// Far below any score, and with room in fp16 to add one.
const FP16_MASK: f64 = -1e4;
/// Other inputs may be so many times larger than those that a norm is rescaled for.
const NORM_ROOM: f64 = 1.5;
/// A bias is to fill no more of its int32 than one part in so many.
const BIAS_ROOM: f64 = 2.0;
const SAME_SCALE: f64 = 1e-3;

/// Rows with a symptom, grouped by the role of the first row of the chain that each is in. Each group is its first
/// rows, and then all its rows.
pub fn chains<'a>(map: &Map<'a>, has_symptom: impl Fn(&Row) -> bool) -> Vec<(Vec<&'a Row>, Vec<&'a Row>)> {
    let mut heads: HashMap<ValueId, ValueId> = HashMap::new();
    let mut members = Vec::new();
    for row in map.rows().filter(|row| has_symptom(row)) {
        let earlier =
            map.sources(row.pair.baseline).into_iter().find_map(|source| heads.get(&source.pair.baseline).copied());
        heads.insert(row.pair.baseline, earlier.unwrap_or(row.pair.baseline));
        members.push(row);
    }
    let groups = grouped(members, |row| role(&map.graph[heads[&row.pair.baseline]].origin));
    groups
        .into_iter()
        .map(|all| (all.iter().copied().filter(|row| heads[&row.pair.baseline] == row.pair.baseline).collect(), all))
        .collect()
}

/// For overflows that start in norms: the power of two by which their inputs' squares fit the type with room to spare.
fn smaller_norm_inputs(map: &Map, heads: &[&Row], norms: &NodeSet, limit: f64) -> Option<Remedy> {
    let nodes = ids(map.origins(heads));
    nodes.iter().all(|node| norms.contains(node)).then_some(())?;
    let inputs = heads.iter().flat_map(|row| map.sources(row.pair.baseline));
    let largest = inputs.map(|row| row.accumulated.baseline.magnitude()).reduce(f64::max)?;
    let factor = Some((limit.sqrt() / NORM_ROOM / largest).log2().floor().exp2()).filter(|_| largest <= limit)?;
    let summary = format!("Multiply these norms' inputs by 1/{}, and their epsilons by its square.", factor.recip());
    (factor < 1.0).then(|| Remedy::rule(summary, nodes, Change { norm_scale: Some(factor), ..Change::NONE }))
}

/// For values beyond the type that end in norms: the power of two by which all that these norms read fits it.
fn smaller_streams(map: &Map, heads: &[&Row], norms: &NodeSet, limit: f64) -> Option<Remedy> {
    heads
        .iter()
        .all(|row| row.local.baseline.magnitude() > limit && !norms.contains(map.graph[row.pair.baseline].origin.id))
        .then_some(())?;
    let peak = |row: &Row| {
        map.sources(row.pair.baseline).iter().map(|own| own.accumulated.baseline.magnitude()).fold(0.0, f64::max)
    };
    let rows = map.rows().filter(|row| norms.contains(map.graph[row.pair.baseline].origin.id) && peak(row) > limit);
    let (nodes, peaks): (NodeSet, Vec<f64>) =
        rows.map(|row| (map.graph[row.pair.baseline].origin.id, peak(row))).unzip();
    let factor = (limit / NORM_ROOM / peaks.into_iter().reduce(f64::max)?).log2().floor().exp2();
    let summary =
        format!("Multiply the stream that these norms read by 1/{}, in the weights that write it.", factor.recip());
    let is_spelled_out =
        nodes.iter().any(|node| map.result(node).is_some_and(|own| !matches!(map.graph[own].op, Op::Norm(_))));
    // What fits the type has squares that do not.
    let norm_scale = is_spelled_out.then(|| (limit.sqrt() / limit).log2().floor().exp2());
    (factor >= 1e-6)
        .then(|| Remedy::rule(summary, nodes, Change { stream_scale: Some(factor), norm_scale, ..Change::NONE }))
}

pub fn float_overflows(map: &Map, dtype: DType, may_transform: bool) -> Vec<Suspect> {
    let norms = if may_transform { rescalable_norms(map.graph) } else { NodeSet::default() };
    let limit = dtype.max_value();
    let overflows = |row: &Row| {
        row.local.candidate.nonfinite() > row.local.baseline.nonfinite()
            || (row.local.baseline.magnitude() > limit && row.local.sqnr_db() < OVERFLOWED_DB)
    };
    let suspect = |(heads, all): (Vec<&Row>, Vec<&Row>)| {
        let (first, nodes) = (&heads[0].local, map.origins(&heads));
        let (what, peak, is_mask) = (describe(&nodes[0]), first.baseline.magnitude(), first.spoiled == 0);
        let extreme = if f64::from(first.baseline.max) < peak { -peak } else { peak };
        let (kind, summary) = match (peak > limit, first.candidate.nan > first.baseline.nan) {
            (true, _) if is_mask => (
                Kind::Overflow,
                format!(
                    "{what} masks with {}, which is -inf in {dtype}. A softmax absorbs that, unless a whole row is masked.",
                    figure(extreme)
                ),
            ),
            (true, _) => (
                Kind::Overflow,
                format!(
                    "{what} reaches {}, and {dtype} ends at {}. Such values become infinite, and what is computed from them is wrong.",
                    figure(extreme),
                    figure(limit)
                ),
            ),
            (false, true) => (
                Kind::Nonfinite,
                format!(
                    "{what} gives NaN in {dtype} from inputs that are right. A step inside it divides zero by zero or subtracts infinities."
                ),
            ),
            (false, false) => (
                Kind::Overflow,
                format!(
                    "{what} gives infinity in {dtype}, although its result stays within {}. A step or a constant inside it leaves the type's range.",
                    figure(peak)
                ),
            ),
        };
        let mut suspect = Suspect::new(kind, nodes, summary)
            .with_figure("largest", peak)
            .with_figure("limit", limit)
            .with("nonfinite", first.candidate.nonfinite());
        suspect.tensors = ids(map.origins(&all));
        suspect.is_grave = !is_mask;
        if is_mask {
            suspect.remedies.push(mask_remedy(&suspect.nodes, FP16_MASK));
        }
        suspect.remedies.extend(smaller_norm_inputs(map, &heads, &norms, limit));
        suspect.remedies.extend(smaller_streams(map, &heads, &norms, limit));
        let lift = keep_in_float(map, &suspect.tensors);
        suspect.remedy(lift)
    };
    chains(map, overflows).into_iter().map(suspect).collect()
}

/// The least scale for these layers' weights at which their biases fit an int32, with room for the sums.
fn room_for_biases(lowering: &Lowering, layers: &Nodes) -> Option<Remedy> {
    let (program, wanted) = (Program::new(lowering.subject.lowered.fake_quant()), ids(layers));
    let graph = program.graph();
    let needed = |layer: &Node| {
        let input = graph.behind(layer.inputs[0]).find_map(|step| graph[step].encoding.as_ref())?;
        let codes = graph.behind(*layer.inputs.get(2)?).find(|&step| matches!(graph[step].op, Op::Quantize(_)))?;
        // A bias that has a scale of its own gains nothing from the weights'.
        let Op::Dequantize(weight) = &graph[layer.inputs[1]].op else { return None };
        let ratio = graph[codes].encoding.as_ref()?.scale() / (input.scale() * weight.scale());
        ((ratio - 1.0).abs() < SAME_SCALE).then_some(())?;
        let bias = program.fixed_value(graph[codes].inputs[0]).ok()?;
        let largest = bias.values::<f64>().iter().fold(0.0, |most, value| value.abs().max(most));
        Some(BIAS_ROOM * largest / input.scale() / f64::from(i32::MAX))
    };
    let own =
        graph.nodes().map(|(_, node)| node).filter(|node| node.op.has_weights() && wanted.contains(node.origin.id));
    let least: f64 =
        format!("{:.1e}", own.filter_map(needed).reduce(f64::max)?).parse().ok().filter(|&least: &f64| least > 0.0)?;
    let summary = format!("Give these weights a scale of at least {}, so that the bias fits.", figure(least));
    Some(Remedy::rule(summary, wanted, Change { min_weight_scale: Some(least), ..Change::NONE }))
}

pub fn integer_overflows(lowering: &Lowering) -> Vec<Suspect> {
    let (graph, overflows) = (lowering.program.graph(), lowering.program.overflows());
    let consumers = graph.consumers();
    // A bias is reported at its layer.
    let place = |value: ValueId| {
        let mut readers = std::iter::successors(Some(value), |value| consumers[value.index()].first().copied());
        let is_layer = |&reader: &ValueId| !lowering.program.is_fixed(reader);
        readers.find(is_layer).filter(|_| matches!(graph[value].op, Op::Quantize(_))).unwrap_or(value)
    };
    // What wraps in the model itself, such as a hash, is meant to.
    let baseline = lowering.measured.baseline;
    let meant = ids(baseline.program.overflows().keys().map(|&value| &baseline.graph()[value].origin));
    let unmeant = overflows.iter().filter(|(value, _)| !meant.contains(graph[**value].origin.id));
    let suspect = |group: Vec<(&ValueId, &driftscope_reference::Overflow)>| {
        let ((&value, overflow), nodes): (_, Vec<_>) =
            (group[0], group.iter().map(|(value, _)| graph[place(**value)].origin.clone()).collect());
        let (what, largest, bits, count) =
            (describe(&nodes[0]), figure(overflow.magnitude), overflow.bits, overflow.count);
        let summary = match graph[value].op {
            Op::Quantize(ref encoding) if !encoding.divides => format!(
                "The bias of {what} needs {largest} steps of its scale, more than an int{bits} holds. {count} of its values are lost: a negative one is cut off, and PyTorch on x86 turns a positive one into the most negative code."
            ),
            Op::Quantize(_) => format!(
                "The bias of {what} needs {largest} steps of input scale times weight scale, more than an int{bits} holds. {count} of its values are cut off."
            ),
            Op::Cast(_) => format!(
                "{what} reaches {largest}, and the target narrows int64 to int32. It wraps around in {count} elements."
            ),
            Op::Rescale(_) => format!(
                "A rescale in {what} meets {largest}, which does not fit the {bits} bits that TOSA allows there. The specification calls the result of {count} elements unpredictable; here they are clamped."
            ),
            _ => format!(
                "The accumulator of {what} reaches {largest}, which does not fit its {bits} bits. It wraps around in {count} elements."
            ),
        };
        let mut suspect = Suspect::new(Kind::Overflow, nodes, summary)
            .with_figure("largest", overflow.magnitude)
            .with("bits", bits)
            .with("count", count);
        suspect.tensors.extend(group.iter().map(|(value, _)| graph[**value].origin.id));
        suspect.remedies.extend(
            room_for_biases(lowering, &suspect.nodes)
                .filter(|_| matches!(graph[value].op, Op::Quantize(_) | Op::IntProduct(_))),
        );
        match &graph[value].op {
            // A bias with one scale may have one of its own, which it fills.
            Op::Quantize(encoding) if encoding.is_per_tensor() => suspect.remedies.push(Remedy::rule(
                "Give these weights a scale for each channel, from which the bias then takes its own.",
                ids(&suspect.nodes),
                Change::grouping(Grouping::Channel),
            )),
            Op::Quantize(_) | Op::IntProduct(_) => suspect.remedies.push(one_scale(&suspect.nodes)),
            _ => {}
        }
        let lift = Remedy::rule(
            "Keep these nodes off the accelerator, in their own types.",
            ids(&suspect.nodes),
            Change::FLOAT,
        );
        suspect.remedy(lift)
    };
    grouped(unmeant, |(value, _)| (place(**value) == **value, role(&graph[place(**value)].origin)))
        .into_iter()
        .map(suspect)
        .collect()
}
