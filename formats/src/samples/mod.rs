//! The samples that a user gives, read one at a time and fitted to a graph's inputs.

mod fit;

use std::cmp::Ordering;
use std::path::{Path, PathBuf};

use driftscope_graph::{Graph, Tensor};

use crate::artifact::Artifact;
use crate::bytes::Bytes;
use crate::error::{FormatError, Result};
use crate::tensors;

const EXTENSIONS: [&str; 7] = ["npy", "npz", "safetensors", "pt", "pth", "raw", "bin"];

pub struct Sample {
    /// In the graph's order.
    pub inputs: Vec<Tensor>,
    /// What was changed to make them fit.
    pub notes: Vec<String>,
}

#[derive(Clone)]
enum Source {
    Stored(Vec<Tensor>),
    /// Each with the input that it is for, if the user said.
    Files(Vec<(Option<String>, PathBuf)>),
}

#[derive(Clone)]
pub struct Samples {
    sources: Vec<Source>,
}

impl Samples {
    /// Each argument is a file, a folder of files, or `NAME=FILE`. With none, the artifact's own example is the sample.
    pub fn find(arguments: &[PathBuf], artifact: &Artifact) -> std::result::Result<Self, FormatError> {
        if arguments.is_empty() {
            let missing = |problem: crate::error::Problem| {
                problem!("{}; give {} with --inputs", problem.0, fit::signature(&artifact.graph)).of(&artifact.path)
            };
            return Ok(Self { sources: vec![Source::Stored(artifact.example.clone().map_err(missing)?)] });
        }
        let (mut sources, mut named) = (Vec::new(), Vec::<(Option<String>, PathBuf)>::new());
        for argument in arguments {
            match argument.to_str().and_then(|text| text.split_once('=')) {
                Some((name, file)) if !argument.exists() => {
                    // A name that comes again starts the next sample.
                    if named.iter().any(|(earlier, _)| earlier.as_deref() == Some(name)) {
                        sources.push(Source::Files(std::mem::take(&mut named)));
                    }
                    named.push((Some(name.to_owned()), file.into()));
                }
                _ if argument.is_dir() => {
                    sources.extend(folder(argument, &artifact.graph).map_err(|problem| problem.of(argument))?)
                }
                _ if extension(argument) == "txt" => {
                    sources.extend(input_list(argument, &artifact.graph).map_err(|problem| problem.of(argument))?)
                }
                _ => sources.push(Source::Files(vec![(None, argument.clone())])),
            }
        }
        sources.extend((!named.is_empty()).then_some(Source::Files(named)));
        Ok(Self { sources })
    }

    /// At least one.
    pub fn count(&self) -> usize {
        self.sources.len()
    }

    pub fn is_from_file(&self, index: usize) -> bool {
        matches!(self.sources[index], Source::Files(_))
    }

    /// What to call a sample: its file's stem.
    pub fn name(&self, index: usize) -> String {
        match &self.sources[index] {
            Source::Stored(_) => "example".to_owned(),
            Source::Files(files) => stem(&files[0].1),
        }
    }

    /// The files of the samples, but not the lists that name them.
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let each =
            self.sources.iter().filter_map(|own| if let Source::Files(files) = own { Some(files) } else { None });
        each.flatten().map(|(_, path)| path)
    }

    pub fn load(&self, index: usize, artifact: &Artifact) -> std::result::Result<Sample, FormatError> {
        let graph = &artifact.graph;
        let files = match &self.sources[index] {
            Source::Stored(inputs) => return Ok(Sample { inputs: inputs.clone(), notes: Vec::new() }),
            Source::Files(files) => files,
        };
        let mut given = Vec::new();
        for (name, path) in files {
            let tensors = read_file(name.as_deref(), path, graph).map_err(|problem| problem.of(path))?;
            given.extend(tensors.into_iter().map(|(name, tensor)| fit::Given { name, tensor, path }));
        }
        let sample = fit::fit(graph, &given, &files[0].1)?;
        match artifact.pinned.iter().find(|&(&at, pinned)| {
            (sample.inputs[at].shape(), sample.inputs[at].bytes()) != (pinned.shape(), pinned.bytes())
        }) {
            Some((&at, _)) => Err(problem!(
                "input `{}` decides what an operator does, so it must be the same in every sample",
                graph.inputs[at].name
            )
            .of(&files[0].1)),
            None => Ok(sample),
        }
    }

    pub fn followed_by(mut self, other: Self) -> Self {
        self.sources.extend(other.sources);
        self
    }

    /// Samples that are in memory already.
    pub fn of(samples: Vec<Vec<Tensor>>) -> Self {
        Self { sources: samples.into_iter().map(Source::Stored).collect() }
    }
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn extension(path: &Path) -> String {
    path.extension().unwrap_or_default().to_string_lossy().to_lowercase()
}

