//! Walks an ONNX graph, its branches and the functions that it calls, adding each node to ours.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Builder, Class, Op, Origin, ValueId};

use super::call::{Call, Context};
use super::control;
use super::proto::{self, Attribute, Function, Node, lookup};
use super::stored::element_type;
use crate::contents::{Names, Unsupported, place};
use crate::error::Result;
use crate::pt2::origin::source;

/// Functions may nest this deep, and make a graph this large.
const MAX_DEPTH: usize = 64;
pub const MAX_NODES: usize = 1 << 22;

pub fn qualified(node: &Node) -> String {
    if ["", "ai.onnx"].contains(&node.domain.as_str()) {
        node.op.clone()
    } else {
        format!("{}.{}", node.domain, node.op)
    }
}

fn function<'m>(functions: &'m [Function], node: &Node) -> Option<&'m Function> {
    functions.iter().find(|function| {
        (&function.domain, &function.name, &function.overload) == (&node.domain, &node.op, &node.overload)
    })
}

/// From the exporter's metadata, or else from a name such as `/blocks.0/attn/MatMul`.
fn module(node: &Node) -> String {
    if let Some(scopes) = lookup(&node.metadata, "pkg.torch.onnx.name_scopes") {
        return scopes
            .split('\'')
            .skip(1)
            .step_by(2)
            .collect::<Vec<_>>()
            .iter()
            .rev()
            .nth(1)
            .copied()
            .unwrap_or_default()
            .to_owned();
    }
    let parts: Vec<&str> =
        node.name.rsplit_once('/').map_or("", |(path, _)| path).split('/').filter(|part| !part.is_empty()).collect();
    // The older exporter repeats a container's name in its members': `/layer1/layer1.0/`.
    let is_repeated = |at: usize| parts.get(at + 1).is_some_and(|next| next.starts_with(&format!("{}.", parts[at])));
    (0..parts.len()).filter(|&at| !is_repeated(at)).map(|at| parts[at]).collect::<Vec<_>>().join(".")
}

/// An attribute's value in words, unless it is a tensor or a graph.
fn written(attribute: &Attribute) -> Option<String> {
    let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).into_owned();
    Some(match attribute.kind {
        1 => attribute.float.to_string(),
        2 => attribute.int.to_string(),
        3 => text(&attribute.text),
        6 => format!("{:?}", attribute.floats),
        7 => format!("{:?}", attribute.ints),
        8 => format!("[{}]", attribute.texts.iter().map(text).collect::<Vec<_>>().join(", ")),
        _ => return None,
    })
}

fn origin(node: &Node, prefix: &str) -> Origin {
    let name = if node.name.is_empty() { node.outputs.first().map_or("", String::as_str) } else { &node.name };
    let source = lookup(&node.metadata, "pkg.torch.onnx.stack_trace").and_then(source);
    Origin {
        module: module(node),
        source,
        settings: node.attributes.iter().filter_map(|own| Some((own.name.clone(), written(own)?))).collect(),
        ..Origin::new(Class::Onnx, format!("{prefix}{name}"), format!("onnx.{}", node.op))
    }
}

pub fn check_support(model: &proto::Model, graph: &proto::Graph) -> Result<()> {
    let (mut unsupported, mut lists, mut called) = (Unsupported::default(), vec![&graph.nodes], HashSet::new());
    while let Some(nodes) = lists.pop() {
        for node in nodes {
            lists.extend(node.attributes.iter().filter_map(|attribute| Some(&attribute.graph.as_ref()?.nodes)));
            let op = qualified(node);
            match function(&model.functions, node) {
                Some(function) => lists.extend(called.insert(std::ptr::from_ref(function)).then_some(&function.nodes)),
                None if control::OPERATORS.contains(&op.as_str())
                    || super::one(&op).is_some()
                    || super::many(&op).is_some() => {}
                None => unsupported.add(&op, std::ptr::eq(nodes, &graph.nodes), || origin(node, "")),
            }
        }
    }
    unsupported.check("Export the model without them, for example without a runtime's fusions, or give its .pt2.")
}

