//! Statistics of two tensors, which merge over chunks and samples.

use std::collections::BTreeSet;

use driftscope_graph::{CHUNK, Encoding, Tensor};
use driftscope_reference::simd;
use driftscope_targets::Extent;
use rayon::prelude::*;

/// A baseline value at or below this, on its way to a softmax, is a mask.
pub const MASK_LEVEL: f32 = -200.0;
/// A candidate value at or below this still hides its position.
pub const HIDDEN_LEVEL: f32 = -10.0;
const LANES: usize = 16;

pub fn decibels(signal: f64, noise: f64) -> f64 {
    if noise == 0.0 { f64::INFINITY } else { 10.0 * (signal / noise).log10() }
}

#[derive(Clone, Copy)]
pub struct Affine {
    pub slope: f64,
    pub offset: f64,
}

impl Affine {
    pub fn is_shift(self) -> bool {
        /// Noise moves a fitted slope by this much.
        const SLOPE_NOISE: f64 = 0.02;
        (self.slope - 1.0).abs() < SLOPE_NOISE
    }
}

/// If `got` is `slope * expected + offset` wherever it is not at one of its extremes.
pub fn affine_fit(expected: &Tensor, got: &Tensor) -> Option<Affine> {
    /// The line must leave this little of the error and of the values' spread, on more points than chance would fit.
    const OF_ERROR_DB: f64 = 12.0;
    const OF_SPREAD_DB: f64 = 15.0;
    const FEWEST_POINTS: usize = 8;
    let (expected, got) = (expected.values::<f64>(), got.values::<f64>());
    let (low, high) = got.iter().fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), &y| (low.min(y), high.max(y)));
    let pairs = || expected.iter().zip(got.iter()).filter(|(_, y)| low < **y && **y < high);
    let mean =
        |term: &dyn Fn(f64, f64) -> f64| pairs().map(|(&x, &y)| term(x, y)).sum::<f64>() / pairs().count() as f64;
    let (x0, y0) = (mean(&|x, _| x), mean(&|_, y| y));
    let slope = mean(&|x, y| (x - x0) * (y - y0)) / mean(&|x, _| (x - x0).powi(2));
    let residue = mean(&|x, y| (y - y0 - slope * (x - x0)).powi(2));
    let explains = decibels(mean(&|x, y| (y - x).powi(2)), residue) > OF_ERROR_DB
        && decibels(mean(&|_, y| (y - y0).powi(2)), residue) > OF_SPREAD_DB;
    (pairs().count() >= FEWEST_POINTS && explains).then_some(Affine { slope, offset: y0 - slope * x0 })
}

/// One side's values.
#[derive(Clone, Copy, Debug)]
pub struct Spread {
    pub min: f32,
    pub max: f32,
    pub nan: u64,
    pub infinite: u64,
    energy: f64,
}

impl Default for Spread {
    fn default() -> Self {
        Self { min: f32::INFINITY, max: f32::NEG_INFINITY, nan: 0, infinite: 0, energy: 0.0 }
    }
}

impl Spread {
    pub fn magnitude(&self) -> f64 {
        f64::from(self.max.max(-self.min)).max(0.0)
    }

    pub fn nonfinite(&self) -> u64 {
        self.nan + self.infinite
    }

    fn merge(&mut self, other: &Self) {
        (self.min, self.max) = (self.min.min(other.min), self.max.max(other.max));
        (self.nan, self.infinite, self.energy) =
            (self.nan + other.nan, self.infinite + other.infinite, self.energy + other.energy);
    }

