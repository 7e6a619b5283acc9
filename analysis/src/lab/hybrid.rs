//! Runs some of the aligned nodes as the candidate does, and the rest as the baseline does.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use driftscope_graph::op::{Binary, Compare};
use driftscope_graph::{DType, NodeSet, Op, Origin, Tensor, ValueId};
use driftscope_measures::judgement::compare_output;
use driftscope_reference::{Program, Run, compute};

use super::alteration::altered;
use super::experiment::Patch;
use super::{Arithmetic, Attempt, Candidate, Experiment, Failure, Measured, Runner, Subject};
use crate::Result;
use crate::align::{Pair, real};
use crate::baseline::Baseline;

const FLOAT32_ROUNDING_DB: f64 = 100.0;

/// An aligned tensor, which stands for the nodes between it and the aligned tensors before it.
#[derive(Clone)]
pub struct Member {
    pub pair: Pair,
    pub candidate_name: String,
}

/// Indices of members.
pub type Members = BTreeSet<usize>;

pub struct Hybrid<'a> {
    pub baseline: &'a Baseline,
    pub candidate: Candidate<'a>,
    /// In the candidate's order.
    pub members: Vec<Member>,
    by_candidate: HashMap<ValueId, usize>,
    /// Those that are judged.
    pub outputs: Vec<ValueId>,
}

/// `own + (dumped - recomputed)`, or the dumped value itself where that is no number or nothing has changed.
fn with_error_of(own: &Tensor, [recomputed, dumped]: &[Tensor; 2]) -> Option<Tensor> {
    let apply = |op: Op, operands: &[&Tensor]| {
        compute(&op, &operands.iter().copied().cloned().collect::<Vec<_>>()).ok().map(|(result, _)| result)
    };
    let [own, recomputed, reals] = [own, recomputed, dumped].map(|tensor| tensor.cast(DType::F32));
    if !dumped.dtype().is_float() {
        return Some(dumped.clone());
    }
    // After a fault the values may be huge, and their rounding would pass for an error in the right ones.
    let stats = compare_output(&recomputed, &reals);
    if stats.sqnr_db() > FLOAT32_ROUNDING_DB && stats.candidate.nonfinite() == stats.baseline.nonfinite() {
        return Some(own);
    }
    let sum = apply(Op::Binary(Binary::Add), &[&apply(Op::Binary(Binary::Sub), &[&own, &recomputed])?, &reals])?;
    let is_same = |a: &Tensor, b: &Tensor| apply(Op::Compare(Compare::Equal), &[a, b]);
    // Where the inputs in the dump are NaN already, the node has no error of its own.
    let known = apply(Op::Where, &[&is_same(&reals, &recomputed)?, &own, &sum])?;
    apply(Op::Where, &[&is_same(&recomputed, &recomputed)?, &known, &own])
}

impl<'a> Hybrid<'a> {
    pub fn new(measured: Measured<'a>) -> Self {
        let Measured { baseline, candidate, measurement, .. } = measured;
        let rows = measurement.rows.iter();
        let mut members: Vec<Member> =
            rows.map(|row| Member { pair: row.pair.clone(), candidate_name: row.candidate_name.clone() }).collect();
        match candidate {
            Candidate::Graph(program, alignment) => {
                let aligned: HashSet<ValueId> = members.iter().map(|member| member.pair.candidate).collect();
                for (_, pair) in alignment.outputs.iter().filter(|(_, pair)| !aligned.contains(&pair.candidate)) {
                    let candidate_name = program.graph()[pair.candidate].label().to_owned();
                    members.push(Member { pair: pair.clone(), candidate_name });
                }
                members.retain(|member| !baseline.is_weight(&member.pair, program));
                members.sort_by_key(|member| member.pair.candidate);
            }
            Candidate::Dump(replay) => members.retain(|member| replay.tensors.contains_key(&member.pair.baseline)),
        }
        Self::of_members(baseline, candidate, members, measured.outputs().iter().map(|output| output.value).collect())
    }

    fn of_members(
        baseline: &'a Baseline,
        candidate: Candidate<'a>,
        members: Vec<Member>,
        outputs: Vec<ValueId>,
    ) -> Self {
        let by_candidate = members.iter().enumerate().map(|(index, member)| (member.pair.candidate, index)).collect();
        Self { baseline, candidate, members, by_candidate, outputs }
    }

