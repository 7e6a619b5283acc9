//! What the quantizer does at each node of one graph, given a recipe.

use driftscope_graph::op::Unary;
use driftscope_graph::{Class, DType, Graph, Node, NodeSet, Op, ValueId};

use super::given;
use crate::calibrate::{Calibration, derived_constants};
use crate::settings::SettingsTable;
use crate::vendors::Tools;
use crate::vendors::quantizer::Annotation;

#[derive(Clone, Copy)]
pub struct Role {
    /// Never one that still depends on other nodes.
    pub annotation: Annotation,
    /// Whether it computes on the accelerator, and so may read or give codes.
    pub computes: bool,
    /// Whether its result has no encoding, because the quantizer sees it and its reader as one.
    pub is_inner: bool,
    /// Whether any node has its result quantized.
    pub is_coded: bool,
    /// With an 8-bit KV cache: a matmul of two activations, or a move that leads to its second operand.
    pub is_cached: bool,
}

pub struct Roles {
    roles: Vec<Role>,
    /// The artifact's nodes that compute in several steps with no encodings between them.
    pub composites: NodeSet,
}

impl std::ops::Index<ValueId> for Roles {
    type Output = Role;

    fn index(&self, value: ValueId) -> &Role {
        &self.roles[value.index()]
    }
}

fn cache_path(graph: &Graph) -> Vec<bool> {
    let (fixed, mut cached) = (graph.fixed_values(), vec![false; graph.len()]);
    for (value, node) in graph.nodes().rev() {
        let is_attention = matches!(node.op, Op::MatMul) && node.inputs.iter().all(|input| !fixed[input.index()]);
        let operands = if is_attention { &node.inputs[1..] } else { &node.inputs[..] };
        cached[value.index()] |= is_attention;
        for operand in operands.iter().filter(|_| cached[value.index()]).collect::<Vec<_>>() {
            cached[operand.index()] |= graph[*operand].op.only_moves_data();
        }
    }
    cached
}

fn computing(graph: &Graph, calibration: &Calibration, settings: &SettingsTable, tools: &Tools) -> Vec<bool> {
    let derived = derived_constants(graph, tools);
    let computes = |(value, node): (ValueId, &Node)| {
        // What a recipe does to an input's mask stands for a change made before the model gets it.
        let is_input = node.origin.class == Class::Input;
        let is_source =
            is_input || node.inputs.is_empty() || matches!(node.op, Op::Cast(_) | Op::Range | Op::Dequantize(_));
        let is_stored = derived[value.index()] || calibration.weight_only[value.index()];
        // A test for infinities or NaN has no form in codes.
        let is_real =
            |&input: &ValueId| graph[input].dtype == DType::F32 && calibration.observer(input).nonfinite.is_none();
        let orders = matches!(node.op, Op::Compare(_) | Op::ArgExtreme { .. } | Op::ArgSort { .. });
        let is_on_reals = node.dtype == DType::F32 || (orders && node.inputs.iter().all(is_real));
        is_on_reals && !is_source && !is_stored && settings.of(&node.origin).float.is_none()
    };
    graph.nodes().map(computes).collect()
}

/// Whether the node only names one of the results of another, as PyTorch's `getitem` does.
fn names_a_result(graph: &Graph, node: &Node) -> bool {
    let is_unnamed_result = |source: &Node| source.name.is_none() && source.origin.id != node.origin.id;
    matches!(node.op, Op::Identity) && is_unnamed_result(&graph[node.inputs[0]])
}

impl Roles {
    pub fn new(graph: &Graph, calibration: &Calibration, settings: &SettingsTable, tools: &Tools) -> Self {
        let has_narrow_cache = tools.quantizer.has_narrow_cache && settings.options.kv_8bit == Some(true);
        let cached = if has_narrow_cache { cache_path(graph) } else { vec![false; graph.len()] };
        let role = |(computes, is_cached)| Role {
            annotation: Annotation::Skipped,
            computes,
            is_inner: false,
            is_coded: false,
            is_cached,
        };
        let roles = computing(graph, calibration, settings, tools).into_iter().zip(cached).map(role).collect();
        let mut roles = Self { roles, composites: NodeSet::default() };
        let sole = graph.sole_consumers();
        roles.find_inner_steps(graph, &sole, tools);
        for (value, node) in graph.nodes() {
            if roles[value].computes {
                roles.annotate(graph, value, settings, tools);
            }
            if matches!(node.op, Op::Unary(Unary::Clamp { .. })) && roles[value].annotation != Annotation::Skipped {
                roles.fuse(graph, value, &sole, settings, tools);
            }
        }
        roles
    }

