// Operand types, and 16-byte accesses that convert to and from float32.
#pragma once
#include <cuda_bf16.h>

#include <cstdint>

using bf16 = __nv_bfloat16;

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffffu;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;
// Stands for minus infinity where the difference of two such values must not be NaN.
constexpr float kMaskedScore = -1e30f;

// Expands `define(type, suffix)` for each operand type of the architecture: sm_75 has float32 kernels only.
#if __CUDA_ARCH__ >= 800
#define FOR_EACH_OPERAND_TYPE(define) define(float, f32) define(bf16, bf16)
#else
#define FOR_EACH_OPERAND_TYPE(define) define(float, f32)
#endif

// Every row length is a multiple of this, and every row is 16-byte aligned.
constexpr int kVectorLength = 8;

struct FloatVector {
    float values[kVectorLength];
    __device__ float& operator[](int index) { return values[index]; }
    __device__ float operator[](int index) const { return values[index]; }
};

__device__ inline uint32_t pack_bf16(float low, float high) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    return *reinterpret_cast<const uint32_t*>(&pair);
}

__device__ inline float unpack_low(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ inline float unpack_high(uint32_t pair) { return __uint_as_float(pair & 0xffff0000u); }

__device__ inline FloatVector unpack_vector(uint4 bits) {
    return {unpack_low(bits.x), unpack_high(bits.x), unpack_low(bits.y), unpack_high(bits.y),
            unpack_low(bits.z), unpack_high(bits.z), unpack_low(bits.w), unpack_high(bits.w)};
}

__device__ inline uint4 pack_vector(const FloatVector& vector) {
    return {pack_bf16(vector[0], vector[1]), pack_bf16(vector[2], vector[3]), pack_bf16(vector[4], vector[5]),
            pack_bf16(vector[6], vector[7])};
}

__device__ inline FloatVector load_vector(const bf16* address) {
    return unpack_vector(*reinterpret_cast<const uint4*>(address));
}

__device__ inline FloatVector load_vector(const float* address) {
    const float4 low = reinterpret_cast<const float4*>(address)[0], high = reinterpret_cast<const float4*>(address)[1];
    return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

__device__ inline void store_vector(bf16* address, const FloatVector& vector) {
    *reinterpret_cast<uint4*>(address) = pack_vector(vector);
}

__device__ inline void store_vector(float* address, const FloatVector& vector) {
    reinterpret_cast<float4*>(address)[0] = {vector[0], vector[1], vector[2], vector[3]};
    reinterpret_cast<float4*>(address)[1] = {vector[4], vector[5], vector[6], vector[7]};
}

// Returns 2^exponent, with a relative error of 2^-22; denormal results are 0.
__device__ inline float compute_exp2(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

__device__ inline float compute_sigmoid(float value) { return __fdividef(1.0f, 1.0f + compute_exp2(-kLog2E * value)); }
