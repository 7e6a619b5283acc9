//! Feeds a language model's graphs as a runner would, and carries their state from call to call.

use std::ops::Range;

use driftscope_graph::{DType, Tensor};

use super::io::{Io, Update};
use super::phase::Phase;
use super::ports::{Cache, Style};
use super::sites::{joined, picked};
use super::slots::Placement;
use super::sources::{Named, stem};
use crate::{AnalysisError, Result};

/// All that lasts from one call to the next.
#[derive(Clone, Default)]
pub struct Memory {
    /// In the decode graph's order.
    pub caches: Vec<Option<Tensor>>,
    /// The prefill's outputs that no later call renews.
    pub handed: Vec<Named>,
}

/// One run of a graph on some of the tokens.
#[derive(Clone)]
pub struct Call<'a> {
    pub phase: &'a Phase,
    pub positions: Range<usize>,
    pub is_prompt: bool,
    /// How many tokens the graph takes, padding included.
    pub rows: usize,
    pub inputs: Vec<Tensor>,
    pub placement: Placement,
}

impl Call<'_> {
    pub fn run(&self) -> Result<Vec<Tensor>> {
        Ok(self.phase.program.run(&self.inputs)?)
    }

    /// The logits of the real tokens, each as a vector with its position. Some graphs give only the last one's.
    pub fn logits(&self, outputs: &[Tensor]) -> Vec<(usize, Tensor)> {
        let Some(output) = self.phase.ports.logits.map(|at| &outputs[at]) else { return Vec::new() };
        let classes = output.shape().last().copied().unwrap_or(1).max(1);
        let row = |at: usize| output.strided(&[classes], &[1], at * classes).ok().map(|row| row.cast(DType::F32));
        match output.len() / classes {
            rows if rows >= self.rows => {
                self.positions.clone().enumerate().filter_map(|(at, position)| Some((position, row(at)?))).collect()
            }
            _ => Vec::from_iter(
                row(0).filter(|_| self.rows == self.positions.len()).map(|row| (self.positions.end - 1, row)),
            ),
        }
    }
}

/// A prefill and a decode graph, which may be the same, and the runner's habits.
#[derive(Clone, Copy)]
pub struct Driver<'a> {
    pub prefill: &'a Phase,
    pub decode: &'a Phase,
    pub io: &'a Io,
}

/// Gives a call's outputs, and may change its inputs first.
pub type Execute<'e, 'a> = &'e mut dyn FnMut(&mut Call<'a>) -> Result<Vec<Tensor>>;

impl<'a> Driver<'a> {
    /// Which of the decode graph's outputs they are. `decode` refuses a graph with none.
    pub fn logits(&self) -> usize {
        self.decode.ports.logits.unwrap_or_default()
    }

