//! One node of a second artifact or a dump that is wrong given right inputs, and the line of questions that says why.

use std::sync::Arc;

use driftscope_graph::{DType, Op, Origin, Tensor};
use driftscope_measures::judgement::compare_output;

use super::Rival;
use super::examination::Examination;
use crate::diagnose::difference::{self, Cause, Rounded, Sides, alike_rounded, as_converted};
use crate::diagnose::map::Map;
use crate::diagnose::suspect::{Action, Remedy, Suspect, describe, ids};
use crate::diagnose::{CLEAR_GAIN_DB, GRAVE_LOSS_DB, encodings};
use crate::lab::{Experiment, Lab, Members};
use crate::report::Kind;
use crate::{Number, figure};

/// Sides that agree to less than this with all rounding left out differ, however much the rounding costs.
const DIFFERENT_DB: f64 = 30.0;

/// Both sides' nodes: as they are written, and with the baseline's folded and its constants rounded as the candidate's.
pub struct Forms<'a> {
    pub written: Sides<'a>,
    pub converted: Sides<'a>,
    pub rounded: Vec<Rounded<'a>>,
}

pub struct Inquiry<'a> {
    pub rival: &'a Rival<'a>,
    pub map: &'a Map<'a>,
    pub node: &'a Examination<'a>,
    pub origin: &'a Arc<Origin>,
    pub what: String,
    /// `None` if there are too many nodes to hold.
    pub forms: Option<Forms<'a>>,
    /// The lab, and the margin that the node leaves alone, if experiments are run.
    pub trial: Option<(&'a Lab<'a>, f64)>,
}

impl<'a> Inquiry<'a> {
    pub fn new(rival: &'a Rival, map: &'a Map, node: &'a Examination, trial: Option<(&'a Lab<'a>, f64)>) -> Self {
        let origin = &map.graph[node.pair.baseline].origin;
        let forms = node.sides(rival.floor_db(map)).map(|written| {
            let (converted, rounded) = alike_rounded(&as_converted(&written));
            Forms { written, converted, rounded }
        });
        Self { rival, map, node, origin, what: describe(origin), forms, trial }
    }

    pub fn suspect(&self, kind: Kind, summary: String, advice: &str) -> Suspect {
        Suspect::new(kind, vec![self.origin.clone()], summary).remedy(Remedy::advice(advice))
    }

    /// Whether these reals in place of the baseline's do about as much damage as the whole node.
    pub fn suffices(&self, reals: &Tensor) -> bool {
        match self.trial {
            Some((lab, alone)) => lab
                .margin_on_first(&Experiment::patched(self.node.pair.baseline, reals))
                .is_some_and(|margin| margin < (alone + CLEAR_GAIN_DB).max(0.0)),
            None => {
                compare_output(&self.node.expected, reals).sqnr_db() < self.node.row.local.sqnr_db() + GRAVE_LOSS_DB
            }
        }
    }

    /// Whether the candidate's nodes are as wrong with their rounding left out.
    pub fn is_wrong_anyway(&self) -> bool {
        self.forms.as_ref().is_some_and(|own| own.converted.db < self.node.row.local.sqnr_db() + GRAVE_LOSS_DB)
    }

    fn integer_overflow(&self) -> Option<Suspect> {
        let overflows = self.node.program?.overflows();
        let is_known = self.rival.measured.baseline.program.overflows().contains_key(&self.node.pair.baseline);
        let (value, overflow) =
            self.node.region.iter().find_map(|value| Some((*value, overflows.get(value)?))).filter(|_| !is_known)?;
        let summary = format!(
            "{} reaches {} in the candidate's `{}`, which has only {} bits for it. The result wraps around or is undefined in {} elements.",
            self.what,
            figure(overflow.magnitude),
            self.node.graph()[value].label(),
            overflow.bits,
            overflow.count
        );
        let suspect = self.suspect(Kind::Overflow, summary, "Compute this node in a wider type, as the baseline does.");
        Some(suspect.with_figure("largest", overflow.magnitude).with("bits", overflow.bits))
    }

