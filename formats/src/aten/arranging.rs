//! Stacking and flipping under NumPy's names.

use driftscope_graph::op::Binary;
use driftscope_graph::{Builder, Op, Size, ValueId};

use super::One;
use super::call::Call;
use crate::compose::{axis, rank, unsqueeze};
use crate::error::Result;

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        "hstack" => |b, c| stack(b, c, usize::from(c.result_dims().len() > 1), &[0]),
        "vstack" | "row_stack" => |b, c| stack(b, c, 0, &[0, 0]),
        "column_stack" => |b, c| stack(b, c, 1, &[0, 1]),
        "dstack" => |b, c| stack(b, c, 2, &[0, 0, 2]),
        "flipud" | "fliplr" => |b, c| Ok(b.add(Op::Flip(vec![usize::from(c.name() == "fliplr")]), &[c.input()?])),
        "fft_fftshift" | "fft_ifftshift" => |b, c| {
            let (mut x, count) = (c.input()?, rank(b, c.input()?)?);
            for along in if c.has("dim") { c.ints("dim")? } else { (0..count as i64).collect() } {
                let axis = axis(along, count)?;
                let size = b.size(x, axis);
                let half = b.size_op(Binary::FloorDiv, size, Size::Known(2));
                let cut = if c.name() == "fft_fftshift" { b.size_op(Binary::Sub, size, half) } else { half };
                let parts = [b.slice(x, axis, cut, Size::END, 1), b.slice(x, axis, Size::ZERO, cut, 1)];
                x = b.add(Op::Concat { axis }, &parts);
            }
            Ok(x)
        },
        _ => return None,
    })
}

/// A part of rank `r` first gets the new axes `new_axes[r..]`.
fn stack(b: &mut Builder, c: &Call, axis: usize, new_axes: &[usize]) -> Result<ValueId> {
    let mut parts = c.tensors("tensors")?;
    for part in &mut parts {
        *part = b.cast(*part, c.dtype());
        for &new in new_axes.iter().skip(rank(b, *part)?) {
            *part = unsqueeze(b, *part, new)?;
        }
    }
    Ok(b.add(Op::Concat { axis }, &parts))
}
