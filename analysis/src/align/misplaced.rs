//! Outputs that have the right values in another place or order.

use driftscope_graph::Tensor;
use driftscope_measures::OutputRow;

use super::{Layout, Likeness};
use crate::breach::{Breach, Fault};

/// Values that agree to less than this are not the same, and those that agree this much better elsewhere belong there.
const UNLIKE_DB: f64 = 10.0;
/// Each wrong output is held against each other one, so only so many are.
const MOST_COMPARED: usize = 64;

fn likeness(expected: &Tensor, got: &Tensor) -> f64 {
    if expected.len() == got.len() { Likeness::among(expected, got, None, vec![Layout::Same]).db } else { f64::NAN }
}

/// The outputs of one sample, each as it should be and as it is, that are right but in another place or order.
pub fn misplaced(outputs: &[(&OutputRow, [&Tensor; 2])]) -> Vec<Breach> {
    let scored = outputs.iter().map(|(row, both)| (row, both, likeness(both[0], both[1])));
    let wrong: Vec<_> = scored.filter(|(.., db)| *db < UNLIKE_DB).take(MOST_COMPARED).collect();
    let breach = |&(row, [expected, got], own_db): &(&&OutputRow, &[&Tensor; 2], f64)| {
        let explains = |db: f64| db > UNLIKE_DB.max(own_db + UNLIKE_DB);
        let other = wrong.iter().find(|(_, [theirs, _], _)| explains(likeness(theirs, got)));
        let transposed = || {
            let best = Likeness::among(expected, got, None, Layout::misreadings(got.shape(), expected.shape()));
            Some(Fault::Transposed(best.layout.order().filter(|_| explains(best.db))?.to_vec()))
        };
        let fault = other.map(|(other, ..)| Fault::Swapped(other.name.clone())).or_else(transposed)?;
        Some(Breach::new(&row.name, row.value, fault))
    };
    wrong.iter().filter_map(breach).collect()
}
