//! A recipe as it works out for one model, for other tools to follow.

use std::collections::{BTreeMap, HashMap};

use driftscope_graph::{Graph, Origin, Tensor};
use serde::Serialize;

use crate::Result;
use crate::change::Settings;
use crate::flow::float_baseline;
use crate::recipe::{Options, Recipe};
use crate::settings::SettingsTable;
use crate::target::Target;
use crate::transform::{self, Step, Transformed};

#[derive(Serialize)]
struct Node {
    rules: Vec<usize>,
    #[serde(flatten)]
    settings: Settings,
}

/// A step's kind, its axis, and the number of its tensor.
type WrittenStep = (&'static str, usize, Option<usize>);

#[derive(Serialize)]
struct Amendment {
    name: String,
    operand: String,
    readers: Vec<String>,
    owner: Option<String>,
    steps: Vec<WrittenStep>,
}

#[derive(Serialize)]
struct WrittenTensor {
    shape: Vec<usize>,
    values: Vec<f32>,
}

#[derive(Serialize)]
struct File {
    version: u32,
    options: Options,
    default: Settings,
    nodes: BTreeMap<String, Node>,
    amendments: Vec<Amendment>,
    epsilons: BTreeMap<String, f64>,
    tensors: Vec<WrittenTensor>,
}

impl Recipe {
    /// The model in float32, with the transforms that the recipe makes for this target.
    pub fn transformed(&self, graph: &Graph, target: Target) -> Result<Transformed> {
        transform::transformed(float_baseline(graph), &SettingsTable::new(graph, target.for_graph(graph), self))
    }
}

/// What a recipe makes of each node that a rule selects, with the numbers of those rules, and its transforms.
pub fn settings_by_node(graph: &Graph, target: Target, recipe: &Recipe) -> Result<impl Serialize + use<>> {
    let table = SettingsTable::new(graph, target.for_graph(graph), recipe);
    let node = |origin: &Origin| {
        (origin.name.clone(), Node { rules: recipe.rules_of(origin, target), settings: table.of(origin).clone() })
    };
    let nodes = graph.nodes().map(|(_, own)| node(&own.origin)).filter(|(_, own)| !own.rules.is_empty()).collect();
    let Transformed { amendments, epsilons, .. } = recipe.transformed(graph, target)?;
    let (mut tensors, mut numbers) = (Vec::new(), HashMap::new());
    let mut number = |tensor: &Tensor| {
        *numbers.entry(tensor.identity()).or_insert_with(|| {
            tensors.push(WrittenTensor { shape: tensor.shape().to_vec(), values: tensor.values().into_owned() });
            tensors.len() - 1
        })
    };
    let mut step = |(axis, step): &(usize, Step)| match step {
        Step::Multiply(factors) => ("multiply", *axis, Some(number(factors))),
        Step::Rotate(matrix) => ("rotate", *axis, Some(number(matrix))),
        Step::Reset => ("reset", *axis, None),
    };
    let written = |own: &transform::Amendment| Amendment {
        name: own.name.clone(),
        operand: own.operand.clone(),
        readers: own.readers.clone(),
        owner: own.owner.clone(),
        steps: own.steps.iter().map(&mut step).collect(),
    };
    let (amendments, default) = (amendments.iter().map(written).collect(), table.of(&Origin::default()).clone());
    Ok(File { version: 1, options: recipe.options, default, nodes, amendments, epsilons, tensors })
}
