//! The operator set. Every operator has one result; each variant's comment lists its operands.
//!
//! Operands in brackets are optional. Sizes and indices are integer tensors, so shapes follow the actual inputs.
//! The serialized names are part of the stored graph format: add to them, and never change one.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::dtype::DType;
use crate::encoding::Encoding;
pub use crate::mathematics::{MatrixFunction, Special};
use crate::maybe_infinite;
pub use crate::minifloat::Minifloat;
use crate::tensor::Tensor;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Op {
    /// A graph input.
    Input,
    #[serde(skip)]
    Constant(Tensor, ConstantKind),
    /// A mutable buffer as it is at the start of a step, with its initial value.
    #[serde(skip)]
    State(Tensor),

    /// x
    Identity,
    /// x
    Unary(Unary),
    /// a, b: of one type, broadcast
    Binary(Binary),
    /// a, b: of one type, broadcast
    Compare(Compare),
    /// condition, a, b: broadcast
    Where,
    /// condition, a, b: the whole of one of them. The other is not computed.
    Choose,
    /// x, condition: x, or this error if the condition holds
    Unless(Arc<str>),
    /// x
    Cast(DType),
    /// x: rounded to a narrow float type, and kept in its own
    RoundTo(DType),

    /// `x [.., k]`, `weight [n, k]`, `[bias]`
    Linear,
    /// `a [.., m, k]`, `b [.., k, n]`
    MatMul,
    /// `x [n, c, ..]`, `weight [out, c / groups, ..]` (`[c, out / groups, ..]` if transposed), `[bias]`
    Conv(Conv),
    /// `query [.., l, e]`, `key [.., s, e]`, `value [.., s, v]`, `[additive mask]`. A row with no visible key gives zeros.
    Attention { scale: Option<f64> },
    /// `x [t, batch, gates]` (already projected), `weight [gates, h]`, `bias [gates]`, `state [batch, h]`.
    /// Gives the state after each step; an LSTM's holds the hidden and then the cell values.
    Recurrent(Cell),
    /// The same, then `lengths [batch]` and `peepholes [3 h]`. Steps beyond a length are zeros, and one more step at
    /// the end has each sequence's last state.
    Gated(Arc<Gated>),

    /// As for a linear layer, a matrix product, a convolution, an attention or a sum. It keeps each running sum in fp16.
    HalfSums(Arc<Op>),

    /// x, mean, variance, weight, bias: the last four along axis 1, or single values
    BatchNorm { epsilon: f64 },
    /// x, `[weight]`, `[bias]`
    Norm(Norm),
    /// x
    Softmax { axis: usize, kind: SoftmaxKind },
    /// x
    Reduce { kind: Reduce, axes: Vec<usize>, keep: bool },
    /// x
    Scan { kind: Reduce, axis: usize },
    /// x: the index of the first greatest (or least) value, with the axis kept
    ArgExtreme { greatest: bool, axis: usize },
    /// x: the indices of a stable sort
    ArgSort { descending: bool, axis: usize },
    /// x: over its last axes
    Pool(Pool),
    /// x, sizes of its last axes
    Resize(Resize),
    /// `x [n, c, h, w]`, `grid [n, y, x, 2]`
    GridSample(GridSample),
    /// `x [.., n, 2]`: the unnormalised discrete Fourier transform of real and imaginary parts
    Fourier { inverse: bool },
    /// x, n: broadcast
    Special(Special),
    /// `a [.., m, n]`, `[b [.., p, q]]`: with the same leading axes
    Matrix(MatrixFunction),

    /// x, shape: one size may be -1
    Reshape,
    /// x
    Permute(Vec<usize>),
    /// x, shape: broadcast against each other
    Expand,
    /// x, start, end: counted from the end if negative, and clamped
    Slice { axis: usize, step: usize },
    /// x, shape, strides, offset: over x's elements in row-major order
    Strided,
    /// x
    Flip(Vec<usize>),
    /// any number of tensors
    Concat { axis: usize },
    /// x, amounts (before and after, for each axis; negative ones crop), value
    Pad(PadMode),
    /// x, indices: as many as axes from `axis` on, broadcast together and replacing those axes
    Gather { axis: usize },
    /// x, updates, indices: the inverse of `Gather`
    Scatter { axis: usize, combine: Option<Binary> },
    /// x: the size of one axis
    Size { axis: usize },
    /// start, end, step
    Range,
    /// x: the indices of its elements that are not zero, `[count, rank]`
    NonZero,
    /// `boxes [batch, n, 4]`, `scores [batch, classes, n]`, most for a class, IoU that suppresses, least score:
    /// `[count, 3]`, each a sample, a class and a box
    Suppress { centred: bool },
    /// `x [n, c, h, w]`, `regions [r, 4]`, `samples [r]`
    RoiAlign(RoiAlign),
    /// shape: standard normal draws, or uniform ones from 0 to 1
    Random { is_normal: bool, seed: u64 },

    /// x
    Quantize(Arc<Encoding>),
    /// x: rounded to 8 bits over the range of each row, which is its last `axes` axes, and kept as reals
    RoundRows { axes: usize, fit: RowFit },
    /// codes
    Dequantize(Arc<Encoding>),
    /// As for the float operator, on codes and an integer bias. Gives the accumulator.
    IntProduct(IntProduct),
    /// codes
    Rescale(Arc<Rescale>),
    /// codes, table
    Table(Table),
    /// codes minus their zero point: normalised, in fixed point with [`NORM_FRACTION_BITS`]. Epsilon is in squared steps.
    IntNorm(Norm),
    /// fixed-point powers, `[a table of reciprocals]`: each one's share of its last axis, as LiteRT's softmax rounds it.
    /// With a table that is in 15 bits, and else in `bits`.
    IntShares { bits: u32 },
}

