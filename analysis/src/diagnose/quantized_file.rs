//! What can be wrong with a file that is quantized already, whatever it is compared with.

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::{Graph, Op, Origin, Tensor};
use driftscope_measures::OutputRow;
use driftscope_measures::judgement::Judgement;
use driftscope_reference::{Program, Run};

use super::CLEAR_GAIN_DB;
use super::suspect::{Remedy, Suspect, Verdict, describe, grouped};
use crate::align::Alignment;
use crate::job::Job;
use crate::lab::{Attempt, Failure, Lab, Measured, Runner, Subject};
use crate::report::{Fix, Kind};
use crate::without_vnni::WithoutVnni;
use crate::{Result, figure, percent};

/// Saturation shows in any sample, so few are run for what is only a warning.
const SATURATED_PROBES: usize = 2;

/// The baseline's node of the same name, if it has one. Another artifact's numbers mean nothing to an experiment.
fn reported_at(baseline: &Graph, nodes: Vec<Arc<Origin>>, kind: Kind, summary: String) -> Suspect {
    let by_name: HashMap<&str, &Arc<Origin>> =
        baseline.nodes().map(|(_, node)| (&*node.origin.name, &node.origin)).collect();
    let own = |origin: &Arc<Origin>| by_name.get(&*origin.name).copied();
    let known: Vec<Arc<Origin>> = nodes.iter().filter_map(own).cloned().collect();
    if known.len() == nodes.len() {
        Suspect::new(kind, known, summary)
    } else {
        Suspect::new(kind, nodes, summary).untestable()
    }
}

/// Scales that are infinite, NaN or zero, in a file whose pairs are named by their producers.
pub fn unusable_scales(baseline: &Graph, file: &Graph) -> Vec<Suspect> {
    let fixed = file.fixed_values();
    let unusable = file.nodes().filter_map(|(value, node)| {
        let (Op::Quantize(encoding) | Op::Dequantize(encoding)) = &node.op else { return None };
        let scale = *encoding.scales.iter().find(|scale| !scale.is_finite() || **scale == 0.0)?;
        let source = &file[file.skip_identities(node.inputs[0])];
        let is_said =
            matches!(&source.op, Op::Quantize(own) if own.scales.iter().any(|own| !own.is_finite() || *own == 0.0));
        // Stored codes times zero are zeros, which is right for a channel that had nothing else.
        let is_harmless = scale == 0.0 && fixed[value.index()] && matches!(node.op, Op::Dequantize(_));
        (!is_said).then(|| (source.origin.clone(), scale, is_harmless))
    });
    let suspect = |group: Vec<(Arc<Origin>, f64, bool)>| {
        let (first, scale, is_harmless) = group[0].clone();
        let (effect, advice) = match (is_harmless, scale == 0.0) {
            (true, _) => (
                "Whatever its codes there are, they stand for zero, and a back end that divides by the scale fails.",
                "Give the quantizer a least range, such as ONNX Runtime's `MinimumRealRange`.",
            ),
            (false, true) => (
                "Quantizing divides by it, and every code then stands for zero.",
                "Calibrate on samples in which this tensor is not all zero, or give the quantizer a least range.",
            ),
            (false, false) => (
                "Every value becomes one code, which stands for NaN. The quantizer saw an infinity or a NaN here.",
                "Make this tensor finite, for a mask with a value such as -20, and quantize again.",
            ),
        };
        let summary = format!("{} is encoded with a scale of {}. {effect}", describe(&first), figure(scale));
        let mut nodes: Vec<_> = group.into_iter().map(|(origin, ..)| origin).collect();
        nodes.dedup();
        let suspect =
            reported_at(baseline, nodes, Kind::Nonfinite, summary).with_figure("scale", scale).with_only(advice);
        if is_harmless {
            suspect.judged(Verdict::Harmless)
        } else {
            suspect.judged(Verdict::Certain).ranked_at(f64::NEG_INFINITY)
        }
    };
    grouped(unusable, |&(_, scale, is_harmless)| (scale == 0.0, is_harmless)).into_iter().map(suspect).collect()
}

