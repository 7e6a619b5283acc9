//! Operators that work element by element.

use driftscope_graph::op::{Binary, Compare, Unary};
use driftscope_graph::{Builder, DType, Op, ValueId};

use super::One;
use super::call::Call;
use super::stored::{Element, Narrow};
use crate::compose::scaled;
use crate::error::Result;

fn function(op: &str) -> Option<Unary> {
    Some(match op {
        "Abs" => Unary::Abs,
        "Acos" => Unary::Acos,
        "Acosh" => Unary::Acosh,
        "Asin" => Unary::Asin,
        "Asinh" => Unary::Asinh,
        "Atan" => Unary::Atan,
        "Atanh" => Unary::Atanh,
        "Ceil" => Unary::Ceil,
        "Cos" => Unary::Cos,
        "Cosh" => Unary::Cosh,
        "Erf" => Unary::Erf,
        "Exp" => Unary::Exp,
        "Floor" => Unary::Floor,
        "HardSwish" => Unary::HardSwish,
        "Log" => Unary::Log,
        "Mish" => Unary::Mish,
        "Neg" => Unary::Neg,
        "Not" | "BitwiseNot" => Unary::Not,
        "Reciprocal" => Unary::Reciprocal,
        "Relu" => Unary::RELU,
        "Round" => Unary::Round,
        "Sigmoid" => Unary::Sigmoid,
        "Sign" => Unary::Sign,
        "Sin" => Unary::Sin,
        "Sinh" => Unary::Sinh,
        "Softplus" => Unary::Softplus { beta: 1.0, threshold: f64::INFINITY },
        "Sqrt" => Unary::Sqrt,
        "Tan" => Unary::Tan,
        "Tanh" => Unary::Tanh,
        "com.microsoft.Gelu" => Unary::Gelu,
        _ => return None,
    })
}

fn operator(op: &str) -> Option<Binary> {
    Some(match op {
        "Add" | "Sum" => Binary::Add,
        "Sub" => Binary::Sub,
        "Mul" => Binary::Mul,
        "Div" => Binary::Div,
        "Max" => Binary::Max,
        "Min" => Binary::Min,
        "And" | "BitwiseAnd" => Binary::And,
        "Or" | "BitwiseOr" => Binary::Or,
        "Xor" | "BitwiseXor" => Binary::Xor,
        _ => return None,
    })
}

fn comparison(op: &str) -> Option<Compare> {
    Some(match op {
        "Equal" => Compare::Equal,
        "Less" => Compare::Less,
        "LessOrEqual" => Compare::LessEqual,
        "Greater" => Compare::Greater,
        "GreaterOrEqual" => Compare::GreaterEqual,
        _ => return None,
    })
}

pub fn one(op: &str) -> Option<One> {
    Some(match op {
        _ if function(op).is_some() => |b, c| unary(b, c, function(c.op).unwrap_or(Unary::Abs)),
        _ if operator(op).is_some() => |b, c| combined(b, c, operator(c.op).unwrap_or(Binary::Add)),
        _ if comparison(op).is_some() => {
            |b, c| Ok(b.compare(comparison(c.op).unwrap_or(Compare::Equal), c.input(0)?, c.input(1)?))
        }
        "Identity" => |_, c| c.input(0),
        "Mod" => |b, c| combined(b, c, if c.flag("fmod", false) { Binary::Rem } else { Binary::Mod }),
        "BitShift" => |b, c| {
            combined(b, c, if c.text("direction", "") == "LEFT" { Binary::ShiftLeft } else { Binary::ShiftRight })
        },
        "Mean" => |b, c| {
            let total = combined(b, c, Binary::Add)?;
            Ok(b.with_scalar(Binary::Div, total, c.inputs.len() as f64))
        },
        "Pow" => power,
        "Clip" => clip,
        "Where" => |b, c| Ok(b.select(c.input(0)?, c.input(1)?, c.input(2)?)),
        "Cast" | "CastLike" => |b, c| {
            c.ignore(&["saturate", "round_mode"]);
            let like = c.optional(1).map(|like| c.element_of(b, like));
            let Some(element) = c.element("to")?.or(like) else { refuse!("it names no type") };
            Ok(converted(b, c, c.input(0)?, element))
        },
        "Gelu" => {
            |b, c| unary(b, c, if c.text("approximate", "none") == "tanh" { Unary::GeluTanh } else { Unary::Gelu })
        }
        "com.microsoft.BiasGelu" | "com.microsoft.FastGelu" => |b, c| {
            let x = combined(b, c, Binary::Add)?;
            Ok(b.unary(if c.op.ends_with("FastGelu") { Unary::GeluTanh } else { Unary::Gelu }, x))
        },
        "LeakyRelu" => |b, c| unary(b, c, Unary::LeakyRelu(c.float("alpha", 0.01))),
        "Elu" => |b, c| unary(b, c, Unary::Elu { alpha: c.float("alpha", 1.0), scale: 1.0, input_scale: 1.0 }),
        "Celu" => |b, c| {
            unary(
                b,
                c,
                Unary::Elu { alpha: c.float("alpha", 1.0), scale: 1.0, input_scale: 1.0 / c.float("alpha", 1.0) },
            )
        },
        "Selu" => |b, c| {
            unary(
                b,
                c,
                Unary::Elu {
                    alpha: c.float("alpha", 1.673_263_2),
                    scale: c.float("gamma", 1.050_701),
                    input_scale: 1.0,
                },
            )
        },
        "HardSigmoid" => |b, c| {
            let (alpha, beta) = (c.float("alpha", 0.2), c.float("beta", 0.5));
            if (alpha as f32, beta) == (1.0 / 6.0, 0.5) {
                return unary(b, c, Unary::HardSigmoid);
            }
            let sloped = scaled(b, c.input(0)?, alpha);
            let shifted = b.with_scalar(Binary::Add, sloped, beta);
            Ok(b.unary(Unary::Clamp { min: 0.0, max: 1.0 }, shifted))
        },
        "Swish" | "com.microsoft.QuickGelu" => |b, c| {
            let sloped = scaled(b, c.input(0)?, c.float("alpha", if c.op == "Swish" { 1.0 } else { 1.702 }));
            let gate = b.unary(Unary::Sigmoid, sloped);
            Ok(b.binary(Binary::Mul, c.input(0)?, gate))
        },
        "Softsign" => |b, c| {
            let magnitude = unary(b, c, Unary::Abs)?;
            let divisor = b.with_scalar(Binary::Add, magnitude, 1.0);
            Ok(b.binary(Binary::Div, c.input(0)?, divisor))
        },
        "PRelu" | "ThresholdedRelu" => |b, c| {
            let (x, threshold) = (c.input(0)?, if c.op == "PRelu" { 0.0 } else { c.float("alpha", 1.0) });
            let below = if c.op == "PRelu" { combined(b, c, Binary::Mul)? } else { b.scalar(b[x].dtype, 0.0) };
            let above = b.compare_scalar(Compare::Greater, x, threshold);
            Ok(b.select(above, x, below))
        },
        "IsNaN" => |b, c| Ok(b.compare(Compare::NotEqual, c.input(0)?, c.input(0)?)),
        "IsInf" => |b, c| {
            let (x, sought) =
                (c.input(0)?, [("detect_positive", f64::INFINITY), ("detect_negative", f64::NEG_INFINITY)]);
            // Nothing equals NaN.
            let [high, low] = sought.map(|(name, value)| {
                b.compare_scalar(Compare::Equal, x, if c.flag(name, true) { value } else { f64::NAN })
            });
            Ok(b.binary(Binary::Or, high, low))
        },
        _ => return None,
    })
}

