//! Searches a weight's scales for the least error in its layer's output, taking the inputs to be uncorrelated.

use driftscope_graph::{BLOCK_LEVELS, Encoding, Granularity, Tensor};
use driftscope_reference::simd;
use rayon::prelude::*;

/// An input that calibration found silent may not be so later, so each counts with this share of the mean.
const LEAST_ENERGY: f32 = 0.002;

/// A weight's squared error at a scale.
#[inline(always)]
fn squared_error(weight: f32, scale: f32, inverse: f32, limit: f32) -> f32 {
    let code = (weight * inverse).round_ties_even();
    let code = if code > limit { limit } else { code };
    let code = if code < -limit { -limit } else { code };
    (weight - code * scale) * (weight - code * scale)
}

/// The squared error of weights at a scale, each times its input's mean square. Closures here would not vectorize.
#[inline(always)]
fn error(weights: &[f32], energies: &[f32], scale: f32, limit: f32) -> f32 {
    const LANES: usize = 8;
    let (inverse, mut lanes) = (1.0 / scale, [0f32; LANES]);
    let ((weights, last_weights), (energies, last_energies)) =
        (weights.as_chunks::<LANES>(), energies.as_chunks::<LANES>());
    for (weights, energies) in weights.iter().zip(energies) {
        for lane in 0..LANES {
            lanes[lane] += squared_error(weights[lane], scale, inverse, limit) * energies[lane];
        }
    }
    let mut total = ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) + ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
    for (&weight, energy) in last_weights.iter().zip(last_energies) {
        total += squared_error(weight, scale, inverse, limit) * energy;
    }
    total
}

#[inline(always)]
fn least<T>(a: (f32, T), b: (f32, T)) -> (f32, T) {
    if b.0 < a.0 { b } else { a }
}

/// What a min/max scale is multiplied by.
fn factors() -> impl Iterator<Item = f32> {
    (0..56).map(|step| 1.0 - 0.0125 * step as f32)
}

#[inline(always)]
fn level(units: f32) -> usize {
    ((units + 0.5) as usize).clamp(1, BLOCK_LEVELS)
}

/// One channel's block scales, as they are deployed: each a multiple of one unit, and the largest 16 units.
#[inline(always)]
fn on_lattice(weights: &[f32], energies: &[f32], widest: &[f64], limit: f32) -> Vec<f32> {
    let (length, top) = (weights.len() / widest.len(), widest.iter().copied().fold(0.0, f64::max) as f32);
    let mut best = (f32::INFINITY, widest.iter().map(|&scale| scale as f32).collect());
    for factor in [1.0, 1.06, 0.96, 0.92, 0.88, 0.84, 0.8, 0.74] {
        let unit = factor * top / BLOCK_LEVELS as f32;
        let (mut total, mut scales, mut cheapest) = (0.0, Vec::with_capacity(widest.len()), (f32::INFINITY, 0));
        for (block, ((weights, energies), &own)) in
            weights.chunks(length).zip(energies.chunks(length)).zip(widest).enumerate()
        {
            let (low, high) = (level(0.62 * own as f32 / unit), level(1.3 * own as f32 / unit));
            let mut chosen = (f32::INFINITY, unit);
            for multiple in low..=high {
                let scale = multiple as f32 * unit;
                let own = error(weights, energies, scale, limit);
                chosen = least(chosen, (own, scale));
                if multiple == BLOCK_LEVELS {
                    cheapest = least(cheapest, (own - chosen.0, block));
                }
            }
            total += chosen.0;
            scales.push(chosen.1);
        }
        scales[cheapest.1] = BLOCK_LEVELS as f32 * unit;
        best = least(best, (total + cheapest.0, scales));
    }
    best.1
}

