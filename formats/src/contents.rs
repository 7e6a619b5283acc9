//! What a reader makes of a file.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use driftscope_graph::{DType, Dims, Graph, Origin, Tensor};
use serde::Serialize;

use crate::error::Result;

/// An error that has this ends in the name of the node to stop before.
pub const UNTIL_ADVICE: &str = "\nTo debug all that comes before them, add --until ";

/// What can be said of an artifact even if it cannot be run.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Contents {
    pub format: String,
    /// Of a `.pte`. The rest is about the first here, which is the chosen one.
    pub methods: Vec<String>,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub operators: BTreeMap<String, usize>,
    pub delegates: Vec<Delegate>,
}

impl Contents {
    pub(crate) fn count(&mut self, operator: &str) {
        *self.operators.entry(operator.to_owned()).or_default() += 1;
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Port {
    pub name: String,
    pub dtype: String,
    /// A size that varies is null.
    pub shape: Option<Dims>,
}

impl Port {
    pub fn new(name: impl Into<String>, dtype: Option<DType>, shape: Option<Dims>) -> Self {
        Self { name: name.into(), dtype: dtype.map_or("unsupported type".to_owned(), |dtype| dtype.to_string()), shape }
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sizes: Vec<String> =
            self.shape.iter().flatten().map(|size| size.map_or("?".to_owned(), |size| size.to_string())).collect();
        write!(f, "{} [{}]", self.dtype, if self.shape.is_some() { sizes.join(", ") } else { "...".to_owned() })
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Delegate {
    pub backend: String,
    pub instruction: String,
    pub runnable: bool,
    pub settings: BTreeMap<String, String>,
    /// Each tensor that crosses its boundary, with its encoding if the file has it.
    pub boundary: Vec<String>,
}

pub(crate) struct Imported {
    pub graph: Graph,
    /// The inputs stored with the graph, in its order, or why there are none.
    pub example: Result<Vec<Tensor>>,
    /// Other names that a dump may use for a node's value: ONNX tensors, `.pte` instructions.
    pub aliases: HashMap<String, String>,
    /// The other files that were read for it.
    pub beside: Vec<PathBuf>,
    /// Whether its reader has stopped before the node that was asked for.
    pub is_cut: bool,
}

impl Imported {
    pub fn new(graph: Graph) -> Self {
        let example =
            if graph.inputs.is_empty() { Ok(Vec::new()) } else { Err(problem!("it holds no example inputs")) };
        Self { graph, example, aliases: HashMap::new(), beside: Vec::new(), is_cut: false }
    }
}

/// Branches and turns of a loop repeat their nodes' names.
#[derive(Default)]
pub(crate) struct Names(HashMap<String, usize>);

impl Names {
    pub fn unique(&mut self, name: &str) -> String {
        let copies = self.0.entry(name.to_owned()).or_default();
        *copies += 1;
        match *copies {
            1 => name.to_owned(),
            copy => self.unique(&format!("{name}#{copy}")),
        }
    }
}

#[derive(Default)]
pub(crate) struct Unsupported {
    /// Operators that cannot be run, each with its first node and their number.
    operators: BTreeMap<String, (Origin, usize)>,
    /// The first of those nodes, if a run can stop before it.
    first: Option<String>,
}

impl Unsupported {
    pub fn add(&mut self, operator: &str, can_stop: bool, origin: impl FnOnce() -> Origin) {
        let is_first = self.operators.is_empty();
        let (origin, count) = self.operators.entry(operator.to_owned()).or_insert_with(|| (origin(), 0));
        *count += 1;
        if is_first && can_stop {
            self.first = Some(origin.name.clone());
        }
    }

    pub fn check(&self, advice: &str) -> Result<()> {
        let line = |(operator, (origin, count)): (&String, &(Origin, usize))| {
            let more = if *count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            format!("\n  {operator}: node `{}`{more}{}", origin.name, at_source(origin))
        };
        supported!(
            self.operators.is_empty(),
            "these operators are not supported:{}\n{advice}{}",
            self.operators.iter().map(line).collect::<String>(),
            self.first.as_ref().map_or(String::new(), |name| format!("{UNTIL_ADVICE}{name}"))
        );
        Ok(())
    }
}

fn at_source(origin: &Origin) -> String {
    origin.source.as_ref().map_or_else(String::new, |source| format!(", at {source}"))
}

/// How an error names a node.
pub(crate) fn place(origin: &Origin) -> String {
    format!("node `{}` ({}{})", origin.name, origin.op, at_source(origin))
}
