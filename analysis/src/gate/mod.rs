//! Holds a report to the figures of an earlier one.

mod baseline;
mod fingerprint;
mod tolerances;

use similar::{Algorithm, DiffOp, capture_diff_slices};

pub use self::baseline::GateBaseline;
use self::baseline::{KnownError, Layer, OutputFigures, Stored};
pub(crate) use self::fingerprint::take_fingerprints;
pub use self::tolerances::Tolerances;
use crate::report::{Check, Gate, Kind, Movement, Report, Severity};
use crate::{Number, figure, percent};

/// A KL divergence that grows by less is the same.
const LEAST_KL_GROWTH: f64 = 1e-3;
/// Ids and masks that differ in this share more are the same.
const LEAST_DISAGREEMENT: f64 = 1e-3;
/// A layer that moves by less is not worth a line.
const LEAST_MOVEMENT_DB: f64 = 1.0;

/// Errors of these kinds come and go, or move to another node, as an output crosses its limit.
const OF_DEGREE: [Kind; 5] =
    [Kind::Noise, Kind::RangeCollapse, Kind::Saturation, Kind::WeightPrecision, Kind::Precision];

/// Pairs layers as a text diff pairs lines, by module, operator and shape, since a new export renumbers the nodes.
/// Where one was replaced by another, the last of each side stand for the same tensor.
fn matched<'a>(old: &'a [Layer], new: &'a [Layer]) -> Vec<(&'a Layer, &'a Layer)> {
    let [old_keys, new_keys] = [old, new]
        .map(|layers| layers.iter().map(|layer| (&layer.module, &layer.op, &layer.shape)).collect::<Vec<_>>());
    let pairs = |step: DiffOp| old[step.old_range()].iter().rev().zip(new[step.new_range()].iter().rev()).rev();
    let all = capture_diff_slices(Algorithm::Patience, &old_keys, &new_keys).into_iter().flat_map(pairs);
    all.filter(|(old, new)| old.shape == new.shape).collect()
}

fn changes(old: &Layer, new: &Layer) -> Vec<String> {
    let (was, is) = (&old.fingerprint, &new.fingerprint);
    let words = |encoding: &str| if encoding.is_empty() { "none".to_owned() } else { encoding.to_owned() };
    let all = [
        (old.op != new.op, format!("operator: {} became {}", old.op, new.op)),
        (old.op == new.op && was.operator != is.operator, "operator: it has other arguments".to_owned()),
        (was.weight != is.weight, "weight: it reads other values".to_owned()),
        (was.encoding != is.encoding, format!("encoding: {} became {}", words(&was.encoding), words(&is.encoding))),
    ];
    all.into_iter().filter(|(is_changed, _)| *is_changed).map(|(_, text)| text).collect()
}

/// By how much a figure has fallen, where either may be minus infinity.
fn fall(before: Number, after: Number) -> f64 {
    if before == after { 0.0 } else { before.0 - after.0 }
}

fn place(movement: &Movement) -> String {
    if movement.module.is_empty() {
        format!("`{}`", movement.node)
    } else {
        format!("`{}` in {}", movement.node, movement.module)
    }
}

impl Gate {
    fn check(&mut self, comparison: &str, name: impl Into<String>, passed: bool, message: String) {
        self.passed &= passed;
        self.checks.push(Check { comparison: comparison.to_owned(), name: name.into(), passed, message });
    }

