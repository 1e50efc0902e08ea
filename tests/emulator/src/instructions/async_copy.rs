//! `cp.async`. On a GPU the write lands at any time between the instruction and its wait. Here the destination is
//! poisoned at the instruction and filled at the wait, and the race detector sees a write at both.

use super::memory::{decode_prefetch, is_qualifier};
use super::{build_effect, reject_instruction};
use crate::error::{Result, ensure};
use crate::execution::{
    Access, AccessKind, Action, Block, LANE_COUNT, Mask, PendingCopy, Space, Warp, build_lanes, build_mask, is_active,
    iterate_lanes,
};
use crate::memory::POISON;
use crate::ptx::{Decoder, Operand};

fn build_copy<const SIZE: usize>(decoder: &mut Decoder) -> Result<Action> {
    let destination = Access::new(decoder.get_address(0, Some(Space::Shared))?, AccessKind::Write, SIZE);
    let source = Access::new(decoder.get_address(1, Some(Space::Global))?, AccessKind::Read, SIZE);
    // A 64-bit fourth operand is a cache policy.
    let source_size = decoder.operands.get(3).filter(|operand| !decoder.is_wide_register(operand));
    let source_size_row = decoder.resolve_row(source_size.unwrap_or(&Operand::Immediate(SIZE as u64)))?;
    build_effect(move |warp, block, mask| {
        let sizes = warp.registers.read::<u32>(source_size_row);
        let full_mask = mask & build_mask(|lane| sizes[lane] as usize == SIZE);
        let pointers = block.translate(warp, &source, full_mask, &[])?;
        let mut data = [[0; 16]; LANE_COUNT];
        for lane in iterate_lanes(full_mask) {
            // SAFETY: `translate` returns pointers that are valid for SIZE bytes.
            unsafe { pointers[lane].copy_to_nonoverlapping(data[lane].as_mut_ptr(), SIZE) };
        }
        for lane in iterate_lanes(mask & !full_mask).filter(|&lane| sizes[lane] != 0) {
            let byte_count = sizes[lane] as usize;
            ensure!(byte_count < SIZE, LaunchFailed, "src-size {byte_count} exceeds cp-size {SIZE}");
            let pointer = block.translate(warp, &Access { byte_count, ..source }, 1 << lane, &[])?[lane];
            // SAFETY: `translate` returns a pointer that is valid for byte_count bytes.
            unsafe { pointer.copy_to_nonoverlapping(data[lane].as_mut_ptr(), byte_count) };
        }

        for pointer in block.translate(warp, &destination, mask, &[])? {
            // SAFETY: `translate` returns pointers that are valid for SIZE bytes.
            unsafe { pointer.write_bytes(POISON, SIZE) };
        }
        let shared_offsets = warp.read_addresses(destination.address).map(|address| address as u32);
        let group_indices = warp.committed_group_counts;
        warp.pending_copies.push(PendingCopy { mask, byte_count: SIZE, shared_offsets, group_indices, data });
        Ok(())
    })
}

fn commit_group(warp: &mut Warp, mask: Mask) {
    for lane in 0..LANE_COUNT {
        warp.committed_group_counts[lane] += u32::from(is_active(mask, lane));
    }
}

/// Completes the copies of the lanes in `mask`, except those of each lane's newest `pending_group_count` groups.
fn wait_for_groups(warp: &mut Warp, block: &mut Block, mask: Mask, pending_group_count: u32) -> Result {
    for copy in &mut warp.pending_copies {
        let is_due = |lane: usize| copy.group_indices[lane] + pending_group_count < warp.committed_group_counts[lane];
        let due_mask = mask & copy.mask & build_mask(is_due);
        if due_mask == 0 {
            continue;
        }
        copy.mask &= !due_mask;
        let offsets = build_lanes(|lane| if is_active(due_mask, lane) { copy.shared_offsets[lane] } else { 0 });
        block.shared_memory.record_access(&offsets, copy.byte_count, AccessKind::Write, warp.index, &[])?;
        for (&offset, data) in offsets.iter().zip(&copy.data) {
            let destination = &mut block.shared_memory.bytes[offset as usize..];
            // The constant length avoids a call to memcpy in the usual case.
            match copy.byte_count {
                16 => destination[..16].copy_from_slice(data),
                byte_count => destination[..byte_count].copy_from_slice(&data[..byte_count]),
            }
        }
    }
    warp.pending_copies.retain(|copy| copy.mask != 0);
    Ok(())
}

pub fn decode_copy(decoder: &mut Decoder) -> Result<Action> {
    decoder.require_any(&["async"])?;
    match decoder.take_any(&["commit_group", "wait_group", "wait_all", "bulk"]) {
        Some("commit_group") => build_effect(|warp, _, mask| {
            commit_group(warp, mask);
            Ok(())
        }),
        Some("wait_group") => {
            let pending_group_count = decoder.get_immediate(0)? as u32;
            build_effect(move |warp, block, mask| wait_for_groups(warp, block, mask, pending_group_count))
        }
        Some("wait_all") => build_effect(|warp, block, mask| {
            commit_group(warp, mask);
            wait_for_groups(warp, block, mask, 0)
        }),
        Some(_) if decoder.take("prefetch") => decode_prefetch(decoder),
        Some(_) => reject_instruction(),
        None => {
            decoder.ignore_modifiers(|name| is_qualifier(name) || matches!(name, "shared" | "shared::cta" | "global"));
            match decoder.get_immediate(2)? {
                4 => build_copy::<4>(decoder),
                8 => build_copy::<8>(decoder),
                16 => build_copy::<16>(decoder),
                _ => reject_instruction(),
            }
        }
    }
}
