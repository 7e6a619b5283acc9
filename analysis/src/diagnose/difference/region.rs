//! The nodes that one side computes for an aligned tensor, with their values, to try changes on.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use driftscope_graph::op::{Binary, ConstantKind, Unary};
use driftscope_graph::{DType, Encoding, Granularity, Graph, Op, Origin, Tensor, ValueId};
use driftscope_reference::{Program, compute};

/// Beyond so many nodes, a constant is taken as it comes out, and not followed to what it is computed from.
const MOST_FIXED: usize = 96;
/// A region holds all its values at once.
const MOST_ELEMENTS: usize = 1 << 27;

#[derive(Clone)]
pub struct Step {
    pub source: ValueId,
    pub op: Op,
    pub inputs: Vec<usize>,
    /// Floats are float32.
    pub value: Tensor,
    pub is_fixed: bool,
    /// The codes that the file holds this value in, or has read it from.
    pub encoding: Option<Arc<Encoding>>,
    /// Whether it stands for a rounding that is left out. It still clips to the encoding's range.
    pub is_rounding: bool,
}

pub fn passes_on(op: &Op) -> bool {
    matches!(op, Op::Identity | Op::Quantize(_) | Op::Dequantize(_) | Op::Cast(_) | Op::RoundTo(_))
}

impl Step {
    /// Whether it does nothing that a format would call an operator's work.
    pub fn passes_on(&self) -> bool {
        self.is_rounding || passes_on(&self.op)
    }

    pub fn is_operator(&self) -> bool {
        !self.passes_on() && !self.inputs.is_empty()
    }

    fn as_leaf(&mut self, value: Tensor) {
        (self.op, self.inputs, self.value) = (Op::Constant(value.clone(), ConstantKind::Stored), Vec::new(), value);
    }
}

#[derive(Clone)]
pub struct Region<'a> {
    pub graph: &'a Graph,
    /// In order. The last is the result, and every other leads to it.
    pub steps: Vec<Step>,
}

pub fn is_narrow(dtype: DType) -> bool {
    matches!(dtype, DType::F16 | DType::BF16)
}

fn widened(tensor: Tensor) -> Tensor {
    if is_narrow(tensor.dtype()) { tensor.cast(DType::F32) } else { tensor }
}

pub fn computes_on_codes(op: &Op) -> bool {
    matches!(op, Op::IntProduct(_) | Op::Rescale(_) | Op::Table(_) | Op::IntNorm(_))
}

/// The values that `end` is computed from, back to those that are `given`, and those among them that are computed.
fn walk(program: &Program, end: ValueId, is_given: &dyn Fn(ValueId) -> bool) -> [BTreeSet<ValueId>; 2] {
    let (mut all, mut computed, mut pending) = (BTreeSet::from([end]), BTreeSet::new(), VecDeque::from([end]));
    let mut fixed = 0;
    while let Some(value) = pending.pop_front() {
        let inputs = &program.graph()[value].inputs;
        fixed += usize::from(program.is_fixed(value) && !inputs.is_empty());
        let is_too_deep = program.is_fixed(value) && fixed > MOST_FIXED;
        if !inputs.is_empty() && (value == end || !is_given(value)) && !is_too_deep {
            computed.insert(value);
            pending.extend(inputs.iter().copied().filter(|&input| all.insert(input)));
        }
    }
    [all, computed]
}

impl<'a> Region<'a> {
    /// The values that a region needs from outside, if it ends where `is_given` holds.
    pub fn border(program: &Program, end: ValueId, is_given: &dyn Fn(ValueId) -> bool) -> Vec<ValueId> {
        let [all, computed] = walk(program, end, is_given);
        all.difference(&computed).copied().filter(|&value| !program.is_fixed(value) || is_given(value)).collect()
    }

