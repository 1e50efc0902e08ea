// What the decode kernels share: the rows' state, sampling noise, and the dependent launch protocol.
#pragma once
#include "philox.cuh"
#include "reduce.cuh"

constexpr int kDecodeWarpCount = 8;
constexpr int kDecodeThreadCount = kDecodeWarpCount * kWarpSize;
// Attention splits a row's keys over at most this many blocks, and the output projection merges them.
constexpr int kMaxSplitCount = 4;
constexpr uint32_t kTokenIsAllowed = 1, kTokenIsStop = 2;

// As in src/backend/decode.rs.
struct DecodeRow {
    uint32_t token, position, generated_count, max_generated_count;
    RandomKey key;

    __device__ bool is_finished() const { return generated_count >= max_generated_count; }
};
static_assert(sizeof(DecodeRow) == 24);

// Reads from L2. Before `wait_for_previous_kernel`, nothing promises that L1 has dropped an earlier token's row.
__device__ inline DecodeRow load_row(const DecodeRow* row) {
    const auto* words = reinterpret_cast<const uint2*>(row);
    const uint2 input = __ldcg(words), counts = __ldcg(words + 1), key = __ldcg(words + 2);
    return {input.x, input.y, counts.x, counts.y, {key.x, key.y}};
}

// Weights that a later kernel streams.
struct PrefetchRange {
    const char* address;
    int64_t bytes_per_block;  // a multiple of 16
    int64_t byte_count;
};

// Waits for the previous kernel, and only then lets the next one start. So before this call a kernel may store
// nothing, and may read everything but the output of the one kernel before it. That output must never be read
// through `const __restrict__` or `__ldg`: ptxas moves such loads above the wait.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Fetches this block's share of `range` into L2, so that memory stays busy while kernels wait for each other.
__device__ inline void prefetch_to_l2(const PrefetchRange& range) {
#if __CUDA_ARCH__ >= 900
    const int64_t offset = (blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z)) * range.bytes_per_block;
    if (threadIdx.x == blockDim.x - 1 && offset < range.byte_count) {
        const int byte_count = min(range.bytes_per_block, range.byte_count - offset);
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(range.address + offset), "r"(byte_count));
    }
#endif
}

// See `Sampling` in src/backend/decode.rs. `log1pf` resolves the upper tail, where improbable tokens win.
__device__ inline float generate_gumbel_noise(const DecodeRow& row, uint32_t token) {
    const uint4 words = generate_words(row.key, {token / 4, row.generated_count, 0, 0});
    const uint32_t word = token & 2 ? (token & 1 ? words.w : words.z) : (token & 1 ? words.y : words.x);
    return -logf(-log1pf(-fminf((word + 0.5f) * 0x1p-32f, 1.0f - 0x1p-24f)));
}
