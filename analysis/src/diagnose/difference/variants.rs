//! What a converter may have made of an operator: the same with another setting, or one that is easily taken for it.

use std::sync::Arc;

use driftscope_graph::op::{
    Binary, Cell, Compare, Conv, Coordinates, Filter, GridSample, IntProduct, Interpolation, Norm, PadMode, Pool,
    PoolKind, Product, Reduce, Rescale, Resize, Slide, SoftmaxKind, Unary, Window,
};
use driftscope_graph::{Op, Tensor};

use crate::align::Layout;

const UNARIES: [Unary; 26] = [
    Unary::RELU,
    Unary::Clamp { min: 0.0, max: 6.0 },
    Unary::Clamp { min: -1.0, max: 1.0 },
    Unary::Gelu,
    Unary::GeluTanh,
    Unary::Silu,
    Unary::Sigmoid,
    Unary::HardSigmoid,
    Unary::HardSwish,
    Unary::Tanh,
    Unary::Mish,
    Unary::LeakyRelu(0.01),
    Unary::Elu { alpha: 1.0, scale: 1.0, input_scale: 1.0 },
    Unary::Softplus { beta: 1.0, threshold: 20.0 },
    Unary::Abs,
    Unary::Neg,
    Unary::Sqrt,
    Unary::Rsqrt,
    Unary::Reciprocal,
    Unary::Sin,
    Unary::Cos,
    Unary::Floor,
    Unary::Ceil,
    Unary::Round,
    Unary::Trunc,
    Unary::Log,
];
const BINARIES: [Binary; 9] = {
    use Binary::*;
    [Add, Sub, Mul, Div, FloorDiv, Mod, Rem, Max, Min]
};
const REDUCTIONS: [Reduce; 4] = [Reduce::Sum, Reduce::Mean, Reduce::Max, Reduce::Min];
const INTERPOLATIONS: [Interpolation; 3] = [Interpolation::Nearest, Interpolation::Linear, Interpolation::Cubic];
pub const PAD_MODES: [PadMode; 4] = [PadMode::Constant, PadMode::Reflect, PadMode::Replicate, PadMode::Circular];
/// What PyTorch does.
pub const PLAIN_FILTER: Filter =
    Filter { nearest_from: 1.0, ties_down: true, cubic_coefficient: -0.75, excludes_outside: false };

/// The same padding in other places, on all axes or on one, and other dilations that give the same size.
fn slid(slides: &[Slide], kernel: &[usize]) -> Vec<Vec<Slide>> {
    let mut all = Vec::new();
    for axes in std::iter::once(0..slides.len()).chain((0..slides.len()).map(|axis| axis..axis + 1)) {
        let changed = |change: &dyn Fn(Slide, i64) -> Slide| {
            let each = slides.iter().zip(kernel).enumerate();
            each.map(
                |(axis, (&slide, &size))| if axes.contains(&axis) { change(slide, size as i64 - 1) } else { slide },
            )
            .collect()
        };
        for by in [-1, 1, -2, 2, -3, 3] {
            all.push(changed(&|slide, _| Slide { before: slide.before + by, after: slide.after - by, ..slide }));
        }
        for dilation in 1..=4 {
            all.push(changed(&|slide, reach| {
                let more = reach * (dilation as i64 - slide.dilation as i64);
                Slide { dilation, before: slide.before + more / 2, after: slide.after + more - more / 2, ..slide }
            }));
        }
    }
    all
}

fn convolutions(conv: &Conv, weight: &Tensor) -> impl Iterator<Item = Conv> {
    let is_possible = |slides: &Vec<Slide>| conv.transposed || slides.iter().all(|own| own.before.min(own.after) >= 0);
    let all = slid(&conv.slides, weight.shape().get(2..).unwrap_or_default());
    all.into_iter().filter(is_possible).map(|slides| Conv { slides, ..conv.clone() })
}

fn pools(pool: &Pool) -> Vec<Pool> {
    let sliding = |window: &Window| match *window {
        Window::Sliding { size, slide, ceil } => Some((size, slide, ceil)),
        Window::Adaptive(_) => None,
    };
    let windows: Vec<(usize, Slide, bool)> = pool.windows.iter().filter_map(sliding).collect();
    let (sizes, slides): (Vec<usize>, Vec<Slide>) = windows.iter().map(|&(size, slide, _)| (size, slide)).unzip();
    let average = |count_padding: bool, divisor: Option<usize>| PoolKind::Average { count_padding, divisor };
    let kinds = [average(false, None), average(true, None), average(true, Some(sizes.iter().product())), PoolKind::Max];
    let mut all = Vec::from_iter(kinds.map(|kind| Pool { kind, ..pool.clone() }));
    let mut add = |sizes: &[usize], slides: &[Slide], ceil: bool| {
        let windows = sizes.iter().zip(slides).map(|(&size, &slide)| Window::Sliding { size, slide, ceil }).collect();
        all.extend(
            slides.iter().all(|own| own.before.min(own.after) >= 0).then_some(Pool { kind: pool.kind, windows }),
        );
    };
    if let Some(&(.., ceil)) = windows.first().filter(|_| windows.len() == pool.windows.len()) {
        for slides in slid(&slides, &sizes).iter() {
            add(&sizes, slides, ceil);
        }
        for (before, after) in [(1, 1), (-1, -1), (0, 1), (-1, 0), (1, 0), (0, -1)] {
            let resized = |&size: &usize| size.saturating_add_signed((before + after) as isize).max(1);
            let padded = |own: &Slide| Slide { before: own.before + before, after: own.after + after, ..*own };
            let slides = Vec::from_iter(slides.iter().map(padded));
            add(&Vec::from_iter(sizes.iter().map(resized)), &slides, ceil);
            add(&sizes, &slides, !ceil);
        }
    }
    all
}

