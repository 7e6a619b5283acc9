//! A goal of accuracy on labelled samples. Experiments are judged in dB, so this asks for more of those until it is met.

use driftscope_targets::Target;

use super::{Goal, Keep, search};
use crate::job::Job;
use crate::report::{Kind, Report, Severity, Task};
use crate::{AnalysisError, Result, SampleSource};

const MOST_ROUNDS: usize = 4;
const LEAST_STEP_DB: f64 = 3.0;
const CHOSEN_ON_THEM: &str =
    "The labelled samples also decided when the search stops, which flatters their accuracy a little.";

/// The last stage's task, and its output's SQNR.
fn outcome(report: &Report) -> Result<(&Task, f64)> {
    let last = report.comparisons.last();
    let task = last.and_then(|own| own.task.as_ref()).filter(|task| task.max_drop.is_some());
    let output = last.zip(task).and_then(|(own, task)| own.outputs.iter().find(|output| output.name == task.output));
    task.zip(output).map(|(task, output)| (task, output.sqnr_db.0)).ok_or_else(AnalysisError::no_classes)
}

/// The job's `inputs` have the labels.
pub(super) fn within_drop(
    job: &Job,
    target: Target,
    samples: &dyn SampleSource,
    goal: Goal,
    keep: Keep,
) -> Result<Report> {
    let (mut wanted_db, mut round) = (goal.min_sqnr_db.unwrap_or(f64::NEG_INFINITY), 1);
    loop {
        let mut report = search(job, target, samples, true, Goal { min_sqnr_db: Some(wanted_db), ..goal }, keep)?;
        let (task, sqnr_db) = outcome(&report)?;
        let (is_within, shortfall_db) = (task.is_within(), task.shortfall_db());
        let Some(tuning) = &mut report.tune else { return Ok(report) };
        let chosen_db = tuning.curve.get(tuning.chosen).map_or(sqnr_db, |own| own.sqnr_db.0);
        if is_within || !tuning.is_met || round == MOST_ROUNDS {
            let is_only_goal = goal.min_sqnr_db.is_none() && goal.max_kl.is_none();
            let fits = report
                .mean_weight_bits
                .zip(report.mean_activation_bits)
                .is_some_and(|(weights, activations)| goal.allows(weights.0, activations.0));
            let is_refused =
                report.findings.iter().any(|own| own.kind == Kind::Unsupported && own.severity == Severity::Error);
            (tuning.goal, tuning.is_met) =
                (goal.in_words(), is_within && (tuning.is_met || (is_only_goal && fits && !is_refused)));
            if round > 1 {
                report.notes.push(CHOSEN_ON_THEM.to_owned());
            }
            return Ok(report);
        }
        (wanted_db, round) = (wanted_db.max(chosen_db).max(0.0) + shortfall_db.max(LEAST_STEP_DB), round + 1);
    }
}