    /// All but the energy, one value at a time.
    fn count(values: &[f32]) -> Self {
        values.iter().fold(Self::default(), |spread, &value| match value {
            _ if value.is_nan() => Self { nan: spread.nan + 1, ..spread },
            _ if value.is_infinite() => Self { infinite: spread.infinite + 1, ..spread },
            _ => Self { min: spread.min.min(value), max: spread.max.max(value), ..spread },
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Stats {
    pub count: u64,
    pub baseline: Spread,
    pub candidate: Spread,
    noise: f64,
    pub max_abs: f64,
    /// Elements that are finite on one side only, or are different infinities.
    pub spoiled: u64,
    /// Elements that are zero in the candidate alone.
    pub zeroed: u64,
    pub masked: u64,
    pub clipped: u64,
    clip_noise: f64,
    /// Signal and noise.
    channels: Vec<[f64; 2]>,
    /// Those in which the candidate has an infinity or a NaN that is no mask.
    nonfinite_channels: BTreeSet<usize>,
}

/// What is known of a tensor beyond its values.
#[derive(Clone, Copy, Default)]
pub struct Context<'a> {
    pub channel_axis: Option<usize>,
    pub feeds_softmax: bool,
    pub encoding: Option<&'a Encoding>,
}

impl Stats {
    /// Takes tensors of one shape.
    pub fn of(baseline: &Tensor, candidate: &Tensor, context: Context) -> Self {
        let shape = baseline.shape();
        let axis =
            context.channel_axis.filter(|&axis| shape.get(axis).is_some_and(|&size| size > 1) && !baseline.is_empty());
        let (channels, run) = axis.map_or((0, CHUNK), |axis| (shape[axis], shape[axis + 1..].iter().product()));
        let chunk =
            if run == 1 { CHUNK.max(16 * channels).next_multiple_of(channels) } else { CHUNK.next_multiple_of(run) };
        let measure = |start: usize| {
            let range = start..baseline.len().min(start + chunk);
            let (mut left, mut right) = (baseline.part::<f32>(range.clone()), candidate.part::<f32>(range));
            let runs = (channels > 0).then_some(Runs { length: run, channels });
            let (mut stats, mut by_run) = simd!(Self::sums(&left, &right, runs));
            if !(stats.noise + stats.baseline.energy).is_finite()
                || (context.feeds_softmax && stats.baseline.min <= MASK_LEVEL)
            {
                let is_mask = |a: f32, b: f32| context.feeds_softmax && a <= MASK_LEVEL && b <= HIDDEN_LEVEL;
                let mut is_nonfinite = vec![false; channels];
                for (at, (&a, &b)) in (start..).zip(left.iter().zip(&*right)) {
                    if channels > 0 && !b.is_finite() && !is_mask(a, b) {
                        is_nonfinite[at / run % channels] = true;
                    }
                }
                (stats, by_run) = Self::without_specials(left.to_mut(), right.to_mut(), runs, context.feeds_softmax);
                stats.nonfinite_channels = (0..channels).filter(|&channel| is_nonfinite[channel]).collect();
            }
            if let Some(encoding) = context.encoding.filter(|encoding| encoding.is_per_tensor()) {
                stats.count_clipped(&left, encoding);
            }
            (stats, by_run)
        };
        let mut total = Self { channels: vec![[0.0; 2]; channels], ..Self::default() };
        for (index, (stats, sums)) in
            (0..baseline.len()).into_par_iter().step_by(chunk).map(measure).collect::<Vec<_>>().into_iter().enumerate()
        {
            total.merge(&stats);
            for (at, [signal, noise]) in (index * chunk / run..).zip(sums) {
                let channel = &mut total.channels[at % channels];
                *channel = [channel[0] + signal, channel[1] + noise];
            }
        }
        total
    }

    /// With the signal and noise of each run. The sums are not finite if any value is not.
    #[inline(always)]
    fn sums(left: &[f32], right: &[f32], runs: Option<Runs>) -> (Self, Vec<[f64; 2]>) {
        let spread =
            |Extent { min, max }, energy| Spread { min: min as f32, max: max as f32, energy, ..Spread::default() };
        // A node that only moves elements adds no error, and half of a transformer's do no more.
        let is_same = bytemuck::cast_slice::<f32, u8>(left) == bytemuck::cast_slice::<f32, u8>(right);
        let each = runs.unwrap_or(Runs { length: left.len().max(2), channels: 0 });
        let signals = each.sums(left, left, |a, _| a * a);
        let noises = if is_same { vec![0.0; signals.len()] } else { each.sums(left, right, |a, b| (a - b) * (a - b)) };
        let (baseline, noise) = (spread(Extent::of(left).0, signals.iter().sum()), noises.iter().sum());
        let by_run = signals.into_iter().zip(noises).filter(|_| runs.is_some()).map(Into::into).collect();
        let (count, pairs) = (left.len() as u64, || left.iter().zip(right));
        if is_same {
            return (Self { count, baseline, candidate: baseline, ..Self::default() }, by_run);
        }
        let stats = Self {
            count,
            baseline,
            candidate: spread(Extent::of(right).0, sum(right, right, |b, _| b * b)),
            noise,
            // Magnitudes order as their bits do, and integer comparisons vectorize.
            max_abs: f32::from_bits(pairs().fold(0, |most, (a, b)| most.max((a - b).abs().to_bits()))).into(),
            zeroed: pairs().map(|(&a, &b)| u32::from((a != 0.0) & (b == 0.0))).sum::<u32>().into(),
            ..Self::default()
        };
        (stats, by_run)
    }

    /// Counts masks and values that are not finite, and sets them to zero so that the sums leave them out.
    fn without_specials(
        left: &mut [f32],
        right: &mut [f32],
        runs: Option<Runs>,
        feeds_softmax: bool,
    ) -> (Self, Vec<[f64; 2]>) {
        let (spreads, mut masked, mut spoiled) = ([Spread::count(left), Spread::count(right)], 0, 0);
        for (a, b) in left.iter_mut().zip(right.iter_mut()) {
            let is_mask = feeds_softmax && *a <= MASK_LEVEL;
            if is_mask && *b <= HIDDEN_LEVEL {
                (*a, *b, masked) = (0.0, 0.0, masked + 1);
            } else if is_mask && b.is_finite() {
                *a = MASK_LEVEL;
            } else if !(a.is_finite() && b.is_finite()) {
                spoiled += u64::from(a != b && !(a.is_nan() && b.is_nan()));
                (*a, *b) = (0.0, 0.0);
            }
        }
        let (stats, by_run) = simd!(Self::sums(left, right, runs));
        let (baseline, candidate) = (
            Spread { energy: stats.baseline.energy, ..spreads[0] },
            Spread { energy: stats.candidate.energy, ..spreads[1] },
        );
        (Self { baseline, candidate, masked, spoiled, ..stats }, by_run)
    }

    fn count_clipped(&mut self, values: &[f32], encoding: &Encoding) {
        let ((low, high), margin) = (encoding.range(0), encoding.scale());
        if f64::from(self.baseline.min) >= low - margin && f64::from(self.baseline.max) <= high + margin {
            return;
        }
        for excess in values
            .iter()
            .map(|&value| (low - f64::from(value)).max(f64::from(value) - high))
            .filter(|&excess| excess > margin)
        {
            (self.clipped, self.clip_noise) = (self.clipped + 1, self.clip_noise + excess * excess);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.baseline.merge(&other.baseline);
        self.candidate.merge(&other.candidate);
        (self.noise, self.clip_noise, self.max_abs) =
            (self.noise + other.noise, self.clip_noise + other.clip_noise, self.max_abs.max(other.max_abs));
        (self.count, self.spoiled, self.zeroed) =
            (self.count + other.count, self.spoiled + other.spoiled, self.zeroed + other.zeroed);
        (self.masked, self.clipped) = (self.masked + other.masked, self.clipped + other.clipped);
        self.nonfinite_channels.extend(&other.nonfinite_channels);
        self.channels.resize(self.channels.len().max(other.channels.len()), [0.0; 2]);
        self.channels
            .iter_mut()
            .zip(&other.channels)
            .for_each(|(own, other)| *own = [own[0] + other[0], own[1] + other[1]]);
    }

    /// Minus infinity if an element is spoiled.
    pub fn sqnr_db(&self) -> f64 {
        if self.spoiled > 0 { f64::NEG_INFINITY } else { decibels(self.baseline.energy, self.noise) }
    }

    /// What the SQNR would be if clipping were the only error.
    pub fn clipping_db(&self) -> f64 {
        decibels(self.baseline.energy, self.clip_noise)
    }

    pub fn largest_error(&self) -> f64 {
        if self.spoiled > 0 { f64::INFINITY } else { self.max_abs }
    }

    pub fn cosine(&self) -> f64 {
        let (left, right) = (self.baseline.energy, self.candidate.energy);
        match (self.spoiled, self.noise, left * right) {
            (1.., ..) => f64::NAN,
            (_, 0.0, _) => 1.0,
            (_, _, 0.0) => 0.0,
            _ => ((left + right - self.noise) / (2.0 * left.sqrt() * right.sqrt())).clamp(-1.0, 1.0),
        }
    }

    /// How many channels there are, and the worst SQNR in each of at most `runs` runs of them.
    pub fn channel_profile(&self, runs: usize) -> (usize, Vec<f64>) {
        let db = |&[signal, noise]: &[f64; 2]| if signal > 0.0 { decibels(signal, noise) } else { f64::INFINITY };
        let runs = self.channels.chunks(self.channels.len().div_ceil(runs).max(1));
        (self.channels.len(), runs.map(|run| run.iter().map(db).fold(f64::INFINITY, f64::min)).collect())
    }

    /// Those of the same runs in which the candidate has an infinity or a NaN.
    pub fn nonfinite_runs(&self, runs: usize) -> Vec<usize> {
        let length = self.channels.len().div_ceil(runs).max(1);
        BTreeSet::from_iter(self.nonfinite_channels.iter().map(|channel| channel / length)).into_iter().collect()
    }

    /// The index and SQNR of the first channel that is spoiled, or else of the worst that carries any signal.
    pub fn worst_channel(&self) -> Option<(usize, f64)> {
        if let Some(&channel) = self.nonfinite_channels.first().filter(|_| self.spoiled > 0) {
            return Some((channel, f64::NEG_INFINITY));
        }
        let live = self.channels.iter().enumerate().filter(|(_, [signal, _])| *signal > 0.0);
        live.map(|(index, &[signal, noise])| (index, decibels(signal, noise))).min_by(|a, b| a.1.total_cmp(&b.1))
    }
}

/// Sums in lanes, so that it vectorizes. It does so reliably only with one sum in the loop.
#[inline(always)]
pub fn sum(left: &[f32], right: &[f32], term: impl Fn(f64, f64) -> f64) -> f64 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut lanes = [0f64; LANES];
    for (a, b) in left.iter().zip(right) {
        for lane in 0..LANES {
            lanes[lane] += term(a[lane].into(), b[lane].into());
        }
    }
    // Pairwise, which keeps the compiler from taking the lanes apart.
    for half in [8, 4, 2, 1] {
        (0..half).for_each(|lane| lanes[lane] += lanes[lane + half]);
    }
    left_rest.iter().zip(right_rest).fold(lanes[0], |total, (&a, &b)| total + term(a.into(), b.into()))
}

/// Stretches of elements that belong to one channel.
#[derive(Clone, Copy)]
struct Runs {
    length: usize,
    channels: usize,
}

impl Runs {
    /// A sum for each run, or for each channel if the runs are single elements.
    #[inline(always)]
    fn sums(self, left: &[f32], right: &[f32], term: impl Fn(f64, f64) -> f64 + Copy) -> Vec<f64> {
        if self.length == 1 {
            let mut sums = vec![0f64; self.channels];
            for (left, right) in left.chunks(self.channels).zip(right.chunks(self.channels)) {
                for ((sum, &a), &b) in sums.iter_mut().zip(left).zip(right) {
                    *sum += term(a.into(), b.into());
                }
            }
            return sums;
        }
        let mut sums = Vec::with_capacity(left.len() / self.length);
        for (left, right) in left.chunks(self.length).zip(right.chunks(self.length)) {
            sums.push(sum(left, right, term));
        }
        sums
    }
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::with_cases(32) })]

