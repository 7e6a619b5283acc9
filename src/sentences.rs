//! Sentences for a text encoder, one a line or as JSON Lines.

use std::path::Path;

use driftscope_graph::{Graph, Tensor};
use serde_json::Value;

use crate::Error;
use crate::setup::read_text;
use crate::text::Tokenizer;

/// The keys of a sentence, each with that of the second of a pair.
const KEYS: [[&str; 2]; 6] = [
    ["text", "text_pair"],
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question", "context"],
    ["question", "sentence"],
    ["sentence", "text_pair"],
];

pub struct Sentence {
    /// Counted from 1.
    pub line: usize,
    texts: (String, Option<String>),
    pub label: Option<String>,
}

pub fn is_json_lines(path: &Path) -> bool {
    path.extension().is_some_and(|own| ["jsonl", "ndjson"].iter().any(|known| own.eq_ignore_ascii_case(known)))
}

fn of_json(line: usize, json: &Value) -> Option<Sentence> {
    let field = |key: &str| {
        json.as_object()?.iter().find(|(own, _)| own.trim().eq_ignore_ascii_case(key)).map(|(_, value)| value)
    };
    let text = |key: &str| Some(field(key)?.as_str()?.to_owned());
    let pair = KEYS.iter().find_map(|[first, second]| Some((text(first)?, Some(text(second)?))));
    let single = || Some((json.as_str().map(str::to_owned).or(text("text")).or(text("sentence"))?, None));
    let label = field("label")
        .filter(|own| !own.is_null())
        .map(|own| own.as_str().map_or_else(|| own.to_string(), str::to_owned));
    Some(Sentence { line, texts: pair.or_else(single)?, label })
}

pub fn read_sentences(path: &Path) -> Result<Vec<Sentence>, Error> {
    let text = read_text(path)?.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let lines = (1..).zip(text.split(['\n', '\r']).map(str::trim)).filter(|(_, own)| !own.is_empty());
    let sentence = |(line, own): (usize, &str)| {
        if !is_json_lines(path) {
            return Ok(Sentence { line, texts: (own.to_owned(), None), label: None });
        }
        let problem = |cause: &str| Error::in_file(path, format!("line {line}: {cause}"));
        let json =
            serde_json::from_str(own).map_err(|error| problem(&format!("expected one JSON value a line: {error}")))?;
        of_json(line, &json).ok_or_else(|| problem("expected a string, or an object with one as `text` or `sentence`"))
    };
    let all = lines.map(sentence).collect::<Result<Vec<_>, _>>()?;
    if all.is_empty() { Err(Error::in_file(path, "this text is empty")) } else { Ok(all) }
}

/// Makes a model's inputs of sentences.
pub struct Encoder<'a> {
    graph: &'a Graph,
    tokenizer: Tokenizer,
    tokens: usize,
    /// The model's own, or the least that it takes.
    least_length: usize,
}

impl<'a> Encoder<'a> {
    pub fn new(graph: &'a Graph, model: &Path, tokenizer: &Tokenizer) -> Result<Self, Error> {
        let named = graph.inputs.iter().position(|input| input.name.ends_with("input_ids"));
        let tokens = named.or(graph.token_input()).ok_or_else(|| Error::in_file(model, "it has no input of tokens"))?;
        let (input, node) = (&graph.inputs[tokens], &graph[graph.inputs[tokens].value]);
        let axis = node.rank().unwrap_or(2).saturating_sub(1);
        if (0..axis).any(|batch| node.size(batch) > Some(1)) {
            return Err(Error::in_file(model, "it takes several sentences at once; export it with a batch of one"));
        }
        let symbol = input.symbols.get(axis).and_then(Option::as_ref);
        let least_length = node.size(axis).or(symbol.map(|own| own.min)).unwrap_or(1);
        let tokenizer = tokenizer.cutting_at(node.size(axis).or(symbol.and_then(|own| own.max)))?;
        Ok(Self { graph, tokenizer, tokens, least_length })
    }

    /// Also says whether the sentence was cut.
    pub fn inputs(&self, sentence: &Sentence, model: &Path) -> Result<(Vec<Tensor>, bool), Error> {
        let (first, second) = &sentence.texts;
        let encoded = self.tokenizer.sentence(first, second.as_deref())?;
        let length = encoded.len().max(self.least_length);
        let fill = |(at, input): (usize, &driftscope_graph::Input)| {
            let (name, node) = (input.name.to_lowercase(), &self.graph[input.value]);
            let positions = Vec::from_iter(0..length as u32);
            let (values, padding) = match () {
                () if at == self.tokens => (encoded.get_ids(), self.tokenizer.padding()),
                () if name.contains("mask") && node.rank() <= Some(2) => (encoded.get_attention_mask(), 0),
                () if name.contains("type") || name.contains("segment") => (encoded.get_type_ids(), 0),
                () if name.contains("position") => (&positions[..], 0),
                () => {
                    let problem = format!(
                        "input `{}` is none of tokens, mask, token types and positions; save the samples as tensors",
                        input.name
                    );
                    return Err(Error::in_file(model, problem));
                }
            };
            let padded = values.iter().copied().chain(std::iter::repeat(padding)).take(length).map(i64::from);
            let shape = [vec![1; node.rank().unwrap_or(2).saturating_sub(1)], vec![length]].concat();
            Ok(Tensor::new(shape, padded.collect()).cast(node.dtype))
        };
        Ok((
            self.graph.inputs.iter().enumerate().map(fill).collect::<Result<_, _>>()?,
            !encoded.get_overflowing().is_empty(),
        ))
    }
}
