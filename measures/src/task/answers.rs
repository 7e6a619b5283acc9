//! What an output says once its scores are decided.

use std::collections::BTreeMap;

use driftscope_graph::Tensor;

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// It has no short form, or is NaN.
    None,
    Class(usize),
    Tokens(Vec<usize>),
    /// The class of each.
    Boxes(Vec<usize>),
}

/// The first classes, the best first. A tie goes to the earlier one, as in `argmax`, and NaN ranks nowhere.
pub fn ranked(scores: &[f32], most: usize) -> Vec<usize> {
    let mut best = Vec::<usize>::with_capacity(most + 1);
    let mut bar = None;
    for (class, &score) in scores.iter().enumerate() {
        if bar.map_or(!score.is_nan(), |bar| score > bar) {
            best.insert(best.partition_point(|&own| scores[own] >= score), class);
            best.truncate(most);
            bar = best.get(most - 1).map(|&last| scores[last]);
        }
    }
    best
}

/// The tensor's values with `axis` last.
pub fn with_axis_last(tensor: &Tensor, axis: usize) -> Vec<f32> {
    let order = Vec::from_iter((0..tensor.rank()).filter(|&own| own != axis).chain([axis]));
    tensor.permuted(&order).map(|own| own.values().into_owned()).unwrap_or_default()
}

/// The best class at each position. Scores that are all NaN give one that does not exist.
pub fn rows(tensor: &Tensor, axis: usize) -> Vec<usize> {
    let first = |scores: &[f32]| ranked(scores, 1).first().copied().unwrap_or(usize::MAX);
    with_axis_last(tensor, axis).chunks(tensor.shape()[axis].max(1)).map(first).collect()
}

/// Greedy CTC.
pub fn transcript(mut frames: Vec<usize>, blank: usize) -> Vec<usize> {
    frames.dedup();
    frames.retain(|&token| token != blank);
    frames
}

/// One less the edits for each of the baseline's tokens.
pub fn similarity_of_texts(right: &Vec<usize>, got: &Vec<usize>) -> f64 {
    (1.0 - strsim::generic_levenshtein(right, got) as f64 / right.len().max(1) as f64).max(0.0)
}

/// The mean over the classes that either side has. The background of a mask with two values does not count.
pub fn mean_iou(both: [&Tensor; 2], class_axis: Option<usize>) -> f64 {
    let classes = |own: &Tensor| match class_axis {
        Some(axis) if own.shape()[axis] > 1 => rows(own, axis),
        Some(_) => {
            let are_shares = both[0].values::<f32>().iter().all(|value| (0.0..=1.0).contains(value));
            own.values::<f32>().iter().map(|&score| usize::from(score > if are_shares { 0.5 } else { 0.0 })).collect()
        }
        None => own.values::<f64>().iter().map(|class| class.round() as usize).collect(),
    };
    let ([right, got], mut counts) = (both.map(classes), BTreeMap::<usize, [f64; 2]>::new());
    for (&right, &got) in right.iter().zip(&got) {
        counts.entry(right).or_default()[1] += 1.0;
        counts.entry(got).or_default()[usize::from(right != got)] += 1.0;
    }
    if counts.keys().all(|&class| class <= 1) {
        counts.remove(&0);
    }
    let total: f64 = counts.values().map(|[shared, either]| shared / either).sum();
    if counts.is_empty() { 1.0 } else { total / counts.len() as f64 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_of_known_outputs() {
        assert_eq!(ranked(&[1.0, f32::NAN, 3.0, 3.0, 2.0], 3), [2, 3, 4]);
        let (right, got) = (transcript(vec![0, 5, 5, 0, 5, 2, 2, 7], 0), transcript(vec![5, 5, 5, 2, 0, 0, 7, 7], 0));
        assert_eq!((similarity_of_texts(&right, &got), right), (0.75, vec![5, 5, 2, 7]));
        let iou = |right: [u8; 4], got: [u8; 4]| {
            mean_iou([&Tensor::vector(right.to_vec()), &Tensor::vector(got.to_vec())], None)
        };
        assert_eq!((iou([0, 1, 1, 0], [0, 1, 0, 1]), iou([0; 4], [0; 4])), (1.0 / 3.0, 1.0));
        assert_eq!(iou([0, 0, 2, 2], [0, 2, 2, 2]), (0.5 + 2.0 / 3.0) / 2.0);
    }
}
