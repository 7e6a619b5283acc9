//! The quantization operators of PT2E, torchao and ExecuTorch.
//!
//! Stored scales become an encoding. Scales that are computed in the run are applied as plain arithmetic.

use std::sync::Arc;

use driftscope_graph::op::{Binary, Compare, Reduce, Unary};
use driftscope_graph::{Builder, DType, Encoding, Granularity, Op, Size, ValueId};

use super::call::{Arg, Call, value};
use super::{Many, One};
use crate::compose::{axis, fixed_size, rank, shape, unsqueeze};
use crate::error::Result;

fn short(name: &str) -> Option<&str> {
    name.strip_prefix("quantized_decomposed.").or_else(|| name.strip_prefix("torchao."))
}

pub fn one(name: &str) -> Option<One> {
    Some(match short(name).unwrap_or(name) {
        "quantize_per_tensor"
        | "quantize_per_channel"
        | "quantize_per_token"
        | "quantize_per_channel_group"
        | "quantize_affine"
            if short(name).is_some() =>
        {
            |b, c| Mapping::new(b, c, c.input()?, c.dtype())?.quantize(b, c.input()?)
        }
        "dequantize_per_tensor"
        | "dequantize_per_channel"
        | "dequantize_per_token"
        | "dequantize_per_channel_group"
        | "dequantize_affine" => |b, c| Mapping::new(b, c, c.input()?, b[c.input()?].dtype)?.dequantize(b, c.input()?),
        "fake_quantize_per_tensor_affine" | "fake_quantize_per_channel_affine" | "fake_quant_per_channel" => {
            fake_quantize
        }
        "add" if short(name).is_some() => |b, c| {
            let encoding = |side: &str| {
                let range =
                    (c.int(&format!("{side}_quant_min"), 0)? as i32, c.int(&format!("{side}_quant_max"), 0)? as i32);
                let (scale, zero_point) =
                    (c.float(&format!("{side}_scale"), 1.0)?, c.int(&format!("{side}_zero_point"), 0)? as i32);
                Result::Ok(Arc::new(Encoding::per_tensor(c.dtype(), range, scale, zero_point)))
            };
            let (left, right) = (
                b.add(Op::Dequantize(encoding("a")?), &[c.input()?]),
                b.add(Op::Dequantize(encoding("b")?), &[c.tensor("b")?]),
            );
            let sum = b.binary(Binary::Add, left, right);
            Ok(b.add(Op::Quantize(encoding("out")?), &[sum]))
        },
        "embedding_byte" => |b, c| embedding(b, c, 8),
        "embedding_4bit" => |b, c| embedding(b, c, 4),
        "embedding_2bit" => |b, c| embedding(b, c, 2),
        _ => return None,
    })
}

fn fake_quantize(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let mapping = Mapping::new(b, c, c.input()?, DType::I32)?;
    let codes = mapping.quantize(b, c.input()?)?;
    mapping.dequantize(b, codes)
}

pub fn many(name: &str) -> Option<Many> {
    if name.starts_with("fake_quantize_per_") && name.ends_with("_affine_cachemask") {
        // The second result serves only the backward pass.
        return Some(|b, c| Ok(vec![fake_quantize(b, c)?, c.input()?]));
    }
    let known = ["", "_symmetric", "_affine", "_per_token", "_per_token_asymmetric", "_per_token_asymmetric_impl"];
    known.contains(&short(name)?.trim_start_matches('_').strip_prefix("choose_qparams")?).then_some(choose)
}

fn first_given<'a>(c: &'a Call, names: &[&str]) -> &'a Arg {
    names.iter().map(|name| c.get(name)).find(|arg| !matches!(arg, Arg::None)).unwrap_or(&Arg::None)
}

/// The numbers that an argument holds, if they are stored.
fn stored(b: &Builder, arg: &Arg) -> Option<Vec<f64>> {
    match arg {
        Arg::None => Some(vec![0.0]),
        &Arg::Tensor(value) => Some(b[b.graph().skip_identities(value)].constant()?.values::<f64>().into_owned()),
        number => Some(vec![number.number()?]),
    }
}

