//! Rarer operators, each a few of ours: noise, losses, and some norms and rearrangements.

use driftscope_graph::op::{Binary, Compare, PadMode, Reduce, SoftmaxKind, Unary};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::call::Call;
use super::{Many, One};
use crate::compose::{axis, gather_along, indices_along, noise, padded, rank, scaled, shape, statistics, windows};
use crate::error::Result;
use crate::statistics::{Runs, class_loss, log_determinant};
use crate::term::formula;

pub fn one(op: &str) -> Option<One> {
    Some(match op {
        "RandomNormal" | "RandomNormalLike" | "RandomUniform" | "RandomUniformLike" | "Bernoulli" => random,
        "NegativeLogLikelihoodLoss" => |b, c| loss(b, c, c.input(0)?),
        "Det" => |b, c| {
            formula(b, |t| {
                let a = t.of(c.input(0)?);
                let [sign, log] = log_determinant(a.cast(DType::F64))?;
                Ok((sign * log.exp()).cast(a.dtype()).value)
            })
        },
        "MeanVarianceNormalization" => |b, c| {
            let (x, rank) = (c.input(0)?, rank(b, c.input(0)?)?);
            let axes = c.ints("axes").unwrap_or(vec![0, 2, 3]).into_iter().map(|own| axis(own, rank));
            let [mean, factor] = statistics(b, x, &axes.collect::<Result<Vec<_>>>()?, true, 0.0);
            Ok(formula(b, |t| ((t.of(x) - t.of(mean)) / (1.0 / t.of(factor) + 1e-9)).value))
        },
        "LRN" => |b, c| {
            let (x, size, rank) = (c.input(0)?, c.count("size", 0)?, rank(b, c.input(0)?)?);
            let amounts =
                [vec![Size::ZERO; 2 * rank.saturating_sub(2)], vec![((size - 1) / 2).into(), (size / 2).into()]]
                    .concat();
            let squares = b.unary(Unary::Pow(2.0), x);
            let squares = padded(b, squares, PadMode::Constant, &amounts, 0.0)?;
            let near = windows(b, squares, 1, size.into(), Size::ONE)?;
            let mean = b.reduce(Reduce::Mean, near, &[rank], false);
            let energy = scaled(b, mean, c.float("alpha", 1e-4));
            let energy = b.with_scalar(Binary::Add, energy, c.float("bias", 1.0));
            let divisor = b.unary(Unary::Pow(c.float("beta", 0.75)), energy);
            Ok(b.binary(Binary::Div, x, divisor))
        },
        "Hardmax" => |b, c| {
            supported!(c.context.opset >= 13, "it needs opset 13");
            let (x, along, rank) = c.input_along(b, -1)?;
            let (first, count) = (b.add(Op::ArgExtreme { greatest: true, axis: along }, &[x]), b.size(x, along));
            let places = b.indices(count, rank.saturating_sub(along + 1));
            let is_first = b.compare(Compare::Equal, places, first);
            Ok(b.cast(is_first, b[x].dtype))
        },
        "Shrink" => |b, c| {
            let (x, signs) = (c.input(0)?, b.unary(Unary::Sign, c.input(0)?));
            let (shift, magnitudes) = (b.with_scalar(Binary::Mul, signs, c.float("bias", 0.0)), b.unary(Unary::Abs, x));
            let (is_large, moved) = (
                b.compare_scalar(Compare::Greater, magnitudes, c.float("lambd", 0.5)),
                b.binary(Binary::Sub, x, shift),
            );
            let zero = b.scalar(b[x].dtype, 0.0);
            Ok(b.select(is_large, moved, zero))
        },
        "ReverseSequence" => |b, c| {
            let (x, rank) = (c.input(0)?, rank(b, c.input(0)?)?);
            let (time, batch) = (axis(c.int("time_axis", 0), rank)?, axis(c.int("batch_axis", 1), rank)?);
            let (sizes, lengths) = (shape(b, x)?, b.along_axis(c.input(1)?, batch, rank));
            let (steps, last) = (
                b.indices(
                    b[x].size(time).map_or(sizes.get(time).copied().unwrap_or(Size::ONE), Size::from),
                    rank.saturating_sub(time + 1),
                ),
                b.with_scalar(Binary::Sub, lengths, 1.0),
            );
            let (is_inside, mirrored) = (b.compare(Compare::Less, steps, lengths), b.binary(Binary::Sub, last, steps));
            let sources = b.select(is_inside, mirrored, steps);
            let sources = b.expand(sources, &sizes);
            gather_along(b, x, time, sources)
        },
        "TensorScatter" => |b, c| {
            let ((cache, along, rank), update) = (c.input_along(b, -2)?, c.input(1)?);
            let (sizes, length, room) = (shape(b, update)?, b.size(update, along), b.size(cache, along));
            let mut places = b.indices(length, rank.saturating_sub(along + 1));
            if let Some(starts) = c.optional(2) {
                let starts = b.along_axis(starts, 0, rank);
                places = b.binary(Binary::Add, places, starts);
            }
            if c.text("mode", "linear") == "circular" {
                let room = b.size_value(room);
                places = b.binary(Binary::Mod, places, room);
            }
            let places = b.expand(places, &sizes);
            let operands = [vec![cache, update], indices_along(b, along, places)?].concat();
            Ok(b.add(Op::Scatter { axis: 0, combine: None }, &operands))
        },
        "CenterCropPad" => |b, c| {
            let (x, sizes, wanted) = (c.input(0)?, shape(b, c.input(0)?)?, c.sizes(b, 1, "")?);
            let mut amounts = vec![Size::ZERO; 2 * sizes.len()];
            for (along, wanted) in
                c.ints("axes").unwrap_or_else(|| (0..sizes.len() as i64).collect()).into_iter().zip(wanted)
            {
                let along = axis(along, sizes.len())?;
                let size = *sizes.get(along).ok_or_else(|| problem!("it needs an axis"))?;
                let growth = b.size_op(Binary::Sub, wanted, size);
                let (whole, two) = (b.size_value(growth), b.size_value(Size::Known(2)));
                let before = growth
                    .known()
                    .map_or_else(|| Size::Computed(b.binary(Binary::Div, whole, two)), |own| Size::Known(own / 2));
                let at = 2 * (sizes.len() - 1 - along);
                (amounts[at], amounts[at + 1]) = (before, b.size_op(Binary::Sub, growth, before));
            }
            padded(b, x, PadMode::Constant, &amounts, 0.0)
        },
        _ => return None,
    })
}

