//! Runs two graphs side by side, comparing each pair of tensors as soon as both exist.
//!
//! The candidate runs twice. One run is left alone, and shows the accumulated error. The other is handed the
//! baseline's value after each pair, and so shows what each node adds.

use std::collections::HashMap;

use driftscope_graph::{Graph, Tensor, ValueId};
use driftscope_reference::{Program, Run, quantize};

use crate::align::{Alignment, Layout, Likeness, Pair, real};
use crate::metrics::{Context, Stats};
use crate::quality::OutputRow;
use crate::report::{Detail, Found, Side, Unaligned};
use crate::roles::Roles;
use crate::{Progress, Result, SampleSource};

pub struct Baseline {
    pub label: String,
    pub program: Program,
    pub roles: Roles,
}

impl Baseline {
    pub fn new(label: &str, graph: Graph) -> Self {
        Self { label: label.to_owned(), roles: Roles::new(&graph), program: Program::new(graph) }
    }

    pub fn graph(&self) -> &Graph {
        self.program.graph()
    }

    /// Whether a pair's error counts as that of the nodes that read it.
    pub fn is_weight(&self, pair: &Pair, candidate: &Program) -> bool {
        candidate.is_fixed(pair.candidate) && (self.roles.is_weight(pair.baseline) || pair.found != Found::Lowering)
    }

    /// Reals as the baseline holds them at `value`.
    pub fn encoded(&self, value: ValueId, reals: Tensor) -> Tensor {
        let node = &self.graph()[value];
        node.encoding.as_ref().and_then(|encoding| quantize(&reals, encoding).ok()).unwrap_or(reals).cast(node.dtype)
    }
}

pub struct Row {
    pub pair: Pair,
    pub candidate_name: String,
    pub shape: Vec<usize>,
    pub accumulated: Stats,
    pub local: Stats,
    pub from_previous: Option<Stats>,
    /// An order of axes in which a wrong tensor would be right.
    pub misread: Option<Vec<usize>>,
    pub detail: Option<Detail>,
    /// Whether to take the detail.
    pub is_final: bool,
    /// Set if the two sides' shapes ever differ, as they may where a shape depends on values.
    misshapen: bool,
}

impl Row {
    pub fn new(pair: &Pair, candidate_name: &str) -> Self {
        let (accumulated, local) = Default::default();
        Self {
            pair: pair.clone(),
            candidate_name: candidate_name.to_owned(),
            shape: Vec::new(),
            accumulated,
            local,
            from_previous: None,
            misread: None,
            detail: None,
            is_final: true,
            misshapen: false,
        }
    }

    /// Adds one sample's accumulated error, and gives it.
    pub fn add(&mut self, baseline: &Baseline, expected: &Tensor, got: &Tensor) -> Stats {
        let (roles, value) = (&baseline.roles, self.pair.baseline);
        let context = Context {
            channel_axis: roles.channel_axis(value, expected.rank()),
            feeds_softmax: roles.feeds_softmax(value),
            encoding: self.pair.encoding.as_deref(),
        };
        let stats = Stats::of(expected, got, context);
        if self.accumulated.count == 0 {
            self.shape = expected.shape().to_vec();
            let range = [stats.baseline.min, stats.baseline.max];
            self.detail = self.is_final.then(|| Detail::of(expected, got, range, context.feeds_softmax)).flatten();
        }
        self.accumulated.merge(&stats);
        stats
    }

    pub fn note_local(&mut self, stats: &Stats, expected: &Tensor, got: &Tensor) {
        if self.local.count == 0 && stats.sqnr_db() < 10.0 && self.pair.found != Found::Lowering {
            let best = Likeness::among(expected, got, None, Layout::misreadings(got.shape(), expected.shape()));
            self.misread = best.layout.order().filter(|_| best.db > 25.0).map(<[usize]>::to_vec);
        }
        self.local.merge(stats);
    }
}

#[derive(Default)]
pub struct Measurement {
    pub rows: Vec<Row>,
    /// Inside decompositions. Their baseline is the decomposed stage.
    pub steps: Vec<Row>,
    pub outputs: Vec<OutputRow>,
    /// The worst output's SQNR in each sample.
    pub samples: Vec<f64>,
    pub unaligned: Vec<Unaligned>,
}

impl Measurement {
    fn row(&mut self, is_step: bool, at: usize) -> &mut Row {
        if is_step { &mut self.steps[at] } else { &mut self.rows[at] }
    }