pub fn converted(b: &mut Builder, c: &Call, x: ValueId, (dtype, narrow): Element) -> ValueId {
    let mut result = b.cast(x, dtype);
    match narrow {
        None if c.element_of(b, x).1.is_some() => return b.add(Op::Identity, &[result]),
        None => return result,
        Some(Narrow::Float(format)) => {
            result = b.unary(Unary::Minifloat { format, saturates: c.flag("saturate", true) }, result);
        }
        Some(Narrow::Bits(bits)) => {
            for shift in [Binary::ShiftLeft, Binary::ShiftRight] {
                result = b.with_scalar(shift, result, (8 - bits).into());
            }
        }
    }
    c.context.narrow.borrow_mut().extend(narrow.map(|narrow| (result, narrow)));
    result
}

fn unary(b: &mut Builder, c: &Call, op: Unary) -> Result<ValueId> {
    Ok(b.unary(op, c.input(0)?))
}

fn combined(b: &mut Builder, c: &Call, op: Binary) -> Result<ValueId> {
    let operands = c.given(1)?;
    Ok(operands[1..].iter().fold(operands[0], |result, &operand| b.binary(op, result, operand)))
}

/// The operand's value, if it is one stored number that adds no axis to `x`.
fn number(b: &Builder, c: &Call, x: ValueId, operand: ValueId) -> Option<f64> {
    c.constant(b, operand)
        .filter(|tensor| tensor.len() == 1 && Some(tensor.rank()) <= b[x].rank())
        .map(|tensor| tensor.values::<f64>()[0])
}

fn power(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, exponent, dtype) = (c.input(0)?, c.input(1)?, b[c.input(0)?].dtype);
    if let Some(exponent) = number(b, c, x, exponent).filter(|_| dtype.is_float()) {
        return unary(b, c, Unary::Pow(exponent));
    }
    let common = if b[exponent].dtype == dtype { dtype } else { DType::F64 };
    let (x, exponent) = (b.cast(x, common), b.cast(exponent, common));
    let result = b.binary(Binary::Pow, x, exponent);
    Ok(b.cast(result, dtype))
}

fn clip(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let x = c.input(0)?;
    let bound = |position: usize, name: &str, default: f64| {
        c.optional(position).map_or(Some(c.float(name, default)), |bound| number(b, c, x, bound))
    };
    if let (Some(min), Some(max)) = (bound(1, "min", f64::NEG_INFINITY), bound(2, "max", f64::INFINITY)) {
        return unary(b, c, Unary::Clamp { min, max });
    }
    Ok([(1, Binary::Max), (2, Binary::Min)]
        .into_iter()
        .fold(x, |x, (position, op)| c.optional(position).map_or(x, |bound| b.binary(op, x, bound))))
}
