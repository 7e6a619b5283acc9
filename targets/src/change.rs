//! A node's settings, and the changes that a rule makes to them.

use driftscope_graph::{DType, Graph};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::target::{Scheme, Target};
use crate::transform::Transforms;
use crate::vendors::Tools;

/// What a rule sets.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub struct Change {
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
    pub min_weight_scale: Option<f64>,
    pub rotate: Option<bool>,
    pub smooth: Option<bool>,
    pub equalize: Option<bool>,
    pub correct_bias: Option<bool>,
    pub split_output: Option<bool>,
    pub stream_scale: Option<f64>,
    pub norm_scale: Option<f64>,
}

impl Change {
    pub const NONE: Self = Self {
        float: None,
        scheme: None,
        activation_bits: None,
        weight_bits: None,
        second_operand_bits: None,
        activation_symmetric: None,
        weight_symmetric: None,
        granularity: None,
        block_size: None,
        observer: None,
        percentile: None,
        encoding: None,
        mask_value: None,
        min_weight_scale: None,
        rotate: None,
        smooth: None,
        equalize: None,
        correct_bias: None,
        split_output: None,
        stream_scale: None,
        norm_scale: None,
    };
    pub const FLOAT: Self = Self { float: Some(true), ..Self::NONE };
    pub const WIDE_ACTIVATIONS: Self = Self { activation_bits: Some(16), ..Self::NONE };
    /// Leaves out one value in a thousand at each end.
    pub const CLIPPED: Self = Self { percentile: Some(99.9), ..Self::NONE };

    pub const fn observer(observer: ObserverKind) -> Self {
        Self { observer: Some(observer), ..Self::NONE }
    }

    pub const fn grouping(grouping: Grouping) -> Self {
        Self { granularity: Some(grouping), ..Self::NONE }
    }

    pub const fn weights(bits: u32) -> Self {
        Self { weight_bits: Some(bits), ..Self::NONE }
    }

    pub const fn weights_by_channel(bits: u32) -> Self {
        Self { weight_bits: Some(bits), ..Self::grouping(Grouping::Channel) }
    }

    /// The keys of the transforms that it asks for.
    pub fn transforms(&self) -> impl Iterator<Item = &'static str> + use<> {
        let is_on = |switch: Option<bool>| switch == Some(true);
        let all = [
            ("rotate", is_on(self.rotate)),
            ("smooth", is_on(self.smooth)),
            ("equalize", is_on(self.equalize)),
            ("correct_bias", is_on(self.correct_bias)),
            ("split_output", is_on(self.split_output)),
            ("stream_scale", self.stream_scale.is_some()),
            ("norm_scale", self.norm_scale.is_some()),
        ];
        all.into_iter().filter(|(_, is_asked)| *is_asked).map(|(key, _)| key)
    }

    pub(crate) fn check_values(&self) -> std::result::Result<(), &'static str> {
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
            (
                self.min_weight_scale.is_none_or(|scale| scale > 0.0 && (scale as f32).is_normal()),
                "`min_weight_scale` must be positive",
            ),
            (
                self.norm_scale.into_iter().chain(self.stream_scale).all(|scale| (1e-6..=1e6).contains(&scale)),
                "`norm_scale` and `stream_scale` must be from 1e-6 to 1e6",
            ),
            (encoding_is_sound, "`encoding` needs a `min` below its `max`, or a positive `scale`"),
        ];
        checks.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, problem)| Err(problem))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Grouping {
    Tensor,
    Channel,
    Block,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ObserverKind {
    #[serde(alias = "minmax")]
    MinMax,
    MovingAverage,
    Percentile,
    Histogram,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected { min = .., max = .. } or { scale = .., zero_point = .. }"
)]
pub enum FixedEncoding {
    Range { min: f64, max: f64 },
    Exact { scale: f64, zero_point: i32 },
}

impl<'de> Deserialize<'de> for Scheme {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}

impl Serialize for Scheme {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        self.name().serialize(serializer)
    }
}

