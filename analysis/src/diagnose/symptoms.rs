//! What the measurements show without any experiment.

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::op::{Binary, Unary};
use driftscope_graph::{DType, Node, Op, Origin, ValueId};

use driftscope_targets::{Lowered, Target};

use super::Case;
use super::explain::{describe, keep_in_float, mask_remedy, saturation};
use super::map::Map;
use super::suspect::{Remedy, Suspect, Verdict, grouped, role};
use crate::figure;
use crate::lockstep::Row;
use crate::report::Kind;

/// Clipping is a suspect where it alone would leave less than this.
const CLIPPING_DB: f64 = 25.0;

pub fn all(case: &Case) -> Vec<Suspect> {
    let map = Map::new(case);
    let mut suspects = Vec::from_iter(broken_baseline(case, &map));
    if let Some(dtype) = case.target.float_type() {
        suspects.extend(float_overflows(case, &map, dtype));
        suspects.extend(underflows(case, &map, dtype));
    }
    suspects.extend(unobservable(case, &map));
    suspects.extend(replaced(case, &map));
    suspects.extend(integer_overflows(case));
    suspects.extend(clipping(case, &map));
    suspects.extend(unsupported(case));
    suspects
}

fn origins(case: &Case, rows: &[&Row]) -> Vec<Arc<Origin>> {
    rows.iter().map(|row| case.baseline.graph()[row.pair.baseline].origin.clone()).collect()
}

/// An output that holds NaN in float32 already, traced to where that is born.
fn broken_baseline(case: &Case, map: &Map) -> Option<Suspect> {
    let graph = case.baseline.graph();
    let (output, _) =
        graph.outputs.iter().zip(&case.measurement.outputs).find(|(_, output)| output.stats.baseline.nan > 0)?;
    let source = map.trace(output.value, |row| row.accumulated.baseline.nan > 0);
    let origin = &graph[source].origin;
    let summary = format!(
        "{} holds NaN in float32 already, and it reaches output `{}`. No target can be right until the model is.",
        describe(origin),
        output.name
    );
    let advice = Remedy::Advice("Mend the float model or its inputs at this node first.".to_owned());
    let mut suspect = Suspect::new(Kind::Nonfinite, vec![origin.clone()], summary)
        .with("output", &output.name)
        .remedy(advice)
        .judged(Verdict::Certain);
    suspect.tensors.clear();
    suspect.record_alone(f64::NEG_INFINITY);
    Some(suspect)
}

/// Rows with a symptom, grouped by the role of the first row of the chain that each is in. Each group is its first
/// rows, and then all its rows.
fn chains<'a>(case: &Case, map: &Map<'a>, has_symptom: impl Fn(&Row) -> bool) -> Vec<(Vec<&'a Row>, Vec<&'a Row>)> {
    let mut heads: HashMap<ValueId, ValueId> = HashMap::new();
    let mut members = Vec::new();
    for row in map.rows().filter(|row| has_symptom(row)) {
        let earlier =
            map.sources(row.pair.baseline).into_iter().find_map(|source| heads.get(&source.pair.baseline).copied());
        heads.insert(row.pair.baseline, earlier.unwrap_or(row.pair.baseline));
        members.push(row);
    }
    let groups = grouped(members, |row| role(&case.baseline.graph()[heads[&row.pair.baseline]].origin));
    groups
        .into_iter()
        .map(|all| (all.iter().copied().filter(|row| heads[&row.pair.baseline] == row.pair.baseline).collect(), all))
        .collect()
}

fn float_overflows(case: &Case, map: &Map, dtype: DType) -> Vec<Suspect> {
    let limit = dtype.max_value();
    let overflows = |row: &Row| {
        row.local.candidate.nonfinite() > row.local.baseline.nonfinite()
            || (row.local.baseline.magnitude() > limit && row.local.sqnr_db() < 30.0)
    };
    let suspect = |(heads, all): (Vec<&Row>, Vec<&Row>)| {
        let (first, nodes) = (&heads[0].local, origins(case, &heads));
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
        suspect.tensors = origins(case, &all).iter().map(|origin| origin.name.clone()).collect();
        suspect.grave = !is_mask;
        if is_mask {
            suspect.remedies.push(mask_remedy(&suspect.nodes, -1e4));
        }
        let lift = keep_in_float(map, &suspect.tensors);
        suspect.remedy(lift)
    };
    chains(case, map, overflows).into_iter().map(suspect).collect()
}

