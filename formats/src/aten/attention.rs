//! Attention, as PyTorch and ExecuTorch's language-model operators spell it.

use driftscope_graph::op::{Binary, Compare};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::call::Call;
use super::{Many, One};
use crate::compose::{additive_mask, band, rank, shared_heads};
use crate::error::Result;

pub fn one(name: &str) -> Option<One> {
    Some(match name {
        "scaled_dot_product_attention" => |b, c| {
            c.ignore(&["enable_gqa"]);
            attention(b, c, [c.input()?, c.tensor("key")?, c.tensor("value")?], Size::ZERO)
        },
        "llama.custom_sdpa" => {
            |b, c| cached_attention(b, c, [c.tensor("query")?, c.tensor("key")?, c.tensor("value")?])
        }
        "llama.custom_quantized_sdpa" => |b, c| {
            supported!(!c.flag("is_seq_at_dim_2", false)?, "a cache with its heads first is not supported");
            let mut real = |name: &str| {
                let [codes, zeros, scales] =
                    [name, &format!("{}_zero_points", &name[..1]), &format!("{}_scales", &name[..1])]
                        .map(|key| c.operand(b, key, DType::F32));
                let steps = b.binary(Binary::Sub, codes?, zeros?);
                Result::Ok(b.binary(Binary::Mul, steps, scales?))
            };
            let operands = [real("query")?, real("key")?, real("value")?];
            cached_attention(b, c, operands)
        },
        _ => return None,
    })
}

pub fn many(name: &str) -> Option<Many> {
    Some(match name {
        "llama.update_cache" | "llama.update_cache_with_indices" => |b, c| {
            // The operator's own result is a placeholder that nothing reads.
            let unused = b.literal(driftscope_graph::Tensor::vector(vec![0f32]));
            Ok(vec![unused, updated(b, c, c.tensor("cache")?, c.tensor("value")?)?])
        },
        "llama.sdpa_with_kv_cache" => |b, c| {
            c.ignore(&["seq_len"]);
            let keys = updated(b, c, c.tensor("key_cache")?, c.tensor("key")?)?;
            let values = updated(b, c, c.tensor("value_cache")?, c.tensor("value")?)?;
            Ok(vec![cached_attention(b, c, [c.tensor("query")?, keys, values])?, keys, values])
        },
        _ => return None,
    })
}

/// On `[.., heads, length, size]`. A causal mask lets query `i` see keys up to `i + start`.
fn attention(b: &mut Builder, c: &Call, [query, key, value]: [ValueId; 3], start: Size) -> Result<ValueId> {
    let dropout = c.float("dropout_p", 0.0)? + c.float("drpout_p", 0.0)?;
    require!(dropout == 0.0, "it drops values at random; call model.eval() before exporting");
    let (rank, dtype) = (rank(b, query)?, b[query].dtype);
    require!(rank >= 2, "its query needs two axes or more");
    let (key, value) = (shared_heads(b, query, key)?, shared_heads(b, query, value)?);
    let mut mask = c.optional_tensor("attn_mask")?;
    if c.flag("is_causal", false)? {
        require!(mask.is_none(), "it has both a mask and is_causal");
        let (queries, keys) = (b.size(query, rank - 2), b.size(key, rank - 2));
        mask = Some(band(b, queries, keys, Compare::LessEqual, start));
    }
    let mask = mask.map(|mask| additive_mask(b, mask, dtype));
    Ok(b.add(
        Op::Attention { scale: c.optional_float("scale")? },
        &[query, key, value].into_iter().chain(mask).collect::<Vec<_>>(),
    ))
}

/// On `[batch, length, heads, size]`. Without a mask, only the cache's entries up to the last query are keys.
fn cached_attention(b: &mut Builder, c: &Call, [query, mut keys, mut values]: [ValueId; 3]) -> Result<ValueId> {
    let start = c.size("start_pos", Size::ZERO)?;
    if !c.has("attn_mask") {
        let length = b.size(query, 1);
        let filled = b.size_op(Binary::Add, start, length);
        (keys, values) = (b.slice(keys, 1, Size::ZERO, filled, 1), b.slice(values, 1, Size::ZERO, filled, 1));
    }
    let operands = [query, keys, values].map(|operand| b.transpose(operand, 4, 1, 2));
    let result = attention(b, c, operands, start)?;
    Ok(b.transpose(result, 4, 1, 2))
}

/// The cache `[batch, length, heads, size]` with `entries` written at `start_pos`, or at `indices`.
fn updated(b: &mut Builder, c: &Call, cache: ValueId, entries: ValueId) -> Result<ValueId> {
    let (start, batch, length) = (c.size("start_pos", Size::ZERO)?, b.size(entries, 0), b.size(entries, 1));
    if let Some(places) = c.optional_tensor("indices")? {
        let rows = b.indices(batch, 1);
        return Ok(b.add(Op::Scatter { axis: 0, combine: None }, &[cache, entries, rows, places]));
    }
    let (steps, start) = (b.indices(length, 0), b.size_value(start));
    let places = b.binary(Binary::Add, steps, start);
    Ok(b.add(Op::Scatter { axis: 1, combine: None }, &[cache, entries, places]))
}
