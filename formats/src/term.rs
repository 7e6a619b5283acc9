//! Arithmetic on a graph's values in the usual notation, for operators that are defined by a formula.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Neg, Sub};

use driftscope_graph::op::{Binary, Compare, Reduce, Unary};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use crate::compose;
use crate::error::Result;

/// The builder, shared by the terms of one formula.
pub struct Terms(RefCell<Builder>);

pub fn formula<R>(b: &mut Builder, write: impl FnOnce(&Terms) -> R) -> R {
    let terms = Terms(RefCell::new(std::mem::take(b)));
    let result = write(&terms);
    *b = terms.0.into_inner();
    result
}

impl Terms {
    pub fn with<R>(&self, build: impl FnOnce(&mut Builder) -> R) -> R {
        build(&mut self.0.borrow_mut())
    }

    pub fn of(&self, value: ValueId) -> Term<'_> {
        Term { terms: self, value }
    }

    pub fn make(&self, build: impl FnOnce(&mut Builder) -> Result<ValueId>) -> Result<Term<'_>> {
        Ok(self.of(self.with(build)?))
    }

    pub fn size(&self, size: Size) -> Term<'_> {
        self.of(self.with(|b| b.size_value(size)))
    }

    /// `0, 1, .. count - 1`, followed by `trailing` axes of size 1.
    pub fn indices(&self, count: Size, trailing: usize) -> Term<'_> {
        self.of(self.with(|b| b.indices(count, trailing)))
    }
}

#[derive(Clone, Copy)]
pub struct Term<'t> {
    terms: &'t Terms,
    pub value: ValueId,
}

/// A term or a number. It takes the type of the term that it meets.
pub trait Operand: Copy {
    fn like(self, other: Term) -> ValueId;
}

impl Operand for Term<'_> {
    fn like(self, other: Term) -> ValueId {
        self.cast(other.dtype()).value
    }
}

impl Operand for f64 {
    fn like(self, other: Term) -> ValueId {
        other.terms.with(|b| b.scalar(b[other.value].dtype, self))
    }
}

impl<'t> Term<'t> {
    pub fn then(self, build: impl FnOnce(&mut Builder, ValueId) -> ValueId) -> Self {
        self.terms.of(self.terms.with(|b| build(b, self.value)))
    }

    pub fn try_then(self, build: impl FnOnce(&mut Builder, ValueId) -> Result<ValueId>) -> Result<Self> {
        self.terms.make(|b| build(b, self.value))
    }

    /// The operator on this and then the others.
    pub fn apply(self, op: Op, others: &[Self]) -> Self {
        self.then(|b, x| b.add(op, &Vec::from_iter([x].into_iter().chain(others.iter().map(|own| own.value)))))
    }

    pub fn dtype(self) -> DType {
        self.terms.with(|b| b[self.value].dtype)
    }

    pub fn rank(self) -> Result<usize> {
        self.terms.with(|b| compose::rank(b, self.value))
    }

    pub fn shape(self) -> Result<Vec<Size>> {
        self.terms.with(|b| compose::shape(b, self.value))
    }

    pub fn size(self, axis: usize) -> Size {
        self.terms.with(|b| b.size(self.value, axis))
    }

    pub fn cast(self, dtype: DType) -> Self {
        self.then(|b, x| b.cast(x, dtype))
    }

    /// A number of this term's type.
    pub fn number(self, value: f64) -> Self {
        self.terms.of(value.like(self))
    }

    pub fn map(self, op: Unary) -> Self {
        self.then(|b, x| b.unary(op, x))
    }

    pub fn abs(self) -> Self {
        self.map(Unary::Abs)
    }

    pub fn exp(self) -> Self {
        self.map(Unary::Exp)
    }

    pub fn ln(self) -> Self {
        self.map(Unary::Log)
    }

    pub fn zip(self, op: Binary, other: impl Operand) -> Self {
        let other = other.like(self);
        self.then(|b, x| b.binary(op, x, other))
    }

    pub fn max(self, other: impl Operand) -> Self {
        self.zip(Binary::Max, other)
    }

    pub fn min(self, other: impl Operand) -> Self {
        self.zip(Binary::Min, other)
    }

    pub fn is(self, op: Compare, other: impl Operand) -> Self {
        let other = other.like(self);
        self.then(|b, x| b.compare(op, x, other))
    }

    pub fn is_nan(self) -> Self {
        self.is(Compare::NotEqual, self)
    }

    /// This, and `other` where the condition holds.
    pub fn unless(self, condition: Self, other: impl Operand) -> Self {
        let other = other.like(self);
        self.then(|b, x| b.select(condition.value, other, x))
    }

    /// Keeps the axis, with a size of 1.
    pub fn along(self, kind: Reduce, axis: usize) -> Self {
        self.then(|b, x| b.reduce(kind, x, &[axis], true))
    }

    pub fn over(self, kind: Reduce, axes: &[usize]) -> Self {
        self.then(|b, x| b.reduce(kind, x, axes, false))
    }

    pub fn over_all(self, kind: Reduce) -> Result<Self> {
        Ok(self.over(kind, &Vec::from_iter(0..self.rank()?)))
    }

    pub fn reshape(self, shape: &[Size]) -> Self {
        self.then(|b, x| b.reshape(x, shape))
    }

    pub fn flat(self) -> Self {
        self.reshape(&[Size::REST])
    }

    pub fn expand(self, shape: &[Size]) -> Self {
        self.then(|b, x| b.expand(x, shape))
    }

    pub fn unsqueeze(self, axis: usize) -> Result<Self> {
        self.try_then(|b, x| compose::unsqueeze(b, x, axis))
    }

    pub fn squeeze(self, axis: usize) -> Result<Self> {
        self.try_then(|b, x| compose::squeeze(b, x, &[axis]))
    }

    pub fn slice(self, axis: usize, start: i64, end: i64) -> Self {
        self.then(|b, x| b.slice(x, axis, Size::Known(start), Size::Known(end), 1))
    }

    pub fn gather_along(self, axis: usize, index: Self) -> Result<Self> {
        self.try_then(|b, x| compose::gather_along(b, x, axis, index.value))
    }

    pub fn matmul(self, other: Self) -> Result<Self> {
        self.try_then(|b, x| compose::matmul(b, x, other.value))
    }

    /// With the last two axes swapped.
    pub fn transposed(self) -> Result<Self> {
        let rank = self.rank()?;
        require!(rank >= 2, "it needs a matrix");
        Ok(self.then(|b, x| b.transpose(x, rank, rank - 2, rank - 1)))
    }
}

macro_rules! arithmetic {
    ($($name:ident $method:ident),*) => {$(
        impl<O: Operand> $name<O> for Term<'_> {
            type Output = Self;

            fn $method(self, other: O) -> Self {
                self.zip(Binary::$name, other)
            }
        }

        impl<'t> $name<Term<'t>> for f64 {
            type Output = Term<'t>;

            fn $method(self, other: Term<'t>) -> Term<'t> {
                other.number(self).zip(Binary::$name, other)
            }
        }
    )*};
}

arithmetic!(Add add, Sub sub, Mul mul, Div div);

impl Neg for Term<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map(Unary::Neg)
    }
}
