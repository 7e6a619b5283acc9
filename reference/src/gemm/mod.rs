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
mod turn;
mod winograd;

use std::ops::{Add, Mul, Range};

use bytemuck::Pod;
#[cfg(target_arch = "x86_64")]
pub use bytes::Bytes;
pub use columns::{Columns, Patches, RowMajor, Transposed};
pub use depthwise::{LANES as FILTERED_LANES, filtered};
pub use float::{Float, Reals, dot_rows};
pub use integer::Integer;
use rayon::prelude::*;
use turn::turn;
pub use winograd::Geometry;

use crate::scratch::Scratch;

/// Rows of the left operand in one unit of parallel work.
const BLOCK_ROWS: usize = 48;
/// Columns that are packed together: the fewest, and the most.
const SPANS: [usize; 2] = [64, 256];
/// The elements of a span's panels that stay in the second-level cache beside the rows.
const SPAN_ELEMENTS: usize = 1 << 15;

/// Some columns of the right operand, packed.
pub struct Packed<P> {
    panel: P,
    /// Where its sums lie in a row of the span's, and how many there are, in whole vectors.
    offset: usize,
    width: usize,
}

/// How a product is computed, given packed panels of the right operand.
pub trait Arithmetic: Sync {
    /// An element of the right operand.
    type Element: Pod + Send + Sync;
    type Panel: Send + Sync;
    type Sum: Pod + Default + Send + Sync + From<Self::Element> + Add<Output = Self::Sum> + Mul<Output = Self::Sum>;

    /// The columns in one vector, and the most vectors in a panel.
    fn panel_shape(&self) -> (usize, usize);
    /// Takes `depth` rows of `width` elements.
    fn panel(&self, elements: Scratch<Self::Element>, width: usize) -> Self::Panel;
    /// Fills `sums` with a line for each of these rows of the left operand.
    fn multiply(&self, rows: Range<usize>, panels: &[Packed<Self::Panel>], sums: &mut [Self::Sum]);
    /// Rows of the left operand, if their plain products with the elements add up to the sums.
    fn plain_rows(&self, _: Range<usize>) -> Option<Vec<Self::Sum>> {
        None
    }
}

/// Changes some sums of a row, from some column on, while they are in the cache.
pub type Finish<'a, S> = &'a (dyn Fn(usize, usize, &mut [S]) + Sync);

pub enum Order<'a, S> {
    ByRow(Finish<'a, S>),
    ByColumn,
}

/// Writes the product of `rows` of the left operand and `columns` to `out`.
pub fn gemm<A: Arithmetic>(
    arithmetic: &A,
    rows: Range<usize>,
    columns: &dyn Columns<A::Element>,
    out: &mut [A::Sum],
    order: Order<A::Sum>,
) {
    if out.is_empty() || columns.depth() == 0 {
        return without_terms(rows, out, order);
    }
    let (lanes, vectors) = arithmetic.panel_shape();
    let (full_width, count) = (lanes * vectors, out.len() / rows.len());
    let widest = (SPAN_ELEMENTS / columns.depth()).clamp(SPANS[0], SPANS[1]);
    let span = count.div_ceil(count.div_ceil(widest)).next_multiple_of(full_width);
    let spans = tiles(out, [rows.len(), count], span, matches!(order, Order::ByColumn));
    // With many spans there is enough to share out, and a span's panels stay with the core that packed them.
    let together = if spans.len() < 8 { 1 } else { 16 };
    spans.into_par_iter().enumerate().for_each(|(index, tiles)| {
        let (start, length) = (index * span, span.min(count - index * span));
        let pack = |offset: usize| {
            let own = start + offset..start + length.min(offset + full_width);
            let width = own.len().next_multiple_of(lanes);
            Packed { panel: arithmetic.panel(columns.pack(own, width), width), offset, width }
        };
        let offsets = (0..length).into_par_iter().step_by(full_width);
        let panels: Vec<_> =
            offsets.with_min_len((SPAN_ELEMENTS / full_width / columns.depth()).max(1)).map(pack).collect();
        let pitch = length.next_multiple_of(lanes);
        tiles.into_par_iter().enumerate().with_min_len(together).for_each(|(block, mut pieces)| {
            let first = rows.start + block * BLOCK_ROWS;
            let own = first..rows.end.min(first + BLOCK_ROWS);
            let mut sums = Scratch::new(own.len() * pitch);
            arithmetic.multiply(own.clone(), &panels, &mut sums);
            match order {
                Order::ByColumn => turn(&Vec::from_iter(sums.chunks_exact(pitch)), &mut pieces),
                Order::ByRow(finish) => {
                    for ((row, piece), sums) in own.zip(pieces).zip(sums.chunks_exact_mut(pitch)) {
                        finish(row, start, &mut sums[..length]);
                        piece.copy_from_slice(&sums[..length]);
                    }
                }
            }
        });
    });
}

