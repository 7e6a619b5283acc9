//! The sections that only some commands give.

use driftscope_analysis::report::{Decode, DecodeRun, Gate, Generated, Provenance, Report, Tuning};
use maud::{Markup, html};

use super::charts::{Axis, Ink, Mark, Point, WIDE, chart, heat, heat_legend, legend};
use super::links::{Stage, percent_encoded};
use super::prose;
use crate::terminal::{bisection_verdict, decibels, short_op};
use crate::{decoding, tuning};

/// A heat map has at most this many columns, each the worst of its positions.
const COLUMNS: usize = 128;

fn heat_map(run: &DecodeRun, holds_keys: bool) -> Option<Markup> {
    let caches = || run.caches.iter().filter(|cache| cache.holds_keys == holds_keys);
    let (layers, positions) = (
        caches().map(|cache| cache.layer.saturating_add(1)).max()?,
        caches().map(|cache| cache.sqnr_db_by_position.len()).max()?,
    );
    let (width, mut boxes) = (positions.div_ceil(COLUMNS).max(1), [const { Vec::<[Point; 2]>::new() }; 6]);
    for cache in caches() {
        let levels: Vec<usize> =
            cache.sqnr_db_by_position.chunks(width).filter_map(|run| run.iter().map(|db| heat(db.0)).max()).collect();
        levels.chunk_by(|a, b| a == b).fold(0, |start, run| {
            let end = start + run.len() * width;
            boxes[run[0]].push([(start as f64, cache.layer as f64 - 0.47), (end as f64, cache.layer as f64 + 0.47)]);
            end
        });
    }
    let marks: Vec<Mark> =
        boxes.into_iter().enumerate().map(|(level, boxes)| Mark::Boxes(boxes, Ink::Heat(level))).collect();
    let title = format!("{}: the cached {}", run.candidate, if holds_keys { "keys" } else { "values" });
    let y = Axis { range: -0.5..layers as f64 - 0.5, ..Axis::counting("layer", layers) };
    Some(chart(&title, (550, 120 + 5 * layers.min(40) as u32), &Axis::counting("position", positions), &y, &marks))
}

pub fn decode(decode: &Decode) -> Markup {
    let text = |label: &str, own: &Generated, right: &Generated| {
        let (same, rest) = decoding::split(own);
        html! { div {
            p { b { (label) } " " span.muted { (decoding::remarks(own, right).join("; ")) } }
            blockquote { span.muted { (decode.prompt.as_deref().unwrap_or_default()) " " } (same) @if !rest.is_empty() { mark { (rest) } } }
        } }
    };
    let line = |run: &DecodeRun| run.steps.iter().map(|step| (step.position as f64, step.kl.0)).collect::<Vec<Point>>();
    let y = Axis::around("KL", decode.runs.iter().flat_map(line).map(|point| point.1).chain([0.0, 0.05]));
    let lines = decode.runs.iter().enumerate().map(|(index, run)| Mark::Line(line(run), Ink::Series(index)));
    let marks: Vec<Mark> =
        lines.chain([Mark::Upright(decode.prompt_len as f64, "decoding starts".to_owned())]).collect();
    html! {
        @if let Some(right) = &decode.generated { .columns {
            (text("The truth", right, right))
            @for run in &decode.runs { @if let Some(own) = &run.generated { (text(&run.candidate, own, right)) } }
        } }
        (chart("KL divergence of the logits from the truth's (0 is the same)", WIDE, &Axis::counting("position", decode.tokens.len()), &y, &marks))
        (legend(decode.runs.iter().map(|run| &*run.candidate)))
        .columns { @for map in decode.runs.iter().flat_map(|run| [true, false].map(|keys| heat_map(run, keys))).flatten() { (map) } }
        (heat_legend())
        @for run in &decode.runs {
            p { "Perplexity of " (run.candidate) ": " (format!("{:.2}", run.perplexity.0)) ", and of the truth at the same positions " (format!("{:.2}", run.truth_perplexity.unwrap_or(decode.perplexity).0)) "." }
        }
        @for convention in &decode.conventions { p.muted { (prose(convention)) } }
    }
}