/// Whether a zero in this operand makes the node's result infinite or NaN.
fn needs_nonzero(node: &Node, operand: ValueId) -> bool {
    match node.op {
        Op::Binary(Binary::Div) => node.inputs[1] == operand,
        Op::Unary(Unary::Pow(exponent)) => exponent < 0.0,
        Op::Unary(op) => matches!(op, Unary::Reciprocal | Unary::Rsqrt | Unary::Log | Unary::Log2 | Unary::Log10),
        _ => false,
    }
}

/// Values that become zero on their way into a divisor, a root or a logarithm.
fn underflows(case: &Case, map: &Map, dtype: DType) -> Vec<Suspect> {
    let graph = case.baseline.graph();
    let mut matters = vec![false; graph.len()];
    for (value, node) in graph.nodes().rev() {
        let keeps_zero =
            node.op.only_moves_data() || matches!(node.op, Op::Cast(_) | Op::Unary(Unary::Sqrt | Unary::Abs));
        for &input in &node.inputs {
            matters[input.index()] |= needs_nonzero(node, input) || (keeps_zero && matters[value.index()]);
        }
    }
    let suspect = |(heads, all): (Vec<&Row>, Vec<&Row>)| {
        let (nodes, zeroed) = (origins(case, &heads), heads[0].local.zeroed);
        let operands = graph[heads[0].pair.baseline]
            .inputs
            .iter()
            .filter_map(|&operand| graph[graph.skip_identities(operand)].scalar());
        let bound =
            if let Op::Unary(Unary::Clamp { min, .. }) = graph[heads[0].pair.baseline].op { Some(min) } else { None };
        let epsilon = operands.chain(bound).find(|&number| number > 0.0 && number < 1e-6);
        let cause = epsilon.map_or_else(
            || "they are too small for it".to_owned(),
            |epsilon| format!("its epsilon of {} is too small for it", figure(epsilon)),
        );
        let summary = format!(
            "{} gives {zeroed} zeros in {dtype}, because {cause}. They go into a divisor, a root or a logarithm, where zero gives infinity or NaN.",
            describe(&nodes[0])
        );
        let mut suspect = Suspect::new(Kind::Underflow, nodes, summary).with("zeroed", zeroed).with("epsilon", epsilon);
        suspect.tensors = origins(case, &all).iter().map(|origin| origin.name.clone()).collect();
        let lift = keep_in_float(map, &suspect.tensors);
        suspect.remedy(lift).remedy(Remedy::Advice(format!("Use an epsilon that {dtype} can hold, such as 1e-4.")))
    };
    chains(case, map, |row| row.local.zeroed > 0 && matters[row.pair.baseline.index()])
        .into_iter()
        .map(suspect)
        .collect()
}

/// Infinities and NaNs that reach an observer.
fn unobservable(case: &Case, map: &Map) -> Vec<Suspect> {
    let suspect = |trails: Vec<&driftscope_targets::Trail>| {
        let (trail, nodes): (_, Vec<_>) = (trails[0], trails.iter().map(|trail| trail.path[0].clone()).collect());
        let (value, path): (_, Vec<&str>) =
            (figure(trail.value), trail.path.iter().map(|origin| origin.name.as_str()).collect());
        let way = if path.len() > 1 {
            format!("reaches the observer of `{}` ({})", path[path.len() - 1], path.join(" > "))
        } else {
            "is quantized there".to_owned()
        };
        let born = if trail.path[0].op.contains('.') { "gives" } else { "holds" };
        let summary = format!(
            "{} {born} {value}, which {way}. No integer encoding can hold it: calibration went on with the finite values, where a real quantizer stops or clips.",
            describe(&nodes[0])
        );
        let mut suspect = Suspect::new(Kind::Nonfinite, nodes, summary)
            .with_figure("value", trail.value)
            .with("path", &path)
            .with("sample", trail.sample);
        suspect.tensors = map.with_masked_readers(trails.iter().flat_map(|trail| &trail.path));
        let masks = trail.value == f64::NEG_INFINITY;
        suspect.remedies.extend(masks.then(|| mask_remedy(&suspect.nodes, -20.0)));
        let advice = if masks {
            "Mask with a finite value, such as -20."
        } else {
            "Keep this node's values finite; if it is a softmax, leave no row wholly masked."
        };
        suspect.remedy(Remedy::Advice(advice.to_owned())).judged(Verdict::Certain)
    };
    grouped(&case.lowered.nonfinite, |trail| role(&trail.path[0])).into_iter().map(suspect).collect()
}

