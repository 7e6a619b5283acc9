//! One graph of a language model, and the inputs of one call of it: tokens, positions, masks and state.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use driftscope_graph::op::Binary;
use driftscope_graph::{DType, Graph, Op, Tensor};
use driftscope_reference::{Program, Run};

use super::driver::{Call, Memory};
use super::io::{Io, Role, Update};
use super::mixers::Mixer;
use super::ports::{Cache, Ports, Style};
use super::sites::{Site, following, joined, picked};
use super::slots::Placement;
use super::sources::Sources;
use crate::{AnalysisError, Result};

/// What hides a position in an additive mask, unless the user says otherwise.
const MASK_VALUE: f64 = -1e4;
/// A graph that runs at this position is taken to have no end.
const ENDLESS: usize = 1 << 16;

/// One graph, with its buffers as inputs and outputs.
pub struct Phase {
    pub label: String,
    pub program: Program,
    pub ports: Ports,
    pub sites: Vec<Site>,
    pub mixers: Vec<Mixer>,
    /// The first values of the buffers, which are the last inputs.
    pub initial: Vec<Tensor>,
    /// What a mask input has where a position is visible, and where it is hidden.
    mask_values: [f64; 2],
    /// Where new slices go, unless the user says otherwise.
    placing: Update,
    sources: Arc<Sources>,
    context: OnceLock<usize>,
}

fn filled(dtype: DType, shape: &[usize], value: impl Fn(usize) -> f64) -> Tensor {
    Tensor::new(shape, (0..shape.iter().product()).map(value).collect()).cast(dtype)
}

impl Phase {
    pub fn new(label: &str, graph: &Graph, io: &Io, sources: &Arc<Sources>) -> Result<Self> {
        let (graph, initial) = graph.with_explicit_state();
        let mut sites = Site::all(&graph);
        let ports = Ports::infer(label, &graph, &sites, io, sources)?;
        // A whole model has its encoder's attentions too.
        let follows = following(&graph, graph.inputs[ports.tokens].value);
        sites.retain(|site| follows[site.operands[0].index()]);
        let program = Program::new(graph);
        let mut phase = Self {
            label: label.to_owned(),
            mixers: Mixer::all(&program, &ports, &sites),
            program,
            ports,
            sites,
            initial,
            mask_values: [0.0; 2],
            placing: Update::SmartMask,
            sources: sources.clone(),
            context: OnceLock::new(),
        };
        phase.mask_values = phase.inferred_mask_values(io);
        phase.placing = phase.inferred_placing().unwrap_or(phase.placing);
        Ok(phase)
    }

    /// The same ports on a lowering of the graph, whose attentions can no longer be read. An additive mask may get
    /// another value.
    pub fn with_graph(&self, graph: Graph, mask_value: Option<f64>) -> Self {
        Self {
            label: self.label.clone(),
            program: Program::new(graph),
            ports: self.ports.clone(),
            sites: Vec::new(),
            mixers: Vec::new(),
            initial: self.initial.clone(),
            mask_values: [
                self.mask_values[0],
                mask_value.filter(|_| self.has_additive_mask()).unwrap_or(self.mask_values[1]),
            ],
            placing: self.placing,
            sources: self.sources.clone(),
            context: self.context().into(),
        }
    }

    pub fn visible_value(&self) -> f64 {
        self.mask_values[0]
    }

    pub fn has_additive_mask(&self) -> bool {
        self.mask_values[1] < 0.0
    }

    /// The inputs with this role.
    pub fn having(&self, role: Role) -> impl Iterator<Item = usize> {
        (0..self.ports.roles.len()).filter(move |&input| self.ports.roles[input] == role)
    }

    pub fn graph(&self) -> &Graph {
        self.program.graph()
    }

