//! `qnn-sim`: Qualcomm's own simulator in a child process, whose tensors are then read like any dump's.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use driftscope_analysis::{
    AnalysisError, DumpSource, DumpedTensor, Job, Progress, Results, SampleSource, compare_output, diff_dump,
};
use driftscope_formats::{Artifact, RunWriter, read_tensors, write_npy};
use driftscope_graph::{Class, Encoding, ErrorKind, Op, Tensor};
use driftscope_targets::{Scheme, Target, has_own_encodings};
use tempfile::TempDir;

use crate::Error;
use crate::error::passed_on;
use crate::setup::failure;

const SCRIPT: &str = include_str!("simulate.py");
const NOT_INSTALLED: i32 = 3;
const HOW_TO_INSTALL: &str = "`qnn-sim` needs Qualcomm's simulator: run `pip install onnxruntime onnxruntime-qnn` on x86-64, and set \
    DRIFTSCOPE_PYTHON if that Python is not `python3`. The `htp` target needs nothing installed";

/// An intermediate tensor that the simulator is asked for.
struct Tap {
    tensor: String,
    /// The node whose result it is, or whose result it is the codes of.
    node: String,
    encoding: Option<Arc<Encoding>>,
}

pub struct Simulation {
    folder: TempDir,
    samples: usize,
    outputs: usize,
    taps: Vec<Tap>,
    pub notes: Vec<String>,
}

/// The codes of a quantized model, which leaves its pairs whole, and the floats of any other.
fn taps(artifact: &Artifact) -> Vec<Tap> {
    let graph = &artifact.graph;
    let (fixed, sole, is_quantized) = (graph.fixed_values(), graph.sole_consumers(), has_own_encodings(graph));
    let tensors: HashMap<&str, &String> =
        artifact.aliases.iter().map(|(tensor, node)| (node.as_str(), tensor)).collect();
    let tap = |(value, node): (driftscope_graph::ValueId, &driftscope_graph::Node)| {
        let is_wanted = if is_quantized {
            matches!(node.op, Op::Quantize(_))
        } else {
            node.dtype.is_float() && !node.inputs.is_empty()
        };
        let tensor = tensors
            .get(node.name.as_deref()?)
            .filter(|_| is_wanted && !fixed[value.index()] && graph.results().all(|result| result != value))?;
        let source = Some(node.inputs[0]).filter(|source| is_quantized && sole[source.index()] == Some(value));
        let name = source.and_then(|source| graph[source].name.as_deref()).unwrap_or(node.label());
        Some(Tap { tensor: (*tensor).clone(), node: name.to_owned(), encoding: node.encoding.clone() })
    };
    graph.nodes().filter_map(tap).collect()
}

fn check(artifact: &Artifact, target: Target) -> Result<(), &'static str> {
    let graph = &artifact.graph;
    let bits = graph.nodes().filter_map(|(_, node)| node.encoding.as_ref()).map(|encoding| encoding.bits()).max();
    match (target.scheme, has_own_encodings(graph)) {
        _ if !graph.nodes().any(|(_, node)| node.origin.class == Class::Onnx) => {
            Err("`qnn-sim` runs ONNX files only; export one, or use `htp`")
        }
        (Some(Scheme::Integer { .. }), false) => {
            Err("`qnn-sim` does not quantize; give it a QDQ file, or use `qnn-sim:fp16`")
        }
        (Some(Scheme::Float(_)), true) => {
            Err("this model is quantized, and `qnn-sim` runs it as it is; leave the scheme out")
        }
        (Some(Scheme::Integer { activation_bits, .. }), _) if Some(activation_bits) != bits => Err(
            "this model's activations have another width than the scheme's, and `qnn-sim` runs it as it is; leave the scheme out",
        ),
        _ => Ok(()),
    }
}

/// The lines of the simulator's log that say what went wrong.
fn complaints(log: &[u8]) -> String {
    let text = String::from_utf8_lossy(log);
    let is_complaint =
        |line: &&str| ["error", "fail", "incorrect"].iter().any(|word| line.to_lowercase().contains(word));
    let lines: Vec<&str> = text.lines().filter(is_complaint).collect();
    let shown = lines.iter().take(3).chain(lines.iter().skip(3).last());
    shown.map(|line| format!("\n  {}", line.trim().chars().take(300).collect::<String>())).collect()
}

