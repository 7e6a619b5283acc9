//! The steps after a float convolution, done on its sums while those are in the cache. Each gives the very bits that
//! its own kernel does.

use driftscope_graph::op::{Binary, Unary};
use driftscope_graph::{DType, Graph, Node, Op, Tensor};

use super::normalize::ChannelNorm;
use super::unary::{apply_in_place, clamp};
use crate::error::Result;
use crate::simd;

/// An operator, and its operands other than the result of the step before.
pub type Follower<'a> = (&'a Op, Vec<Tensor>);

/// Whether `reader` can be such a step on its operand at `position`.
pub fn can_follow(graph: &Graph, reader: &Node, position: usize) -> bool {
    let is_alike = |input: &_| graph[*input].dtype == DType::F32 && graph[*input].shape() == reader.shape();
    let fits = match reader.op {
        Op::Identity | Op::Unary(_) | Op::BatchNorm { .. } => position == 0,
        Op::Binary(Binary::Add) => reader.shape().is_some() && reader.inputs.iter().all(is_alike),
        _ => false,
    };
    fits && reader.dtype == DType::F32 && is_alike(&reader.inputs[position])
}

enum Step<'a> {
    /// With the bounds of a clamp after it, since that is the commonest pair.
    Norm(ChannelNorm, Option<[f32; 2]>),
    Unary(Unary),
    Add(&'a [f32]),
}

pub struct Steps<'a> {
    steps: Vec<Step<'a>>,
    plane_length: usize,
}

impl<'a> Steps<'a> {
    pub fn new(followers: &'a [Follower], shape: &[usize]) -> Result<Self> {
        let mut steps = Vec::new();
        for (op, operands) in followers {
            match (op, &operands[..]) {
                (Op::Identity, []) => {}
                (Op::Unary(function), []) => match (steps.last_mut(), *function) {
                    (Some(Step::Norm(_, bounds @ None)), Unary::Clamp { min, max }) => {
                        *bounds = Some([min as f32, max as f32]);
                    }
                    _ => steps.push(Step::Unary(*function)),
                },
                (Op::BatchNorm { epsilon }, [mean, variance, weight, bias]) => {
                    steps.push(Step::Norm(ChannelNorm::new(*epsilon, shape[1], [mean, variance, weight, bias])?, None));
                }
                (Op::Binary(Binary::Add), [other]) if (other.dtype(), other.shape()) == (DType::F32, shape) => {
                    steps.push(Step::Add(other.bits()));
                }
                _ => refuse!("{op:?} cannot follow it"),
            }
        }
        Ok(Self { steps, plane_length: shape[2..].iter().product() })
    }

    /// For the values of a plane from `start` on.
    pub fn apply(&self, plane: usize, start: usize, values: &mut [f32]) {
        for step in &self.steps {
            match step {
                Step::Norm(norm, None) => norm.apply(plane, values, |value| value),
                &Step::Norm(ref norm, Some([min, max])) => norm.apply(plane, values, |value| clamp(value, min, max)),
                Step::Unary(function) => apply_in_place(*function, values),
                Step::Add(other) => {
                    let other = &other[plane * self.plane_length + start..];
                    simd!(values.iter_mut().zip(other).for_each(|(value, other)| *value += other));
                }
            }
        }
    }
}
