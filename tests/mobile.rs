//! `.tflite` files and XNNPACK delegates, against their own runtimes, and the targets that stand for them.

mod common;

use common::{Scratch, assert_all_match, assert_mentions, named_tensors, number, report_of, sqnr_db};
use serde_json::Value;

const SAMPLES: &str = "--inputs mobile/samples";

fn final_db(arguments: &str) -> f64 {
    let report = Scratch::new().diff(&format!("{arguments} {SAMPLES} --no-diagnose"));
    number(&report["comparisons"].as_array().unwrap().last().unwrap()["outputs"][0]["sqnr_db"])
}

#[test]
fn a_tflite_gives_what_litert_does_with_every_code_equal() {
    let operators = ["operators-float32", "operators-int8", "operators-uint8", "operators-int16"];
    for name in operators.into_iter().chain(["float", "int8", "16x8", "dynamic", "blocks"]) {
        let outputs = Scratch::new().run(&format!("mobile/{name}.tflite --inputs mobile/{name}-tflite-inputs.npz"));
        assert_all_match(name, &named_tensors(&format!("mobile/{name}-tflite-expected.npz")), &outputs);
    }
}

#[test]
fn signatures_branches_loops_composites_and_variables_give_what_litert_does() {
    let scratch = Scratch::new();
    for (key, expected) in named_tensors("mobile/control-results.npz") {
        let (method, x) = key.split_once(' ').unwrap();
        scratch.write("x.raw", x.parse::<f32>().unwrap().to_le_bytes());
        let outputs = scratch.run(&format!("mobile/control.tflite --method {method} --inputs @/x.raw"));
        assert_all_match(&key, &[(key.clone(), expected)], &outputs);
    }
    assert_mentions(&scratch.refusal("run mobile/control.tflite --out @/out"), &["--method", "step, other"]);
}

#[test]
fn every_operator_of_a_tflite_has_its_tensor_written() {
    let scratch = Scratch::new();
    scratch.run("mobile/int8.tflite --inputs mobile/samples/0.npy --all");
    let manifest = std::fs::read_to_string(scratch.path("out/manifest.json")).unwrap();
    assert_mentions(&manifest, &["Conv2d_stem;2", "Conv2d_depthwise;1", "Conv2d_project;2"]);
}

#[test]
fn reals_for_an_input_of_codes_are_quantized() {
    let outputs = Scratch::new().run("mobile/int8.tflite --inputs mobile/samples/0.npy");
    assert_all_match("int8", &named_tensors("mobile/int8-tflite-expected.npz"), &outputs);
}

#[test]
fn an_xnnpack_delegate_gives_what_executorch_does() {
    for name in ["float", "assorted", "channels-last", "int8", "dynamic", "8da4w", "half", "apart"] {
        let outputs = Scratch::new().run(&format!("mobile/{name}.pte --inputs mobile/samples/0.npy"));
        let expected = named_tensors(&format!("mobile/{}-pte-expected.npz", name.replace("apart", "float")));
        assert_eq!(expected.len(), outputs.len());
        for ((key, expected), got) in expected.iter().zip(&outputs) {
            assert!(sqnr_db(expected, got) > if name == "half" { 55.0 } else { 80.0 }, "{name}: {key}");
        }
    }
    let scratch = Scratch::new();
    scratch.write("alone.pte", std::fs::read(common::fixture("mobile/apart.pte")).unwrap());
    assert_mentions(&scratch.refusal("run @/alone.pte --out @/out"), &[".ptd", "beside"]);
}

#[test]
fn both_align_with_their_source_and_with_each_other() {
    for files in ["float.pt2 mobile/float.tflite", "float.pt2 mobile/float.pte", "float.tflite mobile/float.pte"] {
        assert!(final_db(&format!("mobile/{files}")) > 100.0, "{files}");
    }
    for file in ["int8.tflite", "16x8.tflite", "dynamic.tflite", "blocks.tflite", "int8.pte", "8da4w.pte", "half.pte"] {
        let report = Scratch::new().diff(&format!("mobile/float.pt2 mobile/{file} {SAMPLES}"));
        assert!(report["findings"].as_array().unwrap().iter().all(|own| own["severity"] != "error"), "{file}");
    }
}

