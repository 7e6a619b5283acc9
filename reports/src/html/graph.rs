//! Both sides' graphs around a finding, and the way from it to the output.

use std::collections::HashMap;

use driftscope_analysis::report::{Comparison, Finding, GraphStep, TensorRow};
use maud::{Markup, html};

use super::charts::chip;
use super::links::Stage;

/// From one step to the next, and the room for the edges beside them, in pixels. `page.css` has both too.
const PITCH: usize = 62;
const GUTTER: usize = 26;
/// A longer path shows only its ends and its largest falls.
const STOPS: usize = 7;

/// An edge to the next step is drawn between the two, and any other curves round those in between.
fn edges(steps: &[GraphStep]) -> Markup {
    let curve = |from: usize, to: usize| {
        let ([start, end], reach) =
            ([from, to].map(|at| at * PITCH + PITCH / 2 - 5), GUTTER.saturating_sub(8 * (to - from)));
        format!("M{GUTTER},{start}C{reach},{start} {reach},{end} {GUTTER},{end}m-6,-5l6,5l-7,3")
    };
    html! {
        svg width=(GUTTER) height=(steps.len() * PITCH) aria-hidden="true" {
            @for (to, step) in steps.iter().enumerate() {
                @for &from in step.inputs.iter().filter(|&&from| from < to.saturating_sub(1)) { path.edge d=(curve(from, to)) {} }
            }
        }
    }
}

/// `value` is what the finding says of this side. It stands at the first step that is at fault.
fn side(title: &str, steps: &[GraphStep], value: Option<String>, name: impl Fn(&str) -> Markup) -> Markup {
    let first = steps.iter().position(|step| step.is_at_fault);
    html! {
        div {
            p.muted { (title) }
            .steps {
                (edges(steps))
                ol { @for (at, step) in steps.iter().enumerate() {
                    li.fault[step.is_at_fault].fed[at > 0 && step.inputs.contains(&(at - 1))] title={ (step.node) ": " (step.op) ", " (step.result) } {
                        div { @if step.is_at_fault { "✕ " } b { (step.op) } " " (name(&step.node)) }
                        div { @if let Some(value) = value.as_ref().filter(|_| first == Some(at)) { mark { (value) } } @else { span.muted { (step.result) } } }
                    }
                } }
            }
        }
    }
}

pub fn both_sides(stage: Stage, finding: &Finding) -> Option<Markup> {
    let own = finding.surroundings.as_ref()?;
    let difference = finding.difference.as_ref();
    let baseline = difference.map(|own| format!("{} {}", own.name, own.baseline));
    let candidate = difference.map(|own| format!("{} {}", own.name, own.candidate));
    Some(html! {
        figure.graph {
            figcaption { "The graph around it, with the nodes at fault marked" }
            .sides {
                (side("the baseline", &own.baseline, baseline, |node| stage.link(node)))
                @if !own.candidate.is_empty() { (side(&finding.target, &own.candidate, candidate, |node| html! { code { (node) } })) }
            }
        }
    })
}

/// The shortest way from a tensor to the worst output that it reaches, or else to the last tensor that it does.
fn way<'a>(comparison: &'a Comparison, cause: &'a TensorRow) -> Vec<&'a TensorRow> {
    // For each tensor that is reached: the steps to it, and the one before.
    let mut reached = HashMap::from([(&*cause.node, (0, cause, None))]);
    let mut last = cause;
    for row in comparison.tensors.iter().filter(|row| row.node != cause.node) {
        let before = row.inputs.iter().filter_map(|input| reached.get(&**input)).min_by_key(|(steps, ..)| *steps);
        if let Some(&(steps, before, _)) = before {
            reached.entry(&row.node).or_insert((steps + 1, row, Some(before)));
            last = row;
        }
    }
    let outputs = comparison.outputs.iter().filter(|output| reached.contains_key(&*output.name));
    let worst =
        outputs.min_by(|a, b| a.margin_db.unwrap_or(a.sqnr_db).0.total_cmp(&b.margin_db.unwrap_or(b.sqnr_db).0));
    let end = worst.map_or(last, |output| reached[&*output.name].1);
    let mut way = Vec::from_iter(std::iter::successors(Some(end), |row| reached[&*row.node].2));
    way.reverse();
    way
}

pub fn path(stage: Stage, comparison: &Comparison, cause: &TensorRow) -> Option<Markup> {
    let way = Some(way(comparison, cause)).filter(|way| way.len() > 1)?;
    let fall = |at: usize| way[at - 1].sqnr_db.0.clamp(-200.0, 200.0) - way[at].sqnr_db.0.clamp(-200.0, 200.0);
    let mut stops = Vec::from_iter(1..way.len() - 1);
    stops.sort_by(|&a, &b| fall(b).total_cmp(&fall(a)));
    stops.truncate(STOPS - 2);
    stops.extend([0, way.len() - 1]);
    stops.sort_unstable();
    Some(html! {
        figure {
            figcaption { "From here to the output, with the total SQNR in dB" }
            ol.path { @for (index, &at) in stops.iter().enumerate() {
                @let skipped = index.checked_sub(1).map_or(0, |before| at - stops[before] - 1);
                @if skipped > 0 { li.muted { (skipped) " more" } }
                li { (stage.link(&way[at].node)) " " (chip(way[at].sqnr_db)) }
            } }
        }
    })
}
