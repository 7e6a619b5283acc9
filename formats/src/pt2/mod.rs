//! Reads the `.pt2` archives of `torch.export.save`, from torch 2.9 on.

pub mod etrecord;
mod import;
mod memory;
pub mod origin;
mod schema;
mod strides;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use driftscope_graph::op::ConstantKind;
use driftscope_graph::{Builder, Class, DType, Op, Origin, Symbol, Tensor, ValueId};
use serde::de::DeserializeOwned;

use self::import::{Importer, Scope};
use self::schema::{Argument, Payloads, Program, Spec};
use crate::archive::Archive;
use crate::aten::Arg;
use crate::bytes::Bytes;
use crate::contents::{Contents, Imported, Port};
use crate::error::Result;
use crate::tensors::torch;

const SAVE_AGAIN: &str = "export and save it again with torch 2.9 or later";

struct Package<'a> {
    archive: &'a Archive,
    root: String,
    model: String,
}

impl<'a> Package<'a> {
    fn new(archive: &'a Archive) -> Result<Self> {
        let graphs = archive.names.iter().filter_map(|name| {
            // The folder at the top is named after the file, whatever that is called.
            let (root, inside) = name.split_at(name.find('/')? + 1);
            Some((root, inside.strip_prefix("models/")?.strip_suffix(".json")?))
        });
        match graphs.collect::<Vec<_>>()[..] {
            [(root, model)] => Ok(Self { archive, root: root.to_owned(), model: model.to_owned() }),
            [_, _, ..] => refuse!("it holds several programs; save the one to debug alone, with torch.export.save"),
            [] if archive.root_of("serialized_exported_program.json").is_some() => {
                refuse!("it was saved by torch 2.7 or older; {SAVE_AGAIN}")
            }
            [] if archive.root_of(torch::PICKLE).is_some() => {
                refuse!(
                    "expected a .pt2 file, but this is a torch.save or TorchScript file; use torch.export.export and torch.export.save"
                )
            }
            [] => refuse!("expected a .pt2 file from torch.export.save, but this zip archive has no models/model.json"),
        }
    }

    fn json<T: DeserializeOwned>(&self, entry: &str) -> Result<T> {
        serde_json::from_slice(&self.archive.read(&format!("{}{entry}", self.root))?)
            .map_err(|error| problem!("{entry} is damaged, or from a newer torch than this reader knows: {error}"))
    }

    /// The weights and constants by their names in the module. One that cannot be read matters only if it is used.
    /// The parts of a tensor subclass are `NAME/PART`.
    fn tensors(&self) -> Result<BTreeMap<String, Result<Tensor>>> {
        let mut tensors = BTreeMap::new();
        for kind in ["weights", "constants"] {
            let config = format!("data/{kind}/{}_{kind}_config.json", self.model);
            require!(
                self.archive.has(&format!("{}{config}", self.root)),
                "it has no {config}, as when torch 2.8 saved it; {SAVE_AGAIN}"
            );
            for (name, payload) in self.json::<Payloads>(&config)?.config {
                let file = || self.archive.read(&format!("{}data/{kind}/{}", self.root, payload.path_name));
                if payload.use_pickle {
                    let parts = file().and_then(|bytes| torch::parts_of_subclass(&Archive::new(bytes)?));
                    tensors.extend(parts.into_iter().flatten().map(|(part, own)| (format!("{name}/{part}"), Ok(own))));
                }
                let read = || {
                    let Some(meta) = payload.tensor_meta.as_ref().filter(|_| !payload.use_pickle) else {
                        refuse!(
                            "it is a pickled tensor subclass; call torchao's unwrap_tensor_subclass(model) before exporting"
                        );
                    };
                    let known = |sizes: &[schema::SymbolicSize], last: usize| {
                        let parts =
                            sizes.iter().map(|size| size.known().ok_or_else(|| problem!("its sizes are damaged")));
                        parts.chain(meta.is_complex().then_some(Ok(last))).collect::<Result<Vec<usize>>>()
                    };
                    let width = if meta.is_complex() { 2 } else { 1 };
                    let mut strides: Vec<isize> =
                        known(&meta.strides, 1)?.iter().map(|&stride| stride as isize).collect();
                    strides
                        .iter_mut()
                        .take(meta.strides.len())
                        .for_each(|stride| *stride = stride.saturating_mul(width));
                    let elements = file()?.vector(schema::dtype(meta.dtype)?)?;
                    let offset = meta.storage_offset.known().unwrap_or(usize::MAX).saturating_mul(width as usize);
                    Ok(elements.strided(&known(&meta.sizes, 2)?, &strides, offset)?)
                };
                let tensor = read().map_err(|problem| problem.within(format_args!("tensor `{name}`")));
                tensors.insert(name, tensor);
            }
        }
        Ok(tensors)
    }
}