/// How a runtime chooses a row's scale and zero point.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RowFit {
    /// LiteRT's two.
    Symmetric,
    Asymmetric,
    Xnnpack,
}

/// Fraction bits of [`Op::IntNorm`]'s result.
pub const NORM_FRACTION_BITS: u32 = 20;

/// The most points of an [`Op::Fourier`].
pub const MAX_FOURIER_POINTS: usize = 1 << 24;

/// Where a constant came from. Quantizers rewrite some kinds and leave others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ConstantKind {
    Parameter,
    /// A buffer or a tensor attribute.
    Stored,
    /// A number written as an operator's argument.
    Literal,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unary {
    Abs,
    Acos,
    Acosh,
    Asin,
    Asinh,
    Atan,
    Atanh,
    Ceil,
    Clamp {
        #[serde(with = "maybe_infinite")]
        min: f64,
        #[serde(with = "maybe_infinite")]
        max: f64,
    },
    Cos,
    Cosh,
    /// `scale * (x > 0 ? x : alpha * (exp(x * input_scale) - 1))`
    Elu {
        alpha: f64,
        scale: f64,
        input_scale: f64,
    },
    Erf,
    Erfc,
    Exp,
    Expm1,
    Floor,
    Gelu,
    GeluTanh,
    HardSigmoid,
    HardSwish,
    LeakyRelu(f64),
    Log,
    Log10,
    Log1p,
    Log2,
    LogSigmoid,
    /// To the nearest value of that type.
    Minifloat {
        format: Minifloat,
        saturates: bool,
    },
    Mish,
    Neg,
    /// Logical on booleans, bitwise on integers.
    Not,
    Pow(f64),
    Reciprocal,
    /// To the nearest integer, ties to even.
    Round,
    /// The same, ties away from zero.
    RoundAway,
    Rsqrt,
    Sigmoid,
    Sign,
    Silu,
    Sin,
    Sinh,
    Softplus {
        beta: f64,
        #[serde(with = "maybe_infinite")]
        threshold: f64,
    },
    Sqrt,
    Tan,
    Tanh,
    Trunc,
}

