//! Experiments on a target: the same lowering, with some nodes exact or with an edited recipe.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use driftscope_graph::Graph;
use driftscope_reference::Program;
use driftscope_targets::{Edit, Flow, Lowered};

use super::{Arithmetic, Attempt, Experiment, Failure, Runner, Subject, reals};
use crate::Result;
use crate::job::{Job, calibrate};

/// Later experiments mostly have the edits of the last few, and each of these holds a graph.
const KEPT: usize = 3;

pub struct OnTarget<'a> {
    job: &'a Job<'a>,
    /// With the job's own recipe.
    pub flow: Flow,
    pub lowered: Arc<Lowered>,
    /// The flows that edits needed calibrated anew, each with whether on the inputs.
    recalibrated: Mutex<Vec<(Flow, bool)>>,
    recent: Mutex<Vec<(Vec<Edit>, Arc<Lowered>)>>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn keep<T>(all: &Mutex<Vec<T>>, newest: T) {
    let mut all = locked(all);
    all.truncate(KEPT - 1);
    all.insert(0, newest);
}

impl<'a> OnTarget<'a> {
    pub fn new(job: &'a Job<'a>, flow: Flow) -> Result<Self> {
        let lowered = Arc::new(flow.lower()?);
        Ok(Self { job, flow, lowered, recalibrated: Mutex::default(), recent: Mutex::default() })
    }

    pub fn can_take(&self, edit: &Edit) -> bool {
        match edit {
            Edit::Recalibrate => self.job.calibration.is_some() && self.flow.needs_calibration(),
            _ => self.flow.target.can_express(edit),
        }
    }

    /// Calibrates only if no calibration at hand serves the edited recipe.
    pub fn flow_with(&self, edits: &[Edit]) -> Result<Flow> {
        let (job, recipe, on_inputs) = (self.job, self.job.recipe.edited(edits), edits.contains(&Edit::Recalibrate));
        let at_hand = [(self.flow.clone(), false)].into_iter().chain(locked(&self.recalibrated).clone());
        if let Some(flow) =
            at_hand.filter(|own| own.1 == on_inputs).find_map(|own| own.0.for_recipe(job.graph, &recipe))
        {
            return Ok(flow);
        }
        let samples = if on_inputs { job.inputs } else { job.calibration_samples() };
        let mut flow = Flow::new(job.graph, self.flow.target, &recipe)?;
        if recipe.has_transforms() {
            // A transformed model is dear to make again for each observer.
            flow = flow.prepared_for(&self.flow.observers());
        }
        let flow = calibrate(flow, samples, &())?;
        keep(&self.recalibrated, (flow.clone(), on_inputs));
        Ok(flow)
    }

    pub fn lowered_with(&self, edits: &[Edit]) -> Result<Arc<Lowered>> {
        if edits.is_empty() {
            return Ok(self.lowered.clone());
        }
        if let Some((_, lowered)) = locked(&self.recent).iter().find(|(own, _)| own == edits) {
            return Ok(lowered.clone());
        }
        let lowered = Arc::new(self.flow_with(edits)?.lower()?);
        keep(&self.recent, (edits.to_vec(), lowered.clone()));
        Ok(lowered)
    }

    /// The nodes that the chip refuses. Where float is forbidden, so is a rule that leaves nodes in float because
    /// the flow lacks its width for them.
    pub fn refused_in(&self, lowered: &Lowered) -> usize {
        let newly_lifted = || lowered.lifted_nodes().saturating_sub(self.lowered.lifted_nodes());
        lowered.refused_nodes() + if self.job.no_float { newly_lifted() } else { 0 }
    }

    /// How many nodes the chip refuses with these edits, if they can be made.
    pub fn refused_nodes(&self, edits: &[Edit]) -> Option<usize> {
        let can_take = edits.iter().all(|edit| self.can_take(edit));
        let lowered = can_take.then(|| self.lowered_with(edits))?.ok()?;
        Some(self.refused_in(&lowered))
    }

    pub fn graph(lowered: &Lowered, experiment: &Experiment) -> Graph {
        let is_exact = |node| experiment.is_exact(node);
        match &experiment.arithmetic {
            Arithmetic::Own => lowered.variant(&is_exact, &|_| true),
            Arithmetic::Simulated => lowered.variant(&is_exact, &|_| false),
            Arithmetic::OwnIn(chosen) => lowered.variant(&is_exact, &|node| chosen.contains(node)),
            Arithmetic::Clipped => lowered.only_clipped(&|node| !is_exact(node)),
        }
    }
}

impl Subject for OnTarget<'_> {
    fn reproduces_candidate(&self) -> bool {
        true
    }

    fn set_up<'a>(&'a self, experiment: &'a Experiment, tokens: Option<usize>) -> Attempt<Runner<'a>> {
        if experiment.patch.is_some() || !experiment.edits.iter().all(|edit| self.can_take(edit)) {
            return Err(Failure::Inexpressible);
        }
        let mut lowered = self.lowered_with(&experiment.edits)?;
        if let Some(tokens) = tokens {
            lowered = lowered.shortened(tokens).ok_or(Failure::Inexpressible)?.into();
        }
        let program = Program::new(Self::graph(&lowered, experiment));
        Ok(Box::new(move |inputs| Ok(reals(&program, inputs)?)))
    }
}
