//! Infers what each input and output of a language model's graph is for.

use driftscope_graph::op::Unary;
use driftscope_graph::{Class, DType, Graph, Op, Output, ValueId};
use driftscope_measures::{Roles, is_logits};

use super::io::{Io, Role, Update, template};
use super::sites::{Site, carries, following, nearest};
use super::sources::{Sources, fits, stem};
use crate::{AnalysisError, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Style {
    /// The output is the input with the new entries written into it.
    Whole,
    /// The output has the new entries alone.
    Slices,
    /// The input is as long as the past, and the output longer.
    Growing,
}

#[derive(Clone, Debug)]
pub struct Cache {
    /// A prefill graph may have none, and then gives the entries of its own tokens.
    pub input: Option<usize>,
    pub output: usize,
    pub style: Style,
    /// The axis of the positions. State that attention does not read, such as a recurrence's, has none.
    pub axis: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Ports {
    /// By input.
    pub roles: Vec<Role>,
    /// The input with the tokens or their embeddings.
    pub tokens: usize,
    /// A prefill graph may have none, and only fill the caches.
    pub logits: Option<usize>,
    pub caches: Vec<Cache>,
    /// The outputs that no token changes, such as the keys and values of a cross-attention.
    pub steady: Vec<usize>,
}

struct Clues<'a> {
    graph: &'a Graph,
    io: &'a Io,
    sources: &'a Sources,
    sites: &'a [Site],
    consumers: Vec<Vec<ValueId>>,
}

pub fn has_word(name: &str, words: &[&str]) -> bool {
    words.iter().any(|word| name.to_lowercase().contains(word))
}

impl Clues<'_> {
    /// The first node that `is_goal` holds for, given the operand by which it is reached, past those that `passes` holds for.
    fn reaches(
        &self,
        from: ValueId,
        passes: impl Fn(&Op) -> bool,
        is_goal: impl Fn(&driftscope_graph::Node, ValueId) -> bool,
    ) -> bool {
        let onward = |step: ValueId| {
            self.consumers[step.index()].iter().copied().filter(|&reader| passes(&self.graph[reader].op)).collect()
        };
        nearest(from, onward, |step| {
            self.consumers[step.index()].iter().any(|&reader| is_goal(&self.graph[reader], step))
        })
        .is_some()
    }

    fn role(&self, index: usize, vocabulary: Option<usize>) -> Option<Role> {
        let (graph, input) = (self.graph, &self.graph.inputs[index]);
        let (node, name) = (&graph[input.value], input.name.as_str());
        let is_index = matches!(node.dtype, DType::I32 | DType::I64);
        let is_cache = || {
            self.sites.iter().any(|site| [1, 2].iter().any(|&operand| site.cache(graph, operand) == Some(input.value)))
        };
        let on_the_side = |op: &Op| {
            !matches!(op, Op::Linear | Op::Conv(_) | Op::Attention { .. } | Op::Size { .. } | Op::Softmax { .. })
        };
        let looks_up = |reader: &driftscope_graph::Node, step: ValueId| {
            matches!(reader.op, Op::Gather { .. }) && reader.inputs[0] != step
        };
        let embeds = |reader: &driftscope_graph::Node, step| {
            looks_up(reader, step)
                && graph[reader.inputs[0]].size(0) == vocabulary
                && graph[reader.inputs[0]].rank() == Some(2)
        };
        let places = |reader: &driftscope_graph::Node, step: ValueId| {
            looks_up(reader, step)
                || matches!(reader.op, Op::Unary(Unary::Sin | Unary::Cos))
                || (matches!(reader.op, Op::Scatter { .. }) && reader.inputs[2..].contains(&step))
        };
        let masks = |reader: &driftscope_graph::Node, step: ValueId| {
            matches!(reader.op, Op::Softmax { .. })
                || (matches!(reader.op, Op::Attention { .. }) && reader.inputs.get(3) == Some(&step))
        };
        let has_encoder = !self.sources.given.is_empty();
        let has_like_output = || graph.outputs.iter().any(|own| graph[own.value].dims == node.dims);
        Some(match () {
            _ if let Some(&role) = self.io.inputs.get(name) => role,
            _ if self.io.caches.contains_key(name) || node.origin.class != Class::Input => Role::Cache,
            _ if self.sources.named(graph, name).is_some_and(|own| fits(node, own))
                || has_word(name, &["encoder", "cross"]) =>
            {
                Role::Given
            }
            _ if is_cache() && has_encoder && self.write(input.value).is_none() => Role::Given,
            _ if is_cache() => Role::Cache,
            _ if node.dtype.is_float() && has_word(name, &["embed"]) => Role::Embeddings,
            _ if has_word(name, &["mask"]) => Role::Mask,
            _ if is_index && has_word(name, &["pos"]) => Role::Position,
            _ if is_index && has_word(name, &["type", "keep"]) => Role::Zeros,
            _ if is_index
                && (has_word(name, &["token", "input_ids"])
                    || self.reaches(
                        input.value,
                        |op| {
                            !matches!(op, Op::Gather { .. })
                                && (carries(op) || matches!(op, Op::Binary(_) | Op::Compare(_)))
                        },
                        embeds,
                    )) =>
            {
                Role::Tokens
            }
            _ if is_index
                && self.reaches(
                    input.value,
                    |op| on_the_side(op) && !matches!(op, Op::Compare(_) | Op::Cast(DType::Bool)),
                    places,
                ) =>
            {
                Role::Position
            }
            _ if self.reaches(input.value, |op| on_the_side(op) && !matches!(op, Op::MatMul), masks) => Role::Mask,
            _ if node.rank() >= Some(3) && has_word(name, &["cache", "past"]) => Role::Cache,
            _ if self.sources.given.iter().chain(&self.sources.encoded).any(|own| fits(node, &own.1)) => Role::Given,
            _ if index == 0 && node.dtype.is_float() && self.sources.has_embedding() => Role::Embeddings,
            _ if node.dtype.is_float() && node.rank() >= Some(2) && has_like_output() => Role::Cache,
            _ => return None,
        })
    }

    /// Whether it becomes an attention's keys or values without passing a layer.
    fn feeds_attention(&self, cache: ValueId) -> bool {
        let passes = |step: &ValueId| carries(&self.graph[*step].op) || matches!(self.graph[*step].op, Op::Binary(_));
        let onward = |step: ValueId| self.consumers[step.index()].iter().copied().filter(passes).collect();
        nearest(cache, onward, |step| self.sites.iter().any(|site| site.operands[1..].contains(&step))).is_some()
    }

    /// The write into a cache, and the cache's axis along which it goes if that can be followed.
    fn write(&self, cache: ValueId) -> Option<(ValueId, Option<usize>)> {
        // transformers starts a cache by appending to an empty one.
        let is_filled = |part: &&ValueId| !self.graph[**part].dims.iter().flatten().any(|&size| size == Some(0));
        let is_write = |step: ValueId| {
            let node = &self.graph[step];
            matches!(node.op, Op::Concat { .. } | Op::Scatter { .. })
                && node.inputs.iter().filter(is_filled).count() > 1
        };
        let onward = |step: ValueId| {
            self.consumers[step.index()].iter().copied().filter(|&reader| carries(&self.graph[reader].op)).collect()
        };
        let write = nearest(cache, onward, is_write)?;
        let mut axis = match self.graph[write].op {
            Op::Concat { axis } => Some(axis),
            Op::Scatter { axis, .. } => Some(axis).filter(|_| self.graph[write].inputs.len() == 3),
            _ => None,
        };
        let behind = |&operand: &ValueId| {
            std::iter::successors(Some(operand), |&step| {
                self.graph[step].inputs.first().copied().filter(|_| step != cache)
            })
        };
        let path: Vec<ValueId> =
            self.graph[write].inputs.iter().map(behind).find(|path| path.clone().last() == Some(cache))?.collect();
        for step in path {
            axis = match &self.graph[step].op {
                Op::Permute(order) => axis.and_then(|axis| order.get(axis).copied()),
                Op::Reshape if self.graph[step].dims != self.graph[self.graph[step].inputs[0]].dims => None,
                _ => axis,
            };
        }
        Some((write, axis))
    }

    /// The output that has what is written into a cache, or what that makes of it.
    fn written_output(&self, cache: ValueId, outputs: &[usize]) -> Option<usize> {
        let source = |value: ValueId| {
            let mut steps = self.graph.behind(value);
            steps.find(|&step| {
                !carries(&self.graph[step].op) || matches!(self.graph[step].op, Op::Concat { .. } | Op::Scatter { .. })
            })
        };
        let (write, _) = self.write(cache)?;
        let related: Vec<_> = self.graph[write].inputs.iter().chain([&write]).map(|&value| source(value)).collect();
        outputs.iter().copied().find(|&output| related.contains(&source(self.graph.outputs[output].value)))
    }

    /// By the file, by name, by order or by the graph. An order that the graph contradicts in one layer only is kept,
    /// since that is a fault which a runner would meet.
    fn outputs_of(&self, inputs: &[usize], outputs: &[usize]) -> Vec<Option<usize>> {
        let (graph, named) = (self.graph, |is_it: &dyn Fn(&str) -> bool| {
            outputs.iter().copied().find(|&output| is_it(&self.graph.outputs[output].name))
        });
        let by_name: Vec<_> = inputs
            .iter()
            .map(|&input| {
                named(&|name| name == graph.inputs[input].name)
                    .or_else(|| named(&|name| stem(name) == stem(&graph.inputs[input].name)))
            })
            .collect();
        let by_order: Vec<_> =
            (0..inputs.len()).map(|at| outputs.get(at).copied().filter(|_| inputs.len() == outputs.len())).collect();
        let by_graph: Vec<_> =
            inputs.iter().map(|&input| self.written_output(graph.inputs[input].value, outputs)).collect();
        let is_whole = |all: &[Option<usize>]| {
            all.iter().flatten().collect::<std::collections::HashSet<_>>().len() == inputs.len()
        };
        let disputes = by_order.iter().zip(&by_graph).filter(|(a, b)| a != b).count();
        let inferred = [(true, by_name), (disputes <= 2 || !is_whole(&by_graph), by_order)]
            .into_iter()
            .find(|(holds, all)| *holds && is_whole(all));
        let given = |(&input, inferred): (&usize, Option<usize>)| {
            self.io.caches.get(&graph.inputs[input].name).map_or(inferred, |wanted| named(&|name| name == wanted))
        };
        inputs.iter().zip(inferred.map_or(by_graph, |(_, all)| all)).map(given).collect()
    }

    fn cache(&self, input: usize, output: usize) -> Option<Cache> {
        let (value, name) = (self.graph.inputs[input].value, &self.graph.inputs[input].name);
        let (own, other) = (
            self.graph[value].dims.clone()?,
            self.graph[self.graph.outputs[output].value].dims.clone().unwrap_or_default(),
        );
        if own == other && !self.io.sequence_axes.contains_key(name) && !self.feeds_attention(value) {
            return Some(Cache { input: Some(input), output, style: Style::Whole, axis: None });
        }
        let free = own.iter().rposition(Option::is_none).filter(|&axis| axis > 0);
        let (write, written_axis) = self.write(value).unzip();
        let differing = (0..own.len().min(other.len())).find(|&axis| {
            own[axis].is_some()
                && own[axis] != other[axis]
                && (other[axis].is_some() || written_axis == Some(Some(axis)))
        });
        // Without a write to go by, it is the one axis that is as long as a row of the scores.
        let reads_it = |site: &&Site| [1, 2].iter().any(|&operand| site.cache(self.graph, operand) == Some(value));
        let slots = (self.sites.iter().find(reads_it).into_iter().chain(self.sites))
            .find_map(|site| self.graph[site.operands[2]].dims.as_ref()?.iter().rev().nth(1).copied()?);
        let long: Vec<usize> = (0..own.len()).filter(|&axis| own[axis] == slots).collect();
        let axis = self
            .io
            .sequence_axes
            .get(name)
            .copied()
            .filter(|&axis| axis < own.len())
            .or(free)
            .or(differing)
            .or(written_axis.flatten())
            .or(long.first().copied());
        let is_appended = write.is_some_and(|write| matches!(self.graph[write].op, Op::Concat { .. }));
        let style = match (free, differing) {
            (Some(_), _) => Style::Growing,
            (_, Some(_)) => Style::Slices,
            _ if is_appended && axis.is_some_and(|axis| slots > own[axis]) => Style::Slices,
            _ => Style::Whole,
        };
        let is_buffer = self.graph[value].origin.class != Class::Input;
        (axis.is_some() || is_buffer).then_some(Cache {
            input: Some(input),
            output,
            style,
            axis: axis.filter(|_| own.len() >= 3),
        })
    }
}

