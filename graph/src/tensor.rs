//! Immutable, contiguous tensors over owned or mapped memory.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::dtype::{DType, Element};
use crate::transpose::transposed;
use crate::walk::{CHUNK, Walk, broadcast_shape, broadcast_strides, fill_chunks};
use crate::{with_element, with_width};

/// The most elements in one tensor: above the embedding table of any model for a phone. A fuzzer gets a lower limit,
/// so that memory which grows without this check stands out.
pub const MAX_ELEMENTS: usize = if cfg!(fuzzing) { 1 << 16 } else { 1 << 30 };

#[derive(Debug, thiserror::Error)]
pub enum ShapeError {
    #[error("shape {0:?} has more than {MAX_ELEMENTS} elements")]
    TooLarge(Vec<usize>),
    #[error("shape {shape:?} does not fit the {available} elements that are there")]
    Count { shape: Vec<usize>, available: usize },
    #[error("shapes {0:?} do not broadcast")]
    Broadcast(Vec<Vec<usize>>),
    #[error("shape {shape:?} at strides {strides:?} reaches outside the {available} elements that are there")]
    Strides { shape: Vec<usize>, strides: Vec<isize>, available: usize },
    #[error("{order:?} is not an order of {rank} axes")]
    Order { order: Vec<usize>, rank: usize },
}

/// The product of the sizes, if it is within [`MAX_ELEMENTS`].
pub fn element_count(shape: &[usize]) -> Result<usize, ShapeError> {
    // Empty axes count as 1 here, so that no product of some of the axes overflows later.
    shape
        .iter()
        .try_fold(1usize, |count, &size| count.checked_mul(size.max(1)).filter(|&count| count <= MAX_ELEMENTS))
        .map(|_| shape.iter().product())
        .ok_or_else(|| ShapeError::TooLarge(shape.to_vec()))
}

pub fn contiguous_strides(shape: &[usize]) -> Vec<isize> {
    let mut strides = vec![1isize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis] as isize);
    }
    strides
}

/// Memory that tensors share: a vector or a mapped file.
pub trait Storage: Send + Sync {
    fn bytes(&self) -> &[u8];

    fn held_bytes(&self) -> usize {
        self.bytes().len()
    }

    /// Hints that these bytes were copied, and need not stay in memory.
    fn release(&self, _: std::ops::Range<usize>) {}
}

impl<T: Pod + Send + Sync> Storage for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

/// Cloning shares the elements.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    storage: Arc<dyn Storage>,
    /// In bytes, and aligned for `dtype`.
    offset: usize,
    /// Tells this storage from any other, even one that gets its address later.
    serial: u64,
}

fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Tensor {
    /// Panics unless `values` has as many elements as `shape`.
    pub fn new<T: Element>(shape: impl Into<Vec<usize>>, values: Vec<T>) -> Self {
        Self::from_bits(T::DTYPE, shape, values)
    }

    /// A tensor of `dtype` from elements of any type of the same width.
    pub fn from_bits<T: Pod + Send + Sync>(dtype: DType, shape: impl Into<Vec<usize>>, values: Vec<T>) -> Self {
        assert_eq!(dtype.size(), size_of::<T>());
        Self::over(dtype, shape.into(), Arc::new(values))
    }

    /// Panics unless `storage` has the very bytes of so many elements. They must be aligned.
    pub fn over(dtype: DType, shape: Vec<usize>, storage: Arc<dyn Storage>) -> Self {
        assert_eq!(shape.iter().product::<usize>() * dtype.size(), storage.bytes().len());
        Self { dtype, shape, storage, offset: 0, serial: next_serial() }
    }

    pub fn scalar<T: Element>(value: T) -> Self {
        Self::new([], vec![value])
    }

    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        Self::new([values.len()], values)
    }

    /// A view of little-endian elements in `storage[bytes]`, which are copied only if they are misaligned.
    pub fn from_storage(
        dtype: DType,
        shape: Vec<usize>,
        storage: Arc<dyn Storage>,
        bytes: std::ops::Range<usize>,
    ) -> Result<Self, ShapeError> {
        let count = element_count(&shape)?;
        let data = storage.bytes().get(bytes.clone()).unwrap_or_default();
        if data.len() != count * dtype.size() {
            return Err(ShapeError::Count { shape, available: data.len() / dtype.size() });
        }
        if count > 0 && data.as_ptr().addr().is_multiple_of(dtype.size()) {
            return Ok(Self { dtype, shape, storage, offset: bytes.start, serial: next_serial() });
        }
        let copy = with_width!(dtype, T => Self::from_bits(dtype, shape, bytemuck::pod_collect_to_vec::<u8, T>(data)));
        storage.release(bytes);
        Ok(copy)
    }

    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.storage.bytes()[self.offset..][..self.len() * self.dtype.size()]
    }

    /// Tensors of one type and shape with the same identity have the same elements.
    pub fn identity(&self) -> u128 {
        u128::from(self.serial) << 64 | self.offset as u128
    }

    /// The memory that it keeps alive, which for a view is that of the whole. A mapped file counts for nothing.
    pub fn held_bytes(&self) -> usize {
        self.storage.held_bytes()
    }

    /// The elements as a type of the same width, unconverted.
    pub fn bits<T: Pod>(&self) -> &[T] {
        assert_eq!(size_of::<T>(), self.dtype.size());
        bytemuck::cast_slice(self.bytes())
    }

    /// The elements as `T`, converted if the tensor holds another type.
    pub fn values<T: Element>(&self) -> Cow<'_, [T]> {
        if self.dtype == T::DTYPE {
            return Cow::Borrowed(self.bits());
        }
        let mut out = vec![T::default(); self.len()];
        fill_chunks(&mut out, CHUNK, |start, chunk| self.convert_into(start, chunk));
        Cow::Owned(out)
    }

    /// Some of the elements as `T`, converted if the tensor holds another type.
    pub fn part<T: Element>(&self, range: std::ops::Range<usize>) -> Cow<'_, [T]> {
        if self.dtype == T::DTYPE {
            return Cow::Borrowed(&self.bits()[range]);
        }
        let mut out = vec![T::default(); range.len()];
        self.convert_into(range.start, &mut out);
        Cow::Owned(out)
    }

    /// The same bits as another type of the same width.
    pub fn reinterpreted(self, dtype: DType) -> Self {
        assert_eq!(dtype.size(), self.dtype.size());
        Self { dtype, ..self }
    }

    /// Converts the elements from position `start` on into `out`.
    pub fn convert_into<T: Element>(&self, start: usize, out: &mut [T]) {
        let range = start..start + out.len();
        match (self.dtype, T::DTYPE) {
            (own, wanted) if own == wanted => out.copy_from_slice(&self.bits()[range]),
            (DType::F16, DType::F32) => self.bits::<f16>()[range].convert_to_f32_slice(bytemuck::cast_slice_mut(out)),
            (DType::F32, DType::F16) => {
                bytemuck::cast_slice_mut::<T, f16>(out).convert_from_f32_slice(&self.bits()[range])
            }
            _ => with_element!(self.dtype, S => {
                out.iter_mut().zip(&self.bits::<S>()[range]).for_each(|(out, value)| *out = value.convert());
            }),
        }
    }

    pub fn cast(&self, dtype: DType) -> Self {
        if dtype == self.dtype {
            return self.clone();
        }
        with_element!(dtype, T => Self::new(self.shape.clone(), self.values::<T>().into_owned()))
    }

    pub fn reshaped(&self, shape: impl Into<Vec<usize>>) -> Result<Self, ShapeError> {
        let shape = shape.into();
        if element_count(&shape)? != self.len() {
            return Err(ShapeError::Count { shape, available: self.len() });
        }
        Ok(Self { shape, storage: self.storage.clone(), ..*self })
    }

    /// The elements at `first + index · strides`. They are shared if they are contiguous, and copied otherwise.
    pub fn strided(&self, shape: &[usize], strides: &[isize], first: usize) -> Result<Self, ShapeError> {
        let count = element_count(shape)?;
        if count == 0 {
            return Ok(Self { shape: shape.to_vec(), storage: self.storage.clone(), ..*self });
        }
        let spans = || shape.iter().zip(strides).map(|(&size, &stride)| (size as i128 - 1) * stride as i128);
        let lowest = first as i128 + spans().map(|span| span.min(0)).sum::<i128>();
        let highest = first as i128 + spans().map(|span| span.max(0)).sum::<i128>();
        if strides.len() != shape.len() || lowest < 0 || highest >= self.len() as i128 {
            return Err(ShapeError::Strides {
                shape: shape.to_vec(),
                strides: strides.to_vec(),
                available: self.len(),
            });
        }
        if shape
            .iter()
            .zip(strides)
            .zip(contiguous_strides(shape))
            .all(|((&size, &own), dense)| size == 1 || own == dense)
        {
            let offset = self.offset + first * self.dtype.size();
            return Ok(Self { shape: shape.to_vec(), storage: self.storage.clone(), offset, ..*self });
        }
        let walk = Walk::new(shape, [strides]);
        Ok(
            with_width!(self.dtype, T => Self::from_bits(self.dtype, shape, copy::<T>(self.bits(), &walk, first, count))),
        )
    }

    pub fn permuted(&self, order: &[usize]) -> Result<Self, ShapeError> {
        if order.len() != self.rank() || !(0..self.rank()).all(|axis| order.contains(&axis)) {
            return Err(ShapeError::Order { order: order.to_vec(), rank: self.rank() });
        }
        let strides = contiguous_strides(&self.shape);
        let (shape, strides): (Vec<_>, Vec<_>) = order.iter().map(|&axis| (self.shape[axis], strides[axis])).unzip();
        // An order that swaps two groups of axes at the end, as from NHWC to NCHW, transposes a stack of matrices.
        let kept = (0..order.len()).take_while(|&at| order[at] == at).count();
        if let Some(&middle) = order.get(kept)
            && order[kept..].iter().copied().eq((middle..order.len()).chain(kept..middle))
        {
            let [rows, columns] =
                [kept..middle, middle..order.len()].map(|axes| self.shape[axes].iter().product::<usize>());
            if rows.min(columns) > 1 && !self.is_empty() {
                return Ok(
                    with_width!(self.dtype, T => Self::from_bits(self.dtype, shape, transposed::<T>(self.bits(), rows, columns))),
                );
            }
        }
        self.strided(&shape, &strides, 0)
    }

    /// This tensor broadcast against `shape`.
    pub fn expanded(&self, shape: &[usize]) -> Result<Self, ShapeError> {
        let shape = broadcast_shape(&[&self.shape, shape])?;
        self.strided(&shape, &broadcast_strides(&self.shape, shape.len()), 0)
    }
}

