//! Turns a measurement into a report's comparison.

use std::collections::{HashMap, HashSet};

use driftscope_graph::{Encoding, Graph, ValueId};
use driftscope_measures::metrics::Spread;

use crate::baseline::Baseline;
use crate::lockstep::{Measurement, Row};
use crate::report::{Channel, Comparison, Detail, EncodingSummary, Glimpse, Output, Role, Scale, TensorRow, Values};
use crate::{Number, SampleSource};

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
        range: <[f64; 2]>::from(encoding.range(widest)).map(Number),
        source,
    }
}

pub fn tensor_row(baseline: &Baseline, row: &Row) -> TensorRow {
    let (node, stats, encoding) = (
        &baseline.graph()[row.pair.baseline],
        &row.accumulated,
        row.pair.encoding.as_deref().map(|encoding| summarised(encoding, row.pair.scale)),
    );
    let worst_channel = stats.worst_channel().zip(baseline.roles.channel_axis(row.pair.baseline, row.shape.len()));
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
        previous_sqnr_db: row.from_previous.as_ref().map(|stats| Number(stats.sqnr_db())),
        cosine: Number(stats.cosine()),
        max_abs: Number(stats.largest_error()),
        max_abs_steps: encoding.as_ref().map(|encoding| Number(stats.largest_error() / encoding.scale.0)),
        baseline: values(&stats.baseline),
        candidate: values(&stats.candidate),
        clipped: stats.clipped,
        masked: stats.masked,
        worst_channel: worst_channel.map(|((index, sqnr_db), axis)| Channel { axis, index, sqnr_db: Number(sqnr_db) }),
        encoding,
        steps: Vec::new(),
        stored: baseline.program.is_fixed(row.pair.baseline),
        inputs: Vec::new(),
        rules: Vec::new(),
        detail: row.detail.clone().map(|detail| {
            let (channels, profile) = stats.channel_profile(32);
            Detail {
                channels,
                channel_sqnr_db: profile.iter().map(|db| db.clamp(-99.0, 199.0).round() as i32).collect(),
                nonfinite_channels: stats.nonfinite_runs(32),
                ..detail
            }
        }),
        fingerprint: None,
    }
}

/// For each value, the nearest values with a row that it is computed from.
fn aligned_sources(graph: &Graph, rows: &[Row]) -> Vec<Vec<ValueId>> {
    const MOST: usize = 8;
    let (mut has_row, mut sources) = (vec![false; graph.len()], Vec::<Vec<ValueId>>::new());
    for row in rows.iter() {
        has_row[row.pair.baseline.index()] = true;
    }
    for (_, node) in graph.nodes() {
        let mut own = Vec::new();
        for input in &node.inputs {
            for source in if has_row[input.index()] { std::slice::from_ref(input) } else { &sources[input.index()] } {
                if own.len() < MOST && !own.contains(source) {
                    own.push(*source);
                }
            }
        }
        sources.push(own);
    }
    sources
}

impl Measurement {
    /// With those that could not be compared.
    fn reported_outputs(&self, baseline: &Baseline, samples: &dyn SampleSource) -> Vec<Output> {
        let mut outputs = Vec::from_iter(self.outputs.iter().map(|output| output.report(&|at| samples.name(at))));
        let results: HashSet<(&str, ValueId)> = baseline.graph().named_results().collect();
        for breach in self.breaches.iter().filter(|breach| results.contains(&(&breach.name, breach.value))) {
            match outputs.iter_mut().find(|output| output.name == breach.name) {
                Some(output) => {
                    (output.damage, output.margin_db) = (Some(breach.in_brief()), Some(Number(f64::NEG_INFINITY)))
                }
                None => outputs.push(Output::absent(&breach.name, breach.in_brief())),
            }
        }
        outputs
    }

    /// Of the worst few among these outputs.
    pub fn glimpses(&self, outputs: &[Output], samples: &dyn SampleSource) -> Vec<Glimpse> {
        const MOST: usize = 6;
        let margin = |at: usize| outputs[at].margin_db.unwrap_or(outputs[at].sqnr_db).0;
        let mut views = Vec::from_iter(&self.worst_views);
        views.sort_by(|a, b| margin(*a.0).total_cmp(&margin(*b.0)));
        let named = |(&at, (sample, _, view)): (&usize, &(usize, f64, Glimpse))| Glimpse {
            output: outputs[at].name.clone(),
            sample: samples.name(*sample),
            ..view.clone()
        };
        views.into_iter().take(MOST).map(named).collect()
    }

    pub fn comparison(
        &self,
        baseline: &Baseline,
        decomposed: Option<&Baseline>,
        label: &str,
        role: Role,
        samples: &dyn SampleSource,
    ) -> Comparison {
        let mut steps: HashMap<&str, Vec<TensorRow>> = HashMap::new();
        for (inner, row) in decomposed.into_iter().flat_map(|inner| self.steps.iter().map(move |row| (inner, row))) {
            steps.entry(&inner.graph()[row.pair.baseline].origin.name).or_default().push(tensor_row(inner, row));
        }
        let sources = aligned_sources(baseline.graph(), &self.rows);
        let with_steps = |row: &Row| TensorRow {
            inputs: sources[row.pair.baseline.index()]
                .iter()
                .map(|&source| baseline.graph()[source].label().to_owned())
                .collect(),
            steps: steps.remove(&*baseline.graph()[row.pair.baseline].origin.name).unwrap_or_default(),
            ..tensor_row(baseline, row)
        };
        Comparison {
            baseline: baseline.label.clone(),
            candidate: label.to_owned(),
            target: None,
            role,
            flow: None,
            previous: None,
            outputs: self.reported_outputs(baseline, samples),
            glimpses: Vec::new(),
            task: self.scores.task.clone(),
            worst_samples: Vec::new(),
            tensors: self.rows.iter().map(with_steps).collect(),
            unaligned: self.unaligned.clone(),
        }
    }
}
