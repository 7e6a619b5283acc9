//! Every tensor of every comparison as one table.

use std::io::{self, Write};

use driftscope_analysis::Number;
use driftscope_analysis::report::{Comparison, Report, TensorRow};

type Column = (&'static str, fn(&Comparison, &TensorRow) -> String);

/// A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
fn text(cell: &str) -> String {
    if cell.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{cell}") } else { cell.to_owned() }
}

fn number(number: Number) -> String {
    format!("{:?}", number.0).to_lowercase()
}

fn optional<T>(value: Option<T>, show: impl Fn(T) -> String) -> String {
    value.map(show).unwrap_or_default()
}

const COLUMNS: [Column; 30] = [
    ("baseline", |comparison, _| text(&comparison.baseline)),
    ("candidate", |comparison, _| text(&comparison.candidate)),
    ("target", |comparison, _| text(comparison.target.as_ref().unwrap_or(&comparison.candidate))),
    ("node", |_, row| text(&row.node)),
    ("candidate_node", |_, row| text(&row.candidate_node)),
    ("aligned_by", |_, row| format!("{:?}", row.aligned_by).to_lowercase()),
    ("op", |_, row| text(&row.op)),
    ("module", |_, row| text(&row.module)),
    ("source", |_, row| optional(row.source.as_deref(), text)),
    ("shape", |_, row| format!("{:?}", row.shape)),
    ("sqnr_db", |_, row| number(row.sqnr_db)),
    ("local_sqnr_db", |_, row| number(row.local_sqnr_db)),
    ("previous_sqnr_db", |_, row| optional(row.previous_sqnr_db, number)),
    ("cosine", |_, row| number(row.cosine)),
    ("max_abs", |_, row| number(row.max_abs)),
    ("max_abs_steps", |_, row| optional(row.max_abs_steps, number)),
    ("baseline_min", |_, row| number(row.baseline.min)),
    ("baseline_max", |_, row| number(row.baseline.max)),
    ("baseline_nan", |_, row| row.baseline.nan.to_string()),
    ("baseline_infinite", |_, row| row.baseline.infinite.to_string()),
    ("candidate_min", |_, row| number(row.candidate.min)),
    ("candidate_max", |_, row| number(row.candidate.max)),
    ("candidate_nan", |_, row| row.candidate.nan.to_string()),
    ("candidate_infinite", |_, row| row.candidate.infinite.to_string()),
    ("clipped", |_, row| row.clipped.to_string()),
    ("worst_channel", |_, row| optional(row.worst_channel.as_ref(), |channel| channel.index.to_string())),
    ("worst_channel_sqnr_db", |_, row| optional(row.worst_channel.as_ref(), |channel| number(channel.sqnr_db))),
    ("bits", |_, row| optional(row.encoding.as_ref(), |encoding| encoding.bits.to_string())),
    ("scale", |_, row| optional(row.encoding.as_ref(), |encoding| number(encoding.scale))),
    ("zero_point", |_, row| optional(row.encoding.as_ref(), |encoding| encoding.zero_point.to_string())),
];

pub fn write_csv(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(COLUMNS.map(|(name, _)| name))?;
    for comparison in &report.comparisons {
        for row in &comparison.tensors {
            writer.write_record(COLUMNS.map(|(_, cell)| cell(comparison, row)))?;
        }
    }
    writer.flush()
}