/// Constants that the vendor's flow replaces without a word.
fn replaced(case: &Case, map: &Map) -> Vec<Suspect> {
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
        suspect.tensors = map.with_masked_readers(&suspect.nodes);
        suspect.remedies.extend((first.from < 0.0).then(|| mask_remedy(&suspect.nodes, -20.0)));
        suspect.grave = false;
        suspect.remedy(Remedy::Advice("Use a finite value close to the range of the real ones.".to_owned()))
    };
    grouped(&case.flow.replaced, |each| role(&each.origin)).into_iter().map(suspect).collect()
}

fn integer_overflows(case: &Case) -> Vec<Suspect> {
    let consumers = case.graph.consumers();
    // A bias is reported at its layer.
    let layer = |value: ValueId| {
        let mut readers = std::iter::successors(Some(value), |value| consumers[value.index()].first().copied());
        readers
            .find(|&reader| matches!(case.graph[reader].op, Op::IntProduct(_)) || case.graph[reader].op.has_weights())
            .unwrap_or(value)
    };
    let groups = grouped(case.overflows, |(value, _)| {
        format!("{} {}", layer(**value) == **value, role(&case.graph[layer(**value)].origin))
    });
    let suspect = |group: Vec<(&ValueId, &driftscope_reference::Overflow)>| {
        let ((&value, overflow), nodes): (_, Vec<_>) =
            (group[0], group.iter().map(|(value, _)| case.graph[layer(**value)].origin.clone()).collect());
        let (what, steps, bits) = (describe(&nodes[0]), figure(overflow.magnitude), overflow.bits);
        let summary = match layer(value) == value {
            true => format!(
                "The accumulator of {what} reaches {steps}, which does not fit its {bits} bits. It wraps around in {} elements.",
                overflow.count
            ),
            false => format!(
                "The bias of {what} needs {steps} steps of input scale times weight scale, more than an int{bits} holds. {} of its values are cut off.",
                overflow.count
            ),
        };
        let mut suspect = Suspect::new(Kind::Overflow, nodes, summary)
            .with_figure("largest", overflow.magnitude)
            .with("bits", bits)
            .with("count", overflow.count);
        suspect.tensors.extend(group.iter().map(|(value, _)| case.graph[**value].origin.name.clone()));
        let names: Vec<String> = suspect.nodes.iter().map(|origin| origin.name.clone()).collect();
        suspect
            .remedy(Remedy::rule(
                "Give these weights one scale for the whole tensor.",
                &names,
                "granularity = \"tensor\"",
            ))
            .remedy(Remedy::rule("Keep this layer in float.", &names, "float = true"))
    };
    groups.into_iter().map(suspect).collect()
}

/// All clipping is one suspect, since it mostly has one cause: the calibration.
fn clipping(case: &Case, map: &Map) -> Option<Suspect> {
    let clips = |row: &Row| row.accumulated.clipping_db() < CLIPPING_DB;
    let mut heads: Vec<&Row> =
        map.rows().filter(|row| clips(row) && !case.baseline.graph()[row.pair.baseline].op.only_moves_data()).collect();
    // The first that is nearly the worst is the likeliest cause of the rest.
    let worst = heads.iter().map(|row| row.accumulated.clipping_db()).reduce(f64::min)?;
    let first = heads.remove(heads.iter().position(|row| row.accumulated.clipping_db() <= worst + 6.0)?);
    heads.insert(0, first);
    Some(saturation(map, origins(case, &heads), &first.accumulated, first.pair.encoding.as_deref()?))
}

pub fn refused(lowered: &Lowered, target: Target) -> Vec<Suspect> {
    let refused = lowered.refused.iter().map(|refusal| {
        let summary = format!("{}. The graph would not compile with {}.", refusal.reason, describe(&refusal.nodes[0]));
        let suspect =
            Suspect::new(Kind::Unsupported, refusal.nodes.clone(), summary).with("chip", target.chip.to_string());
        let mut suspect = suspect.remedy(Remedy::Advice(refusal.remedy.clone())).judged(Verdict::Certain);
        suspect.tensors.clear();
        suspect
    });
    refused.collect()
}

fn unsupported(case: &Case) -> Vec<Suspect> {
    let in_float = grouped(case.lowered.left_in_float(case.graph), |origin| origin.op.clone()).into_iter().map(|nodes| {
        let summary = format!("{} stays in float: this target has no integer form for it, or its tensors are not all quantized. On a device it may fall back to the CPU.", describe(&nodes[0]));
        let advice = Remedy::Advice("Write it with other operators, or accept the fallback with `float = true` in a recipe.".to_owned());
        Suspect::new(Kind::Unsupported, nodes, summary).remedy(advice).judged(Verdict::Harmless)
    });
    refused(case.lowered, case.target).into_iter().chain(in_float).collect()
}
