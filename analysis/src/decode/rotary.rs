//! A layer's rotary embedding, as its queries show it.

use driftscope_graph::Tensor;

use super::sites::{entry, sqnr_db};

/// A rotation keeps the lengths of its pairs to this, even after a fused kernel's roundings.
const KEPT_DB: f64 = 50.0;
/// The first pair turns by a radian for each position, so less than this is no rotation.
const LEAST_FIRST_ANGLE: f64 = 0.01;

pub struct Rotary {
    /// The two places in a head of each pair, and its angle for one position.
    pairs: Vec<(usize, usize, f64)>,
    pub base: f64,
}

impl Rotary {
    /// From the queries `[heads, 2, width]` of one token twice, which differ in nothing but their rotation.
    pub fn of(queries: &Tensor) -> Option<Self> {
        let ([first, second], width) = ([0, 1].map(|row| entry(queries, row)), queries.shape()[2]);
        let by_pairing = |apart: usize| {
            let starts = Vec::from_iter((0..width - apart).filter(|at| (at / apart).is_multiple_of(2)));
            let lengths = |all: &[f32]| {
                Vec::from_iter(
                    all.chunks(width).flat_map(|head| starts.iter().map(|&at| head[at].hypot(head[at + apart]))),
                )
            };
            let angle = |at: usize| {
                let heads = || first.chunks(width).zip(second.chunks(width));
                let sine: f32 = heads().map(|(a, b)| a[at] * b[at + apart] - a[at + apart] * b[at]).sum();
                let cosine: f32 = heads().map(|(a, b)| a[at] * b[at] + a[at + apart] * b[at + apart]).sum();
                (at, at + apart, f64::from(sine).atan2(cosine.into()))
            };
            (sqnr_db(&lengths(&first), &lengths(&second)) > KEPT_DB)
                .then(|| (apart, Vec::from_iter(starts.iter().map(|&at| angle(at)))))
        };
        let (apart, pairs) = [width / 2, 1, width / 4, width / 8]
            .into_iter()
            .filter(|apart| (1..width).contains(apart))
            .find_map(by_pairing)?;
        let (count, [(.., first), (.., second), ..]) = (if apart == 1 { pairs.len() } else { apart }, &pairs[..])
        else {
            return None;
        };
        let base = (first / second).powi(count as i32);
        (first.abs() > LEAST_FIRST_ANGLE && base > 1.0 && base.is_finite()).then_some(Self { pairs, base })
    }

    /// `[heads, rows, width]` as it would be with another base. Each row has been turned for its `position`.
    pub fn rebased(&self, tensor: &Tensor, base: f64, position: impl Fn(usize) -> usize) -> Tensor {
        let (rows, width, mut values) = (tensor.shape()[1], tensor.shape()[2], tensor.values::<f32>().into_owned());
        let (first, power) = (self.pairs[0].2, base.ln() / self.base.ln());
        for (index, head) in values.chunks_mut(width).enumerate() {
            let position = position(index % rows) as f64;
            for &(one, other, angle) in &self.pairs {
                let changed = first * (angle / first).max(0.0).powf(power);
                let (sine, cosine) = ((position * (changed - angle)) as f32).sin_cos();
                (head[one], head[other]) =
                    (head[one] * cosine - head[other] * sine, head[one] * sine + head[other] * cosine);
            }
        }
        Tensor::new(tensor.shape(), values)
    }
}
