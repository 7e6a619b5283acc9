//! How alike two outputs are as scores for classes.

use driftscope_graph::Tensor;
use rayon::prelude::*;

#[derive(Clone, Copy, Debug, Default)]
pub struct Agreement {
    positions: u64,
    same_first: u64,
    divergence: f64,
}

/// The index of the first greatest score, and the log of the softmax's denominator.
fn first_and_normaliser(scores: &[f32]) -> (usize, f64) {
    let first = (0..scores.len()).fold(0, |best, at| if scores[at] > scores[best] { at } else { best });
    let peak = f64::from(scores[first]);
    (first, peak + scores.iter().map(|&score| (f64::from(score) - peak).exp()).sum::<f64>().ln())
}

impl Agreement {
    /// Adds float tensors of one shape with their classes along `axis`.
    pub fn add(&mut self, baseline: &Tensor, candidate: &Tensor, axis: usize) {
        let order: Vec<usize> = (0..baseline.rank()).filter(|&at| at != axis).chain([axis]).collect();
        let (Ok(left), Ok(right), Some(&classes @ 2..)) =
            (baseline.permuted(&order), candidate.permuted(&order), baseline.shape().get(axis))
        else {
            return;
        };
        let (left, right) = (left.values::<f32>(), right.values::<f32>());
        let compare = |(left, right): (&[f32], &[f32])| {
            let ((first, normaliser), (other_first, other_normaliser)) =
                (first_and_normaliser(left), first_and_normaliser(right));
            let logs =
                left.iter().zip(right).map(|(&a, &b)| (f64::from(a) - normaliser, f64::from(b) - other_normaliser));
            let divergence: f64 = logs.filter(|(p, _)| *p != f64::NEG_INFINITY).map(|(p, q)| p.exp() * (p - q)).sum();
            (first == other_first && !divergence.is_nan(), divergence)
        };
        for (same, divergence) in
            left.par_chunks(classes).zip(right.par_chunks(classes)).map(compare).collect::<Vec<_>>()
        {
            (self.positions, self.same_first, self.divergence) =
                (self.positions + 1, self.same_first + u64::from(same), self.divergence + divergence);
        }
    }

    pub fn top1(&self) -> Option<f64> {
        (self.positions > 0).then(|| self.same_first as f64 / self.positions as f64)
    }

    pub fn kl(&self) -> Option<f64> {
        (self.positions > 0).then(|| (self.divergence / self.positions as f64).abs())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn divergence_and_agreement_of_known_distributions() {
        let logits = |shares: [f32; 4]| Tensor::new([2, 2], shares.map(f32::ln).to_vec());
        let mut agreement = Agreement::default();
        agreement.add(&logits([0.75, 0.25, 0.9, 0.1]), &logits([0.25, 0.75, 0.9, 0.1]), 1);
        assert_eq!(agreement.top1(), Some(0.5));
        approx::assert_relative_eq!(agreement.kl().unwrap(), 0.25 * 3f64.ln(), epsilon = 1e-6);
    }
}
