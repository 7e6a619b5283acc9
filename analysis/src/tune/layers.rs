//! The layers with weights: their inputs' sizes, and what the quantization of each alone costs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use driftscope_graph::{Encoding, Graph, Op, Origin, Tensor, ValueId};
use driftscope_reference::{Program, Run, dequantize, quantize};
use driftscope_targets::{Lowered, glob_of};

use super::trial::{Bench, Probes};
use crate::report::Outliers;
use crate::{Number, Result, SampleSource};

/// A module's path before its layer's number, and after it if it has one.
type Family = (String, Option<String>);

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

/// The layers of `float` whose weights the target quantizes to so many bits.
pub fn with_bits(float: &Graph, lowered: &Lowered, bits: u32) -> Vec<Layer> {
    let quantized = lowered.fake_quant();
    let encoding = |(_, node): (ValueId, &driftscope_graph::Node)| match &quantized
        [*node.inputs.get(1).filter(|_| node.op.has_weights())?]
    .op
    {
        Op::Dequantize(encoding) if encoding.bits() == bits => Some((node.origin.name.clone(), encoding.clone())),
        _ => None,
    };
    let (mut encodings, fixed): (HashMap<_, _>, _) =
        (quantized.nodes().filter_map(encoding).collect(), float.fixed_values());
    let layers = float
        .nodes()
        .filter(|(value, node)| node.op.has_weights() && fixed[node.inputs[1].index()] && !fixed[value.index()]);
    let layer = |(value, node): (ValueId, &driftscope_graph::Node)| {
        let size = float[node.inputs[1]].shape()?.iter().product::<usize>() as f64;
        Some(Layer {
            origin: node.origin.clone(),
            value,
            encoding: encodings.remove(&node.origin.name)?,
            size,
            energies: Vec::new(),
            loss: 0.0,
        })
    };
    layers.filter_map(layer).collect()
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

/// Each layer's run starts from a snapshot of one float run, so what comes before the layer is computed once.
pub fn weigh(layers: &mut [Layer], float: &Program, bench: &Bench, probes: &Probes) -> Result<()> {
    let right: Vec<Vec<Tensor>> =
        probes.iter().map(|(inputs, _)| float.run(inputs)).collect::<std::result::Result<_, _>>()?;
    let mut runs: Vec<Run> = probes.iter().map(|(inputs, _)| Run::new(float, inputs)).collect();
    for layer in layers {
        let node = &float.graph()[layer.value];
        let weight = float.fixed_value(node.inputs[1])?;
        let coarse =
            quantize(&weight, &layer.encoding).and_then(|codes| dequantize(&codes, &layer.encoding)).unwrap_or(weight);
        let mut results = Vec::new();
        for (run, right) in runs.iter_mut().zip(&right) {
            let mut operands = vec![run.evaluate(node.inputs[0])?, coarse.clone()];
            operands.extend(node.inputs.get(2).map(|&bias| run.evaluate(bias)).transpose()?);
            let mut changed = run.clone();
            driftscope_reference::compute(&node.op, &operands)
                .into_iter()
                .for_each(|(result, _)| changed.replace(layer.value, result));
            results.push((&right[..], changed.outputs()?));
        }
        layer.loss = bench.judge(results).1;
    }
    Ok(())
}

/// The most sensitive layers that have a few input channels far above the rest.
pub fn outliers(layers: &[Layer]) -> Vec<Outliers> {
    const RATIO: f32 = 12.0;
    let mut ranked: Vec<&Layer> = layers.iter().collect();
    ranked.sort_by(|a, b| b.loss.total_cmp(&a.loss));
    let of_layer = |layer: &&Layer| {
        let mut order = Vec::from_iter(0..layer.energies.len());
        order.sort_by(|&a, &b| layer.energies[b].total_cmp(&layer.energies[a]));
        let median = Some(layer.energies[*order.get(order.len() / 2)?]).filter(|&median| median > 0.0)?;
        let ratio = |channel: usize| (layer.energies[channel] / median).sqrt();
        let channels: Vec<usize> =
            order.iter().copied().take_while(|&channel| ratio(channel) > RATIO).take(4).collect();
        Some(Outliers {
            node: layer.origin.name.clone(),
            module: layer.origin.module.clone(),
            ratio: Number(ratio(*channels.first()?).into()),
            channels,
        })
    };
    ranked.iter().take(10).filter_map(of_layer).take(3).collect()
}

/// A selector for each kind of module among the `chosen` layers, such as `module = "layers.{0,7}.down"`, with its layers.
pub fn selectors<'a>(chosen: &[&'a Layer], graph: &Graph) -> Vec<(String, Vec<&'a Layer>)> {
    let all: Vec<&Origin> =
        graph.nodes().filter(|(_, node)| node.op.has_weights()).map(|(_, node)| &*node.origin).collect();
    let is_chosen = |origin: &Origin| chosen.iter().any(|layer| layer.origin.name == origin.name);
    // By the module's path before and after its first number. A module with other layers in it cannot stand for one.
    let mut kinds = BTreeMap::<Option<(String, Option<String>)>, Vec<(&Layer, &str)>>::new();
    for &layer in chosen {
        let module = &layer.origin.module;
        let is_inside = |other: &&&Origin| driftscope_targets::enclosing_modules(&other.module).contains(&&**module);
        let parts: Vec<&str> = module.split('.').collect();
        let at = parts.iter().position(|part| part.parse::<usize>().is_ok());
        let around = |at: usize| {
            (
                parts[..at].iter().map(|part| format!("{part}.")).collect(),
                Some(parts[at + 1..].iter().map(|part| format!(".{part}")).collect()),
            )
        };
        let key = (!module.is_empty() && all.iter().filter(is_inside).all(|other| is_chosen(other)))
            .then(|| at.map_or((module.clone(), None), around));
        kinds.entry(key).or_default().push((layer, at.map_or("", |at| parts[at])));
    }
    let quoted = |text: String| serde_json::json!(text).to_string();
    let selector = |(key, mut members): (Option<Family>, Vec<(&'a Layer, &str)>)| {
        members.sort_by_key(|(_, number)| number.parse::<usize>().ok());
        let mut numbers: Vec<&str> = members.iter().map(|(_, number)| *number).collect();
        numbers.dedup();
        let line = match key {
            None => format!(
                "node = [{}]",
                members.iter().map(|(layer, _)| quoted(glob_of(&layer.origin.name))).collect::<Vec<_>>().join(", ")
            ),
            Some((before, after)) => {
                let numbers = if numbers.len() > 1 { format!("{{{}}}", numbers.join(",")) } else { numbers.concat() };
                format!(
                    "module = {}",
                    quoted(format!("{}{numbers}{}", glob_of(&before), glob_of(&after.unwrap_or_default())))
                )
            }
        };
        (line, members.into_iter().map(|(layer, _)| layer).collect())
    };
    kinds.into_iter().map(selector).collect()
}
