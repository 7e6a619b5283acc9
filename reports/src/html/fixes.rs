//! What a fix does to the figure that was wrong, and what it costs.

use driftscope_analysis::report::{Cost, Fix};
use driftscope_analysis::{Number, percent};
use maud::{Markup, html};

use super::charts::{Bar, bars, in_decibels};
use crate::terminal::counted;

fn before_and_after(title: &str, shares: [f64; 2], classes: [&'static str; 2], figures: [String; 2]) -> Markup {
    let bar = |(at, label): (usize, &str)| Bar {
        label: label.to_owned(),
        share: shares[at],
        class: classes[at],
        figure: figures[at].clone(),
    };
    bars(title, &[(0, "before"), (1, "after")].map(bar))
}

pub fn effect(fix: &Fix) -> Option<Markup> {
    const CLASSES: [&str; 2] = ["alarm", "series0"];
    let of_sqnr = |title: &str, both: [Number; 2]| {
        before_and_after(title, both.map(|db| db.0 / both[1].0.clamp(1.0, 150.0)), CLASSES, both.map(in_decibels))
    };
    Some(match (fix.agreement, fix.slice_sqnr_db) {
        _ if !fix.verified => return None,
        (Some(both), _) => {
            let title = "The share of the output that agrees, before and after the fix";
            before_and_after(title, both.map(|share| share.0), CLASSES, both.map(|share| percent(share.0)))
        }
        (_, Some(both)) => of_sqnr("The SQNR of the output's worst part, before and after the fix", both),
        _ => of_sqnr("The output's SQNR, before and after the fix", [fix.sqnr_db_before?, fix.sqnr_db_after?]),
    })
}

pub fn cost(fix: &Fix) -> Option<Markup> {
    const CLASSES: [&str; 2] = ["grey", "series1"];
    let Cost { nodes_off_chip, weight_bytes, wide_share, .. } = *fix.cost.as_ref()?;
    let (most_bytes, wide) =
        (weight_bytes[0].max(weight_bytes[1]) as f64, wide_share.map(|own| format!("{:.0}%", 100.0 * own.0)));
    Some(html! { .cost {
        p { b { "Cost: " } @if nodes_off_chip == 0 { "no node leaves the chip." } @else { (counted(nodes_off_chip, "node")) " off the chip." } }
        @if weight_bytes[0] != weight_bytes[1] {
            (before_and_after("The weights, in bytes", weight_bytes.map(|own| own as f64 / most_bytes), CLASSES, weight_bytes.map(|own| own.to_string())))
        }
        @if wide[0] != wide[1] { (before_and_after("Multiplications at 16 bits or more", wide_share.map(|own| own.0), CLASSES, wide)) }
    } })
}
