//! What the measurements show without any experiment.

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::{DType, Graph, Node, NodeSet, Op, Origin, ValueId};
use driftscope_measures::judgement::Judgement;
use driftscope_reference::Program;
use driftscope_targets::{Change, Grouping, Lowered, rescalable_norms};

use super::contract::broken_baseline;
use super::encodings::{MILD_MASK, keep_in_float, mask_remedy, one_scale, saturation};
use super::map::Map;
use super::suspect::{Action, Nodes, Remedy, Suspect, Verdict, describe, grouped, ids, role};
use super::{Lowering, SAFE_MARGIN_DB, hazards};
use crate::lockstep::Row;
use crate::report::Kind;
use crate::{Result, figure};

/// Clipping is a suspect where it alone would leave less than this.
const CLIPPING_DB: f64 = 25.0;
const NEARLY_WORST_DB: f64 = 6.0;
/// A rewrite in float32 has changed the model if its output agrees to less than the first, and a node to less than the second.
const REWRITTEN_OUTPUT_DB: f64 = 60.0;
const REWRITTEN_NODE_DB: f64 = 40.0;
/// Rounding alone leaves far more, so values beyond the type's range were lost.
pub const OVERFLOWED_DB: f64 = 30.0;
/// Far below any score, and with room in fp16 to add one.
const FP16_MASK: f64 = -1e4;
/// Other inputs may be so many times larger than those that a norm is rescaled for.
const NORM_ROOM: f64 = 1.5;
/// A bias is to fill no more of its int32 than one part in so many.
const BIAS_ROOM: f64 = 2.0;
const SAME_SCALE: f64 = 1e-3;
/// Fp16 has hardly a bit for a smaller one.
const TINY_EPSILON: f64 = 1e-6;

pub fn all(lowering: &Lowering, map: &Map) -> Result<Vec<Suspect>> {
    let mut suspects = Vec::from_iter(broken_baseline(map));
    suspects.extend(broken_decomposition(lowering, map));
    let mut later = unobservable(lowering, map);
    if let Some(dtype) = lowering.subject.flow.target.float_type().filter(|&dtype| dtype != DType::F32) {
        later.extend(float_overflows(map, dtype, lowering.job.transforms));
        later.extend(underflows(map, dtype));
    }
    later.extend(replaced(lowering, map));
    later.extend(integer_overflows(lowering));
    later.extend(clipping(map));
    later.extend(hazards::all(map, Some(lowering.program), lowering.subject.flow.target.float_type())?);
    if lowering.job.calibration.is_some() || lowering.subject.flow.keeps_own_encodings() {
        later.extend(hazards::uncalibrated_inputs(map));
    }
    if let Some((stage, _)) = lowering.decomposed {
        later.extend(hazards::lost_epsilons(
            &Map::of_rows(stage, &lowering.measured.measurement.steps, &[]),
            lowering.subject.flow.target.float_type(),
        ));
    }
    for suspect in later {
        let is_said = |known: &Suspect| {
            known.nodes[0] == suspect.nodes[0] && (known.kind == suspect.kind || known.kind == Kind::Nonfinite)
        };
        if !suspects.iter().any(is_said) {
            suspects.push(suspect);
        }
    }
    suspects.extend(unsupported(&lowering.subject.lowered, lowering.program.graph()));
    Ok(suspects)
}

