//! A text as samples of a language model's graph.

use driftscope_graph::{Graph, Tensor};

use super::driver::{Driver, Memory};
use super::io::Io;
use super::phase::Phase;
use crate::Result;

/// The length of a sample, or of a run of steps, where the graph leaves it open.
const FREE_LENGTH: usize = 128;
/// Each step has all the caches, so a longer text is cut.
const MOST_STEPS: usize = 256;

#[derive(Default)]
pub struct TextSamples {
    pub samples: Vec<Vec<Tensor>>,
    pub note: Option<String>,
}

/// With positions and masks to go with the tokens. A graph that takes few at a time gets the steps of a real run, and
/// then the values of its buffers follow a sample's inputs if `has_buffers`.
pub fn text_samples(graph: &Graph, tokens: &[i64], has_buffers: bool) -> Result<TextSamples> {
    let (io, mut made) = (Io::default(), TextSamples::default());
    let phase = Phase::new("the model", graph, &io, &Default::default())?;
    let (driver, (fewest, most)) = (Driver { prefill: &phase, decode: &phase, io: &io }, phase.capacity());
    let has_past = phase.ports.caches.iter().any(|cache| cache.input.is_some());
    let takes_steps = has_past && fewest == most && most < phase.context();
    let length = if takes_steps {
        phase.context().min(FREE_LENGTH.max(4 * most)) / most * most
    } else {
        FREE_LENGTH.clamp(fewest, most)
    };
    if takes_steps && tokens.len() > MOST_STEPS * most {
        made.note =
            Some(format!("the graph takes the text step by step, and only the first {MOST_STEPS} steps were used"));
    }
    if takes_steps && !has_buffers && !graph.states.is_empty() {
        made.note =
            Some("each step of the text starts from the buffers as they were saved; `decode` carries them".to_owned());
    }
    // A last call that is short would be mostly padding.
    let each = if takes_steps { most } else { length };
    let whole = if tokens.len() < each { tokens.len() } else { tokens.len() / each * each };
    let tokens = &tokens[..if takes_steps { whole.min(MOST_STEPS * most) } else { whole }];
    for window in tokens.chunks(length) {
        if !takes_steps {
            let call = phase.call(window, 0..window.len(), true, &Memory::default(), &phase.own_order(), &io)?;
            made.samples.push(call.inputs[..graph.inputs.len()].to_vec());
            continue;
        }
        driver.feed(window, 0..window.len(), true, &mut Memory::default(), &mut |call| {
            made.samples.push(call.inputs[..if has_buffers { call.inputs.len() } else { graph.inputs.len() }].to_vec());
            call.run()
        })?;
    }
    Ok(made)
}
