//! What reproduces a report.

use std::io::Read;
use std::path::{Path, PathBuf};

use driftscope_analysis::report::{FileHash, Provenance, Report};
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::Setup;
use crate::setup::{files_in, read_text};

/// A folder is hashed to this depth, which also ends a loop of links.
const DEEPEST: usize = 3;

fn sha256(path: &Path, depth: usize) -> Option<String> {
    let mut hasher = Sha256::new();
    if path.is_dir() && depth < DEEPEST {
        for hash in files_in(path).iter().filter_map(|file| sha256(file, depth + 1)) {
            hasher.update(hash + "\n");
        }
    } else {
        let (mut file, mut buffer) = (path.is_file().then(|| std::fs::File::open(path))?.ok()?, vec![0; 1 << 18]);
        while let count @ 1.. = file.read(&mut buffer).ok()? {
            hasher.update(&buffer[..count]);
        }
    }
    Some(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}

/// Notes in a report the command that made it, and the hash of each file that the command names.
pub fn record_provenance(report: &mut Report, command: &[String], setup: &Setup) {
    let named = command
        .iter()
        .skip(2)
        .filter_map(|word| [&**word, word.rsplit('=').next()?].into_iter().find(|path| Path::new(path).exists()));
    // An ONNX file's weights usually lie beside it under this name.
    let paths: Vec<PathBuf> = named.flat_map(|path| [path.into(), format!("{path}.data").into()]).collect();
    let hashed = |path: &PathBuf| {
        let mut own = FileHash::default();
        (own.path, own.sha256) = (path.to_string_lossy().into_owned(), sha256(path, 0)?);
        Some(own)
    };
    let targets =
        report.comparisons.iter().flat_map(|own| setup.targets(std::slice::from_ref(&own.candidate))).flatten();
    let mut own = Provenance::default();
    own.chips = targets.filter_map(|target| Some(format!("{target}: {}", target.chip()?))).collect();
    (own.version, own.command) = (env!("CARGO_PKG_VERSION").to_owned(), command.to_vec());
    own.files = paths.par_iter().filter_map(hashed).collect();
    own.recipe = setup.recipe.as_deref().and_then(|path| read_text(path).ok());
    report.provenance = Some(own);
}

/// Reads a report that `--json` wrote.
pub fn read_report(path: &Path) -> Result<Report, crate::Error> {
    let invalid = |error| crate::Error::in_file(path, format!("expected a report that --json wrote: {error}"));
    let value: serde_json::Value =
        serde_json::from_str(read_text(path)?.trim_start_matches('\u{feff}')).map_err(invalid)?;
    match value["schema"].as_u64().filter(|&schema| schema > crate::report::SCHEMA.into()) {
        Some(schema) => {
            Err(crate::Error::in_file(path, format!("this report has schema {schema}, which needs a newer driftscope")))
        }
        None => serde_json::from_value(value).map_err(invalid),
    }
}
