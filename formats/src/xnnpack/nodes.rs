//! XNNPACK's nodes as float operators. Its images are channels-last.

use driftscope_graph::op::{
    Binary, Conv, Coordinates, PadMode, Pool, PoolKind, Reduce, Resize, Slide, SoftmaxKind, Unary, Window,
};
use driftscope_graph::{Builder, Op, Size, ValueId};

use super::schema::Node;
use crate::compose::{channels_first, fixed_size, on_images, padded, prelu, rank};
use crate::error::Result;

const TRANSPOSED_WEIGHTS: u32 = 1;
const SAME_PADDING: u32 = 4;
const ALIGNED_CORNERS: u32 = 8;
const KEPT_AXES: u32 = 0x40;

impl Node<'_> {
    /// The fields that name its operands, and the one that names its result. Its flags follow that.
    pub fn ports(&self) -> Result<(Vec<usize>, usize)> {
        let (first, count) = match self.kind {
            "Concatenate2" | "Concatenate3" | "Concatenate4" | "Concatenate5" => {
                let count = self.kind.trim_start_matches(char::is_alphabetic).parse().unwrap_or(0);
                return Ok(([1, 2, 3, 4, 7][..count].to_vec(), 5));
            }
            "Conv2d" | "DepthwiseConv2d" | "ConvTranspose2d" => (15, 3),
            "AvgPooling2d" | "MaxPooling2d" => (10, 1),
            "FullyConnected" => (0, 3),
            "StaticConstantPad" | "StaticSlice" => (3, 1),
            "StaticTranspose" | "StaticResizeBilinear2D" | "StaticReshape" => (2, 1),
            "ELU" | "LeakyReLU" => (1, 1),
            "PReLU" | "BatchMatrixMultiply" => (0, 2),
            "Softmax" | "GlobalAvgPooling2d" | "Clamp" | "Convert" | "Copy" => (0, 1),
            kind if operator(kind).is_some() => (0, 2),
            kind if function(kind).is_some() => (0, 1),
            _ => unsupported!("the node is not supported; lower the model again without it in the partitioner"),
        };
        Ok(((first..first + count).collect(), first + count))
    }

    fn count(&self, field: usize) -> Result<usize> {
        let count = self.fields.scalar::<u32>(field)?;
        require!(count < 1 << 24, "a size of {count} is not possible");
        Ok(count as usize)
    }

    fn sizes(&self, field: usize) -> Result<Vec<Size>> {
        Ok(self.fields.scalars::<u32>(field)?.into_iter().map(|size| Size::Known(size.into())).collect())
    }

    fn has_flag(&self, flag: u32) -> Result<bool> {
        Ok(self.fields.scalar::<u32>(self.ports()?.1 + 1)? & flag != 0)
    }

    /// Convolutions and pools begin alike: the padding clockwise from the top, then kernel, stride and dilation.
    fn slides(&self) -> Result<Vec<Slide>> {
        supported!(!self.has_flag(SAME_PADDING)?, "padding that follows the input's size is not supported");
        let slide = |(axis, before, after): (usize, usize, usize)| {
            let (stride, dilation) = (self.count(6 + axis)?.max(1), self.count(8 + axis)?.max(1));
            Ok(Slide { stride, dilation, before: self.count(before)? as i64, after: self.count(after)? as i64 })
        };
        [(0, 0, 2), (1, 3, 1)].into_iter().map(slide).collect()
    }
}

fn function(kind: &str) -> Option<Unary> {
    Some(match kind {
        "Abs" => Unary::Abs,
        "ApproxGelu" => Unary::GeluTanh,
        "Ceiling" => Unary::Ceil,
        "Cos" => Unary::Cos,
        "Exp" => Unary::Exp,
        "Floor" => Unary::Floor,
        "Gelu" => Unary::Gelu,
        "Hardswish" => Unary::HardSwish,
        "Log" => Unary::Log,
        "Negate" => Unary::Neg,
        "ReciprocalSquareRoot" => Unary::Rsqrt,
        "Sigmoid" => Unary::Sigmoid,
        "Sin" => Unary::Sin,
        "Square" => Unary::Pow(2.0),
        "SquareRoot" => Unary::Sqrt,
        "Tanh" => Unary::Tanh,
        _ => return None,
    })
}

fn operator(kind: &str) -> Option<Binary> {
    Some(match kind {
        "Add" => Binary::Add,
        "Div" => Binary::Div,
        "Maximum" => Binary::Max,
        "Minimum" => Binary::Min,
        "Multiply" => Binary::Mul,
        "Subtract" => Binary::Sub,
        _ => return None,
    })
}

