//! A difference that has been found, in words, with the edit that undoes it.

use std::sync::Arc;

use driftscope_graph::{Class, Op, Origin, ValueId};

use super::constants;
use super::patterns::Shape;
use super::region::{Region, apply, passes_on};
use super::sides::Sides;
use super::trials::{Idea, Trial};
use super::words::{Attribute, attributes, call, operator, setting_of_number, stated_difference};
use crate::diagnose::suspect::describe;
use crate::figure;
use crate::lab::{Alteration, Operand};
use crate::report::{Difference, Kind, Side, What};

const NONE: &str = "none";

pub struct Cause {
    pub difference: Difference,
    pub kind: Kind,
    /// The baseline's node.
    pub origin: Arc<Origin>,
    /// More of its nodes, of which the same is true.
    pub repeats: Vec<Arc<Origin>>,
    /// `None` where the candidate has no node of its own for it.
    pub candidate_node: Option<String>,
    /// The candidate's first value that is wrong by it.
    pub place: Option<ValueId>,
    pub summary: String,
    pub advice: String,
    /// Empty where the candidate is mended by giving it the baseline's nodes.
    pub alterations: Vec<Alteration>,
    /// How well the two sides agree once the change is made.
    pub explained_db: Option<f64>,
    /// How well a constant agrees with the baseline's.
    pub constant_db: Option<f64>,
    /// The order of axes in which the candidate has the baseline's values, if that is all.
    pub permutation: Option<Vec<usize>>,
    /// The operator of a node that the candidate has too many.
    pub extra: Option<String>,
}

impl Cause {
    /// At the last operator of each side.
    pub fn new(sides: &Sides, kind: Kind, difference: Difference, [summary, advice]: [String; 2]) -> Self {
        let theirs = sides.candidate.maker(sides.candidate.last());
        let is_own =
            !sides.is_opaque && (sides.candidate.steps[theirs].is_operator() || sides.candidate.end().is_fixed);
        Self {
            difference,
            kind,
            origin: sides.baseline.last_node().clone(),
            repeats: Vec::new(),
            candidate_node: is_own.then(|| sides.candidate.origin(theirs).name.clone()),
            place: is_own.then(|| sides.candidate.end().source),
            summary,
            advice,
            alterations: Vec::new(),
            explained_db: None,
            constant_db: sides.candidate.end().is_fixed.then_some(sides.db),
            permutation: sides.permutation(),
            extra: None,
        }
    }

    /// For an attribute that has the same name and words on both sides.
    pub fn of_attribute(sides: &Sides, nodes: [&Arc<Origin>; 2], difference: Difference) -> Self {
        let Difference { name, baseline, candidate, .. } = &difference;
        let theirs = if sides.is_opaque {
            "the candidate".to_owned()
        } else {
            format!("the candidate's {}", describe(nodes[1]))
        };
        let summary = format!("`{name}` is {baseline} in {}, and {candidate} in {theirs}.", describe(nodes[0]));
        let advice = format!("Set `{name}` to {baseline} in the candidate.");
        Self::new(sides, Kind::OpMismatch, difference, [summary, advice]).at(sides, nodes)
    }

    /// A node that is there twice is reported at the baseline's one, and not at what feeds that.
    pub fn at_original(self, baseline: &Region) -> Self {
        let nodes = baseline.steps.iter().rev().map(|step| &baseline.graph[step.source]);
        let mut plain = nodes.filter(|node| !matches!(node.op, Op::Binary(_)));
        let origin =
            plain.find(|node| Some(operator(&node.op)) == self.extra).map_or(&self.origin, |node| &node.origin);
        Self { origin: origin.clone(), ..self }
    }

    fn at(self, sides: &Sides, [origin, theirs]: [&Arc<Origin>; 2]) -> Self {
        let is_own = !sides.is_opaque && theirs.class.is_operator();
        Self { origin: origin.clone(), candidate_node: is_own.then(|| theirs.name.clone()), ..self }
    }
}

