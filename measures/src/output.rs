//! One output's figures over all samples, and what they come to.

use driftscope_graph::{Tensor, ValueId};

use crate::judgement::{Judgement, Limits, compare_output};
use crate::logits::Agreement;
use crate::matches::Matches;
use crate::metrics::Stats;
use crate::parts::{Part, Place};
use crate::reals::{Reals, Split};
use crate::report::{Output, OutputKind, Slice, Task};
use crate::signal::informative;
use crate::{Expected, Meaning, Number, Scatter, figure, percent};

/// An output below this is ruined as a whole, so that no part of it is to blame.
const RUINED_DB: f64 = 3.0;

/// An output within its limit of accuracy gets this margin, so that no cause is looked for.
const ACCURATE_MARGIN_DB: f64 = 10.5;

/// What to call a sample, by its number.
pub type SampleNames<'a> = &'a dyn Fn(usize) -> String;

/// A figure that an output is held to.
#[derive(Clone)]
enum Metric {
    Whole,
    Centred(f64),
    Part(Part),
    Slice(Slice),
    Divergence(f64),
    /// The accuracy on both sides.
    Accuracy([f64; 2]),
}

/// What a limit on the accuracy makes of an output.
#[derive(Clone, Copy)]
struct Standing {
    accuracies: [f64; 2],
    /// The SQNR at which experiments take the limit to be met.
    needed_db: f64,
}

#[derive(Clone)]
pub struct OutputRow {
    pub name: String,
    pub value: ValueId,
    pub limits: Limits,
    meaning: Meaning,
    /// Of what carries information.
    pub stats: Stats,
    /// Of all its elements as they are.
    plain: Stats,
    from_previous: Option<Stats>,
    classes: Agreement,
    reals: Reals,
    matches: Matches,
    near_ties: u64,
    samples: usize,
    /// Where the last sample has its classes, if it has any.
    pub channel_axis: Option<usize>,
    /// The first sample in which the two sides' shapes differ, and those.
    misshapen: Option<(usize, [Vec<usize>; 2])>,
    scatter: Scatter,
    /// The last sample's SQNR.
    pub latest_db: f64,
    standing: Option<Standing>,
}

impl OutputRow {
    pub fn new(name: &str, value: ValueId, meaning: Meaning, limits: Limits) -> Self {
        Self {
            name: name.to_owned(),
            value,
            limits,
            reals: Reals::new(&meaning, None),
            meaning,
            stats: Stats::default(),
            plain: Stats::default(),
            from_previous: None,
            classes: Agreement::default(),
            matches: Matches::default(),
            near_ties: 0,
            samples: 0,
            channel_axis: None,
            misshapen: None,
            scatter: Scatter::default(),
            latest_db: f64::INFINITY,
            standing: None,
        }
    }

    /// The same output, with no sample yet.
    pub fn blank(&self) -> Self {
        let reals = Reals::new(&self.meaning, self.reals.split.clone());
        Self { reals, standing: self.standing, ..Self::new(&self.name, self.value, self.meaning.clone(), self.limits) }
    }

    pub fn kind(&self) -> OutputKind {
        self.meaning.kind
    }

    /// The axis of its classes, or of its coordinates and scores.
    pub(crate) fn class_axis(&self, rank: usize) -> Option<usize> {
        self.reals.split.as_ref().map(Split::axis).or(self.meaning.channel_axis(rank))
    }

    /// With a limit on the task's drop, that takes the place of the default limits.
    pub fn judge_by(&mut self, task: &Task) {
        let margin = if task.is_within() { ACCURATE_MARGIN_DB } else { -task.shortfall_db() };
        let (accuracies, needed_db) = (
            [task.baseline.0, task.candidate.0],
            self.stats.sqnr_db().min(crate::judgement::FLOAT32_PAIR_DB * 4.0) - margin,
        );
        self.standing = task.max_drop.map(|_| Standing { accuracies, needed_db });
    }

    /// Passes over the samples before this one that the candidate does not have.
    pub fn skip_to(&mut self, sample: usize) {
        for _ in self.samples..sample {
            self.skip();
        }
    }

    fn skip(&mut self) {
        self.samples += 1;
        self.reals.skip();
        self.matches.skip();
    }

