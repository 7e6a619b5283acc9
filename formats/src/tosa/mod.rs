//! Reads TOSA FlatBuffers into the operators that the `tosa` target emits. A node is named after its output tensor.

mod elementwise;
mod schema;
mod spatial;

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Builder, Class, DType, Op, Origin, Tensor, ValueId};

use self::schema::{Block, Operator};
use crate::bytes::Bytes;
use crate::contents::{Contents, Imported, Port, Unsupported, place};
use crate::error::Result;
use crate::flatbuffer::Table;
use crate::fold::Folder;

type Emit = fn(&mut Builder, &Call) -> Result<ValueId>;

const DECLARATIONS: [&str; 3] = ["CONST", "CONST_SHAPE", "VARIABLE"];

struct Call<'c, 'f> {
    name: &'c str,
    inputs: Vec<ValueId>,
    attributes: Option<Table<'c>>,
    /// Of the result.
    dtype: DType,
    shape: &'c [usize],
    folder: RefCell<&'c mut Folder<'f>>,
}

impl Call<'_, '_> {
    fn input(&self, position: usize) -> Result<ValueId> {
        self.inputs.get(position).copied().ok_or_else(|| problem!("its input {position} is missing"))
    }

    /// An input that the specification requires to be a constant.
    fn fixed(&self, b: &Builder, position: usize) -> Result<Vec<i64>> {
        self.folder.borrow_mut().integers(b, self.input(position)?)
    }

    fn number(&self, b: &Builder, position: usize) -> Result<i32> {
        self.fixed(b, position)?
            .first()
            .map(|&number| number as i32)
            .ok_or_else(|| problem!("its input {position} is empty"))
    }

    fn attribute<T: bytemuck::Pod>(&self, field: usize) -> Result<T> {
        self.attributes.map_or(Ok(T::zeroed()), |table| table.scalar(field))
    }

    fn list<T: bytemuck::Pod>(&self, field: usize) -> Result<Vec<T>> {
        self.attributes.map_or(Ok(Vec::new()), |table| table.scalars(field))
    }

    fn axis(&self) -> Result<usize> {
        Ok(self.attribute::<i32>(0)?.try_into()?)
    }

    /// The first input. If the attribute at `field` says to ignore NaN, `neutral` stands in for it.
    fn ignoring_nan(&self, b: &mut Builder, field: usize, neutral: f64) -> Result<ValueId> {
        let x = self.input(0)?;
        if !self.ignores_nan(b, field)? {
            return Ok(x);
        }
        let (is_number, neutral) =
            (b.compare(driftscope_graph::op::Compare::Equal, x, x), b.scalar(b[x].dtype, neutral));
        Ok(b.select(is_number, x, neutral))
    }

    fn ignores_nan(&self, b: &Builder, field: usize) -> Result<bool> {
        Ok(b[self.input(0)?].dtype.is_float() && self.attribute::<u32>(field)? == 2)
    }
}

fn emitter(name: &str) -> Option<Emit> {
    elementwise::find(name).or_else(|| spatial::find(name))
}

fn origin(operator: &Operator, prefix: &str) -> Origin {
    let name = format!("{prefix}{}", operator.outputs.first().unwrap_or(&""));
    Origin::new(Class::Tosa, name, format!("tosa.{}", operator.name))
}

fn dims(shape: &[usize]) -> Option<driftscope_graph::Dims> {
    Some(shape.iter().copied().map(Some).collect())
}

