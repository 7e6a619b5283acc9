//! Quantize and dequantize, and the operators on codes.
//!
//! A QLinear operator becomes its float operator between such a pair, which is its definition.

use std::sync::Arc;

use driftscope_graph::op::{Binary, IntProduct, Product, Reduce, Unary};
use driftscope_graph::{Builder, DType, Encoding, Granularity, Op, Size, ValueId};

use super::call::Call;
use super::elementwise::converted;
use super::stored::{Element, Narrow};
use super::{Many, One};
use crate::compose::{axis, interleave, rank, shape};
use crate::error::Result;

pub fn one(op: &str) -> Option<One> {
    Some(match op.trim_start_matches("com.microsoft.") {
        "QuantizeLinear" => |b, c| {
            c.ignore(&["saturate", "precision"]);
            quantize(b, c, c.input(0)?, 1)
        },
        "DequantizeLinear" => |b, c| {
            let reals = dequantize(b, c, 0, c.int("axis", 1))?;
            Ok(b.cast(reals, c.element("output_dtype")?.map_or(b[c.input(1)?].dtype, |(dtype, _)| dtype)))
        },
        "QLinearConv" => |b, c| layer(b, c, "Conv", 0, [6, 8]),
        "QLinearMatMul" => |b, c| layer(b, c, "MatMul", -1, [6, 8]),
        "QGemm" => |b, c| layer(b, c, "Gemm", i64::from(!c.flag("transB", false)), [7, 6]),
        "QLinearAdd"
        | "QLinearMul"
        | "QLinearSigmoid"
        | "QLinearLeakyRelu"
        | "QLinearSoftmax"
        | "QLinearAveragePool"
        | "QLinearGlobalAveragePool"
        | "QLinearConcat" => |b, c| {
            supported!(!c.flag("channels_last", false), "channels-last pooling is not supported");
            let (op, count) = (c.op.rsplit("QLinear").next().unwrap_or_default(), c.inputs.len());
            let (operands, result) = if op == "Concat" {
                (2..count, 0)
            } else {
                (0..count.saturating_sub(1) / 3 * 3, count.saturating_sub(1) / 3 * 3)
            };
            let reals = operands
                .step_by(3)
                .map(|position| dequantize(b, c, position, 1).map(Some))
                .collect::<Result<Vec<_>>>()?;
            let real = super::emit(b, &c.as_op(op, &reals))?[0];
            quantize(b, c, real, result)
        },
        "MatMulInteger" | "ConvInteger" => integer_product,
        _ => return None,
    })
}

pub fn many(op: &str) -> Option<Many> {
    (op == "DynamicQuantizeLinear").then_some(|b, c| {
        let (x, axes) = (c.input(0)?, Vec::from_iter(0..rank(b, c.input(0)?)?));
        let (low, high) = (b.reduce(Reduce::Min, x, &axes, false), b.reduce(Reduce::Max, x, &axes, false));
        let (low, high) = (b.unary(Unary::Clamp { min: f64::NEG_INFINITY, max: 0.0 }, low), b.unary(Unary::RELU, high));
        let span = b.binary(Binary::Sub, high, low);
        let scale = b.with_scalar(Binary::Div, span, 255.0);
        let scale = b.unary(Unary::Clamp { min: f32::MIN_POSITIVE.into(), max: f64::INFINITY }, scale);
        let [low, steps] = [low, x].map(|real| {
            let steps = b.binary(Binary::Div, real, scale);
            b.unary(Unary::Round, steps)
        });
        let [zero, codes] = [b.unary(Unary::Neg, low), b.binary(Binary::Sub, steps, low)].map(|codes| {
            let codes = b.unary(Unary::Clamp { min: 0.0, max: 255.0 }, codes);
            b.cast(codes, DType::U8)
        });
        Ok(vec![codes, scale, zero])
    })
}

