//! From measurements to findings, by one line of steps for every kind of candidate: notice symptoms, weigh each by
//! experiment, search for what they leave unexplained, explain that, and try the fixes.

mod contract;
mod difference;
mod encodings;
mod fixes;
mod hazards;
mod lowering;
mod map;
mod noise;
mod overflows;
mod quantized_file;
mod rival;
mod search;
pub mod suspect;
mod symptoms;

use driftscope_graph::{Graph, NodeSet};
use driftscope_measures::judgement::{Judgement, gain};
use driftscope_reference::Program;
use driftscope_targets::{Edit, Lowered, Target, named_by_producer};

pub use self::hazards::uninitialised;
pub use self::lowering::Lowering;
use self::map::Map;
pub use self::rival::Rival;
pub use self::suspect::Ranked;
use self::suspect::{Nodes, Remedy, Suspect, Verdict};
use crate::Result;
use crate::breach::{Breach, Fault};
use crate::job::Job;
use crate::lab::{Arithmetic, Experiment, Lab, Measured, Subject};
use crate::report::{Cost, Finding, JointFix, Kind};

/// A change by this much is more than chance.
const CLEAR_GAIN_DB: f64 = 3.0;
/// What one cause must cost an output that is passable, to be an error.
const GRAVE_LOSS_DB: f64 = 2.0 * CLEAR_GAIN_DB;
const SAME_MARGIN_DB: f64 = 0.5;
/// An output with more margin than this is sound, whatever any one cause costs it.
const SAFE_MARGIN_DB: f64 = 10.0;

/// What the steps need to know of one kind of candidate.
pub trait Examiner {
    fn subject(&self) -> &dyn Subject;
    /// What the measurements show without any experiment.
    fn symptoms(&self, map: &Map) -> Result<Vec<Suspect>>;
    /// The nodes that may be at fault while those are `exact`, in order, and in the groups that are tried as one.
    fn groups(&self, exact: &NodeSet) -> Vec<Nodes>;
    /// Why these nodes do damage, the first above all. They leave `alone` when all else is exact.
    fn explain(&self, lab: &Lab, map: &Map, nodes: Nodes, alone: Judgement, exact: &NodeSet) -> Result<Suspect>;
    /// Adds what might lessen the many small errors of the `inexact` nodes, which leave `rest`.
    fn explain_noise(&self, lab: &Lab, map: &Map, noise: Suspect, inexact: &Nodes, rest: Judgement) -> Suspect;

    /// What the causes are searched against. `None` where a NaN hides every other fault.
    fn truth(&self) -> Option<&Program>;
    /// What a group that does no damage alone must cost the rest, to be a cause.
    fn least_gain(&self) -> f64 {
        CLEAR_GAIN_DB
    }
    /// Whether its nodes compute in integers that a simulation in float can stand in for.
    fn has_integer_stage(&self) -> bool {
        false
    }
    /// A remedy for the baseline's nodes as a change to the recipe.
    fn edit(&self, baseline: &Graph, remedy: &Remedy) -> Option<Edit> {
        remedy.edit(baseline)
    }
    /// How many nodes the chip refuses with these edits, if they can be made.
    fn refused_nodes(&self, _: &[Edit]) -> Option<usize> {
        None
    }
    /// What the later edits take of the chip, beyond the earlier ones.
    fn cost(&self, _: [&[Edit]; 2]) -> Option<Cost> {
        None
    }
    /// Rules for the whole model that cost nothing, and may make narrow ones needless.
    fn broad_remedies(&self) -> Vec<Remedy> {
        Vec::new()
    }
    /// The transforms that add to an experiment's margin, if they may be tried.
    fn transforms(&self, _: &Lab, _: &Experiment) -> Option<Remedy> {
        None
    }
    /// Errors for nodes, other than the `known`, that compute something else although the output may be passable.
    fn wrong_nodes(&self, _: &Map, _known: &NodeSet) -> Result<Vec<Suspect>> {
        Ok(Vec::new())
    }
    /// Warnings for nodes that differ and may do no damage, and that are not among the `known`.
    fn mismatches(&self, _: &Map, _known: &NodeSet) -> Result<Vec<Suspect>> {
        Ok(Vec::new())
    }
}

#[derive(Default)]
pub struct Diagnosis {
    pub findings: Vec<Ranked>,
    pub joint: Option<JointFix>,
    pub notes: Vec<String>,
}

/// One candidate's diagnosis, as it goes on.
struct Inquest<'a> {
    job: &'a Job<'a>,
    label: &'a str,
    measured: Measured<'a>,
    examiner: &'a dyn Examiner,
    map: &'a Map<'a>,
    suspects: Vec<Suspect>,
    is_damaged: bool,
}

