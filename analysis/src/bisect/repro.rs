//! Cuts the smallest part that shows a failure out of both graphs.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Builder, DType, Encoding, Graph, Op, Origin, Size, Tensor, ValueId};
use driftscope_measures::judgement::{Judgement, compare_output};
use driftscope_reference::Run;

use crate::Result;
use crate::align::Layout;
use crate::lab::{Candidate, Experiment, Hybrid, Members, Probe};

pub struct Repro {
    pub baseline: Graph,
    pub candidate: ReproSide,
    /// Both sides take the same, in the baseline's terms.
    pub inputs: Vec<(String, Tensor)>,
    /// The threshold that the failure was judged by.
    pub min_sqnr_db: f64,
}

pub enum ReproSide {
    Graph(Graph),
    /// A dump's tensor for the output.
    Dumped(Tensor),
}

/// How a side gets one of its values from an input of the cut.
#[derive(Clone)]
struct Entry {
    input: usize,
    layout: Layout,
    shape: Vec<usize>,
    encoding: Option<Arc<Encoding>>,
}

/// The nodes that `end` needs, back to those that `stops` holds for, which are included.
fn needed(graph: &Graph, end: ValueId, stops: impl Fn(ValueId) -> bool) -> BTreeSet<ValueId> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![end]);
    while let Some(value) = pending.pop() {
        pending.extend(graph[value].inputs.iter().filter(|_| !stops(value) && !found.contains(&value)));
        found.insert(value);
    }
    found
}

fn rearranged(b: &mut Builder, x: ValueId, layout: &Layout, shape: &[usize]) -> ValueId {
    let reshape = |b: &mut Builder, x: ValueId, shape: Vec<usize>| {
        if b[x].shape().as_ref() == Some(&shape) {
            x
        } else {
            b.reshape(x, &shape.into_iter().map(Size::from).collect::<Vec<_>>())
        }
    };
    let moved = match layout {
        Layout::Same => x,
        Layout::Own(order) => b.permute(x, order.clone()),
        Layout::Other(order) => {
            let permuted = reshape(b, x, order.iter().map(|&axis| shape[axis]).collect());
            b.permute(
                permuted,
                (0..order.len()).filter_map(|axis| order.iter().position(|&from| from == axis)).collect(),
            )
        }
    };
    reshape(b, moved, shape.to_vec())
}

/// One side, up to the value of `end`, which is still to be made an output.
fn side(
    graph: &Graph,
    end: ValueId,
    entries: &HashMap<ValueId, Entry>,
    inputs: &[(String, Tensor)],
) -> (Builder, ValueId) {
    let (mut b, mut moved) = (Builder::default(), HashMap::new());
    let mut declare = |(name, tensor): &(String, Tensor)| {
        b.origin = Arc::new(Origin::input(name));
        let input = b.input(name, tensor.dtype(), Some(tensor.shape().iter().copied().map(Some).collect()), Vec::new());
        b.name(input, name.as_str())
    };
    let declared: Vec<ValueId> = inputs.iter().map(&mut declare).collect();
    for value in needed(graph, end, |value| entries.contains_key(&value)) {
        let node = &graph[value];
        b.origin = node.origin.clone();
        let copy = if let Some(Entry { input, layout, shape, encoding }) = entries.get(&value) {
            let reals = rearranged(&mut b, declared[*input], layout, shape);
            let held = encoding.as_ref().map_or(reals, |encoding| b.add(Op::Quantize(encoding.clone()), &[reals]));
            b.cast(held, node.dtype)
        } else {
            let op = if let Op::State(initial) = &node.op {
                Op::Constant(initial.clone(), ConstantKind::Stored)
            } else {
                node.op.clone()
            };
            let copy = b.add(op, &node.inputs.iter().map(|input| moved[input]).collect::<Vec<_>>());
            let own = b.node_mut(copy);
            (own.dims, own.encoding) = (node.dims.clone(), node.encoding.clone());
            own.name = node.name.clone().filter(|name| inputs.iter().all(|(input, _)| input != &**name));
            copy
        };
        moved.insert(value, copy);
    }
    (b, moved[&end])
}

/// The first tensor at which the chosen members' failure shows, and the members on the way to it.
fn extent(hybrid: &Hybrid, probe: &Probe, chosen: &Members, alone: Judgement, min_sqnr_db: f64) -> (usize, Members) {
    let (mut later, mut right) = (chosen.clone(), Run::new(&hybrid.baseline.program, &probe.inputs));
    for index in chosen.first().copied().unwrap_or(0)..hybrid.members.len() {
        if !hybrid.region(&Members::from([index])).1.is_disjoint(&later) {
            later.insert(index);
        }
    }
    let (watched, mut end) = (later.range(chosen.last().copied().unwrap_or(0)..).copied().collect::<Members>(), None);
    for &index in watched.iter() {
        right.watch(hybrid.members[index].pair.baseline);
    }
    // A failure may stop the run, and has shown by then.
    _ = hybrid.mix(&probe.inputs, chosen, &watched, &mut |index, got| {
        let value = hybrid.members[index].pair.baseline;
        let Some(expected) = end.is_none().then(|| right.take(value).ok()).flatten() else { return };
        let expected = crate::align::real(hybrid.baseline.graph(), value, expected);
        let is_mask = hybrid.baseline.roles.feeds_softmax(value)
            && expected.values::<f32>().iter().any(|&score| score <= driftscope_measures::metrics::MASK_LEVEL);
        end = (!is_mask && compare_output(&expected, got).sqnr_db() < min_sqnr_db).then_some(index);
    });
    let output =
        watched.iter().rev().find(|&&index| hybrid.members[index].pair.baseline == hybrid.outputs[alone.output]);
    let end = end.or(output.or(watched.last()).copied()).unwrap_or(0);
    (end, later.range(..=end).copied().collect())
}