fn resizes(resize: &Resize) -> Vec<Resize> {
    let filter = resize.filter.unwrap_or(PLAIN_FILTER);
    let filters = [
        Filter { nearest_from: 1.0, ties_down: true, ..filter },
        Filter { nearest_from: 0.5, ties_down: true, ..filter },
        Filter { nearest_from: 0.5, ties_down: false, ..filter },
        Filter { nearest_from: 0.0, ties_down: true, ..filter },
        Filter { cubic_coefficient: if filter.cubic_coefficient < -0.6 { -0.5 } else { -0.75 }, ..filter },
        Filter { excludes_outside: !filter.excludes_outside, ..filter },
    ];
    let coordinates = [Coordinates::Centre, Coordinates::Aligned, Coordinates::Corner];
    let mut all = Vec::from_iter(coordinates.map(|coordinates| Resize { coordinates, ..resize.clone() }));
    all.extend(filters.map(|filter| Resize { filter: Some(filter), ..resize.clone() }));
    all.push(Resize { antialias: !resize.antialias, ..resize.clone() });
    all.push(Resize { factors: vec![None; resize.factors.len()], ..resize.clone() });
    for (interpolation, coordinates) in INTERPOLATIONS.into_iter().flat_map(|own| coordinates.map(|at| (own, at))) {
        let filters = [resize.filter, Some(filters[1]), Some(filters[2])];
        all.extend(filters.map(|filter| Resize { interpolation, coordinates, filter, ..resize.clone() }));
    }
    all
}

/// The likeliest come first. Some may give another shape, or the operator itself.
pub fn neighbours(op: &Op, operands: &[Tensor]) -> Vec<Op> {
    let rank = operands[0].rank();
    let axes = || 0..rank;
    match op {
        Op::Unary(_) => UNARIES.map(Op::Unary).into(),
        Op::Binary(_) => BINARIES.map(Op::Binary).into(),
        Op::Compare(_) => {
            use Compare::*;
            [Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual].map(Op::Compare).into()
        }
        Op::Conv(conv) => convolutions(conv, &operands[1]).map(Op::Conv).collect(),
        Op::Pool(pool) => pools(pool).into_iter().map(Op::Pool).collect(),
        Op::Resize(resize) => resizes(resize).into_iter().map(Op::Resize).collect(),
        Op::GridSample(own) => (INTERPOLATIONS.map(|interpolation| GridSample { interpolation, ..*own }).into_iter())
            .chain(PAD_MODES.map(|outside| GridSample { outside, ..*own }))
            .chain([GridSample { align_corners: !own.align_corners, ..*own }])
            .map(Op::GridSample)
            .collect(),
        Op::Norm(norm) => (1..=rank)
            .map(|axes| Op::Norm(Norm { axes, ..*norm }))
            .chain([Op::Norm(Norm { centred: !norm.centred, ..*norm })])
            .collect(),
        &Op::Softmax { axis, kind } => (axes().map(|axis| Op::Softmax { axis, kind }))
            .chain([SoftmaxKind::Plain, SoftmaxKind::Guarded, SoftmaxKind::Log].map(|kind| Op::Softmax { axis, kind }))
            .collect(),
        &Op::Reduce { kind, axes: ref own, keep } => {
            let moved =
                axes().map(|first| Vec::from_iter(first..first + own.len())).filter(|own| own.last() < Some(&rank));
            (REDUCTIONS.map(|kind| Op::Reduce { kind, axes: own.clone(), keep }).into_iter())
                .chain(moved.map(|axes| Op::Reduce { kind, axes, keep }))
                .collect()
        }
        &Op::Scan { kind, .. } => axes().map(|axis| Op::Scan { kind, axis }).collect(),
        &Op::ArgExtreme { greatest, axis } => (axes().map(|axis| Op::ArgExtreme { greatest, axis }))
            .chain([Op::ArgExtreme { greatest: !greatest, axis }])
            .collect(),
        &Op::ArgSort { descending, axis } => (axes().map(|axis| Op::ArgSort { descending, axis }))
            .chain([Op::ArgSort { descending: !descending, axis }])
            .collect(),
        Op::Permute(_) if rank <= 4 => {
            let layouts = Layout::misreadings(operands[0].shape(), &[]);
            layouts.iter().filter_map(|layout| Some(Op::Permute(layout.order()?.to_vec()))).collect()
        }
        Op::Flip(_) => axes().map(|axis| Op::Flip(vec![axis])).collect(),
        Op::Gather { .. } => axes().map(|axis| Op::Gather { axis }).collect(),
        Op::Pad(_) => PAD_MODES.map(Op::Pad).into(),
        Op::Recurrent(Cell::Tanh | Cell::Relu) => [Cell::Tanh, Cell::Relu].map(Op::Recurrent).into(),
        Op::IntProduct(own @ IntProduct { product: Product::Conv(conv), .. }) => convolutions(conv, &operands[1])
            .map(|conv| Op::IntProduct(IntProduct { product: Product::Conv(conv), ..own.clone() }))
            .collect(),
        _ => Vec::new(),
    }
}