    fn check_output(&mut self, key: &str, old: &OutputFigures, new: Option<&OutputFigures>, tolerances: &Tolerances) {
        let name = format!("output {}", old.name);
        let Some(new) = new else { return self.check(key, name, false, "It is gone.".to_owned()) };
        let (output_db, kl_growth) = tolerances.of_output(old.spread_db.or(new.spread_db));
        let sqnr_db = if old.margin_db.is_some() { new.sqnr_db } else { new.plain_sqnr_db };
        let (mut passed, mut message) = match old.agreement.zip(new.agreement) {
            Some((Number(old), Number(new))) => (
                1.0 - new <= (1.0 - old) * 10f64.powf(output_db / 10.0) + LEAST_DISAGREEMENT,
                format!("{} agreement, from {}", percent(new), percent(old)),
            ),
            None => {
                (fall(old.sqnr_db, sqnr_db) <= output_db, format!("{:.1} dB, from {:.1}", sqnr_db.0, old.sqnr_db.0))
            }
        };
        // A part may be ruined while the whole stays as it was, and beside an error that is known.
        let has_fallen = old.margin_db.zip(new.margin_db).is_some_and(|(old, new)| fall(old, new) > output_db);
        if let Some(damage) = new.damage.as_ref().filter(|_| has_fallen && passed) {
            (passed, message) = (false, format!("{message}; it has {damage}"));
        }
        let kl = old.kl.zip(new.kl);
        message.extend(kl.map(|(old, new)| format!("; KL {}, from {}", figure(new.0), figure(old.0))));
        let keeps_kl = kl.is_none_or(|(old, new)| {
            !(old.0 + kl_growth).is_finite() || new.0 <= old.0 * (1.0 + kl_growth) + LEAST_KL_GROWTH
        });
        self.check(key, name, passed && keeps_kl, message + ".");
    }

    /// Unless they `matter`, layers that got worse are only reported.
    fn check_layers(&mut self, old: &Stored, new: &Stored, tolerances: &Tolerances, matter: bool) {
        let mut harmless = 0;
        let (pairs, start, mut last_change) =
            (matched(&old.layers, &new.layers), self.regressions.len(), None::<Movement>);
        for &(was, is) in &pairs {
            let movement = Movement {
                comparison: old.key.clone(),
                node: is.node.clone(),
                op: is.op.clone(),
                module: is.module.clone(),
                sqnr_db_before: was.sqnr_db,
                sqnr_db: is.sqnr_db,
                local_sqnr_db_before: was.local_sqnr_db,
                local_sqnr_db: is.local_sqnr_db,
                changes: changes(was, is),
            };
            let falls = [fall(was.sqnr_db, is.sqnr_db), fall(was.local_sqnr_db, is.local_sqnr_db)];
            if self.regressions.len() == start && !movement.changes.is_empty() {
                last_change = Some(movement.clone());
            }
            let allowed = tolerances.of_module(&is.module, was.fingerprint.spread_db.or(is.fingerprint.spread_db));
            let is_worse = falls.iter().any(|&fall| fall > allowed);
            harmless += usize::from(is_worse && !matter);
            if is_worse && matter {
                self.regressions.push(movement);
            } else if falls.iter().any(|fall| fall.abs() >= LEAST_MOVEMENT_DB) {
                self.movements.push(movement);
            }
        }
        let counts = format!("{} of the baseline's {} layers were found again", pairs.len(), old.layers.len());
        let (passed, message) = match self.regressions.get(start) {
            None if harmless > 0 => (true, format!("{counts}. Of those {harmless} got worse, and no output did.")),
            None => (2 * pairs.len() >= old.layers.len() || !matter, format!("{counts}, and none got worse.")),
            Some(first) => {
                let cause = match last_change {
                    Some(change) if change.node == first.node => {
                        format!("What changed there is its {}.", change.changes.join("; its "))
                    }
                    Some(change) => format!(
                        "Nothing changed there. Before it, {} changed its {}.",
                        place(&change),
                        change.changes.join("; its ")
                    ),
                    None => "Nothing changed there or before it, so the inputs or the runtime did.".to_owned(),
                };
                let [total, total_before, local, local_before] =
                    [first.sqnr_db, first.sqnr_db_before, first.local_sqnr_db, first.local_sqnr_db_before]
                        .map(|db| db.0);
                let figures =
                    format!("{total:.1} dB, from {total_before:.1}; alone {local:.1} dB, from {local_before:.1}");
                (
                    false,
                    format!(
                        "The first of {} layers that got worse is {}: {figures}. {cause}",
                        self.regressions.len() - start,
                        place(first)
                    ),
                )
            }
        };
        self.check(&old.key, "layers", passed, message);
    }

