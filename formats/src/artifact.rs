//! Opens an artifact, knowing its format by its content.

use std::path::{Path, PathBuf};

use driftscope_graph::{Graph, Tensor};

use crate::archive::{Archive, is_zip};
use crate::bytes::Bytes;
use crate::error::{FormatError, Result};
use crate::pt2;

pub struct Artifact {
    pub path: PathBuf,
    pub graph: Graph,
    /// The inputs stored with the graph, in its order, or why there are none.
    pub(crate) example: Result<Vec<Tensor>>,
}

impl Artifact {
    pub fn open(path: &Path) -> std::result::Result<Self, FormatError> {
        Self::read(path).map_err(|problem| problem.of(path))
    }

    fn read(path: &Path) -> Result<Self> {
        let bytes = Bytes::open(path)?;
        require!(is_zip(&bytes), "expected a .pt2 file from torch.export.save, but {}", describe(&bytes));
        let (graph, example) = pt2::read(&Archive::new(bytes)?)?;
        Ok(Self { path: path.to_owned(), graph, example })
    }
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
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => "this is a LiteRT (TFLite) model",
        [0x89, b'P', b'N', b'G', ..] | [0xFF, 0xD8, 0xFF, ..] => {
            "this is an image; save it, preprocessed, with numpy.save"
        }
        _ => "its content is of no known format",
    }
}
