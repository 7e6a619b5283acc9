//! Linear, matmul and convolution, on floats and on codes.

use driftscope_graph::op::{Binary, Conv, IntProduct, Product};
use driftscope_graph::{CHUNK, DType, Encoding, Tensor, broadcast_shape, element_count, fill_chunks};
use rayon::prelude::*;

use super::axes::{Around, fill_rows};
use super::binary::Number;
use super::conv::Convolution;
use super::followers::{Follower, Steps};
use super::overflow::{self, Overflow};
use super::quantize::Coded;
use crate::error::Result;
use crate::gemm::{Arithmetic, Finish, Float, Integer, Order, Reals, RowMajor, Transposed, dot_rows, gemm};
use crate::scratch::Scratch;
use crate::simd;
use crate::simd::Isa;

/// Sums, and their shape.
pub type Sums<T> = (Scratch<T>, Vec<usize>);

/// The depth of `x [.., k]` times `weight [n, k]`, and the result's shape.
fn linear_shape(x: &Tensor, weight: &Tensor) -> Result<(usize, Vec<usize>)> {
    match (x.shape().split_last(), weight.shape()) {
        (Some((depth, rows)), [count, weight_depth]) if depth == weight_depth => {
            Ok((*depth, [rows, &[*count]].concat()))
        }
        _ => refuse!("the input's last axis must be as long as the weight's rows"),
    }
}

fn linear_sums<A: Arithmetic>(weight: &A, x: &[A::Element], depth: usize, shape: Vec<usize>) -> Result<Sums<A::Sum>> {
    let mut out = Scratch::new(element_count(&shape)?);
    gemm(weight, 0..shape[shape.len() - 1], &Transposed { elements: x, depth }, &mut out, Order::ByColumn);
    Ok((out, shape))
}

/// A product of two stacks of matrices.
struct Stacks {
    /// For each result, which matrix of each operand gives it.
    pairs: Vec<(usize, usize)>,
    sizes: [usize; 3],
    shape: Vec<usize>,
    /// Whether the right matrices are stored transposed.
    transposed: bool,
}

impl Stacks {
    fn new(a: &Tensor, b: &Tensor, transposed: bool) -> Result<Self> {
        let (Some((a_stack, &[m, depth])), Some((b_stack, &[rows, columns]))) =
            (a.shape().split_last_chunk(), b.shape().split_last_chunk())
        else {
            refuse!("both operands need two axes or more");
        };
        let (b_depth, n) = if transposed { (columns, rows) } else { (rows, columns) };
        require!(depth == b_depth, "the inner sizes {depth} and {b_depth} differ");
        let stack = broadcast_shape(&[a_stack, b_stack])?;
        let shape = [&stack[..], &[m, n]].concat();
        element_count(&shape)?;
        let numbered =
            |own: &[usize]| Tensor::new(own, (0..own.iter().product::<usize>() as i64).collect()).expanded(&stack);
        let (left, right) = (numbered(a_stack)?, numbered(b_stack)?);
        let pairs =
            left.bits::<i64>().iter().zip(right.bits::<i64>()).map(|(&a, &b)| (a as usize, b as usize)).collect();
        Ok(Self { pairs, sizes: [m, depth, n], shape, transposed })
    }

    fn sums<A: Arithmetic>(&self, left: &A, right: &[A::Element]) -> Sums<A::Sum> {
        let [m, depth, n] = self.sizes;
        let mut out = Scratch::new(self.shape.iter().product());
        out.par_chunks_mut((m * n).max(1)).zip(&self.pairs).for_each(|(out, &(a, b))| {
            let (rows, elements) = (a * m..(a + 1) * m, &right[b * depth * n..][..depth * n]);
            if self.transposed {
                gemm(left, rows, &Transposed { elements, depth }, out, Order::ByRow(&|_, _, _| ()));
            } else {
                gemm(left, rows, &RowMajor { elements, count: n }, out, Order::ByRow(&|_, _, _| ()));
            }
        });
        (out, self.shape.clone())
    }
}

