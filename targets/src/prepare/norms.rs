//! Norms that are spelled out, and rescaling a norm's input, which leaves its result as it is.

use driftscope_graph::op::{Binary, Norm, Reduce, Unary};
use driftscope_graph::{Graph, NodeSet, Op, Rewriter, ValueId};

use crate::settings::SettingsTable;

/// `x * rsqrt(mean(x²) + epsilon)` over the last axis, or `x / sqrt(..)`.
pub struct SpelledOut {
    pub x: ValueId,
    pub epsilon: f64,
    /// The square, its mean, the sum with epsilon, and the root.
    steps: [ValueId; 4],
}

impl SpelledOut {
    pub fn ending_at(graph: &Graph, value: ValueId) -> Option<Self> {
        let operand = |value: ValueId, at: usize| graph.skip_identities(graph[value].inputs[at]);
        let either_order =
            |value: ValueId| [(operand(value, 0), operand(value, 1)), (operand(value, 1), operand(value, 0))];
        let (x, root) = match graph[value].op {
            Op::Binary(Binary::Mul) => either_order(value)
                .into_iter()
                .find(|(_, root)| matches!(graph[*root].op, Op::Unary(Unary::Rsqrt | Unary::Pow(-0.5))))?,
            Op::Binary(Binary::Div) => Some(either_order(value)[0])
                .filter(|(_, root)| matches!(graph[*root].op, Op::Unary(Unary::Sqrt | Unary::Pow(0.5))))?,
            _ => return None,
        };
        let sum = Some(operand(root, 0)).filter(|&sum| matches!(graph[sum].op, Op::Binary(Binary::Add)))?;
        let (mean, epsilon) =
            either_order(sum).into_iter().find_map(|(mean, epsilon)| Some((mean, graph[epsilon].scalar()?)))?;
        let last = graph[x].rank()?.checked_sub(1)?;
        matches!(&graph[mean].op, Op::Reduce { kind: Reduce::Mean, axes, keep: true } if axes == &[last])
            .then_some(())?;
        let square = operand(mean, 0);
        let is_square = matches!(graph[square].op, Op::Unary(Unary::Pow(2.0)) | Op::Binary(Binary::Mul));
        let is_of_x = (0..graph[square].inputs.len()).all(|at| operand(square, at) == x);
        (is_square && is_of_x).then_some(Self { x, epsilon, steps: [square, mean, sum, root] })
    }

    /// The operands of its last step, from `x` times `factor`.
    fn rescaled(&self, rw: &mut Rewriter, graph: &Graph, factor: f64) -> [ValueId; 2] {
        let ([square, mean, sum, root], origin) = (self.steps, rw.origin.clone());
        // A tensor with a name is rounded, and one with a new name is held to none of the baseline's.
        let named = |rw: &mut Rewriter, step: ValueId, new: ValueId, ending: &str| {
            rw.name(new, format!("{}_{ending}", graph[step].label()))
        };
        rw.origin = graph[square].origin.clone();
        let x = rw.moved(self.x);
        let x = rw.with_scalar(Binary::Mul, x, factor);
        let x = named(rw, square, x, "input");
        let mut last = x;
        for step in [square, mean, sum, root] {
            rw.origin = graph[step].origin.clone();
            let new = match step == sum {
                true => rw.with_scalar(Binary::Add, last, self.epsilon * factor * factor),
                false => rw.copy_with(step, &vec![last; graph[step].inputs.len()]),
            };
            last = named(rw, step, new, "rescaled");
        }
        rw.origin = origin;
        [x, last]
    }
}

/// The nodes by which rules select norms for rescaling: each whole norm, and the square of each that is spelled out.
pub fn rescalable_norms(graph: &Graph) -> NodeSet {
    let selected = |value: ValueId| match graph[value].op {
        Op::Norm(_) if ["layer_norm", "native_layer_norm", "rms_norm"].contains(&graph[value].origin.short_op()) => {
            Some(value)
        }
        _ => Some(SpelledOut::ending_at(graph, value)?.steps[0]),
    };
    graph.nodes().filter_map(|(value, _)| selected(value)).map(|value| graph[value].origin.id).collect()
}

/// With the input of each norm that has a `norm_scale` multiplied by it, and its epsilon by the square.
pub fn rescaled(graph: &Graph, settings: &SettingsTable) -> Graph {
    let rescalable = rescalable_norms(graph);
    let factor = |value: ValueId| {
        settings.of(&graph[value].origin).norm_scale.filter(|_| rescalable.contains(graph[value].origin.id))
    };
    graph.rewrite(|rw, value| {
        let result = if let (&Op::Norm(norm), Some(factor)) = (&graph[value].op, factor(value)) {
            let mut operands = rw.moved_inputs(value);
            let x = rw.with_scalar(Binary::Mul, operands[0], factor);
            operands[0] = rw.name(x, format!("{}_input", graph[value].label()));
            rw.add(Op::Norm(Norm { epsilon: norm.epsilon * factor * factor, ..norm }), &operands)
        } else if let Some(norm) = SpelledOut::ending_at(graph, value)
            && let Some(factor) = factor(norm.steps[0])
        {
            let operands = norm.rescaled(rw, graph, factor);
            rw.copy_with(value, &operands)
        } else {
            return rw.copy(value);
        };
        rw.stand_for(value, result)
    })
}
