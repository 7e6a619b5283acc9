//! Damage that no single node does.

use std::collections::BTreeMap;

use super::map::Map;
use super::suspect::{Remedy, Suspect, Verdict};
use crate::quality::{Limits, Quality};
use crate::report::Kind;
use crate::{Number, Result};

/// Each costs a run.
const MOST_MODULES: usize = 12;

/// Each module's share of the output's error, the largest first. `trial` runs one module's items as the only inexact ones.
pub fn shares<'a, T>(
    items: impl Iterator<Item = (&'a str, T)>,
    trial: impl Fn(Vec<T>) -> Result<Quality>,
) -> Result<Vec<(String, Number)>> {
    let items: Vec<(&str, T)> = items.collect();
    // In a deep model, all layers' modules of one name count as one.
    let cut = |module: &str, (depth, merges): (usize, bool)| {
        let parts =
            module.split('.').take(depth).map(|part| if merges && part.parse::<usize>().is_ok() { "*" } else { part });
        parts.collect::<Vec<_>>().join(".")
    };
    let count =
        |level| items.iter().map(|(module, _)| cut(module, level)).collect::<std::collections::HashSet<_>>().len();
    let levels = (1..8).rev().flat_map(|depth| [(depth, true), (depth, false)]);
    let level =
        levels.filter(|&level| count(level) <= MOST_MODULES).max_by_key(|&level| count(level)).unwrap_or((1, true));
    let mut modules = BTreeMap::<String, Vec<T>>::new();
    items.into_iter().for_each(|(module, item)| modules.entry(cut(module, level)).or_default().push(item));
    let power = |(module, items)| Ok((module, 10f64.powf(-trial(items)?.db.max(-100.0) / 10.0)));
    let mut powers: Vec<(String, f64)> = modules.into_iter().map(power).collect::<Result<_>>()?;
    powers.sort_by(|a, b| b.1.total_cmp(&a.1));
    let total = powers.iter().map(|(_, power)| power).sum::<f64>().max(f64::MIN_POSITIVE);
    Ok(powers.into_iter().map(|(module, power)| (module, Number(power / total))).collect())
}

fn at_output(map: &Map, limits: Limits, summary: impl FnOnce(String) -> String) -> Suspect {
    let output = map.outputs.get(Quality::of(map.outputs, limits).output);
    let value = output.map_or(map.graph.outputs[0].value, |output| output.value);
    let complaint = output.map_or("errors that would damage it".to_owned(), |output| output.complaint(limits));
    let mut suspect =
        Suspect::new(Kind::Noise, vec![map.graph[value].origin.clone()], summary(complaint)).judged(Verdict::Guilty);
    suspect.tensors.clear();
    suspect
}

/// `rest` is what remains once the other causes, if there are any, are repaired.
pub fn suspect(map: &Map, limits: Limits, rest: Quality, has_others: bool, shares: Vec<(String, Number)>) -> Suspect {
    let named = shares.iter().filter(|(module, _)| !module.is_empty()).take(3);
    let largest: Vec<String> = named.map(|(module, share)| format!("{module} ({:.0}%)", 100.0 * share.0)).collect();
    let largest = if largest.is_empty() { String::new() } else { format!(", most of them in {}", largest.join(", ")) };
    let summary = |complaint: String| match has_others {
        true => format!(
            "With the other errors repaired the output still has only {:.1} dB, and no node stands out. Many small errors add up{largest}.",
            rest.sqnr_db
        ),
        false => format!("The output has {complaint}, and no node stands out. Many small errors add up{largest}."),
    };
    at_output(map, limits, summary).with("share_by_module", shares)
}

pub fn undiagnosed(map: &Map, limits: Limits) -> Suspect {
    let summary = |complaint| {
        format!("The output has {complaint}, and no node shows a plain symptom. The cause was not looked for.")
    };
    at_output(map, limits, summary).remedy(Remedy::Advice("Run again without --no-diagnose.".to_owned()))
}
