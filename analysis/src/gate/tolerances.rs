//! How much worse a figure may get, and which findings are accepted.

use driftscope_targets::{Patterns, TargetError, enclosing_modules, parse_versioned};
use serde::Deserialize;

use crate::Number;
use crate::report::{Finding, Kind};

/// A figure may move by so many standard deviations of its samples.
const SPREADS: f64 = 2.0;
/// However its samples vary, an output whose noise doubles fails.
const MOST_OUTPUT_DB: f64 = 2.5;
/// A KL divergence rests on a few classes, and so moves this many times as far as the SQNR does.
const KL_SPREADS: f64 = 2.0;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Tolerances {
    /// Whether figures may also move by their own spread, and a layer counts only if an output suffers.
    pub(super) by_spread: bool,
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
        Self {
            by_spread: false,
            output_db: 1.0,
            kl_growth: 0.25,
            layer_db: 3.0,
            tolerance: Vec::new(),
            accept: Vec::new(),
        }
    }
}

impl Tolerances {
    /// For a gate without a file. A file's figures are plain limits, unless it says otherwise.
    pub fn by_spread() -> Self {
        Self { by_spread: true, ..Self::default() }
    }

    /// How far an output's SQNR may fall, and by what share its KL divergence may grow.
    pub(super) fn of_output(&self, spread_db: Option<Number>) -> (f64, f64) {
        let Some(spread) = spread_db.filter(|_| self.by_spread) else { return (self.output_db, self.kl_growth) };
        let db = (self.output_db + SPREADS * spread.0).min(MOST_OUTPUT_DB).max(self.output_db);
        (db, self.kl_growth.max(10f64.powf(KL_SPREADS * db / 10.0) - 1.0))
    }

    pub fn parse(text: &str) -> Result<Self, TargetError> {
        let own: Self = parse_versioned(text, "a file of tolerances")?;
        let mut figures = [own.output_db, own.kl_growth, own.layer_db]
            .into_iter()
            .chain(own.tolerance.iter().map(|rule| rule.layer_db));
        let is_sound = figures.all(|figure| figure >= 0.0);
        is_sound.then_some(own).ok_or_else(|| TargetError::Invalid("a tolerance must be zero or more".to_owned()))
    }

    /// The last rule for the module decides.
    pub(super) fn of_module(&self, module: &str, spread_db: Option<Number>) -> f64 {
        let own = self.tolerance.iter().rev().find(|rule| Patterns::accept(&rule.module, &enclosing_modules(module)));
        own.map_or(self.layer_db, |rule| rule.layer_db)
            + spread_db.filter(|_| self.by_spread).map_or(0.0, |own| SPREADS * own.0)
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
