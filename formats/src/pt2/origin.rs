//! A node's name, module and source line, from PyTorch's metadata strings.

use driftscope_graph::{Class, Origin};

use super::import::bindings;
use super::schema::{Argument, Node};

pub fn of(node: &Node) -> Origin {
    let result = || node.outputs.iter().flat_map(bindings).flatten().map(|(name, _)| name.to_owned()).next();
    Origin {
        module: node.metadata.nn_module_stack.as_deref().and_then(module).unwrap_or_default().to_owned(),
        source: node.metadata.stack_trace.as_deref().and_then(source),
        settings: node.inputs.iter().filter_map(|own| Some((own.name.clone(), written(&own.arg)?))).collect(),
        ..Origin::new(Class::Torch, node.name.clone().or_else(result).unwrap_or_default(), operator(&node.target))
    }
}

/// An argument's value in words, if the program states it.
fn written(argument: &Argument) -> Option<String> {
    Some(match argument {
        Argument::Int(value) => value.to_string(),
        Argument::Ints(values) => format!("{values:?}"),
        Argument::Float(value) => value.value().ok()?.to_string(),
        Argument::Bool(value) => value.to_string(),
        Argument::Text(text) => text.clone(),
        _ => return None,
    })
}

pub fn operator(target: &str) -> &str {
    target.split_once(".ops.").map_or(target, |(_, operator)| operator)
}

/// The innermost path of `key,path,type;key,path,type`.
fn module(stack: &str) -> Option<&str> {
    let path = stack.rsplit(';').next()?.rsplit(',').nth(1)?;
    Some(path).filter(|path| !path.starts_with("_empty_nn_module_stack"))
}

/// The innermost frame that is not PyTorch's own, since that is the line a user can change.
pub fn source(trace: &str) -> Option<String> {
    let frames: Vec<(&str, &str, &str)> = trace
        .split("File \"")
        .filter_map(|frame| {
            let (path, rest) = frame.split_once("\", line ")?;
            let path = path.rsplit_once("-packages/").map_or(path, |(_, inside)| inside);
            Some((path, rest.split(',').next()?, rest.lines().nth(1).unwrap_or_default().trim()))
        })
        .collect();
    let (path, line, code) = frames.iter().rfind(|frame| !frame.0.starts_with("torch/")).or(frames.last())?;
    Some(if code.is_empty() { format!("{path}:{line}") } else { format!("{path}:{line}: {code}") })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_source_is_the_innermost_line_outside_torch() {
        let trace = "File \"net.py\", line 9, in forward\n    y = self.fc(x)\n  \
            File \"env/site-packages/torch/nn/modules/linear.py\", line 134, in forward\n    return F.linear(x)";
        assert_eq!(super::source(trace).as_deref(), Some("net.py:9: y = self.fc(x)"));
    }
}
