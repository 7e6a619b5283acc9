//! Tries each error's remedies, and then all the chosen ones together.

use driftscope_graph::NodeSet;
use driftscope_measures::judgement::{Judgement, gain};
use driftscope_targets::Edit;

use super::suspect::{Action, Remedy, Suspect, Verdict, ruined_part};
use super::{CLEAR_GAIN_DB, Inquest, SAFE_MARGIN_DB};
use crate::Number;
use crate::lab::{Experiment, Lab};
use crate::report::{Alone, Fix, JointFix, Kind};

/// Within this of the limit every bit of margin is worth a dearer remedy.
const NEAR_LIMIT_DB: f64 = 1.0;
const SLIGHT_GAIN_DB: f64 = 0.2;
/// A remedy for noise lifts many nodes, so one that just passes is enough.
const ENOUGH_FOR_NOISE_DB: f64 = 0.75;

/// The setting in which one suspect's remedies are tried.
struct Setting<'a> {
    /// Those that were chosen for earlier errors. They are on both sides, so that none of their gain is credited anew.
    edits: &'a [Edit],
    /// The tensors of the other errors that have none.
    exact: NodeSet,
    /// No dearer remedy is tried once one reaches this margin.
    enough: f64,
    /// About the most that a remedy can reach.
    ceiling: f64,
}

impl Setting<'_> {
    fn before(&self) -> Experiment {
        Experiment::without(&self.exact).edited(self.edits)
    }

    fn helps(&self, suspect: &Suspect, before: f64, after: f64) -> bool {
        suspect.kind == Kind::Unsupported
            || gain(before, after) >= CLEAR_GAIN_DB
            || (suspect.verdict == Verdict::Certain && after >= self.enough)
            || (before < 0.0 && after >= 0.0)
    }
}

struct Choice<'r> {
    remedy: &'r Remedy,
    fix: Fix,
    edit: Option<Edit>,
    margin: f64,
}

impl Choice<'_> {
    /// Whether a dearer remedy is worth its price.
    fn yields_to(&self, own: f64, dearer: f64) -> bool {
        gain(own, dearer) >= if self.margin.abs() < NEAR_LIMIT_DB { SLIGHT_GAIN_DB } else { CLEAR_GAIN_DB / 2.0 }
    }
}

