//! LiteRT's functions of one element, worked out for every code, and its softmax.

use std::ops::RangeInclusive;

use driftscope_graph::op::{Binary, Reduce, Table, Unary};
use driftscope_graph::{DType, Encoding, Op, Tensor, ValueId};
use driftscope_reference::fixed::{self, EXPONENT_BITS, interpolated, scaled, shifted, split};

use super::single;
use crate::integer::fixed_point::int32;
use crate::integer::{Codes, Emitter};

/// From a code's distance to its zero point, to that of the result.
type Steps = Box<dyn Fn(i32) -> i32>;

fn in_float(function: Unary, out: &Encoding) -> Option<Box<dyn Fn(f32) -> f32>> {
    let (least, greatest) = (out.range(0).0 as f32, out.range(0).1 as f32);
    Some(match function {
        Unary::Sigmoid => Box::new(|x| 1.0 / (1.0 + libm::expf(-x))),
        Unary::Tanh => Box::new(libm::tanhf),
        Unary::Exp => Box::new(libm::expf),
        Unary::Log => Box::new(move |x| if x > 0.0 { libm::logf(x) } else { least }),
        Unary::Rsqrt => Box::new(move |x| if x > 0.0 { 1.0 / x.sqrt() } else { greatest }),
        Unary::Elu { alpha: 1.0, scale: 1.0, input_scale: 1.0 } => {
            Box::new(|x| if x < 0.0 { libm::expm1f(x) } else { x })
        }
        Unary::Gelu => Box::new(|x| 0.5 * x * libm::erfcf(x * -std::f32::consts::FRAC_1_SQRT_2)),
        Unary::GeluTanh => {
            let factor = (2.0 / std::f64::consts::PI).sqrt() as f32;
            Box::new(move |x| 0.5 * x * (1.0 + libm::tanhf(factor * (x + 0.044715 * libm::powf(x, 3.0)))))
        }
        _ => return None,
    })
}

/// 513 points of `function` over the int16 codes of `from`, each moved by half the error halfway to the next.
fn points(from: (f64, i32), out_scale: f64, function: &dyn Fn(f64) -> f64, rounded: fn(f64) -> f64) -> Vec<i32> {
    let ends = |scale: f64, zero: i32| [-32768, 32767].map(|code| rounded(scale * f64::from(code - zero)));
    let ([first, last], [low, high]) = (ends(from.0, from.1), ends(out_scale, 0));
    let (step, factor) = (rounded(last - first) / 512.0, rounded(65536.0 / rounded(high - low)));
    let (at, steps) =
        (|index: i32| rounded(first + rounded(f64::from(index) * step)), |x: f64| rounded(function(x) * factor));
    let point = |index: i32| {
        let own = steps(at(index)).round();
        let error =
            (rounded(steps(at(index + 1)) + own) / 2.0).round() - steps(rounded(at(index) + step / 2.0)).round();
        own - (error / 2.0).round()
    };
    (0..512).map(point).chain([steps(last).round()]).map(|code| code.clamp(-32768.0, 32767.0) as i32).collect()
}

/// The 16-bit sigmoid and tanh, which share a table of the sigmoid at each 24th.
fn wide_sigmoid(is_tanh: bool, scale: f64) -> Steps {
    let exact = |index: f64| 65536.0 / (1.0 + libm::exp(-index / 24.0));
    let entry = |at: f64| (exact(at) + (exact(at + 0.5) - (exact(at) + exact(at + 1.0)) / 2.0) / 2.0).round() as i32;
    let table = Vec::from_iter((0..255).map(|index| entry(index.into())).chain([65535]));
    let (mut multiplier, mut shift) = (scale * 4096.0 * 3.0, 0);
    while multiplier <= 32767.0 / 2.0 && shift <= 30 {
        (multiplier, shift) = (multiplier * 2.0, shift + 1);
    }
    Box::new(move |code| {
        let (x, bits) =
            ((i64::from(code) * multiplier as i64 + (1 << shift >> 1)) >> shift, if is_tanh { 8 } else { 9 });
        let (index, fraction) = (x.unsigned_abs() as usize >> bits, (x.abs() & ((1 << bits) - 1)) as i32);
        let fine = match table.get(index..index + 2) {
            Some(&[own, next]) => (own << bits) + fraction * (next - own),
            _ if is_tanh => 0xFFFF << 8,
            _ => 0x7FFF << 10,
        };
        match (is_tanh, x >= 0) {
            (true, true) => (fine - (1 << 23) + 128) >> 8,
            (true, false) => ((1 << 23) - fine + 127) >> 8,
            (false, true) => (fine + 512) >> 10,
            (false, false) => ((1 << 25) - fine + 511) >> 10,
        }
    })
}

