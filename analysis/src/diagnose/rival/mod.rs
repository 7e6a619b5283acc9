//! Examines a second artifact or a dump, whose nodes may be wrong in any way.

mod codes;
mod examination;
mod excess;
mod floats;
mod inquiry;

use std::collections::HashMap;

use driftscope_graph::{DType, Graph, NodeSet, ValueId};
use driftscope_measures::judgement::{FLOAT32_PAIR_DB, Judgement};
use driftscope_measures::metrics::Stats;
use driftscope_reference::Program;
use driftscope_targets::Edit;

use self::examination::Examination;
use self::inquiry::Inquiry;
use super::contract::broken_baseline;
use super::map::Map;
use super::suspect::{Action, Nodes, Remedy, Suspect, grouped, ids, role};
use super::{Examiner, GRAVE_LOSS_DB, hazards, quantized_file};
use crate::Result;
use crate::job::Job;
use crate::lab::{Candidate, Experiment, Hybrid, Lab, Measured, Probe, Ruled, Subject};
use crate::lockstep::Row;
use crate::report::{Difference, Kind};

/// The most groups of mismatches that are explained although they do no damage.
const MOST_WARNINGS: usize = 4;
/// Two right lowerings differ by a tie's rounding, and by less than this many steps and decibels.
const LOWERINGS_DIFFER: (f64, f64) = (1.5, 6.0);
/// A right tensor in a dump is off by its own rounding and its operand's.
const DUMP_STEPS: f64 = 2.0;
/// A node of the same role has the same fault only if its local error is within this of the first's.
const REPEAT_DB: f64 = 20.0;

/// What two right sides reach at least: in float32, in narrow floats, and in codes.
const FLOORS_DB: (f64, f64, f64) = (70.0, 35.0, 25.0);
/// An encoding whose node is handed values this far off was calibrated on other values than the baseline's.
const MISLED_DB: f64 = 12.0;

pub struct Rival<'a> {
    pub job: &'a Job<'a>,
    pub measured: Measured<'a>,
    pub hybrid: &'a Hybrid<'a>,
    pub subject: Ruled<'a>,
    /// The narrowest of either side. `None` if one is quantized.
    pub float_type: Option<DType>,
    /// If the candidate is our lowering of a file: that file's graph, and how it differs from the baseline.
    pub lowering: Option<(&'a Graph, &'a [Difference])>,
    /// Local errors that a right lowering has too.
    pub inherent: HashMap<ValueId, Stats>,
}

impl Rival<'_> {
    /// Whether a row differs by more than a right conversion could, damage or not.
    fn is_mismatch(&self, row: &Row) -> bool {
        let (local, step) = (&row.local, row.pair.encoding.as_ref().map_or(0.0, |encoding| encoding.scale()));
        let is_poor = local.sqnr_db() < self.measured.limits.sqnr_db;
        match (self.inherent.get(&row.pair.baseline), self.float_type) {
            _ if self.measured.baseline.program.is_fixed(row.pair.baseline) => false,
            (Some(own), _) => {
                let (steps, decibels) = LOWERINGS_DIFFER;
                local.largest_error() > own.largest_error() + steps * step && local.sqnr_db() < own.sqnr_db() - decibels
            }
            (_, Some(DType::F32)) => local.sqnr_db() < FLOAT32_PAIR_DB,
            (_, Some(_)) => is_poor,
            // A dump's tensors are recomputed from its own inputs, so only their own rounding is expected.
            (_, None) => self.measured.program().is_none() && is_poor && local.largest_error() > DUMP_STEPS * step,
        }
    }

    /// `trial` is the lab, and the margin that the member leaves alone, if experiments are run.
    fn cause(&self, map: &Map, probe: &Probe, member: usize, trial: Option<(&Lab, f64)>) -> Result<Suspect> {
        let examination = Examination::new(self.hybrid, probe, member)?;
        let mut suspect = Inquiry::new(self, map, &examination, trial).explanation();
        let is_of_range =
            matches!(suspect.kind, Kind::Saturation | Kind::RangeCollapse) && suspect.difference.is_none();
        let sources = map.result(suspect.nodes[0].id).map(|value| map.sources(value)).unwrap_or_default();
        suspect.is_downstream = is_of_range && sources.iter().any(|row| row.accumulated.sqnr_db() < MISLED_DB);
        Ok(suspect)
    }

    /// What our own lowering changes is no difference between the two files.
    fn may_have(&self, found: &Difference) -> bool {
        self.lowering.is_none_or(|(_, known)| known.iter().any(|own| own.what == found.what))
    }

    /// The least agreement of two sides that compute the same, with all rounding left out that can be.
    fn floor_db(&self, map: &Map) -> f64 {
        let (in_float32, in_narrow_floats, in_codes) = FLOORS_DB;
        match self.float_type {
            None => in_codes,
            Some(DType::F32) => in_float32,
            Some(_) if self.measured.program().is_some() => in_narrow_floats,
            // A dump's other tensors show how finely it was computed.
            Some(_) => {
                let mut all = Vec::from_iter(map.rows().map(|row| row.local.sqnr_db()));
                all.sort_by(f64::total_cmp);
                all.get(all.len() / 4).map_or(0.0, |db| db - REPEAT_DB).clamp(in_narrow_floats, in_float32)
            }
        }
    }

    fn local_db(&self, map: &Map, member: usize) -> f64 {
        let pair = &self.hybrid.members[member].pair;
        // An output that the candidate makes by further nodes has no row, so its whole error stands in.
        let of_output = || map.outputs.iter().find(|output| output.value == pair.baseline).map(|output| &output.stats);
        let own = map.row(pair.baseline).filter(|row| row.pair.candidate == pair.candidate).map(|row| &row.local);
        // That has the errors of all nodes before it, so a node's own error counts for more.
        let standing_in = || of_output().map(|stats| stats.sqnr_db() + GRAVE_LOSS_DB);
        own.map(Stats::sqnr_db).or_else(standing_in).unwrap_or(f64::INFINITY)
    }
}

