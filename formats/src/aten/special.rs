//! `torch.special`, and its members that `torch` has too.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use driftscope_graph::op::Compare::{Equal, Less};
use driftscope_graph::op::{Reduce, Special, Unary};
use driftscope_graph::{DType, Op};

use super::Formula;
use super::call::Call;
use crate::error::Result;
use crate::term::{Operand, Term, Terms};

fn plain(name: &str) -> &str {
    name.trim_start_matches("special_")
}

/// The functions of one argument, each with its order.
fn unary(name: &str) -> Option<(Special, f64)> {
    Some(match plain(name) {
        "airy_ai" => (Special::Airy, 0.0),
        "lgamma" | "gammaln" => (Special::LogGamma, 0.0),
        "digamma" | "psi" => (Special::Polygamma, 0.0),
        "ndtri" => (Special::NormalQuantile, 0.0),
        "erfcx" => (Special::ScaledErfc, 0.0),
        "bessel_j0" => (Special::BesselJ, 0.0),
        "bessel_j1" => (Special::BesselJ, 1.0),
        "bessel_y0" => (Special::BesselY, 0.0),
        "bessel_y1" => (Special::BesselY, 1.0),
        "i0e" => (Special::ScaledBesselI, 0.0),
        "i1e" => (Special::ScaledBesselI, 1.0),
        "scaled_modified_bessel_k0" => (Special::ScaledBesselK, 0.0),
        "scaled_modified_bessel_k1" => (Special::ScaledBesselK, 1.0),
        _ => return None,
    })
}

fn binary(name: &str) -> Option<Special> {
    Some(match plain(name) {
        "igamma" | "gammainc" => Special::LowerGamma,
        "igammac" | "gammaincc" => Special::UpperGamma,
        "zeta" => Special::Zeta,
        "chebyshev_polynomial_t" | "shifted_chebyshev_polynomial_t" => Special::Chebyshev { slope: 1, offset: 0 },
        "chebyshev_polynomial_u" | "shifted_chebyshev_polynomial_u" => Special::Chebyshev { slope: 2, offset: 0 },
        "chebyshev_polynomial_v" | "shifted_chebyshev_polynomial_v" => Special::Chebyshev { slope: 2, offset: -1 },
        "chebyshev_polynomial_w" | "shifted_chebyshev_polynomial_w" => Special::Chebyshev { slope: 2, offset: 1 },
        "hermite_polynomial_h" => Special::Hermite { factor: 2 },
        "hermite_polynomial_he" => Special::Hermite { factor: 1 },
        "laguerre_polynomial_l" => Special::Laguerre,
        "legendre_polynomial_p" => Special::Legendre,
        _ => return None,
    })
}

pub fn formula(name: &str) -> Option<Formula> {
    Some(match plain(name) {
        _ if unary(name).is_some() => |t, c| {
            let (function, order) = unary(c.name()).unwrap_or((Special::Airy, 0.0));
            Ok(special(function, input(t, c)?, order))
        },
        _ if binary(name).is_some() => |t, c| {
            let [x, n] = c.terms(t, DType::F64)?;
            let x = if c.name().contains("shifted") { 2.0 * x - 1.0 } else { x };
            Ok(special(binary(c.name()).unwrap_or(Special::Zeta), x, n))
        },
        "i0" | "i1" | "modified_bessel_i0" | "modified_bessel_i1" => {
            |t, c| input(t, c).map(|x| special(Special::ScaledBesselI, x, order(c)) * x.abs().exp())
        }
        "modified_bessel_k0" | "modified_bessel_k1" => {
            |t, c| input(t, c).map(|x| special(Special::ScaledBesselK, x, order(c)) / x.exp())
        }
        "polygamma" => |t, c| c.terms(t, DType::F64).map(|[n, x]| special(Special::Polygamma, x, n)),
        "mvlgamma" | "multigammaln" => |t, c| {
            let (x, count) = (input(t, c)?, c.count("p", 1)?);
            let shifted = x.unsqueeze(x.rank()?)? - t.indices(count.into(), 0).cast(DType::F64) / 2.0;
            let total = special(Special::LogGamma, shifted, 0.0).over(Reduce::Sum, &[x.rank()?]);
            Ok(total + (count * (count - 1)) as f64 / 4.0 * PI.ln())
        },
        "nextafter" => |t, c| {
            supported!(c.dtype() == DType::F32, "it is supported on float32 alone");
            c.terms(t, DType::F32).map(|[x, towards]| special(Special::NextAfter, x, towards))
        },
        "erfinv" => |t, c| input(t, c).map(|x| special(Special::NormalQuantile, (x + 1.0) / 2.0, 0.0) * FRAC_1_SQRT_2),
        "ndtr" => |t, c| input(t, c).map(|x| (x * -FRAC_1_SQRT_2).map(Unary::Erfc) / 2.0),
        "log_ndtr" => |t, c| {
            let z = input(t, c)? * FRAC_1_SQRT_2;
            let tail = (special(Special::ScaledErfc, -z, 0.0) / 2.0).ln() - z * z;
            Ok((z.map(Unary::Erfc) / -2.0).map(Unary::Log1p).unless(z.is(Less, -1.0), tail))
        },
        "entr" => |t, c| {
            input(t, c).map(|x| (-x * x.ln()).unless(x.is(Equal, 0.0), 0.0).unless(x.is(Less, 0.0), f64::NEG_INFINITY))
        },
        "sinc" => |t, c| input(t, c).map(|x| sine_ratio(x * PI)),
        "spherical_bessel_j0" => |t, c| input(t, c).map(sine_ratio),
        _ => return None,
    })
}

fn input<'t>(t: &'t Terms, c: &Call) -> Result<Term<'t>> {
    c.terms(t, DType::F64).map(|[x]| x)
}

fn order(c: &Call) -> f64 {
    c.name().ends_with('1').into()
}

fn special<'t>(function: Special, x: Term<'t>, n: impl Operand) -> Term<'t> {
    let n = n.like(x);
    x.then(|b, x| b.add(Op::Special(function), &[x, n]))
}

fn sine_ratio(x: Term) -> Term {
    (x.map(Unary::Sin) / x).unless(x.is(Equal, 0.0), 1.0)
}
