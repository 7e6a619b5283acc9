//! Transforms keep the float function, mend what they are for, and reach the files that `export` writes.

mod common;

use std::path::Path;

use common::{Scratch, assert_mentions, number, report_of};
use driftscope_formats::{Artifact, Reading, write_safetensors};
use driftscope_graph::{Node, Op, Tensor};
use serde_json::Value;

fn job(name: &str, format: &str, target: &str) -> String {
    format!("transforms/{name}.{format} --inputs transforms/{name} --target {target}")
}

fn stage_db(report: &Value, from_last: usize) -> f64 {
    let stages = report["comparisons"].as_array().unwrap();
    number(&stages[stages.len() - 1 - from_last]["outputs"][0]["sqnr_db"])
}

/// Writes `fix.toml`, which must give its promise. Gives its text, and the gain in dB.
fn fixed(scratch: &Scratch, job: &str) -> (String, f64) {
    let report = scratch.diff(&format!("{job} --transforms --no-float --fix-out @/fix.toml"));
    let after = scratch.diff(&format!("{job} --recipe @/fix.toml --no-diagnose"));
    assert!((stage_db(&after, 0) - number(&report["fixes"][0]["sqnr_db_after"])).abs() < 0.01, "{:#}", report["fixes"]);
    assert!(after["comparisons"].as_array().unwrap().len() == 1 || stage_db(&after, 2) >= 80.0);
    (std::fs::read_to_string(scratch.path("fix.toml")).unwrap(), stage_db(&after, 0) - stage_db(&report, 0))
}

/// Writes `fix.toml` with these rules too, and with scattered vectors for every layer.
fn with_any_vectors(scratch: &Scratch, model: &str, rules: &str) {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(model);
    let (graph, mut vectors) = (Artifact::open(&path, &Reading::default()).unwrap().graph, Vec::new());
    for (value, layer) in graph.nodes().filter(|(_, node)| node.op.has_weights()) {
        let channels =
            |own: &Node| own.size(if matches!(layer.op, Op::Conv(_)) { 1 } else { own.rank().unwrap() - 1 }).unwrap();
        let (inputs, results) = (channels(&graph[layer.inputs[0]]), channels(layer));
        for (key, count, size) in [("smooth", inputs, 1.0), ("equalize", results, 1.0), ("correct_bias", results, 0.05)]
        {
            let scattered = (0..count).map(|at| size * (0.7 + ((at * 7 + value.index()) % 11) as f32 / 15.0));
            vectors.push((format!("{}/{key}/{count}", layer.origin.name), Tensor::vector(scattered.collect())));
        }
    }
    write_safetensors(&scratch.path("v.safetensors"), vectors).unwrap();
    scratch.write("fix.toml", format!("scales = 'v.safetensors'\n[[rule]]\nsmooth = true\nequalize = true\n{rules}\n"));
}

#[test]
fn any_factors_keep_the_float_function() {
    let scratch = Scratch::new();
    let programs =
        ["models/cnn.pt2", "models/encoder.pt2", "models/llama-outlier.pt2", "models/gated.pt2", "verdicts/heads.pt2"];
    let files = ["cnn", "encoder", "llama"]
        .map(|name| (format!("artifacts/{name}.onnx"), format!("--inputs artifacts/{name}-inputs.npz")));
    for (model, inputs) in programs.map(|own| (own.to_owned(), String::new())).into_iter().chain(files) {
        with_any_vectors(&scratch, &model, "");
        let job = format!("{model} {inputs} --target float:fp32 --recipe @/fix.toml");
        let db = stage_db(&scratch.diff(&job), 0);
        assert!((80.0..f64::INFINITY).contains(&db), "{model}: {db}");
        assert!(
            inputs.is_empty() || scratch.execute(&format!("export {job} --float-out @/f.onnx")).status == 0,
            "{model}"
        );
    }
}

#[test]
fn each_trouble_gets_its_transform() {
    for format in ["pt2", "onnx"] {
        let (recipe, gain) = fixed(&Scratch::new(), &format!("{} --min-sqnr 30", job("uneven", format, "htp:8a8w")));
        assert!(recipe.contains("smooth") && !recipe.contains("bits") && gain > 10.0, "{gain}\n{recipe}");
    }
    let (recipe, gain) = fixed(&Scratch::new(), &format!("{} --min-sqnr 22", job("outlier", "pt2", "htp:8a8w")));
    assert!(recipe.contains("rotate") && gain > 5.0, "{gain}\n{recipe}");
    let (recipe, gain) = fixed(&Scratch::new(), &job("huge-stream", "pt2", "float:fp16"));
    assert!(recipe.contains("stream_scale") && gain > 40.0, "{recipe}");
}

#[test]
fn the_parts_of_an_output_get_a_scale_each() {
    let (scratch, job) = (Scratch::new(), job("joined", "pt2", "tosa:8a8w"));
    let fix = &scratch.diff(&format!("{job} --transforms --no-float --fix-out @/fix.toml"))["findings"][0]["fix"];
    assert_eq!(
        (&fix["recipe"], &fix["cost"]["nodes_off_chip"]),
        (&"[[rule]]\nsplit_output = true\n".into(), &0.into())
    );
    assert_eq!(scratch.execute(&format!("diff {job} --recipe @/fix.toml")).status, 0);
}

