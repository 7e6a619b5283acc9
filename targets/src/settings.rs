//! How each node is treated: the vendor's defaults, then the recipe's rules in order.

use std::sync::Arc;

use driftscope_graph::{DType, Given, Graph, Node, NodeSet, Op, Origin, Tensor, is_among};

use crate::change::{Change, ObserverKind, Settings};
use crate::recipe::{Options, Recipe, Rule, Scales};
use crate::target::Target;
use crate::transform::{Vector, joined_outputs, scale_alike};
use crate::vendors::Tools;

/// The settings of every node of an artifact, and so of every node that stands for one.
pub struct SettingsTable {
    pub options: Options,
    pub scales: Arc<Scales>,
    pub given: Arc<Given>,
    default: Arc<Settings>,
    by_node: Vec<Arc<Settings>>,
}

impl SettingsTable {
    pub fn new(graph: &Graph, target: Target, recipe: &Recipe) -> Self {
        let default = Arc::new(Settings::new(graph, target));
        let rules: Vec<&Rule> = recipe.rules.iter().filter(|rule| rule.selectors.are_for(target)).collect();
        let is_split = |rule: &&Rule| rule.change.split_output.is_some();
        let joined = if rules.iter().any(is_split) { joined_outputs(graph) } else { NodeSet::default() };
        let (mut by_node, mut seen) = (Vec::new(), NodeSet::default());
        for origin in graph.nodes().map(|(_, node)| &node.origin).filter(|origin| seen.insert(origin.id)) {
            let (mut settings, mut is_split) = (default.clone(), false);
            for rule in rules.iter().filter(|rule| rule.selectors.select(origin)) {
                Arc::make_mut(&mut settings).apply(&rule.change, target);
                is_split = rule.change.split_output.unwrap_or(is_split);
            }
            // The host joins the parts as it reads them, which takes no node from the chip that it could run well.
            if is_split && joined.contains(origin.id) {
                Arc::make_mut(&mut settings).float = Some(DType::F32);
            }
            if settings.float.is_none() && recipe.given.in_float.contains(&origin.name) {
                Arc::make_mut(&mut settings).float = Some(DType::F16);
            }
            let lacks_width = |tools: &Tools| {
                settings.activation(tools).bits > 8 && is_among(origin.short_op(), tools.quantizer.only_8_bits)
            };
            if settings.float.is_none() && target.tools().is_some_and(lacks_width) {
                Arc::make_mut(&mut settings).apply(&Change::FLOAT, target);
            }
            by_node.resize(by_node.len().max(origin.id.index() + 1), default.clone());
            by_node[origin.id.index()] = settings;
        }
        Self { options: recipe.options, scales: recipe.scales.clone(), given: recipe.given.clone(), default, by_node }
    }

    pub fn of(&self, origin: &Origin) -> &Settings {
        self.by_node.get(origin.id.index()).unwrap_or(&self.default)
    }

    /// What is added to a layer's bias before that is quantized.
    pub fn bias_correction(&self, layer: &Node) -> Option<&Tensor> {
        (layer.op.has_weights() && layer.inputs.len() == 3 && self.of(&layer.origin).correct_bias).then_some(())?;
        let channels = layer.size(if matches!(layer.op, Op::Conv(_)) { 1 } else { layer.rank()?.checked_sub(1)? })?;
        self.scales.get(&Vector::Bias.key(&layer.origin.name, channels))
    }

    pub fn observes_by_default(&self, settings: &Settings) -> bool {
        (settings.observer, settings.percentile) == (self.default.observer, self.default.percentile)
    }

    /// Whether no rule changes how its weights are quantized.
    pub fn weighs_by_default(&self, settings: &Settings) -> bool {
        settings.grouping == self.default.grouping && settings.weight == self.default.weight
    }

    /// Whether the float graph that was prepared for `other` serves these settings too.
    pub fn prepares_like(&self, other: &Self, graph: &Graph) -> bool {
        let rewrites = |table: &Self, origin: &Origin| (table.of(origin).mask_value, table.of(origin).transforms);
        self.options.prepares_like(other.options)
            && scale_alike(&self.scales, &other.scales)
            && graph.nodes().all(|(_, node)| rewrites(self, &node.origin) == rewrites(other, &node.origin))
    }

    pub fn uses(&self, observer: ObserverKind) -> bool {
        self.by_node.iter().chain([&self.default]).any(|settings| settings.observer == observer)
    }
}
