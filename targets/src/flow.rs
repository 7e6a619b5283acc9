//! One artifact's way to one target.

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::{Graph, Tensor};
use driftscope_reference::{Program, RunError};

use crate::calibrate::{Calibration, Extent};
use crate::change::ObserverKind;
use crate::lowered::Lowered;
use crate::prepare::{Prepared, Replacement, prepare, widened};
use crate::quantize::{Memo, Plan, pairs};
use crate::recipe::Recipe;
use crate::settings::SettingsTable;
use crate::target::{Scheme, Target};
use crate::transform::transformed;
use crate::vendors::Tools;
use crate::{Result, TargetError};

/// The graph in float32: half-precision tensors are widened, and activations are no longer quantized.
pub fn float_baseline(graph: &Graph) -> Graph {
    let graph = widened(graph);
    if pairs::has_own_encodings(&graph) { pairs::exempted(&pairs::named_by_producer(&graph), &|_| true) } else { graph }
}

#[derive(Clone)]
enum Source {
    Float(Arc<Graph>),
    /// With the artifact's own quantize and dequantize pairs.
    Quantized(Arc<Graph>),
    Calibrated {
        program: Arc<Program>,
        calibration: Arc<Calibration>,
        memo: Arc<Memo>,
        tools: &'static Tools,
    },
}

#[derive(Clone)]
pub struct Flow {
    pub target: Target,
    settings: Arc<SettingsTable>,
    source: Source,
    /// The constants that the vendor's flow replaces by finite ones.
    pub replaced: Vec<Replacement>,
    /// Why the target has no value of some name.
    pub dropped: Arc<HashMap<String, String>>,
}

impl Flow {
    pub fn new(graph: &Graph, target: Target, recipe: &Recipe) -> Result<Self> {
        Self::with_names(graph, target, recipe, false)
    }

    /// For a file of the transformed model, whose tensors keep their names whatever their values.
    pub fn for_export(graph: &Graph, target: Target, recipe: &Recipe) -> Result<Self> {
        Self::with_names(graph, target, recipe, true)
    }

    fn with_names(graph: &Graph, target: Target, recipe: &Recipe, keeps_names: bool) -> Result<Self> {
        if target.is_simulator() {
            let problem = "`qnn-sim` runs a model as it is, and serves only `diff` and `run`; use `htp` here";
            return Err(TargetError::Unfit(problem.to_owned()));
        }
        target.check_flow()?;
        let target = target.for_graph(graph);
        let (settings, wide) = (Arc::new(SettingsTable::new(graph, target, recipe)), widened(graph));
        if target.float_type().is_none() && pairs::has_own_encodings(&wide) {
            let source = Source::Quantized(pairs::named_by_producer(&wide).into());
            return Ok(Self { target, settings, source, replaced: Vec::new(), dropped: Arc::default() });
        }
        let Some(scheme) = target.scheme else {
            let (name, schemes) = (target.backend.name, target.backend.schemes);
            let advice = format!("give one, as in `{name}:8a8w`: {name} has {}", schemes.join(", "));
            return Err(TargetError::Unfit(format!(
                "target `{name}` needs a scheme, because the model is not quantized; {advice}"
            )));
        };
        let own = transformed(float_baseline(graph), &settings)?;
        let graph = if keeps_names || own.changed.is_empty() { own.graph.clone() } else { own.renamed() };
        let Prepared { graph, replaced, mut dropped } = prepare(&graph, target, &settings, recipe);
        let gone = own.changed.into_iter().chain(own.amendments.into_iter().map(|amendment| amendment.operand));
        dropped.extend(gone.map(|name| (name, "a transform changes its values".to_owned())));
        let source = match (scheme, target.tools()) {
            (Scheme::Integer { .. }, Some(tools)) => Source::Calibrated {
                calibration: Calibration::new(&graph, &settings, tools).into(),
                memo: Arc::default(),
                program: Arc::new(Program::new(graph)),
                tools,
            },
            _ => Source::Float(graph.into()),
        };
        Ok(Self { target, settings, source, replaced, dropped: dropped.into() })
    }

    pub fn needs_calibration(&self) -> bool {
        matches!(self.source, Source::Calibrated { .. })
    }

