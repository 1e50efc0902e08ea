// The choices of decoding: a row's experts, top-k and top-p, and the step from one token to the next.
#include "common/decode.cuh"

struct ChooseExpertsParams {
    uint32_t* expert_ids;   // [row_count, top_k]
    float* expert_weights;  // [row_count, top_k]
    const float* logits;    // [row_count, expert_count]
    int expert_count, top_k, is_normalized, padding;
};
static_assert(sizeof(ChooseExpertsParams) == 40);

// One warp per row.
extern "C" __global__ void __launch_bounds__(kWarpSize)
    choose_row_experts(const __grid_constant__ ChooseExpertsParams params) {
    wait_for_previous_kernel();
    const float* logits = params.logits + int64_t{blockIdx.x} * params.expert_count;
    uint32_t* expert_ids = params.expert_ids + blockIdx.x * params.top_k;
    unsigned long long previous_key = ~0ull;
    float maximum = 0, denominator = 0;
    for (int choice = 0; choice < params.top_k; ++choice) {
        unsigned long long best_key = 0;
        for (int expert = threadIdx.x; expert < params.expert_count; expert += kWarpSize) {
            const auto key = create_argmax_key(logits[expert], expert);
            if (key < previous_key) best_key = max(best_key, key);
        }
        previous_key = reduce_lanes(best_key, Maximum{});
        // NaN logits must not produce an id out of range.
        const uint32_t expert = min(get_argmax_index(previous_key), params.expert_count - 1u);
        if (choice == 0) maximum = logits[expert];
        denominator += expf(logits[expert] - maximum);
        if (threadIdx.x == choice % kWarpSize) expert_ids[choice] = expert;
    }
    if (!params.is_normalized) {
        denominator = 0;
        for (int expert = threadIdx.x; expert < params.expert_count; expert += kWarpSize)
            denominator += expf(logits[expert] - maximum);
        denominator = reduce_lanes(denominator, Sum{});
    }
    for (int choice = threadIdx.x; choice < params.top_k; choice += kWarpSize) {
        params.expert_weights[blockIdx.x * params.top_k + choice] =
            expf(logits[expert_ids[choice]] - maximum) / denominator;
    }
}

struct FilterSamplesParams {
    unsigned long long* samples;  // [row_count]: the argmax over all tokens, replaced by that over the kept ones
    const float* logits;          // [row_count, vocab_size]
    const DecodeRow* rows;
    const uint32_t* token_flags;
    int vocab_size;
    uint32_t top_k;
    float top_p, temperature;
};
static_assert(sizeof(FilterSamplesParams) == 48);

constexpr int kFilterWarpCount = 32, kFilterThreadCount = kFilterWarpCount * kWarpSize;

// Returns the `rank`-th largest (from 1) of the words that `visit_words` produces, or 0 if there are fewer.
// A radix select; counts are integers, so the order of the atomics does not matter.
template <typename VisitWords>
__device__ inline uint32_t select_largest(uint32_t rank, VisitWords visit_words) {
    __shared__ uint32_t counts[256];
    uint32_t prefix = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        __syncthreads();  // the previous digit's counts have been read
        if (threadIdx.x < 256) counts[threadIdx.x] = 0;
        __syncthreads();
        visit_words([&](uint32_t word) {
            if ((word ^ prefix) >> shift < 256) atomicAdd(&counts[word >> shift & 255], 1);
        });
        __syncthreads();
        // Each warp finds the digit on its own: 32 counts at a time, and then one at a time.
        int digit = 255;
        for (uint32_t count;
             digit > 31 && (count = reduce_lanes(counts[digit - threadIdx.x % kWarpSize], Sum{})) < rank; digit -= 32)
            rank -= count;
        for (; digit > 0 && counts[digit] < rank; --digit) rank -= counts[digit];
        prefix |= digit << shift;
    }
    return prefix;
}

