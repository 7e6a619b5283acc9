//! A closer look at one pair of tensors: their histograms and worst elements.

use driftscope_graph::{CHUNK, Tensor};
use driftscope_measures::metrics::{MASK_LEVEL, Stats};
use driftscope_reference::simd;
use rayon::prelude::*;

use crate::Number;
use crate::report::{Detail, Element};

const BINS: usize = 32;
/// A larger tensor's histogram is drawn from this many of its elements.
const COUNTED: usize = 4096;
const WORST: usize = 3;
/// The worst elements are looked for one by one only in the worst pieces of this length.
const PIECE: usize = 1024;

/// An error as an integer that orders as it does, with NaN above all. Equal infinities, and masks, have none.
#[inline(always)]
fn error_rank(expected: f32, got: f32, floor: f32) -> u32 {
    (expected - got).abs().to_bits() * u32::from(!((expected == got) | (expected <= floor)))
}

/// In lanes, so that it vectorizes.
#[inline(always)]
fn peak_rank(left: &[f32], right: &[f32], floor: f32) -> u32 {
    const LANES: usize = 16;
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut peaks = [0; LANES];
    for (a, b) in left.iter().zip(right) {
        for lane in 0..LANES {
            peaks[lane] = peaks[lane].max(error_rank(a[lane], b[lane], floor));
        }
    }
    let rest = left_rest.iter().zip(right_rest).map(|(&a, &b)| error_rank(a, b, floor));
    rest.chain(peaks).max().unwrap_or(0)
}

pub fn worst_elements(expected: &Tensor, got: &Tensor, floor: f32) -> Vec<Element> {
    let parts = |start: usize| [expected, got].map(|side| side.part::<f32>(start..side.len().min(start + PIECE)));
    let peak = |start: usize| {
        let [left, right] = parts(start);
        (simd!(peak_rank(&left, &right, floor)), start)
    };
    let starts = (0..expected.len()).into_par_iter().step_by(PIECE);
    let mut chunks: Vec<(u32, usize)> = starts.with_min_len(CHUNK / PIECE).map(peak).collect();
    chunks.sort_by_key(|&(rank, _)| std::cmp::Reverse(rank));
    let mut worst: Vec<(u32, usize, [f32; 2])> = Vec::new();
    // No chunk whose peak is below the third highest peak can hold one of the three worst.
    let mut bar = chunks.get(WORST - 1).map_or(0, |(rank, _)| rank.saturating_sub(1));
    for &(_, start) in chunks.iter().take(WORST).filter(|(rank, _)| *rank > 0) {
        let [left, right] = parts(start);
        for (at, (&a, &b)) in (start..).zip(left.iter().zip(&*right)) {
            if let rank = error_rank(a, b, floor)
                && rank > bar
            {
                worst.insert(worst.partition_point(|(own, ..)| *own >= rank), (rank, at, [a, b]));
                worst.truncate(WORST);
                bar = worst.get(WORST - 1).map_or(bar, |(least, ..)| *least);
            }
        }
    }
    let element = |(_, at, values): (u32, usize, [f32; 2])| {
        let mut index: Vec<usize> = expected
            .shape()
            .iter()
            .rev()
            .scan(at, |rest, size| Some(std::mem::replace(rest, *rest / size) % size))
            .collect();
        index.reverse();
        let [baseline, candidate] = values.map(|value| Number(value.into()));
        Element { index, baseline, candidate }
    };
    worst.into_iter().map(element).collect()
}

impl Detail {
    /// `stats` are those of the two tensors.
    pub(crate) fn of(expected: &Tensor, got: &Tensor, stats: &Stats, feeds_softmax: bool) -> Option<Self> {
        let range = [stats.baseline.min, stats.baseline.max];
        let floor = if feeds_softmax && expected.dtype().is_float() { MASK_LEVEL } else { f32::NAN };
        if !(range[0] <= range[1] && expected.shape() == got.shape()) {
            return None;
        }
        // Short runs at an odd stride are cheap to convert, and fall on every channel.
        let starts = (0..expected.len()).step_by(if expected.len() > COUNTED {
            (expected.len() / (COUNTED / 16)) | 1
        } else {
            16
        });
        let mut pairs = Vec::with_capacity(COUNTED + 32);
        for start in starts {
            let [left, right] = [expected, got].map(|side| side.part::<f32>(start..side.len().min(start + 16)));
            let all = left.iter().copied().zip(right.iter().copied());
            pairs.extend(all.filter(|(a, _)| a.partial_cmp(&floor).is_none_or(std::cmp::Ordering::is_gt)));
        }
        let low = if range[0] <= floor { pairs.iter().fold(range[1], |low, (a, _)| low.min(*a)) } else { range[0] };
        let [low, high] = [low, range[1]].map(f64::from);
        let bin = |value: f32| usize::from(((f64::from(value) - low) / (high - low) * BINS as f64) as u8).min(BINS - 1);
        let (mut baseline, mut candidate) = (vec![0; BINS], vec![0; BINS]);
        for (a, b) in pairs {
            baseline[bin(a)] += u32::from(a.is_finite());
            candidate[bin(b)] += u32::from(b.is_finite());
        }
        // The extremes exist, though the counted elements may miss them.
        for at in [bin(low as f32), bin(high as f32)] {
            baseline[at] = baseline[at].max(1);
        }
        let is_equal = stats.largest_error() == 0.0 && stats.candidate.nan == 0;
        let worst = if is_equal { Vec::new() } else { worst_elements(expected, got, floor) };
        Some(Self {
            range: [low, high].map(Number),
            baseline,
            candidate,
            channel_sqnr_db: Vec::new(),
            nonfinite_channels: Vec::new(),
            channels: 0,
            worst,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_elements_are_found_in_any_chunk() {
        let expected: Vec<f32> = (0..5 * CHUNK).map(|at| (at % 100) as f32).collect();
        let mut got = expected.clone();
        (got[7], got[4 * CHUNK + 1], got[8], got[CHUNK]) = (got[7] + 5.0, f32::NAN, got[8] - 9.0, got[CHUNK] + 1.0);
        let [expected, got] = [expected, got].map(|values| Tensor::new([5, CHUNK], values));
        let detail = Detail::of(&expected, &got, &Stats::of(&expected, &got, Default::default()), false).unwrap();
        assert_eq!(detail.worst.iter().map(|own| &own.index[..]).collect::<Vec<_>>(), [[4, 1], [0, 8], [0, 7]]);
        assert!(detail.baseline.iter().all(|&count| (60..260).contains(&count)), "{:?}", detail.baseline);
    }
}
