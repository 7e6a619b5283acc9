//! Recipes: ordered rules that select nodes and say how to treat them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use driftscope_graph::{Encoding, Given, Graph, Node, NodeSet, Origin, Tensor, did_you_mean};
use serde::{Deserialize, Serialize};

use crate::change::Change;
use crate::quantize::pairs::has_own_encodings;
use crate::target::Target;
use crate::toml_file::{Patterns, enclosing_modules, parse_of_version, section};
use crate::transform::{Vector, joined_outputs};
use crate::{Result, TargetError};

#[derive(Clone, Debug, Default)]
pub struct Recipe {
    pub(crate) options: Options,
    pub(crate) rules: Vec<Rule>,
    /// The file of searched scales that it names, for its reader to load.
    pub scales_file: Option<String>,
    pub(crate) scales: Arc<Scales>,
    pub(crate) given: Arc<Given>,
}

/// Weight scales in place of those from min/max, by [`scales_key`], and the transforms' vectors, by [`Vector::key`].
pub type Scales = BTreeMap<String, Tensor>;

/// Scales are searched for one width and one grouping, and a rule that changes either leaves them unused.
pub fn scales_key(layer: &str, encoding: &Encoding) -> String {
    key_of_scales(layer, encoding.bits(), encoding.scales.len())
}

pub(crate) fn key_of_scales(layer: &str, bits: u32, count: usize) -> String {
    format!("{layer}/{bits}/{count}")
}

/// Switches of Qualcomm's flow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Options {
    pub recompose_norms: Option<bool>,
    pub masked_softmax: Option<bool>,
    pub kv_8bit: Option<bool>,
    pub truncate_accumulators: Option<bool>,
    pub narrow_matmuls: Option<bool>,
}

impl Options {
    pub const NONE: Self = Self {
        recompose_norms: None,
        masked_softmax: None,
        kv_8bit: None,
        truncate_accumulators: None,
        narrow_matmuls: None,
    };

    /// Whether both prepare the same graph.
    pub(crate) fn prepares_like(self, other: Self) -> bool {
        (self.recompose_norms, self.masked_softmax) == (other.recompose_norms, other.masked_softmax)
    }

