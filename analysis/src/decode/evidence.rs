//! A runner's saved steps as the recording. The graphs are run again on its inputs, so that its faults show inside them.

use std::collections::BTreeMap;

use driftscope_graph::{Class, DType, Tensor};
use driftscope_measures::judgement::{FLOAT32_PAIR_DB, Limits, compare_output};

use super::driver::Call;
use super::guessing::Explanation;
use super::truth::Logits;
use super::{Recording, Session, is_inexact};
use crate::diagnose::suspect::Verdict;
use crate::dump::{DumpedTensor, plain_name};
use crate::report::{DecodeRun, Role};
use crate::results::Results;
use crate::{AnalysisError, Result};

/// What tells that a folder is a call's: its tokens above all, then each output's SQNR within these, then its files.
const TOKENS_MERIT: f64 = 100.0;
const OUTPUT_MERIT: (f64, f64) = (-3.0, 40.0);
const FILE_MERIT: f64 = 0.1;
/// The graphs go wrong as the device does if its logits are this much nearer to theirs than to the truth.
const LIKE_GRAPHS_DB: f64 = 9.0;
/// A device's arithmetic alone leaves more than this.
const BEYOND_NOISE_DB: f64 = 25.0;

/// The number of a `step_N` folder, and its tensors by name.
pub type StepFolder = (usize, BTreeMap<String, DumpedTensor>);

/// A call's saved tensors, by the graph's input or output.
#[derive(Clone, Default)]
pub struct Saved {
    pub inputs: BTreeMap<usize, Tensor>,
    pub outputs: BTreeMap<usize, Tensor>,
}

fn read(folder: &BTreeMap<String, DumpedTensor>, names: &[&str], like: &Tensor) -> Option<Tensor> {
    let (_, dumped) =
        names.iter().find_map(|name| folder.iter().find(|(own, _)| plain_name(own) == plain_name(name)))?;
    // A growing cache that is not fed back is shorter than it should be, and is taken as it is.
    let as_it_is = (!dumped.is_raw && dumped.tensor.rank() == like.rank()).then(|| dumped.tensor.clone());
    let fitted = dumped.readings(like).into_iter().next().and_then(|tensor| tensor.reshaped(like.shape()).ok());
    let is_alike = |tensor: &Tensor| {
        like.rank() < 3 || like.dtype() == DType::Bool || tensor.dtype().is_float() == like.dtype().is_float()
    };
    fitted.or(as_it_is).filter(is_alike).map(|tensor| tensor.cast(like.dtype()))
}

/// What a folder has of a call, whose own `outputs` show the shapes.
fn saved(folder: &BTreeMap<String, DumpedTensor>, call: &Call, outputs: &[Tensor]) -> Saved {
    let (graph, logits) = (call.phase.graph(), call.phase.ports.logits);
    let is_buffer = |name: &str| {
        graph.inputs.iter().any(|input| input.name == name && graph[input.value].origin.class != Class::Input)
    };
    let inputs = graph.inputs.iter().enumerate().filter(|(_, input)| !is_buffer(&input.name));
    let output = |(at, output): (usize, &driftscope_graph::Output)| {
        let names = [&*output.name, &format!("output_{at}"), if Some(at) == logits { "logits" } else { &output.name }];
        Some((
            at,
            read(folder, &names, &outputs[at])
                .filter(|tensor| Some(at) != logits || tensor.len() == outputs[at].len())?,
        ))
    };
    Saved {
        inputs: inputs.filter_map(|(at, input)| Some((at, read(folder, &[&input.name], &call.inputs[at])?))).collect(),
        outputs: graph.outputs.iter().enumerate().filter_map(output).collect(),
    }
}

