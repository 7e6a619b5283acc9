//! Bias correction: takes from each layer's bias the mean error that its quantized weights make.

use driftscope_graph::{Graph, Node, Op, Tensor, ValueId};
use driftscope_reference::{Program, Run};
use ndarray::{Array1, ArrayViewD, Axis};

use super::{Vector, layers};
use crate::Result;
use crate::recipe::Scales;

fn channel_means(tensor: &Tensor, layer: &Node) -> Array1<f32> {
    let (values, axis) = (tensor.values::<f32>(), if matches!(layer.op, Op::Conv(_)) { 1 } else { tensor.rank() - 1 });
    let values = ArrayViewD::from_shape(tensor.shape(), &values).expect("the shape is its own");
    values.axis_iter(Axis(axis)).map(|channel| channel.mean().unwrap_or(0.0)).collect()
}

/// `fake_quant` is a lowering of `float`, and so has the same layers in the same order.
pub fn bias_corrections(float: &Program, fake_quant: Graph, samples: &[Vec<Tensor>]) -> Result<Scales> {
    let (graph, coarse) = (float.graph(), Program::new(fake_quant));
    let is_due = |&(layer, _): &(ValueId, ValueId)| {
        let stored = &graph[layer].inputs[1..];
        stored.len() == 2 && stored.iter().all(|&own| float.is_fixed(own)) && !float.is_fixed(layer)
    };
    let both: Vec<_> = layers(graph).zip(layers(coarse.graph())).filter(is_due).collect();
    let mut sums = vec![None::<Array1<f32>>; both.len()];
    for inputs in samples {
        let mut run = Run::new(float, inputs);
        for (&(layer, quantized), sum) in both.iter().zip(&mut sums) {
            let (node, x) = (&graph[layer], run.evaluate(graph[layer].inputs[0])?);
            let weight = coarse.fixed_value(coarse.graph()[quantized].inputs[1])?;
            let got = driftscope_reference::compute(&node.op, &[x, weight, float.fixed_value(node.inputs[2])?]);
            let Ok((got, _)) = got else { continue };
            let error = channel_means(&run.evaluate(layer)?, node) - channel_means(&got, node);
            *sum = Some(sum.take().map_or(error.clone(), |sum| sum + error));
        }
    }
    let found = both.iter().zip(sums).filter_map(|(&(layer, _), sum)| {
        let mean = Some(sum? / samples.len() as f32).filter(|mean| mean.iter().all(|own| own.is_finite()))?;
        Some((Vector::Bias.key(&graph[layer].origin.name, mean.len()), Tensor::vector(mean.to_vec())))
    });
    Ok(found.collect())
}