/// `encoding` is symmetric, by min/max. `weight` has its output channels first, and `energies` a mean square for each
/// input channel.
pub fn searched_scales(weight: &Tensor, encoding: &Encoding, energies: &[f32]) -> Option<Vec<f32>> {
    let (&[channels, inputs], limit) = (weight.shape().first_chunk()?, encoding.max as f32);
    let (depth, groups) =
        (weight.len().checked_div(channels)?, energies.len().checked_div(inputs).filter(|&groups| groups > 0)?);
    let floor = LEAST_ENERGY * energies.iter().sum::<f32>() / energies.len() as f32 + f32::MIN_POSITIVE;
    let spread =
        |group: &[f32]| group.iter().flat_map(|energy| std::iter::repeat_n(energy + floor, depth / inputs)).collect();
    let by_group: Vec<Vec<f32>> = energies.chunks(inputs).map(spread).collect();
    let row = |channel: usize| {
        (weight.part::<f32>(channel * depth..(channel + 1) * depth), &by_group[channel * groups / channels])
    };
    let errors = |channel: usize, scale: f64| {
        let (weights, energies) = row(channel);
        factors().map(|factor| simd!(error(&weights, energies, factor * scale as f32, limit))).collect::<Vec<f32>>()
    };
    let best = |errors: Vec<f32>, scale: f64| {
        scale as f32 * errors.into_iter().zip(factors()).fold((f32::INFINITY, 1.0), least).1
    };
    let all = (0..channels).into_par_iter();
    Some(match encoding.granularity {
        _ if encoding.common_zero_point() != Some(0) => return None,
        Granularity::Tensor => {
            let rows: Vec<Vec<f32>> = all.map(|channel| errors(channel, encoding.scale())).collect();
            vec![best(
                (0..rows.first()?.len()).map(|at| rows.iter().map(|row| row[at]).sum()).collect(),
                encoding.scale(),
            )]
        }
        Granularity::Axis(0) => {
            all.map(|channel| best(errors(channel, encoding.scales[channel]), encoding.scales[channel])).collect()
        }
        Granularity::Axis(_) => return None,
        Granularity::Blocks(_) if weight.shape()[2..].iter().any(|&size| size > 1) => return None,
        Granularity::Blocks(_) => {
            let blocks = encoding.scales.par_chunks(encoding.scales.len() / channels).enumerate();
            blocks
                .flat_map_iter(|(channel, widest)| {
                    let (weights, energies) = row(channel);
                    simd!(on_lattice(&weights, energies, widest, limit))
                })
                .collect()
        }
    })
}

#[cfg(test)]
mod tests {
    use driftscope_graph::DType;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), ..ProptestConfig::with_cases(32) })]

        #[test]
        fn block_scales_are_deployed_as_they_are_and_beat_min_max(weights in prop::collection::vec(-1f32..1.0, 128)) {
            let weights: Vec<f32> = weights.iter().map(|weight| weight.powi(3)).collect();
            let energies: Vec<f32> = (0..128).map(|at| if at % 9 == 0 { 50.0 } else { 1.0 }).collect();
            let widest = weights.chunks(32).map(|block| f64::from(block.iter().fold(0f32, |peak, own| peak.max(own.abs()))) / 7.0).collect();
            let plain = Encoding { granularity: Granularity::Blocks(vec![1, 32]), scales: widest, ..Encoding::per_tensor(DType::I8, (-7, 7), 1.0, 0) };
            let found = searched_scales(&Tensor::new([1, 128], weights.clone()), &plain, &energies).unwrap();
            let tuned = Encoding { scales: found.iter().map(|&scale| scale.into()).collect(), ..plain.clone() };
            let (multiples, units) = tuned.deployed_blocks(1);
            prop_assert!(multiples.iter().zip(&tuned.scales).all(|(multiple, scale)| (multiple * units[0] / scale - 1.0).abs() < 1e-6));
            let total = |own: &Encoding| (0..4).map(|at| error(&weights[32 * at..][..32], &energies[32 * at..][..32], own.scales[at] as f32, 7.0)).sum::<f32>();
            prop_assert!(total(&tuned) < total(&plain));
        }
    }
}
