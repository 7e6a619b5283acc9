//! Guesses where no values match, each judged by how well the nodes after it align.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use driftscope_graph::{Tensor, ValueId};

use super::{Choice, HELPED_DB, Link, REACH, STRONG_DB, Search, Sight};
use crate::align::{Feed, Layout, Pair, Scale};
use crate::report::Found;

/// How far a guess is followed, and how many are made.
const LOOK_AHEAD: usize = 80;
const GUESSES: usize = 300;
/// For one node, the nearest so many partners are guessed, each in its likeliest layouts.
const GUESSED_PARTNERS: usize = 4;
const GUESSED_LAYOUTS: usize = 6;

impl Search<'_> {
    /// Finds the scale of an input that neither side holds: the one at which the first nodes agree best.
    pub(super) fn fit_inputs(&mut self, feed: &mut Feed, sample: &[Tensor]) {
        for at in
            (0..feed.0.len()).filter(|&at| matches!(feed.0[at].encoding, Some((_, Scale::Fitted)))).collect::<Vec<_>>()
        {
            for (steps, octave) in [(-2..16, 4.0), (-8..9, 40.0), (-4..5, 300.0)] {
                let trial = |step: i32| {
                    let mut trial = feed.clone();
                    trial.0[at].encoding.iter_mut().for_each(|(encoding, _)| {
                        Arc::make_mut(encoding).scales[0] *= 2f64.powf(f64::from(step) / octave)
                    });
                    self.start(&trial, sample);
                    self.scan(None, REACH);
                    (self.links.values().filter(|link| link.computes).take(2).map(|link| link.db).sum::<f64>(), trial)
                };
                if let Some((_, best)) = steps.map(trial).max_by(|a, b| a.0.total_cmp(&b.0)) {
                    *feed = best;
                }
            }
        }
    }

    fn restore(&mut self, links: BTreeMap<ValueId, Link>, after: ValueId) {
        self.partners =
            links.values().filter(|link| !link.is_echo).map(|link| (link.pair.baseline, link.pair.candidate)).collect();
        self.links = links;
        self.computed.retain(|&cached, _| cached <= after);
    }

    /// Pairs unmatched nodes before a poor pair or an unmatched output, where that brings later nodes back in step.
    pub(super) fn get_back_in_step(&mut self) {
        let (mut tried, mut guesses) = (HashSet::new(), 0);
        while guesses < GUESSES {
            let poor = self
                .links
                .values()
                .filter(|link| link.db < STRONG_DB && link.pair.found == Found::Values)
                .map(|link| link.pair.candidate);
            let mut before: BTreeSet<ValueId> =
                poor.chain(self.graph().results().filter(|result| !self.links.contains_key(result))).collect();
            for (value, node) in self.graph().nodes().rev() {
                if before.contains(&value) {
                    before.extend(node.inputs.iter().filter(|input| !self.links.contains_key(input)));
                }
            }
            let Some(value) = before
                .into_iter()
                .find(|&value| self.is_eligible(value) && !self.links.contains_key(&value) && tried.insert(value))
            else {
                return;
            };
            let (saved, upstream) = (
                self.links.clone(),
                self.links
                    .iter()
                    .filter(|(own, _)| **own < value || self.inputs.contains_key(own))
                    .map(|(own, link)| (*own, link.clone()))
                    .collect::<BTreeMap<_, _>>(),
            );
            self.restore(upstream.clone(), value);
            let (options, is_computed, _) = self.options(value, Sight::All).unwrap_or_default();
            let tensor = self.own(value);
            let each_layout = |&(option, _): &Choice| {
                let (tensor, truth) = (tensor.as_ref()?, self.truth(option)?);
                let links = Layout::options(tensor.shape(), truth.shape())
                    .into_iter()
                    .take(GUESSED_LAYOUTS)
                    .filter_map(|layout| self.link(value, tensor, option, is_computed, Some(vec![layout])));
                Some(links.filter(|link| !link.is_echo && self.is_plausible(link)).collect::<Vec<_>>())
            };
            let proposals: Vec<Link> = options
                .iter()
                .filter(|&&(option, is_near)| is_near && !self.is_folded(option))
                .filter_map(each_layout)
                .filter(|links| !links.is_empty())
                .take(GUESSED_PARTNERS)
                .flatten()
                .collect();
            // A wrong layout may still suit the elementwise nodes that come next, so the best guess is taken.
            let mut best: Option<(usize, BTreeMap<ValueId, Link>)> = None;
            for link in proposals {
                guesses += 1;
                self.restore(upstream.clone(), value);
                self.insert(Link { pair: Pair { found: Found::Topology, ..link.pair.clone() }, ..link });
                self.scan(Some(value), LOOK_AHEAD);
                let is_better = |(own, link): &(&ValueId, &Link)| {
                    link.db >= STRONG_DB && saved.get(own).is_none_or(|old| link.db > old.db + HELPED_DB)
                };
                let better = || self.links.range(value..).skip(1).filter(is_better);
                let helped = if better().any(|(_, link)| link.computes) { better().count() } else { 0 };
                if helped > best.as_ref().map_or(0, |(most, _)| *most) {
                    best = Some((helped, self.links.clone()));
                }
            }
            if let Some((_, links)) = best {
                self.restore(links, value);
                let last = self.links.keys().rfind(|own| !self.inputs.contains_key(own)).copied();
                self.scan(last, usize::MAX);
            } else {
                self.restore(saved, value);
            }
        }
    }
}
