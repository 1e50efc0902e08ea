// The two matrix products of a warp. bfloat16 uses the tensor cores; float32 computes the same fragments with plain
// multiplications, so that one kernel body serves both.
#pragma once
#include "tiles.cuh"

// A float32 matrix of the warp's rows, in the layout of `mma` results. A lane holds `kRowCount` of the rows, and
// shares them with the three other lanes of its group.
template <typename Tiles, int kColumnCount>
struct Fragments {
    static constexpr int kRowCount = 2 * Tiles::kFragmentCount;
    float values[Tiles::kFragmentCount][kColumnCount / 8][4] = {};

    // These turn a lane's row and column indices into the warp's.
    __device__ static int get_row(int row) { return get_row_offset(row) + get_lane_index() / 4; }
    __device__ static int get_column(int column) { return get_column_offset(column) + get_lane_index() % 4 * 2; }
    __device__ static int get_row_offset(int row) { return 8 * row; }
    __device__ static int get_column_offset(int column) { return column / 2 * 8 + column % 2; }

    __device__ float& operator()(int row, int column) { return values[row / 2][column / 2][row % 2 * 2 + column % 2]; }

    // Calls `visit(value, row, column)` with the lane's indices.
    template <typename Visit>
    __device__ void for_each(Visit visit) {
#pragma unroll
        for (int column = 0; column < kColumnCount / 4; ++column) {
#pragma unroll
            for (int row = 0; row < kRowCount; ++row) visit((*this)(row, column), row, column);
        }
    }
};

template <typename Tiles>
using Scores = Fragments<Tiles, Tiles::kStepRowCount>;
template <typename Tiles>
using HeadSums = Fragments<Tiles, Tiles::kHeadDim>;

// The warp's resident rows as a left operand. With `kIsCached`, bfloat16 rows are kept in registers.
template <typename Tiles, bool kIsCached, typename T = typename Tiles::T>
struct ResidentRows;

template <typename Tiles, bool kIsCached>
struct ResidentRows<Tiles, kIsCached, float> {
    const float* rows;

    __device__ explicit ResidentRows(const float* rows) : rows(rows) {}

    // Returns rows * tile^T.
    __device__ Scores<Tiles> multiply_transposed(const float* tile) const {
        Scores<Tiles> scores;
#pragma unroll(Tiles::kHeadDim > 64 ? 2 : 4)
        for (int inner = 0; inner < Tiles::kHeadDim; inner += kQuadLength) {
            scores.for_each([&](float& score, int row, int column) {
                const auto left = Quad<float>::load(rows + scores.get_row(row) * Tiles::kRowStride + inner);
                const auto right = Quad<float>::load(tile + scores.get_column(column) * Tiles::kRowStride + inner);
#pragma unroll
                for (int index = 0; index < kQuadLength; ++index) score += left[index] * right[index];
            });
        }
        return scores;
    }
};

// sums += weights * tile.
template <typename Tiles>
__device__ void accumulate_product(HeadSums<Tiles>& sums, Scores<Tiles>& weights, const float* tile) {
#pragma unroll 1
    for (int owner = 0; owner < 4; ++owner) {  // the lane of the group that holds the weights
#pragma unroll
        for (int inner = 0; inner < Tiles::kStepRowCount / 4; ++inner) {
            const float* tile_row = tile + (inner / 2 * 8 + inner % 2 + 2 * owner) * Tiles::kRowStride;
            float row_weights[sums.kRowCount];
#pragma unroll
            for (int row = 0; row < sums.kRowCount; ++row) {
                row_weights[row] = __shfl_sync(kFullMask, weights(row, inner), get_lane_index() / 4 * 4 + owner);
            }
            sums.for_each([&](float& sum, int row, int column) {
                const float2 pair = *reinterpret_cast<const float2*>(tile_row + sums.get_column(column / 2 * 2));
                sum += row_weights[row] * (column % 2 ? pair.y : pair.x);
            });
        }
    }
}

#if __CUDA_ARCH__ >= 800

template <typename Tiles>
__device__ uint32_t get_tile_address(const bf16* tile, int row, int column) {
    return get_shared_address(tile) + (row * Tiles::kRowStride + column) * sizeof(bf16);
}

