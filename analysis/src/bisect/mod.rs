//! Finds the fewest nodes that make the output fail when they run as the candidate, and the rest as the baseline.

mod repro;

use driftscope_graph::{NodeSet, OriginId};
use driftscope_measures::judgement::Judgement;

pub use self::repro::{Repro, ReproSide};
use crate::job::Job;
use crate::lab::{Experiment, Hybrid, Lab, Measured};
use crate::report::{BisectedNode, Bisection};
use crate::{AnalysisError, Number, Result};

/// A failure that needs more nodes than this together is spread over the model.
const MOST_NODES: usize = 6;
/// Some nodes show the failure if they come within this of the whole, which may itself just pass on the probes.
const AS_BAD_DB: f64 = 0.5;

fn only(lab: &Lab, nodes: &[OriginId]) -> Option<Judgement> {
    lab.measure(&Experiment::only(&nodes.iter().copied().collect()))
}

/// The node that does most damage alone, or the first of those that leave less than `limit`.
fn descend<'a>(lab: &Lab, mut part: &'a [OriginId], limit: f64) -> Option<&'a [OriginId]> {
    while part.len() > 1 {
        let (earlier, later) = part.split_at(part.len() / 2);
        let first = only(lab, earlier)?.margin;
        part = if first >= limit && only(lab, later)?.margin < first { later } else { earlier };
    }
    Some(part)
}

/// One node that fails alone, or else several: each is the last of the shortest prefix that fails with those found.
fn smallest_set(lab: &Lab, all: &[OriginId], limit: f64) -> Option<(NodeSet, Judgement)> {
    let failure = |nodes: &[OriginId]| only(lab, nodes).filter(|own| own.margin < limit);
    let set = |nodes: &[OriginId]| Some((nodes.iter().copied().collect(), failure(nodes)?));
    if let Some(single) = set(descend(lab, all, limit)?) {
        return Some(single);
    }
    let (mut found, mut end) = (Vec::new(), all.len());
    while found.len() < MOST_NODES && end > 0 {
        end = Vec::from_iter(0..end - 1).partition_point(|&last| failure(&[&found, &all[..=last]].concat()).is_none());
        found.push(all[end]);
        if let Some(several) = set(&found) {
            return Some(several);
        }
    }
    None
}

pub(crate) fn bisect(
    job: &Job,
    measured: Measured,
    label: &str,
    notes: &mut Vec<String>,
) -> Result<(Bisection, Option<Repro>)> {
    let (hybrid, Measured { baseline, measurement, limits, .. }) = (Hybrid::new(measured), measured);
    let lab = Lab::new(&hybrid, measured.probes(job.inputs, &baseline.program)?, limits, job.progress);
    let whole = lab.measure(&Experiment::whole()).ok_or_else(|| {
        AnalysisError::Mismatch(format!("{label} cannot be bisected. {}", lab.note().unwrap_or_default()))
    })?;
    let is_damaged = whole.is_damaged() || Judgement::of(&measurement.outputs, limits).is_damaged();
    let (fails, mut seen) = (is_damaged && whole.margin < f64::INFINITY, NodeSet::default());
    let all: Vec<OriginId> =
        (0..hybrid.members.len()).map(|at| hybrid.origin(at).id).filter(|&id| seen.insert(id)).collect();
    let found = fails.then(|| smallest_set(&lab, &all, (whole.margin + AS_BAD_DB).max(0.0))).flatten();
    let rest = found.as_ref().and_then(|(nodes, alone)| lab.measure_like(&Experiment::without(nodes), *alone));
    let found = found.map(|(nodes, alone)| (hybrid.chosen(&Experiment::only(&nodes)), alone));
    let node = |&index: &usize| {
        let (member, origin) = (&hybrid.members[index], hybrid.origin(index));
        BisectedNode {
            node: baseline.graph()[member.pair.baseline].label().to_owned(),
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
        runs: lab.runs(),
        sqnr_db: Number(whole.sqnr_db),
        sqnr_db_alone: found.as_ref().map(|(_, alone)| Number(alone.sqnr_db)),
        sqnr_db_without: rest.map(|rest| Number(rest.sqnr_db)),
        agreement: found
            .as_ref()
            .zip(rest)
            .and_then(|((_, alone), rest)| Some([alone.agreement?, rest.agreement?].map(Number))),
        repro: None,
    };
    notes.extend(lab.note());
    let cut = |(chosen, alone)| repro::cut(&hybrid, &lab.probes().each[0], &chosen, alone, limits.sqnr_db);
    Ok((bisection, found.map(cut).transpose()?))
}
