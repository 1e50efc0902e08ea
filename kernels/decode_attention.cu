// The KV cache: filling it from a prefill, and QK-norm, RoPE, append and split-KV attention for one new token.
#include "common/decode.cuh"
#include "common/tensor_core.cuh"

struct StoreKvParams {
    uint4 *keys, *values;  // [row_count, kv_head_count, capacity, head_dim]
    const uint4* qkv;      // [token_count, (head_count + 2 kv_head_count) * head_dim]
    const uint2* spans;    // [row_count]: first token, length
    int head_count, kv_head_count, capacity;
    int head_vector_count;  // 16-byte vectors per head, which makes the kernel independent of the dtype
};
static_assert(sizeof(StoreKvParams) == 48);

// Grid: (rows times KV heads, position blocks).
extern "C" __global__ void __launch_bounds__(kDecodeThreadCount)
    store_kv(const __grid_constant__ StoreKvParams params) {
    const uint2 span = params.spans[blockIdx.x / params.kv_head_count];
    const int vector_count = params.head_vector_count, key_head = params.head_count + blockIdx.x % params.kv_head_count;
    for (int index = blockIdx.y * blockDim.x + threadIdx.x; index < span.y * vector_count;
         index += gridDim.y * blockDim.x) {
        const int64_t token = span.x + index / vector_count;
        const int64_t source =
            (token * (params.head_count + 2 * params.kv_head_count) + key_head) * vector_count + index % vector_count;
        const int64_t target = int64_t{blockIdx.x} * params.capacity * vector_count + index;
        const uint4 key = params.qkv[source], value = params.qkv[source + params.kv_head_count * vector_count];
        params.keys[target] = key, params.values[target] = value;
    }
}

struct DecodeAttentionParams {
    void* output;           // operand [split_count, row_count, head_count, head_dim], each split normalized
    float* split_log_sums;  // [row_count, head_count, kMaxSplitCount], in base 2
    void *keys, *values;    // [row_count, kv_head_count, capacity, head_dim]
    const float* qkv;       // [row_count, head_count + 2 kv_head_count, head_dim]
    const DecodeRow* rows;
    const float2* rope_table;  // [position, head_dim / 2]
    const void* norm_weights;  // [2, head_dim]; may be null
    PrefetchRange prefetch;
    int head_count, kv_head_count, capacity;
    float epsilon;
};
static_assert(sizeof(DecodeAttentionParams) == 104);

// Query heads per block: the n extent of an mma. A larger group takes several blocks.
constexpr int kBlockHeadCount = 8;
constexpr int kTileKeyCount = 16;

// A warp's share of the output. Lane l has, for heads 2 (l % 4) and the next, 4 of each 32 channels from 4 (l / 4).
template <int kHeadDim>
using OutputFragments = float[kHeadDim / 32][4][2];

// In a warp's tile of cached keys and values, lane l has the scores of query head l / 4 for these four keys.
__device__ inline int get_key_index(int slot) { return slot / 2 * 8 + threadIdx.x % 4 * 2 + slot % 2; }

// Moves a value from the score layout, in lane `source` of each head, to the two heads of the output layout.
__device__ inline float2 get_head_pair(float value, int source) {
    const int first_lane = threadIdx.x % 4 * 8 + source;
    return {__shfl_sync(kFullMask, value, first_lane), __shfl_sync(kFullMask, value, first_lane + 4)};
}

template <typename T, int kHeadDim>
struct KvTile;

template <int kHeadDim>
struct KvTile<float, kHeadDim> {
    const float *keys, *values;
    int key_count;

    __device__ void load(const float* first_key, const float* first_value, int remaining_count) {
        keys = first_key, values = first_value, key_count = min(remaining_count, kTileKeyCount);
    }

    __device__ void compute_scores(float (&scores)[4], const float* query) const {
#pragma unroll
        for (int slot = 0; slot < 4; ++slot) {
            scores[slot] = 0;
            if (get_key_index(slot) >= key_count) continue;
#pragma unroll 2
            for (int channel = 0; channel < kHeadDim; channel += kVectorLength) {
                const FloatVector left = load_vector(query + channel),
                                  right = load_vector(keys + get_key_index(slot) * kHeadDim + channel);
                for (int index = 0; index < kVectorLength; ++index) scores[slot] += left[index] * right[index];
            }
        }
    }

