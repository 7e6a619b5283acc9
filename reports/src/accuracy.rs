//! The task's metric and the worst samples, in words.

use driftscope_analysis::figure;
use driftscope_analysis::report::{Comparison, Report, Task, WorstSample};

use crate::columns::{aligned, shortened, wrapped};
use crate::terminal::{WIDTH, counted, decibels};

const LISTED_SAMPLES: usize = 3;

/// The last stages that have something to say in their user's terms. One sample has no metric to speak of.
pub(crate) fn finals(report: &Report) -> impl Iterator<Item = &Comparison> {
    let has_labels = |own: &Comparison| own.task.as_ref().is_some_and(|task| task.metric == "top1");
    report.comparisons.iter().filter(move |own| own.target.is_none() && (report.samples > 1 || has_labels(own)))
}

fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub(crate) fn sentence(task: &Task, candidate: &str) -> String {
    let [low, high] = task.interval.map(|end| 100.0 * end.0);
    let (before, after, samples) =
        (percent(task.baseline.0), percent(task.candidate.0), counted(task.samples, "sample"));
    let mut text = match &*task.metric {
        "top1" => format!(
            "On {candidate}, top-1 accuracy goes from {before} to {after} on {samples}: {:+.1} points, from {low:+.1} to {high:+.1} at 95%.",
            100.0 * (task.candidate.0 - task.baseline.0)
        ),
        other => {
            let title = match other {
                "top1-agreement" => "top-1 agreement",
                "text-agreement" => "the agreement of the greedy texts, by edit distance,",
                "mask-iou" => "the masks' IoU",
                "matched-boxes" => "the share of matched boxes",
                "neighbour-agreement" => "the agreement of nearest neighbours",
                unknown => unknown,
            };
            format!(
                "On {candidate}, {title} is {after} on {samples}, from {:.1}% to {:.1}% at 95%.",
                100.0 + low,
                100.0 + high
            )
        }
    };
    text.extend(task.top5.map(|[before, after]| match &*task.metric {
        "top1" => format!(" Top-5 goes from {} to {}.", percent(before.0), percent(after.0)),
        _ => format!(" Top-5 is {}.", percent(after.0)),
    }));
    text.extend(task.max_drop.map(|most| {
        format!(
            " That is {} the limit of {} points.",
            if task.is_within() { "within" } else { "beyond" },
            figure(100.0 * most.0)
        )
    }));
    if task.is_too_few { text + " These are too few samples to tell." } else { text }
}

fn worst_samples(comparison: &Comparison, all: bool) -> String {
    let shown =
        &comparison.worst_samples[..comparison.worst_samples.len().min(if all { usize::MAX } else { LISTED_SAMPLES })];
    let answers = |own: &'_ WorstSample| [own.label.clone(), own.baseline.clone(), own.candidate.clone()];
    let used = Vec::from_iter((0..3).filter(|&at| shown.iter().any(|own| answers(own)[at].is_some())));
    let titles = ["label", &comparison.baseline, &comparison.candidate];
    let heading = ["worst samples"].into_iter().chain(used.iter().map(|&at| titles[at])).chain(["SQNR dB"]);
    let row = |own: &WorstSample| {
        let words = used.iter().map(|&at| shortened(&answers(own)[at].clone().unwrap_or_default(), 18));
        [shortened(&own.file, if all { usize::MAX } else { 32 })]
            .into_iter()
            .chain(words)
            .chain([decibels(own.sqnr_db)])
            .collect()
    };
    let rows = Vec::from_iter([heading.map(str::to_owned).collect()].into_iter().chain(shown.iter().map(row)));
    if shown.is_empty() { String::new() } else { aligned(&rows, 1 + used.len()) }
}

/// The worst samples are those of the first candidate alone, unless `all`.
pub(crate) fn section(report: &Report, all: bool) -> String {
    let sentences =
        finals(report).filter_map(|own| Some(wrapped(&sentence(own.task.as_ref()?, &own.candidate), "", WIDTH)));
    let tables = finals(report).take(if all { usize::MAX } else { 1 }).map(|own| worst_samples(own, all));
    sentences.chain(tables).collect()
}