    /// Activations are not rounded, unless the nodes compute on their codes.
    pub fn new(program: &'a Program, end: ValueId, given: &HashMap<ValueId, Tensor>) -> Option<Self> {
        let (graph, [all, computed]) = (program.graph(), walk(program, end, &|value| given.contains_key(&value)));
        let needs_codes = computed.iter().filter(|&&value| !program.is_fixed(value)).any(|&value| {
            let has_codes = graph[value].inputs.iter().any(|&input| graph[input].encoding.is_some());
            let is_carried = matches!(graph[value].op, Op::Dequantize(_) | Op::Identity | Op::Size { .. });
            computes_on_codes(&graph[value].op) || (has_codes && !is_carried)
        });
        let (order, mut region, mut elements) = (Vec::from_iter(all), Self { graph, steps: Vec::new() }, 0);
        for &source in &order {
            let (node, is_fixed) = (&graph[source], program.is_fixed(source));
            let (op, encoding) = (node.op.clone(), node.encoding.clone());
            let value = Tensor::scalar(0f32);
            let mut step = Step { source, op, inputs: Vec::new(), value, is_fixed, encoding, is_rounding: false };
            if !computed.contains(&source) {
                step.as_leaf(widened(given.get(&source).cloned().or_else(|| program.fixed_value(source).ok())?));
                region.steps.push(step);
                continue;
            }
            step.inputs = node.inputs.iter().filter_map(|input| order.binary_search(input).ok()).collect();
            let first = &region.steps[step.inputs[0]];
            let unrounded = match &node.op {
                Op::Quantize(encoding) if !is_fixed && !needs_codes => {
                    let (min, max) = encoding.range(0);
                    Some(if encoding.is_per_tensor() { Op::Unary(Unary::Clamp { min, max }) } else { Op::Identity })
                }
                Op::Dequantize(_) if first.value.dtype().is_float() => Some(Op::Identity),
                Op::RoundTo(_) if !is_fixed => Some(Op::Identity),
                Op::Cast(dtype) if is_narrow(*dtype) && !is_fixed => Some(Op::Cast(DType::F32)),
                _ => None,
            };
            match &node.op {
                Op::Dequantize(encoding) => step.encoding = Some(encoding.clone()),
                Op::Identity | Op::Cast(DType::F32) => step.encoding = step.encoding.or(first.encoding.clone()),
                _ => {}
            }
            (step.is_rounding, step.op) = (unrounded.is_some(), unrounded.unwrap_or(step.op));
            step.value = region.computed(&step.op, &step.inputs)?;
            elements += if is_fixed { 0 } else { step.value.len() };
            (elements <= MOST_ELEMENTS).then_some(())?;
            region.steps.push(step);
        }
        Some(region)
    }

    /// A tensor of which nothing else is known.
    pub fn opaque(graph: &'a Graph, source: ValueId, value: Tensor) -> Self {
        let (op, inputs) = (Op::Input, Vec::new());
        let step = Step { source, op, inputs, value, is_fixed: false, encoding: None, is_rounding: false };
        Self { graph, steps: vec![step] }
    }

    fn computed(&self, op: &Op, inputs: &[usize]) -> Option<Tensor> {
        apply(op, &Vec::from_iter(inputs.iter().map(|&input| self.steps[input].value.clone())))
    }

    pub fn last(&self) -> usize {
        self.steps.len() - 1
    }

    pub fn end(&self) -> &Step {
        &self.steps[self.last()]
    }

