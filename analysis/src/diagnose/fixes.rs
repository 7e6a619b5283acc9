//! Tries each error's remedies, and then all the chosen ones together.

use std::collections::HashSet;

use super::experiment::Lab;
use super::map::Map;
use super::suspect::{Remedy, Suspect, Verdict};
use super::{CLEAR_GAIN_DB, MARGIN_DB, gain, guilty_tensors, search};
use crate::quality::Quality;
use crate::report::{Fix, JointFix, Kind};
use crate::{Number, Result};

/// The setting in which one suspect's remedies are tried.
struct Bench<'a> {
    /// The remedies that were chosen for earlier errors.
    chosen: &'a [Remedy],
    /// The tensors of the errors that have none.
    exact: HashSet<String>,
    before: Quality,
    /// No dearer remedy is tried once one reaches this.
    enough: f64,
}

/// The first remedy that does enough, or else the best that clearly helps.
fn choose(lab: &Lab, suspect: &Suspect, bench: &Bench) -> Result<Option<(Remedy, Quality)>> {
    let (limit, is_refusal, mut best) =
        (lab.case.limits.sqnr_db, suspect.kind == Kind::Unsupported, None::<(&Remedy, Quality)>);
    // Near the threshold every bit of margin is worth a dearer remedy.
    let least_gain = |earlier: Quality| if (earlier.db - limit).abs() < 1.0 { 0.2 } else { CLEAR_GAIN_DB / 2.0 };
    for remedy in suspect.remedies.iter().filter(|remedy| !matches!(remedy, Remedy::Advice(_))) {
        let all: Vec<&Remedy> = bench.chosen.iter().chain([remedy]).collect();
        let Some(after) = lab.remedied(&all, &bench.exact, is_refusal)? else { continue };
        let is_enough = after.db >= bench.enough;
        let helps = is_refusal
            || gain(bench.before.db, after.db) >= CLEAR_GAIN_DB
            || (is_enough && suspect.verdict == Verdict::Certain)
            || (bench.before.db < limit && after.db >= limit);
        if helps && (is_enough || best.is_none_or(|(_, earlier)| gain(earlier.db, after.db) >= least_gain(earlier))) {
            best = Some((remedy, after));
        }
        if helps && is_enough {
            break;
        }
    }
    Ok(best.map(|(remedy, after)| (remedy.clone(), after)))
}

fn failed(suspect: &Suspect) -> Fix {
    let advice = suspect.remedies.iter().find(|remedy| matches!(remedy, Remedy::Advice(_))).map(Remedy::summary);
    Fix {
        summary: advice.unwrap_or("None of the recipe rules that were tried helps enough.".to_owned()),
        ..Fix::default()
    }
}

fn settle(lab: &Lab, suspect: &mut Suspect, bench: &Bench) -> Result<Option<(Remedy, Quality)>> {
    let choice = choose(lab, suspect, bench)?;
    let tried =
        choice.as_ref().map(|(remedy, after)| Fix::tried(remedy.as_fix(lab.case.job.graph), bench.before, *after));
    suspect.fix = Some(tried.unwrap_or_else(|| failed(suspect)));
    Ok(choice)
}

/// Gives each error its fix. If `may_be_noise`, damage that those leave is one more error. Returns what the recipe
/// rules among the fixes do together.
pub fn try_all(lab: &Lab, map: &Map, suspects: &mut Vec<Suspect>, may_be_noise: bool) -> Result<Option<JointFix>> {
    let (limit, is_damaged) =
        (lab.case.limits.sqnr_db, Quality::of(map.outputs, lab.case.limits).db < lab.case.limits.sqnr_db);
    let (ceiling, mut chosen, mut mended) = (lab.without(&guilty_tensors(suspects, None)), Vec::new(), HashSet::new());
    let enough = (ceiling.db - CLEAR_GAIN_DB).max(ceiling.db.min(limit) - 1.0).min(limit + MARGIN_DB);
    let together = |remedies: Vec<&Remedy>, exact: &HashSet<String>| match remedies[..] {
        [] => Ok(Some(lab.without(exact))),
        _ => lab.remedied(&remedies, exact, false),
    };
    for index in (0..suspects.len()).filter(|&index| suspects[index].is_error()).collect::<Vec<_>>() {
        let others = &guilty_tensors(suspects, Some(index)) - &suspects[index].tensors;
        // The earlier remedies are on both sides, so that none of their gain is credited to this one.
        let exact = &others - &mended;
        let before = together(chosen.iter().collect(), &exact)?.unwrap_or_else(|| lab.without(&others));
        let bench = Bench { chosen: &chosen, exact, before, enough };
        let suspect = &mut suspects[index];
        match settle(lab, suspect, &bench)? {
            Some((remedy, _)) => {
                mended.extend(suspect.tensors.iter().cloned());
                chosen.push(remedy);
            }
            // Where the output is passable, only a fix that helps proves that there was damage.
            None if !is_damaged && suspect.verdict == Verdict::Guilty => suspect.verdict = Verdict::Open,
            None => {}
        }
    }
    let exact = &guilty_tensors(suspects, None) - &mended;
    let rest = together(chosen.iter().collect(), &exact)?.unwrap_or(ceiling);
    if may_be_noise
        && (rest.db < limit || suspects.iter().all(|suspect| !suspect.is_error() || suspect.kind == Kind::Unsupported))
    {
        let mut noise = search::spread(lab, map, &guilty_tensors(suspects, None), rest)?;
        let choice = settle(lab, &mut noise, &Bench { chosen: &chosen, exact, before: rest, enough: limit + 0.75 })?;
        chosen.extend(choice.map(|(remedy, _)| remedy));
        suspects.push(noise);
    }
    let rules: Vec<&Remedy> = chosen.iter().filter(|remedy| matches!(remedy, Remedy::Rule { .. })).collect();
    let after = (!rules.is_empty()).then(|| together(rules, &HashSet::new())).transpose()?.flatten();
    Ok(after.map(|after| JointFix {
        target: lab.case.target.to_string(),
        sqnr_db_before: Number(lab.whole.sqnr_db),
        sqnr_db_after: Number(after.sqnr_db),
        kl_before: lab.whole.kl.map(Number),
        kl_after: after.kl.map(Number),
        is_enough: after.db >= limit,
    }))
}
