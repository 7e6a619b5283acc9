//! Rescaling by an integer multiplier and a shift.

use std::sync::Arc;

use driftscope_graph::op::{Rescale, RescaleLimit};
use driftscope_graph::{DType, Encoding, Op, ValueId};

use super::{Codes, Emitter};

/// AIMET's model of the HTP floors an accumulator to a multiple of 256.
const TRUNCATED_BITS: u32 = 8;

/// `factor ≈ multiplier / 2^shift`, with a multiplier of `bits` bits below the sign.
pub fn multiplier_and_shift(factor: f64, bits: i32) -> (i32, u8) {
    const MAX_SHIFT: i32 = 62;
    let largest = (1i64 << bits) - 1;
    if !factor.is_normal() {
        return (if factor.is_infinite() { largest as i32 } else { 0 }, 0);
    }
    let exponent = ((factor.to_bits() >> 52) & 0x7FF) as i32 - 1022;
    let (mut multiplier, mut shift) =
        ((factor / 2f64.powi(exponent) * 2f64.powi(bits)).round() as i64, bits - exponent);
    if multiplier > largest {
        (multiplier, shift) = (multiplier / 2, shift - 1);
    }
    match shift {
        ..0 => (largest as i32, 0),
        0..=MAX_SHIFT => (multiplier as i32, shift as u8),
        _ => (multiplier.unbounded_shr((shift - MAX_SHIFT) as u32) as i32, MAX_SHIFT as u8),
    }
}

impl Emitter<'_> {
    /// The codes of `out` for integers that stand for `(x - zero_point) * scale`, with a scale for each channel or one
    /// for all. The channels' axis is counted from the last.
    pub fn rescaled(
        &mut self,
        x: ValueId,
        zero_point: i32,
        scales: &[f64],
        axis_from_end: usize,
        out: &Encoding,
    ) -> ValueId {
        // TOSA allows only a 16-bit multiplier on a 48-bit accumulator, and clips to the type whatever the encoding says.
        let is_tosa = self.chip.has_tosa_rescale;
        let bits = if is_tosa && self.b[x].dtype == DType::I64 { 15 } else { 31 };
        let range = out.dtype.integer_range().filter(|_| is_tosa && out.dtype.size() * 8 == out.bits() as usize);
        let is_wide_sum = matches!(&self.b[x].op, Op::IntProduct(product) if product.accumulator_bits > 32);
        let rescale = Rescale {
            input_zero_point: zero_point,
            factors: scales.iter().map(|scale| multiplier_and_shift(scale / out.scale(), bits)).collect(),
            axis_from_end,
            output_zero_point: out.zero_point(0),
            dtype: out.dtype,
            rounds_twice: false,
            truncated_bits: if self.truncates && is_wide_sum { TRUNCATED_BITS } else { 0 },
            limit: match bits {
                _ if !is_tosa => RescaleLimit::None,
                15 => RescaleLimit::Result,
                _ => RescaleLimit::Input,
            },
            range: range.unwrap_or((out.min.into(), out.max.into())),
        };
        self.b.add(Op::Rescale(Arc::new(rescale)), &[x])
    }

    /// The codes of `out` for integers that stand for `x * scale`.
    pub fn finished(&mut self, x: ValueId, scale: f64, out: &Encoding) -> ValueId {
        let codes = self.rescaled(x, 0, &[scale], 0, out);
        if self.chip.merges_rescales && self.b[x].dtype == DType::I32 {
            self.unrounded.insert(codes, (x, scale));
        }
        codes
    }

    pub fn requantized(&mut self, codes: &Codes, out: &Encoding) -> ValueId {
        if *codes.encoding == *out {
            codes.value
        } else {
            self.rescaled(codes.value, codes.encoding.zero_point(0), &[codes.scale()], 0, out)
        }
    }

    /// Int32 multiples of `scale`, with no zero point.
    pub fn at_scale(&mut self, codes: &Codes, scale: f64) -> ValueId {
        match self.unrounded.get(&self.b.graph().skip_identities(codes.value)) {
            Some(&(result, own)) if (own / scale - 1.0).abs() < 1e-6 => result,
            _ => self.requantized(codes, &int32(scale)),
        }
    }

    /// The codes less their zero point, in the type that the target does its sums and products in.
    pub fn centred(&mut self, codes: &Codes) -> ValueId {
        let steps = self.at_scale(codes, codes.scale());
        if self.chip.widens_products && codes.encoding.bits() > 8 { self.b.cast(steps, DType::I64) } else { steps }
    }
}

pub fn int32(scale: f64) -> Encoding {
    Encoding::per_tensor(DType::I32, (i32::MIN, i32::MAX), scale, 0)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::default() })]

        #[test]
        fn a_multiplier_is_normalised_and_within_half_a_unit(power in -30.0..14.0, bits in prop::sample::select(vec![15, 31])) {
            let factor = 2f64.powf(power);
            let (multiplier, shift) = super::multiplier_and_shift(factor, bits);
            prop_assert_eq!(multiplier.ilog2() as i32, bits - 1);
            prop_assert!((f64::from(multiplier) - factor * 2f64.powi(shift.into())).abs() <= 0.5);
        }
    }
}
