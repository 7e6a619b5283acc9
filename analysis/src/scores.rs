//! A comparison in its user's terms: the task's metric, and the samples that fare worst.

use driftscope_graph::{Graph, Tensor};
use driftscope_measures::OutputRow;
use driftscope_measures::task::{Answer, Answers, Tally};

use crate::report::{Task, WorstSample};
use crate::{Number, SampleSource};

const WORST_SAMPLES: usize = 6;
/// Of a text or of a sample's boxes.
const SHOWN_ITEMS: usize = 40;

struct Ranked {
    sample: usize,
    sqnr_db: f64,
    answers: Option<Answers>,
}

#[derive(Default)]
pub struct Scores {
    tally: Tally,
    classes: usize,
    /// The worst first: those whose answer is lost, and then by their figure.
    worst: Vec<Ranked>,
    pub task: Option<Task>,
}

fn in_words(answer: &Answer, samples: &dyn SampleSource) -> Option<String> {
    let name = |class: usize| samples.class_name(class).map_or_else(|| format!("class {class}"), str::to_owned);
    let listed = |items: &[usize], word: &dyn Fn(usize) -> String, between: &str| {
        let shown = items
            .iter()
            .take(SHOWN_ITEMS)
            .map(|&own| word(own))
            .chain((items.len() > SHOWN_ITEMS).then(|| "...".to_owned()));
        if items.is_empty() { "nothing".to_owned() } else { shown.collect::<Vec<_>>().join(between) }
    };
    match answer {
        Answer::None => None,
        Answer::Class(class) => Some(name(*class)),
        Answer::Tokens(tokens) => {
            Some(listed(tokens, &|own| samples.class_name(own).map_or_else(|| own.to_string(), str::to_owned), " "))
        }
        Answer::Boxes(classes) => Some(listed(classes, &name, ", ")),
    }
}

impl Scores {
    /// Adds a sample that `outputs` have had added.
    pub fn add(
        &mut self,
        graph: &Graph,
        outputs: &[&OutputRow],
        both: [&[&Tensor]; 2],
        samples: &dyn SampleSource,
        sample: usize,
    ) {
        let has_labels = sample == 0 && (0..samples.count()).any(|own| samples.label(own).is_some());
        let answers = self.tally.add(graph, outputs, both, samples.label(sample), has_labels);
        self.classes = self.tally.output().and_then(|at| both[0].get(at)).map_or(0, |own| own.len());
        let sqnr_db = outputs.iter().map(|own| own.latest_db).fold(f64::INFINITY, f64::min);
        self.worst.push(Ranked { sample, sqnr_db, answers });
        let change = |own: &Ranked| own.answers.as_ref().map_or(0.0, |answers| answers.change.min(0.0));
        self.worst.sort_by(|a, b| change(a).total_cmp(&change(b)).then(a.sqnr_db.total_cmp(&b.sqnr_db)));
        self.worst.truncate(WORST_SAMPLES);
    }

    /// After the last sample. With a limit on the drop, the task's output is judged by that from now on.
    pub fn conclude(&mut self, outputs: &mut [OutputRow]) {
        let Some(output) = self.tally.output().and_then(|at| outputs.get_mut(at)) else { return };
        self.task = self.tally.task(&output.name, self.classes, output.limits.max_drop);
        if let Some(task) = &self.task {
            output.judge_by(task);
        }
    }

    /// Those that have a file, if there are several samples.
    pub fn worst_samples(&self, samples: &dyn SampleSource) -> Vec<WorstSample> {
        let described = |Ranked { sample, sqnr_db, answers }: &Ranked| {
            Some(WorstSample {
                file: samples.file(*sample)?,
                sqnr_db: Number(*sqnr_db),
                label: samples.label(*sample).and_then(|class| in_words(&Answer::Class(class), samples)),
                baseline: answers.as_ref().and_then(|own| in_words(&own.baseline, samples)),
                candidate: answers.as_ref().and_then(|own| in_words(&own.candidate, samples)),
                thumbnail: samples.thumbnail(*sample),
            })
        };
        self.worst
            .iter()
            .filter(|own| samples.count() > 1 && own.sqnr_db < f64::INFINITY)
            .filter_map(described)
            .collect()
    }
}