/// One trial that has explained the difference.
struct Telling<'s, 'a> {
    sides: &'s Sides<'a>,
    trial: &'s Trial,
    region: &'s Region<'a>,
    /// The baseline's node and the candidate's, as far as they are known.
    nodes: [&'a Arc<Origin>; 2],
}

impl Telling<'_, '_> {
    /// The baseline's and the candidate's, from what the changed side has and what the trial gives it.
    fn by_side<T>(&self, own: T, tried: T) -> [T; 2] {
        if self.trial.side == Side::Baseline { [own, tried] } else { [tried, own] }
    }

    fn cause(&self, kind: Kind, difference: Difference, summary: String, advice: impl Into<String>) -> Cause {
        Cause::new(self.sides, kind, difference, [summary, advice.into()]).at(self.sides, self.nodes)
    }

    fn is_reordering(&self) -> bool {
        let op = &self.region.steps[self.trial.at].op;
        matches!(op, Op::Permute(_) | Op::Flip(_) | Op::Reshape | Op::Concat { .. })
    }

    fn skipped(&self) -> Cause {
        let (origin, [Operand::Value(to), ..]) = (self.region.origin(self.trial.at), &self.trial.operands[..]) else {
            return self.without("operand");
        };
        let (after, before) = (self.region.ancestors(self.trial.at), self.region.ancestors(*to));
        let is_skipped = |&at: &usize| after.get(at) == Some(&true) && before.get(at) != Some(&true);
        let skipped: Vec<usize> = self.region.operators().filter(is_skipped).collect();
        let mut others: Vec<_> = skipped.iter().map(|&at| self.region.origin(at).id).collect();
        others.retain(|&id| id != origin.id);
        others.dedup();
        let more =
            if others.is_empty() { String::new() } else { format!(", with the {} node(s) before it", others.len()) };
        let moves = |&at: &usize| matches!(self.region.steps[at].op, Op::Permute(_) | Op::Reshape | Op::Flip(_));
        let kind = if skipped.iter().all(moves) { Kind::Layout } else { Kind::OpMismatch };
        let effect = if kind == Kind::Layout { " The values are the same, in another order of axes." } else { "" };
        // The other side may have the node, with a setting under which it does nothing.
        let other = self.sides.region(self.trial.side.other());
        let idle =
            (0..other.steps.len()).map(|at| other.origin(at)).find(|own| *own == origin && !self.sides.is_opaque);
        if let Some(nodes) = idle.map(|idle| self.by_side(origin, idle))
            && let Some((name, values)) = stated_difference(nodes[0], nodes[1])
        {
            return Cause {
                kind,
                ..Cause::of_attribute(self.sides, nodes, Difference::new(What::Attribute, name, values))
            };
        }
        let values = self.by_side(call(origin), NONE.to_owned());
        if self.trial.side == Side::Baseline {
            let summary = format!("The candidate lacks {}{more}.{effect}", describe(origin));
            let advice = format!("Put the {} back.", origin.short_op());
            // A dump shows the order of its elements, and not by which nodes they came to it.
            let what = if kind == Kind::Layout && self.sides.is_opaque { What::Order } else { What::MissingNode };
            let cause = self.cause(kind, Difference::new(what, origin.short_op(), values), summary, advice);
            return Cause { candidate_node: None, place: None, ..cause };
        }
        let summary =
            format!("The candidate has {}{more}, and the baseline has no such step.{effect}", describe(origin));
        let advice = format!("Take `{}` out.", origin.name);
        let cause = self.cause(kind, Difference::new(What::ExtraNode, origin.short_op(), values), summary, advice);
        let computing = skipped.iter().map(|&at| &self.region.steps[at].op).find(|op| !op.only_moves_data());
        Cause { extra: computing.map(operator), ..cause }
    }

    fn without(&self, name: &str) -> Cause {
        let (values, node) = (self.by_side(format!("a {name}"), NONE.to_owned()), describe(self.nodes[0]));
        let (what, summary, advice) = match self.trial.side {
            Side::Baseline => (What::MissingNode, format!("The candidate computes {node} without its {name}."), "back"),
            Side::Candidate => {
                (What::ExtraNode, format!("The candidate gives {node} a {name}, and the baseline none."), "away")
            }
        };
        let kind = if self.is_reordering() { Kind::Layout } else { Kind::OpMismatch };
        self.cause(kind, Difference::new(what, name, values), summary, format!("Put the {name} {advice}."))
    }

