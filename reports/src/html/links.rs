//! Links to the panel of a tensor. A node that has no tensor of its own leads to the one that shows it.

use driftscope_analysis::report::{Comparison, Finding, Report, TensorRow};
use maud::{Markup, html};

use crate::columns::in_a_sentence;

pub fn percent_encoded(text: &str) -> String {
    let encoded = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    text.bytes().map(encoded).collect()
}

/// One of a report's comparisons.
#[derive(Clone, Copy)]
pub struct Stage<'a> {
    pub index: usize,
    pub rows: &'a [TensorRow],
}

impl<'a> Stage<'a> {
    fn at(report: &'a Report, index: Option<usize>) -> Self {
        Self { index: index.unwrap_or(0), rows: index.map_or(&[], |index| &report.comparisons[index].tensors) }
    }

    /// A candidate's last.
    pub fn of(report: &'a Report, candidate: &str) -> Self {
        let is_it = |own: &Comparison| own.target.is_none() && own.candidate == candidate;
        Self::at(report, report.comparisons.iter().position(is_it))
    }

    /// By a gate's name for it.
    pub fn of_gate(report: &'a Report, key: &str) -> Self {
        Self::at(report, report.comparisons.iter().position(|own| own.key() == key))
    }

    pub fn row(self, node: &str) -> Option<&'a TensorRow> {
        self.rows.iter().find(|row| row.node == node)
    }

    pub fn row_of(self, finding: &Finding) -> Option<&'a TensorRow> {
        let near = || self.row(&finding.surroundings.as_ref()?.tensor);
        let paired = || self.rows.iter().find(|row| row.candidate_node == finding.candidate_node);
        self.row(&finding.node).or_else(near).or_else(paired)
    }

    pub fn fragment(self, row: &TensorRow) -> String {
        format!("#stage={}&node={}", self.index, percent_encoded(&row.node))
    }

    fn link_to(self, row: Option<&TensorRow>, name: &str) -> Markup {
        let name = html! { code { (in_a_sentence(name)) } };
        html! { @if let Some(row) = row { a href=(self.fragment(row)) { (name) } } @else { (name) } }
    }

    pub fn link(self, node: &str) -> Markup {
        self.link_to(self.row(node), node)
    }
}

pub fn finding_link(report: &Report, finding: &Finding) -> Markup {
    let stage = Stage::of(report, &finding.target);
    stage.link_to(stage.row_of(finding), &finding.node)
}
