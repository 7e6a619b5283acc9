//! Writes an ONNX file again with quantize and dequantize pairs. All its other fields are copied as they lie.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use driftscope_graph::{DType, Encoding, Granularity, Tensor};
use prost::Message;
use prost::bytes::Bytes as Shared;

use super::proto;
use super::stored::Store;
use super::wire::{field, fields, initializer};
use crate::bytes::Bytes;
use crate::encodings::{Assigned, Use};
use crate::error::Result;
use crate::{Artifact, FormatError, write_atomically};

/// The first with 16-bit, 4-bit and block quantization.
const WIDE_OPSET: i64 = 21;
const MICROSOFT: &str = "com.microsoft";

struct Writer<'a> {
    assigned: &'a Assigned,
    opset: i64,
    /// Each with its fields beyond the inputs and outputs.
    nodes: Vec<(proto::Node, Vec<u8>)>,
    initializers: Vec<proto::Tensor>,
    /// By tensor and quantize node.
    restored: HashMap<(String, usize, bool), String>,
    /// By the result of each `Transpose`: its operand.
    transposed: HashMap<String, String>,
    /// Of the initializers.
    shapes: HashMap<String, Vec<usize>>,
}

impl Writer<'_> {
    fn add(&mut self, op: &str, [from, to]: [&str; 2], stem: &str, encoding: &Encoding, attributes: &[(&str, usize)]) {
        let attribute = |&(name, value): &(&str, usize)| proto::Attribute {
            name: name.to_owned(),
            int: value as i64,
            kind: 2,
            ..Default::default()
        };
        let node = proto::Node {
            inputs: vec![from.to_owned(), format!("{stem}/scale"), format!("{stem}/zero_point")],
            outputs: vec![to.to_owned()],
            name: format!("{stem}/{op}"),
            op: op.to_owned(),
            domain: if encoding.dtype.size() == 2 && self.opset < WIDE_OPSET {
                MICROSOFT.to_owned()
            } else {
                String::new()
            },
            attributes: attributes.iter().map(attribute).collect(),
            ..Default::default()
        };
        self.nodes.push((node, Vec::new()));
    }

    fn parameters(&mut self, stem: &str, scales: &Tensor, zero_points: &Tensor, is_4_bit: bool) -> Result<()> {
        self.initializers.push(initializer(&format!("{stem}/scale"), &scales.cast(DType::F32), false)?);
        self.initializers.push(initializer(&format!("{stem}/zero_point"), zero_points, is_4_bit)?);
        Ok(())
    }

    fn pair(&mut self, from: &str, to: &str, stem: &str, encoding: &Encoding) -> Result<()> {
        self.parameters(
            stem,
            &Tensor::scalar(encoding.scale()),
            &Tensor::scalar(encoding.zero_point(0)).cast(encoding.dtype),
            false,
        )?;
        let codes = format!("{stem}/codes");
        self.add("QuantizeLinear", [from, &codes], stem, encoding, &[]);
        self.add("DequantizeLinear", [&codes, to], stem, encoding, &[]);
        Ok(())
    }

    /// A stored tensor's codes, and what restores them as `to`.
    fn stored(&mut self, own: &Use, tensor: &str, to: &str) -> Result<()> {
        let (encoding, mut codes) = (&own.encoding, self.assigned.program.fixed_value(own.codes)?);
        if let Some(shape) = self.shapes.get(tensor).filter(|shape| shape.len() != codes.rank()) {
            codes = codes.reshaped(shape.clone())?;
        }
        let (mut scales, turned) =
            (encoding.scales.clone(), |axis: usize| if own.is_transposed { 1 - axis } else { axis });
        let (shape, attributes) = match &encoding.granularity {
            Granularity::Tensor => (Vec::new(), Vec::new()),
            &Granularity::Axis(axis) => (vec![scales.len()], vec![("axis", turned(axis))]),
            Granularity::Blocks(block) => {
                require!(
                    self.opset >= WIDE_OPSET,
                    "weights in blocks need opset {WIDE_OPSET}; export the model with that opset"
                );
                let (multiples, units) = encoding.deployed_blocks(codes.shape()[0]);
                scales =
                    (0..scales.len()).map(|at| multiples[at] * units[at * units.len() / multiples.len()]).collect();
                (
                    codes.shape().iter().zip(block).map(|(size, block)| size.div_ceil(*block)).collect(),
                    vec![("axis", turned(1)), ("block_size", block[1])],
                )
            }
        };
        let zero_points = Tensor::new(&shape[..], (0..scales.len()).map(|group| encoding.zero_point(group)).collect())
            .cast(encoding.dtype);
        let as_it_lies = |tensor: Tensor| {
            if own.is_transposed && tensor.rank() == 2 { tensor.permuted(&[1, 0]) } else { Ok(tensor) }
        };
        let (is_4_bit, name) =
            (encoding.bits() <= 4 && encoding.dtype == DType::I8 && self.opset >= WIDE_OPSET, format!("{to}/codes"));
        self.parameters(to, &as_it_lies(Tensor::new(shape, scales))?, &as_it_lies(zero_points)?, is_4_bit)?;
        self.initializers.push(initializer(&name, &as_it_lies(codes)?, is_4_bit)?);
        self.add("DequantizeLinear", [&name, to], to, encoding, &attributes);
        Ok(())
    }

    fn node(&mut self, mut node: proto::Node, rest: Vec<u8>, artifact: &Artifact) -> Result<()> {
        let (assigned, ours) =
            (self.assigned, |tensor: &String| artifact.aliases.get(tensor).cloned().unwrap_or_default());
        let reader = node.outputs.first().map(ours).unwrap_or_default();
        for tensor in &mut node.inputs {
            let use_of = |tensor: &String| assigned.uses.get(&(reader.clone(), ours(tensor))).cloned();
            // A `MatMul` on a stored matrix's transpose, as a head that is tied to the embedding, reads the matrix itself.
            let of_transposed = || {
                let own = use_of(self.transposed.get(tensor)?).filter(|own| own.is_stored)?;
                Some(Use { is_transposed: !own.is_transposed, ..own })
            };
            let Some(own) = &use_of(tensor).or_else(of_transposed) else { continue };
            let is_input = artifact.graph.inputs.iter().any(|input| input.name == *tensor);
            if !is_input && assigned.activations.get(&ours(tensor)) == Some(&own.encoding) {
                continue;
            }
            let (key, fresh) = (
                (tensor.clone(), own.codes.index(), own.is_transposed),
                format!("{tensor}/read_{}", self.restored.len()),
            );
            if !self.restored.contains_key(&key) {
                if own.is_stored {
                    self.stored(own, tensor, &fresh)?
                } else {
                    self.pair(tensor, &fresh, &fresh, &own.encoding)?
                }
            }
            *tensor = self.restored.entry(key).or_insert(fresh).clone();
        }
        let quantized = |tensor: &mut String| {
            let encoding = assigned.activations.get(&ours(tensor))?;
            Some((std::mem::replace(tensor, format!("{tensor}/float")), encoding))
        };
        let results: Vec<_> = node.outputs.iter_mut().filter_map(quantized).collect();
        self.nodes.push((proto::Node { inputs: node.inputs, outputs: node.outputs, ..Default::default() }, rest));
        results
            .into_iter()
            .try_for_each(|(tensor, encoding)| self.pair(&format!("{tensor}/float"), &tensor, &tensor, encoding))
    }
}

