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
use crate::report::Kind;

type Nodes = Vec<Arc<Origin>>;
/// The output when only the named nodes are at fault.
type Trial<'a> = &'a dyn Fn(&HashSet<String>) -> Quality;

fn names<'a>(nodes: impl IntoIterator<Item = &'a Arc<Origin>>) -> HashSet<String> {
    nodes.into_iter().map(|origin| origin.name.clone()).collect()
}

/// The first role that leaves less than `limit` on its own, with what it leaves. If `is_guilty`, they do so together.
fn guilty_role(roles: &[Nodes], is_guilty: bool, trial: Trial, limit: f64) -> Option<(usize, Quality)> {
    let alone = (!is_guilty || roles.len() == 1).then(|| trial(&names(roles.iter().flatten())));
    match (alone, roles.len()) {
        (_, 0) => None,
        (Some(alone), _) if alone.db >= limit => None,
        (Some(alone), 1) => Some((0, alone)),
        _ => {
            let (earlier, later) = roles.split_at(roles.len() / 2);
            let in_later = || guilty_role(later, false, trial, limit).map(|(at, alone)| (earlier.len() + at, alone));
            guilty_role(earlier, false, trial, limit).or_else(in_later)
        }
    }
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
fn explain(lab: &Lab, map: &Map, nodes: Nodes, alone: Quality) -> Result<Suspect> {
    let result = map.values(&nodes[0].name).last().copied();
    let is_layer = result.is_some_and(|value| map.roles.is_weight(value) || map.graph[value].op.has_weights());
    let Some(loss) = lab.greatest_loss(&nodes[0])? else { return Ok(encodings::arithmetic(map, nodes)) };
    Ok(match &loss.encoding {
        None => encodings::precision(map, nodes, &loss, lab.case.target.float_type().unwrap_or(DType::F16)),
        Some(encoding) if loss.stored && is_layer => encodings::weight_precision(map, nodes, &loss, encoding),
        Some(_) => encodings::explain(map, nodes.clone(), &loss, || {
            lab.only_clipped(&names(&nodes)).db < alone.db + CLEAR_GAIN_DB
        }),
    })
}

/// What ruins one step of a norm ruins the next as well, so the whole module is the cause.
fn widen(map: &Map, suspect: &mut Suspect) {
    let Some(nodes) =
        map.like_modules(&suspect.nodes[0]).filter(|_| matches!(suspect.kind, Kind::RangeCollapse | Kind::Saturation))
    else {
        return;
    };
    suspect.remedies.retain(|remedy| !matches!(remedy, Remedy::Rule { settings, .. } if settings == "float = true"));
    suspect.remedies.push(Remedy::rule("Keep this module, and those like it, in float32.", &nodes, "float = true"));
    suspect.tensors.extend(nodes);
}

/// Several roles may be one cause, such as all that a mask passes through.
fn add(suspects: &mut Vec<Suspect>, suspect: Suspect) {
    match suspects
        .iter_mut()
        .find(|known| known.kind == suspect.kind && role(&known.nodes[0]) == role(&suspect.nodes[0]))
    {
        Some(known) if known.is_error() => {
            known.rank_db = known.rank_db.min(suspect.rank_db);
            known.absorb(suspect);
        }
        Some(known) => *known = suspect,
        None => suspects.push(suspect),
    }
}

/// Adds suspects until the damage is explained, or no role stands out in what is left.
pub fn unexplained(lab: &Lab, map: &Map, suspects: &mut Vec<Suspect>) -> Result<()> {
    let (case, limit) = (lab.case, lab.case.limits.sqnr_db);
    let limit = if lab.whole.db < limit { limit } else { lab.whole.db + CLEAR_GAIN_DB };
    let mut rest = lab.without(&guilty_tensors(suspects, None));
    // First what does damage alone, then what merely costs as much as everything else together.
    for (in_integers, is_relative) in [(false, false), (true, true), (false, true)] {
        let mut cleared = HashSet::new();
        while rest.db < limit && suspects.iter().filter(|suspect| suspect.is_error()).count() < MAX_CAUSES {
            let exact = guilty_tensors(suspects, None);
            let is_arithmetic = || {
                case.lowered.has_integer_stage()
                    && gain(rest.db, lab.in_integers(&exact, &HashSet::new()).db) >= CLEAR_GAIN_DB
            };
            let trial: Trial = &|chosen| if in_integers { lab.in_integers(&exact, chosen) } else { lab.only(chosen) };
            let (mut roles, bar) =
                (inexact_roles(lab, &exact), if is_relative { rest.db + CLEAR_GAIN_DB } else { limit });
            roles.retain(|nodes| !cleared.contains(&role(&nodes[0])));
            let Some((at, alone)) =
                (!in_integers || is_arithmetic()).then(|| guilty_role(&roles, true, trial, bar)).flatten()
            else {
                break;
            };
            cleared.extend(roles[..=at].iter().map(|nodes| role(&nodes[0])));
            let nodes = narrowed(map, roles.swap_remove(at), alone, trial, bar);
            let mut suspect =
                if in_integers { encodings::arithmetic(map, nodes) } else { explain(lab, map, nodes, alone)? };
            suspect.record_alone(alone);
            widen(map, &mut suspect);
            let after = lab.without(&(&exact | &suspect.tensors));
            if alone.db < limit || gain(rest.db, after.db) >= CLEAR_GAIN_DB / 2.0 {
                add(suspects, suspect.judged(Verdict::Guilty));
                rest = after;
            }
        }
    }
    Ok(())
}

/// Remedies that lift the few kinds of node with the largest local errors. Layers are left alone.
fn noisiest_in_float(map: &Map, inexact: &Nodes) -> Vec<Remedy> {
    let power = |origin: &Arc<Origin>| {
        let value = *map
            .values(&origin.name)
            .last()
            .filter(|&&value| !map.graph[value].op.has_weights() && !map.graph[value].inputs.is_empty())?;
        Some(10f64.powf(-map.row(value)?.local.sqnr_db() / 10.0))
    };
    let mut roles: Vec<(f64, Nodes)> = grouped(inexact.iter().cloned(), |origin| role(origin))
        .into_iter()
        .map(|nodes| (nodes.iter().filter_map(power).sum(), nodes))
        .collect();
    roles.retain(|(power, _)| *power > 0.0);
    roles.sort_by(|a, b| b.0.total_cmp(&a.0));
    let lift = |roles: &[(f64, Nodes)]| {
        let mut seen = HashSet::new();
        let ops: Vec<&str> = roles.iter().map(|(_, nodes)| nodes[0].short_op()).filter(|op| seen.insert(*op)).collect();
        let nodes = roles.iter().flat_map(|(_, nodes)| nodes).map(|origin| &origin.name);
        Remedy::rule(format!("Keep the noisiest nodes in float32: {}.", ops.join(", ")), nodes, "float = true")
    };
    [1, 3, 6].into_iter().filter_map(|count| roles.get(..count)).map(lift).collect()
}

/// Damage that no single role does. If the weights are most of it, they are the cause all the same.
pub fn spread(lab: &Lab, map: &Map, exact: &HashSet<String>, rest: Quality) -> Result<Suspect> {
    let inexact: Nodes = inexact_roles(lab, exact).into_iter().flatten().collect();
    let shares =
        noise::shares(
            inexact.iter().map(|origin| (origin.module.as_str(), origin)),
            |part| Ok(lab.only(&names(part))),
        )?;
    let mut suspect = noise::suspect(map, lab.case.limits, rest, !exact.is_empty(), shares);
    suspect.remedies = noisiest_in_float(map, &inexact);
    let weights = lab.case.measurement.rows.iter().filter(|row| map.roles.is_weight(row.pair.baseline));
    let layers = map.layers_of(&names(&inexact));
    let graph = lab.case.lowered.fake_quant();
    let fixed = graph.fixed_values();
    let stored = graph.nodes().filter(|(_, node)| node.op.has_weights()).filter_map(|(_, node)| {
        match &graph[node.inputs[1]].op {
            Op::Dequantize(encoding) => Some(encoding),
            _ => None,
        }
    });
    if let Some(coarsest) = stored.min_by_key(|encoding| (encoding.bits(), !encoding.is_per_tensor())) {
        let alone = lab.only(
            &weights
                .map(|row| map.graph[row.pair.baseline].origin.name.clone())
                .filter(|name| !exact.contains(name))
                .collect(),
        );
        if alone.db < rest.db + 1.5 {
            suspect.kind = Kind::WeightPrecision;
            suspect.summary += &format!(
                " They come from the {}-bit weights, which alone leave {:.1} dB.",
                coarsest.bits(),
                alone.sqnr_db
            );
            suspect.remedies.clear();
        }
        suspect.remedies.extend(encodings::finer_weights(&layers, coarsest));
    }
    if graph
        .nodes()
        .any(|(value, node)| node.encoding.as_ref().is_some_and(|own| own.bits() <= 8) && !fixed[value.index()])
    {
        suspect.remedies.push(Remedy::everywhere("Use 16-bit activations.", "activation_bits = 16"));
    }
    Ok(suspect.remedy(Remedy::Advice("Use a scheme with more bits, or train the model for this one.".to_owned())))
}