    /// The samples that experiments use: those with the worst outputs, and fewer for a larger model.
    pub fn probes(&self) -> Vec<usize> {
        const MOST_PROBES: usize = 8;
        const MOST_ELEMENTS: usize = 1 << 25;
        let elements: usize = self.rows.iter().map(|row| row.shape.iter().product::<usize>()).sum();
        let mut order: Vec<usize> = (0..self.samples.len()).collect();
        order.sort_by(|&a, &b| self.samples[a].total_cmp(&self.samples[b]));
        order.truncate((MOST_ELEMENTS / elements.max(1)).clamp(1, MOST_PROBES));
        order
    }
}

/// A candidate, and how it pairs with the baseline.
pub struct Stage<'a> {
    pub program: &'a Program,
    pub alignment: Alignment,
}

/// One stage's two runs on a sample.
struct Runs<'a> {
    free: Run<'a>,
    steered: Run<'a>,
}

/// The rows that are compared at one moment: a stage and an index each. Steps come from `Measurement::steps`.
struct Moment {
    is_step: bool,
    rows: Vec<(usize, usize)>,
}

/// In the first stage's order, which the later ones follow since they are made from it.
fn schedule(measurements: &[Measurement]) -> Vec<Moment> {
    let (mut moments, mut places) = (Vec::<Moment>::new(), HashMap::new());
    for (stage, measurement) in measurements.iter().enumerate() {
        let kinds = [(false, &measurement.rows), (true, &measurement.steps)].into_iter();
        let mut all: Vec<_> =
            kinds.flat_map(|(is_step, rows)| (0..).zip(rows).map(move |(at, row)| (is_step, at, row))).collect();
        all.sort_by_key(|(.., row)| row.pair.candidate);
        for (is_step, at, row) in all {
            let fresh = moments.len();
            let place = *places.entry((is_step, row.pair.baseline)).or_insert(fresh);
            let place = if stage == 0 { fresh } else { place };
            moments.resize_with(fresh.max(place + 1), || Moment { is_step, rows: Vec::new() });
            moments[place].rows.push((stage, at));
        }
    }
    moments
}

impl Row {
    /// Compares the candidate's two runs with `expected`, steers one of them, and gives the other's tensor.
    fn compare(&mut self, baseline: &Baseline, runs: &mut Runs, expected: &Tensor, manner: Manner) -> Result<Tensor> {
        let pair = self.pair.clone();
        let got = pair.comparable(runs.free.take(pair.candidate)?, expected.shape());
        let alone = if manner.is_weight { None } else { Some(runs.steered.take(pair.candidate)?) };
        let right = alone
            .as_ref()
            .filter(|_| manner.steers)
            .and_then(|alone| pair.substitute(expected, alone.shape(), alone.dtype()));
        right.into_iter().for_each(|tensor| runs.steered.replace(pair.candidate, tensor));
        let alone = alone.map(|alone| pair.comparable(alone, expected.shape()));
        self.misshapen |=
            [Some(&got), alone.as_ref()].into_iter().flatten().any(|tensor| tensor.shape() != expected.shape());
        if self.misshapen || !manner.counts {
            return Ok(got);
        }
        let context = Context { feeds_softmax: baseline.roles.feeds_softmax(pair.baseline), ..Context::default() };
        let accumulated = self.add(baseline, expected, &got);
        let local = alone.as_ref().map_or(accumulated, |alone| Stats::of(expected, alone, context));
        self.note_local(&local, expected, alone.as_ref().unwrap_or(&got));
        if let Some(before) = manner.before.filter(|before| before.shape() == got.shape()) {
            self.from_previous.get_or_insert_default().merge(&Stats::of(before, &got, context));
        }
        Ok(got)
    }
}

#[derive(Clone, Copy)]
struct Manner<'a> {
    /// Weights are compared once and never substituted: their error is their layer's own.
    is_weight: bool,
    steers: bool,
    counts: bool,
    /// The previous stage's tensor.
    before: Option<&'a Tensor>,
}

