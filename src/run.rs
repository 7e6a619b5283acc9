//! `driftscope run`

use std::path::PathBuf;

use driftscope_analysis::{Progress, SampleSource, calibrated, figure, samples_at_once};
use driftscope_formats::{RunWriter, check_folder};
use driftscope_graph::{Graph, Tensor, ValueId};
use driftscope_reference::{Program, Run};
use driftscope_targets::{Flow, Lowered, as_written, kernel_fault};
use rayon::prelude::*;

use crate::Error;
use crate::setup::{Setup, failure};
use crate::simulator::Simulation;

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunOptions {
    pub artifact: PathBuf,
    /// `BACKEND:SCHEME`. Without one, the artifact runs as it is written.
    pub target: Option<String>,
    pub setup: Setup,
    pub out: PathBuf,
    /// Whether to write every intermediate tensor too.
    pub all: bool,
}

impl RunOptions {
    pub fn new(artifact: impl Into<PathBuf>, out: impl Into<PathBuf>) -> Self {
        Self { artifact: artifact.into(), target: None, setup: Setup::default(), out: out.into(), all: false }
    }
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct RunSummary {
    /// The files of the outputs, sample by sample.
    pub outputs: Vec<PathBuf>,
    pub warnings: Vec<String>,
}

/// Runs an artifact, and writes its outputs as `output_N.npy`. Each of several samples gets a folder of its own.
pub fn run(options: &RunOptions, progress: &dyn Progress) -> Result<RunSummary, Error> {
    let RunOptions { artifact: path, setup, .. } = options;
    let target = setup.targets(options.target.as_slice())?.pop();
    check_folder(&options.out).map_err(Error::of)?;
    let artifact = setup.open(path)?;
    let (recipe, inputs, calibration) = (
        setup.recipe(&artifact, target.as_slice())?,
        setup.inputs(&artifact, progress)?,
        setup.calibration(&artifact, progress)?,
    );
    let mut summary = RunSummary { warnings: inputs.notes(), ..RunSummary::default() };
    summary.warnings.extend(artifact.graph.note_of_noise().into_iter().chain(kernel_fault(&artifact.graph)));
    let names: Vec<String> = (0..inputs.count()).map(|index| inputs.samples.name(index)).collect();
    let writer = |index: usize| {
        RunWriter::new(&match (names.len(), names[..index].contains(&names[index])) {
            (1, _) => options.out.clone(),
            (_, false) => options.out.join(&names[index]),
            (_, true) => options.out.join(format!("{}~{index}", names[index])),
        })
    };
    let spare_inputs = |graph: &Graph| {
        let nodes = Vec::from_iter(intermediates(graph, options.all).into_iter().map(|value| graph[value].label()));
        let replaced = (0..inputs.count()).flat_map(|index| writer(index).replaced_files(graph.outputs.len(), &nodes));
        let samples = [&inputs].into_iter().chain(&calibration).flat_map(|source| source.samples.files());
        setup.writing(replaced)?.spare(samples.chain(&artifact.files).chain(&setup.recipe).chain(&setup.encodings))
    };
    if let Some(target) = target.filter(|target| target.is_simulator()) {
        spare_inputs(&artifact.graph)?;
        let simulation = Simulation::run(&artifact, target, &inputs, options.all, progress)?;
        for index in 0..inputs.count() {
            summary.outputs.extend(simulation.write(index, writer(index))?);
        }
        summary.warnings.extend(simulation.notes);
        return Ok(summary);
    }
    let graph = match target {
        None if setup.recipe.is_some() || setup.encodings.is_some() => {
            return Err(Error::of("a recipe needs a target to apply to, and so do encodings: give one with --target"));
        }
        None => as_written(&artifact.graph),
        Some(target) => {
            let flow = calibrated(&artifact.graph, target, &recipe, calibration.as_ref().unwrap_or(&inputs), progress)
                .map_err(|error| failure(path, error))?;
            let lowered = flow.lower().map_err(|error| failure(path, error))?;
            if let Some(refusal) = lowered.refused.iter().find(|refusal| refusal.is_fatal()) {
                return Err(Error::in_file(
                    path,
                    format!("node `{}`: {}. {}", refusal.nodes[0].name, refusal.reason(), refusal.rule.remedy),
                )
                .with_kind(crate::ErrorKind::Unsupported));
            }
            let graph = lowered.graph();
            summary.warnings.extend(recipe.note());
            summary.warnings.extend(warnings(&flow, &lowered, &graph, calibration.is_some()));
            graph
        }
    };
    let program = Program::new(if options.all { graph } else { graph.with_fewer_permutes() });
    spare_inputs(program.graph())?;
    progress.start("running", Some(inputs.count()));
    let one = |index: usize| {
        let sample = inputs.load(index).map_err(Error::of)?;
        run_sample(options, &artifact.graph, &program, &sample, writer(index))
    };
    let together = match inputs.count() {
        1 => 1,
        _ => samples_at_once(program.graph(), &inputs.load(0).map_err(Error::of)?),
    };
    for batch in Vec::from_iter(0..inputs.count()).chunks(together) {
        for outputs in batch.par_iter().map(|&index| one(index)).collect::<Vec<_>>() {
            summary.outputs.extend(outputs?);
            progress.advance();
        }
    }
    let overflows = program.overflows().into_iter();
    summary.warnings.extend(overflows.map(|(value, overflow)| {
        format!(
            "{} values of node `{}` do not fit {} bits.",
            overflow.count,
            program.graph()[value].label(),
            overflow.bits
        )
    }));
    Ok(summary)
}

fn warnings(flow: &Flow, lowered: &Lowered, graph: &Graph, has_calibration: bool) -> Vec<String> {
    let mut warnings = Vec::from_iter(
        (flow.needs_calibration() && !has_calibration)
            .then(|| "The inputs also calibrate; --calibrate gives other samples.".to_owned()),
    );
    for trail in &lowered.nonfinite {
        let path: Vec<&str> = trail.path.iter().map(|origin| origin.name.as_str()).collect();
        warnings.push(format!(
            "Calibration left out {} born at `{}` ({}).",
            figure(trail.value),
            path[0],
            path.join(" > ")
        ));
    }
    warnings.extend(lowered.note());
    warnings.extend(
        lowered
            .refused
            .iter()
            .map(|refusal| format!("Node `{}` would be left on the CPU: {}.", refusal.nodes[0].name, refusal.reason())),
    );
    if let [first, rest @ ..] = &lowered.left_in_float(graph)[..] {
        warnings.push(format!(
            "Node `{}` ({}) and {} more stay in float; `diff` lists them.",
            first.name,
            first.op,
            rest.len()
        ));
    }
    warnings
}

/// The values that are written besides the outputs.
fn intermediates(graph: &Graph, all: bool) -> Vec<ValueId> {
    let nodes = graph.nodes().zip(graph.fixed_values());
    nodes.filter(|((_, node), is_fixed)| all && node.name.is_some() && !is_fixed).map(|((value, _), _)| value).collect()
}

fn run_sample(
    options: &RunOptions,
    declared: &Graph,
    program: &Program,
    inputs: &[Tensor],
    mut writer: RunWriter,
) -> Result<Vec<PathBuf>, Error> {
    let (graph, mut run) = (program.graph(), Run::new(program, inputs));
    let watched = intermediates(graph, options.all);
    for &value in watched.iter() {
        run.watch(value);
    }
    for value in watched {
        let tensor = run.take(value).map_err(|error| failure(&options.artifact, error))?;
        writer.intermediate(graph[value].label(), &tensor, graph[value].encoding.as_deref()).map_err(Error::of)?;
    }
    let outputs = run.outputs().map_err(|error| failure(&options.artifact, error))?;
    let typed = outputs.iter().zip(&declared.outputs).map(|(tensor, output)| tensor.cast(declared[output.value].dtype));
    let files = typed
        .enumerate()
        .map(|(index, tensor)| writer.output(index, &tensor))
        .collect::<Result<_, _>>()
        .map_err(Error::of)?;
    writer.finish().map_err(Error::of)?;
    Ok(files)
}
