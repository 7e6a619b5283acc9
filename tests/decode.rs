//! `decode` on exports of every convention, and on dumps of a runner written in PyTorch.

mod common;

use common::{Scratch, assert_mentions, fixture, number, report_of};
use serde_json::Value;

const STORY: &str = "decode --prefill story/prefill.pt2 --decode story/decode.pt2";
const TEXT: &str = "--tokens story/story.txt --tokenizer story/tokenizer.json --prompt-len 5";

fn first_error(report: &Value) -> Option<&Value> {
    report["findings"].as_array().unwrap().iter().find(|finding| finding["severity"] == "error")
}

/// A case's report, and what is due. `prepare` may change the dump in `@/dump`.
fn run_case(name: &str, prepare: impl Fn(&Scratch)) -> (Value, Value) {
    let (scratch, folder) = (Scratch::new(), fixture(name));
    let due: Value = serde_json::from_slice(&std::fs::read(folder.join("case.json")).unwrap()).unwrap();
    if let Ok(dump) = std::fs::File::open(folder.join("dump.npz")) {
        zip::ZipArchive::new(dump).unwrap().extract(scratch.path("dump")).unwrap();
    }
    prepare(&scratch);
    let arguments: Vec<&str> = due["arguments"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()).collect();
    let mut command = scratch.command(&format!("decode {}", arguments.join(" ").replace("=dump", "=@/dump")));
    command.current_dir(folder);
    (report_of(command), due)
}

#[test]
fn every_fault_is_named_with_its_layer_and_every_healthy_case_passes() {
    let inside = |shelf: &'static str| {
        fixture(shelf).read_dir().unwrap().map(move |entry| format!("{shelf}/{}", entry.unwrap().file_name().display()))
    };
    let names = Vec::from_iter(inside("decoders").chain(inside("families")));
    assert!(names.len() > 35);
    for name in names {
        let (report, due) = run_case(&name, |_| {});
        let found = first_error(&report).map(|error| (&error["kind"], &error["evidence"]["layer"]));
        assert_eq!(found, due["kind"].is_string().then(|| (&due["kind"], &due["layer"])), "{name:?}");
        if let Some(error) = first_error(&report).filter(|error| error["target"] != "dump") {
            assert!(number(&error["fix"]["sqnr_db_after"]) > 30.0, "{name:?}: {error}");
        }
    }
}

#[test]
fn a_dump_may_be_raw_files() {
    let (report, _) = run_case("decoders/slices-healthy-everything", |scratch| {
        for step in scratch.path("dump").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            for file in step.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect::<Vec<_>>() {
                std::fs::write(file.with_extension("raw"), common::tensor(&file).bytes()).unwrap();
                std::fs::remove_file(file).unwrap();
            }
        }
    });
    assert_eq!((first_error(&report), &report["notes"]), (None, &serde_json::json!([])));
    assert!(number(&report["comparisons"][0]["outputs"][0]["sqnr_db"]) > 30.0);
}

#[test]
fn the_manuals_commands_lead_from_the_symptom_to_the_fix() {
    let manual = std::fs::read_to_string(fixture("../docs/decode.md")).unwrap();
    let run = |line: &str| {
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &line.replacen("driftscope", "\"$0\"", 1), env!("CARGO_BIN_EXE_driftscope")]);
        let done = shell.current_dir(fixture("story")).output().unwrap();
        (done.status.code().unwrap(), String::from_utf8(done.stdout).unwrap())
    };
    let results: Vec<_> = manual.lines().filter(|line| line.starts_with("driftscope decode")).map(run).collect();
    let [(1, broken), (0, mended), (1, runner)] = &results[..] else { panic!("{results:#?}") };
    assert_mentions(broken, &["kv-stale", "repeats one token", "the end-of-text token never comes", "[>>] very very"]);
    assert!(mended.matches("was very very tired and so it went home </s>").count() == 3, "{mended}");
    assert_mentions(runner, &["kv-stale", "repeats one token"]);
}

