//! Says why nodes do damage once experiments have shown that they do, and what might mend it.

use std::collections::HashSet;
use std::sync::Arc;

use driftscope_graph::{DType, Encoding, Op, Origin, Tensor, ValueId};
use driftscope_reference::{Program, Run, dequantize};

use super::experiment::Lab;
use super::map::Map;
use super::suspect::{Remedy, Suspect, Verdict, grouped};
use super::{CLEAR_GAIN_DB, Case, gain};
use crate::metrics::{Context, Stats};
use crate::report::Kind;
use crate::{Number, Result, figure};

type Nodes = Vec<Arc<Origin>>;

/// Such as "`pow_7` (pow)".
pub fn describe(origin: &Origin) -> String {
    format!("`{}` ({})", origin.name, origin.short_op())
}

fn names(nodes: &[Arc<Origin>]) -> Vec<&str> {
    nodes.iter().map(|origin| origin.name.as_str()).collect()
}

pub fn keep_in_float(map: &Map, tensors: &HashSet<String>) -> Remedy {
    Remedy::rule("Keep these nodes, and those that read them, in float32.", map.with_readers(tensors), "float = true")
}

pub fn mask_remedy(nodes: &[Arc<Origin>], value: f64) -> Remedy {
    Remedy::rule(format!("Mask with {value} instead."), names(nodes), &format!("mask_value = {value:.1}"))
}

pub fn saturation(map: &Map, nodes: Nodes, stats: &Stats, encoding: &Encoding) -> Suspect {
    let ((low, high), share) = (encoding.range(0), 100.0 * stats.clipped as f64 / stats.count.max(1) as f64);
    let [min, max, from, to] = [stats.baseline.min.into(), stats.baseline.max.into(), low, high].map(figure);
    let summary = format!(
        "{} runs from {min} to {max}, but its encoding covers only {from} to {to}. {}% of its values are clipped to that range.",
        describe(&nodes[0]),
        figure(share)
    );
    let widen = Remedy::rule(
        "Calibrate these tensors by their least and greatest value.",
        names(&nodes),
        "observer = \"min-max\"",
    );
    let suspect = Suspect::new(Kind::Saturation, nodes, summary)
        .with("range", [Number(stats.baseline.min.into()), Number(stats.baseline.max.into())])
        .with("encoding_range", [Number(low), Number(high)])
        .with("clipped", stats.clipped);
    let lift = keep_in_float(map, &suspect.tensors);
    suspect.remedy(widen).remedy(Remedy::Recalibrate).remedy(lift)
}

/// One of a node's tensors, before and after it is quantized or rounded.
struct Loss {
    exact: Tensor,
    stats: Stats,
    encoding: Option<Arc<Encoding>>,
    stored: bool,
    /// The median of the elements' relative errors: unlike the SQNR, an outlier does not hide it.
    typical_error: f64,
}

fn median(values: impl Iterator<Item = f32>) -> f64 {
    let mut values: Vec<f32> = values.filter(|value| value.is_finite()).collect();
    let middle = values.len() / 2;
    if values.is_empty() { 0.0 } else { f64::from(*values.select_nth_unstable_by(middle, f32::total_cmp).1) }
}