/// `is_input` says, for each argument of the exported call, whether it is an input or was fixed by the export.
fn example_inputs(saved: Bytes, is_input: &[bool]) -> Result<Vec<Tensor>> {
    let leaves =
        torch::read(&Archive::new(saved)?).map_err(|problem| problem.within("its example inputs cannot be used"))?;
    require!(leaves.len() == is_input.len(), "its example inputs do not match its graph");
    let inputs = leaves.into_iter().zip(is_input).filter(|(_, is_input)| **is_input);
    inputs
        .map(|(leaf, _)| leaf.tensor.or(leaf.number).ok_or_else(|| problem!("its example inputs are not tensors")))
        .collect()
}

fn summarise(program: &Program, contents: &mut Contents) {
    let (graph, signature) = (&program.graph_module.graph, &program.graph_module.signature);
    let ports = |arguments: &[Argument], specs: &[HashMap<String, Spec>]| {
        let own = arguments
            .iter()
            .zip(specs)
            .filter(|(_, spec)| kind_of(spec).0.starts_with("user_") && !kind_of(spec).0.ends_with("mutation"));
        let port = |(name, number): (&str, Option<DType>)| {
            let meta = graph.tensor_values.get(name);
            Port::new(
                name,
                meta.and_then(|meta| schema::dtype(meta.dtype).ok()).or(number),
                Some(meta.map_or(Vec::new(), schema::TensorMeta::dims)),
            )
        };
        own.filter_map(|(argument, _)| import::binding(argument)).map(port).collect()
    };
    (contents.inputs, contents.outputs) =
        (ports(&graph.inputs, &signature.input_specs), ports(&graph.outputs, &signature.output_specs));
    for node in graph.nodes.iter() {
        contents.count(origin::operator(&node.target));
    }
}

fn kind_of(spec: &HashMap<String, Spec>) -> (&str, &str) {
    spec.iter().next().map_or(("", ""), |(kind, spec)| (kind, spec.target.as_deref().unwrap_or_default()))
}

fn user_input(importer: &mut Importer, scope: &mut Scope, program: &Program, argument: &Argument) -> Result<bool> {
    let Some((name, scalar_type)) = import::binding(argument) else { return Ok(false) };
    let b = &mut importer.builder;
    b.origin = Arc::new(Origin::input(name));
    if let Some(dtype) = scalar_type {
        let value = b.input(name, dtype, Some(Vec::new()), Vec::new());
        scope.bind_number(name, value);
        return Ok(true);
    }
    let meta = scope.meta(name)?;
    require!(!meta.is_complex(), "input `{name}` is complex; pass it through torch.view_as_real");
    let symbol = |size: &schema::SymbolicSize| {
        let name = size.symbol()?;
        let bound = |pick: fn(&schema::Bounds) -> Option<i64>| {
            usize::try_from(pick(program.range_constraints.get(name)?)?).ok()
        };
        // PyTorch records a minimum of 2 for every free size, but accepts 0 and 1.
        let min = bound(|bounds| bounds.min_val).filter(|&min| min > 2).unwrap_or(0);
        Some(Symbol { name: name.to_owned(), min, max: bound(|bounds| bounds.max_val) })
    };
    let value = b.input(name, schema::dtype(meta.dtype)?, Some(meta.dims()), meta.sizes.iter().map(symbol).collect());
    b.name(value, name);
    scope.bind(name, importer.memory.allocate(value));
    Ok(true)
}

fn stored(b: &mut Builder, kind: &str, path: &str, name: &str, tensor: Tensor) -> ValueId {
    let module = path.rsplit_once('.').map_or("", |(module, _)| module).to_owned();
    let (class, constant) = if kind == "parameter" {
        (Class::Parameter, ConstantKind::Parameter)
    } else {
        (Class::Stored, ConstantKind::Stored)
    };
    b.origin = Arc::new(Origin { module, ..Origin::new(class, name, kind.replace("tensor_", "")) });
    let value = b.add(Op::Constant(tensor, constant), &[]);
    b.name(value, name)
}

