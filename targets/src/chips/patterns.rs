//! The kinds of node that chips' rules speak of.

use driftscope_graph::op::{Binary, Interpolation, PoolKind, Reduce, Slide, Unary, Window};
use driftscope_graph::{DType, Encoding, Granularity, Graph, Node, Op, ValueId};

/// A node of a graph that has its quantize and dequantize pairs, or its roundings.
pub struct Site<'a> {
    pub graph: &'a Graph,
    pub node: &'a Node,
    pub fixed: &'a [bool],
}

impl Site<'_> {
    fn operand(&self, at: usize) -> Option<&Node> {
        self.node.inputs.get(at).map(|&input| &self.graph[input])
    }

    /// The steps back from a value along first operands.
    fn behind(&self, value: ValueId) -> impl Iterator<Item = &Node> {
        std::iter::successors(Some(&self.graph[value]), |node| Some(&self.graph[*node.inputs.first()?]))
    }

    fn encoding(&self, operand: usize) -> Option<&Encoding> {
        let mut sources = self.behind(*self.node.inputs.get(operand)?);
        match &sources.find(|node| !matches!(node.op, Op::Identity | Op::Permute(_) | Op::Reshape))?.op {
            Op::Dequantize(encoding) => Some(encoding),
            _ => None,
        }
    }

    /// Zero for an operand that is not quantized.
    pub fn bits(&self, operand: usize) -> u32 {
        self.encoding(operand).map_or(0, Encoding::bits)
    }

    /// The node that computes a value, behind its pair or rounding.
    fn producer(&self, value: ValueId) -> Option<&Node> {
        self.behind(value)
            .find(|node| !matches!(node.op, Op::Identity | Op::Quantize(_) | Op::Dequantize(_) | Op::RoundTo(_)))
    }

    fn computes(&self) -> bool {
        let op = &self.node.op;
        !op.only_moves_data()
            && !self.node.inputs.is_empty()
            && !matches!(op, Op::Cast(_) | Op::Quantize(_) | Op::Dequantize(_) | Op::RoundTo(_) | Op::Size { .. })
    }
}

pub fn wide_matmul(site: &Site) -> bool {
    matches!(site.node.op, Op::MatMul) && site.bits(0) > 8 && site.bits(1) > 8
}

pub fn wide_layer(site: &Site) -> bool {
    let is_layer = site.node.op.has_weights() || matches!(site.node.op, Op::Norm(norm) if norm.centred);
    is_layer && site.bits(0) > 8 && site.bits(1) > 8
}

pub fn half_precision(site: &Site) -> bool {
    matches!(site.node.op, Op::RoundTo(_))
}

pub fn block_weights(site: &Site) -> bool {
    let is_product = site.node.op.has_weights() || matches!(site.node.op, Op::MatMul);
    is_product
        && site
            .encoding(1)
            .is_some_and(|weight| matches!(weight.granularity, Granularity::Blocks(_)) && !weight.is_per_tensor())
}

/// `softmax(where(visible, scores, min(scores) + constant))`
pub fn masked_softmax(site: &Site) -> bool {
    let is_below_least = |&branch: &ValueId| {
        let sum = site.producer(branch).filter(|sum| matches!(sum.op, Op::Binary(Binary::Add | Binary::Sub)));
        sum.and_then(|sum| site.producer(sum.inputs[0]))
            .is_some_and(|least| matches!(least.op, Op::Reduce { kind: Reduce::Min, .. }))
    };
    matches!(site.node.op, Op::Softmax { .. })
        && site
            .producer(site.node.inputs[0])
            .is_some_and(|choice| matches!(choice.op, Op::Where) && choice.inputs[1..].iter().any(is_below_least))
}

pub fn float_arithmetic(site: &Site) -> bool {
    // A ReLU that is fused with its layer reads it unquantized.
    let is_fused = matches!(site.node.op, Op::Unary(Unary::Clamp { .. }))
        && site
            .behind(site.node.inputs[0])
            .find(|node| !matches!(node.op, Op::Identity))
            .is_some_and(|layer| layer.op.has_weights() && Site { node: layer, ..*site }.bits(0) > 0);
    let is_real = |at: usize| site.operand(at).is_some_and(|operand| operand.dtype.is_float()) && site.bits(at) == 0;
    site.computes() && site.node.dtype.is_float() && !is_fused && (0..2).any(is_real)
}

