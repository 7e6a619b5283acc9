//! Simple ways in which one tensor's values may follow from another's.

use driftscope_graph::Tensor;

use crate::align::{Layout, Likeness};
use crate::figure;

/// Each slice along an axis is held against each other one, by so many of its elements.
const MOST_SLICES: usize = 4096;
const COMPARED: usize = 48;
/// With fewer elements than this for each thing that is fitted, chance would fit too.
const FEWEST_FOR_NOISE: usize = 12;
/// If the first slices are no nearer to any other than this share of their size, none is tried further.
const UNLIKE_SHARE: f32 = 0.2;
const MISSED_SHARE: f64 = 0.01;
const FIRST_SLICES: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Reordered,
    /// One factor and one offset.
    Affine,
    /// A factor for each channel, and perhaps an offset.
    ScaledChannels,
    ShiftedChannels,
    Clamped,
}

pub struct Pattern {
    pub shape: Shape,
    /// To follow "the baseline's values".
    pub words: String,
    /// What the pattern makes of the baseline's tensor.
    pub values: Tensor,
    /// Whether it has so much freedom that only an exact fit shows anything.
    pub is_loose: bool,
}

impl Pattern {
    fn new(shape: Shape, words: String, values: Tensor) -> Self {
        Self { shape, words, values, is_loose: false }
    }
}

/// A tensor's elements by their place along one axis.
struct Slices<'a> {
    values: &'a [f32],
    count: usize,
    inner: usize,
}

impl<'a> Slices<'a> {
    fn new(values: &'a [f32], shape: &[usize], axis: usize) -> Self {
        Self { values, count: shape[axis], inner: shape[axis + 1..].iter().product() }
    }

    fn length(&self) -> usize {
        self.values.len() / self.count
    }

    fn slice_of(&self, position: usize) -> usize {
        position / self.inner % self.count
    }

    fn samples(&self, slice: usize) -> Vec<f32> {
        let length = self.length();
        let at =
            |index: usize| if length <= COMPARED { index } else { (index.wrapping_mul(0x9E37_79B9) >> 7) % length };
        let element = |at: usize| self.values[(at / self.inner * self.count + slice) * self.inner + at % self.inner];
        (0..length.min(COMPARED)).map(|index| element(at(index))).collect()
    }

    /// Each slice from the one that `source` names, or zeros.
    fn gathered(&self, source: impl Fn(usize) -> Option<usize>) -> Vec<f32> {
        let element = |at: usize| {
            let own = self.slice_of(at);
            source(own).map_or(0.0, |from| self.values[at + from * self.inner - own * self.inner])
        };
        (0..self.values.len()).map(element).collect()
    }
}

fn along(tensor: &Tensor, axis: usize, source: impl Fn(usize) -> Option<usize>) -> Tensor {
    Tensor::new(tensor.shape(), Slices::new(&tensor.values(), tensor.shape(), axis).gathered(source))
}

/// For each place, the one that its values come from.
type Order = Box<dyn Fn(usize) -> usize>;

/// The orders of `count` places that have a name.
fn named_orders(count: usize) -> Vec<(String, Order)> {
    let mut all: Vec<(String, Order)> = vec![("in reverse".to_owned(), Box::new(move |at| count - 1 - at))];
    let divisors = |of: usize| (2..of).filter(move |divisor| of.is_multiple_of(*divisor));
    for block in divisors(count).chain([count]) {
        let within = if block == count { String::new() } else { format!(" within each {block}") };
        for parts in divisors(block).filter(|&parts| block == count || parts == 2 || block == 2 * parts) {
            let place = move |at: usize| at / block * block + at % block % parts * (block / parts) + at % block / parts;
            all.push((format!("interleaved from {parts} runs{within}"), Box::new(place)));
        }
        if block.is_multiple_of(2) {
            let place = move |at: usize| at / block * block + (at + block / 2) % block;
            all.push((format!("with the halves swapped{within}"), Box::new(place)));
        }
    }
    all
}

fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum()
}