    __device__ void accumulate(OutputFragments<kHeadDim>& outputs, const float (&weights)[4]) const {
#pragma unroll 1
        for (int source = 0; source < 4; ++source) {
#pragma unroll
            for (int slot = 0; slot < 4; ++slot) {
                const int key = slot / 2 * 8 + source * 2 + slot % 2;
                const float2 pair = get_head_pair(weights[slot], source);
                if (key >= key_count) continue;
#pragma unroll
                for (int chunk = 0; chunk < kHeadDim / 32; ++chunk) {
                    const float4 vector = reinterpret_cast<const float4*>(values + key * kHeadDim +
                                                                          chunk * 32)[threadIdx.x % kWarpSize / 4];
                    const float channels[4] = {vector.x, vector.y, vector.z, vector.w};
                    for (int index = 0; index < 4; ++index) {
                        outputs[chunk][index][0] += pair.x * channels[index];
                        outputs[chunk][index][1] += pair.y * channels[index];
                    }
                }
            }
        }
    }
};

#if __CUDA_ARCH__ >= 800
// Global loads are used as fragments directly: neither product depends on the order of its channels.
template <int kHeadDim>
struct KvTile<bf16, kHeadDim> {
    static constexpr int kChunkCount = kHeadDim / 32;
    uint4 keys[2][kChunkCount];
    uint2 values[4][kChunkCount];

    __device__ void load(const bf16* first_key, const bf16* first_value, int remaining_count) {
        const int lane_row = threadIdx.x % kWarpSize / 4;
#pragma unroll
        for (int chunk = 0; chunk < kChunkCount; ++chunk) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int key = half * 8 + lane_row;
                const auto* address =
                    reinterpret_cast<const uint4*>(first_key + key * kHeadDim + chunk * 32) + threadIdx.x % 4;
                keys[half][chunk] = key < remaining_count ? __ldcs(address) : uint4{};
            }
#pragma unroll
            for (int slot = 0; slot < 4; ++slot) {
                const int key = get_key_index(slot);
                const auto* address =
                    reinterpret_cast<const uint2*>(first_value + key * kHeadDim + chunk * 32) + lane_row;
                values[slot][chunk] = key < remaining_count ? __ldcs(address) : uint2{};
            }
        }
    }

    __device__ void compute_scores(float (&scores)[4], const bf16* query) const {
        float sums[2][4] = {};
#pragma unroll
        for (int chunk = 0; chunk < kChunkCount; ++chunk) {
            const uint4 bits = reinterpret_cast<const uint4*>(query + chunk * 32)[threadIdx.x % 4];
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                accumulate_mma(sums[half], {bits.x, 0, bits.y, 0}, keys[half][chunk].x, keys[half][chunk].y);
                accumulate_mma(sums[half], {bits.z, 0, bits.w, 0}, keys[half][chunk].z, keys[half][chunk].w);
            }
        }
        for (int slot = 0; slot < 4; ++slot) scores[slot] = sums[slot / 2][slot % 2];
    }

    // The transposed product, so that all 16 rows of the mma are channels.
    __device__ void accumulate(OutputFragments<kHeadDim>& outputs, const float (&weights)[4]) const {
#pragma unroll
        for (int chunk = 0; chunk < kChunkCount; ++chunk) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                auto get_word = [&](int slot) { return half == 0 ? values[slot][chunk].x : values[slot][chunk].y; };
                const uint32_t left[4] = {
                    __byte_perm(get_word(0), get_word(1), 0x5410), __byte_perm(get_word(0), get_word(1), 0x7632),
                    __byte_perm(get_word(2), get_word(3), 0x5410), __byte_perm(get_word(2), get_word(3), 0x7632)};
                auto &upper = outputs[chunk][2 * half], &lower = outputs[chunk][2 * half + 1];
                float sums[4] = {upper[0], upper[1], lower[0], lower[1]};
                accumulate_mma(sums, left, pack_bf16(weights[0], weights[1]), pack_bf16(weights[2], weights[3]));
                upper[0] = sums[0], upper[1] = sums[1], lower[0] = sums[2], lower[1] = sums[3];
            }
        }
    }
};
#endif

