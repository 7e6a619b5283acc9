//! One call of a PyTorch operator: its arguments by name, and what it is declared to return.

use std::cell::Cell;

use driftscope_graph::{Builder, DType, Dims, Size, Tensor, ValueId};

use super::{Emitter, Operator, complex};
use crate::compose::{axis, rank};
use crate::error::Result;
use crate::term::{Term, Terms, formula};

#[derive(Clone, Debug)]
pub enum Arg {
    None,
    Tensor(ValueId),
    /// With the real and imaginary parts along a last axis of its own.
    Complex(ValueId),
    /// A number that is computed in the run.
    Symbolic(ValueId),
    Int(i64),
    Float(f64),
    Bool(bool),
    Text(String),
    DType(DType),
    List(Vec<Arg>),
}

impl Arg {
    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Int(value) => Some(value as f64),
            Self::Float(value) => Some(value),
            Self::Bool(value) => Some(u8::from(value).into()),
            _ => None,
        }
    }

    fn int(&self) -> Option<i64> {
        if let Self::Int(value) = self { Some(*value) } else { None }
    }

    pub fn tensor(&self) -> Option<ValueId> {
        if let Self::Tensor(value) = self { Some(*value) } else { None }
    }

    fn size(&self) -> Option<Size> {
        if let Self::Symbolic(value) | Self::Tensor(value) = self {
            Some(Size::Computed(*value))
        } else {
            self.int().map(Size::Known)
        }
    }

    /// A list's items, or this alone.
    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { std::slice::from_ref(self) }
    }
}

#[derive(Clone, Debug)]
pub struct Declared {
    /// Of each part, if it is complex.
    pub dtype: DType,
    pub dims: Dims,
    pub complex: bool,
}

/// Arguments that cannot change a result whose type is declared.
const WITHOUT_EFFECT: [&str; 13] = [
    "dtype",
    "out_dtype",
    "output_dtype",
    "out_int32",
    "half_to_float",
    "pin_memory",
    "non_blocking",
    "copy",
    "implicit",
    "cudnn_enable",
    "cudnn_enabled",
    "sparse_grad",
    "generator",
];

/// Operators that take a scalar for a vector of one element.
const SCALAR_AS_VECTOR: [&str; 17] = [
    "cummax",
    "cummin",
    "index_add",
    "index_copy",
    "index_fill",
    "index_reduce",
    "index_select",
    "kthvalue",
    "linalg_vander",
    "logcumsumexp",
    "median",
    "mode",
    "multi_margin_loss",
    "multilabel_margin_loss",
    "nanmedian",
    "nonzero_numpy",
    "unfold",
];

#[derive(Clone)]
pub struct Call {
    pub operator: Operator,
    /// Each with whether it has been read.
    pub(super) arguments: Vec<(String, Arg, Cell<bool>)>,
    pub(super) results: Vec<Option<Declared>>,
}

impl Call {
    pub fn new(operator: Operator, arguments: Vec<(String, Arg)>, results: Vec<Option<Declared>>) -> Self {
        Self {
            operator,
            arguments: arguments.into_iter().map(|(name, arg)| (name, arg, Cell::new(false))).collect(),
            results,
        }
    }

    /// The same call on another first argument, with results of another type.
    pub fn on(&self, first: Arg, dtype: DType) -> Self {
        let mut call = self.clone();
        call.arguments[0].1 = first;
        for result in call.results.iter_mut().flatten() {
            result.dtype = dtype;
        }
        call
    }

    pub fn is_complex(&self) -> bool {
        let takes = self.arguments.iter().flat_map(|(_, arg, _)| arg.items()).any(|arg| matches!(arg, Arg::Complex(_)));
        takes || self.results.iter().flatten().any(|result| result.complex)
    }

    /// Whether a conversion returns its argument itself.
    pub fn keeps_type(&self, b: &Builder) -> bool {
        self.input().is_ok_and(|x| b[x].dtype == self.dtype()) && !matches!(self.get("copy"), Arg::Bool(true))
    }

    /// Adds the nodes, and gives the results in their declared types and sizes.
    pub fn emit(&self, b: &mut Builder) -> Result<Vec<ValueId>> {
        let first_new = b.graph().len();
        let mut values = if self.is_complex() { complex::emit(b, self)? } else { self.emit_plain(b)? };
        for (value, declared) in values.iter_mut().zip(&self.results) {
            let Some(declared) = declared else { continue };
            *value = b.cast(*value, declared.dtype);
            if value.index() >= first_new {
                let dims: Dims = declared.dims.iter().copied().chain(declared.complex.then_some(Some(2))).collect();
                let inferred = |axis: usize| b[*value].size(axis).filter(|_| b[*value].rank() == Some(dims.len()));
                b.node_mut(*value).dims =
                    Some(dims.iter().enumerate().map(|(axis, size)| size.or(inferred(axis))).collect());
            }
        }
        Ok(values)
    }

