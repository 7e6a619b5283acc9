//! A recurrent layer in one direction, with all of ONNX's options.

use driftscope_graph::op::{Activation, Cell, Gated};
use driftscope_graph::{Tensor, element_count};

use super::product::linear;
use super::unary::apply;
use crate::error::Result;

fn activated(Activation { function, slope, offset }: Activation, x: f32) -> f32 {
    let inner = f64::from(x) * slope[0] + offset;
    (function.map_or(inner, |function| apply(function, inner)) * slope[1]) as f32
}

pub fn gated(own: &Gated, [x, weight, bias, initial, lengths, peepholes]: [&Tensor; 6]) -> Result<Tensor> {
    let (gate_count, parts) = match own.cell {
        Cell::Tanh | Cell::Relu => (1, 1),
        Cell::Gru => (3, 1),
        Cell::Lstm => (4, 2),
    };
    let (&[steps, batch, gates], &[rows, size @ (1..)]) = (x.shape(), weight.shape()) else {
        refuse!("its operands have the wrong ranks")
    };
    let (lengths, peepholes) = (lengths.values::<i64>(), peepholes.expanded(&[3 * size])?);
    let fits = gates == gate_count * size
        && rows == gates
        && initial.shape() == [batch, parts * size]
        && own.activations.len() >= gate_count.min(parts + 1);
    require!(fits, "its weights and state do not fit a {:?} cell", own.cell);
    require!(
        lengths.len() == batch && lengths.iter().all(|own| (0..=steps as i64).contains(own)),
        "each sequence needs a length of at most {steps}"
    );
    let (inputs, peepholes, initial) = (x.values::<f32>(), peepholes.values::<f32>(), initial.values::<f32>());
    let clipped = |which: usize, x: f32| activated(own.activations[which], x.clamp(-own.clip as f32, own.clip as f32));
    let project = |hidden: &[f32]| {
        Ok::<_, crate::KernelError>(
            linear(&Tensor::new([1, size], hidden.to_vec()), weight, weight, Some(bias))?.values::<f32>().into_owned(),
        )
    };
    let (width, shape) = (parts * size, [steps + 1, batch, parts * size]);
    let mut out = vec![0f32; element_count(&shape)?];
    for (sample, &length) in lengths.iter().enumerate() {
        let mut state = initial[sample * width..][..width].to_vec();
        for turn in 0..length as usize {
            let step = if own.is_reversed { length as usize - 1 - turn } else { turn };
            let (input, mut projected) =
                (&inputs[(step * batch + sample) * gates..][..gates], project(&state[..size])?);
            if own.cell == Cell::Gru {
                let resets = Vec::from_iter((0..size).map(|unit| clipped(0, input[unit] + projected[unit])));
                let kept = |values: &[f32]| Vec::from_iter(values.iter().zip(&resets).map(|(own, reset)| own * reset));
                let fresh = if own.resets_first {
                    project(&kept(&state))?.split_off(2 * size)
                } else {
                    kept(&projected[2 * size..])
                };
                projected[2 * size..].copy_from_slice(&fresh);
            }
            for unit in 0..size {
                let gate = |index: usize| input[index * size + unit] + projected[index * size + unit];
                state[unit] = match own.cell {
                    Cell::Tanh | Cell::Relu => clipped(0, gate(0)),
                    Cell::Gru => (1.0 - clipped(0, gate(1))) * clipped(1, gate(2)) + clipped(0, gate(1)) * state[unit],
                    Cell::Lstm => {
                        let peeping = |index: usize, place: usize, cell: f32| {
                            clipped(0, gate(index) + peepholes[place * size + unit] * cell)
                        };
                        let (cell, entering) = (state[size + unit], peeping(0, 0, state[size + unit]));
                        let staying = if own.couples_gates { 1.0 - entering } else { peeping(1, 2, cell) };
                        state[size + unit] = staying * cell + entering * clipped(1, gate(2));
                        peeping(3, 1, state[size + unit]) * activated(own.activations[2], state[size + unit])
                    }
                };
            }
            out[(step * batch + sample) * width..][..width].copy_from_slice(&state);
        }
        if length > 0 {
            out[(steps * batch + sample) * width..][..width].copy_from_slice(&state);
        }
    }
    Ok(Tensor::new(shape, out).cast(x.dtype()))
}
