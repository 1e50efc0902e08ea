// Dropout masks, as `Dropout` in src/backend/operations/dropout.rs defines them.
#pragma once
#include "philox.cuh"

struct alignas(16) DropoutRow {
    RandomKey key;
    uint32_t position, padding;
};

struct DropoutParams {
    const DropoutRow* rows;  // null for no dropout
    uint32_t site, threshold;
    float scale;  // 1 for no dropout
    int padding;

    // Tests the low 16 bits of `word`.
    __device__ bool is_dropped(uint32_t word) const { return (word & 0xffffu) < threshold; }
};
static_assert(sizeof(DropoutParams) == 24);

// A bit for each of a thread's elements, so that a mask occupies one register.
struct DropoutMask {
    uint32_t dropped_bits = 0;

    __device__ bool is_dropped(int element) const { return dropped_bits & 1u << element; }

    // The product is never fused with a sum that follows, because the reference rounds it.
    __device__ float apply(const DropoutParams& dropout, int element, float value) const {
        return is_dropped(element) ? 0.0f : __fmul_rn(value, dropout.scale);
    }
};

// Returns the mask of `kPacketCount` packets of `kLength` elements of `row`, which are `column_step` apart.
template <int kPacketCount, int kLength>
__device__ DropoutMask draw_row_mask(const DropoutParams& dropout, int64_t row, int first_column, int column_step) {
    static_assert((kLength == 4 || kLength == 8) && kPacketCount * kLength <= 32);
    DropoutMask mask;
    if (!dropout.rows) return mask;
    const DropoutRow source = dropout.rows[row];
#pragma unroll
    for (int packet = 0; packet < kPacketCount; ++packet) {
        const uint32_t column = first_column + packet * column_step;
        uint4 drawn = generate_words(source.key, {column / 8, source.position, dropout.site, 0});
        if (kLength == 4 && column % 8 != 0) drawn.x = drawn.z, drawn.y = drawn.w;
        const uint32_t words[] = {drawn.x, drawn.y, drawn.z, drawn.w};
#pragma unroll
        for (int index = 0; index < kLength; ++index) {
            if (dropout.is_dropped(words[index / 2] >> index % 2 * 16))
                mask.dropped_bits |= 1u << (packet * kLength + index);
        }
    }
    return mask;
}