/// Measures each stage against the baseline and against the stage before it. If the first stage is `decomposed`, the
/// steps inside decompositions are measured against that.
pub fn measure(
    baseline: &Baseline,
    decomposed: Option<&Baseline>,
    stages: &[Stage],
    samples: &dyn SampleSource,
    progress: &dyn Progress,
) -> Result<Vec<Measurement>> {
    let begin = |Stage { program, alignment }: &Stage| {
        let (graph, steps) =
            (program.graph(), decomposed.map(|inner| Alignment::steps(inner.graph(), program.graph())));
        Measurement {
            rows: alignment.pairs.iter().map(|pair| Row::new(pair, graph[pair.candidate].label())).collect(),
            steps: steps.into_iter().flatten().map(|(pair, label)| Row::new(&pair, &label)).collect(),
            outputs: alignment
                .outputs
                .iter()
                .map(|(name, pair)| OutputRow::new(name, baseline, pair.baseline))
                .collect(),
            samples: Vec::new(),
            unaligned: alignment.unaligned.clone(),
        }
    };
    let mut all: Vec<Measurement> = stages.iter().map(begin).collect();
    for (measurement, later) in all.iter_mut().rev().zip(0..) {
        measurement.rows.iter_mut().for_each(|row| row.is_final = later == 0);
        measurement.steps.iter_mut().for_each(|row| row.is_final = false);
    }
    let moments = schedule(&all);
    for sample in 0..samples.count() {
        let inputs = samples.load(sample)?;
        let free = stages.iter().map(|stage| Run::new(stage.program, &stage.alignment.feed.apply(&inputs)));
        let mut runs: Vec<Runs> = free.map(|free| Runs { steered: free.clone(), free }).collect();
        let mut truth = Run::new(&baseline.program, &inputs);
        let is_weight = |all: &[Measurement], moment: &Moment, (stage, at): (usize, usize)| {
            !moment.is_step && baseline.is_weight(&all[stage].rows[at].pair, stages[stage].program)
        };
        let due: Vec<&Moment> =
            moments.iter().filter(|moment| sample == 0 || !is_weight(&all, moment, moment.rows[0])).collect();
        for moment in &due {
            for &(stage, at) in &moment.rows {
                let (is_weight, pair) =
                    (is_weight(&all, moment, (stage, at)), &all[stage].row(moment.is_step, at).pair);
                runs[stage].free.watch(pair.candidate);
                (!is_weight).then(|| runs[stage].steered.watch(pair.candidate));
                match (stage == moment.rows[0].0, moment.is_step) {
                    (false, _) => {}
                    (_, true) => runs[0].free.watch(pair.baseline),
                    (_, false) => truth.watch(pair.baseline),
                }
            }
        }
        for moment in due {
            let value = all[moment.rows[0].0].row(moment.is_step, moment.rows[0].1).pair.baseline;
            let (reference, expected) = match decomposed.filter(|_| moment.is_step) {
                Some(inner) => (inner, runs[0].free.take(value)?),
                None => (baseline, real(baseline.graph(), value, truth.take(value)?)),
            };
            let mut earlier: Option<(usize, Tensor)> = None;
            for &(stage, at) in &moment.rows {
                let (is_weight, row) = (is_weight(&all, moment, (stage, at)), all[stage].row(moment.is_step, at));
                let manner = Manner {
                    is_weight,
                    steers: !moment.is_step,
                    counts: sample == 0 || !stages[stage].program.is_fixed(row.pair.candidate),
                    before: earlier.as_ref().filter(|(own, _)| own + 1 == stage).map(|(_, tensor)| tensor),
                };
                earlier = Some((stage, row.compare(reference, &mut runs[stage], &expected, manner)?));
            }
        }
        let mut earlier = Vec::<Tensor>::new();
        for ((stage, runs), measurement) in stages.iter().zip(&mut runs).zip(&mut all) {
            let (mut worst, before) = (f64::INFINITY, std::mem::take(&mut earlier));
            for (at, ((_, pair), output)) in stage.alignment.outputs.iter().zip(&mut measurement.outputs).enumerate() {
                let expected = real(baseline.graph(), pair.baseline, truth.evaluate(pair.baseline)?);
                let got = pair.comparable(runs.free.evaluate(pair.candidate)?, expected.shape());
                worst = worst.min(output.add(&expected, &got));
                before.get(at).into_iter().for_each(|before| output.add_previous(before, &got));
                earlier.push(got);
            }
            measurement.samples.push(worst);
        }
        progress.advance();
    }
    for Measurement { rows, unaligned, .. } in &mut all {
        let reason = "its shape depends on values, and differs between the two sides";
        let misshapen = rows.extract_if(.., |row| row.misshapen);
        unaligned.extend(
            misshapen.map(|row| Unaligned::new(baseline.graph()[row.pair.baseline].label(), Side::Baseline, reason)),
        );
    }
    Ok(all)
}
