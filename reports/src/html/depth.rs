//! The stages side by side, and the error along the depth of the model.

use driftscope_analysis::figure;
use driftscope_analysis::report::{Comparison, Finding, Report, Severity, TensorRow};
use maud::{Markup, html};

use super::charts::{Axis, Ink, Mark, Point, WIDE, bar, chart, heat, legend};
use super::links::Stage;
use crate::terminal::{decibels, main_figure};

/// A line has at most this many points, each the worst of its nodes.
const POINTS: usize = 400;
/// Above this, an error is that of float32 itself.
const CEILING_DB: f64 = 100.0;

pub fn stages(report: &Report) -> Markup {
    let worst = |own: &'_ Comparison| own.outputs.iter().map(|output| output.sqnr_db.0).fold(f64::INFINITY, f64::min);
    // The stage that loses most is the first that comes within 3 dB of the last one's result.
    let loses_most = |own: &Comparison| {
        let target = own.target.as_ref().unwrap_or(&own.candidate);
        let chain: Vec<_> = report
            .comparisons
            .iter()
            .filter(|other| other.target.as_ref().unwrap_or(&other.candidate) == target)
            .collect();
        let first = chain.iter().find(|stage| worst(stage) <= worst(chain[chain.len() - 1]) + 3.0);
        chain.len() > 1 && first.is_some_and(|first| std::ptr::eq(*first, own))
    };
    html! {
        .sideways tabindex="0" { table.stages {
            thead { tr { th { "stage" } th { "output" } th colspan="2" { "SQNR, dB (higher is better)" } @for name in ["against the stage before", "cosine", "largest error", "top-1", "KL"] { th.figure { (name) } } } }
            tbody {
                tr { td { (report.comparisons.first().map_or("", |own| &own.baseline)) } td.muted { "the baseline" } td.wide { (bar(1.0, "heat0")) } td.figure { "exact" } td colspan="5" {} }
                @for (index, own) in report.comparisons.iter().enumerate() { @for (at, output) in own.outputs.iter().enumerate() {
                    tr {
                        td { @if at == 0 {
                            a href={ "#stage=" (index) } { (own.candidate) }
                            @if let Some(target) = &own.target { span.muted { " for " (target) } }
                            @if loses_most(own) { " " span.badge { "loses most" } }
                        } }
                        td {
                            code { (output.name) }
                            @if let Some(kind) = output.kind { " " span.muted { (kind.to_string()) } }
                            @if let Some(damage) = &output.damage { br; "has " (damage) }
                        }
                        @if let Some(share) = output.agreement {
                            td.wide { (bar(share.0, if output.damage.is_some() { "heat4" } else { "heat0" })) }
                            td.figure { b { (main_figure(output)) } }
                            td colspan="3" {}
                        } @else {
                            td.wide { (bar(output.sqnr_db.0 / 60.0, &format!("heat{}", heat(output.sqnr_db.0)))) }
                            td.figure { b { (decibels(output.sqnr_db)) } }
                            td.figure { (output.previous_sqnr_db.map(decibels).unwrap_or_default()) }
                            td.figure { (format!("{:.5}", output.cosine.0)) }
                            td.figure { (figure(output.max_abs.0)) }
                        }
                        td.figure { @if let Some(share) = output.top1_agreement.filter(|_| output.is_logits) { (format!("{:.0}%", 100.0 * share.0)) } }
                        td.figure { @if let Some(kl) = output.kl.filter(|_| output.is_logits) { (format!("{:.4}", kl.0)) } }
                    }
                } }
            }
        } }
    }
}

/// A stage's figures by the share of its computed tensors that come before, in percent, each with its stage and row.
/// Of the tensors that share a point, the one with the least `rank` is kept.
fn along(stage: Stage, figure: impl Fn(&TensorRow) -> Option<f64>, rank: fn(f64) -> f64) -> Vec<(Point, [usize; 2])> {
    let rows = Vec::from_iter(stage.rows.iter().enumerate().filter(|(_, row)| !row.stored));
    let length = rows.len().div_ceil(POINTS).max(1);
    let point = |(index, run): (usize, &[(usize, &TensorRow)])| {
        let figures = run.iter().filter_map(|&(at, row)| Some((at, figure(row)?)));
        let (at, figure) = figures.min_by(|a, b| rank(a.1).total_cmp(&rank(b.1)))?;
        Some(((100.0 * (index as f64 + 0.5) * length as f64 / rows.len() as f64, figure), [stage.index, at]))
    };
    rows.chunks(length).enumerate().filter_map(point).collect()
}

