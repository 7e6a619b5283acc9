//! How the elements of two tensors of the same size correspond.

use driftscope_graph::{Tensor, contiguous_strides};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Layout {
    /// In the same order, whatever the shapes.
    Same,
    /// The tensor in hand has the other's order once its axes are in this order.
    Own(Vec<usize>),
    /// The other has the order of the tensor in hand once its axes are in this order.
    Other(Vec<usize>),
}

/// More axes than this have too many orders to try.
const MAX_AXES: usize = 5;

fn long_sizes(shape: impl IntoIterator<Item = usize>) -> Vec<usize> {
    shape.into_iter().filter(|&size| size != 1).collect()
}

/// Every order of the axes that moves elements. Axes of size 1 stay where they are.
fn orders(shape: &[usize]) -> Vec<Vec<usize>> {
    let long: Vec<usize> = (0..shape.len()).filter(|&axis| shape[axis] != 1).collect();
    let mut orders = vec![Vec::from_iter(0..shape.len())];
    for (count, &axis) in long.iter().enumerate().filter(|_| long.len() <= MAX_AXES) {
        let swapped = |order: &Vec<usize>, other: usize| {
            order
                .iter()
                .map(|&at| {
                    if at == axis {
                        other
                    } else if at == other {
                        axis
                    } else {
                        at
                    }
                })
                .collect()
        };
        let more: Vec<Vec<usize>> =
            orders.iter().flat_map(|order| long[..count].iter().map(move |&other| swapped(order, other))).collect();
        orders.extend(more);
    }
    orders.split_off(1)
}

/// Where the element at `position` of a permuted tensor lies in the tensor itself.
fn source(shape: &[usize], order: &[usize]) -> impl Fn(usize) -> usize + use<> {
    let strides = contiguous_strides(shape);
    let axes: Vec<(usize, usize)> = order.iter().rev().map(|&axis| (shape[axis], strides[axis] as usize)).collect();
    move |position| {
        axes.iter().fold((0, position), |(at, rest), (size, stride)| (at + rest % size * stride, rest / size)).0
    }
}

impl Layout {
    /// The ways in which a tensor of shape `own` may hold the elements of one of shape `other`, the plainest first.
    pub fn options(own: &[usize], other: &[usize]) -> Vec<Self> {
        let (own_sizes, other_sizes) = (long_sizes(own.iter().copied()), long_sizes(other.iter().copied()));
        let fits = |order: &Vec<usize>| {
            own_sizes.len() > other_sizes.len() || long_sizes(order.iter().map(|&axis| own[axis])) == other_sizes
        };
        let moved: Vec<Self> = match own_sizes.len() < other_sizes.len() {
            true => orders(other).into_iter().map(Self::Other).collect(),
            false => orders(own).into_iter().filter(fits).map(Self::Own).collect(),
        };
        [vec![Self::Same], moved].concat()
    }

    /// Also the ways in which its elements may have been written in one order and read in another.
    pub fn misreadings(own: &[usize], other: &[usize]) -> Vec<Self> {
        orders(own).into_iter().map(Self::Own).chain(orders(other).into_iter().map(Self::Other)).collect()
    }

    pub fn inverse(&self) -> Self {
        match self.clone() {
            Self::Same => Self::Same,
            Self::Own(order) => Self::Other(order),
            Self::Other(order) => Self::Own(order),
        }
    }

    pub fn order(&self) -> Option<&[usize]> {
        if let Self::Own(order) | Self::Other(order) = self { Some(order) } else { None }
    }

    /// `tensor` as the other, which has `shape`.
    pub fn apply(&self, tensor: &Tensor, shape: &[usize]) -> Option<Tensor> {
        match self {
            Self::Same => tensor.reshaped(shape).ok(),
            Self::Own(order) => tensor.permuted(order).ok()?.reshaped(shape).ok(),
            Self::Other(order) => {
                let permuted: Vec<usize> = order.iter().map(|&axis| shape.get(axis).copied()).collect::<Option<_>>()?;
                let back: Vec<usize> =
                    (0..order.len()).filter_map(|axis| order.iter().position(|&from| from == axis)).collect();
                tensor.reshaped(permuted).ok()?.permuted(&back).ok()
            }
        }
    }

    /// For each of `positions`, the places of a pair of corresponding elements: all own ones, and all the other's.
    pub fn places(&self, own: &[usize], other: &[usize], positions: Vec<usize>) -> [Vec<usize>; 2] {
        let sources = |shape, order| positions.iter().copied().map(source(shape, order)).collect();
        match self {
            Self::Same => [positions.clone(), positions],
            Self::Own(order) => [sources(own, order), positions],
            Self::Other(order) => {
                let places = sources(other, order);
                [positions, places]
            }
        }
    }
}
