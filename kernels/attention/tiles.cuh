// What the attention kernels share: parameters, tile sizes, the mask, the order of blocks, and copies of tiles.
//
// A block keeps a tile of "resident" rows in shared memory (queries; keys in the kernel for dK and dV), and streams
// the rows of the other side past it, in two stages if they fit. Rows past the end of a sequence are zeros, which add
// nothing to any sum, and their results are not stored.
#pragma once
#include "../common/dropout.cuh"
#include "../common/packet.cuh"
#include "../common/tensor_core.cuh"

// The queries, or the keys with their values. The two sides may be columns of one tensor, or be packed apart.
template <typename T>
struct SideParams {
    const T* rows;  // a token's row starts with the query heads, or with the key heads and then the value heads
    T* gradient;    // shaped like `rows`; for the backward pass
    const uint32_t* sequence_offsets;
    int row_stride;
    int reach;  // how far past its own position a token of this side is paired with the other side, at most 2^30
};

template <typename T>
struct AttentionParams {
    T* output;           // [query_count, head_count, head_dim]
    float* log_sum_exp;  // [head_count, query_count]
    // These two are for the backward pass, and shaped like `log_sum_exp` and `output`.
    float* row_dots;
    const T* output_gradient;
    SideParams<T> queries, keys;
    DropoutParams dropout;
    int query_count, sequence_count, head_count, kv_head_count;
    int tile_count;    // of the longest sequence
    int section_size;  // see `BlockTask`
    float scale;
    int padding;
};
static_assert(sizeof(AttentionParams<float>) == 152);

// `Tiles::new` in attention.rs mirrors these sizes. A wide tile gives a warp 32 rows instead of 16, which halves
// the reads of shared memory for each product. The float32 tiles fit in 64 KiB.
template <typename Operand, int kHeadDim_, bool kIsWide, bool kHasDropout_, bool kIsBackward>
struct AttentionTiles {
    using T = Operand;
    static constexpr bool kIsFloat = std::is_same_v<T, float>;
    static constexpr int kHeadDim = kHeadDim_;
    static constexpr bool kHasDropout = kHasDropout_;
    // A warp's sums take half of its registers, and its rows much of the shared memory.
    static constexpr bool kIsLong = kHeadDim > 128;
    static constexpr int kWarpCount = (kIsFloat && kHeadDim > 64 ? 2 : 4) / (kIsLong && kIsBackward ? 2 : 1);
    static constexpr int kStageCount = kIsFloat && kIsLong ? 1 : 2;
    static constexpr int kThreadCount = kWarpCount * kWarpSize;
    static constexpr int kFragmentCount = kIsWide ? 2 : 1;
    static constexpr int kWarpRowCount = 16 * kFragmentCount;
    static constexpr int kResidentRowCount = kWarpCount * kWarpRowCount;
    static constexpr bool kIsShortOfRegisters =
        kIsBackward ? kIsWide || kHasDropout || kHeadDim > 64 : kIsWide&& kHeadDim > 96;
    static constexpr int kStepRowCount =
        kIsFloat ? (kHeadDim > 96 ? 8 : 16) : (kIsShortOfRegisters ? 32 : 64) / (kIsLong ? 2 : 1);
    // An odd number of packets, so that 8 consecutive rows cover all banks.
    static constexpr int kRowStride = kHeadDim + kPacketLength<T>;
    static constexpr int kResidentSize = kResidentRowCount * kRowStride;
    static constexpr int kStepSize = kStepRowCount * kRowStride;
};

