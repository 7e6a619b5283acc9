//! Runs experiments and judges them. Every answer that is more than a measurement comes from here.

mod alteration;
mod experiment;
mod hybrid;
mod on_target;
mod probes;
mod ruled;

use std::cell::RefCell;

use driftscope_graph::Tensor;
use driftscope_measures::judgement::{Judgement, Limits};
use driftscope_reference::Program;
use rayon::prelude::*;

pub use self::alteration::{Alteration, Operand, reencoded};
pub use self::experiment::{Arithmetic, Experiment};
pub use self::hybrid::{Hybrid, Members};
pub use self::on_target::OnTarget;
pub use self::probes::{Candidate, Measured, Probe, Probes, reals};
pub use self::ruled::Ruled;
use crate::{AnalysisError, Progress};

/// A glance that is this much too kind does not show what damages the probes.
const BLIND_DB: f64 = 6.0;
/// The difference of two estimates may be off by this much.
const DOUBT_DB: f64 = 1.5;

/// Why an experiment gave no outputs.
pub enum Failure {
    /// The subject has no such variant.
    Inexpressible,
    Stopped(AnalysisError),
}

impl<E: Into<AnalysisError>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Stopped(error.into())
    }
}

pub type Attempt<T> = Result<T, Failure>;
/// From a probe's inputs to the reals of the outputs that are judged.
pub type Runner<'a> = Box<dyn Fn(&[Tensor]) -> Attempt<Vec<Tensor>> + Sync + 'a>;

/// What turns an experiment into something to run.
pub trait Subject<E = Experiment>: Sync {
    /// With `tokens`, it runs on so many of the first alone.
    fn set_up<'a>(&'a self, experiment: &'a E, tokens: Option<usize>) -> Attempt<Runner<'a>>;
    /// Whether the experiment that changes nothing gives just what the comparison measured.
    fn reproduces_candidate(&self) -> bool {
        false
    }
}

#[derive(Clone)]
enum Outcome {
    /// Each output's judgement.
    Judged(Vec<Judgement>),
    /// The model stopped on its own values, as at an index that is out of range. It would on a device too.
    Failed,
    /// No evidence of anything. It has the reason if that is a fault, and not a limit of the subject.
    NotTried(Option<String>),
}

impl Outcome {
    fn of(subject: &dyn Fn() -> Attempt<Vec<Judgement>>) -> Self {
        match subject() {
            Ok(each) => Self::Judged(each),
            Err(Failure::Stopped(AnalysisError::Run(error))) if error.is_caused_by_values() => Self::Failed,
            Err(Failure::Stopped(error)) => Self::NotTried(Some(error.to_string())),
            Err(Failure::Inexpressible) => Self::NotTried(None),
        }
    }

    fn judgement(&self) -> Option<Judgement> {
        match self {
            Self::Judged(each) => Some(Judgement::worst(each)),
            Self::Failed => Some(Judgement::RUINED),
            Self::NotTried(_) => None,
        }
    }
}

/// Probes, and what each experiment gave on them.
struct Record<E> {
    probes: Probes,
    outcomes: RefCell<Vec<(E, Outcome)>>,
}

impl<E> From<Probes> for Record<E> {
    fn from(probes: Probes) -> Self {
        Self { probes, outcomes: RefCell::default() }
    }
}

pub struct Lab<'a, E = Experiment> {
    subject: &'a dyn Subject<E>,
    limits: Limits,
    progress: &'a dyn Progress,
    whole: Record<E>,
    /// A cheap part of the probes, and what to add to a margin on it for that on the whole.
    glance: Option<(Record<E>, f64)>,
}

impl<'a, E: Clone + PartialEq + Send + Sync> Lab<'a, E> {
    pub fn new(subject: &'a dyn Subject<E>, probes: Probes, limits: Limits, progress: &'a dyn Progress) -> Self {
        Self { subject, limits, progress, whole: probes.into(), glance: None }
    }

    pub fn probes(&self) -> &Probes {
        &self.whole.probes
    }

    /// Runs those that are new, side by side.
    fn outcomes(&self, record: &Record<E>, experiments: &[E]) -> Vec<Outcome> {
        let mut known = record.outcomes.borrow_mut();
        let mut fresh: Vec<&E> = Vec::new();
        for experiment in experiments {
            if !fresh.contains(&experiment) && known.iter().all(|(own, _)| own != experiment) {
                fresh.push(experiment);
            }
        }
        let (subject, limits, progress, probes) = (self.subject, self.limits, self.progress, &record.probes);
        let run = |&experiment: &&E| {
            let outcome = Outcome::of(&|| probes.judge(&subject.set_up(experiment, probes.tokens)?, limits));
            progress.advance();
            (experiment.clone(), outcome)
        };
        // A thread that waits takes up other work, so more at once would only take more memory.
        for batch in fresh.chunks(rayon::current_num_threads()) {
            known.par_extend(batch.par_iter().map(run));
        }
        let outcome = |experiment: &E| known.iter().rfind(|(own, _)| own == experiment).map(|(_, own)| own.clone());
        experiments.iter().filter_map(outcome).collect()
    }

    /// By whole runs on the probes, so they may be printed. `None` is no evidence: it could not be tried.
    pub fn measure_all(&self, experiments: &[E]) -> Vec<Option<Judgement>> {
        self.outcomes(&self.whole, experiments).iter().map(Outcome::judgement).collect()
    }

    pub fn measure(&self, experiment: &E) -> Option<Judgement> {
        self.measure_all(std::slice::from_ref(experiment)).remove(0)
    }

    /// Of the output that was the worst `before`, so that the two figures can be printed side by side.
    pub fn measure_like(&self, experiment: &E, before: Judgement) -> Option<Judgement> {
        self.measure_each_output(std::slice::from_ref(experiment)).remove(0)?.get(before.output).copied()
    }

