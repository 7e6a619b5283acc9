//! Makes the changes to a graph, as amendments to the artifact's own nodes that any exporter can repeat.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use driftscope_graph::op::{Binary, ConstantKind, Norm};
use driftscope_graph::{Class, Graph, NodeSet, Op, Origin, OriginId, Rewriter, Tensor, ValueId};
use driftscope_reference::Program;
use ndarray::{ArrayD, ArrayView1, ArrayView2, Axis, IxDyn, Zip};
use rayon::prelude::*;

use crate::Result;

/// What is done along one axis.
#[derive(Clone)]
pub enum Step {
    /// By a factor for each channel, or one for all.
    Multiply(Tensor),
    /// Each block of channels, as a row, by this matrix.
    Rotate(Tensor),
    /// All become ones.
    Reset,
}

/// One of the artifact's tensors, as one of its nodes reads it.
#[derive(Clone, Copy)]
pub struct Place {
    pub reader: ValueId,
    pub operand: ValueId,
    pub axis: usize,
    /// A new product follows the rules for the node beside it that is outside the stream.
    owner: ValueId,
}

impl Place {
    /// `None` if the operand is a step inside one of the artifact's nodes.
    pub fn of(graph: &Graph, (reader, at): (ValueId, usize), mut axis: usize) -> Option<Self> {
        let mut operand = graph[reader].inputs[at];
        while graph[operand].name.is_none() {
            match &graph[operand].op {
                Op::Permute(order) => axis = order[axis],
                Op::Identity | Op::Cast(_) => {}
                _ => return None,
            }
            operand = graph[operand].inputs[0];
        }
        (graph[operand].origin.name != graph[reader].origin.name).then_some(Self {
            reader,
            operand,
            axis,
            owner: operand,
        })
    }

    pub fn owned_by_reader(self) -> Self {
        Self { owner: self.reader, ..self }
    }
}

/// One transform's changes, before they are made.
#[derive(Default)]
pub struct Revision {
    steps: Vec<(Place, Pending)>,
    /// By the node that has one: what its epsilon is multiplied by.
    pub epsilons: BTreeMap<ValueId, f64>,
    /// The tensors that get other values.
    pub changed: BTreeSet<ValueId>,
}

enum Pending {
    Known(Step),
    MultiplyBy(ValueId),
}

impl Revision {
    pub fn add<'a>(&mut self, places: impl IntoIterator<Item = &'a Place>, step: &Step) {
        // A square reads its operand twice.
        let mut seen = BTreeSet::new();
        let distinct = places.into_iter().filter(|own| seen.insert((own.reader, own.operand, own.axis)));
        self.steps.extend(distinct.map(|place| (*place, Pending::Known(step.clone()))));
    }

    pub fn move_gain(&mut self, gain: &Place, weights: &[Place]) {
        self.add([gain], &Step::Reset);
        self.steps.extend(weights.iter().map(|place| (*place, Pending::MultiplyBy(gain.operand))));
    }
}

/// Some of the artifact's nodes read a new tensor in place of one of their operands.
pub struct Amendment {
    pub name: String,
    pub operand: String,
    pub readers: Vec<String>,
    /// For an operand that is not stored: the node whose rules the new product follows.
    pub owner: Option<String>,
    /// Each with its axis of the operand.
    pub steps: Vec<(usize, Step)>,
    /// The new stored tensor, or what the operand is multiplied by.
    pub tensor: Tensor,
}

#[derive(Default)]
pub struct Transformed {
    /// Its tensors have their old names, whatever their values.
    pub graph: Graph,
    /// In order. A later one may amend an earlier one's tensor.
    pub amendments: Vec<Amendment>,
    /// By the name of a norm, or of the sum in one that is spelled out.
    pub epsilons: BTreeMap<String, f64>,
    /// The names of the tensors that have other values.
    pub changed: BTreeSet<String>,
    /// By the setting's key: the nodes at which it took effect.
    pub made: BTreeMap<&'static str, NodeSet>,
}

