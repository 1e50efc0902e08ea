//! Translates the 32 addresses of a memory instruction to host pointers, with every check and counter on the way.

use std::hint::select_unpredictable;

use super::block::Block;
use super::registers::{Aligned, LANE_COUNT, Lanes, Mask, Row, build_lanes, build_mask, is_active, iterate_lanes};
use super::shared::{AccessKind, SHARED_START};
use super::warp::Warp;
use crate::device::DEVICE;
use crate::error::{Result, bail, ensure};
use crate::memory::Allocation;

const SECTOR_BYTES: u64 = 32;

/// A state space. Except for `Global`, the discriminant is the high half of its generic addresses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Global,
    Shared,
    Local,
    Parameter,
    Constant,
}

#[derive(Clone, Copy)]
pub struct Address {
    pub row: Row,
    pub offset: i64,
    /// `None` for a generic address.
    pub space: Option<Space>,
}

#[derive(Clone, Copy)]
pub struct Access {
    pub address: Address,
    pub kind: AccessKind,
    pub byte_count: usize,
    pub alignment: usize,
    /// `ld.global.nc`, which ptxas may move above `griddepcontrol.wait`.
    pub is_non_coherent: bool,
}

impl Access {
    pub fn new(address: Address, kind: AccessKind, byte_count: usize) -> Self {
        Self { address, kind, byte_count, alignment: byte_count, is_non_coherent: false }
    }
}

impl Warp {
    #[inline(always)]
    pub fn read_addresses(&self, address: Address) -> Lanes<u64> {
        match address.space {
            None | Some(Space::Global) => {
                let bases = self.registers.read::<u64>(address.row);
                build_lanes(|lane| bases[lane].wrapping_add_signed(address.offset))
            }
            Some(space) => {
                let bases = self.registers.read::<u32>(address.row);
                build_lanes(|lane| (space as u64) << 32 | u64::from(bases[lane].wrapping_add(address.offset as u32)))
            }
        }
    }
}

/// A contiguous range of device addresses and the host memory behind it.
struct Region<'a> {
    space: Space,
    address: u64,
    byte_count: u64,
    pointer: *mut u8,
    allocation: Option<&'a Allocation>,
}

