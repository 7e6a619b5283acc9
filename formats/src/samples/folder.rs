//! Which of a folder's files are samples.

use std::path::{Path, PathBuf};

use driftscope_media::Medium;

use super::{extension, natural_order, stem};
use crate::error::Result;

const TENSORS: [&str; 7] = ["npy", "npz", "safetensors", "pt", "pth", "raw", "bin"];
/// Folders of classes are looked into to this depth, which also ends a loop of links.
const DEEPEST: usize = 3;
const NAMED_IN_NOTE: usize = 3;

fn is_hidden(path: &Path) -> bool {
    stem(path).starts_with('.') || stem(path) == "__MACOSX"
}

fn is_tensor(path: &Path) -> bool {
    !is_hidden(path) && TENSORS.contains(&extension(path).as_str())
}

fn is_media(path: &Path) -> bool {
    !is_hidden(path) && Medium::of(path).is_some()
}

fn files_under(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let mut entries = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    entries.sort_by(|a, b| natural_order(a, b));
    let mut files = Vec::new();
    for entry in entries {
        match entry.is_dir() {
            true if depth > 0 && !is_hidden(&entry) => files.extend(files_under(&entry, depth - 1)?),
            true => {}
            false => files.push(entry),
        }
    }
    Ok(files)
}

pub fn samples_in(folder: &Path, prefers_media: bool) -> Result<(Vec<PathBuf>, Option<String>)> {
    let own = files_under(folder, 0)?;
    let has_tensors = own.iter().any(|file| is_tensor(file));
    let all = if has_tensors && !prefers_media { own.clone() } else { files_under(folder, DEEPEST)? };
    let takes_media =
        all.iter().any(|file| is_media(file)) && (prefers_media || !all.iter().any(|file| is_tensor(file)));
    let all = if has_tensors && !takes_media { own } else { all };
    let (samples, others): (Vec<_>, Vec<_>) =
        all.into_iter().partition(|file| if takes_media { is_media(file) } else { is_tensor(file) });
    let names = others
        .iter()
        .take(NAMED_IN_NOTE)
        .map(|file| format!("`{}`", file.strip_prefix(folder).unwrap_or(file).display()));
    let names = names.collect::<Vec<_>>().join(", ");
    let more = if others.len() > NAMED_IN_NOTE {
        format!(" and {} more", others.len() - NAMED_IN_NOTE)
    } else {
        String::new()
    };
    let found = if others.is_empty() { "it has none".to_owned() } else { format!("it has only {names}{more}") };
    require!(
        !samples.is_empty(),
        "expected a folder of .npy, .npz or .safetensors files, one sample each, or of JPEG, PNG, WebP or WAV files, but {found}"
    );
    Ok((samples, (!others.is_empty()).then(|| format!("files that are no samples were passed over: {names}{more}"))))
}
