//! The range of least squared error, searched for as PyTorch's histogram observer does.

use driftscope_graph::CHUNK;
use driftscope_reference::simd;
use rayon::prelude::*;

use super::Extent;

const BINS: usize = 2048;
/// The share of the values that each step of the search gives up.
const STEP: f64 = 1e-5;

/// Even bins over an extent. Values are taken to be spread evenly within a bin.
#[derive(Clone)]
pub struct Histogram {
    extent: Extent,
    /// In float32, as PyTorch's are. A deep model has tens of thousands of histograms.
    counts: Vec<f32>,
}

impl Default for Histogram {
    fn default() -> Self {
        Self { extent: Extent::EMPTY, counts: Vec::new() }
    }
}

impl Histogram {
    fn width(&self) -> f64 {
        (self.extent.max - self.extent.min) / BINS as f64
    }

    /// The same values in the bins of a wider extent.
    fn rebinned(&self, extent: Extent) -> Self {
        if extent == self.extent && !self.counts.is_empty() {
            return self.clone();
        }
        let mut new = Self { extent, counts: vec![0.0; BINS] };
        let (width, share) = (new.width().max(f64::MIN_POSITIVE), self.width() / new.width().max(f64::MIN_POSITIVE));
        for (bin, &count) in self.counts.iter().enumerate() {
            let start = (self.extent.min - extent.min) / width + bin as f64 * share;
            let first = (start as usize).min(BINS - 1);
            let spill = if share > 0.0 { ((start + share - (first + 1) as f64) / share).clamp(0.0, 1.0) } else { 0.0 };
            new.counts[first] += count * (1.0 - spill) as f32;
            new.counts[(first + 1).min(BINS - 1)] += count * spill as f32;
        }
        new
    }

    /// `extent` covers the finite values and those seen before.
    pub fn add(&mut self, values: &[f32], extent: Extent) {
        if extent != self.extent || self.counts.is_empty() {
            *self = self.rebinned(extent);
        }
        let (min, inverse) = (extent.min, if self.width() > 0.0 { 1.0 / self.width() } else { 0.0 });
        let count = |chunk: &[f32]| {
            // Four sets of counters, so that a run of equal values does not wait on one. The last bin takes the rest.
            let (mut counts, mut bins) = (vec![[0u32; 4]; BINS + 1], [0u16; 1024]);
            for values in chunk.chunks(bins.len()) {
                simd!(bins.iter_mut().zip(values).for_each(|(bin, &value)| {
                    let place = ((f64::from(value) - min) * inverse).floor() + 4_503_599_627_370_496.0;
                    *bin = if value.is_finite() { (place.to_bits() as u16).min(BINS as u16 - 1) } else { BINS as u16 };
                }));
                let (fours, rest) = bins[..values.len()].as_chunks::<4>();
                for four in fours {
                    (0..4).for_each(|set| counts[usize::from(four[set])][set] += 1);
                }
                for &bin in rest {
                    counts[usize::from(bin)][0] += 1;
                }
            }
            counts
        };
        for counts in values.par_chunks(4 * CHUNK).map(count).collect::<Vec<_>>() {
            for (total, counts) in self.counts.iter_mut().zip(counts) {
                *total += counts.iter().sum::<u32>() as f32;
            }
        }
    }

    pub fn merge(&mut self, other: &Self, extent: Extent, times: f32) {
        if !other.counts.is_empty() {
            *self = self.rebinned(extent);
            self.counts
                .iter_mut()
                .zip(other.rebinned(extent).counts)
                .for_each(|(total, count)| *total += count * times);
        }
    }

    /// The squared error, in bins, of `levels` even levels over the bins `first..=last`.
    fn error(&self, first: usize, last: usize, levels: f64) -> f64 {
        let step = (last - first + 1) as f64 / levels;
        let integral = |edge: usize| {
            let place = edge as f64 - first as f64;
            let level = (place / step).floor().clamp(0.0, levels - 1.0);
            level * step.powi(3) / 12.0 + (place - (level + 0.5) * step).powi(3) / 3.0
        };
        simd!(
            self.counts
                .iter()
                .enumerate()
                .filter(|(_, count)| **count > 0.0)
                .map(|(bin, &count)| f64::from(count) * (integral(bin + 1) - integral(bin)))
                .sum()
        )
    }

    /// Trims the longer tail a step at a time, until the error grows.
    pub fn least_error_range(&self, bits: u32) -> Option<Extent> {
        let mut below = Vec::from_iter(self.counts.iter().map(|&count| f64::from(count)));
        for bin in 1..below.len() {
            below[bin] += below[bin - 1];
        }
        let total = below.last().copied().filter(|_| self.width() > 0.0)?;
        let (mut first, mut last, mut shares, mut least) = (0, BINS - 1, (0.0, 1.0), f64::INFINITY);
        while shares.0 < shares.1 {
            let left = first + below[first..last].partition_point(|&count| count < (shares.0 + STEP) * total);
            let right = first + below[first + 1..=last].partition_point(|&count| count <= (shares.1 - STEP) * total);
            let (trimmed, next) = match left - first > last - right {
                true => ((left, last), (shares.0 + STEP, shares.1)),
                false => ((first, right), (shares.0, shares.1 - STEP)),
            };
            shares = next;
            if trimmed == (first, last) {
                // A full last bin takes thousands of steps to give up, and nothing else moves meanwhile.
                while shares.0 < shares.1 && below[last] <= (shares.1 - STEP) * total {
                    shares.1 -= STEP;
                }
                continue;
            }
            let error = self.error(trimmed.0, trimmed.1, 2f64.powi(bits as i32));
            if error > least {
                break;
            }
            ((first, last), least) = (trimmed, error);
        }
        Some(Extent {
            min: self.extent.min + self.width() * first as f64,
            max: self.extent.min + self.width() * (last + 1) as f64,
        })
    }
}