/// In int16 throughout: the input times a gate that runs from 0 at -3 to 1 at 3.
fn hard_swish(scale: f64, out_scale: f64) -> Steps {
    let narrow = |factor: f64| {
        let (multiplier, power) = split(single(factor));
        ((multiplier.saturating_add(1 << 15) >> 16), power)
    };
    let (output, gate) = (narrow(scale / 128.0 / out_scale), narrow(scale / 128.0 / (3.0 / 32768.0)));
    let product = |a: i32, b: i32| (a * b + (1 << 14)) >> 15;
    let saturated = |x: i32, power: i32| shifted(x, power).clamp(-32768, 32767);
    Box::new(move |steps| {
        let share = product(saturated(steps << 7, (gate.1 - 1).max(0)), gate.0);
        let share = (saturated(share, gate.1.min(1)) + (1 << 15)) >> 1;
        shifted(share * product(steps << 7, output.0) / (1 << 15), output.1)
    })
}

fn steps_of(function: Unary, x: &Encoding, out: &Encoding) -> Option<Steps> {
    let (scale, out_scale, is_wide) = (x.scale(), out.scale(), x.bits() > 8);
    let ratio = split(single(scale / out_scale));
    Some(match function {
        Unary::Abs => Box::new(move |steps| scaled(steps.abs(), ratio)),
        Unary::LeakyRelu(slope) => {
            let below = split(single(single(scale * slope) / out_scale));
            Box::new(move |steps| scaled(steps, if steps >= 0 { ratio } else { below }))
        }
        Unary::HardSwish if !is_wide => hard_swish(scale, out_scale),
        Unary::Sqrt => Box::new(move |steps| ((scale as f32 * steps as f32).sqrt() / out_scale as f32) as i32),
        Unary::Rsqrt if !is_wide => {
            let (multiplier, power) = split(1.0 / single(single(scale.sqrt()) * out_scale));
            Box::new(move |steps| {
                let (root, root_power) = fixed::inverse_root(steps);
                if steps <= 0 { i32::MAX } else { scaled(scaled(1, (root, root_power + 20)), (multiplier, power - 20)) }
            })
        }
        Unary::Sigmoid | Unary::Tanh if is_wide => {
            (out_scale == 2f64.powi(-15)).then(|| wide_sigmoid(function == Unary::Tanh, scale))?
        }
        _ if is_wide => {
            let function = in_float(function, out)?;
            let table = points((scale, 0), out_scale, &|x| function(x as f32).into(), single);
            Box::new(move |code| interpolated(&table, code))
        }
        _ => {
            let function = in_float(function, out)?;
            Box::new(move |steps| (function(scale as f32 * steps as f32) * (1.0 / out_scale as f32)).round() as i32)
        }
    })
}

