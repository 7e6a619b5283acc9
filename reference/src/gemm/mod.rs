//! Matrix products in f32 and in exact integers.
//!
//! The left operand is read in place, a few rows at a time, and only the right one is packed. Weights are always the
//! left operand, so they stay mapped from their file and are never copied whole.

mod columns;
mod float;
mod integer;
mod micro;
mod scratch;

use std::ops::Range;

pub use columns::{Columns, Patches, RowMajor, Transposed};
pub use float::{Float, dot_rows};
pub use integer::Integer;
use rayon::prelude::*;
use scratch::Scratch;

/// Rows of the left operand in one unit of parallel work.
const BLOCK_ROWS: usize = 48;

/// How a product is computed, given a packed panel of the right operand.
pub trait Arithmetic: Sync {
    /// An element of the right operand.
    type Element: bytemuck::Pod + Send + Sync;
    type Panel: Sync;
    type Sum: Copy + Default + Send + Sync;

    /// The columns in one vector, and the most vectors in a panel.
    fn panel_shape(&self) -> (usize, usize);
    /// Takes `depth` rows of `width` elements.
    fn panel(&self, elements: Scratch<Self::Element>, width: usize) -> Self::Panel;
    /// The product of some rows of the left operand with a panel, `width` sums a row.
    fn multiply(&self, rows: Range<usize>, panel: &Self::Panel, width: usize) -> Vec<Self::Sum>;
}

/// Writes the product of `rows` of the left operand and `columns` to `out`, row-major or else transposed.
pub fn gemm<A: Arithmetic>(
    arithmetic: &A,
    rows: Range<usize>,
    columns: &dyn Columns<A::Element>,
    out: &mut [A::Sum],
    transposed: bool,
) {
    if out.is_empty() {
        return;
    }
    let (lanes, vectors) = arithmetic.panel_shape();
    let (full_width, count) = (lanes * vectors, out.len() / rows.len());
    // Each tile gets its own pieces of `out`, so that tiles are written in parallel.
    let mut panels: Vec<Vec<Vec<&mut [A::Sum]>>> = Vec::new();
    panels
        .resize_with(count.div_ceil(full_width), || (0..rows.len().div_ceil(BLOCK_ROWS)).map(|_| Vec::new()).collect());
    let (line_length, piece_length) = if transposed { (rows.len(), BLOCK_ROWS) } else { (count, full_width) };
    for (line, pieces) in out.chunks_mut(line_length).enumerate() {
        for (at, piece) in pieces.chunks_mut(piece_length).enumerate() {
            let (panel, block) = if transposed { (line / full_width, at) } else { (at, line / BLOCK_ROWS) };
            panels[panel][block].push(piece);
        }
    }
    panels.into_par_iter().enumerate().for_each(|(index, tiles)| {
        let range = index * full_width..count.min((index + 1) * full_width);
        let width = range.len().next_multiple_of(lanes);
        let panel = arithmetic.panel(columns.pack(range, width), width);
        tiles.into_par_iter().enumerate().for_each(|(block, pieces)| {
            let first = rows.start + block * BLOCK_ROWS;
            let sums = arithmetic.multiply(first..rows.end.min(first + BLOCK_ROWS), &panel, width);
            for (line, piece) in pieces.into_iter().enumerate() {
                if transposed {
                    piece.iter_mut().zip(sums.chunks_exact(width)).for_each(|(out, row)| *out = row[line]);
                } else {
                    piece.copy_from_slice(&sums[line * width..][..piece.len()]);
                }
            }
        });
    });
}

#[cfg(test)]
mod tests {
    use driftscope_graph::{DType, Tensor};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::simd::Isa;

    /// Codes over the whole of a type, half of them at its ends, where sums overflow soonest.
    fn codes(dtype: DType, count: usize, seed: u64) -> Vec<i64> {
        let (min, max) = dtype.integer_range().unwrap();
        let random = |at: u64| (seed.wrapping_add(at).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 24) as i64;
        (0..count as u64)
            .map(|at| if seed.is_multiple_of(2) { min } else { min + random(at) % (max - min + 1) })
            .collect()
    }

    fn code_type() -> impl Strategy<Value = DType> {
        prop::sample::select(vec![DType::I8, DType::U8, DType::I16, DType::U16])
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::with_cases(48) })]

        #[test]
        fn integer_products_are_exact_on_every_instruction_set(
            (m, n, k) in (1usize..60, 1usize..90, 1usize..1300),
            types in [code_type(), code_type()],
            seeds: [u64; 4],
        ) {
            let (a, b) = (codes(types[0], m * k, seeds[0]), codes(types[1], k * n, seeds[1]));
            let zero = [0, 1].map(|side| codes(types[side], 1, seeds[2 + side])[0]);
            let sum = |at: usize| (0..k).map(|i| (a[at / n * k + i] - zero[0]) * (b[i * n + at % n] - zero[1])).sum();
            let expected: Vec<i64> = (0..m * n).map(sum).collect();
            let (a, b) = (Tensor::vector(a).cast(types[0]), Tensor::vector(b).cast(types[1]));
            for isa in Isa::available() {
                let (arithmetic, right, _) = Integer::new(isa, (&a, zero[0] as i32), (&b, zero[1] as i32), k);
                let mut out = vec![0; m * n];
                gemm(&arithmetic, 0..m, &RowMajor { elements: &right, count: n }, &mut out, false);
                prop_assert!(out == expected, "{isa:?}");
            }
        }

        #[test]
        fn float_products_match_sums_in_f64((m, n, k) in (1usize..60, 1usize..90, 1usize..700), seed: u64) {
            let values = |count, seed| codes(DType::I8, count, seed | 1).iter().map(|&code| code as f32 / 77.0).collect();
            let (a, b): (Vec<f32>, Vec<f32>) = (values(m * k, seed), values(n * k, seed / 3));
            let left = Tensor::vector(a.clone());
            for isa in Isa::available() {
                let mut out = vec![0.0; m * n];
                gemm(&Float::new(isa, &left, k), 0..m, &Transposed { elements: &b, depth: k }, &mut out, true);
                for (at, &got) in out.iter().enumerate() {
                    let expected: f64 = (0..k).map(|i| f64::from(a[at % m * k + i]) * f64::from(b[at / m * k + i])).sum();
                    prop_assert!((f64::from(got) - expected).abs() < 1e-5 * k as f64, "{isa:?}");
                }
            }
        }
    }
}
