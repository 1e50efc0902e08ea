//! The emulated NCCL, between two processes.

use std::process::Command;
use std::{env, fs};

use cudarc::driver::sys::{self, CUresult, CUstream};

use crate::harness::{Gpu, check, emulate};

const INT32: u32 = 2;
const FLOAT32: u32 = 7;
/// Set in rank 1, which so has a GPU of its own.
const RANK_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

#[repr(C)]
struct UniqueId([u8; 128]);

// SAFETY, for all calls below: the types are those of `nccl.h`, and NCCL is the same file as the driver.
fn get_function<T: Copy>(name: &str) -> T {
    unsafe { *sys::culib().get(name).unwrap() }
}

struct Rank<'a> {
    gpu: &'a Gpu,
    index: usize,
    communicator: usize,
}

impl Rank<'_> {
    fn sum(&self, values: u64, count: usize) {
        let all_reduce: extern "C" fn(u64, u64, usize, u32, u32, usize, CUstream) -> u32 =
            get_function("ncclAllReduce");
        assert_eq!(all_reduce(values, values, count, FLOAT32, 0, self.communicator, self.gpu.get_stream()), 0);
    }

    fn gather(&self, input: u64, output: u64, count: usize, data_type: u32) {
        let all_gather: extern "C" fn(u64, u64, usize, u32, usize, CUstream) -> u32 = get_function("ncclAllGather");
        assert_eq!(all_gather(input, output, count, data_type, self.communicator, self.gpu.get_stream()), 0);
    }
}

/// Runs `body` in two processes, and returns their standard error.
fn emulate_ranks(body: impl FnOnce(&Rank)) -> String {
    const SECOND_GPU: &str = "second";
    let run_rank = |gpu: &Gpu| {
        let (mut id, mut communicator, mut child) = (UniqueId([0; _]), 0, None);
        let index = usize::from(env::var(RANK_VARIABLE).is_ok_and(|value| value == SECOND_GPU));
        if index == 0 {
            assert_eq!(get_function::<extern "C" fn(&mut UniqueId) -> u32>("ncclGetUniqueId")(&mut id), 0);
            fs::write("id", id.0).unwrap();
            let mut command = Command::new(env::current_exe().unwrap());
            child = Some(command.args(env::args().skip(1)).env(RANK_VARIABLE, SECOND_GPU).spawn().unwrap());
        }
        let initialize: extern "C" fn(&mut usize, i32, UniqueId, i32) -> u32 = get_function("ncclCommInitRank");
        let id = UniqueId(fs::read("id").unwrap().try_into().unwrap());
        assert_eq!(initialize(&mut communicator, 2, id, index as i32), 0);
        body(&Rank { gpu, index, communicator });
        assert!(child.is_none_or(|mut child| child.wait().unwrap().success()));
    };
    emulate(&[], run_rank).stderr
}

/// `enqueue(rank, input, output)` must make both ranks fail with `expected_text`.
fn assert_caught(expected_text: &str, enqueue: impl FnOnce(&Rank, u64, u64)) {
    let stderr = emulate_ranks(|rank| {
        let input = rank.gpu.upload(&[1f32; 4]);
        check(rank.gpu.synchronize());
        enqueue(rank, input, rank.gpu.allocate(32));
        assert_eq!(rank.gpu.synchronize(), CUresult::CUDA_ERROR_ILLEGAL_STATE);
    });
    assert_eq!(stderr.matches(expected_text).count(), 2, "{stderr}");
}

#[test]
fn collectives_sum_and_gather_in_stream_order() {
    emulate_ranks(|rank| {
        let (values, output) = (rank.gpu.upload(&[[1f32, 2.0], [10.0, 20.0]][rank.index]), rank.gpu.allocate(16));
        rank.sum(values, 1);
        rank.gather(values, output, 2, FLOAT32);
        assert_eq!(rank.gpu.download::<f32>(output, 4), [11.0, 2.0, 11.0, 20.0]);
    });
}

#[test]
fn ranks_that_disagree_in_order_fail() {
    assert_caught("rank 1 has ncclAllGather", |rank, input, output| {
        for is_sum in [rank.index == 0, rank.index == 1] {
            if is_sum { rank.sum(input, 4) } else { rank.gather(input, output, 4, FLOAT32) }
        }
    });
}

#[test]
fn ranks_that_disagree_in_count_fail() {
    assert_caught("rank 1 has ncclAllReduce of 3 elements", |rank, input, _| rank.sum(input, 4 - rank.index));
}

#[test]
fn ranks_that_disagree_in_type_fail() {
    assert_caught("rank 1 has ncclAllGather of 4 elements of type 2", |rank, input, output| {
        rank.gather(input, output, 4, [FLOAT32, INT32][rank.index]);
    });
}

#[test]
fn a_write_from_another_stream_during_a_sum_fails() {
    assert_caught("another stream wrote the input", |rank, input, _| {
        let mut stream = std::ptr::null_mut();
        rank.sum(input, 4);
        unsafe {
            check(sys::cuStreamCreate(&mut stream, 1));
            check(sys::cuMemsetD8Async(input, 0, 4, stream));
            check(sys::cuStreamSynchronize(stream));
        }
    });
}
