//! Writes rules that select given nodes, by module where that is shorter.

use std::collections::{BTreeMap, HashSet};

use driftscope_graph::{Graph, Origin};

use crate::toml_file::GLOB_SIGNS;

/// Up to this many nodes are clearest by name.
const FEW_NODES: usize = 8;

/// A glob that matches just this text.
pub fn glob_of(text: &str) -> String {
    text.chars().flat_map(|letter| GLOB_SIGNS.contains(&letter).then_some('\\').into_iter().chain([letter])).collect()
}

/// The same in TOML, where layer numbers may be left open.
fn glob(text: &str, any_layer: bool) -> String {
    let escaped = |part: &str| if any_layer && part.parse::<usize>().is_ok() { "*".to_owned() } else { glob_of(part) };
    toml::Value::from(text.split('.').map(escaped).collect::<Vec<_>>().join(".")).to_string()
}

fn list(globs: &[String]) -> String {
    if let [one] = globs { one.clone() } else { format!("[{}]", globs.join(", ")) }
}

/// Rules that give `settings` to the named nodes of `graph`, or to every node if none is named.
pub fn rules_for(graph: &Graph, nodes: &[String], settings: &str) -> String {
    let rule = |selectors: String| format!("[[rule]]\n{selectors}{settings}\n");
    if nodes.is_empty() {
        return rule(String::new());
    }
    let (wanted, mut seen): (HashSet<&str>, _) = (nodes.iter().map(String::as_str).collect(), HashSet::new());
    let origins = graph.nodes().filter(|(_, node)| !node.inputs.is_empty() || wanted.contains(&*node.origin.name));
    let origins: Vec<&Origin> =
        origins.map(|(_, node)| &*node.origin).filter(|origin| seen.insert(&origin.name)).collect();
    let mut by_path = origins.clone();
    by_path.sort_by_key(|origin| &origin.module);
    let (mut left, mut tried, mut by_op) = (wanted.clone(), HashSet::new(), BTreeMap::<String, Vec<String>>::new());
    for origin in origins.iter().filter(|origin| nodes.len() > FEW_NODES && !origin.module.is_empty()) {
        if !left.contains(&*origin.name) {
            continue;
        }
        let op = format!("op = {}\n", glob(origin.short_op(), false));
        for (any_layer, op) in [(true, ""), (true, &*op), (false, "")] {
            let module = glob(&origin.module, any_layer);
            if !left.contains(&*origin.name) || !tried.insert(format!("{module}{op}")) {
                continue;
            }
            let recipe =
                crate::Recipe::parse(&format!("version = 1\n[[rule]]\nmodule = {module}\n{op}")).unwrap_or_default();
            // One module's nodes lie together. Looking at every node for each module would be quadratic.
            let prefix = if any_layer { "" } else { &*origin.module };
            let selected: Vec<&str> = by_path[by_path.partition_point(|own| &*own.module < prefix)..]
                .iter()
                .take_while(|own| own.module.starts_with(prefix))
                .filter(|own| recipe.rules.iter().any(|rule| rule.selects(own)))
                .map(|own| &*own.name)
                .collect();
            if selected.iter().all(|name| wanted.contains(name))
                && (selected.len() > 1 || op.is_empty())
                && selected.contains(&&*origin.name)
            {
                selected.iter().for_each(|name| _ = left.remove(name));
                by_op.entry(op.to_owned()).or_default().push(module);
            }
        }
    }
    let names: Vec<String> =
        nodes.iter().filter(|name| left.remove(name.as_str())).map(|name| glob(name, false)).collect();
    let by_module = by_op.iter().map(|(op, modules)| rule(format!("module = {}\n{op}", list(modules))));
    by_module.chain((!names.is_empty()).then(|| rule(format!("node = {}\n", list(&names))))).collect()
}
