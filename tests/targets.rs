//! The targets against Arm's flow and PyTorch's observers, and their arithmetic.

mod common;

use common::{Scratch, named_tensors, number, sqnr_db, tensor};
use driftscope_graph::DType;
use serde_json::Value;

const CNN: &str = "models/cnn.pt2 --inputs models/cnn-samples/0.npz --calibrate models/cnn-samples";

fn arm(stage: &str) -> driftscope_graph::Tensor {
    named_tensors("models/cnn-expected.npz").into_iter().find(|(name, _)| name == stage).unwrap().1
}

fn output_db(comparison: &Value) -> f64 {
    number(&comparison["outputs"][0]["sqnr_db"])
}

#[test]
fn a_quantized_model_equals_pytorch_as_written_and_the_reference_model_on_tosa() {
    let scratch = Scratch::new();
    for (arguments, stage) in [
        ("", "fakequant"),
        ("--target fakequant", "fakequant"),
        ("--target tosa", "tosa"),
        ("--target tosa:16a8w", "tosa"),
    ] {
        assert_eq!(
            scratch.run(&format!("models/cnn-int8.pt2 {arguments}"))[0].bits::<f32>(),
            arm(stage).bits::<f32>(),
            "{arguments}"
        );
    }
}

#[test]
fn our_own_quantization_loses_what_arms_does() {
    let ours = sqnr_db(&arm("float"), &Scratch::new().run(&format!("{CNN} --target tosa:8a8w"))[0]);
    let theirs = sqnr_db(&arm("float"), &arm("tosa"));
    assert!((ours - theirs).abs() < 2.0, "{ours} against {theirs}");
}

#[test]
fn observers_agree_with_pytorchs() {
    let scratch = Scratch::new();
    for (observer, expected) in named_tensors("models/heavy-tails-expected.npz") {
        scratch.write("recipe.toml", format!("version = 1\n[[rule]]\nobserver = '{observer}'\npercentile = 99"));
        let report = scratch.diff(
            "models/tanh.pt2 --inputs models/heavy-tails --target fakequant:8a8w --recipe @/recipe.toml --no-diagnose",
        );
        let (encoding, expected) = (&report["comparisons"][0]["tensors"][0]["encoding"], expected.values::<f64>());
        // Percentiles are counted in buckets 3% wide, and histograms are merged otherwise than PyTorch's.
        let (relative, steps) = if observer.starts_with('m') { (1e-6, 0.0) } else { (0.03, 2.0) };
        assert!(
            (number(&encoding["scale"]) / expected[0] - 1.0).abs() < relative,
            "{observer}: {encoding} against {expected:?}"
        );
        assert!(
            (number(&encoding["zero_point"]) - expected[1]).abs() <= steps,
            "{observer}: {encoding} against {expected:?}"
        );
    }
}

#[test]
fn every_scheme_runs_wholly_on_its_target_and_close_to_fake_quant() {
    let schemes = [
        ("float:fp32", 120.0),
        ("float:fp16", 50.0),
        ("float:bf16", 35.0),
        ("fakequant:8a8w", 25.0),
        ("fakequant:16a8w", 35.0),
        ("fakequant:16a16w", 65.0),
        ("fakequant:8a4w", 12.0),
        ("fakequant:16a4w", 12.0),
        ("fakequant:16a4w-block", 12.0),
        ("tosa:8a8w", 25.0),
        ("tosa:16a8w", 35.0),
        ("tosa:fp32", 110.0),
        ("tosa:fp16", 50.0),
        ("htp:fp16", 50.0),
        ("htp:8a8w", 25.0),
        ("htp:16a8w", 35.0),
        ("htp:16a16w", 65.0),
        ("htp:16a4w", 12.0),
        ("htp:16a4w-block", 12.0),
    ];
    let scratch = Scratch::new();
    for model in
        ["models/cnn.pt2", "models/encoder.pt2", "models/llama-mask-input.pt2 --inputs models/llama-mild-mask.npz"]
    {
        for (target, least_db) in schemes {
            let report = scratch.diff(&format!("{model} --target {target} --no-diagnose"));
            if model.contains("cnn") && target.ends_with("16a16w") {
                // Two 16-bit scales make the step of a convolution's int32 bias too small.
                assert_eq!(report["findings"][0]["kind"], "overflow");
                continue;
            }
            let stages = report["comparisons"].as_array().unwrap();
            let is_integer = target.contains('w') && !target.starts_with("fakequant");
            let count = 1 + usize::from(is_integer) + usize::from(is_integer || target.starts_with("tosa"));
            assert_eq!((stages.len(), &stages[count - 1]["candidate"]), (count, &Value::from(target)));
            let (first, last) =
                (output_db(&stages[count - 1 - usize::from(is_integer)]), output_db(&stages[count - 1]));
            assert!(last >= least_db, "{model} on {target}: {last} dB");
            // TOSA's 16-bit tables are coarser than fake-quant.
            assert!(
                first == last || (first - last).abs() < 3.0 || target == "tosa:16a8w",
                "{model} on {target}: {first} and {last} dB"
            );
            assert!(
                report["findings"].as_array().unwrap().iter().all(|finding| finding["kind"] != "unsupported"),
                "{model} on {target}"
            );
        }
    }
}

