// The weight-streaming kernels of decoding: output[row, unit] = epilogue(sum_k weight[unit, k] * input[row, k]).
//
// A block owns a few weight rows and its warps split k. All of a block's weights are loaded into registers before
// the wait, because they do not depend on the previous kernel. RMSNorm needs no pass of its own: the kernel that
// writes the residual stream also writes it times the next norm's weight, and partial sums of its squares; the
// next kernel divides its sums by the root mean square.
#include <type_traits>

#include "common/decode.cuh"
#include "common/tensor_core.cuh"

enum class Epilogue : int {
    kStore,     // output = value, in float32
    kGated,     // output = silu(gate) * up, as an operand
    kResidual,  // residual += value, and the input of the next norm
    kSample,    // the Gumbel-max of the logits
};

struct ProjectionParams {
    const void* weights;
    const void* bias;   // may be null
    const void* input;  // operand [row_count, input_size]; times `split_count` or `top_k` if either is used
    void* output;       // [row_count, unit_count]; may be null for kSample
    // [row_count, square_count]: read if the input is normalized, and written by kResidual.
    float* squares;
    float* residual;               // kResidual: [row_count, unit_count]
    const void* next_norm_weight;  // kResidual
    const float* split_log_sums;   // [row_count, head_count, kMaxSplitCount], in base 2
    const uint32_t* expert_ids;    // [row_count, top_k]
    const float* expert_weights;   // [row_count, top_k]
    const DecodeRow* rows;         // kSample
    const uint32_t* token_flags;   // kSample
    unsigned long long* samples;   // kSample: [row_count] argmax keys
    PrefetchRange prefetch;
    Epilogue epilogue;
    int row_count, input_size;
    int unit_count;          // outputs per row; a gated unit has two weight rows
    int block_weight_count;  // weight rows per block
    int square_count, split_count, head_dim, top_k;
    float epsilon, temperature;
    int is_greedy;
};
static_assert(sizeof(ProjectionParams) == 176);

enum class Input { kPlain, kAttentionSplits, kExperts };

// The n extent of an mma, and so the rows of the batch in one tile.
constexpr int kTileRowCount = 8;

// Each lane holds 16 consecutive bytes of a weight row (lane / 4) and of an input row (lane / 4), and the four lanes
// of a row make a chunk. `kGroupCount` groups of 8 weight rows share the input.
template <typename T, int kGroupCount>
struct Accumulator;

template <int kGroupCount>
struct Accumulator<float, kGroupCount> {
    float sums[kGroupCount][kTileRowCount] = {};

    __device__ void add(const uint4 (&weights)[kGroupCount], uint4 input) {
#pragma unroll
        for (int row = 0; row < kTileRowCount; ++row) {
            auto add_element = [&](uint32_t uint4::* element) {
                const float value = __uint_as_float(__shfl_sync(kFullMask, input.*element, 4 * row + threadIdx.x % 4));
#pragma unroll
                for (int group = 0; group < kGroupCount; ++group) {
                    sums[group][row] += __uint_as_float(weights[group].*element) * value;
                }
            };
            add_element(&uint4::x), add_element(&uint4::y), add_element(&uint4::z), add_element(&uint4::w);
        }
    }

    // Calls `store(row, weight_index, sum)`, in one lane for each sum.
    template <typename Store>
    __device__ void visit(Store store) const {
#pragma unroll
        for (int group = 0; group < kGroupCount; ++group) {
#pragma unroll
            for (int row = 0; row < kTileRowCount; ++row) {
                const float sum = reduce_lanes<4>(sums[group][row], Sum{});
                if (threadIdx.x % 4 == row % 4) store(row, group * 8 + threadIdx.x % kWarpSize / 4, sum);
            }
        }
    }
};

#if __CUDA_ARCH__ >= 800
template <int kGroupCount>
struct Accumulator<bf16, kGroupCount> {
    float sums[(kGroupCount + 1) / 2][4] = {};