impl Unary {
    pub const RELU: Self = Self::Clamp { min: 0.0, max: f64::INFINITY };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Truncates on integers.
    Div,
    FloorDiv,
    /// The remainder with the divisor's sign.
    Mod,
    /// The remainder with the dividend's sign.
    Rem,
    Pow,
    Atan2,
    Max,
    Min,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Compare {
    Equal,
    NotEqual,
    Less,
    LessEqual,
    Greater,
    GreaterEqual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reduce {
    Sum,
    Mean,
    Product,
    Max,
    Min,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SoftmaxKind {
    Plain,
    /// Gives zeros, not NaN, for a row of -inf.
    Guarded,
    Log,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cell {
    Tanh,
    Relu,
    Gru,
    Lstm,
}

/// `slope[1] * function(slope[0] * x + offset)`
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Activation {
    pub function: Option<Unary>,
    pub slope: [f64; 2],
    pub offset: f64,
}

/// A recurrent layer with any of ONNX's options.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gated {
    pub cell: Cell,
    /// For the gates, for the new values, and for an LSTM's cell.
    pub activations: Vec<Activation>,
    /// How large the activations' arguments may be.
    #[serde(with = "maybe_infinite")]
    pub clip: f64,
    pub is_reversed: bool,
    /// Whether a GRU resets its state before the product, and not after.
    pub resets_first: bool,
    /// Whether an LSTM forgets as much as it takes in.
    pub couples_gates: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RoiAlign {
    pub size: [usize; 2],
    /// Along each axis of a bin. With 0, about one for each pixel.
    pub points: usize,
    pub scale: f64,
    /// Whether pixels' centres lie at halves.
    pub is_aligned: bool,
    pub takes_max: bool,
}

/// Layer norm, or RMS norm when it does not subtract the mean.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Norm {
    /// How many of the last axes are normalised together.
    pub axes: usize,
    pub centred: bool,
    pub epsilon: f64,
}

/// How a kernel slides along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slide {
    pub stride: usize,
    pub dilation: usize,
    /// Padding. For a transposed convolution, what is cropped from the result; negative values extend it.
    pub before: i64,
    pub after: i64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conv {
    /// One for each spatial axis.
    pub slides: Vec<Slide>,
    pub groups: usize,
    pub transposed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub kind: PoolKind,
    pub windows: Vec<Window>,
}

impl Pool {
    /// Whether an average is over anything but the input's own elements.
    pub fn counts_padding(&self) -> bool {
        let is_padded =
            |window: &Window| matches!(window, Window::Sliding { slide, .. } if slide.before + slide.after > 0);
        match self.kind {
            PoolKind::Average { count_padding, divisor } => {
                divisor.is_some() || (count_padding && self.windows.iter().any(is_padded))
            }
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PoolKind {
    Max,
    /// The position of the maximum among the pooled axes, flattened.
    ArgMax,
    /// On integers, TOSA's division by a fixed-point reciprocal.
    Average {
        count_padding: bool,
        divisor: Option<usize>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Window {
    Sliding {
        size: usize,
        slide: Slide,
        ceil: bool,
    },
    /// This many windows, spread over the axis.
    Adaptive(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Interpolation {
    Nearest,
    Linear,
    Cubic,
}

/// Where in the input an output pixel lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Coordinates {
    /// Top-left corners scale.
    Corner,
    /// Pixel centres scale.
    Centre,
    /// The same, but a single output pixel lies on the first input pixel.
    CentreUnlessSingle,
    /// The same, with the fraction of a pixel that the output's size drops shared between both ends.
    Symmetric,
    /// The first and last pixels coincide.
    Aligned,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resize {
    pub interpolation: Interpolation,
    pub coordinates: Coordinates,
    pub antialias: bool,
    /// For each resized axis, the factor to map coordinates by, if not the ratio of the sizes.
    pub factors: Vec<Option<f64>>,
    /// Without one, PyTorch's choices.
    pub filter: Option<Filter>,
}

impl Resize {
    /// Of two axes, to sizes that are given.
    pub fn bilinear(coordinates: Coordinates) -> Self {
        Self {
            interpolation: Interpolation::Linear,
            coordinates,
            antialias: false,
            factors: vec![None; 2],
            filter: None,
        }
    }
}

/// What ONNX lets a resize choose.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    /// The nearest pixel is the one above from this fraction on, or only beyond it if `ties_down`.
    pub nearest_from: f32,
    pub ties_down: bool,
    pub cubic_coefficient: f32,
    /// Whether pixels beyond the edge count for nothing, and not as the edge.
    pub excludes_outside: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GridSample {
    pub interpolation: Interpolation,
    /// `Constant` is zero.
    pub outside: PadMode,
    pub align_corners: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum PadMode {
    Constant,
    Reflect,
    Replicate,
    Circular,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Product {
    Linear,
    MatMul,
    Conv(Conv),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IntProduct {
    pub product: Product,
    /// Of the first two operands.
    pub zero_points: [i32; 2],
    /// A sum that needs more bits wraps, and is reported.
    pub accumulator_bits: u32,
}

/// TOSA's RESCALE: `clamp(((code - input_zero_point) * multiplier + half) >> shift + output_zero_point)`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rescale {
    pub input_zero_point: i32,
    /// Multiplier and shift: one pair, or one for each channel.
    pub factors: Vec<(i32, u8)>,
    /// The axis of the channels, counted from the last, which is 0.
    pub axis_from_end: usize,
    pub output_zero_point: i32,
    pub dtype: DType,
    pub range: (i64, i64),
    /// TOSA's DOUBLE_ROUND, which rounds at bit 31 first where the shift is larger.
    pub rounds_twice: bool,
    /// Low bits of the code that are cleared first.
    pub truncated_bits: u32,
    pub limit: RescaleLimit,
}

/// What TOSA requires of a rescale. Beyond it the result is unpredictable: it is clamped here, and reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RescaleLimit {
    None,
    /// With a 32-bit multiplier, the centred code fits as many bits as the shift has.
    Input,
    /// With a 16-bit multiplier, the scaled value fits 32 bits.
    Result,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Table {
    /// An entry for each code from `first` on.
    Direct { first: i32 },
    /// TOSA's 513 entries over int16, interpolated to an int32 with 7 fraction bits.
    Interpolated,
}

impl Op {
    /// Whether the result holds only elements of the operands, moved or repeated, so that codes serve as well as reals.
    pub fn only_moves_data(&self) -> bool {
        matches!(
            self,
            Self::Identity
                | Self::Where
                | Self::Choose
                | Self::Reshape
                | Self::Permute(_)
                | Self::Expand
                | Self::Slice { .. }
                | Self::Strided
                | Self::Flip(_)
                | Self::Concat { .. }
                | Self::Pad(_)
                | Self::Gather { .. }
                | Self::Scatter { combine: None, .. }
        )
    }

    /// How many operands it may have.
    pub fn operand_counts(&self) -> std::ops::RangeInclusive<usize> {
        match self {
            Self::HalfSums(op) => op.operand_counts(),
            Self::Input | Self::Constant(..) | Self::State(_) => 0..=0,
            Self::Binary(_) | Self::Compare(_) | Self::MatMul | Self::Resize(_) | Self::GridSample(_) => 2..=2,
            Self::Reshape | Self::Expand | Self::Table(_) | Self::Unless(_) | Self::Special(_) => 2..=2,
            Self::Matrix(_) | Self::IntShares { .. } => 1..=2,
            Self::Where | Self::Choose | Self::Slice { .. } | Self::Pad(_) | Self::Range | Self::RoiAlign(_) => 3..=3,
            Self::Linear | Self::Conv(_) | Self::IntProduct(_) => 2..=3,
            Self::Attention { .. } => 3..=4,
            Self::Recurrent(_) | Self::Strided => 4..=4,
            Self::BatchNorm { .. } | Self::Suppress { .. } => 5..=5,
            Self::Gated(_) => 6..=6,
            Self::Norm(_) => 1..=3,
            Self::Concat { .. } => 1..=usize::MAX,
            Self::Gather { .. } => 2..=usize::MAX,
            Self::Scatter { .. } => 3..=usize::MAX,
            _ => 1..=1,
        }
    }

    /// Whether operand 1 is a weight and operand 2 a bias.
    pub fn has_weights(&self) -> bool {
        matches!(self, Self::Linear | Self::Conv(_))
    }
}
