// The unit of access of the streaming kernels, and the division of rows among warps.
#pragma once
#include <cstring>
#include <type_traits>

#include "types.cuh"

// Elements in 16 bytes.
template <typename T>
constexpr int kPacketLength = 16 / sizeof(T);

// Consecutive elements that one instruction moves, so that consecutive lanes touch each sector once.
// They stay packed in registers, and are converted to float32 when they are read.
template <typename T, int kLength = kPacketLength<T>>
struct Packet {
    static constexpr bool kIsFloat = std::is_same_v<T, float>;
    static constexpr int kWordCount = kLength * sizeof(T) / 4;
    static_assert(kWordCount == 2 || kWordCount == 4);

    uint32_t words[kWordCount];

    __device__ static Packet load(const T* address) {
        if constexpr (kWordCount == 4) {
            const uint4 bits = *reinterpret_cast<const uint4*>(address);
            return {bits.x, bits.y, bits.z, bits.w};
        } else {
            const uint2 bits = *reinterpret_cast<const uint2*>(address);
            return {bits.x, bits.y};
        }
    }

    // Returns zeros, without a read, unless `is_valid`.
    __device__ static Packet load_if(bool is_valid, const T* address) { return is_valid ? load(address) : Packet{}; }

    // Rounds `get_value(index)` for each index, in ascending order.
    template <typename GetValue>
    __device__ static Packet generate(GetValue get_value) {
        Packet packet;
#pragma unroll
        for (int word = 0; word < kWordCount; ++word) {
            if constexpr (kIsFloat) {
                packet.words[word] = __float_as_uint(get_value(word));
            } else {
                const float low = get_value(2 * word);
                packet.words[word] = pack_bf16(low, get_value(2 * word + 1));
            }
        }
        return packet;
    }

    // As one integer: nvcc sometimes splits the store of a `uint4` into four.
    __device__ void store(T* address) const {
        std::conditional_t<kWordCount == 4, unsigned __int128, uint64_t> bits;
        memcpy(&bits, words, sizeof(bits));
        *reinterpret_cast<decltype(bits)*>(address) = bits;
    }

    __device__ float operator[](int index) const {
        if constexpr (kIsFloat) {
            return __uint_as_float(words[index]);
        } else {
            return index % 2 ? unpack_high(words[index / 2]) : unpack_low(words[index / 2]);
        }
    }
};

// For kernels that mix operands with float32 data, which sets the length.
constexpr int kQuadLength = kPacketLength<float>;
template <typename T>
using Quad = Packet<T, kQuadLength>;

__device__ inline int get_lane_index() { return threadIdx.x % kWarpSize; }

// The warp's index in a one-dimensional grid.
__device__ inline uint32_t get_grid_warp_index() {
    return blockIdx.x * (blockDim.x / kWarpSize) + threadIdx.x / kWarpSize;
}

constexpr int kSegmentThreadCount = 128;

// One warp's part of a row: `kPacketCount` packets a lane, all in flight at once. See `create_segment_grid`.
template <int kLength, int kPacketCount_ = 4>
struct RowSegment {
    static constexpr int kPacketCount = kPacketCount_;
    static constexpr int kColumnStep = kWarpSize * kLength;

    // 64 bits, so that offsets are too. May be past the last row.
    int64_t row;
    int first_column, column_count;

    __device__ explicit RowSegment(int column_count) : column_count(column_count) {
        constexpr int kSegmentLength = kPacketCount * kColumnStep;
        const uint32_t segment_count = (column_count + kSegmentLength - 1) / kSegmentLength;
        row = get_grid_warp_index() / segment_count;
        first_column = get_grid_warp_index() % segment_count * kSegmentLength + get_lane_index() * kLength;
    }

    template <typename T>
    __device__ void load(Packet<T, kLength> (&packets)[kPacketCount], const T* row_start) const {
#pragma unroll
        for (int packet = 0; packet < kPacketCount; ++packet) {
            const int column = first_column + packet * kColumnStep;
            packets[packet] = Packet<T, kLength>::load_if(column < column_count, row_start + column);
        }
    }

    // Stores `get_value(packet, index)` for each element of the lane.
    template <typename T, typename GetValue>
    __device__ void store(T* row_start, GetValue get_value) const {
#pragma unroll
        for (int packet = 0; packet < kPacketCount; ++packet) {
            const int column = first_column + packet * kColumnStep;
            const auto values = Packet<T, kLength>::generate([&](int index) { return get_value(packet, index); });
            if (column < column_count) values.store(row_start + column);
        }
    }
};
