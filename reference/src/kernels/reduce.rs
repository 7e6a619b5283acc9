//! Reductions, scans and orderings along axes.

use std::cmp::Ordering;

use driftscope_graph::op::{Binary, Reduce};
use driftscope_graph::{CHUNK, DType, Element, Tensor, fill_chunks};

use super::axes::{fill_rows, moved_last};
use super::binary::{Number, with_number};
use crate::error::Result;
use crate::simd;

/// Folds `row` in sixteen interleaved lanes, so that it vectorizes with the same result on every CPU.
#[inline(always)]
pub fn fold<T: Copy, A: Number>(row: &[T], op: Binary, initial: A, term: impl Fn(T) -> A) -> A {
    let (chunks, rest) = row.as_chunks::<16>();
    let mut lanes = [initial; 16];
    for chunk in chunks {
        for lane in 0..16 {
            lanes[lane] = A::apply(op, lanes[lane], term(chunk[lane]));
        }
    }
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] = A::apply(op, lanes[lane], lanes[lane + half]);
        }
    }
    rest.iter().fold(lanes[0], |total, &value| A::apply(op, total, term(value)))
}

/// The operator of a reduction, and its value for no elements.
fn operator<A: Number>(kind: Reduce) -> (Binary, A) {
    match kind {
        Reduce::Sum | Reduce::Mean => (Binary::Add, A::from_i64(0)),
        Reduce::Product => (Binary::Mul, A::from_i64(1)),
        Reduce::Max => (Binary::Max, A::from_f64(f64::NEG_INFINITY)),
        Reduce::Min => (Binary::Min, A::from_f64(f64::INFINITY)),
    }
}

/// One result of type `A` for each row of `length` elements.
fn reduce_rows<T: Element, A: Number>(kind: Reduce, x: &Tensor, length: usize, shape: Vec<usize>) -> Tensor {
    let (values, (op, initial)) = (x.values::<T>(), operator::<A>(kind));
    let mut out = vec![initial; shape.iter().product()];
    fill_chunks(&mut out, CHUNK / length.max(1), |start, chunk| {
        simd!(for (index, out) in (start..).zip(chunk) {
            let row = &values[index * length..][..length];
            *out = match op {
                Binary::Add => fold(row, Binary::Add, initial, T::convert),
                Binary::Max => fold(row, Binary::Max, initial, T::convert),
                _ => fold(row, op, initial, T::convert),
            };
            if kind == Reduce::Mean {
                *out = A::apply(Binary::Div, *out, A::from_i64(length as i64));
            }
        });
    });
    Tensor::new(shape, out)
}

pub fn reduce(kind: Reduce, x: &Tensor, axes: &[usize], keep: bool) -> Result<Tensor> {
    let (moved, _) = moved_last(x, axes)?;
    let length = axes.iter().map(|&axis| x.shape()[axis]).product();
    let sizes = x.shape().iter().enumerate();
    let shape =
        sizes.filter_map(|(axis, &size)| if axes.contains(&axis) { keep.then_some(1) } else { Some(size) }).collect();
    let result = match x.dtype() {
        DType::F64 => reduce_rows::<f64, f64>(kind, &moved, length, shape),
        DType::I64 => reduce_rows::<i64, i64>(kind, &moved, length, shape),
        dtype if dtype.is_float() => reduce_rows::<f32, f64>(kind, &moved, length, shape),
        _ => reduce_rows::<i32, i64>(kind, &moved, length, shape),
    };
    Ok(result.cast(x.dtype()))
}

/// Maps each line along `axis` to a line of `length` elements.
fn map_lines<T: Element, U: Element>(
    x: &Tensor,
    axis: usize,
    length: Option<usize>,
    map: impl Fn(&[T], &mut [U]) + Sync,
) -> Result<Tensor> {
    let (moved, back) = moved_last(x, &[axis])?;
    let (values, size) = (moved.values::<T>(), x.shape()[axis]);
    let length = length.unwrap_or(size);
    let shape = [&moved.shape()[..x.rank() - 1], &[length]].concat();
    let mut out = vec![U::default(); shape.iter().product()];
    fill_rows(&mut out, length, |start, chunk| {
        for (line, out) in (start / length..).zip(chunk.chunks_exact_mut(length)) {
            map(&values[line * size..][..size], out);
        }
    });
    Ok(Tensor::new(shape, out).permuted(&back)?)
}

pub fn scan(kind: Reduce, x: &Tensor, axis: usize) -> Result<Tensor> {
    fn running<A: Number>(kind: Reduce, x: &Tensor, axis: usize) -> Result<Tensor> {
        map_lines(x, axis, None, |line: &[A], out| {
            let (op, mut total) = operator::<A>(kind);
            for (out, &value) in out.iter_mut().zip(line) {
                total = A::apply(op, total, value);
                *out = total;
            }
        })
    }
    let result = if x.dtype().is_float() { running::<f64>(kind, x, axis) } else { running::<i64>(kind, x, axis) };
    Ok(result?.cast(x.dtype()))
}

/// NaN is greater than every number, as in PyTorch.
fn order<T: Number>(a: T, b: T) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.as_f64().is_nan().cmp(&b.as_f64().is_nan()))
}

pub fn arg_extreme(greatest: bool, x: &Tensor, axis: usize) -> Result<Tensor> {
    require!(x.shape().get(axis) != Some(&0), "axis {axis} is empty");
    with_number!(x.dtype(), T => map_lines(x, axis, Some(1), |line: &[T], out: &mut [i64]| {
        let beats = |at: usize, best: usize| if greatest { line[at] > line[best] } else { line[at] < line[best] };
        let first_nan = line.iter().position(|value| value.as_f64().is_nan());
        out[0] = first_nan.unwrap_or_else(|| (0..line.len()).fold(0, |best, at| if beats(at, best) { at } else { best })) as i64;
    }))
}

pub fn arg_sort(descending: bool, x: &Tensor, axis: usize) -> Result<Tensor> {
    with_number!(x.dtype(), T => map_lines(x, axis, None, |line: &[T], out: &mut [i64]| {
        out.iter_mut().zip(0..).for_each(|(out, at)| *out = at);
        out.sort_by(|&a, &b| {
            let ascending = order(line[a as usize], line[b as usize]);
            if descending { ascending.reverse() } else { ascending }
        });
    }))
}