/// A number in an operator that may have any value.
pub struct Knob {
    /// Where a search starts.
    pub starts: Vec<f64>,
    pub set: Box<dyn Fn(f64) -> Op>,
}

pub fn around(value: f64) -> Vec<f64> {
    vec![value, 1.0, 0.0, 2.0 * value, value / 2.0]
}

pub fn knobs(op: &Op, operands: &[Tensor]) -> Vec<Knob> {
    fn knob(starts: Vec<f64>, set: impl Fn(f64) -> Op + 'static) -> Knob {
        Knob { starts, set: Box::new(set) }
    }
    let epsilons = || vec![1e-12, 1e-8, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0];
    let codes = |own: i32| vec![own.into(), f64::from(own) + 8.0, 0.0, -128.0];
    match op.clone() {
        Op::Norm(norm) => vec![knob(epsilons(), move |epsilon| Op::Norm(Norm { epsilon, ..norm }))],
        Op::BatchNorm { .. } => vec![knob(epsilons(), |epsilon| Op::BatchNorm { epsilon })],
        Op::Attention { scale } => {
            let plain = operands[0].shape().last().map_or(1.0, |&size| (size as f64).sqrt().recip());
            vec![knob(around(scale.unwrap_or(plain)), |scale| Op::Attention { scale: Some(scale) })]
        }
        Op::Unary(Unary::LeakyRelu(slope)) => vec![knob(around(slope), |slope| Op::Unary(Unary::LeakyRelu(slope)))],
        Op::Unary(Unary::Pow(exponent)) => vec![knob(around(exponent), |exponent| Op::Unary(Unary::Pow(exponent)))],
        Op::Unary(Unary::Elu { alpha, scale, input_scale }) => {
            vec![
                knob(around(alpha), move |alpha| Op::Unary(Unary::Elu { alpha, scale, input_scale })),
                knob(around(scale), move |scale| Op::Unary(Unary::Elu { alpha, scale, input_scale })),
            ]
        }
        Op::Unary(Unary::Softplus { beta, threshold }) => {
            vec![knob(around(beta), move |beta| Op::Unary(Unary::Softplus { beta, threshold }))]
        }
        Op::Unary(Unary::Clamp { min, max }) => {
            let values = operands[0].values::<f64>();
            let (low, high) = values.iter().fold((0f64, 0f64), |(low, high), &own| (low.min(own), high.max(own)));
            let starts = || Vec::from_iter((0..=8).map(|at| low + (high - low) * f64::from(at) / 8.0));
            vec![
                knob(starts(), move |max| Op::Unary(Unary::Clamp { min, max })),
                knob(starts(), move |min| Op::Unary(Unary::Clamp { min, max })),
            ]
        }
        Op::IntProduct(product) => {
            let zero_point = |side: usize| {
                let product = product.clone();
                knob(codes(product.zero_points[side]), move |code| {
                    let mut product = product.clone();
                    product.zero_points[side] = code.round().clamp(-128.0, 255.0) as i32;
                    Op::IntProduct(product)
                })
            };
            vec![zero_point(0), zero_point(1)]
        }
        Op::Rescale(rescale) => {
            let changed = |starts: Vec<f64>, change: fn(&mut Rescale, f64)| {
                let rescale = rescale.clone();
                knob(starts, move |value| {
                    let mut rescale = (*rescale).clone();
                    change(&mut rescale, value);
                    Op::Rescale(Arc::new(rescale))
                })
            };
            vec![
                changed(vec![1.0, 0.5, 2.0, 0.125, 8.0], scale_factors),
                changed(codes(rescale.output_zero_point), |own, code| {
                    own.output_zero_point = code.round() as i16 as i32
                }),
                changed(codes(rescale.input_zero_point), |own, code| own.input_zero_point = code.round() as i16 as i32),
            ]
        }
        _ => Vec::new(),
    }
}

/// The multipliers keep their length, and the shifts take the rest.
fn scale_factors(rescale: &mut Rescale, by: f64) {
    let by = by.clamp(1e-6, 1e6);
    let octaves = by.log2().ceil();
    for (multiplier, shift) in &mut rescale.factors {
        *multiplier = (f64::from(*multiplier) * by / octaves.exp2()) as i32;
        *shift = (f64::from(*shift) - octaves).clamp(2.0, 62.0) as u8;
    }
}
