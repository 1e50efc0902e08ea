// RMSNorm and LayerNorm, fused with the residual connection. A row stays in the registers of as few warps as can
// hold it, so each element is read once. LayerNorm centers the row there, and continues as RMSNorm does; only it has
// a bias and dropout.
#include "common/dropout.cuh"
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

    __device__ DropoutMask draw_mask(const DropoutParams& dropout, int64_t row, bool is_valid) const {
        if (!is_valid) return {};
        return draw_row_mask<NormTiles::kQuadCount, kQuadLength>(dropout, row, first_column,
                                                                 thread_count * kQuadLength);
    }

    // Columns past the end of the row stay 0.
    __device__ void subtract_mean(Quad<float> (&quads)[NormTiles::kQuadCount], float mean) const {
#pragma unroll
        for (int quad = 0; quad < NormTiles::kQuadCount; ++quad) {
            const float shift = get_column(quad) < hidden_size ? mean : 0.0f;
            quads[quad] = Quad<float>::generate([&](int index) { return quads[quad][index] - shift; });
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
    const T* bias;          // may be null
    DropoutParams dropout;  // of `branch`
    int row_count, hidden_size, row_thread_count;
    float epsilon;
};
static_assert(sizeof(NormParams<float>) == 88);

template <bool kIsLayerNorm, typename T>
__device__ void apply_norm(const NormParams<T>& params) {
    const RowShare share(params.hidden_size, params.row_thread_count);
    const int64_t row = blockIdx.x * share.row_count + share.row_index, offset = row * params.hidden_size;
    const bool is_valid = row < params.row_count, has_branch = is_valid && params.branch;
    Quad<float> input[NormTiles::kQuadCount];
    Quad<T> branch[NormTiles::kQuadCount], weight[NormTiles::kQuadCount], bias[NormTiles::kQuadCount];
    share.load(input, params.residual + offset, is_valid);
    share.load(branch, params.branch + offset, has_branch);
    share.load(weight, params.weight, is_valid);

    const DropoutMask mask = share.draw_mask(params.dropout, row, kIsLayerNorm && is_valid);
#pragma unroll
    for (int quad = 0; quad < NormTiles::kQuadCount; ++quad) {
        input[quad] = Quad<float>::generate([&](int index) {
            const float value = branch[quad][index];
            return input[quad][index] +
                   (kIsLayerNorm ? mask.apply(params.dropout, quad * kQuadLength + index, value) : value);
        });
    }
    share.store(params.sum + offset, has_branch, [&](int quad, int index) { return input[quad][index]; });
    if constexpr (kIsLayerNorm) {
        share.load(bias, params.bias, params.bias != nullptr);
        float mean[1] = {};
        for_each_element([&](int quad, int index) { mean[0] += input[quad][index]; });
        share.average(mean, 1);
        share.subtract_mean(input, mean[0]);
    }
    float mean_square[1] = {};
    for_each_element([&](int quad, int index) { mean_square[0] += input[quad][index] * input[quad][index]; });
    share.average(mean_square, 0);
    const float inverse_rms = rsqrtf(mean_square[0] + params.epsilon);
    share.store(params.output + offset, is_valid, [&](int quad, int index) {
        const float output = input[quad][index] * inverse_rms * weight[quad][index];
        return kIsLayerNorm ? output + bias[quad][index] : output;
    });
}

template <typename T>
struct NormGradientParams {
    float* residual_gradient;  // the input's gradient is added to it
    T* gradient;               // of the output; overwritten with the new `residual_gradient`, after `dropout`
    float* partial_sums;       // [gridDim.x, hidden_size]: each block's part of the weight's gradient
    const float* input;
    const T* weight;
    DropoutParams dropout;
    int row_count, hidden_size, row_thread_count;
    float epsilon;
};
static_assert(sizeof(NormGradientParams<float>) == 80);

// The grid is persistent, so that the weight's gradient is summed in shared memory, where each thread has its own
// columns until the end.
template <bool kIsLayerNorm, typename T>
__device__ void backpropagate_norm(const NormGradientParams<T>& params) {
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
        // Before the loads, whose registers Philox needs.
        const DropoutMask mask = share.draw_mask(params.dropout, row, kIsLayerNorm && is_valid);
        Quad<float> input[NormTiles::kQuadCount], residual_gradient[NormTiles::kQuadCount];
        Quad<T> gradient[NormTiles::kQuadCount];
        share.load(input, params.input + offset, is_valid);
        share.load(gradient, params.gradient + offset, is_valid);
        share.load(residual_gradient, params.residual_gradient + offset, is_valid);

        float first_means[2] = {}, means[2] = {};
        if constexpr (kIsLayerNorm) {
            for_each_element([&](int quad, int index) {
                first_means[0] += input[quad][index];
                first_means[1] += gradient[quad][index] * weight[quad][index];
            });
            share.average(first_means, 1);
            share.subtract_mean(input, first_means[0]);
        }
        for_each_element([&](int quad, int index) {
            means[0] += input[quad][index] * input[quad][index];
            means[1] += input[quad][index] * (gradient[quad][index] * weight[quad][index]);
        });
        share.average(means, kIsLayerNorm ? 0 : parity);
        const float inverse_rms = is_valid ? rsqrtf(means[0] + params.epsilon) : 0.0f;
        const float projection = means[1] * inverse_rms * inverse_rms;
        const auto get_result = [&](int quad, int index) {
            const float projected = gradient[quad][index] * weight[quad][index] - input[quad][index] * projection;
            return fmaf(inverse_rms, projected - first_means[1], residual_gradient[quad][index]);
        };
        share.store(params.residual_gradient + offset, is_valid, get_result);
        share.store(params.gradient + offset, is_valid, [&](int quad, int index) {
            const float result = get_result(quad, index);
            return kIsLayerNorm ? mask.apply(params.dropout, quad * kQuadLength + index, result) : result;
        });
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

#define DEFINE_PASSES(T, is_layer_norm, name)                                        \
    extern "C" __global__ void __launch_bounds__(NormTiles::kMaxThreadCount)         \
        apply_##name(const __grid_constant__ NormParams<T> params) {                 \
        apply_norm<is_layer_norm>(params);                                           \
    }                                                                                \
    extern "C" __global__ void __launch_bounds__(NormTiles::kMaxThreadCount, 1)      \
        backpropagate_##name(const __grid_constant__ NormGradientParams<T> params) { \
        backpropagate_norm<is_layer_norm>(params);                                   \
    }
#define DEFINE_KERNELS(T, suffix) DEFINE_PASSES(T, false, rms_norm_##suffix) DEFINE_PASSES(T, true, layer_norm_##suffix)
FOR_EACH_OPERAND_TYPE(DEFINE_KERNELS)
