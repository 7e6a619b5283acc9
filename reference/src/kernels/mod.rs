//! One function for each operator.
//!
//! Half-precision operands are computed in f32 and the result rounded. Products and attention are computed in f32
//! whatever the float type.

mod axes;
mod binary;
mod conv;
mod detection;
pub mod fixed;
mod followers;
mod gated;
mod half_sums;
mod indexing;
mod integer;
mod layout;
mod matrix;
mod normalize;
mod overflow;
mod padding;
mod pool;
mod product;
pub mod quantize;
mod random;
mod reduce;
mod resize;
mod rows;
mod sequence;
mod special;
pub mod unary;

use driftscope_graph::op::{Conv, IntProduct, Product};
use driftscope_graph::{DType, Graph, Node, Op, Tensor};

pub use self::followers::{Follower, can_follow};
pub use self::overflow::Overflow;
use crate::error::Result;

/// Applies an operator to the operands that its documentation lists.
pub fn compute(op: &Op, operands: &[Tensor]) -> Result<(Tensor, Option<Overflow>)> {
    Ok(match (op, operands) {
        (Op::Quantize(encoding), [x]) => (quantize::quantize(x, encoding)?, quantize::overflow(x, encoding)?),
        (Op::IntProduct(product), [a, b, bias @ ..]) => product::integer(product, [a, b], bias.first(), false)?,
        _ => (result(op, operands)?, overflow::of(op, operands)?),
    })
}

/// Whether a layer can read its weight as it is stored: a float layer's in codes, a linear layer's permuted as ONNX has
/// it, or an integer convolution's as TOSA has it.
pub fn reads_in_place(graph: &Graph, layer: &Node) -> bool {
    let [x, weight, ref bias @ ..] = layer.inputs[..] else { return false };
    // A named weight may be replaced during a run.
    let is_unnamed = graph[weight].name.is_none();
    if let (Op::Linear | Op::Conv(Conv { transposed: false, .. }), Op::Dequantize(_)) = (&layer.op, &graph[weight].op) {
        return is_unnamed && graph[weight].dtype == DType::F32 && graph[graph[weight].inputs[0]].dtype == DType::I8;
    }
    let Op::Permute(order) = &graph[weight].op else { return false };
    match &layer.op {
        Op::Linear => order == &[1, 0] && bias.is_empty() && graph[x].rank() >= Some(2),
        Op::IntProduct(IntProduct { product: Product::Conv(conv), .. }) => {
            let last = conv.slides.len() + 1;
            !conv.transposed && is_unnamed && order.iter().copied().eq([0, last].into_iter().chain(1..last))
        }
        _ => false,
    }
}

/// As [`compute`], for a layer that [`reads_in_place`] and its weight before the step that is `skipped`.
pub fn compute_in_place(op: &Op, skipped: &Op, operands: &[Tensor]) -> Result<(Tensor, Option<Overflow>)> {
    match (op, skipped, operands) {
        (Op::IntProduct(product), _, [a, b, bias @ ..]) => product::integer(product, [a, b], bias.first(), true),
        (Op::Conv(_), ..) => Ok((compute_with(op, Some(skipped), operands, &[])?, None)),
        (_, Op::Dequantize(encoding), [x, codes, bias @ ..]) => {
            Ok((product::linear(x, codes, &quantize::Coded::new(codes, encoding)?, bias.first())?, None))
        }
        _ => compute(&Op::MatMul, operands),
    }
}

/// A float convolution and the steps that [`can_follow`] it, at once. `skipped` is as for [`compute_in_place`].
pub fn compute_with(layer: &Op, skipped: Option<&Op>, operands: &[Tensor], followers: &[Follower]) -> Result<Tensor> {
    let (Op::Conv(conv), [x, weight, bias @ ..]) = (layer, operands) else { refuse!("it is not a convolution") };
    let encoding = if let Some(Op::Dequantize(encoding)) = skipped { Some(&**encoding) } else { None };
    product::conv(conv, x, (weight, encoding), bias.first(), followers)
}

