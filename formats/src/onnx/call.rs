//! One ONNX node: its operands by position and its attributes by name.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use driftscope_graph::{Builder, Size, Tensor, ValueId};

use super::proto::Attribute;
use super::stored::{Element, Narrow, Store};
use crate::compose::{axis, rank};
use crate::error::Result;
use crate::fold::Folder;

/// What the nodes of one model share.
pub struct Context<'a, 'f> {
    pub opset: i64,
    pub store: Store<'a>,
    pub folder: RefCell<&'a mut Folder<'f>>,
    /// The values whose elements are narrower than the type that holds them.
    pub narrow: RefCell<HashMap<ValueId, Narrow>>,
}

#[derive(Clone)]
pub struct Call<'c, 'a, 'f> {
    pub context: &'c Context<'a, 'f>,
    pub op: &'c str,
    pub inputs: Vec<Option<ValueId>>,
    /// Whether each output is asked for.
    pub outputs: Vec<bool>,
    /// Each with whether it has been read.
    pub attributes: &'c [(&'c str, &'c Attribute, Cell<bool>)],
}

impl<'c> Call<'c, '_, '_> {
    pub fn optional(&self, position: usize) -> Option<ValueId> {
        *self.inputs.get(position)?
    }

    pub fn input(&self, position: usize) -> Result<ValueId> {
        self.optional(position).ok_or_else(|| problem!("its input {position} is missing"))
    }

    /// The inputs that are given, of which there must be `least`.
    pub fn given(&self, least: usize) -> Result<Vec<ValueId>> {
        (0..least).try_for_each(|position| self.input(position).map(drop))?;
        Ok(self.inputs.iter().flatten().copied().collect())
    }

    pub fn wants(&self, output: usize) -> bool {
        self.outputs.get(output) == Some(&true)
    }

    pub fn attribute(&self, name: &str) -> Option<&'c Attribute> {
        let (_, attribute, read) = self.attributes.iter().find(|(own, ..)| *own == name)?;
        read.set(true);
        Some(attribute)
    }

    /// Declares that these attributes do not change the result.
    pub fn ignore(&self, names: &[&str]) {
        for name in names.iter() {
            self.attribute(name);
        }
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.int)
    }

    pub fn count(&self, name: &str, default: i64) -> Result<usize> {
        let count = self.int(name, default);
        require!((1..1 << 31).contains(&count), "its attribute `{name}` must be positive");
        Ok(count as usize)
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    pub fn float(&self, name: &str, default: f64) -> f64 {
        self.attribute(name).map_or(default, |attribute| attribute.float.into())
    }

    pub fn text(&self, name: &str, default: &'c str) -> &'c str {
        self.attribute(name).map_or(default, |attribute| str::from_utf8(&attribute.text).unwrap_or_default())
    }

    pub fn ints(&self, name: &str) -> Option<Vec<i64>> {
        self.attribute(name).map(|attribute| attribute.ints.clone())
    }

    /// The first input, with the axis that the attribute `axis` names and the input's rank.
    pub fn input_along(&self, b: &Builder, default: i64) -> Result<(ValueId, usize, usize)> {
        let (x, rank) = (self.input(0)?, rank(b, self.input(0)?)?);
        Ok((x, axis(self.int("axis", default), rank)?, rank))
    }

    pub fn constant(&self, b: &Builder, value: ValueId) -> Option<Tensor> {
        self.context.folder.borrow_mut().constant(b, value)
    }

    pub fn required(&self, b: &Builder, value: ValueId) -> Result<Tensor> {
        self.context.folder.borrow_mut().required(b, value)
    }

    /// Fixed integers that are an input in newer opsets and an attribute in older ones.
    pub fn fixed(&self, b: &Builder, position: usize, name: &str) -> Result<Option<Vec<i64>>> {
        self.optional(position)
            .map_or(Ok(self.ints(name)), |value| self.context.folder.borrow_mut().integers(b, value).map(Some))
    }

    /// The same, as axes of a tensor of rank `rank`.
    pub fn axes(&self, b: &Builder, position: usize, rank: usize) -> Result<Option<Vec<usize>>> {
        self.fixed(b, position, "axes")?.map(|axes| axes.into_iter().map(|each| axis(each, rank)).collect()).transpose()
    }

    /// Likewise, for integers that may be computed in the run.
    pub fn sizes(&self, b: &mut Builder, position: usize, name: &str) -> Result<Vec<Size>> {
        let listed = || self.ints(name).unwrap_or_default().into_iter().map(Size::Known).collect();
        self.optional(position).map_or_else(|| Ok(listed()), |value| self.context.folder.borrow_mut().sizes(b, value))
    }

    pub fn size(&self, b: &mut Builder, position: usize, default: Size) -> Result<Size> {
        Ok(self.sizes(b, position, "")?.first().copied().unwrap_or(default))
    }

    /// The same node as another operator on other operands.
    pub fn as_op(&self, op: &'c str, inputs: &[Option<ValueId>]) -> Self {
        Self { op, inputs: inputs.to_vec(), ..self.clone() }
    }

    pub fn element_of(&self, b: &Builder, value: ValueId) -> Element {
        (b[value].dtype, self.context.narrow.borrow().get(&value).copied())
    }

    /// The element type that an attribute names.
    pub fn element(&self, name: &str) -> Result<Option<Element>> {
        Some(self.int(name, 0)).filter(|&code| code != 0).map(super::stored::element_type).transpose()
    }
}
