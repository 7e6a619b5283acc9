//! ONNX, `.pte` and `.tosa` files against ONNX Runtime, PyTorch and Arm's reference model, and `inspect`.

mod common;

use common::{Scratch, assert_all_match, assert_mentions, fixture, named_tensors, sqnr_db, tensor};
use driftscope_formats::{Artifact, Reading};

const IMAGE: &str = "--inputs models/cnn-samples/0.npz";

#[test]
fn onnx_files_match_onnx_runtime() {
    let scratch = Scratch::new();
    let results = |name: &str| {
        (
            named_tensors(&format!("artifacts/{name}-expected.npz")),
            scratch.run(&format!("artifacts/{name}.onnx --inputs artifacts/{name}-inputs.npz")),
        )
    };
    for name in ["cnn", "encoder", "legacy", "llama", "dynamic", "recurrent", "cnn-qlinear", "dynamic-int8"] {
        let (expected, got) = results(name);
        assert_all_match(name, &expected, &got);
    }
    // ONNX Runtime leaves out some fp16 roundings, and a float sum in another order moves a code by one.
    for (name, least_db) in [("cnn-fp16", 55.0), ("cnn-qdq", 40.0), ("cnn-16a4w", 80.0), ("cnn-contrib", 80.0)] {
        let (expected, got) = results(name);
        assert!(sqnr_db(&expected[0].1, &got[0]) > least_db, "{name}");
    }
}

#[test]
fn targets_run_on_onnx_wholly_in_integers() {
    for arguments in ["cnn.onnx --target tosa:8a8w", "cnn-qdq.onnx --target htp", "llama.onnx --target htp:16a8w"] {
        let inputs = arguments.split('.').next().unwrap();
        let report = Scratch::new().diff(&format!("artifacts/{arguments} --inputs artifacts/{inputs}-inputs.npz"));
        let is_fine =
            |finding: &serde_json::Value| finding["severity"] == "warning" && finding["kind"] != "unsupported";
        assert!(report["findings"].as_array().unwrap().iter().all(is_fine), "{arguments}");
        assert!(
            common::number(&report["comparisons"].as_array().unwrap().last().unwrap()["outputs"][0]["sqnr_db"]) > 25.0,
            "{arguments}"
        );
    }
}

#[test]
fn tosa_files_equal_the_reference_model() {
    for name in ["cnn", "encoder"] {
        let got = Scratch::new().run(&format!("artifacts/{name}.tosa --inputs artifacts/{name}-tosa-in.npy"));
        assert_eq!(
            got[0].values::<i64>(),
            tensor(&fixture(&format!("artifacts/{name}-tosa-out.npy"))).values::<i64>(),
            "{name}"
        );
    }
}

#[test]
fn pte_files_match_pytorch() {
    let (scratch, expected) = (Scratch::new(), named_tensors("models/cnn-expected.npz"));
    for (artifact, stage) in
        [("cnn.pte", 0), ("methods.pte --method classify", 0), ("cnn-int8.pte", 1), ("cnn-tosa.pte", 2)]
    {
        assert_all_match(artifact, &expected[stage..=stage], &scratch.run(&format!("artifacts/{artifact} {IMAGE}")));
    }
    assert_all_match("ETRecord", &expected[..1], &scratch.run("artifacts/cnn.etrecord"));
    assert_all_match(
        "channels-last",
        &named_tensors("artifacts/channels-last-expected.npz"),
        &scratch.run(&format!("artifacts/channels-last.pte {IMAGE}")),
    );
    let dynamic = scratch.run("artifacts/dynamic.pte --inputs programs/dynamic-inputs/2.npz");
    assert_all_match("dynamic", &named_tensors("artifacts/dynamic-pte-expected.npz"), &dynamic);
}

#[test]
fn what_cannot_be_run_is_named_with_what_to_bring() {
    let scratch = Scratch::new();
    let mut opaque = std::fs::read(fixture("artifacts/cnn-xnnpack.pte")).unwrap();
    let header = opaque.windows(4).position(|own| own == b"XH00").unwrap();
    opaque[header] = b'?';
    assert_mentions(
        &scratch.write("opaque.pte", opaque).refusal("run @/opaque.pte --out @/out"),
        &["XnnpackBackend", "boundary: float32 [1, 3, 8, 8]", "Bring the .pt2"],
    );
    assert_mentions(&scratch.refusal("run artifacts/methods.pte --out @"), &["--method", "classify, encode"]);
    for (file, missing) in [("llama.onnx", "llama.onnx.data"), ("methods.pte", ".ptd")] {
        scratch.write("alone", std::fs::read(fixture("artifacts").join(file)).unwrap());
        assert_mentions(&scratch.refusal("run @/alone --method encode --out @"), &[missing, "beside"]);
    }
}

#[test]
fn a_file_of_any_format_cut_off_is_refused() {
    let scratch = Scratch::new();
    for file in [
        "cnn.onnx",
        "cnn.pte",
        "cnn.tosa",
        "cnn-tosa.pte",
        "cnn.etrecord",
        "../mobile/int8.tflite",
        "../mobile/int8.pte",
    ] {
        let bytes = std::fs::read(fixture("artifacts").join(file)).unwrap();
        for step in 1..12 {
            assert!(
                Artifact::open(
                    &scratch.write("cut", &bytes[..bytes.len() * step / 12]).path("cut"),
                    &Reading::default()
                )
                .is_err(),
                "{file}"
            );
        }
    }
}

#[test]
fn inspect_shows_signature_state_encodings_and_delegates() {
    let cases: [(&str, &[&str]); 6] = [
        (
            "models/cnn-int8.pt2",
            &["x: float32 [1, 3, 8, 8]", "4  aten.conv2d.default", "constants, 8 bits, by channel"],
        ),
        ("programs/cache.pt2", &["state", "b_history: float32 [4, 2, 4]"]),
        ("programs/unsupported.pt2", &["cannot be run", "aten.linalg_eigh.default"]),
        ("artifacts/dynamic.onnx", &["ONNX, opset", "x: float32 [?, ?, 4]"]),
        (
            "artifacts/cnn-tosa.pte",
            &["TOSABackend at 0:1, which can run", "tosa_spec: TOSA-1.0+INT", "int8 [1, 3, 8, 8], scale 0.02"],
        ),
        (
            "artifacts/compare.pte --instruction 0:0",
            &["aten.le.Tensor_out", "int64 [2048], from input 0", "broadcasts [2048] against [1, 1]"],
        ),
    ];
    for (arguments, phrases) in cases {
        let outcome = Scratch::new().execute(&format!("inspect {arguments}"));
        assert_eq!(outcome.status, 0, "{}", outcome.stderr);
        assert_mentions(&outcome.stdout, phrases);
    }
    let named = Scratch::new()
        .execute("inspect artifacts/cnn.pte --etrecord artifacts/cnn.etrecord --instruction 0:2 --json -")
        .stdout;
    assert_mentions(&named, &["\"node\": \"relu\"", "\"module\": \"stem.2\"", "instruction 0:1"]);
}
