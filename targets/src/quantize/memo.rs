//! Ranges and weight encodings that were worked out for one calibration. Every experiment with a recipe asks again.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};

use driftscope_graph::{Encoding, ValueId};
use driftscope_reference::Program;

use super::encodings::{WeightStyle, weight_encoding};
use crate::Result;
use crate::calibrate::{Calibration, Extent, Observer};
use crate::change::{ObserverKind, Settings};
use crate::vendors::Tools;

/// The tensors, the observer, the bits of its percentile, and the bits of the codes.
type RangeKey = (Vec<ValueId>, ObserverKind, u64, u32);
/// The node that reads them, and as which operand.
type WeightKey = (ValueId, usize, WeightStyle);

#[derive(Default)]
pub struct Memo {
    ranges: Mutex<HashMap<RangeKey, Extent>>,
    weights: Mutex<HashMap<WeightKey, Arc<Encoding>>>,
}

/// The lock is not held during the work, whose threads may take up another experiment meanwhile.
fn recalled<K: Eq + Hash, V: Clone>(
    map: &Mutex<HashMap<K, V>>,
    key: K,
    work: impl FnOnce(&K) -> Result<V>,
) -> Result<V> {
    let locked = || map.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = locked().get(&key) {
        return Ok(known.clone());
    }
    let value = work(&key)?;
    locked().insert(key, value.clone());
    Ok(value)
}

impl Memo {
    /// The range of tensors that share an observer which counts values.
    pub fn range(
        &self,
        program: &Program,
        calibration: &Calibration,
        members: &[ValueId],
        settings: &Settings,
        bits: u32,
    ) -> Result<Extent> {
        let mut observed: Vec<ValueId> = members.iter().map(|&member| calibration.observed_as(member)).collect();
        observed.sort_unstable();
        // The search does not care if all counts are multiplied alike.
        if observed.first() == observed.last() {
            observed.truncate(1);
        }
        recalled(&self.ranges, (observed, settings.observer, settings.percentile.to_bits(), bits), |(observed, ..)| {
            let mut observer = Observer::new([false; 3]);
            for alike in observed.chunk_by(|a, b| a == b) {
                // The real observer sees a stored tensor with every sample.
                let passes = if program.is_fixed(alike[0]) { calibration.samples } else { 1 };
                observer.merge(calibration.observer(alike[0]), alike.len() * passes);
            }
            Ok(observer.range(settings, bits))
        })
    }

    pub fn weight_encoding(
        &self,
        program: &Program,
        (reader, at): (ValueId, usize),
        style: WeightStyle,
        tools: &Tools,
    ) -> Result<Arc<Encoding>> {
        recalled(&self.weights, (reader, at, style), |_| {
            let node = &program.graph()[reader];
            Ok(Arc::new(weight_encoding(&program.fixed_value(node.inputs[at])?, &node.op, style, tools)))
        })
    }
}
