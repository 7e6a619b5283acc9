//! Operators that call subgraphs, and variables.

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Op, Tensor, ValueId};

use super::import::{Importer, Scope};
use super::schema::Operator;
use crate::error::Result;
use crate::unroll::{MOST_OPEN_TURNS, MOST_TURNS, chosen, first_to_stop};

pub const OPERATORS: [&str; 7] =
    ["IF", "WHILE", "COMPOSITE", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"];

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
            "COMPOSITE" => return self.subgraph(called[0], &inputs, scope.depth),
            _ => return self.initialise(called[0], scope.depth),
        };
        supported!(self.variables == before, "a variable inside a branch or a loop is not supported");
        Ok(results)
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
