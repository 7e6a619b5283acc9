//! A quantized ONNX file as ONNX Runtime runs it on x86 without VNNI, where products of uint8 by int8 saturate.

use std::sync::Arc;

use driftscope_graph::op::{Conv, Product, Unary};
use driftscope_graph::{Class, DType, Encoding, Granularity, Op, Origin, Tensor, ValueId};
use driftscope_reference::{BytePairs, Program, Run, quantize};

use crate::Result;

/// The runtime turns signed activations into unsigned ones by adding this.
const SIGNED_OFFSET: i32 = 128;

struct Layer {
    result: ValueId,
    codes: ValueId,
    /// What makes the codes unsigned, and their zero point then.
    offset: i32,
    zero_point: i32,
    pairs: BytePairs,
    /// What one step of the sum is in the result: for each output channel, or for all.
    steps: Vec<f64>,
    is_conv: bool,
}

/// The layers of a file that can saturate.
pub struct WithoutVnni<'a> {
    program: &'a Program,
    layers: Vec<Layer>,
}

/// Depthwise and transposed convolutions have kernels that widen their bytes first.
fn is_by_byte_pairs(conv: &Conv, weight: &Tensor) -> bool {
    !conv.transposed && (conv.groups == 1 || weight.shape()[1] > 1 || weight.shape()[0] != conv.groups)
}

/// A float layer between quantize and dequantize pairs, which the runtime fuses.
fn fused_layer(program: &Program, result: ValueId, consumers: &[Vec<ValueId>]) -> Option<Layer> {
    let (graph, node) = (program.graph(), &program.graph()[result]);
    let (x, stored) = (&graph[graph.skip_identities(node.inputs[0])], graph.dequantized_from(node.inputs[1])?);
    let Op::Dequantize(coded) = &x.op else { return None };
    let is_bytes = coded.dtype.size() == 1 && coded.is_per_tensor() && stored.dtype == DType::I8 && stored.bits() == 8;
    let reals = (is_bytes && program.is_fixed(node.inputs[1])).then(|| program.fixed_value(node.inputs[1]))?.ok()?;
    let conv = if let Op::Conv(conv) = &node.op { Some(conv.clone()) } else { None };
    let mut readers = std::iter::successors(Some(result), |step| consumers[step.index()].first().copied()).skip(1);
    let next = readers.find(|&step| !matches!(graph[step].op, Op::Identity | Op::Unary(Unary::Clamp { .. })));
    let is_requantized = next.is_some_and(|next| matches!(graph[next].op, Op::Quantize(_)));
    let is_fused = conv.as_ref().is_none_or(|conv| is_requantized && is_by_byte_pairs(conv, &reals));
    reals.shape().first().filter(|&&outputs| is_fused && [1, outputs].contains(&stored.scales.len()))?;
    let codes = quantize(&reals, &Encoding { granularity: Granularity::Axis(0), ..Encoding::clone(stored) }).ok()?;
    let offset = if coded.dtype == DType::I8 { SIGNED_OFFSET } else { 0 };
    Some(Layer {
        result,
        codes: x.inputs[0],
        offset,
        zero_point: coded.zero_point(0) + offset,
        is_conv: conv.is_some(),
        pairs: BytePairs::new(&codes, conv),
        steps: stored.scales.iter().map(|scale| scale * coded.scale()).collect(),
    })
}

/// A `MatMulInteger`, as dynamic quantization writes it.
fn integer_layer(program: &Program, result: ValueId) -> Option<Layer> {
    let graph = program.graph();
    // The reader subtracts zero points that are not one stored number.
    let bytes =
        |operand: usize| graph.behind(graph[result].inputs[operand]).find(|&step| graph[step].dtype != DType::I32);
    let codes = bytes(0).filter(|&codes| graph[codes].dtype == DType::U8)?;
    let weight = bytes(1).filter(|&weight| graph[weight].dtype == DType::I8 && program.is_fixed(weight))?;
    let pairs = BytePairs::new(&program.fixed_value(weight).ok()?.permuted(&[1, 0]).ok()?, None);
    Some(Layer { result, codes, offset: 0, zero_point: 0, pairs, steps: vec![1.0], is_conv: false })
}

impl<'a> WithoutVnni<'a> {
    /// `program` is a file as it is written. `None` if nothing in it can saturate.
    pub fn new(program: &'a Program) -> Option<Self> {
        let (graph, consumers) = (program.graph(), program.graph().consumers());
        let of_onnx =
            graph.nodes().filter(|(value, node)| node.origin.class == Class::Onnx && !program.is_fixed(*value));
        let layers = of_onnx.filter_map(|(value, node)| match &node.op {
            Op::Linear | Op::Conv(_) => fused_layer(program, value, &consumers),
            Op::IntProduct(product) if product.product == Product::MatMul => integer_layer(program, value),
            _ => None,
        });
        let layers: Vec<Layer> = layers.filter(|layer| !layer.pairs.is_safe()).collect();
        (!layers.is_empty()).then_some(Self { program, layers })
    }

    /// A run that is past the last of those layers. `saturated` hears of each that loses a share of its sums.
    pub fn run(&self, inputs: &[Tensor], saturated: &mut dyn FnMut(&Arc<Origin>, f64)) -> Result<Run<'a>> {
        let mut run = Run::new(self.program, inputs);
        for layer in &self.layers {
            run.watch(layer.codes);
            run.watch(layer.result);
        }
        for layer in &self.layers {
            let (codes, exact) = (run.take(layer.codes)?, run.evaluate(layer.result)?);
            let losses = layer.pairs.losses(&codes, layer.offset, layer.zero_point, exact.shape());
            let losses = losses.values::<i32>();
            let count = losses.iter().filter(|&&loss| loss != 0).count();
            if count > 0 {
                saturated(&self.program.graph()[layer.result].origin, count as f64 / losses.len() as f64);
                let places = if layer.is_conv { exact.shape()[2..].iter().product() } else { 1 };
                let step = |index: usize| layer.steps[index / places % layer.steps.len()];
                let mut sums = exact.values::<f64>().into_owned();
                for (index, &loss) in losses.iter().enumerate().filter(|(_, loss)| **loss != 0) {
                    sums[index] += f64::from(loss) * step(index);
                }
                run.replace(layer.result, Tensor::new(exact.shape(), sums).cast(exact.dtype()));
            }
            run.take(layer.result)?;
        }
        Ok(run)
    }
}
