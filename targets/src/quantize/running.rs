//! The observers that keep only a least and a greatest value, replayed in the order in which they see their tensors.

use driftscope_graph::{DType, Graph, ValueId};

use super::roles::Roles;
use super::sharing::Sharing;
use crate::calibrate::{Calibration, Extent};
use crate::vendors::quantizer::Annotation;

/// Where no moving average needs each sample: a range that a join has shrunk in the first has recovered in the second.
const SETTLING_PASSES: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Update<'a> {
    Widen,
    /// Moves by this share of the way.
    Average(f64),
    /// Widens, and hands its end to the observers of these tensors.
    Join(&'a [ValueId]),
}

/// The upper ends of all groups, or their lower ends negated.
///
/// Qualcomm's concatenation hands its operands' observers the very tensor that holds its end, which they go on to update
/// in place. So each group points to a cell, and a join takes a new one only when its end grows.
struct Ends {
    cells: Vec<f64>,
    places: Vec<usize>,
}

impl Ends {
    fn new(groups: usize) -> Self {
        Self { cells: vec![f64::NEG_INFINITY; groups], places: (0..groups).collect() }
    }

    fn of(&self, group: usize) -> f64 {
        self.cells[self.places[group]]
    }

    fn update(&mut self, group: usize, update: Update, seen: f64, sharing: &Sharing) {
        let (place, old) = (self.places[group], self.of(group));
        match update {
            Update::Average(share) if old.is_finite() => self.cells[place] = old + share * (seen - old),
            Update::Widen | Update::Average(_) => self.cells[place] = old.max(seen),
            Update::Join(operands) => {
                if seen > old {
                    self.places[group] = self.cells.len();
                    self.cells.push(seen);
                }
                for &operand in operands.iter() {
                    self.places[sharing.number(operand)] = self.places[group];
                }
            }
        }
    }
}

/// The range of each group, by its number. `kind` says of a group's first tensor whether its observer is a moving
/// average or a min/max, if it is either, and whether the flow fixes its encoding.
pub fn ranges(
    graph: &Graph,
    calibration: &Calibration,
    roles: &Roles,
    sharing: &Sharing,
    averaging: f64,
    kind: impl Fn(ValueId) -> Option<(bool, bool)>,
) -> Vec<Extent> {
    let mut calls = Vec::new();
    for (first, node) in graph.nodes().filter(|&(value, _)| sharing.number(value) == value.index()) {
        let update = match kind(first) {
            None => continue,
            _ if roles[first].annotation == Annotation::Joined && node.dtype == DType::F32 => {
                Update::Join(&node.inputs)
            }
            // A fixed encoding moves no average. Its range serves only a reader of another width.
            Some((true, false)) => Update::Average(averaging),
            Some(_) => Update::Widen,
        };
        calls.extend(sharing.group(first).observed.iter().map(|&tensor| (tensor, first.index(), update)));
    }
    calls.sort_by_key(|&(tensor, ..)| tensor);
    let (mut lows, mut highs) = (Ends::new(graph.len()), Ends::new(graph.len()));
    for sample in 0..calibration.remembered().unwrap_or(calibration.samples.min(SETTLING_PASSES)) {
        for &(tensor, group, update) in &calls {
            let observer = calibration.observer(tensor);
            let seen = if update == Update::Widen { observer.extent } else { observer.extent_in(sample) };
            if seen.min <= seen.max {
                lows.update(group, update, -seen.min, sharing);
                highs.update(group, update, seen.max, sharing);
            }
        }
    }
    (0..graph.len()).map(|group| Extent { min: -lows.of(group), max: highs.of(group) }).collect()
}
