//! A fix can be pasted and used, gives what is printed, stays on the chip where it can, and says what it costs.

mod common;

use common::{Scratch, assert_mentions, number, report_of};
use serde_json::Value;

const OUTLIER: &str = "models/llama-outlier.pt2 --target float:fp16";
const CNN: &str = "models/cnn.pt2 --inputs models/cnn-samples";

fn final_db(report: &Value) -> f64 {
    number(&report["comparisons"].as_array().unwrap().last().unwrap()["outputs"][0]["sqnr_db"])
}

/// The first fix of a job, which must give its figure from a file that holds nothing else.
fn pasted(job: &str, options: &str) -> Value {
    let scratch = Scratch::new();
    let fix = scratch.diff(&format!("{job} {options}"))["findings"][0]["fix"].clone();
    scratch.write("pasted.toml", fix["recipe"].as_str().unwrap());
    let promised = fix.get("alone").map_or(&fix["sqnr_db_after"], |alone| &alone["sqnr_db"][1]);
    let fixed = scratch.diff(&format!("{job} --recipe @/pasted.toml --no-diagnose"));
    assert!((final_db(&fixed) - number(promised)).abs() < 0.01, "{fix:#}");
    fix
}

#[test]
fn a_fix_in_float_counts_the_nodes_that_leave_the_chip() {
    assert_eq!(pasted(OUTLIER, "")["cost"]["nodes_off_chip"], 6);
    assert_mentions(&Scratch::new().execute(&format!("diff {OUTLIER}")).stdout, &["6 nodes off the chip"]);
}

#[test]
fn no_float_proposes_no_node_off_the_chip() {
    let scratch = Scratch::new();
    let report = scratch.diff(&format!("{OUTLIER} --no-float --fix-out @/fix.toml"));
    assert_eq!(report["findings"][0]["fix"]["verified"], false);
    assert!(!report.to_string().contains("float = true"));
    assert!(!std::fs::read_to_string(scratch.path("fix.toml")).unwrap().contains("float"));
}

#[test]
fn a_norm_that_overflows_is_rescaled_and_keeps_its_float_function() {
    let fix = pasted(OUTLIER, "--transforms");
    assert!(number(&fix["sqnr_db_after"]) > 40.0 && fix["cost"]["nodes_off_chip"] == 0, "{fix:#}");
    let scratch = Scratch::new();
    // No power of two, so that the product rounds.
    scratch.write("all.toml", "[[rule]]\nnorm_scale = 0.003\n");
    for model in ["models/llama-outlier.pt2", "models/encoder.pt2"] {
        let db = final_db(&scratch.diff(&format!("{model} --target float:fp32 --recipe @/all.toml")));
        assert!((80.0..f64::INFINITY).contains(&db), "{model}: {db}");
    }
    assert_mentions(
        &scratch.refusal(&format!("diff {CNN} --target float:fp16 --recipe @/all.toml")),
        &["rule 1", "needs a norm"],
    );
}

#[test]
fn a_bias_that_overflows_gets_a_least_weight_scale() {
    let fix = pasted("models/cnn-faint-weights.pt2 --target htp:16a8w", "");
    assert_mentions(fix["recipe"].as_str().unwrap(), &["module = ", "min_weight_scale"]);
    assert!(number(&fix["sqnr_db_after"]) > 30.0, "{fix:#}");
    assert_eq!(fix["cost"]["weight_bytes"][0], fix["cost"]["weight_bytes"][1]);
}

#[test]
fn one_rule_for_the_whole_model_comes_before_narrow_ones() {
    let scratch = Scratch::new();
    scratch.write("clipping.toml", "[[rule]]\npercentile = 80\n");
    let report = scratch.diff(&format!("{CNN} --target tosa:8a8w --recipe @/clipping.toml --fix-out @/fix.toml"));
    let fix = &report["findings"][0]["fix"];
    assert_eq!(fix["recipe"], "[[rule]]\nobserver = \"min-max\"\n");
    assert_eq!(std::fs::read_to_string(scratch.path("fix.toml")).unwrap().matches("[[rule]]").count(), 2);
    let fixed = scratch.diff(&format!("{CNN} --target tosa:8a8w --recipe @/fix.toml"));
    assert!((final_db(&fixed) - number(&fix["sqnr_db_after"])).abs() < 0.01);
}

#[test]
fn a_budget_of_activation_bits_is_kept_and_used() {
    let scratch = Scratch::new();
    let tuned = |budget: f64| {
        let options = format!("--calibrate models/cnn-samples --target htp:8a8w --max-activation-bits {budget}");
        let report = report_of(scratch.command(&format!("tune {CNN} {options} --out @/r.toml")));
        assert!(number(&report["mean_activation_bits"]) <= budget && report["tune"]["is_met"] == true);
        assert_eq!(final_db(&scratch.diff(&format!("{CNN} --target htp:8a8w --recipe @/r.toml"))), final_db(&report));
        (number(&report["mean_activation_bits"]), final_db(&report))
    };
    let (tight, middling, loose) = (tuned(8.0), tuned(13.0), tuned(16.0));
    assert_eq!((tight.0, loose.0), (8.0, 16.0));
    assert!(middling.0 > 8.0 && tight.1 < middling.1 && middling.1 < loose.1, "{tight:?} {middling:?} {loose:?}");
}
