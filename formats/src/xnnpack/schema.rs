//! The tables of an XNNPACK delegate, by the numbers of their fields.

use std::collections::HashMap;

use driftscope_graph::{DType, Encoding, Granularity, Tensor, element_count};

use crate::bytes::{Bytes, unpacked};
use crate::error::Result;
use crate::flatbuffer::Table;

/// The kinds of node, from number 1 on.
const NODES: &str = "Add FullyConnected Softmax Sigmoid StaticTranspose Clamp Conv2d Div StaticResizeBilinear2D \
    StaticConstantPad AvgPooling2d Minimum DepthwiseConv2d MaxPooling2d Multiply Subtract Floor Convert \
    GlobalAvgPooling2d StaticReshape ArgMaxPooling2d SquareRoot Ceiling Hardswish LeakyReLU Maximum Negate Square ELU \
    Abs PReLU Concatenate2 Concatenate3 Concatenate4 StaticSlice ScaledDotProductAttention BatchMatrixMultiply \
    Concatenate5 ConvTranspose2d ReciprocalSquareRoot Log Gelu Tanh Exp Sin Copy Cos ApproxGelu";
const QUANTIZED_VALUE: u8 = 2;
const PER_CHANNEL: u8 = 1;
const PER_TENSOR: u8 = 2;
const PER_TOKEN: u8 = 3;
const PER_GROUP: u8 = 4;
/// What is added to a 4-bit code to store it.
const NIBBLE_OFFSET: u8 = 8;

pub struct Node<'a> {
    pub kind: &'static str,
    pub fields: Table<'a>,
    /// Of its result.
    pub bounds: [f64; 2],
}

#[derive(Clone, Copy)]
pub struct Declared<'a> {
    tensor: Table<'a>,
    quantization: Option<(u8, Table<'a>)>,
}

impl Declared<'_> {
    pub fn shape(self) -> Result<Vec<usize>> {
        Ok(self.tensor.scalars::<u32>(2)?.into_iter().map(|size| size as usize).collect())
    }

    /// The type that holds its elements, and whether they are 4 bits wide.
    fn element(self) -> Result<(DType, bool)> {
        Ok(match self.tensor.scalar::<i16>(0)? {
            1 | 9 | 11 | 13 => (DType::F32, false),
            2 => (DType::F16, false),
            3 | 6 => (DType::I8, false),
            4 => (DType::U8, false),
            5 | 7 | 12 => (DType::I32, false),
            8 | 10 => (DType::I8, true),
            14 => (DType::BF16, false),
            code => unsupported!("XNNPACK's element type {code} is not supported"),
        })
    }

    pub fn dtype(self) -> Result<DType> {
        Ok(self.element()?.0)
    }

    /// How many of its last axes share an encoding, if each run finds those.
    pub fn dynamic_axes(self) -> Result<Option<usize>> {
        let Some((PER_TOKEN, table)) = self.quantization else { return Ok(None) };
        Ok(Some(table.scalar::<i32>(0)?.try_into()?))
    }
}

pub struct Delegate<'a> {
    pub nodes: Vec<Node<'a>>,
    /// In the order of the call's arguments.
    pub inputs: Vec<u32>,
    pub outputs: Vec<u32>,
    values: HashMap<u32, Declared<'a>>,
    constants: Vec<Table<'a>>,
    inline: Bytes,
}

impl<'a> Delegate<'a> {
    pub fn is_in(bytes: &[u8]) -> bool {
        bytes.get(4..8) == Some(b"XH00")
    }

