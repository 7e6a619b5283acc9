//! Reads ONNX models.
//!
//! Each family of operators has a table from names to functions that add nodes. Shapes are inferred, not taken from
//! the file, whose own are often stale.

mod amended;
mod attention;
mod call;
mod composite;
mod control;
mod detection;
mod elementwise;
mod fused;
mod import;
mod indexing;
mod layers;
mod layout;
mod packed;
mod proto;
mod qdq;
mod quantized;
mod recurrent;
mod reduce;
mod signal;
mod stored;
mod window;
mod wire;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use driftscope_graph::{Builder, Dims, Origin, Symbol, ValueId};
use prost::Message;

pub use self::amended::{Rewiring, write_amended};
use self::call::{Call, Context};
use self::import::{Importer, Scope};
pub use self::qdq::write_qdq;
use self::stored::{Store, element_type};
use crate::bytes::Bytes;
use crate::contents::{Contents, Imported, Port};
use crate::error::Result;
use crate::fold::Folder;

type One = fn(&mut Builder, &Call) -> Result<ValueId>;
type Many = fn(&mut Builder, &Call) -> Result<Vec<ValueId>>;

/// The newest opset whose changes to the operators were looked at.
const NEWEST_OPSET: i64 = 26;

fn one(op: &str) -> Option<One> {
    let tables = [
        elementwise::one,
        indexing::one,
        layers::one,
        layout::one,
        quantized::one,
        reduce::one,
        attention::one,
        composite::one,
        detection::one,
        fused::one,
        packed::one,
        signal::one,
        window::one,
    ];
    tables.iter().find_map(|find| find(op))
}

fn many(op: &str) -> Option<Many> {
    [
        layers::many,
        layout::many,
        quantized::many,
        reduce::many,
        attention::many,
        composite::many,
        fused::many,
        recurrent::many,
        window::many,
    ]
    .iter()
    .find_map(|find| find(op))
}

fn emit(b: &mut Builder, call: &Call) -> Result<Vec<ValueId>> {
    match (one(call.op), many(call.op)) {
        (Some(emit), _) => Ok(vec![emit(b, call)?]),
        (_, Some(emit)) => emit(b, call),
        _ => unsupported!("the operator is not supported"),
    }
}

/// ONNX has no signature, but every writer starts with the small number of its IR version.
pub fn may_be(bytes: &[u8]) -> bool {
    matches!(bytes, [0x08, 1..32, ..])
}

fn tensor_type(value: &proto::Value) -> Option<&proto::TensorType> {
    value.kind.as_ref()?.tensor.as_ref()
}

fn dims(value: &proto::Value) -> Option<Dims> {
    Some(
        tensor_type(value)?
            .shape
            .as_ref()?
            .dimensions
            .iter()
            .map(|dimension| dimension.size?.try_into().ok())
            .collect(),
    )
}

fn port(value: &proto::Value) -> Port {
    Port::new(
        &value.name,
        tensor_type(value).and_then(|kind| Some(element_type(kind.element.into()).ok()?.0)),
        dims(value),
    )
}

fn add_input(importer: &mut Importer, scope: &mut Scope, input: &proto::Value) -> Result<()> {
    let kind = tensor_type(input).ok_or_else(|| problem!("only tensors are supported, not sequences or maps"))?;
    let ((dtype, bits), b) = (element_type(kind.element.into())?, &mut importer.builder);
    // Exporters give one name to axes that need not agree, so each axis gets a symbol of its own.
    let symbol = |(axis, dimension): (usize, &proto::Dimension)| {
        (!dimension.symbol.is_empty()).then(|| Symbol {
            name: format!("{} ({}:{axis})", dimension.symbol, input.name),
            min: 0,
            max: None,
        })
    };
    b.origin = Arc::new(Origin::input(&input.name));
    let value = b.input(
        &input.name,
        dtype,
        dims(input),
        kind.shape.iter().flat_map(|shape| shape.dimensions.iter().enumerate().map(symbol)).collect(),
    );
    importer.context.narrow.borrow_mut().extend(bits.map(|bits| (value, bits)));
    importer.bind(scope, &input.name, &input.name, value);
    Ok(())
}

