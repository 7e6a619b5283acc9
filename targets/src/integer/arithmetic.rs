//! Element-wise operators, reductions and norms on codes.

use driftscope_graph::op::{Binary, Compare, NORM_FRACTION_BITS, Norm, PoolKind, Reduce, Unary};
use driftscope_graph::{DType, Encoding, Op, ValueId};

use super::fixed_point::int32;
use super::{Codes, Emitter};

/// The fraction bits of a quotient.
const QUOTIENT_BITS: i32 = 24;
/// A result that is rounded twice is first made this many times finer.
const FINER: f64 = 256.0;

impl Emitter<'_> {
    pub fn elementwise(&mut self, op: &Op, operands: &[ValueId], out: &Encoding) -> Option<ValueId> {
        let reals = operands.iter().filter(|&&operand| self.b[operand].dtype.is_float());
        let codes_of = |(at, &real): (usize, &ValueId)| match (op, at) {
            // A norm's bias may be an int32.
            (Op::Norm(_), 2) => Codes::behind(self.b, real).filter(|codes| codes.encoding.is_per_tensor()),
            _ => Codes::per_tensor(self.b, real),
        };
        let codes: Vec<Codes> = reals.enumerate().map(codes_of).collect::<Option<_>>()?;
        // Arithmetic on operands of mixed types is left as it is, for the executor to refuse by name.
        if matches!(op, Op::Binary(_) | Op::Norm(_)) && codes.len() != operands.len() {
            return None;
        }
        let (x, runs_whole) = (codes.first()?, (self.chip.runs_whole)(op));
        Some(match op {
            &Op::Binary(op @ (Binary::Add | Binary::Sub)) => {
                // Twice the larger scale leaves room for the sum, and the shift keeps the smaller operand's detail.
                let shift = if codes.iter().all(|each| each.encoding.bits() <= 8) { 20 } else { 12 };
                let scale = 2.0 * x.scale().max(codes[1].scale()) / f64::from(1 << shift);
                let (left, right) = (self.at_scale(x, scale), self.at_scale(&codes[1], scale));
                let result = self.b.binary(op, left, right);
                self.finished(result, scale, out)
            }
            Op::Binary(Binary::Mul) => {
                let (left, right) = (self.centred(x), self.centred(&codes[1]));
                let dtype = if self.b[left].dtype == self.b[right].dtype { self.b[left].dtype } else { DType::I64 };
                let (left, right) = (self.b.cast(left, dtype), self.b.cast(right, dtype));
                let product = self.b.binary(Binary::Mul, left, right);
                self.finished(product, x.scale() * codes[1].scale(), out)
            }
            &Op::Binary(op @ (Binary::Max | Binary::Min)) if self.chip.compares_finely => {
                let scale = x.scale().min(codes[1].scale());
                let (left, right) = (self.at_scale(x, scale), self.at_scale(&codes[1], scale));
                let result = self.b.binary(op, left, right);
                self.finished(result, scale, out)
            }
            Op::Binary(Binary::Div) if runs_whole => {
                let (left, right) = (self.centred(x), self.centred(&codes[1]));
                self.quotient(left, right, x.scale() / codes[1].scale(), out)
            }
            Op::Unary(Unary::Neg | Unary::Abs)
            | Op::Reduce { kind: Reduce::Sum, .. }
            | Op::Scan { kind: Reduce::Sum, .. } => {
                let steps = self.centred(x);
                let result = self.b.add(op.clone(), &[steps]);
                self.finished(result, x.scale(), out)
            }
            Op::Reduce { kind: Reduce::Mean, axes, keep } => {
                let count = axes.iter().map(|&axis| self.b[operands[0]].size(axis)).product::<Option<usize>>()?;
                let steps = self.centred(x);
                let total = self.b.reduce(Reduce::Sum, steps, axes, *keep);
                self.finished(total, x.scale() / count as f64, out)
            }
            Op::Pool(pool)
                if pool.kind != PoolKind::Max
                    && self.chip.pools_around_zero_point
                    && *x.encoding == *out
                    && !pool.counts_padding() =>
            {
                // The pivot decides how ties round.
                let zero = f64::from(out.zero_point(0));
                let pivot = ((zero / out.scale()).round_ties_even() + zero).clamp(out.min.into(), out.max.into());
                let codes = self.b.cast(x.value, DType::I32);
                let steps = self.b.with_scalar(Binary::Sub, codes, pivot);
                let means = self.b.add(op.clone(), &[steps]);
                let codes = self.b.with_scalar(Binary::Add, means, pivot);
                self.b.cast(codes, out.dtype)
            }
            Op::Pool(pool) if pool.kind != PoolKind::Max => {
                let scale = if *x.encoding == *out { x.scale() } else { x.scale() / FINER };
                let steps = self.at_scale(x, scale);
                let means = self.b.add(op.clone(), &[steps]);
                self.finished(means, scale, out)
            }
            Op::Pool(_) | Op::Reduce { kind: Reduce::Max | Reduce::Min, .. } => {
                let value = self.b.add(op.clone(), &[x.value]);
                self.requantized(&Codes { value, encoding: x.encoding.clone() }, out)
            }
            Op::Resize(_) => {
                let steps = self.at_scale(x, x.scale() / FINER);
                let resized = self.b.add(op.clone(), &[steps, operands[1]]);
                self.finished(resized, x.scale() / FINER, out)
            }
            _ if op.only_moves_data() || matches!(op, Op::Binary(Binary::Max | Binary::Min)) => {
                let (mut inputs, mut codes) = (operands.to_vec(), codes.iter());
                for input in &mut inputs {
                    if self.b[*input].dtype.is_float() {
                        *input = self.requantized(codes.next()?, out);
                    }
                }
                self.b.add(op.clone(), &inputs)
            }
            &Op::Unary(function) => self.tabulated(function, x, out)?,
            &Op::Softmax { axis, .. } if runs_whole => self.softmax(x, axis, out),
            &Op::Norm(norm) if runs_whole => self.norm(norm, x, &codes[1..], out),
            _ => return None,
        })
    }

    /// `left / right * scale`. A zero divisor counts as the least step of a quotient's fraction, so the result saturates.
    fn quotient(&mut self, left: ValueId, right: ValueId, scale: f64, out: &Encoding) -> ValueId {
        let b = &mut *self.b;
        let (left, right) = (b.cast(left, DType::I64), b.cast(right, DType::I64));
        let (shifted, by_zero) =
            (b.with_scalar(Binary::Mul, left, 2f64.powi(QUOTIENT_BITS)), b.compare_scalar(Compare::Equal, right, 0.0));
        let (one, huge) = (b.scalar(DType::I64, 1.0), b.with_scalar(Binary::Mul, left, 2f64.powi(38)));
        let (dividend, divisor) = (b.select(by_zero, huge, shifted), b.select(by_zero, one, right));
        let quotient = b.binary(Binary::Div, dividend, divisor);
        self.finished(quotient, scale / 2f64.powi(QUOTIENT_BITS), out)
    }

    /// The exponentials come from a table over each code's distance below its row's greatest.
    fn softmax(&mut self, x: &Codes, axis: usize, out: &Encoding) -> ValueId {
        let steps = self.at_scale(x, x.scale());
        let peak = self.b.reduce(Reduce::Max, steps, &[axis], true);
        let value = self.b.binary(Binary::Sub, steps, peak);
        let distances = Encoding::per_tensor(DType::I32, (x.encoding.min - x.encoding.max, 0), x.scale(), 0);
        let powers = self.direct_table(
            Unary::Exp,
            &Codes { value, encoding: distances.into() },
            &int32(2f64.powi(-QUOTIENT_BITS)),
        );
        let powers = self.b.cast(powers, DType::I64);
        let (shifted, total) = (
            self.b.with_scalar(Binary::Mul, powers, 2f64.powi(QUOTIENT_BITS)),
            self.b.reduce(Reduce::Sum, powers, &[axis], true),
        );
        let shares = self.b.binary(Binary::Div, shifted, total);
        self.finished(shares, 2f64.powi(-QUOTIENT_BITS), out)
    }

    fn norm(&mut self, norm: Norm, x: &Codes, affine: &[Codes], out: &Encoding) -> ValueId {
        let steps = self.at_scale(x, x.scale());
        let mut result = self.b.add(Op::IntNorm(Norm { epsilon: norm.epsilon / x.scale().powi(2), ..norm }), &[steps]);
        let mut scale = 2f64.powi(-(NORM_FRACTION_BITS as i32));
        if let Some(weight) = affine.first() {
            let steps = self.centred(weight);
            let steps = self.b.cast(steps, DType::I64);
            (result, scale) = (self.b.binary(Binary::Mul, result, steps), scale * weight.scale());
        }
        if let Some(bias) = affine.get(1) {
            let fine = out.scale() / FINER;
            let (scaled, bias) = (self.finished(result, scale, &int32(fine)), self.at_scale(bias, fine));
            let (scaled, bias) = (self.b.cast(scaled, DType::I64), self.b.cast(bias, DType::I64));
            (result, scale) = (self.b.binary(Binary::Add, scaled, bias), fine);
        }
        self.finished(result, scale, out)
    }
}
