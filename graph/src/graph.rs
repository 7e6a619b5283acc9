//! The graph: nodes in topological order, each with one result.

use std::collections::HashMap;
use std::ops::Index;
use std::sync::Arc;

use crate::dtype::DType;
use crate::encoding::Encoding;
use crate::op::Op;
use crate::origin::{Origin, OriginId};
use crate::tensor::Tensor;

/// A node, and the value that it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(pub(crate) u32);

impl ValueId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The sizes that are known before a run.
pub type Dims = Vec<Option<usize>>;

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<ValueId>,
    pub dtype: DType,
    /// The executor refuses a result that contradicts it.
    pub dims: Option<Dims>,
    /// The artifact's name for this value. A lowering hands it to the value that corresponds, which aligns the two.
    pub name: Option<Arc<str>>,
    /// A name for a value inside a decomposition, such as `softmax/exp`. It is handed on like the artifact's names.
    pub step: Option<Arc<str>>,
    /// Set where the value is codes that stand for real numbers.
    pub encoding: Option<Arc<Encoding>>,
    pub origin: Arc<Origin>,
}

impl Node {
    /// What to call this node before a user.
    pub fn label(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.origin.name)
    }

    pub fn constant(&self) -> Option<&Tensor> {
        match &self.op {
            Op::Constant(tensor, _) => Some(tensor),
            _ => None,
        }
    }

    /// The value of a constant with one element.
    pub fn scalar(&self) -> Option<f64> {
        self.constant().filter(|tensor| tensor.len() == 1).map(|tensor| tensor.values::<f64>()[0])
    }

    pub fn rank(&self) -> Option<usize> {
        self.dims.as_ref().map(Vec::len)
    }

    pub fn size(&self, axis: usize) -> Option<usize> {
        *self.dims.as_ref()?.get(axis)?
    }

    /// The shape, if all of it is known.
    pub fn shape(&self) -> Option<Vec<usize>> {
        self.dims.as_ref()?.iter().copied().collect()
    }
}

/// A size that may vary between runs. Axes with the same symbol have the same size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    pub name: String,
    pub min: usize,
    pub max: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Input {
    pub name: String,
    pub value: ValueId,
    /// By axis.
    pub symbols: Vec<Option<Symbol>>,
}

#[derive(Clone, Debug)]
pub struct Output {
    pub name: String,
    pub value: ValueId,
}

/// A mutable buffer: `read` at the start of a step, replaced by `write` at its end.
#[derive(Clone, Debug)]
pub struct State {
    pub read: ValueId,
    pub write: ValueId,
}

#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(crate) nodes: Vec<Node>,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
    pub states: Vec<State>,
}

impl Index<ValueId> for Graph {
    type Output = Node;

    fn index(&self, value: ValueId) -> &Node {
        &self.nodes[value.index()]
    }
}

