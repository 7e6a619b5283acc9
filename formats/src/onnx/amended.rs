//! Writes a float ONNX file again with a recipe's transforms.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use driftscope_graph::Tensor;
use prost::Message;
use prost::bytes::Bytes as Shared;

use super::proto;
use super::qdq::reads;
use super::stored::Store;
use super::wire::{field, fields, initializer};
use crate::bytes::Bytes;
use crate::error::Result;
use crate::{Artifact, FormatError, write_atomically};

/// Some nodes read a new tensor in place of an operand. All names are the graph's own.
pub struct Rewiring<'a> {
    pub name: &'a str,
    pub operand: &'a str,
    pub readers: &'a [String],
    /// Whether the new tensor is the operand times `tensor`, and not `tensor` itself.
    pub is_product: bool,
    pub tensor: &'a Tensor,
}

struct Writer<'a> {
    artifact: &'a Artifact,
    rewirings: &'a [Rewiring<'a>],
    by_reader: HashMap<&'a str, Vec<usize>>,
    /// Each with its fields beyond the inputs and outputs.
    nodes: Vec<(proto::Node, Vec<u8>)>,
    stored: Vec<(String, Tensor)>,
    added: HashSet<usize>,
}

impl Writer<'_> {
    fn ours<'n>(&'n self, tensor: &'n str) -> &'n str {
        self.artifact.aliases.get(tensor).map_or(tensor, String::as_str)
    }

    fn add(&mut self, mut node: proto::Node, rest: Vec<u8>) {
        let own = node.outputs.first().and_then(|first| self.by_reader.get(self.ours(first)));
        for at in own.cloned().unwrap_or_default() {
            let Rewiring { name, operand, is_product, tensor, .. } = self.rewirings[at];
            let Some(old) = node.inputs.iter().find(|input| self.ours(input) == operand).cloned() else { continue };
            for input in node.inputs.iter_mut().filter(|input| **input == old) {
                *input = name.to_owned();
            }
            if !self.added.insert(at) {
                continue;
            }
            let stored = if is_product { format!("{name}_factors") } else { name.to_owned() };
            self.stored.push((stored.clone(), tensor.clone()));
            if is_product {
                let rest = proto::Node { name: name.to_owned(), op: "Mul".to_owned(), ..Default::default() };
                let ends =
                    proto::Node { inputs: vec![old, stored], outputs: vec![name.to_owned()], ..Default::default() };
                self.add(ends, rest.encode_to_vec());
            }
        }
        self.nodes.push((node, rest));
    }

    /// Of a whole norm it is an attribute, and of one that is spelled out an operand of the sum.
    fn set_epsilon(&mut self, node: &mut proto::Node, epsilon: f64) -> Vec<u8> {
        if node.op != "Add" {
            let own =
                proto::Attribute { name: "epsilon".to_owned(), float: epsilon as f32, kind: 1, ..Default::default() };
            return field(5, &own.encode_to_vec());
        }
        let (graph, name) = (&self.artifact.graph, format!("{}_epsilon", self.ours(&node.outputs[0])));
        let is_stated = |tensor: &str| {
            let found = graph.nodes().find(|(_, own)| own.name.as_deref() == Some(self.ours(tensor)));
            found.is_some_and(|(value, _)| graph[graph.skip_identities(value)].scalar().is_some())
        };
        let at = usize::from(is_stated(&node.inputs[1]));
        node.inputs[at].clone_from(&name);
        self.stored.push((name, Tensor::scalar(epsilon as f32)));
        Vec::new()
    }
}

