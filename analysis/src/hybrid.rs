//! Runs some of the aligned nodes as the candidate does, and the rest as the baseline does.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap, HashSet};

use driftscope_graph::op::{Binary, Compare};
use driftscope_graph::{DType, Op, Tensor, ValueId};
use driftscope_reference::{Program, Run, compute};

use crate::align::{Alignment, Pair, real};
use crate::dump::Replay;
use crate::lockstep::{Baseline, Measurement};
use crate::quality::{Limits, OutputRow, Quality};
use crate::{Progress, Result, SampleSource};

#[derive(Clone, Copy)]
pub enum Candidate<'a> {
    Graph(&'a Program, &'a Alignment),
    /// A dump cannot be run, so a node's error in the dump is added to the baseline's result.
    Dump(&'a Replay),
}

/// An aligned tensor, which stands for the nodes between it and the aligned tensors before it.
pub struct Member {
    pub pair: Pair,
    pub candidate_name: String,
}

/// Indices of members.
pub type Members = BTreeSet<usize>;

pub struct Probe {
    pub inputs: Vec<Tensor>,
    expected: Vec<Tensor>,
}

pub struct Hybrid<'a> {
    pub baseline: &'a Baseline,
    pub candidate: Candidate<'a>,
    /// In the candidate's order.
    pub members: Vec<Member>,
    by_candidate: HashMap<ValueId, usize>,
    pub probes: Vec<Probe>,
    outputs: Vec<OutputRow>,
    pub limits: Limits,
    pub runs: Cell<usize>,
    progress: &'a dyn Progress,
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
    let sum = apply(Op::Binary(Binary::Add), &[&apply(Op::Binary(Binary::Sub), &[&own, &recomputed])?, &reals])?;
    let is_same = |a: &Tensor, b: &Tensor| apply(Op::Compare(Compare::Equal), &[a, b]);
    // Where the inputs in the dump are NaN already, the node has no error of its own.
    let known = apply(Op::Where, &[&is_same(&reals, &recomputed)?, &own, &sum])?;
    apply(Op::Where, &[&is_same(&recomputed, &recomputed)?, &known, &own])
}

impl<'a> Hybrid<'a> {
    pub fn new(
        baseline: &'a Baseline,
        candidate: Candidate<'a>,
        measurement: &Measurement,
        samples: &dyn SampleSource,
        limits: Limits,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        let rows = measurement.rows.iter();
        let mut members: Vec<Member> =
            rows.map(|row| Member { pair: row.pair.clone(), candidate_name: row.candidate_name.clone() }).collect();
        let (probes, mut outputs) = match candidate {
            Candidate::Graph(program, alignment) => {
                for (_, pair) in alignment
                    .outputs
                    .iter()
                    .filter(|(_, pair)| measurement.rows.iter().all(|row| row.pair.candidate != pair.candidate))
                {
                    members.push(Member {
                        pair: pair.clone(),
                        candidate_name: program.graph()[pair.candidate].label().to_owned(),
                    });
                }
                members.retain(|member| !baseline.is_weight(&member.pair, program));
                members.sort_by_key(|member| member.pair.candidate);
                (measurement.probes(), Vec::new())
            }
            Candidate::Dump(replay) => {
                members.retain(|member| replay.tensors.contains_key(&member.pair.baseline));
                let unseen = baseline.graph().outputs.iter().filter(|_| measurement.outputs.is_empty());
                (
                    vec![replay.sample],
                    unseen.map(|output| OutputRow::new(&output.name, baseline, output.value)).collect(),
                )
            }
        };
        outputs.extend(measurement.outputs.iter().map(OutputRow::blank));
        let probe = |sample: usize| {
            let inputs = samples.load(sample)?;
            let mut run = Run::new(&baseline.program, &inputs);
            let expected =
                outputs.iter().map(|output| Ok(real(baseline.graph(), output.value, run.evaluate(output.value)?)));
            Ok(Probe { expected: expected.collect::<Result<_>>()?, inputs })
        };
        let probes = probes.into_iter().map(probe).collect::<Result<_>>()?;
        let by_candidate = members.iter().enumerate().map(|(index, member)| (member.pair.candidate, index)).collect();
        Ok(Self { baseline, candidate, members, by_candidate, probes, outputs, limits, runs: Cell::new(0), progress })
    }

    pub fn all(&self) -> Members {
        (0..self.members.len()).collect()
    }

    /// The baseline's value for the output that a trial found worst.
    pub fn output(&self, quality: Quality) -> ValueId {
        self.outputs[quality.output].value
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
        probe: &Probe,
        chosen: &Members,
        watched: &Members,
        see: &mut dyn FnMut(usize, &Tensor),
    ) -> Result<Run<'a>> {
        let (graph, mut own) = (self.baseline.graph(), Run::new(&self.baseline.program, &probe.inputs));
        let (mut other, border) = match self.candidate {
            Candidate::Graph(program, alignment) => {
                (Some(Run::new(program, &alignment.feed.apply(&probe.inputs))), self.region(chosen).1)
            }
            Candidate::Dump(_) => (None, Members::new()),
        };
        let due: Members = [chosen, &border, watched].into_iter().flatten().copied().collect();
        for &index in &due {
            let pair = &self.members[index].pair;
            own.watch(pair.baseline);
            other.iter_mut().for_each(|run| run.watch(pair.candidate));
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
                    self.substitute(index, &right, run)?
                        .into_iter()
                        .for_each(|tensor| run.replace(pair.candidate, tensor));
                    right
                }
                _ => take()?,
            };
            watched.contains(&index).then(|| see(index, &reals));
            chosen.contains(&index).then(|| own.replace(pair.baseline, self.baseline.encoded(pair.baseline, reals)));
            own.take(pair.baseline)?;
        }
        Ok(own)
    }

    /// A run that cannot go on, as after an index that is out of range, is as bad as can be.
    fn judged(&self, probes: &[Probe], start: impl Fn(&Probe) -> Result<Run<'a>>) -> Quality {
        let mut outputs = self.outputs.clone();
        let mut add = |probe: &Probe| {
            let mut run = start(probe)?;
            for (output, expected) in outputs.iter_mut().zip(&probe.expected) {
                output.add(expected, &real(self.baseline.graph(), output.value, run.evaluate(output.value)?));
            }
            Result::Ok(())
        };
        self.runs.set(self.runs.get() + 1);
        self.progress.advance();
        probes.iter().try_for_each(&mut add).map_or(Quality::RUINED, |()| Quality::of(&outputs, self.limits))
    }

    pub fn trial(&self, chosen: &Members) -> Quality {
        self.judged(&self.probes, |probe| self.mix(probe, chosen, &Members::new(), &mut |_, _| {}))
    }

    /// The first probe, with these reals in place of one of the baseline's tensors.
    pub fn injected(&self, value: ValueId, reals: &Tensor) -> Quality {
        self.judged(&self.probes[..1], |probe| {
            let mut run = Run::new(&self.baseline.program, &probe.inputs);
            run.replace(value, self.baseline.encoded(value, reals.clone()));
            Ok(run)
        })
    }
}
