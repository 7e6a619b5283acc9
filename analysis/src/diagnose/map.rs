//! Ways through the baseline's graph, with the measurements at hand.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use driftscope_graph::op::{Binary, Unary};
use driftscope_graph::{Graph, NodeSet, Op, Origin, OriginId, ValueId};
use driftscope_measures::metrics::MASK_LEVEL;
use driftscope_measures::{OutputRow, Roles};

use super::suspect::{Nodes, ids, role};
use crate::baseline::Baseline;
use crate::lockstep::{Measurement, Row};

pub struct Map<'a> {
    pub graph: &'a Graph,
    pub roles: &'a Roles,
    pub outputs: &'a [OutputRow],
    rows: Vec<Option<&'a Row>>,
    consumers: Vec<Vec<ValueId>>,
    by_origin: HashMap<OriginId, Vec<ValueId>>,
}

impl<'a> Map<'a> {
    pub fn new(baseline: &'a Baseline, measurement: &'a Measurement) -> Self {
        Self::of_rows(baseline, &measurement.rows, &measurement.outputs)
    }

    pub fn of_rows(baseline: &'a Baseline, measured: &'a [Row], outputs: &'a [OutputRow]) -> Self {
        let graph = baseline.graph();
        let (mut rows, mut by_origin) = (vec![None; graph.len()], HashMap::<OriginId, Vec<ValueId>>::new());
        for row in measured.iter() {
            rows[row.pair.baseline.index()] = Some(row);
        }
        for (value, node) in graph.nodes() {
            by_origin.entry(node.origin.id).or_default().push(value);
        }
        Self { graph, roles: &baseline.roles, outputs, rows, consumers: graph.consumers(), by_origin }
    }