/// A bias with one element for each of `size` channels.
fn for_channels(bias: &Tensor, size: usize) -> Result<Tensor> {
    require!(bias.len() == size || bias.len() == 1, "its bias is not for {size} channels");
    Ok(bias.reshaped([bias.len()])?.expanded(&[size])?)
}

/// For channels on the last axis.
fn add_bias<T: Number>((sums, shape): &mut Sums<T>, bias: Option<&Tensor>) -> Result<()> {
    let Some(bias) = bias else { return Ok(()) };
    let bias = for_channels(bias, shape[shape.len() - 1])?;
    let bias = bias.values::<T>();
    fill_rows(sums, bias.len(), |_, chunk| {
        simd!(for out in chunk.chunks_exact_mut(bias.len()) {
            out.iter_mut().zip(&*bias).for_each(|(out, &bias)| *out = T::apply(Binary::Add, *out, bias));
        });
    });
    Ok(())
}

/// Runs `work` with a step that adds a convolution's bias, and does `then`.
fn with_bias<T: Number>(
    convolution: &Convolution,
    bias: Option<&Tensor>,
    then: Finish<T>,
    work: impl FnOnce(Finish<T>) -> Result<Sums<T>>,
) -> Result<Sums<T>> {
    let Some(bias) = bias else { return work(then) };
    let bias = for_channels(bias, convolution.weight.shape()[0])?;
    let bias = bias.values::<T>();
    work(&|plane, start, sums| {
        let bias = bias[plane % bias.len()];
        simd!(sums.iter_mut().for_each(|sum| *sum = T::apply(Binary::Add, *sum, bias)));
        then(plane, start, sums);
    })
}

fn floats((sums, shape): Sums<f32>, dtype: DType) -> Result<Tensor> {
    require!(dtype.is_float(), "it needs floats");
    Ok(sums.into_tensor(shape).cast(dtype))
}

/// `reals` are the weight's own elements, or what its codes stand for.
pub fn linear(x: &Tensor, weight: &Tensor, reals: &dyn Reals, bias: Option<&Tensor>) -> Result<Tensor> {
    const FEW_ROWS: usize = 4;
    let ((depth, shape), values) = (linear_shape(x, weight)?, x.values::<f32>());
    let mut sums = if !x.is_empty() && x.len() <= FEW_ROWS * depth {
        let rows = weight.shape()[0];
        let by_weight_row = Tensor::new([rows, x.len() / depth], dot_rows(reals, rows, &values, depth));
        let mut sums = Scratch::new(by_weight_row.len());
        sums.copy_from_slice(by_weight_row.permuted(&[1, 0])?.bits());
        (sums, shape)
    } else {
        linear_sums(&Float::new(Isa::current(), reals, depth), &values, depth, shape)?
    };
    add_bias(&mut sums, bias)?;
    floats(sums, x.dtype())
}

/// `a` times `b`, or times `b` with its last two axes swapped, in f32.
pub fn float_matmul(a: &Tensor, b: &Tensor, transposed: bool) -> Result<Tensor> {
    let stacks = Stacks::new(a, b, transposed)?;
    let left = Float::new(Isa::current(), a, stacks.sizes[1]);
    let (sums, shape) = stacks.sums(&left, &b.values());
    Ok(sums.into_tensor(shape))
}

pub fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.dtype().is_float() {
        return Ok(float_matmul(a, b, false)?.cast(a.dtype()));
    }
    // Plain integers are rare and may be of any width, so they take the slow way.
    let Stacks { pairs, sizes: [m, depth, n], shape, .. } = Stacks::new(a, b, false)?;
    let (left, right) = (a.values::<i64>(), b.values::<i64>());
    let sum = |at: usize| {
        let ((a, b), row, column) = (pairs[at / (m * n)], at / n % m, at % n);
        let term = |k: usize| left[(a * m + row) * depth + k].wrapping_mul(right[(b * depth + k) * n + column]);
        (0..depth).map(term).fold(0, i64::wrapping_add)
    };
    Ok(Tensor::new(&shape[..], (0..pairs.len() * m * n).map(sum).collect()).cast(a.dtype()))
}