    pub(super) fn emit_plain(&self, b: &mut Builder) -> Result<Vec<ValueId>> {
        if SCALAR_AS_VECTOR.contains(&self.name()) && rank(b, self.input()?)? == 0 {
            return self.emit_on_vector(b);
        }
        let values = match self.operator.emitter {
            Emitter::Formula(write) => vec![formula(b, |t| write(t, self).map(|own| own.value))?],
            Emitter::Formulas(write) => {
                formula(b, |t| write(t, self).map(|all| all.iter().map(|own| own.value).collect()))?
            }
            Emitter::One(emit) => vec![emit(b, self)?],
            Emitter::Many(emit) => emit(b, self)?,
        };
        for (name, arg, read) in &self.arguments {
            let harmless = read.get() || matches!(arg, Arg::None) || WITHOUT_EFFECT.contains(&name.as_str());
            supported!(harmless, "its argument `{name}` is not supported");
        }
        Ok(values)
    }

    fn emit_on_vector(&self, b: &mut Builder) -> Result<Vec<ValueId>> {
        let mut call = self.clone();
        call.arguments[0].1 = Arg::Tensor(b.reshape(self.input()?, &[Size::ONE]));
        let mut values = call.emit_plain(b)?;
        for (value, declared) in values.iter_mut().zip(self.results.iter().flatten()) {
            *value = b
                .reshape(*value, &Vec::from_iter(declared.dims.iter().map(|size| size.map_or(Size::REST, Size::from))));
        }
        Ok(values)
    }

    pub fn name(&self) -> &str {
        &self.operator.name
    }

    /// The first result's type.
    pub(super) fn dtype(&self) -> DType {
        self.results.iter().flatten().next().map_or(DType::F32, |result| result.dtype)
    }

    pub(super) fn result_dims(&self) -> &[Option<usize>] {
        self.results.iter().flatten().next().map_or(&[], |result| &result.dims)
    }

    pub(super) fn get(&self, name: &str) -> &Arg {
        self.arguments.iter().position(|argument| argument.0 == name).map_or(&Arg::None, |at| self.at(at))
    }

    pub(super) fn at(&self, position: usize) -> &Arg {
        self.arguments.get(position).map_or(&Arg::None, |(_, arg, read)| {
            read.set(true);
            arg
        })
    }

    pub(super) fn has(&self, name: &str) -> bool {
        !matches!(self.get(name), Arg::None)
    }

    /// Declares that these arguments do not change the result at inference.
    pub(super) fn ignore(&self, names: &[&str]) {
        for name in names.iter() {
            self.get(name);
        }
    }

    fn optional<'a, T>(
        &'a self,
        name: &str,
        kind: &str,
        convert: impl FnOnce(&'a Arg) -> Option<T>,
    ) -> Result<Option<T>> {
        match self.get(name) {
            Arg::None => Ok(None),
            arg => convert(arg).map(Some).ok_or_else(|| problem!("its argument `{name}` must be {kind}")),
        }
    }

    fn list<T>(&self, name: &str, kind: &str, convert: fn(&Arg) -> Option<T>) -> Result<Vec<T>> {
        Ok(self.optional(name, kind, |arg| arg.items().iter().map(convert).collect())?.unwrap_or_default())
    }