fn read_file(name: Option<&str>, path: &Path, graph: &Graph) -> Result<tensors::Named> {
    let bytes = Bytes::open(path)?;
    let mut tensors = match tensors::read(&bytes, &|key| graph.inputs.iter().any(|input| input.name == key)) {
        Err(_) if ["raw", "bin"].contains(&extension(path).as_str()) => vec![(None, fit::raw(&bytes, name, graph)?)],
        other => other?,
    };
    if let Some(name) = name {
        if tensors.len() > 1 {
            tensors.retain(|(key, _)| key.as_deref() == Some(name));
        }
        require!(tensors.len() == 1, "expected one tensor, for input `{name}`");
        tensors[0].0 = Some(name.to_owned());
    }
    Ok(tensors)
}

/// Orders `2.npy` before `10.npy`.
pub(crate) fn natural_order(a: &Path, b: &Path) -> Ordering {
    let key = |path: &Path| {
        let stem = stem(path);
        let prefix = stem.trim_end_matches(|letter: char| letter.is_ascii_digit());
        (prefix.to_owned(), stem[prefix.len()..].parse::<u128>().ok())
    };
    key(a).cmp(&key(b)).then_with(|| a.cmp(b))
}

fn folder(path: &Path, graph: &Graph) -> Result<Vec<Source>> {
    let mut files = Vec::new();
    for entry in path.read_dir()? {
        let file = entry?.path();
        if file.is_file() && !stem(&file).starts_with('.') && EXTENSIONS.contains(&extension(&file).as_str()) {
            files.push(file);
        }
    }
    require!(
        !files.is_empty(),
        "expected a folder of .npy, .npz or .safetensors files, one sample each, but it has none"
    );
    files.sort_by(|a, b| natural_order(a, b));
    let one_file_an_input =
        graph.inputs.len() > 1 && files.iter().all(|file| graph.inputs.iter().any(|input| input.name == stem(file)));
    Ok(match one_file_an_input {
        true => vec![Source::Files(files.into_iter().map(|file| (Some(stem(&file)), file)).collect())],
        false => files.into_iter().map(|file| Source::Files(vec![(None, file)])).collect(),
    })
}

/// `qnn-net-run`'s input list: a line for each sample, with its files in order or as `name:=path`.
fn input_list(path: &Path, graph: &Graph) -> Result<Vec<Source>> {
    let text = String::from_utf8(Bytes::open(path)?.to_vec())
        .map_err(|_| problem!("expected an input list saved as UTF-8"))?;
    let file = |(position, entry): (usize, &str)| {
        let (name, file) = entry
            .split_once(":=")
            .map_or((graph.inputs.get(position).map(|input| &*input.name), entry), |(name, file)| (Some(name), file));
        // Lists are often written for a folder on the device, so the file beside the list serves too.
        let folder = path.parent().unwrap_or(path);
        let places = [folder.join(file), file.into(), folder.join(Path::new(file).file_name().unwrap_or_default())];
        (name.map(str::to_owned), places.iter().find(|place| place.is_file()).unwrap_or(&places[0]).clone())
    };
    let lines = text
        .trim_start_matches('\u{feff}')
        .split(['\n', '\r'])
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with(['#', '%']));
    let sample = |line: &str| {
        let files: Vec<_> = line.split_whitespace().enumerate().map(file).collect();
        require!(
            files.iter().all(|(name, _)| name.is_some()),
            "the line `{line}` has more files than the model has inputs; give each sample a line, and its files names without spaces"
        );
        Ok(Source::Files(files))
    };
    let sources = lines.map(sample).collect::<Result<Vec<_>>>()?;
    require!(!sources.is_empty(), "this input list names no file");
    Ok(sources)
}
