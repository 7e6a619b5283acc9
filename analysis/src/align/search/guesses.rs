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
/// An activation or a pool is in step after any guess, so this many pairs must be.
const PROVING_PAIRS: usize = 3;

/// What a guess must bring about. All the places are tried for the first before any is for the second.
#[derive(Clone, Copy, PartialEq)]
enum Proof {
    /// The next pairs show no fault.
    InStep,
    /// Some later pair is better.
    Helped,
}

type Links = BTreeMap<ValueId, Link>;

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

    fn restore(&mut self, links: Links, after: ValueId) {
        self.partners =
            links.values().filter(|link| !link.is_echo).map(|link| (link.pair.baseline, link.pair.candidate)).collect();
        self.links = links;
        self.computed.retain(|&cached, _| cached <= after);
    }

    /// Whether a value has no pair, or one that may be chance: a weak one, or one in another order of axes that its
    /// shape does not call for.
    fn is_open(&self, links: &Links, value: ValueId, proof: Proof) -> bool {
        links.get(&value).is_none_or(|link| {
            let has_shape = Some(&link.shape[..]) == self.window.borrow().shape(link.pair.baseline);
            // Some formats have their channels last whatever the sizes are.
            let has_shape = has_shape && !self.graph()[value].origin.class.is_channels_last();
            let is_weak = proof == Proof::InStep && link.db < STRONG_DB;
            link.pair.found == Found::Values && (is_weak || (has_shape && link.pair.layout != Layout::Same))
        })
    }

    /// These values, and the open ones that lead to them.
    fn with_open_sources(&self, links: &Links, mut values: BTreeSet<ValueId>, proof: Proof) -> BTreeSet<ValueId> {
        let mut pending = Vec::from_iter(values.iter().copied());
        while let Some(value) = pending.pop() {
            let open = self.graph()[value].inputs.iter().filter(|&&input| self.is_open(links, input, proof));
            pending.extend(open.filter(|&&input| values.insert(input)));
        }
        values
    }

    /// A wrong layout may still suit the elementwise nodes that come next, so each partner is tried in several.
    fn best_guess(&mut self, value: ValueId, saved: &Links, proof: Proof, guesses: &mut usize) -> Option<(f64, Links)> {
        let (mut upstream, open) = (saved.clone(), self.with_open_sources(saved, [value].into(), proof));
        upstream.retain(|own, link| {
            let is_chance = open.contains(own) && link.db < STRONG_DB;
            (*own < value && !is_chance) || self.inputs.contains_key(own)
        });
        let first_dropped = saved.keys().copied().find(|own| !upstream.contains_key(own));
        self.restore(upstream.clone(), first_dropped.unwrap_or(value).min(value));
        let (options, is_computed, _) = self.options(value, Sight::All).unwrap_or_default();
        let tensor = self.own(value);
        // Values that match are open only for their order of axes.
        let is_matched = saved.get(&value).is_some_and(|link| link.db >= STRONG_DB);
        // The fault may be a product more or less.
        let may_be = |link: &Link| {
            self.is_plausible(link)
                || (proof == Proof::InStep && self.products(link)[0].abs_diff(self.products(link)[1]) == 1)
        };
        let each_layout = |&(option, _): &Choice| {
            let (tensor, truth) = (tensor.as_ref()?, self.truth(option)?);
            let links = Layout::options(tensor.shape(), truth.shape())
                .into_iter()
                .filter(|layout| !is_matched || *layout == Layout::Same)
                .take(GUESSED_LAYOUTS)
                .filter_map(|layout| self.link(value, tensor, option, is_computed, Some(vec![layout])));
            Some(links.filter(|link| !link.is_echo && may_be(link) && !self.is_spoken_for(link)).collect::<Vec<_>>())
        };
        let proposals: Vec<Link> = options
            .iter()
            .filter(|&&(option, is_near)| is_near && !self.is_folded(option))
            .filter_map(each_layout)
            .filter(|links| !links.is_empty())
            .take(GUESSED_PARTNERS)
            .flatten()
            .collect();
        let mut best: Option<(f64, Links)> = None;
        for link in proposals {
            *guesses += 1;
            let own_db = link.db.max(0.0);
            self.restore(upstream.clone(), value);
            self.insert(Link { pair: Pair { found: Found::Topology, ..link.pair.clone() }, ..link });
            self.follow(value, proof);
            let is_better = |(own, link): &(&ValueId, &Link)| {
                link.db >= STRONG_DB && saved.get(own).is_none_or(|old| link.db > old.db + HELPED_DB)
            };
            let later = || self.links.range(value..).skip(1);
            let gain = own_db + later().filter(is_better).map(|(_, link)| link.db.min(SETTLED_DB)).sum::<f64>();
            let is_helped = later().filter(is_better).any(|(_, link)| link.computes);
            let is_in_step =
                later().filter(|(_, link)| link.computes).take(PROVING_PAIRS).all(|(_, link)| link.db >= ECHO_DB);
            if is_helped && (is_in_step || proof == Proof::Helped) && best.as_ref().is_none_or(|(most, _)| gain > *most)
            {
                best = Some((gain, self.links.clone()));
            }
        }
        best
    }

    /// Pairs the nodes after a guess. One that must be in step is given up once two pairs are weak, or none is near.
    fn follow(&mut self, guess: ValueId, proof: Proof) {
        let mut last = guess;
        for count in 0..LOOK_AHEAD {
            let Some(next) = self.scan(Some(last), 1) else { return };
            last = next;
            let pairs = || self.links.range(guess..=next).skip(1).filter(|(_, link)| link.computes);
            let is_lost = pairs().take(PROVING_PAIRS).filter(|(_, link)| link.db < ECHO_DB).count() > 1
                || (count > REACH && pairs().count() == 0);
            if proof == Proof::InStep && is_lost {
                return;
            }
        }
    }

    /// A guess may work from the middle of a spelled-out operator, if the steps that are left do little to a right
    /// result, as in a norm. So those steps are tried too.
    fn last_guess(&mut self, value: ValueId, saved: &Links, proof: Proof, guesses: &mut usize) -> Option<Links> {
        let (mut most, mut links) = self.best_guess(value, saved, proof, guesses)?;
        let later =
            self.graph().nodes().skip(value.index() + 1).map(|(own, _)| own).filter(|&own| self.is_eligible(own));
        let is_left = |own: &ValueId| links.get(own).is_none_or(|link| link.is_echo || link.db < STRONG_DB);
        for step in Vec::from_iter(later.take_while(is_left).take(REACH / 2)) {
            if let Some(better) = self.best_guess(step, saved, proof, guesses).filter(|(gain, _)| *gain >= most) {
                (most, links) = better;
            }
        }
        self.computed.clear();
        Some(links)
    }

    /// Pairs unmatched nodes before a poor pair or an unmatched output, where that brings later nodes back in step.
    pub(super) fn get_back_in_step(&mut self) {
        for proof in [Proof::InStep, Proof::Helped] {
            let (mut tried, mut guesses) = (HashSet::new(), 0);
            while let Some(value) = self.next_to_guess(proof, &mut tried).filter(|_| guesses < GUESSES) {
                let saved = self.links.clone();
                let Some(links) = self.last_guess(value, &saved, proof, &mut guesses) else {
                    self.restore(saved, value);
                    self.computed.clear();
                    continue;
                };
                self.restore(links, value);
                let last = self.links.keys().rfind(|own| !self.inputs.contains_key(own)).copied();
                self.scan(last, usize::MAX);
            }
        }
    }

    fn next_to_guess(&self, proof: Proof, tried: &mut HashSet<ValueId>) -> Option<ValueId> {
        let poor = self.links.values().filter(|link| link.db < STRONG_DB && link.pair.found != Found::Mapping);
        let unmatched = self.graph().results().filter(|result| !self.links.contains_key(result));
        let ends = poor.map(|link| link.pair.candidate).chain(unmatched).collect();
        let mut before = self.with_open_sources(&self.links, ends, proof).into_iter();
        before.find(|&value| self.is_eligible(value) && self.is_open(&self.links, value, proof) && tried.insert(value))
    }
}
