//! The arguments of each training operation, outputs first, with the shape rules that both backends rely on.
//!
//! "Operand" tensors have the device's dtype, float32 or bfloat16. Sums are float32, and an output is rounded once.
//! Gradients of parameters are float32 and are accumulated. No tensor is empty.

use super::DType::{F32, U32};
use super::Tensor;

/// The index that `GatherRows` answers with a row of zeros.
pub const NO_ROW: u32 = u32::MAX;

pub struct FillZero<'a> {
    pub output: &'a Tensor,
}

impl FillZero<'_> {
    pub(super) fn check(&self) {
        assert!(self.output.is_contiguous(), "expected contiguous rows, got {:?}", self.output);
    }
}

/// `output[i] = input[indices[i]]`. `input` is an operand; `output` is an operand or float32.
pub struct GatherRows<'a> {
    pub output: &'a Tensor,
    pub input: &'a Tensor,
    pub indices: &'a Tensor,
}

impl GatherRows<'_> {
    pub(super) fn check(&self) {
        let dtype = if self.output.dtype() == F32 { F32 } else { self.input.dtype() };
        self.input.check(self.input.dtype(), self.input.row_count(), self.output.column_count());
        self.output.check(dtype, self.indices.row_count(), self.input.column_count());
        self.indices.check(U32, self.output.row_count(), 1);
    }
}

/// `output[target] += input[source]` in float32 for each pair, in the order given.
pub struct ScatterAddRows<'a> {
    pub output: &'a Tensor,
    pub input: &'a Tensor,
    /// Rows of (target, source), sorted.
    pub pairs: &'a Tensor,
}

impl ScatterAddRows<'_> {
    pub(super) fn check(&self) {
        self.output.check(F32, self.output.row_count(), self.input.column_count());
        self.input.check(F32, self.pairs.row_count(), self.output.column_count());
        self.pairs.check(U32, self.input.row_count(), 2);
    }
}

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

    pub(super) fn check(&self) {
        let (m, n, _) = self.get_sizes();
        assert_eq!(self.left.dtype(), self.right.dtype(), "operand dtypes differ");
        self.output.check_strided(if self.output.dtype() == F32 { F32 } else { self.left.dtype() }, m, n);
    }
}

/// Adds the operand `bias` to each row of the operand `rows`.
pub struct AddBias<'a> {
    pub rows: &'a Tensor,
    pub bias: &'a Tensor,
}

impl AddBias<'_> {
    pub(super) fn check(&self) {
        self.rows.check(self.bias.dtype(), self.rows.row_count(), self.bias.column_count());
        self.bias.check(self.rows.dtype(), 1, self.rows.column_count());
    }
}

/// Adds the sum of the rows of the operand `output_gradient` to `bias_gradient`.
pub struct BiasGradient<'a> {
    pub bias_gradient: &'a Tensor,
    pub output_gradient: &'a Tensor,
}

impl BiasGradient<'_> {
    pub(super) fn check(&self) {
        let gradient = self.output_gradient;
        gradient.check(gradient.dtype(), gradient.row_count(), gradient.column_count());
        self.bias_gradient.check(F32, 1, gradient.column_count());
    }
}

/// `output = weight * x / sqrt(mean(x^2) + epsilon)`, where `x` is `residual` plus the optional branch.
pub struct RmsNorm<'a> {
    pub output: &'a Tensor,
    /// The float32 tensor that receives `x`, and the operand that is added to `residual`.
    pub sum_and_branch: Option<(&'a Tensor, &'a Tensor)>,
    pub residual: &'a Tensor,
    pub weight: &'a Tensor,
    pub epsilon: f32,
}

impl RmsNorm<'_> {
    pub(super) fn check(&self) {
        let (dtype, row_count, hidden_size) =
            (self.weight.dtype(), self.output.row_count(), self.output.column_count());
        self.output.check(dtype, row_count, hidden_size);
        self.residual.check(F32, row_count, hidden_size);
        self.weight.check(dtype, 1, hidden_size);
        if let Some((sum, branch)) = self.sum_and_branch {
            sum.check(F32, row_count, hidden_size);
            branch.check(dtype, row_count, hidden_size);
        }
    }
}

