//! Looks for the nodes that do damage which no symptom accounts for, by halving the set that is left inexact.

use std::collections::HashSet;
use std::sync::Arc;

use driftscope_graph::{DType, Op, Origin};

use super::experiment::Lab;
use super::map::Map;
use super::suspect::{Remedy, Suspect, Verdict, grouped, role};
use super::{CLEAR_GAIN_DB, MAX_CAUSES, encodings, gain, guilty_tensors, noise};
use crate::Result;
use crate::quality::Quality;

type Nodes = Vec<Arc<Origin>>;
/// The output when only the named nodes are at fault.
type Trial<'a> = &'a dyn Fn(&HashSet<String>) -> Quality;

fn names<'a>(nodes: impl IntoIterator<Item = &'a Arc<Origin>>) -> HashSet<String> {
    nodes.into_iter().map(|origin| origin.name.clone()).collect()
}

/// The roles that leave less than `limit` on their own, each with what it leaves. If `is_guilty`, they do so together.
fn guilty_roles(roles: &[Nodes], is_guilty: bool, trial: Trial, limit: f64, found: &mut Vec<(Nodes, Quality)>) -> bool {
    let alone = (!roles.is_empty() && found.len() < MAX_CAUSES && (!is_guilty || roles.len() == 1))
        .then(|| trial(&names(roles.iter().flatten())));
    match (alone, roles) {
        _ if roles.is_empty() || found.len() >= MAX_CAUSES || alone.is_some_and(|alone| alone.db >= limit) => {
            return false;
        }
        (Some(alone), [only]) => found.push((only.clone(), alone)),
        _ => {
            let (earlier, later) = roles.split_at(roles.len() / 2);
            let is_explained = guilty_roles(earlier, false, trial, limit, found);
            guilty_roles(later, !is_explained, trial, limit, found);
        }
    }
    true
}

/// Narrows a role to the part that does the damage, with its worst node first.
fn narrowed(map: &Map, mut nodes: Nodes, whole: Quality, trial: Trial, limit: f64) -> Nodes {
    while nodes.len() > 1 {
        let halves = <[_; 2]>::from(nodes.split_at(nodes.len() / 2));
        let results = halves.map(|half| trial(&names(half)).db);
        let worse = usize::from(gain(results[1], results[0]) > 1.0);
        if results[1 - worse] >= limit + CLEAR_GAIN_DB && gain(whole.db, results[worse]) < CLEAR_GAIN_DB {
            nodes = halves[worse].to_vec();
            continue;
        }
        // Both halves do damage, so the measurements pick the example.
        let local_db = |at: &usize| {
            map.values(&nodes[*at].name)
                .iter()
                .filter_map(|&value| map.row(value))
                .map(|row| row.local.sqnr_db())
                .fold(f64::INFINITY, f64::min)
        };
        let start = worse * halves[0].len();
        let worst =
            (start..start + halves[worse].len()).min_by(|a, b| local_db(a).total_cmp(&local_db(b))).unwrap_or(0);
        nodes[..=worst].rotate_right(1);
        break;
    }
    nodes
}

/// The nodes whose tensors the target quantizes or rounds, by role.
fn inexact_roles(lab: &Lab, exact: &HashSet<String>) -> Vec<Nodes> {
    let (graph, mut seen) = (lab.case.lowered.variant(exact, &|_| false), HashSet::new());
    let lossy = graph.nodes().filter(|(_, node)| matches!(node.op, Op::Quantize(_) | Op::RoundTo(_)));
    let sources = lossy.map(|(_, node)| &graph[node.inputs[0]].origin);
    grouped(sources.filter(|origin| seen.insert(&origin.name)).cloned(), |origin| role(origin))
}

/// Why the quantization or rounding of these nodes' tensors does damage.
fn explain(lab: &Lab, map: &Map, nodes: Nodes) -> Result<Suspect> {
    let result = map.values(&nodes[0].name).last().copied();
    let is_layer = result.is_some_and(|value| map.roles.is_weight(value) || map.graph[value].op.has_weights());
    let Some(loss) = lab.greatest_loss(&nodes[0])? else { return Ok(encodings::arithmetic(map, nodes)) };
    Ok(match &loss.encoding {
        None => encodings::precision(map, nodes, &loss, lab.case.target.float_type().unwrap_or(DType::F16)),
        Some(encoding) if loss.stored && is_layer => encodings::weight_precision(map, nodes, &loss, encoding),
        Some(_) => encodings::explain(map, nodes, &loss),
    })
}

