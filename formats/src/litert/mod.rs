//! Reads LiteRT's `.tflite` files.

mod call;
mod control;
mod elementwise;
mod import;
mod layers;
mod layout;
mod schema;
mod sparse;

use std::collections::HashSet;
use std::sync::Arc;

use driftscope_graph::{Builder, Origin, ValueId, did_you_mean};

use self::call::Call;
use self::import::{Importer, Scope, origin};
use self::schema::{Model, Operator, Signature, Subgraph};
use crate::artifact::Reading;
use crate::bytes::Bytes;
use crate::contents::{Contents, Imported, Port, Unsupported};
use crate::error::Result;
use crate::fold::Folder;

type Emit = fn(&mut Builder, &Call) -> Result<Vec<ValueId>>;

fn emitter(name: &str) -> Option<Emit> {
    [elementwise::find, layers::find, layout::find].iter().find_map(|find| find(name))
}

pub fn signature_names(bytes: &Bytes) -> Result<Vec<String>> {
    Ok(Model::read(bytes)?.signatures.iter().map(|own| own.key.to_owned()).collect())
}

fn chosen<'m>(model: &'m Model, wanted: Option<&str>) -> Result<Option<&'m Signature<'m>>> {
    let (all, keys) = (&model.signatures, || model.signatures.iter().map(|own| own.key));
    match all.iter().find(|own| own.key == wanted.unwrap_or("serving_default")) {
        None if wanted.is_none() && all.len() <= 1 => Ok(all.first()),
        None => refuse!(
            "choose one of its signatures with --method: {}{}",
            Vec::from_iter(keys()).join(", "),
            wanted.map_or(String::new(), |name| did_you_mean(name, keys()))
        ),
        found => Ok(found),
    }
}

fn check_support(model: &Model, main: &Subgraph, operators: &[Operator]) -> Result<()> {
    let (mut unsupported, mut pending, mut seen) = (Unsupported::default(), vec![(main, operators)], HashSet::new());
    while let Some((graph, operators)) = pending.pop() {
        for operator in operators {
            let name = model.name(operator);
            for called in control::callees(name, operator)?.into_iter().filter(|&called| seen.insert(called)) {
                pending.push(model.subgraph(called).map(|own| (own, &own.operators[..]))?);
            }
            if emitter(name).is_none() && !control::OPERATORS.contains(&name) {
                unsupported.add(name, std::ptr::eq(graph, main), || origin(model, graph, operator));
            }
        }
    }
    unsupported.check("Convert the model with built-in operators alone, or give its .pt2 or ONNX file.")
}

pub fn read(bytes: &Bytes, reading: &Reading, folder: &mut Folder, contents: &mut Contents) -> Result<Imported> {
    let model = Model::read(bytes)?;
    (contents.format, contents.methods) = ("LiteRT model".to_owned(), signature_names(bytes)?);
    let signature = chosen(&model, reading.method.as_deref())?;
    contents.methods.sort_by_key(|name| signature.is_none_or(|own| own.key != name));
    let graph = model.subgraph(signature.map_or(0, |own| own.subgraph))?;
    let port = |index: usize, names: Option<&Vec<(usize, &str)>>| {
        let (tensor, given) = (graph.tensors[index], names.into_iter().flatten().find(|own| own.0 == index));
        Port::new(given.map_or(tensor.name(), |own| own.1), tensor.dtype().ok(), tensor.dims().ok())
    };
    contents.inputs = graph.inputs.iter().map(|&index| port(index, signature.map(|own| &own.input_names))).collect();
    contents.outputs = graph.outputs.iter().map(|&index| port(index, signature.map(|own| &own.output_names))).collect();
    for operator in graph.operators.iter() {
        contents.count(model.name(operator));
    }
    let stop = graph.operators.iter().position(|own| reading.until.contains(&origin(&model, graph, own).name));
    let operators = &graph.operators[..stop.unwrap_or(graph.operators.len())];
    check_support(&model, graph, operators)?;

    let (builder, variables, names) = Default::default();
    let (mut importer, mut scope) =
        (Importer { model: &model, builder, folder, variables, names }, Scope::new(graph, 0));
    let mut aliases = std::collections::HashMap::new();
    for (&index, port) in graph.inputs.iter().zip(&contents.inputs) {
        let (tensor, b, name) = (graph.tensors[index], &mut importer.builder, importer.names.unique(&port.name));
        b.origin = Arc::new(Origin::input(&name));
        let value = b.input(&name, tensor.dtype()?, Some(tensor.dims()?), Vec::new());
        b.name(value, name.as_str());
        aliases.insert(tensor.name().to_owned(), name);
        importer.bind(&mut scope, index, value)?;
    }
    match importer.run(&mut scope, operators) {
        Err(_) if importer.folder.wants_sample => return Ok(Imported::new(importer.builder.finish())),
        other => other?,
    }
    let outputs = match stop {
        None => Vec::from_iter(graph.outputs.iter().copied().zip(contents.outputs.iter().map(|own| own.name.as_str()))),
        Some(stop) => {
            graph.operators[stop].inputs.iter().flatten().map(|&index| (index, graph.tensors[index].name())).collect()
        }
    };
    for (index, name) in outputs {
        let value = importer.held(&mut scope, index)?.own;
        if stop.is_none() || importer.builder[value].constant().is_none() {
            importer.builder.output(name, value);
        }
    }
    for &[first, last] in importer.variables.values().filter(|[first, last]| first != last) {
        if importer.builder[first].constant().is_some() {
            importer.builder.state(first, last);
        }
    }
    Ok(Imported { aliases, is_cut: stop.is_some(), ..Imported::new(importer.builder.finish()) })
}
