//! Feeds a language model's graphs as a runner would: tokens, positions, masks and caches.

use std::ops::Range;

use driftscope_graph::{DType, Graph, Tensor};
use driftscope_reference::{Program, Run};

use super::io::{Io, Role, Update};
use super::ports::{Cache, Ports, Style};
use super::sites::{Site, joined, picked};
use crate::{AnalysisError, Result};

/// What hides a position in an additive mask, unless the user says otherwise.
const MASK_VALUE: f64 = -1e4;

/// One graph, with its buffers as inputs and outputs.
pub struct Phase {
    pub label: String,
    pub program: Program,
    pub ports: Ports,
    pub sites: Vec<Site>,
    /// The first values of the buffers, which are the last inputs.
    initial: Vec<Tensor>,
    /// What a mask input has where a position is visible, and where it is hidden.
    mask_values: [f64; 2],
    /// Where new slices go, unless the user says otherwise.
    placing: Update,
}

/// The caches between two calls, in the decode graph's order.
#[derive(Clone, Default)]
pub struct Memory {
    pub caches: Vec<Option<Tensor>>,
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
    /// For each position so far, the attention's slot in which it belongs.
    pub slots: Vec<usize>,
}

fn filled(dtype: DType, shape: &[usize], value: impl Fn(usize) -> f64) -> Tensor {
    Tensor::new(shape, (0..shape.iter().product()).map(value).collect()).cast(dtype)
}

impl Phase {
    pub fn new(label: &str, graph: &Graph, io: &Io) -> Result<Self> {
        let (graph, initial) = graph.with_explicit_state();
        let sites = Site::all(&graph);
        let ports = Ports::infer(label, &graph, &sites, io)?;
        let mut phase = Self {
            label: label.to_owned(),
            program: Program::new(graph),
            ports,
            sites,
            initial,
            mask_values: [0.0; 2],
            placing: Update::SmartMask,
        };
        phase.mask_values = phase.inferred_mask_values(io);
        phase.placing = phase.inferred_placing().unwrap_or(phase.placing);
        Ok(phase)
    }

    /// The same ports on a lowering of the graph, whose attentions can no longer be read. An additive mask may get
    /// another value.
    pub fn with_graph(&self, graph: Graph, mask_value: Option<f64>) -> Self {
        let mask_values =
            [self.mask_values[0], mask_value.filter(|_| self.mask_values[1] < 0.0).unwrap_or(self.mask_values[1])];
        Self {
            label: self.label.clone(),
            program: Program::new(graph),
            ports: self.ports.clone(),
            sites: Vec::new(),
            initial: self.initial.clone(),
            mask_values,
            placing: self.placing,
        }
    }

    pub fn graph(&self) -> &Graph {
        self.program.graph()
    }

    /// The slots that the first attention sees for a token at this position.
    fn first_visible(&self, position: usize, io: &Io) -> Option<Vec<bool>> {
        let call = self
            .call(&vec![0; position + 1], position..position + 1, true, &Memory::default(), &self.own_order(), io)
            .ok()?;
        let (fresh, site) = (Run::new(&self.program, &call.inputs), self.sites.first()?);
        let mut run = fresh.clone();
        site.watch(&mut run);
        site.view(&mut run, &fresh)?.visible.into_iter().next()
    }

    /// A graph that makes its own mask shows at which end of the cache it expects the past.
    fn inferred_placing(&self) -> Option<Update> {
        let (_, length) = self.first_cache().filter(|(cache, _)| cache.style == Style::Slices)?;
        let visible = self.first_visible(3, &Io::default())?;
        (!*visible.first()? && *visible.get(length?.checked_sub(2)?)?).then_some(Update::ShiftPointer)
    }

    pub fn placing(&self, io: &Io) -> Update {
        io.update.filter(|&update| update != Update::Never).unwrap_or(self.placing)
    }

    /// Tries which values of the mask input make the first attention see something.
    fn inferred_mask_values(&mut self, io: &Io) -> [f64; 2] {
        let Some(index) = self.ports.roles.iter().position(|&role| role == Role::Mask) else { return [0.0; 2] };
        let (dtype, hiding) =
            (self.graph()[self.graph().inputs[index].value].dtype, io.mask_value.unwrap_or(MASK_VALUE));
        let mut shows = |value: f64| {
            self.mask_values = [value; 2];
            Some(self.first_visible(0, io)?.contains(&true))
        };
        match (shows(0.0), shows(1.0), dtype.is_float()) {
            (Some(false), Some(false), false) => [dtype.max_value(), 0.0],
            (Some(false), ..) | (None, _, false) => [1.0, 0.0],
            (Some(true), Some(false), _) => [0.0, 1.0],
            _ if dtype == DType::Bool => [1.0, 0.0],
            _ => [0.0, hiding],
        }
    }

