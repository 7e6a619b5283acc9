//! Recurrent layers. Those that PyTorch has too become the same operator as its own.

use std::sync::Arc;

use driftscope_graph::op::{Activation, Cell, Gated, Unary};
use driftscope_graph::{Builder, Op, Size, ValueId};

use super::Many;
use super::call::Call;
use crate::compose::{fixed_size, run_cell, select, unsqueeze};
use crate::error::Result;

pub fn many(op: &str) -> Option<Many> {
    ["RNN", "GRU", "LSTM"].contains(&op).then_some(recurrent)
}

/// Those that take an alpha or a beta take the next of each list.
fn activations(c: &Call, names: &[String]) -> Result<Vec<Activation>> {
    let listed = |key: &str| c.attribute(key).map_or(Vec::new(), |own| own.floats.clone()).into_iter().map(f64::from);
    let (mut alphas, mut betas) = (listed("activation_alpha"), listed("activation_beta"));
    let activation = |name: &String| {
        let plain = |function: Unary| Activation { function: Some(function), slope: [1.0; 2], offset: 0.0 };
        let (mut alpha, mut beta) =
            (|default| alphas.next().unwrap_or(default), |default| betas.next().unwrap_or(default));
        Ok(match &**name {
            "relu" => plain(Unary::RELU),
            "tanh" => plain(Unary::Tanh),
            "sigmoid" => plain(Unary::Sigmoid),
            "softplus" => plain(Unary::Softplus { beta: 1.0, threshold: f64::INFINITY }),
            "leakyrelu" => plain(Unary::LeakyRelu(alpha(0.01))),
            "elu" => plain(Unary::Elu { alpha: alpha(1.0), scale: 1.0, input_scale: 1.0 }),
            "affine" => Activation { function: None, slope: [alpha(1.0), 1.0], offset: beta(0.0) },
            "hardsigmoid" => {
                Activation { slope: [alpha(0.2), 1.0], offset: beta(0.5), ..plain(Unary::Clamp { min: 0.0, max: 1.0 }) }
            }
            "scaledtanh" => Activation { slope: [beta(1.0), alpha(1.0)], ..plain(Unary::Tanh) },
            other => unsupported!("its activation `{other}` is not supported"),
        })
    };
    names.iter().map(activation).collect()
}

/// Each part of the state after every step, and after the last.
type Direction = (ValueId, Vec<ValueId>);

fn plain_direction(b: &mut Builder, own: &Gated, x: ValueId, weights: &[ValueId], initial: &[ValueId]) -> Direction {
    let directed = |b: &mut Builder, x| if own.is_reversed { b.add(Op::Flip(vec![0]), &[x]) } else { x };
    let sequence = directed(b, x);
    let parts = run_cell(b, own.cell, sequence, weights, initial);
    (directed(b, parts[0]), parts.iter().map(|&part| b.slice(part, 0, Size::Known(-1), Size::END, 1)).collect())
}

fn any_direction(
    b: &mut Builder,
    own: Gated,
    x: ValueId,
    weights: &[ValueId],
    initial: &[ValueId],
    [lengths, peepholes]: [Option<ValueId>; 2],
) -> Direction {
    let projected = b.add(Op::Linear, &Vec::from_iter([x, weights[0]].into_iter().chain(weights.get(2).copied())));
    let (zero, steps, batch, size) = (b.scalar(b[x].dtype, 0.0), b.size(x, 0), b.size(x, 1), b.size(weights[1], 1));
    let (all, state) = (b.size_value(steps), b.add(Op::Concat { axis: 1 }, initial));
    let lengths = lengths.unwrap_or_else(|| b.expand(all, &[batch]));
    let operands =
        [projected, weights[1], weights.get(3).copied().unwrap_or(zero), state, lengths, peepholes.unwrap_or(zero)];
    let states = b.add(Op::Gated(Arc::new(own)), &operands);
    let parts =
        Vec::from_iter([Size::ZERO, size][..initial.len()].iter().map(|&start| b.narrow(states, 2, start, size)));
    (b.narrow(parts[0], 0, Size::ZERO, steps), parts.iter().map(|&part| b.narrow(part, 0, steps, Size::ONE)).collect())
}

