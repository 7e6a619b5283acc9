//! Says why one node of a second artifact or a dump is wrong, given right inputs.

use std::sync::Arc;

use driftscope_graph::{DType, Encoding, Op, Origin, Tensor, ValueId};
use driftscope_measures::judgement::compare_output;
use driftscope_measures::metrics::{Affine, affine_fit};
use driftscope_reference::{Run, compute, dequantize, quantize};

use super::Rival;
use super::examination::Examination;
use crate::align::{Pair, UNLIKE_DB, real};
use crate::diagnose::encodings::{self, Loss};
use crate::diagnose::map::Map;
use crate::diagnose::suspect::{Remedy, Suspect, describe};
use crate::diagnose::symptoms::OVERFLOWED_DB;
use crate::diagnose::{CLEAR_GAIN_DB, GRAVE_LOSS_DB};
use crate::lab::{Experiment, Lab};
use crate::lockstep::{REORDERED_DB, Row};
use crate::report::Kind;
use crate::{Number, Result, figure};

/// A guess that gives the candidate's result to this explains it, since that may be quantized as well.
const EXPLAINS_DB: f64 = 15.0;
/// An error this small is rounding, and no wrong operator or constant.
const ROUNDED_DB: f64 = 40.0;
/// The same for codes, with a tie's doubt.
const ROUNDED_STEPS: f64 = 1.5;
/// Constants that agree to this differ by float32 arithmetic at most.
const SAME_CONSTANT_DB: f64 = 90.0;
/// About the least value that fp16 holds.
const BELOW_FP16: f64 = 1e-7;
/// Scales within this share of each other are one, stored in two types.
const SAME_SCALE: f64 = 1e-3;
/// A quantizer that clamps in float32 stops this far short of int32's limit.
const FLOAT32_STEP: u32 = 128;
/// A batch norm lies no further before its aligned result than an activation and its names.
const STEPS_TO_NORM: usize = 4;

struct Inquiry<'a> {
    rival: &'a Rival<'a>,
    map: &'a Map<'a>,
    node: &'a Examination<'a>,
    origin: &'a Arc<Origin>,
    what: String,
    /// The lab, and the margin that the node leaves alone, if experiments are run.
    trial: Option<(&'a Lab<'a>, f64)>,
}

fn scaled_by(fit: Affine) -> String {
    if fit.is_shift() {
        format!("the baseline's plus {}", figure(fit.offset))
    } else {
        format!("{} times the baseline's", figure(fit.slope))
    }
}

