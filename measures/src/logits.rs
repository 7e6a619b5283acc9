//! How alike two outputs are as scores for classes.

use driftscope_graph::Tensor;
use driftscope_graph::op::Unary;
use driftscope_reference::{apply_in_place, simd};
use driftscope_targets::Extent;
use rayon::prelude::*;

use crate::metrics::sum;

#[derive(Clone, Copy, Debug, Default)]
pub struct Agreement {
    positions: u64,
    same_first: u64,
    divergence: f64,
}

/// The index of the first greatest score, and each score's exponential relative to that.
#[inline(always)]
fn first_and_powers(scores: &[f32]) -> (usize, Vec<f32>) {
    let peak = match Extent::of(scores) {
        (extent, true) => extent.max as f32,
        _ => scores.iter().copied().fold(f32::NEG_INFINITY, f32::max),
    };
    let mut powers: Vec<f32> = scores.iter().map(|score| score - peak).collect();
    apply_in_place(Unary::Exp, &mut powers);
    (scores.iter().position(|&score| score == peak).unwrap_or(0), powers)
}

impl Agreement {
    #[inline(always)]
    fn of_position(left: &[f32], right: &[f32]) -> Self {
        let ((first, powers), (other_first, other_powers)) = (first_and_powers(left), first_and_powers(right));
        let gaps: Vec<f32> = left.iter().zip(right).map(|(a, b)| a - b).collect();
        let (total, other_total) = (sum(&powers, left, |power, _| power), sum(&other_powers, left, |power, _| power));
        let mean_gap = sum(&powers, &gaps, |power, gap| if power == 0.0 { 0.0 } else { power * gap }) / total;
        let shift = f64::from(left[first]) - f64::from(right[other_first]) + (total / other_total).ln();
        let divergence = mean_gap - shift;
        Self { positions: 1, same_first: u64::from(first == other_first && !divergence.is_nan()), divergence }
    }

    /// Adds float tensors of one shape with their classes along `axis`.
    pub fn add(&mut self, baseline: &Tensor, candidate: &Tensor, axis: usize) {
        let order: Vec<usize> = (0..baseline.rank()).filter(|&at| at != axis).chain([axis]).collect();
        let (Ok(left), Ok(right), Some(&classes @ 2..)) =
            (baseline.permuted(&order), candidate.permuted(&order), baseline.shape().get(axis))
        else {
            return;
        };
        let (left, right) = (left.values::<f32>(), right.values::<f32>());
        let positions = left.par_chunks(classes).zip(right.par_chunks(classes));
        for one in positions.map(|(left, right)| simd!(Self::of_position(left, right))).collect::<Vec<_>>() {
            (self.positions, self.same_first) = (self.positions + 1, self.same_first + one.same_first);
            self.divergence += one.divergence;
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
        approx::assert_relative_eq!(agreement.kl().unwrap(), 0.25 * 3f64.ln(), epsilon = 1e-5);
    }
}
