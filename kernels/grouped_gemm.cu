// One matrix product per expert, over slots whose offsets only the device knows.
#include "common/packet.cuh"
#include "common/tensor_core.cuh"

// As `MatmulForm`: left * right^T, left * right, and left^T * right added to a float32 output.
enum class Form { kForward, kInputGradient, kWeightGradient };

struct GroupedGemmParams {
    void* output;
    const void* left;
    const void* right;
    const uint32_t* expert_offsets;  // [expert_count + 1]
    int expert_count;
    int left_column_count, output_column_count;  // multiples of 8
    int padding;
};
static_assert(sizeof(GroupedGemmParams) == 48);

constexpr int kThreadCount = 128;

// An operand from the block's first output row or column on. "Outer" indices are the output's, and "inner" ones
// are summed over. Its rows in memory run along the inner index, unless `kIsTransposed`.
template <typename T, bool kIsTransposed_>
struct Operand {
    static constexpr bool kIsTransposed = kIsTransposed_;
    const T* start;
    int row_stride, outer_count, inner_count;

    // `row` and `column` are those in memory, within the step that starts at `first_inner`.
    __device__ bool contains(int first_inner, int row, int column) const {
        return (kIsTransposed ? column : row) < outer_count &&
               (kIsTransposed ? row : column) < inner_count - first_inner;
    }

    __device__ const T* get_address(int first_inner, int row, int column) const {
        return start + int64_t{first_inner} * (kIsTransposed ? row_stride : 1) + (row * row_stride + column);
    }
};

// The square output tile of a block. Column tiles vary fastest, so that neighbouring blocks share operands in L2.
template <typename T, Form kForm, int kTileSize>
struct BlockTask {
    static constexpr bool kIsAccumulated = kForm == Form::kWeightGradient;
    using Output = std::conditional_t<kIsAccumulated, float, T>;
    Operand<T, kForm == Form::kWeightGradient> left;
    Operand<T, kForm != Form::kForward> right;
    Output* output;
    int output_stride;

    __device__ explicit BlockTask(const GroupedGemmParams& params) : output_stride(params.output_column_count) {
        const int left_size = params.left_column_count, output_size = params.output_column_count;
        const uint32_t column_tile_count = (output_size + kTileSize - 1) / kTileSize;
        const int row_tile = blockIdx.x / column_tile_count, column = blockIdx.x % column_tile_count * kTileSize;
        const T *left_start = static_cast<const T*>(params.left), *right_start = static_cast<const T*>(params.right);
        const auto count_slots = [&](int expert, int64_t first_slot) -> int {
            return params.expert_offsets[expert + 1] - first_slot;
        };
        int64_t output_row;
        if constexpr (kForm == Form::kWeightGradient) {
            const int row_tile_count = (left_size + kTileSize - 1) / kTileSize;
            const int expert = row_tile / row_tile_count, row = row_tile % row_tile_count * kTileSize;
            const int64_t slot = params.expert_offsets[expert];
            left = {left_start + slot * left_size + row, left_size, left_size - row, count_slots(expert, slot)};
            right = {right_start + slot * output_size + column, output_size, output_size - column, left.inner_count};
            output_row = int64_t{expert} * left_size + row;
        } else {
            // Expert e's row tiles start at offset / kTileSize + e. That leaves room for them all without a prefix
            // sum, at the price of at most one empty tile an expert.
            const auto get_first_tile = [&](int expert) -> int {
                return params.expert_offsets[expert] / kTileSize + expert;
            };
            int expert = -1;
#pragma unroll 4
            for (int first = 0; first < params.expert_count; first += kWarpSize) {
                const int candidate = first + get_lane_index();
                const int first_tile = get_first_tile(min(candidate, params.expert_count));
                expert += __popc(__ballot_sync(kFullMask, first_tile <= row_tile));
            }
            output_row = params.expert_offsets[expert] + (row_tile - get_first_tile(expert)) * kTileSize;
            left = {left_start + output_row * left_size, left_size, count_slots(expert, output_row), left_size};
            const T* weight = right_start + int64_t{expert} * left_size * output_size;
            right =
                kForm == Form::kForward
                    ? decltype(right){weight + int64_t{column} * left_size, left_size, output_size - column, left_size}
                    : decltype(right){weight + column, output_size, output_size - column, left_size};
        }
        output = static_cast<Output*>(params.output) + output_row * output_size + column;
    }

    __device__ bool is_empty() const { return left.outer_count <= 0 || left.inner_count == 0; }
    __device__ bool contains(int row, int column) const { return row < left.outer_count && column < right.outer_count; }
    __device__ Output* get_output(int row, int column) const { return output + (row * output_stride + column); }
};