    pub(crate) fn overridden_by(self, later: Self) -> Self {
        Self {
            recompose_norms: later.recompose_norms.or(self.recompose_norms),
            masked_softmax: later.masked_softmax.or(self.masked_softmax),
            narrow_matmuls: later.narrow_matmuls.or(self.narrow_matmuls),
            kv_8bit: later.kv_8bit.or(self.kv_8bit),
            truncate_accumulators: later.truncate_accumulators.or(self.truncate_accumulators),
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub selectors: Selectors,
    pub change: Change,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(crate) struct Selectors {
    node: Option<Patterns>,
    module: Option<Patterns>,
    op: Option<Patterns>,
    /// The first and the last.
    layers: Option<[usize; 2]>,
    target: Option<Patterns>,
    /// An edit's nodes, which have no pattern until it is written.
    #[serde(skip)]
    among: Option<NodeSet>,
}

fn modules(origin: &Origin) -> Vec<&str> {
    enclosing_modules(&origin.module)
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
    pub fn for_nodes(among: Option<NodeSet>, change: Change) -> Self {
        Self { selectors: Selectors { among, ..Selectors::default() }, change }
    }

    fn parse(table: toml::Table, place: &str) -> Result<Self> {
        /// Serde checks no keys of a struct that is read in two parts.
        const SELECTORS: [&str; 5] = ["node", "module", "op", "layers", "target"];
        let invalid = |problem: &dyn std::fmt::Display| TargetError::Invalid(format!("{place}: {problem}"));
        let settings = serde_json::json!(Change::NONE);
        let known = || SELECTORS.into_iter().chain(settings.as_object().into_iter().flatten().map(|(key, _)| &**key));
        if let Some(key) = table.keys().find(|key| known().all(|own| own != *key)) {
            let expected = known().map(|own| format!("`{own}`")).collect::<Vec<_>>().join(", ");
            return Err(invalid(&format!(
                "unknown key `{key}`, expected one of {expected}{}",
                did_you_mean(key, known())
            )));
        }
        let (selectors, change): (Selectors, Change) =
            (section(table.clone().into(), place)?, section(table.into(), place)?);
        change.check_values().map_err(|problem| invalid(&problem))?;
        for name in selectors.target.iter().flat_map(Patterns::plain_names) {
            name.parse::<Target>().map_err(|problem| invalid(&problem))?;
        }
        Ok(Self { selectors, change })
    }
}

impl Selectors {
    pub fn of_module(module: Option<Patterns>, op: Option<Patterns>) -> Self {
        Self { module, op, ..Self::default() }
    }

    pub fn are_for(&self, target: Target) -> bool {
        Patterns::accept(&self.target, &[&target.to_string(), target.backend.name])
    }

    pub fn select(&self, origin: &Origin) -> bool {
        self.among.as_ref().is_none_or(|nodes| nodes.contains(origin.id))
            && Patterns::accept(&self.node, &[&origin.name])
            && (self.module.is_none() || Patterns::accept(&self.module, &modules(origin)))
            && (self.op.is_none() || Patterns::accept(&self.op, &op_names(origin)))
            && self
                .layers
                .is_none_or(|[first, last]| layer(origin).is_some_and(|layer| (first..=last).contains(&layer)))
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
            if let Some(pattern) = patterns.idle(&names) {
                return Err(format!(
                    "`{key} = \"{pattern}\"` matches nothing in this model{}",
                    did_you_mean(pattern, names)
                ));
            }
        }
        if origins.iter().any(|origin| self.select(origin)) {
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

/// What a transform's rule must select.
fn need_of(key: &str) -> &'static str {
    match key {
        "rotate" => "a layer whose result reaches only other layers, through sums, RMS norms or attention's values",
        "split_output" => "a concatenation that is only rearranged on its way to an output",
        "stream_scale" | "norm_scale" => {
            "a norm among its nodes; select a layer or RMS norm, or the square of one that is spelled out"
        }
        _ => "a layer with a vector in the `scales` file; `--transforms` writes that with `--fix-out` or `tune`",
    }
}

impl Recipe {
    pub fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct File {
            scales: Option<String>,
            options: Option<toml::Table>,
            #[serde(default)]
            rule: Vec<toml::Table>,
        }
        // A fix as it is printed has no version, and is of the first.
        let file: File = parse_of_version(text, "a recipe", Some(1))?;
        let rule = |(table, number): (toml::Table, usize)| Rule::parse(table, &format!("rule {number}"));
        let rules = file.rule.into_iter().zip(1..).map(rule).collect::<Result<_>>()?;
        let options = section(file.options.unwrap_or_default().into(), "[options]")?;
        Ok(Self { options, rules, scales_file: file.scales, ..Self::default() })
    }

    /// Refuses a rule that matches nothing in `graph`, since it would be ignored without a word.
    pub fn check(&self, graph: &Graph) -> Result<()> {
        let mut origins: Vec<&Origin> = graph.nodes().map(|(_, node)| &*node.origin).collect();
        origins.dedup_by(|a, b| std::ptr::eq(*a, *b));
        let check = |(rule, number): (&Rule, usize)| {
            rule.selectors
                .check_matches(&origins)
                .map_err(|problem| TargetError::Invalid(format!("rule {number}: {problem}")))
        };
        let layers: BTreeSet<&str> =
            graph.nodes().filter(|(_, node)| node.op.has_weights()).map(|(_, node)| &*node.origin.name).collect();
        for (key, scales) in self.scales.iter() {
            let is_sound = |own: &f32| match Vector::of_key(key) {
                Some(Vector::Bias) => own.is_finite(),
                _ => *own > 0.0 && own.is_normal(),
            };
            let are_sound = scales.rank() == 1 && scales.values::<f32>().iter().all(is_sound);
            if !matches!(key.rsplitn(3, '/').collect::<Vec<_>>()[..], [count, _, layer] if layers.contains(layer) && count == scales.len().to_string() && are_sound)
            {
                return Err(TargetError::Invalid(format!(
                    "its scales `{key}` are not for a layer of this model; tune it again"
                )));
            }
        }
        self.rules.iter().zip(1..).try_for_each(check)
    }

    /// Refuses a transform that can be made at none of its rule's nodes.
    pub fn check_transforms(&self, graph: &Graph, target: Target) -> Result<()> {
        if !self.has_transforms() {
            return Ok(());
        }
        if has_own_encodings(graph) && target.float_type().is_none() {
            return Err(TargetError::Invalid(
                "a quantized model cannot be transformed; give the float model".to_owned(),
            ));
        }
        let mut made = self.transformed(graph, target)?.made;
        let has_correction = |node: &&Node| {
            self.scales.keys().any(|key| key.starts_with(&format!("{}/correct_bias/", node.origin.name)))
        };
        let corrected = graph.nodes().map(|(_, node)| node).filter(|node| node.op.has_weights()).filter(has_correction);
        made.extend([
            ("correct_bias", corrected.map(|node| node.origin.id).collect()),
            ("split_output", joined_outputs(graph)),
        ]);
        for (rule, number) in self.rules.iter().zip(1..).filter(|(rule, _)| rule.selectors.are_for(target)) {
            let is_made = |key: &&str| {
                let is_at = |node: &Node| made.get(key).is_some_and(|nodes| nodes.contains(node.origin.id));
                graph.nodes().any(|(_, node)| is_at(node) && rule.selectors.select(&node.origin))
            };
            if let Some(key) = rule.change.transforms().find(|key| !is_made(key)) {
                return Err(TargetError::Invalid(format!("rule {number}: `{key}` needs {}", need_of(key))));
            }
        }
        Ok(())
    }

    /// Whether it changes the model itself, and not only how that is quantized.
    pub fn has_transforms(&self) -> bool {
        self.rules.iter().any(|rule| rule.change.transforms().next().is_some())
    }

    /// Whether a rule asks for the transform with this key.
    pub fn asks_for(&self, key: &str) -> bool {
        self.rules.iter().any(|rule| rule.change.transforms().any(|own| own == key))
    }

    /// Its transforms' vectors, without any searched weight scales.
    pub fn vectors(&self) -> Scales {
        let vectors = self.scales.iter().filter(|(key, _)| Vector::of_key(key).is_some());
        vectors.map(|(key, vector)| (key.clone(), vector.clone())).collect()
    }

    pub fn with_scales(self, scales: Scales) -> Self {
        Self { scales: Arc::new(scales), ..self }
    }

    /// Such encodings overrule calibration and rules.
    pub fn with_encodings(self, given: Given) -> Self {
        Self { given: Arc::new(given), ..self }
    }

    /// What the user should know of encodings that were given.
    pub fn note(&self) -> Option<String> {
        let Given { tensors, weights, in_float, unknown } = &*self.given;
        let left = unknown.first().map_or(String::new(), |first| {
            format!(" {} of its names, such as `{first}`, are not in the model.", unknown.len())
        });
        let count = tensors.len() + weights.len() + in_float.len();
        (count + unknown.len() > 0)
            .then(|| format!("The encodings file sets {count} tensors, and any others are calibrated.{left}"))
    }

    /// The rules that apply to a node, counted from 1.
    pub fn rules_of(&self, origin: &Origin, target: Target) -> Vec<usize> {
        (1..)
            .zip(&self.rules)
            .filter(|(_, rule)| rule.selectors.select(origin) && rule.selectors.are_for(target))
            .map(|(number, _)| number)
            .collect()
    }
}
