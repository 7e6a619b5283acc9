//! Transposes a stack of matrices. Shuffling 16-byte vectors instead was measured, and is slower.

use bytemuck::Pod;

use crate::walk::{CHUNK, fill_chunks};

/// `source` is `[.., rows, columns]` and not empty.
pub(crate) fn transposed<T: Pod + Send + Sync>(source: &[T], rows: usize, columns: usize) -> Vec<T> {
    // So many lines of the result are filled together, so that each cache line of the source is read once.
    const BAND: usize = 16;
    let mut out = bytemuck::zeroed_vec(source.len());
    fill_chunks(&mut out, CHUNK.next_multiple_of(BAND * rows), |start, mut chunk| {
        let mut line = start / rows;
        while !chunk.is_empty() {
            let count = (columns - line % columns).min(chunk.len() / rows).min(BAND.max(2048 / rows));
            let (band, rest) = chunk.split_at_mut(count * rows);
            let source = &source[line / columns * rows * columns + line % columns..];
            for first in (0..rows).step_by(BAND) {
                if rows < BAND {
                    (0..rows).for_each(|row| {
                        band.chunks_exact_mut(rows)
                            .zip(&source[row * columns..])
                            .for_each(|(out, &value)| out[row] = value)
                    });
                    break;
                }
                for (column, out) in band.chunks_exact_mut(rows).enumerate() {
                    let values = source[first * columns + column..].chunks(columns);
                    out[first..rows.min(first + BAND)]
                        .iter_mut()
                        .zip(values)
                        .for_each(|(out, values)| *out = values[0]);
                }
            }
            (line, chunk) = (line + count, rest);
        }
    });
    out
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use crate::{DType, Tensor};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..ProptestConfig::with_cases(96) })]

        #[test]
        fn elements_of_every_width_change_places(
            [stack, rows, columns] in [1usize..9, 2..20, 2..900].prop_union([1usize..4, 2..900, 2..80]),
            dtype in prop::sample::select(vec![DType::I8, DType::I16, DType::I32, DType::I64]),
        ) {
            let count = stack * rows * columns;
            let source = Tensor::new([stack, rows, columns], (0..count as i64).map(|at| at * at / 7).collect()).cast(dtype);
            let strides = [rows * columns, 1, columns].map(|stride| stride as isize);
            let expected = source.strided(&[stack, columns, rows], &strides, 0).unwrap();
            prop_assert!(source.permuted(&[0, 2, 1]).unwrap().bytes() == expected.bytes());
        }
    }
}