fn amended(artifact: &Artifact, rewirings: &[Rewiring], epsilons: &BTreeMap<String, f64>) -> Result<Vec<u8>> {
    let bytes = Bytes::open(&artifact.path)?;
    require!(super::may_be(&bytes), "only an ONNX file can be written again; the Python package transforms a program");
    let model = proto::Model::decode(Shared::from_owner(bytes.clone()))?;
    let (source, outer) = (model.graph.unwrap_or_default(), fields(&bytes)?);
    require!(source.initializers.iter().all(|own| ![10, 16].contains(&own.element)), "export the model in float32");
    let inner = fields(outer.iter().rfind(|(number, ..)| *number == 7).map_or(&[][..], |(.., payload)| payload))?;
    let of_kind = |wanted: u32| inner.iter().filter(move |(number, ..)| *number == wanted);
    let mut by_reader = HashMap::<&str, Vec<usize>>::new();
    for (at, rewiring) in rewirings.iter().enumerate() {
        for reader in rewiring.readers.iter() {
            by_reader.entry(reader).or_default().push(at);
        }
    }
    let (nodes, stored, added) = Default::default();
    let mut writer = Writer { artifact, rewirings, by_reader, nodes, stored, added };
    let mut live: HashSet<String> = source.outputs.iter().map(|output| output.name.clone()).collect();
    for (node, (.., payload)) in source.nodes.iter().zip(of_kind(1)) {
        live.extend(reads(node).split_off(node.inputs.len()));
        let (mut node, mut rest) = (node.clone(), Vec::new());
        let epsilon = node.outputs.first().and_then(|first| epsilons.get(writer.ours(first)));
        for (number, whole, payload) in fields(payload)?.into_iter().filter(|(number, ..)| *number > 2) {
            if !(epsilon.is_some() && number == 5 && proto::Attribute::decode(payload)?.name == "epsilon") {
                rest.extend(whole);
            }
        }
        rest.extend(epsilon.map(|&own| writer.set_epsilon(&mut node, own)).unwrap_or_default());
        writer.add(proto::Node { inputs: node.inputs, outputs: node.outputs, ..Default::default() }, rest);
    }
    if let Some(at) = (0..rewirings.len()).find(|at| !writer.added.contains(at)) {
        let reader = &rewirings[at].readers[0];
        refuse!(
            "node `{reader}` is inside a function or a branch, and cannot be transformed; inline it with onnx.inliner"
        );
    }
    let mut nodes = Vec::new();
    for (node, rest) in writer.nodes.iter().rev() {
        if node.outputs.iter().any(|output| live.contains(output)) {
            live.extend(node.inputs.iter().cloned());
            nodes.push(field(1, &[&node.encode_to_vec()[..], rest].concat()));
        }
    }
    let (mut graph, store) = (Vec::from_iter(nodes.into_iter().rev().flatten()), Store::new(&bytes, &artifact.path));
    for (own, (_, whole, _)) in source.initializers.iter().zip(of_kind(5)).filter(|(own, _)| live.contains(&own.name)) {
        match own.external.is_empty() {
            true => graph.extend(*whole),
            false => writer.stored.push((own.name.clone(), store.tensor(own)?)),
        }
    }
    for (name, tensor) in writer.stored.iter().filter(|(name, _)| live.contains(name)) {
        graph.extend(field(5, &initializer(name, tensor, false)?.encode_to_vec()));
    }
    // Older files list their initializers among the inputs.
    let is_kept = |name: &String| live.contains(name) || source.initializers.iter().all(|own| own.name != *name);
    let inputs = source.inputs.iter().zip(of_kind(11)).filter(|(input, _)| is_kept(&input.name));
    graph.extend(inputs.flat_map(|(_, (_, whole, _))| *whole));
    graph.extend(inner.iter().filter(|(number, ..)| ![1, 5, 11].contains(number)).flat_map(|(_, whole, _)| *whole));
    require!(graph.len() < i32::MAX as usize, "the transformed model is over the 2 GB that one ONNX file holds");
    let others = outer.iter().filter(|(number, ..)| *number != 7).flat_map(|(_, whole, _)| *whole);
    Ok(others.copied().chain(field(7, &graph)).collect())
}

/// `epsilons` go by the names of their nodes.
pub fn write_amended(
    path: &Path,
    artifact: &Artifact,
    rewirings: &[Rewiring],
    epsilons: &BTreeMap<String, f64>,
) -> std::result::Result<(), FormatError> {
    let file = amended(artifact, rewirings, epsilons).map_err(|problem| problem.of(&artifact.path))?;
    write_atomically(path, |out| out.write_all(&file))
}
