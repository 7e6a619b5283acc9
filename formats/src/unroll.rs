//! Branches and loops as choices between values, of which the executor computes only the one that is taken.

use driftscope_graph::{Builder, Op, ValueId};

/// A loop may have so many turns, and so many of those may depend on the inputs.
pub const MOST_TURNS: usize = 4096;
pub const MOST_OPEN_TURNS: usize = 256;

pub fn chosen(b: &mut Builder, condition: ValueId, first: ValueId, second: ValueId) -> ValueId {
    let (choice, rank) = (
        b.add(Op::Choose, &[condition, first, second]),
        b[first].rank().filter(|&rank| b[second].rank() == Some(rank)),
    );
    let size = |axis: usize| b[first].size(axis).filter(|&size| b[second].size(axis) == Some(size));
    let dims = rank.map(|rank| (0..rank).map(size).collect());
    b.node_mut(choice).dims = dims;
    choice
}

/// The results of the first exit whose condition to go on is false. One without a condition always stops; if the last
/// has one, going on from there is an error.
pub fn first_to_stop(b: &mut Builder, mut exits: Vec<(Option<ValueId>, Vec<ValueId>)>) -> Vec<ValueId> {
    let Some((goes_on, mut results)) = exits.pop() else { return Vec::new() };
    if let Some(goes_on) = goes_on {
        let message = format!("its loop has over {MOST_OPEN_TURNS} turns that depend on the inputs");
        results = results.into_iter().map(|own| b.add(Op::Unless(message.as_str().into()), &[own, goes_on])).collect();
    }
    for (goes_on, earlier) in exits.into_iter().rev() {
        for (result, own) in results.iter_mut().zip(earlier) {
            // A stack of no turns has no type or rank of its own.
            let (own, rank) = (b.cast(own, b[*result].dtype), b[*result].rank().unwrap_or(1));
            let is_empty_stack = b[own].shape() == Some(vec![0]) && rank > 1;
            let own = if is_empty_stack { b.reshape(own, &vec![0usize.into(); rank]) } else { own };
            *result = goes_on.map_or(own, |goes_on| chosen(b, goes_on, *result, own));
        }
    }
    results
}
