//! Examines a target: all its errors come from what our own lowering quantizes, rounds or computes in integers.

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::{DType, Encoding, Node, NodeSet, Op, Origin, ValueId};
use driftscope_measures::judgement::Judgement;
use driftscope_reference::{Program, Run, dequantize};
use driftscope_targets::{Change, Edit, Grouping, ObserverKind, Scheme, named_by_producer};

use super::encodings::{self, Loss};
use super::map::Map;
use super::suspect::{Action, Nodes, Remedy, Suspect, grouped, ids, role};
use super::{CLEAR_GAIN_DB, Examiner, GRAVE_LOSS_DB, quantized_file, symptoms};
use crate::Result;
use crate::align::Alignment;
use crate::baseline::Baseline;
use crate::job::Job;
use crate::lab::{Arithmetic, Experiment, Lab, Measured, OnTarget, Subject};
use crate::lockstep::Measurement;
use crate::report::{Cost, Kind};
use crate::transforms::{Proposal, proposal};

/// How many of the noisiest groups are tried in float, in turn.
const LIFTED_GROUPS: [usize; 3] = [1, 3, 6];

pub struct Lowering<'a> {
    pub job: &'a Job<'a>,
    pub subject: &'a OnTarget<'a>,
    pub measured: Measured<'a>,
    /// As the target runs it.
    pub program: &'a Program,
    /// That stage, and its measurement.
    pub decomposed: Option<(&'a Baseline, &'a Measurement)>,
}

impl Lowering<'_> {
    /// The tensor of this node that loses most, with everything else exact.
    fn greatest_loss(&self, lab: &Lab, origin: &Origin) -> Result<Option<Loss>> {
        let program = Program::new(OnTarget::graph(&self.subject.lowered, &Experiment::only(&ids([origin]))));
        let graph = program.graph();
        let lossy = graph.nodes().filter(|(_, node)| {
            matches!(node.op, Op::Quantize(_) | Op::RoundTo(_)) && graph[node.inputs[0]].origin.id == origin.id
        });
        let steps: Vec<[ValueId; 2]> = lossy.map(|(value, node)| [node.inputs[0], value]).collect();
        let (mut run, mut worst) = (Run::resumed(&program, &lab.probes().each[0].inputs), None::<Loss>);
        for &value in steps.iter().flatten() {
            run.watch(value);
        }
        for [before, after] in steps {
            let (exact, kept, encoding) = (run.take(before)?, run.take(after)?, graph[after].encoding.clone());
            let kept = encoding.as_ref().and_then(|encoding| dequantize(&kept, encoding).ok()).unwrap_or(kept);
            let mut loss = Loss::between(exact, &kept, encoding, program.is_fixed(before));
            if !loss.stored {
                // The label has passed to the rounded value, or to the reals of the codes.
                let readers = graph.nodes().skip(after.index()).filter(|(_, node)| node.inputs == [after]);
                let is_reals = |node: &&Node| matches!(node.op, Op::Dequantize(_));
                let mut holders = readers.map(|(_, node)| node).filter(is_reals).chain([&graph[after], &graph[before]]);
                loss.inner_step = holders.find_map(|node| node.step.clone());
            }
            if worst.as_ref().is_none_or(|worst| loss.matters_more_than(worst)) {
                worst = Some(loss);
            }
        }
        Ok(worst)
    }

    /// Remedies that lift the few kinds of node with the largest local errors. Layers are left alone.
    fn noisiest_in_float(map: &Map, inexact: &Nodes) -> Vec<Remedy> {
        let power = |origin: &Arc<Origin>| {
            let is_plain =
                |value: &ValueId| !map.graph[*value].op.has_weights() && !map.graph[*value].inputs.is_empty();
            Some(10f64.powf(-map.row(map.result(origin.id).filter(is_plain)?)?.local.sqnr_db() / 10.0))
        };
        let groups = grouped(inexact.iter().cloned(), |origin| role(origin)).into_iter();
        let mut groups: Vec<(f64, Nodes)> = groups.map(|nodes| (nodes.iter().filter_map(power).sum(), nodes)).collect();
        groups.retain(|(power, _)| *power > 0.0);
        groups.sort_by(|a, b| b.0.total_cmp(&a.0));
        let lift = |groups: &[(f64, Nodes)]| {
            let ops = grouped(groups.iter().map(|(_, nodes)| nodes[0].short_op()), |op| *op);
            let ops = ops.iter().map(|same| same[0]).collect::<Vec<_>>().join(", ");
            let nodes = ids(groups.iter().flat_map(|(_, nodes)| nodes));
            Remedy::rule(format!("Keep the noisiest nodes in float32: {ops}."), nodes, Change::FLOAT)
        };
        LIFTED_GROUPS.into_iter().filter_map(|count| groups.get(..count)).map(lift).collect()
    }
}

