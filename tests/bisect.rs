//! Bisection, and the subgraphs that it writes.

mod common;

use common::{Scratch, assert_mentions, number};
use serde_json::Value;

fn bisection(scratch: &Scratch, arguments: &str) -> Value {
    let outcome = scratch.execute(&format!("bisect {arguments} --no-diagnose --json -"));
    let found = serde_json::from_str::<Value>(&outcome.stdout).expect(&outcome.stderr)["bisections"][0].clone();
    assert_eq!(outcome.status, i32::from(found["fails"] == true));
    found
}

fn nodes(bisection: &Value) -> Vec<&str> {
    bisection["nodes"].as_array().unwrap().iter().map(|own| own["node"].as_str().unwrap()).collect()
}

#[test]
fn one_node_is_found_in_few_runs_and_its_subgraph_fails_alone() {
    for (arguments, node) in [
        ("models/llama-outlier.pt2 --target float:fp16", "mul_24"),
        ("models/cnn.pt2 models/cnn-faint-weights.pt2", "conv2d_2"),
        ("models/cnn-faint-weights.pt2 artifacts/cnn-qdq.onnx", "conv2d_2"),
        ("models/cnn.pt2 --calibrate models/cnn-faint-samples --target tosa:8a8w", "x"),
    ] {
        let scratch = Scratch::new();
        let found = bisection(&scratch, &format!("{arguments} --repro @/bug"));
        assert_eq!(nodes(&found), [node]);
        assert!(number(&found["runs"]) <= 2.0 * number(&found["searched"]).log2().ceil() + 2.0, "{found:#}");
        let command = std::fs::read_to_string(scratch.path("bug/command.txt")).unwrap();
        let shown = scratch
            .command(command.strip_prefix("driftscope").unwrap())
            .current_dir(scratch.path("bug"))
            .output()
            .unwrap();
        assert_eq!(shown.status.code(), Some(1), "{arguments}: {shown:?}");
        assert!(std::fs::read_to_string(scratch.path("bug/baseline.json")).unwrap().lines().count() < 12);
        assert_eq!(scratch.run("@/bug/candidate.json --inputs @/bug/inputs.safetensors").len(), 1);
    }
}

#[test]
fn two_nodes_that_fail_only_together_are_both_found() {
    let found = bisection(&Scratch::new(), "models/gated.pt2 models/gated-twice-wrong.pt2");
    assert_eq!(nodes(&found), ["clamp", "clamp_1"]);
}

#[test]
fn a_healthy_candidate_has_nothing_to_bisect() {
    assert!(nodes(&bisection(&Scratch::new(), "models/cnn.pt2 artifacts/cnn.onnx")).is_empty());
}

#[test]
fn a_stored_subgraph_of_version_1_still_runs_and_a_damaged_one_is_refused() {
    let scratch = Scratch::new();
    let report = scratch
        .diff("stored/repro-1/baseline.json stored/repro-1/candidate.json --inputs stored/repro-1/inputs.safetensors");
    assert_eq!(report["findings"][0]["kind"], "weight-mismatch");
    let text = std::fs::read_to_string(common::fixture("stored/repro-1/baseline.json")).unwrap();
    std::fs::copy(common::fixture("stored/repro-1/baseline.safetensors"), scratch.path("bad.safetensors")).unwrap();
    for (from, to, phrase) in [
        ("\"version\": 1", "\"version\": 2", "version 2"),
        ("[0,1,2]", "[]", "0 operands"),
        ("[0,1,2]", "[0,99]", "before it"),
    ] {
        assert_mentions(&scratch.write("bad.json", text.replace(from, to)).refusal("inspect @/bad.json"), &[phrase]);
    }
}