#[test]
fn an_io_file_reproduces_a_runners_faults() {
    let scratch = Scratch::new();
    for (habit, kind) in
        [("decode_offset = 1", "kv-position"), ("mask_value = -0.5", "kv-mask"), ("update = 'never'", "kv-stale")]
    {
        scratch.write("io.toml", format!("version = 1\n{habit}"));
        let report = report_of(scratch.command(&format!("{STORY} {TEXT} --io @/io.toml")));
        assert_eq!(first_error(&report).unwrap()["kind"], kind, "{habit}");
    }
    scratch.write("io.toml", "version = 1\n[inputs]\nposition = 'position'");
    assert_mentions(&scratch.refusal(&format!("{STORY} {TEXT} --io @/io.toml")), &["`position`", "`positions`"]);
}

#[test]
fn what_cannot_be_inferred_gets_a_template() {
    let scratch = Scratch::new();
    let mut command = scratch.command("decode --decode");
    command.arg(fixture("models/cnn.pt2")).arg("--tokens").arg(fixture("decoders/whole-healthy-pt2/tokens.npy"));
    let done = command.current_dir(scratch.path("")).output().unwrap();
    assert_eq!(done.status.code(), Some(2));
    assert_mentions(&String::from_utf8_lossy(&done.stderr), &["what input `x` is for", "decode-io.toml"]);
    assert_mentions(&std::fs::read_to_string(scratch.path("decode-io.toml")).unwrap(), &["\"x\" = \"?\""]);
}

#[test]
fn precision_is_told_from_a_fault_of_the_cache() {
    let scratch = Scratch::new();
    scratch.write("coarse.toml", "version = 1\n[[rule]]\nweight_bits = 2");
    let report =
        report_of(scratch.command(&format!("{STORY} {TEXT} --target htp:16a4w --soc SA8295 --recipe @/coarse.toml")));
    let of_kind =
        |kind: &str| report["findings"].as_array().unwrap().iter().find(|own| own["kind"] == kind).unwrap().to_string();
    assert_mentions(&of_kind("weight-precision"), &["The cache is not the cause"]);
    assert_mentions(&of_kind("unsupported"), &["16-bit", "kv_8bit"]);
}

#[test]
fn the_chat_template_goes_around_the_prompt() {
    let report =
        report_of(Scratch::new().command(&format!("{STORY} --prompt old --chat --tokenizer story/tokenizer.json")));
    assert_eq!(
        (&report["decode"]["prompt"], &report["decode"]["generated"]["ends"]),
        (&"the old".into(), &true.into())
    );
    assert!(number(&report["decode"]["perplexity"]) < 1.1);
}

#[test]
fn a_text_serves_as_samples() {
    let report = Scratch::new()
        .diff("story/prefill.pt2 --inputs story/story.txt --tokenizer story/tokenizer.json --target float:fp16");
    assert_eq!(report["samples"], 3);
}

#[test]
fn the_gate_holds_a_decode_run() {
    let (scratch, gate) =
        (Scratch::new(), format!("{} {TEXT} --baseline @/good.json", STORY.replacen("decode", "gate", 1)));
    assert_eq!([" --update", ""].map(|more| scratch.execute(&(gate.clone() + more)).status), [0, 0]);
    let broken = scratch.execute(&gate.replace("decode.pt2", "forgetful.pt2"));
    assert_eq!(broken.status, 1);
    assert_mentions(&broken.stdout, &["The gate fails", "keys_0"]);
}

fn summary(name: &str) -> String {
    first_error(&run_case(name, |_| {}).0).unwrap()["summary"].as_str().unwrap().to_owned()
}

#[test]
fn an_offset_and_a_rotary_base_are_fitted_to_logits_alone() {
    assert_mentions(&summary("families/qwen3-offset-logits"), &["off by 5"]);
    let said = summary("families/qwen3-base-logits");
    let base: f64 = said.split("about ").nth(1).unwrap().split(". ").next().unwrap().parse().unwrap();
    // The model's 10,000 to the power of 1.5.
    assert!((base / 1e6 - 1.0).abs() < 0.05, "{said}");
}

fn in_family(name: &str, arguments: &str) -> Value {
    let mut command = Scratch::new().command(&format!("decode --decode=decode.pt2 --tokens=tokens.npy {arguments}"));
    command.current_dir(fixture("families").join(name));
    report_of(command)
}

