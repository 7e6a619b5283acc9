//! One aligned node of the candidate, recomputed from the baseline's inputs.

use std::collections::HashMap;

use driftscope_graph::{DType, Graph, Node, Op, Tensor, ValueId};
use driftscope_reference::{Program, Run, compute};

use crate::Result;
use crate::align::Pair;
use crate::lab::{Candidate, Hybrid, Members, Probe};
use crate::lockstep::Row;

pub struct Examination<'a> {
    pub hybrid: &'a Hybrid<'a>,
    pub probe: &'a Probe,
    pub pair: &'a Pair,
    /// The candidate, unless it is a dump.
    pub program: Option<&'a Program>,
    /// The candidate's nodes since the aligned tensors before this one, in order.
    pub region: Vec<ValueId>,
    /// Those aligned tensors, by the candidate's value: as it would hold them, and as unquantized reals.
    border: HashMap<ValueId, [Tensor; 2]>,
    pub expected: Tensor,
    pub got: Tensor,
    /// The comparison of those two.
    pub row: Row,
}

impl<'a> Examination<'a> {
    pub fn new(hybrid: &'a Hybrid<'a>, probe: &'a Probe, member: usize) -> Result<Self> {
        Self::given(hybrid, probe, member, &Self::right_values(hybrid, probe, &[member])?)
    }

    /// The baseline's reals at these members and at those that they read, from one run.
    pub fn right_values(hybrid: &Hybrid, probe: &Probe, members: &[usize]) -> Result<HashMap<usize, Tensor>> {
        let (mut right, sources) = (HashMap::new(), |&member: &usize| hybrid.region(&Members::from([member])).1);
        if let Candidate::Graph(..) = hybrid.candidate {
            let watched = members.iter().flat_map(sources).chain(members.iter().copied()).collect();
            hybrid.mix(&probe.inputs, &Members::new(), &watched, &mut |index, reals| {
                _ = right.insert(index, reals.clone())
            })?;
        }
        Ok(right)
    }

    pub fn given(
        hybrid: &'a Hybrid<'a>,
        probe: &'a Probe,
        member: usize,
        right: &HashMap<usize, Tensor>,
    ) -> Result<Self> {
        let (pair, chosen) = (&hybrid.members[member].pair, Members::from([member]));
        let (mut program, mut region, mut border) = (None, Vec::new(), HashMap::new());
        let [expected, got] = match hybrid.candidate {
            Candidate::Dump(replay) => replay.tensors[&pair.baseline].clone(),
            Candidate::Graph(candidate, alignment) => {
                let (inside, sources) = hybrid.region(&chosen);
                let mut run = Run::new(candidate, &alignment.feed.apply(&probe.inputs));
                sources.iter().for_each(|&source| run.watch(hybrid.members[source].pair.candidate));
                for source in sources {
                    let (from, reals) = (&hybrid.members[source].pair, &right[&source]);
                    let Some(held) = hybrid.substitute(source, reals, &mut run)? else { continue };
                    let exact = from.layout.inverse().apply(reals, held.shape()).unwrap_or(held.clone());
                    run.replace(from.candidate, held.clone());
                    border.insert(from.candidate, [held, exact.cast(DType::F32)]);
                }
                (program, region) = (Some(candidate), inside);
                let expected = right[&member].clone();
                let got = run.evaluate(pair.candidate).map(|own| pair.comparable(own, expected.shape())).ok();
                let nothing = || Tensor::new(expected.shape(), vec![f32::NAN; expected.len()]);
                [expected.clone(), got.filter(|got| got.shape() == expected.shape()).unwrap_or_else(nothing)]
            }
        };
        let mut row = Row::new(pair, &hybrid.members[member].candidate_name);
        let stats = row.add(hybrid.baseline, &expected, &got);
        row.note_local(&stats, &expected, &got);
        Ok(Self { hybrid, probe, pair, program, region, border, expected, got, row })
    }

