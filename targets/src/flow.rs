//! One artifact's way to one target.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use driftscope_graph::{DType, Graph, Op, Origin, Tensor};
use driftscope_reference::{Program, RunError};

use crate::calibrate::{Calibration, Trail};
use crate::chips::Refusal;
use crate::prepare::{Prepared, Replacement, prepare, widened};
use crate::quantize::{Plan, pairs};
use crate::recipe::Recipe;
use crate::settings::SettingsTable;
use crate::target::{Backend, Scheme, Target, Vendor};
use crate::{Result, TargetError, integer, narrowing, rounding};

/// The graph in float32: half-precision tensors are widened, and activations are no longer quantized.
pub fn float_baseline(graph: &Graph) -> Graph {
    let graph = widened(graph);
    if pairs::has_own_encodings(&graph) { pairs::exempted(&pairs::named_by_producer(&graph), &|_| true) } else { graph }
}

enum Source {
    Float(Graph),
    /// With the artifact's own quantize and dequantize pairs.
    Quantized(Graph),
    Calibrated {
        program: Box<Program>,
        calibration: Calibration,
        vendor: Vendor,
    },
}

pub struct Flow {
    target: Target,
    settings: SettingsTable,
    source: Source,
    /// The constants that the vendor's flow replaces by finite ones.
    pub replaced: Vec<Replacement>,
    /// Why the target has no value of some name.
    pub dropped: HashMap<String, String>,
}

/// A target's graphs, and what the user should know of them.
pub struct Lowered {
    /// With quantize and dequantize pairs, or with roundings.
    simulated: Graph,
    target: Target,
    /// The nodes that the recipe keeps in float, with their types.
    float_types: HashMap<String, DType>,
    lifted: HashSet<String>,
    truncates: bool,
    narrows_matmuls: bool,
    /// What the chip refuses, or leaves to the CPU.
    pub refused: Vec<Refusal>,
    pub nonfinite: Vec<Trail>,
}

impl Flow {
    pub fn new(graph: &Graph, target: Target, recipe: &Recipe) -> Result<Self> {
        if target.backend == Backend::Simulator {
            let problem = "`qnn-sim` runs a model as it is, and serves only `diff` and `run`; use `htp` here";
            return Err(TargetError::Invalid(problem.to_owned()));
        }
        let (settings, wide) = (SettingsTable::new(graph, target, recipe), widened(graph));
        if target.float_type().is_none() && pairs::has_own_encodings(&wide) {
            let source = Source::Quantized(pairs::named_by_producer(&wide));
            return Ok(Self { target, settings, source, replaced: Vec::new(), dropped: HashMap::new() });
        }
        let Some(scheme) = target.scheme else {
            let (name, schemes) = (target.backend.name(), target.backend.schemes());
            let advice = format!("give one, as in `{name}:8a8w`: {name} has {}", schemes.join(", "));
            return Err(TargetError::Invalid(format!(
                "target `{name}` needs a scheme, because the model is not quantized; {advice}"
            )));
        };
        let Prepared { graph, replaced, dropped } = prepare(&float_baseline(graph), target, &settings, recipe);
        let source = match (scheme, target.vendor()) {
            (Scheme::Integer { .. }, Some(vendor)) => Source::Calibrated {
                calibration: Calibration::new(&graph, &settings),
                program: Box::new(Program::new(graph)),
                vendor,
            },
            _ => Source::Float(graph),
        };
        Ok(Self { target, settings, source, replaced, dropped })
    }

    pub fn needs_calibration(&self) -> bool {
        matches!(self.source, Source::Calibrated { .. })
    }

    /// The graph in float32 as the vendor's flow has it before it quantizes or rounds, where that is a stage to report.
    pub fn decomposed(&self) -> Option<&Graph> {
        match &self.source {
            Source::Float(graph) if self.target.backend == Backend::Tosa => Some(graph),
            Source::Calibrated { program, .. } if self.target.is_accelerator() => Some(program.graph()),
            _ => None,
        }
    }

    /// The float graph that is quantized.
    pub fn prepared(&self) -> Option<&Graph> {
        if let Source::Calibrated { program, .. } = &self.source { Some(program.graph()) } else { None }
    }

    pub fn keeps_own_encodings(&self) -> bool {
        matches!(self.source, Source::Quantized(_))
    }

    /// Folds one sample into the calibration.
    pub fn observe(&mut self, inputs: &[Tensor]) -> std::result::Result<(), RunError> {
        match &mut self.source {
            Source::Calibrated { program, calibration, .. } => calibration.observe(program, inputs),
            _ => Ok(()),
        }
    }

    pub fn lower(&self) -> Result<Lowered> {
        self.lower_by(&self.settings)
    }

    /// Lowers by another recipe, unless that would need the graph to be prepared or calibrated anew.
    pub fn lower_again(&self, graph: &Graph, recipe: &Recipe) -> Option<Result<Lowered>> {
        let settings = SettingsTable::new(graph, self.target, recipe);
        settings.calibrates_like(&self.settings, graph).then(|| self.lower_by(&settings))
    }

