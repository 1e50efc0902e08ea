//! The generalized Jensen-Shannon divergence and its gradient, in log space.

use std::cell::RefCell;

use anyhow::Result;
use half::bf16;

use super::memory::Access;
use super::parallel::run_rows;
use super::vector::{
    Element, compute_dot, compute_exp, compute_ln, convert, exponentiate, find_argmax, sum_terms, vectorize,
};
use crate::backend::DType;
use crate::backend::operations::{Divergence, DivergenceRow};

#[derive(Default)]
struct Distribution {
    probabilities: Vec<f32>,
    log_probabilities: Vec<f32>,
    argmax: usize,
}

impl Distribution {
    fn load<T: Element>(&mut self, logits: &[T], temperature: f32) {
        let Self { probabilities, log_probabilities, argmax } = self;
        log_probabilities.resize(logits.len(), 0.0);
        convert(log_probabilities, logits);
        *argmax = find_argmax(log_probabilities);
        probabilities.clone_from(log_probabilities);
        let scale = temperature.recip();
        let (max, sum) = exponentiate(probabilities, scale);
        let (inverse_sum, log_sum) = (sum.recip(), sum.ln());
        vectorize!({
            for (probability, log_probability) in probabilities.iter_mut().zip(log_probabilities) {
                *probability *= inverse_sum;
                *log_probability = scale * (*log_probability - max) - log_sum;
            }
        });
    }

    fn compute_kl(&self, other_log_probabilities: &[f32]) -> f32 {
        let terms = self.probabilities.iter().zip(&self.log_probabilities).zip(other_log_probabilities);
        vectorize!(sum_terms(terms.map(|((probability, log), other_log)| probability * (log - other_log))))
    }
}

/// One thread's buffers, each of the vocabulary's size.
#[derive(Default)]
struct RowState {
    student: Distribution,
    teacher: Distribution,
    log_mixture: Vec<f32>,
    gradient: Vec<f32>,
}

thread_local! {
    static ROW_STATE: RefCell<RowState> = RefCell::default();
}

impl RowState {
    /// Leaves `gradient_scale` times the derivative by the tempered logits in `gradient`.
    fn compute_row(&mut self, beta: f32, gradient_scale: f32) -> DivergenceRow {
        let Self { student, teacher, log_mixture, gradient } = self;
        let forward_kl = teacher.compute_kl(&student.log_probabilities);
        let reverse_kl = student.compute_kl(&teacher.log_probabilities);
        gradient.resize(student.probabilities.len(), 0.0);
        // The gradient of KL(q, m) is the same whether or not m depends on q.
        let mut store_gradient = |log_target: &[f32], kl: f32, scale: f32| {
            let terms = student.probabilities.iter().zip(&student.log_probabilities).zip(log_target);
            vectorize!({
                for (gradient, ((probability, log), log_target)) in gradient.iter_mut().zip(terms) {
                    *gradient = scale * probability * (log - log_target - kl);
                }
            });
        };
        let loss = if beta == 1.0 {
            store_gradient(&teacher.log_probabilities, reverse_kl, gradient_scale);
            reverse_kl
        } else if beta > 0.0 {
            mix_distributions(log_mixture, student, teacher, beta);
            let student_kl = student.compute_kl(log_mixture);
            store_gradient(log_mixture, student_kl, (1.0 - beta) * gradient_scale);
            beta * teacher.compute_kl(log_mixture) + (1.0 - beta) * student_kl
        } else {
            for ((gradient, student), teacher) in
                gradient.iter_mut().zip(&student.probabilities).zip(&teacher.probabilities)
            {
                *gradient = gradient_scale * (student - teacher);
            }
            forward_kl
        };
        let entropy = -compute_dot(&student.probabilities, &student.log_probabilities);
        DivergenceRow {
            loss,
            forward_kl,
            reverse_kl,
            entropy,
            top1_agreement: f32::from(student.argmax == teacher.argmax),
        }
    }
}

/// ln m by logaddexp, which stays finite where both probabilities underflow.
fn mix_distributions(log_mixture: &mut Vec<f32>, student: &Distribution, teacher: &Distribution, beta: f32) {
    log_mixture.resize(student.log_probabilities.len(), 0.0);
    let (log_student_share, log_teacher_share) = ((-beta).ln_1p(), beta.ln());
    let logs = student.log_probabilities.iter().zip(&teacher.log_probabilities);
    vectorize!({
        for (output, (student, teacher)) in log_mixture.iter_mut().zip(logs) {
            let (first, second) = (student + log_student_share, teacher + log_teacher_share);
            *output = first.max(second) + compute_ln(1.0 + compute_exp(-(first - second).abs()));
        }
    });
}

pub fn compute_divergence(access: &Access, arguments: &Divergence) -> Result<()> {
    match arguments.student_logits.dtype() {
        DType::Bf16 => compute_rows::<bf16>(access, arguments),
        _ => compute_rows::<f32>(access, arguments),
    }
    Ok(())
}

fn compute_rows<T: Element>(access: &Access, arguments: &Divergence) {
    let &Divergence { results, student_logits, teacher_logits, beta, temperature, gradient_scale } = arguments;
    let (vocab_size, row_stride) = (student_logits.column_count(), student_logits.row_stride());
    let logits = access
        .write::<T>(student_logits)
        .chunks_mut(row_stride)
        .zip(access.read::<T>(teacher_logits).chunks(row_stride));
    run_rows(
        access.write::<DivergenceRow>(results).iter_mut().zip(logits),
        vocab_size,
        |(result, (student, teacher))| {
            ROW_STATE.with_borrow_mut(|state| {
                state.student.load(&student[..vocab_size], temperature);
                state.teacher.load(&teacher[..vocab_size], temperature);
                *result = state.compute_row(beta, gradient_scale.unwrap_or(0.0) / temperature);
                if gradient_scale.is_some() {
                    convert(&mut student[..vocab_size], &state.gradient);
                }
            });
        },
    );
}