/// Each slice of `got` is one of `expected`.
fn moved_along(expected: &Tensor, got: &Tensor, axis: usize) -> Option<Pattern> {
    let (count, both) = (expected.shape()[axis], [expected.values::<f32>(), got.values::<f32>()]);
    let [own, other] = both.each_ref().map(|values| Slices::new(values, expected.shape(), axis));
    (2..=MOST_SLICES).contains(&count).then_some(())?;
    let [right, wrong] = [&own, &other].map(|all| Vec::from_iter((0..count).map(|slice| all.samples(slice))));
    let zeros = [0.0; COMPARED];
    let error = |at: usize, from: Option<usize>| distance(&wrong[at], from.map_or(&zeros, |from| &right[from]));
    let nearest = |at: usize| {
        let others = [Some(at)].into_iter().chain((0..count).map(Some)).chain([None]);
        others.min_by(|a, b| error(at, *a).total_cmp(&error(at, *b))).flatten()
    };
    let sum =
        |slices: usize, source: &dyn Fn(usize) -> Option<usize>| (0..slices).map(|at| error(at, source(at))).sum();
    let first = count.min(FIRST_SLICES);
    let (size, left): (f32, f32) = (sum(first, &|_| None), sum(first, &nearest));
    (left <= UNLIKE_SHARE * size).then_some(())?;
    let sources: Vec<Option<usize>> = (0..count).map(nearest).collect();
    let least = sum(count, &|at| sources[at]);
    let fits = |source: &dyn Fn(usize) -> usize| sum(count, &|at| Some(source(at))) <= 2.0 * least;
    let repeats = (2..count).find(|&times| count.is_multiple_of(times) && fits(&|at| at % (count / times) * times));
    let interleaved = || (2..count).find(|&times| count.is_multiple_of(times) && fits(&|at| at / times));
    let shift = sources[count / 2].map(|from| (count / 2) as i64 - from as i64).filter(|&shift| {
        let inside = |at: usize| usize::try_from(at as i64 - shift).ok().filter(|&from| from < count);
        shift != 0 && sum(count, &|at| inside(at).or(sources[at])) <= 2.0 * least
    });
    let named = named_orders(count).into_iter().find(|(_, source)| fits(source)).map(|(words, _)| words);
    let is_named = named.is_some() || shift.is_some() || repeats.is_some();
    let words = (repeats.map(|times| format!("tiled {times} times, and not each repeated in place,")))
        .or(named)
        .or(shift.map(|shift| format!("shifted by {shift}")))
        .or_else(|| interleaved().map(|times| format!("each repeated {times} times in place, and not tiled,")));
    let listed = || {
        let places: Vec<usize> = sources.iter().copied().collect::<Option<_>>()?;
        // Many slices from few places are a tensor that has collapsed, and no other order.
        let mut used = places.clone();
        used.sort_unstable();
        let is_whole = (0..count).all(|at| {
            used.binary_search(&at).is_ok() || used.iter().any(|&other| distance(&right[at], &right[other]) <= least)
        });
        // Gates and heads move as blocks.
        let is_run = |size: usize| (0..count).all(|at| places[at] == places[at - at % size] + at % size);
        let size = (1..count).rfind(|&size| count.is_multiple_of(size) && is_run(size))?;
        let order = Vec::from_iter(places.iter().step_by(size).map(|place| place / size));
        // A long list starts where the first slice has moved.
        let first = (0..order.len()).find(|&at| order[at] != at).filter(|_| order.len() > FIRST_SLICES).unwrap_or(0);
        let shown = &order[first..order.len().min(first + FIRST_SLICES)];
        let blocks = if size > 1 { format!("in blocks of {size} ") } else { String::new() };
        let more = if first + FIRST_SLICES < order.len() { " and so on" } else { "" };
        let from = if first > 0 { format!(" from place {first} on") } else { String::new() };
        is_whole.then(|| format!("{blocks}in the order {shown:?}{more}{from}"))
    };
    let words = format!("{} along axis {axis}", words.or_else(listed)?);
    let values = along(expected, axis, |at| sources[at]);
    let is_loose = own.length() < FEWEST_FOR_NOISE && !is_named;
    Some(Pattern { is_loose, ..Pattern::new(Shape::Reordered, words, values) })
}

fn other_axes(expected: &Tensor, got: &Tensor) -> Option<Pattern> {
    let layouts = Layout::misreadings(got.shape(), expected.shape());
    let Likeness { layout, .. } = Likeness::among(expected, got, None, layouts);
    let words = format!("with the axes in the order {:?}", layout.order()?);
    Some(Pattern::new(Shape::Reordered, words, layout.inverse().apply(expected, got.shape())?))
}

/// An image that has moved along both its axes.
fn diagonal_shifts(expected: &Tensor) -> impl Iterator<Item = Pattern> {
    let rank = expected.rank();
    [1i64, -1].into_iter().filter(move |_| rank >= 4).map(move |shift| {
        let values = [rank - 2, rank - 1].into_iter().fold(expected.clone(), |tensor, axis| {
            let count = tensor.shape()[axis];
            along(&tensor, axis, |at| usize::try_from(at as i64 - shift).ok().filter(|&from| from < count))
        });
        Pattern::new(Shape::Reordered, format!("shifted by {shift} along the last two axes"), values)
    })
}

