//! An artifact as its own runtime computes it.

use driftscope_graph::{Class, Graph, Node, Op};

use crate::integer::{Integers, lower};
use crate::vendors::litert::LITERT;

/// A `.tflite` gets LiteRT's integer kernels in place of its pairs.
pub fn as_written(graph: &Graph) -> Graph {
    match LITERT.vendor().filter(|_| graph.nodes().any(|(_, node)| node.origin.class == Class::LiteRt)) {
        Some(vendor) => lower(graph, Some(Integers { chip: &vendor.arithmetic, truncates: false }), &|_| false),
        None => graph.clone(),
    }
}

/// A warning, if a `.tflite` has an operator that LiteRT's own kernels get wrong.
pub fn kernel_fault(graph: &Graph) -> Option<String> {
    let gives_zeros = |node: &&Node| {
        let encoding = |operand: usize| graph.dequantized_from(node.inputs[operand]);
        (node.origin.class, matches!(node.op, Op::MatMul)) == (Class::LiteRt, true)
            && encoding(0).is_some_and(|own| own.bits() == 16)
            && encoding(1).is_some_and(|own| !own.is_per_tensor())
    };
    let node = graph.nodes().map(|(_, node)| node).find(gives_zeros)?;
    Some(format!(
        "Node `{}` is a 16x8 BATCH_MATMUL with a scale for each channel. LiteRT's CPU kernels give zeros for it, where these figures have the product. Quantize its weights by tensor.",
        node.origin.name
    ))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use driftscope_graph::op::Binary;
    use driftscope_graph::{Builder, DType, Encoding, Granularity, Origin, Tensor};
    use driftscope_reference::Program;

    use super::*;

    #[test]
    fn only_a_wide_product_by_channel_is_warned_of() {
        for (dtype, most, scales, is_wrong) in
            [(DType::I16, 32767, 2, true), (DType::I16, 32767, 1, false), (DType::I8, 127, 2, false)]
        {
            let mut b = Builder::default();
            let x = b.input("x", dtype, Some(vec![Some(1), Some(2)]), Vec::new());
            b.origin = Arc::new(Origin::new(Class::LiteRt, "product", "BATCH_MATMUL"));
            let (codes, narrow) =
                (b.literal(Tensor::new([2, 2], vec![1i8; 4])), Encoding::per_tensor(DType::I8, (-127, 127), 1.0, 0));
            let narrow = Encoding { granularity: Granularity::Axis(1), scales: vec![1.0; scales], ..narrow };
            let x = b.add(Op::Dequantize(Encoding::per_tensor(dtype, (-most, most), 1.0, 0).into()), &[x]);
            let weight = b.add(Op::Dequantize(narrow.into()), &[codes]);
            let product = b.add(Op::MatMul, &[x, weight]);
            b.output("y", product);
            assert_eq!(kernel_fault(&b.finish()).is_some(), is_wrong);
        }
    }

    #[test]
    fn arithmetic_on_codes_and_plain_integers_is_refused_by_name() {
        for op in [Binary::Add, Binary::Sub, Binary::Mul, Binary::Div, Binary::Max] {
            let mut b = Builder::default();
            let codes = b.input("x", DType::I8, Some(vec![Some(1)]), Vec::new());
            b.origin = Arc::new(Origin::new(Class::LiteRt, "mixed", "ADD"));
            let encoding = Arc::new(Encoding::per_tensor(DType::I8, (-128, 127), 1.0, 0));
            let real = b.add(Op::Dequantize(encoding.clone()), &[codes]);
            let result = b.add(Op::Binary(op), &[real, codes]);
            let result = b.add(Op::Quantize(encoding), &[result]);
            b.output("y", result);
            let refusal = Program::new(as_written(&b.finish())).run(&[Tensor::new([1], vec![1i8])]).unwrap_err();
            assert!(format!("{refusal:#}").contains("mixed"), "{op:?}: {refusal:#}");
        }
    }
}
