//! Searches for the recipe that reaches a goal of accuracy, or does best within a budget of weight bits.

mod accuracy;
mod activations;
mod layers;
mod narrowing;
mod trial;

use std::collections::BTreeMap;
use std::sync::Arc;

use driftscope_graph::{Encoding, Granularity, NodeSet, Op, Tensor};
use driftscope_measures::judgement::{Judgement, Limits, Thresholds};
use driftscope_reference::Program;
use driftscope_targets::{Change, Edit, Flow, ObserverKind, Scheme, Target, scales_key, searched_scales};

use self::layers::Layer;
pub use self::trial::{Draft, Entry};
use self::trial::{Loss, Score};
use crate::baseline::Baseline;
use crate::cost::Size;
use crate::diagnose::suspect::{Ranked, grouped, ids};
use crate::diff::diff;
use crate::job::{Job, calibrate};
use crate::lab::{Experiment, Lab, OnTarget, Probes};
use crate::report::{Fix, Kind, OutputKind, Report, Severity, Tried, Tuning};
use crate::results::Results;
use crate::{AnalysisError, Number, Result, SampleSource};

/// One in so many of the calibration samples is held back, up to this many.
const HELD_BACK_PARTS: usize = 4;
const MOST_HELD_BACK: usize = 16;
/// Sensitivity is measured on as many samples as keep layers × weights × samples within this.
const SENSITIVITY_WORK: f64 = 3e10;
const MOST_PROBES: usize = 8;
/// Rules that are chosen on fewer fit those samples and no others.
const MOST_PROBES_FOR_RULES: usize = 32;
/// Finer weights gain too little from a search of their scales.
const SEARCHED_BITS: u32 = 6;
/// A model with more weights chooses its rules on half as many, but on two at least.
const MANY_WEIGHTS: f64 = 5e7;
/// Accelerators take blocks in multiples of this.
const BLOCK_STEP: usize = 16;
/// The least size that reaches a goal is found to within a 64th of the bits that can be spent.
const HALVINGS: usize = 6;
/// Means of bits that differ by less differ by the rounding of their sums.
const SAME_BITS: f64 = 1e-9;
/// Other inputs than those that reached a goal of KL divergence may have so many times more.
const KL_LEEWAY: f64 = 2.0;
const ALLOW_MORE: &str = "Allow more bits, or look for the cause with `diff --recipe`.";

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Goal {
    /// The mean over the weights of linear and convolution nodes, scales not counted.
    pub max_weight_bits: Option<f64>,
    /// The mean width of those nodes' inputs, each weighted by its multiplications.
    pub max_activation_bits: Option<f64>,
    pub min_sqnr_db: Option<f64>,
    pub max_kl: Option<f64>,
    /// How far the accuracy on labelled samples may fall, in percentage points.
    pub max_drop: Option<f64>,
    /// For a scheme with weights in blocks.
    pub min_block_size: usize,
}

impl Default for Goal {
    fn default() -> Self {
        Self {
            max_weight_bits: None,
            max_activation_bits: None,
            min_sqnr_db: None,
            max_kl: None,
            max_drop: None,
            min_block_size: 32,
        }
    }
}

impl Goal {
    fn is_of_accuracy(&self) -> bool {
        self.min_sqnr_db.is_some() || self.max_kl.is_some()
    }

    fn is_reached(&self, judgement: Judgement, room_db: f64) -> bool {
        self.min_sqnr_db.is_none_or(|least| judgement.sqnr_db >= least + room_db)
            && self.max_kl.is_none_or(|most| judgement.kl.is_some_and(|kl| kl * 10f64.powf(room_db / 10.0) <= most))
    }

    /// Whether there is a goal of accuracy, and it is reached.
    fn is_attained(&self, judgement: Judgement) -> bool {
        self.is_of_accuracy() && self.is_reached(judgement, 0.0)
    }