/// Nodes that are wrong in float32 once the vendor's flow has rewritten them.
fn broken_decomposition(lowering: &Lowering, map: &Map) -> Vec<Suspect> {
    let Some((inner, stage)) = lowering.decomposed else { return Vec::new() };
    let judgement = Judgement::of(&stage.outputs, lowering.measured.limits);
    let is_changed = judgement.fidelity_db() < REWRITTEN_OUTPUT_DB || judgement.margin < SAFE_MARGIN_DB;
    let is_wrong = |row: &&Row| {
        let is_mask =
            map.holds_mask(row.pair.baseline) || lowering.measured.baseline.program.is_fixed(row.pair.baseline);
        is_changed && row.local.sqnr_db() < REWRITTEN_NODE_DB && !is_mask
    };
    let verdict = if judgement.margin < SAFE_MARGIN_DB { Verdict::Certain } else { Verdict::Harmless };
    let suspect = |rows: Vec<&Row>| {
        let (nodes, value, local) = (map.origins(&rows), rows[0].pair.baseline, &rows[0].local);
        let (what, is_softmax) =
            (describe(&nodes[0]), matches!(map.graph[value].op, Op::Softmax { .. } | Op::Attention { .. }));
        let born = stage.steps.iter().find(|step| {
            inner.graph()[step.pair.baseline].origin.id == nodes[0].id && step.accumulated.candidate.nan > 0
        });
        let (kind, summary) = match (local.candidate.nan > local.baseline.nan, is_softmax) {
            (true, true) => (
                Kind::Nonfinite,
                format!(
                    "{what} gives NaN once it is decomposed, and not before. A row of its scores is wholly masked, and the decomposed softmax has no guard against -inf minus -inf."
                ),
            ),
            (true, false) => (
                Kind::Nonfinite,
                format!(
                    "{what} gives NaN once it is decomposed, and not before. A step inside it divides zero by zero or subtracts infinities."
                ),
            ),
            (false, true) => (
                Kind::Nonfinite,
                format!(
                    "{what} has a row that is wholly masked with -inf, for which PyTorch gives zeros. The target's flow makes the mask finite and drops that guard, so the row attends to what it should not see."
                ),
            ),
            (false, false) => (
                Kind::OpMismatch,
                format!(
                    "{what} agrees to only {:.1} dB once the target's flow has rewritten it, still in float32. An infinity or a huge constant that it needs was replaced.",
                    local.sqnr_db()
                ),
            ),
        };
        let advice = if is_softmax {
            "Leave every row at least one visible position, and zero the padded rows afterwards."
        } else {
            "Keep this node's values finite and moderate."
        };
        let mut suspect = Suspect::new(kind, nodes, summary)
            .with("stage", "decomposed")
            .with("step", born.map(|step| &step.candidate_name))
            .untestable();
        suspect.record_alone(judgement);
        suspect.remedy(Remedy::advice(advice)).judged(verdict)
    };
    grouped(stage.rows.iter().filter(is_wrong), |row| role(map.origin(row))).into_iter().map(suspect).collect()
}

/// Rows with a symptom, grouped by the role of the first row of the chain that each is in. Each group is its first
/// rows, and then all its rows.
fn chains<'a>(map: &Map<'a>, has_symptom: impl Fn(&Row) -> bool) -> Vec<(Vec<&'a Row>, Vec<&'a Row>)> {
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

fn float_overflows(map: &Map, dtype: DType, may_transform: bool) -> Vec<Suspect> {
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
        let lift = keep_in_float(map, &suspect.tensors);
        suspect.remedy(lift)
    };
    chains(map, overflows).into_iter().map(suspect).collect()
}

/// Values that become zero on their way into a divisor, a root or a logarithm.
fn underflows(map: &Map, dtype: DType) -> Vec<Suspect> {
    let graph = map.graph;
    let suspect = |(heads, all): (Vec<&Row>, Vec<&Row>)| {
        let (nodes, zeroed) = (map.origins(&heads), heads[0].local.zeroed);
        let epsilon = hazards::epsilon(graph, heads[0].pair.baseline).filter(|&epsilon| epsilon < TINY_EPSILON);
        let cause = epsilon.map_or_else(
            || "they are too small for it".to_owned(),
            |epsilon| format!("its epsilon of {} is too small for it", figure(epsilon)),
        );
        let summary = format!(
            "{} gives {zeroed} zeros in {dtype}, because {cause}. They go into a divisor, a root or a logarithm, where zero gives infinity or NaN.",
            describe(&nodes[0])
        );
        let mut suspect = Suspect::new(Kind::Underflow, nodes, summary).with("zeroed", zeroed).with("epsilon", epsilon);
        suspect.tensors = ids(map.origins(&all));
        let lift = keep_in_float(map, &suspect.tensors);
        suspect.remedy(lift).remedy(Remedy::advice(format!("Use an epsilon that {dtype} can hold, such as 1e-4.")))
    };
    chains(map, |row| row.local.zeroed > 0 && map.must_not_be_zero(row.pair.baseline))
        .into_iter()
        .map(suspect)
        .collect()
}

/// Infinities and NaNs that reach an observer.
fn unobservable(lowering: &Lowering, map: &Map) -> Vec<Suspect> {
    let suspect = |trails: Vec<&driftscope_targets::Trail>| {
        let (trail, nodes): (_, Vec<_>) = (trails[0], trails.iter().map(|trail| trail.path[0].clone()).collect());
        let (value, path): (_, Vec<&str>) =
            (figure(trail.value), trail.path.iter().map(|origin| origin.name.as_str()).collect());
        let way = if path.len() > 1 {
            format!("reaches the observer of `{}` ({})", path[path.len() - 1], path.join(" > "))
        } else {
            "is quantized there".to_owned()
        };
        let born = if trail.path[0].class.is_operator() { "gives" } else { "holds" };
        let summary = format!(
            "{} {born} {value}, which {way}. No integer encoding can hold it: calibration went on with the finite values, where a real quantizer stops or clips.",
            describe(&nodes[0])
        );
        let mut suspect = Suspect::new(Kind::Nonfinite, nodes, summary)
            .with_figure("value", trail.value)
            .with("path", &path)
            .with("sample", trail.sample);
        suspect.tensors = map.with_masked_readers(&ids(trails.iter().flat_map(|trail| &trail.path)));
        let masks = trail.value == f64::NEG_INFINITY;
        suspect.remedies.extend(masks.then(|| mask_remedy(&suspect.nodes, MILD_MASK)));
        let advice = if masks {
            "Mask with a finite value, such as -20."
        } else {
            "Keep this node's values finite; if it is a softmax, leave no row wholly masked."
        };
        suspect.remedy(Remedy::advice(advice)).judged(Verdict::Certain)
    };
    grouped(&lowering.subject.lowered.nonfinite, |trail| role(&trail.path[0])).into_iter().map(suspect).collect()
}

