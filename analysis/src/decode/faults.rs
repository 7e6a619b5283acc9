//! Finds the layers whose attention goes wrong, and proves each fault by repairing it.

use std::collections::BTreeMap;

use driftscope_graph::{DType, Op, Tensor};
use driftscope_measures::judgement::compare_output;
use driftscope_reference::{Run, compute};

use super::classify::{Fault, Repair, Scene};
use super::driver::Call;
use super::sites::{View, joined, picked};
use super::truth::{Layer, Logits, by_head, stacked};
use super::{Recording, Session};
use crate::Result;
use crate::diagnose::Ranked;
use crate::diagnose::suspect::{Remedy, Suspect, Verdict, grouped};
use crate::lab::{Attempt, Lab, Probe, Probes, Runner, Subject};
use crate::report::{Fix, Kind};

/// A repair that quarters the logits' error proves its fault.
const PROVEN_GAIN_DB: f64 = 6.0;

/// By layer.
type Repairs = BTreeMap<usize, Repair>;
/// A layer's fault, and the position at which it first shows.
type Found = BTreeMap<usize, (Fault, usize)>;

/// An attention's result for a call's real rows, with something put right.
fn repaired(call: &Call, view: &View, right: &Layer, repair: Repair) -> Option<Tensor> {
    let (positions, all) = (call.positions.clone(), 0..call.positions.end);
    let (keys, values) = match repair {
        Repair::Everything => return picked(&right.output, 1, positions),
        Repair::Mask => (picked(&view.keys, 1, call.slots.clone())?, picked(&view.values, 1, call.slots.clone())?),
        Repair::Entries => (picked(&right.keys, 1, all.clone())?, picked(&right.values, 1, all.clone())?),
    };
    let causal = positions
        .clone()
        .flat_map(|row| all.clone().map(move |slot| if slot <= row { 0.0 } else { f32::NEG_INFINITY }));
    let operands = [
        picked(&view.query, 1, 0..positions.len())?,
        keys,
        values,
        Tensor::new([positions.len(), all.len()], causal.collect()),
    ];
    compute(&Op::Attention { scale: Some(view.scale) }, &operands).ok().map(|(result, _)| result)
}

