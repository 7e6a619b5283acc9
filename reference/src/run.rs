//! One pass over a graph, driven by its caller.

use std::borrow::Cow;
use std::sync::Arc;

use driftscope_graph::{Graph, Op, Tensor, ValueId};

use crate::error::{KernelError, RunError};
use crate::kernels::compute_with;
use crate::program::{Program, is_as_declared};
use crate::store::{Key, key_of_inputs};

/// Computes values on demand, and frees each at its last use. A clone is a snapshot that can be resumed.
#[derive(Clone)]
pub struct Run<'p> {
    program: &'p Program,
    slots: Vec<Slot>,
    /// Set if the run shares its activations with others on the same inputs.
    inputs: Option<Key>,
}

#[derive(Clone, Default)]
struct Slot {
    tensor: Option<Tensor>,
    /// Readers still to come: nodes, results and watches.
    uses: u32,
    /// Whether the node has given up its claim on its operands.
    settled: bool,
    /// Whether it follows from a replaced value, or from an overflow, which each program must see for itself.
    /// Such a value is not shared.
    altered: bool,
    /// Set where a branch that may not be taken has failed. Zeros stand in, for whoever watches the value.
    failure: Option<Arc<RunError>>,
}

impl<'p> Run<'p> {
    /// Starts from the initial state, with `inputs` in the graph's order. Any more are the values of its buffers.
    pub fn new(program: &'p Program, inputs: &[Tensor]) -> Self {
        let slots = program.uses.iter().map(|&uses| Slot { uses, ..Slot::default() }).collect();
        let mut run = Self { program, slots, inputs: None };
        for (input, tensor) in program.graph().inputs.iter().zip(inputs) {
            run.slots[input.value.index()].tensor = Some(tensor.clone());
        }
        for (state, tensor) in program.graph().states.iter().zip(inputs.iter().skip(program.graph().inputs.len())) {
            run.replace(state.read, tensor.clone());
        }
        run
    }

    /// A run that starts where an earlier one on these very tensors, of any program, last computed the same.
    pub fn resumed(program: &'p Program, inputs: &[Tensor]) -> Self {
        Self { inputs: Some(key_of_inputs(inputs)), ..Self::new(program, inputs) }
    }

    /// A run in which `value` alone is watched.
    pub(crate) fn only(program: &'p Program, value: ValueId) -> Self {
        let mut run = Self { program, slots: vec![Slot::default(); value.index() + 1], inputs: None };
        let mut pending = vec![value];
        while let Some(next) = pending.pop() {
            run.watch(next);
            if run.slots[next.index()].uses == 1 {
                pending.extend(program.operands(next));
            }
        }
        run
    }

