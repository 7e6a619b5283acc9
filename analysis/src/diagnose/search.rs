//! Looks for the nodes that do damage which no symptom accounts for, by halving the set that is left inexact.

use driftscope_graph::NodeSet;
use driftscope_measures::judgement::{Judgement, gain};

use super::suspect::{Nodes, Suspect, Verdict, ids};
use super::{CLEAR_GAIN_DB, Inquest, encodings};
use crate::Result;
use crate::lab::{Arithmetic, Experiment, Lab};

/// More independent causes than this are noise.
const MOST_CAUSES: usize = 8;
/// Margins that differ by less are the same.
const SAME_DB: f64 = 1.0;
/// How many groups are tried for damage that they do only beside others. Each costs a run.
const ACCOMPLICES: usize = 2;

/// The ways of being guilty, in the order in which they are looked for.
#[derive(Clone, Copy, PartialEq)]
enum Charge {
    DamagesAlone,
    /// Its integer arithmetic costs as much as all else that is left.
    Miscomputes,
    /// Its tensors cost as much as all else that is left.
    StandsOut,
    /// It is harmless alone, and the damage is gone without it.
    Abets,
}

/// What is left to explain.
struct Rest {
    exact: NodeSet,
    /// An estimate.
    margin: f64,
    /// Below this margin there is damage.
    limit: f64,
}

impl Rest {
    /// The experiment in which these nodes alone are at fault.
    fn trial(&self, charge: Charge, nodes: NodeSet) -> Experiment {
        match charge {
            Charge::Miscomputes => Experiment::without(&self.exact).computing(Arithmetic::OwnIn(nodes)),
            _ => Experiment::only(&nodes),
        }
    }

    /// The margin that a trial must stay below.
    fn bar(&self, charge: Charge) -> f64 {
        match charge {
            Charge::DamagesAlone => self.limit,
            Charge::Miscomputes | Charge::StandsOut => self.margin + CLEAR_GAIN_DB,
            Charge::Abets => f64::INFINITY,
        }
    }

    fn gains(&self, lab: &Lab, experiment: &Experiment) -> bool {
        lab.estimate(experiment).is_some_and(|margin| gain(self.margin, margin) >= CLEAR_GAIN_DB)
    }
}

