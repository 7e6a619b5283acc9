//! Within a budget of activation bits: 16 bits everywhere, and 8 again for the layers that lose least for their work.

use driftscope_graph::{Graph, Node, NodeSet, Op};
use driftscope_targets::{Change, Edit};

use super::trial::Draft;
use super::{SAME_BITS, Search, kind_of};
use crate::Result;
use crate::cost::{Size, products};
use crate::diagnose::suspect::grouped;
use crate::lab::{Experiment, Lab};

/// Each costs a run. With more layers, those of one kind of module are tried as one.
const MOST_TRIED: usize = 96;
const NARROW: Change = Change { activation_bits: Some(8), ..Change::NONE };

/// Rounding to so few steps is a gain error of over 5%.
const FEWEST_STEPS: f64 = 8.0;

/// The nodes with a factor that is only a few steps at 16 bits, where a quantizer's least scale may be coarser than at 8.
fn with_starved_constants(fake_quant: Graph) -> NodeSet {
    let starved = |node: &Node| {
        let Op::Quantize(encoding) = &node.op else { return None };
        let constant = &fake_quant[node.inputs[0]];
        let steps = constant.scalar()?.abs() / encoding.scale();
        (encoding.bits() == 16 && steps > 0.0 && steps < FEWEST_STEPS).then_some(constant.origin.id)
    };
    fake_quant.nodes().filter_map(|(_, node)| starved(node)).collect()
}

impl<'s> Search<'s> {
    /// `None` if the budget cannot be met in this way. `extra` is an edit that the trials have too.
    pub(super) fn narrowed(
        &self,
        draft: &Draft,
        extra: Option<&Edit>,
        budget: f64,
        lab: &Lab<'s>,
    ) -> Result<Option<Draft>> {
        let mut wide =
            draft.with("16-bit activations, but for the nodes below.", Edit::everywhere(Change::WIDE_ACTIVATIONS));
        let edits_of = |draft: &Draft| Vec::from_iter(draft.edits().into_iter().chain(extra.cloned()));
        let starved = with_starved_constants(self.subject.lowered_with(&edits_of(&wide))?.fake_quant());
        if !starved.is_empty() {
            let reason = "These have a constant below the least scale at 16 bits.";
            let mended = wide.with(reason, Edit::rule(self.job.graph, &starved, NARROW));
            let [before, after] = [&wide, &mended].map(|own| self.score(lab, &edits_of(own)));
            if before?.zip(after?).is_some_and(|(before, after)| after.loss < before.loss) {
                wide = mended;
            }
        }
        let edits = edits_of(&wide);
        let graph = self.subject.lowered_with(&edits)?.fake_quant();
        let layers = products(&graph);
        let groups = grouped(&layers, |layer| {
            let origin = &graph[layer.value].origin;
            if layers.len() > MOST_TRIED { kind_of(&origin.module) } else { origin.name.clone() }
        });
        let nodes = Vec::from_iter(
            groups.iter().map(|own| NodeSet::from_iter(own.iter().map(|layer| graph[layer.value].origin.id))),
        );
        let rule = |nodes: &NodeSet| Edit::rule(self.job.graph, nodes, NARROW);
        let whole = Experiment::whole().edited(&edits);
        let trials = nodes.iter().map(|own| whole.clone().edited([&rule(own)])).chain([whole.clone()]);
        let each = lab.measure_each_output(&trials.collect::<Vec<_>>());
        let mut losses =
            Vec::from_iter(each.iter().map(|own| own.as_ref().map_or(f64::INFINITY, |own| self.loss.of(own).1)));
        let least = losses.pop().unwrap_or(0.0);
        let work = |at: usize| groups[at].iter().map(|layer| layer.multiplications).sum::<f64>().max(1.0);
        let mut order = Vec::from_iter(0..groups.len());
        order.sort_by(|&a, &b| ((losses[a] - least) / work(a)).total_cmp(&((losses[b] - least) / work(b))));
        let (mut chosen, mut narrowed) = (NodeSet::default(), wide.clone());
        for at in order.into_iter().map(Some).chain([None]) {
            let size = Size::of(&self.subject.lowered_with(&narrowed.edits())?.fake_quant());
            if size.activation_bits <= budget + SAME_BITS {
                return Ok(Some(narrowed));
            }
            chosen.extend(at.iter().flat_map(|&at| nodes[at].iter()));
            narrowed = wide.with("These layers lose least at 8 bits, for their multiplications.", rule(&chosen));
        }
        Ok(None)
    }
}