    // A sum does not depend on the order of k, so 16-byte loads are valid fragments without ldmatrix.
    __device__ void add(const uint4 (&weights)[kGroupCount], uint4 input) {
#pragma unroll
        for (int group = 0; group < kGroupCount; group += 2) {
            const uint4 upper = weights[group], lower = kGroupCount > 1 ? weights[(group + 1) % kGroupCount] : uint4{};
            accumulate_mma(sums[group / 2], {upper.x, lower.x, upper.y, lower.y}, input.x, input.y);
            accumulate_mma(sums[group / 2], {upper.z, lower.z, upper.w, lower.w}, input.z, input.w);
        }
    }

    template <typename Store>
    __device__ void visit(Store store) const {
#pragma unroll
        for (int index = 0; index < 2 * kGroupCount; ++index) {
            const int lane = threadIdx.x % kWarpSize;
            store(lane % 4 * 2 + index % 2, index / 2 * 8 + lane / 4, sums[index / 4][index % 4]);
        }
    }
};
#endif

__device__ inline uint4 load_weights(const void* address) {
    uint4 bits;
    // Volatile keeps the load above the wait.
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "l"(address));
    return bits;
}

// Merges the attention splits of the block's rows into `merged`, whose rows are `merged_stride` apart.
template <typename T, int kSplitCount>
__device__ inline void merge_splits(T* merged, int merged_stride, const ProjectionParams& params, int first_row) {
    constexpr int kBatchSize = (sizeof(T) == 2 ? 8 : 4) / kSplitCount;  // vectors whose loads are in flight at once
    const int input_size = params.input_size, head_count = input_size / params.head_dim;
    const int element_count = min(kTileRowCount, params.row_count - first_row) * input_size;
    const int step = kDecodeThreadCount * kVectorLength;
    struct alignas(16) Packed {
        T values[kVectorLength];
    };
    for (int first = threadIdx.x * kVectorLength; first < element_count; first += kBatchSize * step) {
        Packed partials[kBatchSize][kSplitCount];
        struct alignas(4 * kSplitCount) {
            float values[kSplitCount];
        } log_sums[kBatchSize];
#pragma unroll
        for (int index = 0; index < kBatchSize; ++index) {
            const unsigned element = min(first + index * step, element_count - kVectorLength);
            const int64_t head = int64_t{first_row} * head_count + element / params.head_dim;
            log_sums[index] = *reinterpret_cast<const std::remove_reference_t<decltype(log_sums[0])>*>(
                params.split_log_sums + head * kMaxSplitCount);
#pragma unroll
            for (int split = 0; split < kSplitCount; ++split) {
                const int64_t offset = int64_t{split * params.row_count + first_row} * input_size + element;
                partials[index][split] = *reinterpret_cast<const Packed*>(static_cast<const T*>(params.input) + offset);
            }
        }
#pragma unroll
        for (int index = 0; index < kBatchSize; ++index) {
            const unsigned element = first + index * step;
            if (element >= element_count) break;
            float maximum = kMaskedScore, weight_sum = 0;
            for (float log_sum : log_sums[index].values) maximum = fmaxf(maximum, log_sum);
            for (float& weight : log_sums[index].values) weight_sum += weight = compute_exp2(weight - maximum);
            FloatVector sum = {};
#pragma unroll
            for (int split = 0; split < kSplitCount; ++split) {
                const float weight = __fdividef(log_sums[index].values[split], weight_sum);
                const FloatVector partial = load_vector(partials[index][split].values);
#pragma unroll
                for (int channel = 0; channel < kVectorLength; ++channel) sum[channel] += weight * partial[channel];
            }
            store_vector(merged + element + element / input_size * (merged_stride - input_size), sum);
        }
    }
}

// Returns the index of `expert` among the choices of `row`, or -1.
__device__ inline int find_choice(const ProjectionParams& params, int row, uint32_t expert) {
    for (int choice = 0; row < params.row_count && choice < params.top_k; ++choice) {
        if (params.expert_ids[row * params.top_k + choice] == expert) return choice;
    }
    return -1;
}

constexpr uint32_t kNoExpert = ~0u;

// Returns the lowest expert from `first_expert` up that a row of the tile has chosen.
__device__ inline uint32_t find_next_expert(const ProjectionParams& params, int first_row, uint32_t first_expert) {
    const int end = min(first_row + kTileRowCount, params.row_count) * params.top_k;
    uint32_t complement = ~kNoExpert;
    for (int index = first_row * params.top_k + threadIdx.x % kWarpSize; index < end; index += kWarpSize) {
        if (params.expert_ids[index] >= first_expert) complement = max(complement, ~params.expert_ids[index]);
    }
    return ~reduce_lanes(complement, Maximum{});
}

