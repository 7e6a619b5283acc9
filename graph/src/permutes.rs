//! Takes out the permutes that a channels-last graph has around each of its layers.

use std::sync::Arc;

use crate::graph::{Graph, ValueId};
use crate::op::{Op, Rescale};
use crate::rewrite::Rewriter;
use crate::tensor::Tensor;

impl Graph {
    /// Gives the same outputs, but not every value on the way. Each permute moves down past the element-wise steps and
    /// pads that read it, and is joined with the next.
    pub fn with_fewer_permutes(&self) -> Self {
        self.rewrite(|rw, value| {
            let (op, operands) = (&self[value].op, rw.moved_inputs(value));
            past_permute(rw, op, &operands).unwrap_or_else(|| rw.copy(value))
        })
    }
}

fn past_permute(rw: &mut Rewriter, op: &Op, operands: &[ValueId]) -> Option<ValueId> {
    let Op::Permute(order) = rw[*operands.first()?].op.clone() else { return None };
    let mut inner = operands.to_vec();
    inner[0] = rw[operands[0]].inputs[0];
    let op = match op {
        Op::Identity => return Some(operands[0]),
        Op::Permute(next) => {
            let both = next.iter().map(|&axis| order.get(axis).copied()).collect::<Option<Vec<_>>>()?;
            return Some(if both.iter().copied().eq(0..order.len()) { inner[0] } else { rw.permute(inner[0], both) });
        }
        Op::Unary(_) | Op::Cast(_) | Op::Table(_) => op.clone(),
        Op::Quantize(own) | Op::Dequantize(own) if own.is_per_tensor() => op.clone(),
        Op::Rescale(own) => {
            let axis = *order.get(order.len().checked_sub(1 + own.axis_from_end)?)?;
            Op::Rescale(Arc::new(Rescale { axis_from_end: order.len() - 1 - axis, ..Rescale::clone(own) }))
        }
        Op::Pad(_) => {
            let amounts = rw[operands[1]].constant().filter(|own| own.len() == 2 * order.len())?.values::<i64>();
            let mut moved = vec![[0; 2]; order.len()];
            for (&axis, &pair) in order.iter().zip(amounts.as_chunks().0) {
                *moved.get_mut(axis)? = pair;
            }
            inner[1] = rw.literal(Tensor::vector(moved.into_flattened()));
            op.clone()
        }
        Op::Binary(_) => {
            match &rw[operands[1]] {
                other if matches!(&other.op, Op::Permute(own) if *own == order) => inner[1] = other.inputs[0],
                other if other.rank() == Some(0) => {}
                _ => return None,
            }
            op.clone()
        }
        _ => return None,
    };
    let result = rw.add(op, &inner);
    Some(rw.permute(result, order))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::op::{Binary, Unary};
    use crate::{Builder, DType};

    #[test]
    fn permutes_cancel_across_steps_on_each_element_but_not_across_a_broadcast() {
        for (other_shape, permutes) in [(&[][..], 0), (&[2], 2)] {
            let mut b = Builder::default();
            let x = b.input("x", DType::F32, Some(vec![Some(2), Some(3), Some(4)]), Vec::new());
            let other = b.literal(Tensor::new(other_shape, vec![1f32; other_shape.iter().product()]));
            let last = b.permute(x, vec![1, 2, 0]);
            let sum = b.binary(Binary::Add, last, other);
            let clamped = b.unary(Unary::RELU, sum);
            let first = b.permute(clamped, vec![2, 0, 1]);
            b.output("y", first);
            let graph = b.finish().with_fewer_permutes();
            assert_eq!(graph.nodes().filter(|(_, node)| matches!(node.op, Op::Permute(_))).count(), permutes);
            assert_eq!(graph[graph.outputs[0].value].shape(), Some(vec![2, 3, 4]));
        }
    }
}
