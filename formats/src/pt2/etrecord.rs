//! ExecuTorch's ETRecord: the exported program, and which of its nodes each instruction of a `.pte` comes from.

use std::collections::{BTreeMap, HashMap};

use driftscope_graph::Origin;
use serde::Deserialize;

use super::schema::Program;
use super::{import_program, origin};
use crate::archive::Archive;
use crate::artifact::Reading;
use crate::contents::{Contents, Imported};
use crate::error::Result;
use crate::tensors::torch;

pub const MARK: &str = "ETRECORD_V0";
const EXPORTED: &str = "exported_program";
const EDGE: &str = "edge_dialect_exported_program";

fn edge_entry(archive: &Archive, method: &str) -> String {
    Some(format!("{EDGE}/{method}")).filter(|entry| archive.has(entry)).unwrap_or(EDGE.to_owned())
}

fn program(archive: &Archive, entry: &str) -> Result<Program> {
    serde_json::from_slice(&archive.read(entry)?)
        .map_err(|error| problem!("{entry} is damaged, or from a newer ExecuTorch: {error}"))
}

/// The program as it was exported if the record has that, and else its edge form.
pub fn read(archive: &Archive, reading: &Reading, contents: &mut Contents) -> Result<Imported> {
    contents.format = "ExecuTorch ETRecord".to_owned();
    let method = reading.method.as_deref().unwrap_or("forward");
    let entry =
        if archive.has(EXPORTED) && method == "forward" { EXPORTED.to_owned() } else { edge_entry(archive, method) };
    require!(archive.has(&entry), "it has no program for method `{method}`; choose another with --method");
    let mut tensors = BTreeMap::new();
    for kind in ["state_dict", "constants"] {
        let bytes = archive.read(&format!("{entry}_{kind}"))?;
        let leaves = if bytes.is_empty() { Vec::new() } else { torch::read(&Archive::new(bytes)?)? };
        tensors.extend(leaves.into_iter().filter_map(|leaf| Some((leaf.key?, Ok(leaf.tensor?)))));
    }
    let example = archive.read(&format!("{entry}_example_inputs")).ok();
    let mut imported = import_program(&program(archive, &entry)?, &tensors, example, contents)?;
    let origins = instruction_origins(archive, method).unwrap_or_default();
    imported.aliases = origins
        .into_iter()
        .filter(|(_, (_, is_last))| *is_last)
        .map(|(index, (origin, _))| (format!("0:{index}"), origin.name))
        .collect();
    Ok(imported)
}

#[derive(Deserialize)]
struct Ancestor {
    name: String,
    #[serde(default)]
    from_node: Vec<Ancestor>,
}

/// For each instruction, the exported node that it comes from, and whether it is the last of that node's.
pub fn instruction_origins(archive: &Archive, method: &str) -> Result<HashMap<usize, (Origin, bool)>> {
    require!(archive.has(MARK) && archive.has("debug_handle_map"), "expected an ETRecord made after `to_executorch()`");
    let mut maps: HashMap<String, HashMap<usize, serde_json::Value>> =
        serde_json::from_slice(&archive.read("debug_handle_map")?)?;
    let handles = maps.remove(method).ok_or_else(|| problem!("the ETRecord has no method `{method}`"))?;
    let mut origins = HashMap::new();
    for node in &program(archive, &edge_entry(archive, method))?.graph_module.graph.nodes {
        let ancestors: Vec<Ancestor> =
            node.metadata.from_node.as_deref().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let eldest = std::iter::successors(ancestors.first(), |ancestor| ancestor.from_node.first()).last();
        let own = origin::of(node);
        let handle = node.metadata.debug_handle.as_ref().and_then(|handle| handle.parse::<u64>().ok());
        origins
            .insert(handle, Origin { name: eldest.map_or(own.name.clone(), |ancestor| ancestor.name.clone()), ..own });
    }
    // A delegate has a list of handles, and stands for no one node.
    let mut known: Vec<(usize, &Origin)> =
        handles.iter().filter_map(|(&index, handle)| Some((index, origins.get(&Some(handle.as_u64()?))?))).collect();
    known.sort_by_key(|(index, _)| *index);
    let last: HashMap<&str, usize> = known.iter().map(|(index, origin)| (origin.name.as_str(), *index)).collect();
    Ok(known.iter().map(|&(index, origin)| (index, (origin.clone(), last[origin.name.as_str()] == index))).collect())
}
