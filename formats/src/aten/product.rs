//! Matrix products.

use driftscope_graph::op::{Binary, IntProduct, Product};
use driftscope_graph::{Builder, DType, Encoding, Granularity, Op, Size, ValueId};

use super::One;
use super::call::Call;
use crate::compose::{axis, matmul, rank, scaled, transposed_weight};
use crate::einsum::einsum;
use crate::error::Result;

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        "linear" => |b, c| {
            let (x, weight, bias) = (c.input()?, c.tensor("weight")?, c.optional_tensor("bias")?);
            if rank(b, weight)? == 2 && bias.is_none_or(|bias| b[bias].rank() == Some(1)) {
                return Ok(b.add(Op::Linear, &[x, weight].into_iter().chain(bias).collect::<Vec<_>>()));
            }
            let weight = b.permute(weight, (0..rank(b, weight)?).rev().collect());
            let product = matmul(b, x, weight)?;
            Ok(bias.map_or(product, |bias| b.binary(Binary::Add, product, bias)))
        },
        "matmul" | "mm" | "bmm" | "mv" | "dot" | "vdot" => |b, c| matmul(b, c.input()?, second(c, 1)?),
        "_int_mm" => |b, c| {
            let sum = IntProduct { product: Product::MatMul, zero_points: [0; 2], accumulator_bits: 32 };
            Ok(b.add(Op::IntProduct(sum), &[c.input()?, second(c, 1)?]))
        },
        "addmm" | "baddbmm" | "addmv" | "addbmm" | "addr" => add_product,
        "outer" => |b, c| {
            let (column, row) = (b.reshape(c.input()?, &[Size::REST, Size::ONE]), second(c, 1)?);
            let (column, row) = (b.cast(column, c.dtype()), b.cast(row, c.dtype()));
            Ok(b.binary(Binary::Mul, column, row))
        },
        "einsum" => |b, c| {
            c.ignore(&["path"]);
            einsum(b, c.text("equation", "")?, &c.tensors("tensors")?)
        },
        "tensordot" => tensordot,
        "inner" => |b, c| {
            let (x, y) = (c.input()?, second(c, 1)?);
            if rank(b, x)?.min(rank(b, y)?) == 0 {
                Ok(b.binary(Binary::Mul, x, y))
            } else {
                contract(b, [x, y], &[(-1, -1)])
            }
        },
        "linalg_multi_dot" => |b, c| {
            let factors = c.tensors("tensors")?;
            factors[1..].iter().try_fold(factors[0], |product, &next| matmul(b, product, next))
        },
        "_trilinear" => |b, c| {
            c.ignore(&["unroll_dim"]);
            let (operands, axes) =
                ([c.input()?, second(c, 1)?, second(c, 2)?], c.ints("expand1")?.len() + rank(b, c.input()?)?);
            let without = |name: &str| {
                c.ints(name).map(|gone| {
                    ('a'..='z')
                        .zip(0..axes as i64)
                        .filter(|(_, axis)| !gone.contains(axis))
                        .map(|(letter, _)| letter)
                        .collect::<String>()
                })
            };
            einsum(
                b,
                &format!(
                    "{},{},{}->{}",
                    without("expand1")?,
                    without("expand2")?,
                    without("expand3")?,
                    without("sumdim")?
                ),
                &operands,
            )
        },
        "bilinear" => |b, c| {
            let product = einsum(b, "...i,oij,...j->...o", &[c.input()?, c.tensor("weight")?, c.tensor("input2")?])?;
            Ok(c.optional_tensor("bias")?.map_or(product, |bias| b.binary(Binary::Add, product, bias)))
        },
        _ => return None,
    })
}

/// A linear layer on int8 codes whose results are scaled by channel, as one with quantized weights.
pub fn scaled_after_its_sums(b: &mut Builder, sums: ValueId, scales: ValueId) -> Option<ValueId> {
    let source =
        |value: ValueId| b.graph().behind(value).find(|&step| !matches!(b[step].op, Op::Identity | Op::Cast(_)));
    let (Op::Linear, &[x, weight]) = (&b[sums].op, &b[sums].inputs[..]) else { return None };
    let (stored, scales) = (source(weight)?, b[source(scales)?].constant()?);
    let (values, kind) = if let Op::Constant(values, kind) = &b[stored].op { (values, *kind) } else { return None };
    // An exporter may have folded the codes' conversion to float.
    let are_codes = match values.dtype() {
        DType::F32 => values.bits::<f32>().iter().all(|&own| own == f32::from(own as i8)),
        dtype => dtype == DType::I8,
    };
    let fits = b[sums].dtype == DType::F32 && scales.shape() == [b[stored].size(0)?];
    if !are_codes || !fits || !scales.values::<f64>().iter().all(|&scale| scale > 0.0) {
        return None;
    }
    let codes = values.cast(DType::I8);
    let encoding = Encoding {
        granularity: Granularity::Axis(0),
        scales: scales.values().into_owned(),
        ..Encoding::per_tensor(DType::I8, (-128, 127), 1.0, 0)
    };
    let codes = b.add(Op::Constant(codes, kind), &[]);
    b.node_mut(codes).origin = b[stored].origin.clone();
    let reals = b.add(Op::Dequantize(encoding.into()), &[codes]);
    Some(b.add(Op::Linear, &[x, reals]))
}

fn second(c: &Call, position: usize) -> Result<ValueId> {
    c.at(position).tensor().ok_or_else(|| problem!("it needs two tensors to multiply"))
}

fn add_product(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (bias, left, right, beta, alpha) =
        (c.input()?, second(c, 1)?, second(c, 2)?, c.float("beta", 1.0)?, c.float("alpha", 1.0)?);
    if let Some(weight) =
        transposed_weight(b, right).filter(|_| beta == 1.0 && alpha == 1.0 && b[bias].rank() == Some(1))
    {
        return Ok(b.add(Op::Linear, &[left, weight, bias]));
    }
    let product = match c.name() {
        "addr" => einsum(b, "i,j->ij", &[left, right])?,
        "addbmm" => einsum(b, "bik,bkj->ij", &[left, right])?,
        _ => matmul(b, left, right)?,
    };
    let product = scaled(b, product, alpha);
    if beta == 0.0 {
        return Ok(product);
    }
    let bias = scaled(b, bias, beta);
    Ok(b.binary(Binary::Add, product, bias))
}

fn tensordot(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let pairs = Vec::from_iter(c.ints("dims_self")?.into_iter().zip(c.ints("dims_other")?));
    contract(b, [c.input()?, second(c, 1)?], &pairs)
}

/// Sums over these pairs of axes.
fn contract(b: &mut Builder, operands: [ValueId; 2], pairs: &[(i64, i64)]) -> Result<ValueId> {
    let ranks = [rank(b, operands[0])?, rank(b, operands[1])?];
    require!(ranks.iter().all(|rank| (1..=26).contains(rank)), "its operands need 1 to 26 axes");
    let (left, mut right): (Vec<char>, Vec<char>) =
        (('A'..).take(ranks[0]).collect(), ('a'..).take(ranks[1]).collect());
    for &(own, other) in pairs {
        right[axis(other, ranks[1])?] = left[axis(own, ranks[0])?];
    }
    einsum(b, &format!("{},{}", String::from_iter(left), String::from_iter(right)), &operands)
}
