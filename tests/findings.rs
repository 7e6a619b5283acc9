//! Planted faults: each is blamed on its node, and the fix that is printed works.

mod common;

use common::{Scratch, assert_mentions, number};
use serde_json::Value;

fn errors(report: &Value) -> Vec<&Value> {
    report["findings"].as_array().unwrap().iter().filter(|finding| finding["severity"] == "error").collect()
}

/// Checks the first finding, and that no error is left once the recipe of its fixes is applied.
fn blames(arguments: &str, kind: &str, node: &str) -> Value {
    let scratch = Scratch::new();
    let finding = scratch.diff(&format!("{arguments} --fix-out @/fix.toml"))["findings"][0].clone();
    assert_eq!([&finding["kind"], &finding["severity"], &finding["node"]], [kind, "error", node], "{finding:#}");
    assert_eq!(finding["fix"]["verified"], true, "{finding:#}");
    if finding["fix"]["recipe"].is_string() {
        let after = scratch.diff(&format!("{arguments} --recipe @/fix.toml"));
        assert_eq!(errors(&after), Vec::<&Value>::new());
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
    assert!(errors(&scratch.diff("models/llama-outlier.pt2 --target htp:fp16")).is_empty());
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
fn a_range_inside_a_decomposed_operator_is_said_and_drawn_as_its_steps() {
    let report = Scratch::new().diff("causes/norm-epsilon/baseline.pt2 --target tosa:8a8w --min-sqnr 45");
    let finding = &report["findings"][0];
    let summary = finding["summary"].as_str().unwrap();
    assert_mentions(summary, &["The step `", "` inside `layer_norm`"]);
    let drawn = finding["surroundings"]["candidate"].as_array().unwrap();
    let step = drawn.iter().find(|step| step["op"] == summary.split('`').nth(1).unwrap()).unwrap();
    assert_mentions(step["result"].as_str().unwrap(), &["scale 1.53e-5"]);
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
fn the_fix_for_an_embedding_leaves_the_rest_of_the_model_quantized() {
    let report = Scratch::new().diff("models/llama-mask-input.pt2 --target tosa:8a8w --min-sqnr 45");
    let findings = report["findings"].as_array().unwrap();
    assert!(findings.iter().any(|finding| finding["node"] == "p_embedding_weight"), "{findings:#?}");
    let fixes: Vec<&Value> =
        findings.iter().map(|finding| &finding["fix"]).filter(|fix| fix["verified"] == true).collect();
    assert!(!fixes.is_empty(), "{findings:#?}");
    for fix in fixes {
        assert!(number(&fix["sqnr_db_after"]) < 90.0, "{fix:#}");
    }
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
        let on_targets = report["comparisons"].as_array().unwrap().iter().filter(|own| own["role"] == "target");
        assert_eq!(on_targets.count(), 6, "{model}");
        assert_eq!(errors(&report), Vec::<&Value>::new(), "{model}");
    }
}

#[test]
fn hazards_are_warnings() {
    let summaries = |arguments: &str| {
        let report = Scratch::new().diff(arguments);
        let warnings = report["findings"].as_array().unwrap().iter().filter(|finding| finding["severity"] == "warning");
        warnings.map(|finding| finding["summary"].as_str().unwrap().to_owned()).collect::<String>()
    };
    assert_mentions(
        &summaries("models/encoder.pt2 --target tosa:8a8w"),
        &["epsilon of 1e-5", "lost to its encoding's step"],
    );
    assert_mentions(
        &summaries("models/hazards.pt2 --target float:fp16"),
        &["would overflow", "`b_scratch` (buffer) looks uninitialised"],
    );
    assert_mentions(&summaries("models/hazards.pt2 --target htp:16a8w"), &["of what an int32 holds"]);
    assert_mentions(
        &summaries(
            "models/cnn.pt2 --calibrate models/cnn-faint-samples --target htp:8a8w --min-sqnr -20 --min-slice-sqnr -20 --max-kl 100",
        ),
        &["`x` (input) runs from"],
    );
}

#[test]
fn a_row_that_is_wholly_masked_is_nan_only_after_decomposition() {
    let report = Scratch::new().diff("models/empty-row.pt2 --target tosa:fp32");
    let first = &report["findings"][0];
    assert_eq!(
        [&first["kind"], &first["node"], &first["evidence"]["step"]],
        ["nonfinite", "scaled_dot_product_attention", "scaled_dot_product_attention/sub"]
    );
    assert_eq!(report["comparisons"][0]["outputs"][0]["sqnr_db"], "-inf");
}

#[test]
fn an_int64_that_the_target_narrows_is_an_overflow() {
    assert_mentions(
        blames("models/hashed.pt2 --target tosa:fp32", "overflow", "mul")["summary"].as_str().unwrap(),
        &["int32"],
    );
}

#[test]
fn the_user_sets_the_thresholds() {
    let scratch = Scratch::new();
    for threshold in ["--min-sqnr 60", "--max-kl 1e-7"] {
        let first = scratch.diff(&format!("models/cnn.pt2 --target tosa:8a8w {threshold}"))["findings"][0].clone();
        assert_eq!(first["severity"], "error", "{threshold}");
    }
    assert_mentions(&scratch.refusal("diff models/cnn.pt2 --target tosa:8a8w --max-kl 0"), &["above 0"]);
}

#[test]
fn what_is_kept_between_experiments_changes_no_result() {
    let report = |options: &str| {
        let mut report = Scratch::new().diff(&format!("models/cnn.pt2 --target tosa:8a8w --min-sqnr 60 {options}"));
        report["provenance"].take();
        report
    };
    let plain = report("--memory 1K --threads 1");
    assert!(errors(&plain).len() > 3);
    assert_eq!(plain, report("--threads 3"));
}
