//! Planted faults: each is blamed on its node, and the fix that is printed works.

mod common;

use common::{Scratch, assert_mentions, number};
use serde_json::Value;

/// Checks the first finding, and that no error is left once its recipe is applied.
fn blames(arguments: &str, kind: &str, node: &str) -> Value {
    let scratch = Scratch::new();
    let finding = scratch.diff(arguments)["findings"][0].clone();
    assert_eq!([&finding["kind"], &finding["severity"], &finding["node"]], [kind, "error", node], "{finding:#}");
    assert_eq!(finding["fix"]["verified"], true, "{finding:#}");
    if let Some(rules) = finding["fix"]["recipe"].as_str() {
        scratch.write("fix.toml", format!("version = 1\n{rules}"));
        let after = scratch.diff(&format!("{arguments} --recipe @/fix.toml"));
        assert_ne!(after["findings"][0]["severity"], "error", "{:#}", after["findings"]);
    }
    finding
}

#[test]
fn a_square_that_overflows_fp16_is_one_finding_for_all_its_norms() {
    let finding = blames("models/llama-outlier.pt2 --target float:fp16", "overflow", "mul_12");
    assert_eq!(
        (&finding["module"], finding["nodes"].as_array().unwrap().len()),
        (&Value::from("layers.1.attention_norm"), 3)
    );
    assert_mentions(finding["source"].as_str().unwrap(), &["networks.py:", "(x * x).mean"]);
    assert!(number(&finding["evidence"]["largest"]) > 65504.0 && number(&finding["fix"]["sqnr_db_after"]) > 50.0);
}

#[test]
fn a_norm_that_is_one_operator_does_not_overflow() {
    let scratch = Scratch::new();
    assert_eq!(scratch.diff("models/llama-outlier.pt2 --target htp:fp16")["findings"], serde_json::json!([]));
    scratch.write("spelled-out.toml", "version = 1\n[options]\nrecompose_norms = false");
    assert_eq!(
        scratch.diff("models/llama-outlier.pt2 --target htp:fp16 --recipe @/spelled-out.toml")["findings"][0]["kind"],
        "overflow"
    );
}

#[test]
fn an_epsilon_that_underflows_is_blamed_and_not_the_nan_after_it() {
    assert_eq!(
        blames("models/normalise.pt2 --target float:fp16", "underflow", "clamp_min")["evidence"]["epsilon"],
        1e-12
    );
}

#[test]
fn an_infinite_mask_is_harmless_in_float_and_an_error_at_its_source_in_integers() {
    assert_eq!(
        Scratch::new().diff("models/llama-mask-input.pt2 --target float:fp16")["findings"],
        serde_json::json!([])
    );
    let finding = blames("models/llama-mask-input.pt2 --target tosa:8a8w", "nonfinite", "mask");
    assert_eq!(
        (&finding["evidence"]["value"], &finding["evidence"]["path"]),
        (&Value::from("-inf"), &serde_json::json!(["mask", "add_3"]))
    );
}

#[test]
fn an_infinity_that_the_flow_replaces_is_still_reported_at_its_source() {
    let report = Scratch::new().diff("models/llama-outlier.pt2 --target htp:16a16w");
    let finding = report["findings"].as_array().unwrap().iter().find(|finding| finding["kind"] == "nonfinite").unwrap();
    assert_eq!((&finding["node"], number(&finding["evidence"]["replacement"])), (&Value::from("b_mask"), -65535.0));
}

#[test]
fn a_huge_mask_collapses_the_scores() {
    blames(
        "models/llama-mask-input.pt2 --inputs models/llama-huge-mask.npz --target tosa:8a8w",
        "range-collapse",
        "mask",
    );
}

#[test]
fn calibration_on_other_data_saturates() {
    let finding = blames("models/cnn.pt2 --calibrate models/cnn-faint-samples --target htp:8a8w", "saturation", "x");
    assert_mentions(finding["fix"]["summary"].as_str().unwrap(), &["Calibrate on data like the inputs"]);
}

#[test]
fn a_bias_that_leaves_int32_is_blamed_on_its_layer() {
    blames("models/cnn-faint-weights.pt2 --target htp:16a8w", "overflow", "conv2d_2");
}

#[test]
fn without_experiments_damage_is_still_an_error_and_no_fix_is_called_verified() {
    let scratch = Scratch::new();
    let symptom = &scratch.diff("models/llama-outlier.pt2 --target float:fp16 --no-diagnose")["findings"][0];
    assert_eq!((&symptom["kind"], &symptom["fix"]["verified"]), (&Value::from("overflow"), &Value::from(false)));
    let unexplained = scratch
        .diff("models/llama-mask-input.pt2 --inputs models/llama-huge-mask.npz --target tosa:8a8w --no-diagnose");
    assert_eq!(unexplained["findings"][0]["severity"], "error");
}

#[test]
fn healthy_models_raise_no_error() {
    let targets = "--target tosa:8a8w --target tosa:16a8w --target htp:8a8w --target htp:16a8w --target htp:fp16 --target float:bf16";
    for model in ["cnn.pt2", "cnn-int8.pt2", "encoder.pt2", "llama-mask-input.pt2 --inputs models/llama-mild-mask.npz"]
    {
        let report = Scratch::new().diff(&format!("models/{model} {targets}"));
        assert_ne!(report["findings"][0]["severity"], "error", "{model}: {:#}", report["findings"]);
    }
}