pub fn gate(report: &Report, gate: &Gate) -> Markup {
    let moved = gate.regressions.iter().map(|own| (own, true)).chain(gate.movements.iter().map(|own| (own, false)));
    html! {
        .sideways tabindex="0" { table { @for check in &gate.checks { tr {
            td { span.badge.error[!check.passed] { @if check.passed { "ok" } @else { "failed" } } } td { (check.comparison) } td { (check.name) } td { (prose(&check.message)) }
        } } } }
        @if moved.clone().next().is_some() { .scrolling { table {
            thead { tr { @for name in ["", "comparison", "node", "module", "total dB", "local dB", "what changed"] { th { (name) } } } }
            @for (own, is_regression) in moved.take(500) { tr {
                td { @if is_regression { span.badge.error { "worse" } } } td { (own.comparison) } td { (Stage::of_gate(report, &own.comparison).link(&own.node)) } td { (own.module) }
                td { (decibels(own.sqnr_db_before)) " → " (decibels(own.sqnr_db)) }
                td { (decibels(own.local_sqnr_db_before)) " → " (decibels(own.local_sqnr_db)) }
                td { (own.changes.join("; ")) }
            } }
        } } }
    }
}

pub fn bisections(report: &Report) -> Option<Markup> {
    let all = &report.bisections;
    (!all.is_empty()).then(|| html! { @for found in all {
        p { (bisection_verdict(found)) }
        ul { @for own in &found.nodes { li { (Stage::of(report, &found.candidate).link(&own.node)) " (" (short_op(&own.op)) ") " (own.module) @if let Some(source) = &own.source { pre.source { (source) } } } } }
        @if let Some(folder) = &found.repro { p { "The failing subgraph is in " code { (folder) } "." } }
    } })
}

pub fn tune(tuning: &Tuning) -> Markup {
    let is_kl = tuning.curve.iter().all(|own| own.kl.is_some());
    let points: Vec<Point> = tuning
        .curve
        .iter()
        .map(|own| (own.mean_weight_bits.0, own.kl.filter(|_| is_kl).map_or(own.sqnr_db.0, |kl| kl.0.log10())))
        .collect();
    let y = Axis::around(
        if is_kl { "KL" } else { "SQNR, dB" },
        points.iter().flat_map(|point| [point.1.floor(), point.1.ceil()]),
    );
    let labels = points.iter().enumerate().map(|(at, &point)| {
        Mark::Label(point, format!("{}{}", at + 1, if at == tuning.chosen { " chosen" } else { "" }))
    });
    let marks: Vec<Mark> = [Mark::Dots(points.clone(), Ink::Series(0))].into_iter().chain(labels).collect();
    html! {
        (chart("Size against accuracy", (WIDE.0, 280), &Axis::around("bits a weight", points.iter().map(|point| point.0)), &if is_kl { y.logarithmic() } else { y }, &marks))
        ol { @for own in &tuning.curve { li { (own.label) ": " (format!("{:.2}", own.mean_weight_bits.0)) " bits, " (decibels(own.sqnr_db)) " dB" @if let Some(kl) = own.kl { (format!(", KL {:.4}", kl.0)) } } } }
        @if let Some(outliers) = tuning::outliers(tuning) { p { (outliers) } }
        @if let Some(recipe) = &tuning.recipe {
            p {
                b { "The recipe. " }
                a download="recipe.toml" href={ "data:text/plain;charset=utf-8," (percent_encoded(recipe)) } { "Save it" }
                span.muted { " Scales that it names are in the file beside the one that " code { "tune" } " wrote." }
            }
            .copyable { pre #tuned tabindex="0" { (recipe) } }
        }
    }
}

fn for_a_shell(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|letter| letter.is_alphanumeric() || "-_./:=,+@".contains(letter));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', "'\\''")) }
}

pub fn provenance(report: &Report) -> Markup {
    let facts = |own: &Provenance| {
        html! {
            .copyable { pre { (own.command.iter().map(|word| for_a_shell(word)).collect::<Vec<_>>().join(" ")) } }
            dl {
                dt { "version" } dd { "driftscope " (own.version) }
                @if !own.chips.is_empty() { dt { "chip" } dd { (own.chips.join("; ")) ". Emulated, and never checked on a device." } }
                @for file in &own.files { dt { (file.path) } dd { "SHA-256 " code { (file.sha256) } } }
            }
            @if let Some(recipe) = &own.recipe { .copyable { pre #recipe { (recipe) } } }
        }
    };
    html! {
        @if let Some(own) = &report.provenance { (facts(own)) } @else { p { "This report does not say how it was made." } }
        @for note in &report.notes { p.muted { (prose(note)) } }
    }
}
