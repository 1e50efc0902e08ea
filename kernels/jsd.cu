// The generalized JSD, both KLs, the entropy, top-1 agreement and the gradient: one block a row, three passes.
//
// With student q, teacher p and m = beta p + (1 - beta) q, the gradient is proportional to g - q sum(g), where
// g is q - p at beta 0, q log(q / p) at beta 1, and q log(q / m) between them.
//
//   pass                    ex2  lg2 (mixture only)
//   1. softmax statistics   2.25
//   2. the sums             2    1
//   3. the gradient         2    1
//
// The start of the row stays in shared memory. Each pass walks the rest in the direction opposite to the previous
// one, so that it begins with what is still in L2. All logarithms are to base 2 until the results are written.
#include <cfloat>

#include "common/logits.cuh"
#include "common/reduce.cuh"

struct JsdTiles {
    static constexpr int kMaxThreadCount = 1024;
    // Packets of each model that a thread has in flight in the first pass.
    static constexpr int kLoadCount = 4;
};

struct DivergenceRow {
    float loss, forward_kl, reverse_kl, entropy, top1_agreement;
};

template <typename T>
struct JsdParams {
    DivergenceRow* results;
    T* student_logits;  // [gridDim.x, row_stride]; overwritten with the gradient, which is 0 past vocab_size
    const T* teacher_logits;
    int vocab_size, row_stride;
    int cached_count;  // packets of each model in shared memory
    int has_gradient;
    float beta, inverse_temperature, gradient_scale;
    int padding;
};
static_assert(sizeof(JsdParams<float>) == 56);

// Reduces several values over a block of any size with one barrier. Each instantiation may be called once.
template <typename Value, int kCount, typename Combine>
__device__ void reduce_once(Value (&values)[kCount], Combine combine) {
    __shared__ Value warp_values[kCount][JsdTiles::kMaxThreadCount / kWarpSize];
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
        const Value value = reduce_lanes(values[index], combine);
        if (get_lane_index() == 0) warp_values[index][threadIdx.x / kWarpSize] = value;
    }
    __syncthreads();
    const bool is_valid = get_lane_index() < blockDim.x / kWarpSize;
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
        values[index] = reduce_lanes(is_valid ? warp_values[index][get_lane_index()] : Value{}, combine);
    }
}

// One model's logits. A thread reads only the cached packets that it wrote itself, so the cache needs no barrier.
template <typename T>
struct LogitRow {
    static constexpr int kLength = kPacketLength<T>;
    const T* logits;
    T* cache;
    int vocab_size, cached_count;

    __device__ Packet<T> reload(int packet) const {
        if (packet < cached_count) return Packet<T>::load(cache + packet * kLength);
        return mask_padding(Packet<T>::load(logits + packet * kLength), packet, vocab_size);
    }

    // Returns the first index in `packet` that holds `value`.
    __device__ int find_value(int packet, float value) const {
        const auto values = Packet<T>::load(logits + packet * kLength);
        int first_index = 0;
#pragma unroll
        for (int index = kLength - 1; index >= 0; --index) first_index = values[index] == value ? index : first_index;
        return first_index;
    }
};

// Gives every thread the statistics of the whole row, for both models.
__device__ inline void merge_softmaxes(Softmax (&models)[2], float scale) {
    unsigned long long keys[2];
    float sums[2];
#pragma unroll
    for (int model = 0; model < 2; ++model)
        keys[model] = create_argmax_key(models[model].maximum, models[model].best_packet);
    reduce_once(keys, Maximum());
#pragma unroll
    for (int model = 0; model < 2; ++model) {
        const uint32_t bits = keys[model] >> 32;  // inverts `create_argmax_key`
        const float maximum = __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
        sums[model] = models[model].sum * compute_exp2((models[model].maximum - maximum) * scale);
        models[model].maximum = maximum;
        models[model].best_packet = get_argmax_index(keys[model]);
    }
    reduce_once(sums, Sum());
    models[0].sum = sums[0], models[1].sum = sums[1];
}

// Without the scaling of denormal arguments that __log2f has.
__device__ inline float compute_log2(float value) {
    float logarithm;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(value));
    return logarithm;
}

// What one vocabulary entry contributes. A pass computes only the fields that it reads.
struct Entry {
    float q, p, log_q;
    float difference;  // q - p
    float log_ratio;   // log(q / p)
    float log_q_over_m, log_p_over_m;
};

