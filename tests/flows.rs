//! Each flow against its real quantizer.

mod common;

use std::collections::{BTreeMap, HashMap};

use common::{Scratch, assert_mentions, fixture, number, sqnr_db, tensor};
use driftscope_analysis::WithoutVnni;
use driftscope_formats::{Artifact, Reading, Samples};
use driftscope_graph::{DType, Graph, Op, ValueId};
use driftscope_reference::Program;
use driftscope_targets::{Flow, Recipe, with_rounded_matmul_inputs};

/// PyTorch moves a shared histogram to wider bins after each tensor, and we after the last, so the search may stop
/// a few bins away.
const HISTOGRAM_SHARE: f64 = 0.02;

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
    let stored: BTreeMap<String, Encodings> =
        serde_json::from_slice(&std::fs::read(fixture("flows/encodings.json")).unwrap()).unwrap();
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
        let real: Encodings =
            real.into_iter().map(|(name, own)| (aliases.get(&name).cloned().unwrap_or(name), own)).collect();
        let prepared = flow.prepared().unwrap();
        let reals = prepared.nodes().filter(|(_, node)| node.dtype == DType::F32);
        let tensors: Vec<String> = reals.filter_map(|(_, node)| Some(node.name.as_deref()?.to_owned())).collect();
        let (share, levels) = (
            if target.starts_with("tosa") { HISTOGRAM_SHARE } else { 1e-5 },
            if target.contains("16a") { 65536.0 } else { 256.0 },
        );
        // The real flow has their second encodings on a view and on a transpose, for which we have no tensor.
        let attention = artifact.graph.nodes().find(|(_, node)| matches!(node.op, Op::Attention { .. }));
        let values = attention.map(|(_, node)| artifact.graph[node.inputs[2]].label());
        let is_read_through_a_view =
            |name: &str| job.ends_with("htp:16a8w") && (Some(name) == values || name == "p_parts_turned");
        for name in tensors.iter().filter(|name| !is_read_through_a_view(name)) {
            let [ours, real] = [&ours, &real].map(|side| side.get(name).cloned().unwrap_or_default());
            let covers = |some: &[Encoding], all: &[Encoding]| {
                all.iter().all(|a| some.iter().any(|b| agree(a, b, share, levels)))
            };
            if !covers(&ours, &real) || !covers(&real, &ours) {
                failures.push(format!("{job}: {name}: ours {ours:?}, real {real:?}"));
            }
        }
        assert!(tensors.len() > 350, "{job}: {}", tensors.len());
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn the_flow_follows_the_format_unless_one_is_asked_for() {
    let scratch = Scratch::new();
    let flow = |arguments: &str| {
        let report = scratch.diff(&format!("{arguments} --no-diagnose"));
        (report["comparisons"][0]["flow"].as_str().map(str::to_owned), report["notes"].to_string())
    };
    let onnx = "flows/tied.onnx --inputs flows/tied-x.npy --target";
    for (arguments, name, note) in [
        (format!("{onnx} htp:16a8w"), "onnxruntime", "ONNX Runtime's quantizer"),
        (format!("{onnx} htp:16a8w --flow ExecuTorch"), "executorch", "reads another format"),
        (format!("{onnx} tosa:8a8w"), "executorch", "Arm quantizer"),
        (format!("{onnx} fakequant:8a8w --flow onnxruntime"), "onnxruntime", "ONNX Runtime's quantizer"),
        ("models/cnn.pt2 --target htp:8a8w".to_owned(), "executorch", "Qualcomm quantizer"),
        ("models/cnn.pt2 --target htp:8a8w --flow onnxruntime".to_owned(), "onnxruntime", "reads another format"),
    ] {
        let (flow, notes) = flow(&arguments);
        assert_eq!(flow.as_deref(), Some(name), "{arguments}");
        assert_mentions(&notes, &[note]);
    }
    assert_eq!(flow("models/cnn.pt2 --target float:fp16").0, None);
    assert_mentions(&scratch.refusal(&format!("diff {onnx} tosa:8a8w --flow onnxruntime")), &["does not lead to tosa"]);
    assert_mentions(&scratch.refusal(&format!("diff {onnx} htp:8a8w --flow onnxruntim")), &["did you mean"]);
}

#[test]
fn a_bias_that_fills_an_int32_wraps_as_in_pytorch() {
    let (scratch, job) = (Scratch::new(), "flows/large-bias.pt2 --target htp:16a8w");
    let real = tensor(&fixture("flows/large-bias-quantized.npy"));
    assert!(sqnr_db(&real, &scratch.run(job)[0]) > 60.0);
    let finding = &scratch.diff(job)["findings"][0];
    assert_eq!([&finding["kind"], &finding["node"], &finding["severity"]], ["overflow", "linear", "error"]);
    assert_mentions(finding["fix"]["recipe"].as_str().unwrap(), &["granularity = \"channel\""]);
    assert!(number(&finding["fix"]["sqnr_db_after"]) > 40.0);
}

