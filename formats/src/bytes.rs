//! Shared stretches of a mapped file or of memory.

use std::fs::File;
use std::io::Read;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::Arc;

use driftscope_graph::{DType, Storage, Tensor};

use crate::error::{Problem, Result};

struct Mapped(memmap2::Mmap);

impl Storage for Mapped {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn held_bytes(&self) -> usize {
        0
    }

    #[cfg(unix)]
    fn release(&self, bytes: Range<usize>) {
        const WORTH_A_SYSTEM_CALL: usize = 1 << 16;
        if bytes.len() >= WORTH_A_SYSTEM_CALL && bytes.end <= self.0.len() {
            // SAFETY: the mapping is of a file and never written, so a dropped page comes back with the same bytes.
            #[allow(unsafe_code)]
            let _ =
                unsafe { self.0.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, bytes.start, bytes.len()) };
        }
    }
}

#[derive(Clone)]
pub struct Bytes {
    storage: Arc<dyn Storage>,
    range: Range<usize>,
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage.bytes()[self.range.clone()]
    }
}

impl AsRef<[u8]> for Bytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), storage: Arc::new(bytes) }
    }
}

impl Bytes {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = File::open(path).map_err(Problem::of_io)?;
        let metadata = file.metadata()?;
        require!(!metadata.is_dir(), "expected a file, but this is a folder");
        if !metadata.is_file() || metadata.len() == 0 {
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes)?;
            return Ok(bytes.into());
        }
        // SAFETY: the mapping is only read. It is unsound only if another process changes the file meanwhile, a risk
        // accepted so that gigabytes of weights need not be copied.
        #[allow(unsafe_code)]
        let mapped = unsafe { memmap2::Mmap::map(&file)? };
        Ok(Self { range: 0..mapped.len(), storage: Arc::new(Mapped(mapped)) })
    }

    pub fn part(&self, start: usize, length: usize) -> Result<Self> {
        let end = start.saturating_add(length);
        require!(end <= self.len(), "it is cut short: expected {end} bytes, found {}", self.len());
        Ok(Self { storage: self.storage.clone(), range: self.range.start + start..self.range.start + end })
    }

    /// These bytes as little-endian elements.
    pub fn tensor(&self, dtype: DType, shape: Vec<usize>) -> Result<Tensor> {
        Ok(Tensor::from_storage(dtype, shape, self.storage.clone(), self.range.clone())?)
    }

    /// As many whole elements as there are.
    pub fn vector(&self, dtype: DType) -> Result<Tensor> {
        let count = self.len() / dtype.size();
        self.part(0, count * dtype.size())?.tensor(dtype, vec![count])
    }
}

/// Up to `count` integers of `bits` bits, packed from each byte's low end, as int8 or uint8.
pub fn unpacked(bytes: &[u8], bits: u32, dtype: DType, count: usize) -> Tensor {
    let at_top = bytes.iter().flat_map(|&byte| (1..=8 / bits).map(move |place| byte << (8 - place * bits)));
    let widened = |top: u8| if dtype == DType::I8 { (top as i8 >> (8 - bits)) as u8 } else { top >> (8 - bits) };
    Tensor::vector(at_top.map(widened).take(count).collect()).reinterpreted(dtype)
}
