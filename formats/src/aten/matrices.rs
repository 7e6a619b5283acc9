//! `torch.linalg`, and the older names of its members.
//!
//! Eigenvectors and singular vectors are left out: their signs are LAPACK's choice, and no two builds need agree.

use driftscope_graph::op::Compare::{self, Greater, GreaterEqual, Less, LessEqual};
use driftscope_graph::op::MatrixFunction::{self, *};
use driftscope_graph::op::{Binary, Reduce};
use driftscope_graph::{DType, Op, Size};

use super::call::{Arg, Call};
use super::{Formula, Formulas};
use crate::compose::{axis, band, norm, triangle};
use crate::error::Result;
use crate::statistics::log_determinant;
use crate::term::{Term, Terms};

pub fn formula(name: &str) -> Option<Formula> {
    Some(match name {
        "det" | "linalg_det" => |t, c| log_determinant(input(t, c)?).map(|[sign, log]| sign * log.exp()),
        "logdet" => |t, c| log_determinant(input(t, c)?).map(|[sign, log]| log.unless(sign.is(Less, 0.0), f64::NAN)),
        "cholesky_inverse" => |t, c| inverse(t, from_cholesky(c, input(t, c)?)?),
        "cholesky_solve" => {
            |t, c| c.terms(t, DType::F64).and_then(|[b, factor]| with(Solve, from_cholesky(c, factor)?, b))
        }
        "linalg_solve_triangular" => |t, c| {
            let [a, b] = c.terms(t, DType::F64)?;
            solve(c, triangular(t, c, a)?, b)
        },
        "lu_solve" => |t, c| c.terms(t, DType::F64).and_then(|[b, lu, pivots]| with(Solve, from_lu(t, lu, pivots)?, b)),
        "linalg_lu_solve" => |t, c| {
            let [lu, pivots, b] = c.terms(t, DType::F64)?;
            solve(c, transposed_if(c.flag("adjoint", false)?, from_lu(t, lu, pivots)?)?, b)
        },
        "linalg_svdvals" => |t, c| Ok(of(SingularValues, input(t, c)?)),
        "linalg_eigvalsh" => |t, c| Ok(of(Eigenvalues, transposed_if(c.text("UPLO", "L")? == "U", input(t, c)?)?)),
        "matrix_exp" | "linalg_matrix_exp" => |t, c| Ok(of(Exp, input(t, c)?)),
        "linalg_matrix_sqrth" => |t, c| Ok(of(SquareRoot, input(t, c)?)),
        "matrix_power" | "linalg_matrix_power" => power,
        "pinverse" | "linalg_pinv" => |t, c| {
            let (a, _, cutoff) = significant(t, c)?;
            with(PseudoInverse, a, cutoff.unsqueeze(cutoff.rank()?)?)
        },
        "linalg_matrix_rank" => |t, c| {
            let (_, values, cutoff) = significant(t, c)?;
            Ok(values.is(Greater, cutoff).cast(DType::I64).over(Reduce::Sum, &[values.rank()? - 1]))
        },
        "linalg_matrix_norm" => matrix_norm,
        "linalg_cond" => |t, c| {
            supported!(c.float("p", 2.0)? == 2.0, "only the spectral condition number is supported");
            let values = of(SingularValues, input(t, c)?);
            let last = [values.rank()? - 1];
            Ok(values.over(Reduce::Max, &last) / values.over(Reduce::Min, &last))
        },
        "orgqr" | "linalg_householder_product" => |t, c| {
            let [packed, factors] = c.terms(t, DType::F64)?;
            first(reflection(packed, factors)?, Side::Columns, sides(packed)?[1])
        },
        "ormqr" => |t, c| {
            let [packed, factors, x] = c.terms(t, DType::F64)?;
            let q = transposed_if(c.flag("transpose", false)?, reflection(packed, factors)?)?;
            if c.flag("left", true)? { q.matmul(x) } else { x.matmul(q) }
        },
        "linalg_tensorinv" => |t, c| {
            let (a, split) = (input(t, c)?, c.count("ind", 2)?);
            let sizes = a.shape()?;
            let Some((rows, columns)) = sizes.split_at_checked(split) else { refuse!("it has too few axes") };
            let matrix = a.reshape(&[t.with(|b| b.size_product(rows)), Size::REST]);
            Ok(inverse(t, matrix)?.reshape(&[columns, rows].concat()))
        },
        "linalg_tensorsolve" => |t, c| {
            let [a, b] = c.terms(t, DType::F64)?;
            let rank = a.rank()?;
            let last = c.ints("dims")?.into_iter().map(|own| axis(own, rank)).collect::<Result<Vec<_>>>()?;
            let a =
                a.then(|b, a| b.permute(a, (0..rank).filter(|at| !last.contains(at)).chain(last.clone()).collect()));
            let column = b.reshape(&[Size::REST, Size::ONE]);
            let x = with(Solve, a.reshape(&[column.size(0), Size::REST]), column)?;
            Ok(x.reshape(&a.shape()?[b.rank()?.min(rank)..]))
        },
        _ => return None,
    })
}

