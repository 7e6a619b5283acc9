//! How integers stand for real numbers: `real = (code - zero_point) * scale`.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::dtype::DType;

/// In LPBQ, the greatest multiple of its channel's unit that a block's scale can be.
pub const BLOCK_LEVELS: usize = 16;

/// Encodings that another tool chose. Their codes are signed.
#[derive(Clone, Debug, Default)]
pub struct Given {
    /// By the name of a value.
    pub tensors: HashMap<String, Encoding>,
    /// By the name of their layer.
    pub weights: HashMap<String, Encoding>,
    /// Nodes that compute in fp16.
    pub in_float: HashSet<String>,
    /// The names that the model does not have.
    pub unknown: Vec<String>,
}

/// Which elements share a scale.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Granularity {
    Tensor,
    /// One scale for each index of this axis.
    Axis(usize),
    /// One scale for each block of this shape, in row-major order of the blocks.
    Blocks(Vec<usize>),
}

impl Granularity {
    /// The shape of the block that shares a scale in a tensor of `shape`, if the granularity fits that rank.
    pub fn block(&self, shape: &[usize]) -> Option<Vec<usize>> {
        let mut whole: Vec<usize> = shape.iter().map(|&size| size.max(1)).collect();
        match self {
            Self::Tensor => {}
            Self::Axis(axis) => *whole.get_mut(*axis)? = 1,
            Self::Blocks(block) if block.len() == shape.len() && !block.contains(&0) => whole.clone_from(block),
            Self::Blocks(_) => return None,
        }
        Some(whole)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Encoding {
    /// The type that stores the codes, which may be wider than `min..=max`.
    pub dtype: DType,
    pub min: i32,
    pub max: i32,
    pub granularity: Granularity,
    /// Never empty.
    pub scales: Vec<f64>,
    /// One for each scale, or one for all.
    pub zero_points: Vec<i32>,
    /// ONNX divides by the scale where PyTorch multiplies by its reciprocal, which can round a tie the other way. And
    /// it saturates an int32, where PyTorch on x86 turns 2^31 into the least code.
    pub divides: bool,
}

impl Encoding {
    pub fn per_tensor(dtype: DType, (min, max): (i32, i32), scale: f64, zero_point: i32) -> Self {
        Self {
            dtype,
            min,
            max,
            granularity: Granularity::Tensor,
            scales: vec![scale],
            zero_points: vec![zero_point],
            divides: false,
        }
    }

    pub fn is_per_tensor(&self) -> bool {
        self.scales.len() == 1
    }

    /// The first scale: the only one of a per-tensor encoding.
    pub fn scale(&self) -> f64 {
        self.scales[0]
    }

    pub fn zero_point(&self, group: usize) -> i32 {
        self.zero_points.get(group).or(self.zero_points.first()).copied().unwrap_or(0)
    }

    /// The zero point, if every group has the same.
    pub fn common_zero_point(&self) -> Option<i32> {
        let first = self.zero_point(0);
        self.zero_points.iter().all(|&zero_point| zero_point == first).then_some(first)
    }

    /// The encoding of the same codes with their axes in another order, if the scales keep theirs.
    pub fn permuted(&self, order: &[usize]) -> Option<Self> {
        let granularity = match self.granularity {
            _ if self.is_per_tensor() => Granularity::Tensor,
            Granularity::Axis(axis) => Granularity::Axis(order.iter().position(|&from| from == axis)?),
            _ => return None,
        };
        Some(Self { granularity, ..self.clone() })
    }

    /// Block scales as LPBQ deploys them: each block's multiple of its channel's unit, and those units.
    pub fn deployed_blocks(&self, channels: usize) -> (Vec<f64>, Vec<f64>) {
        let (rows, levels) = (self.scales.chunks((self.scales.len() / channels.max(1)).max(1)), BLOCK_LEVELS as f64);
        let units: Vec<f64> = rows.clone().map(|scales| scales.iter().copied().fold(0.0, f64::max) / levels).collect();
        let multiples = rows.zip(&units).flat_map(|(scales, unit)| {
            scales.iter().map(move |scale| (scale / unit).round_ties_even().clamp(1.0, levels))
        });
        (multiples.collect(), units)
    }

    /// The bits that the codes need.
    pub fn bits(&self) -> u32 {
        (i64::from(self.max) - i64::from(self.min)).max(1).ilog2() + 1
    }

    /// The least and greatest real number of a group.
    pub fn range(&self, group: usize) -> (f64, f64) {
        let real = |code: i32| (f64::from(code) - f64::from(self.zero_point(group))) * self.scales[group];
        (real(self.min), real(self.max))
    }
}