    /// For a graph that shares its caches with no other: each one's place in the memory.
    pub fn own_order(&self) -> Vec<Option<usize>> {
        (0..self.ports.caches.len()).map(Some).collect()
    }

    /// The fewest and the most tokens of one call.
    pub fn capacity(&self) -> (usize, usize) {
        let input = &self.graph().inputs[self.ports.tokens];
        match (self.graph()[input.value].dims.as_ref().and_then(|dims| *dims.last()?), input.symbols.last()) {
            (Some(size), _) => (size.max(1), size.max(1)),
            (None, Some(Some(symbol))) => (1, symbol.max.unwrap_or(usize::MAX)),
            _ => (1, usize::MAX),
        }
    }

    fn first_cache(&self) -> Option<(&Cache, Option<usize>)> {
        self.ports
            .caches
            .iter()
            .find_map(|cache| Some((cache, self.graph()[self.graph().inputs[cache.input?].value].size(cache.axis?))))
    }

    /// How many tokens it can take in all.
    pub fn context(&self) -> usize {
        match self.first_cache() {
            Some((cache, Some(length))) if cache.style == Style::Slices => length + self.capacity().0,
            Some((_, length)) => length.unwrap_or(usize::MAX),
            None if self.capacity().1 == 1 => usize::MAX,
            None => self.capacity().1,
        }
    }

    fn slots(&self, positions: &Range<usize>, update: Update) -> Vec<usize> {
        let slot = |position: usize| match self.first_cache() {
            Some((cache, Some(length)))
                if cache.style == Style::Slices && (position >= positions.start || update == Update::ShiftPointer) =>
            {
                length + position - positions.start
            }
            _ => position,
        };
        (0..positions.end).map(slot).collect()
    }

    /// A cache as this graph takes it after `past` tokens.
    fn cache_input(
        &self,
        cache: &Cache,
        input: usize,
        held: Option<&Tensor>,
        past: usize,
        update: Update,
    ) -> Option<Tensor> {
        let node = &self.graph()[self.graph().inputs[input].value];
        let shape: Vec<usize> = node
            .dims
            .as_ref()?
            .iter()
            .enumerate()
            .map(|(at, size)| size.unwrap_or(if Some(at) == cache.axis { past } else { 1 }))
            .collect();
        let initial =
            (input + self.initial.len()).checked_sub(self.graph().inputs.len()).map(|at| self.initial[at].clone());
        let (Some(held), axis) = (held, cache.axis) else {
            return initial.or_else(|| Some(filled(node.dtype, &shape, |_| 0.0)));
        };
        let fits = |axis: &usize| {
            held.rank() == shape.len() && (0..shape.len()).all(|at| at == *axis || held.shape()[at] == shape[at])
        };
        // A runner copies bytes, so a cache of the same size in another order is taken as it lies.
        let Some(axis) = axis.filter(fits) else { return held.cast(node.dtype).reshaped(shape).ok() };
        let kept =
            held.shape()[axis].min(if cache.style == Style::Whole { shape[axis] } else { past.min(shape[axis]) });
        if kept == shape[axis] && kept == held.shape()[axis] {
            return Some(held.cast(node.dtype));
        }
        let gap: Vec<usize> =
            (0..shape.len()).map(|at| if at == axis { shape[at] - kept } else { shape[at] }).collect();
        let mut parts = [picked(held, axis, 0..kept)?.cast(node.dtype), filled(node.dtype, &gap, |_| 0.0)];
        parts.rotate_left(usize::from(update == Update::ShiftPointer && cache.style == Style::Slices));
        joined(&parts, axis)
    }

