//! Makes a language model run on its first tokens alone, although its sizes are built in.
//!
//! The cut is followed through the graph. Where a shortened tensor meets one of the full length, such as a mask or
//! rotary angles, that one is cut too.

use crate::graph::{Graph, Node, ValueId};
use crate::op::{Op, Product, Reduce};
use crate::rewrite::Rewriter;
use crate::tensor::Tensor;

/// For each operand and each of its axes: the result's axis that it runs along, [`SUMMED`], or `None` if it must
/// stay whole.
type Links = Vec<Vec<Option<usize>>>;
const SUMMED: usize = usize::MAX;

/// Which of the result's axes has the same elements as `axis` of a reshaped tensor.
fn reshaped_axis(from: &[usize], to: &[usize], axis: usize) -> Option<usize> {
    let before = |shape: &[usize], axis: usize| shape[..axis].iter().product::<usize>();
    (0..to.len()).find(|&own| to[own] == from[axis] && before(to, own) == before(from, axis))
}

fn links(graph: &Graph, node: &Node, shape: &[usize]) -> Option<Links> {
    let rank = shape.len();
    let own_rank = |at: usize| graph[node.inputs[at]].rank();
    // Broadcast against the result, except for the last axes.
    let ending = |at: usize, last: &[Option<usize>]| {
        let own = own_rank(at)?;
        let axes = (rank.checked_sub(own)?..rank).map(Some).take(own.checked_sub(last.len())?);
        Some(axes.chain(last.iter().copied()).collect::<Vec<_>>())
    };
    let all = || (0..node.inputs.len()).map(|at| ending(at, &[])).collect::<Option<Links>>();
    let but = |at: usize, axis: usize| Some((0..own_rank(at)?).map(|own| (own != axis).then_some(own)).collect());
    let (rows, columns) = (rank.checked_sub(2), rank.checked_sub(1));
    let product = if let Op::IntProduct(sum) = &node.op { Some(&sum.product) } else { None };
    Some(match (&node.op, product) {
        (Op::Identity | Op::Unary(_) | Op::Binary(_) | Op::Compare(_) | Op::Where | Op::Cast(_), _) => all()?,
        (Op::RoundTo(_) | Op::Softmax { .. } | Op::Scan { .. } | Op::Norm(_) | Op::IntNorm(_), _) => all()?,
        (Op::Quantize(_) | Op::Dequantize(_) | Op::Rescale(_) | Op::Table(_) | Op::Expand, _) => vec![ending(0, &[])?],
        (Op::Linear, _) | (_, Some(Product::Linear)) => vec![ending(0, &[None])?],
        (Op::MatMul, _) | (_, Some(Product::MatMul)) => {
            vec![ending(0, &[rows, Some(SUMMED)])?, ending(1, &[Some(SUMMED), columns])?]
        }
        (Op::Attention { .. }, _) => {
            let lasts = [[rows, None], [Some(SUMMED), None], [Some(SUMMED), None], [rows, Some(SUMMED)]];
            (0..node.inputs.len()).map(|at| ending(at, &lasts[at])).collect::<Option<_>>()?
        }
        (Op::Permute(order), _) => vec![(0..rank).map(|axis| order.iter().position(|&from| from == axis)).collect()],
        (Op::Reshape, _) => {
            let from = graph[node.inputs[0]].shape()?;
            vec![(0..from.len()).map(|axis| reshaped_axis(&from, shape, axis)).collect()]
        }
        (Op::Reduce { kind, axes, keep }, _) => {
            // A lowering has the count of a mean built in.
            let reduced = Some(SUMMED).filter(|_| *kind != Reduce::Mean);
            let kept = |axis: usize| axis - axes.iter().filter(|&&gone| !keep && gone < axis).count();
            vec![(0..own_rank(0)?).map(|axis| if axes.contains(&axis) { reduced } else { Some(kept(axis)) }).collect()]
        }
        (&Op::Slice { axis, .. }, _) if graph[node.inputs[0]].size(axis) == Some(shape[axis]) => vec![ending(0, &[])?],
        (&Op::Slice { axis, .. }, _) => vec![but(0, axis)?],
        (&Op::Concat { axis }, _) => (0..node.inputs.len()).map(|at| but(at, axis)).collect::<Option<_>>()?,
        (&Op::Gather { axis }, _) if node.inputs.len() == 2 => {
            let (table, indices) = (own_rank(0)?, own_rank(1)?);
            let after = (axis + 1..table).map(|own| Some(own + indices - 1));
            let around = (0..axis).map(Some).chain([None]).chain(after);
            vec![around.collect(), (axis..axis + indices).map(Some).collect()]
        }
        _ => return None,
    })
}