/// The forms that end in `_ex` also give a status. It is always 0, since a failure stops the run.
pub fn formulas(name: &str) -> Option<Formulas> {
    Some(match name.trim_start_matches('_').trim_end_matches("_ex") {
        "cholesky" | "linalg_cholesky" => |t, c| {
            let (a, is_upper) = (input(t, c)?, c.flag("upper", false)?);
            Ok(vec![transposed_if(is_upper, of(Cholesky, transposed_if(is_upper, a)?))?, status(c, a)?])
        },
        "inverse" | "linalg_inv" => |t, c| Ok(vec![inverse(t, input(t, c)?)?, status(c, input(t, c)?)?]),
        "linalg_solve" if !name.starts_with('_') => |t, c| {
            let [a, b] = c.terms(t, DType::F64)?;
            let is_vector = b.rank()? == 1 || b.shape()? == a.shape()?[..a.rank()?.saturating_sub(1)];
            let x =
                if is_vector { solve(c, a, b.unsqueeze(b.rank()?)?)?.squeeze(a.rank()? - 1)? } else { solve(c, a, b)? };
            Ok(vec![x, status(c, a)?])
        },
        "triangular_solve" => |t, c| {
            let [b, a] = c.terms(t, DType::F64)?;
            let x = with(Solve, transposed_if(c.flag("transpose", false)?, triangular(t, c, a)?)?, b)?;
            Ok(vec![x, stacked_like(a, x)?])
        },
        "slogdet" | "linalg_slogdet" if !name.starts_with('_') => |t, c| Ok(log_determinant(input(t, c)?)?.into()),
        "linalg_lu_factor" | "lu_with_info" => |t, c| {
            let a = pivoted(t, c)?;
            Ok(vec![of(Lu, a), of(Pivots, a), status(c, a)?])
        },
        "linalg_lu" => |t, c| pivoted(t, c).and_then(|a| Ok(unpacked(t, of(Lu, a), of(Pivots, a))?.into())),
        "lu_unpack" => |t, c| c.terms(t, DType::F64).and_then(|[lu, pivots]| Ok(unpacked(t, lu, pivots)?.into())),
        "geqrf" => |t, c| input(t, c).map(|a| vec![of(Qr, a), of(ReflectorFactors, a)]),
        "linalg_qr" => |t, c| {
            let a = input(t, c)?;
            let count = match c.text("mode", "reduced")? {
                "reduced" => shorter_side(t, a)?,
                "complete" => sides(a)?[0],
                other => unsupported!("mode `{other}` is not supported"),
            };
            let (q, r) = (reflection(of(Qr, a), of(ReflectorFactors, a))?, part(of(Qr, a), GreaterEqual)?);
            Ok(vec![first(q, Side::Columns, count)?, first(r, Side::Rows, count)?])
        },
        "linalg_polar" => |t, c| {
            let (a, rotation) = input(t, c).map(|a| (a, of(Rotation, a)))?;
            Ok(vec![rotation, rotation.transposed()?.matmul(a)?])
        },
        _ => return None,
    })
}

