//! Where in an attention's keys each position lies.

use std::ops::Range;

use driftscope_graph::Tensor;

use super::driver::Call;
use super::io::Update;
use super::sites::{View, entry, sqnr_db};

/// An entry that agrees to this with a position's key is taken for it, whatever its rounding.
const RECOGNISED_DB: f64 = 10.0;

/// By position. One that the cache has no more room for has none.
pub type Slots = Vec<Option<usize>>;

/// The rule of a graph, or of its runner.
#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    /// Each position at its own slot, and from the start again when the cache is full.
    Ring,
    /// The same until it is full, and then the newest last.
    Rolling,
    /// The past in the runner's cache, and the call's own tokens after it.
    Appended(Update),
}

impl Placement {
    /// Among `count` slots, in a call on `positions` that is padded to `rows`.
    pub fn slots(self, count: usize, positions: &Range<usize>, rows: usize) -> Slots {
        let from_end = |position: usize| (count + position).checked_sub(positions.start + rows);
        let slot = |position: usize| match self {
            Self::Appended(Update::SmartMask) if position < positions.start && positions.start + rows <= count => {
                Some(position)
            }
            Self::Appended(_) => from_end(position),
            _ if positions.end <= count => Some(position),
            Self::Ring => position.checked_rem(count).filter(|_| position + count >= positions.end),
            Self::Rolling => from_end(position),
        };
        (0..positions.end).map(slot).collect()
    }
}

impl Call<'_> {
    /// A graph that places its own entries shows its rule by where the `known` keys of earlier positions are.
    pub fn slots(&self, view: &View, known: Option<&Tensor>) -> Slots {
        let count = view.keys.shape()[1];
        let by = |rule: Placement| rule.slots(count, &self.positions, self.rows);
        let Some(known) = known.filter(|_| self.placement == Placement::Ring && self.positions.end > count) else {
            return by(self.placement);
        };
        let recognised = |slots: &Slots| {
            let is_there = |&position: &usize| {
                slots[position]
                    .is_some_and(|at| sqnr_db(&entry(known, position), &entry(&view.keys, at)) > RECOGNISED_DB)
            };
            (0..self.positions.start).filter(is_there).count()
        };
        let [ring, rolling] = [Placement::Ring, Placement::Rolling].map(by);
        if recognised(&rolling) > recognised(&ring) { rolling } else { ring }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rule_keeps_the_latest_positions_in_slots_of_their_own() {
        let appended = [Update::SmartMask, Update::ShiftPointer].map(Placement::Appended);
        for rule in [Placement::Ring, Placement::Rolling].into_iter().chain(appended) {
            for (count, start, rows) in (3..7).flat_map(|count| (0..15).map(move |start| (count, start, 1 + start % 3)))
            {
                let slots = rule.slots(count, &(start..start + rows), rows);
                let kept: std::collections::BTreeSet<usize> = slots.iter().rev().map_while(|slot| *slot).collect();
                assert_eq!(kept.len(), count.min(start + rows));
                assert!(kept.iter().all(|&slot| slot < count));
            }
        }
    }
}
