//! What a mixture of experts needs: counting each expert's tokens, and a product for each group of rows.

use driftscope_graph::op::{Binary, Compare, Reduce, Unary};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::One;
use super::call::Call;
use crate::compose::{fixed_size, rank, select};
use crate::error::Result;

const MOST_GROUPS: usize = 4096;

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        "histc" => histogram,
        "_grouped_mm" | "transformers.grouped_mm_fallback" => grouped_product,
        _ => return None,
    })
}

fn histogram(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (bins, low, high) = (c.count("bins", 100)?, c.float("min", 0.0)?, c.float("max", 0.0)?);
    supported!(low < high, "it needs a `min` below its `max`");
    let x = b.reshape(c.input()?, &[Size::REST, Size::ONE]);
    let x = b.cast(x, DType::F64);
    let [from, to] =
        [(Compare::GreaterEqual, low), (Compare::LessEqual, high)].map(|(test, end)| b.compare_scalar(test, x, end));
    let mut place = x;
    for (op, number) in [(Binary::Sub, low), (Binary::Mul, bins as f64), (Binary::Div, high - low)] {
        place = b.with_scalar(op, place, number);
    }
    let place = b.unary(Unary::Clamp { min: 0.0, max: bins as f64 - 1.0 }, place);
    let (place, all) = (b.cast(place, DType::I64), b.indices(bins.into(), 0));
    let (is_here, is_inside) = (b.compare(Compare::Equal, place, all), b.binary(Binary::And, from, to));
    let counts = b.binary(Binary::And, is_here, is_inside);
    let counts = b.cast(counts, DType::I64);
    Ok(b.reduce(Reduce::Sum, counts, &[0], false))
}

/// Rows up to each offset go through that group's matrix, and rows after the last give zeros.
fn grouped_product(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, Some(matrices), offsets) = (c.input()?, c.at(1).tensor(), c.tensor("offs")?) else {
        refuse!("it needs matrices")
    };
    let groups = fixed_size(b, matrices, 0)?;
    supported!(
        rank(b, x)? == 2 && rank(b, matrices)? == 3 && groups <= MOST_GROUPS,
        "it needs rows, and up to {MOST_GROUPS} matrices"
    );
    let (offsets, mut start, mut parts) = (b.cast(offsets, DType::I64), Size::ZERO, Vec::new());
    for group in 0..groups {
        let (end, matrix) = (Size::Computed(select(b, offsets, 0, group.into())), select(b, matrices, 0, group.into()));
        let rows = b.slice(x, 0, std::mem::replace(&mut start, end), end, 1);
        parts.push(b.add(Op::MatMul, &[rows, matrix]));
    }
    let (count, width, zero) = (b.size(x, 0), b.size(matrices, 2), b.scalar(b[x].dtype, 0.0));
    let left = b.size_op(Binary::Sub, count, start);
    parts.push(b.expand(zero, &[left, width]));
    Ok(b.add(Op::Concat { axis: 0 }, &parts))
}
