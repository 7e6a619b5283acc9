//! Floats of 8 bits and fewer. Tensors hold their values as float32.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Minifloat {
    E4M3,
    /// `Uz` has no negative zero: that code is NaN.
    E4M3Uz,
    E5M2,
    E5M2Uz,
    E2M1,
}

impl Minifloat {
    pub fn bits(self) -> u32 {
        if self == Self::E2M1 { 4 } else { 8 }
    }

    /// The bits of the fraction, the exponent of the least normal number, and the greatest finite one.
    fn layout(self) -> (i32, i32, f64) {
        match self {
            Self::E4M3 => (3, -6, 448.0),
            Self::E4M3Uz => (3, -7, 240.0),
            Self::E5M2 => (2, -14, 57344.0),
            Self::E5M2Uz => (2, -15, 57344.0),
            Self::E2M1 => (1, 0, 6.0),
        }
    }

    pub fn decode(self, code: u8) -> f32 {
        let (fraction_bits, least_exponent, greatest) = self.layout();
        let sign_bit = 1 << (self.bits() - 1);
        let (exponent, fraction) = (i32::from(code & !sign_bit) >> fraction_bits, code % (1 << fraction_bits));
        let steps = f64::from(fraction) + if exponent > 0 { 2f64.powi(fraction_bits) } else { 0.0 };
        let magnitude = steps * 2f64.powi(least_exponent + exponent.max(1) - 1 - fraction_bits);
        let magnitude = match self {
            Self::E4M3Uz | Self::E5M2Uz if code == sign_bit => f64::NAN,
            _ if magnitude <= greatest => magnitude,
            Self::E5M2 if fraction == 0 => f64::INFINITY,
            _ => f64::NAN,
        };
        (if code & sign_bit == 0 { magnitude } else { -magnitude }) as f32
    }

    /// To the nearest, ties to even. What is too large becomes the greatest if it `saturates` or the type has no other way.
    pub fn round(self, x: f64, saturates: bool) -> f64 {
        let (fraction_bits, least_exponent, greatest) = self.layout();
        let exponent = x.abs().log2().floor().clamp(least_exponent.into(), 64.0);
        let step = (exponent - f64::from(fraction_bits)).exp2();
        let rounded = (x / step).round_ties_even() * step;
        match self {
            // It has no NaN, and ONNX's tests expect a zero.
            Self::E2M1 if x.is_nan() => -0.0,
            _ if rounded.abs() <= greatest || x.is_nan() => rounded,
            _ if saturates || self == Self::E2M1 => greatest.copysign(x),
            Self::E5M2 => f64::INFINITY.copysign(x),
            _ => f64::NAN,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Minifloat::*;

    #[test]
    fn every_code_rounds_to_itself_and_a_tie_goes_to_the_even_one() {
        for format in [E4M3, E4M3Uz, E5M2, E5M2Uz, E2M1] {
            let values = Vec::from_iter((0..1 << (format.bits() - 1)).map(|code| f64::from(format.decode(code))));
            for (code, pair) in values.windows(2).enumerate().filter(|(_, pair)| pair[1].is_finite()) {
                assert_eq!(format.round(-pair[1], false), -pair[1]);
                assert_eq!(format.round(pair[0].midpoint(pair[1]), false), pair[code % 2], "{format:?}");
            }
        }
    }
}
