//! What `tune` found, in words.

use driftscope_analysis::figure;
use driftscope_analysis::report::{Outliers, Tried, Tuning};

use crate::columns::{aligned, wrapped};
use crate::terminal::{WIDTH, counted, decibels};

pub(crate) fn verdict(tuning: &Tuning) -> String {
    let Some(chosen) = tuning.curve.get(tuning.chosen) else { return String::new() };
    let kl = chosen.kl.map_or(String::new(), |kl| format!(" and a KL of {}", figure(kl.0)));
    let samples = match tuning.held_back {
        0 => "the calibration samples, which are too few to hold any back".to_owned(),
        count => format!("the {} held back", counted(count, "calibration sample")),
    };
    format!(
        "The goal ({}) {} on {}: with {:.2} bits a weight the recipe gives {} dB{kl} on {samples}.",
        tuning.goal,
        if tuning.is_met { "is met" } else { "cannot be met" },
        tuning.target,
        chosen.mean_weight_bits.0,
        decibels(chosen.sqnr_db)
    )
}

pub(crate) fn outliers(tuning: &Tuning) -> Option<String> {
    let layer = |own: &Outliers| {
        let place = if own.module.is_empty() { &own.node } else { &own.module };
        format!("{:?} of {place} ({} times the median)", own.channels, figure(own.ratio.0.round()))
    };
    let layers = tuning.outliers.iter().map(layer).reduce(|all, next| format!("{all}, {next}"))?;
    Some(format!(
        "Outlier channels are in the way: inputs {layers}. `--transforms` tries to rotate or smooth them; beyond that, the model must be trained for these bits."
    ))
}

pub(crate) fn curve(tuning: &Tuning) -> String {
    const BAR: f64 = 24.0;
    let best = tuning.curve.iter().map(|own| own.sqnr_db.0.min(120.0)).fold(1.0, f64::max);
    let row = |(at, own): (usize, &Tried)| {
        let bar = "#".repeat((BAR * own.sqnr_db.0.min(best) / best) as usize);
        let label = format!("{} {}", if at == tuning.chosen { "*" } else { " " }, own.label);
        vec![
            label,
            bar,
            format!("{:.2}", own.mean_weight_bits.0),
            decibels(own.sqnr_db),
            own.kl.map_or(String::new(), |kl| format!("{:.4}", kl.0)),
        ]
    };
    let mut rows: Vec<_> = tuning.curve.iter().enumerate().collect();
    rows.sort_by(|a, b| a.1.mean_weight_bits.0.total_cmp(&b.1.mean_weight_bits.0));
    let heading = ["  recipe", "", "bits", "SQNR dB", "KL"].map(str::to_owned).to_vec();
    aligned(&[heading].into_iter().chain(rows.into_iter().map(row)).collect::<Vec<_>>(), 2)
        + &wrapped(&outliers(tuning).unwrap_or_default(), "", WIDTH)
}
