//! Reads each input as the kind of file that `PARSER` names, and runs what it gives.
#![no_main]

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use driftscope_formats::{Artifact, Dump, Reading, Samples, read_encodings, read_tensors};
use driftscope_graph::{Input, Tensor};
use driftscope_reference::Program;
use driftscope_targets::{Flow, Recipe, as_written};

static PARSER: LazyLock<String> = LazyLock::new(|| std::env::var("PARSER").unwrap());
static MODEL: LazyLock<Artifact> =
    LazyLock::new(|| Artifact::open(Path::new("fixtures/aimet/model.onnx"), &Reading::default()).unwrap());
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    rayon::ThreadPoolBuilder::new().num_threads(1).use_current_thread().build_global().unwrap();
    let folder = std::env::temp_dir().join(format!("driftscope-fuzz-{}", std::process::id()));
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::write(folder.join("debug_output.bin"), [1; 1 << 16]).unwrap();
    folder
});

/// Its example, or else ones.
fn inputs(artifact: &Artifact) -> Option<Vec<Tensor>> {
    let ones = |input: &Input| {
        let node = &artifact.graph[input.value];
        let shape: Vec<usize> = node.dims.as_ref()?.iter().map(|size| size.unwrap_or(3)).collect();
        Tensor::scalar(1u8).cast(node.dtype).expanded(&shape).ok()
    };
    let example = Samples::find(&[], artifact).and_then(|samples| samples.load(0, artifact));
    example.map(|sample| sample.inputs).ok().or_else(|| artifact.graph.inputs.iter().map(ones).collect())
}

fn lower(artifact: &Artifact, target: &str, recipe: &Recipe) -> Option<()> {
    let (inputs, mut flow) = (inputs(artifact)?, Flow::new(&artifact.graph, target.parse().ok()?, recipe).ok()?);
    flow.observe(std::slice::from_ref(&inputs)).ok()?;
    Program::new(flow.lower().ok()?.graph()).run(&inputs).ok().map(drop)
}

fn attempt(data: &[u8]) -> Option<()> {
    let file = FOLDER.join("input.etdp");
    std::fs::write(&file, data).unwrap();
    let target = ["tosa:8a8w", "htp:16a4w-block", "htp:fp16", "litert:16a8w", "xnnpack:8da4w"][data.len() % 5];
    match PARSER.as_str() {
        "pickle" => read_tensors(&file).ok().map(drop),
        "etdump" => Dump::open(&file).and_then(|dump| dump.load(0)).ok().map(drop),
        "encodings" => lower(&MODEL, target, &Recipe::default().with_encodings(read_encodings(&file, &MODEL).ok()?)),
        "recipe" => lower(
            &MODEL,
            target,
            &Recipe::parse(str::from_utf8(data).ok()?).ok().filter(|own| own.check(&MODEL.graph).is_ok())?,
        ),
        _ => {
            let mut artifact = Artifact::open(&file, &Reading::default()).ok()?;
            if artifact.wants_sample {
                artifact = artifact.specialised(&inputs(&artifact)?).ok()?;
            }
            Program::new(as_written(&artifact.graph)).run(&inputs(&artifact)?).ok()?;
            // Lowering is slow, so one input in eight gets it.
            (data.iter().fold(0, |sum, byte| sum ^ byte) % 8 == 0)
                .then(|| lower(&artifact, target, &Recipe::default()))?
        }
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    attempt(data);
});