#[derive(Clone)]
pub enum Values {
    One(ValueId),
    List(Vec<ValueId>),
}

impl Values {
    pub fn tensor(&self) -> Result<ValueId> {
        if let Self::One(value) = self {
            Ok(*value)
        } else {
            unsupported!("it has a sequence where only a tensor is supported")
        }
    }

    pub fn items(&self) -> &[ValueId] {
        match self {
            Self::One(value) => std::slice::from_ref(value),
            Self::List(values) => values,
        }
    }
}

#[derive(Clone, Default)]
pub struct Scope<'m> {
    pub values: HashMap<String, Values>,
    /// In a function: the caller's attributes, and what its nodes' names start with.
    attributes: HashMap<&'m str, &'m Attribute>,
    prefix: String,
    depth: usize,
}

impl Scope<'_> {
    fn get(&self, name: &str) -> Result<Values> {
        self.values.get(name).cloned().ok_or_else(|| problem!("`{name}` is used before it is defined"))
    }

    pub fn nested(&self) -> Self {
        Self { depth: self.depth + 1, ..self.clone() }
    }
}

pub struct Importer<'m, 'a, 'f> {
    pub context: &'m Context<'a, 'f>,
    functions: &'m [Function],
    pub builder: Builder,
    pub aliases: HashMap<String, String>,
    names: Names,
    visited: usize,
}

impl<'m, 'a, 'f> Importer<'m, 'a, 'f> {
    pub fn new(context: &'m Context<'a, 'f>, functions: &'m [Function]) -> Self {
        Self {
            context,
            functions,
            builder: Builder::default(),
            aliases: HashMap::new(),
            names: Names::default(),
            visited: 0,
        }
    }

    /// Makes `value` the scope's `tensor`, and calls it `name` in our graph.
    pub fn bind(&mut self, scope: &mut Scope, tensor: &str, name: &str, value: ValueId) {
        let name = self.names.unique(name);
        let named = self.builder.name(value, name.as_str());
        let bits = self.context.narrow.borrow().get(&value).copied();
        self.context.narrow.borrow_mut().extend(bits.map(|bits| (named, bits)));
        self.aliases.insert(format!("{}{tensor}", scope.prefix), name);
        scope.values.insert(tensor.to_owned(), Values::One(named));
    }

    /// Gives the graph's outputs.
    pub fn graph(&mut self, scope: &mut Scope<'m>, graph: &'m proto::Graph) -> Result<Vec<Values>> {
        let used: HashSet<&String> = graph.nodes.iter().flat_map(|node| &node.inputs).collect();
        for stored in &graph.initializers {
            let tensor = match self.context.store.tensor(stored) {
                Err(_) if !used.contains(&stored.name) => continue,
                other => other.map_err(|problem| problem.within(format_args!("initializer `{}`", stored.name)))?,
            };
            let module = stored.name.rsplit_once('.').map_or("", |(module, _)| module).to_owned();
            self.builder.origin =
                Arc::new(Origin { module, ..Origin::new(Class::Parameter, &stored.name, "parameter") });
            let kind = if tensor.len() == 1 { ConstantKind::Literal } else { ConstantKind::Stored };
            let value = self.builder.add(Op::Constant(tensor, kind), &[]);
            self.context.narrow.borrow_mut().extend(element_type(stored.element.into())?.1.map(|bits| (value, bits)));
            self.bind(scope, &stored.name, &stored.name, value);
        }
        self.nodes(scope, &graph.nodes)?;
        graph.outputs.iter().map(|output| scope.get(&output.name)).collect()
    }

