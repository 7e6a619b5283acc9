//! ONNX's element types, and its tensors inside and beside the file.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use driftscope_graph::op::Minifloat;
use driftscope_graph::{DType, Tensor, element_count};

use super::proto::{self, lookup};
use crate::bytes::{Bytes, unpacked};
use crate::error::Result;

/// An element type that tensors hold in a wider one.
#[derive(Clone, Copy)]
pub enum Narrow {
    /// An integer of this many bits, in a byte.
    Bits(u32),
    Float(Minifloat),
}

impl Narrow {
    pub fn integer_bits(self) -> Option<u32> {
        if let Self::Bits(bits) = self { Some(bits) } else { None }
    }
}

/// The type that holds an element type, and how that is narrower.
pub type Element = (DType, Option<Narrow>);

pub fn element_type(code: i64) -> Result<Element> {
    let plain = |dtype| (dtype, None);
    let float = |format| (DType::F32, Some(Narrow::Float(format)));
    Ok(match code {
        1 => plain(DType::F32),
        2 => plain(DType::U8),
        3 => plain(DType::I8),
        4 => plain(DType::U16),
        5 => plain(DType::I16),
        6 => plain(DType::I32),
        7 => plain(DType::I64),
        9 => plain(DType::Bool),
        10 => plain(DType::F16),
        11 => plain(DType::F64),
        16 => plain(DType::BF16),
        17 => float(Minifloat::E4M3),
        18 => float(Minifloat::E4M3Uz),
        19 => float(Minifloat::E5M2),
        20 => float(Minifloat::E5M2Uz),
        21 => (DType::U8, Some(Narrow::Bits(4))),
        22 => (DType::I8, Some(Narrow::Bits(4))),
        23 => float(Minifloat::E2M1),
        25 => (DType::U8, Some(Narrow::Bits(2))),
        26 => (DType::I8, Some(Narrow::Bits(2))),
        _ => unsupported!(
            "element type {code} (text, complex, a bare exponent or a wide unsigned integer) is not supported"
        ),
    })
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
        let (held, narrow) = element_type(stored.element.into())?;
        let dtype = if narrow.is_some() { DType::U8 } else { held };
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
        let elements = match narrow {
            None => elements,
            Some(Narrow::Bits(bits)) => unpacked(elements.bytes(), bits, held, count),
            Some(Narrow::Float(format)) => {
                let codes = unpacked(elements.bytes(), format.bits(), DType::U8, count);
                Tensor::vector(codes.bytes().iter().map(|&code| format.decode(code)).collect())
            }
        };
        // External data with no length runs to the end of its file.
        Ok(elements
            .strided(&[count], &[1], 0)
            .map_err(|_| problem!("its data is too short for shape {shape:?}"))?
            .reshaped(shape)?)
    }
}
