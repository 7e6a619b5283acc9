//! Text in aligned columns, and wrapped.

pub use driftscope_graph::{in_a_sentence, shortened};

/// Text with its control characters spelled out, newlines too.
pub fn one_line(text: &str) -> String {
    let is_unsafe =
        |letter: char| letter.is_control() || matches!(letter, '\u{2028}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|letter| if is_unsafe(letter) { letter.escape_default().to_string() } else { letter.to_string() })
        .collect()
}

/// The first row is the heading. The first `text_columns` are aligned left, and the rest, which are figures, right.
pub fn aligned(rows: &[Vec<String>], text_columns: usize) -> String {
    let rows: Vec<Vec<String>> = rows.iter().map(|row| row.iter().map(|cell| one_line(cell)).collect()).collect();
    let width = |column: usize| {
        rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<usize> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cell = |(column, (cell, &width)): (usize, (&String, &usize))| {
            if column < text_columns { format!("{cell:width$}") } else { format!("{cell:>width$}") }
        };
        format!("{}\n", row.iter().zip(&widths).enumerate().map(cell).collect::<Vec<_>>().join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

/// Lines of at most `width` characters where the words allow, each after `indent`.
pub fn wrapped(text: &str, indent: &str, width: usize) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in one_line(text).split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < width => *line += &format!(" {word}"),
            _ => lines.push(format!("{indent}{word}")),
        }
    }
    lines.iter().map(|line| format!("{line}\n")).collect()
}
