//! Says why quantizing or rounding a tensor does damage, once experiments have shown that it does, and what might mend it.

use std::sync::Arc;

use driftscope_graph::{DType, Encoding, NodeSet, Op, Origin, Tensor, ValueId};
use driftscope_measures::judgement::gain;
use driftscope_measures::metrics::{Context, Stats};
use driftscope_reference::{dequantize, quantize};
use driftscope_targets::{Change, Grouping, ObserverKind};

use super::CLEAR_GAIN_DB;
use super::map::Map;
use super::suspect::{Nodes, Remedy, Suspect, describe, ids};
use crate::lockstep::Row;
use crate::report::Kind;
use crate::{Number, figure};

/// A value from here down is clipped only if the observer has left it out.
const LOST_MASK: f32 = -3e38;
/// A tensor is ruined if its typical value is off by this share, or if it keeps less than these decibels.
const RUINOUS_ERROR: f64 = 0.25;
const RUINOUS_DB: f64 = 10.0;
/// If a larger share is clipped, that is why the typical value is off.
const FEW_CLIPPED: f64 = 0.05;
/// A later tensor of a node is the example only if it loses this many times more.
const MUCH_WORSE: f64 = 2.0;
/// Hidden scores at this distance get a probability of 2e-9, and cost the visible ones little range.
pub const MILD_MASK: f64 = -20.0;
/// No scores reach down to this, so a range that does is a mask's.
const MASKED_RANGE: f64 = -100.0;
/// Values this many times larger than the rest cost those three bits.
const OUTLIER_RATIO: f64 = 8.0;
/// A range this many times wider than a tensor's values does not come from them.
const FOREIGN_RATIO: f64 = 4.0;
/// Clipping a value that is this many times the typical one is a larger change than the one that it mends.
const UNCLIPPABLE_RATIO: f64 = 1e3;

pub fn keep_in_float(map: &Map, tensors: &NodeSet) -> Remedy {
    Remedy::rule("Keep these nodes, and those that read them, in float32.", map.with_readers(tensors), Change::FLOAT)
}

/// The remedies for tensors whose encoding is too coarse.
fn finer_activations(map: &Map, tensors: &NodeSet, encoding: &Encoding) -> Vec<Remedy> {
    let summary = "Give these nodes, and those that read them, 16-bit activations.";
    let widen =
        (encoding.bits() <= 8).then(|| Remedy::rule(summary, map.with_readers(tensors), Change::WIDE_ACTIVATIONS));
    widen.into_iter().chain([keep_in_float(map, tensors)]).collect()
}

pub fn mask_remedy(nodes: &[Arc<Origin>], value: f64) -> Remedy {
    Remedy::rule(format!("Mask with {value} instead."), ids(nodes), Change { mask_value: Some(value), ..Change::NONE })
}

pub fn one_scale(layers: &Nodes) -> Remedy {
    Remedy::rule("Give these weights one scale for the whole tensor.", ids(layers), Change::grouping(Grouping::Tensor))
}

/// A tensor before and after it is quantized or rounded.
pub struct Loss {
    exact: Tensor,
    pub stats: Stats,
    pub encoding: Option<Arc<Encoding>>,
    pub stored: bool,
    /// The median of the elements' relative errors: unlike the SQNR, an outlier does not hide it.
    pub typical_error: f64,
    /// Its label, if it lies inside a decomposed operator and is not that one's result.
    pub inner_step: Option<Arc<str>>,
}

fn describe_tensor(origin: &Origin, inner_step: Option<&str>) -> String {
    match inner_step.and_then(|label| label.rsplit('/').next()) {
        Some(step) => format!("The step `{step}` inside {}", describe(origin)),
        None => describe(origin),
    }
}

fn median(values: impl Iterator<Item = f32>) -> f64 {
    let mut values: Vec<f32> = values.filter(|value| value.is_finite()).collect();
    let middle = values.len() / 2;
    if values.is_empty() { 0.0 } else { f64::from(*values.select_nth_unstable_by(middle, f32::total_cmp).1) }
}

impl Loss {
    pub fn between(exact: Tensor, kept: &Tensor, encoding: Option<Arc<Encoding>>, stored: bool) -> Self {
        let stats = Stats::of(
            &exact,
            kept,
            Context { encoding: encoding.as_deref(), channel_axis: Some(0), ..Context::default() },
        );
        let typical_error = median(
            exact
                .values::<f32>()
                .iter()
                .zip(&*kept.values::<f32>())
                .map(|(exact, kept)| ((exact - kept) / exact).abs()),
        );
        Self { exact, stats, encoding, stored, typical_error, inner_step: None }
    }

