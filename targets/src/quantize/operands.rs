//! The encoding in which a node reads each of its operands.

use std::sync::Arc;

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Class, DType, Encoding, Op, OriginId, ValueId};

use super::activations::{Activations, Context};
use super::encodings::{WeightStyle, at_least, bias_encoding, fitting_bias, own_bias_encoding, rescaled};
use super::roles::Roles;
use super::{CACHE_FORMAT, Chosen, given};
use crate::Result;
use crate::change::{Format, Grouping};
use crate::recipe::key_of_scales;
use crate::vendors::quantizer::{Annotation, Edge, Operand};

/// What a bias's scale is made of. One of the artifact's nodes may read these in different steps.
#[derive(Default)]
struct Layer {
    origin: OriginId,
    input: Chosen,
    weight: Chosen,
}

pub struct Operands<'a> {
    context: Context<'a>,
    roles: &'a Roles,
    pub activations: Activations<'a>,
    layer: Layer,
}

impl<'a> Operands<'a> {
    pub fn new(context: Context<'a>, roles: &'a Roles) -> Self {
        Self { context, roles, activations: Activations::new(context, roles), layer: Layer::default() }
    }

    /// Nodes are to be asked for in their order.
    pub fn of(&mut self, reader: ValueId, format: Format) -> Result<Vec<Chosen>> {
        let node = &self.context.program.graph()[reader];
        if self.layer.origin != node.origin.id {
            self.layer = Layer { origin: node.origin.id, ..Layer::default() };
        }
        let mut chosen = Vec::new();
        for at in 0..node.inputs.len() {
            let encoding = self.encoding(reader, at, format)?;
            // A layer on channels-last images has read its input in the step that moves the axes.
            let is_moved = self.roles[node.inputs[at]].is_inner && node.origin.class.is_channels_last();
            if at == 0 && (self.layer.input.is_none() || (node.op.has_weights() && !is_moved)) {
                self.layer.input.clone_from(&encoding);
            }
            chosen.push(encoding);
        }
        Ok(chosen)
    }

    fn role(&self, reader: ValueId, at: usize, activation_bits: u32) -> Operand {
        let Context { program, settings, tools, calibration, .. } = self.context;
        let (graph, node) = (program.graph(), &program.graph()[reader]);
        let (input, is_stored) = (node.inputs[at], program.is_fixed(node.inputs[at]));
        let is_number =
            matches!(graph[input].op, Op::Constant(_, ConstantKind::Literal)) && graph[input].name.is_none();
        let is_layers = is_stored && at > 0 && node.op.has_weights();
        match (tools.quantizer.operand)(&Edge { graph, node, at, is_stored, activation_bits }) {
            _ if !graph[input].dtype.is_float() || self.roles[input].is_inner => Operand::Float,
            // The artifact has quantized this weight itself.
            _ if is_layers && graph.dequantized_from(input).is_some() => Operand::Float,
            _ if is_number && self.roles.composites.contains(node.origin.id) => Operand::Float,
            _ if !is_layers && given(graph, settings, input).is_some() => Operand::Activation,
            // A rule for a layer's weights means them, whatever the flow takes them for.
            role if role.is_observed() && is_layers && at == 1 && self.has_weight_rule(reader) => {
                Operand::Weight(Grouping::Tensor)
            }
            role if role.is_observed()
                && (calibration.weight_only[input.index()] || graph[input].dtype != DType::F32) =>
            {
                if is_layers {
                    Operand::Weight(Grouping::Tensor)
                } else {
                    Operand::Float
                }
            }
            role => role,
        }
    }

    fn has_weight_rule(&self, layer: ValueId) -> bool {
        let (settings, name) = (self.context.settings, &self.context.program.graph()[layer].origin.name);
        !settings.weighs_by_default(self.context.settings_of(layer)) || settings.given.weights.contains_key(name)
    }