    pub fn origin(&self, member: usize) -> &'a Arc<Origin> {
        &self.baseline.graph()[self.members[member].pair.baseline].origin
    }

    /// The members that run as the candidate.
    pub fn chosen(&self, experiment: &Experiment) -> Members {
        (0..self.members.len()).filter(|&member| !experiment.is_exact(self.origin(member).id)).collect()
    }

    /// The members whose tensors these nodes of the baseline make, or else go into first.
    pub fn standing_for(&self, nodes: &NodeSet) -> Members {
        let graph = self.baseline.graph();
        let aligned: HashSet<ValueId> = self.members.iter().map(|member| member.pair.baseline).collect();
        let mut is_reached = Vec::with_capacity(graph.len());
        for (_, node) in graph.nodes() {
            let follows = |input: &ValueId| is_reached[input.index()] && !aligned.contains(input);
            is_reached.push(nodes.contains(node.origin.id) || node.inputs.iter().any(follows));
        }
        (0..self.members.len()).filter(|&member| is_reached[self.members[member].pair.baseline.index()]).collect()
    }

    pub fn member_at(&self, candidate: ValueId) -> Option<usize> {
        self.by_candidate.get(&candidate).copied()
    }

    /// The candidate's nodes that the chosen members stand for, in order, and the other members that those read.
    pub fn region(&self, chosen: &Members) -> (Vec<ValueId>, Members) {
        let graph = match self.candidate {
            Candidate::Graph(program, _) => program.graph(),
            Candidate::Dump(_) => self.baseline.graph(),
        };
        let mut pending: Vec<ValueId> = chosen.iter().map(|&index| self.members[index].pair.candidate).collect();
        let (mut inside, mut border): (HashSet<ValueId>, _) = (pending.iter().copied().collect(), Members::new());
        while let Some(value) = pending.pop() {
            for &input in &graph[value].inputs {
                match self.member_at(input) {
                    Some(member) => border.extend((!chosen.contains(&member)).then_some(member)),
                    None => pending.extend(inside.insert(input).then_some(input)),
                }
            }
        }
        let mut inside = Vec::from_iter(inside);
        inside.sort_unstable();
        (inside, border)
    }

    /// The baseline's reals as the candidate holds them at a member.
    pub fn substitute(&self, member: usize, reals: &Tensor, run: &mut Run) -> Result<Option<Tensor>> {
        let (Candidate::Graph(program, _), pair) = (&self.candidate, &self.members[member].pair) else {
            return Ok(None);
        };
        let node = &program.graph()[pair.candidate];
        let shape = match node.shape() {
            Some(shape) => shape,
            None if pair.found == crate::report::Found::Lowering => reals.shape().to_vec(),
            None => run.evaluate(pair.candidate)?.shape().to_vec(),
        };
        Ok(pair.substitute(reals, &shape, node.dtype))
    }

    /// Takes the baseline's run up to the last chosen member. `see` gets each watched member's reals as they pass.
    pub fn mix(
        &self,
        inputs: &[Tensor],
        chosen: &Members,
        watched: &Members,
        see: &mut dyn FnMut(usize, &Tensor),
    ) -> Result<Run<'a>> {
        let (graph, mut own) = (self.baseline.graph(), Run::new(&self.baseline.program, inputs));
        let (mut other, border) = match self.candidate {
            Candidate::Graph(program, alignment) => {
                (Some(Run::new(program, &alignment.feed.apply(inputs))), self.region(chosen).1)
            }
            Candidate::Dump(_) => (None, Members::new()),
        };
        let due: Members = [chosen, &border, watched].into_iter().flatten().copied().collect();
        for &index in &due {
            let pair = &self.members[index].pair;
            own.watch(pair.baseline);
            for run in other.iter_mut() {
                run.watch(pair.candidate);
            }
        }
        for index in due {
            let pair = &self.members[index].pair;
            let mut take = || Result::Ok(real(graph, pair.baseline, own.evaluate(pair.baseline)?));
            let reals = match (&self.candidate, &mut other, chosen.contains(&index)) {
                (Candidate::Dump(replay), _, true) => {
                    let right = take()?;
                    with_error_of(&right, &replay.tensors[&pair.baseline]).unwrap_or(right)
                }
                (_, Some(run), true) => {
                    let shape =
                        graph[pair.baseline].shape().map_or_else(|| Result::Ok(take()?.shape().to_vec()), Ok)?;
                    pair.comparable(run.take(pair.candidate)?, &shape)
                }
                (_, Some(run), _) if border.contains(&index) => {
                    let right = take()?;
                    if let Some(held) = self.substitute(index, &right, run)? {
                        run.replace(pair.candidate, held);
                    }
                    right
                }
                _ => take()?,
            };
            if watched.contains(&index) {
                see(index, &reals);
            }
            if chosen.contains(&index) {
                own.replace(pair.baseline, self.baseline.encoded(pair.baseline, reals));
            }
            own.take(pair.baseline)?;
        }
        Ok(own)
    }

    fn judged_outputs(&self, inputs: &[Tensor], experiment: &Experiment) -> Attempt<Vec<Tensor>> {
        let mut run = self.mix(inputs, &self.chosen(experiment), &Members::new(), &mut |_, _| {})?;
        if let Some(Patch(value, reals)) = &experiment.patch {
            run.replace(*value, self.baseline.encoded(*value, reals.clone()));
        }
        self.outputs.iter().map(|&output| Ok(real(self.baseline.graph(), output, run.evaluate(output)?))).collect()
    }

    pub(super) fn runner(&self, experiment: Experiment, tokens: Option<usize>) -> Attempt<Runner<'_>> {
        // Another tool's graph computes in one way, and no recipe changes it.
        let is_as_written = matches!(experiment.arithmetic, Arithmetic::Own | Arithmetic::Simulated);
        if !is_as_written || !experiment.edits.is_empty() || tokens.is_some() {
            return Err(Failure::Inexpressible);
        }
        if experiment.alterations.is_empty() {
            return Ok(Box::new(move |inputs| self.judged_outputs(inputs, &experiment)));
        }
        let Candidate::Graph(file, alignment) = self.candidate else { return Err(Failure::Inexpressible) };
        let aligned: Vec<ValueId> = self.members.iter().map(|member| member.pair.candidate).collect();
        let (graph, moved) = altered(file.graph(), &experiment.alterations, &aligned);
        let mut members = self.members.clone();
        for (Member { pair, .. }, value) in members.iter_mut().zip(moved) {
            pair.candidate = value;
            pair.encoding = graph[value].encoding.clone().or(pair.encoding.take());
        }
        let program = Program::new(graph);
        Ok(Box::new(move |inputs| {
            let candidate = Candidate::Graph(&program, alignment);
            Hybrid::of_members(self.baseline, candidate, members.clone(), self.outputs.clone())
                .judged_outputs(inputs, &experiment)
        }))
    }
}

impl Subject for Hybrid<'_> {
    fn set_up<'a>(&'a self, experiment: &'a Experiment, tokens: Option<usize>) -> Attempt<Runner<'a>> {
        self.runner(experiment.clone(), tokens)
    }
}
