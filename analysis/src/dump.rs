//! Compares a graph with the tensors that another runtime produced for it.
//!
//! The graph runs twice. The second run is handed each dumped tensor in turn, so it recomputes every node from the
//! dump's own inputs, which gives the local error.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use driftscope_graph::{DType, Encoding, Graph, Tensor, ValueId};
use driftscope_measures::metrics::{Context, Stats};
use driftscope_reference::Run;

use crate::align::{BETTER_DB, Layout, Likeness, Pair, Scale, real};
use crate::baseline::Baseline;
use crate::lockstep::{Measurement, Row};
use crate::report::{Found, Side, Unaligned};
use crate::{AnalysisError, Progress, Result, SampleSource};

pub struct DumpedTensor {
    /// Bytes, if it is raw.
    pub tensor: Tensor,
    pub is_raw: bool,
    pub encoding: Option<Encoding>,
}

pub trait DumpSource: Sync {
    fn count(&self) -> usize;
    fn load(&self, sample: usize) -> Result<BTreeMap<String, DumpedTensor>>;
}

/// Runtimes make names fit for files, and Qualcomm's adds `@index`.
pub(crate) fn plain_name(name: &str) -> String {
    let name = name.rsplit_once('@').filter(|(_, index)| index.parse::<u32>().is_ok()).map_or(name, |(name, _)| name);
    name.replace(|letter: char| !letter.is_alphanumeric(), "_").trim_start_matches('_').to_owned()
}

/// The dump's name for each value that it has. `aliases` maps other names to the graph's.
pub fn dumped_names<'a>(
    graph: &Graph,
    aliases: &HashMap<String, String>,
    names: impl Iterator<Item = &'a String>,
) -> BTreeMap<ValueId, String> {
    let own = graph.by_name();
    let outputs = graph.outputs.iter().enumerate().map(|(index, output)| (format!("output_{index}"), output.value));
    let aliased = aliases.iter().filter_map(|(alias, name)| Some((alias.clone(), *own.get(name.as_str())?)));
    let exact: BTreeMap<String, ValueId> =
        outputs.chain(aliased).chain(own.iter().map(|(name, value)| ((*name).to_owned(), *value))).collect();
    let plain: HashMap<String, ValueId> = exact.iter().map(|(name, value)| (plain_name(name), *value)).collect();
    // A value that is there both as an output and under its own name is taken as the output.
    let (mut found, (outputs, others)): (_, (Vec<_>, Vec<_>)) =
        (BTreeMap::new(), names.partition(|name| name.starts_with("output_")));
    outputs.into_iter().chain(others).for_each(|name| {
        exact
            .get(name)
            .or(plain.get(&plain_name(name)))
            .into_iter()
            .for_each(|&value| _ = found.entry(value).or_insert(name.clone()))
    });
    found
}

impl DumpedTensor {
    /// The types that it may be read in, for a tensor like `like`. A raw file's size tells only their width.
    pub(crate) fn readings(&self, like: &Tensor) -> Vec<Tensor> {
        if !self.is_raw {
            return Vec::from_iter((self.tensor.len() == like.len()).then(|| self.tensor.clone()));
        }
        let types = [like.dtype(), DType::F32, DType::F16, DType::U16, DType::I16, DType::U8, DType::I8];
        let storage = Arc::new(self.tensor.bytes().to_vec());
        types
            .into_iter()
            .filter_map(|dtype| Tensor::from_storage(dtype, vec![like.len()], storage.clone(), 0..storage.len()).ok())
            .collect()
    }

    /// How to read it as `value`, whose reals should be `expected`.
    fn paired(&self, graph: &Graph, value: ValueId, expected: &Tensor) -> Option<(Pair, DType)> {
        let judge = |tensor: Tensor| {
            // A tensor of the right shape is taken as it is, so that a wrong order shows as a fault.
            let layouts = if tensor.shape() == expected.shape() && !self.is_raw {
                vec![Layout::Same]
            } else {
                Layout::options(tensor.shape(), expected.shape())
            };
            let reals =
                self.encoding.as_ref().and_then(|encoding| driftscope_reference::dequantize(&tensor, encoding).ok());
            (
                Likeness::among(expected, reals.as_ref().unwrap_or(&tensor), graph[value].encoding.as_ref(), layouts),
                tensor.dtype(),
            )
        };
        let (Likeness { layout, encoding, .. }, dtype) = self
            .readings(expected)
            .into_iter()
            .map(judge)
            .reduce(|best, next| if next.0.db > best.0.db + BETTER_DB { next } else { best })?;
        let (encoding, scale) = encoding
            .map_or((self.encoding.clone().map(Arc::new), Scale::Stored), |(encoding, scale)| (Some(encoding), scale));
        Some((Pair { baseline: value, candidate: value, encoding, scale, layout, found: Found::Name }, dtype))
    }
}

