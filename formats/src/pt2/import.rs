//! Walks an exported graph, and the graphs nested in it, adding each node to ours.

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::{Builder, DType, Op, Origin, ValueId};

use super::memory::{Handle, Memory};
use super::origin;
use super::schema::{self, Argument, Graph, Node, TensorMeta};
use super::strides::Layout;
use crate::aten::{Aliasing, Arg, Call, Declared, Operator};
use crate::contents::{Names, Unsupported, place};
use crate::error::{Problem, Result};
use crate::unroll::{MOST_OPEN_TURNS, first_to_stop};

#[derive(Clone)]
enum Binding {
    Tensor(Handle),
    Number(ValueId),
    Unreadable(Problem),
}

/// The names of one graph.
pub struct Scope<'a> {
    graph: &'a Graph,
    bindings: HashMap<String, Binding>,
}

impl<'a> Scope<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        Self { graph, bindings: HashMap::new() }
    }

    pub fn meta(&self, name: &str) -> Result<&'a TensorMeta> {
        self.graph.tensor_values.get(name).ok_or_else(|| problem!("the graph does not describe tensor `{name}`"))
    }

    pub fn bind(&mut self, name: &str, handle: Handle) {
        self.bindings.insert(name.to_owned(), Binding::Tensor(handle));
    }

    pub fn bind_number(&mut self, name: &str, value: ValueId) {
        self.bindings.insert(name.to_owned(), Binding::Number(value));
    }

    pub fn bind_problem(&mut self, name: &str, problem: Problem) {
        self.bindings.insert(name.to_owned(), Binding::Unreadable(problem));
    }

    fn bind_part(&mut self, node: &Node) -> Result<()> {
        let ([whole, part], [result]) = (&node.inputs[..], &node.outputs[..]) else { refuse!("it is damaged") };
        let (Some((whole, _)), Argument::Text(part), Some((result, _))) =
            (binding(&whole.arg), &part.arg, binding(result))
        else {
            refuse!("it is damaged")
        };
        // The whole holds the reason why it cannot be read.
        let found = self.get(&format!("{whole}/{part}")).or_else(|missing| match self.get(whole)? {
            unreadable @ Binding::Unreadable(_) => Ok(unreadable),
            _ => Err(missing),
        })?;
        self.bindings.insert(result.to_owned(), found);
        Ok(())
    }

    fn get(&self, name: &str) -> Result<Binding> {
        self.bindings.get(name).cloned().ok_or_else(|| problem!("`{name}` is used before it is defined"))
    }

    fn handle(&self, argument: &Argument) -> Option<Handle> {
        if let Binding::Tensor(handle) = self.bindings.get(binding(argument)?.0)? { Some(*handle) } else { None }
    }

    fn declared(&self, result: Option<Name>) -> Result<Option<Declared>> {
        Ok(match result {
            None => None,
            Some((_, Some(dtype))) => Some(Declared { dtype, dims: Vec::new(), complex: false }),
            Some((name, None)) => {
                let meta = self.meta(name)?;
                Some(Declared { dtype: schema::dtype(meta.dtype)?, dims: meta.dims(), complex: meta.is_complex() })
            }
        })
    }
}

/// A name, with its type if it is a number's and not a tensor's.
type Name<'a> = (&'a str, Option<DType>);

pub fn binding(argument: &Argument) -> Option<Name<'_>> {
    match argument {
        Argument::Tensor(tensor) => Some((&tensor.name, None)),
        Argument::Symbol(name) => Some((name, Some(DType::I64))),
        Argument::Wrapped(inner) => binding(inner),
        Argument::SymFloat(inner) => Some((binding(inner)?.0, Some(DType::F64))),
        Argument::SymBool(inner) => Some((binding(inner)?.0, Some(DType::Bool))),
        _ => None,
    }
}

/// The names in an argument, with lists flattened.
pub fn bindings(argument: &Argument) -> Vec<Option<Name<'_>>> {
    match argument {
        Argument::Tensors(tensors) => tensors.iter().map(|tensor| Some((tensor.name.as_str(), None))).collect(),
        Argument::List(items) => items.iter().map(binding).collect(),
        single => vec![binding(single)],
    }
}

