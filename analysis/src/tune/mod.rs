//! Searches for the recipe that reaches a goal of accuracy, or does best within a budget of weight bits.

mod activations;
mod layers;
mod scales;
mod trial;

use std::collections::BTreeMap;
use std::sync::Arc;

use driftscope_graph::{Encoding, Granularity, Op, Tensor};
use driftscope_reference::Program;
use driftscope_targets::{Backend, Scheme, Target, float_baseline, rules_for, scales_key};

use self::layers::Layer;
use self::trial::{Bench, Probes, Score, Subset, refused, weight_bits};
pub use self::trial::{Draft, Entry};
use crate::diff::{Job, Outcome, diff};
use crate::lockstep::Baseline;
use crate::quality::{Quality, is_logits};
use crate::report::{Kind, Report, Tried, Tuning};
use crate::{AnalysisError, Number, Result, SampleSource};

/// A quarter of the calibration samples is held back, up to this many.
const MOST_HELD_BACK: usize = 16;
/// Sensitivity is measured on as many samples as keep layers × weights × samples within this.
const SENSITIVITY_WORK: f64 = 9e10;
const MOST_PROBES: usize = 8;
/// Finer weights gain too little from a search of their scales.
const SEARCHED_BITS: u32 = 6;

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Goal {
    /// The mean over the weights of linear and convolution nodes, scales not counted.
    pub max_weight_bits: Option<f64>,
    pub min_sqnr_db: Option<f64>,
    pub max_kl: Option<f64>,
    /// For a scheme with weights in blocks.
    pub min_block_size: usize,
}

impl Default for Goal {
    fn default() -> Self {
        Self { max_weight_bits: None, min_sqnr_db: None, max_kl: None, min_block_size: 32 }
    }
}

impl Goal {
    fn is_of_accuracy(&self) -> bool {
        self.min_sqnr_db.is_some() || self.max_kl.is_some()
    }

    fn is_reached(&self, quality: Quality, room_db: f64) -> bool {
        self.min_sqnr_db.is_none_or(|least| quality.sqnr_db >= least + room_db)
            && self.max_kl.is_none_or(|most| quality.kl.is_some_and(|kl| kl * 10f64.powf(room_db / 10.0) <= most))
    }

    fn fits(&self, bits: f64) -> bool {
        self.max_weight_bits.is_none_or(|most| bits <= most + 1e-9)
    }