struct Comparison {
    float scale, beta, student_maximum, teacher_maximum, student_log_sum, teacher_log_sum;

    template <typename T>
    __device__ Entry compare(float student_logit, float teacher_logit) const {
        const float log_q = fmaf(student_logit - student_maximum, scale, -student_log_sum);
        const float log_p = fmaf(teacher_logit - teacher_maximum, scale, -teacher_log_sum);
        if constexpr (std::is_same_v<T, float>) {
            const float logit_difference = (student_logit - teacher_logit) - (student_maximum - teacher_maximum);
            return compare_precisely(log_q, log_p, fmaf(logit_difference, scale, teacher_log_sum - student_log_sum));
        } else {
            const float q = compute_exp2(log_q), p = compute_exp2(log_p);
            // FLT_MIN keeps the logarithm finite where both probabilities underflow.
            const float log_m = compute_log2(fmaf(beta, p, fmaf(1.0f - beta, q, FLT_MIN)));
            return {q, p, log_q, q - p, log_q - log_p, log_q - log_m, log_p - log_m};
        }
    }

    // When the models nearly agree, the divergences are of second order in `log_ratio`, and the plain forms above
    // leave an error of 1e-7. Rounding logits to bfloat16 costs more than that, but float32 needs expm1 and log1p.
    __device__ Entry compare_precisely(float log_q, float log_p, float log_ratio) const {
        const bool is_student_larger = log_ratio > 0.0f;
        const float larger = compute_exp2(fmaxf(log_q, log_p)), ratio = compute_exp2(-fabsf(log_ratio));
        const float ratio_minus_one = expm1f(-kLn2 * fabsf(log_ratio));
        const float smaller_weight = is_student_larger ? beta : 1.0f - beta;
        const float larger_weight = is_student_larger ? 1.0f - beta : beta;
        const float log_m_over_larger = smaller_weight * ratio_minus_one > -0.5f
                                            ? kLog2E * log1pf(smaller_weight * ratio_minus_one)
                                            : compute_log2(fmaf(smaller_weight, ratio, larger_weight));
        return {is_student_larger ? larger : larger * ratio,
                is_student_larger ? larger * ratio : larger,
                log_q,
                (is_student_larger ? -larger : larger) * ratio_minus_one,
                log_ratio,
                fminf(log_ratio, 0.0f) - log_m_over_larger,
                fminf(-log_ratio, 0.0f) - log_m_over_larger};
    }

    // Returns g - q * offset.
    template <bool kIsMixture>
    __device__ float get_gradient_term(const Entry& entry, float offset) const {
        if (kIsMixture) return entry.q * (entry.log_q_over_m - offset);
        return beta == 0.0f ? entry.difference - entry.q * offset : entry.q * (entry.log_ratio - offset);
    }
};