/// An experiment says whether the file's products saturate.
struct OnX86<'a> {
    measured: Measured<'a>,
    file: &'a Program,
    alignment: &'a Alignment,
    saturating: WithoutVnni<'a>,
}

impl Subject<bool> for OnX86<'_> {
    fn set_up<'a>(&'a self, &saturates: &'a bool, _: Option<usize>) -> Attempt<Runner<'a>> {
        let outputs = self.measured.outputs();
        let pair = |output: &OutputRow| {
            self.alignment.outputs.iter().map(|(_, pair)| pair).find(|pair| pair.baseline == output.value)
        };
        let pairs: Vec<_> = outputs.iter().map(pair).collect::<Option<_>>().ok_or(Failure::Inexpressible)?;
        Ok(Box::new(move |inputs: &[Tensor]| {
            let inputs = self.alignment.feed.apply(inputs);
            let mut run = match saturates {
                true => self.saturating.run(&inputs, &mut |_, _| {})?,
                false => Run::new(self.file, &inputs),
            };
            let mut reals = Vec::new();
            for pair in &pairs {
                let tensor = run.evaluate(pair.candidate)?;
                let shape = self.measured.baseline.graph()[pair.baseline].shape().unwrap_or(tensor.shape().to_vec());
                reals.push(pair.comparable(tensor, &shape));
            }
            Ok(reals)
        }))
    }
}

/// A warning, if the outputs of an ONNX file suffer where ONNX Runtime's products of uint8 by int8 saturate.
pub fn saturation_on_x86(
    job: &Job,
    measured: Measured,
    file: &Program,
    alignment: &Alignment,
) -> Result<Option<Suspect>> {
    let is_due = job.diagnose && !measured.measurement.outputs.is_empty();
    let Some(saturating) = is_due.then(|| WithoutVnni::new(file)).flatten() else { return Ok(None) };
    let subject = OnX86 { measured, file, alignment, saturating };
    let probes = measured.worst_probes(job.inputs, &measured.baseline.program, SATURATED_PROBES)?;
    let lab = Lab::new(&subject, probes, measured.limits, job.progress);
    let Some(saturated) = lab.measure(&true) else { return Ok(None) };
    let is_better = |exact: &Judgement| exact.margin >= saturated.margin + CLEAR_GAIN_DB / 2.0;
    let Some(exact) = lab.measure_like(&false, saturated).filter(is_better) else { return Ok(None) };
    let mut layers = Vec::new();
    let inputs = alignment.feed.apply(&lab.probes().each[0].inputs);
    subject.saturating.run(&inputs, &mut |origin, share| layers.push((origin.clone(), share)))?;
    layers.sort_by(|a, b| b.1.total_cmp(&a.1));
    let Some((first, share)) = layers.first().cloned() else { return Ok(None) };
    let summary = format!(
        "{} multiplies uint8 by int8. On x86 without VNNI, ONNX Runtime adds each two such products in an int16, which saturates in {} of this node's sums. That leaves {}, where other CPUs and accelerators give {}.",
        describe(&first),
        percent(share),
        saturated.in_words(),
        exact.in_words()
    );
    let nodes = layers.into_iter().map(|(origin, _)| origin).collect();
    let mut suspect = reported_at(measured.baseline.graph(), nodes, Kind::Overflow, summary).untestable();
    let remedy = Remedy::advice(
        "Set ONNX Runtime's session option `session.x64quantprecision` to 1, or quantize the weights as uint8. Either keeps the sums exact.",
    );
    suspect.fix = Some(Fix::tried(remedy.as_fix(None), saturated, exact));
    suspect.record_alone(saturated);
    Ok(Some(suspect.with("cpu", "x86 without VNNI").with_figure("share", share).judged(Verdict::Harmless)))
}
