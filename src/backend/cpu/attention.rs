//! Causal attention, a block of queries at a time, so that scores stay in cache and masked blocks are skipped.

use std::ops::Range;

use anyhow::Result;

use super::matrix::{Matrix, MatrixMut};
use super::memory::Access;
use super::parallel::run_tasks;
use super::vector::{compute_dot, compute_exp, exponentiate, round_values, scale_values, vectorize};
use crate::backend::DType;
use crate::backend::operations::MatmulForm::{Forward, InputGradient, WeightGradient};
use crate::backend::operations::{Attention, AttentionGradient, HeadLayout, Sequences};

const QUERY_BLOCK_SIZE: usize = 64;

fn get_score_scale(head_dim: usize) -> f32 {
    (head_dim as f32).sqrt().recip()
}

/// Turns one query's scores into unnormalized probabilities of the operand dtype.
/// Returns the factor that normalizes them, and the log-sum-exp of the scaled scores.
pub fn exponentiate_scores(scores: &mut [f32], head_dim: usize, dtype: DType) -> (f32, f32) {
    let scale = get_score_scale(head_dim);
    let (max, sum) = exponentiate(scores, scale);
    round_values(scores, dtype);
    (sum.recip(), scale * max + sum.ln())
}

fn get_token_ranges(sequences: &Sequences) -> impl Iterator<Item = Range<usize>> {
    sequences.host_offsets.array_windows().map(|&[start, end]| start as usize..end as usize)
}

fn slice_head(rows: Matrix<'_>, head: usize, head_dim: usize) -> Matrix<'_> {
    rows.slice_columns(head * head_dim..(head + 1) * head_dim)
}

/// Returns the queries, keys and values that query head `head` uses.
fn slice_qkv(qkv: Matrix<'_>, heads: HeadLayout, head: usize) -> [Matrix<'_>; 3] {
    let key_head = heads.head_count + head / heads.group_size();
    [head, key_head, key_head + heads.kv_head_count].map(|head| slice_head(qkv, head, heads.head_dim))
}

/// Stores `left * right^T` in `buffer`.
fn multiply_into(buffer: &mut Vec<f32>, left: Matrix, right: Matrix) {
    buffer.resize(left.shape().0 * right.shape().0, 0.0);
    MatrixMut::new(buffer, right.shape().0).store_product(left, right, Forward, false);
}

pub fn apply_attention(access: &Access, arguments: &Attention) -> Result<()> {
    let &Attention { output, log_sum_exp, qkv, heads, sequences } = arguments;
    let (dtype, qkv) = (qkv.dtype(), access.read_matrix(qkv)?);
    let (mut output, mut log_sum_exp) = (access.write_matrix(output)?, access.write_matrix(log_sum_exp)?);
    let mut tasks = Vec::new();
    for tokens in get_token_ranges(sequences) {
        let (mut output, mut log_sum_exp) = (output.take_rows(tokens.len()), log_sum_exp.take_columns(tokens.len()));
        for head in 0..heads.head_count {
            let inputs = slice_qkv(qkv.slice_rows(tokens.clone()), heads, head);
            tasks.push((output.take_columns(heads.head_dim), log_sum_exp.take_rows(1), inputs));
        }
    }
    run_tasks(tasks.into_iter(), |(output, mut log_sum_exp, [queries, keys, values])| {
        let (mut scores, mut factors) = (Vec::new(), [0.0; QUERY_BLOCK_SIZE]);
        for (positions, mut output) in output.split_rows(QUERY_BLOCK_SIZE) {
            let key_count = positions.end;
            multiply_into(&mut scores, queries.slice_rows(positions.clone()), keys.slice_rows(0..key_count));
            for ((row, position), factor) in scores.chunks_mut(key_count).zip(positions.clone()).zip(&mut factors) {
                let (visible, masked) = row.split_at_mut(position + 1);
                masked.fill(0.0);
                (*factor, log_sum_exp.row(0)[position]) = exponentiate_scores(visible, heads.head_dim, dtype);
            }
            output.store_product(
                Matrix::new(&scores, key_count),
                values.slice_rows(0..key_count),
                InputGradient,
                false,
            );
            for (row, &factor) in factors[..positions.len()].iter().enumerate() {
                scale_values(output.row(row), factor);
            }
        }
    });
    Ok(())
}

/// The backward pass of one sequence's query heads that share a key and value head.
struct GroupGradient<'a> {
    query_gradients: MatrixMut<'a>,
    key_gradients: MatrixMut<'a>,
    value_gradients: MatrixMut<'a>,
    tokens: Range<usize>,
    first_head: usize,
}

