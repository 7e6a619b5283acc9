//! The baseline's tensors on one sample, of which only those near the search are held.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use driftscope_graph::{Tensor, ValueId};
use driftscope_reference::{Program, Run, RunError};

use crate::Result;
use crate::align::real;

/// At first so many tensors are held, which is a few layers. That doubles whenever one has to be computed again.
const FIRST_ROOM: usize = 256;

pub struct Window<'a> {
    program: &'a Program,
    sample: &'a [Tensor],
    /// Of all the tensors that it can give.
    shapes: BTreeMap<ValueId, Vec<usize>>,
    run: Run<'a>,
    /// The last that the run has given.
    reached: Option<ValueId>,
    /// Each with the time of its last use.
    held: HashMap<ValueId, (Tensor, usize)>,
    time: usize,
    room: usize,
    failure: Option<RunError>,
}

impl<'a> Window<'a> {
    pub fn new(program: &'a Program, sample: &'a [Tensor], wanted: impl Iterator<Item = ValueId>) -> Result<Self> {
        let declared = wanted.map(|value| (value, program.graph()[value].shape()));
        let declared: BTreeMap<ValueId, Option<Vec<usize>>> = declared.collect();
        let is_static = declared.values().all(Option::is_some);
        let shapes = declared.into_iter().map(|(value, shape)| (value, shape.unwrap_or_default())).collect();
        let (run, held) = (Run::new(program, sample), HashMap::new());
        let mut window =
            Self { program, sample, shapes, run, reached: None, held, time: 0, room: FIRST_ROOM, failure: None };
        window.rewind();
        if !is_static {
            for (&value, shape) in &mut window.shapes {
                *shape = window.run.take(value)?.shape().to_vec();
            }
            window.rewind();
        }
        Ok(window)
    }

    /// Whether the baseline has run as far as it was asked to.
    pub fn check(&mut self) -> Result<()> {
        self.failure.take().map_or(Ok(()), |failure| Err(failure.into()))
    }

    /// Starts a pass in the graph's order.
    pub fn rewind(&mut self) {
        (self.run, self.reached) = (Run::new(self.program, self.sample), None);
        for &value in self.shapes.keys() {
            self.run.watch(value);
        }
    }

    pub fn shape(&self, value: ValueId) -> Option<&[usize]> {
        self.shapes.get(&value).map(Vec::as_slice)
    }

    /// The values that it can give without computing.
    pub fn at_hand(&self) -> BTreeSet<ValueId> {
        self.held.keys().copied().collect()
    }

    pub fn reals(&mut self, value: ValueId) -> Option<Tensor> {
        self.shape(value).filter(|_| self.failure.is_none())?;
        if !self.held.contains_key(&value) && self.reached >= Some(value) {
            self.room *= 2;
            self.rewind();
        }
        while !self.held.contains_key(&value) {
            let after = self.reached.map_or(std::ops::Bound::Unbounded, std::ops::Bound::Excluded);
            let (&next, _) = self.shapes.range((after, std::ops::Bound::Unbounded)).next()?;
            if self.held.len() > self.room {
                self.held.retain(|_, (_, used)| *used + self.room - self.room / 8 > self.time);
            }
            (self.reached, self.time) = (Some(next), self.time + 1);
            let tensor = self.run.take(next).map_err(|failure| self.failure = Some(failure)).ok()?;
            self.held.insert(next, (real(self.program.graph(), next, tensor), self.time));
        }
        let (tensor, used) = self.held.get_mut(&value)?;
        *used = self.time;
        Some(tensor.clone())
    }
}
