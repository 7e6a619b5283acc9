//! How PyTorch lays a tensor out in its memory, which decides whether an operator gives a view or a copy.

use super::schema::{SymbolicSize, TensorMeta};

/// With each symbol at the size that it had in the export, whose guards keep these answers true for other sizes.
#[derive(PartialEq)]
pub struct Layout {
    /// Each with its stride.
    axes: Vec<(usize, usize)>,
}

impl Layout {
    /// `None` if a size depends on values.
    pub fn of(meta: &TensorMeta) -> Option<Self> {
        let axis = |(size, stride): (&SymbolicSize, &SymbolicSize)| size.hinted().zip(stride.hinted());
        Some(Self { axes: meta.sizes.iter().zip(&meta.strides).map(axis).collect::<Option<_>>()? })
    }

    /// The axes that have a stride to speak of, with neighbours that follow on from each other as one.
    fn runs(&self) -> Vec<(usize, usize)> {
        let mut runs = Vec::<(usize, usize)>::new();
        for &(size, stride) in self.axes.iter().filter(|(size, _)| *size != 1) {
            match runs.last_mut() {
                Some(outer) if outer.1 == size.saturating_mul(stride) => {
                    *outer = (outer.0.saturating_mul(size), stride)
                }
                _ => runs.push((size, stride)),
            }
        }
        runs
    }

    /// Whether both go through the memory in the same order, as a view by `reshape` or `contiguous` does. Those
    /// copy only to get another order.
    pub fn is_like(&self, other: &Self) -> bool {
        self.runs() == other.runs()
    }

    /// The axes from the outermost in memory to the innermost, if the elements fill it without gaps.
    pub fn order_in_memory(&self) -> Option<Vec<usize>> {
        let mut order = Vec::from_iter(0..self.axes.len());
        order.sort_by_key(|&axis| std::cmp::Reverse(self.axes[axis].1));
        let sorted = Self { axes: order.iter().map(|&axis| self.axes[axis]).collect() };
        matches!(sorted.runs()[..], [] | [(_, 1)]).then_some(order)
    }
}
