//! Reads ExecuTorch's `.pte` programs. A node is named `chain:index`, as the runtime's errors name it.

mod describe;
mod schema;
mod signatures;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

pub use describe::{Instruction, instruction};
use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Builder, Class, DType, Op, Origin, Size, Symbol, Tensor, ValueId};
pub(crate) use schema::{method_names, scalar_type};

use self::schema::{Action, Method, Step, Value};
use crate::archive::Archive;
use crate::artifact::Reading;
use crate::aten::{Aliasing, Arg, Call, Declared, Operator};
use crate::bytes::Bytes;
use crate::contents::{Contents, Imported, Unsupported, place};
use crate::error::Result;
use crate::pt2::etrecord;
use crate::{tosa, xnnpack};

const COMPLEX_FLOAT: i64 = 9;

/// Where a value lives. A static view has no instruction: it is another tensor planned at the same address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Planned(u32, u64),
    Own(usize),
}

impl Method<'_> {
    fn place(&self, index: usize) -> Place {
        let planned = self.tensor(index).filter(|tensor| !tensor.sizes.contains(&0)).and_then(|tensor| tensor.address);
        planned.map_or(Place::Own(index), |(arena, offset)| Place::Planned(arena, offset))
    }

    /// The values that a kernel with `count` arguments writes. After them comes what it returns, which repeats them.
    fn results(&self, step: &Step, count: usize) -> Vec<usize> {
        let rest = step.arguments.get(count..).unwrap_or_default();
        let items = |&index: &usize| {
            if let Value::List(items) = &self.values[index] {
                items.iter().map(|&item| item as usize).collect()
            } else {
                vec![index]
            }
        };
        rest[..rest.len() - usize::from(rest.len() > 1)]
            .iter()
            .flat_map(items)
            .filter(|&index| index < self.values.len())
            .collect()
    }
}

struct Importer<'a> {
    method: &'a Method<'a>,
    external: HashMap<String, Bytes>,
    builder: Builder,
    /// What each place holds, and as which value it was written.
    memory: HashMap<Place, (ValueId, usize)>,
    /// Planned tensors that are read before they are written, with their initial values.
    buffers: Vec<(usize, ValueId)>,
    aliases: HashMap<String, String>,
}

