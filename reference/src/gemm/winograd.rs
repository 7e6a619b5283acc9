//! 3×3 convolutions by Winograd's F(2×2, 3×3): 16 products for four results, in place of 36.
//!
//! The padded input is split by the parity of its rows and columns. Tiles are numbered along rows of those planes, with
//! one idle tile at the end of each, so that every step works on contiguous runs.

use rayon::prelude::*;

use super::micro::{self, Block};
use super::{BLOCK_ROWS, Finish, Reals, Scratch};
use crate::simd;
use crate::simd::Isa;

const LANES: usize = 8;
type Lanes = [f32; LANES];

/// One image, with a stride of 1.
pub struct Geometry {
    pub channels: usize,
    pub filters: usize,
    /// Each as rows and columns.
    pub input: [usize; 2],
    pub padding_before: [usize; 2],
    pub output: [usize; 2],
}

/// A closure can be marked for inlining only as an argument.
#[inline(always)]
fn inlined<F>(closure: F) -> F {
    closure
}

#[inline(always)]
fn each(value: impl Fn(usize) -> f32) -> Lanes {
    let mut lanes = [0.0; LANES];
    (0..LANES).for_each(|lane| lanes[lane] = value(lane));
    lanes
}

#[inline(always)]
fn input_transform([a, b, c, d]: [Lanes; 4]) -> [Lanes; 4] {
    [each(|i| a[i] - c[i]), each(|i| b[i] + c[i]), each(|i| c[i] - b[i]), each(|i| b[i] - d[i])]
}

#[inline(always)]
fn weight_transform([a, b, c]: [Lanes; 3]) -> [Lanes; 4] {
    [a, each(|i| 0.5 * (a[i] + c[i] + b[i])), each(|i| 0.5 * (a[i] + c[i] - b[i])), c]
}

#[inline(always)]
fn output_transform([a, b, c, d]: [Lanes; 4]) -> [Lanes; 2] {
    [each(|i| a[i] + b[i] + c[i]), each(|i| b[i] - c[i] - d[i])]
}

#[inline(always)]
fn load(values: &[f32], at: usize) -> Lanes {
    values[at..at + LANES].try_into().unwrap_or_default()
}

impl Geometry {
    /// With fewer tiles, transforming the weights costs more than it saves.
    pub fn is_worth_it(&self) -> bool {
        self.channels.is_multiple_of(LANES)
            && self.channels.min(self.filters) >= 32
            && self.output[0].min(self.output[1]) >= 12
    }

    fn pitch(&self) -> usize {
        self.output[1].div_ceil(2) + 1
    }

    fn tiles(&self) -> usize {
        (self.output[0].div_ceil(2) * self.pitch()).next_multiple_of(16)
    }

    /// The length of one parity's plane.
    fn plane(&self) -> usize {
        self.tiles() + self.pitch() + 1
    }

    /// `[channels, 4, plane]`
    fn split(&self, x: &[f32]) -> Vec<f32> {
        let ([height, width], [top, left]) = (self.input, self.padding_before);
        let mut planes = vec![0.0; self.channels * 4 * self.plane()];
        planes.par_chunks_mut(4 * self.plane()).zip(x.par_chunks(height * width)).with_min_len(8).for_each(
            |(planes, image)| {
                simd!(for (row, values) in (top..).zip(image.chunks_exact(width)) {
                    for first in 0..2 {
                        let start = (row % 2 * 2 + (left + first) % 2) * self.plane()
                            + row / 2 * self.pitch()
                            + (left + first) / 2;
                        planes[start..]
                            .iter_mut()
                            .zip(values[first..].chunks(2))
                            .for_each(|(out, pair)| *out = pair[0]);
                    }
                });
            },
        );
        planes
    }

