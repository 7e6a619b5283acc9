//! What can be said of a `.pte` without running it: its signature, its delegates, and single instructions.

use std::path::Path;

use serde::Serialize;

use super::schema::{Action, Backend, Method, Step, Value, scalar_type};
use super::{origin, recorded_origins, signatures};
use crate::artifact::Reading;
use crate::bytes::Bytes;
use crate::contents::{Contents, Delegate, Port};
use crate::error::{FormatError, Result};
use crate::flatbuffer::Table;

fn port(method: &Method, name: String, index: usize) -> Option<Port> {
    method.tensor(index).map(|tensor| Port::new(name, scalar_type(tensor.element).ok(), Some(tensor.dims())))
}

pub fn summarise(method: &Method, contents: &mut Contents) {
    let ports = |kind: &str, indices: &[usize]| {
        indices.iter().enumerate().filter_map(|(at, &index)| port(method, format!("{kind}_{at}"), index)).collect()
    };
    (contents.format, contents.methods) = ("ExecuTorch program".to_owned(), method.names.clone());
    (contents.inputs, contents.outputs) = (ports("input", &method.inputs), ports("output", &method.outputs));
    for (position, step) in method.steps.iter().enumerate() {
        contents.count(&origin(method, position, &Default::default()).op);
        if let Action::Delegate(index) = step.action {
            contents.delegates.push(delegate(method, step, &method.backends[index]));
        }
    }
}

/// Qualcomm's settings are a FlatBuffer that starts with the chip.
fn qualcomm_chip(options: &[u8]) -> Option<String> {
    let chip = Table::root(options).ok()?.table(0).ok()??;
    let htp = chip.table(1).ok()??;
    Some(format!(
        "soc_model {}, v{}, {} MB of VTCM",
        chip.scalar::<i32>(0).ok()?,
        htp.scalar::<i32>(0).ok()?,
        htp.scalar::<u32>(1).ok()?
    ))
}

fn delegate(method: &Method, step: &Step, backend: &Backend) -> Delegate {
    let setting = |(key, value): &(String, Vec<u8>)| {
        let text = str::from_utf8(value).ok().filter(|text| !text.contains(char::is_control)).map(str::to_owned);
        (
            key.clone(),
            text.or_else(|| qualcomm_chip(value).filter(|_| key == "qnn_compile_spec"))
                .unwrap_or(format!("{} bytes", value.len())),
        )
    };
    // The scales are arguments of the calls that quantize for the delegate and dequantize after it.
    let encoding = |index: usize| {
        method.steps.iter().find_map(|other| match (&other.action, &other.arguments[..]) {
            (Action::Kernel(kernel), &[input, scale, zero_point, .., output])
                if kernel.contains("quantize_per_tensor") && [input, output].contains(&index) =>
            {
                Some(format!(", scale {}, zero point {}", shown(method, scale), shown(method, zero_point)))
            }
            _ => None,
        })
    };
    let boundary = step.arguments.iter().filter_map(|&index| {
        Some(format!("{}{}", port(method, String::new(), index)?, encoding(index).unwrap_or_default()))
    });
    let runnable = backend.data.get(4..8) == Some(b"TOSA") || crate::xnnpack::Delegate::is_in(&backend.data);
    Delegate {
        backend: backend.id.clone(),
        instruction: step.name.clone(),
        runnable,
        settings: backend.settings.iter().map(setting).collect(),
        boundary: boundary.collect(),
    }
}

pub fn check_delegates(delegates: &[Delegate]) -> Result<()> {
    let Some(first) = delegates.iter().find(|delegate| !delegate.runnable) else { return Ok(()) };
    let advice = match first.backend.as_str() {
        "QnnBackend" => "Bring the quantized .pt2 or the ETRecord, and use --target htp",
        "EthosUBackend" | "VgfBackend" => {
            "Bring the quantized .pt2 with --target tosa, or the .tosa file from `dump_intermediate_artifacts_to`"
        }
        _ => "Bring the .pt2 or the ETRecord, or lower the model again without this partitioner",
    };
    let settings: String = first.settings.iter().map(|(key, value)| format!("\n  {key}: {value}")).collect();
    let boundary: String = first.boundary.iter().take(8).map(|tensor| format!("\n  boundary: {tensor}")).collect();
    refuse!(
        "instruction {} calls {}, whose compiled graph cannot be run here{settings}{boundary}\n{advice}. A dump from the device can be compared with either.",
        first.instruction,
        first.backend
    )
}

