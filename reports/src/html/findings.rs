//! The findings, each with its evidence drawn and its fix.

use driftscope_analysis::report::{Detail, Finding, Kind, Report, Severity, TensorRow};
use driftscope_analysis::{Number, figure};
use maud::{Markup, html};
use serde_json::Value;

use super::charts::{Axis, Bar, Ink, Mark, NARROW, bars, chart, heat, in_decibels};
use super::links::{Stage, finding_link};
use super::{fixes, graph, prose};
use crate::terminal::{joint_fix, trial};

/// A finding's kind, as a newcomer would say it.
pub fn in_plain_words(kind: Kind) -> &'static str {
    match kind {
        Kind::Nonfinite => "An infinity or a NaN does harm",
        Kind::Overflow => "A value is too large for its type",
        Kind::Underflow => "A small value becomes zero",
        Kind::Precision => "The float type is too coarse",
        Kind::Saturation => "Values are clipped",
        Kind::RangeCollapse => "Large values leave the signal too few levels",
        Kind::WeightPrecision => "The weights have too few bits",
        Kind::EncodingMismatch => "Two scales disagree",
        Kind::Layout => "The axes are in another order",
        Kind::OpMismatch => "The two sides compute different things",
        Kind::WeightMismatch => "The two sides hold different weights",
        Kind::Unsupported => "The chip cannot run a node",
        Kind::KvStale => "The KV cache is not updated",
        Kind::KvLayout => "The KV cache is read in the wrong layout",
        Kind::KvPosition => "A token gets the wrong position",
        Kind::KvMask => "The mask shows the wrong slots",
        Kind::KvEncoding => "The KV cache is read with the wrong scale",
        _ => "Many small errors add up",
    }
}

fn number(value: &Value) -> Option<f64> {
    serde_json::from_value::<Number>(value.clone()).ok().map(|number| number.0)
}

/// The sizes in the evidence, side by side.
fn magnitudes(finding: &Finding) -> Option<Markup> {
    const NAMES: [(&str, &str); 8] = [
        ("largest", "largest value"),
        ("mask", "the mask"),
        ("replacement", "the mask becomes"),
        ("limit", "the type's limit"),
        ("typical", "typical value"),
        ("step", "one step"),
        ("rounding_error", "rounding error"),
        ("epsilon", "epsilon"),
    ];
    let found = NAMES.iter().filter_map(|(key, name)| Some((*name, number(finding.evidence.get(*key)?)?)));
    let sizes: Vec<(&str, f64)> = found.filter(|(_, size)| size.is_normal()).collect();
    let (least, most) = sizes
        .iter()
        .fold((f64::INFINITY, 0f64), |(least, most), (_, size)| (least.min(size.abs()), most.max(size.abs())));
    let is_linear = most < 30.0 * least;
    let share = |size: f64| {
        if is_linear { size.abs() / most } else { (10.0 * size.abs() / least).ln() / (10.0 * most / least).ln() }
    };
    let bar = |&(name, size): &(&str, f64)| {
        let class = if size.abs() == most { "alarm" } else { "series0" };
        Bar { label: name.to_owned(), share: share(size), class, figure: figure(size) }
    };
    let rows = Vec::from_iter(sizes.iter().map(bar));
    (rows.len() > 1).then(|| bars(if is_linear { "The sizes" } else { "The sizes, on a logarithmic scale" }, &rows))
}

fn shares(finding: &Finding) -> Option<Markup> {
    let shares: Vec<(String, Number)> =
        serde_json::from_value(finding.evidence.get("share_by_module")?.clone()).ok()?;
    let bar = |(module, share): (String, Number)| Bar {
        label: if module.is_empty() { "the model's own code".to_owned() } else { module },
        share: share.0,
        class: "series0",
        figure: format!("{:.0}%", 100.0 * share.0),
    };
    let rows = Vec::from_iter(shares.into_iter().filter(|(_, share)| share.0 >= 0.01).take(8).map(bar));
    (!rows.is_empty()).then(|| bars("Each module's share of the error", &rows))
}

fn cache_by_position(report: &Report, finding: &Finding) -> Option<Markup> {
    let (run, layer) = (
        report.decode.as_ref()?.runs.iter().find(|run| run.candidate == finding.target)?,
        finding.evidence.get("layer")?.as_u64()?,
    );
    let cache = run
        .caches
        .iter()
        .filter(|cache| cache.layer as u64 == layer)
        .find(|cache| cache.sqnr_db_by_position.iter().any(|db| db.0 < 25.0));
    let (title, points): (_, Vec<_>) = match cache {
        Some(cache) => (
            format!("Layer {layer}'s cached {} against the truth", if cache.holds_keys { "keys" } else { "values" }),
            (0..).zip(&cache.sqnr_db_by_position).collect(),
        ),
        None => (
            "The logits against the truth".to_owned(),
            run.steps.iter().map(|step| (step.position, &step.sqnr_db)).collect(),
        ),
    };
    let column = |&(at, db): &(usize, &Number)| {
        Mark::Boxes(
            vec![[(at as f64 + 0.1, -10.0), (at as f64 + 0.9, db.0.max(-5.0))]],
            if db.0 < 25.0 { Ink::Alarm } else { Ink::Series(0) },
        )
    };
    let marks: Vec<Mark> = points.iter().map(column).collect();
    Some(chart(
        &title,
        NARROW,
        &Axis::counting("position", points.last()?.0 + 1),
        &Axis { range: -10.0..100.0, ..Axis::around("SQNR, dB", []) },
        &marks,
    ))
}