/// The range of the codes: the arguments', or else the type's.
fn code_range(b: &Builder, c: &Call, dtype: DType) -> Result<(f64, f64)> {
    let (min, max) = dtype.integer_range().ok_or_else(|| problem!("codes of type {dtype} are not supported"))?;
    let bound = |names: &[&str], default: i64| match first_given(c, names) {
        Arg::None => Ok(default as f64),
        given => stored(b, given)
            .and_then(|numbers| numbers.first().copied())
            .ok_or_else(|| problem!("the range of its codes must be fixed")),
    };
    Ok((bound(&["quant_min", "qmin"], min)?, bound(&["quant_max", "qmax"], max)?))
}

/// For each axis of `x`, how many entries share a scale. `None` is all of them.
fn block(b: &Builder, c: &Call, x: ValueId) -> Result<Vec<Option<usize>>> {
    let rank = rank(b, x)?;
    let but_last = |last: Option<usize>| (1..=rank).map(|count| if count == rank { last } else { Some(1) }).collect();
    let block: Vec<Option<usize>> = if c.has("block_size") {
        c.sizes("block_size")?.into_iter().map(|size| size.known().map(|size| size.max(1) as usize)).collect()
    } else if c.has("axis") {
        let axis = axis(c.int("axis", 0)?, rank)?;
        (0..rank).map(|at| (at == axis).then_some(1)).collect()
    } else if c.name().ends_with("group") {
        but_last(Some(c.count("group_size", 128)?))
    } else if c.name().contains("per_token") {
        but_last(None)
    } else {
        vec![None; rank]
    };
    require!(block.len() == rank, "its block does not fit {rank} axes");
    Ok(block
        .into_iter()
        .enumerate()
        .map(|(axis, block)| block.filter(|&block| b[x].size(axis).is_none_or(|size| block < size)))
        .collect())
}

/// `x` with each axis split into the blocks and the entries of a block, and the shape of its scales in that form.
fn blocked(b: &mut Builder, x: ValueId, block: &[Option<usize>]) -> Result<(ValueId, Vec<Size>)> {
    let shape = shape(b, x)?;
    let split = |(size, block): (Size, &Option<usize>)| match *block {
        None => [Size::ONE, size],
        Some(block) => [b.size_op(Binary::FloorDiv, size, block.into()), block.into()],
    };
    let pairs: Vec<[Size; 2]> = shape.into_iter().zip(block).map(split).collect();
    Ok((b.reshape(x, pairs.as_flattened()), pairs.iter().flat_map(|&[count, _]| [count, Size::ONE]).collect()))
}

enum Mapping<'a> {
    Stored(Arc<Encoding>),
    Computed { scale: &'a Arg, zero_point: &'a Arg, block: Vec<Option<usize>>, range: (f64, f64), shifts_first: bool },
}

impl<'a> Mapping<'a> {
    fn new(b: &Builder, c: &'a Call, x: ValueId, dtype: DType) -> Result<Self> {
        c.ignore(&["input_dtype"]);
        let (scale, zero_point) =
            (first_given(c, &["scale", "scales"]), first_given(c, &["zero_point", "zero_points"]));
        let (block, range) = (block(b, c, x)?, code_range(b, c, dtype)?);
        // These two add the zero point before they round, which breaks ties differently.
        let shifts_first =
            c.name().ends_with(".quantize_per_token") || c.name().ends_with(".quantize_per_channel_group");
        let encoding = || {
            let (scales, zero_points) = (stored(b, scale)?, stored(b, zero_point)?);
            let whole = zero_points.iter().all(|zero| zero.fract() == 0.0 && (!shifts_first || zero % 2.0 == 0.0));
            let granularity = match (0..block.len()).filter(|&axis| block[axis].is_some()).collect::<Vec<_>>()[..] {
                [] => Granularity::Tensor,
                [axis] if block[axis] == Some(1) => Granularity::Axis(axis),
                _ => Granularity::Blocks(
                    block.iter().enumerate().map(|(axis, block)| block.or(b[x].size(axis))).collect::<Option<_>>()?,
                ),
            };
            let usable = whole && !scales.is_empty() && [1, scales.len()].contains(&zero_points.len());
            let zero_points = zero_points.into_iter().map(|zero| zero as i32).collect();
            usable.then_some(Encoding {
                dtype,
                min: range.0 as i32,
                max: range.1 as i32,
                granularity,
                scales,
                zero_points,
                divides: false,
            })
        };
        Ok(match encoding() {
            Some(encoding) => Self::Stored(Arc::new(encoding)),
            None => Self::Computed { scale, zero_point, block, range, shifts_first },
        })
    }

