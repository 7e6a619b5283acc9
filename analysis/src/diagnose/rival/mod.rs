//! Findings on a second artifact or a dump, by running parts of the model as that side does.

mod examination;
mod explain;

use std::collections::HashMap;

use driftscope_graph::{DType, ValueId};

use self::examination::Examination;
use super::map::Map;
use super::suspect::{Remedy, Suspect, Verdict, grouped, role};
use super::{CLEAR_GAIN_DB, MAX_CAUSES, Ranked, gain, hazards, noise};
use crate::Result;
use crate::bisect::descend;
use crate::diff::{Job, Subject};
use crate::hybrid::{Candidate, Hybrid, Members};
use crate::lockstep::Row;
use crate::metrics::Stats;
use crate::quality::Quality;
use crate::report::Fix;

/// The most groups of mismatches that are explained although they do no damage.
const MAX_WARNINGS: usize = 4;

pub struct Rival<'a> {
    pub job: &'a Job<'a>,
    pub label: &'a str,
    pub subject: Subject<'a>,
    /// The narrowest of either side. `None` if one is quantized.
    pub float_type: Option<DType>,
    /// Local errors that a right lowering has too.
    pub inherent: HashMap<ValueId, Stats>,
}

/// A suspect, and the members that are wrong because of it.
struct Cause {
    suspect: Suspect,
    covered: Members,
}

