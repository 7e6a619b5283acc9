//! Values that outlive a run, found by what they are computed from. So none is ever stale, and programs share them.

use std::collections::HashMap;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Graph, Op, Tensor};
use xxhash_rust::xxh3::xxh3_128;

static BUDGET: AtomicUsize = AtomicUsize::new(320 << 20);
/// Activations get this part of the budget and of the model's own size at most, and one of them this part of that.
/// Weights serve every experiment, and they only a few.
const ACTIVATION_PARTS: usize = 8;
/// So much is worth keeping of the smallest model.
const LEAST_ACTIVATION_BYTES: usize = 1 << 20;
/// What an entry takes besides its elements.
const ENTRY_BYTES: usize = 256;

/// Sets how many bytes of computed weights and activations the process keeps between runs. It changes no result.
pub fn set_memory_budget(bytes: usize) {
    BUDGET.store(bytes, Ordering::Relaxed);
}

pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A hash of an operator, its constants and its operands' keys.
pub(crate) type Key = u128;

fn describe_tensor(tensor: &Tensor, by_content: bool, out: &mut Vec<u8>) {
    out.push(tensor.dtype() as u8);
    out.extend(bytemuck::cast_slice(tensor.shape()));
    let elements = if by_content { xxh3_128(tensor.bytes()) } else { tensor.identity() };
    out.extend(elements.to_le_bytes());
}

fn describe(op: &Op, out: &mut Vec<u8>) {
    // Writing to a vector cannot fail.
    _ = match op {
        // A lowering makes its literals anew each time, and passes stored tensors on.
        Op::Constant(tensor, kind) => return describe_tensor(tensor, *kind == ConstantKind::Literal, out),
        Op::State(tensor) => return describe_tensor(tensor, false, out),
        Op::Quantize(own) | Op::Dequantize(own) => {
            out.extend(xxh3_128(bytemuck::cast_slice(&own.scales)).to_le_bytes());
            out.extend(xxh3_128(bytemuck::cast_slice(&own.zero_points)).to_le_bytes());
            out.extend([own.min, own.max].into_iter().flat_map(i32::to_le_bytes));
            out.extend([matches!(op, Op::Quantize(_)).into(), own.divides.into(), own.dtype as u8]);
            write!(out, "{:?}", own.granularity)
        }
        Op::Rescale(own) => {
            for (multiplier, shift) in &own.factors {
                out.extend(multiplier.to_le_bytes());
                out.push(*shift);
            }
            write!(out, "{:?}", driftscope_graph::op::Rescale { factors: Vec::new(), ..**own })
        }
        _ => write!(out, "{op:?}"),
    };
}

/// Each value's key, in which an input counts by its position.
pub(crate) fn keys(graph: &Graph) -> Vec<Key> {
    let (mut keys, mut bytes) = (vec![0; graph.len()], Vec::new());
    for (position, input) in graph.inputs.iter().enumerate() {
        keys[input.value.index()] = position as Key;
    }
    for (value, node) in graph.nodes() {
        if let Op::Identity = node.op {
            keys[value.index()] = keys[node.inputs[0].index()];
            continue;
        }
        bytes.clear();
        describe(&node.op, &mut bytes);
        for source in node.inputs.iter().chain([&value]) {
            bytes.extend(keys[source.index()].to_le_bytes());
        }
        keys[value.index()] = xxh3_128(&bytes);
    }
    keys
}

/// What joins a value's key to stand for it on these very inputs.
pub(crate) fn key_of_inputs(inputs: &[Tensor]) -> Key {
    let mut bytes = Vec::new();
    for input in inputs {
        describe_tensor(input, false, &mut bytes);
    }
    xxh3_128(&bytes)
}

/// Values of one kind, within a share of the budget.
#[derive(Default)]
struct Shelf {
    /// Each with the time of its last use.
    entries: HashMap<Key, (Tensor, u64)>,
    bytes: usize,
    /// No entry was last used before this time.
    oldest: u64,
}

fn size(tensor: &Tensor) -> usize {
    tensor.held_bytes() + ENTRY_BYTES
}

