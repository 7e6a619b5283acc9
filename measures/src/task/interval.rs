//! Two sides' scores on the same samples, and how sure their difference is.

/// For 95%.
const DEVIATIONS: f64 = 1.959964;

#[derive(Clone, Copy, Default)]
pub struct Paired {
    pub count: usize,
    sums: [f64; 2],
    squared_differences: f64,
}

impl Paired {
    /// Each from 0 to 1.
    pub fn add(&mut self, baseline: f64, candidate: f64) {
        self.count += 1;
        self.sums = [self.sums[0] + baseline, self.sums[1] + candidate];
        self.squared_differences += (candidate - baseline).powi(2);
    }

    pub fn means(&self) -> [f64; 2] {
        self.sums.map(|sum| sum / self.count as f64)
    }

    /// Of candidate less baseline, by Agresti and Min: half a sample is added to each of the four outcomes, so that a
    /// few samples that all agree claim no certainty.
    pub fn interval(&self) -> [f64; 2] {
        let (count, difference) = (self.count as f64 + 2.0, self.sums[1] - self.sums[0]);
        let reach = DEVIATIONS * (self.squared_differences + 1.0 - difference * difference / count).sqrt() / count;
        let (centre, seen) = (difference / count, difference / self.count as f64);
        [(centre - reach).min(seen).max(-1.0), (centre + reach).max(seen).min(1.0)]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_covers_the_true_difference_nineteen_times_in_twenty() {
        let mut state = 7u64;
        let mut uniform = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 11) as f64 / (1u64 << 53) as f64
        };
        for (count, lost, gained) in [(50, 0.1, 0.02), (400, 0.03, 0.02), (1000, 0.2, 0.1)] {
            let covers = |_: &usize| {
                let mut paired = Paired::default();
                for draw in (0..count).map(|_| uniform()) {
                    paired.add(f64::from(u8::from(draw < lost)), f64::from(u8::from(draw > 1.0 - gained)));
                }
                let [low, high] = paired.interval();
                (low..=high).contains(&(gained - lost))
            };
            let covered = (0..2000).filter(covers).count();
            assert!((1870..1960).contains(&covered), "{count}: {covered}");
        }
    }
}