impl Session<'_> {
    /// Below this an attention's result is wrong, and from this on two of its entries are the same.
    fn local_limits(&self) -> (f64, f64) {
        match self.float_type {
            Some(DType::F32) => (55.0, 55.0),
            Some(DType::F16) => (35.0, 35.0),
            _ => (22.0, 18.0),
        }
    }

    /// A run with some layers repaired. Before that, each of those is examined the first time that it is wrong.
    fn run_repaired(&self, recording: &Recording, repairs: &Repairs, found: &mut Found) -> Result<Logits> {
        let ((wrong_db, same_db), layers, mut logits) = (self.local_limits(), &self.truth.layers, Logits::new());
        self.driver.drive(self.tokens, self.prompt_len, &mut |call| {
            recording.adjust(call);
            let (sites, fresh) = (&call.phase.sites, Run::new(&call.phase.program, &call.inputs));
            let (mut run, due) = (fresh.clone(), repairs.iter().filter(|_| sites.len() == layers.len()));
            due.clone().for_each(|(&layer, _)| (sites[layer].watch(&mut run), run.watch(sites[layer].output)).0);
            for (&layer, &repair) in due {
                let (site, right) = (&sites[layer], &layers[layer]);
                let own = run.take(site.output)?;
                let Some(rows) = by_head(&own, right.output.shape()[0]).filter(|rows| rows.shape()[1] == call.rows)
                else {
                    continue;
                };
                let is_wrong = |&position: &usize| {
                    let pair =
                        picked(&right.output, 1, [position]).zip(picked(&rows, 1, [position - call.positions.start]));
                    pair.is_some_and(|(expected, got)| compare_output(&expected, &got).sqnr_db() < wrong_db)
                };
                let first = call.positions.clone().find(is_wrong).filter(|_| {
                    found
                        .get(&layer)
                        .is_none_or(|(fault, _)| fault.kind == Kind::OpMismatch && self.float_type.is_none())
                });
                let view =
                    (first.is_some() || repair != Repair::Everything).then(|| site.view(&mut run, &fresh)).flatten();
                let view = view.filter(|view| {
                    view.query.shape()[0] == right.query.shape()[0]
                        && call.slots.iter().all(|&slot| slot < view.keys.shape()[1])
                });
                if let Some((position, view)) = first.zip(view.as_ref()) {
                    found.insert(layer, (Scene { call, view, layers, layer, position, same_db }.fault(), position));
                }
                let mended = view.map_or_else(
                    || picked(&right.output, 1, call.positions.clone()),
                    |view| repaired(call, &view, right, repair),
                );
                let whole = mended
                    .zip(picked(&rows, 1, call.positions.len()..call.rows))
                    .and_then(|(real, padding)| joined(&[real.cast(own.dtype()), padding], 1));
                whole
                    .and_then(|whole| whole.reshaped(own.shape()).ok())
                    .into_iter()
                    .for_each(|whole| run.replace(site.output, whole));
            }
            let mut outputs = run.outputs()?;
            logits.extend(call.logits(&outputs[call.phase.ports.logits]));
            recording.adjust_outputs(call, &mut outputs);
            self.job.progress.advance();
            Ok(outputs)
        })?;
        Ok(logits)
    }

    pub(super) fn suspect(&self, layers: &[usize], fault: &Fault, position: usize) -> Suspect {
        let (graph, sites) = (self.driver.decode.graph(), &self.driver.decode.sites);
        let place = |&layer: &usize| {
            let attention = &graph[sites[layer].output].origin;
            let cache = (fault.operand > 0).then(|| sites[layer].cache(graph, fault.operand)).flatten();
            // An input has no module or source line, so it gets its attention's.
            cache.map_or(attention.clone(), |cache| {
                driftscope_graph::Origin {
                    name: graph[cache].label().to_owned(),
                    op: graph[cache].origin.op.clone(),
                    ..(**attention).clone()
                }
                .into()
            })
        };
        let step = position.checked_sub(self.prompt_len);
        let when = step.map_or(format!("in the prompt, at position {position}"), |step| {
            format!("at decode step {step} (position {position})")
        });
        let others = match layers.len() - 1 {
            0 => String::new(),
            more => format!(" So it is in {more} more layer{}.", if more == 1 { "" } else { "s" }),
        };
        Suspect::new(
            fault.kind,
            layers.iter().map(place).collect(),
            format!("Layer {} first goes wrong {when}: {}{others}", layers[0], fault.what),
        )
        .with("layer", layers[0])
        .with("layers", layers)
        .with("position", position)
        .with("step", step)
        .remedy(Remedy::advice(fault.advice.text()))
    }

    /// `logits` are those that the candidate gives.
    pub(super) fn faults(
        &self,
        recording: &Recording,
        logits: &Logits,
        notes: &mut Vec<String>,
    ) -> Result<Vec<Ranked>> {
        let (mut found, everywhere) =
            (Found::new(), (0..self.truth.layers.len()).map(|layer| (layer, Repair::Everything)));
        if self.truth.layers.len() != self.driver.decode.sites.len() {
            return Ok(Vec::new());
        }
        self.job.progress.start(&format!("examining {}", recording.label), None);
        // With every attention's result put right, each layer has right inputs and shows its own faults alone.
        self.run_repaired(recording, &everywhere.collect(), &mut found)?;
        let (judgement, (rows, positions)): (_, (_, Vec<_>)) =
            (self.judgement(logits), self.parts(logits).into_iter().unzip());
        let expected = positions.iter().map(|own| stacked(&self.truth.logits, own).into()).collect();
        let subject = Repairing { session: self, recording, found: &found, positions };
        let lab = Lab::new(&subject, Probes::given(Probe { inputs: Vec::new(), expected }, rows), self.limits, &());
        let repaired_but = |except: &[usize]| {
            let others = found.iter().filter(|(layer, _)| !except.contains(layer));
            let repairs: Repairs = others.map(|(&layer, (fault, _))| (layer, fault.repair)).collect();
            if repairs.is_empty() || !self.job.diagnose { None } else { lab.measure(&repairs) }
        };
        let (after, mut findings) = (repaired_but(&[]), Vec::new());
        for mut layers in grouped(found.keys().copied(), |layer| found[layer].0.advice) {
            layers.sort_by_key(|layer| found[layer].1);
            let ((fault, position), before) = (&found[&layers[0]], repaired_but(&layers).unwrap_or(judgement));
            let mut suspect = self.suspect(&layers, fault, *position);
            let is_proven = after.is_some_and(|after| after.sqnr_db >= before.sqnr_db + PROVEN_GAIN_DB);
            let trial = match fault.repair {
                Repair::Mask => "the right mask",
                Repair::Entries => "the right keys and values in its cache",
                Repair::Everything => "the result that it should give",
            };
            let fix = Fix {
                summary: format!("{} It was tried by giving this attention {trial}.", fault.advice.text()),
                ..Fix::default()
            };
            suspect.fix = after.filter(|_| is_proven).map(|after| Fix::tried(fix, before, after));
            // Quantization noise may look like a mismatch, but never like a fault of a cache.
            let is_error = if fault.kind == Kind::OpMismatch {
                judgement.is_damaged() && self.float_type.is_some()
            } else {
                is_proven || judgement.is_damaged()
            };
            suspect.record_alone(before);
            if is_error || fault.kind != Kind::OpMismatch {
                let verdict = if is_error { Verdict::Guilty } else { Verdict::Open };
                findings.push(suspect.judged(verdict).into_finding(&recording.label));
            }
        }
        notes.extend(lab.note());
        Ok(findings)
    }
}

/// A whole decode, in which an experiment puts some layers right.
struct Repairing<'a> {
    session: &'a Session<'a>,
    recording: &'a Recording,
    found: &'a Found,
    /// Of each output that is judged.
    positions: Vec<Vec<usize>>,
}

impl Subject<Repairs> for Repairing<'_> {
    fn set_up<'a>(&'a self, repairs: &'a Repairs, _: Option<usize>) -> Attempt<Runner<'a>> {
        Ok(Box::new(|_| {
            let logits = self.session.run_repaired(self.recording, repairs, &mut self.found.clone())?;
            Ok(self.positions.iter().map(|own| stacked(&logits, own)).collect())
        }))
    }
}