/// Several roles may be one cause: what a mask passes through, or the steps of one norm.
fn add(map: &Map, suspects: &mut Vec<Suspect>, suspect: Suspect) {
    let follows = |known: &Suspect| {
        known.is_error()
            && !known.nodes[0].module.is_empty()
            && known.evidence.get("stage") == suspect.evidence.get("stage")
            && known.tensors.iter().chain(&map.with_readers(&known.tensors)).any(|name| *name == suspect.nodes[0].name)
    };
    match suspects.iter_mut().find(|known| {
        known.kind == suspect.kind && (role(&known.nodes[0]) == role(&suspect.nodes[0]) || follows(known))
    }) {
        Some(known) if known.is_error() => {
            known.rank_db = known.rank_db.min(suspect.rank_db);
            known.absorb(suspect);
        }
        Some(known) => *known = suspect,
        None => suspects.push(suspect),
    }
}

/// Adds suspects until the damage is explained, or says that it is noise.
pub fn unexplained(lab: &Lab, map: &Map, suspects: &mut Vec<Suspect>) -> Result<()> {
    let (case, limit) = (lab.case, lab.case.limits.sqnr_db);
    let limit = if lab.whole.db < limit { limit } else { lab.whole.db + CLEAR_GAIN_DB };
    let mut rest = lab.without(&guilty_tensors(suspects, None));
    // First what does damage alone, then what merely costs as much as everything else together.
    for (in_integers, is_relative) in [(false, false), (true, true), (false, true)] {
        let exact = guilty_tensors(suspects, None);
        if rest.db >= limit || (in_integers && !case.lowered.has_integer_stage()) {
            continue;
        }
        if in_integers && gain(rest.db, lab.in_integers(&exact, &HashSet::new()).db) < CLEAR_GAIN_DB {
            continue;
        }
        let trial: Trial = &|chosen| if in_integers { lab.in_integers(&exact, chosen) } else { lab.only(chosen) };
        let (mut found, bar) = (Vec::new(), if is_relative { rest.db + CLEAR_GAIN_DB } else { limit });
        guilty_roles(
            &inexact_roles(lab, &exact),
            true,
            trial,
            if in_integers { bar.min(limit) } else { bar },
            &mut found,
        );
        let is_fruitless = found.is_empty();
        for (nodes, alone) in found {
            let nodes = narrowed(map, nodes, alone, trial, bar);
            let mut suspect = if in_integers { encodings::arithmetic(map, nodes) } else { explain(lab, map, nodes)? };
            suspect.record_alone(alone);
            add(map, suspects, suspect.judged(Verdict::Guilty));
        }
        rest = if is_fruitless { rest } else { lab.without(&guilty_tensors(suspects, None)) };
    }
    if rest.db < limit {
        suspects.push(spread(lab, map, &guilty_tensors(suspects, None), rest)?);
    }
    Ok(())
}

/// Damage that no single role does. If the weights are most of it, they are the cause all the same.
fn spread(lab: &Lab, map: &Map, exact: &HashSet<String>, rest: Quality) -> Result<Suspect> {
    let inexact: Nodes = inexact_roles(lab, exact).into_iter().flatten().collect();
    let shares =
        noise::shares(
            inexact.iter().map(|origin| (origin.module.as_str(), origin)),
            |part| Ok(lab.only(&names(part))),
        )?;
    let mut suspect = noise::suspect(map, lab.case.limits, rest, !exact.is_empty(), shares);
    let weights = lab.case.measurement.rows.iter().filter(|row| map.roles.is_weight(row.pair.baseline));
    let layers = map.layers_of(&names(&inexact));
    let graph = lab.case.lowered.fake_quant();
    let stored = graph.nodes().filter(|(_, node)| node.op.has_weights()).filter_map(|(_, node)| {
        match &graph[node.inputs[1]].op {
            Op::Dequantize(encoding) => Some(encoding),
            _ => None,
        }
    });
    if let Some(coarsest) = stored.min_by_key(|encoding| (encoding.bits(), !encoding.is_per_tensor())) {
        suspect.remedies = encodings::finer_weights(&layers, coarsest);
        let alone = lab.only(
            &weights
                .map(|row| map.graph[row.pair.baseline].origin.name.clone())
                .filter(|name| !exact.contains(name))
                .collect(),
        );
        if alone.db < rest.db + 1.5 {
            suspect.kind = crate::report::Kind::WeightPrecision;
            suspect.summary += &format!(
                " They come from the {}-bit weights, which alone leave {:.1} dB.",
                coarsest.bits(),
                alone.sqnr_db
            );
        }
    }
    if lab.case.target.float_type().is_none() {
        suspect.remedies.push(Remedy::rule("Use 16-bit activations.", [""; 0], "activation_bits = 16"));
    }
    Ok(suspect.remedy(Remedy::Advice("Use a scheme with more bits, or train the model for this one.".to_owned())))
}
