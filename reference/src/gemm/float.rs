//! Products in f32.

use std::borrow::Cow;
use std::ops::Range;

use driftscope_graph::Tensor;
use rayon::prelude::*;

use super::micro::{self, Block};
use super::{Arithmetic, BLOCK_ROWS, Packed, Scratch};
use crate::simd;
use crate::simd::Isa;

/// This many rows of a panel stay in the second-level cache.
const BAND: usize = 384;

/// Elements that are made f32 a few rows at a time, while those are in the cache.
pub trait Reals: Sync {
    fn reals(&self, positions: Range<usize>) -> Cow<'_, [f32]>;
}

impl Reals for Tensor {
    fn reals(&self, positions: Range<usize>) -> Cow<'_, [f32]> {
        self.part(positions)
    }
}

pub struct Float<'a> {
    isa: Isa,
    /// Rows of `depth` elements.
    left: &'a dyn Reals,
    depth: usize,
}

impl<'a> Float<'a> {
    pub fn new(isa: Isa, left: &'a dyn Reals, depth: usize) -> Self {
        Self { isa, left, depth }
    }
}

impl Arithmetic for Float<'_> {
    type Element = f32;
    type Panel = Scratch<f32>;
    type Sum = f32;

    fn panel_shape(&self) -> (usize, usize) {
        micro::panel_shape(self.isa)
    }

    fn panel(&self, elements: Scratch<f32>, _: usize) -> Scratch<f32> {
        elements
    }

    fn plain_rows(&self, rows: Range<usize>) -> Option<Vec<f32>> {
        Some(self.left.reals(rows.start * self.depth..rows.end * self.depth).into_owned())
    }

    fn multiply(&self, rows: Range<usize>, panels: &[Packed<Scratch<f32>>], sums: &mut [f32]) {
        let (left, pitch) = (self.left.reals(rows.start * self.depth..rows.end * self.depth), sums.len() / rows.len());
        for start in (0..self.depth).step_by(BAND) {
            for &Packed { ref panel, offset, width } in panels {
                let block = Block {
                    left: &left[start..],
                    rows: rows.len(),
                    stride: self.depth,
                    panel: &panel[start * width..self.depth.min(start + BAND) * width],
                    width,
                    pitch,
                    is_first: start == 0,
                };
                micro::add_floats(self.isa, &block, &mut sums[offset..]);
            }
        }
    }
}

/// `[weight rows, x rows]`, for so few rows of `x` that a panel would be mostly empty.
pub fn dot_rows(weight: &dyn Reals, weight_rows: usize, x: &[f32], depth: usize) -> Vec<f32> {
    let count = x.len() / depth;
    let mut out = vec![0.0; weight_rows * count];
    out.par_chunks_mut(BLOCK_ROWS * count).enumerate().for_each(|(block, out)| {
        let first = block * BLOCK_ROWS * depth;
        let rows = weight.reals(first..first + out.len() / count * depth);
        simd!(for (row, out) in rows.chunks_exact(depth).zip(out.chunks_exact_mut(count)) {
            for (x, out) in x.chunks_exact(depth).zip(out) {
                *out = dot(row, x);
            }
        });
    });
    out
}

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<32>(), b.as_chunks::<32>());
    let mut sums = [0.0; 32];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..32 {
            sums[lane] += a[lane] * b[lane];
        }
    }
    for half in [16, 8, 4, 2, 1] {
        for lane in 0..half {
            sums[lane] += sums[lane + half];
        }
    }
    a_rest.iter().zip(b_rest).fold(sums[0], |sum, (a, b)| sum + a * b)
}