    fn find_inner_steps(&mut self, graph: &Graph, sole: &[Option<ValueId>], tools: &Tools) {
        let (mut calculating, mut recurrent) = (NodeSet::default(), NodeSet::default());
        let mut is_inner: Vec<bool> = graph.nodes().map(|(_, node)| node.name.is_none()).collect();
        for result in graph.results() {
            is_inner[result.index()] = false;
        }
        for (value, node) in graph.nodes() {
            if self[value].computes && node.dtype == DType::F32 && !node.op.only_moves_data() {
                calculating.insert(node.origin.id);
            }
            if matches!(node.op, Op::Recurrent(_)) {
                recurrent.insert(node.origin.id);
            }
            let continues = self[value].computes && names_a_result(graph, node);
            for &input in &node.inputs {
                is_inner[input.index()] &= continues || graph[input].origin.id == node.origin.id;
            }
        }
        for (value, node) in graph.nodes() {
            let (origin, role) = (&node.origin, &mut self.roles[value.index()]);
            let is_last = sole[value.index()].is_some_and(|reader| names_a_result(graph, &graph[reader]));
            let is_whole = || !calculating.contains(origin.id) || (tools.quantizer.is_whole)(origin);
            role.is_inner = role.computes && is_inner[value.index()] && (is_last || is_whole());
            let is_step = role.is_inner && !is_last && node.dtype == DType::F32 && !node.op.only_moves_data();
            // A recurrent layer has no integer form on any chip that we model, and the user is to hear of that.
            if (is_step || matches!(node.op, Op::BatchNorm { .. })) && !recurrent.contains(origin.id) {
                self.composites.insert(origin.id);
            }
        }
    }

    fn annotate(&mut self, graph: &Graph, value: ValueId, settings: &SettingsTable, tools: &Tools) {
        let (node, own) = (&graph[value], settings.of(&graph[value].origin));
        let reals: Vec<ValueId> =
            node.inputs.iter().copied().filter(|&input| graph[input].dtype == DType::F32).collect();
        let operands: Vec<&Node> = node.inputs.iter().map(|&input| &graph[graph.skip_identities(input)]).collect();
        let described = match names_a_result(graph, node) && self[node.inputs[0]].is_inner {
            true if self[node.inputs[0]].annotation == Annotation::Joined => Annotation::Observed,
            true => self[node.inputs[0]].annotation,
            false => (tools.quantizer.annotation)(node, &operands),
        };
        let is_prescribed = node.name.is_some() && (own.encoding.is_some() || given(graph, settings, value).is_some());
        let annotation = match described {
            _ if own.is_dynamic => Annotation::Skipped,
            // A fixed encoding is for this node's result, so its operands are rescaled to it.
            _ if is_prescribed => Annotation::Observed,
            Annotation::Joined if !settings.observes_by_default(own) => Annotation::Observed,
            Annotation::Skipped if self[value].is_cached => Annotation::Shared,
            Annotation::ObservedIfCoded if reals.iter().all(|&input| self[input].is_coded) => Annotation::Observed,
            Annotation::InheritedIfCoded if reals.first().is_some_and(|&x| self[x].is_coded) => Annotation::Inherited,
            Annotation::SharedIfCoded if reals.first().is_some_and(|&x| self[x].is_coded) => Annotation::Shared,
            Annotation::ObservedIfCoded | Annotation::InheritedIfCoded | Annotation::SharedIfCoded => {
                Annotation::Skipped
            }
            settled => settled,
        };
        self.roles[value.index()].annotation = annotation;
        if annotation == Annotation::Joined {
            for part in reals.iter() {
                self.roles[part.index()].is_inner = false;
            }
        }
        if annotation != Annotation::Skipped {
            for coded in reals.into_iter().chain([value]) {
                self.roles[coded.index()].is_coded = true;
            }
        }
    }

    /// Takes the encoding from between a clamp and the node that feeds it alone.
    fn fuse(
        &mut self,
        graph: &Graph,
        clamp: ValueId,
        sole: &[Option<ValueId>],
        settings: &SettingsTable,
        tools: &Tools,
    ) {
        let (x, producer) = (graph[clamp].inputs[0], graph.skip_identities(graph[clamp].inputs[0]));
        let between: Vec<ValueId> = graph.behind(x).take_while(|&step| step != producer).chain([producer]).collect();
        let is_asymmetric = !settings.of(&graph[producer].origin).activation(tools).symmetric;
        // AIMET gives a layer and its ReLU one encoding, after both.
        let is_one_group = graph[producer].op.has_weights() && given(graph, settings, clamp).is_some();
        let is_fused = is_one_group || (is_asymmetric && (tools.quantizer.fuses)(&graph[producer], &graph[clamp]));
        let is_private = |&step: &ValueId| sole[step.index()].is_some() && given(graph, settings, step).is_none();
        if is_fused && self[producer].annotation != Annotation::Skipped && between.iter().all(is_private) {
            for step in between {
                self.roles[step.index()].is_inner = true;
            }
            self.roles[clamp.index()].annotation = Annotation::Observed;
        }
    }
}