fn input<'t>(t: &'t Terms, c: &Call) -> Result<Term<'t>> {
    let [a] = c.terms(t, DType::F64)?;
    sides(a).map(|_| a)
}

fn pivoted<'t>(t: &'t Terms, c: &Call) -> Result<Term<'t>> {
    supported!(c.flag("pivot", true)?, "it is supported only with pivots");
    input(t, c)
}

fn sides(a: Term) -> Result<[Size; 2]> {
    a.shape()?.last_chunk().copied().ok_or_else(|| problem!("it needs a matrix"))
}

fn shorter_side(t: &Terms, a: Term) -> Result<Size> {
    sides(a).map(|[rows, columns]| t.with(|b| b.size_op(Binary::Min, rows, columns)))
}

fn of(function: MatrixFunction, a: Term) -> Term {
    a.apply(Op::Matrix(function), &[])
}

fn with<'t>(function: MatrixFunction, a: Term<'t>, b: Term<'t>) -> Result<Term<'t>> {
    Ok(stacked_like(a, b)?.apply(Op::Matrix(function), &[stacked_like(b, a)?]))
}

/// `a`, with its leading axes broadcast against those of `other`.
fn stacked_like<'t>(a: Term<'t>, other: Term<'t>) -> Result<Term<'t>> {
    sides(other)?;
    let mut sizes = other.shape()?;
    sizes.splice(sizes.len() - 2.., [Size::ONE; 2]);
    Ok(a + a.number(0.0).expand(&sizes))
}

fn status<'t>(c: &Call, a: Term<'t>) -> Result<Term<'t>> {
    c.ignore(&["check_errors"]);
    Ok(a.number(0.0).expand(&a.shape()?[..a.rank()?.saturating_sub(2)]))
}

fn transposed_if(condition: bool, a: Term) -> Result<Term> {
    if condition { a.transposed() } else { Ok(a) }
}

/// Where `column <op> row`.
fn part(a: Term, op: Compare) -> Result<Term> {
    a.try_then(|b, a| triangle(b, a, op, Size::ZERO))
}

fn identity<'t>(t: &'t Terms, like: Term<'t>) -> Result<Term<'t>> {
    let [rows, columns] = sides(like)?;
    Ok(t.of(t.with(|b| band(b, rows, columns, Compare::Equal, Size::ZERO))).cast(like.dtype()))
}

enum Side {
    Rows,
    Columns,
}

fn first(a: Term, side: Side, count: Size) -> Result<Term> {
    let axis = a.rank()? - 2 + side as usize;
    Ok(a.then(|b, a| b.narrow(a, axis, Size::ZERO, count)))
}

fn inverse<'t>(t: &'t Terms, a: Term<'t>) -> Result<Term<'t>> {
    with(Solve, a, identity(t, a)?)
}

/// From the side that the argument `left` names.
fn solve<'t>(c: &Call, a: Term<'t>, b: Term<'t>) -> Result<Term<'t>> {
    if c.flag("left", true)? { with(Solve, a, b) } else { with(Solve, a.transposed()?, b.transposed()?)?.transposed() }
}

fn triangular<'t>(t: &'t Terms, c: &Call, a: Term<'t>) -> Result<Term<'t>> {
    let kept = part(a, if c.flag("upper", true)? { GreaterEqual } else { LessEqual })?;
    Ok(if c.flag("unitriangular", false)? { kept.unless(identity(t, a)?.cast(DType::Bool), 1.0) } else { kept })
}

fn from_cholesky<'t>(c: &Call, factor: Term<'t>) -> Result<Term<'t>> {
    let lower = part(transposed_if(c.flag("upper", false)?, factor)?, LessEqual)?;
    lower.matmul(lower.transposed()?)
}