/// With an `encoding`, the weight is its codes and the convolution is not transposed. The result goes through
/// `followers`.
pub fn conv(
    conv: &Conv,
    x: &Tensor,
    (weight, encoding): (&Tensor, Option<&Encoding>),
    bias: Option<&Tensor>,
    followers: &[Follower],
) -> Result<Tensor> {
    let convolution = Convolution::new(conv, x.shape(), weight)?;
    let coded = encoding.map(|encoding| Coded::new(weight, encoding)).transpose()?;
    let reals: &dyn Reals = match &coded {
        Some(coded) => coded,
        None => &convolution.weight,
    };
    let steps = Steps::new(followers, &convolution.shape())?;
    let left = Float::new(Isa::current(), reals, convolution.depth());
    let sums = with_bias(&convolution, bias, &|plane, start, sums| steps.apply(plane, start, sums), |finish| {
        convolution.winograd(x, reals, finish).map_or_else(|| convolution.sums(&left, (&x.values(), 0.0), finish), Ok)
    })?;
    floats(sums, x.dtype())
}

/// Codes in the narrowest type that the integer product takes. PyTorch carries 16-bit codes as int32.
fn narrowed(codes: &Tensor, zero_point: i32) -> Result<Tensor> {
    let holds = |dtype: DType, value: i64| dtype.integer_range().is_some_and(|(min, max)| (min..=max).contains(&value));
    if codes.dtype().size() <= 2 && holds(codes.dtype(), zero_point.into()) {
        return Ok(codes.clone());
    }
    let values = codes.values::<i32>();
    let (low, high) =
        simd!(values.iter().fold((zero_point, zero_point), |(low, high), &code| (low.min(code), high.max(code))));
    match [DType::I16, DType::U16].into_iter().find(|&dtype| holds(dtype, low.into()) && holds(dtype, high.into())) {
        Some(dtype) => Ok(codes.cast(dtype)),
        None => refuse!("codes from {low} to {high} need more than 16 bits"),
    }
}

/// How the operands of an integer product meet.
enum Pairing {
    Linear { depth: usize, shape: Vec<usize> },
    Stacks(Stacks),
    Patches(Convolution),
}

impl Pairing {
    /// The bias is added with wrapping.
    fn sums<A>(&self, left: &A, right: (&[A::Element], A::Element), bias: Option<&Tensor>) -> Result<Sums<A::Sum>>
    where
        A: Arithmetic<Sum: Number>,
    {
        let mut sums = match self {
            Self::Linear { depth, shape } => linear_sums(left, right.0, *depth, shape.clone())?,
            Self::Stacks(stacks) => stacks.sums(left, right.0),
            Self::Patches(conv) => {
                return with_bias(conv, bias, &|_, _, _| (), |finish| conv.sums(left, right, finish));
            }
        };
        add_bias(&mut sums, bias)?;
        Ok(sums)
    }

    /// For sums that fit an i32 until their bias is added, where each product is within `bound`.
    fn narrow_sums<A: Arithmetic<Sum = i32>>(
        &self,
        left: &A,
        right: (&[A::Element], A::Element),
        bias: Option<&Tensor>,
        bound: f64,
    ) -> Result<(Tensor, Option<Overflow>)> {
        let (sums, shape) = self.sums(left, right, bias)?;
        let Some(bias) = bias else { return Ok((sums.into_tensor(shape), None)) };
        let channel_axis = if matches!(self, Self::Patches(_)) { 1 } else { shape.len() - 1 };
        let Around { outer, size, inner } = Around::new(&shape, channel_axis)?;
        let bias = for_channels(bias, size)?;
        let bias = bias.values::<i64>();
        // Only a channel with a huge bias can have wrapped, and taking the bias off again shows whether it has.
        let at_risk = (0..size).filter(|&channel| (bias[channel] as f64).abs() + bound > i32::MAX.into());
        let unwrapped = at_risk.flat_map(|channel| {
            let (bias, sums) = (bias[channel], &sums);
            let own = (0..outer).flat_map(move |at| &sums[(at * size + channel) * inner..][..inner]);
            own.map(move |sum| f64::from(sum.wrapping_sub(bias as i32)) + bias as f64)
        });
        let overflow = Overflow::among(unwrapped, 32);
        Ok((sums.into_tensor(shape), overflow))
    }
}

