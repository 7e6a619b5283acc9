//! Two artifacts, or an artifact and a dump: what is paired, and what is blamed.

mod common;

use common::{Scratch, assert_mentions, fixture, number, tensor};
use driftscope_formats::RunWriter;
use driftscope_graph::Tensor;
use serde_json::Value;

fn row<'a>(report: &'a Value, node: &str) -> &'a Value {
    let rows = report["comparisons"][0]["tensors"].as_array().unwrap();
    rows.iter().find(|row| row["node"] == node).unwrap_or_else(|| panic!("`{node}` is not aligned"))
}

#[test]
fn the_cnn_aligns_with_each_of_its_forms() {
    let forms = [
        ("models/cnn.pt2 models/cnn-int8.pt2", 25.0),
        ("models/cnn.pt2 artifacts/cnn.onnx", 100.0),
        ("models/cnn.pt2 artifacts/cnn-qdq.onnx", 25.0),
        ("models/cnn.pt2 artifacts/cnn.pte", 100.0),
        ("models/cnn.pt2 artifacts/cnn-tosa.pte", 25.0),
        ("models/cnn.pt2 artifacts/cnn.tosa", 20.0),
        ("models/cnn-int8.pt2 artifacts/cnn.tosa", 35.0),
        ("artifacts/cnn.etrecord artifacts/cnn.pte", 100.0),
        ("artifacts/cnn.etrecord artifacts/cnn-etdump", 100.0),
    ];
    for (pair, least_db) in forms {
        let report = Scratch::new().diff(pair);
        // The QDQ file has uint8 activations and int8 weights, as most do.
        let is_about_x86 =
            |finding: &serde_json::Value| finding["severity"] == "warning" && finding["evidence"]["cpu"].is_string();
        assert!(report["findings"].as_array().unwrap().iter().all(is_about_x86), "{pair}: {}", report["findings"]);
        for node in [
            "relu",
            "max_pool2d",
            "conv2d_1",
            "hardswish",
            "conv2d_2",
            "add",
            "sigmoid",
            "mul",
            "cat",
            "avg_pool2d",
            "linear",
        ] {
            assert!(number(&row(&report, node)["local_sqnr_db"]) > least_db, "{pair}: {:#}", row(&report, node));
        }
    }
}

#[test]
fn a_pair_says_how_it_was_found_and_where_its_scale_comes_from() {
    for (pair, source) in [("cnn-int8.pt2", "baseline"), ("cnn.pt2", "fitted")] {
        let sigmoid = row(&Scratch::new().diff(&format!("models/{pair} artifacts/cnn.tosa")), "sigmoid").clone();
        assert_eq!(
            [&sigmoid["candidate_node"], &sigmoid["aligned_by"], &sigmoid["encoding"]["source"]],
            ["tosa_table_default_1", "values", source]
        );
        assert_eq!(sigmoid["permutation"], serde_json::json!([0, 3, 1, 2]));
    }
}

#[test]
fn whole_operators_align_with_their_decompositions() {
    for (candidate, least_db) in [("encoder.onnx", 100.0), ("encoder-int16.pt2", 30.0), ("encoder-tosa.pte", 30.0)] {
        let report = Scratch::new().diff(&format!("models/encoder.pt2 artifacts/{candidate}"));
        for node in ["layer_norm", "linear", "scaled_dot_product_attention", "gelu", "div", "mean"] {
            assert!(number(&row(&report, node)["local_sqnr_db"]) > least_db, "{candidate}: {:#}", row(&report, node));
        }
    }
}

#[test]
fn a_changed_weight_is_blamed_and_the_nodes_after_it_stay_aligned() {
    let report = Scratch::new().diff("models/cnn.pt2 models/cnn-faint-weights.pt2");
    assert_eq!([&report["findings"][0]["kind"], &report["findings"][0]["node"]], ["weight-mismatch", "conv2d_2"]);
    assert_eq!(
        (&row(&report, "conv2d_2")["aligned_by"], &row(&report, "add")["local_sqnr_db"]),
        (&Value::from("topology"), &Value::from("inf"))
    );
}

#[test]
fn the_candidate_runs_on_targets_with_its_own_encodings() {
    let report = Scratch::new().diff("models/cnn.pt2 models/cnn-int8.pt2 --target tosa");
    let names: Vec<&Value> =
        report["comparisons"].as_array().unwrap().iter().map(|comparison| &comparison["candidate"]).collect();
    assert_eq!(names, ["cnn-int8.pt2", "fakequant", "tosa"]);
}

