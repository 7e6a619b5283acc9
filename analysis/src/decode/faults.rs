//! Finds the layers whose attention or state goes wrong, and proves each fault by repairing it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use driftscope_graph::{DType, Origin, Tensor, ValueId};
use driftscope_reference::Run;

use super::classify::{Fault, Repair, Scene};
use super::driver::Call;
use super::mixers::{self, Finished};
use super::phase::Phase;
use super::sites::{View, entry, joined, picked, sqnr_db};
use super::truth::{Layer, Logits, by_head, stacked};
use super::{Recording, Session};
use crate::Result;
use crate::diagnose::Ranked;
use crate::diagnose::suspect::{Remedy, Suspect, Verdict, grouped};
use crate::lab::{Attempt, Lab, Probe, Probes, Runner, Subject};
use crate::report::{Fix, Kind};

/// A repair that quarters the logits' error proves its fault.
const PROVEN_GAIN_DB: f64 = 6.0;

/// A place where positions meet, by its index among the decode graph's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Place {
    Attention(usize),
    Mixer(usize),
}

type Repairs = BTreeMap<Place, Repair>;
/// A place's fault, and the position at which it first shows.
type Found = BTreeMap<Place, (Fault, usize)>;

/// An attention's result for a call's real rows, with the right mask and maybe the right entries.
fn repaired(call: &Call, view: &View, right: &Layer, repair: Repair) -> Option<Tensor> {
    let (slots, rows) = (right.slots(call, view), &right.rows[call.positions.clone()]);
    let [keys, values] = match repair {
        Repair::Mask => {
            [&view.keys, &view.values].map(|own| picked(own, 1, slots.iter().map(|slot| slot.unwrap_or(0))))
        }
        _ => [&right.keys, &right.values].map(|own| picked(own, 1, 0..slots.len())),
    };
    let shape = [view.query.shape()[0], rows.len(), slots.len()];
    let bias = |at: usize| {
        let (head, row, entry) = (at / (shape[1] * shape[2]), &rows[at / shape[2] % shape[1]], at % shape[2]);
        row.bias.get(head * row.visible.len() + entry).copied().unwrap_or(0.0)
    };
    let mended = View {
        query: picked(&view.query, 1, 0..rows.len())?,
        keys: keys?,
        values: values?,
        visible: rows
            .iter()
            .map(|row| (0..slots.len()).map(|at| row.visible.get(at) == Some(&true)).collect())
            .collect(),
        bias: Some(Tensor::new(shape, (0..shape.iter().product()).map(bias).collect())),
        scale: view.scale,
    };
    mended.result()
}

/// The first number in a module's path, as the 3 of `model.layers.3.self_attn`.
fn number_in(origin: &Origin) -> Option<usize> {
    origin.module.split('.').find_map(|part| part.parse().ok())
}

/// One call, as it is being repaired.
struct Visit<'v, 'a> {
    call: &'v Call<'a>,
    before: Option<&'v Finished<'a>>,
    run: &'v mut Run<'a>,
    fresh: &'v Run<'a>,
    found: &'v mut Found,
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

    /// The places that the truth has too.
    pub(super) fn places(&self) -> Vec<Place> {
        let are_paired = self.truth.layers.len() == self.driver.decode.sites.len();
        let attentions = (0..self.truth.layers.len()).filter(|_| are_paired).map(Place::Attention);
        attentions
            .chain((0..self.truth.mixed.len()).filter(|&at| self.truth.mixed[at].is_some()).map(Place::Mixer))
            .collect()
    }

    pub(super) fn is_cross(&self, place: Place) -> bool {
        matches!(place, Place::Attention(layer) if self.truth.layers.get(layer).is_some_and(|own| own.is_cross))
    }

    fn result_in(&self, phase: &Phase, place: Place) -> Option<ValueId> {
        match place {
            Place::Attention(layer) => {
                (phase.sites.len() == self.truth.layers.len()).then(|| phase.sites[layer].output)
            }
            Place::Mixer(at) => self.mixed[usize::from(std::ptr::eq(phase, self.driver.decode))][at],
        }
    }

    /// A run with some places repaired. Before that, each of those is examined the first time that it is wrong.
    fn run_repaired(&self, recording: &Recording, repairs: &Repairs, found: &mut Found) -> Result<Logits> {
        let (mut logits, mut before) = (Logits::new(), None);
        self.driver.drive(self.tokens, self.prompt_len, &mut |call| {
            recording.adjust(call);
            let fresh = Run::new(&call.phase.program, &call.inputs);
            let mut run = fresh.clone();
            let mut due =
                Vec::from_iter(repairs.keys().filter_map(|&place| Some((self.result_in(call.phase, place)?, place))));
            due.sort_by_key(|(result, _)| result.index());
            for &(result, place) in &due {
                run.watch(result);
                if let Place::Attention(layer) = place {
                    call.phase.sites[layer].watch(&mut run);
                }
            }
            for (result, place) in due {
                let own = run.take(result)?;
                let mut visit = Visit { call, before: before.as_ref(), run: &mut run, fresh: &fresh, found };
                if let Some(mended) = self.mended(&mut visit, place, repairs[&place], &own) {
                    run.replace(result, mended);
                }
            }
            let mut outputs = run.outputs()?;
            logits.extend(call.logits(&outputs));
            recording.adjust_outputs(call, &mut outputs);
            before = Some((call.clone(), outputs.clone()));
            self.job.progress.advance();
            Ok(outputs)
        })?;
        Ok(logits)
    }

