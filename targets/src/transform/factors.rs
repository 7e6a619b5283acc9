//! Chooses factors that even out the ranges of a stream's channels.

use std::collections::BTreeMap;

use driftscope_graph::{Graph, Op, Tensor, ValueId};
use driftscope_reference::{Program, Run};
use ndarray::{Array1, ArrayViewD, Axis};
use ndarray_stats::{QuantileExt, SummaryStatisticsExt};

use super::carriers::Basis;
use super::stream::{Stream, Streams};
use super::{Vector, layers};
use crate::Result;
use crate::recipe::Scales;

/// How much of the channels' spread is taken from the tensors, where the next weights must bear it. All of it would
/// ruin those. Where nothing bears it, some is left for inputs that calibration has not seen.
const STRENGTH: f32 = 0.5;
const FREE_STRENGTH: f32 = 0.8;
/// A channel that calibration found silent may not be so later, so each counts with this share of the greatest.
const LEAST_SHARE: f32 = 1.0 / 128.0;
/// Factors that raise a typical channel less than this are not worth their risk, or a new product.
const LEAST_GAIN: f32 = 1.2;
const LEAST_GAIN_OF_PRODUCT: f32 = 1.6;

/// Each channel's greatest magnitude.
fn peaks(tensor: &Tensor, axis: usize) -> Array1<f32> {
    let values = tensor.values::<f32>();
    let values = ArrayViewD::from_shape(tensor.shape(), &values).expect("the shape is its own");
    let peak = |channel: ArrayViewD<f32>| {
        channel.fold(0f32, |most, own| if own.is_finite() { most.max(own.abs()) } else { most })
    };
    values.axis_iter(Axis(axis)).map(peak).collect()
}

/// Each channel's largest share of any of these tensors' ranges.
fn shares(all: impl Iterator<Item = Array1<f32>>) -> Option<Array1<f32>> {
    let each = all.filter(|own| *own.max_skipnan() > 0.0).map(|own| &own / *own.max_skipnan());
    let greater = |mut most: Array1<f32>, own: Array1<f32>| {
        most.zip_mut_with(&own, |most, &own| *most = most.max(own));
        most
    };
    Some(each.reduce(greater)?.mapv(|share| share.max(LEAST_SHARE)))
}

/// The search for one kind of factors, over a stream of samples.
pub struct Balancing {
    program: Program,
    /// With their keys.
    streams: Vec<(String, Stream)>,
    /// By tensor and axis.
    peaks: BTreeMap<(ValueId, usize), Array1<f32>>,
}

impl Balancing {
    /// `graph` has the transforms that come before this `kind`.
    pub fn new(graph: Graph, kind: Vector) -> Self {
        let (mut all, mut streams) = (Streams::new(&graph), Vec::new());
        for layer in layers(&graph) {
            let seed = kind.seed(layer);
            if let Some((channels, stream)) = seed.channels(&graph).zip(all.find(seed, Basis::Scaled)) {
                all.revision.changed.extend(stream.members.keys());
                streams.push((kind.key(&graph[layer].origin.name, channels), stream));
            }
        }
        let mut own = Self { program: Program::new(graph), streams: Vec::new(), peaks: BTreeMap::new() };
        let watched = Vec::from_iter(streams.iter().flat_map(|(_, stream)| own.tensors(stream)));
        let unseen =
            |(value, axis): (ValueId, usize)| Array1::zeros(own.program.graph()[value].size(axis).unwrap_or(0));
        own.peaks = watched.into_iter().map(|tensor| (tensor, unseen(tensor))).collect();
        Self { streams, ..own }
    }

    /// The activations whose ranges the factors are for.
    fn tensors(&self, stream: &Stream) -> Vec<(ValueId, usize)> {
        let entries = stream.entries.iter().map(|place| (place.operand, place.axis));
        let all = stream.members.iter().map(|(&value, &axis)| (value, axis)).chain(entries);
        all.filter(|(value, _)| !self.program.is_fixed(*value)).collect()
    }

    pub fn observe(&mut self, inputs: &[Tensor]) -> Result<()> {
        let mut run = Run::new(&self.program, inputs);
        for &(value, _) in self.peaks.keys() {
            run.watch(value);
        }
        for (&(value, axis), most) in &mut self.peaks {
            most.zip_mut_with(&peaks(&run.take(value)?, axis), |most, &own| *most = most.max(own));
        }
        Ok(())
    }

    pub fn factors(&self) -> Result<Scales> {
        let mut found = Scales::new();
        for (key, stream) in &self.streams {
            let Some(ranges) = shares(self.tensors(stream).iter().map(|tensor| self.peaks[tensor].clone())) else {
                continue;
            };
            // A depthwise layer's channels have weights of their own, so they bear any factor.
            let is_depthwise =
                |layer: ValueId| matches!(&self.program.graph()[layer].op, Op::Conv(conv) if conv.groups > 1);
            let bearing =
                stream.exits.iter().filter(|own| self.program.is_fixed(own.operand) && !is_depthwise(own.reader));
            let weights = bearing.map(|own| Ok(peaks(&self.program.fixed_value(own.operand)?, own.axis)));
            let factors = match shares(weights.collect::<Result<Vec<_>>>()?.into_iter()) {
                Some(weights) => weights.powf(1.0 - STRENGTH) / ranges.powf(STRENGTH),
                None => ranges.powf(-FREE_STRENGTH),
            };
            let factors = &factors / *(&factors * &ranges).max_skipnan();
            let has_products =
                stream.entries.iter().chain(&stream.exits).any(|own| !self.program.is_fixed(own.operand));
            if factors.geometric_mean().unwrap_or(0.0) >= if has_products { LEAST_GAIN_OF_PRODUCT } else { LEAST_GAIN }
            {
                found.insert(key.clone(), Tensor::vector(factors.to_vec()));
            }
        }
        Ok(found)
    }
}
