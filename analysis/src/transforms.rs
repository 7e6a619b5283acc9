//! Proposes transforms for a whole model, each on top of those that have helped.

use std::sync::Arc;

use driftscope_graph::Graph;
use driftscope_measures::judgement::compare_output;
use driftscope_reference::Program;
use driftscope_targets::{Balancing, Change, Edit, Scales, Vector, bias_corrections, float_baseline, joined_outputs};

use crate::Result;
use crate::job::Job;
use crate::lab::OnTarget;

/// What a transformed float model must keep of the original's outputs.
pub const SAME_FUNCTION_DB: f64 = 80.0;
/// A transform that gains less is not worth a changed model.
const LEAST_GAIN_DB: f64 = 0.5;
/// Channels' ranges and means settle on so many samples.
const MOST_SAMPLES: usize = 32;

struct Kind {
    key: &'static str,
    words: &'static str,
    set: fn(&mut Change),
}

/// In the order in which they are made. The vectors of each are for the model as the earlier ones leave it.
const KINDS: [Kind; 5] = [
    Kind {
        key: "split_output",
        words: "return the parts of an output with a scale each",
        set: |own| own.split_output = Some(true),
    },
    Kind { key: "rotate", words: "rotate the residual stream and the value heads", set: |own| own.rotate = Some(true) },
    Kind { key: "smooth", words: "smooth the layers' inputs into their weights", set: |own| own.smooth = Some(true) },
    Kind {
        key: "equalize",
        words: "equalize the channels of the layers' results",
        set: |own| own.equalize = Some(true),
    },
    Kind {
        key: "correct_bias",
        words: "correct the biases for the weights' rounding",
        set: |own| own.correct_bias = Some(true),
    },
];

/// Transforms, as one edit and in words.
pub struct Proposal {
    pub summary: String,
    pub edit: Edit,
}

fn keeps_function(job: &Job, transformed: Graph) -> Result<bool> {
    let inputs = job.calibration_samples().load(0)?;
    let [expected, got] = [float_baseline(job.graph), transformed].map(|graph| Program::new(graph).run(&inputs));
    Ok(expected?.iter().zip(&got?).all(|(expected, got)| compare_output(expected, got).sqnr_db() >= SAME_FUNCTION_DB))
}

/// What one more transform needs after these edits. `None` if the model has no place for it.
fn vectors(job: &Job, subject: &OnTarget, key: &str, edits: &[Edit]) -> Result<Option<Scales>> {
    let (target, samples) = (subject.flow.target, job.calibration_samples());
    let spread = || (0..samples.count()).step_by(samples.count().div_ceil(MOST_SAMPLES)).map(|at| samples.load(at));
    let found = match key {
        "split_output" => return Ok((!joined_outputs(job.graph).is_empty()).then(Scales::new)),
        "rotate" => return Ok(Some(Scales::new())),
        "correct_bias" => {
            let Some(float) = subject.flow_with(edits)?.prepared().cloned() else { return Ok(None) };
            let samples = spread().collect::<Result<Vec<_>>>()?;
            bias_corrections(&Program::new(float), subject.lowered_with(edits)?.fake_quant(), &samples)?
        }
        _ => {
            let graph = job.recipe.edited(edits).transformed(job.graph, target)?.graph;
            let mut balancing = Balancing::new(graph, if key == "smooth" { Vector::Smooth } else { Vector::Equalize });
            spread().try_for_each(|inputs| Result::Ok(balancing.observe(&inputs?)?))?;
            balancing.factors()?
        }
    };
    Ok(Some(found).filter(|found| !found.is_empty()))
}

/// The transforms that add to the `margin` of these edits, which is in dB.
pub fn proposal(
    job: &Job,
    subject: &OnTarget,
    edits: &[Edit],
    margin: &dyn Fn(&[Edit]) -> Option<f64>,
) -> Result<Option<Proposal>> {
    let is_due = job.transforms && subject.flow.needs_calibration();
    let Some(mut best) = is_due.then(|| margin(edits)).flatten() else { return Ok(None) };
    // An earlier transform would make the recipe's own vectors wrong.
    let recipe = job.recipe.edited(edits);
    let first = KINDS.iter().rposition(|kind| recipe.asks_for(kind.key)).map_or(0, |last| last + 1);
    let (mut chosen, mut words, mut products) = (None::<Edit>, Vec::new(), 0);
    for Kind { key, words: own, set } in &KINDS[first..] {
        let with = |edit: Option<&Edit>| Vec::from_iter(edits.iter().chain(edit).cloned());
        let Some(mut tensors) = vectors(job, subject, key, &with(chosen.as_ref()))? else { continue };
        let mut change = Change::NONE;
        if let Some(Edit::Transform(earlier, theirs)) = &chosen {
            change = *earlier;
            tensors.extend(Scales::clone(theirs));
        }
        set(&mut change);
        let edit = Edit::Transform(change, Arc::new(tensors));
        let made = recipe.edited([&edit]).transformed(job.graph, subject.flow.target)?;
        if made.made.get(key).is_some_and(|nodes| nodes.is_empty()) {
            continue;
        }
        let count = made.amendments.iter().filter(|each| each.owner.is_some()).count();
        let graph = made.graph;
        drop(made.amendments);
        if let Some(after) = margin(&with(Some(&edit))).filter(|&after| after >= best + LEAST_GAIN_DB)
            && keeps_function(job, graph)?
        {
            (best, chosen, products) = (after, Some(edit), count);
            words.push(*own);
        }
    }
    Ok(chosen.map(|edit| {
        let added = if products > 0 { format!(" That adds {products} products by a vector.") } else { String::new() };
        let has_vectors = edit.tensors().is_some_and(|own| !own.is_empty());
        let stored = if has_vectors { " Its vectors go in the file beside a recipe that is written." } else { "" };
        Proposal { summary: format!("Transform the model: {}.{added}{stored}", words.join("; ")), edit }
    }))
}