impl Session<'_> {
    /// The folders by the first position of their call. Runners count from the prefill, from the first step or by position,
    /// so the offset at which the tokens and logits fit best is taken.
    pub(super) fn matched(&self, folders: &[StepFolder]) -> Result<BTreeMap<usize, Saved>> {
        let mut calls = Vec::new();
        self.driver.drive(self.tokens, self.prompt_len, &mut |call| {
            let outputs = call.run()?;
            calls.push((call.clone(), outputs.clone()));
            Ok(outputs)
        })?;
        let pairs = |offset: isize| {
            folders
                .iter()
                .filter_map(move |(number, folder)| Some((number.checked_add_signed(offset)?, folder)))
                .filter(|(at, _)| *at < calls.len())
                .collect::<Vec<_>>()
        };
        let merit = |&(at, folder): &(usize, &BTreeMap<String, DumpedTensor>)| {
            let ((call, outputs), ports) = (&calls[at], &calls[at].0.phase.ports);
            let own = saved(folder, call, outputs);
            let tokens = own.inputs.get(&ports.tokens).map_or(0.0, |tokens| {
                if tokens.bytes() == call.inputs[ports.tokens].bytes() { TOKENS_MERIT } else { -TOKENS_MERIT }
            });
            let likeness =
                own.outputs.iter().take(3).map(|(&at, got)| {
                    compare_output(&outputs[at], got).sqnr_db().clamp(OUTPUT_MERIT.0, OUTPUT_MERIT.1)
                });
            tokens + likeness.sum::<f64>() + FILE_MERIT * (own.inputs.len() + own.outputs.len()) as f64
        };
        let prompt_calls = calls.iter().filter(|(call, _)| call.is_prompt).count() as isize;
        let offsets = [0, -1, prompt_calls, prompt_calls - 1, prompt_calls - self.prompt_len as isize];
        let total = |offset: &isize| pairs(*offset).iter().map(merit).sum::<f64>();
        let best = offsets.into_iter().rev().max_by(|a, b| total(a).total_cmp(&total(b))).unwrap_or(0);
        let all: BTreeMap<_, _> = pairs(best)
            .into_iter()
            .map(|(at, folder)| (calls[at].0.positions.start, saved(folder, &calls[at].0, &calls[at].1)))
            .collect();
        if all.values().all(|own| own.inputs.is_empty() && own.outputs.is_empty()) {
            let graph = self.driver.decode.graph();
            let problem = format!(
                "no file in the dump has the name and size of an input or output, such as `{}` or `logits`",
                graph.inputs[0].name
            );
            return Err(AnalysisError::Mismatch(problem));
        }
        Ok(all)
    }

    /// Whether the graphs, given what the runner saved, go wrong as the device does at its first wrong step.
    fn reproduces(&self, recording: &Recording, dumped: &Logits) -> Result<bool> {
        let mut verdict = None;
        self.driver.drive(self.tokens, self.prompt_len, &mut |call| {
            recording.adjust(call);
            let mut outputs = call.run()?;
            for (position, own) in call.logits(&outputs) {
                let Some((got, right)) = dumped.get(&position).zip(self.truth.logits.get(&position)) else { continue };
                let [to_truth, to_graphs] = [right, &own].map(|other| compare_output(other, got).sqnr_db());
                let is_like = to_graphs > to_truth + LIKE_GRAPHS_DB;
                verdict = verdict
                    .or((to_truth < FLOAT32_PAIR_DB && (is_like || to_truth < BEYOND_NOISE_DB)).then_some(is_like));
            }
            recording.adjust_outputs(call, &mut outputs);
            Ok(outputs)
        })?;
        Ok(verdict.unwrap_or(false))
    }

    pub(super) fn examine_dump(&self, label: &str, folders: &[StepFolder], results: &mut Results) -> Result<DecodeRun> {
        // A device computes in fp16 or in integers, whatever the graphs say.
        let session = Self { float_type: None, limits: Limits::new(self.job.thresholds, None), ..*self };
        let recording = Recording { label: label.to_owned(), saved: session.matched(folders)? };
        let (run, pass) = session.measure(&recording, Role::Artifact, results)?;
        let (judgement, mut dumped) = (session.judgement(&pass.logits), pass.logits.clone());
        let has_logits = |position: usize| {
            recording.saved.get(&position).is_some_and(|own| own.outputs.contains_key(&self.driver.logits()))
        };
        dumped.retain(|&position, _| position >= self.prompt_len && has_logits(position));
        if dumped.len() < self.tokens.len() - self.prompt_len {
            results.notes.push("Where the dump has no logits, they are the graphs' on what it has.".to_owned());
        }
        let is_hidden = is_inexact(judgement) && self.job.diagnose && !session.reproduces(&recording, &dumped)?;
        let Some(Explanation { twist, position, sqnr_db: [before, after] }) =
            is_hidden.then(|| session.explaining_twist(&dumped)).transpose()?.flatten()
        else {
            let reason = "The graphs do not give these logits from what the runner saved, with or without any common fault, so the device computes something else.";
            results.ranked.extend(session.findings(&recording, &pass.logits, reason, &mut results.notes)?);
            return Ok(run);
        };
        let mut suspect = session
            .suspect(&twist.places, &twist.fault(session.is_cross(twist.places[0])), position)
            .ranked_at(judgement.margin)
            .with_figure("sqnr_db_with_fault", after);
        suspect.summary += &format!(
            " The graphs give the dump's logits to {:.0} dB with this fault put in, and to {before:.0} dB without.",
            after.min(999.0)
        );
        results.ranked.push(suspect.judged(Verdict::Guilty).into_finding(label));
        Ok(run)
    }
}
