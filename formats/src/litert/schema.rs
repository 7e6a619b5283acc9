//! The tables of a `.tflite` file, by the numbers of their fields.

use driftscope_graph::{DType, Dims, Encoding, Granularity, Tensor, element_count};

use super::sparse::densified;
use crate::bytes::{Bytes, unpacked};
use crate::error::Result;
use crate::flatbuffer::Table;

/// The built-in operators, from number 0 on.
const OPERATORS: &str = "ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE \
    EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D \
    LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1 \
    RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS \
    SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER \
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE \
    UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT \
    LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG \
    PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE \
    EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD \
    REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV \
    REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU \
    SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE \
    RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE \
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM \
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D \
    IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL CONV_3D_TRANSPOSE \
    VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS RANDOM_STANDARD_NORMAL BUCKETIZE \
    RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE RELU_0_TO_1 UNSORTED_SEGMENT_PROD \
    UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2 UNSORTED_SEGMENT_MIN SIGN BITCAST \
    BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD STABLEHLO_DIVIDE";
const CUSTOM: usize = 32;
const SCATTER: usize = 190;
const COMPOSITE: usize = 206;
const BLOCKWISE: u8 = 2;

pub struct Model<'a> {
    bytes: &'a Bytes,
    operators: Vec<String>,
    buffers: Vec<Table<'a>>,
    pub subgraphs: Vec<Subgraph<'a>>,
    pub signatures: Vec<Signature<'a>>,
}

pub struct Subgraph<'a> {
    pub tensors: Vec<Declared<'a>>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    pub operators: Vec<Operator<'a>>,
}

pub struct Operator<'a> {
    code: usize,
    /// An optional one may be left out.
    pub inputs: Vec<Option<usize>>,
    pub outputs: Vec<usize>,
    pub options: Option<Table<'a>>,
}

pub struct Signature<'a> {
    pub key: &'a str,
    pub subgraph: usize,
    /// For tensors of that subgraph.
    pub input_names: Vec<(usize, &'a str)>,
    pub output_names: Vec<(usize, &'a str)>,
}

#[derive(Clone, Copy)]
pub struct Declared<'a>(Table<'a>);

impl<'a> Declared<'a> {
    pub fn name(self) -> &'a str {
        self.0.text(3).unwrap_or_default()
    }

    pub fn shape(self) -> Result<Vec<usize>> {
        self.0.scalars::<i32>(0)?.into_iter().map(|size| Ok(size.try_into()?)).collect()
    }

    pub fn dims(self) -> Result<Dims> {
        let free = self.0.scalars::<i32>(7)?;
        Ok(self
            .shape()?
            .into_iter()
            .enumerate()
            .map(|(axis, size)| (free.get(axis) != Some(&-1)).then_some(size))
            .collect())
    }

    /// The type that holds its elements, and their width if that is less than a byte.
    fn element(self) -> Result<(DType, Option<u32>)> {
        Ok(match self.0.scalar::<u8>(1)? {
            0 => (DType::F32, None),
            1 => (DType::F16, None),
            2 => (DType::I32, None),
            3 => (DType::U8, None),
            4 => (DType::I64, None),
            6 => (DType::Bool, None),
            7 => (DType::I16, None),
            9 => (DType::I8, None),
            10 => (DType::F64, None),
            16 => (DType::U16, None),
            17 => (DType::I8, Some(4)),
            18 => (DType::BF16, None),
            19 => (DType::I8, Some(2)),
            20 => (DType::U8, Some(4)),
            code => unsupported!(
                "element type {code} (text, complex, a variant or a wide unsigned integer) is not supported"
            ),
        })
    }

    pub fn dtype(self) -> Result<DType> {
        Ok(self.element()?.0)
    }
}

fn indices(table: Table, field: usize, count: usize) -> Result<Vec<Option<usize>>> {
    let checked = |index: i32| {
        require!(index >= -1 && i64::from(index) < count as i64, "it is damaged: tensor {index} is missing");
        Ok(usize::try_from(index).ok())
    };
    table.scalars(field)?.into_iter().map(checked).collect()
}

impl<'a> Subgraph<'a> {
    fn read(table: Table<'a>) -> Result<Self> {
        let tensors = Vec::from_iter(table.tables(0)?.into_iter().map(Declared));
        let all = |table: Table, field: usize| {
            indices(table, field, tensors.len()).map(|own| Vec::from_iter(own.into_iter().flatten()))
        };
        let operator = |own: Table<'a>| {
            let (inputs, options) = (indices(own, 1, tensors.len())?, own.table(4)?.or(own.table(12)?));
            Ok(Operator { code: own.scalar::<u32>(0)? as usize, inputs, outputs: all(own, 2)?, options })
        };
        let operators = table.tables(3)?.into_iter().map(operator).collect::<Result<_>>()?;
        Ok(Self { inputs: all(table, 1)?, outputs: all(table, 2)?, operators, tensors })
    }
}