/// The tensor of this node that loses most, with everything else exact.
fn greatest_loss(lab: &Lab, origin: &Origin) -> Result<Option<Loss>> {
    let program = Program::new(lab.isolated(&HashSet::from([origin.name.clone()])));
    let graph = program.graph();
    let lossy = graph.nodes().filter(|(_, node)| {
        matches!(node.op, Op::Quantize(_) | Op::RoundTo(_)) && graph[node.inputs[0]].origin.name == origin.name
    });
    let steps: Vec<[ValueId; 2]> = lossy.map(|(value, node)| [node.inputs[0], value]).collect();
    let mut run = Run::new(&program, lab.worst_inputs());
    steps.iter().flatten().for_each(|&value| run.watch(value));
    let mut losses = Vec::new();
    for [before, after] in steps {
        let (exact, mut kept, encoding) = (run.take(before)?, run.take(after)?, graph[after].encoding.clone());
        kept = encoding.as_ref().and_then(|encoding| dequantize(&kept, encoding).ok()).unwrap_or(kept);
        let stats = Stats::of(
            &exact,
            &kept,
            Context { encoding: encoding.as_deref(), channel_axis: Some(0), ..Context::default() },
        );
        let typical_error = median(
            exact
                .values::<f32>()
                .iter()
                .zip(&*kept.values::<f32>())
                .map(|(exact, kept)| ((exact - kept) / exact).abs()),
        );
        losses.push(Loss { exact, stats, encoding, stored: program.is_fixed(before), typical_error });
    }
    // A lost epsilon or factor matters less than activations that are ruined as well.
    let is_ruined = |loss: &Loss| !loss.stored && loss.typical_error > 0.25;
    let is_worse = |next: &Loss, worst: &Loss| {
        !is_ruined(worst) && (is_ruined(next) || next.typical_error > 2.0 * worst.typical_error)
    };
    Ok(losses.into_iter().reduce(|worst, next| if is_worse(&next, &worst) { next } else { worst }))
}

/// Why the quantization or rounding of these nodes' tensors does damage.
pub fn inexact(lab: &Lab, map: &Map, nodes: Nodes) -> Result<Suspect> {
    let (what, result) = (describe(&nodes[0]), map.values(&nodes[0].name).last().copied());
    let Some(loss) = greatest_loss(lab, &nodes[0])? else { return Ok(arithmetic(map, nodes)) };
    let Some(encoding) = &loss.encoding else {
        return Ok(precision(map, nodes, &loss, lab.case.target.float_type().unwrap_or(DType::F16)));
    };
    if loss.stored && result.is_some_and(|value| map.roles.is_weight(value) || map.graph[value].op.has_weights()) {
        return Ok(weight_precision(map, nodes, &loss, encoding));
    }
    if gain(loss.stats.sqnr_db(), loss.stats.clipping_db()) < CLEAR_GAIN_DB {
        return Ok(saturation(map, nodes, &loss.stats, encoding));
    }
    let ((low, high), step) = (encoding.range(0), encoding.scale());
    let (typical, is_masked) = (
        median(loss.exact.values::<f32>().iter().map(|value| value.abs()).filter(|&value| value > 0.0)),
        |name: &str| map.values(name).iter().any(|&value| map.row(value).is_some() && map.holds_mask(value)),
    );
    let span = format!("{} to {} in steps of {}", figure(low), figure(high), figure(step));
    // A softmax or an attention is blamed for the mask that comes into it.
    let masked_source = |origin: &Arc<Origin>| {
        let own = map.values(&origin.name).last().copied()?;
        let is_mask = |row: &crate::lockstep::Row| map.holds_mask(row.pair.baseline);
        let takes_mask = is_masked(&origin.name) || map.sources(own).into_iter().any(is_mask);
        takes_mask.then(|| map.graph[map.trace(own, is_mask)].origin.clone())
    };
    let mut sources: Nodes = nodes.iter().filter_map(masked_source).collect();
    sources.dedup();
    let suspect = if let Some(source) = masked_source(&nodes[0]) {
        let summary = format!(
            "The mask from {} stretches the encoding of {what}: {span}. That is too coarse for the scores that the mask leaves visible.",
            describe(&source)
        );
        let (tensors, remedy) = (map.with_masked_readers(&sources), mask_remedy(&sources, -20.0));
        let mut suspect =
            Suspect::new(Kind::RangeCollapse, sources, summary).with("collapsed", names(&nodes)).remedy(remedy);
        suspect.tensors = tensors.into_iter().chain(nodes.iter().map(|origin| origin.name.clone())).collect();
        suspect
    } else {
        let own = loss.stats.baseline.magnitude();
        let what = if loss.stored && result.is_some_and(|value| !map.graph[value].inputs.is_empty()) {
            format!("A constant of {what}")
        } else {
            what
        };
        let cause = match high.max(-low) > 4.0 * own {
            true => format!(
                "its own values stay within {}: the range comes from a tensor that shares the encoding, from the calibration data or from the least scale allowed",
                figure(own)
            ),
            false => format!("a few values up to {} take the range", figure(own)),
        };
        let summary = format!(
            "{what} is encoded from {span}, but {cause}. A typical value, {}, spans only {} steps.",
            figure(typical),
            figure(typical / step)
        );
        let clip = Remedy::rule(
            "Calibrate these tensors by a percentile, which ignores outliers.",
            names(&nodes),
            "percentile = 99.9",
        );
        Suspect::new(Kind::RangeCollapse, nodes, summary)
            .with_figure("typical", typical)
            .remedy(Remedy::Recalibrate)
            .remedy(clip)
    };
    let widen = (encoding.bits() <= 8).then(|| {
        Remedy::rule(
            "Give these nodes, and those that read them, 16-bit activations.",
            map.with_readers(&suspect.tensors),
            "activation_bits = 16",
        )
    });
    let (lift, mut suspect) = (
        keep_in_float(map, &suspect.tensors),
        suspect.with("encoding_range", [Number(low), Number(high)]).with_figure("step", step),
    );
    suspect.remedies.extend(widen.into_iter().chain([lift]));
    Ok(suspect)
}

