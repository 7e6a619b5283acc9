//! Damaged and hostile files, and writes that fail.

mod common;

use std::collections::BTreeSet;
use std::io::Write;

use common::{Scratch, assert_mentions, fixture};

/// A protocol buffer's field of under 128 bytes.
fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let payload = parts.concat();
    [&[number << 3 | 2, u8::try_from(payload.len()).unwrap()][..], &payload].concat()
}

/// An ONNX file of opset 21 with the output `y`.
fn onnx(graph: &[&[u8]]) -> Vec<u8> {
    [&[8, 10][..], &field(8, &[&[16, 21]]), &field(7, &[&graph.concat(), &field(12, &[&field(1, &[b"y"])])])].concat()
}

/// Each letter of `inputs` names one.
fn node(op: &str, inputs: &str, output: &str) -> Vec<u8> {
    node_with(op, inputs, output, &[])
}

fn node_with(op: &str, inputs: &str, output: &str, attributes: &[u8]) -> Vec<u8> {
    let inputs: Vec<u8> = inputs.bytes().flat_map(|name| field(1, &[&[name]])).collect();
    field(1, &[&inputs, &field(2, &[output.as_bytes()]), &field(4, &[op.as_bytes()]), attributes])
}

/// A constant vector of int64.
fn integers(name: &str, values: &[i64]) -> Vec<u8> {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    field(5, &[&[8, u8::try_from(values.len()).unwrap(), 16, 7], &field(8, &[name.as_bytes()]), &field(9, &[&bytes])])
}

/// One float in a file beside the model.
fn external(location: &str) -> Vec<u8> {
    let entry = field(13, &[&field(1, &[b"location"]), &field(2, &[location.as_bytes()])]);
    onnx(&[&field(5, &[&[8, 1, 16, 1], &field(8, &[b"w"]), &entry]), &node("Relu", "w", "y")])
}

#[test]
fn a_file_with_changed_bytes_is_run_or_refused() {
    let (scratch, mut seed) = (Scratch::new(), 1u64);
    let mut random = || {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (seed >> 33) as usize
    };
    let image = "models/cnn-samples/0.npz";
    let mobile = ["../mobile/int8.tflite", "../mobile/blocks.tflite", "../mobile/assorted.pte", "../mobile/8da4w.pte"];
    let others = [("cnn-qdq.onnx", image), ("cnn.pte", image), ("cnn.tosa", "artifacts/cnn-tosa-in.npy")];
    for (file, inputs) in others.into_iter().chain(mobile.map(|file| (file, "mobile/samples/0.npy"))) {
        let (whole, mut statuses) = (std::fs::read(fixture("artifacts").join(file)).unwrap(), BTreeSet::new());
        for _ in 0..40 {
            let mut bytes = whole.clone();
            for _ in 0..3 {
                bytes[random() % whole.len()] = random() as u8;
            }
            let outcome =
                scratch.write("changed", bytes).execute(&format!("run @/changed --inputs {inputs} --out @/out"));
            assert!(!outcome.stderr.contains("a bug"), "{file}: {}", outcome.stderr);
            statuses.insert(outcome.status);
        }
        assert_eq!(statuses, BTreeSet::from([0, 2]), "{file}");
    }
}

#[test]
fn a_pickle_that_calls_a_function_is_refused() {
    let scratch = Scratch::new();
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file("x/data.pkl", zip::write::SimpleFileOptions::default()).unwrap();
    let folder = scratch.path("made").into_os_string().into_string().unwrap();
    let length = u32::try_from(folder.len()).unwrap().to_le_bytes();
    zip.write_all(&[b"\x80\x02cos\nmkdir\nX", &length[..], folder.as_bytes(), b"\x85R."].concat()).unwrap();
    scratch.write("x.pt", zip.finish().unwrap().into_inner());
    assert_mentions(&scratch.refusal("run models/cnn.pt2 --inputs @/x.pt --out @/out"), &["x.pt"]);
    assert!(!scratch.path("made").exists());
}

#[test]
fn a_cycle_and_a_huge_shape_are_refused() {
    let scratch = Scratch::new();
    scratch.write("cycle.onnx", onnx(&[&node("Relu", "a", "y"), &node("Relu", "y", "a")]));
    assert_mentions(&scratch.refusal("run @/cycle.onnx --out @/out"), &["cycle.onnx", "used before it is defined"]);
    scratch.write("huge.onnx", onnx(&[&integers("n", &[1_000_000_000_000]), &node("ConstantOfShape", "n", "y")]));
    assert_mentions(&scratch.refusal("run @/huge.onnx --out @/out"), &["1000000000000", "more than"]);
}

