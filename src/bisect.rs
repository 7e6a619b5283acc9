//! `driftscope bisect`

use std::path::Path;

use driftscope_analysis::report::Report;
use driftscope_analysis::{Progress, Purpose, Repro, ReproSide};
use driftscope_formats::{FormatError, RunWriter, write_atomically, write_graph, write_safetensors};

use crate::Error;
use crate::diff::{DiffOptions, compare};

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
    let (mut report, repros) = compare(options, Purpose::Bisect, progress)?;
    let found = report.bisections.iter_mut().filter(|bisection| !bisection.nodes.is_empty());
    for (number, (bisection, own)) in (1..).zip(found.zip(&repros)) {
        let Some(folder) = repro.map(|root| if number == 1 { root.to_owned() } else { root.join(number.to_string()) })
        else {
            break;
        };
        write(own, &folder).map_err(Error::of)?;
        bisection.repro = Some(folder.display().to_string());
    }
    Ok(report)
}
