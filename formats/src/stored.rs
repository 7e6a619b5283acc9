//! Our own format: a graph as JSON, with its constants in a safetensors file of the same stem.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Builder, Class, DType, Dims, Encoding, Graph, Op, Origin, Tensor, ValueId, element_count};
use serde::{Deserialize, Serialize};

use crate::bytes::Bytes;
use crate::contents::{Contents, Imported, Port};
use crate::error::{FormatError, Result};
use crate::output::write_atomically;
use crate::tensors::{self, write_safetensors};

const FORMAT: &str = "driftscope-graph";
const VERSION: u32 = 1;
const MAX_RANK: usize = 32;

#[derive(Deserialize)]
struct Heading {
    format: String,
    version: u32,
}

#[derive(Deserialize)]
struct File {
    /// Each a name and a node's position.
    outputs: Vec<(String, usize)>,
    nodes: Vec<StoredNode>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum StoredOp {
    /// The tensor whose key is the node's position.
    Constant(ConstantKind),
    #[serde(untagged)]
    Computed(Op),
}

#[derive(Serialize, Deserialize)]
struct StoredNode {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    name: Option<Arc<str>>,
    op: StoredOp,
    /// Positions of earlier nodes.
    inputs: Vec<usize>,
    dtype: DType,
    dims: Option<Dims>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    encoding: Option<Arc<Encoding>>,
    origin: Arc<Origin>,
}

/// Writes a graph that has no state, a node to a line.
pub fn write_graph(graph: &Graph, path: &Path) -> std::result::Result<(), FormatError> {
    let constants =
        graph.nodes().filter_map(|(value, node)| Some((value.index().to_string(), node.constant()?.clone())));
    write_safetensors(&path.with_extension("safetensors"), constants.collect())?;
    let outputs: Vec<_> = graph.outputs.iter().map(|output| (&output.name, output.value.index())).collect();
    write_atomically(path, |out: &mut dyn Write| {
        write!(
            out,
            "{{\"format\": \"{FORMAT}\", \"version\": {VERSION}, \"outputs\": {}, \"nodes\": [",
            serde_json::json!(outputs)
        )?;
        for (value, node) in graph.nodes() {
            let stored = StoredNode {
                name: node.name.clone(),
                op: if let Op::Constant(_, kind) = node.op {
                    StoredOp::Constant(kind)
                } else {
                    StoredOp::Computed(node.op.clone())
                },
                inputs: node.inputs.iter().map(|input| input.index()).collect(),
                dtype: node.dtype,
                dims: node.dims.clone(),
                encoding: node.encoding.clone(),
                origin: node.origin.clone(),
            };
            write!(out, "{}\n{}", if value.index() > 0 { "," } else { "" }, serde_json::to_string(&stored)?)?;
        }
        writeln!(out, "\n]}}")
    })
}

fn json(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

pub fn may_be(bytes: &[u8]) -> bool {
    json(bytes).trim_ascii_start().starts_with(b"{")
}

/// The format stores only the operator's name.
fn class(op: &str) -> Class {
    match op.split_once('.') {
        Some(("onnx", _)) => Class::Onnx,
        Some(("tosa", _)) => Class::Tosa,
        Some(("litert", _)) => Class::LiteRt,
        Some(("xnnpack", _)) => Class::Xnnpack,
        Some(_) => Class::Torch,
        None if op == "input" => Class::Input,
        None if op == "parameter" => Class::Parameter,
        None => Class::Stored,
    }
}

fn check(node: &StoredNode, op: &Op) -> Result<()> {
    require!(op.operand_counts().contains(&node.inputs.len()), "it cannot have {} operands", node.inputs.len());
    let sizes: Vec<usize> = node.dims.iter().flatten().flatten().copied().collect();
    require!(element_count(&sizes).is_ok() && sizes.len() <= MAX_RANK, "its shape is too large");
    let own = if let Op::Quantize(encoding) | Op::Dequantize(encoding) = op { Some(encoding) } else { None };
    for encoding in own.into_iter().chain(&node.encoding) {
        require!(!encoding.scales.is_empty() && encoding.min < encoding.max, "its encoding has no scale or no codes");
    }
    let is_axis = |axis: usize| axis < MAX_RANK;
    require!(
        match op {
            Op::Gather { axis } | Op::Scatter { axis, .. } => is_axis(*axis),
            Op::Rescale(rescale) => !rescale.factors.is_empty() && is_axis(rescale.axis_from_end),
            Op::IntProduct(product) => (1..=64).contains(&product.accumulator_bits),
            _ => true,
        },
        "one of its attributes is out of range"
    );
    Ok(())
}

pub fn read(bytes: &Bytes, path: &Path, contents: &mut Contents) -> Result<Imported> {
    let heading = serde_json::from_slice::<Heading>(json(bytes)).ok().filter(|heading| heading.format == FORMAT);
    let Some(Heading { version, .. }) = heading else {
        refuse!("expected a model, but this JSON is not a whole graph from `bisect --repro`")
    };
    require!(version == VERSION, "this is a graph of version {version}, and this driftscope reads version {VERSION}");
    let (file, beside): (File, _) = (serde_json::from_slice(json(bytes))?, path.with_extension("safetensors"));
    let constants = Bytes::open(&beside)
        .and_then(|bytes| tensors::read(&bytes, &|_| true))
        .map_err(|problem| problem.within(beside.display()))?;
    let constants: HashMap<Option<String>, Tensor> = constants.into_iter().collect();
    let (mut b, mut values) = (Builder::default(), Vec::<ValueId>::new());
    for (position, node) in file.nodes.into_iter().enumerate() {
        if b.origin != node.origin {
            b.origin = Arc::new(Origin { class: class(&node.origin.op), ..(*node.origin).clone() });
        }
        let mut add = || {
            let op = match (&node.op, constants.get(&Some(position.to_string()))) {
                (StoredOp::Computed(op), _) => op.clone(),
                (StoredOp::Constant(kind), Some(tensor)) => Op::Constant(tensor.clone(), *kind),
                _ => refuse!("{} lacks its tensor", beside.display()),
            };
            check(&node, &op)?;
            let Some(inputs) = node.inputs.iter().map(|&input| values.get(input).copied()).collect::<Option<Vec<_>>>()
            else {
                refuse!("it reads a node that does not come before it")
            };
            Ok(if let Op::Input = op {
                b.input(&node.origin.name, node.dtype, None, Vec::new())
            } else {
                b.add(op, &inputs)
            })
        };
        let value =
            add().map_err(|problem| problem.within(format_args!("node {position} (`{}`)", node.origin.name)))?;
        let own = b.node_mut(value);
        own.dims = own.dims.take().filter(|_| own.inputs.is_empty()).or(node.dims);
        (own.name, own.encoding) = (node.name, node.encoding);
        values.push(value);
    }
    for (name, position) in file.outputs {
        b.output(&name, *values.get(position).ok_or_else(|| problem!("nothing makes output `{name}`"))?);
    }
    let graph = b.finish();
    let port = |name: &String, value: ValueId| Port::new(name, Some(graph[value].dtype), graph[value].dims.clone());
    for (_, node) in graph.nodes().filter(|(_, node)| node.name.is_some()) {
        contents.count(&node.origin.op);
    }
    contents.format = format!("driftscope graph, version {VERSION}");
    contents.inputs = graph.inputs.iter().map(|input| port(&input.name, input.value)).collect();
    contents.outputs = graph.outputs.iter().map(|output| port(&output.name, output.value)).collect();
    require!(!graph.outputs.is_empty(), "it has no output");
    Ok(Imported { beside: vec![beside], ..Imported::new(graph) })
}
