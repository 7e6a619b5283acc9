//! Matrix products in f32 and in exact integers.
//!
//! The left operand is read in place, a few rows at a time, and only the right one is packed. Weights are always the
//! left operand, so they stay mapped from their file and are never copied whole.

#[cfg(target_arch = "x86_64")]
mod bytes;
mod columns;
mod depthwise;
mod float;
mod integer;
mod micro;
mod scratch;
mod winograd;

use std::ops::{Add, Mul, Range};

#[cfg(target_arch = "x86_64")]
pub use bytes::Bytes;
pub use columns::{Columns, Patches, RowMajor, Transposed};
pub use depthwise::filtered;
pub use float::{Float, Reals, dot_rows};
pub use integer::Integer;
use rayon::prelude::*;
use scratch::Scratch;
pub use winograd::Geometry;

/// Rows of the left operand in one unit of parallel work.
const BLOCK_ROWS: usize = 48;
const WIDE_SPAN: usize = 64;

/// How a product is computed, given a packed panel of the right operand.
pub trait Arithmetic: Sync {
    /// An element of the right operand.
    type Element: bytemuck::Pod + Send + Sync;
    type Panel: Sync;
    type Sum: Copy + Default + Send + Sync + From<Self::Element> + Add<Output = Self::Sum> + Mul<Output = Self::Sum>;

    /// The columns in one vector, and the most vectors in a panel.
    fn panel_shape(&self) -> (usize, usize);
    /// Takes `depth` rows of `width` elements.
    fn panel(&self, elements: Scratch<Self::Element>, width: usize) -> Self::Panel;
    /// The product of some rows of the left operand with a panel, `width` sums a row.
    fn multiply(&self, rows: Range<usize>, panel: &Self::Panel, width: usize) -> Vec<Self::Sum>;
    /// The same for several panels, each with its width.
    fn multiply_each(&self, rows: Range<usize>, panels: &[(&Self::Panel, usize)]) -> Vec<Vec<Self::Sum>> {
        panels.iter().map(|&(panel, width)| self.multiply(rows.clone(), panel, width)).collect()
    }
    /// A row of the left operand, if its plain products with the elements add up to the sums.
    fn row(&self, _: usize) -> Option<Vec<Self::Sum>> {
        None
    }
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
    // Narrow panels are handed out several at a time where there are many, since dividing `out` is serial work.
    let span = if count >= 8 * WIDE_SPAN || transposed { WIDE_SPAN.max(full_width) } else { full_width };
    // Each tile gets its own pieces of `out`, so that tiles are written in parallel.
    let (line_length, piece_length, lines) =
        if transposed { (rows.len(), BLOCK_ROWS, span) } else { (count, span, BLOCK_ROWS) };
    let mut spans: Vec<Vec<Vec<&mut [A::Sum]>>> = Vec::new();
    spans.resize_with(count.div_ceil(span), || {
        (0..rows.len().div_ceil(BLOCK_ROWS)).map(|_| Vec::with_capacity(lines.min(out.len() / line_length))).collect()
    });
    for (line, pieces) in out.chunks_mut(line_length).enumerate() {
        for (at, piece) in pieces.chunks_mut(piece_length).enumerate() {
            let (index, block) = if transposed { (line / span, at) } else { (at, line / BLOCK_ROWS) };
            spans[index][block].push(piece);
        }
    }
    // A linear layer's weights are larger than any cache, so each block of them meets all of a span's panels in turn.
    let together = if transposed { span } else { full_width };
    spans.into_par_iter().enumerate().for_each(|(index, mut tiles)| {
        let end = count.min((index + 1) * span);
        for group in (index * span..end).step_by(together) {
            let pack = |start: usize| {
                let length = full_width.min(count - start);
                let width = length.next_multiple_of(lanes);
                (
                    start - index * span,
                    length,
                    width,
                    arithmetic.panel(columns.pack(start..start + length, width), width),
                )
            };
            let panels: Vec<_> = (group..end.min(group + together)).step_by(full_width).map(pack).collect();
            let packed: Vec<_> = panels.iter().map(|(.., width, panel)| (panel, *width)).collect();
            tiles.par_iter_mut().enumerate().with_min_len(if span > together { 4 } else { 1 }).for_each(
                |(block, pieces)| {
                    let first = rows.start + block * BLOCK_ROWS;
                    let products = arithmetic.multiply_each(first..rows.end.min(first + BLOCK_ROWS), &packed);
                    for (&(offset, length, width, _), sums) in panels.iter().zip(products) {
                        if transposed {
                            for (line, piece) in pieces[offset..offset + length].iter_mut().enumerate() {
                                piece.iter_mut().zip(sums.chunks_exact(width)).for_each(|(out, row)| *out = row[line]);
                            }
                        } else {
                            for (line, piece) in pieces.iter_mut().enumerate() {
                                piece[offset..offset + length].copy_from_slice(&sums[line * width..][..length]);
                            }
                        }
                    }
                },
            );
        }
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
            (m, n, k) in (1usize..60, 1usize..90, 1usize..1300).prop_union((1usize..9, 500usize..700, 1usize..20)),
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
                if let Some(short) = arithmetic.in_i32(0.0) {
                    let mut out = vec![0; m * n];
                    gemm(&short, 0..m, &RowMajor { elements: &right, count: n }, &mut out, false);
                    prop_assert!(out.into_iter().map(i64::from).eq(expected.iter().copied()), "{isa:?} in i32");
                }
            }
        }

        #[test]
        #[cfg(target_arch = "x86_64")]
        fn products_of_bytes_equal_those_of_pairs(
            (m, n, k) in (1usize..60, 1usize..90, 1usize..1300),
            dtype in prop::sample::select(vec![DType::I8, DType::U8]),
            seeds: [u64; 3],
        ) {
            let a = Tensor::vector(codes(DType::I8, m * k, seeds[0])).cast(DType::I8);
            let (b, zero) = (Tensor::vector(codes(dtype, k * n, seeds[1])).cast(dtype), codes(dtype, 1, seeds[2])[0] as i32);
            let (pairs, right, _) = Integer::new(Isa::Portable, (&a, 0), (&b, zero), k);
            let (mut expected, mut out) = (vec![0; m * n], vec![0; m * n]);
            gemm(&pairs, 0..m, &RowMajor { elements: &right, count: n }, &mut expected, false);
            let isa = Isa::available()[0];
            let bytes = Bytes::new(isa, (&a, 0), (&b, zero), k, 0.0);
            prop_assert_eq!(bytes.is_some(), matches!(isa, Isa::Avx512(_)));
            if let Some((bytes, right, _)) = bytes {
                gemm(&bytes, 0..m, &RowMajor { elements: &right, count: n }, &mut out, false);
                prop_assert!(out.into_iter().map(i64::from).eq(expected));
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
