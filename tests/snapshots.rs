//! The wording of the terminal and JSON reports. After a change that is meant: `INSTA_UPDATE=always cargo test`.

mod common;

use common::Scratch;
use serde_json::Value;

const COMMANDS: [(&str, &str); 7] = [
    ("overflow", "diff models/llama-outlier.pt2 --target float:fp16"),
    ("mask", "diff models/llama-mask-input.pt2 --inputs models/llama-huge-mask.npz --target tosa:8a8w"),
    ("noise", "diff models/cnn.pt2 --target tosa:8a8w --min-sqnr 60"),
    ("refusal", "diff story/prefill.pt2 --target htp:16a8w --soc SA8295"),
    ("two_files", "diff models/cnn.pt2 models/cnn-faint-weights.pt2"),
    ("bisect", "bisect models/gated.pt2 models/gated-twice-wrong.pt2"),
    ("tune", "tune models/cnn.pt2 --calibrate models/cnn-samples --target htp:16a4w --max-weight-bits 5.5 --out @/r"),
];

#[test]
fn reports_are_worded_as_before() {
    let mut settings = insta::Settings::clone_current();
    // Float figures depend on the CPU, and so do the order of a table's rows and the breaks between lines.
    settings.add_filter(r"(?s)worst layers.*?(\n\n|$)", "worst layers ...\n\n");
    settings.add_filter(r"-?\b\d+(\.\d+)?(e-?\d+)?\b", "#");
    settings.add_filter(r"\n +([a-z#`(])|(?-u:\b) {2,}", " $1");
    settings.set_omit_expression(true);
    for (name, command) in COMMANDS {
        let scratch = Scratch::new();
        let printed = scratch.execute(&format!("{command} --json @/report.json")).stdout;
        let mut report: Value = serde_json::from_slice(&std::fs::read(scratch.path("report.json")).unwrap()).unwrap();
        report.as_object_mut().unwrap().retain(|key, _| key != "comparisons" && key != "provenance");
        settings.bind(|| insta::assert_snapshot!(name, format!("{printed}\n\n{report:#}")));
    }
}
