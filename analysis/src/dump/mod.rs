//! Compares a graph with the tensors that another runtime produced for it.
//!
//! The graph runs twice. The second run is handed each dumped tensor in turn, so it recomputes every node from the
//! dump's own inputs, which gives the local error.

mod files;

use std::collections::{BTreeMap, HashMap};

use driftscope_graph::{DType, Graph, Op, Tensor, ValueId};
use driftscope_measures::Tail;
use driftscope_measures::judgement::Limits;
use driftscope_measures::metrics::{Context, Stats};
use driftscope_reference::Run;

pub(crate) use self::files::plain_name;
pub use self::files::{DumpSource, DumpedTensor, dumped_names};
use crate::align::{misplaced, real};
use crate::baseline::Baseline;
use crate::breach::{Breach, Fault};
use crate::job::Job;
use crate::lockstep::{Measurement, Row};
use crate::report::{Side, Unaligned};
use crate::{AnalysisError, Result, SampleSource};

/// What the other runtime made of each dumped node in one sample: the node recomputed from the dump's inputs, and the
/// dump's own tensor.
#[derive(Default)]
pub struct Replay {
    pub sample: usize,
    pub tensors: HashMap<ValueId, [Tensor; 2]>,
}

pub struct DumpMeasurement {
    pub measurement: Measurement,
    /// Of the sample with the worst output, or of the first if the dump has no output.
    pub replay: Replay,
    /// `None` if it has codes.
    pub float_type: Option<DType>,
    pub limits: Limits,
}

/// A dump as far as it has been read.
struct Reader<'a> {
    baseline: &'a Baseline,
    limits: Limits,
    /// Each with the type that its files are read in.
    rows: BTreeMap<ValueId, (Row, DType)>,
    measurement: Measurement,
    /// The samples that have a file for each value, and its name.
    present: BTreeMap<ValueId, (Vec<usize>, String)>,
}

impl Reader<'_> {
    fn breach(&mut self, value: ValueId, file: &str, fault: Fault) {
        let graph = self.baseline.graph();
        let name = graph.outputs.iter().find(|own| own.value == value).map_or(graph[value].label(), |own| &own.name);
        if self.measurement.breaches.iter().all(|known| known.value != value) {
            self.measurement.breaches.push(Breach::new(name, value, fault).at(file));
        }
    }

    /// A file that is larger than its node may be another tensor of the same name. Any other misfit is a fault.
    fn misfit(&mut self, sample: usize, value: ValueId, (name, dumped): (&str, &DumpedTensor), expected: &Tensor) {
        let (shape, size) = (expected.shape().to_vec(), dumped.tensor.len());
        let is_short = size < expected.len() * if dumped.is_raw { expected.dtype().size() } else { 1 };
        let is_output = self.baseline.graph().outputs.iter().any(|output| output.value == value);
        if is_short || is_output || self.rows.contains_key(&value) {
            let found = match (size, dumped.is_raw) {
                (0, _) => "is empty or cut short".to_owned(),
                (_, true) => format!("has {size} bytes"),
                (_, false) => format!("has the shape {:?}", dumped.tensor.shape()),
            };
            self.breach(value, name, Fault::FileSize { sample, shape, found });
        } else if sample == 0 {
            let reason = format!("its size does not fit the node's shape {shape:?}");
            self.measurement.unaligned.push(Unaligned::new(name, Side::Candidate, &reason));
        }
    }

    /// A file's reals, if they fit.
    fn read(&mut self, value: ValueId, (name, dumped): (&str, &DumpedTensor), recomputed: &Tensor) -> Option<Tensor> {
        if !self.rows.contains_key(&value) {
            let (pair, dtype) = dumped.paired(self.baseline.graph(), value, recomputed)?;
            self.rows.insert(value, (Row::new(&pair, name), dtype));
        }
        let (row, dtype) = &self.rows[&value];
        let tensor = dumped.readings(recomputed).into_iter().find(|tensor| tensor.dtype() == *dtype)?;
        Some(row.pair.comparable(tensor, recomputed.shape())).filter(|got| got.shape() == recomputed.shape())
    }

    /// Adds one sample, and gives its replay and how good its worst output is.
    fn add(&mut self, sample: usize, samples: &dyn SampleSource, files: &Files) -> Result<(Replay, f64)> {
        let inputs = &samples.load(sample)?;
        let (baseline, graph) = (self.baseline, self.baseline.graph());
        let (mut truth, mut steered) = (Run::new(&baseline.program, inputs), Run::new(&baseline.program, inputs));
        for &value in files.keys() {
            truth.watch(value);
            steered.watch(value);
        }
        let saved = graph.outputs.iter().filter(|output| files.contains_key(&output.value));
        let tails: Vec<_> = saved.map(|output| (output, Tail::new(&baseline.program, output.value))).collect();
        for (_, tail) in tails.iter() {
            tail.watch(&mut truth);
        }
        let mut replay = Replay { sample, tensors: HashMap::new() };
        for (&value, &file) in files {
            let [expected, recomputed] = [truth.take(value)?, steered.take(value)?].map(|own| real(graph, value, own));
            self.present.entry(value).or_insert_with(|| (Vec::new(), file.0.to_owned())).0.push(sample);
            let Some(got) = self.read(value, file, &recomputed) else {
                // A size that depends on values may differ with them. An output's is judged below.
                if file.1.tensor.is_empty() || !depends_on_values(graph, value) {
                    self.misfit(sample, value, file, &recomputed);
                }
                continue;
            };
            if let Some((row, _)) = self.rows.get_mut(&value).filter(|_| got.shape() == expected.shape()) {
                row.add(baseline, &expected, &got);
                let context = Context { feeds_softmax: baseline.roles.feeds_softmax(value), ..Context::default() };
                row.local.merge(&Stats::of(&recomputed, &got, context));
            }
            steered.replace(value, baseline.encoded(value, got.clone()));
            replay.tensors.insert(value, [recomputed, got]);
        }
        let (outputs, mut worst_db, mut judged) = (&mut self.measurement.outputs, f64::INFINITY, Vec::new());
        for (output, tail) in &tails {
            let (expected, file) = (tail.expected(&mut truth, self.limits.tie_share())?, files[&output.value].1);
            let as_saved = (!file.is_raw && depends_on_values(graph, output.value)).then_some(&file.tensor);
            let Some(got) = replay.tensors.get(&output.value).map(|[_, got]| got).or(as_saved) else { continue };
            let at = outputs.iter().position(|own| own.name == output.name).unwrap_or(outputs.len());
            outputs.resize_with(outputs.len().max(at + 1), || baseline.output(&output.name, output.value, self.limits));
            outputs[at].skip_to(sample);
            worst_db = worst_db.min(outputs[at].add(&expected, got));
            judged.push((at, expected.tensor, got));
        }
        if judged.iter().enumerate().all(|(place, (at, ..))| place == *at) && judged.len() == outputs.len() {
            let (right, got): (Vec<_>, Vec<_>) = judged.iter().map(|(_, right, got)| (right, *got)).unzip();
            self.measurement.scores.add(graph, &Vec::from_iter(&*outputs), [&right, &got], samples, sample);
        }
        if sample == 0 {
            let both = judged.iter().map(|(at, expected, got)| (&outputs[*at], [expected, *got]));
            self.measurement.breaches.extend(misplaced(&both.collect::<Vec<_>>()));
        }
        Ok((replay, worst_db))
    }
}