/// Adds the block's operators on `inputs`, and gives its outputs. Names start with `prefix`.
fn import(
    b: &mut Builder,
    block: &Block,
    inputs: &[ValueId],
    prefix: &str,
    folder: &mut Folder,
) -> Result<Vec<ValueId>> {
    let mut unsupported = Unsupported::default();
    let mut pending: Vec<&Operator> =
        block.operators.iter().filter(|operator| !DECLARATIONS.contains(&operator.name)).collect();
    pending
        .iter()
        .filter(|operator| emitter(operator.name).is_none())
        .for_each(|operator| unsupported.add(operator.name, false, || origin(operator, prefix)));
    unsupported
        .check("Only the integer and float profiles of TOSA 1.0 are, without the FFT and control-flow extensions.")?;
    require!(
        inputs.len() == block.inputs.len(),
        "its TOSA graph takes {} inputs, not {}",
        block.inputs.len(),
        inputs.len()
    );

    let (mut values, mut variables): (HashMap<&str, ValueId>, _) =
        (block.inputs.iter().copied().zip(inputs.iter().copied()).collect(), Vec::new());
    let constants = block
        .operators
        .iter()
        .filter(|operator| operator.name.starts_with("CONST"))
        .flat_map(|operator| operator.outputs.iter().copied());
    let mut mutable: Vec<&str> =
        block.tensors.iter().filter(|(_, tensor)| tensor.is_variable).map(|(name, _)| *name).collect();
    mutable.sort_unstable();
    for name in constants.chain(mutable) {
        let declared = block.declared(name)?;
        let initial = || Ok(Tensor::scalar(0u8).cast(declared.dtype()?).expanded(&declared.shape)?);
        let tensor = if declared.is_variable && !declared.has_data() { initial() } else { declared.value() };
        b.origin = Arc::new(Origin::new(Class::Stored, format!("{prefix}{name}"), "constant"));
        let value = b.add(
            Op::Constant(
                tensor.map_err(|problem| problem.within(format_args!("tensor `{name}`")))?,
                ConstantKind::Stored,
            ),
            &[],
        );
        values.insert(name, b.name(value, format!("{prefix}{name}")));
        if declared.is_variable {
            variables.push((name, value));
        }
    }
    while !pending.is_empty() {
        let mut waiting = Vec::new();
        for &operator in &pending {
            let Some(inputs) = operator.inputs.iter().map(|name| values.get(name).copied()).collect() else {
                waiting.push(operator);
                continue;
            };
            b.origin = Arc::new(origin(operator, prefix));
            let mut add = || {
                let (&[output], Some(emit)) = (&operator.outputs[..], emitter(operator.name)) else {
                    refuse!("it must have one output")
                };
                let (declared, folder) = (block.declared(output)?, RefCell::new(&mut *folder));
                let call = Call {
                    name: operator.name,
                    inputs: Vec::clone(&inputs),
                    attributes: operator.attributes,
                    dtype: declared.dtype()?,
                    shape: &declared.shape,
                    folder,
                };
                let value = emit(b, &call)?;
                let value = b.cast(value, call.dtype);
                let value = b.name(value, format!("{prefix}{output}"));
                b.node_mut(value).dims = dims(&declared.shape);
                Ok((output, value))
            };
            values.extend([add().map_err(|problem| problem.within(place(&origin(operator, prefix))))?]);
        }
        require!(
            waiting.len() < pending.len(),
            "{} reads a tensor that nothing makes",
            place(&origin(pending[0], prefix))
        );
        pending = waiting;
    }
    for (name, initial) in variables {
        b.state(initial, values[name]);
    }
    block
        .outputs
        .iter()
        .map(|name| values.get(name).copied().ok_or_else(|| problem!("nothing makes output `{name}`")))
        .collect()
}

/// Runs a `.pte`'s delegate in place.
pub fn import_delegate(b: &mut Builder, bytes: &Bytes, inputs: &[ValueId], prefix: &str) -> Result<Vec<ValueId>> {
    import(b, &Block::read(bytes)?, inputs, prefix, &mut Folder::default())
}

pub fn read(bytes: &Bytes, folder: &mut Folder, contents: &mut Contents) -> Result<Imported> {
    let (block, mut b) = (Block::read(bytes)?, Builder::default());
    let ports = |names: &[&str]| {
        names
            .iter()
            .map(|name| block.declared(name).map(|tensor| Port::new(*name, tensor.dtype().ok(), dims(&tensor.shape))))
            .collect::<Result<_>>()
    };
    contents.format = format!("TOSA {}.{}", block.version[0], block.version[1]);
    (contents.inputs, contents.outputs) = (ports(&block.inputs)?, ports(&block.outputs)?);
    for operator in block.operators.iter() {
        contents.count(operator.name);
    }
    let mut inputs = Vec::new();
    for &name in &block.inputs {
        b.origin = Arc::new(Origin::input(name));
        let value = b.input(name, block.declared(name)?.dtype()?, dims(&block.declared(name)?.shape), Vec::new());
        inputs.push(b.name(value, name));
    }
    match import(&mut b, &block, &inputs, "", folder) {
        Ok(values) => block.outputs.iter().zip(values).for_each(|(name, value)| b.output(name, value)),
        Err(_) if folder.wants_sample => {}
        Err(problem) => return Err(problem),
    }
    Ok(Imported::new(b.finish()))
}

pub fn input_count(bytes: &Bytes) -> Result<usize> {
    Ok(Block::read(bytes)?.inputs.len())
}
