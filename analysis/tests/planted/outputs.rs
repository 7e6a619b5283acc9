//! Plants faults in outputs of every kind, in second artifacts of every precision, and counts the verdicts.

use std::sync::Arc;

use driftscope_analysis::report::{OutputKind, Report};
use driftscope_analysis::{Job, Purpose, Results, Thresholds, calibrated, diff_artifacts};
use driftscope_graph::op::{Binary, Compare, ConstantKind, Reduce, SoftmaxKind, Unary};
use driftscope_graph::{Builder, Class, DType, Graph, Op, Origin, Size, Tensor, ValueId};
use driftscope_targets::Recipe;
use rayon::prelude::*;

use crate::network::Random;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Head {
    Values,
    Offset,
    Padded,
    Logits,
    MaskedLogits,
    Probabilities,
    Embeddings,
    BestClass,
    BestThree,
    Threshold,
    ClassMap,
    Boxes,
}

/// Each with its kind, and whether eight bits can hold it.
const HEADS: [(Head, OutputKind, bool); 12] = [
    (Head::Values, OutputKind::Values, true),
    (Head::Offset, OutputKind::Values, false),
    (Head::Padded, OutputKind::Values, false),
    (Head::Logits, OutputKind::Logits, true),
    (Head::MaskedLogits, OutputKind::Logits, false),
    (Head::Probabilities, OutputKind::Probabilities, true),
    (Head::Embeddings, OutputKind::Embeddings, true),
    (Head::BestClass, OutputKind::Ids, true),
    (Head::BestThree, OutputKind::Ids, true),
    (Head::Threshold, OutputKind::Mask, true),
    (Head::ClassMap, OutputKind::Mask, true),
    (Head::Boxes, OutputKind::Boxes, false),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Negated,
    OneSample,
    OnePosition,
    OneChannel,
    SlightlyOtherOperator,
    Missing,
    OtherSize,
    Transposed,
    Swapped,
    WrongState,
}

const FAULTS: [Fault; 10] = [
    Fault::Negated,
    Fault::OneSample,
    Fault::OnePosition,
    Fault::OneChannel,
    Fault::SlightlyOtherOperator,
    Fault::Missing,
    Fault::OtherSize,
    Fault::Transposed,
    Fault::Swapped,
    Fault::WrongState,
];
const PRECISIONS: [Option<&str>; 3] = [None, Some("float:fp16"), Some("fakequant:8a8w")];
const COUNT: usize = 2 * HEADS.len() * FAULTS.len() * PRECISIONS.len();
/// The first element of the one sample that takes the rare branch.
const RARE: f32 = 3.5;

struct Maker {
    b: Builder,
    random: Random,
    positions: usize,
    classes: usize,
}

impl Maker {
    fn node(&mut self, name: &str, make: impl FnOnce(&mut Builder) -> ValueId) -> ValueId {
        self.b.origin = Arc::new(Origin::new(Class::Onnx, name, name));
        let value = make(&mut self.b);
        self.b.name(value, name)
    }

    fn stored(&mut self, name: &str, tensor: Tensor) -> ValueId {
        self.node(name, |b| b.add(Op::Constant(tensor, ConstantKind::Parameter), &[]))
    }

    fn linear(&mut self, name: &str, x: ValueId, shape: [usize; 2]) -> ValueId {
        let weight = Tensor::new(shape, self.random.values(shape[0] * shape[1], 2.0 * (shape[1] as f32).powf(-0.5)));
        let weight = self.stored(&format!("{name}_weight"), weight);
        self.node(name, |b| b.add(Op::Linear, &[x, weight]))
    }

    fn slice(&mut self, name: &str, x: ValueId, axis: usize, ends: [usize; 2]) -> ValueId {
        self.node(name, |b| {
            let [start, end] = ends.map(|end| b.literal(Tensor::scalar(end as i64)));
            let part = b.add(Op::Slice { axis, step: 1 }, &[x, start, end]);
            let mut dims = b[x].dims.clone().unwrap();
            dims[axis] = Some(ends[1] - ends[0]);
            b.node_mut(part).dims = Some(dims);
            part
        })
    }

