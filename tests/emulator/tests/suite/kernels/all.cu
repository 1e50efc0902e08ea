// The kernels of the emulator's tests, compiled as one module.
#include <cuda_bf16.h>

#include <cstdint>

struct Params {
    int* output;
    const int* input;
    int is_faulty;  // plants the kernel's fault; without it the kernel is correct
};

#define KERNEL(name) extern "C" __global__ void name(const __grid_constant__ Params params)

#include "faults.cuh"
#include "instructions.cuh"
