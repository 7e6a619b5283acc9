//! Chips, and what each refuses or leaves to the CPU.

mod patterns;
mod table;

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use driftscope_graph::{Graph, NodeSet, Origin, nearest};

use self::patterns::Site;
use self::table::{ARCHITECTURES, RULES};
use crate::edit::Cure;
use crate::target::unknown;
use crate::vendors::{Backend, Chips};
use crate::{Result, TargetError};

/// A version of Qualcomm's SDK.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sdk(u32, u32);

impl Sdk {
    /// The newest that the rules were checked against.
    pub const NEWEST: Self = Self(2, 51);
}

impl FromStr for Sdk {
    type Err = TargetError;

    /// Takes `2.35`, or a whole version such as `v2.35.0.250530`.
    fn from_str(text: &str) -> Result<Self> {
        let mut numbers = text.trim_start_matches(['v', 'V']).split('.').map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => Ok(Self(major, minor)),
            _ => Err(TargetError::Invalid(format!(
                "`{text}` is not an SDK version: expected one such as {}",
                Self::NEWEST
            ))),
        }
    }
}

impl fmt::Display for Sdk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chip {
    /// Without one, any chip of the architecture.
    pub name: Option<&'static str>,
    pub architecture: &'static str,
    sdk: Sdk,
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            Some(name) if self.family().is_some_and(|chips| chips.are_named_by_architecture) => f.write_str(name),
            Some(name) => write!(f, "{name} ({})", self.architecture),
            None => f.write_str(self.architecture),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Consequence {
    /// The graph does not compile.
    Refused,
    LeftOnCpu,
}

pub struct ChipRule {
    /// Names of chips or of architectures.
    pub chips: &'static [&'static str],
    /// The first SDK for which it no longer holds.
    pub lifted_in: Option<Sdk>,
    pub consequence: Consequence,
    /// What the chip does not run.
    pub what: &'static str,
    pub remedy: &'static str,
    /// The remedy as changes to a recipe, the least first.
    pub cures: &'static [Cure],
    pub source: &'static str,
    breaks: fn(&Site) -> bool,
}

impl ChipRule {
    pub fn all() -> &'static [Self] {
        RULES
    }

    /// Such as "before 2.35".
    pub fn sdk_versions(&self) -> String {
        self.lifted_in.map_or("all".to_owned(), |sdk| format!("before {sdk}"))
    }
}

/// The nodes that break one of a chip's rules.
#[derive(Clone)]
pub struct Refusal {
    pub nodes: Vec<Arc<Origin>>,
    pub rule: &'static ChipRule,
    pub chip: Chip,
}

impl Refusal {
    pub fn is_fatal(&self) -> bool {
        self.rule.consequence == Consequence::Refused
    }

    pub fn node_set(&self) -> NodeSet {
        self.nodes.iter().map(|origin| origin.id).collect()
    }

    pub fn reason(&self) -> String {
        let verb = if self.is_fatal() { "refuses" } else { "cannot run" };
        let sdk = self.rule.lifted_in.map_or(String::new(), |_| format!(" with SDK {}", self.chip.sdk));
        format!("{}{sdk} {verb} {}", self.chip, self.rule.what)
    }
}

impl Chip {
    pub(crate) const fn new(name: &'static str, architecture: &'static str) -> Self {
        Self { name: Some(name), architecture, sdk: Sdk::NEWEST }
    }

    pub fn all() -> impl Iterator<Item = Self> + Clone {
        ARCHITECTURES
            .iter()
            .flat_map(|&(_, architecture, chips)| chips.iter().map(move |&(name, _)| Self::new(name, architecture)))
    }

    /// Also takes a part number's suffix (`SA8295P`), `U55`, and Vela's names (`ethos-u55-128`).
    pub fn named(given: &str) -> Result<Self> {
        let plain = |name: &str| name.to_uppercase().replace(['-', '_', ' '], "").replace("ETHOS", "");
        let is_meant = |chip: &Self| {
            let is_suffix = |rest: &str| rest.is_empty() || chip.family().is_some_and(|chips| (chips.is_suffix)(rest));
            plain(given).strip_prefix(&plain(chip.name.unwrap_or_default())).is_some_and(is_suffix)
        };
        Self::all().find(is_meant).ok_or_else(|| {
            let near = nearest(given, Self::all().filter_map(|chip| chip.name));
            let guess = if near.is_empty() {
                String::new()
            } else {
                format!("; did you mean {}?", near[..near.len().min(3)].join(", "))
            };
            let advice = "`driftscope targets` lists the chips, and --arch takes an architecture in place of one";
            TargetError::Invalid(format!("chip `{given}` is not known{guess}\n{advice}"))
        })
    }

    /// Takes `v73` or `73`.
    pub fn with_architecture(given: &str) -> Result<Self> {
        let known = ARCHITECTURES.iter().map(|(_, architecture, _)| *architecture);
        let found = known.clone().find(|name| name.eq_ignore_ascii_case(given) || name[1..] == *given);
        let architecture = found.ok_or_else(|| unknown("an architecture", given, known))?;
        Ok(Self { name: None, architecture, sdk: Sdk::NEWEST })
    }

    pub(crate) fn with_sdk(self, sdk: Sdk) -> Self {
        Self { sdk, ..self }
    }

    fn row(self) -> &'static table::Architecture {
        ARCHITECTURES.iter().find(|(_, name, _)| *name == self.architecture).unwrap_or(&ARCHITECTURES[0])
    }

    pub fn backend(self) -> &'static Backend {
        self.row().0
    }

    fn family(self) -> Option<&'static Chips> {
        Some(&self.backend().vendor()?.chips)
    }

    /// QNN's number for the chip, or for the architecture's first.
    pub fn soc_model(self) -> u32 {
        let chips = self.row().2;
        chips.iter().find(|(name, _)| Some(*name) == self.name).unwrap_or(&chips[0]).1
    }

    /// The rules that a graph breaks, once it has its quantize and dequantize pairs or its roundings.
    pub(crate) fn refusals(self, graph: &Graph) -> Vec<Refusal> {
        let fixed = graph.fixed_values();
        let holds = |rule: &&ChipRule| {
            rule.chips.iter().any(|&name| name == self.architecture || Some(name) == self.name)
                && rule.lifted_in.is_none_or(|sdk| self.sdk < sdk)
        };
        let broken = |rule: &'static ChipRule| {
            let breaking = graph
                .nodes()
                .filter(|&(value, node)| !fixed[value.index()] && (rule.breaks)(&Site { graph, node, fixed: &fixed }));
            let mut seen = NodeSet::default();
            let nodes: Vec<_> =
                breaking.map(|(_, node)| &node.origin).filter(|origin| seen.insert(origin.id)).cloned().collect();
            (!nodes.is_empty()).then_some(Refusal { nodes, rule, chip: self })
        };
        RULES.iter().filter(holds).filter_map(broken).collect()
    }
}
