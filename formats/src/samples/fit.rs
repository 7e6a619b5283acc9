//! Matches given tensors to a graph's inputs by name, type and shape.

use std::collections::HashMap;
use std::path::Path;

use driftscope_graph::{DType, Graph, Input, Tensor, did_you_mean};

use super::Sample;
use crate::bytes::Bytes;
use crate::error::{FormatError, Result};

pub struct Given<'a> {
    pub name: Option<String>,
    pub tensor: Tensor,
    pub path: &'a Path,
}

/// Such as `float32 [1, 3, s0]`.
fn expectation(graph: &Graph, input: &Input) -> String {
    let node = &graph[input.value];
    let Some(dims) = &node.dims else { return node.dtype.to_string() };
    let size = |(axis, size): (usize, &Option<usize>)| match (size, input.symbols.get(axis)) {
        (Some(size), _) => size.to_string(),
        (_, Some(Some(symbol))) => symbol.name.split(" (").next().unwrap_or_default().to_owned(),
        _ => "?".to_owned(),
    };
    format!("{} [{}]", node.dtype, dims.iter().enumerate().map(size).collect::<Vec<_>>().join(", "))
}

pub fn signature(graph: &Graph) -> String {
    const SHOWN: usize = 8;
    let mut inputs: Vec<String> = graph
        .inputs
        .iter()
        .take(SHOWN)
        .map(|input| format!("`{}` ({})", input.name, expectation(graph, input)))
        .collect();
    if graph.inputs.len() > SHOWN {
        inputs.push(format!("and {} more", graph.inputs.len() - SHOWN));
    }
    if inputs.is_empty() { "no input".to_owned() } else { inputs.join(", ") }
}

/// A file with no header, which takes its type and shape from the input that it is for.
pub fn raw(bytes: &Bytes, name: Option<&str>, graph: &Graph) -> Result<Tensor> {
    let Some(input) = graph.inputs.iter().find(|input| name.map_or(graph.inputs.len() == 1, |name| name == input.name))
    else {
        refuse!("a raw file needs the name of its input, as NAME=FILE; the model takes {}", signature(graph));
    };
    let node = &graph[input.value];
    let Some(dims) = node.dims.as_ref().filter(|dims| dims.iter().filter(|size| size.is_none()).count() <= 1) else {
        refuse!("a raw file has no shape, and input `{}` has several free sizes; save it with numpy.save", input.name);
    };
    let read_as = |dtype: DType| {
        let known = dims.iter().flatten().fold(dtype.size(), |bytes, &size| bytes.saturating_mul(size));
        bytes.tensor(dtype, dims.iter().map(|size| size.unwrap_or(bytes.len() / known.max(1))).collect()).ok()
    };
    // Qualcomm's tools write float32 whatever the input's type, unless they are told otherwise.
    let floats = match (read_as(node.dtype), read_as(DType::F32)) {
        (Some(_), Some(floats)) if !node.dtype.is_float() && are_meant_as_floats(&floats) => floats,
        (Some(native), _) => return Ok(native),
        (_, Some(floats)) => floats,
        _ => refuse!(
            "its {} bytes do not fit input `{}`, which is {}",
            bytes.len(),
            input.name,
            expectation(graph, input)
        ),
    };
    let tensor = floats.cast(node.dtype);
    require!(
        node.dtype.is_float() || tensor.values::<f64>() == floats.values::<f64>(),
        "it seems to hold float32 values that input `{}` ({}) cannot take; save it with numpy.save, which keeps the type",
        input.name,
        expectation(graph, input)
    );
    Ok(tensor)
}

/// The bits of ids, sizes and pixels read as floats that are vanishingly small, huge or NaN.
fn are_meant_as_floats(floats: &Tensor) -> bool {
    const USUAL_SIZES: std::ops::RangeInclusive<f32> = 1e-9..=1e10;
    let values = floats.values::<f32>();
    let mut others = values.iter().filter(|value| **value != 0.0).peekable();
    others.peek().is_some() && others.all(|value| USUAL_SIZES.contains(&value.abs()))
}

pub fn fit(graph: &Graph, given: &[Given], path: &Path) -> std::result::Result<Sample, FormatError> {
    let mut sample = Sample { inputs: Vec::new(), notes: Vec::new() };
    let order = assign(graph, given, &mut sample.notes).map_err(|problem| problem.of(path))?;
    let mut symbols = HashMap::new();
    for (input, given) in graph.inputs.iter().zip(order) {
        let mut fitted = || {
            let shaped = shaped(graph, input, &given.tensor, &mut sample.notes)?;
            check_symbols(input, shaped.shape(), &mut symbols)?;
            if let Some(encoding) = graph[input.value].encoding.as_ref().filter(|_| shaped.dtype().is_float()) {
                sample.notes.push(format!("input `{}` was quantized with the model's own scale", input.name));
                return driftscope_reference::quantize(&shaped, encoding).map_err(|error| problem!(", and {error}"));
            }
            converted(graph[input.value].dtype, &input.name, shaped, &mut sample.notes)
        };
        let tensor = fitted().map_err(|problem| {
            let expected = expectation(graph, input);
            problem!("input `{}` must be {expected}, but this is {:?}{}", input.name, given.tensor, problem.0)
                .of(given.path)
        })?;
        sample.inputs.push(tensor);
    }
    Ok(sample)
}