    /// Takes scores of `[1, positions, classes]`.
    fn head(&mut self, head: Head, x: ValueId) -> ValueId {
        let (positions, classes) = (self.positions, self.classes);
        match head {
            Head::Logits => x,
            Head::Values => self.node("squash", |b| b.unary(Unary::LeakyRelu(0.5), x)),
            Head::Offset => {
                let small = self.node("squash", |b| b.unary(Unary::LeakyRelu(0.5), x));
                self.node("offset", |b| b.with_scalar(Binary::Add, small, 60.0))
            }
            Head::Padded => {
                let kept = self.node("squash", |b| b.unary(Unary::LeakyRelu(0.5), x));
                let padding = self.stored("padding", Tensor::new([1, 3, classes], vec![5e3f32; 3 * classes]));
                self.node("padded", |b| b.add(Op::Concat { axis: 1 }, &[kept, padding]))
            }
            Head::MaskedLogits => {
                let mask = (0..classes).map(|class| if class + 2 < classes { 0f32 } else { -1e4 });
                let mask = self.stored("mask", Tensor::vector(mask.collect()));
                self.node("masked", |b| b.binary(Binary::Add, x, mask))
            }
            Head::Probabilities => {
                self.node("softmax", |b| b.add(Op::Softmax { axis: 2, kind: SoftmaxKind::Plain }, &[x]))
            }
            Head::Embeddings => {
                let squares = self.node("square", |b| b.unary(Unary::Pow(2.0), x));
                let sum = self.node("sum", |b| b.reduce(Reduce::Sum, squares, &[2], true));
                let length = self.node("length", |b| b.unary(Unary::Sqrt, sum));
                self.node("unit", |b| b.binary(Binary::Div, x, length))
            }
            Head::BestClass => self.node("best", |b| b.add(Op::ArgExtreme { greatest: true, axis: 2 }, &[x])),
            Head::BestThree => {
                let order = self.node("sort", |b| b.add(Op::ArgSort { descending: true, axis: 2 }, &[x]));
                self.slice("best", order, 2, [0, 3])
            }
            Head::Threshold => self.node("above", |b| b.compare_scalar(Compare::Greater, x, 0.2)),
            Head::ClassMap => {
                let shape = [1, 2, positions / 2, classes].map(Size::from);
                let map = self.node("map", |b| b.reshape(x, &shape));
                self.node("best", |b| b.add(Op::ArgExtreme { greatest: true, axis: 3 }, &[map]))
            }
            Head::Boxes => {
                let [places, scores] =
                    [("places", [0, 4]), ("scores", [4, classes])].map(|(name, ends)| self.slice(name, x, 2, ends));
                let pixels = self.node("pixels", |b| b.with_scalar(Binary::Mul, places, 200.0));
                let shares = self.node("shares", |b| b.unary(Unary::Sigmoid, scores));
                self.node("joined", |b| b.add(Op::Concat { axis: 2 }, &[pixels, shares]))
            }
        }
    }
}

/// The model, and its input's shape. Besides its head it returns features and a residue that is zero but for rounding.
fn model(seed: u64, head: Head, fault: Option<Fault>, is_candidate: bool) -> (Graph, [usize; 3]) {
    let mut random = Random(seed);
    let (positions, classes, width) = (8 + 2 * random.below(28), 8 + random.below(40), 16 + random.below(32));
    let (position, class, has) = (random.below(positions), random.below(classes - 2), |own| fault == Some(own));
    let mut m = Maker { b: Builder::default(), random, positions, classes };
    let x = m.node("x", |b| b.input("x", DType::F32, Some([1, positions, width].map(Some).to_vec()), Vec::new()));
    let hidden = m.linear("up", x, [width, width]);
    let slope = if has(Fault::SlightlyOtherOperator) { 0.2 } else { 0.1 };
    let hidden = m.node("activation", |b| b.unary(Unary::LeakyRelu(slope), hidden));

    let first = m.slice("row", x, 1, [0, 1]);
    let first = m.slice("first", first, 2, [0, 1]);
    let is_rare = m.node("is_rare", |b| b.compare_scalar(Compare::Greater, first, f64::from(RARE) - 0.3));
    let rare = m.node("rare", |b| b.with_scalar(Binary::Mul, hidden, if has(Fault::OneSample) { -0.9 } else { 0.9 }));
    let chosen = m.node("choice", |b| b.select(is_rare, rare, hidden));
    let is_negated = |at: usize| has(Fault::Negated) || (has(Fault::OnePosition) && at == position);
    let signs =
        Tensor::new([positions, 1], (0..positions).map(|at| if is_negated(at) { -1f32 } else { 1.0 }).collect());
    let signs = m.stored("signs", signs);
    let signed = m.node("signed", |b| b.binary(Binary::Mul, chosen, signs));
    let mut weight = m.random.values(classes * width, (width as f32).powf(-0.5));
    for own in weight[class * width..][..width].iter_mut() {
        *own *= if has(Fault::OneChannel) { -1.0 } else { 1.0 };
    }
    let weight = m.stored("head_weight", Tensor::new([classes, width], weight));
    let scores = m.node("head", |b| b.add(Op::Linear, &[signed, weight]));
    let mut result = m.head(head, scores);
    if has(Fault::OtherSize) {
        result = m.slice("cut", result, 1, [0, 1]);
    }
    m.b.output("result", result);

    let [mut left, right] = ["left", "right"].map(|name| m.linear(name, hidden, [positions, width]));
    if has(Fault::Transposed) {
        left = m.node("turned", |b| b.permute(left, vec![0, 2, 1]));
    }
    let features = if has(Fault::Swapped) { [right, left] } else { [left, right] };
    ["left", "right"]
        .into_iter()
        .zip(features)
        .skip(has(Fault::Missing).into())
        .for_each(|(name, own)| m.b.output(name, own));
    let thrice = m.node("thrice", |b| b.with_scalar(Binary::Mul, right, if is_candidate { 3.0 } else { 7.0 }));
    let again = m.node("again", |b| b.with_scalar(Binary::Div, thrice, if is_candidate { 3.0 } else { 7.0 }));
    let residue = m.node("residue", |b| b.binary(Binary::Sub, right, again));
    m.b.output("residue", residue);
    let total =
        m.node("total", |b| b.add(Op::State(Tensor::new([1, positions, width], vec![0f32; positions * width])), &[]));
    let update =
        m.node("update", |b| b.binary(if has(Fault::WrongState) { Binary::Sub } else { Binary::Add }, total, hidden));
    m.b.state(total, update);
    (m.b.finish(), [1, positions, width])
}

