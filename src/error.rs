//! The library's error.

use std::fmt::Display;
use std::path::Path;

use driftscope_analysis::AnalysisError;
use driftscope_formats::FormatError;
use driftscope_graph::ErrorKind;
use driftscope_reference::RunError;
use driftscope_targets::TargetError;

/// Why the job could not be done. Its message names the file or the node, and what to do.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What an error is made from.
pub(crate) trait Cause: Display {
    /// `None` for a complaint about what was given, which is a file or an option according to where it is made.
    fn own_kind(&self) -> Option<ErrorKind> {
        None
    }
}

impl Cause for &str {}

impl Cause for String {}

impl Cause for Error {
    fn own_kind(&self) -> Option<ErrorKind> {
        Some(self.kind)
    }
}

impl Cause for std::io::Error {
    fn own_kind(&self) -> Option<ErrorKind> {
        Some(self.into())
    }
}

impl Cause for FormatError {
    fn own_kind(&self) -> Option<ErrorKind> {
        Some(self.kind)
    }
}

impl Cause for RunError {
    fn own_kind(&self) -> Option<ErrorKind> {
        Some(ErrorKind::Run)
    }
}

impl Cause for TargetError {
    fn own_kind(&self) -> Option<ErrorKind> {
        match self {
            Self::Invalid(_) => None,
            Self::Unfit(_) => Some(ErrorKind::InvalidOptions),
            Self::Run(error) => error.own_kind(),
        }
    }
}

impl Cause for AnalysisError {
    fn own_kind(&self) -> Option<ErrorKind> {
        match self {
            Self::Target(error) => error.own_kind(),
            Self::Run(error) => error.own_kind(),
            Self::Mismatch(_) => Some(ErrorKind::Mismatch),
            Self::Ambiguous { .. } => Some(ErrorKind::InvalidOptions),
            Self::File(kind, _) => Some(*kind),
        }
    }
}

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn of(cause: impl Cause) -> Self {
        Self { kind: cause.own_kind().unwrap_or(ErrorKind::InvalidOptions), message: cause.to_string() }
    }

    pub(crate) fn in_file(path: &Path, cause: impl Cause) -> Self {
        Self {
            kind: cause.own_kind().unwrap_or(ErrorKind::InvalidFile),
            message: format!("{}: {cause}", path.display()),
        }
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }
}

/// For an error on its way through the analysis, which has called back.
pub(crate) fn passed_on(cause: impl Cause) -> AnalysisError {
    let Error { kind, message } = Error::of(cause);
    AnalysisError::File(kind, message)
}
