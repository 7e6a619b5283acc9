//! Which tensors the two graphs' edges allow to be paired, whatever their values.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use driftscope_graph::{Graph, Node, Op, ValueId};

use super::{Choice, LOST_AFTER, Link, REACH, SKIPPING_DB, STRONG_DB, Search, computes};

/// Comparing each of more readers than this with each on the other side would be quadratic.
const CROWD: usize = 32;

/// Which of a crowd of readers are looked at.
#[derive(Clone, Copy)]
pub(super) enum Sight {
    /// Those around the last pair, since exporters keep the order of siblings.
    Near,
    All,
}

/// The nodes from `end` back to where `stops` holds, and the nodes that it holds for. Sizes lead nowhere.
pub(super) fn region(graph: &Graph, end: ValueId, stops: impl Fn(ValueId) -> bool) -> (Vec<ValueId>, Vec<ValueId>) {
    let (mut inside, mut border, mut seen, mut at) = (vec![end], Vec::new(), HashSet::new(), 0);
    while let Some(&next) = inside.get(at).filter(|_| at < 8 * LOST_AFTER) {
        for &input in graph[next]
            .inputs
            .iter()
            .filter(|&&input| !matches!(graph[input].op, Op::Size { .. }) && seen.insert(input))
        {
            if stops(input) { border.push(input) } else { inside.push(input) }
        }
        at += 1;
    }
    (inside, border)
}

impl Search<'_> {
    pub(super) fn is_crowded(&self, anchor: ValueId) -> bool {
        let equals = &self.equals[&self.classes[anchor.index()]];
        equals.len() > CROWD || equals.iter().any(|equal| self.consumers[equal.index()].len() > CROWD)
    }

    fn seen<'v>(&self, values: &'v [ValueId], sight: Sight) -> &'v [ValueId] {
        let next = values.partition_point(|&value| Some(value) <= self.latest);
        match sight {
            Sight::Near if values.len() > CROWD => {
                &values[next.saturating_sub(1).min(values.len() - CROWD / 4)..][..CROWD / 4]
            }
            _ => values,
        }
    }

    /// The baseline's tensors that follow from `anchor` with no pair between, each with whether it is computed from it.
    fn following(&self, anchor: ValueId, sight: Sight) -> BTreeMap<ValueId, bool> {
        // One side may compute twice what the other computes once, or in the other order.
        let mut pending: BTreeSet<ValueId> =
            self.seen(&self.equals[&self.classes[anchor.index()]], sight).iter().copied().chain([anchor]).collect();
        let mut depths: BTreeMap<ValueId, usize> = pending.iter().map(|&root| (root, 0)).collect();
        while let Some(value) = pending.pop_first() {
            let depth = depths[&value];
            for &reader in self
                .seen(&self.consumers[value.index()], sight)
                .iter()
                .filter(|_| depth == 0 || (depth < REACH && !self.partners.contains_key(&value)))
            {
                if self.classes[reader.index()] == self.classes[anchor.index()] {
                    continue;
                }
                let own = depths.entry(reader).or_insert(0);
                *own = (depth + usize::from(computes(&self.baseline[reader].op))).max(*own);
                if !matches!(self.baseline[reader].op, Op::Size { .. }) {
                    pending.insert(reader);
                }
            }
        }
        depths
            .into_iter()
            .filter(|(value, _)| self.length(*value).is_some() && self.baseline[*value].name.is_some())
            .map(|(value, depth)| (value, depth > 0))
            .collect()
    }

    /// What a value of the candidate may be paired with, whether it computes, and the links that it follows from.
    pub(super) fn options(&self, value: ValueId, sight: Sight) -> Option<(Vec<Choice>, bool, Vec<ValueId>)> {
        let graph = self.graph();
        let (inside, mut anchors) =
            region(graph, value, |input| self.links.contains_key(&input) || self.candidate.is_fixed(input));
        anchors.retain(|anchor| self.links.contains_key(anchor));
        if self.links.contains_key(&value) {
            anchors.push(value);
        }
        (inside.iter().filter(|&&inner| graph[inner].name.is_some()).count() <= LOST_AFTER).then_some(())?;
        let is_computed = inside.iter().any(|&inner| computes(&graph[inner].op) && !graph[inner].inputs.is_empty());
        let each: Vec<_> =
            anchors.iter().map(|anchor| self.following(self.links[anchor].pair.baseline, sight)).collect();
        let mut all: BTreeMap<ValueId, (usize, bool)> = BTreeMap::new();
        each.iter().flatten().for_each(|(&option, &computed)| {
            _ = all
                .entry(option)
                .and_modify(|(count, any)| (*count, *any) = (*count + 1, *any || computed))
                .or_insert((1, computed))
        });
        let most = all.values().map(|(count, _)| *count).max()?;
        let fitting = all.into_iter().filter(|&(_, (_, computed))| computed == is_computed);
        Some((fitting.map(|(option, (count, _))| (option, count == most)).collect(), is_computed, anchors))
    }

    /// The nodes that each side computes for a link, back to the pairs before it.
    pub(super) fn regions(&self, link: &Link) -> [Vec<&Node>; 2] {
        let (own, _) = region(self.baseline, link.pair.baseline, |input| {
            self.partners.contains_key(&input) || !self.varies[input.index()]
        });
        let (other, _) = region(self.graph(), link.pair.candidate, |input| {
            self.links.contains_key(&input) || self.candidate.is_fixed(input)
        });
        [
            own.into_iter().map(|value| &self.baseline[value]).collect(),
            other.into_iter().map(|value| &self.graph()[value]).collect(),
        ]
    }

    /// How many matrix products each side computes for a link.
    pub(super) fn products(&self, link: &Link) -> [usize; 2] {
        let products = |node: &&Node| match node.op {
            Op::Attention { .. } => 2,
            _ => usize::from(node.op.has_weights() || matches!(node.op, Op::MatMul | Op::IntProduct(_))),
        };
        self.regions(link).map(|nodes| nodes.iter().map(products).sum())
    }

    /// A residual stream looks alike from layer to layer, so a pair must also take as many matrix products to reach.
    pub(super) fn is_plausible(&self, link: &Link) -> bool {
        let [own, other] = self.products(link);
        own == other || link.is_echo || link.db >= if own < other { STRONG_DB } else { SKIPPING_DB }
    }

    /// Whether a batch norm follows in the baseline, which the candidate has folded into its weights.
    pub(super) fn is_folded(&self, option: ValueId) -> bool {
        let is_norm = |node: &Node| matches!(node.op, Op::BatchNorm { .. });
        matches!(self.consumers[option.index()][..], [reader] if is_norm(&self.baseline[reader]))
            && !self.graph().nodes().any(|(_, node)| is_norm(node))
    }

    /// Whether both sides are one operator away from pairs.
    pub(super) fn is_next(&self, link: &Link) -> bool {
        self.regions(link)
            .iter()
            .all(|nodes| nodes.iter().skip(1).all(|node| node.name.is_none() || !computes(&node.op)))
    }
}
