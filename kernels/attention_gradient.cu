// The backward pass of flash attention. With probabilities P, recomputed from the log-sum-exp, and each query's
// D = dO . O:   dS = P (dO V^T - D),   dQ = scale dS K,   dK = scale dS^T Q,   dV = P^T dO.
// Dropout masks and scales dO V^T, and the P of dV.
// One kernel owns rows of dQ and another rows of dK and dV, so that no sum needs an atomic.
#include "attention/products.cuh"
#include "common/reduce.cuh"

// Returns dO . O at `position`, which the four lanes of a group share.
template <typename Tiles, typename T>
__device__ float compute_row_dot(const HeadRows<const T>& gradients, const HeadRows<T>& outputs, int position) {
    constexpr int kLength = kPacketLength<T>;
    const bool is_valid = position < outputs.length;
    float dot = 0.0f;
#pragma unroll(Tiles::kIsLong ? 4 : Tiles::kHeadDim)
    for (int first_column = 0; first_column < Tiles::kHeadDim; first_column += 4 * kLength) {
        const int column = first_column + get_lane_index() % 4 * kLength;
        const auto gradient = Packet<T>::load_if(is_valid, gradients.get_row(position) + column);
        const auto output = Packet<T>::load_if(is_valid, outputs.get_row(position) + column);
#pragma unroll
        for (int index = 0; index < kLength; ++index) dot += gradient[index] * output[index];
    }
    return reduce_lanes<4>(dot, Sum());
}

// Also writes `row_dots`, for the kernel below.
template <typename Tiles, typename T>
__device__ void backpropagate_queries(const AttentionParams<T>& params) {
    constexpr int kRowCount = Scores<Tiles>::kRowCount;
    const BlockTask<Tiles> task(params, true);
    if (task.is_empty()) return;
    extern __shared__ float4 shared_memory[];
    T *query_tile = reinterpret_cast<T*>(shared_memory), *gradient_tile = query_tile + Tiles::kResidentSize;
    const auto gradient_rows = get_head_rows(params, task, params.output_gradient, Projection::kOutput, task.head);
    start_tile_copy<Tiles, Tiles::kResidentRowCount>(
        query_tile, get_head_rows(params, task, params.queries.rows, Projection::kQuery, task.head), task.rows.begin);
    start_tile_copy<Tiles, Tiles::kResidentRowCount>(gradient_tile, gradient_rows, task.rows.begin);
    const KeyValueStream<Tiles> stream(params, task, gradient_tile + Tiles::kResidentSize);

    const auto output_rows = get_head_rows(params, task, params.output, Projection::kOutput, task.head);
    const int64_t head_offset = task.get_statistics_offset(params, task.head);
    float log_sums[kRowCount], dots[kRowCount];
#pragma unroll
    for (int row = 0; row < kRowCount; ++row) {
        const int position = task.warp_rows.begin + Scores<Tiles>::get_row(row);
        log_sums[row] = position < task.queries.count ? kLog2E * params.log_sum_exp[head_offset + position] : 0.0f;
        dots[row] = compute_row_dot<Tiles>(gradient_rows, output_rows, position);
    }
#pragma unroll
    for (int row = 0; row < kRowCount; ++row) {  // apart, so that the loads above do not wait for a store
        const int position = task.warp_rows.begin + Scores<Tiles>::get_row(row);
        if (position < task.queries.count && get_lane_index() % 4 == 0)
            params.row_dots[head_offset + position] = dots[row];
    }
    finish_copies();
    ResidentRows<Tiles, !Tiles::kIsLong> queries(task.get_warp_rows(query_tile)),
        gradients(task.get_warp_rows(gradient_tile));

    const float scale = params.scale * kLog2E;
    HeadSums<Tiles> query_gradients;
    stream.for_each_step(task, [&](Span positions, const T* keys, const T* values) {
        const ScoreDropout<Tiles> dropout(params.dropout, task, positions, task.head, true);
        auto scores = queries.multiply_transposed(keys);
        mask_scores<true, Tiles>(scores, task.mask, task.warp_rows, positions);
        auto score_gradients = gradients.multiply_transposed(values);
        score_gradients.for_each([&](float& gradient, int row, int column) {
            gradient = compute_exp2(fmaf(scores(row, column), scale, -log_sums[row])) *
                       (dropout.apply(gradient, row, column) - dots[row]);
        });
        accumulate_product<Tiles>(query_gradients, score_gradients, keys);
    });
    query_gradients.for_each([&](float& gradient, int, int) { gradient *= params.scale; });
    store_rows(get_head_rows(params, task, params.queries.gradient, Projection::kQuery, task.head), task,
               query_gradients, query_tile);
}

