// A block that scans a sequence works on a chunk of tokens in shared memory, while the next chunk's loads are in
// flight.
#pragma once
#include "rows.cuh"

struct ChunkTiles {
    static constexpr int kThreadCount = 128;
    static constexpr int kLength = 8;
};

// A thread's elements of a float32 tile of [kLength, width] in shared memory, which all lie in one column. `width` is a
// power of two, and the tile's columns from `column_count` on are padding.
template <int kMaxWidth>
struct TileShare {
    static constexpr int kCount =
        (ChunkTiles::kLength * kMaxWidth + ChunkTiles::kThreadCount - 1) / ChunkTiles::kThreadCount;

    int width, column, first_step, step_stride;
    bool is_valid;

    __device__ TileShare(int width, int column_count)
        : width(width),
          column(threadIdx.x % width),
          first_step(threadIdx.x / width),
          step_stride(ChunkTiles::kThreadCount / width),
          is_valid(column < column_count) {}

    // Calls `visit(index, step)` for the thread's elements in the tile's first `length` rows.
    template <typename Visit>
    __device__ void for_each_step(int length, Visit visit) const {
#pragma unroll
        for (int index = 0; index < kCount; ++index) {
            const int step = first_step + index * step_stride;
            if (step < min(length, ChunkTiles::kLength)) visit(index, step);
        }
    }

    // Calls `visit(row, step, offset in the tile)` for those that belong to the tensor's `rows`.
    template <typename Visit>
    __device__ void for_each_row(RowRange rows, Visit visit) const {
        for_each_step(is_valid ? rows.end - rows.start : 0,
                      [&](int, int step) { visit(rows.start + step, step, step * width + column); });
    }
};

// Moves the columns of `source` from `first_column` on into a tile, through registers.
template <typename T, int kMaxWidth>
struct TileLoader {
    // A copy: a struct that refers to its own member is kept in local memory.
    const TileShare<kMaxWidth> share;
    const Rows<T>& source;
    int first_column;
    T pending[TileShare<kMaxWidth>::kCount];

    // Starts to load the first chunk of `rows`. What lies outside them, or outside the tensor, is 0.
    __device__ void fetch(RowRange rows) {
#pragma unroll
        for (T& value : pending) value = T{};
        share.for_each_step(share.is_valid && source.start ? rows.end - rows.start : 0, [&](int index, int step) {
            pending[index] = source.at(rows.start + step, first_column + share.column);
        });
    }

    template <typename Transform>
    __device__ void stage(float* tile, Transform transform) const {
        share.for_each_step(ChunkTiles::kLength, [&](int index, int step) {
            tile[step * share.width + share.column] = transform(static_cast<float>(pending[index]));
        });
    }

    __device__ void stage(float* tile) const {
        stage(tile, [](float value) { return value; });
    }
};

template <typename T, int kMaxWidth>
__device__ TileLoader<T, kMaxWidth> create_loader(const TileShare<kMaxWidth>& share, const Rows<T>& source,
                                                  int first_column) {
    return {share, source, first_column};
}

// Calls the four phases on each chunk of `rows`, in order or in reverse: `fetch` starts the loads, `stage` stores them
// in shared memory, `compute` scans, and `finish` stores its results. No barrier separates `finish` from the next
// `stage`, so of the staged tiles it may read only the thread's own elements.
template <bool kIsReversed, typename Fetch, typename Stage, typename Compute, typename Finish>
__device__ void sweep_chunks(RowRange rows, Fetch fetch, Stage stage, Compute compute, Finish finish) {
    const int count = (rows.end - rows.start + ChunkTiles::kLength - 1) / ChunkTiles::kLength;
    const auto get_chunk = [&](int index) {
        const int start = rows.start + (kIsReversed ? count - 1 - index : index) * ChunkTiles::kLength;
        return RowRange{start, min(start + ChunkTiles::kLength, rows.end)};
    };
#pragma unroll 1
    for (int index = -1; index < count; ++index) {
        if (index >= 0) stage();
        if (index + 1 < count) fetch(get_chunk(index + 1));
        if (index < 0) continue;
        __syncthreads();  // the tiles are complete, and the previous results have been read
        compute(get_chunk(index));
        __syncthreads();  // the results are complete, and the tiles have been read
        finish(get_chunk(index));
    }
}

// Calls `advance(step)` for each token of `chunk`, in order or in reverse.
template <bool kIsReversed, typename Advance>
__device__ void for_each_token(RowRange chunk, Advance advance) {
    const int length = chunk.end - chunk.start;
#pragma unroll 1
    for (int index = 0; index < length; ++index) advance(kIsReversed ? length - 1 - index : index);
}
