//! Each output in its own kind: classes, a map, ids, boxes or values.

use driftscope_analysis::report::{Comparison, Glimpse, GlimpseForm, Output, Report};
use driftscope_analysis::{Number, figure, percent};
use maud::{Markup, html};

use super::charts::{Axis, Ink, Mark, NARROW, Point, bar, chart};
use super::prose;
use crate::terminal::decibels;

fn pairs(glimpse: &Glimpse) -> impl Iterator<Item = (f64, f64)> {
    glimpse.baseline.iter().zip(&glimpse.candidate).map(|(right, got)| (right.0, got.0))
}

fn classes(glimpse: &Glimpse) -> Markup {
    let share = |share: f64| if share.is_finite() { percent(share) } else { figure(share) };
    let most = pairs(glimpse).fold(0.0, |most, (right, got)| right.max(got).max(most));
    html! { table.classes {
        thead { tr { th { "class" } th colspan="2" { "baseline" } th colspan="2" { "candidate" } } }
        @for (class, (right, got)) in glimpse.columns.iter().zip(pairs(glimpse)) { tr {
            td { (class) }
            td.wide { (bar(right / most, "grey")) } td.figure { (share(right)) }
            td.wide { (bar(got / most, "series0")) } td.figure { (share(got)) }
        } }
    } }
}

fn maps(glimpse: &Glimpse) -> Markup {
    let width = glimpse.columns.len().max(1);
    let classes = ["series0", "series1", "series2", "series3", "series4"];
    let map = |title: &str, class_of: &dyn Fn(f64, f64) -> Option<&'static str>| {
        let cells = pairs(glimpse).enumerate().filter_map(|(at, (right, got))| Some((at, class_of(right, got)?)));
        html! { figure {
            figcaption { (title) }
            svg.map role="img" aria-label=(title) viewBox={ "0 0 " (width) " " (glimpse.baseline.len() / width) } {
                @for (at, class) in cells { rect class=(class) x=(at % width) y=(at / width) width="1" height="1" {} }
            }
        } }
    };
    let colour = |class: f64| (class != 0.0).then(|| classes[class.abs() as usize % classes.len()]);
    html! { .maps {
        (map("baseline", &|right, _| colour(right)))
        (map("candidate", &|_, got| colour(got)))
        (map("where they differ", &|right, got| (right != got).then_some("alarm")))
    } }
}

fn table(glimpse: &Glimpse) -> Markup {
    let width = glimpse.columns.len().max(1);
    let rows = glimpse.baseline.chunks(width).zip(glimpse.candidate.chunks(width));
    let shown = |value: &Number| figure(value.0);
    html! { .sideways tabindex="0" { table {
        thead { tr { th {} @for column in &glimpse.columns { th.figure { (column) } } } }
        @for (right, got) in rows {
            tr { th { "baseline" } @for value in right { td.figure { (shown(value)) } } }
            tr { th { "candidate" } @for (right, got) in right.iter().map(shown).zip(got.iter().map(shown)) {
                td.figure { @if right == got { (got) } @else { mark { (got) } } }
            } }
        }
    } } }
}

fn lines(glimpse: &Glimpse) -> Markup {
    let points = |values: &[Number]| -> Vec<Point> {
        glimpse.columns.iter().zip(values).map(|(&at, value)| (at as f64, value.0)).collect()
    };
    let (right, got) = (points(&glimpse.baseline), points(&glimpse.candidate));
    let x = Axis { label: Axis::counting("", 1).label, ..Axis::around("index", right.iter().map(|point| point.0)) };
    let y = Axis::around("value", right.iter().chain(&got).map(|point| point.1));
    let marks = [
        Mark::Line(right.clone(), Ink::Muted),
        Mark::Dots(right, Ink::Muted),
        Mark::Line(got.clone(), Ink::Series(0)),
        Mark::Dots(got, Ink::Series(0)),
    ];
    chart("The baseline in grey, the candidate in blue", NARROW, &x, &y, &marks)
}

/// The figures by which its kind is judged.
fn figures(output: &Output) -> Vec<String> {
    let of_logits = |figure: Option<Number>| figure.filter(|_| output.is_logits);
    let slice = output.worst_slice.filter(|_| output.damage.is_some() && output.agreement.is_none());
    let all = [
        Some(output.agreement.map_or(format!("SQNR {} dB", decibels(output.sqnr_db)), |own| percent(own.0) + " agree")),
        of_logits(output.top1_agreement).map(|share| format!("top-1 {:.0}%", 100.0 * share.0)),
        of_logits(output.kl).map(|kl| format!("KL {:.4}", kl.0)),
        (output.agreement.is_none() && !output.is_logits).then(|| format!("cosine {:.5}", output.cosine.0)),
        slice
            .map(|own| format!("{} dB from {} to {} of axis {}", decibels(own.sqnr_db), own.first, own.last, own.axis)),
        (output.near_ties > 0).then(|| format!("{} near-ties", output.near_ties)),
    ];
    all.into_iter().flatten().collect()
}

fn card(comparison: &Comparison, glimpse: &Glimpse) -> Option<Markup> {
    let output = comparison.outputs.iter().find(|output| output.name == glimpse.output)?;
    let (place, drawing) = match glimpse.form {
        GlimpseForm::Classes => ("the likeliest classes at", classes(glimpse)),
        GlimpseForm::Map => ("the plane through", maps(glimpse)),
        GlimpseForm::Table => ("from", table(glimpse)),
        _ => ("from", lines(glimpse)),
    };
    Some(html! { .output {
        p {
            @if output.damage.is_some() { span.badge.error { "damaged" } " " }
            code { (output.name) } " " b { @if let Some(kind) = output.kind { (kind) } } span.muted { " on " (comparison.candidate) }
        }
        p { (figures(output).join(", ")) }
        (drawing)
        p.muted { "Its worst sample, " (prose(&glimpse.sample)) ": " (place) (format!(" {:?}.", glimpse.start)) }
    } })
}

pub fn section(report: &Report) -> Option<Markup> {
    let all =
        report.comparisons.iter().flat_map(|own| own.glimpses.iter().filter_map(move |glimpse| card(own, glimpse)));
    let cards = Some(Vec::from_iter(all)).filter(|cards| !cards.is_empty())?;
    Some(html! { .columns { @for card in cards { (card) } } })
}