fn result(op: &Op, operands: &[Tensor]) -> Result<Tensor> {
    match (op, operands) {
        (Op::Constant(tensor, _) | Op::State(tensor), []) | (Op::Identity, [tensor]) => Ok(tensor.clone()),
        (Op::Input, _) => refuse!("this input was not given"),
        (Op::Unary(op), [x]) => unary::unary(*op, x),
        (Op::Binary(op), [a, b]) => binary::binary(*op, a, b),
        (Op::Compare(op), [a, b]) => binary::compare(*op, a, b),
        (Op::Where, [condition, a, b]) => binary::select(condition, a, b),
        (Op::Choose, [condition, a, b]) => Ok(if layout::integer(condition)? != 0 { a } else { b }.clone()),
        (Op::Unless(message), [_, condition]) if layout::integer(condition)? != 0 => refuse!("{message}"),
        (Op::Unless(_), [x, _]) => Ok(x.clone()),
        (Op::Cast(dtype), [x]) => Ok(x.cast(*dtype)),
        (Op::RoundTo(dtype), [x]) => Ok(unary::round_to(*dtype, x)),

        (Op::Linear, [x, weight, bias @ ..]) => product::linear(x, weight, weight, bias.first()),
        (Op::MatMul, [a, b]) => product::matmul(a, b),
        (Op::Conv(conv), [x, weight, bias @ ..]) => product::conv(conv, x, (weight, None), bias.first(), &[]),
        (Op::Attention { scale }, [query, key, value, mask @ ..]) => {
            sequence::attention(*scale, query, key, value, mask.first())
        }
        (Op::HalfSums(op), [x, rest @ ..]) => Ok(half_sums::half_sums(op, x, rest)?.cast(x.dtype())),
        (Op::Recurrent(cell), [x, weight, bias, state]) => sequence::recurrent(*cell, x, weight, bias, state),
        (Op::Gated(own), [x, weight, bias, state, lengths, peepholes]) => {
            gated::gated(own, [x, weight, bias, state, lengths, peepholes])
        }
        (Op::Fourier { inverse }, [x]) => sequence::fourier(*inverse, x),
        (Op::Special(function), [x, n]) => special::special(*function, x, n),
        (Op::Matrix(function), [a, b @ ..]) => matrix::on_each(*function, a, b.first().unwrap_or(a)),

        (Op::BatchNorm { epsilon }, [x, mean, variance, weight, bias]) => {
            normalize::batch_norm(*epsilon, x, [mean, variance, weight, bias])
        }
        (Op::Norm(norm), [x, affine @ ..]) => normalize::norm(*norm, x, affine),
        (Op::Softmax { axis, kind }, [x]) => normalize::softmax(*kind, x, *axis),
        (Op::Reduce { kind, axes, keep }, [x]) => reduce::reduce(*kind, x, axes, *keep),
        (Op::Scan { kind, axis }, [x]) => reduce::scan(*kind, x, *axis),
        (Op::ArgExtreme { greatest, axis }, [x]) => reduce::arg_extreme(*greatest, x, *axis),
        (Op::ArgSort { descending, axis }, [x]) => reduce::arg_sort(*descending, x, *axis),
        (Op::Pool(pool), [x]) => pool::pool(pool, x),
        (Op::Resize(resize), [x, sizes]) => resize::resize(resize, x, &layout::sizes(sizes)?),
        (Op::GridSample(sample), [x, grid]) => resize::grid_sample(*sample, x, grid),

        (Op::Reshape, [x, shape]) => layout::reshape(x, &shape.values()),
        (Op::Permute(order), [x]) => Ok(x.permuted(order)?),
        (Op::Expand, [x, shape]) => Ok(x.expanded(&layout::sizes(shape)?)?),
        (Op::Slice { axis, step }, [x, start, end]) => {
            layout::slice(x, *axis, layout::integer(start)?, layout::integer(end)?, *step)
        }
        (Op::Strided, [x, shape, strides, offset]) => layout::strided(x, shape, strides, offset),
        (Op::Flip(axes), [x]) => layout::flip(x, axes),
        (Op::Concat { axis }, [_, ..]) => layout::concat(operands, *axis),
        (Op::Pad(mode), [x, amounts, value]) => layout::pad(*mode, x, &amounts.values(), value),
        (Op::Gather { axis }, [x, indices @ ..]) => indexing::gather(x, *axis, indices),
        (Op::Scatter { axis, combine }, [x, updates, indices @ ..]) => {
            indexing::scatter(x, *axis, *combine, updates, indices)
        }
        (Op::Size { axis }, [x]) => Ok(Tensor::scalar(axes::Around::new(x.shape(), *axis)?.size as i64)),
        (Op::Range, [start, end, step]) => indexing::range(start, end, step),
        (Op::NonZero, [x]) => Ok(indexing::non_zero(x)),
        (Op::Suppress { centred }, [boxes, scores, most, iou, least]) => {
            detection::suppress(*centred, boxes, scores, [most, iou, least])
        }
        (Op::RoiAlign(own), [x, regions, samples]) => detection::roi_align(*own, x, regions, samples),
        (Op::Random { is_normal, seed }, [shape]) => random::random(*is_normal, *seed, layout::sizes(shape)?),

        (Op::Dequantize(encoding), [codes]) => quantize::dequantize(codes, encoding),
        (Op::Rescale(rescale), [codes]) => integer::rescale(rescale, codes),
        (Op::Table(kind), [codes, table]) => integer::table(*kind, codes, table),
        (Op::RoundRows { axes, fit }, [x]) => rows::round_rows(*axes, *fit, x),
        (Op::IntShares { bits }, [powers, table @ ..]) => fixed::shares(*bits, powers, table.first()),
        (Op::IntNorm(norm), [codes]) => integer::norm(*norm, codes),
        _ => refuse!("it does not take {} operands", operands.len()),
    }
}
