//! What a flow's quantizer does, operator by operator.

use driftscope_graph::{Class, Graph, Node, Op, Origin};

use crate::change::{Format, Grouping, ObserverKind};

/// What a quantizer does at a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Annotation {
    /// Nothing: its operands and its result are quantized only for their other neighbours.
    Skipped,
    /// Each operand and the result has an observer of its own.
    Observed,
    /// The same, if earlier nodes have had all its operands quantized.
    ObservedIfCoded,
    /// One observer sees the operands and the result.
    Shared,
    /// The same, if an earlier node has had its first operand quantized.
    SharedIfCoded,
    /// The result's least and greatest value are written over the operands' ranges, after each sample.
    Joined,
    /// The result has the first operand's encoding, and no say in it.
    Inherited,
    /// The same, if an earlier node has had that operand quantized.
    InheritedIfCoded,
}

/// How a node reads a float operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operand {
    Activation,
    /// Symmetric, by the least and greatest value of this one tensor.
    SymmetricApart,
    /// A layer's weights, and their grouping unless a rule says otherwise.
    Weight(Grouping),
    /// Weights with one scale and at least 8 bits, such as a norm's.
    Gain,
    /// An int32 at the input's scale times the weights'.
    Bias,
    /// An int32 over its own range, unless the node's weights have a scale for each channel.
    BiasApart,
    Float,
}

impl Operand {
    /// Whether its encoding comes from calibration.
    pub fn is_observed(self) -> bool {
        matches!(self, Self::Activation | Self::SymmetricApart)
    }
}

/// One operand of one node.
pub(crate) struct Edge<'a> {
    pub graph: &'a Graph,
    pub node: &'a Node,
    pub at: usize,
    /// Whether the operand is the same in every run.
    pub is_stored: bool,
    pub activation_bits: u32,
}

pub(crate) struct Quantizer {
    /// The observer, and the grouping of weights if it is the same for all layers.
    pub defaults: fn(&Graph) -> (ObserverKind, Option<Grouping>),
    /// How far each tensor moves a moving average.
    pub averaging: f64,
    /// Given a node and its operands.
    pub annotation: fn(&Node, &[&Node]) -> Annotation,
    pub operand: fn(&Edge) -> Operand,
    /// Whether it sees one operator where we compute several steps, which then have no encodings.
    pub is_whole: fn(&Origin) -> bool,
    /// Whether the flow puts an expand and a view before each of the node's operands, and a view after it. Each shows
    /// the tensor to its observer once more.
    pub is_between_views: fn(&Node) -> bool,
    /// Whether a node's result goes unquantized into the clamp that alone reads it, where activations are asymmetric.
    pub fuses: fn(&Node, &Node) -> bool,
    /// The scale and zero point that an operator's result always has.
    pub fixed_encoding: fn(&Op, Format) -> Option<(f64, i32)>,
    pub has_signed_codes: bool,
    /// Whether activations of so many bits are symmetric by default.
    pub is_symmetric: fn(u32) -> bool,
    /// A narrower range has its upper end raised.
    pub least_range: f64,
    /// Whether the zero point comes from the scale before that is rounded to float32, which decides a tie.
    pub rounds_scales_last: bool,
    /// For activations of so many bits.
    pub least_scale: fn(u32) -> f64,
    /// Given whether the weight has one scale, and the activations' bits.
    pub least_weight_scale: fn(bool, u32) -> f64,
    /// Whether a symmetric weight with one scale has the least code too, given the activations' bits and its own.
    pub uses_least_code: fn(u32, u32) -> bool,
    /// Whether a weight's scale is raised until the bias fits an int32.
    pub fits_biases: bool,
    /// Whether a tensor that is quantized for one reader is so for all.
    pub quantizes_for_all_readers: bool,
    pub has_narrow_cache: bool,
    /// Whether a node that a rule makes wider than its operand gets an observer of its own.
    pub parts_by_width: bool,
    /// Its observers leave out computed values of this size or more, such as masked scores, which are then clipped.
    pub passes_over: Option<f32>,
    /// Whether the kind of observer can be chosen only for the whole model.
    pub has_one_observer: bool,
    /// The operators that it leaves in float where 16 bits are asked for, by their names in any format.
    pub only_8_bits: &'static str,
}

impl Quantizer {
    pub const TORCH_AVERAGING: f64 = 0.01;
}

/// The node's operator, if it is of this class.
pub(crate) fn name_in(class: Class, origin: &Origin) -> Option<&str> {
    (origin.class == class).then(|| origin.short_op())
}

pub(crate) fn is_product_of_attention(node: &Node) -> bool {
    matches!(node.op, Op::MatMul) && name_in(Class::Torch, &node.origin) == Some("scaled_dot_product_attention")
}
