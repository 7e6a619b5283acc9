//! The same run with one thing changed.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};

use driftscope_graph::{Graph, Op, Origin, Tensor, ValueId};
use driftscope_reference::{Program, Run, dequantize};
use driftscope_targets::{Backend, Flow, Lowered, Recipe};

use super::Case;
use super::encodings::Loss;
use super::suspect::Remedy;
use crate::Result;
use crate::diff::calibrated;
use crate::quality::{OutputRow, Quality};

pub struct Lab<'a> {
    pub case: &'a Case<'a>,
    /// Inputs, with the right outputs for them.
    probes: Vec<(Vec<Tensor>, Vec<Tensor>)>,
    /// The unchanged target on them.
    pub whole: Quality,
    /// Earlier results, by recipe lines and exact tensors.
    known: RefCell<HashMap<(String, BTreeSet<String>), Quality>>,
    /// The last flow that a remedy needed calibrated anew, and whether on the inputs. Later trials include that remedy.
    recalibrated: RefCell<Option<(Flow, bool)>>,
}

fn fatal_nodes(lowered: &Lowered) -> usize {
    lowered.refused.iter().filter(|refusal| refusal.is_fatal()).map(|refusal| refusal.nodes.len()).sum()
}

impl<'a> Lab<'a> {
    /// Judges against the outputs of `truth`.
    pub fn new(case: &'a Case, truth: &Program) -> Result<Self> {
        let probe = |sample: usize| {
            let inputs = case.job.inputs.load(sample)?;
            Ok((inputs.clone(), truth.run(&inputs)?))
        };
        let probes = case.measurement.probes().into_iter().map(probe).collect::<Result<Vec<_>>>()?;
        let is_measured = probes.len() == case.job.inputs.count() && std::ptr::eq(truth, &case.baseline.program);
        let lab = Self {
            case,
            probes,
            known: RefCell::default(),
            recalibrated: RefCell::default(),
            whole: Quality::of(&case.measurement.outputs, case.limits),
        };
        Ok(if is_measured { lab } else { Self { whole: lab.judged(case.program), ..lab } })
    }

    /// A run that cannot go on, as after an index that is out of range, is as bad as can be.
    fn judged(&self, program: &Program) -> Quality {
        let mut outputs: Vec<OutputRow> = self.case.measurement.outputs.iter().map(OutputRow::blank).collect();
        for (inputs, expected) in &self.probes {
            let Ok(results) = program.run(inputs) else { return Quality::RUINED };
            outputs
                .iter_mut()
                .zip(expected)
                .zip(results)
                .for_each(|((output, expected), got)| _ = output.add(expected, &got));
        }
        self.case.job.progress.advance();
        Quality::of(&outputs, self.case.limits)
    }

    fn quality(&self, graph: Graph) -> Quality {
        self.judged(&Program::new(graph))
    }

    /// With these nodes' tensors exact.
    pub fn without(&self, exact: &HashSet<String>) -> Quality {
        if exact.is_empty() {
            return self.whole;
        }
        let mut known = self.known.borrow_mut();
        *known
            .entry((String::new(), exact.iter().cloned().collect()))
            .or_insert_with(|| self.quality(self.case.lowered.variant(exact, &|_| true)))
    }

    /// With all tensors exact but these nodes'.
    fn isolated(&self, inexact: &HashSet<String>, in_integers: bool) -> Graph {
        let names = self.case.job.graph.nodes().map(|(_, node)| &node.origin.name);
        self.case.lowered.variant(&names.filter(|name| !inexact.contains(*name)).cloned().collect(), &|_| in_integers)
    }

    pub fn only(&self, inexact: &HashSet<String>) -> Quality {
        self.quality(self.isolated(inexact, false))
    }

    /// The same, in integer arithmetic where a node's operands are among them too.
    pub fn only_in_integers(&self, inexact: &HashSet<String>) -> Quality {
        self.quality(self.isolated(inexact, true))
    }

    pub fn only_clipped(&self, nodes: &HashSet<String>) -> Quality {
        self.quality(self.case.lowered.only_clipped(nodes))
    }

    /// With the `exact` tensors exact, and integer arithmetic in the `chosen` nodes alone.
    pub fn in_integers(&self, exact: &HashSet<String>, chosen: &HashSet<String>) -> Quality {
        self.quality(self.case.lowered.variant(exact, &|origin: &Origin| chosen.contains(&origin.name)))
    }

