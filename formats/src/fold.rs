//! Works out, while importing, the values that decide what an operator is: axes, steps, scales, zero points.

use std::collections::{BTreeMap, HashMap};

use driftscope_graph::{Builder, Op, Size, Tensor, ValueId};

use crate::compose::select;
use crate::error::Result;

/// Larger values are left to the run, unless they are required.
const SMALL: usize = 1 << 12;

#[derive(Default)]
pub struct Folder<'a> {
    known: HashMap<ValueId, Option<Tensor>>,
    /// Inputs that such values may be taken from.
    sample: Option<&'a [Tensor]>,
    /// The inputs that were used so, by position. The graph is right only for these values of them.
    pub pinned: BTreeMap<usize, Tensor>,
    /// Set when the import failed for want of a sample.
    pub wants_sample: bool,
}

impl<'a> Folder<'a> {
    pub fn new(sample: Option<&'a [Tensor]>) -> Self {
        Self { sample, ..Self::default() }
    }

    /// The value, if it is stored, or is small and follows from stored values.
    pub fn constant(&mut self, b: &Builder, value: ValueId) -> Option<Tensor> {
        let mut pending = vec![value];
        while let Some(&next) = pending.last() {
            let node = &b[next];
            let failed = node.inputs.iter().any(|input| matches!(self.known.get(input), Some(None)));
            if let Some(&missing) = node.inputs.iter().find(|input| !failed && !self.known.contains_key(input)) {
                pending.push(missing);
                continue;
            }
            let operands: Option<Vec<Tensor>> =
                node.inputs.iter().map(|input| self.known.get(input)?.clone()).collect();
            let is_cheap = |operands: &Vec<Tensor>| {
                let is_small = node
                    .shape()
                    .is_none_or(|shape| shape.iter().fold(1usize, |count, &size| count.saturating_mul(size)) <= SMALL);
                matches!(node.op, Op::Constant(..) | Op::Identity)
                    || (is_small && operands.iter().all(|operand| operand.len() <= SMALL))
            };
            let computed = operands.filter(|operands| is_cheap(operands) && !matches!(node.op, Op::State(_)));
            self.known.entry(next).or_insert_with(|| {
                computed
                    .and_then(|operands| driftscope_reference::compute(&node.op, &operands).ok())
                    .map(|(tensor, _)| tensor)
            });
            pending.pop();
        }
        self.known.get(&value)?.clone()
    }

    /// The value, taken from the sample if it is an input.
    pub fn required(&mut self, b: &Builder, value: ValueId) -> Result<Tensor> {
        let source = b.graph().skip_identities(value);
        // A weight in another shape, as when an embedding shares the head's, costs nothing however large it is.
        if matches!(b[source].op, Op::Reshape)
            && let Some(operands) =
                b[source].inputs.iter().map(|&own| self.constant(b, own)).collect::<Option<Vec<_>>>()
            && let Ok((tensor, _)) = driftscope_reference::compute(&b[source].op, &operands)
        {
            return Ok(tensor);
        }
        match (self.constant(b, value), b.graph().inputs.iter().position(|input| input.value == source), self.sample) {
            (Some(tensor), ..) => Ok(tensor),
            (_, Some(position), Some(sample)) if position < sample.len() => {
                Ok(self.pinned.entry(position).or_insert(sample[position].clone()).clone())
            }
            (_, position, _) => {
                self.wants_sample |= position.is_some();
                refuse!("`{}` must be a constant, not computed in the run", b[value].label())
            }
        }
    }

    pub fn integers(&mut self, b: &Builder, value: ValueId) -> Result<Vec<i64>> {
        Ok(self.required(b, value)?.values().into_owned())
    }

    /// The elements of an integer vector or scalar, each known if it can be.
    pub fn sizes(&mut self, b: &mut Builder, value: ValueId) -> Result<Vec<Size>> {
        let value = b.graph().skip_identities(value);
        let (node, is_input) = (b[value].clone(), matches!(b[value].op, Op::Input));
        if is_input || self.constant(b, value).is_some() {
            return Ok(self.integers(b, value)?.into_iter().map(Size::Known).collect());
        }
        match (&node.op, node.shape().as_deref()) {
            (_, Some([])) => Ok(vec![Size::Computed(b.cast(value, driftscope_graph::DType::I64))]),
            (Op::Concat { .. }, Some([_])) => {
                Ok(node.inputs.iter().map(|&part| self.sizes(b, part)).collect::<Result<Vec<_>>>()?.concat())
            }
            (_, Some(&[length @ 0..=SMALL])) => {
                let wide = b.cast(value, driftscope_graph::DType::I64);
                Ok((0..length).map(|index| Size::Computed(select(b, wide, 0, index.into()))).collect())
            }
            _ => refuse!("the length of `{}` must be known before the run", node.label()),
        }
    }
}