template <bool kIsMixture, typename T>
__device__ void compute_divergence(const JsdParams<T>& params) {
    constexpr int kLength = kPacketLength<T>;
    extern __shared__ float4 shared_memory[];
    T* cache = reinterpret_cast<T*>(shared_memory);
    const int64_t offset = int64_t{blockIdx.x} * params.row_stride;  // rows x vocabulary can exceed 2^32
    const LogitRow<T> rows[2] = {{params.student_logits + offset, cache, params.vocab_size, params.cached_count},
                                 {params.teacher_logits + offset, cache + params.cached_count * kLength,
                                  params.vocab_size, params.cached_count}};
    const int thread_count = blockDim.x, packet_count = params.row_stride / kLength;
    const float scale = kLog2E * params.inverse_temperature, beta = params.beta;

    Softmax models[2];
    for (int first = threadIdx.x; first < packet_count; first += JsdTiles::kLoadCount * thread_count) {
        Packet<T> packets[JsdTiles::kLoadCount][2];
#pragma unroll
        for (int load = 0; load < 2 * JsdTiles::kLoadCount; ++load) {
            const int packet = first + load / 2 * thread_count, model = load % 2;
            packets[load / 2][model] = Packet<T>::load_if(packet < packet_count, rows[model].logits + packet * kLength);
        }
#pragma unroll
        for (int load = 0; load < 2 * JsdTiles::kLoadCount; ++load) {
            const int packet = first + load / 2 * thread_count, model = load % 2;
            if (packet >= packet_count) break;
            const auto values = mask_padding(packets[load / 2][model], packet, params.vocab_size);
            if (packet < params.cached_count) values.store(rows[model].cache + packet * kLength);
            models[model].add(values, packet, scale);
        }
    }
    merge_softmaxes(models, scale);
    if (threadIdx.x == 0) {  // before the next barrier, after which the logits are overwritten
        const int packet = models[0].best_packet;
        params.results[blockIdx.x].top1_agreement =
            packet == models[1].best_packet &&
            rows[0].find_value(packet, models[0].maximum) == rows[1].find_value(packet, models[1].maximum);
    }

    const Comparison comparison = {
        scale, beta, models[0].maximum, models[1].maximum, log2f(models[0].sum), log2f(models[1].sum)};
    const int round_count = (packet_count + thread_count - 1) / thread_count;
    enum { kMixtureLoss, kForwardKl, kReverseKl, kEntropy, kGradientTerm, kSumCount };
    float sums[kSumCount] = {};
#pragma unroll 1
    for (int packet = threadIdx.x + (round_count - 1) * thread_count; packet >= 0; packet -= thread_count) {
        if (packet >= packet_count) continue;
        const auto student = rows[0].reload(packet), teacher = rows[1].reload(packet);
#pragma unroll
        for (int index = 0; index < kLength; ++index) {
            const Entry entry = comparison.compare<T>(student[index], teacher[index]);
            // The differences sum to 0. With them no term is negative, and an error in a log-sum cancels.
            sums[kForwardKl] = fmaf(kLog2E, entry.difference, fmaf(-entry.p, entry.log_ratio, sums[kForwardKl]));
            sums[kReverseKl] = fmaf(-kLog2E, entry.difference, fmaf(entry.q, entry.log_ratio, sums[kReverseKl]));
            sums[kEntropy] -= entry.q * entry.log_q;
            const float term = comparison.get_gradient_term<kIsMixture>(entry, 0.0f);
            sums[kGradientTerm] += term;
            if (kIsMixture) {
                sums[kMixtureLoss] =
                    fmaf(beta * entry.p, entry.log_p_over_m, fmaf(1.0f - beta, term, sums[kMixtureLoss]));
            }
        }
    }
    reduce_once(sums, Sum());
    if (threadIdx.x == 0) {
        DivergenceRow& result = params.results[blockIdx.x];
        result.loss = kLn2 * (kIsMixture ? sums[kMixtureLoss] : beta == 0.0f ? sums[kForwardKl] : sums[kReverseKl]);
        result.forward_kl = kLn2 * sums[kForwardKl];
        result.reverse_kl = kLn2 * sums[kReverseKl];
        result.entropy = kLn2 * sums[kEntropy];
    }
    if (!params.has_gradient) return;

    const float factor = params.gradient_scale * params.inverse_temperature *
                         (kIsMixture     ? kLn2 * (1.0f - beta)
                          : beta == 0.0f ? 1.0f
                                         : kLn2);
    const int first_uncached_round = params.cached_count / thread_count;
#pragma unroll 1
    for (int round = first_uncached_round; round < first_uncached_round + round_count; ++round) {
        const int packet = threadIdx.x + (round < round_count ? round : round - round_count) * thread_count;
        if (packet >= packet_count) continue;
        const auto student = rows[0].reload(packet), teacher = rows[1].reload(packet);
        Packet<T>::generate([&](int index) {
            const Entry entry = comparison.compare<T>(student[index], teacher[index]);
            return factor * comparison.get_gradient_term<kIsMixture>(entry, sums[kGradientTerm]);
        }).store(params.student_logits + offset + packet * kLength);
    }
}

#define DEFINE_KERNELS(T, suffix)                                              \
    extern "C" __global__ void __launch_bounds__(JsdTiles::kMaxThreadCount, 1) \
        compute_jsd_##suffix(const __grid_constant__ JsdParams<T> params) {    \
        compute_divergence<true>(params);                                      \
    }                                                                          \
    extern "C" __global__ void __launch_bounds__(JsdTiles::kMaxThreadCount, 1) \
        compute_kl_##suffix(const __grid_constant__ JsdParams<T> params) {     \
        compute_divergence<false>(params);                                     \
    }
FOR_EACH_OPERAND_TYPE(DEFINE_KERNELS)