struct FloatTiles {
    static constexpr int kSize = 64, kStepSize = 16;
    // A thread computes 8 rows of 4 columns.
    static constexpr int kThreadRowCount = 8;
    static constexpr int kQuadCount = kSize * kStepSize / kQuadLength / kThreadCount;
    using Shared = float[kStepSize][kSize + kQuadLength];
};

// A step of a float32 operand, on its way through registers to shared memory, where a row is an inner index.
template <typename Source>
struct FloatStep {
    static constexpr int kRowQuadCount =
        (Source::kIsTransposed ? FloatTiles::kSize : FloatTiles::kStepSize) / kQuadLength;
    Quad<float> quads[FloatTiles::kQuadCount];

    __device__ static int get_row(int quad) { return (quad * kThreadCount + threadIdx.x) / kRowQuadCount; }
    __device__ static int get_column() { return threadIdx.x % kRowQuadCount * kQuadLength; }

    __device__ void load(const Source& source, int first_inner) {
#pragma unroll
        for (int quad = 0; quad < FloatTiles::kQuadCount; ++quad) {
            quads[quad] = Quad<float>::load_if(source.contains(first_inner, get_row(quad), get_column()),
                                               source.get_address(first_inner, get_row(quad), get_column()));
        }
    }

    __device__ void store(FloatTiles::Shared& tile) const {
#pragma unroll
        for (int quad = 0; quad < FloatTiles::kQuadCount; ++quad) {
            if constexpr (Source::kIsTransposed) {
                // Element by element, or nvcc keeps `quads` in local memory.
                const auto values = Quad<float>::generate([&](int index) { return quads[quad][index]; });
                values.store(&tile[get_row(quad)][get_column()]);
            } else {
#pragma unroll
                for (int index = 0; index < kQuadLength; ++index)
                    tile[get_column() + index][get_row(quad)] = quads[quad][index];
            }
        }
    }
};

template <Form kForm>
__device__ void multiply_floats(const GroupedGemmParams& params) {
    using Tiles = FloatTiles;
    const BlockTask<float, kForm, Tiles::kSize> task(params);
    if (task.is_empty()) return;
    // Two stages, so that one barrier a step is enough.
    __shared__ __align__(16) Tiles::Shared left_tiles[2], right_tiles[2];
    FloatStep<decltype(task.left)> left_step;
    FloatStep<decltype(task.right)> right_step;
    left_step.load(task.left, 0), right_step.load(task.right, 0);
    constexpr int kRowThreadCount = Tiles::kSize / kQuadLength;
    const int first_row = threadIdx.x / kRowThreadCount * Tiles::kThreadRowCount;
    const int column = threadIdx.x % kRowThreadCount * kQuadLength;
    float sums[Tiles::kThreadRowCount][kQuadLength] = {};
    for (int first_inner = 0, stage = 0; first_inner < task.left.inner_count;
         first_inner += Tiles::kStepSize, stage ^= 1) {
        left_step.store(left_tiles[stage]), right_step.store(right_tiles[stage]);
        __syncthreads();
        left_step.load(task.left, first_inner + Tiles::kStepSize),
            right_step.load(task.right, first_inner + Tiles::kStepSize);
#pragma unroll 8
        for (int inner = 0; inner < Tiles::kStepSize; ++inner) {
            const auto right = Quad<float>::load(&right_tiles[stage][inner][column]);
#pragma unroll
            for (int row = 0; row < Tiles::kThreadRowCount; ++row) {
                const auto left =
                    Quad<float>::load(&left_tiles[stage][inner][first_row + row / kQuadLength * kQuadLength]);
#pragma unroll
                for (int index = 0; index < kQuadLength; ++index)
                    sums[row][index] += left[row % kQuadLength] * right[index];
            }
        }
    }
#pragma unroll
    for (int row = 0; row < Tiles::kThreadRowCount; ++row) {
        if (!task.contains(first_row + row, column)) return;
        float* output = task.get_output(first_row + row, column);
        const auto previous = Quad<float>::load_if(task.kIsAccumulated, output);
        Quad<float>::generate([&](int index) { return previous[index] + sums[row][index]; }).store(output);
    }
}

#define DEFINE_KERNEL(name, ...)                                  \
    extern "C" __global__ void __launch_bounds__(kThreadCount, 2) \
        name(const __grid_constant__ GroupedGemmParams params) {  \
        __VA_ARGS__(params);                                      \
    }
DEFINE_KERNEL(multiply_grouped_forward_64_f32, multiply_floats<Form::kForward>)
DEFINE_KERNEL(multiply_grouped_input_gradient_64_f32, multiply_floats<Form::kInputGradient>)
DEFINE_KERNEL(multiply_grouped_weight_gradient_64_f32, multiply_floats<Form::kWeightGradient>)

#if __CUDA_ARCH__ >= 800