fn shuffled(expected: &Tensor, got: &Tensor) -> Pattern {
    let (mut sorted, wrong) = (expected.values::<f32>().into_owned(), got.values::<f32>());
    let (mut places, mut values) = (Vec::from_iter(0..wrong.len()), vec![0.0; wrong.len()]);
    sorted.sort_unstable_by(f32::total_cmp);
    places.sort_unstable_by(|&a, &b| wrong[a].total_cmp(&wrong[b]));
    for (place, value) in places.into_iter().zip(sorted) {
        values[place] = value;
    }
    let pattern = Pattern::new(Shape::Reordered, "in other places".to_owned(), Tensor::new(got.shape(), values));
    Pattern { is_loose: true, ..pattern }
}

#[derive(Clone, Copy, Default)]
struct Moments {
    count: f64,
    x: f64,
    y: f64,
    xx: f64,
    xy: f64,
}

impl Moments {
    /// The factor and offset of least squared error.
    fn line(self, has_factor: bool, has_offset: bool) -> (f64, f64) {
        let [x, y] = [self.x, self.y].map(|sum| if has_offset { sum / self.count.max(1.0) } else { 0.0 });
        let factor = (self.xy - self.count * x * y) / (self.xx - self.count * x * x);
        let factor = if has_factor && factor.is_finite() { factor } else { 1.0 };
        (factor, y - factor * x)
    }
}

fn span(values: impl Iterator<Item = f64> + Clone) -> [f64; 2] {
    [values.clone().fold(f64::INFINITY, f64::min), values.fold(f64::NEG_INFINITY, f64::max)]
}

/// A line for the whole tensor, or for each channel of `axis`. The plainest come first.
fn lines(expected: &Tensor, got: &Tensor, axis: Option<usize>) -> Vec<Pattern> {
    let (right, wrong) = (expected.values::<f32>(), got.values::<f32>());
    let whole = Slices { values: &right, count: 1, inner: 1 };
    let slices = axis.map_or(whole, |axis| Slices::new(&right, expected.shape(), axis));
    let [low, high] = span(wrong.iter().map(|&value| value.into()));
    let mut moments = vec![Moments::default(); slices.count];
    for (at, (&x, &y)) in right.iter().zip(&*wrong).enumerate() {
        let (x, y, own) = (f64::from(x), f64::from(y), &mut moments[slices.slice_of(at)]);
        // Values at the extremes may be clipped.
        if x.is_finite() && (low < y && y < high || right.len() < FEWEST_FOR_NOISE && y.is_finite()) {
            let Moments { count, x: sum_x, y: sum_y, xx, xy } = *own;
            *own = Moments { count: count + 1.0, x: sum_x + x, y: sum_y + y, xx: xx + x * x, xy: xy + x * y };
        }
    }
    let pattern = |(has_factor, has_offset): (bool, bool)| {
        let fitted: Vec<(f64, f64)> = moments.iter().map(|own| own.line(has_factor, has_offset)).collect();
        let written = |values: Vec<f64>| match values.len() {
            1 => figure(values[0]),
            2..=4 => format!("[{}]", values.into_iter().map(figure).collect::<Vec<_>>().join(", ")),
            _ => span(values.iter().copied()).map(figure).join(" to "),
        };
        let (factors, offsets) = fitted.iter().copied().unzip();
        let parts = [
            has_factor.then(|| format!("times {}", written(factors))),
            has_offset.then(|| format!("plus {}", written(offsets))),
            axis.map(|axis| format!("by the index along axis {axis}")),
        ];
        let value = |(at, &x): (usize, &f32)| {
            let (factor, offset) = fitted[slices.slice_of(at)];
            (factor * f64::from(x) + offset) as f32
        };
        let shape = match axis {
            None => Shape::Affine,
            Some(_) if has_factor => Shape::ScaledChannels,
            Some(_) => Shape::ShiftedChannels,
        };
        let values = Tensor::new(expected.shape(), right.iter().enumerate().map(value).collect());
        let words = parts.into_iter().flatten().collect::<Vec<_>>().join(" ");
        // Offsets fit whatever hardly varies within a channel, so what does vary must be followed too.
        let (mut varying, mut missed) = (0.0, 0.0);
        for (at, (&fit, &y)) in values.values::<f32>().iter().zip(&*wrong).enumerate() {
            let own = moments[slices.slice_of(at)];
            varying += (f64::from(y) - own.y / own.count.max(1.0)).powi(2);
            missed += f64::from(y - fit).powi(2);
        }
        let is_loose = slices.length() < FEWEST_FOR_NOISE || (axis.is_some() && missed > MISSED_SHARE * varying);
        Pattern { is_loose, ..Pattern::new(shape, words, values) }
    };
    // A line goes through any two points.
    let forms = [(true, false), (false, true), (true, true)].into_iter();
    forms.filter(|&(a, b)| slices.length() > 1 + usize::from(a) + usize::from(b)).map(pattern).collect()
}

