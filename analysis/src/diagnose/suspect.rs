//! A possible cause, on its way to becoming a finding.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use driftscope_graph::{Graph, Origin};
use driftscope_targets::rules_for;
use serde::Serialize;

use crate::Number;
use crate::quality::Quality;
use crate::report::{Finding, Fix, Kind, Severity};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// An error if the experiments say so.
    Open,
    Guilty,
    /// An error whatever the outputs are.
    Certain,
    Harmless,
}

#[derive(Clone)]
pub enum Remedy {
    /// Recipe settings for some nodes, or for the whole model.
    Rule { summary: String, nodes: Option<Vec<String>>, settings: String },
    /// Calibrating on data like the inputs.
    Recalibrate,
    /// A change that no recipe can make.
    Advice(String),
}

impl Remedy {
    pub fn rule(summary: impl Into<String>, nodes: impl IntoIterator<Item = impl AsRef<str>>, settings: &str) -> Self {
        let mut seen = HashSet::new();
        let nodes =
            nodes.into_iter().map(|name| name.as_ref().to_owned()).filter(|name| seen.insert(name.clone())).collect();
        Self::Rule { summary: summary.into(), nodes: Some(nodes), settings: settings.to_owned() }
    }

    pub fn everywhere(summary: &str, settings: &str) -> Self {
        Self::Rule { summary: summary.to_owned(), nodes: None, settings: settings.to_owned() }
    }

    pub fn summary(&self) -> String {
        match self {
            Self::Rule { summary, .. } | Self::Advice(summary) => summary.clone(),
            Self::Recalibrate => "Calibrate on data like the inputs.".to_owned(),
        }
    }

    /// The lines of a recipe for `graph`.
    pub fn lines(&self, graph: &Graph) -> Option<String> {
        let Self::Rule { nodes, settings, .. } = self else { return None };
        match nodes.as_deref() {
            _ if settings.starts_with("[options]") => Some(format!("{settings}\n")),
            // A rule without selectors would change the whole model.
            Some([]) => None,
            nodes => Some(rules_for(graph, nodes.unwrap_or_default(), settings)),
        }
    }

    pub fn as_fix(&self, graph: &Graph) -> Fix {
        Fix { summary: self.summary(), recipe: self.lines(graph), ..Fix::default() }
    }
}

impl Fix {
    pub(crate) fn tried(fix: Self, before: Quality, after: Quality) -> Self {
        Self {
            verified: true,
            sqnr_db_before: Some(Number(before.sqnr_db)),
            sqnr_db_after: Some(Number(after.sqnr_db)),
            slice_sqnr_db: before
                .slice_db
                .zip(after.slice_db)
                .map(|both| <[f64; 2]>::from(both).map(Number))
                .filter(|_| before.slice_db < Some(before.sqnr_db - 20.0)),
            kl_before: before.kl.map(Number),
            kl_after: after.kl.map(Number),
            ..fix
        }
    }
}

/// Such as "`pow_7` (pow)".
pub fn describe(origin: &Origin) -> String {
    format!("`{}` ({})", origin.name, origin.short_op())
}

pub struct Suspect {
    pub kind: Kind,
    /// Where it happens. The first is the one that the summary describes.
    pub nodes: Vec<Arc<Origin>>,
    /// The candidate's name for the first, if it has another.
    pub candidate_node: Option<String>,
    /// The nodes whose tensors have to be exact for it to go away.
    pub tensors: HashSet<String>,
    pub summary: String,
    pub evidence: BTreeMap<String, serde_json::Value>,
    pub verdict: Verdict,
    /// Whether it is worth a warning if it has done no damage.
    pub warns: bool,
    /// Whether to blame it for damage when no experiment is run.
    pub grave: bool,
    /// The cheapest first.
    pub remedies: Vec<Remedy>,
    pub fix: Option<Fix>,
    /// The lower, the more of the damage it explains.
    pub rank_db: f64,
}

impl Suspect {
    pub fn new(kind: Kind, nodes: Vec<Arc<Origin>>, summary: String) -> Self {
        let tensors = nodes.iter().map(|origin| origin.name.clone()).collect();
        let (evidence, remedies) = (BTreeMap::new(), Vec::new());
        Self {
            kind,
            nodes,
            tensors,
            summary,
            evidence,
            verdict: Verdict::Open,
            warns: true,
            grave: true,
            remedies,
            fix: None,
            rank_db: f64::INFINITY,
            candidate_node: None,
        }
    }

