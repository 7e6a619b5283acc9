//! `driftscope targets`

use std::fmt;

use driftscope_targets::{BACKENDS, Backend, Chip, ChipRule, Consequence, Sdk};
use serde::Serialize;

/// The back ends, schemes, chips and rules. It displays as text, and serializes as the command's JSON.
#[derive(Clone, Debug, Serialize)]
pub struct Catalogue {
    schema: u32,
    backends: Vec<BackendEntry>,
    chips: Vec<ChipEntry>,
    newest_sdk: String,
    rules: Vec<RuleEntry>,
}

#[derive(Clone, Debug, Serialize)]
struct BackendEntry {
    name: &'static str,
    schemes: &'static [&'static str],
    summary: &'static str,
}

#[derive(Clone, Debug, Serialize)]
struct ChipEntry {
    name: &'static str,
    backend: &'static str,
    architecture: &'static str,
}

#[derive(Clone, Debug, Serialize)]
struct RuleEntry {
    chips: &'static [&'static str],
    sdk_versions: String,
    consequence: &'static str,
    what: &'static str,
    remedy: &'static str,
    source: &'static str,
}

pub fn targets() -> Catalogue {
    let backend =
        |backend: &Backend| BackendEntry { name: backend.name, schemes: backend.schemes, summary: backend.summary };
    let chip = |chip: Chip| ChipEntry {
        name: chip.name.unwrap_or_default(),
        backend: chip.backend().name,
        architecture: chip.architecture,
    };
    let rule = |rule: &ChipRule| RuleEntry {
        chips: rule.chips,
        sdk_versions: rule.sdk_versions(),
        consequence: if rule.consequence == Consequence::Refused { "refused" } else { "left on the CPU" },
        what: rule.what,
        remedy: rule.remedy,
        source: rule.source,
    };
    Catalogue {
        schema: 1,
        backends: BACKENDS.into_iter().map(backend).collect(),
        chips: Chip::all().map(chip).collect(),
        newest_sdk: Sdk::NEWEST.to_string(),
        rules: ChipRule::all().iter().map(rule).collect(),
    }
}

impl fmt::Display for Catalogue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "back ends and schemes (--target BACKEND:SCHEME)")?;
        for BackendEntry { name, schemes, summary } in &self.backends {
            writeln!(f, "  {name:<10} {}\n  {:<10} {summary}", schemes.join(" "), "")?;
        }
        writeln!(f, "\narchitectures and chips (--arch, --soc; htp defaults to SM8650, and tosa to no chip)")?;
        for chips in self.chips.chunk_by(|a, b| a.architecture == b.architecture) {
            let names: Vec<&str> = chips.iter().map(|chip| chip.name).collect();
            writeln!(f, "  {:<5} {}  {}", chips[0].backend, chips[0].architecture, names.join(" "))?;
        }
        writeln!(f, "\nrules (--sdk defaults to {}, the newest that they were checked against)", self.newest_sdk)?;
        self.rules.iter().try_for_each(|rule| {
            let sdk = if rule.sdk_versions == "all" { String::new() } else { format!(", SDK {}", rule.sdk_versions) };
            writeln!(
                f,
                "  {}{sdk}, {}: {}\n    source: {}",
                rule.chips.join(" "),
                rule.consequence,
                rule.what,
                rule.source
            )
        })
    }
}