    pub fn of_quantizing(exact: Tensor, encoding: Arc<Encoding>) -> Option<Self> {
        let kept = dequantize(&quantize(&exact, &encoding).ok()?, &encoding).ok()?;
        Some(Self::between(exact, &kept, Some(encoding), false))
    }

    fn is_clipping(&self) -> bool {
        let is_coarse =
            self.typical_error > RUINOUS_ERROR && (self.stats.clipped as f64) < FEW_CLIPPED * self.stats.count as f64;
        gain(self.stats.sqnr_db(), self.stats.clipping_db()) < CLEAR_GAIN_DB && !is_coarse
    }

    /// A lost epsilon or factor matters less than activations that are ruined as well.
    pub fn matters_more_than(&self, earlier: &Self) -> bool {
        let is_ruined =
            |loss: &Self| !loss.stored && (loss.typical_error > RUINOUS_ERROR || loss.stats.sqnr_db() < RUINOUS_DB);
        !is_ruined(earlier) && (is_ruined(self) || self.typical_error > MUCH_WORSE * earlier.typical_error)
    }
}

pub fn saturation(map: &Map, nodes: Nodes, stats: &Stats, encoding: &Encoding) -> Suspect {
    saturation_of(map, nodes, None, stats, encoding)
}

fn saturation_of(map: &Map, nodes: Nodes, inner_step: Option<&str>, stats: &Stats, encoding: &Encoding) -> Suspect {
    let ((low, high), share) = (encoding.range(0), 100.0 * stats.clipped as f64 / stats.count.max(1) as f64);
    let [min, max, from, to] = [stats.baseline.min.into(), stats.baseline.max.into(), low, high].map(figure);
    let summary = format!(
        "{} runs from {min} to {max}, but its encoding covers only {from} to {to}. {}% of its values are clipped to that range.",
        describe_tensor(&nodes[0], inner_step),
        figure(share)
    );
    let widen = Remedy::rule(
        "Calibrate these tensors by their least and greatest value.",
        ids(&nodes),
        Change::observer(ObserverKind::MinMax),
    );
    let suspect = Suspect::new(Kind::Saturation, nodes, summary)
        .with("range", [Number(stats.baseline.min.into()), Number(stats.baseline.max.into())])
        .with("encoding_range", [Number(low), Number(high)])
        .with("clipped", stats.clipped);
    let lift = keep_in_float(map, &suspect.tensors);
    let mut suspect = suspect.remedy(widen).remedy(Remedy::recalibrate()).remedy(lift);
    if stats.baseline.min <= LOST_MASK {
        let advice = "The calibration passes over so large a mask, which is then lost. Mask with a value such as -20 in the model, and convert it again.";
        suspect.remedies.push(Remedy::advice(advice));
    }
    suspect
}

fn span(encoding: &Encoding) -> String {
    let (low, high) = encoding.range(0);
    format!("{} to {} in steps of {}", figure(low), figure(high), figure(encoding.scale()))
}

/// Blames the mask that comes into these nodes, if one comes into the first.
pub fn masked(map: &Map, nodes: &[Arc<Origin>], encoding: &Encoding) -> Option<Suspect> {
    let source = |origin: &Arc<Origin>| map.mask_source(map.result(origin.id)?);
    let (first, mut seen) = (source(&nodes[0]).filter(|_| encoding.range(0).0 < MASKED_RANGE)?, NodeSet::default());
    let sources: Nodes = nodes.iter().filter_map(source).filter(|origin| seen.insert(origin.id)).collect();
    let summary = format!(
        "The mask from {} stretches the encoding of {}: {}. That is too coarse for the scores that the mask leaves visible.",
        describe(&first),
        describe(&nodes[0]),
        span(encoding)
    );
    let (tensors, remedy) = (map.with_masked_readers(&ids(&sources)), mask_remedy(&sources, MILD_MASK));
    let mut suspect = Suspect::new(Kind::RangeCollapse, sources, summary)
        .with("collapsed", Vec::from_iter(nodes.iter().map(|origin| &origin.name)))
        .with_figure("mask", encoding.range(0).0)
        .remedy(remedy);
    suspect.tensors = &tensors | &ids(nodes);
    Some(suspect)
}

