//! From measurements to findings: notice symptoms, weigh each by experiment, search for what they leave
//! unexplained, and try the fixes.

mod encodings;
mod experiment;
mod fixes;
mod hazards;
mod map;
mod noise;
mod rival;
mod search;
pub mod suspect;
mod symptoms;

use std::collections::HashSet;

use driftscope_reference::Program;
use driftscope_targets::{Flow, Lowered, Target};

use self::experiment::Lab;
use self::map::Map;
pub use self::rival::Rival;
use self::suspect::{Suspect, Verdict};
use crate::Result;
use crate::diff::Job;
use crate::lockstep::{Baseline, Measurement};
use crate::quality::{Limits, Quality};
use crate::report::{Finding, JointFix, Kind};

/// A change by this much is more than chance.
const CLEAR_GAIN_DB: f64 = 3.0;
/// An output this close above the threshold is still damaged if one cause costs it twice the clear gain.
const MARGIN_DB: f64 = 10.0;
/// More independent causes than this are noise.
const MAX_CAUSES: usize = 8;

/// A finding, and the SQNR that its cause alone would leave.
pub type Ranked = (Finding, f64);

/// Everything that is known of one target.
pub struct Case<'a> {
    pub job: &'a Job<'a>,
    pub target: Target,
    pub baseline: &'a Baseline,
    /// That stage, and its measurement.
    pub decomposed: Option<(&'a Baseline, &'a Measurement)>,
    pub flow: &'a Flow,
    pub lowered: &'a Lowered,
    /// As the target runs it.
    pub program: &'a Program,
    pub measurement: &'a Measurement,
    pub limits: Limits,
}

/// How much `after` improves on `before`, where either may be infinite.
fn gain(before: f64, after: f64) -> f64 {
    if after > before { after - before } else { 0.0 }
}

pub fn findings(case: &Case) -> Result<(Vec<Ranked>, Option<JointFix>)> {
    let map = Map::new(case.baseline, case.measurement);
    let (mut suspects, limit, mut joint) = (symptoms::all(case, &map)?, case.limits.sqnr_db, None);
    let db = Quality::of(&case.measurement.outputs, case.limits).db;
    let is_damaged = db < limit;
    let case = &Case { limits: if is_damaged { case.limits.for_repairs() } else { case.limits }, ..*case };
    let is_open =
        |suspect: &Suspect| suspect.verdict != Verdict::Harmless && (suspect.is_error() || db < limit + MARGIN_DB);
    if case.job.diagnose && (is_damaged || suspects.iter().any(is_open)) {
        case.job.progress.start(&format!("diagnosing {}", case.target), None);
        // Damage that the decomposition has done already would hide all the rest, so that is judged against it.
        let broken = case.decomposed.filter(|(_, stage)| Quality::of(&stage.outputs, case.limits).db < limit);
        let has_nan = |stage: &Measurement| {
            stage
                .outputs
                .iter()
                .any(|output| output.stats.candidate.nan > 0 && broken.is_some() || output.stats.baseline.nan > 0)
        };
        let lab = Lab::new(case, &case.baseline.program)?;
        let can_search = !has_nan(broken.map_or(case.measurement, |(_, stage)| stage));
        if can_search {
            let inner = broken.map(|(stage, _)| Lab::new(case, &stage.program)).transpose()?;
            let (lab, is_damaged) = inner.as_ref().map_or((&lab, is_damaged), |inner| (inner, inner.whole.db < limit));
            weigh(lab, &mut suspects, is_damaged);
            if is_damaged {
                search::unexplained(lab, &map, &mut suspects)?;
            }
        }
        joint = fixes::try_all(&lab, &map, &mut suspects, is_damaged && can_search && broken.is_none())?;
    } else if is_damaged {
        let grave = suspects.iter_mut().filter(|suspect| suspect.verdict == Verdict::Open && suspect.grave);
        grave.for_each(|suspect| suspect.verdict = Verdict::Guilty);
    }
    if is_damaged && !suspects.iter().any(|suspect| suspect.is_error() && suspect.kind != Kind::Unsupported) {
        suspects.push(noise::undiagnosed(&map, case.limits));
    }
    let (errors, others): (Vec<_>, Vec<_>) = suspects.into_iter().partition(Suspect::is_error);
    let is_news = |warning: &Suspect| {
        warning.warns
            && (warning.kind == Kind::Unsupported
                || !errors.iter().any(|error| error.kind == warning.kind && error.overlaps(warning)))
    };
    let warnings: Vec<Suspect> = others.into_iter().filter(is_news).collect();
    Ok((
        errors
            .into_iter()
            .chain(warnings)
            .map(|suspect| with_rules(suspect, case.job).into_finding(&case.target.to_string()))
            .collect(),
        joint,
    ))
}

/// Spells out the first remedy of a suspect for which none was tried.
fn with_rules(suspect: Suspect, job: &Job) -> Suspect {
    Suspect { fix: suspect.fix.clone().or_else(|| Some(suspect.remedies.first()?.as_fix(job.graph))), ..suspect }
}

/// Runs each suspect as the only inexact part of the model, and the model with that suspect alone made exact.
fn weigh(lab: &Lab, suspects: &mut [Suspect], is_damaged: bool) {
    let limit = lab.case.limits.sqnr_db;
    let is_due = |suspect: &&mut Suspect| {
        matches!(suspect.verdict, Verdict::Open | Verdict::Certain) && !suspect.tensors.is_empty()
    };
    for suspect in suspects.iter_mut().filter(is_due) {
        let alone = match suspect.kind {
            Kind::Overflow => lab.only_in_integers(&suspect.tensors),
            Kind::Saturation => lab.only_clipped(&suspect.tensors),
            _ => lab.only(&suspect.tensors),
        };
        suspect.record_alone(alone);
        let is_guilty = (is_damaged && alone.db < limit) || {
            let needed = if is_damaged { CLEAR_GAIN_DB } else { 2.0 * CLEAR_GAIN_DB };
            // What does far less damage alone than the whole is not its cause, however much its exact tensors gain.
            let could_be = suspect.kind == Kind::Overflow || alone.db < lab.whole.db + 2.0 * CLEAR_GAIN_DB;
            // An observer may clip what it has seen, by design.
            let is_by_design = suspect.kind == Kind::Saturation && lab.case.job.calibration.is_none() && !is_damaged;
            could_be
                && !is_by_design
                && lab.whole.db < limit + MARGIN_DB
                && gain(lab.whole.db, lab.without(&suspect.tensors).db) >= needed
        };
        if is_guilty && suspect.verdict == Verdict::Open {
            suspect.verdict = Verdict::Guilty;
        }
    }
}

/// The tensors of the suspects that are errors, except one.
fn guilty_tensors(suspects: &[Suspect], except: Option<usize>) -> HashSet<String> {
    let guilty = suspects.iter().enumerate().filter(|(index, suspect)| suspect.is_error() && Some(*index) != except);
    guilty.flat_map(|(_, suspect)| suspect.tensors.iter().cloned()).collect()
}

/// What the chip refuses and what stays in float, as findings.
pub fn refusals(lowered: &Lowered, target: Target) -> Vec<Ranked> {
    let suspects = symptoms::unsupported(lowered, &lowered.graph()).into_iter();
    suspects.map(|suspect| suspect.into_finding(&target.to_string())).collect()
}
