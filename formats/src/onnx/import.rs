//! Walks an ONNX graph, its branches and the functions that it calls, adding each node to ours.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Builder, Class, Op, Origin, Size, ValueId};

use super::call::{Call, Context};
use super::proto::{self, Attribute, Function, Node, lookup};
use super::stored::element_type;
use crate::compose::{axis, fixed_size, rank, squeeze, unsqueeze};
use crate::contents::{Unsupported, place};
use crate::error::Result;
use crate::pt2::origin::source;

/// Functions may nest this deep, and make a graph this large.
const MAX_DEPTH: usize = 64;
const MAX_NODES: usize = 1 << 22;
/// Handled here, because they need the scope.
const STRUCTURAL: [&str; 5] = ["If", "SplitToSequence", "SequenceConstruct", "SequenceAt", "ConcatFromSequence"];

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
                None if STRUCTURAL.contains(&op.as_str())
                    || super::one(&op).is_some()
                    || super::many(&op).is_some() => {}
                None => unsupported.add(&op, || origin(node, "")),
            }
        }
    }
    unsupported.check("Export the model without them, for example without a runtime's fusions, or give its .pt2.")
}

#[derive(Clone, Default)]
pub struct Scope<'m> {
    /// A tensor is a sequence of one.
    values: HashMap<String, Vec<ValueId>>,
    /// In a function: the caller's attributes, and what its nodes' names start with.
    attributes: HashMap<&'m str, &'m Attribute>,
    prefix: String,
    depth: usize,
}

impl Scope<'_> {
    fn sequence(&self, name: &str) -> Result<&[ValueId]> {
        self.values.get(name).map(Vec::as_slice).ok_or_else(|| problem!("`{name}` is used before it is defined"))
    }

    fn tensor(&self, name: &str) -> Result<ValueId> {
        if let &[value] = self.sequence(name)? {
            Ok(value)
        } else {
            refuse!("`{name}` is a sequence, where a tensor is expected")
        }
    }
}

pub struct Importer<'m, 'a, 'f> {
    pub context: &'m Context<'a, 'f>,
    functions: &'m [Function],
    pub builder: Builder,
    pub aliases: HashMap<String, String>,
    names: HashSet<String>,
    visited: usize,
}

impl<'m, 'a, 'f> Importer<'m, 'a, 'f> {
    pub fn new(context: &'m Context<'a, 'f>, functions: &'m [Function]) -> Self {
        Self {
            context,
            functions,
            builder: Builder::default(),
            aliases: HashMap::new(),
            names: HashSet::new(),
            visited: 0,
        }
    }

    /// Makes `value` the scope's `tensor`, and calls it `name` in our graph.
    pub fn bind(&mut self, scope: &mut Scope, tensor: &str, name: &str, value: ValueId) {
        let mut copies = (1..).map(|copy| if copy == 1 { name.to_owned() } else { format!("{name}#{copy}") });
        let name = copies.find(|candidate| self.names.insert(candidate.clone())).unwrap_or_default();
        let named = self.builder.name(value, name.as_str());
        let bits = self.context.narrow.borrow().get(&value).copied();
        self.context.narrow.borrow_mut().extend(bits.map(|bits| (named, bits)));
        self.aliases.insert(format!("{}{tensor}", scope.prefix), name);
        scope.values.insert(tensor.to_owned(), vec![named]);
    }

