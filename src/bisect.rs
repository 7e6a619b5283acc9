//! `driftscope bisect`

use std::path::{Path, PathBuf};

use driftscope_analysis::report::Report;
use driftscope_analysis::{Progress, Purpose, Repro, ReproSide};
use driftscope_formats::{FormatError, RunWriter, check_folder, write_atomically, write_graph, write_safetensors};

use crate::Error;
use crate::diff::{DiffOptions, compare};

/// All that a reproducer may have.
const FILES: [&str; 7] = [
    "baseline.json",
    "baseline.safetensors",
    "candidate.json",
    "candidate.safetensors",
    "candidate/output_0.npy",
    "inputs.safetensors",
    "command.txt",
];

fn folder(root: &Path, number: usize) -> PathBuf {
    if number == 1 { root.to_owned() } else { root.join(number.to_string()) }
}

fn write(repro: &Repro, folder: &Path) -> Result<(), FormatError> {
    write_graph(&repro.baseline, &folder.join("baseline.json"))?;
    write_safetensors(&folder.join("inputs.safetensors"), repro.inputs.clone())?;
    let candidate = match &repro.candidate {
        ReproSide::Graph(graph) => write_graph(graph, &folder.join("candidate.json")).map(|()| "candidate.json")?,
        ReproSide::Dumped(tensor) => {
            RunWriter::new(&folder.join("candidate")).output(0, tensor).map(|_| "candidate")?
        }
    };
    write_atomically(&folder.join("command.txt"), |out| {
        writeln!(
            out,
            "driftscope diff baseline.json {candidate} --inputs inputs.safetensors --min-sqnr={}",
            repro.min_sqnr_db
        )
    })
}

/// Does what [`diff`](crate::diff()) does, and finds the fewest nodes that explain each failure. With `repro`, writes
/// the first failure's subgraphs to that folder, and any others' to numbered folders in it.
pub fn bisect(options: &DiffOptions, repro: Option<&Path>, progress: &dyn Progress) -> Result<Report, Error> {
    repro.map(check_folder).transpose().map_err(Error::of)?;
    // Each target may fail, and a second artifact too.
    let folders = repro.into_iter().flat_map(|root| (1..=options.targets.len() + 1).map(|number| folder(root, number)));
    let files = folders.flat_map(|folder| FILES.map(|file| folder.join(file)));
    let options = &DiffOptions { setup: options.setup.writing(files)?, ..options.clone() };
    let (mut report, repros) = compare(options, Purpose::Bisect, progress)?;
    let found = report.bisections.iter_mut().filter(|bisection| !bisection.nodes.is_empty());
    for (number, (bisection, own)) in (1..).zip(found.zip(&repros)) {
        let Some(folder) = repro.map(|root| folder(root, number)) else { break };
        write(own, &folder).map_err(Error::of)?;
        bisection.repro = Some(folder.display().to_string());
    }
    Ok(report)
}
