//! The innermost loops of the products, for each instruction set.
//!
//! All arithmetics work on 32-bit lanes: one f32, or two i16 or four bytes that multiply and add into an i32.

use crate::simd::Isa;

#[cfg(target_arch = "x86_64")]
pub type Quad = [u8; 4];

/// Some rows of the left operand, against as many rows of a panel as they are long.
#[derive(Clone, Copy)]
pub struct Block<'a, T> {
    pub left: &'a [T],
    pub rows: usize,
    /// From one row of `left` to the next.
    pub stride: usize,
    pub panel: &'a [T],
    pub width: usize,
    /// From one row of sums to the next.
    pub pitch: usize,
    /// Whether the sums start from zero, whatever is in their place.
    pub is_first: bool,
}

/// The lanes of a vector, and the most vectors for which six rows of sums stay in registers.
pub fn panel_shape(isa: Isa) -> (usize, usize) {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(_) | Isa::EarlyAvx512(_) => (16, 4),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(_) => (8, 2),
        Isa::Portable => (8, 2),
    }
}

/// Adds the block's product to `sums`, `R` rows at a time, for a panel of `V` vectors. With fewer rows, the last is
/// computed again.
macro_rules! tile {
    ($block:ident, $sums:ident, $T:ty, $lanes:literal, $splat:expr, $multiply_add:expr, $hint:expr) => {{
        let Block { left, rows: count, stride, pitch, is_first, .. } = *$block;
        let (panel, _) = $block.panel.as_chunks::<$lanes>().0.as_chunks::<V>();
        let (groups, rest) = panel.as_chunks::<UNROLLED>();
        for first in (0..count).step_by(R) {
            let mut rows: [&[[$T; UNROLLED]]; R] = [&[]; R];
            let mut held = [[$splat(<$T>::default()); V]; R];
            for r in 0..R {
                let row = (first + r).min(count - 1);
                rows[r] = &left[row * stride..].as_chunks().0[..groups.len()];
                if !is_first {
                    held[r] = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&$sums[row * pitch..][..$lanes * V]));
                }
            }
            let ahead = left.as_ptr().wrapping_add((first + R) * stride);
            for (at, group) in groups.iter().enumerate() {
                // The next rows are weights that no cache holds yet.
                let line = ahead.wrapping_add(at % 4 * 2 * stride + at / 4 * 16);
                $hint(line);
                $hint(line.wrapping_add(stride));
                for k in 0..UNROLLED {
                    for r in 0..R {
                        let left = $splat(rows[r][at][k]);
                        for v in 0..V {
                            held[r][v] = $multiply_add(left, bytemuck::cast(group[k][v]), held[r][v]);
                        }
                    }
                }
            }
            for (k, vectors) in (groups.len() * UNROLLED..).zip(rest) {
                for r in 0..R {
                    let left = $splat(left[(first + r).min(count - 1) * stride + k]);
                    for v in 0..V {
                        held[r][v] = $multiply_add(left, bytemuck::cast(vectors[v]), held[r][v]);
                    }
                }
            }
            for r in 0..R {
                if first + r < count {
                    let row = held[r];
                    $sums[(first + r) * pitch..][..$lanes * V].copy_from_slice(bytemuck::cast_slice(&row));
                }
            }
        }
    }};
}

/// Steps of a tile's loop that share its bookkeeping.
const UNROLLED: usize = 4;

impl<T: Copy> Block<'_, T> {
    /// The rows that fill tiles of six, and the rest, each with the place of its sums.
    fn parts(&self) -> impl Iterator<Item = (Self, usize)> {
        let whole = self.rows / 6 * 6;
        let parts = [0..whole, whole..self.rows].into_iter().filter(|rows| !rows.is_empty());
        parts.map(|rows| {
            (Self { left: &self.left[rows.start * self.stride..], rows: rows.len(), ..*self }, rows.start * self.pitch)
        })
    }
}

