// SwiGLU: product = silu(gate) * up.
#include "common/packet.cuh"

template <typename T>
struct SwigluParams {
    T* product;  // [row_count, column_count]; the backward pass reads its gradient here
    T* gate_up;  // [row_count, 2 * column_count]; the backward pass overwrites it with its gradient
    int row_count, column_count;
};
static_assert(sizeof(SwigluParams<float>) == 24);

template <bool kIsBackward, typename T>
__device__ void run_swiglu(const SwigluParams<T>& params) {
    const RowSegment<kPacketLength<T>, 2> segment(params.column_count);
    if (segment.row >= params.row_count) return;
    T* product_row = params.product + segment.row * params.column_count;
    T* gate_row = params.gate_up + segment.row * 2 * params.column_count;
    T* up_row = gate_row + params.column_count;
    Packet<T> gates[segment.kPacketCount], ups[segment.kPacketCount];
    segment.load(gates, gate_row);
    segment.load(ups, up_row);
    const auto multiply_by_silu = [&](T* row, const Packet<T>* factors) {
        segment.store(row, [&](int packet, int index) {
            const float gate = gates[packet][index];
            return gate * compute_sigmoid(gate) * factors[packet][index];
        });
    };
    if constexpr (kIsBackward) {
        Packet<T> gradients[segment.kPacketCount];
        segment.load(gradients, product_row);
        multiply_by_silu(up_row, gradients);
        segment.store(gate_row, [&](int packet, int index) {
            const float gate = gates[packet][index], sigmoid = compute_sigmoid(gate);
            return gradients[packet][index] * ups[packet][index] * (sigmoid * (1.0f + gate * (1.0f - sigmoid)));
        });
    } else {
        multiply_by_silu(product_row, ups);
    }
}

#define DEFINE_KERNELS(T, suffix)                                                       \
    extern "C" __global__ void __launch_bounds__(kSegmentThreadCount)                   \
        apply_swiglu_##suffix(const __grid_constant__ SwigluParams<T> params) {         \
        run_swiglu<false>(params);                                                      \
    }                                                                                   \
    extern "C" __global__ void __launch_bounds__(kSegmentThreadCount)                   \
        backpropagate_swiglu_##suffix(const __grid_constant__ SwigluParams<T> params) { \
        run_swiglu<true>(params);                                                       \
    }
FOR_EACH_OPERAND_TYPE(DEFINE_KERNELS)
