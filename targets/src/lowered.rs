//! A target's graphs, whole or with some nodes left exact.

use std::sync::Arc;

use driftscope_graph::{DType, Graph, NodeSet, Op, Origin, OriginId};

use crate::calibrate::Trail;
use crate::chips::Refusal;
use crate::quantize::pairs;
use crate::settings::SettingsTable;
use crate::target::Target;
use crate::vendors::{Arithmetic, ONNX_RUNTIME};
use crate::{integer, narrowing, rounding};

/// Says of each of the artifact's nodes whether it is chosen.
type Choice<'a> = &'a dyn Fn(OriginId) -> bool;

/// A target's graphs, and what the user should know of them.
pub struct Lowered {
    /// With quantize and dequantize pairs, and without roundings.
    simulated: Graph,
    target: Target,
    settings: Arc<SettingsTable>,
    narrows_matmuls: bool,
    /// Nodes that the chip runs as one integer operator, and we in float between their encodings.
    pub(crate) composites: NodeSet,
    /// What the chip refuses, or leaves to the CPU.
    pub refused: Vec<Refusal>,
    pub nonfinite: Vec<Trail>,
}

impl Lowered {
    pub(crate) fn new(simulated: Graph, target: Target, settings: Arc<SettingsTable>, has_own_encodings: bool) -> Self {
        let narrows_matmuls = (has_own_encodings || target.flow == Some(ONNX_RUNTIME))
            && target.backend.vendor().is_some_and(|vendor| vendor.arithmetic.narrows_matmuls)
            && settings.options.narrow_matmuls != Some(false);
        let (composites, refused, nonfinite) = Default::default();
        let mut lowered = Self { simulated, target, settings, narrows_matmuls, composites, refused, nonfinite };
        if let Some(chip) = target.chip() {
            let deployed = lowered.as_deployed(lowered.simulated.clone(), &|_| true);
            lowered.refused = chip.refusals(&lowered.rounded(deployed, &|_| false));
        }
        lowered
    }

    /// The same on the first `length` tokens, if the graph can be cut to them.
    pub fn shortened(&self, length: usize) -> Option<Self> {
        let (simulated, settings) = (self.simulated.shortened(length)?, self.settings.clone());
        let (composites, refused, nonfinite) = Default::default();
        Some(Self { simulated, settings, composites, refused, nonfinite, ..*self })
    }

    fn arithmetic(&self) -> Option<&'static Arithmetic> {
        Some(&self.target.backend.vendor().filter(|_| self.target.float_type().is_none())?.arithmetic)
    }

    /// Whether the target computes in integers, so that fake-quant is a stage before it.
    pub fn has_integer_stage(&self) -> bool {
        self.arithmetic().is_some()
    }

    /// How many nodes keep the graph from compiling.
    pub fn refused_nodes(&self) -> usize {
        self.refused.iter().filter(|refusal| refusal.is_fatal()).map(|refusal| refusal.nodes.len()).sum()
    }

    /// How many of the artifact's operators the recipe takes off the accelerator.
    pub fn lifted_nodes(&self) -> usize {
        let origins = self.simulated.nodes().map(|(_, node)| &node.origin);
        let lifted = origins.filter(|origin| origin.class.is_operator() && self.settings.of(origin).is_lifted);
        NodeSet::from_iter(lifted.map(|origin| origin.id)).len()
    }

    /// The graph as the target runs it.
    pub fn graph(&self) -> Graph {
        self.variant(&|_| false, &|_| true)
    }

    /// The stage before integer arithmetic: float operators between quantize and dequantize pairs.
    pub fn fake_quant(&self) -> Graph {
        self.variant(&|_| false, &|_| false)
    }

    /// The graph with the tensors of the `exact` nodes neither quantized nor rounded, and with integer arithmetic only
    /// in the nodes that are `in_integers`.
    pub fn variant(&self, exact: Choice, in_integers: Choice) -> Graph {
        let paired = self.as_deployed(pairs::exempted(&self.simulated, &|origin| exact(origin.id)), in_integers);
        let keeps_float = |origin: &Origin| self.settings.of(origin).float.is_some() || !in_integers(origin.id);
        let is_truncation_allowed = self.settings.options.truncate_accumulators != Some(false);
        let integers = self
            .arithmetic()
            .map(|chip| integer::Integers { chip, truncates: chip.truncates_accumulators && is_truncation_allowed });
        let graph = self.rounded(integer::lower(&paired, integers, &keeps_float), exact);
        if self.target.backend.vendor().is_none_or(|vendor| vendor.arithmetic.is_cpu) {
            return graph;
        }
        narrowing::apply(graph, &|origin| exact(origin.id) || self.settings.of(origin).is_lifted)
    }

    /// The graph in float, except that the chosen nodes' tensors are clipped to their encodings' ranges.
    pub fn only_clipped(&self, chosen: Choice) -> Graph {
        pairs::only_clipped(&self.simulated, &|origin| chosen(origin.id))
    }

    /// The fake-quant stage, with the first token's activations left in float.
    pub fn with_first_token_exact(&self) -> Option<Graph> {
        pairs::with_first_token_exact(&self.simulated)
    }

    fn as_deployed(&self, paired: Graph, in_integers: Choice) -> Graph {
        if self.narrows_matmuls { pairs::narrowed_matmuls(&paired, &|origin| in_integers(origin.id)) } else { paired }
    }

    /// What the user should know of how the target differs from the artifact as it is written.
    pub fn note(&self) -> Option<String> {
        let is_changed =
            self.narrows_matmuls && pairs::narrowed_matmuls(&self.simulated, &|_| true).len() > self.simulated.len();
        is_changed.then(|| format!("{} narrows the second operand of unsigned 16-bit matmuls to 8 bits, as ONNX Runtime does. `narrow_matmuls = false` among a recipe's options turns that off.", self.target.backend.name))
    }

    fn rounded(&self, graph: Graph, exact: Choice) -> Graph {
        // A vendor's decompositions run as separate operators, and PyTorch's own composites as one.
        let within_nodes = self.target.tools().is_some();
        let has_half_sums = self.target.scheme == Some(crate::target::Scheme::HalfSums);
        rounding::Rounding { settings: &self.settings, exact, within_nodes, has_half_sums }.apply(graph)
    }

    /// The nodes of an integer target's `graph` that compute in float without the recipe asking for it.
    pub fn left_in_float(&self, graph: &Graph) -> Vec<Arc<Origin>> {
        let fixed = graph.fixed_values();
        let computes = |op: &Op| {
            !op.only_moves_data()
                && !matches!(op, Op::Input | Op::State(_) | Op::Cast(_) | Op::Dequantize(_) | Op::RoundTo(_))
        };
        let left = graph
            .nodes()
            .filter(|(value, node)| node.dtype == DType::F32 && !fixed[value.index()] && computes(&node.op));
        let mut origins: Vec<_> = left.map(|(_, node)| node.origin.clone()).collect();
        origins.dedup();
        origins.retain(|origin| !self.composites.contains(origin.id));
        origins.retain(|origin| {
            self.arithmetic().is_some_and(|own| !own.is_cpu) && self.settings.of(origin).float.is_none()
        });
        origins
    }
}
