// Activation functions with their derivatives.
#pragma once
#include "types.cuh"

struct ValueAndDerivative {
    float value, derivative;
};

struct Silu {
    __device__ static ValueAndDerivative evaluate(float input) {
        const float sigmoid = compute_sigmoid(input);
        return {input * sigmoid, sigmoid * (1.0f + input * (1.0f - sigmoid))};
    }
};

// The normal distribution's tail is its density times a polynomial, with an absolute error below 7.5e-8 (Abramowitz
// and Stegun, 26.2.17). The derivative shares that exponential, so the kernels stay bound by memory.
struct Gelu {
    __device__ static ValueAndDerivative evaluate(float input) {
        constexpr float kPeakDensity = 0.3989422804f;
        constexpr float kCoefficients[] = {1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f};
        const float density = kPeakDensity * compute_exp2(-0.5f * kLog2E * input * input);
        const float variable = __fdividef(1.0f, fmaf(0.2316419f, fabsf(input), 1.0f));
        float polynomial = kCoefficients[0];
#pragma unroll
        for (int term = 1; term < 5; ++term) polynomial = fmaf(polynomial, variable, kCoefficients[term]);
        const float tail = density * variable * polynomial, cumulative = input < 0.0f ? tail : 1.0f - tail;
        return {input * cumulative, fmaf(input, density, cumulative)};
    }
};

struct Identity {
    __device__ static ValueAndDerivative evaluate(float value) { return {value, 1.0f}; }
};

struct Relu {
    // A NaN is propagated, so that the optimizer skips the step.
    __device__ static ValueAndDerivative evaluate(float input) {
        return {input < 0.0f ? 0.0f : input, input > 0.0f ? 1.0f : 0.0f};
    }
};

struct Sigmoid {
    __device__ static ValueAndDerivative evaluate(float input) {
        const float sigmoid = compute_sigmoid(input);
        return {sigmoid, sigmoid * (1.0f - sigmoid)};
    }
};

struct SquaredRelu {
    __device__ static ValueAndDerivative evaluate(float input) {
        const float positive = Relu::evaluate(input).value;
        return {positive * positive, 2.0f * positive};
    }
};
