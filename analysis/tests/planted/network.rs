//! Random small networks, each block of which can carry a fault.

use std::sync::Arc;

use driftscope_graph::op::{Binary, ConstantKind, Norm, Reduce, SoftmaxKind, Unary};
use driftscope_graph::{Builder, Class, DType, Encoding, Graph, Op, Origin, Size, Tensor, ValueId};

use super::Fault;

pub struct Random(pub u64);

impl Random {
    /// SplitMix64
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    pub fn below(&mut self, count: usize) -> usize {
        (self.next() % count as u64) as usize
    }

    /// Near enough to a normal distribution.
    pub fn values(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        (0..count).map(|_| (0..3).map(|_| self.below(2001) as f32 / 1000.0 - 1.0).sum::<f32>() * deviation).collect()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Block {
    Perceptron,
    Attention,
    Rotation,
    UnitRows,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Input {
    /// A few rows of reals.
    Rows,
    /// So many tokens that a diagnosis searches on the first few.
    Text,
}

pub const VOCABULARY: usize = 50;
const TEXT_LENGTH: usize = 192;

pub struct Network {
    pub graph: Graph,
    pub shape: [usize; 2],
    /// The nodes that may be blamed for the fault.
    pub culprits: Vec<String>,
}

struct Maker {
    b: Builder,
    random: Random,
    rows: usize,
    width: usize,
    module: String,
    /// Set in the block that has it.
    fault: Option<Fault>,
    culprits: Vec<String>,
}

impl Maker {
    fn has(&self, fault: Fault) -> bool {
        self.fault == Some(fault)
    }

    /// `line` stands for the source line, which all blocks of a kind share.
    fn node(&mut self, line: &str, make: impl FnOnce(&mut Builder) -> ValueId) -> ValueId {
        let name = format!("n{}", self.b.graph().len());
        let (op, source) = (format!("aten.{line}"), Some(format!("net.py: {line}")));
        self.b.origin =
            Arc::new(Origin { module: self.module.clone(), source, ..Origin::new(Class::Torch, &name, op) });
        let value = make(&mut self.b);
        self.b.name(value, name)
    }

    fn blame(&mut self, faults: &[Fault], values: &[ValueId]) {
        let is_planted = self.fault.is_some_and(|fault| faults.contains(&fault));
        self.culprits.extend(values.iter().filter(|_| is_planted).map(|&value| self.b[value].label().to_owned()));
    }

    fn stored(&mut self, line: &str, tensor: Tensor, kind: ConstantKind) -> ValueId {
        self.node(line, |b| b.add(Op::Constant(tensor, kind), &[]))
    }

    /// Gives the weight too. `change` may edit the weights and the bias.
    fn linear(
        &mut self,
        line: &str,
        x: ValueId,
        shape: [usize; 2],
        change: impl FnOnce(&mut [f32], &mut [f32]),
    ) -> [ValueId; 2] {
        let (mut weight, mut bias) =
            (self.random.values(shape[0] * shape[1], (shape[1] as f32).powf(-0.5)), self.random.values(shape[0], 0.1));
        if self.has(Fault::DriftedWeights) {
            weight
                .iter_mut()
                .enumerate()
                .for_each(|(at, value)| *value += 0.001 * (shape[1] as f32).powf(-0.5) * (at as f32 * 7.3).sin());
        }
        change(&mut weight, &mut bias);
        let weight = self.stored(&format!("{line}_weight"), Tensor::new(shape, weight), ConstantKind::Parameter);
        let bias = self.stored(&format!("{line}_bias"), Tensor::vector(bias), ConstantKind::Parameter);
        [self.node(line, |b| b.add(Op::Linear, &[x, weight, bias])), weight]
    }

    fn spelled_out_norm(&mut self, x: ValueId) -> ValueId {
        let gain = if self.has(Fault::LargeActivations) { 300.0 + self.random.0 as u8 as f64 } else { 1.5 };
        let x = self.node("gain", |b| b.with_scalar(Binary::Mul, x, gain));
        let square = self.node("square", |b| b.unary(Unary::Pow(2.0), x));
        self.blame(&[Fault::LargeActivations], &[square]);
        let mean = self.node("mean", |b| b.reduce(Reduce::Mean, square, &[1], true));
        let padded = self.node("pad", |b| b.with_scalar(Binary::Add, mean, 1e-5));
        let inverse = self.node("rsqrt", |b| b.unary(Unary::Rsqrt, padded));
        self.node("normalise", |b| b.binary(Binary::Mul, x, inverse))
    }

    fn perceptron(&mut self, x: ValueId, is_faulty: bool) -> ValueId {
        let (width, hidden, fault) = (self.width, self.width + 4 * self.random.below(4), self.fault);
        let (channel, mut function) =
            (self.random.below(hidden), [Unary::RELU, Unary::Gelu, Unary::Silu][self.random.below(3)]);
        let normed = match self.random.below(2) == 0 || is_faulty {
            true => self.spelled_out_norm(x),
            false => self.node("norm", |b| b.add(Op::Norm(Norm { axes: 1, centred: true, epsilon: 1e-5 }), &[x])),
        };
        let [up, weight] = self.linear("up", normed, [hidden, width], |weight, bias| match fault {
            Some(Fault::ActivationOutlier) => bias[channel] = 900.0,
            Some(Fault::TinyWeights) => (0..hidden / 2).for_each(|row| {
                for value in weight[row * width..][..width].iter_mut() {
                    *value *= 1e-7;
                }
                bias[row] += 3.0;
            }),
            Some(Fault::WeightOutlier) => {
                weight.iter_mut().skip(channel * width).take(width).for_each(|value| *value *= 1e3)
            }
            Some(Fault::OtherWeights) => weight.reverse(),
            _ => {}
        });
        self.blame(&[Fault::TinyWeights, Fault::OtherWeights, Fault::WeightOutlier], &[up, weight]);
        if self.has(Fault::OtherOperator) {
            function = Unary::Tanh;
        }
        let mut active = self.node("activation", |b| b.unary(function, up));
        self.blame(&[Fault::OtherOperator, Fault::OtherScale], &[active]);
        self.blame(&[Fault::ActivationOutlier], &[up, active]);
        if let Some(Fault::OtherScale | Fault::SameScale) = fault {
            let encoding = |scale: f64| Arc::new(Encoding::per_tensor(DType::I8, (-128, 127), scale, -100));
            let codes = self.node("quantize", |b| b.add(Op::Quantize(encoding(0.025)), &[active]));
            active = self.node("dequantize", |b| {
                b.add(Op::Dequantize(encoding(if fault == Some(Fault::OtherScale) { 0.1 } else { 0.025 })), &[codes])
            });
        }
        let is_unused = matches!(fault, Some(Fault::ActivationOutlier | Fault::WeightOutlier));
        self.linear("down", active, [width, hidden], |weight, _| {
            weight
                .iter_mut()
                .enumerate()
                .for_each(|(at, value)| *value *= if is_unused && at % hidden == channel { 0.0 } else { 2.0 });
        })[0]
    }

    fn attention(&mut self, x: ValueId) -> ValueId {
        let (rows, width) = (self.rows, self.width);
        let normed = self.node("norm", |b| b.add(Op::Norm(Norm { axes: 1, centred: true, epsilon: 1e-5 }), &[x]));
        let [query, key, value] =
            ["query", "key", "value"].map(|line| self.linear(line, normed, [width, width], |_, _| {})[0]);
        let is_reshaped = self.has(Fault::Reshaped);
        let key = self.node("transpose", |b| {
            if is_reshaped { b.reshape(key, &[Size::from(width), rows.into()]) } else { b.permute(key, vec![1, 0]) }
        });
        let scores = self.node("scores", |b| b.add(Op::MatMul, &[query, key]));
        let scores = self.node("scale", |b| b.with_scalar(Binary::Mul, scores, 2.0 / (width as f64).sqrt()));
        let hidden = match self.fault {
            Some(Fault::HugeMask) => -1e7,
            Some(Fault::EmptyRow | Fault::EmptyRowGuarded) => f32::NEG_INFINITY,
            _ => -20.0,
        };
        let is_hidden = |at: usize| at % rows > at / rows || (hidden.is_infinite() && at == 0);
        let mask =
            Tensor::new([rows, rows], (0..rows * rows).map(|at| if is_hidden(at) { hidden } else { 0.0 }).collect());
        let mask = self.stored("mask", mask, ConstantKind::Stored);
        let masked = self.node("add_mask", |b| b.binary(Binary::Add, scores, mask));
        let kind = if self.has(Fault::EmptyRowGuarded) { SoftmaxKind::Guarded } else { SoftmaxKind::Plain };
        let weights = self.node("softmax", |b| b.add(Op::Softmax { axis: 1, kind }, &[masked]));
        self.blame(&[Fault::Reshaped], &[key]);
        self.blame(&[Fault::HugeMask], &[mask, masked]);
        self.blame(&[Fault::EmptyRow, Fault::EmptyRowGuarded], &[weights]);
        let mixed = self.node("mix", |b| b.add(Op::MatMul, &[weights, value]));
        self.linear("out", mixed, [width, width], |weight, _| weight.iter_mut().for_each(|value| *value *= 2.0))[0]
    }

    fn rotation(&mut self, x: ValueId) -> ValueId {
        let first = if self.has(Fault::FarPositions) { 9000.0 } else { 0.0 };
        // In a text the fault spares the first tokens, which is where a search looks first.
        let position = |row: usize| (row % 16) as f32 + if self.rows == TEXT_LENGTH && row < 64 { 0.0 } else { first };
        let positions = Tensor::new([self.rows, 1], (0..self.rows).map(position).collect());
        let positions = self.stored("positions", positions, ConstantKind::Stored);
        let rates = Tensor::vector((0..self.width).map(|at| 0.9f32.powi(at as i32)).collect());
        let rates = self.stored("rates", rates, ConstantKind::Stored);
        let angles = self.node("angles", |b| b.binary(Binary::Mul, positions, rates));
        self.blame(&[Fault::FarPositions], &[positions, rates, angles]);
        let wave = self.node("sin", |b| b.unary(Unary::Sin, angles));
        self.node("rotate", |b| b.binary(Binary::Mul, x, wave))
    }

    fn unit_rows(&mut self, x: ValueId) -> ValueId {
        let kept = Tensor::new(
            [self.rows, 1],
            (0..self.rows).map(|row| f32::from(row > 0 || !self.has(Fault::TinyEpsilon))).collect(),
        );
        let kept = self.stored("kept", kept, ConstantKind::Stored);
        let padded = self.node("padded", |b| b.binary(Binary::Mul, x, kept));
        let size = self.node("abs", |b| b.unary(Unary::Abs, padded));
        let size = self.node("size", |b| b.reduce(Reduce::Mean, size, &[1], true));
        let size = self.node("guard", |b| b.unary(Unary::Clamp { min: 1e-12, max: f64::INFINITY }, size));
        self.blame(&[Fault::TinyEpsilon], &[size]);
        self.node("divide", |b| b.binary(Binary::Div, padded, size))
    }
}

/// The seed alone decides the blocks and the weights. One block is of the kind `host`, and has the fault.
pub fn network(seed: u64, host: Block, fault: Option<Fault>, input: Input) -> Network {
    let mut random = Random(seed);
    let (rows, width, depth) = (8 + random.below(6), 16 + 4 * random.below(3), 2 + random.below(3));
    let rows = if input == Input::Text { TEXT_LENGTH } else { rows };
    let place = random.below(depth);
    let mut m =
        Maker { b: Builder::default(), random, rows, width, module: String::new(), fault, culprits: Vec::new() };
    let input = match input {
        Input::Rows => m.node("input", |b| b.input("n0", DType::F32, Some(vec![Some(rows), Some(width)]), Vec::new())),
        Input::Text => {
            let tokens = m.node("input", |b| b.input("n0", DType::I64, Some(vec![Some(rows)]), Vec::new()));
            let table = Tensor::new([VOCABULARY, width], m.random.values(VOCABULARY * width, 1.0));
            let table = m.stored("table", table, ConstantKind::Parameter);
            m.node("embedding", |b| b.add(Op::Gather { axis: 0 }, &[table, tokens]))
        }
    };
    m.blame(&[Fault::FaintCalibration], &[input]);
    let mut x = m.linear("embed", input, [width, width], |_, _| {})[0];
    for index in 0..depth {
        let drawn = [Block::Perceptron, Block::Perceptron, Block::Attention, Block::Rotation, Block::UnitRows]
            [m.random.below(5)];
        (m.module, m.fault) =
            (format!("blocks.{index}"), fault.filter(|&fault| index == place || fault == Fault::DriftedWeights));
        let update = match if index == place { host } else { drawn } {
            Block::Perceptron => m.perceptron(x, index == place),
            Block::Attention => m.attention(x),
            Block::Rotation => m.rotation(x),
            Block::UnitRows => m.unit_rows(x),
        };
        x = m.node("residual", |b| b.binary(Binary::Add, x, update));
    }
    m.module = "head".to_owned();
    let normed = m.node("norm", |b| b.add(Op::Norm(Norm { axes: 1, centred: true, epsilon: 1e-5 }), &[x]));
    let classes = 5 + m.random.below(20);
    let logits = m.linear("head", normed, [classes, width], |_, _| {})[0];
    m.b.output("logits", logits);
    Network { graph: m.b.finish(), shape: [rows, width], culprits: m.culprits }
}
