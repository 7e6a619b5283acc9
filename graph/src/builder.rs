//! Builds a graph node by node, for importers and lowerings alike.

use std::ops::Index;
use std::sync::Arc;

use crate::dtype::DType;
use crate::graph::{Dims, Graph, Input, Node, Output, State, Symbol, ValueId};
use crate::infer;
use crate::op::{Binary, Compare, ConstantKind, Op, Reduce, Unary};
use crate::origin::Origin;
use crate::tensor::Tensor;

#[derive(Default)]
pub struct Builder {
    graph: Graph,
    seeds_given: u64,
    /// The origin of the nodes added from now on.
    pub origin: Arc<Origin>,
}

impl Index<ValueId> for Builder {
    type Output = Node;

    fn index(&self, value: ValueId) -> &Node {
        &self.graph[value]
    }
}

impl Builder {
    pub(crate) fn with_capacity(nodes: usize) -> Self {
        Self { graph: Graph { nodes: Vec::with_capacity(nodes), ..Graph::default() }, ..Self::default() }
    }

    /// For a rewrite, whose origins have their numbers.
    pub(crate) fn into_graph(self) -> Graph {
        self.graph
    }

    /// The graph so far.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn node_mut(&mut self, value: ValueId) -> &mut Node {
        &mut self.graph.nodes[value.index()]
    }

    pub fn add(&mut self, op: Op, inputs: &[ValueId]) -> ValueId {
        self.add_with_dims(op, inputs, infer::dims)
    }

    pub(crate) fn add_with_dims(
        &mut self,
        op: Op,
        inputs: &[ValueId],
        dims: impl FnOnce(&Op, &[&Node]) -> Option<Dims>,
    ) -> ValueId {
        let operands: Vec<&Node> = inputs.iter().map(|&input| &self.graph[input]).collect();
        let (dtype, dims) = (infer::dtype(&op, &operands), dims(&op, &operands));
        let encoding = if let Op::Quantize(encoding) = &op { Some(encoding.clone()) } else { None };
        let origin = self.origin.clone();
        self.graph.nodes.push(Node {
            op,
            inputs: inputs.to_vec(),
            dtype,
            dims,
            name: None,
            step: None,
            encoding,
            origin,
        });
        ValueId(self.graph.len() as u32 - 1)
    }

    /// Names `value`, or a copy of it if it has a name already or stands for another of the artifact's nodes.
    pub fn name(&mut self, value: ValueId, name: impl Into<Arc<str>>) -> ValueId {
        let taken = self[value].name.is_some() || !Arc::ptr_eq(&self[value].origin, &self.origin);
        let named = if taken { self.add(Op::Identity, &[value]) } else { value };
        let encoding = self[value].encoding.clone();
        let node = self.node_mut(named);
        (node.name, node.encoding) = (Some(name.into()), encoding);
        named
    }

    pub fn input(&mut self, name: &str, dtype: DType, dims: Option<Dims>, symbols: Vec<Option<Symbol>>) -> ValueId {
        let value = self.add(Op::Input, &[]);
        let node = self.node_mut(value);
        (node.dtype, node.dims) = (dtype, dims);
        self.graph.inputs.push(Input { name: name.to_owned(), value, symbols });
        value
    }

    pub(crate) fn order_inputs_like(&mut self, other: &Graph) {
        self.graph.inputs.sort_by_cached_key(|own| other.inputs.iter().position(|input| input.name == own.name));
    }

    pub fn output(&mut self, name: &str, value: ValueId) {
        self.graph.outputs.push(Output { name: name.to_owned(), value });
    }

    /// Declares that the buffer `read`, a constant so far, holds `write` after a step.
    pub fn state(&mut self, read: ValueId, write: ValueId) {
        if let Some(initial) = self[read].constant().cloned() {
            self.node_mut(read).op = Op::State(initial);
        }
        self.graph.states.push(State { read, write });
    }

    /// The graph, without the nodes that no result needs.
    pub fn finish(self) -> Graph {
        self.graph.pruned().numbered()
    }

    /// Each random operator of a graph gets the next.
    pub fn next_seed(&mut self) -> u64 {
        self.seeds_given += 1;
        self.seeds_given - 1
    }

    pub fn literal(&mut self, tensor: Tensor) -> ValueId {
        self.add(Op::Constant(tensor, ConstantKind::Literal), &[])
    }

    pub fn scalar(&mut self, dtype: DType, value: f64) -> ValueId {
        self.literal(Tensor::scalar(value).cast(dtype))
    }

    pub fn cast(&mut self, x: ValueId, dtype: DType) -> ValueId {
        if self[x].dtype == dtype { x } else { self.add(Op::Cast(dtype), &[x]) }
    }

    pub fn unary(&mut self, op: Unary, x: ValueId) -> ValueId {
        self.add(Op::Unary(op), &[x])
    }

    pub fn binary(&mut self, op: Binary, a: ValueId, b: ValueId) -> ValueId {
        self.add(Op::Binary(op), &[a, b])
    }

    /// `a op number`
    pub fn with_scalar(&mut self, op: Binary, a: ValueId, number: f64) -> ValueId {
        let b = self.scalar(self[a].dtype, number);
        self.binary(op, a, b)
    }

    pub fn compare(&mut self, op: Compare, a: ValueId, b: ValueId) -> ValueId {
        self.add(Op::Compare(op), &[a, b])
    }

    pub fn compare_scalar(&mut self, op: Compare, a: ValueId, number: f64) -> ValueId {
        let b = self.scalar(self[a].dtype, number);
        self.compare(op, a, b)
    }

    pub fn select(&mut self, condition: ValueId, a: ValueId, b: ValueId) -> ValueId {
        self.add(Op::Where, &[condition, a, b])
    }

    pub fn reduce(&mut self, kind: Reduce, x: ValueId, axes: &[usize], keep: bool) -> ValueId {
        self.add(Op::Reduce { kind, axes: axes.to_vec(), keep }, &[x])
    }

    pub fn permute(&mut self, x: ValueId, order: Vec<usize>) -> ValueId {
        if order.iter().enumerate().all(|(to, &from)| to == from) { x } else { self.add(Op::Permute(order), &[x]) }
    }

    /// Swaps two of the `rank` axes.
    pub fn transpose(&mut self, x: ValueId, rank: usize, a: usize, b: usize) -> ValueId {
        self.permute(
            x,
            (0..rank)
                .map(|axis| {
                    if axis == a {
                        b
                    } else if axis == b {
                        a
                    } else {
                        axis
                    }
                })
                .collect(),
        )
    }
}