impl Ports {
    /// The graph has its buffers as inputs and outputs.
    pub fn infer(label: &str, graph: &Graph, sites: &[Site], io: &Io, sources: &Sources) -> Result<Self> {
        let clues = Clues { graph, io, sources, sites, consumers: graph.consumers() };
        let named = |is_it: &dyn Fn(&str) -> bool| graph.outputs.iter().position(|output| is_it(&output.name));
        let from_layer = || {
            let roles = Roles::new(graph);
            graph
                .outputs
                .iter()
                .position(|output| is_logits(graph, &roles, output.value) && graph[output.value].rank() <= Some(3))
        };
        let logits = named(&|name| io.logits.as_deref() == Some(name))
            .or(named(&|name| has_word(name, &["logit"])))
            .or_else(from_layer);
        let is_cache = |output: &Output| graph.inputs.iter().any(|input| stem(&input.name) == stem(&output.name));
        let logits = logits.or((!graph.outputs.iter().all(is_cache)).then_some(0));
        let vocabulary = logits
            .and_then(|at| graph.outputs.get(at))
            .and_then(|output| *graph[output.value].dims.as_ref()?.last()?);
        let roles: Vec<Option<Role>> = (0..graph.inputs.len()).map(|index| clues.role(index, vocabulary)).collect();
        let having = |role: Role| (0..roles.len()).filter(|&index| roles[index] == Some(role)).collect::<Vec<_>>();
        let (inputs, outputs): (_, Vec<usize>) =
            (having(Role::Cache), (0..graph.outputs.len()).filter(|&output| Some(output) != logits).collect());
        let tokens = [having(Role::Tokens), having(Role::Embeddings)].concat();
        let follows = tokens.first().map(|&input| following(graph, graph.inputs[input].value));
        let is_steady = |output: &usize| follows.as_ref().is_some_and(|all| !all[graph.outputs[*output].value.index()]);
        let steady = Vec::from_iter(outputs.iter().copied().filter(is_steady));
        // A cache that is returned as it came is steady too, and a fault.
        let changing = Vec::from_iter(outputs.iter().copied().filter(|own| !steady.contains(own)));
        let outputs = if inputs.is_empty() || changing.len() == inputs.len() { changing } else { outputs };
        let partners = clues.outputs_of(&inputs, &outputs);
        let caches: Vec<Option<Cache>> =
            inputs.iter().zip(&partners).map(|(&input, &output)| clues.cache(input, output?)).collect();

        let name = |input: usize| graph.inputs[input].name.as_str();
        let unknown = (0..roles.len())
            .filter(|&index| roles[index].is_none())
            .map(|index| format!("what input `{}` is for", name(index)));
        let unpaired = (0..inputs.len()).filter(|&at| caches[at].is_none()).map(|at| match partners[at] {
            None => format!("which output feeds `{}`", name(inputs[at])),
            Some(_) => format!("which axis of `{}` has the positions", name(inputs[at])),
        });
        let doubts: Vec<String> = unknown
            .chain((tokens.len() != 1).then(|| "which one input has the tokens".to_owned()))
            .chain(unpaired)
            .take(6)
            .collect();
        if !doubts.is_empty() || graph.outputs.is_empty() {
            let pairs: Vec<_> = inputs
                .iter()
                .zip(partners)
                .map(|(&input, output)| (name(input), output.map(|output| &*graph.outputs[output].name)))
                .collect();
            let template = template(
                &roles.iter().enumerate().map(|(index, role)| (name(index), *role)).collect::<Vec<_>>(),
                &pairs,
            );
            return Err(AnalysisError::Ambiguous {
                problem: format!("{label}: it cannot be told {}", doubts.join(", or ")),
                template,
            });
        }
        let made = outputs.iter().filter(|_| inputs.is_empty()).map(|&output| Cache {
            input: None,
            output,
            style: Style::Slices,
            axis: None,
        });
        Ok(Self {
            tokens: tokens[0],
            steady,
            logits,
            caches: caches.into_iter().flatten().chain(made).collect(),
            roles: roles.into_iter().flatten().collect(),
        })
    }

