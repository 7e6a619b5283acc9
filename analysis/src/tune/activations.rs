//! The rules that cost no weight bits: what the chip demands, the verified fixes, observers, and wider activations.

use std::collections::HashSet;

use driftscope_targets::rules_for;

use super::Search;
use super::trial::{Draft, Probes, Score, refused};
use crate::Result;
use crate::diagnose::suspect::{Remedy, grouped, role};
use crate::diff::{Job, Outcome, diff};
use crate::quality::Thresholds;
use crate::report::Kind;

/// A rule has to leave less than this share of the loss to be worth its lines.
const WORTHWHILE: f64 = 0.88;
/// How many kinds of module are tried with more bits.
const MOST_GROUPS: usize = 12;
const CHOICES: [(&str, &str); 4] = [
    ("Min/max ranges clip nothing", "observer = \"min-max\""),
    ("Ranges of least squared error", "observer = \"histogram\""),
    ("Ranges that ignore rare values", "observer = \"percentile\""),
    ("A scale for each channel", "granularity = \"channel\""),
];

const IN_FLOAT: &str = "float = true";

/// Whether it was verified, its reason and its lines.
type Fix = (bool, String, String);

/// A draft and its score, both with the weights as fine as they may get, so that their noise hides nothing.
struct Climb<'a, 's> {
    search: &'a mut Search<'s>,
    probes: &'a Probes,
    fine_weights: &'a str,
    draft: Draft,
    score: Score,
}

impl Climb<'_, '_> {
    fn score_of(&self, draft: &Draft) -> Result<Score> {
        self.search.bench.score(&draft.with("", self.fine_weights), self.probes)
    }

    fn adopt(&mut self, draft: Draft, score: Score) -> Result<()> {
        (self.draft, self.score) = (draft, score);
        self.search.keep(&self.draft)
    }

    /// Adds the lines if they help, and the chip accepts them.
    fn attempt(&mut self, reason: &str, lines: &str) -> Result<()> {
        let score = self.score_of(&self.draft.with(reason, lines))?;
        // A layer in float has 32-bit weights, which no budget allows for.
        let is_affordable = score.bits <= self.score.bits || self.search.goal.max_weight_bits.is_none();
        if score.loss < WORTHWHILE * self.score.loss && score.refused <= self.score.refused && is_affordable {
            let effect = format!("{:.1} dB to {:.1} dB", self.score.quality.sqnr_db, score.quality.sqnr_db);
            self.adopt(self.draft.with(format!("{}: {effect}.", reason.trim_end_matches('.')), lines), score)?;
        }
        Ok(())
    }

    fn is_enough(&self) -> bool {
        let (bench, is_asked) = (&self.search.bench, self.search.goal.is_of_accuracy());
        self.reaches_goal(self.score)
            || (!is_asked && self.score.quality.db >= bench.job.thresholds.limits(bench.target.float_type()).sqnr_db)
    }

    /// Drops the entries from `first` on that the others make idle, and if `spares` those that the goal can do without.
    fn prune(&mut self, first: usize, spares: bool) -> Result<()> {
        let mut at = first;
        while at < self.draft.entries.len() && self.draft.entries.len() > first + 1 {
            let mut fewer = self.draft.clone();
            fewer.entries.remove(at);
            let score = self.score_of(&fewer)?;
            if WORTHWHILE * score.loss < self.score.loss || (spares && self.reaches_goal(score)) {
                self.adopt(fewer, score)?;
            } else {
                at += 1;
            }
        }
        Ok(())
    }

    /// With some room for the samples that are held back.
    fn reaches_goal(&self, score: Score) -> bool {
        self.search.goal.is_of_accuracy() && self.search.goal.is_reached(score.quality, 1.5)
    }

    /// Gives the fixes that it leaves for last, since they take nodes off the accelerator.
    fn apply_fixes(&mut self) -> Result<Vec<Fix>> {
        let (bench, mut outcome) = (&self.search.bench, Outcome::default());
        let inputs: Vec<_> = self.probes.iter().map(|(inputs, _)| inputs.clone()).collect();
        let (recipe, thresholds) =
            (&self.draft.with("", self.fine_weights).after(bench.job.recipe)?, Thresholds::default());
        let job = Job {
            targets: &[bench.target],
            recipe,
            inputs: &inputs,
            calibration: Some(&bench.calibration),
            thresholds,
            diagnose: true,
            ..*bench.job
        };
        diff(&job, &mut outcome)?;
        let findings = outcome
            .report(&job)
            .findings
            .into_iter()
            .filter(|own| !matches!(own.kind, Kind::WeightPrecision | Kind::Unsupported | Kind::Noise));
        let fixes = findings.filter_map(|own| {
            Some((own.fix.verified, format!("{} at {}: {}", own.kind, own.node, own.fix.summary), own.fix.recipe?))
        });
        let (verified, others): (Vec<Fix>, Vec<_>) = fixes.partition(|(verified, ..)| *verified);
        let (lifting, verified): (Vec<_>, Vec<_>) =
            verified.into_iter().partition(|(.., lines)| lines.contains(IN_FLOAT));
        // Fixes may help only together, so all go in, and those that the rest make idle come out again.
        let (first, all) = (
            self.draft.entries.len(),
            verified.iter().fold(self.draft.clone(), |draft, (_, reason, lines)| draft.with(reason, lines)),
        );
        if let Some(score) = (!verified.is_empty())
            .then(|| self.score_of(&all))
            .transpose()?
            .filter(|score| score.loss < self.score.loss)
        {
            self.adopt(all, score)?;
        }
        self.prune(first, false)?;
        others
            .iter()
            .filter(|(.., lines)| !lines.contains(IN_FLOAT))
            .take(4)
            .try_for_each(|(_, reason, lines)| self.attempt(reason, lines))?;
        Ok(lifting)
    }

