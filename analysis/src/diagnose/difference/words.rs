//! Operators and their attributes, as each format calls them.

use driftscope_graph::op::{
    Binary, Conv, Coordinates, Interpolation, PadMode, PoolKind, Product, Resize, Slide, SoftmaxKind, Unary, Window,
};
use driftscope_graph::{Class, Encoding, Granularity, Op, Origin, Tensor};

use super::variants::PLAIN_FILTER;
use crate::figure;

/// What PyTorch's operators leave unsaid and ONNX's spell out: the two operators, the attribute, the value that
/// PyTorch's has, and ONNX's default.
const IMPLIED: [[&str; 5]; 13] = [
    ["pixel_shuffle", "DepthToSpace", "mode", "CRD", "DCR"],
    ["triu", "Trilu", "upper", "1", "1"],
    ["tril", "Trilu", "upper", "0", "1"],
    ["hardsigmoid", "HardSigmoid", "alpha", "0.16666667", "0.2"],
    ["hardsigmoid", "HardSigmoid", "beta", "0.5", "0.5"],
    ["linear", "Gemm", "alpha", "1", "1"],
    ["linear", "Gemm", "beta", "1", "1"],
    ["linear", "Gemm", "transA", "0", "0"],
    ["linear", "Gemm", "transB", "1", "0"],
    ["cumsum", "CumSum", "exclusive", "0", "0"],
    ["cumsum", "CumSum", "reverse", "0", "0"],
    ["remainder", "Mod", "fmod", "0", "0"],
    ["argmax", "ArgMax", "select_last_index", "0", "0"],
];
const NUMBER_SETTINGS: [&str; 7] = ["alpha", "beta", "eps", "epsilon", "gamma", "scale", "value"];
pub const NOT_SET: &str = "not set";

