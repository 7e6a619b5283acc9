//! Plants faults of every kind at random places in random networks, and counts how many are blamed rightly.

mod network;
mod outputs;

use driftscope_analysis::report::{Kind, Report, What};
use driftscope_analysis::{Job, Purpose, Results, SampleSource, Thresholds, diff, diff_artifacts};
use driftscope_graph::Tensor;
use driftscope_targets::{Chip, Recipe, Target};
use network::{Block, Input, Random, VOCABULARY, network};
use rayon::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    LargeActivations,
    TinyEpsilon,
    FarPositions,
    HugeMask,
    ActivationOutlier,
    WeightOutlier,
    TinyWeights,
    FaintCalibration,
    OldChip,
    OtherOperator,
    OtherWeights,
    Reshaped,
    OtherScale,
    /// The healthy twin of `OtherScale`.
    SameScale,
    EmptyRow,
    /// Healthy in float, and a fault once a target drops the guard.
    EmptyRowGuarded,
    DriftedWeights,
}

/// A fault, the block that hosts it, its finding, and the targets to draw from. With none, it is in a second artifact.
const CASES: [(Fault, Block, Kind, &[&str]); 16] = [
    (Fault::LargeActivations, Block::Perceptron, Kind::Overflow, &["float:fp16", "tosa:fp16"]),
    (Fault::TinyEpsilon, Block::UnitRows, Kind::Underflow, &["float:fp16", "htp:fp16"]),
    (Fault::FarPositions, Block::Rotation, Kind::Precision, &["float:fp16", "htp:fp16"]),
    (Fault::HugeMask, Block::Attention, Kind::RangeCollapse, &["tosa:8a8w", "tosa:16a8w"]),
    (Fault::ActivationOutlier, Block::Perceptron, Kind::RangeCollapse, &["tosa:8a8w", "htp:8a8w"]),
    (Fault::WeightOutlier, Block::Perceptron, Kind::WeightPrecision, &["htp:16a8w"]),
    (Fault::TinyWeights, Block::Perceptron, Kind::Overflow, &["htp:16a8w"]),
    (Fault::FaintCalibration, Block::Perceptron, Kind::Saturation, &["tosa:8a8w", "htp:16a8w"]),
    (Fault::OldChip, Block::Attention, Kind::Unsupported, &["htp:16a8w"]),
    (Fault::EmptyRowGuarded, Block::Attention, Kind::Nonfinite, &["tosa:fp32", "tosa:16a8w"]),
    (Fault::OtherOperator, Block::Perceptron, Kind::OpMismatch, &[]),
    (Fault::OtherWeights, Block::Perceptron, Kind::WeightMismatch, &[]),
    (Fault::Reshaped, Block::Attention, Kind::Layout, &[]),
    (Fault::OtherScale, Block::Perceptron, Kind::EncodingMismatch, &[]),
    (Fault::EmptyRow, Block::Attention, Kind::Nonfinite, &[]),
    (Fault::DriftedWeights, Block::Perceptron, Kind::Noise, &[]),
];
const ROUNDS: usize = 22;

/// The report, and the nodes that may be blamed.
fn report(seed: usize, is_planted: bool, input: Input) -> (Report, Vec<String>) {
    let ((fault, host, _, targets), mut random) = (CASES[seed % CASES.len()], Random(seed as u64));
    let twin = match fault {
        Fault::OtherScale => Some(Fault::SameScale),
        Fault::EmptyRow => Some(Fault::EmptyRowGuarded),
        _ => None,
    };
    let make = |fault| network(random.0 * 31, host, fault, input);
    let (own, baseline) =
        (make(if is_planted { Some(fault) } else { twin }), make(twin.filter(|_| fault == Fault::EmptyRow)));
    let named_chip = Chip::named("SA8295").ok().filter(|_| is_planted && fault == Fault::OldChip);
    let name = targets.get(seed / CASES.len() % targets.len().max(1));
    let target = name.map(|name| Target { named_chip, ..name.parse().unwrap() });
    let count = match (input, name) {
        (Input::Text, _) => 8,
        // Its moving average would keep the first sample's ranges and clip the others, so that no twin were healthy.
        (_, Some(&("htp:8a8w" | "htp:16a8w"))) => 1,
        _ => 3,
    };
    let mut samples = |deviation: f32| -> Vec<Vec<Tensor>> {
        let sample = |_| match input {
            Input::Rows => vec![Tensor::new(own.shape, random.values(own.shape[0] * own.shape[1], deviation))],
            Input::Text => vec![Tensor::vector((0..own.shape[0]).map(|_| random.below(VOCABULARY) as i64).collect())],
        };
        (0..count).map(sample).collect()
    };
    let (inputs, faint) = (samples(1.0), samples(0.05));
    let rules = if fault == Fault::TinyWeights { "[[rule]]\ngranularity = 'channel'" } else { "" };
    let job = Job {
        name: "model",
        graph: if target.is_some() { &own.graph } else { &baseline.graph },
        targets: target.as_slice(),
        recipe: &Recipe::parse(&format!("version = 1\n{rules}")).unwrap(),
        inputs: &inputs,
        calibration: (is_planted && fault == Fault::FaintCalibration).then_some(&faint as &dyn SampleSource),
        thresholds: Thresholds::default(),
        output_kinds: &Default::default(),
        diagnose: true,
        no_float: false,
        transforms: false,
        purpose: Purpose::Diff,
        progress: &(),
    };
    let mut results = Results::default();
    match target {
        Some(_) => diff(&job, &mut results),
        None => diff_artifacts(&job, "candidate", &own.graph, &Default::default(), &mut results),
    }
    .unwrap();
    (results.report(&job), own.culprits)
}