impl Emitter<'_> {
    fn table_of(
        &mut self,
        codes: ValueId,
        all: RangeInclusive<i32>,
        dtype: DType,
        entry: impl Fn(i32) -> i32,
    ) -> ValueId {
        let first = *all.start();
        let entries = self.b.literal(Tensor::vector(all.map(entry).collect()).cast(dtype));
        self.b.add(Op::Table(Table::Direct { first }), &[codes, entries])
    }

    pub(super) fn by_steps(&mut self, x: &Codes, out: &Encoding, steps: impl Fn(i32) -> i32) -> ValueId {
        let (zero, out_zero) = (x.encoding.zero_point(0), out.zero_point(0));
        let entry = |code: i32| steps(code.saturating_sub(zero)).saturating_add(out_zero).clamp(out.min, out.max);
        self.table_of(x.value, x.encoding.min..=x.encoding.max, out.dtype, entry)
    }

    pub(super) fn looked_up(&mut self, function: Unary, x: &Codes, out: &Encoding) -> Option<ValueId> {
        let is_sound =
            x.encoding.dtype == out.dtype && (x.encoding.min..=x.encoding.max).contains(&x.encoding.zero_point(0));
        let steps = steps_of(function, &x.encoding, out).filter(|_| is_sound)?;
        Some(self.by_steps(x, out, steps))
    }

    /// The dividend is shifted up as far as it goes, and multiplied by the divisor's reciprocal.
    pub(super) fn divided(&mut self, left: &Codes, right: &Codes, out: &Encoding) -> ValueId {
        let headroom = |steps: i32| (if steps < 0 { !steps } else { steps }).leading_zeros() as i32 - 1;
        let (multiplier, power) = split(single(left.scale() / single(right.scale() * out.scale())));
        let (signs, steps) =
            (self.by_steps(right, &int32(1.0), |steps| if steps < 0 { -1 } else { 1 }), self.centred(left));
        let (signed, reach) = (self.b.binary(Binary::Mul, steps, signs), left.encoding.max - left.encoding.min);
        let raised = self.table_of(signed, -reach..=reach, DType::I32, |steps| steps << headroom(steps));
        let own_shift = self.table_of(signed, -reach..=reach, DType::I32, |steps| power - headroom(steps));
        let inverse = self.by_steps(right, &int32(1.0), |steps| fixed::reciprocal(steps.saturating_abs()).0);
        let other_shift = self.by_steps(right, &int32(1.0), |steps| fixed::reciprocal(steps.saturating_abs()).1);
        let b = &mut *self.b;
        let (mut quotient, multiplier) = (b.cast(raised, DType::I64), b.scalar(DType::I32, multiplier.into()));
        for factor in [inverse, multiplier] {
            let factor = b.cast(factor, DType::I64);
            let product = b.binary(Binary::Mul, quotient, factor);
            let nudged = b.with_scalar(Binary::Add, product, 2f64.powi(30));
            quotient = b.with_scalar(Binary::FloorDiv, nudged, 2f64.powi(31));
        }
        let (shift, two) = (b.binary(Binary::Add, own_shift, other_shift), b.scalar(DType::F64, 2.0));
        let (shift, quotient) = (b.cast(shift, DType::F64), b.cast(quotient, DType::F64));
        let factor = b.binary(Binary::Pow, two, shift);
        let steps = b.binary(Binary::Mul, quotient, factor);
        self.rounded_away(steps, out.zero_point(0), out)
    }

    /// A part of a concatenation, in the result's encoding.
    pub(super) fn joinable(&mut self, x: &Codes, out: &Encoding) -> ValueId {
        if *x.encoding == *out {
            return x.value;
        }
        let (factor, zero) = (x.scale() as f32 * (1.0 / out.scale() as f32), x.encoding.zero_point(0) as f32);
        self.by_steps(x, out, |steps| ((steps as f32 + zero) * factor - zero * factor).round() as i32)
    }

    /// The softmax of `real`, which may be codes times a number.
    pub(super) fn shares(&mut self, real: ValueId, axis: usize, out: &Encoding) -> Option<ValueId> {
        let (x, beta) = match (&self.b[real].op, &self.b[real].inputs[..]) {
            (Op::Binary(Binary::Mul), &[x, beta]) => (Codes::per_tensor(self.b, x)?, self.b[beta].scalar()?),
            _ => (Codes::per_tensor(self.b, real)?, 1.0),
        };
        let (is_wide, distances) = (x.encoding.bits() > 8, x.encoding.min - x.encoding.max..=0);
        let bits = if is_wide { 15 } else { out.bits() };
        // The kernel writes this encoding, whatever the file says.
        (beta > 0.0 && (out.scale() * 2f64.powi(bits as i32) - 1.0).abs() < 1e-3).then_some(())?;
        let codes = self.b.cast(x.value, DType::I32);
        let peak = self.b.reduce(Reduce::Max, codes, &[axis], true);
        let below = self.b.binary(Binary::Sub, codes, peak);
        let operands = if is_wide {
            let table = |from, function: &dyn Fn(f64) -> f64| points(from, single(2.0 / 65535.0), function, |x| x);
            let powers = table((single(10.0 / 65535.0), 32767), &libm::exp);
            let inverses = Tensor::vector(table((single(1.0 / 65535.0), -32768), &|x| 1.0 / (1.0 + x)));
            let factor = split(single(x.scale() * beta) / (10.0 / 65535.0));
            let power = |distance| interpolated(&powers, scaled(distance, factor) + 32767);
            vec![self.table_of(below, distances, DType::I32, power), self.b.literal(inverses)]
        } else {
            let unit = 2f64.powi(31 - EXPONENT_BITS);
            let factor = split((beta * x.scale() * unit).min(i32::MAX.into()));
            let reach = (31.0 * unit / 2f64.powi(factor.1)) as i32;
            let power = |distance: i32| if -distance > reach { 0 } else { fixed::exp(scaled(distance, factor)) };
            vec![self.table_of(below, distances, DType::I32, power)]
        };
        let shares = self.b.add(Op::IntShares { bits }, &operands);
        Some(self.by_factors(shares, 0, &[split(1.0)], 0, out))
    }
}
