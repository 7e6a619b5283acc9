//! The layers with weights: their inputs' sizes, and what the quantization of each alone costs.

use std::sync::Arc;

use driftscope_graph::{Encoding, Graph, Node, NodeSet, Op, Origin, ValueId};
use driftscope_reference::{Program, Run};
use driftscope_targets::Lowered;

use super::Search;
use crate::lab::{Attempt, Lab, Probes, Runner, Subject, reals};
use crate::report::Outliers;
use crate::{Number, Result, SampleSource};

/// A channel is an outlier if its inputs are this many times the median channel's.
const OUTLIER_RATIO: f32 = 12.0;
/// Outliers are looked for in so many of the most sensitive layers. So many are reported, with so many channels each.
const SENSITIVE_LAYERS: usize = 10;
const REPORTED_LAYERS: usize = 3;
const REPORTED_CHANNELS: usize = 4;

pub struct Layer {
    pub origin: Arc<Origin>,
    /// In the float graph that the target quantizes.
    pub value: ValueId,
    pub encoding: Arc<Encoding>,
    pub size: f64,
    /// Each input channel's mean square, up to a factor.
    pub energies: Vec<f32>,
    /// The loss when its weights are all that is inexact.
    pub loss: f64,
}

/// A lowering has the same ones, in the same order.
fn all_layers(graph: &Graph) -> impl Iterator<Item = (ValueId, &Node)> {
    graph.nodes().filter(|(_, node)| node.op.has_weights())
}

/// The layers of `float` whose weights the target quantizes to so many bits.
pub fn with_bits(float: &Graph, lowered: &Lowered, bits: u32) -> Vec<Layer> {
    let (quantized, fixed, mut layers) = (lowered.fake_quant(), float.fixed_values(), Vec::new());
    for ((value, node), (_, own)) in all_layers(float).zip(all_layers(&quantized)) {
        let (Op::Dequantize(encoding), Some(shape)) = (&quantized[own.inputs[1]].op, float[node.inputs[1]].shape())
        else {
            continue;
        };
        if encoding.bits() == bits && fixed[node.inputs[1].index()] && !fixed[value.index()] {
            let (origin, encoding, size) =
                (node.origin.clone(), encoding.clone(), shape.iter().product::<usize>() as f64);
            layers.push(Layer { origin, value, encoding, size, energies: Vec::new(), loss: 0.0 });
        }
    }
    layers
}

pub fn observe_inputs(layers: &mut [Layer], float: &Program, samples: &dyn SampleSource) -> Result<()> {
    for sample in 0..samples.count() {
        let mut run = Run::new(float, &samples.load(sample)?);
        for layer in layers.iter_mut() {
            let node = &float.graph()[layer.value];
            let x = run.evaluate(node.inputs[0])?;
            let axis = if matches!(node.op, Op::Conv(_)) { 1 } else { x.rank() - 1 };
            let (channels, length) = (x.shape()[axis], x.shape()[axis + 1..].iter().product::<usize>().max(1));
            layer.energies.resize(channels, 0.0);
            for (values, channel) in x.values::<f32>().chunks(length).zip((0..channels).cycle()) {
                layer.energies[channel] +=
                    values.iter().filter(|value| value.is_finite()).map(|value| value * value).sum::<f32>();
            }
        }
    }
    Ok(())
}

/// The float graph, in which an experiment quantizes the weights of some of the layers.
struct CoarseWeights<'a>(&'a Graph, &'a [Layer]);

impl Subject<Vec<usize>> for CoarseWeights<'_> {
    fn set_up<'a>(&'a self, chosen: &'a Vec<usize>, _: Option<usize>) -> Attempt<Runner<'a>> {
        let mut pending = chosen.iter().map(|&at| &self.1[at]).peekable();
        let program = Program::new(self.0.rewrite(|rw, value| {
            let Some(layer) = pending.next_if(|layer| layer.value == value) else { return rw.copy(value) };
            let mut operands = rw.moved_inputs(value);
            let codes = rw.add(Op::Quantize(layer.encoding.clone()), &[operands[1]]);
            operands[1] = rw.add(Op::Dequantize(layer.encoding.clone()), &[codes]);
            let result = rw.copy_with(value, &operands);
            rw.stand_for(value, result)
        }));
        Ok(Box::new(move |inputs| Ok(reals(&program, inputs)?)))
    }
}

/// For each value, the nodes of the outputs that it reaches.
fn reached_outputs(graph: &Graph) -> Vec<NodeSet> {
    let mut reached = vec![NodeSet::default(); graph.len()];
    for output in &graph.outputs {
        reached[output.value.index()].insert(graph[output.value].origin.id);
    }
    for (value, node) in graph.nodes().rev() {
        for input in &node.inputs {
            reached[input.index()] = &reached[input.index()] | &reached[value.index()];
        }
    }
    reached
}

/// Gives each layer its loss on so many samples. Layers that reach no output in common share a run.
pub fn weigh(layers: &mut [Layer], float: &Program, search: &Search, samples: usize) -> Result<()> {
    let (graph, reached) = (float.graph(), reached_outputs(float.graph()));
    let (mut rounds, mut taken) = (Vec::<Vec<usize>>::new(), Vec::<NodeSet>::new());
    for (at, own) in layers.iter().map(|layer| &reached[layer.value.index()]).enumerate() {
        let round = taken.iter().position(|others| (others & own).is_empty()).unwrap_or(rounds.len());
        if round == rounds.len() {
            rounds.push(Vec::new());
            taken.push(NodeSet::default());
        }
        rounds[round].push(at);
        taken[round].extend(own.iter());
    }
    let mut probes = Probes::of_all_outputs(search.baseline, search.limits, search.job.calibration_samples(), samples)?;
    probes = probes.on(float, probes.inputs())?;
    let each = Lab::new(&CoarseWeights(graph, layers), probes, search.limits, search.job.progress)
        .measure_each_output(&rounds);
    for (round, each) in rounds.iter().zip(each) {
        for &at in round {
            let is_reached = |output: usize| {
                reached[layers[at].value.index()].contains(graph[graph.outputs[output].value].origin.id)
            };
            let own: Vec<_> = each.iter().flatten().copied().filter(|own| is_reached(own.output)).collect();
            layers[at].loss = search.loss.of(&own).1;
        }
    }
    Ok(())
}

/// The most sensitive layers that have a few input channels far above the rest.
pub fn outliers(layers: &[Layer]) -> Vec<Outliers> {
    let mut ranked: Vec<&Layer> = layers.iter().collect();
    ranked.sort_by(|a, b| b.loss.total_cmp(&a.loss));
    let of_layer = |layer: &&Layer| {
        let mut order = Vec::from_iter(0..layer.energies.len());
        order.sort_by(|&a, &b| layer.energies[b].total_cmp(&layer.energies[a]));
        let median = Some(layer.energies[*order.get(order.len() / 2)?]).filter(|&median| median > 0.0)?;
        let ratio = |channel: usize| (layer.energies[channel] / median).sqrt();
        let channels: Vec<usize> = order
            .iter()
            .copied()
            .take_while(|&channel| ratio(channel) > OUTLIER_RATIO)
            .take(REPORTED_CHANNELS)
            .collect();
        Some(Outliers {
            node: layer.origin.name.clone(),
            module: layer.origin.module.clone(),
            ratio: Number(ratio(*channels.first()?).into()),
            channels,
        })
    };
    ranked.iter().take(SENSITIVE_LAYERS).filter_map(of_layer).take(REPORTED_LAYERS).collect()
}
