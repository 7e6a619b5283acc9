//! Changes to a graph that has its quantize and dequantize pairs.

use std::sync::Arc;

use driftscope_graph::op::Unary;
use driftscope_graph::{Class, DType, Encoding, Graph, Op, Origin, Size, ValueId};

/// Whether the artifact quantizes its activations itself.
pub fn has_own_encodings(graph: &Graph) -> bool {
    graph.nodes().zip(graph.fixed_values()).any(|((_, node), fixed)| !fixed && matches!(node.op, Op::Quantize(_)))
}

/// For each value, whether it is a quantize whose codes are only ever dequantized.
fn paired(graph: &Graph) -> Vec<bool> {
    let mut only_restored = vec![true; graph.len()];
    for result in graph.results() {
        only_restored[result.index()] = false;
    }
    for (value, node) in graph.nodes().rev() {
        let restores =
            matches!(node.op, Op::Dequantize(_)) || (matches!(node.op, Op::Identity) && only_restored[value.index()]);
        for input in node.inputs.iter() {
            only_restored[input.index()] &= restores;
        }
    }
    graph.nodes().map(|(value, node)| only_restored[value.index()] && matches!(node.op, Op::Quantize(_))).collect()
}

/// Gives each pair's codes the name and origin of the tensor that they quantize, as our own pairs have.
pub fn named_by_producer(graph: &Graph) -> Graph {
    let (paired, sole) = (paired(graph), graph.sole_consumers());
    let heir =
        |value: ValueId| sole[value.index()].filter(|reader| paired[reader.index()] && graph[value].name.is_some());
    graph.rewrite(|rw, value| {
        let node = &graph[value];
        let restores_pair =
            matches!(node.op, Op::Dequantize(_)) && paired[graph.skip_identities(node.inputs[0]).index()];
        let source = node.inputs.first().copied().filter(|&source| heir(source) == Some(value));
        if let Some(source) = source {
            rw.origin = graph[source].origin.clone();
        }
        let operands = rw.moved_inputs(value);
        let copy = rw.copy_with(value, &operands);
        match source {
            Some(source) => rw.stand_for(source, copy),
            None if restores_pair || heir(value).is_some() => copy,
            None => rw.stand_for(value, copy),
        }
    })
}

/// Removes the pairs on the tensors of the chosen nodes, and on the tensors that those are merely moved into.
pub fn exempted(graph: &Graph, is_chosen: &dyn Fn(&Origin) -> bool) -> Graph {
    without_pairs(graph, is_chosen, &|_| false)
}

/// Removes all pairs, but keeps the chosen nodes' tensors within their encodings' ranges.
pub fn only_clipped(graph: &Graph, is_chosen: &dyn Fn(&Origin) -> bool) -> Graph {
    without_pairs(graph, &|_| true, is_chosen)
}

fn without_pairs(graph: &Graph, is_chosen: &dyn Fn(&Origin) -> bool, keeps_range: &dyn Fn(&Origin) -> bool) -> Graph {
    let (paired, mut exact) = (paired(graph), Vec::<bool>::new());
    graph.rewrite(|rw, value| {
        let node = &graph[value];
        let follows = node.inputs.iter().any(|input| exact[input.index()]);
        let removed = match node.op {
            Op::Quantize(_) => paired[value.index()] && (follows || is_chosen(&graph[node.inputs[0]].origin)),
            Op::RoundRows { .. } => is_chosen(&node.origin) || is_chosen(&graph[node.inputs[0]].origin),
            Op::Dequantize(_) => rw[rw.moved(node.inputs[0])].dtype.is_float(),
            _ => false,
        };
        exact.push(removed || (follows && node.op.only_moves_data()));
        let mut operands = rw.moved_inputs(value);
        let range = match &node.op {
            Op::Quantize(encoding) if removed && encoding.is_per_tensor() => match encoding.range(0) {
                range if keeps_range(&graph[node.inputs[0]].origin) => Some(range),
                // ONNX Runtime deletes a ReLU or ReLU6 that the encoding's range stands in for.
                (0.0, high) if encoding.divides => {
                    Some((0.0, if (high - 6.0).abs() < 1e-3 { 6.0 } else { f64::INFINITY }))
                }
                _ => None,
            },
            _ => None,
        };
        if let Some((min, max)) = range {
            operands[0] = rw.unary(Unary::Clamp { min, max }, operands[0]);
        }
        let result =
            if removed { rw.cast(operands.swap_remove(0), DType::F32) } else { rw.copy_with(value, &operands) };
        if rw[result].dtype.is_float() {
            rw.node_mut(result).encoding = None;
        }
        rw.stand_for(value, result)
    })
}

/// ONNX Runtime gives QNN a matmul's second operand in 8 bits, over the same range, if it is an unsigned 16-bit activation.
pub fn narrowed_matmuls(graph: &Graph, is_chosen: &dyn Fn(&Origin) -> bool) -> Graph {
    let fixed = graph.fixed_values();
    let wide = |operand: ValueId| match &graph[graph.skip_identities(operand)].op {
        Op::Dequantize(encoding) if encoding.dtype == DType::U16 && encoding.is_per_tensor() => Some(encoding),
        _ => None,
    };
    graph.rewrite(|rw, value| {
        let node = &graph[value];
        let is_due = matches!(node.op, Op::MatMul)
            && node.origin.class == Class::Onnx
            && !fixed[node.inputs[1].index()]
            && is_chosen(&node.origin);
        let Some(encoding) = is_due.then(|| wide(node.inputs[0]).and(wide(node.inputs[1]))).flatten() else {
            return rw.copy(value);
        };
        let ((low, high), mut operands) = (encoding.range(0), rw.moved_inputs(value));
        let scale = f64::from(((high - low) / 255.0) as f32);
        let narrow =
            Arc::new(Encoding::per_tensor(DType::U8, (0, 255), scale, (-low / scale).round_ties_even() as i32));
        let codes = rw.add(Op::Quantize(narrow.clone()), &[operands[1]]);
        operands[1] = rw.add(Op::Dequantize(narrow), &[codes]);
        let product = rw.copy_with(value, &operands);
        rw.stand_for(value, product)
    })
}

/// `None` if the tokens cannot be followed through the graph.
pub fn with_first_token_exact(fake_quant: &Graph) -> Option<Graph> {
    let axes = fake_quant.token_axes()?;
    Some(fake_quant.rewrite(|rw, value| {
        let (node, restored) = (&fake_quant[value], rw.copy(value));
        let (Op::Dequantize(_), Some(axis)) = (&node.op, axes[value.index()]) else { return restored };
        let Some(&exact) = fake_quant[node.inputs[0]].inputs.first() else { return restored };
        let exact = rw.moved(exact);
        let first = rw.slice(exact, axis, Size::from(0usize), Size::from(1usize), 1);
        let end = rw.size(restored, axis);
        let rest = rw.slice(restored, axis, Size::from(1usize), end, 1);
        rw.add(Op::Concat { axis }, &[first, rest])
    }))
}
