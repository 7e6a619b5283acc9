//! The parts of a TOSA 1.0 FlatBuffer that are read.

use std::collections::HashMap;

use driftscope_graph::{DType, Tensor, element_count};

use crate::bytes::{Bytes, unpacked};
use crate::error::Result;
use crate::flatbuffer::Table;

/// In the order of their numbers, from 1.
const OPERATORS: &str = "ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D TRANSPOSE_CONV2D \
    CLAMP ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR BITWISE_XOR INTDIV LOGICAL_AND \
    LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT CEIL \
    CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE RECIPROCAL RSQRT SIN SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL \
    REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER \
    SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE VARIABLE_READ CONST_SHAPE";

const INT4: u32 = 2;
const INT48: u32 = 6;

pub struct Declared {
    element: u32,
    pub shape: Vec<usize>,
    data: Bytes,
    pub is_variable: bool,
}

impl Declared {
    /// int4 is held in int8, and int48 and shapes in int64.
    pub fn dtype(&self) -> Result<DType> {
        Ok(match self.element {
            1 => DType::Bool,
            INT4 | 3 => DType::I8,
            4 => DType::I16,
            5 => DType::I32,
            INT48 | 10 => DType::I64,
            7 => DType::F32,
            8 => DType::F16,
            9 => DType::BF16,
            other => unsupported!("element type {other} (an 8-bit float, or one of TOSA 1.1) is not supported"),
        })
    }

    pub fn has_data(&self) -> bool {
        !self.data.is_empty()
    }

    pub fn value(&self) -> Result<Tensor> {
        let (dtype, count) = (self.dtype()?, element_count(&self.shape)?);
        let int48 = |bytes: &[u8; 6]| {
            i64::from_le_bytes([0, 0, bytes[0], bytes[1], bytes[2], bytes[3], bytes[4], bytes[5]]) >> 16
        };
        let elements = match self.element {
            INT4 => unpacked(&self.data, 4, dtype, count),
            INT48 => Tensor::vector(self.data.as_chunks().0.iter().map(int48).collect()),
            _ => self.data.vector(dtype)?,
        };
        // Writers pad the data.
        Ok(elements
            .strided(&[count], &[1], 0)
            .map_err(|_| problem!("its data is too short for shape {:?}", self.shape))?
            .reshaped(&self.shape[..])?)
    }
}

pub struct Operator<'a> {
    pub name: &'static str,
    pub attributes: Option<Table<'a>>,
    pub inputs: Vec<&'a str>,
    pub outputs: Vec<&'a str>,
}

pub struct Block<'a> {
    pub version: [i32; 2],
    pub operators: Vec<Operator<'a>>,
    pub tensors: HashMap<&'a str, Declared>,
    pub inputs: Vec<&'a str>,
    pub outputs: Vec<&'a str>,
}

impl<'a> Block<'a> {
    /// The main block.
    pub fn read(bytes: &'a Bytes) -> Result<Self> {
        let root = Table::root(bytes)?;
        let version = root
            .table(0)?
            .map_or(Ok([-1; 2]), |version| Result::Ok([version.scalar_or(0, -1)?, version.scalar_or(1, -1)?]))?;
        require!(version[0] == 1, "it is TOSA {}.{}; lower the model again for TOSA 1.0", version[0], version[1]);
        let regions = root.tables(1)?;
        let main = regions.iter().find(|region| region.text(0).is_ok_and(|name| name == "main")).or(regions.first());
        let Some(&block) = main.map(|region| region.tables(1)).transpose()?.unwrap_or_default().first() else {
            refuse!("it has no block")
        };
        let data =
            |table: Table, field: usize| table.span(field, 1).and_then(|span| bytes.part(span.start, span.len()));
        let mut tensors = HashMap::new();
        for tensor in block.tables(2)? {
            let shape =
                tensor.scalars::<i32>(1)?.into_iter().map(|size| Ok(size.try_into()?)).collect::<Result<_>>()?;
            let data = match tensor.scalar::<u64>(8)? {
                0 => data(tensor, 3)?,
                size => bytes.part(tensor.scalar::<u64>(7)? as usize, size as usize)?,
            };
            tensors.insert(
                tensor.text(0)?,
                Declared { element: tensor.scalar(2)?, shape, data, is_variable: tensor.flag(4)? },
            );
        }
        for shape in block.tables(5)? {
            tensors.insert(
                shape.text(0)?,
                Declared {
                    element: 10,
                    shape: vec![shape.scalar::<u32>(1)? as usize],
                    data: data(shape, 2)?,
                    is_variable: false,
                },
            );
        }
        let names: Vec<&'static str> = OPERATORS.split_whitespace().collect();
        let operator = |table: Table<'a>| {
            let name = names
                .get((table.scalar::<u32>(0)? as usize).wrapping_sub(1))
                .copied()
                .unwrap_or("an operator newer than TOSA 1.0");
            Ok(Operator { name, attributes: table.table(2)?, inputs: table.texts(3)?, outputs: table.texts(4)? })
        };
        let operators = block.tables(1)?.into_iter().map(operator).collect::<Result<_>>()?;
        Ok(Self { version, operators, tensors, inputs: block.texts(3)?, outputs: block.texts(4)? })
    }

    pub fn declared(&self, name: &str) -> Result<&Declared> {
        self.tensors.get(name).ok_or_else(|| problem!("tensor `{name}` is not declared"))
    }
}
