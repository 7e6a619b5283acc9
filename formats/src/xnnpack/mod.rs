//! Reads the graph of ExecuTorch's XNNPACK delegate. A node on codes becomes its float form between a dequantize and a
//! quantize, as XNNPACK itself requantizes in float.

mod nodes;
mod schema;

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::op::{ConstantKind, RowFit, Unary};
use driftscope_graph::{Builder, Class, DType, Op, Origin, ValueId};
pub use schema::Delegate;

use self::schema::Node;
use crate::bytes::Bytes;
use crate::contents::place;
use crate::error::Result;

/// In place of an operand that is left out.
const NO_VALUE: u32 = u32::MAX;

struct Importer<'a> {
    b: &'a mut Builder,
    delegate: &'a Delegate<'a>,
    named: &'a HashMap<String, Bytes>,
    prefix: &'a str,
    /// A value's shape in the file is only a bound if an input's is free.
    has_fixed_shapes: bool,
    /// Each as the file has it, and as reals.
    values: HashMap<u32, [ValueId; 2]>,
}

impl Importer<'_> {
    fn bind(&mut self, id: u32, own: ValueId) -> Result<ValueId> {
        let mut real = own;
        if let Some(encoding) = self.delegate.encoding(self.delegate.declared(id)?, self.named)?.map(Arc::new) {
            self.b.node_mut(own).encoding = Some(encoding.clone());
            real = self.b.add(Op::Dequantize(encoding), &[own]);
            self.b.node_mut(real).origin = self.b[own].origin.clone();
        }
        self.values.insert(id, [own, real]);
        Ok(real)
    }

    fn real(&mut self, id: u32) -> Result<ValueId> {
        if let Some(&[_, real]) = self.values.get(&id) {
            return Ok(real);
        }
        let (data, name) =
            (self.delegate.constant(self.delegate.declared(id)?, self.named)?, format!("{}value_{id}", self.prefix));
        let kind = if data.len() == 1 { ConstantKind::Literal } else { ConstantKind::Stored };
        let reader = std::mem::replace(&mut self.b.origin, Arc::new(Origin::new(Class::Stored, &name, "constant")));
        let value = self.b.add(Op::Constant(data, kind), &[]);
        self.b.name(value, name);
        self.b.origin = reader;
        self.bind(id, value)
    }

    fn node(&mut self, node: &Node) -> Result<()> {
        let (operand_fields, result_field) = node.ports()?;
        let id = node.fields.scalar(result_field)?;
        let declared = self.delegate.declared(id)?;
        let (encoding, shape) = (self.delegate.encoding(declared, self.named)?, declared.shape()?);
        let (dtype, mut operands) = (if encoding.is_some() { DType::F32 } else { declared.dtype()? }, Vec::new());
        for field in operand_fields {
            let operand = node.fields.scalar(field)?;
            if operand != NO_VALUE {
                let real = self.real(operand)?;
                operands.push(self.b.cast(real, dtype));
            }
        }
        let (b, [min, max]) = (&mut *self.b, node.bounds);
        let mut result = nodes::emit(b, node, &operands)?;
        if min.is_finite() || max.is_finite() {
            result = b.unary(Unary::Clamp { min, max }, result);
        }
        if let Some(axes) = declared.dynamic_axes()? {
            result = b.add(Op::RoundRows { axes, fit: RowFit::Xnnpack }, &[result]);
        }
        let result = encoding.map_or(result, |own| b.add(Op::Quantize(own.into()), &[result]));
        let result = b.name(result, b.origin.name.clone());
        if b[result].rank().is_none_or(|rank| rank == shape.len()) {
            let size = |(axis, &size): (usize, &usize)| b[result].size(axis).or(self.has_fixed_shapes.then_some(size));
            b.node_mut(result).dims = Some(shape.iter().enumerate().map(size).collect());
        }
        self.bind(id, result).map(drop)
    }
}

/// Its outputs, for these inputs. `named` has the constants that lie outside it.
pub fn import(
    b: &mut Builder,
    delegate: &Delegate,
    named: &HashMap<String, Bytes>,
    inputs: &[ValueId],
    prefix: &str,
) -> Result<Vec<ValueId>> {
    let has_fixed_shapes = inputs.iter().all(|&input| b[input].shape().is_some());
    let mut importer = Importer { b, delegate, named, prefix, has_fixed_shapes, values: HashMap::new() };
    for (&id, &input) in delegate.inputs.iter().zip(inputs) {
        importer.bind(id, input)?;
    }
    for (position, node) in delegate.nodes.iter().enumerate() {
        let name = format!("{prefix}{}_{position}", node.kind);
        let origin = Arc::new(Origin::new(Class::Xnnpack, &name, format!("xnnpack.{}", node.kind)));
        importer.b.origin = origin.clone();
        importer.node(node).map_err(|problem| problem.within(place(&origin)))?;
    }
    delegate.outputs.iter().map(|&id| importer.real(id).map(|_| importer.values[&id][0])).collect()
}
