//! Merges several nodes into one.

use driftscope_graph::op::{Binary, Norm, Slide, Unary};
use driftscope_graph::{Class, Graph, Node, Op, Rewriter, Size, ValueId};

use super::norms::SpelledOut;
use crate::vendors::{Rewrites, Tools};

/// For each value, whether the flow works it out before it quantizes: if it comes from stored tensors alone. What starts
/// from a constructor, such as `arange` or `zeros`, is left to run.
pub fn folded_constants(graph: &Graph, tools: &Tools) -> Vec<bool> {
    let (fixed, mut folded) = (graph.fixed_values(), Vec::<bool>::with_capacity(graph.len()));
    for (value, node) in graph.nodes() {
        let mut tensors =
            node.inputs.iter().filter(|input| folded[input.index()] || graph[**input].name.is_some()).peekable();
        let is_from_stored = tensors.peek().is_some() && tensors.all(|input| folded[input.index()]);
        let is_stored = matches!(node.origin.class, Class::Parameter | Class::Stored);
        // What a `.tflite` still computes, its converter did not fold.
        let folds = tools.rewrites.folds_constants && node.origin.class != Class::LiteRt;
        folded.push(folds && fixed[value.index()] && (is_stored || is_from_stored));
    }
    folded
}

/// Folds a batch norm into the convolution or linear layer before it. The others become a multiply and an add, unless a
/// quantizer is to see them whole.
pub fn batch_norms(graph: &Graph, rewrites: &Rewrites, is_float_target: bool) -> Graph {
    let (fixed, sole) = (graph.fixed_values(), graph.sole_consumers());
    graph.rewrite(|rw, value| {
        let node = &graph[value];
        let (&Op::BatchNorm { epsilon }, Some(rank)) = (&node.op, node.rank()) else { return rw.copy(value) };
        let [mean, variance, gain, offset] = [1, 2, 3, 4].map(|at| unnamed(rw, graph, node.inputs[at]));
        let padded = rw.with_scalar(Binary::Add, variance, epsilon);
        let inverse = rw.unary(Unary::Rsqrt, padded);
        let factor = rw.binary(Binary::Mul, gain, inverse);
        let shifted = |rw: &mut Rewriter, bias: Option<ValueId>| {
            let bias = bias.unwrap_or_else(|| rw.scalar(node.dtype, 0.0));
            let centred = rw.binary(Binary::Sub, bias, mean);
            let normalised = rw.binary(Binary::Mul, centred, inverse);
            let scaled = rw.binary(Binary::Mul, normalised, gain);
            rw.binary(Binary::Add, scaled, offset)
        };
        let (before, layer) = (node.inputs[0], &graph[node.inputs[0]]);
        let channel_axis = match &layer.op {
            Op::Conv(conv) if !conv.transposed || conv.groups == 1 => Some(usize::from(conv.transposed)),
            Op::Linear if rank == 2 => Some(0),
            _ => None,
        };
        let is_due = is_float_target || (rewrites.folds_batch_norm)(&node.origin);
        let stored = || layer.inputs[1..].iter().chain(&node.inputs[1..]).all(|operand| fixed[operand.index()]);
        let result = match channel_axis.filter(|_| is_due && sole[before.index()] == Some(value) && stored()) {
            Some(axis) => {
                let (weight, bias) =
                    (unnamed(rw, graph, layer.inputs[1]), layer.inputs.get(2).map(|&bias| unnamed(rw, graph, bias)));
                let (weight, factor) = (rw.cast(weight, node.dtype), rw.along_axis(factor, axis, rank));
                let operands = [rw.moved(layer.inputs[0]), rw.binary(Binary::Mul, weight, factor), shifted(rw, bias)];
                // Recipes select the layer, and its weights are what a user can change.
                rw.origin = layer.origin.clone();
                let (weight, bias) = (rw.add(Op::Identity, &operands[1..2]), rw.add(Op::Identity, &operands[2..]));
                rw.add(layer.op.clone(), &[operands[0], weight, bias])
            }
            None if !is_float_target && !rewrites.spells_out_batch_norms => return rw.copy(value),
            None => {
                let (x, shift) = (rw.moved(before), shifted(rw, None));
                let (factor, shift) = (rw.along_axis(factor, 1, rank), rw.along_axis(shift, 1, rank));
                let scaled = rw.binary(Binary::Mul, x, factor);
                rw.binary(Binary::Add, scaled, shift)
            }
        };
        rw.stand_for(value, result)
    })
}