#[test]
fn a_huge_range_or_padding_is_refused_before_its_positions_are_listed() {
    let scratch = Scratch::new();
    let bounds = [integers("a", &[0]), integers("b", &[1 << 30]), integers("c", &[1])].concat();
    scratch.write("range.onnx", onnx(&[&bounds, &node("Range", "abc", "y")]));
    assert_mentions(&scratch.refusal("run @/range.onnx --out @/out"), &["`y`", "more than 67108864 numbers"]);
    let mode = field(5, &[&field(1, &[b"mode"]), &field(4, &[b"wrap"]), &[160, 1, 3]]);
    let operands = [integers("x", &[1, 2]), integers("p", &[4_000_000_000; 2])].concat();
    scratch.write("pad.onnx", onnx(&[&operands, &node_with("Pad", "xp", "y", &mode)]));
    assert_mentions(&scratch.refusal("run @/pad.onnx --out @/out"), &["`y`", "[8000000002] has more than"]);
}

#[test]
fn a_huge_fourier_transform_is_refused() {
    let (scratch, points) = (Scratch::new(), |count: i32| format!(r#""last_dim_size", "arg": {{"as_int": {count}}}"#));
    scratch.write_edited("long.pt2", "operators/complex-decomposed.pt2", &points(3), &points(i32::MAX));
    assert_mentions(&scratch.refusal("run @/long.pt2 --out @/out"), &["_fft_c2r", "2147483647 points"]);
}

#[test]
fn a_zip_bomb_is_refused_before_it_is_inflated() {
    let scratch = Scratch::new();
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file("0.npy", zip::write::SimpleFileOptions::default()).unwrap();
    zip.write_all(&vec![0; 1 << 20]).unwrap();
    for copy in 1..300 {
        zip.shallow_copy_file("0.npy", &format!("{copy}.npy")).unwrap();
    }
    scratch.write("bomb.npz", zip.finish().unwrap().into_inner());
    assert_mentions(
        &scratch.refusal("run models/cnn.pt2 --inputs @/bomb.npz --out @/out"),
        &["bomb.npz", "expands to"],
    );
}

#[cfg(unix)]
#[test]
fn external_data_stays_in_the_folder_but_may_be_a_link() {
    let scratch = Scratch::new();
    std::fs::create_dir(scratch.path("snapshot")).unwrap();
    scratch
        .write("blob", 2f32.to_le_bytes())
        .write("snapshot/outside.onnx", external("../blob"))
        .write("model", external("data"));
    assert_mentions(&scratch.refusal("run @/snapshot/outside.onnx --out @/out"), &["outside the model's folder"]);
    std::os::unix::fs::symlink("../blob", scratch.path("snapshot/data")).unwrap();
    std::os::unix::fs::symlink("../model", scratch.path("snapshot/model.onnx")).unwrap();
    assert_eq!(scratch.run("@/snapshot/model.onnx")[0].bits::<f32>(), [2.0]);
}

#[cfg(unix)]
#[test]
fn a_write_that_fails_or_is_cut_short_leaves_the_old_file() {
    let scratch = Scratch::new();
    for (signal, status) in [("trap '' XFSZ", Some(2)), (":", None)] {
        let script =
            format!("{signal}; ulimit -f 1; exec \"$0\" diff \"$1\" --target tosa:8a8w --json old.json > /dev/null");
        let mut shell = std::process::Command::new("sh");
        shell.args(["-c", &script, env!("CARGO_BIN_EXE_driftscope")]).arg(fixture("models/cnn.pt2"));
        let done = shell.current_dir(scratch.write("old.json", "old").path("")).output().unwrap();
        assert_eq!((done.status.code(), std::fs::read(scratch.path("old.json")).unwrap()), (status, b"old".to_vec()));
    }
}

#[test]
fn a_closed_pipe_still_leaves_the_files() {
    let (scratch, (reader, writer)) = (Scratch::new(), std::io::pipe().unwrap());
    drop(reader);
    let status =
        scratch.command("diff models/cnn.pt2 --target tosa:8a8w --html @/r.html").stdout(writer).status().unwrap();
    assert!(status.success() && std::fs::read_to_string(scratch.path("r.html")).unwrap().ends_with("</html>"));
}

#[test]
fn a_report_is_the_same_on_any_threads_and_in_any_memory() {
    let report = |options: &str| {
        Scratch::new()
            .execute(&format!(
                "diff models/llama-outlier.pt2 --target float:fp16 --target htp:16a4w-block --json - {options}"
            ))
            .stdout
    };
    assert!(report("--threads 1") == report("--threads=2 --memory 0") && report("--memory 1.5GB").contains("sha256"));
    let samples = "diff models/cnn.pt2 --inputs models/cnn-samples --target tosa:8a8w --json - --threads";
    let [one, three] = [1, 3].map(|threads| Scratch::new().execute(&format!("{samples} {threads}")).stdout);
    assert!(one == three && one.contains("sha256"));
}
