//! Zip archives, whose stored entries are used in place.

use std::io::{Cursor, Read};

use zip::read::{ArchiveOffset, Config};
use zip::{CompressionMethod, ZipArchive};

use crate::bytes::Bytes;
use crate::error::Result;

/// An archive may expand to this many bytes, or to this many times its size. Weights hardly compress.
const MAX_INFLATED: u128 = if cfg!(fuzzing) { 1 << 20 } else { 256 << 20 };
const MAX_RATIO: u128 = 50;

pub struct Archive {
    bytes: Bytes,
    zip: ZipArchive<Cursor<Bytes>>,
    pub names: Vec<String>,
}

pub fn is_zip(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04")
}

impl Archive {
    pub fn new(bytes: Bytes) -> Result<Self> {
        let damaged = |error| problem!("this zip archive is truncated or damaged ({error}); copy or save it again");
        // Left to search for the archive's start, the reader can mistake an archive inside this one for it.
        let config = Config { archive_offset: ArchiveOffset::Known(0) };
        let mut zip = ZipArchive::with_config(config, Cursor::new(bytes.clone())).map_err(damaged)?;
        let sizes = (0..zip.len()).map(|index| zip.by_index_raw(index).map(|entry| u128::from(entry.size())));
        let (size, limit) = (
            sizes.sum::<std::result::Result<u128, _>>().map_err(damaged)?,
            MAX_INFLATED.max(MAX_RATIO * bytes.len() as u128),
        );
        require!(
            size <= limit,
            "this archive expands to {size} bytes, above the limit of {limit}; store it uncompressed"
        );
        let names = zip.file_names().flatten().map(String::from).collect();
        Ok(Self { bytes, zip, names })
    }

    /// The folder that holds `entry`, with its slash, where PyTorch puts everything in one folder of any name.
    pub fn root_of(&self, entry: &str) -> Option<String> {
        let roots = self.names.iter().filter_map(|name| name.strip_suffix(entry));
        roots.filter(|root| root.is_empty() || root.ends_with('/')).min_by_key(|root| root.len()).map(String::from)
    }

    pub fn has(&self, name: &str) -> bool {
        self.zip.index_for_name(name).is_some()
    }

    pub fn read(&self, name: &str) -> Result<Bytes> {
        self.read_entry(name).map_err(|problem| problem.within(format_args!("entry `{name}`")))
    }

    fn read_entry(&self, name: &str) -> Result<Bytes> {
        let mut zip = self.zip.clone();
        let entry = zip.by_name(name)?;
        let size = entry.size();
        if let (CompressionMethod::Stored, Some(start)) = (entry.compression(), entry.data_start()) {
            return self.bytes.part(start as usize, size as usize);
        }
        let mut bytes = Vec::new();
        entry.take(size + 1).read_to_end(&mut bytes)?;
        require!(bytes.len() as u64 == size, "it does not expand to its declared size");
        Ok(bytes.into())
    }
}
