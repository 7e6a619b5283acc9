//! Finds wrong operators that leave the output passable, by what the candidate's types and encodings cannot explain.

use std::collections::HashMap;

use driftscope_graph::{DType, NodeSet, Op, Origin, ValueId};
use driftscope_measures::judgement::{FLOAT32_PAIR_DB, Judgement};

use super::Rival;
use super::examination::Examination;
use super::inquiry::Inquiry;
use crate::Result;
use crate::diagnose::GRAVE_LOSS_DB;
use crate::diagnose::map::Map;
use crate::diagnose::suspect::{Suspect, Verdict, grouped, role};
use crate::lab::{Experiment, Lab, Members};
use crate::lockstep::Row;
use crate::report::Kind;

/// The most kinds of node that are recomputed.
const MOST_EXAMINED: usize = 12;
/// A right node in a narrow type may be this poor by itself, and a right layer with 8-bit weights the second.
const NARROW_NODE_DB: f64 = 45.0;
const NARROW_LAYER_DB: f64 = 30.0;
/// A right quantized node is off by its own rounding and its operand's.
const ROUNDED_STEPS: f64 = 2.0;
/// A node whose error is this far below the whole candidate's at the outputs hardly reaches them.
const NEGLIGIBLE_DB: f64 = 20.0;
/// Outputs that agree to this are the same, whatever the nodes before them do.
const SAME_OUTPUT_DB: f64 = 90.0;

impl Rival<'_> {
    /// The constants of a member's nodes that are held in codes or in a narrow float.
    fn narrow_constants(&self, member: usize) -> Vec<ValueId> {
        let Some(program) = self.measured.program() else { return Vec::new() };
        let graph = program.graph();
        let is_narrow = |&value: &ValueId| match &graph[value].op {
            Op::Dequantize(encoding) => encoding.bits() < i32::BITS,
            Op::Constant(tensor, _) => matches!(tensor.dtype(), DType::F16 | DType::BF16) && tensor.len() > 1,
            _ => false,
        };
        let region = self.hybrid.region(&Members::from([member])).0;
        region.into_iter().filter(|&value| program.is_fixed(value)).filter(is_narrow).collect()
    }

    fn is_poor(&self, row: &Row, member: usize, floor_db: f64) -> bool {
        let (db, step) = (row.local.sqnr_db(), row.pair.encoding.as_ref().map_or(0.0, |encoding| encoding.scale()));
        match self.float_type {
            _ if !db.is_finite() || row.local.largest_error() <= ROUNDED_STEPS * step => false,
            Some(DType::F32) => db < FLOAT32_PAIR_DB,
            Some(_) => db < NARROW_NODE_DB.max(floor_db.min(FLOAT32_PAIR_DB)),
            None => db < NARROW_LAYER_DB || (db < NARROW_NODE_DB && self.narrow_constants(member).is_empty()),
        }
    }

    /// Errors for the nodes, other than the `known`, that compute something else and whose error reaches an output.
    pub(super) fn wrong_operators(&self, map: &Map, known: &NodeSet) -> Result<Vec<Suspect>> {
        let baseline = &self.measured.baseline.program;
        let is_float32 = |(value, node): (ValueId, &driftscope_graph::Node)| {
            baseline.is_fixed(value) || !(node.encoding.is_some() || matches!(node.dtype, DType::F16 | DType::BF16))
        };
        let each = Judgement::of_each(map.outputs, self.measured.limits);
        if each.iter().all(|own| own.fidelity_db() > SAME_OUTPUT_DB) {
            return Ok(Vec::new());
        }
        // The baseline's own rounding, or what a dump does not show, would pass for the candidate's fault.
        let is_plain = self.measured.program().is_some() && map.graph.nodes().all(is_float32);
        let floor_db = self.floor_db(map);
        let members = map.rows().filter_map(|row| Some((row, self.hybrid.member_at(row.pair.candidate)?)));
        let is_own = |(row, member): &(&Row, usize)| self.hybrid.members[*member].pair.baseline == row.pair.baseline;
        let mut poor: Vec<(&Row, usize)> = members
            .filter(|own| is_own(own) && !known.contains(map.origin(own.0).id) && self.is_poor(own.0, own.1, floor_db))
            .filter(|(row, _)| !map.graph[row.pair.baseline].inputs.is_empty() && !map.holds_mask(row.pair.baseline))
            .collect();
        poor.sort_by(|a, b| a.0.local.sqnr_db().total_cmp(&b.0.local.sqnr_db()));
        // Repeats are in other layers. Two like nodes of one module may each be wrong in its own way.
        let mut seen = HashMap::<_, usize>::new();
        let mut turn = |origin: &Origin| {
            *seen.entry((role(origin), origin.module.clone())).and_modify(|count| *count += 1).or_default()
        };
        let turns: HashMap<usize, usize> = poor.iter().map(|(row, member)| (*member, turn(map.origin(row)))).collect();
        let mut groups = grouped(poor, |(row, member)| (role(map.origin(row)), turns[member]));
        groups.truncate(MOST_EXAMINED);
        if groups.is_empty() {
            return Ok(Vec::new());
        }
        let probes = self.measured.worst_probes(self.job.inputs, baseline, 1)?;
        let lab = Lab::new(self.hybrid, probes, self.measured.limits, self.job.progress);
        let (probe, firsts) = (&lab.probes().each[0], Vec::from_iter(groups.iter().map(|alike| alike[0].1)));
        let (right, mut suspects) = (Examination::right_values(self.hybrid, probe, &firsts)?, Vec::new());
        for (alike, member) in groups.iter().zip(firsts) {
            let node = Examination::given(self.hybrid, probe, member, &right)?;
            let inquiry = Inquiry::new(self, map, &node, None);
            let Some(forms) = inquiry.forms.as_ref().filter(|_| inquiry.is_wrong_anyway()) else { continue };
            // What rounds in ways that cannot be left out is wrong only if the fault is found.
            let is_unrounded = is_plain
                && !forms.converted.is_lowered()
                && self.narrow_constants(member).len() <= forms.rounded.len()
                && inquiry.dynamic_encoding().is_none();
            let found = inquiry.disagreement().or_else(|| inquiry.difference());
            if found.is_none() && !is_unrounded {
                continue;
            }
            let trials = [Experiment::patched(node.pair.baseline, &forms.converted.got), Experiment::whole()];
            let [Some(alone), Some(whole)] = &lab.measure_each_output(&trials)[..] else { continue };
            // What does more harm alone than the whole candidate does is undone by a later node.
            let shows = |(alone, whole): &(&Judgement, &Judgement)| {
                let (alone, whole) = (alone.fidelity_db(), whole.fidelity_db());
                whole < SAME_OUTPUT_DB && (whole - GRAVE_LOSS_DB..whole + NEGLIGIBLE_DB).contains(&alone)
            };
            let Some((&alone, _)) = alone.iter().zip(whole).find(shows) else { continue };
            let mut suspect = inquiry.concluded(found);
            let is_as_poor = |row: &&Row| row.local.sqnr_db() < alike[0].0.local.sqnr_db() + GRAVE_LOSS_DB;
            let repeats = alike[1..].iter().map(|(row, _)| *row).filter(is_as_poor).map(|row| map.origin(row).clone());
            suspect.absorb(Suspect::new(Kind::OpMismatch, repeats.collect(), String::new()));
            suspect.record_alone(alone);
            suspects.push(suspect.judged(Verdict::Certain));
        }
        Ok(suspects)
    }
}
