//! Finds a run of channels that is ruined while the whole tensor looks fine.

use crate::Number;
use crate::parts::Sums;
use crate::report::Slice;

/// Longer axes are classes, pixels or features, which have no parts with a unit of their own.
const LONGEST_AXIS: usize = 256;
/// A slice is at least this share of its axis, and has this many values, so that chance ruins none.
const PARTS: usize = 8;
const FEWEST_VALUES: f64 = 16.0;
/// Neighbours with less than twice the error's share belong to the slice.
const ALIKE_DB: f64 = 3.0;

/// The worst of an axis's slices that are mostly not zero, widened over the neighbours that are about as bad.
pub(crate) fn worst_slice(axis: usize, sums: &[Sums]) -> Option<Slice> {
    let sqnr_db = |run: &[Sums]| {
        let total: Sums = run.iter().copied().sum();
        (total.values >= FEWEST_VALUES.max(total.size / 2.0)).then(|| total.sqnr_db())
    };
    let width = (2..=LONGEST_AXIS).contains(&sums.len()).then(|| sums.len().div_ceil(PARTS))?;
    let windows = sums.windows(width).enumerate().filter_map(|(first, run)| Some((first, sqnr_db(run)?)));
    let (start, db) = windows.min_by(|a, b| a.1.total_cmp(&b.1))?;
    let is_alike = |&at: &usize| sums[at].sqnr_db() < db + ALIKE_DB;
    let first = (0..start).rev().take_while(is_alike).last().unwrap_or(start);
    let last = (start + width..sums.len()).take_while(is_alike).last().unwrap_or(start + width - 1);
    Some(Slice { axis, first, last, sqnr_db: Number(db) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::judgement::{Limits, Thresholds};
    use crate::parts::Parts;

    #[test]
    fn small_channels_that_become_zero_are_found_beside_large_ones() {
        let exact: Vec<f32> = (0..320).map(|at| (at as f32).sin() * if at % 10 < 4 { 500.0 } else { 0.3 }).collect();
        let coarse: Vec<f32> = exact.iter().map(|value| (value / 4.0).round() * 4.0).collect();
        let mut parts = Parts::default();
        parts.add([&exact, &coarse], &[32, 10], 1, Limits::new(Thresholds::default(), None));
        let worst = worst_slice(1, &parts.axes[1]).unwrap();
        assert_eq!((worst.axis, worst.first, worst.last, worst.sqnr_db.0), (1, 4, 9, 0.0));
    }
}
