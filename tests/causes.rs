//! Between two files a finding says how they differ, and proves it.

mod common;

use common::{Scratch, assert_mentions, fixture, number, tensor};
use serde_json::Value;

fn errors(report: &Value) -> Vec<&Value> {
    report["findings"].as_array().unwrap().iter().filter(|own| own["severity"] == "error").collect()
}

fn reported(case: &str) -> Value {
    let side = |side: &str| {
        let names = [".pt2", ".onnx", ""].map(|ending| format!("causes/{case}/{side}{ending}"));
        names.into_iter().find(|name| fixture(name).exists()).unwrap()
    };
    Scratch::new().diff(&format!("{} {} --inputs causes/{case}/x.npy", side("baseline"), side("candidate")))
}

/// Each error is a difference of this kind at one of `nodes`, and has a fix that was tried.
fn assert_named(case: &str, what: &str, nodes: &[&str]) -> Value {
    let report = reported(case);
    for error in errors(&report) {
        assert_eq!(error["difference"]["what"], what, "{error:#}");
        assert!(nodes.iter().any(|node| error["node"] == *node), "{error:#}");
        assert_eq!(error["fix"]["verified"], true, "{error:#}");
    }
    errors(&report)[0].clone()
}

fn values(error: &Value) -> [&str; 3] {
    ["name", "baseline", "candidate"].map(|field| error["difference"][field].as_str().unwrap())
}

#[test]
fn an_attribute_is_given_in_each_formats_words() {
    assert_eq!(values(&assert_named("norm-epsilon", "attribute", &["layer_norm"])), ["epsilon", "1e-6", "1e-5"]);
    assert_eq!(values(&assert_named("variance-correction", "attribute", &["var"])), ["correction", "1", "0"]);
    assert_eq!(
        values(&assert_named("old-softmax", "attribute", &["node_softmax"])),
        ["axis", "1 and all after it", "1"]
    );
}

#[test]
fn a_dump_shows_the_attribute_that_it_was_computed_with() {
    assert_eq!(values(&assert_named("reflection-as-zeros", "attribute", &["pad"])), ["mode", "reflect", "constant"]);
}

#[test]
fn permuted_weights_are_given_with_their_order() {
    assert_mentions(
        values(&assert_named("gate-order", "order", &["node_lstm__2"]))[2],
        &["blocks of 8", "[0, 2, 3, 1]"],
    );
    let rows = assert_named("rotary-rows", "order", &["linear_1", "linear_2"]);
    assert_mentions(values(&rows)[2], &["interleaved", "within each 8"]);
}

#[test]
fn a_missing_step_is_named_within_a_node_or_beside_one() {
    assert_eq!(values(&assert_named("backward-pass-not-flipped", "missing-node", &["lstm"]))[0], "flip");
    assert_eq!(values(&assert_named("gain-without-one", "missing-node", &["add_1"]))[1], "add(other=1)");
    assert_eq!(
        values(&assert_named("missing-biases", "missing-node", &["linear_1", "linear_2", "linear_3"]))[0],
        "bias"
    );
}

#[test]
fn a_wrong_number_is_a_constant() {
    assert_eq!(values(&assert_named("merged-constants", "constant", &["node_div"]))[1..], ["4", "2"]);
}

/// `Around(Attention)` with edits to its graph.
fn edited(edits: &[(&str, &str)]) -> Value {
    let (scratch, mut source) = (Scratch::new(), "causes/rotary-rows/baseline.pt2".to_owned());
    for (index, (old, new)) in edits.iter().enumerate() {
        scratch.write_edited(&format!("{index}.pt2"), &source, old, new);
        source = scratch.path(&format!("{index}.pt2")).display().to_string();
    }
    scratch.diff(&format!("causes/rotary-rows/baseline.pt2 {source}"))
}

#[test]
fn two_faults_are_two_findings_and_each_fix_has_both_figures() {
    let report = edited(&[("aten.neg.default", "aten.abs.default"), ("aten.cos.default", "aten.exp.default")]);
    let mut nodes = Vec::from_iter(errors(&report).into_iter().map(|error| error["node"].as_str().unwrap()));
    nodes.sort_unstable();
    assert_eq!(nodes, ["cos", "neg"]);
    for error in errors(&report) {
        assert_eq!(error["difference"]["what"], "operator");
        assert!(number(&error["fix"]["sqnr_db_after"]) > 90.0, "{error:#}");
        assert!(number(&error["fix"]["alone"]["sqnr_db"][1]) < 40.0, "{error:#}");
    }
}

#[test]
fn what_nothing_fits_is_said_to_be_unexplained() {
    let scratch = Scratch::new();
    scratch.execute("run causes/rotary-rows/baseline.pt2 --all --out @/dump");
    for path in ["dump/linear_4.npy", "dump/output_0.npy"].map(|name| scratch.path(name)) {
        let (mut bytes, count) = (std::fs::read(&path).unwrap(), tensor(&path).len());
        bytes.truncate(bytes.len() - 4 * count);
        bytes.extend((0..count).flat_map(|at| ((at * at) as f32).sin().to_le_bytes()));
        std::fs::write(path, bytes).unwrap();
    }
    let report = scratch.diff("causes/rotary-rows/baseline.pt2 @/dump");
    let [error] = errors(&report)[..] else { panic!("{:#}", report["findings"]) };
    assert_mentions(error["summary"].as_str().unwrap(), &["unexplained"]);
    assert_eq!((&error["difference"], &error["fix"]["verified"]), (&Value::Null, &Value::Bool(false)));
}

#[test]
fn a_quantized_file_is_diagnosed_as_a_target_is_and_verifies_only_rules() {
    let strict = "--inputs models/cnn-samples --min-sqnr 45";
    let coarse = Scratch::new().diff(&format!("models/cnn.pt2 artifacts/cnn-16a4w.onnx {strict}"));
    assert_eq!(errors(&coarse)[0]["kind"], "weight-precision");
    let lowered = Scratch::new().diff(&format!("models/cnn.pt2 artifacts/cnn-qdq.onnx {strict} --target htp"));
    let all = [errors(&coarse), errors(&lowered)].concat();
    assert!(all.iter().all(|error| error["kind"] != "op-mismatch" && error["difference"].is_null()));
    let verified = Vec::from_iter(all.iter().filter(|error| error["fix"]["verified"] == true));
    assert!(verified.iter().any(|error| error["target"].as_str().unwrap().starts_with("htp")));
    for error in verified {
        assert_mentions(error["fix"]["recipe"].as_str().unwrap(), &["[[rule]]"]);
    }
}

#[test]
fn a_file_that_is_quantized_in_each_run_is_no_mismatch() {
    let line = "artifacts/legacy.onnx artifacts/dynamic-int8.onnx --inputs artifacts/legacy-inputs.npz --min-sqnr 70";
    let report = Scratch::new().diff(line);
    assert!(!errors(&report).is_empty());
    for error in errors(&report) {
        assert!(["range-collapse", "weight-precision", "noise"].iter().any(|kind| error["kind"] == *kind), "{error:#}");
    }
}