#[test]
fn to_end_fills_the_context() {
    let report = in_family("ring-unwrapped-graph", "--target float --to-end");
    assert_eq!(report["decode"]["tokens"].as_array().unwrap().len(), 24);
}

#[test]
fn a_graph_that_gives_the_last_logits_is_its_own_truth_by_prefixes() {
    let report = report_of(Scratch::new().command(&format!("decode --decode story/last.pt2 {TEXT}")));
    assert!(first_error(&report).is_none() && number(&report["comparisons"][0]["outputs"][0]["sqnr_db"]) > 100.0);
}

#[test]
fn the_window_of_a_mask_input_comes_from_the_reference_or_the_io_file() {
    let (scratch, graphs) = (Scratch::new(), "decode --decode story/masked.pt2 --reference story/sliding.pt2");
    assert_eq!(first_error(&report_of(scratch.command(&format!("{graphs} {TEXT}")))), None);
    scratch.write("io.toml", "version = 1\n[windows]\nwindow_mask = 5");
    let report = report_of(scratch.command(&format!("{graphs} {TEXT} --io @/io.toml")));
    assert_mentions(&first_error(&report).unwrap().to_string(), &["kv-mask", "last 5 tokens", "should have 4"]);
}

#[test]
fn the_mask_values_that_break_fp16_are_named_and_else_what_was_ruled_out() {
    let run = |graph: &str| {
        let graphs = format!("decode --decode story/{graph}.pt2 --reference story/sliding.pt2");
        report_of(Scratch::new().command(&format!("{graphs} {TEXT} --target htp:fp16")))
    };
    assert_eq!(
        first_error(&run("gated")).unwrap()["evidence"]["breaking_mask_values"],
        serde_json::json!(["-65535", "-inf"])
    );
    assert_mentions(&run("masked")["notes"].to_string(), &["Ruled out", "-65535", "--dump"]);
}

#[test]
fn an_uninitialised_buffer_is_named_as_the_source_of_a_nan() {
    let scratch = Scratch::new();
    let decoded = scratch.execute(&format!("decode --decode story/garbage.pt2 --reference story/sliding.pt2 {TEXT}"));
    assert_mentions(&decoded.stdout, &["error: nonfinite", "uninitialised"]);
    assert_mentions(&scratch.execute("diff story/garbage.pt2 --target htp:16a8w").stdout, &["uninitialised"]);
}

#[test]
fn a_text_calibrates_a_one_token_graph_on_real_steps() {
    let text = "--tokenizer story/tokenizer.json --inputs story/story.txt --calibrate story/story.txt";
    let report = Scratch::new().diff(&format!("story/decode.pt2 {text} --target fakequant:16a16w --no-diagnose"));
    let tensors = report["comparisons"][0]["tensors"].as_array().unwrap();
    let cache = tensors.iter().find(|own| own["node"] == "keys_0").unwrap();
    assert!(number(&cache["baseline"]["max"]) > 0.0, "{cache}");
}

#[test]
fn templates_may_ask_for_the_date_and_mark_generations() {
    let scratch = Scratch::new();
    scratch.write("tokenizer.json", std::fs::read(fixture("story/tokenizer.json")).unwrap());
    let dated = "{% if strftime_now('%Y') == '2024' %}the {% endif %}";
    scratch.write(
        "chat_template.jinja",
        format!("{dated}{}", "{% generation %}{{ messages[0].content }}{%- endgeneration %}"),
    );
    let report = report_of(scratch.command(&format!("{STORY} --prompt old --chat --tokenizer @/tokenizer.json")));
    assert_eq!(report["decode"]["prompt"], "the old");
}

#[test]
fn sums_in_fp16_lose_more_than_tensors_in_fp16() {
    let report = Scratch::new().diff("models/encoder.pt2 --target float:fp16 --target float:fp16-sums --no-diagnose");
    let [rounded, summed] = [0, 1].map(|at| number(&report["comparisons"][at]["outputs"][0]["sqnr_db"]));
    assert!(40.0 < summed && summed < rounded - 1.0, "{summed} and {rounded}");
}
