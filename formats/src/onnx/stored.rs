//! ONNX's element types, and its tensors inside and beside the file.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use driftscope_graph::{DType, Tensor, element_count};

use super::proto::{self, lookup};
use crate::bytes::Bytes;
use crate::error::Result;

/// A type that holds the element type, and its width if that is less than a byte.
pub fn element_type(code: i64) -> Result<(DType, Option<u32>)> {
    let dtype = match code {
        1 => DType::F32,
        2 | 21 | 25 => DType::U8,
        3 | 22 | 26 => DType::I8,
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        9 => DType::Bool,
        10 => DType::F16,
        11 => DType::F64,
        16 => DType::BF16,
        _ => unsupported!(
            "element type {code} (text, complex, an 8-bit float or a wide unsigned integer) is not supported"
        ),
    };
    Ok((dtype, if code > 24 { Some(2) } else { (code > 20).then_some(4) }))
}

pub struct Store<'a> {
    file: &'a Bytes,
    folder: &'a Path,
    beside: RefCell<HashMap<String, Bytes>>,
}

impl<'a> Store<'a> {
    pub fn new(file: &'a Bytes, path: &'a Path) -> Self {
        Self { file, folder: path.parent().unwrap_or(path), beside: RefCell::default() }
    }

    /// Those of external data that have been read.
    pub fn files(&self) -> Vec<PathBuf> {
        self.beside.borrow().keys().map(|location| self.folder.join(location)).collect()
    }

    fn external(&self, entries: &[proto::Entry]) -> Result<Bytes> {
        let location = lookup(entries, "location").unwrap_or_default();
        let stays_inside =
            Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        require!(stays_inside, "its data at `{location}` is outside the model's folder");
        let mut files = self.beside.borrow_mut();
        if !files.contains_key(location) {
            let missing = |problem: crate::error::Problem| {
                problem!("its data is in `{location}`, which must lie beside the model: {}", problem.0)
            };
            files.insert(location.to_owned(), Bytes::open(&self.folder.join(location)).map_err(missing)?);
        }
        let number = |key: &str| lookup(entries, key).map(str::parse::<usize>).transpose();
        let (file, offset) = (&files[location], number("offset")?.unwrap_or(0));
        file.part(offset, number("length")?.unwrap_or(file.len().saturating_sub(offset)))
            .map_err(|problem| problem.within(location))
    }

    pub fn tensor(&self, stored: &proto::Tensor) -> Result<Tensor> {
        let (dtype, bits) = element_type(stored.element.into())?;
        let shape = stored.shape.iter().map(|&size| Ok(size.try_into()?)).collect::<Result<Vec<usize>>>()?;
        let listed = match dtype {
            DType::F32 => Tensor::vector(stored.floats.clone()),
            DType::F64 => Tensor::vector(stored.doubles.clone()),
            DType::I64 => Tensor::vector(stored.longs.clone()),
            DType::F16 | DType::BF16 => Tensor::vector(stored.ints.clone()).cast(DType::U16).reinterpreted(dtype),
            _ => Tensor::vector(stored.ints.clone()).cast(dtype),
        };
        let elements = match () {
            _ if !stored.external.is_empty() => self.external(&stored.external)?.vector(dtype)?,
            _ if !stored.raw.is_empty() => self
                .file
                .part(stored.raw.as_ptr().addr().wrapping_sub(self.file.as_ptr().addr()), stored.raw.len())?
                .vector(dtype)?,
            _ => listed,
        };
        let count = element_count(&shape)?;
        let elements =
            bits.map_or(elements.clone(), |bits| crate::bytes::unpacked(elements.bytes(), bits, dtype, count));
        // External data with no length runs to the end of its file.
        Ok(elements
            .strided(&[count], &[1], 0)
            .map_err(|_| problem!("its data is too short for shape {shape:?}"))?
            .reshaped(shape)?)
    }
}