/// One sample's files that the graph has a value for, each with its name.
type Files<'a> = BTreeMap<ValueId, (&'a str, &'a DumpedTensor)>;

/// Whether a value may have as many elements as some test of values has hits.
fn depends_on_values(graph: &Graph, value: ValueId) -> bool {
    graph[value].shape().is_none() && graph.nodes().any(|(own, node)| own <= value && matches!(node.op, Op::NonZero))
}

/// The dump is taken to be computed in `float_type`, unless it has codes.
pub fn measure_dump(
    job: &Job,
    baseline: &Baseline,
    aliases: &HashMap<String, String>,
    dump: &dyn DumpSource,
    float_type: Option<DType>,
) -> Result<DumpMeasurement> {
    if dump.count() != job.inputs.count() {
        return Err(AnalysisError::Mismatch(format!(
            "the dump has {} sample(s), and there are {} to run; give the inputs that it was made with",
            dump.count(),
            job.inputs.count()
        )));
    }
    let (graph, limits) = (baseline.graph(), Limits::new(job.thresholds, float_type));
    let (rows, measurement, present) = Default::default();
    let (mut reader, mut replay, mut least_db) =
        (Reader { baseline, limits, rows, measurement, present }, Replay::default(), f64::NAN);
    for sample in 0..dump.count() {
        let tensors = dump.load(sample)?;
        let names = dumped_names(graph, aliases, tensors.keys());
        let files = names.iter().map(|(&value, name)| (value, (name.as_str(), &tensors[name]))).collect();
        let (own, worst_db) = reader.add(sample, job.inputs, &files)?;
        if float_type.is_some() && reader.rows.values().any(|(row, _)| row.pair.encoding.is_some()) {
            return measure_dump(job, baseline, aliases, dump, None);
        }
        if sample == 0 || worst_db < least_db {
            (replay, least_db) = (own, worst_db);
        }
        let strangers = tensors.keys().filter(|name| sample == 0 && !names.values().any(|own| own == *name));
        let reason = "the model has no other node or tensor of this name";
        let strangers = strangers.filter(|name| !name.starts_with("output_"));
        reader.measurement.unaligned.extend(strangers.map(|name| Unaligned::new(name, Side::Candidate, reason)));
        job.progress.advance();
    }
    for (value, (samples, name)) in std::mem::take(&mut reader.present) {
        if let Some(sample) = (0..dump.count()).find(|&sample| samples.get(sample) != Some(&sample)) {
            reader.breach(value, &name, Fault::FileMissing { sample });
        }
    }
    let Reader { rows, mut measurement, .. } = reader;
    measurement.scores.conclude(&mut measurement.outputs);
    let is_empty = measurement.breaches.is_empty() && measurement.outputs.is_empty();
    if is_empty && rows.keys().all(|&value| graph[value].inputs.is_empty()) {
        return Err(AnalysisError::Mismatch("nothing aligns: no file of the dump has the name and size of one of the model's nodes or tensors. Rename them, or pair them with --mapping".to_owned()));
    }
    let absent = graph
        .nodes()
        .filter(|(value, node)| node.name.is_some() && !baseline.program.is_fixed(*value) && !rows.contains_key(value));
    measurement
        .unaligned
        .extend(absent.map(|(_, node)| Unaligned::new(node.label(), Side::Baseline, "the dump does not have it")));
    measurement.rows = rows.into_values().map(|(row, _)| row).collect();
    Ok(DumpMeasurement { measurement, replay, float_type, limits })
}
