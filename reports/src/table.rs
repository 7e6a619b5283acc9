//! Every tensor of every comparison as one table.

use std::io::{self, Write};

use driftscope_analysis::Number;
use driftscope_analysis::report::{Comparison, Report, TensorRow};

enum Cell {
    Text(String),
    Real(f64),
    Integer(i64),
    Empty,
}

type Column = (&'static str, fn(&Comparison, &TensorRow) -> Cell);

fn text(cell: &str) -> Cell {
    Cell::Text(cell.to_owned())
}

fn number(number: Number) -> Cell {
    Cell::Real(number.0)
}

fn optional<T>(value: Option<T>, cell: impl Fn(T) -> Cell) -> Cell {
    value.map_or(Cell::Empty, cell)
}

const COLUMNS: [Column; 30] = [
    ("baseline", |comparison, _| text(&comparison.baseline)),
    ("candidate", |comparison, _| text(&comparison.candidate)),
    ("target", |comparison, _| text(comparison.target.as_ref().unwrap_or(&comparison.candidate))),
    ("node", |_, row| text(&row.node)),
    ("candidate_node", |_, row| text(&row.candidate_node)),
    ("aligned_by", |_, row| text(&format!("{:?}", row.aligned_by).to_lowercase())),
    ("op", |_, row| text(&row.op)),
    ("module", |_, row| text(&row.module)),
    ("source", |_, row| optional(row.source.as_deref(), text)),
    ("shape", |_, row| text(&format!("{:?}", row.shape))),
    ("sqnr_db", |_, row| number(row.sqnr_db)),
    ("local_sqnr_db", |_, row| number(row.local_sqnr_db)),
    ("previous_sqnr_db", |_, row| optional(row.previous_sqnr_db, number)),
    ("cosine", |_, row| number(row.cosine)),
    ("max_abs", |_, row| number(row.max_abs)),
    ("max_abs_steps", |_, row| optional(row.max_abs_steps, number)),
    ("baseline_min", |_, row| number(row.baseline.min)),
    ("baseline_max", |_, row| number(row.baseline.max)),
    ("baseline_nan", |_, row| Cell::Integer(row.baseline.nan as i64)),
    ("baseline_infinite", |_, row| Cell::Integer(row.baseline.infinite as i64)),
    ("candidate_min", |_, row| number(row.candidate.min)),
    ("candidate_max", |_, row| number(row.candidate.max)),
    ("candidate_nan", |_, row| Cell::Integer(row.candidate.nan as i64)),
    ("candidate_infinite", |_, row| Cell::Integer(row.candidate.infinite as i64)),
    ("clipped", |_, row| Cell::Integer(row.clipped as i64)),
    ("worst_channel", |_, row| optional(row.worst_channel.as_ref(), |channel| Cell::Integer(channel.index as i64))),
    ("worst_channel_sqnr_db", |_, row| optional(row.worst_channel.as_ref(), |channel| number(channel.sqnr_db))),
    ("bits", |_, row| optional(row.encoding.as_ref(), |encoding| Cell::Integer(encoding.bits.into()))),
    ("scale", |_, row| optional(row.encoding.as_ref(), |encoding| number(encoding.scale))),
    ("zero_point", |_, row| optional(row.encoding.as_ref(), |encoding| Cell::Integer(encoding.zero_point.into()))),
];

fn rows(report: &Report) -> impl Iterator<Item = (&Comparison, &TensorRow)> {
    report.comparisons.iter().flat_map(|comparison| comparison.tensors.iter().map(move |row| (comparison, row)))
}

pub fn write_csv(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let spelled = |cell: Cell| match cell {
        // A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first.
        Cell::Text(text) if text.starts_with(['=', '+', '-', '@', '\t', '\r']) => format!("'{text}"),
        Cell::Text(text) => text,
        Cell::Real(number) => format!("{number:?}").to_lowercase(),
        Cell::Integer(number) => number.to_string(),
        Cell::Empty => String::new(),
    };
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(COLUMNS.map(|(name, _)| name))?;
    for (comparison, row) in rows(report) {
        writer.write_record(COLUMNS.map(|(_, cell)| spelled(cell(comparison, row))))?;
    }
    writer.flush()
}

#[cfg(feature = "parquet")]
pub fn write_parquet(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    use polars_core::prelude::{AnyValue, DataFrame, DataType, Series};
    let value = |cell: Cell| match cell {
        Cell::Text(text) => AnyValue::StringOwned(text.into()),
        Cell::Real(number) => AnyValue::Float64(number),
        Cell::Integer(number) => AnyValue::Int64(number),
        Cell::Empty => AnyValue::Null,
    };
    let column = |&(name, cell): &Column| {
        let values: Vec<_> = rows(report).map(|(comparison, row)| value(cell(comparison, row))).collect();
        // An empty column keeps its type, so that the tables of several runs can be joined.
        let dtype = match name {
            "source" => DataType::String,
            "worst_channel" | "bits" | "zero_point" => DataType::Int64,
            _ => values.iter().find(|value| !value.is_null()).map_or(DataType::Float64, AnyValue::dtype),
        };
        Series::from_any_values_and_dtype(name.into(), &values, &dtype, true).map(Into::into)
    };
    let frame = COLUMNS
        .iter()
        .map(column)
        .collect::<Result<Vec<_>, _>>()
        .and_then(|columns| DataFrame::new(rows(report).count(), columns));
    frame
        .and_then(|mut frame| polars_io::prelude::ParquetWriter::new(out).finish(&mut frame))
        .map(drop)
        .map_err(io::Error::other)
}
