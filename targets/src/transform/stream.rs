//! Finds streams: tensors whose channels can be changed together, with what makes the change and what undoes it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use driftscope_graph::{DType, Graph, Op, OriginId, Tensor, ValueId};

use super::amend::{Place, Revision, Step};
use super::carriers::{Basis, Carriers};
use super::rotation;
use crate::prepare::SpelledOut;

/// Other norms spell out their statistics, or have no epsilon that an exporter can set.
const WHOLE_NORMS: [&str; 6] = [
    "layer_norm",
    "native_layer_norm",
    "rms_norm",
    "LayerNormalization",
    "RMSNormalization",
    "SimplifiedLayerNormalization",
];

#[derive(Clone, Copy)]
pub enum Seed {
    ResultOf(ValueId),
    /// What a layer or a norm reads. For a norm, the change is made just before it.
    InputOf(ValueId),
    /// What a norm reads, with all that it comes from.
    ReadBy(ValueId),
}

impl Seed {
    fn tensor(self, graph: &Graph) -> Option<(ValueId, usize)> {
        let (node, value) = match self {
            Self::ResultOf(node) => (node, node),
            Self::InputOf(node) | Self::ReadBy(node) => (node, graph[node].inputs[0]),
        };
        let axis = if matches!(graph[node].op, Op::Conv(_)) { 1 } else { graph[value].rank()?.checked_sub(1)? };
        Some((value, axis))
    }

    pub fn channels(self, graph: &Graph) -> Option<usize> {
        let (value, axis) = self.tensor(graph)?;
        graph[value].size(axis)
    }
}

/// A node, and the position of one of its operands.
type Edge = (ValueId, usize);

#[derive(Default)]
pub struct Stream {
    block: usize,
    /// With their axes of channels.
    pub members: BTreeMap<ValueId, usize>,
    /// Where the change is made, and where it is undone: in stored tensors, or by new products.
    pub entries: Vec<Place>,
    pub exits: Vec<Place>,
    /// Norms that a uniform factor ends in.
    norms: BTreeSet<ValueId>,
    /// Norms' weights, which a rotation cannot pass. Each moves into these weights of the layers after it.
    gains: BTreeMap<ValueId, (Place, Vec<Place>)>,
}

/// A graph's streams, of which no two share a tensor.
pub struct Streams<'a> {
    pub graph: &'a Graph,
    fixed: Vec<bool>,
    consumers: Vec<Vec<ValueId>>,
    results: BTreeSet<ValueId>,
    /// By their squares, with their last steps.
    spelled_out: HashMap<ValueId, (SpelledOut, ValueId)>,
    matrices: HashMap<usize, Tensor>,
    pub revision: Revision,
}

/// One stream as it grows.
struct Flood<'a> {
    all: &'a Streams<'a>,
    carriers: Carriers<'a>,
    stream: Stream,
    /// The edges that have the change.
    carried: BTreeMap<Edge, usize>,
    unvisited: Vec<ValueId>,
}

