//! Finds the fewest nodes that make the output fail when they run as the candidate, and the rest as the baseline.

mod repro;

pub use self::repro::{Repro, ReproSide};
use crate::hybrid::{Hybrid, Members};
use crate::lockstep::Measurement;
use crate::quality::Quality;
use crate::report::{BisectedNode, Bisection};
use crate::{Number, Result};

/// A failure that needs more nodes than this together is spread over the model.
const MOST_NODES: usize = 6;

/// The member that does most damage alone, or the first of those that leave less than `limit`.
pub(crate) fn descend(hybrid: &Hybrid, active: &Members, whole: Quality, limit: f64) -> (usize, Quality) {
    let (all, mut quality) = (Vec::from_iter(active.iter().copied()), whole);
    let (mut part, trial) = (&all[..], |part: &[usize]| hybrid.trial(&part.iter().copied().collect()));
    while part.len() > 1 {
        let (earlier, later) = part.split_at(part.len() / 2);
        let first = trial(earlier);
        let second = (first.db >= limit).then(|| trial(later)).filter(|second| second.db < first.db);
        (part, quality) = second.map_or((earlier, first), |second| (later, second));
    }
    (part[0], quality)
}

/// One member that fails alone, or else several: each is the last of the shortest prefix that fails with those found.
fn smallest_set(hybrid: &Hybrid, whole: Quality, limit: f64) -> Option<(Members, Quality)> {
    let (member, alone) = descend(hybrid, &hybrid.all(), whole, limit);
    if alone.db < limit {
        return Some((Members::from([member]), alone));
    }
    let (mut found, mut end) = (Members::new(), hybrid.members.len());
    while found.len() < MOST_NODES && end > 0 {
        let passes = |&last: &usize| hybrid.trial(&found.iter().copied().chain(0..=last).collect()).db >= limit;
        end = Vec::from_iter(0..end - 1).partition_point(passes);
        found.insert(end);
        let together = hybrid.trial(&found);
        if together.db < limit {
            return Some((found, together));
        }
    }
    None
}

pub(crate) fn bisect(hybrid: &Hybrid, label: &str, measurement: &Measurement) -> Result<(Bisection, Option<Repro>)> {
    let (whole, threshold) = (hybrid.trial(&hybrid.all()), hybrid.limits.sqnr_db);
    let fails =
        whole.db.min(Quality::of(&measurement.outputs, hybrid.limits).db) < threshold && whole.db < f64::INFINITY;
    let found = fails.then(|| smallest_set(hybrid, whole, threshold.max(whole.db + 0.5))).flatten();
    let rest = found.as_ref().map(|(chosen, _)| hybrid.trial(&(&hybrid.all() - chosen)));
    let node = |&index: &usize| {
        let (member, graph) = (&hybrid.members[index], hybrid.baseline.graph());
        let origin = &graph[member.pair.baseline].origin;
        BisectedNode {
            node: graph[member.pair.baseline].label().to_owned(),
            candidate_node: member.candidate_name.clone(),
            op: origin.op.clone(),
            module: origin.module.clone(),
            source: origin.source.clone(),
        }
    };
    let bisection = Bisection {
        candidate: label.to_owned(),
        fails,
        nodes: found.iter().flat_map(|(chosen, _)| chosen).map(node).collect(),
        searched: hybrid.members.len(),
        runs: hybrid.runs.get(),
        sqnr_db: Number(whole.sqnr_db),
        sqnr_db_alone: found.as_ref().map(|(_, alone)| Number(alone.sqnr_db)),
        sqnr_db_without: rest.map(|rest| Number(rest.sqnr_db)),
        repro: None,
    };
    Ok((bisection, found.map(|(chosen, alone)| repro::cut(hybrid, &chosen, alone)).transpose()?))
}
