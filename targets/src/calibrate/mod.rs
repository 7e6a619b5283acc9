//! Observes the range of every activation over a stream of samples, in bounded memory.

mod histogram;
mod observer;
mod ranks;

use std::collections::VecDeque;
use std::sync::Arc;

use driftscope_graph::{DType, Graph, Node, Op, Origin, Tensor, ValueId, contiguous_strides};
use driftscope_reference::{Program, Run, RunError};
pub use observer::{Extent, Observer};
use rayon::prelude::*;

use crate::change::ObserverKind;
use crate::prepare::folded_constants;
use crate::settings::SettingsTable;
use crate::vendors::Tools;
use crate::vendors::quantizer::Edge;

/// These take time and memory, and so are kept only if the recipe asks for them.
const DEAR_OBSERVERS: [ObserverKind; 3] =
    [ObserverKind::Histogram, ObserverKind::Percentile, ObserverKind::MovingAverage];

/// How an infinity or a NaN got to a tensor that is quantized.
#[derive(Clone, Debug)]
pub struct Trail {
    /// From the node where it is born to the first one with an observer.
    pub path: Vec<Arc<Origin>>,
    /// `NaN`, `inf` or `-inf`.
    pub value: f64,
    /// The first sample in which it appears.
    pub sample: usize,
}

#[derive(Clone)]
pub struct Calibration {
    observers: Vec<Observer>,
    /// For each value, the one whose observer it has. A reshaped tensor needs none of its own.
    observed_as: Vec<ValueId>,
    /// Values that are only ever weights, or steps on the way to them. They are measured when they are quantized.
    pub weight_only: Vec<bool>,
    /// Which of the [`DEAR_OBSERVERS`] it has.
    has_dear: [bool; 3],
    passes_over: Option<f32>,
    pub samples: usize,
    /// By value: an axis whose first slice is not observed.
    pub skipped_axes: Vec<Option<usize>>,
}

/// Constants that a lowering works out in float. To the quantizer they are stored values.
pub fn derived_constants(graph: &Graph, tools: &Tools) -> Vec<bool> {
    let (fixed, folded) = (graph.fixed_values(), folded_constants(graph, tools));
    graph.nodes().map(|(value, node)| folded[value.index()] || (fixed[value.index()] && node.name.is_none())).collect()
}

fn without_first(tensor: &Tensor, axis: usize) -> Option<Tensor> {
    let (mut shape, strides) = (tensor.shape().to_vec(), contiguous_strides(tensor.shape()));
    shape[axis] = shape[axis].checked_sub(1)?;
    tensor.strided(&shape, &strides, strides[axis] as usize).ok()
}

/// The values of less than this size, and any NaN, if there are others and not only those.
fn within(tensor: &Tensor, limit: f32) -> Option<Tensor> {
    let (values, is_beyond) = (tensor.bits::<f32>(), |value: &f32| value.abs() >= limit);
    let kept =
        values.iter().any(is_beyond).then(|| Vec::from_iter(values.iter().copied().filter(|own| !is_beyond(own))));
    kept.filter(|kept| !kept.is_empty()).map(Tensor::vector)
}

impl Calibration {
    pub fn new(graph: &Graph, settings: &SettingsTable, tools: &Tools) -> Self {
        let (derived, mut weight_only) = (derived_constants(graph, tools), graph.fixed_values());
        for result in graph.results() {
            weight_only[result.index()] = false;
        }
        for (value, node) in graph.nodes().rev() {
            let is_step = weight_only[value.index()] || derived[value.index()];
            for (at, input) in node.inputs.iter().enumerate() {
                // One calibration serves recipes of either width.
                let edge = |activation_bits| Edge { graph, node, at, is_stored: true, activation_bits };
                let is_observed =
                    || [8, 16].into_iter().any(|bits| (tools.quantizer.operand)(&edge(bits)).is_observed());
                weight_only[input.index()] = weight_only[input.index()] && (is_step || !is_observed());
            }
        }
        let mut observed_as: Vec<ValueId> = Vec::new();
        for (value, node) in graph.nodes() {
            let rearranges =
                matches!(node.op, Op::Identity | Op::Reshape | Op::Permute(_)) && !weight_only[node.inputs[0].index()];
            observed_as.push(if rearranges { observed_as[node.inputs[0].index()] } else { value });
        }
        let has_dear = DEAR_OBSERVERS.map(|kind| settings.uses(kind));
        let observers = vec![Observer::new(has_dear); graph.len()];
        let passes_over = tools.quantizer.passes_over;
        Self { observers, observed_as, weight_only, has_dear, passes_over, samples: 0, skipped_axes: Vec::new() }
    }

    /// Before the first sample: observes for this too, whatever the settings.
    pub fn prepare_for(&mut self, observer: ObserverKind) {
        for (kind, has) in DEAR_OBSERVERS.into_iter().zip(&mut self.has_dear) {
            *has |= kind == observer;
        }
        self.observers.fill(Observer::new(self.has_dear));
    }

