//! Exact products of 8 and 16-bit codes.
//!
//! Codes are moved into i16, multiplied in pairs into i32 for as long as no sum can overflow, and gathered in i64.
//! Most products of 8-bit codes never overflow, and stay in i32.

use std::ops::Range;

use driftscope_graph::{CHUNK, DType, Tensor, fill_chunks};

use super::micro::{self, Block};
use super::{Arithmetic, Packed, Scratch};
use crate::simd;
use crate::simd::Isa;

/// This many rows of pairs stay in the second-level cache.
const BAND: usize = 768;

/// `code - zero_point = (code - centre) + offset`, where the first term fits an i16.
#[derive(Clone, Copy)]
struct Centring {
    centre: i32,
    offset: i64,
    /// The greatest magnitude of the first term.
    bound: i64,
}

impl Centring {
    fn new(dtype: DType, zero_point: i32) -> Self {
        let (centre, bound) = match dtype {
            DType::I16 => (0, 1 << 15),
            DType::U16 => (1 << 15, 1 << 15),
            _ => (zero_point, 255),
        };
        Self { centre, offset: i64::from(centre) - i64::from(zero_point), bound }
    }

    fn apply(self, codes: &Tensor, start: usize, out: &mut [i16]) {
        #[inline(always)]
        fn centre<T: Copy + Into<i32>>(codes: &[T], centre: i32, out: &mut [i16]) {
            out.iter_mut().zip(codes).for_each(|(out, &code)| *out = (code.into() - centre) as i16);
        }
        simd!(match codes.dtype() {
            DType::I8 => centre(&codes.bits::<i8>()[start..], self.centre, out),
            DType::U8 => centre(&codes.bits::<u8>()[start..], self.centre, out),
            DType::I16 => centre(&codes.bits::<i16>()[start..], self.centre, out),
            _ => centre(&codes.bits::<u16>()[start..], self.centre, out),
        });
    }
}

pub struct Integer<'a> {
    isa: Isa,
    left: &'a Tensor,
    depth: usize,
    centrings: [Centring; 2],
}

pub struct Panel {
    pairs: Scratch<i32>,
    /// What the left operand's offset, if it has one, adds to each column.
    corrections: Vec<i64>,
}

impl<'a> Integer<'a> {
    /// Takes 8 or 16-bit codes, each with a zero point within its type.
    /// Also gives the right operand's elements to pack, and the element that stands for zero.
    pub fn new(isa: Isa, left: (&'a Tensor, i32), right: (&Tensor, i32), depth: usize) -> (Self, Scratch<i16>, i16) {
        let centrings = [left, right].map(|(codes, zero_point)| Centring::new(codes.dtype(), zero_point));
        let mut elements = Scratch::new(right.0.len());
        fill_chunks(&mut elements, CHUNK, |start, chunk| centrings[1].apply(right.0, start, chunk));
        (Self { isa, left: left.0, depth, centrings }, elements, -centrings[1].offset as i16)
    }

    /// This product in i32, if no sum can leave it.
    pub fn in_i32(&self) -> Option<Short<'_>> {
        let [left, right] = self.centrings;
        let largest = self.depth as f64 * (left.bound * right.bound) as f64;
        (left.offset == 0 && right.offset == 0 && largest <= i32::MAX.into()).then_some(Short(self))
    }

    /// Centred rows of the left operand. What is left in the last half of an odd row meets a zero in the panel.
    fn pairs(&self, rows: Range<usize>) -> Scratch<i32> {
        let mut pairs = Scratch::<i32>::new(rows.len() * self.stride());
        let elements = bytemuck::cast_slice_mut(&mut pairs);
        if self.depth.is_multiple_of(2) {
            self.centrings[0].apply(self.left, rows.start * self.depth, elements);
            return pairs;
        }
        for (row, elements) in rows.zip(elements.chunks_exact_mut(self.depth + 1)) {
            self.centrings[0].apply(self.left, row * self.depth, &mut elements[..self.depth]);
        }
        pairs
    }

    fn stride(&self) -> usize {
        self.depth.div_ceil(2).max(1)
    }

