//! ONNX Runtime's layers on weights of a few bits in blocks, and on activations that are quantized as they come.
//!
//! Stored codes become a dequantize node with their encoding, as in a QDQ file.

use std::sync::Arc;

use driftscope_graph::op::{Binary, ConstantKind, Reduce, Unary};
use driftscope_graph::{Builder, DType, Encoding, Granularity, Op, Size, Tensor, ValueId};

use super::One;
use super::call::Call;
use super::fused::plus;
use super::stored::Narrow;
use crate::bytes::unpacked;
use crate::compose::{axis, rank, shape};
use crate::error::Result;

/// The level at which ONNX Runtime's CPU rounds the input to int8, block by block.
const INT8_ACCURACY: i64 = 4;

pub fn one(op: &str) -> Option<One> {
    Some(match op.strip_prefix("com.microsoft.")? {
        "MatMulNBits" => matmul_bits,
        "GatherBlockQuantized" => gather_blocks,
        "DynamicQuantizeMatMul" => |b, c| {
            let input = super::emit(b, &c.as_op("DynamicQuantizeLinear", &c.inputs[..1.min(c.inputs.len())]))?;
            let result = scaled_product(
                b,
                c,
                [input[0], c.input(1)?],
                [input[1], c.input(2)?],
                [Some(input[2]), c.optional(3)],
            )?;
            Ok(plus(b, result, c.optional(4)))
        },
        "MatMulIntegerToFloat" => |b, c| {
            let result = scaled_product(
                b,
                c,
                [c.input(0)?, c.input(1)?],
                [c.input(2)?, c.input(3)?],
                [c.optional(4), c.optional(5)],
            )?;
            Ok(plus(b, result, c.optional(6)))
        },
        _ => return None,
    })
}

/// The product of two sides' codes, as reals.
pub fn scaled_product(
    b: &mut Builder,
    c: &Call,
    codes: [ValueId; 2],
    scales: [ValueId; 2],
    zeros: [Option<ValueId>; 2],
) -> Result<ValueId> {
    let sums = super::emit(b, &c.as_op("MatMulInteger", &[Some(codes[0]), Some(codes[1]), zeros[0], zeros[1]]))?[0];
    let (sums, scale) = (b.cast(sums, b[scales[0]].dtype), b.binary(Binary::Mul, scales[0], scales[1]));
    Ok(b.binary(Binary::Mul, sums, scale))
}

fn bits_of(c: &Call) -> Result<u32> {
    let bits = c.int("bits", 4);
    supported!([2, 4, 8].contains(&bits), "weights of {bits} bits are not supported");
    Ok(bits as u32)
}

/// Unsigned codes in rows that each start a new byte, as signed ones in `rows` of `length`.
fn signed_rows(packed: &Tensor, bits: u32, rows: usize, length: usize) -> Result<Vec<i8>> {
    let stride =
        packed.bytes().len().checked_div(rows).filter(|stride| stride * 8 >= length * bits as usize && *stride > 0);
    let Some(stride) = stride.filter(|stride| packed.dtype() == DType::U8 && stride * rows == packed.len()) else {
        refuse!("its packed codes {packed:?} do not hold {rows} rows of {length}")
    };
    let (middle, mut codes) = (1u8 << (bits - 1), Vec::with_capacity(rows * length));
    for row in packed.bytes().chunks(stride) {
        codes.extend(unpacked(row, bits, DType::U8, length).bytes().iter().map(|code| code.wrapping_sub(middle) as i8));
    }
    Ok(codes)
}

/// The reals of signed codes, which take the place and the name of the `stored` tensor.
fn dequantized(
    b: &mut Builder,
    stored: ValueId,
    codes: Tensor,
    bits: u32,
    block: Vec<usize>,
    scales: &Tensor,
    zero_points: Vec<i32>,
) -> Result<ValueId> {
    let count: usize = codes.shape().iter().zip(&block).map(|(size, block)| size.div_ceil(*block)).product();
    require!(
        scales.len() == count && [1, count].contains(&zero_points.len()),
        "its scales and zero points do not fit its {count} blocks"
    );
    let (source, half) = (b[stored].clone(), 1 << (bits - 1));
    let reader = std::mem::replace(&mut b.origin, source.origin.clone());
    let codes = b.add(Op::Constant(codes, ConstantKind::Stored), &[]);
    let codes = b.name(codes, source.label());
    b.origin = reader;
    let (granularity, scales) = (Granularity::Blocks(block), scales.values().into_owned());
    let encoding =
        Encoding { granularity, scales, zero_points, ..Encoding::per_tensor(DType::I8, (-half, half - 1), 1.0, 0) };
    Ok(b.add(Op::Dequantize(Arc::new(encoding)), &[codes]))
}