fn histograms(row: &TensorRow, detail: &Detail) -> Markup {
    let [low, high] = detail.range.map(|end| end.0);
    let edge = |bin: usize| low + (high - low) * bin as f64 / detail.baseline.len() as f64;
    let height = |count: u32| if count == 0 { -0.4 } else { f64::from(count).log10() };
    let boxes =
        detail.baseline.iter().enumerate().map(|(bin, &count)| [(edge(bin), -0.4), (edge(bin + 1), height(count))]);
    let outline = detail
        .candidate
        .iter()
        .enumerate()
        .flat_map(|(bin, &count)| [bin, bin + 1].map(|end| (edge(end), height(count))));
    let mut marks = vec![Mark::Boxes(boxes.collect(), Ink::Muted), Mark::Line(outline.collect(), Ink::Series(0))];
    let limits =
        row.encoding.iter().flat_map(|encoding| encoding.range).filter(|limit| low < limit.0 && limit.0 < high);
    marks.extend(limits.map(|limit| Mark::Upright(limit.0, "range ends".to_owned())));
    let counts = Axis::around(
        "count",
        detail.baseline.iter().chain(&detail.candidate).map(|&count| height(count)).chain([-0.3]),
    );
    chart(
        "Its values: the baseline's in grey, the candidate's as a line",
        NARROW,
        &Axis::around("value", [low, high]),
        &counts.logarithmic(),
        &marks,
    )
}

/// For two artifacts: the error on the way in, at the node, and after it.
fn before_and_after(rows: &[TensorRow], row: &TensorRow) -> Option<Markup> {
    let line = |role: &str, own: &TensorRow| Bar {
        label: format!("{role} {}", own.node),
        share: own.sqnr_db.0 / 60.0,
        class: if heat(own.sqnr_db.0) > 2 { "alarm" } else { "series0" },
        figure: in_decibels(own.sqnr_db),
    };
    let inputs = rows.iter().filter(|own| row.inputs.contains(&own.node)).take(3).map(|own| line("in:", own));
    let readers = rows.iter().filter(|own| own.inputs.contains(&row.node)).take(2).map(|own| line("then:", own));
    let all: Vec<_> = inputs.chain([line("here:", row)]).chain(readers).collect();
    (all.len() > 1).then(|| bars("The SQNR on the way in, here, and after", &all))
}

fn drawing(report: &Report, finding: &Finding) -> Option<Markup> {
    let stage = Stage::of(report, &finding.target);
    let (rows, row) = (stage.rows, stage.row_of(finding));
    let is_mismatch =
        matches!(finding.kind, Kind::OpMismatch | Kind::WeightMismatch | Kind::Layout | Kind::EncodingMismatch);
    (cache_by_position(report, finding).or_else(|| shares(finding)).or_else(|| magnitudes(finding)))
        .or_else(|| before_and_after(rows, row.filter(|_| is_mismatch)?))
        .or_else(|| {
            row.filter(|_| finding.kind != Kind::Unsupported)
                .and_then(|row| Some(histograms(row, row.detail.as_ref()?)))
        })
}

fn card(report: &Report, index: usize, finding: &Finding) -> Markup {
    let (severity, fix) = (if finding.severity == Severity::Error { "error" } else { "warning" }, &finding.fix);
    let stage = Stage::of(report, &finding.target);
    let path = stage.row_of(finding).and_then(|row| graph::path(stage, &report.comparisons[stage.index], row));
    let figures = [drawing(report, finding), fixes::effect(fix), fixes::cost(fix)];
    html! {
        details.finding.(severity) id={ "finding-" (index + 1) } open[index == 0 || (index < 3 && finding.severity == Severity::Error)] {
            summary {
                span.badge { (index + 1) " · " (severity) } " " b { (finding.kind) } " at " (finding_link(report, finding))
                @if !finding.module.is_empty() { " in " code { (finding.module) } }
                @if finding.nodes.len() > 1 { " and " (finding.nodes.len() - 1) " more" }
                span.muted { " on " (finding.target) }
            }
            .columns {
                div {
                    p { (prose(&finding.summary)) }
                    @if let Some(own) = &finding.difference {
                        dl { dt { "baseline" } dd { code { (own.name) } " " (own.baseline) } dt { "candidate" } dd { code { (own.name) } " " (own.candidate) } }
                    }
                    @if let Some(source) = &finding.source { pre.source { (source) } }
                    p { b { @if fix.verified { "✓ Fix" } @else { "Fix" } } span.muted { " (" (trial(fix)) ") " } (prose(&fix.summary)) }
                    @if let Some(recipe) = &fix.recipe { .copyable { pre tabindex="0" { (recipe) } } }
                    details {
                        summary.muted { "All the evidence" }
                        dl {
                            @for (key, value) in &finding.evidence { dt { (key) } dd { (value.as_f64().map_or(value.to_string(), figure)) } }
                            dt { "nodes" } dd { @for node in &finding.nodes { (stage.link(node)) " " } }
                        }
                    }
                }
                div { @for figure in figures.into_iter().flatten() { (figure) } }
            }
            @for figure in graph::both_sides(stage, finding).into_iter().chain(path) { (figure) }
        }
    }
}

pub fn section(report: &Report) -> Option<Markup> {
    let is_several =
        |target: &String| report.findings.iter().filter(|own| own.target == *target && own.fix.verified).count() > 1;
    (!report.findings.is_empty()).then(|| {
        html! {
            @for (index, finding) in report.findings.iter().enumerate() { (card(report, index, finding)) }
            @for fix in report.fixes.iter().filter(|fix| is_several(&fix.target)) { p { (joint_fix(fix)) } }
        }
    })
}
