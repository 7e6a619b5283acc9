//! Recipes: ordered rules that select nodes and say how to treat them.

use std::collections::BTreeSet;

use driftscope_graph::{Graph, Origin, did_you_mean};
use globset::{GlobBuilder, GlobMatcher};
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

use crate::target::{Scheme, Target};
use crate::{Result, TargetError};

const VERSION: i64 = 1;

#[derive(Clone, Debug, Default)]
pub struct Recipe {
    pub(crate) options: Options,
    pub(crate) rules: Vec<Rule>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Options {
    pub recompose_norms: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    node: Option<Patterns>,
    module: Option<Patterns>,
    op: Option<Patterns>,
    /// The first and the last.
    layers: Option<[usize; 2]>,
    target: Option<Patterns>,

    pub float: Option<bool>,
    pub scheme: Option<Scheme>,
    pub activation_bits: Option<u32>,
    pub weight_bits: Option<u32>,
    pub second_operand_bits: Option<u32>,
    pub activation_symmetric: Option<bool>,
    pub weight_symmetric: Option<bool>,
    pub granularity: Option<Grouping>,
    pub block_size: Option<usize>,
    pub observer: Option<ObserverKind>,
    pub percentile: Option<f64>,
    pub encoding: Option<FixedEncoding>,
    pub mask_value: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Grouping {
    Tensor,
    Channel,
    Block,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum ObserverKind {
    #[serde(alias = "minmax")]
    MinMax,
    MovingAverage,
    Percentile,
    Histogram,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected { min = .., max = .. } or { scale = .., zero_point = .. }"
)]
pub(crate) enum FixedEncoding {
    Range { min: f64, max: f64 },
    Exact { scale: f64, zero_point: i32 },
}

impl<'de> Deserialize<'de> for Scheme {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}

/// One glob, or a list of which any may match.
#[derive(Clone, Debug)]
struct Patterns(Vec<GlobMatcher>);

impl<'de> Deserialize<'de> for Patterns {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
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
        let compile = |text: &String| {
            Ok(GlobBuilder::new(text).backslash_escape(true).build().map_err(D::Error::custom)?.compile_matcher())
        };
        texts.iter().map(compile).collect::<std::result::Result<_, _>>().map(Self)
    }
}

impl Patterns {
    fn accept(patterns: &Option<Self>, names: &[&str]) -> bool {
        patterns
            .as_ref()
            .is_none_or(|patterns| patterns.0.iter().any(|glob| names.iter().any(|name| glob.is_match(name))))
    }
}

/// A module's path, and those of the modules around it.
fn modules(origin: &Origin) -> Vec<&str> {
    let path = origin.module.as_str();
    path.match_indices('.').map(|(at, _)| &path[..at]).chain([path]).collect()
}

fn op_names(origin: &Origin) -> Vec<&str> {
    vec![
        origin.short_op(),
        &origin.op,
        origin.op.rsplit_once('.').map_or(&origin.op, |(without_overload, _)| without_overload),
    ]
}

/// The first number in the module's path.
fn layer(origin: &Origin) -> Option<usize> {
    origin.module.split('.').find_map(|part| part.parse().ok())
}

impl Rule {
    pub fn is_for(&self, target: Target) -> bool {
        Patterns::accept(&self.target, &[&target.to_string(), target.backend.name()])
    }

    pub fn selects(&self, origin: &Origin) -> bool {
        Patterns::accept(&self.node, &[&origin.name])
            && Patterns::accept(&self.module, &modules(origin))
            && Patterns::accept(&self.op, &op_names(origin))
            && self
                .layers
                .is_none_or(|[first, last]| layer(origin).is_some_and(|layer| (first..=last).contains(&layer)))
    }

