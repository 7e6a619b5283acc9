//! Which nodes of two artifacts say that they are the same. That counts only where no values match.

use std::collections::HashMap;

use driftscope_graph::{Class, Graph, Op, Origin, Tensor, ValueId};

use super::{ECHO_DB, HELPED_DB, Link, STRONG_DB, Search};
use crate::align::{Layout, Pair};
use crate::report::Found;

/// What PyTorch's exporter puts before the name of the node that an ONNX node finishes.
const EXPORTED: &str = "node_";

/// Each operator in order, with the tensors that have a name and hold its results.
fn operators(graph: &Graph) -> Vec<(&Origin, Vec<ValueId>)> {
    let (fixed, mut all, mut places) = (graph.fixed_values(), Vec::new(), HashMap::new());
    for (value, _) in graph.nodes().filter(|(value, node)| node.name.is_some() && !fixed[value.index()]) {
        let is_codes = |&step: &ValueId| matches!(graph[step].op, Op::Quantize(_) | Op::Dequantize(_));
        let makers = graph.behind(value).filter(|step| !is_codes(step)).map(|step| &*graph[step].origin);
        for origin in makers.take(1).filter(|origin| origin.class.is_operator()) {
            let place = *places.entry(origin.id).or_insert_with(|| {
                all.push((origin, Vec::new()));
                all.len() - 1
            });
            all[place].1.push(value);
        }
    }
    all
}

fn by_module<'a>(operators: &[(&'a Origin, Vec<ValueId>)]) -> HashMap<&'a str, Vec<usize>> {
    let mut all = HashMap::<_, Vec<_>>::new();
    for (at, (origin, _)) in operators.iter().enumerate().filter(|(_, (origin, _))| !origin.module.is_empty()) {
        all.entry(origin.module.as_str()).or_default().push(at);
    }
    all
}

/// The baseline's value for some of the candidate's: the one operator of the same module, or else of the same name.
pub(super) fn namesakes(baseline: &Graph, candidate: &Graph) -> HashMap<ValueId, ValueId> {
    let (own, theirs) = (operators(baseline), operators(candidate));
    let (own_modules, their_modules) = (by_module(&own), by_module(&theirs));
    let names: HashMap<&str, usize> = theirs.iter().zip(0..).map(|((origin, _), at)| (&origin.name[..], at)).collect();
    let of_module = |origin: &Origin| {
        (own_modules.get(&origin.module[..])?.len() == 1).then_some(())?;
        let all = their_modules.get(&origin.module[..])?;
        let is_converted = |at: &usize| theirs[*at].0.class != origin.class;
        all.iter().copied().find(|&at| theirs[at].0.op == origin.op).or(all.last().copied().filter(is_converted))
    };
    let of_name = |origin: &Origin| {
        let exported = names.get(&format!("{EXPORTED}{}", origin.name)[..]).filter(|_| origin.class == Class::Torch);
        let is_alike = |&&at: &&usize| match (&origin.source, &theirs[at].0.source) {
            (Some(own), Some(other)) => own == other,
            _ => exported.is_some() || origin.op == theirs[at].0.op,
        };
        exported.or(names.get(&origin.name[..])).filter(is_alike).copied()
    };
    let mut found = HashMap::new();
    for (origin, values) in &own {
        let Some(at) = of_module(origin).or_else(|| of_name(origin)) else { continue };
        found.extend(theirs[at].1.iter().copied().zip(values.iter().copied()));
    }
    found
}

impl Search<'_> {
    /// Whether a link that is in doubt would take the partner of a later node of the same name.
    pub(super) fn is_spoken_for(&self, link: &Link) -> bool {
        let same_values = [link.pair.baseline, self.classes[link.pair.baseline.index()]];
        let mut namesakes = same_values.iter().filter_map(|value| self.namesakes[1].get(value));
        link.db < ECHO_DB && namesakes.any(|&later| later > link.pair.candidate)
    }

    /// With little else to go by, a node's namesake is its partner, if the edges allow it.
    pub(super) fn twin(&self, value: ValueId, tensor: &Tensor, links: &[Link]) -> Option<Link> {
        let namesake = *self.namesakes[0].get(&value).filter(|&&own| !self.is_folded(own))?;
        let link = links.iter().find(|link| link.pair.baseline == namesake && !link.is_echo)?;
        // The same transposition with another order is a fault, and no other layout.
        let (own, other) = (&self.baseline[namesake], &self.graph()[value]);
        let is_transposition = matches!(own.op, Op::Permute(_)) && own.origin.op == other.origin.op;
        let plain = self.link(value, tensor, namesake, link.computes, Some(vec![Layout::Same]));
        // Among values that do not match, the best layout is chance.
        let is_as_good = |plain: &Link| is_transposition || (link.db < STRONG_DB && plain.db + HELPED_DB > link.db);
        let link = plain.filter(|plain| self.is_plain(plain) && is_as_good(plain)).unwrap_or(link.clone());
        if link.db >= STRONG_DB {
            return Some(link);
        }
        Some(Link { pair: Pair { found: Found::Topology, ..link.pair.clone() }, ..link })
    }
}
