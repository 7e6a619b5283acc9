//! Functions of one element.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use driftscope_graph::op::Unary;
use driftscope_graph::{Bool, CHUNK, DType, Element, Tensor, bf16, f16, fill_chunks};
use half::slice::HalfFloatSliceExt;
use rten_simd::SimdUnaryOp;

use crate::error::Result;
use crate::scratch::Scratch;
use crate::simd;

/// The function in f64: the definition that the faster loops and the integer tables follow.
pub fn apply(op: Unary, x: f64) -> f64 {
    let softplus = |x: f64| x.max(0.0) + libm::log1p(libm::exp(-x.abs()));
    let hard_sigmoid = |x: f64| (x + 3.0).clamp(0.0, 6.0) / 6.0;
    match op {
        Unary::Abs => x.abs(),
        Unary::Acos => libm::acos(x),
        Unary::Acosh => libm::acosh(x),
        Unary::Asin => libm::asin(x),
        Unary::Asinh => libm::asinh(x),
        Unary::Atan => libm::atan(x),
        Unary::Atanh => libm::atanh(x),
        Unary::Ceil => x.ceil(),
        Unary::Clamp { min, max } => clamp(x, min, max),
        Unary::Cos => libm::cos(x),
        Unary::Cosh => libm::cosh(x),
        Unary::Elu { alpha, scale, input_scale } => {
            scale * if x > 0.0 { x } else { alpha * libm::expm1(x * input_scale) }
        }
        Unary::Erf => libm::erf(x),
        Unary::Erfc => libm::erfc(x),
        Unary::Exp => libm::exp(x),
        Unary::Expm1 => libm::expm1(x),
        Unary::Floor => x.floor(),
        Unary::Gelu => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
        Unary::GeluTanh => 0.5 * x * (1.0 + libm::tanh(FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044715 * x * x * x))),
        Unary::HardSigmoid => hard_sigmoid(x),
        Unary::HardSwish => x * hard_sigmoid(x),
        Unary::LeakyRelu(slope) => x * if x > 0.0 { 1.0 } else { slope },
        Unary::Log => libm::log(x),
        Unary::Log10 => libm::log10(x),
        Unary::Log1p => libm::log1p(x),
        Unary::Log2 => libm::log2(x),
        Unary::LogSigmoid => -softplus(-x),
        Unary::Minifloat { format, saturates } => format.round(x, saturates),
        Unary::Mish => x * libm::tanh(softplus(x)),
        Unary::Neg => -x,
        Unary::Not => f64::from(u8::from(x == 0.0)),
        Unary::Pow(exponent) => libm::pow(x, exponent),
        Unary::Reciprocal => 1.0 / x,
        Unary::Round => x.round_ties_even(),
        Unary::RoundAway => x.round(),
        Unary::Rsqrt => 1.0 / x.sqrt(),
        Unary::Sigmoid => 1.0 / (1.0 + libm::exp(-x)),
        Unary::Sign => f64::from(i8::from(x > 0.0) - i8::from(x < 0.0)),
        Unary::Silu => x / (1.0 + libm::exp(-x)),
        Unary::Sin => libm::sin(x),
        Unary::Sinh => libm::sinh(x),
        Unary::Softplus { beta, threshold } if x * beta <= threshold => softplus(x * beta) / beta,
        Unary::Softplus { .. } => x,
        Unary::Sqrt => x.sqrt(),
        Unary::Tan => libm::tan(x),
        Unary::Tanh => libm::tanh(x),
        Unary::Trunc => x.trunc(),
    }
}

/// Keeps NaN, and gives `max` if the bounds cross.
#[inline(always)]
pub fn clamp<T: PartialOrd>(x: T, min: T, max: T) -> T {
    let raised = if x < min { min } else { x };
    if raised > max { max } else { raised }
}

#[inline(always)]
fn update(values: &mut [f32], function: impl Fn(f32) -> f32) {
    simd!(values.iter_mut().for_each(|value| *value = function(*value)));
}

