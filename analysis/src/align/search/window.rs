//! The baseline's tensors on one sample, of which only those near the search are held.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Unbounded};

use driftscope_graph::{Tensor, ValueId};
use driftscope_reference::{Program, Run, RunError};

use crate::Result;
use crate::align::real;

/// At first so many tensors are held, which is a few layers. That doubles whenever one has to be computed again.
const FIRST_ROOM: usize = 256;
/// The baseline runs so many tensors ahead of the last that was asked for.
const LEAD: usize = 64;

pub struct Window<'a> {
    program: &'a Program,
    sample: &'a [Tensor],
    /// Of all the tensors that it can give.
    shapes: BTreeMap<ValueId, Vec<usize>>,
    run: Run<'a>,
    /// The last that the run has given.
    reached: Option<ValueId>,
    /// The furthest that was asked for in this pass.
    asked: Option<ValueId>,
    /// Each with the time of its last use.
    held: HashMap<ValueId, (Tensor, usize)>,
    time: usize,
    room: usize,
    failure: Option<RunError>,
}

/// The next stretch of a window's pass, which another core can compute.
pub struct Stretch<'a> {
    run: Run<'a>,
    after: Option<ValueId>,
    values: Vec<ValueId>,
    tensors: Vec<Tensor>,
}

impl Stretch<'_> {
    /// A failure comes again once the value is asked for.
    pub fn computed(mut self) -> Option<Self> {
        self.tensors = self.values.iter().map(|&value| self.run.take(value).ok()).collect::<Option<_>>()?;
        Some(self)
    }
}

impl<'a> Window<'a> {
    pub fn new(program: &'a Program, sample: &'a [Tensor], wanted: impl Iterator<Item = ValueId>) -> Result<Self> {
        let declared = wanted.map(|value| (value, program.graph()[value].shape()));
        let declared: BTreeMap<ValueId, Option<Vec<usize>>> = declared.collect();
        let is_static = declared.values().all(Option::is_some);
        let shapes = declared.into_iter().map(|(value, shape)| (value, shape.unwrap_or_default())).collect();
        let (run, held) = (Run::new(program, sample), HashMap::new());
        let mut window = Self {
            program,
            sample,
            shapes,
            run,
            reached: None,
            asked: None,
            held,
            time: 0,
            room: FIRST_ROOM,
            failure: None,
        };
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
        (self.run, self.reached, self.asked) = (Run::new(self.program, self.sample), None, None);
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
            let next = self.after(self.reached).next()?;
            let tensor = self.run.take(next).map_err(|failure| self.failure = Some(failure)).ok()?;
            self.hold(next, tensor);
        }
        self.asked = self.asked.max(Some(value).min(self.reached));
        let (tensor, used) = self.held.get_mut(&value)?;
        *used = self.time;
        Some(tensor.clone())
    }

    fn after(&self, value: Option<ValueId>) -> impl Iterator<Item = ValueId> {
        self.shapes.range((value.map_or(Unbounded, Excluded), Unbounded)).map(|(&value, _)| value)
    }

    fn hold(&mut self, value: ValueId, tensor: Tensor) {
        if self.held.len() > self.room {
            self.held.retain(|_, (_, used)| *used + self.room - self.room / 8 > self.time);
        }
        (self.reached, self.time) = (Some(value), self.time + 1);
        self.held.insert(value, (real(self.program.graph(), value, tensor), self.time));
    }

    pub fn next_stretch(&self) -> Option<Stretch<'a>> {
        let values = Vec::from_iter(self.after(self.asked).take(LEAD).filter(|&value| Some(value) > self.reached));
        (!values.is_empty()).then(|| Stretch {
            run: self.run.clone(),
            after: self.reached,
            values,
            tensors: Vec::new(),
        })
    }

    /// Goes on from the end of a computed stretch, unless the pass has overtaken it or started again.
    pub fn go_on_from(&mut self, stretch: Stretch<'a>) {
        if !(stretch.after..stretch.values.last().copied()).contains(&self.reached) {
            return;
        }
        self.run = stretch.run;
        for (value, tensor) in stretch.values.into_iter().zip(stretch.tensors) {
            self.hold(value, tensor);
        }
    }
}
