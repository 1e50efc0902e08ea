// Inline PTX for the tensor cores and for asynchronous copies, on sm_80 and later.
//
// In a fragment, lane l holds row l / 4 (and that row + 8), columns 2 (l % 4) and the next (and those + 8).
#pragma once
#include "types.cuh"

#if __CUDA_ARCH__ >= 800

// sums[16, 8] += left[16, 16] * right[8, 16]^T.
__device__ inline void accumulate_mma(float (&sums)[4], const uint32_t (&left)[4], uint32_t right_low,
                                      uint32_t right_high) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

__device__ inline uint32_t get_shared_address(const void* pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Loads four 8 x 8 matrices; lanes 8 i to 8 i + 7 give the rows of matrix i.
template <bool kTranspose = false>
__device__ inline void load_matrices(uint32_t (&fragments)[4], uint32_t row_address) {
    if constexpr (kTranspose) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                     : "r"(row_address)
                     : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                     : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3])
                     : "r"(row_address)
                     : "memory");
    }
}

// Starts a copy of 16 bytes to shared memory, or of zeros, without a read, if not `is_valid`.
__device__ inline void start_copy(uint32_t target_address, const void* source, bool is_valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target_address), "l"(source),
                 "r"(is_valid ? 16 : 0)
                 : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `kPendingCount` of this thread's committed groups are incomplete.
template <int kPendingCount>
__device__ inline void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kPendingCount) : "memory");
}

#endif