/// One setting of an operator: its names and its values in PyTorch, ONNX and TOSA.
pub struct Attribute {
    names: [&'static str; 3],
    values: [String; 3],
}

fn column(class: Class) -> usize {
    match class {
        Class::Onnx => 1,
        Class::Tosa => 2,
        _ => 0,
    }
}

impl Attribute {
    fn new(names: [&'static str; 3], value: impl ToString) -> Self {
        Self { names, values: [(); 3].map(|()| value.to_string()) }
    }

    fn number(names: [&'static str; 3], value: f64) -> Self {
        Self::new(names, figure(value))
    }

    fn list<T: std::fmt::Debug>(names: [&'static str; 3], values: impl IntoIterator<Item = T>) -> Self {
        Self::new(names, format!("{:?}", Vec::from_iter(values)))
    }

    fn flag(names: [&'static str; 3], is_set: bool) -> Self {
        Self { names, values: [is_set.to_string(), u8::from(is_set).to_string(), is_set.to_string()] }
    }

    fn choice(names: [&'static str; 3], values: [&str; 3]) -> Self {
        Self { names, values: values.map(str::to_owned) }
    }

    pub fn name(&self, class: Class) -> &'static str {
        self.names[column(class)]
    }

    pub fn value(&self, class: Class) -> &str {
        &self.values[column(class)]
    }

    /// As the node's file writes it, if it does.
    pub fn stated(&self, origin: &Origin) -> String {
        let is_fraction = |value: &&str| value.contains('.') && value.parse::<f64>().is_ok();
        let stated = origin.setting(self.name(origin.class)).filter(|value| !is_fraction(value));
        stated.unwrap_or(self.value(origin.class)).to_owned()
    }

    pub fn is_of_encoding(&self) -> bool {
        self.names[2].ends_with("_zp") || self.names[2].starts_with("multiplier")
    }

    pub fn is_like(&self, other: &Self) -> bool {
        self.values == other.values
    }
}

fn snake_case(debug: impl std::fmt::Debug) -> String {
    let text = format!("{debug:?}");
    let letters = text.chars().take_while(char::is_ascii_alphanumeric);
    let parted = |letter: char| letter.is_uppercase().then_some('_').into_iter().chain(letter.to_lowercase());
    letters.flat_map(parted).skip(1).collect()
}

/// Operators with the same name differ only by attributes.
pub fn operator(op: &Op) -> String {
    match op {
        Op::Unary(unary) if *unary == Unary::RELU => "relu".to_owned(),
        Op::Unary(Unary::GeluTanh) => "gelu".to_owned(),
        Op::Unary(unary) => snake_case(unary),
        Op::Binary(binary) => snake_case(binary),
        Op::Compare(compare) => snake_case(compare),
        Op::Reduce { kind, .. } => snake_case(kind),
        Op::Norm(norm) => if norm.centred { "layer_norm" } else { "rms_norm" }.to_owned(),
        Op::Softmax { kind: SoftmaxKind::Log, .. } => "log_softmax".to_owned(),
        Op::Pool(pool) => format!("{}_pool", snake_case(pool.kind)),
        Op::ArgExtreme { greatest, .. } => if *greatest { "argmax" } else { "argmin" }.to_owned(),
        other => snake_case(other),
    }
}

fn paddings(name: &'static str, pairs: Vec<[i64; 2]>) -> Attribute {
    let [before, after] = [0, 1].map(|end| Vec::from_iter(pairs.iter().map(|pair| pair[end])));
    let torch = match name {
        "pad" => pairs.iter().rev().flatten().copied().collect(),
        _ if before == after => before.clone(),
        _ => pairs.concat(),
    };
    let values = [torch, [before, after].concat(), pairs.concat()].map(|list| format!("{list:?}"));
    Attribute { names: [name, "pads", "pad"], values }
}

fn sliding(slides: &[Slide]) -> [Attribute; 3] {
    [
        Attribute::list(["stride", "strides", "stride"], slides.iter().map(|slide| slide.stride)),
        Attribute::list(["dilation", "dilations", "dilation"], slides.iter().map(|slide| slide.dilation)),
        paddings("padding", slides.iter().map(|slide| [slide.before, slide.after]).collect()),
    ]
}

fn convolution(conv: &Conv) -> Vec<Attribute> {
    sliding(&conv.slides).into_iter().chain([Attribute::new(["groups", "group", "groups"], conv.groups)]).collect()
}

fn interpolation(own: Interpolation) -> Attribute {
    let values = match own {
        Interpolation::Nearest => ["nearest", "nearest", "NEAREST_NEIGHBOR"],
        Interpolation::Linear => ["bilinear", "linear", "BILINEAR"],
        Interpolation::Cubic => ["bicubic", "cubic", "cubic"],
    };
    Attribute::choice(["mode"; 3], values)
}

fn padding_mode(name: &'static str, mode: PadMode) -> Attribute {
    let values = match (mode, name) {
        (PadMode::Constant, "mode") => ["constant"; 3],
        (PadMode::Reflect, "mode") => ["reflect"; 3],
        (PadMode::Replicate, "mode") => ["replicate", "edge", "edge"],
        (PadMode::Circular, _) => ["circular", "wrap", "wrap"],
        (PadMode::Constant, _) => ["zeros"; 3],
        (PadMode::Reflect, _) => ["reflection"; 3],
        (PadMode::Replicate, _) => ["border"; 3],
    };
    Attribute::choice([name; 3], values)
}

fn resizing(resize: &Resize) -> Vec<Attribute> {
    let coordinates = match resize.coordinates {
        Coordinates::Aligned => ["true", "align_corners", "at the corners"],
        Coordinates::Corner => ["false, without half pixels", "asymmetric", "0"],
        Coordinates::Symmetric => ["false, centred", "half_pixel_symmetric", "centred"],
        Coordinates::Centre | Coordinates::CentreUnlessSingle => ["false", "half_pixel", "half a pixel"],
    };
    let filter = resize.filter.unwrap_or(PLAIN_FILTER);
    let rounding = match (filter.nearest_from, filter.ties_down) {
        _ if resize.interpolation != Interpolation::Nearest => "",
        // PyTorch's exact form takes the nearest centre.
        _ if resize.filter.is_none() && resize.coordinates != Coordinates::Corner => "round_prefer_ceil",
        (1.0, _) => "floor",
        (0.0, _) => "ceil",
        (_, true) => "round_prefer_floor",
        (_, false) => "round_prefer_ceil",
    };
    let is_cubic = resize.interpolation == Interpolation::Cubic;
    vec![
        interpolation(resize.interpolation),
        Attribute::choice(["align_corners", "coordinate_transformation_mode", "offset"], coordinates),
        Attribute::new(["rounding", "nearest_mode", "rounding"], rounding),
        Attribute::flag(["antialias"; 3], resize.antialias),
        Attribute::number(["cubic_coeff_a"; 3], if is_cubic { filter.cubic_coefficient.into() } else { 0.0 }),
        Attribute::flag(["exclude_outside"; 3], filter.excludes_outside),
        Attribute::list(["scale_factor", "scales", "scale"], resize.factors.iter().flatten()),
    ]
}

/// Those of one operator are always the same list, with the ones that make others matter first.
pub fn attributes(op: &Op, operands: &[Tensor]) -> Vec<Attribute> {
    let axis = |axis: usize| Attribute::new(["dim", "axis", "axis"], axis);
    let epsilon = |epsilon: f64| Attribute::number(["eps", "epsilon", "epsilon"], epsilon);
    let integers = |position: usize| operands[position].values::<i64>().into_owned();
    let number = |position: usize| operands[position].values::<f64>().first().copied().unwrap_or_default();
    match op {
        Op::Unary(Unary::Gelu) => vec![Attribute::new(["approximate"; 3], "none")],
        Op::Unary(Unary::GeluTanh) => vec![Attribute::new(["approximate"; 3], "tanh")],
        &Op::Unary(Unary::Clamp { min, max }) => {
            vec![Attribute::number(["min", "min", "min_val"], min), Attribute::number(["max", "max", "max_val"], max)]
        }
        &Op::Unary(Unary::LeakyRelu(slope)) => vec![Attribute::number(["negative_slope", "alpha", "alpha"], slope)],
        &Op::Unary(Unary::Elu { alpha, scale, .. }) => {
            vec![Attribute::number(["alpha"; 3], alpha), Attribute::number(["scale", "gamma", "scale"], scale)]
        }
        &Op::Unary(Unary::Softplus { beta, threshold }) => {
            vec![Attribute::number(["beta"; 3], beta), Attribute::number(["threshold"; 3], threshold)]
        }
        &Op::Unary(Unary::Pow(exponent)) => vec![Attribute::number(["exponent"; 3], exponent)],
        Op::Conv(conv) => convolution(conv),
        Op::Attention { scale } => {
            let plain = operands[0].shape().last().map_or(1.0, |&size| (size as f64).sqrt().recip());
            vec![Attribute::number(["scale"; 3], scale.unwrap_or(plain))]
        }
        Op::Recurrent(cell) => vec![Attribute::new(["nonlinearity", "activations", "cell"], snake_case(cell))],
        Op::BatchNorm { epsilon: own } => vec![epsilon(*own)],
        Op::Norm(norm) => {
            let shape = &operands[0].shape()[operands[0].rank().saturating_sub(norm.axes)..];
            let values = [format!("{shape:?}"), format!("-{}", norm.axes), format!("-{}", norm.axes)];
            vec![Attribute { names: ["normalized_shape", "axis", "axis"], values }, epsilon(norm.epsilon)]
        }
        &Op::Softmax { axis: own, kind } => {
            let masked = if kind == SoftmaxKind::Guarded { "zeros" } else { "NaN" };
            vec![axis(own), Attribute::new(["a row that is wholly masked"; 3], masked)]
        }
        Op::Reduce { axes, keep, .. } => {
            vec![
                Attribute::list(["dim", "axes", "axis"], axes),
                Attribute::flag(["keepdim", "keepdims", "keep"], *keep),
            ]
        }
        &Op::ArgSort { descending, axis: own } => {
            vec![axis(own), Attribute::flag(["descending", "largest", "descending"], descending)]
        }
        Op::Scan { axis: own, .. } | Op::ArgExtreme { axis: own, .. } => vec![axis(*own)],
        Op::Concat { axis: own } | Op::Gather { axis: own } | Op::Scatter { axis: own, .. } => vec![axis(*own)],
        Op::Pool(pool) => {
            let (mut sizes, mut slides, mut is_ceiled) = (Vec::new(), Vec::new(), false);
            for window in &pool.windows {
                if let &Window::Sliding { size, slide, ceil } = window {
                    sizes.push(size);
                    slides.push(slide);
                    is_ceiled = ceil;
                }
            }
            let mut all = vec![Attribute::list(["kernel_size", "kernel_shape", "kernel"], sizes)];
            all.extend(sliding(&slides));
            if let PoolKind::Average { count_padding, divisor } = pool.kind {
                let divisor = divisor.map_or(NOT_SET.to_owned(), |divisor| divisor.to_string());
                all.push(Attribute::new(["divisor_override"; 3], divisor));
                all.push(Attribute::flag(["count_include_pad"; 3], count_padding));
            }
            all.push(Attribute::flag(["ceil_mode"; 3], is_ceiled));
            all
        }
        Op::Resize(resize) => resizing(resize),
        Op::GridSample(own) => vec![
            interpolation(own.interpolation),
            padding_mode("padding_mode", own.outside),
            Attribute::flag(["align_corners"; 3], own.align_corners),
        ],
        Op::Permute(order) => vec![Attribute::list(["dims", "perm", "perms"], order)],
        Op::Flip(axes) => vec![Attribute::list(["dims", "axes", "axis"], axes)],
        Op::Reshape | Op::Expand => vec![Attribute::list(["size", "shape", "shape"], integers(1))],
        &Op::Slice { axis: own, step } => vec![
            Attribute::new(["dim", "axes", "axis"], own),
            Attribute::new(["step", "steps", "step"], step),
            Attribute::list(["start", "starts", "start"], integers(1)),
            Attribute::list(["end", "ends", "end"], integers(2)),
        ],
        Op::Pad(mode) => vec![
            padding_mode("mode", *mode),
            paddings("pad", integers(1).as_chunks::<2>().0.to_vec()),
            Attribute::number(["value", "constant_value", "pad_const"], number(2)),
        ],
        Op::IntProduct(product) => {
            let mut all = if let Product::Conv(conv) = &product.product { convolution(conv) } else { Vec::new() };
            all.push(Attribute::new(["zero point", "x_zero_point", "input_zp"], product.zero_points[0]));
            all.push(Attribute::new(["zero point", "w_zero_point", "weight_zp"], product.zero_points[1]));
            all
        }
        Op::Rescale(rescale) => {
            let factor = rescale.factors.first().map(|&(by, shift)| f64::from(by) / f64::from(shift).exp2());
            vec![
                Attribute::number(["multiplier / 2^shift"; 3], factor.unwrap_or_default()),
                Attribute::new(["input_zp"; 3], rescale.input_zero_point),
                Attribute::new(["output_zp"; 3], rescale.output_zero_point),
            ]
        }
        _ => Vec::new(),
    }
}

/// The node's setting that a number in one of its steps comes from. An operand, such as `other`, is none.
pub fn setting_of_number<'a>(origin: &'a Origin, step: &Op, number: &str) -> Option<&'a str> {
    let is_variance = ["var", "std", "var_mean", "std_mean"].contains(&origin.short_op());
    if is_variance && matches!(step, Op::Binary(Binary::Sub)) {
        return Some("correction");
    }
    let has_it = |(name, value): &&(String, String)| {
        NUMBER_SETTINGS.contains(&name.as_str()) && value.parse().is_ok_and(|value| figure(value) == number)
    };
    origin.settings.iter().find(has_it).map(|(name, _)| name.as_str())
}

/// The first setting in which two nodes of the same operator differ as their files state them, with both values.
pub fn stated_difference(baseline: &Origin, candidate: &Origin) -> Option<(String, [String; 2])> {
    let implied = |[torch, onnx]: [&Origin; 2]| {
        let rows = IMPLIED.iter().filter(|row| [torch.short_op(), onnx.short_op()] == row[..2]);
        rows.map(|&[_, _, name, meant, default]| (name, [meant, onnx.setting(name).unwrap_or(default)]))
            .find(|(_, [meant, stated])| meant != stated)
            .map(|(name, values)| (name.to_owned(), values.map(str::to_owned)))
    };
    if baseline.op != candidate.op {
        let reversed = || implied([candidate, baseline]).map(|(name, [meant, stated])| (name, [stated, meant]));
        return implied([baseline, candidate]).or_else(reversed);
    }
    let names = baseline.settings.iter().chain(&candidate.settings).map(|(name, _)| name);
    let values = |name: &str| [baseline, candidate].map(|origin| origin.setting(name).unwrap_or(NOT_SET).to_owned());
    let mut differing: Vec<_> = names.map(|name| (name.clone(), values(name))).filter(|(_, [a, b])| a != b).collect();
    // One side may spell out a default.
    differing.sort_by_key(|(_, values)| values.iter().any(|value| value == NOT_SET));
    differing.into_iter().next()
}

/// The part in which two encodings differ, with both values.
pub fn encoding_difference(both: [&Encoding; 2]) -> Option<(&'static str, [String; 2])> {
    /// Scales within this share of each other are one, stored in two types.
    const SAME_SCALE: f64 = 1e-3;
    let [own, other] = both;
    let groups = 0..own.scales.len().min(other.scales.len());
    let axis = |own: &Encoding| match own.granularity {
        Granularity::Axis(axis) => axis.to_string(),
        _ => NOT_SET.to_owned(),
    };
    if own.bits() != other.bits() {
        return Some(("bits", both.map(|own| own.bits().to_string())));
    }
    if own.scales.len() != other.scales.len() {
        return Some(("number of scales", both.map(|own| own.scales.len().to_string())));
    }
    if let Some(group) = groups.clone().find(|&at| (own.scales[at] / other.scales[at] - 1.0).abs() > SAME_SCALE) {
        return Some(("scale", both.map(|own| figure(own.scales[group]))));
    }
    // Unsigned codes with a zero point that is 128 more are the same grid.
    let from_least =
        |own: &Encoding, at: usize| i64::from(own.zero_point(at)) - own.dtype.integer_range().map_or(0, |own| own.0);
    if let Some(group) = groups.into_iter().find(|&at| from_least(own, at) != from_least(other, at)) {
        return Some(("zero_point", both.map(|own| own.zero_point(group).to_string())));
    }
    (!own.is_per_tensor() && axis(own) != axis(other)).then(|| ("axis", both.map(axis)))
}

/// Such as "MaxPool(kernel_shape=[3, 3], pads=[1, 1, 1, 1])".
pub fn call(origin: &Origin) -> String {
    let settings: Vec<String> = origin.settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
    if settings.is_empty() {
        origin.short_op().to_owned()
    } else {
        format!("{}({})", origin.short_op(), settings.join(", "))
    }
}
