//! Norms, softmax, recurrent layers and embedding bags.

use driftscope_graph::op::{Binary, Cell, Compare, Norm, Reduce, SoftmaxKind};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::call::Call;
use super::create::dropout;
use super::{Many, One};
use crate::compose::{norm, rank, run_cell, select, shape, squeeze, statistics, unsqueeze};
use crate::error::Result;

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        "softmax" | "_softmax" => |b, c| softmax(b, c, SoftmaxKind::Plain),
        "_safe_softmax" => |b, c| softmax(b, c, SoftmaxKind::Guarded),
        "log_softmax" | "_log_softmax" => |b, c| softmax(b, c, SoftmaxKind::Log),
        "_weight_norm" => |b, c| {
            let (direction, kept) = (c.input()?, c.int("dim", 0)?);
            let axes: Vec<usize> = (0..rank(b, direction)?).filter(|&axis| axis as i64 != kept).collect();
            let length = norm(b, direction, 2.0, &axes, true);
            let factor = b.binary(Binary::Div, c.tensor("g")?, length);
            Ok(b.binary(Binary::Mul, direction, factor))
        },
        _ => return None,
    })
}

pub fn many(name: &str) -> Option<Many> {
    Some(match name {
        "batch_norm"
        | "native_batch_norm"
        | "_native_batch_norm_legit"
        | "_native_batch_norm_legit_no_training"
        | "instance_norm" => batch_norm,
        "layer_norm" | "native_layer_norm" | "rms_norm" | "_fused_rms_norm" => layer_norm,
        "group_norm" | "native_group_norm" => |b, c| {
            c.ignore(&["N", "C", "HxW"]);
            let groups = c.size(if c.has("group") { "group" } else { "num_groups" }, Size::ONE)?;
            group_norm(b, c, groups)
        },
        "native_dropout" => |b, c| {
            let (x, kept) = (dropout(c)?, b.scalar(DType::Bool, 1.0));
            let shape = shape(b, x)?;
            Ok(vec![x, b.expand(kept, &shape)])
        },
        "lstm" => |b, c| recurrent(b, c, Cell::Lstm),
        "gru" => |b, c| recurrent(b, c, Cell::Gru),
        "rnn_tanh" => |b, c| recurrent(b, c, Cell::Tanh),
        "rnn_relu" => |b, c| recurrent(b, c, Cell::Relu),
        "lstm_cell" => |b, c| single_step(b, c, Cell::Lstm),
        "gru_cell" => |b, c| single_step(b, c, Cell::Gru),
        "rnn_tanh_cell" => |b, c| single_step(b, c, Cell::Tanh),
        "rnn_relu_cell" => |b, c| single_step(b, c, Cell::Relu),
        "embedding_bag" | "_embedding_bag" | "_embedding_bag_forward_only" => embedding_bag,
        _ => return None,
    })
}

fn softmax(b: &mut Builder, c: &Call, kind: SoftmaxKind) -> Result<ValueId> {
    let (x, axis, rank) = c.input_along(b, 0)?;
    require!(rank > 0, "it needs an axis");
    let x = b.cast(x, c.dtype());
    Ok(b.add(Op::Softmax { axis, kind }, &[x]))
}

fn layer_norm(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let (x, axes, centred) = (c.input()?, c.sizes("normalized_shape")?.len(), c.name().ends_with("layer_norm"));
    let epsilon = c.float("eps", if centred { 1e-5 } else { f32::EPSILON.into() })?;
    let (weight, bias) = (c.optional_tensor("weight")?, c.optional_tensor("bias")?);
    let weight = weight.or_else(|| bias.map(|_| b.scalar(c.dtype(), 1.0)));
    let result = b.add(
        Op::Norm(Norm { axes, centred, epsilon }),
        &[Some(x), weight, bias].into_iter().flatten().collect::<Vec<_>>(),
    );
    let rank = rank(b, x)?;
    let statistics = statistics(b, x, &(rank.saturating_sub(axes)..rank).collect::<Vec<_>>(), centred, epsilon);
    Ok([&[result], &statistics[usize::from(!centred)..]].concat())
}

