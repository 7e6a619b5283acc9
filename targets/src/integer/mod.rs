//! Replaces float operators between dequantize and quantize by integer arithmetic.
//!
//! Every node is first copied as it is. Where an integer form exists it takes the place of the quantize, and the float
//! nodes that nothing reads any more drop out. The rest stay in float.

mod arithmetic;
mod fixed_point;
mod litert;
mod products;
mod tables;

use std::collections::HashMap;
use std::sync::Arc;

use driftscope_graph::op::Unary;
use driftscope_graph::{Builder, Encoding, Graph, Op, Origin, Rewriter, ValueId};

use crate::vendors::Arithmetic;

/// Integers in the new graph, and what they stand for.
#[derive(Clone)]
struct Codes {
    value: ValueId,
    encoding: Arc<Encoding>,
}

impl Codes {
    /// The codes that a float value is dequantized from.
    fn behind(b: &Builder, real: ValueId) -> Option<Self> {
        let node = &b[b.graph().skip_identities(real)];
        let Op::Dequantize(encoding) = &node.op else { return None };
        Some(Self { value: node.inputs[0], encoding: encoding.clone() })
    }

    fn per_tensor(b: &Builder, real: ValueId) -> Option<Self> {
        Self::behind(b, real).filter(|codes| codes.encoding.is_per_tensor() && codes.encoding.bits() <= 16)
    }

    fn scale(&self) -> f64 {
        self.encoding.scale()
    }
}

/// Adds integer nodes in a vendor's manner.
struct Emitter<'a> {
    b: &'a mut Builder,
    chip: &'a Arithmetic,
    truncates: bool,
    /// For codes that an element-wise operator gave: its int32 result, and the scale of that.
    unrounded: &'a mut HashMap<ValueId, (ValueId, f64)>,
}

/// How a target computes on codes.
#[derive(Clone, Copy)]
pub struct Integers {
    pub chip: &'static Arithmetic,
    /// Whether a 16-bit product's accumulator loses its low bits.
    pub truncates: bool,
}

/// With no `arithmetic`, only data movement is done on codes, which changes no value.
pub fn lower(graph: &Graph, arithmetic: Option<Integers>, keeps_float: &dyn Fn(&Origin) -> bool) -> Graph {
    let unrounded = &mut HashMap::new();
    graph.rewrite(|rw, value| {
        let (node, operands) = (&graph[value], rw.moved_inputs(value));
        let lowered = match &node.op {
            Op::Quantize(encoding) => {
                let unchanged =
                    Codes::behind(rw, operands[0]).filter(|codes| codes.encoding == *encoding).map(|codes| codes.value);
                let source = rw.graph().skip_identities(operands[0]);
                let arithmetic = arithmetic
                    .filter(|_| encoding.is_per_tensor() && encoding.bits() <= 16 && !keeps_float(&rw[source].origin));
                let codes = unchanged.or_else(|| {
                    let Integers { chip, truncates } = arithmetic?;
                    Emitter { b: rw, chip, truncates, unrounded }.quantized(source, encoding)
                });
                codes.map(|codes| labelled(rw, codes, encoding))
            }
            &Op::Compare(op) if node.name.is_some() && !keeps_float(&node.origin) => {
                arithmetic.filter(|own| own.chip.has_litert_kernels).and_then(|Integers { chip, truncates }| {
                    Emitter { b: rw, chip, truncates, unrounded }.compared(op, &operands)
                })
            }
            op if op.only_moves_data() && node.dtype.is_float() && !matches!(op, Op::Identity) => {
                moved_as_codes(rw, value, op, &operands)
            }
            _ => None,
        };
        match lowered {
            Some(result) => rw.stand_for(value, result),
            None => rw.copy(value),
        }
    })
}

/// Marks a value as codes of `encoding`.
fn labelled(b: &mut Builder, codes: ValueId, encoding: &Arc<Encoding>) -> ValueId {
    let own = b.add(Op::Identity, &[codes]);
    b.node_mut(own).encoding = Some(encoding.clone());
    own
}

/// Moves codes in place of the reals, where all the moved operands have one encoding. An embedding table then need
/// never be dequantized whole.
fn moved_as_codes(rw: &mut Rewriter, old: ValueId, op: &Op, operands: &[ValueId]) -> Option<ValueId> {
    if let (Op::Permute(order), Some(codes)) = (op, Codes::behind(rw, operands[0])) {
        let (encoding, moved) = (codes.encoding.permuted(order)?, rw.copy_with(old, &[codes.value]));
        return Some(rw.add(Op::Dequantize(Arc::new(encoding)), &[moved]));
    }
    if let (Op::Pad(_), Some(codes)) = (op, Codes::per_tensor(rw, operands[0]))
        && rw[operands[2]].scalar() == Some(0.0)
        && (codes.encoding.min..=codes.encoding.max).contains(&codes.encoding.zero_point(0))
    {
        let dtype = rw[codes.value].dtype;
        let zero = rw.scalar(dtype, codes.encoding.zero_point(0).into());
        let moved = rw.copy_with(old, &[codes.value, operands[1], zero]);
        return Some(rw.add(Op::Dequantize(codes.encoding), &[moved]));
    }
    let (mut shared, mut inputs) = (None::<Arc<Encoding>>, operands.to_vec());
    for input in inputs.iter_mut().filter(|input| rw[**input].dtype.is_float()) {
        let codes = Codes::per_tensor(rw, *input)?;
        (*shared.get_or_insert_with(|| codes.encoding.clone()) == codes.encoding).then_some(())?;
        *input = codes.value;
    }
    let (encoding, moved) = (shared?, rw.copy_with(old, &inputs));
    Some(rw.add(Op::Dequantize(encoding), &[moved]))
}

impl Emitter<'_> {
    /// The codes of the float node `real` in the encoding `out`, if the target can compute them in integers.
    fn quantized(&mut self, real: ValueId, out: &Encoding) -> Option<ValueId> {
        if let Some(codes) = self.chip.has_litert_kernels.then(|| self.as_litert(real, out)).flatten() {
            return Some(codes);
        }
        if let Some(codes) = Codes::per_tensor(self.b, real) {
            return Some(self.requantized(&codes, out));
        }
        let (op, operands) = (self.b[real].op.clone(), self.b[real].inputs.clone());
        match op {
            Op::Linear | Op::Conv(_) | Op::MatMul => {
                let sums = self.sums(&op, &operands)?;
                Some(self.rescaled(sums.value, 0, &sums.scales, sums.axis_from_end, out))
            }
            Op::Unary(Unary::Clamp { min, max }) => {
                let codes = self.quantized(self.b.graph().skip_identities(operands[0]), out)?;
                let code = |bound: f64| (bound / out.scale()).round_ties_even() + f64::from(out.zero_point(0));
                Some(self.clamped(codes, [code(min), code(max)], out))
            }
            _ => self.elementwise(&op, &operands, out),
        }
    }

    fn clamped(&mut self, codes: ValueId, bounds: [f64; 2], out: &Encoding) -> ValueId {
        let [min, max] = bounds.map(|code| code.clamp(out.min.into(), out.max.into()));
        let changes_nothing = (min, max) == (out.min.into(), out.max.into());
        if changes_nothing { codes } else { self.b.unary(Unary::Clamp { min, max }, codes) }
    }
}
