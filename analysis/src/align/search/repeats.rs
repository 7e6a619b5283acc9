//! Tensors that the baseline reshapes or computes twice, and the candidate has only once.

use std::collections::{BTreeSet, HashMap};

use driftscope_graph::{Graph, ValueId};

use super::{Link, STRONG_DB, Search, rearranges};
use crate::align::{Layout, Pair};

/// For each value, the first that has the same elements in any order.
pub fn equal_values(graph: &Graph) -> Vec<ValueId> {
    let (mut classes, mut firsts) = (Vec::<ValueId>::new(), HashMap::new());
    for (value, node) in graph.nodes() {
        let operands: Vec<ValueId> = node.inputs.iter().map(|input| classes[input.index()]).collect();
        classes.push(match node.scalar() {
            _ if rearranges(&node.op) => operands[0],
            None if operands.is_empty() => value,
            scalar => *firsts.entry((format!("{:?} {scalar:?}", node.op), operands)).or_insert(value),
        });
    }
    classes
}

#[derive(Default)]
pub struct Repeats {
    /// For each class of the baseline's, the candidate's values that were ever linked with it.
    holders: HashMap<ValueId, BTreeSet<ValueId>>,
    /// By the holder, its partner and the repeat: the layout that it had with that partner, and its link to the repeat.
    judged: HashMap<[ValueId; 3], (Layout, Option<Link>)>,
}

impl Repeats {
    pub fn note(&mut self, class: ValueId, holder: ValueId) {
        self.holders.entry(class).or_default().insert(holder);
    }
}

impl Search<'_> {
    /// The pairs whose candidate's value may also stand for `repeat`.
    fn holders_of(&self, repeat: ValueId) -> Vec<Pair> {
        if self.baseline[repeat].name.is_none() || self.length(repeat).is_none() || self.partners.contains_key(&repeat)
        {
            return Vec::new();
        }
        let class = self.classes[repeat.index()];
        let holders = self.repeats.holders.get(&class).into_iter().flatten();
        let pairs = holders.filter_map(|holder| Some(&self.links.get(holder)?.pair));
        pairs
            .filter(|pair| self.classes[pair.baseline.index()] == class && self.graph()[pair.candidate].name.is_some())
            .cloned()
            .collect()
    }

    fn repeat_link(&mut self, pair: &Pair, repeat: ValueId) -> Option<Link> {
        let (holder, key) = (pair.candidate, [pair.candidate, pair.baseline, repeat]);
        if let Some((_, link)) = self.repeats.judged.get(&key).filter(|(layout, _)| *layout == pair.layout) {
            return link.clone();
        }
        let truth = self.truth(pair.baseline)?;
        let tensor = pair.substitute(&truth, &self.links[&holder].shape, self.graph()[holder].dtype);
        let link = tensor.and_then(|tensor| self.link(holder, &tensor, repeat, false, None));
        let link = link.filter(|link| link.db >= STRONG_DB);
        self.repeats.judged.insert(key, (pair.layout.clone(), link.clone()));
        link
    }

    /// Judges the repeats that the search has just passed, which spares the baseline another pass at the end.
    pub(super) fn judge_passed_repeats(&mut self) {
        let Some(latest) = self.latest else { return };
        let at_hand = self.window.borrow().at_hand();
        for &repeat in at_hand.range(..latest) {
            for pair in self.holders_of(repeat).iter().filter(|pair| at_hand.contains(&pair.baseline)) {
                self.repeat_link(pair, repeat);
            }
        }
    }

    pub(super) fn repeated_pairs(&mut self) -> Vec<Pair> {
        self.window.borrow_mut().rewind();
        let mut pairs = Vec::new();
        for (repeat, _) in self.baseline.nodes() {
            let links =
                Vec::from_iter(self.holders_of(repeat).iter().filter_map(|pair| self.repeat_link(pair, repeat)));
            let best = links.into_iter().max_by(|a, b| self.merit(a).total_cmp(&self.merit(b)));
            pairs.extend(best.map(|link| link.pair));
        }
        pairs
    }
}
