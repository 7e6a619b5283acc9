//! Decoding with a cache, against the same tokens all at once.

mod classify;
mod driver;
mod evidence;
mod faults;
mod figures;
mod generate;
mod guessing;
mod hazards;
mod io;
mod mixers;
mod phase;
mod ports;
mod precision;
mod rotary;
mod samples;
mod sites;
mod slots;
mod sources;
mod truth;
mod twists;
mod windows;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use driftscope_graph::{DType, Graph, Tensor, ValueId, did_you_mean};
use driftscope_measures::judgement::{FLOAT32_PAIR_DB, Judgement, Limits};

use self::driver::{Call, Driver, Memory};
use self::evidence::Saved;
pub use self::evidence::StepFolder;
pub use self::generate::Vocabulary;
pub use self::io::Io;
use self::phase::Phase;
use self::rotary::Rotary;
pub use self::samples::text_samples;
use self::sources::Sources;
use self::truth::{Logits, Truth};
use crate::baseline::{Baseline, float_type};
use crate::diagnose::Ranked;
use crate::diagnose::suspect::{Remedy, Suspect, Verdict};
use crate::job::Job;
use crate::report::{Decode, DecodeRun, Kind, Report, Role, Severity};
use crate::results::Results;
use crate::{AnalysisError, Result};

/// Where `to_end` stops if the graphs have no end.
const LONGEST_RUN: usize = 4096;

/// Whether a cache may have changed the logits at all.
fn is_inexact(judgement: Judgement) -> bool {
    judgement.is_damaged() || judgement.sqnr_db < FLOAT32_PAIR_DB
}

#[derive(Clone, Copy)]
pub struct Model<'a> {
    pub label: &'a str,
    pub graph: &'a Graph,
}

pub enum Feeding<'a> {
    Tokens {
        tokens: &'a [i64],
        prompt_len: Option<usize>,
    },
    /// The truth continues the prompt, and both sides are fed that.
    Prompt {
        tokens: &'a [i64],
        steps: usize,
        vocabulary: &'a dyn Vocabulary,
    },
}

pub struct DecodeJob<'a> {
    /// For the decode graph. Its samples are not used.
    pub job: Job<'a>,
    pub prefill: Option<Model<'a>>,
    pub reference: Option<Model<'a>>,
    pub encoder: Option<Model<'a>>,
    /// Gives the embeddings of tokens, for graphs that take those.
    pub embedding: Option<Model<'a>>,
    /// The encoder's, in its order. Without one, tensors that are the same in every call.
    pub inputs: &'a [(String, Tensor)],
    pub feeding: Feeding<'a>,
    /// Whether the tokens are repeated until the context is full.
    pub to_end: bool,
    pub io: &'a Io,
    /// Its name, and its steps.
    pub dump: Option<(&'a str, &'a [StepFolder])>,
    /// Texts to calibrate the targets on. With none, the fed tokens calibrate.
    pub calibration: &'a [Vec<i64>],
}

#[derive(Clone, Copy)]
struct Session<'a> {
    job: &'a Job<'a>,
    driver: Driver<'a>,
    tokens: &'a [i64],
    prompt_len: usize,
    truth: &'a Truth,
    /// The result of each of the decode graph's mixers: in the prefill graph, and in its own.
    mixed: &'a [Vec<Option<ValueId>>; 2],
    rotaries: &'a OnceLock<Vec<Option<Rotary>>>,
    /// The decode graph, under the truth's label.
    names: &'a Baseline,
    float_type: Option<DType>,
    limits: Limits,
}

/// The graphs as they are, or on what a runner saved.
#[derive(Default)]
struct Recording {
    label: String,
    /// By the first position of a call.
    saved: BTreeMap<usize, Saved>,
}

impl Recording {
    fn new(label: &str) -> Self {
        Self { label: label.to_owned(), ..Self::default() }
    }

    fn adjust(&self, call: &mut Call) {
        self.saved
            .get(&call.positions.start)
            .into_iter()
            .flat_map(|own| own.inputs.clone())
            .for_each(|(at, tensor)| call.inputs[at] = tensor);
    }

