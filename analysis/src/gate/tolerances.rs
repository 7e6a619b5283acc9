//! How much worse a figure may get, and which findings are accepted.

use driftscope_targets::{Patterns, TargetError, enclosing_modules, parse_versioned};
use serde::Deserialize;

use crate::report::{Finding, Kind};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Tolerances {
    pub(super) output_db: f64,
    /// A share of the stored KL divergence.
    pub(super) kl_growth: f64,
    layer_db: f64,
    tolerance: Vec<ForModules>,
    accept: Vec<Accepted>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ForModules {
    module: Option<Patterns>,
    layer_db: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Accepted {
    kind: Option<Kind>,
    module: Option<Patterns>,
    node: Option<Patterns>,
    target: Option<Patterns>,
}

impl Default for Tolerances {
    fn default() -> Self {
        Self { output_db: 1.0, kl_growth: 0.25, layer_db: 3.0, tolerance: Vec::new(), accept: Vec::new() }
    }
}

impl Tolerances {
    pub fn parse(text: &str) -> Result<Self, TargetError> {
        let own: Self = parse_versioned(text, "a file of tolerances")?;
        let mut figures = [own.output_db, own.kl_growth, own.layer_db]
            .into_iter()
            .chain(own.tolerance.iter().map(|rule| rule.layer_db));
        let is_sound = figures.all(|figure| figure >= 0.0);
        is_sound.then_some(own).ok_or_else(|| TargetError::Invalid("a tolerance must be zero or more".to_owned()))
    }

    /// The last rule for the module decides.
    pub(super) fn of_module(&self, module: &str) -> f64 {
        let own = self.tolerance.iter().rev().find(|rule| Patterns::accept(&rule.module, &enclosing_modules(module)));
        own.map_or(self.layer_db, |rule| rule.layer_db)
    }

    pub(super) fn accepts(&self, finding: &Finding) -> bool {
        self.accept.iter().any(|rule| {
            rule.kind.is_none_or(|kind| kind == finding.kind)
                && Patterns::accept(&rule.module, &enclosing_modules(&finding.module))
                && Patterns::accept(&rule.node, &[&finding.node])
                && Patterns::accept(&rule.target, &[&finding.target])
        })
    }
}
