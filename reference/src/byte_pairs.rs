//! What x86 without VNNI loses in a product of unsigned by signed bytes: `vpmaddubsw` adds each two neighbouring terms in
//! an int16 that saturates.

use driftscope_graph::op::Conv;
use driftscope_graph::{Tensor, fill_chunks};
use rayon::prelude::*;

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

fn loss(codes: [i32; 2], weights: [i32; 2]) -> i32 {
    let sum = codes[0] * weights[0] + codes[1] * weights[1];
    sum.clamp(i16::MIN.into(), i16::MAX.into()) - sum
}

impl BytePairs {
    /// `codes` is `[outputs, inputs, kernel..]`. ONNX Runtime lays a kernel out with the channels innermost.
    pub fn new(codes: &Tensor, conv: Option<Conv>) -> Self {
        let shape = codes.shape()[1..].to_vec();
        let (channels, taps) = (shape[0], shape[1..].iter().product::<usize>());
        let places = Vec::from_iter((0..channels * taps).map(|at| at % channels * taps + at / channels));
        let risky = |row: &[i8]| {
            let pairs = places.as_chunks::<2>().0.iter().map(|pair| pair.map(|at| i32::from(row[at])));
            (0..).step_by(2).zip(pairs).filter(|(_, [first, second])| (first + second).abs() > SAFE_SUM).collect()
        };
        Self { risky: codes.values::<i8>().par_chunks(places.len().max(1)).map(risky).collect(), shape, conv }
    }

    pub fn is_safe(&self) -> bool {
        self.risky.iter().all(Vec::is_empty)
    }

    /// What saturation adds to each sum of a result of this shape. The codes are unsigned once `offset` is added, and
    /// then `padding` pads them.
    pub fn losses(&self, codes: &Tensor, offset: i32, padding: i32, result: &[usize]) -> Tensor {
        let (values, outputs, channels) = (codes.values::<i16>(), self.risky.len(), self.shape[0]);
        let (mut losses, code) = (vec![0i32; result.iter().product()], |at: usize| i32::from(values[at]) + offset);
        let Some(conv) = &self.conv else {
            fill_chunks(&mut losses, outputs, |start, sums| {
                let row = start / outputs * channels;
                for (sum, risky) in sums.iter_mut().zip(&self.risky) {
                    let each = risky.iter().map(|&(at, weights)| loss([code(row + at), code(row + at + 1)], weights));
                    *sum = each.fold(0, i32::wrapping_add);
                }
            });
            return Tensor::new(result, losses);
        };
        let (sizes, places) = (&codes.shape()[2..], result[2..].iter().product::<usize>());
        let (sources, plane) = (self.sources(conv, sizes, &result[2..]), sizes.iter().product::<usize>());
        fill_chunks(&mut losses, places, |start, sums| {
            let (image, channel) = (start / places / outputs, start / places % outputs);
            let first = (image * conv.groups + channel / (outputs / conv.groups)) * channels;
            for &(at, weights) in &self.risky[channel] {
                let planes = [at, at + 1].map(|at| &values[(first + at % channels) * plane..][..plane]);
                let code =
                    |term: usize, at: usize| planes[term].get(at).map_or(padding, |&code| i32::from(code) + offset);
                let both = sources[at / channels].iter().zip(&sources[(at + 1) / channels]);
                for (sum, (&one, &other)) in sums.iter_mut().zip(both) {
                    *sum = sum.wrapping_add(loss([code(0, one), code(1, other)], weights));
                }
            }
        });
        Tensor::new(result, losses)
    }

    /// For each tap of the kernel and each place of the result, where the tap lies in an input plane.
    fn sources(&self, conv: &Conv, sizes: &[usize], result: &[usize]) -> Vec<Vec<usize>> {
        const IN_PADDING: usize = usize::MAX;
        let mut sources = vec![vec![0]];
        for (axis, slide) in conv.slides.iter().enumerate() {
            let source = |outer: usize, tap: usize, position: usize| {
                let at = (position * slide.stride + tap * slide.dilation) as i64 - slide.before;
                let is_inside = outer != IN_PADDING && (0..sizes[axis] as i64).contains(&at);
                if is_inside { outer * sizes[axis] + at as usize } else { IN_PADDING }
            };
            let mut extended = Vec::new();
            for outers in &sources {
                for tap in 0..self.shape[axis + 1] {
                    let along = |&outer: &usize| (0..result[axis]).map(move |position| source(outer, tap, position));
                    extended.push(outers.iter().flat_map(along).collect());
                }
            }
            sources = extended;
        }
        sources
    }
}