fn subgraphs(node: &Node) -> impl Iterator<Item = (usize, &Graph)> {
    let arguments = node.inputs.iter().enumerate();
    arguments.filter_map(
        |(at, input)| if let Argument::Graph(nested) = &input.arg { Some((at, &nested.graph)) } else { None },
    )
}

enum Kind<'a> {
    Plain(&'a str),
    /// An operator that mutates, made to return the new values instead.
    Functionalized(&'a str),
    /// Its subgraph under a mode that changes nothing at inference.
    Inline,
    Cond,
    While,
    /// One of the plain tensors in a tensor subclass.
    Part,
}

fn kind(node: &Node) -> Kind<'_> {
    let argument = |at: usize| node.inputs.get(at).map(|input| &input.arg);
    match (node.target.strip_prefix("torch.ops.higher_order."), argument(0), argument(2)) {
        // An autocast region's casts are not in the graph, so only one that is switched off can be followed.
        (Some("wrap_with_autocast"), Some(Argument::Text(device)), Some(Argument::Bool(enabled)))
            if !enabled || device != "cpu" =>
        {
            Kind::Inline
        }
        (Some("wrap_with_set_grad_enabled" | "tag_activation_checkpoint"), ..) => Kind::Inline,
        (Some("cond"), ..) => Kind::Cond,
        (Some("while_loop"), ..) => Kind::While,
        (Some("auto_functionalized" | "auto_functionalized_v2"), Some(Argument::Text(operator)), _) => {
            Kind::Functionalized(operator)
        }
        _ if node.target == "torch.ops.export.access_subclass_inner_tensor.default" => Kind::Part,
        _ => Kind::Plain(&node.target),
    }
}

/// Lists every operator that cannot be run, each with its first node.
pub fn check_support(graph: &Graph) -> Result<()> {
    let (mut missing, mut graphs, whole) = (Unsupported::default(), vec![graph], graph);
    while let Some(graph) = graphs.pop() {
        for node in &graph.nodes {
            graphs.extend(subgraphs(node).map(|(_, nested)| nested));
            if let Kind::Plain(target) | Kind::Functionalized(target) = kind(node)
                && Operator::find(target).is_none()
            {
                missing.add(origin::operator(target), std::ptr::eq(graph, whole), || origin::of(node));
            }
        }
    }
    missing.check("Save the program after `run_decompositions()`, or write these lines with other operators.")
}

/// A functionalized call lists the tensors that it mutates apart, and refers to each as `_NAME_base_index`.
fn name_bases(arguments: &mut Vec<(String, Arg)>) {
    let Some((_, bases)) = arguments.extract_if(.., |(name, _)| name == "_all_bases").next() else { return };
    for (name, arg) in arguments {
        let plain = name.strip_prefix('_').and_then(|name| name.strip_suffix("_base_index"));
        if let (Some(plain), &Arg::Int(index)) = (plain, &*arg) {
            (*name, *arg) = (plain.to_owned(), bases.items().get(index as usize).cloned().unwrap_or(Arg::None));
        }
    }
}

#[derive(Default)]
pub struct Importer {
    pub builder: Builder,
    pub memory: Memory,
    names: Names,
}

impl Importer {
    fn tensor(&mut self, scope: &Scope, name: &str) -> Result<Arg> {
        Ok(match scope.get(name)? {
            Binding::Tensor(handle) if scope.meta(name)?.is_complex() => {
                Arg::Complex(self.memory.read(&mut self.builder, handle)?)
            }
            Binding::Tensor(handle) => Arg::Tensor(self.memory.read(&mut self.builder, handle)?),
            Binding::Number(value) => Arg::Symbolic(value),
            Binding::Unreadable(problem) => return Err(problem),
        })
    }

