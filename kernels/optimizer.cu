// The gradient's squared norm, and one pass that clips, updates, writes the bfloat16 copy and zeroes the gradient.
#include "common/packet.cuh"
#include "common/reduce.cuh"

struct OptimizerTiles {
    static constexpr int kThreadCount = 256;
    static constexpr int kWarpCount = kThreadCount / kWarpSize;
    // Quads that a thread has in flight, from each buffer.
    static constexpr int kNormQuadCount = 4;
    static constexpr int kUpdateQuadCount = 2;
};

struct SumParams {
    float* sums;  // [gridDim.x]
    const float* input;
    int64_t length;
};
static_assert(sizeof(SumParams) == 24);

template <typename Transform>
__device__ void sum_elements(const SumParams& params, Transform transform) {
    using Tiles = OptimizerTiles;
    constexpr int kStep = Tiles::kThreadCount * kQuadLength, kTileLength = Tiles::kNormQuadCount * kStep;
    const int64_t aligned_length = params.length / kQuadLength * kQuadLength;
    float sum = 0.0f;
    for (int64_t start = int64_t{blockIdx.x} * kTileLength + threadIdx.x * kQuadLength; start < aligned_length;
         start += gridDim.x * kTileLength) {
        Quad<float> quads[Tiles::kNormQuadCount];
#pragma unroll
        for (int quad = 0; quad < Tiles::kNormQuadCount; ++quad) {
            const int64_t offset = start + quad * kStep;
            quads[quad] = Quad<float>::load_if(offset < aligned_length, params.input + offset);
        }
        float tile_sum = 0.0f;  // shortens the chain of roundings
#pragma unroll
        for (const auto& quad : quads) {
#pragma unroll
            for (int index = 0; index < kQuadLength; ++index) tile_sum += transform(quad[index]);
        }
        sum += tile_sum;
    }
    const int64_t tail_offset = aligned_length + threadIdx.x;
    if (blockIdx.x == 0 && tail_offset < params.length) sum += transform(params.input[tail_offset]);
    sum = reduce_block<Tiles::kWarpCount>(sum, Sum());
    if (threadIdx.x == 0) params.sums[blockIdx.x] = sum;
}

extern "C" __global__ void __launch_bounds__(OptimizerTiles::kThreadCount)
    sum_squares(const __grid_constant__ SumParams params) {
    sum_elements(params, [](float value) { return value * value; });
}

extern "C" __global__ void __launch_bounds__(OptimizerTiles::kThreadCount)
    sum_values(const __grid_constant__ SumParams params) {
    sum_elements(params, [](float value) { return value; });
}

// A rule is a struct of float coefficients, which `describe_rule` in optimizer.rs lists in the same order, and a
// function that returns the new parameter and updates `kStateCount` values of state.

struct AdamW {
    static constexpr int kStateCount = 2;
    float decay_factor, step_size, beta1_complement, beta2, beta2_complement, inverse_root_correction, epsilon;

    __device__ float update(float parameter, float gradient, float* state) const {
        state[0] += beta1_complement * (gradient - state[0]);
        state[1] = beta2 * state[1] + beta2_complement * gradient * gradient;
        return parameter * decay_factor -
               step_size * (state[0] / (sqrtf(state[1]) * inverse_root_correction + epsilon));
    }
};

struct Sgd {
    static constexpr int kStateCount = 0;
    float learning_rate, weight_decay;

    __device__ float update(float parameter, float gradient, float*) const {
        return parameter - learning_rate * (gradient + weight_decay * parameter);
    }
};

struct MomentumSgd {
    static constexpr int kStateCount = 1;
    float learning_rate, weight_decay, state_decay, state_gain, gradient_weight, state_weight;

    __device__ float update(float parameter, float gradient, float* state) const {
        gradient += weight_decay * parameter;
        state[0] = state_decay * state[0] + state_gain * gradient;
        return parameter - learning_rate * (gradient_weight * gradient + state_weight * state[0]);
    }
};