fn copy<T: Pod + Send + Sync>(source: &[T], walk: &Walk<1>, first: usize, count: usize) -> Vec<T> {
    let mut out = bytemuck::zeroed_vec(count);
    let [step] = walk.inner_strides();
    fill_chunks(&mut out, CHUNK, |start, chunk| {
        walk.runs(start, chunk, |[offset], run| {
            let at = first as isize + offset;
            match step {
                0 => run.fill(source[at as usize]),
                1 => run.copy_from_slice(&source[at as usize..][..run.len()]),
                _ => run.iter_mut().enumerate().for_each(|(i, out)| *out = source[(at + i as isize * step) as usize]),
            }
        });
    });
    out
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn counting(shape: &[usize]) -> Tensor {
        Tensor::new(shape, (0..shape.iter().product::<usize>() as i32).collect())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::with_cases(64) })]

        #[test]
        fn permuting_moves_each_element_to_its_place(
            shape in prop::collection::vec(1usize..24, 4),
            order in Just(vec![0usize, 1, 2, 3]).prop_shuffle(),
        ) {
            let permuted = counting(&shape).permuted(&order).unwrap();
            let (old, new) = (contiguous_strides(&shape), contiguous_strides(permuted.shape()));
            for (position, &value) in permuted.bits::<i32>().iter().enumerate() {
                let index = |axis: usize| position / new[axis] as usize % permuted.shape()[axis];
                let expected: usize = (0..4).map(|axis| index(axis) * old[order[axis]] as usize).sum();
                prop_assert_eq!(value as usize, expected);
            }
        }
    }

    #[test]
    fn strides_that_leave_the_storage_are_refused() {
        assert!(counting(&[6]).strided(&[2, 3], &[4, 1], 0).is_err());
        assert!(counting(&[6]).strided(&[3], &[-1], 1).is_err());
        assert_eq!(counting(&[6]).strided(&[3], &[-2], 5).unwrap().bits::<i32>(), [5, 3, 1]);
    }

    #[test]
    fn misaligned_storage_is_copied() {
        let bytes: Vec<u8> = [0].into_iter().chain(1.5f32.to_le_bytes()).collect();
        let tensor = Tensor::from_storage(DType::F32, vec![1], Arc::new(bytes), 1..5).unwrap();
        assert_eq!(tensor.bits::<f32>(), [1.5]);
    }

    #[test]
    fn absurd_shapes_are_refused() {
        assert!(element_count(&[1 << 40]).is_err());
        assert!(element_count(&[0, usize::MAX, 2]).is_err());
    }
}
