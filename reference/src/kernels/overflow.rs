//! Finds the integers that an operator could not hold.

use driftscope_graph::op::{Binary, Reduce, Rescale, RescaleLimit};
use driftscope_graph::{DType, Op, Tensor};

use crate::error::Result;
use crate::simd;

/// Integers that did not fit their type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overflow {
    pub count: usize,
    /// The greatest magnitude among them.
    pub magnitude: f64,
    pub bits: u32,
}

impl Overflow {
    pub(crate) fn merge(&mut self, other: Self) {
        (self.count, self.magnitude) = (self.count.max(other.count), self.magnitude.max(other.magnitude));
    }

    /// Those of `values` that need more than `bits` bits, sign included.
    pub(super) fn among(values: impl Iterator<Item = f64>, bits: u32) -> Option<Self> {
        Self::beyond(values.map(|value| (value, bits)))
    }

    fn beyond(values: impl Iterator<Item = (f64, u32)>) -> Option<Self> {
        let is_outside = |&(value, bits): &(f64, u32)| {
            let limit = (1u64 << bits) as f64 / 2.0;
            value.is_finite() && !(-limit..limit).contains(&value)
        };
        values
            .filter(is_outside)
            .map(|(value, bits)| Self { count: 1, magnitude: value.abs(), bits })
            .reduce(|all, one| Self { count: all.count + 1, ..if one.magnitude > all.magnitude { one } else { all } })
    }
}

/// No element's magnitude is above this.
pub(super) fn bound(x: &Tensor) -> f64 {
    match x.dtype() {
        DType::I32 => simd!(x.bits::<i32>().iter().fold(0, |bits, value| bits | value.unsigned_abs())).into(),
        DType::I64 => simd!(x.bits::<i64>().iter().fold(0, |bits, value| bits | value.unsigned_abs())) as f64,
        dtype => 2f64.powi(8 * dtype.size() as i32),
    }
}

/// For operands that the operator has accepted. A bound rules most out before anything is computed again.
pub fn of(op: &Op, operands: &[Tensor]) -> Result<Option<Overflow>> {
    let is_int32 = operands.first().is_some_and(|x| x.dtype() == DType::I32);
    let largest = match (op, operands) {
        (Op::Rescale(rescale), [codes]) => return Ok(of_rescale(rescale, codes)),
        (Op::Cast(DType::I32), [x]) if x.dtype() == DType::I64 => {
            return Ok(Overflow::among(x.bits::<i64>().iter().map(|&value| value as f64), 32));
        }
        (Op::Binary(Binary::Add | Binary::Sub), [a, b]) if is_int32 => bound(a) + bound(b),
        (Op::Binary(Binary::Mul), [a, b]) if is_int32 => bound(a) * bound(b),
        (Op::Reduce { kind: Reduce::Sum, axes, .. }, [x]) if is_int32 => {
            bound(x) * axes.iter().map(|&axis| x.shape()[axis] as f64).product::<f64>()
        }
        _ => 0.0,
    };
    if largest <= i32::MAX.into() {
        return Ok(None);
    }
    let wide: Vec<Tensor> = operands.iter().map(|operand| operand.cast(DType::I64)).collect();
    Ok(Overflow::among(super::result(op, &wide)?.values::<f64>().iter().copied(), 32))
}

fn of_rescale(rescale: &Rescale, codes: &Tensor) -> Option<Overflow> {
    let limited = |centred: f64, (multiplier, shift): (i32, u8)| match rescale.limit {
        RescaleLimit::Input => (centred, u32::from(shift)),
        _ => (centred * f64::from(multiplier) / 2f64.powi(shift.into()), 32),
    };
    let zero_point = f64::from(rescale.input_zero_point);
    let largest = (rescale.limit != RescaleLimit::None).then(|| bound(codes) + zero_point.abs())?;
    Overflow::beyond(rescale.factors.iter().map(|&factor| limited(largest, factor)))?;
    let inner: usize = codes.shape().iter().rev().take(rescale.axis_from_end).product();
    let factor = |at: usize| rescale.factors[at / inner % rescale.factors.len()];
    Overflow::beyond(codes.values::<f64>().iter().enumerate().map(|(at, code)| limited(code - zero_point, factor(at))))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::compute;

    fn overflow(op: &Op, operands: &[Vec<i32>]) -> Option<(usize, f64, u32)> {
        let operands: Vec<Tensor> = operands.iter().cloned().map(Tensor::vector).collect();
        compute(op, &operands).unwrap().1.map(|found| (found.count, found.magnitude, found.bits))
    }

    #[test]
    fn only_sums_that_wrap_are_reported() {
        let add = Op::Binary(Binary::Add);
        assert_eq!(overflow(&add, &[vec![i32::MAX, i32::MIN], vec![-1, 0]]), None);
        assert_eq!(overflow(&add, &[vec![i32::MAX, 5], vec![1, 1]]), Some((1, 2f64.powi(31), 32)));
    }

    #[test]
    fn a_rescale_takes_as_many_bits_as_its_shift() {
        let rescale = Op::Rescale(Arc::new(Rescale {
            input_zero_point: 0,
            factors: vec![(1 << 30, 10)],
            axis_from_end: 0,
            output_zero_point: 0,
            dtype: DType::I8,
            range: (-128, 127),
            rounds_twice: false,
            truncated_bits: 0,
            limit: RescaleLimit::Input,
        }));
        assert_eq!(overflow(&rescale, &[vec![-512, 511]]), None);
        assert_eq!(overflow(&rescale, &[vec![-513, 512, 3]]), Some((2, 513.0, 10)));
    }
}