fn recurrent(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let names = c.attribute("activations").into_iter().flat_map(|list| &list.texts);
    let names = Vec::from_iter(names.map(|name| String::from_utf8_lossy(name).to_lowercase()));
    // Each gate of ours, by its place among ONNX's.
    let (cell, gates, usual): (_, &[usize], &[&str]) = match c.op {
        "LSTM" => (Cell::Lstm, &[0, 2, 3, 1], &["sigmoid", "tanh", "tanh"]),
        "GRU" => (Cell::Gru, &[1, 0, 2], &["sigmoid", "tanh"]),
        _ if names.first().is_some_and(|name| name == "relu") => (Cell::Relu, &[0], &["relu"]),
        _ => (Cell::Tanh, &[0], &["tanh"]),
    };
    let (direction, clip) = (c.text("direction", "forward"), c.float("clip", f64::INFINITY));
    let (resets_first, couples_gates) =
        (cell == Cell::Gru && !c.flag("linear_before_reset", false), c.flag("input_forget", false));
    require!(clip >= 0.0, "its clip must not be negative");
    let is_plain = names.iter().zip(usual.iter().cycle()).all(|(given, usual)| given == usual)
        && !(resets_first || couples_gates || clip.is_finite() || c.optional(4).or(c.optional(7)).is_some());
    let names = if names.is_empty() { Vec::from_iter(usual.iter().map(|&own| own.to_owned())) } else { names };
    let (activations, is_batch_first) = (activations(c, &names)?, c.flag("layout", false));
    let time_first = |b: &mut Builder, x| if is_batch_first { b.transpose(x, 3, 0, 1) } else { x };
    let (x, size) = (
        time_first(b, c.input(0)?),
        c.count("hidden_size", fixed_size(b, c.input(2)?, 2).map_or(0, |own| own as i64))?,
    );
    let (zero, batch) = (b.scalar(b[x].dtype, 0.0), b.size(x, 1));
    let mut results = vec![Vec::new(); if cell == Cell::Lstm { 3 } else { 2 }];
    for index in 0..1 + usize::from(direction == "bidirectional") {
        let reordered = |b: &mut Builder, (stacked, first): (ValueId, usize)| {
            let own = select(b, stacked, 0, index.into());
            let parts: Vec<ValueId> =
                gates.iter().map(|gate| b.narrow(own, 0, ((first + gate) * size).into(), size.into())).collect();
            b.add(Op::Concat { axis: 0 }, &parts)
        };
        let biases = c.optional(3).into_iter().flat_map(|bias| [(bias, 0), (bias, gates.len())]);
        let weights: Vec<ValueId> =
            [(c.input(1)?, 0), (c.input(2)?, 0)].into_iter().chain(biases).map(|each| reordered(b, each)).collect();
        let initial = |position: usize| match c.optional(position) {
            Some(given) => select(b, given, usize::from(is_batch_first), index.into()),
            None => b.expand(zero, &[batch, size.into()]),
        };
        let (initial, is_reversed) =
            (Vec::from_iter((5..4 + results.len()).map(initial)), index == 1 || direction == "reverse");
        let activations = activations.iter().copied().cycle().skip(index * usual.len()).take(usual.len()).collect();
        let own = Gated { cell, activations, clip, is_reversed, resets_first, couples_gates };
        let peepholes = c.optional(7).map(|all| select(b, all, 0, index.into()));
        let (outputs, finals) = match is_plain {
            true => plain_direction(b, &own, x, &weights, &initial),
            false => any_direction(b, own, x, &weights, &initial, [c.optional(4), peepholes]),
        };
        results[0].push(unsqueeze(b, outputs, 1)?);
        for (all, own) in results[1..].iter_mut().zip(finals) {
            all.push(own);
        }
    }
    let joined = |(at, parts): (usize, &Vec<ValueId>)| {
        let whole = b.add(Op::Concat { axis: usize::from(at == 0) }, parts);
        if at == 0 && is_batch_first {
            b.permute(whole, vec![2, 0, 1, 3])
        } else if at == 0 {
            whole
        } else {
            time_first(b, whole)
        }
    };
    Ok(results.iter().enumerate().map(joined).collect())
}