    /// `[filters, 16, channels]`, with a little room after each filter so that the rows of a product share no cache set.
    fn weights(&self, weight: &dyn Reals) -> Scratch<f32> {
        let mut all = Scratch::new(self.filters * self.weight_stride());
        all.par_chunks_mut(self.weight_stride()).enumerate().with_min_len(8).for_each(|(index, out)| {
            let filter = weight.reals(index * 9 * self.channels..(index + 1) * 9 * self.channels);
            simd!(for (group, taps) in filter.as_chunks::<{ 9 * LANES }>().0.iter().enumerate() {
                let column = inlined(
                    #[inline(always)]
                    |at: usize| {
                        weight_transform([
                            each(|i| taps[9 * i + at]),
                            each(|i| taps[9 * i + at + 3]),
                            each(|i| taps[9 * i + at + 6]),
                        ])
                    },
                );
                let columns = [column(0), column(1), column(2)];
                for row in 0..4 {
                    for (at, lanes) in
                        weight_transform([columns[0][row], columns[1][row], columns[2][row]]).iter().enumerate()
                    {
                        out[(4 * row + at) * self.channels + group * LANES..][..LANES].copy_from_slice(lanes);
                    }
                }
            });
        });
        all
    }

    fn weight_stride(&self) -> usize {
        16 * self.channels + 16
    }

    /// `[16, channels, width]` for the tiles from `first` on.
    fn panels(&self, planes: &[f32], first: usize, width: usize) -> Scratch<f32> {
        let (mut all, plane, pitch) = (Scratch::new(16 * (self.channels + 1) * width), self.plane(), self.pitch());
        let panels: &mut [f32] = &mut all;
        simd!(for (channel, planes) in planes.chunks_exact(4 * plane).enumerate() {
            for tile in (0..width).step_by(LANES) {
                let at = inlined(
                    #[inline(always)]
                    |row: usize, column: usize| {
                        load(planes, (row % 2 * 2 + column % 2) * plane + row / 2 * pitch + column / 2 + first + tile)
                    },
                );
                let column = inlined(
                    #[inline(always)]
                    |own: usize| input_transform([at(0, own), at(1, own), at(2, own), at(3, own)]),
                );
                let columns = [column(0), column(1), column(2), column(3)];
                for row in 0..4 {
                    for (at, lanes) in
                        input_transform([columns[0][row], columns[1][row], columns[2][row], columns[3][row]])
                            .iter()
                            .enumerate()
                    {
                        panels[((4 * row + at) * (self.channels + 1) + channel) * width + tile..][..LANES]
                            .copy_from_slice(lanes);
                    }
                }
            }
        });
        all
    }

    /// Fills `results`, which is `[some filters, 4, width]`. `weights` starts at the first of those filters.
    fn multiply(&self, isa: Isa, weights: &[f32], panels: &[f32], width: usize, results: &mut [f32]) {
        let (size, mut scratch) = (results.len() / 4, Scratch::new(4 * results.len() + 16 * 16));
        let sums: &mut [f32] = &mut scratch;
        for (at, (sums, panel)) in
            sums.chunks_exact_mut(size + 16).zip(panels.chunks_exact((self.channels + 1) * width)).enumerate()
        {
            let block = Block {
                left: &weights[at * self.channels..],
                rows: size / width,
                stride: self.weight_stride(),
                panel: &panel[..self.channels * width],
                width,
                pitch: width,
                is_first: true,
            };
            micro::add_floats(isa, &block, &mut sums[..size]);
        }
        simd!(for (filter, results) in results.chunks_exact_mut(4 * width).enumerate() {
            for tile in (0..width).step_by(LANES) {
                let at = inlined(
                    #[inline(always)]
                    |index: usize| load(sums, index * (size + 16) + filter * width + tile),
                );
                let column = inlined(
                    #[inline(always)]
                    |own: usize| output_transform([at(own), at(own + 4), at(own + 8), at(own + 12)]),
                );
                let columns = [column(0), column(1), column(2), column(3)];
                for row in 0..2 {
                    for (at, lanes) in
                        output_transform([columns[0][row], columns[1][row], columns[2][row], columns[3][row]])
                            .iter()
                            .enumerate()
                    {
                        results[(2 * row + at) * width + tile..][..LANES].copy_from_slice(lanes);
                    }
                }
            }
        });
    }