impl<'a> Streams<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let spelled_out = graph.nodes().filter_map(|(last, _)| Some((SpelledOut::ending_at(graph, last)?, last)));
        Self {
            graph,
            fixed: graph.fixed_values(),
            consumers: graph.consumers(),
            results: graph.results().collect(),
            spelled_out: spelled_out.map(|own| (own.0.steps[0], own)).collect(),
            matrices: HashMap::new(),
            revision: Revision::default(),
        }
    }

    fn is_norm(&self, value: ValueId) -> bool {
        let node = &self.graph[value];
        self.spelled_out.contains_key(&value)
            || (matches!(node.op, Op::Norm(_)) && WHOLE_NORMS.contains(&node.origin.short_op()))
    }

    /// Each whole norm, and the square of each that is spelled out.
    pub fn norms(&self) -> Vec<ValueId> {
        self.graph.nodes().map(|(value, _)| value).filter(|&value| self.is_norm(value)).collect()
    }

    /// The edges by which a norm reads its input.
    fn inputs_of(&self, norm: ValueId) -> Vec<Edge> {
        let Some((SpelledOut { x, .. }, last)) = self.spelled_out.get(&norm) else { return vec![(norm, 0)] };
        let edges =
            [norm, *last].into_iter().flat_map(|node| (0..self.graph[node].inputs.len()).map(move |at| (node, at)));
        edges.filter(|&(node, at)| self.graph.skip_identities(self.graph[node].inputs[at]) == *x).collect()
    }

    fn with_epsilon(&self, norm: ValueId) -> ValueId {
        self.spelled_out.get(&norm).map_or(norm, |(own, _)| own.steps[2])
    }

    pub fn is_changed(&self, value: ValueId) -> bool {
        self.revision.changed.contains(&value)
    }

    pub fn has_new_epsilon(&self, norm: ValueId) -> bool {
        self.revision.epsilons.contains_key(&self.with_epsilon(norm))
    }

    /// `None` if the change cannot be undone, or the seed is in an earlier stream.
    pub fn find(&self, seed: Seed, basis: Basis) -> Option<Stream> {
        let (value, axis) = seed.tensor(self.graph)?;
        // A batch norm is folded into its layer, so nothing may come between the two.
        let value = match (seed, &self.consumers[value.index()][..]) {
            (Seed::ResultOf(_), &[next]) if matches!(self.graph[next].op, Op::BatchNorm { .. }) => next,
            _ => value,
        };
        (!self.is_changed(value)).then_some(())?;
        let carriers = Carriers { graph: self.graph, fixed: &self.fixed, basis };
        let block = if let Basis::Rotated(block) = basis { block } else { 1 };
        let stream = Stream { block, ..Stream::default() };
        let mut flood = Flood { all: self, carriers, stream, carried: BTreeMap::new(), unvisited: Vec::new() };
        match seed {
            Seed::InputOf(norm) if self.is_norm(norm) => {
                flood.carried.extend(self.inputs_of(norm).into_iter().map(|edge| (edge, axis)));
                flood.stream.norms.insert(norm);
            }
            Seed::InputOf(layer) if flood.join(value, axis, None).is_none() => {
                let weight_axis = flood.carriers.undoing_axis(&self.graph[layer], axis)?;
                flood.carried.insert((layer, 0), axis);
                flood.stream.exits.push(Place::of(self.graph, (layer, 1), weight_axis)?);
            }
            Seed::InputOf(_) => {}
            Seed::ResultOf(_) | Seed::ReadBy(_) => flood.join(value, axis, None)?,
        }
        flood.spread();
        flood.bounded()
    }

    pub fn scale(&mut self, stream: &Stream, factors: &Tensor) {
        let inverses = Tensor::new(factors.shape(), factors.values::<f32>().iter().map(|own| own.recip()).collect());
        self.revision.add(&stream.entries, &Step::Multiply(factors.clone()));
        self.revision.add(&stream.exits, &Step::Multiply(inverses));
        for &norm in &stream.norms {
            self.revision.epsilons.insert(self.with_epsilon(norm), factors.values::<f64>()[0].powi(2));
            self.revision.changed.extend(self.spelled_out.get(&norm).iter().flat_map(|(own, _)| own.steps));
        }
        self.revision.changed.extend(stream.members.keys());
    }

    pub fn rotate(&mut self, stream: &Stream) {
        for (gain, weights) in stream.gains.values() {
            self.revision.move_gain(gain, weights);
        }
        let matrix = self.matrices.entry(stream.block).or_insert_with(|| rotation::matrix(stream.block));
        self.revision.add(stream.entries.iter().chain(&stream.exits), &Step::Rotate(matrix.clone()));
        self.revision.changed.extend(stream.members.keys().chain(&stream.norms));
    }
}

