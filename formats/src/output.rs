//! Writes results so that an interruption never leaves half a file.

use std::collections::HashSet;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use driftscope_graph::{Encoding, ErrorKind, Granularity, Tensor};
use serde::{Deserialize, Serialize};

use crate::error::{FormatError, Problem};
use crate::tensors::npy;

pub(crate) fn unwritable(path: &Path, error: &io::Error) -> FormatError {
    Problem(format!("cannot write it: {error}"), ErrorKind::Io).of(path)
}

/// Writes to a temporary file beside `path`, then renames it. A file that it replaces keeps its mode. A device or a pipe is written directly.
pub fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), FormatError> {
    let attempt = || {
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return write(&mut std::fs::OpenOptions::new().write(true).open(path)?);
        }
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        std::fs::create_dir_all(folder)?;
        let temporary =
            tempfile::Builder::new().prefix(".driftscope").make_in(folder, |name| std::fs::File::create_new(name))?;
        if let Ok(replaced) = path.metadata() {
            temporary.as_file().set_permissions(replaced.permissions())?;
        }
        let mut out = BufWriter::new(temporary.as_file());
        write(&mut out)?;
        out.flush()?;
        drop(out);
        temporary.persist(&path).map(drop).map_err(|error| error.error)
    };
    attempt().map_err(|error| unwritable(path, &error))
}

pub fn write_npy(path: &Path, tensor: &Tensor) -> Result<(), FormatError> {
    write_atomically(path, |out| npy::write(tensor, out))
}

/// The index of a dump folder.
pub const MANIFEST: &str = "manifest.json";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    pub tensors: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub node: String,
    pub file: String,
    /// The type in the graph. NumPy has no bfloat16, so its files hold float32.
    pub dtype: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encoding: Option<EntryEncoding>,
}

#[derive(Serialize, Deserialize)]
pub struct EntryEncoding {
    pub min: i32,
    pub max: i32,
    pub scales: Vec<f64>,
    pub zero_points: Vec<i32>,
    /// The shape of the block that shares a scale, unless the whole tensor does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub block: Option<Vec<usize>>,
}

/// Writes the tensors of one run to a folder.
pub struct RunWriter {
    folder: PathBuf,
    entries: Vec<Entry>,
    /// In lower case, for file systems that ignore it.
    taken: HashSet<String>,
}

/// A safe file name for the intermediate at `position`, which is not among those `taken`.
fn file_for(node: &str, position: usize, taken: &mut HashSet<String>) -> String {
    let safe = |letter: char| if letter.is_ascii_alphanumeric() || "_-.".contains(letter) { letter } else { '_' };
    let stem: String = node.trim_start_matches('.').chars().take(200).map(safe).collect();
    let is_output = stem.to_lowercase().strip_prefix("output_").is_some_and(|rest| rest.parse::<usize>().is_ok());
    match is_output || stem.is_empty() || !taken.insert(stem.to_lowercase()) {
        true => format!("{stem}~{position}.npy"),
        false => format!("{stem}.npy"),
    }
}

impl RunWriter {
    /// The files that so many outputs and these intermediates would replace.
    pub fn replaced_files(&self, outputs: usize, intermediates: &[&str]) -> Vec<PathBuf> {
        let mut taken = HashSet::new();
        let named = intermediates.iter().enumerate().map(|(position, node)| file_for(node, position, &mut taken));
        let manifest = (!intermediates.is_empty()).then(|| MANIFEST.to_owned());
        let files = (0..outputs).map(|index| format!("output_{index}.npy")).chain(named).chain(manifest);
        files.map(|file| self.folder.join(file)).filter(|file| file.exists()).collect()
    }

    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), entries: Vec::new(), taken: HashSet::new() }
    }

    pub fn output(&self, index: usize, tensor: &Tensor) -> Result<PathBuf, FormatError> {
        let path = self.folder.join(format!("output_{index}.npy"));
        write_npy(&path, tensor)?;
        Ok(path)
    }

    /// Writes a node's value, under its name as far as that is a safe file name.
    pub fn intermediate(
        &mut self,
        node: &str,
        tensor: &Tensor,
        encoding: Option<&Encoding>,
    ) -> Result<(), FormatError> {
        let file = file_for(node, self.entries.len(), &mut self.taken);
        write_npy(&self.folder.join(&file), tensor)?;
        let encoding = encoding.map(|encoding| EntryEncoding {
            min: encoding.min,
            max: encoding.max,
            scales: encoding.scales.clone(),
            zero_points: encoding.zero_points.clone(),
            block: encoding.granularity.block(tensor.shape()).filter(|_| encoding.granularity != Granularity::Tensor),
        });
        self.entries.push(Entry { node: node.to_owned(), file, dtype: tensor.dtype().to_string(), encoding });
        Ok(())
    }

    /// Writes the index of the intermediates, if there are any, and says how many.
    pub fn finish(self) -> Result<usize, FormatError> {
        let manifest = Manifest { version: 1, tensors: self.entries };
        if !manifest.tensors.is_empty() {
            write_atomically(&self.folder.join(MANIFEST), |out| Ok(serde_json::to_writer_pretty(out, &manifest)?))?;
        }
        Ok(manifest.tensors.len())
    }
}
