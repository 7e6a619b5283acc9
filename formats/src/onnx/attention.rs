//! Attention and rotary embeddings, as ONNX and as ONNX Runtime define them.

use driftscope_graph::op::{Binary, Compare, PadMode, SoftmaxKind, Unary};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::call::Call;
use super::fused::plus;
use super::layers::product;
use super::packed::scaled_product;
use super::{Many, One};
use crate::compose::{
    additive_mask, band, fixed_size, padded, rank, scaled, select, shape, shared_heads, split_axis, unsqueeze,
};
use crate::error::Result;

pub fn one(op: &str) -> Option<One> {
    Some(match op {
        "RotaryEmbedding" => |b, c| {
            let x = by_head(b, c, c.input(0)?, "num_heads")?;
            let turned = Some(c.int("rotary_embedding_dim", 0)).filter(|&size| size > 0);
            let turned = turned.map_or_else(|| fixed_size(b, x, 3), |size| Ok(size as usize))?;
            let result =
                rotated(b, x, [c.input(1)?, c.input(2)?], c.optional(3), turned, c.flag("interleaved", false))?;
            like(b, result, c.input(0)?)
        },
        "com.microsoft.RotaryEmbedding" => runtime_rotary,
        _ => return None,
    })
}

pub fn many(op: &str) -> Option<Many> {
    Some(match op {
        "Attention" => standard,
        "com.microsoft.Attention" | "com.microsoft.QAttention" => with_projection,
        "com.microsoft.MultiHeadAttention" => multi_head,
        "com.microsoft.GroupQueryAttention" => grouped,
        _ => return None,
    })
}

/// `[batch, heads, length, size]`, from `[batch, length, heads * size]`.
fn split_heads(b: &mut Builder, x: ValueId, heads: usize) -> Result<ValueId> {
    let size = b[x].size(2).map_or(Size::REST, |width| (width / heads).into());
    let split = split_axis(b, x, 2, &[heads.into(), size])?;
    Ok(b.transpose(split, 4, 1, 2))
}

/// The same, unless it is that already.
fn by_head(b: &mut Builder, c: &Call, x: ValueId, attribute: &str) -> Result<ValueId> {
    c.ignore(&[attribute]);
    if rank(b, x)? == 4 { Ok(x) } else { split_heads(b, x, c.count(attribute, 0)?) }
}

/// Undoes [`by_head`] for a result like `x`.
fn like(b: &mut Builder, result: ValueId, x: ValueId) -> Result<ValueId> {
    let &[batch, length, _] = &shape(b, x)?[..] else { return Ok(result) };
    let width = b[result].size(1).zip(b[result].size(3)).map_or(Size::REST, |(heads, size)| (heads * size).into());
    let swapped = b.transpose(result, 4, 1, 2);
    Ok(b.reshape(swapped, &[batch, length, width]))
}

