//! What a recipe takes of the chip.

use driftscope_graph::{Graph, Node, Op, ValueId};
use driftscope_targets::Lowered;

use crate::Number;
use crate::report::Cost;

const FLOAT_BITS: u32 = 32;

/// A linear or convolution node with stored weights.
pub struct Product {
    pub value: ValueId,
    pub weights: f64,
    /// For one sample. Where a size is dynamic, for one position.
    pub multiplications: f64,
    pub weight_bits: u32,
    pub input_bits: u32,
}

/// The width of the codes or the narrow float that a tensor comes from.
fn bits(graph: &Graph, operand: ValueId, is_stored: bool) -> u32 {
    let steps = graph.behind(operand).map(|step| &graph[step].op);
    let mut last =
        steps.skip_while(|op| !matches!(op, Op::Dequantize(_) | Op::RoundTo(_)) && (is_stored || op.only_moves_data()));
    match last.next() {
        Some(Op::Dequantize(encoding)) => encoding.bits(),
        Some(Op::RoundTo(_)) => 16,
        _ => FLOAT_BITS,
    }
}

pub fn products(fake_quant: &Graph) -> Vec<Product> {
    let fixed = fake_quant.fixed_values();
    let elements = |value: ValueId| Some(fake_quant[value].shape()?.iter().product::<usize>() as f64);
    let product = |(value, node): (ValueId, &Node)| {
        let weights = elements(node.inputs[1]).unwrap_or(0.0);
        // A weight's first axis counts the channels of the result, or in a transposed convolution those of the input.
        let across = if matches!(&node.op, Op::Conv(conv) if conv.transposed) { node.inputs[0] } else { value };
        let channels = fake_quant[node.inputs[1]].size(0).unwrap_or(1).max(1) as f64;
        Product {
            value,
            weights,
            multiplications: weights * elements(across).map_or(1.0, |count| count / channels),
            weight_bits: bits(fake_quant, node.inputs[1], true),
            input_bits: bits(fake_quant, node.inputs[0], false),
        }
    };
    fake_quant.nodes().filter(|(_, node)| node.op.has_weights() && fixed[node.inputs[1].index()]).map(product).collect()
}

#[derive(Clone, Copy, Default)]
pub struct Size {
    pub weights: f64,
    /// The mean over the weights.
    pub weight_bits: f64,
    /// The mean width of the layers' inputs, by their multiplications.
    pub activation_bits: f64,
    /// The share of the multiplications whose input has more than 8 bits.
    pub wide_share: f64,
}

impl Size {
    pub fn of(fake_quant: &Graph) -> Self {
        let all = products(fake_quant);
        let mean = |weight: fn(&Product) -> f64, value: fn(&Product) -> u32| {
            let total: f64 = all.iter().map(weight).sum();
            all.iter().map(|own| weight(own) * f64::from(value(own))).sum::<f64>() / total.max(1.0)
        };
        Self {
            weights: all.iter().map(|own| own.weights).sum(),
            weight_bits: mean(|own| own.weights, |own| own.weight_bits),
            activation_bits: mean(|own| own.multiplications, |own| own.input_bits),
            wide_share: mean(|own| own.multiplications, |own| u32::from(own.input_bits > 8)),
        }
    }
}

impl Cost {
    pub(crate) fn between(both: [&Lowered; 2]) -> Self {
        let sizes = both.map(|lowered| Size::of(&lowered.fake_quant()));
        Self {
            nodes_off_chip: both[1].lifted_nodes().saturating_sub(both[0].lifted_nodes()),
            weight_bytes: sizes.map(|size| (size.weights * size.weight_bits / 8.0).round() as u64),
            wide_share: sizes.map(|size| Number(size.wide_share)),
        }
    }
}
