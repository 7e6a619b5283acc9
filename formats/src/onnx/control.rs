//! Branches, loops and sequences. A sequence is a list that is known at import, and a loop is unrolled.

use driftscope_graph::op::{Binary, Compare};
use driftscope_graph::{Builder, DType, Op, Size, ValueId};

use super::call::Call;
use super::import::{Importer, MAX_NODES, Scope, Values};
use super::proto::{self, Node};
use crate::compose::{axis, fixed_size, rank, select, squeeze, unsqueeze};
use crate::error::Result;
use crate::unroll::{MOST_OPEN_TURNS, MOST_TURNS, chosen, first_to_stop};

/// These take or give sequences, or need the scope.
pub const OPERATORS: [&str; 11] = [
    "If",
    "Loop",
    "Scan",
    "SplitToSequence",
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceInsert",
    "SequenceErase",
    "SequenceLength",
    "SequenceAt",
    "ConcatFromSequence",
];

fn body<'m>(node: &'m Node, call: &Call, name: &str) -> Result<&'m proto::Graph> {
    call.ignore(&[name]);
    let graph = node.attributes.iter().find(|own| own.name == name).and_then(|own| own.graph.as_ref());
    graph.ok_or_else(|| problem!("it has no `{name}`"))
}

fn stacked(b: &mut Builder, parts: &[ValueId], along: i64) -> Result<ValueId> {
    let Some(&first) = parts.first() else { return Ok(b.literal(driftscope_graph::Tensor::vector(Vec::<f32>::new()))) };
    let axis = axis(along, rank(b, first)? + 1)?;
    let parts = parts.iter().map(|&part| unsqueeze(b, part, axis)).collect::<Result<Vec<_>>>()?;
    Ok(b.add(Op::Concat { axis }, &parts))
}

fn known(b: &Builder, call: &Call, value: ValueId) -> Option<i64> {
    call.constant(b, value)?.values::<i64>().first().copied()
}

impl<'m> Importer<'m, '_, '_> {
    /// `given` has each of the node's inputs, which are empty where it has none.
    pub fn control(
        &mut self,
        scope: &Scope<'m>,
        node: &'m Node,
        call: &Call,
        given: Vec<Values>,
    ) -> Result<Vec<Values>> {
        let (b, mut list) = (&mut self.builder, given.first().map_or(Vec::new(), |own| own.items().to_vec()));
        let place = |b: &Builder, position: usize, length: usize, default: i64| {
            let stated = call.fixed(b, position, "")?.and_then(|own| own.first().copied()).unwrap_or(default);
            let at = if stated < 0 { stated + length as i64 } else { stated };
            Result::Ok(usize::try_from(at).unwrap_or(usize::MAX))
        };
        Ok(vec![match call.op {
            "If" => return self.branch(scope, node, call),
            "Loop" => return self.repeat(scope, node, call, given.into_iter().skip(2).collect()),
            "Scan" => return self.scan(scope, node, call),
            "SplitToSequence" => Values::List(split_to_sequence(b, call)?),
            "SequenceConstruct" | "SequenceEmpty" => {
                call.ignore(&["dtype"]);
                Values::List(call.given(0)?)
            }
            "SequenceLength" => Values::One(b.size_value(list.len().into())),
            "SequenceInsert" => {
                let at = place(b, 2, list.len(), list.len() as i64)?;
                require!(at <= list.len(), "its position is outside its sequence");
                list.insert(at, call.input(1)?);
                Values::List(list)
            }
            "SequenceErase" | "SequenceAt" => {
                let at = place(b, 1, list.len(), -1)?;
                require!(at < list.len(), "its position is outside its sequence");
                let item = list.remove(at);
                if call.op == "SequenceAt" { Values::One(item) } else { Values::List(list) }
            }
            _ if call.flag("new_axis", false) => Values::One(stacked(b, &list, call.int("axis", 0))?),
            _ => {
                let first = *list.first().ok_or_else(|| problem!("its sequence is empty"))?;
                Values::One(b.add(Op::Concat { axis: axis(call.int("axis", 0), rank(b, first)?)? }, &list))
            }
        }])
    }

    /// Adds a subgraph on these inputs. Nodes that follow belong to the caller again.
    fn nested(&mut self, scope: &Scope<'m>, graph: &'m proto::Graph, inputs: Vec<Values>) -> Result<Vec<Values>> {
        require!(
            graph.inputs.len() == inputs.len(),
            "its body takes {} inputs, not {}",
            graph.inputs.len(),
            inputs.len()
        );
        let (mut inner, origin) = (scope.nested(), self.builder.origin.clone());
        inner.values.extend(graph.inputs.iter().map(|input| input.name.clone()).zip(inputs));
        let results = self.graph(&mut inner, graph);
        self.builder.origin = origin;
        results
    }

    fn branch(&mut self, scope: &Scope<'m>, node: &'m Node, call: &Call) -> Result<Vec<Values>> {
        let (condition, [first, second]) =
            (call.input(0)?, [body(node, call, "then_branch")?, body(node, call, "else_branch")?]);
        if let Some(flag) = known(&self.builder, call, condition) {
            return self.nested(scope, if flag != 0 { first } else { second }, Vec::new());
        }
        let both = self.nested(scope, first, Vec::new())?.into_iter().zip(self.nested(scope, second, Vec::new())?);
        both.map(|(first, second)| {
            Ok(Values::One(chosen(&mut self.builder, condition, first.tensor()?, second.tensor()?)))
        })
        .collect()
    }

