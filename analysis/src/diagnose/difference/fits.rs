//! The trials that fit something to the values: a number, an encoding, a pattern, or a tensor that is not shown.

use driftscope_graph::op::Binary;
use driftscope_graph::{Class, Op, Tensor};

use super::patterns::{Shape, patterns, preparations, reorderings};
use super::region::{apply, computes_on_codes};
use super::sides::EXACT_DB;
use super::trials::{Idea, Search, Trial};
use super::variants::{around, knobs};
use crate::figure;
use crate::lab::Operand;
use crate::report::Side;

/// What a fit with much freedom must reach.
const LOOSE_DB: f64 = 70.0;
const SECANT_STEPS: usize = 6;

impl Search<'_, '_> {
    /// Finds the value of a number by the secant method, from the best of some starts.
    fn tune(&mut self, starts: &[f64], make: &dyn Fn(f64) -> Trial) {
        let measure = |search: &Self, value: f64| Some((value, search.run(&make(value))?));
        let mut points: Vec<_> = starts.iter().filter_map(|&start| measure(self, start)).collect();
        let (tame, goal) = (self.sides.taming(), self.sides.goal(make(1.0).side).values::<f32>());
        for _ in 0..=SECANT_STEPS {
            points.sort_by(|a, b| b.1.1.total_cmp(&a.1.1));
            points.dedup_by(|a, b| a.1.1 == b.1.1);
            let [(best, (result, db)), (second, (beside, _)), ..] = &points[..] else { break };
            let (mut along, mut length) = (0.0, 0.0);
            for ((&own, &beside), &goal) in result.values::<f32>().iter().zip(&*beside.values::<f32>()).zip(&*goal) {
                let slope = tame(beside) - tame(own);
                (along, length) = (along + slope * (tame(goal) - tame(own)), length + slope * slope);
            }
            let next = Some(best + (second - best) * along / length).filter(|next| next.is_finite() && *db < EXACT_DB);
            match next.and_then(|next| measure(self, next)) {
                Some(point) if point.1.1 > points[1].1.1 => points.push(point),
                _ => break,
            }
        }
        if let Some((value, (_, db))) = points.into_iter().max_by(|a, b| a.1.1.total_cmp(&b.1.1)) {
            self.consider(make(value), db);
        }
    }

    pub(super) fn numbers(&mut self) {
        for (side, region, at) in self.baseline_first() {
            let plain = Trial::of(self.sides, side, at, Idea::Changed(None));
            let values = plain.operand_values(region);
            // The candidate's own numbers are fitted only where the baseline has none like them.
            if side == Side::Candidate && !computes_on_codes(&plain.op) {
                continue;
            }
            for knob in knobs(&plain.op, &values) {
                self.tune(&knob.starts, &|value| Trial { op: (knob.set)(value), ..plain.clone() });
            }
            let step = &region.steps[at];
            let has_alpha = region.origin(at).class == Class::Torch && !region.is_part(at);
            if has_alpha && matches!(step.op, Op::Binary(Binary::Add | Binary::Sub)) && values[1].len() > 1 {
                let scaled = |by: f64| apply(&Op::Binary(Binary::Mul), &[values[1].clone(), Tensor::scalar(by as f32)]);
                self.tune(&around(1.0), &|by| Trial {
                    idea: Idea::Setting("alpha", [1.0, by].map(figure)),
                    ..plain.clone().with_operand(1, scaled(by).unwrap_or(values[1].clone()))
                });
            }
            let is_number = |&(position, own): &(usize, &Tensor)| {
                let is_read = match region.is_bookkeeping(at) {
                    true => region.steps[step.inputs[position]].inputs.is_empty(),
                    false => step.value.len() > 1 && !region.is_bookkeeping(region.maker(step.inputs[position])),
                };
                own.len() == 1 && own.dtype().is_float() && is_read
            };
            for (position, own) in values.iter().enumerate().filter(is_number) {
                let changed = |value: f64| Tensor::new(own.shape(), vec![value]).cast(own.dtype());
                self.tune(&around(own.values::<f64>()[0]), &|value| {
                    plain.clone().with_operand(position, changed(value))
                });
            }
        }
    }

    /// A dump does not say how its runtime read the baseline's codes.
    pub(super) fn decodings(&mut self) {
        let region = &self.sides.baseline;
        for (at, step) in region.steps.iter().enumerate().rev().filter(|_| self.sides.is_opaque) {
            let Op::Dequantize(own) = &region.graph[step.source].op else { continue };
            let (scale, zero_point) = (own.scale(), f64::from(own.zero_point(0)));
            let trial = |op: Binary, by: f64, idea: Idea| {
                let operands = vec![Operand::Value(at), Operand::Constant(Tensor::scalar(by as f32))];
                Trial { side: Side::Baseline, at, op: Op::Binary(op), operands, idea }
            };
            self.tune(&around(1.0), &|by| {
                trial(Binary::Mul, by, Idea::Decoded("scale", [scale, scale * by].map(figure)))
            });
            if own.is_per_tensor() {
                self.tune(&[0.0, -8.0, 8.0], &|by| {
                    let codes = [zero_point, zero_point + by.round()].map(|code| code.to_string());
                    trial(Binary::Sub, by.round() * scale, Idea::Decoded("zero_point", codes))
                });
            }
        }
    }

    pub(super) fn fitted(&mut self) {
        let (sides, at) = (self.sides, self.sides.baseline.last());
        for pattern in patterns(&sides.expected, &sides.got) {
            let (db, idea) =
                (sides.agreement(&pattern.values, &sides.got), Idea::Follows(pattern.shape, pattern.words));
            if (!pattern.is_loose || db >= LOOSE_DB) && (self.is_wanted)(&idea) {
                self.consider(Trial::giving(at, pattern.values, idea), db);
            }
            if self.is_done() {
                break;
            }
        }
    }

    /// Guesses for tensors that the candidate does not show: its inputs, its constants, and repeated heads.
    pub(super) fn hidden(&mut self) {
        let region = &self.sides.baseline;
        let is_input = |at: &usize| region.origin(*at).class == Class::Input && region.steps[*at].inputs.is_empty();
        let inputs = Vec::from_iter((0..region.last()).filter(is_input));
        for &at in inputs.iter().filter(|&&at| region.steps[at].value.dtype().is_float()) {
            for (words, value) in preparations(&region.steps[at].value) {
                self.attempt(Trial::giving(at, value, Idea::Follows(Shape::Affine, words)));
            }
        }
        for at in region.operators().filter(|&at| matches!(region.steps[at].op, Op::Expand)) {
            let (own, source) = (&region.steps[at].value, &region.steps[region.steps[at].inputs[0]].value);
            let repeated = (1..own.rank()).find(|&axis| source.shape().get(axis) == Some(&1) && own.shape()[axis] > 1);
            let Some(axis) = repeated else { continue };
            let mut order = Vec::from_iter(0..own.rank());
            order.swap(axis - 1, axis);
            let words = format!("tiled {} times, and not each repeated in place", own.shape()[axis]);
            if let Ok(value) = own.permuted(&order) {
                self.attempt(Trial::giving(at, value, Idea::Follows(Shape::Reordered, words)));
            }
        }
        for at in inputs.into_iter().chain(region.constants()) {
            let value = &region.steps[at].value;
            for (words, value) in reorderings(value).take_while(|_| value.dtype().is_float()) {
                if self.is_done() {
                    return;
                }
                self.attempt(Trial::giving(at, value, Idea::Follows(Shape::Reordered, words)));
            }
        }
    }
}