/// The permutation and both triangles.
fn unpacked<'t>(t: &'t Terms, lu: Term<'t>, pivots: Term<'t>) -> Result<[Term<'t>; 3]> {
    let count = shorter_side(t, lu)?;
    Ok([
        with(Permutation, lu, pivots.unsqueeze(pivots.rank()?)?)?,
        first(part(lu, Less)? + identity(t, lu)?, Side::Columns, count)?,
        first(part(lu, GreaterEqual)?, Side::Rows, count)?,
    ])
}

fn from_lu<'t>(t: &'t Terms, lu: Term<'t>, pivots: Term<'t>) -> Result<Term<'t>> {
    let [order, lower, upper] = unpacked(t, lu, pivots)?;
    order.matmul(lower)?.matmul(upper)
}

fn reflection<'t>(packed: Term<'t>, factors: Term<'t>) -> Result<Term<'t>> {
    with(Reflection, packed, factors.unsqueeze(factors.rank()?)?)
}

/// The matrix, its singular values, and up to where `[.., 1]` they count as zero.
fn significant<'t>(t: &'t Terms, c: &Call) -> Result<(Term<'t>, Term<'t>, Term<'t>)> {
    let mut a = input(t, c)?;
    if c.flag("hermitian", false)? {
        a = part(a, LessEqual)? + part(a, Less)?.transposed()?;
    }
    let tolerance = |name: &str| {
        let given = t.make(|b| c.operand(b, name, DType::F64))?;
        given.unsqueeze(given.rank()?)
    };
    let epsilon = if t.of(c.input()?).dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
    let ([rows, columns], values) = (sides(a)?, of(SingularValues, a));
    let absolute = if c.has("atol") { tolerance("atol")? } else { a.number(0.0) };
    let relative = match c.name() {
        "pinverse" => a.number(c.float("rcond", 1e-15)?),
        _ if c.has("rtol") => tolerance("rtol")?,
        _ => (a.number(epsilon) * t.size(rows).max(t.size(columns))).unless(absolute.is(Greater, 0.0), 0.0),
    };
    Ok((a, values, (values.along(Reduce::Max, values.rank()? - 1) * relative).max(absolute)))
}

fn power<'t>(t: &'t Terms, c: &Call) -> Result<Term<'t>> {
    let (a, exponent) = (input(t, c)?, c.int("n", 1)?);
    let mut square = if exponent < 0 { inverse(t, a)? } else { a };
    let (mut result, mut rest) = (stacked_like(identity(t, a)?, a)?, exponent.unsigned_abs());
    while rest > 0 {
        if rest % 2 == 1 {
            result = result.matmul(square)?;
        }
        (square, rest) = (square.matmul(square)?, rest / 2);
    }
    Ok(result)
}

fn matrix_norm<'t>(t: &'t Terms, c: &Call) -> Result<Term<'t>> {
    let (a, named) = (input(t, c)?, if c.has("dim") { c.per_axis("dim", 2, 0)? } else { vec![-2, -1] });
    let rank = a.rank()?;
    let (axes, mut sizes) = ([axis(named[0], rank)?, axis(named[1], rank)?], a.shape()?);
    let a = a.then(|b, a| b.permute(a, (0..rank).filter(|at| !axes.contains(at)).chain(axes).collect()));
    let result = match c.get("ord") {
        Arg::Text(name) if name == "nuc" => of(SingularValues, a).over(Reduce::Sum, &[rank - 2]),
        Arg::Text(_) | Arg::None => a.then(|b, a| norm(b, a, 2.0, &[rank - 2, rank - 1], false)),
        _ => {
            let order = c.float("ord", 2.0)?;
            let lengths = match order.abs() {
                1.0 => a.abs().over(Reduce::Sum, &[rank - 2]),
                2.0 => of(SingularValues, a),
                _ => a.abs().over(Reduce::Sum, &[rank - 1]),
            };
            lengths.over(if order > 0.0 { Reduce::Max } else { Reduce::Min }, &[rank - 2])
        }
    };
    for &axis in axes.iter() {
        sizes[axis] = Size::ONE;
    }
    Ok(if c.flag("keepdim", false)? { result.reshape(&sizes) } else { result })
}
