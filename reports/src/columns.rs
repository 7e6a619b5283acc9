//! Text in aligned columns, and wrapped.

/// The first row is the heading. The first `text_columns` are aligned left, and the rest, which are figures, right.
pub fn aligned(rows: &[Vec<String>], text_columns: usize) -> String {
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
    for word in text.split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < width => *line += &format!(" {word}"),
            _ => lines.push(format!("{indent}{word}")),
        }
    }
    lines.iter().map(|line| format!("{line}\n")).collect()
}

/// The end of a long path, which is the part that tells modules apart.
pub fn shortened(text: &str, width: usize) -> String {
    let excess = text.chars().count().saturating_sub(width);
    if excess == 0 { text.to_owned() } else { format!("..{}", text.chars().skip(excess + 2).collect::<String>()) }
}
