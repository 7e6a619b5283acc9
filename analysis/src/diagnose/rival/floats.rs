//! What a narrow float type, or a lost guard, does to a node of a second artifact or a dump.

use driftscope_graph::{DType, Op};

use super::inquiry::Inquiry;
use crate::diagnose::difference::{Step, is_narrow};
use crate::diagnose::encodings::keep_in_float;
use crate::diagnose::overflows::OVERFLOWED_DB;
use crate::diagnose::suspect::{Nodes, Suspect, describe, grouped};
use crate::figure;
use crate::lockstep::Row;
use crate::report::Kind;

/// An error this small is rounding, and no wrong operator or constant.
pub const ROUNDED_DB: f64 = 40.0;
/// About the least value that fp16 holds.
const BELOW_FP16: f64 = 1e-7;

impl Inquiry<'_> {
    /// The narrow float type that the candidate computes this node in.
    fn narrow_float(&self) -> Option<DType> {
        let own =
            |(_, node): (_, &driftscope_graph::Node)| if let Op::RoundTo(dtype) = node.op { dtype } else { node.dtype };
        let dumped = self.rival.float_type.filter(|_| self.node.program.is_none());
        self.node.nodes().map(own).find(|dtype| is_narrow(*dtype)).or(dumped)
    }

    pub fn float_trouble(&self) -> Option<Suspect> {
        let (stats, what, narrow) = (&self.node.row.local, &self.what, self.narrow_float());
        let (largest, is_spoiled) =
            (stats.baseline.magnitude(), stats.candidate.nonfinite() > stats.baseline.nonfinite());
        let is_right_unrounded = self.node.program.is_some() && self.forms.is_some() && !self.is_wrong_anyway();
        let is_rounding = (stats.sqnr_db() > ROUNDED_DB && self.trial.is_some()) || is_right_unrounded;
        let (kind, summary) = match narrow {
            _ if is_spoiled => {
                let summary = format!(
                    "{what} gives NaN or infinity in the candidate, from inputs for which the baseline's result is finite. A guard or a wider type was lost in the conversion, as when a softmax meets a row that is wholly masked."
                );
                return Some(
                    self.suspect(Kind::Nonfinite, summary, "Compute this node as the baseline does.")
                        .with("nonfinite", stats.candidate.nonfinite()),
                );
            }
            Some(dtype)
                if stats.zeroed > 0
                    && (is_rounding || largest < BELOW_FP16)
                    && self.map.must_not_be_zero(self.node.pair.baseline) =>
            {
                (
                    Kind::Underflow,
                    format!(
                        "{what} gives {} zeros in {dtype}, for values that are too small for it. They go into a divisor, a root or a logarithm.",
                        stats.zeroed
                    ),
                )
            }
            Some(dtype) if is_rounding => (
                Kind::Precision,
                format!(
                    "{what} reaches {}, where {dtype} rounds by up to {}. What is computed from it depends on finer differences than that.",
                    figure(largest),
                    figure(stats.max_abs)
                ),
            ),
            _ => return None,
        };
        Some(self.in_float32(kind, vec![self.origin.clone()], summary).with_figure("largest", largest))
    }

    fn in_float32(&self, kind: Kind, nodes: Nodes, summary: String) -> Suspect {
        let mut suspect = Suspect::new(kind, nodes, summary);
        suspect.tensors.insert(self.origin.id);
        let lift = keep_in_float(self.map, &suspect.tensors);
        suspect.tensors = self.map.with_readers(&suspect.tensors);
        suspect.remedy(lift)
    }

    /// The node's result, or else a tensor on the way to it that the candidate's type cannot hold.
    pub fn float_overflow(&self) -> Option<Suspect> {
        let (dtype, stats) = (self.narrow_float()?, &self.node.row.local);
        let inner = self.forms.iter().filter(|_| self.node.program.is_some());
        let steps = inner.flat_map(|forms| &forms.written.baseline.steps);
        // A dump that holds larger values was not computed in that type.
        let is_beyond = |row: &Row| row.accumulated.candidate.magnitude() > dtype.max_value();
        (self.node.program.is_some() || !self.map.rows().any(is_beyond)).then_some(())?;
        let reals =
            steps.filter(|step| !step.is_fixed && step.value.dtype().is_float() && !self.map.holds_mask(step.source));
        let magnitude = |step: &Step| step.value.values::<f64>().iter().fold(0.0, |most, value| value.abs().max(most));
        let is_lost =
            !self.map.holds_mask(self.node.pair.baseline) || stats.candidate.nonfinite() > stats.baseline.nonfinite();
        let mut all = is_lost
            .then(|| (self.origin, stats.baseline.magnitude()))
            .into_iter()
            .chain(reals.map(|step| (&self.map.graph[step.source].origin, magnitude(step))));
        let (origin, largest) =
            all.find(|(_, largest)| *largest > dtype.max_value() && stats.sqnr_db() < OVERFLOWED_DB)?;
        let summary = format!(
            "{} reaches {}, and {dtype} ends at {}. Such values are lost, and what is computed from them is wrong.",
            describe(origin),
            figure(largest),
            figure(dtype.max_value())
        );
        // What is too large because its operand was is the same overflow.
        let is_large = |row: &Row| {
            row.accumulated.baseline.magnitude() > dtype.max_value() && !self.map.holds_mask(row.pair.baseline)
        };
        let first = self.map.trace(self.node.pair.baseline, is_large);
        let carried =
            self.map.rows().filter(|row| is_large(row) && self.map.trace(row.pair.baseline, is_large) == first);
        let nodes = [origin].into_iter().chain(carried.map(|row| self.map.origin(row))).cloned();
        Some(
            self.in_float32(
                Kind::Overflow,
                grouped(nodes, |own| own.id).into_iter().map(|mut same| same.remove(0)).collect(),
                summary,
            )
            .with_figure("largest", largest),
        )
    }
}