// One block per row. The kept tokens are a prefix of the order by logit, so no sort is needed: if the best-scoring
// candidate is not kept, neither is any token after it, and the search repeats among the tokens before it.
extern "C" __global__ void __launch_bounds__(kFilterThreadCount)
    filter_samples(const __grid_constant__ FilterSamplesParams params) {
    wait_for_previous_kernel();
    const DecodeRow row = params.rows[blockIdx.x];
    if (row.is_finished()) return;
    const float* logits = params.logits + int64_t{blockIdx.x} * params.vocab_size;
    // Calls `visit(key, scaled_logit)` for this thread's allowed tokens whose key is at least `min_key`.
    auto visit_tokens = [&](unsigned long long min_key, auto visit) {
        constexpr int kLoadCount = 4;  // in flight at once
        for (int first = threadIdx.x; first < params.vocab_size; first += kLoadCount * kFilterThreadCount) {
            float values[kLoadCount];
            uint32_t flags[kLoadCount] = {};
#pragma unroll
            for (int index = 0; index < kLoadCount; ++index) {
                const int token = first + index * kFilterThreadCount;
                if (token < params.vocab_size) values[index] = logits[token], flags[index] = params.token_flags[token];
            }
#pragma unroll
            for (int index = 0; index < kLoadCount; ++index) {
                if (!(flags[index] & kTokenIsAllowed)) continue;
                const float value = values[index] / params.temperature;
                const auto key = create_argmax_key(value, first + index * kFilterThreadCount);
                if (key >= min_key) visit(key, value);
            }
        }
    };

    float maximum = -INFINITY;
    visit_tokens(0, [&](auto, float value) { maximum = fmaxf(maximum, value); });
    unsigned long long min_key = 0;
    if (params.top_k > 0) {
        // The k-th largest of the threads' maxima is a lower bound that leaves few tokens to count.
        const uint32_t own_word = create_argmax_key(maximum, 0) >> 32;
        const uint64_t bound = select_largest(params.top_k, [&](auto count) { count(own_word); });
        const uint64_t threshold = select_largest(
            params.top_k, [&](auto count) { visit_tokens(bound << 32, [&](auto key, float) { count(key >> 32); }); });
        min_key = threshold << 32;
    }
    maximum = reduce_block<kFilterWarpCount>(maximum, Maximum{});

    float max_mass = 0;
    uint32_t candidate = 0;
    for (bool is_first = true;; is_first = false) {
        float mass = 0;
        unsigned long long best_key = 0;
        visit_tokens(min_key, [&](auto key, float value) {
            mass += compute_exp2(kLog2E * (value - maximum));
            // Without top-k, the head has already found the first candidate.
            if (min_key == 0) return;
            const uint32_t token = get_argmax_index(key);
            best_key = max(best_key, create_argmax_key(value + generate_gumbel_noise(row, token), token));
        });
        mass = reduce_block<kFilterWarpCount>(mass, Sum{});
        best_key = min_key == 0 ? params.samples[blockIdx.x] : reduce_block<kFilterWarpCount>(best_key, Maximum{});
        if (is_first) {
            max_mass = params.top_p * mass;
        } else if (!(mass > max_mass)) {  // also ends the search on NaN
            break;
        }
        candidate = get_argmax_index(best_key);
        if (params.top_p >= 1) break;
        min_key = create_argmax_key(logits[candidate] / params.temperature, candidate) + 1;
    }
    __syncthreads();  // every thread has read the head's sample
    if (threadIdx.x == 0) params.samples[blockIdx.x] = create_argmax_key(0, candidate);
}

// Grid: (rows, shares of the vocabulary). Does what the fused head's epilogue does, for logits that are already stored.
// `samples` starts at 0, and a maximum of integers does not depend on the order of the atomics.
extern "C" __global__ void __launch_bounds__(kDecodeThreadCount)
    find_samples(const __grid_constant__ FilterSamplesParams params) {
    const DecodeRow row = params.rows[blockIdx.x];
    if (row.is_finished()) return;
    unsigned long long best_key = 0;
    for (int token = blockIdx.y * blockDim.x + threadIdx.x; token < params.vocab_size;
         token += gridDim.y * blockDim.x) {
        if (!(params.token_flags[token] & kTokenIsAllowed)) continue;
        const float value = params.logits[int64_t{blockIdx.x} * params.vocab_size + token] / params.temperature;
        best_key = max(best_key,
                       create_argmax_key(value + (params.top_k == 1 ? 0 : generate_gumbel_noise(row, token)), token));
    }
    best_key = reduce_block<kDecodeWarpCount>(best_key, Maximum{});
    if (threadIdx.x == 0) atomicMax(params.samples + blockIdx.x, best_key);
}

