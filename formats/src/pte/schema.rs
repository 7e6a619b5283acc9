//! The parts of ExecuTorch's `.pte` and `.ptd` FlatBuffers that are read.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use driftscope_graph::{DType, Dims, Tensor, did_you_mean, element_count};

use crate::bytes::Bytes;
use crate::error::Result;
use crate::flatbuffer::Table;
use crate::xnnpack::Delegate;

pub fn scalar_type(code: i64) -> Result<DType> {
    Ok(match code {
        0 => DType::U8,
        1 => DType::I8,
        2 => DType::I16,
        3 => DType::I32,
        4 => DType::I64,
        5 => DType::F16,
        6 => DType::F32,
        7 => DType::F64,
        11 => DType::Bool,
        15 => DType::BF16,
        22 | 27 => DType::U16,
        _ => {
            unsupported!(
                "element type {code} (complex, packed, an 8-bit float or a wide unsigned integer) is not supported"
            )
        }
    })
}

pub struct TensorValue {
    pub element: i64,
    /// Upper bounds, if it is dynamic.
    pub sizes: Vec<usize>,
    pub is_dynamic: bool,
    pub order: Vec<usize>,
    /// Which arena it is planned in, and where. Views share this with what they view.
    pub address: Option<(u32, u64)>,
    buffer: usize,
    mutable_segment: usize,
    pub name: Option<String>,
    is_external: bool,
}

impl TensorValue {
    fn read(table: Table) -> Result<Self> {
        let address = |plan: Table| {
            Result::Ok((plan.scalar(0)?, u64::from(plan.scalar::<u32>(1)?) | u64::from(plan.scalar::<u32>(2)?) << 32))
        };
        let extra = table.table(9)?;
        Ok(Self {
            element: table.scalar::<i8>(0)?.into(),
            sizes: table.scalars::<i32>(2)?.into_iter().map(|size| Ok(size.try_into()?)).collect::<Result<_>>()?,
            is_dynamic: table.flag(8)?,
            order: table.scalars::<u8>(3)?.into_iter().map(usize::from).collect(),
            address: table.table(6)?.map(address).transpose()?,
            buffer: table.scalar::<u32>(5)? as usize,
            mutable_segment: extra.map_or(Ok(0), |extra| extra.scalar::<u64>(0))? as usize,
            name: extra.map(|extra| extra.text(1)).transpose()?.filter(|name| !name.is_empty()).map(str::to_owned),
            is_external: extra.map_or(Ok(false), |extra| extra.flag(2))?,
        })
    }

    /// The file does not say which sizes of a dynamic tensor vary.
    pub fn dims(&self) -> Dims {
        self.sizes.iter().map(|&size| (!self.is_dynamic || size <= 1).then_some(size)).collect()
    }

    /// The permutation that undoes `order`.
    pub fn order_from_memory(&self) -> Vec<usize> {
        (0..self.sizes.len()).filter_map(|axis| self.order.iter().position(|&own| own == axis)).collect()
    }

    pub fn has_data(&self) -> bool {
        self.buffer > 0 || self.is_external
    }
}

pub enum Value {
    None,
    Int(i64),
    Bool(bool),
    Float(f64),
    Text(String),
    Tensor(TensorValue),
    Floats(Vec<f64>),
    Bools(Vec<u8>),
    /// Other values, by index. An absent tensor is -1.
    List(Vec<i64>),
}

impl Value {
    fn read(table: Table) -> Result<Self> {
        let (kind, table) = table.union(0)?;
        Ok(match kind {
            2 => Self::Int(table.scalar(0)?),
            3 => Self::Bool(table.flag(0)?),
            4 => Self::Float(table.scalar(0)?),
            5 => Self::Tensor(TensorValue::read(table)?),
            6 => Self::Text(table.text(0)?.to_owned()),
            7 => Self::List(table.scalars(0)?),
            8 => Self::Floats(table.scalars(0)?),
            9 => Self::Bools(table.scalars(0)?),
            10 | 11 => Self::List(table.scalars::<i32>(0)?.into_iter().map(i64::from).collect()),
            _ => Self::None,
        })
    }
}

pub enum Action {
    /// Such as `aten.add.out`.
    Kernel(String),
    Delegate(usize),
    Move,
    Jump,
    Free,
}

pub struct Step {
    /// `chain:index`
    pub name: String,
    pub action: Action,
    pub arguments: Vec<usize>,
}

pub struct Backend {
    pub id: String,
    pub data: Bytes,
    pub settings: Vec<(String, Vec<u8>)>,
}

pub struct Method<'a> {
    bytes: &'a Bytes,
    root: Table<'a>,
    /// The names of all methods, this one first.
    pub names: Vec<String>,
    pub values: Vec<Value>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    /// How many values the model's own function returns, if the file says.
    pub own_output_count: Option<usize>,
    pub steps: Vec<Step>,
    pub backends: Vec<Backend>,
}

