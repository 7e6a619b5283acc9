//! Images, recordings and sentences become what transformers, timm, Pillow and SciPy make of them.

mod common;

use std::collections::HashMap;

use common::{Scratch, assert_mentions, difference, fixture, named_tensors, sqnr_db};
use driftscope_graph::Tensor;

fn expected(name: &str) -> HashMap<String, Tensor> {
    named_tensors(&format!("media/{name}-expected.npz")).into_iter().collect()
}

#[test]
fn images_are_preprocessed_as_their_own_pipelines_do() {
    let (scratch, expected) = (Scratch::new(), expected("images"));
    let letterbox =
        "version = 1\n[image]\nletterbox = true\nfill = 114\nchannels = 'bgr'\nscale = 1\nmean = 0\nstd = 1";
    scratch.write("letterbox.json", letterbox);
    let jobs = [
        ("vit", "square"),
        ("clip", "square"),
        ("convnext", "square"),
        ("timm", "square"),
        ("detr", "any-size"),
        ("letterbox", "bytes-last"),
    ];
    for (name, model) in jobs {
        let folder = if name == "letterbox" { "@" } else { "media" };
        let got = scratch.run(&format!("media/{model}.onnx --inputs media/images --preprocess {folder}/{name}.json"));
        assert_eq!(got.len(), 5);
        for (at, got) in got.iter().enumerate() {
            // Decoders of JPEG, the fourth, may differ by a step or two.
            let db = sqnr_db(&expected[&format!("{name}{at}")], got);
            assert!(db > if at == 3 { 34.0 } else { 45.0 }, "{name}, image {at}: {db}");
        }
    }
}

#[test]
fn recordings_are_preprocessed_as_their_own_pipelines_do() {
    let (scratch, expected) = (Scratch::new(), expected("sounds"));
    for (name, model) in [("whisper", "spectrogram"), ("wav2vec2", "waveform")] {
        let got = scratch.run(&format!("media/{model}.onnx --inputs media/sounds --preprocess media/{name}.json"));
        let [plain, resampled] = [0, 1].map(|at| sqnr_db(&expected[&format!("{name}{at}")], &got[at]));
        assert!(plain > 80.0 && resampled > 45.0, "{name}: {plain}, {resampled}");
    }
}

#[test]
fn sentences_are_padded_and_cut_with_masks_and_token_types() {
    let (scratch, expected) = (Scratch::new(), expected("sentences"));
    let untidy = std::fs::read_to_string(fixture("media/sentences.txt")).unwrap().replace('\n', " \r\n\r\n");
    scratch.write("untidy.TXT", format!("\u{feff}{untidy}"));
    for (file, count) in [("media/sentences.txt", 3), ("@/untidy.TXT", 3), ("media/sentences.jsonl", 4)] {
        let got = scratch.run(&format!("media/encoder.onnx --inputs {file} --tokenizer media/tokenizer.json"));
        assert_eq!(got.len(), 3 * count);
        for (at, got) in got.iter().enumerate() {
            let key = format!("{}{}", ["input_ids", "attention_mask", "token_type_ids"][at % 3], at / 3);
            assert_eq!(difference(&expected[&key], got), None, "{file}: {key}");
        }
    }
    scratch.write("bad.jsonl", "\"Tom\"\n{\"words\": 1}\n");
    let run = "run media/encoder.onnx --inputs @/bad.jsonl --out @/out";
    assert_mentions(
        &scratch.refusal(&format!("{run} --tokenizer media/tokenizer.json")),
        &["bad.jsonl", "line 2", "`text`"],
    );
    assert_mentions(&scratch.refusal(run), &["--tokenizer"]);
}

#[test]
fn without_preprocessing_the_error_shows_a_file_that_works() {
    let scratch = Scratch::new();
    for job in ["media/square.onnx --inputs media/images", "media/waveform.onnx --inputs media/sounds"] {
        let refusal = scratch.refusal(&format!("run {job} --out @/out"));
        scratch.write("steps.toml", &refusal[refusal.find("version = 1").unwrap()..]);
        assert!(!scratch.run(&format!("{job} --preprocess @/steps.toml")).is_empty());
    }
}

#[test]
fn preprocessing_is_never_guessed() {
    let scratch = Scratch::new();
    let cases = [
        ("version = 1\n[image]\nscale = 0.004\nstd = 1", "mean"),
        ("version = 1\n[image]\nscale = 255\nmean = 0\nstd = 1", "1/255"),
        ("version = 1\n[image]\nscale = 1\nmean = 0\nstd = 1\nresise = 3", "did you mean `resize`"),
        (r#"{"size": 16, "do_normalize": true}"#, "image_mean"),
        (r#"{"size": 16, "do_normalize": false, "do_thumbnail": true}"#, "do_thumbnail"),
        (r#"{"architectures": ["ViT"]}"#, "preprocessor_config.json"),
        (r#"{"sampling_rate": 16000, "feature_size": 128}"#, "Whisper"),
    ];
    for (text, cause) in cases {
        let refusal = scratch
            .write("steps", text)
            .refusal("run media/square.onnx --inputs media/images --preprocess @/steps --out @/out");
        assert_mentions(&refusal, &["steps", cause]);
    }
}

#[test]
fn strays_are_passed_over_and_broken_files_named() {
    let (scratch, run) =
        (Scratch::new(), "run media/square.onnx --inputs @/photos --preprocess media/vit.json --out @/out");
    let jpeg = std::fs::read(fixture("media/images/turned.jpg")).unwrap();
    std::fs::create_dir(scratch.path("photos")).unwrap();
    scratch
        .write("photos/a.JPG", &jpeg)
        .write("photos/b.png", &jpeg)
        .write("photos/.DS_Store", "")
        .write("photos/README.md", "");
    let outcome = scratch.execute(run);
    assert_eq!((outcome.status, outcome.stdout.lines().count(), outcome.stderr.lines().count()), (0, 2, 1));
    assert_mentions(&outcome.stderr, &[".DS_Store", "README.md"]);
    scratch.write("photos/cut.jpg", &jpeg[..jpeg.len() * 9 / 10]).write("photos/empty.png", "");
    assert_mentions(&scratch.refusal(run), &["cut.jpg", "cut short", "empty.png"]);
}

#[test]
fn no_truncated_file_panics() {
    let scratch = Scratch::new();
    let jobs = [
        ("images/alpha.png", "square", "vit"),
        ("images/web.webp", "square", "vit"),
        ("sounds/stereo.wav", "waveform", "wav2vec2"),
    ];
    for (file, model, steps) in jobs {
        let (bytes, name) =
            (std::fs::read(fixture(&format!("media/{file}"))).unwrap(), file.split('/').next_back().unwrap());
        for length in [0, 11, 30, 47, bytes.len() / 2] {
            let run = format!("run media/{model}.onnx --inputs @/{name} --preprocess media/{steps}.json --out @/out");
            let refusal = scratch.write(name, &bytes[..length]).refusal(&run);
            assert!(refusal.contains(name) && !refusal.contains("bug"), "{refusal}");
        }
    }
}