fn precision(map: &Map, nodes: Nodes, loss: &Loss, dtype: DType) -> Suspect {
    let (largest, error) = (loss.stats.baseline.magnitude(), loss.stats.max_abs);
    let summary = format!(
        "{} reaches {}, where {dtype} rounds by up to {}. What is computed from it depends on finer differences than that.",
        describe(&nodes[0]),
        figure(largest),
        figure(error)
    );
    let suspect = Suspect::new(Kind::Precision, nodes, summary)
        .with_figure("largest", largest)
        .with_figure("rounding_error", error);
    let lift = keep_in_float(map, &suspect.tensors);
    suspect.remedy(lift)
}

/// The remedies for weights that are too coarse, for the layers that read `tensors`.
fn finer_weights(layers: &[String], encoding_bits: u32) -> Vec<Remedy> {
    let mut remedies =
        vec![Remedy::rule("Give these weights a scale for each channel.", layers, "granularity = \"channel\"")];
    for bits in [8, 16].into_iter().filter(|&bits| bits > encoding_bits) {
        remedies.push(Remedy::rule(
            format!("Give these weights {bits} bits."),
            layers,
            &format!("weight_bits = {bits}\ngranularity = \"channel\""),
        ));
    }
    remedies
}

fn weight_precision(map: &Map, nodes: Nodes, loss: &Loss, encoding: &Encoding) -> Suspect {
    let scales =
        if encoding.is_per_tensor() { "one scale".to_owned() } else { format!("{} scales", encoding.scales.len()) };
    let (bits, sqnr_db) = (encoding.bits(), loss.stats.sqnr_db());
    let channel = loss
        .stats
        .worst_channel()
        .map_or_else(String::new, |(index, sqnr_db)| format!(", and channel {index} only {sqnr_db:.1} dB"));
    let summary = format!(
        "The weights of {} keep {sqnr_db:.1} dB in {bits} bits with {scales}{channel}. That is too little for this layer.",
        describe(&nodes[0])
    );
    let mut suspect = Suspect::new(Kind::WeightPrecision, nodes, summary)
        .with("bits", bits)
        .with("scales", encoding.scales.len())
        .with_figure("weight_sqnr_db", sqnr_db);
    suspect.remedies =
        finer_weights(&map.with_readers(&suspect.tensors), bits).split_off(usize::from(!encoding.is_per_tensor()));
    let lift = keep_in_float(map, &suspect.tensors);
    suspect.remedy(lift)
}

