//! Decides which tensors are quantized and how, and inserts their quantize and dequantize pairs.

mod encodings;
mod memo;
pub mod pairs;
mod search;
mod sharing;

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::op::Unary;
use driftscope_graph::{Class, DType, Encoding, Graph, Node, Op, Rewriter, ValueId};
use driftscope_reference::Program;
pub use encodings::bias_encoding;
pub use memo::Memo;
pub use search::searched_scales;

use self::encodings::{activation_encoding, as_activation, fixed_encoding, own_bias_encoding, rescaled};
use self::sharing::Sharing;
use crate::Result;
use crate::calibrate::{Calibration, derived_constants};
use crate::change::Format;
use crate::settings::SettingsTable;
use crate::vendors::Vendor;

type Chosen = Option<Arc<Encoding>>;

pub struct Plan {
    /// For each node, the encoding of its result.
    results: Vec<Chosen>,
    /// For each node, the encoding in which it reads each operand.
    operands: Vec<Vec<Chosen>>,
    /// For each value, the encoding in which it is first read.
    first_read: Vec<Chosen>,
}

/// Which nodes compute on codes.
struct Roles {
    quantized: Vec<bool>,
    /// Layers whose result goes unquantized into the ReLU after them.
    fused: Vec<bool>,
    /// With an 8-bit KV cache: matmuls of two activations, and the moves that lead to their second operand.
    cached: Vec<bool>,
}

const CACHE_FORMAT: Format = Format { bits: 8, symmetric: true };

/// The encoding that an encodings file has for a value.
fn given<'a>(graph: &Graph, settings: &'a SettingsTable, value: ValueId) -> Option<&'a Encoding> {
    settings.given.tensors.get(graph[value].name.as_deref()?)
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

impl Roles {
    fn new(graph: &Graph, calibration: &Calibration, settings: &SettingsTable, vendor: &Vendor) -> Self {
        let (derived, sole) = (derived_constants(graph), graph.sole_consumers());
        let computes = |(value, node): (ValueId, &Node)| {
            // What a recipe does to an input's mask stands for a change made before the model gets it.
            let is_input = node.origin.class == Class::Input;
            let is_source =
                is_input || node.inputs.is_empty() || matches!(node.op, Op::Cast(_) | Op::Range | Op::Dequantize(_));
            let is_stored = derived[value.index()] || calibration.weight_only[value.index()];
            node.dtype == DType::F32 && !is_source && !is_stored && settings.of(&node.origin).float.is_none()
        };
        let quantized: Vec<bool> = graph.nodes().map(computes).collect();
        let fuses = |(value, node): (ValueId, &Node)| {
            let mut readers = std::iter::successors(sole[value.index()], |reader| sole[reader.index()]);
            let is_relu = |reader: ValueId| {
                quantized[reader.index()] && matches!(graph[reader].op, Op::Unary(Unary::Clamp { min: 0.0, .. }))
            };
            let asymmetric = !settings.of(&node.origin).activation(vendor).symmetric;
            let is_layer = graph[graph.skip_identities(value)].op.has_weights();
            let relu =
                readers.find(|&reader| !matches!(graph[reader].op, Op::Identity)).filter(|&reader| is_relu(reader));
            // AIMET gives a layer and its ReLU one encoding, after both.
            let is_one_group =
                |relu: ValueId| given(graph, settings, relu).is_some() && given(graph, settings, value).is_none();
            is_layer && relu.is_some_and(|relu| (vendor.quantizer.fuses_relu && asymmetric) || is_one_group(relu))
        };
        let has_narrow_cache = vendor.quantizer.has_narrow_cache && settings.options.kv_8bit == Some(true);
        let cached = if has_narrow_cache { cache_path(graph) } else { vec![false; graph.len()] };
        Self { fused: graph.nodes().map(fuses).collect(), quantized, cached }
    }
}

