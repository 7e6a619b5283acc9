//! Tensors that must have the same encoding, because an operator between them does not rescale.

use driftscope_graph::{DType, Graph, ValueId};

use super::Roles;
use crate::settings::SettingsTable;
use crate::vendors::Vendor;

pub struct Sharing {
    leaders: Vec<usize>,
    /// By leader, in graph order.
    groups: Vec<Vec<ValueId>>,
}

impl Sharing {
    pub(super) fn new(graph: &Graph, roles: &Roles, settings: &SettingsTable, vendor: &Vendor) -> Self {
        fn leader(leaders: &mut [usize], mut at: usize) -> usize {
            while leaders[at] != at {
                (leaders[at], at) = (leaders[leaders[at]], leaders[at]);
            }
            at
        }
        let mut leaders: Vec<usize> = (0..graph.len()).collect();
        for (value, node) in graph
            .nodes()
            .filter(|(value, node)| roles.quantized[value.index()] && (vendor.quantizer.shares_encoding)(node))
        {
            // A fixed encoding is for this node's result, so its operands are rescaled to it.
            let stands_apart =
                settings.of(&node.origin).encoding.is_some() || super::given(graph, settings, value).is_some();
            for input in node
                .inputs
                .iter()
                .filter(|input| graph[**input].dtype == DType::F32 && !roles.fused[input.index()] && !stands_apart)
            {
                let pair = [leader(&mut leaders, value.index()), leader(&mut leaders, input.index())];
                leaders[pair[0].max(pair[1])] = pair[0].min(pair[1]);
            }
        }
        let mut groups = vec![Vec::new(); graph.len()];
        for (value, _) in graph.nodes() {
            leaders[value.index()] = leader(&mut leaders, value.index());
            groups[leaders[value.index()]].push(value);
        }
        Self { leaders, groups }
    }

    /// The tensors that share an encoding with `value`, itself included.
    pub fn members(&self, value: ValueId) -> &[ValueId] {
        &self.groups[self.leaders[value.index()]]
    }
}
