//! Finds a run of channels that is ruined while the whole tensor looks fine.

use std::collections::BTreeMap;

use driftscope_graph::Tensor;

use crate::Number;
use crate::metrics::decibels;
use crate::report::Slice;

/// Longer axes are classes, pixels or features, which have no parts with a unit of their own.
const LONGEST_AXIS: usize = 256;
/// A slice is at least this share of its axis, and has this many values, so that chance ruins none.
const PARTS: usize = 8;
const FEWEST_VALUES: f64 = 16.0;
/// Neighbours with less than twice the error's share belong to the slice.
const ALIKE_DB: f64 = 3.0;

#[derive(Clone, Copy, Default)]
struct Sums {
    signal: f64,
    noise: f64,
    values: f64,
    zeros: f64,
}

/// By axis and index.
#[derive(Clone, Default)]
pub struct Slices(BTreeMap<usize, Vec<Sums>>);

impl Slices {
    /// Adds float tensors of one shape.
    pub fn add(&mut self, baseline: &Tensor, candidate: &Tensor, axes: &[usize]) {
        for &axis in axes
            .iter()
            .filter(|&&axis| (2..=LONGEST_AXIS).contains(&baseline.shape()[axis]) && baseline.len() < 1 << 22)
        {
            let (size, inner): (_, usize) = (baseline.shape()[axis], baseline.shape()[axis + 1..].iter().product());
            let sums = self.0.entry(axis).or_default();
            sums.resize(sums.len().max(size), Sums::default());
            for (at, (&a, &b)) in baseline.values::<f64>().iter().zip(&*candidate.values::<f64>()).enumerate() {
                let own = &mut sums[at / inner % size];
                if (a - b).is_finite() {
                    (own.signal, own.noise) = (own.signal + a * a, own.noise + (a - b).powi(2));
                    *(if a == 0.0 { &mut own.zeros } else { &mut own.values }) += 1.0;
                }
            }
        }
    }

    /// The worst of the slices that are mostly not zero, widened over the neighbours that are about as bad.
    pub fn worst(&self) -> Option<Slice> {
        let sqnr_db = |run: &[Sums]| {
            let total = |part: fn(&Sums) -> f64| run.iter().map(part).sum::<f64>();
            (total(|sums| sums.values) >= FEWEST_VALUES.max(total(|sums| sums.zeros)))
                .then(|| decibels(total(|sums| sums.signal), total(|sums| sums.noise)))
        };
        let of_axis = |(&axis, sums): (&usize, &Vec<Sums>)| {
            let width = sums.len().div_ceil(PARTS);
            let windows = sums.windows(width).enumerate().filter_map(|(first, run)| Some((first, sqnr_db(run)?)));
            let (start, db) = windows.min_by(|a, b| a.1.total_cmp(&b.1))?;
            let is_alike = |&at: &usize| decibels(sums[at].signal, sums[at].noise) < db + ALIKE_DB;
            let first = (0..start).rev().take_while(is_alike).last().unwrap_or(start);
            let last = (start + width..sums.len()).take_while(is_alike).last().unwrap_or(start + width - 1);
            Some(Slice { axis, first, last, sqnr_db: Number(db) })
        };
        self.0.iter().filter_map(of_axis).min_by(|a, b| a.sqnr_db.0.total_cmp(&b.sqnr_db.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_channels_that_become_zero_are_found_beside_large_ones() {
        let value = |at: usize| (at as f32).sin() * if at % 10 < 4 { 500.0 } else { 0.3 };
        let rounded = |at: usize| (value(at) / 4.0).round() * 4.0;
        let [exact, coarse] =
            [&value as &dyn Fn(usize) -> f32, &rounded].map(|each| Tensor::new([32, 10], (0..320).map(each).collect()));
        let mut slices = Slices::default();
        slices.add(&exact, &coarse, &[1]);
        let worst = slices.worst().unwrap();
        assert_eq!((worst.axis, worst.first, worst.last, worst.sqnr_db.0), (1, 4, 9, 0.0));
    }
}
