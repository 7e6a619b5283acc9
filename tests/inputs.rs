//! Files as people save them, and files that are wrong.

mod common;

use common::{Scratch, assert_all_match, assert_mentions, fixture, named_tensors};
use driftscope_formats::RunWriter;
use driftscope_graph::Tensor;

fn save(scratch: &Scratch, name: &str, tensor: &Tensor) {
    std::fs::rename(RunWriter::new(&scratch.path("")).output(0, tensor).unwrap(), scratch.path(name)).unwrap();
}

fn ones(shape: &[usize]) -> Tensor {
    Tensor::scalar(1f32).expanded(shape).unwrap()
}

#[test]
fn every_form_of_a_sample_gives_the_same_result() {
    let (scratch, expected) = (Scratch::new(), named_tensors("programs/views-expected/0.npz"));
    let files = fixture("programs/forms")
        .read_dir()
        .unwrap()
        .map(|entry| format!("programs/forms/{}", entry.unwrap().file_name().display()));
    for input in files.chain(["x=programs/forms/plain.npy".to_owned()]) {
        assert_all_match(&input, &expected, &scratch.run(&format!("programs/views.pt2 --inputs {input}")));
    }
}

#[test]
fn what_was_changed_to_fit_is_said() {
    let scratch = Scratch::new();
    save(&scratch, "image.npy", &ones(&[3, 8, 8]).cast(driftscope_graph::DType::F64));
    assert_mentions(
        &scratch.execute("run models/cnn.pt2 --inputs @/image.npy --out @").stderr,
        &["no batch axis", "from float64 to float32"],
    );
}

#[test]
fn a_wrong_input_is_refused_with_what_was_expected() {
    let scratch = Scratch::new();
    save(&scratch, "small.npy", &ones(&[1, 3, 4, 4]));
    save(&scratch, "channels-last.npy", &ones(&[1, 8, 8, 3]));
    save(&scratch, "batch.npy", &ones(&[5, 3, 8, 8]));
    save(&scratch, "pixels.npy", &ones(&[1, 3, 8, 8]).cast(driftscope_graph::DType::U8));
    save(&scratch, "huge.npy", &Tensor::scalar(1e300).expanded(&[1, 3, 8, 8]).unwrap());
    save(&scratch, "long.npy", &ones(&[2, 17, 4]));
    save(&scratch, "short.npy", &ones(&[2, 5, 4]));
    save(&scratch, "mask.npy", &ones(&[2, 6]).cast(driftscope_graph::DType::Bool));
    save(&scratch, "tokens.npy", &Tensor::scalar(64i64).expanded(&[1, 8]).unwrap());
    scratch.write("photo.png", b"\x89PNG....");
    let cases: [(&str, &[&str]); 13] = [
        ("models/cnn.pt2 --inputs @/small.npy", &["small.npy", "`x` must be float32 [1, 3, 8, 8]", "[1, 3, 4, 4]"]),
        ("models/cnn.pt2 --inputs @/channels-last.npy", &["transposed to the order [0, 3, 1, 2]"]),
        ("models/cnn.pt2 --inputs @/batch.npy", &["each of its 5 samples"]),
        ("models/cnn.pt2 --inputs @/pixels.npy", &["uint8", "preprocess"]),
        ("models/cnn.pt2 --inputs @/huge.npy", &["1e300 does not fit float32"]),
        ("models/cnn.pt2 --inputs @/photo.png", &["an image"]),
        ("models/cnn.pt2 --inputs @/absent.npy", &["absent.npy", "no such file"]),
        (
            "programs/dynamic.pt2 --inputs x=@/short.npy --inputs msak=@/mask.npy",
            &["no input `msak`", "did you mean `mask`"],
        ),
        ("programs/dynamic.pt2 --inputs x=@/short.npy", &["`mask` is missing"]),
        ("programs/dynamic.pt2 --inputs @/short.npy", &["NAME=FILE"]),
        ("programs/dynamic.pt2 --inputs x=@/long.npy --inputs mask=@/mask.npy", &["at most 16"]),
        ("programs/dynamic.pt2 --inputs x=@/short.npy --inputs mask=@/mask.npy", &["is 5 in input `x`"]),
        ("models/llama-outlier.pt2 --inputs @/tokens.npy", &["node `embedding`", "index 64", "networks.py:"]),
    ];
    for (arguments, phrases) in cases {
        assert_mentions(&scratch.refusal(&format!("run {arguments} --out @/out")), phrases);
    }
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_missing_or_foreign_artifact_is_refused() {
    let scratch = Scratch::new();
    scratch.write("empty.pt2", "").write("pointer.pt2", "version https://git-lfs.github.com/spec/v1\n");
    let cases = [
        ("@/absent.pt2", "no such file"),
        ("@/empty.pt2", "empty"),
        ("@/pointer.pt2", "git lfs pull"),
        ("programs/forms/saved.pt", "torch.export.save"),
        ("programs/forms/named.safetensors", "no graph"),
        ("programs/forms/compressed.npz", "expected a .pt2"),
    ];
    for (artifact, phrase) in cases {
        assert_mentions(
            &scratch.refusal(&format!("diff {artifact} --target float:fp16")),
            &[artifact.trim_start_matches('@'), phrase],
        );
    }
}

#[test]
fn a_file_cut_off_anywhere_is_refused() {
    let scratch = Scratch::new();
    let commands = [
        ("models/llama-outlier.pt2", "@/cut"),
        ("programs/forms/plain.npy", "programs/views.pt2 --inputs @/cut"),
        ("programs/forms/named.safetensors", "programs/views.pt2 --inputs @/cut"),
    ];
    for (file, arguments) in commands {
        let bytes = std::fs::read(fixture(file)).unwrap();
        for length in (1..20)
            .map(|step| bytes.len() * step / 20)
            .chain([bytes.len() - 1000.min(bytes.len() / 2), bytes.len() - 1])
        {
            assert_mentions(
                &scratch.write("cut", &bytes[..length]).refusal(&format!("run {arguments} --out @")),
                &["cut: "],
            );
        }
    }
}

#[test]
fn a_wrong_target_or_chip_gets_the_nearest_name() {
    let cases = [
        ("--target tosa:8a8", "did you mean `8a8w`"),
        ("--target tosa:16a4w", "not a scheme of tosa"),
        ("--target toas:8a8w", "did you mean `tosa`"),
        ("--target tosa", "needs a scheme"),
        ("--target htp:fp16 --soc SA8259", "did you mean SA8295"),
        ("--target htp:fp16 --arch v74", "v73"),
        ("", "--target"),
    ];
    for (arguments, phrase) in cases {
        assert_mentions(&Scratch::new().refusal(&format!("diff models/cnn.pt2 {arguments}")), &[phrase]);
    }
}

#[test]
fn an_input_list_is_the_same_with_any_line_ends() {
    for end in ["\n", "\r\n", "\r"] {
        let scratch = Scratch::new();
        scratch.write("list.txt", format!("\u{feff}models/cnn-samples/0.npz{end}models/cnn-samples/1.npz{end}"));
        assert_eq!(scratch.run("models/cnn.pt2 --inputs @/list.txt").len(), 2, "{end:?}");
    }
}

#[test]
fn two_samples_on_one_line_of_a_list_are_refused() {
    let scratch = Scratch::new();
    scratch.write("list.txt", "models/cnn-samples/0.npz models/cnn-samples/1.npz");
    assert_mentions(
        &scratch.refusal("run models/cnn.pt2 --inputs @/list.txt --out @/out"),
        &["list.txt", "more files"],
    );
}
