//! Host allocations, and the checked conversion of tensors into slices.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, anyhow};
use bytemuck::Pod;
use half::bf16;
use memmap2::{MmapOptions, MmapRaw};

use super::matrix::{Matrix, MatrixMut, Operand};
use super::parallel::{TASK_SIZE, run_rows};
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
    /// Receive the rounded values at the end of the operation. Only the last may be shorter than the first.
    targets: Vec<*mut [bf16]>,
}

#[derive(Clone, Copy, PartialEq)]
enum BorrowKind {
    Shared,
    Exclusive,
    /// Exclusive, but only for the first `size` bytes of each `stride`.
    Rows {
        size: usize,
        stride: usize,
    },
}

struct Borrow {
    addresses: Range<usize>,
    kind: BorrowKind,
}

impl Borrow {
    fn conflicts_with(&self, other: &Self) -> bool {
        use BorrowKind::{Rows, Shared};
        let (first, second) = if self.addresses.start <= other.addresses.start { (self, other) } else { (other, self) };
        second.addresses.start < first.addresses.end
            && match (first.kind, second.kind) {
                (Shared, Shared) => false,
                (Rows { size, stride }, Rows { size: second_size, stride: second_stride }) => {
                    let offset = (second.addresses.start - first.addresses.start) % stride;
                    stride != second_stride || offset < size || offset + second_size > stride
                }
                _ => true,
            }
    }
}

/// The tensors that one operation borrows. A slice spans its tensor, gaps between rows included, whereas a
/// `MatrixMut` leaves the gaps to other such matrices.
pub struct Access<'a> {
    mappings: RefMut<'a, BTreeMap<usize, MmapRaw>>,
    borrows: RefCell<Vec<Borrow>>,
    copies: RefCell<Vec<WidenedCopy>>,
}

#[expect(clippy::mut_from_ref, reason = "`register_borrow` rejects overlaps at run time")]
impl Access<'_> {
    /// Panics unless the tensor is in a live mapping and the borrow follows Rust's aliasing rule.
    fn register_borrow(&self, tensor: &Tensor, kind: BorrowKind) -> *mut [u8] {
        let start = tensor.address() as usize;
        let borrow = Borrow { addresses: start..start + tensor.byte_count(), kind };
        let mapping = self.mappings.range(..=start).next_back();
        let is_mapped = mapping.is_some_and(|(address, mapping)| borrow.addresses.end <= address + mapping.len());
        assert!(is_mapped, "{tensor:?} does not belong to this CPU backend");
        let mut borrows = self.borrows.borrow_mut();
        let has_conflict = borrows.iter().any(|other| borrow.conflicts_with(other));
        assert!(!has_conflict, "{tensor:?} overlaps another argument, and one of them is written");
        borrows.push(borrow);
        std::ptr::slice_from_raw_parts_mut(std::ptr::with_exposed_provenance_mut(start), tensor.byte_count())
    }

    pub fn read<T: Pod>(&self, tensor: &Tensor) -> &[T] {
        // SAFETY: the bytes are mapped and initialized, and have no mutable borrow while `self` lives.
        bytemuck::cast_slice(unsafe { &*self.register_borrow(tensor, BorrowKind::Shared) })
    }

    pub fn write<T: Pod>(&self, tensor: &Tensor) -> &mut [T] {
        // SAFETY: the bytes are mapped and initialized, and have no other borrow while `self` lives.
        bytemuck::cast_slice_mut(unsafe { &mut *self.register_borrow(tensor, BorrowKind::Exclusive) })
    }

    fn keep_copy(&self, values: Vec<f32>, targets: Vec<*mut [bf16]>) -> &mut [f32] {
        let values = Box::into_raw(values.into_boxed_slice());
        self.copies.borrow_mut().push(WidenedCopy { values, targets });
        // SAFETY: this is the only reference to the box until `drop` reclaims it.
        unsafe { &mut *values }
    }

    /// Returns a float32 copy of the joined `parts`, which is rounded into them when `self` is dropped.
    fn widen_parts<'a>(&'a self, parts: Vec<&'a mut [bf16]>) -> Result<&'a mut [f32]> {
        let values = join_parts(&parts)?;
        Ok(self.keep_copy(values, parts.into_iter().map(std::ptr::from_mut).collect()))
    }

    /// Returns a float32 tensor itself, or a float32 copy of a bfloat16 tensor.
    pub fn read_floats(&self, tensor: &Tensor) -> Result<&[f32]> {
        if tensor.dtype() != DType::Bf16 {
            return Ok(self.read(tensor));
        }
        Ok(self.keep_copy(join_parts(&self.read(tensor).chunks(TASK_SIZE).collect::<Vec<_>>())?, Vec::new()))
    }

    /// As `read_floats`; a copy is rounded into its tensor when `self` is dropped.
    pub fn write_floats(&self, tensor: &Tensor) -> Result<&mut [f32]> {
        match tensor.dtype() {
            DType::Bf16 => self.widen_parts(self.write(tensor).chunks_mut(TASK_SIZE).collect()),
            _ => Ok(self.write(tensor)),
        }
    }

    pub fn read_matrix(&self, tensor: &Tensor) -> Result<Matrix<'_>> {
        Ok(Matrix::new_strided(self.read_floats(tensor)?, tensor.column_count(), tensor.row_stride()))
    }

    pub fn write_matrix(&self, tensor: &Tensor) -> Result<MatrixMut<'_>> {
        if tensor.dtype() != DType::Bf16 {
            return Ok(self.write_elements(tensor));
        }
        Ok(MatrixMut::new(self.widen_parts(self.write_elements(tensor).into_rows().collect())?, tensor.column_count()))
    }

    /// `T` is the tensor's dtype.
    pub fn write_elements<T: Element>(&self, tensor: &Tensor) -> MatrixMut<'_, T> {
        assert_eq!(size_of::<T>(), tensor.dtype().get_size(), "{tensor:?} has another element size");
        let (shape, row_stride) = ((tensor.row_count(), tensor.column_count()), tensor.row_stride());
        let kind = BorrowKind::Rows { size: shape.1 * size_of::<T>(), stride: row_stride * size_of::<T>() };
        // SAFETY: the rows are mapped, aligned and initialized, and have no other borrow while `self` lives.
        unsafe { MatrixMut::from_raw_parts(self.register_borrow(tensor, kind).cast(), shape, row_stride) }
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
        for WidenedCopy { values, targets } in self.copies.take() {
            // SAFETY: the slices that `self` returned have ended, and the mappings are still borrowed.
            let (values, targets) =
                unsafe { (Box::from_raw(values), targets.into_iter().map(|target| &mut *target).collect::<Vec<_>>()) };
            let Some(size) = targets.first().map(|target| target.len()) else { continue };
            run_rows(targets.into_iter().zip(values.chunks(size)), size, |(target, values)| convert(target, values));
        }
    }
}

/// Only the last of `parts` may be shorter than the first.
fn join_parts(parts: &[impl AsRef<[bf16]> + Sync]) -> Result<Vec<f32>> {
    let mut values = allocate_floats(parts.iter().map(|part| part.as_ref().len()).sum())?;
    let size = parts.first().map_or(1, |part| part.as_ref().len());
    run_rows(values.chunks_mut(size).zip(parts), size, |(values, part)| convert(values, part.as_ref()));
    Ok(values)
}
