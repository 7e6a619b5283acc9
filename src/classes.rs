//! The names of a model's classes.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use serde_json::Value;

use crate::Error;
use crate::setup::read_text;

#[derive(Default)]
pub struct Classes {
    names: Vec<String>,
    /// By a whole name, and by each of its synonyms between commas.
    by_name: HashMap<String, BTreeSet<usize>>,
    by_synonym: HashMap<String, BTreeSet<usize>>,
}

fn plain(name: &str) -> String {
    name.to_lowercase().replace('_', " ").split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Hugging Face's `id2label`, or timm's `label_names`.
fn of_config(json: &Value) -> Option<Vec<String>> {
    if let Some(names) = json["label_names"].as_array().or(json.as_array()) {
        return names.iter().map(|name| Some(name.as_str()?.to_owned())).collect();
    }
    let names = json["id2label"].as_object()?;
    (0..names.len()).map(|index| Some(names.get(&index.to_string())?.as_str()?.to_owned())).collect()
}

impl Classes {
    pub fn new(names: Vec<String>) -> Self {
        let mut own = Self::default();
        for (index, name) in names.iter().enumerate() {
            own.by_name.entry(plain(name)).or_default().insert(index);
            // ImageNet's lists start each line with the synset.
            let synset = name
                .split_once(' ')
                .filter(|(first, _)| first.strip_prefix('n').is_some_and(|own| own.parse::<u32>().is_ok()));
            let (synset, words) = synset.map_or((None, &**name), |(synset, words)| (Some(synset), words));
            for synonym in words.split(',').chain(synset) {
                own.by_synonym.entry(plain(synonym)).or_default().insert(index);
            }
        }
        Self { names, ..own }
    }

    /// A `config.json`, or a name a line.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = read_text(path)?;
        let text = text.trim_start_matches('\u{feff}').trim();
        let names = match serde_json::from_str(text) {
            Ok(json) => of_config(&json),
            Err(_) if text.starts_with(['{', '[']) => None,
            Err(_) => {
                Some(text.split(['\n', '\r']).map(str::trim).filter(|own| !own.is_empty()).map(str::to_owned).collect())
            }
        };
        let problem = "expected the classes in order, one a line, or a config.json with `id2label` or `label_names`";
        names.filter(|names| !names.is_empty()).map(Self::new).ok_or_else(|| Error::in_file(path, problem))
    }

    pub fn count(&self) -> usize {
        self.names.len()
    }

    pub fn name(&self, class: usize) -> Option<&str> {
        self.names.get(class)?.split(',').next()
    }

    /// The classes that go by this name.
    pub fn called(&self, name: &str) -> Vec<usize> {
        let found = self.by_name.get(&plain(name)).or(self.by_synonym.get(&plain(name)));
        found.into_iter().flatten().copied().collect()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }
}
