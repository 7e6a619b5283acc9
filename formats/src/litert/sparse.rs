//! Sparse constants. Each level of one is an axis, or an axis of a block, that is either whole or compressed by rows.

use driftscope_graph::{Tensor, contiguous_strides, element_count, with_width};

use crate::error::Result;
use crate::flatbuffer::Table;

fn numbers(level: Table, field: usize) -> Result<Vec<usize>> {
    let (width, table) = level.union(field)?;
    Ok(match width {
        1 => table.scalars::<u32>(0)?.into_iter().map(|own| own as usize).collect(),
        2 => table.scalars::<u16>(0)?.into_iter().map(usize::from).collect(),
        _ => table.scalars::<u8>(0)?.into_iter().map(usize::from).collect(),
    })
}

pub fn densified(sparsity: Table, values: &Tensor, shape: Vec<usize>) -> Result<Tensor> {
    let damaged = || problem!("its sparse layout is damaged");
    let (order, blocked, levels) = (sparsity.scalars::<u32>(0)?, sparsity.scalars::<u32>(1)?, sparsity.tables(2)?);
    let (count, rank) = (element_count(&shape)?, shape.len());
    let mut strides = Vec::from_iter(contiguous_strides(&shape).into_iter().map(|own| own as usize));
    for (block, &axis) in blocked.iter().enumerate() {
        let level = order
            .iter()
            .position(|&own| own as usize == rank + block)
            .and_then(|at| levels.get(at))
            .ok_or_else(damaged)?;
        let inner = *strides.get(axis as usize).ok_or_else(damaged)?;
        strides[axis as usize] = inner.saturating_mul(level.scalar::<u32>(1)? as usize);
        strides.push(inner);
    }
    // Where each of the stored values goes, as far as the levels so far tell.
    let mut places = vec![0usize];
    for (level, &axis) in levels.into_iter().zip(&order) {
        let (stride, mut next) = (*strides.get(axis as usize).ok_or_else(damaged)?, Vec::new());
        let (starts, indices) = match level.flag(0)? {
            true => (numbers(level, 2)?, numbers(level, 4)?),
            false => (Vec::new(), Vec::from_iter(0..count.min(level.scalar::<u32>(1)? as usize))),
        };
        for (row, place) in places.into_iter().enumerate() {
            let own = starts.get(row).zip(starts.get(row + 1)).map_or(0..indices.len(), |(&start, &end)| start..end);
            next.extend(
                indices
                    .get(own)
                    .ok_or_else(damaged)?
                    .iter()
                    .map(|index| index.saturating_mul(stride).saturating_add(place)),
            );
            require!(next.len() <= count, "its sparse layout is damaged");
        }
        places = next;
    }
    Ok(with_width!(values.dtype(), T => {
        let mut dense = vec![0; count];
        for (place, &value) in places.into_iter().zip(values.bits::<T>()) {
            *dense.get_mut(place).ok_or_else(damaged)? = value;
        }
        Tensor::from_bits(values.dtype(), shape, dense)
    }))
}