impl<'a> Block<'a> {
    /// The region that holds `byte_count` bytes at `address`.
    #[inline(always)]
    fn find_region(&mut self, warp: &mut Warp, address: u64, byte_count: u64, access: &Access) -> Result<Region<'a>> {
        let kernel = &self.launch.kernel;
        let (space, start, end, base) = match address >> 32 {
            1 if access.address.space != Some(Space::Global) => {
                (Space::Shared, SHARED_START, self.shared_memory.bytes.len(), self.shared_memory.bytes.as_mut_ptr())
            }
            2 if access.address.space != Some(Space::Global) => {
                (Space::Local, 0, kernel.local_bytes, warp.local_memory.as_mut_ptr())
            }
            3 if access.kind == AccessKind::Read => {
                (Space::Parameter, 0, self.launch.parameters.len(), self.launch.parameters.as_ptr().cast_mut())
            }
            4 if access.kind == AccessKind::Read => {
                (Space::Constant, 0, kernel.constants.len(), kernel.constants.as_ptr().cast_mut())
            }
            _ => {
                let (allocation, pointer) = self.memory.translate(address, byte_count)?;
                return Ok(Region {
                    space: Space::Global,
                    address: allocation.address,
                    byte_count: allocation.byte_count,
                    pointer: pointer.wrapping_sub((address - allocation.address) as usize),
                    allocation: Some(allocation),
                });
            }
        };
        let (offset, size) = (i64::from(address as i32) - start as i64, (end - start) as u64);
        ensure!(
            offset >= 0 && offset as u64 + byte_count <= size,
            IllegalAddress,
            "{byte_count} bytes at offset {offset} are outside the {size} bytes of {space:?} memory"
        );
        let address = ((space as u64) << 32) + start as u64;
        Ok(Region { space, address, byte_count: size, pointer: base.wrapping_add(start), allocation: None })
    }

    /// A pointer for each lane, valid for `access.byte_count` bytes. Inactive lanes get scratch memory, so that callers
    /// need no branches. `new_bytes` is as in `SharedMemory::record_access`.
    pub fn translate(
        &mut self,
        warp: &mut Warp,
        access: &Access,
        mask: Mask,
        new_bytes: &[u8],
    ) -> Result<&Lanes<*mut u8>> {
        let addresses = &Aligned(warp.read_addresses(access.address)).0;
        let byte_count = access.byte_count as u64;
        self.pointers.0 = [self.shared_memory.bytes.as_mut_ptr(); LANE_COUNT];
        let mut remaining = mask;
        // One iteration for each region, and nearly always there is only one.
        while remaining != 0 {
            let first_address = addresses[remaining.trailing_zeros() as usize];
            let region = self.find_region(warp, first_address, byte_count, access)?;
            let offsets = build_lanes(|lane| addresses[lane].wrapping_sub(region.address));
            let (last_offset, low_bits) = (region.byte_count - byte_count, access.alignment as u64 - 1);
            let mask = remaining & build_mask(|lane| (offsets[lane] <= last_offset) & (offsets[lane] & low_bits == 0));
            let alignment = access.alignment;
            ensure!(mask != 0, MisalignedAddress, "address {first_address:#x} is misaligned for {alignment} bytes");
            remaining &= !mask;

            let lane_stride = if region.space == Space::Local { region.byte_count as usize } else { 0 };
            self.pointers.0 = build_lanes(|lane| {
                let pointer = region.pointer.wrapping_add((offsets[lane] as usize).wrapping_add(lane * lane_stride));
                select_unpredictable(is_active(mask, lane), pointer, self.pointers.0[lane])
            });
            if region.space == Space::Shared {
                let offsets =
                    Aligned(build_lanes(|lane| if is_active(mask, lane) { addresses[lane] as u32 } else { 0 }));
                self.shared_memory.record_access(&offsets.0, access.byte_count, access.kind, warp.index, new_bytes)?;
            } else if let Some(allocation) = region.allocation {
                if self.launch.is_dependent {
                    self.check_dependency(access, addresses, mask, warp.early_mask)?;
                }
                if access.kind != AccessKind::Read {
                    self.log_writes(addresses, byte_count, mask);
                }
                if DEVICE.report_path.is_some() {
                    self.count_traffic(access, addresses, mask, allocation);
                }
            }
        }
        Ok(&self.pointers.0)
    }

    #[inline(never)]
    fn check_dependency(&self, access: &Access, addresses: &Lanes<u64>, mask: Mask, early_mask: Mask) -> Result {
        if access.kind != AccessKind::Read {
            ensure!(mask & early_mask == 0, LaunchFailed, "store before griddepcontrol.wait in a dependent launch");
            return Ok(());
        }
        let mask = if access.is_non_coherent { mask } else { mask & early_mask };
        let overlaps = |first: u64, last: u64| self.unfinished_writes.overlaps(first..last + access.byte_count as u64);
        let (mut first, mut last) = (u64::MAX, 0);
        for lane in 0..LANE_COUNT {
            first = first.min(if is_active(mask, lane) { addresses[lane] } else { u64::MAX });
            last = last.max(if is_active(mask, lane) { addresses[lane] } else { 0 });
        }
        if overlaps(first, last) && iterate_lanes(mask).any(|lane| overlaps(addresses[lane], addresses[lane])) {
            let read = if access.is_non_coherent { "ld.global.nc, which may move" } else { "read" };
            bail!(
                LaunchFailed,
                "{read} before griddepcontrol.wait, of data written by a kernel that may still be running"
            );
        }
        Ok(())
    }

    #[inline(never)]
    fn log_writes(&mut self, addresses: &Lanes<u64>, byte_count: u64, mask: Mask) {
        let Some(writes) = &mut self.dependency_log.writes else { return };
        for address in iterate_lanes(mask).map(|lane| addresses[lane]) {
            match writes.last_mut() {
                Some(last) if last.end == address => last.end += byte_count,
                _ => writes.push(address..address + byte_count),
            }
        }
    }

    /// Lanes with the same address count once, because a GPU serves them with one request.
    #[inline(never)]
    fn count_traffic(&mut self, access: &Access, addresses: &Lanes<u64>, mask: Mask, allocation: &Allocation) {
        let first_address = addresses[mask.trailing_zeros() as usize];
        let mut sorted = build_lanes(|lane| if is_active(mask, lane) { addresses[lane] } else { first_address });
        if build_mask(|lane| sorted[lane] > sorted[(lane + 1).min(LANE_COUNT - 1)]) != 0 {
            sorted.sort_unstable();
        }
        let differences = build_lanes(|lane| sorted[lane] ^ sorted[lane.saturating_sub(1)]);
        let count_distinct = |unit: u64| 1 + build_mask(|lane| differences[lane] >= unit).count_ones() as usize;
        let byte_count = (count_distinct(1) * access.byte_count) as u64;
        self.counters.sector_count += count_distinct(SECTOR_BYTES) as u64;
        if access.kind != AccessKind::Write {
            self.counters.bytes_read += byte_count;
            allocation.count_read(byte_count);
        }
        if access.kind != AccessKind::Read {
            self.counters.bytes_written += byte_count;
        }
    }
}
