//! Attention, rotary embeddings and recurrent layers.

use driftscope_graph::op::{Binary, Cell, Compare};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::call::Call;
use super::{Many, One};
use crate::compose::{
    additive_mask, band, fixed_size, rank, run_cell, select, shape, shared_heads, split_axis, unsqueeze,
};
use crate::error::Result;

pub fn one(op: &str) -> Option<One> {
    (op == "RotaryEmbedding").then_some(rotary)
}

pub fn many(op: &str) -> Option<Many> {
    Some(match op {
        "Attention" => attention,
        "RNN" | "GRU" | "LSTM" => recurrent,
        _ => return None,
    })
}

/// `[batch, heads, length, size]`, from that or from `[batch, length, heads * size]`.
fn by_head(b: &mut Builder, c: &Call, x: ValueId, attribute: &str) -> Result<ValueId> {
    c.ignore(&[attribute]);
    if rank(b, x)? == 4 {
        return Ok(x);
    }
    let split = split_axis(b, x, 2, &[c.count(attribute, 0)?.into(), Size::REST])?;
    Ok(b.transpose(split, 4, 1, 2))
}

/// Undoes [`by_head`] for a result like `x`.
fn like(b: &mut Builder, result: ValueId, x: ValueId) -> Result<ValueId> {
    let &[batch, length, _] = &shape(b, x)?[..] else { return Ok(result) };
    let swapped = b.transpose(result, 4, 1, 2);
    Ok(b.reshape(swapped, &[batch, length, Size::REST]))
}

fn attention(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["qk_matmul_output_mode", "softmax_precision"]);
    supported!(
        c.float("softcap", 0.0) == 0.0 && c.optional(6).is_none(),
        "a soft cap and padded caches are not supported"
    );
    let (query, mut caches) = (by_head(b, c, c.input(0)?, "q_num_heads")?, Vec::new());
    for position in [1, 2] {
        let fresh = by_head(b, c, c.input(position)?, "kv_num_heads")?;
        caches.push(c.optional(position + 3).map_or(fresh, |past| b.add(Op::Concat { axis: 2 }, &[past, fresh])));
    }
    let (dtype, mut masks) = (b[query].dtype, Vec::from_iter(c.optional(3)));
    if c.flag("is_causal", false) {
        let (queries, keys) = (b.size(query, 2), b.size(caches[0], 2));
        masks.push(band(b, queries, keys, Compare::LessEqual, Size::ZERO));
        supported!(
            c.optional(4).is_none(),
            "a causal mask with a past is not supported, because runtimes align it differently"
        );
    }
    let masks: Vec<ValueId> = masks.into_iter().map(|mask| additive_mask(b, mask, dtype)).collect();
    let mask = masks.into_iter().reduce(|first, second| b.binary(Binary::Add, first, second));
    let operands: Vec<ValueId> = [query, shared_heads(b, query, caches[0])?, shared_heads(b, query, caches[1])?]
        .into_iter()
        .chain(mask)
        .collect();
    let result = b.add(Op::Attention { scale: c.attribute("scale").map(|scale| scale.float.into()) }, &operands);
    Ok(vec![like(b, result, c.input(0)?)?, caches[0], caches[1]])
}

fn rotary(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let (x, interleaved) = (by_head(b, c, c.input(0)?, "num_heads")?, c.flag("interleaved", false));
    let turned = Some(c.int("rotary_embedding_dim", 0))
        .filter(|&size| size > 0)
        .map_or_else(|| fixed_size(b, x, 3), |size| Ok(size as usize))?;
    let mut waves = Vec::new();
    for table in [c.input(1)?, c.input(2)?] {
        let rows = c.optional(3).map_or(table, |positions| b.add(Op::Gather { axis: 0 }, &[table, positions]));
        let rows = b.slice(rows, 2, Size::ZERO, (turned / 2).into(), 1);
        waves.push(unsqueeze(b, rows, 1)?);
    }
    let (cuts, step) =
        if interleaved { ([(0, turned), (1, turned)], 2) } else { ([(0, turned / 2), (turned / 2, turned)], 1) };
    let [first, second] = cuts.map(|(start, end): (usize, usize)| b.slice(x, 3, start.into(), end.into(), step));
    let terms = [(first, waves[0]), (second, waves[1]), (first, waves[1]), (second, waves[0])]
        .map(|(part, wave)| b.binary(Binary::Mul, part, wave));
    let (halves, axis) = (
        [b.binary(Binary::Sub, terms[0], terms[1]), b.binary(Binary::Add, terms[2], terms[3])],
        if interleaved { 4 } else { 3 },
    );
    let (halves, outer) = ([unsqueeze(b, halves[0], axis)?, unsqueeze(b, halves[1], axis)?], b.sizes(x, 3));
    let joined = b.add(Op::Concat { axis }, &halves);
    let parts =
        [b.reshape(joined, &[&outer[..], &[turned.into()]].concat()), b.slice(x, 3, turned.into(), Size::END, 1)];
    let result = b.add(Op::Concat { axis: 3 }, &parts);
    like(b, result, c.input(0)?)
}

