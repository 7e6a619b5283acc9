//! A target: a back end, a scheme and a chip.

use std::fmt;
use std::str::FromStr;

use driftscope_graph::{DType, Graph, did_you_mean};

use crate::TargetError;
use crate::chips::{Chip, Sdk};
use crate::edit::Edit;
use crate::vendors::{BACKENDS, Backend, FAKE_QUANT, FLOAT, FlowName, Runner, Tools, Vendor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Float(DType),
    /// fp16, with the running sums in fp16 too.
    HalfSums,
    Integer {
        activation_bits: u32,
        weight_bits: u32,
        blocks: bool,
        /// Whether only linear layers are quantized, each with its input by the range of each row.
        is_dynamic: bool,
    },
}

const fn integer(activation_bits: u32, weight_bits: u32, blocks: bool) -> Scheme {
    Scheme::Integer { activation_bits, weight_bits, blocks, is_dynamic: false }
}

const SCHEMES: [(Scheme, &str); 11] = [
    (Scheme::Float(DType::F32), "fp32"),
    (Scheme::Float(DType::F16), "fp16"),
    (Scheme::HalfSums, "fp16-sums"),
    (Scheme::Float(DType::BF16), "bf16"),
    (integer(8, 8, false), "8a8w"),
    (integer(16, 8, false), "16a8w"),
    (integer(16, 16, false), "16a16w"),
    (integer(8, 4, false), "8a4w"),
    (integer(16, 4, false), "16a4w"),
    (integer(16, 4, true), "16a4w-block"),
    (Scheme::Integer { activation_bits: 8, weight_bits: 4, blocks: true, is_dynamic: true }, "8da4w"),
];

impl Scheme {
    pub fn name(self) -> &'static str {
        SCHEMES.iter().find(|(scheme, _)| *scheme == self).map_or("custom", |(_, name)| name)
    }
}

/// The message for a name that is not among `known`.
pub(crate) fn unknown<'a>(kind: &str, given: &str, known: impl Iterator<Item = &'a str> + Clone) -> TargetError {
    let list = known.clone().collect::<Vec<_>>().join(", ");
    TargetError::Invalid(format!("`{given}` is not {kind}: expected one of {list}{}", did_you_mean(given, known)))
}

impl FromStr for Scheme {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        let name = text.to_lowercase().replace('_', "-");
        let found = SCHEMES.iter().find(|(_, known)| *known == name).map(|(scheme, _)| *scheme);
        found.ok_or_else(|| unknown("a scheme", text, SCHEMES.iter().map(|(_, name)| *name)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub backend: &'static Backend,
    /// May be left out where the artifact carries its own encodings.
    pub scheme: Option<Scheme>,
    /// The chip that the user named, which may be another back end's.
    pub named_chip: Option<Chip>,
    pub sdk: Sdk,
    /// Without one, the model's format decides.
    pub flow: Option<FlowName>,
}

impl Target {
    /// Whose flows it can follow.
    fn vendor(self) -> Option<&'static Vendor> {
        let Runner::FakeQuant = self.backend.runner else { return self.emulated().vendor() };
        let has_scheme = |backend: &&Backend| self.scheme.is_none_or(|scheme| backend.schemes.contains(&scheme.name()));
        let has_flow = |vendor: &Vendor| self.flow.is_none_or(|flow| vendor.flows.iter().any(|own| own.flow == flow));
        let accelerators = || BACKENDS.into_iter().filter(|backend| backend.vendor().is_some_and(has_flow));
        // A scheme that no accelerator has gets the flow of the one that has the most.
        accelerators().find(has_scheme).or_else(|| accelerators().max_by_key(|backend| backend.schemes.len()))?.vendor()
    }

    /// The tools of the flow that it follows.
    pub(crate) fn tools(self) -> Option<&'static Tools> {
        self.vendor()?.flows.iter().copied().find(|tools| self.flow.is_none_or(|flow| flow == tools.flow))
    }

