//! Makes a new graph from an old one, node by node.

use std::ops::{Deref, DerefMut};

use crate::builder::Builder;
use crate::graph::{Graph, Input, Output, State, ValueId};
use crate::op::Op;
use crate::tensor::Tensor;

/// A builder of the new graph that knows what each old value has become.
pub struct Rewriter<'a> {
    source: &'a Graph,
    builder: Builder,
    moved: Vec<ValueId>,
}

impl Deref for Rewriter<'_> {
    type Target = Builder;

    fn deref(&self) -> &Builder {
        &self.builder
    }
}

impl DerefMut for Rewriter<'_> {
    fn deref_mut(&mut self) -> &mut Builder {
        &mut self.builder
    }
}

impl Graph {
    /// Calls `visit` on each node in order, for the value that replaces it. Replacements that nothing reads are dropped.
    pub fn rewrite(&self, mut visit: impl FnMut(&mut Rewriter, ValueId) -> ValueId) -> Graph {
        let Ok(graph) = self.try_rewrite::<std::convert::Infallible>(|rewriter, value| Ok(visit(rewriter, value)));
        graph
    }

    pub fn try_rewrite<E>(
        &self,
        mut visit: impl FnMut(&mut Rewriter, ValueId) -> Result<ValueId, E>,
    ) -> Result<Graph, E> {
        let mut rewriter = Rewriter {
            source: self,
            builder: Builder::with_capacity(self.len()),
            moved: Vec::with_capacity(self.len()),
        };
        for (value, node) in self.nodes() {
            rewriter.origin = node.origin.clone();
            let replacement = visit(&mut rewriter, value)?;
            rewriter.moved.push(replacement);
        }
        let Rewriter { mut builder, moved, .. } = rewriter;
        for output in &self.outputs {
            builder.output(&output.name, moved[output.value.index()]);
        }
        // Inputs keep their order, which need not be that of the nodes.
        builder.order_inputs_like(self);
        // Leaves are always copied, so the new graph's are in the old one's order.
        let buffers = |graph: &Graph| -> Vec<ValueId> {
            graph.nodes().filter(|(_, node)| matches!(node.op, Op::State(_))).map(|(value, _)| value).collect()
        };
        let (old, new) = (buffers(self), buffers(builder.graph()));
        for state in &self.states {
            builder.state(new[old.partition_point(|&read| read < state.read)], moved[state.write.index()]);
        }
        Ok(builder.into_graph().pruned())
    }
}

impl Graph {
    /// The same graph with each buffer as one more input and one more output, and the buffers' initial values.
    pub fn with_explicit_state(&self) -> (Self, Vec<Tensor>) {
        let (mut graph, mut initial) = (self.clone(), Vec::new());
        for State { read, write } in std::mem::take(&mut graph.states) {
            let Op::State(tensor) = std::mem::replace(&mut graph.nodes[read.index()].op, Op::Input) else { continue };
            let name = self[read].label().to_owned();
            graph.inputs.push(Input { name: name.clone(), value: read, symbols: Vec::new() });
            graph.outputs.push(Output { name, value: write });
            initial.push(tensor);
        }
        (graph, initial)
    }

    /// The part that one output needs, with all the inputs.
    pub fn with_only_output(&self, index: usize) -> Self {
        Self { outputs: vec![self.outputs[index].clone()], ..self.clone() }.pruned()
    }

    /// The part that these need. Buffers keep their values.
    pub fn with_outputs(&self, outputs: Vec<Output>) -> Self {
        let states = self.states.iter().map(|own| State { read: own.read, write: own.read }).collect();
        Self { outputs, states, ..self.clone() }.pruned()
    }
}

impl Rewriter<'_> {
    /// What an earlier value of the old graph has become.
    pub fn moved(&self, old: ValueId) -> ValueId {
        self.moved[old.index()]
    }

    pub fn moved_inputs(&self, old: ValueId) -> Vec<ValueId> {
        self.source[old].inputs.iter().map(|&input| self.moved(input)).collect()
    }

    /// Copies a node as it is, name included. Every input and buffer must be copied, once.
    pub fn copy(&mut self, old: ValueId) -> ValueId {
        let new = self.copy_with(old, &self.moved_inputs(old));
        self.stand_for(old, new)
    }

    /// Copies a node onto other operands, without its name.
    pub fn copy_with(&mut self, old: ValueId, inputs: &[ValueId]) -> ValueId {
        let node = &self.source[old];
        let declared = matches!(node.op, Op::Input).then(|| self.source.inputs.iter().find(|input| input.value == old));
        let new = match declared.flatten() {
            Some(input) => self.input(&input.name, node.dtype, node.dims.clone(), input.symbols.clone()),
            None => self.add_with_dims(node.op.clone(), inputs, |_, _| node.dims.clone()),
        };
        self.node_mut(new).encoding.clone_from(&node.encoding);
        new
    }

    /// Declares that `new` corresponds to `old`: it gets its name and dimensions.
    pub fn stand_for(&mut self, old: ValueId, new: ValueId) -> ValueId {
        let node = &self.source[old];
        let new = node.name.clone().map_or(new, |name| self.name(new, name));
        if node.step.is_some() {
            self.node_mut(new).step.clone_from(&node.step);
        }
        if node.dims.is_some() {
            self.node_mut(new).dims.clone_from(&node.dims);
        }
        new
    }
}