    fn other_operator(&self, ops: [&Op; 2], is_known: [bool; 2]) -> Cause {
        // A node of several steps is not what its one step is.
        let is_whole = |side: usize| {
            let region = [&self.sides.baseline, &self.sides.candidate][side];
            let computes = |&at: &usize| !matches!(region.steps[at].op, Op::Reshape | Op::Permute(_));
            region.operators().filter(computes).filter(|&at| region.origin(at).id == self.nodes[side].id).count() == 1
        };
        let named = |side: usize| match is_known[side] && is_whole(side) {
            true => self.nodes[side].short_op().to_owned(),
            false => operator(ops[side]),
        };
        let [own, theirs] = if named(0) == named(1) { ops.map(operator) } else { [named(0), named(1)] };
        let summary = format!("Where {} computes {own}, the candidate computes {theirs}.", describe(self.nodes[0]));
        let advice = format!("Compute {own} here.");
        self.cause(Kind::OpMismatch, Difference::new(What::Operator, own.clone(), [own, theirs]), summary, advice)
    }

    /// A side's value `is_known` if its graph has it, and not if that side only computes as with it.
    fn other_attributes(&self, differing: &[(Attribute, Attribute)], is_known: [bool; 2]) -> Cause {
        let classes = [self.nodes[0].class, self.nodes[usize::from(!self.sides.is_opaque)].class];
        let first = [&differing[0].0, &differing[0].1];
        let names = [0, 1].map(|side| first[side].name(classes[side]));
        let value = |side: usize| match is_known[side] {
            true => first[side].stated(self.nodes[side]),
            false => first[side].value(classes[side]).to_owned(),
        };
        let told = |side: usize| {
            let node = match side {
                0 => describe(self.nodes[0]),
                _ if self.sides.is_opaque => "the candidate".to_owned(),
                _ => format!("the candidate's {}", describe(self.nodes[1])),
            };
            let verb = if is_known[side] { "has" } else { "computes as with" };
            format!("{node} {verb} `{}` {}", names[side], value(side))
        };
        let wanted =
            differing.iter().map(|(own, _)| format!("`{}` to {}", own.name(classes[1]), own.value(classes[1])));
        let advice = format!("Set {} in the candidate.", wanted.collect::<Vec<_>>().join(" and "));
        // A flag means nothing under the other format's name.
        let is_plain = names[0] == names[1] || !value(0).starts_with(char::is_alphabetic);
        let own = if is_plain { value(0) } else { format!("{}={}", names[0], value(0)) };
        let (kind, what) = match first[0].is_of_encoding() {
            true => (Kind::EncodingMismatch, What::Encoding),
            false if self.is_reordering() => (Kind::Layout, What::Attribute),
            false => (Kind::OpMismatch, What::Attribute),
        };
        self.cause(
            kind,
            Difference::new(what, names[1], [own, value(1)]),
            format!("{}, and {}.", told(0), told(1)),
            advice,
        )
    }