// Loads the 16 x 16 block (`block_row`, `block_column`), from a lane's address within block (0, 0).
template <typename Tiles, bool kTranspose = false>
__device__ void load_block(uint32_t (&fragments)[4], uint32_t lane_address, int block_row, int block_column) {
    load_matrices<kTranspose>(fragments,
                              lane_address + 16 * (block_row * Tiles::kRowStride + block_column) * sizeof(bf16));
}

template <typename Tiles, bool kIsCached>
struct ResidentRows<Tiles, kIsCached, bf16> {
    static constexpr int kBlockCount = Tiles::kHeadDim / 16;
    uint32_t address;
    uint32_t blocks[kBlockCount][Tiles::kFragmentCount][4];

    __device__ explicit ResidentRows(const bf16* rows)
        : address(get_tile_address<Tiles>(rows, get_lane_index() % 16, get_lane_index() / 16 * 8)) {
#pragma unroll
        for (int inner = 0; inner < kBlockCount && kIsCached; ++inner) load_blocks(inner);
    }

    __device__ void load_blocks(int inner) {
#pragma unroll
        for (int row = 0; row < Tiles::kFragmentCount; ++row)
            load_block<Tiles>(blocks[inner][row], address, row, inner);
    }

    __device__ Scores<Tiles> multiply_transposed(const bf16* tile) {
        const int lane = get_lane_index();
        const uint32_t tile_address = get_tile_address<Tiles>(tile, lane % 8 + lane / 16 * 8, lane / 8 % 2 * 8);
        Scores<Tiles> scores;
#pragma unroll
        for (int inner = 0; inner < kBlockCount; ++inner) {
            if constexpr (!kIsCached) load_blocks(inner);
#pragma unroll
            for (int column = 0; column < Tiles::kStepRowCount / 16; ++column) {
                uint32_t right[4];
                load_block<Tiles>(right, tile_address, column, inner);
#pragma unroll
                for (int row = 0; row < Tiles::kFragmentCount; ++row) {
                    accumulate_mma(scores.values[row][2 * column], blocks[inner][row], right[0], right[1]);
                    accumulate_mma(scores.values[row][2 * column + 1], blocks[inner][row], right[2], right[3]);
                }
            }
        }
        return scores;
    }
};

// sums += weights * tile, with the weights rounded to bfloat16.
template <typename Tiles>
__device__ void accumulate_product(HeadSums<Tiles>& sums, Scores<Tiles>& weights, const bf16* tile) {
    const uint32_t tile_address = get_tile_address<Tiles>(tile, get_lane_index() % 16, get_lane_index() / 16 * 8);
#pragma unroll
    for (int inner = 0; inner < Tiles::kStepRowCount / 16; ++inner) {
        uint32_t left[Tiles::kFragmentCount][4];
#pragma unroll
        for (int row = 0; row < Tiles::kFragmentCount; ++row) {
            const auto &low = weights.values[row][2 * inner], &high = weights.values[row][2 * inner + 1];
            left[row][0] = pack_bf16(low[0], low[1]), left[row][1] = pack_bf16(low[2], low[3]);
            left[row][2] = pack_bf16(high[0], high[1]), left[row][3] = pack_bf16(high[2], high[3]);
        }
#pragma unroll
        for (int column = 0; column < Tiles::kHeadDim / 16; ++column) {
            uint32_t right[4];
            load_block<Tiles, true>(right, tile_address, inner, column);
#pragma unroll
            for (int row = 0; row < Tiles::kFragmentCount; ++row) {
                accumulate_mma(sums.values[row][2 * column], left[row], right[0], right[1]);
                accumulate_mma(sums.values[row][2 * column + 1], left[row], right[2], right[3]);
            }
        }
    }
}

#endif

