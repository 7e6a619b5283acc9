//! The samples that experiments run on, with the right outputs for them.

use std::collections::HashMap;

use driftscope_graph::Tensor;
use driftscope_measures::judgement::{Judgement, Limits};
use driftscope_measures::{Expected, OutputRow, Tail};
use driftscope_reference::{Program, Run};
use rayon::prelude::*;

use super::{Attempt, Runner};
use crate::align::{Alignment, real};
use crate::baseline::Baseline;
use crate::dump::Replay;
use crate::lockstep::Measurement;
use crate::{Result, SampleSource};

/// More samples than this sharpen no decision.
const MOST_PROBES: usize = 8;
/// A larger model has fewer probes, so that a run on all of them computes no more elements than this.
const MOST_ELEMENTS: usize = 1 << 25;
/// Below this many, a whole run is too quick for estimates to be worth their risk.
const DEAR_ELEMENTS: usize = 1 << 22;
/// A glance has this part of the tokens, but no fewer than fill a product's panel.
const TOKEN_PARTS: usize = 8;
const FEWEST_TOKENS: usize = 16;

#[derive(Clone, Copy)]
pub enum Candidate<'a> {
    Graph(&'a Program, &'a Alignment),
    /// A dump cannot be run, so a node's error in the dump is added to the baseline's result.
    Dump(&'a Replay),
}

/// A candidate that has been compared with its baseline.
#[derive(Clone, Copy)]
pub struct Measured<'a> {
    pub baseline: &'a Baseline,
    pub candidate: Candidate<'a>,
    pub measurement: &'a Measurement,
    pub limits: Limits,
}

impl<'a> Measured<'a> {
    /// `None` for a dump.
    pub fn program(&self) -> Option<&'a Program> {
        if let Candidate::Graph(program, _) = self.candidate { Some(program) } else { None }
    }

    /// The outputs that experiments judge. A dump that has none is judged by what its errors would do to them.
    pub fn outputs(&self) -> Vec<OutputRow> {
        match self.candidate {
            Candidate::Dump(_) if self.measurement.outputs.is_empty() => self.baseline.outputs(self.limits),
            _ => self.measurement.outputs.iter().map(OutputRow::blank).collect(),
        }
    }

    fn elements(&self) -> usize {
        self.measurement.rows.iter().map(|row| row.shape.iter().product::<usize>()).sum::<usize>().max(1)
    }

    pub fn is_dear(&self, probes: &Probes) -> bool {
        self.elements() * probes.each.len() >= DEAR_ELEMENTS
    }

    /// The samples with the worst outputs, the worst first. `truth` has the baseline's outputs, in their order.
    pub fn probes(&self, samples: &dyn SampleSource, truth: &Program) -> Result<Probes> {
        self.worst_probes(samples, truth, (MOST_ELEMENTS / self.elements()).clamp(1, MOST_PROBES))
    }

    pub fn worst_probes(&self, samples: &dyn SampleSource, truth: &Program, count: usize) -> Result<Probes> {
        let mut order = Vec::from_iter(0..self.measurement.samples.len());
        order.sort_by(|&a, &b| self.measurement.samples[a].total_cmp(&self.measurement.samples[b]));
        order.truncate(count);
        if let Candidate::Dump(replay) = self.candidate {
            order = vec![replay.sample];
        }
        let positions: HashMap<_, _> = self.baseline.graph().results().zip(0..).collect();
        let outputs = self.outputs();
        let picked = outputs.iter().map(|row| positions[&row.value]).collect();
        let inputs = order.into_iter().map(|sample| samples.load(sample)).collect::<Result<_>>()?;
        Probes { each: Vec::new(), outputs, picked, tokens: None }.on(truth, inputs)
    }
}

#[derive(Clone)]
pub struct Probe {
    pub inputs: Vec<Tensor>,
    pub expected: Vec<Expected>,
}

#[derive(Clone)]
pub struct Probes {
    pub each: Vec<Probe>,
    /// With no sample yet.
    outputs: Vec<OutputRow>,
    /// Which of the truth's results those are.
    picked: Vec<usize>,
    /// Set where only so many of the first tokens count.
    pub tokens: Option<usize>,
}

