//! What programs rely on, and what the experiments rely on, called as a library.

mod common;

use std::collections::{BTreeMap, BTreeSet};

use common::{Scratch, fixture, sqnr_db};
use driftscope::{DiffOptions, ErrorKind};
use driftscope_formats::{Artifact, Reading, Samples};
use driftscope_graph::{NodeSet, contiguous_strides};
use driftscope_reference::Program;
use driftscope_targets::{Change, Edit, Flow, Recipe};

fn open(name: &str) -> Artifact {
    Artifact::open(&fixture(name), &Reading::default()).unwrap()
}

#[test]
fn an_error_tells_its_kind() {
    let scratch = Scratch::new();
    scratch.write("bad.toml", "version = 1\n[[rule]]\nflaot = true").write("text.pt2", "no model");
    scratch.write_edited("unknown.pt2", "models/tanh.pt2", "aten.tanh", "aten.unheard_of");
    let kind = |model, change: &dyn Fn(&mut DiffOptions)| {
        let mut options = DiffOptions::new(model);
        options.targets = vec!["tosa:8a8w".into()];
        change(&mut options);
        driftscope::diff(&options, &()).unwrap_err().kind()
    };
    let cnn = || fixture("models/cnn.pt2");
    assert_eq!(kind(scratch.path("absent.pt2"), &|_| {}), ErrorKind::NotFound);
    assert_eq!(kind(cnn(), &|own| own.setup.recipe = Some(scratch.path("absent.toml"))), ErrorKind::NotFound);
    assert_eq!(kind(cnn(), &|own| own.setup.inputs = vec![scratch.path("absent.npy")]), ErrorKind::NotFound);
    assert_eq!(kind(scratch.path("text.pt2"), &|_| {}), ErrorKind::InvalidFile);
    assert_eq!(kind(cnn(), &|own| own.setup.recipe = Some(scratch.path("bad.toml"))), ErrorKind::InvalidFile);
    assert_eq!(kind(scratch.path("unknown.pt2"), &|_| {}), ErrorKind::Unsupported);
    assert_eq!(kind(cnn(), &|own| own.targets = vec!["tsoa".into()]), ErrorKind::InvalidOptions);
    assert_eq!(kind(cnn(), &|own| own.targets = vec!["tosa".into()]), ErrorKind::InvalidOptions);
    assert_eq!(kind(cnn(), &|own| own.candidate = Some(fixture("models/encoder.pt2"))), ErrorKind::Mismatch);
}

#[test]
fn a_shortened_language_model_gives_the_first_positions_of_the_whole() {
    for (name, inputs) in
        [("models/llama-outlier.pt2", None), ("artifacts/llama.onnx", Some("artifacts/llama-inputs.npz"))]
    {
        let artifact = open(name);
        let samples = Samples::find(&Vec::from_iter(inputs.map(fixture)), &artifact).unwrap();
        let inputs = samples.load(0, &artifact).unwrap().inputs;
        let flow = Flow::new(&artifact.graph, "tosa:fp32".parse().unwrap(), &Recipe::default()).unwrap();
        for graph in [artifact.graph.clone(), flow.lower().unwrap().graph()] {
            let short = Program::new(graph.shortened(3).expect(name)).run(&inputs).unwrap().remove(0);
            let whole = Program::new(graph).run(&inputs).unwrap().remove(0);
            let first = whole.strided(short.shape(), &contiguous_strides(whole.shape()), 0).unwrap();
            assert!(short.shape()[1] == 3 && whole.shape()[1] > 3, "{name}: {short:?} of {whole:?}");
            assert!(sqnr_db(&first, &short) > 100.0, "{name}: {}", sqnr_db(&first, &short));
        }
    }
    assert!(open("models/cnn.pt2").graph.shortened(3).is_none());
}

#[test]
fn an_edit_selects_the_nodes_that_its_lines_do() {
    let (graph, target) = (open("models/llama-outlier.pt2").graph, "tosa:8a8w".parse().unwrap());
    let origins = || graph.nodes().map(|(_, node)| &node.origin);
    let selected = |recipe: &Recipe| -> NodeSet {
        origins().filter(|origin| !recipe.rules_of(origin, target).is_empty()).map(|origin| origin.id).collect()
    };
    let by_number = (1..12).map(|step| origins().map(|own| own.id).filter(|id| id.index() % step == 0).collect());
    let by_module = ["norm", "layers.1", "s.0.", "attention"].map(|part| {
        origins().filter(|own| own.module.contains(part) && own.class.is_operator()).map(|own| own.id).collect()
    });
    for nodes in by_number.chain(by_module).collect::<Vec<NodeSet>>() {
        let edit = Edit::rule(&graph, &nodes, Change::FLOAT);
        let written = Recipe::parse(&format!("version = 1\n{}", edit.to_toml().unwrap())).unwrap();
        written.check(&graph).unwrap();
        assert_eq!(selected(&written), selected(&Recipe::default().edited([&edit])));
        let more = &selected(&written) - &nodes;
        assert!((&nodes - &selected(&written)).is_empty());
        assert!(origins().all(|own| !more.contains(own.id) || !own.class.is_operator()), "{:?}", edit.to_toml());
    }
}

#[test]
fn the_modules_of_the_analysis_import_each_other_in_no_circle() {
    let (mut imports, root) = (BTreeMap::<String, BTreeSet<String>>::new(), fixture("../analysis/src"));
    let mut pending = vec![root.clone()];
    while let Some(path) = pending.pop() {
        let Ok(text) = std::fs::read_to_string(&path) else {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
            continue;
        };
        let module = path.strip_prefix(&root).unwrap().with_extension("").iter().next().unwrap().display().to_string();
        let used = text.split("crate::").skip(1).filter_map(|rest| Some(rest.split_once("::")?.0));
        imports.entry(module.clone()).or_default().extend(used.filter(|own| *own != module).map(str::to_owned));
    }
    assert!(imports["diff"].contains("diagnose"));
    while let Some(leaf) = imports.iter().find(|(_, used)| used.iter().all(|own| !imports.contains_key(own))) {
        imports.remove(&leaf.0.clone());
    }
    assert_eq!(Vec::from_iter(imports.keys()), Vec::<&String>::new());
}
