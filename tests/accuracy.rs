//! Labels, the task's metric, and a limit on its drop.

mod common;

use common::{Scratch, assert_mentions, fixture, number, report_of};
use serde_json::Value;

const MODEL: &str = "media/colours.pt2 --preprocess media/colours.toml";
const COARSE: &str = "[[rule]]\nweight_bits = 2\n";

fn last(report: &Value) -> &Value {
    report["comparisons"].as_array().unwrap().last().unwrap()
}

fn task(scratch: &Scratch, options: &str) -> Value {
    last(&scratch.diff(&format!("{MODEL} --target tosa:8a8w --no-diagnose {options}")))["task"].clone()
}

fn labels() -> String {
    std::fs::read_to_string(fixture("media/colours.csv")).unwrap()
}

#[test]
fn accuracy_is_pytorchs_whatever_the_form_of_the_labels() {
    let scratch = Scratch::new();
    let right: Value = serde_json::from_slice(&std::fs::read(fixture("media/colours-expected.json")).unwrap()).unwrap();
    let plain = task(&scratch, "--inputs media/colours --labels media/colours.csv");
    assert_eq!((&plain["metric"], &plain["baseline"], &plain["samples"]), (&"top1".into(), &right["top1"], &48.into()));
    assert_eq!(task(&scratch, "--labels media/colours --classes media/colours.txt"), plain);
    let forms = [
        format!(
            "\u{feff}Validation set;\r\n;\r\n{}",
            labels().to_uppercase().replace(',', "; ").replace('\n', ".0\r\n\r\n").replacen(".0", "", 1)
        ),
        labels()
            .lines()
            .map(|row| row.split_once(',').unwrap())
            .map(|(file, label)| format!("x\t{label}\t{}\n", file.replace(".png", "")))
            .collect(),
        labels().replace(",0\n", ",Red\n").replace("\n1", "\nC:\\data\\1"),
    ];
    for form in forms {
        let options = "--inputs media/colours --labels @/labels.csv --classes media/colours.txt";
        assert_eq!(task(scratch.write("labels.csv", &form), options), plain, "{form}");
    }
}

#[test]
fn labels_that_cannot_be_meant_are_refused_by_line() {
    let scratch = Scratch::new();
    let cases = [
        (labels().replace("3.png,3", "3.png,6"), "line 5: the label `6` is beyond"),
        (labels().replace("3.png,3", "3.png,yellow"), "--classes"),
        (labels() + "3.png,1\n", "different labels"),
        (labels().replace(".png", ".jpg"), "none of the samples"),
        (labels().replace("label", "colour"), "columns `file` and `label`"),
    ];
    for (text, cause) in cases {
        let line = format!("diff {MODEL} --target tosa:8a8w --inputs media/colours --labels @/labels.csv");
        assert_mentions(&scratch.write("labels.csv", text).refusal(&line), &["labels.csv", cause]);
    }
}

#[test]
fn a_limit_on_the_drop_decides_the_verdict_and_the_gate() {
    let scratch = Scratch::new();
    let job = format!("{MODEL} --inputs media/colours --labels media/colours.csv --target tosa:8a8w");
    let coarse = format!("{job} --recipe @/coarse.toml");
    let report = scratch.write("coarse.toml", COARSE).diff(&format!("{coarse} --max-drop 1"));
    let (task, first) = (&last(&report)["task"], &report["findings"][0]);
    let change = number(&task["candidate"]) - number(&task["baseline"]);
    assert!(change < -0.02 && number(&task["interval"][0]) < change && change < number(&task["interval"][1]), "{task}");
    assert_eq!(
        (&first["severity"], &first["kind"], &first["fix"]["verified"]),
        (&"error".into(), &"weight-precision".into(), &true.into())
    );
    for (options, status) in [("", 1), ("--max-drop 60", 0), ("--max-drop 60 --min-sqnr 30", 1)] {
        assert_eq!(scratch.execute(&format!("diff {coarse} {options}")).status, status, "{options}");
    }
    assert_eq!(scratch.execute(&format!("gate {coarse} --baseline @/gate.json --update")).status, 0);
    let statuses = [1, 60]
        .map(|points| scratch.execute(&format!("gate {coarse} --baseline @/gate.json --max-drop {points}")).status);
    assert_eq!(statuses, [1, 0]);
}

#[test]
fn tune_reaches_a_limit_on_the_drop_and_adds_nothing_it_does_not_need() {
    let scratch = Scratch::new();
    let tuned = |recipe: &str| {
        let job = format!("tune {MODEL} --calibrate media/colours --labels media/colours.csv --target tosa:8a8w");
        let report = report_of(
            scratch
                .write("given.toml", recipe)
                .command(&format!("{job} --recipe @/given.toml --max-drop 3 --out @/r.toml")),
        );
        let task = &last(&report)["task"];
        assert!(
            report["tune"]["is_met"] == true && number(&task["baseline"]) - number(&task["candidate"]) <= 0.03,
            "{task}"
        );
        std::fs::read_to_string(scratch.path("r.toml")).unwrap().matches("[[rule]]").count()
    };
    assert_eq!(tuned(""), 0);
    assert!(tuned("[[rule]]\npercentile = 51\n") > 1);
}

#[test]
fn the_worst_samples_are_named_and_shown() {
    let scratch = Scratch::new();
    let job =
        format!("{MODEL} --labels media/colours --classes media/colours.txt --target tosa:8a8w --recipe @/coarse.toml");
    let report = scratch.write("coarse.toml", COARSE).diff(&job);
    let worst = &last(&report)["worst_samples"][0];
    let (file, label) = (worst["file"].as_str().unwrap(), worst["label"].as_str().unwrap());
    assert!(file.contains(label) && worst["baseline"] == label && worst["candidate"] != label, "{worst}");
    let printed = scratch.execute(&format!("diff {job} --html @/page.html")).stdout;
    assert_mentions(&printed, &["top-1 accuracy goes from 77.1%", file]);
    assert_mentions(
        &std::fs::read_to_string(scratch.path("page.html")).unwrap(),
        &[file, "<img src=\"data:image/jpeg;base64,"],
    );
}

#[test]
fn without_labels_the_baseline_is_the_truth() {
    let scratch = Scratch::new();
    let few = task(&scratch, "--inputs media/colours --limit 5");
    assert_eq!(
        (&few["metric"], &few["samples"], &few["is_too_few"]),
        (&"top1-agreement".into(), &5.into(), &true.into())
    );
    let boxes = |options: &str| {
        let report = scratch.diff(&format!("transforms/joined.pt2 --target tosa:8a8w --no-diagnose {options}"));
        assert_eq!(last(&report)["task"]["metric"], "matched-boxes");
        number(&last(&report)["task"]["candidate"])
    };
    scratch.write("split.toml", "[[rule]]\nsplit_output = true");
    assert!(boxes("") < 0.1 && boxes("--recipe @/split.toml") > 0.9);
}

#[test]
fn a_limit_takes_the_same_scattered_subset_each_time() {
    let scratch = Scratch::new();
    let taken = |count: usize| {
        scratch.execute(&format!("run {MODEL} --inputs media/colours --limit {count} --out @/out")).stdout
    };
    let (few, more, all) = (taken(6), taken(12), taken(99));
    assert_eq!([&few, &more, &all].map(|own| own.lines().count()), [6, 12, 48]);
    assert!(few == taken(6) && few.lines().all(|line| more.contains(line)) && !all.starts_with(&few));
}