    /// With the remedies applied and the `exact` tensors exact. `None` if they cannot be tried, or the chip would refuse
    /// more nodes than it does, or with `must_lift` as many.
    pub fn remedied(&self, remedies: &[&Remedy], exact: &HashSet<String>, must_lift: bool) -> Result<Option<Quality>> {
        let Case { job, target, flow, lowered, .. } = *self.case;
        let (mut recipe, mut on_inputs) = (job.recipe.clone(), false);
        let lines = remedies.iter().map(|remedy| remedy.lines(job.graph).unwrap_or_else(|| remedy.summary()));
        let key = (lines.collect::<String>(), exact.iter().cloned().collect());
        match self.known.borrow().get(&key) {
            Some(&known) => return Ok(Some(known)),
            // TOSA has no product with 16-bit weights.
            None if target.backend == Backend::Tosa && key.0.contains("weight_bits = 16") => return Ok(None),
            None => {}
        }
        for remedy in remedies {
            match (remedy.lines(job.graph), remedy) {
                (Some(lines), _) => recipe = recipe.followed_by(&Recipe::parse(&format!("version = 1\n{lines}"))?),
                (_, Remedy::Recalibrate) if job.calibration.is_some() && flow.needs_calibration() => on_inputs = true,
                _ => return Ok(None),
            }
        }
        let changed = self.lower(&recipe, on_inputs)?;
        let is_accepted = fatal_nodes(&changed) + usize::from(must_lift) <= fatal_nodes(lowered);
        let quality = is_accepted.then(|| self.quality(changed.variant(exact, &|_| true)));
        self.known.borrow_mut().extend(quality.map(|quality| (key, quality)));
        Ok(quality)
    }

    /// Calibrates, on the inputs or as the job does, only if no calibration at hand serves the recipe.
    fn lower(&self, recipe: &Recipe, on_inputs: bool) -> Result<Lowered> {
        let (Case { job, target, flow, .. }, mut recalibrated) = (self.case, self.recalibrated.borrow_mut());
        let at_hand = [Some((*flow, false)), recalibrated.as_ref().map(|(flow, inputs)| (flow, *inputs))];
        for (flow, _) in at_hand.iter().flatten().filter(|(_, inputs)| *inputs == on_inputs) {
            if let Some(lowered) = flow.lower_again(job.graph, recipe) {
                return Ok(lowered?);
            }
        }
        *recalibrated = None;
        let samples = job.calibration.filter(|_| !on_inputs).unwrap_or(job.inputs);
        let (flow, _) = recalibrated.insert((calibrated(job.graph, *target, recipe, samples, &())?, on_inputs));
        Ok(flow.lower()?)
    }

    /// The tensor of this node that loses most, with everything else exact.
    pub fn greatest_loss(&self, origin: &Origin) -> Result<Option<Loss>> {
        let program = Program::new(self.isolated(&HashSet::from([origin.name.clone()]), false));
        let graph = program.graph();
        let lossy = graph.nodes().filter(|(_, node)| {
            matches!(node.op, Op::Quantize(_) | Op::RoundTo(_)) && graph[node.inputs[0]].origin.name == origin.name
        });
        let steps: Vec<[ValueId; 2]> = lossy.map(|(value, node)| [node.inputs[0], value]).collect();
        let (mut run, mut losses) = (Run::new(&program, &self.probes[0].0), Vec::new());
        steps.iter().flatten().for_each(|&value| run.watch(value));
        for [before, after] in steps {
            let (exact, kept, encoding) = (run.take(before)?, run.take(after)?, graph[after].encoding.clone());
            let kept = encoding.as_ref().and_then(|encoding| dequantize(&kept, encoding).ok()).unwrap_or(kept);
            losses.push(Loss::between(exact, &kept, encoding, program.is_fixed(before)));
        }
        // A lost epsilon or factor matters less than activations that are ruined as well.
        let is_ruined = |loss: &Loss| !loss.stored && (loss.typical_error > 0.25 || loss.stats.sqnr_db() < 10.0);
        let is_worse = |next: &Loss, worst: &Loss| {
            !is_ruined(worst) && (is_ruined(next) || next.typical_error > 2.0 * worst.typical_error)
        };
        Ok(losses.into_iter().reduce(|worst, next| if is_worse(&next, &worst) { next } else { worst }))
    }
}