// Appends `row.token`, which has these `flags`, to the row's completion.
__device__ inline void append_token(DecodeRow& row, uint32_t* completion, uint32_t flags) {
    completion[row.generated_count] = row.token;
    ++row.position, ++row.generated_count;
    if (flags & kTokenIsStop) row.max_generated_count = row.generated_count;
}

struct AppendSamplesParams {
    DecodeRow* rows;
    uint32_t *completions, *token_ids, *positions;
    const unsigned long long* samples;
    const uint32_t* token_flags;
    int row_count, completion_stride;
};
static_assert(sizeof(AppendSamplesParams) == 56);

// One thread per row.
extern "C" __global__ void __launch_bounds__(kDecodeThreadCount)
    append_samples(const __grid_constant__ AppendSamplesParams params) {
    const int64_t index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= params.row_count) return;
    DecodeRow row = params.rows[index];
    if (!row.is_finished()) {
        row.token = get_argmax_index(params.samples[index]);
        append_token(row, params.completions + index * params.completion_stride, params.token_flags[row.token]);
        params.rows[index] = row;
    }
    params.token_ids[index] = row.token, params.positions[index] = row.is_finished() ? 0 : row.position;
}

struct AdvanceRowsParams {
    DecodeRow* rows;
    uint32_t* completions;        // [row_count, completion_stride]
    unsigned long long* samples;  // [row_count]; reset for the next token
    float* residual;              // [row_count, hidden_size]: receives the embedding
    void* norm_input;             // the same times `norm_weight`, as an operand
    float* squares;               // [row_count]: the sum of its squares
    const void* embedding;
    const void* norm_weight;
    const uint32_t* token_flags;
    int hidden_size, completion_stride;
    int has_sample;  // 0 before the first token of a call, which only embeds
    int padding;
};
static_assert(sizeof(AdvanceRowsParams) == 88);

// One block per row: appends the sampled token, and embeds it as the first layer's input.
template <typename T>
__device__ inline void advance_rows(const AdvanceRowsParams& params) {
    DecodeRow row = load_row(params.rows + blockIdx.x);
    wait_for_previous_kernel();
    const bool has_sample = params.has_sample && !row.is_finished();
    if (has_sample) row.token = get_argmax_index(params.samples[blockIdx.x]);
    const uint32_t flags = params.token_flags[row.token];
    float square_sum = 0;
    for (int column = threadIdx.x * kVectorLength; column < params.hidden_size;
         column += kDecodeThreadCount * kVectorLength) {
        FloatVector vector =
            load_vector(static_cast<const T*>(params.embedding) + int64_t{row.token} * params.hidden_size + column);
        const FloatVector weights = load_vector(static_cast<const T*>(params.norm_weight) + column);
        const int64_t offset = int64_t{blockIdx.x} * params.hidden_size + column;
        store_vector(params.residual + offset, vector);
        for (int index = 0; index < kVectorLength; ++index)
            square_sum += vector[index] * vector[index], vector[index] *= weights[index];
        store_vector(static_cast<T*>(params.norm_input) + offset, vector);
    }
    // The barriers in this reduction also order every thread's reads of the row before the writes below.
    square_sum = reduce_block<kDecodeWarpCount>(square_sum, Sum{});
    if (threadIdx.x != 0) return;
    params.squares[blockIdx.x] = square_sum;
    params.samples[blockIdx.x] = 0;
    if (!has_sample) return;
    append_token(row, params.completions + int64_t{blockIdx.x} * params.completion_stride, flags);
    params.rows[blockIdx.x] = row;
}

#define DEFINE_ADVANCE_ROWS(T, suffix)                                            \
    extern "C" __global__ void __launch_bounds__(kDecodeThreadCount)              \
        advance_rows_##suffix(const __grid_constant__ AdvanceRowsParams params) { \
        advance_rows<T>(params);                                                  \
    }
FOR_EACH_OPERAND_TYPE(DEFINE_ADVANCE_ROWS)
