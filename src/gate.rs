//! `driftscope gate`

use std::path::PathBuf;

use driftscope_analysis::report::{Gate, Report};
use driftscope_analysis::{GateBaseline, Progress, Purpose, Tolerances};
use driftscope_formats::write_atomically;

use crate::diff::{DiffOptions, compare};
use crate::setup::read_text;
use crate::{Error, ErrorKind, Setup};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GateOptions {
    /// The file of stored figures.
    pub baseline: PathBuf,
    /// Whether to store this run's figures, and check nothing.
    pub update: bool,
    /// A TOML file of tolerances and accepted findings.
    pub tolerances: Option<PathBuf>,
}

impl GateOptions {
    pub fn new(baseline: impl Into<PathBuf>) -> Self {
        Self { baseline: baseline.into(), update: false, tolerances: None }
    }

    /// Reads the files before `measure` starts its long work, and gives its report a `gate`.
    pub(crate) fn hold(
        &self,
        setup: &Setup,
        measure: impl FnOnce(Setup) -> Result<Report, Error>,
    ) -> Result<Report, Error> {
        let path = &self.baseline;
        let setup = setup.writing(self.update.then_some(path))?;
        setup.spare(self.tolerances.iter().chain((!self.update).then_some(path)))?;
        let read = |file: &PathBuf| Tolerances::parse(&read_text(file)?).map_err(|error| Error::in_file(file, error));
        let tolerances = self.tolerances.as_ref().map(read).transpose()?.unwrap_or_else(Tolerances::by_spread);
        let stored = match self.update {
            true => None,
            false if !path.exists() => {
                return Err(Error::in_file(path, "there is no such baseline; store one first with --update")
                    .with_kind(ErrorKind::NotFound));
            }
            false => Some(GateBaseline::parse(&read_text(path)?).map_err(|error| Error::in_file(path, error))?),
        };
        let mut report = measure(setup)?;
        report.gate = Some(match stored {
            Some(stored) => Gate::of(&report, &stored, &tolerances)
                .map_err(|error| Error::in_file(path, error).with_kind(ErrorKind::Mismatch))?,
            None => write_atomically(path, |out| GateBaseline::of(&report).write(out))
                .map(|()| Gate::updated())
                .map_err(Error::of)?,
        });
        Ok(report)
    }
}

/// Does what [`diff`](crate::diff()) does, and holds the figures to those of an earlier run.
pub fn gate(options: &DiffOptions, gate: &GateOptions, progress: &dyn Progress) -> Result<Report, Error> {
    gate.hold(
        &options.setup,
        |setup| Ok(compare(&DiffOptions { setup, ..options.clone() }, Purpose::Gate, progress)?.0),
    )
}