fn without_terms<S: Pod + Default>(rows: Range<usize>, out: &mut [S], order: Order<S>) {
    out.fill(S::default());
    if let (Order::ByRow(finish), false) = (order, out.is_empty()) {
        out.chunks_mut(out.len() / rows.len()).zip(rows).for_each(|(sums, row)| finish(row, 0, sums));
    }
}

/// For each span and each block of rows, its pieces of `out`, so that they can be written in parallel.
fn tiles<S>(out: &mut [S], [rows, columns]: [usize; 2], span: usize, by_column: bool) -> Vec<Vec<Vec<&mut [S]>>> {
    let (line_length, piece_length, lines) =
        if by_column { (rows, BLOCK_ROWS, span.min(columns)) } else { (columns, span, BLOCK_ROWS.min(rows)) };
    let blocks = || Vec::from_iter((0..rows.div_ceil(BLOCK_ROWS)).map(|_| Vec::with_capacity(lines)));
    let mut spans = Vec::from_iter((0..columns.div_ceil(span)).map(|_| blocks()));
    for (line, pieces) in out.chunks_mut(line_length).enumerate() {
        for (at, piece) in pieces.chunks_mut(piece_length).enumerate() {
            let (index, block) = if by_column { (line / span, at) } else { (at, line / BLOCK_ROWS) };
            spans[index][block].push(piece);
        }
    }
    spans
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
                gemm(&arithmetic, 0..m, &RowMajor { elements: &right, count: n }, &mut out, Order::ByRow(&|_, _, _| ()));
                prop_assert!(out == expected, "{isa:?}");
                if let Some(short) = arithmetic.in_i32() {
                    let mut out = vec![0; m * n];
                    gemm(&short, 0..m, &RowMajor { elements: &right, count: n }, &mut out, Order::ByRow(&|_, _, _| ()));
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
            gemm(&pairs, 0..m, &RowMajor { elements: &right, count: n }, &mut expected, Order::ByRow(&|_, _, _| ()));
            let isa = Isa::available()[0];
            let bytes = Bytes::new(isa, (&a, 0), (&b, zero), k);
            prop_assert_eq!(bytes.is_some(), matches!(isa, Isa::Avx512(_)));
            if let Some((bytes, right, _)) = bytes {
                gemm(&bytes, 0..m, &RowMajor { elements: &right, count: n }, &mut out, Order::ByRow(&|_, _, _| ()));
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
                gemm(&Float::new(isa, &left, k), 0..m, &Transposed { elements: &b, depth: k }, &mut out, Order::ByColumn);
                for (at, &got) in out.iter().enumerate() {
                    let expected: f64 = (0..k).map(|i| f64::from(a[at % m * k + i]) * f64::from(b[at / m * k + i])).sum();
                    prop_assert!((f64::from(got) - expected).abs() < 1e-5 * k as f64, "{isa:?}");
                }
            }
        }
    }
}
