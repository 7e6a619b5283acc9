//! Files of tensors: `.npy`, `.npz`, safetensors and `torch.save`.

pub mod npy;
mod pickle;
pub mod torch;

use std::path::Path;

use driftscope_graph::{DType, Tensor};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::archive::{Archive, is_zip};
use crate::artifact::describe;
use crate::bytes::Bytes;
use crate::error::{FormatError, Result};
use crate::output::write_atomically;

/// A file's tensors, each with its name if it has one.
pub type Named = Vec<(Option<String>, Tensor)>;

/// An array of a `.npz` that cannot be read, such as one of file names, is left out unless it `is_needed`.
pub fn read(bytes: &Bytes, is_needed: &dyn Fn(&str) -> bool) -> Result<Named> {
    if bytes.starts_with(npy::MAGIC) {
        return Ok(vec![(None, npy::read(bytes)?)]);
    }
    if let [_, _, _, _, 0, 0, 0, 0, b'{', ..] = **bytes {
        return read_safetensors(bytes)
            .map_err(|problem| problem.within("this safetensors file is truncated or damaged"));
    }
    require!(is_zip(bytes), "expected a .npy, .npz, .safetensors or torch.save file, but {}", describe(bytes));
    let archive = Archive::new(bytes.clone())?;
    if archive.root_of(torch::PICKLE).is_some() {
        return Ok(torch::read(&archive)?.into_iter().filter_map(|leaf| Some((leaf.key, leaf.tensor?))).collect());
    }
    let array = |name: &String| {
        let Some(key) = name.strip_suffix(".npy") else { refuse!("expected a .npz of arrays, but it holds `{name}`") };
        // These are the names that `numpy.savez` gives to arrays passed by position.
        let positional = key.strip_prefix("arr_").is_some_and(|index| index.parse::<usize>().is_ok());
        match npy::read(&archive.read(name)?) {
            Ok(tensor) => Ok(Some(((!positional).then(|| key.to_owned()), tensor))),
            Err(_) if !positional && !is_needed(key) && archive.names.len() > 1 => Ok(None),
            Err(problem) => Err(problem.within(format_args!("array `{key}`"))),
        }
    };
    archive.names.iter().map(array).filter_map(Result::transpose).collect()
}

pub fn read_tensors(path: &Path) -> std::result::Result<Named, FormatError> {
    Bytes::open(path).and_then(|bytes| read(&bytes, &|_| false)).map_err(|problem| problem.of(path))
}

const SAFETENSORS_TYPES: [(Dtype, DType); 11] = [
    (Dtype::BOOL, DType::Bool),
    (Dtype::I8, DType::I8),
    (Dtype::U8, DType::U8),
    (Dtype::I16, DType::I16),
    (Dtype::U16, DType::U16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F32, DType::F32),
    (Dtype::F64, DType::F64),
];

pub fn write_safetensors(path: &Path, tensors: Vec<(String, Tensor)>) -> std::result::Result<(), FormatError> {
    let views = tensors.iter().filter_map(|(name, tensor)| {
        let (dtype, _) = SAFETENSORS_TYPES.iter().find(|(_, own)| *own == tensor.dtype())?;
        Some((name, TensorView::new(*dtype, tensor.shape().to_vec(), tensor.bytes()).ok()?))
    });
    write_atomically(path, |out| out.write_all(&safetensors::serialize(views, None).map_err(std::io::Error::other)?))
}

fn read_safetensors(bytes: &Bytes) -> Result<Named> {
    let (header, metadata) = SafeTensors::read_metadata(bytes)?;
    let mut tensors = Vec::new();
    for (name, info) in
        metadata.offset_keys().into_iter().filter_map(|name| Some((name.clone(), metadata.info(&name)?)))
    {
        let Some(&(_, dtype)) = SAFETENSORS_TYPES.iter().find(|(stored, _)| *stored == info.dtype) else {
            unsupported!("tensor `{name}` has the unsupported type {:?}", info.dtype)
        };
        let (start, end) = info.data_offsets;
        tensors.push((Some(name), bytes.part(8 + header + start, end - start)?.tensor(dtype, info.shape.clone())?));
    }
    Ok(tensors)
}
