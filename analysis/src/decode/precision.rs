//! Decoding on a target, calibrated on real steps.

use driftscope_graph::{DType, Tensor};
use driftscope_measures::judgement::Limits;
use driftscope_targets::{Flow, Target};

use super::driver::Driver;
use super::phase::Phase;
use super::{Pass, Recording, Session};
use crate::Result;
use crate::diagnose::{Ranked, refusals};
use crate::diff::diff;
use crate::job::{Job, Purpose, calibrated};
use crate::report::{DecodeRun, Generated, Kind, Role, Severity};
use crate::results::Results;

/// How many of the steps are compared node by node.
const DIAGNOSED_STEPS: usize = 4;
/// An integer target has no room for a larger one.
const INTEGER_MASK_VALUE: f64 = -255.0;

type Samples = Vec<Vec<Tensor>>;

impl Session<'_> {
    /// The inputs of the prefill calls and of the decode calls, with the caches as the float run has them.
    fn real_inputs(&self, driver: Driver, texts: &[Vec<i64>]) -> Result<[Samples; 2]> {
        let mut samples = [Samples::new(), Samples::new()];
        for text in texts {
            let text = &text[..text.len().min(driver.decode.context())];
            driver.drive(text, self.prompt_len.min(text.len()), &mut |call| {
                samples[usize::from(std::ptr::eq(call.phase, driver.decode))].push(call.inputs.clone());
                call.run()
            })?;
        }
        Ok(samples)
    }

    /// Adds the target's comparison, and says what it refuses and why it loses accuracy.
    pub(super) fn on_target(
        &self,
        target: Target,
        texts: &[Vec<i64>],
        float: &Pass,
        continued: &dyn Fn(Driver) -> Result<Option<Generated>>,
        results: &mut Results,
    ) -> Result<DecodeRun> {
        let Driver { prefill, decode, io } = self.driver;
        let (label, job, fed) = (target.to_string(), self.job, [self.tokens.to_vec()]);
        let masked = |phase: &Phase| {
            phase.with_graph(
                phase.graph().clone(),
                (target.float_type().is_none() && io.mask_value.is_none()).then_some(INTEGER_MASK_VALUE),
            )
        };
        let (own_decode, own_prefill) = (masked(decode), (!std::ptr::eq(prefill, decode)).then(|| masked(prefill)));
        let in_float = Driver { prefill: own_prefill.as_ref().unwrap_or(&own_decode), decode: &own_decode, io };
        let steps = self.real_inputs(in_float, &fed)?;
        let calibration = if texts.is_empty() { steps.clone() } else { self.real_inputs(in_float, texts)? };
        let mut refused = Vec::new();
        let mut lower = |phase: &Phase, samples: &Samples| {
            let flow: Flow = calibrated(phase.graph(), target, job.recipe, samples, job.progress)?;
            results.notes.extend((flow.needs_calibration() && texts.is_empty()).then(|| {
                "The same steps also calibrate, which flatters the result; --calibrate gives other texts.".to_owned()
            }));
            let lowered = flow.lower()?;
            refused.push(refusals(&lowered, target));
            Result::Ok(phase.with_graph(lowered.graph(), None))
        };
        let (low_decode, low_prefill) = (
            lower(&own_decode, &calibration[1])?,
            own_prefill.as_ref().map(|phase| lower(phase, &calibration[0])).transpose()?,
        );
        let driver = Driver { prefill: low_prefill.as_ref().unwrap_or(&low_decode), decode: &low_decode, io };
        let session = Self { float_type: None, limits: Limits::new(job.thresholds, target.float_type()), ..*self };
        let pass = session.pass(driver, &Recording::new(&label))?;
        let (comparison, run) =
            session.figures(&label, Role::Target, &pass.logits, &self.caches_as_held(&float.memory, &pass.memory));
        let (run, judgement, in_float) = (
            DecodeRun { generated: continued(driver)?, ..run },
            session.judgement(&pass.logits),
            self.judgement(&float.logits),
        );
        results.comparisons.push(comparison);
        drop(pass);
        if target.float_type() == Some(DType::F16) && job.diagnose && !judgement.is_damaged() {
            let broken = session.try_mask_values(driver, target, judgement, &mut results.notes)?;
            results.ranked.extend(broken);
        }
        drop((low_decode, low_prefill));

        // The decode graph's refusals come first, and the prefill graph's only if they are of another kind.
        let mut findings = refused.swap_remove(0);
        if judgement.is_damaged() && !in_float.is_damaged() {
            let (graph, mut inner) = (decode.graph().with_only_output(self.driver.logits()), Results::default());
            let samples: Samples =
                steps[1].iter().rev().step_by(steps[1].len().div_ceil(DIAGNOSED_STEPS).max(1)).cloned().collect();
            diff(
                &Job {
                    graph: &graph,
                    targets: &[target],
                    inputs: &samples,
                    calibration: Some(&calibration[1]),
                    purpose: Purpose::Diff,
                    ..*job
                },
                &mut inner,
            )?;
            findings = inner.ranked;
            let mut causes = findings
                .iter_mut()
                .map(|own| &mut own.finding)
                .filter(|finding| finding.severity == Severity::Error && finding.kind != Kind::Unsupported)
                .peekable();
            let is_explained = causes.peek().is_some();
            causes.for_each(|finding| {
                finding.summary += &format!(
                    " The cache is not the cause: in float the same steps have {:.0} dB.",
                    in_float.sqnr_db.min(999.0)
                )
            });
            if !is_explained {
                findings.push(session.unexplained(&label, judgement, "It is right in float, and no single step is damaged: errors add up in the cache, or come from the prefill."));
            }
        }
        let is_new = |Ranked { finding: own, .. }: &&Ranked| {
            findings
                .iter()
                .all(|Ranked { finding: known, .. }| (known.kind, &known.evidence) != (own.kind, &own.evidence))
        };
        let more: Vec<_> = refused.iter().flatten().filter(is_new).cloned().collect();
        results.ranked.extend(findings.into_iter().chain(more));
        Ok(run)
    }
}
