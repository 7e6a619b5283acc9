//! A gate's checks as JUnit XML.

use std::io::{self, Write};

use driftscope_analysis::report::{Check, Report};

use crate::terminal::plain;

/// Text that is safe in an element or an attribute.
pub(crate) fn escaped(text: &str) -> String {
    let entities = [
        ('&', "&amp;"),
        ('<', "&lt;"),
        ('>', "&gt;"),
        ('"', "&quot;"),
        ('\'', "&#39;"),
        ('\u{FFFE}', "?"),
        ('\u{FFFF}', "?"),
    ];
    entities.into_iter().fold(plain(text), |text, (letter, entity)| text.replace(letter, entity))
}

pub fn write_junit(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    let checks: Vec<&Check> = report.gate.iter().flat_map(|gate| &gate.checks).collect();
    let counts = format!(
        r#"tests="{}" failures="{}" errors="0""#,
        checks.len(),
        checks.iter().filter(|check| !check.passed).count()
    );
    writeln!(out, r#"<?xml version="1.0" encoding="UTF-8"?>"#)?;
    writeln!(
        out,
        "<testsuites name=\"driftscope\" {counts}>\n  <testsuite name=\"{}\" {counts}>",
        escaped(&report.artifact)
    )?;
    for check in checks {
        let message = escaped(&check.message);
        let body = if check.passed {
            format!("<system-out>{message}</system-out>")
        } else {
            format!(r#"<failure message="{message}">{message}</failure>"#)
        };
        writeln!(
            out,
            r#"    <testcase classname="{}" name="{}">{body}</testcase>"#,
            escaped(&check.comparison),
            escaped(&check.name)
        )?;
    }
    writeln!(out, "  </testsuite>\n</testsuites>")
}
