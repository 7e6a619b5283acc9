//! A graph made ready to run many times.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Mutex, OnceLock};

use driftscope_graph::{Graph, Node, Op, Tensor, ValueId};

use crate::error::{KernelError, RunError};
use crate::kernels::{Overflow, can_follow, compute, compute_in_place, reads_in_place};
use crate::run::Run;
use crate::store::{Key, Kind, Store, keys, locked};

/// A run can be resumed at about this many places.
const CHECKPOINTS: usize = 64;
/// Where more values than this are alive, keeping them all costs more than it saves.
const MOST_LIVE: isize = 8;
/// Below this, recomputing costs more than keeping.
const SMALL_BYTES: usize = 16 << 10;

pub struct Program {
    graph: Graph,
    fixed: Vec<bool>,
    /// How many times each value is an operand or a result.
    pub(crate) uses: Vec<u32>,
    pub(crate) fixed_readers: Vec<Vec<ValueId>>,
    worth_keeping: Vec<bool>,
    /// Values that are needed only in a branch, and so may fail where that is not taken.
    pub(crate) in_branch: Vec<bool>,
    /// Layers whose weight is stored in codes or in another order of axes, with operands that have it as it is stored.
    in_place: HashMap<ValueId, Vec<ValueId>>,
    /// For a float convolution and each step after it, the only reader, if that can be computed along with it.
    pub(crate) followers: HashMap<ValueId, ValueId>,
    keys: Vec<Key>,
    checkpoints: OnceLock<Vec<bool>>,
    store: Store,
    overflows: Mutex<BTreeMap<ValueId, Overflow>>,
}

fn in_branch(graph: &Graph) -> Vec<bool> {
    let mut only_there = vec![true; graph.len()];
    for result in graph.results() {
        only_there[result.index()] = false;
    }
    for (value, node) in graph.nodes().rev() {
        let needed = if matches!(node.op, Op::Choose) { &node.inputs[..1] } else { &node.inputs };
        if !only_there[value.index()] {
            for input in needed.iter() {
                only_there[input.index()] = false;
            }
        }
    }
    only_there
}

pub(crate) fn is_as_declared(node: &Node, tensor: &Tensor) -> bool {
    let fits = |dims: &Vec<Option<usize>>| {
        dims.len() == tensor.rank()
            && dims.iter().zip(tensor.shape()).all(|(dim, size)| dim.is_none_or(|dim| dim == *size))
    };
    tensor.dtype() == node.dtype && node.dims.as_ref().is_none_or(fits)
}

fn followers(graph: &Graph, uses: &[u32], fixed: &[bool], in_branch: &[bool]) -> HashMap<ValueId, ValueId> {
    let (mut followers, mut is_follower) = (HashMap::new(), vec![false; graph.len()]);
    for (value, node) in graph.nodes().filter(|(value, _)| !in_branch[value.index()]) {
        for (position, &input) in node.inputs.iter().enumerate() {
            let leads = matches!(graph[input].op, Op::Conv(_)) || is_follower[input.index()];
            if leads && uses[input.index()] == 1 && !fixed[input.index()] && can_follow(graph, node, position) {
                followers.insert(input, value);
                is_follower[value.index()] = true;
            }
        }
    }
    followers
}

impl Program {
    pub fn new(graph: Graph) -> Self {
        let fixed = graph.fixed_values();
        let (mut uses, mut worth_keeping) = (vec![0; graph.len()], vec![false; graph.len()]);
        let layers = graph.nodes().filter(|(_, node)| reads_in_place(&graph, node));
        let as_stored = |(value, node): (ValueId, &Node)| {
            let mut operands = node.inputs.clone();
            operands[1] = graph[operands[1]].inputs[0];
            (value, operands)
        };
        let in_place: HashMap<_, _> = layers.map(as_stored).collect();
        for (value, node) in graph.nodes() {
            for input in in_place.get(&value).unwrap_or(&node.inputs) {
                uses[input.index()] += 1;
                // Codes are kept in place of the reals, which are larger and cheap to get from them.
                let dequantized = matches!(graph[*input].op, Op::Dequantize(_));
                worth_keeping[input.index()] |=
                    matches!(node.op, Op::Dequantize(_)) || !(fixed[value.index()] || dequantized);
            }
        }
        for result in graph.results() {
            uses[result.index()] += 1;
        }
        let mut fixed_readers = graph.consumers();
        for readers in fixed_readers.iter_mut() {
            readers.retain(|reader| fixed[reader.index()]);
        }
        let in_branch = in_branch(&graph);
        Self {
            followers: followers(&graph, &uses, &fixed, &in_branch),
            in_branch,
            keys: keys(&graph),
            store: Store::open(&graph),
            graph,
            fixed,
            uses,
            fixed_readers,
            worth_keeping,
            in_place,
            checkpoints: OnceLock::new(),
            overflows: Mutex::default(),
        }
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Whether a value is the same in every run.
    pub fn is_fixed(&self, value: ValueId) -> bool {
        self.fixed[value.index()]
    }

    /// Computes a value that depends on no input.
    pub fn fixed_value(&self, value: ValueId) -> Result<Tensor, RunError> {
        match self.known(value, None) {
            Some(tensor) => Ok(tensor),
            None => Run::only(self, value).take(value),
        }
    }

    /// One step from the initial state: the outputs.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>, RunError> {
        Run::new(self, inputs).outputs()
    }