pub fn many(op: &str) -> Option<Many> {
    Some(match op {
        "SoftmaxCrossEntropyLoss" => |b, c| {
            let logs = b.add(Op::Softmax { axis: 1, kind: SoftmaxKind::Log }, &[c.input(0)?]);
            Ok(vec![loss(b, c, logs)?, logs])
        },
        "Unique" => unique,
        _ => return None,
    })
}

fn random(b: &mut Builder, c: &Call) -> Result<ValueId> {
    c.ignore(&["seed"]);
    let sizes = c.optional(0).map_or_else(
        || Ok(Vec::from_iter(c.ints("shape").unwrap_or_default().into_iter().map(Size::Known))),
        |like| shape(b, like),
    )?;
    let dtype =
        c.element("dtype")?.map(|(dtype, _)| dtype).or(c.optional(0).map(|like| b[like].dtype)).unwrap_or(DType::F32);
    let drawn = match c.op {
        "Bernoulli" => {
            let (draws, shares) = (noise(b, false, &sizes, [0.0, 1.0]), b.cast(c.input(0)?, DType::F32));
            b.compare(Compare::Less, draws, shares)
        }
        "RandomNormal" | "RandomNormalLike" => noise(b, true, &sizes, [c.float("mean", 0.0), c.float("scale", 1.0)]),
        _ => noise(b, false, &sizes, [c.float("low", 0.0), c.float("high", 1.0) - c.float("low", 0.0)]),
    };
    Ok(b.cast(drawn, dtype))
}

fn loss(b: &mut Builder, c: &Call, logs: ValueId) -> Result<ValueId> {
    let ignored = c.attribute("ignore_index").map_or(f64::MIN, |own| own.int as f64);
    formula(b, |t| {
        let [each, weights] = class_loss(t.of(logs), t.of(c.input(1)?), c.optional(2).map(|own| t.of(own)), ignored)?;
        let result = match c.text("reduction", "mean") {
            "none" => each,
            "sum" => each.over_all(Reduce::Sum)?,
            _ => each.over_all(Reduce::Sum)? / weights.over_all(Reduce::Sum)?,
        };
        Ok(result.value)
    })
}

fn unique(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    supported!(c.attribute("axis").is_none(), "distinct slices along an axis are not supported");
    formula(b, |t| {
        let x = t.of(c.input(0)?).flat();
        let [order_of, pick] = [Op::ArgSort { descending: false, axis: 0 }, Op::Gather { axis: 0 }];
        let mut runs = Runs::new(t, x, x.apply(order_of.clone(), &[]));
        if !c.flag("sorted", true) {
            let order = runs.starts.apply(order_of.clone(), &[]);
            runs.inverse = order.apply(order_of, &[]).apply(pick.clone(), &[runs.inverse]);
            [runs.starts, runs.counts] = [runs.starts, runs.counts].map(|own| own.apply(pick.clone(), &[order]));
        }
        Ok([x.apply(pick, &[runs.starts]), runs.starts, runs.inverse, runs.counts].map(|own| own.value).to_vec())
    })
}
