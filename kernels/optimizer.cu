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
    float exponent;
    int padding;
};
static_assert(sizeof(SumParams) == 32);

// `transform` must map 0 to 0, which `combine` must ignore.
template <typename Transform, typename Combine = Sum>
__device__ void sum_elements(const SumParams& params, Transform transform, Combine combine = {}) {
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
            for (int index = 0; index < kQuadLength; ++index) tile_sum = combine(tile_sum, transform(quad[index]));
        }
        sum = combine(sum, tile_sum);
    }
    const int64_t tail_offset = aligned_length + threadIdx.x;
    if (blockIdx.x == 0 && tail_offset < params.length) sum = combine(sum, transform(params.input[tail_offset]));
    sum = reduce_block<Tiles::kWarpCount>(sum, combine);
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

extern "C" __global__ void __launch_bounds__(OptimizerTiles::kThreadCount)
    sum_powers(const __grid_constant__ SumParams params) {
    sum_elements(params, [&](float value) { return exp2f(params.exponent * log2f(fabsf(value))); });
}

extern "C" __global__ void __launch_bounds__(OptimizerTiles::kThreadCount)
    find_max_magnitude(const __grid_constant__ SumParams params) {
    sum_elements(params, [](float value) { return fabsf(value); }, Maximum());
}

// A rule is a struct of float coefficients, in the order of src/backend/cpu/optimizer.rs, and a function that returns
// the new parameter and updates `kStateCount` values of state.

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

struct Adam {
    static constexpr int kStateCount = 2;
    float decay, l2, first_step, gradient_step, first_rate, beta2, second_rate, correction, epsilon;

    template <bool kUsesMaximum = false>
    __device__ float compute_step(float parameter, float gradient, float* state) const {
        gradient += l2 * parameter;
        state[0] += first_rate * (gradient - state[0]);
        state[1] = beta2 * state[1] + second_rate * gradient * gradient;
        const float second = kUsesMaximum ? state[2] = fmaxf(state[2], state[1]) : state[1];
        return (first_step * state[0] + gradient_step * gradient) / (sqrtf(second) * correction + epsilon);
    }

    __device__ float update(float parameter, float gradient, float* state) const {
        return decay * parameter - compute_step(parameter, gradient, state);
    }
};

struct Amsgrad : Adam {
    static constexpr int kStateCount = 3;

    __device__ float update(float parameter, float gradient, float* state) const {
        return decay * parameter - compute_step<true>(parameter, gradient, state);
    }
};

// `decay` is the fraction that is removed.
struct Kahan : Adam {
    static constexpr int kStateCount = 3;

    __device__ float update(float parameter, float gradient, float* state) const {
        const float change = state[2] - (decay * parameter + compute_step(parameter, gradient, state));
        state[2] = change - ((parameter + change) - parameter);
        return parameter + change;
    }
};

struct Adamax {
    static constexpr int kStateCount = 2;
    float step_size, l2, first_rate, beta2, epsilon;

    __device__ float update(float parameter, float gradient, float* state) const {
        gradient += l2 * parameter;
        state[0] += first_rate * (gradient - state[0]);
        state[1] = fmaxf(beta2 * state[1], fabsf(gradient) + epsilon);
        return parameter - step_size * state[0] / state[1];
    }
};

struct Adagrad {
    static constexpr int kStateCount = 1;
    float step_size, l2, initial_sum, epsilon;

    __device__ float update(float parameter, float gradient, float* state) const {
        gradient += l2 * parameter;
        state[0] += gradient * gradient;
        return parameter - step_size * gradient / (sqrtf(initial_sum + state[0]) + epsilon);
    }
};

// With one state, the mean and the momentum buffer are 0.
template <int kStateCount_>
struct RmsProp {
    static constexpr int kStateCount = kStateCount_;
    float step_size, l2, second_rate, mean_rate, momentum, epsilon;

    __device__ float update(float parameter, float gradient, float* state) const {
        if (kStateCount == 1) state[1] = state[2] = 0.0f;
        gradient += l2 * parameter;
        state[0] += second_rate * (gradient * gradient - state[0]);
        state[1] += mean_rate * (gradient - state[1]);
        state[2] = momentum * state[2] + gradient / (sqrtf(fmaxf(state[0] - state[1] * state[1], 0.0f)) + epsilon);
        return parameter - step_size * state[2];
    }
};

struct Lion {
    static constexpr int kStateCount = 1;
    float decay, step_size, first_rate, second_rate;

    __device__ float update(float parameter, float gradient, float* state) const {
        const float direction = state[0] + first_rate * (gradient - state[0]);
        state[0] += second_rate * (gradient - state[0]);
        return decay * parameter - (direction == 0.0f ? 0.0f : copysignf(step_size, direction));
    }
};

struct Adan {
    static constexpr int kStateCount = 4;
    float decay, first_step, difference_step, first_rate, second_rate, third_rate, correction, epsilon, has_previous;

    __device__ float update(float parameter, float gradient, float* state) const {
        const float difference = has_previous * (gradient - state[3]);
        const float extrapolated = gradient + (1.0f - second_rate) * difference;
        state[0] += first_rate * (gradient - state[0]);
        state[1] += second_rate * (difference - state[1]);
        state[2] += third_rate * (extrapolated * extrapolated - state[2]);
        state[3] = gradient;
        const float step = first_step * state[0] + difference_step * state[1];
        return decay * (parameter - step / (sqrtf(state[2]) * correction + epsilon));
    }
};

struct Sophia {
    static constexpr int kStateCount = 2;
    float decay, step_size, first_rate, rho;

    __device__ float update(float parameter, float gradient, float* state) const {
        state[0] += first_rate * (gradient - state[0]);
        return decay * parameter - step_size * fminf(fmaxf(state[0] / (rho * state[1] + 1e-15f), -1.0f), 1.0f);
    }
};

struct ScheduleFree {
    static constexpr int kStateCount = 3;
    float step_size, weight_decay, second_rate, correction, epsilon, average_rate, beta1;

    __device__ float update(float parameter, float gradient, float* state) const {
        state[0] += second_rate * (gradient * gradient - state[0]);
        state[1] -= step_size * (gradient / (sqrtf(state[0]) * correction + epsilon) + weight_decay * parameter);
        state[2] += average_rate * (state[1] - state[2]);
        return state[1] + beta1 * (state[2] - state[1]);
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
DEFINE_RULE(Sgd, sgd)
DEFINE_RULE(MomentumSgd, momentum_sgd)
DEFINE_RULE(Adam, adam)
DEFINE_RULE(Amsgrad, amsgrad)
DEFINE_RULE(Kahan, kahan)
DEFINE_RULE(Adamax, adamax)
DEFINE_RULE(Adagrad, adagrad)
DEFINE_RULE(RmsProp<1>, rmsprop)
DEFINE_RULE(RmsProp<3>, momentum_rmsprop)
DEFINE_RULE(Lion, lion)
DEFINE_RULE(Adan, adan)
DEFINE_RULE(Sophia, sophia)
DEFINE_RULE(ScheduleFree, schedulefree)