#[test]
fn a_fault_in_either_is_named_at_its_node() {
    let faults = [("leaky", "op-mismatch", "relu", "operator"), ("swapped", "weight-mismatch", "conv2d_2", "order")];
    for (fault, kind, node, difference) in faults {
        for format in ["tflite", "pte"] {
            let report = Scratch::new().diff(&format!("mobile/float.pt2 mobile/{fault}.{format} {SAMPLES}"));
            let errors = report["findings"].as_array().unwrap().iter().filter(|own| own["severity"] == "error");
            let found = Vec::from_iter(errors.map(|own| [&own["kind"], &own["node"], &own["difference"]["what"]]));
            assert_eq!(found, [[kind, node, difference]], "{format}");
        }
    }
}

#[test]
fn each_target_predicts_the_file_of_its_real_flow() {
    for (model, target, file) in [
        ("float.tflite", "litert:8a8w", "int8.tflite"),
        ("float.tflite", "litert:16a8w", "16x8.tflite"),
        ("float.pt2", "litert:8a8w", "int8.tflite"),
        ("float.pt2", "xnnpack:8a8w", "int8.pte"),
        ("float.pt2", "xnnpack:8da4w", "8da4w.pte"),
    ] {
        let predicted = final_db(&format!("mobile/{model} --target {target}"));
        let real = final_db(&format!("mobile/float.pt2 mobile/{file}"));
        assert!((predicted - real).abs() < 2.0, "{target}: {predicted} for {real}");
    }
}

#[test]
fn masked_scores_are_left_out_of_litert_s_ranges() {
    let scratch = Scratch::new();
    let mask = (0..64).map(|at| if at % 8 > at / 8 { f32::MIN } else { 0.0 });
    std::fs::write(scratch.path("mask.raw"), Vec::from_iter(mask.flat_map(f32::to_le_bytes))).unwrap();
    std::fs::write(scratch.path("x.raw"), Vec::from_iter((1..9).flat_map(i64::to_le_bytes))).unwrap();
    let inputs = "--inputs x=@/x.raw --inputs mask=@/mask.raw";
    let report = scratch.diff(&format!("models/llama-mask-input.pt2 {inputs} --target litert:8a8w --no-diagnose"));
    let rows = report["comparisons"].as_array().unwrap().last().unwrap()["tensors"].as_array().unwrap();
    let is_masked = |row: &&Value| row["stored"].is_null() && number(&row["baseline"]["min"]) < -3e38;
    let scales = Vec::from_iter(rows.iter().filter(is_masked).map(|row| number(&row["encoding"]["scale"])));
    assert!(!scales.is_empty() && scales.iter().all(|&scale| scale < 1.0), "{scales:?}");
}

#[test]
fn tune_searches_no_scales_that_the_flow_cannot_take() {
    for job in ["float.tflite --target litert:8a8w", "float.pt2 --target xnnpack:8da4w"] {
        let scratch = Scratch::new();
        let tuned = scratch
            .execute(&format!("tune mobile/{job} --calibrate mobile/samples --max-weight-bits 5 --out @/r.toml"));
        assert!(tuned.stdout.contains("as given") && !tuned.stdout.contains("searched scales"), "{}", tuned.stdout);
        if job.contains("litert") {
            let exported = scratch.execute(&format!("export mobile/{job} --recipe @/r.toml --litert-recipe @/r.json"));
            assert_eq!(exported.status, 0, "{}", exported.stderr);
        }
    }
}

