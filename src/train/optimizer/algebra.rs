//! The float32 matrix algebra of the optimizers that need whole tensors. Nothing here waits or allocates.

use anyhow::Result;

use crate::backend::DType::F32;
use crate::backend::operations::{MapElements, Matmul, MatmulForm, SquaredNorm};
use crate::backend::{Device, Tensor};

/// The least eigenvalue that float32 resolves, relative to the Frobenius norm.
const MIN_RELATIVE_EIGENVALUE: f64 = 1e-6;
/// A small eigenvalue grows 2.4 times an iteration, so 16 reach 1 from the minimum; the rest converge quadratically.
const ROOT_ITERATION_COUNT: usize = 22;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Axis {
    /// A result for each row.
    Rows,
    Columns,
}

impl Axis {
    pub fn get_length(self, matrix: &Tensor) -> usize {
        if self == Self::Rows { matrix.row_count() } else { matrix.column_count() }
    }

    /// Views a vector so that `MapElements` repeats it along the other axis.
    pub fn orient(self, vector: &Tensor) -> Tensor {
        if self == Self::Rows {
            vector.reshape(vector.element_count(), 1)
        } else {
            vector.reshape(1, vector.element_count())
        }
    }
}

/// Temporary tensors for the largest parameter.
pub struct Algebra<'a> {
    device: &'a Device,
    pub scalars: [Tensor; 3],
    matrix: Tensor,
    ones: Tensor,
    /// Each has a spare row, so that its diagonal can be viewed as a column.
    squares: [Tensor; 4],
}

impl<'a> Algebra<'a> {
    /// Takes the most elements of a temporary matrix, its longest axis, and the size of the largest square.
    pub fn new(device: &'a Device, element_count: usize, axis_length: usize, square_size: usize) -> Result<Self> {
        let allocate = |count: usize| device.allocate(F32, 1, count.max(1));
        let (allocate_square, ones) = (|| allocate(square_size * (square_size + 1)), allocate(axis_length)?);
        MapElements::new(&ones, 1.0, &[]).run(device)?;
        let squares = [allocate_square()?, allocate_square()?, allocate_square()?, allocate_square()?];
        Ok(Self {
            device,
            scalars: [allocate(1)?, allocate(1)?, allocate(1)?],
            matrix: allocate(element_count)?,
            ones,
            squares,
        })
    }

    pub fn get_matrix_like(&self, tensor: &Tensor) -> Tensor {
        self.matrix.slice_columns(0..tensor.element_count()).reshape(tensor.row_count(), tensor.column_count())
    }

    /// Returns each square, and its diagonal.
    fn get_squares(&self, size: usize) -> [(Tensor, Tensor); 4] {
        self.squares.each_ref().map(|buffer| {
            let diagonal = buffer.slice_columns(0..size * (size + 1)).reshape(size, size + 1).slice_columns(0..1);
            (buffer.slice_columns(0..size * size).reshape(size, size), diagonal)
        })
    }

    pub fn sum_squares(&self, output: &Tensor, input: &Tensor) -> Result<()> {
        self.device.compute_squared_norm(&SquaredNorm { output, input: &input.reshape(1, input.element_count()) })
    }

    fn multiply(&self, output: &Tensor, left: &Tensor, right: &Tensor) -> Result<()> {
        self.device.multiply_matrices(&Matmul {
            output,
            left,
            right,
            form: MatmulForm::InputGradient,
            accumulate: false,
        })
    }

    /// Multiplies `matrix` by `square` on the side of `axis`.
    pub fn multiply_along(&self, output: &Tensor, matrix: &Tensor, square: &Tensor, axis: Axis) -> Result<()> {
        if axis == Axis::Rows { self.multiply(output, square, matrix) } else { self.multiply(output, matrix, square) }
    }

    /// Stores or adds the dot products of the rows, or of the columns, of `matrix`.
    pub fn compute_gram(&self, output: &Tensor, matrix: &Tensor, axis: Axis, accumulate: bool) -> Result<()> {
        let form = if axis == Axis::Rows { MatmulForm::Forward } else { MatmulForm::WeightGradient };
        self.device.multiply_matrices(&Matmul { output, left: matrix, right: matrix, form, accumulate })
    }

