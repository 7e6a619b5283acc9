//! Writes a few rows as columns.

use bytemuck::Pod;

use crate::simd::Isa;

/// `to[i][j] = from[j][i]`. Each of `from` is as long as `to` or longer, and the other way round.
pub fn turn<T: Pod>(from: &[&[T]], to: &mut [&mut [T]]) {
    let mut done = [0, 0];
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = Isa::current().avx2().filter(|_| size_of::<T>() == 4) {
        x86::squares(simd, from, to);
        done = [to.len() / 8 * 8, from.len() / 8 * 8];
    }
    for (i, line) in to.iter_mut().enumerate() {
        let first = if i < done[0] { done[1] } else { 0 };
        line[first..].iter_mut().zip(&from[first..]).for_each(|(out, row)| *out = row[i]);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use bytemuck::{Pod, cast_slice, pod_read_unaligned};
    use fearless_simd::{Avx2, kernel};

    /// The whole squares of eight 32-bit elements.
    pub fn squares<T: Pod>(simd: Avx2, from: &[&[T]], to: &mut [&mut [T]]) {
        crate::simd!(for (i, lines) in to.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            for (j, rows) in from.as_chunks::<8>().0.iter().enumerate() {
                let mut square = [bytemuck::Zeroable::zeroed(); 8];
                (0..8).for_each(|at| square[at] = pod_read_unaligned(cast_slice(&rows[at][8 * i..][..8])));
                for (line, turned) in lines.iter_mut().zip(turned(simd, square)) {
                    line[8 * j..][..8].copy_from_slice(cast_slice(&[turned]));
                }
            }
        });
    }

    kernel! {
        #[inline(always)]
        fn turned(_simd: Avx2, rows: [__m256; 8]) -> [__m256; 8] {
            let [mut pairs, mut fours, mut columns] = [rows; 3];
            for at in [0, 2, 4, 6] {
                pairs[at] = _mm256_unpacklo_ps(rows[at], rows[at + 1]);
                pairs[at + 1] = _mm256_unpackhi_ps(rows[at], rows[at + 1]);
            }
            for (at, from) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
                fours[at] = _mm256_shuffle_ps::<0x44>(pairs[from], pairs[from + 2]);
                fours[at + 1] = _mm256_shuffle_ps::<0xEE>(pairs[from], pairs[from + 2]);
            }
            for at in 0..4 {
                columns[at] = _mm256_permute2f128_ps::<0x20>(fours[at], fours[at + 4]);
                columns[at + 4] = _mm256_permute2f128_ps::<0x31>(fours[at], fours[at + 4]);
            }
            columns
        }
    }
}
