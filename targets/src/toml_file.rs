//! What all the TOML files that users write have in common: a version, globs, and suggestions for misspelt keys.

use std::collections::BTreeSet;

use driftscope_graph::did_you_mean;
use globset::{GlobBuilder, GlobMatcher};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

use crate::TargetError;

/// Reads a file of version 1. `what` is its kind, such as "a recipe".
pub fn parse_versioned<T: DeserializeOwned>(text: &str, what: &str) -> crate::Result<T> {
    parse_of_version(text, what, None)
}

/// The same, where a file that states no version has the `implied` one.
pub(crate) fn parse_of_version<T: DeserializeOwned>(text: &str, what: &str, implied: Option<i64>) -> crate::Result<T> {
    let parsed = text.trim_start_matches('\u{feff}').parse();
    let mut table: toml::Table =
        parsed.map_err(|error| TargetError::Invalid(format!("{error}").trim_end().to_owned()))?;
    let problem = match table.remove("version").or(implied.map(toml::Value::Integer)) {
        Some(toml::Value::Integer(1)) => return section(table.into(), "at the top"),
        Some(toml::Value::Integer(version)) => {
            format!("this is {what} of version {version}, and this driftscope reads version 1")
        }
        _ => format!("{what} starts with `version = 1`"),
    };
    Err(TargetError::Invalid(problem))
}

/// Adds the nearest name to serde's complaint about an unknown one.
pub(crate) fn section<T: DeserializeOwned>(value: toml::Value, place: &str) -> crate::Result<T> {
    value.try_into().map_err(|error: toml::de::Error| {
        let message = error
            .to_string()
            .trim()
            .replace('\n', " ")
            .replace("unknown field", "unknown key")
            .replace("unknown variant", "unknown value");
        let mut quoted = message.split('`').skip(1).step_by(2);
        let suggestion =
            quoted.next().filter(|_| message.starts_with("unknown")).map(|given| did_you_mean(given, quoted));
        TargetError::Invalid(format!("{place}: {message}{}", suggestion.unwrap_or_default()))
    })
}

pub(crate) const GLOB_SIGNS: [char; 7] = ['*', '?', '[', ']', '{', '}', '\\'];

/// One glob, or a list of which any may match.
#[derive(Clone, Debug)]
pub struct Patterns {
    /// Those that are plain names. A fix may list thousands.
    names: BTreeSet<String>,
    globs: Vec<GlobMatcher>,
}

impl<'de> Deserialize<'de> for Patterns {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a string or a list of strings")]
        enum Given {
            One(String),
            Many(Vec<String>),
        }
        let texts = match Given::deserialize(deserializer)? {
            Given::One(text) => vec![text],
            Given::Many(texts) => texts,
        };
        Self::new(texts).map_err(D::Error::custom)
    }
}

impl Patterns {
    pub(crate) fn new(texts: Vec<String>) -> Result<Self, globset::Error> {
        let (globs, names): (Vec<_>, _) = texts.into_iter().partition(|text| text.contains(GLOB_SIGNS));
        let compile = |text: &String| Ok(GlobBuilder::new(text).backslash_escape(true).build()?.compile_matcher());
        Ok(Self { names: names.into_iter().collect(), globs: globs.iter().map(compile).collect::<Result<_, _>>()? })
    }

    /// With no patterns, every name is accepted.
    pub fn accept(patterns: &Option<Self>, names: &[&str]) -> bool {
        patterns.as_ref().is_none_or(|patterns| {
            names
                .iter()
                .any(|&name| patterns.names.contains(name) || patterns.globs.iter().any(|glob| glob.is_match(name)))
        })
    }

    pub(crate) fn plain_names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// A pattern that matches none of `names`.
    pub(crate) fn idle(&self, names: &BTreeSet<&str>) -> Option<&str> {
        let glob = || self.globs.iter().find(|glob| !names.iter().any(|name| glob.is_match(name)));
        self.plain_names().find(|name| !names.contains(name)).or_else(|| Some(glob()?.glob().glob()))
    }
}

/// A module's path, and those of the modules around it.
pub fn enclosing_modules(path: &str) -> Vec<&str> {
    path.match_indices('.').map(|(at, _)| &path[..at]).chain([path]).collect()
}
