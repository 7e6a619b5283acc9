//! How many of one side's detections the other has too.

use driftscope_graph::Tensor;

use super::COORDINATES;
use super::answers::{Answer, ranked, with_axis_last};

/// A detection counts from this score on, and is matched by one from half of it on, so that none is lost by being
/// just at the threshold.
const LEAST_SCORE: f32 = 0.5;
const SAME_IOU: f32 = 0.5;
const MOST_DETECTIONS: usize = 300;

#[derive(Clone, Copy)]
struct Detection {
    corners: [f32; COORDINATES],
    class: usize,
    score: f32,
}

impl Detection {
    fn is_like(&self, other: &Self) -> bool {
        let area = |[left, top, right, bottom]: [f32; 4]| (right - left).max(0.0) * (bottom - top).max(0.0);
        let (own, theirs) = (self.corners, other.corners);
        let shared = area([own[0].max(theirs[0]), own[1].max(theirs[1]), own[2].min(theirs[2]), own[3].min(theirs[3])]);
        self.class == other.class && (own == theirs || shared >= SAME_IOU * (area(own) + area(theirs) - shared))
    }
}

/// Boxes that never end before they start are corners, and others a centre and a size.
fn are_corners<'a>(mut boxes: impl Iterator<Item = &'a [f32]>) -> bool {
    boxes.all(|own| own[2] >= own[0] && own[3] >= own[1])
}

/// Without those that a better one of the same class covers.
fn detections<'a>(candidates: impl Iterator<Item = (&'a [f32], &'a [f32])>, are_corners: bool) -> Vec<Detection> {
    let detection = |(place, scores): (&[f32], &[f32])| {
        let (&[x, y, width, height], class) = (place.first_chunk()?, *ranked(scores, 1).first()?);
        let centred = [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0];
        let corners = if are_corners { [x, y, width, height] } else { centred };
        (scores[class] >= LEAST_SCORE / 2.0).then_some(Detection { corners, class, score: scores[class] })
    };
    let (mut all, mut kept) = (Vec::from_iter(candidates.filter_map(detection)), Vec::<Detection>::new());
    all.sort_by(|a, b| b.score.total_cmp(&a.score));
    for own in all {
        if kept.len() < MOST_DETECTIONS && !kept.iter().any(|better| better.is_like(&own)) {
            kept.push(own);
        }
    }
    kept
}

/// The share of both sides' detections that are matched, and their classes.
fn matched(both: [Vec<Detection>; 2]) -> (f64, [Answer; 2]) {
    let counted = |side: usize| both[side].iter().filter(|own| own.score >= LEAST_SCORE);
    let found = |side: usize| counted(side).filter(|own| both[1 - side].iter().any(|other| other.is_like(own))).count();
    let total = counted(0).count() + counted(1).count();
    let share = if total == 0 { 1.0 } else { (found(0) + found(1)) as f64 / total as f64 };
    (share, [0, 1].map(|side| Answer::Boxes(counted(side).map(|own| own.class).collect())))
}

/// For an output with four coordinates at one end of `axis`, and scores in the rest of it.
pub fn of_joined(both: [&Tensor; 2], axis: usize) -> Option<(f64, [Answer; 2])> {
    let (width, rows) = (both[0].shape()[axis], both.map(|own| with_axis_last(own, axis)));
    (width > COORDINATES).then_some(())?;
    let are_shares = |part: &[f32]| part.iter().all(|own| (0.0..=1.0).contains(own));
    let starts_with_scores = rows[0].chunks(width).all(|row| are_shares(&row[..width - COORDINATES]))
        && !rows[0].chunks(width).all(|row| are_shares(&row[COORDINATES..]));
    let parts = |side: usize| {
        rows[side].chunks(width).map(move |row| match starts_with_scores {
            true => (&row[width - COORDINATES..], &row[..width - COORDINATES]),
            false => row.split_at(COORDINATES),
        })
    };
    let are_corners = are_corners(parts(0).map(|(place, _)| place));
    Some(matched([0, 1].map(|side| detections(parts(side), are_corners))))
}

/// For a set of queries, each with logits whose last class is "nothing", and a box in another output.
pub fn of_queries(logits: [&Tensor; 2], boxes: [&Tensor; 2]) -> Option<(f64, [Answer; 2])> {
    let (classes, boxes) =
        (*logits[0].shape().last().filter(|&&classes| classes > 1)?, boxes.map(Tensor::values::<f32>));
    let probabilities = |row: &[f32]| {
        let peak = row.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = row.iter().map(|own| (own - peak).exp()).sum();
        Vec::from_iter(row[..classes - 1].iter().map(|own| (own - peak).exp() / total))
    };
    let scores = logits.map(|own| Vec::from_iter(own.values::<f32>().chunks(classes).map(probabilities)));
    let are_corners = are_corners(boxes[0].chunks_exact(COORDINATES));
    let of_side = |side: usize| {
        detections(boxes[side].chunks_exact(COORDINATES).zip(scores[side].iter().map(Vec::as_slice)), are_corners)
    };
    Some(matched([0, 1].map(of_side)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_box_is_matched_in_any_place_and_lost_if_it_moves_or_changes_class() {
        let share = |got: [[f32; 6]; 3]| {
            let right = [
                [50.0, 50.0, 20.0, 20.0, 0.9, 0.0],
                [51.0, 50.0, 20.0, 20.0, 0.8, 0.0],
                [90.0, 90.0, 10.0, 10.0, 0.1, 0.55],
            ];
            let [right, got] = [right, got].map(|rows| Tensor::new([1, 3, 6], rows.as_flattened().to_vec()));
            of_joined([&right, &got], 2).unwrap().0
        };
        let (first, nothing) = ([52.0, 50.0, 20.0, 20.0, 0.7, 0.0], [0.0; 6]);
        assert_eq!(share([[90.0, 90.0, 10.0, 10.0, 0.0, 0.45], nothing, first]), 1.0);
        assert_eq!(share([first, nothing, [96.0, 90.0, 10.0, 10.0, 0.0, 0.6]]), 0.5);
        assert_eq!(share([first, nothing, [90.0, 90.0, 10.0, 10.0, 0.6, 0.0]]), 0.5);
        assert_eq!(share([nothing; 3]), 0.0);
    }
}
