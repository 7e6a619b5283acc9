//! Finds the selectors of rules for given nodes, by module where it can: that survives a new export.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use driftscope_graph::{Graph, NodeSet, Origin, OriginId};

use crate::recipe::Selectors;
use crate::toml_file::{GLOB_SIGNS, Patterns};

/// Up to this many nodes are clearer by name than in several rules, if some of them need their names anyway.
const FEW_NODES: usize = 8;

/// A glob that matches just this text.
fn escaped(text: &str) -> String {
    text.chars().flat_map(|letter| GLOB_SIGNS.contains(&letter).then_some('\\').into_iter().chain([letter])).collect()
}

/// A glob for a module's path, with each of its numbers as `number` writes it.
fn module_glob(module: &str, number: impl Fn(&str) -> String) -> String {
    let part = |part: &str| if part.parse::<usize>().is_ok() { number(part) } else { escaped(part) };
    module.split('.').map(part).collect::<Vec<_>>().join(".")
}

fn line(key: &str, globs: Vec<String>) -> String {
    let value = if let [one] = &globs[..] { toml::Value::from(one.as_str()) } else { globs.into() };
    format!("{key} = {value}\n")
}

/// Modules that differ only in their first number become one glob, such as `layers.{0,7}.down`.
fn merged(globs: Vec<String>) -> Vec<String> {
    let (mut families, mut places) = (Vec::<(Vec<&str>, Option<usize>, BTreeSet<usize>)>::new(), HashMap::new());
    for glob in &globs {
        let mut parts: Vec<&str> = glob.split('.').collect();
        let at = parts.iter().position(|part| part.parse::<usize>().is_ok_and(|number| number.to_string() == *part));
        let number = at.and_then(|at| std::mem::take(&mut parts[at]).parse::<usize>().ok());
        let place = *places.entry(parts.clone()).or_insert(families.len());
        if place == families.len() {
            families.push((parts, at, BTreeSet::new()));
        }
        families[place].2.extend(number);
    }
    let joined = |(parts, at, numbers): (Vec<&str>, Option<usize>, BTreeSet<usize>)| {
        let list = numbers.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let list = if numbers.len() > 1 { format!("{{{list}}}") } else { list };
        let parts = parts.iter().enumerate().map(|(index, part)| if Some(index) == at { &*list } else { part });
        parts.collect::<Vec<_>>().join(".")
    };
    families.into_iter().map(joined).collect()
}

/// The nodes that an edit is for, and how rules name them.
#[derive(Debug, PartialEq)]
pub struct Scope {
    /// Just those that the rules select. A rule for a module selects its stored tensors too.
    pub nodes: NodeSet,
    /// The lines of each rule's selectors.
    pub selectors: Vec<String>,
}

impl Scope {
    pub fn of(graph: &Graph, nodes: &NodeSet) -> Self {
        let (mut computed, mut seen) = (NodeSet::default(), NodeSet::default());
        computed.extend(graph.nodes().filter(|(_, node)| !node.inputs.is_empty()).map(|(_, node)| node.origin.id));
        let others = &computed - nodes;
        let origins: Vec<&Origin> =
            graph.nodes().map(|(_, node)| &*node.origin).filter(|own| seen.insert(own.id)).collect();
        let wanted = || origins.iter().filter(|origin| nodes.contains(origin.id));
        let by_name = |covered: &NodeSet| {
            let names: Vec<String> =
                wanted().filter(|own| !covered.contains(own.id)).map(|own| escaped(&own.name)).collect();
            (!names.is_empty()).then(|| line("node", names))
        };
        let mut by_path = origins.clone();
        by_path.sort_by_key(|origin| &origin.module);
        let (mut covered, mut tried) = (NodeSet::default(), BTreeSet::new());
        let mut by_op = BTreeMap::<Option<String>, Vec<String>>::new();
        for origin in wanted().filter(|origin| !origin.module.is_empty() && computed.contains(origin.id)) {
            let any_layer = module_glob(&origin.module, |_| "*".to_owned());
            let this_layer = module_glob(&origin.module, str::to_owned);
            let op = Some(escaped(origin.short_op()));
            // One module's nodes lie together. Looking at every node for each module would be quadratic.
            for (module, op, prefix) in [
                (&any_layer, None, ""),
                (&any_layer, op.clone(), ""),
                (&this_layer, None, &*origin.module),
                (&this_layer, op, &*origin.module),
            ] {
                if covered.contains(origin.id) || !tried.insert((module.clone(), op.clone(), prefix)) {
                    continue;
                }
                let patterns = |glob: &String| Patterns::new(vec![glob.clone()]).ok();
                let selectors = Selectors::of_module(patterns(module), op.as_ref().and_then(patterns));
                let selected: Vec<OriginId> = by_path[by_path.partition_point(|own| &*own.module < prefix)..]
                    .iter()
                    .take_while(|own| own.module.starts_with(prefix))
                    .filter(|own| selectors.select(own))
                    .map(|own| own.id)
                    .collect();
                let fits = selected.contains(&origin.id) && !selected.iter().any(|&own| others.contains(own));
                if fits {
                    covered.extend(selected);
                    by_op.entry(op).or_default().push(module.clone());
                }
            }
        }
        let rule = |(op, modules): (Option<String>, Vec<String>)| {
            line("module", merged(modules)) + &op.map_or(String::new(), |op| line("op", vec![op]))
        };
        let selectors: Vec<String> = by_op.into_iter().map(rule).chain(by_name(&covered)).collect();
        if nodes.len() <= FEW_NODES && selectors.len() > 1 && by_name(&covered).is_some() {
            return Self { nodes: nodes.clone(), selectors: Vec::from_iter(by_name(&NodeSet::default())) };
        }
        Self { nodes: nodes | &covered, selectors }
    }
}
