// The last pass of a scan's parameter gradient. Unlike `sum_rows`, it takes rows of any length, such as one for each
// head.
#include "common/types.cuh"

// Warps, each of which sums a fixed share of the rows.
constexpr int kShareCount = 16;

struct PartialSumParams {
    float* total;               // [column_count]; the sum is added to it
    const float* partial_sums;  // [row_count, column_count]
    int row_count, column_count;
};
static_assert(sizeof(PartialSumParams) == 24);

extern "C" __global__ void __launch_bounds__(kShareCount* kWarpSize)
    add_partial_sums(const __grid_constant__ PartialSumParams params) {
    __shared__ float share_sums[kShareCount][kWarpSize];
    const int share = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize, column = blockIdx.x * kWarpSize + lane;
    float sum = 0.0f;
    if (column < params.column_count) {
#pragma unroll 8
        for (int row = share; row < params.row_count; row += kShareCount) {
            sum += params.partial_sums[int64_t{row} * params.column_count + column];
        }
    }
    share_sums[share][lane] = sum;
    __syncthreads();
    if (share > 0 || column >= params.column_count) return;
#pragma unroll
    for (int other = 1; other < kShareCount; ++other) sum += share_sums[other][lane];
    params.total[column] += sum;
}
