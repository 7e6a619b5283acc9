//! The report as one page that works offline. `maud` escapes every text, and the script writes only text nodes.

mod charts;
mod commands;
mod data;
mod depth;
mod findings;
mod fixes;
mod graph;
mod links;
mod outputs;
mod samples;

use std::io::{self, Write};

use driftscope_analysis::report::{Bisection, Report, Severity};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use self::links::{Stage, finding_link};
use crate::terminal::{bisection_verdict, verdict};
use crate::tuning;

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str = concat!(
    include_str!("data.js"),
    include_str!("node.js"),
    include_str!("table.js"),
    include_str!("tree.js"),
    include_str!("view.js")
);
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

/// A sentence, with what it has in backticks as code.
fn prose(text: &str) -> Markup {
    html! { @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } }
}

fn bisected(report: &Report, found: &Bisection) -> Markup {
    let stage = Stage::of(report, &found.candidate);
    html! {
        (found.candidate) " fails "
        @if found.nodes.is_empty() { "by errors that are spread over the model" } @else { "at " }
        @for (at, own) in found.nodes.iter().enumerate() { @if at > 0 { " and " } (stage.link(&own.node)) }
        @if found.nodes.len() > 1 { " together" } "."
    }
}

/// What the line under the headline says.
fn subtitle(report: &Report) -> String {
    report.bisections.iter().find(|own| own.fails).map_or_else(|| verdict(report), bisection_verdict)
}

/// The one sentence at the top, and whether it is bad news.
fn headline(report: &Report) -> (Markup, bool) {
    let first = report.findings.first().filter(|first| first.severity == Severity::Error);
    match (&report.gate, &report.tune, first) {
        (_, Some(own), _) => (html! { (tuning::verdict(own)) }, !own.is_met || first.is_some()),
        (Some(gate), ..) if gate.updated => (html! { "The baseline is stored." }, false),
        (Some(gate), ..) if gate.passed => (html! { "The gate passes." }, false),
        (Some(gate), ..) => (
            html! { "The gate fails" @if let Some(own) = gate.regressions.first() { ": the first layer that got worse is " (Stage::of_gate(report, &own.comparison).link(&own.node)) ", in " (own.comparison) } "." },
            true,
        ),
        _ if let Some(found) = report.bisections.iter().find(|own| own.fails) => (bisected(report, found), true),
        (.., Some(first)) => {
            let place =
                html! { (finding_link(report, first)) @if !first.module.is_empty() { " in " code { (first.module) } } };
            (html! { (findings::in_plain_words(first.kind)) " on " (first.target) ", at " (place) "." }, true)
        }
        _ => (html! { "No error was found." }, false),
    }
}

fn explorer() -> Markup {
    html! {
        noscript { p { "The modules and the table of tensors need JavaScript." } }
        p.controls { label { "Stage " select #stage {} } }
        .explorer { div { #tree.scrolling {} (charts::heat_legend()) p.muted { "Each module has its worst local SQNR." } } #node tabindex="-1" role="region" aria-label="The chosen node" {} }
    }
}

fn table() -> Markup {
    html! {
        p.controls {
            label { "Search " input #search type="search" placeholder="node, operator or module"; }
            label { "Show " select #filter {} }
            span #count.muted aria-live="polite" {}
        }
        .scrolling { table #rows { thead { tr {} } tbody {} } button #more { "Show more" } }
        details #unaligned { summary {} ul.scrolling {} }
    }
}

pub fn write_html(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let sections = [
        ("tuning", "Tuning", report.tune.as_ref().map(commands::tune)),
        ("gate", "Against the baseline", report.gate.as_ref().map(|gate| commands::gate(report, gate))),
        ("bisection", "Bisection", commands::bisections(report)),
        ("findings", "Findings", findings::section(report)),
        ("decode", "Decoding", report.decode.as_ref().map(commands::decode)),
        ("accuracy", "Accuracy", samples::section(report)),
        ("outputs", "Outputs", outputs::section(report)),
        ("stages", "Stages", Some(depth::stages(report))),
        ("depth", "Error by depth", depth::section(report)),
        ("model", "The model", Some(explorer())),
        ("tensors", "All tensors", Some(table())),
        ("reproduce", "To reproduce", Some(commands::provenance(report))),
    ];
    let (sections, (headline, is_bad)) =
        (sections.iter().filter_map(|(id, title, body)| Some((id, title, body.as_ref()?))), headline(report));
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                link rel="icon" href="data:,";
                title { (report.artifact) " · driftscope" }
                style { (PreEscaped(STYLE)) }
            }
            body {
                nav { b { "driftscope" } @for (id, title, _) in sections.clone() { a href={ "#" (id) } { (title) } } }
                main {
                    header.bad[is_bad] { h1 { @if is_bad { "✕ " } @else { "✓ " } (headline) } p.muted { (prose(&subtitle(report))) } }
                    @for (id, title, body) in sections { section id=(id) { h2 { (title) } (body) } }
                }
                script #data type="application/json" { (PreEscaped(data::embedded(report))) }
                script type="module" { (PreEscaped(SCRIPT)) }
            }
        }
    };
    out.write_all(page.into_string().as_bytes())
}
