//! No command loses a file, or takes bad input for good.

mod common;

use std::fs;

use common::{Scratch, assert_mentions, fixture};

/// With copies of some fixtures, under their file names.
fn holding(names: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    for name in names {
        fs::copy(fixture(name), scratch.path(name.rsplit('/').next().unwrap())).unwrap();
    }
    scratch
}

#[test]
fn no_result_is_written_over_an_input() {
    let names = ["cnn.onnx", "cnn-inputs.npz", "llama.onnx", "llama.onnx.data", "llama-inputs.npz"];
    let scratch = holding(&names.map(|name| format!("artifacts/{name}")).each_ref().map(String::as_str));
    scratch.write("r.toml", "version = 1\n").write("t.toml", "version = 1\n");
    let job = "@/cnn.onnx --inputs @/cnn-inputs.npz --target tosa:8a8w";
    assert_eq!(scratch.execute(&format!("gate {job} --baseline @/b.json --update --json @/report.json")).status, 0);
    let lines = [
        (format!("export {job} --out"), "cnn.onnx"),
        (format!("export {job} --overrides"), "cnn-inputs.npz"),
        (format!("export {job} --recipe @/r.toml --settings"), "r.toml"),
        (format!("tune {job} --calibrate @/cnn-inputs.npz --out"), "cnn.onnx"),
        (format!("diff {job} --json"), "cnn-inputs.npz"),
        (format!("diff {job} --recipe @/r.toml --html"), "r.toml"),
        (format!("diff {job} --fix-out"), "cnn.onnx"),
        (format!("gate {job} --baseline @/b.json --json"), "b.json"),
        (format!("gate {job} --baseline @/b.json --tolerances @/t.toml --junit"), "t.toml"),
        (format!("gate {job} --update --baseline"), "cnn.onnx"),
        ("diff @/llama.onnx --inputs @/llama-inputs.npz --target float:fp16 --json".to_owned(), "llama.onnx.data"),
        ("inspect @/cnn.onnx --json".to_owned(), "cnn.onnx"),
        ("report @/report.json --html".to_owned(), "report.json"),
    ];
    for (line, victim) in lines {
        let before = fs::read(scratch.path(victim)).unwrap();
        let mut spellings = vec![format!("@/{victim}"), format!("@/new/../{victim}"), "@/hard".to_owned()];
        for link in ["hard", "soft"] {
            _ = fs::remove_file(scratch.path(link));
        }
        fs::hard_link(scratch.path(victim), scratch.path("hard")).unwrap();
        #[cfg(unix)]
        spellings.push(std::os::unix::fs::symlink(victim, scratch.path("soft")).map(|()| "@/soft".to_owned()).unwrap());
        for spelling in spellings {
            assert_mentions(&scratch.refusal(&format!("{line} {spelling}")), &["write over", victim]);
        }
        assert_eq!(fs::read(scratch.path(victim)).unwrap(), before);
    }
}

#[test]
fn a_folder_of_results_spares_the_inputs_in_it() {
    let scratch = Scratch::new();
    scratch.run("verdicts/lookup.pt2");
    assert_mentions(
        &scratch.refusal("run verdicts/lookup.pt2 --inputs @/out/output_0.npy --out @/out"),
        &["write over"],
    );
    let pair = "models/gated.pt2 models/gated-twice-wrong.pt2";
    assert_eq!(scratch.execute(&format!("bisect {pair} --repro @/bug")).status, 1);
    let again = "bisect @/bug/baseline.json @/bug/candidate.json --inputs @/bug/inputs.safetensors --repro @/bug";
    assert_mentions(&scratch.refusal(again), &["write over"]);
}

#[test]
fn two_results_need_two_files_that_can_be_written() {
    let (scratch, job) = (Scratch::new(), "diff models/cnn.pt2 --target float:fp16");
    assert_mentions(&scratch.refusal(&format!("{job} --json @/a --html @/./a")), &["another result"]);
    scratch.write("file", "");
    for path in ["@", "@/file/report.json", "@/folder/"] {
        assert_mentions(&scratch.refusal(&format!("{job} --json {path}")), &["cannot write"]);
    }
    assert_eq!(fs::read_dir(scratch.path("")).unwrap().count(), 1);
}

