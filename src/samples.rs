//! The user's samples, with their labels, as the analysis reads them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use driftscope_analysis::{AnalysisError, Progress, SampleSource, text_samples};
use driftscope_formats::{Artifact, Samples};
use driftscope_graph::{ErrorKind, Graph, Tensor};
use driftscope_media::Preprocess;
use driftscope_targets::parse_versioned;
use rayon::prelude::*;

use crate::Error;
use crate::classes::Classes;
use crate::error::passed_on;
use crate::labels::Labels;
use crate::sentences::{Encoder, is_json_lines, read_sentences};
use crate::setup::{Setup, failure, file_name, read_text};
use crate::text::{Tokenizer, text_files};

const NAMED_FAILURES: usize = 5;

fn read_preprocess(path: &Path) -> Result<Preprocess, Error> {
    let text = read_text(path)?;
    let text = text.trim_start_matches('\u{feff}');
    let steps = match text.trim_start().starts_with('{') {
        true => {
            serde_json::from_str(text).map_err(|error| error.to_string()).and_then(|json| Preprocess::of_config(&json))
        }
        false => parse_versioned::<Preprocess>(text, "a preprocessing file")
            .map_err(|error| error.to_string())
            .and_then(Preprocess::checked),
    };
    steps.map_err(|problem| Error::in_file(path, problem))
}

/// An encoder's text has a sentence a line. A language model's is cut into as many samples as it fills.
fn of_text(path: &Path, tokenizer: &Tokenizer, artifact: &Artifact, is_calibration: bool) -> Result<Samples, Error> {
    if !is_json_lines(path) && !tokenizer.closes_sentences() {
        // Only calibration can be given buffers: a second artifact would not get them.
        let made = text_samples(&artifact.graph, &tokenizer.tokens(&read_text(path)?)?, is_calibration);
        let made = made.map_err(|error| failure(&artifact.path, error))?;
        if made.samples.is_empty() {
            return Err(Error::in_file(path, "this text is empty"));
        }
        let mut samples = Samples::of(made.samples);
        samples.notes.extend(made.note);
        return Ok(samples);
    }
    let (encoder, mut lines, mut cut) = (Encoder::new(&artifact.graph, &artifact.path, tokenizer)?, Vec::new(), 0);
    for sentence in read_sentences(path)? {
        let (inputs, is_cut) = encoder.inputs(&sentence, &artifact.path)?;
        lines.push((sentence.line, inputs));
        cut += usize::from(is_cut);
    }
    let mut samples = Samples::of_lines(path, lines);
    samples.notes.extend(
        (cut > 0).then(|| format!("{cut} of the sentences in `{}` were cut to the model's length", file_name(path))),
    );
    Ok(samples)
}

/// How many classes the model's first output with one row of scores has.
fn class_count(graph: &Graph) -> Option<usize> {
    let row = |dims: &Vec<Option<usize>>| match dims.iter().flatten().filter(|&&size| size > 1).collect::<Vec<_>>()[..]
    {
        [&classes] => Some(classes),
        _ => None,
    };
    graph.outputs.iter().find_map(|output| row(graph[output.value].dims.as_ref()?))
}

impl Setup {
    pub(crate) fn tokenizer(&self) -> Result<Option<Tokenizer>, Error> {
        self.spare(self.tokenizer.iter().flat_map(|path| Tokenizer::files(path)))?;
        self.tokenizer.as_deref().map(Tokenizer::open).transpose()
    }

    /// A folder of classes, or lines with labels, serve as the inputs if no others are given.
    pub(crate) fn input_paths(&self) -> &[PathBuf] {
        let labelled =
            self.labels.as_ref().filter(|own| self.inputs.is_empty() && (own.is_dir() || is_json_lines(own)));
        labelled.map_or(&self.inputs, std::slice::from_ref)
    }

    pub(crate) fn find(&self, paths: &[PathBuf], artifact: &Artifact) -> Result<Samples, Error> {
        self.spare(paths.iter().chain(&self.preprocess))?;
        let steps = self.preprocess.as_deref().map(read_preprocess).transpose()?.map(Arc::new);
        let ((texts, others), tokenizer) = (text_files(paths), self.tokenizer()?);
        if let Some(lines) = paths.iter().find(|path| tokenizer.is_none() && is_json_lines(path)) {
            return Err(
                Error::in_file(lines, "sentences need the model's --tokenizer").with_kind(ErrorKind::InvalidOptions)
            );
        }
        let Some(tokenizer) = tokenizer.filter(|_| !texts.is_empty()) else {
            return Samples::preprocessed(paths, steps, artifact).map_err(Error::of);
        };
        self.spare(&texts)?;
        let mut all = Samples::of(Vec::new());
        for path in texts {
            all = all.followed_by(of_text(&path, &tokenizer, artifact, std::ptr::eq(paths, &*self.calibration))?);
        }
        Ok(if others.is_empty() {
            all
        } else {
            all.followed_by(Samples::preprocessed(&others, steps, artifact).map_err(Error::of)?)
        })
    }