    pub fn resolve(&mut self, scope: &Scope, argument: &Argument) -> Result<Arg> {
        Ok(match argument {
            Argument::None(_) | Argument::Placement(_) => Arg::None,
            Argument::Tensor(schema::Named { name }) | Argument::Symbol(name) => self.tensor(scope, name)?,
            Argument::Tensors(tensors) => {
                Arg::List(tensors.iter().map(|tensor| self.tensor(scope, &tensor.name)).collect::<Result<_>>()?)
            }
            Argument::Int(value) => Arg::Int(*value),
            Argument::Ints(values) => Arg::List(values.iter().copied().map(Arg::Int).collect()),
            Argument::Float(value) => Arg::Float(value.value()?),
            Argument::Floats(values) => {
                Arg::List(values.iter().map(|value| value.value().map(Arg::Float)).collect::<Result<_>>()?)
            }
            Argument::Bool(value) => Arg::Bool(*value),
            Argument::Bools(values) => Arg::List(values.iter().copied().map(Arg::Bool).collect()),
            Argument::Text(text) => Arg::Text(text.clone()),
            // The types of results are declared, so one that we lack matters only if it is used.
            Argument::ScalarType(code) => schema::dtype(*code).map_or(Arg::Text(format!("type {code}")), Arg::DType),
            Argument::Wrapped(inner) | Argument::SymFloat(inner) | Argument::SymBool(inner) => {
                self.resolve(scope, inner)?
            }
            Argument::List(items) => {
                Arg::List(items.iter().map(|item| self.resolve(scope, item)).collect::<Result<_>>()?)
            }
            Argument::Graph(_) | Argument::Unsupported(_) => {
                unsupported!("an argument is of a kind that is not supported")
            }
        })
    }

    pub fn run(&mut self, scope: &mut Scope) -> Result<()> {
        for node in &scope.graph.nodes {
            let origin = Arc::new(origin::of(node));
            self.builder.origin = origin.clone();
            let result = match kind(node) {
                Kind::Plain(target) => self.call(scope, node, target, false),
                Kind::Functionalized(target) => self.call(scope, node, target, true),
                Kind::Inline => self.inline(scope, node),
                Kind::Part => scope.bind_part(node),
                Kind::While => self.while_loop(scope, node, &origin),
                Kind::Cond => self.cond(scope, node, &origin),
            };
            result.map_err(|problem| problem.within(place(&origin)))?;
        }
        Ok(())
    }

    fn name(&mut self, value: ValueId, name: &str) -> ValueId {
        self.builder.name(value, self.names.unique(name))
    }

    /// For an operator that goes by places in memory: makes that memory its first argument, and its offset one in that.
    fn as_storage(
        &mut self,
        scope: &Scope,
        handle: Handle,
        given: &TensorMeta,
        arguments: &mut Vec<(String, Arg)>,
    ) -> Result<Handle> {
        let owner = scope.meta(self.builder[self.memory.owner(handle)].label())?;
        let stated = arguments
            .extract_if(.., |(name, _)| name == "storage_offset")
            .next()
            .filter(|(_, arg)| !matches!(arg, Arg::None));
        let (Some(order), Some(start)) =
            (Layout::of(owner).and_then(|own| own.order_in_memory()), owner.storage_offset.known())
        else {
            unsupported!("the memory that it reads has gaps; call contiguous() on the model's input");
        };
        let offset = match (stated, given.storage_offset.known()) {
            (Some((_, Arg::Int(offset))), _) => Arg::Int(offset.saturating_sub(start as i64)),
            (Some((_, computed)), _) if start == 0 => computed,
            (None, Some(offset)) => Arg::Int(offset as i64 - start as i64),
            _ => unsupported!("its offset in memory depends on a size; give storage_offset"),
        };
        arguments.push(("storage_offset".to_owned(), offset));
        if arguments.iter().any(|(name, _)| name == "src") {
            let is_whole = given.is_contiguous() && order.is_sorted() && given.storage_offset.known() == Some(start);
            supported!(is_whole, "scattering into a view by strides is not supported; call contiguous() first");
            return Ok(handle);
        }
        let storage = self.memory.storage(&mut self.builder, handle, order)?;
        arguments[0].1 = Arg::Tensor(self.memory.read(&mut self.builder, storage)?);
        Ok(storage)
    }