/// For `x`, from the scale at input `position` and the zero point after it.
fn encoding(
    b: &Builder,
    c: &Call,
    x: ValueId,
    position: usize,
    along: i64,
    (dtype, narrow): Element,
) -> Result<Arc<Encoding>> {
    let (scales, block) = (c.required(b, c.input(position)?)?, c.int("block_size", 0));
    let zero_points = c
        .optional(position + 1)
        .map(|zero| c.required(b, zero))
        .transpose()?
        .map_or(vec![0], |zeros| zeros.values().into_owned());
    require!(
        !scales.is_empty() && [1, scales.len()].contains(&zero_points.len()),
        "its scales and zero points do not agree"
    );
    let granularity = match (scales.len(), block) {
        (1, _) => Granularity::Tensor,
        (_, ..=0) => Granularity::Axis(axis(along, rank(b, x)?)?),
        _ => {
            let (rank, along) = (rank(b, x)?, axis(along, rank(b, x)?)?);
            Granularity::Blocks((0..rank).map(|axis| if axis == along { block as usize } else { 1 }).collect())
        }
    };
    let (min, max) = dtype
        .integer_range()
        .filter(|_| dtype.size() <= 4)
        .ok_or_else(|| problem!("codes of type {dtype} are not supported"))?;
    let dropped = narrow.and_then(Narrow::integer_bits).map_or(0, |bits| 8 - bits);
    Ok(Arc::new(Encoding {
        dtype,
        min: (min >> dropped) as i32,
        max: (max >> dropped) as i32,
        granularity,
        scales: scales.values().into_owned(),
        zero_points,
        divides: true,
    }))
}

/// The scale at `position`, shaped to meet `x`. Codes that are floats have no encoding, so they are only run.
fn float_scale(b: &mut Builder, c: &Call, x: ValueId, position: usize, along: i64) -> Result<ValueId> {
    let (scale, rank) = (b.cast(c.input(position)?, DType::F32), rank(b, x)?);
    let has_offset = c.optional(position + 1).map(|zero| c.required(b, zero)).transpose()?;
    require!(
        has_offset.is_none_or(|zero| zero.values::<f32>().iter().all(|&own| own == 0.0)),
        "floats have no zero point"
    );
    if b[scale].shape().is_some_and(|shape| shape.iter().all(|&size| size == 1)) {
        return Ok(b.reshape(scale, &[]));
    }
    let axis = axis(along, rank)?;
    if c.int("block_size", 0) == 0 {
        return Ok(b.along_axis(scale, axis, rank));
    }
    let (each, length) = (interleave(b, scale, axis, c.count("block_size", 1)?.into())?, b.size(x, axis));
    Ok(b.narrow(each, axis, Size::ZERO, length))
}

fn quantize(b: &mut Builder, c: &Call, x: ValueId, position: usize) -> Result<ValueId> {
    let stated = c.element("output_dtype")?;
    let element = c.optional(position + 1).map(|zero| c.element_of(b, zero)).or(stated).unwrap_or((DType::U8, None));
    if let (_, Some(Narrow::Float(_))) = element {
        let (scale, x) = (float_scale(b, c, x, position, c.int("axis", 1))?, b.cast(x, DType::F32));
        let steps = b.binary(Binary::Div, x, scale);
        return Ok(converted(b, c, steps, element));
    }
    let (encoding, x) = (encoding(b, c, x, position, c.int("axis", 1), element)?, b.cast(x, DType::F32));
    let codes = b.add(Op::Quantize(encoding), &[x]);
    c.context.narrow.borrow_mut().extend(element.1.map(|bits| (codes, bits)));
    Ok(codes)
}