fn recurrent(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let activations: Vec<String> = c
        .attribute("activations")
        .iter()
        .flat_map(|list| &list.texts)
        .map(|name| String::from_utf8_lossy(name).to_lowercase())
        .collect();
    // Each gate of ours, by its place among ONNX's.
    let (cell, gates, usual): (_, &[usize], &[&str]) = match c.op {
        "LSTM" => (Cell::Lstm, &[0, 2, 3, 1], &["sigmoid", "tanh", "tanh"]),
        "GRU" => (Cell::Gru, &[1, 0, 2], &["sigmoid", "tanh"]),
        _ if activations.first().is_some_and(|name| name == "relu") => (Cell::Relu, &[0], &["relu"]),
        _ => (Cell::Tanh, &[0], &["tanh"]),
    };
    let is_plain = activations.iter().zip(usual.iter().cycle()).all(|(given, usual)| given == usual)
        && !c.flag("input_forget", false)
        && !c.flag("layout", false);
    supported!(
        is_plain && c.optional(4).or(c.optional(7)).is_none(),
        "other activations, peepholes, lengths and batch-first layouts are not supported"
    );
    require!(
        cell != Cell::Gru || c.flag("linear_before_reset", false),
        "only a GRU with linear_before_reset is supported"
    );
    let (x, size, direction) = (c.input(0)?, c.count("hidden_size", 0)?, c.text("direction", "forward"));
    let (dtype, batch): (DType, _) = (b[x].dtype, b.size(x, 1));
    let mut results = vec![Vec::new(); if cell == Cell::Lstm { 3 } else { 2 }];
    for index in 0..1 + usize::from(direction == "bidirectional") {
        let directed =
            |b: &mut Builder, x| if index == 1 || direction == "reverse" { b.add(Op::Flip(vec![0]), &[x]) } else { x };
        let reordered = |b: &mut Builder, (stacked, first): (ValueId, usize)| {
            let own = select(b, stacked, 0, index.into());
            let parts: Vec<ValueId> =
                gates.iter().map(|gate| b.narrow(own, 0, ((first + gate) * size).into(), size.into())).collect();
            b.add(Op::Concat { axis: 0 }, &parts)
        };
        let biases = c.optional(3).into_iter().flat_map(|bias| [(bias, 0), (bias, gates.len())]);
        let weights: Vec<ValueId> =
            [(c.input(1)?, 0), (c.input(2)?, 0)].into_iter().chain(biases).map(|each| reordered(b, each)).collect();
        let zero = b.scalar(dtype, 0.0);
        let initial = |position: usize| match c.optional(position) {
            Some(given) => select(b, given, 0, index.into()),
            None => b.expand(zero, &[batch, size.into()]),
        };
        let (initial, sequence): (Vec<ValueId>, _) = ((5..4 + results.len()).map(initial).collect(), directed(b, x));
        let parts = run_cell(b, cell, sequence, &weights, &initial);
        let outputs = directed(b, parts[0]);
        results[0].push(unsqueeze(b, outputs, 1)?);
        results[1..]
            .iter_mut()
            .zip(parts)
            .for_each(|(finals, part)| finals.push(b.slice(part, 0, Size::Known(-1), Size::END, 1)));
    }
    Ok(results.iter().enumerate().map(|(at, parts)| b.add(Op::Concat { axis: usize::from(at == 0) }, parts)).collect())
}
