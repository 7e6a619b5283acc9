//! Decompositions and other functions of whole matrices.

use driftscope_graph::op::MatrixFunction;
use driftscope_graph::{Tensor, element_count};

use crate::error::Result;

type Matrix = nalgebra::DMatrix<f64>;

/// The work grows with the cube of this.
const LONGEST_SIDE: usize = 2048;

pub fn on_each(function: MatrixFunction, a: &Tensor, b: &Tensor) -> Result<Tensor> {
    let (Some((stack, &own)), Some((other_stack, &other))) =
        (a.shape().split_last_chunk::<2>(), b.shape().split_last_chunk::<2>())
    else {
        refuse!("it needs matrices")
    };
    require!(stack == other_stack, "its stacks of matrices differ");
    require!(own.iter().all(|side| (1..=LONGEST_SIDE).contains(side)), "a side must be 1 to {LONGEST_SIDE} long");
    let each = Vec::from_iter(function.dims(own.map(Some), other.map(Some)).into_iter().flatten());
    let shape = [stack, &each].concat();
    let mut out = Vec::with_capacity(element_count(&shape)?);
    let matrix = |x: &Tensor, [rows, columns]: [usize; 2], index: usize| {
        Matrix::from_row_slice(rows, columns, &x.part(index * rows * columns..(index + 1) * rows * columns))
    };
    for index in 0..stack.iter().product() {
        let own = matrix(a, own, index);
        // The iterative methods would not end.
        if own.iter().all(|value| value.abs() <= f32::MAX.into()) {
            out.extend(apply(function, own, matrix(b, other, index))?.transpose().iter());
        } else {
            out.extend(std::iter::repeat_n(f64::NAN, each.iter().product()));
        }
    }
    Ok(Tensor::new(shape, out).cast(a.dtype()))
}

fn apply(function: MatrixFunction, a: Matrix, b: Matrix) -> Result<Matrix> {
    use MatrixFunction::*;
    let (rows, columns) = a.shape();
    let fits = match function {
        Solve => a.is_square() && b.nrows() == rows,
        Cholesky | LogDeterminant | Eigenvalues | SquareRoot | Exp => a.is_square(),
        PseudoInverse => b.len() == 1,
        Permutation => b.len() <= rows && b.iter().all(|pivot| (1.0..=rows as f64).contains(pivot)),
        Reflection => b.len() <= rows.min(columns),
        _ => true,
    };
    require!(fits, "its matrices do not fit {function:?}");
    let column = |values: &[f64]| Matrix::from_column_slice(values.len(), 1, values);
    let decomposed = match function {
        Cholesky => a.cholesky().map(|factor| factor.unpack()),
        Solve => a.lu().solve(&b),
        LogDeterminant => {
            let (factors, pivots) = lu(a);
            let swaps = (1..).zip(pivots).filter(|&(row, pivot)| f64::from(row) != pivot).count();
            let diagonal = factors.diagonal();
            let sign = diagonal.map(|own| if own == 0.0 { 0.0 } else { own.signum() }).product();
            Some(column(&[if swaps % 2 == 0 { sign } else { -sign }, diagonal.map(|own| own.abs().ln()).sum()]))
        }
        SingularValues => Some(column(a.singular_values().as_slice())),
        Eigenvalues => {
            let mut values = a.symmetric_eigen().eigenvalues;
            values.as_mut_slice().sort_by(f64::total_cmp);
            Some(column(values.as_slice()))
        }
        PseudoInverse => a.svd(true, true).pseudo_inverse(b[0].max(0.0)).ok(),
        Rotation => {
            let parts = a.svd(true, true);
            parts.u.zip(parts.v_t).map(|(left, right)| left * right)
        }
        SquareRoot => {
            let mut parts = a.symmetric_eigen();
            parts.eigenvalues.apply(|value| *value = value.max(0.0).sqrt());
            Some(parts.recompose())
        }
        Exp => Some(a.exp()),
        Lu => Some(lu(a).0),
        Pivots => Some(column(&lu(a).1)),
        Permutation => {
            let mut order = Matrix::identity(rows, rows);
            b.iter().enumerate().for_each(|(row, &pivot)| order.swap_columns(row, pivot as usize - 1));
            Some(order)
        }
        Qr => Some(qr(a).0),
        ReflectorFactors => Some(column(&qr(a).1)),
        Reflection => {
            let mut product = Matrix::identity(rows, rows);
            (0..b.len()).rev().for_each(|step| reflect(&mut product, &reflector(&a, step), b[step], 0));
            Some(product)
        }
    };
    let Some(result) = decomposed else { refuse!("its matrix is singular, or not positive definite") };
    Ok(result)
}

// Programs read the packed forms themselves, and nalgebra's are not LAPACK's.

fn lu(mut a: Matrix) -> (Matrix, Vec<f64>) {
    let mut pivots = Vec::new();
    for step in 0..a.nrows().min(a.ncols()) {
        let pivot = step + a.column(step).rows_range(step..).iamax();
        pivots.push(pivot as f64 + 1.0);
        a.swap_rows(step, pivot);
        if a[(step, step)] == 0.0 {
            continue;
        }
        for row in step + 1..a.nrows() {
            a[(row, step)] /= a[(step, step)];
            (step + 1..a.ncols()).for_each(|column| a[(row, column)] -= a[(row, step)] * a[(step, column)]);
        }
    }
    (a, pivots)
}

fn qr(mut a: Matrix) -> (Matrix, Vec<f64>) {
    let mut factors = Vec::new();
    for step in 0..a.nrows().min(a.ncols()) {
        let (top, below) = (a[(step, step)], a.column(step).rows_range(step + 1..).norm());
        if below == 0.0 {
            factors.push(0.0);
            continue;
        }
        let diagonal = -top.hypot(below).copysign(top);
        factors.push((diagonal - top) / diagonal);
        a.column_mut(step).rows_range_mut(step + 1..).unscale_mut(top - diagonal);
        a[(step, step)] = diagonal;
        let direction = reflector(&a, step);
        reflect(&mut a, &direction, factors[step], step + 1);
    }
    (a, factors)
}

fn reflector(packed: &Matrix, step: usize) -> Matrix {
    Matrix::from_fn(packed.nrows(), 1, |row, _| if row > step { packed[(row, step)] } else { f64::from(row == step) })
}

fn reflect(a: &mut Matrix, direction: &Matrix, factor: f64, first_column: usize) {
    for mut column in a.column_iter_mut().skip(first_column) {
        let share = factor * column.dot(direction);
        column -= direction * share;
    }
}
