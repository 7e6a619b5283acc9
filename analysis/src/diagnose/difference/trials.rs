//! Tries changes on either side, the plainest first, until one gives the other side's result.

use std::collections::BTreeSet;

use driftscope_graph::op::{Binary, Conv, Slide};
use driftscope_graph::{DType, Op, Tensor};

use super::patterns::Shape;
use super::region::{Region, apply};
use super::sides::{EXACT_DB, EXPLAINED_DB, Sides};
use super::variants::{PAD_MODES, neighbours};
use super::words::{attributes, operator};
use crate::lab::Operand;
use crate::report::Side;

/// A later explanation must fit this much better to displace a plainer one.
const PLAINER_DB: f64 = 3.0;
/// Constants of up to so many elements are an operator's arguments.
const ARGUMENT_LENGTH: usize = 16;

#[derive(Clone)]
pub enum Idea {
    /// The step's value is that of an earlier one.
    Skipped,
    /// Another operator, or other arguments: those of the other side's step, if it has them from one.
    Changed(Option<usize>),
    Swapped,
    /// An optional operand, or a step inside a node, is left out.
    Without(String),
    Twice,
    /// A setting that our operator has no place for, with the step's own value and the one that is tried.
    Setting(&'static str, [String; 2]),
    /// Codes are read with another scale or zero point: which, and both values.
    Decoded(&'static str, [String; 2]),
    /// The step's value follows a pattern, which has these words.
    Follows(Shape, String),
}

#[derive(Clone)]
pub struct Trial {
    pub side: Side,
    pub at: usize,
    pub op: Op,
    pub operands: Vec<Operand<usize>>,
    pub idea: Idea,
}

impl Trial {
    pub fn operand_values(&self, region: &Region) -> Vec<Tensor> {
        let value = |operand: &Operand<usize>| match operand {
            Operand::Value(at) => region.steps[*at].value.clone(),
            Operand::Constant(tensor) => tensor.clone(),
        };
        self.operands.iter().map(value).collect()
    }

    /// The step as it is, to be changed.
    pub fn of(sides: &Sides, side: Side, at: usize, idea: Idea) -> Self {
        let step = &sides.region(side).steps[at];
        Self {
            side,
            at,
            op: step.op.clone(),
            operands: step.inputs.iter().copied().map(Operand::Value).collect(),
            idea,
        }
    }

    pub(super) fn giving(at: usize, value: Tensor, idea: Idea) -> Self {
        Self { side: Side::Baseline, at, op: Op::Identity, operands: vec![Operand::Constant(value)], idea }
    }

    pub(super) fn with_operand(mut self, position: usize, tensor: Tensor) -> Self {
        self.operands[position] = Operand::Constant(tensor);
        self
    }
}

/// How much of an operator a change replaces.
#[derive(Clone, Copy, PartialEq)]
enum Reach {
    OneAttribute,
    Attributes,
    Operator,
}

pub(super) struct Search<'s, 'a> {
    pub sides: &'s Sides<'a>,
    pub is_wanted: &'s dyn Fn(&Idea) -> bool,
    bar: f64,
    best: Option<(Trial, f64)>,
}

fn is_argument(region: &Region, at: usize) -> bool {
    let step = &region.steps[at];
    step.value.len() == 1 || (step.value.dtype() == DType::I64 && step.value.len() <= ARGUMENT_LENGTH)
}

impl<'s, 'a> Search<'s, 'a> {
    pub(super) fn is_done(&self) -> bool {
        self.best.as_ref().is_some_and(|(_, db)| *db >= EXACT_DB) || !self.sides.can_go_on()
    }

    /// The result, and how well it agrees with the other side's.
    pub(super) fn run(&self, trial: &Trial) -> Option<(Tensor, f64)> {
        (!self.is_done() && (self.is_wanted)(&trial.idea)).then_some(())?;
        let region = self.sides.region(trial.side);
        let (own, value) = (&region.steps[trial.at].value, apply(&trial.op, &trial.operand_values(region))?);
        let is_alike = value.len() == own.len() && value.dtype().is_float() == own.dtype().is_float();
        let value = value.reshaped(own.shape()).ok().filter(|_| is_alike)?.cast(own.dtype());
        // A setting under which a step does nothing is better told as the lack of it.
        let operand = region.steps[trial.at].inputs.first().map(|&first| &region.steps[first].value);
        let is_idle = || operand.is_some_and(|own| own.shape() == value.shape() && own.bytes() == value.bytes());
        (!(matches!(trial.idea, Idea::Changed(_)) && matches!(trial.op, Op::Flip(_)) && is_idle())).then_some(())?;
        let result = self.sides.result_with(trial.side, [(trial.at, value)].into())?;
        let db = self.sides.agreement(&result, self.sides.goal(trial.side));
        Some((result, db))
    }

    pub(super) fn consider(&mut self, trial: Trial, db: f64) {
        // A pattern has the freedom to fit some of the rounding too.
        let lead = if matches!(trial.idea, Idea::Follows(..)) { EXPLAINED_DB } else { PLAINER_DB };
        let needed =
            |(best, db): &(Trial, f64)| db + if matches!(best.idea, Idea::Follows(..)) { PLAINER_DB } else { lead };
        if db >= self.best.as_ref().map_or(self.bar, needed) {
            self.best = Some((trial, db));
        }
    }

    pub(super) fn attempt(&mut self, trial: Trial) {
        if let Some((_, db)) = self.run(&trial) {
            self.consider(trial, db);
        }
    }

    /// The operators of the sides that have any, each from its last.
    fn operators(&self, order: [Side; 2]) -> Vec<(Side, &'s Region<'a>, usize)> {
        let sides = self.sides;
        let of = |side: Side| sides.region(side).operators().map(move |at| (side, sides.region(side), at));
        order.into_iter().flat_map(of).collect()
    }

    pub(super) fn baseline_first(&self) -> Vec<(Side, &'s Region<'a>, usize)> {
        self.operators([Side::Baseline, Side::Candidate])
    }

    /// Gives each operator the settings of each of the other side's. A hit on the candidate is the better proof.
    fn transplants(&mut self, wanted: Reach) {
        for (side, region, at) in self.operators([Side::Candidate, Side::Baseline]) {
            let (step, theirs) = (&region.steps[at], self.sides.region(side.other()));
            for from in theirs.operators() {
                let model = &theirs.steps[from];
                let is_kin = std::mem::discriminant(&model.op) == std::mem::discriminant(&step.op);
                if !is_kin || model.inputs.len() < step.inputs.len().min(2) || model.is_fixed != step.is_fixed {
                    continue;
                }
                let mut trial =
                    Trial { op: model.op.clone(), ..Trial::of(self.sides, side, at, Idea::Changed(Some(from))) };
                let mut is_changed = format!("{:?}", model.op) != format!("{:?}", step.op);
                for (position, (&own, &argument)) in step.inputs.iter().zip(&model.inputs).enumerate() {
                    let value = &theirs.steps[argument].value;
                    let is_other = region.steps[own].value.values::<f64>() != value.values::<f64>();
                    if is_argument(region, own) && is_argument(theirs, argument) && is_other {
                        (trial, is_changed) = (trial.with_operand(position, value.clone()), true);
                    }
                }
                let plain = Trial::of(self.sides, side, at, Idea::Swapped).operand_values(region);
                let both =
                    attributes(&step.op, &plain).into_iter().zip(attributes(&trial.op, &trial.operand_values(region)));
                let reach = match both.filter(|(a, b)| !a.is_like(b)).count() {
                    _ if operator(&model.op) != operator(&step.op) => Reach::Operator,
                    0 | 1 => Reach::OneAttribute,
                    _ => Reach::Attributes,
                };
                if is_changed && reach == wanted {
                    self.attempt(trial);
                }
            }
        }
    }

    /// With as many nodes on each side, one in place of another is plainer than one more.
    fn replacements_and_skips(&mut self) {
        if self.sides.baseline.nodes().len() == self.sides.candidate.nodes().len() {
            self.transplants(Reach::Operator);
            self.skips();
        } else {
            self.skips();
            self.transplants(Reach::Operator);
        }
    }

    /// Leaves out whole nodes of either artifact, first those that leave it as many as the other has, or else the fewest.
    fn skips(&mut self) {
        let mut all = Vec::new();
        for (side, region, at) in self.baseline_first() {
            if region.is_inside(at) || region.only_reshapes(at) {
                continue;
            }
            let (step, ancestors) = (&region.steps[at], region.ancestors(at));
            let before = Vec::from_iter(region.operators().filter(|&own| own <= at && ancestors[own]));
            let theirs = self.sides.region(side.other()).operators().count();
            let surplus = if self.sides.is_opaque { 0 } else { region.operators().count().saturating_sub(theirs) };
            let earlier = BTreeSet::from_iter(before.iter().flat_map(|&own| region.steps[own].inputs.clone()));
            for to in earlier.into_iter().rev() {
                let is_alike =
                    region.steps[to].is_fixed == step.is_fixed && region.steps[to].value.len() == step.value.len();
                if is_alike && region.origin(region.maker(to)).id != region.origin(at).id {
                    let kept = region.ancestors(to);
                    let skipped = before.iter().filter(|&&own| kept.get(own) != Some(&true)).count();
                    let operands = vec![Operand::Value(to)];
                    all.push((
                        skipped.abs_diff(surplus),
                        Trial { side, at, op: Op::Identity, operands, idea: Idea::Skipped },
                    ));
                }
            }
        }
        all.sort_by_key(|(misfit, _)| *misfit);
        for (_, trial) in all {
            self.attempt(trial);
        }
    }

    /// Guesses for the candidate's operators only where the baseline has the like, or has one spelled out.
    fn neighbours(&mut self) {
        for (side, region, at) in self.operators([Side::Candidate, Side::Baseline]) {
            let is_same = |other: &Region, own: usize| operator(&other.steps[own].op) == operator(&region.steps[at].op);
            let (other, nodes) = (self.sides.region(side.other()), region.nodes().len());
            let is_there = other.operators().any(|own| is_same(other, own));
            // An operator that the other side has fused with its neighbour has no settings there.
            let is_fused =
                nodes > 1 && other.nodes().len() < nodes && !self.sides.is_opaque && !self.sides.is_lowered();
            let is_spelled_out = nodes == 1 && other.nodes().len() > 1;
            if region.is_bookkeeping(at) || !is_there && (is_fused || (side == Side::Candidate && !is_spelled_out)) {
                continue;
            }
            let plain = Trial::of(self.sides, side, at, Idea::Changed(None));
            for op in neighbours(&plain.op, &plain.operand_values(region)) {
                if side == Side::Baseline || operator(&op) == operator(&plain.op) {
                    self.attempt(Trial { op, ..plain.clone() });
                }
            }
            if let (Op::Pad(_), Some(amounts)) = (&plain.op, plain.operand_values(region).get(1)) {
                let pairs = amounts.values::<i64>();
                let each: [fn(i64, i64) -> [i64; 2]; 3] = [|a, b| [b, a], |a, b| [0, a + b], |a, b| [a + b, 0]];
                for moved in each {
                    let amounts = pairs.as_chunks::<2>().0.iter().flat_map(|&[a, b]| moved(a, b)).collect();
                    self.attempt(plain.clone().with_operand(1, Tensor::vector(amounts)));
                }
            }
        }
    }

    /// Swaps two operands, or leaves out one that is optional.
    fn operands(&mut self) {
        for (side, region, at) in self.operators([Side::Candidate, Side::Baseline]) {
            let (plain, count) = (Trial::of(self.sides, side, at, Idea::Swapped), region.steps[at].inputs.len());
            let (swapped, optional): (_, &[&str]) = match &plain.op {
                Op::Binary(Binary::Add | Binary::Mul) => (0..0, &[]),
                Op::Binary(_) | Op::Compare(_) | Op::MatMul | Op::Concat { .. } => (0..count.min(4), &[]),
                Op::Where => (1..3, &[]),
                Op::Attention { .. } => (0..3, &["", "", "", "mask"]),
                Op::Linear | Op::Conv(_) => (0..0, &["", "", "bias"]),
                Op::Norm(_) => (1..count, &["", "weight", "bias"]),
                _ => (0..0, &[]),
            };
            for (first, second) in swapped.clone().flat_map(|a| (a + 1..swapped.end).map(move |b| (a, b))) {
                let mut trial = plain.clone();
                trial.operands.swap(first, second);
                self.attempt(trial);
            }
            if matches!(plain.op, Op::Linear) && count == 3 {
                let (op, operands) = (Op::Binary(Binary::Add), [0, 2].map(|own| plain.operands[own].clone()).into());
                self.attempt(Trial { op, operands, idea: Idea::Without("matrix product".to_owned()), ..plain.clone() });
            }
            for (kept, name) in optional.iter().enumerate().take(count).rev().filter(|(_, name)| !name.is_empty()) {
                let operands = plain.operands[..kept].to_vec();
                self.attempt(Trial { operands, idea: Idea::Without((*name).to_owned()), ..plain.clone() });
            }
        }
    }

    /// What no operator of the baseline has a setting for: other padding, and a node that is there twice.
    fn rebuilt(&mut self) {
        let region = &self.sides.baseline;
        for at in region.operators() {
            let (step, plain) = (&region.steps[at], Trial::of(self.sides, Side::Baseline, at, Idea::Twice));
            let values = plain.operand_values(region);
            for (position, &input) in step.inputs.iter().enumerate().filter(|_| !region.is_inside(at)) {
                if region.steps[input].is_fixed == step.is_fixed && values[position].shape() == step.value.shape() {
                    let same = (0..step.inputs.len()).filter(|&own| step.inputs[own] == input);
                    self.attempt(same.fold(plain.clone(), |trial, own| trial.with_operand(own, step.value.clone())));
                }
            }
            let Op::Conv(conv @ Conv { transposed: false, .. }) = &step.op else { continue };
            let amounts = [0; 4].into_iter().chain(conv.slides.iter().flat_map(|own| [own.before, own.after]));
            let operands = [values[0].clone(), Tensor::vector(amounts.collect()), Tensor::scalar(0f32)];
            let slides = conv.slides.iter().map(|&own| Slide { before: 0, after: 0, ..own }).collect();
            let unpadded = Trial { op: Op::Conv(Conv { slides, ..conv.clone() }), ..plain };
            for mode in PAD_MODES.into_iter().skip(1) {
                let Some(padded) = apply(&Op::Pad(mode), &operands) else { continue };
                let idea = Idea::Setting("padding_mode", ["zeros".to_owned(), format!("{mode:?}").to_lowercase()]);
                self.attempt(Trial { idea, ..unpadded.clone().with_operand(0, padded) });
            }
        }
    }

    /// A softmax over its axis and all after it, as ONNX had it before opset 13.
    fn flattened(&mut self) {
        for (side, region, at) in self.baseline_first() {
            let &Op::Softmax { axis, kind } = &region.steps[at].op else { continue };
            let scores = &region.steps[region.steps[at].inputs[0]].value;
            let row: usize = scores.shape()[axis..].iter().product();
            let Ok(rows) = scores.reshaped([scores.len() / row.max(1), row]) else { continue };
            let idea = Idea::Setting("axis", [axis.to_string(), format!("{axis} and all after it")]);
            let operands = vec![Operand::Constant(rows)];
            self.attempt(Trial { side, at, op: Op::Softmax { axis: 1, kind }, operands, idea });
        }
    }

    /// Leaves out one step of a node of the baseline that has several.
    fn parts(&mut self) {
        let region = &self.sides.baseline;
        for at in region.operators().filter(|&at| !region.steps[at].is_fixed && !region.is_bookkeeping(at)) {
            let (step, first) = (&region.steps[at], region.steps[at].inputs[0]);
            if region.is_part(at) && region.steps[first].value.shape() == step.value.shape() {
                let (operands, idea) = (vec![Operand::Value(first)], Idea::Without(operator(&step.op)));
                self.attempt(Trial { side: Side::Baseline, at, op: Op::Identity, operands, idea });
            }
        }
    }
}

/// The plainest change that makes one side give the other's result, and how well it does.
pub fn best_trial(sides: &Sides, is_wanted: &dyn Fn(&Idea) -> bool) -> Option<(Trial, f64)> {
    let mut search = Search { sides, is_wanted, bar: sides.bar(), best: None };
    let steps: [fn(&mut Search); 12] = [
        |search| search.transplants(Reach::OneAttribute),
        |search| search.replacements_and_skips(),
        |search| search.neighbours(),
        |search| search.transplants(Reach::Attributes),
        |search| search.operands(),
        |search| search.rebuilt(),
        |search| search.flattened(),
        |search| search.numbers(),
        |search| search.parts(),
        |search| search.decodings(),
        |search| search.fitted(),
        |search| search.hidden(),
    ];
    for step in steps {
        if !search.is_done() {
            step(&mut search);
        }
    }
    search.best
}
