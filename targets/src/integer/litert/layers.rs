//! LiteRT's products, pools and resizes.

use driftscope_graph::op::{Binary, Coordinates, Pool, PoolKind, Resize};
use driftscope_graph::{DType, Encoding, Op, Tensor, ValueId};
use driftscope_reference::fixed::split;

use super::single;
use crate::integer::products::Sums;
use crate::integer::{Codes, Emitter};

/// A resize's places are in this many parts of a pixel.
const PARTS: i64 = 1024;

/// For each of `count` places along an axis, the pixel before it and the one after it, each with its weight.
fn neighbours(coordinates: Coordinates, size: i64, count: i64, in_float: bool) -> [(Vec<i64>, Vec<f32>); 2] {
    let (ends, is_centred) =
        (i64::from(coordinates == Coordinates::Aligned && count > 1), coordinates == Coordinates::Centre);
    let (step, half) =
        ((PARTS * (size - ends) + (count - ends) / 2) / (count - ends), if is_centred { 0.5 } else { 0.0 });
    let place = |index: i64| match in_float {
        true => (index as f32 + half) * ((size - ends) as f32 / (count - ends) as f32) - half,
        false => (index * step + if is_centred { step / 2 - PARTS / 2 } else { 0 }) as f32 / PARTS as f32,
    };
    let (places, pixel) = (|| (0..count).map(place), |place: f32| (place as i64).min(size - 1).max(0));
    let fraction = |place: f32| place - pixel(place) as f32;
    [
        places().map(|place| (pixel(place), 1.0 - fraction(place))).unzip(),
        places().map(|place| (pixel(place.ceil()), fraction(place))).unzip(),
    ]
}

impl Emitter<'_> {
    pub(super) fn layer(&mut self, op: &Op, operands: &[ValueId], out: &Encoding) -> Option<ValueId> {
        let Sums { value, scales, axis_from_end } = self.sums(op, operands)?;
        let is_unsigned = out.dtype == DType::U8;
        if matches!(op, Op::Linear) {
            let factors = self.b.literal(Tensor::vector(scales.iter().map(|scale| scale / out.scale()).collect()));
            let sums = self.b.cast(value, DType::F64);
            let steps = self.b.binary(Binary::Mul, sums, factors);
            return Some(self.rounded_away(steps, out.zero_point(0), out));
        }
        let factor = |&scale: &f64| {
            split(if is_unsigned || matches!(op, Op::MatMul) { single(scale) } else { scale } / out.scale())
        };
        Some(self.by_factors(value, 0, &Vec::from_iter(scales.iter().map(factor)), axis_from_end, out))
    }

    /// The mean is of the codes themselves, so a tie goes away from code 0 and not from the zero point.
    pub(super) fn pooled(&mut self, pool: Pool, x: &Codes, out: &Encoding) -> Option<ValueId> {
        (pool.kind != PoolKind::Max && !pool.counts_padding() && *x.encoding == *out).then_some(())?;
        let codes = self.b.cast(x.value, DType::F64);
        let means = self.b.add(Op::Pool(pool), &[codes]);
        Some(self.rounded_away(means, 0, out))
    }

    pub(super) fn resized(&mut self, resize: &Resize, x: &Codes, sizes: ValueId, out: &Encoding) -> Option<ValueId> {
        (*resize == Resize::bilinear(resize.coordinates) && *x.encoding == *out).then_some(())?;
        let (counts, is_unsigned) = (self.b[sizes].constant()?.values::<i64>().into_owned(), out.dtype == DType::U8);
        let of_axis = |axis: usize| {
            let (size, count) = (self.b[x.value].size(axis)?, *counts.get(axis - 2)?);
            (1..1 << 24).contains(&count).then(|| neighbours(resize.coordinates, size as i64, count, is_unsigned))
        };
        let (rows, columns) = (of_axis(2)?, of_axis(3)?);
        // Unsigned codes are mixed in float32, in this order.
        let dtype = if is_unsigned { DType::F32 } else { DType::F64 };
        let (codes, mut terms) = (self.b.cast(x.value, dtype), Vec::new());
        for (column, row) in columns.iter().flat_map(|column| rows.iter().map(move |row| (column, row))) {
            let mut term = codes;
            for (axis, (sources, weights)) in [(2, row), (3, column)] {
                let sources = self.b.literal(Tensor::vector(sources.clone()));
                let weights = self.b.literal(Tensor::vector(weights.clone()).cast(dtype));
                let (taken, weights) =
                    (self.b.add(Op::Gather { axis }, &[term, sources]), self.b.along_axis(weights, axis, 4));
                term = self.b.binary(Binary::Mul, taken, weights);
            }
            terms.push(term);
        }
        let mixed = terms.into_iter().reduce(|sum, term| self.b.binary(Binary::Add, sum, term))?;
        Some(self.rounded_away(mixed, 0, out))
    }
}
