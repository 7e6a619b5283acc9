//! Rules with their reasons as one recipe.

use std::collections::HashSet;

use driftscope_analysis::report::Report;

use crate::setup::read_text;
use crate::{Error, Setup};

fn comment(text: &str) -> String {
    format!("# {}\n", text.replace(char::is_control, " "))
}

/// The text of the recipe that `setup` names, or of an empty one.
pub(crate) fn own_recipe(setup: &Setup) -> Result<String, Error> {
    let own = setup.recipe.as_deref().map(read_text).transpose()?.unwrap_or("version = 1\n".to_owned());
    Ok(own.trim_start_matches('\u{feff}').to_owned())
}

/// A recipe, followed by each entry's lines under its reason.
pub(crate) fn composed(
    mut own: String,
    entries: impl Iterator<Item = (String, Option<String>)>,
) -> Result<String, Error> {
    let (mut options, mut why, mut rules, mut seen) =
        (toml::Table::new(), String::new(), String::new(), HashSet::new());
    for (reason, lines) in entries {
        match lines.as_deref().map(|lines| (lines, lines.strip_prefix("[options]"))) {
            None => rules += &format!("\n{}# No rule can do this.\n", comment(&reason)),
            Some((_, Some(switches))) => {
                options.extend(switches.parse::<toml::Table>().map_err(Error::of)?);
                why += &comment(&reason);
            }
            Some((lines, _)) => {
                rules.extend(seen.insert(lines.to_owned()).then(|| format!("\n{}{lines}", comment(&reason))))
            }
        }
    }
    let mut table: toml::Table = own.parse().map_err(Error::of)?;
    match table.get_mut("options").and_then(toml::Value::as_table_mut) {
        _ if options.is_empty() => {}
        Some(earlier) => {
            earlier.extend(options);
            own = table.to_string();
        }
        None => own += &format!("\n{why}[options]\n{options}"),
    }
    Ok(own + &rules)
}

/// The recipe that `setup` names, if any, followed by the rules of the report's verified fixes.
pub fn recipe_with_fixes(report: &Report, setup: &Setup) -> Result<String, Error> {
    let has_several_targets = report.comparisons.iter().filter(|comparison| comparison.target.is_none()).count() > 1;
    let entries = report.findings.iter().filter(|finding| finding.fix.verified).map(|finding| {
        let target = if has_several_targets { format!("target = \"{}\"\n", finding.target) } else { String::new() };
        let lines =
            finding.fix.recipe.as_ref().map(|lines| lines.replace("[[rule]]\n", &format!("[[rule]]\n{target}")));
        (format!("{} at {}: {}", finding.kind, finding.node, finding.fix.summary), lines)
    });
    composed(own_recipe(setup)?, entries)
}
