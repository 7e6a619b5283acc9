//! ONNX Runtime's own operators, control flow and other rare forms, against its results.

mod common;

use common::{Scratch, assert_all_match, named_tensors};

#[test]
fn every_family_gives_what_onnx_runtime_does() {
    for family in ["fused", "packed", "attention", "recurrent", "control", "signal", "narrow"] {
        let outputs = Scratch::new().run(&format!("runtime/{family}.onnx --inputs runtime/{family}-inputs.npz"));
        assert_all_match(family, &named_tensors(&format!("runtime/{family}-expected.npz")), &outputs);
    }
}

#[test]
fn a_table_that_is_dequantized_after_its_lookup_is_a_weight_and_no_fault_of_an_operator() {
    let files = "runtime/embeddings.onnx runtime/embeddings-int8.onnx --inputs runtime/embeddings-inputs.npz";
    let report = Scratch::new().diff(&format!("{files} --min-sqnr 40"));
    let kinds = Vec::from_iter(report["findings"].as_array().unwrap().iter().map(|own| own["kind"].as_str().unwrap()));
    assert!(kinds.contains(&"weight-precision") && !kinds.contains(&"op-mismatch"), "{kinds:?}");
}
