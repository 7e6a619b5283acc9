//! Special functions and orthogonal polynomials.

use std::f64::consts::PI;

use driftscope_graph::Tensor;
use driftscope_graph::op::Special;
use spec_math::cephes64 as cephes;

use super::binary::zip;
use crate::error::Result;

/// Series and recurrences take a step for each unit of some operands, so those are limited.
const MOST_STEPS: f64 = 65536.0;
/// From here on `exp(x²)` would overflow, and two terms of the asymptotic series are right to 2e-6.
const ERFC_SERIES_FROM: f64 = 25.0;

pub fn special(function: Special, x: &Tensor, n: &Tensor) -> Result<Tensor> {
    let (xs, ns) = (x.values::<f64>(), n.values::<f64>());
    let is_slow = match function {
        Special::Polygamma => xs.iter().any(|&x| x < -MOST_STEPS),
        Special::Zeta => ns.iter().any(|&n| n < -MOST_STEPS),
        Special::Chebyshev { .. } | Special::Hermite { .. } | Special::Laguerre | Special::Legendre => {
            ns.iter().any(|&n| n > MOST_STEPS)
        }
        _ => false,
    };
    require!(!is_slow, "an operand is beyond {MOST_STEPS}");
    let defined = |x: f64, n: f64| if x.is_nan() || n.is_nan() { f64::NAN } else { apply(function, x, n) };
    Ok(zip(x, n, defined)?.cast(x.dtype()))
}

fn apply(function: Special, x: f64, n: f64) -> f64 {
    let of_order = |zeroth: fn(f64) -> f64, first: fn(f64) -> f64| if n == 0.0 { zeroth(x) } else { first(x) };
    match function {
        Special::Airy => cephes::airy(x).0,
        Special::LogGamma => libm::lgamma(x),
        Special::NormalQuantile => cephes::ndtri(x),
        Special::ScaledErfc if x > ERFC_SERIES_FROM => (1.0 - 0.5 / (x * x)) / (x * PI.sqrt()),
        Special::ScaledErfc => libm::exp(x * x) * libm::erfc(x),
        Special::BesselJ => of_order(libm::j0, libm::j1),
        Special::BesselY => of_order(libm::y0, libm::y1),
        Special::ScaledBesselI => of_order(cephes::i0e, cephes::i1e),
        Special::ScaledBesselK => of_order(cephes::k0e, cephes::k1e),
        Special::Polygamma if n == 0.0 && x == 0.0 => -1.0 / x,
        Special::Polygamma if n == 0.0 => cephes::psi(x),
        Special::Polygamma => -libm::pow(-1.0, n) * libm::tgamma(n + 1.0) * cephes::zeta(n + 1.0, x),
        Special::LowerGamma => cephes::igam(x, n),
        Special::UpperGamma => cephes::igamc(x, n),
        Special::Zeta => cephes::zeta(x, n),
        Special::NextAfter => libm::nextafterf(x as f32, n as f32).into(),
        Special::Chebyshev { slope, offset } => {
            recurrence(n, f64::from(slope) * x + f64::from(offset), |_, last, before| 2.0 * x * last - before)
        }
        Special::Hermite { factor } => {
            recurrence(n, f64::from(factor) * x, |k, last, before| f64::from(factor) * (x * last - k * before))
        }
        Special::Laguerre => {
            recurrence(n, 1.0 - x, |k, last, before| ((2.0 * k + 1.0 - x) * last - k * before) / (k + 1.0))
        }
        Special::Legendre => recurrence(n, x, |k, last, before| ((2.0 * k + 1.0) * x * last - k * before) / (k + 1.0)),
    }
}

/// `next` gets a degree, and the polynomials of that degree and the one before.
fn recurrence(degree: f64, linear: f64, next: impl Fn(f64, f64, f64) -> f64) -> f64 {
    match degree as i32 {
        ..0 => 0.0,
        0 => 1.0,
        degree => (1..degree).fold((linear, 1.0), |(last, before), k| (next(k.into(), last, before), last)).0,
    }
}