/// Constants that the vendor's flow replaces without a word.
fn replaced(lowering: &Lowering, map: &Map) -> Vec<Suspect> {
    let suspect = |group: Vec<&driftscope_targets::Replacement>| {
        let (first, nodes): (_, Vec<_>) = (group[0], group.iter().map(|each| each.origin.clone()).collect());
        let (from, to) = (figure(first.from), figure(first.to));
        let summary = format!(
            "{} holds {from}, which this target's quantizer replaces by {to}. Every tensor that it is added to must then span {to}, which leaves fewer levels for the real values.",
            describe(&nodes[0])
        );
        let kind = if first.from.is_finite() { Kind::RangeCollapse } else { Kind::Nonfinite };
        let mut suspect =
            Suspect::new(kind, nodes, summary).with_figure("value", first.from).with_figure("replacement", first.to);
        suspect.tensors = map.with_masked_readers(&suspect.tensors);
        suspect.remedies.extend((first.from < 0.0).then(|| mask_remedy(&suspect.nodes, MILD_MASK)));
        suspect.is_grave = false;
        suspect.remedy(Remedy::advice("Use a finite value close to the range of the real ones."))
    };
    grouped(&lowering.subject.flow.replaced, |each| role(&each.origin)).into_iter().map(suspect).collect()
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

fn integer_overflows(lowering: &Lowering) -> Vec<Suspect> {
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

/// All clipping is one suspect, since it mostly has one cause: the calibration.
fn clipping(map: &Map) -> Option<Suspect> {
    let clips = |row: &Row| row.accumulated.clipping_db() < CLIPPING_DB;
    let mut heads: Vec<&Row> =
        map.rows().filter(|row| clips(row) && !map.graph[row.pair.baseline].op.only_moves_data()).collect();
    // The first that is nearly the worst is the likeliest cause of the rest.
    let worst = heads.iter().map(|row| row.accumulated.clipping_db()).reduce(f64::min)?;
    let first = heads.remove(heads.iter().position(|row| row.accumulated.clipping_db() <= worst + NEARLY_WORST_DB)?);
    heads.insert(0, first);
    Some(saturation(map, map.origins(&heads), &first.accumulated, first.pair.encoding.as_deref()?))
}

/// What the chip refuses or leaves to the CPU, and what has no integer form in `graph`.
pub fn unsupported(lowered: &Lowered, graph: &Graph) -> Vec<Suspect> {
    let refused = lowered.refused.iter().map(|refusal| {
        let (rule, what) = (refusal.rule, describe(&refusal.nodes[0]));
        let (effect, verdict) = match refusal.is_fatal() {
            true => (format!("The graph would not compile with {what}."), Verdict::Certain),
            false => (format!("{what} would be left on the CPU."), Verdict::Harmless),
        };
        let mut suspect =
            Suspect::new(Kind::Unsupported, refusal.nodes.clone(), format!("{}. {effect}", refusal.reason()))
                .with("chip", refusal.chip.to_string())
                .with("sdk_versions", rule.sdk_versions())
                .with("source", rule.source);
        let cures = rule.cures.iter().map(|&cure| Remedy::new(rule.remedy, Action::Cure(cure, refusal.node_set())));
        suspect.remedies.extend(cures);
        suspect.untestable().remedy(Remedy::advice(rule.remedy)).judged(verdict)
    });
    let is_said = |origin: &Arc<Origin>| {
        lowered.refused.iter().any(|refusal| !refusal.is_fatal() && refusal.nodes.contains(origin))
    };
    let left = lowered.left_in_float(graph).into_iter().filter(|origin| !is_said(origin));
    let in_float = grouped(left, |origin| origin.op.clone()).into_iter().map(|nodes| {
        let summary = format!("{} stays in float: this target has no integer form for it, or its tensors are not all quantized. On a device it may fall back to the CPU.", describe(&nodes[0]));
        let advice = Remedy::advice("Write it with other operators, or accept the fallback with `float = true` in a recipe.");
        Suspect::new(Kind::Unsupported, nodes, summary).remedy(advice).judged(Verdict::Harmless)
    });
    refused.chain(in_float).collect()
}