/// The backward pass of `RmsNorm`, fused with the residual connection around it.
pub struct RmsNormGradient<'a> {
    /// Float32; the gradient of `input` is added to it.
    pub residual_gradient: &'a Tensor,
    /// An operand. Holds the gradient of the norm's output, and receives the new `residual_gradient`.
    pub gradient: &'a Tensor,
    pub weight_gradient: &'a Tensor,
    /// The `x` of the forward pass.
    pub input: &'a Tensor,
    pub weight: &'a Tensor,
    pub epsilon: f32,
}

impl RmsNormGradient<'_> {
    pub(super) fn check(&self) {
        let (dtype, row_count, hidden_size) = (self.weight.dtype(), self.input.row_count(), self.input.column_count());
        self.residual_gradient.check(F32, row_count, hidden_size);
        self.gradient.check(dtype, row_count, hidden_size);
        self.weight_gradient.check(F32, 1, hidden_size);
        self.input.check(F32, row_count, hidden_size);
        self.weight.check(dtype, 1, hidden_size);
    }
}

/// A row of a `qkv` tensor holds the query heads, then the key heads, then the value heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadLayout {
    pub head_count: usize,
    pub kv_head_count: usize,
    pub head_dim: usize,
}

impl HeadLayout {
    pub const fn query_size(self) -> usize {
        self.head_count * self.head_dim
    }

    pub const fn qk_size(self) -> usize {
        (self.head_count + self.kv_head_count) * self.head_dim
    }

    pub const fn qkv_size(self) -> usize {
        (self.head_count + 2 * self.kv_head_count) * self.head_dim
    }

    /// Query heads per key and value head.
    pub const fn group_size(self) -> usize {
        self.head_count / self.kv_head_count
    }
}

/// Sequences that are packed one after another, one token a row.
pub struct Sequences {
    /// The first row of each sequence, then the number of rows.
    pub host_offsets: Vec<u32>,
    /// `host_offsets` on the device, as a column.
    pub offsets: Tensor,
    /// Each row's position in its sequence, as a column.
    pub positions: Tensor,
}

impl Sequences {
    /// Uploads the layout of sequences with these lengths, none of which may be 0.
    pub fn upload(device: &super::Device, lengths: impl IntoIterator<Item = usize>) -> anyhow::Result<Self> {
        let (mut host_offsets, mut positions) = (vec![0], Vec::new());
        for length in lengths {
            assert!(length > 0, "a sequence has no token");
            positions.extend(0..u32::try_from(length)?);
            host_offsets.push(u32::try_from(positions.len())?);
        }
        Ok(Self {
            offsets: device.upload_rows(&host_offsets)?,
            positions: device.upload_rows(&positions)?,
            host_offsets,
        })
    }

    pub fn sequence_count(&self) -> usize {
        self.host_offsets.len() - 1
    }

    pub fn token_count(&self) -> usize {
        self.positions.row_count()
    }

    pub fn get_max_length(&self) -> usize {
        self.host_offsets.array_windows().map(|[start, end]| (end - start) as usize).max().unwrap_or(0)
    }
}

/// What the forward and backward passes of QK-norm and RoPE share.
#[derive(Clone, Copy)]
pub struct RopeInputs<'a> {
    pub heads: HeadLayout,
    pub sequences: &'a Sequences,
    /// Float32, a row per position: (cos, sin) for each of the `head_dim / 2` frequencies.
    pub table: &'a Tensor,
    /// An operand of [2, head_dim]: the RMSNorm weights of queries and of keys, if the model has them.
    pub norm_weights: Option<&'a Tensor>,
    pub epsilon: f32,
}

impl RopeInputs<'_> {
    fn check(&self, qkv: &Tensor, raw_qk: Option<&Tensor>) {
        let (dtype, token_count) = (qkv.dtype(), self.sequences.token_count());
        qkv.check(dtype, token_count, self.heads.qkv_size());
        self.table.check(F32, self.table.row_count().max(self.sequences.get_max_length()), self.heads.head_dim);
        self.norm_weights.inspect(|weights| weights.check(dtype, 2, self.heads.head_dim));
        raw_qk.inspect(|raw_qk| raw_qk.check(dtype, token_count, self.heads.qk_size()));
    }
}

/// Normalizes each query and key head of `qkv` in place, then rotates element i with element i + head_dim / 2.
pub struct Rope<'a> {
    pub qkv: &'a Tensor,
    /// Receives the queries and keys as they were, which the backward pass of the norm needs.
    pub raw_qk: Option<&'a Tensor>,
    pub inputs: RopeInputs<'a>,
}

impl Rope<'_> {
    pub(super) fn check(&self) {
        self.inputs.check(self.qkv, self.raw_qk);
    }
}

