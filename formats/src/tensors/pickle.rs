//! Reads a pickle as plain data. Calls are recorded, never made.

use std::collections::HashMap;

use crate::error::Result;

/// An index into [`Pickle::objects`].
pub type Id = usize;

#[derive(Debug)]
pub enum Object {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    /// A list or a tuple.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// `module.name`
    Global(String),
    Call {
        function: Id,
        arguments: Id,
    },
    Persistent(Id),
}

pub struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Machine<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..count).ok_or_else(|| problem!("the pickle is cut short"))
    }

    fn unsigned(&mut self, width: usize) -> Result<usize> {
        Ok(self.take(width)?.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
    }

    fn signed(&mut self, width: usize) -> Result<Object> {
        require!(width <= 8, "the pickle holds an integer above 64 bits");
        let spare = 64 - 8 * width as u32;
        Ok(Object::Int((self.unsigned(width)? as i64).unbounded_shl(spare).unbounded_shr(spare)))
    }

    fn text(&mut self, length_width: usize) -> Result<Object> {
        let length = self.unsigned(length_width)?;
        Ok(Object::Text(String::from_utf8_lossy(self.take(length)?).into_owned()))
    }

    fn line(&mut self) -> Result<String> {
        let length = self.rest.iter().position(|&byte| byte == b'\n').unwrap_or(self.rest.len());
        Ok(String::from_utf8_lossy(&self.take(length + 1)?[..length]).into_owned())
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>> {
        require!(count <= self.stack.len(), "the pickle is damaged");
        Ok(self.stack.split_off(self.stack.len() - count))
    }

    fn pop(&mut self) -> Result<Id> {
        Ok(self.pop_many(1)?[0])
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_many(count.unwrap_or(usize::MAX))
    }

    fn top(&self) -> Result<Id> {
        self.stack.last().copied().ok_or_else(|| problem!("the pickle is damaged"))
    }

    fn extend_top(&mut self, more: Vec<Id>) -> Result<()> {
        let top = self.top()?;
        match &mut self.objects[top] {
            Object::Sequence(items) | Object::Dict(items) => items.extend(more),
            // An OrderedDict or another mapping class, being filled.
            call @ Object::Call { .. } => *call = Object::Dict(more),
            _ => refuse!("the pickle is damaged"),
        }
        Ok(())
    }

    /// Carries out an opcode that makes no object.
    fn rearrange(&mut self, opcode: u8) -> Result<()> {
        match opcode {
            0x80 => drop(self.take(1)?),
            0x95 => drop(self.take(8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'b' => drop(self.pop()?),
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let items = if b"eu\x90".contains(&opcode) {
                    self.pop_to_mark()?
                } else {
                    self.pop_many(if opcode == b'a' { 1 } else { 2 })?
                };
                self.extend_top(items)?;
            }
            b'q' | b'r' | 0x94 => {
                let key =
                    if opcode == 0x94 { self.memo.len() } else { self.unsigned(if opcode == b'q' { 1 } else { 4 })? };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = self.unsigned(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or_else(|| problem!("the pickle is damaged"))?);
            }
            _ => refuse!("the pickle holds more than tensors and containers (opcode {opcode:#04x})"),
        }
        Ok(())
    }
}

pub fn read(bytes: &[u8]) -> Result<Pickle> {
    let mut machine =
        Machine { rest: bytes, objects: Vec::new(), stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
    loop {
        let object = match machine.take(1)?[0] {
            b'.' => return Ok(Pickle { root: machine.top()?, objects: machine.objects }),
            b'N' => Object::None,
            opcode @ (0x88 | 0x89) => Object::Bool(opcode == 0x88),
            b'K' => Object::Int(machine.unsigned(1)? as i64),
            b'M' => Object::Int(machine.unsigned(2)? as i64),
            b'J' => machine.signed(4)?,
            0x8A => machine.unsigned(1).and_then(|width| machine.signed(width))?,
            b'G' => Object::Float(f64::from_bits((machine.unsigned(8)? as u64).swap_bytes())),
            0x8C | b'U' | b'C' => machine.text(1)?,
            b'X' | b'T' | b'B' => machine.text(4)?,
            b')' | b']' => Object::Sequence(Vec::new()),
            opcode @ 0x85..=0x87 => Object::Sequence(machine.pop_many(usize::from(opcode - 0x84))?),
            b't' => Object::Sequence(machine.pop_to_mark()?),
            0x8F => Object::Sequence(Vec::new()),
            b'}' => Object::Dict(Vec::new()),
            b'c' => Object::Global(format!("{}.{}", machine.line()?, machine.line()?)),
            0x93 => match machine.pop_many(2)?.iter().map(|&id| &machine.objects[id]).collect::<Vec<_>>()[..] {
                [Object::Text(module), Object::Text(name)] if module.len() + name.len() < 1024 => {
                    Object::Global(format!("{module}.{name}"))
                }
                _ => refuse!("the pickle is damaged"),
            },
            b'R' | 0x81 => Object::Call { arguments: machine.pop()?, function: machine.pop()? },
            b'Q' => Object::Persistent(machine.pop()?),
            opcode => {
                machine.rearrange(opcode)?;
                continue;
            }
        };
        machine.stack.push(machine.objects.len());
        machine.objects.push(object);
    }
}
