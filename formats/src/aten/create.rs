//! Operators that make, copy or convert whole tensors.

use driftscope_graph::op::{Binary, Compare};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::One;
use super::call::Call;
use crate::compose::{noise, shape, triangle};
use crate::error::Result;

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        "alias"
        | "clone"
        | "contiguous"
        | "detach"
        | "lift_fresh"
        | "resolve_conj"
        | "resolve_neg"
        | "conj_physical"
        | "positive"
        | "to"
        | "_to_copy"
        | "type_as"
        | "dim_order_ops._to_dim_order_copy"
        | "dim_order_ops._clone_dim_order"
        | "llama.fallback"
        | "prims.convert_element_type"
        | "quantized_decomposed.convert_element_type" => |_, c| {
            c.ignore(&["other", "dim_order"]);
            c.input()
        },
        "dropout" | "feature_dropout" | "alpha_dropout" | "feature_alpha_dropout" => |_, c| dropout(c),
        "copy" => |b, c| {
            let (source, shape) = (c.operand(b, "src", c.dtype())?, shape(b, c.input()?)?);
            Ok(if b[source].shape().is_some() && b[source].dims == b[c.input()?].dims {
                source
            } else {
                b.expand(source, &shape)
            })
        },
        // Uninitialised memory may hold anything, so zeros are as right as any value.
        "zeros"
        | "new_zeros"
        | "zeros_like"
        | "zero"
        | "empty"
        | "new_empty"
        | "empty_like"
        | "empty_strided"
        | "empty_permuted"
        | "new_empty_strided"
        | "dim_order_ops._empty_dim_order" => |b, c| {
            c.ignore(&["stride", "physical_layout", "dim_order"]);
            let zero = b.scalar(c.dtype(), 0.0);
            filled(b, c, zero)
        },
        "ones" | "new_ones" | "ones_like" => |b, c| {
            let one = b.scalar(c.dtype(), 1.0);
            filled(b, c, one)
        },
        "full" | "new_full" | "full_like" | "fill" => |b, c| {
            let filler = c.operand(b, if c.name() == "fill" { "value" } else { "fill_value" }, c.dtype())?;
            filled(b, c, filler)
        },
        "rand" | "rand_like" | "uniform" | "randn" | "randn_like" => |b, c| {
            let shape = if c.has("size") { c.sizes("size")? } else { shape(b, c.input()?)? };
            let (low, high) = (c.float("from", 0.0)?, c.float("to", 1.0)?);
            Ok(noise(b, c.name().starts_with("randn"), &shape, [low, high - low]))
        },
        "scalar_tensor" => |b, c| c.operand(b, "s", c.dtype()),
        "arange" => arange,
        "linspace" => linspace,
        "hann_window" | "hamming_window" => window,
        "eye" => |b, c| {
            let rows = c.size("n", Size::ZERO)?;
            let (rows, columns) = (b.indices(rows, 1), b.indices(c.size("m", rows)?, 0));
            Ok(b.compare(Compare::Equal, rows, columns))
        },
        "one_hot" => |b, c| {
            let classes = c.size("num_classes", Size::REST)?;
            require!(classes != Size::REST, "its number of classes must be given");
            let shape = [shape(b, c.input()?)?, vec![Size::ONE]].concat();
            let (column, classes) = (b.reshape(c.input()?, &shape), b.indices(classes, 0));
            Ok(b.compare(Compare::Equal, column, classes))
        },
        "tril" | "triu" => |b, c| {
            triangle(
                b,
                c.input()?,
                if c.name() == "tril" { Compare::LessEqual } else { Compare::GreaterEqual },
                c.size("diagonal", Size::ZERO)?,
            )
        },
        _ => return None,
    })
}

pub fn dropout(c: &Call) -> Result<ValueId> {
    let (training, share) = (c.flag("train", false)?, c.float("p", 0.0)?);
    require!(!training || share == 0.0, "it drops values at random; call model.eval() before exporting");
    c.input()
}

/// `filler` in the shape that the argument `size` gives, or else in the input's.
fn filled(b: &mut Builder, c: &Call, filler: ValueId) -> Result<ValueId> {
    c.ignore(&["self"]);
    let shape = if c.has("size") { c.sizes("size")? } else { shape(b, c.input()?)? };
    Ok(b.expand(filler, &shape))
}

fn arange(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let dtype = if c.dtype().is_float() { DType::F64 } else { DType::I64 };
    let mut bound =
        |name: &str, default: f64| if c.has(name) { c.operand(b, name, dtype) } else { Ok(b.scalar(dtype, default)) };
    let operands = [bound("start", 0.0)?, bound("end", 0.0)?, bound("step", 1.0)?];
    Ok(b.add(Op::Range, &operands))
}

/// `0, 1, .. count - 1` in f64, divided by `count - fewer`, or by 1 if that is less.
fn ramp(b: &mut Builder, count: Size, fewer: i64) -> ValueId {
    let intervals = b.size_op(Binary::Sub, count, Size::Known(fewer));
    let intervals = b.size_op(Binary::Max, intervals, Size::ONE);
    let (steps, intervals) = (b.indices(count, 0), b.size_value(intervals));
    let (steps, intervals) = (b.cast(steps, DType::F64), b.cast(intervals, DType::F64));
    b.binary(Binary::Div, steps, intervals)
}

pub fn linspace(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (start, end) = (c.operand(b, "start", DType::F64)?, c.operand(b, "end", DType::F64)?);
    let (way, share) = (b.binary(Binary::Sub, end, start), ramp(b, c.size("steps", Size::ZERO)?, 1));
    let covered = b.binary(Binary::Mul, way, share);
    Ok(b.binary(Binary::Add, start, covered))
}

fn window(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let length = c.count("window_length", 0)?;
    let (alpha, beta) =
        if c.name() == "hann_window" { (0.5, 0.5) } else { (c.float("alpha", 0.54)?, c.float("beta", 0.46)?) };
    let share = ramp(b, length.into(), i64::from(!c.flag("periodic", true)?));
    let angle = b.with_scalar(Binary::Mul, share, std::f64::consts::TAU);
    let wave = b.unary(driftscope_graph::op::Unary::Cos, angle);
    let wave = b.with_scalar(Binary::Mul, wave, if length == 1 { 1.0 - alpha } else { -beta });
    Ok(b.with_scalar(Binary::Add, wave, alpha))
}