/// Segments follow the FlatBuffer, from an offset that the header after the identifier gives.
fn segment(bytes: &Bytes, segments: &[Table], index: usize) -> Result<Bytes> {
    let at = match bytes.get(8..12) {
        Some(b"eh00") => 24,
        Some(b"FH01") => 32,
        _ => refuse!("it has no header to find its data by"),
    };
    let (base, segment) = (
        bytemuck::pod_read_unaligned::<u64>(&bytes.part(at, 8)?),
        segments.get(index).ok_or_else(|| problem!("segment {index} is missing"))?,
    );
    bytes.part(base.saturating_add(segment.scalar(0)?) as usize, segment.scalar::<u64>(1)? as usize)
}

/// The `.ptd` files beside `path`. One of the same stem overrides the others.
pub fn data_files(path: &Path) -> Result<Vec<PathBuf>> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut files: Vec<_> = folder
        .read_dir()?
        .flatten()
        .map(|entry| entry.path())
        .filter(|file| file.extension().is_some_and(|extension| extension == "ptd"))
        .collect();
    if let Some(own) = files.iter().find(|file| file.file_stem() == path.file_stem()) {
        files = vec![own.clone()];
    }
    Ok(files)
}

pub fn named_data(files: &[PathBuf]) -> Result<HashMap<String, Bytes>> {
    let mut data = HashMap::new();
    for file in files {
        let mut read = || {
            let bytes = Bytes::open(file)?;
            let (root, segments) = (Table::root(&bytes)?, Table::root(&bytes)?.tables(1)?);
            for entry in root.tables(2)? {
                let earlier = data
                    .insert(entry.text(0)?.to_owned(), segment(&bytes, &segments, entry.scalar::<u32>(1)? as usize)?);
                require!(
                    earlier.is_none(),
                    "another .ptd holds `{}` too; give the right one the .pte's name",
                    entry.text(0)?
                );
            }
            Ok(())
        };
        read().map_err(|problem| problem.within(file.display()))?;
    }
    Ok(data)
}

pub fn method_names(bytes: &Bytes) -> Result<Vec<String>> {
    Table::root(bytes)?.tables(1)?.iter().map(|plan| plan.text(0).map(str::to_owned)).collect()
}

/// The leaves of one of PyTorch's trees of containers, as JSON or in ExecuTorch's older short form.
fn leaf_count(spec: &str) -> Option<usize> {
    let leaves = if spec.starts_with('[') {
        spec.replace(' ', "").matches("\"type\":null").count()
    } else {
        spec.matches('$').count()
    };
    Some(leaves).filter(|&count| count > 0)
}

impl<'a> Method<'a> {
    pub fn read(bytes: &'a Bytes, wanted: Option<&str>) -> Result<Self> {
        let root = Table::root(bytes)?;
        let (plans, segments, inline) = (root.tables(1)?, root.tables(4)?, root.tables(3)?);
        for (index, _) in segments.iter().enumerate().filter(|(_, own)| own.scalar::<u64>(1).is_ok_and(|size| size > 0))
        {
            segment(bytes, &segments, index)?;
        }
        let mut names = method_names(bytes)?;
        let sole = (wanted.is_none() && names.len() == 1).then_some(0);
        let Some(chosen) = names.iter().position(|name| name == wanted.unwrap_or("forward")).or(sole) else {
            refuse!(
                "choose one of its methods with --method: {}{}",
                names.join(", "),
                wanted.map_or(String::new(), |name| did_you_mean(name, names.iter().map(String::as_str)))
            );
        };
        names[..=chosen].rotate_right(1);
        let (plan, mut steps) = (plans[chosen], Vec::new());
        let values = plan.tables(2)?.into_iter().map(Value::read).collect::<Result<Vec<_>>>()?;
        let index = |index: i32| {
            usize::try_from(index)
                .ok()
                .filter(|&index| index < values.len())
                .ok_or_else(|| problem!("it is damaged: value {index} is missing"))
        };
        let indices = |table: Table, field: usize| {
            table.scalars::<i32>(field)?.into_iter().map(index).collect::<Result<Vec<_>>>()
        };
        let (operators, delegates) = (plan.tables(6)?, plan.tables(7)?);
        for (chain, table) in plan.tables(5)?.into_iter().enumerate() {
            for (position, instruction) in table.tables(2)?.into_iter().enumerate() {
                let (kind, call) = instruction.union(0)?;
                let callee = call.scalar::<i32>(0)? as usize;
                let (action, arguments) = match (kind, operators.get(callee)) {
                    (1, Some(operator)) => {
                        let overload =
                            Some(operator.text(1)?).filter(|overload| !overload.is_empty()).unwrap_or("default");
                        (
                            Action::Kernel(format!("{}.{overload}", operator.text(0)?.replace("::", "."))),
                            indices(call, 1)?,
                        )
                    }
                    (2, _) if callee < delegates.len() => (Action::Delegate(callee), indices(call, 1)?),
                    (3, _) => (Action::Move, vec![index(call.scalar(0)?)?, index(call.scalar(1)?)?]),
                    (4, _) => (Action::Jump, Vec::new()),
                    (5, _) => (Action::Free, Vec::new()),
                    _ => refuse!("instruction {chain}:{position} is damaged"),
                };
                steps.push(Step { name: format!("{chain}:{position}"), action, arguments });
            }
        }
        let backend = |delegate: Table| {
            let place = delegate.table(1)?.ok_or_else(|| problem!("a delegate has no data"))?;
            let data = match (place.flag(0)?, place.scalar::<u32>(1)? as usize) {
                (true, index) => segment(bytes, &segments, index)?,
                (false, index) => inline
                    .get(index)
                    .map_or(Ok(0..0), |data| data.span(0, 1))
                    .and_then(|span| bytes.part(span.start, span.len()))?,
            };
            let settings = delegate
                .tables(2)?
                .into_iter()
                .map(|setting| Ok((setting.text(0)?.to_owned(), setting.scalars(1)?)))
                .collect::<Result<_>>()?;
            Ok(Backend { id: delegate.text(0)?.to_owned(), data, settings })
        };
        let (backends, inputs, outputs) =
            (delegates.into_iter().map(backend).collect::<Result<_>>()?, indices(plan, 3)?, indices(plan, 4)?);
        let own_output_count = plan.table(1)?.and_then(|specs| leaf_count(specs.text(1).ok()?));
        Ok(Self { own_output_count, bytes, root, names, values, inputs, outputs, steps, backends })
    }

