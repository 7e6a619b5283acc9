//! NumPy's `.npy` files.

use std::io::{self, Write};

use driftscope_graph::{DType, Tensor, element_count};
use npyz::{Endianness, NpyHeader, Order};

use crate::bytes::Bytes;
use crate::error::Result;

pub const MAGIC: &[u8] = b"\x93NUMPY";

const TYPES: [(DType, &str); 10] = [
    (DType::Bool, "b1"),
    (DType::I8, "i1"),
    (DType::U8, "u1"),
    (DType::I16, "i2"),
    (DType::U16, "u2"),
    (DType::I32, "i4"),
    (DType::I64, "i8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
];

/// Whether it is the start of a `.npy` file, and no more.
pub fn is_cut_short(bytes: &[u8]) -> bool {
    let mut rest = bytes;
    match NpyHeader::from_reader(&mut rest) {
        Ok(header) => header.dtype().num_bytes().is_some_and(|size| {
            header.shape().iter().fold(size as u64, |bytes, &size| bytes.saturating_mul(size)) > rest.len() as u64
        }),
        // A header ends in a newline.
        Err(_) => MAGIC.iter().zip(bytes).all(|(a, b)| a == b) && !bytes.contains(&b'\n'),
    }
}

pub fn read(bytes: &Bytes) -> Result<Tensor> {
    let mut rest = &bytes[..];
    let header = NpyHeader::from_reader(&mut rest)
        .map_err(|error| problem!("its .npy header is truncated or damaged ({error})"))?;
    require!(
        !header.uses_pickled_array(),
        "it holds pickled Python objects, which are never loaded; save a plain array"
    );
    let npyz::DType::Plain(stored) = header.dtype() else { refuse!("expected a plain array, but it holds records") };
    let code = format!("{}{}", stored.type_char().to_str(), stored.size_field());
    let dtype = match (TYPES.iter().find(|(_, known)| *known == code), code.as_str()) {
        (Some(&(dtype, _)), _) => dtype,
        (_, "u4") => DType::I32,
        (_, "u8") => DType::I64,
        _ => refuse!("expected numbers or booleans, but its type is {stored}"),
    };
    let mut shape: Vec<usize> = header.shape().iter().map(|&size| size as usize).collect();
    let mut data = bytes.part(bytes.len() - rest.len(), element_count(&shape)? * dtype.size())?;
    if stored.endianness() == Endianness::Big {
        data = data.chunks(dtype.size()).flat_map(|element| element.iter().rev()).copied().collect::<Vec<u8>>().into();
    }
    let tensor = if header.order() == Order::Fortran {
        shape.reverse();
        let order: Vec<usize> = (0..shape.len()).rev().collect();
        data.tensor(dtype, shape)?.permuted(&order)?
    } else {
        data.tensor(dtype, shape)?
    };
    let unsigned = matches!(code.as_str(), "u4" | "u8");
    require!(!unsigned || tensor.values::<i64>().iter().all(|&value| value >= 0), "its values do not fit {dtype}");
    Ok(tensor)
}

/// NumPy has no bfloat16, which is written as the float32 of the same value.
pub fn write(tensor: &Tensor, out: &mut dyn Write) -> io::Result<()> {
    let Some((_, code)) = TYPES.iter().find(|(dtype, _)| *dtype == tensor.dtype()) else {
        return write(&tensor.cast(DType::F32), out);
    };
    // Exactly as NumPy writes it, since Arm's tools read no other spelling.
    let sizes: Vec<String> = tensor.shape().iter().map(usize::to_string).collect();
    let sizes = sizes.join(", ") + if sizes.len() == 1 { "," } else { "" };
    let order = if tensor.dtype().size() == 1 { '|' } else { '<' };
    let header = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({sizes}), }}");
    let length = (header.len() + 11).next_multiple_of(64) - 10;
    out.write_all(&[MAGIC, &[1, 0], &(length as u16).to_le_bytes()].concat())?;
    writeln!(out, "{header:0$}", length - 1)?;
    out.write_all(tensor.bytes())
}