    fn encoding(&mut self, reader: ValueId, at: usize, format: Format) -> Result<Chosen> {
        let Context { program, tools, settings, .. } = self.context;
        let (node, own, reading) = (&program.graph()[reader], self.context.settings_of(reader), self.roles[reader]);
        let input = node.inputs[at];
        let style = |format, grouping| WeightStyle {
            format,
            grouping,
            block_size: own.block_size,
            activation_bits: own.activation(tools).bits,
            is_dynamic: own.is_dynamic,
        };
        if own.is_dynamic {
            let (grouping, weight) = (own.grouping.unwrap_or(Grouping::Channel), &program.graph()[input]);
            let is_layers = at == 1 && matches!(node.op, Op::Linear) && program.is_fixed(input) && reading.computes;
            // torchao passes over a layer that its blocks do not divide.
            let fits = grouping != Grouping::Block || weight.size(1).is_some_and(|size| size % own.block_size == 0);
            return (is_layers && fits).then(|| self.weight(reader, at, style(own.weight, grouping))).transpose();
        }
        let is_coded_anyway = tools.quantizer.quantizes_for_all_readers && self.roles[input].is_coded;
        if !reading.computes || (reading.annotation == Annotation::Skipped && !is_coded_anyway) {
            return Ok(None);
        }
        let is_second = at == 1 && matches!(node.op, Op::MatMul | Op::Norm(_) | Op::Linear | Op::Conv(_));
        let second_bits = own.second_operand_bits.filter(|_| is_second);
        let member = self.activations.sharing.read_as(self.roles, reader, input);
        Ok(match self.role(reader, at, format.bits) {
            Operand::Float => None,
            role if role.is_observed() && at == 1 && reading.is_cached => {
                Some(self.activations.shared(input, CACHE_FORMAT)?)
            }
            Operand::SymmetricApart if given(program.graph(), settings, input).is_none() => Some(
                self.activations.apart(input, Format { bits: second_bits.unwrap_or(format.bits), symmetric: true }),
            ),
            Operand::Activation | Operand::SymmetricApart => {
                let ruled = second_bits.map(|bits| Format { bits, symmetric: format.symmetric || format.bits == 16 });
                Some(self.activations.shared(member, ruled.unwrap_or(format))?)
            }
            Operand::Weight(default) => {
                let grouping =
                    own.grouping.unwrap_or(if self.has_channel_scales(reader) { Grouping::Channel } else { default });
                Some(self.weight(reader, at, style(own.weight, grouping))?)
            }
            Operand::Gain => {
                let bits = second_bits.unwrap_or(own.weight.bits.max(8));
                Some(self.weight(reader, at, style(Format { bits, ..own.weight }, Grouping::Tensor))?)
            }
            Operand::BiasApart
                if !node.op.has_weights() || self.layer.weight.as_ref().is_some_and(|own| own.is_per_tensor()) =>
            {
                Some(Arc::new(own_bias_encoding(
                    &program.fixed_value(input)?,
                    (tools.quantizer.least_scale)(format.bits),
                )))
            }
            Operand::Bias | Operand::BiasApart => {
                let factors = self.layer.input.as_ref().zip(self.layer.weight.as_ref());
                // Only PyTorch's own conversion wraps a bias that is too large.
                let divides = node.origin.class != Class::Torch || tools.quantizer.fits_biases;
                factors
                    .and_then(|(x, weight)| bias_encoding(x.scale(), weight))
                    .map(|own| Arc::new(Encoding { divides, ..own }))
            }
        })
    }

    /// Whether a recipe has searched a scale for each of the layer's channels, in a flow where that was the default.
    fn has_channel_scales(&self, layer: ValueId) -> bool {
        let (graph, bits) = (self.context.program.graph(), self.context.settings_of(layer).weight.bits);
        let key = |channels: usize| key_of_scales(&graph[layer].origin.name, bits, channels);
        let scales = &self.context.settings.scales;
        !scales.is_empty()
            && graph[graph[layer].inputs[1]].size(0).is_some_and(|channels| scales.contains_key(&key(channels)))
    }

    fn weight(&mut self, reader: ValueId, at: usize, style: WeightStyle) -> Result<Arc<Encoding>> {
        let Context { program, settings, tools, memo, .. } = self.context;
        let node = &program.graph()[reader];
        if let Some(given) = settings.given.weights.get(&node.origin.name).filter(|_| node.op.has_weights()) {
            return Ok(self.layer.weight.insert(Arc::new(given.clone())).clone());
        }
        let measured = memo.weight_encoding(program, (reader, at), style, tools)?;
        let mut encoding = rescaled(measured, &node.origin.name, &settings.scales);
        if let Some(least) = self.context.settings_of(reader).min_weight_scale {
            encoding = at_least(encoding, least);
        }
        if let (true, Some(&bias), Some(input)) =
            (tools.quantizer.fits_biases, node.inputs.get(at + 1), &self.layer.input)
            && self.role(reader, at + 1, style.activation_bits) == Operand::Bias
        {
            encoding = fitting_bias(encoding, input.scale(), &program.fixed_value(bias)?);
        }
        Ok(self.layer.weight.insert(encoding).clone())
    }
}