/// Covers a block with the tiles of `$tile`.
macro_rules! cover {
    ($tile:ident($($token:ident)?), $block:ident, $sums:ident, $lanes:literal, [$($vectors:literal),*]) => {
        for (block, start) in $block.parts() {
            let (block, sums) = (&block, &mut $sums[start..]);
            cover!(@choose $tile, ($($token,)? block, sums), (block.rows, block.width / $lanes), $($vectors),*);
        }
    };
    (@choose $tile:ident, $arguments:tt, $shape:expr, $($vectors:literal),*) => {
        match $shape {
            $((1, $vectors) => $tile::<1, $vectors> $arguments,
            (2..=4, $vectors) => $tile::<4, $vectors> $arguments,
            (_, $vectors) => $tile::<6, $vectors> $arguments,)*
            _ => unreachable!("panels are no wider than `panel_shape` says"),
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use fearless_simd::kernel;

    use super::{Block, Quad, UNROLLED};
    use crate::simd::EarlyAvx512;

    macro_rules! prefetch {
        ($T:ty) => {
            |at: *const $T| _mm_prefetch::<_MM_HINT_T1>(at.cast())
        };
    }

    kernel! {
        pub fn float_avx512<const R: usize, const V: usize>(_simd: Avx512, block: &Block<f32>, sums: &mut [f32]) {
            tile!(block, sums, f32, 16, _mm512_set1_ps, _mm512_fmadd_ps, prefetch!(f32))
        }
    }
    kernel! {
        pub fn float_avx2<const R: usize, const V: usize>(_simd: Avx2, block: &Block<f32>, sums: &mut [f32]) {
            tile!(block, sums, f32, 8, _mm256_set1_ps, _mm256_fmadd_ps, prefetch!(f32))
        }
    }
    kernel! {
        pub fn pairs_avx512<const R: usize, const V: usize>(_simd: Avx512, block: &Block<i32>, sums: &mut [i32]) {
            tile!(block, sums, i32, 16, _mm512_set1_epi32, |a, b, sum| _mm512_dpwssd_epi32(sum, a, b), |_| ())
        }
    }
    kernel! {
        pub fn quads_avx512<const R: usize, const V: usize>(_simd: Avx512, block: &Block<Quad>, sums: &mut [i32]) {
            let splat = |quad| _mm512_set1_epi32(i32::from_le_bytes(quad));
            tile!(block, sums, Quad, 16, splat, |a, b, sum| _mm512_dpbusd_epi32(sum, b, a), prefetch!(Quad))
        }
    }
    kernel! {
        pub fn pairs_avx2<const R: usize, const V: usize>(_simd: Avx2, block: &Block<i32>, sums: &mut [i32]) {
            let multiply_add = |a, b, sum| _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
            tile!(block, sums, i32, 8, _mm256_set1_epi32, multiply_add, |_| ())
        }
    }

    /// What `kernel!` does, for the level that it lacks.
    macro_rules! early_kernel {
        ($name:ident($block:ident, $sums:ident: $T:ty) $body:block) => {
            pub fn $name<const R: usize, const V: usize>(_proof: EarlyAvx512, block: &Block<$T>, sums: &mut [$T]) {
                #[target_feature(enable = "avx512f,avx512bw")]
                fn enabled<const R: usize, const V: usize>($block: &Block<$T>, $sums: &mut [$T]) $body
                // SAFETY: an `EarlyAvx512` is made only on a CPU that has both features.
                #[allow(unsafe_code)]
                unsafe { enabled::<R, V>(block, sums) };
            }
        };
    }

    early_kernel!(float_early_avx512(block, sums: f32) {
        tile!(block, sums, f32, 16, _mm512_set1_ps, _mm512_fmadd_ps, prefetch!(f32))
    });
    early_kernel!(pairs_early_avx512(block, sums: i32) {
        let multiply_add = |a, b, sum| _mm512_add_epi32(sum, _mm512_madd_epi16(a, b));
        tile!(block, sums, i32, 16, _mm512_set1_epi32, multiply_add, |_| ())
    });
}
#[cfg(target_arch = "x86_64")]
use x86::{float_avx2, float_avx512, float_early_avx512, pairs_avx2, pairs_avx512, pairs_early_avx512, quads_avx512};

fn float_portable<const R: usize, const V: usize>(block: &Block<f32>, sums: &mut [f32]) {
    let multiply_add = |a: [f32; 8], b: [f32; 8], sum: [f32; 8]| std::array::from_fn(|i| a[i] * b[i] + sum[i]);
    tile!(block, sums, f32, 8, |value| [value; 8], multiply_add, |_| ())
}

fn pairs_portable<const R: usize, const V: usize>(block: &Block<i32>, sums: &mut [i32]) {
    // A panel's unused columns hold stale values, whose sums may wrap.
    let product = |a: i32, b: i32| ((a >> 16) * (b >> 16)).wrapping_add(i32::from(a as i16) * i32::from(b as i16));
    let multiply_add =
        |a: [i32; 8], b: [i32; 8], sum: [i32; 8]| std::array::from_fn(|i| product(a[i], b[i]).wrapping_add(sum[i]));
    tile!(block, sums, i32, 8, |value| [value; 8], multiply_add, |_| ())
}

/// Adds the block's product to `sums`, which has a row for each row of the left operand.
pub fn add_floats(isa: Isa, block: &Block<f32>, sums: &mut [f32]) {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(simd) => cover!(float_avx512(simd), block, sums, 16, [1, 2, 3, 4]),
        #[cfg(target_arch = "x86_64")]
        Isa::EarlyAvx512(simd) => cover!(float_early_avx512(simd), block, sums, 16, [1, 2, 3, 4]),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(simd) => cover!(float_avx2(simd), block, sums, 8, [1, 2]),
        Isa::Portable => cover!(float_portable(), block, sums, 8, [1, 2]),
    }
}

/// As [`add_floats`], for pairs of i16. The caller keeps the sums within i32.
pub fn add_pairs(isa: Isa, block: &Block<i32>, sums: &mut [i32]) {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(simd) => cover!(pairs_avx512(simd), block, sums, 16, [1, 2, 3, 4]),
        #[cfg(target_arch = "x86_64")]
        Isa::EarlyAvx512(simd) => cover!(pairs_early_avx512(simd), block, sums, 16, [1, 2, 3, 4]),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(simd) => cover!(pairs_avx2(simd), block, sums, 8, [1, 2]),
        Isa::Portable => cover!(pairs_portable(), block, sums, 8, [1, 2]),
    }
}

/// As [`add_floats`], for signed bytes on the left and unsigned ones in the panel. Sums wrap.
#[cfg(target_arch = "x86_64")]
pub fn add_quads(simd: fearless_simd::Avx512, block: &Block<Quad>, sums: &mut [i32]) {
    cover!(quads_avx512(simd), block, sums, 16, [1, 2, 3, 4])
}
