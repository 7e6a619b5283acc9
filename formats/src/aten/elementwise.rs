//! Operators that work element by element.

use std::f64::consts::LN_2;

use driftscope_graph::op::{Binary, Compare, Unary};
use driftscope_graph::{Builder, DType, Size, ValueId};

use super::One;
use super::call::{Arg, Call, value};
use super::product::scaled_after_its_sums;
use crate::compose::{self, rank, scaled};
use crate::error::Result;

/// The functions that take no further argument.
fn function(name: &str) -> Option<Unary> {
    Some(match name {
        "abs" | "absolute" => Unary::Abs,
        "acos" | "arccos" => Unary::Acos,
        "acosh" => Unary::Acosh,
        "asin" | "arcsin" => Unary::Asin,
        "asinh" => Unary::Asinh,
        "atan" | "arctan" => Unary::Atan,
        "atanh" => Unary::Atanh,
        "bitwise_not" => Unary::Not,
        "ceil" => Unary::Ceil,
        "cos" => Unary::Cos,
        "cosh" => Unary::Cosh,
        "erf" | "special_erf" => Unary::Erf,
        "erfc" => Unary::Erfc,
        "exp" => Unary::Exp,
        "expm1" => Unary::Expm1,
        "floor" => Unary::Floor,
        "hardsigmoid" => Unary::HardSigmoid,
        "hardswish" => Unary::HardSwish,
        "log" => Unary::Log,
        "log10" => Unary::Log10,
        "log1p" => Unary::Log1p,
        "log2" => Unary::Log2,
        "log_sigmoid" => Unary::LogSigmoid,
        "logical_not" => Unary::Not,
        "mish" => Unary::Mish,
        "neg" | "negative" => Unary::Neg,
        "reciprocal" => Unary::Reciprocal,
        "relu" => Unary::RELU,
        "relu6" => Unary::Clamp { min: 0.0, max: 6.0 },
        "rsqrt" => Unary::Rsqrt,
        "selu" => Unary::Elu { alpha: 1.673_263_242_354_377_3, scale: 1.050_700_987_355_480_5, input_scale: 1.0 },
        "sigmoid" | "special_expit" => Unary::Sigmoid,
        "sign" | "sgn" => Unary::Sign,
        "silu" => Unary::Silu,
        "sin" => Unary::Sin,
        "sinh" => Unary::Sinh,
        "sqrt" => Unary::Sqrt,
        "square" => Unary::Pow(2.0),
        "tan" => Unary::Tan,
        "tanh" => Unary::Tanh,
        "trunc" | "fix" => Unary::Trunc,
        _ => return None,
    })
}

fn operator(name: &str) -> Option<Binary> {
    Some(match name {
        "add" => Binary::Add,
        "sub" | "subtract" | "rsub" => Binary::Sub,
        "mul" | "multiply" => Binary::Mul,
        "div" | "divide" | "true_divide" => Binary::Div,
        "floor_divide" => Binary::FloorDiv,
        "remainder" => Binary::Mod,
        "fmod" => Binary::Rem,
        "pow" => Binary::Pow,
        "atan2" | "arctan2" => Binary::Atan2,
        "maximum" => Binary::Max,
        "minimum" => Binary::Min,
        "bitwise_and" | "logical_and" | "__and__" => Binary::And,
        "bitwise_or" | "logical_or" | "__or__" => Binary::Or,
        "bitwise_xor" | "logical_xor" | "__xor__" => Binary::Xor,
        "bitwise_left_shift" | "__lshift__" => Binary::ShiftLeft,
        "bitwise_right_shift" | "__rshift__" => Binary::ShiftRight,
        _ => return None,
    })
}