    pub fn tensor(&self, index: usize) -> Option<&TensorValue> {
        if let Some(Value::Tensor(tensor)) = self.values.get(index) { Some(tensor) } else { None }
    }

    /// What the file itself holds by name for its delegates.
    pub fn named_data(&self) -> Result<HashMap<String, Bytes>> {
        let segments = self.root.tables(4)?;
        let entry =
            |own: Table| Ok((own.text(0)?.to_owned(), segment(self.bytes, &segments, own.scalar::<u32>(1)? as usize)?));
        self.root.tables(7)?.into_iter().map(entry).collect()
    }

    pub fn has_external_data(&self, own: &HashMap<String, Bytes>) -> bool {
        let delegates = self.backends.iter().filter(|backend| Delegate::is_in(&backend.data));
        let mut delegates = delegates.filter_map(|backend| Delegate::read(&backend.data).ok());
        self.values.iter().any(|value| matches!(value, Value::Tensor(tensor) if tensor.is_external))
            || delegates.any(|delegate| delegate.keys().any(|key| !own.contains_key(key)))
    }

    /// A constant, or a mutable buffer's initial value.
    pub fn data(&self, tensor: &TensorValue, external: &HashMap<String, Bytes>) -> Result<Tensor> {
        let offsets = if tensor.address.is_some() {
            self.root.tables(6)?.get(tensor.mutable_segment).copied()
        } else {
            self.root.table(5)?
        };
        let bytes = match (
            tensor.is_external,
            offsets
                .map(|table| table.scalars::<u64>(1))
                .transpose()?
                .and_then(|all| all.get(tensor.buffer).copied())
                .zip(offsets),
        ) {
            (true, _) => {
                let name = tensor.name.as_deref().unwrap_or_default();
                external
                    .get(name)
                    .cloned()
                    .ok_or_else(|| problem!("weight `{name}` is in a .ptd file, which must lie beside the .pte"))?
            }
            (_, Some((offset, table))) => {
                let segment = segment(self.bytes, &self.root.tables(4)?, table.scalar::<u32>(0)? as usize)?;
                segment.part(offset as usize, segment.len().saturating_sub(offset as usize))?
            }
            _ => self
                .root
                .tables(2)?
                .get(tensor.buffer)
                .map_or(Ok(0..0), |buffer| buffer.span(0, 1))
                .and_then(|span| self.bytes.part(span.start, span.len()))?,
        };
        let (dtype, rank) = (scalar_type(tensor.element)?, tensor.sizes.len());
        let back = tensor.order_from_memory();
        require!(back.len() == rank && tensor.order.len() == rank, "a tensor's order of axes is damaged");
        let stored = bytes
            .part(0, element_count(&tensor.sizes)? * dtype.size())?
            .tensor(dtype, tensor.order.iter().map(|&axis| tensor.sizes[axis]).collect())?;
        Ok(stored.permuted(&back)?)
    }
}
