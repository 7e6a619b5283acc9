//! Memory for panels and results, which each thread reuses so that it stays in cache and is never cleared.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use driftscope_graph::{Element, Storage, Tensor};

/// A thread keeps no more than this. Memory that one thread takes and another gives back would otherwise pile up.
const SPARE_BYTES: usize = 16 << 20;
const SPARE_COUNT: usize = 64;

/// Aligned so that no vector load straddles two cache lines.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

thread_local! {
    static SPARE: RefCell<Vec<Vec<Line>>> = const { RefCell::new(Vec::new()) };
}

pub struct Scratch<T> {
    lines: Vec<Line>,
    length: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Scratch<T> {
    /// The elements are whatever was there before.
    pub fn new(length: usize) -> Self {
        let needed = (length * size_of::<T>()).div_ceil(size_of::<Line>());
        let fits = |lines: &Vec<Line>| (needed..=2 * needed).contains(&lines.len());
        let spare = SPARE.with_borrow_mut(|spare| spare.iter().rposition(fits).map(|at| spare.remove(at)));
        let lines = spare.unwrap_or_else(|| bytemuck::zeroed_vec(needed));
        Self { lines, length, element: PhantomData }
    }

    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }
}

impl<T: Element> Scratch<T> {
    /// Panics unless it has as many elements as `shape`.
    pub fn into_tensor(self, shape: impl Into<Vec<usize>>) -> Tensor {
        Tensor::over(T::DTYPE, shape.into(), Arc::new(self))
    }
}

impl<T: Pod + Send + Sync> Storage for Scratch<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }

    fn held_bytes(&self) -> usize {
        size_of_val(&self.lines[..])
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        let lines = std::mem::take(&mut self.lines);
        if !(1..=SPARE_BYTES).contains(&size_of_val(&lines[..])) {
            return;
        }
        // A thread that is ending keeps nothing.
        _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            spare.push(lines);
            let mut bytes: usize = spare.iter().map(|lines| size_of_val(&lines[..])).sum();
            while bytes > SPARE_BYTES || spare.len() > SPARE_COUNT {
                bytes -= size_of_val(&spare.remove(0)[..]);
            }
        });
    }
}

impl<T: Pod> Deref for Scratch<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &bytemuck::cast_slice(&self.lines)[..self.length]
    }
}

impl<T: Pod> DerefMut for Scratch<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut bytemuck::cast_slice_mut(&mut self.lines)[..self.length]
    }
}