    fn choose_observers(&mut self) -> Result<()> {
        let has_blocks = self.search.bench.target.scheme.is_some_and(|scheme| scheme.name().ends_with("block"));
        let choices = &CHOICES[..CHOICES.len() - usize::from(has_blocks)];
        choices.iter().try_for_each(|(reason, setting)| self.attempt(reason, &format!("[[rule]]\n{setting}\n")))
    }

    /// The kinds of module in the order of the damage that each does alone, until the goal is reached.
    fn widen(&mut self, what: &str, setting: &str) -> Result<()> {
        if self.is_enough() {
            return Ok(());
        }
        let (bench, graph) = (&self.search.bench, self.search.bench.job.graph);
        let (lowered, mut seen) = (bench.lower(&self.draft.with("", self.fine_weights))?, HashSet::new());
        let origins = graph
            .nodes()
            .filter(|(_, node)| !node.inputs.is_empty() && seen.insert(&node.origin.name))
            .map(|(_, node)| &node.origin);
        let kind = |module: &str| {
            module
                .split('.')
                .map(|part| if part.parse::<usize>().is_ok() { "*" } else { part })
                .collect::<Vec<_>>()
                .join(".")
        };
        let weigh = |group: Vec<&std::sync::Arc<driftscope_graph::Origin>>| {
            let (names, label): (Vec<String>, _) =
                (group.iter().map(|origin| origin.name.clone()).collect(), kind(&group[0].module));
            let own: HashSet<&String> = names.iter().collect();
            let exact =
                graph.nodes().map(|(_, node)| &node.origin.name).filter(|name| !own.contains(name)).cloned().collect();
            let label = if label.is_empty() { group[0].short_op().to_owned() } else { label };
            (bench.run(lowered.variant(&exact, &|_| true), self.probes).1, label, names)
        };
        let groups =
            grouped(origins, |origin| if origin.module.is_empty() { role(origin) } else { kind(&origin.module) });
        let mut groups: Vec<_> = groups.into_iter().map(weigh).collect();
        groups.sort_by(|a, b| b.0.total_cmp(&a.0));
        let rules = groups
            .iter()
            .take(MOST_GROUPS)
            .map(|(_, label, names)| (format!("{what} for {label}"), rules_for(graph, names, setting)));
        let everywhere = (setting != IN_FLOAT).then(|| (format!("{what} everywhere"), rules_for(graph, &[], setting)));
        for (reason, lines) in rules.chain(everywhere) {
            if !self.is_enough() {
                self.attempt(&reason, &lines)?;
            }
        }
        Ok(())
    }
}

impl Search<'_> {
    /// With the least change for each rule of the chip that the draft breaks.
    pub(super) fn accepted(&self, mut draft: Draft) -> Result<Draft> {
        let lowered = self.bench.lower(&draft)?;
        let mut count = refused(&lowered);
        for refusal in lowered.refused.iter().filter(|refusal| refusal.is_fatal()) {
            for settings in refusal.rule.settings {
                let lines = Remedy::rule("", refusal.nodes.iter().map(|origin| &origin.name), settings)
                    .lines(self.bench.job.graph);
                let next = draft.with(format!("{}.", refusal.reason()), lines.unwrap_or_default());
                if let left = refused(&self.bench.lower(&next)?)
                    && left < count
                {
                    (draft, count) = (next, left);
                    break;
                }
            }
        }
        Ok(draft)
    }

    /// `fine_weights` is the rule that gives all weights the most bits that they may get.
    pub(super) fn with_activation_rules(&mut self, draft: Draft, fine_weights: &str, probes: &Probes) -> Result<Draft> {
        let (score, target) = (self.bench.score(&draft.with("", fine_weights), probes)?, self.bench.target);
        let first = draft.entries.len();
        let mut climb = Climb { search: self, probes, fine_weights, draft, score };
        let lifting = climb.apply_fixes()?;
        climb.search.bench.job.progress.start("choosing observers and bit widths", None);
        if target.float_type().is_none() {
            climb.choose_observers()?;
            if target.scheme.is_some_and(|scheme| scheme.name().starts_with("8a")) && !climb.is_enough() {
                climb.widen("Ranges that clip rare values", "percentile = 99.9")?;
                climb.widen("16-bit activations", "activation_bits = 16")?;
                // With the worst gone, something else may be what limits the result.
                climb.choose_observers()?;
                climb.widen("16-bit activations", "activation_bits = 16")?;
            }
        }
        // Nodes leave the accelerator only if that mends the damage, or reaches a goal which is not reached without.
        let (before, score) = (climb.draft.clone(), climb.score);
        if !(climb.search.goal.is_of_accuracy() && climb.search.goal.is_reached(score.quality, 0.0)) {
            climb.widen("Float32", IN_FLOAT)?;
            for (_, reason, lines) in &lifting {
                (!climb.is_enough()).then(|| climb.attempt(reason, lines)).transpose()?;
            }
            let is_worth_it =
                climb.search.goal.is_of_accuracy() && climb.search.goal.is_reached(climb.score.quality, 0.0);
            if !is_worth_it && climb.score.loss > score.loss / 10.0 {
                climb.adopt(before, score)?;
            }
        }
        // Where bits are spent on the weights next, they need all the room that these rules make.
        climb.prune(first, fine_weights.is_empty())?;
        let draft = climb.draft;
        self.accepted(draft)
    }
}