    fn adjust_outputs(&self, call: &Call, outputs: &mut [Tensor]) {
        self.saved
            .get(&call.positions.start)
            .into_iter()
            .flat_map(|own| own.outputs.clone())
            .for_each(|(at, tensor)| outputs[at] = tensor);
    }
}

/// One run over all the tokens.
struct Pass<'a> {
    logits: Logits,
    memory: Memory,
    last: Option<Call<'a>>,
}

impl<'a> Session<'a> {
    /// Each attention, with the indices of its key and value caches.
    fn caches_by_layer(&self) -> Vec<(usize, [usize; 2])> {
        let (phase, graph) = (self.driver.decode, self.driver.decode.graph());
        let index = |value| {
            phase
                .ports
                .caches
                .iter()
                .position(|cache| cache.input.is_some_and(|input| graph.inputs[input].value == value))
        };
        phase
            .sites
            .iter()
            .enumerate()
            .filter_map(|(layer, site)| Some((layer, [index(site.cache(graph, 1)?)?, index(site.cache(graph, 2)?)?])))
            .collect()
    }

    /// Where the candidate has saved logits they stand in for the graphs'.
    fn pass<'d>(&self, driver: Driver<'d>, recording: &Recording) -> Result<Pass<'d>> {
        self.job.progress.start(&format!("decoding {}", recording.label), None);
        let (mut logits, mut last) = (Logits::new(), None);
        let memory = driver.drive(self.tokens, self.prompt_len, &mut |call| {
            recording.adjust(call);
            let mut outputs = call.run()?;
            recording.adjust_outputs(call, &mut outputs);
            logits.extend(call.logits(&outputs));
            last = Some(call.clone());
            self.job.progress.advance();
            Ok(outputs)
        })?;
        Ok(Pass { logits, memory, last })
    }

    /// Damage that nothing was found for.
    fn unexplained(&self, label: &str, judgement: Judgement, reason: &str) -> Ranked {
        let graph = self.driver.decode.graph();
        let summary =
            format!("The logits have only {:.1} dB, and no fault of a cache was found. {reason}", judgement.sqnr_db);
        let kind = if self.float_type.is_some() { Kind::OpMismatch } else { Kind::Noise };
        let suspect =
            Suspect::new(kind, vec![graph[graph.outputs[self.driver.logits()].value].origin.clone()], summary)
                .ranked_at(judgement.margin);
        let advice = Remedy::advice("Compare a single step with `diff`, which looks at every node.");
        suspect.remedy(advice).judged(Verdict::Guilty).into_finding(label)
    }

    /// Adds a candidate's comparison.
    fn measure(&self, recording: &Recording, role: Role, results: &mut Results) -> Result<(DecodeRun, Pass<'a>)> {
        let pass = self.pass(self.driver, recording)?;
        let caches = pass.last.iter().flat_map(|call| self.caches_as_read(call)).collect::<Vec<_>>();
        let (comparison, run) = self.figures(&recording.label, role, &pass.logits, &caches);
        results.comparisons.push(comparison);
        Ok((run, pass))
    }

    /// The faults of a candidate that gives these logits. If it has none and is damaged, that is for `reason`.
    fn findings(
        &self,
        recording: &Recording,
        logits: &Logits,
        reason: &str,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Ranked>> {
        let judgement = self.judgement(logits);
        if judgement.is_damaged()
            && recording.saved.is_empty()
            && let Some(buffer) = self.try_zeroed_buffers(&recording.label, judgement)?
        {
            return Ok(vec![buffer]);
        }
        let mut findings = if is_inexact(judgement) { self.faults(recording, logits, notes)? } else { Vec::new() };
        if judgement.is_damaged() && findings.iter().all(|own| own.finding.severity != Severity::Error) {
            let are_paired = !self.places().is_empty();
            let reason =
                if are_paired { reason } else { "The graphs' attentions could not be paired, so none was looked for." };
            findings.push(self.unexplained(&recording.label, judgement, reason));
        }
        Ok(findings)
    }
}

