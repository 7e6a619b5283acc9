//! A small view of an output, in the form that suits its kind.

use driftscope_graph::{Tensor, contiguous_strides};

use crate::Number;
use crate::detail::worst_elements;
use crate::report::{Glimpse, GlimpseForm, OutputKind};

const CLASSES: usize = 4;
/// A map has this many cells along a side at most, and a smaller plane is a table.
const MAP_SIDE: usize = 32;
const LEAST_MAP_SIDE: usize = 4;
const LINE_LENGTH: usize = 64;
const TABLE_COLUMNS: usize = 8;
const BOX_ROWS: usize = 4;

/// So many places within `size`, with `place` near their middle.
fn around(place: usize, count: usize, size: usize) -> Vec<usize> {
    let first = place.saturating_sub(count / 2).min(size.saturating_sub(count));
    (first..size.min(first + count)).collect()
}

fn softmax(scores: &[f64]) -> Vec<f64> {
    let peak = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - peak).exp()).sum();
    scores.iter().map(|score| (score - peak).exp() / total).collect()
}

/// The places of the scores, the greatest first.
fn ranked(scores: &[f64]) -> Vec<usize> {
    let mut places = Vec::from_iter(0..scores.len());
    places.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    places
}

/// Both sides of an output, and the index of the largest error.
struct Sides<'a> {
    tensors: [&'a Tensor; 2],
    shape: Vec<usize>,
    index: Vec<usize>,
}

impl Sides<'_> {
    /// One side's values along an axis through `index`.
    fn line(&self, side: usize, index: &[usize], axis: usize) -> Vec<f64> {
        let strides = contiguous_strides(&self.shape);
        let others = index.iter().zip(&strides).enumerate().filter(|(own, _)| *own != axis);
        let first = others.map(|(_, (at, &stride))| at * stride as usize).sum();
        let line = self.tensors[side].strided(&[self.shape[axis]], &[strides[axis]], first);
        line.map(|line| line.values().into_owned()).unwrap_or_default()
    }

    fn classes(&self, axis: usize, are_logits: bool) -> (Vec<usize>, [Vec<f64>; 2]) {
        let scores = [0, 1].map(|side| self.line(side, &self.index, axis));
        let mut classes = Vec::new();
        for class in scores.iter().flat_map(|own| ranked(own).into_iter().take(CLASSES)) {
            if !classes.contains(&class) {
                classes.push(class);
            }
        }
        let shares = scores.map(|own| if are_logits { softmax(&own) } else { own });
        let values = shares.map(|own| classes.iter().map(|&class| own[class]).collect());
        (classes, values)
    }

    /// Over two neighbouring axes, from `axis` on. With a `class_axis` a cell is its best class.
    fn map(&self, axis: usize, class_axis: Option<usize>) -> (Vec<usize>, [Vec<f64>; 2]) {
        // The largest error is among the cells.
        let spaced = |axis: usize| {
            let step = self.shape[axis].div_ceil(MAP_SIDE);
            Vec::from_iter((self.index[axis] % step..self.shape[axis]).step_by(step))
        };
        let (columns, mut index, mut values) = (spaced(axis + 1), self.index.clone(), [Vec::new(), Vec::new()]);
        for row in spaced(axis) {
            for &column in &columns {
                (index[axis], index[axis + 1]) = (row, column);
                for (side, values) in values.iter_mut().enumerate() {
                    values.push(match class_axis {
                        Some(classes) => ranked(&self.line(side, &index, classes))[0] as f64,
                        None => self.line(side, &index, axis + 1)[column],
                    });
                }
            }
        }
        (columns, values)
    }

    /// A window of the last two axes, whose corner becomes the index.
    fn window(&mut self, [rows, columns]: [usize; 2]) -> (Vec<usize>, [Vec<f64>; 2]) {
        let last = self.shape.len() - 1;
        let (rows, columns) = (
            around(self.index[last - 1], rows, self.shape[last - 1]),
            around(self.index[last], columns, self.shape[last]),
        );
        let mut values = [Vec::new(), Vec::new()];
        for &row in &rows {
            self.index[last - 1] = row;
            for (side, values) in values.iter_mut().enumerate() {
                let line = self.line(side, &self.index, last);
                values.extend(columns.iter().map(|&column| line[column]));
            }
        }
        (self.index[last - 1], self.index[last]) = (rows[0], columns[0]);
        (columns, values)
    }
}