    /// Writes `[images, filters, rows, columns]`. Says whether every result is finite: an infinity spreads through a
    /// whole tile, so such results must be computed directly. `finish` counts the planes of all images as its rows.
    pub fn convolve(&self, isa: Isa, x: &[f32], weight: &dyn Reals, out: &mut [f32], finish: Finish<f32>) -> bool {
        let ((lanes, vectors), weights, [rows, columns]) = (micro::panel_shape(isa), self.weights(weight), self.output);
        let images = x.chunks_exact(self.channels * self.input[0] * self.input[1]);
        images.zip(out.chunks_exact_mut(self.filters * rows * columns)).enumerate().all(|(index, (image, out))| {
            let planes = self.split(image);
            let of_tiles = |first: usize| {
                let width = (lanes * vectors).min(self.tiles() - first);
                let (panels, mut results) =
                    (self.panels(&planes, first, width), Scratch::new(self.filters * 4 * width));
                let blocks = results
                    .par_chunks_mut(BLOCK_ROWS * 4 * width)
                    .zip(weights.par_chunks(BLOCK_ROWS * self.weight_stride()));
                blocks.for_each(|(results, weights)| self.multiply(isa, weights, &panels, width, results));
                results
            };
            let parts: Vec<Scratch<f32>> =
                (0..self.tiles()).into_par_iter().step_by(lanes * vectors).map(of_tiles).collect();
            let interleave = |(filter, out): (usize, &mut [f32])| {
                let (tiles, mut whole, mut first) = (self.tiles(), Scratch::<f32>::new(4 * self.tiles()), 0);
                for part in &parts {
                    let width = part.len() / self.filters / 4;
                    let runs = whole.chunks_exact_mut(tiles).zip(part[filter * 4 * width..].chunks_exact(width));
                    runs.for_each(|(whole, run)| whole[first..first + width].copy_from_slice(run));
                    first += width;
                }
                let is_finite = simd!({
                    for (row, out) in out.chunks_exact_mut(columns).enumerate() {
                        let [even, odd] =
                            [0, 1].map(|parity| &whole[(row % 2 * 2 + parity) * tiles + row / 2 * self.pitch()..]);
                        let (pairs, last) = out.as_chunks_mut::<2>();
                        pairs
                            .iter_mut()
                            .zip(even.iter().zip(odd))
                            .for_each(|(pair, (&even, &odd))| *pair = [even, odd]);
                        last.fill(even[columns / 2]);
                    }
                    out.iter().fold(true, |all, value| all & value.is_finite())
                });
                finish(index * self.filters + filter, 0, out);
                is_finite
            };
            out.par_chunks_mut(rows * columns).enumerate().with_min_len(8).all(interleave)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..ProptestConfig::with_cases(24) })]

        #[test]
        fn small_integers_give_the_direct_sums_exactly(input in [3usize..20, 3..20], pads in [0usize..3, 0..3, 0..3, 0..3], filters in 1usize..60, seed in 1usize..999) {
            let output = [0, 1].map(|axis| input[axis] + pads[axis] + pads[axis + 2] - 2);
            let geometry = Geometry { channels: 16, filters, input, padding_before: [pads[0], pads[1]], output };
            let values = |count: usize| (0..count).map(|at| ((at * at + seed) * seed % 23) as f32 - 11.0).collect::<Vec<f32>>();
            let (x, weight) = (values(2 * 16 * input[0] * input[1]), values(filters * 144));
            let direct = |at: usize| {
                let (plane, row, column) = (at / (output[0] * output[1]), at / output[1] % output[0], at % output[1]);
                let term = |tap: usize| {
                    let (row, column) = ((row + tap / 3 % 3).checked_sub(pads[0])?, (column + tap % 3).checked_sub(pads[1])?);
                    (row < input[0] && column < input[1]).then(|| weight[plane % filters * 144 + tap] * x[((plane / filters * 16 + tap / 9) * input[0] + row) * input[1] + column])
                };
                (0..144).filter_map(term).sum::<f32>()
            };
            let expected: Vec<f32> = (0..2 * filters * output[0] * output[1]).map(direct).collect();
            for isa in Isa::available() {
                let mut out = vec![0.0; expected.len()];
                prop_assert!(geometry.convolve(isa, &x, &driftscope_graph::Tensor::vector(weight.clone()), &mut out, &|_, _, _| ()) && out == expected, "{isa:?}");
            }
        }
    }
}