/// The backward pass of `Rope`, in place. The two options are present exactly if `norm_weights` is.
pub struct RopeGradient<'a> {
    pub qkv_gradient: &'a Tensor,
    pub norm_weight_gradients: Option<&'a Tensor>,
    pub raw_qk: Option<&'a Tensor>,
    pub inputs: RopeInputs<'a>,
}

impl RopeGradient<'_> {
    pub(super) fn check(&self) {
        self.inputs.check(self.qkv_gradient, self.raw_qk);
        let has_norm = self.inputs.norm_weights.is_some();
        assert!(self.raw_qk.is_some() == has_norm && self.norm_weight_gradients.is_some() == has_norm);
        self.norm_weight_gradients.inspect(|gradients| gradients.check(F32, 2, self.inputs.heads.head_dim));
    }
}

/// Causal attention within each sequence, scaled by 1 / sqrt(head_dim). Probabilities are matrix operands.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub output: &'a Tensor,
    /// Float32 [head_count, token_count]: the natural log-sum-exp of each row of scaled scores.
    pub log_sum_exp: &'a Tensor,
    pub qkv: &'a Tensor,
    pub heads: HeadLayout,
    pub sequences: &'a Sequences,
}

impl Attention<'_> {
    pub(super) fn check(&self) {
        let (dtype, token_count) = (self.qkv.dtype(), self.sequences.token_count());
        self.output.check(dtype, token_count, self.heads.query_size());
        self.log_sum_exp.check(F32, self.heads.head_count, token_count);
        self.qkv.check(dtype, token_count, self.heads.qkv_size());
    }
}

pub struct AttentionGradient<'a> {
    pub qkv_gradient: &'a Tensor,
    /// Scratch of the shape of `log_sum_exp`, for each row's dot product of the output and its gradient.
    pub row_dots: &'a Tensor,
    pub output_gradient: &'a Tensor,
    pub forward: Attention<'a>,
}

impl AttentionGradient<'_> {
    pub(super) fn check(&self) {
        self.forward.check();
        let Attention { heads, qkv, .. } = self.forward;
        self.qkv_gradient.check(qkv.dtype(), qkv.row_count(), heads.qkv_size());
        self.row_dots.check(F32, heads.head_count, qkv.row_count());
        self.output_gradient.check(qkv.dtype(), qkv.row_count(), heads.query_size());
    }
}

/// `output = silu(gate) * up`, where a row of `gate_up` holds the gates and then the up projections.
pub struct Swiglu<'a> {
    pub output: &'a Tensor,
    pub gate_up: &'a Tensor,
}

impl Swiglu<'_> {
    pub(super) fn check(&self) {
        self.output.check(self.gate_up.dtype(), self.gate_up.row_count(), self.output.column_count());
        self.gate_up.check(self.output.dtype(), self.output.row_count(), 2 * self.output.column_count());
    }
}

/// The backward pass of `Swiglu`: overwrites `gate_up` with its gradient.
pub struct SwigluGradient<'a> {
    pub gate_up: &'a Tensor,
    pub output_gradient: &'a Tensor,
}

impl SwigluGradient<'_> {
    pub(super) fn check(&self) {
        Swiglu { output: self.output_gradient, gate_up: self.gate_up }.check();
    }
}

/// Each token's experts. A slot is a row of the expert inputs, which are sorted by expert and then by token.
pub struct Routing {
    /// Float32 [token_count, expert_count].
    pub probabilities: Tensor,
    /// [token_count, top_k], by descending probability; the lower id is first on a tie.
    pub expert_ids: Tensor,
    /// Float32 [token_count, top_k].
    pub weights: Tensor,
    /// [token_count, top_k].
    pub slots: Tensor,
    /// [expert_count + 1, 1]: each expert's first slot, then the number of slots.
    pub expert_offsets: Tensor,
    /// Whether each token's weights are divided by their sum.
    pub is_normalized: bool,
}

impl Routing {
    pub fn token_count(&self) -> usize {
        self.probabilities.row_count()
    }

    pub fn expert_count(&self) -> usize {
        self.probabilities.column_count()
    }

    pub fn top_k(&self) -> usize {
        self.expert_ids.column_count()
    }