pub fn backpropagate_attention(access: &Access, arguments: &AttentionGradient) -> Result<()> {
    let Attention { output, log_sum_exp, qkv, heads, sequences } = arguments.forward;
    let (dtype, head_dim) = (qkv.dtype(), heads.head_dim);
    let (qkv, output, log_sum_exp) =
        (access.read_matrix(qkv)?, access.read_matrix(output)?, access.read_matrix(log_sum_exp)?);
    let output_gradient = access.read_matrix(arguments.output_gradient)?;
    let mut qkv_gradient = access.write_matrix(arguments.qkv_gradient)?;
    let mut tasks = Vec::new();
    for tokens in get_token_ranges(sequences) {
        let mut remaining = qkv_gradient.take_rows(tokens.len());
        let mut query_gradients = remaining.take_columns(heads.query_size());
        let mut key_gradients = remaining.take_columns(heads.kv_head_count * head_dim);
        tasks.extend((0..heads.kv_head_count).map(|kv_head| GroupGradient {
            query_gradients: query_gradients.take_columns(heads.group_size() * head_dim),
            key_gradients: key_gradients.take_columns(head_dim),
            value_gradients: remaining.take_columns(head_dim),
            tokens: tokens.clone(),
            first_head: kv_head * heads.group_size(),
        }));
    }
    run_tasks(tasks.into_iter(), |mut task| {
        let tokens = task.tokens;
        let (mut key_sums, mut value_sums) = (vec![0.0; tokens.len() * head_dim], vec![0.0; tokens.len() * head_dim]);
        let (mut probabilities, mut score_gradients) = (Vec::new(), Vec::new());
        for head in task.first_head..task.first_head + heads.group_size() {
            let [queries, keys, values] = slice_qkv(qkv.slice_rows(tokens.clone()), heads, head);
            let [output, output_gradient] =
                [output, output_gradient].map(|rows| slice_head(rows.slice_rows(tokens.clone()), head, head_dim));
            let log_sum_exp = &log_sum_exp.row(head)[tokens.clone()];
            for (positions, mut query_gradients) in
                task.query_gradients.take_columns(head_dim).split_rows(QUERY_BLOCK_SIZE)
            {
                let key_count = positions.end;
                let [queries, gradients] = [queries, output_gradient].map(|rows| rows.slice_rows(positions.clone()));
                let [keys, values] = [keys, values].map(|rows| rows.slice_rows(0..key_count));
                multiply_into(&mut probabilities, queries, keys);
                multiply_into(&mut score_gradients, gradients, values);
                let rows = probabilities.chunks_mut(key_count).zip(score_gradients.chunks_mut(key_count));
                for ((scores, gradients), position) in rows.zip(positions) {
                    let row_dot = compute_dot(output.row(position), output_gradient.row(position));
                    backpropagate_softmax(scores, gradients, log_sum_exp[position], row_dot, get_score_scale(head_dim));
                    scores[position + 1..].fill(0.0);
                    gradients[position + 1..].fill(0.0);
                }
                round_values(&mut probabilities, dtype);
                round_values(&mut score_gradients, dtype);
                let [probabilities, score_gradients] =
                    [&probabilities, &score_gradients].map(|rows| Matrix::new(rows, key_count));
                query_gradients.store_product(score_gradients, keys, InputGradient, false);
                let [mut key_sums, mut value_sums] =
                    [&mut key_sums, &mut value_sums].map(|sums| MatrixMut::new(sums, head_dim).take_rows(key_count));
                key_sums.store_product(score_gradients, queries, WeightGradient, true);
                value_sums.store_product(probabilities, gradients, WeightGradient, true);
            }
        }
        for (position, (key_sum, value_sum)) in key_sums.chunks(head_dim).zip(value_sums.chunks(head_dim)).enumerate() {
            task.key_gradients.row(position).copy_from_slice(key_sum);
            task.value_gradients.row(position).copy_from_slice(value_sum);
        }
    });
    Ok(())
}

/// Turns `scores` into probabilities, and `gradients` from those of the probabilities into those of the scores.
fn backpropagate_softmax(scores: &mut [f32], gradients: &mut [f32], log_sum_exp: f32, row_dot: f32, scale: f32) {
    vectorize!({
        for (score, gradient) in scores.iter_mut().zip(gradients) {
            *score = compute_exp(scale * *score - log_sum_exp);
            *gradient = *score * (*gradient - row_dot) * scale;
        }
    });
}