fn stepped(mut values: ArrayD<f32>, axis: usize, step: &Step) -> ArrayD<f32> {
    match step {
        Step::Reset => values.fill(1.0),
        Step::Multiply(factor) if factor.rank() == 0 => values *= factor.values::<f32>()[0],
        Step::Multiply(factors) => {
            let factors = factors.values::<f32>();
            let factors = ArrayView1::from(&*factors);
            Zip::from(values.lanes_mut(Axis(axis))).for_each(|mut lane| lane *= &factors);
        }
        Step::Rotate(matrix) => {
            let (size, last, matrix) = (matrix.shape()[0], values.ndim() - 1, matrix.values::<f32>());
            let matrix = ArrayView2::from_shape((size, size), &matrix).expect("the matrix is square");
            values.swap_axes(axis, last);
            let rows = values.to_shape((values.len() / size, size)).expect("the block divides the axis");
            let rotated = rows.dot(&matrix);
            values = rotated.to_shape(values.raw_dim()).expect("the count is the same").into_owned();
            values.swap_axes(axis, last);
        }
    }
    values
}

fn amended(tensor: &Tensor, steps: &[(usize, Step)]) -> Tensor {
    let values = ArrayD::from_shape_vec(tensor.shape(), tensor.values::<f32>().into_owned());
    let values =
        steps.iter().fold(values.expect("the shape is its own"), |all, (axis, step)| stepped(all, *axis, step));
    Tensor::new(tensor.shape(), values.as_standard_layout().into_owned().into_raw_vec_and_offset().0)
}

/// Ones that broadcast against a tensor of `rank`, with all the channels that the steps have.
fn ones(rank: usize, steps: &[(usize, Step)]) -> Tensor {
    let mut shape = Vec::new();
    for (axis, step) in steps {
        if let Step::Multiply(factors) = step
            && factors.rank() == 1
        {
            shape.resize(rank, 1);
            shape[*axis] = factors.len();
        }
    }
    Tensor::new(&shape[..], ArrayD::<f32>::ones(IxDyn(&shape)).into_raw_vec_and_offset().0)
}

/// An amendment, with its place in the graph.
struct Placed {
    place: Place,
    readers: Vec<OriginId>,
    amendment: Amendment,
}

impl Placed {
    fn add_to(&self, rw: &mut Rewriter, graph: &Graph) -> ValueId {
        let (Amendment { name, tensor, owner, .. }, operand) = (&self.amendment, &graph[self.place.operand]);
        let add = |rw: &mut Rewriter, origin: Arc<Origin>, name: &str, op: Op, inputs: &[ValueId]| {
            let reader = std::mem::replace(&mut rw.origin, origin);
            let value = rw.add(op, inputs);
            let named = rw.name(value, name);
            rw.origin = reader;
            named
        };
        if owner.is_none() {
            let kind = if let Op::Constant(_, kind) = operand.op { kind } else { ConstantKind::Stored };
            return add(rw, operand.origin.clone(), name, Op::Constant(tensor.clone(), kind), &[]);
        }
        let (beside, class) = (&graph[self.place.owner].origin, graph[self.place.reader].origin.class);
        let origin = |class: Class, name: &str, op: &str| {
            Arc::new(Origin { id: beside.id, module: beside.module.clone(), ..Origin::new(class, name, op) })
        };
        let (stored, constant) = (format!("{name}_factors"), Op::Constant(tensor.clone(), ConstantKind::Stored));
        let factors = add(rw, origin(Class::Stored, &stored, "buffer"), &stored, constant, &[]);
        let (op, x) = (if class == Class::Onnx { "Mul" } else { "aten.mul.Tensor" }, rw.moved(self.place.operand));
        let product = add(rw, origin(class, name, op), name, Op::Binary(Binary::Mul), &[x, factors]);
        rw.node_mut(product).dims.clone_from(&operand.dims);
        product
    }
}

/// What tells one step from another.
fn mark((axis, step): &(usize, Step)) -> (usize, Option<u128>) {
    match step {
        Step::Multiply(tensor) | Step::Rotate(tensor) => (*axis, Some(tensor.identity())),
        Step::Reset => (*axis, None),
    }
}

