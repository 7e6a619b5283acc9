//! Integer operators as LiteRT's reference kernels compute them. They do not all round alike: some take a ratio of
//! scales in float32 and some in float64, and most round a product twice.

mod functions;
mod layers;

use std::sync::Arc;

use driftscope_graph::op::{Binary, Compare, Reduce, Rescale, RescaleLimit, SoftmaxKind, Unary};
use driftscope_graph::{DType, Encoding, Op, ValueId};
use driftscope_reference::fixed::{scaled, split};

use super::fixed_point::int32;
use super::{Codes, Emitter};

/// A multiplier, and the power of two that follows it.
type Factor = (i32, i32);

fn single(value: f64) -> f64 {
    f64::from(value as f32)
}

impl Emitter<'_> {
    /// As [`Self::quantized`], for the operators that LiteRT has a kernel of its own for.
    pub(super) fn as_litert(&mut self, real: ValueId, out: &Encoding) -> Option<ValueId> {
        if let Some(x) = Codes::per_tensor(self.b, real) {
            return Some(self.times(&x, x.scale() / out.scale(), out));
        }
        let (op, operands) = (self.b[real].op.clone(), self.b[real].inputs.clone());
        let codes = |at: usize| Codes::per_tensor(self.b, *operands.get(at)?);
        let (x, other) = (codes(0), codes(1));
        match op {
            Op::Permute(_) | Op::Reshape if x.is_none() => {
                let codes = self.quantized(operands[0], out)?;
                Some(self.b.add(op, &[&[codes], &operands[1..]].concat()))
            }
            Op::Unary(Unary::Clamp { min, max }) => {
                let codes = match x {
                    Some(x) => self.times(&x, single(x.scale() / out.scale()), out),
                    None => self.quantized(self.b.graph().skip_identities(operands[0]), out)?,
                };
                let code = |bound: f64| single(bound / out.scale()).round() + f64::from(out.zero_point(0));
                Some(self.clamped(codes, [code(min), code(max)], out))
            }
            Op::Unary(Unary::Pow(2.0)) if x.is_none() => self.squared_difference(operands[0], out),
            Op::Unary(function) => self.looked_up(function, &x?, out),
            Op::Binary(op @ (Binary::Add | Binary::Sub)) => {
                let shift = if out.bits() > 8 { 15 } else { 20 };
                let (result, scale) = self.aligned(op, &x?, &other?, shift);
                Some(self.by_factors(result, 0, &[split(scale / out.scale())], 0, out))
            }
            Op::Binary(Binary::Mul) => Some(self.multiplied(&x?, &other?, out)),
            Op::Where => self.prelu(&operands, out),
            Op::Binary(Binary::Div) => Some(self.divided(&x?, &other?, out)),
            Op::Reduce { kind: kind @ (Reduce::Mean | Reduce::Sum), axes, keep } => {
                self.reduced(kind, &axes, keep, &x?, out)
            }
            Op::Softmax { axis, kind: SoftmaxKind::Plain } if self.b[real].rank() == Some(axis + 1) => {
                self.shares(operands[0], axis, out)
            }
            Op::Concat { .. } => {
                let parts = operands.iter().map(|&part| Codes::per_tensor(self.b, part)).collect::<Option<Vec<_>>>()?;
                let parts = Vec::from_iter(parts.iter().map(|part| self.joinable(part, out)));
                Some(self.b.add(op, &parts))
            }
            Op::Linear | Op::Conv(_) | Op::MatMul => self.layer(&op, &operands, out),
            Op::Pool(pool) => self.pooled(pool, &x?, out),
            Op::Resize(resize) => self.resized(&resize, &x?, operands[1], out),
            Op::Input => {
                let wide = self.b.cast(real, DType::F64);
                let steps = self.b.with_scalar(Binary::Div, wide, out.scale());
                let steps = self.b.cast(steps, DType::F32);
                Some(self.rounded_away(steps, out.zero_point(0), out))
            }
            _ => None,
        }
    }

    /// Both operands are first rounded to 256ths, but 16-bit codes are ordered as they are.
    pub(super) fn compared(&mut self, op: Compare, operands: &[ValueId]) -> Option<ValueId> {
        let [left, right] =
            [Codes::per_tensor(self.b, operands[0])?, Codes::per_tensor(self.b, operands[1])?].map(|x| {
                if x.encoding.bits() > 8 && !matches!(op, Compare::Equal | Compare::NotEqual) {
                    return x.value;
                }
                let steps = self.centred(&x);
                let fine = self.b.with_scalar(Binary::Mul, steps, 256.0);
                self.by_factors(fine, 0, &[split(x.scale())], 0, &int32(1.0))
            });
        Some(self.b.compare(op, left, right))
    }

    /// Codes for a real number of steps from `zero_point`.
    fn rounded_away(&mut self, steps: ValueId, zero_point: i32, out: &Encoding) -> ValueId {
        let wide = self.b.cast(steps, DType::F64);
        let whole = self.b.unary(Unary::RoundAway, wide);
        let unit = Encoding::per_tensor(out.dtype, (out.min, out.max), 1.0, zero_point);
        self.b.add(Op::Quantize(unit.into()), &[whole])
    }

    /// A 64-bit sum keeps 16 bits of its multiplier, and is rounded once.
    fn by_factors(
        &mut self,
        x: ValueId,
        zero_point: i32,
        factors: &[Factor],
        axis_from_end: usize,
        out: &Encoding,
    ) -> ValueId {
        let is_wide = self.b[x].dtype == DType::I64;
        let factor = |&(multiplier, power): &Factor| match is_wide {
            true => ((((i64::from(multiplier) + (1 << 15)) >> 16) as i32).min(0x7FFF), (15 - power).clamp(0, 62) as u8),
            false => (multiplier, (31 - power).clamp(0, 62) as u8),
        };
        let rescale = Rescale {
            input_zero_point: zero_point,
            factors: factors.iter().map(factor).collect(),
            axis_from_end,
            output_zero_point: out.zero_point(0),
            dtype: out.dtype,
            range: (out.min.into(), out.max.into()),
            rounds_twice: !is_wide,
            truncated_bits: 0,
            limit: RescaleLimit::None,
        };
        self.b.add(Op::Rescale(Arc::new(rescale)), &[x])
    }

    fn times(&mut self, x: &Codes, factor: f64, out: &Encoding) -> ValueId {
        if *x.encoding == *out && factor == 1.0 {
            return x.value;
        }
        self.by_factors(x.value, x.encoding.zero_point(0), &[split(factor)], 0, out)
    }

    /// A sum or a difference, and its scale: twice the larger operand's, made finer by `shift` bits.
    fn aligned(&mut self, op: Binary, left: &Codes, right: &Codes, shift: i32) -> (ValueId, f64) {
        let twice = 2.0 * left.scale().max(right.scale());
        let [left, right] = [left, right].map(|x| {
            let factor = split(x.scale() / twice);
            self.by_steps(x, &int32(1.0), |steps| scaled(steps << shift, factor))
        });
        (self.b.binary(op, left, right), twice / 2f64.powi(shift))
    }

    fn multiplied(&mut self, left: &Codes, right: &Codes, out: &Encoding) -> ValueId {
        let factor = single(single(left.scale() * right.scale()) / out.scale());
        let (left, right) = (self.centred(left), self.centred(right));
        let product = self.b.binary(Binary::Mul, left, right);
        self.by_factors(product, 0, &[split(factor)], 0, out)
    }

    fn reduced(&mut self, kind: Reduce, axes: &[usize], keep: bool, x: &Codes, out: &Encoding) -> Option<ValueId> {
        let count = axes.iter().map(|&axis| self.b[x.value].size(axis)).product::<Option<usize>>()?.max(1) as i64;
        let (steps, ratio) = (self.centred(x), x.scale() / out.scale());
        let total = self.b.reduce(Reduce::Sum, steps, axes, keep);
        // The reference kernel is wrong here, so this is the optimized one.
        if kind == Reduce::Sum && out.dtype != DType::U8 {
            let (total, offset) = (self.b.cast(total, DType::F32), f64::from(x.encoding.zero_point(0)));
            let raw = self.b.with_scalar(Binary::Add, total, offset * count as f64);
            let product = self.b.with_scalar(Binary::Mul, raw, ratio);
            let steps = self.b.with_scalar(Binary::Sub, product, single(offset * single(ratio)) * count as f64);
            return Some(self.rounded_away(steps, out.zero_point(0), out));
        }
        let ((multiplier, power), count) = (split(ratio), if kind == Reduce::Mean { count } else { 1 });
        let shift = (count.ilog2() as i32).min(32).min(31 + power);
        Some(self.by_factors(total, 0, &[(((i64::from(multiplier) << shift) / count) as i32, power - shift)], 0, out))
    }

    fn squared_difference(&mut self, gap: ValueId, out: &Encoding) -> Option<ValueId> {
        let (Op::Binary(Binary::Sub), &[left, right]) = (&self.b[gap].op, &self.b[gap].inputs[..]) else { return None };
        let (left, right) = (Codes::per_tensor(self.b, left)?, Codes::per_tensor(self.b, right)?);
        let (gap, scale) = self.aligned(Binary::Sub, &left, &right, if out.bits() > 8 { 0 } else { 7 });
        let square = self.b.binary(Binary::Mul, gap, gap);
        Some(self.by_factors(square, 0, &[split(scale * scale / out.scale())], 0, out))
    }

    /// For the operands of a choice between `x` and a multiple of it.
    fn prelu(&mut self, operands: &[ValueId], out: &Encoding) -> Option<ValueId> {
        let (test, sloped) = (&self.b[operands[0]], &self.b[operands[2]]);
        let is_sign = matches!(test.op, Op::Compare(Compare::Greater)) && self.b[test.inputs[1]].scalar() == Some(0.0);
        (is_sign && test.inputs[0] == operands[1] && matches!(sloped.op, Op::Binary(Binary::Mul))).then_some(())?;
        let (x, factors) = (Codes::per_tensor(self.b, operands[1])?, sloped.inputs.clone());
        let (left, right) = (Codes::per_tensor(self.b, factors[0])?, Codes::per_tensor(self.b, factors[1])?);
        let (above, below) =
            (self.times(&x, single(x.scale() / out.scale()), out), self.multiplied(&left, &right, out));
        let is_above = self.b.compare_scalar(Compare::GreaterEqual, x.value, x.encoding.zero_point(0).into());
        Some(self.b.select(is_above, above, below))
    }
}
