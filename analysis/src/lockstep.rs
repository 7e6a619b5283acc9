//! Runs two graphs side by side, comparing each pair of tensors as soon as both exist.
//!
//! The candidate runs twice. One run is left alone, and shows the accumulated error. The other is handed the
//! baseline's value after each pair, and so shows what each node adds.

use std::collections::{BTreeMap, HashMap};

use driftscope_graph::{Graph, Op, Tensor, ValueId};
use driftscope_measures::judgement::Limits;
use driftscope_measures::metrics::{Context, Stats};
use driftscope_measures::{Expected, OutputRow, Scatter, Tail};
use driftscope_reference::{Program, Run};
use rayon::prelude::*;

use crate::align::{Alignment, Pair, misplaced, real};
use crate::baseline::Baseline;
use crate::breach::Breach;
use crate::report::{Detail, Found, Glimpse, Side, Unaligned};
use crate::scores::Scores;
use crate::{Progress, Result, SampleSource};

pub struct Row {
    pub pair: Pair,
    pub candidate_name: String,
    pub shape: Vec<usize>,
    pub accumulated: Stats,
    pub local: Stats,
    pub from_previous: Option<Stats>,
    pub detail: Option<Detail>,
    /// Of the accumulated error and of the local one.
    pub scatter: [Scatter; 2],
    /// Whether to take the detail, which is of the first sample.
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
            detail: None,
            scatter: Default::default(),
            is_final: true,
            misshapen: false,
        }
    }

    fn blank(&self, is_first: bool) -> Self {
        Self { is_final: self.is_final && is_first, ..Self::new(&self.pair, "") }
    }

    fn merge(&mut self, later: Self) {
        if self.accumulated.count == 0 {
            (self.shape, self.detail) = (later.shape, later.detail);
        }
        for (scatter, stats) in self.scatter.iter_mut().zip([&later.accumulated, &later.local]) {
            scatter.add(stats.sqnr_db());
        }
        self.accumulated.merge(&later.accumulated);
        self.local.merge(&later.local);
        if let Some(stats) = &later.from_previous {
            self.from_previous.get_or_insert_default().merge(stats);
        }
        self.misshapen |= later.misshapen;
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
            self.detail = self.is_final.then(|| Detail::of(expected, got, &stats, context.feeds_softmax)).flatten();
        }
        self.accumulated.merge(&stats);
        stats
    }
}

#[derive(Default)]
pub struct Measurement {
    pub rows: Vec<Row>,
    /// Inside decompositions. Their baseline is the decomposed stage.
    pub steps: Vec<Row>,
    pub outputs: Vec<OutputRow>,
    pub breaches: Vec<Breach>,
    /// How good each sample's worst output is, in dB.
    pub samples: Vec<f64>,
    pub unaligned: Vec<Unaligned>,
    pub scores: Scores,
    /// For each output: its worst sample so far, that one's figure, and a view of it.
    pub worst_views: BTreeMap<usize, (usize, f64, Glimpse)>,
}

impl Measurement {
    fn row(&mut self, is_step: bool, at: usize) -> &mut Row {
        if is_step { &mut self.steps[at] } else { &mut self.rows[at] }
    }

    /// The rows alone, for one more sample.
    fn blank(&self, is_first: bool) -> Self {
        let blank = |rows: &Vec<Row>| rows.iter().map(|row| row.blank(is_first)).collect();
        let [rows, steps] = [&self.rows, &self.steps].map(blank);
        Self { rows, steps, ..Self::default() }
    }