    /// In the baseline's order.
    pub fn rows(&self) -> impl Iterator<Item = &'a Row> {
        self.rows.iter().flatten().copied()
    }

    pub fn row(&self, value: ValueId) -> Option<&'a Row> {
        self.rows[value.index()]
    }

    pub fn origin(&self, row: &Row) -> &'a Arc<Origin> {
        &self.graph[row.pair.baseline].origin
    }

    pub fn origins(&self, rows: &[&Row]) -> Nodes {
        rows.iter().map(|row| self.origin(row).clone()).collect()
    }

    /// The values that stand for one of the artifact's nodes.
    fn values(&self, node: OriginId) -> &[ValueId] {
        self.by_origin.get(&node).map_or(&[], Vec::as_slice)
    }

    pub fn result(&self, node: OriginId) -> Option<ValueId> {
        self.values(node).last().copied()
    }

    pub fn local_db(&self, node: OriginId) -> f64 {
        let rows = self.values(node).iter().filter_map(|&value| self.row(value));
        rows.map(|row| row.local.sqnr_db()).fold(f64::INFINITY, f64::min)
    }

    /// The size of the errors that these nodes add, each relative to its own tensor: a guess at their damage.
    pub fn local_error(&self, nodes: &Nodes) -> f64 {
        nodes.iter().map(|origin| 10f64.powf(-self.local_db(origin.id).max(0.0) / 10.0)).sum::<f64>().sqrt()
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

    /// Where the mask is born that `value` holds or reads, if it has one.
    pub fn mask_source(&self, value: ValueId) -> Option<Arc<Origin>> {
        let is_mask = |row: &Row| self.holds_mask(row.pair.baseline);
        let has_mask = self.row(value).is_some_and(is_mask) || self.sources(value).into_iter().any(is_mask);
        let last = has_mask.then(|| self.trace(value, is_mask))?;
        // A stored mask that the candidate has changed is not aligned, but it is still the source.
        let is_stored_mask = |&input: &ValueId| {
            let is_low =
                |mask: &driftscope_graph::Tensor| mask.values::<f32>().iter().any(|&value| value <= MASK_LEVEL);
            self.graph[input].name.is_some()
                && self.roles.feeds_softmax(input)
                && self.graph[input].constant().is_some_and(is_low)
        };
        let behind = |&input: &ValueId| {
            std::iter::successors(Some(input), |&step| {
                self.graph[step].inputs.first().copied().filter(|_| self.graph[step].op.only_moves_data())
            })
        };
        Some(
            self.graph[self.graph[last].inputs.iter().flat_map(behind).find(is_stored_mask).unwrap_or(last)]
                .origin
                .clone(),
        )
    }

    /// Whether a zero here makes a later result infinite or NaN.
    pub fn must_not_be_zero(&self, value: ValueId) -> bool {
        let keeps_zero = |step: ValueId| {
            self.graph[step].op.only_moves_data()
                || matches!(self.graph[step].op, Op::Cast(_) | Op::Unary(Unary::Sqrt | Unary::Abs | Unary::Pow(0.5)))
        };
        let reached = self.reach_from(vec![value], keeps_zero);
        let is_carried = |operand: &ValueId| *operand == value || (keeps_zero(*operand) && reached.contains(operand));
        reached.iter().map(|&reader| &self.graph[reader]).any(|reader| match reader.op {
            Op::Binary(Binary::Div) => is_carried(&reader.inputs[1]),
            Op::Unary(Unary::Pow(exponent)) => exponent < 0.0 && is_carried(&reader.inputs[0]),
            Op::Unary(Unary::Reciprocal | Unary::Rsqrt | Unary::Log | Unary::Log2 | Unary::Log10) => {
                is_carried(&reader.inputs[0])
            }
            _ => false,
        })
    }

    /// The value, and those that its elements are merely moved into.
    pub fn moved_into(&self, value: ValueId) -> Vec<ValueId> {
        let moves = |step: ValueId| self.graph[step].op.only_moves_data();
        self.reach_from(vec![value], moves).into_iter().filter(|&step| step == value || moves(step)).collect()
    }

    /// If the node is one step of a small module without a product, such as a norm: all the nodes of all such modules.
    pub fn like_modules(&self, origin: &Origin) -> Option<NodeSet> {
        const STEPS: std::ops::RangeInclusive<usize> = 3..=16;
        let nodes =
            || self.graph.nodes().map(|(_, node)| node).filter(|node| node.name.is_some() && !node.inputs.is_empty());
        let own: Vec<_> = nodes().filter(|node| node.origin.module == origin.module).collect();
        let multiplies = |op: &Op| op.has_weights() || matches!(op, Op::MatMul | Op::Attention { .. });
        if origin.module.is_empty() || !STEPS.contains(&own.len()) || own.iter().any(|node| multiplies(&node.op)) {
            return None;
        }
        let wanted = role(origin);
        let alike = nodes().filter(|node| node.origin.op == origin.op && role(&node.origin) == wanted);
        let modules: HashSet<&str> = alike.map(|node| &*node.origin.module).collect();
        Some(ids(nodes().filter(|node| modules.contains(&*node.origin.module)).map(|node| &node.origin)))
    }

    /// The layers among these nodes, and those whose weights are among them.
    pub fn layers_of(&self, nodes: &NodeSet) -> NodeSet {
        let is_layer = |node: &OriginId| self.values(*node).iter().any(|&value| self.graph[value].op.has_weights());
        let (layers, weights): (NodeSet, NodeSet) = nodes.iter().partition(is_layer);
        self.with_readers(&weights).iter().filter(is_layer).chain(layers.iter()).collect()
    }

    /// These nodes, and those that read them or whatever they are passed on into.
    fn reach(&self, nodes: &NodeSet, passes_on: impl Fn(ValueId) -> bool) -> NodeSet {
        let values = nodes.iter().flat_map(|node| self.values(node)).copied().collect();
        ids(self.reach_from(values, passes_on).into_iter().map(|value| &self.graph[value].origin))
    }

    /// In graph order.
    fn reach_from(&self, mut pending: Vec<ValueId>, passes_on: impl Fn(ValueId) -> bool) -> Vec<ValueId> {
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

    /// These nodes and those that read their tensors, which must all be in float for the tensors to be.
    pub fn with_readers(&self, nodes: &NodeSet) -> NodeSet {
        self.reach(nodes, |value| self.graph[value].op.only_moves_data() || matches!(self.graph[value].op, Op::Cast(_)))
    }

    /// These nodes and all that their mask passes through, up to and with the softmax.
    pub fn with_masked_readers(&self, nodes: &NodeSet) -> NodeSet {
        self.reach(nodes, |value| self.holds_mask(value))
    }
}
