// What the attention kernels share: parameters, tile sizes, the mask, the order of blocks, and copies of tiles.
//
// A block keeps a tile of "resident" rows in shared memory (queries; keys in the kernel for dK and dV), and streams
// the rows of the other side past it through two stages. Rows past the end of a sequence are zeros, which add
// nothing to any sum, and their results are not stored.
#pragma once
#include "../common/packet.cuh"
#include "../common/tensor_core.cuh"

template <typename T>
struct AttentionParams {
    T* output;           // [token_count, head_count, head_dim]
    float* log_sum_exp;  // [head_count, token_count]
    const T* qkv;        // [token_count, head_count + 2 * kv_head_count, head_dim]
    const uint32_t* sequence_offsets;
    // These three are for the backward pass, and shaped like `qkv`, `log_sum_exp` and `output`.
    T* qkv_gradient;
    float* row_dots;
    const T* output_gradient;
    int token_count, sequence_count, head_count, kv_head_count;
    int tile_count;    // of the longest sequence
    int section_size;  // see `BlockTask`
    float scale;
    int padding;
};
static_assert(sizeof(AttentionParams<float>) == 88);

// `Tiles::new` in attention.rs mirrors these sizes. A wide tile gives a warp 32 rows instead of 16, which halves
// the reads of shared memory for each product. The float32 tiles fit in 64 KiB.
template <typename Operand, int kHeadDim_, bool kIsWide, bool kIsBackward>
struct AttentionTiles {
    using T = Operand;
    static constexpr bool kIsFloat = std::is_same_v<T, float>;
    static constexpr int kHeadDim = kHeadDim_;
    static constexpr int kWarpCount = kIsFloat && kHeadDim > 64 ? 2 : 4;
    static constexpr int kThreadCount = kWarpCount * kWarpSize;
    static constexpr int kFragmentCount = kIsWide ? 2 : 1;
    static constexpr int kWarpRowCount = 16 * kFragmentCount;
    static constexpr int kResidentRowCount = kWarpCount * kWarpRowCount;
    static constexpr bool kIsShortOfRegisters = kIsBackward ? kIsWide || kHeadDim > 64 : kIsWide&& kHeadDim > 96;
    static constexpr int kStepRowCount = kIsFloat ? (kHeadDim > 96 ? 8 : 16) : (kIsShortOfRegisters ? 32 : 64);
    // An odd number of packets, so that 8 consecutive rows cover all banks.
    static constexpr int kRowStride = kHeadDim + kPacketLength<T>;
    static constexpr int kResidentSize = kResidentRowCount * kRowStride;
    static constexpr int kStepSize = kStepRowCount * kRowStride;
};

