//! Changes to a model that keep its float function: some tensors are scaled or rotated along their channels, and the
//! weights around them make up for it.

mod amend;
mod biases;
mod carriers;
mod factors;
mod outputs;
mod rotation;
mod stream;

pub use amend::{Amendment, Step, Transformed};
pub use biases::bias_corrections;
use driftscope_graph::{Graph, NodeSet, Tensor, ValueId};
pub use factors::Balancing;
pub use outputs::joined_outputs;
use serde::Serialize;

use self::carriers::Basis;
use self::stream::{Seed, Streams};
use crate::Result;
use crate::change::Change;
use crate::recipe::Scales;
use crate::settings::SettingsTable;

/// A node's share of the settings that rewrite the graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Transforms {
    pub rotate: bool,
    pub smooth: bool,
    pub equalize: bool,
    pub norm_scale: Option<f64>,
    pub stream_scale: Option<f64>,
}

impl Transforms {
    pub(crate) fn apply(&mut self, rule: &Change) {
        self.rotate = rule.rotate.unwrap_or(self.rotate);
        self.smooth = rule.smooth.unwrap_or(self.smooth);
        self.equalize = rule.equalize.unwrap_or(self.equalize);
        self.norm_scale = rule.norm_scale.or(self.norm_scale);
        self.stream_scale = rule.stream_scale.or(self.stream_scale);
    }
}

/// The kinds of vector, one value for each of a layer's channels, that are kept beside a recipe.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vector {
    /// Factors for its input.
    Smooth,
    /// Factors for its result.
    Equalize,
    /// What is added to its bias.
    Bias,
}

impl Vector {
    /// The key of the setting that uses it.
    pub fn setting(self) -> &'static str {
        match self {
            Self::Smooth => "smooth",
            Self::Equalize => "equalize",
            Self::Bias => "correct_bias",
        }
    }

    pub fn key(self, layer: &str, channels: usize) -> String {
        format!("{layer}/{}/{channels}", self.setting())
    }

    pub fn of_key(key: &str) -> Option<Self> {
        let setting = key.rsplit('/').nth(1)?;
        [Self::Smooth, Self::Equalize, Self::Bias].into_iter().find(|kind| kind.setting() == setting)
    }

    fn seed(self, layer: ValueId) -> Seed {
        if self == Self::Smooth { Seed::InputOf(layer) } else { Seed::ResultOf(layer) }
    }
}

/// Whether both have the same factors.
pub fn scale_alike(own: &Scales, other: &Scales) -> bool {
    let factors = |all: &Scales| -> Vec<u128> {
        let is_factors = |key: &str| matches!(Vector::of_key(key), Some(Vector::Smooth | Vector::Equalize));
        all.iter().filter(|(key, _)| is_factors(key)).map(|(_, tensor)| tensor.identity()).collect()
    };
    factors(own) == factors(other)
}

fn layers(graph: &Graph) -> impl Iterator<Item = ValueId> {
    graph.nodes().filter(|(_, node)| node.op.has_weights()).map(|(value, _)| value)
}

/// The nodes by which rules select norms: each whole norm, and the square of each that is spelled out.
pub fn rescalable_norms(graph: &Graph) -> NodeSet {
    Streams::new(graph).norms().iter().map(|&norm| graph[norm].origin.id).collect()
}

/// One transform's pass over the graph. It gives the nodes at which the transform was made.
type Pass = fn(&mut Streams, &SettingsTable) -> NodeSet;

fn rotations(streams: &mut Streams, settings: &SettingsTable) -> NodeSet {
    let graph = streams.graph;
    let mut rotated = NodeSet::default();
    for layer in layers(graph).filter(|&layer| settings.of(&graph[layer].origin).transforms.rotate) {
        let seed = Seed::ResultOf(layer);
        let mut blocks = rotation::block_sizes(seed.channels(graph).unwrap_or(0));
        if let Some(stream) = blocks.find_map(|block| streams.find(seed, Basis::Rotated(block))) {
            streams.rotate(&stream);
        }
        if streams.is_changed(layer) {
            rotated.insert(graph[layer].origin.id);
        }
    }
    rotated
}

fn by_channel(streams: &mut Streams, settings: &SettingsTable, kind: Vector) -> NodeSet {
    let graph = streams.graph;
    let mut scaled = NodeSet::default();
    for layer in layers(graph) {
        let (origin, seed) = (&graph[layer].origin, kind.seed(layer));
        let Transforms { smooth, equalize, .. } = settings.of(origin).transforms;
        let is_wanted = if kind == Vector::Smooth { smooth } else { equalize };
        let factors = seed.channels(graph).and_then(|count| settings.scales.get(&kind.key(&origin.name, count)));
        if let Some(factors) = factors.filter(|_| is_wanted)
            && let Some(stream) = streams.find(seed, Basis::Scaled)
        {
            streams.scale(&stream, factors);
            scaled.insert(origin.id);
        }
    }
    scaled
}

fn before_norms(
    streams: &mut Streams,
    factor_of: impl Fn(ValueId) -> Option<f64>,
    seed: fn(ValueId) -> Seed,
) -> NodeSet {
    let graph = streams.graph;
    let mut scaled = NodeSet::default();
    for norm in streams.norms() {
        let Some(factor) = factor_of(norm) else { continue };
        if let Some(stream) = streams.find(seed(norm), Basis::Uniform) {
            streams.scale(&stream, &Tensor::scalar(factor as f32));
        }
        if streams.has_new_epsilon(norm) {
            scaled.insert(graph[norm].origin.id);
        }
    }
    scaled
}

type IsAsked = fn(&Transforms) -> bool;

/// In the order in which they are made, so that factors are for the rotated model.
const PASSES: [(&str, IsAsked, Pass); 5] = [
    ("rotate", |own| own.rotate, rotations),
    ("smooth", |own| own.smooth, |streams, settings| by_channel(streams, settings, Vector::Smooth)),
    ("equalize", |own| own.equalize, |streams, settings| by_channel(streams, settings, Vector::Equalize)),
    (
        "stream_scale",
        |own| own.stream_scale.is_some(),
        |streams, settings| {
            let graph = streams.graph;
            before_norms(streams, |norm| settings.of(&graph[norm].origin).transforms.stream_scale, Seed::ReadBy)
        },
    ),
    (
        "norm_scale",
        |own| own.norm_scale.is_some(),
        |streams, settings| {
            let graph = streams.graph;
            before_norms(streams, |norm| settings.of(&graph[norm].origin).transforms.norm_scale, Seed::InputOf)
        },
    ),
];

/// The float32 `graph` with the transforms that its nodes' settings ask for.
pub fn transformed(graph: Graph, settings: &SettingsTable) -> Result<Transformed> {
    let mut all = Transformed { graph, ..Transformed::default() };
    for (key, is_wanted, pass) in PASSES {
        if all.graph.nodes().any(|(_, node)| is_wanted(&settings.of(&node.origin).transforms)) {
            let mut streams = Streams::new(&all.graph);
            let nodes = pass(&mut streams, settings);
            let revision = streams.revision;
            all.revise(revision, key)?;
            all.made.insert(key, nodes);
        }
    }
    Ok(all)
}