    fn in_words(&self) -> String {
        let parts = [
            self.max_weight_bits.map(|bits| format!("at most {bits} bits a weight")),
            self.min_sqnr_db.map(|db| format!("{db} dB or more")),
            self.max_kl.map(|kl| format!("a KL of {kl} or less")),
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

struct Search<'a> {
    bench: Bench<'a>,
    goal: Goal,
    /// The most bits that the weights may have, which without a goal of accuracy are the scheme's.
    budget: f64,
    held_back: Probes,
    curve: Vec<Tried>,
    best: Option<(usize, Draft, Score)>,
    store: Keep<'a>,
}

impl Search<'_> {
    fn keep(&self, draft: &Draft) -> Result<()> {
        (self.store)(draft)
    }

    /// Adds a point to the curve. The best is the smallest that reaches a goal of accuracy, or else the most accurate.
    fn record(&mut self, label: &str, draft: &Draft) -> Result<Score> {
        let score = self.bench.score(draft, &self.held_back)?;
        let rank = |own: &Score| {
            let is_reached = self.goal.is_of_accuracy() && self.goal.is_reached(own.quality, 0.0);
            (
                own.refused,
                (own.bits - self.budget - 1e-9).max(0.0),
                !is_reached,
                if is_reached { own.bits } else { 0.0 },
                own.loss,
            )
        };
        if self.best.as_ref().is_none_or(|(.., best)| rank(&score) < rank(best)) {
            self.keep(draft)?;
            self.best = Some((self.curve.len(), draft.clone(), score));
        }
        let Quality { sqnr_db, kl, .. } = score.quality;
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
        let Scheme::Integer { activation_bits, weight_bits, .. } = self.bench.target.scheme? else { return None };
        let coarse = [weight_bits, 8, 4]
            .into_iter()
            .find(|&bits| bits <= weight_bits && f64::from(bits) <= self.budget)
            .unwrap_or(4);
        let has_wide = activation_bits == 16 && self.bench.target.backend != Backend::Tosa;
        Some((coarse, Some(2 * coarse).filter(|&bits| bits == 8 || (bits == 16 && has_wide))))
    }

    /// Blocks of the least size that is allowed and divides each layer's inputs.
    fn with_block_sizes(&self, mut draft: Draft) -> Draft {
        let (graph, least, mut sizes) =
            (self.bench.job.graph, self.goal.min_block_size, BTreeMap::<usize, Vec<String>>::new());
        for (_, node) in graph.nodes().filter(|(_, node)| node.op.has_weights()) {
            let divides =
                |size: &usize| graph[node.inputs[1]].size(1).is_some_and(|inputs| inputs.is_multiple_of(*size));
            let size = (least..=4 * least).filter(|size| *size == least || size.is_multiple_of(16)).find(divides);
            sizes.entry(size.unwrap_or(least)).or_default().push(node.origin.name.clone());
        }
        if least != Goal::default().min_block_size {
            draft = draft.with(
                "The least size of block that was allowed.",
                rules_for(graph, &[], &format!("block_size = {least}")),
            );
        }
        let others = sizes.iter().filter(|(size, _)| **size != least);
        others.fold(draft, |draft, (size, nodes)| {
            draft.with(
                format!("{least} does not divide these layers' inputs."),
                rules_for(graph, nodes, &format!("block_size = {size}")),
            )
        })
    }

    /// Gives the layers their searched scales, if those are better on the target.
    fn with_scales(&mut self, draft: Draft, layers: &mut [Layer], float: &Program, plain: Score) -> Result<Draft> {
        self.bench.job.progress.start("searching weight scales", Some(layers.len()));
        let (mut found, mut scaled) = (Vec::new(), draft.clone());
        for layer in layers.iter() {
            let node = &float.graph()[layer.value];
            let is_plain = !matches!(&node.op, Op::Conv(conv) if conv.transposed);
            let weight = float.fixed_value(node.inputs[1])?;
            found.push(is_plain.then(|| scales::searched(&weight, &layer.encoding, &layer.energies)).flatten());
            let key = scales_key(&layer.origin.name, &layer.encoding);
            scaled.scales.extend(found.last().cloned().flatten().map(|own| (key, Tensor::vector(own))));
            self.bench.job.progress.advance();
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
        for (selector, members) in layers::selectors(chosen, self.bench.job.graph) {
            let share = 100.0 * members.iter().map(|layer| layer.loss).sum::<f64>() / total_loss.max(f64::MIN_POSITIVE);
            let channels = if members.iter().any(|layer| matches!(layer.encoding.granularity, Granularity::Blocks(_))) {
                "granularity = \"channel\"\n"
            } else {
                ""
            };
            members.iter().for_each(|layer| _ = draft.scales.remove(&scales_key(&layer.origin.name, &layer.encoding)));
            let reason = format!("These make {share:.1}% of the weights' error at {} bits.", bits / 2);
            draft = draft.with(reason, format!("[[rule]]\n{selector}\nweight_bits = {bits}\n{channels}"));
        }
        draft
    }

    /// Spends bits on the layers that lose most for their size.
    fn spend(&mut self, draft: &Draft, layers: &[Layer], fine: u32) -> Result<()> {
        let (count, start) = weight_bits(&self.bench.lower(draft)?.fake_quant(), 32);
        let (mut order, total_loss) = (Vec::from_iter(layers), layers.iter().map(|layer| layer.loss).sum());
        order.sort_by(|a, b| (b.loss / b.size).total_cmp(&(a.loss / a.size)));
        let cost = |layer: &Layer| layer.size * f64::from(fine / 2) / count;
        let most = layers.iter().map(cost).sum::<f64>();
        // Gives whether so many bits more reach the goal.
        let mut tried = BTreeMap::new();
        let mut attempt = |search: &mut Self, mut spare: f64| {
            let chosen: Vec<&Layer> = order
                .iter()
                .copied()
                .filter(|layer| cost(layer) <= spare + 1e-12 && (spare -= cost(layer), true).1)
                .collect();
            let key: Vec<_> = chosen.iter().map(|layer| layer.value).collect();
            if !chosen.is_empty() && !tried.contains_key(&key) {
                let label = format!("{} of {} layers at {fine} bits", chosen.len(), layers.len());
                let score = search.record(&label, &search.upgraded(draft, &chosen, total_loss, fine))?;
                tried.insert(key.clone(), search.goal.is_reached(score.quality, 0.0));
            }
            Result::Ok(tried.get(&key) == Some(&true))
        };
        self.bench.job.progress.start("spending bits", None);
        let (mut low, mut high) = (0.0, most.min(self.budget - start));
        if attempt(self, high)? && self.goal.is_of_accuracy() {
            for _ in 0..6 {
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
        let (graph, widths) = (self.bench.job.graph, self.weight_widths());
        let mut draft = Draft::default();
        if let Some((Scheme::Integer { weight_bits, blocks, .. }, (coarse, _))) = self.bench.target.scheme.zip(widths) {
            if coarse != weight_bits {
                draft = draft.with(
                    "The budget is less than the scheme's bits.",
                    rules_for(graph, &[], &format!("weight_bits = {coarse}")),
                );
            }
            draft = if blocks { self.with_block_sizes(draft) } else { draft };
        }
        let draft = self.accepted(draft)?;
        let mut score = self.record("as given", &draft)?;
        let weights = weight_bits(graph, 32).0;
        let layer_count = graph.nodes().filter(|(_, node)| node.op.has_weights()).count();
        let probes = self.bench.probes(
            &self.bench.calibration,
            ((SENSITIVITY_WORK / (weights * layer_count as f64)) as usize).clamp(1, MOST_PROBES),
        )?;
        let fine_weights = if matches!(widths, Some((..8, _))) {
            "[[rule]]\nweight_bits = 8\ngranularity = \"channel\"\n"
        } else {
            ""
        };
        let (given, mut draft) = (
            draft.entries.len(),
            self.with_activation_rules(
                draft,
                fine_weights,
                &probes[..probes.len().div_ceil(if weights > 5e7 { 2 } else { 1 })].to_vec(),
            )?,
        );
        if draft.entries.len() > given {
            score = self.record("fixes and observers", &draft)?;
        }
        let lowered = self.bench.lower(&draft)?;
        let float = self.bench.flows.borrow().last().and_then(|flow| flow.prepared().cloned()).map(Program::new);
        let Some(((coarse, fine), float)) = widths.zip(float) else { return Ok(Vec::new()) };
        let mut layers = layers::with_bits(float.graph(), &lowered, coarse);
        layers::observe_inputs(&mut layers, &float, &self.bench.calibration)?;
        if coarse <= SEARCHED_BITS {
            draft = self.with_scales(draft, &mut layers, &float, score)?;
        }
        let is_done = self
            .best
            .as_ref()
            .is_some_and(|(.., best)| self.goal.is_of_accuracy() && self.goal.is_reached(best.quality, 0.0));
        if !is_done && self.budget > score.bits {
            self.bench.job.progress.start("measuring each layer", Some(layers.len()));
            layers::weigh(&mut layers, &float, &self.bench, &probes)?;
            let all = |&bits: &u32| self.bench.lower(&self.upgraded(&draft, &Vec::from_iter(&layers), 1.0, bits));
            if let Some(fine) = fine.filter(|bits| all(bits).is_ok_and(|wide| refused(&wide) <= refused(&lowered))) {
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
    store: Keep,
) -> Result<Report> {
    let baseline = Baseline::new("float:fp32", float_baseline(job.graph));
    let has_logits = baseline.graph().outputs.iter().any(|output| is_logits(baseline.graph(), output.value));
    if goal.max_kl.is_some() && !has_logits {
        return Err(AnalysisError::Mismatch(
            "--max-kl needs an output that comes straight from a linear layer; use --min-sqnr".to_owned(),
        ));
    }
    let stride = (samples.count() / MOST_HELD_BACK).max(samples.count().min(4));
    let (held, kept): (Vec<usize>, Vec<usize>) =
        (0..samples.count()).partition(|index| stride > 1 && index % stride == stride - 1);
    let (held_count, held) = (held.len(), Subset(samples, if held.is_empty() { kept.clone() } else { held }));
    let judges_kl = has_logits && (goal.max_kl.is_some() || goal.min_sqnr_db.is_none());
    let bench =
        Bench { job, target, baseline, calibration: Subset(samples, kept), judges_kl, flows: Default::default() };
    job.progress.start("trying the recipe as it is", None);
    let own_bits = weight_bits(&bench.lower(&Draft::default())?.fake_quant(), 32).1;
    let is_unbounded = goal.is_of_accuracy() || target.float_type().is_some();
    let budget = goal.max_weight_bits.unwrap_or(if is_unbounded { f64::INFINITY } else { own_bits });
    let mut search = Search {
        held_back: bench.probes(&held, usize::MAX)?,
        bench,
        goal,
        budget,
        curve: Vec::new(),
        best: None,
        store,
    };
    let layers = search.run()?;
    let Search { best: Some((chosen, draft, score)), curve, .. } = search else {
        return Err(AnalysisError::Mismatch("no recipe could be tried".to_owned()));
    };
    store(&draft)?;

    let (recipe, kept, mut outcome) = (&draft.after(job.recipe)?, &search.bench.calibration, Outcome::default());
    let (inputs, calibration) =
        if has_inputs { (job.inputs, samples) } else { (&held as &dyn SampleSource, kept as &dyn SampleSource) };
    let last = Job { targets: &[target], recipe, inputs, calibration: Some(calibration), diagnose: false, ..*job };
    search.bench.flows.take();
    diff(&last, &mut outcome)?;
    // The goal decides what is good enough, and not the usual thresholds.
    outcome.ranked.retain(|(finding, _)| finding.kind == Kind::Unsupported);
    let is_met = goal.fits(score.bits) && goal.is_reached(score.quality, 0.0) && score.refused == 0;
    let is_damaged = !goal.is_of_accuracy() && score.quality.db < job.thresholds.limits(target.float_type()).sqnr_db;
    let outliers = if !is_met || is_damaged { layers::outliers(&layers) } else { Vec::new() };
    let tune = Tuning {
        target: target.to_string(),
        goal: goal.in_words(),
        is_met,
        held_back: held_count,
        curve,
        chosen,
        outliers,
    };
    Ok(Report { tune: Some(tune), mean_weight_bits: Some(Number(score.bits)), ..outcome.report(&last) })
}