pub fn comparison(name: &str) -> Option<Compare> {
    Some(match name {
        "eq" => Compare::Equal,
        "ne" | "not_equal" => Compare::NotEqual,
        "lt" | "less" => Compare::Less,
        "le" | "less_equal" => Compare::LessEqual,
        "gt" | "greater" => Compare::Greater,
        "ge" | "greater_equal" => Compare::GreaterEqual,
        _ => return None,
    })
}

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        _ if function(name).is_some() => |b, c| unary(b, c, function(c.name()).unwrap_or(Unary::Abs)),
        _ if operator(name).is_some() => |b, c| binary(b, c, operator(c.name()).unwrap_or(Binary::Add)),
        _ if comparison(name).is_some() => {
            |b, c| compare(b, comparison(c.name()).unwrap_or(Compare::Equal), c.at(0), c.at(1))
        }
        "gelu" => {
            |b, c| unary(b, c, if c.text("approximate", "none")? == "tanh" { Unary::GeluTanh } else { Unary::Gelu })
        }
        "leaky_relu" => |b, c| unary(b, c, Unary::LeakyRelu(c.float("negative_slope", 0.01)?)),
        "hardtanh" => {
            |b, c| unary(b, c, Unary::Clamp { min: c.float("min_val", -1.0)?, max: c.float("max_val", 1.0)? })
        }
        "softplus" => {
            |b, c| unary(b, c, Unary::Softplus { beta: c.float("beta", 1.0)?, threshold: c.float("threshold", 20.0)? })
        }
        "elu" | "celu" => |b, c| {
            let (alpha, scale) = (c.float("alpha", 1.0)?, c.float("scale", 1.0)?);
            let input_scale = if c.name() == "celu" { 1.0 / alpha } else { c.float("input_scale", 1.0)? };
            unary(b, c, Unary::Elu { alpha, scale, input_scale })
        },
        "clamp" | "clip" | "clamp_min" | "clamp_max" => clamp,
        "round" => round,
        "exp2" => |b, c| {
            let x = input(b, c)?;
            let scaled = b.with_scalar(Binary::Mul, x, LN_2);
            Ok(b.unary(Unary::Exp, scaled))
        },
        "frac" => |b, c| {
            let whole = unary(b, c, Unary::Trunc)?;
            Ok(b.binary(Binary::Sub, c.input()?, whole))
        },
        "logit" | "special_logit" => logit,
        "isnan" => |b, c| Ok(b.compare(Compare::NotEqual, c.input()?, c.input()?)),
        "isinf" | "isfinite" => |b, c| {
            let x = c.input()?;
            let x = if b[x].dtype.is_float() { x } else { b.cast(x, DType::F32) };
            let magnitude = b.unary(Unary::Abs, x);
            Ok(b.compare_scalar(
                if c.name() == "isinf" { Compare::Equal } else { Compare::Less },
                magnitude,
                f64::INFINITY,
            ))
        },
        "nan_to_num" => nan_to_num,
        "where" => |b, c| {
            let operands = (
                c.operand(b, "condition", DType::Bool)?,
                c.operand(b, "self", c.dtype())?,
                c.operand(b, "other", c.dtype())?,
            );
            Ok(b.select(operands.0, operands.1, operands.2))
        },
        "masked_fill" => |b, c| {
            let (mask, filler) = (c.operand(b, "mask", DType::Bool)?, c.operand(b, "value", c.dtype())?);
            Ok(b.select(mask, filler, c.input()?))
        },
        "threshold" => |b, c| {
            let (low, filler) =
                (compare(b, Compare::LessEqual, c.at(0), c.get("threshold"))?, c.operand(b, "value", c.dtype())?);
            Ok(b.select(low, filler, c.input()?))
        },
        "hardshrink" | "softshrink" => shrink,
        "prelu" | "_prelu_kernel" => prelu,
        "glu" => |b, c| {
            let (x, axis, _) = c.input_along(b, -1)?;
            let size = b.size(x, axis);
            let half = b.size_op(Binary::FloorDiv, size, Size::Known(2));
            let (signal, gate) = (b.narrow(x, axis, Size::ZERO, half), b.narrow(x, axis, half, half));
            let gate = b.unary(Unary::Sigmoid, gate);
            Ok(b.binary(Binary::Mul, signal, gate))
        },
        "lerp" => |b, c| {
            let (start, end, weight) =
                (input(b, c)?, c.operand(b, "end", c.dtype())?, c.operand(b, "weight", c.dtype())?);
            let way = b.binary(Binary::Sub, end, start);
            let step = b.binary(Binary::Mul, way, weight);
            Ok(b.binary(Binary::Add, start, step))
        },
        "addcmul" | "addcdiv" => |b, c| {
            let (x, first, second) =
                (input(b, c)?, c.operand(b, "tensor1", c.dtype())?, c.operand(b, "tensor2", c.dtype())?);
            let term = b.binary(if c.name() == "addcmul" { Binary::Mul } else { Binary::Div }, first, second);
            let term = scaled(b, term, c.float("value", 1.0)?);
            Ok(b.binary(Binary::Add, x, term))
        },
        _ => return None,
    })
}

fn input(b: &mut Builder, c: &Call) -> Result<ValueId> {
    Ok(b.cast(c.input()?, c.dtype()))
}

fn unary(b: &mut Builder, c: &Call, op: Unary) -> Result<ValueId> {
    let x = input(b, c)?;
    Ok(b.unary(op, x))
}

pub fn binary(b: &mut Builder, c: &Call, op: Binary) -> Result<ValueId> {
    if let (Binary::Pow, Some(exponent)) = (op, c.at(1).number()) {
        return unary(b, c, Unary::Pow(exponent));
    }
    if let (Binary::Mul, Some(sums), Some(scales)) = (op, c.at(0).tensor(), c.at(1).tensor())
        && let Some(layer) = scaled_after_its_sums(b, sums, scales)
    {
        return Ok(layer);
    }
    // PyTorch does not round a number, or a wider tensor, to half precision before it computes.
    let exact = |arg: &Arg| arg.tensor().is_some_and(|tensor| b[tensor].dtype == c.dtype());
    let widen = matches!(c.dtype(), DType::F16 | DType::BF16) && !(exact(c.at(0)) && exact(c.at(1)));
    let dtype = if widen { DType::F32 } else { c.dtype() };
    let (mut left, mut right) = (value(b, c.at(0), dtype)?, value(b, c.at(1), dtype)?);
    if c.name() == "rsub" {
        (left, right) = (right, left);
    }
    let right = scaled(b, right, c.float("alpha", 1.0)?);
    Ok(match c.text("rounding_mode", "")? {
        "" => b.binary(op, left, right),
        "floor" => b.binary(Binary::FloorDiv, left, right),
        _ => {
            let quotient = b.binary(Binary::Div, left, right);
            b.unary(Unary::Trunc, quotient)
        }
    })
}