    /// The graph in float32 as the vendor's flow has it before it quantizes or rounds, where that is a stage to report.
    pub fn decomposed(&self) -> Option<&Graph> {
        match &self.source {
            Source::Float(graph) if self.target.tools().is_some_and(|tools| tools.rewrites.is_float_stage) => {
                Some(graph)
            }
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

    /// Before the first sample: spares recipes with these observers a calibration of their own.
    pub fn prepared_for(mut self, observers: &[ObserverKind]) -> Self {
        if let Source::Calibrated { calibration, .. } = &mut self.source {
            for &observer in observers.iter() {
                Arc::make_mut(calibration).prepare_for(observer);
            }
        }
        self
    }

    /// Those that it is calibrated for, beyond min/max.
    pub fn observers(&self) -> Vec<ObserverKind> {
        if let Source::Calibrated { calibration, .. } = &self.source {
            calibration.dear_observers()
        } else {
            Vec::new()
        }
    }

    /// The same before its first sample, and blind to the first token, if the graph has tokens to follow.
    pub fn without_first_token(&self) -> Option<Self> {
        let Source::Calibrated { program, tools, .. } = &self.source else { return None };
        let mut calibration = Calibration::new(program.graph(), &self.settings, tools);
        calibration.skipped_axes = program.graph().token_axes()?;
        let (program, calibration, memo) = (program.clone(), calibration.into(), Arc::default());
        Some(Self { source: Source::Calibrated { program, calibration, memo, tools }, ..self.clone() })
    }

    /// The greatest magnitude that calibration saw in each of the prepared graph's named activations.
    pub fn peaks(&self) -> Vec<(&str, f64)> {
        let Source::Calibrated { program, calibration, .. } = &self.source else { return Vec::new() };
        let named = program.graph().nodes().filter(|(value, _)| !program.is_fixed(*value));
        let peak = |extent: Extent| extent.max.max(-extent.min);
        named
            .filter_map(|(value, node)| Some((node.name.as_deref()?, peak(calibration.observer(value).extent))))
            .collect()
    }

    /// Folds a few samples into the calibration.
    pub fn observe(&mut self, samples: &[Vec<Tensor>]) -> std::result::Result<(), RunError> {
        match &mut self.source {
            Source::Calibrated { program, calibration, memo, .. } => {
                *memo = Arc::default();
                Arc::make_mut(calibration).observe(program, samples)
            }
            _ => Ok(()),
        }
    }

    /// The flow for another recipe, unless that would need the graph to be prepared or calibrated anew.
    pub fn for_recipe(&self, graph: &Graph, recipe: &Recipe) -> Option<Self> {
        let settings = SettingsTable::new(graph, self.target, recipe);
        let observed = if let Source::Calibrated { calibration, .. } = &self.source { Some(calibration) } else { None };
        let serves = settings.prepares_like(&self.settings, graph) && observed.is_none_or(|own| own.serves(&settings));
        serves.then(|| Self { settings: Arc::new(settings), ..self.clone() })
    }

    pub fn lower(&self) -> Result<Lowered> {
        let settings = &self.settings;
        let lowered = |simulated| Lowered::new(simulated, self.target, settings.clone(), self.keeps_own_encodings());
        Ok(match &self.source {
            Source::Float(graph) => lowered((**graph).clone()),
            Source::Quantized(graph) => lowered(pairs::exempted(graph, &|origin| settings.of(origin).float.is_some())),
            Source::Calibrated { program, calibration, memo, tools } => {
                let (graph, plan) = (program.graph(), Plan::new(program, calibration, settings, tools, memo)?);
                let mut lowered = lowered(plan.insert_pairs(graph, settings));
                lowered.nonfinite = calibration.trails(graph, |value| plan.quantizes(value));
                lowered.composites = plan.composites;
                lowered
            }
        })
    }

    /// The flow that is predicted, unless the model has been through one or the target has none.
    pub fn name(&self) -> Option<&'static str> {
        Some(self.target.flow.filter(|_| !self.keeps_own_encodings())?.name)
    }

    /// Says whose quantizer is predicted for this graph.
    pub fn note(&self, graph: &Graph) -> Option<String> {
        let Source::Calibrated { tools: Tools { flow, title, .. }, .. } = &self.source else { return None };
        let is_own_format = graph.nodes().any(|(_, node)| node.origin.class == flow.reads);
        let stand_in =
            " That flow reads another format, so this model stands in for its own export, whose operators may differ.";
        Some(format!(
            "{} follows {title} (--flow {}).{}",
            self.target,
            flow.name,
            if is_own_format { "" } else { stand_in }
        ))
    }
}