/// Applies the arguments `weight` and `bias` along axis 1.
fn channel_affine(b: &mut Builder, c: &Call, mut x: ValueId) -> Result<ValueId> {
    for (name, op) in [("weight", Binary::Mul), ("bias", Binary::Add)] {
        if let Some(vector) = c.optional_tensor(name)? {
            let vector = b.cast(vector, b[x].dtype);
            let spread = b.along_axis(vector, 1, rank(b, x)?);
            x = b.binary(op, x, spread);
        }
    }
    Ok(x)
}

fn group_norm(b: &mut Builder, c: &Call, groups: Size) -> Result<Vec<ValueId>> {
    let (shape, epsilon) = (shape(b, c.input()?)?, c.float("eps", 1e-5)?);
    require!(shape.len() >= 2, "it needs an axis of channels");
    let grouped = b.reshape(c.input()?, &[shape[0], groups, Size::REST]);
    let normalised = b.add(Op::Norm(Norm { axes: 1, centred: true, epsilon }), &[grouped]);
    let normalised = b.reshape(normalised, &shape);
    let [mean, factor] = statistics(b, grouped, &[2], true, epsilon);
    Ok(vec![channel_affine(b, c, normalised)?, squeeze(b, mean, &[2])?, squeeze(b, factor, &[2])?])
}

fn batch_norm(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["momentum"]);
    let (x, epsilon) = (c.input()?, c.float("eps", 1e-5)?);
    let stored = c.optional_tensor("running_mean")?.zip(c.optional_tensor("running_var")?);
    let from_input = c.flag("training", false)? | c.flag("use_input_stats", false)?;
    if let Some((mean, variance)) = stored {
        require!(!from_input, "it is in training mode; call model.eval() before exporting");
        let weight = c.optional_tensor("weight")?.unwrap_or_else(|| b.scalar(c.dtype(), 1.0));
        let bias = c.optional_tensor("bias")?.unwrap_or_else(|| b.scalar(c.dtype(), 0.0));
        let nothing = b.slice(mean, 0, Size::ZERO, Size::ZERO, 1);
        return Ok(vec![b.add(Op::BatchNorm { epsilon }, &[x, mean, variance, weight, bias]), nothing, nothing]);
    }
    if c.name() == "instance_norm" {
        let channels = b.size(x, 1);
        return group_norm(b, c, channels);
    }
    let axes: Vec<usize> = (0..rank(b, x)?).filter(|&axis| axis != 1).collect();
    let [mean, factor] = statistics(b, x, &axes, true, epsilon);
    let deviation = b.binary(Binary::Sub, x, mean);
    let normalised = b.binary(Binary::Mul, deviation, factor);
    Ok(vec![channel_affine(b, c, normalised)?, squeeze(b, mean, &axes)?, squeeze(b, factor, &axes)?])
}

fn single_step(b: &mut Builder, c: &Call, cell: Cell) -> Result<Vec<ValueId>> {
    let weights =
        [Some(c.tensor("w_ih")?), Some(c.tensor("w_hh")?), c.optional_tensor("b_ih")?, c.optional_tensor("b_hh")?];
    require!(weights[2].is_some() == weights[3].is_some(), "it needs both biases or neither");
    let x = unsqueeze(b, c.input()?, 0)?;
    let parts = run_cell(b, cell, x, &weights.into_iter().flatten().collect::<Vec<_>>(), &c.tensors("hx")?);
    parts.into_iter().map(|part| squeeze(b, part, &[0])).collect()
}