fn shown(method: &Method, index: usize) -> String {
    let item = |&item: &i64| match method.values.get(item as usize) {
        Some(Value::List(_)) | None => "None".to_owned(),
        _ => shown(method, item as usize),
    };
    match &method.values[index] {
        Value::None => "None".to_owned(),
        Value::Int(value) => value.to_string(),
        Value::Bool(value) => value.to_string(),
        Value::Float(value) => format!("{value:?}"),
        Value::Text(text) => format!("{text:?}"),
        Value::Floats(values) => format!("{values:?}"),
        Value::Bools(values) => format!("{values:?}"),
        Value::List(items) => format!("[{}]", items.iter().map(item).collect::<Vec<_>>().join(", ")),
        Value::Tensor(tensor) => format!(
            "{} {}{:?}",
            Port::new("", scalar_type(tensor.element).ok(), None).dtype,
            if tensor.is_dynamic { "up to " } else { "" },
            tensor.sizes
        ),
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Instruction {
    pub instruction: String,
    pub op: String,
    /// With an ETRecord, these are the exported program's.
    pub node: String,
    pub module: String,
    pub source: Option<String>,
    pub operands: Vec<Operand>,
    pub results: Vec<String>,
    /// What a kernel might refuse.
    pub remarks: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Operand {
    pub name: String,
    pub value: String,
    /// For a tensor: the input, constant, buffer or instruction that it comes from.
    pub from: Option<String>,
}

fn source_of(method: &Method, position: usize, index: usize) -> Option<String> {
    let tensor = method.tensor(index)?;
    let same = |other: &usize| method.place(*other) == method.place(index);
    let writes = |step: &Step| match &step.action {
        Action::Kernel(kernel) => method
            .results(
                step,
                signatures::find(kernel).map_or(step.arguments.len().saturating_sub(1), |(_, names)| names.len()),
            )
            .iter()
            .any(same),
        _ => step.arguments.iter().any(same),
    };
    Some(match (method.steps[..position].iter().rposition(writes), method.inputs.iter().position(same)) {
        _ if tensor.has_data() && tensor.address.is_none() => {
            format!("constant {}", tensor.name.as_deref().unwrap_or_default()).trim_end().to_owned()
        }
        (Some(writer), _) => {
            format!("instruction {} ({})", method.steps[writer].name, origin(method, writer, &Default::default()).op)
        }
        (_, Some(input)) => format!("input {input}"),
        _ => "a mutable buffer".to_owned(),
    })
}

fn remarks(method: &Method, names: &[&str], arguments: &[usize]) -> Vec<String> {
    let combined =
        names.iter().zip(arguments).filter(|(name, _)| names.contains(&"other") && ["self", "other"].contains(name));
    let [left, right] = combined.filter_map(|(_, &index)| method.tensor(index)).collect::<Vec<_>>()[..] else {
        return Vec::new();
    };
    let broadcast = (left.sizes != right.sizes).then(|| {
        format!("It broadcasts {:?} against {:?} implicitly, which older portable kernels refuse for some operators. Expand both to one shape before it, or update the runtime.", left.sizes, right.sizes)
    });
    let types = [left, right].map(|tensor| Port::new("", scalar_type(tensor.element).ok(), None).dtype);
    let mixed = (left.element != right.element).then(|| {
        format!(
            "It mixes {} and {}, which a kernel built for fewer types refuses. Convert one operand before it.",
            types[0], types[1]
        )
    });
    broadcast.into_iter().chain(mixed).collect()
}

/// One instruction, named `chain:index`.
pub fn instruction(path: &Path, reading: &Reading, name: &str) -> std::result::Result<Instruction, FormatError> {
    let read = || {
        let bytes = Bytes::open(path)?;
        require!(bytes.get(4..8) == Some(b"ET12"), "only a .pte has instructions");
        let method = Method::read(&bytes, reading.method.as_deref())?;
        let Some(position) = method.steps.iter().position(|step| step.name == name) else {
            refuse!(
                "method `{}` has no instruction `{name}`: its last is {}",
                method.names[0],
                method.steps.last().map_or("none", |step| &step.name)
            );
        };
        let (step, origin) = (&method.steps[position], origin(&method, position, &recorded_origins(reading, &method)?));
        let names = signatures::find(&origin.op).map(|(_, names)| names);
        let count = names.as_ref().map_or(step.arguments.len(), Vec::len);
        let operand = |(at, &index): (usize, &usize)| Operand {
            name: names.as_ref().map_or(format!("argument {at}"), |names| names[at].to_owned()),
            value: shown(&method, index),
            from: source_of(&method, position, index),
        };
        Ok(Instruction {
            instruction: step.name.clone(),
            operands: step.arguments.iter().take(count).enumerate().map(operand).collect(),
            results: method.results(step, count).into_iter().map(|index| shown(&method, index)).collect(),
            remarks: remarks(&method, &names.unwrap_or_default(), &step.arguments),
            op: origin.op,
            node: origin.name,
            module: origin.module,
            source: origin.source,
        })
    };
    read().map_err(|problem| problem.of(path))
}