    fn call(&mut self, scope: &mut Scope, node: &Node, target: &str, functionalized: bool) -> Result<()> {
        let operator = Operator::find(target).ok_or_else(|| problem!("the operator is not supported"))?;
        let inputs = &node.inputs[usize::from(functionalized)..];
        let mut arguments = inputs
            .iter()
            .map(|input| Ok((input.name.clone(), self.resolve(scope, &input.arg)?)))
            .collect::<Result<Vec<_>>>()?;
        name_bases(&mut arguments);
        let results: Vec<Option<Name>> = node.outputs.iter().flat_map(bindings).collect();
        let mut first = inputs.first().and_then(|input| scope.handle(&input.arg));
        let meta = |name: Option<Name>| scope.meta(name?.0).ok();
        let (given, made) =
            (meta(inputs.first().and_then(|input| binding(&input.arg))), meta(results.first().copied().flatten()));
        if let (true, Some(handle), Some(given)) = (operator.is_strided(), first, given) {
            first = Some(self.as_storage(scope, handle, given, &mut arguments)?);
        }
        let call = Call::new(
            operator,
            arguments,
            results.iter().map(|&result| scope.declared(result)).collect::<Result<_>>()?,
        );
        let values = call.emit(&mut self.builder)?;
        require!(values.len() >= results.iter().flatten().count(), "it declares more results than it has");

        let is_alike = given.zip(made).is_none_or(|(given, made)| match Layout::of(given).zip(Layout::of(made)) {
            // It copies even to change the stride of an axis of one element.
            Some((given, made)) if call.name() == "to" => given == made,
            Some((given, made)) => given.is_like(&made),
            None => given.is_contiguous() || !made.is_contiguous(),
        });
        let is_view = !call.is_complex()
            && match call.operator.aliasing {
                Aliasing::View | Aliasing::Storage => true,
                Aliasing::ViewIfAlike => is_alike && call.keeps_type(&self.builder),
                Aliasing::Fresh | Aliasing::InPlace | Aliasing::Writes(_) => false,
            };
        for (index, (result, &value)) in results.iter().zip(&values).enumerate() {
            match *result {
                None => {}
                Some((name, Some(_))) => scope.bind_number(name, value),
                Some((name, None)) => {
                    let value = self.name(value, name);
                    let handle = match (first, call.operator.aliasing) {
                        (Some(handle), Aliasing::InPlace) => {
                            self.memory.write(&mut self.builder, handle, value).map(|()| handle)?
                        }
                        (Some(handle), _) if is_view => self.memory.view(handle, &call, index, value),
                        _ => self.memory.allocate(value),
                    };
                    scope.bind(name, handle);
                }
            }
        }
        if let (Aliasing::Writes(written), false) = (call.operator.aliasing, functionalized) {
            for (name, &value) in written.iter().zip(&values[1..]) {
                let handle = inputs.iter().find(|input| input.name == *name).and_then(|input| scope.handle(&input.arg));
                self.memory.write(
                    &mut self.builder,
                    handle.ok_or_else(|| problem!("`{name}` is not a tensor"))?,
                    value,
                )?;
            }
        }
        Ok(())
    }

    /// Runs a subgraph on the arguments that follow the node's last subgraph.
    fn nested(&mut self, scope: &Scope, node: &Node, graph: &Graph) -> Result<Vec<Option<Binding>>> {
        let first = subgraphs(node).last().map_or(0, |(at, _)| at + 1);
        let operands = node.inputs[first..].iter().flat_map(|input| bindings(&input.arg));
        let operands =
            operands.map(|own| own.map(|(name, _)| scope.get(name)).transpose()).collect::<Result<Vec<_>>>()?;
        self.on(graph, &operands)
    }