fn clamped(expected: &Tensor, got: &Tensor) -> Option<Pattern> {
    let [own, [low, high]] = [expected, got].map(|tensor| span(tensor.values::<f64>().iter().copied()));
    let slack = (high - low) / 100.0;
    let words = match (own[0] < low - slack, own[1] > high + slack) {
        _ if low >= high => return None,
        (true, true) => format!("clamped to {} and {}", figure(low), figure(high)),
        (true, false) => format!("clamped from below at {}", figure(low)),
        (false, true) => format!("clamped from above at {}", figure(high)),
        (false, false) => return None,
    };
    let values = expected.values::<f64>().iter().map(|value| value.clamp(low, high) as f32).collect();
    Some(Pattern::new(Shape::Clamped, words, Tensor::new(expected.shape(), values)))
}

/// The best fit of each kind, the plainest first. Whether one fits well is for the caller to judge.
pub fn patterns<'a>(expected: &'a Tensor, got: &'a Tensor) -> impl Iterator<Item = Pattern> + 'a {
    let axes = || (0..expected.rank()).filter(|&axis| expected.shape()[axis] > 1);
    let once = || std::iter::once(());
    (once().filter_map(|()| other_axes(expected, got)))
        .chain(once().flat_map(|()| lines(expected, got, None)))
        .chain(once().filter_map(|()| clamped(expected, got)))
        .chain(axes().filter_map(|axis| moved_along(expected, got, axis)))
        .chain(diagonal_shifts(expected))
        .chain(axes().flat_map(|axis| lines(expected, got, Some(axis))))
        .chain(once().map(|()| shuffled(expected, got)))
}

/// Other orders that a converter or an application may have put a tensor in.
pub fn reorderings(tensor: &Tensor) -> impl Iterator<Item = (String, Tensor)> {
    let (shape, rank) = (tensor.shape(), tensor.rank());
    let reversed = |tensor: &Tensor, axis: usize| along(tensor, axis, |at| Some(tensor.shape()[axis] - 1 - at));
    let flipped = (rank > 3).then(|| (2..rank).fold(tensor.clone(), |tensor, axis| reversed(&tensor, axis)));
    let layouts = Layout::misreadings(shape, shape).into_iter().filter(move |_| rank <= 4);
    let misread = layouts.filter_map(move |layout| {
        let words = match layout {
            Layout::Own(ref order) => format!("with the axes in the order {order:?}"),
            _ => format!("read as if the axes were in the order {:?}", layout.order()?),
        };
        Some((words, layout.apply(tensor, shape)?))
    });
    let long = (0..rank).filter(|&axis| shape[axis] > 1);
    (long.map(move |axis| (format!("in reverse along axis {axis}"), reversed(tensor, axis))))
        .chain(flipped.map(|flipped| ("with the kernel flipped".to_owned(), flipped)))
        .chain(misread)
}

/// What applications do to an image in place of the preparation that the model expects.
pub fn preparations(image: &Tensor) -> Vec<(String, Tensor)> {
    const MEANS: [f32; 3] = [0.485, 0.456, 0.406];
    const DEVIATIONS: [f32; 3] = [0.229, 0.224, 0.225];
    let values = image.values::<f32>();
    let channels = image.shape().iter().rposition(|&size| size == 3).filter(|_| image.rank() >= 3);
    let slices = channels.map(|axis| Slices::new(&values, image.shape(), axis));
    let mapped = |words: &str, map: &dyn Fn(f32, usize) -> f32| {
        let channel = |at: usize| slices.as_ref().map_or(0, |slices| slices.slice_of(at));
        let mapped = values.iter().enumerate().map(|(at, &value)| map(value, channel(at)));
        (words.to_owned(), Tensor::new(image.shape(), mapped.collect()))
    };
    let mut all = vec![
        mapped("times 255", &|x, _| x * 255.0),
        mapped("divided by 255", &|x, _| x / 255.0),
        mapped("from -1 to 1, not from 0 to 1", &|x, _| 2.0 * x - 1.0),
        mapped("from 0 to 1, not from -1 to 1", &|x, _| (x + 1.0) / 2.0),
    ];
    let plain = |x: f32, channel: usize| x * DEVIATIONS[channel] + MEANS[channel];
    if channels.is_some() {
        all.extend([
            mapped("normalised by ImageNet's mean and deviation", &|x, at| (x - MEANS[at]) / DEVIATIONS[at]),
            mapped("from 0 to 1, without ImageNet's mean and deviation", &plain),
            mapped("from 0 to 255, without ImageNet's mean and deviation", &|x, at| plain(x, at) * 255.0),
            mapped("from -1 to 1, without ImageNet's mean and deviation", &|x, at| plain(x, at) * 2.0 - 1.0),
        ]);
    }
    all
}
