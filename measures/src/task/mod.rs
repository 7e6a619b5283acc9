//! The metric that a model's owner would quote, over all samples: against labels, or else against the baseline.

mod answers;
mod boxes;
mod interval;
mod neighbours;

use driftscope_graph::{Graph, Op, Tensor};

pub use self::answers::Answer;
use self::answers::{mean_iou, ranked, rows, similarity_of_texts, transcript};
use self::interval::Paired;
use self::neighbours::Neighbours;
use crate::report::{OutputKind, Task};
use crate::{Number, OutputRow};

/// Without a limit of the user's, an interval tells enough if it reaches no further than this to either side.
const TELLING_REACH: f64 = 0.02;
const TOP: usize = 5;
const COORDINATES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
enum Metric {
    /// One row of scores for a sample.
    Class,
    /// A row for each position, along the last axis.
    Positions,
    /// With the blank's index.
    Text(usize),
    /// With the axis of the classes, if it is scores.
    Mask(Option<usize>),
    /// Coordinates beside scores, along this axis.
    Boxes(usize),
    /// Logits whose last class is "nothing", and the output that has their boxes.
    Queries(usize),
    Neighbours,
}

/// What both sides say of one sample.
#[derive(Clone)]
pub struct Answers {
    pub baseline: Answer,
    pub candidate: Answer,
    /// The candidate's score less the baseline's, from -1 to 1.
    pub change: f64,
}

#[derive(Default)]
pub struct Tally {
    /// With its output. It is chosen on the first sample.
    metric: Option<(usize, Metric)>,
    is_chosen: bool,
    against_labels: [Paired; 2],
    /// The second of each is for the first five classes.
    against_baseline: [Paired; 2],
    neighbours: Neighbours,
}

fn metric_of(graph: &Graph, at: usize, outputs: &[&OutputRow], right: &[&Tensor], has_labels: bool) -> Option<Metric> {
    let (row, shape) = (outputs[at], right[at].shape());
    let long_axes = shape.iter().filter(|&&size| size > 1).count();
    let is_scores = matches!(row.kind(), OutputKind::Logits | OutputKind::Probabilities);
    let has_boxes = |other: &&Tensor| other.shape().split_last() == Some((&COORDINATES, &shape[..shape.len() - 1]));
    let is_last_layer = matches!(graph[graph.skip_identities(row.value)].op, Op::Conv(_) | Op::Resize(_));
    Some(match row.kind() {
        OutputKind::Mask => Metric::Mask(None),
        OutputKind::Ids => return None,
        OutputKind::Boxes => Metric::Boxes(row.class_axis(shape.len())?),
        OutputKind::Embeddings if !has_labels && long_axes > 0 => Metric::Neighbours,
        _ if long_axes == 1 && (is_scores || has_labels) => Metric::Class,
        // Any convolution's result has channels, but only a segmenter's is asked for as scores.
        _ if is_scores && shape.len() == 4 && (is_last_layer || row.class_axis(4) == Some(1)) => Metric::Mask(Some(1)),
        OutputKind::Logits if shape.len() == 3 => {
            match right.iter().enumerate().position(|(other, own)| other != at && has_boxes(own)) {
                Some(boxes) => Metric::Queries(boxes),
                None => blank_of(graph, right[at]).map_or(Metric::Positions, Metric::Text),
            }
        }
        _ => return None,
    })
}

/// A model that hears and reads no tokens gives most frames to its blank, which is the first class or the last.
fn blank_of(graph: &Graph, logits: &Tensor) -> Option<usize> {
    const LEAST_SHARE: f64 = 0.25;
    let hears = graph.token_lookups().is_empty() && graph.inputs.iter().all(|own| graph[own.value].rank() <= Some(3));
    let (firsts, classes) = (rows(logits, logits.rank() - 1), *logits.shape().last()?);
    let share = |blank: usize| firsts.iter().filter(|&&own| own == blank).count() as f64 / firsts.len() as f64;
    [0, classes.checked_sub(1)?].into_iter().find(|&blank| hears && classes > TOP && share(blank) >= LEAST_SHARE)
}

impl Tally {
    /// The output that it is of.
    pub fn output(&self) -> Option<usize> {
        Some(self.metric?.0)
    }

