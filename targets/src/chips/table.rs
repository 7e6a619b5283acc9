//! The chips, and their rules with a source for each.

use super::Consequence::{LeftOnCpu, Refused};
use super::{ChipRule, Sdk, patterns};
use crate::change::{Change, Grouping};
use crate::edit::Cure;
use crate::recipe::Options;
use crate::vendors::Backend;
use crate::vendors::arm::TOSA;
use crate::vendors::qualcomm::HTP;

/// Its chips have QNN's `soc_model` numbers.
pub type Architecture = (&'static Backend, &'static str, &'static [(&'static str, u32)]);

/// Qualcomm's are from ExecuTorch's `qc_schema.py`.
#[rustfmt::skip]
pub static ARCHITECTURES: &[Architecture] = &[
    (&HTP, "v68", &[("SA8295", 39), ("SA8540", 62), ("SM8350", 30), ("QCM6490", 93)]),
    (&HTP, "v69", &[("SM8450", 36), ("SM8475", 42), ("SXR2230P", 53)]),
    (&HTP, "v73", &[("SM8550", 43), ("SA8255", 52), ("SC8380XP", 60), ("QCS9100", 77), ("SM7675", 70), ("SM8635", 68),
                    ("SSG2115P", 46), ("SSG2125P", 58), ("SXR1230P", 45)]),
    (&HTP, "v75", &[("SM8650", 57)]),
    (&HTP, "v79", &[("SM8750", 69), ("SXR2330P", 75)]),
    (&HTP, "v81", &[("SM8850", 87), ("SA8797", 72), ("SM8845", 97), ("SC8480XP", 88), ("SAR2230P", 95), ("SW6100", 96)]),
    (&TOSA, "u55", &[("Ethos-U55", 0)]),
    (&TOSA, "u85", &[("Ethos-U85", 0)]),
];

const NARROW_OPERAND: Change = Change { second_operand_bits: Some(8), ..Change::NONE };
const ETHOS: &[&str] = &["u55", "u85"];

