//! A runner's saved steps as the candidate. The graphs are run again on its inputs, so that its faults show inside them.

use std::collections::BTreeMap;

use driftscope_graph::{DType, Tensor};

use super::driver::Call;
use super::io::Role;
use super::sites::{joined, picked};
use super::truth::Logits;
use super::{Candidate, Session};
use crate::dump::{DumpedTensor, plain_name};
use crate::quality::compare_output;
use crate::{AnalysisError, Result};

/// The number of a `step_N` folder, and its tensors by name.
pub type StepFolder = (usize, BTreeMap<String, DumpedTensor>);

/// A call's saved tensors, by the graph's input or output.
#[derive(Clone, Default)]
pub struct Saved {
    pub inputs: BTreeMap<usize, Tensor>,
    pub outputs: BTreeMap<usize, Tensor>,
}

/// A guess at what went on in a runner or a device that its saved tensors do not show.
#[derive(Clone)]
pub enum Twist {
    /// These caches keep what they had when the prompt ended.
    Frozen(Vec<usize>),
    Swapped([usize; 2]),
    /// These caches lie in memory with two axes the other way round.
    Transposed(Vec<usize>, [usize; 2]),
    /// Added to each position after the prompt, and once more for each earlier step.
    Positions {
        offset: i64,
        drift: i64,
    },
    /// The mask hides the token this far back.
    Hidden(usize),
}

impl Twist {
    /// `prompt_len` tokens came before the first step.
    pub fn apply(&self, call: &mut Call, prompt_len: usize) -> Option<()> {
        let (ports, step) = (&call.stage.ports, call.positions.start.checked_sub(prompt_len)?);
        let having = |role: Role| ports.roles.iter().position(|&own| own == role);
        match self {
            Self::Frozen(caches) => {
                for cache in caches.iter().map(|&cache| &ports.caches[cache]) {
                    let (tensor, axis) = (&mut call.inputs[cache.input?], cache.axis?);
                    let lost = &call.slots[prompt_len..call.positions.start];
                    let blank = picked(tensor, axis, [0])
                        .map(|one| Tensor::scalar(0u8).cast(one.dtype()).expanded(one.shape()))?
                        .ok()?;
                    let length = tensor.shape()[axis];
                    *tensor = picked(
                        &joined(&[tensor.clone(), blank], axis)?,
                        axis,
                        (0..length).map(|slot| if lost.contains(&slot) { length } else { slot }),
                    )?;
                }
            }
            Self::Swapped([a, b]) if step == 0 || ports.caches[*a].style == super::ports::Style::Slices => {
                let [a, b] = [ports.caches[*a].input?, ports.caches[*b].input?];
                (call.inputs[a].shape() == call.inputs[b].shape()).then(|| call.inputs.swap(a, b))?;
            }
            Self::Transposed(caches, [a, b]) if step == 0 => {
                for input in caches.iter().filter_map(|&cache| ports.caches[cache].input) {
                    let mut order = Vec::from_iter(0..call.inputs[input].rank());
                    (*b < order.len()).then(|| order.swap(*a, *b))?;
                    call.inputs[input] =
                        call.inputs[input].permuted(&order).ok()?.reshaped(call.inputs[input].shape()).ok()?;
                }
            }
            &Self::Positions { offset, drift } => {
                let tensor = &mut call.inputs[having(Role::Position)?];
                let moved =
                    tensor.values::<i64>().iter().map(|position| position + offset + drift * step as i64).collect();
                *tensor = Tensor::new(tensor.shape(), moved).cast(tensor.dtype());
            }
            &Self::Hidden(back) => {
                let (tensor, slot) =
                    (&mut call.inputs[having(Role::Mask)?], call.slots[call.positions.start.checked_sub(back)?]);
                let mut values = tensor.values::<f64>().into_owned();
                *values.get_mut(slot)? = call.stage.hidden_value();
                *tensor = Tensor::new(tensor.shape(), values).cast(tensor.dtype());
            }
            _ => {}
        }
        Some(())
    }
}

fn read(folder: &BTreeMap<String, DumpedTensor>, names: &[&str], like: &Tensor) -> Option<Tensor> {
    let (_, dumped) =
        names.iter().find_map(|name| folder.iter().find(|(own, _)| plain_name(own) == plain_name(name)))?;
    // A growing cache that is not fed back is shorter than it should be, and is taken as it is.
    let as_it_is = (!dumped.is_raw && dumped.tensor.rank() == like.rank()).then(|| dumped.tensor.clone());
    let fitted = dumped.readings(like).into_iter().next().and_then(|tensor| tensor.reshaped(like.shape()).ok());
    let is_alike = |tensor: &Tensor| {
        like.rank() < 3 || like.dtype() == DType::Bool || tensor.dtype().is_float() == like.dtype().is_float()
    };
    fitted.or(as_it_is).filter(is_alike).map(|tensor| tensor.cast(like.dtype()))
}

/// What a folder has of a call, whose own `outputs` show the shapes.
fn saved(folder: &BTreeMap<String, DumpedTensor>, call: &Call, outputs: &[Tensor]) -> Saved {
    let (graph, logits) = (call.stage.graph(), call.stage.ports.logits);
    let is_buffer =
        |name: &str| graph.inputs.iter().any(|input| input.name == name && graph[input.value].origin.op != "input");
    let inputs = graph.inputs.iter().enumerate().filter(|(_, input)| !is_buffer(&input.name));
    let output = |(at, output): (usize, &driftscope_graph::Output)| {
        let names = [&*output.name, &format!("output_{at}"), if at == logits { "logits" } else { &output.name }];
        Some((
            at,
            read(folder, &names, &outputs[at]).filter(|tensor| at != logits || tensor.len() == outputs[at].len())?,
        ))
    };
    Saved {
        inputs: inputs.filter_map(|(at, input)| Some((at, read(folder, &[&input.name], &call.inputs[at])?))).collect(),
        outputs: graph.outputs.iter().enumerate().filter_map(output).collect(),
    }
}