/// The type that PyTorch compares two operands in.
fn common_type(b: &Builder, operands: [&Arg; 2]) -> DType {
    // Floats beat integers, and those booleans. Within a kind, tensors with axes beat scalars, and those numbers.
    let standing = |arg: &Arg| {
        let (dtype, priority) = match *arg {
            Arg::Tensor(value) => (b[value].dtype, if b[value].rank() == Some(0) { 1 } else { 2 }),
            Arg::Symbolic(value) => (b[value].dtype, 0),
            Arg::Float(_) => (DType::F32, 0),
            Arg::Bool(_) => (DType::Bool, 0),
            _ => (DType::I64, 0),
        };
        ((dtype.is_float(), dtype != DType::Bool, priority), dtype)
    };
    match operands.map(standing) {
        [(_, first), (_, second)] if first == second => first,
        // Integers of different types are compared exactly.
        [((false, ..), _), ((false, ..), _)] => DType::I64,
        [(first, dtype), (second, _)] | [(second, _), (first, dtype)] if first > second => dtype,
        [(_, DType::F64), _] | [_, (_, DType::F64)] => DType::F64,
        _ => DType::F32,
    }
}

pub fn compare(b: &mut Builder, op: Compare, left: &Arg, right: &Arg) -> Result<ValueId> {
    let dtype = common_type(b, [left, right]);
    let (left, right) = (value(b, left, dtype)?, value(b, right, dtype)?);
    Ok(b.compare(op, left, right))
}

fn clamp(b: &mut Builder, c: &Call) -> Result<ValueId> {
    if let (Ok(min), Ok(max)) = (c.float("min", f64::NEG_INFINITY), c.float("max", f64::INFINITY)) {
        return unary(b, c, Unary::Clamp { min, max });
    }
    let mut x = input(b, c)?;
    for (name, op) in [("min", Binary::Max), ("max", Binary::Min)].into_iter().filter(|(name, _)| c.has(name)) {
        let bound = c.operand(b, name, c.dtype())?;
        x = b.binary(op, x, bound);
    }
    Ok(x)
}

fn round(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, factor) = (c.input()?, 10f64.powf(c.float("decimals", 0.0)?));
    let x = scaled(b, x, factor);
    let rounded = b.unary(Unary::Round, x);
    Ok(if factor == 1.0 { rounded } else { b.with_scalar(Binary::Div, rounded, factor) })
}

fn logit(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = match c.optional_float("eps")? {
        Some(epsilon) => unary(b, c, Unary::Clamp { min: epsilon, max: 1.0 - epsilon })?,
        None => input(b, c)?,
    };
    let one = b.scalar(c.dtype(), 1.0);
    let rest = b.binary(Binary::Sub, one, x);
    let odds = b.binary(Binary::Div, x, rest);
    Ok(b.unary(Unary::Log, odds))
}

fn nan_to_num(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, largest) = (c.input()?, c.dtype().max_value());
    let replacements = [c.float("nan", 0.0)?, c.float("posinf", largest)?, c.float("neginf", -largest)?];
    if !c.dtype().is_float() {
        return Ok(x);
    }
    let cases = [
        b.compare(Compare::NotEqual, x, x),
        b.compare_scalar(Compare::Equal, x, f64::INFINITY),
        b.compare_scalar(Compare::Equal, x, f64::NEG_INFINITY),
    ];
    Ok(cases.into_iter().zip(replacements).fold(x, |result, (case, replacement)| {
        let replacement = b.scalar(c.dtype(), replacement);
        b.select(case, replacement, result)
    }))
}

fn shrink(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, limit) = (c.input()?, c.float("lambd", 0.5)?);
    let inside = b.unary(Unary::Clamp { min: -limit, max: limit }, x);
    if c.name() == "softshrink" {
        return Ok(b.binary(Binary::Sub, x, inside));
    }
    let (small, zero) = (b.compare(Compare::Equal, x, inside), b.scalar(c.dtype(), 0.0));
    Ok(b.select(small, zero, x))
}

fn prelu(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, mut slope) = (c.input()?, c.tensor("weight")?);
    if c.name() == "prelu" && rank(b, x)? > 1 {
        slope = b.along_axis(slope, 1, rank(b, x)?);
    }
    Ok(compose::prelu(b, x, slope))
}
