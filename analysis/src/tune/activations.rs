//! The rules that cost no weight bits: what the chip demands, the verified fixes, observers, and wider activations.

use driftscope_graph::NodeSet;
use driftscope_targets::{Change, Edit, Grouping, ObserverKind, Scheme};

use super::Search;
use super::trial::{Draft, Entry, Score};
use crate::Result;
use crate::diagnose::Ranked;
use crate::diagnose::suspect::{grouped, ids, role};
use crate::diff::diff_flow;
use crate::job::Job;
use crate::lab::{Arithmetic, Experiment, Lab};
use crate::report::Kind;
use crate::results::Results;
use crate::transforms::{Proposal, proposal};

/// A rule has to leave less than this share of the loss to be worth its lines.
const WORTHWHILE: f64 = 0.88;
/// Nodes leave the accelerator for no less than this many times less loss, unless that reaches the goal.
const WORTH_LIFTING: f64 = 10.0;
/// How many kinds of module are tried with more bits, and how many fixes that no experiment has verified.
const MOST_GROUPS: usize = 12;
const MOST_GUESSES: usize = 4;
/// The samples that are held back may be this much worse than those that the rules are chosen on.
const ROOM_DB: f64 = 1.5;
const OBSERVERS: [(&str, ObserverKind); 3] = [
    ("Min/max ranges clip nothing", ObserverKind::MinMax),
    ("Ranges of least squared error", ObserverKind::Histogram),
    ("Ranges that ignore rare values", ObserverKind::Percentile),
];

/// A draft and its score, both with the weights as fine as they may get, so that their noise hides nothing.
struct Climb<'a, 's> {
    search: &'a Search<'s>,
    lab: &'a Lab<'s>,
    fine_weights: Option<Edit>,
    draft: Draft,
    score: Score,
}

impl Climb<'_, '_> {
    fn edits(&self, draft: &Draft) -> Vec<Edit> {
        draft.edits().into_iter().chain(self.fine_weights.clone()).collect()
    }

    fn score_of(&self, draft: &Draft) -> Result<Option<Score>> {
        self.search.score(self.lab, &self.edits(draft))
    }

    /// Adds the edit if it helps, and the chip accepts it.
    fn attempt(&mut self, reason: &str, edit: Edit) -> Result<()> {
        let Some(score) = self.score_of(&self.draft.with(reason, edit.clone()))? else { return Ok(()) };
        // A layer in float has 32-bit weights, which no budget allows for.
        let goal = self.search.goal;
        let is_affordable = (score.bits <= self.score.bits || goal.max_weight_bits.is_none())
            && goal.excess(&score) <= goal.excess(&self.score);
        if score.loss < WORTHWHILE * self.score.loss && score.refused <= self.score.refused && is_affordable {
            let effect = format!("{:.1} dB to {:.1} dB", self.score.judgement.sqnr_db, score.judgement.sqnr_db);
            (self.draft, self.score) =
                (self.draft.with(format!("{}: {effect}.", reason.trim_end_matches('.')), edit), score);
        }
        Ok(())
    }

    fn is_enough(&self) -> bool {
        match self.search.goal.is_of_accuracy() {
            true => self.search.goal.is_reached(self.score.judgement, ROOM_DB),
            false => !self.score.judgement.is_damaged(),
        }
    }

    /// Drops the entries from `first` on that the others make idle, or that `can_spare` says the goal can do without.
    fn prune(&mut self, first: usize, can_spare: impl Fn(&Score) -> bool) -> Result<()> {
        let mut at = first;
        while at < self.draft.entries.len() && self.draft.entries.len() > first + 1 {
            let mut fewer = self.draft.clone();
            fewer.entries.remove(at);
            match self.score_of(&fewer)? {
                Some(score) if self.search.goal.excess(&score) > self.search.goal.excess(&self.score) => at += 1,
                Some(score) if WORTHWHILE * score.loss < self.score.loss || can_spare(&score) => {
                    (self.draft, self.score) = (fewer, score)
                }
                _ => at += 1,
            }
        }
        Ok(())
    }

