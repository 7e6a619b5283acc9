//! State that no attention reads, such as a convolution's or a recurrence's.
//!
//! Its layers differ too much between exports to be read. So each is known by the linear layer that its result goes
//! to, which has the same weights in every graph of the model.

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Class, Op, Tensor, ValueId};
use driftscope_reference::Program;

use super::classify::{Advice, Fault, Repair};
use super::driver::Call;
use super::ports::Ports;
use super::sites::{Site, nearest};
use crate::report::Kind;

/// So many of a weight's values tell it from the others.
const TELLING_VALUES: usize = 64;

pub struct Mixer {
    /// Inputs, or buffers of zeros that the graph never writes.
    pub states: Vec<ValueId>,
    /// The linear layer.
    pub reader: ValueId,
}

fn fingerprint(program: &Program, layer: ValueId) -> Option<Vec<f32>> {
    let weight = program.fixed_value(program.graph()[layer].inputs[1]).ok()?;
    Some(weight.part::<f32>(0..weight.len().min(TELLING_VALUES)).into_owned())
}

pub fn is_blank(tensor: &Tensor) -> bool {
    tensor.values::<f32>().iter().all(|&value| value == 0.0)
}

impl Mixer {
    pub fn all(program: &Program, ports: &Ports, sites: &[Site]) -> Vec<Self> {
        let (graph, mut mixers) = (program.graph(), Vec::<Self>::new());
        let consumers = graph.consumers();
        let carried = ports.caches.iter().filter(|cache| cache.axis.is_none());
        let is_unwritten = |node: &driftscope_graph::Node| {
            matches!(&node.op, Op::Constant(zeros, ConstantKind::Stored) if zeros.rank() >= 2 && is_blank(zeros))
                && node.origin.class == Class::Stored
        };
        let unwritten = graph.nodes().filter(|(_, node)| is_unwritten(node)).map(|(value, _)| value);
        let states = carried.filter_map(|cache| Some(graph.inputs[cache.input?].value)).chain(unwritten);
        for state in states.filter(|&state| graph[state].dtype.is_float()) {
            let is_onward = |step: &ValueId| {
                !matches!(graph[*step].op, Op::Size { .. }) && sites.iter().all(|site| site.output != *step)
            };
            let onward = |step: ValueId| consumers[step.index()].iter().copied().filter(is_onward).collect();
            let is_layer =
                |step: ValueId| matches!(graph[step].op, Op::Linear) && program.is_fixed(graph[step].inputs[1]);
            let Some(reader) = nearest(state, onward, is_layer) else { continue };
            match mixers.iter_mut().find(|own| own.reader == reader) {
                Some(mixer) => mixer.states.push(state),
                None => mixers.push(Self { states: vec![state], reader }),
            }
        }
        mixers.sort_by_key(|own| own.reader.index());
        mixers
    }

    /// Its result in a graph of the same model, if just one linear layer there has its reader's weights.
    pub fn result_in(&self, own: &Program, other: &Program) -> Option<ValueId> {
        let (graph, wanted) = (other.graph(), fingerprint(own, self.reader)?);
        let sizes = &own.graph()[own.graph()[self.reader].inputs[1]].dims;
        let mut alike = graph.nodes().filter(|&(value, node)| {
            matches!(node.op, Op::Linear)
                && other.is_fixed(node.inputs[1])
                && graph[node.inputs[1]].dims == *sizes
                && fingerprint(other, value).as_ref() == Some(&wanted)
        });
        let (_, reader) = alike.next()?;
        alike.next().is_none().then_some(reader.inputs[0])
    }
}

/// A call, with what it gave.
pub type Finished<'a> = (Call<'a>, Vec<Tensor>);

/// The fault of a mixer whose result is first wrong at `position`, although all before it is right.
pub fn fault(mixer: &Mixer, call: &Call, before: Option<&Finished>, position: usize) -> Fault {
    let named =
        |kind, what: &str, advice| Fault { repair: Repair::Everything, ..Fault::new(kind, 1, what.to_owned(), advice) };
    let (graph, ports) = (call.phase.graph(), &call.phase.ports);
    let cache_of =
        |state: ValueId| ports.caches.iter().find(|own| own.input.is_some_and(|at| graph.inputs[at].value == state));
    for &state in mixer.states.iter().filter(|_| position == call.positions.start) {
        let (cache, before) = (cache_of(state), before.filter(|(earlier, _)| std::ptr::eq(earlier.phase, call.phase)));
        let read = cache.and_then(|cache| Some(&call.inputs[cache.input?]));
        let is_empty = read.is_none_or(is_blank);
        if position == 0 && !is_empty {
            return named(
                Kind::KvStale,
                "its state is not reset: the first token finds what was there before.",
                Advice::Reset,
            );
        }
        if position > 0 && is_empty {
            return named(
                Kind::KvStale,
                "its state is not carried: it is still blank after the earlier tokens.",
                Advice::Carry,
            );
        }
        let Some(((cache, read), (earlier, outputs))) = cache.zip(read).zip(before) else { continue };
        if cache.input.is_some_and(|at| earlier.inputs[at].bytes() == read.bytes()) {
            return named(Kind::KvStale, "its state is not carried: it is as the call before found it.", Advice::Carry);
        }
        if outputs[cache.output].bytes() != read.bytes() && outputs.iter().any(|other| other.bytes() == read.bytes()) {
            return named(Kind::KvLayout, "it is fed the state of another layer.", Advice::Crossed);
        }
    }
    let what = "its result is wrong, and its state is carried as it was written. The graphs differ in this layer.";
    named(Kind::OpMismatch, what, Advice::Elsewhere)
}
