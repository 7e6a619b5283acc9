//! `driftscope diff`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use driftscope_analysis::report::Report;
use driftscope_analysis::{
    AnalysisError, DumpSource, DumpedTensor, Job, Progress, Purpose, Repro, Results, SampleSource, Thresholds,
    diff_artifacts, diff_dump, dumped_names,
};
use driftscope_formats::{Artifact, Dump, Dumped, Samples};
use driftscope_targets::parse_versioned;

use crate::error::passed_on;
use crate::samples::Source;
use crate::setup::{Setup, failure, file_name, read_text};
use crate::{Error, simulator};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DiffOptions {
    pub baseline: PathBuf,
    /// A second artifact. Either of the two may be a dump.
    pub candidate: Option<PathBuf>,
    /// Each `BACKEND:SCHEME`. They apply to the candidate if there is one.
    pub targets: Vec<String>,
    pub setup: Setup,
    /// A TOML file of pairs that overrule the alignment.
    pub mapping: Option<PathBuf>,
    pub thresholds: Thresholds,
    /// Whether to run experiments that weigh the findings and try their fixes.
    pub diagnose: bool,
}

impl DiffOptions {
    pub fn new(baseline: impl Into<PathBuf>) -> Self {
        Self {
            baseline: baseline.into(),
            candidate: None,
            targets: Vec::new(),
            setup: Setup::default(),
            mapping: None,
            thresholds: Thresholds::default(),
            diagnose: true,
        }
    }
}

struct Dumps(Dump);

impl DumpSource for Dumps {
    fn count(&self) -> usize {
        self.0.samples()
    }

    fn load(&self, sample: usize) -> Result<BTreeMap<String, DumpedTensor>, AnalysisError> {
        let tensors = self.0.load(sample).map_err(passed_on)?.into_iter();
        Ok(tensors
            .map(|(name, Dumped { tensor, is_raw, encoding })| (name, DumpedTensor { tensor, is_raw, encoding }))
            .collect())
    }
}

impl Dumps {
    /// The inputs that the dump was made with, if it has them all as they are.
    fn inputs(&self, artifact: &Artifact) -> Option<Samples> {
        let of_sample = |sample: usize| {
            let (tensors, graph) = (self.load(sample).ok()?, &artifact.graph);
            let names = dumped_names(graph, &artifact.aliases, tensors.keys());
            let input = |input: &driftscope_graph::Input| {
                let (dumped, node) = (&tensors[names.get(&input.value)?], &graph[input.value]);
                let fits = dumped.tensor.dtype().is_float() == node.dtype.is_float()
                    && node.shape().is_none_or(|shape| shape == dumped.tensor.shape());
                (fits && !dumped.is_raw).then(|| dumped.tensor.cast(node.dtype))
            };
            graph.inputs.iter().map(input).collect()
        };
        (0..self.count()).map(of_sample).collect::<Option<_>>().map(Samples::of)
    }
}

/// By the baseline's node: the candidate's, or none.
fn read_mapping(path: &Path) -> Result<BTreeMap<String, Option<String>>, Error> {
    #[derive(serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Mapping {
        #[serde(default)]
        pairs: BTreeMap<String, String>,
        #[serde(default)]
        unpaired: Vec<String>,
    }
    let Mapping { pairs, unpaired } =
        parse_versioned(&read_text(path)?, "a mapping").map_err(|error| Error::in_file(path, error))?;
    Ok(pairs
        .into_iter()
        .map(|(own, other)| (own, Some(other)))
        .chain(unpaired.into_iter().map(|own| (own, None)))
        .collect())
}

/// Compares an artifact with each stage of each target, with a second artifact, or with a dump.
pub fn diff(options: &DiffOptions, progress: &dyn Progress) -> Result<Report, Error> {
    Ok(compare(options, Purpose::Diff, progress)?.0)
}

