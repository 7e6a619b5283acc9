//! Runs two graphs side by side, comparing each pair of tensors as soon as both exist.
//!
//! The candidate runs twice. One run is left alone, and shows the accumulated error. The other is handed the
//! baseline's value after each pair, and so shows what each node adds.

use driftscope_graph::{Encoding, Graph, Tensor, ValueId};
use driftscope_reference::{Program, Run};

use crate::align::{Alignment, Layout, Likeness, Pair, Scale, real};
use crate::logits::Agreement;
use crate::metrics::{Context, Spread, Stats};
use crate::report::{Channel, Comparison, EncodingSummary, Found, Output, Side, TensorRow, Unaligned, Values};
use crate::roles::Roles;
use crate::{Number, Progress, Result, SampleSource};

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
}

pub struct Row {
    pub pair: Pair,
    pub candidate_name: String,
    pub shape: Vec<usize>,
    pub accumulated: Stats,
    pub local: Stats,
    /// An order of axes in which a wrong tensor would be right.
    pub misread: Option<Vec<usize>>,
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
            misread: None,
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
        if self.accumulated.count == 0 {
            self.shape = expected.shape().to_vec();
        }
        let stats = Stats::of(expected, got, context);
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

pub struct OutputRow {
    pub name: String,
    pub stats: Stats,
    agreement: Agreement,
}

impl OutputRow {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), stats: Stats::default(), agreement: Agreement::default() }
    }

    /// Adds one sample, and gives its SQNR.
    pub fn add(&mut self, baseline: &Baseline, value: ValueId, expected: &Tensor, got: &Tensor) -> f64 {
        let (stats, axis) = (compare_output(expected, got), baseline.roles.channel_axis(value, expected.rank()));
        self.stats.merge(&stats);
        if let Some(axis) = axis.filter(|_| expected.dtype().is_float() && expected.shape() == got.shape()) {
            self.agreement.add(expected, got, axis);
        }
        stats.sqnr_db()
    }
}

#[derive(Default)]
pub struct Measurement {
    pub rows: Vec<Row>,
    pub outputs: Vec<OutputRow>,
    /// The worst output's SQNR in each sample.
    pub sample_sqnr_db: Vec<f64>,
    pub unaligned: Vec<Unaligned>,
}

/// Outputs of different shapes have nothing in common.
pub fn compare_output(baseline: &Tensor, candidate: &Tensor) -> Stats {
    if baseline.shape() == candidate.shape() {
        return Stats::of(baseline, candidate, Context::default());
    }
    let mut stats = Stats::default();
    stats.spoiled = 1;
    stats
}

pub fn measure(
    baseline: &Baseline,
    candidate: &Program,
    alignment: Alignment,
    samples: &dyn SampleSource,
    progress: &dyn Progress,
) -> Result<Measurement> {
    let mut rows: Vec<Row> =
        alignment.pairs.iter().map(|pair| Row::new(pair, candidate.graph()[pair.candidate].label())).collect();
    let (mut outputs, mut sample_sqnr_db): (Vec<_>, _) =
        (alignment.outputs.iter().map(|(name, _)| OutputRow::new(name)).collect(), Vec::new());
    for sample in 0..samples.count() {
        let inputs = samples.load(sample)?;
        let (mut truth, mut free) =
            (Run::new(&baseline.program, &inputs), Run::new(candidate, &alignment.feed.apply(&inputs)));
        let mut steered = free.clone();
        // Weights are compared once and never substituted: their error is their layer's own.
        let is_weight = |row: &Row| {
            (baseline.roles.is_weight(row.pair.baseline) || row.pair.found != Found::Lowering)
                && candidate.is_fixed(row.pair.candidate)
        };
        let mut due: Vec<&mut Row> = rows.iter_mut().filter(|row| sample == 0 || !is_weight(row)).collect();
        for row in &due {
            truth.watch(row.pair.baseline);
            free.watch(row.pair.candidate);
            if !is_weight(row) {
                steered.watch(row.pair.candidate);
            }
        }
        for row in &mut due {
            let pair = row.pair.clone();
            let expected = real(baseline.graph(), pair.baseline, truth.take(pair.baseline)?);
            let got = pair.comparable(free.take(pair.candidate)?, expected.shape());
            let alone = if is_weight(row) { None } else { Some(steered.take(pair.candidate)?) };
            if let Some(tensor) =
                alone.as_ref().and_then(|alone| pair.substitute(&expected, alone.shape(), alone.dtype()))
            {
                steered.replace(pair.candidate, tensor);
            }
            let alone = alone.map(|alone| pair.comparable(alone, expected.shape()));
            row.misshapen |=
                [Some(&got), alone.as_ref()].into_iter().flatten().any(|tensor| tensor.shape() != expected.shape());
            if row.misshapen || (sample > 0 && candidate.is_fixed(pair.candidate)) {
                continue;
            }
            let (accumulated, context) = (
                row.add(baseline, &expected, &got),
                Context { feeds_softmax: baseline.roles.feeds_softmax(pair.baseline), ..Context::default() },
            );
            let local = alone.as_ref().map_or(accumulated, |alone| Stats::of(&expected, alone, context));
            row.note_local(&local, &expected, alone.as_ref().unwrap_or(&got));
        }
        let mut worst = f64::INFINITY;
        for ((_, pair), output) in alignment.outputs.iter().zip(&mut outputs) {
            let expected = real(baseline.graph(), pair.baseline, truth.evaluate(pair.baseline)?);
            worst = worst.min(output.add(
                baseline,
                pair.baseline,
                &expected,
                &pair.comparable(free.evaluate(pair.candidate)?, expected.shape()),
            ));
        }
        sample_sqnr_db.push(worst);
        progress.advance();
    }
    let (mut unaligned, reason) =
        (alignment.unaligned, "its shape depends on values, and differs between the two sides");
    unaligned.extend(
        rows.extract_if(.., |row| row.misshapen)
            .map(|row| Unaligned::new(baseline.graph()[row.pair.baseline].label(), Side::Baseline, reason)),
    );
    Ok(Measurement { rows, outputs, sample_sqnr_db, unaligned })
}

