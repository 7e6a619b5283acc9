//! What the baseline's tensors are for, as far as its structure tells.

use driftscope_graph::op::{Binary, Reduce, Unary};
use driftscope_graph::{Graph, Op, ValueId};

pub struct Roles {
    /// Stored values that layers multiply by or look up, and the steps on the way to them.
    weights: Vec<bool>,
    feeds_softmax: Vec<bool>,
    /// Whether the tensor is laid out as a convolution's, with its channels on axis 1.
    channels_first: Vec<bool>,
    /// Whether it varies with real numbers that are fed in or come from weights, and not only with ids and sizes.
    computed: Vec<bool>,
}

impl Roles {
    pub fn new(graph: &Graph) -> Self {
        let (fixed, mut weights, mut feeds_softmax) =
            (graph.fixed_values(), vec![false; graph.len()], vec![false; graph.len()]);
        for (value, node) in graph.nodes().rev() {
            let keeps_masks = node.op.only_moves_data()
                || matches!(
                    node.op,
                    Op::Cast(_)
                        | Op::Binary(Binary::Add | Binary::Sub | Binary::Mul | Binary::Div | Binary::Max | Binary::Min)
                )
                || matches!(
                    node.op,
                    Op::Unary(Unary::Clamp { .. })
                        | Op::Reduce { kind: Reduce::Max, .. }
                        | Op::Quantize(_)
                        | Op::Dequantize(_)
                );
            for (at, input) in node.inputs.iter().map(|input| input.index()).enumerate() {
                let is_table = matches!(node.op, Op::Gather { .. })
                    && at == 0
                    && !fixed[value.index()]
                    && graph[node.inputs[0]].dtype.is_float();
                weights[input] |=
                    fixed[input] && (weights[value.index()] || is_table || (node.op.has_weights() && at > 0));
                feeds_softmax[input] |= match node.op {
                    Op::Softmax { .. } | Op::Unary(Unary::Exp) => true,
                    Op::Attention { .. } => at == 3,
                    _ => keeps_masks && feeds_softmax[value.index()],
                };
            }
        }
        let mut channels_first = vec![false; graph.len()];
        for (value, node) in graph.nodes() {
            let reorders = matches!(node.op, Op::Permute(_) | Op::Linear | Op::MatMul | Op::Attention { .. });
            let inherited =
                node.inputs.iter().any(|&input| channels_first[input.index()] && graph[input].rank() == node.rank());
            channels_first[value.index()] = matches!(node.op, Op::Conv(_)) || (inherited && !reorders);
            if let Op::Conv(_) = node.op {
                channels_first[node.inputs[0].index()] = true;
            }
        }
        let mut computed = vec![false; graph.len()];
        for (value, node) in graph.nodes().filter(|(value, _)| !fixed[value.index()]) {
            computed[value.index()] = match node.op {
                Op::Input | Op::State(_) => node.dtype.is_float() || node.encoding.is_some(),
                Op::Size { .. } => false,
                Op::Linear | Op::MatMul | Op::Conv(_) | Op::IntProduct(_) | Op::Rescale(_) | Op::Dequantize(_) => true,
                _ => node.inputs.iter().any(|input| computed[input.index()] || weights[input.index()]),
            };
        }
        Self { weights, feeds_softmax, channels_first, computed }
    }

    pub fn is_computed(&self, value: ValueId) -> bool {
        self.computed[value.index()]
    }

    pub fn is_weight(&self, value: ValueId) -> bool {
        self.weights[value.index()]
    }

    pub fn feeds_softmax(&self, value: ValueId) -> bool {
        self.feeds_softmax[value.index()]
    }

    pub fn is_channels_first(&self, value: ValueId) -> bool {
        self.channels_first[value.index()]
    }

    pub fn channel_axis(&self, value: ValueId, rank: usize) -> Option<usize> {
        let axis = if self.is_weight(value) {
            0
        } else if self.channels_first[value.index()] {
            1
        } else {
            rank.checked_sub(1)?
        };
        (axis < rank).then_some(axis)
    }
}
