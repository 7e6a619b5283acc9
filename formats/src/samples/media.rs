//! An image or a recording as one sample: its tensor, the mask of its padding, and the example's other inputs.

use driftscope_graph::{Input, Tensor};
use driftscope_media::{Medium, Prepared, Preprocess, Slot};

use super::fit::signature;
use crate::artifact::Artifact;
use crate::error::Result;
use crate::tensors::Named;

/// By name, each of the model's inputs.
pub fn inputs(
    file: &[u8],
    medium: Medium,
    steps: Option<&Preprocess>,
    artifact: &Artifact,
    notes: &mut Vec<String>,
) -> Result<Named> {
    let Some(steps) = steps.filter(|steps| steps.is_for(medium)) else { refuse!("{}", medium.advice()) };
    let graph = &artifact.graph;
    let is_mask = |input: &Input| input.name.to_lowercase().contains("mask") && !input.name.contains("decoder");
    let may_take = |input: &&Input| {
        let node = &graph[input.value];
        !is_mask(input) && if medium == Medium::Image { node.rank() >= Some(3) } else { node.dtype.is_float() }
    };
    let Some((own, dims)) =
        graph.inputs.iter().filter(may_take).find_map(|own| Some((own, graph[own.value].dims.as_ref()?)))
    else {
        refuse!("the model has no input for it: it takes {}", signature(graph));
    };
    let slot = Slot { dtype: graph[own.value].dtype, dims, has_mask: graph.inputs.iter().any(is_mask) };
    let Prepared { tensor, mask, note } = steps.apply(medium, file, slot).map_err(|problem| problem!("{problem}"))?;
    notes.extend(note);
    let filled = |(at, input): (usize, &Input)| -> Result<(Option<String>, Tensor)> {
        let tensor = match &artifact.example {
            _ if input.value == own.value => tensor.clone(),
            _ if is_mask(input) => mask.cast(graph[input.value].dtype).reshaped([&[1], mask.shape()].concat())?,
            Ok(example) => {
                notes.push(format!("input `{}` is that of the model's example in every sample", input.name));
                example[at].clone()
            }
            Err(_) => {
                refuse!("the model also takes `{}`, and has no example of it; save the samples as tensors", input.name)
            }
        };
        Ok((Some(input.name.clone()), tensor))
    };
    graph.inputs.iter().enumerate().map(filled).collect()
}
