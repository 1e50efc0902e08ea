// Elementwise maps over strided and repeated tensors, and Gaussian noise. A block takes one tile of a row.
#include "common/noise.cuh"
#include "common/types.cuh"

struct ElementwiseTiles {
    static constexpr int kThreadCount = 256;
    static constexpr int kElementCount = 4;  // of a thread
    static constexpr int kLength = kThreadCount * kElementCount;
};

// A stride of 0 repeats the tensor along that axis.
struct MatrixView {
    void* address;  // null for a factor of 1
    int64_t row_stride;
    int column_stride, is_bf16;

    __device__ float load(int64_t row, int64_t column) const {
        const int64_t offset = row * row_stride + column * column_stride;
        if (!address) return 1.0f;
        return is_bf16 ? unpack_low(static_cast<const uint16_t*>(address)[offset])
                       : static_cast<const float*>(address)[offset];
    }

    __device__ void store(int64_t row, int64_t column, float value) const {
        if (is_bf16) {
            static_cast<uint16_t*>(address)[row * row_stride + column] = pack_bf16(value, 0.0f);
        } else {
            static_cast<float*>(address)[row * row_stride + column] = value;
        }
    }
};

struct MapParams {
    MatrixView output, factors[2];
    int64_t column_count;
    float output_weight, scale, offset, minimum, maximum, exponent;
    uint32_t row_tile_count;
    int padding;
};
static_assert(sizeof(MapParams) == 112);

__device__ inline float compute_power(float base, float exponent) {
    if (exponent == 1.0f) return base;
    const float magnitude = fabsf(exponent);
    const float power = magnitude == 1.0f ? base : magnitude == 0.5f ? sqrtf(base) : exp2f(magnitude * log2f(base));
    return exponent < 0.0f ? 1.0f / power : power;
}

extern "C" __global__ void __launch_bounds__(ElementwiseTiles::kThreadCount)
    map_elements(const __grid_constant__ MapParams params) {
    using Tiles = ElementwiseTiles;
    const int64_t row = blockIdx.x / params.row_tile_count;
    const int64_t first_column = int64_t{blockIdx.x % params.row_tile_count} * Tiles::kLength + threadIdx.x;
    // All loads precede the stores, which may alias them.
    float products[Tiles::kElementCount], outputs[Tiles::kElementCount];
#pragma unroll
    for (int index = 0; index < Tiles::kElementCount; ++index) {
        const int64_t column = first_column + index * Tiles::kThreadCount;
        if (column >= params.column_count) break;
        products[index] = params.scale * params.factors[0].load(row, column) * params.factors[1].load(row, column);
        outputs[index] = params.output_weight == 0.0f ? -0.0f : params.output_weight * params.output.load(row, column);
    }
#pragma unroll
    for (int index = 0; index < Tiles::kElementCount; ++index) {
        const int64_t column = first_column + index * Tiles::kThreadCount;
        if (column >= params.column_count) break;
        // Unlike fminf and fmaxf, the comparisons keep a NaN.
        const float sum = products[index] + params.offset;
        const float base = sum < params.minimum ? params.minimum : sum > params.maximum ? params.maximum : sum;
        params.output.store(row, column, outputs[index] + compute_power(base, params.exponent));
    }
}

struct NoiseParams {
    float* values;
    int64_t length;
    RandomKey key;
    float sigma;
    int padding;
};
static_assert(sizeof(NoiseParams) == 32);

extern "C" __global__ void __launch_bounds__(ElementwiseTiles::kThreadCount)
    add_noise(const __grid_constant__ NoiseParams params) {
    constexpr int kSampleLength = 4096;  // NOISE_SAMPLE_LENGTH
    static_assert(ElementwiseTiles::kElementCount == Noise::kDrawLength);
    const int64_t offset = int64_t{blockIdx.x} * ElementwiseTiles::kLength + threadIdx.x * Noise::kDrawLength;
    const int64_t sample = offset / kSampleLength, start = sample * kSampleLength;
    const int length = params.length - start < kSampleLength ? params.length - start : kSampleLength;
    auto add = [&](int index, float noise) { params.values[start + index] += noise; };
    Noise{params.key, static_cast<uint32_t>(sample), params.sigma}.visit_draw(offset - start, length, add);
}