    /// Adds one sample, and gives a figure in dB by which the worst samples come first.
    pub fn add(&mut self, expected: &Expected, got: &Tensor) -> f64 {
        self.latest_db = f64::INFINITY;
        if expected.may_have_size(got.len()) {
            self.near_ties += 1;
            self.skip();
            return f64::INFINITY;
        }
        let plain = compare_output(&expected.tensor, got);
        self.plain.merge(&plain);
        self.latest_db = plain.sqnr_db();
        if expected.tensor.shape() != got.shape() {
            self.misshapen.get_or_insert((self.samples, [expected.tensor.shape().to_vec(), got.shape().to_vec()]));
            self.stats.merge(&plain);
            self.skip();
            return f64::NEG_INFINITY;
        }
        if std::mem::take(&mut self.meaning.may_be_boxes)
            && let Some(split) = Split::of(&expected.tensor, self.kind() == OutputKind::Boxes)
        {
            self.meaning.kind = OutputKind::Boxes;
            self.reals = Reals::new(&self.meaning, Some(split));
        }
        let (right, ties) = expected.nearest(got);
        self.samples += 1;
        self.near_ties += ties;
        if self.kind().is_discrete() {
            self.stats.merge(&plain);
            return -10.0 * (1.0 - self.matches.add(&right, got, self.kind() == OutputKind::Mask)).log10();
        }
        self.channel_axis = self.meaning.channel_axis(got.rank());
        if let Some(axis) = self.channel_axis.filter(|_| expected.tensor.dtype().is_float()) {
            self.classes.add(&right, got, axis);
        }
        let changed = informative(&self.meaning, [&right, got], expected.cancelled);
        let [right, got] = changed.as_ref().map_or([&right, got], <[_; 2]>::each_ref);
        let stats = if changed.is_none() && ties == 0 { plain } else { compare_output(right, got) };
        self.stats.merge(&stats);
        self.latest_db = stats.sqnr_db();
        self.scatter.add(self.latest_db);
        let are_finite = stats.baseline.nonfinite() + stats.candidate.nonfinite() == 0;
        stats.sqnr_db().min(self.limits.sqnr_db + self.reals.add(&self.meaning, [right, got], are_finite, self.limits))
    }

    pub fn add_previous(&mut self, before: &Tensor, got: &Tensor) {
        let changed =
            (before.shape() == got.shape()).then(|| informative(&self.meaning, [before, got], None)).flatten();
        let [before, got] = changed.as_ref().map_or([before, got], <[_; 2]>::each_ref);
        self.from_previous.get_or_insert_default().merge(&compare_output(before, got));
    }

    /// Values within ±1 share one unit, so their small slices are meant to be small.
    fn worst_slice(&self) -> Option<Slice> {
        self.reals.worst_slice().filter(|_| self.stats.baseline.magnitude() > 1.0)
    }

    fn agreement(&self) -> Option<f64> {
        self.kind().is_discrete().then(|| if self.misshapen.is_some() { 0.0 } else { self.matches.agreement() })
    }

    fn kl(&self) -> Option<f64> {
        self.classes.kl().filter(|_| self.kind() == OutputKind::Logits)
    }

    /// The metrics of its kind, each with the dB by which it is within its limit.
    fn margins(&self, limits: Limits) -> Vec<(Metric, f64)> {
        let of_part = |part: Part| (Metric::Part(part.clone()), part.margin);
        if self.stats.spoiled > 0 {
            return vec![(Metric::Whole, f64::NEG_INFINITY)];
        }
        if self.kind().is_discrete() {
            let whole = (Metric::Whole, self.matches.margin(limits, self.meaning.is_exact));
            return [whole].into_iter().chain(self.matches.worst().map(of_part)).collect();
        }
        let divergence = self.kl().zip(self.classes.top1()).map(|(kl, top1)| {
            (Metric::Divergence(kl), limits.divergence_margin(kl, top1, self.reals.logits_sqnr_db()))
        });
        let all = [
            Some((Metric::Whole, self.stats.sqnr_db() - limits.sqnr_db)),
            self.reals.centred_sqnr_db().map(|db| (Metric::Centred(db), db - limits.centred_db())),
            self.worst_slice().map(|slice| (Metric::Slice(slice), slice.sqnr_db.0 - limits.part_db)),
            self.reals.worst_part(limits).map(of_part),
            divergence,
        ];
        let accuracy =
            self.standing.map(|own| (Metric::Accuracy(own.accuracies), self.stats.sqnr_db() - own.needed_db));
        accuracy
            .iter()
            .cloned()
            .chain(all.into_iter().flatten().filter(|_| accuracy.is_none() || !limits.are_defaults))
            .collect()
    }

