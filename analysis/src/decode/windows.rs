//! The window of a mask input, which the graph does not hold: the runner decides it.

use std::num::NonZeroUsize;

use super::evidence::StepFolder;
use super::io::{Io, Role};
use super::phase::Phase;
use super::ports::has_word;
use super::sites::following;
use super::truth::Truth;
use crate::dump::plain_name;

const WORDS: [&str; 4] = ["window", "slid", "local", "swa"];

fn name(phase: &Phase, input: usize) -> &String {
    &phase.graph().inputs[input].name
}

/// The masks with a line for each token whose window is not known.
fn open_masks<'a>(phase: &'a Phase, io: &'a Io) -> impl Iterator<Item = usize> {
    let has_lines = |input: usize| phase.graph()[phase.graph().inputs[input].value].rank() > Some(2);
    phase.having(Role::Mask).filter(move |&input| has_lines(input) && !io.windows.contains_key(name(phase, input)))
}

/// Takes each window from the layers of a truth that makes its own masks.
pub fn learn_from_truth(io: &mut Io, phase: &Phase, truth: &Truth) {
    for input in Vec::from_iter(open_masks(phase, io).filter(|_| phase.sites.len() == truth.layers.len())) {
        let first_reader = {
            let follows = following(phase.graph(), phase.graph().inputs[input].value);
            phase.sites.iter().position(|site| follows[site.output.index()])
        };
        let window = first_reader.and_then(|layer| NonZeroUsize::new(truth.layers[layer].window()?));
        io.windows.extend(window.map(|window| (name(phase, input).clone(), window)));
    }
}

/// Takes each window from the saved masks: the number of visible slots that they stop growing at.
pub fn learn_from_dump(io: &mut Io, phase: &Phase, folders: &[StepFolder]) -> Vec<String> {
    let counts = |input: usize| {
        let saved = folders
            .iter()
            .flat_map(|(_, files)| files)
            .filter(|(own, _)| plain_name(own) == plain_name(name(phase, input)));
        let node = &phase.graph()[phase.graph().inputs[input].value];
        let like = phase.lone_step(0, io).map(|call| call.inputs[input].clone());
        let masks = saved.filter_map(|(_, dumped)| dumped.readings(like.as_ref()?).into_iter().next());
        Vec::from_iter(masks.map(|mask| {
            mask.cast(node.dtype).values::<f64>().iter().filter(|&&own| own == phase.visible_value()).count()
        }))
    };
    let most = |input: usize| counts(input).into_iter().max().unwrap_or(0);
    let widest = phase.having(Role::Mask).map(most).max().unwrap_or(0);
    let window = |input: usize| {
        let has_stopped = counts(input).iter().filter(|&&count| count == most(input)).count() > 1;
        let is_sliding = most(input) < widest || (has_stopped && has_word(name(phase, input), &WORDS));
        Some((name(phase, input).clone(), NonZeroUsize::new(most(input)).filter(|_| is_sliding)?))
    };
    let found = Vec::from_iter(open_masks(phase, io).filter_map(window));
    io.windows.extend(found.clone());
    let note = |(name, window)| {
        format!(
            "The window of `{name}` is taken to be {window} tokens, as in the dump. To check it, give it under [windows] in an --io file, or give a --reference that makes its own masks."
        )
    };
    found.into_iter().map(note).collect()
}

/// For the masks that are named like a window's and got none.
pub fn unknown(io: &Io, phase: &Phase) -> Vec<String> {
    let named = open_masks(phase, io).map(|input| name(phase, input)).filter(|name| has_word(name, &WORDS));
    named.map(|name| format!("`{name}` looks like a window's mask, but no window is known or reached, so it showed all earlier tokens. Give its length under [windows] in an --io file.")).collect()
}