    pub fn read(bytes: &'a Bytes) -> Result<Self> {
        let word = |at: usize| bytes.part(at, 4).map(|own| bytemuck::pod_read_unaligned::<u32>(&own) as usize);
        let root = Table::root(bytes.get(word(10)?..).unwrap_or_default())?;
        let node = |table: Table<'a>| {
            let (kind, fields) = table.union(0)?;
            let bounds = match table.table(3)? {
                Some(own) => [own.scalar::<f32>(0)?.into(), own.scalar::<f32>(1)?.into()],
                None => [f64::NEG_INFINITY, f64::INFINITY],
            };
            let kind = NODES.split(' ').nth(usize::from(kind).wrapping_sub(1)).unwrap_or("a newer kind of node");
            Ok(Node { kind, fields, bounds })
        };
        let mut values = HashMap::new();
        for table in root.tables(2)? {
            let declared = match table.union(0)? {
                (QUANTIZED_VALUE, own) => Declared {
                    tensor: own.table(0)?.ok_or_else(|| problem!("it is damaged: a value has no tensor"))?,
                    quantization: Some(own.union(1)?),
                },
                (_, tensor) => Declared { tensor, quantization: None },
            };
            values.insert(declared.tensor.scalar(6)?, declared);
        }
        let external = |field: usize| {
            let mut ids = root.scalars::<u32>(field)?;
            ids.sort_by_key(|id| values.get(id).and_then(|own| own.tensor.scalar::<u32>(4).ok()));
            ids.dedup();
            Result::Ok(ids)
        };
        Ok(Self {
            nodes: root.tables(1)?.into_iter().map(node).collect::<Result<_>>()?,
            inputs: external(4)?,
            outputs: external(5)?,
            values,
            constants: root.tables(8)?,
            inline: bytes.part(word(18)?, bytes.len().saturating_sub(word(18)?))?,
        })
    }

    pub fn declared(&self, id: u32) -> Result<Declared<'a>> {
        self.values.get(&id).copied().ok_or_else(|| problem!("it is damaged: XNNPACK's value {id} is missing"))
    }

    /// The keys of the constants that lie outside it.
    pub fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.constants.iter().filter_map(|own| own.text(2).ok()).filter(|key| !key.is_empty())
    }

    fn data(&self, index: u32, named: &HashMap<String, Bytes>) -> Result<Bytes> {
        let Some(entry) = self.constants.get(index as usize) else {
            refuse!("it is damaged: constant {index} is missing")
        };
        let size = entry.scalar::<u64>(1)? as usize;
        match (entry.text(2)?, named.get(entry.text(2)?)) {
            ("", _) => self.inline.part(entry.scalar::<u64>(0)? as usize, size),
            (_, Some(data)) => data.part(0, size),
            (key, None) => refuse!("weight `{key}` is in a .ptd file, which must lie beside the .pte"),
        }
    }

    pub fn constant(&self, value: Declared, named: &HashMap<String, Bytes>) -> Result<Tensor> {
        let (index, (dtype, is_narrow), shape) = (value.tensor.scalar(3)?, value.element()?, value.shape()?);
        require!(index > 0, "it is damaged: nothing makes one of its operands");
        let data = self.data(index, named)?;
        let (true, &[rows, columns]) = (is_narrow, &shape[..]) else {
            return data.part(0, element_count(&shape)? * dtype.size())?.tensor(dtype, shape);
        };
        // Flipping the top bit takes the offset off. Each row is padded to whole bytes.
        let signed = Vec::from_iter(data.iter().map(|pair| pair ^ (NIBBLE_OFFSET << 4 | NIBBLE_OFFSET)));
        let padded = [rows, columns.next_multiple_of(2)];
        let codes = unpacked(&signed, 4, dtype, element_count(&padded)?).reshaped(padded.to_vec())?;
        if columns == padded[1] {
            return Ok(codes);
        }
        let kept = codes.values::<i8>().chunks(padded[1]).flat_map(|row| row[..columns].to_vec()).collect();
        Ok(Tensor::new(shape, kept))
    }

    pub fn encoding(&self, value: Declared, named: &HashMap<String, Bytes>) -> Result<Option<Encoding>> {
        let (dtype, is_narrow) = value.element()?;
        let Some(((kind, table), (min, max))) = value.quantization.zip(dtype.integer_range()) else { return Ok(None) };
        let scales = |field: usize, dtype: DType| {
            let stored = match table.scalar::<u32>(field)? {
                0 => Tensor::vector(table.scalars::<f32>(0)?).cast(dtype),
                index => self.data(index, named)?.vector(dtype)?,
            };
            Result::Ok(stored.values::<f64>().into_owned())
        };
        let (granularity, scales, zero_point) = match kind {
            PER_TENSOR => (Granularity::Tensor, vec![table.scalar::<f32>(0)?.into()], table.scalar(1)?),
            PER_CHANNEL => (Granularity::Axis(table.scalar::<i32>(1)?.try_into()?), scales(2, DType::F32)?, 0),
            PER_GROUP => {
                (Granularity::Blocks(vec![1, table.scalar::<i32>(2)?.try_into()?]), scales(4, DType::BF16)?, 0)
            }
            _ => unsupported!("its kind of quantization is not supported"),
        };
        require!(!scales.is_empty(), "it is damaged: a value has no scale");
        let (min, max) = if is_narrow { (-8, 7) } else { (min as i32, max as i32) };
        Ok(Some(Encoding { dtype, min, max, granularity, scales, zero_points: vec![zero_point], divides: false }))
    }
}