/// `x` with each block of its last axis rounded to 255 levels around zero.
fn rounded_by_block(b: &mut Builder, x: ValueId, depth: usize, block: usize) -> Result<ValueId> {
    let (sizes, padding) = (shape(b, x)?, depth.next_multiple_of(block) - depth);
    let padded = if padding > 0 {
        crate::compose::padded(b, x, driftscope_graph::op::PadMode::Constant, &[Size::ZERO, padding.into()], 0.0)?
    } else {
        x
    };
    let blocks = b.reshape(padded, &[Size::REST, block.into()]);
    let magnitudes = b.unary(Unary::Abs, blocks);
    let peaks = b.reduce(Reduce::Max, magnitudes, &[1], true);
    let steps = b.with_scalar(Binary::Div, peaks, 127.0);
    let steps = b.unary(Unary::Clamp { min: f32::MIN_POSITIVE.into(), max: f64::INFINITY }, steps);
    let codes = b.binary(Binary::Div, blocks, steps);
    let codes = b.unary(Unary::Round, codes);
    let (reals, last) = (b.binary(Binary::Mul, codes, steps), sizes.len().saturating_sub(1));
    let whole = b.reshape(reals, &[&sizes[..last], &[(depth + padding).into()]].concat());
    Ok(if padding > 0 { b.narrow(whole, last, Size::ZERO, depth.into()) } else { whole })
}

fn matmul_bits(b: &mut Builder, c: &Call) -> Result<ValueId> {
    supported!(c.optional(4).is_none(), "reordered groups (g_idx) are not supported");
    let (bits, depth, count, block) = (bits_of(c)?, c.count("K", 0)?, c.count("N", 0)?, c.count("block_size", 0)?);
    let (dtype, blocks) = (b[c.input(0)?].dtype, depth.div_ceil(block));
    let codes = Tensor::new([count, depth], signed_rows(&c.required(b, c.input(1)?)?, bits, count, depth)?);
    let zero_points = match c.optional(3).map(|own| c.required(b, own)).transpose()? {
        None => vec![0],
        Some(zeros) if zeros.dtype() == DType::U8 => {
            signed_rows(&zeros, bits, count, blocks)?.into_iter().map(i32::from).collect()
        }
        Some(_) => unsupported!("zero points in floats are not supported"),
    };
    let scales = c.required(b, c.input(2)?)?;
    let (weights, mut x) = (
        dequantized(b, c.input(1)?, codes, bits, vec![1, block], &scales, zero_points)?,
        b.cast(c.input(0)?, DType::F32),
    );
    if c.int("accuracy_level", 0) == INT8_ACCURACY {
        x = rounded_by_block(b, x, depth, block)?;
    }
    let bias = c.optional(5).map(|bias| b.cast(bias, DType::F32));
    let result = b.add(Op::Linear, &Vec::from_iter([x, weights].into_iter().chain(bias)));
    Ok(b.cast(result, dtype))
}

fn gather_blocks(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (stored, data, scales) = (c.input(0)?, c.required(b, c.input(0)?)?, c.required(b, c.input(2)?)?);
    let [along, quantized] =
        [("gather_axis", 0), ("quantize_axis", 1)].map(|(key, default)| axis(c.int(key, default), data.rank()));
    let (zeros, narrow) = (
        c.optional(3).map(|own| c.required(b, own)).transpose()?,
        c.element_of(b, stored).1.and_then(Narrow::integer_bits),
    );
    let (bits, quantized, mut block) = (narrow.unwrap_or(bits_of(c)?), quantized?, vec![1; rank(b, stored)?]);
    *block.get_mut(quantized).ok_or_else(|| problem!("it needs a table"))? = c.count("block_size", 128)?;
    let (codes, zero_points) = if narrow.is_some() {
        // Typed 4-bit codes have a zero point of 0, signed or not.
        let middle = if data.dtype() == DType::U8 { 1 << (bits - 1) } else { 0 };
        let signed = |own: &Tensor| Vec::from_iter(own.values::<i32>().iter().map(|code| code - middle));
        (Tensor::new(data.shape(), signed(&data)).cast(DType::I8), zeros.as_ref().map_or(vec![-middle], signed))
    } else {
        let (Some((&last, outer)), Some(&blocks)) = (data.shape().split_last(), scales.shape().last()) else {
            refuse!("it needs a table")
        };
        let (rows, length) = (outer.iter().product(), last * 8 / bits as usize);
        let zero_points = zeros.map(|own| signed_rows(&own, bits, rows, blocks)).transpose()?.unwrap_or(vec![0]);
        (
            Tensor::new([outer, &[length]].concat(), signed_rows(&data, bits, rows, length)?),
            zero_points.into_iter().map(i32::from).collect(),
        )
    };
    let table = dequantized(b, stored, codes, bits, block, &scales, zero_points)?;
    let rows = b.add(Op::Gather { axis: along? }, &[table, c.input(1)?]);
    Ok(b.cast(rows, scales.dtype()))
}
