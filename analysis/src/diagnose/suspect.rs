//! A possible cause, on its way to becoming a finding.

use std::borrow::Borrow;
use std::collections::{BTreeMap, HashMap};
use std::ops::Deref;
use std::sync::Arc;

use driftscope_graph::{Class, Graph, NodeSet, Origin, in_a_sentence};
use driftscope_measures::judgement::Judgement;
use driftscope_targets::{Change, Cure, Edit};
use serde::Serialize;

use crate::Number;
use crate::lab::Alteration;
use crate::report::{Difference, Finding, Fix, Kind, Severity, What};

/// A part that is this much worse than its whole output is where the damage is, so a fix gives its figures.
const RUINED_SLICE_DB: f64 = 10.0;

pub type Nodes = Vec<Arc<Origin>>;

pub fn ids(nodes: impl IntoIterator<Item = impl Deref<Target = impl Borrow<Origin>>>) -> NodeSet {
    nodes.into_iter().map(|origin| (*origin).borrow().id).collect()
}

/// A finding, with what the report does not show of it.
#[derive(Clone)]
pub struct Ranked {
    pub finding: Finding,
    /// What its cause alone would leave. The lower, the more of the damage it explains.
    pub margin: f64,
    pub edit: Option<Edit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// An error if the experiments say so.
    Open,
    Guilty,
    /// An error whatever the outputs are.
    Certain,
    Harmless,
}

#[derive(Clone, PartialEq)]
pub enum Action {
    /// For some nodes.
    Cure(Cure, NodeSet),
    Everywhere(Change),
    /// A transform of the whole model.
    Transform(Edit),
    Recalibrate,
    /// Edits to a second artifact.
    Alter(Vec<Alteration>),
    /// Giving it the baseline's nodes, where it is known how those differ.
    AsBaseline,
    /// It cannot be tried.
    Advice,
}

#[derive(Clone)]
pub struct Remedy {
    pub summary: String,
    pub action: Action,
}

impl Remedy {
    pub fn new(summary: impl Into<String>, action: Action) -> Self {
        Self { summary: summary.into(), action }
    }

    pub fn rule(summary: impl Into<String>, nodes: NodeSet, change: Change) -> Self {
        Self::new(summary, Action::Cure(Cure::Setting(change), nodes))
    }

    pub fn advice(summary: impl Into<String>) -> Self {
        Self::new(summary, Action::Advice)
    }

    pub fn recalibrate() -> Self {
        Self::new("Calibrate on data like the inputs.", Action::Recalibrate)
    }

    pub fn change(&self) -> Option<Change> {
        if let Action::Cure(Cure::Setting(change), _) = self.action { Some(change) } else { None }
    }

    pub fn lifts_nodes(&self) -> bool {
        self.change().is_some_and(|change| change.float == Some(true))
    }

    pub fn edit(&self, graph: &Graph) -> Option<Edit> {
        match &self.action {
            Action::Cure(cure, nodes) => (!nodes.is_empty()).then(|| cure.for_nodes(graph, nodes)),
            Action::Everywhere(change) => Some(Edit::everywhere(*change)),
            Action::Transform(edit) => Some(edit.clone()),
            Action::Recalibrate => Some(Edit::Recalibrate),
            Action::Alter(_) | Action::AsBaseline | Action::Advice => None,
        }
    }

    pub fn as_fix(&self, edit: Option<&Edit>) -> Fix {
        let vectors = edit.and_then(Edit::tensors).cloned().unwrap_or_default();
        Fix { summary: self.summary.clone(), recipe: edit.and_then(Edit::to_toml), vectors, ..Fix::default() }
    }

    /// Takes in the nodes of a remedy that does the same, and says whether it does.
    fn absorb(&mut self, other: &Self) -> bool {
        match (&mut self.action, &other.action) {
            (Action::Cure(cure, nodes), Action::Cure(same, more)) if cure == same => nodes.extend(more.iter()),
            (Action::Alter(own), Action::Alter(more)) => own.extend_from_slice(more),
            (own, other) => return own == other,
        }
        true
    }
}

/// The worst part before and after a fix, if the damage is in a part.
pub fn ruined_part(before: Judgement, after: Judgement) -> Option<[Number; 2]> {
    let part_db = before.part_db.filter(|&part_db| part_db < before.sqnr_db - RUINED_SLICE_DB)?;
    Some([part_db, after.part_db.unwrap_or(after.sqnr_db)].map(Number))
}