    fn lower_by(&self, settings: &SettingsTable) -> Result<Lowered> {
        let (simulated, nonfinite) = match &self.source {
            Source::Float(graph) => (graph.clone(), Vec::new()),
            Source::Quantized(graph) => {
                (pairs::exempted(graph, &|origin| settings.of(origin).float.is_some()), Vec::new())
            }
            Source::Calibrated { program, calibration, vendor } => {
                let plan = Plan::new(program, calibration, settings, *vendor)?;
                (plan.insert_pairs(program.graph()), calibration.trails(program.graph(), |value| plan.quantizes(value)))
            }
        };
        let origins = simulated.nodes().map(|(_, node)| &node.origin);
        let float_types =
            origins.filter_map(|origin| Some((origin.name.clone(), settings.of(origin).float?))).collect();
        let origins = simulated.nodes().map(|(_, node)| &node.origin);
        let lifted = origins.filter(|origin| settings.of(origin).is_lifted).map(|origin| origin.name.clone()).collect();
        let truncates = self.target.backend == Backend::Htp && settings.options.truncate_accumulators != Some(false);
        let narrows_matmuls = self.target.backend == Backend::Htp
            && self.keeps_own_encodings()
            && settings.options.narrow_matmuls != Some(false);
        let mut lowered = Lowered {
            simulated,
            target: self.target,
            float_types,
            lifted,
            truncates,
            narrows_matmuls,
            refused: Vec::new(),
            nonfinite,
        };
        if let Some(chip) = self.target.chip() {
            lowered.refused = chip.refusals(
                &lowered.rounded(&lowered.as_deployed(lowered.simulated.clone(), &|_| true), &HashSet::new()),
            );
        }
        Ok(lowered)
    }
}

impl Lowered {
    /// Whether the target computes in integers, so that fake-quant is a stage before it.
    pub fn has_integer_stage(&self) -> bool {
        self.target.float_type().is_none() && self.target.backend != Backend::FakeQuant
    }

    /// The graph as the target runs it.
    pub fn graph(&self) -> Graph {
        self.variant(&HashSet::new(), &|_| true)
    }

    /// The stage before integer arithmetic: float operators between quantize and dequantize pairs.
    pub fn fake_quant(&self) -> Graph {
        self.variant(&HashSet::new(), &|_| false)
    }

    /// The graph with the tensors of the `exact` nodes neither quantized nor rounded, and with integer arithmetic only
    /// in the nodes that are `in_integers`.
    pub fn variant(&self, exact: &HashSet<String>, in_integers: &dyn Fn(&Origin) -> bool) -> Graph {
        let paired =
            self.as_deployed(pairs::exempted(&self.simulated, &|origin| exact.contains(&origin.name)), in_integers);
        let keeps_float = |origin: &Origin| self.float_types.contains_key(&origin.name) || !in_integers(origin);
        let vendor = self.target.vendor().filter(|_| self.has_integer_stage());
        let arithmetic = vendor.map(|vendor| integer::Arithmetic { vendor, truncates: self.truncates });
        let graph = self.rounded(&integer::lower(&paired, arithmetic, &keeps_float), exact);
        if !self.target.is_accelerator() {
            return graph;
        }
        narrowing::apply(&graph, &|origin| exact.contains(&origin.name) || self.lifted.contains(&origin.name))
    }

    /// The graph in float, except that these nodes' tensors are clipped to their encodings' ranges.
    pub fn only_clipped(&self, nodes: &HashSet<String>) -> Graph {
        pairs::only_clipped(&self.simulated, &|origin| nodes.contains(&origin.name))
    }

    fn as_deployed(&self, paired: Graph, in_integers: &dyn Fn(&Origin) -> bool) -> Graph {
        if self.narrows_matmuls { pairs::narrowed_matmuls(&paired, in_integers) } else { paired }
    }

    /// What the user should know of how the target differs from the artifact as it is written.
    pub fn note(&self) -> Option<&'static str> {
        let is_changed = self.as_deployed(self.simulated.clone(), &|_| true).len() > self.simulated.len();
        is_changed.then_some("htp narrows the second operand of unsigned 16-bit matmuls to 8 bits, as ONNX Runtime does. `narrow_matmuls = false` among a recipe's options turns that off.")
    }

    fn rounded(&self, graph: &Graph, exact: &HashSet<String>) -> Graph {
        let rounding = rounding::Rounding {
            types: &self.float_types,
            exact,
            // A vendor's decompositions run as separate operators, and PyTorch's own composites as one.
            within_nodes: self.target.vendor().is_some(),
        };
        rounding.apply(graph)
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
        origins.retain(|origin| self.has_integer_stage() && !self.float_types.contains_key(&origin.name));
        origins
    }
}
