// The forward pass of flash attention over packed sequences: a block takes a tile of one head's queries, and keeps
// a running softmax over the keys. Scores are scaled inside the exponent, to base 2.
#include "attention/products.cuh"
#include "common/reduce.cuh"

template <typename Tiles, typename T>
__device__ void apply_attention(const AttentionParams<T>& params) {
    constexpr int kRowCount = Scores<Tiles>::kRowCount;
    const BlockTask<Tiles> task(params, true);
    if (task.is_empty()) return;
    extern __shared__ float4 shared_memory[];
    T* query_tile = reinterpret_cast<T*>(shared_memory);
    start_tile_copy<Tiles, Tiles::kResidentRowCount>(
        query_tile, get_head_rows(params, task, params.queries.rows, Projection::kQuery, task.head), task.rows.begin);
    const KeyValueStream<Tiles> stream(params, task, query_tile + Tiles::kResidentSize);
    finish_copies();
    ResidentRows<Tiles, Tiles::kFragmentCount * Tiles::kHeadDim <= 128> queries(task.get_warp_rows(query_tile));

    const float scale = params.scale * kLog2E;
    HeadSums<Tiles> outputs;
    float maxima[kRowCount], sums[kRowCount] = {};  // a sum covers only the lane's columns until the end
#pragma unroll
    for (float& maximum : maxima) maximum = kMaskedScore;
    stream.for_each_step(task, [&](Span positions, const T* keys, const T* values) {
        const ScoreDropout<Tiles> dropout(params.dropout, task, positions, task.head, true);
        auto scores = queries.multiply_transposed(keys);
        mask_scores<true, Tiles>(scores, task.mask, task.warp_rows, positions);
        float step_maxima[kRowCount] = {}, corrections[kRowCount];
        scores.for_each([&](float score, int row, int column) {
            step_maxima[row] = column == 0 ? score : fmaxf(step_maxima[row], score);
        });
#pragma unroll
        for (int row = 0; row < kRowCount; ++row) {
            const float maximum = fmaxf(maxima[row], scale * reduce_lanes<4>(step_maxima[row], Maximum()));
            corrections[row] = compute_exp2(maxima[row] - maximum);
            maxima[row] = maximum;
            sums[row] *= corrections[row];
        }
        outputs.for_each([&](float& output, int row, int) { output *= corrections[row]; });
        scores.for_each([&](float& score, int row, int column) {
            score = compute_exp2(fmaf(score, scale, -maxima[row]));
            sums[row] += score;
            if (dropout.is_dropped(row, column)) score = 0.0f;
        });
        accumulate_product<Tiles>(outputs, scores, values);
    });

    float inverse_sums[kRowCount];
#pragma unroll
    for (int row = 0; row < kRowCount; ++row) {
        const float sum = reduce_lanes<4>(sums[row], Sum());
        inverse_sums[row] = __fdividef(Tiles::kHasDropout ? params.dropout.scale : 1.0f, sum);
        const int position = task.warp_rows.begin + outputs.get_row(row);
        if (position < task.queries.count && get_lane_index() % 4 == 0) {
            params.log_sum_exp[task.get_statistics_offset(params, task.head) + position] =
                kLn2 * (maxima[row] + __log2f(sum));
        }
    }
    outputs.for_each([&](float& output, int row, int) { output *= inverse_sums[row]; });
    store_rows(get_head_rows(params, task, params.output, Projection::kOutput, task.head), task, outputs, query_tile);
}

#define DEFINE_KERNEL(T, head_dim, is_wide, has_dropout, suffix)                           \
    extern "C" __global__ void __launch_bounds__(                                          \
        AttentionTiles<T, head_dim, is_wide, has_dropout, false>::kThreadCount, 2)         \
        apply_attention_##suffix(const __grid_constant__ AttentionParams<T> params) {      \
        apply_attention<AttentionTiles<T, head_dim, is_wide, has_dropout, false>>(params); \
    }
FOR_EACH_VARIANT(DEFINE_KERNEL, float, f32)
#if __CUDA_ARCH__ >= 800
FOR_EACH_VARIANT(DEFINE_KERNEL, bf16, bf16)
DEFINE_KERNEL(bf16, 64, true, false, wide_64_bf16)
DEFINE_KERNEL(bf16, 96, true, false, wide_96_bf16)
DEFINE_KERNEL(bf16, 128, true, false, wide_128_bf16)
#endif