impl Simulation {
    pub fn run(
        artifact: &Artifact,
        target: Target,
        inputs: &dyn SampleSource,
        is_tapped: bool,
        progress: &dyn Progress,
    ) -> Result<Self, Error> {
        let (path, graph) = (&artifact.path, &artifact.graph);
        check(artifact, target).map_err(|problem| Error::in_file(path, problem).with_kind(ErrorKind::Unsupported))?;
        let (folder, taps) = (TempDir::new().map_err(Error::of)?, if is_tapped { taps(artifact) } else { Vec::new() });
        let mut own = Self { folder, samples: inputs.count(), outputs: graph.outputs.len(), taps, notes: Vec::new() };
        for sample in 0..own.samples {
            for (at, (tensor, input)) in inputs.load(sample).map_err(Error::of)?.iter().zip(&graph.inputs).enumerate() {
                write_npy(&own.file(sample, &format!("input_{at}")), &tensor.cast(graph[input.value].dtype))
                    .map_err(Error::of)?;
            }
        }
        progress.start("running Qualcomm's simulator", None);
        let has_outputs = |own: &Self| own.file(own.samples - 1, "output_0").exists();
        let mut refusal = own.call(artifact, target, false)?;
        // ONNX Runtime keeps some operators for itself, such as those on shapes. What the simulator refuses is an error.
        if refusal.as_ref().is_some_and(|log| log.contains("CPU EP") && !log.contains("0xc26")) {
            let when = if has_outputs(&own) { " once its intermediates were exposed" } else { "" };
            refusal = own.call(artifact, target, true)?;
            own.notes.push(format!("{target} did not take every node{when}. ONNX Runtime ran the rest on the CPU, which flatters the result."));
        }
        match refusal {
            Some(log) if !has_outputs(&own) => {
                return Err(Error::in_file(
                    path,
                    format!(
                        "the simulator did not run it:{log}\n`inspect --target htp` names the nodes that a chip is known to refuse"
                    ),
                ));
            }
            Some(_) => {
                own.notes.push(format!(
                    "{target} does not run the model with its intermediates exposed, so only the outputs are compared."
                ));
                own.taps.clear();
            }
            None => {}
        }
        own.notes.extend(own.effect_of_tapping()?.map(|sqnr_db| {
            format!("Exposing the intermediates changes the outputs of {target}: the two runs agree to {sqnr_db:.1} dB. The outputs here are from the run without them.")
        }));
        Ok(own)
    }

    /// Gives the simulator's complaints, if it fails.
    fn call(&self, artifact: &Artifact, target: Target, allows_cpu: bool) -> Result<Option<String>, Error> {
        let job = serde_json::json!({
            "model": std::path::absolute(&artifact.path).map_err(Error::of)?.to_string_lossy(),
            "soc_model": target.chip().map(|chip| chip.soc_model()),
            "allows_cpu": allows_cpu,
            "inputs": artifact.graph.inputs.iter().map(|input| &input.name).collect::<Vec<_>>(),
            "outputs": self.outputs,
            "taps": self.taps.iter().map(|tap| &tap.tensor).collect::<Vec<_>>(),
            "samples": (0..self.samples).map(|sample| sample.to_string()).collect::<Vec<_>>(),
        });
        for (name, text) in [("simulate.py", SCRIPT), ("job.json", &job.to_string())] {
            std::fs::write(self.folder.path().join(name), text).map_err(Error::of)?;
        }
        let named = std::env::var_os("DRIFTSCOPE_PYTHON")
            .map(PathBuf::from)
            .map(|own| if own.components().count() > 1 { std::path::absolute(&own).unwrap_or(own) } else { own });
        for python in named.map_or(vec!["python3".into(), "python".into()], |own| vec![own]) {
            // In a folder of its own, so that Python imports nothing that lies beside the artifact.
            let mut command = Command::new(python);
            command.args(["simulate.py", "job.json"]).current_dir(self.folder.path()).env("ORT_DISABLE_TELEMETRY", "1");
            if let Some(done) = command.output().ok().filter(|done| done.status.code() != Some(NOT_INSTALLED)) {
                return Ok((!done.status.success())
                    .then(|| format!("{}\n  ({})", complaints(&[done.stdout, done.stderr].concat()), done.status)));
            }
        }
        Err(Error::of(HOW_TO_INSTALL).with_kind(ErrorKind::Io))
    }

