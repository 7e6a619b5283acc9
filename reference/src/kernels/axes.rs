//! Ways to look at a tensor along some of its axes.

use driftscope_graph::{CHUNK, Tensor, element_count, fill_chunks};

use crate::error::Result;

/// A shape seen as `[outer, size, inner]` around one axis.
#[derive(Clone, Copy)]
pub struct Around {
    pub outer: usize,
    pub size: usize,
    pub inner: usize,
}

impl Around {
    pub fn new(shape: &[usize], axis: usize) -> Result<Self> {
        require!(axis < shape.len(), "shape {shape:?} has no axis {axis}");
        Ok(Self { outer: shape[..axis].iter().product(), size: shape[axis], inner: shape[axis + 1..].iter().product() })
    }
}

/// `x` with `axes` moved to the end, and the order that moves them back.
pub fn moved_last(x: &Tensor, axes: &[usize]) -> Result<(Tensor, Vec<usize>)> {
    let order: Vec<usize> = (0..x.rank()).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect();
    let moved = x.permuted(&order)?;
    let mut back = vec![0; order.len()];
    order.iter().enumerate().for_each(|(to, &from)| back[from] = to);
    Ok((moved, back))
}

/// Like [`fill_chunks`], with each chunk a whole number of rows.
pub fn fill_rows<T: Send>(out: &mut [T], row: usize, fill: impl Fn(usize, &mut [T]) + Sync) {
    fill_chunks(out, CHUNK.next_multiple_of(row.max(1)), fill);
}

/// Replaces `axis` by one element for each list of taps: the fold of `combine` over the elements that they name.
#[inline(always)]
pub fn fold_taps<T: Copy + Send + Sync, W: Copy + Sync>(
    values: &[T],
    shape: &mut [usize],
    axis: usize,
    taps: &[Vec<(usize, W)>],
    initial: T,
    combine: impl Fn(T, T, W) -> T + Sync,
) -> Result<Vec<T>> {
    let Around { size, inner, .. } = Around::new(shape, axis)?;
    shape[axis] = taps.len();
    let mut out = vec![initial; element_count(shape)?];
    let plane = taps.len() * inner;
    fill_rows(&mut out, plane, |start, chunk| {
        crate::simd!(for (outer, out) in (start / plane..).zip(chunk.chunks_exact_mut(plane)) {
            let source = &values[outer * size * inner..][..size * inner];
            if inner == 1 {
                for (out, taps) in out.iter_mut().zip(taps) {
                    *out = taps.iter().fold(initial, |total, &(at, weight)| combine(total, source[at], weight));
                }
                continue;
            }
            for (out, taps) in out.chunks_exact_mut(inner).zip(taps) {
                for &(at, weight) in taps {
                    out.iter_mut()
                        .zip(&source[at * inner..])
                        .for_each(|(out, &value)| *out = combine(*out, value, weight));
                }
            }
        });
    });
    Ok(out)
}