// Expands `define(type, head_dim, is_wide, has_dropout, suffix)` for the variants that both passes have. Only Laya's
// head has dropout, and its head_dim is below 128.
// clang-format off
#define FOR_EACH_VARIANT(define, T, suffix)         \
    define(T, 32, false, false, 32_##suffix)        \
    define(T, 64, false, false, 64_##suffix)        \
    define(T, 96, false, false, 96_##suffix)        \
    define(T, 128, false, false, 128_##suffix)      \
    define(T, 256, false, false, 256_##suffix)      \
    define(T, 32, false, true, dropout_32_##suffix) \
    define(T, 64, false, true, dropout_64_##suffix) \
    define(T, 96, false, true, dropout_96_##suffix)
// clang-format on

// Positions in a sequence, from `begin` up to but excluding `end`.
struct Span {
    int begin, end;
};

// Resident row r is paired with the streamed columns from r - `before` to r + `after`. This describes causal,
// windowed and bidirectional attention, and their transposes.
struct BandMask {
    int row_count, column_count, before, after;

    __device__ Span get_visible_columns(Span rows) const {
        return {max(rows.begin - before, 0), min(rows.end + after, column_count)};
    }

    __device__ bool is_within_band(Span rows, Span columns) const {
        return columns.begin >= rows.end - 1 - before && columns.end <= rows.begin + 1 + after;
    }

    // `columns` must start within the sequence.
    __device__ bool is_any_visible(Span rows, Span columns) const {
        return rows.begin < row_count && columns.end > rows.begin - before && columns.begin < rows.end + after;
    }
};

// One sequence's rows of a tensor.
struct TokenRange {
    uint32_t first;
    int count;

    __device__ static TokenRange load(const uint32_t* offsets, uint32_t sequence) {
        return {offsets[sequence], static_cast<int>(offsets[sequence + 1] - offsets[sequence])};
    }
};

// One head of one sequence in global memory.
template <typename T>
struct HeadRows {
    T* start;
    int row_stride, length;

    __device__ T* get_row(int position) const { return start + int64_t{position} * row_stride; }
};

// The sequence, head and resident rows of a block. Blocks are ordered by sections of (sequence, head) pairs whose
// streamed rows fit in L2 together; within a section the tiles with the most causal steps come first.
template <typename Tiles>
struct BlockTask {
    int head;
    TokenRange queries, keys;
    BandMask mask;
    Span rows, warp_rows;

    __device__ BlockTask(const AttentionParams<typename Tiles::T>& params, bool are_rows_queries) {
        const uint32_t head_count = are_rows_queries ? params.head_count : params.kv_head_count;
        const uint32_t section_block_count = params.section_size * params.tile_count;
        const uint32_t first_pair = blockIdx.x / section_block_count * params.section_size;
        const uint32_t pair_count = min(params.section_size, params.sequence_count * head_count - first_pair);
        const uint32_t index = blockIdx.x % section_block_count, pair = first_pair + index % pair_count;
        const int tile = are_rows_queries ? params.tile_count - 1 - index / pair_count : index / pair_count;
        head = pair % head_count;
        queries = TokenRange::load(params.queries.sequence_offsets, pair / head_count);
        keys = TokenRange::load(params.keys.sequence_offsets, pair / head_count);
        mask = are_rows_queries ? BandMask{queries.count, keys.count, params.keys.reach, params.queries.reach}
                                : BandMask{keys.count, queries.count, params.queries.reach, params.keys.reach};
        rows = {tile * Tiles::kResidentRowCount, (tile + 1) * Tiles::kResidentRowCount};
        warp_rows.begin = rows.begin + threadIdx.x / kWarpSize * Tiles::kWarpRowCount;
        warp_rows.end = warp_rows.begin + Tiles::kWarpRowCount;
    }

    __device__ bool is_empty() const { return rows.begin >= mask.row_count; }

    // Returns the warp's rows of a resident tile.
    template <typename T>
    __device__ T* get_warp_rows(T* tile) const {
        return tile + threadIdx.x / kWarpSize * Tiles::kWarpRowCount * Tiles::kRowStride;
    }

    // Returns the offset of the sequence in `log_sum_exp` and `row_dots`.
    __device__ int64_t get_statistics_offset(const AttentionParams<typename Tiles::T>& params, int query_head) const {
        return int64_t{query_head} * params.query_count + queries.first;
    }
};

enum class Projection { kQuery, kKey, kValue, kOutput };

// Returns one head of the task's sequence in `tensor`, which holds `projection` or its gradient.
template <typename Tiles, typename T>
__device__ HeadRows<T> get_head_rows(const AttentionParams<typename Tiles::T>& params, const BlockTask<Tiles>& task,
                                     T* tensor, Projection projection, int head) {
    const bool is_key_side = projection == Projection::kKey || projection == Projection::kValue;
    const TokenRange tokens = is_key_side ? task.keys : task.queries;
    int row_stride = is_key_side ? params.keys.row_stride : params.queries.row_stride;
    if (projection == Projection::kOutput) row_stride = params.head_count * Tiles::kHeadDim;
    if (projection == Projection::kValue) head += params.kv_head_count;
    return {tensor + int64_t{tokens.first} * row_stride + head * Tiles::kHeadDim, row_stride, tokens.count};
}

// Starts a copy of a packet, or of zeros, to shared memory. sm_75 has no asynchronous copies.
template <typename T>
__device__ void start_packet_copy(T* target, const T* source, bool is_valid) {
#if __CUDA_ARCH__ >= 800
    start_copy(get_shared_address(target), source, is_valid);
#else
    Packet<T>::load_if(is_valid, source).store(target);
#endif
}

// As `start_packet_copy`, for data that has only the alignment of a float.
__device__ inline void start_float_copy(float* target, const float* source, bool is_valid) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(get_shared_address(target)), "l"(source),
                 "r"(is_valid ? 4 : 0)
                 : "memory");
#else
    *target = is_valid ? *source : 0.0f;
#endif
}

// Afterwards every copy of the block is visible, and the stage that was just read may be overwritten.
__device__ inline void finish_copies() {
#if __CUDA_ARCH__ >= 800
    commit_copies();
    wait_for_copies<0>();
#endif
    __syncthreads();
}

// Calls `visit(row, column)` for the packets of `kRowCount` rows that fall to `thread` of `kThreadCount`.
template <typename Tiles, int kRowCount, int kThreadCount, typename Visit>
__device__ void for_each_tile_packet(uint32_t thread, Visit visit) {
    constexpr int kLength = kPacketLength<typename Tiles::T>;
    constexpr int kLaneCount = Tiles::kHeadDim / kLength % 8 == 0 ? 8 : 4, kRowStep = kThreadCount / kLaneCount;
    static_assert(kRowCount % kRowStep == 0 && Tiles::kHeadDim % (kLaneCount * kLength) == 0);
    // On sm_75 a copy passes through registers, which would not hold all rows of a long head.
#pragma unroll(Tiles::kIsFloat&& Tiles::kIsLong ? 1 : kRowCount)
    for (int row = 0; row < kRowCount; row += kRowStep) {
#pragma unroll
        for (int column = 0; column < Tiles::kHeadDim; column += kLaneCount * kLength) {
            visit(row + static_cast<int>(thread / kLaneCount),
                  column + static_cast<int>(thread % kLaneCount) * kLength);
        }
    }
}

template <typename Tiles, int kRowCount, typename T>
__device__ void start_tile_copy(T* tile, const HeadRows<const T>& source, int first_position) {
    for_each_tile_packet<Tiles, kRowCount, Tiles::kThreadCount>(threadIdx.x, [&](int row, int column) {
        const int position = first_position + row;
        start_packet_copy(tile + row * Tiles::kRowStride + column,
                          source.get_row(min(position, source.length - 1)) + column, position < source.length);
    });
}

// Calls `visit()` for the step in `stage`, whose copies have finished, and `start_next(stage)` as soon as a stage is
// free. Returns the next step's stage, once its copies have finished.
template <typename Tiles, typename StartNext, typename Visit>
__device__ int run_step(int stage, StartNext start_next, Visit visit) {
    const int next_stage = (stage + 1) % Tiles::kStageCount;
    if constexpr (Tiles::kStageCount > 1) start_next(next_stage);
    visit();
    if constexpr (Tiles::kStageCount == 1) __syncthreads(), start_next(next_stage);
    finish_copies();
    return next_stage;
}

// The stages of keys and values that a block of queries streams.
template <typename Tiles>
struct KeyValueStream {
    using T = typename Tiles::T;
    T* stages;
    HeadRows<const T> keys, values;
    Span positions;

    __device__ KeyValueStream(const AttentionParams<T>& params, const BlockTask<Tiles>& task, T* stages)
        : stages(stages), positions(task.mask.get_visible_columns(task.rows)) {
        const int kv_head = task.head / (params.head_count / params.kv_head_count);
        keys = get_head_rows(params, task, params.keys.rows, Projection::kKey, kv_head);
        values = get_head_rows(params, task, params.keys.rows, Projection::kValue, kv_head);
        start_step(0, positions.begin);
    }

    __device__ void start_step(int stage, int first_key) const {
        start_tile_copy<Tiles, Tiles::kStepRowCount>(stages + 2 * stage * Tiles::kStepSize, keys, first_key);
        start_tile_copy<Tiles, Tiles::kStepRowCount>(stages + (2 * stage + 1) * Tiles::kStepSize, values, first_key);
    }

    // Calls `visit(positions, keys, values)` for each step that the warp attends to, while the next is copied.
    // The first step's copies must have finished.
    template <typename Visit>
    __device__ void for_each_step(const BlockTask<Tiles>& task, Visit visit) const {
#pragma unroll 1
        for (int begin = positions.begin, stage = 0; begin < positions.end; begin += Tiles::kStepRowCount) {
            const Span step = {begin, begin + Tiles::kStepRowCount};
            const auto start_next = [&](int next_stage) {
                if (step.end < positions.end) start_step(next_stage, step.end);
            };
            stage = run_step<Tiles>(stage, start_next, [&] {
                const T* key_tile = stages + 2 * stage * Tiles::kStepSize;
                if (task.mask.is_any_visible(task.warp_rows, step)) visit(step, key_tile, key_tile + Tiles::kStepSize);
            });
        }
    }
};
