//! Sizes that are either known while building or computed in the run, and the operators that take them.

use crate::builder::Builder;
use crate::dtype::DType;
use crate::graph::ValueId;
use crate::op::{Binary, Op};
use crate::tensor::Tensor;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Known(i64),
    /// An int64 scalar.
    Computed(ValueId),
}

impl Size {
    pub const ZERO: Self = Self::Known(0);
    pub const ONE: Self = Self::Known(1);
    /// In a reshape: whatever size remains.
    pub const REST: Self = Self::Known(-1);
    /// In a slice: the end of the axis.
    pub const END: Self = Self::Known(i64::MAX);

    pub fn known(self) -> Option<i64> {
        match self {
            Self::Known(size) => Some(size),
            Self::Computed(_) => None,
        }
    }

    fn as_dim(self) -> Option<usize> {
        self.known()?.try_into().ok()
    }
}

impl From<usize> for Size {
    fn from(size: usize) -> Self {
        Self::Known(size as i64)
    }
}

impl Builder {
    pub fn size(&mut self, x: ValueId, axis: usize) -> Size {
        self[x].size(axis).map_or_else(|| Size::Computed(self.add(Op::Size { axis }, &[x])), Size::from)
    }

    /// The sizes of the first `rank` axes.
    pub fn sizes(&mut self, x: ValueId, rank: usize) -> Vec<Size> {
        (0..rank).map(|axis| self.size(x, axis)).collect()
    }

    pub fn size_op(&mut self, op: Binary, a: Size, b: Size) -> Size {
        let folded = a.known().zip(b.known()).and_then(|(a, b)| match op {
            Binary::Add => a.checked_add(b),
            Binary::Sub => a.checked_sub(b),
            Binary::Mul => a.checked_mul(b),
            Binary::FloorDiv if b > 0 => Some(a.div_euclid(b)),
            Binary::Mod if b > 0 => Some(a.rem_euclid(b)),
            Binary::Max => Some(a.max(b)),
            Binary::Min => Some(a.min(b)),
            _ => None,
        });
        folded.map(Size::Known).unwrap_or_else(|| {
            let (a, b) = (self.size_value(a), self.size_value(b));
            Size::Computed(self.binary(op, a, b))
        })
    }

    pub fn size_product(&mut self, sizes: &[Size]) -> Size {
        sizes.iter().fold(Size::ONE, |product, &size| self.size_op(Binary::Mul, product, size))
    }

    pub fn size_value(&mut self, size: Size) -> ValueId {
        match size {
            Size::Known(size) => self.literal(Tensor::scalar(size)),
            Size::Computed(value) => value,
        }
    }

    pub fn size_vector(&mut self, sizes: &[Size]) -> ValueId {
        if let Some(known) = sizes.iter().map(|size| size.known()).collect::<Option<Vec<i64>>>() {
            return self.literal(Tensor::vector(known));
        }
        let parts: Vec<ValueId> = sizes
            .iter()
            .map(|&size| {
                let scalar = self.size_value(size);
                self.reshape(scalar, &[Size::ONE])
            })
            .collect();
        self.add(Op::Concat { axis: 0 }, &parts)
    }

    /// Adds `op`, whose second operand is `shape` and whose result has that shape.
    fn shaped(&mut self, op: Op, x: ValueId, shape: &[Size], rest: &[ValueId]) -> ValueId {
        let sizes = self.size_vector(shape);
        let value = self.add(op, &[&[x, sizes], rest].concat());
        self.node_mut(value).dims = Some(shape.iter().map(|size| size.as_dim()).collect());
        value
    }

    pub fn reshape(&mut self, x: ValueId, shape: &[Size]) -> ValueId {
        let value = self.shaped(Op::Reshape, x, shape, &[]);
        let count = |mut sizes: &mut dyn Iterator<Item = Option<usize>>| {
            (&mut sizes).try_fold(1usize, |count, size| count.checked_mul(size?))
        };
        let given = count(&mut shape.iter().filter(|&&size| size != Size::REST).map(|size| size.as_dim()));
        let rest = self[x].dims.as_ref().and_then(|dims| count(&mut dims.iter().copied())?.checked_div(given?));
        if let (Some(at), Some(dims)) =
            (shape.iter().position(|&size| size == Size::REST), &mut self.node_mut(value).dims)
        {
            dims[at] = rest;
        }
        value
    }

    /// Repeats `x` up to `shape`, which it must broadcast to.
    pub fn expand(&mut self, x: ValueId, shape: &[Size]) -> ValueId {
        self.shaped(Op::Expand, x, shape, &[])
    }

    pub fn strided(&mut self, x: ValueId, shape: &[Size], strides: &[Size], offset: Size) -> ValueId {
        let rest = [self.size_vector(strides), self.size_value(offset)];
        self.shaped(Op::Strided, x, shape, &rest)
    }

    pub fn slice(&mut self, x: ValueId, axis: usize, start: Size, end: Size, step: usize) -> ValueId {
        let bounds = [self.size_value(start), self.size_value(end)];
        self.add(Op::Slice { axis, step }, &[x, bounds[0], bounds[1]])
    }

    /// `length` elements of `axis` from `start`, which is not negative.
    pub fn narrow(&mut self, x: ValueId, axis: usize, start: Size, length: Size) -> ValueId {
        let end = self.size_op(Binary::Add, start, length);
        let value = self.slice(x, axis, start, end, 1);
        if let Some(size) = self.node_mut(value).dims.as_mut().and_then(|dims| dims.get_mut(axis)) {
            *size = length.as_dim();
        }
        value
    }

    /// `0, 1, .. count - 1`, followed by `trailing` axes of size 1.
    pub fn indices(&mut self, count: Size, trailing: usize) -> ValueId {
        let operands = [self.scalar(DType::I64, 0.0), self.size_value(count), self.scalar(DType::I64, 1.0)];
        let range = self.add(Op::Range, &operands);
        self.reshape(range, &[vec![count], vec![Size::ONE; trailing]].concat())
    }

    /// Shapes a vector to broadcast along `axis` of a tensor of rank `rank`.
    pub fn along_axis(&mut self, vector: ValueId, axis: usize, rank: usize) -> ValueId {
        let shape: Vec<Size> = (axis..rank).map(|at| if at == axis { Size::REST } else { Size::ONE }).collect();
        self.reshape(vector, &shape)
    }
}
