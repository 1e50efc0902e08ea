// Rows of any alignment, such as some columns of a fused projection.
#pragma once
#include "types.cuh"

template <typename T>
struct StridedRows {
    T* start;  // may be null
    int64_t row_stride;

    __device__ T* get_row(int64_t row) const { return start + row * row_stride; }
};
static_assert(sizeof(StridedRows<float>) == 16);