pub fn outside_integer_profile(site: &Site) -> bool {
    match &site.node.op {
        Op::Resize(resize) => resize.interpolation == Interpolation::Cubic || resize.antialias,
        Op::Reduce { kind, .. } | Op::Scan { kind, .. } if *kind == Reduce::Product => true,
        op => matches!(
            op,
            Op::ArgSort { .. } | Op::GridSample(_) | Op::Fourier { .. } | Op::NonZero | Op::Binary(Binary::Atan2)
        ),
    }
}

fn sliding(windows: &[Window]) -> impl Iterator<Item = (usize, Slide)> {
    windows
        .iter()
        .filter_map(|window| if let &Window::Sliding { size, slide, .. } = window { Some((size, slide)) } else { None })
}

pub fn odd_dilation(site: &Site) -> bool {
    match &site.node.op {
        Op::Conv(conv) => conv.transposed && conv.slides.iter().any(|slide| slide.dilation > 1),
        Op::Pool(pool) => sliding(&pool.windows).any(|(_, slide)| slide.dilation > 1 && slide.stride > 1),
        _ => false,
    }
}

pub fn logic(site: &Site) -> bool {
    let op = &site.node.op;
    matches!(
        op,
        Op::Compare(_) | Op::Where | Op::Binary(Binary::And | Binary::Or | Binary::Xor) | Op::Unary(Unary::Not)
    ) || (site.computes() && site.node.dtype == DType::Bool)
}

pub fn indexing(site: &Site) -> bool {
    match site.node.op {
        Op::Gather { .. } => site.node.inputs[1..].iter().any(|index| !site.fixed[index.index()]),
        Op::Scatter { .. } => true,
        _ => false,
    }
}

pub fn matmul_over_8_bits(site: &Site) -> bool {
    matches!(site.node.op, Op::MatMul) && site.bits(0).max(site.bits(1)) > 8
}

pub fn free_resize(site: &Site) -> bool {
    let Op::Resize(resize) = &site.node.op else { return false };
    let (from, to) = (site.operand(0).and_then(Node::shape).unwrap_or_default(), site.node.shape().unwrap_or_default());
    let is_scaled_by =
        |by: usize| matches!(from[..], [1, channels, height, width] if to == [1, channels, by * height, by * width]);
    resize.interpolation != Interpolation::Nearest || ![2, 4, 8].into_iter().any(is_scaled_by)
}

pub fn large_convolution(site: &Site) -> bool {
    let Op::Conv(conv) = &site.node.op else { return false };
    let weight = site.operand(1).and_then(Node::shape).unwrap_or_default();
    let (kernel, is_padded) =
        (weight.get(2..).unwrap_or_default(), conv.slides.iter().any(|slide| slide.before + slide.after > 0));
    let is_too_far = |slide: &Slide| {
        if conv.transposed { slide.stride > 2 } else { slide.stride > 3 && (is_padded || slide.dilation > 1) }
    };
    kernel.get(2) > Some(&1)
        || kernel.get(1) > Some(&64)
        || kernel.iter().product::<usize>() > 4096
        || conv.slides.iter().any(is_too_far)
}

pub fn large_pool(site: &Site) -> bool {
    let Op::Pool(pool) = &site.node.op else { return false };
    let is_average = matches!(pool.kind, PoolKind::Average { .. });
    sliding(&pool.windows).any(|(size, slide)| {
        size > 256
            || (slide.stride > 3 && (is_average || slide.before + slide.after > 0))
            || (is_average && site.node.size(0) > Some(1))
    })
}

pub fn large_sum(site: &Site) -> bool {
    let (Op::Reduce { kind: Reduce::Sum, axes, .. }, Some(shape)) =
        (&site.node.op, site.operand(0).and_then(Node::shape))
    else {
        return false;
    };
    let parts = |&axis: &usize| [..axis, ..axis + 1].map(|part| shape[part].iter().product::<usize>().max(1));
    axes.iter()
        .filter(|&&axis| axis < shape.len())
        .map(parts)
        .any(|[before, with]| before.max(with / before).max(shape.iter().product::<usize>() / with) > 65536)
}

pub fn conversion(site: &Site) -> bool {
    let (&Op::Cast(to), Some(from)) = (&site.node.op, site.operand(0).map(|operand| operand.dtype)) else {
        return false;
    };
    // int64 is narrowed to int32 first.
    let is_index = |dtype: DType| matches!(dtype, DType::I32 | DType::I64);
    from == DType::Bool || to == DType::Bool || (is_index(from) && !is_index(to))
}