/// Turns the first `turned` features of `x [batch, heads, length, size]` by rows of the cosine and sine `tables`.
fn rotated(
    b: &mut Builder,
    x: ValueId,
    tables: [ValueId; 2],
    positions: Option<ValueId>,
    turned: usize,
    interleaved: bool,
) -> Result<ValueId> {
    let mut waves = Vec::new();
    for table in tables {
        let rows = positions.map_or(table, |positions| b.add(Op::Gather { axis: 0 }, &[table, positions]));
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
    Ok(b.add(Op::Concat { axis: 3 }, &parts))
}

/// `[batch or 1, length]`, from that or from the first position of each.
fn all_positions(b: &mut Builder, given: ValueId, length: Size) -> Result<ValueId> {
    if rank(b, given)? == 2 {
        return Ok(given);
    }
    let (first, steps) = (b.reshape(given, &[Size::REST, Size::ONE]), b.indices(length, 0));
    let first = b.cast(first, DType::I64);
    Ok(b.binary(Binary::Add, first, steps))
}

fn runtime_rotary(b: &mut Builder, c: &Call) -> Result<ValueId> {
    supported!(
        c.float("scale", 1.0) == 1.0 && !c.flag("is_packed_batching", false),
        "a scale and packed batches are not supported"
    );
    let (given, tables) = (c.input(0)?, [c.input(2)?, c.input(3)?]);
    let turned = match c.int("rotary_embedding_dim", 0) {
        ..=0 => 2 * fixed_size(b, tables[0], 1)?,
        size => size as usize,
    };
    let x = match (rank(b, given)?, c.int("num_heads", 0)) {
        (4, _) => given,
        (_, heads @ 1..) => split_heads(b, given, heads as usize)?,
        _ => split_heads(b, given, (fixed_size(b, given, 2)? / turned.max(1)).max(1))?,
    };
    let length = b.size(x, 2);
    let positions = all_positions(b, c.input(1)?, length)?;
    let result = rotated(b, x, tables, Some(positions), turned, c.flag("interleaved", false))?;
    like(b, result, given)
}

struct Scoring {
    scale: Option<f64>,
    /// Zero for none.
    soft_cap: f64,
    /// Boolean or additive.
    masks: Vec<ValueId>,
}

impl Scoring {
    /// For ONNX Runtime's operators, whose scale of zero is none.
    fn of_runtime(c: &Call, masks: Vec<ValueId>) -> Self {
        Self { scale: Some(c.float("scale", 0.0)).filter(|&own| own != 0.0), soft_cap: c.float("softcap", 0.0), masks }
    }

    /// The result; then the scores, those with the mask, those with the cap too, and the weights.
    fn attend(self, b: &mut Builder, query: ValueId, [keys, values]: [ValueId; 2]) -> Result<(ValueId, [ValueId; 4])> {
        let (keys, values, dtype) = (shared_heads(b, query, keys)?, shared_heads(b, query, values)?, b[query].dtype);
        let masks = Vec::from_iter(self.masks.into_iter().map(|mask| additive_mask(b, mask, dtype)));
        let mask = masks.into_iter().reduce(|first, second| b.binary(Binary::Add, first, second));
        let factor = self.scale.or(b[query].size(3).map(|size| (size as f64).sqrt().recip()));
        supported!(factor.is_some() || self.soft_cap == 0.0, "a soft cap needs a scale, or heads of a fixed size");
        let transposed = b.transpose(keys, 4, 2, 3);
        let scores = b.add(Op::MatMul, &[query, transposed]);
        let scores = scaled(b, scores, factor.unwrap_or(f64::NAN));
        let mut capped = scores;
        if self.soft_cap != 0.0 {
            capped = b.with_scalar(Binary::Div, capped, self.soft_cap);
            capped = b.unary(Unary::Tanh, capped);
            capped = scaled(b, capped, self.soft_cap);
        }
        let masked = plus(b, capped, mask);
        let weights = b.add(Op::Softmax { axis: 3, kind: SoftmaxKind::Guarded }, &[masked]);
        let result = match self.soft_cap == 0.0 {
            true => b.add(
                Op::Attention { scale: self.scale },
                &Vec::from_iter([query, keys, values].into_iter().chain(mask)),
            ),
            false => b.add(Op::MatMul, &[weights, values]),
        };
        Ok((result, [scores, capped, masked, weights]))
    }
}

fn after(b: &mut Builder, past: Option<ValueId>, fresh: ValueId) -> ValueId {
    let Some(past) = past else { return fresh };
    b.add(Op::Concat { axis: 2 }, &[past, fresh])
}

/// Whether each key's index is below `limits [batch]`, as `[batch, 1, 1, keys]`.
fn below(b: &mut Builder, keys: Size, limits: ValueId) -> ValueId {
    let (indices, limits) = (b.indices(keys, 0), b.cast(limits, DType::I64));
    let limits = b.along_axis(limits, 0, 4);
    b.compare(Compare::Less, indices, limits)
}

fn standard(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    c.ignore(&["softmax_precision"]);
    let (query, mut caches) = (by_head(b, c, c.input(0)?, "q_num_heads")?, [c.input(1)?, c.input(2)?]);
    for (cache, past) in caches.iter_mut().zip([4, 5]) {
        let fresh = by_head(b, c, *cache, "kv_num_heads")?;
        *cache = after(b, c.optional(past), fresh);
    }
    let (queries, keys, mut masks) = (b.size(query, 2), b.size(caches[0], 2), Vec::new());
    if let Some(mask) = c.optional(3) {
        let (mask, own) = (additive_mask(b, mask, b[query].dtype), b.size(mask, rank(b, mask)?.saturating_sub(1)));
        let missing = b.size_op(Binary::Sub, keys, own);
        let is_short = c.optional(6).is_some() && missing != Size::ZERO;
        masks.push(if is_short {
            padded(b, mask, PadMode::Constant, &[Size::ZERO, missing], f64::NEG_INFINITY)?
        } else {
            mask
        });
    }
    masks.extend(c.optional(6).map(|filled| below(b, keys, filled)));
    if c.flag("is_causal", false) {
        supported!(
            c.optional(4).is_none(),
            "a causal mask with a past is not supported, because runtimes align it differently"
        );
        masks.push(band(b, queries, keys, Compare::LessEqual, Size::ZERO));
    }
    let (soft_cap, stage) = (c.float("softcap", 0.0), c.int("qk_matmul_output_mode", 0));
    supported!(
        soft_cap == 0.0 || masks.is_empty(),
        "a soft cap with a mask is not supported, because runtimes order them differently"
    );
    let scale = c.attribute("scale").map(|scale| scale.float.into());
    let (result, [scores, capped, masked, weights]) = Scoring { scale, soft_cap, masks }.attend(b, query, caches)?;
    let shown = match stage {
        0 => scores,
        1 if soft_cap != 0.0 => scores,
        1 => masked,
        2 if soft_cap != 0.0 => capped,
        2 => masked,
        _ => weights,
    };
    Ok(vec![like(b, result, c.input(0)?)?, caches[0], caches[1], shown])
}

/// A mask of padding as lengths, by key, or by query and key, and a causal one. They hide by a finite value.
fn padding_masks(
    b: &mut Builder,
    c: &Call,
    query: ValueId,
    keys: ValueId,
    [padding, bias]: [Option<ValueId>; 2],
) -> Result<Vec<ValueId>> {
    let (queries, count, dtype) = (b.size(query, 2), b.size(keys, 2), b[query].dtype);
    let (hidden, mut masks) = (b.scalar(dtype, c.float("mask_filter_value", -10000.0)), Vec::from_iter(bias));
    if let Some(padding) = padding {
        let is_for_each = b[padding].size(0).zip(b[query].size(0)).is_none_or(|(own, batch)| own == batch);
        let visible = match rank(b, padding)? {
            1 if is_for_each => below(b, count, padding),
            rank @ (2 | 3) => {
                let spread = unsqueeze(b, padding, 1)?;
                let spread = if rank == 2 { unsqueeze(b, spread, 1)? } else { spread };
                b.compare_scalar(Compare::Greater, spread, 0.0)
            }
            _ => unsupported!("its mask must be lengths, or have two or three axes"),
        };
        let zero = b.scalar(dtype, 0.0);
        masks.push(b.select(visible, zero, hidden));
    }
    if c.flag("unidirectional", false) {
        let past = b.size_op(Binary::Sub, count, queries);
        masks.push(band(b, queries, count, Compare::LessEqual, past));
    }
    Ok(masks)
}

/// The three parts of a last axis, of these widths.
fn thirds(b: &mut Builder, x: ValueId, widths: [usize; 3]) -> Result<[ValueId; 3]> {
    let (last, starts) = (rank(b, x)?.saturating_sub(1), [0, widths[0], widths[0] + widths[1]]);
    Ok([0, 1, 2].map(|at| b.narrow(x, last, starts[at].into(), widths[at].into())))
}

fn with_projection(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let is_plain = !c.flag("do_rotary", false) && !c.flag("past_present_share_buffer", false);
    supported!(is_plain, "rotary embeddings and a shared cache are not supported here");
    let (projected, masks, past) = if c.op.ends_with("QAttention") {
        let reals = scaled_product(
            b,
            c,
            [c.input(0)?, c.input(1)?],
            [c.input(3)?, c.input(4)?],
            [c.optional(6), c.optional(7)],
        )?;
        (reals, [c.optional(5), None], c.optional(8))
    } else {
        (product(b, c.input(0)?, c.input(1)?)?, [c.optional(3), c.optional(5)], c.optional(4))
    };
    let (projected, heads) = (plus(b, projected, c.optional(2)), c.count("num_heads", 0)?);
    let widths = match c.ints("qkv_hidden_sizes").unwrap_or_default()[..] {
        [query, key, value] if [query, key, value].iter().all(|own| (1..1 << 31).contains(own)) => {
            [query, key, value].map(|own| own as usize)
        }
        _ => [fixed_size(b, c.input(1)?, 1)? / 3; 3],
    };
    let [query, key, value] = thirds(b, projected, widths)?.map(|part| split_heads(b, part, heads));
    let (query, mut caches) = (query?, [key?, value?]);
    for (at, cache) in caches.iter_mut().enumerate() {
        let own = past.map(|past| select(b, past, 0, at.into()));
        *cache = after(b, own, *cache);
    }
    let masks = padding_masks(b, c, query, caches[0], masks)?;
    let (result, _) = Scoring::of_runtime(c, masks).attend(b, query, caches)?;
    let stacked = [unsqueeze(b, caches[0], 0)?, unsqueeze(b, caches[1], 0)?];
    Ok(vec![like(b, result, c.input(0)?)?, b.add(Op::Concat { axis: 0 }, &stacked)])
}

fn multi_head(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    supported!(
        c.optional(2).is_some() && c.optional(8).or(c.optional(9)).is_none(),
        "packed operands and a shared cache are not supported"
    );
    let (mut operands, heads) = ([c.input(0)?, c.input(1)?, c.input(2)?], c.count("num_heads", 0)?);
    let biases = c.optional(3).map(|bias| {
        let width = fixed_size(b, operands[0], 2)?;
        thirds(b, bias, [width, width, fixed_size(b, bias, 0)?.saturating_sub(2 * width)])
    });
    let biases = biases.transpose()?;
    for (at, operand) in operands.iter_mut().enumerate() {
        // Keys and values that come by head have been through a step, and have their bias.
        if rank(b, *operand)? != 4 {
            let biased = plus(b, *operand, biases.map(|all| all[at]));
            *operand = split_heads(b, biased, heads)?;
        }
    }
    let caches = [after(b, c.optional(6), operands[1]), after(b, c.optional(7), operands[2])];
    let masks = padding_masks(b, c, operands[0], caches[0], [c.optional(4), c.optional(5)])?;
    let (result, _) = Scoring::of_runtime(c, masks).attend(b, operands[0], caches)?;
    Ok(vec![like(b, result, c.input(0)?)?, caches[0], caches[1]])
}

/// The cache, grown to `total` entries if it has fewer, with `fresh` written at `positions [batch, length]`.
fn written(b: &mut Builder, past: Option<ValueId>, fresh: ValueId, positions: ValueId, total: Size) -> Result<ValueId> {
    let Some(past) = past else { return Ok(fresh) };
    let (held, sizes) = (b.size(past, 2), shape(b, fresh)?);
    let missing = b.size_op(Binary::Sub, total, held);
    let missing = b.size_op(Binary::Max, missing, Size::ZERO);
    let grown = padded(b, past, PadMode::Constant, &[Size::ZERO, Size::ZERO, Size::ZERO, missing], 0.0)?;
    let indices = [b.indices(sizes[0], 2), b.indices(sizes[1], 1), unsqueeze(b, positions, 1)?];
    let result = b.add(Op::Scatter { axis: 0, combine: None }, &[&[grown, fresh], &indices[..]].concat());
    b.node_mut(result).dims = Some(vec![b[fresh].size(0), b[fresh].size(1), None, b[fresh].size(3)]);
    Ok(result)
}

fn grouped(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let is_plain = c.int("smooth_softmax", 0) <= 0 && c.inputs.iter().skip(11).all(Option::is_none);
    supported!(is_plain, "sinks, a smooth softmax, norms and quantized caches are not supported here");
    let (heads, shared) = (c.count("num_heads", 0)?, c.count("kv_num_heads", 0)?);
    let parts = match c.optional(1) {
        Some(key) => [c.input(0)?, key, c.input(2)?],
        None => {
            let size = fixed_size(b, c.input(0)?, 2)? / (heads + 2 * shared);
            thirds(b, c.input(0)?, [heads, shared, shared].map(|count| count * size))?
        }
    };
    let (mut query, mut key, value) =
        (split_heads(b, parts[0], heads)?, split_heads(b, parts[1], shared)?, split_heads(b, parts[2], shared)?);
    // Each sample's last position is given. In a padded prompt the first is 0 all the same.
    let (length, last, total) = (b.size(query, 2), b.cast(c.input(5)?, DType::I64), b.cast(c.input(6)?, DType::I64));
    let (span, total) = (b.size_op(Binary::Sub, length, Size::ONE), b.reshape(total, &[]));
    let (span, last, zero) = (b.size_value(span), b.reshape(last, &[Size::REST]), b.size_value(Size::ZERO));
    let first = b.binary(Binary::Sub, last, span);
    let first = b.binary(Binary::Max, first, zero);
    let positions = all_positions(b, first, length)?;
    if c.flag("do_rotary", false) {
        let (tables, interleaved) = ([c.input(7)?, c.input(8)?], c.flag("rotary_interleaved", false));
        let (turned, turns) = (
            2 * fixed_size(b, tables[0], 1)?,
            c.optional(9).map_or(Ok(positions), |own| all_positions(b, own, length))?,
        );
        (query, key) = (
            rotated(b, query, tables, Some(turns), turned, interleaved)?,
            rotated(b, key, tables, Some(turns), turned, interleaved)?,
        );
    }
    c.ignore(&["rotary_interleaved"]);
    let total = Size::Computed(total);
    let caches =
        [written(b, c.optional(3), key, positions, total)?, written(b, c.optional(4), value, positions, total)?];
    let (seen, keys) = (caches.map(|cache| b.narrow(cache, 2, Size::ZERO, total)), b.indices(total, 0));
    let queries = b.reshape(positions, &[Size::REST, Size::ONE, length, Size::ONE]);
    let age = b.binary(Binary::Sub, queries, keys);
    let mut masks =
        Vec::from_iter([b.compare_scalar(Compare::GreaterEqual, age, 0.0)].into_iter().chain(c.optional(10)));
    masks.extend(
        Some(c.int("local_window_size", -1))
            .filter(|&window| window > 0)
            .map(|window| b.compare_scalar(Compare::Less, age, window as f64)),
    );
    let (result, _) = Scoring::of_runtime(c, masks).attend(b, query, seen)?;
    Ok(vec![like(b, result, c.input(0)?)?, caches[0], caches[1]])
}