/// Leaves only the nodes before the first with one of these names, and makes its computed operands the outputs.
fn cut(program: &mut Program, names: &[String]) -> bool {
    let (graph, signature) = (&mut program.graph_module.graph, &mut program.graph_module.signature);
    let Some(stop) = graph.nodes.iter().position(|node| names.contains(&origin::of(node).name)) else { return false };
    let stored = graph.inputs.iter().zip(&signature.input_specs).filter(|(_, spec)| kind_of(spec).0 != "user_input");
    let mut seen: HashSet<&str> = stored.filter_map(|(argument, _)| Some(import::binding(argument)?.0)).collect();
    let operands = graph.nodes[stop].inputs.iter().flat_map(|input| import::bindings(&input.arg)).flatten();
    let tensors = operands.filter(|(name, number)| number.is_none() && seen.insert(name));
    graph.outputs = tensors.map(|(name, _)| Argument::Tensor(schema::Named { name: name.to_owned() })).collect();
    let output = |_| HashMap::from([("user_output".to_owned(), Spec { target: None })]);
    signature.output_specs = graph.outputs.iter().map(output).collect();
    graph.nodes.truncate(stop);
    true
}

pub fn read(archive: &Archive, until: &[String], contents: &mut Contents) -> Result<Imported> {
    let package = Package::new(archive)?;
    let mut program: Program = package.json(&format!("models/{}.json", package.model))?;
    let is_cut = cut(&mut program, until);
    contents.format = "torch.export program".to_owned();
    let example = archive.read(&format!("{}data/sample_inputs/{}.pt", package.root, package.model)).ok();
    Ok(Imported { is_cut, ..import_program(&program, &package.tensors()?, example, contents)? })
}

fn import_program(
    program: &Program,
    tensors: &BTreeMap<String, Result<Tensor>>,
    example: Option<Bytes>,
    contents: &mut Contents,
) -> Result<Imported> {
    let (source, signature) = (&program.graph_module.graph, &program.graph_module.signature);
    summarise(program, contents);
    import::check_support(source)?;
    require!(signature.input_specs.len() == source.inputs.len(), "its signature does not match its graph");

    let (mut importer, mut scope) = (Importer::default(), Scope::new(source));
    let (mut is_input, mut buffers) = (Vec::new(), Vec::<(&str, ValueId, memory::Handle)>::new());
    for (argument, spec) in source.inputs.iter().zip(&signature.input_specs) {
        match (kind_of(spec), argument) {
            (("user_input" | "constant_input", _), _) => {
                is_input.push(user_input(&mut importer, &mut scope, program, argument)?)
            }
            ((kind @ ("parameter" | "buffer" | "tensor_constant"), path), Argument::Tensor(schema::Named { name })) => {
                let (whole, prefix) = (tensors.get(path).cloned(), format!("{path}/"));
                let whole = whole.unwrap_or_else(|| Err(problem!("tensor `{path}` is missing from the archive")));
                let parts =
                    tensors.range(prefix.clone()..).map_while(|(key, own)| Some((key.strip_prefix(&prefix)?, own)));
                let parts = parts.map(|(part, own)| (format!("{name}/{part}"), own.clone()));
                for (name, tensor) in std::iter::once((name.clone(), whole)).chain(parts) {
                    match tensor {
                        Err(problem) => scope.bind_problem(&name, problem),
                        Ok(tensor) => {
                            let value = stored(&mut importer.builder, kind, path, &name, tensor);
                            let handle = importer.memory.allocate(value);
                            scope.bind(&name, handle);
                            buffers.push((path, value, handle));
                        }
                    }
                }
            }
            _ => {}
        }
    }
    importer.run(&mut scope)?;

    for (index, (argument, spec)) in source.outputs.iter().zip(&signature.output_specs).enumerate() {
        let ((kind, path), result) = (kind_of(spec), importer.resolve(&scope, argument));
        let b = &mut importer.builder;
        let value = match result? {
            Arg::Tensor(value) | Arg::Complex(value) | Arg::Symbolic(value) => value,
            Arg::Int(number) => b.literal(Tensor::scalar(number)),
            Arg::Float(number) => b.scalar(DType::F64, number),
            _ => continue,
        };
        match (kind, buffers.iter().find(|buffer| buffer.0 == path)) {
            ("user_output" | "loss_output", _) => {
                let name =
                    import::binding(argument).map_or_else(|| format!("output_{index}"), |(name, _)| name.to_owned());
                b.output(&name, value);
            }
            ("buffer_mutation" | "parameter_mutation", Some(&(_, _, handle))) => {
                importer.memory.write(b, handle, value)?
            }
            _ => {}
        }
    }
    let Importer { mut builder, mut memory, .. } = importer;
    for (_, initial, handle) in buffers {
        let last = memory.read(&mut builder, handle)?;
        if last != initial {
            builder.state(initial, last);
        }
    }
    let graph = builder.finish();
    require!(!graph.outputs.is_empty(), "its graph returns no tensor");
    let mut imported = Imported::new(graph);
    if let Some(saved) = example.filter(|saved| !saved.is_empty()) {
        imported.example = example_inputs(saved, &is_input);
    }
    Ok(imported)
}
