//! What the errors of every crate have in common.

/// Why a job could not be done, for a caller that must not read the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file does not exist.
    NotFound,
    /// A file could not be read or written, or another program failed.
    Io,
    /// A file is damaged, or is not what its option takes.
    InvalidFile,
    /// A sound file has an operator, a type or a setting that driftscope or the chip does not run.
    Unsupported,
    /// An option has a value that is not known, is missing, or does not go with another.
    InvalidOptions,
    /// Two sides cannot be compared.
    Mismatch,
    /// A node cannot be computed from its operands.
    Run,
}

impl From<&std::io::Error> for ErrorKind {
    fn from(error: &std::io::Error) -> Self {
        if error.kind() == std::io::ErrorKind::NotFound { Self::NotFound } else { Self::Io }
    }
}