// Grid: (rows, KV heads times blocks per group, splits). Tiles of cached keys go round the splits and then round the
// warps, and each warp loads its first one before the wait. Split 0 also appends and attends to the new token.
template <typename T, int kHeadDim>
__device__ inline void run_attention(const DecodeAttentionParams& params) {
    constexpr int kHalfDim = kHeadDim / 2, kPairCount = (kHalfDim + kWarpSize - 1) / kWarpSize;  // per lane
    constexpr int kKeyIndex = kBlockHeadCount, kValueIndex = kBlockHeadCount + 1;
    __shared__ alignas(16) T vectors[kBlockHeadCount + 2][kHeadDim];  // the queries, the new key and the new value
    __shared__ alignas(16) float warp_outputs[kDecodeWarpCount][kBlockHeadCount][kHeadDim + 4];
    __shared__ float2 warp_statistics[kDecodeWarpCount][kBlockHeadCount];  // the maximum, the sum of exponentials
    __shared__ float new_scores[kBlockHeadCount];

    const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
    const int row = blockIdx.x, split = blockIdx.z, group_size = params.head_count / params.kv_head_count;
    const int kv_head = blockIdx.y % params.kv_head_count,
              group_offset = blockIdx.y / params.kv_head_count * kBlockHeadCount;
    const int first_head = kv_head * group_size + group_offset,
              head_count = min(kBlockHeadCount, group_size - group_offset);
    const int64_t cache_offset = (int64_t{row} * params.kv_head_count + kv_head) * params.capacity * kHeadDim;

    prefetch_to_l2(params.prefetch);
    // A finished row has no cache to read or to append to. It attends to its own token, so its numbers stay finite.
    // From L2, as in `load_row`, but one field at a time: at head dimension 128 the registers are full.
    const DecodeRow* state = params.rows + row;
    const bool is_finished = __ldcg(&state->generated_count) >= __ldcg(&state->max_generated_count);
    const int position = is_finished ? 0 : __ldcg(&state->position);
    const int first_key = (warp * gridDim.z + split) * kTileKeyCount;
    int remaining_count = position - first_key;  // cached keys from the start of the warp's tile
    KvTile<T, kHeadDim> tile;
    auto load_tile = [&] {
        const int64_t offset = cache_offset + int64_t{position - remaining_count} * kHeadDim;
        tile.load(static_cast<T*>(params.keys) + offset, static_cast<T*>(params.values) + offset, remaining_count);
    };
    load_tile();
    // The last two warps take the key and the value, and a query after that if the group is so large.
    const int first_vector = warp < kDecodeWarpCount - 2 ? warp : warp + 2;
    float2 rotations[kPairCount] = {}, norm_weights[kPairCount] = {};
    auto load_norm_weights = [&](int vector) {
#pragma unroll
        for (int pair = 0; pair < kPairCount; ++pair) {
            const T* weights =
                static_cast<const T*>(params.norm_weights) + (vector == kKeyIndex) * kHeadDim + pair * kWarpSize + lane;
            if (params.norm_weights && pair * kWarpSize + lane < kHalfDim)
                norm_weights[pair] = {weights[0], weights[kHalfDim]};
        }
    };
    load_norm_weights(first_vector);
#pragma unroll
    for (int pair = 0; pair < kPairCount; ++pair) {
        const int channel = pair * kWarpSize + lane;
        if (channel < kHalfDim) rotations[pair] = params.rope_table[int64_t{position} * kHalfDim + channel];
    }

    wait_for_previous_kernel();

    for (int vector = first_vector;; vector = warp, load_norm_weights(vector)) {
        const bool is_query = vector < kKeyIndex, is_value = vector == kValueIndex;
        const bool is_used = is_query ? vector < head_count : split == 0;
        const int head = is_query ? first_head + vector : params.head_count + is_value * params.kv_head_count + kv_head;
        const float* source =
            params.qkv + (int64_t{row} * (params.head_count + 2 * params.kv_head_count) + head) * kHeadDim;
        float2 pairs[kPairCount] = {};
        float square_sum = 0;
#pragma unroll
        for (int pair = 0; pair < kPairCount; ++pair) {
            const int channel = pair * kWarpSize + lane;
            if (is_used && channel < kHalfDim) pairs[pair] = {source[channel], source[channel + kHalfDim]};
        }
        for (float2 pair : pairs) square_sum += pair.x * pair.x + pair.y * pair.y;
        const bool has_norm = params.norm_weights && !is_value;
        const float scale = has_norm ? rsqrtf(reduce_lanes(square_sum, Sum{}) * (1.0f / kHeadDim) + params.epsilon) : 1;
#pragma unroll
        for (int pair = 0; pair < kPairCount; ++pair) {
            const int channel = pair * kWarpSize + lane;
            if (channel >= kHalfDim) continue;
            float2 value = pairs[pair];
            if (has_norm) value = {value.x * scale * norm_weights[pair].x, value.y * scale * norm_weights[pair].y};
            const float2 rotation = is_value ? float2{1, 0} : rotations[pair];
            const T low = value.x * rotation.x - value.y * rotation.y,
                    high = value.y * rotation.x + value.x * rotation.y;
            vectors[vector][channel] = low, vectors[vector][channel + kHalfDim] = high;
            if (!is_query && is_used && group_offset == 0 && !is_finished) {
                T* target = static_cast<T*>(is_value ? params.values : params.keys) + cache_offset +
                            int64_t{position} * kHeadDim + channel;
                target[0] = low, target[kHalfDim] = high;
            }
        }
        if (is_query || warp >= head_count) break;
    }
    __syncthreads();

    const float score_scale = kLog2E * rsqrtf(kHeadDim);
    const int lane_head = lane / 4;
    float maximum = kMaskedScore, weight_sum = 0;
    OutputFragments<kHeadDim> outputs = {};
    while (remaining_count > 0) {
        float scores[4], new_maximum = maximum;
        tile.compute_scores(scores, vectors[min(lane_head, head_count - 1)]);
#pragma unroll
        for (int slot = 0; slot < 4; ++slot) {
            scores[slot] = get_key_index(slot) < remaining_count ? scores[slot] * score_scale : kMaskedScore;
            new_maximum = fmaxf(new_maximum, scores[slot]);
        }
        new_maximum = reduce_lanes<4>(new_maximum, Maximum{});
        const float correction = compute_exp2(maximum - new_maximum);
        maximum = new_maximum, weight_sum *= correction;
        for (float& score : scores) weight_sum += score = compute_exp2(score - maximum);
        const float2 corrections = get_head_pair(correction, 0);
        for (auto& chunk : outputs) {
            for (auto& channel : chunk) channel[0] *= corrections.x, channel[1] *= corrections.y;
        }
        tile.accumulate(outputs, scores);
        remaining_count -= kDecodeWarpCount * gridDim.z * kTileKeyCount;
        load_tile();  // reads nothing past the end
    }
    weight_sum = reduce_lanes<4>(weight_sum, Sum{});
    if (lane % 4 == 0) warp_statistics[warp][lane_head] = {maximum, weight_sum};
#pragma unroll
    for (int index = 0; index < kHeadDim / 16; ++index) {
        const auto& channels = outputs[index / 2];
        const int side = index % 2, head = lane % 4 * 2 + side;
        if (head >= head_count) continue;
        reinterpret_cast<float4*>(&warp_outputs[warp][head][index / 2 * 32])[lane / 4] = {
            channels[0][side], channels[1][side], channels[2][side], channels[3][side]};
    }
    // The last warps have the fewest tiles.
    if (const int head = kDecodeWarpCount - 1 - warp; head < head_count) {
        float score = 0;
#pragma unroll
        for (int channel = lane; channel < kHeadDim; channel += kWarpSize) {
            score += static_cast<float>(vectors[head][channel]) * static_cast<float>(vectors[kKeyIndex][channel]);
        }
        score = reduce_lanes(score, Sum{}) * score_scale;
        if (lane == 0) new_scores[head] = split == 0 ? score : kMaskedScore;
    }
    __syncthreads();

    for (int element = threadIdx.x; element < head_count * kHeadDim; element += kDecodeThreadCount) {
        const int head = element / kHeadDim, channel = element % kHeadDim;
        maximum = new_scores[head];
        for (const auto& statistics : warp_statistics) maximum = fmaxf(maximum, statistics[head].x);
        // A split with no key gets a sum of 1, an output of 0, and a log-sum that gives it no weight.
        weight_sum = compute_exp2(new_scores[head] - maximum);
        float output = weight_sum * static_cast<float>(vectors[kValueIndex][channel]);
#pragma unroll
        for (int source = 0; source < kDecodeWarpCount; ++source) {
            const float2 statistics = warp_statistics[source][head];
            const float weight = compute_exp2(statistics.x - maximum);
            weight_sum += weight * statistics.y, output += weight * warp_outputs[source][head][channel];
        }
        const int64_t row_head = int64_t{row} * params.head_count + first_head + head;
        const int64_t split_offset = int64_t{split} * gridDim.x * params.head_count;
        static_cast<T*>(params.output)[(split_offset + row_head) * kHeadDim + channel] = __fdividef(output, weight_sum);
        if (channel == 0) params.split_log_sums[row_head * kMaxSplitCount + split] = maximum + __log2f(weight_sum);
    }
}

#define DEFINE_ATTENTION(T, suffix, kHeadDim)                                                          \
    extern "C" __global__ void __launch_bounds__(kDecodeThreadCount, 2)                                \
        decode_attention_##kHeadDim##_##suffix(const __grid_constant__ DecodeAttentionParams params) { \
        run_attention<T, kHeadDim>(params);                                                            \
    }
#define DEFINE_ATTENTIONS(T, suffix) \
    DEFINE_ATTENTION(T, suffix, 32)  \
    DEFINE_ATTENTION(T, suffix, 64)  \
    DEFINE_ATTENTION(T, suffix, 96)  \
    DEFINE_ATTENTION(T, suffix, 128)
FOR_EACH_OPERAND_TYPE(DEFINE_ATTENTIONS)
