//! Runs decoded kernels: a launch is blocks, a block is warps, and a warp executes one instruction over 32 lanes.

mod access;
mod block;
mod dependency;
mod launch;
mod registers;
mod shared;
mod warp;

pub use access::{Access, Address, Space};
pub use block::{Block, SPECIAL_REGISTERS};
pub use dependency::AddressSet;
pub use launch::Launch;
pub use registers::{
    Aligned, FULL_MASK, LANE_COUNT, Lanes, Mask, Registers, Row, Value, build_lanes, build_mask, is_active,
    iterate_lanes,
};
pub use shared::{AccessKind, SHARED_START};
pub use warp::{Action, Instruction, PendingCopy, Warp};
