//! Pooling, one axis at a time.

use driftscope_graph::op::{Binary, Pool, PoolKind, Window};
use driftscope_graph::{DType, Tensor, element_count};

use super::axes::fold_taps;
use super::binary::{Number, with_number};
use crate::error::Result;

/// The windows along one axis.
struct Windows {
    axis: usize,
    taps: Vec<Vec<(usize, ())>>,
    /// Each window's length with the padding that it covers.
    padded_lengths: Vec<usize>,
}

impl Windows {
    fn new(window: Window, axis: usize, input: usize) -> Result<Self> {
        let mut windows = Self { axis, taps: Vec::new(), padded_lengths: Vec::new() };
        match window {
            Window::Adaptive(count) => {
                element_count(&[count, input])?;
                for index in 0..count {
                    let range = index * input / count..((index + 1) * input).div_ceil(count);
                    windows.padded_lengths.push(range.len());
                    windows.taps.push(range.map(|at| (at, ())).collect());
                }
            }
            Window::Sliding { size, slide, ceil } => {
                let sane = [size, slide.stride, slide.dilation].iter().all(|each| (1..1 << 24).contains(each));
                let reach = if sane { ((size - 1) * slide.dilation) as i64 } else { -1 };
                require!(
                    [slide.before, slide.after].iter().all(|pad| sane && (0..1 << 24).contains(pad)),
                    "{window:?} is not possible"
                );
                let (stride, end) = (slide.stride as i64, input as i64 + slide.after);
                let room = slide.before + end - reach - 1 + if ceil { stride - 1 } else { 0 };
                require!(room >= 0, "the window is larger than the padded input");
                let starts = (0..=room / stride).map(|index| index * stride - slide.before);
                for start in starts.filter(|&start| start < input as i64) {
                    let covered = (start..end.min(start + reach + 1)).step_by(slide.dilation);
                    windows.padded_lengths.push(covered.clone().count());
                    windows.taps.push(
                        covered.filter(|at| (0..input as i64).contains(at)).map(|at| (at as usize, ())).collect(),
                    );
                }
            }
        }
        Ok(windows)
    }
}

fn fold_windows<'a, T: Copy + Send + Sync>(
    values: &[T],
    shape: &mut [usize],
    axes: impl Iterator<Item = &'a Windows>,
    initial: T,
    combine: impl Fn(T, T) -> T + Sync,
) -> Result<Vec<T>> {
    let mut folded: Option<Vec<T>> = None;
    for windows in axes {
        let source = folded.as_deref().unwrap_or(values);
        folded = Some(fold_taps(source, shape, windows.axis, &windows.taps, initial, |a, b, ()| combine(a, b))?);
    }
    Ok(folded.unwrap_or_else(|| values.to_vec()))
}

fn combined<T: Number>(x: &Tensor, axes: &[Windows], initial: T, combine: impl Fn(T, T) -> T + Sync) -> Result<Tensor> {
    let mut shape = x.shape().to_vec();
    let values = fold_windows(&x.values::<T>(), &mut shape, axes.iter(), initial, combine)?;
    Ok(Tensor::new(shape, values))
}

/// `sum / count` as TOSA's AVG_POOL2D rounds it.
fn fixed_point_mean(sum: i64, count: usize) -> i64 {
    let bits = count.max(1).next_power_of_two().ilog2();
    let multiplier = (((1i128 << 30) + 1) << bits) / count.max(1) as i128;
    ((i128::from(sum) * multiplier + (1 << (29 + bits))) >> (30 + bits)) as i64
}

pub fn pool(pool: &Pool, x: &Tensor) -> Result<Tensor> {
    let Some(first) = x.rank().checked_sub(pool.windows.len()) else { refuse!("it pools {} axes", pool.windows.len()) };
    let axes = (first..).zip(&pool.windows).map(|(axis, &window)| Windows::new(window, axis, x.shape()[axis]));
    let axes = axes.collect::<Result<Vec<_>>>()?;
    let result = match pool.kind {
        PoolKind::Max if x.dtype().is_float() => {
            combined(x, &axes, f32::NEG_INFINITY, |a, b| f32::apply(Binary::Max, a, b))?
        }
        PoolKind::Max if x.dtype() == DType::I64 => combined(x, &axes, i64::MIN, i64::max)?,
        PoolKind::Max => combined(x, &axes, i32::MIN, i32::max)?,
        PoolKind::ArgMax => {
            let plane: usize = x.shape()[first..].iter().product();
            let placed: Vec<(f64, i64)> =
                x.values::<f64>().iter().enumerate().map(|(at, &value)| (value, (at % plane) as i64)).collect();
            let better = |best: (f64, i64), next: (f64, i64)| {
                if best.1 < 0 || next.0 > best.0 || next.0.is_nan() { next } else { best }
            };
            let mut shape = x.shape().to_vec();
            // The last axis goes first, so that the first of equal maxima in row-major order wins.
            let best = fold_windows(&placed, &mut shape, axes.iter().rev(), (0.0, -1), better)?;
            return Ok(Tensor::new(shape, best.iter().map(|(_, at)| *at).collect()));
        }
        PoolKind::Average { count_padding, divisor } => {
            let counts = axes.iter().fold(vec![1], |outer, windows| {
                let own = |index: usize| {
                    if count_padding { windows.padded_lengths[index] } else { windows.taps[index].len() }
                };
                outer.iter().flat_map(|count| (0..windows.taps.len()).map(move |index| count * own(index))).collect()
            });
            let counts = counts.iter().map(|&count| divisor.unwrap_or(count)).cycle();
            let wide = if x.dtype().is_float() { DType::F64 } else { DType::I64 };
            let sums = with_number!(wide, T => combined(x, &axes, T::default(), |a, b| T::apply(Binary::Add, a, b)))?;
            match wide {
                DType::F64 => Tensor::new(
                    sums.shape(),
                    sums.bits::<f64>().iter().zip(counts).map(|(sum, count)| sum / count as f64).collect(),
                ),
                _ => Tensor::new(
                    sums.shape(),
                    sums.bits().iter().zip(counts).map(|(&sum, count)| fixed_point_mean(sum, count)).collect(),
                ),
            }
        }
    };
    Ok(result.cast(x.dtype()))
}
