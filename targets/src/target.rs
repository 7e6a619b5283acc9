//! Back ends and their schemes.

use std::fmt;
use std::str::FromStr;

use driftscope_graph::{DType, did_you_mean};

use crate::TargetError;
use crate::chips::{Chip, Sdk};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Float,
    FakeQuant,
    Tosa,
    Htp,
    /// Qualcomm's own, which is no lowering of ours.
    Simulator,
}

const BACKENDS: [(Backend, &str, &[&str], &str); 5] = [
    (Backend::Float, "float", &["fp32", "fp16", "bf16"], "every tensor rounded to the type"),
    (
        Backend::FakeQuant,
        "fakequant",
        &["8a8w", "16a8w", "16a16w", "8a4w", "16a4w", "16a4w-block"],
        "float operators between quantize and dequantize pairs",
    ),
    (Backend::Tosa, "tosa", &["8a8w", "16a8w", "fp32", "fp16"], "TOSA 1.0, as ExecuTorch's Arm back end lowers to it"),
    (
        Backend::Htp,
        "htp",
        &["fp16", "8a8w", "16a8w", "16a16w", "16a4w", "16a4w-block"],
        "Qualcomm's HTP, as it is publicly documented",
    ),
    (
        Backend::Simulator,
        "qnn-sim",
        &["fp16", "8a8w", "16a8w", "16a16w", "16a4w", "16a4w-block"],
        "Qualcomm's simulator on an ONNX file; needs onnxruntime-qnn",
    ),
];

impl Backend {
    pub fn all() -> impl Iterator<Item = Self> {
        BACKENDS.iter().map(|(backend, ..)| *backend)
    }

    pub fn name(self) -> &'static str {
        BACKENDS[self as usize].1
    }

    pub fn schemes(self) -> &'static [&'static str] {
        BACKENDS[self as usize].2
    }

    pub fn summary(self) -> &'static str {
        BACKENDS[self as usize].3
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    Float(DType),
    Integer { activation_bits: u32, weight_bits: u32, blocks: bool },
}

const fn integer(activation_bits: u32, weight_bits: u32, blocks: bool) -> Scheme {
    Scheme::Integer { activation_bits, weight_bits, blocks }
}

const SCHEMES: [(Scheme, &str); 9] = [
    (Scheme::Float(DType::F32), "fp32"),
    (Scheme::Float(DType::F16), "fp16"),
    (Scheme::Float(DType::BF16), "bf16"),
    (integer(8, 8, false), "8a8w"),
    (integer(16, 8, false), "16a8w"),
    (integer(16, 16, false), "16a16w"),
    (integer(8, 4, false), "8a4w"),
    (integer(16, 4, false), "16a4w"),
    (integer(16, 4, true), "16a4w-block"),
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

/// Whose export flow a target follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Vendor {
    Arm,
    Qualcomm,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Target {
    pub backend: Backend,
    /// May be left out where the artifact carries its own encodings.
    pub scheme: Option<Scheme>,
    /// The chip that the user named, which may be another back end's.
    pub named_chip: Option<Chip>,
    pub sdk: Sdk,
}

impl Target {
    pub(crate) fn vendor(self) -> Option<Vendor> {
        let arm_has_it = self.scheme.is_none_or(|scheme| Backend::Tosa.schemes().contains(&scheme.name()));
        match self.backend {
            Backend::Float => None,
            Backend::Tosa => Some(Vendor::Arm),
            Backend::FakeQuant if arm_has_it => Some(Vendor::Arm),
            Backend::FakeQuant | Backend::Htp | Backend::Simulator => Some(Vendor::Qualcomm),
        }
    }

    pub(crate) fn is_accelerator(self) -> bool {
        matches!(self.backend, Backend::Tosa | Backend::Htp)
    }

    /// The chip whose rules apply. `tosa` has none unless one is named.
    pub fn chip(self) -> Option<Chip> {
        let backend = if self.backend == Backend::Simulator { Backend::Htp } else { self.backend };
        let chip =
            [self.named_chip, Some(Chip::DEFAULT)].into_iter().flatten().find(|chip| chip.backend() == backend)?;
        Some(chip.with_sdk(self.sdk))
    }

    /// The type that a float target computes in.
    pub fn float_type(self) -> Option<DType> {
        if let Some(Scheme::Float(dtype)) = self.scheme { Some(dtype) } else { None }
    }
}

impl FromStr for Target {
    type Err = TargetError;

    fn from_str(text: &str) -> Result<Self, TargetError> {
        let (name, scheme) = text.split_once(':').map_or((text, None), |(name, scheme)| (name, Some(scheme)));
        let Some(&(backend, name, schemes, _)) =
            BACKENDS.iter().find(|(_, known, ..)| known.eq_ignore_ascii_case(name))
        else {
            return Err(unknown("a back end", name, BACKENDS.iter().map(|(_, name, ..)| *name)));
        };
        let parse = |text: &str| {
            let scheme = text.parse().ok().filter(|scheme: &Scheme| schemes.contains(&scheme.name()));
            scheme.ok_or_else(|| unknown(&format!("a scheme of {name}"), text, schemes.iter().copied()))
        };
        let scheme =
            scheme.map(parse).transpose()?.or((backend == Backend::Float).then_some(Scheme::Float(DType::F32)));
        Ok(Self { backend, scheme, named_chip: None, sdk: Sdk::NEWEST })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.backend.name())?;
        self.scheme.map_or(Ok(()), |scheme| write!(f, ":{}", scheme.name()))
    }
}