fn describe(seed: usize, report: &Report) -> String {
    let (last, first) = (&report.comparisons[report.comparisons.len() - 1], report.findings.first());
    let found = first.map(|first| format!("{:?} {} at {}: {}", first.severity, first.kind, first.node, first.summary));
    format!(
        "seed {seed}, {:?} on {}, {:.1} dB, {:?}: {found:?}",
        CASES[seed % CASES.len()].0,
        last.candidate,
        last.outputs[0].sqnr_db.0,
        last.outputs[0].damage
    )
}

fn miss(seed: usize, (report, culprits): (Report, Vec<String>)) -> Option<String> {
    let kind = CASES[seed % CASES.len()].2;
    // Noise has no node, and every matmul is refused alike.
    let is_right = report
        .findings
        .first()
        .is_some_and(|first| first.kind == kind && (culprits.is_empty() || culprits.contains(&first.node)));
    (!is_right || !report.has_errors()).then(|| format!("{}; expected {culprits:?}", describe(seed, &report)))
}

#[test]
fn faults_in_long_texts_are_found_by_way_of_estimates() {
    let has_tokens =
        |seed: &usize| !matches!(CASES[seed % CASES.len()].0, Fault::FaintCalibration | Fault::DriftedWeights);
    let reports =
        (0..2 * CASES.len()).into_par_iter().filter(has_tokens).map(|seed| (seed, report(seed, true, Input::Text)));
    // Among so many tokens a few of the faults leave the output sound, and only damage is searched by estimates.
    let damaged: Vec<_> = reports.filter(|(_, (report, _))| report.has_errors()).collect();
    assert!(damaged.len() >= 24);
    assert_eq!(Vec::from_iter(damaged.into_iter().filter_map(|(seed, own)| miss(seed, own))), Vec::<String>::new());
}

#[test]
fn at_least_95_percent_of_planted_faults_are_blamed_rightly() {
    let (count, misses): (_, Vec<String>) = (
        ROUNDS * CASES.len(),
        (0..ROUNDS * CASES.len())
            .into_par_iter()
            .filter_map(|seed| miss(seed, report(seed, true, Input::Rows)))
            .collect(),
    );
    println!("{} of {count} were missed:\n{}", misses.len(), misses.join("\n"));
    assert!(count >= 300 && 20 * misses.len() <= count);
}

#[test]
fn a_fault_in_a_second_artifact_is_named_and_its_edit_is_tried() {
    let named = |seed: usize| match CASES[seed % CASES.len()].0 {
        Fault::OtherOperator => Some((seed, What::Operator)),
        Fault::OtherWeights => Some((seed, What::Order)),
        Fault::Reshaped => Some((seed, What::MissingNode)),
        Fault::OtherScale => Some((seed, What::Encoding)),
        _ => None,
    };
    let miss = |(seed, what): (usize, What)| {
        let report = report(seed, true, Input::Rows).0;
        let first = report.findings.first().filter(|first| first.fix.verified);
        let found = first.and_then(|first| first.difference.as_ref()).map(|difference| difference.what);
        (found != Some(what)).then(|| format!("{found:?}, {}", describe(seed, &report)))
    };
    let seeds = Vec::from_iter((0..ROUNDS * CASES.len()).filter_map(named));
    let misses: Vec<String> = seeds.par_iter().copied().filter_map(miss).collect();
    assert!(seeds.len() >= 80 && 20 * misses.len() <= seeds.len(), "{}", misses.join("\n"));
}

#[test]
fn at_most_1_percent_of_healthy_twins_raise_an_error() {
    let alarm = |seed: usize| {
        Some(report(seed, false, Input::Rows).0).filter(Report::has_errors).map(|report| describe(seed, &report))
    };
    let (count, alarms): (_, Vec<String>) =
        (ROUNDS * CASES.len(), (0..ROUNDS * CASES.len()).into_par_iter().filter_map(alarm).collect());
    println!("{} of {count} raised an error:\n{}", alarms.len(), alarms.join("\n"));
    assert!(100 * alarms.len() <= count);
}
