//! How often ids and masks agree, as a whole and by part.

use std::collections::BTreeMap;

use driftscope_graph::Tensor;

use crate::judgement::Limits;
use crate::metrics::decibels;
use crate::parts::{Part, Place, worst};

/// The misses that are allowed may be exceeded by so many of their standard deviations.
const DEVIATIONS: f64 = 2.0;
/// A part is ruined if most of it is wrong, and that is less likely than this at the other parts' rate.
const UNLIKELY: f64 = 1e-3;
/// Misses of a mask come in patches, so a class needs this many.
const FEWEST_IN_CLASS: f64 = 16.0;
/// Where no miss is allowed, one must still be beyond the limit.
const HALF_A_MISS: f64 = 0.5;

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    count: f64,
    misses: f64,
}

impl Tally {
    fn add(&mut self, is_miss: bool) {
        self.count += 1.0;
        self.misses += f64::from(u8::from(is_miss));
    }

    fn agreement(self) -> f64 {
        1.0 - self.misses / self.count.max(1.0)
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Matches {
    whole: Tally,
    samples: Vec<Tally>,
    axes: Vec<Vec<Tally>>,
    /// Of the elements that have this value on either side.
    classes: BTreeMap<i64, Tally>,
}

impl Matches {
    /// Adds tensors of one shape, and gives the share of them that agrees.
    pub fn add(&mut self, right: &Tensor, got: &Tensor, has_classes: bool) -> f64 {
        let (shape, mut sample) = (right.shape(), Tally::default());
        self.axes.resize(self.axes.len().max(shape.len()), Vec::new());
        for (tallies, &size) in self.axes.iter_mut().zip(shape) {
            tallies.resize(tallies.len().max(size), Tally::default());
            for own in tallies[..size].iter_mut() {
                own.count += (right.len() / size) as f64;
            }
        }
        for (at, (right, got)) in right.values::<f64>().iter().zip(&*got.values::<f64>()).enumerate() {
            let is_miss = right.round() != got.round();
            sample.add(is_miss);
            if has_classes {
                self.classes.entry(right.round() as i64).or_default().add(is_miss);
            }
            if is_miss {
                let mut rest = at;
                for (axis, size) in shape.iter().enumerate().rev() {
                    self.axes[axis][rest % size].misses += 1.0;
                    rest /= size;
                }
                if has_classes {
                    self.classes.entry(got.round() as i64).or_default().add(true);
                }
            }
        }
        self.whole = Tally { count: self.whole.count + sample.count, misses: self.whole.misses + sample.misses };
        self.samples.push(sample);
        sample.agreement()
    }

    /// For a sample that cannot be compared, so that the later ones keep their numbers.
    pub fn skip(&mut self) {
        self.samples.push(Tally::default());
    }

    pub fn agreement(&self) -> f64 {
        self.whole.agreement()
    }

    pub fn margin(&self, limits: Limits, is_exact: bool) -> f64 {
        let usual = if is_exact { 0.0 } else { limits.noise_share() * self.whole.count };
        decibels((usual + DEVIATIONS * usual.sqrt()).floor() + HALF_A_MISS, self.whole.misses)
    }

    fn part(&self, place: Place, own: Tally, parts: usize, fewest: f64) -> Part {
        let rate = ((self.whole.misses - own.misses).max(0.0) + 1.0) / ((self.whole.count - own.count).max(0.0) + 2.0);
        // Chernoff's bound on so many misses, for each of them.
        let likelihood = std::f64::consts::E * own.count * rate / own.misses;
        let by_chance = decibels(likelihood, (UNLIKELY / parts as f64).powf(1.0 / own.misses));
        let margin = decibels((own.count / 2.0).max(fewest - HALF_A_MISS), own.misses).max(by_chance);
        Part { place, figure: own.agreement(), margin }
    }

    pub fn worst(&self) -> Option<Part> {
        let among = |tallies: &[Tally], place: &dyn Fn(usize) -> Place| {
            let missed = tallies.iter().enumerate().filter(|(_, own)| own.misses > 0.0);
            worst(missed.map(|(at, &own)| self.part(place(at), own, tallies.len(), 1.0)))
        };
        let along = |(axis, tallies): (usize, &Vec<Tally>)| among(tallies, &|index| Place::Index { axis, index });
        let classes = self.classes.iter().filter(|(_, own)| own.misses > 0.0);
        let classes = classes.map(|(&class, &own)| self.part(Place::Class(class), own, 1, FEWEST_IN_CLASS));
        let samples = among(&self.samples, &Place::Sample);
        worst(samples.into_iter().chain(classes).chain(self.axes.iter().enumerate().filter_map(along)))
    }
}
