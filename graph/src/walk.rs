//! Iteration over strided and broadcast operands, a run of the innermost axis at a time.

use rayon::prelude::*;

use crate::tensor::{ShapeError, contiguous_strides, element_count};

/// Elements in one unit of parallel work. It is fixed, so that no result depends on the thread count.
pub const CHUNK: usize = 1 << 15;

/// Calls `fill(start, chunk)` for each `size` elements of `out`, in parallel when there is more than one chunk.
pub fn fill_chunks<T: Send>(out: &mut [T], size: usize, fill: impl Fn(usize, &mut [T]) + Sync) {
    // One instance of rayon's machinery for each element type keeps the build quick.
    fn spread<T: Send>(out: &mut [T], size: usize, fill: &(dyn Fn(usize, &mut [T]) + Sync)) {
        match out.len() {
            0 => {}
            length if length <= size => fill(0, out),
            _ => out.par_chunks_mut(size).enumerate().for_each(|(index, chunk)| fill(index * size, chunk)),
        }
    }
    spread(out, size.max(1), &fill);
}

/// The shape that NumPy's broadcasting gives these shapes.
pub fn broadcast_shape(shapes: &[&[usize]]) -> Result<Vec<usize>, ShapeError> {
    let rank = shapes.iter().map(|shape| shape.len()).max().unwrap_or(0);
    let mut result = vec![1; rank];
    for shape in shapes {
        for (out, &size) in result.iter_mut().rev().zip(shape.iter().rev()) {
            if *out == 1 {
                *out = size;
            } else if size != 1 && size != *out {
                return Err(ShapeError::Broadcast(shapes.iter().map(|shape| shape.to_vec()).collect()));
            }
        }
    }
    element_count(&result)?;
    Ok(result)
}

/// The strides that read a contiguous tensor of `shape` as one of rank `rank`, repeating its axes of size 1.
pub fn broadcast_strides(shape: &[usize], rank: usize) -> Vec<isize> {
    let own =
        contiguous_strides(shape).into_iter().zip(shape).map(|(stride, &size)| if size == 1 { 0 } else { stride });
    std::iter::repeat_n(0, rank.saturating_sub(shape.len())).chain(own).collect()
}

/// Row-major traversal of a shape, with `N` operands following at their own strides.
pub struct Walk<const N: usize> {
    /// Never empty, outermost first. Neighbouring axes that every operand crosses evenly are merged.
    axes: Vec<(usize, [isize; N])>,
}

impl<const N: usize> Walk<N> {
    pub fn new(shape: &[usize], strides: [&[isize]; N]) -> Self {
        let mut axes: Vec<(usize, [isize; N])> = Vec::new();
        for (axis, &size) in shape.iter().enumerate().filter(|(_, size)| **size != 1) {
            let steps = strides.map(|operand| operand[axis]);
            match axes.last_mut() {
                Some((outer, outer_steps))
                    if (0..N).all(|i| outer_steps[i] == steps[i].wrapping_mul(size as isize)) =>
                {
                    *outer *= size;
                    *outer_steps = steps;
                }
                _ => axes.push((size, steps)),
            }
        }
        if axes.is_empty() {
            axes.push((1, [0; N]));
        }
        Self { axes }
    }

    /// For contiguous operands broadcast to `shape`. Their inner strides are then 0 or 1.
    pub fn broadcast(shape: &[usize], operands: [&[usize]; N]) -> Self {
        let strides = operands.map(|operand| broadcast_strides(operand, shape.len()));
        Self::new(shape, std::array::from_fn(|i| strides[i].as_slice()))
    }

    /// Each operand's stride within a run.
    pub fn inner_strides(&self) -> [isize; N] {
        self.axes[self.axes.len() - 1].1
    }

    /// Splits `out`, which stands at position `start` of the traversal, into runs, each with its operands' offsets.
    #[inline(always)]
    pub fn runs<T>(&self, start: usize, mut out: &mut [T], mut visit: impl FnMut([isize; N], &mut [T])) {
        if out.is_empty() {
            return;
        }
        let (mut index, mut offsets, mut rest) = (vec![0; self.axes.len()], [0isize; N], start);
        for (at, (size, steps)) in index.iter_mut().zip(&self.axes).rev() {
            (*at, rest) = (rest % size, rest / size);
            (0..N).for_each(|i| offsets[i] += *at as isize * steps[i]);
        }
        let inner = self.axes.len() - 1;
        while !out.is_empty() {
            let (run, tail) = out.split_at_mut((self.axes[inner].0 - index[inner]).min(out.len()));
            let mut advance = run.len();
            visit(offsets, run);
            out = tail;
            for (at, (size, steps)) in index.iter_mut().zip(&self.axes).rev() {
                *at += advance;
                (0..N).for_each(|i| offsets[i] += advance as isize * steps[i]);
                if *at < *size {
                    break;
                }
                (0..N).for_each(|i| offsets[i] -= *size as isize * steps[i]);
                (*at, advance) = (0, 1);
            }
        }
    }
}
