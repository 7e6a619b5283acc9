//! Whether each sample's embedding has the same nearest neighbour among the others on both sides.

use driftscope_graph::Tensor;

use super::answers::ranked;
use super::interval::Paired;

/// Only so many of the first samples are kept, which bounds the memory.
const MOST_KEPT: usize = 512;
/// Among fewer, the nearest is hardly a choice.
const FEWEST: usize = 3;

#[derive(Default)]
pub struct Neighbours([Vec<Vec<f32>>; 2]);

/// The mean of its vectors, of unit length.
fn direction(tensor: &Tensor) -> Vec<f32> {
    let mut sum = vec![0f32; tensor.shape().last().copied().unwrap_or(1)];
    for vector in tensor.values::<f32>().chunks(sum.len()) {
        for (total, own) in sum.iter_mut().zip(vector) {
            *total += own;
        }
    }
    let length = sum.iter().map(|own| own * own).sum::<f32>().sqrt();
    sum.iter().map(|own| own / length).collect()
}

fn nearest(all: &[Vec<f32>], at: usize) -> Option<usize> {
    let cosine = |(other, vector): (usize, &Vec<f32>)| match other == at {
        true => f32::NAN,
        false => vector.iter().zip(&all[at]).map(|(a, b)| a * b).sum(),
    };
    ranked(&Vec::from_iter(all.iter().enumerate().map(cosine)), 1).pop()
}

impl Neighbours {
    pub fn add(&mut self, both: [&Tensor; 2]) {
        for (kept, tensor) in self.0.iter_mut().zip(both).filter(|(kept, _)| kept.len() < MOST_KEPT) {
            kept.push(direction(tensor));
        }
    }

    pub fn agreement(&self) -> Paired {
        let ([right, got], mut paired) = (&self.0, Paired::default());
        for at in (0..right.len()).filter(|_| right.len() >= FEWEST) {
            paired.add(1.0, f64::from(u8::from(nearest(right, at) == nearest(got, at))));
        }
        paired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_that_moves_to_another_cluster_loses_its_neighbour_and_is_lost_by_it() {
        let mut all = Neighbours::default();
        for [right, got] in [[0.0, 0.0], [0.1, 2.6], [2.0, 2.0], [2.1, 2.1]] {
            let [right, got] = [right, got].map(|angle: f32| Tensor::vector(vec![angle.cos(), angle.sin()]));
            all.add([&right, &got]);
        }
        assert_eq!(all.agreement().means(), [1.0, 0.5]);
    }
}
