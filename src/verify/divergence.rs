//! Cases for the generalized Jensen-Shannon divergence.

use anyhow::Result;

use super::Purpose::{Benchmark, Check, LargeCheck};
use super::{CaseTable, Cost, Harness, Tolerance};
use crate::backend::DType::F32;
use crate::backend::Tensor;
use crate::backend::operations::{Divergence, DivergenceRow, FillZero};

const GRADIENT_SCALE: f32 = 0.125;

#[derive(Clone, Copy)]
struct Settings {
    vocab_size: usize,
    beta: f32,
    temperature: f32,
    /// Of the logits.
    amplitude: f32,
    has_gradient: bool,
}

pub(super) fn add_cases(table: &mut CaseTable) {
    let shapes = [
        (37, 331, 1.0, 4.0, true),
        (9, 331, 1.0, 100.0, true),
        (5, 331, 2.0, 4.0, false),
        (5, 6400, 0.7, 6.0, true),
        (3, 49152, 2.0, 12.0, true),
        (2, 50257, 1.0, 8.0, true),
        (2, 151936, 1.0, 8.0, true),
    ];
    for beta in [0.0, 0.3, 1.0] {
        for (row_count, vocab_size, temperature, amplitude, has_gradient) in shapes {
            let suffix = if has_gradient { "" } else { "-evaluation" };
            let name = format!("divergence/{row_count}x{vocab_size}-beta{beta}-temperature{temperature}{suffix}");
            let settings = Settings { vocab_size, beta, temperature, amplitude, has_gradient };
            table.add(Check, name, move |harness| run_generated(harness, row_count, settings));
        }
    }
    for beta in [0.0, 0.3, 1.0] {
        let settings = Settings { vocab_size: 331, beta, temperature: 1.0, amplitude: 8.0, has_gradient: true };
        table.add(Check, format!("divergence/nearly-equal-beta{beta}"), move |harness| {
            run_nearly_equal(harness, settings)
        });
    }
    let settings = Settings { vocab_size: 3, beta: 0.5, temperature: 1.0, amplitude: 1.0, has_gradient: true };
    table.add(Check, "divergence/underflowing-mixture", move |harness| {
        let [student, teacher] =
            [[0.0, -200.0, -1.0], [-1.0, -200.0, 0.0]].map(|logits| upload_padded(harness, &logits, 3));
        let (student, teacher) = (student?, teacher?);
        record_rows(harness, "", &run_divergence(harness, &student, &teacher, settings)?, &student, settings)?;
        harness.record_columns("underflowing gradient", &student, 1..2, Tolerance::EXACT)
    });
    let settings = Settings { amplitude: 8.0, ..settings };
    table.add(LargeCheck, "divergence/64-bit-offsets", move |harness| {
        run_large(harness, Settings { vocab_size: 151936, ..settings })
    });
    for (row_count, vocab_size) in [(512, 6400), (16384, 6400), (2048, 49152), (1024, 151936)] {
        table.add(Benchmark, format!("divergence/{row_count}x{vocab_size}"), move |harness| {
            let create_logits =
                || harness.create_random(harness.device.dtype(), row_count, vocab_size, settings.amplitude);
            run_divergence(harness, &create_logits()?, &create_logits()?, Settings { vocab_size, ..settings }).map(drop)
        });
    }
}

/// Returns the rows with their padding, which is NaN.
pub(super) fn upload_padded(harness: &Harness, logits: &[f32], vocab_size: usize) -> Result<Tensor> {
    let row_stride = vocab_size.next_multiple_of(8);
    let rows =
        logits.chunks(vocab_size).map(|row| row.iter().copied().chain(std::iter::repeat(f32::NAN)).take(row_stride));
    harness.upload(harness.device.dtype(), &rows.flatten().collect::<Vec<_>>(), row_stride)
}

fn run_generated(harness: &Harness, row_count: usize, settings: Settings) -> Result<()> {
    let Settings { vocab_size, amplitude, .. } = settings;
    let [mut student, mut teacher] = [(); 2].map(|()| harness.generate_values(row_count * vocab_size, amplitude));
    // In every other row the models agree on the top token only if a tie goes to the lowest id.
    for (student, teacher) in student.chunks_mut(vocab_size).zip(teacher.chunks_mut(vocab_size)).step_by(2) {
        let top_logit = amplitude + 1.0;
        (student[vocab_size / 3], student[vocab_size - 1], teacher[vocab_size / 3]) = (top_logit, top_logit, top_logit);
    }
    let (student, teacher) =
        (upload_padded(harness, &student, vocab_size)?, upload_padded(harness, &teacher, vocab_size)?);
    record_rows(harness, "", &run_divergence(harness, &student, &teacher, settings)?, &student, settings)
}