    fn file(&self, sample: usize, stem: &str) -> PathBuf {
        self.folder.path().join(format!("{sample}/{stem}.npy"))
    }

    /// Writes a sample's tensors as `run` does, and gives the outputs' files.
    pub fn write(&self, sample: usize, mut writer: RunWriter) -> Result<Vec<PathBuf>, Error> {
        for (at, tap) in self.taps.iter().enumerate() {
            writer
                .intermediate(&tap.node, &self.tensor(sample, &format!("tap_{at}"))?, tap.encoding.as_deref())
                .map_err(Error::of)?;
        }
        let output = |at: usize| writer.output(at, &self.tensor(sample, &format!("output_{at}"))?).map_err(Error::of);
        let files = (0..self.outputs).map(output).collect();
        writer.finish().map_err(Error::of).and(files)
    }

    fn tensor(&self, sample: usize, stem: &str) -> Result<Tensor, Error> {
        read_tensors(&self.file(sample, stem))
            .map_err(Error::of)?
            .pop()
            .map(|(_, tensor)| tensor)
            .ok_or_else(|| Error::of("the simulator gave no tensor").with_kind(ErrorKind::Io))
    }

    /// The least SQNR between the outputs with and without taps, if they differ.
    fn effect_of_tapping(&self) -> Result<Option<f64>, Error> {
        let mut least = f64::INFINITY;
        for (sample, at) in (0..self.samples)
            .flat_map(|sample| (0..self.outputs).map(move |at| (sample, at)))
            .filter(|_| !self.taps.is_empty())
        {
            let (plain, tapped) =
                (self.tensor(sample, &format!("output_{at}"))?, self.tensor(sample, &format!("tapped_output_{at}"))?);
            least = least.min(compare_output(&plain, &tapped).sqnr_db());
        }
        Ok((least < f64::INFINITY).then_some(least))
    }
}

/// A simulation's tensors under the baseline's names.
struct Renamed<'a>(&'a Simulation, Option<HashMap<String, String>>);

impl DumpSource for Renamed<'_> {
    fn count(&self) -> usize {
        self.0.samples
    }

    fn load(&self, sample: usize) -> Result<BTreeMap<String, DumpedTensor>, AnalysisError> {
        let named = |(at, tap): (usize, &Tap)| {
            let name = self.1.as_ref().map_or(Some(&tap.node), |names| names.get(&tap.node))?;
            Some((name.clone(), format!("tap_{at}"), tap.encoding.as_deref().cloned()))
        };
        let outputs = (0..self.0.outputs).map(|at| (format!("output_{at}"), format!("output_{at}"), None));
        let load = |(name, stem, encoding): (String, String, Option<Encoding>)| {
            let tensor = self.0.tensor(sample, &stem).map_err(passed_on)?;
            Ok((name, DumpedTensor { tensor, is_raw: false, encoding }))
        };
        self.0.taps.iter().enumerate().filter_map(named).chain(outputs).map(load).collect()
    }
}

/// Simulates the candidate if there is one, and else the baseline, and compares it with the baseline in float.
pub fn diff(
    job: &Job,
    baseline: &Artifact,
    candidate: Option<&Artifact>,
    target: Target,
    results: &mut Results,
) -> Result<(), Error> {
    let artifact = candidate.unwrap_or(baseline);
    let simulation = Simulation::run(artifact, target, job.inputs, true, job.progress)?;
    results.notes.extend(simulation.notes.iter().cloned());
    let rows = candidate.map(|_| results.report(job).comparisons.swap_remove(0).tensors);
    let names = rows.map(|rows| rows.into_iter().map(|row| (row.candidate_node, row.node)).collect());
    diff_dump(job, &target.to_string(), Some(target), &Renamed(&simulation, names), &HashMap::new(), results)
        .map_err(|error| failure(&artifact.path, error))
}
