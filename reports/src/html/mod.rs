//! The report as one page that works offline. `maud` escapes every text, and the script writes only text nodes.

mod charts;
mod commands;
mod data;
mod depth;
mod findings;
mod samples;

use std::io::{self, Write};

use driftscope_analysis::report::{Report, Severity};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::terminal::verdict;
use crate::tuning;

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str =
    concat!(include_str!("data.js"), include_str!("node.js"), include_str!("table.js"), include_str!("explorer.js"));
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";

fn node_fragment(node: &str, candidate: &str) -> String {
    let encoded = |text: &str| -> String {
        text.bytes()
            .map(|byte| {
                if byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte) {
                    char::from(byte).to_string()
                } else {
                    format!("%{byte:02X}")
                }
            })
            .collect()
    };
    format!("#node={}&on={}", encoded(node), encoded(candidate))
}

fn node_link(node: &str, candidate: &str) -> Markup {
    html! { a href=(node_fragment(node, candidate)) { code { (node) } } }
}

/// A sentence, with what it has in backticks as code.
fn prose(text: &str) -> Markup {
    html! { @for (index, part) in text.split('`').enumerate() { @if index % 2 == 1 { code { (part) } } @else { (part) } } }
}

/// The one sentence at the top, and whether it is bad news.
fn headline(report: &Report) -> (Markup, bool) {
    let first = report.findings.first().filter(|first| first.severity == Severity::Error);
    match (&report.gate, &report.tune, first) {
        (_, Some(own), _) => (html! { (tuning::verdict(own)) }, !own.is_met || first.is_some()),
        (Some(gate), ..) if gate.updated => (html! { "The baseline is stored." }, false),
        (Some(gate), ..) if gate.passed => (html! { "The gate passes." }, false),
        (Some(gate), ..) => (
            html! { "The gate fails" @if let Some(own) = gate.regressions.first() { ": the first layer that got worse is " (node_link(&own.node, "")) } "." },
            true,
        ),
        (.., Some(first)) => {
            let place = html! { (node_link(&first.node, &first.target)) @if !first.module.is_empty() { " in " code { (first.module) } } };
            (html! { (findings::in_plain_words(first.kind)) " on " (first.target) ", at " (place) "." }, true)
        }
        _ => (html! { "No error was found." }, false),
    }
}

fn explorer() -> Markup {
    html! {
        noscript { p { "The modules and the table of tensors need JavaScript." } }
        p.controls { label { "Stage " select #stage {} } }
        .explorer { div { #tree.scrolling {} (charts::heat_legend()) p.muted { "Each module has its worst local SQNR." } } #node tabindex="-1" aria-live="polite" {} }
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
        ("gate", "Against the baseline", report.gate.as_ref().map(commands::gate)),
        ("findings", "Findings", findings::section(report)),
        ("bisection", "Bisection", commands::bisections(&report.bisections)),
        ("decode", "Decoding", report.decode.as_ref().map(commands::decode)),
        ("accuracy", "Accuracy", samples::section(report)),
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
                    header.bad[is_bad] { h1 { @if is_bad { "✕ " } @else { "✓ " } (headline) } p.muted { (prose(&verdict(report))) } }
                    @for (id, title, body) in sections { section id=(id) { h2 { (title) } (body) } }
                }
                script #data type="application/json" { (PreEscaped(data::embedded(report))) }
                script type="module" { (PreEscaped(SCRIPT)) }
            }
        }
    };
    out.write_all(page.into_string().as_bytes())
}
