//! Qualcomm's chips, and what each refuses.

use std::fmt;
use std::sync::Arc;

use driftscope_graph::{Graph, Op, Origin, ValueId, did_you_mean};

use crate::target::unknown;
use crate::{Result, TargetError};

/// From ExecuTorch's `qc_schema.py`.
const ARCHITECTURES: [(u32, &[&str]); 6] = [
    (68, &["SA8295", "SA8540", "SM8350", "QCM6490"]),
    (69, &["SM8450", "SM8475", "SXR2230P"]),
    (73, &["SM8550", "SA8255", "SC8380XP", "QCS9100", "SM7675", "SM8635", "SSG2115P", "SSG2125P", "SXR1230P"]),
    (75, &["SM8650"]),
    (79, &["SM8750", "SXR2330P"]),
    (81, &["SA8797", "SM8850", "SM8845", "SC8480XP", "SAR2230P", "SW6100"]),
];

/// Qualcomm's simulator refuses fp16 for these.
const WITHOUT_FP16: [&str; 3] = ["QCM6490", "SM7675", "SM8635"];

/// The first architecture that multiplies two 16-bit operands.
const WIDE_PRODUCTS: u32 = 73;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chip {
    name: Option<&'static str>,
    architecture: u32,
}

impl Default for Chip {
    fn default() -> Self {
        Self { name: Some("SM8650"), architecture: 75 }
    }
}

impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name {
            Some(name) => write!(f, "{name} (v{})", self.architecture),
            None => write!(f, "v{}", self.architecture),
        }
    }
}

/// Nodes that a chip would not compile.
#[derive(Clone, Debug)]
pub struct Refusal {
    pub nodes: Vec<Arc<Origin>>,
    pub reason: String,
    pub remedy: String,
}

impl Chip {
    pub fn named(given: &str) -> Result<Self> {
        let all = || {
            ARCHITECTURES.iter().flat_map(|&(architecture, names)| names.iter().map(move |&name| (name, architecture)))
        };
        let found = all().find(|(name, _)| name.eq_ignore_ascii_case(given));
        found.map(|(name, architecture)| Self { name: Some(name), architecture }).ok_or_else(|| {
            let suggestion = did_you_mean(given, all().map(|(name, _)| name));
            TargetError::Invalid(format!(
                "chip `{given}` is not known; give its architecture with --arch instead{suggestion}"
            ))
        })
    }

    /// Takes `v73` or `73`.
    pub fn with_architecture(given: &str) -> Result<Self> {
        let number = given.trim_start_matches(['v', 'V']).parse().ok();
        let found = ARCHITECTURES.iter().find(|(architecture, _)| Some(*architecture) == number);
        found.map(|&(architecture, _)| Self { name: None, architecture }).ok_or_else(|| {
            let known = ARCHITECTURES.map(|(architecture, _)| format!("v{architecture}"));
            unknown("an architecture", given, known.iter().map(String::as_str))
        })
    }

    /// What this chip refuses of a graph that has its quantize and dequantize pairs, or its roundings.
    pub(crate) fn refusals(self, graph: &Graph) -> Vec<Refusal> {
        let is_wide = |value: ValueId| matches!(&graph[graph.skip_identities(value)].op, Op::Dequantize(encoding) if encoding.bits() > 8);
        let fixed = graph.fixed_values();
        let matching = |test: &dyn Fn(&driftscope_graph::Node) -> bool| -> Vec<Arc<Origin>> {
            let mut nodes: Vec<_> = graph
                .nodes()
                .filter(|(value, node)| !fixed[value.index()] && test(node))
                .map(|(_, node)| node.origin.clone())
                .collect();
            nodes.dedup();
            nodes
        };
        let mut refusals = Vec::new();
        if self.architecture < WIDE_PRODUCTS {
            refusals.push(Refusal {
                nodes: matching(&|node| {
                    let multiplies = node.op.has_weights() || matches!(node.op, Op::MatMul) || matches!(node.op, Op::Norm(norm) if norm.centred);
                    multiplies && node.inputs.len() > 1 && node.inputs[..2].iter().all(|&operand| is_wide(operand))
                }),
                reason: format!("{self} refuses two 16-bit operands, which need v{WIDE_PRODUCTS} or later"),
                remedy: "Make the second operand 8 bits wide: `second_operand_bits = 8` in a recipe rule for matmuls and norms (in attention, an 8-bit KV cache), or `weight_bits = 8` for layers with weights.".to_owned(),
            });
        }
        if self.name.is_some_and(|name| WITHOUT_FP16.contains(&name)) {
            refusals.push(Refusal {
                nodes: matching(&|node| matches!(node.op, Op::RoundTo(_))),
                reason: format!("{self} has no fp16 arithmetic"),
                remedy: "Quantize these nodes, for example with htp:16a8w.".to_owned(),
            });
        }
        refusals.retain(|refusal| !refusal.nodes.is_empty());
        refusals
    }
}
