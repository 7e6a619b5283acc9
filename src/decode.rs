//! `driftscope decode`

use std::path::{Path, PathBuf};

use driftscope_analysis::report::Report;
use driftscope_analysis::{
    AnalysisError, DecodeJob, DumpedTensor, Feeding, Io, Job, Model, Progress, Purpose, SampleSource, StepFolder,
    Thresholds,
};
use driftscope_formats::{Artifact, Dump, Dumped, Reading, read_tensors, write_atomically};
use driftscope_graph::Tensor;

use crate::setup::{Setup, failure, file_name, files_in, read_text};
use crate::text::{Tokenizer, text_files};
use crate::{Error, GateOptions};

/// Where the template for `--io` is written, in the working folder.
const TEMPLATE: &str = "decode-io.toml";

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DecodeOptions {
    pub decode: PathBuf,
    pub prefill: Option<PathBuf>,
    /// A graph without a cache. With none, the prefill graph is the truth.
    pub reference: Option<PathBuf>,
    /// Runs once on the setup's inputs, and its outputs go to every call.
    pub encoder: Option<PathBuf>,
    /// Turns tokens into the embeddings that the graphs take.
    pub embedding: Option<PathBuf>,
    /// Whether the tokens are repeated until the context is full.
    pub to_end: bool,
    /// The prefill method of a `.pte`. The decode method is the setup's.
    pub prefill_method: Option<String>,
    /// A file of token ids, or of text. Either this or a prompt is needed.
    pub tokens: Option<PathBuf>,
    /// How many of the tokens go through the prefill. With none, half.
    pub prompt_len: Option<usize>,
    pub prompt: Option<String>,
    /// Whether the prompt is put into the model's chat template.
    pub chat: bool,
    /// How many tokens to generate at most.
    pub steps: usize,
    pub io: Option<PathBuf>,
    /// A folder of `step_N` folders.
    pub dump: Option<PathBuf>,
    pub targets: Vec<String>,
    /// Its calibration is files of tokens or of text. Its inputs are the encoder's, or are the same in every call.
    pub setup: Setup,
    pub thresholds: Thresholds,
    pub diagnose: bool,
    /// Holds the run to a stored baseline.
    pub gate: Option<GateOptions>,
}

impl DecodeOptions {
    pub fn new(decode: impl Into<PathBuf>) -> Self {
        Self {
            decode: decode.into(),
            prefill: None,
            reference: None,
            encoder: None,
            embedding: None,
            to_end: false,
            prefill_method: None,
            tokens: None,
            prompt_len: None,
            prompt: None,
            chat: false,
            steps: 32,
            io: None,
            dump: None,
            targets: Vec::new(),
            setup: Setup::default(),
            thresholds: Thresholds::default(),
            diagnose: true,
            gate: None,
        }
    }
}

/// The method of a `.pte` with several whose name has one of these words.
fn method(path: &Path, words: &[&str]) -> Option<String> {
    let methods = driftscope_formats::methods(path);
    words
        .iter()
        .find_map(|word| {
            methods.iter().find(|name| {
                methods.len() > 1
                    && name.to_lowercase().contains(word)
                    && !name.starts_with("get_")
                    && !name.starts_with("use_")
            })
        })
        .cloned()
}

fn open(setup: &Setup, path: &Path, method: Option<String>) -> Result<(String, Artifact), Error> {
    let label = method.as_ref().map_or(file_name(path), |method| format!("{} ({method})", file_name(path)));
    let artifact = Artifact::open(path, &Reading { method, ..Reading::default() }).map_err(Error::of)?;
    setup.spare(&artifact.files)?;
    Ok((label, artifact))
}

/// A file of its own, or else a method of the decode graph's file.
fn companion(
    options: &DecodeOptions,
    setup: &Setup,
    path: Option<&Path>,
    word: &str,
) -> Result<Option<(String, Artifact)>, Error> {
    let own = path.unwrap_or(&options.decode);
    let method = method(own, &[word]);
    (path.is_some() || method.is_some()).then(|| open(setup, own, method)).transpose()
}