    /// Some tools leave nodes out of order, so each waits for those that make its inputs.
    fn nodes(&mut self, scope: &mut Scope<'m>, nodes: &'m [Node]) -> Result<()> {
        let makers: HashMap<&String, usize> = nodes
            .iter()
            .enumerate()
            .flat_map(|(at, node)| node.outputs.iter().map(move |output| (output, at)))
            .collect();
        let (mut started, mut done, mut pending) =
            (vec![false; nodes.len()], vec![false; nodes.len()], Vec::from_iter((0..nodes.len()).rev()));
        while let Some(&at) = pending.last() {
            started[at] = true;
            let mut sources = nodes[at]
                .inputs
                .iter()
                .filter(|input| !input.is_empty())
                .filter_map(|input| makers.get(input).copied());
            if let Some(earlier) = sources.find(|&maker| !started[maker]) {
                pending.push(earlier);
            } else if !std::mem::replace(&mut done[pending.pop().unwrap_or(at)], true) {
                let origin = Arc::new(origin(&nodes[at], &scope.prefix));
                self.node(scope, &nodes[at], &origin).map_err(|problem| problem.within(place(&origin)))?;
            }
        }
        Ok(())
    }

    fn node(&mut self, scope: &mut Scope<'m>, node: &'m Node, origin: &Arc<Origin>) -> Result<()> {
        self.visited += 1;
        require!(
            self.visited < MAX_NODES && scope.depth < MAX_DEPTH,
            "its functions nest deeper than {MAX_DEPTH}, or make over {MAX_NODES} nodes"
        );
        let resolved = |attribute: &'m Attribute| {
            let value = if attribute.reference.is_empty() {
                attribute
            } else {
                scope.attributes.get(attribute.reference.as_str())?
            };
            Some((attribute.name.as_str(), value, Cell::new(false)))
        };
        let (attributes, op): (Vec<_>, _) = (node.attributes.iter().filter_map(resolved).collect(), qualified(node));
        let input = |name: &String| if name.is_empty() { Ok(Values::List(Vec::new())) } else { scope.get(name) };
        let given_values = node.inputs.iter().map(input).collect::<Result<Vec<_>>>()?;
        let inputs = given_values.iter().map(|own| own.tensor().ok()).collect();
        let call = Call {
            context: self.context,
            op: &op,
            inputs,
            outputs: node.outputs.iter().map(|name| !name.is_empty()).collect(),
            attributes: &attributes,
        };
        self.builder.origin = origin.clone();
        let values = match (function(self.functions, node), op.as_str()) {
            (Some(function), _) => {
                let given = attributes.iter().map(|(name, attribute, read)| (read.set(true), (*name, *attribute)).1);
                let attributes =
                    function.defaults.iter().map(|default| (default.name.as_str(), default)).chain(given).collect();
                let named = function
                    .inputs
                    .iter()
                    .zip(&node.inputs)
                    .zip(given_values)
                    .filter(|((_, outer), _)| !outer.is_empty());
                let values = named.map(|((name, _), value)| (name.clone(), value)).collect();
                let mut inner =
                    Scope { values, attributes, prefix: format!("{}/", origin.name), depth: scope.depth + 1 };
                self.nodes(&mut inner, &function.nodes)?;
                function.outputs.iter().map(|name| inner.get(name)).collect::<Result<_>>()?
            }
            _ if control::OPERATORS.contains(&call.op) => self.control(scope, node, &call, given_values)?,
            (_, "Identity") => given_values,
            _ => super::emit(&mut self.builder, &call)?.into_iter().map(Values::One).collect(),
        };
        if let Some((name, ..)) = attributes.iter().find(|(.., read)| !read.get()) {
            unsupported!("its attribute `{name}` is not supported");
        }
        self.builder.origin = origin.clone();
        for (index, tensor) in node.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let value = match values.get(index).ok_or_else(|| problem!("its output {index} is not supported"))? {
                Values::One(value) => *value,
                list => {
                    scope.values.insert(tensor.clone(), list.clone());
                    continue;
                }
            };
            let name = if index == 0 { origin.name.clone() } else { format!("{}{tensor}", scope.prefix) };
            self.bind(scope, tensor, &name, value);
        }
        Ok(())
    }
}