    pub fn graph(&self) -> &'p Graph {
        self.program.graph()
    }

    /// Keeps a value until it is taken. Watch before running past it.
    pub fn watch(&mut self, value: ValueId) {
        self.slots[value.index()].uses += 1;
    }

    /// Computes a value and whatever it needs.
    pub fn evaluate(&mut self, value: ValueId) -> Result<Tensor, RunError> {
        let graph = self.program.graph();
        let mut pending = vec![value];
        while let Some(&next) = pending.last() {
            let operands = self.needed_operands(next);
            if let Some(tensor) = &self.slots[next.index()].tensor {
                if next == value {
                    return Ok(tensor.clone());
                }
                pending.pop();
            } else if self.slots[next.index()].settled {
                break;
            } else if let Some(tensor) =
                self.program.known(next, self.inputs).filter(|_| !self.slots[next.index()].altered)
            {
                self.settle(next, tensor);
            } else if let Some(&missing) = operands.iter().find(|input| self.slots[input.index()].tensor.is_none()) {
                pending.push(missing);
            } else if let Some(last) = self.step_with_followers(next, value) {
                while pending.pop_if(|step| *step != last).is_some() {}
            } else {
                self.step(next, &operands)?;
            }
        }
        Err(RunError::new(&graph[value], &[], KernelError::Operands("it was freed before it was asked for".to_owned())))
    }

    /// A choice needs its condition, and then the branch that this takes, in the place of both.
    fn needed_operands(&self, value: ValueId) -> Cow<'p, [ValueId]> {
        let (Op::Choose, &[condition, first, second]) = (&self.graph()[value].op, self.program.operands(value)) else {
            return self.program.operands(value).into();
        };
        let is_true = |flag: &Tensor| flag.values::<i64>().first() != Some(&0);
        let taken = self.slots[condition.index()]
            .tensor
            .as_ref()
            .map_or(condition, |flag| if is_true(flag) { first } else { second });
        vec![condition, taken, taken].into()
    }

    /// Computes a convolution together with the steps towards `wanted` that follow it, if nobody looks between them,
    /// and gives the last. Where that fails, they are left to be computed one by one, so that the error names its node.
    fn step_with_followers(&mut self, layer: ValueId, wanted: ValueId) -> Option<ValueId> {
        let (program, graph) = (self.program, self.graph());
        if !matches!(graph[layer].op, Op::Conv(_)) {
            return None;
        }
        let (mut chain, mut followers) = (vec![layer], Vec::new());
        while let Some(&last) = chain.last().filter(|&&last| last != wanted && self.is_unseen(last))
            && let Some(&reader) = program.followers.get(&last)
            && let Some(others) = self.at_hand(program.operands(reader).iter().filter(|&&own| own != last))
        {
            chain.push(reader);
            followers.push((&graph[reader].op, others));
        }
        let operands = self.at_hand(program.operands(layer).iter()).filter(|_| !followers.is_empty())?;
        let result = compute_with(&graph[layer].op, program.skipped(layer), &operands, &followers).ok()?;
        if !chain.iter().all(|&value| is_as_declared(&graph[value], &result)) {
            return None;
        }
        let mut sources = chain.iter().flat_map(|&value| program.operands(value));
        let (is_altered, last) = (sources.any(|source| self.slots[source.index()].altered), chain[chain.len() - 1]);
        self.slots[last.index()].altered |= is_altered;
        if !self.slots[last.index()].altered {
            program.keep(last, self.inputs, &result);
        }
        // That ends the claims of the whole chain.
        self.settle(last, result);
        Some(last)
    }

    fn is_unseen(&self, value: ValueId) -> bool {
        let has_one_reader =
            |reader: &ValueId| !self.slots[reader.index()].settled && self.slots[value.index()].uses == 1;
        self.program.followers.get(&value).is_some_and(has_one_reader)
            && !(self.inputs.is_some() && self.program.is_checkpoint(value))
    }

    /// The tensors of these values, if none has to be computed or has failed.
    fn at_hand<'v>(&self, values: impl Iterator<Item = &'v ValueId>) -> Option<Vec<Tensor>> {
        let tensor = |&value: &ValueId| match &self.slots[value.index()] {
            Slot { failure: Some(_), .. } => None,
            Slot { tensor: Some(tensor), .. } => Some(tensor.clone()),
            _ => self.graph()[self.graph().skip_identities(value)]
                .constant()
                .filter(|_| !self.slots[value.index()].altered)
                .cloned(),
        };
        values.map(tensor).collect()
    }

    /// Computes a value whose operands are there.
    fn step(&mut self, value: ValueId, operands: &[ValueId]) -> Result<(), RunError> {
        let slots = || operands.iter().map(|input| &self.slots[input.index()]);
        let (is_altered, earlier) = (slots().any(|slot| slot.altered), slots().find_map(|slot| slot.failure.clone()));
        let tensors = Vec::from_iter(slots().filter_map(|slot| slot.tensor.clone()));
        let outcome = earlier.map_or_else(|| self.program.compute_checked(value, &tensors).map_err(Arc::new), Err);
        let (slot, node) = (&mut self.slots[value.index()], &self.program.graph()[value]);
        let tensor = match outcome {
            Ok((tensor, overflow)) => {
                slot.altered |= is_altered || overflow.is_some();
                tensor
            }
            Err(failure) if self.program.in_branch[value.index()] => {
                let (zero, shape) =
                    (Tensor::scalar(0u8).cast(node.dtype), node.dims.iter().flatten().map(|size| size.unwrap_or(0)));
                (slot.altered, slot.failure) = (true, Some(failure));
                zero.expanded(&Vec::from_iter(shape)).unwrap_or(zero)
            }
            Err(failure) => return Err(RunError::clone(&failure)),
        };
        if !slot.altered {
            self.program.keep(value, self.inputs, &tensor);
        }
        self.settle(value, tensor);
        Ok(())
    }

    /// Computes a watched value, and ends the watch.
    pub fn take(&mut self, value: ValueId) -> Result<Tensor, RunError> {
        let tensor = self.evaluate(value)?;
        self.release(vec![value]);
        Ok(tensor)
    }

    /// Makes the nodes still to run read `tensor` for `value`. What only `value` needed is never computed.
    pub fn replace(&mut self, value: ValueId, tensor: Tensor) {
        self.inputs = None;
        if self.slots[value.index()].uses > 0 {
            let mut changed = self.program.fixed_readers[value.index()].clone();
            while let Some(reader) = changed.pop() {
                if !std::mem::replace(&mut self.slots[reader.index()].altered, true) {
                    changed.extend(&self.program.fixed_readers[reader.index()]);
                }
            }
            self.settle(value, tensor);
        }
    }

    pub fn outputs(&mut self) -> Result<Vec<Tensor>, RunError> {
        self.program.graph().outputs.iter().map(|output| self.evaluate(output.value)).collect()
    }

    /// The run of the next step, which reads the buffers as this one leaves them.
    pub fn next_step(mut self, inputs: &[Tensor]) -> Result<Self, RunError> {
        let mut next = Self::new(self.program, inputs);
        for state in &self.program.graph().states {
            next.replace(state.read, self.evaluate(state.write)?);
        }
        Ok(next)
    }

    fn settle(&mut self, value: ValueId, tensor: Tensor) {
        let slot = &mut self.slots[value.index()];
        slot.tensor = Some(tensor);
        if !std::mem::replace(&mut slot.settled, true) {
            self.release(self.program.operands(value).to_vec());
        }
    }

    fn release(&mut self, mut values: Vec<ValueId>) {
        while let Some(value) = values.pop() {
            let slot = &mut self.slots[value.index()];
            slot.uses = slot.uses.saturating_sub(1);
            if slot.uses == 0 {
                slot.tensor = None;
                if !std::mem::replace(&mut slot.settled, true) {
                    values.extend(self.program.operands(value));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use driftscope_graph::op::{Binary, ConstantKind, Unary};
    use driftscope_graph::{Builder, DType, Op};

    use super::*;

    /// `total += x * x`, giving `-total`.
    fn accumulator() -> (Program, [ValueId; 2]) {
        let mut b = Builder::default();
        let x = b.input("x", DType::F32, None, Vec::new());
        let total = b.add(Op::Constant(Tensor::scalar(1f32), ConstantKind::Stored), &[]);
        let square = b.binary(Binary::Mul, x, x);
        let sum = b.binary(Binary::Add, total, square);
        let negated = b.unary(Unary::Neg, sum);
        b.state(total, sum);
        b.output("y", negated);
        (Program::new(b.finish()), [x, square])
    }

    fn output(run: &mut Run) -> f32 {
        run.outputs().unwrap()[0].bits::<f32>()[0]
    }

    #[test]
    fn a_snapshot_resumes_with_a_replaced_value() {
        let (program, [_, square]) = accumulator();
        let mut run = Run::new(&program, &[Tensor::scalar(3f32)]);
        assert_eq!(run.evaluate(square).unwrap().bits::<f32>(), [9.0]);
        let mut other = run.clone();
        other.replace(square, Tensor::scalar(100f32));
        assert_eq!((output(&mut run), output(&mut other)), (-10.0, -101.0));
    }

    #[test]
    fn a_resumed_run_finds_what_another_program_computed_from_the_same_inputs() {
        let ((first, [_, square]), (second, _)) = (accumulator(), accumulator());
        let inputs = [Tensor::scalar(3f32)];
        let squared = |mut run: Run| run.evaluate(square).unwrap();
        let kept = squared(Run::resumed(&first, &inputs));
        assert_eq!(squared(Run::resumed(&second, &inputs)).identity(), kept.identity());
        assert_eq!(squared(Run::resumed(&second, &[Tensor::scalar(4f32)])).bits::<f32>(), [16.0]);
    }

    #[test]
    fn steps_that_are_done_with_their_convolution_give_the_same_bits() {
        use driftscope_graph::op::{Conv, Slide};

        let waves = |shape: &[usize]| {
            Tensor::new(shape, (0..shape.iter().product()).map(|at: usize| (at as f32 * 0.7).sin() + 1.1).collect())
        };
        for (kernel, stride, groups) in [(1, 1, 1), (3, 1, 1), (3, 2, 1), (3, 1, 32), (5, 2, 32)] {
            let (mut b, pad, size) = (Builder::default(), kernel as i64 / 2, 14usize.div_ceil(stride));
            let x = b.input("x", DType::F32, Some([2, 32, 14, 14].map(Some).to_vec()), Vec::new());
            let skip = b.input("skip", DType::F32, Some([2, 32, size, size].map(Some).to_vec()), Vec::new());
            let (weight, each) = (b.literal(waves(&[32, 32 / groups, kernel, kernel])), b.literal(waves(&[32])));
            let slides = vec![Slide { stride, dilation: 1, before: pad, after: pad }; 2];
            let conv = b.add(Op::Conv(Conv { slides, groups, transposed: false }), &[x, weight, each]);
            let normed = b.add(Op::BatchNorm { epsilon: 1e-5 }, &[conv, each, each, each, each]);
            let sum = b.binary(Binary::Add, skip, normed);
            let result = b.unary(Unary::Silu, sum);
            b.output("y", result);
            let (program, inputs) = (Program::new(b.finish()), [waves(&[2, 32, 14, 14]), waves(&[2, 32, size, size])]);
            assert_eq!(program.followers.len(), 3);
            let mut watched = Run::new(&program, &inputs);
            for (value, _) in program.graph().nodes() {
                watched.watch(value);
            }
            assert!(program.run(&inputs).unwrap()[0].bytes() == watched.outputs().unwrap()[0].bytes());
        }
    }

    #[test]
    fn state_carries_into_the_next_step() {
        let (program, _) = accumulator();
        let mut second = Run::new(&program, &[Tensor::scalar(3f32)]).next_step(&[Tensor::scalar(2f32)]).unwrap();
        assert_eq!(output(&mut second), -14.0);
    }

    #[test]
    fn values_are_freed_at_their_last_use_unless_watched() {
        let (program, [x, square]) = accumulator();
        let mut run = Run::new(&program, &[Tensor::scalar(3f32)]);
        run.watch(square);
        output(&mut run);
        assert!(run.evaluate(x).is_err());
        assert_eq!(run.take(square).unwrap().bits::<f32>(), [9.0]);
        assert!(run.evaluate(square).is_err());
    }
}
