//! The complex arithmetic of rotary embeddings and spectrograms. A complex tensor has its parts along a last axis.

use driftscope_graph::op::{Binary, Compare, MAX_FOURIER_POINTS, Unary};
use driftscope_graph::{Builder, Op, Size, ValueId};

use super::One;
use super::call::{Arg, Call, value};
use super::layout::{self, pad_mode};
use crate::compose::{axis, fixed_size, norm, padded, rank, scaled, select, unsqueeze, windows};
use crate::error::Result;

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        "view_as_complex" | "view_as_real" => |_, c| match *c.at(0) {
            Arg::Tensor(x) | Arg::Complex(x) => Ok(x),
            _ => refuse!("its argument must be a tensor"),
        },
        "real" => |b, c| Ok(parts(b, c, 0)?[0]),
        "imag" => |b, c| Ok(parts(b, c, 0)?[1]),
        "angle" => |b, c| {
            let [real, imaginary] = parts(b, c, 0)?;
            Ok(b.binary(Binary::Atan2, imaginary, real))
        },
        "isreal" => |b, c| parts(b, c, 0).map(|[_, imaginary]| b.compare_scalar(Compare::Equal, imaginary, 0.0)),
        "chalf" => |b, c| parts(b, c, 0).and_then(|parts| join(b, parts)),
        "complex" => |b, c| {
            let parts = layout::broadcast(b, &[c.input()?, c.tensor("imag")?]);
            for &part in &parts {
                b.node_mut(part).dims = Some(c.result_dims().to_vec());
            }
            join(b, [parts[0], parts[1]])
        },
        "polar" => |b, c| {
            let (length, angle) = (c.input()?, c.tensor("angle")?);
            let parts = [Unary::Cos, Unary::Sin].map(|wave| {
                let wave = b.unary(wave, angle);
                b.binary(Binary::Mul, length, wave)
            });
            join(b, parts)
        },
        "conj" | "_conj" => |b, c| {
            let [real, imaginary] = parts(b, c, 0)?;
            let imaginary = b.unary(Unary::Neg, imaginary);
            join(b, [real, imaginary])
        },
        _ if Transform::named(name).is_some() => transform,
        "stft" => short_time_transform,
        _ => return None,
    })
}

/// A call that takes or gives complex tensors.
pub fn emit(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let all_complex = matches!((c.at(0), c.at(1)), (Arg::Complex(_), Arg::Complex(_)));
    match (c.name(), c.at(0)) {
        (name, _) if one(name).is_some() => c.emit_plain(b),
        ("to" | "_to_copy", Arg::Tensor(_)) => Ok(vec![parts(b, c, 0).and_then(|parts| join(b, parts))?]),
        ("mH" | "matrix_H" | "adjoint", _) => unsupported!("it is not supported on complex tensors"),
        ("abs", &Arg::Complex(x)) => Ok(vec![norm(b, x, 2.0, &[rank(b, x)? - 1], false)]),
        ("mul", _) => {
            let ([a, i], [x, j]) = (parts(b, c, 0)?, parts(b, c, 1)?);
            let products = [(a, x), (i, j), (a, j), (i, x)].map(|(left, right)| b.binary(Binary::Mul, left, right));
            let parts =
                [b.binary(Binary::Sub, products[0], products[1]), b.binary(Binary::Add, products[2], products[3])];
            Ok(vec![join(b, parts)?])
        }
        ("add" | "sub", _) if all_complex => by_part(b, c),
        ("div", Arg::Complex(_)) if !all_complex => by_part(b, c),
        (
            "alias" | "clone" | "contiguous" | "detach" | "resolve_conj" | "to" | "_to_copy" | "neg" | "sum" | "index"
            | "index_select",
            Arg::Complex(_),
        ) => by_part(b, c),
        (name, _) if layout::one(name).is_some() || layout::many(name).is_some() => by_part(b, c),
        (name, _) if name.starts_with("_assert_") => Ok(Vec::new()),
        _ => unsupported!("it is not supported on complex tensors"),
    }
}

