//! The regression gate, and the commands that its page of the manual gives.

mod common;

use std::process::Command;

use common::{Scratch, assert_mentions, fixture};

const BASELINE: &str = "--baseline @/accuracy.json";

fn stored(arguments: &str) -> Scratch {
    let scratch = Scratch::new();
    assert_eq!(scratch.execute(&format!("gate {arguments} {BASELINE} --update")).status, 0);
    scratch
}

/// The exit status, and the report on one line.
fn gate(scratch: &Scratch, arguments: &str) -> (i32, String) {
    let outcome = scratch.execute(&format!("gate {arguments} {BASELINE}"));
    (outcome.status, outcome.stdout.split_whitespace().collect::<Vec<_>>().join(" ") + &outcome.stderr)
}

#[test]
fn a_renamed_file_with_renumbered_nodes_passes() {
    let (status, text) =
        gate(&stored("models/gated.pt2 --target tosa:8a8w"), "models/gated-renumbered.pt2 --target tosa:8a8w");
    assert_eq!(status, 0, "{text}");
    assert_mentions(&text, &["The gate passes", "none got worse"]);
}

#[test]
fn the_first_layer_that_regressed_is_named_with_what_changed() {
    let scratch = stored("models/cnn.pt2 --target tosa:8a8w");
    scratch.write("narrow.toml", "version = 1\n[[rule]]\nmodule = 'stem.0'\nweight_bits = 3");
    let (status, text) = gate(
        &scratch,
        "models/cnn.pt2 --target tosa:8a8w --recipe @/narrow.toml --junit @/gate.xml --markdown @/gate.md",
    );
    assert_eq!(status, 1);
    assert_mentions(&text, &["is `relu` in stem.2", "What changed there is its encoding", "weights of 3 bits"]);
    let [junit, markdown] = ["gate.xml", "gate.md"].map(|name| std::fs::read_to_string(scratch.path(name)).unwrap());
    assert_mentions(&junit, &[r#"<testcase classname="target tosa:8a8w" name="layers"><failure"#]);
    assert_mentions(&markdown, &["The gate fails", "| `relu` | stem.2 |"]);

    let (_, text) = gate(&stored("models/cnn.pt2 artifacts/cnn.onnx"), "models/cnn.pt2 models/cnn-faint-weights.pt2");
    assert_mentions(&text, &["is `conv2d_2` in block.2", "weight: it reads other values", "This error is new"]);
    let (_, text) = gate(&stored("models/gated.pt2 models/gated.pt2"), "models/gated.pt2 models/gated-twice-wrong.pt2");
    assert_mentions(&text, &["is `clamp`", "What changed there is its operator"]);
}

#[test]
fn tolerances_and_accepted_findings_live_in_a_file() {
    let (scratch, worse) = (
        stored("models/cnn.pt2 artifacts/cnn.onnx"),
        "models/cnn.pt2 models/cnn-faint-weights.pt2 --tolerances @/loose.toml",
    );
    let loose =
        "\u{feff}version = 1\r\noutput_db = 200\nkl_growth = inf\n[[tolerance]]\nmodule = '*'\nlayer_db = 200\n";
    assert_eq!(gate(scratch.write("loose.toml", loose), worse).0, 1);
    let accepting = format!("{loose}[[accept]]\nkind = 'weight-mismatch'\nmodule = 'block'");
    let (status, text) = gate(scratch.write("loose.toml", accepting), worse);
    assert_eq!(status, 0, "{text}");
    assert_mentions(
        &gate(scratch.write("loose.toml", "version = 1\nlayers_db = 1"), worse).1,
        &["did you mean `layer_db`"],
    );
}

#[test]
fn a_known_error_passes_and_another_target_is_no_comparison() {
    let scratch = stored("models/llama-outlier.pt2 --target float:fp16");
    assert_eq!(gate(&scratch, "models/llama-outlier.pt2 --target float:fp16").0, 0);
    assert_eq!(gate(&scratch, "models/llama-outlier.pt2 --target float:bf16").0, 2);
    assert_mentions(
        &Scratch::new().refusal(&format!("gate models/cnn.pt2 --target float:fp16 {BASELINE}")),
        &["--update"],
    );
}

#[test]
fn a_stored_baseline_of_version_1_still_holds() {
    assert_eq!(
        Scratch::new().execute("gate models/cnn.pt2 --target tosa:8a8w --baseline stored/gate-1.json").status,
        0
    );
}

#[cfg(unix)]
#[test]
fn the_manuals_ci_job_and_git_bisection_work() {
    let (scratch, manual) = (Scratch::new(), std::fs::read_to_string(fixture("../docs/gate.md")).unwrap());
    let folder = std::path::Path::new(env!("CARGO_BIN_EXE_driftscope")).parent().unwrap();
    let shell = |script: &str| {
        let mut command = Command::new("sh");
        command
            .args(["-ec", script])
            .current_dir(scratch.path(""))
            .env("PATH", format!("{}:{}", folder.display(), std::env::var("PATH").unwrap()));
        let git = [
            ("GIT_CONFIG_GLOBAL", "/dev/null"),
            ("GIT_AUTHOR_NAME", "test"),
            ("GIT_COMMITTER_NAME", "test"),
            ("EMAIL", "test@example.com"),
        ];
        let done = command
            .envs(git)
            .env("GITHUB_STEP_SUMMARY", "summary.md")
            .env("MODELS", fixture("models"))
            .output()
            .unwrap();
        (done.status.success(), String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned())
    };
    let line = |start: &str| {
        manual
            .lines()
            .map(|line| line.trim_start_matches([' ', '-']).trim_start_matches("run: "))
            .find(|line| line.starts_with(start))
            .unwrap()
    };
    let history = format!(
        "git init -q; cp \"$MODELS/cnn.pt2\" model.pt2; cp -r \"$MODELS/cnn-samples\" samples; echo 'version = 1' > recipe.toml; {}
         git add -A; git commit -qm good; git tag v1.0; git commit -qm fine --allow-empty
         printf '[[rule]]\\nweight_bits = 4\\n' >> recipe.toml; git commit -qam 'four bits'; git commit -qm later --allow-empty",
        line("driftscope gate")
    );
    assert!(shell(&history).0);
    assert!(
        !shell(
            line("driftscope gate $MODEL")
                .replace("$MODEL", "model.pt2 --inputs samples --recipe recipe.toml --target tosa:8a8w")
                .as_str()
        )
        .0
    );
    assert!(shell(line("cat gate.md")).0 && scratch.path("gate.xml").exists());
    let (_, log) = shell(&format!("{}\n{}", line("git bisect start"), line("git bisect run")));
    assert_mentions(log.split_once("is the first").unwrap().1, &["four bits"]);
}

#[test]
fn a_layer_that_no_output_feels_is_reported_and_fails_only_by_a_file_of_tolerances() {
    let job = "models/cnn.pt2 --inputs models/cnn-samples --target tosa:8a8w";
    let (scratch, worse) = (stored(job), format!("{job} --recipe @/narrow.toml"));
    scratch.write("narrow.toml", "[[rule]]\nmodule = 'side.0'\nweight_bits = 4");
    let (status, text) = gate(&scratch, &worse);
    assert!(status == 0 && text.contains("got worse, and no output did"), "{text}");
    for (tolerances, status) in [("version = 1", 1), ("version = 1\nby_spread = true", 0)] {
        assert_eq!(gate(scratch.write("own.toml", tolerances), &format!("{worse} --tolerances @/own.toml")).0, status);
    }
}