impl Inquiry<'_> {
    fn suspect(&self, kind: Kind, summary: String, advice: &str) -> Suspect {
        Suspect::new(kind, vec![self.origin.clone()], summary).remedy(Remedy::advice(advice))
    }

    /// Whether these reals in place of the baseline's do about as much damage as the whole node.
    fn suffices(&self, value: ValueId, expected: &Tensor, reals: &Tensor) -> bool {
        match self.trial {
            Some((lab, alone)) => lab
                .margin_on_first(&Experiment::patched(value, reals))
                .is_some_and(|margin| margin < (alone + CLEAR_GAIN_DB).max(0.0)),
            None => compare_output(expected, reals).sqnr_db() < self.node.row.local.sqnr_db() + GRAVE_LOSS_DB,
        }
    }

    fn layout(&self) -> Option<Suspect> {
        let order = self.node.row.misread.as_ref()?;
        let summary = format!(
            "{} has the right values in another order: its axes are taken as {order:?}. What reads it gets them scrambled.",
            self.what
        );
        Some(
            self.suspect(Kind::Layout, summary, "Give this tensor the baseline's order of axes.")
                .with("permutation", order),
        )
    }

    /// An operand that reaches the candidate's operator in another order, by moves that are not aligned.
    fn operand_layout(&self) -> Option<Suspect> {
        let (baseline, graphs) = (&self.rival.measured.baseline.program, [self.map.graph, self.node.graph()]);
        let behind = |side: usize, value: ValueId| graphs[side].behind(value);
        let passes_on =
            |op: &Op| matches!(op, Op::Identity | Op::Quantize(_) | Op::Dequantize(_) | Op::Cast(_) | Op::RoundTo(_));
        let operator =
            |side: usize, value: ValueId| behind(side, value).find(|&step| !passes_on(&graphs[side][step].op));
        let (own, other) = (operator(0, self.node.pair.baseline)?, operator(1, self.node.pair.candidate)?);
        let (inputs, mut run) = (&graphs[0][own].inputs, Run::new(baseline, &self.node.probe.inputs));
        inputs.iter().for_each(|&input| run.watch(input));
        let operands: Vec<Tensor> = inputs.iter().map(|&input| run.take(input).ok()).collect::<Option<_>>()?;
        let sorted = |tensor: &Tensor| {
            let mut values = tensor.values::<f32>().into_owned();
            values.sort_by(f32::total_cmp);
            Tensor::vector(values)
        };
        let at = (0..operands.len().min(graphs[1][other].inputs.len()))
            .filter(|&at| !baseline.is_fixed(inputs[at]))
            .find(|&at| {
                let Some(got) =
                    self.node.value(graphs[1][other].inputs[at]).filter(|got| got.shape() == operands[at].shape())
                else {
                    return false;
                };
                let mut changed = operands.clone();
                changed[at] = got.cast(operands[at].dtype());
                let explains = |(result, _)| compare_output(&self.node.got, &result).sqnr_db() > EXPLAINS_DB;
                compare_output(&operands[at], &got).sqnr_db() < UNLIKE_DB
                    && compare_output(&sorted(&operands[at]), &sorted(&got)).sqnr_db() > REORDERED_DB
                    && compute(&graphs[0][own].op, &changed).is_ok_and(explains)
            })?;
        // Where the two sides part is most likely a transposition that only one of them has.
        let moved_by = |side: usize, operand: ValueId| {
            let moves: Vec<ValueId> = behind(side, operand)
                .take_while(|&step| graphs[side][step].op.only_moves_data() || passes_on(&graphs[side][step].op))
                .collect();
            let is = |test: fn(&Op) -> bool| moves.iter().copied().rfind(|&step| test(&graphs[side][step].op));
            graphs[side]
                [is(|op| matches!(op, Op::Permute(_))).or(is(|op| matches!(op, Op::Reshape))).unwrap_or(operand)]
            .origin
            .clone()
        };
        let (origin, candidate) = (moved_by(0, inputs[at]), moved_by(1, graphs[1][other].inputs[at]));
        let summary = format!(
            "{} hands {} the right values, and the candidate's {} hands it the same in another order. A transposition is missing, or a reshape stands in for one.",
            describe(&origin),
            self.what,
            describe(&candidate)
        );
        let suspect = self
            .suspect(Kind::Layout, summary, "Give this tensor the baseline's order of axes.")
            .with("reader", &self.origin.name);
        Some(suspect.at(&origin, &candidate.name))
    }

    fn integer_overflow(&self) -> Option<Suspect> {
        let overflows = self.node.program?.overflows();
        let is_known = self.rival.measured.baseline.program.overflows().contains_key(&self.node.pair.baseline);
        let (value, overflow) =
            self.node.region.iter().find_map(|value| Some((*value, overflows.get(value)?))).filter(|_| !is_known)?;
        let summary = format!(
            "{} reaches {} in the candidate's `{}`, which has only {} bits for it. The result wraps around or is undefined in {} elements.",
            self.what,
            figure(overflow.magnitude),
            self.node.graph()[value].label(),
            overflow.bits,
            overflow.count
        );
        let suspect = self.suspect(Kind::Overflow, summary, "Compute this node in a wider type, as the baseline does.");
        Some(suspect.with_figure("largest", overflow.magnitude).with("bits", overflow.bits))
    }

    /// The narrow float type that the candidate computes this node in.
    fn narrow_float(&self) -> Option<DType> {
        let own =
            |(_, node): (_, &driftscope_graph::Node)| if let Op::RoundTo(dtype) = node.op { dtype } else { node.dtype };
        let dumped = self.rival.float_type.filter(|_| self.node.program.is_none());
        self.node.nodes().map(own).find(|dtype| matches!(dtype, DType::F16 | DType::BF16)).or(dumped)
    }

    fn float_trouble(&self) -> Option<Suspect> {
        let (stats, what, narrow) = (&self.node.row.local, &self.what, self.narrow_float());
        let (largest, is_spoiled) =
            (stats.baseline.magnitude(), stats.candidate.nonfinite() > stats.baseline.nonfinite());
        let advice = "Compute this node, and those that read it, in float32.";
        let is_rounding = stats.sqnr_db() > ROUNDED_DB && self.trial.is_some();
        let (kind, summary) = match narrow {
            Some(dtype) if largest > dtype.max_value() && stats.sqnr_db() < OVERFLOWED_DB => (
                Kind::Overflow,
                format!(
                    "{what} reaches {}, and {dtype} ends at {}. Such values are lost, and what is computed from them is wrong.",
                    figure(largest),
                    figure(dtype.max_value())
                ),
            ),
            _ if is_spoiled => {
                let summary = format!(
                    "{what} gives NaN or infinity in the candidate, from inputs for which the baseline's result is finite. A guard or a wider type was lost in the conversion, as when a softmax meets a row that is wholly masked."
                );
                return Some(
                    self.suspect(Kind::Nonfinite, summary, "Compute this node as the baseline does.")
                        .with("nonfinite", stats.candidate.nonfinite()),
                );
            }
            Some(dtype)
                if stats.zeroed > 0
                    && (is_rounding || largest < BELOW_FP16)
                    && self.map.must_not_be_zero(self.node.pair.baseline) =>
            {
                (
                    Kind::Underflow,
                    format!(
                        "{what} gives {} zeros in {dtype}, for values that are too small for it. They go into a divisor, a root or a logarithm.",
                        stats.zeroed
                    ),
                )
            }
            Some(dtype) if is_rounding => (
                Kind::Precision,
                format!(
                    "{what} reaches {}, where {dtype} rounds by up to {}. What is computed from it depends on finer differences than that.",
                    figure(largest),
                    figure(stats.max_abs)
                ),
            ),
            _ => return None,
        };
        let mut suspect = self.suspect(kind, summary, advice).with_figure("largest", largest);
        suspect.tensors.extend(self.map.with_readers(&suspect.tensors).iter());
        Some(suspect)
    }

    /// Codes that are written with one encoding and read with another.
    fn disagreement(&self) -> Option<Suspect> {
        let graph = self.node.graph();
        let (reader, read, writer, written) = self.node.nodes().find_map(|(_, node)| {
            let Op::Dequantize(read) = &node.op else { return None };
            let mut sources = graph.behind(node.inputs[0]);
            let writer = sources.find(|&codes| !graph[codes].op.only_moves_data())?;
            let Op::Quantize(written) = &graph[writer].op else { return None };
            let differs = (read.scale() / written.scale() - 1.0).abs() > SAME_SCALE
                || read.zero_point(0) != written.zero_point(0);
            differs.then_some((node, read, writer, written))
        })?;
        let hybrid = self.node.hybrid;
        let origin = hybrid
            .member_at(writer)
            .map_or(self.origin, |member| &self.map.graph[hybrid.members[member].pair.baseline].origin);
        let show = |encoding: &Encoding| {
            format!("scale {} and zero point {}", figure(encoding.scale()), encoding.zero_point(0))
        };
        let summary = format!(
            "{} is quantized with {}, and `{}` reads it with {}. The same codes then stand for other numbers.",
            describe(origin),
            show(written),
            reader.origin.name,
            show(read)
        );
        let suspect = self.suspect(
            Kind::EncodingMismatch,
            summary,
            "Read these codes with the encoding that they are written with.",
        );
        let suspect = suspect
            .with("scales", [written.scale(), read.scale()].map(Number))
            .with("zero_points", [written.zero_point(0), read.zero_point(0)]);
        Some(suspect.at(origin, &reader.origin.name))
    }

    fn clipped_bias(&self) -> Option<Suspect> {
        let program = self.node.program?;
        let at_limit = |(value, node): (ValueId, &driftscope_graph::Node)| {
            let codes =
                (node.dtype == DType::I32 && program.is_fixed(value)).then(|| program.fixed_value(value).ok())??;
            let count = codes
                .bits::<i32>()
                .iter()
                .filter(|code| code.unsigned_abs() >= i32::MAX.unsigned_abs() - FLOAT32_STEP)
                .count();
            (count > 0).then(|| (node.label().to_owned(), count))
        };
        let layer = self
            .node
            .nodes()
            .find(|(_, node)| (node.op.has_weights() || matches!(node.op, Op::IntProduct(_))) && node.inputs.len() > 2)?
            .1;
        let mut steps = self.node.graph().behind(layer.inputs[2]);
        let (name, count) = steps.find_map(|step| at_limit((step, &self.node.graph()[step])))?;
        // A bias that has a scale of its own fills the range on purpose, and is right.
        let is_right = |row: &Row| {
            row.shape.len() == 1 && self.node.region.contains(&row.pair.candidate) && row.local.sqnr_db() > ROUNDED_DB
        };
        (!self.map.rows().any(is_right)).then_some(())?;
        let summary = format!(
            "The bias of {} does not fit int32 in steps of input scale times weight scale: {count} values of `{name}` are at the limit. Those channels have tiny weights, and lose most of their bias.",
            self.what
        );
        let advice =
            "Keep this layer in float. Raising the weight scale of those channels should do too, but was not tried.";
        Some(self.suspect(Kind::Overflow, summary, advice).with("count", count).with("bits", 32))
    }

    /// The quantization of the node's result, of a step inside it, or of an operand.
    fn activation_encoding(&self) -> Option<Suspect> {
        let (node, value) = (self.node, self.node.pair.baseline);
        let own =
            node.pair.encoding.clone().filter(|_| self.map.graph[value].encoding.is_none()).and_then(|encoding| {
                let rounded = dequantize(&quantize(&node.expected, &encoding).ok()?, &encoding).ok()?;
                (encoding.is_per_tensor() && self.suffices(value, &node.expected, &rounded))
                    .then(|| (node.expected.clone(), encoding, value, None))
            });
        let inner = || {
            (!self.suffices(value, &node.expected, &node.recomputed(None)?.0)).then_some(())?;
            node.quantizations().into_iter().find_map(|kept| {
                let (result, exact) =
                    node.recomputed(Some(kept)).filter(|(result, _)| self.suffices(value, &node.expected, result))?;
                let source =
                    node.hybrid.member_at(kept).map_or(value, |member| node.hybrid.members[member].pair.baseline);
                Some((
                    exact.unwrap_or(result),
                    node.graph()[kept].encoding.clone()?,
                    source,
                    Some(node.graph()[kept].label().to_owned()),
                ))
            })
        };
        let (exact, encoding, source, candidate_node) = own.or_else(inner)?;
        let mut suspect = encodings::explain(
            self.map,
            vec![self.map.graph[source].origin.clone()],
            &Loss::of_quantizing(exact, encoding)?,
            || true,
        );
        let is_masked = suspect.remedies.iter().filter_map(Remedy::change).any(|change| change.mask_value.is_some());
        let cheaper = match suspect.kind {
            Kind::Saturation => "Calibrating on data like the inputs",
            _ if is_masked => "Masking with -20",
            _ => "Narrowing its range or giving it more bits",
        };
        suspect.tensors = self.map.with_readers(&suspect.tensors);
        suspect.candidate_node = candidate_node
            .or_else(|| Some(self.map.row(self.map.result(suspect.nodes[0].id)?)?.candidate_name.clone()));
        Some(suspect.with_only(format!(
            "Leave this tensor, and the nodes that read it, in float. {cheaper} should do too, but was not tried."
        )))
    }

    /// An aligned constant that accounts for the damage.
    fn constant(&self) -> Result<Option<Suspect>> {
        let (Some(program), baseline) = (self.node.program, self.rival.measured.baseline) else { return Ok(None) };
        let is_read = |row: &&Row| {
            program.is_fixed(row.pair.candidate)
                && baseline.program.is_fixed(row.pair.baseline)
                && self.node.region.binary_search(&row.pair.candidate).is_ok()
        };
        let mut rows: Vec<&Row> =
            self.map.rows().filter(is_read).filter(|row| row.local.sqnr_db() < SAME_CONSTANT_DB).collect();
        rows.sort_by(|a, b| a.local.sqnr_db().total_cmp(&b.local.sqnr_db()));
        for row in rows {
            let expected = real(baseline.graph(), row.pair.baseline, baseline.program.fixed_value(row.pair.baseline)?);
            let got = row.pair.comparable(program.fixed_value(row.pair.candidate)?, expected.shape());
            if self.trial.is_none() || self.suffices(row.pair.baseline, &expected, &got) {
                return Ok(Some(self.wrong_constant(row, expected, &got)));
            }
        }
        Ok(None)
    }

    fn wrong_constant(&self, row: &Row, expected: Tensor, got: &Tensor) -> Suspect {
        let (name, sqnr_db, what) = (self.map.graph[row.pair.baseline].label(), row.local.sqnr_db(), &self.what);
        let graph = self.node.graph();
        let read_with =
            |step: ValueId| if let Op::Dequantize(own) = &graph[step].op { Some(own.clone()) } else { None };
        let encoding = row.pair.encoding.clone().or_else(|| graph.behind(row.pair.candidate).find_map(read_with));
        let is_rounded = |encoding: &&Arc<Encoding>| {
            row.local.largest_error() <= ROUNDED_STEPS * encoding.scales.iter().copied().fold(0.0, f64::max)
        };
        let suspect = match (&row.misread, encoding.as_ref().filter(is_rounded), affine_fit(&expected, got)) {
            (Some(order), ..) => {
                let summary = format!(
                    "{what} reads `{name}`, which the candidate holds with its axes in the order {order:?}. The values are the same, but in other places."
                );
                self.suspect(Kind::WeightMismatch, summary, "Store this constant as the baseline does.")
                    .with("permutation", order)
            }
            (_, Some(encoding), _) => {
                let loss = Loss::between(expected, got, Some(encoding.clone()), true);
                let suspect = match self.map.roles.is_weight(row.pair.baseline) {
                    true => encodings::weight_precision(self.map, vec![self.origin.clone()], &loss, encoding),
                    false => encodings::explain(
                        self.map,
                        vec![self.map.graph[row.pair.baseline].origin.clone()],
                        &loss,
                        || true,
                    ),
                };
                let advice = "Keep this node in float. More bits or more scales for the constant should do too, but were not tried.";
                suspect.with_only(advice)
            }
            (_, _, Some(fit)) if encoding.is_some() => {
                let summary = format!(
                    "{what} reads `{name}`, which is {} in the candidate. Its codes were made with another scale or zero point than they are read with.",
                    scaled_by(fit)
                );
                self.suspect(
                    Kind::EncodingMismatch,
                    summary,
                    "Read these codes with the encoding that they are written with.",
                )
            }
            _ => {
                let summary = format!(
                    "{what} reads `{name}`, which agrees with the baseline's to only {sqnr_db:.1} dB. The two files hold different values here."
                );
                self.suspect(Kind::WeightMismatch, summary, "Store this constant as the baseline does.")
            }
        };
        suspect.with("constant", name).with_figure("weight_sqnr_db", sqnr_db)
    }

    /// Weights that the candidate has folded a batch norm into, compared once the baseline's are folded too.
    fn folded_weights(&self) -> Option<Suspect> {
        let (program, baseline, graph) = (self.node.program?, &self.rival.measured.baseline.program, self.map.graph);
        let mut steps = graph.behind(self.node.pair.baseline).take(STEPS_TO_NORM).map(|step| &graph[step]);
        let (norm, epsilon) = steps
            .find_map(|node| if let Op::BatchNorm { epsilon } = node.op { Some((node, epsilon)) } else { None })?;
        let layer = Some(&graph[graph.skip_identities(norm.inputs[0])]).filter(|layer| layer.op.has_weights())?;
        let stored = |value: ValueId| baseline.is_fixed(value).then(|| baseline.fixed_value(value).ok()).flatten();
        let (weight, variance, gain) = (stored(layer.inputs[1])?, stored(norm.inputs[2])?, stored(norm.inputs[3])?);
        let folded = self.node.nodes().find(|(_, node)| node.op.has_weights())?.1.inputs[1];
        let got = program.is_fixed(folded).then(|| program.fixed_value(folded).ok())??;
        (got.shape() == weight.shape() && weight.shape()[0] == variance.len() && !variance.is_empty()).then_some(())?;
        let (variance, gain, run) = (variance.values::<f64>(), gain.values::<f64>(), weight.len() / variance.len());
        let scaled = |tensor: &Tensor, power: i32| {
            let factor = |at: usize| (gain[at / run % gain.len()] / (variance[at / run] + epsilon).sqrt()).powi(power);
            Tensor::new(
                tensor.shape(),
                tensor.values::<f64>().iter().enumerate().map(|(at, value)| (value * factor(at)) as f32).collect(),
            )
        };
        self.suffices(layer.inputs[1], &weight, &scaled(&got, -1)).then_some(())?;
        let pair = Pair { baseline: layer.inputs[1], candidate: folded, encoding: None, ..self.node.pair.clone() };
        let (expected, mut row) = (scaled(&weight, 1), Row::new(&pair, ""));
        row.local = compare_output(&expected, &got);
        let at_layer = Inquiry { origin: &layer.origin, what: describe(&layer.origin), ..*self };
        Some(at_layer.wrong_constant(&row, expected, &got))
    }

    fn arithmetic(&self) -> Suspect {
        let (node, what, local) = (self.node, &self.what, self.node.row.local.sqnr_db());
        let inherent = self.rival.inherent.get(&node.pair.baseline).map(|own| own.sqnr_db());
        if inherent.is_some() && self.map.row(node.pair.baseline).is_some_and(|row| !self.rival.is_mismatch(row)) {
            return encodings::arithmetic(self.map, vec![self.origin.clone()]).with_only("Keep this node in float.");
        }
        let steps = node.pair.encoding.as_ref().map(|encoding| node.row.local.largest_error() / encoding.scale());
        let is_rescaled = node.nodes().any(|(_, node)| matches!(node.op, Op::Rescale(_)));
        let opening = format!(
            "Given the same inputs, {what} and the candidate's `{}` agree to only {local:.1} dB.",
            node.row.candidate_name
        );
        let (kind, reason) = match (affine_fit(&node.expected, &node.got), inherent.and(steps)) {
            (Some(fit), _) if is_rescaled => (
                Kind::EncodingMismatch,
                format!("Its result is {}, so a multiplier, shift or zero point is wrong.", scaled_by(fit)),
            ),
            (Some(fit), _) => (Kind::OpMismatch, format!("Its result is {}.", scaled_by(fit))),
            (_, Some(steps)) => (
                Kind::OpMismatch,
                format!(
                    "It is off by up to {} steps, which a right lowering is not: look at its table or constants.",
                    figure(steps)
                ),
            ),
            _ if self.rival.float_type.is_none() => (
                Kind::OpMismatch,
                "The cause may be the operator, or a constant or encoding inside it that could not be aligned."
                    .to_owned(),
            ),
            _ => (Kind::OpMismatch, "Its operator, one of its arguments or a constant differs.".to_owned()),
        };
        self.suspect(kind, format!("{opening} {reason}"), "Compute this node as the baseline does.")
            .with("max_abs_steps", steps.map(Number))
    }
}