// What the kernel for dK and dV streams in one step.
template <typename Tiles>
struct QueryStage {
    using T = typename Tiles::T;
    T queries[Tiles::kStepSize], gradients[Tiles::kStepSize];
    float log_sums[Tiles::kStepRowCount], dots[Tiles::kStepRowCount];

    __device__ void start_copies(const AttentionParams<T>& params, const BlockTask<Tiles>& task, int head,
                                 int first_query) {
        start_tile_copy<Tiles, Tiles::kStepRowCount>(
            queries, get_head_rows(params, task, params.queries.rows, Projection::kQuery, head), first_query);
        start_tile_copy<Tiles, Tiles::kStepRowCount>(
            gradients, get_head_rows(params, task, params.output_gradient, Projection::kOutput, head), first_query);
        if (threadIdx.x >= Tiles::kStepRowCount) return;
        const int position = first_query + threadIdx.x, length = task.queries.count;
        const int64_t offset = task.get_statistics_offset(params, head) + min(position, length - 1);
        start_float_copy(log_sums + threadIdx.x, params.log_sum_exp + offset, position < length);
        start_float_copy(dots + threadIdx.x, params.row_dots + offset, position < length);
    }
};

// A block takes a tile of one KV head, and streams the queries of all heads of its group. The scores are
// transposed: a row is a key.
template <typename Tiles, bool kHasKeys, bool kHasValues, typename T>
__device__ void stream_queries(const AttentionParams<T>& params) {
    const BlockTask<Tiles> task(params, false);
    if (task.is_empty()) return;
    extern __shared__ float4 shared_memory[];
    T *key_tile = reinterpret_cast<T*>(shared_memory), *value_tile = key_tile + Tiles::kResidentSize;
    auto* stages = reinterpret_cast<QueryStage<Tiles>*>(value_tile + Tiles::kResidentSize);
    start_tile_copy<Tiles, Tiles::kResidentRowCount>(
        key_tile, get_head_rows(params, task, params.keys.rows, Projection::kKey, task.head), task.rows.begin);
    start_tile_copy<Tiles, Tiles::kResidentRowCount>(
        value_tile, get_head_rows(params, task, params.keys.rows, Projection::kValue, task.head), task.rows.begin);
    const Span queries = task.mask.get_visible_columns(task.rows);
    const int group_size = params.head_count / params.kv_head_count, end_head = (task.head + 1) * group_size;
    int head = task.head * group_size, next_query = queries.begin;
    stages[0].start_copies(params, task, head, next_query);
    finish_copies();
    ResidentRows<Tiles, Tiles::kFragmentCount * Tiles::kHeadDim <= (Tiles::kHasDropout ? 64 : 96)> keys(
        task.get_warp_rows(key_tile)),
        values(task.get_warp_rows(value_tile));

    const float scale = params.scale * kLog2E;
    HeadSums<Tiles> key_gradients, value_gradients;
#pragma unroll 1
    for (int stage_index = 0; head < end_head;) {
        const Span positions = {next_query, next_query + Tiles::kStepRowCount};
        const int step_head = head;
        next_query = positions.end;
        if (next_query >= queries.end) next_query = queries.begin, ++head;
        const auto start_next = [&](int next_index) {
            if (head < end_head) stages[next_index].start_copies(params, task, head, next_query);
        };
        stage_index = run_step<Tiles>(stage_index, start_next, [&] {
            if (!task.mask.is_any_visible(task.warp_rows, positions)) return;
            const QueryStage<Tiles>& stage = stages[stage_index];
            const ScoreDropout<Tiles> dropout(params.dropout, task, positions, step_head, false);
            auto scores = keys.multiply_transposed(stage.queries);
            mask_scores<false, Tiles>(scores, task.mask, task.warp_rows, positions);
            const auto read_column = [&](const float* values, int column) {
                const float2 pair = *reinterpret_cast<const float2*>(values + scores.get_column(column / 2 * 2));
                return column % 2 ? pair.y : pair.x;
            };
            scores.for_each([&](float& score, int, int column) {
                score = compute_exp2(fmaf(score, scale, -kLog2E * read_column(stage.log_sums, column)));
            });
            auto weights = scores;
            weights.for_each([&](float& weight, int row, int column) { weight = dropout.apply(weight, row, column); });
            if constexpr (kHasValues) accumulate_product<Tiles>(value_gradients, weights, stage.gradients);
            if constexpr (!kHasKeys) return;
            auto score_gradients = values.multiply_transposed(stage.gradients);
            score_gradients.for_each([&](float& gradient, int row, int column) {
                gradient =
                    scores(row, column) * (dropout.apply(gradient, row, column) - read_column(stage.dots, column));
            });
            accumulate_product<Tiles>(key_gradients, score_gradients, stage.queries);
        });
    }
    const auto get_rows = [&](Projection projection) {
        return get_head_rows(params, task, params.keys.gradient, projection, task.head);
    };
    key_gradients.for_each([&](float& gradient, int, int) { gradient *= params.scale; });
    if constexpr (kHasKeys) store_rows(get_rows(Projection::kKey), task, key_gradients, key_tile);
    if constexpr (kHasValues) store_rows(get_rows(Projection::kValue), task, value_gradients, value_tile);
}

