//! Protocol buffers field by field, so that a file can be written again with all that is not understood in it.

use driftscope_graph::Tensor;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, encode_key, encode_varint, skip_field};

use super::proto;
use crate::error::Result;

/// A field's number, all its bytes, and its payload if it has a length.
pub type Field<'a> = (u32, &'a [u8], &'a [u8]);

pub fn fields(mut rest: &[u8]) -> Result<Vec<Field<'_>>> {
    let mut all = Vec::new();
    while !rest.is_empty() {
        let start = rest;
        let (number, kind) = decode_key(&mut rest)?;
        let mut payload = rest;
        skip_field(kind, number, &mut rest, DecodeContext::default())?;
        if kind == WireType::LengthDelimited {
            decode_varint(&mut payload)?;
        }
        all.push((number, &start[..start.len() - rest.len()], &payload[..payload.len() - rest.len()]));
    }
    Ok(all)
}

pub fn field(number: u32, payload: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    encode_key(number, WireType::LengthDelimited, &mut out);
    encode_varint(payload.len() as u64, &mut out);
    [&out, payload].concat()
}

pub fn initializer(name: &str, tensor: &Tensor, is_4_bit: bool) -> Result<proto::Tensor> {
    let Some(element) =
        (1..17).find(|&code| super::stored::element_type(code).is_ok_and(|(dtype, _)| dtype == tensor.dtype()))
    else {
        refuse!("ONNX has no {}", tensor.dtype())
    };
    let packed =
        || tensor.bytes().chunks(2).map(|pair| pair[0] & 15 | pair.get(1).map_or(0, |high| high << 4)).collect();
    let (element, raw): (_, Vec<u8>) =
        if is_4_bit { (22, packed()) } else { (element as i32, tensor.bytes().to_vec()) };
    Ok(proto::Tensor {
        name: name.to_owned(),
        element,
        raw: raw.into(),
        shape: tensor.shape().iter().map(|&size| size as i64).collect(),
        ..Default::default()
    })
}