    fn check(&self) {
        assert!(self.top_k() <= self.expert_count(), "top_k exceeds expert_count");
        self.probabilities.check(F32, self.token_count(), self.expert_count());
        self.expert_ids.check(U32, self.token_count(), self.top_k());
        self.weights.check(F32, self.token_count(), self.top_k());
        self.slots.check(U32, self.token_count(), self.top_k());
        self.expert_offsets.check(U32, self.expert_count() + 1, 1);
    }

    fn check_rows(&self, token_rows: &Tensor, slot_rows: &Tensor) {
        self.check();
        token_rows.check(slot_rows.dtype(), self.token_count(), slot_rows.column_count());
        slot_rows.check(token_rows.dtype(), self.slots.element_count(), token_rows.column_count());
    }
}

/// Fills `routing`, whose `probabilities` hold the router's logits on entry.
pub struct RouteTokens<'a> {
    pub routing: &'a Routing,
    /// Float32 [1, 2 * expert_count]: the fraction of tokens that each expert gets, then its mean probability.
    pub statistics: Option<&'a Tensor>,
}

impl RouteTokens<'_> {
    pub(super) fn check(&self) {
        self.routing.check();
        self.statistics.inspect(|statistics| statistics.check(F32, 1, 2 * self.routing.expert_count()));
    }
}

/// Copies each token's row to its slots, times the routing weight if `is_weighted`.
pub struct DispatchTokens<'a> {
    pub slot_rows: &'a Tensor,
    pub token_rows: &'a Tensor,
    pub routing: &'a Routing,
    pub is_weighted: bool,
}

impl DispatchTokens<'_> {
    pub(super) fn check(&self) {
        self.routing.check_rows(self.token_rows, self.slot_rows);
    }
}

/// Sums the rows of each token's slots, times the routing weights if `is_weighted`.
pub struct CombineExperts<'a> {
    pub token_rows: &'a Tensor,
    pub slot_rows: &'a Tensor,
    pub routing: &'a Routing,
    pub is_weighted: bool,
}

impl CombineExperts<'_> {
    pub(super) fn check(&self) {
        self.routing.check_rows(self.token_rows, self.slot_rows);
    }
}

/// One `Matmul` per expert, over its slots. Weights and their gradient are stacked as [expert_count * out, in].
/// The `WeightGradient` form accumulates into float32; the others overwrite an operand.
pub struct GroupedMatmul<'a> {
    pub output: &'a Tensor,
    pub left: &'a Tensor,
    pub right: &'a Tensor,
    pub form: MatmulForm,
    pub expert_offsets: &'a Tensor,
}

impl GroupedMatmul<'_> {
    pub fn expert_count(&self) -> usize {
        self.expert_offsets.row_count() - 1
    }

    pub(super) fn check(&self) {
        let (dtype, slot_count, left_size) = (self.left.dtype(), self.left.row_count(), self.left.column_count());
        let (expert_count, output_size) = (self.expert_count(), self.output.column_count());
        self.expert_offsets.check(U32, expert_count + 1, 1);
        self.left.check(dtype, slot_count, left_size);
        match self.form {
            MatmulForm::Forward => self.right.check(dtype, expert_count * output_size, left_size),
            MatmulForm::InputGradient => self.right.check(dtype, expert_count * left_size, output_size),
            MatmulForm::WeightGradient => self.right.check(dtype, slot_count, output_size),
        }
        match self.form {
            MatmulForm::WeightGradient => self.output.check(F32, expert_count * left_size, output_size),
            _ => self.output.check(dtype, slot_count, output_size),
        }
    }
}

/// The load-balancing loss from fractions f and mean probabilities P, all float32:
/// `scale * sum_l sum_e f[l,e] P[l,e]`, or `scale * sum_e mean_l(f[l,e]) mean_l(P[l,e])` if `is_pooled`.
pub struct RouterLoss<'a> {
    /// [1, 1].
    pub loss: &'a Tensor,
    /// [layer_count, expert_count]: the derivative of the loss by P.
    pub probability_gradients: &'a Tensor,
    /// [layer_count, 2 * expert_count], a row from each `RouteTokens`.
    pub statistics: &'a Tensor,
    pub scale: f32,
    pub is_pooled: bool,
}

impl RouterLoss<'_> {
    pub(super) fn check(&self) {
        let (layer_count, expert_count) = (self.statistics.row_count(), self.probability_gradients.column_count());
        self.loss.check(F32, 1, 1);
        self.probability_gradients.check(F32, layer_count, expert_count);
        self.statistics.check(F32, layer_count, 2 * expert_count);
    }
}