impl Plan {
    pub fn new(
        program: &Program,
        calibration: &Calibration,
        settings: &SettingsTable,
        vendor: &Vendor,
        memo: &Memo,
    ) -> Result<Self> {
        let graph = program.graph();
        let roles = Roles::new(graph, calibration, settings, vendor);
        let sharing = Sharing::new(graph, &roles, settings, vendor);
        let mut known: HashMap<(ValueId, Format), Arc<Encoding>> = HashMap::new();
        let mut encoding_of = |value: ValueId, format: Format| {
            let members = if given(graph, settings, value).is_some() { &[value] } else { sharing.members(value) };
            let imported = members.iter().find_map(|&member| given(graph, settings, member));
            // One given encoding serves every reader, whatever format it asks for.
            let format = imported.map_or(format, |own| Format { bits: own.bits(), symmetric: false });
            if let Some(encoding) = known.get(&(members[0], format)) {
                return Ok(encoding.clone());
            }
            let own = |member: ValueId| settings.of(&graph[member].origin);
            let fixed = imported.map(|own| as_activation(own, vendor)).or_else(|| {
                members.iter().find_map(|&member| fixed_encoding(&graph[member], own(member), format, vendor))
            });
            let encoding = Arc::new(match fixed {
                Some(fixed) => fixed,
                None => {
                    // A rule for any tensor of the group sets the group's observer.
                    let ruled =
                        members.iter().map(|&member| own(member)).find(|own| !settings.observes_by_default(own));
                    let range = memo.range(calibration, members, ruled.unwrap_or(own(value)), format.bits)?;
                    activation_encoding(range, format, vendor)
                }
            });
            known.insert((members[0], format), encoding.clone());
            Result::Ok(encoding)
        };

        let mut plan = Self { results: Vec::new(), operands: Vec::new(), first_read: vec![None; graph.len()] };
        let mut formats = Vec::new();
        for (value, node) in graph.nodes() {
            let (own, mut operands) = (settings.of(&node.origin), Vec::<Chosen>::new());
            let (is_cached, quantized) = (roles.cached[value.index()], roles.quantized[value.index()]);
            let format = match node.op {
                _ if is_cached && node.op.only_moves_data() => CACHE_FORMAT,
                Op::Identity if vendor.quantizer.skips_copies && plan.results[node.inputs[0].index()].is_some() => {
                    formats[node.inputs[0].index()]
                }
                _ => own.activation(vendor),
            };
            formats.push(format);
            for (at, &input) in node.inputs.iter().enumerate() {
                let stored = node.op.has_weights() && at > 0 && program.is_fixed(input);
                let mut sources = std::iter::successors(Some(input), |&step| graph[step].inputs.first().copied());
                let encoding = match &graph
                    [sources.find(|&step| !matches!(graph[step].op, Op::Identity | Op::Permute(_))).unwrap_or(input)]
                .op
                {
                    _ if !quantized || !graph[input].dtype.is_float() || roles.fused[input.index()] => None,
                    // The artifact has quantized this weight itself.
                    Op::Dequantize(_) if stored => None,
                    _ if stored && at == 1 => Some(match settings.given.weights.get(&node.origin.name) {
                        Some(given) => Arc::new(given.clone()),
                        None => rescaled(
                            memo.weight_encoding(program, value, own, vendor)?,
                            &node.origin.name,
                            &settings.scales,
                        ),
                    }),
                    _ if stored
                        && vendor.quantizer.scales_bias_apart
                        && operands[1].as_ref().is_some_and(|weight| weight.is_per_tensor()) =>
                    {
                        Some(Arc::new(own_bias_encoding(&program.fixed_value(input)?)))
                    }
                    _ if stored => operands[0]
                        .as_ref()
                        .zip(operands[1].as_ref())
                        .and_then(|(x, weight)| bias_encoding(x.scale(), weight))
                        .map(Arc::new),
                    _ if calibration.weight_only[input.index()] => None,
                    _ if at == 1 && is_cached => Some(encoding_of(input, CACHE_FORMAT)?),
                    _ if at == 1 && matches!(node.op, Op::MatMul | Op::Norm(_) | Op::Linear | Op::Conv(_)) => {
                        let bits = own.second_operand_bits.unwrap_or(format.bits);
                        Some(encoding_of(input, Format { bits, symmetric: format.symmetric || format.bits == 16 })?)
                    }
                    _ => Some(encoding_of(input, format)?),
                };
                plan.first_read[input.index()] = plan.first_read[input.index()].take().or(encoding.clone());
                operands.push(encoding);
            }
            plan.results
                .push((quantized && !roles.fused[value.index()]).then(|| encoding_of(value, format)).transpose()?);
            plan.operands.push(operands);
        }
        Ok(plan)
    }

    pub fn quantizes(&self, value: ValueId) -> bool {
        self.results[value.index()].is_some() || self.first_read[value.index()].is_some()
    }

    /// A quantized value's name goes to its codes, which is what a comparison should see.
    pub fn insert_pairs(&self, graph: &Graph) -> Graph {
        let fixed = graph.fixed_values();
        let mut restored: HashMap<(ValueId, *const Encoding), ValueId> = HashMap::new();
        let pair = |rw: &mut Rewriter, x: ValueId, encoding: &Arc<Encoding>, named: Option<ValueId>| {
            let codes = rw.add(Op::Quantize(encoding.clone()), &[x]);
            let codes = named.map_or(codes, |old| rw.stand_for(old, codes));
            rw.add(Op::Dequantize(encoding.clone()), &[codes])
        };
        graph.rewrite(|rw, value| {
            let (node, mut operands) = (&graph[value], rw.moved_inputs(value));
            for ((operand, &input), encoding) in
                operands.iter_mut().zip(&node.inputs).zip(&self.operands[value.index()])
            {
                if let Some(encoding) = encoding {
                    *operand = *restored
                        .entry((input, Arc::as_ptr(encoding)))
                        .or_insert_with(|| pair(rw, *operand, encoding, None));
                }
            }
            let real = rw.copy_with(value, &operands);
            let is_given = node.inputs.is_empty() || fixed[value.index()];
            let own = self.results[value.index()].as_ref();
            let Some(encoding) = own.or(self.first_read[value.index()].as_ref().filter(|_| is_given)) else {
                return rw.stand_for(value, real);
            };
            let result = pair(rw, real, encoding, Some(value));
            restored.insert((value, Arc::as_ptr(encoding)), result);
            if own.is_some() { result } else { real }
        })
    }
}
