// Gaussian noise, as `Objective` in src/backend/operations/decision.rs defines it.
#pragma once
#include "philox.cuh"

// The Gaussian noise of one sample.
struct Noise {
    // Values from one call of the generator.
    static constexpr int kDrawLength = 4;
    static constexpr uint32_t kNoiseSite = 0xffffffffu;
    RandomKey key;
    uint32_t sample;
    float sigma;

    // The Box-Muller transform.
    __device__ float2 transform_words(uint32_t radius_word, uint32_t angle_word) const {
        const auto get_uniform = [](uint32_t word) { return ((word >> 9) + 0.5f) * 0x1p-23f; };
        const float radius = sigma * sqrtf(-2.0f * logf(get_uniform(radius_word)));
        float sine, cosine;
        sincospif(2.0f * get_uniform(angle_word), &sine, &cosine);
        return {radius * cosine, radius * sine};
    }

    // As `for_each_option`, for the options of one draw.
    template <typename Visit>
    __device__ void visit_draw(int first_option, int option_count, Visit& visit) const {
        const uint4 words = generate_words(key, {uint32_t(first_option) / kDrawLength, sample, kNoiseSite, 0});
        const float2 low = transform_words(words.x, words.y), high = transform_words(words.z, words.w);
        const float values[kDrawLength] = {low.x, low.y, high.x, high.y};
#pragma unroll
        for (int index = 0; index < kDrawLength; ++index) {
            if (first_option + index < option_count) visit(first_option + index, values[index]);
        }
    }

    // Calls `visit(option, noise)` in order.
    template <typename Visit>
    __device__ void for_each_option(int option_count, Visit visit) const {
#pragma unroll 1
        for (int first_option = 0; first_option < option_count; first_option += kDrawLength) {
            visit_draw(first_option, option_count, visit);
        }
    }
};
