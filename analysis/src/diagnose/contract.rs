//! Findings for outputs that are wrong whatever their figures are.

use driftscope_measures::judgement::Judgement;

use super::map::Map;
use super::suspect::{Remedy, Suspect, Verdict, describe, grouped};
use crate::SampleSource;
use crate::breach::{Breach, Fault};
use crate::report::Kind;

fn suspect(map: &Map, breach: &Breach, samples: &dyn SampleSource) -> Suspect {
    let (name, origin) = (&breach.name, &map.graph[breach.value].origin);
    let (file, save) =
        (breach.candidate_node.as_ref().unwrap_or(name), "Save the dump again, and see that it is whole.");
    let (kind, summary, advice) = match &breach.fault {
        Fault::Missing => (
            Kind::OpMismatch,
            format!("Output `{name}` is missing: the candidate has none of that name or size."),
            "Export the model with all its outputs.",
        ),
        Fault::Unwritten => (
            Kind::OpMismatch,
            format!("The candidate neither writes the buffer `{name}` nor returns it, so later calls would differ."),
            "Keep the buffer's update in the export, or make the buffer an input and an output.",
        ),
        Fault::Size([own, other]) => (
            Kind::OpMismatch,
            format!(
                "Output `{name}` has another size: its shape is {other:?} in the candidate, and {own:?} in the baseline."
            ),
            "Give this output the baseline's shape: look at the axes and sizes of the nodes that make it.",
        ),
        Fault::Transposed(order) => (
            Kind::Layout,
            format!("Output `{name}` is transposed: it has the right values, with its axes taken as {order:?}."),
            "Give this output the baseline's order of axes.",
        ),
        Fault::Swapped(other) => (
            Kind::Layout,
            format!("The outputs are swapped: in the place of `{name}` the candidate has the values of `{other}`."),
            "Return the outputs under the baseline's names, and in its order.",
        ),
        Fault::FileMissing { sample } => (
            Kind::OpMismatch,
            format!(
                "The dump's file for `{file}` is missing in {}, although other samples have it.",
                samples.name(*sample)
            ),
            save,
        ),
        Fault::FileSize { sample, shape, found } => (
            Kind::OpMismatch,
            format!(
                "The dump's file for `{file}` {found} in {}, and {} has the shape {shape:?}.",
                samples.name(*sample),
                describe(origin)
            ),
            save,
        ),
    };
    let mut suspect = Suspect::new(kind, vec![origin.clone()], summary).remedy(Remedy::advice(advice));
    suspect.candidate_node.clone_from(&breach.candidate_node);
    let is_output = map.graph.results().any(|result| result == breach.value);
    suspect.note("output", is_output.then_some(name));
    // Only a swap is no fault of the nodes themselves, so that the search must leave them out.
    let suspect = if let Fault::Swapped(_) = breach.fault { suspect } else { suspect.untestable() };
    suspect.judged(Verdict::Certain).ranked_at(f64::NEG_INFINITY)
}

/// One finding for each way of being wrong.
pub fn breaches<'a>(map: &Map, all: impl Iterator<Item = &'a Breach>, samples: &dyn SampleSource) -> Vec<Suspect> {
    let joined = |alike: Vec<&Breach>| {
        let mut first = suspect(map, alike[0], samples);
        for repeat in alike[1..].iter() {
            first.absorb(suspect(map, repeat, samples));
        }
        first
    };
    grouped(all, |breach| std::mem::discriminant(&breach.fault)).into_iter().map(joined).collect()
}

/// An output that holds NaN in the baseline already, traced to where that is born.
pub fn broken_baseline(map: &Map) -> Option<Suspect> {
    let output = map.outputs.iter().find(|output| output.stats.baseline.nan > 0)?;
    let source = map.trace(output.value, |row| row.accumulated.baseline.nan > 0);
    let origin = &map.graph[source].origin;
    let summary = format!(
        "{} holds NaN in the baseline already, and it reaches output `{}`. No candidate can be right until the model is.",
        describe(origin),
        output.name
    );
    let advice = Remedy::advice("Mend the float model or its inputs at this node first.");
    let mut suspect = Suspect::new(Kind::Nonfinite, vec![origin.clone()], summary)
        .with("output", &output.name)
        .remedy(advice)
        .untestable()
        .judged(Verdict::Certain);
    suspect.record_alone(Judgement::RUINED);
    Some(suspect)
}
