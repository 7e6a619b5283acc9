//! A filter over one channel. As a product it would have one row, and packing its patches would be most of the work.

use std::ops::{Add, Mul};

use super::Patches;
use crate::simd;

const LANES: usize = Patches::<u8>::SLACK;

/// `out` has a sum for each of the patches' positions, which lie together in lines of `length`.
pub fn filtered<T, S>(filter: &[S], patches: &Patches<T>, length: usize, out: &mut [S])
where
    T: Copy,
    S: Copy + Default + From<T> + Add<Output = S> + Mul<Output = S>,
{
    simd!(for (line, positions) in out.chunks_mut(length).zip(patches.positions.chunks(length)) {
        for (index, out) in line.chunks_mut(LANES).enumerate() {
            let (elements, mut sums) = (&patches.elements[positions[0] + index * LANES..], [S::default(); LANES]);
            for (&weight, &tap) in filter.iter().zip(patches.taps) {
                let values = &elements[tap..][..LANES];
                for lane in 0..LANES {
                    sums[lane] = sums[lane] + weight * S::from(values[lane]);
                }
            }
            out.copy_from_slice(&sums[..out.len()]);
        }
    });
}
