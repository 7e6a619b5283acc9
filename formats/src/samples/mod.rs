//! The samples that a user gives, read one at a time and fitted to a graph's inputs.

mod fit;
mod folder;
mod media;

use std::cmp::Ordering;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use driftscope_graph::{Graph, Tensor};
use driftscope_media::{Medium, Preprocess};
use xxhash_rust::xxh3::xxh3_64;

use crate::artifact::Artifact;
use crate::bytes::Bytes;
use crate::error::{FormatError, Result};
use crate::tensors;

pub struct Sample {
    /// In the graph's order.
    pub inputs: Vec<Tensor>,
    /// What was changed to make them fit.
    pub notes: Vec<String>,
}

#[derive(Clone)]
enum Source {
    Stored(Vec<Tensor>),
    /// Made of one line of a text file.
    Line(Arc<Path>, usize, Vec<Tensor>),
    /// Each with the input that it is for, if the user said.
    Files(Vec<(Option<String>, PathBuf)>),
}

#[derive(Clone, Default)]
pub struct Samples {
    sources: Vec<Source>,
    preprocess: Option<Arc<Preprocess>>,
    /// What the user should know of how they were found.
    pub notes: Vec<String>,
}

impl Samples {
    /// Each argument is a file, a folder of files, or `NAME=FILE`. With none, the artifact's own example is the sample.
    pub fn find(arguments: &[PathBuf], artifact: &Artifact) -> std::result::Result<Self, FormatError> {
        Self::preprocessed(arguments, None, artifact)
    }

    /// The same, where images and recordings may be among them.
    pub fn preprocessed(
        arguments: &[PathBuf],
        preprocess: Option<Arc<Preprocess>>,
        artifact: &Artifact,
    ) -> std::result::Result<Self, FormatError> {
        if arguments.is_empty() {
            let missing = |problem: crate::error::Problem| {
                problem!("{}; give {} with --inputs", problem.0, fit::signature(&artifact.graph)).of(&artifact.path)
            };
            return Ok(Self::of(vec![artifact.example.clone().map_err(missing)?]));
        }
        let (mut sources, mut notes, mut named) = (Vec::new(), Vec::new(), Vec::<(Option<String>, PathBuf)>::new());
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
                    let (files, note) = samples_in(argument, preprocess.is_some())?;
                    sources.extend(of_folder(files, &artifact.graph));
                    notes.extend(note);
                }
                _ if extension(argument) == "txt" => {
                    sources.extend(input_list(argument, &artifact.graph).map_err(|problem| problem.of(argument))?)
                }
                _ => sources.push(Source::Files(vec![(None, argument.clone())])),
            }
        }
        if !named.is_empty() {
            sources.push(Source::Files(named));
        }
        Ok(Self { sources, preprocess, notes })
    }

    /// At least one.
    pub fn count(&self) -> usize {
        self.sources.len()
    }

    /// A sample's first file, with the line if it is one of a text.
    pub fn path(&self, index: usize) -> Option<String> {
        match &self.sources[index] {
            Source::Stored(_) => None,
            Source::Line(path, line, _) => Some(format!("{}:{line}", path.display())),
            Source::Files(files) => Some(files[0].1.display().to_string()),
        }
    }

    /// As a `data:` URL, if the sample is an image.
    pub fn thumbnail(&self, index: usize) -> Option<String> {
        let Source::Files(files) = &self.sources[index] else { return None };
        let (_, path) = files.iter().find(|(_, path)| Medium::of(path) == Some(Medium::Image))?;
        driftscope_media::thumbnail(&Bytes::open(path).ok()?)
    }

    /// At most so many, in their order. A larger subset has all of a smaller one, and both depend only on the count.
    pub fn limited(mut self, most: usize) -> Self {
        let (count, ticket) = (self.count(), |index: usize| xxh3_64(&(index as u64).to_le_bytes()));
        if most < count {
            let last = *Vec::from_iter((0..count).map(ticket)).select_nth_unstable(most.saturating_sub(1)).1;
            let chosen = self.sources.into_iter().enumerate().filter(|(index, _)| ticket(*index) <= last);
            self.sources = chosen.map(|(_, source)| source).collect();
            self.notes.push(format!("--limit took {} of the {count} samples", self.count()));
        }
        self
    }

    /// What to call a sample: its file's stem.
    pub fn name(&self, index: usize) -> String {
        match &self.sources[index] {
            Source::Stored(_) => "example".to_owned(),
            Source::Line(path, line, _) => format!("{}-{line}", stem(path)),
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
            Source::Stored(inputs) | Source::Line(.., inputs) => {
                return Ok(Sample { inputs: inputs.clone(), notes: Vec::new() });
            }
            Source::Files(files) => files,
        };
        let (mut given, mut notes) = (Vec::new(), Vec::new());
        let is_input = |name: &String| graph.inputs.iter().any(|input| input.name == *name);
        // A `.tflite` names an input both in its signature and as a tensor.
        let meant = |name: String| {
            artifact.aliases.get(&name).filter(|own| is_input(own) && !is_input(&name)).cloned().unwrap_or(name)
        };
        for (name, path) in files {
            let tensors = match Medium::of(path) {
                Some(_) if files.len() > 1 => {
                    Err(problem!("an image or a recording is a whole sample; give it without other files"))
                }
                Some(medium) => Bytes::open(path)
                    .and_then(|file| media::inputs(&file, medium, self.preprocess.as_deref(), artifact, &mut notes)),
                None => read_file(name.as_deref(), path, graph),
            };
            let tensors = tensors.map_err(|problem| problem.of(path))?;
            given.extend(tensors.into_iter().map(|(name, tensor)| fit::Given { name: name.map(meant), tensor, path }));
        }
        let mut sample = fit::fit(graph, &given, &files[0].1)?;
        sample.notes.extend(notes);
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
        self.notes.extend(other.notes);
        Self { preprocess: self.preprocess.or(other.preprocess), ..self }
    }

    /// Samples that are in memory already.
    pub fn of(samples: Vec<Vec<Tensor>>) -> Self {
        Self { sources: samples.into_iter().map(Source::Stored).collect(), ..Self::default() }
    }

    /// The same, each with the number of its line in a text file.
    pub fn of_lines(path: &Path, lines: Vec<(usize, Vec<Tensor>)>) -> Self {
        let path = Arc::<Path>::from(path);
        let sources = lines.into_iter().map(|(line, inputs)| Source::Line(path.clone(), line, inputs));
        Self { sources: sources.collect(), ..Self::default() }
    }
}

/// A folder's samples in order, and a note of its other files. Tensors come before media, unless `prefers_media`.
pub fn samples_in(
    path: &Path,
    prefers_media: bool,
) -> std::result::Result<(Vec<PathBuf>, Option<String>), FormatError> {
    folder::samples_in(path, prefers_media).map_err(|problem| problem.of(path))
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

fn of_folder(files: Vec<PathBuf>, graph: &Graph) -> Vec<Source> {
    let one_file_an_input =
        graph.inputs.len() > 1 && files.iter().all(|file| graph.inputs.iter().any(|input| input.name == stem(file)));
    match one_file_an_input {
        true => vec![Source::Files(files.into_iter().map(|file| (Some(stem(&file)), file)).collect())],
        false => files.into_iter().map(|file| Source::Files(vec![(None, file)])).collect(),
    }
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
