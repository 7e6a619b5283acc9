//! How each node is treated: the vendor's defaults, then the recipe's rules in order.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use driftscope_graph::{DType, Given, Graph, Op, Origin};
use serde::Serialize;

use crate::recipe::{FixedEncoding, Grouping, ObserverKind, Options, Recipe, Rule, Scales};
use crate::target::{Scheme, Target, Vendor};

/// The codes that a tensor is quantized to, short of their scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Format {
    pub bits: u32,
    pub symmetric: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Settings {
    /// The type that the node computes in, if it is not quantized.
    pub float: Option<DType>,
    /// Whether the recipe takes it off the accelerator.
    #[serde(skip)]
    pub is_lifted: bool,
    activation_bits: u32,
    activation_symmetric: Option<bool>,
    pub weight: Format,
    pub second_operand_bits: Option<u32>,
    #[serde(rename = "granularity")]
    pub grouping: Option<Grouping>,
    pub block_size: usize,
    pub observer: ObserverKind,
    pub percentile: f64,
    pub encoding: Option<FixedEncoding>,
    pub mask_value: Option<f64>,
}

impl Settings {
    pub fn activation(&self, vendor: Vendor) -> Format {
        let symmetric = self.activation_symmetric.unwrap_or(vendor == Vendor::Arm && self.activation_bits == 16);
        Format { bits: self.activation_bits, symmetric }
    }

    fn set_scheme(&mut self, scheme: Scheme) {
        match scheme {
            Scheme::Float(dtype) => self.float = Some(dtype),
            Scheme::Integer { activation_bits, weight_bits, blocks } => {
                (self.float, self.activation_bits, self.weight.bits) = (None, activation_bits, weight_bits);
                self.grouping = if blocks {
                    Some(Grouping::Block)
                } else {
                    self.grouping.filter(|&grouping| grouping != Grouping::Block)
                };
            }
        }
    }

    fn apply(&mut self, rule: &Rule, target: Target) {
        // A float target has no calibration, so it cannot quantize a node.
        if let Some(scheme) =
            rule.scheme.filter(|scheme| target.float_type().is_none() || matches!(scheme, Scheme::Float(_)))
        {
            self.set_scheme(scheme);
        }
        if let Some(float) = rule.float {
            self.is_lifted = float;
            self.float = if float { Some(DType::F32) } else { target.float_type() };
        }
        self.activation_bits = rule.activation_bits.unwrap_or(self.activation_bits);
        self.activation_symmetric = rule.activation_symmetric.or(self.activation_symmetric);
        self.weight.bits = rule.weight_bits.unwrap_or(self.weight.bits);
        self.weight.symmetric = rule.weight_symmetric.unwrap_or(self.weight.symmetric);
        self.second_operand_bits = rule.second_operand_bits.or(self.second_operand_bits);
        self.grouping = rule.granularity.or(rule.block_size.map(|_| Grouping::Block)).or(self.grouping);
        self.block_size = rule.block_size.unwrap_or(self.block_size);
        self.observer = rule.observer.or(rule.percentile.map(|_| ObserverKind::Percentile)).unwrap_or(self.observer);
        self.percentile = rule.percentile.unwrap_or(self.percentile);
        self.encoding = rule.encoding.or(self.encoding);
        self.mask_value = rule.mask_value.or(self.mask_value);
    }
}

/// Whether an integer input picks rows of a stored table, which is how tokens enter a model.
fn is_language_model(graph: &Graph) -> bool {
    let fixed = graph.fixed_values();
    graph.nodes().any(|(value, node)| {
        let is_table = |table: driftscope_graph::ValueId| {
            fixed[table.index()] && graph[table].rank() == Some(2) && graph[table].dtype.is_float()
        };
        matches!(node.op, Op::Gather { axis: 0 }) && !fixed[value.index()] && is_table(node.inputs[0])
    })
}

