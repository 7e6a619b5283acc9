//! Linear, convolution and matmul into an integer accumulator.

use std::sync::Arc;

use driftscope_graph::op::{Binary, IntProduct, Product, Unary};
use driftscope_graph::{DType, Encoding, Granularity, Op, Tensor, ValueId};

use super::{Codes, Emitter};
use crate::quantize::bias_encoding;

/// An accumulator, with a scale for each channel or one for all.
pub struct Sums {
    pub value: ValueId,
    pub scales: Vec<f64>,
    pub axis_from_end: usize,
}

impl Emitter<'_> {
    pub fn sums(&mut self, op: &Op, operands: &[ValueId]) -> Option<Sums> {
        let (product, channel_axis, axis_from_end) = match op {
            Op::Conv(conv) => (
                Product::Conv(conv.clone()),
                Some(usize::from(conv.transposed)).filter(|_| !conv.transposed || conv.groups == 1),
                conv.slides.len(),
            ),
            Op::Linear => (Product::Linear, Some(0), 0),
            _ => (Product::MatMul, self.b[operands[1]].rank().and_then(|rank| rank.checked_sub(1)), 0),
        };
        let (x, weight) = (Codes::per_tensor(self.b, operands[0])?, Codes::behind(self.b, operands[1])?);
        let weight = self.by_channel(weight, channel_axis)?;
        let bias = match operands.get(2) {
            Some(&bias) => Some(self.bias(bias, &bias_encoding(x.scale(), &weight.encoding)?)),
            None => None,
        };
        let accumulator_bits = if x.encoding.bits() > 8 || weight.encoding.bits() > 9 { 48 } else { 32 };
        let product = IntProduct {
            product,
            zero_points: [x.encoding.zero_point(0), weight.encoding.zero_point(0)],
            accumulator_bits,
        };
        let sums =
            self.b.add(Op::IntProduct(product), &[x.value, weight.value].into_iter().chain(bias).collect::<Vec<_>>());
        let scales: Vec<f64> = weight.encoding.scales.iter().map(|scale| scale * x.scale()).collect();
        Some(Sums { value: sums, scales, axis_from_end })
    }

    /// The weight with one zero point, and one scale for each output channel or for all.
    fn by_channel(&mut self, weight: Codes, channel_axis: Option<usize>) -> Option<Codes> {
        let encoding = &weight.encoding;
        let (multipliers, channel_scales, dtype) = match &encoding.granularity {
            _ if encoding.bits() > 16 => return None,
            _ if encoding.is_per_tensor() => return Some(weight),
            &Granularity::Axis(axis) if Some(axis) == channel_axis && encoding.common_zero_point().is_some() => {
                return Some(weight);
            }
            &Granularity::Axis(axis) if Some(axis) == channel_axis && encoding.bits() <= 8 => {
                (vec![1.0; encoding.scales.len()], encoding.scales.clone(), DType::I16)
            }
            // LPBQ as it is deployed: each block's scale is rounded to a small multiple of its channel's.
            Granularity::Blocks(block)
                if self.chip.has_block_weights && channel_axis == Some(0) && block[0] == 1 && encoding.bits() <= 8 =>
            {
                let (multiples, channel_scales) = encoding.deployed_blocks(self.b[weight.value].size(0)?);
                let fits_a_byte = encoding.bits() <= 4 && encoding.common_zero_point() == Some(0);
                (multiples, channel_scales, if fits_a_byte { DType::I8 } else { DType::I16 })
            }
            _ => return None,
        };
        let whole = self
            .b
            .add(Op::Dequantize(Arc::new(Encoding { scales: multipliers, ..(**encoding).clone() })), &[weight.value]);
        let (min, max) = if dtype == DType::I8 { (-128, 127) } else { (-255, 255) };
        let encoding = Encoding {
            dtype,
            min,
            max,
            granularity: Granularity::Axis(channel_axis?),
            scales: channel_scales,
            zero_points: vec![0],
            divides: false,
        };
        Some(Codes { value: self.b.cast(whole, dtype), encoding: Arc::new(encoding) })
    }

    /// The bias's codes at the accumulator's scale.
    fn bias(&mut self, bias: ValueId, wanted: &Encoding) -> ValueId {
        let agrees = |own: &Encoding| {
            let same_scales =
                own.scales.iter().zip(&wanted.scales).all(|(own, wanted)| (own / wanted - 1.0).abs() < 1e-5);
            own.scales.len() == wanted.scales.len() && same_scales && own.common_zero_point() == Some(0)
        };
        match Codes::behind(self.b, bias) {
            Some(codes) if agrees(&codes.encoding) || self.chip.has_litert_kernels => codes.value,
            // A bias with a scale of its own is limited only by the accumulator.
            Some(_) => {
                let (reals, scales) =
                    (self.b.cast(bias, DType::F64), self.b.literal(Tensor::vector(wanted.scales.clone())));
                let steps = self.b.binary(Binary::Div, reals, scales);
                let steps = self.b.unary(Unary::Round, steps);
                self.b.cast(steps, DType::I64)
            }
            None => self.b.add(Op::Quantize(Arc::new(Encoding { divides: true, ..wanted.clone() })), &[bias]),
        }
    }
}
