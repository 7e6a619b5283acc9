//! Finds a sample, position, class or channel of an output that is ruined while the whole looks fine.

use std::ops::AddAssign;

use driftscope_reference::simd;
use rayon::prelude::*;

use crate::judgement::{Limits, VECTOR_BELOW_PART_DB};
use crate::metrics::{decibels, sum};

/// Fewer values than these are small together by chance: in a sample or a vector, a row, and a channel or position.
const FEWEST_IN_SAMPLE: f64 = 16.0;
const FEWEST_IN_ROW: f64 = 8.0;
const FEWEST_AT_INDEX: f64 = 4.0;
/// Samples of fewer values are judged by their majority, if there are so many.
const FEWEST_SMALL_SAMPLES: usize = 4;
/// Parts within this of each other are ruined alike.
const AS_RUINED_DB: f64 = 6.0;
/// A spread below this share of the energy is float32's rounding of a constant.
const LEAST_SPREAD_SHARE: f64 = 1e-9;

/// How many times the typical noise the worst of so many healthy parts may have. The worst of that many squared normal
/// errors exceeds half of it in one job of a hundred; the rest is for heavier tails.
fn chance_factor(parts: usize) -> f64 {
    4.0 * (100.0 * parts.max(1) as f64).ln()
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sums {
    pub size: f64,
    /// How many of the baseline's values are not zero.
    pub values: f64,
    total: f64,
    pub signal: f64,
    /// The sum of the errors.
    shift: f64,
    pub noise: f64,
}

impl AddAssign for Sums {
    fn add_assign(&mut self, other: Self) {
        self.size += other.size;
        self.values += other.values;
        self.total += other.total;
        self.signal += other.signal;
        self.shift += other.shift;
        self.noise += other.noise;
    }
}

impl std::iter::Sum for Sums {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        let mut total = Self::default();
        for own in all {
            total += own;
        }
        total
    }
}

impl Sums {
    #[inline(always)]
    fn of(right: &[f32], got: &[f32]) -> Self {
        Self {
            size: right.len() as f64,
            values: right.iter().map(|&value| u32::from(value != 0.0)).sum::<u32>().into(),
            total: sum(right, got, |a, _| a),
            signal: sum(right, got, |a, _| a * a),
            shift: sum(right, got, |a, b| if a == 0.0 { 0.0 } else { a - b }),
            noise: sum(right, got, |a, b| (a - b) * (a - b)),
        }
    }

    /// With the means of the values and of their errors taken out, unless the values are all one.
    fn centred(self) -> Self {
        let signal = self.signal - self.total.powi(2) / self.values.max(1.0);
        let noise = (self.noise - self.shift.powi(2) / self.values.max(1.0)).max(0.0);
        if signal > LEAST_SPREAD_SHARE * self.signal {
            Self { total: 0.0, signal, shift: 0.0, noise, ..self }
        } else {
            self
        }
    }

    pub fn sqnr_db(self) -> f64 {
        decibels(self.signal, self.noise)
    }

    /// Of the values less `mean`, if that is less.
    fn sqnr_db_about(self, mean: f64) -> f64 {
        let about = self.signal - 2.0 * mean * self.total + self.values * mean * mean;
        decibels(self.signal.min(about.max(0.0)), self.noise)
    }

    fn noise_each(self) -> f64 {
        self.noise / self.size
    }
}