pub fn diagnose(job: &Job, label: &str, measured: Measured, examiner: &dyn Examiner) -> Result<Diagnosis> {
    let (map, mut diagnosis) = (&Map::new(measured.baseline, measured.measurement), Diagnosis::default());
    let (transposed, breaches): (Vec<&Breach>, _) =
        measured.measurement.breaches.iter().partition(|breach| matches!(breach.fault, Fault::Transposed(_)));
    let (mut suspects, is_blind) =
        (contract::breaches(map, breaches.into_iter(), job.inputs), measured.measurement.outputs.is_empty());
    suspects.extend(examiner.symptoms(map)?);
    let mut inquest = Inquest { job, label, measured, examiner, map, suspects, is_damaged: false };
    let mut judgement = Judgement::of(map.outputs, measured.limits);
    if is_blind {
        judgement = inquest.lab(&measured.baseline.program)?.measure(&Experiment::whole()).unwrap_or(judgement);
    }
    inquest.is_damaged = judgement.is_damaged();
    let is_open = |suspect: &Suspect| {
        suspect.is_error() || (suspect.verdict == Verdict::Open && judgement.margin < SAFE_MARGIN_DB)
    };
    let needs_search = job.diagnose && (inquest.is_damaged || inquest.suspects.iter().any(is_open));
    if !needs_search {
        inquest.add_wrong_nodes()?;
    }
    if needs_search || (job.diagnose && inquest.has_cause()) {
        job.progress.start(&format!("diagnosing {label}"), None);
        inquest.experiment(&mut diagnosis, needs_search)?;
    }
    // Where the experiments have found the transposition itself, that is the better finding.
    if !inquest.suspects.iter().any(|suspect| suspect.is_error() && suspect.kind == Kind::Layout) {
        inquest.suspects.extend(contract::breaches(map, transposed.into_iter(), job.inputs));
    }
    // A wrong node is blamed for damage that nothing else explains. Without outputs, nothing shows it to be harmless.
    let is_unexplained = inquest.is_damaged && !inquest.has_cause();
    let mut mismatches = examiner.mismatches(map, &inquest.guilty())?;
    let untried = inquest.suspects.iter_mut().filter(|_| inquest.is_damaged && !job.diagnose);
    for suspect in untried.chain(mismatches.iter_mut().filter(|_| is_blind || is_unexplained)) {
        if suspect.verdict == Verdict::Open && suspect.is_grave {
            suspect.verdict = Verdict::Guilty;
        }
    }
    inquest.suspects.splice(..0, mismatches);
    if inquest.is_damaged && !inquest.has_cause() {
        inquest.suspects.push(noise::undiagnosed(map, measured.limits, job));
    }
    let worst = map.outputs.get(judgement.output).filter(|_| judgement.is_damaged());
    let damage = worst.and_then(|output| Some((output, output.complaint(measured.limits, &|at| job.inputs.name(at))?)));
    for suspect in inquest.suspects.iter_mut().filter(|own| own.verdict == Verdict::Guilty) {
        suspect.note("damage", damage.as_ref().map(|(output, words)| format!("Output `{}` has {words}.", output.name)));
    }
    for suspect in inquest.suspects.iter_mut().filter(|own| own.is_error() && own.kind == Kind::Nonfinite) {
        suspect.summary.extend(suspect.nodes.first().and_then(|node| hazards::likely_source(map.graph, node)));
    }
    diagnosis.findings = inquest.findings();
    Ok(diagnosis)
}

impl<'a> Inquest<'a> {
    fn has_cause(&self) -> bool {
        self.suspects.iter().any(|suspect| suspect.is_error() && suspect.kind != Kind::Unsupported)
    }

    /// The tensors of the suspects that are errors.
    fn guilty(&self) -> NodeSet {
        self.suspects.iter().filter(|suspect| suspect.is_error()).flat_map(|suspect| suspect.tensors.iter()).collect()
    }

    fn add_wrong_nodes(&mut self) -> Result<()> {
        for suspect in self.examiner.wrong_nodes(self.map, &self.guilty())? {
            self.add(suspect);
        }
        Ok(())
    }