/// The first errors, at most five: each one's depth, its number and a link.
fn flags(report: &Report) -> Vec<(f64, usize, String)> {
    let place = |(index, finding): (usize, &Finding)| {
        let stage = Stage::of(report, &finding.target);
        let (own, rows) = (stage.row_of(finding)?, || stage.rows.iter().filter(|row| !row.stored));
        let at = rows().position(|row| row.node == own.node || row.inputs.contains(&own.node))?;
        let depth = 100.0 * (at as f64 + 0.5) / rows().count() as f64;
        (finding.severity == Severity::Error).then(|| (depth, index, stage.fragment(own)))
    };
    report.findings.iter().enumerate().filter_map(place).take(5).collect()
}

fn depth_axis() -> Axis {
    Axis {
        title: "depth, from the inputs to the outputs",
        range: 0.0..100.0,
        label: |percent| format!("{percent:.0}%"),
    }
}

fn half_precision(stage: Stage, own: &Comparison) -> Markup {
    let magnitude = |row: &TensorRow| {
        Some(row.baseline.max.0.max(if row.masked > 0 { 0.0 } else { -row.baseline.min.0 }).log10())
            .filter(|power| power.is_finite() && *power < 30.0)
    };
    let (limit, least) = (65504f64.log10(), 6.1e-5f64.log10());
    let tensors = along(stage, magnitude, |power| -power);
    let (beyond, within): (Vec<Point>, Vec<Point>) =
        tensors.iter().map(|(point, _)| *point).partition(|point| point.1 > limit);
    let y = Axis::around("largest magnitude", beyond.iter().map(|point| point.1).chain([limit + 2.0, least - 0.5]))
        .logarithmic();
    let marks = [
        Mark::Tensors(tensors),
        Mark::Dots(within, Ink::Series(0)),
        Mark::Dots(beyond, Ink::Alarm),
        Mark::Level(limit, "65504: the limit".to_owned()),
        Mark::Level(least, "below 6.1e-5 it loses digits".to_owned()),
    ];
    chart(
        &format!("Each tensor's range in the baseline, against the limits of {}", own.candidate),
        WIDE,
        &depth_axis(),
        &y,
        &marks,
    )
}

pub fn section(report: &Report) -> Option<Markup> {
    let finals: Vec<&Comparison> =
        report.comparisons.iter().filter(|own| own.target.is_none() && !own.tensors.is_empty()).collect();
    let flags = flags(report);
    let errors = |title: &str, figure: fn(&TensorRow) -> f64| {
        let held =
            |row: &TensorRow| Some(figure(row)).map(|db| if db.is_nan() { -20.0 } else { db.clamp(-20.0, CEILING_DB) });
        let lines = Vec::from_iter(finals.iter().map(|own| along(Stage::of(report, &own.candidate), held, |db| db)));
        let y = Axis::around("SQNR, dB", lines.iter().flatten().map(|((_, db), _)| *db).chain([0.0]));
        let mut marks = Vec::from_iter(flags.iter().map(|(at, index, _)| Mark::Upright(*at, format!("{}", index + 1))));
        for (index, line) in lines.into_iter().enumerate() {
            marks.push(Mark::Line(line.iter().map(|(point, _)| *point).collect(), Ink::Series(index)));
            marks.push(Mark::Tensors(line));
        }
        chart(title, WIDE, &depth_axis(), &y, &marks)
    };
    (!finals.is_empty() && report.decode.is_none()).then(|| html! {
        (legend(finals.iter().map(|own| &*own.candidate)))
        .depth {
            (errors("Accumulated: where the line falls and stays down, the damage is done", |row| row.sqnr_db.0))
            (errors("Local: each node alone, given the baseline's inputs", |row| row.local_sqnr_db.0))
            @for own in finals.iter().filter(|own| own.candidate.ends_with(":fp16")) { (half_precision(Stage::of(report, &own.candidate), own)) }
        }
        p.muted {
            "Figures are held between -20 and 100 dB. "
            @if !flags.is_empty() { "The dashed lines are the findings: " }
            @for (_, index, fragment) in &flags { a href=(fragment) { (index + 1) " " (report.findings[*index].kind) } ". " }
        }
    })
}