impl Flood<'_> {
    /// Makes `value` a member, if its operands can carry the change.
    fn join(&mut self, value: ValueId, axis: usize, through: Option<(usize, usize)>) -> Option<()> {
        let (all, node) = (self.all, &self.all.graph[value]);
        let is_free = !all.fixed[value.index()] && !all.results.contains(&value) && !all.is_changed(value);
        (is_free && node.dtype == DType::F32 && node.size(axis)?.is_multiple_of(self.stream.block)).then_some(())?;
        // A norm must stay whole to be recognised, and a uniform factor ends in it.
        let ends_norm = self.stream.block == 1 && SpelledOut::ending_at(all.graph, value).is_some();
        (!ends_norm).then_some(())?;
        let carriers = self.carriers.of(value, axis, through.map(|(at, _)| at))?;
        through.is_none_or(|edge| carriers.contains(&edge)).then_some(())?;
        self.stream.members.insert(value, axis);
        self.unvisited.push(value);
        self.carried.extend(carriers.into_iter().map(|(at, axis)| ((value, at), axis)));
        Some(())
    }

    fn edges_from(&self, value: ValueId) -> Vec<Edge> {
        let graph = self.all.graph;
        let readers =
            self.all.consumers[value.index()].iter().filter(|own| !matches!(graph[**own].op, Op::Size { .. }));
        let edges = readers.flat_map(|&reader| (0..graph[reader].inputs.len()).map(move |at| (reader, at)));
        edges.filter(|&(reader, at)| graph[reader].inputs[at] == value).collect()
    }

    /// The norm that takes in the change at this edge and does not pass it on.
    fn norm_at(&self, edge: Edge, axis: usize) -> Option<ValueId> {
        let (all, (reader, at)) = (self.all, edge);
        match self.carriers.basis {
            // The mean of the squares is what a rotation keeps.
            Basis::Rotated(_) => {
                let is_last = all.graph[reader].rank() == Some(axis + 1);
                Some(reader).filter(|_| is_last && all.spelled_out.contains_key(&reader))
            }
            Basis::Uniform if all.is_norm(reader) && (at == 0 || all.spelled_out.contains_key(&reader)) => Some(reader),
            Basis::Uniform => {
                let square = SpelledOut::ending_at(all.graph, reader)?.steps[0];
                Some(square).filter(|&square| all.inputs_of(square).contains(&edge))
            }
            Basis::Scaled => None,
        }
    }

    fn spread(&mut self) {
        let graph = self.all.graph;
        while let Some(value) = self.unvisited.pop() {
            let (axis, own) = (self.stream.members[&value], self.carried.range((value, 0)..(value, usize::MAX)));
            for (operand, axis) in Vec::from_iter(own.map(|(&(_, at), &axis)| (graph[value].inputs[at], axis))) {
                if !self.stream.members.contains_key(&operand) {
                    self.join(operand, axis, None);
                }
            }
            for (reader, at) in self.edges_from(value) {
                if let Some(norm) = self.norm_at((reader, at), axis) {
                    self.stream.norms.insert(norm);
                    let edges = if self.stream.block > 1 { vec![(reader, at)] } else { self.all.inputs_of(norm) };
                    self.carried.extend(edges.into_iter().map(|edge| (edge, axis)));
                } else if !self.stream.members.contains_key(&reader) {
                    (0..graph[reader].rank().unwrap_or(0)).find_map(|own| self.join(reader, own, Some((at, axis))));
                }
            }
        }
    }

    /// For a rotation: the norms' weights that each member is multiplied by. `None` if more than layers read one.
    fn gained_members(&mut self) -> Option<HashMap<ValueId, ValueId>> {
        let (graph, mut gained) = (self.all.graph, HashMap::new());
        for &value in self.stream.members.keys().filter(|_| self.stream.block > 1) {
            let node = &graph[value];
            let earlier = node.inputs.iter().find_map(|input| gained.get(input).copied());
            let gain = self.carriers.gain(node).filter(|&at| !self.carried.contains_key(&(value, at)));
            let only_moves = matches!(node.op, Op::Identity | Op::Reshape | Op::Slice { .. } | Op::Permute(_));
            match (earlier, gain) {
                (Some(earlier), _)
                    if only_moves
                        && node.size(self.stream.members[&value])
                            == graph[earlier].size(self.stream.members[&earlier]) =>
                {
                    gained.insert(value, earlier);
                }
                (Some(_), _) if !node.op.has_weights() => return None,
                (None, Some(at)) if node.rank() == Some(self.stream.members[&value] + 1) => {
                    gained.insert(value, value);
                    self.stream.gains.insert(value, (Place::of(graph, (value, at), 0)?, Vec::new()));
                }
                _ => {}
            }
        }
        let feeds_a_norm = |norm: &ValueId| gained.contains_key(&graph[*norm].inputs[0]);
        (!self.stream.norms.iter().any(feeds_a_norm)).then_some(gained)
    }

    /// Finds where the change enters and leaves.
    fn bounded(mut self) -> Option<Stream> {
        let (graph, gained) = (self.all.graph, self.gained_members()?);
        for (&(reader, at), &axis) in &self.carried {
            match self.stream.members.get(&graph[reader].inputs[at]) {
                Some(&own) if own == axis => {}
                Some(_) => return None,
                None => self.stream.entries.push(Place::of(graph, (reader, at), axis)?),
            }
        }
        let mut restored = BTreeSet::<(OriginId, ValueId)>::new();
        for (&value, &axis) in &self.stream.members {
            for (reader, at) in self.edges_from(value).into_iter().filter(|edge| !self.carried.contains_key(edge)) {
                let node = &graph[reader];
                let Some(weight_axis) = self.carriers.undoing_axis(node, axis).filter(|_| at == 0) else {
                    restored.insert((node.origin.id, value));
                    self.stream.exits.push(Place::of(graph, (reader, at), axis)?.owned_by_reader());
                    continue;
                };
                let weights = Place::of(graph, (reader, 1), weight_axis)?;
                if let Some((_, later)) = gained.get(&value).and_then(|gain| self.stream.gains.get_mut(gain)) {
                    later.push(weights);
                }
                self.stream.exits.push(weights);
            }
        }
        // One of the artifact's nodes has one version of each operand, however many steps it has here.
        let is_torn =
            self.carried.keys().any(|&(own, at)| restored.contains(&(graph[own].origin.id, graph[own].inputs[at])));
        let is_stored = |place: &Place| self.all.fixed[place.operand.index()];
        let needs_products = !self.stream.entries.iter().chain(&self.stream.exits).all(is_stored);
        let is_blocked = is_torn || (needs_products && self.stream.block > 1);
        (!is_blocked).then_some(self.stream)
    }
}
