//! Python arithmetic on symbolic numbers, and the checks that an export leaves behind.

use driftscope_graph::op::{Binary, Unary};
use driftscope_graph::{Builder, DType, Size, ValueId};

use super::call::{Call, value};
use super::elementwise::{compare, comparison};
use super::{Many, One};
use crate::compose::shape;
use crate::error::Result;

pub fn many(name: &str) -> Option<Many> {
    let is_check = name.starts_with("_assert_") || name.starts_with("sym_constrain_range");
    is_check.then_some(|_, c| {
        for position in 0..c.arguments.len() {
            c.at(position);
        }
        Ok(Vec::new())
    })
}

fn operator(name: &str) -> Option<Binary> {
    Some(match name.strip_prefix("_operator.").unwrap_or(name) {
        "add" => Binary::Add,
        "sub" => Binary::Sub,
        "mul" => Binary::Mul,
        "truediv" => Binary::Div,
        "floordiv" => Binary::FloorDiv,
        "mod" => Binary::Mod,
        "pow" => Binary::Pow,
        "and_" => Binary::And,
        "or_" => Binary::Or,
        "lshift" => Binary::ShiftLeft,
        "rshift" => Binary::ShiftRight,
        "torch.sym_max" => Binary::Max,
        "torch.sym_min" => Binary::Min,
        _ => return None,
    })
}

fn unary(b: &mut Builder, c: &Call, op: Unary, dtype: DType) -> Result<ValueId> {
    let x = value(b, c.at(0), dtype)?;
    Ok(b.unary(op, x))
}

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        _ if name.contains('.') && operator(name).is_some() => |b, c| {
            let (left, right) = (value(b, c.at(0), c.dtype())?, value(b, c.at(1), c.dtype())?);
            Ok(b.binary(operator(c.name()).unwrap_or(Binary::Add), left, right))
        },
        _ if name.strip_prefix("_operator.").and_then(comparison).is_some() => |b, c| {
            let op =
                comparison(c.name().trim_start_matches("_operator.")).ok_or_else(|| problem!("it is no comparison"))?;
            compare(b, op, c.at(0), c.at(1))
        },
        "_operator.pos" | "math.trunc" | "torch.sym_int" | "torch.sym_float" => |b, c| value(b, c.at(0), c.dtype()),
        "_operator.neg" => |b, c| unary(b, c, Unary::Neg, c.dtype()),
        "torch.sym_not" => |b, c| unary(b, c, Unary::Not, DType::Bool),
        "torch._sym_sqrt" | "torch.sym_sqrt" => |b, c| unary(b, c, Unary::Sqrt, DType::F64),
        "math.ceil" => |b, c| unary(b, c, Unary::Ceil, DType::F64),
        "math.floor" => |b, c| unary(b, c, Unary::Floor, DType::F64),
        "torch.sym_ite" => |b, c| {
            let operands =
                (value(b, c.at(0), DType::Bool)?, value(b, c.at(1), c.dtype())?, value(b, c.at(2), c.dtype())?);
            Ok(b.select(operands.0, operands.1, operands.2))
        },
        "item" | "_local_scalar_dense" | "is_nonzero" => |b, c| Ok(b.reshape(c.input()?, &[])),
        "sym_size" => |b, c| {
            let (x, axis, _) = c.input_along(b, 0)?;
            let size = b.size(x, axis);
            Ok(b.size_value(size))
        },
        "sym_numel" => |b, c| {
            let sizes: Vec<Size> = shape(b, c.input()?)?;
            let count = b.size_product(&sizes);
            Ok(b.size_value(count))
        },
        _ => return None,
    })
}