impl Inquest<'_> {
    /// `None` if the remedy cannot be tried, or the chip would refuse more nodes with it.
    fn with_remedy(&self, suspect: &Suspect, remedy: &Remedy, setting: &Setting) -> Option<Experiment> {
        let after = match &remedy.action {
            Action::AsBaseline => {
                return Some(Experiment::without(&(&setting.exact | &suspect.tensors)).edited(setting.edits));
            }
            Action::Alter(alterations) => return Some(setting.before().altered(alterations)),
            _ => setting.before().edited([&self.examiner.edit(self.job.graph, remedy)?]),
        };
        let lifted = usize::from(suspect.kind == Kind::Unsupported);
        (self.examiner.refused_nodes(&after.edits)? + lifted <= self.examiner.refused_nodes(&[])?).then_some(after)
    }

    /// The first remedy that does enough, or else the best that clearly helps, with its edit if it has one. Estimates
    /// only say which are worth whole runs.
    fn verified(&self, lab: &Lab, suspect: &Suspect, setting: &Setting) -> Option<(Fix, Option<Edit>)> {
        let (mut best, mut best_estimate) = (None::<Choice>, f64::NEG_INFINITY);
        if !setting.helps(suspect, lab.estimate(&setting.before())?, setting.ceiling) {
            return None;
        }
        for remedy in &suspect.remedies {
            // An accelerator has no float, so a fix that stays on it and leaves the output sound is the better one.
            if remedy.lifts_nodes() && best.as_ref().is_some_and(|best| best.margin >= NEAR_LIMIT_DB) {
                break;
            }
            let Some(experiment) = self.with_remedy(suspect, remedy, setting) else { continue };
            let (edit, both) = (experiment.edits.get(setting.edits.len()).cloned(), [setting.before(), experiment]);
            let [Some(before), Some(estimate)] = lab.estimate_all(&both)[..] else { continue };
            let outdoes_cheaper =
                best.as_ref().map_or(estimate > best_estimate, |best| best.yields_to(best_estimate, estimate));
            if !setting.helps(suspect, before, estimate + lab.doubt())
                || !(outdoes_cheaper || estimate >= setting.enough)
            {
                continue;
            }
            best_estimate = estimate;
            let [Some(before), Some(after)] = lab.measure_all(&both)[..] else { continue };
            let is_enough = after.margin >= setting.enough;
            let is_better = is_enough || best.as_ref().is_none_or(|best| best.yields_to(best.margin, after.margin));
            if is_better && setting.helps(suspect, before.margin, after.margin) {
                let fix = Fix::tried(
                    remedy.as_fix(edit.as_ref()),
                    before,
                    lab.measure_like(&both[1], before).unwrap_or(after),
                );
                best = Some(Choice { remedy, fix, edit, margin: after.margin });
                if is_enough {
                    break;
                }
            }
        }
        let Choice { remedy, fix, edit, .. } = best?;
        let cost = edit.as_ref().and_then(|edit| {
            self.examiner.cost([setting.edits, &[setting.edits, std::slice::from_ref(edit)].concat()])
        });
        Some((Fix { alone: self.alone(lab, suspect, remedy, setting), cost, ..fix }, edit))
    }

    /// What a remedy gives with no other error mended, if the setting mends any.
    fn alone(&self, lab: &Lab, suspect: &Suspect, remedy: &Remedy, setting: &Setting) -> Option<Alone> {
        (setting.before() != Experiment::whole()).then_some(())?;
        let after =
            self.with_remedy(suspect, remedy, &Setting { edits: &[], exact: NodeSet::default(), ..*setting })?;
        let before = lab.measure(&Experiment::whole())?;
        let after = lab.measure_like(&after, before)?;
        let both = |before: Option<f64>, after: Option<f64>| Some([before?, after?].map(Number));
        Some(Alone {
            sqnr_db: [before.sqnr_db, after.sqnr_db].map(Number),
            agreement: both(before.agreement, after.agreement),
            slice_sqnr_db: ruined_part(before, after),
            kl: both(before.kl, after.kl),
        })
    }

    /// Gives a suspect its fix, and says whether that is verified.
    fn settle(&mut self, lab: &Lab, index: usize, setting: &Setting) -> bool {
        self.suspects[index].prefer_the_chip(self.job.no_float);
        let mut found = self.verified(lab, &self.suspects[index], setting);
        let stays = found.as_ref().is_some_and(|(_, edit)| edit.as_ref().is_none_or(|edit| !edit.lifts_nodes()));
        let is_of_ranges =
            [Kind::RangeCollapse, Kind::WeightPrecision, Kind::Noise].contains(&self.suspects[index].kind);
        // A transform is the fix of one cause only if it lessens that cause's own damage.
        let own = match &self.suspects[index] {
            Suspect { kind: Kind::Noise, .. } => setting.before(),
            Suspect { tensors, .. } => Experiment::only(tensors).edited(setting.edits),
        };
        if let Some(remedy) = (is_of_ranges && !stays).then(|| self.examiner.transforms(lab, &own)).flatten() {
            self.suspects[index].remedies.insert(0, remedy);
            found = self.verified(lab, &self.suspects[index], setting);
        }
        let (suspect, is_verified) = (&mut self.suspects[index], found.is_some());
        let (fix, edit) = found.unwrap_or_else(|| (suspect.failed_fix(), None));
        (suspect.fix, suspect.edit) = (Some(fix), edit);
        is_verified
    }

    /// The one rule for the whole model that mends the damage by itself, if there is one.
    fn broad_fix(&self, lab: &Lab) -> Option<(Fix, Edit)> {
        let transforms = || self.examiner.transforms(lab, &Experiment::whole());
        self.sufficient(lab, &self.examiner.broad_remedies()).or_else(|| self.sufficient(lab, &[transforms()?]))
    }

    fn sufficient(&self, lab: &Lab, remedies: &[Remedy]) -> Option<(Fix, Edit)> {
        let whole = Experiment::whole();
        let tried = |remedy: &Remedy| {
            let edit = self.examiner.edit(self.job.graph, remedy)?;
            let is_accepted =
                self.examiner.refused_nodes(std::slice::from_ref(&edit))? <= self.examiner.refused_nodes(&[])?;
            let margin = lab.estimate(&whole.clone().edited([&edit])).filter(|_| is_accepted)?;
            Some((margin, remedy.as_fix(Some(&edit)), edit))
        };
        let (margin, fix, edit) = remedies.iter().filter_map(tried).max_by(|a, b| a.0.total_cmp(&b.0))?;
        (margin + lab.doubt() >= 0.0).then_some(())?;
        let (before, experiment) = (lab.measure(&whole)?, whole.edited([&edit]));
        let after = lab
            .measure(&experiment)
            .filter(|after| !after.is_damaged() && gain(before.margin, after.margin) >= CLEAR_GAIN_DB)?;
        let cost = self.examiner.cost([&[], std::slice::from_ref(&edit)]);
        Some((Fix { cost, ..Fix::tried(fix, before, lab.measure_like(&experiment, before).unwrap_or(after)) }, edit))
    }

    /// Gives each error its fix. If `may_be_noise`, damage that those leave is one more error. Returns what the recipe
    /// rules among the fixes do together.
    pub(super) fn try_fixes(&mut self, lab: &Lab, may_be_noise: bool) -> Option<JointFix> {
        let ceiling = lab.measure(&Experiment::without(&self.guilty()))?;
        let enough = (ceiling.margin - CLEAR_GAIN_DB).max(ceiling.margin.min(0.0) - NEAR_LIMIT_DB).min(SAFE_MARGIN_DB);
        // A remedy takes in the tensors' readers too, and so may do better than making them exact.
        let reach = if may_be_noise { ceiling.margin + CLEAR_GAIN_DB / 2.0 } else { f64::INFINITY };
        let is_guilty = |suspect: &Suspect| suspect.verdict == Verdict::Guilty;
        let broad = (self.is_damaged && self.suspects.iter().any(is_guilty)).then(|| self.broad_fix(lab)).flatten();
        let (mut edits, mut mended) = (Vec::from_iter(broad.iter().map(|(_, edit)| edit.clone())), NodeSet::default());
        for index in Vec::from_iter((0..self.suspects.len()).filter(|&index| self.suspects[index].is_error())) {
            // What the chip refuses or a quantizer stops at is wrong whatever the output is.
            if let Some((fix, edit)) = broad.as_ref().filter(|_| self.suspects[index].verdict == Verdict::Guilty) {
                (self.suspects[index].fix, self.suspects[index].edit) = (Some(fix.clone()), Some(edit.clone()));
                mended.extend(self.suspects[index].tensors.iter());
                continue;
            }
            let exact = &(&self.guilty() - &self.suspects[index].tensors) - &mended;
            let is_verified = self.settle(lab, index, &Setting { edits: &edits, exact, enough, ceiling: reach });
            let suspect = &mut self.suspects[index];
            if let Some(edit) = &suspect.edit {
                mended.extend(suspect.tensors.iter());
                edits.push(edit.clone());
            } else if suspect.candidate_node.is_some() && ceiling.agreement.is_none() {
                suspect.note("sqnr_db_if_exact", Number(ceiling.sqnr_db));
            }
            // Where the output is passable, only a fix that helps proves that there was damage.
            if !is_verified && !self.is_damaged && suspect.verdict == Verdict::Guilty {
                suspect.verdict = Verdict::Open;
            }
        }
        let setting = Setting {
            edits: &edits,
            exact: &self.guilty() - &mended,
            enough: ENOUGH_FOR_NOISE_DB,
            ceiling: f64::INFINITY,
        };
        let is_noise = |rest: &Judgement| rest.is_damaged() || !self.has_cause();
        // That no node stands out is known only if the search could run all that it wanted to.
        if may_be_noise
            && lab.note().is_none()
            && let Some(rest) = lab.measure(&setting.before()).filter(is_noise)
        {
            let mut noise = self.noise(lab, rest);
            noise.remedies.splice(..0, self.examiner.broad_remedies());
            self.suspects.push(noise);
            self.settle(lab, self.suspects.len() - 1, &setting);
            edits.extend(self.suspects[self.suspects.len() - 1].edit.clone());
        }
        edits.retain(|edit| *edit != Edit::Recalibrate);
        let both = (!edits.is_empty()).then(|| [Experiment::whole(), Experiment::whole().edited(&edits)])?;
        let [Some(before), Some(after)] = lab.measure_all(&both)[..] else { return None };
        let (is_enough, after) = (!after.is_damaged(), lab.measure_like(&both[1], before)?);
        Some(JointFix {
            target: self.label.to_owned(),
            sqnr_db_before: Number(before.sqnr_db),
            sqnr_db_after: Number(after.sqnr_db),
            agreement: before.agreement.zip(after.agreement).map(|both| <[f64; 2]>::from(both).map(Number)),
            slice_sqnr_db: ruined_part(before, after),
            kl_before: before.kl.map(Number),
            kl_after: after.kl.map(Number),
            is_enough,
        })
    }
}