    /// The scales and zero points in f32, shaped to go with the blocked tensor.
    fn parameters(b: &mut Builder, arguments: [&Arg; 2], shape: &[Size]) -> Result<[ValueId; 2]> {
        let mut parameter = |arg: &Arg| {
            let numbers = value(b, if let Arg::None = arg { &Arg::Int(0) } else { arg }, DType::F32)?;
            Ok::<_, crate::error::Problem>(if b[numbers].rank() == Some(0) {
                numbers
            } else {
                b.reshape(numbers, shape)
            })
        };
        Ok([parameter(arguments[0])?, parameter(arguments[1])?])
    }

    fn quantize(&self, b: &mut Builder, x: ValueId) -> Result<ValueId> {
        let x = b.cast(x, DType::F32);
        let (scale, zero_point, block, (min, max), shifts_first) = match self {
            Self::Stored(encoding) => return Ok(b.add(Op::Quantize(encoding.clone()), &[x])),
            Self::Computed { scale, zero_point, block, range, shifts_first } => {
                (scale, zero_point, block, range, shifts_first)
            }
        };
        let (shape, (blocks, grid)) = (shape(b, x)?, blocked(b, x, block)?);
        let [scale, zero_point] = Self::parameters(b, [scale, zero_point], &grid)?;
        let inverse = b.unary(Unary::Reciprocal, scale);
        let steps = b.binary(Binary::Mul, blocks, inverse);
        let steps = if *shifts_first { steps } else { b.unary(Unary::Round, steps) };
        let codes = b.binary(Binary::Add, steps, zero_point);
        let codes = b.unary(Unary::Round, codes);
        let codes = b.unary(Unary::Clamp { min: *min, max: *max }, codes);
        Ok(b.reshape(codes, &shape))
    }

    fn dequantize(&self, b: &mut Builder, codes: ValueId) -> Result<ValueId> {
        let (scale, zero_point, block) = match self {
            Self::Stored(encoding) => return Ok(b.add(Op::Dequantize(encoding.clone()), &[codes])),
            Self::Computed { scale, zero_point, block, .. } => (scale, zero_point, block),
        };
        let codes = b.cast(codes, DType::F32);
        let (shape, (blocks, grid)) = (shape(b, codes)?, blocked(b, codes, block)?);
        let [scale, zero_point] = Self::parameters(b, [scale, zero_point], &grid)?;
        let steps = b.binary(Binary::Sub, blocks, zero_point);
        let reals = b.binary(Binary::Mul, steps, scale);
        Ok(b.reshape(reals, &shape))
    }
}

