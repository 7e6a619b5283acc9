//! One LiteRT operator: its operands as reals, and its options by the numbers of their fields.

use std::cell::RefCell;

use bytemuck::Pod;
use driftscope_graph::op::Unary;
use driftscope_graph::{Builder, DType, Size, ValueId};

use crate::compose::{axis, rank};
use crate::error::Result;
use crate::flatbuffer::Table;
use crate::fold::Folder;

pub struct Call<'c, 'f> {
    pub name: &'c str,
    pub inputs: Vec<Option<ValueId>>,
    pub options: Option<Table<'c>>,
    pub results: usize,
    /// Of the first result, as a real if it has an encoding.
    pub dtype: DType,
    /// Whether that has one.
    pub is_coded: bool,
    pub folder: RefCell<&'c mut Folder<'f>>,
}

impl Call<'_, '_> {
    pub fn optional(&self, position: usize) -> Option<ValueId> {
        *self.inputs.get(position)?
    }

    pub fn input(&self, position: usize) -> Result<ValueId> {
        self.optional(position).ok_or_else(|| problem!("its input {position} is missing"))
    }

    pub fn all(&self) -> Result<Vec<ValueId>> {
        self.input(0).map(|_| self.inputs.iter().flatten().copied().collect())
    }

    pub fn fixed(&self, b: &Builder, position: usize) -> Result<Vec<i64>> {
        self.folder.borrow_mut().integers(b, self.input(position)?)
    }

    /// Each is known if it can be.
    pub fn sizes(&self, b: &mut Builder, position: usize) -> Result<Vec<Size>> {
        let value = self.input(position)?;
        if let Some(known) = self.folder.borrow_mut().constant(b, value) {
            return Ok(known.values::<i64>().iter().copied().map(Size::Known).collect());
        }
        // An input stays free to change from sample to sample.
        let wide = b.cast(value, DType::I64);
        let flat = b.reshape(wide, &[Size::REST]);
        self.folder.borrow_mut().sizes(b, flat)
    }

    /// The axes of `x` that an input names.
    pub fn axes(&self, b: &Builder, position: usize, x: ValueId) -> Result<Vec<usize>> {
        let named =
            self.fixed(b, position)?.into_iter().map(|own| axis(own, rank(b, x)?)).collect::<Result<Vec<_>>>()?;
        Ok((0..rank(b, x)?).filter(|axis| named.contains(axis)).collect())
    }

    pub fn axis(&self, b: &Builder, position: usize, x: ValueId) -> Result<usize> {
        self.axes(b, position, x)?.first().copied().ok_or_else(|| problem!("it needs an axis"))
    }

    pub fn option<T: Pod>(&self, field: usize, default: T) -> Result<T> {
        self.options.map_or(Ok(default), |table| table.scalar_or(field, default))
    }

    pub fn int(&self, field: usize) -> Result<i64> {
        Ok(self.option(field, 0i32)?.into())
    }

    pub fn count(&self, field: usize, default: i32) -> Result<usize> {
        let count = self.option(field, default)?;
        require!((1..1 << 24).contains(&count), "a size, stride or dilation of {count} is not possible");
        Ok(count as usize)
    }

    pub fn flag(&self, field: usize) -> Result<bool> {
        Ok(self.option(field, 0u8)? != 0)
    }

    pub fn list(&self, field: usize) -> Result<Vec<i64>> {
        Ok(self
            .options
            .map_or(Ok(Vec::new()), |table| table.scalars::<i32>(field))?
            .into_iter()
            .map(i64::from)
            .collect())
    }

    /// `x` after the activation that this field names.
    pub fn activated(&self, b: &mut Builder, x: ValueId, field: usize) -> Result<ValueId> {
        Ok(match self.option(field, 0u8)? {
            0 => x,
            1 => b.unary(Unary::RELU, x),
            2 => b.unary(Unary::Clamp { min: -1.0, max: 1.0 }, x),
            3 => b.unary(Unary::Clamp { min: 0.0, max: 6.0 }, x),
            other => unsupported!("fused activation {other} is not supported"),
        })
    }
}
