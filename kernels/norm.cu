// RMSNorm, fused with the residual connection. A row stays in the registers of as few warps as can hold it, so
// each element is read once.
#include "common/packet.cuh"
#include "common/reduce.cuh"

struct NormTiles {
    static constexpr int kMaxThreadCount = 512;
    static constexpr int kQuadCount = 4;  // a thread
};

// A thread's share of a row. A block holds `row_count` rows, each on `thread_count` threads: whole warps.
struct RowShare {
    int hidden_size, thread_count, row_count, row_index, first_column;

    __device__ RowShare(int hidden_size, int thread_count)
        : hidden_size(hidden_size),
          thread_count(thread_count),
          row_count(blockDim.x / thread_count),
          row_index(threadIdx.x / thread_count),
          first_column(threadIdx.x % thread_count * kQuadLength) {}

    __device__ int get_column(int quad) const { return first_column + quad * thread_count * kQuadLength; }

    template <typename T>
    __device__ void load(Quad<T> (&quads)[NormTiles::kQuadCount], const T* row, bool is_valid) const {
#pragma unroll
        for (int quad = 0; quad < NormTiles::kQuadCount; ++quad) {
            quads[quad] = Quad<T>::load_if(is_valid && get_column(quad) < hidden_size, row + get_column(quad));
        }
    }

    // Stores `get_value(quad, index)` for each element of the thread.
    template <typename T, typename GetValue>
    __device__ void store(T* row, bool is_valid, GetValue get_value) const {
#pragma unroll
        for (int quad = 0; quad < NormTiles::kQuadCount; ++quad) {
            const auto values = Quad<T>::generate([&](int index) { return get_value(quad, index); });
            if (is_valid && get_column(quad) < hidden_size) values.store(row + get_column(quad));
        }
    }

    // Replaces each value with its mean over the row. The whole block must call it. Consecutive calls alternate
    // `parity`, so that a fast warp cannot overwrite sums that a slow one still reads.
    template <int kCount>
    __device__ void average(float (&values)[kCount], int parity) const {
        __shared__ float warp_sums[2][NormTiles::kMaxThreadCount / kWarpSize][kCount];
#pragma unroll
        for (int index = 0; index < kCount; ++index) {
            const float sum = reduce_lanes(values[index], Sum());
            if (get_lane_index() == 0) warp_sums[parity][threadIdx.x / kWarpSize][index] = sum;
            values[index] = 0.0f;
        }
        __syncthreads();
        const int warp_count = thread_count / kWarpSize;
#pragma unroll 2
        for (int warp = 0; warp < warp_count; ++warp) {
#pragma unroll
            for (int index = 0; index < kCount; ++index) {
                values[index] += warp_sums[parity][row_index * warp_count + warp][index];
            }
        }
#pragma unroll
        for (float& value : values) value = __fdividef(value, hidden_size);
    }
};

template <typename Visit>
__device__ void for_each_element(Visit visit) {
#pragma unroll
    for (int element = 0; element < NormTiles::kQuadCount * kQuadLength; ++element) {
        visit(element / kQuadLength, element % kQuadLength);
    }
}

template <typename T>
struct NormParams {
    T* output;
    float* sum;  // receives residual + branch; null if `branch` is
    const T* branch;
    const float* residual;
    const T* weight;
    int row_count, hidden_size, row_thread_count;
    float epsilon;
};
static_assert(sizeof(NormParams<float>) == 56);

template <typename T>
__device__ void apply_rms_norm(const NormParams<T>& params) {
    const RowShare share(params.hidden_size, params.row_thread_count);
    const int64_t row = blockIdx.x * share.row_count + share.row_index, offset = row * params.hidden_size;
    const bool is_valid = row < params.row_count, has_branch = is_valid && params.branch;
    Quad<float> residual[NormTiles::kQuadCount];
    Quad<T> branch[NormTiles::kQuadCount], weight[NormTiles::kQuadCount];
    share.load(residual, params.residual + offset, is_valid);
    share.load(branch, params.branch + offset, has_branch);
    share.load(weight, params.weight, is_valid);

    const auto get_input = [&](int quad, int index) { return residual[quad][index] + branch[quad][index]; };
    share.store(params.sum + offset, has_branch, get_input);
    float mean_square[1] = {};
    for_each_element([&](int quad, int index) { mean_square[0] += get_input(quad, index) * get_input(quad, index); });
    share.average(mean_square, 0);
    const float inverse_rms = rsqrtf(mean_square[0] + params.epsilon);
    share.store(params.output + offset, is_valid,
                [&](int quad, int index) { return get_input(quad, index) * inverse_rms * weight[quad][index]; });
}