/// The scales and zero points that fit a tensor's range.
fn choose(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["scale_dtype", "zero_point_dtype", "keepdim"]);
    let (x, name) = (c.input()?, c.name());
    let &Arg::DType(dtype) = first_given(c, &["target_dtype", "dtype"]) else {
        unsupported!("the type of its codes is not supported")
    };
    let ((min, max), block) = (code_range(b, c, dtype)?, block(b, c, x)?);
    let (blocks, grid) = blocked(b, x, &block)?;
    let within: Vec<usize> = (1..grid.len()).step_by(2).collect();
    let (lowest, highest) =
        (b.reduce(Reduce::Min, blocks, &within, false), b.reduce(Reduce::Max, blocks, &within, false));
    let (lowest, highest) =
        (b.unary(Unary::Clamp { min: f64::NEG_INFINITY, max: 0.0 }, lowest), b.unary(Unary::RELU, highest));
    let per_token_symmetric = name.ends_with("per_token");
    let mapping = c.text(
        "mapping_type",
        if name.ends_with("_symmetric") || per_token_symmetric { "SYMMETRIC" } else { "ASYMMETRIC" },
    )?;
    let [below, above] = match mapping {
        _ if per_token_symmetric => [-max, max],
        "SYMMETRIC" => [(min - max) / 2.0, (max - min) / 2.0],
        _ => [min, max],
    };
    let scale = if mapping == "ASYMMETRIC" {
        let span = b.binary(Binary::Sub, highest, lowest);
        b.with_scalar(Binary::Div, span, max - min)
    } else {
        let (low, high) = (b.with_scalar(Binary::Div, lowest, below), b.with_scalar(Binary::Div, highest, above));
        b.binary(Binary::Max, low, high)
    };
    let floor = match name {
        _ if per_token_symmetric => 1e-5 / max,
        _ if name.ends_with("affine") => f32::MIN_POSITIVE.into(),
        _ => f32::EPSILON.into(),
    };
    let scale = b.unary(Unary::Clamp { min: c.float("eps", floor)?, max: f64::INFINITY }, scale);
    let zero_point = if mapping == "ASYMMETRIC" {
        let mut from_end = |end: ValueId, code: f64| {
            let (steps, code) = (b.binary(Binary::Div, end, scale), b.scalar(b[scale].dtype, code));
            (b.binary(Binary::Sub, code, steps), b.binary(Binary::Add, code, steps))
        };
        let ((mut zero, low_error), (from_high, high_error)) = (from_end(lowest, min), from_end(highest, max));
        if name.contains("per_token") {
            let error = b.binary(Binary::Add, low_error, high_error);
            let prefer_low = b.compare_scalar(Compare::Greater, error, 0.0);
            zero = b.select(prefer_low, zero, from_high);
        }
        let zero = b.unary(Unary::Round, zero);
        b.unary(Unary::Clamp { min, max }, zero)
    } else {
        let zeros = b.with_scalar(Binary::Mul, scale, 0.0);
        b.with_scalar(Binary::Add, zeros, ((max + min + 1.0) / 2.0).trunc())
    };
    // The declared shape keeps all the axes, or those with several blocks, or is one vector.
    let counts = grid.iter().step_by(2).copied();
    let divided: Vec<Size> = counts.clone().filter(|&count| count != Size::ONE).collect();
    let shape = match c.result_dims() {
        dims if dims.len() == block.len() => counts.collect(),
        dims if dims.len() == divided.len() => divided,
        dims => dims.iter().map(|size| size.map_or(Size::REST, Size::from)).collect(),
    };
    Ok(vec![b.reshape(scale, &shape), b.reshape(zero_point, &shape)])
}

/// Looks up rows of codes with their scales. Codes below 8 bits are packed, and offset to be unsigned.
fn embedding(b: &mut Builder, c: &Call, bits: u32) -> Result<ValueId> {
    c.ignore(&["weight_quant_min", "weight_quant_max"]);
    let (indices, scales) = (c.tensor("indices")?, c.tensor("weight_scales")?);
    let (outer, groups) = (shape(b, indices)?, if rank(b, scales)? == 2 { fixed_size(b, scales, 1)? } else { 1 });
    let rows = |b: &mut Builder, table| b.add(Op::Gather { axis: 0 }, &[table, indices]);
    let mut codes = rows(b, c.input()?);
    if bits < 8 {
        let shifts =
            b.literal(driftscope_graph::Tensor::vector(if bits == 4 { vec![4i32, 0] } else { vec![0, 2, 4, 6] }));
        codes = b.cast(codes, DType::I32);
        codes = unsqueeze(b, codes, outer.len() + 1)?;
        codes = b.binary(Binary::ShiftRight, codes, shifts);
        codes = b.with_scalar(Binary::And, codes, f64::from((1 << bits) - 1));
        codes = b.with_scalar(Binary::Sub, codes, f64::from(1 << (bits - 1)));
    }
    let mut reals = b.cast(codes, DType::F32);
    reals = b.reshape(reals, &[&outer[..], &[groups.into(), Size::REST]].concat());
    for (op, table) in [(Binary::Sub, c.optional_tensor("weight_zero_points")?), (Binary::Mul, Some(scales))] {
        if let Some(table) = table {
            let numbers = rows(b, table);
            let numbers = b.cast(numbers, DType::F32);
            let numbers = b.reshape(numbers, &[&outer[..], &[groups.into(), Size::ONE]].concat());
            reals = b.binary(op, reals, numbers);
        }
    }
    Ok(b.reshape(reals, &[&outer[..], &[Size::REST]].concat()))
}
