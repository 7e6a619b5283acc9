//! A recipe as ai-edge-quantizer reads it.

use driftscope_graph::{Class, Graph, NodeSet, Origin, is_among};
use serde_json::{Value, json};

use crate::change::{Grouping, ObserverKind, Settings};
use crate::recipe::Recipe;
use crate::settings::SettingsTable;
use crate::target::Target;
use crate::vendors::Tools;
use crate::vendors::litert::{LITERT, is_in_json_recipe};
use crate::{Result, TargetError};

/// In the first entry, if the observer is min-max. The quantizer passes over it, and `driftscope.litert` reads it.
pub const OBSERVER_KEY: &str = "driftscope_observer";

/// It is matched against the names of all of an operator's results, each with a semicolon after it.
fn pattern(origin: &Origin) -> String {
    let escaped = |own: char| if own.is_ascii_punctuation() { format!("\\{own}") } else { own.to_string() };
    let end = if is_among(origin.short_op(), "SPLIT SPLIT_V TOPK_V2 UNPACK") { "" } else { "$" };
    format!("^{};{end}", String::from_iter(origin.name.chars().map(escaped)))
}

fn entry(pattern: &str, operation: &str, settings: &Settings, tools: &Tools) -> Value {
    if settings.float.is_some() {
        return json!({ "regex": pattern, "operation": operation, "algorithm_key": "no_quantize" });
    }
    let (activation, weight) = (settings.activation(tools), settings.weight);
    let grouping = if settings.grouping == Some(Grouping::Tensor) { "TENSORWISE" } else { "CHANNELWISE" };
    json!({
        "regex": pattern,
        "operation": operation,
        "algorithm_key": "min_max_uniform_quantize",
        "op_config": {
            "activation_tensor_config":
                { "num_bits": activation.bits, "symmetric": activation.symmetric, "granularity": "TENSORWISE", "dtype": "INT" },
            "weight_tensor_config": { "num_bits": weight.bits, "symmetric": true, "granularity": grouping, "dtype": "INT" },
            "compute_precision": "INTEGER",
        },
    })
}

/// An entry for the whole model, and one for each operator that the rules change. A later one overrides.
pub fn json_recipe(graph: &Graph, target: Target, recipe: &Recipe) -> Result<Value> {
    let target = target.for_graph(graph);
    let operators = || graph.nodes().map(|(_, node)| node).filter(|node| node.origin.class == Class::LiteRt);
    let Some(tools) =
        target.tools().filter(|_| *target.backend == LITERT && target.scheme.is_some() && operators().next().is_some())
    else {
        return Err(TargetError::Unfit(
            "ai-edge-quantizer's recipe is for a float .tflite, and the target litert:8a8w or litert:16a8w".to_owned(),
        ));
    };
    let is_lost = |rule: &crate::recipe::Rule| rule.selectors.are_for(target) && !is_in_json_recipe(&rule.change);
    let lost = recipe.rules.iter().position(is_lost).map(|at| format!("rule {}", at + 1));
    if let Some(lost) = lost.or((!recipe.scales.is_empty()).then(|| "searched scales".to_owned())) {
        return Err(TargetError::Unfit(format!(
            "ai-edge-quantizer has no setting for {lost}; it takes `float`, `scheme`, `activation_bits`, `weight_bits` of 4 or 8, `granularity` by tensor or channel, and one `observer` for the whole model, min-max or a moving average"
        )));
    }
    let (table, mut seen) = (SettingsTable::new(graph, target, recipe), NodeSet::default());
    let (mut default, layers) = (Settings::new(graph, target), operators().filter(|node| node.op.has_weights()));
    let layers = NodeSet::from_iter(layers.map(|node| node.origin.id));
    let observer = operators().next().map_or(default.observer, |node| table.of(&node.origin).observer);
    if let Some(other) = operators().find(|node| table.of(&node.origin).observer != observer) {
        return Err(TargetError::Unfit(format!(
            "ai-edge-quantizer has one observer for the whole model, and node `{}` has another than the first; set `observer` in a rule with no selectors",
            other.origin.name
        )));
    }
    default.observer = observer;
    let mut entries = vec![entry(".*", "*", &default, tools)];
    if observer == ObserverKind::MinMax {
        entries[0][OBSERVER_KEY] = json!("min-max");
    }
    for origin in operators().map(|node| &node.origin).filter(|origin| seen.insert(origin.id)) {
        let mut own = table.of(origin).clone();
        // An operator that does not take the weights' settings would be left in float.
        if !layers.contains(origin.id) || (own.weight.bits < 8 && origin.short_op().starts_with("DEPTHWISE")) {
            (own.weight, own.grouping) = (default.weight, default.grouping);
        }
        if own != default {
            entries.push(entry(&pattern(origin), "*", &own, tools));
        }
    }
    // It quantizes the model's inputs and outputs as two operators of their own.
    let inputs = Vec::from_iter(graph.inputs.iter().map(|input| input.value));
    for (operation, values) in [("INPUT", inputs), ("OUTPUT", graph.outputs.iter().map(|own| own.value).collect())] {
        let of_each = values.iter().map(|&value| table.of(&graph[value].origin));
        if let Some(finest) = of_each.max_by_key(|own| (own.float.is_some(), own.activation(tools).bits)) {
            let mut own = finest.clone();
            (own.weight, own.grouping) = (default.weight, default.grouping);
            if own != default {
                entries.push(entry(".*", operation, &own, tools));
            }
        }
    }
    Ok(entries.into())
}