impl Examiner for Rival<'_> {
    fn subject(&self) -> &dyn Subject {
        &self.subject
    }

    fn edit(&self, baseline: &Graph, remedy: &Remedy) -> Option<Edit> {
        match (self.lowering, &remedy.action) {
            (Some((file, _)), Action::Cure(cure, nodes)) => {
                Remedy::new("", Action::Cure(*cure, self.subject.counterparts(nodes))).edit(file)
            }
            _ => remedy.edit(baseline),
        }
    }

    fn refused_nodes(&self, edits: &[Edit]) -> Option<usize> {
        self.subject.can_take(edits).then_some(())?;
        self.subject.lowering.map_or(Some(0), |lowering| lowering.refused_nodes(edits))
    }

    fn symptoms(&self, map: &Map) -> Result<Vec<Suspect>> {
        let program = self.measured.program();
        let mut all = Vec::from_iter(broken_baseline(map));
        all.extend(hazards::all(map, program, self.float_type.filter(|_| program.is_some()))?);
        all.extend(hazards::uncalibrated_inputs(map));
        if let Candidate::Graph(file, alignment) = self.measured.candidate {
            all.extend(quantized_file::unusable_scales(map.graph, file.graph()));
            if self.lowering.is_none() {
                all.extend(quantized_file::saturation_on_x86(self.job, self.measured, file, alignment)?);
            }
        }
        Ok(all.into_iter().map(Suspect::without_rules).collect())
    }

    /// Each aligned node by itself: that one is wrong says nothing of its like.
    fn groups(&self, exact: &NodeSet) -> Vec<Nodes> {
        let (origins, mut seen) =
            ((0..self.hybrid.members.len()).map(|member| self.hybrid.origin(member)), exact.clone());
        origins.filter(|origin| seen.insert(origin.id)).map(|origin| vec![origin.clone()]).collect()
    }

    fn explain(&self, lab: &Lab, map: &Map, nodes: Nodes, alone: Judgement, exact: &NodeSet) -> Result<Suspect> {
        let (hybrid, probe) = (self.hybrid, &lab.probes().each[0]);
        let own = hybrid.chosen(&Experiment::only(&ids(&nodes))).into_iter();
        let member = own.min_by(|&a, &b| self.local_db(map, a).total_cmp(&self.local_db(map, b))).unwrap_or(0);
        let mut suspect = self.cause(map, probe, member, Some((lab, alone.margin)))?;

        // Takes in the members of the same role that are as wrong, if they do damage too.
        let (wanted, least_db) = (role(&nodes[0]), self.local_db(map, member) + REPEAT_DB);
        let others = hybrid.chosen(&Experiment::without(&(exact | &suspect.tensors))).into_iter();
        let mut alike: Vec<usize> = others
            .filter(|&other| self.local_db(map, other) <= least_db && role(hybrid.origin(other)) == wanted)
            .collect();
        let only = |members: &[usize]| Experiment::only(&ids(members.iter().map(|&other| hybrid.origin(other))));
        if !alike.is_empty() && lab.estimate(&only(&alike)).is_none_or(|margin| margin >= 0.0) {
            alike.clear();
        }
        for (&other, margin) in alike.iter().zip(lab.estimate_all(&alike.chunks(1).map(only).collect::<Vec<_>>())) {
            let Some(margin) = margin.filter(|&margin| margin < GRAVE_LOSS_DB) else { continue };
            let repeat = self.cause(map, probe, other, Some((lab, margin)))?;
            if suspect.is_repeated_by(&repeat) {
                suspect.absorb(repeat);
            }
        }
        Ok(suspect)
    }

    fn explain_noise(&self, _: &Lab, _: &Map, noise: Suspect, _: &Nodes, _: Judgement) -> Suspect {
        noise.remedy(Remedy::advice(
            "Give the modules with the largest shares more bits, and look at what is not aligned.",
        ))
    }

    fn truth(&self) -> Option<&Program> {
        Some(&self.measured.baseline.program)
    }

    fn wrong_nodes(&self, map: &Map, known: &NodeSet) -> Result<Vec<Suspect>> {
        self.wrong_operators(map, known)
    }

    fn mismatches(&self, map: &Map, known: &NodeSet) -> Result<Vec<Suspect>> {
        let mut suspects = Vec::new();
        let rows = map.rows().filter(|row| self.is_mismatch(row) && !known.contains(map.origin(row).id));
        let groups = grouped(rows, |row| role(map.origin(row)));
        if groups.is_empty() {
            return Ok(suspects);
        }
        let probes = self.measured.worst_probes(self.job.inputs, &self.measured.baseline.program, 1)?;
        for rows in groups.into_iter().take(MOST_WARNINGS) {
            let Some(member) = self.hybrid.member_at(rows[0].pair.candidate) else { continue };
            let mut suspect = self.cause(map, &probes.each[0], member, None)?;
            suspect.nodes.extend(map.origins(&rows[1..]));
            suspects.push(suspect.ranked_at(rows[0].local.sqnr_db() - self.measured.limits.sqnr_db));
        }
        Ok(suspects)
    }
}
