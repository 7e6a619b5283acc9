//! Rules with their reasons as one recipe.

use std::collections::HashSet;

use driftscope_analysis::report::Report;
use driftscope_graph::ErrorKind;
use toml_edit::{DocumentMut, Item, Table, value};

use crate::setup::read_text;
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

    pub fn set_scales(&mut self, file: Option<String>) {
        self.document.remove("scales");
        if let Some(file) = file {
            self.document["scales"] = value(file);
            if let Some(mut key) = self.document.key_mut("scales") {
                key.leaf_decor_mut()
                    .set_prefix(comment("Weight scales, searched for the least error in each layer's output."));
            }
        }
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
            rules.iter_mut().for_each(|rule| rule["target"] = value(target));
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

/// The recipe that `setup` names, if any, followed by the rules of the report's verified fixes.
pub fn recipe_with_fixes(report: &Report, setup: &Setup) -> Result<String, Error> {
    let has_several_targets = report.comparisons.iter().filter(|comparison| comparison.target.is_none()).count() > 1;
    let mut recipe = Composed::new(setup)?;
    for finding in report.findings.iter().filter(|finding| finding.fix.verified) {
        let reason = format!("{} at {}: {}", finding.kind, finding.node, finding.fix.summary);
        recipe.add(&reason, finding.fix.recipe.as_deref(), has_several_targets.then_some(&finding.target))?;
    }
    Ok(recipe.text())
}