/// The tensor for each input.
fn assign<'a>(graph: &Graph, given: &'a [Given<'a>], notes: &mut Vec<String>) -> Result<Vec<&'a Given<'a>>> {
    // A .pte has no names for its inputs, so a file's own cannot be expected to match.
    let is_nameless = graph.inputs.iter().enumerate().all(|(at, input)| input.name == format!("input_{at}"));
    if is_nameless
        && given.iter().all(|each| graph.inputs.iter().all(|input| each.name.as_ref() != Some(&input.name)))
        && given.len() == graph.inputs.len()
    {
        notes.extend(
            (given.len() > 1)
                .then(|| "the model's inputs have no names, so the tensors were taken in the file's order".to_owned()),
        );
        return Ok(given.iter().collect());
    }
    if given.iter().all(|each| each.name.is_none()) {
        let advice = "give a .safetensors or .npz file keyed by input name, or NAME=FILE for each input";
        require!(
            given.len() == graph.inputs.len(),
            "it holds {} unnamed tensor(s), but the model takes {}; {advice}",
            given.len(),
            signature(graph)
        );
        return Ok(given.iter().collect());
    }
    let names = given.iter().filter_map(|each| each.name.as_deref());
    let unused: Vec<&str> = names.filter(|name| graph.inputs.iter().all(|input| input.name != *name)).collect();
    let mut order = Vec::new();
    for input in &graph.inputs {
        match (given.iter().find(|each| each.name.as_ref() == Some(&input.name)), unused.first()) {
            (Some(found), _) => order.push(found),
            (_, Some(stray)) => {
                let suggestion = did_you_mean(stray, graph.inputs.iter().map(|input| input.name.as_str()));
                refuse!("the model has no input `{stray}`: it takes {}{suggestion}", signature(graph));
            }
            _ => refuse!("input `{}` is missing: the model takes {}", input.name, signature(graph)),
        }
    }
    notes.extend(unused.iter().map(|name| format!("`{name}` is not an input of the model, and was ignored")));
    Ok(order)
}

// The problems below finish the sentence that says what was expected.

fn shaped(graph: &Graph, input: &Input, tensor: &Tensor, notes: &mut Vec<String>) -> Result<Tensor> {
    let Some(dims) = &graph[input.value].dims else { return Ok(tensor.clone()) };
    let fits = |shape: &[usize]| {
        shape.len() == dims.len() && dims.iter().zip(shape).all(|(dim, size)| dim.is_none_or(|dim| dim == *size))
    };
    let batched = [&[1], tensor.shape()].concat();
    if fits(tensor.shape()) {
        return Ok(tensor.clone());
    }
    if fits(&batched) {
        notes.push(format!("input `{}` had no batch axis, so one was added", input.name));
        return Ok(tensor.reshaped(batched)?);
    }
    let shape = if batched.len() == dims.len() { &batched } else { tensor.shape() };
    let mut free: Vec<usize> = (0..shape.len()).collect();
    let mut take = |size: usize| free.iter().position(|&axis| shape[axis] == size).map(|at| free.remove(at));
    let known: Option<Vec<Option<usize>>> =
        dims.iter().map(|dim| dim.map_or(Some(None), |size| take(size).map(Some))).collect();
    if let Some(known) = known.filter(|_| shape.len() == dims.len()) {
        let order: Vec<usize> = known.into_iter().map(|axis| axis.unwrap_or_else(|| free.remove(0))).collect();
        let added = if shape.len() > tensor.rank() { "a batch axis and " } else { "" };
        refuse!(
            "; it would fit with {added}its axes transposed to the order {order:?}, so check the layout and save it that way"
        );
    }
    require!(
        shape.is_empty() || !fits(&[&[1], &shape[1..]].concat()),
        "; save each of its {} samples in a file of its own, and give their folder",
        shape[0]
    );
    refuse!("")
}

fn check_symbols<'a>(input: &'a Input, shape: &[usize], seen: &mut HashMap<&'a str, (usize, &'a str)>) -> Result<()> {
    for (symbol, &size) in input.symbols.iter().zip(shape).filter_map(|(symbol, size)| Some((symbol.as_ref()?, size))) {
        let (name, min) = (&symbol.name, symbol.min);
        require!(size >= min, "; the model was exported for {name} of at least {min}");
        if let Some(max) = symbol.max {
            require!(size <= max, "; the model was exported for {name} of at most {max}");
        }
        let (first, other) = *seen.entry(name).or_insert((size, &input.name));
        require!(size == first, "; {name} is {first} in input `{other}`");
    }
    Ok(())
}

fn converted(wanted: DType, name: &str, tensor: Tensor, notes: &mut Vec<String>) -> Result<Tensor> {
    let given = tensor.dtype();
    if given == wanted {
        return Ok(tensor);
    }
    require!(given.is_float() || !wanted.is_float(), "; preprocess it as the model expects, and save it as {wanted}");
    require!(wanted.is_float() || !given.is_float(), "; save it as {wanted}");
    let result = tensor.cast(wanted);
    let (before, after) = (tensor.values::<f64>(), result.values::<f64>());
    let changed = |(before, after): &(&f64, &f64)| {
        if wanted.is_float() { before.is_finite() != after.is_finite() } else { before != after }
    };
    if let Some((value, _)) = before.iter().zip(after.iter()).find(changed) {
        refuse!(", and its value {value:e} does not fit {wanted}");
    }
    notes.push(format!("input `{name}` was converted from {given} to {wanted}"));
    Ok(result)
}
