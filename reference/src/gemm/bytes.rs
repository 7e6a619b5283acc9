//! Exact products of symmetric int8 weights and 8-bit codes, on CPUs that multiply four bytes at once.
//!
//! That instruction wants the codes unsigned. Their zero point is taken off afterwards, times each row's sum.

use std::borrow::Cow;
use std::ops::Range;

use driftscope_graph::{CHUNK, DType, Tensor, fill_chunks};
use rayon::prelude::*;

use super::micro::{self, Block, Quad};
use super::{Arithmetic, BLOCK_ROWS, Packed, Scratch};
use crate::simd;
use crate::simd::Isa;

pub struct Bytes<'a> {
    simd: fearless_simd::Avx512,
    /// Rows of `stride` quads, padded with zeros.
    left: Cow<'a, [Quad]>,
    stride: usize,
    /// What the right operand's zero point adds to each row.
    corrections: Vec<i32>,
}

impl<'a> Bytes<'a> {
    /// As `Integer::new`, if the operands and the CPU allow it and no sum can leave an i32.
    pub fn new(
        isa: Isa,
        (left, left_zero): (&'a Tensor, i32),
        (right, right_zero): (&Tensor, i32),
        depth: usize,
    ) -> Option<(Self, Vec<u8>, u8)> {
        let Isa::Avx512(simd) = isa else { return None };
        let fits = depth > 0 && depth as f64 * 128.0 * 255.0 <= i32::MAX.into();
        (fits && (left.dtype(), left_zero, right.dtype().size()) == (DType::I8, 0, 1)).then_some(())?;
        let sign = if right.dtype() == DType::I8 { 0x80 } else { 0 };
        let (zero, stride, mut elements) = (right_zero as u8 ^ sign, depth.div_ceil(4), vec![0; right.len()]);
        fill_chunks(&mut elements, CHUNK, |start, chunk| {
            simd!(chunk.iter_mut().zip(&right.bytes()[start..]).for_each(|(out, code)| *out = code ^ sign))
        });
        let correction = |row: &[i8]| -i32::from(zero) * simd!(row.iter().map(|&code| i32::from(code)).sum::<i32>());
        let corrections = left.bits().par_chunks(depth).with_min_len(BLOCK_ROWS).map(correction).collect();
        let left = if depth.is_multiple_of(4) {
            Cow::Borrowed(left.bytes().as_chunks().0)
        } else {
            let mut padded = vec![[0; 4]; left.len() / depth * stride];
            let rows = padded.chunks_mut(stride).zip(left.bytes().chunks(depth));
            rows.for_each(|(out, row)| out.as_flattened_mut()[..depth].copy_from_slice(row));
            Cow::Owned(padded)
        };
        Some((Self { simd, left, stride, corrections }, elements, zero))
    }
}

impl Arithmetic for Bytes<'_> {
    type Element = u8;
    type Panel = Scratch<u32>;
    type Sum = i32;

    fn panel_shape(&self) -> (usize, usize) {
        micro::panel_shape(Isa::Avx512(self.simd))
    }

    fn panel(&self, elements: Scratch<u8>, width: usize) -> Scratch<u32> {
        let mut panel = Scratch::new(self.stride * width);
        let quads: &mut [u32] = &mut panel;
        simd!(for (out, rows) in quads.chunks_exact_mut(width).zip(elements.chunks(4 * width)) {
            // A row past the last meets the left operand's padding, so any will do.
            let [a, b, c, d] = [0, 1, 2, 3].map(|row| rows.get(row * width..(row + 1) * width).unwrap_or(rows));
            for (out, ((&a, &b), (&c, &d))) in out.iter_mut().zip(a.iter().zip(b).zip(c.iter().zip(d))) {
                *out = u32::from(a) | u32::from(b) << 8 | u32::from(c) << 16 | u32::from(d) << 24;
            }
        });
        panel
    }

    fn multiply(&self, rows: Range<usize>, panels: &[Packed<Scratch<u32>>], sums: &mut [i32]) {
        let (left, pitch) = (&self.left[rows.start * self.stride..], sums.len() / rows.len());
        sums.chunks_exact_mut(pitch).zip(&self.corrections[rows.clone()]).for_each(|(sums, &each)| sums.fill(each));
        for &Packed { ref panel, offset, width } in panels {
            let panel = bytemuck::cast_slice(panel);
            let block = Block { left, rows: rows.len(), stride: self.stride, panel, width, pitch, is_first: false };
            micro::add_quads(self.simd, &block, &mut sums[offset..]);
        }
    }
}
