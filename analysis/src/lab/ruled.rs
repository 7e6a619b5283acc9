//! Tries recipe rules on a second artifact.

use std::sync::Arc;

use driftscope_graph::{DType, Encoding, NodeSet, Op};
use driftscope_targets::{Change, Edit};

use super::{Alteration, Attempt, Candidate, Experiment, Failure, Hybrid, OnTarget, Runner, Subject, reencoded};

/// On a target, a rule changes how the artifact is lowered. A file that is quantized already is edited as a quantizer
/// would have written it: with nodes in float, or with 16 bits over the same range.
pub struct Ruled<'a> {
    pub hybrid: &'a Hybrid<'a>,
    pub lowering: Option<&'a OnTarget<'a>>,
}

/// The same range in 16 bits.
fn widened(own: &Encoding) -> Arc<Encoding> {
    let (least, finer) = (i32::from(i16::MIN), 65535.0 / f64::from(own.max - own.min));
    let zero_point = least + (f64::from(own.zero_point(0) - own.min) * finer).round() as i32;
    Arc::new(Encoding::per_tensor(DType::I16, (least, i16::MAX.into()), own.scale() / finer, zero_point))
}

impl Ruled<'_> {
    /// The artifact's own nodes for these of the baseline.
    pub fn counterparts(&self, nodes: &NodeSet) -> NodeSet {
        let Candidate::Graph(program, _) = self.hybrid.candidate else { return NodeSet::default() };
        let region = self.hybrid.region(&self.hybrid.standing_for(nodes)).0.into_iter();
        region.filter(|&value| !program.is_fixed(value)).map(|value| program.graph()[value].origin.id).collect()
    }

    /// `None` if there are no such codes, or integer operators read them.
    fn with_wide_activations(&self, nodes: &NodeSet) -> Option<Vec<Alteration>> {
        let Candidate::Graph(program, _) = self.hybrid.candidate else { return None };
        let (graph, consumers, mut all) = (program.graph(), program.graph().consumers(), Vec::new());
        let (inside, border) = self.hybrid.region(&self.hybrid.standing_for(nodes));
        for value in
            inside.into_iter().chain(border.into_iter().map(|member| self.hybrid.members[member].pair.candidate))
        {
            let Op::Quantize(own) = &graph[value].op else { continue };
            if !program.is_fixed(value) && own.is_per_tensor() && own.bits() <= 8 {
                consumers[value.index()]
                    .iter()
                    .all(|&reader| matches!(graph[reader].op, Op::Dequantize(_)))
                    .then_some(())?;
                all.extend(reencoded(graph, value, &widened(own)));
            }
        }
        Some(all).filter(|all| !all.is_empty())
    }

    /// The experiment without its rules, and with what they would do to the file.
    fn on_file(&self, experiment: &Experiment) -> Option<Experiment> {
        let mut plain = experiment.clone();
        for edit in std::mem::take(&mut plain.edits) {
            let Edit::Rule { scope: Some(scope), change } = edit else { return None };
            plain = match change {
                Change::FLOAT => {
                    let members = self.hybrid.standing_for(&scope.nodes).into_iter();
                    plain.also_without(&members.map(|member| self.hybrid.origin(member).id).collect())
                }
                Change::WIDE_ACTIVATIONS => plain.altered(&self.with_wide_activations(&scope.nodes)?),
                _ => return None,
            };
        }
        Some(plain)
    }

    /// Whether these edits can be tried. What a dump was computed by is not known.
    pub fn can_take(&self, edits: &[Edit]) -> bool {
        match (self.lowering, self.hybrid.candidate) {
            (Some(lowering), _) => edits.iter().all(|edit| lowering.can_take(edit)),
            (_, Candidate::Graph(..)) => self.on_file(&Experiment::whole().edited(edits)).is_some(),
            (_, Candidate::Dump(_)) => false,
        }
    }
}

impl Subject for Ruled<'_> {
    fn set_up<'a>(&'a self, experiment: &'a Experiment, tokens: Option<usize>) -> Attempt<Runner<'a>> {
        let hybrid = self.hybrid;
        let (Some(lowering), Candidate::Graph(_, alignment), false) =
            (self.lowering, hybrid.candidate, experiment.edits.is_empty())
        else {
            return hybrid.runner(self.on_file(experiment).ok_or(Failure::Inexpressible)?, tokens);
        };
        if tokens.is_some() || !experiment.alterations.is_empty() || !self.can_take(&experiment.edits) {
            return Err(Failure::Inexpressible);
        }
        let origins = (0..hybrid.members.len()).map(|member| hybrid.origin(member).id);
        let exact = self.counterparts(&origins.filter(|&node| experiment.is_exact(node)).collect());
        let graph = OnTarget::graph(&*lowering.lowered_with(&experiment.edits)?, &Experiment::without(&exact));
        let (before, program) = (lowering.lowered.graph(), driftscope_reference::Program::new(graph));
        // Each output keeps its place among the results.
        let place = |&output: &driftscope_graph::ValueId| {
            let (_, pair) = alignment.outputs.iter().find(|(_, pair)| pair.baseline == output)?;
            Some((before.results().position(|result| result == pair.candidate)?, pair))
        };
        let places: Vec<_> = hybrid.outputs.iter().map(place).collect::<Option<_>>().ok_or(Failure::Inexpressible)?;
        Ok(Box::new(move |inputs| {
            let results = super::reals(&program, &alignment.feed.apply(inputs))?;
            let laid = |&(at, pair): &(usize, &crate::align::Pair)| {
                let shape = hybrid.baseline.graph()[pair.baseline].shape().unwrap_or(results[at].shape().to_vec());
                pair.layout.apply(&results[at], &shape).unwrap_or(results[at].clone())
            };
            Ok(places.iter().map(laid).collect())
        }))
    }
}