impl Importer<'_> {
    fn write(&mut self, index: usize, value: ValueId) {
        self.memory.insert(self.method.place(index), (value, index));
    }

    fn tensor(&mut self, index: usize) -> Result<ValueId> {
        let (b, Some(tensor)) = (&mut self.builder, self.method.tensor(index)) else {
            refuse!("value {index} is not a tensor")
        };
        let is_constant = tensor.has_data() && tensor.address.is_none();
        if let Some(&(value, written)) = self.memory.get(&self.method.place(index)) {
            let is_view =
                written != index && self.method.tensor(written).is_some_and(|written| written.sizes != tensor.sizes);
            return Ok(if is_view {
                b.reshape(value, &tensor.sizes.iter().map(|&size| Size::from(size)).collect::<Vec<_>>())
            } else {
                value
            });
        }
        // The runtime leaves a buffer with no data uninitialised. Zeros are what its user means.
        let data = if tensor.has_data() {
            self.method.data(tensor, &self.external)?
        } else {
            Tensor::scalar(0u8).cast(scalar_type(tensor.element)?).expanded(&tensor.sizes)?
        };
        let (name, op) =
            (tensor.name.clone().unwrap_or(format!("value_{index}")), if is_constant { "constant" } else { "buffer" });
        let reader = std::mem::replace(&mut b.origin, Arc::new(Origin::new(Class::Stored, &name, op)));
        let value = b.add(Op::Constant(data, ConstantKind::Stored), &[]);
        b.name(value, name);
        b.origin = reader;
        if !is_constant {
            self.buffers.push((index, value));
        }
        self.write(index, value);
        Ok(value)
    }

    fn argument(&mut self, index: usize, within_list: bool) -> Result<Arg> {
        Ok(match (self.method.values.get(index), self.memory.get(&Place::Own(index))) {
            (Some(Value::Tensor(own)), _) if own.element == COMPLEX_FLOAT => Arg::Complex(self.tensor(index)?),
            (Some(Value::Tensor(_)), _) => Arg::Tensor(self.tensor(index)?),
            (_, Some(&(value, _))) => Arg::Symbolic(value),
            (Some(&Value::Int(value)), _) => Arg::Int(value),
            (Some(&Value::Bool(value)), _) => Arg::Bool(value),
            (Some(&Value::Float(value)), _) => Arg::Float(value),
            (Some(Value::Text(text)), _) => Arg::Text(text.clone()),
            (Some(Value::Floats(values)), _) => Arg::List(values.iter().copied().map(Arg::Float).collect()),
            (Some(Value::Bools(values)), _) => Arg::List(values.iter().map(|&value| Arg::Bool(value != 0)).collect()),
            (Some(Value::List(items)), _) if !within_list => {
                Arg::List(items.iter().map(|&item| self.argument(item as usize, true)).collect::<Result<_>>()?)
            }
            _ => Arg::None,
        })
    }

    fn declared(&self, index: usize) -> Result<Option<Declared>> {
        let (dtype, dims) = match &self.method.values[index] {
            Value::Tensor(tensor) if tensor.element == COMPLEX_FLOAT => {
                return Ok(Some(Declared { dtype: DType::F32, dims: tensor.dims(), complex: true }));
            }
            Value::Tensor(tensor) => (scalar_type(tensor.element)?, tensor.dims()),
            Value::Int(_) => (DType::I64, Vec::new()),
            Value::Float(_) => (DType::F64, Vec::new()),
            Value::Bool(_) => (DType::Bool, Vec::new()),
            _ => return Ok(None),
        };
        Ok(Some(Declared { dtype, dims, complex: false }))
    }

    /// The tensors that earlier steps have written. A result's place may still hold another's value.
    fn computed_among(&self, arguments: &[usize]) -> Vec<usize> {
        let (fixed, mut found) = (self.builder.graph().fixed_values(), Vec::new());
        for &index in arguments.iter().filter(|&&index| self.method.tensor(index).is_some()) {
            let held = self.memory.get(&self.method.place(index));
            if held.is_some_and(|&(value, written)| written == index && !fixed[value.index()])
                && !found.contains(&index)
            {
                found.push(index);
            }
        }
        found
    }

    /// Names the results of a step, and stores them.
    fn finish(&mut self, step: &Step, results: &[usize], values: &[ValueId]) {
        for (position, (&index, &value)) in results.iter().zip(values).enumerate() {
            let suffix = if position == 0 { String::new() } else { format!("#{position}") };
            let name = format!("{}{suffix}", self.builder.origin.name);
            let value =
                if self.method.tensor(index).is_some() { self.builder.name(value, name.as_str()) } else { value };
            self.aliases.insert(format!("{}{suffix}", step.name), name);
            self.write(index, value);
        }
    }

    fn kernel(&mut self, step: &Step, kernel: &str) -> Result<()> {
        let Some((operator, names)) = operator(kernel) else { unsupported!("the operator is not supported") };
        let mut arguments = Vec::new();
        for (&name, &index) in names.iter().zip(&step.arguments) {
            arguments.push((
                name.to_owned(),
                match (name, self.argument(index, false)?) {
                    ("memory_format", _) => Arg::None,
                    ("dtype" | "out_dtype", Arg::Int(code)) => Arg::DType(scalar_type(code)?),
                    (_, other) => other,
                },
            ));
        }
        let (results, aliasing) = (self.method.results(step, names.len()), operator.aliasing);
        let declared = results.iter().map(|&index| self.declared(index)).collect::<Result<_>>()?;
        let values = Call::new(operator, arguments, declared).emit(&mut self.builder)?;
        self.finish(step, &results, &values);
        let written: Vec<(&str, ValueId)> = match aliasing {
            Aliasing::Writes(written) => written.iter().copied().zip(values[1..].iter().copied()).collect(),
            Aliasing::InPlace => results
                .first()
                .and_then(|&index| self.tensor(index).ok())
                .map(|value| ("self", value))
                .into_iter()
                .collect(),
            _ => Vec::new(),
        };
        for (name, value) in written {
            names
                .iter()
                .zip(&step.arguments)
                .filter(|(own, _)| **own == name)
                .for_each(|(_, &index)| self.write(index, value));
        }
        Ok(())
    }

    /// A tensor with its axes in the order that they have in memory, or back from that.
    fn reordered(&mut self, index: usize, value: ValueId, to_memory: bool) -> ValueId {
        let Some(tensor) = self.method.tensor(index).filter(|own| !own.order.is_sorted()) else { return value };
        self.builder.permute(value, if to_memory { tensor.order.clone() } else { tensor.order_from_memory() })
    }

    /// A delegate's arguments are its inputs and then its outputs.
    fn delegate(&mut self, step: &Step, data: &Bytes) -> Result<()> {
        let xnnpack = xnnpack::Delegate::is_in(data).then(|| xnnpack::Delegate::read(data)).transpose()?;
        let count = xnnpack.as_ref().map_or_else(|| tosa::input_count(data), |own| Ok(own.inputs.len()))?;
        let Some((arguments, results)) = step.arguments.split_at_checked(count) else {
            refuse!("it has too few arguments")
        };
        let inputs = arguments.iter().map(|&index| self.tensor(index)).collect::<Result<Vec<_>>>()?;
        let (origin, prefix) = (
            self.builder.origin.clone(),
            if self.method.backends.len() > 1 { format!("{}/", step.name) } else { String::new() },
        );
        let mut values = match &xnnpack {
            None => tosa::import_delegate(&mut self.builder, data, &inputs, &prefix)?,
            Some(delegate) => {
                let inputs =
                    Vec::from_iter(arguments.iter().zip(inputs).map(|(&at, own)| self.reordered(at, own, true)));
                xnnpack::import(&mut self.builder, delegate, &self.external, &inputs, &prefix)?
            }
        };
        require!(values.len() == results.len(), "its graph has {} outputs, not {}", values.len(), results.len());
        self.builder.origin = origin;
        for (&index, value) in results.iter().zip(&mut values).filter(|_| xnnpack.is_some()) {
            *value = self.reordered(index, *value, false);
        }
        self.finish(step, results, &values);
        Ok(())
    }

    fn input(&mut self, position: usize, index: usize) -> Result<()> {
        let (Some(Declared { dtype, dims, .. }), name) = (self.declared(index)?, format!("input_{position}")) else {
            return Ok(());
        };
        let bounds = self.method.tensor(index).map_or(&[][..], |tensor| &tensor.sizes).iter().zip(&dims).enumerate();
        let symbols = bounds
            .map(|(axis, (&max, size))| {
                size.is_none().then(|| Symbol { name: format!("size_{position}_{axis}"), min: 0, max: Some(max) })
            })
            .collect();
        self.builder.origin = Arc::new(Origin::input(&name));
        let value = self.builder.input(&name, dtype, Some(dims), symbols);
        self.builder.name(value, name);
        self.write(index, value);
        Ok(())
    }
}