    /// Adds the sum of each row, or of each column, of `matrix` to `sums`.
    pub fn accumulate_sums(&self, sums: &Tensor, matrix: &Tensor, axis: Axis) -> Result<()> {
        let (left, right, form) = match axis {
            Axis::Rows => (&self.ones.slice_columns(0..matrix.column_count()), matrix, MatmulForm::Forward),
            Axis::Columns => (&self.ones.slice_columns(0..matrix.row_count()), matrix, MatmulForm::InputGradient),
        };
        self.device.multiply_matrices(&Matmul {
            output: &Axis::Columns.orient(sums),
            left,
            right,
            form,
            accumulate: true,
        })
    }

    /// Moves the singular values of `matrix` towards 1, by Muon's Newton-Schulz iteration on its shorter axis.
    pub fn orthogonalize(&self, matrix: &Tensor, iteration_count: usize) -> Result<()> {
        let (device, [factor, ..], product) = (self.device, &self.scalars, &self.get_matrix_like(matrix));
        let axis = if matrix.row_count() <= matrix.column_count() { Axis::Rows } else { Axis::Columns };
        let [(gram, _), (polynomial, diagonal), ..] = &self.get_squares(axis.get_length(matrix));
        self.sum_squares(factor, matrix)?;
        MapElements::new(factor, 1.0, &[factor]).with_min(1e-14).with_exponent(-0.5).run(device)?;
        MapElements::new(matrix, 1.0, &[matrix, factor]).run(device)?;
        for _ in 0..iteration_count {
            self.compute_gram(gram, matrix, axis, false)?;
            self.multiply(polynomial, gram, gram)?;
            MapElements::new(polynomial, -4.775, &[gram]).with_output_weight(2.0315).run(device)?;
            MapElements::new(diagonal, 1.0, &[diagonal]).with_offset(3.4445).run(device)?;
            self.multiply_along(product, matrix, polynomial, axis)?;
            MapElements::new(matrix, 1.0, &[product]).run(device)?;
        }
        Ok(())
    }

    /// Stores (`gram` + `epsilon` I)^(-1/4), by the coupled Newton iteration. `epsilon` is raised to what float32
    /// resolves, since rounding could otherwise leave a negative eigenvalue.
    pub fn compute_inverse_root(&self, root: &Tensor, gram: &Tensor, epsilon: f64) -> Result<()> {
        let (device, [norm, ridge, _]) = (self.device, &self.scalars);
        let [(residual, diagonal), (factor, factor_diagonal), (first, first_diagonal), (second, _)] =
            &self.get_squares(gram.row_count());
        self.sum_squares(norm, gram)?;
        MapElements::new(norm, 1.0, &[norm]).with_exponent(0.5).run(device)?;
        MapElements::new(ridge, MIN_RELATIVE_EIGENVALUE, &[norm]).with_min(epsilon).run(device)?;
        // From here on, `norm` is the inverse of a bound on the eigenvalues.
        MapElements::new(norm, 1.0, &[ridge]).with_output_weight(1.0).run(device)?;
        MapElements::new(norm, 1.0, &[norm]).with_exponent(-1.0).run(device)?;
        MapElements::new(residual, 1.0, &[gram, norm]).run(device)?;
        MapElements::new(diagonal, 1.0, &[ridge, norm]).with_output_weight(1.0).run(device)?;
        MapElements::new(first, 0.0, &[]).run(device)?;
        MapElements::new(first_diagonal, 1.0, &[norm]).with_exponent(0.25).run(device)?;
        MapElements::new(root, 1.0, &[first]).run(device)?;
        for _ in 0..ROOT_ITERATION_COUNT {
            // factor = (5 I - residual) / 4, root = root factor, residual = factor^4 residual.
            MapElements::new(factor, -0.25, &[residual]).run(device)?;
            MapElements::new(factor_diagonal, 1.0, &[factor_diagonal]).with_offset(1.25).run(device)?;
            self.multiply(first, root, factor)?;
            MapElements::new(root, 1.0, &[first]).run(device)?;
            self.multiply(first, factor, factor)?;
            self.multiply(second, first, residual)?;
            self.multiply(residual, first, second)?;
        }
        Ok(())
    }
}