// Masks the scores of the warp's `rows` against the streamed `columns`. Only tiles on an edge of the band pay for it.
// A window may hide a whole step from a row, so a masked score is minus infinity: below any running maximum.
template <bool kAreRowsQueries, typename Tiles>
__device__ void mask_scores(Scores<Tiles>& scores, const BandMask& mask, Span rows, Span columns) {
    // Bounds are relative to the lane's first element, so that they are compared with constants, many of them equal.
    const int first_column = columns.begin + scores.get_column(0);
    if (!mask.is_within_band(rows, columns)) {
        const int diagonal = rows.begin + scores.get_row(0) - first_column;
        scores.for_each([&](float& score, int row, int column) {
            const int offset = scores.get_column_offset(column) - scores.get_row_offset(row);
            if (offset < diagonal - mask.before || offset > diagonal + mask.after) score = -INFINITY;
        });
    }
    // A key past the end of the sequence would add to the softmax's sum, unless a causal band has hidden it.
    // Such a query adds nothing to any sum.
    if (kAreRowsQueries && mask.after > 0 && columns.end > mask.column_count) {
        scores.for_each([&](float& score, int, int column) {
            if (scores.get_column_offset(column) >= mask.column_count - first_column) score = -INFINITY;
        });
    }
}

// The dropout of one step's scores, which does nothing unless `Tiles::kHasDropout`.
template <typename Tiles>
struct ScoreDropout {
    const DropoutParams& params;
    DropoutMask mask;

    // `columns` starts at a multiple of 16. One call of Philox serves the lane's four elements of a 16 x 16 block
    // whose columns have the same parity.
    __device__ ScoreDropout(const DropoutParams& params, const BlockTask<Tiles>& task, Span columns, int query_head,
                            bool are_rows_queries)
        : params(params) {
        if constexpr (Tiles::kHasDropout) {
            static_assert(Tiles::kFragmentCount == 1 && Tiles::kStepRowCount % 16 == 0 && Tiles::kStepRowCount <= 64);
            const RandomKey random_key = params.rows[task.queries.first].key;
            const int row_position = task.warp_rows.begin + Scores<Tiles>::get_row(0);
#pragma unroll
            for (int draw = 0; draw < Tiles::kStepRowCount / 8; ++draw) {
                const int first_column = draw / 2 * 4 + draw % 2;
                const int column_position = columns.begin + Scores<Tiles>::get_column(first_column);
                const uint32_t query = are_rows_queries ? row_position : column_position;
                const uint32_t key = are_rows_queries ? column_position : row_position;
                const uint4 drawn = generate_words(random_key, {key, query, params.site, uint32_t(query_head)});
                const uint32_t words[] = {drawn.x, drawn.y, drawn.z, drawn.w};
#pragma unroll
                for (int word = 0; word < 4; ++word) {
                    const int row = are_rows_queries ? word / 2 : word % 2;
                    const int column = first_column + 2 * (are_rows_queries ? word % 2 : word / 2);
                    if (params.is_dropped(words[word])) mask.dropped_bits |= 1u << get_element(row, column);
                }
            }
        }
    }

    __device__ static int get_element(int row, int column) { return 2 * column + row; }
    __device__ bool is_dropped(int row, int column) const {
        return Tiles::kHasDropout && mask.is_dropped(get_element(row, column));
    }

    __device__ float apply(float value, int row, int column) const {
        return Tiles::kHasDropout ? mask.apply(params, get_element(row, column), value) : value;
    }
};

// Stores the warp's rows as whole packets, by way of its own rows of a resident tile, which it overwrites.
template <typename Tiles, typename T>
__device__ void store_rows(const HeadRows<T>& target, const BlockTask<Tiles>& task, HeadSums<Tiles>& sums, T* tile) {
    T* rows = task.get_warp_rows(tile);
    sums.for_each([&](float sum, int row, int column) {
        if (column % 2) return;
        T* pair = rows + sums.get_row(row) * Tiles::kRowStride + sums.get_column(column);
        if constexpr (Tiles::kIsFloat) {
            *reinterpret_cast<float2*>(pair) = make_float2(sum, sums(row, column + 1));
        } else {
            *reinterpret_cast<uint32_t*>(pair) = pack_bf16(sum, sums(row, column + 1));
        }
    });
    __syncwarp();
    for_each_tile_packet<Tiles, Tiles::kWarpRowCount, kWarpSize>(get_lane_index(), [&](int row, int column) {
        const int position = task.warp_rows.begin + row;
        const auto packet = Packet<T>::load(rows + row * Tiles::kRowStride + column);
        if (position < target.length) packet.store(target.get_row(position) + column);
    });
}
