//! From measurements to findings: notice symptoms, weigh each by experiment, search for what they leave
//! unexplained, and try the fixes.

pub mod artifacts;
mod experiment;
mod explain;
mod map;
mod search;
mod suspect;
mod symptoms;

use std::collections::{BTreeMap, HashSet};

use driftscope_graph::{DType, Graph, ValueId};
use driftscope_reference::Overflow;
use driftscope_targets::{Flow, Lowered, Target};

use self::experiment::Lab;
use self::suspect::{Remedy, Suspect, Verdict};
use crate::diff::Job;
use crate::lockstep::{Baseline, Measurement};
use crate::report::{Finding, Fix, Severity};
use crate::{Number, Result};

/// A change by this much is more than chance.
const CLEAR_GAIN_DB: f64 = 3.0;
/// An output this close above the threshold is still damaged if one cause costs it twice the clear gain.
const MARGIN_DB: f64 = 10.0;

/// Everything that is known of one target.
pub struct Case<'a> {
    pub job: &'a Job<'a>,
    pub target: Target,
    pub baseline: &'a Baseline,
    pub flow: &'a Flow,
    pub lowered: &'a Lowered,
    /// As the target runs it.
    pub graph: &'a Graph,
    pub measurement: &'a Measurement,
    pub overflows: &'a BTreeMap<ValueId, Overflow>,
}

impl Case<'_> {
    /// An output below this SQNR is damaged.
    fn threshold_db(&self) -> f64 {
        match self.target.float_type() {
            Some(DType::BF16) => 20.0,
            Some(_) => 30.0,
            None => 15.0,
        }
    }
}

/// How much `after` improves on `before`, where either may be infinite.
fn gain(before: f64, after: f64) -> f64 {
    if after > before { after - before } else { 0.0 }
}

/// Each finding, with the SQNR that its cause alone would leave.
pub fn findings(case: &Case) -> Result<Vec<(Finding, f64)>> {
    let (mut suspects, sqnr_db, threshold) = (symptoms::all(case), case.measurement.sqnr_db(), case.threshold_db());
    let damaged = sqnr_db < threshold;
    let needs_experiments = damaged
        || suspects.iter().any(|suspect| {
            suspect.verdict != Verdict::Harmless && (suspect.is_error() || sqnr_db < threshold + MARGIN_DB)
        });
    if case.job.diagnose && needs_experiments {
        case.job.progress.start(&format!("diagnosing {}", case.target), None);
        let lab = Lab::new(case)?;
        weigh(&lab, &mut suspects, damaged)?;
        if damaged {
            search::unexplained(&lab, &mut suspects)?;
        }
        for index in (0..suspects.len()).filter(|&index| suspects[index].is_error()).collect::<Vec<_>>() {
            let fix = try_remedies(&lab, &suspects, index)?;
            // Where the output is passable, only a fix that helps proves that there was damage.
            if !damaged && !fix.verified && suspects[index].verdict == Verdict::Guilty {
                suspects[index].verdict = Verdict::Open;
            }
            suspects[index].fix = Some(fix);
        }
    } else if damaged {
        suspects
            .iter_mut()
            .filter(|suspect| suspect.verdict == Verdict::Open && suspect.grave)
            .for_each(|suspect| suspect.verdict = Verdict::Guilty);
        if !suspects.iter().any(|suspect| suspect.verdict == Verdict::Guilty) {
            suspects.push(explain::undiagnosed(case));
        }
    }
    suspects.retain(|suspect| suspect.is_error() || suspect.warns);
    Ok(suspects.into_iter().map(|suspect| suspect.into_finding(&case.target.to_string())).collect())
}

/// Runs each suspect as the only inexact part of the model, and the model with that suspect alone made exact.
fn weigh(lab: &Lab, suspects: &mut [Suspect], damaged: bool) -> Result<()> {
    let threshold = lab.case.threshold_db();
    for suspect in suspects
        .iter_mut()
        .filter(|suspect| matches!(suspect.verdict, Verdict::Open | Verdict::Certain) && !suspect.tensors.is_empty())
    {
        let alone = lab.only(&suspect.tensors)?;
        suspect.record_alone(alone);
        let guilty = (damaged && alone < threshold) || {
            let needed = if damaged { CLEAR_GAIN_DB } else { 2.0 * CLEAR_GAIN_DB };
            let repaired = lab.without(&suspect.tensors)?;
            suspect.evidence.insert("sqnr_db_if_exact".to_owned(), serde_json::json!(Number(repaired)));
            lab.sqnr_db < threshold + MARGIN_DB && gain(lab.sqnr_db, repaired) >= needed
        };
        if guilty && suspect.verdict == Verdict::Open {
            suspect.verdict = Verdict::Guilty;
        }
    }
    Ok(())
}

/// The tensors of the suspects that are errors, except one.
fn guilty_tensors(suspects: &[Suspect], except: Option<usize>) -> HashSet<String> {
    let guilty = suspects.iter().enumerate().filter(|(index, suspect)| suspect.is_error() && Some(*index) != except);
    guilty.flat_map(|(_, suspect)| suspect.tensors.iter().cloned()).collect()
}

/// The first remedy that does nearly as well as the best could, tried with the other errors repaired.
fn try_remedies(lab: &Lab, suspects: &[Suspect], index: usize) -> Result<Fix> {
    let suspect = &suspects[index];
    if suspect.remedies.iter().all(|remedy| matches!(remedy, Remedy::Advice(_))) {
        return Ok(suspect.untried_fix());
    }
    let others: HashSet<String> = guilty_tensors(suspects, Some(index)).difference(&suspect.tensors).cloned().collect();
    let (before, ceiling) = (lab.without(&others)?, lab.without(&guilty_tensors(suspects, None))?);
    let enough = (ceiling - CLEAR_GAIN_DB).min(lab.case.threshold_db() + MARGIN_DB);
    let mut best: Option<(&Remedy, f64)> = None;
    for remedy in &suspect.remedies {
        let Some(after) = lab.remedied(remedy, &others)? else { continue };
        let helps = gain(before, after) >= CLEAR_GAIN_DB || (suspect.verdict == Verdict::Certain && after >= enough);
        if helps && best.is_none_or(|(_, earlier)| gain(earlier, after) >= CLEAR_GAIN_DB) {
            best = Some((remedy, after));
        }
        if helps && after >= enough {
            break;
        }
    }
    Ok(match best {
        Some((remedy, after)) => Fix {
            verified: true,
            sqnr_db_before: Some(Number(before)),
            sqnr_db_after: Some(Number(after)),
            ..remedy.as_fix()
        },
        None => {
            let advice = suspect.remedies.iter().find(|remedy| matches!(remedy, Remedy::Advice(_))).map(Remedy::as_fix);
            advice.unwrap_or_else(|| Fix {
                summary: "None of the recipe rules that were tried helps enough.".to_owned(),
                ..Fix::default()
            })
        }
    })
}

fn severity(is_error: bool) -> Severity {
    if is_error { Severity::Error } else { Severity::Warning }
}

/// What the chip refuses, as findings.
pub fn refusals(lowered: &Lowered, target: Target) -> Vec<(Finding, f64)> {
    symptoms::refused(lowered, target).into_iter().map(|suspect| suspect.into_finding(&target.to_string())).collect()
}