    /// For each of a phase's caches, the decode graph's that it is: by name, or else by order.
    fn places(&self, phase: &Phase) -> Vec<Option<usize>> {
        let name = |phase: &'_ Phase, cache: &Cache| {
            cache.input.map_or(phase.graph().outputs[cache.output].name.clone(), |input| {
                phase.graph().inputs[input].name.clone()
            })
        };
        let (own, theirs) = (&phase.ports.caches, &self.decode.ports.caches);
        if std::ptr::eq(phase, self.decode) {
            return phase.own_order();
        }
        let named = |cache: &Cache| {
            let by = |key: fn(&str) -> String| {
                let mut alike =
                    (0..theirs.len()).filter(|&at| key(&name(self.decode, &theirs[at])) == key(&name(phase, cache)));
                alike.next().filter(|_| alike.next().is_none())
            };
            by(str::to_owned).or_else(|| by(stem))
        };
        let rank = |cache: &Cache, all: &[Cache]| all.iter().filter(|other| other.output < cache.output).count();
        let by_order = |cache: &Cache| theirs.iter().position(|other| rank(other, theirs) == rank(cache, own));
        own.iter()
            .map(named)
            .collect::<Option<Vec<_>>>()
            .map_or_else(|| own.iter().map(by_order).collect(), |all| all.into_iter().map(Some).collect())
    }

    /// Feeds `tokens[positions]`, in as many calls as the graph needs.
    pub fn feed(
        &self,
        tokens: &[i64],
        positions: Range<usize>,
        is_prompt: bool,
        memory: &mut Memory,
        execute: Execute<'_, 'a>,
    ) -> Result<()> {
        let phase = if is_prompt { self.prefill } else { self.decode };
        if positions.end > phase.context() {
            return Err(AnalysisError::Mismatch(format!(
                "{} takes {} tokens at most, and there are {}",
                phase.label,
                phase.context(),
                positions.end
            )));
        }
        // A runner gets the prompt's last logits from the decode graph, if the prefill has none.
        if is_prompt && phase.ports.logits.is_none() && self.decode.ports.logits.is_some() && !positions.is_empty() {
            let last = positions.end - 1;
            self.fill(phase, tokens, positions.start..last, is_prompt, memory, execute)?;
            return self.fill(self.decode, tokens, last..positions.end, is_prompt, memory, execute);
        }
        // Padding would pass through a recurrent state, so what does not fill a prefill goes a token at a time.
        let spare = positions.len() % phase.capacity().0;
        if is_prompt && spare > 0 && !self.decode.mixers.is_empty() && self.decode.capacity().0 == 1 {
            let whole = positions.end - spare;
            self.feed(tokens, positions.start..whole, true, memory, execute)?;
            return Self { prefill: self.decode, ..*self }.feed(tokens, whole..positions.end, true, memory, execute);
        }
        self.fill(phase, tokens, positions, is_prompt, memory, execute)
    }

    /// The same through one graph.
    fn fill(
        &self,
        phase: &'a Phase,
        tokens: &[i64],
        positions: Range<usize>,
        is_prompt: bool,
        memory: &mut Memory,
        execute: Execute<'_, 'a>,
    ) -> Result<()> {
        let (places, chunk) = (self.places(phase), if is_prompt { phase.capacity().1 } else { 1 });
        memory.caches.resize(self.decode.ports.caches.len(), None);
        for start in positions.clone().step_by(chunk) {
            let mut call = phase.call(
                tokens,
                start..positions.end.min(start.saturating_add(chunk)),
                is_prompt,
                memory,
                &places,
                self.io,
            )?;
            let outputs = execute(&mut call)?;
            if start == 0 {
                let named = |&at: &usize| (phase.graph().outputs[at].name.clone(), outputs[at].clone());
                let is_left = |at: &&usize| phase.ports.caches.iter().all(|cache| cache.output != **at);
                memory.handed = phase.ports.steady.iter().filter(is_left).map(named).collect();
            }
            for (cache, place) in
                phase.ports.caches.iter().zip(&places).filter(|_| is_prompt || self.io.update != Some(Update::Never))
            {
                let Some(place) = *place else { continue };
                let (output, held) = (&outputs[cache.output], &mut memory.caches[place]);
                let axis = cache
                    .axis
                    .or(self.decode.ports.caches[place].axis)
                    .filter(|&axis| output.shape().get(axis) == Some(&call.rows));
                *held =
                    match axis.filter(|_| cache.style != Style::Whole && (cache.style == Style::Slices || start > 0)) {
                        Some(axis) => joined(
                            &held
                                .take()
                                .into_iter()
                                .chain(picked(output, axis, 0..call.positions.len()))
                                .collect::<Vec<_>>(),
                            axis,
                        ),
                        None => Some(output.clone()),
                    };
            }
        }
        Ok(())
    }

    /// Nothing, or for a runner that does not reset it, the recurrent state that these tokens leave.
    pub fn at_start(&self, tokens: &[i64]) -> Result<Memory> {
        let mut memory = Memory::default();
        if self.io.resets == Some(false) {
            Self { prefill: self.decode, ..*self }
                .feed(tokens, 0..tokens.len(), true, &mut memory, &mut |call| call.run())?;
            let caches = memory.caches.iter_mut().zip(&self.decode.ports.caches);
            for (held, _) in caches.filter(|(_, cache)| cache.axis.is_some()) {
                *held = None;
            }
        }
        Ok(memory)
    }

    /// The prompt, and then the rest a token at a time.
    pub fn drive(&self, tokens: &[i64], prompt_len: usize, execute: Execute<'_, 'a>) -> Result<Memory> {
        let mut memory = self.at_start(tokens)?;
        self.feed(tokens, 0..prompt_len, true, &mut memory, execute)?;
        self.feed(tokens, prompt_len..tokens.len(), false, &mut memory, execute)?;
        Ok(memory)
    }
}
