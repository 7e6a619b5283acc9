//! A checked reader of FlatBuffers, by field number.

use std::ops::Range;

use bytemuck::Pod;

use crate::error::Result;

#[derive(Clone, Copy)]
pub struct Table<'a> {
    bytes: &'a [u8],
    at: usize,
}

fn read<T: Pod>(bytes: &[u8], at: usize) -> Result<T> {
    let data = bytes.get(at..).and_then(|rest| rest.get(..size_of::<T>()));
    data.map(bytemuck::pod_read_unaligned)
        .ok_or_else(|| problem!("it is truncated or damaged: an offset leads outside the file"))
}

fn follow(bytes: &[u8], at: usize) -> Result<usize> {
    Ok(at + read::<u32>(bytes, at)? as usize)
}

impl<'a> Table<'a> {
    pub fn root(bytes: &'a [u8]) -> Result<Self> {
        Ok(Self { bytes, at: follow(bytes, 0)? })
    }

    fn field(self, number: usize) -> Result<Option<usize>> {
        let layout = self.at.wrapping_add_signed(-(read::<i32>(self.bytes, self.at)? as isize));
        let slot = 4 + 2 * number;
        let offset = if slot < usize::from(read::<u16>(self.bytes, layout)?) {
            read::<u16>(self.bytes, layout + slot)?
        } else {
            0
        };
        Ok((offset > 0).then(|| self.at + usize::from(offset)))
    }

    pub fn scalar_or<T: Pod>(self, number: usize, default: T) -> Result<T> {
        self.field(number)?.map_or(Ok(default), |at| read(self.bytes, at))
    }

    pub fn scalar<T: Pod>(self, number: usize) -> Result<T> {
        self.scalar_or(number, T::zeroed())
    }

    pub fn flag(self, number: usize) -> Result<bool> {
        Ok(self.scalar::<u8>(number)? != 0)
    }

    pub fn table(self, number: usize) -> Result<Option<Self>> {
        self.field(number)?.map(|at| Ok(Self { at: follow(self.bytes, at)?, ..self })).transpose()
    }

    /// A union takes two fields: its variant's number, and its table.
    pub fn union(self, number: usize) -> Result<(u8, Self)> {
        Ok((
            self.scalar(number)?,
            self.table(number + 1)?.ok_or_else(|| problem!("it is damaged: a value is missing"))?,
        ))
    }

    fn vector_at(self, at: usize, width: usize) -> Result<Range<usize>> {
        let start = follow(self.bytes, at)?;
        let range = start + 4..start + 4 + read::<u32>(self.bytes, start)? as usize * width;
        require!(range.end <= self.bytes.len(), "it is truncated or damaged: a list runs past the end of the file");
        Ok(range)
    }

    /// Where a vector's elements lie in the file. An absent vector is empty.
    pub fn span(self, number: usize, width: usize) -> Result<Range<usize>> {
        self.field(number)?.map_or(Ok(0..0), |at| self.vector_at(at, width))
    }

    pub fn scalars<T: Pod>(self, number: usize) -> Result<Vec<T>> {
        Ok(bytemuck::pod_collect_to_vec(&self.bytes[self.span(number, size_of::<T>())?]))
    }

    pub fn text(self, number: usize) -> Result<&'a str> {
        Ok(str::from_utf8(&self.bytes[self.span(number, 1)?])?)
    }

    pub fn tables(self, number: usize) -> Result<Vec<Self>> {
        self.span(number, 4)?.step_by(4).map(|at| Ok(Self { at: follow(self.bytes, at)?, ..self })).collect()
    }

    pub fn texts(self, number: usize) -> Result<Vec<&'a str>> {
        self.span(number, 4)?.step_by(4).map(|at| Ok(str::from_utf8(&self.bytes[self.vector_at(at, 1)?])?)).collect()
    }
}