    /// What the result is held to. A goal of accuracy says what its user will accept, so it may loosen the `usual`
    /// limits. A budget does not.
    fn thresholds(&self, usual: Limits) -> Thresholds {
        let mut own = Thresholds::default();
        own.max_drop = self.max_drop;
        if self.is_of_accuracy() && self.max_drop.is_none() {
            own.min_sqnr_db = Some(self.min_sqnr_db.unwrap_or(0.0).min(usual.sqnr_db));
            own.max_kl = Some(self.max_kl.map_or(f64::MAX, |most| KL_LEEWAY * most.max(usual.kl)));
        }
        own
    }

    fn allows(&self, weight_bits: f64, activation_bits: f64) -> bool {
        let is_within = |most: Option<f64>, bits: f64| most.is_none_or(|most| bits <= most + SAME_BITS);
        is_within(self.max_weight_bits, weight_bits) && is_within(self.max_activation_bits, activation_bits)
    }

    /// By how many bits the activations are over their budget.
    fn excess(&self, score: &Score) -> f64 {
        self.max_activation_bits.map_or(0.0, |most| (score.activation_bits - most - SAME_BITS).max(0.0))
    }

    fn in_words(&self) -> String {
        let parts = [
            self.max_weight_bits.map(|bits| format!("at most {bits} bits a weight")),
            self.max_activation_bits.map(|bits| format!("at most {bits} bits an activation")),
            self.min_sqnr_db.map(|db| format!("{db} dB or more")),
            self.max_kl.map(|kl| format!("a KL of {kl} or less")),
            self.max_drop.map(|points| format!("a drop in accuracy of {points} points or less")),
        ];
        parts
            .into_iter()
            .flatten()
            .reduce(|all, next| format!("{all}, {next}"))
            .unwrap_or("the best at the scheme's size".to_owned())
    }
}

/// Stores the best recipe so far.
pub type Keep<'a> = &'a dyn Fn(&Draft) -> Result<()>;

/// Some of the samples of a source.
struct Subset<'a>(&'a dyn SampleSource, Vec<usize>);

impl SampleSource for Subset<'_> {
    fn count(&self) -> usize {
        self.1.len()
    }

    fn load(&self, index: usize) -> Result<Vec<Tensor>> {
        self.0.load(self.1[index])
    }

    fn name(&self, index: usize) -> String {
        self.0.name(self.1[index])
    }

    fn label(&self, index: usize) -> Option<usize> {
        self.0.label(self.1[index])
    }
}

/// A module's path, for any layer.
fn kind_of(module: &str) -> String {
    module.split('.').map(|part| if part.parse::<usize>().is_ok() { "*" } else { part }).collect::<Vec<_>>().join(".")
}

struct Search<'a> {
    /// It calibrates on the samples that are not held back.
    job: &'a Job<'a>,
    subject: &'a OnTarget<'a>,
    baseline: &'a Baseline,
    limits: Limits,
    goal: Goal,
    loss: Loss,
    /// The most bits that the weights may have, which without a goal of accuracy are the scheme's.
    budget: f64,
    held_back: Lab<'a>,
    curve: Vec<Tried>,
    best: Option<(usize, Draft, Score)>,
    keep: Keep<'a>,
}

