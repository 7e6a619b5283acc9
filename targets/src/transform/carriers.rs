//! Which operands a change of a result's channels can be made in instead.

use driftscope_graph::op::{Binary, PoolKind, Reduce, Unary};
use driftscope_graph::{Graph, Node, Op, ValueId};

/// What is done to the channels.
#[derive(Clone, Copy, PartialEq)]
pub enum Basis {
    /// One positive factor for all.
    Uniform,
    /// A positive factor for each.
    Scaled,
    /// An orthogonal matrix for each block of this many.
    Rotated(usize),
}

/// An operand's position, and its axis of channels.
pub type Carrier = (usize, usize);

pub struct Carriers<'a> {
    pub graph: &'a Graph,
    pub fixed: &'a [bool],
    pub basis: Basis,
}

/// How far back a product's operand is followed, to see if it comes from weights that can take a factor.
const LOOK_BACK: usize = 4;

impl Carriers<'_> {
    fn is_rotated(&self) -> bool {
        matches!(self.basis, Basis::Rotated(_))
    }

    fn is_fixed(&self, node: &Node, at: usize) -> bool {
        self.fixed[node.inputs[at].index()]
    }

    /// The operand with its axis that is broadcast against the result's `axis`, if it has all the channels.
    fn spanning(&self, node: &Node, axis: usize, at: usize) -> Option<Carrier> {
        let operand = &self.graph[node.inputs[at]];
        let own = (axis + operand.rank()?).checked_sub(node.rank()?)?;
        (operand.size(own)? == node.size(axis)?).then_some((at, own))
    }

    fn is_same_for_all(&self, node: &Node, axis: usize, at: usize) -> bool {
        let operand = &self.graph[node.inputs[at]];
        let ranks = operand.rank().zip(node.rank());
        ranks.is_some_and(|(own, rank)| (axis + own).checked_sub(rank).is_none_or(|own| operand.size(own) == Some(1)))
    }

    /// The stored operands from `first` on, each along its first axis.
    fn stored(&self, node: &Node, first: usize) -> Option<Vec<Carrier>> {
        let all = (first..node.inputs.len()).map(|at| self.is_fixed(node, at).then_some((at, 0)));
        all.collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
    }

    fn reshaped(&self, node: &Node, axis: usize) -> Option<Carrier> {
        let (from, to) = (self.graph[node.inputs[0]].dims.as_ref()?, node.dims.as_ref()?);
        let trailing =
            |dims: &[Option<usize>], axis: usize| dims[axis + 1..].iter().copied().product::<Option<usize>>();
        let fits = |own: usize| match self.basis {
            Basis::Rotated(block) => from[own].is_some_and(|size| size.is_multiple_of(block)),
            _ => from[own] == to[axis],
        };
        let inner = trailing(to, axis)?;
        (0..from.len()).rev().find(|&own| fits(own) && trailing(from, own) == Some(inner)).map(|own| (0, own))
    }

    /// The position of the weights by which a norm or a product multiplies each of the last axis's channels.
    pub fn gain(&self, node: &Node) -> Option<usize> {
        let is_vector = |&at: &usize| {
            let own = &self.graph[node.inputs[at]];
            self.is_fixed(node, at) && own.rank() == Some(1) && own.size(0) > Some(1)
        };
        match node.op {
            Op::Binary(Binary::Mul) => (0..2).find(is_vector),
            Op::Norm(_) => (1..node.inputs.len()).find(is_vector),
            _ => None,
        }
    }

    fn factor(&self, node: &Node, axis: usize, through: Option<usize>) -> Option<Carrier> {
        if node.inputs[0] == node.inputs[1] {
            return None;
        }
        let is_allowed = |&(at, _): &Carrier| {
            let meets_gain = through.is_some() && self.gain(node) == Some(1 - at);
            through.is_none_or(|wanted| wanted == at)
                && (!self.is_rotated() || meets_gain || self.is_same_for_all(node, axis, 1 - at))
        };
        let is_from_weights = |at: usize| {
            let mut behind = self.graph.behind(node.inputs[at]).take(LOOK_BACK).map(|step| &self.graph[step].op);
            behind.find(|op| !op.only_moves_data()).is_some_and(|op| op.has_weights())
        };
        let operands = (0..2).filter_map(|at| self.spanning(node, axis, at)).filter(is_allowed);
        operands.max_by_key(|&(at, _)| (self.is_fixed(node, at), is_from_weights(at)))
    }

    /// The operands that give `value` the change along `axis` if they all have it. Of a product's, it is the one that
    /// the change comes `through`, if any.
    pub fn of(&self, value: ValueId, axis: usize, through: Option<usize>) -> Option<Vec<Carrier>> {
        let node = &self.graph[value];
        let (is_last, is_scaled) = (axis + 1 == node.rank()?, !self.is_rotated());
        let first = || Some(vec![self.spanning(node, axis, 0)?]);
        match &node.op {
            Op::Linear if is_last => self.stored(node, 1),
            Op::Conv(conv) if axis == 1 && !conv.transposed && (is_scaled || conv.groups == 1) => self.stored(node, 1),
            Op::BatchNorm { .. } if axis == 1 && is_scaled => self.stored(node, 3),
            Op::Norm(norm) if is_last && norm.axes == 1 && is_scaled => self.stored(node, 1),
            Op::Norm(norm) if is_last && norm.axes == 1 && !norm.centred && node.inputs.len() <= 2 => {
                first().filter(|_| through.is_some())
            }
            Op::Gather { axis: 0 } if is_last && node.inputs.len() == 2 && self.is_fixed(node, 0) => {
                (self.graph[node.inputs[0]].rank()? == 2).then(|| vec![(0, 1)])
            }
            Op::Attention { .. } if is_last => Some(vec![self.spanning(node, axis, 2)?]),
            Op::MatMul if is_last => Some(vec![self.spanning(node, axis, 1)?]),
            Op::Identity | Op::Expand | Op::Unary(Unary::Neg) => first(),
            Op::Unary(own) if is_scaled && (*own == Unary::RELU || matches!(own, Unary::LeakyRelu(_))) => first(),
            Op::Binary(Binary::Add | Binary::Sub) => (0..2).map(|at| self.spanning(node, axis, at)).collect(),
            Op::Binary(Binary::Mul) => Some(vec![self.factor(node, axis, through)?]),
            Op::Binary(Binary::Div) if is_scaled || self.is_same_for_all(node, axis, 1) => first(),
            Op::Permute(order) => Some(vec![(0, order[axis])]),
            Op::Reshape => Some(vec![self.reshaped(node, axis)?]),
            Op::Slice { .. } => first(),
            Op::Concat { axis: joined } if *joined != axis => {
                Some((0..node.inputs.len()).map(|at| (at, axis)).collect())
            }
            Op::Reduce { kind: Reduce::Mean | Reduce::Sum, axes, keep }
                if axes.iter().all(|&own| own > axis) || *keep =>
            {
                (!axes.contains(&axis)).then(|| vec![(0, axis)])
            }
            Op::Pool(pool) if axis + pool.windows.len() < node.rank()? => match pool.kind {
                PoolKind::Average { .. } => first(),
                PoolKind::Max => first().filter(|_| is_scaled),
                PoolKind::ArgMax => None,
            },
            _ => None,
        }
    }

    /// For a layer that reads changed channels along `axis`: the axis of its weights that can undo the change.
    pub fn undoing_axis(&self, layer: &Node, axis: usize) -> Option<usize> {
        let (x, weight) = (&self.graph[layer.inputs[0]], &self.graph[*layer.inputs.get(1)?]);
        let is_depthwise = || weight.size(1) == Some(1) && weight.size(0) == x.size(1) && !self.is_rotated();
        match &layer.op {
            _ if !self.is_fixed(layer, 1) => None,
            Op::Linear if axis + 1 == x.rank()? => Some(1),
            Op::Conv(conv) if axis == 1 && conv.groups == 1 => Some(usize::from(!conv.transposed)),
            Op::Conv(conv) if axis == 1 && !conv.transposed && is_depthwise() => Some(0),
            _ => None,
        }
    }
}
