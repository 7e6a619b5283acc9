//! One aligned node of the candidate, recomputed from the baseline's inputs.

use std::collections::HashMap;

use driftscope_graph::{DType, Graph, Node, Op, Tensor, ValueId};
use driftscope_reference::{Program, Run};

use crate::Result;
use crate::align::{Layout, Pair};
use crate::diagnose::difference::{Region, Sides};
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
    /// The same for the baseline's nodes: the tensors that they start from, quantized as the candidate has them.
    given: HashMap<ValueId, Tensor>,
    pub expected: Tensor,
    pub got: Tensor,
    /// The comparison of those two.
    pub row: Row,
}

/// How many aligned tensors the baseline's nodes are followed past, to reach one that the candidate's read.
const SKIPPED_MEMBERS: usize = 8;

/// The members that the baseline's nodes start from for this one.
fn baseline_sources(hybrid: &Hybrid, member: usize) -> Members {
    let value = |member: usize| hybrid.members[member].pair.baseline;
    let held = |member: usize| hybrid.members[member].pair.candidate;
    let read: Vec<ValueId> = hybrid.region(&Members::from([member])).1.into_iter().map(held).collect();
    let mut stops: HashMap<ValueId, usize> = (0..hybrid.members.len()).map(|own| (value(own), own)).collect();
    stops.retain(|_, own| held(*own) != held(member));
    let mut nearest = None;
    for _ in 0..=SKIPPED_MEMBERS {
        let border = Region::border(&hybrid.baseline.program, value(member), &|own| stops.contains_key(&own));
        let found: Members = border.iter().filter_map(|own| stops.get(own).copied()).collect();
        if read.iter().all(|&own| found.iter().any(|&source| held(source) == own)) {
            return found;
        }
        // The candidate may read a tensor from before one that it has for other readers.
        stops.retain(|_, own| !found.contains(own) || read.contains(&held(*own)));
        nearest.get_or_insert(found);
    }
    nearest.unwrap_or_default()
}

impl<'a> Examination<'a> {
    pub fn new(hybrid: &'a Hybrid<'a>, probe: &'a Probe, member: usize) -> Result<Self> {
        Self::given(hybrid, probe, member, &Self::right_values(hybrid, probe, &[member])?)
    }

    /// The baseline's reals at these members and at those that they read, from one run.
    pub fn right_values(hybrid: &Hybrid, probe: &Probe, members: &[usize]) -> Result<HashMap<usize, Tensor>> {
        let mut right = HashMap::new();
        let sources = |&member: &usize| &hybrid.region(&Members::from([member])).1 | &baseline_sources(hybrid, member);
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
                for &source in sources.iter() {
                    run.watch(hybrid.members[source].pair.candidate);
                }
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
        row.local.merge(&stats);
        let inputs = hybrid.baseline.graph().inputs.iter().map(|input| input.value).zip(probe.inputs.clone());
        let as_held = |source: usize| {
            let from = &hybrid.members[source].pair;
            let reals = match hybrid.candidate {
                Candidate::Dump(replay) => replay.tensors[&from.baseline][1].clone(),
                Candidate::Graph(candidate, _) => {
                    let (reals, dtype) = (&right[&source], candidate.graph()[from.candidate].dtype);
                    let plain = Pair { layout: Layout::Same, ..from.clone() };
                    let held = plain.substitute(reals, reals.shape(), dtype).filter(|_| from.encoding.is_some());
                    held.map_or(reals.clone(), |own| plain.comparable(own, reals.shape()))
                }
            };
            (from.baseline, hybrid.baseline.encoded(from.baseline, reals))
        };
        let given = inputs.chain(baseline_sources(hybrid, member).into_iter().map(as_held)).collect();
        Ok(Self { hybrid, probe, pair, program, region, border, given, expected, got, row })
    }

    /// The nodes of both sides, to try changes on. Sides that agree to less than `floor_db` are not the same.
    pub fn sides(&self, floor_db: f64) -> Option<Sides<'a>> {
        let baseline = Region::new(&self.hybrid.baseline.program, self.pair.baseline, &self.given)?;
        let (layout, encoding) = (self.pair.layout.clone(), self.pair.encoding.clone());
        let Candidate::Graph(program, alignment) = self.hybrid.candidate else {
            let dumped = Region::opaque(baseline.graph, self.pair.baseline, self.got.clone());
            return Sides::new([baseline, dumped], Layout::Same, encoding, true, floor_db);
        };
        let inputs =
            program.graph().inputs.iter().map(|input| input.value).zip(alignment.feed.apply(&self.probe.inputs));
        let unrounded =
            |[held, exact]: &[Tensor; 2]| if held.dtype().is_float() { exact.clone() } else { held.clone() };
        let given = inputs.chain(self.border.iter().map(|(&value, both)| (value, unrounded(both)))).collect();
        Sides::new([baseline, Region::new(program, self.pair.candidate, &given)?], layout, encoding, false, floor_db)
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
            if matches!(node.op, Op::Quantize(_)) {
                reals.insert(value, operands[0].clone());
            }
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