#[test]
fn a_recipe_becomes_ai_edge_quantizers_or_is_refused() {
    let scratch = Scratch::new();
    let command = "export mobile/float.tflite --target litert:8a8w --recipe @/r.toml --litert-recipe @/r.json";
    scratch.write("r.toml", "version = 1\n[[rule]]\nmodule = 'stem'\nop = 'CONV_2D'\nactivation_bits = 16");
    assert_eq!(scratch.execute(command).status, 0);
    let entries: Vec<Value> = serde_json::from_slice(&std::fs::read(scratch.path("r.json")).unwrap()).unwrap();
    let bits =
        Vec::from_iter(entries.iter().map(|own| number(&own["op_config"]["activation_tensor_config"]["num_bits"])));
    assert_eq!(bits, [8.0, 16.0]);
    assert_mentions(entries[1]["regex"].as_str().unwrap(), &["^", r"Conv2d\_stem\;"]);
    assert!(entries[1]["regex"].as_str().unwrap().ends_with(";$"));
    scratch.write("r.toml", "version = 1\n[[rule]]\nnode = 'args_0'\nfloat = true");
    assert_eq!(scratch.execute(command).status, 0);
    assert_mentions(&std::fs::read_to_string(scratch.path("r.json")).unwrap(), &["INPUT", "no_quantize"]);
    scratch.write("r.toml", "version = 1\n[[rule]]\nobserver = 'min-max'");
    assert_mentions(&scratch.execute(command).stdout, &["driftscope.litert.calibrate"]);
    scratch.write("r.toml", "version = 1\n[[rule]]\nop = 'CONV_2D'\nobserver = 'min-max'");
    assert_mentions(&scratch.refusal(command), &["one observer for the whole model"]);
    scratch.write("r.toml", "version = 1\n[[rule]]\nobserver = 'percentile'");
    assert_mentions(&scratch.refusal(command), &["no setting for rule 1"]);
}

#[test]
fn both_formats_decode_and_a_stale_cache_is_named() {
    let text = "--tokens story/story.txt --tokenizer story/tokenizer.json --prompt-len 6";
    for (format, truth) in [("tflite", "--reference"), ("pte", "--prefill")] {
        let decoded = |graph: &str| {
            let line = format!("decode --decode mobile/story-{graph}.{format} {truth} story/prefill.pt2 {text}");
            report_of(Scratch::new().command(&line))
        };
        let healthy = decoded("decode");
        assert!(number(&healthy["comparisons"][0]["outputs"][0]["sqnr_db"]) > 100.0, "{format}");
        assert_eq!(decoded("forgetful")["findings"][0]["kind"], "kv-stale", "{format}");
    }
    let miscompiled = format!("decode --decode mobile/story-miscompiled.tflite --reference story/prefill.pt2 {text}");
    assert_eq!(report_of(Scratch::new().command(&miscompiled))["findings"][0]["kind"], "kv-layout");
    let alone = Scratch::new().refusal(&format!("decode --decode mobile/story-decode.tflite {text}"));
    assert_mentions(&alone, &["(prefill) has no logits", "--reference"]);
}

#[test]
fn an_operator_that_has_no_16_bits_is_exported_as_float() {
    let scratch = Scratch::new();
    scratch.write("r.toml", "version = 1\n[[rule]]\nactivation_bits = 16");
    let job = "mobile/operators-float32.tflite --target litert:8a8w --recipe @/r.toml";
    assert_eq!(scratch.execute(&format!("export {job} --litert-recipe @/r.json")).status, 0);
    let entries: Vec<Value> = serde_json::from_slice(&std::fs::read(scratch.path("r.json")).unwrap()).unwrap();
    let in_float = entries.iter().filter(|entry| entry["algorithm_key"] == "no_quantize" && entry["operation"] == "*");
    // The file has one each of a hardswish, a squared difference and a space-to-depth.
    assert_eq!(in_float.count(), 3);
}

#[test]
fn no_float_forbids_a_width_that_leaves_nodes_in_float() {
    let job =
        "mobile/operators-float32.tflite --target litert:8a8w --inputs mobile/operators-float32-tflite-inputs.npz";
    let widening_costs = |options: &str| -> Vec<u64> {
        let report = Scratch::new().diff(&format!("{job} --min-sqnr 45 {options}"));
        let fixes = report["findings"].as_array().unwrap().iter().map(|finding| &finding["fix"]);
        let widening = fixes.filter(|fix| fix["summary"].as_str().unwrap().contains("16-bit"));
        widening.filter_map(|fix| fix["cost"]["nodes_off_chip"].as_u64()).collect()
    };
    assert!(widening_costs("").iter().any(|&nodes| nodes > 0));
    assert_eq!(widening_costs("--no-float").into_iter().max(), Some(0));
}