/// Makes the call on the real parts, and again on the imaginary parts.
fn by_part(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    fn part(b: &mut Builder, arg: &Arg, index: usize) -> Arg {
        match arg {
            &Arg::Complex(x) => Arg::Tensor(select(b, x, b[x].rank().unwrap_or(1) - 1, index.into())),
            Arg::List(items) => Arg::List(items.iter().map(|item| part(b, item, index)).collect()),
            other => other.clone(),
        }
    }
    supported!(c.results.iter().flatten().all(|result| result.complex), "it is not supported on complex tensors");
    let mut on_part = |index: usize| {
        let mut call = c.clone();
        for (_, arg, _) in call.arguments.iter_mut() {
            *arg = part(b, arg, index);
        }
        for result in call.results.iter_mut().flatten() {
            result.complex = false;
        }
        call.emit(b)
    };
    let (real, imaginary) = (on_part(0)?, on_part(1)?);
    real.into_iter().zip(imaginary).map(|parts| join(b, parts.into())).collect()
}

fn parts(b: &mut Builder, c: &Call, position: usize) -> Result<[ValueId; 2]> {
    if let &Arg::Complex(x) = c.at(position) {
        let last = rank(b, x)? - 1;
        return Ok([Size::ZERO, Size::ONE].map(|index| select(b, x, last, index)));
    }
    let real = value(b, c.at(position), c.dtype())?;
    let (zero, sizes) = (b.scalar(c.dtype(), 0.0), crate::compose::shape(b, real)?);
    Ok([real, b.expand(zero, &sizes)])
}

fn join(b: &mut Builder, [real, imaginary]: [ValueId; 2]) -> Result<ValueId> {
    let axis = rank(b, real)?;
    let parts = [unsqueeze(b, real, axis)?, unsqueeze(b, imaginary, axis)?];
    Ok(b.add(Op::Concat { axis }, &parts))
}

/// Crops the last complex axis to `length` entries, or extends it with zeros.
fn resized(b: &mut Builder, x: ValueId, length: usize) -> Result<ValueId> {
    let own = b.size(x, rank(b, x)? - 2);
    let extra = b.size_op(Binary::Sub, length.into(), own);
    padded(b, x, driftscope_graph::op::PadMode::Constant, &[Size::ZERO, Size::ZERO, Size::ZERO, extra], 0.0)
}

#[derive(Clone, Copy)]
struct Transform {
    inverse: bool,
    /// Which side is half of a spectrum, along the last of the axes.
    takes_half: bool,
    gives_half: bool,
}

impl Transform {
    fn named(name: &str) -> Option<Self> {
        let (inverse, takes_half, gives_half) = match name.trim_end_matches(['2', 'n']) {
            "fft_fft" | "_fft_c2c" => (false, false, false),
            "fft_ifft" => (true, false, false),
            "fft_rfft" | "_fft_r2c" => (false, false, true),
            "fft_ihfft" => (true, false, true),
            "fft_hfft" => (false, true, false),
            "fft_irfft" | "_fft_c2r" => (true, true, false),
            _ => return None,
        };
        Some(Self { inverse, takes_half, gives_half })
    }
}