    /// A token at this position with nothing before it.
    pub fn lone_step(&self, position: usize, io: &Io) -> Option<Call<'_>> {
        let blank = |input: usize| {
            let (name, node) = (&self.graph().inputs[input].name, &self.graph()[self.graph().inputs[input].value]);
            let shape = Vec::from_iter(node.dims.iter().flatten().map(|size| size.unwrap_or(1)));
            (name.clone(), filled(node.dtype, &shape, |_| 0.0))
        };
        let given = Vec::from_iter(self.having(Role::Given));
        let known = self.sources.for_inputs(self.graph(), &given, &[]);
        let missing = given.into_iter().zip(known).filter(|(_, own)| own.is_none());
        let memory = Memory { handed: missing.map(|(input, _)| blank(input)).collect(), ..Memory::default() };
        self.call(&vec![0; position + 1], position..position + 1, true, &memory, &self.own_order(), io).ok()
    }

    /// The slots that the first attention sees for a token at this position.
    fn first_visible(&self, position: usize, io: &Io) -> Option<Vec<bool>> {
        let (fresh, site) = (Run::new(&self.program, &self.lone_step(position, io)?.inputs), self.sites.first()?);
        let mut run = fresh.clone();
        site.watch(&mut run);
        site.view(&mut run, &fresh)?.visible.into_iter().next()
    }

    /// A graph that makes its own mask shows at which end of the cache it expects the past.
    fn inferred_placing(&self) -> Option<Update> {
        let (_, length) = self.longest_cache().filter(|(cache, _)| cache.style == Style::Slices)?;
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
        let from_end = usize::from(self.ports.roles[self.ports.tokens] == Role::Embeddings);
        let size = self.graph()[input.value].dims.as_ref().and_then(|dims| *dims.iter().nth_back(from_end)?);
        match (size, input.symbols.iter().nth_back(from_end)) {
            (Some(size), _) => (size.max(1), size.max(1)),
            (None, Some(Some(symbol))) => (1, symbol.max.unwrap_or(usize::MAX)),
            _ => (1, usize::MAX),
        }
    }

    /// Each cache with positions, and its length if that is fixed.
    pub fn lengths(&self) -> impl Iterator<Item = (&Cache, Option<usize>)> {
        let caches = self.ports.caches.iter();
        caches
            .filter_map(|cache| Some((cache, self.graph()[self.graph().inputs[cache.input?].value].size(cache.axis?))))
    }

    fn longest_cache(&self) -> Option<(&Cache, Option<usize>)> {
        self.lengths().max_by_key(|(_, length)| length.unwrap_or(usize::MAX))
    }

    /// How many tokens it can take in all.
    pub fn context(&self) -> usize {
        *self.context.get_or_init(|| match self.longest_cache() {
            Some((cache, Some(length))) if cache.style == Style::Slices => length + self.capacity().0,
            Some((_, Some(length))) if self.may_wrap() => self.first_failing_position(length),
            Some((_, length)) => length.unwrap_or(usize::MAX),
            None if self.capacity().1 == 1 || self.ports.caches.iter().any(|own| own.input.is_some()) => usize::MAX,
            None => self.capacity().1,
        })
    }

    /// Whether it takes a remainder of integers, as a ring does, or shifts a cache along.
    fn may_wrap(&self) -> bool {
        let graph = self.graph();
        let is_remainder = |node: &driftscope_graph::Node| {
            matches!(node.op, Op::Binary(Binary::Mod | Binary::Rem)) && !node.dtype.is_float()
        };
        let is_shifted = |(cache, _): (&Cache, _)| {
            graph.behind(graph.outputs[cache.output].value).any(|step| matches!(graph[step].op, Op::Concat { .. }))
        };
        graph.nodes().any(|(value, node)| is_remainder(node) && !self.program.is_fixed(value))
            || self.lengths().any(is_shifted)
    }

    /// A table of angles or a full layer's cache ends somewhere, and only a run shows where.
    fn first_failing_position(&self, least: usize) -> usize {
        let runs = |position: usize| self.lone_step(position, &Io::default()).is_some_and(|call| call.run().is_ok());
        if !runs(least) {
            return least;
        }
        if runs(ENDLESS) {
            return usize::MAX;
        }
        least + Vec::from_iter(least..ENDLESS).partition_point(|&position| runs(position))
    }

    fn placement(&self, update: Update) -> Placement {
        match self.longest_cache() {
            Some((cache, Some(_))) if cache.style == Style::Slices => Placement::Appended(update),
            _ => Placement::Ring,
        }
    }

    /// A cache as this graph takes it after `past` tokens.
    fn cache_input(&self, cache: &Cache, input: usize, held: Option<&Tensor>, past: usize, io: &Io) -> Option<Tensor> {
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
        // A sliding layer's cache stops growing.
        if cache.style == Style::Growing && held.shape()[axis] < past && io.update != Some(Update::Never) {
            return Some(held.cast(node.dtype));
        }
        let kept =
            held.shape()[axis].min(if cache.style == Style::Whole { shape[axis] } else { past.min(shape[axis]) });
        if kept == shape[axis] && kept == held.shape()[axis] {
            return Some(held.cast(node.dtype));
        }
        let gap: Vec<usize> =
            (0..shape.len()).map(|at| if at == axis { shape[at] - kept } else { shape[at] }).collect();
        let dropped = if cache.style == Style::Slices { held.shape()[axis].min(past) - kept } else { 0 };
        let mut parts =
            [picked(held, axis, dropped..dropped + kept)?.cast(node.dtype), filled(node.dtype, &gap, |_| 0.0)];
        parts.rotate_left(usize::from(self.placing(io) == Update::ShiftPointer && cache.style == Style::Slices));
        joined(&parts, axis)
    }

    /// With the free sizes of an input's last axes as given, and its others 1.
    fn shape(&self, input: usize, free: [usize; 2]) -> Vec<usize> {
        let dims = self.graph()[self.graph().inputs[input].value].dims.clone().unwrap_or(vec![Some(1), None]);
        let size =
            |(at, size): (usize, &Option<usize>)| size.unwrap_or([free[1], free[0], 1][(dims.len() - 1 - at).min(2)]);
        dims.iter().enumerate().map(size).collect()
    }

    fn mask(&self, input: usize, positions: &Range<usize>, rows: usize, io: &Io) -> Tensor {
        let (name, node) = (&self.graph().inputs[input].name, &self.graph()[self.graph().inputs[input].value]);
        let (rule, past) = (self.placement(io.mask_update.unwrap_or(self.placing(io))), positions.start);
        let cached = self.longest_cache().and_then(|(_, length)| length).filter(|_| rule != Placement::Ring);
        let shape = self.shape(input, [if node.rank() > Some(2) { rows } else { 1 }, cached.unwrap_or(past) + rows]);
        let [count, lines] = [0, 1].map(|from_end| shape.iter().nth_back(from_end).copied().unwrap_or(1));
        let (slots, window) = (rule.slots(count, &(past..past + rows), rows), io.windows.get(name));
        let mut visible = vec![false; lines * count];
        for line in 0..lines {
            // A mask of one line for all rows hides the padding, and leaves the rest to the graph.
            let end = if lines == 1 { positions.end } else { past + (line + 1).min(rows) };
            let first = window.map_or(0, |window| end.saturating_sub(window.get()));
            for slot in slots[first..end].iter().flatten() {
                visible[line * count + slot] = true;
            }
        }
        filled(node.dtype, &shape, |at| self.mask_values[usize::from(!visible[at % visible.len()])])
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
        let first = past as i64 + io.first_position + if is_prompt { 0 } else { io.decode_offset };
        let mut padded = tokens[positions.clone()].to_vec();
        padded.resize(rows, 0);
        let mut given =
            self.sources.for_inputs(graph, &Vec::from_iter(self.having(Role::Given)), &memory.handed).into_iter();
        let mut inputs = Vec::new();
        for (index, role) in self.ports.roles.iter().enumerate() {
            let (name, dtype) = (&graph.inputs[index].name, graph[graph.inputs[index].value].dtype);
            let failure = |problem: &str| AnalysisError::Mismatch(format!("{}: input `{name}` {problem}", self.label));
            let by_row =
                |value: &dyn Fn(usize) -> f64| filled(dtype, &self.shape(index, [1, rows]), |at| value(at % rows));
            inputs.push(match role {
                Role::Tokens => by_row(&|row| padded[row] as f64),
                Role::Position => by_row(&|row| (first + row as i64) as f64),
                Role::Zeros | Role::Ones => by_row(&|_| f64::from(*role == Role::Ones)),
                Role::Mask => self.mask(index, &positions, rows, io),
                Role::Embeddings => {
                    let all = self.sources.embedded(&padded)?.cast(dtype);
                    let shape = self.shape(index, [rows, all.shape()[1]]);
                    all.reshaped(shape).map_err(|_| failure("does not fit what --embedding gives"))?
                }
                Role::Given => given.next().flatten().ok_or_else(|| {
                    failure("is the same in every call, and nothing that fits it is given; give --encoder, --inputs, or the --prefill that makes it")
                })?,
                Role::Cache => {
                    let own = self.ports.caches.iter().zip(places).find(|(cache, _)| cache.input == Some(index));
                    let fed = own.and_then(|(cache, place)| {
                        self.cache_input(cache, index, place.and_then(|at| memory.caches.get(at)?.as_ref()), past, io)
                    });
                    fed.ok_or_else(|| failure("does not fit the cache from the earlier call; pair the caches in an --io file"))?
                }
            });
        }
        Ok(Call { phase: self, placement: self.placement(self.placing(io)), positions, is_prompt, rows, inputs })
    }
}
