//! The task's metric, and the worst samples with both sides' answers.

use driftscope_analysis::report::{Report, WorstSample};
use maud::{Markup, html};

use crate::accuracy::{finals, sentence};
use crate::terminal::decibels;

/// A stored report may come from anywhere, so only what can be an image is shown as one.
fn thumbnail(sample: &WorstSample) -> Option<&str> {
    sample.thumbnail.as_deref().filter(|url| url.starts_with("data:image/jpeg;base64,"))
}

pub fn section(report: &Report) -> Option<Markup> {
    let shown = Vec::from_iter(finals(report).filter(|own| own.task.is_some() || !own.worst_samples.is_empty()));
    (!shown.is_empty()).then(|| html! {
        @for own in shown {
            @if let Some(task) = &own.task { p { (sentence(task, &own.candidate)) } }
            @if !own.worst_samples.is_empty() { p.muted { "The worst samples on " (own.candidate) ":" } }
            .samples { @for sample in &own.worst_samples {
                figure {
                    @if let Some(url) = thumbnail(sample) { img src=(url) alt=(sample.file); }
                    figcaption { code { (sample.file) } }
                    dl {
                        @for (side, answer) in [("label", &sample.label), (&*own.baseline, &sample.baseline), (&*own.candidate, &sample.candidate)] {
                            @if let Some(answer) = answer { dt { (side) } dd { (answer) } }
                        }
                        dt { "SQNR dB" } dd { (decibels(sample.sqnr_db)) }
                    }
                }
            } }
        }
    })
}