/// Whether a stored factor has one value, or one for each channel of a result of rank 4.
fn is_by_channel(factor: &Node, channels: usize) -> bool {
    factor.shape().is_some_and(|shape| {
        let count: usize = shape.iter().product();
        shape.len() <= 4 && (count == 1 || (count == channels && shape.iter().rev().nth(2) == Some(&channels)))
    })
}

/// Folds a product by a stored factor into the 2-D convolution before it.
pub fn scaled_convolutions(graph: &Graph) -> Graph {
    let (fixed, sole) = (graph.fixed_values(), graph.sole_consumers());
    graph.rewrite(|rw, value| {
        let node = &graph[value];
        let is_product =
            matches!(node.op, Op::Binary(Binary::Mul)) && node.name.is_some() && node.origin.class == Class::Torch;
        let foldable = |(before, factor): (ValueId, ValueId)| {
            let (Op::Conv(conv), layer) = (&graph[before].op, &graph[before]) else { return None };
            // The pass overlooks a call with no argument after the weights.
            let is_plain = |slide: &Slide| (slide.stride, slide.dilation, slide.before) == (1, 1, 0);
            let is_bare = layer.inputs.len() == 2 && conv.groups == 1 && conv.slides.iter().all(is_plain);
            let is_stored = layer.inputs[1..].iter().chain([&factor]).all(|operand| fixed[operand.index()]);
            let fits = conv.slides.len() == 2 && !conv.transposed && is_by_channel(&graph[factor], layer.size(1)?);
            (fits && is_stored && !is_bare && sole[before.index()] == Some(value)).then_some((layer, factor))
        };
        let orders = is_product.then(|| [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])]);
        let Some((layer, factor)) = orders.into_iter().flatten().find_map(foldable) else { return rw.copy(value) };
        let factor = unnamed(rw, graph, factor);
        let factor = rw.reshape(factor, &[Size::REST]);
        let mut operands = vec![rw.moved(layer.inputs[0])];
        for (&stored, rank) in layer.inputs[1..].iter().zip([4, 1]) {
            let (stored, factor) = (unnamed(rw, graph, stored), rw.along_axis(factor, 0, rank));
            let stored = rw.cast(stored, node.dtype);
            operands.push(rw.binary(Binary::Mul, stored, factor));
        }
        rw.origin = layer.origin.clone();
        for stored in &mut operands[1..] {
            *stored = rw.add(Op::Identity, &[*stored]);
        }
        let result = rw.add(layer.op.clone(), &operands);
        rw.stand_for(value, result)
    })
}

/// A stored operand without its name, since the target never holds it.
fn unnamed(rw: &mut Rewriter, graph: &Graph, operand: ValueId) -> ValueId {
    if graph[operand].constant().is_some() { rw.copy_with(operand, &[]) } else { rw.moved(operand) }
}

/// Recognises RMS norms that are spelled out, with their weights.
pub fn rms_norms(graph: &Graph) -> Graph {
    let fixed = graph.fixed_values();
    graph.rewrite(|rw, value| {
        let node = &graph[value];
        let weighted = || {
            let Op::Binary(Binary::Mul) = node.op else { return None };
            [(0, 1), (1, 0)].into_iter().find_map(|(norm, weight)| {
                let (found, weight) =
                    (SpelledOut::ending_at(graph, graph.skip_identities(node.inputs[norm]))?, node.inputs[weight]);
                (fixed[weight.index()] && graph[weight].rank() == Some(1)).then_some((found, Some(weight)))
            })
        };
        let Some((SpelledOut { x, epsilon, .. }, weight)) =
            weighted().or_else(|| Some((SpelledOut::ending_at(graph, value)?, None)))
        else {
            return rw.copy(value);
        };
        let operands: Vec<ValueId> = [x].into_iter().chain(weight).map(|operand| rw.moved(operand)).collect();
        let norm = rw.add(Op::Norm(Norm { axes: 1, centred: false, epsilon }), &operands);
        rw.stand_for(value, norm)
    })
}
