//! Spells out the operators that a vendor's flow does not run whole.

use std::collections::HashMap;

use driftscope_graph::op::{Binary, Norm, Reduce, SoftmaxKind, Unary};
use driftscope_graph::{Builder, DType, Graph, Op, ValueId};

use super::masks::masked_scores;
use crate::vendors::Tools;

pub fn apply(graph: &Graph, tools: &'static Tools, masked_softmax: bool) -> Graph {
    let (style, mut counts) = (Style { tools, masked_softmax }, HashMap::<String, usize>::new());
    graph.rewrite(|rw, value| {
        let (node, operands, start) = (&graph[value], rw.moved_inputs(value), rw.graph().len());
        let Some(result) = (node.dtype == DType::F32).then(|| decomposed(rw, style, &node.op, &operands)).flatten()
        else {
            return rw.copy(value);
        };
        let added = rw.graph().nodes().rev().take_while(|(step, _)| step.index() >= start);
        let steps: Vec<_> = added.filter_map(|(step, node)| Some((step, step_name(&node.op)?))).collect();
        for (step, name) in steps.into_iter().rev().filter(|(step, _)| *step != result || node.name.is_none()) {
            let label = format!("{}/{name}", node.origin.name);
            let count = counts.entry(label.clone()).and_modify(|count| *count += 1).or_default();
            rw.node_mut(step).step = Some(if *count == 0 { label } else { format!("{label}_{count}") }.into());
        }
        rw.stand_for(value, result)
    })
}

#[derive(Clone, Copy)]
struct Style {
    tools: &'static Tools,
    masked_softmax: bool,
}

fn step_name(op: &Op) -> Option<String> {
    let name = match op {
        Op::Unary(function) => format!("{function:?}"),
        Op::Binary(function) => format!("{function:?}"),
        Op::Reduce { kind, .. } => format!("{kind:?}"),
        Op::Softmax { .. } => "softmax".to_owned(),
        Op::MatMul | Op::Where => format!("{op:?}"),
        _ => return None,
    };
    Some(name.to_lowercase())
}

fn decomposed(b: &mut Builder, style: Style, op: &Op, operands: &[ValueId]) -> Option<ValueId> {
    match *op {
        Op::Attention { scale } => attention(b, style, scale, operands),
        _ => (style.tools.rewrites.spells_out)(b, op, operands),
    }
}

/// As PyTorch decomposes it, with the root of the scale on both the query and the key.
fn attention(b: &mut Builder, style: Style, scale: Option<f64>, operands: &[ValueId]) -> Option<ValueId> {
    let (query, key) = (operands[0], operands[1]);
    let (last, key_rank) = (b[query].rank()?.checked_sub(1)?, b[key].rank().filter(|&rank| rank >= 2)?);
    let scale = scale.or_else(|| Some(1.0 / (b[query].size(last)? as f64).sqrt()))?;
    let query = b.with_scalar(Binary::Mul, query, scale.abs().sqrt().copysign(scale));
    let key = b.transpose(key, key_rank, key_rank - 2, key_rank - 1);
    let key = b.with_scalar(Binary::Mul, key, scale.abs().sqrt());
    let mut scores = b.add(Op::MatMul, &[query, key]);
    if let Some(&mask) = operands.get(3) {
        let last = b[scores].rank()? - 1;
        scores = if style.masked_softmax {
            masked_scores(b, scores, mask, last)
        } else {
            b.binary(Binary::Add, scores, mask)
        };
    }
    // Neither flow keeps the guard against a row that is wholly masked.
    let softmax = Op::Softmax { axis: b[scores].rank()? - 1, kind: SoftmaxKind::Plain };
    let weights = decomposed(b, style, &softmax, &[scores]).unwrap_or_else(|| b.add(softmax, &[scores]));
    Some(b.add(Op::MatMul, &[weights, operands[2]]))
}

pub fn softmax(b: &mut Builder, x: ValueId, axis: usize, kind: SoftmaxKind) -> ValueId {
    let peak = b.reduce(Reduce::Max, x, &[axis], true);
    let shifted = b.binary(Binary::Sub, x, peak);
    let powers = b.unary(Unary::Exp, shifted);
    let total = b.reduce(Reduce::Sum, powers, &[axis], true);
    if kind == SoftmaxKind::Log {
        let logarithm = b.unary(Unary::Log, total);
        return b.binary(Binary::Sub, shifted, logarithm);
    }
    let inverse = b.unary(Unary::Reciprocal, total);
    b.binary(Binary::Mul, powers, inverse)
}

pub fn mean(b: &mut Builder, x: ValueId, axes: &[usize], keep: bool) -> Option<ValueId> {
    let count: f64 = axes.iter().map(|&axis| b[x].size(axis).map(|size| size as f64)).product::<Option<f64>>()?;
    let total = b.reduce(Reduce::Sum, x, axes, keep);
    Some(b.with_scalar(Binary::Mul, total, 1.0 / count))
}

pub fn norm(b: &mut Builder, norm: Norm, x: ValueId, affine: &[ValueId]) -> Option<ValueId> {
    let rank = b[x].rank()?;
    let axes: Vec<usize> = (rank.checked_sub(norm.axes)?..rank).collect();
    let deviation = if norm.centred {
        let centre = mean(b, x, &axes, true)?;
        b.binary(Binary::Sub, x, centre)
    } else {
        x
    };
    let square = b.binary(Binary::Mul, deviation, deviation);
    let variance = mean(b, square, &axes, true)?;
    let padded = b.with_scalar(Binary::Add, variance, norm.epsilon);
    let inverse = b.unary(Unary::Rsqrt, padded);
    let normalised = b.binary(Binary::Mul, deviation, inverse);
    Some(
        [Binary::Mul, Binary::Add]
            .into_iter()
            .zip(affine)
            .fold(normalised, |result, (op, &operand)| b.binary(op, result, operand)),
    )
}