    fn changed(&self, has_counterpart: bool) -> Cause {
        let (step, plain) =
            (&self.region.steps[self.trial.at], Trial::of(self.sides, self.trial.side, self.trial.at, Idea::Swapped));
        let ops = self.by_side(&step.op, &self.trial.op);
        let operands = self.by_side(&plain, self.trial).map(|trial| trial.operand_values(self.region));
        let is_known = self.by_side(true, has_counterpart);
        let is_clamp = |op: &Op| ["relu", "clamp"].contains(&operator(op).as_str());
        // A ReLU and a clamp are one operator in TOSA, and in a dump either may be meant.
        let are_one = ops.into_iter().all(is_clamp) && operator(ops[0]) == "clamp" && !has_counterpart;
        if operator(ops[0]) != operator(ops[1]) && !are_one {
            return self.other_operator(ops, is_known);
        }
        let both = attributes(ops[0], &operands[0]).into_iter().zip(attributes(ops[1], &operands[1]));
        let differing: Vec<_> = both.filter(|(own, theirs)| !own.is_like(theirs)).collect();
        if !differing.is_empty() {
            return self.other_attributes(&differing, is_known);
        }
        let numbers = operands
            .each_ref()
            .map(|all| Vec::from_iter(all.iter().map(|own| own.part::<f64>(0..own.len().min(1)).first().copied())));
        let position = (0..numbers[0].len()).find(|&at| operands[0][at].len() == 1 && numbers[0][at] != numbers[1][at]);
        let Some(position) = position else { return self.other_operator(ops, is_known) };
        let values = numbers.map(|own| figure(own[position].unwrap_or_default()));
        if let Some(name) = setting_of_number(self.nodes[0], ops[0], &values[0]).filter(|_| is_known[0]) {
            return Cause::of_attribute(self.sides, self.nodes, Difference::new(What::Attribute, name, values));
        }
        let is_size = self.trial.side == Side::Baseline && self.region.until(step.inputs[position]).is_of_sizes();
        let node = describe(self.nodes[0]);
        let (name, summary) = match is_size {
            true => (
                "size",
                format!(
                    "{node} takes {} from the size of its input, and the candidate has {} baked in.",
                    values[0], values[1]
                ),
            ),
            false => ("number", format!("{node} computes with {}, and the candidate with {}.", values[0], values[1])),
        };
        let advice = if is_size {
            "Export with this size dynamic.".to_owned()
        } else {
            format!("Make this number {}.", values[0])
        };
        self.cause(Kind::OpMismatch, Difference::new(What::Constant, name, values), summary, advice)
    }

    fn follows(&self, shape: Shape, words: &str) -> Cause {
        let (step, origin) = (&self.region.steps[self.trial.at], self.nodes[0]);
        let values = ["as computed".to_owned(), words.to_owned()];
        let kind = if shape == Shape::Reordered { Kind::Layout } else { Kind::OpMismatch };
        if step.is_fixed {
            return constants::following(self.sides, self.trial.at, Some((shape, words)));
        }
        if origin.class == Class::Input && (self.sides.is_opaque || self.trial.at < self.region.last()) {
            let has_colours =
                |axis: usize| step.value.shape()[axis] == 3 && words == format!("in reverse along axis {axis}");
            let hint = if (0..step.value.rank()).any(has_colours) { ", as BGR for RGB" } else { "" };
            let words = &format!("{words}{hint}")[..];
            let summary = format!("The candidate was fed the values of `{}` {words}.", origin.name);
            let difference = Difference::new(What::Input, &origin.name, ["as given", words]);
            let cause = self.cause(kind, difference, summary, "Prepare this input as for the baseline.");
            return Cause { candidate_node: self.sides.is_opaque.then(|| origin.name.clone()), ..cause };
        }
        // A transposition is to blame, and not the reshapes after it.
        let graph = self.region.graph;
        let keeps_order = |op: &Op| passes_on(op) || matches!(op, Op::Reshape | Op::Expand);
        let maker = graph.behind(step.source).map(|value| &graph[value]).find(|node| !keeps_order(&node.op));
        let is_clamp = maker.is_some_and(|node| operator(&node.op) == "clamp");
        let mover = maker.filter(|node| shape == Shape::Reordered && matches!(node.op, Op::Permute(_)));
        let origin = mover.map_or(origin, |node| &node.origin);
        let summary = format!("The candidate has the values of {} {words}.", describe(origin));
        let has_weights = self.region.constants().iter().any(|&at| self.region.steps[at].value.len() > 1);
        let is_coded = self.sides.is_lowered() || (self.sides.is_opaque && self.sides.encoding.is_some());
        let (kind, what, name, advice) = match shape {
            Shape::Reordered => (kind, What::Order, "elements", "Give this tensor the baseline's order."),
            Shape::Clamped if is_clamp => (kind, What::Attribute, "limits", "Give this clamp the baseline's limits."),
            Shape::Clamped => (kind, What::ExtraNode, "clamp", "Take the clamp out."),
            Shape::Affine if is_coded => {
                (Kind::EncodingMismatch, What::Encoding, "scale or zero point", "Read these codes as they are written.")
            }
            Shape::ShiftedChannels if has_weights => {
                (kind, What::Constant, "bias", "Give this node the baseline's bias.")
            }
            _ if has_weights => (kind, What::Constant, "weights", "Give this node the baseline's constants."),
            _ => (kind, What::ExtraNode, "scale or offset", "Take the scale or offset out."),
        };
        Cause { origin: origin.clone(), ..self.cause(kind, Difference::new(what, name, values), summary, advice) }
    }