fn cut(rw: &mut Rewriter, x: ValueId, axis: usize, length: usize) -> ValueId {
    let [start, end] = [0, length as i64].map(|bound| rw.literal(Tensor::scalar(bound)));
    let (mut dims, encoding) = (rw[x].dims.clone(), rw[x].encoding.clone());
    if let Some(size @ Some(_)) = dims.as_mut().and_then(|dims| dims.get_mut(axis)) {
        *size = Some(length);
    }
    let short = rw.add(Op::Slice { axis, step: 1 }, &[x, start, end]);
    (rw.node_mut(short).dims, rw.node_mut(short).encoding) = (dims, encoding);
    short
}

impl Graph {
    /// Which input has the tokens, along its last axis.
    pub fn token_input(&self) -> Option<usize> {
        let input = self.token_lookups().into_iter().filter_map(|indices| self.behind(indices).last());
        input.filter_map(|value| self.inputs.iter().position(|input| input.value == value)).next()
    }

    /// The graph for the same inputs, of which it reads the first `length` tokens. `None` if it has no tokens, or
    /// does something with them that the cut cannot be followed through.
    pub fn shortened(&self, length: usize) -> Option<Self> {
        let tokens = &self.inputs[self.token_input()?];
        let axis = self[tokens.value].rank()?.checked_sub(1)?;
        match self[tokens.value].size(axis) {
            Some(whole) if whole > length => Some(self.with_fixed_sizes_cut(tokens.value, axis, length)?.0),
            Some(_) => None,
            None => {
                let symbol = tokens.symbols.get(axis)?.as_ref()?;
                Some(self.rewrite(|rw, value| {
                    let symbols =
                        self.inputs.iter().filter(|input| input.value == value).flat_map(|input| &input.symbols);
                    let axes = symbols.enumerate().filter(|(_, own)| own.as_ref() == Some(symbol));
                    let copy = rw.copy(value);
                    axes.fold(copy, |x, (axis, _)| cut(rw, x, axis, length))
                }))
            }
        }
    }

    /// For each value, the first of its axes that runs along the tokens.
    pub fn token_axes(&self) -> Option<Vec<Option<usize>>> {
        let tokens = self.inputs[self.token_input()?].value;
        let axis = self[tokens].rank()?.checked_sub(1)?;
        if self[tokens].size(axis).is_some() {
            let (_, cut_axes) = self.with_fixed_sizes_cut(tokens, axis, 2)?;
            return Some(cut_axes.iter().map(|axes| axes.first().copied()).collect());
        }
        // Only the batch and the tokens vary, and the batch comes first.
        let batch = usize::from(axis > 0 && self[tokens].size(0).is_none());
        let varying = |node: &Node| (batch..node.rank()?).find(|&own| node.size(own).is_none());
        Some(self.nodes().map(|(_, node)| varying(node)).collect())
    }

    /// Also gives each value's axes that are cut.
    fn with_fixed_sizes_cut(
        &self,
        tokens: ValueId,
        token_axis: usize,
        length: usize,
    ) -> Option<(Self, Vec<Vec<usize>>)> {
        let mut cut_axes = vec![Vec::<usize>::new(); self.len()];
        let mut visit = |rw: &mut Rewriter, value: ValueId| {
            let node = &self[value];
            if value == tokens {
                cut_axes[value.index()].push(token_axis);
                let copy = rw.copy(value);
                return Some(cut(rw, copy, token_axis, length));
            }
            if node.inputs.iter().all(|input| cut_axes[input.index()].is_empty()) {
                return Some(rw.copy(value));
            }
            let (mut shape, mut operands) = (node.shape()?, rw.moved_inputs(value));
            let links = links(self, node, &shape)?;
            let mut short = Vec::new();
            for (at, input) in node.inputs.iter().enumerate() {
                for &axis in &cut_axes[input.index()] {
                    short.push((*links.get(at)?.get(axis)?)?);
                }
            }
            for ((operand, &input), links) in operands.iter_mut().zip(&node.inputs).zip(&links) {
                for (axis, link) in links.iter().enumerate() {
                    let is_due = link.is_some_and(|link| short.contains(&link)) && self[input].size(axis)? > 1;
                    if is_due && !cut_axes[input.index()].contains(&axis) {
                        *operand = cut(rw, *operand, axis, length);
                    }
                }
            }
            cut_axes[value.index()] = (0..shape.len()).filter(|axis| short.contains(axis)).collect();
            for &axis in &cut_axes[value.index()] {
                shape[axis] = length;
            }
            if matches!(node.op, Op::Reshape | Op::Expand) {
                operands[1] = rw.literal(Tensor::vector(shape.iter().map(|&size| size as i64).collect()));
            }
            let copy = rw.copy_with(value, &operands);
            let copy = rw.stand_for(value, copy);
            rw.node_mut(copy).dims = Some(shape.into_iter().map(Some).collect());
            Some(copy)
        };
        let short = self.try_rewrite(|rw, value| visit(rw, value).ok_or(())).ok().filter(|_| self.states.is_empty())?;
        Some((short, cut_axes))
    }
}
