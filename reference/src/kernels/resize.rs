//! Interpolation: resizing, and sampling at a grid of points.

use driftscope_graph::op::{Coordinates, Filter, GridSample, Interpolation, PadMode, Resize};
use driftscope_graph::{Tensor, element_count, fill_chunks};

use super::axes::fold_taps;
use super::indexing::gather;
use crate::error::Result;

/// Keys' cubic convolution kernel.
fn cubic(distance: f32, a: f32) -> f32 {
    match distance.abs() {
        x if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
        x if x < 2.0 => ((a * x - 5.0 * a) * x + 8.0 * a) * x - 4.0 * a,
        _ => 0.0,
    }
}

/// The indices around a position, unbounded, with their weights.
fn neighbours(interpolation: Interpolation, position: f32) -> Vec<(i64, f32)> {
    let (below, fraction) = (position.floor().clamp(-1e15, 1e15) as i64, position - position.floor());
    match interpolation {
        Interpolation::Nearest => vec![(position.round_ties_even() as i64, 1.0)],
        Interpolation::Linear => vec![(below, 1.0 - fraction), (below + 1, fraction)],
        Interpolation::Cubic => (-1..=2).map(|step| (below + step, cubic(step as f32 - fraction, -0.75))).collect(),
    }
}

/// The taps of output `index`. Positions are computed in f32, as PyTorch does, because ties decide the nearest pixel.
fn taps(resize: &Resize, ratio: f32, index: usize, input: usize) -> Vec<(usize, f32)> {
    let inside = |at: i64| at.clamp(0, input as i64 - 1) as usize;
    let centre = ratio * (index as f32 + 0.5);
    match (resize.interpolation, resize.coordinates) {
        (Interpolation::Nearest, Coordinates::Centre) => vec![(inside(centre as i64), 1.0)],
        (Interpolation::Nearest, _) => vec![(inside((ratio * index as f32) as i64), 1.0)],
        (kind, _) if resize.antialias => {
            let stretch = ratio.max(1.0);
            let support = stretch * if kind == Interpolation::Cubic { 2.0 } else { 1.0 };
            let weight = |at: usize| {
                let distance = (at as f32 - centre + 0.5) / stretch;
                if kind == Interpolation::Cubic { cubic(distance, -0.5) } else { (1.0 - distance.abs()).max(0.0) }
            };
            let covered = (centre - support + 0.5) as usize..input.min((centre + support + 0.5) as usize);
            let total: f32 = covered.clone().map(weight).sum();
            covered.map(|at| (at, weight(at) / total)).collect()
        }
        (kind, coordinates) => {
            let position = if coordinates == Coordinates::Centre { centre - 0.5 } else { ratio * index as f32 };
            neighbours(kind, position).into_iter().map(|(at, weight)| (inside(at), weight)).collect()
        }
    }
}

/// The taps of output `index`, as ONNX defines them. `factor` is the output's size over the input's, before rounding.
fn filter_taps(
    resize: &Resize,
    filter: Filter,
    factor: f64,
    index: usize,
    [input, output]: [usize; 2],
) -> Vec<(usize, f32)> {
    let (at, exact_size) = (index as f64, factor * input as f64);
    let position = match resize.coordinates {
        Coordinates::Aligned | Coordinates::CentreUnlessSingle if exact_size <= 1.0 => 0.0,
        // ONNX's text divides by the size before rounding. Its runtime and PyTorch use the real one.
        Coordinates::Aligned => at * (input - 1) as f64 / (output.max(2) - 1) as f64,
        Coordinates::Corner => at / factor,
        Coordinates::Symmetric => input as f64 / 2.0 * (1.0 - output as f64 / exact_size) + (at + 0.5) / factor - 0.5,
        _ => (at + 0.5) / factor - 0.5,
    } as f32;
    let (inside, fraction) = (|at: i64| at.clamp(0, input as i64 - 1) as usize, position - position.floor());
    if resize.interpolation == Interpolation::Nearest {
        let up = if filter.ties_down { fraction > filter.nearest_from } else { fraction >= filter.nearest_from };
        return vec![(inside(position.floor() as i64 + i64::from(up)), 1.0)];
    }
    let (shrink, is_cubic) =
        (if resize.antialias { factor.min(1.0) as f32 } else { 1.0 }, resize.interpolation == Interpolation::Cubic);
    let weight = |at: i64| {
        let distance = (at as f32 - position) * shrink;
        if is_cubic { cubic(distance, filter.cubic_coefficient) } else { (1.0 - distance.abs()).max(0.0) }
    };
    let support = if is_cubic { 2.0 } else { 1.0 } / shrink;
    let covered = ((position - support).ceil() as i64..=(position + support).floor() as i64)
        .filter(|at| !filter.excludes_outside || (0..input as i64).contains(at));
    let total: f32 = covered.clone().map(weight).sum();
    covered.filter(|&at| weight(at) != 0.0).map(|at| (inside(at), weight(at) / total)).collect()
}

