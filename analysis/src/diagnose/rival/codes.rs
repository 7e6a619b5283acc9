//! What quantization does to a node of a second artifact or a dump.

use std::sync::Arc;

use driftscope_graph::op::Unary;
use driftscope_graph::{DType, Encoding, Granularity, Op, ValueId};
use driftscope_reference::{dequantize, quantize};
use driftscope_targets::Change;

use super::floats::ROUNDED_DB;
use super::inquiry::Inquiry;
use crate::diagnose::CLEAR_GAIN_DB;
use crate::diagnose::difference::{Rounded, encoding_difference};
use crate::diagnose::encodings::{self, Loss};
use crate::diagnose::suspect::{Action, Remedy, Suspect, describe, ids};
use crate::lab::{Alteration, reencoded};
use crate::lockstep::Row;
use crate::report::{Difference, Kind, Side, What};
use crate::{Number, figure};

/// A quantizer that clamps in float32 stops this far short of int32's limit.
const FLOAT32_STEP: u32 = 128;

fn in_words(encoding: &Encoding) -> String {
    format!("{} bits, scale {} and zero point {}", encoding.bits(), figure(encoding.scale()), encoding.zero_point(0))
}

/// Eight bits for each group of so many elements, by their own least and greatest value.
fn fitted_to(values: &[f32], group: usize) -> Encoding {
    let own = |values: &[f32]| {
        let (low, high) = values.iter().fold((0f32, 0f32), |(low, high), &value| (low.min(value), high.max(value)));
        let scale = f64::from((high - low).max(f32::EPSILON)) / 255.0;
        (scale, (f64::from(-low) / scale).round() as i32)
    };
    let (scales, zero_points) = values.chunks(group).map(own).unzip();
    let granularity = Granularity::Axis(0);
    Encoding { granularity, scales, zero_points, ..Encoding::per_tensor(DType::U8, (0, 255), 1.0, 0) }
}

