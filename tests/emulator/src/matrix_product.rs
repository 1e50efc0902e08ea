//! The arithmetic of `cublasGemmEx`: column-major, accumulated in float32.

use std::ops::Range;
use std::{slice, thread};

use crate::error::{Result, ensure};
use crate::instructions::{round_to_bfloat16, widen_bfloat16};
use crate::memory::Memory;
use crate::report::KernelCounters;

/// Products with fewer multiplications than this are not worth a thread.
const MULTIPLICATIONS_PER_THREAD: usize = 1 << 24;

/// A column-major matrix in device memory, with the shape that it is stored in.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub address: u64,
    pub row_count: usize,
    pub column_count: usize,
    pub leading_dimension: usize,
    pub is_bfloat16: bool,
    pub is_transposed: bool,
}

impl Matrix {
    fn get_element_size(&self) -> usize {
        if self.is_bfloat16 { 2 } else { 4 }
    }

    fn get_byte_count(&self) -> u64 {
        (self.row_count * self.column_count * self.get_element_size()) as u64
    }

    pub fn get_address_range(&self) -> Range<u64> {
        let element_count = (self.column_count - 1) * self.leading_dimension + self.row_count;
        self.address..self.address + (element_count * self.get_element_size()) as u64
    }

    fn translate(&self, memory: &Memory) -> Result<*mut u8> {
        let (address, size) = (self.address, self.get_element_size() as u64);
        ensure!(
            address.is_multiple_of(size),
            MisalignedAddress,
            "matrix at {address:#x} is misaligned for {size} bytes"
        );
        Ok(memory.translate(address, self.get_address_range().end - address)?.1)
    }

    /// A dense float32 copy.
    fn read(&self, memory: &Memory, counters: &mut KernelCounters) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(self.row_count * self.column_count);
        if self.get_byte_count() == 0 {
            return Ok(values);
        }
        let pointer = self.translate(memory)?;
        for start in (0..self.column_count).map(|column| column * self.leading_dimension) {
            // SAFETY: `translate` checked the extent and the alignment of the whole matrix.
            unsafe {
                if self.is_bfloat16 {
                    let column = slice::from_raw_parts(pointer.cast::<u16>().add(start), self.row_count);
                    values.extend(column.iter().map(|&bits| widen_bfloat16(bits)));
                } else {
                    values.extend_from_slice(slice::from_raw_parts(pointer.cast::<f32>().add(start), self.row_count));
                }
            }
        }
        memory.translate(self.address, 0)?.0.count_read(self.get_byte_count());
        counters.bytes_read += self.get_byte_count();
        Ok(values)
    }

    fn write(&self, memory: &Memory, values: &[f32], counters: &mut KernelCounters) -> Result {
        let pointer = self.translate(memory)?;
        for (column_index, values) in values.chunks(self.row_count).enumerate() {
            let start = column_index * self.leading_dimension;
            // SAFETY: `translate` checked the extent and the alignment of the whole matrix.
            unsafe {
                if self.is_bfloat16 {
                    let column = slice::from_raw_parts_mut(pointer.cast::<u16>().add(start), self.row_count);
                    column.iter_mut().zip(values).for_each(|(bits, &value)| *bits = round_to_bfloat16(value));
                } else {
                    pointer.cast::<f32>().add(start).copy_from(values.as_ptr(), self.row_count);
                }
            }
        }
        counters.bytes_written += self.get_byte_count();
        Ok(())
    }

    /// The column and row strides of the dense copy, after the transposition.
    fn get_strides(&self) -> (isize, isize) {
        if self.is_transposed { (1, self.row_count as isize) } else { (self.row_count as isize, 1) }
    }
}

/// `output = alpha * op(left) * op(right) + beta * output`, with a non-empty output.
#[derive(Clone)]
pub struct MatrixProduct {
    pub output: Matrix,
    pub left: Matrix,
    pub right: Matrix,
    pub alpha: f32,
    pub beta: f32,
}

impl MatrixProduct {
    pub fn run(&self, memory: &Memory) -> Result<KernelCounters> {
        let mut counters = KernelCounters::default();
        let Matrix { row_count, column_count, .. } = self.output;
        let depth = if self.left.is_transposed { self.left.row_count } else { self.left.column_count };
        let left = &self.left.read(memory, &mut counters)?;
        let right = &self.right.read(memory, &mut counters)?;
        // With beta = 0 the output is not read, so it may hold NaN.
        let mut output = if self.beta == 0.0 {
            vec![0.0; row_count * column_count]
        } else {
            self.output.read(memory, &mut counters)?
        };

        let (left_column_stride, left_row_stride) = self.left.get_strides();
        let (right_column_stride, right_row_stride) = self.right.get_strides();
        let multiply_columns = |first_column: usize, output: &mut [f32]| {
            // SAFETY: the three dense copies have the shapes and strides that are passed.
            unsafe {
                gemm::gemm(
                    row_count,
                    output.len() / row_count,
                    depth,
                    output.as_mut_ptr(),
                    row_count as isize,
                    1,
                    true,
                    left.as_ptr(),
                    left_column_stride,
                    left_row_stride,
                    right.as_ptr().wrapping_offset(first_column as isize * right_column_stride),
                    right_column_stride,
                    right_row_stride,
                    self.beta,
                    self.alpha,
                    false,
                    false,
                    false,
                    gemm::Parallelism::None,
                );
            }
        };
        // The split depends on the shape alone, so the bits do not depend on the host's core count.
        if output.len() * depth < 2 * MULTIPLICATIONS_PER_THREAD || column_count < 2 {
            multiply_columns(0, &mut output);
        } else {
            let (first_half, second_half) = output.split_at_mut(column_count / 2 * row_count);
            thread::scope(|scope| {
                scope.spawn(|| multiply_columns(column_count / 2, second_half));
                multiply_columns(0, first_half);
            });
        }
        self.output.write(memory, &output, &mut counters)?;
        Ok(counters)
    }
}
