//! Small arrangements of operators that several importers need.

use driftscope_graph::op::{Binary, Cell, Compare, PadMode, Reduce, Unary};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use crate::error::Result;

/// A possibly negative axis as an index. PyTorch lets a scalar have one axis.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank.max(1) as i64;
    require!((-rank..rank).contains(&axis), "axis {axis} is outside a tensor of rank {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

pub fn rank(b: &Builder, x: ValueId) -> Result<usize> {
    b[x].rank().ok_or_else(|| problem!("the rank of `{}` is not known", b[x].label()))
}

pub fn shape(b: &mut Builder, x: ValueId) -> Result<Vec<Size>> {
    Ok(b.sizes(x, rank(b, x)?))
}

/// A size that has to be known before the run.
pub fn fixed_size(b: &Builder, x: ValueId, axis: usize) -> Result<usize> {
    b[x].size(axis).ok_or_else(|| problem!("axis {axis} of `{}` must have a fixed size", b[x].label()))
}

/// Replaces one axis by several.
pub fn split_axis(b: &mut Builder, x: ValueId, axis: usize, sizes: &[Size]) -> Result<ValueId> {
    let shape = shape(b, x)?;
    require!(axis < shape.len(), "`{}` has no axis {axis}", b[x].label());
    Ok(b.reshape(x, &[&shape[..axis], sizes, &shape[axis + 1..]].concat()))
}

pub fn unsqueeze(b: &mut Builder, x: ValueId, axis: usize) -> Result<ValueId> {
    let mut shape = shape(b, x)?;
    shape.insert(axis.min(shape.len()), Size::ONE);
    Ok(b.reshape(x, &shape))
}

pub fn squeeze(b: &mut Builder, x: ValueId, axes: &[usize]) -> Result<ValueId> {
    let kept: Vec<Size> = (0..rank(b, x)?).filter(|axis| !axes.contains(axis)).map(|axis| b.size(x, axis)).collect();
    Ok(b.reshape(x, &kept))
}

pub fn select(b: &mut Builder, x: ValueId, axis: usize, index: Size) -> ValueId {
    let index = b.size_value(index);
    b.add(Op::Gather { axis }, &[x, index])
}

/// Repeats each entry of an axis in place.
pub fn interleave(b: &mut Builder, x: ValueId, axis: usize, repeats: Size) -> Result<ValueId> {
    let mut shape = shape(b, x)?;
    require!(axis < shape.len(), "it needs an axis to repeat");
    let spaced = unsqueeze(b, x, axis + 1)?;
    let repeated = b.expand(spaced, &[&shape[..=axis], &[repeats], &shape[axis + 1..]].concat());
    shape[axis] = b.size_op(Binary::Mul, shape[axis], repeats);
    Ok(b.reshape(repeated, &shape))
}

/// Windows of `size` entries of an axis, `step` apart, along a new last axis.
pub fn windows(b: &mut Builder, x: ValueId, axis: usize, size: Size, step: Size) -> Result<ValueId> {
    let mut shape = shape(b, x)?;
    require!(axis < shape.len(), "it needs an axis to slide along");
    let (mut strides, room) = (strides(b, &shape), b.size_op(Binary::Sub, shape[axis], size));
    let steps = b.size_op(Binary::FloorDiv, room, step);
    shape[axis] = b.size_op(Binary::Add, steps, Size::ONE);
    shape.push(size);
    strides.push(strides[axis]);
    strides[axis] = b.size_op(Binary::Mul, strides[axis], step);
    Ok(b.strided(x, &shape, &strides, Size::ZERO))
}

pub fn strides(b: &mut Builder, shape: &[Size]) -> Vec<Size> {
    (0..shape.len()).map(|axis| b.size_product(&shape[axis + 1..])).collect()
}

/// `x` with `values` written to a view of it. The view is taken of the elements' positions, to learn where it lies.
pub fn write_through(
    b: &mut Builder,
    x: ValueId,
    values: ValueId,
    view: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>,
) -> Result<ValueId> {
    let shape = shape(b, x)?;
    let count = b.size_product(&shape);
    let positions = b.indices(count, 0);
    let positions = b.reshape(positions, &shape);
    let (written, flat) = (view(b, positions)?, b.reshape(x, &[Size::REST]));
    let scattered = b.add(Op::Scatter { axis: 0, combine: None }, &[flat, values, written]);
    Ok(b.reshape(scattered, &shape))
}

/// `amounts` are before and after, from the last axis backwards.
pub fn padded(b: &mut Builder, x: ValueId, mode: PadMode, amounts: &[Size], filler: f64) -> Result<ValueId> {
    let rank = rank(b, x)?;
    require!(amounts.len().is_multiple_of(2) && amounts.len() <= 2 * rank, "its padding does not fit {rank} axes");
    let all: Vec<Size> = std::iter::repeat_n(Size::ZERO, 2 * rank - amounts.len())
        .chain(amounts.chunks(2).rev().flatten().copied())
        .collect();
    let operands = [x, b.size_vector(&all), b.scalar(b[x].dtype, filler)];
    Ok(b.add(Op::Pad(mode), &operands))
}

/// An index for every axis: `index` along `axis`, and each element's own place along the others.
pub fn indices_along(b: &mut Builder, axis: usize, index: ValueId) -> Result<Vec<ValueId>> {
    let shape = shape(b, index)?;
    Ok((0..shape.len()).map(|at| if at == axis { index } else { b.indices(shape[at], shape.len() - 1 - at) }).collect())
}

pub fn gather_along(b: &mut Builder, x: ValueId, axis: usize, index: ValueId) -> Result<ValueId> {
    let operands = [vec![x], indices_along(b, axis, index)?].concat();
    Ok(b.add(Op::Gather { axis: 0 }, &operands))
}

/// Whether `column - row <op> diagonal`, for each place in a matrix.
pub fn band(b: &mut Builder, rows: Size, columns: Size, op: Compare, diagonal: Size) -> ValueId {
    let (rows, columns, diagonal) = (b.indices(rows, 1), b.indices(columns, 0), b.size_value(diagonal));
    let offset = b.binary(Binary::Sub, columns, rows);
    b.compare(op, offset, diagonal)
}

pub fn scaled(b: &mut Builder, x: ValueId, factor: f64) -> ValueId {
    if factor == 1.0 { x } else { b.with_scalar(Binary::Mul, x, factor) }
}

pub fn norm(b: &mut Builder, x: ValueId, power: f64, axes: &[usize], keep: bool) -> ValueId {
    let magnitude = if power == 2.0 { x } else { b.unary(Unary::Abs, x) };
    match power {
        f64::INFINITY => b.reduce(Reduce::Max, magnitude, axes, keep),
        f64::NEG_INFINITY => b.reduce(Reduce::Min, magnitude, axes, keep),
        1.0 => b.reduce(Reduce::Sum, magnitude, axes, keep),
        0.0 => {
            let present = b.unary(Unary::Sign, magnitude);
            b.reduce(Reduce::Sum, present, axes, keep)
        }
        _ => {
            let powers = b.unary(Unary::Pow(power), magnitude);
            let total = b.reduce(Reduce::Sum, powers, axes, keep);
            b.unary(if power == 2.0 { Unary::Sqrt } else { Unary::Pow(1.0 / power) }, total)
        }
    }
}

/// The weight that `matrix` is the transpose of, so that a decomposed linear layer reads it in place.
pub fn transposed_weight(b: &Builder, matrix: ValueId) -> Option<ValueId> {
    let node = &b[b.graph().skip_identities(matrix)];
    let source = matches!(&node.op, Op::Permute(order) if order == &[1, 0]).then(|| node.inputs[0])?;
    is_stored(b, source).then_some(source)
}

/// As `torch.matmul`, which takes vectors too.
pub fn matmul(b: &mut Builder, left: ValueId, right: ValueId) -> Result<ValueId> {
    if let Some(weight) = transposed_weight(b, right).filter(|_| b[left].dtype.is_float()) {
        return Ok(b.add(Op::Linear, &[left, weight]));
    }
    let vectors = [rank(b, left)? == 1, rank(b, right)? == 1];
    let left = if vectors[0] { unsqueeze(b, left, 0)? } else { left };
    let right = if vectors[1] { unsqueeze(b, right, 1)? } else { right };
    let product = b.add(Op::MatMul, &[left, right]);
    let added: Vec<usize> = (rank(b, product)?.saturating_sub(2)..)
        .zip(vectors)
        .filter(|(_, vector)| *vector)
        .map(|(axis, _)| axis)
        .collect();
    if added.is_empty() { Ok(product) } else { squeeze(b, product, &added) }
}

/// The mean and reciprocal standard deviation that the native norms also return.
pub fn statistics(b: &mut Builder, x: ValueId, axes: &[usize], centred: bool, epsilon: f64) -> [ValueId; 2] {
    let mean = b.reduce(Reduce::Mean, x, axes, true);
    let deviation = if centred { b.binary(Binary::Sub, x, mean) } else { x };
    let square = b.unary(Unary::Pow(2.0), deviation);
    let variance = b.reduce(Reduce::Mean, square, axes, true);
    let padded = b.with_scalar(Binary::Add, variance, epsilon);
    [mean, b.unary(Unary::Rsqrt, padded)]
}

/// One layer in one direction over `x [t, batch, features]`. `weights` are those of the input and the state, then
/// their biases if any. Gives each part of the state after every step.
pub fn run_cell(b: &mut Builder, cell: Cell, x: ValueId, weights: &[ValueId], initial: &[ValueId]) -> Vec<ValueId> {
    let projected = b.add(Op::Linear, &[x, weights[0]].into_iter().chain(weights.get(2).copied()).collect::<Vec<_>>());
    let bias = weights.get(3).copied().unwrap_or_else(|| b.scalar(b[x].dtype, 0.0));
    let (state, size) = (b.add(Op::Concat { axis: 1 }, initial), b.size(weights[1], 1));
    let states = b.add(Op::Recurrent(cell), &[projected, weights[1], bias, state]);
    [Size::ZERO, size][..initial.len().min(2)].iter().map(|&start| b.narrow(states, 2, start, size)).collect()
}

/// `x` repeated whole along each axis.
pub fn repeated(b: &mut Builder, x: ValueId, repeats: Vec<Size>) -> Result<ValueId> {
    let own = shape(b, x)?;
    let rank = own.len().max(repeats.len());
    let padded = |sizes: Vec<Size>| std::iter::repeat_n(Size::ONE, rank - sizes.len()).chain(sizes);
    let pairs: Vec<[Size; 2]> = padded(repeats).zip(padded(own)).map(|(repeats, size)| [repeats, size]).collect();
    let spaced = b.reshape(x, &pairs.iter().flat_map(|&[_, size]| [Size::ONE, size]).collect::<Vec<_>>());
    let repeated = b.expand(spaced, pairs.as_flattened());
    let shape: Vec<Size> = pairs.iter().map(|pair| b.size_product(pair)).collect();
    Ok(b.reshape(repeated, &shape))
}

pub fn log_sum_exp(b: &mut Builder, x: ValueId, axes: &[usize], keep: bool) -> Result<ValueId> {
    let limit = b[x].dtype.max_value();
    let peak = b.reduce(Reduce::Max, x, axes, true);
    let peak = b.unary(Unary::Clamp { min: -limit, max: limit }, peak);
    let shifted = b.binary(Binary::Sub, x, peak);
    let powers = b.unary(Unary::Exp, shifted);
    let total = b.reduce(Reduce::Sum, powers, axes, true);
    let log = b.unary(Unary::Log, total);
    let result = b.binary(Binary::Add, log, peak);
    if keep { Ok(result) } else { squeeze(b, result, axes) }
}

/// Whether a value is a constant, converted or not.
pub fn is_stored(b: &Builder, mut value: ValueId) -> bool {
    while let Op::Identity | Op::Cast(_) | Op::Dequantize(_) | Op::Quantize(_) = b[value].op {
        value = b[value].inputs[0];
    }
    b[value].constant().is_some()
}

/// `x` where `column - row <op> diagonal`, and zero elsewhere.
pub fn triangle(b: &mut Builder, x: ValueId, op: Compare, diagonal: Size) -> Result<ValueId> {
    let Some(&[rows, columns]) = shape(b, x)?.last_chunk() else { refuse!("it needs a matrix") };
    let (kept, zero) = (band(b, rows, columns, op, diagonal), b.scalar(b[x].dtype, 0.0));
    Ok(b.select(kept, x, zero))
}

/// `size * factor`, rounded down.
pub fn scaled_size(b: &mut Builder, size: Size, factor: f64) -> Size {
    size.known().map(|size| Size::Known((size as f64 * factor) as i64)).unwrap_or_else(|| {
        let size = b.size_value(size);
        let size = b.cast(size, DType::F64);
        let scaled = b.with_scalar(Binary::Mul, size, factor);
        Size::Computed(b.cast(scaled, DType::I64))
    })
}

/// Keys or values with each head repeated for the query heads that share it.
pub fn shared_heads(b: &mut Builder, query: ValueId, x: ValueId) -> Result<ValueId> {
    let Some(axis) = rank(b, query)?.checked_sub(3) else { return Ok(x) };
    match (b[query].size(axis), b[x].size(axis)) {
        (Some(heads), Some(own)) if own > 1 && heads > own => interleave(b, x, axis, (heads / own).into()),
        _ => Ok(x),
    }
}

/// A mask to add to attention scores. A boolean one is true where they are visible.
pub fn additive_mask(b: &mut Builder, mask: ValueId, dtype: DType) -> ValueId {
    if b[mask].dtype != DType::Bool {
        return mask;
    }
    let (visible, hidden) = (b.scalar(dtype, 0.0), b.scalar(dtype, f64::NEG_INFINITY));
    b.select(mask, visible, hidden)
}

/// `offset + factor * draws`.
pub fn noise(b: &mut Builder, is_normal: bool, shape: &[Size], [offset, factor]: [f64; 2]) -> ValueId {
    let seed = b.next_seed();
    let sizes = b.size_vector(shape);
    let draws = b.add(Op::Random { is_normal, seed }, &[sizes]);
    let draws = b.reshape(draws, shape);
    let spread = scaled(b, draws, factor);
    if offset == 0.0 { spread } else { b.with_scalar(Binary::Add, spread, offset) }
}

pub fn channels_first(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    let rank = rank(b, x)?;
    require!(rank >= 3, "it needs images");
    Ok(b.permute(x, [0, rank - 1].into_iter().chain(1..rank - 1).collect()))
}

pub fn channels_last(b: &mut Builder, x: ValueId) -> Result<ValueId> {
    Ok(b.permute(x, [0].into_iter().chain(2..rank(b, x)?).chain([1]).collect()))
}

/// An operator of ours on images that have their channels last.
pub fn on_images(b: &mut Builder, op: Op, x: ValueId, others: &[ValueId]) -> Result<ValueId> {
    let x = channels_first(b, x)?;
    let result = b.add(op, &[&[x], others].concat());
    channels_last(b, result)
}

/// `x` where it is positive, and times `slope` elsewhere.
pub fn prelu(b: &mut Builder, x: ValueId, slope: ValueId) -> ValueId {
    let (positive, sloped) = (b.compare_scalar(Compare::Greater, x, 0.0), b.binary(Binary::Mul, x, slope));
    b.select(positive, x, sloped)
}
