//! Turns a measurement into a report's comparison.

use std::collections::HashMap;

use driftscope_graph::Encoding;

use crate::Number;
use crate::lockstep::{Baseline, Measurement, Row};
use crate::metrics::Spread;
use crate::quality::OutputRow;
use crate::report::{Channel, Comparison, EncodingSummary, Role, Scale, TensorRow, Values};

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
        fingerprint: None,
    }
}

impl Measurement {
    pub fn comparison(
        &self,
        baseline: &Baseline,
        decomposed: Option<&Baseline>,
        label: &str,
        role: Role,
    ) -> Comparison {
        let mut steps: HashMap<&str, Vec<TensorRow>> = HashMap::new();
        for (inner, row) in decomposed.into_iter().flat_map(|inner| self.steps.iter().map(move |row| (inner, row))) {
            steps.entry(&inner.graph()[row.pair.baseline].origin.name).or_default().push(tensor_row(inner, row));
        }
        let with_steps = |row: &Row| TensorRow {
            steps: steps.remove(&*baseline.graph()[row.pair.baseline].origin.name).unwrap_or_default(),
            ..tensor_row(baseline, row)
        };
        Comparison {
            baseline: baseline.label.clone(),
            candidate: label.to_owned(),
            target: None,
            role,
            previous: None,
            outputs: self.outputs.iter().map(OutputRow::report).collect(),
            tensors: self.rows.iter().map(with_steps).collect(),
            unaligned: self.unaligned.clone(),
        }
    }
}