        #[test]
        fn figures_match_their_definitions(shape in [2usize..60, 2..60, 2..60], axis in 0usize..3, ruined: usize) {
            let (count, inner): (usize, usize) = (shape.iter().product(), shape[axis + 1..].iter().product());
            let (ruined, channel) = (ruined % shape[axis], |at: usize| at / inner % shape[axis]);
            let left: Vec<f32> = (0..count).map(|at| (at as f32).sin() + 2.0).collect();
            let right: Vec<f32> = (0..count).map(|at| left[at] * if channel(at) == ruined { 0.5 } else { 1.001 }).collect();
            let sum = |term: &dyn Fn(f64, f64) -> f64| left.iter().zip(&right).map(|(&a, &b)| term(a.into(), b.into())).sum::<f64>();
            let context = Context { channel_axis: Some(axis), ..Context::default() };
            let stats = Stats::of(&Tensor::new(shape, left.clone()), &Tensor::new(shape, right.clone()), context);
            assert_relative_eq!(stats.sqnr_db(), 10.0 * (sum(&|a, _| a * a) / sum(&|a, b| (a - b).powi(2))).log10(), epsilon = 1e-9);
            assert_relative_eq!(stats.cosine(), sum(&|a, b| a * b) / (sum(&|a, _| a * a) * sum(&|_, b| b * b)).sqrt(), epsilon = 1e-9);
            let (index, sqnr_db) = stats.worst_channel().unwrap();
            prop_assert_eq!(index, ruined);
            assert_relative_eq!(sqnr_db, 6.0206, epsilon = 1e-3);
        }
    }

    #[test]
    fn masks_are_left_out_and_other_infinities_spoil() {
        let (left, right) =
            (Tensor::vector(vec![3.0, 4.0, f32::MIN]), Tensor::vector(vec![3.0, 3.5, f32::NEG_INFINITY]));
        let masked = Stats::of(&left, &right, Context { feeds_softmax: true, ..Context::default() });
        assert_eq!((masked.sqnr_db(), masked.masked, masked.candidate.infinite), (20.0, 1, 1));
        assert_eq!(Stats::of(&left, &right, Context::default()).sqnr_db(), f64::NEG_INFINITY);
    }
}