    /// What was inferred, in a sentence.
    pub fn describe(&self, label: &str, graph: &Graph, placing: Update) -> String {
        let plain = self.roles.iter().zip(&graph.inputs).filter(|(role, _)| ![Role::Cache, Role::Given].contains(role));
        let mut parts: Vec<String> =
            plain.map(|(role, input)| format!("`{}` {}", input.name, format!("{role:?}").to_lowercase())).collect();
        let caches: Vec<&Cache> =
            self.caches.iter().filter(|cache| cache.axis.is_some() || cache.input.is_none()).collect();
        parts.extend(caches.first().map(|first| {
            let (count, output) = (caches.len(), &graph.outputs[first.output].name);
            let Some(input) = first.input.map(|input| &graph.inputs[input]) else {
                return format!("{count} caches out, from `{output}` on");
            };
            let style = match first.style {
                _ if graph[input.value].origin.class != Class::Input => "in buffers".to_owned(),
                Style::Whole => "whole in and out".to_owned(),
                Style::Slices => format!("as new slices, placed by {placing:?}"),
                Style::Growing => "growing".to_owned(),
            };
            format!(
                "{count} caches {style}, such as `{}` from `{output}` with positions on axis {}",
                input.name,
                first.axis.unwrap_or(0)
            )
        }));
        let others = self.caches.iter().filter(|cache| cache.axis.is_none()).filter_map(|cache| cache.input);
        let given = (0..self.roles.len()).filter(|&input| self.roles[input] == Role::Given);
        for (inputs, words) in
            [(Vec::from_iter(others), "carried from call to call"), (given.collect(), "the same in every call")]
        {
            let more = if inputs.len() > 1 { format!(" and {} more", inputs.len() - 1) } else { String::new() };
            parts.extend(inputs.first().map(|&first| format!("`{}`{more} {words}", graph.inputs[first].name)));
        }
        parts.push(self.logits.map_or("no logits".to_owned(), |at| format!("logits `{}`", graph.outputs[at].name)));
        format!("{label}: {}.", parts.join("; "))
    }
}