#[test]
fn a_mapping_overrules_the_alignment() {
    let scratch = Scratch::new();
    scratch.write("pairs.toml", "version = 1\nunpaired = ['mul']\n[pairs]\nconv2d_1 = 'hardswish'");
    let report = scratch.diff("models/cnn.pt2 models/cnn.pt2 --mapping @/pairs.toml");
    assert_eq!(
        [&row(&report, "conv2d_1")["candidate_node"], &row(&report, "conv2d_1")["aligned_by"]],
        ["hardswish", "mapping"]
    );
    assert!(report["comparisons"][0]["unaligned"].as_array().unwrap().iter().any(|each| each["node"] == "mul"));
    scratch.write("pairs.toml", "version = 1\n[pairs]\nconv2d_1 = 'hardswsh'");
    assert_mentions(
        &scratch.refusal("diff models/cnn.pt2 models/cnn.pt2 --mapping @/pairs.toml"),
        &["did you mean `hardswish`"],
    );
}

#[test]
fn nothing_aligning_is_no_success() {
    let scratch = Scratch::new();
    assert_mentions(
        &scratch.refusal("diff models/encoder.pt2 artifacts/legacy.onnx --mapping @/absent.toml"),
        &["absent.toml"],
    );
    assert_mentions(&scratch.refusal("diff models/cnn.pt2 models/encoder.pt2"), &["input `x` has shape"]);
    assert_mentions(&scratch.refusal("diff models/normalise.pt2 models/unusual.pt2"), &["nothing aligns"]);
    assert_mentions(&scratch.refusal("diff models/cnn.pt2 programs/forms"), &["nothing aligns"]);
}

#[test]
fn a_dump_of_our_own_reads_back_on_either_side_with_its_encodings() {
    let scratch = Scratch::new();
    scratch.run("models/cnn.pt2 --target htp:16a8w --all");
    let direct = scratch.diff("models/cnn.pt2 --target htp:16a8w")["comparisons"][2]["outputs"][0]["sqnr_db"].clone();
    for pair in ["models/cnn.pt2 @/out", "@/out models/cnn.pt2"] {
        let report = scratch.diff(pair);
        assert_eq!(
            (&report["comparisons"][0]["outputs"][0]["sqnr_db"], &row(&report, "add")["encoding"]["source"]),
            (&direct, &Value::from("stored"))
        );
    }
}

#[test]
fn a_partial_channels_last_raw_dump_shows_the_faulty_node() {
    let scratch = Scratch::new();
    scratch.run("models/cnn.pt2 --all");
    std::fs::create_dir_all(scratch.path("device/Result_0")).unwrap();
    let read = |node: &str| tensor(&scratch.path(&format!("out/{node}.npy")));
    for node in ["relu", "conv2d_1", "conv2d_3", "sigmoid"] {
        let values = read(node).permuted(&[0, 2, 3, 1]).unwrap();
        let changed =
            |change: fn(f32) -> f32| Tensor::vector(values.bits::<f32>().iter().map(|&value| change(value)).collect());
        let (name, tensor) = match node {
            "sigmoid" => ("sigmoid@0.raw".to_owned(), changed(|value| value * value)),
            "relu" => (
                "relu_native.raw".to_owned(),
                changed(|value| (value * 20000.0).round()).cast(driftscope_graph::DType::U16),
            ),
            _ => (format!("{node}.raw"), values),
        };
        scratch.write(&format!("device/Result_0/{name}"), tensor.bytes());
    }
    scratch
        .write("image.raw", tensor(&fixture("models/cnn-samples/0.npz")).bytes())
        .write("list.txt", "# outputs\r\nx:=/data/local/image.raw\r\n");
    let report = scratch.diff("models/cnn.pt2 @/device --inputs @/list.txt");
    assert_eq!(
        [&report["findings"][0]["kind"], &report["findings"][0]["node"], &report["findings"][1]],
        [&Value::from("op-mismatch"), &Value::from("sigmoid"), &Value::Null]
    );
    assert!(
        number(&row(&report, "conv2d_3")["local_sqnr_db"]) > 60.0
            && row(&report, "relu")["encoding"]["source"] == "fitted"
    );

    let scrambled = read("add").permuted(&[0, 2, 3, 1]).unwrap().reshaped([1, 8, 4, 4]).unwrap();
    let mut writer = RunWriter::new(&scratch.path("scrambled"));
    writer.intermediate("add", &scrambled, None).unwrap();
    assert_eq!(scratch.diff("models/cnn.pt2 @/scrambled")["findings"][0]["kind"], "layout");
}
