//! Shared memory and its race detector. Each byte has a state byte, cleared at every barrier, that holds the kinds of
//! access so far and the warp that made them.

use super::registers::{Aligned, LANE_COUNT, Lanes, build_lanes};
use crate::error::{Result, bail};
use crate::memory::POISON;

/// The address of the first byte. Lower addresses are invalid, and inactive lanes use address 0.
pub const SHARED_START: usize = 1024;
const KIND_BITS: u8 = 0xC0;
/// All of these bits are set if several warps made the access.
const WARP_BITS: u8 = 0x3F;

/// Two different kinds combine, by OR, to `Write`, which conflicts with everything.
#[derive(Clone, Copy, PartialEq)]
pub enum AccessKind {
    Read = 0x40,
    Atomic = 0x80,
    Write = 0xC0,
}

pub struct SharedMemory {
    pub bytes: Vec<u8>,
    states: Vec<u8>,
}

impl SharedMemory {
    pub fn new(byte_count: usize) -> Self {
        Self { bytes: vec![0; SHARED_START + byte_count], states: vec![0; SHARED_START + byte_count] }
    }

    pub fn reset(&mut self) {
        self.bytes[SHARED_START..].fill(POISON);
        self.clear_accesses();
    }

    pub fn clear_accesses(&mut self) {
        self.states[SHARED_START..].fill(0);
    }

    /// Records that `warp` accesses `byte_count` bytes at each offset. `new_bytes` is what a store is about to write,
    /// lane after lane, or empty: several warps may store the same value.
    pub fn record_access(
        &mut self,
        offsets: &Lanes<u32>,
        byte_count: usize,
        kind: AccessKind,
        warp: usize,
        new_bytes: &[u8],
    ) -> Result {
        let record = match byte_count {
            1 => Self::record_sized_access::<1>,
            2 => Self::record_sized_access::<2>,
            4 => Self::record_sized_access::<4>,
            8 => Self::record_sized_access::<8>,
            _ => Self::record_sized_access::<16>,
        };
        record(self, offsets, kind as u8, warp as u8, new_bytes)
    }

    fn record_sized_access<const SIZE: usize>(
        &mut self,
        offsets: &Lanes<u32>,
        kind: u8,
        warp: u8,
        new_bytes: &[u8],
    ) -> Result {
        // The one kind that another warp may have used. No state has the kind 0xFF.
        let compatible_kind = if kind == AccessKind::Write as u8 { 0xFF } else { kind };
        let is_foreign = |state: u8| (state != 0) & (state & WARP_BITS != warp);
        let is_conflict = |state: u8| is_foreign(state) & (state & KIND_BITS != compatible_kind);

        let (chunks, _) = self.states.as_chunks_mut::<SIZE>();
        chunks[0] = [0; SIZE];
        let old_states = &Aligned(build_lanes(|lane| chunks[offsets[lane] as usize / SIZE])).0;
        let new_states = &mut Aligned(*old_states).0;
        let mut has_conflict = false;
        for state in new_states.as_flattened_mut() {
            has_conflict |= is_conflict(*state);
            *state |= kind | if is_foreign(*state) { WARP_BITS } else { warp };
        }
        for lane in 0..LANE_COUNT {
            chunks[offsets[lane] as usize / SIZE] = new_states[lane];
        }
        if !has_conflict {
            return Ok(());
        }

        for (index, &state) in old_states.as_flattened().iter().enumerate() {
            let offset = offsets[index / SIZE] as usize + index % SIZE;
            let was_written = state & KIND_BITS == AccessKind::Write as u8;
            if is_conflict(state) && !(was_written && new_bytes.get(index) == Some(&self.bytes[offset])) {
                let verb = if state & KIND_BITS == AccessKind::Read as u8 { "read" } else { "written" };
                let other = match state & WARP_BITS {
                    WARP_BITS => "several warps".to_owned(),
                    other_warp => format!("warp {other_warp}"),
                };
                let offset = offset - SHARED_START;
                bail!(LaunchFailed, "shared-memory race: byte {offset} was {verb} by {other} since the last barrier");
            }
        }
        Ok(())
    }
}
