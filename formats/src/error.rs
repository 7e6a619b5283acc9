//! What is wrong with a file.

use std::path::{Path, PathBuf};

use driftscope_graph::ErrorKind;

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FormatError {
    pub path: PathBuf,
    pub problem: String,
    pub kind: ErrorKind,
}

/// A problem, before it is known which file has it.
#[derive(Clone, Debug)]
pub struct Problem(pub String, pub ErrorKind);

pub type Result<T> = std::result::Result<T, Problem>;

impl<E: std::error::Error> From<E> for Problem {
    fn from(error: E) -> Self {
        Self(error.to_string(), ErrorKind::InvalidFile)
    }
}

impl Problem {
    pub fn within(self, context: impl std::fmt::Display) -> Self {
        Self(format!("{context}: {}", self.0), self.1)
    }

    pub fn of_io(error: std::io::Error) -> Self {
        match ErrorKind::from(&error) {
            ErrorKind::NotFound => Self("there is no such file".to_owned(), ErrorKind::NotFound),
            kind => Self(error.to_string(), kind),
        }
    }

    pub fn of(self, path: &Path) -> FormatError {
        FormatError { path: path.to_owned(), problem: self.0, kind: self.1 }
    }
}

macro_rules! problem {
    ($($message:tt)*) => {
        $crate::error::Problem(format!($($message)*), driftscope_graph::ErrorKind::InvalidFile)
    };
}

macro_rules! refuse {
    ($($message:tt)*) => {
        return Err(problem!($($message)*))
    };
}

/// Refuses what is sound, and beyond us.
macro_rules! unsupported {
    ($($message:tt)*) => {
        return Err($crate::error::Problem(format!($($message)*), driftscope_graph::ErrorKind::Unsupported))
    };
}

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            refuse!($($message)*);
        }
    };
}

/// As `require!`, for what is sound and beyond us.
macro_rules! supported {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            unsupported!($($message)*);
        }
    };
}