impl<'a> Model<'a> {
    pub fn read(bytes: &'a Bytes) -> Result<Self> {
        let root = Table::root(bytes)?;
        let operator = |own: Table| {
            Ok(match own.scalar::<i32>(3)?.max(own.scalar::<i8>(0)?.into()) as usize {
                CUSTOM => format!("custom {}", own.text(1)?),
                SCATTER => "STABLEHLO_SCATTER".to_owned(),
                COMPOSITE => "COMPOSITE".to_owned(),
                code => OPERATORS.split(' ').nth(code).map_or(format!("operator {code}"), str::to_owned),
            })
        };
        let signature = |own: Table<'a>| {
            let names = |field: usize| {
                own.tables(field)?
                    .into_iter()
                    .map(|entry| Ok((entry.scalar::<u32>(1)? as usize, entry.text(0)?)))
                    .collect::<Result<_>>()
            };
            Ok(Signature {
                key: own.text(2)?,
                subgraph: own.scalar::<u32>(4)? as usize,
                input_names: names(0)?,
                output_names: names(1)?,
            })
        };
        Ok(Self {
            bytes,
            operators: root.tables(1)?.into_iter().map(operator).collect::<Result<_>>()?,
            buffers: root.tables(4)?,
            subgraphs: root.tables(2)?.into_iter().map(Subgraph::read).collect::<Result<_>>()?,
            signatures: root.tables(7)?.into_iter().map(signature).collect::<Result<_>>()?,
        })
    }

    pub fn subgraph(&self, index: usize) -> Result<&Subgraph<'a>> {
        self.subgraphs.get(index).ok_or_else(|| problem!("it is damaged: subgraph {index} is missing"))
    }

    pub fn name(&self, operator: &Operator) -> &str {
        self.operators.get(operator.code).map_or("a damaged operator", String::as_str)
    }

    /// A model over 2 GB has its data after the FlatBuffer.
    fn data(&self, tensor: Declared) -> Result<Bytes> {
        supported!(tensor.0.scalar::<u32>(10)? == 0, "data in another file is not supported");
        let Some(buffer) = self.buffers.get(tensor.0.scalar::<u32>(2)? as usize) else { return self.bytes.part(0, 0) };
        match (buffer.scalar::<u64>(1)?, buffer.span(0, 1)?) {
            (0 | 1, inline) => self.bytes.part(inline.start, inline.len()),
            (offset, _) => self.bytes.part(offset as usize, buffer.scalar::<u64>(2)? as usize),
        }
    }

    /// Its value, unless it is computed.
    pub fn constant(&self, tensor: Declared) -> Result<Option<Tensor>> {
        let ((dtype, bits), shape, data) = (tensor.element()?, tensor.shape()?, self.data(tensor)?);
        let count = element_count(&shape)?;
        Ok(match (bits, tensor.0.table(6)?) {
            _ if data.is_empty() && count > 0 => None,
            (_, Some(sparsity)) => Some(densified(sparsity, &data.vector(dtype)?, shape)?),
            (Some(bits), _) => Some(unpacked(&data, bits, dtype, count).reshaped(shape)?),
            _ => Some(data.part(0, count * dtype.size())?.tensor(dtype, shape)?),
        })
    }

    pub fn encoding(&self, graph: &Subgraph, tensor: Declared) -> Result<Option<Encoding>> {
        let ((dtype, bits), rank) = (tensor.element()?, tensor.shape()?.len());
        let Some((table, (min, max))) = tensor.0.table(4)?.zip(dtype.integer_range()) else { return Ok(None) };
        let (granularity, scales, zero_points) = match table.scalar::<u8>(4)? {
            0 => {
                let axis = if rank == 1 { 0 } else { table.scalar::<i32>(6)?.try_into()? };
                (
                    Granularity::Axis(axis),
                    Tensor::vector(table.scalars::<f32>(2)?),
                    Tensor::vector(table.scalars::<i64>(3)?),
                )
            }
            BLOCKWISE => {
                let blocks = table.union(4)?.1;
                let stored = |field: usize| {
                    let own = graph.tensors.get(blocks.scalar::<i32>(field)? as usize);
                    Result::Ok(
                        own.map(|&own| self.constant(own))
                            .transpose()?
                            .flatten()
                            .unwrap_or(Tensor::vector(Vec::<f32>::new())),
                    )
                };
                let block = [vec![1; rank.saturating_sub(1)], vec![blocks.scalar::<i32>(2)?.try_into()?]].concat();
                (Granularity::Blocks(block), stored(0)?, stored(1)?)
            }
            _ => unsupported!("its kind of quantization is not supported"),
        };
        let (scales, zero_points) = (scales.values::<f64>().into_owned(), zero_points.values::<i32>().into_owned());
        if scales.iter().all(|&scale| scale == 0.0) {
            return Ok(None);
        }
        require!([0, 1, scales.len()].contains(&zero_points.len()), "its scales and zero points do not agree");
        let dropped = bits.map_or(0, |bits| 8 - bits);
        Ok(Some(Encoding {
            dtype,
            min: (min >> dropped).max(i32::MIN.into()) as i32,
            max: (max >> dropped).min(i32::MAX.into()) as i32,
            granularity: if scales.len() == 1 { Granularity::Tensor } else { granularity },
            scales,
            zero_points: if zero_points.is_empty() { vec![0] } else { zero_points },
            divides: true,
        }))
    }
}