    /// Fails if the flow that was asked for does not lead to it.
    pub fn check_flow(self) -> Result<(), TargetError> {
        match (self.flow, self.vendor(), self.tools()) {
            (Some(flow), Some(vendor), None) => Err(TargetError::Invalid(format!(
                "the {} flow does not lead to {}; leave out --flow, or give {}",
                flow.name, self.backend.name, vendor.flows[0].flow.name
            ))),
            _ => Ok(()),
        }
    }

    /// With the flow that reads this graph's format, unless one was asked for.
    pub fn for_graph(self, graph: &Graph) -> Self {
        let Some(Vendor { flows, .. }) = self.vendor() else { return Self { flow: None, ..self } };
        let own = flows.iter().find(|tools| graph.nodes().any(|(_, node)| node.origin.class == tools.flow.reads));
        Self { flow: self.flow.or(Some(own.unwrap_or(&flows[0]).flow)), ..self }
    }

    /// Our own back end for the same chips.
    fn emulated(self) -> &'static Backend {
        if let Runner::Simulator(backend) = self.backend.runner { backend } else { self.backend }
    }

    pub fn is_simulator(self) -> bool {
        matches!(self.backend.runner, Runner::Simulator(_))
    }

    /// Whether it stands for a chip, by our emulation or by the vendor's simulator.
    pub fn is_accelerator(self) -> bool {
        self.emulated().vendor().is_some()
    }

    /// The stage before its integer arithmetic.
    pub fn fake_quant(self) -> Self {
        Self { backend: &FAKE_QUANT, ..self }
    }

    /// The chip whose rules apply, if one is named or the vendor has a default.
    pub fn chip(self) -> Option<Chip> {
        let named = self.named_chip.filter(|chip| chip.backend() == self.emulated());
        Some(named.or(self.emulated().vendor()?.chips.default)?.with_sdk(self.sdk))
    }

    /// Whether it has the operators for what an edit asks.
    pub fn can_express(self, edit: &Edit) -> bool {
        match (edit, self.backend.vendor()) {
            (Edit::Rule { change, scope }, Some(vendor)) => {
                let has_one_observer = vendor.flows.iter().all(|tools| tools.quantizer.has_one_observer);
                (vendor.arithmetic.can_express)(change)
                    && !(has_one_observer && scope.is_some() && change.observer.is_some())
            }
            _ => true,
        }
    }

    /// Whether its flow can be given a weight's scales. torchao, which makes the dynamic layers, cannot.
    pub fn takes_searched_scales(self) -> bool {
        !matches!(self.scheme, Some(Scheme::Integer { is_dynamic: true, .. }))
            && self.tools().is_none_or(|tools| tools.takes_searched_scales)
    }

    /// The type that a float target computes in.
    pub fn float_type(self) -> Option<DType> {
        match self.scheme? {
            Scheme::Float(dtype) => Some(dtype),
            Scheme::HalfSums => Some(DType::F16),
            Scheme::Integer { .. } => None,
        }
    }
}

impl FromStr for Target {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        let (name, scheme) = text.split_once(':').map_or((text, None), |(name, scheme)| (name, Some(scheme)));
        let Some(backend) = BACKENDS.into_iter().find(|known| known.name.eq_ignore_ascii_case(name)) else {
            return Err(unknown("a back end", name, BACKENDS.iter().map(|known| known.name)));
        };
        let Backend { name, schemes, .. } = *backend;
        let parse = |text: &str| {
            let scheme = text.parse().ok().filter(|scheme: &Scheme| schemes.contains(&scheme.name()));
            scheme.ok_or_else(|| unknown(&format!("a scheme of {name}"), text, schemes.iter().copied()))
        };
        let scheme = scheme.map(parse).transpose()?.or((*backend == FLOAT).then_some(Scheme::Float(DType::F32)));
        Ok(Self { backend, scheme, named_chip: None, sdk: Sdk::NEWEST, flow: None })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.backend.name)?;
        self.scheme.map_or(Ok(()), |scheme| write!(f, ":{}", scheme.name()))
    }
}