/// The codes that a tensor is quantized to, short of their scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Format {
    pub bits: u32,
    pub symmetric: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Settings {
    /// The type that the node computes in, if it is not quantized.
    pub float: Option<DType>,
    /// Whether the recipe takes it off the accelerator.
    #[serde(skip)]
    pub is_lifted: bool,
    #[serde(rename = "dynamic", skip_serializing_if = "std::ops::Not::not")]
    pub is_dynamic: bool,
    activation_bits: u32,
    activation_symmetric: Option<bool>,
    pub weight: Format,
    pub second_operand_bits: Option<u32>,
    #[serde(rename = "granularity")]
    pub grouping: Option<Grouping>,
    pub block_size: usize,
    pub observer: ObserverKind,
    pub percentile: f64,
    pub encoding: Option<FixedEncoding>,
    pub mask_value: Option<f64>,
    pub min_weight_scale: Option<f64>,
    pub correct_bias: bool,
    #[serde(flatten)]
    pub transforms: Transforms,
}

impl Settings {
    /// What a target gives a node that no rule selects.
    pub(crate) fn new(graph: &Graph, target: Target) -> Self {
        let (observer, grouping) = match target.tools() {
            Some(tools) => (tools.quantizer.defaults)(graph),
            None => (ObserverKind::Histogram, Some(Grouping::Channel)),
        };
        let mut settings = Self {
            float: None,
            is_lifted: false,
            is_dynamic: false,
            activation_bits: 8,
            activation_symmetric: None,
            weight: Format { bits: 8, symmetric: true },
            second_operand_bits: None,
            grouping,
            block_size: 32,
            observer,
            percentile: 99.99,
            encoding: None,
            mask_value: None,
            min_weight_scale: None,
            correct_bias: false,
            transforms: Transforms::default(),
        };
        if let Some(scheme) = target.scheme {
            settings.set_scheme(scheme);
        }
        settings
    }

    pub(crate) fn activation(&self, tools: &Tools) -> Format {
        let symmetric = self.activation_symmetric.unwrap_or((tools.quantizer.is_symmetric)(self.activation_bits));
        Format { bits: self.activation_bits, symmetric }
    }

    fn set_scheme(&mut self, scheme: Scheme) {
        match scheme {
            Scheme::Float(dtype) => self.float = Some(dtype),
            Scheme::HalfSums => self.float = Some(DType::F16),
            Scheme::Integer { activation_bits, weight_bits, blocks, is_dynamic } => {
                self.is_dynamic = is_dynamic;
                (self.float, self.activation_bits, self.weight.bits) = (None, activation_bits, weight_bits);
                self.grouping = if blocks {
                    Some(Grouping::Block)
                } else {
                    self.grouping.filter(|&grouping| grouping != Grouping::Block)
                };
            }
        }
    }

    pub(crate) fn apply(&mut self, rule: &Change, target: Target) {
        // A float target has no calibration, so it cannot quantize a node.
        if let Some(scheme) =
            rule.scheme.filter(|scheme| target.float_type().is_none() || matches!(scheme, Scheme::Float(_)))
        {
            self.set_scheme(scheme);
        }
        if let Some(float) = rule.float {
            self.is_lifted = float;
            self.float = if float { Some(DType::F32) } else { target.float_type() };
        }
        self.activation_bits = rule.activation_bits.unwrap_or(self.activation_bits);
        self.activation_symmetric = rule.activation_symmetric.or(self.activation_symmetric);
        self.weight.bits = rule.weight_bits.unwrap_or(self.weight.bits);
        self.weight.symmetric = rule.weight_symmetric.unwrap_or(self.weight.symmetric);
        self.second_operand_bits = rule.second_operand_bits.or(self.second_operand_bits);
        self.grouping = rule.granularity.or(rule.block_size.map(|_| Grouping::Block)).or(self.grouping);
        self.block_size = rule.block_size.unwrap_or(self.block_size);
        self.observer = rule.observer.or(rule.percentile.map(|_| ObserverKind::Percentile)).unwrap_or(self.observer);
        self.percentile = rule.percentile.unwrap_or(self.percentile);
        self.encoding = rule.encoding.or(self.encoding);
        self.min_weight_scale = rule.min_weight_scale.or(self.min_weight_scale);
        self.correct_bias = rule.correct_bias.unwrap_or(self.correct_bias);
        self.transforms.apply(rule);
        self.mask_value = rule.mask_value.or(self.mask_value);
    }
}