impl Inquiry<'_> {
    /// Codes that are written with one encoding and read with another.
    pub fn disagreement(&self) -> Option<Suspect> {
        let (graph, hybrid) = (self.node.graph(), self.node.hybrid);
        let (reader, read, writer, written, (part, values)) = self.node.nodes().find_map(|(value, node)| {
            let Op::Dequantize(read) = &node.op else { return None };
            let keeps_codes = |op: &Op| op.only_moves_data() || matches!(op, Op::Cast(dtype) if !dtype.is_float());
            let writer = graph.behind(node.inputs[0]).find(|&codes| !keeps_codes(&graph[codes].op))?;
            let Op::Quantize(written) = &graph[writer].op else { return None };
            // A wider type holds the same codes.
            let meant = Encoding { dtype: read.dtype, min: read.min, max: read.max, ..(**written).clone() };
            let difference =
                encoding_difference([&meant, read]).filter(|_| read.is_per_tensor() == meant.is_per_tensor())?;
            Some((value, read, writer, Arc::new(meant), difference))
        })?;
        let origin = hybrid.member_at(writer).map_or(self.origin, |member| hybrid.origin(member));
        let summary = format!(
            "{} is quantized with {}, and `{}` reads it with {}. The same codes then stand for other numbers.",
            describe(&graph[writer].origin),
            in_words(graph[writer].encoding.as_ref()?),
            graph[reader].origin.name,
            in_words(read)
        );
        let mended = Alteration::of_operator(graph, reader, Op::Dequantize(written.clone()));
        let advice = "Read these codes with the scale and zero point that they are written with.";
        let mut suspect = Suspect::new(Kind::EncodingMismatch, vec![self.origin.clone()], summary)
            .remedy(Remedy::new(advice, Action::Alter(vec![mended])))
            .with("scales", [written.scale(), read.scale()].map(Number))
            .with("zero_points", [written.zero_point(0), read.zero_point(0)]);
        suspect.difference = Some(Difference::new(What::Encoding, part, values));
        Some(suspect.at(origin, &graph[reader].origin.name))
    }

    pub fn clipped_bias(&self) -> Option<Suspect> {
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
        let suspect = Suspect::new(Kind::Overflow, vec![self.origin.clone()], summary);
        let lift = Remedy::rule("Keep this layer in float32.", suspect.tensors.clone(), Change::FLOAT);
        Some(suspect.remedy(lift).with("count", count).with("bits", 32))
    }

    /// For the baseline's tensor at `source`, which loses this by the candidate's encoding.
    fn coarse_tensor(&self, source: ValueId, loss: &Loss) -> Suspect {
        let mut suspect = encodings::explain(self.map, vec![self.map.graph[source].origin.clone()], loss, || true);
        suspect.tensors = self.map.with_readers(&suspect.tensors);
        let row = self.map.result(suspect.nodes[0].id).and_then(|value| self.map.row(value));
        suspect.candidate_node = row.map(|row| row.candidate_name.clone());
        suspect
    }

    /// Where the baseline is quantized too, and the candidate's `codes` have another encoding than its own.
    fn reencoded(&self, mut suspect: Suspect, source: ValueId, codes: ValueId) -> Suspect {
        let (graph, own) = (self.node.graph(), self.map.graph[source].encoding.as_ref());
        let Some((own, theirs)) = own.zip(graph[codes].encoding.as_ref()) else { return suspect };
        let Some((part, values)) = encoding_difference([own, theirs]) else { return suspect };
        suspect.summary += &format!(" The baseline has {} here.", in_words(own));
        if own.bits() == theirs.bits() {
            suspect.kind = Kind::EncodingMismatch;
        }
        let mended = Action::Alter(reencoded(graph, codes, own));
        suspect.remedies.insert(0, Remedy::new("Give this tensor the baseline's encoding.", mended));
        suspect.difference = Some(Difference::new(What::Encoding, part, values));
        suspect.at(&self.map.graph[source].origin, graph[codes].label())
    }

    /// The quantization of the node's result, of a step inside it, or of an operand.
    pub fn activation_encoding(&self) -> Option<Suspect> {
        let (node, value) = (self.node, self.node.pair.baseline);
        let own =
            node.pair.encoding.clone().filter(|_| self.map.graph[value].encoding.is_none()).and_then(|encoding| {
                let rounded = dequantize(&quantize(&node.expected, &encoding).ok()?, &encoding).ok()?;
                (encoding.is_per_tensor() && self.suffices(&rounded)).then_some(())?;
                Some(self.coarse_tensor(value, &Loss::of_quantizing(node.expected.clone(), encoding)?))
            });
        own.or_else(|| {
            (!self.suffices(&node.recomputed(None)?.0)).then_some(())?;
            node.quantizations().into_iter().find_map(|kept| {
                let (result, exact) = node.recomputed(Some(kept)).filter(|(result, _)| self.suffices(result))?;
                let source =
                    node.hybrid.member_at(kept).map_or(value, |member| node.hybrid.members[member].pair.baseline);
                let loss = Loss::of_quantizing(exact.unwrap_or(result), node.graph()[kept].encoding.clone()?)?;
                let candidate_node = Some(node.graph()[kept].label().to_owned());
                Some(self.reencoded(Suspect { candidate_node, ..self.coarse_tensor(source, &loss) }, source, kept))
            })
        })
    }

    /// An operand that the candidate quantizes by its own range in each run, as a whole or row by row.
    pub fn dynamic_encoding(&self) -> Option<Suspect> {
        let sides = &self.forms.as_ref()?.written;
        let rounds = |&at: &usize| {
            sides.candidate.is_of_quantizer(at) && matches!(sides.candidate.steps[at].op, Op::Unary(Unary::Round))
        };
        let quantizer = sides.candidate.origin((0..sides.candidate.steps.len()).rfind(rounds)?);
        let rounded = |at: usize, by_row: bool| {
            let exact = &sides.baseline.steps[at].value;
            let group = if by_row { *exact.shape().last()? } else { exact.len() }.max(1);
            let (rows, encoding) =
                (exact.reshaped([exact.len() / group, group]).ok()?, fitted_to(&exact.values(), group));
            Some((at, dequantize(&quantize(&rows, &encoding).ok()?, &encoding).ok()?.reshaped(exact.shape()).ok()?))
        };
        let trial = |(operands, by_row): (&[usize], bool)| {
            let all: Vec<_> = operands.iter().map(|&at| rounded(at, by_row)).collect::<Option<_>>()?;
            let result = sides.result_with(Side::Baseline, all.iter().cloned().collect())?;
            // An attention's keys lose the most.
            let (at, kept) = all.into_iter().rev().take(2).next_back()?;
            Some((sides.agreement(&result, &sides.got), at, kept, result))
        };
        let choices = sides.baseline.operators().map(|at| &sides.baseline.steps[at]).flat_map(|step| match step.op {
            Op::Attention { .. } => vec![(&step.inputs[..3], true), (&step.inputs[1..3], true)],
            _ if step.op.has_weights() => vec![(&step.inputs[..1], false), (&step.inputs[..1], true)],
            _ => Vec::new(),
        });
        let (db, at, kept, result) = choices.filter_map(trial).max_by(|a, b| a.0.total_cmp(&b.0))?;
        (db > sides.db + CLEAR_GAIN_DB && self.suffices(&result)).then_some(())?;
        let step = &sides.baseline.steps[at];
        let whole = Encoding { granularity: Granularity::Tensor, ..fitted_to(&step.value.values(), step.value.len()) };
        let mut suspect =
            self.coarse_tensor(step.source, &Loss::between(step.value.clone(), &kept, Some(whole.into()), false));
        suspect.summary += " The candidate takes that range anew in each run.";
        suspect.tensors = ids([self.origin]);
        suspect.remedies =
            vec![Remedy::rule("Keep the layer that reads it in float32.", ids([self.origin]), Change::FLOAT)];
        Some(Suspect { candidate_node: Some(quantizer.name.clone()), ..suspect })
    }

    /// Constants that are right but for their rounding, where that is the damage.
    pub fn coarse_constants(&self) -> Option<Suspect> {
        let forms = self.forms.as_ref()?;
        let loss = |own: &'_ Rounded| Loss::between(own.exact.clone(), &own.held, own.encoding.clone(), true);
        let coded = forms.rounded.iter().filter(|own| own.encoding.is_some()).map(|own| (own, loss(own)));
        let (worst, loss) = coded.max_by(|a, b| a.1.typical_error.total_cmp(&b.1.typical_error))?;
        self.suffices(&forms.converted.expected).then_some(())?;
        let mut suspect = match worst.is_weight {
            true => encodings::weight_precision(self.map, vec![worst.reader.clone()], &loss, loss.encoding.as_ref()?),
            false => encodings::explain(self.map, vec![worst.origin.clone()], &loss, || true),
        };
        suspect.note("constant", &worst.origin.name);
        Some(suspect.with_figure("weight_sqnr_db", loss.stats.sqnr_db()))
    }
}