/// Nodes that are fine in fake-quant, and not in integer arithmetic.
pub fn arithmetic(map: &Map, nodes: Nodes) -> Suspect {
    let summary = format!(
        "{} is right in fake-quant, and wrong in the target's integer arithmetic. Its lookup table or fixed-point rescaling is too coarse for the part of the range that its values use.",
        describe(&nodes[0])
    );
    let lift = Remedy::rule("Keep these nodes in float32.", names(&nodes), "float = true");
    let suspect = Suspect::new(Kind::RangeCollapse, nodes, summary).with("stage", "integer");
    let wider = keep_in_float(map, &suspect.tensors);
    suspect.remedy(lift).remedy(wider)
}

fn at_output(case: &Case, kind: Kind, summary: String) -> Suspect {
    let (graph, outputs) = (case.baseline.graph(), &case.measurement.outputs);
    let worst = (0..outputs.len())
        .min_by(|&a, &b| outputs[a].stats.sqnr_db().total_cmp(&outputs[b].stats.sqnr_db()))
        .unwrap_or(0);
    let mut suspect =
        Suspect::new(kind, vec![graph[graph.outputs[worst].value].origin.clone()], summary).judged(Verdict::Guilty);
    suspect.tensors.clear();
    suspect
}

/// Damage that no single role does. `exact` holds the tensors of the causes that were found.
pub fn noise(lab: &Lab, map: &Map, exact: &HashSet<String>) -> Result<Suspect> {
    let weights: Vec<_> = map
        .rows()
        .filter(|row| {
            map.roles.is_weight(row.pair.baseline)
                && row.pair.encoding.as_ref().is_some_and(|encoding| encoding.bits() <= 8)
        })
        .collect();
    let layers = map.graph.nodes().filter(|(_, node)| node.op.has_weights());
    let layers: Vec<String> = layers.map(|(_, node)| node.origin.name.clone()).collect();
    let (remaining, bits) = (
        lab.without(exact)?,
        weights.iter().filter_map(|row| row.pair.encoding.as_ref()).map(|encoding| encoding.bits()).min(),
    );
    let modules = grouped(map.rows().filter(|row| row.local.sqnr_db().is_finite()), |row| {
        map.graph[row.pair.baseline].origin.module.clone()
    });
    let power =
        |rows: &[&crate::lockstep::Row]| rows.iter().map(|row| 10f64.powf(-row.local.sqnr_db() / 10.0)).sum::<f64>();
    let total: f64 = modules.iter().map(|rows| power(rows)).sum();
    let mut shares: Vec<_> = modules
        .iter()
        .map(|rows| (map.graph[rows[0].pair.baseline].origin.module.clone(), Number(power(rows) / total)))
        .collect();
    shares.sort_by(|a, b| b.1.0.total_cmp(&a.1.0));
    shares.truncate(10);
    let rest = if exact.is_empty() { "The output" } else { "With the other errors repaired, the output still" };
    let summary = format!("{rest} has only {remaining:.1} dB, and no node stands out. Many small errors add up.");
    let mut suspect = at_output(lab.case, Kind::Noise, summary).with("local_noise_by_module", shares);
    if lab.case.target.float_type().is_none() {
        suspect.remedies = finer_weights(&layers, bits.unwrap_or(4));
        suspect.remedies.push(Remedy::Rule {
            summary: "Use 16-bit activations.".to_owned(),
            lines: "[[rule]]\nactivation_bits = 16\n".to_owned(),
        });
    }
    Ok(suspect.remedy(Remedy::Advice("Use a scheme with more bits, or train the model for this one.".to_owned())))
}

pub fn undiagnosed(case: &Case) -> Suspect {
    let summary = format!(
        "The output has only {:.1} dB, and no node shows a plain symptom. The cause was not looked for.",
        case.measurement.sqnr_db()
    );
    at_output(case, Kind::Noise, summary).remedy(Remedy::Advice("Run again without --no-diagnose.".to_owned()))
}