#[test]
fn products_saturate_as_on_a_cpu_without_vnni() {
    let file = Program::new(Artifact::open(&fixture("flows/saturating-qdq.onnx"), &Reading::default()).unwrap().graph);
    let [x, real] = ["x", "without-vnni"].map(|name| tensor(&fixture(&format!("flows/saturating-{name}.npy"))));
    let ours = WithoutVnni::new(&file).unwrap().run(&[x], &mut |_, _| {}).unwrap().outputs().unwrap();
    assert_eq!(ours[0].values::<f32>(), real.values::<f32>());

    let (scratch, inputs) = (Scratch::new(), "--inputs flows/saturating-x.npy");
    for job in ["flows/saturating.onnx flows/saturating-qdq.onnx", "flows/saturating-qdq.onnx --target htp"] {
        let report = scratch.diff(&format!("{job} {inputs}"));
        let finding = &report["findings"][0];
        assert_eq!([&finding["kind"], &finding["severity"]], ["overflow", "warning"], "{job}");
        assert_mentions(finding["summary"].as_str().unwrap(), &["without VNNI"]);
        assert!(number(&finding["fix"]["sqnr_db_after"]) > number(&finding["fix"]["sqnr_db_before"]) + 6.0, "{job}");
    }
    let export = |target: &str| {
        let outcome =
            scratch.execute(&format!("export flows/saturating.onnx {inputs} --target {target} --out @/q.onnx"));
        outcome.stdout + &outcome.stderr
    };
    assert!(export("htp:8a8w").contains("without VNNI"));
    assert!(!export("htp:16a8w").contains("without VNNI"));
}

#[test]
fn a_wide_matmul_has_its_input_rounded_as_on_the_runtimes_cpu() {
    let file = Artifact::open(&fixture("flows/outlier-qdq.onnx"), &Reading::default()).unwrap().graph;
    let [x, real] = ["x", "on-cpu"].map(|name| tensor(&fixture(&format!("flows/outlier-{name}.npy"))));
    let agreement = |graph: Graph| sqnr_db(&real, &Program::new(graph).run(std::slice::from_ref(&x)).unwrap()[0]);
    assert!(agreement(with_rounded_matmul_inputs(&file)) > 80.0);
    assert!(agreement(file) < 50.0);
}

#[test]
fn an_infinite_scale_in_a_file_is_an_error() {
    let scratch = Scratch::new();
    for job in ["flows/masked.onnx flows/masked-qdq.onnx", "flows/masked-qdq.onnx --target htp"] {
        let finding = &scratch.diff(&format!("{job} --inputs flows/masked-x.npy"))["findings"][0];
        assert_eq!([&finding["kind"], &finding["severity"]], ["nonfinite", "error"], "{job}");
        assert_mentions(finding["summary"].as_str().unwrap(), &["scale of inf"]);
    }
    let outcome = scratch.execute("inspect flows/masked-qdq.onnx");
    assert_eq!(outcome.status, 1);
    assert_mentions(&outcome.stdout, &["scale of inf"]);
}

#[test]
fn an_export_quantizes_a_tied_head_and_scales_each_bias_as_its_accumulator() {
    let scratch = Scratch::new();
    for options in ["htp:8a8w", "htp:16a8w", "htp:8a8w --flow executorch", "tosa:8a8w"] {
        let line = format!("export flows/tied.onnx --calibrate flows/tied-x.npy --out @/q.onnx --target {options}");
        assert_eq!(scratch.execute(&line).status, 0, "{options}");
        let graph = Artifact::open(&scratch.path("q.onnx"), &Reading::default()).unwrap().graph;
        let scales = |operand: ValueId| {
            graph
                .dequantized_from(operand)
                .unwrap_or_else(|| panic!("{options}: an operand is in float"))
                .scales
                .clone()
        };
        let layers = graph.nodes().filter(|(_, node)| node.op.has_weights());
        let operands: Vec<Vec<_>> = layers.map(|(_, node)| node.inputs.iter().copied().map(scales).collect()).collect();
        let [gemm, head] = &operands[..] else { panic!("{options}: {operands:?}") };
        assert_eq!((gemm[1].len(), head.len()), (gemm[2].len(), 2), "{options}");
        assert!(
            gemm[1].iter().zip(&gemm[2]).all(|(weight, bias)| (gemm[0][0] * weight / bias - 1.0).abs() < 1e-6),
            "{options}"
        );
    }
}
