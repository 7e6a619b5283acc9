//! `.pt2` files against PyTorch's own results, as exported and after `run_decompositions()`.

mod common;

use common::{Scratch, assert_all_match, assert_mentions, fixture, named_tensors};
use driftscope_formats::{Artifact, Reading, Samples};
use driftscope_reference::{Program, Run};

const FORMS: [&str; 2] = ["", "-decomposed"];

macro_rules! each {
    ($check:ident: $($name:ident),*) => {
        $(#[test]
        fn $name() {
            FORMS.iter().for_each(|form| $check(stringify!($name), form));
        })*
    };
}

fn operators_match(family: &str, form: &str) {
    let file = format!("operators/{family}{form}.pt2");
    assert_all_match(&file, &named_tensors(&format!("operators/{family}.npz")), &Scratch::new().run(&file));
}

each!(operators_match: elementwise, layout, indexing, reductions, layers, windows, complex, quantized, derived);

#[test]
fn operators_that_networks_seldom_use_match() {
    for family in ["special", "losses", "ordering", "matrices"].iter() {
        operators_match(family, "");
    }
}

fn program_matches(name: &str, form: &str) {
    let count = fixture(&format!("programs/{name}-inputs")).read_dir().unwrap().count();
    let expected: Vec<_> =
        (0..count).flat_map(|sample| named_tensors(&format!("programs/{name}-expected/{sample}.npz"))).collect();
    let arguments = format!("programs/{name}{form}.pt2 --inputs programs/{name}-inputs");
    assert_all_match(&arguments, &expected, &Scratch::new().run(&arguments));
}

each!(program_matches: views, storage, recurrent, dynamic, varyingstrides, repeats, subclasses);

#[test]
fn random_programs_of_views_and_writes_match() {
    program_matches("strides", "");
}

#[test]
fn each_token_goes_to_its_own_experts() {
    program_matches("experts", "");
}

#[test]
fn example_inputs_serve_when_their_sizes_have_no_names() {
    let outputs = Scratch::new().run("programs/unnamed-sizes.pt2");
    assert_all_match("unnamed sizes", &named_tensors("programs/unnamed-sizes.npz"), &outputs);
}

#[test]
fn random_operators_draw_apart_from_each_other_and_alike_in_every_run() {
    let [first, again] = [(); 2].map(|()| Scratch::new().run("programs/noise.pt2"));
    assert!(first.iter().zip(&again).all(|(own, other)| own.bytes() == other.bytes()));
    assert_ne!(first[0].bytes(), first[1].bytes());
    for (draws, mean, variance) in [(&first[0], 0.0, 1.0), (&first[2], 0.5, 1.0 / 12.0)] {
        let moment =
            |power| draws.values::<f64>().iter().map(|x| (x - mean).powi(power)).sum::<f64>() / draws.len() as f64;
        assert!(moment(1).abs() < 0.05 && (moment(2) / variance - 1.0).abs() < 0.1);
    }
}

#[test]
fn a_name_that_ends_like_a_folder_of_the_archive_is_no_matter() {
    let scratch = Scratch::new();
    let mut source = zip::ZipArchive::new(std::fs::File::open(fixture("programs/views.pt2")).unwrap()).unwrap();
    let mut copy = zip::ZipWriter::new(std::fs::File::create(scratch.path("my_models.pt2")).unwrap());
    for index in 0..source.len() {
        let entry = source.by_index_raw(index).unwrap();
        let name = format!("my_models/{}", entry.name().unwrap().split_once('/').unwrap().1);
        copy.raw_copy_file_rename(entry, name).unwrap();
    }
    copy.finish().unwrap();
    assert_all_match("renamed", &named_tensors("programs/views-expected/0.npz"), &scratch.run("@/my_models.pt2"));
}

#[test]
fn buffers_carry_from_step_to_step() {
    for form in ["programs/cache.pt2", "programs/cache-decomposed.pt2", "artifacts/cache.pte"] {
        let artifact = Artifact::open(&fixture(form), &Reading::default()).unwrap();
        let samples = Samples::find(&[fixture("programs/cache-inputs")], &artifact).unwrap();
        let (program, mut previous) = (Program::new(artifact.graph.clone()), None::<Run>);
        for step in 0..samples.count() {
            let inputs = samples.load(step, &artifact).unwrap().inputs;
            let mut run = previous.map_or_else(|| Run::new(&program, &inputs), |run| run.next_step(&inputs).unwrap());
            assert_all_match(
                form,
                &named_tensors(&format!("programs/cache-expected/{step}.npz")),
                &run.outputs().unwrap(),
            );
            previous = Some(run);
        }
    }
}

#[test]
fn a_buffer_may_be_an_output_too() {
    let outputs = Scratch::new().run("artifacts/returns-buffer.pte --inputs artifacts/returns-buffer-inputs.npz");
    assert_all_match("buffer", &named_tensors("artifacts/returns-buffer-expected.npz"), &outputs);
}

#[test]
fn weights_that_are_scaled_after_their_sums_and_a_quantized_cache_are_no_mismatch() {
    let report = Scratch::new().diff("programs/llama-float.pt2 programs/llama-int8.pt2 --min-sqnr 60");
    let kinds = Vec::from_iter(report["findings"].as_array().unwrap().iter().map(|own| own["kind"].as_str().unwrap()));
    assert!(kinds.contains(&"weight-precision") && !kinds.contains(&"op-mismatch"), "{kinds:?}");
}

#[test]
fn stored_example_inputs_skip_the_arguments_that_the_export_fixed() {
    assert_all_match(
        "storage",
        &named_tensors("programs/storage-expected/0.npz"),
        &Scratch::new().run("programs/storage.pt2"),
    );
}

#[test]
fn every_unsupported_operator_is_listed_with_its_node_and_line() {
    let message = Scratch::new().refusal("run programs/unsupported.pt2 --out @");
    assert_mentions(
        &message,
        &[
            "aten.linalg_eigh.default: node `linalg_eigh` and 1 more",
            "aten.linalg_svd.default",
            "programs.py:",
            "eigh(x)",
        ],
    );
}

#[test]
fn until_gives_what_an_unknown_operator_would_read() {
    let scratch = Scratch::new();
    assert_mentions(&scratch.refusal("run programs/unsupported.pt2 --out @"), &["--until", "linalg_eigh"]);
    let outputs = scratch.run("programs/unsupported.pt2 --until linalg_eigh");
    assert_eq!(outputs.len(), 1);
    assert_eq!(*outputs[0].values::<f32>(), [1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0]);
    assert_mentions(&scratch.refusal("run programs/views.pt2 --until nowhere --out @"), &["nowhere"]);
}

#[test]
fn a_model_in_training_mode_is_refused() {
    assert_mentions(&Scratch::new().refusal("run programs/training.pt2 --out @"), &["node `dropout`", "model.eval()"]);
}
