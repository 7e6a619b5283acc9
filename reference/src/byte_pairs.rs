//! What x86 without VNNI loses in a product of unsigned by signed bytes: `vpmaddubsw` adds each two neighbouring terms in
//! an int16 that saturates.

use driftscope_graph::op::Conv;
use driftscope_graph::{Tensor, fill_chunks};

/// Two weights whose sum is no larger than this cannot saturate, even on the greatest code.
const SAFE_SUM: i32 = i16::MAX as i32 / u8::MAX as i32;

/// The pairs of a layer's weights that can saturate.
pub struct BytePairs {
    /// For each output channel: where in a row of operands the pair lies, and its weights.
    risky: Vec<Vec<(usize, [i32; 2])>>,
    /// Of one output channel's weights: input channels, then the kernel's sizes.
    shape: Vec<usize>,
    conv: Option<Conv>,
}

impl BytePairs {
    /// `codes` is `[outputs, inputs, kernel..]`. ONNX Runtime lays a kernel out with the channels innermost.
    pub fn new(codes: &Tensor, conv: Option<Conv>) -> Self {
        let shape = codes.shape()[1..].to_vec();
        let (channels, taps) = (shape[0], shape[1..].iter().product::<usize>());
        let risky = |row: &[i32]| {
            let weight = |at: usize| row[at % channels * taps + at / channels];
            let pairs = (0..row.len() / 2).map(|pair| (2 * pair, [weight(2 * pair), weight(2 * pair + 1)]));
            pairs.filter(|(_, [first, second])| (first + second).abs() > SAFE_SUM).collect()
        };
        Self { risky: codes.values::<i32>().chunks((channels * taps).max(1)).map(risky).collect(), shape, conv }
    }

    pub fn is_safe(&self) -> bool {
        self.risky.iter().all(Vec::is_empty)
    }

    fn loss(&self, channel: usize, row: &[i32]) -> i32 {
        let lost = |&(at, [first, second]): &(usize, [i32; 2])| {
            let sum = row[at] * first + row[at + 1] * second;
            sum.clamp(i16::MIN.into(), i16::MAX.into()) - sum
        };
        self.risky[channel].iter().map(lost).fold(0, i32::wrapping_add)
    }

    /// What saturation adds to each sum of a result of this shape, given the unsigned codes and the one that pads them.
    pub fn losses(&self, codes: &Tensor, padding: i32, result: &[usize]) -> Tensor {
        let (values, outputs) = (codes.values::<i32>(), self.risky.len());
        let mut losses = vec![0; result.iter().product()];
        let Some(conv) = &self.conv else {
            fill_chunks(&mut losses, outputs, |start, sums| {
                let row = &values[start / outputs * self.shape[0]..];
                sums.iter_mut().enumerate().for_each(|(channel, sum)| *sum = self.loss(channel, row));
            });
            return Tensor::new(result, losses);
        };
        let (sizes, places) = (&codes.shape()[2..], result[2..].iter().product::<usize>());
        let (plane, channels) = (sizes.iter().product::<usize>(), self.shape[0]);
        fill_chunks(&mut losses, outputs, |start, sums| {
            let (image, place) = (start / outputs / places, start / outputs % places);
            let taps = self.taps(conv, sizes, &result[2..], place);
            for (group, sums) in sums.chunks_mut(outputs / conv.groups).enumerate() {
                let first = (image * conv.groups + group) * channels * plane;
                let code =
                    |tap: Option<usize>, channel: usize| tap.map_or(padding, |at| values[first + channel * plane + at]);
                let row: Vec<i32> =
                    taps.iter().flat_map(|&tap| (0..channels).map(move |channel| code(tap, channel))).collect();
                let offset = group * sums.len();
                sums.iter_mut().zip(offset..).for_each(|(sum, channel)| *sum = self.loss(channel, &row));
            }
        });
        let at =
            |index: usize| (index / (outputs * places) * places + index % places) * outputs + index / places % outputs;
        Tensor::new(result, (0..losses.len()).map(|index| losses[at(index)]).collect())
    }

    /// Where in an input plane each tap of the kernel lies for one place of the result, unless in the padding.
    fn taps(&self, conv: &Conv, sizes: &[usize], result: &[usize], place: usize) -> Vec<Option<usize>> {
        let mut taps = vec![Some(0)];
        for (axis, slide) in conv.slides.iter().enumerate() {
            let position = place / result[axis + 1..].iter().product::<usize>() % result[axis];
            let along = |tap: usize| {
                let at = (position * slide.stride + tap * slide.dilation) as i64 - slide.before;
                usize::try_from(at).ok().filter(|&at| at < sizes[axis])
            };
            let extended = |outer: Option<usize>| {
                (0..self.shape[axis + 1]).map(move |tap| Some(outer? * sizes[axis] + along(tap)?))
            };
            taps = taps.into_iter().flat_map(extended).collect();
        }
        taps
    }
}
