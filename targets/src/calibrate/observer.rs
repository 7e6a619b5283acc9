//! What is remembered of one tensor's values.

use std::collections::VecDeque;

use driftscope_graph::CHUNK;
use driftscope_reference::simd;
use rayon::prelude::*;

use super::histogram::Histogram;
use super::ranks::Ranks;
use crate::change::{ObserverKind, Settings};

/// A moving average has all but forgotten what came this many samples before: 0.99 to that power is 3e-5.
pub const HISTORY: usize = 1024;

/// The least and greatest finite value. Empty when `min > max`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Extent {
    pub min: f64,
    pub max: f64,
}

/// An integer that orders floats as their values do. It is its own inverse.
#[inline(always)]
pub fn ordered(bits: i32) -> i32 {
    bits ^ ((bits >> 31) as u32 >> 1) as i32
}

pub fn from_ordered(key: i32) -> f64 {
    f32::from_bits(ordered(key) as u32).into()
}

impl Extent {
    pub const EMPTY: Self = Self { min: f64::INFINITY, max: f64::NEG_INFINITY };

    /// Also says whether every value is finite.
    #[inline(always)]
    pub fn of(values: &[f32]) -> (Self, bool) {
        // Integer comparisons vectorize, where float ones may not because of NaN.
        let keys = values.iter().map(|value| ordered(value.to_bits() as i32));
        let (low, high) = keys.fold((i32::MAX, i32::MIN), |(low, high), key| (low.min(key), high.max(key)));
        let (min, max) = (from_ordered(low), from_ordered(high));
        if min.is_finite() && max.is_finite() {
            return (Self { min, max }, true);
        }
        let finite = values.iter().filter(|value| value.is_finite()).map(|&value| f64::from(value));
        (finite.fold(Self::EMPTY, |extent, value| extent.union(Self { min: value, max: value })), values.is_empty())
    }

    pub fn union(self, other: Self) -> Self {
        Self { min: self.min.min(other.min), max: self.max.max(other.max) }
    }
}

#[derive(Clone)]
pub struct Observer {
    pub extent: Extent,
    /// The least and greatest value of each of the last samples. Tensors that share a moving average take turns in it.
    history: Option<VecDeque<[f32; 2]>>,
    histogram: Option<Histogram>,
    ranks: Option<Ranks>,
    /// The worst value that was not finite, and the first sample that had it.
    pub nonfinite: Option<(f64, usize)>,
}

impl Observer {
    pub fn new([histogram, percentiles, history]: [bool; 3]) -> Self {
        let (histogram, ranks) = (histogram.then(Histogram::default), percentiles.then(Ranks::default));
        Self { extent: Extent::EMPTY, history: history.then(VecDeque::new), histogram, ranks, nonfinite: None }
    }

    /// In one of the samples that are remembered. A stored tensor is observed once, and is the same in all.
    pub fn extent_in(&self, sample: usize) -> Extent {
        let own = self.history.as_ref().and_then(|history| history.get(sample));
        own.map_or(self.extent, |&[min, max]| Extent { min: min.into(), max: max.into() })
    }

    /// Values that are not finite are noted and left out.
    pub fn observe(&mut self, values: &[f32], sample: usize) {
        let parts = values.par_chunks(4 * CHUNK).map(|chunk| simd!(Extent::of(chunk)));
        let (extent, finite) = parts.reduce(|| (Extent::EMPTY, true), |a, b| (a.0.union(b.0), a.1 && b.1));
        if !finite {
            let worst =
                values.iter().find(|value| value.is_nan()).or_else(|| values.iter().find(|value| value.is_infinite()));
            let is_worse = |&value: &f64| self.nonfinite.is_none_or(|(earlier, _)| value.is_nan() && !earlier.is_nan());
            self.nonfinite =
                worst.map(|&value| f64::from(value)).filter(is_worse).map(|value| (value, sample)).or(self.nonfinite);
        }
        if let Some(history) = &mut self.history {
            history.drain(..(history.len() + 1).saturating_sub(HISTORY));
            history.push_back([extent.min as f32, extent.max as f32]);
        }
        if extent.min > extent.max {
            return;
        }
        self.extent = self.extent.union(extent);
        let Self { histogram, ranks, extent, .. } = self;
        rayon::join(
            || ranks.as_mut().map(|ranks| ranks.add(values)),
            || histogram.as_mut().map(|histogram| histogram.add(values, *extent)),
        );
    }

    /// Takes in the observer of a tensor that shares this one's encoding, so many times over.
    pub fn merge(&mut self, other: &Self, times: usize) {
        self.extent = self.extent.union(other.extent);
        if let Some(other) = &other.histogram {
            self.histogram.get_or_insert_default().merge(other, self.extent, times as f32);
        }
        if let Some(other) = &other.ranks {
            self.ranks.get_or_insert_default().merge(other, times as i64);
        }
    }

    /// The range to encode in `bits` bits, by an observer that counts values.
    pub fn range(&self, settings: &Settings, bits: u32) -> Extent {
        match (settings.observer, &self.histogram, &self.ranks) {
            (ObserverKind::Histogram, Some(histogram), _) => histogram.least_error_range(bits).unwrap_or(self.extent),
            (ObserverKind::Percentile, _, Some(ranks)) => ranks.range(settings.percentile, self.extent),
            _ => self.extent,
        }
    }
}