// Two by two warps. The stages of the large tile take 96 KiB, which fits sm_86 and twice fits sm_90.
template <int kSize_>
struct TensorTiles {
    static constexpr int kSize = kSize_, kStepSize = 64;
    static constexpr int kStageCount = kSize == 128 ? 3 : 4;
    static constexpr int kWarpTileSize = kSize / 2;
    // Of 16 x 16 elements, along a side of a warp's tile.
    static constexpr int kBlockCount = kWarpTileSize / 16;
    static constexpr int kOperandByteCount = kSize * kStepSize * sizeof(bf16);
};

// The byte offset of an element in a shared tile. Packets are permuted by the row, so that a column of packets
// covers all banks without padding.
template <int kColumnCount>
__device__ uint32_t get_swizzled_offset(uint32_t row, uint32_t column) {
    return (row * kColumnCount + (column ^ (row % 8 * kVectorLength))) * sizeof(bf16);
}

// Calls `visit(row, column, offset)` for the thread's packets of a shared tile.
template <int kRowCount, int kColumnCount, typename Visit>
__device__ void for_each_tile_packet(Visit visit) {
    constexpr int kLaneCount = kColumnCount / kVectorLength, kRowStep = kThreadCount / kLaneCount;
    static_assert(kRowStep % 8 == 0, "a thread's packets must share one permutation");
    const int first_row = threadIdx.x / kLaneCount, column = threadIdx.x % kLaneCount * kVectorLength;
    const uint32_t offset = get_swizzled_offset<kColumnCount>(first_row, column);
#pragma unroll
    for (int row = 0; row < kRowCount; row += kRowStep) {
        visit(first_row + row, column, offset + row * kColumnCount * static_cast<uint32_t>(sizeof(bf16)));
    }
}

// A step of an operand in shared memory, in the orientation that it has in global memory.
template <typename Tiles, bool kIsTransposed>
struct SharedStep {
    static constexpr int kRowCount = kIsTransposed ? Tiles::kStepSize : Tiles::kSize;
    static constexpr int kColumnCount = kIsTransposed ? Tiles::kSize : Tiles::kStepSize;
    uint32_t address;

    __device__ void start_copies(const Operand<bf16, kIsTransposed>& source, int first_inner) const {
        for_each_tile_packet<kRowCount, kColumnCount>([&](int row, int column, uint32_t offset) {
            start_copy(address + offset, source.get_address(first_inner, row, column),
                       source.contains(first_inner, row, column));
        });
    }

    // Loads the warp's 16 x 16 blocks at `inner`. The four 8 x 8 matrices of a block advance first along the outer
    // index for a left operand of `mma`, and first along the inner index for a right one.
    template <bool kIsLeft>
    __device__ void load_blocks(uint32_t (&blocks)[Tiles::kBlockCount][4], int first_outer, int inner) const {
        const int lane = get_lane_index(), fast_offset = lane / 8 % 2 * 8, slow_offset = lane / 16 * 8;
        const int lane_outer = first_outer + (kIsLeft ? fast_offset : slow_offset);
        const int lane_inner = kIsLeft ? slow_offset : fast_offset;
        const uint32_t lane_offset = kIsTransposed
                                         ? get_swizzled_offset<kColumnCount>(lane_inner + lane % 8, lane_outer)
                                         : get_swizzled_offset<kColumnCount>(lane_outer + lane % 8, lane_inner);
#pragma unroll
        for (int block = 0; block < Tiles::kBlockCount; ++block) {
            const uint32_t row = kIsTransposed ? inner : 16 * block, column = kIsTransposed ? 16 * block : inner;
            // The lane's own column has no bit in common with `column`, so adding it is an exclusive or.
            const uint32_t offset = (lane_offset ^ column * 2) + row * kColumnCount * 2;
            load_matrices<kIsTransposed>(blocks[block], address + offset);
        }
    }
};

