//! Reads AIMET's encodings files, versions 0.6.1, 1.0 and 2.

use std::collections::HashMap;
use std::path::Path;

use driftscope_graph::{DType, Encoding, Given, Granularity, Graph, Op, ValueId};
use serde_json::Value;

use crate::bytes::Bytes;
use crate::error::Result;
use crate::{Artifact, FormatError};

/// One tensor's encoding, with signed codes whatever the file has.
struct Entry {
    bits: u32,
    scales: Vec<f64>,
    zero_points: Vec<f64>,
    block_size: Option<usize>,
    /// From version 2 on, block scales lie as the tensor does. Before, they go by output channel.
    follows_tensor: bool,
}

fn numbers(value: &Value) -> Vec<f64> {
    value.as_array().map_or_else(|| Vec::from_iter(value.as_f64()), |all| all.iter().flat_map(numbers).collect())
}

/// LPBQ's two levels as one. `is_by_column` says that the channels are the last axis of `multiples`.
fn combined(multiples: &Value, units: &Value, is_by_column: bool) -> Result<Vec<f64>> {
    let (multiples, units) = (numbers(multiples), numbers(units));
    require!(
        !units.is_empty() && multiples.len().is_multiple_of(units.len()),
        "its block scales do not divide among its channels"
    );
    let channel = |at: usize| if is_by_column { at % units.len() } else { at / (multiples.len() / units.len()) };
    Ok((0..multiples.len()).map(|at| multiples[at] * units[channel(at)]).collect())
}

/// `None` for a tensor that stays in float.
fn entry(value: &Value) -> Result<Option<Entry>> {
    let first = value.get(0).unwrap_or(value);
    let kind = first["output_dtype"].as_str().or(first["dtype"].as_str()).unwrap_or("int").to_lowercase();
    if kind.contains("float") {
        return Ok(None);
    }
    let width = ["compressed_bw", "bw", "bitwidth"]
        .iter()
        .find_map(|key| first[key].as_u64())
        .or_else(|| kind.rsplit("int").next()?.parse().ok());
    let Some(bits @ 2..=32) = width.and_then(|bits| u32::try_from(bits).ok()) else {
        refuse!("it needs a width of 2 to 32 bits")
    };
    supported!(
        numbers(&first["zero_point_shift"]).iter().all(|&shift| shift == 0.0),
        "a zero point between two codes is not supported"
    );
    let (half, follows_tensor) = (2f64.powi(bits as i32 - 1), first.get("output_dtype").is_some());
    let is_by_column = follows_tensor && matches!(first["axis"].as_i64(), Some(0 | -2));
    let from_offset = |offset: f64| -offset - half;
    let (scales, zero_points) = match value.as_array() {
        Some(channels) => {
            let each = |own: &Value| {
                let (min, max) = (own["min"].as_f64(), own["max"].as_f64());
                let scale =
                    own["scale"].as_f64().or_else(|| Some((max?.max(0.0) - min?.min(0.0)) / (2.0 * half - 1.0)))?;
                Some((scale, from_offset(own["offset"].as_f64().or_else(|| Some((min?.min(0.0) / scale).round()))?)))
            };
            channels
                .iter()
                .map(each)
                .collect::<Option<_>>()
                .ok_or_else(|| problem!("it needs `scale` and `offset`, or `min` and `max`"))?
        }
        None if let Some(multiples) = first.get("per_block_int_scale") => (
            combined(multiples, first.get("per_channel_float_scale").unwrap_or(&first["scale"]), is_by_column)?,
            vec![0.0],
        ),
        None if follows_tensor => {
            let (scale, shift) = (&first["y_scale"], if kind.starts_with('u') { half } else { 0.0 });
            let scales = if scale.is_object() {
                combined(&scale["x"], &scale["x_scale"], is_by_column)?
            } else {
                numbers(scale)
            };
            (scales, first.get("y_zero_point").map_or(vec![0.0], numbers).iter().map(|zero| zero - shift).collect())
        }
        None => (numbers(&first["scale"]), numbers(&first["offset"]).into_iter().map(from_offset).collect()),
    };
    require!(
        !scales.is_empty() && scales.iter().all(|&scale| scale > 0.0 && (scale as f32).is_normal()),
        "it needs positive scales"
    );
    let are_codes = zero_points.iter().all(|zero: &f64| zero.fract() == 0.0 && (-half..half).contains(zero));
    require!(
        are_codes && [1, scales.len()].contains(&zero_points.len()),
        "it needs an offset for each scale, within its {bits} bits"
    );
    let block_size = first["block_size"].as_u64().filter(|&size| size > 0).map(|size| size as usize);
    Ok(Some(Entry { bits, scales, zero_points, block_size, follows_tensor }))
}

impl Entry {
    fn encoding(&self, granularity: Granularity, order: impl Fn(usize) -> usize) -> Encoding {
        let (half, ordered) = (1 << (self.bits - 1), |all: &[f64]| {
            (0..all.len()).map(|at| all[if all.len() > 1 { order(at) } else { 0 }]).collect::<Vec<_>>()
        });
        let (scales, zero_points) =
            (ordered(&self.scales), ordered(&self.zero_points).iter().map(|&zero| zero as i32).collect());
        Encoding {
            dtype: if self.bits > 8 { DType::I16 } else { DType::I8 },
            min: -half,
            max: half - 1,
            granularity,
            scales,
            zero_points,
            divides: true,
        }
    }

