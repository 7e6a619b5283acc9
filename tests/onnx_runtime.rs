//! ONNX Runtime's own operators, control flow and other rare forms, against its results.

mod common;

use common::{Scratch, assert_all_match, named_tensors};

#[test]
fn every_family_gives_what_onnx_runtime_does() {
    for family in ["fused", "packed", "attention", "recurrent", "control", "signal"] {
        let outputs = Scratch::new().run(&format!("runtime/{family}.onnx --inputs runtime/{family}-inputs.npz"));
        assert_all_match(family, &named_tensors(&format!("runtime/{family}-expected.npz")), &outputs);
    }
}