    /// Adds one sample. Each of `outputs` has had it added, and has its tensors at the same place in `both`.
    pub fn add(
        &mut self,
        graph: &Graph,
        outputs: &[&OutputRow],
        both: [&[&Tensor]; 2],
        label: Option<usize>,
        has_labels: bool,
    ) -> Option<Answers> {
        if !std::mem::replace(&mut self.is_chosen, true) {
            let all = Vec::from_iter(
                (0..outputs.len()).filter_map(|at| Some((at, metric_of(graph, at, outputs, both[0], has_labels)?))),
            );
            self.metric = all.iter().find(|(_, own)| has_labels && *own == Metric::Class).or(all.first()).copied();
        }
        let (at, metric) = self.metric?;
        let [right, got] = [*both[0].get(at)?, *both[1].get(at)?];
        if right.shape() != got.shape() || right.is_empty() {
            return None;
        }
        let (share, [baseline, candidate]) = match metric {
            Metric::Class => return Some(self.add_classes([right, got].map(|own| ranked(&own.values(), TOP)), label)),
            Metric::Positions => {
                let [right, got] = [right, got].map(|own| rows(own, own.rank() - 1));
                let same = right.iter().zip(&got).filter(|(right, got)| right == got).count();
                (same as f64 / right.len() as f64, [Answer::None, Answer::None])
            }
            Metric::Text(blank) => {
                let [right, got] = [right, got].map(|own| transcript(rows(own, own.rank() - 1), blank));
                (similarity_of_texts(&right, &got), [right, got].map(Answer::Tokens))
            }
            Metric::Mask(axis) => (mean_iou([right, got], axis), [Answer::None, Answer::None]),
            Metric::Boxes(axis) => boxes::of_joined([right, got], axis)?,
            Metric::Queries(other) => boxes::of_queries([right, got], [*both[0].get(other)?, *both[1].get(other)?])?,
            Metric::Neighbours => {
                self.neighbours.add([right, got]);
                return None;
            }
        };
        self.against_baseline[0].add(1.0, share);
        Some(Answers { baseline, candidate, change: share - 1.0 })
    }

    fn add_classes(&mut self, [right, got]: [Vec<usize>; 2], label: Option<usize>) -> Answers {
        let hit = |ranks: &[usize], class: Option<usize>, depth: usize| {
            f64::from(u8::from(ranks.iter().take(depth).any(|&own| Some(own) == class)))
        };
        let first = right.first().copied();
        for (at, depth) in [1, TOP].into_iter().enumerate() {
            self.against_baseline[at].add(1.0, hit(&got, first, depth));
            if label.is_some() {
                self.against_labels[at].add(hit(&right, label, depth), hit(&got, label, depth));
            }
        }
        let change = hit(&got, label.or(first), 1) - hit(&right, label.or(first), 1);
        let [baseline, candidate] =
            [right, got].map(|ranks| ranks.first().map_or(Answer::None, |&class| Answer::Class(class)));
        Answers { baseline, candidate, change }
    }

    /// `max_drop` is a share.
    pub fn task(&self, output: &str, classes: usize, max_drop: Option<f64>) -> Option<Task> {
        let (metric, is_labelled) = (self.metric?.1, self.against_labels[0].count > 0);
        let [mut first, five] = if is_labelled { self.against_labels } else { self.against_baseline };
        let name = match metric {
            _ if is_labelled => "top1",
            Metric::Class | Metric::Positions => "top1-agreement",
            Metric::Text(_) => "text-agreement",
            Metric::Mask(_) => "mask-iou",
            Metric::Boxes(_) | Metric::Queries(_) => "matched-boxes",
            Metric::Neighbours => {
                first = self.neighbours.agreement();
                "neighbour-agreement"
            }
        };
        (first.count > 0).then_some(())?;
        let ([low, high], max_drop) = (first.interval(), max_drop.filter(|_| is_labelled));
        // Nothing agrees with the baseline better than itself.
        let high = if is_labelled { high } else { high.min(0.0) };
        let is_too_few = match max_drop {
            Some(most) => low < -most && high > -most,
            None => (high - low) / 2.0 > TELLING_REACH && high > -TELLING_REACH,
        };
        let [baseline, candidate] = first.means().map(Number);
        Some(Task {
            metric: name.to_owned(),
            output: output.to_owned(),
            baseline,
            candidate,
            interval: [low, high].map(Number),
            samples: first.count,
            top5: (five.count > 0 && classes > TOP).then(|| five.means().map(Number)),
            max_drop: max_drop.map(Number),
            is_too_few,
        })
    }
}
