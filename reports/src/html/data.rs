//! The tensors as the page's script reads them: short lists, with each figure as the terminal prints it.

use std::collections::HashMap;

use driftscope_analysis::report::{Comparison, Detail, Finding, Report, TensorRow};
use driftscope_analysis::{Number, figure};
use serde_json::{Value, json};

use super::links::Stage;
use crate::terminal::{decibels, short_op, stage_name};

fn short(number: Number) -> String {
    figure(number.0)
}

/// Texts that repeat from row to row, each written once.
#[derive(Default)]
struct Words {
    all: Vec<String>,
    places: HashMap<String, usize>,
}

impl Words {
    fn of(&mut self, text: &str) -> usize {
        let place = *self.places.entry(text.to_owned()).or_insert(self.all.len());
        if place == self.all.len() {
            self.all.push(text.to_owned());
        }
        place
    }
}

fn detail(own: &Detail) -> Value {
    let worst: Vec<Value> =
        own.worst.iter().map(|each| json!([each.index, short(each.baseline), short(each.candidate)])).collect();
    json!([
        own.range.map(short),
        own.baseline,
        own.candidate,
        own.channels,
        own.channel_sqnr_db,
        worst,
        own.nonfinite_channels
    ])
}

/// In the order of `FIELDS` in `data.js`.
fn row(own: &TensorRow, words: &mut Words) -> Value {
    let steps: Vec<Value> =
        own.steps.iter().map(|step| json!([words.of(&step.candidate_node), decibels(step.sqnr_db)])).collect();
    let inputs: Vec<usize> = own.inputs.iter().map(|input| words.of(input)).collect();
    let texts = [
        &own.node,
        &own.candidate_node,
        &short_op(&own.op),
        &own.module,
        own.source.as_deref().unwrap_or_default(),
        &format!("{:?}", own.aligned_by).to_lowercase(),
    ];
    let reals = [own.max_abs, own.baseline.min, own.baseline.max, own.candidate.min, own.candidate.max].map(short);
    let figures = [&[own.sqnr_db, own.local_sqnr_db].map(decibels)[..], &reals].concat();
    let counts = [own.candidate.nan.saturating_add(own.candidate.infinite), own.clipped, own.masked, own.stored.into()];
    let encoding = own.encoding.as_ref().map(|own| {
        json!([
            own.bits,
            own.scales,
            short(own.scale),
            own.zero_point,
            own.range.map(short),
            words.of(&format!("{:?}", own.source).to_lowercase())
        ])
    });
    json!([
        texts.map(|text: &str| words.of(text)),
        figures,
        counts,
        own.shape,
        inputs,
        encoding,
        own.permutation,
        own.rules,
        steps,
        own.detail.as_ref().map(detail)
    ])
}

/// JSON that cannot end the element that it is in.
pub fn embedded(report: &Report) -> String {
    let mut words = Words::default();
    let mut stage = |own: &Comparison| {
        let rows: Vec<Value> = own.tensors.iter().map(|each| row(each, &mut words)).collect();
        let unaligned: Vec<Value> =
            own.unaligned.iter().map(|each| json!([words.of(&each.node), each.side, words.of(&each.reason)])).collect();
        json!({"name": stage_name(own), "candidate": own.candidate, "isFinal": own.target.is_none(), "rows": rows, "unaligned": unaligned})
    };
    let stages: Vec<Value> = report.comparisons.iter().map(&mut stage).collect();
    let finding = |own: &Finding| {
        let stage = Stage::of(report, &own.target);
        let nodes = Vec::from_iter(stage.row_of(own).map(|row| &row.node).into_iter().chain(&own.nodes));
        json!({"kind": own.kind, "target": own.target, "nodes": nodes})
    };
    let findings = Vec::from_iter(report.findings.iter().map(finding));
    json!({"stages": stages, "words": words.all, "findings": findings, "samples": report.samples})
        .to_string()
        .replace('<', "\\u003c")
}