impl Search<'_> {
    /// `None` if it could not be tried.
    fn score(&self, lab: &Lab, edits: &[Edit]) -> Result<Option<Score>> {
        let lowered = self.subject.lowered_with(edits)?;
        let Some(each) = lab.measure_each_output(&[Experiment::whole().edited(edits)]).remove(0) else {
            return Ok(None);
        };
        let ((judgement, loss), size) = (self.loss.of(&each), Size::of(&lowered.fake_quant()));
        Ok(Some(Score {
            judgement,
            loss,
            bits: size.weight_bits,
            activation_bits: size.activation_bits,
            refused: self.subject.refused_in(&lowered),
        }))
    }

    /// Adds a point to the curve. The best is the smallest that reaches a goal of accuracy, or else the most accurate.
    fn record(&mut self, label: &str, draft: &Draft) -> Result<Score> {
        let Some(score) = self.score(&self.held_back, &draft.edits())? else {
            let reason = self.held_back.note().unwrap_or_default();
            return Err(AnalysisError::Mismatch(format!("the recipe \"{label}\" cannot be tried. {reason}")));
        };
        let rank = |own: &Score| {
            let is_reached = self.goal.is_attained(own.judgement);
            (
                own.refused,
                (own.bits - self.budget - SAME_BITS).max(0.0) + self.goal.excess(own),
                !is_reached,
                if is_reached { own.bits } else { 0.0 },
                own.loss,
            )
        };
        if self.best.as_ref().is_none_or(|(.., best)| rank(&score) < rank(best)) {
            (self.keep)(draft)?;
            self.best = Some((self.curve.len(), draft.clone(), score));
        }
        let Judgement { sqnr_db, kl, .. } = score.judgement;
        self.curve.push(Tried {
            label: label.to_owned(),
            mean_weight_bits: Number(score.bits),
            sqnr_db: Number(sqnr_db),
            kl: kl.map(Number),
        });
        Ok(score)
    }

    /// The bits that weights start with, and those that the sensitive ones may get.
    fn weight_widths(&self) -> Option<(u32, Option<u32>)> {
        let Scheme::Integer { activation_bits, weight_bits, .. } = self.subject.flow.target.scheme? else {
            return None;
        };
        let coarse = [weight_bits, 8, 4]
            .into_iter()
            .find(|&bits| bits <= weight_bits && f64::from(bits) <= self.budget)
            .unwrap_or(4);
        let has_wide =
            activation_bits == 16 && self.subject.flow.target.can_express(&Edit::everywhere(Change::weights(16)));
        Some((coarse, Some(2 * coarse).filter(|&bits| bits == 8 || (bits == 16 && has_wide))))
    }

    /// Blocks of the least size that is allowed and divides each layer's inputs.
    fn with_block_sizes(&self, mut draft: Draft) -> Draft {
        let (graph, least, mut sizes) = (self.job.graph, self.goal.min_block_size, BTreeMap::<usize, NodeSet>::new());
        for (_, node) in graph.nodes().filter(|(_, node)| node.op.has_weights()) {
            let divides =
                |size: &usize| graph[node.inputs[1]].size(1).is_some_and(|inputs| inputs.is_multiple_of(*size));
            let size =
                (least..=4 * least).filter(|size| *size == least || size.is_multiple_of(BLOCK_STEP)).find(divides);
            sizes.entry(size.unwrap_or(least)).or_default().insert(node.origin.id);
        }
        let blocks = |size: usize| Change { block_size: Some(size), ..Change::NONE };
        if least != Goal::default().min_block_size {
            draft = draft.with("The least size of block that was allowed.", Edit::everywhere(blocks(least)));
        }
        for (&size, nodes) in sizes.iter().filter(|(size, _)| **size != least) {
            draft = draft
                .with(format!("{least} does not divide these layers' inputs."), Edit::rule(graph, nodes, blocks(size)));
        }
        draft
    }

    /// Gives the layers their searched scales, if those are better on the target.
    fn with_scales(&mut self, draft: Draft, layers: &mut [Layer], float: &Program, plain: Score) -> Result<Draft> {
        self.job.progress.start("searching weight scales", Some(layers.len()));
        let (mut found, mut scaled) = (Vec::new(), draft.clone());
        for layer in layers.iter() {
            let node = &float.graph()[layer.value];
            let is_plain = !matches!(&node.op, Op::Conv(conv) if conv.transposed);
            let weight = float.fixed_value(node.inputs[1])?;
            found.push(is_plain.then(|| searched_scales(&weight, &layer.encoding, &layer.energies)).flatten());
            let key = scales_key(&layer.origin.name, &layer.encoding);
            Arc::make_mut(&mut scaled.scales)
                .extend(found.last().cloned().flatten().map(|own| (key, Tensor::vector(own))));
            self.job.progress.advance();
        }
        if scaled.scales.is_empty() || self.record("searched scales", &scaled)?.loss >= plain.loss {
            return Ok(draft);
        }
        for (layer, scales) in layers.iter_mut().zip(found).filter_map(|(layer, scales)| Some((layer, scales?))) {
            layer.encoding =
                Arc::new(Encoding { scales: scales.into_iter().map(f64::from).collect(), ..(*layer.encoding).clone() });
        }
        Ok(scaled)
    }

    fn upgraded(&self, draft: &Draft, chosen: &[&Layer], total_loss: f64, bits: u32) -> Draft {
        let mut draft = draft.clone();
        for members in grouped(chosen, |layer| kind_of(&layer.origin.module)) {
            let share = 100.0 * members.iter().map(|layer| layer.loss).sum::<f64>() / total_loss.max(f64::MIN_POSITIVE);
            let has_blocks = members.iter().any(|layer| matches!(layer.encoding.granularity, Granularity::Blocks(_)));
            let change = if has_blocks { Change::weights_by_channel(bits) } else { Change::weights(bits) };
            for layer in &members {
                Arc::make_mut(&mut draft.scales).remove(&scales_key(&layer.origin.name, &layer.encoding));
            }
            let reason = format!("These make {share:.1}% of the weights' error at {} bits.", bits / 2);
            draft =
                draft.with(reason, Edit::rule(self.job.graph, &ids(members.iter().map(|layer| &layer.origin)), change));
        }
        draft
    }

    /// Spends bits on the layers that lose most for their size.
    fn spend(&mut self, draft: &Draft, layers: &[Layer], fine: u32) -> Result<()> {
        let Size { weights: count, weight_bits: start, .. } =
            Size::of(&self.subject.lowered_with(&draft.edits())?.fake_quant());
        let (mut order, total_loss) = (Vec::from_iter(layers), layers.iter().map(|layer| layer.loss).sum());
        order.sort_by(|a, b| (b.loss / b.size).total_cmp(&(a.loss / a.size)));
        let cost = |layer: &Layer| layer.size * f64::from(fine / 2) / count;
        let most = layers.iter().map(cost).sum::<f64>();
        // Gives whether so many bits more reach the goal.
        let mut tried = BTreeMap::new();
        let mut attempt = |search: &mut Self, mut spare: f64| {
            let mut chosen = Vec::new();
            for &layer in &order {
                if cost(layer) <= spare + SAME_BITS {
                    spare -= cost(layer);
                    chosen.push(layer);
                }
            }
            let key: Vec<_> = chosen.iter().map(|layer| layer.value).collect();
            if !chosen.is_empty() && !tried.contains_key(&key) {
                let label = format!("{} of {} layers at {fine} bits", chosen.len(), layers.len());
                let score = search.record(&label, &search.upgraded(draft, &chosen, total_loss, fine))?;
                tried.insert(key.clone(), search.goal.is_reached(score.judgement, 0.0));
            }
            Result::Ok(tried.get(&key) == Some(&true))
        };
        self.job.progress.start("spending bits", None);
        let (mut low, mut high) = (0.0, most.min(self.budget - start));
        if attempt(self, high)? && self.goal.is_of_accuracy() {
            for _ in 0..HALVINGS {
                let middle = (low + high) / 2.0;
                *(if attempt(self, middle)? { &mut high } else { &mut low }) = middle;
            }
            return Ok(());
        }
        [high / 4.0, high / 2.0, (high + most) / 2.0, most]
            .into_iter()
            .try_for_each(|spare| attempt(self, spare).map(drop))
    }

    /// Gives the layers that it measured.
    fn run(&mut self) -> Result<Vec<Layer>> {
        let (job, widths, mut draft) = (self.job, self.weight_widths(), Draft::default());
        if let Some((Scheme::Integer { weight_bits, blocks, .. }, (coarse, _))) =
            self.subject.flow.target.scheme.zip(widths)
        {
            if coarse != weight_bits {
                draft =
                    draft.with("The budget is less than the scheme's bits.", Edit::everywhere(Change::weights(coarse)));
            }
            draft = if blocks { self.with_block_sizes(draft) } else { draft };
        }
        let draft = self.accepted(draft)?;
        let mut score = self.record("as given", &draft)?;
        let (weights, given) = (Size::of(job.graph).weights, draft.entries.len());
        let work = weights * job.graph.nodes().filter(|(_, node)| node.op.has_weights()).count() as f64;
        let affordable = (SENSITIVITY_WORK / work) as usize;
        let count = affordable.clamp(1, MOST_PROBES);
        let for_rules = if weights > MANY_WEIGHTS {
            count.div_ceil(2).max(2)
        } else {
            (affordable / 4).clamp(count, MOST_PROBES_FOR_RULES)
        };
        let probes = Probes::of_all_outputs(self.baseline, self.limits, job.calibration_samples(), for_rules)?;
        let fine_weights = matches!(widths, Some((..8, _))).then(|| Edit::everywhere(Change::weights_by_channel(8)));
        let mut draft = self.with_activation_rules(
            draft,
            fine_weights,
            &Lab::new(self.subject, probes, self.limits, job.progress),
        )?;
        if draft.entries.len() > given {
            score = self.record("fixes and observers", &draft)?;
        }
        let lowered = self.subject.lowered_with(&draft.edits())?;
        let float = self.subject.flow_with(&draft.edits())?.prepared().cloned().map(Program::new);
        let Some(((coarse, fine), float)) = widths.zip(float) else { return Ok(Vec::new()) };
        let mut layers = layers::with_bits(float.graph(), &lowered, coarse);
        layers::observe_inputs(&mut layers, &float, job.calibration_samples())?;
        if coarse <= SEARCHED_BITS && self.subject.flow.target.takes_searched_scales() {
            draft = self.with_scales(draft, &mut layers, &float, score)?;
        }
        let is_done = self.best.as_ref().is_some_and(|(.., best)| self.goal.is_attained(best.judgement));
        if !is_done && self.budget > score.bits {
            job.progress.start("measuring each layer", Some(layers.len()));
            layers::weigh(&mut layers, &float, self, count)?;
            let is_accepted = |&bits: &u32| {
                let all =
                    self.subject.lowered_with(&self.upgraded(&draft, &Vec::from_iter(&layers), 1.0, bits).edits());
                all.is_ok_and(|wide| wide.refused_nodes() <= lowered.refused_nodes())
            };
            if let Some(fine) = fine.filter(is_accepted) {
                self.spend(&draft, &layers, fine)?;
            }
        }
        Ok(layers)
    }
}