impl Rival<'_> {
    /// Whether a row differs by more than a right conversion could, damage or not.
    fn is_mismatch(&self, row: &Row) -> bool {
        let (local, step) = (&row.local, row.pair.encoding.as_ref().map_or(0.0, |encoding| encoding.scale()));
        match (self.inherent.get(&row.pair.baseline), self.float_type) {
            _ if self.subject.baseline.program.is_fixed(row.pair.baseline) => false,
            (Some(own), _) => {
                local.largest_error() > own.largest_error() + 1.5 * step && local.sqnr_db() < own.sqnr_db() - 6.0
            }
            (_, Some(DType::F32)) => local.sqnr_db() < 60.0,
            (_, Some(_)) => local.sqnr_db() < self.subject.limits.sqnr_db,
            // A dump's tensors are recomputed from its own inputs, so only their own rounding is expected.
            (_, None) => {
                matches!(self.subject.candidate, Candidate::Dump(_))
                    && local.sqnr_db() < self.subject.limits.sqnr_db
                    && local.largest_error() > 2.0 * step
            }
        }
    }

    fn cause(&self, hybrid: &Hybrid, map: &Map, member: usize, alone: Option<Quality>) -> Result<Cause> {
        let examination = Examination::new(hybrid, member)?;
        let mut suspect = explain::explain(self, map, &examination, alone)?;
        suspect.candidate_node.get_or_insert_with(|| hybrid.members[member].candidate_name.clone());
        let is_covered = |&index: &usize| {
            index == member || suspect.tensors.contains(&map.graph[hybrid.members[index].pair.baseline].origin.name)
        };
        Ok(Cause { covered: hybrid.all().into_iter().filter(is_covered).collect(), suspect })
    }

    /// Takes in the members of the same role that are as wrong, if they do damage too.
    fn with_repeats(
        &self,
        hybrid: &Hybrid,
        map: &Map,
        mut cause: Cause,
        member: usize,
        active: &Members,
        limit: f64,
    ) -> Result<Cause> {
        let value = |index: usize| hybrid.members[index].pair.baseline;
        let local_db = |index: usize| map.row(value(index)).map_or(f64::INFINITY, |row| row.local.sqnr_db());
        let is_like = |&index: &usize| {
            role(&map.graph[value(index)].origin) == role(&map.graph[value(member)].origin)
                && local_db(index) <= local_db(member) + 20.0
        };
        let alike: Members = active.difference(&cause.covered).copied().filter(is_like).collect();
        if alike.is_empty() || hybrid.trial(&alike).db >= limit {
            return Ok(cause);
        }
        for index in alike {
            let alone = hybrid.trial(&Members::from([index]));
            let repeat = (alone.db < limit + 2.0 * CLEAR_GAIN_DB)
                .then(|| self.cause(hybrid, map, index, Some(alone)))
                .transpose()?;
            for repeat in
                repeat.into_iter().filter(|repeat| repeat.suspect.kind == cause.suspect.kind).collect::<Vec<_>>()
            {
                cause.suspect.absorb(repeat.suspect);
                cause.covered.extend(repeat.covered);
            }
        }
        Ok(cause)
    }

    /// One cause after another, until what is left does no damage or no node stands out in it.
    fn causes(&self, hybrid: &Hybrid, map: &Map, whole: Quality) -> Result<Vec<Suspect>> {
        // The probes may be a little better than all the samples together.
        let limit =
            if whole.db < self.subject.limits.sqnr_db { self.subject.limits.sqnr_db } else { whole.db + CLEAR_GAIN_DB };
        let (mut active, mut rest, mut causes) = (hybrid.all(), whole, Vec::<Cause>::new());
        while rest.db < limit && whole.db < f64::INFINITY && causes.len() < MAX_CAUSES && !active.is_empty() {
            let (member, alone) = descend(hybrid, &active, rest, limit);
            let mut cause =
                self.with_repeats(hybrid, map, self.cause(hybrid, map, member, Some(alone))?, member, &active, limit)?;
            let after = hybrid.trial(&(&active - &cause.covered));
            if alone.db >= limit && gain(rest.db, after.db) < CLEAR_GAIN_DB {
                break;
            }
            cause.suspect.record_alone(alone);
            (active, rest) = (&active - &cause.covered, after);
            causes.push(cause);
        }
        let (count, can_run) = (causes.len(), matches!(hybrid.candidate, Candidate::Graph(..)));
        let with_fix = |Cause { suspect, covered }: Cause| {
            let before = if count == 1 { whole } else { hybrid.trial(&(&active | &covered)) };
            let verified = can_run && gain(before.db, rest.db) >= CLEAR_GAIN_DB;
            let fix = Some(Fix::tried(suspect.untried_fix(), before, rest)).filter(|_| verified);
            Suspect { fix, ..suspect.with_figure("sqnr_db_if_exact", rest.sqnr_db).judged(Verdict::Guilty) }
        };
        let mut suspects: Vec<Suspect> = causes.into_iter().map(with_fix).collect();
        if rest.db < self.subject.limits.sqnr_db || suspects.is_empty() {
            let module = |&index: &usize| map.graph[hybrid.members[index].pair.baseline].origin.module.as_str();
            let shares = noise::shares(active.iter().map(|index| (module(index), *index)), |part| {
                Ok(hybrid.trial(&part.into_iter().collect()))
            })?;
            let advice = Remedy::Advice(
                "Give the modules with the largest shares more bits, and look at what is not aligned.".to_owned(),
            );
            suspects.push(noise::suspect(map, self.subject.limits, rest, count > 0, shares).remedy(advice));
        }
        Ok(suspects)
    }

    pub fn findings(&self) -> Result<Vec<Ranked>> {
        let Subject { baseline, candidate, measurement, limits } = self.subject;
        let (map, mut suspects) = (Map::new(baseline, measurement), Vec::new());
        let mismatches: Vec<&Row> = map.rows().filter(|row| self.is_mismatch(row)).collect();
        let mut is_damaged = Quality::of(&measurement.outputs, limits).db < limits.sqnr_db;
        if is_damaged || !mismatches.is_empty() || measurement.outputs.is_empty() {
            self.job.progress.start(&format!("diagnosing {}", self.label), None);
            let hybrid = Hybrid::new(baseline, candidate, measurement, self.job.inputs, limits, self.job.progress)?;
            // A dump without outputs is judged by what its errors would do to them.
            let needs_whole = measurement.outputs.is_empty() || (is_damaged && self.job.diagnose);
            let whole = needs_whole.then(|| hybrid.trial(&hybrid.all()));
            is_damaged |= measurement.outputs.is_empty() && whole.is_some_and(|whole| whole.db < limits.sqnr_db);
            if let Some(whole) = whole.filter(|_| is_damaged && self.job.diagnose) {
                suspects = self.causes(&hybrid, &map, whole)?;
            }
            // Without outputs, nothing shows that a wrong node is harmless.
            let verdict = if (is_damaged && suspects.is_empty()) || measurement.outputs.is_empty() {
                Verdict::Guilty
            } else {
                Verdict::Open
            };
            let origin = |row: &Row| map.graph[row.pair.baseline].origin.clone();
            let is_new = |row: &&Row| suspects.iter().all(|known| !known.tensors.contains(&origin(row).name));
            let groups = grouped(mismatches.into_iter().filter(is_new), |row| role(&origin(row)));
            for rows in groups.into_iter().take(MAX_WARNINGS) {
                let Some(member) = hybrid.member_at(rows[0].pair.candidate) else { continue };
                let mut suspect = self.cause(&hybrid, &map, member, None)?.suspect.judged(verdict);
                suspect.nodes.extend(rows[1..].iter().map(|row| origin(row)));
                suspects.push(suspect.ranked_at(rows[0].local.sqnr_db()));
            }
        }
        if is_damaged && suspects.is_empty() {
            suspects.push(noise::undiagnosed(&map, limits));
        }
        let program = if let Candidate::Graph(program, _) = candidate { Some(program) } else { None };
        let hazards = hazards::all(&map, program, self.float_type.filter(|_| program.is_some()), true)?;
        let fresh: Vec<Suspect> =
            hazards.into_iter().filter(|hazard| !suspects.iter().any(|known| known.overlaps(hazard))).collect();
        Ok(suspects
            .into_iter()
            .chain(fresh.into_iter().map(Suspect::without_rules))
            .map(|suspect| suspect.into_finding(self.label))
            .collect())
    }
}