// Expands `define(type, head_dim, is_wide, suffix)` for the variants that both passes have.
#define FOR_EACH_HEAD_DIM(define, T, suffix)                                                              \
    define(T, 32, false, 32_##suffix) define(T, 64, false, 64_##suffix) define(T, 96, false, 96_##suffix) \
        define(T, 128, false, 128_##suffix)

// Positions in a sequence, from `begin` up to but excluding `end`.
struct Span {
    int begin, end;
};

// All that the kernels know of which keys a query attends to.
struct CausalMask {
    int length;

    __device__ bool is_visible(int query, int key) const { return key <= query; }
    __device__ Span get_visible_keys(Span queries) const { return {0, min(queries.end, length)}; }
    __device__ Span get_attending_queries(Span keys) const { return {keys.begin, length}; }
    __device__ bool is_all_visible(Span queries, Span keys) const { return is_visible(queries.begin, keys.end - 1); }

    __device__ bool is_any_visible(Span queries, Span keys) const {
        return max(queries.begin, keys.begin) < length && is_visible(queries.end - 1, keys.begin);
    }
};

// The sequence, head and resident rows of a block. Blocks are ordered by sections of (sequence, head) pairs whose
// streamed rows fit in L2 together; within a section the tiles with the most steps come first.
template <typename Tiles>
struct BlockTask {
    int head;
    int64_t first_token;
    CausalMask mask;
    Span rows, warp_rows;

    __device__ BlockTask(const AttentionParams<typename Tiles::T>& params, uint32_t head_count, bool is_last_first) {
        const uint32_t section_block_count = params.section_size * params.tile_count;
        const uint32_t first_pair = blockIdx.x / section_block_count * params.section_size;
        const uint32_t pair_count = min(params.section_size, params.sequence_count * head_count - first_pair);
        const uint32_t index = blockIdx.x % section_block_count, pair = first_pair + index % pair_count;
        const int tile = is_last_first ? params.tile_count - 1 - index / pair_count : index / pair_count;
        head = pair % head_count;
        first_token = params.sequence_offsets[pair / head_count];
        mask.length = params.sequence_offsets[pair / head_count + 1] - first_token;
        rows = {tile * Tiles::kResidentRowCount, (tile + 1) * Tiles::kResidentRowCount};
        warp_rows.begin = rows.begin + threadIdx.x / kWarpSize * Tiles::kWarpRowCount;
        warp_rows.end = warp_rows.begin + Tiles::kWarpRowCount;
    }

    __device__ bool is_empty() const { return rows.begin >= mask.length; }

    // Returns the warp's rows of a resident tile.
    template <typename T>
    __device__ T* get_warp_rows(T* tile) const {
        return tile + threadIdx.x / kWarpSize * Tiles::kWarpRowCount * Tiles::kRowStride;
    }
};

// One head of one sequence in global memory.
template <typename T>
struct HeadRows {
    T* start;
    int row_stride, length;

    __device__ T* get_row(int position) const { return start + int64_t{position} * row_stride; }
};

// Returns head `head` of the task's sequence, in a tensor of `head_count` heads a token.
template <typename Tiles, typename T>
__device__ HeadRows<T> get_head_rows(const BlockTask<Tiles>& task, T* tensor, int head_count, int head) {
    return {tensor + (task.first_token * head_count + head) * Tiles::kHeadDim, head_count * Tiles::kHeadDim,
            task.mask.length};
}

enum class Projection { kQuery, kKey, kValue };

// For `qkv` and its gradient. `head` counts the heads of `projection`.
template <typename Tiles, typename T>
__device__ HeadRows<T> get_qkv_rows(const AttentionParams<typename Tiles::T>& params, const BlockTask<Tiles>& task,
                                    T* tensor, Projection projection, int head) {
    if (projection != Projection::kQuery) head += params.head_count;
    if (projection == Projection::kValue) head += params.kv_head_count;
    return get_head_rows(task, tensor, params.head_count + 2 * params.kv_head_count, head);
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
#pragma unroll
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

// The two stages of keys and values that a block of queries streams.
template <typename Tiles>
struct KeyValueStream {
    using T = typename Tiles::T;
    T* stages;
    HeadRows<const T> keys, values;
    Span positions;

    __device__ KeyValueStream(const AttentionParams<T>& params, const BlockTask<Tiles>& task, T* stages)
        : stages(stages), positions(task.mask.get_visible_keys(task.rows)) {
        const int kv_head = task.head / (params.head_count / params.kv_head_count);
        keys = get_qkv_rows(params, task, params.qkv, Projection::kKey, kv_head);
        values = get_qkv_rows(params, task, params.qkv, Projection::kValue, kv_head);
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
        for (int begin = positions.begin, stage = 0; begin < positions.end; begin += Tiles::kStepRowCount, stage ^= 1) {
            const Span step = {begin, begin + Tiles::kStepRowCount};
            if (step.end < positions.end) start_step(stage ^ 1, step.end);
            const T* key_tile = stages + 2 * stage * Tiles::kStepSize;
            if (task.mask.is_any_visible(task.warp_rows, step)) visit(step, key_tile, key_tile + Tiles::kStepSize);
            finish_copies();
        }
    }
};
