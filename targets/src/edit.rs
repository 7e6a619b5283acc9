//! Changes to a recipe, as data. They become TOML only where they are shown or stored.

use std::sync::Arc;

use driftscope_graph::{Graph, NodeSet};

use crate::change::Change;
use crate::recipe::{Options, Recipe, Rule, Scales};
use crate::selectors::Scope;

#[derive(Clone, Debug)]
pub enum Edit {
    /// Settings for some nodes, or with `None` for all.
    Rule {
        scope: Option<Arc<Scope>>,
        change: Change,
    },
    /// Transforms for the whole model, with their vectors.
    Transform(Change, Arc<Scales>),
    Options(Options),
    /// Searched weight scales.
    Scales(Arc<Scales>),
    /// Calibrating on the inputs, which no recipe can say.
    Recalibrate,
}

impl PartialEq for Edit {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Rule { scope, change }, Self::Rule { scope: other_scope, change: other }) => {
                change == other && scope == other_scope
            }
            (Self::Transform(change, own), Self::Transform(same, other)) => change == same && Arc::ptr_eq(own, other),
            (Self::Options(own), Self::Options(other)) => own == other,
            (Self::Scales(own), Self::Scales(other)) => Arc::ptr_eq(own, other),
            (Self::Recalibrate, Self::Recalibrate) => true,
            _ => false,
        }
    }
}

/// An edit, before it is known which nodes it is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Cure {
    Setting(Change),
    Option(Options),
}

impl Cure {
    pub fn for_nodes(self, graph: &Graph, nodes: &NodeSet) -> Edit {
        match self {
            Self::Setting(change) => Edit::rule(graph, nodes, change),
            Self::Option(options) => Edit::Options(options),
        }
    }
}

impl Edit {
    pub fn rule(graph: &Graph, nodes: &NodeSet, change: Change) -> Self {
        Self::Rule { scope: Some(Arc::new(Scope::of(graph, nodes))), change }
    }

    pub fn everywhere(change: Change) -> Self {
        Self::Rule { scope: None, change }
    }

    /// Whether it takes nodes off the accelerator.
    pub fn lifts_nodes(&self) -> bool {
        matches!(self, Self::Rule { change, .. } if change.float == Some(true))
    }

    /// What it adds to the file beside the recipe.
    pub fn tensors(&self) -> Option<&Scales> {
        if let Self::Transform(_, tensors) | Self::Scales(tensors) = self { Some(tensors) } else { None }
    }

    /// The lines of a recipe, if lines can say it.
    pub fn to_toml(&self) -> Option<String> {
        match self {
            Self::Rule { scope, change } => {
                let (settings, all) = (toml::to_string(change).ok()?, [String::new()]);
                let selectors = scope.as_ref().map_or(&all[..], |scope| &scope.selectors);
                let rules = selectors.iter().map(|selector| format!("[[rule]]\n{selector}{settings}"));
                Some(rules.collect()).filter(|_| !selectors.is_empty())
            }
            Self::Transform(change, _) => Self::everywhere(*change).to_toml(),
            Self::Options(options) => Some(format!("[options]\n{}", toml::to_string(options).ok()?)),
            Self::Scales(_) | Self::Recalibrate => None,
        }
    }
}

impl Recipe {
    pub fn edited<'a>(&self, edits: impl IntoIterator<Item = &'a Edit>) -> Self {
        let mut recipe = self.clone();
        for edit in edits {
            match edit {
                Edit::Rule { scope, change } => {
                    recipe.rules.push(Rule::for_nodes(scope.as_ref().map(|scope| scope.nodes.clone()), *change));
                }
                Edit::Options(options) => recipe.options = recipe.options.overridden_by(*options),
                Edit::Transform(change, _) => recipe.rules.push(Rule::for_nodes(None, *change)),
                Edit::Scales(_) | Edit::Recalibrate => {}
            }
            if let Some(tensors) = edit.tensors() {
                Arc::make_mut(&mut recipe.scales).extend(tensors.clone());
            }
        }
        recipe
    }
}
