//! The files that a command is going to write, so that it reads none of them and writes none twice.

use std::collections::HashMap;
use std::io;
use std::path::{Component, Path, PathBuf};

use driftscope_graph::ErrorKind;

use crate::error::{FormatError, Problem};
use crate::output::unwritable;

/// What all links to a file and all spellings of its path have in common.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Identity {
    #[cfg(unix)]
    Inode(u64, u64),
    Path(PathBuf),
}

/// Without links, as far as it exists, and as it will be once its folders are made.
fn resolved(path: &Path) -> PathBuf {
    let mut resolved = PathBuf::new();
    for part in std::path::absolute(path).unwrap_or(path.to_owned()).components() {
        match part {
            Component::ParentDir => _ = resolved.pop(),
            _ => resolved.push(part),
        }
        resolved = resolved.canonicalize().unwrap_or(resolved);
    }
    resolved
}

impl Identity {
    fn of(path: &Path) -> Self {
        #[cfg(unix)]
        if let Ok(file) = path.metadata().or_else(|_| resolved(path).metadata()) {
            use std::os::unix::fs::MetadataExt;
            return Self::Inode(file.dev(), file.ino());
        }
        Self::Path(resolved(path))
    }
}

/// Fails unless a file can be made in this folder, once that is made.
pub fn check_folder(folder: &Path) -> Result<(), FormatError> {
    let whole = resolved(folder);
    let existing = whole.ancestors().find(|own| own.exists()).unwrap_or(&whole);
    tempfile::tempfile_in(existing).map(drop).map_err(|error| unwritable(folder, &error))
}

#[derive(Clone, Debug, Default)]
pub struct Reserved {
    /// Each as the user spelled it, and whether it continues the recipe, which it may then replace.
    files: HashMap<Identity, (PathBuf, bool)>,
}

impl Reserved {
    /// Fails if it is taken already, or cannot be written. Any number of results may go to a device or a pipe.
    pub fn add(&mut self, path: &Path) -> Result<(), FormatError> {
        self.insert(path, false)
    }

    /// The same for a recipe or its scales.
    pub fn add_recipe(&mut self, path: &Path) -> Result<(), FormatError> {
        self.insert(path, true)
    }

    fn insert(&mut self, path: &Path, is_recipe: bool) -> Result<(), FormatError> {
        let whole = resolved(path);
        let access = match path.metadata().or_else(|_| whole.metadata()) {
            Ok(file) if file.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            Ok(file) if !file.is_file() => return Ok(()),
            Ok(_) => std::fs::OpenOptions::new().write(true).open(&whole).map(drop),
            Err(_) if path.to_string_lossy().ends_with(std::path::is_separator) => {
                Err(io::ErrorKind::IsADirectory.into())
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(error),
        };
        access.map_err(|error| unwritable(path, &error))?;
        check_folder(whole.parent().unwrap_or(&whole))
            .map_err(|error| FormatError { path: path.to_owned(), ..error })?;
        match self.files.insert(Identity::of(path), (path.to_owned(), is_recipe)) {
            Some((other, _)) => {
                Err(refusal(path, format!("another result goes to {}; give each its own file", other.display())))
            }
            None => Ok(()),
        }
    }

    /// Fails if one of these files, which the command reads, would be written over.
    pub fn spare(&self, inputs: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<(), FormatError> {
        inputs.into_iter().try_for_each(|input| self.check(input.as_ref(), false))
    }

    /// The same for the recipe or its scales.
    pub fn spare_recipe(&self, input: &Path) -> Result<(), FormatError> {
        self.check(input, true)
    }

    fn check(&self, input: &Path, is_recipe: bool) -> Result<(), FormatError> {
        match (!self.files.is_empty()).then(|| self.files.get(&Identity::of(input))).flatten() {
            Some((output, continues)) if !(is_recipe && *continues) && input.exists() => {
                let problem =
                    format!("this would write over the input {}; give the result another name", input.display());
                Err(refusal(output, problem))
            }
            _ => Ok(()),
        }
    }
}

fn refusal(path: &Path, problem: String) -> FormatError {
    Problem(problem, ErrorKind::InvalidOptions).of(path)
}
