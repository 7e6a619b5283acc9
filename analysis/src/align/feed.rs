//! Gives a second artifact the baseline's inputs.

use std::sync::Arc;

use driftscope_graph::{DType, Encoding, Graph, Input, Op, Tensor, ValueId};
use driftscope_reference::quantize;

use super::{Layout, Scale};
use crate::{AnalysisError, Result};

#[derive(Clone)]
pub struct Fed {
    /// Which of the baseline's inputs it is.
    pub source: usize,
    pub encoding: Option<(Arc<Encoding>, Scale)>,
    pub layout: Layout,
    shape: Option<Vec<usize>>,
    dtype: DType,
}

/// With no entries, the inputs are passed on as they are.
#[derive(Clone, Default)]
pub struct Feed(pub Vec<Fed>);

/// The first node that does more to a value than move it.
fn first_reader(graph: &Graph, value: ValueId) -> Option<&Op> {
    let consumers = graph.consumers();
    let readers = std::iter::successors(consumers[value.index()].first(), |reader| consumers[reader.index()].first());
    readers.map(|&reader| &graph[reader].op).find(|op| !op.only_moves_data() && !matches!(op, Op::Cast(_)))
}

/// The candidate knows its input's zero point at most, so the scale is the least that covers the sample.
fn guessed(candidate: &Graph, input: &Input, sample: &Tensor) -> Option<Encoding> {
    let (dtype, values) = (candidate[input.value].dtype, sample.values::<f64>());
    let (min, max) = dtype.integer_range()?;
    let zero_point = match first_reader(candidate, input.value)? {
        Op::IntProduct(product) => product.zero_points[0],
        Op::Rescale(rescale) => rescale.input_zero_point,
        _ => 0,
    };
    let needed = |&value: &f64| value / (if value < 0.0 { min } else { max } - i64::from(zero_point)) as f64;
    let scale = values.iter().map(needed).filter(|scale| scale.is_finite()).fold(f64::MIN_POSITIVE, f64::max);
    Some(Encoding::per_tensor(dtype, (min as i32, max as i32), scale, zero_point))
}

impl Feed {
    /// Matches inputs by name, or else by position.
    pub fn new(baseline: &Graph, candidate: &Graph, sample: &[Tensor]) -> Result<Self> {
        let fed = |(position, input): (usize, &Input)| {
            let node = &candidate[input.value];
            let refuse =
                |problem: String| AnalysisError::Mismatch(format!("the candidate's input `{}` {problem}", input.name));
            let by_position = (baseline.inputs.len() == candidate.inputs.len()).then_some(position);
            let source = baseline.inputs.iter().position(|own| own.name == input.name).or(by_position);
            let source = source.ok_or_else(|| {
                refuse("has no input of that name in the baseline, which takes another number of inputs".to_owned())
            })?;
            let (given, shape) = (&sample[source], node.shape());
            let encoding = match (
                given.dtype().is_float() && !node.dtype.is_float(),
                first_reader(baseline, baseline.inputs[source].value),
            ) {
                (false, _)
                    if node.dtype.is_float()
                        && given.dtype().size() <= 2
                        && !given.dtype().is_float()
                        && given.dtype() != DType::Bool =>
                {
                    return Err(refuse(
                        "is real where the baseline's is codes; give the float or quantized model first".to_owned(),
                    ));
                }
                (false, _) => None,
                _ if let Some(own) = &node.encoding => Some((own.clone(), Scale::Stored)),
                (_, Some(Op::Quantize(encoding))) if encoding.bits() as usize == 8 * node.dtype.size() => {
                    Some((encoding.clone(), Scale::Baseline))
                }
                _ => Some((
                    guessed(candidate, input, given)
                        .ok_or_else(|| refuse(format!("is {}, not float", node.dtype)))?
                        .into(),
                    Scale::Fitted,
                )),
            };
            let wanted = shape.clone().unwrap_or(given.shape().to_vec());
            let long = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
            // Of the orders that fit, channels-last is the one that keeps the most axes in their order.
            let disorder = |layout: &Layout| {
                layout.order().map_or(0, |order| order.windows(2).filter(|pair| pair[0] > pair[1]).count())
            };
            let layout = match long(given.shape()) == long(&wanted) {
                true => Some(Layout::Same),
                false => Layout::options(given.shape(), &wanted)
                    .into_iter()
                    .skip(1)
                    .filter(|_| long(given.shape()).len() == long(&wanted).len())
                    .min_by_key(disorder),
            };
            let layout = layout
                .ok_or_else(|| refuse(format!("has shape {wanted:?}, and the baseline's {:?}", given.shape())))?;
            Ok(Fed { source, encoding, layout, shape, dtype: node.dtype })
        };
        candidate.inputs.iter().enumerate().map(fed).collect::<Result<_>>().map(Self)
    }

    pub fn apply(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let one = |fed: &Fed| {
            let given = &inputs[fed.source];
            let shaped = fed.shape.as_ref().and_then(|shape| fed.layout.apply(given, shape)).unwrap_or(given.clone());
            fed.encoding
                .as_ref()
                .and_then(|(encoding, _)| quantize(&shaped, encoding).ok())
                .unwrap_or(shaped)
                .cast(fed.dtype)
        };
        if self.0.is_empty() { inputs.to_vec() } else { self.0.iter().map(one).collect() }
    }
}
