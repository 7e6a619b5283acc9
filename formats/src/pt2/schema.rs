//! The parts of a `.pt2` file's JSON that are read.

use std::collections::HashMap;

use driftscope_graph::{DType, Dims};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::error::Result;

#[derive(Deserialize)]
pub struct Program {
    pub graph_module: Module,
    #[serde(default)]
    pub range_constraints: HashMap<String, Bounds>,
}

#[derive(Deserialize)]
pub struct Bounds {
    pub min_val: Option<i64>,
    pub max_val: Option<i64>,
}

#[derive(Deserialize)]
pub struct Module {
    pub graph: Graph,
    pub signature: Signature,
}

#[derive(Deserialize)]
pub struct Signature {
    pub input_specs: Vec<HashMap<String, Spec>>,
    pub output_specs: Vec<HashMap<String, Spec>>,
}

/// What an input or output is, keyed by its kind.
#[derive(Deserialize)]
pub struct Spec {
    #[serde(
        alias = "parameter_name",
        alias = "buffer_name",
        alias = "tensor_constant_name",
        alias = "user_input_name"
    )]
    pub target: Option<String>,
}

#[derive(Deserialize)]
pub struct Graph {
    pub inputs: Vec<Argument>,
    pub outputs: Vec<Argument>,
    pub nodes: Vec<Node>,
    pub tensor_values: HashMap<String, TensorMeta>,
}

#[derive(Deserialize)]
pub struct Node {
    pub target: String,
    pub inputs: Vec<NamedArgument>,
    pub outputs: Vec<Argument>,
    #[serde(default)]
    pub metadata: Metadata,
    pub name: Option<String>,
}

#[derive(Default, Deserialize)]
pub struct Metadata {
    pub stack_trace: Option<String>,
    pub nn_module_stack: Option<String>,
    pub from_node: Option<String>,
    pub debug_handle: Option<String>,
}

#[derive(Deserialize)]
pub struct NamedArgument {
    pub name: String,
    pub arg: Argument,
}

#[derive(Deserialize)]
pub struct Named {
    pub name: String,
}

#[derive(Deserialize)]
pub struct Subgraph {
    pub graph: Graph,
}

/// Infinities and NaN are written as strings.
#[derive(Deserialize)]
#[serde(untagged)]
pub enum Float {
    Number(f64),
    Text(String),
}

impl Float {
    pub fn value(&self) -> Result<f64> {
        match self {
            Self::Number(value) => Ok(*value),
            Self::Text(text) => Ok(text.parse()?),
        }
    }
}

/// Also stands for the file's narrower unions, whose variants have the same names.
#[derive(Deserialize)]
pub enum Argument {
    #[serde(rename = "as_none")]
    None(IgnoredAny),
    #[serde(rename = "as_tensor")]
    Tensor(Named),
    #[serde(rename = "as_tensors")]
    Tensors(Vec<Named>),
    #[serde(rename = "as_int")]
    Int(i64),
    #[serde(rename = "as_ints")]
    Ints(Vec<i64>),
    #[serde(rename = "as_float")]
    Float(Float),
    #[serde(rename = "as_floats")]
    Floats(Vec<Float>),
    #[serde(rename = "as_bool")]
    Bool(bool),
    #[serde(rename = "as_bools")]
    Bools(Vec<bool>),
    #[serde(rename = "as_string", alias = "as_operator")]
    Text(String),
    #[serde(rename = "as_scalar_type")]
    ScalarType(u32),
    /// A number that is computed in the run.
    #[serde(rename = "as_name")]
    Symbol(String),
    #[serde(rename = "as_sym_int", alias = "as_optional_tensor")]
    Wrapped(Box<Argument>),
    #[serde(rename = "as_sym_float")]
    SymFloat(Box<Argument>),
    #[serde(rename = "as_sym_bool")]
    SymBool(Box<Argument>),
    #[serde(rename = "as_sym_ints", alias = "as_sym_floats", alias = "as_sym_bools", alias = "as_optional_tensors")]
    List(Vec<Argument>),
    #[serde(rename = "as_graph")]
    Graph(Box<Subgraph>),
    /// Where and how a tensor is stored, which changes no value.
    #[serde(rename = "as_device", alias = "as_layout", alias = "as_memory_format")]
    Placement(IgnoredAny),
    #[serde(rename = "as_custom_obj", alias = "as_strings", alias = "as_complex", alias = "as_nested_tensors")]
    #[serde(alias = "as_int_lists", alias = "as_float_lists", alias = "as_string_to_argument")]
    Unsupported(IgnoredAny),
}

#[derive(Deserialize)]
pub enum SymbolicSize {
    #[serde(rename = "as_int")]
    Known(i64),
    #[serde(rename = "as_expr")]
    Expression { expr_str: String, hint: Option<serde_json::Value> },
}

impl SymbolicSize {
    pub fn known(&self) -> Option<usize> {
        if let Self::Known(size) = self { (*size).try_into().ok() } else { None }
    }

    /// Its value in the export.
    pub fn hinted(&self) -> Option<usize> {
        let Self::Expression { hint, .. } = self else { return self.known() };
        hint.as_ref()?["as_int"].as_u64()?.try_into().ok()
    }

    /// The symbol's name, if this is just a symbol: `Symbol('s0', integer=True)`.
    pub fn symbol(&self) -> Option<&str> {
        let Self::Expression { expr_str, .. } = self else { return None };
        expr_str.strip_prefix("Symbol('")?.split('\'').next()
    }
}

#[derive(Deserialize)]
pub struct TensorMeta {
    pub dtype: u32,
    pub sizes: Vec<SymbolicSize>,
    pub strides: Vec<SymbolicSize>,
    pub storage_offset: SymbolicSize,
}

impl TensorMeta {
    pub fn is_complex(&self) -> bool {
        (9..=11).contains(&self.dtype)
    }

    pub fn dims(&self) -> Dims {
        self.sizes.iter().map(SymbolicSize::known).collect()
    }

    /// Where sizes are symbolic, true unless the known ones say otherwise.
    pub fn is_contiguous(&self) -> bool {
        let mut dense = Some(1usize);
        self.sizes.iter().zip(&self.strides).rev().all(|(size, stride)| {
            let agrees = size.known() == Some(1) || stride.known() == dense;
            dense = dense.zip(size.known()).map(|(dense, size)| dense.saturating_mul(size));
            agrees
        })
    }
}

/// A complex type gives the type of its parts.
pub fn dtype(code: u32) -> Result<DType> {
    Ok(match code {
        1 => DType::U8,
        2 => DType::I8,
        3 => DType::I16,
        4 => DType::I32,
        5 => DType::I64,
        6 | 9 => DType::F16,
        7 | 10 => DType::F32,
        8 | 11 => DType::F64,
        12 => DType::Bool,
        13 => DType::BF16,
        28 => DType::U16,
        _ => unsupported!("element type {code} (an 8-bit float or a wide unsigned integer) is not supported"),
    })
}

#[derive(Deserialize)]
pub struct Payloads {
    pub config: HashMap<String, Payload>,
}

#[derive(Deserialize)]
pub struct Payload {
    pub path_name: String,
    pub use_pickle: bool,
    pub tensor_meta: Option<TensorMeta>,
}
