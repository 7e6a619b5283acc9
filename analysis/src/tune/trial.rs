//! A draft of a recipe, and how well it does.

use std::sync::Arc;

use driftscope_measures::judgement::Judgement;
use driftscope_targets::{Edit, Scales};

/// An edit, and why it is there.
#[derive(Clone, Debug)]
pub struct Entry {
    pub reason: String,
    pub edit: Edit,
}

/// What is added to the user's own recipe.
#[derive(Clone, Default)]
pub struct Draft {
    pub entries: Vec<Entry>,
    pub scales: Arc<Scales>,
}

impl Draft {
    pub(super) fn with(&self, reason: impl Into<String>, edit: Edit) -> Self {
        let mut draft = self.clone();
        draft.entries.push(Entry { reason: reason.into(), edit });
        draft
    }

    pub fn edits(&self) -> Vec<Edit> {
        let scales = (!self.scales.is_empty()).then(|| Edit::Scales(self.scales.clone()));
        self.entries.iter().map(|entry| entry.edit.clone()).chain(scales).collect()
    }
}

#[derive(Clone, Copy)]
pub struct Score {
    /// With the worst of each figure, whichever output has it.
    pub judgement: Judgement,
    pub loss: f64,
    pub bits: f64,
    pub activation_bits: f64,
    pub refused: usize,
}

/// Which figure the goal is about. Errors add up in either.
#[derive(Clone, Copy)]
pub enum Loss {
    Divergence,
    ShareOfNoise,
}

impl Loss {
    /// The outputs' judgements as one, and its loss.
    pub fn of(self, each: &[Judgement]) -> (Judgement, f64) {
        let sqnr_db = each.iter().map(Judgement::fidelity_db).fold(f64::INFINITY, f64::min);
        let kl = each
            .iter()
            .filter_map(|own| own.kl)
            .map(|kl| if kl.is_nan() { f64::INFINITY } else { kl })
            .reduce(f64::max);
        let loss = match (self, kl) {
            (Self::Divergence, Some(kl)) => kl,
            _ => 10f64.powf(-sqnr_db / 10.0),
        };
        (Judgement { sqnr_db, kl, ..Judgement::worst(each) }, loss)
    }
}
