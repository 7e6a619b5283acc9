//! What can be said of a node's result before a run.

use crate::dtype::DType;
use crate::graph::{Dims, Node};
use crate::op::{Conv, Op, PoolKind, Product, Slide, Table, Window};

pub fn dtype(op: &Op, inputs: &[&Node]) -> DType {
    match op {
        Op::Constant(tensor, _) | Op::State(tensor) => tensor.dtype(),
        Op::Compare(_) => DType::Bool,
        Op::Cast(dtype) => *dtype,
        Op::Where | Op::Choose | Op::Table(Table::Direct { .. }) => inputs[1].dtype,
        Op::Pool(pool) if pool.kind == PoolKind::ArgMax => DType::I64,
        Op::ArgExtreme { .. } | Op::ArgSort { .. } | Op::Size { .. } | Op::NonZero | Op::IntNorm(_) => DType::I64,
        Op::Quantize(encoding) => encoding.dtype,
        Op::IntProduct(product) if product.accumulator_bits > 32 => DType::I64,
        Op::IntProduct(_) | Op::Table(Table::Interpolated) => DType::I32,
        Op::Rescale(rescale) => rescale.dtype,
        Op::Suppress { .. } => DType::I64,
        Op::Input | Op::Dequantize(_) | Op::Random { .. } => DType::F32,
        _ => inputs[0].dtype,
    }
}

/// The dimensions, where they follow simply from the operands'. Importers declare the rest.
pub fn dims(op: &Op, inputs: &[&Node]) -> Option<Dims> {
    let of = |operand: usize| inputs[operand].dims.clone();
    match op {
        Op::Constant(tensor, _) | Op::State(tensor) => Some(tensor.shape().iter().copied().map(Some).collect()),
        Op::Identity
        | Op::Unary(_)
        | Op::Cast(_)
        | Op::RoundTo(_)
        | Op::BatchNorm { .. }
        | Op::Norm(_)
        | Op::IntNorm(_)
        | Op::IntShares { .. }
        | Op::RoundRows { .. }
        | Op::Softmax { .. }
        | Op::Scan { .. }
        | Op::ArgSort { .. }
        | Op::Fourier { .. }
        | Op::Unless(_)
        | Op::Flip(_)
        | Op::Scatter { .. }
        | Op::Quantize(_)
        | Op::Dequantize(_)
        | Op::Rescale(_)
        | Op::Table(_) => of(0),
        Op::Binary(_) | Op::Compare(_) | Op::Where | Op::Special(_) => broadcast(inputs),
        Op::Matrix(function) => {
            let (stack, &own) = inputs[0].dims.as_ref()?.split_last_chunk()?;
            Some([stack, &function.dims(own, *inputs.last()?.dims.as_ref()?.last_chunk()?)].concat())
        }
        Op::Permute(order) => of(0).and_then(|dims| order.iter().map(|&axis| dims.get(axis).copied()).collect()),
        Op::Reduce { axes, keep, .. } => {
            let dims = of(0)?.into_iter().enumerate();
            Some(
                dims.filter_map(|(axis, size)| if axes.contains(&axis) { keep.then_some(Some(1)) } else { Some(size) })
                    .collect(),
            )
        }
        Op::ArgExtreme { axis, .. } => with_size(of(0)?, *axis, Some(1)),
        Op::Slice { axis, step } => {
            let place = |operand: usize, size: i64| {
                let at = inputs[operand].constant().filter(|bound| bound.len() == 1)?.values::<i64>()[0];
                Some((if at < 0 { at + size } else { at }).clamp(0, size) as usize)
            };
            let length = |size: usize| {
                Some(place(2, size as i64)?.saturating_sub(place(1, size as i64)?).div_ceil((*step).max(1)))
            };
            with_size(of(0)?, *axis, inputs[0].size(*axis).and_then(length))
        }
        Op::Concat { axis } => {
            let dims = (0..inputs.iter().find_map(|input| input.rank())?)
                .map(|at| inputs.iter().find_map(|input| input.size(at)));
            with_size(
                dims.collect(),
                *axis,
                inputs.iter().try_fold(0usize, |total, input| total.checked_add(input.size(*axis)?)),
            )
        }
        Op::Linear => with_size(of(0)?, inputs[0].rank()?.checked_sub(1)?, inputs[1].size(0)),
        Op::HalfSums(op) => dims(op, inputs),
        Op::MatMul => matmul(inputs),
        Op::Conv(conv) => convolution(conv, inputs),
        Op::IntProduct(product) => match &product.product {
            Product::Linear => dims(&Op::Linear, inputs),
            Product::MatMul => matmul(inputs),
            Product::Conv(conv) => convolution(conv, inputs),
        },
        Op::Pool(pool) => {
            let mut dims = of(0)?;
            for (size, window) in dims.iter_mut().rev().zip(pool.windows.iter().rev()) {
                *size = match *window {
                    Window::Adaptive(count) => Some(count),
                    Window::Sliding { size: kernel, slide, ceil } => {
                        size.filter(|_| !ceil).and_then(|size| slid(size, kernel, slide))
                    }
                };
            }
            Some(dims)
        }
        Op::Pad(_) => {
            let amounts = inputs[1].constant().map(|amounts| amounts.values::<i64>());
            let padded = |axis: usize, size: usize| {
                let &[before, after] = amounts.as_ref()?.get(2 * axis..2 * axis + 2)? else { return None };
                usize::try_from(before.checked_add(after)?.checked_add(size as i64)?).ok()
            };
            Some(of(0)?.into_iter().enumerate().map(|(axis, size)| padded(axis, size?)).collect())
        }
        Op::Resize(resize) => {
            let (mut dims, sizes) = (of(0)?, inputs[1].constant().map(|sizes| sizes.values::<i64>()));
            let first = dims.len().checked_sub(resize.factors.len())?;
            dims[first..]
                .iter_mut()
                .enumerate()
                .for_each(|(at, size)| *size = sizes.as_ref().and_then(|sizes| (*sizes.get(at)?).try_into().ok()));
            Some(dims)
        }
        Op::Recurrent(_) => Some(vec![inputs[0].size(0), inputs[0].size(1), inputs[3].size(1)]),
        Op::Gated(_) => Some(vec![inputs[0].size(0).map(|steps| steps + 1), inputs[0].size(1), inputs[3].size(1)]),
        Op::Suppress { .. } => Some(vec![None, Some(3)]),
        Op::RoiAlign(own) => Some(vec![inputs[1].size(0), inputs[0].size(1), Some(own.size[0]), Some(own.size[1])]),
        Op::GridSample(_) => Some(vec![inputs[0].size(0), inputs[0].size(1), inputs[1].size(1), inputs[1].size(2)]),
        Op::Attention { .. } => {
            with_size(of(0)?, inputs[0].rank()?.checked_sub(1)?, inputs[2].size(inputs[2].rank()?.checked_sub(1)?))
        }
        Op::Gather { axis } => {
            let dims = of(0)?;
            Some([dims.get(..*axis)?, &broadcast(&inputs[1..])?, dims.get(axis + inputs.len() - 1..)?].concat())
        }
        Op::Size { .. } => Some(Vec::new()),
        Op::Range => Some(vec![None]),
        Op::NonZero => Some(vec![None, inputs[0].rank()]),
        _ => None,
    }
}