    fn on(&mut self, graph: &Graph, operands: &[Option<Binding>]) -> Result<Vec<Option<Binding>>> {
        let mut inner = Scope::new(graph);
        for (parameter, operand) in graph.inputs.iter().flat_map(bindings).zip(operands) {
            inner.bindings.extend(parameter.map(|(name, _)| name.to_owned()).zip(operand.clone()));
        }
        self.run(&mut inner)?;
        graph
            .outputs
            .iter()
            .flat_map(bindings)
            .map(|result| result.map(|(name, _)| inner.get(name)).transpose())
            .collect()
    }

    fn inline(&mut self, scope: &mut Scope, node: &Node) -> Result<()> {
        let Some((_, graph)) = subgraphs(node).next() else { refuse!("it has no subgraph") };
        let results = self.nested(scope, node, graph)?;
        for (name, result) in node.outputs.iter().flat_map(bindings).zip(results) {
            scope.bindings.extend(name.map(|(name, _)| name.to_owned()).zip(result));
        }
        Ok(())
    }

    fn value(&mut self, binding: &Option<Binding>) -> Result<ValueId> {
        match binding {
            Some(Binding::Tensor(handle)) => self.memory.read(&mut self.builder, *handle),
            Some(Binding::Number(value)) => Ok(*value),
            _ => unsupported!("only tensors can be carried from turn to turn"),
        }
    }

    fn while_loop(&mut self, scope: &mut Scope, node: &Node, origin: &Arc<Origin>) -> Result<()> {
        let ([(_, test), (_, body)], [_, _, given @ ..]) = (&subgraphs(node).collect::<Vec<_>>()[..], &node.inputs[..])
        else {
            refuse!("it needs a condition and a body")
        };
        let (operands, results) = (
            given.iter().flat_map(|input| bindings(&input.arg)),
            Vec::from_iter(node.outputs.iter().flat_map(bindings)),
        );
        let mut operands =
            operands.map(|own| own.map(|(name, _)| scope.get(name)).transpose()).collect::<Result<Vec<_>>>()?;
        let (count, mut exits) = (results.len().min(operands.len()), Vec::new());
        for _ in 0..=MOST_OPEN_TURNS {
            let goes_on = self.on(test, &operands)?.into_iter().next().flatten();
            let carried = operands[..count].iter().map(|own| self.value(own)).collect::<Result<Vec<_>>>()?;
            exits.push((Some(self.value(&goes_on)?), carried));
            let next = self.on(body, &operands)?;
            require!(next.len() == count, "its body gives {} values, not {count}", next.len());
            operands.splice(..count, next);
        }
        self.builder.origin = origin.clone();
        for (result, value) in results.into_iter().zip(first_to_stop(&mut self.builder, exits)) {
            match result {
                Some((name, None)) => {
                    let value = self.name(value, name);
                    scope.bind(name, self.memory.allocate(value));
                }
                Some((name, Some(_))) => scope.bind_number(name, value),
                None => {}
            }
        }
        Ok(())
    }

    fn cond(&mut self, scope: &mut Scope, node: &Node, origin: &Arc<Origin>) -> Result<()> {
        let [(_, when_true), (_, when_false)] = subgraphs(node).collect::<Vec<_>>()[..] else {
            refuse!("it needs two branches")
        };
        let (Arg::Tensor(condition) | Arg::Symbolic(condition)) = self.resolve(scope, &node.inputs[0].arg)? else {
            refuse!("its condition is not a tensor");
        };
        let branches = self.nested(scope, node, when_true)?.into_iter().zip(self.nested(scope, node, when_false)?);
        self.builder.origin = origin.clone();
        for (name, branches) in node.outputs.iter().flat_map(bindings).zip(branches) {
            let (Some((name, None)), (Some(Binding::Tensor(a)), Some(Binding::Tensor(b)))) = (name, branches) else {
                continue;
            };
            let operands =
                [condition, self.memory.read(&mut self.builder, a)?, self.memory.read(&mut self.builder, b)?];
            let chosen = self.builder.add(Op::Choose, &operands);
            self.builder.node_mut(chosen).dims = Some(scope.meta(name)?.dims());
            let chosen = self.name(chosen, name);
            scope.bind(name, self.memory.allocate(chosen));
        }
        Ok(())
    }
}
