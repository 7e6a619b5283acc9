//! Decides which tensors are quantized and how, and inserts their quantize and dequantize pairs.

mod activations;
mod encodings;
mod memo;
mod operands;
pub mod pairs;
mod roles;
mod running;
mod search;
mod sharing;

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::op::{Binary, RowFit};
use driftscope_graph::{DType, Encoding, Graph, NodeSet, Op, Rewriter, ValueId};
use driftscope_reference::Program;
pub use encodings::bias_encoding;
pub use memo::Memo;
pub use search::searched_scales;

use self::activations::Context;
use self::operands::Operands;
use self::roles::Roles;
use crate::Result;
use crate::calibrate::Calibration;
use crate::change::Format;
use crate::settings::SettingsTable;
use crate::vendors::Tools;
use crate::vendors::quantizer::Annotation;

type Chosen = Option<Arc<Encoding>>;

pub struct Plan {
    /// For each node, the encoding of its result.
    results: Vec<Chosen>,
    /// For each node, the encoding in which it reads each operand.
    operands: Vec<Vec<Chosen>>,
    /// For each value, the encoding in which it is first read.
    first_read: Vec<Chosen>,
    /// For each value, whether only its readers can have it quantized, and no recipe keeps it in float.
    is_left_to_readers: Vec<bool>,
    /// The artifact's nodes that compute in several steps with no encodings between them.
    pub composites: NodeSet,
}

const CACHE_FORMAT: Format = Format { bits: 8, symmetric: true };

/// The encoding that an encodings file has for a value.
fn given<'a>(graph: &Graph, settings: &'a SettingsTable, value: ValueId) -> Option<&'a Encoding> {
    settings.given.tensors.get(graph[value].name.as_deref()?)
}

impl Plan {
    pub fn new(
        program: &Program,
        calibration: &Calibration,
        settings: &SettingsTable,
        tools: &Tools,
        memo: &Memo,
    ) -> Result<Self> {
        let (graph, roles) = (program.graph(), Roles::new(program.graph(), calibration, settings, tools));
        let mut chooser = Operands::new(Context { program, calibration, settings, tools, memo }, &roles);
        let (results, operands, is_left_to_readers) = Default::default();
        let (first_read, composites) = (vec![None; graph.len()], roles.composites.clone());
        let mut plan = Self { results, operands, first_read, is_left_to_readers, composites };
        for (value, node) in graph.nodes() {
            let (role, own) = (roles[value], settings.of(&node.origin).activation(tools));
            let format = if role.is_cached && node.op.only_moves_data() { CACHE_FORMAT } else { own };
            let operands = chooser.of(value, format)?;
            for (input, encoding) in node.inputs.iter().zip(&operands) {
                plan.first_read[input.index()] = plan.first_read[input.index()].take().or(encoding.clone());
            }
            let is_coded_anyway = tools.quantizer.quantizes_for_all_readers && role.computes && role.is_coded;
            let is_quantized = role.annotation != Annotation::Skipped || is_coded_anyway;
            let has_pair = is_quantized && node.dtype == DType::F32 && !role.is_inner;
            plan.results.push(has_pair.then(|| chooser.activations.shared(value, format)).transpose()?);
            plan.operands.push(operands);
            plan.is_left_to_readers.push(role.computes || node.inputs.is_empty() || program.is_fixed(value));
        }
        Ok(plan)
    }

    pub fn quantizes(&self, value: ValueId) -> bool {
        self.results[value.index()].is_some() || self.first_read[value.index()].is_some()
    }

    /// A quantized value's name goes to its codes, which is what a comparison should see.
    pub fn insert_pairs(&self, graph: &Graph, settings: &SettingsTable) -> Graph {
        let mut restored: HashMap<(ValueId, *const Encoding), ValueId> = HashMap::new();
        let pair = |rw: &mut Rewriter, x: ValueId, encoding: &Arc<Encoding>, named: Option<ValueId>| {
            let codes = rw.add(Op::Quantize(encoding.clone()), &[x]);
            let codes = named.map_or(codes, |old| rw.stand_for(old, codes));
            rw.add(Op::Dequantize(encoding.clone()), &[codes])
        };
        graph.rewrite(|rw, value| {
            let (node, mut operands) = (&graph[value], rw.moved_inputs(value));
            let correction = settings.bias_correction(node).map(|own| rw.literal(own.clone()));
            let corrected = correction.map(|own| rw.binary(Binary::Add, operands[2], own));
            for ((operand, &input), encoding) in
                operands.iter_mut().zip(&node.inputs).zip(&self.operands[value.index()])
            {
                if let Some(encoding) = encoding {
                    *operand = *restored
                        .entry((input, Arc::as_ptr(encoding)))
                        .or_insert_with(|| pair(rw, *operand, encoding, None));
                }
            }
            if let Some(bias) = corrected {
                operands[2] = self.operands[value.index()][2].as_ref().map_or(bias, |own| pair(rw, bias, own, None));
            }
            if settings.of(&node.origin).is_dynamic && self.operands[value.index()].iter().any(Option::is_some) {
                operands[0] = rw.add(Op::RoundRows { axes: 1, fit: RowFit::Xnnpack }, &operands[..1]);
            }
            let real = rw.copy_with(value, &operands);
            let is_given = self.is_left_to_readers[value.index()];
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
