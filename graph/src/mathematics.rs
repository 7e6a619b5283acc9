//! Functions that networks seldom use and no accelerator has. They are computed in f64.

use serde::{Deserialize, Serialize};

use crate::graph::Dims;

/// A function of `x` and a parameter `n`, which the first group ignores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Special {
    Airy,
    LogGamma,
    NormalQuantile,
    /// `exp(x²) erfc(x)`
    ScaledErfc,

    /// The Bessel functions, of order 0 or 1. A scaled one leaves out its exponential growth or decay.
    BesselJ,
    BesselY,
    ScaledBesselI,
    ScaledBesselK,
    Polygamma,
    /// The regularized incomplete gamma functions.
    LowerGamma,
    UpperGamma,
    Zeta,
    /// The next float32 from `x` towards `n`.
    NextAfter,
    /// Of degree `n`, with `slope * x + offset` as the one of degree 1.
    Chebyshev {
        slope: i8,
        offset: i8,
    },
    /// The probabilists' with a factor of 1, and the physicists' with 2.
    Hermite {
        factor: i8,
    },
    Laguerre,
    Legendre,
}

/// A function of each matrix `a [m, n]` of a stack, and for some of a second one, `b`. Below, `k` is `min(m, n)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum MatrixFunction {
    /// The lower factor, from the lower triangle.
    Cholesky,
    /// The `x` with `a x = b`.
    Solve,
    /// `[2]`: the determinant's sign, and the logarithm of its magnitude.
    LogDeterminant,
    /// `[k]`, falling.
    SingularValues,
    /// `[k]`, rising, of the symmetric matrix with this lower triangle.
    Eigenvalues,
    /// Without the singular values up to `b [1, 1]`.
    PseudoInverse,
    /// The orthogonal factor of the polar decomposition.
    Rotation,
    /// Of a symmetric matrix.
    SquareRoot,
    Exp,
    /// Both factors in one matrix, and `[k]` swaps of rows, as LAPACK's `getrf` gives them.
    Lu,
    Pivots,
    /// `[m, m]`: the permutation of the swaps `b [k, 1]`.
    Permutation,
    /// `R` above the reflectors, and their `[k]` factors, as LAPACK's `geqrf` gives them.
    Qr,
    ReflectorFactors,
    /// `[m, m]`: the product of the reflectors, with the factors `b [k, 1]`.
    Reflection,
}

impl MatrixFunction {
    /// The sizes of one result.
    pub fn dims(self, [rows, columns]: [Option<usize>; 2], second: [Option<usize>; 2]) -> Dims {
        match self {
            Self::Solve => second.to_vec(),
            Self::LogDeterminant => vec![Some(2)],
            Self::SingularValues | Self::Eigenvalues | Self::Pivots | Self::ReflectorFactors => vec![rows.min(columns)],
            Self::PseudoInverse => vec![columns, rows],
            Self::Permutation | Self::Reflection => vec![rows, rows],
            _ => vec![rows, columns],
        }
    }
}
