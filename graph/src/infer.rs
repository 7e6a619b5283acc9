//! What can be said of a node's result before a run.

use crate::dtype::DType;
use crate::graph::{Dims, Node};
use crate::op::{Op, PoolKind, Table};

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
        Op::Input | Op::Dequantize(_) => DType::F32,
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
        | Op::Softmax { .. }
        | Op::Scan { .. }
        | Op::ArgSort { .. }
        | Op::Fourier { .. }
        | Op::Flip(_)
        | Op::Scatter { .. }
        | Op::Quantize(_)
        | Op::Dequantize(_)
        | Op::Rescale(_)
        | Op::Table(_) => of(0),
        Op::Binary(_) | Op::Compare(_) | Op::Where => broadcast(inputs),
        Op::Permute(order) => of(0).and_then(|dims| order.iter().map(|&axis| dims.get(axis).copied()).collect()),
        Op::Reduce { axes, keep, .. } => {
            let dims = of(0)?.into_iter().enumerate();
            Some(
                dims.filter_map(|(axis, size)| if axes.contains(&axis) { keep.then_some(Some(1)) } else { Some(size) })
                    .collect(),
            )
        }
        Op::ArgExtreme { axis, .. } => with_size(of(0)?, *axis, Some(1)),
        Op::Slice { axis, .. } | Op::Concat { axis } => with_size(of(0)?, *axis, None),
        Op::Linear => with_size(of(0)?, inputs[0].rank()?.checked_sub(1)?, inputs[1].size(0)),
        Op::MatMul => Some(vec![None; inputs[0].rank()?.max(inputs[1].rank()?)]),
        Op::Conv(_) | Op::Pool(_) | Op::Pad(_) | Op::Resize(_) | Op::Recurrent(_) => {
            Some(vec![None; inputs[0].rank()?])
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

fn with_size(mut dims: Dims, axis: usize, size: Option<usize>) -> Option<Dims> {
    *dims.get_mut(axis)? = size;
    Some(dims)
}

fn broadcast(inputs: &[&Node]) -> Option<Dims> {
    let all: Vec<&Dims> = inputs.iter().map(|input| input.dims.as_ref()).collect::<Option<_>>()?;
    let mut result = vec![Some(1); all.iter().map(|dims| dims.len()).max()?];
    for dims in all {
        for (out, &size) in result.iter_mut().rev().zip(dims.iter().rev()) {
            if *out == Some(1) || (out.is_none() && size != Some(1)) {
                *out = size;
            }
        }
    }
    Some(result)
}