template <typename T>
struct NormGradientParams {
    float* residual_gradient;  // the input's gradient is added to it
    T* gradient;               // of the output; overwritten with the new `residual_gradient`
    float* partial_sums;       // [gridDim.x, hidden_size]: each block's part of the weight's gradient
    const float* input;
    const T* weight;
    int row_count, hidden_size, row_thread_count;
    float epsilon;
};
static_assert(sizeof(NormGradientParams<float>) == 56);

// The grid is persistent, so that the weight's gradient is summed in shared memory, where each thread has its own
// columns until the end.
template <typename T>
__device__ void backpropagate_rms_norm(const NormGradientParams<T>& params) {
    const RowShare share(params.hidden_size, params.row_thread_count);
    Quad<T> weight[NormTiles::kQuadCount];
    share.load(weight, params.weight, true);
    extern __shared__ float4 shared_memory[];
    float* row_sums = reinterpret_cast<float*>(shared_memory);  // [share.row_count, hidden_size]
    float* weight_gradient = row_sums + share.row_index * params.hidden_size;
    share.store(weight_gradient, true, [](int, int) { return 0.0f; });

    for (int first_row = blockIdx.x * share.row_count, parity = 0; first_row < params.row_count;
         first_row += gridDim.x * share.row_count, parity ^= 1) {
        const int64_t row = first_row + share.row_index, offset = row * params.hidden_size;
        const bool is_valid = row < params.row_count;
        Quad<float> input[NormTiles::kQuadCount], residual_gradient[NormTiles::kQuadCount];
        Quad<T> gradient[NormTiles::kQuadCount];
        share.load(input, params.input + offset, is_valid);
        share.load(gradient, params.gradient + offset, is_valid);
        share.load(residual_gradient, params.residual_gradient + offset, is_valid);

        float means[2] = {};
        for_each_element([&](int quad, int index) {
            means[0] += input[quad][index] * input[quad][index];
            means[1] += input[quad][index] * (gradient[quad][index] * weight[quad][index]);
        });
        share.average(means, parity);
        const float inverse_rms = is_valid ? rsqrtf(means[0] + params.epsilon) : 0.0f;
        const float projection = means[1] * inverse_rms * inverse_rms;
        const auto get_result = [&](int quad, int index) {
            const float projected = gradient[quad][index] * weight[quad][index] - input[quad][index] * projection;
            return fmaf(inverse_rms, projected, residual_gradient[quad][index]);
        };
        share.store(params.residual_gradient + offset, is_valid, get_result);
        share.store(params.gradient + offset, is_valid, get_result);
        Quad<float> sums[NormTiles::kQuadCount];
        share.load(sums, weight_gradient, true);
        share.store(weight_gradient, true, [&](int quad, int index) {
            return sums[quad][index] + gradient[quad][index] * (input[quad][index] * inverse_rms);
        });
    }

    __syncthreads();
    for (int column = threadIdx.x; column < params.hidden_size; column += blockDim.x) {
        float sum = 0.0f;
        for (int row = 0; row < share.row_count; ++row) sum += row_sums[row * params.hidden_size + column];
        params.partial_sums[blockIdx.x * params.hidden_size + column] = sum;
    }
}

#define DEFINE_KERNELS(T, suffix)                                                               \
    extern "C" __global__ void __launch_bounds__(NormTiles::kMaxThreadCount)                    \
        apply_rms_norm_##suffix(const __grid_constant__ NormParams<T> params) {                 \
        apply_rms_norm(params);                                                                 \
    }                                                                                           \
    extern "C" __global__ void __launch_bounds__(NormTiles::kMaxThreadCount, 1)                 \
        backpropagate_rms_norm_##suffix(const __grid_constant__ NormGradientParams<T> params) { \
        backpropagate_rms_norm(params);                                                         \
    }
FOR_EACH_OPERAND_TYPE(DEFINE_KERNELS)
