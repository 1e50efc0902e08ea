//! Dense matrix products.

use crate::backend::DType::F32;
use crate::backend::Tensor;

/// Which product of a linear layer with a weight of shape [out, in] is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatmulForm {
    /// `left * right^T`: input times weight.
    Forward,
    /// `left * right`: output gradient times weight.
    InputGradient,
    /// `left^T * right`: output gradient times input.
    WeightGradient,
}

impl MatmulForm {
    /// Returns (m, n, k) for an output of [m, n] and a sum over k, from the (rows, columns) of the operands.
    pub fn get_sizes(self, left: (usize, usize), right: (usize, usize)) -> (usize, usize, usize) {
        let (m, k) = if self == Self::WeightGradient { (left.1, left.0) } else { left };
        let (n, right_k) = if self == Self::Forward { right } else { (right.1, right.0) };
        assert_eq!(k, right_k, "inner sizes of a {self:?} product differ");
        (m, n, k)
    }
}

/// A product of two operands into an operand or float32. Rows may be strided.
pub struct Matmul<'a> {
    pub output: &'a Tensor,
    pub left: &'a Tensor,
    pub right: &'a Tensor,
    pub form: MatmulForm,
    /// Adds the product to `output` instead of overwriting it.
    pub accumulate: bool,
}

impl Matmul<'_> {
    pub fn get_sizes(&self) -> (usize, usize, usize) {
        let get_shape = |tensor: &Tensor| (tensor.row_count(), tensor.column_count());
        self.form.get_sizes(get_shape(self.left), get_shape(self.right))
    }

    pub(in crate::backend) fn check(&self) {
        let (m, n, _) = self.get_sizes();
        assert_eq!(self.left.dtype(), self.right.dtype(), "operand dtypes differ");
        self.output.check_strided(if self.output.dtype() == F32 { F32 } else { self.left.dtype() }, m, n);
    }
}