pub fn cut(hybrid: &Hybrid, probe: &Probe, chosen: &Members, alone: Judgement, min_sqnr_db: f64) -> Result<Repro> {
    let (graph, (end, inside)) = (hybrid.baseline.graph(), extent(hybrid, probe, chosen, alone, min_sqnr_db));
    let (end, outside) = (&hybrid.members[end].pair, &hybrid.chosen(&Experiment::whole()) - &inside);
    let is_inside = |value: ValueId| inside.iter().any(|&index| hybrid.members[index].pair.baseline == value);
    let stops: HashMap<ValueId, usize> = outside
        .iter()
        .map(|&index| (hybrid.members[index].pair.baseline, index))
        .filter(|(value, _)| !is_inside(*value))
        .collect();
    let own_nodes = needed(graph, end.baseline, |value| stops.contains_key(&value));
    let (mut border, mut other_nodes): (Members, _) =
        (own_nodes.iter().filter_map(|value| stops.get(value).copied()).collect(), BTreeSet::new());
    let is_stop = |index: &usize| stops.contains_key(&hybrid.members[*index].pair.baseline);
    if let Candidate::Graph(program, _) = hybrid.candidate {
        other_nodes = needed(program.graph(), end.candidate, |value| hybrid.member_at(value).filter(is_stop).is_some());
        border.extend(other_nodes.iter().filter_map(|&value| hybrid.member_at(value).filter(is_stop)));
    }
    let mut reals = HashMap::new();
    let shape = hybrid
        .mix(&probe.inputs, &Members::new(), &border, &mut |index, tensor| _ = reals.insert(index, tensor.clone()))
        .and_then(|_| Ok(Run::new(&hybrid.baseline.program, &probe.inputs).evaluate(end.baseline)?.shape().to_vec()))?;

    let (mut inputs, mut own, mut other) = (Vec::<(String, Tensor)>::new(), HashMap::new(), HashMap::new());
    let mut entry = |value: ValueId, tensor: &Tensor| {
        let name = graph[value].label();
        let input = inputs.iter().position(|(known, _)| known == name).unwrap_or(inputs.len());
        inputs.resize(inputs.len().max(input + 1), (name.to_owned(), tensor.clone()));
        let entry = Entry {
            input,
            layout: Layout::Same,
            shape: tensor.shape().to_vec(),
            encoding: graph[value].encoding.clone(),
        };
        own.entry(value).or_insert(entry).clone()
    };
    for index in border {
        let pair = &hybrid.members[index].pair;
        match hybrid.candidate {
            Candidate::Dump(replay) => _ = entry(pair.baseline, &replay.tensors[&pair.baseline][1]),
            Candidate::Graph(program, _) => {
                let own = entry(pair.baseline, &reals[&index]);
                let shape = program.graph()[pair.candidate].shape().unwrap_or(own.shape.clone());
                other.insert(
                    pair.candidate,
                    Entry { layout: pair.layout.inverse(), shape, encoding: pair.encoding.clone(), ..own },
                );
            }
        }
    }
    for (input, tensor) in graph.inputs.iter().zip(&probe.inputs).filter(|(input, _)| own_nodes.contains(&input.value))
    {
        entry(input.value, tensor);
    }
    if let Candidate::Graph(program, alignment) = hybrid.candidate {
        let fed = program.graph().inputs.iter().zip(alignment.feed.apply(&probe.inputs)).enumerate();
        for (at, (input, tensor)) in fed.filter(|(_, (input, _))| other_nodes.contains(&input.value)) {
            let feed = alignment.feed.0.get(at);
            let source = feed.map_or(at, |feed| feed.source);
            let (layout, encoding) = feed
                .map_or((Layout::Same, None), |feed| (feed.layout.clone(), feed.encoding.clone().map(|(own, _)| own)));
            let own = entry(graph.inputs[source].value, &probe.inputs[source]);
            other.entry(input.value).or_insert(Entry { layout, shape: tensor.shape().to_vec(), encoding, ..own });
        }
    }

    let finish = |(mut b, value): (Builder, ValueId), encoding: &Option<Arc<Encoding>>, layout: &Layout| {
        let reals = encoding.as_ref().map_or(value, |encoding| b.add(Op::Dequantize(encoding.clone()), &[value]));
        let reals = if b[reals].dtype.is_float() { b.cast(reals, DType::F32) } else { reals };
        let result = rearranged(&mut b, reals, layout, &shape);
        b.output(graph[end.baseline].label(), result);
        b.finish()
    };
    let candidate = match hybrid.candidate {
        Candidate::Graph(program, _) => {
            ReproSide::Graph(finish(side(program.graph(), end.candidate, &other, &inputs), &end.encoding, &end.layout))
        }
        Candidate::Dump(replay) => ReproSide::Dumped(replay.tensors[&end.baseline][1].clone()),
    };
    let baseline = finish(side(graph, end.baseline, &own, &inputs), &graph[end.baseline].encoding, &Layout::Same);
    Ok(Repro { baseline, candidate, inputs, min_sqnr_db })
}