impl Inquest<'_> {
    /// Adds suspects until the damage is explained, or no group stands out in what is left.
    pub(super) fn search(&mut self, lab: &mut Lab, whole: Judgement) -> Result<()> {
        // The probes may be a little better than all the samples together.
        let limit = if whole.is_damaged() { 0.0 } else { whole.margin + CLEAR_GAIN_DB };
        for _ in 0..MOST_CAUSES {
            for charge in [Charge::DamagesAlone, Charge::Miscomputes, Charge::StandsOut, Charge::Abets] {
                self.prosecute(lab, charge, limit)?;
            }
            if lab.check_estimates(&Experiment::without(&self.guilty())) < CLEAR_GAIN_DB {
                break;
            }
        }
        self.acquit(lab, limit);
        Ok(())
    }

    /// Drops a cause if all is well once the others are exact. A cut between two artifacts' nodes may do damage that
    /// neither artifact has.
    fn acquit(&mut self, lab: &Lab, limit: f64) {
        for index in (0..self.suspects.len()).rev() {
            let own = &self.suspects[index];
            if own.verdict != Verdict::Guilty || own.candidate_node.is_none() {
                continue;
            }
            let others = self.suspects.iter().filter(|other| other.is_error() && !std::ptr::eq(*other, own));
            let others: NodeSet = others.flat_map(|other| other.tensors.iter()).collect();
            if lab.measure(&Experiment::without(&others)).is_some_and(|rest| rest.margin >= limit) {
                self.suspects.remove(index);
            }
        }
    }

    /// `None` once there is nothing more to look for.
    fn rest(&self, lab: &Lab, limit: f64) -> Option<Rest> {
        let (exact, causes) = (self.guilty(), self.suspects.iter().filter(|suspect| suspect.is_error()).count());
        let margin = lab.estimate(&Experiment::without(&exact)).filter(|_| causes < MOST_CAUSES)?;
        (margin < limit).then_some(Rest { exact, margin, limit })
    }

    /// The runs of groups to try, the last first.
    fn opening(&self, lab: &Lab, charge: Charge, rest: &Rest) -> Vec<Vec<Nodes>> {
        let is_worth_it = match charge {
            Charge::DamagesAlone | Charge::Abets => true,
            Charge::Miscomputes => {
                self.examiner.has_integer_stage() && rest.gains(lab, &rest.trial(charge, NodeSet::default()))
            }
            // Whatever is below that bar has been found to do damage alone.
            Charge::StandsOut => rest.bar(charge) > rest.limit,
        };
        let mut groups = if is_worth_it { self.examiner.groups(&rest.exact) } else { Vec::new() };
        if charge != Charge::Abets {
            return self.halves(groups);
        }
        groups.sort_by_cached_key(|nodes| std::cmp::Reverse(self.map.local_error(nodes).to_bits()));
        groups.into_iter().take(ACCOMPLICES).rev().map(|nodes| vec![nodes]).collect()
    }

    /// The later part and the earlier. Local errors move the cut, so that a likely group is soon tried by itself.
    fn halves(&self, mut groups: Vec<Nodes>) -> Vec<Vec<Nodes>> {
        if groups.len() < 2 {
            return vec![groups];
        }
        let errors: Vec<f64> = groups.iter().map(|nodes| self.map.local_error(nodes)).collect();
        let mean = errors.iter().sum::<f64>() / errors.len() as f64 + f64::MIN_POSITIVE;
        let mut weight = 0.0;
        let is_early = |error: &&f64| {
            weight += 1.0 + **error / mean;
            weight <= errors.len() as f64
        };
        let later = groups.split_off(errors.iter().take_while(is_early).count().clamp(1, errors.len() - 1));
        vec![later, groups]
    }

    fn prosecute(&mut self, lab: &Lab, charge: Charge, limit: f64) -> Result<()> {
        let Some(mut rest) = self.rest(lab, limit) else { return Ok(()) };
        let mut pending = self.opening(lab, charge, &rest);
        // What a run left that was just halved, while its earlier half is next.
        let mut halved = None::<f64>;
        while let Some(mut groups) = pending.pop() {
            let (nodes, bar) = (ids(groups.iter().flatten()), rest.bar(charge));
            let margin = match charge {
                _ if nodes.is_empty() => None,
                Charge::Abets => rest.gains(lab, &Experiment::without(&(&rest.exact | &nodes))).then_some(rest.margin),
                _ => lab.estimate(&rest.trial(charge, nodes)),
            };
            let (whole, guilt) = (halved.take(), margin.filter(|&margin| margin < bar));
            if guilt.is_none() {
                // Errors add up, so the later half is known to be below the bar.
                let later =
                    pending.pop_if(|later| later.len() > 1 && whole.is_some_and(|whole| whole + CLEAR_GAIN_DB < bar));
                if let Some(later) = later {
                    pending.extend(self.halves(later));
                    halved = whole;
                }
            } else if groups.len() > 1 {
                pending.extend(self.halves(groups));
                halved = guilt;
            } else if let Some(suspect) = self.convicted(lab, charge, &rest, groups.remove(0))? {
                self.add(suspect);
                let Some(next) = self.rest(lab, limit) else { break };
                rest = next;
                let left = ids(self.examiner.groups(&rest.exact).iter().flatten());
                for groups in &mut pending {
                    for nodes in groups.iter_mut() {
                        nodes.retain(|origin| left.contains(origin.id));
                    }
                    groups.retain(|nodes| !nodes.is_empty());
                }
            }
        }
        Ok(())
    }

    /// Estimates have led to these nodes. Whole runs decide.
    fn convicted(&self, lab: &Lab, charge: Charge, rest: &Rest, nodes: Nodes) -> Result<Option<Suspect>> {
        let is_guilty = |alone: &Judgement| alone.margin < rest.bar(charge) || charge == Charge::Abets;
        let tried = |nodes: Nodes| Some((lab.measure(&rest.trial(charge, ids(&nodes))).filter(is_guilty)?, nodes));
        let Some((alone, nodes)) = tried(self.narrowed(lab, charge, rest, nodes.clone())).or_else(|| tried(nodes))
        else {
            return Ok(None);
        };
        let mut suspect = match charge {
            Charge::Miscomputes => encodings::arithmetic(self.map, nodes),
            _ => self.examiner.explain(lab, self.map, nodes, alone, &rest.exact)?,
        };
        suspect.record_alone(alone);
        let mends = || {
            let both = [rest.exact.clone(), &rest.exact | &suspect.tensors].map(|exact| Experiment::without(&exact));
            let [Some(before), Some(after)] = lab.measure_all(&both)[..] else { return false };
            gain(before.margin, after.margin) >= self.examiner.least_gain()
        };
        Ok((alone.margin < rest.limit || mends()).then(|| suspect.judged(Verdict::Guilty)))
    }

    /// The part of a group that does the damage, with its worst node first.
    fn narrowed(&self, lab: &Lab, charge: Charge, rest: &Rest, mut nodes: Nodes) -> Nodes {
        let Some(whole) = lab.estimate(&rest.trial(charge, ids(&nodes))) else { return nodes };
        while nodes.len() > 1 {
            let halves = <[_; 2]>::from(nodes.split_at(nodes.len() / 2));
            let [Some(earlier), Some(later)] = lab.estimate_all(&halves.map(|half| rest.trial(charge, ids(half))))[..]
            else {
                break;
            };
            let (margins, worse) = ([earlier, later], usize::from(gain(later, earlier) > SAME_DB + lab.doubt()));
            let is_enough = margins[worse] < rest.bar(charge) && gain(whole, margins[worse]) < CLEAR_GAIN_DB;
            if is_enough && margins[1 - worse] >= rest.bar(charge) + CLEAR_GAIN_DB {
                nodes = halves[worse].to_vec();
                continue;
            }
            // Both halves have a part in it, so the measurements pick the example.
            let start = worse * halves[0].len();
            let local_db = |at: &usize| self.map.local_db(nodes[*at].id);
            let worst = (start..start + halves[worse].len()).min_by(|a, b| local_db(a).total_cmp(&local_db(b)));
            nodes[..=worst.unwrap_or(0)].rotate_right(1);
            break;
        }
        nodes
    }

    /// Several groups may be one cause, such as all that a mask passes through.
    pub(super) fn add(&mut self, suspect: Suspect) {
        let is_fault = |known: &&mut Suspect| known.is_error() && known.difference.is_some();
        if let Some(fault) = self.suspects.iter_mut().rfind(is_fault).filter(|_| suspect.is_downstream) {
            return fault.absorb_consequence(&suspect);
        }
        match self.suspects.iter_mut().find(|known| known.is_repeated_by(&suspect)) {
            Some(known) if known.is_error() => known.absorb(suspect),
            Some(known) => *known = suspect,
            None => self.suspects.push(suspect),
        }
    }
}