template <Form kForm, int kTileSize>
__device__ void multiply_on_tensor_cores(const GroupedGemmParams& params) {
    using Tiles = TensorTiles<kTileSize>;
    const BlockTask<bf16, kForm, kTileSize> task(params);
    if (task.is_empty()) return;
    extern __shared__ float4 shared_memory[];
    const uint32_t shared_address = get_shared_address(shared_memory);
    const auto get_left = [&](int stage) {
        return SharedStep<Tiles, kForm == Form::kWeightGradient>{shared_address + 2 * stage * Tiles::kOperandByteCount};
    };
    const auto get_right = [&](int stage) {
        return SharedStep<Tiles, kForm != Form::kForward>{shared_address + (2 * stage + 1) * Tiles::kOperandByteCount};
    };
    // Commits a group even past the end, so that the number of pending groups is constant.
    const auto start_step = [&](int stage, int first_inner) {
        if (first_inner < task.left.inner_count) {
            get_left(stage).start_copies(task.left, first_inner);
            get_right(stage).start_copies(task.right, first_inner);
        }
        commit_copies();
    };
#pragma unroll 1
    for (int stage = 0; stage < Tiles::kStageCount - 1; ++stage) start_step(stage, stage * Tiles::kStepSize);

    const int warp_row = threadIdx.x / kWarpSize / 2 * Tiles::kWarpTileSize;
    const int warp_column = threadIdx.x / kWarpSize % 2 * Tiles::kWarpTileSize;
    float sums[Tiles::kBlockCount][2 * Tiles::kBlockCount][4] = {};
    // Calls `visit(row, column, sum, next_sum)` for the lane's pairs of adjacent outputs.
    const auto for_each_pair = [&](auto visit) {
#pragma unroll
        for (int row = 0; row < 2 * Tiles::kBlockCount; ++row) {
#pragma unroll
            for (int column = 0; column < 2 * Tiles::kBlockCount; ++column) {
                float* pair = sums[row / 2][column] + row % 2 * 2;
                visit(warp_row + 8 * row + get_lane_index() / 4, warp_column + 8 * column + get_lane_index() % 4 * 2,
                      pair[0], pair[1]);
            }
        }
    };
    if constexpr (kForm == Form::kWeightGradient) {  // read while the first copies are in flight
        for_each_pair([&](int row, int column, float& sum, float& next_sum) {
            if (!task.contains(row, column)) return;
            const float2 previous = *reinterpret_cast<const float2*>(task.get_output(row, column));
            sum = previous.x, next_sum = previous.y;
        });
    }

    // On a ragged edge, a warp with no output only copies.
    const bool has_outputs = task.contains(warp_row, warp_column);
    int stage = 0, free_stage = Tiles::kStageCount - 1;
#pragma unroll 1
    for (int first_inner = 0; first_inner < task.left.inner_count; first_inner += Tiles::kStepSize) {
        wait_for_copies<Tiles::kStageCount - 2>();
        __syncthreads();  // this step has arrived, and every warp has read the previous one
        start_step(free_stage, first_inner + (Tiles::kStageCount - 1) * Tiles::kStepSize);
        if (has_outputs) {
#pragma unroll
            for (int inner = 0; inner < Tiles::kStepSize; inner += 16) {
                uint32_t left[Tiles::kBlockCount][4], right[Tiles::kBlockCount][4];
                get_left(stage).template load_blocks<true>(left, warp_row, inner);
                get_right(stage).template load_blocks<false>(right, warp_column, inner);
#pragma unroll
                for (int column = 0; column < Tiles::kBlockCount; ++column) {
#pragma unroll
                    for (int row = 0; row < Tiles::kBlockCount; ++row) {
                        accumulate_mma(sums[row][2 * column], left[row], right[column][0], right[column][1]);
                        accumulate_mma(sums[row][2 * column + 1], left[row], right[column][2], right[column][3]);
                    }
                }
            }
        }
        free_stage = stage;
        stage = stage + 1 < Tiles::kStageCount ? stage + 1 : 0;
    }

    if constexpr (kForm == Form::kWeightGradient) {
        for_each_pair([&](int row, int column, float sum, float next_sum) {
            if (task.contains(row, column))
                *reinterpret_cast<float2*>(task.get_output(row, column)) = make_float2(sum, next_sum);
        });
    } else {  // through shared memory, because a lane's pairs would fill half a sector
        char* tile = reinterpret_cast<char*>(shared_memory);
        __syncthreads();  // every warp has read the last step
        for_each_pair([&](int row, int column, float sum, float next_sum) {
            *reinterpret_cast<uint32_t*>(tile + get_swizzled_offset<kTileSize>(row, column)) = pack_bf16(sum, next_sum);
        });
        __syncthreads();
        for_each_tile_packet<kTileSize, kTileSize>([&](int row, int column, uint32_t offset) {
            const auto packet = Packet<bf16>::load(reinterpret_cast<const bf16*>(tile + offset));
            if (task.contains(row, column)) packet.store(task.get_output(row, column));
        });
    }
}

#define DEFINE_TENSOR_KERNELS(size)                                                                                    \
    DEFINE_KERNEL(multiply_grouped_forward_##size##_bf16, multiply_on_tensor_cores<Form::kForward, size>)              \
    DEFINE_KERNEL(multiply_grouped_input_gradient_##size##_bf16, multiply_on_tensor_cores<Form::kInputGradient, size>) \
    DEFINE_KERNEL(multiply_grouped_weight_gradient_##size##_bf16, multiply_on_tensor_cores<Form::kWeightGradient, size>)
DEFINE_TENSOR_KERNELS(64)
DEFINE_TENSOR_KERNELS(128)

#endif
