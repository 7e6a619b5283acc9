//! Each output is judged by what it means, and the candidate's contract comes first.

mod common;

use common::{Scratch, assert_mentions, number};
use serde_json::Value;

const INPUTS: &str = "--inputs verdicts/samples";

fn against(fault: &str) -> Value {
    Scratch::new().diff(&format!("verdicts/heads.pt2 verdicts/{fault}.pt2 {INPUTS}"))
}

fn outputs(report: &Value) -> &[Value] {
    report["comparisons"].as_array().unwrap().last().unwrap()["outputs"].as_array().unwrap()
}

fn damage(report: &Value) -> Vec<(usize, &str)> {
    outputs(report).iter().enumerate().filter_map(|(at, output)| Some((at, output["damage"].as_str()?))).collect()
}

fn first_error(report: &Value) -> (&str, &str) {
    let first = &report["findings"][0];
    assert_eq!(first["severity"], "error");
    (first["kind"].as_str().unwrap(), first["summary"].as_str().unwrap())
}

#[test]
fn kinds_are_inferred_and_near_ties_are_no_fault() {
    let report = Scratch::new().diff(&format!("verdicts/heads.pt2 --target float:bf16 {INPUTS}"));
    let kinds = Vec::from_iter(outputs(&report).iter().map(|output| output["kind"].as_str().unwrap()));
    assert_eq!(kinds, ["logits", "logits", "ids", "mask", "probabilities", "boxes", "embeddings", "values", "values"]);
    assert_eq!(damage(&report), []);
    for discrete in &outputs(&report)[2..4] {
        assert!(number(&discrete["near_ties"]) > 0.0 && discrete["agreement"] == 1.0, "{discrete}");
    }
}

#[test]
fn a_kind_can_be_overruled() {
    let scratch = Scratch::new();
    let line = format!("verdicts/heads.pt2 --target float:bf16 {INPUTS} --output");
    let report = scratch.diff(&format!("{line} exp=Logits"));
    assert_eq!(outputs(&report)[7]["kind"], "logits");
    assert_mentions(&scratch.refusal(&format!("diff {line} epx=ids")), &["`epx`", "`exp`"]);
    assert_mentions(&scratch.refusal(&format!("diff {line} exp=pixels")), &["pixels", "embeddings"]);
}

#[test]
fn the_ruined_part_is_named() {
    let (position, score) = (against("last-position"), against("one-score"));
    assert_eq!([damage(&position).len(), damage(&score).len()], [1, 1]);
    assert_mentions(damage(&position)[0].1, &["position 23 (axis 1)"]);
    assert_mentions(damage(&score)[0].1, &["channel 4 (axis 2)"]);
    assert!(number(&outputs(&position)[0]["sqnr_db"]) < 20.0, "the mask is no signal");
}

#[test]
fn ids_are_judged_by_agreement_and_never_shown_in_decibels() {
    let text = Scratch::new().execute(&format!("diff verdicts/heads.pt2 verdicts/next-id.pt2 {INPUTS}"));
    assert_eq!(text.status, 1);
    assert_mentions(&text.stdout, &["0% agree", "to 100% agreement"]);
}

#[test]
fn a_broken_contract_says_so() {
    let expected = [
        ("swapped", "layout", "swapped"),
        ("transposed", "layout", "axes"),
        ("missing", "op-mismatch", "is missing"),
        ("pooled", "op-mismatch", "another size"),
    ];
    for (fault, kind, words) in expected {
        let report = against(fault);
        assert_eq!(first_error(&report).0, kind, "{fault}");
        assert_mentions(first_error(&report).1, &[words]);
        assert!(!damage(&report).is_empty(), "{fault}");
    }
}

#[test]
fn state_is_judged_like_an_output() {
    let report = against("state");
    assert_eq!((first_error(&report).0, damage(&report).len()), ("op-mismatch", 1));
    assert_eq!(outputs(&report)[damage(&report)[0].0]["name"], "b_total");
}

#[test]
fn nan_on_both_sides_is_an_error() {
    let report = Scratch::new().diff("verdicts/nan.pt2 verdicts/nan.pt2");
    assert_eq!((first_error(&report).0, &report["findings"][0]["node"]), ("nonfinite", &Value::from("sqrt")));
    assert_eq!(damage(&report), [(7, "NaN on both sides")]);
}

#[test]
fn a_dumps_file_that_is_missing_empty_or_short_is_an_error() {
    let keeps: [(_, Option<usize>, _); 4] = [
        ("output_0", None, "missing"),
        ("tanh", None, "missing"),
        ("output_4", Some(0), "empty or cut short"),
        ("tanh", Some(200), "empty or cut short"),
    ];
    for (file, kept, words) in keeps {
        let (scratch, line) = (Scratch::new(), format!("verdicts/heads.pt2 @/out {INPUTS}"));
        scratch.run(&format!("verdicts/heads.pt2 {INPUTS} --all"));
        assert_eq!(scratch.diff(&line)["findings"], Value::Array(Vec::new()));
        // An output is there under its node's name too.
        let own_names = [("output_0", "masked_fill"), ("output_4", "softmax")];
        let paths = [file].into_iter().chain(own_names.iter().filter(|own| own.0 == file).map(|own| own.1));
        for path in paths.map(|name| scratch.path(&format!("out/dog/{name}.npy"))) {
            let bytes = std::fs::read(&path).unwrap();
            kept.map_or_else(|| std::fs::remove_file(&path), |kept| std::fs::write(&path, &bytes[..kept])).unwrap();
        }
        assert_mentions(first_error(&scratch.diff(&line)).1, &[words, "`dog`"]);
    }
}

#[test]
fn the_gate_fails_on_a_new_error_beside_a_known_one() {
    let scratch = Scratch::new();
    let gate = |fault: &str, more: &str| {
        scratch
            .execute(&format!("gate verdicts/heads.pt2 verdicts/{fault}.pt2 {INPUTS} --baseline @/b.json {more}"))
            .status
    };
    assert_eq!([gate("state", "--update"), gate("state", "")], [0, 0]);
    assert_eq!(["next-id", "one-score", "missing", "swapped"].map(|fault| gate(fault, "")), [1; 4]);
}

#[test]
fn tune_does_not_pass_a_damaged_result_in_silence() {
    let line = "tune models/llama-outlier.pt2 --target fakequant:8a4w --calibrate @/ids.npy --max-weight-bits 4 --out @/r.toml";
    let scratch = Scratch::new();
    let ids = driftscope_formats::Samples::find(&[], &open("models/llama-outlier.pt2")).unwrap();
    let ids = ids.load(0, &open("models/llama-outlier.pt2")).unwrap().inputs;
    driftscope_formats::write_npy(&scratch.path("ids.npy"), &ids[0]).unwrap();
    let outcome = scratch.execute(line);
    assert_eq!(outcome.status, 1, "{}{}", outcome.stdout, outcome.stderr);
    assert_mentions(&outcome.stdout, &["is met", "error: "]);
}

fn open(name: &str) -> driftscope_formats::Artifact {
    driftscope_formats::Artifact::open(&common::fixture(name), &Default::default()).unwrap()
}
