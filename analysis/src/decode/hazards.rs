//! What breaks a decode and is no fault of one layer: the value of the runner's mask, and buffers that start as garbage.

use driftscope_graph::Tensor;
use driftscope_measures::judgement::Judgement;
use driftscope_targets::Target;

use super::driver::Driver;
use super::io::Role;
use super::phase::Phase;
use super::{Recording, Session};
use crate::Result;
use crate::diagnose::suspect::{Remedy, Suspect, Verdict};
use crate::diagnose::{Ranked, uninitialised};
use crate::report::{Fix, Kind};

/// What runners hide a position with. The first is -inf in fp16 too, and the second its least number.
const MASK_VALUES: [f64; 3] = [-65535.0, -65504.0, f64::NEG_INFINITY];

fn listed(values: &[f64]) -> String {
    Vec::from_iter(values.iter().map(f64::to_string)).join(" or ")
}

impl Session<'_> {
    /// The same run with both graphs changed.
    fn judged_with(&self, driver: Driver, label: &str, change: &dyn Fn(&Phase) -> Phase) -> Result<Judgement> {
        let (decode, prefill) =
            (change(driver.decode), (!std::ptr::eq(driver.prefill, driver.decode)).then(|| change(driver.prefill)));
        let changed = Driver { prefill: prefill.as_ref().unwrap_or(&decode), decode: &decode, io: driver.io };
        Ok(self.judgement(&self.pass(changed, &Recording::new(label))?.logits))
    }

    /// For a float target that is `passable` with our own mask: the values that break it, or else what was ruled out.
    pub(super) fn try_mask_values(
        &self,
        driver: Driver,
        target: Target,
        passable: Judgement,
        notes: &mut Vec<String>,
    ) -> Result<Option<Ranked>> {
        let (label, mut breaking, mut worst) = (target.to_string(), Vec::new(), passable);
        let tried =
            if driver.decode.has_additive_mask() && driver.io.mask_value.is_none() { &MASK_VALUES[..] } else { &[] };
        for &value in tried {
            let judgement =
                self.judged_with(driver, &label, &|phase| phase.with_graph(phase.graph().clone(), Some(value)))?;
            if judgement.is_damaged() {
                breaking.push(value);
                worst = judgement;
            }
        }
        let (phase, graph) = (self.driver.decode, self.driver.decode.graph());
        if breaking.is_empty() {
            let masks = if tried.is_empty() { String::new() } else { format!(", and a mask of {}", listed(tried)) };
            notes.push(format!(
                "Ruled out on {label}, over {} positions: a fault of the caches in the graphs, overflow or rounding of any tensor{masks}. If the device still goes wrong, try --to-end and --target float:fp16-sums. Then save each step's inputs and logits for --dump, from the first step to the first wrong one.",
                self.tokens.len()
            ));
            return Ok(None);
        }
        let summary = format!(
            "The decode breaks if the runner hides positions with {}: the logits then have {:.1} dB. In this type such a mask, or its sum with a score, is infinite.",
            listed(&breaking),
            worst.sqnr_db
        );
        let masks = phase.having(Role::Mask).map(|input| graph[graph.inputs[input].value].origin.clone()).collect();
        let advice =
            "Hide positions with -10000. If your runner writes another value, give it as `mask_value` in an --io file.";
        let mut suspect = Suspect::new(Kind::KvMask, masks, summary)
            .with("breaking_mask_values", Vec::from_iter(breaking.iter().map(f64::to_string)))
            .ranked_at(worst.margin)
            .remedy(Remedy::advice(advice));
        suspect.fix = Some(Fix::tried(Fix { summary: advice.to_owned(), ..Fix::default() }, worst, passable));
        Ok(Some(suspect.judged(Verdict::Guilty).into_finding(&label)))
    }

    /// Set if a buffer looks uninitialised, and the `damaged` run is right when the buffers start from zeros.
    pub(super) fn try_zeroed_buffers(&self, label: &str, damaged: Judgement) -> Result<Option<Ranked>> {
        let Some(mut suspect) = uninitialised(self.job.graph) else { return Ok(None) };
        let zeroed = |phase: &Phase| {
            let mut own = phase.with_graph(phase.graph().clone(), None);
            for buffer in own.initial.iter_mut().filter(|buffer| buffer.dtype().is_float()) {
                *buffer = Tensor::new(buffer.shape(), vec![0f32; buffer.len()]).cast(buffer.dtype());
            }
            own
        };
        let after = self.judged_with(self.driver, label, &zeroed)?;
        let summary = "Create this buffer with torch.zeros, not torch.empty.".to_owned();
        suspect.fix = Some(Fix::tried(Fix { summary, ..Fix::default() }, damaged, after));
        Ok((!after.is_damaged()).then(|| suspect.ranked_at(damaged.margin).judged(Verdict::Guilty).into_finding(label)))
    }
}
