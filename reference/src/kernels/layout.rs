//! Operators that only move elements.

use driftscope_graph::op::PadMode;
use driftscope_graph::{Tensor, contiguous_strides, element_count, with_width};

use super::axes::Around;
use super::indexing::gather;
use crate::error::Result;

pub fn integer(tensor: &Tensor) -> Result<i64> {
    require!(tensor.len() == 1, "it needs a single number, not {tensor:?}");
    Ok(tensor.values::<i64>()[0])
}

pub fn sizes(tensor: &Tensor) -> Result<Vec<usize>> {
    let sizes = tensor.values::<i64>();
    require!(sizes.iter().all(|&size| size >= 0), "{sizes:?} has a negative size");
    Ok(sizes.iter().map(|&size| size as usize).collect())
}

pub fn reshape(x: &Tensor, sizes: &[i64]) -> Result<Tensor> {
    require!(sizes.iter().all(|&size| size >= -1), "{sizes:?} has a negative size");
    let given: Vec<usize> = sizes.iter().filter_map(|&size| size.try_into().ok()).collect();
    let rest = x.len().checked_div(element_count(&given)?).unwrap_or(0);
    Ok(x.reshaped(sizes.iter().map(|&size| size.try_into().unwrap_or(rest)).collect::<Vec<_>>())?)
}

pub fn slice(x: &Tensor, axis: usize, start: i64, end: i64, step: usize) -> Result<Tensor> {
    let Around { size, inner, .. } = Around::new(x.shape(), axis)?;
    require!(step > 0, "its step is zero");
    let place = |at: i64| (if at < 0 { at + size as i64 } else { at }).clamp(0, size as i64) as usize;
    let (mut shape, mut strides) = (x.shape().to_vec(), contiguous_strides(x.shape()));
    shape[axis] = place(end).saturating_sub(place(start)).div_ceil(step);
    strides[axis] *= step.min(size) as isize;
    Ok(x.strided(&shape, &strides, place(start) * inner)?)
}

pub fn strided(x: &Tensor, shape: &Tensor, strides: &Tensor, offset: &Tensor) -> Result<Tensor> {
    let strides: Vec<isize> = strides.values::<i64>().iter().map(|&stride| stride as isize).collect();
    Ok(x.strided(&sizes(shape)?, &strides, integer(offset)? as usize)?)
}

pub fn flip(x: &Tensor, axes: &[usize]) -> Result<Tensor> {
    let (mut strides, mut first) = (contiguous_strides(x.shape()), 0);
    for &axis in axes {
        let Around { size, inner, .. } = Around::new(x.shape(), axis)?;
        (strides[axis], first) = (-strides[axis], first + size.saturating_sub(1) * inner);
    }
    Ok(x.strided(x.shape(), &strides, first)?)
}

pub fn concat(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    let (dtype, mut shape) = (parts[0].dtype(), parts[0].shape().to_vec());
    let Around { outer, inner, .. } = Around::new(&shape, axis)?;
    for part in parts {
        let others_agree =
            part.rank() == shape.len() && (0..shape.len()).all(|at| at == axis || part.shape()[at] == shape[at]);
        require!(others_agree && part.dtype() == dtype, "its parts may differ only in axis {axis}");
    }
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    Ok(with_width!(dtype, T => {
        let mut out: Vec<T> = Vec::with_capacity(element_count(&shape)?);
        let sources: Vec<(&[T], usize)> = parts.iter().map(|part| (part.bits(), part.shape()[axis] * inner)).collect();
        for index in 0..outer {
            sources.iter().for_each(|(source, length)| out.extend_from_slice(&source[index * length..][..*length]));
        }
        Tensor::from_bits(dtype, shape, out)
    }))
}

pub fn pad(mode: PadMode, x: &Tensor, amounts: &[i64], value: &Tensor) -> Result<Tensor> {
    require!(amounts.len() == 2 * x.rank() && value.len() == 1, "it needs two amounts an axis and one value");
    require!(amounts.iter().all(|amount| amount.unsigned_abs() < 1 << 32), "{amounts:?} is too much padding");
    let mut result = x.clone();
    for (axis, &[before, after]) in amounts.as_chunks().0.iter().enumerate().filter(|(_, amounts)| **amounts != [0, 0])
    {
        let size = result.shape()[axis] as i64;
        require!(size + before.min(0) + after.min(0) >= 0, "it crops more than axis {axis} holds");
        let padded = [&result.shape()[..axis], &[(before + size + after) as usize], &result.shape()[axis + 1..]];
        element_count(&padded.concat())?;
        result = if mode == PadMode::Constant {
            let filler = |amount: i64| {
                let shape = [&result.shape()[..axis], &[amount.max(0) as usize], &result.shape()[axis + 1..]].concat();
                value.cast(x.dtype()).reshaped([])?.expanded(&shape)
            };
            concat(
                &[filler(before)?, slice(&result, axis, (-before).max(0), size + after.min(0), 1)?, filler(after)?],
                axis,
            )?
        } else {
            require!(size > 0, "axis {axis} is empty");
            let source = |at: i64| match mode {
                PadMode::Reflect if size > 1 => size - 1 - (at.rem_euclid(2 * size - 2) - (size - 1)).abs(),
                PadMode::Circular => at.rem_euclid(size),
                _ => at.clamp(0, size - 1),
            };
            gather(&result, axis, &[Tensor::vector((-before..size + after).map(source).collect())])?
        };
    }
    Ok(result)
}