pub fn apply_in_place(op: Unary, values: &mut [f32]) {
    match op {
        Unary::Abs => update(values, f32::abs),
        Unary::Clamp { min, max } => update(values, |x| clamp(x, min as f32, max as f32)),
        Unary::Exp => rten_vecmath::Exp {}.map_mut(values),
        Unary::Gelu => update(values, |x| 0.5 * x * (1.0 + libm::erff(x * FRAC_1_SQRT_2 as f32))),
        Unary::HardSigmoid => update(values, |x| clamp(x + 3.0, 0.0, 6.0) / 6.0),
        Unary::HardSwish => update(values, |x| x * clamp(x + 3.0, 0.0, 6.0) / 6.0),
        Unary::LeakyRelu(slope) => update(values, |x| if x > 0.0 { x } else { x * slope as f32 }),
        Unary::Neg => update(values, |x| -x),
        Unary::Pow(2.0) => update(values, |x| x * x),
        Unary::Pow(3.0) => update(values, |x| x * x * x),
        Unary::Reciprocal => update(values, |x| 1.0 / x),
        Unary::Round => update(values, f32::round_ties_even),
        Unary::Rsqrt => update(values, |x| 1.0 / x.sqrt()),
        Unary::Sigmoid => rten_vecmath::Sigmoid {}.map_mut(values),
        Unary::Silu => rten_vecmath::Silu {}.map_mut(values),
        Unary::Sqrt => update(values, f32::sqrt),
        Unary::Tanh => rten_vecmath::Tanh {}.map_mut(values),
        _ => values.iter_mut().for_each(|value| *value = apply(op, f64::from(*value)) as f32),
    }
}

/// `x` as `T`, changed a chunk at a time, in its own type again.
fn mapped<T: Element>(x: &Tensor, change: impl Fn(&mut [T]) + Sync) -> Tensor {
    let mut out = Scratch::new(x.len());
    fill_chunks(&mut out, CHUNK, |start, chunk| {
        x.convert_into(start, chunk);
        change(chunk);
    });
    out.into_tensor(x.shape()).cast(x.dtype())
}

fn each<T: Element>(x: &Tensor, function: impl Fn(T) -> T + Sync) -> Tensor {
    mapped(x, |chunk: &mut [T]| simd!(chunk.iter_mut().for_each(|value| *value = function(*value))))
}

pub fn unary(op: Unary, x: &Tensor) -> Result<Tensor> {
    Ok(match (x.dtype(), op) {
        (DType::F64, _) => each(x, |value| apply(op, value)),
        (dtype, _) if dtype.is_float() => mapped(x, |chunk| apply_in_place(op, chunk)),
        (DType::Bool, Unary::Not) => each(x, |value: Bool| (value.0 == 0).into()),
        (_, Unary::Not) => each(x, |value: i64| !value),
        (_, Unary::Abs) => each(x, i64::wrapping_abs),
        (_, Unary::Neg) => each(x, i64::wrapping_neg),
        (_, Unary::Sign) => each(x, i64::signum),
        (DType::I64, Unary::Clamp { min, max }) => each(x, |value| clamp(value, min as i64, max as i64)),
        (DType::I8, Unary::Clamp { min, max }) if min <= 127.0 && max >= -128.0 => {
            each(x, |value| clamp(value, min as i8, max as i8))
        }
        (_, Unary::Clamp { min, max }) => each(x, |value| clamp(value, min as i32, max as i32)),
        (_, Unary::Pow(exponent)) if exponent >= 0.0 => each(x, |value: i64| value.wrapping_pow(exponent as u32)),
        (_, Unary::Ceil | Unary::Floor | Unary::Round | Unary::Trunc) => x.clone(),
        (dtype, _) => refuse!("{op:?} is not defined on {dtype}"),
    })
}

pub fn round_to(dtype: DType, x: &Tensor) -> Tensor {
    match dtype {
        DType::F16 => mapped(x, |chunk: &mut [f32]| {
            let mut narrow = vec![f16::ZERO; chunk.len()];
            narrow.convert_from_f32_slice(chunk);
            narrow.convert_to_f32_slice(chunk);
        }),
        DType::BF16 => each(x, |value| bf16::from_f32(value).to_f32()),
        _ => x.cast(dtype).cast(x.dtype()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fast_loops_follow_the_definitions_at_the_extremes_too() {
        let specials =
            [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, 0.0, 1e-30, -255.0, 88.0, -87.0];
        let inputs: Vec<f32> = specials.into_iter().chain((-400..400).map(|step| step as f32 * 0.037)).collect();
        use Unary::*;
        for op in [Exp, Gelu, HardSigmoid, Unary::RELU, LeakyRelu(0.1), Pow(2.0), Rsqrt, Sigmoid, Silu, Tanh] {
            let mut values = inputs.clone();
            apply_in_place(op, &mut values);
            for (&x, &got) in inputs.iter().zip(&values) {
                let expected = apply(op, x.into()) as f32;
                let close = approx::relative_eq!(got, expected, epsilon = 4e-7, max_relative = 1e-6);
                assert!(close || (got.is_nan() && expected.is_nan()), "{op:?}({x}) = {got}, not {expected}");
            }
        }
    }
}
