//! The report as JSON.

use std::io::{self, Write};

use driftscope_analysis::report::Report;
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

/// Indents objects and keeps lists on their line, since a histogram would otherwise fill a screen.
struct Layout(PrettyFormatter<'static>);

macro_rules! as_pretty {
    ($($method:ident($($argument:ident)?)),*) => {$(
        fn $method<W: ?Sized + Write>(&mut self, out: &mut W $(, $argument: bool)?) -> io::Result<()> {
            self.0.$method(out $(, $argument)?)
        }
    )*};
}

impl Formatter for Layout {
    as_pretty!(begin_object(), end_object(), begin_object_key(first), begin_object_value(), end_object_value());
}

pub fn write_json(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    report.serialize(&mut Serializer::with_formatter(&mut *out, Layout(PrettyFormatter::with_indent(b" "))))?;
    writeln!(out)
}

/// The JSON Schema of [`write_json`]'s output.
pub fn json_schema() -> String {
    format!("{:#}\n", schemars::schema_for!(Report).as_value())
}
