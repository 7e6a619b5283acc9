//! Norms that are spelled out.

use driftscope_graph::op::{Binary, Reduce, Unary};
use driftscope_graph::{Class, Graph, Op, ValueId};

/// `x * rsqrt(mean(x²) + epsilon)` over the last axis, or `x / sqrt(..)`.
pub struct SpelledOut {
    pub x: ValueId,
    pub epsilon: f64,
    /// The square, its mean, the sum with epsilon, the root, and its reciprocal or else the root again.
    pub steps: [ValueId; 5],
}

impl SpelledOut {
    pub fn ending_at(graph: &Graph, value: ValueId) -> Option<Self> {
        let operand = |value: ValueId, at: usize| graph.skip_identities(graph[value].inputs[at]);
        let either_order =
            |value: ValueId| [(operand(value, 0), operand(value, 1)), (operand(value, 1), operand(value, 0))];
        let is_root = |root: ValueId| matches!(graph[root].op, Op::Unary(Unary::Sqrt | Unary::Pow(0.5)));
        let root_behind = |factor: ValueId| match graph[factor].op {
            Op::Unary(Unary::Rsqrt | Unary::Pow(-0.5)) => Some(factor),
            // ONNX has no `rsqrt`.
            Op::Unary(Unary::Reciprocal) if graph[factor].origin.class == Class::Onnx => {
                Some(operand(factor, 0)).filter(|&own| is_root(own))
            }
            _ => None,
        };
        let (x, root, factor) = match graph[value].op {
            Op::Binary(Binary::Mul) => {
                either_order(value).into_iter().find_map(|(x, own)| Some((x, root_behind(own)?, own)))?
            }
            Op::Binary(Binary::Div) if is_root(operand(value, 1)) => {
                (operand(value, 0), operand(value, 1), operand(value, 1))
            }
            _ => return None,
        };
        let sum = Some(operand(root, 0)).filter(|&sum| matches!(graph[sum].op, Op::Binary(Binary::Add)))?;
        let (mean, epsilon) =
            either_order(sum).into_iter().find_map(|(mean, epsilon)| Some((mean, graph[epsilon].scalar()?)))?;
        let last = graph[x].rank()?.checked_sub(1)?;
        matches!(&graph[mean].op, Op::Reduce { kind: Reduce::Mean, axes, keep: true } if axes == &[last])
            .then_some(())?;
        let square = operand(mean, 0);
        let is_square = matches!(graph[square].op, Op::Unary(Unary::Pow(2.0)) | Op::Binary(Binary::Mul));
        let is_of_x = (0..graph[square].inputs.len()).all(|at| operand(square, at) == x);
        (is_square && is_of_x).then_some(Self { x, epsilon, steps: [square, mean, sum, root, factor] })
    }
}