#[test]
fn none_is_proposed_without_the_flag() {
    let report = Scratch::new().diff(&format!("{} --min-sqnr 30", job("uneven", "pt2", "htp:8a8w")));
    assert!(report["findings"][0]["severity"] == "error" && !report.to_string().contains("smooth"));
}

#[test]
fn export_writes_the_transformed_model() {
    for name in ["uneven", "outlier"] {
        let (scratch, job) = (Scratch::new(), job(name, "onnx", "htp:8a8w"));
        let rules = if name == "outlier" { "mask_value = -20\nrotate = true" } else { "correct_bias = true" };
        with_any_vectors(&scratch, &format!("transforms/{name}.onnx"), rules);
        let export = format!("export {job} --recipe @/fix.toml");
        assert_eq!(scratch.execute(&format!("{export} --out @/qdq.onnx --float-out @/float.onnx")).status, 0);
        let against = |file: &str| {
            stage_db(
                &scratch.diff(&format!("transforms/{name}.onnx @/{file} --inputs transforms/{name} --no-diagnose")),
                0,
            )
        };
        let promised = stage_db(&scratch.diff(&format!("{job} --recipe @/fix.toml --no-diagnose")), 1);
        assert!((80.0..f64::INFINITY).contains(&against("float.onnx")));
        assert!((against("qdq.onnx") - promised).abs() < 1.0, "{name}: {} for {promised}", against("qdq.onnx"));
        assert_mentions(&scratch.refusal(&format!("{export} --overrides @/encodings.json")), &["--"]);
    }
}

#[test]
fn any_mix_keeps_the_float_function() {
    let scratch = Scratch::new();
    for rules in ["rotate = true", "stream_scale = 0.003", "rotate = true\nstream_scale = 30\nnorm_scale = 0.007"] {
        scratch.write("r.toml", format!("[[rule]]\n{rules}\n"));
        for model in ["transforms/outlier.pt2", "artifacts/llama.onnx --inputs artifacts/llama-inputs.npz"] {
            let db = stage_db(&scratch.diff(&format!("{model} --target float:fp32 --recipe @/r.toml")), 0);
            assert!((80.0..f64::INFINITY).contains(&db), "{rules} on {model}: {db}");
        }
        let export = format!("export {} --recipe @/r.toml --float-out @/f.onnx", job("outlier", "onnx", "float:fp16"));
        assert_eq!(scratch.execute(&export).status, 0, "{rules}");
    }
}

#[test]
fn one_that_has_no_place_is_refused() {
    let scratch = Scratch::new();
    for (key, need) in
        [("rotate", "RMS norms"), ("smooth", "vector"), ("correct_bias", "vector"), ("split_output", "concatenation")]
    {
        scratch.write("r.toml", format!("[[rule]]\n{key} = true\n"));
        assert_mentions(
            &scratch.refusal("diff models/encoder.pt2 --target htp:8a8w --recipe @/r.toml"),
            &["rule 1", key, need],
        );
    }
}

#[test]
fn tune_keeps_a_transform_and_its_vectors() {
    let (scratch, job) = (Scratch::new(), job("uneven", "pt2", "tosa:8a8w"));
    let tuned = |options: &str| {
        let command = format!("tune {job} --calibrate transforms/uneven --max-activation-bits 8 {options}");
        stage_db(&report_of(scratch.command(&command)), 0)
    };
    let (plain, transformed) = (tuned("--out @/plain.toml"), tuned("--transforms --out @/r.toml"));
    assert!(transformed > plain + 6.0, "{plain} {transformed}");
    assert_eq!(stage_db(&scratch.diff(&format!("{job} --recipe @/r.toml --no-diagnose")), 0), transformed);
    assert!(tuned("--recipe @/r.toml --out @/again.toml") > plain + 6.0);
}

#[test]
fn a_first_token_that_takes_the_range_is_reported() {
    let notes = |name: &str| {
        Scratch::new().diff(&format!("{} --transforms --no-diagnose", job(name, "pt2", "htp:8a8w")))["notes"]
            .to_string()
    };
    let said = notes("first-token");
    let figures: Vec<f64> = said
        .split("a KL of ")
        .skip(1)
        .map(|rest| rest.split(' ').next().unwrap().trim_end_matches('.').parse().unwrap())
        .collect();
    assert!(said.contains("first token alone") && figures[0] < figures[1] / 10.0, "{said}");
    assert!(!notes("outlier").contains("first token"));
}

#[test]
fn a_stored_recipe_keeps_its_vectors() {
    let job = format!("{} --recipe stored/transforms-1.toml --no-diagnose", job("uneven", "pt2", "htp:8a8w"));
    assert!(stage_db(&Scratch::new().diff(&job), 0) > 35.0);
}
