//! A graph made ready to run many times.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use driftscope_graph::{Graph, Node, Op, Tensor, ValueId};

use crate::error::{KernelError, RunError};
use crate::kernels::{Overflow, compute, compute_in_place, reads_in_place};
use crate::run::Run;

/// Values computed from constants alone are kept between runs up to this many bytes, and recomputed beyond it.
static MEMORY: AtomicUsize = AtomicUsize::new(640 << 20);
/// The programs that share it: the baseline, and the stages of one target.
const PROGRAMS: usize = 4;
/// Below this, recomputing costs more than keeping.
const SMALL_BYTES: usize = 16 << 10;

pub struct Program {
    graph: Graph,
    fixed: Vec<bool>,
    /// How many times each value is an operand or a result.
    pub(crate) uses: Vec<u32>,
    pub(crate) fixed_readers: Vec<Vec<ValueId>>,
    worth_keeping: Vec<bool>,
    /// Layers whose weight is stored in another order of axes, with operands that have it as it is stored.
    in_place: HashMap<ValueId, Vec<ValueId>>,
    kept: Mutex<Kept>,
    overflows: Mutex<BTreeMap<ValueId, Overflow>>,
}

#[derive(Default)]
struct Kept {
    values: HashMap<ValueId, Tensor>,
    bytes: usize,
}

/// Sets how many bytes of converted or quantized weights the process keeps between samples. It changes no result.
pub fn set_memory_budget(bytes: usize) {
    MEMORY.store(bytes, Ordering::Relaxed);
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Program {
    pub fn new(graph: Graph) -> Self {
        let fixed = graph.fixed_values();
        let (mut uses, mut worth_keeping) = (vec![0; graph.len()], vec![false; graph.len()]);
        let layers = graph.nodes().filter(|(_, node)| reads_in_place(&graph, node));
        let as_stored = |(value, node): (ValueId, &Node)| {
            let mut operands = node.inputs.clone();
            operands[1] = graph[operands[1]].inputs[0];
            (value, operands)
        };
        let in_place: HashMap<_, _> = layers.map(as_stored).collect();
        for (value, node) in graph.nodes() {
            for input in in_place.get(&value).unwrap_or(&node.inputs) {
                uses[input.index()] += 1;
                // Codes are kept in place of the reals, which are larger and cheap to get from them.
                let dequantized = matches!(graph[*input].op, Op::Dequantize(_));
                worth_keeping[input.index()] |=
                    matches!(node.op, Op::Dequantize(_)) || !(fixed[value.index()] || dequantized);
            }
        }
        graph.results().for_each(|result| uses[result.index()] += 1);
        let mut fixed_readers = graph.consumers();
        fixed_readers.iter_mut().for_each(|readers| readers.retain(|reader| fixed[reader.index()]));
        Self {
            graph,
            fixed,
            uses,
            fixed_readers,
            worth_keeping,
            in_place,
            kept: Mutex::default(),
            overflows: Mutex::default(),
        }
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// Frees what was kept between runs.
    pub fn into_graph(self) -> Graph {
        self.graph
    }

    /// Whether a value is the same in every run.
    pub fn is_fixed(&self, value: ValueId) -> bool {
        self.fixed[value.index()]
    }

    /// Computes a value that depends on no input.
    pub fn fixed_value(&self, value: ValueId) -> Result<Tensor, RunError> {
        match self.known(value) {
            Some(tensor) => Ok(tensor),
            None => Run::only(self, value).take(value),
        }
    }

    /// One step from the initial state: the outputs.
    pub fn run(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>, RunError> {
        Run::new(self, inputs).outputs()
    }

    /// The nodes at which an integer has left its type in any run so far, with the worst case of each.
    pub fn overflows(&self) -> BTreeMap<ValueId, Overflow> {
        locked(&self.overflows).clone()
    }

    /// A value that needs no computing: a constant, a buffer's initial value, or one kept from an earlier run.
    pub(crate) fn known(&self, value: ValueId) -> Option<Tensor> {
        match &self.graph[value].op {
            Op::Constant(tensor, _) | Op::State(tensor) => Some(tensor.clone()),
            _ if self.is_fixed(value) => locked(&self.kept).values.get(&value).cloned(),
            _ => None,
        }
    }

    pub(crate) fn keep(&self, value: ValueId, tensor: &Tensor) {
        let bytes = tensor.bytes().len();
        let mut kept = locked(&self.kept);
        if (bytes <= SMALL_BYTES || self.worth_keeping[value.index()])
            && kept.bytes + bytes <= MEMORY.load(Ordering::Relaxed) / PROGRAMS
            && kept.values.insert(value, tensor.clone()).is_none()
        {
            kept.bytes += bytes;
        }
    }

    /// What [`Self::compute`] takes for a value.
    pub fn operands(&self, value: ValueId) -> &[ValueId] {
        self.in_place.get(&value).unwrap_or(&self.graph[value].inputs)
    }

    pub fn compute(&self, value: ValueId, operands: &[Tensor]) -> Result<Tensor, RunError> {
        let node = &self.graph[value];
        let fail = |cause| RunError::new(node, operands, cause);
        let kernel = if self.in_place.contains_key(&value) { compute_in_place } else { compute };
        let (tensor, overflow) = kernel(&node.op, operands).map_err(fail)?;
        let fits = node.dims.as_ref().is_none_or(|dims| {
            dims.len() == tensor.rank()
                && dims.iter().zip(tensor.shape()).all(|(dim, size)| dim.is_none_or(|dim| dim == *size))
        });
        if !fits || tensor.dtype() != node.dtype {
            let sizes = node.dims.iter().flatten().map(|dim| dim.map_or("?".to_owned(), |size| size.to_string()));
            let declared = format!("{} [{}]", node.dtype, sizes.collect::<Vec<_>>().join(", "));
            return Err(fail(KernelError::Operands(format!("it gives {tensor:?}, but the graph declares {declared}"))));
        }
        if let Some(overflow) = overflow {
            locked(&self.overflows).entry(value).and_modify(|worst| worst.merge(overflow)).or_insert(overflow);
        }
        Ok(tensor)
    }
}