impl Shelf {
    /// Drops what was last used before `time`, the oldest first, until `bytes` are left.
    fn shrink(&mut self, bytes: usize, time: u64) {
        if self.oldest >= time {
            return;
        }
        let mut by_age: Vec<(u64, Key)> = self.entries.iter().map(|(key, (_, used))| (*used, *key)).collect();
        by_age.sort_unstable();
        for (used, key) in by_age {
            self.oldest = used;
            if used >= time || self.bytes <= bytes {
                break;
            }
            self.bytes -= self.entries.remove(&key).map_or(0, |(tensor, _)| size(&tensor));
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    /// The same for all inputs.
    Fixed,
    Activation,
}

#[derive(Default)]
struct Shelves {
    by_kind: [Shelf; 2],
    /// Counts the programs that were made.
    time: u64,
}

/// A program's hold on the process's store, which is freed with the last program.
pub(crate) struct Store {
    shelves: Arc<Mutex<Shelves>>,
    opened: u64,
    model_bytes: usize,
}

impl Store {
    pub fn open(graph: &Graph) -> Self {
        static SHARED: Mutex<Weak<Mutex<Shelves>>> = Mutex::new(Weak::new());
        let mut shared = locked(&SHARED);
        let shelves = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&shelves);
        locked(&shelves).time += 1;
        let opened = locked(&shelves).time;
        let model_bytes = graph.nodes().filter_map(|(_, node)| Some(node.constant()?.bytes().len())).sum();
        Self { shelves, opened, model_bytes }
    }

    pub fn get(&self, kind: Kind, key: Key) -> Option<Tensor> {
        let Shelves { by_kind, time } = &mut *locked(&self.shelves);
        let (tensor, used) = by_kind[kind as usize].entries.get_mut(&key)?;
        *used = *time;
        Some(tensor.clone())
    }

    /// Makes room only by dropping what was not used since the program was made. A model that is larger than the
    /// budget would otherwise push out each weight before it is needed again.
    pub fn put(&self, kind: Kind, key: Key, tensor: &Tensor) {
        let Shelves { by_kind: [fixed, activations], time } = &mut *locked(&self.shelves);
        let (budget, needed) = (BUDGET.load(Ordering::Relaxed), size(tensor));
        let share = (budget.min(self.model_bytes) / ACTIVATION_PARTS).max(LEAST_ACTIVATION_BYTES);
        let (room, shelf) = match kind {
            Kind::Fixed => (budget.saturating_sub(activations.bytes), fixed),
            Kind::Activation if needed > share / ACTIVATION_PARTS => return,
            Kind::Activation => (share.min(budget.saturating_sub(fixed.bytes)), activations),
        };
        if needed <= room && shelf.bytes + needed > room {
            // More than is needed, so that the next values fit without another search.
            shelf.shrink((room - needed) / 4 * 3, self.opened);
        }
        if shelf.bytes + needed <= room && shelf.entries.insert(key, (tensor.clone(), *time)).is_none() {
            shelf.bytes += needed;
        }
    }
}

#[cfg(test)]
mod tests {
    use driftscope_graph::op::Binary;
    use driftscope_graph::{Builder, DType};

    use super::*;

    fn keys_of(weight: &Tensor, last_factor: f64) -> Vec<Key> {
        let mut b = Builder::default();
        let x = b.input("x", DType::F32, None, Vec::new());
        let weight = b.add(Op::Constant(weight.clone(), ConstantKind::Parameter), &[]);
        let product = b.binary(Binary::Mul, x, weight);
        let result = b.with_scalar(Binary::Mul, product, last_factor);
        b.output("y", result);
        keys(&b.finish())
    }

    #[test]
    fn keys_part_where_two_graphs_do() {
        let weights = [1f32, 2.0].map(Tensor::scalar);
        let same =
            |other: Vec<Key>| keys_of(&weights[0], 3.0).iter().zip(other).map(|(a, b)| *a == b).collect::<Vec<_>>();
        assert_eq!(same(keys_of(&weights[0], 3.0)), [true; 5]);
        assert_eq!(same(keys_of(&weights[0], 4.0)), [true, true, true, false, false]);
        assert_eq!(same(keys_of(&weights[1], 3.0)), [true, false, false, true, false]);
    }

    #[test]
    fn only_what_an_earlier_program_left_is_dropped() {
        let tensor = Tensor::scalar(0f32);
        let entries: HashMap<_, _> = (0..4).map(|time| (Key::from(time), (tensor.clone(), time))).collect();
        let mut shelf = Shelf { bytes: entries.len() * size(&tensor), entries, oldest: 0 };
        shelf.shrink(3 * size(&tensor), 2);
        assert!(shelf.entries.len() == 3 && !shelf.entries.contains_key(&0));
        shelf.shrink(0, 2);
        assert!(shelf.bytes == 2 * size(&tensor) && !shelf.entries.contains_key(&1));
    }
}