fn matmul(inputs: &[&Node]) -> Option<Dims> {
    let (left, right) =
        (inputs[0].dims.as_ref()?.split_last_chunk::<2>()?, inputs[1].dims.as_ref()?.split_last_chunk::<2>()?);
    Some([broadcast_dims(&[left.0, right.0]), vec![left.1[0], right.1[1]]].concat())
}

/// How many places a kernel takes along an axis.
fn slid(size: usize, kernel: usize, slide: Slide) -> Option<usize> {
    let reach = kernel.checked_sub(1)? as i128 * slide.dilation as i128;
    let room = usize::try_from(size as i128 + i128::from(slide.before) + i128::from(slide.after) - reach - 1).ok()?;
    Some(room.checked_div(slide.stride)? + 1)
}

fn convolution(conv: &Conv, inputs: &[&Node]) -> Option<Dims> {
    let (x, weight) = (inputs[0], inputs[1]);
    let channels =
        if conv.transposed { weight.size(1).and_then(|size| size.checked_mul(conv.groups)) } else { weight.size(0) };
    let spatial = (2..)
        .zip(&conv.slides)
        .map(|(axis, &slide)| slid(x.size(axis).filter(|_| !conv.transposed)?, weight.size(axis)?, slide));
    Some([x.size(0), channels].into_iter().chain(spatial).collect())
}

fn with_size(mut dims: Dims, axis: usize, size: Option<usize>) -> Option<Dims> {
    *dims.get_mut(axis)? = size;
    Some(dims)
}

fn broadcast(inputs: &[&Node]) -> Option<Dims> {
    Some(broadcast_dims(&inputs.iter().map(|input| input.dims.as_deref()).collect::<Option<Vec<_>>>()?))
}

pub fn broadcast_dims(all: &[&[Option<usize>]]) -> Dims {
    let mut result = vec![Some(1); all.iter().map(|dims| dims.len()).max().unwrap_or(0)];
    for dims in all {
        for (out, &size) in result.iter_mut().rev().zip(dims.iter().rev()) {
            if *out == Some(1) || (out.is_none() && size != Some(1)) {
                *out = size;
            }
        }
    }
    result
}