/// What the other runtime made of each dumped node in one sample: the node recomputed from the dump's inputs, and the
/// dump's own tensor.
#[derive(Default)]
pub struct Replay {
    pub sample: usize,
    pub tensors: HashMap<ValueId, [Tensor; 2]>,
}

/// Also gives the replay of the sample with the worst output, or of the first if the dump has no output.
pub fn measure_dump(
    baseline: &Baseline,
    aliases: &HashMap<String, String>,
    dump: &dyn DumpSource,
    samples: &dyn SampleSource,
    progress: &dyn Progress,
) -> Result<(Measurement, Replay)> {
    let graph = baseline.graph();
    if dump.count() != samples.count() {
        return Err(AnalysisError::Mismatch(format!(
            "the dump has {} sample(s), and there are {} to run; give the inputs that it was made with",
            dump.count(),
            samples.count()
        )));
    }
    let (mut rows, mut measurement) = (BTreeMap::<ValueId, (Row, DType)>::new(), Measurement::default());
    let (mut replay, mut least_db) = (Replay::default(), f64::NAN);
    for sample in 0..dump.count() {
        let (mut own, mut worst_db) = (Replay { sample, tensors: HashMap::new() }, f64::INFINITY);
        let (tensors, inputs) = (dump.load(sample)?, samples.load(sample)?);
        let (names, mut truth, mut steered) = (
            dumped_names(graph, aliases, tensors.keys()),
            Run::new(&baseline.program, &inputs),
            Run::new(&baseline.program, &inputs),
        );
        names.keys().for_each(|&value| [&mut truth, &mut steered].into_iter().for_each(|run| run.watch(value)));
        for (&value, name) in &names {
            let (expected, recomputed, dumped) =
                (real(graph, value, truth.take(value)?), real(graph, value, steered.take(value)?), &tensors[name]);
            if let Some((pair, dtype)) =
                (!rows.contains_key(&value)).then(|| dumped.paired(graph, value, &recomputed)).flatten()
            {
                rows.insert(value, (Row::new(&pair, name), dtype));
            }
            let reading = |(row, dtype): &'_ mut (Row, DType)| {
                dumped
                    .readings(&expected)
                    .into_iter()
                    .find(|tensor| tensor.dtype() == *dtype)
                    .map(|tensor| row.pair.comparable(tensor, expected.shape()))
            };
            let Some(got) = rows
                .get_mut(&value)
                .and_then(reading)
                .filter(|got| got.shape() == expected.shape() && got.shape() == recomputed.shape())
            else {
                measurement.unaligned.extend((sample == 0).then(|| {
                    Unaligned::new(
                        name,
                        Side::Candidate,
                        &format!("its size does not fit the node's shape {:?}", expected.shape()),
                    )
                }));
                continue;
            };
            let Some((row, _)) = rows.get_mut(&value) else { continue };
            row.add(baseline, &expected, &got);
            let local = Stats::of(
                &recomputed,
                &got,
                Context { feeds_softmax: baseline.roles.feeds_softmax(value), ..Context::default() },
            );
            row.note_local(&local, &recomputed, &got);
            for output in graph.outputs.iter().filter(|output| output.value == value) {
                let at = measurement
                    .outputs
                    .iter()
                    .position(|own| own.name == output.name)
                    .unwrap_or(measurement.outputs.len());
                measurement
                    .outputs
                    .resize_with(measurement.outputs.len().max(at + 1), || baseline.output(&output.name, value));
                worst_db = worst_db.min(measurement.outputs[at].add(&expected, &got));
            }
            steered.replace(value, baseline.encoded(value, got.clone()));
            own.tensors.insert(value, [recomputed, got]);
        }
        if sample == 0 || worst_db < least_db {
            (replay, least_db) = (own, worst_db);
        }
        let strangers = tensors.keys().filter(|name| sample == 0 && !names.values().any(|own| own == *name));
        let strangers = strangers.filter(|name| !name.starts_with("output_"));
        measurement.unaligned.extend(
            strangers.map(|name| {
                Unaligned::new(name, Side::Candidate, "the model has no other node or tensor of this name")
            }),
        );
        progress.advance();
    }
    if rows.keys().all(|&value| graph[value].inputs.is_empty()) {
        return Err(AnalysisError::Mismatch("nothing aligns: no file of the dump has the name and size of one of the model's nodes or tensors. Rename them, or pair them with --mapping".to_owned()));
    }
    let absent = graph
        .nodes()
        .filter(|(value, node)| node.name.is_some() && !baseline.program.is_fixed(*value) && !rows.contains_key(value));
    measurement
        .unaligned
        .extend(absent.map(|(_, node)| Unaligned::new(node.label(), Side::Baseline, "the dump does not have it")));
    measurement.rows = rows.into_values().map(|(row, _)| row).collect();
    Ok((measurement, replay))
}
