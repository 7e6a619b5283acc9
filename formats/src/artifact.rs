//! Opens an artifact, knowing its format by its content.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use driftscope_graph::{Graph, Tensor, did_you_mean};

use crate::archive::{Archive, is_zip};
use crate::bytes::Bytes;
use crate::contents::{Contents, Imported};
use crate::error::{FormatError, Result};
use crate::fold::Folder;
use crate::pt2::etrecord;
use crate::{litert, onnx, pt2, pte, stored, tosa};

/// How to read an artifact.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// The graph stops before the first node with one of these names, and gives what that reads.
    pub until: Vec<String>,
    /// Of a `.pte`, or a signature of a `.tflite`. Needed where there are several and none is called `forward`.
    pub method: Option<String>,
    /// Gives the instructions their names, modules and source lines.
    pub etrecord: Option<PathBuf>,
}

pub struct Artifact {
    pub path: PathBuf,
    /// All that it is read from, such as its external weights.
    pub files: Vec<PathBuf>,
    pub graph: Graph,
    /// Other names that a dump may use for a node's value, each with the node's.
    pub aliases: HashMap<String, String>,
    /// The inputs stored with the graph, in its order, or why there are none.
    pub(crate) example: Result<Vec<Tensor>>,
    /// Inputs whose values were built into the graph, by position.
    pub(crate) pinned: BTreeMap<usize, Tensor>,
    /// If set, the graph has only its inputs until [`Self::specialised`] is called.
    pub wants_sample: bool,
    reading: Reading,
}

type Outcome<T> = std::result::Result<T, FormatError>;

fn read(path: &Path, reading: &Reading, folder: &mut Folder, contents: &mut Contents) -> Result<Imported> {
    let bytes = Bytes::open(path)?;
    match bytes.get(4..8).unwrap_or_default() {
        _ if is_zip(&bytes) => {
            let archive = Archive::new(bytes)?;
            if archive.has(etrecord::MARK) {
                etrecord::read(&archive, reading, contents)
            } else {
                pt2::read(&archive, &reading.until, contents)
            }
        }
        b"TOSA" => tosa::read(&bytes, folder, contents),
        b"TFL3" => litert::read(&bytes, reading, folder, contents),
        b"ET12" => pte::read(&bytes, path, reading, contents),
        _ if stored::may_be(&bytes) => stored::read(&bytes, path, contents),
        _ if onnx::may_be(&bytes) => onnx::read(&bytes, path, &reading.until, folder, contents),
        _ => refuse!("expected a .pt2, ONNX, .pte, .tflite, ETRecord or .tosa file, but {}", describe(&bytes)),
    }
}

fn cut_short(mut own: Imported, until: &[String]) -> Result<Imported> {
    let Some(name) = until.first().filter(|_| !own.is_cut) else { return Ok(own) };
    let Some(graph) = crate::until::cut(&own.graph, until).filter(|graph| !graph.outputs.is_empty()) else {
        let names = own.graph.nodes().map(|(_, node)| node.origin.name.as_str());
        refuse!(
            "it has no node `{name}` that reads a computed tensor{}; give --until for each model",
            did_you_mean(name, names)
        );
    };
    own.graph = graph;
    Ok(own)
}

impl Artifact {
    pub fn open(path: &Path, reading: &Reading) -> Outcome<Self> {
        Self::examine(path, reading).1
    }

    /// What the file holds, as far as it could be read, and the artifact or why it cannot be run.
    pub fn examine(path: &Path, reading: &Reading) -> (Contents, Outcome<Self>) {
        Self::read_with(path, reading, None)
    }

    /// Reads the artifact again, with the sample's values for inputs that decide what an operator is, such as axes.
    pub fn specialised(&self, sample: &[Tensor]) -> Outcome<Self> {
        Self::read_with(&self.path, &self.reading, Some(sample)).1
    }

    fn read_with(path: &Path, reading: &Reading, sample: Option<&[Tensor]>) -> (Contents, Outcome<Self>) {
        let (mut contents, mut folder) = (Contents::default(), Folder::new(sample));
        let artifact = read(path, reading, &mut folder, &mut contents)
            .and_then(|own| cut_short(own, &reading.until))
            .map(|Imported { graph, example, aliases, beside, .. }| Self {
                path: path.to_owned(),
                files: [path.to_owned()].into_iter().chain(beside).chain(reading.etrecord.clone()).collect(),
                graph,
                aliases,
                example,
                pinned: folder.pinned,
                wants_sample: folder.wants_sample,
                reading: reading.clone(),
            });
        (contents, artifact.map_err(|problem| problem.of(path)))
    }
}

/// The methods of a `.pte` or the signatures of a `.tflite`, and none for any other file.
pub fn methods(path: &Path) -> Vec<String> {
    let names = Bytes::open(path).and_then(|bytes| match bytes.get(4..8) {
        Some(b"ET12") => pte::method_names(&bytes),
        Some(b"TFL3") => litert::signature_names(&bytes),
        _ => Ok(Vec::new()),
    });
    names.unwrap_or_default()
}

/// What a file of no known format seems to be.
pub(crate) fn describe(bytes: &[u8]) -> &'static str {
    match bytes {
        [] => "the file is empty",
        _ if bytes.starts_with(b"version https://git-lfs") => "this is a Git LFS pointer; run `git lfs pull`",
        _ if bytes.starts_with(b"\x93NUMPY") => "this is a NumPy array",
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => "this is a safetensors file, which holds tensors and no graph",
        [0x80, 2..=5, ..] => "this is a Python pickle",
        [b'G', b'G', b'U', b'F', ..] => "this is a GGUF file",
        [_, _, _, _, b'F', b'T', b'0', b'1', ..] => "this is a .ptd file of weights; give the .pte beside it",
        [0x89, b'P', b'N', b'G', ..] | [0xFF, 0xD8, 0xFF, ..] => {
            "this is an image; to use it as a sample, let its name end in .jpg or .png"
        }
        _ => "its content is of no known format",
    }
}
