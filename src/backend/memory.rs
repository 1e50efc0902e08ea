//! Device memory: separate allocations for long-lived tensors, and an arena for scratch.
//!
//! Work on a device is ordered, so scratch can be reused as soon as the host has released it.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;

use super::Backend;

const ALIGNMENT: usize = 256;

pub fn format_gibibytes(byte_count: usize) -> String {
    format!("{:.2} GiB", byte_count as f64 / f64::from(1 << 30))
}

/// A range of device memory, released on drop.
pub(super) struct Region {
    pub address: u64,
    byte_count: usize,
    owner: Owner,
}

enum Owner {
    Backend(Rc<dyn Backend>),
    Arena(Rc<Arena>),
}

impl Region {
    pub fn allocate(backend: &Rc<dyn Backend>, byte_count: usize) -> Result<Self> {
        let byte_count = byte_count.max(1);
        Ok(Self { address: backend.allocate(byte_count)?, byte_count, owner: Owner::Backend(backend.clone()) })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        match &self.owner {
            // SAFETY: `allocate` returned this address for this size, and the last tensor on it is gone.
            Owner::Backend(backend) => unsafe { backend.free(self.address, self.byte_count) },
            Owner::Arena(arena) => {
                let offset = (self.address - arena.get_base_address()) as usize;
                arena.used_ranges.borrow_mut().retain(|range| range.start != offset);
            }
        }
    }
}

/// A first-fit allocator: equal request sequences give equal addresses, which keeps CUDA graphs valid.
pub(super) struct Arena {
    /// `None` while planning: offsets are handed out, but there is no memory behind them.
    storage: Option<Region>,
    used_ranges: RefCell<Vec<Range<usize>>>,
    peak_byte_count: Cell<usize>,
}

impl Arena {
    pub fn new(storage: Option<Region>) -> Rc<Self> {
        Rc::new(Self { storage, used_ranges: RefCell::default(), peak_byte_count: Cell::new(0) })
    }

    fn get_base_address(&self) -> u64 {
        self.storage.as_ref().map_or(0, |storage| storage.address)
    }

    pub fn get_capacity(&self) -> usize {
        self.storage.as_ref().map_or(usize::MAX, |storage| storage.byte_count)
    }

    pub fn get_peak_byte_count(&self) -> usize {
        self.peak_byte_count.get()
    }

    /// Returns `None` if no gap is large enough.
    pub fn allocate(self: &Rc<Self>, byte_count: usize) -> Option<Region> {
        let byte_count = byte_count.max(1).checked_next_multiple_of(ALIGNMENT)?;
        let mut used_ranges = self.used_ranges.borrow_mut();
        let mut offset = 0;
        let index = used_ranges.iter().position(|range| {
            let fits = range.start - offset >= byte_count;
            if !fits {
                offset = range.end;
            }
            fits
        });
        let end = offset.checked_add(byte_count).filter(|&end| end <= self.get_capacity())?;
        let index = index.unwrap_or(used_ranges.len());
        used_ranges.insert(index, offset..end);
        self.peak_byte_count.set(self.peak_byte_count.get().max(end));
        Some(Region { address: self.get_base_address() + offset as u64, byte_count, owner: Owner::Arena(self.clone()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arena_reuses_the_first_gap_that_fits() {
        let arena = Arena::new(None);
        let [first, second, third] = [1000, 256, 1].map(|byte_count| arena.allocate(byte_count).unwrap());
        assert_eq!([first.address, second.address, third.address], [0, 1024, 1280]);
        drop(first);
        assert_eq!(arena.allocate(1025).unwrap().address, 1536);
        assert_eq!(arena.allocate(1024).unwrap().address, 0);
        assert_eq!(arena.get_peak_byte_count(), 1536 + 1280);
    }
}