/// The encoder's first sample, or else all the tensors of the files.
fn read_inputs(
    setup: &Setup,
    encoder: Option<&Artifact>,
    progress: &dyn Progress,
) -> Result<Vec<(String, Tensor)>, Error> {
    if let Some(encoder) = encoder {
        let sample = setup.inputs(encoder, progress)?.load(0).map_err(Error::of)?;
        return Ok(encoder.graph.inputs.iter().map(|input| input.name.clone()).zip(sample).collect());
    }
    setup.spare(&setup.inputs)?;
    let mut all = Vec::new();
    for path in &setup.inputs {
        let stem = path.file_stem().unwrap_or_default().to_string_lossy();
        let tensors = read_tensors(path).map_err(Error::of)?.into_iter();
        all.extend(tensors.map(|(name, tensor)| (name.unwrap_or_else(|| stem.to_string()), tensor)));
    }
    Ok(all)
}

fn read_tokens(path: &Path, tokenizer: Option<&Tokenizer>) -> Result<Vec<i64>, Error> {
    if !text_files(&[path.to_owned()]).0.is_empty() {
        return tokenizer.ok_or_else(|| Error::in_file(path, "a text needs --tokenizer"))?.tokens(&read_text(path)?);
    }
    let mut tensors = read_tensors(path).map_err(Error::of)?;
    tensors.sort_by_key(|(name, _)| {
        !name.as_ref().is_some_and(|name| name.contains("input_ids") || name.contains("token"))
    });
    let is_one_row =
        |tensor: &Tensor| !tensor.dtype().is_float() && tensor.shape().iter().filter(|&&size| size != 1).count() <= 1;
    let tokens =
        tensors.first().filter(|(_, tensor)| is_one_row(tensor)).map(|(_, tensor)| tensor.values::<i64>().into_owned());
    tokens
        .filter(|tokens| tokens.iter().all(|&token| token >= 0))
        .ok_or_else(|| Error::in_file(path, "expected one row of token ids, as integers from 0"))
}

fn read_steps(setup: &Setup, dump: &Path) -> Result<Vec<StepFolder>, Error> {
    let numbered = files_in(dump)
        .into_iter()
        .filter_map(|folder| Some((file_name(&folder).to_lowercase().strip_prefix("step_")?.parse().ok()?, folder)));
    let read = |(number, folder): (usize, PathBuf)| {
        let dump = Dump::open(&folder).map_err(Error::of)?;
        setup.spare(dump.files())?;
        let tensors = dump.load(0).map_err(Error::of)?.into_iter();
        Ok((
            number,
            tensors
                .map(|(name, Dumped { tensor, is_raw, encoding })| (name, DumpedTensor { tensor, is_raw, encoding }))
                .collect(),
        ))
    };
    let steps: Vec<StepFolder> =
        numbered.filter(|(_, folder)| !files_in(folder).is_empty()).map(read).collect::<Result<_, Error>>()?;
    Some(steps)
        .filter(|steps| !steps.is_empty())
        .ok_or_else(|| Error::in_file(dump, "expected a folder of step_N folders with <name>.npy or .raw files"))
}

fn explained(path: &Path, error: AnalysisError) -> Error {
    let AnalysisError::Ambiguous { problem, template } = error else { return failure(path, error) };
    let is_written = !Path::new(TEMPLATE).exists()
        && write_atomically(Path::new(TEMPLATE), |out| out.write_all(template.as_bytes())).is_ok();
    match is_written {
        true => {
            Error::of(format!("{problem}. A template is in {TEMPLATE}: replace each \"?\" in it, and pass it as --io"))
        }
        false => {
            Error::of(format!("{problem}. Save this, replace each \"?\" in it, and pass it as --io:\n\n{template}"))
        }
    }
}