    fn told(&self) -> Cause {
        let (node, op) = (describe(self.nodes[0]), self.nodes[0].short_op());
        match &self.trial.idea {
            Idea::Skipped => self.skipped(),
            Idea::Changed(from) => self.changed(from.is_some()),
            Idea::Without(name) => self.without(name),
            Idea::Follows(shape, words) => self.follows(*shape, words),
            Idea::Swapped => self.cause(
                if self.is_reordering() { Kind::Layout } else { Kind::OpMismatch },
                Difference::new(What::Order, "operands", ["in order", "two swapped"]),
                format!("The candidate hands {node} two of its operands the other way round."),
                "Swap them back.",
            ),
            Idea::Twice => self.cause(
                Kind::OpMismatch,
                Difference::new(What::ExtraNode, op, ["once", "twice"]),
                format!("The candidate computes {node} twice over."),
                format!("Take the second {op} out."),
            ),
            Idea::Decoded(name, [own, tried]) => {
                let reader = self.region.origin(self.trial.at);
                let summary = format!(
                    "{} reads its codes with {name} {own}, and the candidate as with {tried}.",
                    describe(reader)
                );
                let (difference, advice) = (
                    Difference::new(What::Encoding, *name, [own, tried]),
                    format!("Read these codes with {name} {own}."),
                );
                Cause { origin: reader.clone(), ..self.cause(Kind::EncodingMismatch, difference, summary, advice) }
            }
            Idea::Setting(name, [own, tried]) => Cause::of_attribute(
                self.sides,
                self.nodes,
                Difference::new(What::Attribute, *name, self.by_side(own, tried)),
            ),
        }
    }

    /// The trial as an edit of the candidate's graph, if the nodes after it can take its result as it is.
    fn alteration(&self) -> Option<Alteration> {
        let (steps, Trial { at, op, .. }) = (&self.region.steps, self.trial);
        let result = apply(op, &self.trial.operand_values(self.region))?;
        // Such a trial holds this sample's values.
        let is_for_all = !matches!(self.trial.idea, Idea::Setting(..) | Idea::Twice);
        (is_for_all && self.trial.side == Side::Candidate && result.shape() == steps[*at].value.shape())
            .then_some(())?;
        let operand = |operand: &Operand<usize>| match operand {
            Operand::Value(at) => Operand::Value(steps[*at].source),
            Operand::Constant(tensor) => Operand::Constant(tensor.clone()),
        };
        Some(Alteration::new(steps[*at].source, op.clone(), self.trial.operands.iter().map(operand).collect()))
    }
}

pub fn of_trial(sides: &Sides, trial: &Trial, db: f64) -> Cause {
    let region = sides.region(trial.side);
    let other = sides.region(trial.side.other());
    let is_kin = |&at: &usize| std::mem::discriminant(&other.steps[at].op) == std::mem::discriminant(&trial.op);
    let counterpart = match trial.idea {
        Idea::Changed(Some(from)) => other.origin(from),
        _ => other.operators().find(is_kin).map_or(other.last_node(), |at| other.origin(at)),
    };
    let mut telling = Telling { sides, trial, region, nodes: [counterpart; 2] };
    telling.nodes = telling.by_side(region.origin(region.maker(trial.at)), counterpart);
    let mut cause = Cause { explained_db: Some(db), ..telling.told() };
    if let Some(alteration) = telling.alteration() {
        (cause.alterations, cause.place) = (vec![alteration], Some(region.steps[trial.at].source));
    }
    cause
}