/// Such caches may be quantized by plain arithmetic, with no operator that says so.
fn has_coded_caches(phase: &Phase) -> bool {
    let dtype = |output: usize| phase.graph()[phase.graph().outputs[output].value].dtype;
    phase.ports.caches.iter().any(|cache| cache.axis.is_some() && !dtype(cache.output).is_float())
}

fn check_names(io: &Io, graphs: &[&Graph]) -> Result<()> {
    let known = || {
        graphs.iter().flat_map(|graph| {
            graph
                .inputs
                .iter()
                .map(|input| &*input.name)
                .chain(graph.states.iter().map(|state| graph[state.read].label()))
        })
    };
    match io.input_names().find(|name| !known().any(|own| own == *name)) {
        Some(name) => Err(AnalysisError::Mismatch(format!(
            "the --io file names `{name}`, which no graph has as an input{}",
            did_you_mean(name, known())
        ))),
        None => Ok(()),
    }
}

/// The tokens that both sides are fed, how many of them are the prompt, and the truth's own continuation of that.
fn fed_tokens(given: &DecodeJob, whole: &Phase, driver: Driver) -> Result<(Vec<i64>, usize, Vec<i64>)> {
    let context = || whole.context().min(driver.decode.context());
    let (mut tokens, prompt_len, right) = match given.feeding {
        Feeding::Tokens { tokens, prompt_len } => {
            (tokens.to_vec(), prompt_len.unwrap_or((tokens.len() / 2).min(driver.prefill.context())), Vec::new())
        }
        Feeding::Prompt { tokens, steps, vocabulary } => {
            given.job.progress.start("generating", None);
            let steps = steps.min(context().saturating_sub(tokens.len()));
            let right = generate::by_truth(whole, &driver.io.roles_only(), tokens, steps, vocabulary)?;
            ([tokens, &right].concat(), tokens.len(), right)
        }
    };
    if given.to_end {
        tokens = tokens
            .iter()
            .copied()
            .cycle()
            .take(if context() == usize::MAX { LONGEST_RUN } else { context() })
            .collect();
    }
    if prompt_len == 0 || prompt_len >= tokens.len() {
        return Err(AnalysisError::Mismatch(format!(
            "of the {} tokens that fit, the prompt has {prompt_len}; it needs one at least, and must leave one to decode",
            tokens.len()
        )));
    }
    Ok((tokens, prompt_len, right))
}

/// Set if a cache is shorter than the context, and the run too short to fill it.
fn note_of_wrap(decode: &Phase, count: usize) -> Option<String> {
    let shortest = decode.lengths().filter_map(|(_, length)| length).min()?;
    (count <= shortest && shortest + decode.capacity().0 < decode.context()).then(|| {
        format!("A cache has {shortest} slots, and {count} tokens do not make it wrap; --to-end runs past that.")
    })
}

