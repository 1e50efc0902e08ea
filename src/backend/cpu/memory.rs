//! Host allocations, and the checked conversion of tensors into slices.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, anyhow};
use bytemuck::Pod;
use half::bf16;
use memmap2::{MmapOptions, MmapRaw};

use super::matrix::{Matrix, MatrixMut, Operand};
use super::parallel::{TASK_SIZE, run_tasks};
use super::vector::{Element, convert};
use crate::backend::{DType, Tensor};

/// Anonymous mappings by address: aligned, zeroed, and committed only when they are written.
#[derive(Default)]
pub struct HostMemory {
    mappings: RefCell<BTreeMap<usize, MmapRaw>>,
}

impl HostMemory {
    pub fn allocate(&self, byte_count: usize) -> Result<u64> {
        let mapping = create_mapping(byte_count)?;
        let address = mapping.as_mut_ptr().expose_provenance();
        self.mappings.borrow_mut().insert(address, mapping);
        Ok(address as u64)
    }

    pub fn free(&self, address: u64) {
        self.mappings.borrow_mut().remove(&(address as usize));
    }

    /// Panics if another `Access` exists. Nothing can be freed until the result is dropped.
    pub fn begin_access(&self) -> Access<'_> {
        Access { mappings: self.mappings.borrow_mut(), borrows: RefCell::default(), copies: RefCell::default() }
    }
}

fn create_mapping(byte_count: usize) -> Result<MmapRaw> {
    let mapping = MmapOptions::new().len(byte_count.max(1)).map_anon();
    let mapping = mapping.with_context(|| format!("cannot allocate {byte_count} bytes of host memory"))?;
    // Decoding streams every weight for each token, and huge pages save its TLB misses. Refusal is harmless.
    #[cfg(target_os = "linux")]
    let _ = mapping.advise(memmap2::Advice::HugePage);
    Ok(mapping.into())
}

pub fn allocate_floats(count: usize) -> Result<Vec<f32>> {
    bytemuck::try_zeroed_vec(count).map_err(|()| anyhow!("cannot allocate {count} float32 values of host memory"))
}

/// The float32 copy of a bfloat16 tensor.
struct WidenedCopy {
    values: *mut [f32],
    /// Receives the rounded values at the end of the operation.
    target: Option<*mut [bf16]>,
}

/// The tensors that one operation borrows. A slice spans its tensor, gaps between rows included.
pub struct Access<'a> {
    mappings: RefMut<'a, BTreeMap<usize, MmapRaw>>,
    /// Address ranges, and whether each is mutable.
    borrows: RefCell<Vec<(Range<usize>, bool)>>,
    copies: RefCell<Vec<WidenedCopy>>,
}

#[expect(clippy::mut_from_ref, reason = "`register_borrow` rejects overlaps at run time")]
impl Access<'_> {
    /// Panics unless the tensor is in a live mapping and the borrow follows Rust's aliasing rule.
    fn register_borrow(&self, tensor: &Tensor, is_mutable: bool) -> *mut [u8] {
        let start = tensor.address() as usize;
        let range = start..start + tensor.byte_count();
        let mapping = self.mappings.range(..=start).next_back();
        let is_mapped = mapping.is_some_and(|(address, mapping)| range.end <= address + mapping.len());
        assert!(is_mapped, "{tensor:?} does not belong to this CPU backend");
        let mut borrows = self.borrows.borrow_mut();
        let has_conflict = borrows.iter().any(|(other, is_other_mutable)| {
            (is_mutable || *is_other_mutable) && range.start < other.end && other.start < range.end
        });
        assert!(!has_conflict, "{tensor:?} overlaps another argument, and one of them is written");
        borrows.push((range, is_mutable));
        std::ptr::slice_from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(start), tensor.byte_count())
    }

    pub fn read<T: Pod>(&self, tensor: &Tensor) -> &[T] {
        // SAFETY: the bytes are mapped and initialized, and have no mutable borrow while `self` lives.
        bytemuck::cast_slice(unsafe { &*self.register_borrow(tensor, false) })
    }

    pub fn write<T: Pod>(&self, tensor: &Tensor) -> &mut [T] {
        // SAFETY: the bytes are mapped and initialized, and have no other borrow while `self` lives.
        bytemuck::cast_slice_mut(unsafe { &mut *self.register_borrow(tensor, true) })
    }

    fn create_copy(&self, source: &[bf16], target: Option<*mut [bf16]>) -> Result<&mut [f32]> {
        let mut values = allocate_floats(source.len())?.into_boxed_slice();
        convert_in_parallel(&mut values, source);
        let values = Box::into_raw(values);
        self.copies.borrow_mut().push(WidenedCopy { values, target });
        // SAFETY: this is the only reference to the box until `drop` reclaims it.
        Ok(unsafe { &mut *values })
    }

    /// Returns a float32 tensor itself, or a float32 copy of a bfloat16 tensor.
    pub fn read_floats(&self, tensor: &Tensor) -> Result<&[f32]> {
        match tensor.dtype() {
            DType::Bf16 => Ok(self.create_copy(self.read(tensor), None)?),
            _ => Ok(self.read(tensor)),
        }
    }

    /// As `read_floats`; a copy is rounded into its tensor when `self` is dropped.
    pub fn write_floats(&self, tensor: &Tensor) -> Result<&mut [f32]> {
        if tensor.dtype() != DType::Bf16 {
            return Ok(self.write(tensor));
        }
        let target: *mut [bf16] = self.write(tensor);
        // SAFETY: `target` is borrowed exclusively, and is not written before `drop`.
        self.create_copy(unsafe { &*target }, Some(target))
    }

    pub fn read_matrix(&self, tensor: &Tensor) -> Result<Matrix<'_>> {
        Ok(Matrix::new_strided(self.read_floats(tensor)?, tensor.column_count(), tensor.row_stride()))
    }

    pub fn write_matrix(&self, tensor: &Tensor) -> Result<MatrixMut<'_>> {
        Ok(MatrixMut::new_strided(self.write_floats(tensor)?, tensor.column_count(), tensor.row_stride()))
    }

    /// `T` is the tensor's dtype.
    pub fn write_elements<T: Element>(&self, tensor: &Tensor) -> MatrixMut<'_, T> {
        MatrixMut::new_strided(self.write(tensor), tensor.column_count(), tensor.row_stride())
    }

    /// Returns the tensor in its own dtype, for weights and other inputs that are too large to copy.
    pub fn read_operand(&self, tensor: &Tensor) -> Operand<'_> {
        let (column_count, row_stride) = (tensor.column_count(), tensor.row_stride());
        match tensor.dtype() {
            DType::Bf16 => Operand::Bf16(Matrix::new_strided(self.read(tensor), column_count, row_stride)),
            _ => Operand::F32(Matrix::new_strided(self.read(tensor), column_count, row_stride)),
        }
    }
}

impl Drop for Access<'_> {
    fn drop(&mut self) {
        for WidenedCopy { values, target } in self.copies.take() {
            // SAFETY: the slices that `self` returned have ended, and the mappings are still borrowed.
            let (values, target) = unsafe { (Box::from_raw(values), target.map(|target| &mut *target)) };
            if let Some(target) = target {
                convert_in_parallel(target, &values);
            }
        }
    }
}

fn convert_in_parallel<T: Element, U: Element>(output: &mut [T], input: &[U]) {
    run_tasks(output.chunks_mut(TASK_SIZE).zip(input.chunks(TASK_SIZE)), |(output, input)| convert(output, input));
}
