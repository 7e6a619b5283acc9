//! Ways through the baseline's graph, with the measurements at hand.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use driftscope_graph::{Graph, Op, Origin, ValueId};

use super::Case;
use crate::lockstep::Row;
use crate::metrics::MASK_LEVEL;
use crate::roles::Roles;

pub struct Map<'a> {
    pub graph: &'a Graph,
    pub roles: &'a Roles,
    rows: Vec<Option<&'a Row>>,
    consumers: Vec<Vec<ValueId>>,
    by_origin: HashMap<&'a str, Vec<ValueId>>,
}

impl<'a> Map<'a> {
    pub fn new(case: &Case<'a>) -> Self {
        let graph = case.baseline.graph();
        let (mut rows, mut by_origin) = (vec![None; graph.len()], HashMap::<&str, Vec<ValueId>>::new());
        case.measurement.rows.iter().for_each(|row| rows[row.pair.baseline.index()] = Some(row));
        graph.nodes().for_each(|(value, node)| by_origin.entry(&node.origin.name).or_default().push(value));
        Self { graph, roles: &case.baseline.roles, rows, consumers: graph.consumers(), by_origin }
    }

    /// In the baseline's order.
    pub fn rows(&self) -> impl Iterator<Item = &'a Row> {
        self.rows.iter().flatten().copied()
    }

    pub fn row(&self, value: ValueId) -> Option<&'a Row> {
        self.rows[value.index()]
    }

    /// The values that stand for one of the artifact's nodes. Its result is the last.
    pub fn values(&self, name: &str) -> &[ValueId] {
        self.by_origin.get(name).map_or(&[], Vec::as_slice)
    }

    /// The nearest measured tensors that a value is computed from.
    pub fn sources(&self, value: ValueId) -> Vec<&'a Row> {
        let (mut found, mut seen, mut pending) = (Vec::new(), HashSet::new(), self.graph[value].inputs.clone());
        while let Some(next) = pending.pop() {
            match self.row(next) {
                _ if !seen.insert(next) => {}
                Some(row) => found.push(row),
                None => pending.extend(&self.graph[next].inputs),
            }
        }
        found
    }

    /// Walks back from `value` for as long as a source has the trait too.
    pub fn trace(&self, mut value: ValueId, has_trait: impl Fn(&Row) -> bool) -> ValueId {
        while let Some(source) = self.sources(value).into_iter().find(|row| has_trait(row)) {
            value = source.pair.baseline;
        }
        value
    }

    pub fn holds_mask(&self, value: ValueId) -> bool {
        let is_low = |row: &Row| row.accumulated.baseline.min <= MASK_LEVEL || row.accumulated.baseline.infinite > 0;
        self.roles.feeds_softmax(value) && self.row(value).is_none_or(is_low)
    }

    /// The named nodes, and in graph order the nodes that read them or whatever they are passed on into.
    fn reach(&self, names: impl Iterator<Item = &'a str>, passes_on: impl Fn(ValueId) -> bool) -> Vec<ValueId> {
        let mut pending: Vec<ValueId> = names.flat_map(|name| self.values(name)).copied().collect();
        let mut reached: HashSet<ValueId> = pending.iter().copied().collect();
        while let Some(value) = pending.pop() {
            for &reader in &self.consumers[value.index()] {
                if reached.insert(reader) && passes_on(reader) {
                    pending.push(reader);
                }
            }
        }
        let mut reached: Vec<ValueId> = reached.into_iter().collect();
        reached.sort_unstable();
        reached
    }

    fn names(&self, values: Vec<ValueId>) -> impl Iterator<Item = String> {
        values.into_iter().map(|value| self.graph[value].origin.name.clone())
    }

    fn own(&self, name: &str) -> Option<&'a str> {
        self.by_origin.get_key_value(name).map(|(name, _)| *name)
    }

    /// These nodes and those that read their tensors, which must all be in float for the tensors to be.
    pub fn with_readers(&self, names: &HashSet<String>) -> Vec<String> {
        let moves =
            |value: ValueId| self.graph[value].op.only_moves_data() || matches!(self.graph[value].op, Op::Cast(_));
        self.names(self.reach(names.iter().filter_map(|name| self.own(name)), moves)).collect()
    }

    /// These nodes and all that their mask passes through, up to and with the softmax.
    pub fn with_masked_readers<'b>(&self, origins: impl IntoIterator<Item = &'b Arc<Origin>>) -> HashSet<String> {
        let names = origins.into_iter().filter_map(|origin| self.own(&origin.name));
        self.names(self.reach(names, |value| self.holds_mask(value))).collect()
    }
}