/// Nodes that need the same new product share it. Each has stored tensors of its own, as each has their scales.
fn placed(program: &Program, pending: Vec<(Place, Pending)>, key: &str) -> Result<Vec<Placed>> {
    let (graph, mut by_edge) = (program.graph(), BTreeMap::<_, (Place, Vec<_>)>::new());
    for (place, step) in pending {
        let step = match step {
            Pending::Known(step) => step,
            Pending::MultiplyBy(gain) => Step::Multiply(program.fixed_value(gain)?),
        };
        let edge = (graph[place.reader].origin.id, place.operand);
        by_edge.entry(edge).or_insert((place, Vec::new())).1.push((place.axis, step));
    }
    let (mut all, mut shared) = (Vec::<Placed>::new(), HashMap::new());
    for (place, steps) in by_edge.into_values() {
        let (operand, reader) = (&graph[place.operand], &graph[place.reader].origin);
        let is_stored = program.is_fixed(place.operand);
        let likeness = (place.operand, is_stored.then_some(reader.id), Vec::from_iter(steps.iter().map(mark)));
        let at = *shared.entry(likeness).or_insert(all.len());
        if at == all.len() {
            let tensor = match is_stored {
                true => program.fixed_value(place.operand)?,
                false => ones(operand.rank().unwrap_or(0), &steps),
            };
            let is_input = !graph[place.owner].origin.class.is_operator();
            let place = if is_input { place.owned_by_reader() } else { place };
            let amendment = Amendment {
                name: format!("{}_{key}_{at}", operand.label()),
                operand: operand.label().to_owned(),
                readers: Vec::new(),
                owner: (!is_stored).then(|| graph[place.owner].origin.name.clone()),
                steps,
                tensor,
            };
            all.push(Placed { place, readers: Vec::new(), amendment });
        }
        all[at].readers.push(reader.id);
        all[at].amendment.readers.push(reader.name.clone());
    }
    all.par_iter_mut().for_each(|Placed { amendment: own, .. }| own.tensor = amended(&own.tensor, &own.steps));
    Ok(all)
}

impl Transformed {
    pub(super) fn revise(&mut self, revision: Revision, key: &str) -> Result<()> {
        let program = Program::new(std::mem::take(&mut self.graph));
        let (graph, all) = (program.graph(), placed(&program, revision.steps, key)?);
        let edges = all
            .iter()
            .enumerate()
            .flat_map(|(at, own)| own.readers.iter().map(move |&id| ((id, own.place.operand), at)));
        let (edges, mut added): (HashMap<_, _>, _) = (edges.collect(), vec![None; all.len()]);
        self.graph = graph.rewrite(|rw, value| {
            let (node, mut operands) = (&graph[value], rw.moved_inputs(value));
            for (operand, &input) in operands.iter_mut().zip(&node.inputs) {
                if let Some(&at) = edges.get(&(node.origin.id, input)) {
                    *operand = *added[at].get_or_insert_with(|| all[at].add_to(rw, graph));
                }
            }
            let result = match (revision.epsilons.get(&value), &node.op) {
                (None, _) => rw.copy_with(value, &operands),
                (Some(factor), &Op::Norm(norm)) => {
                    self.epsilons.insert(node.origin.name.clone(), norm.epsilon * factor);
                    rw.add(Op::Norm(Norm { epsilon: norm.epsilon * factor, ..norm }), &operands)
                }
                (Some(factor), _) => {
                    let stated = |at: usize| graph[graph.skip_identities(node.inputs[at])].scalar();
                    let at = usize::from(stated(1).is_some());
                    let epsilon = stated(at).unwrap_or(0.0) * factor;
                    self.epsilons.insert(node.origin.name.clone(), epsilon);
                    rw.with_scalar(Binary::Add, operands[1 - at], epsilon)
                }
            };
            rw.stand_for(value, result)
        });
        self.changed
            .extend(revision.changed.iter().filter_map(|&value| Some(graph[value].name.as_deref()?.to_owned())));
        self.amendments.extend(all.into_iter().map(|own| own.amendment));
        Ok(())
    }

    /// The graph with new names for the tensors that have other values, so that none is held to the baseline's. They
    /// need names still: a float target rounds only those.
    pub fn renamed(&self) -> Graph {
        self.graph.rewrite(|rw, value| {
            let copy = rw.copy(value);
            if let Some(name) = self.graph[value].name.as_deref().filter(|name| self.changed.contains(*name)) {
                rw.node_mut(copy).name = Some(format!("{name}_transformed").into());
            }
            copy
        })
    }
}
