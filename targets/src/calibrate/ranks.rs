//! Percentiles, counted by the top bits of a float, so that an outlier costs no resolution.

use super::observer::{Extent, from_ordered, ordered};

const DROPPED_BITS: u32 = 18;
const COUNT_BITS: u32 = 48;
const COUNT: i64 = (1 << COUNT_BITS) - 1;

/// The buckets that have values, in order. A deep model has millions, so each has its key above its count.
#[derive(Clone, Default)]
pub struct Ranks(Vec<i64>);

impl Ranks {
    pub fn add(&mut self, values: &[f32]) {
        // Two sets of counters, so that a run of equal values does not wait on one.
        let mut counts = vec![[0u32; 2]; 1 << (32 - DROPPED_BITS)];
        for (at, value) in values.iter().enumerate() {
            counts[(value.to_bits() >> DROPPED_BITS) as usize][at % 2] += 1;
        }
        let filled = counts.iter().enumerate().filter(|(_, count)| **count != [0; 2]);
        let buckets = filled.map(|(top, count)| ((top as u32) << DROPPED_BITS, count[0] + count[1]));
        let finite = buckets.filter(|&(bits, _)| f32::from_bits(bits).is_finite());
        let packed = |(bits, count): (u32, u32)| {
            i64::from(ordered(bits as i32) >> DROPPED_BITS) << COUNT_BITS | i64::from(count)
        };
        self.merge(&Self(finite.map(packed).collect()), 1);
    }

    pub fn merge(&mut self, other: &Self, times: i64) {
        self.0.extend(other.0.iter().map(|bucket| bucket + (bucket & COUNT) * (times - 1)));
        self.0.sort();
        self.0.dedup_by(|later, earlier| {
            let is_same = *later >> COUNT_BITS == *earlier >> COUNT_BITS;
            *earlier += if is_same { *later & COUNT } else { 0 };
            is_same
        });
        self.0.shrink_to_fit();
    }

    /// The part of `extent` that keeps this percentage of the values at each end.
    pub fn range(&self, percentile: f64, extent: Extent) -> Extent {
        let spare = self.0.iter().map(|bucket| bucket & COUNT).sum::<i64>() as f64 * (1.0 - percentile / 100.0);
        let first_kept = |buckets: &mut dyn Iterator<Item = &i64>| {
            let mut passed = 0;
            for bucket in buckets {
                passed += bucket & COUNT;
                if passed as f64 > spare {
                    return Some(((bucket >> COUNT_BITS) as i32) << DROPPED_BITS);
                }
            }
            None
        };
        let min = first_kept(&mut self.0.iter()).map_or(extent.min, from_ordered);
        let max = first_kept(&mut self.0.iter().rev())
            .map_or(extent.max, |key| from_ordered(key | ((1 << DROPPED_BITS) - 1)));
        Extent { min: min.max(extent.min), max: max.min(extent.max) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_over_several_samples_are_within_three_percent() {
        let values: Vec<f32> = (-500..1500).map(|value| value as f32).chain([f32::NAN, f32::INFINITY]).collect();
        let mut ranks = Ranks::default();
        for sample in values.chunks(700) {
            ranks.add(sample);
        }
        let Extent { min, max } = ranks.range(90.0, Extent { min: -500.0, max: 1499.0 });
        assert!((-309.0..=-300.0).contains(&min) && (1299.0..1338.0).contains(&max), "{min} to {max}");
    }
}