/// Each index's sums along the last axis.
#[inline(always)]
fn columns(right: &[f32], got: &[f32], width: usize) -> Vec<Sums> {
    let [mut values, mut total, mut signal, mut noise] = std::array::from_fn(|_| vec![0f64; width]);
    for (right, got) in right.chunks_exact(width).zip(got.chunks_exact(width)) {
        let sums = values.iter_mut().zip(&mut total).zip(&mut signal).zip(&mut noise);
        for ((((values, total), signal), noise), (&a, &b)) in sums.zip(right.iter().zip(got)) {
            let (a, error) = (f64::from(a), f64::from(a) - f64::from(b));
            *values += if a == 0.0 { 0.0 } else { 1.0 };
            *total += a;
            *signal += a * a;
            *noise += error * error;
        }
    }
    let size = (right.len() / width) as f64;
    (0..width)
        .map(|at| Sums { size, values: values[at], total: total[at], signal: signal[at], shift: 0.0, noise: noise[at] })
        .collect()
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Place {
    Sample(usize),
    /// At least half of them.
    Samples,
    /// In all samples.
    Index {
        axis: usize,
        index: usize,
    },
    /// The leading indices of a vector or a channel's map.
    Row {
        sample: usize,
        index: Vec<usize>,
    },
    /// Where a mask has this value.
    Class(i64),
}

/// A part, its figure, and by how many dB it is not ruined.
#[derive(Clone, Debug)]
pub(crate) struct Part {
    pub place: Place,
    pub figure: f64,
    pub margin: f64,
}

pub(crate) fn worst(parts: impl IntoIterator<Item = Part>) -> Option<Part> {
    parts.into_iter().filter(|part| !part.margin.is_nan()).min_by(|a, b| a.margin.total_cmp(&b.margin))
}

/// A part beside those like it.
#[derive(Clone, Debug)]
struct Outlier {
    index: usize,
    sqnr_db: f64,
    /// Its noise over the typical part's.
    excess: f64,
    noise: f64,
}

/// How the parts of one kind of output are read.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Reading {
    /// Whether each row's mean is no signal, as for logits.
    pub centres_rows: bool,
    /// Whether each row counts by itself, however noisy the others are.
    pub judges_vectors: bool,
    /// The noise that a part must have in all, where the unit is known.
    pub least_noise: f64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Parts {
    pub reading: Reading,
    whole: Sums,
    samples: Vec<Sums>,
    /// By axis and index.
    pub axes: Vec<Vec<Sums>>,
    rows: usize,
    worst_row: Option<(Place, Outlier)>,
}

impl Parts {
    pub fn new(reading: Reading) -> Self {
        Self { reading, ..Self::default() }
    }

    fn margin(&self, part: &Outlier, count: usize, limits: Limits) -> f64 {
        let by_chance = decibels(chance_factor(count), part.excess);
        (part.sqnr_db - limits.part_db).max(by_chance).max(decibels(self.reading.least_noise, part.noise))
    }

    fn row_margin(&self, row: &Outlier, count: usize, limits: Limits) -> f64 {
        let as_vector = self.reading.judges_vectors.then_some(row.sqnr_db - limits.part_db + VECTOR_BELOW_PART_DB);
        self.margin(row, count, limits).min(as_vector.unwrap_or(f64::INFINITY))
    }

    /// The parts that are large enough to judge, each beside the median of those that hold anything.
    fn outliers(parts: &[Sums], fewest: f64, limits: Limits) -> impl Iterator<Item = Outlier> {
        let whole: Sums = parts.iter().copied().sum();
        let (centred, live) = (whole.centred(), parts.iter().filter(|part| part.values + part.noise > 0.0));
        let mean = (whole.total - centred.total) / whole.values.max(1.0);
        let mut noises: Vec<f64> = live.map(|part| part.noise_each()).collect();
        let middle = noises.len().saturating_sub(1) / 2;
        let median = if noises.is_empty() { 0.0 } else { *noises.select_nth_unstable_by(middle, f64::total_cmp).1 };
        let typical = median.max(limits.quiet_share() * centred.signal / whole.values.max(1.0));
        let judged = parts.iter().enumerate().filter(move |(_, part)| part.size >= fewest && part.noise > 0.0);
        judged.map(move |(index, part)| Outlier {
            index,
            sqnr_db: part.sqnr_db_about(mean),
            excess: part.noise_each() / typical,
            noise: part.noise,
        })
    }

    /// Adds one sample's finite values, whose rows span the axes from `row_axis` on. Gives its worst row's margin.
    pub fn add(&mut self, [right, got]: [&[f32]; 2], shape: &[usize], row_axis: usize, limits: Limits) -> f64 {
        let (&width, leading) = shape.split_last().filter(|_| !right.is_empty()).unwrap_or((&1, &[]));
        let lines = || {
            let lines = right.par_chunks(width).zip(got.par_chunks(width)).with_min_len(1 + (1 << 14) / width);
            lines.map(|(right, got)| simd!(Sums::of(right, got))).collect::<Vec<_>>()
        };
        let (mut lines, columns) = rayon::join(lines, || simd!(columns(right, got, width)));
        self.whole += lines.iter().copied().sum();
        if self.reading.centres_rows {
            for line in lines.iter_mut() {
                *line = line.centred();
            }
        }
        self.axes.resize(self.axes.len().max(leading.len() + 1), Vec::new());
        for (axis, sums) in self.axes.iter_mut().enumerate().take(leading.len() + 1) {
            let (size, inner, each) = match leading.get(axis) {
                Some(&size) => (size, leading[axis + 1..].iter().product(), &lines),
                None => (width, 1, &columns),
            };
            sums.resize(sums.len().max(size), Sums::default());
            for (at, &own) in each.iter().enumerate() {
                sums[at / inner % size] += own;
            }
        }
        let (outer, inner) = leading.split_at(row_axis.min(leading.len()));
        let rows: Vec<Sums> = lines.chunks(inner.iter().product()).map(|row| row.iter().copied().sum()).collect();
        let margin = |row: &Outlier| self.row_margin(row, rows.len(), limits);
        let own = Self::outliers(&rows, FEWEST_IN_ROW, limits).min_by(|a, b| margin(a).total_cmp(&margin(b)));
        let own_margin = own.as_ref().map_or(f64::INFINITY, margin);
        if let Some(own) = own.filter(|_| self.worst_row.as_ref().is_none_or(|(_, known)| own_margin < margin(known))) {
            let index = (0..outer.len()).map(|at| own.index / outer[at + 1..].iter().product::<usize>() % outer[at]);
            self.worst_row = Some((Place::Row { sample: self.samples.len(), index: index.collect() }, own));
        }
        self.rows += rows.len();
        self.samples.push(lines.into_iter().sum());
        own_margin
    }

    /// For a sample that cannot be compared, so that the later ones keep their numbers.
    pub fn skip(&mut self) {
        self.samples.push(Sums::default());
    }

    /// Of the values less their mean: each row's for logits, and else that of them all.
    pub fn centred_sqnr_db(&self) -> f64 {
        if self.reading.centres_rows { self.samples.iter().copied().sum() } else { self.whole.centred() }.sqnr_db()
    }

    pub fn has_spread(&self) -> bool {
        self.whole.values >= FEWEST_IN_ROW
    }

    /// A sample is all that its user sees, so it is ruined however quiet it is.
    fn worst_sample(&self, limits: Limits) -> Option<Part> {
        let margin = |own: &Sums| (own.sqnr_db() - limits.part_db).max(decibels(self.reading.least_noise, own.noise));
        let part = |place: Place, own: &Sums| Part { place, figure: own.sqnr_db(), margin: margin(own) };
        let (large, mut small): (Vec<_>, Vec<_>) =
            self.samples.iter().enumerate().partition(|(_, own)| own.values >= FEWEST_IN_SAMPLE);
        small.retain(|(_, own)| own.values > 0.0);
        small.sort_by(|a, b| margin(a.1).total_cmp(&margin(b.1)));
        let middle = (small.len() >= FEWEST_SMALL_SAMPLES).then(|| part(Place::Samples, small[small.len() / 2].1));
        worst(large.into_iter().map(|(sample, own)| part(Place::Sample(sample), own)).chain(middle))
    }

    pub fn worst(&self, limits: Limits) -> Option<Part> {
        let standing_out = |parts: &[Sums], fewest: f64, place: &dyn Fn(usize) -> Place| {
            worst(Self::outliers(parts, fewest, limits).map(|own| Part {
                place: place(own.index),
                figure: own.sqnr_db,
                margin: self.margin(&own, parts.len(), limits),
            }))
        };
        let along = |(axis, sums): (usize, &Vec<Sums>)| {
            standing_out(sums, FEWEST_AT_INDEX, &|index| Place::Index { axis, index })
        };
        let row = self.worst_row.clone().map(|(place, own)| Part {
            place,
            figure: own.sqnr_db,
            margin: self.row_margin(&own, self.rows, limits),
        });
        let samples = [self.worst_sample(limits), standing_out(&self.samples, 1.0, &Place::Sample)];
        let mut all: Vec<Part> =
            samples.into_iter().chain(self.axes.iter().enumerate().map(along)).chain([row]).flatten().collect();
        // The widest of the worst parts says most about the fault.
        let least = worst(all.clone())?;
        let lowest = all.iter().filter(|own| own.margin < 0.0).map(|own| own.figure).fold(f64::INFINITY, f64::min);
        all.retain(|own| own.margin < 0.0 && own.figure <= lowest + AS_RUINED_DB);
        Some(all.into_iter().next().map_or(least.clone(), |widest| Part { margin: least.margin, ..widest }))
    }
}