    /// The nodes at which an integer has left its type in any run so far, with the worst case of each.
    pub fn overflows(&self) -> BTreeMap<ValueId, Overflow> {
        locked(&self.overflows).clone()
    }

    /// A value that needs no computing: a constant, a buffer's initial value, or one that an earlier run has kept.
    /// Activations are looked for only with the key of the run's `inputs`.
    pub(crate) fn known(&self, value: ValueId, inputs: Option<Key>) -> Option<Tensor> {
        match &self.graph[value].op {
            Op::Constant(tensor, _) | Op::State(tensor) => Some(tensor.clone()),
            _ if self.is_fixed(value) => self.store.get(Kind::Fixed, self.keys[value.index()]),
            _ => self.store.get(Kind::Activation, self.keys[value.index()] ^ inputs?),
        }
    }

    pub(crate) fn keep(&self, value: ValueId, inputs: Option<Key>, tensor: &Tensor) {
        let key = self.keys[value.index()];
        if self.is_fixed(value) {
            if tensor.bytes().len() <= SMALL_BYTES || self.worth_keeping[value.index()] {
                self.store.put(Kind::Fixed, key, tensor);
            }
        } else if let Some(inputs) = inputs.filter(|_| self.is_checkpoint(value)) {
            self.store.put(Kind::Activation, key ^ inputs, tensor);
        }
    }

    pub(crate) fn is_checkpoint(&self, value: ValueId) -> bool {
        self.checkpoints.get_or_init(|| self.narrow_places())[value.index()]
    }

    /// For each value, whether it is alive where its stretch of the graph has the fewest that are.
    fn narrow_places(&self) -> Vec<bool> {
        let (count, mut last_reads) = (self.graph.len(), Vec::from_iter(0..self.graph.len()));
        for (value, node) in self.graph.nodes() {
            for input in node.inputs.iter().filter(|input| !self.is_fixed(**input)) {
                last_reads[input.index()] = value.index();
            }
        }
        let mut live = vec![0; count];
        for (made, &read) in last_reads.iter().enumerate() {
            live[made] += 1;
            live[read] -= 1;
        }
        for at in 1..count {
            live[at] += live[at - 1];
        }
        let length = count.div_ceil(CHECKPOINTS).max(1);
        let narrowest = |start: usize| (start..count.min(start + length)).min_by_key(|&at| live[at]);
        let places: Vec<usize> =
            (0..count).step_by(length).filter_map(narrowest).filter(|&at| live[at] <= MOST_LIVE).collect();
        let next_place = |made: usize| places.get(places.partition_point(|&place| place < made));
        (0..count).map(|made| next_place(made).is_some_and(|&place| place < last_reads[made])).collect()
    }

    /// What [`Self::compute`] takes for a value.
    pub fn operands(&self, value: ValueId) -> &[ValueId] {
        self.in_place.get(&value).unwrap_or(&self.graph[value].inputs)
    }

    /// The last step of a layer's weight, if the layer does without it.
    pub(crate) fn skipped(&self, layer: ValueId) -> Option<&Op> {
        self.in_place.contains_key(&layer).then(|| &self.graph[self.graph[layer].inputs[1]].op)
    }

    pub fn compute(&self, value: ValueId, operands: &[Tensor]) -> Result<Tensor, RunError> {
        Ok(self.compute_checked(value, operands)?.0)
    }

    pub(crate) fn compute_checked(
        &self,
        value: ValueId,
        operands: &[Tensor],
    ) -> Result<(Tensor, Option<Overflow>), RunError> {
        let node = &self.graph[value];
        let fail = |cause| RunError::new(node, operands, cause);
        let result = match self.skipped(value) {
            Some(skipped) => compute_in_place(&node.op, skipped, operands),
            None => compute(&node.op, operands),
        };
        let (tensor, overflow) = result.map_err(fail)?;
        if !is_as_declared(node, &tensor) {
            let sizes = node.dims.iter().flatten().map(|dim| dim.map_or("?".to_owned(), |size| size.to_string()));
            let declared = format!("{} [{}]", node.dtype, sizes.collect::<Vec<_>>().join(", "));
            return Err(fail(KernelError::Operands(format!("it gives {tensor:?}, but the graph declares {declared}"))));
        }
        if let Some(overflow) = overflow {
            locked(&self.overflows).entry(value).and_modify(|worst| worst.merge(overflow)).or_insert(overflow);
        }
        Ok((tensor, overflow))
    }
}
