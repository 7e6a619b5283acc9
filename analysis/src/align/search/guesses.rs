//! Guesses where no values match, each judged by how well the nodes after it align.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use driftscope_graph::{Tensor, ValueId};

use super::{Choice, ECHO_DB, HELPED_DB, Link, REACH, SETTLED_DB, STRONG_DB, Search, Sight};
use crate::align::{Feed, Layout, Pair, Scale};
use crate::report::Found;

/// How far a guess is followed, and how many are made.
const LOOK_AHEAD: usize = 80;
const GUESSES: usize = 300;
/// For one node, the nearest so many partners are guessed, each in its likeliest layouts.
const GUESSED_PARTNERS: usize = 4;
const GUESSED_LAYOUTS: usize = 6;
const GUESSED_READERS: usize = 2;

struct Guess {
    /// The likenesses of the later pairs that it helps, summed.
    gain: f64,
    /// Whether the next pair shows no fault.
    is_settled: bool,
    links: BTreeMap<ValueId, Link>,
}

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

    /// Whether a value has no pair, or one in another order of axes that its shape does not call for.
    fn is_open(&self, value: ValueId) -> bool {
        self.links.get(&value).is_none_or(|link| {
            let has_shape = Some(&link.shape[..]) == self.window.borrow().shape(link.pair.baseline);
            has_shape && link.pair.layout != Layout::Same && link.pair.found == Found::Values
        })
    }

    /// The next few nodes in a line from a value, that could be paired and are not by their values.
    fn unpaired_readers(&self, value: ValueId, links: &BTreeMap<ValueId, Link>) -> Vec<ValueId> {
        let reader = |&value: &ValueId| {
            let mut later = self.graph().nodes().skip(value.index()).take(LOOK_AHEAD);
            later.find(|(_, node)| node.inputs.contains(&value)).map(|(reader, _)| reader)
        };
        let line = std::iter::successors(reader(&value), reader).filter(|&next| self.is_eligible(next));
        line.take_while(|next| links.get(next).is_none_or(|link| link.db < STRONG_DB)).take(GUESSED_READERS).collect()
    }

    /// A wrong layout may still suit the elementwise nodes that come next, so each partner is tried in several.
    fn best_guess(&mut self, value: ValueId, saved: &BTreeMap<ValueId, Link>, guesses: &mut usize) -> Option<Guess> {
        let mut upstream = saved.clone();
        upstream.retain(|own, _| *own < value || self.inputs.contains_key(own));
        let common = upstream.keys().copied().rfind(|own| *own < value);
        self.restore(upstream.clone(), common.unwrap_or(value).min(value));
        let (options, is_computed, _) = self.options(value, Sight::All).unwrap_or_default();
        let tensor = self.own(value);
        let each_layout = |&(option, _): &Choice| {
            let (tensor, truth) = (tensor.as_ref()?, self.truth(option)?);
            let links = Layout::options(tensor.shape(), truth.shape())
                .into_iter()
                .take(GUESSED_LAYOUTS)
                .filter_map(|layout| self.link(value, tensor, option, is_computed, Some(vec![layout])));
            Some(
                links
                    .filter(|link| !link.is_echo && self.is_plausible(link) && !self.is_spoken_for(link))
                    .collect::<Vec<_>>(),
            )
        };
        let proposals: Vec<Link> = options
            .iter()
            .filter(|&&(option, is_near)| is_near && !self.is_folded(option))
            .filter_map(each_layout)
            .filter(|links| !links.is_empty())
            .take(GUESSED_PARTNERS)
            .flatten()
            .collect();
        let mut best: Option<Guess> = None;
        for link in proposals {
            *guesses += 1;
            self.restore(upstream.clone(), value);
            self.insert(Link { pair: Pair { found: Found::Topology, ..link.pair.clone() }, ..link });
            self.scan(Some(value), LOOK_AHEAD);
            let is_better = |(own, link): &(&ValueId, &Link)| {
                link.db >= STRONG_DB && saved.get(own).is_none_or(|old| link.db > old.db + HELPED_DB)
            };
            let later = || self.links.range(value..).skip(1);
            let gain: f64 = later().filter(is_better).map(|(_, link)| link.db.min(SETTLED_DB)).sum();
            let is_helped = later().filter(is_better).any(|(_, link)| link.computes);
            if is_helped && gain > best.as_ref().map_or(0.0, |best| best.gain) {
                let is_settled = later().find(|(_, link)| link.computes).is_some_and(|(_, link)| link.db >= ECHO_DB);
                best = Some(Guess { gain, is_settled, links: self.links.clone() });
            }
        }
        best
    }

    /// Pairs unmatched nodes before a poor pair or an unmatched output, where that brings later nodes back in step.
    pub(super) fn get_back_in_step(&mut self) {
        let (mut tried, mut guesses) = (HashSet::new(), 0);
        while guesses < GUESSES {
            let poor = self
                .links
                .values()
                .filter(|link| link.db < STRONG_DB && link.pair.found != Found::Mapping)
                .map(|link| link.pair.candidate);
            let mut before: BTreeSet<ValueId> =
                poor.chain(self.graph().results().filter(|result| !self.links.contains_key(result))).collect();
            for (value, node) in self.graph().nodes().rev() {
                if before.contains(&value) {
                    before.extend(node.inputs.iter().filter(|&&input| self.is_open(input)));
                }
            }
            let Some(value) =
                before.into_iter().find(|&value| self.is_eligible(value) && self.is_open(value) && tried.insert(value))
            else {
                return;
            };
            let saved = self.links.clone();
            let mut best = self.best_guess(value, &saved, &mut guesses);
            // The partner may be a step or two on, as when a bias is added by a node of its own.
            for next in self.unpaired_readers(value, &saved) {
                if best.as_ref().is_some_and(|best| !best.is_settled)
                    && let Some(later) = self.best_guess(next, &saved, &mut guesses)
                {
                    best = best.filter(|best| best.gain >= later.gain).or(Some(later));
                }
            }
            if let Some(Guess { links, .. }) = best {
                self.restore(links, value);
                let last = self.links.keys().rfind(|own| !self.inputs.contains_key(own)).copied();
                self.scan(last, usize::MAX);
            } else {
                self.restore(saved, value);
            }
        }
    }
}
