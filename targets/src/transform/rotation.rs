//! Orthogonal matrices that spread each channel evenly over all the others.

use std::f32::consts::TAU;

use driftscope_graph::Tensor;
use ndarray::linalg::kron;
use ndarray::{Array2, array};

/// Wider tensors are rotated in blocks, which costs less and spreads an outlier far enough.
const LARGEST_BLOCK: usize = 1024;
const SMALLEST_BLOCK: usize = 4;

/// The largest first.
pub fn block_sizes(channels: usize) -> impl Iterator<Item = usize> {
    (SMALLEST_BLOCK..=channels.min(LARGEST_BLOCK)).rev().filter(move |size| channels.is_multiple_of(*size))
}

/// Hadamard's matrix for the powers of two in `size`, times Hartley's for the rest. Stored factors are for this very
/// matrix, so it must never change.
pub fn matrix(size: usize) -> Tensor {
    let odd = size >> size.trailing_zeros();
    let mut matrix = Array2::from_shape_fn((odd, odd), |(row, column)| {
        let (sine, cosine) = (TAU * (row * column % odd) as f32 / odd as f32).sin_cos();
        sine + cosine
    });
    while matrix.nrows() < size {
        matrix = kron(&array![[1.0, 1.0], [1.0, -1.0]], &matrix);
    }
    // Without scattered signs, a mean that all channels share would pile up in the first.
    for (at, mut row) in matrix.rows_mut().into_iter().enumerate() {
        let scattered = (at as u64 + 1).pow(2).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 63;
        row *= if scattered == 0 { 1.0 } else { -1.0 } / (size as f32).sqrt();
    }
    Tensor::new([size, size], matrix.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_matrices_that_stored_factors_are_for_never_change() {
        let signs: String =
            matrix(12).values::<f32>().iter().step_by(5).map(|own| if *own > 0.0 { '+' } else { '-' }).collect();
        assert_eq!(signs, "---+-+--++-++-++--+----+---++");
    }

    #[test]
    fn matrices_are_orthogonal_and_flat() {
        for size in [4, 9, 24, 64, 576] {
            let own = Array2::from_shape_vec((size, size), matrix(size).values::<f32>().into_owned()).unwrap();
            assert!((own.dot(&own.t()) - Array2::<f32>::eye(size)).iter().all(|off| off.abs() < 1e-5), "{size}");
            assert!(own.iter().all(|value| value * value <= 2.001 / size as f32), "{size}");
        }
    }
}