// Grid: (weight row blocks, batch row blocks, experts of a gated projection). A pass over k covers `kChunkCount`
// chunks per warp; a longer row takes several passes.
template <typename T, Input kInput, int kGroupCount, int kChunkCount, int kTileCount>
__device__ inline void run_projection(const ProjectionParams& params) {
    constexpr int kLaneLength = 16 / sizeof(T), kChunkLength = 4 * kLaneLength;
    constexpr int kChunkStride = kDecodeWarpCount * kChunkLength, kPassLength = kChunkCount * kChunkStride;
    constexpr int kWeightCount = 8 * kGroupCount, kRowCount = kTileRowCount * kTileCount;
    constexpr int kOutputRowStep = kDecodeThreadCount / kWeightCount;
    constexpr int kOutputCount = (kRowCount + kOutputRowStep - 1) / kOutputRowStep;  // per thread
    __shared__ float warp_sums[kDecodeWarpCount][kRowCount][kWeightCount + 4];       // padded against bank conflicts
    __shared__ float row_scales[kRowCount];

    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const int input_size = params.input_size, unit_count = params.unit_count;
    const int first_row = blockIdx.y * kRowCount, first_column = warp * kChunkLength + lane % 4 * kLaneLength;
    const bool is_gated = params.epilogue == Epilogue::kGated, is_residual = params.epilogue == Epilogue::kResidual;
    // Returns the matrix row behind one of the block's weight rows, or -1. Gate and up rows alternate.
    auto get_matrix_row = [&](int weight_index) {
        const int index = blockIdx.x * params.block_weight_count + weight_index, unit = index >> is_gated;
        const bool is_valid = weight_index < params.block_weight_count && unit < unit_count;
        return is_valid ? unit + (index & is_gated) * unit_count : -1;
    };

    uint4 weights[kChunkCount][kGroupCount];
    auto load_pass = [&](uint32_t expert, int column) {
#pragma unroll
        for (int group = 0; group < kGroupCount; ++group) {
            const int matrix_row = get_matrix_row(group * 8 + lane / 4);
            const int64_t stacked_row = int64_t{expert} * (unit_count << is_gated) + matrix_row;
            const T* address = static_cast<const T*>(params.weights) + stacked_row * input_size + column;
#pragma unroll
            for (int chunk = 0; chunk < kChunkCount; ++chunk) {
                const bool is_valid = matrix_row >= 0 && column + chunk * kChunkStride < input_size;
                weights[chunk][group] = is_valid ? load_weights(address + chunk * kChunkStride) : uint4{};
            }
        }
    };
    if constexpr (kInput != Input::kExperts) load_pass(0, first_column);
    prefetch_to_l2(params.prefetch);

    // In the epilogue a thread has one weight row, for `kOutputCount` rows of the batch.
    const int weight_index = threadIdx.x % kWeightCount, matrix_row = get_matrix_row(weight_index);
    auto get_local_row = [&](int index) { return threadIdx.x / kWeightCount + index * kOutputRowStep; };
    auto has_output = [&](int index) {
        return matrix_row >= 0 && get_local_row(index) < min(kRowCount, params.row_count - first_row);
    };
    float bias = 0, norm_weight = 0;
    float addends[kOutputCount] = {};  // the residual, or the sampling noise
    bool is_allowed = false;
    if (matrix_row >= 0) {
        if (params.bias) bias = static_cast<const T*>(params.bias)[matrix_row];
        if (is_residual) norm_weight = static_cast<const T*>(params.next_norm_weight)[matrix_row];
        if (params.epilogue == Epilogue::kSample) is_allowed = params.token_flags[matrix_row] & kTokenIsAllowed;
    }
#pragma unroll
    for (int index = 0; index < kOutputCount; ++index) {
        const int row = first_row + get_local_row(index);
        if (!has_output(index)) continue;
        if (is_residual) addends[index] = __ldcg(params.residual + int64_t{row} * unit_count + matrix_row);
        if (params.epilogue == Epilogue::kSample && !params.is_greedy) {
            addends[index] = generate_gumbel_noise(load_row(params.rows + row), matrix_row);
        }
    }

    wait_for_previous_kernel();

    // Warp w sums the squares of row w of each tile. The first loads are in flight with the input's.
    constexpr int kEarlySquareCount = 4;
    float squares[kTileCount][kEarlySquareCount] = {};
    auto load_square = [&](int tile, int index) {
        const int row = first_row + tile * kTileRowCount + warp;
        const bool is_valid = !is_residual && row < params.row_count && index < params.square_count;
        return is_valid ? params.squares[row * params.square_count + index] : 0.0f;
    };
    if constexpr (kInput != Input::kAttentionSplits) {
#pragma unroll
        for (int index = 0; index < kTileCount * kEarlySquareCount; ++index) {
            squares[index / kEarlySquareCount][index % kEarlySquareCount] =
                load_square(index / kEarlySquareCount, lane + index % kEarlySquareCount * kWarpSize);
        }
    }

    Accumulator<T, kGroupCount> accumulators[kTileCount];
    // Multiplies the loaded weights, and then the rest of their rows. `input` is this lane's row of the first tile.
    auto accumulate_rows = [&](uint32_t expert, const T* input, int64_t tile_stride, int valid_tile_count) {
        for (int column = first_column;;) {
#pragma unroll
            for (int tile = 0; tile < kTileCount; ++tile) {
                uint4 inputs[kChunkCount];
#pragma unroll
                for (int chunk = 0; chunk < kChunkCount; ++chunk) {
                    const bool is_valid = tile < valid_tile_count && column + chunk * kChunkStride < input_size;
                    const T* address = input + tile * tile_stride + column + chunk * kChunkStride;
                    inputs[chunk] = is_valid ? *reinterpret_cast<const uint4*>(address) : uint4{};
                }
#pragma unroll
                for (int chunk = 0; chunk < kChunkCount; ++chunk) accumulators[tile].add(weights[chunk], inputs[chunk]);
            }
            column += kPassLength;
            if (column - first_column >= input_size) return;
            load_pass(expert, column);
        }
    };
    const int input_row = first_row + lane / 4;
    const int valid_tile_count = (params.row_count - input_row + kTileRowCount - 1) / kTileRowCount;
    const T* input = static_cast<const T*>(params.input);
    if constexpr (kInput == Input::kPlain) {
        accumulate_rows(0, input + int64_t{input_row} * input_size, kTileRowCount * input_size, valid_tile_count);
    } else if constexpr (kInput == Input::kAttentionSplits) {
        extern __shared__ uint4 merged_storage[];
        T* merged = reinterpret_cast<T*>(merged_storage);
        const int merged_stride = input_size + kChunkLength;  // padded against bank conflicts
        if (params.split_count == 2) {
            merge_splits<T, 2>(merged, merged_stride, params, first_row);
        } else {
            merge_splits<T, kMaxSplitCount>(merged, merged_stride, params, first_row);
        }
        __syncthreads();
        accumulate_rows(0, merged + lane / 4 * merged_stride, 0, valid_tile_count);
    } else {
        // A gated block has one expert. The routing weight is already in the input of a down projection, which
        // therefore just sums over the experts that its rows have chosen.
        uint32_t expert = find_next_expert(params, first_row, blockIdx.z);
        if (is_gated && expert != blockIdx.z) return;
        do {
            load_pass(expert, first_column);
            const int choice = find_choice(params, input_row, expert);
            const int64_t slot = is_gated ? input_row : input_row * params.top_k + choice;
            accumulate_rows(expert, input + slot * input_size, 0, choice >= 0);
        } while (!is_gated && (expert = find_next_expert(params, first_row, expert + 1)) != kNoExpert);
    }

#pragma unroll
    for (int tile = 0; tile < kTileCount; ++tile) {
        accumulators[tile].visit(
            [&](int row, int index, float sum) { warp_sums[warp][tile * kTileRowCount + row][index] = sum; });
        if (is_residual) continue;
        float square_sum = 0;
        for (float square : squares[tile]) square_sum += square;
        for (int index = lane + kEarlySquareCount * kWarpSize; index < params.square_count; index += kWarpSize) {
            square_sum += load_square(tile, index);
        }
        square_sum = reduce_lanes(square_sum, Sum{});
        if (lane == 0)
            row_scales[tile * kTileRowCount + warp] = rsqrtf(__fdividef(square_sum, input_size) + params.epsilon);
    }
    __syncthreads();

#pragma unroll
    for (int index = 0; index < kOutputCount; ++index) {
        const int local_row = get_local_row(index), row = first_row + local_row;
        if (local_row >= kRowCount) break;  // whole warps leave, so the shuffles below are complete
        float value = 0;
#pragma unroll
        for (int source = 0; source < kDecodeWarpCount; ++source) value += warp_sums[source][local_row][weight_index];
        value = (is_residual ? value : value * row_scales[local_row]) + bias;
        const bool is_valid = has_output(index), is_row_leader = is_valid && weight_index == 0;
        int64_t offset = int64_t{row} * unit_count + matrix_row;
        if (is_residual) {
            value = is_valid ? value + addends[index] : 0;
            if (is_valid) params.residual[offset] = value, static_cast<T*>(params.output)[offset] = value * norm_weight;
            const float square_sum = reduce_lanes<kWeightCount>(value * value, Sum{});
            if (is_row_leader) params.squares[row * params.square_count + blockIdx.x] = square_sum;
        } else if (is_gated) {
            float product = value * compute_sigmoid(value) * __shfl_xor_sync(kFullMask, value, 1);
            if (!is_valid || weight_index % 2 == 1) continue;
            if constexpr (kInput == Input::kExperts) {
                const int choice = find_choice(params, row, blockIdx.z), slot = row * params.top_k + choice;
                if (choice < 0) continue;
                product *= params.expert_weights[slot];
                offset = int64_t{slot} * unit_count + matrix_row;
            }
            static_cast<T*>(params.output)[offset] = product;
        } else if (params.epilogue == Epilogue::kSample) {
            if (is_valid && params.output && !params.rows[row].is_finished())
                static_cast<float*>(params.output)[offset] = value;
            const float score = value / params.temperature + addends[index];
            const auto key = reduce_lanes<kWeightCount>(
                is_valid && is_allowed ? create_argmax_key(score, matrix_row) : 0, Maximum{});
            if (is_row_leader) atomicMax(params.samples + row, key);  // the result does not depend on the order
        } else if (is_valid) {
            static_cast<float*>(params.output)[offset] = value;
        }
    }
}

