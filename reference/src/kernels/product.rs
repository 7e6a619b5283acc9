//! Linear, matmul and convolution, on floats and on codes.

use std::ops::AddAssign;

use driftscope_graph::op::{Conv, IntProduct, Product};
use driftscope_graph::{CHUNK, DType, Element, Tensor, broadcast_shape, element_count, fill_chunks};
use rayon::prelude::*;

use super::axes::{Around, fill_rows};
use super::conv::Convolution;
use super::overflow::{self, Overflow};
use crate::error::Result;
use crate::gemm::{Arithmetic, Float, Integer, Reals, RowMajor, Transposed, dot_rows, gemm};
use crate::simd;
use crate::simd::Isa;

/// Sums, and their shape.
pub type Sums<T> = (Vec<T>, Vec<usize>);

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
    let mut out = vec![A::Sum::default(); element_count(&shape)?];
    gemm(weight, 0..shape[shape.len() - 1], &Transposed { elements: x, depth }, &mut out, true);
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
        let mut out = vec![A::Sum::default(); self.shape.iter().product()];
        out.par_chunks_mut((m * n).max(1)).zip(&self.pairs).for_each(|(out, &(a, b))| {
            let (rows, elements) = (a * m..(a + 1) * m, &right[b * depth * n..][..depth * n]);
            if self.transposed {
                gemm(left, rows, &Transposed { elements, depth }, out, false);
            } else {
                gemm(left, rows, &RowMajor { elements, count: n }, out, false);
            }
        });
        (out, self.shape.clone())
    }
}

fn add_bias<T: Element + AddAssign>((sums, shape): &mut Sums<T>, bias: Option<&Tensor>, axis: usize) -> Result<()> {
    let Some(bias) = bias else { return Ok(()) };
    let Around { size, inner, .. } = Around::new(shape, axis)?;
    require!(bias.len() == size || bias.len() == 1, "its bias is not for {size} channels");
    let bias = bias.reshaped([bias.len()])?.expanded(&[size])?;
    let (bias, row) = (bias.values::<T>(), if inner == 1 { size } else { inner });
    fill_rows(sums, row, |start, chunk| {
        simd!(for (index, out) in (start / row..).zip(chunk.chunks_exact_mut(row)) {
            if inner == 1 {
                out.iter_mut().zip(&*bias).for_each(|(out, &bias)| *out += bias);
            } else {
                let bias = bias[index % size];
                out.iter_mut().for_each(|out| *out += bias);
            }
        });
    });
    Ok(())
}

fn finish(mut sums: Sums<f32>, bias: Option<&Tensor>, axis: usize, dtype: DType) -> Result<Tensor> {
    require!(dtype.is_float(), "it needs floats");
    add_bias(&mut sums, bias, axis)?;
    Ok(Tensor::new(sums.1, sums.0).cast(dtype))
}

/// `reals` are the weight's own elements, or what its codes stand for.
pub fn linear(x: &Tensor, weight: &Tensor, reals: &dyn Reals, bias: Option<&Tensor>) -> Result<Tensor> {
    const FEW_ROWS: usize = 4;
    let ((depth, shape), values) = (linear_shape(x, weight)?, x.values::<f32>());
    let sums = if !x.is_empty() && x.len() <= FEW_ROWS * depth {
        let rows = weight.shape()[0];
        let by_weight_row = Tensor::new([rows, x.len() / depth], dot_rows(reals, rows, &values, depth));
        (by_weight_row.permuted(&[1, 0])?.bits().to_vec(), shape)
    } else {
        linear_sums(&Float::new(Isa::current(), reals, depth), &values, depth, shape)?
    };
    finish(sums, bias, x.rank() - 1, x.dtype())
}

/// `a` times `b`, or times `b` with its last two axes swapped, in f32.
pub fn float_matmul(a: &Tensor, b: &Tensor, transposed: bool) -> Result<Tensor> {
    let stacks = Stacks::new(a, b, transposed)?;
    let left = Float::new(Isa::current(), a, stacks.sizes[1]);
    let (sums, shape) = stacks.sums(&left, &b.values());
    Ok(Tensor::new(shape, sums))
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

pub fn conv(conv: &Conv, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let convolution = Convolution::new(conv, x.shape(), weight)?;
    let left = Float::new(Isa::current(), &convolution.weight, convolution.depth());
    let sums = convolution.winograd(x).map_or_else(|| convolution.sums(&left, &x.values(), 0.0), Ok)?;
    finish(sums, bias, 1, x.dtype())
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
    fn sums<A>(
        &self,
        left: &A,
        (right, zero): (&[A::Element], A::Element),
        bias: Option<&Tensor>,
    ) -> Result<Sums<A::Sum>>
    where
        A: Arithmetic<Sum: Element + AddAssign>,
    {
        let mut sums = match self {
            Self::Linear { depth, shape } => linear_sums(left, right, *depth, shape.clone())?,
            Self::Stacks(stacks) => stacks.sums(left, right),
            Self::Patches(convolution) => convolution.sums(left, right, zero)?,
        };
        let channel_axis = if matches!(self, Self::Patches(_)) { 1 } else { sums.1.len() - 1 };
        add_bias(&mut sums, bias, channel_axis)?;
        Ok(sums)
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
    let added = if op.accumulator_bits == 32 { bias.map_or(0.0, overflow::bound) } else { f64::INFINITY };
    #[cfg(target_arch = "x86_64")]
    if !matches!(&pairing, Pairing::Patches(conv) if conv.is_depthwise())
        && let Some((bytes, right, zero)) = crate::gemm::Bytes::new(isa, left, right, depth, added)
    {
        let (sums, shape) = pairing.sums(&bytes, (&right, zero), bias)?;
        return Ok((Tensor::new(shape, sums), None));
    }
    let (left, right, zero) = Integer::new(isa, left, right, depth);
    if let Some(short) = left.in_i32(added) {
        let (sums, shape) = pairing.sums(&short, (&right, zero), bias)?;
        return Ok((Tensor::new(shape, sums), None));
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
        return Ok((Tensor::new(shape, sums), overflow));
    }
    let mut narrow = vec![0; sums.len()];
    fill_chunks(&mut narrow, CHUNK, |start, chunk| {
        simd!(chunk.iter_mut().zip(&sums[start..]).for_each(|(out, &sum)| *out = sum as i32))
    });
    Ok((Tensor::new(shape, narrow), overflow))
}
