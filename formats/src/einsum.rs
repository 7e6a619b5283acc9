//! Einstein summation as permutations, sums and matrix products.

use driftscope_graph::op::{Binary, Reduce};
use driftscope_graph::{Builder, Op, Size, ValueId};

use crate::error::Result;

/// A letter, or for an axis under `...` its distance from the last such axis, negated.
type Label = i32;

struct Term {
    value: ValueId,
    labels: Vec<Label>,
}

fn labels(subscripts: &str, covered: usize) -> Vec<Label> {
    let letters = |text: &str| text.chars().map(|letter| letter as Label).collect::<Vec<_>>();
    match subscripts.split_once("...") {
        Some((before, after)) => [letters(before), (-(covered as Label)..0).collect(), letters(after)].concat(),
        None => letters(subscripts),
    }
}

impl Term {
    /// A repeated label takes the diagonal.
    fn new(b: &mut Builder, value: ValueId, subscripts: &str) -> Result<Self> {
        let rank = b[value].rank().ok_or_else(|| problem!("the rank of `{}` is not known", b[value].label()))?;
        let all = labels(subscripts, rank.saturating_sub(subscripts.replace("...", "").chars().count()));
        require!(all.len() == rank, "subscripts `{subscripts}` do not fit a tensor of rank {rank}");
        let firsts: Vec<usize> = (0..rank).filter(|&axis| !all[..axis].contains(&all[axis])).collect();
        if firsts.len() == rank {
            return Ok(Self { value, labels: all });
        }
        let shape = b.sizes(value, rank);
        let mut stride = |first: &usize| {
            (0..rank).filter(|&axis| all[axis] == all[*first]).fold(Size::ZERO, |sum, axis| {
                let stride = b.size_product(&shape[axis + 1..]);
                b.size_op(Binary::Add, sum, stride)
            })
        };
        let (sizes, strides): (Vec<Size>, Vec<Size>) =
            firsts.iter().map(|first| (shape[*first], stride(first))).unzip();
        Ok(Self {
            value: b.strided(value, &sizes, &strides, Size::ZERO),
            labels: firsts.iter().map(|&axis| all[axis]).collect(),
        })
    }

    fn having(&self, wanted: impl Fn(&Label) -> bool) -> Vec<Label> {
        self.labels.iter().copied().filter(wanted).collect()
    }

    fn axes(&self, labels: &[Label]) -> Vec<usize> {
        labels.iter().filter_map(|label| self.labels.iter().position(|own| own == label)).collect()
    }

    fn sizes(&self, b: &mut Builder, labels: &[Label]) -> Vec<Size> {
        self.axes(labels).into_iter().map(|axis| b.size(self.value, axis)).collect()
    }

    /// Sums over the other labels.
    fn keeping(self, b: &mut Builder, needed: &[Label]) -> Self {
        let summed = self.axes(&self.having(|label| !needed.contains(label)));
        let value = if summed.is_empty() { self.value } else { b.reduce(Reduce::Sum, self.value, &summed, false) };
        Self { value, labels: self.having(|label| needed.contains(label)) }
    }

    fn as_matrices(&self, b: &mut Builder, stack: &[Label], rows: &[Label], columns: &[Label]) -> ValueId {
        let mut shape = self.sizes(b, stack);
        for labels in [rows, columns] {
            let sizes = self.sizes(b, labels);
            shape.push(b.size_product(&sizes));
        }
        let ordered = b.permute(self.value, self.axes(&[stack, rows, columns].concat()));
        b.reshape(ordered, &shape)
    }

    fn times(self, b: &mut Builder, other: Self, needed: &[Label]) -> Self {
        let left = self.keeping(b, &[needed, &other.labels].concat());
        let right = other.keeping(b, &[needed, &left.labels].concat());
        let (stack, inner) = left
            .having(|label| right.labels.contains(label))
            .into_iter()
            .partition::<Vec<_>, _>(|label| needed.contains(label));
        let (rows, columns) =
            (left.having(|label| !right.labels.contains(label)), right.having(|label| !left.labels.contains(label)));
        let operands = [left.as_matrices(b, &stack, &rows, &inner), right.as_matrices(b, &stack, &inner, &columns)];
        let product = b.add(Op::MatMul, &operands);
        let shape = [b.sizes(product, stack.len()), left.sizes(b, &rows), right.sizes(b, &columns)].concat();
        Self { value: b.reshape(product, &shape), labels: [stack, rows, columns].concat() }
    }
}

pub fn einsum(b: &mut Builder, equation: &str, operands: &[ValueId]) -> Result<ValueId> {
    let equation = equation.replace(' ', "");
    let (inputs, output) =
        equation.split_once("->").map_or((&*equation, None), |(inputs, output)| (inputs, Some(output)));
    require!(
        inputs.split(',').count() == operands.len(),
        "equation `{equation}` does not fit {} operands",
        operands.len()
    );
    let mut terms = inputs
        .split(',')
        .zip(operands)
        .map(|(subscripts, &value)| Term::new(b, value, subscripts))
        .collect::<Result<Vec<_>>>()?;
    let covered = terms.iter().flat_map(|term| &term.labels).map(|label| -label).max().unwrap_or(0).max(0) as usize;
    let mut once: Vec<char> =
        inputs.chars().filter(|&letter| letter.is_alphabetic() && inputs.matches(letter).count() == 1).collect();
    once.sort_unstable();
    let wanted = labels(&output.map_or_else(|| format!("...{}", String::from_iter(once)), str::to_owned), covered);
    let mut result = terms.remove(0);
    while !terms.is_empty() {
        let next = terms.remove(0);
        let needed: Vec<Label> = wanted.iter().chain(terms.iter().flat_map(|term| &term.labels)).copied().collect();
        result = result.times(b, next, &needed);
    }
    let result = result.keeping(b, &wanted);
    require!(result.labels.len() == wanted.len(), "equation `{equation}` asks for an axis that no operand has");
    Ok(b.permute(result.value, result.axes(&wanted)))
}