/// The settings of every node of an artifact, and so of every node that stands for one.
pub struct SettingsTable {
    pub options: Options,
    pub scales: Arc<Scales>,
    pub given: Arc<Given>,
    default: Arc<Settings>,
    by_name: HashMap<String, Arc<Settings>>,
}

impl SettingsTable {
    pub fn new(graph: &Graph, target: Target, recipe: &Recipe) -> Self {
        let (observer, grouping) = match target.vendor() {
            Some(Vendor::Qualcomm) if is_language_model(graph) => (ObserverKind::MinMax, Some(Grouping::Channel)),
            Some(Vendor::Qualcomm) => (ObserverKind::MovingAverage, None),
            _ => (ObserverKind::Histogram, Some(Grouping::Channel)),
        };
        let mut default = Settings {
            float: None,
            is_lifted: false,
            activation_bits: 8,
            activation_symmetric: None,
            weight: Format { bits: 8, symmetric: true },
            second_operand_bits: None,
            grouping,
            block_size: 32,
            observer,
            percentile: 99.99,
            encoding: None,
            mask_value: None,
        };
        target.scheme.into_iter().for_each(|scheme| default.set_scheme(scheme));
        let rules: Vec<&Rule> = recipe.rules.iter().filter(|rule| rule.is_for(target)).collect();
        let mut by_name = HashMap::new();
        for (_, node) in graph.nodes().filter(|_| !rules.is_empty() || !recipe.given.in_float.is_empty()) {
            by_name.entry(node.origin.name.clone()).or_insert_with(|| {
                let mut settings = default.clone();
                rules.iter().filter(|rule| rule.selects(&node.origin)).for_each(|rule| settings.apply(rule, target));
                settings.float =
                    settings.float.or(recipe.given.in_float.contains(&node.origin.name).then_some(DType::F16));
                Arc::new(settings)
            });
        }
        Self {
            options: recipe.options,
            scales: recipe.scales.clone(),
            given: recipe.given.clone(),
            default: Arc::new(default),
            by_name,
        }
    }

    pub fn of(&self, origin: &Origin) -> &Settings {
        self.by_name.get(&origin.name).unwrap_or(&self.default)
    }

    pub fn observes_by_default(&self, settings: &Settings) -> bool {
        (settings.observer, settings.percentile) == (self.default.observer, self.default.percentile)
    }

    /// Whether a calibration made for `other` serves these settings too.
    pub fn calibrates_like(&self, other: &Self, graph: &Graph) -> bool {
        let observed = |kind: &ObserverKind| other.uses(*kind) || !self.uses(*kind);
        self.options.prepares_like(other.options)
            && [ObserverKind::Histogram, ObserverKind::Percentile].iter().all(observed)
            && graph.nodes().all(|(_, node)| self.of(&node.origin).mask_value == other.of(&node.origin).mask_value)
    }

    pub fn uses(&self, observer: ObserverKind) -> bool {
        self.by_name.values().chain([&self.default]).any(|settings| settings.observer == observer)
    }
}

/// What a recipe makes of each node that a rule selects, with the numbers of those rules, for other tools to follow.
pub fn settings_by_node(graph: &Graph, target: Target, recipe: &Recipe) -> impl Serialize {
    #[derive(Serialize)]
    struct Node {
        rules: Vec<usize>,
        #[serde(flatten)]
        settings: Settings,
    }
    #[derive(Serialize)]
    struct File {
        version: u32,
        options: Options,
        default: Settings,
        nodes: BTreeMap<String, Node>,
    }
    let table = SettingsTable::new(graph, target, recipe);
    let node = |origin: &Origin| {
        (origin.name.clone(), Node { rules: recipe.rules_of(origin, target), settings: table.of(origin).clone() })
    };
    let nodes = graph.nodes().map(|(_, own)| node(&own.origin)).filter(|(_, own)| !own.rules.is_empty()).collect();
    File { version: 1, options: recipe.options, default: (*table.default).clone(), nodes }
}