pub(crate) fn compare(
    options: &DiffOptions,
    purpose: Purpose,
    progress: &dyn Progress,
) -> Result<(Report, Vec<Repro>), Error> {
    let setup = &options.setup;
    let targets = setup.targets(&options.targets)?;
    // A dump has no graph to run, so the model is the baseline on whichever side it is given.
    let (path, other) = match options.candidate.as_deref() {
        Some(model) if Dump::is_at(&options.baseline) && !Dump::is_at(model) => (model, Some(&*options.baseline)),
        Some(_) if Dump::is_at(&options.baseline) => {
            return Err(Error::of("two dumps have no graph to align them by; compare each with the model"));
        }
        other => (&*options.baseline, other),
    };
    let dump = other
        .filter(|other| Dump::is_at(other))
        .map(|other| Dump::open(other).map(Dumps))
        .transpose()
        .map_err(Error::of)?;
    setup.spare(dump.iter().flat_map(|dump| dump.0.files()).chain(options.mapping.clone()))?;
    let artifact = setup.open(path)?;
    let candidate = other.filter(|_| dump.is_none()).map(|other| setup.open(other)).transpose()?;
    match (other, &dump, targets.is_empty()) {
        (None, _, true) => {
            return Err(Error::of(
                "there is nothing to compare with: give a second artifact, a dump, or a target such as --target tosa:8a8w",
            ));
        }
        (_, Some(_), false) => {
            return Err(Error::of(
                "a dump cannot run on a target; leave --target out, or compare the model with the target separately",
            ));
        }
        (_, Some(_), _) if setup.limit.is_some() => {
            return Err(Error::of("a dump goes with all the inputs that it was made with; leave --limit out"));
        }
        _ if options.thresholds.max_drop.is_some() && setup.labels.is_none() => {
            return Err(Error::of("--max-drop needs --labels"));
        }
        _ => {}
    }
    let mapping = options.mapping.as_deref().map(read_mapping).transpose()?.unwrap_or_default();
    let recipe = setup.recipe(candidate.as_ref().unwrap_or(&artifact), &targets)?;
    // Without --inputs the baseline's example serves, or else the dump's inputs or the candidate's example.
    let stored = match (setup.input_paths().is_empty(), &dump, &candidate) {
        (true, Some(dump), _) => dump.inputs(&artifact),
        (true, _, Some(candidate))
            if Samples::find(&[], &artifact).is_err()
                && candidate.graph.inputs.len() == artifact.graph.inputs.len() =>
        {
            Samples::find(&[], candidate).ok()
        }
        _ => None,
    };
    let (inputs, calibration) = (
        stored.map_or_else(
            || setup.inputs(&artifact, progress),
            |samples| setup.labelled(setup.source(samples, &artifact, progress)?),
        )?,
        setup.calibration(&artifact, progress)?,
    );
    let (simulated, targets): (Vec<_>, Vec<_>) = targets.into_iter().partition(|target| target.is_simulator());
    let job = Job {
        name: &file_name(path),
        graph: &artifact.graph,
        targets: &targets,
        recipe: &recipe,
        inputs: &inputs,
        calibration: calibration.as_ref().map(|samples| samples as &dyn SampleSource),
        thresholds: options.thresholds,
        output_kinds: setup.output_kinds(&artifact.graph)?,
        diagnose: options.diagnose,
        no_float: setup.no_float,
        transforms: setup.transforms,
        purpose,
        progress,
    };
    let mut aliases = artifact.aliases.clone();
    aliases.extend(mapping.iter().filter_map(|(own, other)| Some((other.clone()?, own.clone()))));
    let mut results = Results::default();
    let result = match (other.map(file_name), &dump, &candidate) {
        (Some(name), Some(dump), _) => diff_dump(&job, &name, None, dump, &aliases, &mut results),
        (Some(name), _, Some(candidate)) => diff_artifacts(&job, &name, &candidate.graph, &mapping, &mut results),
        _ => driftscope_analysis::diff(&job, &mut results),
    };
    result.map_err(|error| failure(other.unwrap_or(path), error))?;
    for target in simulated {
        simulator::diff(&job, &artifact, candidate.as_ref(), target, &mut results)?;
    }
    results.notes.extend(inputs.notes().into_iter().chain(calibration.iter().flat_map(Source::notes)));
    Ok((results.report(&job), results.repros))
}