    /// Gives the graph's outputs.
    pub fn graph(&mut self, scope: &mut Scope<'m>, graph: &'m proto::Graph) -> Result<Vec<ValueId>> {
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
        graph.outputs.iter().map(|output| scope.tensor(&output.name)).collect()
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
        let takes_sequence = ["SequenceAt", "ConcatFromSequence"].contains(&op.as_str());
        let input = |(at, name): (usize, &String)| {
            (!(name.is_empty() || takes_sequence && at == 0)).then(|| scope.tensor(name)).transpose()
        };
        let inputs = node.inputs.iter().enumerate().map(input).collect::<Result<_>>()?;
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
                let values = function
                    .inputs
                    .iter()
                    .zip(&call.inputs)
                    .filter_map(|(name, value)| Some((name.clone(), vec![(*value)?])))
                    .collect();
                let mut inner =
                    Scope { values, attributes, prefix: format!("{}/", origin.name), depth: scope.depth + 1 };
                self.nodes(&mut inner, &function.nodes)?;
                function.outputs.iter().map(|name| inner.tensor(name)).collect::<Result<_>>()?
            }
            (_, "If") => self.branch(scope, node, &call)?,
            (_, "SplitToSequence" | "SequenceConstruct") => {
                let parts = if op == "SequenceConstruct" {
                    call.given(1)?
                } else {
                    split_to_sequence(&mut self.builder, &call)?
                };
                scope.values.extend(node.outputs.first().map(|name| (name.clone(), parts)));
                return Ok(());
            }
            _ if takes_sequence => vec![from_sequence(
                &mut self.builder,
                &call,
                scope.sequence(node.inputs.first().map_or("", String::as_str))?,
            )?],
            _ => super::emit(&mut self.builder, &call)?,
        };
        if let Some((name, ..)) = attributes.iter().find(|(.., read)| !read.get()) {
            unsupported!("its attribute `{name}` is not supported");
        }
        self.builder.origin = origin.clone();
        for (index, tensor) in node.outputs.iter().enumerate().filter(|(_, name)| !name.is_empty()) {
            let value = *values.get(index).ok_or_else(|| problem!("its output {index} is not supported"))?;
            let name = if index == 0 { origin.name.clone() } else { format!("{}{tensor}", scope.prefix) };
            self.bind(scope, tensor, &name, value);
        }
        Ok(())
    }

    /// Unless the condition is known, both branches are computed and one result chosen.
    fn branch(&mut self, scope: &Scope<'m>, node: &'m Node, call: &Call) -> Result<Vec<ValueId>> {
        call.ignore(&["then_branch", "else_branch"]);
        let (condition, origin) = (call.input(0)?, self.builder.origin.clone());
        let known = call.constant(&self.builder, condition).and_then(|flag| flag.values::<i64>().first().copied());
        let mut run = |name: &str| {
            let graph = node
                .attributes
                .iter()
                .find(|attribute| attribute.name == name)
                .and_then(|attribute| attribute.graph.as_ref());
            self.graph(
                &mut Scope { depth: scope.depth + 1, ..scope.clone() },
                graph.ok_or_else(|| problem!("it has no `{name}`"))?,
            )
        };
        if let Some(flag) = known {
            return run(if flag != 0 { "then_branch" } else { "else_branch" });
        }
        let branches = run("then_branch")?.into_iter().zip(run("else_branch")?);
        let b = &mut self.builder;
        b.origin = origin;
        let choose = |(first, second): (ValueId, ValueId)| {
            let (chosen, rank) = (
                b.add(Op::Choose, &[condition, first, second]),
                b[first].rank().filter(|&rank| b[second].rank() == Some(rank)),
            );
            b.node_mut(chosen).dims = rank.map(|rank| {
                (0..rank).map(|axis| b[first].size(axis).filter(|&size| b[second].size(axis) == Some(size))).collect()
            });
            chosen
        };
        Ok(branches.map(choose).collect())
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

fn from_sequence(b: &mut Builder, c: &Call, parts: &[ValueId]) -> Result<ValueId> {
    require!(!parts.is_empty(), "its sequence is empty");
    if let Some(&[position]) = c.fixed(b, 1, "")?.as_deref() {
        return Ok(parts[axis(position, parts.len())?]);
    }
    let stack = c.flag("new_axis", false);
    let axis = axis(c.int("axis", 0), rank(b, parts[0])? + usize::from(stack))?;
    let parts = parts
        .iter()
        .map(|&part| if stack { unsqueeze(b, part, axis) } else { Ok(part) })
        .collect::<Result<Vec<_>>>()?;
    Ok(b.add(Op::Concat { axis }, &parts))
}