fn report(seed: usize, is_planted: bool) -> (Report, String) {
    let ((head, kind, fits_eight_bits), fault) = (HEADS[seed % HEADS.len()], FAULTS[seed / HEADS.len() % FAULTS.len()]);
    let precision = PRECISIONS[seed / (HEADS.len() * FAULTS.len()) % if fits_eight_bits { 3 } else { 2 }];
    let (baseline, shape) = model(seed as u64, head, None, false);
    let (mut candidate, mut random) =
        (model(seed as u64, head, is_planted.then_some(fault), true).0, Random(!seed as u64));
    let count = 4 + random.below(40);
    let rare = random.below(count);
    let sample = |at: usize| {
        let mut values = random.values(shape.iter().product(), 1.0);
        values[0] = if at == rare { RARE } else { values[0] };
        vec![Tensor::new(shape, values)]
    };
    let (inputs, recipe): (Vec<_>, _) = ((0..count).map(sample).collect(), Recipe::default());
    if let Some(target) = precision {
        candidate =
            calibrated(&candidate, target.parse().unwrap(), &recipe, &inputs, &()).unwrap().lower().unwrap().graph();
    }
    let job = Job {
        name: "model",
        graph: &baseline,
        targets: &[],
        recipe: &recipe,
        inputs: &inputs,
        calibration: None,
        thresholds: Thresholds::default(),
        output_kinds: &Default::default(),
        diagnose: seed.is_multiple_of(7),
        no_float: false,
        transforms: false,
        purpose: Purpose::Diff,
        progress: &(),
    };
    let mut results = Results::default();
    diff_artifacts(&job, "candidate", &candidate, &Default::default(), &mut results).unwrap();
    let report = results.report(&job);
    let outputs = &report.comparisons[0].outputs;
    assert!(is_planted || outputs[0].kind == Some(kind), "seed {seed}: {head:?} is taken for {:?}", outputs[0].kind);
    let damage = Vec::from_iter(outputs.iter().filter_map(|output| Some((&output.name, output.damage.as_ref()?))));
    assert!(damage.is_empty() || report.has_errors(), "seed {seed}: no error for {damage:?}");
    let first = report.findings.first().map(|first| &first.summary);
    let words =
        format!("seed {seed}, {fault:?} in {head:?}, {precision:?}, {count} of {shape:?}: {damage:?} {first:?}");
    (report, words)
}

fn wrong_verdicts(is_planted: bool) -> usize {
    let wrong = |seed| Some(report(seed, is_planted)).filter(|(report, _)| report.has_errors() != is_planted);
    let all: Vec<String> = (0..COUNT).into_par_iter().filter_map(wrong).map(|(_, words)| words).collect();
    println!("{} of {COUNT} verdicts are wrong:\n{}", all.len(), all.join("\n"));
    all.len()
}

#[test]
fn at_least_98_percent_of_faults_in_outputs_are_caught() {
    assert!(50 * wrong_verdicts(true) <= COUNT);
}

#[test]
fn under_1_percent_of_their_healthy_twins_fail() {
    assert!(100 * wrong_verdicts(false) < COUNT);
}
