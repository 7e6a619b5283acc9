//! A report's verified fixes as one recipe.

use std::collections::HashSet;

use driftscope_analysis::report::Report;

use crate::setup::read_text;
use crate::{Error, Setup};

fn comment(text: &str) -> String {
    format!("# {}\n", text.replace(char::is_control, " "))
}

/// The recipe that `setup` names, if any, followed by the rules of the report's verified fixes.
pub fn recipe_with_fixes(report: &Report, setup: &Setup) -> Result<String, Error> {
    let own = setup.recipe.as_deref().map(read_text).transpose()?.unwrap_or("version = 1\n".to_owned());
    let mut own = own.trim_start_matches('\u{feff}').to_owned();
    let has_several_targets = report.comparisons.iter().filter(|comparison| comparison.target.is_none()).count() > 1;
    let (mut options, mut rules, mut seen) = (toml::Table::new(), String::new(), HashSet::new());
    for finding in report.findings.iter().filter(|finding| finding.fix.verified) {
        let reason = comment(&format!("{} at {}: {}", finding.kind, finding.node, finding.fix.summary));
        match finding.fix.recipe.as_deref().map(|lines| (lines, lines.strip_prefix("[options]"))) {
            None => rules += &format!("\n{reason}# No rule can do this.\n"),
            Some((_, Some(switches))) => options.extend(switches.parse::<toml::Table>().map_err(Error::of)?),
            Some((lines, _)) => {
                let heading = if has_several_targets {
                    format!("[[rule]]\ntarget = \"{}\"\n", finding.target)
                } else {
                    "[[rule]]\n".to_owned()
                };
                let lines = lines.replace("[[rule]]\n", &heading);
                rules.extend(seen.insert(lines.clone()).then(|| format!("\n{reason}{lines}")));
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
        None => own += &format!("\n[options]\n{options}"),
    }
    Ok(own + &rules)
}
