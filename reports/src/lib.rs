//! Renders a report. Names come from users' files, so every renderer keeps them plain text.

mod columns;
mod decoding;
mod junit;
mod markdown;
mod table;
mod terminal;

use std::io::{self, Write};

use driftscope_analysis::report::Report;
pub use junit::write_junit;
pub use markdown::write_markdown;
pub use table::write_csv;
pub use terminal::{finding_with_nodes, plain, terminal};

pub fn write_json(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, report)?;
    writeln!(out)
}

/// The JSON Schema of [`write_json`]'s output.
pub fn json_schema() -> String {
    format!("{:#}\n", schemars::schema_for!(Report).as_value())
}
