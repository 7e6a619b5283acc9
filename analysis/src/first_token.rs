//! What a language model would gain if its first token were a fixed prefix: computed in float, and left out of calibration.

use driftscope_graph::contiguous_strides;
use driftscope_measures::figure;
use driftscope_measures::judgement::{Judgement, Limits, compare_output};
use driftscope_reference::Program;

use crate::Result;
use crate::baseline::Baseline;
use crate::job::{Job, calibrate};
use crate::lab::{Attempt, Lab, OnTarget, Probes, Runner, Subject, reals};
use crate::transforms::SAME_FUNCTION_DB;

/// The first token takes a range if it is this many times what the others need, which is two bits.
const TAKING_RATIO: f64 = 4.0;
const MOST_PROBES: usize = 4;

/// Graphs that are run as they are.
struct Variants([Program; 2]);

impl Subject<usize> for Variants {
    fn set_up<'a>(&'a self, &at: &'a usize, _: Option<usize>) -> Attempt<Runner<'a>> {
        Ok(Box::new(move |inputs| Ok(reals(&self.0[at], inputs)?)))
    }
}

/// Whether the first results owe nothing to later tokens, without which no prefix can be fixed.
fn is_causal(job: &Job, baseline: &Baseline) -> Option<bool> {
    let (graph, inputs) = (baseline.graph(), job.inputs.load(0).ok()?);
    let axis = graph.token_axes()?[graph.outputs.first()?.value.index()]?;
    let short = Program::new(graph.shortened(2)?).run(&inputs).ok()?.swap_remove(0);
    let whole = baseline.program.run(&inputs).ok()?.swap_remove(0);
    let start = whole.strided(short.shape(), &contiguous_strides(whole.shape()), 0).ok()?;
    Some(short.shape()[axis] == 2 && compare_output(&start, &short).sqnr_db() >= SAME_FUNCTION_DB)
}

fn in_words(judgement: Judgement) -> String {
    judgement.kl.map_or(judgement.in_words(), |kl| format!("a KL of {}", figure(kl)))
}

/// `None` unless the first token of a causal model takes some tensor's range.
pub fn note(job: &Job, baseline: &Baseline, subject: &OnTarget, limits: Limits) -> Result<Option<String>> {
    let flow = &subject.flow;
    let blind = flow.without_first_token().filter(|_| is_causal(job, baseline) == Some(true));
    let Some(blind) = blind else { return Ok(None) };
    let blind = calibrate(blind, job.calibration_samples(), &())?;
    let both = flow.peaks().into_iter().zip(blind.peaks()).map(|((name, all), (_, others))| (name, all, others));
    let taken = Vec::from_iter(both.filter(|&(_, all, others)| others > 0.0 && all > TAKING_RATIO * others));
    let worst = taken.iter().max_by(|a, b| (a.1 / a.2).total_cmp(&(b.1 / b.2)));
    let (Some((name, all, others)), Some(prefixed)) = (worst, blind.lower()?.with_first_token_exact()) else {
        return Ok(None);
    };
    let variants = Variants([subject.lowered.fake_quant(), prefixed].map(Program::new));
    let lab = Lab::new(&variants, Probes::of_all_outputs(baseline, limits, job.inputs, MOST_PROBES)?, limits, &());
    let [Some(before), Some(after)] = lab.measure_all(&[0, 1])[..] else { return Ok(None) };
    Ok(Some(format!(
        "The first token alone takes the range of {} tensors: at `{name}` it reaches {}, and the others {}. As a fixed \
         prefix, computed in float and left out of calibration, it would give {} {} in place of {}. No recipe can do \
         that: the runner must start from that token's cache.",
        taken.len(),
        figure(*all),
        figure(*others),
        flow.target.fake_quant(),
        in_words(after),
        in_words(before)
    )))
}
