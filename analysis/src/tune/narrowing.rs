//! Within a budget of activation bits: 16 bits everywhere, and 8 again for the layers that lose least for their work.

use driftscope_graph::NodeSet;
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

impl<'s> Search<'s> {
    /// `None` if the budget cannot be met in this way. `extra` is an edit that the trials have too.
    pub(super) fn narrowed(
        &self,
        draft: &Draft,
        extra: Option<&Edit>,
        budget: f64,
        lab: &Lab<'s>,
    ) -> Result<Option<Draft>> {
        let wide =
            draft.with("16-bit activations, but for the layers below.", Edit::everywhere(Change::WIDE_ACTIVATIONS));
        let edits: Vec<Edit> = wide.edits().into_iter().chain(extra.cloned()).collect();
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