    /// Gives the fixes that it leaves for last, since they take nodes off the accelerator.
    fn apply_fixes(&mut self) -> Result<Vec<Entry>> {
        let (Search { job, subject, baseline, .. }, edits) = (self.search, self.edits(&self.draft));
        let (recipe, inputs, mut results) =
            (&job.recipe.edited(&edits), &self.lab.probes().inputs(), Results::default());
        // Those for integers are tried later, on all that the rules leave.
        let transforms = job.transforms && !subject.flow.needs_calibration();
        let job = Job { recipe, inputs, diagnose: true, transforms, ..**job };
        diff_flow(&job, baseline, subject.flow_with(&edits)?, &mut results)?;
        let (mut verified, mut lifting, mut guesses) = (Vec::new(), Vec::new(), Vec::new());
        for Ranked { finding, edit, .. } in results.sorted() {
            let is_of_activations = !matches!(finding.kind, Kind::WeightPrecision | Kind::Unsupported | Kind::Noise);
            let Some(edit) = edit.filter(|edit| is_of_activations && *edit != Edit::Recalibrate) else { continue };
            let entry =
                Entry { reason: format!("{} at {}: {}", finding.kind, finding.node, finding.fix.summary), edit };
            match (finding.fix.verified, entry.edit.lifts_nodes()) {
                (true, true) => lifting.push(entry),
                (true, false) => verified.push(entry),
                (false, false) => guesses.push(entry),
                (false, true) => {}
            }
        }
        // Fixes may help only together, so all go in, and those that the rest make idle come out again.
        let (first, mut all) = (self.draft.entries.len(), self.draft.clone());
        all.entries.extend(verified);
        let goal = self.search.goal;
        let is_better = |score: &Score| score.loss < self.score.loss && goal.excess(score) <= goal.excess(&self.score);
        if let Some(score) = self.score_of(&all)?.filter(is_better) {
            (self.draft, self.score) = (all, score);
        }
        self.prune(first, |_| false)?;
        for Entry { reason, edit } in guesses.into_iter().take(MOST_GUESSES) {
            self.attempt(&reason, edit)?;
        }
        Ok(lifting)
    }

    fn choose_observers(&mut self, has_blocks: bool) -> Result<()> {
        for (reason, observer) in OBSERVERS {
            self.attempt(reason, Edit::everywhere(Change::observer(observer)))?;
        }
        if has_blocks {
            return Ok(());
        }
        self.attempt("A scale for each channel", Edit::everywhere(Change::grouping(Grouping::Channel)))
    }

    /// The kinds of module in the order of the damage that each does alone, until the goal is reached.
    fn widen(&mut self, what: &str, change: Change) -> Result<()> {
        if self.is_enough() {
            return Ok(());
        }
        let (graph, mut seen, edits) = (self.search.job.graph, NodeSet::default(), self.edits(&self.draft));
        let computed = graph.nodes().filter(|(_, node)| !node.inputs.is_empty() && seen.insert(node.origin.id));
        let groups = grouped(computed.map(|(_, node)| &*node.origin), |origin| match &*origin.module {
            "" => role(origin),
            module => super::kind_of(module),
        });
        let alone =
            |group: &Vec<_>| Experiment::only(&ids(group.iter().copied())).computing(Arithmetic::Own).edited(&edits);
        let each = self.lab.measure_each_output(&groups.iter().map(alone).collect::<Vec<_>>());
        let mut ranked: Vec<_> = groups
            .into_iter()
            .zip(each)
            .filter_map(|(group, each)| Some((self.search.loss.of(&each?).1, group)))
            .collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (_, group) in ranked.into_iter().take(MOST_GROUPS) {
            let label = if group[0].module.is_empty() {
                group[0].short_op().to_owned()
            } else {
                super::kind_of(&group[0].module)
            };
            self.attempt(&format!("{what} for {label}"), Edit::rule(graph, &ids(group), change))?;
            if self.is_enough() {
                return Ok(());
            }
        }
        if change == Change::FLOAT {
            Ok(())
        } else {
            self.attempt(&format!("{what} everywhere"), Edit::everywhere(change))
        }
    }

    /// Comes at a budget of activation bits from above, starting at `from`, and keeps that if it is better.
    fn narrow(&mut self, from: &Draft) -> Result<()> {
        let (search, goal) = (self.search, self.search.goal);
        let is_due = !goal.is_attained(self.score.judgement) || goal.excess(&self.score) > 0.0;
        let Some(budget) = goal.max_activation_bits.filter(|_| is_due) else { return Ok(()) };
        let Some(draft) = search.narrowed(from, self.fine_weights.as_ref(), budget, self.lab)? else { return Ok(()) };
        let is_better = |score: &Score| {
            score.refused <= self.score.refused && (score.loss < self.score.loss || goal.excess(&self.score) > 0.0)
        };
        if let Some(score) = self.score_of(&draft)?.filter(is_better) {
            (self.draft, self.score) = (draft, score);
        }
        Ok(())
    }

