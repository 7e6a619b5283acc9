//! What ONNX Runtime's default options do to a QDQ file on the CPU, beyond what the file says.

use driftscope_graph::op::{Binary, PadMode, Reduce, Unary};
use driftscope_graph::{Builder, Class, DType, Granularity, Graph, Op, Size, ValueId};

/// Unless the weights have blocks of their own.
const BLOCK: usize = 32;

/// Each block of the last axis, rounded to 8 symmetric bits over its own range.
fn rounded_in_blocks(b: &mut Builder, x: ValueId, rank: usize, length: usize, block: usize) -> ValueId {
    let (shape, whole) = (b.sizes(x, rank), length.next_multiple_of(block));
    let rows = b.reshape(x, &[Size::REST, length.into()]);
    let padding =
        [b.size_vector(&[Size::ZERO, Size::ZERO, Size::ZERO, (whole - length).into()]), b.scalar(DType::F32, 0.0)];
    let padded = b.add(Op::Pad(PadMode::Constant), &[rows, padding[0], padding[1]]);
    let blocks = b.reshape(padded, &[Size::REST, block.into()]);
    let magnitudes = b.unary(Unary::Abs, blocks);
    let peaks = b.reduce(Reduce::Max, magnitudes, &[1], true);
    let scales = b.with_scalar(Binary::Div, peaks, i8::MAX.into());
    let scales = b.unary(Unary::Clamp { min: f32::MIN_POSITIVE.into(), max: f64::INFINITY }, scales);
    let steps = b.binary(Binary::Div, blocks, scales);
    let codes = b.unary(Unary::Round, steps);
    let reals = b.binary(Binary::Mul, codes, scales);
    let rows = b.reshape(reals, &[Size::REST, whole.into()]);
    let rows = b.slice(rows, 1, Size::ZERO, length.into(), 1);
    b.reshape(rows, &shape)
}

/// A `MatMul` by quantized weights that has no integer kernel becomes `MatMulNBits`, which rounds its input to 8 bits.
pub fn with_rounded_matmul_inputs(graph: &Graph) -> Graph {
    let fixed = graph.fixed_values();
    graph.rewrite(|rw, value| {
        let node = &graph[value];
        let fused = || {
            let is_matmul = node.origin.class == Class::Onnx && node.origin.short_op() == "MatMul";
            let is_layer = is_matmul && matches!(node.op, Op::Linear) && fixed[node.inputs[1].index()];
            let weight =
                is_layer.then(|| graph.dequantized_from(node.inputs[1]))?.filter(|own| own.dtype.size() == 1)?;
            let has_byte_input = graph.dequantized_from(node.inputs[0]).is_some_and(|own| own.dtype.size() == 1);
            let block = match &weight.granularity {
                Granularity::Blocks(block) => *block.iter().max()?,
                _ if has_byte_input && weight.bits() == 8 => return None,
                _ => BLOCK,
            };
            Some((graph[node.inputs[0]].rank()?, graph[node.inputs[1]].size(1)?, block))
        };
        let Some((rank, length, block)) = fused() else { return rw.copy(value) };
        let mut operands = rw.moved_inputs(value);
        operands[0] = rounded_in_blocks(rw, operands[0], rank, length, block);
        let product = rw.copy_with(value, &operands);
        rw.stand_for(value, product)
    })
}