/// Its result before that is clamped.
pub fn emit(b: &mut Builder, node: &Node, operands: &[ValueId]) -> Result<ValueId> {
    let Some(&x) = operands.first() else { refuse!("it has no operand") };
    let second = || operands.get(1).copied().ok_or_else(|| problem!("its second operand is missing"));
    let (number, rank) = (|field: usize| node.fields.scalar::<f32>(field).map(f64::from), rank(b, x)?);
    Ok(match (node.kind, function(node.kind), operator(node.kind)) {
        (_, Some(function), _) => b.unary(function, x),
        (_, _, Some(operator)) => b.binary(operator, x, second()?),
        ("Clamp" | "Convert" | "Copy", ..) => x,
        ("ELU", ..) => b.unary(Unary::Elu { alpha: number(0)?, scale: 1.0, input_scale: 1.0 }, x),
        ("LeakyReLU", ..) => b.unary(Unary::LeakyRelu(number(0)?), x),
        ("PReLU", ..) => prelu(b, x, second()?),
        ("Softmax", ..) => b.add(Op::Softmax { axis: rank.saturating_sub(1), kind: SoftmaxKind::Plain }, &[x]),
        ("BatchMatrixMultiply", ..) => b.add(Op::MatMul, &[x, second()?]),
        ("FullyConnected", ..) => {
            let weight = if node.has_flag(TRANSPOSED_WEIGHTS)? { b.permute(second()?, vec![1, 0]) } else { second()? };
            b.add(Op::Linear, &[&[x, weight], &operands[2..]].concat())
        }
        ("Conv2d" | "DepthwiseConv2d" | "ConvTranspose2d", ..) => {
            let (conv, weight) = convolution(b, node, x, second()?)?;
            on_images(b, Op::Conv(conv), x, &[&[weight], &operands[2..]].concat())?
        }
        ("AvgPooling2d" | "MaxPooling2d", ..) => {
            let window = |(axis, slide)| Ok(Window::Sliding { size: node.count(4 + axis)?, slide, ceil: false });
            let mean = PoolKind::Average { count_padding: false, divisor: None };
            let kind = if node.kind == "MaxPooling2d" { PoolKind::Max } else { mean };
            let windows = node.slides()?.into_iter().enumerate().map(window).collect::<Result<_>>()?;
            on_images(b, Op::Pool(Pool { kind, windows }), x, &[])?
        }
        ("GlobalAvgPooling2d", ..) => {
            require!(rank >= 3, "it needs images");
            b.reduce(Reduce::Mean, x, &[rank - 3, rank - 2], node.has_flag(KEPT_AXES)?)
        }
        ("StaticResizeBilinear2D", ..) => {
            let coordinates = if node.has_flag(ALIGNED_CORNERS)? { Coordinates::Aligned } else { Coordinates::Centre };
            let sizes = b.size_vector(&[node.count(0)?.into(), node.count(1)?.into()]);
            on_images(b, Op::Resize(Resize::bilinear(coordinates)), x, &[sizes])?
        }
        _ => moved(b, node, operands)?,
    })
}

fn convolution(b: &mut Builder, node: &Node, x: ValueId, weight: ValueId) -> Result<(Conv, ValueId)> {
    let mut conv = Conv { slides: node.slides()?, groups: node.count(12)?.max(1), transposed: false };
    let weight = match node.kind {
        "Conv2d" => channels_first(b, weight)?,
        "DepthwiseConv2d" => {
            conv.groups = fixed_size(b, x, 3)?.max(1);
            b.permute(weight, vec![3, 0, 1, 2])
        }
        _ if conv.groups == 1 => b.permute(weight, vec![3, 0, 1, 2]),
        _ => {
            let [inputs, outputs, height, width] = [node.count(10)?, node.count(11)?, node.count(4)?, node.count(5)?];
            let grouped = b.reshape(weight, &[conv.groups, outputs, height, width, inputs].map(Size::from));
            let swapped = b.permute(grouped, vec![0, 4, 1, 2, 3]);
            b.reshape(swapped, &[conv.groups * inputs, outputs, height, width].map(Size::from))
        }
    };
    if node.kind == "ConvTranspose2d" {
        conv.transposed = true;
        for (axis, slide) in conv.slides.iter_mut().enumerate() {
            slide.after -= node.count(13 + axis)? as i64;
        }
    }
    Ok((conv, weight))
}

fn moved(b: &mut Builder, node: &Node, operands: &[ValueId]) -> Result<ValueId> {
    let x = operands[0];
    Ok(match node.kind {
        "StaticTranspose" => {
            b.permute(x, node.fields.scalars::<u32>(1)?.into_iter().map(|axis| axis as usize).collect())
        }
        "StaticReshape" => {
            let free = |size: Size| if size == Size::ZERO { Size::REST } else { size };
            b.reshape(x, &Vec::from_iter(node.sizes(1)?.into_iter().map(free)))
        }
        "StaticConstantPad" => {
            let pairs = node.sizes(0)?.into_iter().zip(node.sizes(1)?).rev();
            let amounts = Vec::from_iter(pairs.flat_map(|(before, after)| [before, after]));
            padded(b, x, PadMode::Constant, &amounts, node.fields.scalar::<f32>(2)?.into())?
        }
        "StaticSlice" => {
            let mut part = x;
            for (axis, (start, length)) in node.sizes(1)?.into_iter().zip(node.sizes(2)?).enumerate() {
                if length != Size::ZERO && b[x].size(axis).map(Size::from) != Some(length) {
                    part = b.narrow(part, axis, start, length);
                }
            }
            part
        }
        _ => b.add(Op::Concat { axis: node.count(0)? }, operands),
    })
}