/// A program's outputs and new state as reals. It starts where an earlier run on the same inputs last computed the same.
pub fn reals(program: &Program, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (graph, mut run) = (program.graph(), Run::resumed(program, inputs));
    graph.results().map(|result| Ok(real(graph, result, run.evaluate(result)?))).collect()
}

impl Probes {
    pub fn given(probe: Probe, outputs: Vec<OutputRow>) -> Self {
        Self { each: vec![probe], picked: Vec::from_iter(0..outputs.len()), outputs, tokens: None }
    }

    /// The first samples, `most` of them at most.
    pub fn of_all_outputs(
        baseline: &Baseline,
        limits: Limits,
        samples: &dyn SampleSource,
        most: usize,
    ) -> Result<Self> {
        let (outputs, inputs) = (baseline.outputs(limits), (0..samples.count().min(most)).map(|at| samples.load(at)));
        let blank = Self { each: Vec::new(), picked: Vec::from_iter(0..outputs.len()), outputs, tokens: None };
        blank.on(&baseline.program, inputs.collect::<Result<_>>()?)
    }

    pub fn inputs(&self) -> Vec<Vec<Tensor>> {
        self.each.iter().map(|probe| probe.inputs.clone()).collect()
    }

    /// The same outputs, as `truth` gives them for these inputs.
    pub fn on(&self, truth: &Program, inputs: Vec<Vec<Tensor>>) -> Result<Self> {
        let results: Vec<_> = truth.graph().results().collect();
        let tails: Vec<Tail> = self.picked.iter().map(|&at| Tail::new(truth, results[at])).collect();
        let probe = |inputs: &Vec<Tensor>| {
            let mut run = Run::resumed(truth, inputs);
            for tail in tails.iter() {
                tail.watch(&mut run);
            }
            let expected = |(tail, row): (&Tail, &OutputRow)| Ok(tail.expected(&mut run, row.limits.tie_share())?);
            let expected = tails.iter().zip(&self.outputs).map(expected).collect::<Result<_>>()?;
            Ok(Probe { expected, inputs: inputs.clone() })
        };
        let batches = inputs.chunks(rayon::current_num_threads());
        let each = batches.flat_map(|batch| batch.par_iter().map(probe).collect::<Vec<_>>());
        Ok(Self { each: each.collect::<Result<_>>()?, ..self.clone() })
    }

    pub fn output_count(&self) -> usize {
        self.outputs.len()
    }

    pub fn first(&self) -> Self {
        Self { each: self.each[..1].to_vec(), ..self.clone() }
    }

    /// The same on the first tokens, if `truth` has enough of them and can be cut.
    fn shortened(&self, truth: &Program) -> Option<Self> {
        let whole = *self.each[0].inputs[truth.graph().token_input()?].shape().last()?;
        let tokens = Some(FEWEST_TOKENS.max(whole / TOKEN_PARTS)).filter(|tokens| 3 * tokens <= whole)?;
        let short = self.on(&Program::new(truth.graph().shortened(tokens)?), self.inputs()).ok()?;
        Some(Self { tokens: Some(tokens), ..short })
    }

    /// Parts of the probes to search on, the cheapest first. Of many they have the worst and a middling one.
    pub(super) fn glances(mut self, truth: &Program) -> impl Iterator<Item = Self> {
        let count = self.each.len();
        self.each = self.each.into_iter().step_by(count.div_ceil(2).max(3)).collect();
        self.shortened(truth).into_iter().chain((count > 1).then_some(self))
    }

    pub(super) fn judge(&self, runner: &Runner, limits: Limits) -> Attempt<Vec<Judgement>> {
        let mut rows = self.outputs.clone();
        for batch in self.each.chunks(rayon::current_num_threads()) {
            let results: Vec<_> = batch.par_iter().map(|probe| runner(&probe.inputs)).collect();
            for (probe, got) in batch.iter().zip(results) {
                for ((row, expected), got) in rows.iter_mut().zip(&probe.expected).zip(got?) {
                    row.add(expected, &got);
                }
            }
        }
        Ok(Judgement::of_each(&rows, limits))
    }
}
