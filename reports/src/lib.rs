//! Renders a report. Names come from users' files, so every renderer keeps them plain text.

mod columns;
mod table;
mod terminal;

use std::io::{self, Write};

use driftscope_analysis::report::Report;
pub use table::write_csv;
pub use terminal::{plain, terminal};

pub fn write_json(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, report)?;
    writeln!(out)
}

/// The JSON Schema of [`write_json`]'s output.
pub fn json_schema() -> String {
    format!("{:#}\n", schemars::schema_for!(Report).as_value())
}
