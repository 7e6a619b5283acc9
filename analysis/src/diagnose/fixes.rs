//! Tries each error's remedies, and then all the chosen ones together.

use std::collections::HashSet;

use super::experiment::Lab;
use super::suspect::{Remedy, Suspect, Verdict};
use super::{CLEAR_GAIN_DB, MARGIN_DB, gain, guilty_tensors};
use crate::quality::Quality;
use crate::report::{Fix, JointFix, Kind};
use crate::{Number, Result};

/// The first remedy that does nearly as well as the best could, tried with the other errors repaired.
fn choose(lab: &Lab, suspects: &[Suspect], index: usize, ceiling: Quality) -> Result<Option<(Remedy, Fix)>> {
    let suspect = &suspects[index];
    if suspect.remedies.iter().all(|remedy| matches!(remedy, Remedy::Advice(_))) {
        return Ok(None);
    }
    let others: HashSet<String> = guilty_tensors(suspects, Some(index)).difference(&suspect.tensors).cloned().collect();
    let (before, limit, is_refusal) =
        (lab.without(&others), lab.case.limits.sqnr_db, suspect.kind == Kind::Unsupported);
    let enough = match suspect.tensors.is_empty() && !is_refusal {
        true => limit,
        false => (ceiling.db - CLEAR_GAIN_DB).max(ceiling.db.min(limit) - 0.5).min(limit + MARGIN_DB),
    };
    let mut best: Option<(&Remedy, Quality)> = None;
    for remedy in &suspect.remedies {
        let Some(after) = lab.remedied(&[remedy], &others, is_refusal)? else { continue };
        let helps = is_refusal
            || gain(before.db, after.db) >= CLEAR_GAIN_DB
            || (after.db >= enough
                && (suspect.verdict == Verdict::Certain || (before.db < limit && after.db >= limit)));
        if helps && best.is_none_or(|(_, earlier)| gain(earlier.db, after.db) >= CLEAR_GAIN_DB || after.db >= enough) {
            best = Some((remedy, after));
        }
        if helps && after.db >= enough {
            break;
        }
    }
    Ok(best.map(|(remedy, after)| (remedy.clone(), Fix::tried(remedy.as_fix(lab.case.job.graph), before, after))))
}

fn failed(suspect: &Suspect) -> Fix {
    let advice = suspect.remedies.iter().find(|remedy| matches!(remedy, Remedy::Advice(_))).map(Remedy::summary);
    Fix {
        summary: advice.unwrap_or("None of the recipe rules that were tried helps enough.".to_owned()),
        ..Fix::default()
    }
}

/// Gives each error its fix. Returns what the verified ones do together.
pub fn try_all(lab: &Lab, suspects: &mut [Suspect], is_damaged: bool) -> Result<Option<JointFix>> {
    let errors: Vec<usize> =
        (0..suspects.len()).filter(|&index| suspects[index].is_error() && suspects[index].fix.is_none()).collect();
    let (ceiling, mut chosen) = (lab.without(&guilty_tensors(suspects, None)), Vec::new());
    for index in errors {
        let (remedy, fix) = choose(lab, suspects, index, ceiling)?.unzip();
        let suspect = &mut suspects[index];
        // Where the output is passable, only a fix that helps proves that there was damage.
        if !is_damaged && fix.is_none() && suspect.verdict == Verdict::Guilty {
            suspect.verdict = Verdict::Open;
        }
        suspect.fix = Some(fix.unwrap_or_else(|| failed(suspect)));
        chosen.extend(remedy);
    }
    let rules: Vec<&Remedy> = chosen.iter().filter(|remedy| matches!(remedy, Remedy::Rule { .. })).collect();
    let Some(after) = (!rules.is_empty()).then(|| lab.remedied(&rules, &HashSet::new(), false)).transpose()?.flatten()
    else {
        return Ok(None);
    };
    Ok(Some(JointFix {
        target: lab.case.target.to_string(),
        sqnr_db_before: Number(lab.whole.sqnr_db),
        sqnr_db_after: Number(after.sqnr_db),
        kl_before: lab.whole.kl.map(Number),
        kl_after: after.kl.map(Number),
        is_enough: after.db >= lab.case.limits.sqnr_db,
    }))
}