    fn repeat(
        &mut self,
        scope: &Scope<'m>,
        node: &'m Node,
        call: &Call,
        mut carried: Vec<Values>,
    ) -> Result<Vec<Values>> {
        let (body, count) = (body(node, call, "body")?, carried.len());
        let mut condition = call.optional(1).unwrap_or_else(|| self.builder.scalar(DType::Bool, 1.0));
        let mut scans = vec![Vec::new(); body.outputs.len().saturating_sub(1 + count)];
        // Each turn that may not be taken: whether it is, and the loop's results if it is not.
        let mut exits = Vec::new();
        for turn in 0usize.. {
            let b = &mut self.builder;
            let (index, mut tests) = (b.size_value(turn.into()), Vec::from_iter(call.optional(1).map(|_| condition)));
            tests.extend(call.optional(0).map(|most| b.compare(Compare::Less, index, most)));
            let is_over = tests.iter().any(|&test| known(b, call, test) == Some(0));
            tests.retain(|&test| known(b, call, test).is_none());
            let goes_on = tests.into_iter().reduce(|first, second| b.binary(Binary::And, first, second));
            if is_over || goes_on.is_some() {
                let stacks =
                    scans.iter().map(|parts| Ok(Values::One(stacked(b, parts, 0)?))).collect::<Result<Vec<_>>>()?;
                let results = [carried.clone(), stacks].concat();
                if is_over && exits.is_empty() {
                    return Ok(results);
                }
                let results = results.iter().map(Values::tensor).collect::<Result<Vec<_>>>()?;
                exits.push((goes_on.filter(|_| !is_over), results));
            }
            if is_over || exits.len() > MOST_OPEN_TURNS {
                break;
            }
            supported!(turn < MOST_TURNS, "it has over {MOST_TURNS} turns");
            let inputs = [vec![Values::One(index), Values::One(condition)], carried].concat();
            let mut results = self.nested(scope, body, inputs)?;
            require!(results.len() > count, "its body gives too few outputs");
            for (parts, own) in scans.iter_mut().zip(results.split_off(1 + count)) {
                parts.push(own.tensor()?);
            }
            (condition, carried) = (results.remove(0).tensor()?, results);
        }
        Ok(first_to_stop(&mut self.builder, exits).into_iter().map(Values::One).collect())
    }

    fn scan(&mut self, scope: &Scope<'m>, node: &'m Node, call: &Call) -> Result<Vec<Values>> {
        supported!(call.context.opset >= 9, "it needs opset 9");
        let (body, mut states) = (body(node, call, "body")?, call.given(1)?);
        let sources = states.split_off(states.len().saturating_sub(call.count("num_scan_inputs", 0)?));
        let setting = |name: &str, at: usize| call.ints(name).and_then(|all| all.get(at).copied()).unwrap_or(0);
        let axes = (0..sources.len())
            .map(|at| axis(setting("scan_input_axes", at), rank(&self.builder, sources[at])?))
            .collect::<Result<Vec<_>>>()?;
        let turns = fixed_size(&self.builder, sources[0], axes[0])?;
        supported!(turns <= MOST_TURNS, "it has over {MOST_TURNS} turns");
        let mut scans = vec![Vec::new(); body.outputs.len().saturating_sub(states.len())];
        for turn in 0..turns {
            let step = |at: usize| if setting("scan_input_directions", at) == 0 { turn } else { turns - 1 - turn };
            let slices = Vec::from_iter(
                (0..sources.len()).map(|at| select(&mut self.builder, sources[at], axes[at], step(at).into())),
            );
            let results = self.nested(scope, body, states.iter().chain(&slices).copied().map(Values::One).collect())?;
            let mut results = results.iter().map(Values::tensor).collect::<Result<Vec<_>>>()?;
            require!(results.len() >= states.len(), "its body gives too few outputs");
            for (parts, own) in scans.iter_mut().zip(results.split_off(states.len())) {
                parts.push(own);
            }
            states = results;
        }
        for (at, parts) in scans.iter_mut().enumerate() {
            if setting("scan_output_directions", at) != 0 {
                parts.reverse();
            }
            states.push(stacked(&mut self.builder, parts, setting("scan_output_axes", at))?);
        }
        Ok(states.into_iter().map(Values::One).collect())
    }
}

fn split_to_sequence(b: &mut Builder, c: &Call) -> Result<Vec<ValueId>> {
    let ((x, axis, _), keep) = (c.input_along(b, 0)?, c.flag("keepdims", true) || c.optional(1).is_some());
    let mut lengths = c.sizes(b, 1, "")?;
    if c.optional(1).is_none_or(|split| b[split].rank() == Some(0)) {
        let length = lengths
            .first()
            .map_or(Some(1), |length| length.known())
            .filter(|&length| length > 0)
            .ok_or_else(|| problem!("its parts' length must be fixed"))?;
        lengths = vec![Size::Known(length); fixed_size(b, x, axis)?.div_ceil(length as usize).min(MAX_NODES)];
    }
    super::layout::parts(b, x, axis, &lengths)
        .into_iter()
        .map(|part| if keep { Ok(part) } else { squeeze(b, part, &[axis]) })
        .collect()
}
