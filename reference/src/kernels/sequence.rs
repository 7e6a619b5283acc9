//! Attention, recurrent cells and the Fourier transform.

use driftscope_graph::op::{Binary, Cell, MAX_FOURIER_POINTS, SoftmaxKind, Unary};
use driftscope_graph::{CHUNK, DType, Tensor, element_count, fill_chunks};
use rustfft::num_complex::Complex;
use rustfft::{FftDirection, FftPlannerScalar};

use super::binary::binary;
use super::normalize::softmax;
use super::product::{float_matmul, linear};
use super::unary::apply;
use crate::error::Result;

pub fn attention(
    scale: Option<f64>,
    query: &Tensor,
    key: &Tensor,
    value: &Tensor,
    mask: Option<&Tensor>,
) -> Result<Tensor> {
    let scale = scale.unwrap_or_else(|| 1.0 / (query.shape().last().copied().unwrap_or(1) as f64).sqrt());
    let scaled = binary(Binary::Mul, &query.cast(DType::F32), &Tensor::scalar(scale as f32))?;
    let mut scores = float_matmul(&scaled, key, true)?;
    if let Some(mask) = mask {
        scores = binary(Binary::Add, &scores, &mask.cast(DType::F32))?;
    }
    scores = softmax(SoftmaxKind::Guarded, &scores, scores.rank() - 1)?;
    Ok(float_matmul(&scores, value, false)?.cast(query.dtype()))
}

pub fn recurrent(cell: Cell, x: &Tensor, weight: &Tensor, bias: &Tensor, initial: &Tensor) -> Result<Tensor> {
    let (gate_count, parts) = match cell {
        Cell::Tanh | Cell::Relu => (1, 1),
        Cell::Gru => (3, 1),
        Cell::Lstm => (4, 2),
    };
    let (&[steps, batch, gates], &[_, size]) = (x.shape(), weight.shape()) else {
        refuse!("its operands have the wrong ranks")
    };
    let fits = size > 0
        && gates == gate_count * size
        && weight.shape()[0] == gates
        && initial.shape() == [batch, parts * size];
    require!(fits, "its weights and state do not fit a {cell:?} cell");
    let (inputs, mut state) = (x.values::<f32>(), initial.values::<f32>().into_owned());
    let mut out = Vec::with_capacity(element_count(&[steps, state.len()])?);
    let sigmoid = |x: f32| apply(Unary::Sigmoid, x.into()) as f32;
    for step in 0..steps {
        let hidden: Vec<f32> = state.chunks(parts * size).flat_map(|row| &row[..size]).copied().collect();
        let projected = linear(&Tensor::new([batch, size], hidden), weight, weight, Some(bias))?;
        let rows = inputs[step * batch * gates..].chunks(gates).zip(projected.bits::<f32>().chunks(gates));
        for (state, (input, projected)) in state.chunks_mut(parts * size).zip(rows) {
            for unit in 0..size {
                let gate = |index: usize| input[index * size + unit] + projected[index * size + unit];
                state[unit] = match cell {
                    Cell::Tanh => libm::tanhf(gate(0)),
                    Cell::Relu => apply(Unary::RELU, gate(0).into()) as f32,
                    Cell::Gru => {
                        let fresh = libm::tanhf(input[2 * size + unit] + sigmoid(gate(0)) * projected[2 * size + unit]);
                        fresh + sigmoid(gate(1)) * (state[unit] - fresh)
                    }
                    Cell::Lstm => {
                        state[size + unit] =
                            sigmoid(gate(1)) * state[size + unit] + sigmoid(gate(0)) * libm::tanhf(gate(2));
                        sigmoid(gate(3)) * libm::tanhf(state[size + unit])
                    }
                };
            }
        }
        out.extend_from_slice(&state);
    }
    Ok(Tensor::new([steps, batch, parts * size], out).cast(x.dtype()))
}

pub fn fourier(inverse: bool, x: &Tensor) -> Result<Tensor> {
    let Some(&[length, 2]) = x.shape().last_chunk() else {
        refuse!("its last axis must hold real and imaginary parts")
    };
    require!(length <= MAX_FOURIER_POINTS, "it has {length} points, more than {MAX_FOURIER_POINTS}");
    let (mut out, direction) =
        (x.values::<f64>().into_owned(), if inverse { FftDirection::Inverse } else { FftDirection::Forward });
    // The scalar planner gives the same bits on every CPU.
    let transform = FftPlannerScalar::new().plan_fft(length, direction);
    fill_chunks(&mut out, 2 * length * (CHUNK / length.max(1)).max(1), |_, lines| {
        let mut points = Vec::from_iter(lines.chunks(2).map(|parts| Complex::new(parts[0], parts[1])));
        transform.process(&mut points);
        lines.chunks_mut(2).zip(points).for_each(|(parts, point)| parts.copy_from_slice(&[point.re, point.im]));
    });
    Ok(Tensor::new(x.shape(), out).cast(x.dtype()))
}
