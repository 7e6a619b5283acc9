//! Functions of two or three broadcast elements.

use driftscope_graph::op::{Binary, Compare};
use driftscope_graph::{Bool, CHUNK, DType, Element, Tensor, Walk, broadcast_shape, fill_chunks, with_width};

use crate::error::Result;
use crate::scratch::Scratch;
use crate::simd;

/// A type that arithmetic is done in.
pub trait Number: Element + PartialOrd {
    fn apply(op: Binary, a: Self, b: Self) -> Self;
}

macro_rules! float_number {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn apply(op: Binary, a: Self, b: Self) -> Self {
                let signs_differ = |rest: Self| rest != 0.0 && (rest < 0.0) != (b < 0.0);
                match op {
                    Binary::Add => a + b,
                    Binary::Sub => a - b,
                    Binary::Mul => a * b,
                    Binary::Div => a / b,
                    Binary::FloorDiv if b == 0.0 => a / b,
                    Binary::FloorDiv => ((a - a % b) / b).round() - if signs_differ(a % b) { 1.0 } else { 0.0 },
                    Binary::Mod => a % b + if signs_differ(a % b) { b } else { 0.0 },
                    Binary::Rem => a % b,
                    Binary::Pow => libm::pow(a.as_f64(), b.as_f64()) as Self,
                    Binary::Atan2 => libm::atan2(a.as_f64(), b.as_f64()) as Self,
                    Binary::Max => if a > b || a.is_nan() { a } else { b },
                    Binary::Min => if a < b || a.is_nan() { a } else { b },
                    Binary::And | Binary::Or | Binary::Xor | Binary::ShiftLeft | Binary::ShiftRight => Self::NAN,
                }
            }
        }
    )*};
}

macro_rules! integer_number {
    ($($type:ty),*) => {$(
        impl Number for $type {
            #[inline(always)]
            fn apply(op: Binary, a: Self, b: Self) -> Self {
                let signs_differ = |rest: Self| rest != 0 && (rest < 0) != (b < 0);
                let shift = || u32::try_from(b).unwrap_or(u32::MAX);
                match op {
                    Binary::Add => a.wrapping_add(b),
                    Binary::Sub => a.wrapping_sub(b),
                    Binary::Mul => a.wrapping_mul(b),
                    Binary::Div | Binary::FloorDiv | Binary::Mod | Binary::Rem if b == 0 => 0,
                    Binary::Div => a.wrapping_div(b),
                    Binary::FloorDiv => a.wrapping_div(b) - Self::from(signs_differ(a.wrapping_rem(b))),
                    Binary::Mod => a.wrapping_rem(b) + if signs_differ(a.wrapping_rem(b)) { b } else { 0 },
                    Binary::Rem => a.wrapping_rem(b),
                    Binary::Pow if b >= 0 => a.wrapping_pow(shift()),
                    Binary::Pow => if a == 1 || a == -1 { a.pow((b & 1) as u32) } else { 0 },
                    Binary::Atan2 => 0,
                    Binary::Max => a.max(b),
                    Binary::Min => a.min(b),
                    Binary::And => a & b,
                    Binary::Or => a | b,
                    Binary::Xor => a ^ b,
                    Binary::ShiftLeft => a.unbounded_shl(shift()),
                    Binary::ShiftRight => a.unbounded_shr(shift()),
                }
            }
        }
    )*};
}

float_number!(f32, f64);
integer_number!(i32, i64);

/// Evaluates `$body` with `$T` bound to the [`Number`] that `$dtype` is computed in.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_number!(@arms $dtype, $T, $body, DType::F64 => f64, DType::F32 | DType::F16 | DType::BF16 => f32,
            DType::I64 => i64, _ => i32)
    };
    (@arms $dtype:expr, $T:ident, $body:expr, $($pattern:pat => $type:ty),*) => {
        match $dtype {
            $($pattern => {
                type $T = $type;
                $body
            })*
        }
    };
}
pub(super) use with_number;