    /// What a run that only stores the baseline reports.
    pub fn updated() -> Self {
        Self { passed: true, updated: true, checks: Vec::new(), regressions: Vec::new(), movements: Vec::new() }
    }

    /// Fails if the two have no comparison in common.
    pub fn of(report: &Report, stored: &GateBaseline, tolerances: &Tolerances) -> Result<Self, String> {
        let (mut gate, now) = (Self { updated: false, ..Self::updated() }, GateBaseline::of(report));
        let partner = |stage: &Stored| now.comparisons.iter().find(|own| own.key == stage.key);
        if stored.comparisons.iter().all(|stage| partner(stage).is_none()) {
            let [old, new] = [stored, &now]
                .map(|all| all.comparisons.iter().map(|stage| &*stage.key).collect::<Vec<_>>().join(", "));
            return Err(format!(
                "it holds {old}, and this run has {new}; give the same targets, or store it again with --update"
            ));
        }
        // The comparisons whose outputs are as good as they were.
        let mut steady = Vec::new();
        for old in &stored.comparisons {
            let Some(new) = partner(old) else {
                gate.check(&old.key, "comparison", false, "This run does not have it.".to_owned());
                continue;
            };
            let mut outputs = Self { updated: false, ..Self::updated() };
            for (at, output) in old.outputs.iter().enumerate() {
                // An output named after its node is renumbered with it.
                let by_position = new.outputs.get(at).filter(|_| new.outputs.len() == old.outputs.len());
                let own = by_position.or(new.outputs.iter().find(|own| own.name == output.name));
                outputs.check_output(&old.key, output, own, tolerances);
            }
            let is_steady = tolerances.by_spread && outputs.passed && !old.outputs.is_empty();
            if is_steady {
                steady.push(&old.key);
            }
            if !old.layers.is_empty() {
                gate.check_layers(old, new, tolerances, !is_steady);
            }
            for own in outputs.checks {
                gate.check(&old.key, own.name, own.passed, own.message);
            }
        }
        let finals = report.comparisons.iter().filter(|own| own.target.is_none());
        for (own, task) in
            finals.filter_map(|own| Some((own, own.task.as_ref().filter(|task| task.max_drop.is_some())?)))
        {
            let message =
                format!("{}, from the baseline model's {}.", percent(task.candidate.0), percent(task.baseline.0));
            gate.check(&own.key(), "accuracy", task.is_within(), message);
        }
        // Each known error excuses one finding, and first the one at its own node.
        let errors = report.findings.iter().filter(|finding| finding.severity == Severity::Error);
        let mut errors: Vec<_> = errors.map(|finding| (finding, KnownError::of(finding, report), None)).collect();
        let mut unused = Vec::from_iter(&stored.errors);
        for by_node in [true, false] {
            for (_, own, known) in errors.iter_mut().filter(|(.., known)| known.is_none()) {
                let at = unused.iter().position(|other| other.is_like(own) && (!by_node || other.node == own.node));
                *known = at.map(|at| unused.remove(at));
            }
        }
        for (finding, own, known) in errors {
            let (passed, standing) = match known {
                Some(known) if known.nodes.is_none() || own.nodes <= known.nodes => {
                    (true, "The baseline has this error too.")
                }
                _ if tolerances.accepts(finding) => (true, "This error is accepted."),
                _ if steady.contains(&&own.comparison) && OF_DEGREE.contains(&own.kind) => {
                    (true, "The baseline does not have this error, but the outputs are no worse.")
                }
                Some(_) => (false, "This error is at more nodes than in the baseline."),
                None => (false, "This error is new."),
            };
            gate.check(
                "findings",
                format!("{} at {} on {}", finding.kind, finding.node, finding.target),
                passed,
                format!("{standing} {}", finding.summary),
            );
        }
        Ok(gate)
    }
}
