//! Pairs outputs and written buffers as a caller would take them, whatever their values are.

use std::collections::{BTreeSet, HashMap};

use driftscope_graph::{Class, Graph, Op, Tensor, ValueId};

use super::{Link, STRONG_DB, Search};
use crate::align::{Feed, Layout, Likeness, Pair, real};
use crate::breach::{Breach, Fault};
use crate::report::Found;

fn has(graph: &Graph, class: Class) -> bool {
    graph.nodes().any(|(_, node)| node.origin.class == class)
}

/// A `.pte` knows its buffers only by their places among its values.
fn is_numbered(name: &str) -> bool {
    name.strip_prefix("value_").is_some_and(|place| place.parse::<usize>().is_ok())
}

impl Search<'_> {
    /// For each of the baseline's results, the place of the candidate's that stands for it.
    fn counterparts(&self, tensors: &[Option<Tensor>]) -> Vec<Option<usize>> {
        let graphs = [self.baseline, self.graph()];
        let [own, others] = graphs.map(|graph| Vec::from_iter(graph.named_results()));
        let [own_outputs, other_outputs] = graphs.map(|graph| graph.outputs.len());
        // PyTorch returns a tuple, in which the nodes' names mean nothing.
        let has_names = !graphs.iter().all(|graph| has(graph, Class::Torch));
        let by_name: HashMap<(&str, bool), usize> =
            others.iter().enumerate().map(|(at, (name, _))| ((*name, at < other_outputs), at)).collect();
        let mut free = BTreeSet::from_iter(0..others.len());
        let namesake = |(at, (name, _)): (usize, &(&str, ValueId))| {
            let is_output = at < own_outputs;
            let is_telling = if is_output { has_names } else { !is_numbered(name) };
            by_name.get(&(*name, is_output)).copied().filter(|other| is_telling && free.remove(other))
        };
        let mut places: Vec<Option<usize>> = own.iter().enumerate().map(namesake).collect();
        let open = Vec::from_iter((0..own.len()).filter(|&at| places[at].is_none()));
        // A delegate's outputs are in an order of its own.
        let is_in_order = open.iter().filter(|&&at| at < own_outputs).count() == free.range(..other_outputs).count()
            && !graphs.iter().any(|graph| has(graph, Class::Tosa));
        for at in open {
            let fits = |other: &&usize| tensors[**other].as_ref().map(Tensor::len) == self.length(own[at].1);
            let (outputs, buffers) = (|| free.range(..other_outputs), free.range(other_outputs..));
            places[at] = match at < own_outputs {
                true if is_in_order => outputs().next(),
                true => outputs().find(fits),
                // Nor does a caller see the order of the buffers.
                false => self.truth(own[at].1).and_then(|truth| {
                    let likeness = |other: &usize| {
                        let reals = real(graphs[1], others[*other].1, tensors[*other].clone()?);
                        Some(Likeness::of(&truth, &reals, None).db)
                    };
                    let scored = buffers.chain(outputs()).filter(fits).map(|other| (likeness(other), other));
                    scored.reduce(|best, next| if next.0 > best.0 { next } else { best }).map(|(_, other)| other)
                }),
            }
            .copied();
            if let Some(other) = places[at] {
                free.remove(&other);
            }
        }
        places
    }

    /// One of the baseline's results against the candidate's `value`, which is `tensor`.
    fn output_link(&self, result: ValueId, value: ValueId, tensor: &Tensor) -> Option<Link> {
        let (node, truth) = (&self.baseline[result], self.truth(result)?);
        let codes = node.inputs.first().filter(|_| matches!(node.op, Op::Dequantize(_)));
        let option = codes.copied().filter(|codes| self.length(*codes).is_some()).unwrap_or(result);
        let as_it_is = || {
            let (encoding, scale) = (self.graph()[value].encoding.clone(), super::Scale::Stored);
            let pair = Pair {
                baseline: option,
                candidate: value,
                encoding,
                scale,
                layout: Layout::Same,
                found: Found::Topology,
            };
            Link { pair, db: f64::NEG_INFINITY, shape: tensor.shape().to_vec(), computes: true, is_echo: false }
        };
        // Ids may be floats on one side, and an output may be empty.
        self.link(value, tensor, option, true, (tensor.shape() == truth.shape()).then(|| vec![Layout::Same]))
            .or_else(|| (tensor.len() == truth.len()).then(as_it_is))
    }

    pub(super) fn output_pairs(&mut self, feed: &Feed) -> (Vec<(String, Pair)>, Vec<Breach>) {
        let (baseline, graph) = (self.baseline, self.candidate.graph());
        self.window.borrow_mut().rewind();
        let others: Vec<ValueId> = graph.results().collect();
        let tensors: Vec<Option<Tensor>> = others.iter().map(|&other| self.own(other)).collect();
        let is_channels_last =
            [baseline, graph].iter().any(|graph| has(graph, Class::Tosa) || has(graph, Class::LiteRt))
                || feed.0.iter().any(|fed| fed.layout != Layout::Same);
        let (mut pairs, mut breaches) = (Vec::new(), Vec::new());
        for (at, ((name, result), place)) in baseline.named_results().zip(self.counterparts(&tensors)).enumerate() {
            let breach = |fault: Fault| Breach::new(name, result, fault);
            let Some((value, tensor)) = place.and_then(|other| Some((others[other], tensors[other].as_ref()?))) else {
                breaches.push(breach(if at < baseline.outputs.len() { Fault::Missing } else { Fault::Unwritten }));
                continue;
            };
            // Codes whose scales are kept in another buffer are judged where they are read.
            let is_coded =
                baseline[result].dtype.is_float() && !tensor.dtype().is_float() && graph[value].encoding.is_none();
            if is_coded && at >= baseline.outputs.len() {
                continue;
            }
            let Some(link) = self.output_link(result, value, tensor) else {
                let is_its = |&(_, other): &(&str, ValueId)| {
                    self.length(other) == Some(tensor.len())
                        && self.output_link(other, value, tensor).is_some_and(|link| link.db >= STRONG_DB)
                };
                let shapes =
                    [self.window.borrow().shape(result).unwrap_or_default(), tensor.shape()].map(<[_]>::to_vec);
                let other = baseline.named_results().find(is_its);
                let fault = other.map_or(Fault::Size(shapes), |(other, _)| Fault::Swapped(other.to_owned()));
                breaches.push(breach(fault).at(graph[value].label()));
                continue;
            };
            if let Some(order) = link.pair.layout.order().filter(|_| !is_channels_last) {
                breaches.push(breach(Fault::Transposed(order.to_vec())).at(graph[value].label()));
            }
            let is_new = !self.links.contains_key(&value) && !self.partners.contains_key(&link.pair.baseline);
            if is_new && self.is_eligible(value) {
                self.insert(Link { pair: Pair { found: Found::Topology, ..link.pair.clone() }, ..link.clone() });
            }
            pairs.push((name.to_owned(), Pair { baseline: result, ..link.pair }));
        }
        (pairs, breaches)
    }
}
