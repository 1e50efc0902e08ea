// Philox4x32-10, as in src/random.rs.
#pragma once
#include <cstdint>

struct RandomKey {
    uint32_t words[2];
};

__device__ inline uint4 generate_words(RandomKey key, uint4 counter) {
#pragma unroll
    for (int round = 0; round < 10; ++round) {
        const uint64_t first = uint64_t{counter.x} * 0xD2511F53u, second = uint64_t{counter.z} * 0xCD9E8D57u;
        counter = {static_cast<uint32_t>(second >> 32) ^ counter.y ^ key.words[0], static_cast<uint32_t>(second),
                   static_cast<uint32_t>(first >> 32) ^ counter.w ^ key.words[1], static_cast<uint32_t>(first)};
        key.words[0] += 0x9E3779B9u;
        key.words[1] += 0xBB67AE85u;
    }
    return counter;
}