    pub(crate) fn inputs<'a>(&self, artifact: &'a Artifact, progress: &dyn Progress) -> Result<Source<'a>, Error> {
        let found = self.find(self.input_paths(), artifact)?;
        self.spare(found.files())?;
        self.labelled(self.source(found.limited(self.limit.unwrap_or(usize::MAX)), artifact, progress)?)
    }

    pub(crate) fn calibration<'a>(
        &self,
        artifact: &'a Artifact,
        progress: &dyn Progress,
    ) -> Result<Option<Source<'a>>, Error> {
        (!self.calibration.is_empty())
            .then(|| self.source(self.find(&self.calibration, artifact)?, artifact, progress))
            .transpose()
    }

    /// A bad file is better found now than after minutes of work, and all of them at once.
    pub(crate) fn source<'a>(
        &self,
        samples: Samples,
        artifact: &'a Artifact,
        progress: &dyn Progress,
    ) -> Result<Source<'a>, Error> {
        self.spare(samples.files())?;
        let notes = Mutex::new(samples.notes.clone());
        let source = Source { samples, artifact, notes, labels: Vec::new(), classes: self.class_names()? };
        progress.start("reading the samples", Some(source.count()));
        let failure = |index: usize| {
            progress.advance();
            Some((index, source.load(index).err()?))
        };
        let mut failures = (0..source.count()).into_par_iter().filter_map(failure).collect::<Vec<_>>().into_iter();
        let Some((_, first)) = failures.next() else { return Ok(source) };
        let others = Vec::from_iter(failures.map(|(index, _)| format!("`{}`", source.file(index).unwrap_or_default())));
        match first {
            AnalysisError::File(kind, problem) if !others.is_empty() && others.len() + 1 < source.count() => {
                let named = others[..others.len().min(NAMED_FAILURES)].join(", ");
                Err(Error::of(AnalysisError::File(
                    kind,
                    format!("{problem}. {} more cannot be read, such as {named}", others.len()),
                )))
            }
            _ => Err(Error::of(first)),
        }
    }

    /// From `--classes`, or else from the model's `config.json` beside its preprocessing or its tokenizer.
    fn class_names(&self) -> Result<Classes, Error> {
        self.spare(&self.classes)?;
        let mut beside = self.preprocess.iter().chain(&self.tokenizer).map(|path| path.with_file_name("config.json"));
        let found = || Ok(beside.find_map(|path| Classes::read(&path).ok()).unwrap_or_default());
        self.classes.as_deref().map_or_else(found, Classes::read)
    }

    pub(crate) fn labelled<'a>(&self, mut source: Source<'a>) -> Result<Source<'a>, Error> {
        let count = class_count(&source.artifact.graph);
        if count.is_some_and(|count| count != source.classes.count()) {
            if let Some(path) = &self.classes {
                return Err(Error::in_file(
                    path,
                    format!("it has {} classes, and the model {}", source.classes.count(), count.unwrap_or(0)),
                ));
            }
            source.classes = Classes::default();
        }
        let Some(path) = &self.labels else { return Ok(source) };
        self.spare([path])?;
        let labels = Labels::read(path, self.preprocess.is_some())?;
        if let Some(sorted) = labels.own_classes(count).filter(|_| source.classes.count() == 0) {
            source.classes = sorted;
            source.note(
                "the classes were numbered by the sorted order of their names; --classes gives another".to_owned(),
            );
        }
        let file = |index: usize| source.samples.path(index).unwrap_or_else(|| source.name(index));
        let classes = (0..source.count()).map(|index| labels.class(&file(index), &source.classes, count));
        let classes = classes.collect::<Result<Vec<_>, _>>()?;
        let unlabelled = Vec::from_iter((0..classes.len()).filter(|&index| classes[index].is_none()));
        match unlabelled[..] {
            [] => {}
            _ if unlabelled.len() == classes.len() => return Err(labels.none_matches(&file(0))),
            [first, ..] => source.note(format!(
                "{} of the samples, such as `{}`, have no label and do not count for the accuracy",
                unlabelled.len(),
                file(first)
            )),
        }
        Ok(Source { labels: classes, ..source })
    }
}

pub(crate) struct Source<'a> {
    pub samples: Samples,
    artifact: &'a Artifact,
    notes: Mutex<Vec<String>>,
    /// By sample, if there are any.
    labels: Vec<Option<usize>>,
    classes: Classes,
}

impl Source<'_> {
    fn note(&self, note: String) {
        let mut notes = self.notes.lock().unwrap_or_else(PoisonError::into_inner);
        if !notes.contains(&note) {
            notes.push(note);
        }
    }

    /// What was changed to make the samples fit, in an order that does not depend on the threads.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = self.notes.lock().unwrap_or_else(PoisonError::into_inner).clone();
        notes.sort();
        notes.iter().map(|note| format!("Note: {note}.")).collect()
    }
}

impl SampleSource for Source<'_> {
    fn count(&self) -> usize {
        self.samples.count()
    }

    fn load(&self, index: usize) -> Result<Vec<Tensor>, AnalysisError> {
        let sample = self.samples.load(index, self.artifact).map_err(passed_on)?;
        for note in sample.notes {
            self.note(note);
        }
        Ok(sample.inputs)
    }

    fn name(&self, index: usize) -> String {
        match self.samples.path(index) {
            Some(_) => format!("sample {index} (`{}`)", self.samples.name(index)),
            None => format!("sample {index}"),
        }
    }

    fn file(&self, index: usize) -> Option<String> {
        self.samples.path(index)
    }

    fn label(&self, index: usize) -> Option<usize> {
        *self.labels.get(index)?
    }

    fn class_name(&self, class: usize) -> Option<&str> {
        self.classes.name(class)
    }

    fn thumbnail(&self, index: usize) -> Option<String> {
        self.samples.thumbnail(index)
    }
}