    /// Adds one sample: its rows, its outputs, and those of the stage `before`.
    fn merge(&mut self, sample: Self, outputs: &[(Expected, Tensor)], before: &[(Expected, Tensor)]) {
        let rows = self.rows.iter_mut().chain(&mut self.steps);
        for (total, row) in rows.zip(sample.rows.into_iter().chain(sample.steps)) {
            total.merge(row);
        }
        let (mut worst, is_final) = (f64::INFINITY, self.rows.iter().all(|row| row.is_final));
        for (at, (output, (expected, got))) in self.outputs.iter_mut().zip(outputs).enumerate() {
            let figure = output.add(expected, got);
            worst = worst.min(figure);
            if is_final && self.worst_views.get(&at).is_none_or(|(_, least, _)| figure < *least) {
                let view = Glimpse::of(output.kind(), output.channel_axis, &expected.tensor, got);
                self.worst_views.extend(view.map(|view| (at, (self.samples.len(), figure, view))));
            }
            if let Some((_, before)) = before.get(at) {
                output.add_previous(before, got);
            }
        }
        if self.samples.is_empty() && self.rows.iter().any(|row| row.pair.found != Found::Lowering) {
            let both = self.outputs.iter().zip(outputs).map(|(row, (expected, got))| (row, [&expected.tensor, got]));
            self.breaches.extend(misplaced(&both.collect::<Vec<_>>()));
        }
        self.samples.push(worst);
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
        let (got, alone) = rayon::join(
            || runs.free.take(pair.candidate).map(|own| pair.comparable(own, expected.shape())),
            || (!manner.is_weight).then(|| runs.steered.take(pair.candidate)).transpose(),
        );
        let (got, alone) = (got?, alone?);
        if let Some(own) = alone.as_ref().filter(|_| manner.steers)
            && let Some(right) = pair.substitute(expected, own.shape(), own.dtype())
        {
            runs.steered.replace(pair.candidate, right);
        }
        let alone = alone.map(|alone| pair.comparable(alone, expected.shape()));
        self.misshapen |=
            [Some(&got), alone.as_ref()].into_iter().flatten().any(|tensor| tensor.shape() != expected.shape());
        if self.misshapen || !manner.counts {
            return Ok(got);
        }
        let context = Context { feeds_softmax: baseline.roles.feeds_softmax(pair.baseline), ..Context::default() };
        let before = manner.before.filter(|before| before.shape() == got.shape());
        let others = || {
            let local = alone.as_ref().map(|alone| Stats::of(expected, alone, context));
            (local, before.map(|before| Stats::of(before, &got, context)))
        };
        let (accumulated, (local, from_previous)) = rayon::join(|| self.add(baseline, expected, &got), others);
        self.local.merge(&local.unwrap_or(accumulated));
        if let Some(stats) = from_previous {
            self.from_previous.get_or_insert_default().merge(&stats);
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

struct Lockstep<'a> {
    baseline: &'a Baseline,
    decomposed: Option<&'a Baseline>,
    stages: &'a [Stage<'a>],
    moments: Vec<Moment>,
    /// Of the outputs that any stage has.
    tails: BTreeMap<ValueId, Tail<'a>>,
    limits: Limits,
}

/// What one sample shows of each stage.
struct Pass {
    measurements: Vec<Measurement>,
    /// The baseline's tensor and the stage's.
    outputs: Vec<Vec<(Expected, Tensor)>>,
}

impl Lockstep<'_> {
    fn pass(&self, mut all: Vec<Measurement>, inputs: &[Tensor], is_first: bool) -> Result<Pass> {
        let Self { baseline, decomposed, stages, ref moments, ref tails, limits } = *self;
        let free = stages.iter().map(|stage| Run::new(stage.program, &stage.alignment.feed.apply(inputs)));
        let mut runs: Vec<Runs> = free.map(|free| Runs { steered: free.clone(), free }).collect();
        let mut truth = Run::new(&baseline.program, inputs);
        for tail in tails.values() {
            tail.watch(&mut truth);
        }
        let is_weight = |all: &[Measurement], moment: &Moment, (stage, at): (usize, usize)| {
            !moment.is_step && baseline.is_weight(&all[stage].rows[at].pair, stages[stage].program)
        };
        let due: Vec<&Moment> =
            moments.iter().filter(|moment| is_first || !is_weight(&all, moment, moment.rows[0])).collect();
        for moment in &due {
            for &(stage, at) in &moment.rows {
                let (is_weight, pair) =
                    (is_weight(&all, moment, (stage, at)), &all[stage].row(moment.is_step, at).pair);
                runs[stage].free.watch(pair.candidate);
                if !is_weight {
                    runs[stage].steered.watch(pair.candidate);
                }
                match (stage == moment.rows[0].0, moment.is_step) {
                    (false, _) => {}
                    (_, true) => runs[0].free.watch(pair.baseline),
                    (_, false) => truth.watch(pair.baseline),
                }
            }
        }
        let values = Vec::from_iter(
            due.iter().map(|moment| all[moment.rows[0].0].row(moment.is_step, moment.rows[0].1).pair.baseline),
        );
        for (index, (moment, &value)) in due.iter().zip(&values).enumerate() {
            let (reference, expected) = match decomposed.filter(|_| moment.is_step) {
                Some(inner) => (inner, runs[0].free.take(value)?),
                None => (baseline, real(baseline.graph(), value, truth.take(value)?)),
            };
            let compare = || -> Result<()> {
                let mut earlier: Option<(usize, Tensor)> = None;
                for &(stage, at) in &moment.rows {
                    let (is_weight, row) = (is_weight(&all, moment, (stage, at)), all[stage].row(moment.is_step, at));
                    let manner = Manner {
                        is_weight,
                        steers: !moment.is_step,
                        counts: is_first || !stages[stage].program.is_fixed(row.pair.candidate),
                        before: earlier.as_ref().filter(|(own, _)| own + 1 == stage).map(|(_, tensor)| tensor),
                    };
                    earlier = Some((stage, row.compare(reference, &mut runs[stage], &expected, manner)?));
                }
                Ok(())
            };
            // A failure of the baseline comes again when its value is taken.
            let run_ahead = || {
                if due.get(index + 1).is_some_and(|next| !next.is_step) {
                    _ = truth.evaluate(values[index + 1]);
                }
            };
            rayon::join(compare, run_ahead).0?;
        }
        let right = |(&value, tail): (&ValueId, &Tail)| Ok((value, tail.expected(&mut truth, limits.tie_share())?));
        let (right, mut outputs) = (tails.iter().map(right).collect::<Result<HashMap<_, _>>>()?, Vec::new());
        for (stage, runs) in stages.iter().zip(&mut runs) {
            let both = |(_, pair): &(_, Pair)| {
                let expected = right[&pair.baseline].clone();
                let got = pair.comparable(runs.free.evaluate(pair.candidate)?, expected.tensor.shape());
                Ok((expected, got))
            };
            outputs.push(stage.alignment.outputs.iter().map(both).collect::<Result<_>>()?);
        }
        Ok(Pass { measurements: all, outputs })
    }
}