#[test]
fn intermediates_of_an_integer_target_are_codes_with_their_encodings() {
    let scratch = Scratch::new();
    scratch.run(&format!("{CNN} --target htp:16a8w --all"));
    let manifest: Value = serde_json::from_slice(&std::fs::read(scratch.path("out/manifest.json")).unwrap()).unwrap();
    let sigmoid = manifest["tensors"].as_array().unwrap().iter().find(|entry| entry["node"] == "sigmoid").unwrap();
    assert_eq!((&manifest["version"], number(&sigmoid["encoding"]["scales"][0])), (&Value::from(1), 1.0 / 65536.0));
    assert_eq!(tensor(&scratch.path("out/sigmoid.npy")).dtype(), DType::U16);
}

#[test]
fn results_depend_on_neither_threads_nor_instruction_set() {
    let scratch = Scratch::new();
    let report =
        |threads: u32| scratch.diff(&format!("{CNN} --target tosa:8a8w --target float:fp16 --threads {threads}"));
    assert_eq!(report(1), report(3));
    for simd in ["avx2", "portable"] {
        assert!(
            scratch
                .command("run models/cnn-int8.pt2 --target tosa --out @")
                .env("DRIFTSCOPE_SIMD", simd)
                .output()
                .unwrap()
                .status
                .success()
        );
        assert_eq!(tensor(&scratch.path("output_0.npy")).bits::<f32>(), arm("tosa").bits::<f32>(), "{simd}");
    }
}

#[test]
fn an_operator_with_no_integer_form_stays_in_float_with_a_warning() {
    let report = Scratch::new().diff("models/unusual.pt2 --target tosa:8a8w");
    let finding = &report["findings"][0];
    assert_eq!([&finding["kind"], &finding["severity"], &finding["node"]], ["unsupported", "warning", "atan2"]);
    assert!(output_db(&report["comparisons"][2]) > 30.0);
}

#[test]
fn decomposition_is_a_stage_whose_steps_stand_under_their_parent() {
    let report = Scratch::new().diff("models/encoder.pt2 --target tosa:16a8w");
    let stages = report["comparisons"].as_array().unwrap();
    let chain: Vec<_> =
        stages.iter().map(|stage| (stage["candidate"].as_str().unwrap(), stage["previous"].as_str())).collect();
    assert_eq!(
        chain,
        [("decomposed", None), ("fakequant:16a8w", Some("decomposed")), ("tosa:16a8w", Some("fakequant:16a8w"))]
    );
    assert!(output_db(&stages[0]) > 110.0);
    let scratch = Scratch::new();
    let llama = "models/llama-mask-input.pt2 --inputs models/llama-mild-mask.npz --target";
    let [fake, real] =
        ["fakequant", "tosa"].map(|name| scratch.run(&format!("{llama} {name}:16a8w")).remove(0).cast(DType::F64));
    let reported =
        number(&scratch.diff(&format!("{llama} tosa:16a8w"))["comparisons"][2]["outputs"][0]["previous_sqnr_db"]);
    assert!((reported - sqnr_db(&fake, &real)).abs() < 1e-3);
    let norm = stages[2]["tensors"].as_array().unwrap().iter().find(|row| row["node"] == "layer_norm").unwrap();
    let root =
        norm["steps"].as_array().unwrap().iter().find(|step| step["candidate_node"] == "layer_norm/rsqrt").unwrap();
    assert!((30.0..80.0).contains(&number(&root["sqnr_db"])) && root["encoding"]["bits"] == 16, "{root:#}");
}

#[test]
fn our_lowering_of_a_16_bit_encoder_equals_arms() {
    let scratch = Scratch::new();
    let arms =
        scratch.run("artifacts/encoder-tosa.pte --inputs artifacts/encoder-inputs.npz")[0].bits::<f32>().to_vec();
    assert_eq!(
        scratch.run("artifacts/encoder-int16.pt2 --inputs artifacts/encoder-inputs.npz --target tosa")[0].bits::<f32>(),
        arms
    );
}