fn values(spread: &Spread) -> Values {
    let finite = |value: f32| Number(if spread.min <= spread.max { value.into() } else { f64::NAN });
    Values { min: finite(spread.min), max: finite(spread.max), nan: spread.nan, infinite: spread.infinite }
}

fn summarised(encoding: &Encoding, source: Scale) -> EncodingSummary {
    let widest =
        (0..encoding.scales.len()).max_by(|&a, &b| encoding.scales[a].total_cmp(&encoding.scales[b])).unwrap_or(0);
    EncodingSummary {
        bits: encoding.bits(),
        scales: encoding.scales.len(),
        scale: Number(encoding.scales[widest]),
        zero_point: encoding.zero_point(widest),
        source,
    }
}

impl Measurement {
    /// Of the worst output, over all samples.
    pub fn sqnr_db(&self) -> f64 {
        self.outputs.iter().map(|output| output.stats.sqnr_db()).fold(f64::INFINITY, f64::min)
    }

    pub fn comparison(&self, baseline: &Baseline, label: &str) -> Comparison {
        let output = |OutputRow { name, stats, agreement }: &OutputRow| Output {
            name: name.clone(),
            sqnr_db: Number(stats.sqnr_db()),
            cosine: Number(stats.cosine()),
            max_abs: Number(stats.largest_error()),
            top1_agreement: agreement.top1().map(Number),
            kl: agreement.kl().map(Number),
        };
        let tensor = |row: &Row| {
            let (node, stats, encoding) = (
                &baseline.graph()[row.pair.baseline],
                &row.accumulated,
                row.pair.encoding.as_deref().map(|encoding| summarised(encoding, row.pair.scale)),
            );
            let worst_channel =
                stats.worst_channel().zip(baseline.roles.channel_axis(row.pair.baseline, row.shape.len()));
            TensorRow {
                node: node.label().to_owned(),
                candidate_node: row.candidate_name.clone(),
                aligned_by: row.pair.found,
                permutation: row.pair.layout.order().map(<[usize]>::to_vec),
                op: node.origin.op.clone(),
                module: node.origin.module.clone(),
                source: node.origin.source.clone(),
                shape: row.shape.clone(),
                sqnr_db: Number(stats.sqnr_db()),
                local_sqnr_db: Number(row.local.sqnr_db()),
                cosine: Number(stats.cosine()),
                max_abs: Number(stats.largest_error()),
                max_abs_steps: encoding.as_ref().map(|encoding| Number(stats.largest_error() / encoding.scale.0)),
                baseline: values(&stats.baseline),
                candidate: values(&stats.candidate),
                clipped: stats.clipped,
                masked: stats.masked,
                worst_channel: worst_channel.map(|((index, sqnr_db), axis)| Channel {
                    axis,
                    index,
                    sqnr_db: Number(sqnr_db),
                }),
                encoding,
            }
        };
        Comparison {
            baseline: baseline.label.clone(),
            candidate: label.to_owned(),
            target: None,
            outputs: self.outputs.iter().map(output).collect(),
            tensors: self.rows.iter().map(tensor).collect(),
            unaligned: self.unaligned.clone(),
        }
    }
}