    /// What stands in for a place's `own` result.
    fn mended(&self, visit: &mut Visit, place: Place, repair: Repair, own: &Tensor) -> Option<Tensor> {
        let ((wrong_db, same_db), call, layers) = (self.local_limits(), visit.call, &self.truth.layers);
        let right = match place {
            Place::Attention(layer) => &layers[layer].output,
            Place::Mixer(at) => self.truth.mixed[at].as_ref()?,
        };
        let rows = by_head(own, right.shape()[0]).filter(|rows| rows.shape()[1] == call.rows)?;
        // Quantization noise may have been taken for a mismatch before the real fault shows.
        let is_open = visit
            .found
            .get(&place)
            .is_none_or(|(fault, _)| fault.kind == Kind::OpMismatch && self.float_type.is_none());
        let is_wrong = |&position: &usize| {
            let (expected, got) = (entry(right, position), entry(&rows, position - call.positions.start));
            expected != got && sqnr_db(&expected, &got) < wrong_db
        };
        let first = call.positions.clone().filter(|_| is_open).find(is_wrong);
        let mut mended = picked(right, 1, call.positions.clone());
        match (place, first) {
            (Place::Attention(layer), _) if first.is_some() || repair != Repair::Everything => {
                let view = call.phase.sites[layer].view(visit.run, visit.fresh);
                if let Some(view) = &view.filter(|view| view.query.shape()[0] == right.shape()[0]) {
                    let slots = &layers[layer].slots(call, view);
                    let fault =
                        |position| (Scene { call, view, layers, layer, slots, position, same_db }.fault(), position);
                    visit.found.extend(first.map(|position| (place, fault(position))));
                    if repair != Repair::Everything {
                        mended = repaired(call, view, &layers[layer], repair);
                    }
                }
            }
            (Place::Mixer(at), Some(position)) => {
                let result = self.result_in(call.phase, place)?;
                let stateless = mixers::Mixer { states: Vec::new(), reader: self.driver.decode.mixers[at].reader };
                let mixer = call.phase.mixers.iter().find(|own| call.phase.graph()[own.reader].inputs[0] == result);
                visit.found.insert(
                    place,
                    (mixers::fault(mixer.unwrap_or(&stateless), call, visit.before, position), position),
                );
            }
            _ => {}
        }
        let padding = picked(&rows, 1, call.positions.len()..call.rows)?;
        joined(&[mended?.cast(own.dtype()), padding], 1)?.reshaped(own.shape()).ok()
    }

    /// The node that gives or reads a place's result.
    fn origin(&self, place: Place) -> &Arc<Origin> {
        let phase = self.driver.decode;
        match place {
            Place::Attention(layer) => &phase.graph()[phase.sites[layer].output].origin,
            Place::Mixer(at) => &phase.graph()[phase.mixers[at].reader].origin,
        }
    }

    /// As the model's modules count its layers, or else by the self-attentions and mixers before it.
    pub(super) fn layer_number(&self, place: Place) -> usize {
        let phase = self.driver.decode;
        let attentions = (0..phase.sites.len()).map(Place::Attention).filter(|&own| !self.is_cross(own));
        let all = Vec::from_iter(attentions.chain((0..phase.mixers.len()).map(Place::Mixer)));
        let numbers: BTreeSet<_> = all.iter().map(|&own| number_in(self.origin(own))).collect();
        let order = |own: Place| match own {
            Place::Attention(layer) => phase.sites[layer].output.index(),
            Place::Mixer(at) => phase.mixers[at].reader.index(),
        };
        let counted = all.iter().filter(|&&other| order(other) <= order(place)).count().saturating_sub(1);
        number_in(self.origin(place)).filter(|_| numbers.len() > 1).unwrap_or(counted)
    }

    pub(super) fn suspect(&self, places: &[Place], fault: &Fault, position: usize) -> Suspect {
        let (phase, graph) = (self.driver.decode, self.driver.decode.graph());
        let node = |&place: &Place| {
            let state = match place {
                Place::Attention(layer) => {
                    (fault.operand > 0).then(|| phase.sites[layer].cache(graph, fault.operand)).flatten()
                }
                Place::Mixer(at) => phase.mixers[at].states.first().copied(),
            };
            // An input has no module or source line, so it gets its reader's.
            let reader = self.origin(place);
            state.map_or(reader.clone(), |state| {
                Origin {
                    name: graph[state].label().to_owned(),
                    op: graph[state].origin.op.clone(),
                    ..(**reader).clone()
                }
                .into()
            })
        };
        let mut layers = Vec::from_iter(places.iter().map(|&place| self.layer_number(place)));
        layers.dedup();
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
            places.iter().map(node).collect(),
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
            (Found::new(), self.places().into_iter().map(|place| (place, Repair::Everything)));
        if everywhere.len() == 0 {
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
        let repaired_but = |except: &[Place]| {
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
                summary: format!("{} It was tried by giving this layer {trial}.", fault.advice.text()),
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