fn recurrent(b: &mut Builder, c: &Call, cell: Cell) -> Result<Vec<ValueId>> {
    let (layers, directions) = (c.count("num_layers", 1)?, 1 + usize::from(c.flag("bidirectional", false)?));
    let (weights, initial, batch_first) = (c.tensors("params")?, c.tensors("hx")?, c.flag("batch_first", false)?);
    let each = if c.flag("has_biases", true)? { 4 } else { 2 };
    supported!(weights.len() == layers * directions * each, "projections are not supported");
    require!(
        !(c.flag("train", false)? & (c.float("dropout", 0.0)? > 0.0)),
        "it is in training mode; call model.eval() before exporting"
    );
    let time_first = |b: &mut Builder, x| if batch_first { b.transpose(x, 3, 0, 1) } else { x };
    let (mut x, mut finals) = (time_first(b, c.input()?), vec![Vec::new(); initial.len()]);
    for layer in 0..layers {
        let mut outputs = Vec::new();
        for index in layer * directions..(layer + 1) * directions {
            let directed =
                |b: &mut Builder, x| if index % directions == 1 { b.add(Op::Flip(vec![0]), &[x]) } else { x };
            let start: Vec<ValueId> = initial.iter().map(|&part| select(b, part, 0, index.into())).collect();
            let sequence = directed(b, x);
            let parts = run_cell(b, cell, sequence, &weights[index * each..][..each], &start);
            outputs.push(directed(b, parts[0]));
            finals
                .iter_mut()
                .zip(parts)
                .for_each(|(finals, part)| finals.push(b.slice(part, 0, Size::Known(-1), Size::END, 1)));
        }
        x = b.add(Op::Concat { axis: 2 }, &outputs);
    }
    let output = time_first(b, x);
    Ok([output].into_iter().chain(finals.iter().map(|parts| b.add(Op::Concat { axis: 0 }, parts))).collect())
}

/// The results after the first serve only the backward pass.
fn embedding_bag(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["scale_grad_by_freq", "sparse"]);
    supported!(c.int("padding_idx", -1)? < 0, "a padding index is not supported");
    let (table, indices, mut offsets, mode) =
        (c.input()?, c.tensor("indices")?, c.tensor("offsets")?, c.int("mode", 0)?);
    if c.flag("include_last_offset", false)? {
        offsets = b.slice(offsets, 0, Size::ZERO, Size::Known(-1), 1);
    }
    let mut rows = b.add(Op::Gather { axis: 0 }, &[table, indices]);
    if let Some(weights) = c.optional_tensor("per_sample_weights")? {
        let weights = b.along_axis(weights, 0, 2);
        rows = b.binary(Binary::Mul, rows, weights);
    }
    let (count, shape) = (b.size(indices, 0), [b.size(offsets, 0), b.size(table, 1)]);
    let (places, offsets) = (b.indices(count, 1), b.cast(offsets, DType::I64));
    let begun = b.compare(Compare::GreaterEqual, places, offsets);
    let begun = b.cast(begun, DType::I64);
    let begun = b.reduce(Reduce::Sum, begun, &[1], false);
    let (bags, zero, one) =
        (b.with_scalar(Binary::Sub, begun, 1.0), b.scalar(c.dtype(), 0.0), b.scalar(c.dtype(), 1.0));
    let empty = b.expand(zero, &shape);
    let write =
        |b: &mut Builder, into, combine, updates| b.add(Op::Scatter { axis: 0, combine }, &[into, updates, bags]);
    let (start, combine) = if mode == 2 { (write(b, empty, None, rows), Binary::Max) } else { (empty, Binary::Add) };
    let mut result = write(b, start, Some(combine), rows);
    if mode == 1 {
        let sizes = write(b, empty, Some(Binary::Add), one);
        let sizes = b.binary(Binary::Max, sizes, one);
        result = b.binary(Binary::Div, result, sizes);
    }
    Ok([result].into_iter().chain([bags; 3].map(|bags| b.add(Op::Identity, &[bags]))).collect())
}
