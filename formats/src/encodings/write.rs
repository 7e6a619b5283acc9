//! Writes AIMET's format 1.0.0, which QNN's converters take as `--quantization_overrides`.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use driftscope_graph::{Encoding, Granularity};
use serde_json::{Value, json};

use super::Assigned;
use crate::{Artifact, FormatError, write_atomically};

/// An offset is the negated zero point of unsigned codes.
fn entry(name: &str, encoding: &Encoding, channels: usize) -> Value {
    let (bits, half) = (encoding.bits(), 1i64 << (encoding.bits() - 1));
    let shift = if encoding.min < 0 { half } else { 0 };
    let offsets: Vec<i64> =
        (0..encoding.scales.len()).map(|group| -shift - i64::from(encoding.zero_point(group))).collect();
    let is_symmetric = offsets.iter().all(|&offset| offset == -half);
    let mut entry = json!({"name": name, "dtype": "INT", "bw": bits, "is_sym": is_symmetric, "scale": encoding.scales, "offset": offsets});
    let more = match &encoding.granularity {
        Granularity::Tensor => json!({"enc_type": "PER_TENSOR"}),
        Granularity::Axis(_) => json!({"enc_type": "PER_CHANNEL"}),
        Granularity::Blocks(block) if bits > 4 || !is_symmetric => {
            json!({"enc_type": "PER_BLOCK", "block_size": block[1]})
        }
        Granularity::Blocks(block) => {
            let (multiples, units) = encoding.deployed_blocks(channels);
            let multiples: Vec<u8> = multiples.iter().map(|&multiple| multiple as u8).collect();
            json!({"enc_type": "LPBQ", "block_size": block[1], "compressed_bw": bits, "bw": bits + 4, "offset": vec![-16 * half; units.len()], "scale": units, "per_block_int_scale": multiples})
        }
    };
    for (key, value) in more.as_object().into_iter().flatten() {
        entry[key] = value.clone();
    }
    entry
}

/// Biases are left out, since the converter derives their encodings.
pub fn write_encodings(path: &Path, artifact: &Artifact, assigned: &Assigned) -> Result<(), FormatError> {
    let mut tensors: HashMap<&str, &str> = HashMap::new();
    for (tensor, node) in &artifact.aliases {
        tensors.entry(node).and_modify(|known| *known = (*known).min(tensor)).or_insert(tensor);
    }
    let named = |node: &str, encoding: &Encoding, channels| {
        entry(tensors.get(node).copied().unwrap_or(node), encoding, channels)
    };
    let stored = assigned.uses.iter().filter(|(_, own)| own.is_stored && own.encoding.bits() <= 16);
    let channels = |codes| assigned.program.graph()[codes].size(0).unwrap_or(1);
    let parameters: BTreeMap<_, _> =
        stored.map(|((_, name), own)| (name, named(name, &own.encoding, channels(own.codes)))).collect();
    let activations: Vec<Value> =
        assigned.activations.iter().map(|(name, encoding)| named(name, encoding, 1)).collect();
    let lines = |entries: Vec<Value>| entries.iter().map(Value::to_string).collect::<Vec<_>>().join(",\n");
    let (activations, parameters) = (lines(activations), lines(parameters.into_values().collect()));
    write_atomically(path, |out| {
        writeln!(
            out,
            "{{\"version\": \"1.0.0\",\n\"activation_encodings\": [\n{activations}\n],\n\"param_encodings\": [\n{parameters}\n]}}"
        )
    })
}