/// The concatenation or selection that `value` is, or is merely moved into, if that joins it with far larger values.
fn junction(map: &Map, value: ValueId) -> Option<(ValueId, [f64; 2])> {
    map.moved_into(value).into_iter().find_map(|joint| {
        let magnitude = |row: &Row| row.accumulated.baseline.magnitude();
        let parts: Vec<f64> = map
            .sources(joint)
            .into_iter()
            .filter(|row| map.graph[row.pair.baseline].dtype.is_float())
            .map(magnitude)
            .collect();
        let (least, most) = (
            parts.iter().copied().filter(|&part| part > 0.0).reduce(f64::min)?,
            parts.iter().copied().reduce(f64::max)?,
        );
        (matches!(map.graph[joint].op, Op::Concat { .. } | Op::Where | Op::Scatter { .. })
            && most > OUTLIER_RATIO * least)
            .then_some((joint, [least, most]))
    })
}

fn collapse(map: &Map, nodes: Nodes, loss: &Loss, encoding: &Encoding) -> Suspect {
    let (result, (low, high), step) = (map.result(nodes[0].id), encoding.range(0), encoding.scale());
    let own = loss.stats.baseline.magnitude();
    if let Some((joint, [least, most])) = result.and_then(|value| junction(map, value)) {
        let summary = format!(
            "{} joins values within {} with values up to {}, under one encoding: {}. The smaller part gets only {} steps.",
            describe(&map.graph[joint].origin),
            figure(least),
            figure(most),
            span(encoding),
            figure(least / step)
        );
        let mut suspect = Suspect::new(Kind::RangeCollapse, vec![map.graph[joint].origin.clone()], summary)
            .with_figure("levels_used", least / step);
        suspect.tensors.extend(nodes.iter().map(|origin| origin.id));
        return suspect;
    }
    let typical = median(loss.exact.values::<f32>().iter().map(|value| value.abs()).filter(|&value| value > 0.0));
    let is_operand = loss.stored && result.is_some_and(|value| !map.graph[value].inputs.is_empty());
    let channel =
        result.and_then(|value| largest_channel(&loss.exact, map.roles.channel_axis(value, loss.exact.rank())?));
    let is_foreign = high.max(-low) > FOREIGN_RATIO * own;
    let cause = match is_foreign {
        true => format!(
            "its own values stay within {}: the range comes from a tensor that shares the encoding, from the calibration data or from the least scale allowed",
            figure(own)
        ),
        false if own < OUTLIER_RATIO * typical => "what is computed from it depends on finer differences".to_owned(),
        false => format!(
            "a few values up to {}{} take the range",
            figure(own),
            channel.map_or(String::new(), |index| format!(", the largest in channel {index},"))
        ),
    };
    let summary = format!(
        "{}{} is encoded from {}, but {cause}. A typical value, {}, spans only {} steps.",
        if is_operand { "A constant of " } else { "" },
        describe_tensor(&nodes[0], loss.inner_step.as_deref()),
        span(encoding),
        figure(typical),
        figure(typical / step)
    );
    let clip =
        Remedy::rule("Calibrate these tensors by a percentile, which ignores outliers.", ids(&nodes), Change::CLIPPED);
    let mut suspect = Suspect::new(Kind::RangeCollapse, nodes, summary)
        .with_figure("typical", typical)
        .with_figure("levels_used", typical / step)
        .with("channel", channel);
    if is_foreign && is_operand && encoding.bits() > 8 {
        let (summary, nodes) = ("Give these nodes 8 bits, whose least scale is finer.", ids(&suspect.nodes));
        suspect.remedies.push(Remedy::rule(summary, nodes, Change { activation_bits: Some(8), ..Change::NONE }));
    }
    if is_foreign {
        suspect.remedies.push(Remedy::recalibrate());
    }
    if is_foreign || own < UNCLIPPABLE_RATIO * typical {
        suspect.remedies.push(clip);
    }
    suspect
}

fn largest_channel(tensor: &Tensor, axis: usize) -> Option<usize> {
    let (values, inner): (_, usize) = (tensor.values::<f32>(), tensor.shape()[axis + 1..].iter().product());
    let at = (0..values.len()).max_by(|&a, &b| values[a].abs().total_cmp(&values[b].abs()))?;
    (tensor.shape()[axis] > 1).then(|| at / inner % tensor.shape()[axis])
}

