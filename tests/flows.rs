//! Each flow against its real quantizer.

mod common;

use std::collections::{BTreeMap, HashMap};

use common::fixture;
use driftscope_formats::{Artifact, Reading, Samples};
use driftscope_graph::{DType, Graph, Op, ValueId};
use driftscope_targets::{Flow, Recipe};

/// The zero point is counted from the middle code.
#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
struct Encoding {
    scales: Vec<f64>,
    zero_point: i32,
}

type Encodings = BTreeMap<String, Vec<Encoding>>;

/// Every encoding that each named tensor is given or read in.
fn encodings(graph: &Graph) -> Encodings {
    let (fixed, mut found) = (graph.fixed_values(), Encodings::new());
    let is_same_tensor = |step: ValueId| match graph[step].op {
        Op::Quantize(_) | Op::Dequantize(_) | Op::Identity => true,
        Op::Permute(_) | Op::Reshape => fixed[step.index()],
        _ => false,
    };
    for (value, node) in graph.nodes() {
        let Some(own) = &node.encoding else { continue };
        let source = graph.behind(value).find(|&step| graph[step].name.is_some() || !is_same_tensor(step)).unwrap();
        let is_leaf = graph[source].inputs.is_empty() && !graph[source].origin.class.is_operator();
        if graph[source].name.is_some() || is_leaf {
            let middle = (i64::from(own.min) + i64::from(own.max) + 1).div_euclid(2) as i32;
            let encoding = Encoding { scales: own.scales.clone(), zero_point: own.zero_point(0) - middle };
            found.entry(graph[source].label().to_owned()).or_default().push(encoding);
        }
    }
    found
}

/// By how much the scales and zero points may differ, as shares of the scale and of the codes.
fn agree(ours: &Encoding, real: &Encoding, share: f64, levels: f64) -> bool {
    let is_near = |(ours, real): (&f64, &f64)| (ours / real - 1.0).abs() <= share;
    ours.scales.len() == real.scales.len()
        && ours.scales.iter().zip(&real.scales).all(is_near)
        && f64::from((ours.zero_point - real.zero_point).abs()) <= (share * levels).round()
}

#[test]
fn every_tensor_has_the_encodings_that_the_real_quantizer_gives_it() {
    let stored: BTreeMap<String, Encodings> = serde_json::from_slice(&std::fs::read(fixture("flows/encodings.json")).unwrap()).unwrap();
    let mut failures = Vec::new();
    assert_eq!(stored.len(), 6);
    for (job, real) in stored {
        let (file, target) = job.split_once(' ').unwrap();
        let artifact = Artifact::open(&fixture(&format!("flows/{file}")), &Reading::default()).unwrap();
        let samples = Samples::find(&[fixture("flows/samples")], &artifact).unwrap();
        let samples: Vec<_> = (0..samples.count()).map(|at| samples.load(at, &artifact).unwrap().inputs).collect();
        let mut flow = Flow::new(&artifact.graph, target.parse().unwrap(), &Recipe::default()).unwrap();
        flow.observe(&samples).unwrap();
        let ours = encodings(&flow.lower().unwrap().fake_quant());
        let aliases: &HashMap<String, String> = &artifact.aliases;
        let real: Encodings = real.into_iter().map(|(name, own)| (aliases.get(&name).cloned().unwrap_or(name), own)).collect();
        let prepared = flow.prepared().unwrap();
        let reals = prepared.nodes().filter(|(_, node)| node.dtype == DType::F32);
        let tensors: Vec<String> = reals.filter_map(|(_, node)| Some(node.name.as_deref()?.to_owned())).collect();
        let (share, levels) = (if target.starts_with("tosa") { HISTOGRAM_SHARE } else { 1e-5 }, if target.contains("16a") { 65536.0 } else { 256.0 });
        // The real flow has their second encodings on a view and on a transpose, for which we have no tensor.
        let attention = artifact.graph.nodes().find(|(_, node)| matches!(node.op, Op::Attention { .. }));
        let values = attention.map(|(_, node)| artifact.graph[node.inputs[2]].label());
        let is_read_through_a_view = |name: &str| job.ends_with("htp:16a8w") && (Some(name) == values || name == "p_parts_turned");
        for name in tensors.iter().filter(|name| !is_read_through_a_view(name)) {
            let [ours, real] = [&ours, &real].map(|side| side.get(name).cloned().unwrap_or_default());
            let covers = |some: &[Encoding], all: &[Encoding]| all.iter().all(|a| some.iter().any(|b| agree(a, b, share, levels)));
            if !covers(&ours, &real) || !covers(&real, &ours) {
                failures.push(format!("{job}: {name}: ours {ours:?}, real {real:?}"));
            }
        }
        assert!(tensors.len() > 350, "{job}: {}", tensors.len());
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// PyTorch moves a shared histogram to wider bins after each tensor, and we after the last, so the search may stop elsewhere.
const HISTOGRAM_SHARE: f64 = 0.02;
