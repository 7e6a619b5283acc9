//! Recipes: what their rules select and set, and how mistakes in them are reported.

mod common;

use common::{Scratch, assert_mentions, number};
use serde_json::{Value, json};

/// The encoding of each tensor on the target, by node.
fn encodings(model: &str, target: &str, rules: &str) -> impl Fn(&str) -> Value + use<> {
    let scratch = Scratch::new();
    scratch.write("recipe.toml", format!("\u{feff}version = 1\r\n{rules}"));
    let report = scratch.diff(&format!("{model} --target {target} --recipe @/recipe.toml --no-diagnose"));
    let stage = report["comparisons"].as_array().unwrap().last().unwrap().clone();
    assert!(number(&stage["outputs"][0]["sqnr_db"]) > 12.0, "{}", stage["outputs"]);
    move |node| {
        stage["tensors"].as_array().unwrap().iter().find(|row| row["node"] == node).unwrap_or_else(|| panic!("{node}"))
            ["encoding"]
            .clone()
    }
}

const LLAMA: &str = "models/llama-mask-input.pt2 --inputs models/llama-mild-mask.npz";

#[test]
fn rules_select_by_module_operator_and_layer_and_later_ones_win() {
    let rules = "
        [[rule]]
        op = 'linear'
        weight_bits = 6
        [[rule]]
        module = 'layers.*.down'
        layers = [1, 1]
        weight_bits = 4
        block_size = 16
        [[rule]]
        module = 'head'
        granularity = 'tensor'
        weight_symmetric = false
        [[rule]]
        target = 'tosa'
        float = true";
    let of = encodings(LLAMA, "htp:16a8w", rules);
    let shape = |node: &str| json!([of(node)["bits"], of(node)["scales"]]);
    assert_eq!(
        [shape("p_layers_0_down_weight"), shape("p_layers_1_down_weight"), shape("p_head_weight")],
        [json!([6, 32]), json!([4, 128]), json!([6, 1])]
    );
}

#[test]
fn a_module_can_have_another_scheme_or_stay_in_float() {
    let of = encodings(
        LLAMA,
        "tosa:8a8w",
        "[[rule]]\nmodule = 'layers.0'\nscheme = '16a8w'\n[[rule]]\nmodule = 'head'\nfloat = true",
    );
    assert_eq!([&of("linear")["bits"], &of("linear_7")["bits"]], [16, 8]);
    assert_eq!([of("linear_14"), of("p_head_weight")], [Value::Null, Value::Null]);
}

#[test]
fn symmetry_and_fixed_encodings_are_kept() {
    let rules = "[[rule]]\nnode = 'sigmoid'\nencoding = { scale = 0.0078125, zero_point = 3 }\n[[rule]]\nnode = 'hardswish'\nencoding = { min = -1, max = 4.1 }\n[[rule]]\nnode = 'linear'\nactivation_symmetric = true";
    let of = encodings("models/cnn.pt2", "htp:8a8w", rules);
    assert_eq!((number(&of("sigmoid")["scale"]), number(&of("sigmoid")["zero_point"])), (0.0078125, 3.0));
    assert_eq!((number(&of("hardswish")["scale"]) as f32, number(&of("hardswish")["zero_point"])), (0.02, 50.0));
    assert_eq!(of("linear")["zero_point"], 0);
}

#[test]
fn mistakes_are_named_with_a_suggestion() {
    let cases: [(&str, &[&str]); 11] = [
        ("version = 'one'\n[[rule]]\nfloat = true", &["version = 1"]),
        ("version = 2\nnew_key = 1", &["version 2"]),
        ("version = 1\n[[rules]]\nfloat = true", &["did you mean `rule`"]),
        ("version = 1\n[[rule]]\n[[rule]]\nwieght_bits = 4", &["rule 2", "did you mean `weight_bits`"]),
        ("version = 1\n[[rule]]\nobserver = 'histgram'", &["did you mean `histogram`"]),
        ("version = 1\n[[rule]]\nscheme = '16a8'", &["did you mean `16a8w`"]),
        ("version = 1\n[[rule]]\ntarget = 'hpt'", &["did you mean `htp`"]),
        ("version = 1\n[[rule]]\nactivation_bits = 12", &["8 or 16"]),
        ("version = 1\n[[rule]]\nmodule = ['head', 'stme.*']", &["matches nothing", "did you mean `stem."]),
        ("version = 1\n[[rule]]\nmodule = 'head'\nop = 'conv2d'", &["no node meets all"]),
        ("version = 1\n[[rule]\n", &["line 2"]),
    ];
    let scratch = Scratch::new();
    for (recipe, phrases) in cases {
        let message = scratch
            .write("recipe.toml", recipe)
            .refusal("diff models/cnn.pt2 --target tosa:8a8w --recipe @/recipe.toml");
        assert_mentions(&message, &[phrases, &["recipe.toml"]].concat());
    }
}