/// For a tensor that is no weight. `clipping_suffices` is asked if clipping is most of its error.
pub fn explain(map: &Map, nodes: Nodes, loss: &Loss, clipping_suffices: impl FnOnce() -> bool) -> Suspect {
    let Some(encoding) = &loss.encoding else { return precision(map, nodes, loss, DType::F16) };
    let by_mask = masked(map, &nodes, encoding);
    if by_mask.is_none() && loss.is_clipping() && clipping_suffices() {
        return saturation_of(map, nodes, loss.inner_step.as_deref(), &loss.stats, encoding);
    }
    let mut suspect = by_mask.unwrap_or_else(|| collapse(map, nodes, loss, encoding));
    suspect.remedies.extend(finer_activations(map, &suspect.tensors, encoding));
    suspect
        .with("encoding_range", <[f64; 2]>::from(encoding.range(0)).map(Number))
        .with_figure("step", encoding.scale())
}

pub fn precision(map: &Map, nodes: Nodes, loss: &Loss, dtype: DType) -> Suspect {
    let (largest, error) = (loss.stats.baseline.magnitude(), loss.stats.max_abs);
    let summary = format!(
        "{} reaches {}, where {dtype} rounds by up to {}. What is computed from it depends on finer differences than that.",
        describe_tensor(&nodes[0], loss.inner_step.as_deref()),
        figure(largest),
        figure(error)
    );
    let suspect = Suspect::new(Kind::Precision, nodes, summary)
        .with_figure("largest", largest)
        .with_figure("rounding_error", error);
    let lift = keep_in_float(map, &suspect.tensors);
    suspect.remedy(lift)
}

/// The remedies for layers whose weights are too coarse.
pub fn finer_weights(layers: &NodeSet, encoding: &Encoding) -> Vec<Remedy> {
    let by_channel = Remedy::rule(
        "Give these weights a scale for each channel.",
        layers.clone(),
        Change::grouping(Grouping::Channel),
    );
    let wider = [8, 16].into_iter().filter(|&bits| bits > encoding.bits()).map(|bits| {
        Remedy::rule(format!("Give these weights {bits} bits."), layers.clone(), Change::weights_by_channel(bits))
    });
    encoding.is_per_tensor().then_some(by_channel).into_iter().chain(wider).collect()
}

pub fn weight_precision(map: &Map, nodes: Nodes, loss: &Loss, encoding: &Encoding) -> Suspect {
    let scales =
        if encoding.is_per_tensor() { "one scale".to_owned() } else { format!("{} scales", encoding.scales.len()) };
    let (bits, sqnr_db, worst) = (encoding.bits(), loss.stats.sqnr_db(), loss.stats.worst_channel());
    let channel =
        worst.map_or_else(String::new, |(index, sqnr_db)| format!(", and channel {index} only {sqnr_db:.1} dB"));
    let summary = format!(
        "The weights of {} keep {sqnr_db:.1} dB in {bits} bits with {scales}{channel}. A typical weight is off by {}%, which is too much for this layer.",
        describe(&nodes[0]),
        figure(100.0 * loss.typical_error)
    );
    let mut suspect = Suspect::new(Kind::WeightPrecision, nodes, summary)
        .with("bits", bits)
        .with("scales", encoding.scales.len())
        .with("channel", worst.map(|(index, _)| index))
        .with_figure("weight_sqnr_db", sqnr_db);
    let layers = map.layers_of(&suspect.tensors);
    // An embedding's table belongs to no layer, and both vendors quantize it as they do an activation.
    if layers.is_empty() {
        suspect.remedies = finer_activations(map, &suspect.tensors, encoding);
        return suspect;
    }
    suspect.remedies = finer_weights(&layers, encoding);
    suspect.remedy(Remedy::rule("Keep these layers in float32.", layers, Change::FLOAT))
}

/// Nodes that are fine in fake-quant, and not in integer arithmetic.
pub fn arithmetic(map: &Map, nodes: Nodes) -> Suspect {
    let summary = format!(
        "{} is right in fake-quant, and wrong in the target's integer arithmetic. Its lookup table or fixed-point rescaling is too coarse for the part of the range that its values use.",
        describe(&nodes[0])
    );
    let lift = Remedy::rule("Keep these nodes in float32.", ids(&nodes), Change::FLOAT);
    let suspect = Suspect::new(Kind::RangeCollapse, nodes, summary).with("stage", "integer");
    let wider = keep_in_float(map, &suspect.tensors);
    suspect.remedy(lift).remedy(wider)
}
