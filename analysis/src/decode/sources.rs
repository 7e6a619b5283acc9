//! What a graph is fed besides tokens and its own state: embeddings, and what an encoder or the user gave.

use driftscope_graph::{DType, Graph, Node, Tensor};
use driftscope_reference::Program;

use super::Model;
use super::sites::{joined, picked};
use crate::{AnalysisError, Result};

pub type Named = (String, Tensor);

#[derive(Default)]
pub struct Sources {
    pub given: Vec<Named>,
    /// An encoder's own inputs, which a reference with the encoder inside it takes too.
    pub encoded: Vec<Named>,
    embedding: Option<(String, Program)>,
}

/// What is left of a cache's name without the words that tell its input from its output.
pub fn stem(name: &str) -> String {
    const SIDES: [&str; 12] =
        ["past", "present", "cache", "new", "in", "out", "input", "output", "updated", "next", "old", "slice"];
    let name = name.to_lowercase().replace("past_key_values", "");
    name.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !SIDES.contains(word)).collect()
}

pub fn fits(node: &Node, tensor: &Tensor) -> bool {
    let has_sizes = |dims: &Vec<Option<usize>>| {
        dims.len() == tensor.rank()
            && dims.iter().zip(tensor.shape()).all(|(own, size)| own.is_none_or(|own| own == *size))
    };
    node.dims.as_ref().is_none_or(has_sizes) && (node.dtype.is_float() || !tensor.dtype().is_float())
}

impl Sources {
    /// `inputs` are the encoder's, in its order, if there is one.
    pub fn new(encoder: Option<Model>, embedding: Option<Model>, inputs: &[Named]) -> Result<Self> {
        let embedding = embedding.map(|own| (own.label.to_owned(), Program::new(own.graph.clone())));
        let Some(Model { graph, .. }) = encoder else {
            return Ok(Self { given: inputs.to_vec(), encoded: Vec::new(), embedding });
        };
        let outputs = Program::new(graph.clone()).run(&Vec::from_iter(inputs.iter().map(|own| own.1.clone())))?;
        let given = graph.outputs.iter().map(|own| own.name.clone()).zip(outputs).collect();
        Ok(Self { given, encoded: inputs.to_vec(), embedding })
    }

    pub fn has_embedding(&self) -> bool {
        self.embedding.is_some()
    }

    /// The tensor that an input names. A decoder alone may call its own tokens and mask what the encoder calls its.
    pub fn named(&self, graph: &Graph, name: &str) -> Option<&Tensor> {
        let has_both = graph.inputs.iter().any(|input| input.name.starts_with("decoder"));
        let is_encoders = |(own, tensor): &&Named| {
            name.strip_prefix("encoder_") == Some(own) || (own == name && (has_both || tensor.dtype().is_float()))
        };
        self.given.iter().find(|own| own.0 == name).or(self.encoded.iter().find(is_encoders)).map(|own| &own.1)
    }

    /// A tensor for each of these inputs: by its name, or else the next that fits. `handed` are a prefill's.
    pub fn for_inputs(&self, graph: &Graph, inputs: &[usize], handed: &[Named]) -> Vec<Option<Tensor>> {
        let mut unused = Vec::from_iter(handed.iter().chain(&self.given).chain(&self.encoded));
        let mut take = |input: usize, is_it: &dyn Fn(&str, &str) -> bool| {
            let (name, node) = (&graph.inputs[input].name, &graph[graph.inputs[input].value]);
            let at = unused.iter().position(|(own, tensor)| is_it(own, name) && fits(node, tensor))?;
            Some(unused.remove(at).1.cast(node.dtype))
        };
        let mut found = Vec::new();
        for &input in inputs {
            let is_named = |own: &str, name: &str| stem(own) == stem(name.strip_prefix("encoder_").unwrap_or(name));
            found.push(take(input, &|own, name| stem(own) == stem(name)).or_else(|| take(input, &is_named)));
        }
        for (tensor, &input) in found.iter_mut().zip(inputs).filter(|(tensor, _)| tensor.is_none()) {
            *tensor = take(input, &|_, _| true);
        }
        found
    }

    /// `[tokens, features]`
    pub fn embedded(&self, tokens: &[i64]) -> Result<Tensor> {
        let Some((label, program)) = &self.embedding else {
            return Err(AnalysisError::Mismatch("the graph takes embeddings; give --embedding".to_owned()));
        };
        let misfit = || AnalysisError::Mismatch(format!("{label} must take tokens alone, and give a row for each"));
        let [input] = &program.graph().inputs[..] else { return Err(misfit()) };
        let node = &program.graph()[input.value];
        let rank = node.rank().unwrap_or(2).max(1);
        let most = input.symbols.last().and_then(|symbol| symbol.as_ref()?.max);
        let mut rows = Vec::new();
        for chunk in tokens.chunks(node.size(rank - 1).or(most).unwrap_or(usize::MAX).max(1)) {
            let mut padded = chunk.to_vec();
            padded.resize(node.size(rank - 1).unwrap_or(0).max(chunk.len()), 0);
            let length = padded.len();
            let ids = Tensor::new([vec![1; rank - 1], vec![length]].concat(), padded).cast(node.dtype);
            let all = program.run(&[ids])?.into_iter().next().ok_or_else(misfit)?.cast(DType::F32);
            let all = all.reshaped([length, all.len() / length]).map_err(|_| misfit())?;
            rows.extend(picked(&all, 0, 0..chunk.len()));
        }
        joined(&rows, 0).ok_or_else(misfit)
    }
}