    pub fn difference(&self) -> Option<Suspect> {
        let Forms { written, converted, .. } = self.forms.as_ref()?;
        (self.is_wrong_anyway() || converted.db < DIFFERENT_DB).then_some(())?;
        let cause = difference::find(written, converted).filter(|cause| self.rival.may_have(&cause.difference))?;
        let Cause {
            difference,
            kind,
            origin,
            repeats,
            candidate_node,
            place,
            mut summary,
            advice,
            alterations,
            explained_db,
            constant_db,
            permutation,
            ..
        } = cause;
        let stats = &self.node.row.local;
        let is_spoiled = stats.candidate.nonfinite() > stats.baseline.nonfinite();
        summary += &match explained_db {
            _ if is_spoiled => format!(" That gives NaN or infinity at {}.", self.what),
            _ => format!(
                " Given the same inputs, the two sides agree to only {:.1} dB at {}.",
                stats.sqnr_db(),
                self.what
            ),
        };
        let reader = (origin.id != self.origin.id).then_some(&self.origin.name);
        let action = if alterations.is_empty() { Action::AsBaseline } else { Action::Alter(alterations) };
        let mut suspect =
            Suspect::new(if is_spoiled { Kind::Nonfinite } else { kind }, [vec![origin], repeats].concat(), summary)
                .remedy(Remedy::new(advice, action))
                .with("explained_db", explained_db.map(Number))
                .with("constant", (kind == Kind::WeightMismatch).then_some(&difference.name))
                .with("weight_sqnr_db", constant_db.map(Number))
                .with("permutation", permutation)
                .with("reader", reader);
        // All that reads the wrong value is wrong by it, and by nothing else.
        let hybrid = self.node.hybrid;
        let reads =
            |&member: &usize| place.is_some_and(|place| hybrid.region(&Members::from([member])).0.contains(&place));
        suspect.tensors = ids((0..hybrid.members.len()).filter(reads).map(|member| hybrid.origin(member)));
        (suspect.difference, suspect.candidate_node) = (Some(difference), candidate_node);
        Some(suspect)
    }

    /// What is left to say when nothing else fits.
    pub fn unexplained(&self) -> Suspect {
        let (node, what, local) = (self.node, &self.what, self.node.row.local.sqnr_db());
        let inherent = self.rival.inherent.contains_key(&node.pair.baseline);
        let is_inherent = inherent && self.map.row(node.pair.baseline).is_some_and(|row| !self.rival.is_mismatch(row));
        let is_lowered = node.nodes().any(|(_, own)| matches!(own.op, Op::Rescale(_) | Op::Table(_) | Op::IntNorm(_)));
        if is_inherent || (is_lowered && self.rival.lowering.is_some()) {
            return encodings::arithmetic(self.map, vec![self.origin.clone()]);
        }
        let steps = node.pair.encoding.as_ref().map(|encoding| node.row.local.largest_error() / encoding.scale());
        let detail = match steps.filter(|_| inherent) {
            Some(steps) => format!(" It is off by up to {} steps, which a right lowering is not.", figure(steps)),
            None if node.program.is_some()
                && self.rival.float_type != Some(DType::F32)
                && self.is_wrong_anyway()
                && !is_lowered =>
            {
                " They agree no better with the candidate's rounding left out.".to_owned()
            }
            None => String::new(),
        };
        let summary = format!(
            "Given the same inputs, {what} and the candidate's `{}` agree to only {local:.1} dB.{detail} This is unexplained: no other attribute, operator, order, scale or constant that was tried gives the candidate's values.",
            node.row.candidate_name
        );
        let advice =
            "Compare this node, its constants and the nodes before it that are not aligned with the baseline's.";
        self.suspect(Kind::OpMismatch, summary, advice).with("max_abs_steps", steps.map(Number))
    }

    pub fn explanation(&self) -> Suspect {
        let questions = [
            Self::integer_overflow,
            Self::disagreement,
            Self::clipped_bias,
            Self::float_overflow,
            Self::dynamic_encoding,
            Self::difference,
            Self::float_trouble,
            Self::activation_encoding,
            Self::coarse_constants,
        ];
        self.concluded(questions.iter().find_map(|question| question(self)))
    }

    pub fn concluded(&self, found: Option<Suspect>) -> Suspect {
        let mut suspect = found.unwrap_or_else(|| self.unexplained());
        suspect.candidate_node.get_or_insert_with(|| self.node.row.candidate_name.clone());
        // Several of the baseline's tensors may be one of the candidate's, in other shapes.
        let hybrid = self.node.hybrid;
        let is_same = |&member: &usize| hybrid.members[member].pair.candidate == self.node.pair.candidate;
        suspect.tensors.extend((0..hybrid.members.len()).filter(is_same).map(|member| hybrid.origin(member).id));
        suspect.with_figure("local_sqnr_db", self.node.row.local.sqnr_db())
    }
}
