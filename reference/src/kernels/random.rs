//! Draws that depend on a seed and on each element's place, and on nothing else.

use std::f64::consts::TAU;

use driftscope_graph::{Tensor, element_count};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::Result;

pub fn random(is_normal: bool, seed: u64, shape: Vec<usize>) -> Result<Tensor> {
    let draw = |at: u64| {
        let bits = xxh3_64_with_seed(&at.to_le_bytes(), seed);
        let [first, second] = [bits >> 40, bits & 0xFF_FFFF].map(|own| own as f64 / f64::from(1 << 24));
        // Box and Muller's transform.
        (if is_normal { (-2.0 * libm::log(1.0 - first)).sqrt() * libm::cos(TAU * second) } else { first }) as f32
    };
    let count = element_count(&shape)? as u64;
    Ok(Tensor::new(shape, (0..count).map(draw).collect()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_have_their_distributions_mean_and_variance() {
        for (is_normal, mean, variance) in [(true, 0.0, 1.0), (false, 0.5, 1.0 / 12.0)] {
            let values = random(is_normal, 3, vec![40_000]).unwrap().values::<f64>().into_owned();
            let moment = |power: i32| values.iter().map(|own| (own - mean).powi(power)).sum::<f64>() / 40_000.0;
            assert!(moment(1).abs() < 0.02 && (moment(2) / variance - 1.0).abs() < 0.03);
        }
    }
}
