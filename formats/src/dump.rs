//! Tensors that another runtime produced: folders of `.npy` or `.raw` files, and ExecuTorch's ETDump.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use driftscope_graph::{DType, Encoding, Granularity, Tensor};

use crate::bytes::Bytes;
use crate::error::{FormatError, Result};
use crate::flatbuffer::Table;
use crate::output::{MANIFEST, Manifest};
use crate::pte::scalar_type;
use crate::samples::natural_order;
use crate::tensors::npy;

pub struct Dumped {
    /// A raw file is a vector of its bytes.
    pub tensor: Tensor,
    pub is_raw: bool,
    pub encoding: Option<Encoding>,
}

impl From<Tensor> for Dumped {
    fn from(tensor: Tensor) -> Self {
        Self { tensor, is_raw: false, encoding: None }
    }
}

enum Source {
    Folders(Vec<PathBuf>),
    /// The events, and the debug buffer that they point into.
    Events(Bytes, Bytes),
}

pub struct Dump {
    pub path: PathBuf,
    source: Source,
    samples: usize,
}

/// An ETDump may start with its length.
fn events(path: &Path) -> Option<Bytes> {
    let bytes = Bytes::open(path).ok()?;
    let start = [0, 4].into_iter().find(|start| bytes.get(start + 4..start + 8) == Some(b"ED00"))?;
    bytes.part(start, bytes.len() - start).ok()
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.retain(|path| !path.file_name().unwrap_or_default().to_string_lossy().starts_with('.'));
    paths.sort_by(|a, b| natural_order(a, b));
    Ok(paths)
}