    pub(crate) fn judgement(&self, limits: Limits) -> Judgement {
        let margins = self.margins(limits);
        let part_db = |(metric, margin): &(Metric, f64)| match metric {
            Metric::Centred(db) | Metric::Part(Part { figure: db, .. }) if *margin < 0.0 => Some(*db),
            Metric::Slice(slice) => Some(slice.sqnr_db.0),
            _ => None,
        };
        Judgement {
            margin: margins.iter().map(|(_, margin)| *margin).fold(f64::INFINITY, f64::min),
            sqnr_db: self.stats.sqnr_db(),
            agreement: self.agreement(),
            kl: self.kl(),
            part_db: margins.iter().filter_map(part_db).reduce(f64::min).filter(|_| !self.kind().is_discrete()),
            output: 0,
        }
    }

    fn place(&self, place: &Place, names: SampleNames) -> String {
        let has_classes = matches!(self.kind(), OutputKind::Logits | OutputKind::Probabilities);
        let channel_axis = self.reals.split.as_ref().map(Split::axis).or(self.channel_axis);
        match place {
            Place::Sample(sample) => format!("in {}", names(*sample)),
            Place::Samples => "or less in half of the samples".to_owned(),
            Place::Index { axis, index } if Some(*axis) == channel_axis => {
                format!("in {} {index} (axis {axis})", if has_classes { "class" } else { "channel" })
            }
            Place::Index { axis, index } => format!("at position {index} (axis {axis})"),
            Place::Row { sample, index } => format!("at index {index:?} of {}", names(*sample)),
            Place::Class(class) => format!("in class {class}"),
        }
    }

    fn in_words(&self, metric: &Metric, names: SampleNames) -> String {
        let only = |figure: f64| match self.kind().is_discrete() {
            true => format!("only {} agreement", percent(figure)),
            false => format!("only {figure:.1} dB"),
        };
        match metric {
            _ if let Some((sample, [right, got])) = &self.misshapen => {
                format!("the shape {got:?} for {right:?} in {}", names(*sample))
            }
            _ if self.stats.spoiled > 0 => "NaN or infinite values".to_owned(),
            Metric::Whole => only(self.agreement().unwrap_or(self.stats.sqnr_db())),
            Metric::Centred(db) => format!("{} apart from its common offset", only(*db)),
            Metric::Part(part) => format!("{} {}", only(part.figure), self.place(&part.place, names)),
            Metric::Slice(Slice { axis, first, last, sqnr_db }) => {
                format!("{} at indices {first} to {last} of axis {axis}", only(sqnr_db.0))
            }
            Metric::Divergence(kl) => format!("a KL divergence of {}", figure(*kl)),
            Metric::Accuracy([right, got]) => format!("an accuracy of {}, from {}", percent(*got), percent(*right)),
        }
    }

    /// Such as "only 4.1 dB in class 3": the first figure that is beyond its limit, and the part that is, if any.
    pub fn complaint(&self, limits: Limits, names: SampleNames) -> Option<String> {
        let mut beyond = self.margins(limits).into_iter().filter(|(_, margin)| *margin < 0.0).map(|(metric, _)| metric);
        let first = beyond.next()?;
        let is_whole = matches!(first, Metric::Whole | Metric::Centred(_));
        let stands_out = is_whole && self.judgement(limits).fidelity_db() > RUINED_DB;
        let part = beyond.find(|metric| stands_out && matches!(metric, Metric::Part(_)));
        let words = [first].into_iter().chain(part).map(|metric| self.in_words(&metric, names));
        Some(words.collect::<Vec<_>>().join(", and "))
    }

    pub fn report(&self, names: SampleNames) -> Output {
        let (sqnr_db, plain_db, is_real) = (self.stats.sqnr_db(), self.plain.sqnr_db(), !self.kind().is_discrete());
        let has_nan = self.stats.baseline.nan > 0 && self.stats.spoiled == 0;
        Output {
            name: self.name.clone(),
            kind: Some(self.kind()),
            damage: self.complaint(self.limits, names).or(has_nan.then(|| "NaN on both sides".to_owned())),
            margin_db: Some(Number(if has_nan { f64::NEG_INFINITY } else { self.judgement(self.limits).margin })),
            sqnr_db: Number(if has_nan { f64::NAN } else { sqnr_db }),
            plain_sqnr_db: (plain_db != sqnr_db || has_nan).then_some(Number(plain_db)),
            spread_db: self.scatter.deviation().map(Number),
            previous_sqnr_db: self.from_previous.as_ref().filter(|_| is_real).map(|stats| Number(stats.sqnr_db())),
            cosine: Number(if has_nan { f64::NAN } else { self.stats.cosine() }),
            max_abs: Number(self.stats.largest_error()),
            is_logits: self.kind() == OutputKind::Logits,
            top1_agreement: self.classes.top1().map(Number),
            kl: self.classes.kl().map(Number),
            agreement: self.agreement().map(Number),
            near_ties: self.near_ties,
            worst_slice: self.worst_slice(),
        }
    }
}
