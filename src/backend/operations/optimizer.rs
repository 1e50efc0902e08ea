//! Gradient clipping and the parameter update.

use crate::backend::DType::{F32, U32};
use crate::backend::Tensor;

/// The sum of the squares of a float32 row, into a [1, 1] tensor.
pub struct SquaredNorm<'a> {
    pub output: &'a Tensor,
    pub input: &'a Tensor,
}

impl SquaredNorm<'_> {
    pub(in crate::backend) fn check(&self) {
        self.output.check(F32, 1, 1);
        self.input.check(F32, 1, self.input.column_count());
    }
}

/// The sum of |x|^`exponent` over a float32 row, or its greatest magnitude if `exponent` is infinite.
pub struct PowerSum<'a> {
    pub output: &'a Tensor,
    pub input: &'a Tensor,
    /// At least 1.
    pub exponent: f32,
}

impl PowerSum<'_> {
    pub(in crate::backend) fn check(&self) {
        SquaredNorm { output: self.output, input: self.input }.check();
    }
}

/// Declares each formula with the name of its kernel and its number of float32 state buffers.
macro_rules! define_formulas {
    ($($variant:ident: $name:literal, $state_count:literal,)*) => {
        /// An elementwise update. `cpu/optimizer.rs` states each one and names its coefficients.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum UpdateFormula { $($variant,)* }

        impl UpdateFormula {
            pub fn get_name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            pub fn get_state_count(self) -> usize {
                match self { $(Self::$variant => $state_count,)* }
            }
        }
    };
}

define_formulas! {
    Sgd: "sgd", 0,
    MomentumSgd: "momentum_sgd", 1,
    Adam: "adam", 2,
    Amsgrad: "amsgrad", 3,
    Kahan: "kahan", 3,
    Adamax: "adamax", 2,
    Adagrad: "adagrad", 1,
    RmsProp: "rmsprop", 1,
    MomentumRmsProp: "momentum_rmsprop", 3,
    Lion: "lion", 1,
    Adan: "adan", 4,
    Sophia: "sophia", 2,
    ScheduleFree: "schedulefree", 3,
}

/// A formula with the coefficients of one step.
#[derive(Clone, Copy, Debug)]
pub struct UpdateRule {
    pub formula: UpdateFormula,
    pub coefficients: [f32; 11],
}

impl UpdateRule {
    pub fn new(formula: UpdateFormula, coefficients: &[f64]) -> Self {
        Self {
            formula,
            coefficients: std::array::from_fn(|index| coefficients.get(index).map_or(0.0, |&value| value as f32)),
        }
    }
}

/// Clips the gradient, updates the parameters and zeroes the gradient, in one pass over rows of a length that is
/// a multiple of 8. If `squared_norm` is not finite, only the gradient is zeroed.
pub struct UpdateParameters<'a> {
    pub parameters: &'a Tensor,
    /// Receives the parameters in bfloat16.
    pub operand_copy: Option<&'a Tensor>,
    pub state: &'a [Tensor],
    pub gradient: &'a Tensor,
    /// Of the whole model's gradient, which is scaled by min(1, max_norm / (norm + 1e-6)).
    pub squared_norm: &'a Tensor,
    /// Infinite for no clipping.
    pub max_norm: f32,
    pub rule: UpdateRule,
    /// Only for `UpdateFormula::Adam` without L2 decay.
    pub used_rows: Option<UsedRows<'a>>,
}

impl UpdateParameters<'_> {
    pub(in crate::backend) fn check(&self) {
        let length = self.parameters.column_count().next_multiple_of(8);
        assert_eq!(self.state.len(), self.rule.formula.get_state_count(), "wrong number of state buffers");
        assert!(self.used_rows.is_none() || self.rule.formula == UpdateFormula::Adam, "only Adam skips unused rows");
        for tensor in self.state.iter().chain([self.parameters, self.gradient]) {
            tensor.check(F32, 1, length);
        }
        self.operand_copy.inspect(|copy| copy.check(crate::backend::DType::Bf16, 1, length));
        self.squared_norm.check(F32, 1, 1);
        self.used_rows.inspect(|rows| rows.bits.check(U32, 1, length.div_ceil(rows.row_size).div_ceil(32)));
    }
}

/// Marks the rows of an embedding table that have ever had a gradient. The gradient and the state of every other row
/// are zero, so AdamW need not touch them: it only decays that row.
#[derive(Clone, Copy)]
pub struct UsedRows<'a> {
    /// One row of words; table row r is bit r % 32 of word r / 32. It covers any padding after the table too.
    pub bits: &'a Tensor,
    pub row_size: usize,
}