pub const RULES: &[ChipRule] = &[
    ChipRule {
        chips: &["v68", "v69"],
        lifted_in: None,
        consequence: Refused,
        what: "a matmul of two 16-bit operands, which needs v73 (QNN error 0xc26)",
        remedy: "Give the second operand 8 bits: in attention, an 8-bit KV cache.",
        cures: &[Cure::Option(Options { kv_8bit: Some(true), ..Options::NONE }), Cure::Setting(NARROW_OPERAND)],
        source: "ExecuTorch 1.6, htp_rules.py; seen in the simulator of SDK 2.51",
        breaks: patterns::wide_matmul,
    },
    ChipRule {
        chips: &["v68", "v69"],
        lifted_in: None,
        consequence: Refused,
        what: "a linear, convolution or layer norm with 16-bit inputs and weights, which needs v73 (QNN error 0xc26)",
        remedy: "Give the weights 8 bits.",
        cures: &[Cure::Setting(NARROW_OPERAND), Cure::Setting(Change { weight_bits: Some(8), ..NARROW_OPERAND })],
        source: "ExecuTorch 1.6, htp_rules.py",
        breaks: patterns::wide_layer,
    },
    ChipRule {
        chips: &["QCM6490", "SM7675", "SM8635"],
        lifted_in: None,
        consequence: Refused,
        what: "float nodes, since it has no fp16 arithmetic",
        remedy: "Quantize these nodes, for example with htp:16a8w.",
        cures: &[],
        source: "seen in the simulator of SDK 2.51",
        breaks: patterns::half_precision,
    },
    ChipRule {
        chips: &["v68"],
        lifted_in: Some(Sdk(2, 51)),
        consequence: Refused,
        what: "weights in blocks (LPBQ), which need v69, or SDK 2.51 as far as is known",
        remedy: "Use a newer SDK, or give these weights a scale for each channel.",
        cures: &[Cure::Setting(Change::grouping(Grouping::Channel)), Cure::Setting(Change::weights_by_channel(8))],
        source: "ExecuTorch 1.6, htp_rules.py; the simulator of SDK 2.51 accepts it",
        breaks: patterns::block_weights,
    },
    ChipRule {
        chips: &["v68", "v69", "v73", "v75", "v79", "v81"],
        lifted_in: Some(Sdk(2, 35)),
        consequence: Refused,
        what: "a masked softmax, which needs SDK 2.35",
        remedy: "Use a newer SDK, or add the mask to the scores.",
        cures: &[Cure::Option(Options { masked_softmax: Some(false), ..Options::NONE })],
        source: "ExecuTorch 1.6, Qualcomm's llama example",
        breaks: patterns::masked_softmax,
    },
    ChipRule {
        chips: ETHOS,
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "float arithmetic",
        remedy: "Quantize these nodes, for example with tosa:8a8w.",
        cures: &[],
        source: "ExecuTorch 1.6, ethosu/compile_spec.py",
        breaks: patterns::float_arithmetic,
    },
    ChipRule {
        chips: ETHOS,
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "operators that TOSA's integer profile lacks, such as sorting, grid sampling and cubic resizing",
        remedy: "Move them out of the model, or to its end.",
        cures: &[],
        source: "ExecuTorch 1.6, Arm operator_support/tosa_profile_supported_op_lists.py",
        breaks: patterns::outside_integer_profile,
    },
    ChipRule {
        chips: ETHOS,
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "tensors of more than 6 axes",
        remedy: "Merge some axes.",
        cures: &[],
        source: "ExecuTorch 1.6, Arm operator_support/tosa_supported_operators.py",
        breaks: |site| site.node.rank() > Some(6),
    },
    ChipRule {
        chips: ETHOS,
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "a transposed convolution that is dilated, or a max pool that is both dilated and strided",
        remedy: "Write it without dilation.",
        cures: &[],
        source: "ExecuTorch 1.6, Arm operator_support/convolution_support.py and pool_2d_support.py",
        breaks: patterns::odd_dilation,
    },
    ChipRule {
        chips: &["u55"],
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "comparisons, selections, boolean and bitwise operators",
        remedy: "Use arithmetic in their place, such as an additive mask, or an Ethos-U85.",
        cures: &[],
        source: "ExecuTorch 1.6, Arm operator_support/ethos_u55_support.py",
        breaks: patterns::logic,
    },
    ChipRule {
        chips: &["u55"],
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "gathers and scatters at indices that vary, such as an embedding or a cache update",
        remedy: "Do them outside the model, or use an Ethos-U85.",
        cures: &[],
        source: "ExecuTorch 1.6, Arm operator_support/ethos_u55_support.py",
        breaks: patterns::indexing,
    },
    ChipRule {
        chips: &["u55"],
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "a matmul with a 16-bit operand",
        remedy: "Give it 8-bit activations, or use an Ethos-U85.",
        cures: &[],
        source: "ExecuTorch 1.6, Arm operator_support/ethos_u55_support.py",
        breaks: patterns::matmul_over_8_bits,
    },
    ChipRule {
        chips: &["u55"],
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "weights of more than 8 bits",
        remedy: "Give the weights 8 bits.",
        cures: &[],
        source: "ExecuTorch 1.6, Arm operator_support/ethos_u55_support.py",
        breaks: |site| site.node.op.has_weights() && site.bits(1) > 8,
    },
    ChipRule {
        chips: &["u55"],
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "a resize, unless it is to the nearest pixel and by 2, 4 or 8",
        remedy: "Use such a resize, or an Ethos-U85.",
        cures: &[],
        source: "ExecuTorch 1.6, Arm operator_support/ethos_u55_support.py",
        breaks: patterns::free_resize,
    },
    ChipRule {
        chips: &["u55"],
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "a convolution in 3D, with a kernel over 64 wide or 4096 in all, with a stride over 3 and padding or dilation, or transposed with a stride over 2",
        remedy: "Split it into smaller ones, or use an Ethos-U85.",
        cures: &[],
        source: "ExecuTorch 1.6, Arm operator_support/convolution_support.py",
        breaks: patterns::large_convolution,
    },
    ChipRule {
        chips: &["u55"],
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "a pool with a kernel over 256 wide, an average pool with a stride over 3 or a batch, or a padded max pool with a stride over 3",
        remedy: "Split it into smaller ones, or use an Ethos-U85.",
        cures: &[],
        source: "ExecuTorch 1.6, Arm operator_support/pool_2d_support.py",
        breaks: patterns::large_pool,
    },
    ChipRule {
        chips: &["u55"],
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "a sum with more than 65536 elements along, before or after its axis",
        remedy: "Sum a smaller tensor, or use an Ethos-U85.",
        cures: &[],
        source: "ExecuTorch 1.6, Arm operator_support/reduce_sum_support.py",
        breaks: patterns::large_sum,
    },
    ChipRule {
        chips: &["u55"],
        lifted_in: None,
        consequence: LeftOnCpu,
        what: "a conversion from int32 or bool, or to bool",
        remedy: "Give the model these values in the type that it needs.",
        cures: &[],
        source: "ExecuTorch 1.6, Arm operator_support/ethos_u55_support.py",
        breaks: patterns::conversion,
    },
];
