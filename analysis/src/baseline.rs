//! The side that is taken to be right.

use std::collections::BTreeMap;

use driftscope_graph::{DType, Graph, Op, Tensor, ValueId};
use driftscope_measures::judgement::Limits;
use driftscope_measures::{Meaning, OutputRow, Roles};
use driftscope_reference::{Program, quantize};
use driftscope_targets::float_baseline;

use crate::align::Pair;
use crate::job::Job;
use crate::report::{Found, OutputKind};

pub struct Baseline {
    pub label: String,
    pub program: Program,
    pub roles: Roles,
    /// What the user says that outputs are.
    kinds: BTreeMap<String, OutputKind>,
}

impl Baseline {
    /// The job's artifact in float32, as its targets are compared with it.
    pub fn in_float(job: &Job) -> Self {
        Self { kinds: job.output_kinds.clone(), ..Self::new("float:fp32", float_baseline(job.graph)) }
    }

    /// The job's artifact in this form, which computes as it is written.
    pub fn as_written(job: &Job, graph: Graph) -> Self {
        Self { kinds: job.output_kinds.clone(), ..Self::new(job.name, graph) }
    }

    pub fn new(label: &str, graph: Graph) -> Self {
        Self {
            label: label.to_owned(),
            roles: Roles::new(&graph),
            program: Program::new(graph),
            kinds: BTreeMap::new(),
        }
    }

    pub fn graph(&self) -> &Graph {
        self.program.graph()
    }

    /// One of its outputs or of the buffers that it writes, with no sample yet.
    pub fn output(&self, name: &str, value: ValueId, limits: Limits) -> OutputRow {
        let meaning = Meaning::new(self.graph(), &self.roles, value, self.kinds.get(name).copied());
        OutputRow::new(name, value, meaning, limits)
    }

    pub fn outputs(&self, limits: Limits) -> Vec<OutputRow> {
        self.graph().outputs.iter().map(|output| self.output(&output.name, output.value, limits)).collect()
    }

    /// Whether a pair's error counts as that of the nodes that read it.
    pub fn is_weight(&self, pair: &Pair, candidate: &Program) -> bool {
        candidate.is_fixed(pair.candidate) && (self.roles.is_weight(pair.baseline) || pair.found != Found::Lowering)
    }

    /// Reals as the baseline holds them at `value`.
    pub fn encoded(&self, value: ValueId, reals: Tensor) -> Tensor {
        let node = &self.graph()[value];
        node.encoding.as_ref().and_then(|encoding| quantize(&reals, encoding).ok()).unwrap_or(reals).cast(node.dtype)
    }
}

/// The narrowest float type of the graphs' activations, or `None` if either has codes.
pub fn float_type(graphs: &[&Graph]) -> Option<DType> {
    let nodes = || graphs.iter().flat_map(|graph| graph.nodes()).map(|(_, node)| node);
    let has =
        |dtype: DType| nodes().any(|node| node.dtype == dtype || matches!(node.op, Op::RoundTo(own) if own == dtype));
    let is_quantized =
        nodes().any(|node| matches!(node.op, Op::Quantize(_) | Op::Dequantize(_) | Op::IntProduct(_) | Op::Rescale(_)));
    (!is_quantized).then(|| [DType::BF16, DType::F16].into_iter().find(|&dtype| has(dtype)).unwrap_or(DType::F32))
}