    pub fn origin(&self, at: usize) -> &'a Arc<Origin> {
        &self.graph[self.steps[at].source].origin
    }

    /// The step, its first operand, and so on.
    pub fn behind(&self, at: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(at), |&at| self.steps[at].inputs.first().copied())
    }

    /// The operator or leaf whose value a step has.
    pub fn maker(&self, at: usize) -> usize {
        self.behind(at).find(|&at| !self.steps[at].passes_on()).unwrap_or(at)
    }

    pub fn last_node(&self) -> &'a Arc<Origin> {
        self.origin(self.maker(self.last()))
    }

    /// Whether a step is only on the way to the result of the artifact's node.
    pub fn is_inside(&self, at: usize) -> bool {
        let (mut carriers, origin) = (vec![self.steps[at].source], self.origin(at).id);
        for (value, node) in self.graph.nodes().skip(carriers[0].index()).filter(|(_, node)| node.origin.id == origin) {
            if node.inputs.iter().any(|input| carriers.contains(input)) {
                if !passes_on(&node.op) {
                    return true;
                }
                carriers.push(value);
            }
        }
        false
    }

    pub fn only_reshapes(&self, at: usize) -> bool {
        let step = &self.steps[at];
        matches!(step.op, Op::Reshape | Op::Expand) && self.steps[step.inputs[0]].value.len() == step.value.len()
    }

    /// Whether a step's node has other steps.
    pub fn is_part(&self, at: usize) -> bool {
        let is_own = |&input: &usize| self.origin(self.maker(input)).id == self.origin(at).id;
        self.is_inside(at) || self.steps[at].inputs.iter().take(1).any(is_own)
    }

    /// Whether a step works out a number for its node, as the divisor of a variance.
    pub fn is_bookkeeping(&self, at: usize) -> bool {
        self.steps[at].value.len() == 1 && self.steps[at].is_operator() && self.is_inside(at)
    }

    /// Whether the result varies with nothing but the sizes of tensors.
    pub fn is_of_sizes(&self) -> bool {
        let mut is_so: Vec<bool> = Vec::new();
        for step in &self.steps {
            let follows = !step.inputs.is_empty() && step.inputs.iter().all(|&input| is_so[input]);
            is_so.push(step.is_fixed || follows || matches!(step.op, Op::Size { .. }));
        }
        is_so[self.last()] && !self.end().is_fixed
    }

    /// The operators, from the last.
    pub fn operators(&self) -> impl Iterator<Item = usize> {
        (0..self.steps.len()).rev().filter(|&at| self.steps[at].is_operator() && !self.is_of_quantizer(at))
    }

    /// Whether a step is part of quantizing by a range that is taken in each run.
    pub fn is_of_quantizer(&self, at: usize) -> bool {
        let op = self.origin(at).short_op().to_lowercase();
        ["quantize", "dequantize", "dynamicquantize", "choose_qparams"].iter().any(|name| op.starts_with(name))
    }

    /// The artifact's nodes that those stand for, in order.
    pub fn nodes(&self) -> Vec<&'a Arc<Origin>> {
        let mut origins: Vec<_> = self.operators().map(|at| self.origin(at)).collect();
        origins.sort_by_key(|origin| origin.id);
        origins.dedup_by_key(|origin| origin.id);
        origins
    }

    /// The constants that varying steps read.
    pub fn constants(&self) -> Vec<usize> {
        let read = self.steps.iter().filter(|step| !step.is_fixed).flat_map(|step| &step.inputs);
        Vec::from_iter(BTreeSet::from_iter(read.copied().filter(|&input| self.steps[input].is_fixed)))
    }

    /// For each step up to `end`, whether that is computed from it.
    pub fn ancestors(&self, end: usize) -> Vec<bool> {
        let mut needed = vec![false; end + 1];
        needed[end] = true;
        for at in (0..=end).rev() {
            if needed[at] {
                for &input in self.steps[at].inputs.iter() {
                    needed[input] = true;
                }
            }
        }
        needed
    }

    /// The part that one step needs.
    pub fn until(&self, end: usize) -> Self {
        let needed = self.ancestors(end);
        let kept: Vec<usize> = (0..=end).filter(|&at| needed[at]).collect();
        let moved = |&at: &usize| {
            let inputs = self.steps[at].inputs.iter().map(|input| kept.partition_point(|kept| kept < input)).collect();
            Step { inputs, ..self.steps[at].clone() }
        };
        Self { graph: self.graph, steps: kept.iter().map(moved).collect() }
    }

    /// The values that change if these steps have other ones.
    pub fn changes(&self, mut changed: HashMap<usize, Tensor>) -> Option<HashMap<usize, Tensor>> {
        for (at, step) in self.steps.iter().enumerate().skip(*changed.keys().min()?) {
            if !changed.contains_key(&at) && step.inputs.iter().any(|input| changed.contains_key(input)) {
                let operand = |input: &usize| changed.get(input).unwrap_or(&self.steps[*input].value).clone();
                changed.insert(at, apply(&step.op, &Vec::from_iter(step.inputs.iter().map(operand)))?);
            }
        }
        Some(changed)
    }

    /// With other values for these constants.
    pub fn holding(&self, constants: HashMap<usize, Tensor>) -> Option<Self> {
        let mut region = self.clone();
        for (&at, value) in constants.iter() {
            region.steps[at].as_leaf(value.clone());
        }
        for (at, value) in self.changes(constants)? {
            region.steps[at].value = value;
        }
        Some(region.until(region.last()))
    }

    /// With other operators at some steps. One that is `None` passes its first operand on.
    pub fn with_operators(&self, ops: &HashMap<usize, Option<Op>>) -> Option<Self> {
        let mut region = self.clone();
        for at in *ops.keys().min()?..self.steps.len() {
            let step = &mut region.steps[at];
            match ops.get(&at) {
                Some(Some(op)) => step.op = op.clone(),
                Some(None) => (step.op, step.inputs) = (Op::Identity, vec![step.inputs[0]]),
                None if step.is_fixed || step.inputs.is_empty() => continue,
                None => {}
            }
            region.steps[at].value = region.computed(&region.steps[at].op, &region.steps[at].inputs)?;
        }
        Some(region)
    }

    pub fn has(&self, test: impl Fn(&Op) -> bool) -> bool {
        self.steps.iter().any(|step| !step.is_fixed && test(&step.op))
    }

    /// With each batch norm in the weights and bias of the layer before it, as converters have it.
    pub fn folded(&self) -> Option<Self> {
        let (mut region, mut moved) = (Self { graph: self.graph, steps: Vec::new() }, Vec::new());
        for step in &self.steps {
            let step = Step { inputs: step.inputs.iter().map(|&input| moved[input]).collect(), ..step.clone() };
            let step = region.absorbed(&step).unwrap_or(step);
            moved.push(region.steps.len());
            region.steps.push(step);
        }
        (region.steps.len() > self.steps.len()).then(|| region.until(region.last()))
    }

    /// The layer that does a batch norm's work too. Its weights and bias are added as steps.
    fn absorbed(&mut self, norm: &Step) -> Option<Step> {
        let Op::BatchNorm { epsilon } = norm.op else { return None };
        let layer = self.steps[self.maker(norm.inputs[0])].clone();
        let is_fixed = |inputs: &[usize]| inputs.iter().skip(1).all(|&input| self.steps[input].is_fixed);
        (layer.op.has_weights() && is_fixed(&layer.inputs) && is_fixed(&norm.inputs)).then_some(())?;
        let value = |step: &Step, position: usize| Some(self.steps[*step.inputs.get(position)?].value.clone());
        let binary = |op: Binary, a: Tensor, b: Tensor| apply(&Op::Binary(op), &[a, b]);
        let variance = binary(Binary::Add, value(norm, 2)?, Tensor::scalar(epsilon as f32))?;
        let factors = binary(Binary::Mul, value(norm, 3)?, apply(&Op::Unary(Unary::Rsqrt), &[variance])?)?;
        let weight = value(&layer, 1)?;
        let mut shape = vec![1; weight.rank()];
        shape[usize::from(matches!(&layer.op, Op::Conv(conv) if conv.transposed && conv.groups == 1))] = factors.len();
        let weight = binary(Binary::Mul, weight, factors.reshaped(shape).ok()?)?;
        let centred = binary(Binary::Sub, value(&layer, 2).unwrap_or(Tensor::scalar(0f32)), value(norm, 1)?)?;
        let bias = binary(Binary::Add, binary(Binary::Mul, centred, factors)?, value(norm, 4)?)?;
        for (like, value) in [(layer.inputs[1], weight), (norm.inputs[4], bias)] {
            let mut step = Step { encoding: None, ..self.steps[like].clone() };
            step.as_leaf(value);
            self.steps.push(step);
        }
        Some(Step { inputs: vec![layer.inputs[0], self.last() - 1, self.last()], value: norm.value.clone(), ..layer })
    }
}

pub fn apply(op: &Op, operands: &[Tensor]) -> Option<Tensor> {
    op.operand_counts().contains(&operands.len()).then_some(())?;
    Some(widened(compute(op, operands).ok()?.0))
}

/// A file that holds no scales has, for a weight, one for each channel that just covers it.
pub fn like_weights(codes: &Tensor, reals: &Tensor) -> Option<Arc<Encoding>> {
    let (channels, (min, max)) = (*reals.shape().first()?, codes.dtype().integer_range()?);
    let largest = |tensor: &Tensor| -> Vec<f64> {
        let values = tensor.values::<f64>();
        values.chunks(values.len() / channels).map(|own| own.iter().fold(0.0, |most, x| x.abs().max(most))).collect()
    };
    (reals.rank() > 1 && !reals.is_empty() && codes.dtype().size() == 1).then_some(())?;
    let scales = largest(reals).into_iter().zip(largest(codes)).map(|(real, code)| real / code.max(1.0)).collect();
    let per_tensor = Encoding::per_tensor(codes.dtype(), (min as i32, max as i32), 1.0, 0);
    Some(Arc::new(Encoding { granularity: Granularity::Axis(0), scales, ..per_tensor }))
}
