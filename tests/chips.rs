//! Each chip's rules, and Qualcomm's simulator as a back end.

mod common;

use common::{Scratch, assert_mentions, number};
use serde_json::{Value, json};

const LLAMA: &str = "models/llama-mask-input.pt2";

/// The findings of `inspect`, whose exit status must agree with them.
fn inspected(scratch: &Scratch, arguments: &str) -> Vec<Value> {
    let outcome = scratch.execute(&format!("inspect {arguments} --json -"));
    let findings =
        serde_json::from_str::<Value>(&outcome.stdout).expect(&outcome.stderr)["findings"].as_array().unwrap().clone();
    assert_eq!(outcome.status, i32::from(findings.iter().any(|finding| finding["severity"] == "error")));
    findings
}

#[test]
fn wide_matmuls_are_refused_before_v73_until_the_cache_has_8_bits() {
    let scratch = Scratch::new();
    let findings = inspected(&scratch, &format!("{LLAMA} --target htp:16a8w --soc sa8295p"));
    assert_eq!(findings[0]["nodes"], json!(["matmul", "matmul_1", "matmul_2", "matmul_3"]));
    assert_mentions(findings[0]["fix"]["summary"].as_str().unwrap(), &["8-bit KV cache"]);
    assert!(inspected(&scratch, &format!("{LLAMA} --target htp:16a8w --arch v73")).is_empty());

    let command = format!("{LLAMA} --inputs models/llama-mild-mask.npz --target htp:16a8w --arch v69");
    assert_eq!(
        scratch.diff(&format!("{command} --fix-out @/fix.toml"))["findings"][0]["fix"]["recipe"],
        "[options]\nkv_8bit = true\n"
    );
    let mended = scratch.diff(&format!("{command} --recipe @/fix.toml"));
    assert_ne!(mended["findings"][0]["severity"], "error");
    let rows = mended["comparisons"][2]["tensors"].as_array().unwrap();
    let bits = |node: &str| rows.iter().find(|row| row["node"] == node).unwrap()["encoding"]["bits"].clone();
    assert_eq!([bits("repeat_interleave"), bits("linear_1"), bits("matmul")], [8, 16, 16]);
    assert_mentions(&scratch.refusal(&format!("run {command} --out @")), &["v73", "KV cache"]);
}

#[test]
fn a_layer_norm_and_fp16_have_rules_of_their_own() {
    let scratch = Scratch::new();
    assert_eq!(
        inspected(&scratch, "models/encoder.pt2 --target htp:16a8w --arch v68")[1]["nodes"],
        json!(["layer_norm"])
    );
    assert_mentions(
        inspected(&scratch, "models/encoder.pt2 --target htp:fp16 --soc QCM6490")[0]["summary"].as_str().unwrap(),
        &["no fp16"],
    );
    assert!(inspected(&scratch, "models/encoder.pt2 --target htp:fp16 --soc SA8295").is_empty());
}

#[test]
fn rules_depend_on_the_sdk() {
    let scratch = Scratch::new();
    scratch
        .write("kv.toml", "version = 1\n[options]\nkv_8bit = true")
        .write("masked.toml", "version = 1\n[options]\nmasked_softmax = true");
    for (arguments, refused, accepted, what) in [
        ("htp:16a4w-block --arch v68 --recipe @/kv.toml", "--sdk 2.37", "", "LPBQ"),
        ("htp:16a8w --recipe @/masked.toml", "--sdk v2.34.0.250424", "--sdk 2.35", "masked softmax"),
    ] {
        assert_mentions(
            inspected(&scratch, &format!("{LLAMA} --target {arguments} {refused}"))[0]["summary"].as_str().unwrap(),
            &[what, "SDK 2.3"],
        );
        assert!(inspected(&scratch, &format!("{LLAMA} --target {arguments} {accepted}")).is_empty(), "{what}");
    }
}

#[test]
fn a_masked_softmax_keeps_the_mask_out_of_the_scores() {
    let scratch = Scratch::new();
    scratch.write("masked.toml", "version = 1\n[options]\nmasked_softmax = true");
    let sqnr_db = |recipe: &str| {
        let report = scratch
            .diff(&format!("{LLAMA} --inputs models/llama-huge-mask.npz --target htp:8a8w --no-diagnose {recipe}"));
        number(&report["comparisons"][2]["outputs"][0]["sqnr_db"])
    };
    assert!(sqnr_db("--recipe @/masked.toml") > sqnr_db("") + 8.0);
}

#[test]
fn an_ethos_u55_leaves_more_on_the_cpu_than_a_u85() {
    let scratch = Scratch::new();
    let left: Vec<Value> = inspected(&scratch, &format!("{LLAMA} --target tosa:16a8w --soc ethos-u55-128"))
        .iter()
        .map(|own| json!([own["severity"], own["node"]]))
        .collect();
    assert_eq!(left, [json!(["warning", "embedding"]), json!(["warning", "matmul"])]);
    assert!(inspected(&scratch, &format!("{LLAMA} --target tosa:16a8w --soc U85")).is_empty());
    assert!(inspected(&scratch, "models/cnn-int8.pt2 --soc Ethos-U55").is_empty());
    assert_mentions(
        inspected(&scratch, "models/cnn.pt2 --target tosa:fp32 --soc U85")[0]["summary"].as_str().unwrap(),
        &["float arithmetic"],
    );
}

#[test]
fn chips_are_listed_and_mistakes_get_the_nearest_names() {
    let scratch = Scratch::new();
    assert_mentions(
        &scratch.execute("targets").stdout,
        &["16a4w-block", "v68  SA8295", "Ethos-U85", "SDK before 2.35", "htp_rules.py"],
    );
    assert_mentions(
        &scratch.refusal("inspect models/cnn.pt2 --target htp:8a8w --soc SM8560"),
        &["did you mean", "SM8650", "SM8550"],
    );
    assert_mentions(&scratch.refusal("diff models/cnn.pt2 --target htp:8a8w --soc U55"), &["tosa target"]);
    assert_mentions(&scratch.refusal("diff models/cnn.pt2 --target htp:8a8w --sdk new"), &["SDK version"]);
}

#[test]
fn the_simulator_says_what_it_needs() {
    let scratch = Scratch::new();
    assert_mentions(&scratch.refusal("diff models/cnn.pt2 --target qnn-sim:fp16"), &["ONNX"]);
    let model = "artifacts/cnn.onnx --inputs artifacts/cnn-inputs.npz";
    assert_mentions(&scratch.refusal(&format!("diff {model} --target qnn-sim:8a8w")), &["QDQ"]);
    let output = scratch
        .command(&format!("diff {model} --target qnn-sim:fp16"))
        .env("DRIFTSCOPE_PYTHON", scratch.path("none"))
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert_mentions(&String::from_utf8(output.stderr).unwrap(), &["pip install onnxruntime onnxruntime-qnn"]);
}