/// With `channels_last`, a convolution's weight is `[out, .., c / groups]`.
pub fn integer(
    op: &IntProduct,
    [a, b]: [&Tensor; 2],
    bias: Option<&Tensor>,
    channels_last: bool,
) -> Result<(Tensor, Option<Overflow>)> {
    let (isa, [a_zero, b_zero]) = (Isa::current(), op.zero_points);
    let (a, b) = (&narrowed(a, a_zero)?, &narrowed(b, b_zero)?);
    let pairing = match &op.product {
        Product::Linear => linear_shape(a, b).map(|(depth, shape)| Pairing::Linear { depth, shape })?,
        Product::MatMul => Pairing::Stacks(Stacks::new(a, b, false)?),
        Product::Conv(conv) if channels_last => Pairing::Patches(Convolution::channels_last(conv, a.shape(), b)?),
        Product::Conv(conv) => Pairing::Patches(Convolution::new(conv, a.shape(), b)?),
    };
    let (left, right, depth) = match &pairing {
        Pairing::Linear { depth, .. } => ((b, b_zero), (a, a_zero), *depth),
        Pairing::Stacks(stacks) => ((a, a_zero), (b, b_zero), stacks.sizes[1]),
        Pairing::Patches(conv) => ((&conv.weight, b_zero), (a, a_zero), conv.depth()),
    };
    // Only a 32-bit accumulator's sums are given as i32.
    let is_narrow = op.accumulator_bits == 32 && bias.is_none_or(|bias| bias.dtype().size() <= 4);
    let bound = depth as f64 * overflow::bound(a) * overflow::bound(b);
    #[cfg(target_arch = "x86_64")]
    if is_narrow
        && !matches!(&pairing, Pairing::Patches(conv) if conv.is_depthwise())
        && let Some((bytes, right, zero)) = crate::gemm::Bytes::new(isa, left, right, depth)
    {
        return pairing.narrow_sums(&bytes, (&right, zero), bias, bound);
    }
    let (left, right, zero) = Integer::new(isa, left, right, depth);
    if let Some(short) = left.in_i32().filter(|_| is_narrow) {
        return pairing.narrow_sums(&short, (&right, zero), bias, bound);
    }
    let ((mut sums, shape), spare) = (pairing.sums(&left, (&right, zero), bias)?, 64 - op.accumulator_bits);
    let wrapped = |sum: i64| sum << spare >> spare;
    let mut overflow = None;
    if sums
        .par_chunks(CHUNK)
        .any(|sums| simd!(sums.iter().fold(0, |changed, &sum| changed | (sum ^ wrapped(sum)))) != 0)
    {
        overflow = Overflow::among(sums.iter().map(|&sum| sum as f64), op.accumulator_bits);
        sums.iter_mut().for_each(|sum| *sum = wrapped(*sum));
    }
    if op.accumulator_bits > 32 {
        return Ok((sums.into_tensor(shape), overflow));
    }
    let mut narrow = vec![0; sums.len()];
    fill_chunks(&mut narrow, CHUNK, |start, chunk| {
        simd!(chunk.iter_mut().zip(&sums[start..]).for_each(|(out, &sum)| *out = sum as i32))
    });
    Ok((Tensor::new(shape, narrow), overflow))
}