/// The gradient of the router's logits, through the routing weights and through the load-balancing loss.
pub struct RouterGradient<'a> {
    /// An operand of [token_count, expert_count].
    pub logit_gradient: &'a Tensor,
    /// The gradient of the weighted `CombineExperts`' output, and that operation's `slot_rows`.
    pub output_gradient: &'a Tensor,
    pub expert_outputs: &'a Tensor,
    /// This layer's row of `RouterLoss::probability_gradients`; each token gets 1 / token_count of it.
    pub probability_gradient: &'a Tensor,
    pub routing: &'a Routing,
}

impl RouterGradient<'_> {
    pub(super) fn check(&self) {
        let routing = self.routing;
        routing.check_rows(self.output_gradient, self.expert_outputs);
        self.logit_gradient.check(self.output_gradient.dtype(), routing.token_count(), routing.expert_count());
        self.probability_gradient.check(F32, 1, routing.expert_count());
    }
}

/// What `Divergence` reports for one row, at its temperature.
#[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct DivergenceRow {
    pub loss: f32,
    pub forward_kl: f32,
    pub reverse_kl: f32,
    /// The student's.
    pub entropy: f32,
    /// 1 if both models have the same argmax (the lowest id on a tie), else 0.
    pub top1_agreement: f32,
}

impl DivergenceRow {
    pub const COLUMN_COUNT: usize = size_of::<Self>() / 4;
}

/// The generalized Jensen-Shannon divergence of each row, with teacher p, student q and m = beta p + (1 - beta) q:
/// `beta KL(p, m) + (1 - beta) KL(q, m)`; KL(p, q) at beta 0; KL(q, p) at beta 1.
pub struct Divergence<'a> {
    /// Float32, one `DivergenceRow` a row.
    pub results: &'a Tensor,
    /// Operands whose row stride is the vocabulary size rounded up to a multiple of 8, in tensors that own
    /// that padding. It holds garbage on entry and may be overwritten.
    pub student_logits: &'a Tensor,
    pub teacher_logits: &'a Tensor,
    pub beta: f32,
    pub temperature: f32,
    /// If present, `student_logits` is overwritten with its gradient times this factor.
    pub gradient_scale: Option<f32>,
}

impl Divergence<'_> {
    pub(super) fn check(&self) {
        let (row_count, vocab_size) = (self.results.row_count(), self.student_logits.column_count());
        self.results.check(F32, row_count, DivergenceRow::COLUMN_COUNT);
        for logits in [self.student_logits, self.teacher_logits] {
            logits.check_strided(self.student_logits.dtype(), row_count, vocab_size);
            assert_eq!(logits.row_stride(), vocab_size.next_multiple_of(8), "logit rows are not padded");
        }
    }
}

/// The sum of the squares of a float32 row, into a [1, 1] tensor.
pub struct SquaredNorm<'a> {
    pub output: &'a Tensor,
    pub input: &'a Tensor,
}

impl SquaredNorm<'_> {
    pub(super) fn check(&self) {
        self.output.check(F32, 1, 1);
        self.input.check(F32, 1, self.input.column_count());
    }
}

#[derive(Clone, Copy, Debug)]
pub enum UpdateRule {
    /// PyTorch's AdamW. The state is the first and the second moment.
    AdamW { beta1: f64, beta2: f64, epsilon: f32 },
    /// PyTorch's SGD. The state is the momentum buffer, which is absent if `momentum` is 0.
    Sgd { momentum: f32, dampening: f32, nesterov: bool },
}

impl UpdateRule {
    /// The number of float32 buffers that the rule keeps per parameter.
    pub fn get_state_count(self) -> usize {
        match self {
            Self::AdamW { .. } => 2,
            Self::Sgd { momentum, .. } => usize::from(momentum != 0.0),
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
    pub learning_rate: f32,
    pub weight_decay: f32,
    /// From 1.
    pub step: u32,
}

impl UpdateParameters<'_> {
    pub(super) fn check(&self) {
        let length = self.parameters.column_count().next_multiple_of(8);
        assert_eq!(self.state.len(), self.rule.get_state_count(), "wrong number of state buffers");
        for tensor in self.state.iter().chain([self.parameters, self.gradient]) {
            tensor.check(F32, 1, length);
        }
        self.operand_copy.inspect(|copy| copy.check(super::DType::Bf16, 1, length));
        self.squared_norm.check(F32, 1, 1);
    }
}