impl Fix {
    pub(crate) fn tried(fix: Self, before: Judgement, after: Judgement) -> Self {
        let both = |before: Option<f64>, after: Option<f64>| Some([before?, after?].map(Number));
        Self {
            verified: true,
            sqnr_db_before: Some(Number(before.sqnr_db)),
            sqnr_db_after: Some(Number(after.sqnr_db)),
            agreement: both(before.agreement, after.agreement),
            slice_sqnr_db: ruined_part(before, after),
            kl_before: before.kl.map(Number),
            kl_after: after.kl.map(Number),
            ..fix
        }
    }
}

/// Such as "`pow_7` (pow)".
pub fn describe(origin: &Origin) -> String {
    format!("`{}` ({})", in_a_sentence(&origin.name), origin.short_op())
}

pub struct Suspect {
    pub kind: Kind,
    /// Where it happens. The first is the one that the summary describes.
    pub nodes: Nodes,
    /// The candidate's name for the first, if it is another artifact or a dump.
    pub candidate_node: Option<String>,
    /// The nodes whose tensors have to be exact for it to go away.
    pub tensors: NodeSet,
    pub summary: String,
    pub difference: Option<Difference>,
    pub evidence: BTreeMap<String, serde_json::Value>,
    pub verdict: Verdict,
    /// Whether to blame it for damage when no experiment is run.
    pub is_grave: bool,
    /// The cheapest first.
    pub remedies: Vec<Remedy>,
    pub fix: Option<Fix>,
    /// The fix, if it is one.
    pub edit: Option<Edit>,
    /// Whether its encoding may have been calibrated on values that an earlier fault had changed.
    pub is_downstream: bool,
    pub margin: f64,
}

impl Suspect {
    pub fn new(kind: Kind, nodes: Nodes, summary: String) -> Self {
        Self {
            kind,
            tensors: ids(&nodes),
            nodes,
            candidate_node: None,
            summary,
            difference: None,
            evidence: BTreeMap::new(),
            verdict: Verdict::Open,
            is_grave: true,
            remedies: Vec::new(),
            fix: None,
            edit: None,
            is_downstream: false,
            margin: f64::INFINITY,
        }
    }

    /// Adds to the evidence, unless the value is `None`.
    pub fn note(&mut self, key: &str, value: impl Serialize) {
        let value = serde_json::json!(value);
        if !value.is_null() {
            self.evidence.insert(key.to_owned(), value);
        }
    }

