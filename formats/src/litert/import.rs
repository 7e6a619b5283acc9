//! Walks a subgraph, adding each operator to ours. A node is named after its first result.
//!
//! An operator on codes becomes its float form between a dequantize and a quantize, which is what diagnosis reads. The
//! `litert` target makes LiteRT's own integer arithmetic of that again.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Builder, Class, DType, Encoding, Op, Origin, ValueId, is_among};

use super::call::Call;
use super::schema::{Model, Operator, Subgraph};
use super::{control, emitter};
use crate::contents::{Names, place};
use crate::error::Result;
use crate::fold::Folder;

const MAX_DEPTH: usize = 64;
const MAX_NODES: usize = 1 << 22;

/// These hand codes on as they are, whatever the encodings say.
const KEEPING_CODES: &str = "AVERAGE_POOL_2D BROADCAST_TO DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE EXPAND_DIMS GATHER GATHER_ND \
    MAXIMUM MAX_POOL_2D MINIMUM MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR \
    RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SELECT SELECT_V2 SLICE SPACE_TO_DEPTH SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE \
    TOPK_V2 TRANSPOSE UNPACK";
/// The others whose results on codes we have exactly.
const EXACT: &str = "ABS ADD BATCH_MATMUL CONCATENATION CONV_2D DENSIFY DEPTHWISE_CONV_2D DIV ELU EMBEDDING_LOOKUP EXP FILL \
    FULLY_CONNECTED GELU HARD_SWISH LEAKY_RELU LOG LOGISTIC MEAN MUL PRELU QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 \
    RSQRT SOFTMAX SQRT SQUARED_DIFFERENCE SUB SUM TANH TRANSPOSE_CONV";

/// A tensor as the file has it, and as reals.
#[derive(Clone, Copy)]
pub struct Held {
    pub own: ValueId,
    real: ValueId,
}

pub struct Scope<'m> {
    pub graph: &'m Subgraph<'m>,
    pub depth: usize,
    values: HashMap<usize, Held>,
    /// The variables that tensors stand for.
    pub handles: HashMap<usize, String>,
}

impl<'m> Scope<'m> {
    pub fn new(graph: &'m Subgraph<'m>, depth: usize) -> Self {
        Self { graph, depth, values: HashMap::new(), handles: HashMap::new() }
    }
}

/// From a name such as `net.Model/torch.nn.Conv2d_stem;1`, in which each part is a class and the attribute that holds it.
/// Operators that were fused leave a path each, and the deepest is the layer's.
fn module(name: &str) -> String {
    fn attributes(path: &str) -> Vec<&str> {
        path.split('/').skip(1).filter_map(|part| Some(part.rsplit_once('.')?.1.split_once('_')?.1)).collect()
    }
    name.rsplit(';').map(attributes).max_by_key(Vec::len).unwrap_or_default().join(".")
}

pub fn origin(model: &Model, graph: &Subgraph, operator: &Operator) -> Origin {
    let (op, name) = (model.name(operator), operator.outputs.first().map_or("", |&first| graph.tensors[first].name()));
    Origin {
        module: module(name),
        ..Origin::new(Class::LiteRt, if name.is_empty() { op } else { name }, format!("litert.{op}"))
    }
}

pub struct Importer<'m, 'f> {
    pub model: &'m Model<'m>,
    pub builder: Builder,
    pub folder: &'m mut Folder<'f>,
    /// Each one's first value and its latest.
    pub variables: BTreeMap<String, [ValueId; 2]>,
    pub names: Names,
}

