// Reductions in a fixed order, so that results do not depend on scheduling. Every thread gets the result.
#pragma once
#include "types.cuh"

struct Sum {
    template <typename T>
    __device__ T operator()(T left, T right) const {
        return left + right;
    }
};

struct Maximum {
    template <typename T>
    __device__ T operator()(T left, T right) const {
        return max(left, right);
    }
};

// Reduces over each aligned group of `kLaneCount` lanes. The whole warp must call it.
template <int kLaneCount = kWarpSize, typename T, typename Combine>
__device__ inline T reduce_lanes(T value, Combine combine) {
#pragma unroll
    for (int mask = kLaneCount / 2; mask > 0; mask /= 2)
        value = combine(value, __shfl_xor_sync(kFullMask, value, mask));
    return value;
}

// Reduces over a block of `kWarpCount` warps, a power of two. The whole block must call it.
template <int kWarpCount, typename T, typename Combine>
__device__ inline T reduce_block(T value, Combine combine) {
    __shared__ T warp_values[kWarpCount];
    value = reduce_lanes(value, combine);
    __syncthreads();  // the previous call's values have been read
    if (threadIdx.x % kWarpSize == 0) warp_values[threadIdx.x / kWarpSize] = value;
    __syncthreads();
    return reduce_lanes<kWarpCount>(warp_values[threadIdx.x % kWarpCount], combine);
}

// Orders (value, index) pairs as integers: the greatest value wins, and the lowest index on a tie.
__device__ inline unsigned long long create_argmax_key(float value, uint32_t index) {
    const uint32_t bits = __float_as_uint(value + 0.0f);  // -0 becomes +0
    return static_cast<unsigned long long>(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~index;
}

__device__ inline uint32_t get_argmax_index(unsigned long long key) { return ~static_cast<uint32_t>(key); }
