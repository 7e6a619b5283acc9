//! Functions of one element as lookup tables.

use std::sync::Arc;

use driftscope_graph::op::{Table, Unary};
use driftscope_graph::{DType, Encoding, Op, Tensor, ValueId};

use super::{Codes, Emitter};

impl Emitter<'_> {
    pub fn tabulated(&mut self, function: Unary, x: &Codes, out: &Encoding) -> Option<ValueId> {
        if !self.chip.interpolates_tables || x.encoding.bits() <= 8 {
            return Some(self.direct_table(function, x, out));
        }
        // TOSA interpolates between 513 int16 entries, and gives 7 more bits.
        let int16 = |encoding: &Encoding| encoding.min >= i16::MIN.into() && encoding.max <= i16::MAX.into();
        (int16(&x.encoding) && int16(out)).then_some(())?;
        let points = (0..=512).map(|index| index * 128 - 32768).collect();
        let points = self.b.literal(Tensor::vector(points));
        let entries = self.entries(function, points, &x.encoding, &Encoding { dtype: DType::I16, ..out.clone() });
        let fine = self.b.add(Op::Table(Table::Interpolated), &[x.value, entries]);
        Some(self.rescaled(fine, out.zero_point(0) << 7, &[out.scale() / 128.0], 0, out))
    }

    /// With an entry for every code.
    pub fn direct_table(&mut self, function: Unary, x: &Codes, out: &Encoding) -> ValueId {
        let (first, last) = (x.encoding.min, x.encoding.max);
        let bounds = [first, last + 1, 1].map(|bound| self.b.literal(Tensor::scalar(bound)));
        let points = self.b.add(Op::Range, &bounds);
        let entries = self.entries(function, points, &x.encoding, out);
        self.b.add(Op::Table(Table::Direct { first }), &[x.value, entries])
    }

    /// The function is computed in f64, so that a table is the same on every CPU.
    fn entries(&mut self, function: Unary, points: ValueId, from: &Arc<Encoding>, to: &Encoding) -> ValueId {
        let reals = self.b.add(Op::Dequantize(from.clone()), &[points]);
        let reals = self.b.cast(reals, DType::F64);
        let results = self.b.unary(function, reals);
        self.b.add(Op::Quantize(Arc::new(to.clone())), &[results])
    }
}