    pub fn measure_each_output(&self, experiments: &[E]) -> Vec<Option<Vec<Judgement>>> {
        let each = |outcome| match outcome {
            Outcome::Judged(each) => Some(each),
            Outcome::Failed => Some(
                (0..self.probes().output_count()).map(|output| Judgement { output, ..Judgement::RUINED }).collect(),
            ),
            Outcome::NotTried(_) => None,
        };
        self.outcomes(&self.whole, experiments).into_iter().map(each).collect()
    }

    /// Margins to steer a search by. They have no figure to print.
    pub fn estimate_all(&self, experiments: &[E]) -> Vec<Option<f64>> {
        let (record, bias) = self.glance.as_ref().map_or((&self.whole, 0.0), |(record, bias)| (record, *bias));
        self.outcomes(record, experiments).iter().map(|outcome| Some(outcome.judgement()?.margin + bias)).collect()
    }

    pub fn estimate(&self, experiment: &E) -> Option<f64> {
        self.estimate_all(std::slice::from_ref(experiment)).remove(0)
    }

    /// The margin on the first probe, for an experiment that is made of that probe's tensors.
    pub fn margin_on_first(&self, experiment: &E) -> Option<f64> {
        Some(self.outcomes(&self.probes().first().into(), std::slice::from_ref(experiment))[0].judgement()?.margin)
    }

    /// Takes what is known without running it.
    pub fn remember(&self, experiment: E, each: Vec<Judgement>) {
        self.whole.outcomes.borrow_mut().push((experiment, Outcome::Judged(each)));
    }

    /// From now on estimates by the cheapest part of the probes on which `damaging` still does damage.
    pub fn glance(&mut self, truth: &Program, damaging: &E) {
        for probes in self.whole.probes.clone().glances(truth) {
            self.glance = Some((probes.into(), 0.0));
            if self.estimate(damaging).is_some_and(|margin| margin < 0.0) {
                return;
            }
        }
        self.glance = None;
    }

    pub fn is_glancing(&self) -> bool {
        self.glance.is_some()
    }

    /// How far a difference of estimates may be from that of whole runs.
    pub fn doubt(&self) -> f64 {
        if self.is_glancing() { DOUBT_DB } else { 0.0 }
    }

    /// Holds the estimates to a whole run of this experiment, or gives them up if they miss its damage. Gives by how
    /// much they were too kind.
    pub fn check_estimates(&mut self, experiment: &E) -> f64 {
        let both = self.is_glancing().then(|| self.estimate(experiment).zip(self.measure(experiment)));
        let Some((estimate, whole)) = both.flatten() else { return 0.0 };
        let excess = estimate - whole.margin;
        match &mut self.glance {
            Some(_) if whole.is_damaged() && excess > BLIND_DB => self.glance = None,
            Some((_, bias)) if excess.is_finite() => *bias -= excess.clamp(-BLIND_DB, BLIND_DB),
            _ => {}
        }
        if whole.is_damaged() { excess } else { 0.0 }
    }

    /// How many experiments were run on the whole of the probes.
    pub fn runs(&self) -> usize {
        self.whole.outcomes.borrow().len()
    }

    /// What the user should know of experiments that broke.
    pub fn note(&self) -> Option<String> {
        let records = self.glance.iter().map(|(record, _)| record).chain([&self.whole]);
        let reason =
            |(_, outcome): &(E, Outcome)| if let Outcome::NotTried(own) = outcome { own.clone() } else { None };
        let reasons: Vec<String> =
            records.flat_map(|own| Vec::from_iter(own.outcomes.borrow().iter().filter_map(reason))).collect();
        let first = reasons.first()?;
        Some(format!("{} experiment(s) could not be run, and count for nothing. The first: {first}", reasons.len()))
    }
}

#[cfg(test)]
mod tests {
    use driftscope_graph::{Builder, DType, Op};
    use driftscope_measures::judgement::Thresholds;

    use super::*;
    use crate::baseline::Baseline;

    /// An experiment is the indices to look up in a table of two entries, in place of the probe's.
    struct Lookup(Baseline);

    impl Subject<Vec<i64>> for Lookup {
        fn set_up<'a>(&'a self, indices: &'a Vec<i64>, _: Option<usize>) -> Attempt<Runner<'a>> {
            Ok(Box::new(|_| Ok(self.0.program.run(&[Tensor::vector(indices.clone())])?)))
        }
    }

    #[test]
    fn the_models_own_failure_is_damage_and_any_other_is_no_evidence() {
        let mut b = Builder::default();
        let (indices, table) =
            (b.input("i", DType::I64, Some(vec![Some(1)]), Vec::new()), b.literal(Tensor::vector(vec![3f32, 4.0])));
        let entries = b.add(Op::Gather { axis: 0 }, &[table, indices]);
        b.node_mut(entries).dims = Some(vec![Some(1)]);
        b.output("y", entries);
        let subject = Lookup(Baseline::new("", b.finish()));
        let limits = Limits::new(Thresholds::default(), None);
        let probes = Probes::of_all_outputs(&subject.0, limits, &vec![vec![Tensor::vector(vec![0i64])]], 1).unwrap();
        let lab = Lab::new(&subject, probes, limits, &());
        let damaged = |indices: &[i64]| lab.measure(&indices.to_vec()).map(|judgement| judgement.is_damaged());
        assert_eq!([damaged(&[0]), damaged(&[1]), damaged(&[7])], [Some(false), Some(true), Some(true)]);
        assert_eq!(lab.note(), None);
        assert_eq!(damaged(&[0, 0]), None);
        assert!(lab.note().unwrap().contains("the graph declares"));
    }
}