pub fn decode(given: &DecodeJob) -> Result<Report> {
    let (job, mut io, mut results) = (&given.job, given.io.clone(), Results::default());
    let graphs: Vec<&Graph> =
        [given.prefill, given.reference].into_iter().flatten().map(|model| model.graph).chain([job.graph]).collect();
    check_names(&io, &graphs)?;
    let sources = Arc::new(Sources::new(given.encoder, given.embedding, given.inputs)?);
    let decode = Phase::new(job.name, job.graph, &io, &sources)?;
    let prefill = given.prefill.map(|model| Phase::new(model.label, model.graph, &io, &sources)).transpose()?;
    let first = prefill.as_ref().unwrap_or(&decode);
    // The truth is run as it should be, whatever habits the user's runner has.
    let whole = given.reference.or(given.prefill).unwrap_or(Model { label: job.name, graph: job.graph });
    let whole = Phase::new(whole.label, whole.graph, &io.roles_only(), &sources)?;
    for (phase, advice) in [(&decode, "give the decode graph as --decode"), (&whole, "give a --reference that has")] {
        if phase.ports.logits.is_none() {
            return Err(AnalysisError::Mismatch(format!("{} has no logits; {advice}", phase.label)));
        }
    }
    if whole.capacity().1 == 1 {
        if job.targets.is_empty() && given.dump.is_none() {
            return Err(AnalysisError::Mismatch(format!(
                "{} takes one token at a time, so there is nothing to compare with; give --reference or --prefill",
                whole.label
            )));
        }
        results.notes.push(
            "With no --reference or --prefill the truth is the decode graph itself, so a fault of its own cannot show."
                .to_owned(),
        );
    }
    let folders = given.dump.map_or(&[][..], |(_, folders)| folders);
    // A truth that takes no masks knows its windows, which a faulty runner's masks must not overrule.
    if whole.having(io::Role::Mask).any(|mask| whole.graph()[whole.graph().inputs[mask].value].rank() > Some(2)) {
        results.notes.extend(windows::learn_from_dump(&mut io, &decode, folders));
    }
    let (tokens, prompt_len, right) = fed_tokens(given, &whole, Driver { prefill: first, decode: &decode, io: &io })?;
    let results_in =
        |phase: &Phase| Vec::from_iter(decode.mixers.iter().map(|own| own.result_in(&decode.program, &phase.program)));
    let truth = Truth::new(&whole, &tokens, prompt_len, &results_in(&whole), &io.roles_only())?;
    for phase in [&decode, first] {
        windows::learn_from_truth(&mut io, phase, &truth);
    }
    results.notes.extend(windows::unknown(&io, &decode).into_iter().chain(note_of_wrap(&decode, tokens.len())));
    let (driver, io) = (Driver { prefill: first, decode: &decode, io: &io }, &io);
    let names = Baseline::new(&whole.label, decode.graph().clone());
    let float_type = float_type(&graphs).filter(|_| !has_coded_caches(&decode));
    if truth.logits.range(prompt_len..).count() < tokens.len() - prompt_len {
        return Err(AnalysisError::Mismatch(format!(
            "{} does not give logits for every token; give a --reference that does",
            whole.label
        )));
    }
    let session = Session {
        job,
        driver,
        tokens: &tokens,
        prompt_len,
        truth: &truth,
        mixed: &[results_in(first), results_in(&decode)],
        rotaries: &OnceLock::new(),
        names: &names,
        float_type,
        limits: Limits::between_graphs(job.thresholds, float_type),
    };
    let continued = |driver: Driver| {
        let Feeding::Prompt { tokens, steps, vocabulary } = given.feeding else { return Ok(None) };
        let own = generate::by_driver(
            driver,
            tokens,
            steps.min(decode.context() - tokens.len()).min(whole.context() - tokens.len()),
            vocabulary,
        )?;
        Result::Ok(Some(generate::described(own, &right, vocabulary)))
    };

    let mut runs = Vec::from_iter(
        given.dump.map(|(label, folders)| session.examine_dump(label, folders, &mut results)).transpose()?,
    );
    let known = std::mem::take(&mut results.ranked);
    let written = Recording::new(job.name);
    let (run, float) = session.measure(&written, Role::Decode, &mut results)?;
    let reason = "The graphs differ outside their attentions, or by many small errors.";
    results.ranked.extend(session.findings(&written, &float.logits, reason, &mut results.notes)?);
    runs.push(DecodeRun { generated: continued(driver)?, ..run });
    for &target in job.targets {
        runs.push(session.on_target(target, given.calibration, &float, &continued, &mut results)?);
    }
    results.ranked.splice(..0, known);
    let phases = prefill.iter().chain([&decode]).chain(given.reference.map(|_| &whole));
    let vocabulary = if let Feeding::Prompt { vocabulary, .. } = given.feeding { Some(vocabulary) } else { None };
    let section = Decode {
        conventions: phases.map(|phase| phase.ports.describe(&phase.label, phase.graph(), phase.placing(io))).collect(),
        prompt_len,
        prompt: vocabulary.map(|vocabulary| vocabulary.text(&tokens[..prompt_len])),
        generated: vocabulary.map(|vocabulary| generate::described(right.clone(), &right, vocabulary)),
        perplexity: session.perplexity(&truth.logits, &float.logits),
        tokens: tokens.clone(),
        runs,
    };
    Ok(Report { samples: 1, decode: Some(section), ..results.report(job) })
}
