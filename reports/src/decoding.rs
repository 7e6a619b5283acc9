//! The terminal's account of a decode run: the texts, and the worst steps.

use driftscope_analysis::figure;
use driftscope_analysis::report::{Decode, Generated, Step};

use crate::columns::{aligned, one_line, wrapped};
use crate::terminal::{WIDTH, decibels};

/// What is wrong with a continuation besides its words.
pub(crate) fn remarks(own: &Generated, right: &Generated) -> Vec<String> {
    let repeats = own.repeats.map(|period| {
        if period == 1 { "repeats one token".to_owned() } else { format!("repeats {period} tokens in a loop") }
    });
    let differs = own.first_difference.map(|[token, _]| format!("differs from token {token} on"));
    let endless = (!own.ends).then(|| {
        if right.ends { "the end-of-text token never comes" } else { "no end of text within the steps" }.to_owned()
    });
    differs.into_iter().chain(repeats).chain(endless).collect()
}

/// The text before its first difference, and from there on.
pub(crate) fn split(own: &Generated) -> (&str, &str) {
    let start = own.first_difference.and_then(|[_, letters]| own.text.char_indices().nth(letters));
    own.text.split_at(start.map_or(own.text.len(), |(at, _)| at))
}

pub(crate) fn texts(decode: &Decode) -> String {
    let Some(right) = &decode.generated else { return String::new() };
    let shown = |label: &str, own: &Generated| {
        let ((same, rest), remarks) = (split(own), remarks(own, right));
        let remarks = if remarks.is_empty() { String::new() } else { format!(" ({})", remarks.join("; ")) };
        let text =
            format!("{same}{}{rest}", if own.first_difference.is_some() { "[>>]" } else { "" }).replace('\n', "\\n");
        format!("{}{remarks}:\n{}", one_line(label), wrapped(&text, "  ", WIDTH))
    };
    let others = decode.runs.iter().filter_map(|run| Some(shown(&run.candidate, run.generated.as_ref()?)));
    [shown("truth", right)].into_iter().chain(others).collect()
}

/// Each run's worst step, or all of them.
pub(crate) fn steps(decode: &Decode, all: bool) -> String {
    let mut rows = vec![
        [if all { "steps" } else { "worst step" }, "position", "SQNR dB", "KL", "top-1", "perplexity"]
            .map(str::to_owned)
            .to_vec(),
    ];
    for run in &decode.runs {
        let worst = run.steps.iter().min_by(|a, b| a.sqnr_db.0.total_cmp(&b.sqnr_db.0)).map(|step| step.position);
        let row = |step: &Step| {
            let perplexity = format!(
                "{} (truth {})",
                figure(run.perplexity.0),
                figure(run.truth_perplexity.unwrap_or(decode.perplexity).0)
            );
            let top1 = if step.same_top1 { "same" } else { "other" };
            vec![
                run.candidate.clone(),
                step.position.to_string(),
                decibels(step.sqnr_db),
                format!("{:.4}", step.kl.0),
                top1.to_owned(),
                perplexity,
            ]
        };
        rows.extend(run.steps.iter().filter(|step| all || Some(step.position) == worst).map(row));
    }
    aligned(&rows, 1)
}

pub(crate) fn conventions(decode: &Decode) -> String {
    decode.conventions.iter().map(|sentence| wrapped(sentence, "", WIDTH)).collect()
}
