//! The terminal report, the JSON and the table, and the docs that show them.

mod common;

use common::{Scratch, assert_mentions, fixture, named_tensors, number, sqnr_db, tensor};
use serde_json::Value;

fn document(name: &str) -> String {
    std::fs::read_to_string(fixture("..").join(name)).unwrap()
}

#[test]
fn the_readme_shows_what_its_first_command_prints() {
    let readme = document("README.md");
    let command = readme.lines().find_map(|line| line.strip_prefix("cargo run --release -- ")).unwrap();
    let outcome = Scratch::new().execute(&command.replace("fixtures/", ""));
    assert_eq!(outcome.status, 1);
    let finding: Vec<&str> = outcome.stdout.lines().take_while(|line| !line.contains("fix (")).collect();
    assert_mentions(&readme, &finding);
}

#[test]
fn the_published_schema_is_current() {
    let path = fixture("../docs/report.schema.json");
    if std::env::var_os("DRIFTSCOPE_UPDATE_SCHEMA").is_some() {
        std::fs::write(&path, driftscope_reports::json_schema()).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == driftscope_reports::json_schema(),
        "run this test with DRIFTSCOPE_UPDATE_SCHEMA=1"
    );
}

#[test]
fn the_terminal_report_fits_a_screen_unless_all_is_asked_for() {
    let command = "diff models/llama-outlier.pt2 --target float:fp16 --target tosa:8a8w --target htp:16a8w";
    let (brief, all) =
        (Scratch::new().execute(command).stdout, Scratch::new().execute(&format!("{command} --all")).stdout);
    assert!(brief.lines().count() <= 50 && brief.lines().all(|line| line.len() <= 120), "{brief}");
    assert_mentions(&brief, &["fakequant:8a8w (for tosa:8a8w)", "worst layers", "The inputs also calibrate"]);
    assert_mentions(&all, &["p_head_weight", "not aligned: rsqrt: it is inside an RMS norm"]);
}

#[test]
fn the_figures_are_those_of_the_tensors_that_run_writes() {
    let scratch = Scratch::new();
    let report = scratch.diff("models/cnn.pt2 --target float:bf16");
    scratch.run("models/cnn.pt2 --all");
    let expected = tensor(&scratch.path("out/add.npy"));
    let output = scratch.run("models/cnn.pt2 --target float:bf16 --all").remove(0);
    let (comparison, got) = (&report["comparisons"][0], tensor(&scratch.path("out/add.npy")));
    let row = comparison["tensors"].as_array().unwrap().iter().find(|row| row["node"] == "add").unwrap();
    assert!((number(&row["sqnr_db"]) - sqnr_db(&expected, &got)).abs() < 1e-6);
    assert!(number(&row["local_sqnr_db"]) > number(&row["sqnr_db"]));
    assert_eq!((&row["worst_channel"]["axis"], &row["shape"]), (&Value::from(1), &serde_json::json!([1, 8, 4, 4])));
    assert!(
        (number(&comparison["outputs"][0]["sqnr_db"])
            - sqnr_db(&named_tensors("models/cnn-expected.npz")[0].1, &output))
        .abs()
            < 0.01
    );
}

#[test]
fn a_stored_report_reads_back_whole() {
    let written = Scratch::new().diff("models/llama-outlier.pt2 --target float:fp16 --target tosa:8a8w");
    let report: driftscope::report::Report = serde_json::from_value(written.clone()).unwrap();
    assert_eq!(serde_json::to_value(report).unwrap(), written);
}

#[test]
fn names_stay_text_in_the_terminal_the_table_and_the_folder() {
    let scratch = Scratch::new();
    scratch.write_edited("named.pt2", "models/normalise.pt2", "\"clamp_min\"", "\"=1+1\\u001b[2J/../*\"");
    let printed = scratch.execute("diff @/named.pt2 --target float:fp16 --table @/table.csv").stdout;
    assert!(
        printed.contains("=1+1\\u{1b}[2J") && printed.contains("fix (tried") && !printed.contains('\u{1b}'),
        "{printed}"
    );
    let rows: Vec<_> =
        csv::Reader::from_path(scratch.path("table.csv")).unwrap().records().map(Result::unwrap).collect();
    assert!(rows.iter().any(|row| row[3].starts_with("'=1+1")));
    scratch.run("@/named.pt2 --all");
    assert!(scratch.path("out/_1_1__2J_..__.npy").exists());
}