/// The tensors that a node reads, from inside its branches too.
pub(super) fn reads(node: &proto::Node) -> Vec<String> {
    let inner = node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref());
    let of_graph = |graph: &proto::Graph| {
        graph
            .nodes
            .iter()
            .flat_map(reads)
            .chain(graph.outputs.iter().map(|output| output.name.clone()))
            .collect::<Vec<_>>()
    };
    node.inputs.iter().cloned().chain(inner.flat_map(of_graph)).collect()
}

fn with_pairs(artifact: &Artifact, assigned: &Assigned) -> Result<Vec<u8>> {
    let bytes = Bytes::open(&artifact.path)?;
    require!(super::may_be(&bytes), "only an ONNX file can be written as QDQ ONNX; export the model to ONNX first");
    let model = proto::Model::decode(Shared::from_owner(bytes.clone()))?;
    let (source, opset) = (
        model.graph.unwrap_or_default(),
        model.opsets.iter().find(|own| ["", "ai.onnx"].contains(&&*own.domain)).map_or(0, |own| own.version),
    );
    require!(opset >= 13, "QDQ needs opset 13 or later, and this file has {opset}");
    require!(
        model.functions.is_empty(),
        "its local functions cannot be quantized in place; inline them with onnx.inliner first"
    );
    require!(
        source.inputs.iter().all(|input| super::tensor_type(input).is_none_or(|kind| kind.element != 10)),
        "export the model in float32"
    );
    if let Some(layer) = assigned.folded.first() {
        refuse!(
            "the target folds a batch norm into node `{layer}`; fold it in the file first, as PyTorch's exporter does"
        );
    }
    let outer = fields(&bytes)?;
    let inner = fields(outer.iter().rfind(|(number, ..)| *number == 7).map_or(&[][..], |(.., payload)| payload))?;
    let of_kind = |wanted: u32| inner.iter().filter(move |(number, ..)| *number == wanted);
    let transposes = source.nodes.iter().filter(|node| node.op == "Transpose");
    let transposed =
        transposes.filter_map(|node| node.outputs.first().cloned().zip(node.inputs.first().cloned())).collect();
    let shape = |stored: &proto::Tensor| stored.shape.iter().map(|&size| size as usize).collect();
    let shapes = source.initializers.iter().map(|stored| (stored.name.clone(), shape(stored))).collect();
    let (nodes, initializers, restored) = Default::default();
    let mut writer = Writer { assigned, opset, nodes, initializers, restored, transposed, shapes };
    let mut live: HashSet<String> = source.outputs.iter().map(|output| output.name.clone()).collect();
    for (node, (.., payload)) in source.nodes.iter().zip(of_kind(1)) {
        live.extend(reads(node).split_off(node.inputs.len()));
        let rest = fields(payload)?
            .into_iter()
            .filter(|(number, ..)| *number > 2)
            .flat_map(|(_, whole, _)| whole)
            .copied()
            .collect();
        writer.node(node.clone(), rest, artifact)?;
    }
    let mut nodes = Vec::new();
    for (node, rest) in writer.nodes.iter().rev() {
        if node.outputs.iter().any(|output| live.contains(output)) {
            live.extend(node.inputs.iter().filter(|input| !input.is_empty()).cloned());
            nodes.push(field(1, &[&node.encode_to_vec()[..], rest].concat()));
        }
    }
    let (mut graph, store) =
        (nodes.into_iter().rev().flatten().collect::<Vec<u8>>(), Store::new(&bytes, &artifact.path));
    for (stored, (_, whole, _)) in
        source.initializers.iter().zip(of_kind(5)).filter(|(stored, _)| live.contains(&stored.name))
    {
        match stored.external.is_empty() {
            true => graph.extend(*whole),
            false => writer.initializers.push(initializer(&stored.name, &store.tensor(stored)?, false)?),
        }
    }
    graph.extend(
        writer
            .initializers
            .iter()
            .filter(|own| live.contains(&own.name))
            .flat_map(|own| field(5, &own.encode_to_vec())),
    );
    // Older files list their initializers among the inputs.
    let is_kept = |input: &proto::Value| {
        live.contains(&input.name) || artifact.graph.inputs.iter().any(|own| own.name == input.name)
    };
    graph.extend(
        source.inputs.iter().zip(of_kind(11)).filter(|(input, _)| is_kept(input)).flat_map(|(_, (_, whole, _))| *whole),
    );
    graph.extend(inner.iter().filter(|(number, ..)| ![1, 5, 11].contains(number)).flat_map(|(_, whole, _)| *whole));
    require!(
        graph.len() < i32::MAX as usize,
        "the quantized model is over the 2 GB that one ONNX file holds; use --overrides"
    );
    let mut file: Vec<u8> =
        outer.iter().filter(|(number, ..)| *number != 7).flat_map(|(_, whole, _)| *whole).copied().collect();
    if writer.nodes.iter().any(|(node, _)| node.domain == MICROSOFT)
        && model.opsets.iter().all(|own| own.domain != MICROSOFT)
    {
        file.extend(field(8, &proto::Opset { domain: MICROSOFT.to_owned(), version: 1 }.encode_to_vec()));
    }
    Ok([file, field(7, &graph)].concat())
}

pub fn write_qdq(path: &Path, artifact: &Artifact, assigned: &Assigned) -> std::result::Result<(), FormatError> {
    let file = with_pairs(artifact, assigned).map_err(|problem| problem.of(&artifact.path))?;
    write_atomically(path, |out| out.write_all(&file))
}