pub fn explain(rival: &Rival, map: &Map, node: &Examination, trial: Option<(&Lab, f64)>) -> Result<Suspect> {
    let origin = &map.graph[node.pair.baseline].origin;
    let inquiry = Inquiry { rival, map, node, origin, what: describe(origin), trial };
    let plain = [
        Inquiry::layout,
        Inquiry::integer_overflow,
        Inquiry::float_trouble,
        Inquiry::disagreement,
        Inquiry::clipped_bias,
        Inquiry::activation_encoding,
    ];
    let found =
        plain.iter().find_map(|test| test(&inquiry)).map_or_else(|| inquiry.constant(), |found| Ok(Some(found)))?;
    let suspect = found
        .or_else(|| inquiry.folded_weights())
        .or_else(|| inquiry.operand_layout())
        .unwrap_or_else(|| inquiry.arithmetic());
    Ok(suspect.with_figure("local_sqnr_db", node.row.local.sqnr_db()))
}

/// For a node that is as wrong without the candidate's rounding.
pub fn beyond_rounding(rival: &Rival, map: &Map, node: &Examination) -> Result<Suspect> {
    if rival.float_type == Some(DType::F32) {
        return explain(rival, map, node, None);
    }
    let (origin, local) = (&map.graph[node.pair.baseline].origin, node.row.local.sqnr_db());
    let summary = format!(
        "Given the same inputs, {} and the candidate's `{}` agree to only {local:.1} dB, and no better with the candidate's rounding left out. Its operator or one of its arguments differs.",
        describe(origin),
        node.row.candidate_name
    );
    let advice = Remedy::advice("Compute this node as the baseline does.");
    Ok(Suspect::new(Kind::OpMismatch, vec![origin.clone()], summary).remedy(advice).with_figure("local_sqnr_db", local))
}
