//! Turns PyTorch's shared, mutable memory into values.
//!
//! A view remembers the call that made it. After a write, reading it makes that call again on the new contents.

use driftscope_graph::{Builder, Size, ValueId};

use crate::aten::{Arg, Call};
use crate::compose::write_through;
use crate::error::Result;

/// A tensor as Python sees it.
#[derive(Clone, Copy)]
pub struct Handle(usize);

struct Slot {
    /// The tensor that owns the memory.
    owner: usize,
    view: Option<View>,
    value: ValueId,
    /// What it held at first, which has its name.
    first: ValueId,
    /// The writes to the memory that `value` reflects. The owner's is always current.
    version: usize,
}

struct View {
    parent: usize,
    step: Step,
}

enum Step {
    /// One of the results of a call that takes the parent as its first argument.
    Call(Call, usize),
    /// All elements as they lie in memory, in which the axes have this order.
    Storage(Vec<usize>),
}

impl Step {
    fn apply(&self, b: &mut Builder, value: ValueId) -> Result<ValueId> {
        match self {
            Self::Call(call, result) => Ok(call.on(Arg::Tensor(value), b[value].dtype).emit(b)?[*result]),
            Self::Storage(order) => {
                let ordered = b.permute(value, order.clone());
                Ok(b.reshape(ordered, &[Size::REST]))
            }
        }
    }
}

#[derive(Default)]
pub struct Memory {
    slots: Vec<Slot>,
}

impl Memory {
    pub fn allocate(&mut self, value: ValueId) -> Handle {
        self.slots.push(Slot { owner: self.slots.len(), view: None, value, first: value, version: 0 });
        Handle(self.slots.len() - 1)
    }

    /// `value` is result `result` of `call` on `parent`.
    pub fn view(&mut self, parent: Handle, call: &Call, result: usize, value: ValueId) -> Handle {
        self.add_view(parent, Step::Call(call.clone(), result), value)
    }

    fn add_view(&mut self, parent: Handle, step: Step, value: ValueId) -> Handle {
        let (owner, view) = (self.slots[parent.0].owner, Some(View { parent: parent.0, step }));
        self.slots.push(Slot { owner, view, value, first: value, version: self.slots[owner].version });
        Handle(self.slots.len() - 1)
    }

    /// The first value of the tensor that owns this one's memory.
    pub fn owner(&self, handle: Handle) -> ValueId {
        self.slots[self.slots[handle.0].owner].first
    }

    /// A view of all of that memory, in which the owner's axes have this order.
    pub fn storage(&mut self, b: &mut Builder, handle: Handle, order: Vec<usize>) -> Result<Handle> {
        let step = Step::Storage(order);
        let value = step.apply(b, self.contents(handle))?;
        Ok(self.add_view(Handle(self.slots[handle.0].owner), step, value))
    }

    /// What the view would be if its owner held `contents`.
    fn replay(&self, b: &mut Builder, handle: Handle, contents: ValueId) -> Result<ValueId> {
        let views: Vec<&View> =
            std::iter::successors(self.slots[handle.0].view.as_ref(), |view| self.slots[view.parent].view.as_ref())
                .collect();
        views.iter().rev().try_fold(contents, |value, view| view.step.apply(b, value))
    }

    pub fn read(&mut self, b: &mut Builder, handle: Handle) -> Result<ValueId> {
        let Slot { value: contents, version, .. } = self.slots[self.slots[handle.0].owner];
        if self.slots[handle.0].version != version {
            (self.slots[handle.0].value, self.slots[handle.0].version) = (self.replay(b, handle, contents)?, version);
        }
        Ok(self.slots[handle.0].value)
    }

    /// The contents of the whole memory that a tensor lies in.
    fn contents(&self, handle: Handle) -> ValueId {
        self.slots[self.slots[handle.0].owner].value
    }

    pub fn write(&mut self, b: &mut Builder, handle: Handle, value: ValueId) -> Result<()> {
        let (owner, mut contents) = (self.slots[handle.0].owner, value);
        if owner != handle.0 {
            contents =
                write_through(b, self.contents(handle), value, |b, positions| self.replay(b, handle, positions))?;
        }
        let version = self.slots[owner].version + 1;
        for (slot, value) in [(owner, contents), (handle.0, value)] {
            (self.slots[slot].value, self.slots[slot].version) = (value, version);
        }
        Ok(())
    }
}