    /// Adds the transforms that help, and gives them.
    fn transform(&mut self) -> Result<Option<Entry>> {
        let Search { job, subject, goal, .. } = self.search;
        let margin = |edits: &[Edit]| {
            let score = self.search.score(self.lab, edits).ok()??;
            (score.refused <= self.score.refused).then(|| -10.0 * score.loss.log10())
        };
        let is_due = !(goal.is_of_accuracy() && self.is_enough());
        let found = is_due.then(|| proposal(job, subject, &self.edits(&self.draft), &margin)).transpose()?;
        let Some(Proposal { summary, edit }) = found.flatten() else { return Ok(None) };
        let count = self.draft.entries.len();
        self.attempt(&summary, edit)?;
        Ok(self.draft.entries.get(count).cloned())
    }

    /// Nodes leave the accelerator only if that mends the damage, or reaches a goal which is not reached without.
    fn lift(&mut self, fixes: Vec<Entry>) -> Result<()> {
        let (before, score, goal) = (self.draft.clone(), self.score, self.search.goal);
        if goal.is_attained(score.judgement) || self.search.job.no_float {
            return Ok(());
        }
        self.widen("Float32", Change::FLOAT)?;
        for Entry { reason, edit } in fixes {
            if !self.is_enough() {
                self.attempt(&reason, edit)?;
            }
        }
        if !goal.is_attained(self.score.judgement) && self.score.loss > score.loss / WORTH_LIFTING {
            (self.draft, self.score) = (before, score);
        }
        Ok(())
    }
}

impl<'s> Search<'s> {
    /// With the least change for each rule of the chip that the draft breaks.
    pub(super) fn accepted(&self, mut draft: Draft) -> Result<Draft> {
        let lowered = self.subject.lowered_with(&draft.edits())?;
        let mut count = lowered.refused_nodes();
        for refusal in lowered.refused.iter().filter(|refusal| refusal.is_fatal()) {
            for cure in refusal.rule.cures {
                let next =
                    draft.with(format!("{}.", refusal.reason()), cure.for_nodes(self.job.graph, &refusal.node_set()));
                let left = self.subject.lowered_with(&next.edits())?.refused_nodes();
                if left < count {
                    (draft, count) = (next, left);
                    break;
                }
            }
        }
        Ok(draft)
    }

    /// `fine_weights` is the rule that gives all weights the most bits that they may get.
    pub(super) fn with_activation_rules(
        &self,
        draft: Draft,
        fine_weights: Option<Edit>,
        lab: &Lab<'s>,
    ) -> Result<Draft> {
        let edits: Vec<Edit> = draft.edits().into_iter().chain(fine_weights.clone()).collect();
        let Some(score) = self.score(lab, &edits)? else { return Ok(draft) };
        // Where bits are spent on the weights next, they need all the room that these rules make.
        let (first, may_spare) = (draft.entries.len(), fine_weights.is_none() && self.goal.is_of_accuracy());
        let mut climb = Climb { search: self, lab, fine_weights, draft, score };
        // Any result will do, so the recipe is judged as it is given.
        if self.goal.min_sqnr_db == Some(f64::NEG_INFINITY) && climb.is_enough() && self.goal.excess(&score) == 0.0 {
            return Ok(climb.draft);
        }
        let lifting = climb.apply_fixes()?;
        self.job.progress.start("choosing observers and bit widths", None);
        if let Some(Scheme::Integer { activation_bits, blocks, .. }) = self.subject.flow.target.scheme {
            climb.choose_observers(blocks)?;
            // Within a budget, what a transform is worth shows only once the bits are spent.
            let has_budget = self.goal.max_activation_bits.is_some_and(|bits| bits > 8.0);
            if !has_budget && climb.transform()?.is_some() {
                climb.choose_observers(blocks)?;
            }
            let mut unclipped = climb.draft.clone();
            if activation_bits == 8 && !climb.is_enough() {
                climb.widen("Ranges that clip rare values", Change::CLIPPED)?;
                climb.widen("16-bit activations", Change::WIDE_ACTIVATIONS)?;
                // With the worst gone, something else may be what limits the result.
                climb.choose_observers(blocks)?;
                climb.widen("16-bit activations", Change::WIDE_ACTIVATIONS)?;
            }
            if self.goal.max_activation_bits.is_some() {
                climb.narrow(&unclipped)?;
                climb.choose_observers(blocks)?;
            }
            if climb.draft.entries.iter().all(|own| !matches!(own.edit, Edit::Transform(..)))
                && let Some(entry) = climb.transform()?
            {
                unclipped.entries.push(entry);
                climb.narrow(&unclipped)?;
                climb.choose_observers(blocks)?;
            }
        }
        climb.lift(lifting)?;
        climb.prune(first, |score| may_spare && self.goal.is_reached(score.judgement, ROOM_DB))?;
        self.accepted(climb.draft)
    }
}