/// A small model's kernels are too short to share well between cores, so each core takes a sample of its own.
pub fn samples_at_once(graph: &Graph, inputs: &[Tensor]) -> usize {
    const MOST_ELEMENTS: usize = 1 << 26;
    // About how many elements a run holds for each one of its inputs.
    const GROWTH: usize = 32;
    let stored = graph.nodes().map(|(_, node)| match &node.op {
        Op::Constant(tensor, _) | Op::State(tensor) => tensor.len(),
        _ => 0,
    });
    let elements: usize = stored.chain(inputs.iter().map(|input| GROWTH * input.len())).sum();
    (MOST_ELEMENTS / elements.max(1)).clamp(1, rayon::current_num_threads())
}

/// Measures each stage against the baseline and against the stage before it. If the first stage is `decomposed`, the
/// steps inside decompositions are measured against that.
pub fn measure(
    baseline: &Baseline,
    decomposed: Option<&Baseline>,
    stages: &[Stage],
    limits: Limits,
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
                .map(|(name, pair)| baseline.output(name, pair.baseline, limits))
                .collect(),
            breaches: alignment.breaches.clone(),
            samples: Vec::new(),
            unaligned: alignment.unaligned.clone(),
            scores: Scores::default(),
            worst_views: BTreeMap::new(),
        }
    };
    let mut all: Vec<Measurement> = stages.iter().map(begin).collect();
    for (measurement, later) in all.iter_mut().rev().zip(0..) {
        for row in measurement.rows.iter_mut() {
            row.is_final = later == 0;
        }
        for row in measurement.steps.iter_mut() {
            row.is_final = false;
        }
    }
    let moments = schedule(&all);
    let outputs = all.iter().flat_map(|measurement| &measurement.outputs).map(|output| output.value);
    let tails = outputs.map(|value| (value, Tail::new(&baseline.program, value))).collect();
    let lockstep = Lockstep { baseline, decomposed, stages, moments, tails, limits };
    let opening = samples.load(0)?;
    let together = samples_at_once(baseline.graph(), &opening);
    for first in (0..samples.count()).step_by(together) {
        let pass = |sample: usize| {
            let inputs = if sample == 0 { opening.clone() } else { samples.load(sample)? };
            lockstep.pass(all.iter().map(|total| total.blank(sample == 0)).collect(), &inputs, sample == 0)
        };
        let passes: Vec<_> = (first..samples.count().min(first + together)).into_par_iter().map(pass).collect();
        // Merged in the samples' order, the sums do not depend on the threads.
        for pass in passes {
            let (Pass { measurements, outputs }, mut before) = (pass?, &[][..]);
            for ((total, own), outputs) in all.iter_mut().zip(measurements).zip(&outputs) {
                let sample = total.samples.len();
                total.merge(own, outputs, before);
                let (right, got): (Vec<_>, Vec<_>) = outputs.iter().map(|(right, got)| (&right.tensor, got)).unzip();
                total.scores.add(baseline.graph(), &Vec::from_iter(&total.outputs), [&right, &got], samples, sample);
                before = outputs;
            }
            progress.advance();
        }
    }
    for Measurement { rows, unaligned, outputs, scores, .. } in &mut all {
        scores.conclude(outputs);
        let reason = "its shape depends on values, and differs between the two sides";
        let misshapen = rows.extract_if(.., |row| row.misshapen);
        unaligned.extend(
            misshapen.map(|row| Unaligned::new(baseline.graph()[row.pair.baseline].label(), Side::Baseline, reason)),
        );
    }
    Ok(all)
}
