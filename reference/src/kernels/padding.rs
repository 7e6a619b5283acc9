//! Where a convolution's input lies once it is padded.
//!
//! Each axis is stored one remainder of its stride after another, so that a tap's positions are contiguous.

use driftscope_graph::element_count;

use crate::error::Result;
use crate::simd;

/// One spatial axis.
pub struct Axis {
    pub input: usize,
    /// Where the first input element lies in the padded axis, and how far apart they lie.
    pub before: i64,
    pub spacing: usize,
    pub padded: usize,
    pub kernel: usize,
    pub dilation: usize,
    pub stride: usize,
    pub output: usize,
}

impl Axis {
    /// A remainder that no tap has is not stored.
    fn remainders(&self) -> usize {
        self.stride.min((self.kernel - 1) * self.dilation + 1)
    }

    /// The input's indices that are stored, each with its index in the padded axis.
    fn kept(&self) -> impl Iterator<Item = (usize, usize)> {
        let all = (0..self.input).map(|index| (index, (index * self.spacing) as i64 + self.before));
        let inside = all.filter(|(_, to)| (0..self.padded as i64).contains(to)).map(|(from, to)| (from, to as usize));
        inside.filter(|(_, to)| to % self.stride < self.remainders())
    }
}

/// Each outer offset plus each inner one.
pub fn sums_of(outer: &[usize], inner: &[usize]) -> Vec<usize> {
    outer.iter().flat_map(|base| inner.iter().map(move |offset| base + offset)).collect()
}

/// Elements of a line that go to evenly spaced places.
struct Run {
    from: usize,
    to: usize,
    count: usize,
}

pub struct Plane {
    pub length: usize,
    /// The kernel's elements, from a position.
    pub taps: Vec<usize>,
    /// The first position of each line of the result. The rest follow it.
    pub lines: Vec<usize>,
    /// Where each of the input's lines starts, in the input and here.
    sources: Vec<(usize, usize)>,
    runs: Vec<Run>,
    /// Within a run, in the input and here.
    steps: [usize; 2],
}

impl Plane {
    pub fn new(axes: &[Axis]) -> Result<Self> {
        let shape = axes.iter().map(Axis::remainders).chain(axes.iter().map(|axis| axis.padded.div_ceil(axis.stride)));
        let (shape, rank) = (Vec::from_iter(shape), axes.len());
        let (length, strides) = (element_count(&shape)?, driftscope_graph::contiguous_strides(&shape));
        let stored = |at: usize, index: usize| {
            index % axes[at].stride * strides[at] as usize + index / axes[at].stride * strides[rank + at] as usize
        };
        let (mut taps, mut lines, mut sources) = (vec![0], vec![0], vec![(0, 0)]);
        for (at, axis) in axes.iter().enumerate() {
            taps = sums_of(&taps, &Vec::from_iter((0..axis.kernel).map(|tap| stored(at, tap * axis.dilation))));
            if at + 1 < rank {
                lines = sums_of(&lines, &Vec::from_iter((0..axis.output).map(|index| stored(at, index * axis.stride))));
                let within = |&(line, base): &(usize, usize)| {
                    axis.kept().map(move |(from, to)| (line * axis.input + from, base + stored(at, to)))
                };
                sources = sources.iter().flat_map(within).collect();
            }
        }
        let last = &axes[rank - 1];
        sources.iter_mut().for_each(|(line, _)| *line *= last.input);
        let kept = Vec::from_iter(last.kept());
        let run = |&(from, to): &(usize, usize)| {
            let count = kept.iter().filter(|(_, own)| own % last.stride == to % last.stride).count();
            Run { from, to: stored(rank - 1, to), count }
        };
        let runs = kept.iter().take(last.remainders()).map(run).collect();
        Ok(Self { length, taps, lines, sources, runs, steps: [last.stride, last.spacing] })
    }

    /// Copies one channel in, and leaves the padding as it is.
    pub fn place<T: Copy>(&self, channel: &[T], plane: &mut [T]) {
        simd!(for run in &self.runs {
            for &(line, base) in &self.sources {
                let (source, out) = (&channel[line + run.from..], &mut plane[base + run.to..]);
                match self.steps {
                    [1, 1] => copy_line(&source[..run.count], out),
                    [2, 1] => {
                        let pairs = source[..2 * run.count - 1].as_chunks::<2>().0;
                        out.iter_mut().zip(pairs).for_each(|(out, pair)| *out = pair[0]);
                        out[run.count - 1] = source[2 * run.count - 2];
                    }
                    [from, to] => (0..run.count).for_each(|at| out[at * to] = source[at * from]),
                }
            }
        });
    }
}

/// Copies all of `line` to the start of `out`. For a short one, a call of `memcpy` would be most of the work.
#[inline(always)]
pub fn copy_line<T: Copy>(line: &[T], out: &mut [T]) {
    #[inline(always)]
    fn from_both_ends<T: Copy, const N: usize>(line: &[T], out: &mut [T]) {
        let last = line.len() - N;
        out[..N].copy_from_slice(&line[..N]);
        out[last..][..N].copy_from_slice(&line[last..][..N]);
    }
    match line.len() {
        4..8 => from_both_ends::<T, 4>(line, out),
        8..16 => from_both_ends::<T, 8>(line, out),
        16..32 => from_both_ends::<T, 16>(line, out),
        length => out[..length].copy_from_slice(line),
    }
}
