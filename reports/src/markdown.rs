//! A gate's result as Markdown for a pull request.

use std::io::{self, Write};

use driftscope_analysis::report::Report;

use crate::terminal::{decibels, plain, verdict};

const LISTED_LAYERS: usize = 10;

/// Text that makes no markup, link or mention. What stands between backticks stays code.
fn text(words: &str) -> String {
    let line = plain(words).replace('\n', " ");
    let prose = |part: &str| {
        let escaped = |letter: char| match letter {
            '<' => "&lt;".to_owned(),
            '@' | '#' => format!("{letter}&#8203;"),
            _ if "\\*_[]|~&!$".contains(letter) => format!("\\{letter}"),
            _ => letter.to_string(),
        };
        part.chars().map(escaped).collect::<String>().replace("://", ":&#8203;//")
    };
    let is_code = |at: usize, part: &str| at % 2 == 1 && !part.is_empty() && !part.contains(['|', '<', '\\']);
    line.split('`')
        .enumerate()
        .map(|(at, part)| if is_code(at, part) { format!("`{part}`") } else { prose(part) })
        .collect()
}

pub fn write_markdown(report: &Report, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "### driftscope\n\n**{}**", text(&verdict(report)))?;
    let Some(gate) = report.gate.as_ref().filter(|gate| !gate.updated) else { return Ok(()) };
    writeln!(out, "\n| result | comparison | check | details |\n|---|---|---|---|")?;
    for check in
        [false, true].into_iter().flat_map(|passed| gate.checks.iter().filter(move |check| check.passed == passed))
    {
        let result = if check.passed { "ok" } else { "**failed**" };
        writeln!(out, "| {result} | {} | {} | {} |", text(&check.comparison), text(&check.name), text(&check.message))?;
    }
    if !gate.regressions.is_empty() {
        writeln!(
            out,
            "\n| first layers that got worse | module | total dB | local dB | what changed |\n|---|---|---|---|---|"
        )?;
    }
    gate.regressions.iter().take(LISTED_LAYERS).try_for_each(|layer| {
        let pairs = [(layer.sqnr_db_before, layer.sqnr_db), (layer.local_sqnr_db_before, layer.local_sqnr_db)];
        let [total, local] = pairs.map(|(before, after)| format!("{} to {}", decibels(before), decibels(after)));
        writeln!(
            out,
            "| {} | {} | {total} | {local} | {} |",
            text(&format!("`{}`", layer.node)),
            text(&layer.module),
            text(&layer.changes.join("; "))
        )
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_make_no_markup() {
        assert_eq!(super::text("`add_1` in a_b|<img> `x|y` @me"), "`add_1` in a\\_b\\|&lt;img> x\\|y @&#8203;me");
    }
}
