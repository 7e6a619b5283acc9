//! A filter over one channel. As a product it would have one row, and packing its patches would be most of the work.

use std::ops::{Add, Mul};

use crate::simd;

/// Sums that are held in registers together. So many elements after the last tap's may be read.
pub const LANES: usize = 64;

/// Each of `out`, a multiple of [`LANES`], is the filter's product with the elements at `taps` from its own place.
pub fn filtered<T, S>(filter: &[S], elements: &[T], taps: &[usize], out: &mut [S])
where
    T: Copy,
    S: Copy + Default + From<T> + Add<Output = S> + Mul<Output = S>,
{
    simd!(for (index, out) in out.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        let (elements, mut sums) = (&elements[index * LANES..], [S::default(); LANES]);
        for (&weight, &tap) in filter.iter().zip(taps) {
            let values = &elements[tap..][..LANES];
            for lane in 0..LANES {
                sums[lane] = sums[lane] + weight * S::from(values[lane]);
            }
        }
        *out = sums;
    });
}
