//! Operators that make indices, or read and write by them.

use driftscope_graph::op::Binary;
use driftscope_graph::{Bool, DType, Tensor, broadcast_shape, contiguous_strides, element_count, with_width};

use super::axes::fill_rows;
use super::binary::{Number, with_number};
use crate::error::Result;

/// The rows of a tensor that some indices select.
struct Selection {
    /// The shape of what is selected.
    shape: Vec<usize>,
    /// Where each row starts, within one index of the axes before the indexed ones.
    starts: Vec<usize>,
    /// Elements in a row, and in one such index.
    row: usize,
    span: usize,
}

impl Selection {
    fn new(shape: &[usize], axis: usize, indices: &[Tensor]) -> Result<Self> {
        let end = axis + indices.len();
        require!(end <= shape.len(), "it has more indices than axes");
        let together = broadcast_shape(&indices.iter().map(Tensor::shape).collect::<Vec<_>>())?;
        let selected = [&shape[..axis], &together, &shape[end..]].concat();
        element_count(&selected)?;
        let (strides, mut starts) = (contiguous_strides(shape), vec![0; together.iter().product()]);
        for (at, index) in (axis..).zip(indices) {
            let size = shape[at] as i64;
            for (start, &index) in starts.iter_mut().zip(&*index.expanded(&together)?.values::<i64>()) {
                if !(-size..size).contains(&index) {
                    return Err(crate::KernelError::Index { index, axis: at, size });
                }
                *start += (if index < 0 { index + size } else { index }) as usize * strides[at] as usize;
            }
        }
        Ok(Self { shape: selected, starts, row: shape[end..].iter().product(), span: shape[axis..].iter().product() })
    }

    fn start(&self, row: usize) -> usize {
        row / self.starts.len() * self.span + self.starts[row % self.starts.len()]
    }
}

pub fn gather(x: &Tensor, axis: usize, indices: &[Tensor]) -> Result<Tensor> {
    let selection = Selection::new(x.shape(), axis, indices)?;
    Ok(with_width!(x.dtype(), T => {
        let (source, row, mut out) = (x.bits::<T>(), selection.row, vec![0; selection.shape.iter().product()]);
        fill_rows(&mut out, row, |start, chunk| {
            for (index, out) in (start / row..).zip(chunk.chunks_exact_mut(row)) {
                out.copy_from_slice(&source[selection.start(index)..][..row]);
            }
        });
        Tensor::from_bits(x.dtype(), selection.shape, out)
    }))
}

pub fn scatter(
    x: &Tensor,
    axis: usize,
    combine: Option<Binary>,
    updates: &Tensor,
    indices: &[Tensor],
) -> Result<Tensor> {
    fn write<T: Copy>(target: &[T], updates: &[T], selection: &Selection, merge: impl Fn(T, T) -> T) -> Vec<T> {
        let mut out = target.to_vec();
        for (index, row) in updates.chunks_exact(selection.row.max(1)).enumerate() {
            out[selection.start(index)..].iter_mut().zip(row).for_each(|(out, &update)| *out = merge(*out, update));
        }
        out
    }
    let selection = Selection::new(x.shape(), axis, indices)?;
    let spread = updates.cast(x.dtype()).expanded(&selection.shape)?;
    require!(
        spread.len() == selection.shape.iter().product(),
        "the updates do not fit the selection {:?}",
        selection.shape
    );
    Ok(match combine {
        None => with_width!(x.dtype(), T => {
            Tensor::from_bits(x.dtype(), x.shape(), write::<T>(x.bits(), spread.bits(), &selection, |_, update| update))
        }),
        Some(op) => with_number!(x.dtype(), T => {
            Tensor::new(x.shape(), write(&x.values(), &spread.values(), &selection, |a, b| T::apply(op, a, b))).cast(x.dtype())
        }),
    })
}

pub fn range(start: &Tensor, end: &Tensor, step: &Tensor) -> Result<Tensor> {
    // A range numbers positions, so it needs less room than a weight, and one damaged bound would take gigabytes.
    const LONGEST: usize = 1 << 26;
    require!([start, end, step].iter().all(|each| each.len() == 1), "it needs single numbers");
    let [first, end, step] = [start, end, step].map(|each| each.values::<f64>()[0]);
    let count = ((end - first) / step).ceil();
    require!(count.is_finite(), "there is no range from {first} to {end} by {step}");
    require!(count <= LONGEST as f64, "the range from {first} to {end} by {step} has more than {LONGEST} numbers");
    let values = (0..element_count(&[count as usize])?).map(|index| first + index as f64 * step);
    Ok(Tensor::vector(values.collect()).cast(start.dtype()))
}

pub fn non_zero(x: &Tensor) -> Tensor {
    let (strides, flags) = (contiguous_strides(x.shape()), x.values::<Bool>());
    let found: Vec<usize> = (0..x.len()).filter(|&at| flags[at].0 != 0).collect();
    let axes = || strides.iter().zip(x.shape());
    let indices = found.iter().flat_map(|at| axes().map(move |(&stride, size)| (at / stride as usize % size) as i64));
    Tensor::new([found.len(), x.rank()], indices.collect())
}
