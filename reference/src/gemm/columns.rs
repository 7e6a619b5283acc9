//! The right operand of a product, as it is packed from each layout.

use std::ops::Range;

use bytemuck::Pod;

use super::Scratch;
use crate::simd;

pub trait Columns<T>: Sync {
    /// These columns as rows of `width` elements. What lies past the last column is arbitrary.
    fn pack(&self, columns: Range<usize>, width: usize) -> Scratch<T>;
}

/// `[depth, count]`
pub struct RowMajor<'a, T> {
    pub elements: &'a [T],
    pub count: usize,
}

impl<T: Pod + Sync> Columns<T> for RowMajor<'_, T> {
    fn pack(&self, columns: Range<usize>, width: usize) -> Scratch<T> {
        let mut panel = Scratch::new(self.elements.len() / self.count * width);
        for (out, row) in panel.chunks_exact_mut(width).zip(self.elements.chunks_exact(self.count)) {
            out[..columns.len()].copy_from_slice(&row[columns.clone()]);
        }
        panel
    }
}

/// `[count, depth]`
pub struct Transposed<'a, T> {
    pub elements: &'a [T],
    pub depth: usize,
}

impl<T: Pod + Sync> Columns<T> for Transposed<'_, T> {
    fn pack(&self, columns: Range<usize>, width: usize) -> Scratch<T> {
        // This many rows of the panel fit the first-level cache.
        const BAND: usize = 32;
        let mut panel = Scratch::new(self.depth * width);
        for (band, rows) in panel.chunks_mut(BAND * width).enumerate() {
            for (at, column) in columns.clone().enumerate() {
                let source = &self.elements[column * self.depth + band * BAND..];
                rows.chunks_exact_mut(width).zip(source).for_each(|(row, &value)| row[at] = value);
            }
        }
        panel
    }
}

/// A convolution's patches: element `(row, column)` is `elements[taps[row] + positions[column]]`.
pub struct Patches<'a, T> {
    /// With [`Patches::SLACK`] elements after the last that is read.
    pub elements: &'a [T],
    pub taps: &'a [usize],
    pub positions: &'a [usize],
}

const PIECE: usize = 16;

impl<T> Patches<'_, T> {
    /// Copies of a fixed length are much faster than exact ones, and run over by up to this much.
    pub const SLACK: usize = PIECE;
}

impl<T: Pod + Sync> Columns<T> for Patches<'_, T> {
    fn pack(&self, columns: Range<usize>, width: usize) -> Scratch<T> {
        let positions = &self.positions[columns];
        let mut pieces: Vec<(usize, usize)> = Vec::new();
        for (at, &position) in positions.iter().enumerate() {
            if pieces.last().is_none_or(|&(start, from)| at - start == PIECE || position != from + at - start) {
                pieces.push((at, position));
            }
        }
        let mut panel = Scratch::new(self.taps.len() * width + PIECE);
        let rows: &mut [T] = &mut panel;
        simd!(for (row, &tap) in self.taps.iter().enumerate() {
            let (out, source) = (&mut rows[row * width..], &self.elements[tap..]);
            if pieces.len() * 2 > positions.len() {
                out.iter_mut().zip(positions).for_each(|(out, &position)| *out = source[position]);
            } else {
                pieces.iter().for_each(|&(to, from)| out[to..to + PIECE].copy_from_slice(&source[from..from + PIECE]));
            }
        });
        panel.truncate(self.taps.len() * width);
        panel
    }
}