fn measure(options: &DecodeOptions, setup: &Setup, progress: &dyn Progress) -> Result<Report, Error> {
    let calibration_files: Vec<PathBuf> = setup.calibration.iter().flat_map(|path| files_in(path)).collect();
    setup.spare(options.tokens.iter().chain(&options.io).chain(&calibration_files))?;
    let (targets, tokenizer) = (setup.targets(&options.targets)?, setup.tokenizer()?);
    let (label, artifact) = open(
        setup,
        &options.decode,
        setup.method.clone().or_else(|| method(&options.decode, &["decode", "kv", "step"])),
    )?;
    let prefill_path = options.prefill.as_ref().unwrap_or(&options.decode);
    let prefill_method = options.prefill_method.clone().or_else(|| method(prefill_path, &["prefill", "prompt"]));
    let prefill = (options.prefill.is_some() || prefill_method.is_some())
        .then(|| open(setup, prefill_path, prefill_method))
        .transpose()?;
    let reference = options.reference.as_deref().map(|path| open(setup, path, None)).transpose()?;
    let encoder = companion(options, setup, options.encoder.as_deref(), "encoder")?;
    let embedding = companion(options, setup, options.embedding.as_deref(), "embed")?;
    let inputs = read_inputs(setup, encoder.as_ref().map(|(_, artifact)| artifact), progress)?;
    let io = options
        .io
        .as_ref()
        .map(|path| Io::parse(&read_text(path)?).map_err(|error| Error::in_file(path, error)))
        .transpose()?;
    let (tokens, note) = match (&options.tokens, options.prompt.as_ref().zip(tokenizer.as_ref())) {
        (Some(path), _) => (read_tokens(path, tokenizer.as_ref())?, None),
        (_, Some((prompt, tokenizer))) if options.chat => tokenizer.chat(prompt)?,
        // The tokenizer would close the prompt as it does the encoder's text.
        (_, Some((prompt, tokenizer))) if !inputs.is_empty() => (tokenizer.encoded(prompt, false)?, None),
        (_, Some((prompt, tokenizer))) => (tokenizer.tokens(prompt)?, None),
        _ => return Err(Error::of("give --tokens, or --prompt with --tokenizer")),
    };
    let feeding = match tokenizer.as_ref().filter(|_| options.tokens.is_none() && !tokens.is_empty()) {
        Some(vocabulary) => Feeding::Prompt { tokens: &tokens, steps: options.steps, vocabulary },
        None => Feeding::Tokens { tokens: &tokens, prompt_len: options.prompt_len },
    };
    let calibration: Vec<_> =
        calibration_files.iter().map(|file| read_tokens(file, tokenizer.as_ref())).collect::<Result<_, _>>()?;
    let output_kinds = setup.output_kinds(&artifact.graph)?;
    let dump = options
        .dump
        .as_deref()
        .map(|path| read_steps(setup, path).map(|steps| (file_name(path), steps)))
        .transpose()?;
    let job = Job {
        name: &label,
        graph: &artifact.graph,
        targets: &targets,
        recipe: &setup.recipe(&artifact, &targets)?,
        inputs: &Vec::new(),
        calibration: None,
        thresholds: options.thresholds,
        output_kinds,
        diagnose: options.diagnose,
        no_float: setup.no_float,
        transforms: setup.transforms,
        purpose: Purpose::Diff,
        progress,
    };
    let [prefill, reference, encoder, embedding] = [&prefill, &reference, &encoder, &embedding]
        .map(|own| own.as_ref().map(|(label, artifact)| Model { label, graph: &artifact.graph }));
    let dump = dump.as_ref().map(|(name, steps)| (name.as_str(), steps.as_slice()));
    let job = DecodeJob {
        job,
        prefill,
        reference,
        encoder,
        embedding,
        inputs: &inputs,
        feeding,
        to_end: options.to_end,
        io: &io.unwrap_or_default(),
        dump,
        calibration: &calibration,
    };
    let mut report = driftscope_analysis::decode(&job).map_err(|error| explained(&options.decode, error))?;
    report.notes.extend(note);
    Ok(report)
}

/// Decodes with a cache, compares that with the same tokens all at once, and names the fault.
pub fn decode(options: &DecodeOptions, progress: &dyn Progress) -> Result<Report, Error> {
    match &options.gate {
        Some(gate) => gate.hold(&options.setup, |setup| measure(options, &setup, progress)),
        None => measure(options, &options.setup, progress),
    }
}
