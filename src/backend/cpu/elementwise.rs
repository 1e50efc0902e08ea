//! Elementwise maps, and Gaussian noise.

use anyhow::Result;

use super::decision::fill_noise;
use super::memory::Access;
use super::parallel::run_rows;
use super::vector::{scale_values, vectorize};
use crate::backend::Tensor;
use crate::backend::operations::{AddNoise, MapCoefficients, MapElements, NOISE_SAMPLE_LENGTH};

/// Elements of a row that stay in L1 through all stages of the formula.
const SEGMENT_LENGTH: usize = 1024;

struct Factor<'a> {
    /// `None` for the output itself.
    values: Option<&'a [f32]>,
    /// 0 if there is one row.
    row_stride: usize,
    has_one_column: bool,
}

pub fn map_elements(access: &Access, &MapElements { output, factors, coefficients }: &MapElements) -> Result<()> {
    let read_factor = |tensor: &Tensor| {
        Ok(Factor {
            values: (tensor.address() != output.address()).then(|| access.read_floats(tensor)).transpose()?,
            row_stride: if tensor.row_count() > 1 { tensor.row_stride() } else { 0 },
            has_one_column: tensor.column_count() == 1,
        })
    };
    let factors = factors.into_iter().flatten().map(read_factor).collect::<Result<Vec<_>>>()?;
    let (column_count, mut segments) = (output.column_count(), Vec::new());
    for (row, values) in access.write_floats(output)?.chunks_mut(output.row_stride()).enumerate() {
        let columns = (0..).step_by(SEGMENT_LENGTH).zip(values[..column_count].chunks_mut(SEGMENT_LENGTH));
        segments.extend(columns.map(|(column, segment)| (row, column, segment)));
    }
    run_rows(segments.into_iter(), column_count.min(SEGMENT_LENGTH), |(row, column, segment)| {
        let terms = &mut [coefficients.scale; SEGMENT_LENGTH][..segment.len()];
        for &Factor { values, row_stride, has_one_column } in &factors {
            match values {
                None => multiply_values(terms, segment),
                Some(values) if has_one_column => scale_values(terms, values[row * row_stride]),
                Some(values) => multiply_values(terms, &values[row * row_stride + column..]),
            }
        }
        store_terms(segment, terms, coefficients);
    });
    Ok(())
}

fn multiply_values(terms: &mut [f32], factors: &[f32]) {
    vectorize!(terms.iter_mut().zip(factors).for_each(|(term, factor)| *term *= factor));
}

fn store_terms(output: &mut [f32], terms: &mut [f32], coefficients: MapCoefficients) {
    let MapCoefficients { output_weight, offset, min, max, exponent, .. } = coefficients;
    vectorize!({
        terms.iter_mut().for_each(|term| *term = (*term + offset).clamp(min, max));
        match exponent {
            1.0 => {}
            -1.0 => terms.iter_mut().for_each(|term| *term = term.recip()),
            0.5 => terms.iter_mut().for_each(|term| *term = term.sqrt()),
            -0.5 => terms.iter_mut().for_each(|term| *term = term.sqrt().recip()),
            _ => terms.iter_mut().for_each(|term| *term = term.powf(exponent)),
        }
        for (value, &term) in output.iter_mut().zip(&*terms) {
            *value = if output_weight == 0.0 { term } else { output_weight * *value + term };
        }
    });
}

pub fn add_noise(access: &Access, &AddNoise { values, key, sigma }: &AddNoise) -> Result<()> {
    let samples = access.write::<f32>(values).chunks_mut(NOISE_SAMPLE_LENGTH).enumerate();
    run_rows(samples, NOISE_SAMPLE_LENGTH, |(sample, values)| {
        let noise = &mut [0.0; NOISE_SAMPLE_LENGTH][..values.len()];
        fill_noise(noise, key, sample as u32, sigma.into());
        values.iter_mut().zip(noise).for_each(|(value, noise)| *value += *noise as f32);
    });
    Ok(())
}
