//! A possible cause, on its way to becoming a finding.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use driftscope_graph::Origin;
use serde::Serialize;

use crate::Number;
use crate::report::{Finding, Fix, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// An error if the experiments say so.
    Open,
    Guilty,
    /// An error whatever the outputs are.
    Certain,
    Harmless,
}

pub enum Remedy {
    /// The lines of one recipe rule.
    Rule { summary: String, lines: String },
    /// Calibrating on data like the inputs.
    Recalibrate,
    /// Something that only the user can try.
    Advice(String),
}

impl Remedy {
    /// A rule that applies `setting` to these nodes.
    pub fn rule(summary: impl Into<String>, nodes: impl IntoIterator<Item = impl AsRef<str>>, setting: &str) -> Self {
        let escaped = |name: &str| {
            name.chars()
                .flat_map(|letter| "*?[]{}\\".contains(letter).then_some('\\').into_iter().chain([letter]))
                .collect::<String>()
        };
        let mut seen = HashSet::new();
        let names: Vec<String> = nodes
            .into_iter()
            .map(|name| serde_json::json!(escaped(name.as_ref())).to_string())
            .filter(|name| seen.insert(name.clone()))
            .collect();
        let selector = if let [one] = &names[..] { one.clone() } else { format!("[{}]", names.join(", ")) };
        Self::Rule { summary: summary.into(), lines: format!("[[rule]]\nnode = {selector}\n{setting}\n") }
    }

    pub fn as_fix(&self) -> Fix {
        match self {
            Self::Rule { summary, lines } => {
                Fix { summary: summary.clone(), recipe: Some(lines.clone()), ..Fix::default() }
            }
            Self::Recalibrate => Fix { summary: "Calibrate on data like the inputs.".to_owned(), ..Fix::default() },
            Self::Advice(summary) => Fix { summary: summary.clone(), ..Fix::default() },
        }
    }
}

pub struct Suspect {
    pub kind: Kind,
    /// Where it happens. The first is the one that the summary describes.
    pub nodes: Vec<Arc<Origin>>,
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
    alone_db: f64,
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
            alone_db: f64::INFINITY,
        }
    }

    pub fn with(mut self, key: &str, value: impl Serialize) -> Self {
        self.evidence.insert(key.to_owned(), serde_json::json!(value));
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

    pub fn record_alone(&mut self, sqnr_db: f64) {
        self.alone_db = sqnr_db;
        self.evidence.insert("sqnr_db_alone".to_owned(), serde_json::json!(Number(sqnr_db)));
    }

    pub fn untried_fix(&self) -> Fix {
        self.remedies.first().map(Remedy::as_fix).unwrap_or_default()
    }

    /// Also gives the SQNR that this cause alone would leave.
    pub fn into_finding(self, target: &str) -> (Finding, f64) {
        let (first, fix) = (self.nodes[0].clone(), self.fix.clone().unwrap_or_else(|| self.untried_fix()));
        let finding = Finding {
            kind: self.kind,
            severity: super::severity(self.is_error()),
            target: target.to_owned(),
            node: first.name.clone(),
            candidate_node: first.name.clone(),
            op: first.op.clone(),
            module: first.module.clone(),
            source: first.source.clone(),
            nodes: self.nodes.iter().map(|origin| origin.name.clone()).collect(),
            summary: self.summary,
            evidence: self.evidence,
            fix,
        };
        (finding, self.alone_db)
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
