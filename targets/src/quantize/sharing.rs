//! Tensors that have one observer, and so one encoding.

use driftscope_graph::{DType, Graph, Node, ValueId};

use super::roles::Roles;
use crate::prepare::folded_constants;
use crate::settings::SettingsTable;
use crate::vendors::Tools;
use crate::vendors::quantizer::Annotation;

#[derive(Clone, Default)]
pub struct Group {
    /// In graph order.
    pub members: Vec<ValueId>,
    /// The tensors that its observer sees, each as often as it is shown them.
    pub observed: Vec<ValueId>,
}

pub struct Sharing {
    leaders: Vec<usize>,
    /// By leader.
    groups: Vec<Group>,
    /// Constants of which each reader has a copy, so that they join no two groups.
    copied: Vec<bool>,
    /// Each node's bits, in a flow where a wider node does not share its operands' observer. Else all are the same.
    widths: Vec<u32>,
}

fn leader(leaders: &mut [usize], mut at: usize) -> usize {
    while leaders[at] != at {
        (leaders[at], at) = (leaders[leaders[at]], leaders[at]);
    }
    at
}

impl Sharing {
    pub fn new(graph: &Graph, roles: &Roles, settings: &SettingsTable, tools: &Tools) -> Self {
        let width = |node: &Node| {
            if tools.quantizer.parts_by_width { settings.of(&node.origin).activation(tools).bits } else { 0 }
        };
        let widths = Vec::from_iter(graph.nodes().map(|(_, node)| width(node)));
        let copied = folded_constants(graph, tools);
        let (mut leaders, mut shown_again) = (Vec::from_iter(0..graph.len()), Vec::new());
        for (value, node) in graph.nodes() {
            if roles[value].computes && (tools.quantizer.is_between_views)(node) {
                shown_again.extend(node.inputs.iter().chain(&node.inputs).chain([&value]).map(|&own| (own, own)));
            }
            let sharers = match roles[value].annotation {
                Annotation::Shared => usize::MAX,
                Annotation::Inherited => 1,
                _ => 0,
            };
            for &input in node.inputs.iter().filter(|&&input| graph[input].dtype == DType::F32).take(sharers) {
                if copied[input.index()] || widths[value.index()] > widths[input.index()] {
                    shown_again.push((value, input));
                    continue;
                }
                let pair = [leader(&mut leaders, value.index()), leader(&mut leaders, input.index())];
                leaders[pair[0].max(pair[1])] = pair[0].min(pair[1]);
            }
        }
        let mut groups = vec![Group::default(); graph.len()];
        for (value, node) in graph.nodes() {
            leaders[value.index()] = leader(&mut leaders, value.index());
            let (group, role) = (&mut groups[leaders[value.index()]], roles[value]);
            group.members.push(value);
            if node.dtype == DType::F32 && !role.is_inner && role.annotation != Annotation::Inherited {
                group.observed.push(value);
            }
        }
        for (member, tensor) in shown_again {
            groups[leaders[member.index()]].observed.push(tensor);
        }
        Self { leaders, groups, copied, widths }
    }

    /// The same number for all the tensors of a group, below the graph's length.
    pub fn number(&self, value: ValueId) -> usize {
        self.leaders[value.index()]
    }

    pub fn group(&self, value: ValueId) -> &Group {
        &self.groups[self.number(value)]
    }

    /// A tensor of the group in whose encoding `reader` reads `input`.
    pub fn read_as(&self, roles: &Roles, reader: ValueId, input: ValueId) -> ValueId {
        let is_apart = self.copied[input.index()] || self.widths[reader.index()] > self.widths[input.index()];
        if is_apart && roles[reader].annotation == Annotation::Shared { reader } else { input }
    }
}
