//! A report as it grows, and what goes with it.

use driftscope_targets::kernel_fault;

use crate::bisect::{Repro, bisect};
use crate::diagnose::{Diagnosis, Ranked};
use crate::job::{Job, Purpose};
use crate::lab::Measured;
use crate::report::{Bisection, Comparison, JointFix, Report, SCHEMA};
use crate::surroundings::add_surroundings;
use crate::{AnalysisError, Result, gate};

#[derive(Default)]
pub struct Results {
    pub(crate) comparisons: Vec<Comparison>,
    pub(crate) ranked: Vec<Ranked>,
    fixes: Vec<JointFix>,
    bisections: Vec<Bisection>,
    pub notes: Vec<String>,
    /// One for each bisection that found nodes.
    pub repros: Vec<Repro>,
}

impl Results {
    /// Errors first, and the worst first.
    pub(crate) fn sorted(&self) -> Vec<Ranked> {
        let mut ranked = self.ranked.clone();
        ranked.sort_by(|a, b| a.finding.severity.cmp(&b.finding.severity).then(a.margin.total_cmp(&b.margin)));
        ranked
    }

    pub fn report(&self, job: &Job) -> Report {
        let mut notes = Vec::new();
        let of_the_job = [job.recipe.note(), job.graph.note_of_noise(), kernel_fault(job.graph)];
        for note in self.notes.iter().chain(of_the_job.iter().flatten()) {
            if !notes.contains(note) {
                notes.push(note.clone());
            }
        }
        Report {
            schema: SCHEMA,
            artifact: job.name.to_owned(),
            samples: job.inputs.count(),
            notes,
            comparisons: self.comparisons.clone(),
            findings: self.sorted().into_iter().map(|own| own.finding).collect(),
            fixes: self.fixes.clone(),
            bisections: self.bisections.clone(),
            gate: None,
            decode: None,
            tune: None,
            mean_weight_bits: None,
            mean_activation_bits: None,
            provenance: None,
        }
    }

    /// Adds a candidate's last comparison and its diagnosis, and does for it what the job's purpose asks.
    pub(crate) fn conclude(
        &mut self,
        job: &Job,
        mut comparison: Comparison,
        measured: Measured,
        mut diagnosis: Diagnosis,
    ) -> Result<()> {
        let is_labelled = comparison.task.as_ref().is_some_and(|task| task.metric == "top1");
        if !is_labelled
            && !measured.measurement.outputs.is_empty()
            && (0..job.inputs.count()).any(|own| job.inputs.label(own).is_some())
        {
            return Err(AnalysisError::no_classes());
        }
        comparison.worst_samples = measured.measurement.scores.worst_samples(job.inputs);
        comparison.glimpses = measured.measurement.glimpses(&comparison.outputs, job.inputs);
        add_surroundings(measured, diagnosis.findings.iter_mut().map(|own| &mut own.finding));
        match job.purpose {
            Purpose::Diff => {}
            Purpose::Gate => gate::take_fingerprints(&mut comparison, measured),
            Purpose::Bisect => {
                job.progress.start(&format!("bisecting {}", comparison.candidate), None);
                let (bisection, repro) = bisect(job, measured, &comparison.candidate, &mut self.notes)?;
                self.bisections.push(bisection);
                self.repros.extend(repro);
            }
        }
        self.comparisons.push(comparison);
        self.ranked.extend(diagnosis.findings);
        self.fixes.extend(diagnosis.joint);
        self.notes.extend(diagnosis.notes);
        Ok(())
    }
}
