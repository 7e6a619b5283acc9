//! Runs two graphs side by side, comparing each pair of tensors as soon as both exist.
//!
//! The candidate runs twice. One run is left alone, and shows the accumulated error. The other is handed the
//! baseline's value after each pair, and so shows what each node adds.

use driftscope_graph::{Encoding, Graph, Tensor};
use driftscope_reference::{Program, Run};

use crate::align::{Alignment, Pair};
use crate::logits::Agreement;
use crate::metrics::{Context, Spread, Stats};
use crate::report::{Channel, Comparison, EncodingSummary, Output, Side, TensorRow, Unaligned, Values};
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
    pub shape: Vec<usize>,
    pub accumulated: Stats,
    pub local: Stats,
    /// Set if the two sides' shapes ever differ, as they may where a shape depends on values.
    misshapen: bool,
}

impl Row {
    fn new(pair: &Pair) -> Self {
        Self {
            pair: pair.clone(),
            shape: Vec::new(),
            accumulated: Stats::default(),
            local: Stats::default(),
            misshapen: false,
        }
    }
}

pub struct Measurement {
    pub rows: Vec<Row>,
    pub outputs: Vec<(Stats, Agreement)>,
    /// The worst output's SQNR in each sample.
    pub sample_sqnr_db: Vec<f64>,
    unaligned: Vec<Unaligned>,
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
    let mut rows: Vec<Row> = alignment.pairs.iter().map(Row::new).collect();
    let (mut outputs, mut sample_sqnr_db) =
        (vec![(Stats::default(), Agreement::default()); alignment.outputs.len()], Vec::new());
    for sample in 0..samples.count() {
        let inputs = samples.load(sample)?;
        let (mut truth, mut free, mut steered) =
            (Run::new(&baseline.program, &inputs), Run::new(candidate, &inputs), Run::new(candidate, &inputs));
        // Weights are compared once and never substituted: their error is their layer's own.
        let is_weight =
            |row: &Row| baseline.roles.is_weight(row.pair.baseline) && candidate.is_fixed(row.pair.candidate);
        let mut due: Vec<&mut Row> = rows.iter_mut().filter(|row| sample == 0 || !is_weight(row)).collect();
        for row in &due {
            truth.watch(row.pair.baseline);
            free.watch(row.pair.candidate);
            if !is_weight(row) {
                steered.watch(row.pair.candidate);
            }
        }
        for row in &mut due {
            let (pair, is_weight) = (row.pair.clone(), is_weight(row));
            let (expected, got) = (truth.take(pair.baseline)?, pair.comparable(free.take(pair.candidate)?));
            let alone = if is_weight { None } else { Some(steered.take(pair.candidate)?) };
            if let Some(alone) = alone.as_ref().filter(|alone| alone.shape() == expected.shape()) {
                steered.replace(pair.candidate, pair.substitute(&expected, alone));
            }
            row.misshapen |= got.shape() != expected.shape()
                || alone.as_ref().is_some_and(|alone| alone.shape() != expected.shape());
            if row.misshapen || (sample > 0 && candidate.is_fixed(pair.candidate)) {
                continue;
            }
            let context = Context { feeds_softmax: baseline.roles.feeds_softmax(pair.baseline), ..Context::default() };
            let channel_axis = baseline.roles.channel_axis(pair.baseline, expected.rank());
            let accumulated =
                Stats::of(&expected, &got, Context { channel_axis, encoding: pair.encoding.as_deref(), ..context });
            row.accumulated.merge(&accumulated);
            row.local.merge(&alone.map_or(accumulated, |alone| Stats::of(&expected, &pair.comparable(alone), context)));
            if sample == 0 {
                row.shape = expected.shape().to_vec();
            }
        }
        let mut worst = f64::INFINITY;
        for (pair, (total, agreement)) in alignment.outputs.iter().zip(&mut outputs) {
            let (expected, got) = (truth.evaluate(pair.baseline)?, pair.comparable(free.evaluate(pair.candidate)?));
            let stats = compare_output(&expected, &got);
            total.merge(&stats);
            worst = worst.min(stats.sqnr_db());
            let axis = baseline.roles.channel_axis(pair.baseline, expected.rank());
            if let Some(axis) = axis.filter(|_| expected.dtype().is_float() && expected.shape() == got.shape()) {
                agreement.add(&expected, &got, axis);
            }
        }
        sample_sqnr_db.push(worst);
        progress.advance();
    }
    let mut unaligned = alignment.unaligned;
    unaligned.extend(rows.extract_if(.., |row| row.misshapen).map(|row| Unaligned {
        node: baseline.graph()[row.pair.baseline].label().to_owned(),
        side: Side::Baseline,
        reason: "its shape depends on values, and differs between the two sides".to_owned(),
    }));
    Ok(Measurement { rows, outputs, sample_sqnr_db, unaligned })
}

fn values(spread: &Spread) -> Values {
    let finite = |value: f32| Number(if spread.min <= spread.max { value.into() } else { f64::NAN });
    Values { min: finite(spread.min), max: finite(spread.max), nan: spread.nan, infinite: spread.infinite }
}

fn summarised(encoding: &Encoding) -> EncodingSummary {
    let widest =
        (0..encoding.scales.len()).max_by(|&a, &b| encoding.scales[a].total_cmp(&encoding.scales[b])).unwrap_or(0);
    EncodingSummary {
        bits: encoding.bits(),
        scales: encoding.scales.len(),
        scale: Number(encoding.scales[widest]),
        zero_point: encoding.zero_point(widest),
    }
}

impl Measurement {
    /// Of the worst output, over all samples.
    pub fn sqnr_db(&self) -> f64 {
        self.outputs.iter().map(|(stats, _)| stats.sqnr_db()).fold(f64::INFINITY, f64::min)
    }

    pub fn comparison(&self, baseline: &Baseline, label: &str, candidate: &Graph) -> Comparison {
        let output = |(output, (stats, agreement)): (&driftscope_graph::Output, &(Stats, Agreement))| Output {
            name: output.name.clone(),
            sqnr_db: Number(stats.sqnr_db()),
            cosine: Number(stats.cosine()),
            max_abs: Number(stats.largest_error()),
            top1_agreement: agreement.top1().map(Number),
            kl: agreement.kl().map(Number),
        };
        let tensor = |row: &Row| {
            let (node, stats, encoding) =
                (&baseline.graph()[row.pair.baseline], &row.accumulated, row.pair.encoding.as_deref().map(summarised));
            let worst_channel =
                stats.worst_channel().zip(baseline.roles.channel_axis(row.pair.baseline, row.shape.len()));
            TensorRow {
                node: node.label().to_owned(),
                candidate_node: candidate[row.pair.candidate].label().to_owned(),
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
            outputs: baseline.graph().outputs.iter().zip(&self.outputs).map(output).collect(),
            tensors: self.rows.iter().map(tensor).collect(),
            unaligned: self.unaligned.clone(),
        }
    }
}