/// The input at `position`, which its scale and zero point follow.
fn dequantize(b: &mut Builder, c: &Call, position: usize, along: i64) -> Result<ValueId> {
    let (codes, scale) = (c.input(position)?, c.input(position + 1)?);
    if let (_, Some(Narrow::Float(_))) = c.element_of(b, codes) {
        let scale = float_scale(b, c, codes, position + 1, along)?;
        return Ok(b.binary(Binary::Mul, codes, scale));
    }
    let is_computed = c.constant(b, scale).is_none() && !matches!(b[b.graph().skip_identities(scale)].op, Op::Input);
    if !is_computed || b[scale].rank() != Some(0) {
        let encoding = encoding(b, c, codes, position + 1, along, c.element_of(b, codes))?;
        return Ok(rows_of_reals(b, codes, &encoding).unwrap_or_else(|| b.add(Op::Dequantize(encoding), &[codes])));
    }
    let steps = centred(b, codes, c.optional(position + 2));
    let (steps, scale) = (b.cast(steps, DType::F32), b.cast(scale, DType::F32));
    Ok(b.binary(Binary::Mul, steps, scale))
}

/// Rows that are gathered as codes become rows of the dequantized table, which is then a weight like any other.
fn rows_of_reals(b: &mut Builder, codes: ValueId, encoding: &Arc<Encoding>) -> Option<ValueId> {
    let gather = b[b.graph().skip_identities(codes)].clone();
    let (Op::Gather { .. }, &[table, indices]) = (&gather.op, &gather.inputs[..]) else { return None };
    if encoding.scales.len() != 1 || !matches!(b[b.graph().skip_identities(table)].op, Op::Constant(..)) {
        return None;
    }
    let reals = b.add(Op::Dequantize(encoding.clone()), &[table]);
    let reader = std::mem::replace(&mut b.origin, gather.origin);
    let rows = b.add(gather.op, &[reals, indices]);
    b.origin = reader;
    Some(rows)
}

fn centred(b: &mut Builder, codes: ValueId, zero_point: Option<ValueId>) -> ValueId {
    let codes = b.cast(codes, DType::I32);
    zero_point.map_or(codes, |zero| {
        let zero = b.cast(zero, DType::I32);
        b.binary(Binary::Sub, codes, zero)
    })
}

/// The result's scale and the bias are at the given positions. With no such scale the result stays real.
fn layer(
    b: &mut Builder,
    c: &Call,
    op: &'static str,
    channel_axis: i64,
    [result, bias]: [usize; 2],
) -> Result<ValueId> {
    let mut reals = vec![Some(dequantize(b, c, 0, -2)?), Some(dequantize(b, c, 3, channel_axis)?)];
    if let Some(bias) = c.optional(bias) {
        let (input, weight) = (c.required(b, c.input(1)?)?.values::<f32>()[0], c.required(b, c.input(4)?)?);
        let scales =
            weight.values::<f32>().iter().map(|scale| f64::from(scale * input) * c.float("alpha", 1.0)).collect();
        let encoding = Encoding {
            granularity: Granularity::Axis(0),
            scales,
            ..Encoding::per_tensor(DType::I32, (i32::MIN, i32::MAX), 1.0, 0)
        };
        reals.push(Some(b.add(Op::Dequantize(Arc::new(encoding)), &[bias])));
    }
    let real = super::emit(b, &c.as_op(op, &reals))?[0];
    if c.optional(result).is_some() { quantize(b, c, real, result) } else { Ok(real) }
}

fn integer_product(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let is_conv = c.op == "ConvInteger";
    let (mut operands, mut zero_points) = ([c.input(0)?, c.input(1)?], [0; 2]);
    for side in 0..2 {
        let Some(zero) = c.optional(2 + side) else { continue };
        if let Some(&[known]) = c.constant(b, zero).as_ref().map(|zero| zero.values::<i32>()).as_deref() {
            zero_points[side] = known;
            continue;
        }
        let rank = rank(b, operands[side])?;
        let zero = match (shape(b, zero)?.len(), is_conv, side) {
            (1, true, _) => b.along_axis(zero, 0, rank),
            (1, false, 0) => b.reshape(zero, &[Size::REST, Size::ONE]),
            _ => zero,
        };
        operands[side] = centred(b, operands[side], Some(zero));
    }
    let product = if is_conv { Product::Conv(super::window::convolution(b, c)?) } else { Product::MatMul };
    Ok(b.add(Op::IntProduct(IntProduct { product, zero_points, accumulator_bits: 32 }), &operands))
}