fn operator(kernel: &str) -> Option<(Operator, Vec<&'static str>)> {
    signatures::find(kernel).and_then(|(target, names)| Some((Operator::find(&target)?, names)))
}

type Origins = HashMap<usize, (Origin, bool)>;

fn recorded_origins(reading: &Reading, method: &Method) -> Result<Origins> {
    let Some(path) = &reading.etrecord else { return Ok(Origins::new()) };
    Bytes::open(path)
        .and_then(|bytes| etrecord::instruction_origins(&Archive::new(bytes)?, &method.names[0]))
        .map_err(|problem| problem.within(path.display()))
}

fn origin(method: &Method, position: usize, recorded: &Origins) -> Origin {
    let step = &method.steps[position];
    let op = match &step.action {
        Action::Kernel(kernel) => kernel.clone(),
        Action::Delegate(index) => format!("delegate.{}", method.backends[*index].id),
        Action::Jump => "executorch.jump".to_owned(),
        Action::Move | Action::Free => "executorch.move".to_owned(),
    };
    match recorded.get(&position) {
        Some((origin, true)) => Origin { op, ..origin.clone() },
        Some((origin, false)) => Origin { name: format!("{}/{}", origin.name, step.name), op, ..origin.clone() },
        None => Origin::new(Class::Torch, &step.name, op),
    }
}

