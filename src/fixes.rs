//! Rules with their reasons as one recipe.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use driftscope_analysis::report::Report;
use driftscope_formats::{write_atomically, write_safetensors};
use driftscope_graph::ErrorKind;
use driftscope_targets::{Recipe, Scales};
use toml_edit::{DocumentMut, Item, Table, value};

use crate::setup::{file_name, read_scales, read_text};
use crate::{Error, Setup};

fn comment(text: &str) -> String {
    format!("# {}\n", text.replace(char::is_control, " "))
}

fn parsed(text: &str) -> Result<DocumentMut, Error> {
    text.parse().map_err(|error| Error::of(format!("{error}")).with_kind(ErrorKind::InvalidFile))
}

/// A recipe as it is written, which keeps the user's comments and order.
#[derive(Clone)]
pub(crate) struct Composed {
    document: DocumentMut,
    /// The new rules, which follow it.
    rules: String,
    seen: HashSet<String>,
}

impl Composed {
    /// The recipe that `setup` names, or an empty one.
    pub fn new(setup: &Setup) -> Result<Self, Error> {
        let own = setup.recipe.as_deref().map(read_text).transpose()?;
        Ok(Self {
            document: parsed(own.as_deref().unwrap_or("version = 1\n"))?,
            rules: String::new(),
            seen: HashSet::new(),
        })
    }

    /// Writes the tensors, if there are any, and names their file.
    pub fn store_scales(&mut self, file: &Path, tensors: Scales) -> Result<(), Error> {
        self.document.remove("scales");
        if tensors.is_empty() {
            return Ok(());
        }
        write_safetensors(file, tensors.into_iter().collect()).map_err(Error::of)?;
        self.document["scales"] = value(file_name(file));
        if let Some(mut key) = self.document.key_mut("scales") {
            key.leaf_decor_mut().set_prefix(comment("Searched weight scales, and the transforms' vectors."));
        }
        Ok(())
    }

    /// Adds a recipe's lines under their reason. With a `target`, its rules are for that alone.
    pub fn add(&mut self, reason: &str, lines: Option<&str>, target: Option<&str>) -> Result<(), Error> {
        let Some(mut added) = lines.map(parsed).transpose()? else {
            self.rules += &format!("\n{}# No rule can do this.\n", comment(reason));
            return Ok(());
        };
        if let Some(Item::Table(options)) = added.remove("options") {
            let mut fresh = Table::new();
            fresh.decor_mut().set_prefix(format!("\n{}", comment(reason)));
            let own = self.document.entry("options").or_insert(Item::Table(fresh));
            for (key, setting) in options {
                own[&key] = setting;
            }
        }
        if let Some((rules, target)) = added.get_mut("rule").and_then(Item::as_array_of_tables_mut).zip(target) {
            for rule in rules.iter_mut() {
                rule["target"] = value(target);
            }
        }
        if !added.is_empty() && self.seen.insert(added.to_string()) {
            self.rules += &format!("\n{}{added}", comment(reason));
        }
        Ok(())
    }

    pub fn text(&self) -> String {
        format!("{}{}", self.document, self.rules)
    }
}

fn with_fixes(report: &Report, setup: &Setup) -> Result<Composed, Error> {
    let has_several_targets = report.comparisons.iter().filter(|comparison| comparison.target.is_none()).count() > 1;
    let mut recipe = Composed::new(setup)?;
    for finding in report.findings.iter().filter(|finding| finding.fix.verified) {
        let reason = format!("{} at {}: {}", finding.kind, finding.node, finding.fix.summary);
        recipe.add(&reason, finding.fix.recipe.as_deref(), has_several_targets.then_some(&finding.target))?;
    }
    Ok(recipe)
}

/// The recipe that `setup` names, if any, followed by the rules of the report's verified fixes.
pub fn recipe_with_fixes(report: &Report, setup: &Setup) -> Result<String, Error> {
    Ok(with_fixes(report, setup)?.text())
}

/// Where the recipe at `path` keeps its own scales.
pub(crate) fn scales_beside(path: &Path) -> PathBuf {
    path.with_extension("scales.safetensors")
}

/// A recipe of fixes that is to be written. It gets a file of scales of its own if a fix has vectors, or if it is in
/// another folder than the recipe that it continues.
#[doc(hidden)]
pub struct FixFile {
    path: PathBuf,
    /// Those of the recipe that it continues.
    scales: Option<PathBuf>,
    must_copy: bool,
}

impl FixFile {
    pub fn reserve(path: &Path, setup: &mut Setup) -> Result<Self, Error> {
        let (mut scales, mut must_copy) = (None, false);
        if let Some(recipe) = &setup.recipe {
            let own = Recipe::parse(&read_text(recipe)?).map_err(|error| Error::in_file(recipe, error))?;
            must_copy = own.scales_file.as_ref().is_some_and(|name| {
                path.with_file_name(name).canonicalize().ok() != recipe.with_file_name(name).canonicalize().ok()
            });
            scales = own.scales_file.map(|name| recipe.with_file_name(name));
        }
        let files = [path.to_owned()].into_iter().chain((must_copy || setup.transforms).then(|| scales_beside(path)));
        files.into_iter().try_for_each(|file| setup.reserved.add_recipe(&file)).map_err(Error::of)?;
        Ok(Self { path: path.to_owned(), scales, must_copy })
    }

    pub fn write(&self, report: &Report, setup: &Setup) -> Result<(), Error> {
        let mut recipe = with_fixes(report, setup)?;
        let verified = report.findings.iter().map(|finding| &finding.fix).filter(|fix| fix.verified);
        let vectors = Vec::from_iter(verified.flat_map(|fix| fix.vectors.clone()));
        if self.must_copy || !vectors.is_empty() {
            let mut tensors = self.scales.as_deref().map(read_scales).transpose()?.unwrap_or_default();
            tensors.extend(vectors);
            recipe.store_scales(&scales_beside(&self.path), tensors)?;
        }
        write_atomically(&self.path, |out| out.write_all(recipe.text().as_bytes())).map_err(Error::of)
    }
}