#[test]
fn a_recipe_is_continued_in_place_and_takes_its_scales_to_another_folder() {
    let (scratch, job) = (Scratch::new(), "models/cnn.pt2 --target htp:16a4w --calibrate models/cnn-samples");
    scratch.execute(&format!("tune {job} --out @/r.toml"));
    assert_ne!(scratch.execute(&format!("tune {job} --recipe @/r.toml --out @/r.toml")).status, 2);
    assert_mentions(&fs::read_to_string(scratch.path("r.toml")).unwrap(), &["scales = "]);
    let figure = |more: &str| scratch.diff(&format!("{job} --no-diagnose {more}"))["comparisons"][0]["outputs"].clone();
    let tuned = figure("--recipe @/r.toml --fix-out @/r.toml");
    assert_eq!(figure("--recipe @/r.toml --fix-out @/sub/f.toml"), tuned);
    assert_eq!(figure("--recipe @/sub/f.toml"), tuned);
}

#[cfg(unix)]
#[test]
fn a_replaced_file_keeps_its_mode() {
    use std::os::unix::fs::PermissionsExt;
    let scratch = Scratch::new();
    fs::set_permissions(scratch.write("a.json", "").path("a.json"), fs::Permissions::from_mode(0o640)).unwrap();
    scratch.execute("targets --json @/a.json");
    let file = scratch.path("a.json").metadata().unwrap();
    assert!(file.len() > 0 && file.permissions().mode() & 0o777 == 0o640);
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_memory_ends_with_status_2() {
    let scratch = Scratch::new();
    // A sparse file, which a recipe's reader takes in whole.
    fs::File::create(scratch.path("huge.toml")).unwrap().set_len(1 << 33).unwrap();
    let line =
        format!("ulimit -v 2000000; exec {} inspect models/cnn.pt2 --recipe \"$0\"", env!("CARGO_BIN_EXE_driftscope"));
    let mut shell = std::process::Command::new("sh");
    let output = shell.current_dir(fixture("")).args(["-c", &line]).arg(scratch.path("huge.toml")).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["memory"]);
}

#[test]
fn inspect_refuses_a_truncated_pte() {
    let (scratch, whole) = (Scratch::new(), fs::read(fixture("artifacts/cnn.pte")).unwrap());
    for tenths in 1..10 {
        scratch.write("cut.pte", &whole[..whole.len() * tenths / 10]);
        assert_mentions(&scratch.refusal("inspect @/cut.pte"), &["cut.pte"]);
    }
}

#[test]
fn a_newline_in_a_name_stays_on_its_line() {
    let scratch = Scratch::new();
    scratch.write_edited("named.pt2", "verdicts/nan.pt2", "\"sqrt\"", "\"sqrt\\nforged\"");
    for line in [
        "diff @/named.pt2 --target float:fp16 --all",
        "inspect @/named.pt2",
        "diff @/named.pt2 @/named.pt2 --output x=ids",
    ] {
        let outcome = scratch.execute(line);
        let text = outcome.stdout + &outcome.stderr;
        assert_mentions(&text, &["sqrt\\nforged"]);
        assert!(!text.contains("\nforged"), "{text}");
    }
}

#[test]
fn a_raw_file_of_floats_is_never_read_as_bits() {
    let scratch = Scratch::new();
    scratch.write("floats.raw", [0f32, 7.0, 300.0, -2.0].map(f32::to_le_bytes).concat());
    scratch.write("integers.raw", [0i32, 7, 300, -2].map(i32::to_le_bytes).concat());
    for file in ["floats", "integers"] {
        assert_eq!(
            *scratch.run(&format!("verdicts/lookup.pt2 --inputs @/{file}.raw"))[0].values::<i32>(),
            [1, 8, 301, -1]
        );
    }
    scratch.write("halves.raw", [0.5f32; 4].map(f32::to_le_bytes).concat());
    assert_mentions(
        &scratch.refusal("run verdicts/lookup.pt2 --inputs @/halves.raw --out @/out"),
        &["float32", "`ids`"],
    );
}

#[test]
fn an_unused_array_of_strings_is_ignored() {
    let [plain, named] = ["samples/cat.npz", "with-names.npz"].map(|file| {
        Scratch::new().run(&format!("verdicts/heads.pt2 --inputs verdicts/{file}")).remove(0).bytes().to_vec()
    });
    assert_eq!(plain, named);
}
