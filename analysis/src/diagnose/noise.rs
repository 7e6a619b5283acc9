//! Damage that no single node does.

use std::collections::BTreeMap;

use driftscope_graph::NodeSet;
use driftscope_measures::judgement::{Judgement, Limits};

use super::Inquest;
use super::map::Map;
use super::suspect::{Nodes, Remedy, Suspect, Verdict};
use crate::Number;
use crate::job::Job;
use crate::lab::{Experiment, Lab};
use crate::report::Kind;

/// Each costs a run.
const MOST_MODULES: usize = 12;
const DEEPEST_PATH: usize = 7;
/// How many modules the summary names. Where runs are dear, only so many are measured.
const NAMED_MODULES: usize = 3;
/// Nor is one measured then that has less than an eighth of the largest one's share.
const SLIGHT_SHARE_DB: f64 = 9.0;
/// A module with less of the error is not named.
const NAMED_SHARE: f64 = 0.05;
/// Keeps the power of a ruined output finite.
const LEAST_MARGIN_DB: f64 = -100.0;

/// The nodes by module, as finely as the limit allows. In a deep model all layers' modules of one name count as one.
fn by_module(nodes: &Nodes) -> BTreeMap<String, NodeSet> {
    let split = |(depth, merges): (usize, bool)| {
        let mut modules = BTreeMap::<String, NodeSet>::new();
        for origin in nodes {
            let parts = origin.module.split('.').take(depth);
            let parts = parts.map(|part| if merges && part.parse::<usize>().is_ok() { "*" } else { part });
            modules.entry(parts.collect::<Vec<_>>().join(".")).or_default().insert(origin.id);
            if modules.len() > MOST_MODULES && (depth, merges) != (1, true) {
                return None;
            }
        }
        Some(modules)
    };
    let levels = (1..=DEEPEST_PATH).rev().flat_map(|depth| [(depth, true), (depth, false)]);
    levels.filter_map(split).max_by_key(BTreeMap::len).unwrap_or_default()
}

/// Each module's share of the output's error, the largest first.
fn shares(lab: &Lab, inexact: &Nodes, exact: &NodeSet) -> Vec<(String, Number)> {
    let power = |margin: f64| 10f64.powf(-margin.max(LEAST_MARGIN_DB) / 10.0);
    let (modules, trials): (Vec<_>, Vec<_>) =
        by_module(inexact).into_iter().map(|(module, nodes)| (module, Experiment::only(&nodes))).unzip();
    let mut ranked: Vec<(usize, f64)> =
        (0..).zip(lab.estimate_all(&trials)).filter_map(|(at, own)| Some((at, own?))).collect();
    ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
    let mut least_total = f64::MIN_POSITIVE;
    if lab.is_glancing() && ranked.len() > NAMED_MODULES {
        let worst = ranked[0].1;
        ranked.truncate(NAMED_MODULES);
        ranked.retain(|(_, margin)| *margin < worst + SLIGHT_SHARE_DB);
        least_total = lab.measure(&Experiment::without(exact)).map_or(least_total, |all| power(all.margin));
    }
    let measured = lab.measure_all(&ranked.iter().map(|&(at, _)| trials[at].clone()).collect::<Vec<_>>());
    let mut powers: Vec<(usize, f64)> =
        ranked.iter().zip(measured).filter_map(|(&(at, _), alone)| Some((at, power(alone?.margin)))).collect();
    powers.sort_by(|a, b| b.1.total_cmp(&a.1));
    let total = powers.iter().map(|(_, power)| power).sum::<f64>().max(least_total);
    // What would be shown as 0% is no share.
    powers.retain(|(_, power)| power / total >= 0.01);
    powers.into_iter().map(|(at, power)| (modules[at].clone(), Number(power / total))).collect()
}

fn at_output(map: &Map, limits: Limits, job: &Job, summary: impl FnOnce(String) -> String) -> Suspect {
    let output = map.outputs.get(Judgement::of(map.outputs, limits).output);
    let value = output.map_or(map.graph.outputs[0].value, |output| output.value);
    let complaint = output.and_then(|output| output.complaint(limits, &|at| job.inputs.name(at)));
    let complaint = complaint.unwrap_or("errors that would damage it".to_owned());
    Suspect::new(Kind::Noise, vec![map.graph[value].origin.clone()], summary(complaint))
        .untestable()
        .judged(Verdict::Guilty)
}

impl Inquest<'_> {
    /// `rest` is what remains once the other causes, if there are any, are repaired.
    pub(super) fn noise(&self, lab: &Lab, rest: Judgement) -> Suspect {
        let exact = self.guilty();
        let inexact: Nodes = self.examiner.groups(&exact).into_iter().flatten().collect();
        let shares = shares(lab, &inexact, &exact);
        let named = shares.iter().filter(|(_, share)| share.0 >= NAMED_SHARE).take(NAMED_MODULES);
        let place =
            |module: &str| if module.is_empty() { "the model's own code".to_owned() } else { module.to_owned() };
        let named = Vec::from_iter(named.map(|(module, share)| format!("{} ({:.0}%)", place(module), 100.0 * share.0)));
        let largest = if named.is_empty() { String::new() } else { format!(", the largest in {}", named.join(", ")) };
        let summary = |complaint: String| {
            let opening = match exact.is_empty() {
                true => format!("The output has {complaint}"),
                false => format!("With the other errors repaired the output still has only {}", rest.in_words()),
            };
            format!("{opening}, and no node stands out. Many small errors add up{largest}.")
        };
        let noise =
            at_output(self.map, self.measured.limits.for_repairs(), self.job, summary).with("share_by_module", shares);
        self.examiner.explain_noise(lab, self.map, noise, &inexact, rest)
    }
}

/// Damage whose cause was not looked for, or could not be.
pub fn undiagnosed(map: &Map, limits: Limits, job: &Job) -> Suspect {
    let (reason, advice) = match job.diagnose {
        true => {
            ("The experiments could not show the cause", "Compare the tensors in the table, which --all shows whole.")
        }
        false => ("The cause was not looked for", "Run again without --no-diagnose."),
    };
    let summary = |complaint| format!("The output has {complaint}, and no node shows a plain symptom. {reason}.");
    at_output(map, limits, job, summary).remedy(Remedy::advice(advice))
}