constexpr int kMaxStateCount = 4;
constexpr int kMaxCoefficientCount = 11;

template <typename Rule>
struct UpdateParams {
    float* parameters;
    bf16* operand_copy;  // or null
    float* state[kMaxStateCount];
    float* gradient;
    const float* squared_norm;
    const uint32_t* used_row_bits;  // null if all are used; see `UsedRows`
    int64_t length, row_size;
    float max_norm;
    union {
        Rule rule;
        float coefficients[kMaxCoefficientCount];
    };
};

template <typename Rule>
__device__ void update_parameters(const UpdateParams<Rule>& params) {
    static_assert(sizeof(params) == 136 && Rule::kStateCount <= kMaxStateCount);
    constexpr int kQuadCount = OptimizerTiles::kUpdateQuadCount, kStep = OptimizerTiles::kThreadCount * kQuadLength;
    const int64_t start = int64_t{blockIdx.x} * kQuadCount * kStep + threadIdx.x * kQuadLength;
    const float squared_norm = *params.squared_norm;
    bool is_used[kQuadCount];
#pragma unroll
    for (int quad = 0; quad < kQuadCount; ++quad) {
        const int64_t offset = start + quad * kStep;
        is_used[quad] = offset < params.length;
        if (params.used_row_bits && is_used[quad]) {
            const uint32_t row = uint32_t(offset / kQuadLength) / uint32_t(params.row_size / kQuadLength);
            is_used[quad] = params.used_row_bits[row / 32] >> row % 32 & 1;
        }
    }
    Quad<float> parameters[kQuadCount], gradients[kQuadCount], states[kQuadCount][kMaxStateCount];
#pragma unroll
    for (int quad = 0; quad < kQuadCount; ++quad) {
        const int64_t offset = start + quad * kStep;
        parameters[quad] = Quad<float>::load_if(offset < params.length, params.parameters + offset);
        gradients[quad] = Quad<float>::load_if(is_used[quad], params.gradient + offset);
#pragma unroll
        for (int buffer = 0; buffer < Rule::kStateCount; ++buffer) {
            states[quad][buffer] = Quad<float>::load_if(is_used[quad], params.state[buffer] + offset);
        }
    }
    const float clip_factor = fminf(1.0f, params.max_norm / (sqrtf(squared_norm) + 1e-6f));
#pragma unroll
    for (int quad = 0; quad < kQuadCount; ++quad) {
        const int64_t offset = start + quad * kStep;
        if (offset >= params.length) return;
        if (is_used[quad]) Quad<float>{}.store(params.gradient + offset);
        if (!isfinite(squared_norm)) continue;
        float state[kQuadLength][kMaxStateCount];
        const auto updated = Quad<float>::generate([&](int index) {
#pragma unroll
            for (int buffer = 0; buffer < Rule::kStateCount; ++buffer)
                state[index][buffer] = states[quad][buffer][index];
            return params.rule.update(parameters[quad][index], clip_factor * gradients[quad][index], state[index]);
        });
        updated.store(params.parameters + offset);
        if (params.operand_copy) {
            Quad<bf16>::generate([&](int index) { return updated[index]; }).store(params.operand_copy + offset);
        }
        if (!is_used[quad]) continue;
#pragma unroll
        for (int buffer = 0; buffer < Rule::kStateCount; ++buffer) {
            Quad<float>::generate([&](int index) { return state[index][buffer]; }).store(params.state[buffer] + offset);
        }
    }
}

#define DEFINE_RULE(Rule, name)                                                \
    extern "C" __global__ void __launch_bounds__(OptimizerTiles::kThreadCount) \
        update_##name(const __grid_constant__ UpdateParams<Rule> params) {     \
        update_parameters(params);                                             \
    }
DEFINE_RULE(AdamW, adamw)
DEFINE_RULE(Sgd, sgd)
DEFINE_RULE(MomentumSgd, momentum_sgd)