    pub fn with(mut self, key: &str, value: impl Serialize) -> Self {
        self.note(key, value);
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

    pub fn ranked_at(self, margin: f64) -> Self {
        Self { margin, ..self }
    }

    /// No tensor's being exact would make it go away.
    pub fn untestable(self) -> Self {
        Self { tensors: NodeSet::default(), ..self }
    }

    /// Reported at another node than the one at which it was noticed.
    pub fn at(self, origin: &Arc<Origin>, candidate_node: &str) -> Self {
        Self { nodes: vec![origin.clone()], candidate_node: Some(candidate_node.to_owned()), ..self }
    }

    pub fn with_only(self, advice: impl Into<String>) -> Self {
        Self { remedies: vec![Remedy::advice(advice)], ..self }
    }

    /// Notes what it leaves of the output when it is the only fault.
    pub fn record_alone(&mut self, alone: Judgement) {
        self.margin = self.margin.min(alone.margin);
        match alone.agreement {
            Some(share) => self.note("agreement_alone", Number(share)),
            None => self.note("sqnr_db_alone", Number(alone.sqnr_db)),
        }
    }

    /// Whether another is the same fault, at the same node or at one like it.
    pub fn is_repeated_by(&self, other: &Self) -> bool {
        let is_same_role = role(&self.nodes[0]) == role(&other.nodes[0]);
        let is_same = match (&self.difference, &other.difference) {
            (None, None) => is_same_role,
            (Some(own), Some(other)) if own == other => true,
            // Each constant has its own name and values, and each encoding its own scale.
            (Some(own), Some(other)) if is_same_role && own.what == other.what => match own.what {
                What::Constant => self.kind == Kind::WeightMismatch,
                What::Encoding => own.name == other.name || own.candidate == other.candidate,
                _ => own.candidate == other.candidate,
            },
            _ => false,
        };
        self.kind == other.kind && is_same
    }

    /// Takes in a repeat of the same cause.
    pub fn absorb(&mut self, repeat: Self) {
        let mut known = ids(&self.nodes);
        self.nodes.extend(repeat.nodes.into_iter().filter(|origin| known.insert(origin.id)));
        self.tensors.extend(repeat.tensors.iter());
        self.margin = self.margin.min(repeat.margin);
        let mut next = 0;
        for remedy in repeat.remedies {
            match self.remedies[next..].iter_mut().position(|own| own.absorb(&remedy)) {
                Some(at) => next += at + 1,
                None => self.remedies.push(remedy),
            }
        }
    }

    /// Takes in an encoding that is wrong only because it was calibrated after this fault.
    pub fn absorb_consequence(&mut self, later: &Self) {
        const AGAIN: &str =
            " Then calibrate again: later ranges were made for the wrong values, and were left out of this trial.";
        self.tensors.extend(later.tensors.iter());
        if let Some(last) = self.remedies.last().filter(|last| !last.summary.ends_with(AGAIN)) {
            let again = Remedy::new(last.summary.clone() + AGAIN, Action::AsBaseline);
            self.remedies.retain(|remedy| remedy.action != Action::AsBaseline);
            self.remedies.push(again);
        }
    }

    /// Whether a warning says nothing more than this error.
    pub fn explains(&self, warning: &Self) -> bool {
        let covers = self.nodes.contains(&warning.nodes[0]) || self.tensors.contains(warning.nodes[0].id);
        covers && (self.kind == warning.kind || self.candidate_node.is_some())
    }

    /// For a candidate that no recipe applies to.
    pub fn without_rules(self) -> Self {
        Self { remedies: self.remedies.into_iter().map(|remedy| Remedy::advice(remedy.summary)).collect(), ..self }
    }

    /// Puts the remedies that take nodes off the chip after the other rules, or with `no_float` drops them.
    pub fn prefer_the_chip(&mut self, no_float: bool) {
        self.remedies.sort_by_key(|remedy| (remedy.action == Action::Advice, remedy.lifts_nodes()));
        self.remedies.retain(|remedy| !(no_float && remedy.lifts_nodes()));
        if no_float && self.remedies.is_empty() {
            self.remedies.push(Remedy::advice("No rule that keeps these nodes on the target is known for this."));
        }
    }

    /// With its first remedy as the fix, if none was tried.
    pub fn spelled_out(mut self, edit: impl Fn(&Remedy) -> Option<Edit>) -> Self {
        if let (None, Some(first)) = (&self.fix, self.remedies.first()) {
            self.edit = edit(first);
            self.fix = Some(first.as_fix(self.edit.as_ref()));
        }
        self
    }

    /// What is left to say when no remedy has helped.
    pub fn failed_fix(&self) -> Fix {
        let advice = self
            .remedies
            .iter()
            .find(|remedy| matches!(remedy.action, Action::Advice | Action::Alter(_) | Action::AsBaseline));
        advice.unwrap_or(&Remedy::advice("None of the recipe rules that were tried helps enough.")).as_fix(None)
    }

    pub fn into_finding(self, target: &str) -> Ranked {
        let (first, untried) = (self.nodes[0].clone(), self.remedies.first().map(|remedy| remedy.as_fix(None)));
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
            difference: self.difference,
            surroundings: None,
            fix: self.fix.or(untried).unwrap_or_default(),
        };
        Ranked { finding, margin: self.margin, edit: self.edit }
    }
}

/// What repeats from layer to layer: the operator, and its source line or else its module without the numbers.
pub fn role(origin: &Origin) -> String {
    let unnumbered = |text: &str| text.replace(|letter: char| letter.is_ascii_digit(), "");
    let place = origin.source.clone().unwrap_or_else(|| {
        unnumbered(if origin.class == Class::Parameter || origin.module.is_empty() {
            &origin.name
        } else {
            &origin.module
        })
    });
    format!("{} {place}", origin.op)
}

/// Groups items by a key, in the order of each group's first item.
pub fn grouped<T, K: Eq + std::hash::Hash>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let (mut groups, mut places): (Vec<Vec<T>>, HashMap<K, usize>) = Default::default();
    for item in items {
        let place = *places.entry(key(&item)).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(item);
    }
    groups
}