    pub fn with(mut self, key: &str, value: impl Serialize) -> Self {
        self.evidence.extend(
            Some(serde_json::json!(value)).filter(|value| !value.is_null()).map(|value| (key.to_owned(), value)),
        );
        self
    }

    pub fn with_figure(self, key: &str, value: impl Into<f64>) -> Self {
        self.with(key, Number(value.into()))
    }

    pub fn remedy(mut self, remedy: Remedy) -> Self {
        self.remedies.push(remedy);
        self
    }

    pub fn judged(self, verdict: Verdict) -> Self {
        Self { verdict, ..self }
    }

    pub fn is_error(&self) -> bool {
        matches!(self.verdict, Verdict::Guilty | Verdict::Certain)
    }

    pub fn ranked_at(self, rank_db: f64) -> Self {
        Self { rank_db, ..self }
    }

    /// Notes what it leaves of the output when it is the only fault.
    pub fn record_alone(&mut self, alone: Quality) {
        self.rank_db = alone.db;
        self.evidence.insert("sqnr_db_alone".to_owned(), serde_json::json!(Number(alone.sqnr_db)));
    }

    /// Takes in a repeat of the same cause.
    pub fn absorb(&mut self, repeat: Self) {
        let fresh: Vec<_> = repeat.nodes.into_iter().filter(|origin| !self.nodes.contains(origin)).collect();
        self.nodes.extend(fresh);
        self.tensors.extend(repeat.tensors);
        for remedy in repeat.remedies {
            match (self.remedies.iter_mut().find(|own| own.summary() == remedy.summary()), remedy) {
                (Some(Remedy::Rule { nodes: Some(nodes), .. }), Remedy::Rule { nodes: Some(more), .. }) => {
                    let fresh: Vec<_> = more.into_iter().filter(|name| !nodes.contains(name)).collect();
                    nodes.extend(fresh);
                }
                (Some(_), _) => {}
                (None, remedy) => self.remedies.push(remedy),
            }
        }
    }

    /// Whether `other` is about a node that this one covers.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.nodes.contains(&other.nodes[0]) || self.tensors.contains(&other.nodes[0].name)
    }

    /// For a candidate that no recipe applies to.
    pub fn without_rules(self) -> Self {
        Self { remedies: self.remedies.iter().map(|remedy| Remedy::Advice(remedy.summary())).collect(), ..self }
    }

    pub fn untried_fix(&self) -> Fix {
        Fix { summary: self.remedies.first().map(Remedy::summary).unwrap_or_default(), ..Fix::default() }
    }

    pub fn into_finding(self, target: &str) -> (Finding, f64) {
        let (first, fix) = (self.nodes[0].clone(), self.fix.clone().unwrap_or_else(|| self.untried_fix()));
        let finding = Finding {
            kind: self.kind,
            severity: if self.is_error() { Severity::Error } else { Severity::Warning },
            target: target.to_owned(),
            node: first.name.clone(),
            candidate_node: self.candidate_node.unwrap_or(first.name.clone()),
            op: first.op.clone(),
            module: first.module.clone(),
            source: first.source.clone(),
            nodes: self.nodes.iter().map(|origin| origin.name.clone()).collect(),
            summary: self.summary,
            evidence: self.evidence,
            fix,
        };
        (finding, self.rank_db)
    }
}

/// What repeats from layer to layer: the operator, and its source line or else its module without the numbers.
pub fn role(origin: &Origin) -> String {
    let unnumbered = |text: &str| text.replace(|letter: char| letter.is_ascii_digit(), "");
    let place = origin.source.clone().unwrap_or_else(|| {
        unnumbered(if origin.op == "parameter" || origin.module.is_empty() { &origin.name } else { &origin.module })
    });
    format!("{} {place}", origin.op)
}

/// Groups items by a key, in the order of each group's first item.
pub fn grouped<T>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> String) -> Vec<Vec<T>> {
    let (mut groups, mut places): (Vec<Vec<T>>, BTreeMap<String, usize>) = Default::default();
    for item in items {
        let place = *places.entry(key(&item)).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(item);
    }
    groups
}
