//! Text to tokens and back, and chat templates.

use std::path::{Path, PathBuf};

use driftscope_analysis::Vocabulary;
use serde_json::Value;

use crate::Error;
use crate::setup::read_text;

const CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";

/// The tokens that end a text or a turn in the common families.
const ENDS: [&str; 8] =
    ["</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>"];
/// For a tokenizer that comes without its template: a token that tells the family, and what goes around the prompt.
const FAMILIES: [(&str, &str, &str); 3] = [
    ("<|im_start|>", "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"),
    (
        "<|start_header_id|>",
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n",
        "<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    ("<start_of_turn>", "<bos><start_of_turn>user\n", "<end_of_turn>\n<start_of_turn>model\n"),
];
/// Where neither the model nor the tokenizer states a limit, BERT's is taken.
const USUAL_LENGTH: usize = 512;
/// A template is a small program from the user's files, so it gets a budget of instructions and no access to anything.
const TEMPLATE_FUEL: u64 = 1_000_000;
/// The date that Llama 3's templates fall back on.
const TEMPLATE_DATE: jiff::civil::Date = jiff::civil::date(2024, 7, 26);

fn refusal(message: String) -> minijinja::Error {
    minijinja::Error::new(minijinja::ErrorKind::InvalidOperation, message)
}

fn generation_tags_as_blocks(template: &str) -> String {
    let as_block = |piece: &str| match piece.split("%}").next().unwrap_or_default().trim_matches(['-', '+', ' ']) {
        "generation" => piece.replacen("generation", "if true", 1),
        "endgeneration" => piece.replacen("endgeneration", "endif", 1),
        _ => piece.to_owned(),
    };
    Vec::from_iter(template.split("{%").map(as_block)).join("{%")
}

#[derive(Clone)]
pub struct Tokenizer {
    path: PathBuf,
    inner: tokenizers::Tokenizer,
    /// `tokenizer_config.json`, if it is beside the tokenizer.
    config: Value,
    padding: Option<u32>,
}

impl Tokenizer {
    /// Those that may be read for the tokenizer at `path`.
    pub fn files(path: &Path) -> [PathBuf; 3] {
        [path.to_owned(), path.with_file_name(CONFIG), path.with_file_name(TEMPLATE)]
    }

    pub fn open(path: &Path) -> Result<Self, Error> {
        let parsed = read_text(path)?.trim_start_matches('\u{feff}').parse::<tokenizers::Tokenizer>();
        let mut inner = parsed.map_err(|error| Error::in_file(path, format!("expected a tokenizer.json: {error}")))?;
        let padding = inner.get_padding().map(|own| own.pad_id);
        inner.with_padding(None).with_truncation(None).map_err(|error| Error::in_file(path, error.to_string()))?;
        let config = read_text(&path.with_file_name(CONFIG)).ok().and_then(|text| serde_json::from_str(&text).ok());
        Ok(Self { path: path.to_owned(), inner, config: config.unwrap_or_default(), padding })
    }

    pub fn encoded(&self, text: &str, adds_special_tokens: bool) -> Result<Vec<i64>, Error> {
        let encoding = self
            .inner
            .encode(text, adds_special_tokens)
            .map_err(|error| Error::in_file(&self.path, error.to_string()))?;
        Ok(encoding.get_ids().iter().map(|&id| id.into()).collect())
    }

    pub fn tokens(&self, text: &str) -> Result<Vec<i64>, Error> {
        self.encoded(text.trim_start_matches('\u{feff}'), true)
    }

    /// Whether it ends each text with a special token, as an encoder's does and a language model's does not.
    pub fn closes_sentences(&self) -> bool {
        self.inner.encode("a", true).is_ok_and(|own| own.get_special_tokens_mask().last() == Some(&1))
    }

    /// The same, for sentences of at most so many tokens, or else of what its configuration allows.
    pub fn cutting_at(&self, length: Option<usize>) -> Result<Self, Error> {
        let stated = self.config["model_max_length"].as_u64().map_or(USUAL_LENGTH, |own| own as usize);
        let (mut own, max_length) = (self.clone(), length.unwrap_or(stated));
        // A pair has up to four special tokens, and the library subtracts them without a check.
        if max_length <= 4 {
            return Err(Error::in_file(
                &self.path,
                format!("the model takes {max_length} tokens, too few for a sentence"),
            ));
        }
        let cut = own.inner.with_truncation(Some(tokenizers::TruncationParams { max_length, ..Default::default() }));
        cut.map_err(|error| Error::in_file(&self.path, error.to_string()))?;
        Ok(own)
    }

    pub fn sentence(&self, first: &str, second: Option<&str>) -> Result<tokenizers::Encoding, Error> {
        let encoded =
            second.map_or_else(|| self.inner.encode(first, true), |second| self.inner.encode((first, second), true));
        encoded.map_err(|error| Error::in_file(&self.path, error.to_string()))
    }

    pub fn padding(&self) -> u32 {
        let mut named = [self.special("pad_token"), "[PAD]", "<pad>", self.special("eos_token")].into_iter();
        self.padding.or_else(|| named.find_map(|token| self.inner.token_to_id(token))).unwrap_or(0)
    }

    fn special(&self, key: &str) -> &str {
        self.config[key].as_str().or(self.config[key]["content"].as_str()).unwrap_or_default()
    }

    /// The prompt as a user's turn, and a note if the template had to be guessed.
    pub fn chat(&self, prompt: &str) -> Result<(Vec<i64>, Option<String>), Error> {
        let stored = &self.config["chat_template"];
        let template = read_text(&self.path.with_file_name(TEMPLATE))
            .ok()
            .or(stored.as_str().or(stored[0]["template"].as_str()).map(str::to_owned));
        let Some(template) = template else {
            let missing = "there is no chat_template.jinja or tokenizer_config.json with a template beside it";
            let family = FAMILIES.iter().find(|(token, ..)| self.inner.token_to_id(token).is_some());
            let (token, before, after) = family.ok_or_else(|| Error::in_file(&self.path, missing))?;
            let note = format!(
                "No chat template is beside the tokenizer, so the usual one for `{token}` is used, without a system turn."
            );
            return Ok((self.encoded(&format!("{before}{prompt}{after}"), false)?, Some(note)));
        };
        let mut jinja = minijinja::Environment::new();
        jinja.set_fuel(Some(TEMPLATE_FUEL));
        jinja.set_trim_blocks(true);
        jinja.set_lstrip_blocks(true);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, TEMPLATE_DATE.at(0, 0, 0, 0)).map_err(|error| refusal(error.to_string()))
        });
        jinja.add_function("raise_exception", |message: String| Err::<(), _>(refusal(message)));
        // transformers marks the assistant's turns with a tag of its own, which renders as nothing.
        let template = generation_tags_as_blocks(&template);
        let context = serde_json::json!({
            "messages": [{"role": "user", "content": prompt}],
            "add_generation_prompt": true,
            "bos_token": self.special("bos_token"),
            "eos_token": self.special("eos_token"),
        });
        let text = jinja
            .render_str(&template, context)
            .map_err(|error| Error::in_file(&self.path, format!("its chat template fails: {error}")))?;
        let note =
            format!("The chat template asks for the date. It is given {TEMPLATE_DATE}, so that runs can be compared.");
        Ok((self.encoded(&text, false)?, template.contains("strftime_now").then_some(note)))
    }
}

impl Vocabulary for Tokenizer {
    fn text(&self, tokens: &[i64]) -> String {
        self.inner.decode(&tokens.iter().map(|&token| token as u32).collect::<Vec<_>>(), false).unwrap_or_default()
    }

    fn is_end(&self, token: i64) -> bool {
        self.inner
            .id_to_token(token as u32)
            .is_some_and(|token| token == self.special("eos_token") || ENDS.contains(&&*token))
    }
}

/// The text files among `paths` and in the folders among them, and the other paths.
pub fn text_files(paths: &[PathBuf]) -> (Vec<PathBuf>, Vec<PathBuf>) {
    let is_text = |path: &PathBuf| {
        path.extension().is_some_and(|extension| {
            ["txt", "md", "jsonl", "ndjson"].iter().any(|own| extension.eq_ignore_ascii_case(own))
        })
    };
    let (mut texts, mut others) = (Vec::new(), Vec::new());
    for path in paths {
        let inside = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let mut found: Vec<PathBuf> = inside.chain([path.clone()]).filter(is_text).collect();
        found.sort();
        if found.is_empty() {
            others.push(path.clone());
        }
        texts.extend(found);
    }
    (texts, others)
}