    /// `places` has each cache's index in the memory.
    pub fn call(
        &self,
        tokens: &[i64],
        positions: Range<usize>,
        is_prompt: bool,
        memory: &Memory,
        places: &[Option<usize>],
        io: &Io,
    ) -> Result<Call<'_>> {
        let (graph, rows, past) = (self.graph(), positions.len().max(self.capacity().0), positions.start);
        let (mask_slots, first) = (
            self.slots(&(past..past + rows), io.mask_update.unwrap_or(self.placing(io))),
            past as i64 + io.first_position + if is_prompt { 0 } else { io.decode_offset },
        );
        let input = |(index, role): (usize, &Role)| {
            let node = &graph[graph.inputs[index].value];
            let dims = node.dims.clone().unwrap_or(vec![Some(1), None]);
            let shape = |last: usize, before_last: usize| -> Vec<usize> {
                let size = |(at, size): (usize, &Option<usize>)| {
                    size.unwrap_or([last, before_last, 1][(dims.len() - 1 - at).min(2)])
                };
                dims.iter().enumerate().map(size).collect()
            };
            let tensor = match role {
                Role::Tokens => filled(node.dtype, &shape(rows, 1), |at| {
                    tokens[positions.clone()].get(at % rows).map_or(0.0, |&token| token as f64)
                }),
                Role::Position => filled(node.dtype, &shape(rows, 1), |at| (first + (at % rows) as i64) as f64),
                Role::Zeros | Role::Ones => filled(node.dtype, &shape(rows, 1), |_| f64::from(*role == Role::Ones)),
                Role::Mask => {
                    let shape = shape(mask_slots[past + rows - 1] + 1, if dims.len() > 2 { rows } else { 1 });
                    let (slots, lines) =
                        (shape.last().copied().unwrap_or(1), shape.iter().rev().nth(1).copied().unwrap_or(1));
                    // A mask of one line for all rows hides the padding, and leaves the rest to the graph.
                    let seen = |line: usize| if lines == 1 { positions.end } else { past + (line + 1).min(rows) };
                    let is_visible =
                        |at: usize| mask_slots[..seen(at / slots % lines)].binary_search(&(at % slots)).is_ok();
                    filled(node.dtype, &shape, |at| self.mask_values[usize::from(!is_visible(at))])
                }
                Role::Cache => {
                    let (cache, place) =
                        self.ports.caches.iter().zip(places).find(|(cache, _)| cache.input == Some(index))?;
                    self.cache_input(
                        cache,
                        index,
                        place.and_then(|place| memory.caches.get(place)?.as_ref()),
                        past,
                        self.placing(io),
                    )?
                }
            };
            Some(tensor)
        };
        let misfit = |index: usize| {
            AnalysisError::Mismatch(format!(
                "{}: the cache from the earlier call does not fit input `{}`; pair the caches in an --io file",
                self.label, graph.inputs[index].name
            ))
        };
        let inputs = self
            .ports
            .roles
            .iter()
            .enumerate()
            .map(|each| input(each).ok_or_else(|| misfit(each.0)))
            .collect::<Result<_>>()?;
        Ok(Call { phase: self, slots: self.slots(&positions, self.placing(io)), positions, is_prompt, rows, inputs })
    }
}

impl Call<'_> {
    /// The logits of the real tokens, each as a vector with its position. Some graphs give only the last one's.
    pub fn logits(&self, output: &Tensor) -> Vec<(usize, Tensor)> {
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
    /// For each of a phase's caches, the decode graph's that it is: by name, or else by order.
    fn places(&self, phase: &Phase) -> Vec<Option<usize>> {
        let name = |phase: &'_ Phase, cache: &Cache| {
            cache.input.map_or(phase.graph().outputs[cache.output].name.clone(), |input| {
                phase.graph().inputs[input].name.clone()
            })
        };
        let (own, theirs) = (&phase.ports.caches, &self.decode.ports.caches);
        let named = |cache: &Cache| theirs.iter().position(|other| name(self.decode, other) == name(phase, cache));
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
        let (places, chunk) = (self.places(phase), if is_prompt { phase.capacity().1 } else { 1 });
        if positions.end > phase.context() {
            return Err(AnalysisError::Mismatch(format!(
                "{} takes {} tokens at most, and there are {}",
                phase.label,
                phase.context(),
                positions.end
            )));
        }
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

    /// The prompt, and then the rest a token at a time.
    pub fn drive(&self, tokens: &[i64], prompt_len: usize, execute: Execute<'_, 'a>) -> Result<Memory> {
        let mut memory = Memory::default();
        self.feed(tokens, 0..prompt_len, true, &mut memory, execute)?;
        self.feed(tokens, prompt_len..tokens.len(), false, &mut memory, execute)?;
        Ok(memory)
    }
}

/// All the inputs of a graph for tokens at the start of a text, with positions and masks to go with them.
pub fn whole_sequence_inputs(graph: &Graph, tokens: &[i64]) -> Result<Vec<Vec<Tensor>>> {
    const FREE_LENGTH: usize = 128;
    let io = Io::default();
    let phase = Phase::new("the model", graph, &io)?;
    let (fewest, most) = phase.capacity();
    let length = FREE_LENGTH.clamp(fewest, most);
    let sample = |window: &[i64]| {
        let mut inputs = phase.call(window, 0..window.len(), true, &Memory::default(), &phase.own_order(), &io)?.inputs;
        inputs.truncate(graph.inputs.len());
        Ok(inputs)
    };
    // A last window that is short would be mostly padding.
    tokens.chunks(length).filter(|window| window.len() == length || tokens.len() < length).map(sample).collect()
}