    fn check_values(&self) -> std::result::Result<(), &'static str> {
        let among = |bits: Option<u32>, allowed: &[u32]| bits.is_none_or(|bits| allowed.contains(&bits));
        let encoding_is_sound = match self.encoding {
            Some(FixedEncoding::Range { min, max }) => min < max && (max - min).is_finite(),
            Some(FixedEncoding::Exact { scale, .. }) => (scale as f32).is_normal() && scale > 0.0,
            None => true,
        };
        let checks = [
            (among(self.activation_bits, &[8, 16]), "`activation_bits` must be 8 or 16"),
            (among(self.second_operand_bits, &[8, 16]), "`second_operand_bits` must be 8 or 16"),
            (among(self.weight_bits, &[2, 3, 4, 5, 6, 7, 8, 16]), "`weight_bits` must be from 2 to 8, or 16"),
            (self.block_size != Some(0), "`block_size` must be positive"),
            (
                self.percentile.is_none_or(|share| share > 50.0 && share <= 100.0),
                "`percentile` must be above 50 and at most 100",
            ),
            (
                self.mask_value.is_none_or(|value| value < 0.0 && value.is_finite()),
                "`mask_value` must be negative and finite",
            ),
            (encoding_is_sound, "`encoding` needs a `min` below its `max`, or a positive `scale`"),
        ];
        checks.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, problem)| Err(problem))
    }

    /// Why the rule, or one of its patterns, selects nothing.
    fn check_matches(&self, origins: &[&Origin]) -> std::result::Result<(), String> {
        type Names = fn(&Origin) -> Vec<&str>;
        let selectors: [(&str, &Option<Patterns>, Names); 3] = [
            ("node", &self.node, |origin| vec![&origin.name]),
            ("module", &self.module, modules),
            ("op", &self.op, op_names),
        ];
        for (key, patterns, names) in selectors {
            let Some(patterns) = patterns else { continue };
            let names: BTreeSet<&str> = origins.iter().flat_map(|origin| names(origin)).collect();
            if let Some(idle) = patterns.0.iter().find(|glob| !names.iter().any(|name| glob.is_match(name))) {
                let pattern = idle.glob().glob();
                return Err(format!(
                    "`{key} = \"{pattern}\"` matches nothing in this model{}",
                    did_you_mean(pattern, names)
                ));
            }
        }
        if origins.iter().any(|origin| self.selects(origin)) {
            return Ok(());
        }
        Err(match (self.layers, origins.iter().filter_map(|origin| layer(origin)).max()) {
            (Some([first, last]), Some(deepest)) if first > deepest.min(last) => {
                format!("it matches nothing: the model has layers 0 to {deepest}")
            }
            (Some(_), None) => "it matches nothing: no module of this model has a layer number".to_owned(),
            _ => "no node meets all of its selectors together; drop one, or split the rule".to_owned(),
        })
    }
}

/// Adds the nearest name to serde's complaint about an unknown one.
fn section<T: DeserializeOwned>(value: toml::Value, place: &str) -> Result<T> {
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

impl Recipe {
    pub fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct File {
            version: Option<i64>,
            options: Option<toml::Table>,
            #[serde(default)]
            rule: Vec<toml::Table>,
        }
        let invalid = TargetError::Invalid;
        let table: toml::Table = text
            .trim_start_matches('\u{feff}')
            .parse()
            .map_err(|error| invalid(format!("{error}").trim_end().to_owned()))?;
        if let Some(version) =
            table.get("version").and_then(toml::Value::as_integer).filter(|&version| version != VERSION)
        {
            return Err(invalid(format!(
                "this is a recipe of version {version}, and this driftscope reads version {VERSION}"
            )));
        }
        let file: File = section(table.into(), "at the top")?;
        file.version.ok_or_else(|| invalid(format!("a recipe starts with `version = {VERSION}`")))?;
        let rule = |(table, number): (toml::Table, usize)| {
            let rule: Rule = section(table.into(), &format!("rule {number}"))?;
            rule.check_values().map_err(|problem| invalid(format!("rule {number}: {problem}")))?;
            let mut patterns = rule.target.iter().flat_map(|patterns| &patterns.0).map(|glob| glob.glob().glob());
            let misspelt = patterns.find_map(|pattern| {
                pattern.parse::<Target>().err().filter(|_| !pattern.contains(['*', '?', '{', '[']))
            });
            misspelt.map_or(Ok(rule.clone()), |problem| Err(invalid(format!("rule {number}: {problem}"))))
        };
        let rules = file.rule.into_iter().zip(1..).map(rule).collect::<Result<_>>()?;
        Ok(Self { options: section(file.options.unwrap_or_default().into(), "[options]")?, rules })
    }

    /// Refuses a rule that matches nothing in `graph`, since it would be ignored without a word.
    pub fn check(&self, graph: &Graph) -> Result<()> {
        let mut origins: Vec<&Origin> = graph.nodes().map(|(_, node)| &*node.origin).collect();
        origins.dedup_by(|a, b| std::ptr::eq(*a, *b));
        let check = |(rule, number): (&Rule, usize)| {
            rule.check_matches(&origins).map_err(|problem| TargetError::Invalid(format!("rule {number}: {problem}")))
        };
        self.rules.iter().zip(1..).try_for_each(check)
    }

    /// This recipe, followed by the rules of another.
    pub fn followed_by(&self, other: &Self) -> Self {
        Self { options: self.options.clone(), rules: self.rules.iter().chain(&other.rules).cloned().collect() }
    }
}
