//! `torch.save` archives of tensors in lists, tuples and dicts.

use driftscope_graph::{DType, Tensor};

use super::pickle::{self, Id, Object};
use crate::archive::Archive;
use crate::error::Result;

pub const PICKLE: &str = "data.pkl";
/// Stops containers that hold themselves, or one another many times over.
const MAX_VISITS: usize = 1 << 20;

/// Something that is not a container, in the order that PyTorch flattens containers.
pub struct Leaf {
    /// The key of the dict entry that it is.
    pub key: Option<String>,
    pub tensor: Option<Tensor>,
    /// A Python number, as a scalar.
    pub number: Option<Tensor>,
}

struct Reader<'a> {
    archive: &'a Archive,
    root: String,
    objects: Vec<Object>,
}

fn dtype(name: &str) -> Result<DType> {
    Ok(match name.trim_start_matches("torch.") {
        "BoolStorage" => DType::Bool,
        "CharStorage" => DType::I8,
        "ByteStorage" => DType::U8,
        "ShortStorage" => DType::I16,
        "uint16" => DType::U16,
        "IntStorage" => DType::I32,
        "LongStorage" => DType::I64,
        "HalfStorage" => DType::F16,
        "BFloat16Storage" => DType::BF16,
        "FloatStorage" => DType::F32,
        "DoubleStorage" => DType::F64,
        other => unsupported!("it holds a tensor of the unsupported type {other}"),
    })
}

impl Reader<'_> {
    fn items(&self, id: Id) -> &[Id] {
        if let Object::Sequence(items) = &self.objects[id] { items } else { &[] }
    }

    fn text(&self, id: Id) -> &str {
        if let Object::Text(text) | Object::Global(text) = &self.objects[id] { text } else { "" }
    }

    fn size(&self, id: Id) -> Result<usize> {
        let Object::Int(size) = self.objects[id] else { refuse!("a tensor's size is not an integer") };
        Ok(size.try_into()?)
    }

    fn tensor(&self, arguments: &[Id]) -> Result<Tensor> {
        let &[storage, offset, shape, strides, ref rest @ ..] = arguments else { refuse!("a tensor is damaged") };
        let Object::Persistent(storage) = self.objects[storage] else { refuse!("a tensor has no storage") };
        let &[_, kind, key, ..] = self.items(storage) else { refuse!("a tensor's storage is damaged") };
        // The newer types share one kind of storage, and are named in a further argument.
        let named = rest.get(2).map(|&id| self.text(id)).filter(|name| !name.is_empty());
        let elements = self
            .archive
            .read(&format!("{}data/{}", self.root, self.text(key)))?
            .vector(dtype(named.unwrap_or(self.text(kind)))?)?;
        let sizes = |id| self.items(id).iter().map(|&item| self.size(item)).collect::<Result<Vec<usize>>>();
        let strides: Vec<isize> = sizes(strides)?.into_iter().map(|stride| stride as isize).collect();
        Ok(elements.strided(&sizes(shape)?, &strides, self.size(offset)?)?)
    }
}

/// With the object that was saved.
fn open(archive: &Archive) -> Result<(Reader<'_>, Id)> {
    let root = archive.root_of(PICKLE).ok_or_else(|| problem!("it is not a torch.save archive"))?;
    let pickle = pickle::read(&archive.read(&format!("{root}{PICKLE}"))?)?;
    Ok((Reader { archive, root, objects: pickle.objects }, pickle.root))
}

/// The plain tensors among the attributes of a saved tensor subclass, such as torchao's codes and scales.
pub fn parts_of_subclass(archive: &Archive) -> Result<Vec<(String, Tensor)>> {
    let (reader, saved) = open(archive)?;
    let call = |id: Id| match reader.objects[id] {
        Object::Call { function, arguments } => (reader.text(function), reader.items(arguments)),
        _ => ("", &[][..]),
    };
    let ("torch._tensor._rebuild_from_type_v2", &[.., state]) = call(saved) else { return Ok(Vec::new()) };
    let Object::Dict(attributes) = &reader.objects[state] else { return Ok(Vec::new()) };
    let mut parts = Vec::new();
    for entry in attributes.chunks_exact(2) {
        if let ("torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor_v3", arguments) = call(entry[1]) {
            parts.push((reader.text(entry[0]).to_owned(), reader.tensor(arguments)?));
        }
    }
    Ok(parts)
}

pub fn read(archive: &Archive) -> Result<Vec<Leaf>> {
    let (reader, saved) = open(archive)?;
    let (mut leaves, mut pending, mut visits) = (Vec::new(), vec![(None, saved)], 0);
    while let Some((key, id)) = pending.pop() {
        visits += 1;
        require!(visits + pending.len() < MAX_VISITS, "it nests more than {MAX_VISITS} objects");
        let mut leaf = |tensor, number| leaves.push(Leaf { key: key.map(str::to_owned), tensor, number });
        match &reader.objects[id] {
            Object::Sequence(items) => pending.extend(items.iter().rev().map(|&item| (None, item))),
            Object::Dict(items) => {
                pending.extend(items.chunks_exact(2).rev().map(|entry| (Some(reader.text(entry[0])), entry[1])))
            }
            &Object::Call { function, arguments } => match (reader.text(function), reader.items(arguments)) {
                ("torch._utils._rebuild_tensor_v2" | "torch._utils._rebuild_tensor_v3", arguments) => {
                    leaf(Some(reader.tensor(arguments)?), None)
                }
                ("torch._utils._rebuild_parameter", &[tensor, ..]) => pending.push((key, tensor)),
                // A plain tensor with attributes, such as the marks of its dynamic sizes.
                ("torch._tensor._rebuild_from_type_v2", &[_, class, arguments, _])
                    if reader.text(class) == "torch.Tensor" =>
                {
                    leaf(Some(reader.tensor(reader.items(arguments))?), None)
                }
                ("collections.OrderedDict", []) => {}
                (class, _) => {
                    refuse!("it holds a Python object (`{class}`), and only tensors, lists and dicts are loaded")
                }
            },
            &Object::Int(value) => leaf(None, Some(Tensor::scalar(value))),
            &Object::Float(value) => leaf(None, Some(Tensor::scalar(value))),
            &Object::Bool(value) => leaf(None, Some(Tensor::scalar(driftscope_graph::Bool::from(value)))),
            _ => leaf(None, None),
        }
    }
    Ok(leaves)
}
