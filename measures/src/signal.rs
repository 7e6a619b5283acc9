//! Takes out of an output what carries no information: masks and padding.

use driftscope_graph::Tensor;
use driftscope_reference::simd;
use driftscope_targets::Extent;

use crate::Meaning;
use crate::metrics::{HIDDEN_LEVEL, MASK_LEVEL};
use crate::report::OutputKind;

/// Values that are no logits are taken for masks only from the mildest customary one on, which is -10,000.
const CUSTOMARY_MASK: f32 = -9e3;
/// Masks lie beyond a gap of so many octaves, in which there is no value.
const GAP_OCTAVES: usize = 3;

/// The level from which values are masks, if there is a gap between such values and all others.
fn mask_level(values: &[f32], mildest: f32) -> Option<f32> {
    let octave = |value: f32| (value.abs().to_bits() >> 23) as usize;
    let (mut is_taken, mut highest_positive) = ([false; 256], 0);
    for &value in values.iter().filter(|value| !value.is_nan()) {
        is_taken[octave(value)] = true;
        highest_positive = highest_positive.max(if value > 0.0 { octave(value) } else { 0 });
    }
    let lowest = is_taken.iter().position(|&own| own)?;
    let is_beyond_gap = |&at: &usize| is_taken[at] && !is_taken[at - GAP_OCTAVES..at].contains(&true);
    let first = (octave(mildest).max(highest_positive + 1).max(lowest + 1)..is_taken.len()).find(is_beyond_gap)?;
    Some(-f32::from_bits((first as u32) << 23))
}

/// Both sides with their masks and padding at zero, or at what the candidate has got wrong there. `None` if there is
/// nothing to take out. An output that is `cancelled` gets the size of what cancels.
pub(crate) fn informative(
    meaning: &Meaning,
    [right, got]: [&Tensor; 2],
    cancelled: Option<f64>,
) -> Option<[Tensor; 2]> {
    let values = right.values::<f32>();
    let mildest = if meaning.kind == OutputKind::Logits { MASK_LEVEL } else { CUSTOMARY_MASK };
    let (extent, is_finite) = simd!(Extent::of(&values));
    let level = (!is_finite || extent.min <= mildest.into()).then(|| mask_level(&values, mildest)).flatten();
    if level.is_none() && meaning.fills.is_empty() && cancelled.is_none() {
        return None;
    }
    let lift = cancelled.unwrap_or(0.0) as f32;
    let pair = |(&right, &got): (&f32, &f32)| {
        let is_fill = meaning.fills.contains(&right);
        match level.is_some_and(|level| right <= level) || (is_fill && right <= MASK_LEVEL) {
            true if got <= HIDDEN_LEVEL => (0.0, 0.0),
            true => (0.0, got - MASK_LEVEL),
            false if is_fill => (0.0, if got == right { 0.0 } else { got - right }),
            false => (right + lift, got + lift),
        }
    };
    let both: (Vec<f32>, Vec<f32>) = values.iter().zip(&*got.values::<f32>()).map(pair).unzip();
    Some(<[_; 2]>::from(both).map(|values| Tensor::new(right.shape(), values)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_lie_beyond_a_gap() {
        assert_eq!(mask_level(&[3.0, -5.0, -1e4, -1e9], MASK_LEVEL), Some(-8192.0));
        assert_eq!(mask_level(&[-300.0, -350.0, f32::NEG_INFINITY], MASK_LEVEL), Some(f32::NEG_INFINITY));
        assert_eq!(mask_level(&[-40.0, -130.0, -500.0, -2000.0], MASK_LEVEL), None);
        assert_eq!(mask_level(&[1.0, -1e4, 2e4], MASK_LEVEL), None);
    }
}