    /// For a weight of this shape, as its layer has it.
    fn for_weight(&self, shape: &[usize], channel_axis: usize, is_transposed: bool) -> Result<Encoding> {
        let (count, &[channels, inputs]) =
            (self.scales.len(), shape.first_chunk().ok_or_else(|| problem!("its shape is not known"))?);
        Ok(match self.block_size {
            _ if count == 1 => self.encoding(Granularity::Tensor, |at| at),
            None if count == shape[channel_axis] => self.encoding(Granularity::Axis(channel_axis), |at| at),
            Some(size) if channel_axis == 0 && count == channels * inputs.div_ceil(size) => {
                let block = [1, size].into_iter().chain(shape[2..].iter().copied()).collect();
                let blocks = count / channels;
                self.encoding(Granularity::Blocks(block), |at| {
                    if is_transposed && self.follows_tensor { at % blocks * channels + at / blocks } else { at }
                })
            }
            _ => refuse!("its {count} scales do not fit a weight of shape {shape:?}"),
        })
    }
}

/// By the value that holds a weight: each layer that reads it, and whether transposed.
fn layers_by_weight(graph: &Graph) -> HashMap<ValueId, Vec<(ValueId, bool)>> {
    let (fixed, mut layers) = (graph.fixed_values(), HashMap::<_, Vec<_>>::new());
    for (layer, node) in graph.nodes().filter(|(_, node)| node.op.has_weights() && fixed[node.inputs[1].index()]) {
        let is_step = |value: ValueId| matches!(graph[value].op, Op::Identity | Op::Cast(_) | Op::Permute(_));
        let back = |&(value, flipped): &(ValueId, bool)| {
            is_step(value).then(|| (graph[value].inputs[0], flipped != matches!(graph[value].op, Op::Permute(_))))
        };
        std::iter::successors(Some((node.inputs[1], false)), back)
            .for_each(|(value, flipped)| layers.entry(value).or_default().push((layer, flipped)));
    }
    layers
}

fn read(bytes: &[u8], artifact: &Artifact) -> Result<Given> {
    let file: Value = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .map_err(|error| problem!("expected AIMET's JSON: {error}"))?;
    let version = file["version"].as_str().unwrap_or("0");
    require!(
        version.starts_with(['0', '1', '2']),
        "its version is {version}, and this driftscope reads 0.6.1, 1.0 and 2"
    );
    let mut entries: Vec<(&str, &Value)> = Vec::new();
    for section in ["activation_encodings", "param_encodings", "encodings"].map(|key| &file[key]) {
        entries.extend(section.as_object().into_iter().flatten().map(|(name, own)| (name.as_str(), own)));
        entries.extend(
            section.as_array().into_iter().flatten().map(|own| (own["name"].as_str().unwrap_or_default(), own)),
        );
    }
    let graph = &artifact.graph;
    let (names, layers, mut given) = (graph.by_name(), layers_by_weight(graph), Given::default());
    for &(name, own) in &entries {
        let spellings = [
            artifact.aliases.get(name).cloned().unwrap_or(name.to_owned()),
            format!("p_{}", name.replace('.', "_").to_lowercase()),
        ];
        let Some(&value) = spellings.iter().find_map(|spelling| names.get(&**spelling)) else {
            given.unknown.push(name.to_owned());
            continue;
        };
        let mut add = || {
            match (entry(own)?, layers.get(&value)) {
                (Some(Entry { bits: 17.., .. }), _) => {}
                (None, readers) => {
                    let nodes = readers.map_or(vec![value], |all| all.iter().map(|(layer, _)| *layer).collect());
                    given.in_float.extend(nodes.into_iter().map(|node| graph[node].origin.name.clone()));
                }
                (Some(entry), Some(readers)) => {
                    for &(layer, is_transposed) in readers {
                        let (node, axis) =
                            (&graph[layer], usize::from(matches!(&graph[layer].op, Op::Conv(conv) if conv.transposed)));
                        let encoding = entry.for_weight(
                            &graph[node.inputs[1]].shape().unwrap_or_default(),
                            axis,
                            is_transposed,
                        )?;
                        given.weights.insert(node.origin.name.clone(), encoding);
                    }
                }
                (Some(entry), None) => {
                    require!(
                        entry.scales.len() == 1,
                        "only the weights of a linear layer or a convolution may have several scales"
                    );
                    given.tensors.insert(graph[value].label().to_owned(), entry.encoding(Granularity::Tensor, |at| at));
                }
            }
            Ok(())
        };
        add().map_err(|problem: crate::error::Problem| problem.within(format_args!("tensor `{name}`")))?;
    }
    require!(
        !entries.is_empty(),
        "expected AIMET's JSON, with `activation_encodings`, `param_encodings` or `encodings`"
    );
    require!(
        given.unknown.len() < entries.len(),
        "none of its tensors, such as `{}`, is in the model; give the ONNX file that was exported with it",
        entries[0].0
    );
    Ok(given)
}

pub fn read_encodings(path: &Path, artifact: &Artifact) -> std::result::Result<Given, FormatError> {
    Bytes::open(path).and_then(|bytes| read(&bytes, artifact)).map_err(|problem| problem.of(path))
}