fn transform(b: &mut Builder, c: &Call) -> Result<ValueId> {
    let Some(mut whole) = Transform::named(c.name()) else { refuse!("it is no Fourier transform") };
    whole.inverse |= !c.flag("forward", true)?;
    whole.gives_half &= c.flag("onesided", true)?;
    let (parts, lengths) = (parts(b, c, 0)?, c.ints(if c.has("n") { "n" } else { "s" })?);
    let (rank, mut x) = (rank(b, parts[0])?, join(b, parts)?);
    let count = match c.name().chars().last() {
        _ if !lengths.is_empty() => lengths.len(),
        Some('n') => rank,
        Some('2') => 2,
        _ => 1,
    };
    let axes = if c.has("dim") { c.ints("dim")? } else { Vec::from_iter(-(count as i64)..0) };
    for (index, &along) in axes.iter().enumerate() {
        let (axis, is_last) = (axis(along, rank)?, index + 1 == axes.len());
        let step =
            Transform { takes_half: whole.takes_half && is_last, gives_half: whole.gives_half && is_last, ..whole };
        let length = match (lengths.get(index), c.optional_int("last_dim_size")?) {
            (Some(&length @ 0..), _) => length,
            (_, Some(length)) if is_last => length,
            _ if step.takes_half => 2 * (fixed_size(b, x, axis)? as i64 - 1),
            _ => fixed_size(b, x, axis)? as i64,
        };
        require!(
            (1..=MAX_FOURIER_POINTS as i64).contains(&length),
            "it has {length} points, more than {MAX_FOURIER_POINTS} or none"
        );
        x = b.transpose(x, rank + 1, axis, rank - 1);
        x = along_last_axis(b, c, x, step, length as usize)?;
        x = b.transpose(x, rank + 1, axis, rank - 1);
    }
    Ok(if whole.takes_half { select(b, x, rank, Size::ZERO) } else { x })
}

fn along_last_axis(b: &mut Builder, c: &Call, mut x: ValueId, step: Transform, length: usize) -> Result<ValueId> {
    // The result is divided by this power of the length's square root.
    let halves = match c.text("norm", "backward")? {
        _ if c.has("normalization") => c.int("normalization", 0)?,
        "ortho" => 1,
        direction => 2 * i64::from((direction == "backward") == step.inverse),
    };
    if step.takes_half {
        // The mirrored half of the spectrum adds the same real part again.
        let weights = (0..=length / 2).map(|bin| if bin == 0 || 2 * bin == length { 1.0 } else { 2.0 }).collect();
        let weights = b.literal(driftscope_graph::Tensor::new([length / 2 + 1, 1], weights).cast(c.dtype()));
        x = resized(b, x, length / 2 + 1)?;
        x = b.binary(Binary::Mul, x, weights);
    }
    x = resized(b, x, length)?;
    x = b.add(Op::Fourier { inverse: step.inverse }, &[x]);
    x = scaled(b, x, (length as f64).powf(-0.5 * halves as f64));
    if step.gives_half { resized(b, x, length / 2 + 1) } else { Ok(x) }
}

fn short_time_transform(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.ignore(&["return_complex"]);
    let (mut x, length) = (c.input()?, c.count("n_fft", 0)?);
    let (hop, width) = (c.count("hop_length", length as i64 / 4)?, c.count("win_length", length as i64)?);
    let (rank, mode) = (rank(b, x)?, pad_mode(c.text("pad_mode", "reflect")?)?);
    require!(rank > 0 && width <= length, "its window is longer than a frame");
    if c.flag("center", false)? {
        x = padded(b, x, mode, &[(length / 2).into(); 2], 0.0)?;
    }
    let window = c.optional_tensor("window")?.unwrap_or_else(|| {
        let one = b.scalar(c.dtype(), 1.0);
        b.expand(one, &[width.into()])
    });
    let margins = [((length - width) / 2).into(), (length - width).div_ceil(2).into()];
    let window = padded(b, window, driftscope_graph::op::PadMode::Constant, &margins, 0.0)?;
    let frames = windows(b, x, rank - 1, length.into(), hop.into())?;
    let frames = b.binary(Binary::Mul, frames, window);
    let zeros = b.with_scalar(Binary::Mul, frames, 0.0);
    x = join(b, [frames, zeros])?;
    x = b.add(Op::Fourier { inverse: false }, &[x]);
    x = scaled(b, x, if c.flag("normalized", false)? { (length as f64).powf(-0.5) } else { 1.0 });
    if c.flag("onesided", true)? {
        x = resized(b, x, length / 2 + 1)?;
    }
    Ok(b.transpose(x, rank + 2, rank - 1, rank))
}