    pub fn graph(&self) -> &'a Graph {
        self.program.map_or(self.hybrid.baseline.graph(), Program::graph)
    }

    pub fn nodes(&self) -> impl Iterator<Item = (ValueId, &'a Node)> {
        self.region.iter().map(|&value| (value, &self.graph()[value]))
    }

    /// The quantizations of activations on the way to this node's result, its operands' included, in order.
    pub fn quantizations(&self) -> Vec<ValueId> {
        let is_varying = |value: ValueId| self.program.is_some_and(|program| !program.is_fixed(value));
        let is_quantize = |&value: &ValueId| matches!(self.graph()[value].op, Op::Quantize(_)) && is_varying(value);
        let mut all: Vec<ValueId> = self.border.keys().chain(&self.region).copied().filter(is_quantize).collect();
        all.sort_unstable();
        all
    }

    /// One of the region's values, as the candidate computes it.
    pub fn value(&self, wanted: ValueId) -> Option<Tensor> {
        let mut run = Run::new(self.program?, &[]);
        run.watch(wanted);
        self.border.iter().for_each(|(&value, [held, _])| run.replace(value, held.clone()));
        run.take(wanted).ok()
    }

    /// The node's reals from exact operands, with every float that varies in float32.
    pub fn widened(&self) -> Option<Tensor> {
        let (program, is_narrow) = (self.program?, |dtype: DType| matches!(dtype, DType::F16 | DType::BF16));
        let wide = |tensor: Tensor| if is_narrow(tensor.dtype()) { tensor.cast(DType::F32) } else { tensor };
        let given = |[held, exact]: &[Tensor; 2]| if held.dtype().is_float() { exact.clone() } else { held.clone() };
        let mut values: HashMap<ValueId, Tensor> =
            self.border.iter().map(|(&value, own)| (value, given(own))).collect();
        for (value, node) in self.nodes().filter(|(value, _)| !program.is_fixed(*value)) {
            let operand = |value: &ValueId| values.get(value).cloned().or_else(|| program.fixed_value(*value).ok());
            let operands: Vec<Tensor> =
                node.inputs.iter().map(|input| operand(input).map(wide)).collect::<Option<_>>()?;
            let result = match node.op {
                Op::RoundTo(_) => operands[0].clone(),
                Op::Cast(dtype) if is_narrow(dtype) => operands[0].cast(DType::F32),
                _ => compute(&node.op, &operands).ok()?.0,
            };
            values.insert(value, result);
        }
        Some(self.pair.comparable(values.remove(&self.pair.candidate)?, self.expected.shape()))
    }

    /// The node's reals with no activation quantized but the one that is `kept`, and that one's reals before it is.
    pub fn recomputed(&self, kept: Option<ValueId>) -> Option<(Tensor, Option<Tensor>)> {
        let (program, graph) = (self.program?, self.graph());
        let mut values: HashMap<ValueId, Tensor> =
            self.border.iter().map(|(&value, [held, _])| (value, held.clone())).collect();
        let mut reals: HashMap<ValueId, Tensor> =
            self.border.iter().map(|(&value, [_, exact])| (value, exact.clone())).collect();
        for (value, node) in self.nodes().filter(|(value, _)| !program.is_fixed(*value)) {
            let operand = |value: &ValueId| values.get(value).cloned().or_else(|| program.fixed_value(*value).ok());
            let operands: Vec<Tensor> = program.operands(value).iter().map(operand).collect::<Option<_>>()?;
            let codes =
                node.inputs.first().map(|&codes| graph.skip_identities(codes)).filter(|&codes| Some(codes) != kept);
            let exact =
                codes.filter(|_| matches!(node.op, Op::Dequantize(_))).and_then(|codes| reals.get(&codes).cloned());
            reals.extend(matches!(node.op, Op::Quantize(_)).then(|| (value, operands[0].clone())));
            values.insert(value, exact.or_else(|| program.compute(value, &operands).ok())?);
        }
        let (own, shape) = (self.pair.candidate, self.expected.shape());
        let result = match reals.get(&own).filter(|_| kept != Some(own)) {
            Some(exact) => self.pair.layout.apply(exact, shape)?,
            None => self.pair.comparable(values.remove(&own)?, shape),
        };
        Some((result, kept.and_then(|kept| reals.remove(&kept))))
    }
}