// Two blocks an SM let a kernel's weights load while the previous kernel runs.
#define DEFINE_PROJECTION(T, suffix, input, kInput, kGroupCount, kChunkCount, kTileCount)                       \
    extern "C" __global__ void __launch_bounds__(kDecodeThreadCount, kTileCount == 1 && sizeof(T) == 2 ? 2 : 1) \
        project_##input##_##kGroupCount##x##kChunkCount##x##kTileCount##_##suffix(                              \
            const __grid_constant__ ProjectionParams params) {                                                  \
        run_projection<T, Input::kInput, kGroupCount, kChunkCount, kTileCount>(params);                         \
    }

// The shapes are listed again in src/backend/cuda/decode_projection.rs.
#define DEFINE_PROJECTIONS(T, suffix)                               \
    DEFINE_PROJECTION(T, suffix, plain, kPlain, 4, 4, 1)            \
    DEFINE_PROJECTION(T, suffix, plain, kPlain, 1, 12, 1)           \
    DEFINE_PROJECTION(T, suffix, splits, kAttentionSplits, 1, 8, 1) \
    DEFINE_PROJECTION(T, suffix, experts, kExperts, 2, 4, 1)
FOR_EACH_OPERAND_TYPE(DEFINE_PROJECTIONS)

#if __CUDA_ARCH__ >= 800
DEFINE_PROJECTION(bf16, bf16, plain, kPlain, 2, 4, 1)
DEFINE_PROJECTION(bf16, bf16, plain, kPlain, 4, 4, 4)
DEFINE_PROJECTION(bf16, bf16, plain, kPlain, 2, 10, 4)
#endif
