//! Looks for the nodes that do damage which no symptom accounts for, by halving the set that is left inexact.

use std::collections::HashSet;
use std::sync::Arc;

use driftscope_graph::{Op, Origin};

use super::experiment::Lab;
use super::explain;
use super::map::Map;
use super::suspect::{Suspect, Verdict, grouped, role};
use super::{CLEAR_GAIN_DB, gain, guilty_tensors};
use crate::Result;

/// More independent causes than this are noise.
const MAX_CAUSES: usize = 8;

type Nodes = Vec<Arc<Origin>>;
/// The SQNR when only the named nodes are at fault.
type Trial<'a> = &'a dyn Fn(&HashSet<String>) -> Result<f64>;

fn names<'a>(nodes: impl IntoIterator<Item = &'a Arc<Origin>>) -> HashSet<String> {
    nodes.into_iter().map(|origin| origin.name.clone()).collect()
}

/// The roles that leave less than `limit` on their own, each with what it leaves.
fn guilty_roles(roles: &[Nodes], trial: Trial, limit: f64, found: &mut Vec<(Nodes, f64)>) -> Result<()> {
    if roles.is_empty() || found.len() >= MAX_CAUSES {
        return Ok(());
    }
    match (trial(&names(roles.iter().flatten()))?, roles) {
        (sqnr_db, _) if sqnr_db >= limit => {}
        (sqnr_db, [only]) => found.push((only.clone(), sqnr_db)),
        _ => {
            let (earlier, later) = roles.split_at(roles.len() / 2);
            guilty_roles(earlier, trial, limit, found)?;
            guilty_roles(later, trial, limit, found)?;
        }
    }
    Ok(())
}

/// Narrows a role to the part that does the damage, with its worst node first.
fn narrowed(mut nodes: Nodes, sqnr_db: f64, trial: Trial, limit: f64) -> Result<Nodes> {
    let (mut kept, mut range) = (0..nodes.len(), 0..nodes.len());
    while range.len() > 1 {
        let middle = range.start + range.len() / 2;
        let halves = [range.start..middle, middle..range.end];
        let results = [trial(&names(&nodes[halves[0].clone()]))?, trial(&names(&nodes[halves[1].clone()]))?];
        let worse = usize::from(gain(results[1], results[0]) > 1.0);
        let other_is_innocent =
            results[1 - worse] >= limit + 2.0 * CLEAR_GAIN_DB && gain(sqnr_db, results[worse]) < CLEAR_GAIN_DB;
        if kept == range && other_is_innocent {
            kept = halves[worse].clone();
        }
        range = halves[worse].clone();
    }
    nodes[kept.start..=range.start].rotate_right(1);
    Ok(nodes[kept].to_vec())
}

/// The nodes whose tensors the target quantizes or rounds, by role.
fn inexact_roles(lab: &Lab, exact: &HashSet<String>) -> Vec<Nodes> {
    let (graph, mut seen) = (lab.case.lowered.variant(exact, &|_| false), HashSet::new());
    let sources = graph
        .nodes()
        .filter(|(_, node)| matches!(node.op, Op::Quantize(_) | Op::RoundTo(_)))
        .map(|(_, node)| &graph[node.inputs[0]].origin);
    grouped(sources.filter(|origin| seen.insert(&origin.name)).cloned(), |origin| role(origin))
}

/// Adds suspects until the damage is explained, or says that it is noise.
pub fn unexplained(lab: &Lab, suspects: &mut Vec<Suspect>) -> Result<()> {
    let (case, limit) = (lab.case, lab.case.threshold_db());
    let (map, mut exact) = (Map::new(case), guilty_tensors(suspects, None));
    let is_still_damaged = |exact: &HashSet<String>| lab.without(exact).map(|sqnr_db| sqnr_db < limit);
    if case.measurement.outputs.iter().any(|output| output.stats.baseline.nan > 0) || !is_still_damaged(&exact)? {
        return Ok(());
    }
    let (mut found, alone): (_, Trial) = (Vec::new(), &|inexact| lab.only(inexact));
    guilty_roles(&inexact_roles(lab, &exact), alone, limit, &mut found)?;
    for (nodes, sqnr_db) in found {
        let mut suspect = explain::inexact(lab, &map, narrowed(nodes, sqnr_db, alone, limit)?)?.judged(Verdict::Guilty);
        suspect.record_alone(sqnr_db);
        exact.extend(suspect.tensors.iter().cloned());
        // Several roles may trace back to one source, such as a mask.
        match suspects
            .iter_mut()
            .find(|known| known.kind == suspect.kind && role(&known.nodes[0]) == role(&suspect.nodes[0]))
        {
            Some(known) => {
                known.tensors.extend(suspect.tensors);
                known.verdict = if known.is_error() { known.verdict } else { Verdict::Guilty };
            }
            None => suspects.push(suspect),
        }
    }
    let remaining = lab.without(&exact)?;
    if remaining >= limit {
        return Ok(());
    }
    if case.lowered.has_integer_stage() && gain(remaining, lab.in_integers(&exact, &HashSet::new())?) >= CLEAR_GAIN_DB {
        let (mut found, in_integers): (_, Trial) = (Vec::new(), &|chosen| lab.in_integers(&exact, chosen));
        let limit = limit.min(remaining + CLEAR_GAIN_DB);
        guilty_roles(&inexact_roles(lab, &exact), in_integers, limit, &mut found)?;
        for (nodes, sqnr_db) in found {
            let mut suspect =
                explain::arithmetic(&map, narrowed(nodes, sqnr_db, in_integers, limit)?).judged(Verdict::Guilty);
            suspect.record_alone(sqnr_db);
            suspects.push(suspect);
        }
    }
    let exact = guilty_tensors(suspects, None);
    if is_still_damaged(&exact)? {
        suspects.push(explain::noise(lab, &map, &exact)?);
    }
    Ok(())
}
