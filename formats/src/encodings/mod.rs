//! Encodings on their way between driftscope and other tools.

mod assigned;
mod read;
mod write;

pub use assigned::Assigned;
pub(crate) use assigned::Use;
pub use read::read_encodings;
pub use write::write_encodings;
