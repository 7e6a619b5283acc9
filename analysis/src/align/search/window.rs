//! The baseline's tensors on one sample, of which only those near the search are held.

use std::collections::{BTreeMap, HashMap};

use driftscope_graph::{Tensor, ValueId};
use driftscope_reference::{Program, Run};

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
}

impl<'a> Window<'a> {
    pub fn new(program: &'a Program, sample: &'a [Tensor], wanted: impl Iterator<Item = ValueId>) -> Result<Self> {
        let (shapes, run) = (wanted.map(|value| (value, Vec::new())).collect(), Run::new(program, sample));
        let mut window =
            Self { program, sample, shapes, run, reached: None, held: HashMap::new(), time: 0, room: FIRST_ROOM };
        window.rewind();
        for (&value, shape) in &mut window.shapes {
            *shape = window.run.take(value)?.shape().to_vec();
        }
        window.rewind();
        Ok(window)
    }

    /// Starts a pass in the graph's order.
    pub fn rewind(&mut self) {
        (self.run, self.reached) = (Run::new(self.program, self.sample), None);
        self.shapes.keys().for_each(|&value| self.run.watch(value));
    }

    pub fn shape(&self, value: ValueId) -> Option<&[usize]> {
        self.shapes.get(&value).map(Vec::as_slice)
    }

    pub fn reals(&mut self, value: ValueId) -> Option<Tensor> {
        self.shape(value)?;
        if !self.held.contains_key(&value) && self.reached >= Some(value) {
            self.room *= 2;
            self.rewind();
        }
        while !self.held.contains_key(&value) {
            let after = self.reached.map_or(std::ops::Bound::Unbounded, std::ops::Bound::Excluded);
            let (&next, _) = self.shapes.range((after, std::ops::Bound::Unbounded)).next()?;
            if self.held.len() > self.room {
                self.held.retain(|_, (_, used)| *used + self.room / 2 > self.time);
            }
            (self.reached, self.time) = (Some(next), self.time + 1);
            self.held.insert(next, (real(self.program.graph(), next, self.run.take(next).ok()?), self.time));
        }
        let (tensor, used) = self.held.get_mut(&value)?;
        *used = self.time;
        Some(tensor.clone())
    }
}
