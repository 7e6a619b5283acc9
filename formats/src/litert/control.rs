//! Operators that call subgraphs, and variables.

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Op, Tensor, ValueId};

use super::import::{Importer, Scope};
use super::schema::Operator;
use crate::compose::{rank, select};
use crate::error::Result;
use crate::unroll::{MOST_OPEN_TURNS, MOST_TURNS, chosen, first_to_stop};

pub const OPERATORS: [&str; 8] =
    ["IF", "WHILE", "COMPOSITE", "STABLEHLO_SCATTER", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"];

/// The subgraphs that an operator calls.
pub fn callees(name: &str, operator: &Operator) -> Result<Vec<usize>> {
    let fields: &[usize] = match name {
        "IF" | "WHILE" => &[0, 1],
        "COMPOSITE" => &[1],
        "CALL_ONCE" => &[0],
        _ => &[],
    };
    fields.iter().map(|&field| Ok(operator.options.map_or(Ok(0), |own| own.scalar::<u32>(field))? as usize)).collect()
}

impl<'m> Importer<'m, '_> {
    pub fn control(&mut self, scope: &mut Scope<'m>, name: &str, operator: &Operator<'m>) -> Result<Vec<ValueId>> {
        let (called, given) = (callees(name, operator)?, Vec::from_iter(operator.inputs.iter().flatten().copied()));
        if name.contains("VAR") {
            return self.variable(scope, name, operator, &given);
        }
        let inputs = given.iter().map(|&index| self.real(scope, index)).collect::<Result<Vec<_>>>()?;
        let (before, origin) = (self.variables.clone(), self.builder.origin.clone());
        let results = match name {
            "IF" => {
                let Some((&condition, rest)) = inputs.split_first() else { refuse!("it has no condition") };
                let branches = self.subgraph(called[0], rest, scope.depth)?.into_iter().zip(self.subgraph(
                    called[1],
                    rest,
                    scope.depth,
                )?);
                self.builder.origin = origin;
                branches.map(|(first, second)| chosen(&mut self.builder, condition, first, second)).collect()
            }
            "WHILE" => self.unrolled([called[0], called[1]], inputs, scope.depth)?,
            "STABLEHLO_SCATTER" => return self.scattered(operator, &inputs).map(|result| vec![result]),
            "COMPOSITE" => return self.subgraph(called[0], &inputs, scope.depth),
            _ => return self.initialise(called[0], scope.depth),
        };
        supported!(self.variables == before, "a variable inside a branch or a loop is not supported");
        Ok(results)
    }

    /// The form that `index_put` and `index_copy` take: whole slices, at places along neighbouring axes.
    fn scattered(&mut self, operator: &Operator<'m>, inputs: &[ValueId]) -> Result<ValueId> {
        let (Some(options), &[x, places, updates]) = (operator.options, inputs) else {
            refuse!("it needs options and three inputs")
        };
        let update = self.model.subgraph(options.scalar::<u32>(6)? as usize)?;
        let is_replacement = update.operators.is_empty() && update.inputs.get(1..) == Some(&update.outputs[..]);
        supported!(is_replacement, "a scatter that combines its updates is not supported");
        let (b, list) = (&mut self.builder, |field: usize| options.scalars::<i64>(field));
        let (axes, whole, batch) = (list(3)?, rank(b, x)? as i64, rank(b, places)? as i64 - 1);
        let first = axes.first().copied().filter(|first| (0..whole).contains(first)).unwrap_or(0);
        let (after, count) = (first + axes.len() as i64, whole - axes.len() as i64 + batch);
        let windows = Vec::from_iter((0..first).chain(first + batch..count));
        let is_plain = !axes.is_empty()
            && axes.iter().copied().eq(first..after.min(whole))
            && (list(1)?, list(2)?, options.scalar::<i64>(4)?) == (windows, axes.clone(), batch)
            && batch >= 0;
        supported!(is_plain, "only a scatter of whole slices along neighbouring axes is supported");
        let indices = (0..axes.len()).map(|index| select(b, places, batch as usize, index.into()));
        let operands = Vec::from_iter([x, updates].into_iter().chain(indices));
        Ok(b.add(Op::Scatter { axis: first as usize, combine: None }, &operands))
    }

    fn unrolled(&mut self, [test, body]: [usize; 2], mut carried: Vec<ValueId>, depth: usize) -> Result<Vec<ValueId>> {
        let (mut exits, origin) = (Vec::new(), self.builder.origin.clone());
        for turn in 0.. {
            require!(turn <= MOST_TURNS, "its loop has over {MOST_TURNS} turns");
            let Some(goes_on) = self.subgraph(test, &carried, depth)?.pop() else {
                refuse!("its condition gives nothing")
            };
            match self.folder.constant(&self.builder, goes_on).map(|own| own.values::<i64>().contains(&0)) {
                Some(true) => exits.push((None, carried.clone())),
                Some(false) => {}
                None => exits.push((Some(goes_on), carried.clone())),
            }
            if exits.len() > MOST_OPEN_TURNS || exits.last().is_some_and(|(goes_on, _)| goes_on.is_none()) {
                break;
            }
            carried = self.subgraph(body, &carried, depth)?;
        }
        self.builder.origin = origin;
        Ok(first_to_stop(&mut self.builder, exits))
    }

    /// What this subgraph assigns is what the variables start from.
    fn initialise(&mut self, subgraph: usize, depth: usize) -> Result<Vec<ValueId>> {
        self.subgraph(subgraph, &[], depth)?;
        for (name, [_, assigned]) in std::mem::take(&mut self.variables) {
            let initial = self.folder.required(&self.builder, assigned)?;
            self.declare(name, initial);
        }
        Ok(Vec::new())
    }

    fn declare(&mut self, name: String, initial: Tensor) {
        let value = self.stored(&name, "buffer", Op::Constant(initial, ConstantKind::Stored));
        self.variables.insert(name, [value; 2]);
    }

    fn variable(
        &mut self,
        scope: &mut Scope<'m>,
        name: &str,
        operator: &Operator<'m>,
        given: &[usize],
    ) -> Result<Vec<ValueId>> {
        if let ("VAR_HANDLE", Some(options), &[handle]) = (name, operator.options, &operator.outputs[..]) {
            scope.handles.insert(handle, format!("{}{}", options.text(0)?, options.text(1)?));
            return Ok(Vec::new());
        }
        let key = given
            .first()
            .and_then(|handle| scope.handles.get(handle))
            .ok_or_else(|| problem!("it names no variable"))?
            .clone();
        if let [_, source] = *given {
            let value = self.real(scope, source)?;
            self.variables.entry(key).or_insert([value; 2])[1] = value;
            return Ok(Vec::new());
        }
        let Some(&[_, value]) = self.variables.get(&key) else {
            refuse!("it reads variable `{key}`, which nothing has assigned")
        };
        Ok(vec![value])
    }
}