impl Examiner for Lowering<'_> {
    fn subject(&self) -> &dyn Subject {
        self.subject
    }

    fn symptoms(&self, map: &Map) -> Result<Vec<Suspect>> {
        let mut all = Vec::new();
        if self.subject.flow.keeps_own_encodings() {
            let file = Program::new(named_by_producer(self.job.graph));
            let alignment = Alignment::by_name(map.graph, file.graph(), &HashMap::new());
            all.extend(quantized_file::unusable_scales(map.graph, file.graph()));
            all.extend(quantized_file::saturation_on_x86(self.job, self.measured, &file, &alignment)?);
        }
        all.extend(symptoms::all(self, map)?);
        Ok(all)
    }

    /// The nodes whose tensors the target quantizes or rounds, by role.
    fn groups(&self, exact: &NodeSet) -> Vec<Nodes> {
        let (graph, mut seen) =
            (self.subject.lowered.variant(&|node| exact.contains(node), &|_| false), NodeSet::default());
        let lossy = graph.nodes().filter(|(_, node)| matches!(node.op, Op::Quantize(_) | Op::RoundTo(_)));
        let sources = lossy.map(|(_, node)| &graph[node.inputs[0]].origin);
        grouped(sources.filter(|origin| seen.insert(origin.id)).cloned(), |origin| role(origin))
    }

    fn explain(&self, lab: &Lab, map: &Map, nodes: Nodes, _: Judgement, _: &NodeSet) -> Result<Suspect> {
        let is_layer = |value: ValueId| map.roles.is_weight(value) || map.graph[value].op.has_weights();
        let Some(loss) = self.greatest_loss(lab, &nodes[0])? else { return Ok(encodings::arithmetic(map, nodes)) };
        let alone = Experiment::only(&ids(&nodes));
        let clipping_suffices = || {
            let both = lab.estimate_all(&[alone.clone().computing(Arithmetic::Clipped), alone]);
            matches!(both[..], [Some(clipped), Some(alone)] if clipped < alone + CLEAR_GAIN_DB)
        };
        let mut suspect = match &loss.encoding {
            None => {
                encodings::precision(map, nodes, &loss, self.subject.flow.target.float_type().unwrap_or(DType::F16))
            }
            Some(encoding) if loss.stored && map.result(nodes[0].id).is_some_and(is_layer) => {
                encodings::weight_precision(map, nodes, &loss, encoding)
            }
            Some(_) => encodings::explain(map, nodes, &loss, clipping_suffices),
        };
        // What ruins one step of a norm ruins the next as well, so the whole module is the cause.
        if matches!(suspect.kind, Kind::RangeCollapse | Kind::Saturation)
            && let Some(nodes) = map.like_modules(&suspect.nodes[0])
        {
            suspect.tensors.extend(nodes.iter());
            suspect.remedies.retain(|remedy| remedy.change() != Some(Change::FLOAT));
            suspect.remedies.push(Remedy::rule(
                "Keep this module, and those like it, in float32.",
                nodes,
                Change::FLOAT,
            ));
        }
        Ok(suspect)
    }

    /// If the weights are most of it, they are the cause all the same.
    fn explain_noise(&self, lab: &Lab, map: &Map, mut noise: Suspect, inexact: &Nodes, rest: Judgement) -> Suspect {
        let (graph, all) = (self.subject.lowered.fake_quant(), ids(inexact));
        noise.remedies = Self::noisiest_in_float(map, inexact);
        let layers = graph.nodes().filter(|(_, node)| node.op.has_weights());
        let stored = layers.filter_map(|(_, node)| match &graph[node.inputs[1]].op {
            Op::Dequantize(encoding) => Some(encoding),
            _ => None,
        });
        if let Some(coarsest) = stored.min_by_key(|encoding| (encoding.bits(), !encoding.is_per_tensor())) {
            let weights = map.rows().map(|row| row.pair.baseline).filter(|&value| map.roles.is_weight(value));
            let weights = &ids(weights.map(|value| &map.graph[value].origin)) & &all;
            let is_most = |alone: &Judgement| alone.margin < rest.margin + CLEAR_GAIN_DB / 2.0;
            let weights = Experiment::only(&weights);
            let may_be_most = lab.estimate(&weights).is_some_and(|margin| margin < rest.margin + GRAVE_LOSS_DB);
            if let Some(alone) = may_be_most.then(|| lab.measure(&weights)).flatten().filter(is_most) {
                noise.kind = Kind::WeightPrecision;
                noise.summary += &format!(
                    " They come from the {}-bit weights, which alone leave {}.",
                    coarsest.bits(),
                    alone.in_words()
                );
                noise.remedies.clear();
            }
            noise.remedies.extend(encodings::finer_weights(&map.layers_of(&all), coarsest));
        }
        let is_narrow = |encoding: &Arc<Encoding>| encoding.bits() <= 8;
        let mut activations = graph.nodes().zip(graph.fixed_values()).filter(|(_, is_fixed)| !is_fixed);
        if activations.any(|((_, node), _)| node.encoding.as_ref().is_some_and(is_narrow)) {
            noise.remedies.push(Remedy::new("Use 16-bit activations.", Action::Everywhere(Change::WIDE_ACTIVATIONS)));
            // What an observer clips is lost at any width, and at 16 bits the whole range costs little.
            if self.subject.flow.needs_calibration() {
                let unclipped = Change { observer: Some(ObserverKind::MinMax), ..Change::WIDE_ACTIVATIONS };
                let summary = "Use 16-bit activations, calibrated by their least and greatest value.";
                noise.remedies.push(Remedy::new(summary, Action::Everywhere(unclipped)));
            }
        }
        noise.remedy(Remedy::advice("Use a scheme with more bits, or train the model for this one."))
    }

    /// Damage that the decomposition has done already would hide all the rest, so that is judged against it.
    fn truth(&self) -> Option<&Program> {
        let is_damaged = |stage: &Measurement| Judgement::of(&stage.outputs, self.measured.limits).is_damaged();
        match self.decomposed.filter(|(_, stage)| is_damaged(stage)) {
            _ if self.measured.measurement.outputs.iter().any(|output| output.stats.baseline.nan > 0) => None,
            Some((_, stage)) if stage.outputs.iter().any(|output| output.stats.candidate.nan > 0) => None,
            Some((decomposed, _)) => Some(&decomposed.program),
            None => Some(&self.measured.baseline.program),
        }
    }

    /// A role with a third of the error is worth a finding, since a recipe can mend it.
    fn least_gain(&self) -> f64 {
        CLEAR_GAIN_DB / 2.0
    }

    fn has_integer_stage(&self) -> bool {
        self.subject.lowered.has_integer_stage()
    }

    fn cost(&self, edits: [&[Edit]; 2]) -> Option<Cost> {
        let [before, after] = edits.map(|edits| self.subject.lowered_with(edits).ok());
        Some(Cost::between([&*before?, &*after?]))
    }

    fn broad_remedies(&self) -> Vec<Remedy> {
        let all = [
            ("Calibrate every tensor by its least and greatest value.", Change::observer(ObserverKind::MinMax)),
            ("Give all weights a scale for each channel.", Change::grouping(Grouping::Channel)),
        ];
        let has_blocks = matches!(self.subject.flow.target.scheme, Some(Scheme::Integer { blocks: true, .. }));
        let apply = |(_, change): &(&str, Change)| {
            self.subject.flow.needs_calibration() && !(has_blocks && change.granularity.is_some())
        };
        all.into_iter()
            .filter(apply)
            .map(|(summary, change)| Remedy::new(summary, Action::Everywhere(change)))
            .collect()
    }

    fn transforms(&self, lab: &Lab, before: &Experiment) -> Option<Remedy> {
        let margin = |edits: &[Edit]| lab.estimate(&before.clone().edited(&edits[before.edits.len()..]));
        let Proposal { summary, edit } = proposal(self.job, self.subject, &before.edits, &margin).ok()??;
        Some(Remedy::new(summary, Action::Transform(edit)))
    }

    fn refused_nodes(&self, edits: &[Edit]) -> Option<usize> {
        self.subject.refused_nodes(edits)
    }
}
