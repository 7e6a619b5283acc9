//! How each node is treated: the vendor's defaults, then the recipe's rules in order.

use std::collections::BTreeMap;
use std::sync::Arc;

use driftscope_graph::{DType, Given, Graph, NodeSet, Origin};
use serde::Serialize;

use crate::change::{ObserverKind, Settings};
use crate::recipe::{Options, Recipe, Rule, Scales};
use crate::target::Target;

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
        let (mut by_node, mut seen) = (Vec::new(), NodeSet::default());
        for origin in graph.nodes().map(|(_, node)| &node.origin).filter(|origin| seen.insert(origin.id)) {
            let mut settings = default.clone();
            for rule in rules.iter().filter(|rule| rule.selectors.select(origin)) {
                Arc::make_mut(&mut settings).apply(&rule.change, target);
            }
            if settings.float.is_none() && recipe.given.in_float.contains(&origin.name) {
                Arc::make_mut(&mut settings).float = Some(DType::F16);
            }
            by_node.resize(by_node.len().max(origin.id.index() + 1), default.clone());
            by_node[origin.id.index()] = settings;
        }
        Self { options: recipe.options, scales: recipe.scales.clone(), given: recipe.given.clone(), default, by_node }
    }

    pub fn of(&self, origin: &Origin) -> &Settings {
        self.by_node.get(origin.id.index()).unwrap_or(&self.default)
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
        let rewrites = |table: &Self, origin: &Origin| (table.of(origin).mask_value, table.of(origin).norm_scale);
        self.options.prepares_like(other.options)
            && graph.nodes().all(|(_, node)| rewrites(self, &node.origin) == rewrites(other, &node.origin))
    }

    pub fn uses(&self, observer: ObserverKind) -> bool {
        self.by_node.iter().chain([&self.default]).any(|settings| settings.observer == observer)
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
    let table = SettingsTable::new(graph, target.for_graph(graph), recipe);
    let node = |origin: &Origin| {
        (origin.name.clone(), Node { rules: recipe.rules_of(origin, target), settings: table.of(origin).clone() })
    };
    let nodes = graph.nodes().map(|(_, own)| node(&own.origin)).filter(|(_, own)| !own.rules.is_empty()).collect();
    File { version: 1, options: recipe.options, default: (*table.default).clone(), nodes }
}
