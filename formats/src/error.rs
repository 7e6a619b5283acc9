//! What is wrong with a file.

use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FormatError {
    pub path: PathBuf,
    pub problem: String,
}

/// A problem, before it is known which file has it.
#[derive(Clone, Debug)]
pub struct Problem(pub String);

pub type Result<T> = std::result::Result<T, Problem>;

impl<E: std::error::Error> From<E> for Problem {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}

impl Problem {
    pub fn within(self, context: impl std::fmt::Display) -> Self {
        Self(format!("{context}: {}", self.0))
    }

    pub fn of(self, path: &Path) -> FormatError {
        FormatError { path: path.to_owned(), problem: self.0 }
    }
}

macro_rules! problem {
    ($($message:tt)*) => {
        $crate::error::Problem(format!($($message)*))
    };
}

macro_rules! refuse {
    ($($message:tt)*) => {
        return Err(problem!($($message)*))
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