    pub fn dear_observers(&self) -> Vec<ObserverKind> {
        DEAR_OBSERVERS.into_iter().zip(self.has_dear).filter(|(_, has)| *has).map(|(kind, _)| kind).collect()
    }

    /// Whether it has observed all that these settings need.
    pub fn serves(&self, settings: &SettingsTable) -> bool {
        DEAR_OBSERVERS.into_iter().zip(self.has_dear).all(|(kind, has)| has || !settings.uses(kind))
    }

    /// The samples run side by side, and are observed in their order.
    pub fn observe(&mut self, program: &Program, samples: &[Vec<Tensor>]) -> Result<(), RunError> {
        let is_observed = |&(value, node): &(ValueId, &Node)| {
            node.dtype == DType::F32 && self.observed_as[value.index()] == value && !self.weight_only[value.index()]
        };
        let is_new = |value: ValueId, sample: usize| sample == 0 || !program.is_fixed(value);
        let watched: Vec<ValueId> = program.graph().nodes().filter(is_observed).map(|(value, _)| value).collect();
        let mut runs: Vec<(usize, Run)> =
            (self.samples..).zip(samples.iter().map(|inputs| Run::new(program, inputs))).collect();
        for (sample, run) in &mut runs {
            for &value in watched.iter().filter(|&&value| is_new(value, *sample)) {
                run.watch(value);
            }
        }
        // A tensor is observed while the next is computed, since either is often too short for two cores.
        let mut taken = Vec::new();
        for &value in &watched {
            let due = runs.par_iter_mut().filter(|(sample, _)| is_new(value, *sample));
            let next = || due.map(|(sample, run)| run.take(value).map(|own| (value, *sample, own))).collect::<Vec<_>>();
            let (next, ()) = rayon::join(next, || self.take_in(program, &taken));
            taken = next.into_iter().collect::<Result<_, _>>()?;
        }
        self.take_in(program, &taken);
        self.samples += samples.len();
        Ok(())
    }

    /// Each tensor comes with its value and its sample.
    fn take_in(&mut self, program: &Program, tensors: &[(ValueId, usize, Tensor)]) {
        for &(value, sample, ref whole) in tensors {
            let skipped = self.skipped_axes.get(value.index()).copied().flatten();
            let tensor = skipped.and_then(|axis| without_first(whole, axis)).unwrap_or(whole.clone());
            let is_computed = program.graph()[value].origin.class.is_operator() || !program.is_fixed(value);
            let limit = self.passes_over.filter(|_| is_computed);
            let tensor = limit.and_then(|limit| within(&tensor, limit)).unwrap_or(tensor);
            self.observers[value.index()].observe(tensor.bits(), sample);
        }
    }

    /// How many of the last samples have their own extents kept.
    pub fn remembered(&self) -> Option<usize> {
        let [.., has_history] = self.has_dear;
        has_history.then(|| self.samples.min(observer::HISTORY))
    }

    pub fn observed_as(&self, value: ValueId) -> ValueId {
        self.observed_as[value.index()]
    }

    pub fn observer(&self, value: ValueId) -> &Observer {
        &self.observers[self.observed_as(value).index()]
    }

    /// For each place where an infinity or a NaN is born, its shortest way to a tensor that is quantized.
    pub fn trails(&self, graph: &Graph, quantizes: impl Fn(ValueId) -> bool) -> Vec<Trail> {
        let (consumers, nonfinite) = (graph.consumers(), |value: ValueId| self.observer(value).nonfinite);
        let carries_on =
            |value: ValueId| consumers[value.index()].iter().any(|&next| nonfinite(next).is_some() && quantizes(next));
        let mut trails = Vec::new();
        for (source, node) in graph.nodes() {
            let Some((value, sample)) = nonfinite(source) else { continue };
            // A NaN made of infinities is a new birth.
            if node
                .inputs
                .iter()
                .filter_map(|&input| nonfinite(input))
                .any(|(earlier, _)| earlier.is_nan() || !value.is_nan())
            {
                continue;
            }
            let (mut paths, mut seen) = (VecDeque::from([vec![source]]), vec![source]);
            while let Some(path) = paths.pop_front() {
                let last = path[path.len() - 1];
                // A stored value is quantized for the node that reads it, so that node ends the path.
                if quantizes(last) && (path.len() > 1 || !node.inputs.is_empty() || !carries_on(last)) {
                    let mut path: Vec<_> = path.iter().map(|&step| graph[step].origin.clone()).collect();
                    path.dedup();
                    trails.push(Trail { path, value, sample });
                    break;
                }
                for &next in &consumers[last.index()] {
                    if nonfinite(next).is_some() && !seen.contains(&next) {
                        seen.push(next);
                        paths.push_back([&path[..], &[next]].concat());
                    }
                }
            }
        }
        trails
    }
}
