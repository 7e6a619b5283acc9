//! `tune`, `export` and `--encodings`.

mod common;

use common::{Scratch, assert_mentions, fixture, number, report_of, sqnr_db, tensor};
use serde_json::Value;

const CNN: &str = "models/cnn.pt2 --calibrate models/cnn-samples --inputs models/cnn-samples";

fn final_db(report: &Value) -> f64 {
    number(&report["comparisons"].as_array().unwrap().last().unwrap()["outputs"][0]["sqnr_db"])
}

fn read(scratch: &Scratch, name: &str) -> String {
    std::fs::read_to_string(scratch.path(name)).unwrap()
}

#[test]
fn a_budget_is_kept_and_the_recipe_gives_what_was_reported() {
    let (scratch, target) = (Scratch::new(), format!("{CNN} --target htp:16a4w"));
    let report =
        report_of(scratch.command(&format!("tune {target} --max-weight-bits 5.5 --out @/r.toml --html @/r.html")));
    assert!((4.1..=5.5).contains(&number(&report["mean_weight_bits"])), "{}", report["tune"]);
    assert_eq!((&report["tune"]["is_met"], &report["tune"]["held_back"]), (&true.into(), &1.into()));
    assert_eq!(final_db(&scratch.diff(&format!("{target} --recipe @/r.toml"))), final_db(&report));
    assert!(final_db(&report) > final_db(&scratch.diff(&target)) + 1.0);
    assert_mentions(&read(&scratch, "r.toml"), &["% of the weights' error", "weight_bits = 8"]);
    assert_mentions(&read(&scratch, "r.html"), &["Size against accuracy"]);
}

#[test]
fn a_goal_is_reached_or_said_to_be_out_of_reach() {
    let scratch = Scratch::new();
    let met = report_of(scratch.command(&format!("tune {CNN} --target htp:16a4w --min-sqnr 17.9 --out @/r.toml")));
    assert_eq!(met["tune"]["is_met"], true);
    assert!((4.1..7.9).contains(&number(&met["mean_weight_bits"])), "{}", met["tune"]);
    let missed =
        scratch.execute(&format!("tune {CNN} --target htp:16a4w --min-sqnr 90 --max-weight-bits 4.5 --out @/r.toml"));
    assert_eq!(missed.status, 1);
    assert_mentions(&missed.stdout, &["cannot be met", "as given"]);
}

#[test]
fn only_what_the_chip_accepts_is_proposed() {
    let (scratch, model) = (Scratch::new(), "story/prefill.pt2 --target htp:16a4w-block --soc SA8295");
    let text = "--calibrate story/story.txt --inputs story/story.txt --tokenizer story/tokenizer.json";
    assert_eq!(scratch.execute(&format!("inspect {model}")).status, 1);
    assert_eq!(scratch.execute(&format!("tune {model} {text} --min-block-size 8 --out @/r.toml")).status, 0);
    assert_eq!(scratch.execute(&format!("inspect {model} --recipe @/r.toml")).status, 0);
    assert_mentions(&read(&scratch, "r.toml"), &["kv_8bit = true", "block_size = 8"]);
}

#[test]
fn scales_are_a_file_beside_the_recipe_and_for_this_model() {
    let scratch = Scratch::new();
    let command = "diff models/cnn.pt2 --target htp:16a4w --recipe @/r.toml";
    scratch.write("r.toml", "version = 1\nscales = '../secret'");
    assert_mentions(&scratch.refusal(command), &["beside the recipe"]);
    let other = vec![("linear_9/4/1".to_owned(), driftscope_graph::Tensor::vector(vec![0.1f32]))];
    driftscope_formats::write_safetensors(&scratch.path("s.safetensors"), other).unwrap();
    scratch.write("r.toml", "version = 1\nscales = 's.safetensors'");
    assert_mentions(&scratch.refusal(command), &["linear_9", "tune it again"]);
}

#[test]
fn each_of_aimets_formats_gives_its_simulations_result() {
    for (name, versions) in [("channels", &["0.6.1", "1.0.0", "2.0.0"][..]), ("blocks", &["1.0.0", "2.0.0"])] {
        for version in versions {
            let given = format!("aimet/model.onnx --inputs aimet/x.npy --encodings aimet/{name}-{version}.encodings");
            let [fake, integer] = ["fakequant", "htp"]
                .map(|backend| Scratch::new().run(&format!("{given} --target {backend}:8a8w")).remove(0));
            let expected = tensor(&fixture(&format!("aimet/{name}.npy")));
            // One element a step off, by a tie or by the bias's rounding, is 55 dB.
            assert!(sqnr_db(&expected, &fake) > 45.0 && sqnr_db(&expected, &integer) > 40.0, "{name} {version}");
        }
    }
}

#[test]
fn version_2_1_nests_the_two_levels_of_block_scales() {
    let mut file: Value =
        serde_json::from_slice(&std::fs::read(fixture("aimet/blocks-2.0.0.encodings")).unwrap()).unwrap();
    let entry =
        file["encodings"].as_array_mut().unwrap().iter_mut().find(|own| own.get("block_size").is_some()).unwrap();
    let [multiples, units] =
        ["per_block_int_scale", "per_channel_float_scale"].map(|key| entry.as_object_mut().unwrap().remove(key));
    entry["y_scale"] = serde_json::json!({"x": multiples.unwrap(), "x_scale": units.unwrap(), "axis": 1});
    file["version"] = "2.1.0".into();
    let scratch = Scratch::new();
    let got = scratch
        .write("e.json", file.to_string())
        .run("aimet/model.onnx --inputs aimet/x.npy --encodings @/e.json --target fakequant:8a8w");
    assert!(sqnr_db(&tensor(&fixture("aimet/blocks.npy")), &got[0]) > 45.0);
}

#[test]
fn encodings_for_another_model_are_refused() {
    let message =
        Scratch::new().refusal("diff models/hashed.pt2 --target htp:8a8w --encodings aimet/channels-1.0.0.encodings");
    assert_mentions(&message, &["channels-1.0.0.encodings", "none of its tensors"]);
}

#[test]
fn exported_files_give_what_the_target_does() {
    let cases = [
        ("aimet/model.onnx --inputs aimet/x.npy", "16a4w-block"),
        ("artifacts/cnn.onnx --inputs models/cnn-samples/0.npz", "8a8w"),
    ];
    for (model, scheme) in cases {
        let (scratch, inputs) = (Scratch::new(), model.split_once(' ').unwrap().1);
        let done =
            scratch.execute(&format!("export {model} --target htp:{scheme} --out @/q.onnx --overrides @/q.json"));
        assert_mentions(&(done.stdout + &done.stderr), &["as it is written"]);
        let planned = scratch.run(&format!("{model} --target htp:{scheme}")).remove(0);
        let written = scratch.run(&format!("@/q.onnx {inputs} --target htp")).remove(0);
        let imported = scratch.run(&format!("{model} --target htp:{scheme} --encodings @/q.json")).remove(0);
        assert!(sqnr_db(&planned, &written) > 50.0, "{model}: {}", sqnr_db(&planned, &written));
        // A reader of LPBQ rounds the weights at the deployed scales, and the target before those are rounded.
        assert!(
            sqnr_db(&planned, &imported) > if scheme == "8a8w" { 40.0 } else { 28.0 },
            "{model}: {}",
            sqnr_db(&planned, &imported)
        );
    }
    assert_mentions(
        &Scratch::new().refusal("export models/cnn.pt2 --target htp:8a8w --out @/q.onnx"),
        &["only an ONNX file"],
    );
}
