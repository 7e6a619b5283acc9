//! The innermost loops of the products, for each instruction set.
//!
//! All arithmetics work on 32-bit lanes: one f32, or two i16 or four bytes that multiply and add into an i32.

use crate::simd::Isa;

#[cfg(target_arch = "x86_64")]
pub type Quad = [u8; 4];

/// Some rows of the left operand, against as many rows of a panel as they are long.
pub struct Block<'a, T> {
    pub left: &'a [T],
    /// From one row of `left` to the next.
    pub stride: usize,
    pub panel: &'a [T],
    pub width: usize,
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

/// Adds the product of `R` rows and a panel of `V` vectors to `sums`. With fewer rows, the last is computed again.
macro_rules! tile {
    ($block:ident, $sums:ident, $T:ty, $lanes:literal, $splat:expr, $multiply_add:expr, $hint:expr) => {{
        let (panel, _) = $block.panel.as_chunks::<$lanes>().0.as_chunks::<V>();
        let (sums, _) = $sums.as_chunks_mut::<$lanes>().0.as_chunks_mut::<V>();
        let mut rows: [&[$T]; R] = [&[]; R];
        let mut held = [[$splat(<$T>::default()); V]; R];
        for r in 0..R {
            let row = r.min(sums.len() - 1);
            rows[r] = &$block.left[row * $block.stride..][..panel.len()];
            held[r] = bytemuck::cast(sums[row]);
        }
        let ahead = $block.left.as_ptr().wrapping_add(R * $block.stride);
        for (k, vectors) in panel.iter().enumerate() {
            // The next rows are weights that no cache holds yet.
            $hint(ahead.wrapping_add(k % 8 * $block.stride + k / 8 * 8));
            for r in 0..R {
                let left = $splat(rows[r][k]);
                for v in 0..V {
                    held[r][v] = $multiply_add(left, bytemuck::cast(vectors[v]), held[r][v]);
                }
            }
        }
        for r in 0..R {
            if let Some(row) = sums.get_mut(r) {
                *row = bytemuck::cast(held[r]);
            }
        }
    }};
}

/// Covers a block with the tiles of `$tile`.
macro_rules! cover {
    ($tile:ident($($token:ident)?), $block:ident, $sums:ident, $lanes:literal, [$($vectors:literal),*]) => {
        for (index, sums) in $sums.chunks_mut(6 * $block.width).enumerate() {
            let block = &Block { left: &$block.left[index * 6 * $block.stride..], ..*$block };
            cover!(@choose $tile, ($($token,)? block, sums), (sums.len() / block.width, block.width / $lanes), $($vectors),*);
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

    use super::{Block, Quad};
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
