//! What the measurements show without any experiment.

use std::sync::Arc;

use driftscope_graph::{DType, Graph, Op, Origin};
use driftscope_measures::judgement::Judgement;
use driftscope_targets::Lowered;

use super::contract::broken_baseline;
use super::encodings::{MILD_MASK, keep_in_float, mask_remedy, saturation};
use super::map::Map;
use super::overflows::{chains, float_overflows, integer_overflows};
use super::suspect::{Action, Remedy, Suspect, Verdict, describe, grouped, ids, role};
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
        if masks {
            suspect.remedies.push(mask_remedy(&suspect.nodes, MILD_MASK));
        }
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
        if first.from < 0.0 {
            suspect.remedies.push(mask_remedy(&suspect.nodes, MILD_MASK));
        }
        suspect.is_grave = false;
        suspect.remedy(Remedy::advice("Use a finite value close to the range of the real ones."))
    };
    grouped(&lowering.subject.flow.replaced, |each| role(&each.origin)).into_iter().map(suspect).collect()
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