/// The job's recipe is where the search starts, and its `inputs` are those to report on, if `has_inputs`.
pub fn tune(
    job: &Job,
    target: Target,
    samples: &dyn SampleSource,
    has_inputs: bool,
    goal: Goal,
    keep: Keep,
) -> Result<Report> {
    match goal.max_drop {
        Some(_) => accuracy::within_drop(job, target, samples, goal, keep),
        None => search(job, target, samples, has_inputs, goal, keep),
    }
}

fn search(
    job: &Job,
    target: Target,
    samples: &dyn SampleSource,
    has_inputs: bool,
    goal: Goal,
    keep: Keep,
) -> Result<Report> {
    let baseline = &Baseline::in_float(job);
    let limits = Limits::new(job.thresholds, target.float_type());
    let has_logits = baseline.outputs(limits).iter().any(|output| output.kind() == OutputKind::Logits);
    if goal.max_kl.is_some() && !has_logits {
        return Err(AnalysisError::Mismatch(
            "--max-kl needs logits; name them with --output NAME=logits, or use --min-sqnr".to_owned(),
        ));
    }
    let stride = (samples.count() / MOST_HELD_BACK).max(samples.count().min(HELD_BACK_PARTS));
    let (held, kept): (Vec<usize>, Vec<usize>) =
        (0..samples.count()).partition(|index| stride > 1 && index % stride == stride - 1);
    let (held_count, held) = (held.len(), Subset(samples, if held.is_empty() { kept.clone() } else { held }));
    // Scales that were searched before are searched anew.
    let (kept, recipe) = (&Subset(samples, kept), &job.recipe.clone().with_scales(job.recipe.vectors()));
    let job = &Job { recipe, calibration: Some(kept), ..*job };
    job.progress.start("trying the recipe as it is", None);
    let flow = Flow::new(job.graph, target, recipe)?.prepared_for(&[ObserverKind::Histogram, ObserverKind::Percentile]);
    let subject = OnTarget::new(job, calibrate(flow, kept, &())?)?;
    let is_unbounded = goal.is_of_accuracy() || target.float_type().is_some();
    let own_bits = || if is_unbounded { f64::INFINITY } else { Size::of(&subject.lowered.fake_quant()).weight_bits };
    let mut search = Search {
        job,
        subject: &subject,
        baseline,
        limits,
        goal,
        loss: if goal.max_kl.is_some() || goal.min_sqnr_db.is_none() { Loss::Divergence } else { Loss::ShareOfNoise },
        budget: goal.max_weight_bits.unwrap_or_else(own_bits),
        held_back: Lab::new(
            &subject,
            Probes::of_all_outputs(baseline, limits, &held, usize::MAX)?,
            limits,
            job.progress,
        ),
        curve: Vec::new(),
        best: None,
        keep,
    };
    let layers = search.run()?;
    let (curve, best) = (std::mem::take(&mut search.curve), search.best.take());
    let (chosen, draft, score) = best.ok_or_else(|| AnalysisError::Mismatch("no recipe could be tried".to_owned()))?;
    keep(&draft)?;
    drop(search);
    drop(subject);

    let (recipe, mut results) = (&recipe.edited(&draft.edits()), Results::default());
    let (inputs, calibration) =
        if has_inputs { (job.inputs, samples) } else { (&held as &dyn SampleSource, kept as &dyn SampleSource) };
    let (targets, thresholds) = (&[target], goal.thresholds(limits));
    let last = Job { targets, recipe, inputs, calibration: Some(calibration), thresholds, diagnose: false, ..*job };
    diff(&last, &mut results)?;
    for Ranked { finding, .. } in results.ranked.iter_mut().filter(|own| own.finding.kind != Kind::Unsupported) {
        finding.fix = Fix { summary: ALLOW_MORE.to_owned(), ..Fix::default() };
    }
    results.ranked.retain(|own| own.finding.kind == Kind::Unsupported || own.finding.severity == Severity::Error);
    let is_met =
        goal.allows(score.bits, score.activation_bits) && goal.is_reached(score.judgement, 0.0) && score.refused == 0;
    let is_damaged = !goal.is_of_accuracy() && score.judgement.is_damaged();
    let outliers = if !is_met || is_damaged { layers::outliers(&layers) } else { Vec::new() };
    let tune = Tuning {
        target: target.to_string(),
        goal: goal.in_words(),
        is_met,
        held_back: held_count,
        curve,
        chosen,
        outliers,
        recipe: None,
    };
    let [mean_weight_bits, mean_activation_bits] = [score.bits, score.activation_bits].map(|bits| Some(Number(bits)));
    Ok(Report { tune: Some(tune), mean_weight_bits, mean_activation_bits, ..results.report(&last) })
}