#[inline(always)]
pub fn zip<T: Element, U: Element>(a: &Tensor, b: &Tensor, function: impl Fn(T, T) -> U + Sync) -> Result<Tensor> {
    let shape = broadcast_shape(&[a.shape(), b.shape()])?;
    let walk = Walk::broadcast(&shape, [a.shape(), b.shape()]);
    let (a, b, steps) = (a.values::<T>(), b.values::<T>(), walk.inner_strides());
    let mut out = Scratch::new(shape.iter().product());
    fill_chunks(&mut out, CHUNK, |start, chunk| {
        simd!(walk.runs(
            start,
            chunk,
            #[inline(always)]
            |[at_a, at_b], run| {
                let (a, b) = (&a[at_a as usize..], &b[at_b as usize..]);
                let (first_a, first_b) = (a[0], b[0]);
                match steps {
                    [0, _] => run.iter_mut().zip(b).for_each(|(out, &b)| *out = function(first_a, b)),
                    [_, 0] => run.iter_mut().zip(a).for_each(|(out, &a)| *out = function(a, first_b)),
                    _ => run.iter_mut().zip(a).zip(b).for_each(|((out, &a), &b)| *out = function(a, b)),
                }
            }
        ));
    });
    Ok(out.into_tensor(shape))
}

fn arithmetic<T: Number>(op: Binary, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    // The common operators get loops of their own, which vectorize.
    match op {
        Binary::Add => zip(a, b, |a, b| T::apply(Binary::Add, a, b)),
        Binary::Sub => zip(a, b, |a, b| T::apply(Binary::Sub, a, b)),
        Binary::Mul => zip(a, b, |a, b| T::apply(Binary::Mul, a, b)),
        Binary::Div => zip(a, b, |a, b| T::apply(Binary::Div, a, b)),
        _ => zip(a, b, |a, b| T::apply(op, a, b)),
    }
}

pub fn binary(op: Binary, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let dtype = a.dtype();
    require!(dtype == b.dtype(), "its operands' types differ");
    match op {
        Binary::And | Binary::Or | Binary::Xor | Binary::ShiftLeft | Binary::ShiftRight if dtype.is_float() => {
            refuse!("{op:?} is not defined on {dtype}")
        }
        Binary::Div | Binary::FloorDiv | Binary::Mod | Binary::Rem if !dtype.is_float() => {
            require!(!b.values::<i64>().contains(&0), "it divides an integer by zero");
        }
        _ => {}
    }
    Ok(with_number!(dtype, T => arithmetic::<T>(op, a, b))?.cast(dtype))
}

pub fn compare(op: Compare, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    require!(a.dtype() == b.dtype(), "its operands' types differ");
    let less = matches!(op, Compare::Less | Compare::LessEqual);
    let greater = matches!(op, Compare::Greater | Compare::GreaterEqual);
    let equal = matches!(op, Compare::Equal | Compare::NotEqual | Compare::LessEqual | Compare::GreaterEqual);
    let negate = op == Compare::NotEqual;
    with_number!(a.dtype(), T => {
        zip(a, b, |a: T, b: T| Bool::from(((less & (a < b)) | (equal & (a == b)) | (greater & (a > b))) != negate))
    })
}

pub fn select(condition: &Tensor, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    require!(a.dtype() == b.dtype(), "its operands' types differ");
    let shapes = [condition.shape(), a.shape(), b.shape()];
    let shape = broadcast_shape(&shapes)?;
    let walk = Walk::broadcast(&shape, shapes);
    let (condition, steps) = (condition.values::<Bool>(), walk.inner_strides().map(|step| step as usize));
    Ok(with_width!(a.dtype(), T => {
        let (sides, mut out) = ([a.bits::<T>(), b.bits::<T>()], vec![0; shape.iter().product()]);
        fill_chunks(&mut out, CHUNK, |start, chunk| {
            walk.runs(start, chunk, |offsets, run| {
                for (i, out) in run.iter_mut().enumerate() {
                    let at = |operand: usize| offsets[operand] as usize + i * steps[operand];
                    *out = if condition[at(0)].0 != 0 { sides[0][at(1)] } else { sides[1][at(2)] };
                }
            });
        });
        Tensor::from_bits(a.dtype(), shape, out)
    }))
}