impl Session<'_> {
    /// The folders by the first position of their call. Runners count from the prefill, from the first step or by position,
    /// so the offset at which the tokens and logits fit best is taken.
    pub(super) fn matched(&self, folders: &[StepFolder]) -> Result<BTreeMap<usize, Saved>> {
        let mut calls = Vec::new();
        self.driver.drive(self.tokens, self.prompt_len, &mut |call| {
            let outputs = call.stage.program.run(&call.inputs)?;
            calls.push((call.clone(), outputs.clone()));
            Ok(outputs)
        })?;
        let pairs = |offset: isize| {
            folders
                .iter()
                .filter_map(move |(number, folder)| Some((number.checked_add_signed(offset)?, folder)))
                .filter(|(at, _)| *at < calls.len())
                .collect::<Vec<_>>()
        };
        let merit = |&(at, folder): &(usize, &BTreeMap<String, DumpedTensor>)| {
            let ((call, outputs), ports) = (&calls[at], &calls[at].0.stage.ports);
            let own = saved(folder, call, outputs);
            let tokens = own
                .inputs
                .get(&ports.tokens)
                .map_or(0.0, |tokens| if tokens.bytes() == call.inputs[ports.tokens].bytes() { 100.0 } else { -100.0 });
            let likeness = own
                .outputs
                .iter()
                .take(3)
                .map(|(&at, got)| compare_output(&outputs[at], got).sqnr_db().clamp(-3.0, 40.0));
            tokens + likeness.sum::<f64>() + 0.1 * (own.inputs.len() + own.outputs.len()) as f64
        };
        let prompt_calls = calls.iter().filter(|(call, _)| call.is_prompt).count() as isize;
        let offsets = [0, -1, prompt_calls, prompt_calls - 1, prompt_calls - self.prompt_len as isize];
        let total = |offset: &isize| pairs(*offset).iter().map(merit).sum::<f64>();
        let best = offsets.into_iter().rev().max_by(|a, b| total(a).total_cmp(&total(b))).unwrap_or(0);
        let all: BTreeMap<_, _> = pairs(best)
            .into_iter()
            .map(|(at, folder)| (calls[at].0.positions.start, saved(folder, &calls[at].0, &calls[at].1)))
            .collect();
        if all.values().all(|own| own.inputs.is_empty() && own.outputs.is_empty()) {
            let graph = self.driver.decode.graph();
            let problem = format!(
                "no file in the dump has the name and size of an input or output, such as `{}` or `logits`",
                graph.inputs[0].name
            );
            return Err(AnalysisError::Mismatch(problem));
        }
        Ok(all)
    }

    /// A twist under which the graphs give the dump's logits, where they do not as they are.
    pub(super) fn explaining_twist(&self, candidate: &Candidate, dumped: &Logits) -> Result<Option<Twist>> {
        const AGREES_DB: f64 = 25.0;
        let is_wrong = |(position, logits): &(&usize, &Tensor)| {
            self.truth
                .logits
                .get(position)
                .is_some_and(|right| compare_output(right, logits).sqnr_db() < self.limits.sqnr_db)
        };
        let Some((&position, wanted)) = dumped.range(self.prompt_len..).find(is_wrong) else { return Ok(None) };
        let mut last = None;
        self.driver.drive(&self.tokens[..=position], self.prompt_len, &mut |call| {
            candidate.adjust(call);
            last = Some(call.clone());
            let mut outputs = call.stage.program.run(&call.inputs)?;
            candidate.adjust_outputs(call, &mut outputs);
            Ok(outputs)
        })?;
        let agreement = |twist: Option<&Twist>| {
            let mut call = last.clone()?;
            twist.map_or(Some(()), |twist| twist.apply(&mut call, self.prompt_len))?;
            let outputs = call.stage.program.run(&call.inputs).ok()?;
            Some(compare_output(wanted, &call.logits(&outputs[call.stage.ports.logits]).pop()?.1).sqnr_db())
        };
        let as_it_is = agreement(None).unwrap_or(f64::INFINITY);
        let layers = self.caches_by_layer();
        let groups = layers
            .iter()
            .map(|pair| pair.to_vec())
            .chain([layers.concat()])
            .chain(layers.concat().into_iter().map(|one| vec![one]));
        let of_caches = groups.flat_map(|caches| {
            [[1, 2], [2, 3], [1, 3]]
                .map(|axes| Twist::Transposed(caches.clone(), axes))
                .into_iter()
                .chain([Twist::Frozen(caches)])
        });
        let positions = [(1, 0), (-1, 0), (0, 1), (1, 1), (0, -1), (-(self.prompt_len as i64), 0)]
            .map(|(offset, drift)| Twist::Positions { offset, drift });
        let twists = positions
            .into_iter()
            .chain([Twist::Hidden(0), Twist::Hidden(1)])
            .chain(layers.iter().copied().map(Twist::Swapped))
            .chain(of_caches);
        let judged = twists
            .filter(|_| as_it_is < self.limits.sqnr_db)
            .filter_map(|twist| Some((agreement(Some(&twist))?, twist)));
        Ok(judged
            .filter(|(db, _)| *db > AGREES_DB.max(as_it_is + 10.0))
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, twist)| twist))
    }
}