impl Graph {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// In topological order.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (ValueId, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (ValueId(index as u32), node))
    }

    pub fn by_name(&self) -> HashMap<&str, ValueId> {
        self.nodes().filter_map(|(value, node)| Some((node.name.as_deref()?, value))).collect()
    }

    /// The values that outlive a step: outputs, then new state.
    pub fn results(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().map(|output| output.value).chain(self.states.iter().map(|state| state.write))
    }

    /// The same, with new state under its buffer's name.
    pub fn named_results(&self) -> impl Iterator<Item = (&str, ValueId)> {
        let outputs = self.outputs.iter().map(|output| output.name.as_str());
        outputs.chain(self.states.iter().map(|state| self[state.read].label())).zip(self.results())
    }

    /// For each value, the nodes that read it.
    pub fn consumers(&self) -> Vec<Vec<ValueId>> {
        let mut consumers = vec![Vec::new(); self.len()];
        for (value, node) in self.nodes() {
            for input in &node.inputs {
                if consumers[input.index()].last() != Some(&value) {
                    consumers[input.index()].push(value);
                }
            }
        }
        consumers
    }

    /// For each value, the node that reads it, if there is just one and the value is not a result.
    pub fn sole_consumers(&self) -> Vec<Option<ValueId>> {
        let mut sole: Vec<_> = self.consumers().iter().map(|all| (all.len() == 1).then(|| all[0])).collect();
        for result in self.results() {
            sole[result.index()] = None;
        }
        sole
    }

    /// For each value, whether it is the same in every run: a constant, or computed from constants alone.
    pub fn fixed_values(&self) -> Vec<bool> {
        let mut fixed = Vec::with_capacity(self.len());
        for node in &self.nodes {
            fixed.push(
                !matches!(node.op, Op::Input | Op::State(_)) && node.inputs.iter().all(|input| fixed[input.index()]),
            );
        }
        fixed
    }

    /// What its user should know, if it has random operators.
    pub fn note_of_noise(&self) -> Option<String> {
        let (_, first) = self.nodes().find(|(_, node)| matches!(node.op, Op::Random { .. }))?;
        Some(format!(
            "Random operators, such as `{}`, draw from the seeds 0, 1, 2 and so on, in their order. So both sides and all samples get the same noise, which is not that of any runtime.",
            first.origin.name
        ))
    }

    /// The value that `value` is a plain copy of.
    pub fn skip_identities(&self, mut value: ValueId) -> ValueId {
        while let Op::Identity = self[value].op {
            value = self[value].inputs[0];
        }
        value
    }

    /// The value, its first operand, that one's first operand, and so on.
    pub fn behind(&self, value: ValueId) -> impl Iterator<Item = ValueId> {
        std::iter::successors(Some(value), |&step| self[step].inputs.first().copied())
    }

    /// The encoding that a value is dequantized from, if it is only copied or transposed afterwards.
    pub fn dequantized_from(&self, value: ValueId) -> Option<&Encoding> {
        let source = self.behind(value).find(|&step| !matches!(self[step].op, Op::Identity | Op::Permute(_)))?;
        if let Op::Dequantize(encoding) = &self[source].op { Some(encoding) } else { None }
    }

    /// The indices that pick rows of a stored table, which is how tokens enter a model.
    pub fn token_lookups(&self) -> Vec<ValueId> {
        let fixed = self.fixed_values();
        let is_table =
            |table: ValueId| fixed[table.index()] && self[table].rank() == Some(2) && self[table].dtype.is_float();
        let lookups = self.nodes().filter(|(value, node)| {
            matches!(node.op, Op::Gather { axis: 0 }) && !fixed[value.index()] && is_table(node.inputs[0])
        });
        lookups.map(|(_, node)| node.inputs[1]).collect()
    }

    /// Gives the origins that have no number the next ones, by name.
    pub(crate) fn numbered(mut self) -> Self {
        let unset = OriginId::default();
        let numbers = self.nodes.iter().map(|node| node.origin.id).filter(|&id| id != unset);
        let first = numbers.max().map_or(0, |last| last.0 + 1);
        let (mut ids, mut copies) = (HashMap::new(), HashMap::new());
        for node in self.nodes.iter_mut().filter(|node| node.origin.id == unset) {
            let next = OriginId(first + ids.len() as u32);
            let (_, copy) = copies.entry(Arc::as_ptr(&node.origin)).or_insert_with(|| {
                let id = *ids.entry(node.origin.name.clone()).or_insert(next);
                // The old one is held, so that no other gets its address.
                (node.origin.clone(), Arc::new(Origin { id, ..(*node.origin).clone() }))
            });
            node.origin = copy.clone();
        }
        self
    }

    /// Drops the nodes that no result needs. Inputs stay.
    pub(crate) fn pruned(mut self) -> Self {
        let mut live = vec![false; self.len()];
        let roots = self.inputs.iter().map(|input| input.value).chain(self.states.iter().map(|state| state.read));
        for root in roots.chain(self.results()) {
            live[root.index()] = true;
        }
        for (value, node) in self.nodes().rev() {
            if live[value.index()] {
                for input in node.inputs.iter() {
                    live[input.index()] = true;
                }
            }
        }
        let (mut moved, mut count) = (Vec::with_capacity(self.len()), 0);
        self.nodes.retain_mut(|node| {
            let is_live = live[moved.len()];
            for input in node.inputs.iter_mut() {
                *input = moved[input.index()];
            }
            moved.push(ValueId(count));
            count += u32::from(is_live);
            is_live
        });
        self.nodes.shrink_to_fit();
        let inputs = self.inputs.iter_mut().map(|input| &mut input.value);
        let outputs = self.outputs.iter_mut().map(|output| &mut output.value);
        let states = self.states.iter_mut().flat_map(|state| [&mut state.read, &mut state.write]);
        for value in inputs.chain(outputs).chain(states) {
            *value = moved[value.index()];
        }
        self
    }
}
