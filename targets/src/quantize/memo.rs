//! Ranges and weight encodings that were worked out for one calibration. Every experiment with a recipe asks again.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, PoisonError};

use driftscope_graph::{Encoding, ValueId};
use driftscope_reference::Program;

use super::encodings::weight_encoding;
use crate::Result;
use crate::calibrate::{Calibration, Extent};
use crate::change::{Format, Grouping, ObserverKind, Settings};
use crate::vendors::Vendor;

/// The tensors, the observer, the bits of its percentile, and the bits of the codes.
type RangeKey = (Vec<ValueId>, ObserverKind, u64, u32);
/// The layer, its weights' format, grouping and block size, and its activations' bits.
type WeightKey = (ValueId, Format, Option<Grouping>, usize, u32);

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
    /// The range of tensors that share an encoding.
    pub fn range(
        &self,
        calibration: &Calibration,
        members: &[ValueId],
        settings: &Settings,
        bits: u32,
    ) -> Result<Extent> {
        let mut observed: Vec<ValueId> = members.iter().map(|&member| calibration.observed_as(member)).collect();
        observed.sort_unstable();
        observed.dedup();
        recalled(&self.ranges, (observed, settings.observer, settings.percentile.to_bits(), bits), |(observed, ..)| {
            let mut observer = calibration.observer(observed[0]).clone();
            for &other in &observed[1..] {
                observer.merge(calibration.observer(other));
            }
            Ok(observer.range(settings, bits))
        })
    }

    pub fn weight_encoding(
        &self,
        program: &Program,
        layer: ValueId,
        settings: &Settings,
        vendor: &Vendor,
    ) -> Result<Arc<Encoding>> {
        let key = (layer, settings.weight, settings.grouping, settings.block_size, settings.activation(vendor).bits);
        recalled(&self.weights, key, |_| {
            let node = &program.graph()[layer];
            Ok(Arc::new(weight_encoding(&program.fixed_value(node.inputs[1])?, &node.op, settings, vendor)))
        })
    }
}
