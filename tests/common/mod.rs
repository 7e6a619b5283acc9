//! What the tests share: the real binary, the fixtures, and ways to compare tensors.
#![allow(dead_code, reason = "each test file uses its own part")]

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use driftscope_formats::read_tensors;
use driftscope_graph::{DType, Tensor};
use serde_json::Value;
use tempfile::TempDir;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

pub struct Outcome {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

/// A scratch folder, which `@` stands for in command lines. They run in `fixtures/`.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> &Self {
        std::fs::write(self.path(name), contents).unwrap();
        self
    }

    /// Copies a `.pt2` fixture, with `old` replaced by `new` in its graph.
    pub fn write_edited(&self, name: &str, program: &str, old: &str, new: &str) {
        let mut source = zip::ZipArchive::new(std::fs::File::open(fixture(program)).unwrap()).unwrap();
        let mut copy = zip::ZipWriter::new(std::fs::File::create(self.path(name)).unwrap());
        for index in 0..source.len() {
            let (mut entry, mut bytes) = (source.by_index(index).unwrap(), Vec::new());
            entry.read_to_end(&mut bytes).unwrap();
            if entry.name().unwrap().ends_with("model.json") {
                bytes = String::from_utf8(bytes).unwrap().replace(old, new).into_bytes();
            }
            copy.start_file(entry.name().unwrap(), zip::write::SimpleFileOptions::default()).unwrap();
            copy.write_all(&bytes).unwrap();
        }
        copy.finish().unwrap();
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_driftscope"));
        command
            .current_dir(fixture(""))
            .args(line.split_whitespace().map(|word| word.replace('@', self.0.path().to_str().unwrap())));
        command
    }

    pub fn execute(&self, line: &str) -> Outcome {
        let output = self.command(line).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome { status: output.status.code().unwrap(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    /// The message of a command that must exit 2.
    pub fn refusal(&self, line: &str) -> String {
        let outcome = self.execute(line);
        assert_eq!((outcome.status, outcome.stdout.as_str()), (2, ""), "{line}: {}", outcome.stderr);
        outcome.stderr
    }

    /// The outputs of `driftscope run`, which writes to `@/out`.
    pub fn run(&self, arguments: &str) -> Vec<Tensor> {
        let outcome = self.execute(&format!("run {arguments} --out @/out"));
        assert_eq!(outcome.status, 0, "{arguments}: {}", outcome.stderr);
        outcome.stdout.lines().map(|file| tensor(Path::new(file))).collect()
    }

    /// The JSON report of `driftscope diff`, whose exit status must agree with it.
    pub fn diff(&self, arguments: &str) -> Value {
        let outcome = self.execute(&format!("diff {arguments} --json -"));
        let report: Value =
            serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{arguments}: {}", outcome.stderr));
        assert_eq!(outcome.status, i32::from(report["findings"][0]["severity"] == "error"), "{arguments}");
        report
    }
}

/// The JSON report that a command printed.
pub fn report_of(mut command: Command) -> Value {
    let output = command.arg("--json=-").output().unwrap();
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)))
}

pub fn tensor(path: &Path) -> Tensor {
    read_tensors(path).unwrap().remove(0).1
}

pub fn named_tensors(name: &str) -> Vec<(String, Tensor)> {
    read_tensors(&fixture(name)).unwrap().into_iter().map(|(name, tensor)| (name.unwrap_or_default(), tensor)).collect()
}

/// A figure of a report, which may be written as `"inf"`.
pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| value.as_str().unwrap().parse().unwrap())
}

pub fn sqnr_db(expected: &Tensor, got: &Tensor) -> f64 {
    assert_eq!(expected.shape(), got.shape());
    let (expected, got) = (expected.values::<f64>(), got.values::<f64>());
    let noise: f64 = expected.iter().zip(got.iter()).map(|(a, b)| (a - b).powi(2)).sum();
    10.0 * (expected.iter().map(|a| a * a).sum::<f64>() / noise).log10()
}

/// Integers must be equal. Floats must be within 1e-5, and halves within one unit in the last place, of the larger
/// of 1 and the expected value.
pub fn difference(expected: &Tensor, got: &Tensor) -> Option<String> {
    if (expected.dtype(), expected.shape()) != (got.dtype(), got.shape()) {
        return Some(format!("expected {expected:?}, got {got:?}"));
    }
    let bound = match expected.dtype() {
        DType::F16 => 1e-3,
        dtype if dtype.is_float() => 1e-5,
        _ => 0.0,
    };
    let agree = |a: f64, b: f64| {
        a == b || (a.is_nan() && b.is_nan()) || (a.is_finite() && (a - b).abs() <= bound * a.abs().max(1.0))
    };
    let (expected, got) = (expected.values::<f64>(), got.values::<f64>());
    (0..expected.len())
        .find(|&at| !agree(expected[at], got[at]))
        .map(|at| format!("element {at}: expected {}, got {}", expected[at], got[at]))
}

/// Fails with every tensor that differs.
pub fn assert_all_match(context: &str, expected: &[(String, Tensor)], got: &[Tensor]) {
    assert_eq!(expected.len(), got.len(), "{context}");
    let failures: Vec<String> = expected
        .iter()
        .zip(got)
        .filter_map(|((name, expected), got)| Some(format!("{name}: {}", difference(expected, got)?)))
        .collect();
    assert!(failures.is_empty(), "{context}:\n{}", failures.join("\n"));
}

pub fn assert_mentions(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "`{phrase}` is missing from:\n{text}");
    }
}
