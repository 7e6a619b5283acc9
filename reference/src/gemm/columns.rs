//! The right operand of a product, as it is packed from each layout.

use std::ops::Range;

use bytemuck::Pod;

use super::{Scratch, turn};
use crate::simd;

pub trait Columns<T>: Sync {
    /// The length of a column.
    fn depth(&self) -> usize;
    /// These columns as rows of `width` elements. What lies past the last column is arbitrary.
    fn pack(&self, columns: Range<usize>, width: usize) -> Scratch<T>;
}

/// `[depth, count]`
pub struct RowMajor<'a, T> {
    pub elements: &'a [T],
    pub count: usize,
}

impl<T: Pod + Sync> Columns<T> for RowMajor<'_, T> {
    fn depth(&self) -> usize {
        self.elements.len() / self.count
    }

    fn pack(&self, columns: Range<usize>, width: usize) -> Scratch<T> {
        let mut panel = Scratch::new(self.depth() * width);
        let rows = panel.chunks_exact_mut(width).zip(self.elements.chunks_exact(self.count));
        simd!(match columns.len() {
            PIECE => rows.for_each(|(out, row)| out[..PIECE].copy_from_slice(&row[columns.start..][..PIECE])),
            length => rows.for_each(|(out, row)| out[..length].copy_from_slice(&row[columns.clone()])),
        });
        panel
    }
}

/// `[count, depth]`
pub struct Transposed<'a, T> {
    pub elements: &'a [T],
    pub depth: usize,
}

impl<T: Pod + Sync> Columns<T> for Transposed<'_, T> {
    fn depth(&self) -> usize {
        self.depth
    }

    fn pack(&self, columns: Range<usize>, width: usize) -> Scratch<T> {
        let mut panel = Scratch::new(self.depth * width);
        let sources = Vec::from_iter(columns.map(|column| &self.elements[column * self.depth..][..self.depth]));
        turn(&sources, &mut Vec::from_iter(panel.chunks_exact_mut(width)));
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
    fn depth(&self) -> usize {
        self.taps.len()
    }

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