    /// The product of `left` and a panel, in blocks of at most `depth` pairs.
    fn blocks<'b>(
        &self,
        left: &'b [i32],
        &Packed { ref panel, width, .. }: &'b Packed<Panel>,
        depth: usize,
    ) -> impl Iterator<Item = Block<'b, i32>> {
        let (band, stride) = (depth.min(BAND), self.stride());
        panel.pairs.chunks(band * width).enumerate().map(move |(index, panel)| Block {
            left: &left[index * band..],
            rows: left.len() / stride,
            stride,
            panel,
            width,
            pitch: width,
            is_first: true,
        })
    }

    /// Adds the product of `left`, whose magnitudes are within `bound`, shifted left by `shift` bits.
    fn accumulate(&self, left: &[i32], bound: i64, shift: u32, panels: &[Packed<Panel>], totals: &mut [i64]) {
        let safe = (i64::from(i32::MAX) / (2 * bound * self.centrings[1].bound)) as usize;
        let rows = left.len() / self.stride();
        for packed in panels {
            let mut sums = Scratch::new(rows * packed.width);
            for block in self.blocks(left, packed, safe) {
                micro::add_pairs(self.isa, &block, &mut sums);
                let lines = totals.chunks_exact_mut(totals.len() / rows).zip(sums.chunks_exact(packed.width));
                simd!(for (totals, sums) in lines {
                    let pairs = totals[packed.offset..].iter_mut().zip(sums);
                    pairs.for_each(|(total, &sum)| *total += i64::from(sum) << shift);
                });
            }
        }
    }
}

impl Arithmetic for Integer<'_> {
    type Element = i16;
    type Panel = Panel;
    type Sum = i64;

    fn panel_shape(&self) -> (usize, usize) {
        micro::panel_shape(self.isa)
    }

    fn panel(&self, elements: Scratch<i16>, width: usize) -> Panel {
        let [left, right] = self.centrings;
        let mut corrections = vec![0; if left.offset == 0 { 0 } else { width }];
        if left.offset != 0 {
            for row in elements.chunks_exact(width) {
                let terms = row.iter().map(|&element| left.offset * (i64::from(element) + right.offset));
                corrections.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            }
        }
        let (mut pairs, zeros) = (Scratch::new(self.depth.div_ceil(2) * width), [0; 64]);
        simd!(for (out, rows) in pairs.chunks_exact_mut(width).zip(elements.chunks(2 * width)) {
            let odd = if rows.len() > width { &rows[width..] } else { &zeros[..width] };
            for ((out, &even), &odd) in out.iter_mut().zip(rows).zip(odd) {
                *out = i32::from(odd) << 16 | i32::from(even as u16);
            }
        });
        Panel { pairs, corrections }
    }

    fn multiply(&self, rows: Range<usize>, panels: &[Packed<Panel>], totals: &mut [i64]) {
        let [left, right] = self.centrings;
        let (pitch, mut pairs) = (totals.len() / rows.len(), self.pairs(rows));
        for (totals, pairs) in totals.chunks_exact_mut(pitch).zip(pairs.chunks_exact(self.stride())) {
            let elements = &bytemuck::cast_slice::<i32, i16>(pairs)[..self.depth];
            let sum =
                if right.offset == 0 { 0 } else { simd!(elements.iter().map(|&element| i64::from(element)).sum()) };
            totals.fill(sum * right.offset);
            let corrections = panels.iter().flat_map(|packed| &packed.panel.corrections);
            totals.iter_mut().zip(corrections).for_each(|(total, correction)| *total += correction);
        }
        if left.bound.min(right.bound) <= 255 {
            self.accumulate(&pairs, left.bound, 0, panels, totals);
        } else {
            // Two 16-bit codes overflow an i32 at once, so the left is multiplied a byte at a time.
            let mut low = pairs.to_vec();
            low.iter_mut().for_each(|pair| *pair &= 0x00FF_00FF);
            bytemuck::cast_slice_mut::<i32, i16>(&mut pairs).iter_mut().for_each(|element| *element >>= 8);
            self.accumulate(&low, 255, 0, panels, totals);
            self.accumulate(&pairs, 128, 8, panels, totals);
        }
    }
}

/// A product whose sums all fit an i32.
pub struct Short<'a>(&'a Integer<'a>);

impl Arithmetic for Short<'_> {
    type Element = i16;
    type Panel = Panel;
    type Sum = i32;

    fn panel_shape(&self) -> (usize, usize) {
        self.0.panel_shape()
    }

    fn panel(&self, elements: Scratch<i16>, width: usize) -> Panel {
        self.0.panel(elements, width)
    }

    fn plain_rows(&self, rows: Range<usize>) -> Option<Vec<i32>> {
        let Integer { left, depth, centrings: [centring, _], .. } = *self.0;
        Some(left.part::<i32>(rows.start * depth..rows.end * depth).iter().map(|code| code - centring.centre).collect())
    }

    fn multiply(&self, rows: Range<usize>, panels: &[Packed<Panel>], sums: &mut [i32]) {
        let (pitch, pairs) = (sums.len() / rows.len(), self.0.pairs(rows));
        for packed in panels {
            for (index, block) in self.0.blocks(&pairs, packed, BAND).enumerate() {
                let block = Block { pitch, is_first: index == 0, ..block };
                micro::add_pairs(self.0.isa, &block, &mut sums[packed.offset..]);
            }
        }
    }
}