impl Glimpse {
    /// `class_axis` is where logits and probabilities have their classes. The names are left to the caller.
    pub(crate) fn of(kind: OutputKind, class_axis: Option<usize>, expected: &Tensor, got: &Tensor) -> Option<Self> {
        if expected.shape() != got.shape() || expected.is_empty() {
            return None;
        }
        let worst = worst_elements(expected, got, f32::NAN).into_iter().next();
        let index = worst.map_or(vec![0; expected.rank()], |own| own.index);
        // Two axes of size 1 in front give every output a plane.
        let (shape, index) = ([&[1, 1], expected.shape()].concat(), [vec![0, 0], index].concat());
        let (last, mut sides) = (shape.len() - 1, Sides { tensors: [expected, got], shape, index });
        let class_axis = class_axis.filter(|&axis| axis < expected.rank()).map_or(last, |axis| axis + 2);
        let is_plane = |axis: usize| sides.shape[axis].min(sides.shape[axis + 1]) >= LEAST_MAP_SIDE;
        let has_classes = matches!(kind, OutputKind::Logits | OutputKind::Probabilities) && sides.shape[class_axis] > 1;
        let pixels = if class_axis == last { last.saturating_sub(2) } else { last - 1 };
        let (form, (columns, values)) = match kind {
            _ if has_classes && expected.rank() == 4 && class_axis != last - 1 && is_plane(pixels) => {
                (GlimpseForm::Map, sides.map(pixels, Some(class_axis)))
            }
            _ if has_classes => (GlimpseForm::Classes, sides.classes(class_axis, kind == OutputKind::Logits)),
            _ if kind.is_discrete() && expected.rank() > 2 && is_plane(last - 1) => {
                (GlimpseForm::Map, sides.map(last - 1, None))
            }
            OutputKind::Ids | OutputKind::Mask => (GlimpseForm::Table, sides.window([1, TABLE_COLUMNS])),
            OutputKind::Boxes => (GlimpseForm::Table, sides.window([BOX_ROWS, TABLE_COLUMNS])),
            _ => (GlimpseForm::Line, sides.window([1, LINE_LENGTH])),
        };
        let mut start = sides.index.split_off(2);
        if form == GlimpseForm::Classes {
            start.remove(class_axis - 2);
        }
        let [baseline, candidate] = values.map(|own| own.into_iter().map(Number).collect());
        Some(Self { output: String::new(), sample: String::new(), form, start, columns, baseline, candidate })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_those_that_either_side_ranks_first_in_the_worst_row() {
        let expected = Tensor::new([2, 12], (0..24).map(|at| (at % 12) as f32).collect());
        let mut got = expected.values::<f32>().into_owned();
        got[12] = 40.0;
        let glimpse = Glimpse::of(OutputKind::Logits, Some(1), &expected, &Tensor::new([2, 12], got)).unwrap();
        assert_eq!((glimpse.start, glimpse.columns), (vec![1], vec![11, 10, 9, 8, 0]));
        assert!(glimpse.candidate[4].0 > 0.999 && (glimpse.baseline[0].0 - 0.632).abs() < 1e-3);
    }

    #[test]
    fn a_map_has_the_wrong_pixel_among_its_cells() {
        let mut got = vec![0i64; 100 * 90];
        got[57 * 90 + 13] = 1;
        let [expected, got] = [vec![0; got.len()], got].map(|own| Tensor::new([1, 100, 90], own));
        let glimpse = Glimpse::of(OutputKind::Mask, None, &expected, &got).unwrap();
        assert_eq!(
            (glimpse.form, glimpse.candidate.iter().filter(|cell| cell.0 == 1.0).count()),
            (GlimpseForm::Map, 1)
        );
    }

    #[test]
    fn every_kind_takes_every_rank() {
        use OutputKind::*;
        for shape in [&[][..], &[1], &[5], &[3, 1], &[2, 5, 6], &[1, 5, 6, 7], &[2, 1, 1, 5, 5]] {
            let ones = Tensor::new(shape, vec![1f32; shape.iter().product()]);
            for kind in [Values, Logits, Probabilities, Embeddings, Ids, Mask, Boxes] {
                for axis in [None, Some(0), Some(1), Some(3)] {
                    let glimpse = Glimpse::of(kind, axis, &ones, &ones).unwrap();
                    assert!(glimpse.baseline == glimpse.candidate && !glimpse.columns.is_empty());
                }
            }
        }
    }
}