pub fn read(bytes: &Bytes, path: &Path, reading: &Reading, contents: &mut Contents) -> Result<Imported> {
    let method = Method::read(bytes, reading.method.as_deref())?;
    let (recorded, mut unsupported) = (recorded_origins(reading, &method)?, Unsupported::default());
    describe::summarise(&method, contents);
    let stop =
        (0..method.steps.len()).find(|&position| reading.until.contains(&origin(&method, position, &recorded).name));
    let steps = &method.steps[..stop.unwrap_or(method.steps.len())];
    if steps.iter().any(|step| matches!(step.action, Action::Delegate(_))) {
        describe::check_delegates(&contents.delegates)?;
    }
    for (position, step) in steps.iter().enumerate() {
        if matches!(&step.action, Action::Kernel(kernel) if operator(kernel).is_none())
            || matches!(step.action, Action::Jump)
        {
            unsupported.add(&origin(&method, position, &recorded).op, true, || origin(&method, position, &recorded));
        }
    }
    unsupported.check("Give the .pt2 or the ETRecord that this file was made from.")?;

    let mut external = method.named_data()?;
    let beside = if method.has_external_data(&external) { schema::data_files(path)? } else { Vec::new() };
    external.extend(schema::named_data(&beside)?);
    let mut importer = Importer {
        method: &method,
        external,
        builder: Builder::default(),
        memory: HashMap::new(),
        buffers: Vec::new(),
        aliases: HashMap::new(),
    };
    method.inputs.iter().enumerate().try_for_each(|(position, &index)| importer.input(position, index))?;
    for (position, step) in steps.iter().enumerate() {
        let origin = Arc::new(origin(&method, position, &recorded));
        importer.builder.origin = origin.clone();
        match &step.action {
            Action::Kernel(kernel) => importer.kernel(step, kernel),
            Action::Delegate(index) => importer.delegate(step, &method.backends[*index].data),
            Action::Move => importer.tensor(step.arguments[0]).map(|value| importer.write(step.arguments[1], value)),
            Action::Jump | Action::Free => Ok(()),
        }
        .map_err(|problem| problem.within(place(&origin)))?;
    }
    // A program that mutates buffers may return their new values before its own outputs.
    let is_buffer = |importer: &Importer, index: usize| {
        importer.buffers.iter().any(|&(buffer, _)| method.place(buffer) == method.place(index))
    };
    let leading = method.outputs.iter().take_while(|&&index| is_buffer(&importer, index)).count();
    let mutations =
        method.own_output_count.map_or(leading, |own| method.outputs.len().saturating_sub(own).min(leading));
    let outputs = match stop {
        None => method.outputs[mutations..].to_vec(),
        Some(stop) => importer.computed_among(&method.steps[stop].arguments),
    };
    for (position, index) in outputs.into_iter().enumerate() {
        let value = match importer.argument(index, true)? {
            Arg::Tensor(value) | Arg::Complex(value) | Arg::Symbolic(value) => value,
            Arg::Int(number) => importer.builder.literal(Tensor::scalar(number)),
            other => {
                let Some(number) = other.number() else { continue };
                importer.builder.scalar(DType::F64, number)
            }
        };
        importer.builder.output(&format!("output_{position}"), value);
    }
    for (index, initial) in importer.buffers.clone() {
        let last = importer.tensor(index)?;
        if last != initial {
            importer.builder.state(initial, last);
        }
    }
    Ok(Imported {
        aliases: importer.aliases,
        beside,
        is_cut: stop.is_some(),
        ..Imported::new(importer.builder.finish())
    })
}