pub fn resize(resize: &Resize, x: &Tensor, sizes: &[usize]) -> Result<Tensor> {
    require!(
        sizes.len() <= x.rank() && sizes.len() == resize.factors.len() && !x.is_empty(),
        "it cannot be resized to {sizes:?}"
    );
    let (first, mut result) = (x.rank() - sizes.len(), x.clone());
    element_count(&[&x.shape()[..first], sizes].concat())?;
    for (axis, (&output, factor)) in (first..x.rank()).zip(sizes.iter().zip(&resize.factors)).rev() {
        let input = x.shape()[axis];
        let ratio = match (resize.coordinates, factor) {
            (Coordinates::Aligned, _) if output <= 1 => 0.0,
            (Coordinates::Aligned, _) => (input - 1) as f32 / (output - 1) as f32,
            (_, Some(factor)) => (1.0 / factor) as f32,
            (_, None) => input as f32 / output as f32,
        };
        if input == output && factor.is_none_or(|factor| factor == 1.0) {
            continue;
        }
        let factor = factor.unwrap_or(output as f64 / input as f64);
        let of = |index| {
            resize.filter.map_or_else(
                || taps(resize, ratio, index, input),
                |filter| filter_taps(resize, filter, factor, index, [input, output]),
            )
        };
        let taps: Vec<_> = (0..output).map(of).collect();
        result = if resize.interpolation == Interpolation::Nearest {
            gather(&result, axis, &[Tensor::vector(taps.iter().map(|taps| taps[0].0 as i64).collect())])?
        } else {
            let mut shape = result.shape().to_vec();
            let values =
                fold_taps(&result.values(), &mut shape, axis, &taps, 0f32, |sum, value, weight| sum + value * weight)?;
            Tensor::new(shape, values)
        };
    }
    if result.dtype() != x.dtype() && !x.dtype().is_float() {
        result =
            Tensor::new(result.shape(), result.values::<f32>().iter().map(|value| (value + 0.5).floor()).collect());
    }
    Ok(result.cast(x.dtype()))
}

/// The taps along one axis for a grid coordinate in -1..1.
fn grid_taps(sample: GridSample, coordinate: f32, size: usize) -> Vec<(usize, f32)> {
    let (last, margin) = (size as f32 - 1.0, if sample.align_corners { 0.0 } else { 0.5 });
    let span = last + 2.0 * margin;
    let bounded = |position: f32| match sample.outside {
        PadMode::Constant => position,
        PadMode::Reflect if span > 0.0 => {
            (span - ((position + margin).rem_euclid(2.0 * span) - span).abs() - margin).clamp(0.0, last)
        }
        _ => position.clamp(0.0, last),
    };
    let position = (coordinate + 1.0) / 2.0 * span - margin;
    let position = if sample.interpolation == Interpolation::Cubic { position } else { bounded(position) };
    let all = neighbours(sample.interpolation, position).into_iter().map(|(at, weight)| (bounded(at as f32), weight));
    all.filter(|(at, _)| (0.0..=last).contains(at)).map(|(at, weight)| (at.round() as usize, weight)).collect()
}

pub fn grid_sample(sample: GridSample, x: &Tensor, grid: &Tensor) -> Result<Tensor> {
    let (&[batch, channels, height, width], &[grids, rows, columns, 2]) = (x.shape(), grid.shape()) else {
        refuse!("only two-dimensional grids are supported");
    };
    require!(batch == grids && !x.is_empty(), "the grid does not fit the input");
    let (shape, points) = ([batch, channels, rows, columns], rows * columns);
    let (values, grid) = (x.values::<f32>(), grid.values::<f32>());
    let taps: Vec<_> =
        grid.chunks_exact(2).map(|at| (grid_taps(sample, at[1], height), grid_taps(sample, at[0], width))).collect();
    let mut out = vec![0f32; element_count(&shape)?];
    fill_chunks(&mut out, points, |start, out| {
        let plane = &values[start / points * height * width..];
        for (out, (down, across)) in out.iter_mut().zip(&taps[start / points / channels * points..]) {
            let line = |y: usize| across.iter().map(|(x, weight)| plane[y * width + x] * weight).sum::<f32>();
            *out = down.iter().map(|&(y, weight)| line(y) * weight).sum();
        }
    });
    Ok(Tensor::new(shape, out).cast(x.dtype()))
}