    fn lab(&self, truth: &Program) -> Result<Lab<'a>> {
        let Measured { baseline, measurement, limits, .. } = self.measured;
        let limits = if self.is_damaged { limits.for_repairs() } else { limits };
        let probes = self.measured.probes(self.job.inputs, truth)?;
        let is_measured = probes.each.len() == self.job.inputs.count() && std::ptr::eq(truth, &baseline.program);
        let mut lab = Lab::new(self.examiner.subject(), probes, limits, self.job.progress);
        if is_measured && self.examiner.subject().reproduces_candidate() {
            lab.remember(Experiment::whole(), Judgement::of_each(&measurement.outputs, limits));
        }
        if self.is_damaged && self.measured.is_dear(lab.probes()) {
            lab.glance(truth, &Experiment::whole());
        }
        Ok(lab)
    }

    fn experiment(&mut self, diagnosis: &mut Diagnosis, needs_search: bool) -> Result<()> {
        let baseline = &self.measured.baseline.program;
        let (mut lab, mut may_be_noise) = (self.lab(baseline)?, false);
        match self.examiner.truth().filter(|_| needs_search) {
            Some(truth) if std::ptr::eq(truth, baseline) => {
                // Damage that the experiments do not have, such as two outputs swapped, is beyond them.
                let is_shown = lab.measure(&Experiment::whole()).is_some_and(|whole| whole.margin < SAFE_MARGIN_DB);
                may_be_noise = self.is_damaged && is_shown;
                self.find_causes(&mut lab, may_be_noise)?;
            }
            Some(truth) => {
                let mut inner = self.lab(truth)?;
                let is_damaged = inner.measure(&Experiment::whole()).is_some_and(|whole| whole.is_damaged());
                self.find_causes(&mut inner, is_damaged)?;
                diagnosis.notes.extend(inner.note());
            }
            None => {}
        }
        if needs_search {
            self.add_wrong_nodes()?;
        }
        diagnosis.joint = self.try_fixes(&lab, may_be_noise);
        diagnosis.notes.extend(lab.note());
        Ok(())
    }

    fn find_causes(&mut self, lab: &mut Lab, is_damaged: bool) -> Result<()> {
        let Some(whole) = lab.measure(&Experiment::whole()) else { return Ok(()) };
        self.weigh(lab, whole, is_damaged);
        if is_damaged { self.search(lab, whole) } else { Ok(()) }
    }

    /// Runs each suspect as the only inexact part of the model, and if need be as the only exact part.
    fn weigh(&mut self, lab: &Lab, whole: Judgement, is_damaged: bool) {
        let is_due =
            |own: &&mut Suspect| matches!(own.verdict, Verdict::Open | Verdict::Certain) && !own.tensors.is_empty();
        let due: Vec<&mut Suspect> = self.suspects.iter_mut().filter(is_due).collect();
        let alone = |suspect: &&mut Suspect| {
            Experiment::only(&suspect.tensors).computing(match suspect.kind {
                Kind::Overflow => Arithmetic::Own,
                Kind::Saturation => Arithmetic::Clipped,
                _ => Arithmetic::Simulated,
            })
        };
        let trials: Vec<Experiment> = due.iter().map(alone).collect();
        for ((suspect, alone), trial) in due.into_iter().zip(lab.measure_all(&trials)).zip(trials) {
            let Some(alone) = alone else { continue };
            // A layer whose bias overflows has its weights' error too, which is there with or without the overflow.
            let makes_room = |remedy: &&Remedy| remedy.change().is_some_and(|own| own.min_weight_scale.is_some());
            let room = suspect.remedies.iter().find(makes_room).and_then(|own| self.examiner.edit(self.job.graph, own));
            let mended = room.and_then(|edit| lab.measure(&trial.edited([&edit])));
            if mended.is_some_and(|mended| (mended.margin - alone.margin).abs() < SAME_MARGIN_DB) {
                suspect.verdict = Verdict::Harmless;
                continue;
            }
            suspect.record_alone(alone);
            // An observer may clip what it has seen, by design.
            let is_by_design = suspect.kind == Kind::Saturation && self.job.calibration.is_none() && !is_damaged;
            if suspect.verdict == Verdict::Open && !is_by_design && is_guilty(lab, suspect, whole, alone, is_damaged) {
                suspect.verdict = Verdict::Guilty;
            }
        }
    }

    /// The errors, and then the warnings that add something to them.
    fn findings(self) -> Vec<Ranked> {
        let (errors, others): (Vec<_>, Vec<_>) = self.suspects.into_iter().partition(Suspect::is_error);
        let is_news = |warning: &Suspect| {
            warning.kind == Kind::Unsupported || !errors.iter().any(|error| error.explains(warning))
        };
        let warnings: Vec<Suspect> = others.into_iter().filter(is_news).collect();
        errors
            .into_iter()
            .chain(warnings)
            .map(|mut suspect| {
                suspect.prefer_the_chip(self.job.no_float);
                suspect.spelled_out(|remedy| self.examiner.edit(self.job.graph, remedy)).into_finding(self.label)
            })
            .collect()
    }
}

fn is_guilty(lab: &Lab, suspect: &Suspect, whole: Judgement, alone: Judgement, is_damaged: bool) -> bool {
    if is_damaged && alone.is_damaged() {
        return true;
    }
    // What does far less damage alone than the whole is not its cause, however much its exact tensors gain. Only an
    // overflow may need the other nodes' errors to happen at all.
    if suspect.kind != Kind::Overflow && alone.margin >= whole.margin + GRAVE_LOSS_DB {
        return false;
    }
    let needed = if is_damaged { CLEAR_GAIN_DB } else { GRAVE_LOSS_DB };
    let mends = |without: Judgement| gain(whole.margin, without.margin) >= needed;
    whole.margin < SAFE_MARGIN_DB && lab.measure(&Experiment::without(&suspect.tensors)).is_some_and(mends)
}

/// What the chip refuses and what stays in float, as findings.
pub fn refusals(lowered: &Lowered, target: Target) -> Vec<Ranked> {
    let suspects = symptoms::unsupported(lowered, &lowered.graph()).into_iter();
    suspects.map(|suspect| suspect.into_finding(&target.to_string())).collect()
}

/// The scales of a quantized artifact that no back end can use, as findings.
pub fn unusable_scales(graph: &Graph, label: &str) -> Vec<Finding> {
    let suspects = quantized_file::unusable_scales(graph, &named_by_producer(graph)).into_iter();
    suspects.map(|suspect| suspect.into_finding(label).finding).collect()
}