/// Leaves only what the first node with one of these names needs, and makes its computed inputs the outputs.
fn cut(graph: &mut proto::Graph, names: &[String]) -> bool {
    let is_named = |node: &&proto::Node| {
        names.contains(&node.name)
            || (node.name.is_empty() && node.outputs.first().is_some_and(|own| names.contains(own)))
    };
    let Some(stop) = graph.nodes.iter().find(is_named) else { return false };
    let constants = graph.nodes.iter().filter(|node| node.op == "Constant").flat_map(|node| &node.outputs);
    let stored: HashSet<&String> = graph.initializers.iter().map(|own| &own.name).chain(constants).collect();
    let (mut wanted, mut needed) = (Vec::new(), HashSet::new());
    wanted.extend(
        stop.inputs
            .iter()
            .filter(|&own| !own.is_empty() && !stored.contains(own) && needed.insert(own.clone()))
            .cloned(),
    );
    let makers: HashMap<&String, &proto::Node> =
        graph.nodes.iter().flat_map(|node| node.outputs.iter().map(move |own| (own, node))).collect();
    let mut pending = wanted.clone();
    while let Some(next) = pending.pop() {
        pending.extend(
            makers.get(&next).into_iter().flat_map(|node| qdq::reads(node)).filter(|own| needed.insert(own.clone())),
        );
    }
    graph.nodes.retain(|node| node.outputs.iter().any(|own| !own.is_empty() && needed.contains(own)));
    graph.outputs = wanted.into_iter().map(|name| proto::Value { name, ..Default::default() }).collect();
    true
}

pub fn read(
    bytes: &Bytes,
    path: &Path,
    until: &[String],
    folder: &mut Folder,
    contents: &mut Contents,
) -> Result<Imported> {
    let mut model = proto::Model::decode(prost::bytes::Bytes::from_owner(bytes.clone()))
        .map_err(|error| problem!("this ONNX file is truncated or damaged ({error})"))?;
    let is_cut = model.graph.as_mut().is_some_and(|graph| cut(graph, until));
    let opset =
        model.opsets.iter().find(|opset| ["", "ai.onnx"].contains(&opset.domain.as_str())).map(|opset| opset.version);
    // A model of other domains' operators alone names no version of the standard ones.
    let opset = opset.or(model.opsets.first().map(|_| NEWEST_OPSET));
    let (Some(source), Some(opset)) = (&model.graph, opset) else {
        refuse!("this ONNX file is truncated: it has no graph or no opset")
    };
    let stored: HashSet<&str> = source.initializers.iter().map(|tensor| tensor.name.as_str()).collect();
    let inputs: Vec<&proto::Value> =
        source.inputs.iter().filter(|input| !stored.contains(input.name.as_str())).collect();
    contents.format = format!("ONNX, opset {opset}");
    (contents.inputs, contents.outputs) =
        (inputs.iter().copied().map(port).collect(), source.outputs.iter().map(port).collect());
    for node in source.nodes.iter() {
        contents.count(&import::qualified(node));
    }
    // These meant something else before opset 7. Other old forms have attributes that are refused.
    let has_changed = |node: &proto::Node| {
        ["BatchNormalization", "Cast", "Concat", "Dropout", "PRelu", "Split", "Tile"].contains(&node.op.as_str())
    };
    supported!(
        opset <= NEWEST_OPSET && (opset >= 7 || !source.nodes.iter().any(has_changed)),
        "opset {opset} is not supported: convert the model to one from 7 to {NEWEST_OPSET}"
    );
    import::check_support(&model, source)?;
    if let Some(output) = source.outputs.iter().find(|output| output.kind.is_some() && tensor_type(output).is_none()) {
        unsupported!("output `{}` is not a tensor; sequences and maps are not supported", output.name);
    }

    let context =
        Context { opset, store: Store::new(bytes, path), folder: RefCell::new(folder), narrow: RefCell::default() };
    let (mut importer, mut scope) = (Importer::new(&context, &model.functions), Scope::default());
    for input in inputs {
        add_input(&mut importer, &mut scope, input)
            .map_err(|problem| problem.within(format_args!("input `{}`", input.name)))?;
    }
    match importer.graph(&mut scope, source) {
        Ok(values) => {
            for (output, value) in source.outputs.iter().zip(values) {
                importer.builder.output(&output.name, value.tensor()?);
            }
        }
        Err(_) if context.folder.borrow().wants_sample => {}
        Err(problem) => return Err(problem),
    }
    Ok(Imported {
        is_cut,
        aliases: importer.aliases,
        beside: context.store.files(),
        ..Imported::new(importer.builder.finish())
    })
}