/// The divergence is of second order in the difference of the logits, so the plain float32 formula loses most of
/// its digits. The expected values come from float64 instead.
fn run_nearly_equal(harness: &Harness, settings: Settings) -> Result<()> {
    let Settings { vocab_size, amplitude, .. } = settings;
    // bfloat16 would round a difference of 0.01 away.
    let difference = if harness.device.dtype() == F32 { 0.01 } else { 0.5 };
    let logits = harness.generate_values(9 * vocab_size, amplitude);
    let noise = harness.generate_values(logits.len(), difference);
    let student = upload_padded(harness, &logits, vocab_size)?;
    let shifted: Vec<f32> = logits.iter().zip(noise).map(|(logit, noise)| logit + noise).collect();
    let teacher = upload_padded(harness, &shifted, vocab_size)?;
    let (student_rows, teacher_rows) =
        (harness.device.download_floats(&student)?, harness.device.download_floats(&teacher)?);
    let results = run_divergence(harness, &student, &teacher, settings)?;
    if harness.is_reference() {
        let mut rows = harness.device.download::<DivergenceRow>(&results)?;
        let mut gradients = student_rows.clone();
        for (index, row) in rows.iter_mut().enumerate() {
            let columns = index * student.row_stride()..index * student.row_stride() + vocab_size;
            let logits = [&student_rows[columns.clone()], &teacher_rows[columns.clone()]];
            compute_precise_row(row, &mut gradients[columns], logits, settings.beta.into());
        }
        harness.device.upload(&results, &rows)?;
        harness.device.upload_floats(&student, &gradients)?;
    }
    record_rows(harness, "", &results, &student, settings)
}

/// Computes the divergences and the gradient from the student's and the teacher's `logits`, at temperature 1.
fn compute_precise_row(row: &mut DivergenceRow, gradient: &mut [f32], logits: [&[f32]; 2], beta: f64) {
    let [q, p] = logits.map(|logits| {
        let powers = logits.iter().map(|&logit| f64::from(logit).exp());
        let sum: f64 = powers.clone().sum();
        powers.map(|power| power / sum).collect::<Vec<_>>()
    });
    let m: Vec<f64> = q.iter().zip(&p).map(|(q, p)| beta * p + (1.0 - beta) * q).collect();
    let compute_kl = |x: &[f64], y: &[f64]| x.iter().zip(y).map(|(x, y)| x * (x / y).ln()).sum::<f64>();
    let (teacher_weight, student_weight) =
        if beta == 0.0 || beta == 1.0 { (1.0 - beta, beta) } else { (beta, 1.0 - beta) };
    let student_kl = compute_kl(&q, &m);
    row.loss = (teacher_weight * compute_kl(&p, &m) + student_weight * student_kl) as f32;
    (row.forward_kl, row.reverse_kl) = (compute_kl(&p, &q) as f32, compute_kl(&q, &p) as f32);
    for (gradient, ((q, p), m)) in gradient.iter_mut().zip(q.iter().zip(&p).zip(&m)) {
        let derivative = if beta == 0.0 { q - p } else { student_weight * q * ((q / m).ln() - student_kl) };
        *gradient = GRADIENT_SCALE * derivative as f32;
    }
}

/// Rows beyond 2^31 elements must give what they give alone, which is how the reference computes them.
fn run_large(harness: &Harness, settings: Settings) -> Result<()> {
    let (device, Settings { vocab_size, amplitude, .. }) = (harness.device, settings);
    let rows = if harness.is_reference() { [0, 1, 2] } else { [0, 14134, 16383] };
    let create_logits = || {
        let output = device.allocate_activation(rows[2] + 1, vocab_size)?;
        device.fill_zero(&FillZero { output: &output })?;
        for row in rows {
            device.upload_floats(&output.slice_rows(row..row + 1), &harness.generate_values(vocab_size, amplitude))?;
        }
        anyhow::Ok(output)
    };
    let (student, teacher) = (create_logits()?, create_logits()?);
    let results = run_divergence(harness, &student, &teacher, settings)?;
    for (row, prefix) in rows.into_iter().zip(["first row ", "overflowing row ", "last row "]) {
        record_rows(harness, prefix, &results.slice_rows(row..row + 1), &student.slice_rows(row..row + 1), settings)?;
    }
    Ok(())
}

/// Takes padded logits, and returns the results.
fn run_divergence(harness: &Harness, student: &Tensor, teacher: &Tensor, settings: Settings) -> Result<Tensor> {
    let results = harness.device.allocate(F32, student.row_count(), DivergenceRow::COLUMN_COUNT)?;
    let arguments = Divergence {
        results: &results,
        student_logits: &student.slice_columns(0..settings.vocab_size),
        teacher_logits: &teacher.slice_columns(0..settings.vocab_size),
        beta: settings.beta,
        temperature: settings.temperature,
        gradient_scale: settings.has_gradient.then_some(GRADIENT_SCALE),
    };
    let cost = Cost::count_bytes([student, student, teacher]);
    harness.run("compute_divergence", cost, &|device| device.compute_divergence(&arguments))?;
    Ok(results)
}

fn record_rows(harness: &Harness, prefix: &str, results: &Tensor, student: &Tensor, settings: Settings) -> Result<()> {
    let Settings { vocab_size, temperature, amplitude, has_gradient, .. } = settings;
    let exponent_magnitude = f64::from(2.0 * amplitude / temperature);
    let tolerance = Tolerance { exponent_magnitude, ..Tolerance::for_sum(vocab_size) };
    for (column, name) in ["loss", "forward_kl", "reverse_kl", "entropy", "top1_agreement"].into_iter().enumerate() {
        harness.record_columns(&format!("{prefix}{name}"), results, column..column + 1, tolerance)?;
    }
    let (name, tolerance) = if has_gradient { ("gradient", tolerance) } else { ("logits", Tolerance::EXACT) };
    harness.record_columns(&format!("{prefix}{name}"), student, 0..vocab_size, tolerance)
}