// The registers hold only one gradient of a long head, so `blockIdx.y` chooses between dK and dV.
template <typename Tiles, typename T>
__device__ void backpropagate_keys_and_values(const AttentionParams<T>& params) {
    if constexpr (Tiles::kIsLong) {
        blockIdx.y == 0 ? stream_queries<Tiles, true, false>(params) : stream_queries<Tiles, false, true>(params);
    } else {
        stream_queries<Tiles, true, true>(params);
    }
}

#define DEFINE_KERNELS(T, head_dim, is_wide, has_dropout, suffix)                                       \
    extern "C" __global__ void __launch_bounds__(                                                       \
        AttentionTiles<T, head_dim, is_wide, has_dropout, true>::kThreadCount, 2)                       \
        backpropagate_queries_##suffix(const __grid_constant__ AttentionParams<T> params) {             \
        backpropagate_queries<AttentionTiles<T, head_dim, is_wide, has_dropout, true>>(params);         \
    }                                                                                                   \
    extern "C" __global__ void __launch_bounds__(                                                       \
        AttentionTiles<T, head_dim, is_wide, has_dropout, true>::kThreadCount, 2)                       \
        backpropagate_keys_and_values_##suffix(const __grid_constant__ AttentionParams<T> params) {     \
        backpropagate_keys_and_values<AttentionTiles<T, head_dim, is_wide, has_dropout, true>>(params); \
    }
FOR_EACH_VARIANT(DEFINE_KERNELS, float, f32)
#if __CUDA_ARCH__ >= 800
FOR_EACH_VARIANT(DEFINE_KERNELS, bf16, bf16)
DEFINE_KERNELS(bf16, 64, true, false, wide_64_bf16)
#endif