fn folder_of(path: &Path) -> &Path {
    if path.is_dir() { path } else { path.parent().filter(|own| !own.as_os_str().is_empty()).unwrap_or(Path::new(".")) }
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

fn is_tensor(path: &Path) -> bool {
    has_extension(path, "npy") || has_extension(path, "raw")
}

/// The folder itself if it holds tensors, and else its subfolders that do, such as `Result_N`.
fn sample_folders(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let entries = entries(folder)?;
    let inner: Vec<&PathBuf> = entries.iter().filter(|entry| entry.is_dir() && depth > 0).collect();
    let has_results =
        inner.iter().any(|inner| inner.file_name().unwrap_or_default().to_string_lossy().starts_with("Result_"));
    match inner[..] {
        _ if !has_results && entries.iter().any(|entry| is_tensor(entry)) => Ok(vec![folder.to_owned()]),
        [only] => sample_folders(only, depth - 1),
        _ => Ok(inner
            .into_iter()
            .filter(|inner| sample_folders(inner, 0).is_ok_and(|found| !found.is_empty()))
            .cloned()
            .collect()),
    }
}

impl Dump {
    /// Whether a path is to be read as a dump, and not as a model.
    pub fn is_at(path: &Path) -> bool {
        path.is_dir() || events(path).is_some()
    }

    pub fn open(path: &Path) -> std::result::Result<Self, FormatError> {
        Self::find(path).map_err(|problem| problem.of(path))
    }

    fn find(path: &Path) -> Result<Self> {
        let files = entries(folder_of(path))?;
        let Some(events) = events(path)
            .or_else(|| files.iter().filter(|file| has_extension(file, "etdp")).find_map(|file| events(file)))
        else {
            let folders = sample_folders(path, 2)?;
            require!(
                !folders.is_empty(),
                "expected a dump: <node>.npy files, Result_N folders of .raw files, or an ETDump"
            );
            return Ok(Self { path: path.to_owned(), samples: folders.len(), source: Source::Folders(folders) });
        };
        let buffers: Vec<&PathBuf> = files.iter().filter(|file| has_extension(file, "bin")).collect();
        let usual = buffers.iter().find(|file| file.ends_with("debug_output.bin"));
        let Some(buffer) = usual.or(buffers.first().filter(|_| buffers.len() == 1)) else {
            refuse!("an ETDump needs its debug buffer beside it, as debug_output.bin")
        };
        let samples = Self::runs(&events)?.len();
        require!(samples > 0, "this ETDump has no tensors; run with intermediate outputs logged to a debug buffer");
        Ok(Self { path: path.to_owned(), source: Source::Events(events, Bytes::open(buffer)?), samples })
    }

    /// The debug events of each run that has any.
    fn runs(events: &Bytes) -> Result<Vec<Vec<Table<'_>>>> {
        fn of_run(run: Table<'_>) -> Result<Vec<Table<'_>>> {
            run.tables(3)?.into_iter().filter_map(|event| event.table(2).transpose()).collect()
        }
        Ok(Table::root(events)?
            .tables(1)?
            .into_iter()
            .map(of_run)
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .filter(|run| !run.is_empty())
            .collect())
    }

    pub fn samples(&self) -> usize {
        self.samples
    }

    /// Those that it is read from.
    pub fn files(&self) -> Vec<PathBuf> {
        let is_read = |file: &PathBuf| match self.source {
            Source::Folders(_) => is_tensor(file) || file.ends_with(MANIFEST),
            Source::Events(..) => has_extension(file, "etdp") || has_extension(file, "bin"),
        };
        let folders = match &self.source {
            Source::Folders(folders) => folders.clone(),
            Source::Events(..) => vec![folder_of(&self.path).to_owned()],
        };
        let files = folders.iter().flat_map(|folder| entries(folder).unwrap_or_default()).filter(is_read);
        files.chain([self.path.clone()]).collect()
    }

    /// A sample's tensors by name.
    pub fn load(&self, sample: usize) -> std::result::Result<BTreeMap<String, Dumped>, FormatError> {
        match &self.source {
            Source::Folders(folders) => read_folder(&folders[sample]),
            Source::Events(events, buffer) => Self::runs(events)
                .and_then(|runs| read_events(&runs[sample], buffer))
                .map_err(|problem| problem.of(&self.path)),
        }
    }
}

fn read_folder(folder: &Path) -> std::result::Result<BTreeMap<String, Dumped>, FormatError> {
    let mut tensors = BTreeMap::new();
    for file in entries(folder).map_err(|problem| problem.of(folder))?.iter().filter(|file| is_tensor(file)) {
        let (stem, is_raw) = (file.file_stem().unwrap_or_default().to_string_lossy(), has_extension(file, "raw"));
        // A file that a full disk or a crash has cut short is a finding about the run, so it stands as an empty one.
        let read = |bytes: Bytes| match is_raw {
            true => bytes.vector(DType::U8),
            false if npy::is_cut_short(&bytes) => Ok(Tensor::vector(Vec::<f32>::new())),
            false => npy::read(&bytes),
        };
        let tensor = Bytes::open(file).and_then(read).map_err(|problem| problem.of(file))?;
        // A float copy sorts before its native one, and is kept.
        tensors.entry(stem.strip_suffix("_native").filter(|_| is_raw).unwrap_or(&stem).to_owned()).or_insert(Dumped {
            tensor,
            is_raw,
            encoding: None,
        });
    }
    let path = folder.join(MANIFEST);
    let Some(manifest) = Bytes::open(&path).ok().and_then(|bytes| serde_json::from_slice::<Manifest>(&bytes).ok())
    else {
        return Ok(tensors);
    };
    if manifest.version != 1 {
        return Err(
            problem!("this is a dump of version {}, and this driftscope reads version 1", manifest.version).of(&path)
        );
    }
    for entry in manifest.tensors {
        let Some(mut dumped) = tensors.remove(entry.file.trim_end_matches(".npy")) else { continue };
        dumped.encoding = entry.encoding.filter(|stored| !stored.scales.is_empty()).map(|stored| Encoding {
            granularity: stored.block.map_or(Granularity::Tensor, Granularity::Blocks),
            scales: stored.scales,
            zero_points: stored.zero_points,
            ..Encoding::per_tensor(dumped.tensor.dtype(), (stored.min, stored.max), 1.0, 0)
        });
        tensors.insert(entry.node, dumped);
    }
    Ok(tensors)
}

/// Tensors are named as the `.pte`'s nodes are, unless a delegate named them.
fn read_events(events: &[Table], buffer: &Bytes) -> Result<BTreeMap<String, Dumped>> {
    let mut tensors = BTreeMap::new();
    for event in events {
        let Some(value) = event.table(2)? else { continue };
        let is_output = value.table(7)?.map_or(Ok(false), |flag| flag.flag(0))?;
        let name = match (event.text(4)?, is_output) {
            (_, true) => {
                format!("output_{}", tensors.keys().filter(|name: &&String| name.starts_with("output_")).count())
            }
            ("", _) => format!("{}:{}", event.scalar::<u64>(0)?, event.scalar_or(1, -1i32)?),
            (named, _) => named.to_owned(),
        };
        for tensor in value.table(1)?.into_iter().chain(value.table(2)?.map_or(Ok(Vec::new()), |list| list.tables(0))?)
        {
            let sizes = |field: usize| {
                tensor
                    .scalars::<i64>(field)?
                    .into_iter()
                    .map(|size| Ok(size.try_into()?))
                    .collect::<Result<Vec<usize>>>()
            };
            let (dtype, strides): (_, Vec<isize>) = (
                scalar_type(tensor.scalar::<i8>(0)?.into())?,
                sizes(2)?.into_iter().map(|stride| stride as isize).collect(),
            );
            // An empty tensor has no place in the buffer.
            let offset = usize::try_from(if sizes(1)?.contains(&0) { 0 } else { tensor.scalar::<i64>(3)? })
                .map_err(|_| problem!("the debug buffer was too small for `{name}`; run again with a larger one"))?;
            let length = driftscope_graph::element_count(&sizes(1)?)? * dtype.size();
            let elements =
                buffer.part(offset, length).map_err(|problem| problem.within("the debug buffer"))?.vector(dtype)?;
            let mut names =
                (0..).map(|position| if position == 0 { name.clone() } else { format!("{name}#{position}") });
            tensors.insert(
                names.find(|name| !tensors.contains_key(name)).unwrap_or_default(),
                elements.strided(&sizes(1)?, &strides, 0)?.into(),
            );
        }
    }
    Ok(tensors)
}