    fn required<T>(name: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| problem!("its argument `{name}` is missing"))
    }

    /// The first argument, whatever its name.
    pub(super) fn input(&self) -> Result<ValueId> {
        self.at(0).tensor().ok_or_else(|| problem!("its first argument must be a tensor"))
    }

    pub(super) fn optional_tensor(&self, name: &str) -> Result<Option<ValueId>> {
        self.optional(name, "a tensor", Arg::tensor)
    }

    pub(super) fn tensor(&self, name: &str) -> Result<ValueId> {
        Self::required(name, self.optional_tensor(name)?)
    }

    pub(super) fn tensors(&self, name: &str) -> Result<Vec<ValueId>> {
        let tensors = self.list(name, "tensors", Arg::tensor)?;
        Self::required(name, Some(tensors).filter(|tensors| !tensors.is_empty()))
    }

    pub(super) fn optional_int(&self, name: &str) -> Result<Option<i64>> {
        self.optional(name, "a fixed integer", Arg::int)
    }

    pub(super) fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    /// A positive integer, small enough to build with.
    pub(super) fn count(&self, name: &str, default: i64) -> Result<usize> {
        let count = self.int(name, default)?;
        require!((1..1 << 31).contains(&count), "its argument `{name}` must be positive");
        Ok(count as usize)
    }

    pub(super) fn ints(&self, name: &str) -> Result<Vec<i64>> {
        self.list(name, "fixed integers", Arg::int)
    }

    /// One integer for each of `count` axes. A single one stands for all.
    pub(super) fn per_axis(&self, name: &str, count: usize, default: i64) -> Result<Vec<i64>> {
        match self.ints(name)?[..] {
            [] => Ok(vec![default; count]),
            [one] => Ok(vec![one; count]),
            ref all if all.len() == count => Ok(all.to_vec()),
            _ => refuse!("its argument `{name}` must have {count} entries"),
        }
    }

    pub(super) fn optional_float(&self, name: &str) -> Result<Option<f64>> {
        self.optional(name, "a fixed number", Arg::number)
    }

    pub(super) fn float(&self, name: &str, default: f64) -> Result<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default))
    }

    pub(super) fn floats(&self, name: &str) -> Result<Vec<f64>> {
        self.list(name, "fixed numbers", Arg::number)
    }

    pub(super) fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.optional_float(name)?.map_or(default, |value| value != 0.0))
    }

    pub(super) fn text<'a>(&'a self, name: &str, default: &'a str) -> Result<&'a str> {
        let text =
            self.optional(name, "a string", |arg| if let Arg::Text(text) = arg { Some(text.as_str()) } else { None })?;
        Ok(text.unwrap_or(default))
    }

    pub(super) fn size(&self, name: &str, default: Size) -> Result<Size> {
        Ok(self.optional(name, "an integer", Arg::size)?.unwrap_or(default))
    }

    pub(super) fn sizes(&self, name: &str) -> Result<Vec<Size>> {
        self.list(name, "integers", Arg::size)
    }

    /// The input, with the axis that the argument `dim` names and the input's rank.
    pub(super) fn input_along(&self, b: &Builder, default: i64) -> Result<(ValueId, usize, usize)> {
        let x = self.input()?;
        let rank = rank(b, x)?;
        Ok((x, axis(self.int("dim", default)?, rank)?, rank))
    }

    /// A tensor or a number, as a value of `dtype`.
    pub(super) fn operand(&self, b: &mut Builder, name: &str, dtype: DType) -> Result<ValueId> {
        value(b, self.get(name), dtype).map_err(|problem| problem.within(format_args!("its argument `{name}`")))
    }

    /// A tensor or a number by its name, in the result's type.
    pub(super) fn term<'t>(&self, t: &'t Terms, name: &str) -> Result<Term<'t>> {
        t.make(|b| self.operand(b, name, self.dtype()))
    }

    pub(super) fn optional_term<'t>(&self, t: &'t Terms, name: &str) -> Result<Option<Term<'t>>> {
        self.has(name).then(|| self.term(t, name)).transpose()
    }

    /// The first arguments, as terms of `dtype`.
    pub(super) fn terms<'t, const N: usize>(&self, t: &'t Terms, dtype: DType) -> Result<[Term<'t>; N]> {
        let mut terms = [t.size(Size::ZERO); N];
        for (position, term) in terms.iter_mut().enumerate() {
            *term = t.make(|b| value(b, self.at(position), dtype))?;
        }
        Ok(terms)
    }

    /// The input as it is, with the axis that the argument `dim` names.
    pub(super) fn term_along<'t>(&self, t: &'t Terms, default: i64) -> Result<(Term<'t>, usize)> {
        let (x, axis, rank) = t.with(|b| self.input_along(b, default))?;
        require!(rank > 0, "it needs an axis");
        Ok((t.of(x), axis))
    }
}

/// A tensor or a number, as a value of `dtype`.
pub fn value(b: &mut Builder, arg: &Arg, dtype: DType) -> Result<ValueId> {
    Ok(match (arg, arg.number()) {
        (&(Arg::Tensor(value) | Arg::Symbolic(value)), _) => b.cast(value, dtype),
        (&Arg::Int(number), _) => b.literal(Tensor::scalar(number).cast(dtype)),
        (_, Some(number)) => b.scalar(dtype, number),
        _ => refuse!("expected a tensor or a number"),
    })
}