impl<'m> Importer<'m, '_> {
    fn encoding(&self, scope: &Scope, index: usize) -> Result<Option<Arc<Encoding>>> {
        Ok(self.model.encoding(scope.graph, scope.graph.tensors[index])?.map(Arc::new))
    }

    /// Adds a named constant of its own origin.
    pub fn stored(&mut self, name: &str, kind: &str, op: Op) -> ValueId {
        let name = self.names.unique(if name.is_empty() { kind } else { name });
        let reader = std::mem::replace(&mut self.builder.origin, Arc::new(Origin::new(Class::Stored, &name, kind)));
        let value = self.builder.add(op, &[]);
        self.builder.name(value, name);
        self.builder.origin = reader;
        value
    }

    /// Makes `own` a tensor's value. They are its codes, if it has an encoding.
    pub fn bind(&mut self, scope: &mut Scope, index: usize, own: ValueId) -> Result<Held> {
        let mut real = own;
        if let Some(encoding) = self.encoding(scope, index)? {
            self.builder.node_mut(own).encoding = Some(encoding.clone());
            real = self.builder.add(Op::Dequantize(encoding), &[own]);
            self.builder.node_mut(real).origin = self.builder[own].origin.clone();
        }
        scope.values.insert(index, Held { own, real });
        Ok(Held { own, real })
    }

    pub fn held(&mut self, scope: &mut Scope, index: usize) -> Result<Held> {
        if let Some(&held) = scope.values.get(&index) {
            return Ok(held);
        }
        let tensor = scope.graph.tensors[index];
        let within = |problem: crate::error::Problem| problem.within(format_args!("tensor `{}`", tensor.name()));
        let Some(data) = self.model.constant(tensor).map_err(within)? else {
            refuse!("nothing makes tensor `{}`", tensor.name())
        };
        let kind = if data.len() == 1 { ConstantKind::Literal } else { ConstantKind::Stored };
        let value = self.stored(tensor.name(), "constant", Op::Constant(data, kind));
        self.bind(scope, index, value).map_err(within)
    }

    pub fn real(&mut self, scope: &mut Scope, index: usize) -> Result<ValueId> {
        Ok(self.held(scope, index)?.real)
    }

    /// Makes a tensor of a real result.
    fn finish(&mut self, scope: &mut Scope, index: usize, value: ValueId, name: Option<String>) -> Result<()> {
        let (tensor, encoding) = (scope.graph.tensors[index], self.encoding(scope, index)?);
        let (b, declared) = (&mut self.builder, tensor.dims()?);
        let value = b.cast(value, if encoding.is_some() { DType::F32 } else { tensor.dtype()? });
        let mut value = encoding.map_or(value, |own| b.add(Op::Quantize(own), &[value]));
        if let Some(name) = name {
            value = b.name(value, name);
            // A file may leave a shape out, or have one that no longer holds.
            if b[value].rank().is_none_or(|rank| rank == declared.len()) && b[value].shape().is_none() {
                let known = |(axis, size): (usize, Option<usize>)| b[value].size(axis).or(size);
                b.node_mut(value).dims = Some(declared.into_iter().enumerate().map(known).collect());
            }
        }
        self.bind(scope, index, value).map(drop)
    }

    /// The operands as reals, as this operator takes them.
    fn operands(
        &mut self,
        scope: &mut Scope,
        name: &str,
        operator: &Operator,
        out: Option<&Arc<Encoding>>,
    ) -> Result<Vec<Option<ValueId>>> {
        let keeps_codes =
            is_among(name, KEEPING_CODES) || (name == "CONCATENATION" && out.is_some_and(|own| own.dtype != DType::U8));
        let mut operands = Vec::new();
        for &index in &operator.inputs {
            let held = index.map(|index| self.held(scope, index)).transpose()?;
            operands.push(held.map(|Held { own, real }| match (&self.builder[own].encoding, out) {
                (written, Some(out))
                    if keeps_codes && written.as_ref() != Some(out) && self.builder[own].dtype == out.dtype =>
                {
                    self.builder.add(Op::Dequantize(out.clone()), &[own])
                }
                _ if name == "CAST" => own,
                _ => real,
            }));
        }
        Ok(operands)
    }

    fn operator(&mut self, scope: &mut Scope<'m>, operator: &'m Operator<'m>) -> Result<Vec<ValueId>> {
        let name = self.model.name(operator);
        if control::OPERATORS.contains(&name) {
            return self.control(scope, name, operator);
        }
        let (Some(emit), Some(&first)) = (emitter(name), operator.outputs.first()) else { refuse!("it has no result") };
        let (out, tensor) = (self.encoding(scope, first)?, scope.graph.tensors[first]);
        let is_known = is_among(name, KEEPING_CODES) || is_among(name, EXACT);
        supported!(
            out.is_none() || is_known,
            "it is supported in float only; leave this operator out of the quantization"
        );
        let call = Call {
            name,
            inputs: self.operands(scope, name, operator, out.as_ref())?,
            options: operator.options,
            results: operator.outputs.len(),
            dtype: if out.is_some() { DType::F32 } else { tensor.dtype()? },
            is_coded: out.is_some(),
            folder: RefCell::new(&mut *self.folder),
        };
        emit(&mut self.builder, &call)
    }

    pub fn run(&mut self, scope: &mut Scope<'m>, operators: &'m [Operator<'m>]) -> Result<()> {
        for operator in operators {
            require!(self.builder.graph().len() < MAX_NODES, "its subgraphs make over {MAX_NODES} nodes");
            let plain = origin(self.model, scope.graph, operator);
            let origin = Arc::new(Origin { name: self.names.unique(&plain.name), ..plain });
            self.builder.origin = origin.clone();
            let values = self.operator(scope, operator).map_err(|problem| problem.within(place(&origin)))?;
            self.builder.origin = origin.clone();
            for (position, (&index, value)) in operator.outputs.iter().zip(values).enumerate() {
                let name = if position == 0 {
                    origin.name.clone()
                } else {
                    self.names.unique(scope.graph.tensors[index].name())
                };
                self.finish(scope, index, value, Some(name)).map_err(|problem| problem.within(place(&origin)))?;
            }
        }
        Ok(())
    }

    /// Its results as reals, for these.
    pub fn subgraph(&mut self, index: usize, inputs: &[ValueId], depth: usize) -> Result<Vec<ValueId>> {
        require!(depth < MAX_DEPTH, "its subgraphs nest deeper than {MAX_DEPTH}");
        let mut scope = Scope::new(self.model.subgraph(index)?, depth + 1);
        let graph = scope.graph;
        require!(
            inputs.len() == graph.inputs.len(),
            "subgraph {index} takes {} inputs, not {}",
            graph.inputs.len(),
            inputs.len()
        );
        for (&index, &value) in graph.inputs.iter().zip(inputs) {
            self.finish(&mut scope, index, value, None)?;
        }
        self.run(&mut scope, &graph.operators)?;
        graph.outputs.iter().map(|&index| self.real(&mut scope, index)).collect()
    }
}
